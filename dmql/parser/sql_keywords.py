"""Lists SQL keywords for highlighting and completion, since the grammar treats SQL as one terminal."""

AFTER_OPERAND = (
    *"from where join on as and or".split(),
    *("group by", "order by", "left join", "union all", "is null", "is not null", "not in"),
    *"having limit in like ilike between desc asc when then else end using qualify offset except".split(),
    *"intersect over filter set values".split(),
)
WITHIN_EXPRESSION = tuple("and or in like ilike between join on as desc asc".split())
BEFORE_OPERAND = tuple("select distinct case cast not null true false exists interval".split())
STATEMENT_STARTS = ("select", "from", "with", "create table", "create view", "insert into", "update", "delete from")
_OTHER_KEYWORDS = (
    "alter begin by commit cross describe drop explain full if inner outer partition replace right rollback"
)

SQL_KEYWORDS = frozenset(" ".join([*AFTER_OPERAND, *BEFORE_OPERAND, *STATEMENT_STARTS, _OTHER_KEYWORDS]).split())
