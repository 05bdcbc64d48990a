"""What every task must do. Each test runs the task's own example, on altered copies of the demo tables."""

import re
from dataclasses import fields, is_dataclass
from functools import partial
from types import FunctionType
from typing import NamedTuple

import pandas as pd
import pytest

import dmql
from dmql.backend.error_translation import SqlError
from dmql.context import Context
from dmql.logical.options import Option
from dmql.mining.registry import KINDS, find_task
from dmql.parser import nodes
from dmql.physical.planner import build_physical_plan
from tests.rendering.support import can_be_drawn
from tests.support import capture_error, join_notes, to_records, to_rows

pytestmark = pytest.mark.parametrize("kind", KINDS)


class Outcomes(NamedTuple):
    """For each degenerate input: the expected row count, or a regular expression for the expected error."""

    no_rows: int | str
    one_row: int | str
    some_null: int | str
    all_null: int | str
    infinities: int | str


EXPECTED_OUTCOMES = {
    # One row has no basket key, so its 6 attributes are the items: 3**6 - 2**7 + 1 rules and 2**6 - 1 itemsets.
    "associations": Outcomes(0, 602, 0, 0, 14),
    "itemsets": Outcomes(0, 63, 11, 0, 24),
    "recommendations": Outcomes(0, 0, 1326, 0, 1332),
    "characteristics": Outcomes(0, 1, 17, 1, "date is infinite"),
    "comparison": Outcomes(0, 1, 52, 0, "date is infinite"),
    # These two return a row per attribute, even for an empty input.
    "relevance": Outcomes(6, 6, 5, 6, "date is infinite"),
    "statistics": Outcomes(6, 6, 4, 6, 4),
    "profile": Outcomes(0, 0, 6, 1, 2),
    "correlations": Outcomes(0, 0, 45, 0, 45),
    "dependencies": Outcomes(0, 6, 0, 6, 7),
    "classification": Outcomes("no rows", 1, 11, "no row .*outcome", 7),
    "prediction": Outcomes("no rows", 1, 15, "no row .*interest_rate", 45),
    "clusters": Outcomes("no rows", "4 clusters .*1 row", 4, "no attribute", 4),
    "outliers": Outcomes(0, 0, 7, 0, 4),
    "trends": Outcomes(0, 1, 48, 0, 48),
    "forecast": Outcomes(0, 10, 12, 0, 12),
    "changes": Outcomes("spans 0", "spans 1", 38, "spans 0", 37),
    "subgroups": Outcomes(0, 0, 10, 0, 10),
    "sequences": Outcomes(0, 1, 8, 0, 38),
    "terms": Outcomes(0, 7, 58, 0, 58),
    "topics": Outcomes(0, 0, 4, 0, 4),
    "reducts": Outcomes("no rows", 1, 1, "no row .*outcome", 1),
    "approximations": Outcomes("no rows", 1, 2, "no row .*outcome", 2),
}


def get_example(kind):
    return find_task(kind).example


def shadow_tables(demo, kind, select, relation_type="table"):
    """Hide each demo table that the example reads behind `select(table, columns)`."""
    tables = [record["name"] for record in to_records(demo.execute("show tables"))]
    referenced = [name for name in tables if re.search(rf"\b{name}\b", get_example(kind))]
    assert referenced
    for name in referenced:
        columns = demo.execute(f"select * from {name} limit 0").columns
        demo.execute(f"create {relation_type} {name} as {select(f'demo.main.{name}', columns)}")


def assert_outcome(demo, kind, expected):
    """`expected` is a row count, or a regular expression for an error that dmql raises and the database does not."""
    if isinstance(expected, str):
        error = capture_error(demo, get_example(kind))
        assert not isinstance(error, SqlError)
        assert re.search(expected, error.message)
        assert error.line
    else:
        result = demo.execute(get_example(kind))
        assert len(result) == expected
        assert_renderable(result)


def assert_renderable(result):
    assert result.columns
    assert repr(result)
    assert can_be_drawn(result)


def test_the_example_gives_rows_that_can_be_shown(demo, kind):
    result = demo.execute(get_example(kind))
    assert len(result) == len(result.to_pandas()) > 0
    assert repr(result)


@pytest.mark.parametrize("row_count", [0, 1])
def test_no_rows_and_one_row(demo, kind, row_count):
    shadow_tables(demo, kind, lambda table, _: f"select * from {table} limit {row_count}")
    outcomes = EXPECTED_OUTCOMES[kind]
    assert_outcome(demo, kind, outcomes.one_row if row_count else outcomes.no_rows)


@pytest.mark.parametrize("null_period", [7, 1])
def test_nulls(demo, kind, null_period):
    def insert_nulls(table, columns):
        expressions = (
            f'case when (row_number() over () + {index}) % {null_period} > 0 then "{name}" end as "{name}"'
            for index, name in enumerate(columns)
        )
        return f"select {', '.join(expressions)} from {table}"

    shadow_tables(demo, kind, insert_nulls)
    outcomes = EXPECTED_OUTCOMES[kind]
    assert_outcome(demo, kind, outcomes.all_null if null_period == 1 else outcomes.some_null)


