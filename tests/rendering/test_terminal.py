"""Terminal rendering at a given width."""

import re
from dataclasses import replace

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.rendering import value_formatting
from dmql.rendering.presentation import Presentation, TextView
from dmql.rendering.terminal.result_renderer import render_all_rows, render_preview
from dmql.rendering.terminal.screen import Screen, wrap_text
from tests.support import run_cli

NARROW = Screen(80, preview_rows=15)


def render_lines(table, screen=NARROW):
    presentation = Presentation(table) if isinstance(table, ResultTable) else getattr(table, "_presentation", table)
    return list(render_preview(presentation, screen))


def build_rule_table(*rows):
    names = ["antecedent", "consequent", "count", "confidence"]
    data = pa.table(list(map(list, zip(*rows, strict=True))), names)
    return ResultTable(data, formats={"confidence": PERCENT_FORMAT}, implication=("antecedent", "consequent"))


def test_symmetric_rules_are_one_line_on_a_tty_and_two_in_a_pipe():
    table = build_rule_table((["a", "b"], ["c"], 9, 0.9), (["x"], ["y"], 12, 0.5), (["c"], ["a", "b"], 9, 0.25))
    assert render_lines(table) == [
        "rule        count   confidence",
        "──────────────────────────────",
        "a, b <=> c      9  90.0%/25.0%",
        "x => y         12  50.0%",
        "(3 rows)",
        "(a <=> b is two rules; x/y are the measures of a => b and b => a)",
    ]
    assert [line.split("  ")[0] for line in render_lines(table, Screen())[2:5]] == ["a, b => c", "x => y", "c => a, b"]


def test_rules_of_different_groups_are_not_merged():
    table = build_rule_table((["a"], ["b"], 1, 0.5), (["b"], ["a"], 1, 0.5))
    for regions, is_merged in ((["north", "south"], False), (["north", "north"], True)):
        grouped = ResultTable(table.data.add_column(0, "region", pa.array(regions)), implication=table.implication)
        assert ("<=>" in "".join(render_lines(grouped))) == is_merged


def test_rules_with_equal_text_but_different_values_are_not_merged():
    assert "<=>" not in "".join(render_lines(build_rule_table((["NULL"], ["b"], 1, 0.5), (["b"], [None], 1, 0.5))))


def test_a_long_result_is_truncated_with_its_row_count_and_a_hint(db):
    result = db.execute("select range as n from range(2500)")
    assert [line.strip() for line in render_lines(result)[2:]] == [
        *map(str, range(15)),
        "(the first 15 of 2,500 rows; `--format csv` shows all rows)",
    ]
    assert [int(line) for line in render_all_rows(result._presentation, NARROW) if line.strip().isdigit()] == list(
        range(2500)
    )


def test_only_the_rows_near_the_top_are_formatted(monkeypatch):
    one = build_rule_table((["a"], ["b"], 1, 0.5))
    many = replace(one, data=pa.concat_tables([pa.concat_tables([one.data] * 1000).combine_chunks()] * 1000))
    cell_counts, original = [], value_formatting._format_cells
    monkeypatch.setattr(
        value_formatting,
        "_format_cells",
        lambda values, *rest: cell_counts.append(len(values)) or original(values, *rest),
    )
    assert "of 1,000,000 rows" in render_lines(many)[-1]
    next(render_all_rows(Presentation(many), NARROW))
    assert max(cell_counts) <= 1000

    def format_rules(table):
        assert table.data.num_rows <= 1000
        return TextView(("a => b",) * table.data.num_rows)

    rule_list = Presentation(replace(many, view_names=("rules",), display="rules"), {"rules": format_rules})
    assert render_lines(rule_list)[-1].startswith("(the first 15 lines, for 1,000,000 rows")
    assert next(render_all_rows(rule_list, NARROW)) == "a => b"


def build_two_row_table(measures):
    return ResultTable(pa.table({"name": ["p", "q"]} | {f"measure_{n}": [1000 + n, 2000 + n] for n in range(measures)}))


def test_a_few_wide_rows_continue_in_blocks_under_their_key():
    lines = render_lines(build_two_row_table(12))
    assert [int(cell) for line in lines if line[:1] == "q" for cell in line.split()[1:]] == list(range(2000, 2012))
    assert max(map(len, lines)) <= 80


