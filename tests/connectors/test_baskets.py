"""Utility mining and recommendations on connected databases."""

import pytest

from tests.support import to_rows

STATEMENTS = [
    "mine itemsets from sales analyze sum(quantity * price) as revenue top 10 by revenue",
    'mine itemsets from Traps of "Item Name" per "order" analyze sum(price) group by "is%new" with utility 20%',
    "mine associations from sales analyze sum(quantity) with utility 2%",
    "mine recommendations as model from sales of item per order_id",
    "predict model from sales where order_id < 1100 top 3",
    "evaluate model from sales",
]


@pytest.mark.slow
def test_the_results_equal_the_local_ones(remote, local):
    for statement in STATEMENTS:
        assert to_rows(remote.execute(statement)) == to_rows(local.execute(statement)) != [], statement
