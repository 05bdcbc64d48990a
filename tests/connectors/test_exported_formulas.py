"""Exported SQL computes each attribute as `predict` does on every engine, or the export is rejected."""

from random import Random

import pytest

from tests.support import capture_error, to_rows

DIALECTS = ["sqlite", "postgres", "mysql", "spark"]
SOURCE = 'select n, x, price, day, moment, "Item Name" as word, "is%new" as flag from {}'
PRODUCTIONS = {
    "number": [
        *("n", "x", "price", "3", "0.25", "({number} + {number})", "({number} - {number})", "(x * {number})"),
        *("({number} / 4)", "abs({number})", "(-({number}))", "floor(x)", "ceil(x)", "round(price)", "(x ** 2)"),
        *("(day - date '2020-01-01')", "datediff('day', day, moment)", "coalesce({number}, {number})"),
        *("year(day)", "quarter(moment)", "month(day)", "day(moment)", "hour(moment)", "minute(moment)"),
        *("dayofweek(day)", "extract(year from moment)", "if({boolean}, {number}, {number})"),
    ],
    "partial": ["{number} / n", "ln({number})", "log({number})", "sqrt({number}) + {number}", "n / 2"],
    "text": [
        *("word", "'it''s'", "({text} || {text})", "coalesce({text}, 'none')", "strftime(moment, '%Y-%m')"),
        *("(year(day) || '-Q' || quarter(day))", "case word when 'milk' then 'a' when 'Z' then {text} end"),
        "case when {boolean} then {text} else 'other' end",
    ],
    "boolean": [
        *("flag", "(x > 0.1)", "(n between 0 and 3)", "(n in (1, 2))", "({text} = 'milk')", "(word not in ('Z', ''))"),
        *("(day >= '2020-03-01')", "(moment::date < day)", "(moment > timestamp '2021-01-01 10:30:00')"),
        *("({number} is null)", "(not {boolean})", "({boolean} and {boolean})", "({boolean} or {boolean})"),
    ],
}


def expand_template(template, random, depth=0):
    """Replace each `{kind}` by a random production; from depth 2, by one without placeholders."""
    while "{" in template:
        kind = template.partition("{")[2].partition("}")[0]
        choices = [choice for choice in PRODUCTIONS[kind] if depth < 2 or "{" not in choice]
        template = template.replace(f"{{{kind}}}", expand_template(random.choice(choices), random, depth + 1), 1)
    return template


def assert_export_equals_predict(db, server, path, mining_statement):
    db.execute(
        f"{mining_statement}; export model m to '{path}' with dialect '{server.kind}' source 'formulas' overwrite"
    )
    query = f"select prediction from ({path.read_text()}) as scored"
    actual = server.execute(*["set sql_mode = default"] * (server.kind == "mysql"), query)
    expected = db.execute("predict m from t").to_pandas()["prediction"]
    assert sorted(value for (value,) in actual) == pytest.approx(sorted(expected), abs=1e-6)


@pytest.fixture
def formulas(local, server):
    local.execute(f"create table t as from ({SOURCE.format('Traps')}) where n is null or n < 100 limit 80")
    local.execute("update t set x = 7 where x > 100")
    if "formulas" not in server.stored:
        server.store("formulas", local.execute("from t").to_arrow())
    return local


@pytest.mark.slow
@pytest.mark.parametrize("server", DIALECTS, indirect=True)
@pytest.mark.parametrize("kind", PRODUCTIONS)
def test_generated_expressions(formulas, server, tmp_path, kind):
    """Every production is the root of one expression. A linear model's prediction depends on all of its attributes."""
    random = Random(15)
    expressions = dict.fromkeys(expand_template(template, random) for template in PRODUCTIONS[kind])
    attributes = [f"{expression} as a{index}" for index, expression in enumerate(expressions)]
    for start in range(0, len(attributes), 7):
        source = "(select *, sin(row_number() over ()) as y from t)"
        statement = f"mine prediction as m from {source} analyze y using linear with holdout 0 in relevance to "
        statement += ", ".join(attributes[start : start + 7])
        assert_export_equals_predict(formulas, server, tmp_path / "m.sql", statement)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("expression", "rejected"),
    [
        ("upper(word) = 'MILK'", "UPPER"),
        ("word like 'm%'", "LIKE"),
        ("word < 'n'", "<"),
        ("cast(price as integer)", "CAST"),
        ("cast(price as text)", "CAST"),
        ("x / n > 1", ">"),
        ("1 / ln(x)", "/"),
        ("n % 3", "%"),
        ("datediff('month', day, moment)", "MONTH"),
    ],
)
def test_an_expression_that_engines_compute_differently_is_rejected(local, tmp_path, dialect, expression, rejected):
    source = f"({SOURCE.format('Traps')})"
    local.execute(f"mine prediction as m from {source} analyze price using linear in relevance to {expression} as a")
    error = capture_error(local, f"export model m to '{tmp_path}/m.sql' with dialect '{dialect}'")
    assert rejected in error.message.split("`")[1]
    assert "in the attribute a" in error.message
    assert not (tmp_path / "m.sql").exists()


def test_days_since_a_date_on_sqlite(db, start, tmp_path):
    db.execute("create table t as select date '2024-01-01' + range::int as d, range * 2 as y from range(30)")
    db.execute("mine prediction as m from t analyze y using linear in relevance to d - date '2024-01-01' as days")
    db.execute(f"export model m to '{tmp_path}/m.sql' with dialect 'sqlite' source 'one_day'")
    query = f"select prediction from ({(tmp_path / 'm.sql').read_text()})"
    assert start("sqlite").execute("create temp view one_day as select '2024-01-11' as d", query)[0][
        0
    ] == pytest.approx(20)


@pytest.mark.slow
@pytest.mark.parametrize("server", DIALECTS, indirect=True)
def test_calendar_parts_in_a_timezone(db, server, tmp_path):
    db.execute(
        "set timezone = 'America/New_York'; create table t as select to_timestamp(range * 17_777_777) as moment, "
        "sin(range) as y from range(1, 90); mine prediction as m from t analyze y using linear with holdout 0; "
        f"export model m to '{tmp_path}/m.sql' with dialect '{server.kind}' source 'instants'"
    )
    literal = {"postgres": "timestamptz '{}+00'", "sqlite": "'{}'"}.get(server.kind, "timestamp '{}'")
    times = to_rows(db.execute("select cast(moment at time zone 'UTC' as text) from t"))
    rows = " union all ".join(f"select {literal.format(time)} as moment" for (time,) in times)
    query = f"with instants as ({rows}) select prediction from ({(tmp_path / 'm.sql').read_text()}) as scored"
    actual = server.execute(*["set sql_mode = default"] * (server.kind == "mysql"), f"select * from ({query}) as q")
    expected = db.execute("predict m from t").to_pandas()["prediction"]
    assert sorted(value for (value,) in actual) == pytest.approx(sorted(expected), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("server", DIALECTS, indirect=True)
def test_generalized_attributes(demo, server, tmp_path):
    levels = "major, birth_date, birth_place"
    demo.execute(
        f"mine prediction as m from students analyze gpa using linear in relevance to {levels} generalize {levels}"
    )
    demo.execute(f"export model m to '{tmp_path}/m.sql' with dialect '{server.kind}' source 'students'")
    query = f"select prediction from ({(tmp_path / 'm.sql').read_text()}) as scored"
    actual = server.execute(*["set sql_mode = default"] * (server.kind == "mysql"), query)
    expected = demo.execute("predict m from students").to_pandas()["prediction"]
    assert sorted(value for (value,) in actual) == pytest.approx(sorted(expected))