def test_a_few_very_wide_rows_are_transposed():
    heading, _, *body, _ = map(str.split, render_lines(build_two_row_table(20)))
    assert heading == ["name", "p", "q"]
    assert body == [[f"measure_{n}", str(1000 + n), str(2000 + n)] for n in range(20)]


def test_many_wide_rows_omit_and_list_the_middle_columns():
    lines = render_lines(ResultTable(pa.table({f"measure_{n}": range(40) for n in range(10)})))
    assert lines[0].split() == [*(f"measure_{n}" for n in (0, 1, 2)), "…", *(f"measure_{n}" for n in (6, 7, 8, 9))]
    assert "omitted columns: measure_3, measure_4, measure_5;" in lines[42]


def test_one_long_cell_wraps_and_a_long_text_column_moves_below():
    numbers = {f"measure_{n}": [1] * 8 for n in range(5)}
    assert render_lines(ResultTable(pa.table(numbers | {"last": ["long " * 9, *"abcdefg"]})))[0].endswith("last")
    assert render_lines(ResultTable(pa.table(numbers | {"last": ["long " * 9] * 8})))[1] == "    last"


def test_one_wide_row_is_a_record():
    lines = render_lines(ResultTable(pa.table({f"measure_{n}": [n] for n in range(20)})))
    assert [line.split() for line in lines[:-1]] == [[f"measure_{n}", str(n)] for n in range(20)]


WORDS = st.lists(st.sampled_from(["milk", "日本語", "=>", "a,", "and", "e\u0301", "x" * 45]), max_size=9).map(" ".join)


@given(WORDS, st.integers(6, 60))
def test_wrapping_loses_nothing(text, width):
    parts = list(wrap_text(text, width))
    assert "".join(parts).replace(" ", "") == text.replace(" ", "")
    assert max(map(cell_len, parts)) <= width


@given(st.data(), st.integers(0, 25), st.integers(60, 130))
def test_any_table_fits_and_no_number_is_truncated(data, row_count, width):
    kinds = data.draw(st.lists(st.sampled_from([WORDS, st.integers(10**6, 10**9)]), min_size=1, max_size=12))
    columns = {f"c{n}": [data.draw(kind)] * row_count for n, kind in enumerate(kinds)}
    lines = render_lines(ResultTable(pa.table(columns)), Screen(width))
    assert max(map(cell_len, lines)) <= width
    if "omitted" not in (text := " ".join(lines)):
        numbers = {str(values[0]) for values in columns.values() if values and isinstance(values[0], int)}
        assert numbers == set(re.findall(r"\d{3,}", text))


@pytest.mark.parametrize(
    "value",
    [
        "'infinity'::date",
        "'-infinity'::date",
        "'infinity'::timestamp",
        "'-infinity'::timestamptz",
        "'infinity'::timestamp_ns",
        "'12345-01-02'::date",
        "'50000-01-02'::date",
        "'0044-03-15 (BC)'::date",
        "'50000-01-02 03:04:05'::timestamp",
        "'2020-01-02 03:04:05.123456789'::timestamp_ns",
        "'24:00:00'::time",
        "interval '14 months 3 days 4 hours 0.5 seconds'",
        "interval '-90 minutes'",
        "0.00000001::decimal(18, 8)",
        "union_value(day := 'infinity'::date)",
    ],
)
def test_values_outside_python_ranges_are_formatted_as_in_sql(db, value):
    _, _, row, _ = repr(db.execute(f"select {value} as actual, ({value})::varchar as expected")).splitlines()
    actual, expected = re.split(r"\s{2,}", row.strip())
    assert actual == expected


def test_out_of_range_values_are_formatted_inside_nested_types(db):
    result = db.execute("select [d, null], {'a': d, 'b': [1, 2]}, map {'k': d}, null::int[], '\\xAA'::blob from "
                        "(select 'infinity'::date as d)")  # fmt: skip
    assert re.split(r"\s{2,}", repr(result).splitlines()[2]) == [
        "infinity, NULL",
        "{a: infinity, b: (1, 2)}",
        "{k: infinity}",
        "NULL",
        r"\xaa",
    ]


def test_an_ascii_stream_gets_ascii():
    assert run_cli("-c", "select 'é' as name", PYTHONIOENCODING="ascii").stdout == "name\n----\n\\xe9\n(1 row)\n"