@pytest.mark.slow
def test_column_names_with_special_characters(demo, kind):
    """The same statement on renamed columns finds as many rows. Hierarchies match by name, so neither run has any."""
    quoted_names = {}
    results = []
    for prefix in ("plain_", "a \"b\"; 'c' $d :e [é] "):

        def rename_columns(table, columns, prefix=prefix):
            quoted_names.update({name: '"' + (prefix + name).replace('"', '""') + '"' for name in columns})
            expressions = (f'"{name}" as {quoted_names[name]}' for name in columns)
            return f"select {', '.join(expressions)} from {table}"

        with dmql.connect("demo") as connection:
            shadow_tables(connection, kind, rename_columns)
            pattern = rf"'[^']*'|\b({'|'.join(quoted_names)})\b(?! by\b)"
            results.append(
                connection.execute(re.sub(pattern, lambda m: quoted_names.get(m[0], m[0]), get_example(kind)))
            )
    assert results[0].to_arrow().shape == results[1].to_arrow().shape
    assert repr(results[1])
    assert can_be_drawn(results[1])


@pytest.mark.slow
@pytest.mark.parametrize("clause", ["", " with sample 80% seed 3"])
def test_the_same_answer_at_any_thread_count(kind, clause):
    results = []
    for threads in (1, 2, 5):
        with dmql.connect("demo", threads=threads) as connection:
            results.append(connection.execute(get_example(kind) + clause))
    for other in results[1:]:
        pd.testing.assert_frame_equal(other.to_pandas(), results[0].to_pandas(), rtol=1e-9, atol=1e-9)
        assert join_notes(other) == join_notes(results[0])


def test_explain_shows_sql_and_analyze_adds_times(demo, kind):
    plan = repr(demo.execute(f"explain {get_example(kind)}"))
    analyzed = repr(demo.execute(f"explain analyze {get_example(kind)}"))
    # These tasks derive their SQL from a scan, which only `explain analyze` runs.
    assert "SELECT" in (analyzed if kind in ("statistics", "subgroups") else plan)
    assert " ms]" not in plan
    assert " ms]" in analyzed


def test_explain_does_not_scan_the_source(demo, kind):
    """Each table is repeated 10**9 times, so any full scan exceeds the timeout."""
    repeat = "select * from {0} union all select t.* from range(1000000000), {0} t"
    shadow_tables(demo, kind, lambda table, _: repeat.format(table), "view")
    demo.session.timeout = 60
    assert "Physical plan" in repr(demo.execute(f"explain {get_example(kind)}"))


def iter_field_values(value):
    yield value
    if is_dataclass(value) and not isinstance(value, type | Option):  # An option is a constant declaration.
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_field_values(item)


def test_plans_are_data_without_context_callables_or_ast(demo, kind, monkeypatch):
    plans = []

    def record_plans(logical_plan, *arguments):
        physical_plan, backend = build_physical_plan(logical_plan, *arguments)
        plans.append((logical_plan, physical_plan))
        return physical_plan, backend

    monkeypatch.setattr("dmql.commands.query_pipeline.build_physical_plan", record_plans)
    demo.execute(f"explain {get_example(kind)}; explain {get_example(kind)}")
    (logical_plan, physical_plan), (rebound_plan, _) = plans
    assert logical_plan == rebound_plan
    assert [value for value in iter_field_values(logical_plan) if callable(value)] == []
    for value in iter_field_values((logical_plan, physical_plan)):
        assert not isinstance(value, Context | nodes.Node | partial)
        assert not (isinstance(value, FunctionType) and value.__closure__)


def test_an_unknown_option_is_rejected(demo, kind):
    assert capture_error(demo, f"{get_example(kind)} with sampel 5%").hint == "did you mean `sample`?"


@pytest.mark.slow
def test_the_order_of_the_rows_does_not_matter(demo, kind):
    """Initial centroids and holdouts are sampled by row position, so those are left out of the comparison."""
    statement = get_example(kind) + (
        " with holdout 0" if "holdout" in [option.name for option in find_task(kind).options] else ""
    )
    before = demo.execute(statement).to_pandas()
    shadow_tables(demo, kind, lambda table, _: f"select * from {table} t order by hash(t)")
    after = demo.execute(statement).to_pandas()
    if kind == "clusters":
        assert before["size"].sum() == after["size"].sum()
    else:
        pd.testing.assert_frame_equal(after, before, rtol=1e-9, atol=1e-9)


def test_infinite_numbers_and_dates(demo, kind):
    def insert_infinities(table, _):
        types = {row[0]: row[1] for row in to_rows(demo.execute(f"describe from {table}"))}
        expressions = (
            f'case when row_number() over () = 3 then \'infinity\' else "{name}" end as "{name}"'
            if types[name] in ("DATE", "DOUBLE")
            else f'"{name}"'
            for name in types
        )
        return f"select {', '.join(expressions)} from {table}"

    shadow_tables(demo, kind, insert_infinities)
    assert_outcome(demo, kind, EXPECTED_OUTCOMES[kind].infinities)
