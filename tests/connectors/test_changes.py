"""`mine changes` finds the same causes on every source as on DuckDB."""

import pytest

from dmql.mining.changes import operators
from tests.connectors.test_differential import assert_same

STATEMENT = (
    "mine changes from sales analyze sum(quantity) in relevance to item, quantity "
    "for new where order_id % 8 = 0 and item <> 'milk' versus old where order_id % 8 = 4"
)


@pytest.mark.slow
@pytest.mark.parametrize("max_unsplit_rows", [0, 10_000])
def test_the_search(remote, local, monkeypatch, max_unsplit_rows):
    monkeypatch.setattr(operators, "_MAX_UNSPLIT_REMOTE_ROWS", max_unsplit_rows)
    assert assert_same(STATEMENT, remote, local).to_arrow()["description"].to_pylist() == ["item = 'milk'"]
