"""The textbook's statements parse to the same nodes as the short forms, and run."""

import pytest

from dmql.parser import nodes
from tests.parser.support import get_parse_error, parse_all, parse_one
from tests.support import capture_error, to_records, to_rows

EQUIVALENT_FORMS = [
    ("use d", "use database d"),
    ("use data warehouse d", "use database d"),
    ("use hierarchy h for C.a, g for b", "use hierarchy h for a, g for b"),
    ("mine characteristics related to a, b from t", "characterize t in relevance to a, b"),
    ("mine characteristics select a, b from t", "characterize t in relevance to a, b"),
    ("mine x where a = “b” and c = ‘it is’", """mine x where a = "b" and c = 'it is'"""),
    ('mine x where a in {"b", "c"} and {\'k\': 1} = d', 'mine x where a in ("b", "c") and {\'k\': 1} = d'),
    ("mine x where a ≥ 1 or b≤2 or c ≠ 3", "mine x where a >=1 or b<=2 or c <>3"),
    ("mine x where a∧b", "mine x where a and b"),
    ("mine x where a >$100 and b >40,000 and c in (1,000)", "mine x where a > 100 and b >40_000 and c in (1,000)"),
    ("mine x in relevance to phone#", 'mine x in relevance to "phone#"'),
    ("mine x analyse count%, count(*)% from t", "mine x from t analyze count%, count(*)%"),
    ("mine x with support threshold = 5% with confidence threshold = 0.7", "mine x with support 5% confidence 0.7"),
    ("mine x matching P(X: customer, W) ∧ Q(X, Y) ⇒ buys(X, “a”)", "mine x matching P(X, W) ^ Q(X, Y) => buys(X, 'a')"),
    ("mine x matching a → b", "mine x matching a => b"),
    ("mine x for big where avg(p) > 1 group by k", "mine x group by k having avg(p) > 1"),
    ("generalize dimension location to the country level", "roll up on location to country"),
    ("roll-up on location", "roll up location"),
    ("mine x generalize dimension location to the country level", "mine x generalize location to country"),
    ("mine associations from t T group by T.id", "mine associations from t T per T.id"),
    ('mine prediction set I.brand = "SONY" and size = 3', "mine prediction set brand = 'SONY', size = 3"),
    ("define hierarchy h on t as [date, month, year]", "define hierarchy h on t as date < month < year"),
    (
        """define hierarchy h for age on t as level1: {young, middle-aged} < level0: all
           level2: {20, ..., 39} < level1: young level2: {40, …, 59} < level1: middle-aged""",
        "define hierarchy h for age on t as 20..39 < 'young', 40..59 < 'middle-aged'",
    ),
    (
        'define hierarchy h for a as level2: {"x y", z} < level1: b level1: {b} < level0: all',
        "define hierarchy h for a as {'x y', 'z'} < 'b'",
    ),
    (
        "define hierarchy h on t as level_1: low < level_0: all if (a - b) <$50 level_1: high < level_0: all if a > 9",
        "define hierarchy h on t as 'low' if (a - b) < 50, 'high' if a > 9",
    ),
    ("define dimension d as [k, e[j, f]]", "define dimension d as (k, e(j, f))"),
    ("define cube c (a, b): sum(x) as s", "define cube c [a, b]: s = sum(x)"),
    ("find characteristic rule related to a, count(*)% from t", "characterize t in relevance to a"),
    ("find classification rules for r according to a from t", "classify t by a as r"),
    ("find association rules from t", "mine associations from t"),
    (
        "find discriminant rule for a with x = 1 in contrast to b with x = 2 from t where y",
        "mine comparison from t where y for a where x = 1 versus b where x = 2",
    ),
    (
        'mine comparison for "a" where x analyze count from t in contrast to "b" where y',
        "compare t for a where x versus b where y analyze count",
    ),
]


