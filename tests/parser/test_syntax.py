"""Lexical and syntactic rules: separators, identifiers, SQL fragment boundaries, dispatch, parameters, literals."""

from decimal import Decimal

import pytest

from dmql.parser import lalr_driver, nodes
from tests.parser.support import get_parse_error, parse_all, parse_one
from tests.support import capture_error, to_rows


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("", ""),
        (" ;; -- nothing\n/* at /* all */ ; */", ""),
        ("show tables; show cubes", "Show Show"),
        ("show tables;", "Show"),
        ("select ';', \";\", $$;$$, e'\\';' -- ;\n; show tables", "PlainSql Show"),
        ("use database a use hierarchy h for x, g mine x from t", "UseDatabase UseHierarchy Mine"),
        ("use demo select 1", "UseDatabase PlainSql"),
        ("use database use use use", "UseDatabase UseDatabase"),
        (
            "define cube c [a]: sum(x)\ndefine dimension a as (k)\ncompute cube c",
            "DefineCube DefineDimension ComputeCube",
        ),
    ],
)
def test_statements_are_separated(text, kinds):
    assert [type(statement).__name__ for statement in parse_all(text)] == kinds.split()


def test_comments_are_allowed_between_any_tokens():
    assert parse_one("mine /* a */ x -- b\n from /* top 3 */ t /* c */ top -- d\n 5") == parse_one(
        "mine x from t top 5"
    )


def test_names_are_case_insensitive_and_case_preserving(db):
    db.execute("create table Shop as select 'a' as Kind, 1 as n; DEFINE CUBE Totals [KIND]: Units = SUM(N) FROM shop")
    assert db.execute("Compute Cube TOTALS").to_arrow().column_names == ["Kind", "Units"]
    assert to_rows(db.execute("SHOW CUBES"))[0][0] == "Totals"


@pytest.mark.parametrize(
    "word", "support count class top time transaction level label per over slice cube versus display mine use".split()
)
def test_keywords_are_not_reserved(word):
    text = f"mine x as {word} from {word} in relevance to {word}, a, {word} where {word} = {word} analyze {word} top 3"
    statement = parse_one(text)
    assert (statement.name.text, statement.source.text, statement.where.text) == (word, word, f"{word} = {word}")
    assert [expression.sql.text for expression in (*statement.attributes, *statement.analyze)] == [
        word,
        "a",
        word,
        word,
    ]
    assert statement.top.content == 3


def test_columns_named_as_keywords_work(db):
    db.execute(
        'create table "transaction" as select \'a\' as support, 1 as "count", 2 as "top", 3 as "class", 4 as "time"'
    )
    db.execute("define cube cube [support, top, class]: count = sum(count), time = max(time) from transaction")
    assert to_rows(db.execute("compute cube cube; drop top; slice class = 3")) == [("a", 3, 1, 4)]


def test_quoted_names():
    assert parse_one('define cube "a ""b"" c" ["x;y"]: sum(x)').name.text == 'a "b" c'


@pytest.mark.parametrize(
    "condition",
    [
        "a is distinct from b",
        "a is not distinct from b",
        "a in (select b from u where c group by b having d order by 1)",
        "case when a then top else by end = 1",
        "case a when 1 then case when b then of end end",
        "t.top = u.from",
        "a + top > per",
        "a in b",
        "a not in ('top', \"with\")",
        "rank() over (order by a) = 1",
        "extract(year from a) = 1",
        "[x for x in a if x > 1] = {'top': 1}",
        "a::timestamp with time zone < now()",
        "a % 2 = 0",
        "a between of and per",
    ],
)
def test_sql_fragment_ends_at_the_next_clause(condition):
    for next_clause in ("", " top 3", " in relevance to a", " with noise 1%", " from t"):
        assert parse_one(f"mine x where {condition}{next_clause}").where.text == condition


@pytest.mark.parametrize(
    "source",
    [
        "a join b using (k)",
        "a as top",
        "a x, b y",
        "a using sample 10%",
        "unnest([1]) with ordinality",
        "(select * from a order by b) s left join c on s.top = c.by",
        "'my file.csv'",
    ],
)
def test_sources(source):
    statement = parse_one(f"mine x from {source} using c45")
    assert (statement.source.text, statement.method.text) == (source, "c45")


def test_clause_keyword_takes_precedence_over_an_implicit_alias():
    assert parse_one("mine x from t top 3").source.text == "t"
    assert get_parse_error("mine x from t top").message.startswith("unexpected end of statement; expected ")


def test_as_names_the_result_after_a_verb_and_is_an_alias_after_from():
    assert (parse_one("characterize t as r").source.text, parse_one("characterize t as r").name.text) == ("t", "r")
    assert parse_one("predict m from t as r").name.text == "r"
    assert (parse_one("mine x from t as r").source.text, parse_one("mine x from t as r").name) == ("t as r", None)


