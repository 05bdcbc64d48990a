"""Large and pathological input is parsed or rejected in linear time."""

import sys

import pytest

from dmql.errors import Error
from dmql.parser.parser import MAX_NESTING, MAX_TOKENS
from tests.parser.support import get_parse_error, parse_all, parse_one
from tests.support import capture_error, to_rows


def count_parser_calls(text):
    """Return the number of profiler events in parsing `text`, which measures work deterministically."""
    count = 0

    def count_call(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(count_call)
    try:
        parse_all(text)
    except Error:
        pass
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    ("start", "repeated", "end"),
    [
        ("mine x in relevance to ", "top, ", "a"),
        ("mine x in relevance to ", "top, ", ","),
        ("mine x with ", "by ", ")"),
        ("mine x with ", "by case ", ")"),
        ("mine x ", "with a generalize dimension to the level ", ")"),
        ("mine x where ", "a or ", "b"),
        ("compare a ", "versus b where c ", ""),
        ("define hierarchy h for a as ", "{'a'} < 'b', ", "1..2 < 'c'"),
        ("define hierarchy h on t as ", "l: a if b ", ")"),
        ("define cube c [a]: ", "a = b, ", ")"),
        ("", "use a ", ""),
        ("", "define dimension d as (k)\n", ""),
    ],
)
def test_work_is_linear(start, repeated, end):
    small, large = (count_parser_calls(start + repeated * count + end) for count in (100, 800))
    assert large < 9 * small


def test_token_limit_is_checked_before_the_rest_is_scanned():
    error = get_parse_error("mine x in relevance to " + "a, " * MAX_TOKENS + "'never closed")
    assert "at most 100,000 tokens" in error.message


def test_plain_sql_is_exempt_from_the_nesting_limit(db):
    deep = "(" * 2 * MAX_NESTING + "1" + ")" * 2 * MAX_NESTING
    assert to_rows(db.execute(f"select {deep}")) == [(1,)]
    assert len(db.execute(f"describe select {deep}")) == 1


@pytest.mark.parametrize("statement", ["mine x where {}", "mine x with start {}", "define dimension d as {}"])
def test_nesting_is_limited(statement):
    assert (
        get_parse_error(statement.format("[" * 10_000)).message == f"brackets are nested more than {MAX_NESTING} deep"
    )


def test_nesting_up_to_the_limit_runs(demo):
    condition = "(" * MAX_NESTING + "gpa > 3" + ")" * MAX_NESTING
    assert parse_one(f"mine x where {condition}").where.text == condition
    assert len(demo.execute(f"characterize graduates where {condition}"))


@pytest.mark.parametrize("condition", ["not " * 5000 + "true", "case when true then " * 500 + "true" + " end" * 500])
def test_depth_without_brackets_is_an_error_too(demo, condition):
    assert capture_error(demo, f"characterize graduates where {condition}").span