@pytest.mark.parametrize(("classic", "short"), EQUIVALENT_FORMS)
def test_textbook_and_short_forms_give_equal_asts(classic, short):
    assert parse_one(classic) == parse_one(short)


def test_clustered_hierarchy_fields():
    form = parse_one("define hierarchy h for age on t as {c(1), ..., c(5)} := cluster(default, age, 5) < all(age)").form
    assert (form.label.text, form.method.text, form.column.text, form.count.content) == ("c", "default", "age", 5)


def test_quoted_all_is_not_the_root_concept():
    assert len(parse_one("define hierarchy h for a as {'x'} < 'b', {'b'} < 'all'").form.members) == 2


@pytest.mark.parametrize(
    ("text", "class_conditions", "shared_condition"),
    [
        ("compare a versus b where x", [None, None], "x"),
        ("compare a where x versus b", ["x", None], None),
        ("compare a where x versus a where y", ["x", "y"], None),
        ("compare t where z for a where x versus b", ["x", None], "z"),
    ],
)
def test_where_binds_to_a_class_or_to_the_statement(text, class_conditions, shared_condition):
    statement = parse_one(text)
    assert [compared.where and compared.where.text for compared in statement.classes] == class_conditions
    assert (statement.where and statement.where.text) == shared_condition


def test_misplaced_classes():
    assert "only before the first class" in get_parse_error("mine comparison for a where x for b where y").message
    assert "needs a target class" in get_parse_error("mine comparison versus b").message


def test_textbook_example_parses_verbatim():
    statements = parse_all("""
        use database AllElectronics_db
        use hierarchy location_hierarchy for T.branch, age_hierarchy for C.age
        mine classification as promising_customers
        in relevance to C.age, C.income, I.type, I.place_made, T.branch
        from customer C, item I, transaction T
        where I.item_ID = T.item_ID and C.cust_ID = T.cust_ID and C.income ≥ 40,000 and I.price ≥ 100
        group by T.cust_ID
        having sum(I.price) ≥ 1,000
        display as rules
    """)
    assert [type(statement) for statement in statements] == [nodes.UseDatabase, nodes.UseHierarchy, nodes.Mine]
    assert statements[-1].source.text == "customer C, item I, transaction T"


def test_typeset_symbols_execute(db):
    db.execute("""create table people as from (values
        ('Mumbai', '1', 50000), ('Mumbai', '2', 100), ('Pune', '3', 40000), ('Goa', '4', 90000)
        ) t(city, "phone#", pay)""")
    result = db.execute("""mine characteristics related to city, phone# analyse count(*)% from people
        where city in {“Mumbai”, "Pune"} ∧ pay ≥ $40,000 ∧ city ≠ "Goa" """)
    assert [(row["city"], row["phone#"]) for row in to_records(result)] == [("Mumbai", "1"), ("Pune", "3")]


def test_aggregate_class_condition_selects_the_rows_of_matching_groups(demo):
    expected = to_rows(
        demo.execute("""select count(*) from sales
        where customer_id in (select customer_id from sales group by 1 having avg(price) >= 3)""")
    )[0][0]
    for clause in ("for big where", "having"):
        result = demo.execute(f"mine characteristics {clause} avg(S.price) >= $3 from sales S group by S.customer_id")
        assert sum(row["count"] for row in to_records(result)) == expected


def test_a_dimension_may_be_named_by_its_hierarchy(demo):
    prefix = "characterize graduates in relevance to birth_place"
    expected = to_rows(demo.execute(f"{prefix} generalize birth_place to origin"))
    assert to_rows(demo.execute(f"{prefix}; generalize dimension place to the origin level")) == expected
    assert to_rows(demo.execute(f"{prefix} generalize dimension place to the origin level")) == expected


def test_partial_statements_report_the_missing_clause(demo):
    assert "from" in capture_error(demo, "mine characteristics as customerPurchasing analyze count%").hint
    assert "analyze" in str(capture_error(demo, "mine classification as promising from loans"))