def test_clauses_come_in_any_order():
    clauses = ["from t", "where a", "top 3 by b", "in relevance to c, d", "with e 1", "display as bar chart"]
    for shift in range(len(clauses)):
        assert parse_one(f"mine x {' '.join(clauses[shift:] + clauses[:shift])}") == parse_one(
            f"mine x {' '.join(clauses)}"
        )


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        *((text, "Navigate") for text in ("pivot a", 'pivot "a b"', "drop a", "add a")),
        *((f"drop {kind} a", "Drop") for kind in ("hierarchy", "cube", "model", "result")),
        ("describe a.b", "Describe"),
        ("summarize a", "Mine"),
        ("explain summarize a", "Explain"),
        ("explain analyze roll up on a", "Explain"),
        ("connect 'a.sqlite' as a", "Connect"),
        *(
            (text, "PlainSql")
            for text in (
                "pivot a on b using sum(c)",
                "drop table a",
                "drop view if exists a",
                "describe select 1",
                "summarize select 1",
                "explain select 1",
                "explain analyze select 1",
                "explain drop table a",
                "show all tables",
                "load json",
                "export database 'a'",
                "prepare q as select $1",
                "use a.b",
                "from a select b",
                "with mine as (select 1) from mine",
            )
        ),
    ],
)
def test_statement_is_dispatched_to_dmql_or_sql(text, kind):
    assert type(parse_one(text)).__name__ == kind


def test_plain_sql_keeps_its_meaning(db):
    assert to_rows(db.execute("select contains('undergraduate', 'graduate'), '≥ $100 “a”'")) == [(True, "≥ $100 “a”")]
    assert to_rows(db.execute("prepare twice as select 2 * $1; execute twice(4)")) == [(8,)]


def test_parameters_are_bound(db):
    text = "'; drop table t; --"
    assert to_rows(db.execute("select :a, [:b], -:b", {"a": text, "b": 1})) == [(text, [1], -1)]
    assert capture_error(db, "select :missing").column == 8


def test_other_colons_are_not_parameters(db):
    query = "select [1, 2, 3][2:n], [1, 2, 3][:n], {'k':n}.k, n::text, ':n' from (select 2 as n)"
    assert to_rows(db.execute(query)) == [([2], [1, 2], 2, "2", ":n")]


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("5", 5),
        ("1_000", 1000),
        ("-0.5", Decimal("-0.5")),
        (".5", Decimal("0.5")),
        ("1e-3", Decimal("0.001")),
        ("0.6%", nodes.Percentage(Decimal("0.6"))),
        ("'it''s'", "it's"),
        ("true", True),
        (":s", nodes.Parameter("s")),
    ],
)
def test_option_literals(text, content):
    for separator in ("", "threshold", "=", "threshold ="):
        first, flag, last = parse_one(f"mine x with a {separator} {text}, flag with b 1").options
        assert (first.value.content, flag.value, last.name.text) == (content, None, "b")


def test_a_sign_in_a_condition_does_not_start_the_next_label():
    cases = parse_one("define hierarchy h on t as 'low' if a - b < 50, 'high' if a + 1 >= 50 or true").form.cases
    assert [condition.text for _, condition in cases] == ["a - b < 50", "a + 1 >= 50 or true"]


def test_number_has_no_trailing_decimal_point():
    (bounds,) = parse_one("define hierarchy h for a as 3..5 < 'x'").form.members
    assert (bounds.low.content, bounds.high.content) == (3, 5)
    assert get_parse_error("mine x with a 3.").message.startswith("unexpected `.`; expected ")


def test_lalr_cache_is_rebuilt_when_stale_or_corrupt(tmp_path, monkeypatch):
    grammar = tmp_path / "dmql.lark"
    grammar.write_text('start: "a"')
    monkeypatch.setattr(lalr_driver, "_GRAMMAR_PATH", grammar)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert lalr_driver.load_lalr_tables() == lalr_driver.load_lalr_tables()
    grammar.write_text('start: "b"')
    assert list(lalr_driver.load_lalr_tables().terminals) == ["b"]
    (tmp_path / "__pycache__" / "lalr_tables.json").write_text("[1, [")
    assert list(lalr_driver.load_lalr_tables().terminals) == ["b"]


@pytest.mark.parametrize(
    ("text", "message", "hint"),
    [
        ("mine x group top", "unexpected `top`; expected `by`", None),
        ("mine x from t group", "unexpected end of statement; expected `by`", None),
        ("define hierachy h", "unexpected `hierachy`", "did you mean `hierarchy`?"),
        ("mine x top 1)", "unexpected `)`", "there is no matching opening bracket"),
        ("mine x top 1 top 2", "duplicate `top` clause", "remove one, or merge the two"),
    ],
)
def test_syntax_error_wording(text, message, hint):
    error = get_parse_error(text)
    assert (error.message, error.hint) == (message, hint)


@pytest.mark.parametrize("statement", ["predict m from t", "evaluate m from t", "compute cube c", "slice a = 1"])
def test_every_statement_with_a_named_result_takes_options(statement):
    assert [option.name.key for option in parse_one(f"{statement} as r with overwrite").options] == ["overwrite"]
