"""Checks that `drill through` gives the same rows on each server, and that the server filters them."""

import re

import pytest

from tests.support import join_notes, to_rows


@pytest.mark.parametrize(
    "statement",
    [
        "mine associations from sales of item per order_id top 2",
        "mine sequences from sales of item per customer_id over date with count 2 max_gap '9 days' max_length 2 "
        "such that len(sequence) = 2",
        "mine subgroups from customers in relevance to age, channel analyze spend > 300",
        "classify customers by channel in relevance to age, visits with holdout 0",
        "compare students for high where gpa > 3.5 versus low where gpa < 3 in relevance to gender",
        "mine trends from sales over date generalize date to month",
        "mine changes from sales in relevance to quantity over date generalize date to year",
    ],
)
def test_server_filters_the_source_rows(local, remote, server, statement):
    local.execute(statement)
    remote.execute(statement)
    expected, actual = (connection.execute("drill through row 1") for connection in (local, remote))
    assert len(expected)
    assert sorted(map(repr, to_rows(actual))) == sorted(map(repr, to_rows(expected)))
    assert "changed" not in join_notes(actual)
    if server.kind == "duckdb":
        return  # An attached file is read in place, so nothing is transferred.
    plan = "\n".join(line for (line,) in to_rows(remote.execute("explain analyze drill through row 1")))
    table = re.search(r"sales|customers|students", statement)[0]
    fetched_count = int(re.search(r"Fetched so far: ([\d,]+)", plan)[1].replace(",", ""))
    assert fetched_count < len(local.execute(f"from {table}"))
