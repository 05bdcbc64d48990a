"""No answer depends on an optimizer rule, on row order, or on JIT compilation.

`tests/connectors/test_differential.py` does the same for what is pushed down to other databases.
"""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest

import dmql
from dmql.backend.preaggregation import aggregation, column_blocks, rewriter
from dmql.commands import query_pipeline
from dmql.optimizer import optimizer
from tests.support import to_records

TABLES = ("sales", "students", "customers", "loans")
CONSTRAINED = [
    *(
        f"mine associations from sales with support 1% confidence 20% {clauses}"
        for clauses in (
            "such that lift >= 2 and 0.5 < confidence",
            "such that 'pasta' in antecedent and len(consequent) = 1 top 7 by leverage",
            "such that count between 60 and 90 and len(antecedent) > 1 top 20",
            "nonredundant such that list_contains(consequent, 'milk') top 5 by confidence",
            "significance 0.01 such that support > 0.02 order by count desc top 9",
            "across levels with max_length 3 such that leverage > 0.03 top 5 by count",
        )
    ),
    *(
        f"mine itemsets from sales with support 1% {clauses}"
        for clauses in (
            "such that len(items) >= 3 top 6",
            "closed such that 'milk' in items and len(items) < 3",
            "maximal such that count >= 45 and len(items) <= 2 top 8",
            "top 4 by len(items) order by count",
            "matching 'milk' ^ * such that count % 2 = 0 top 5",
            "using apriori such that count > 60 and len(items) = 2 top 5",
        )
    ),
    "mine associations from sales matching * => 'pasta' with support 1% such that conviction < 9 top 4 by lift * count",
    "mine associations from sales with support 1% top 5 by rank() over (order by count)",
    "mine associations from sales with max_length 3 such that lift > 2 and 'pasta' in antecedent top 5",
    "mine itemsets from sales such that len(items) = 2 and count > 20 top 5",
    "mine sequences from sales of item per customer_id over date with support 40% such that len(sequence) > 1 top 5",
    "mine sequences from sales of item per customer_id over date with support 40% closed order by count desc top 9",
]
COUNTING = [
    "characterize students",
    "characterize sales analyze sum(quantity), avg(price) where price > 1",
    "compare customers by channel",
    "mine relevance from loans analyze outcome",
    "summarize customers group by channel",
    "classify loans by outcome using bayes with holdout 0",
    "mine trends from sales analyze sum(quantity) over date generalize date to month",
    "define cube c [date, item]: sum(quantity), max(price), count(*) from sales; compute cube c; drill down on date",
    "cluster customers into 3",
]
# Hold-outs, k-means, networks and isolation forests sample rows, and the contract tests cover each task's example.
EXACT = [
    *(f"classify loans by outcome using {method} with holdout 0" for method in ("id3", "cart", "bayes", "rough")),
    "mine prediction from loans analyze interest_rate using linear with holdout 0",
    "mine associations from sales",
    "mine associations from students per row with support 10% sample 50% top 30",
    "mine itemsets from sales with count 60 closed",
    "mine itemsets from sales using apriori with count 100",
    "mine sequences from sales of item per customer_id over date top 30",
    "mine outliers from customers using zscore",
    "mine subgroups from customers analyze spend",
    "prepare customers as clean fill income with median bin age into 4 using frequency; characterize clean",
    COUNTING[-2],
]
FEW_SALES, FEW_LOANS = "(from sales where order_id % 25 = 0)", "(from loans limit 150)"
SEQUENCES = "mine sequences from (from sales where customer_id % 20 = 0) of item per customer_id over date"
KERNELS = [
    f"mine associations from {FEW_SALES} with count 4 confidence 60%",
    f"mine associations from {FEW_SALES} with count 3 nonredundant significance 0.9 top 9 by confidence",
    f"mine associations from {FEW_SALES} matching * => 'milk' with count 3 confidence 10%",
    f"mine associations from {FEW_SALES} top 5",
    f"mine itemsets from {FEW_SALES} with count 3 closed",
    f"mine itemsets from {FEW_SALES} with count 3 maximal",
    f"mine itemsets from {FEW_SALES} top 12",
    f"mine itemsets from {FEW_SALES} using apriori with count 4",
    f"{SEQUENCES} with support 50%",
    f"{SEQUENCES} with support 40% max_gap 2 closed",
    f"{SEQUENCES} with support 60% closed max_length 3",
    f"{SEQUENCES} with support 70% closed",
    f"{SEQUENCES} with support 40% max_gap 9 max_span 30",
    f"mine itemsets from {FEW_SALES} across levels with count 6",
    "define cube c [channel, children]: sum(spend), max(age), count(*) from framed; compute cube c",
    "compare framed by channel",
    "classify (from students limit 150) by status using cart with holdout 0 unpruned max_depth 4",
    f"classify {FEW_LOANS} by outcome using c45 with holdout 0",
    f"classify {FEW_LOANS} by outcome using cart with holdout 0 unpruned max_depth 3",
    f"mine prediction from {FEW_LOANS} analyze interest_rate with holdout 0 max_depth 3",
    f"mine subgroups from {FEW_LOANS} analyze outcome = 'default' with max_length 2",
    "cluster (from customers limit 120) into 3 with restarts 2",
    "cluster (select age, spend from customers limit 120) into 3 with restarts 2",
]


@contextmanager
def preaggregate_small_frames():
    with patch.object(rewriter, "MIN_ROWS", 100), patch.object(column_blocks, "BLOCK_ROWS", 250):
        yield


def assert_same_rows(actual, expected):
    assert len(expected)
    pd.testing.assert_frame_equal(actual.to_pandas(), expected.to_pandas(), rtol=1e-9, atol=1e-9)


@pytest.fixture(scope="module")
def stored():
    with dmql.connect("demo") as connection:
        yield connection


@pytest.mark.parametrize("statement", CONSTRAINED)
def test_disabling_rules_preserves_the_answer(stored, statement, monkeypatch):
    optimized, rules = stored.execute(statement), optimizer.RULES
    for disabled in (*([rule] for rule in rules), rules):
        monkeypatch.setattr(optimizer, "RULES", tuple(rule for rule in rules if rule not in disabled))
        assert_same_rows(optimized, stored.execute(statement))


def test_the_constrained_statements_fire_every_rule(stored):
    plans = "".join(repr(stored.execute(f"explain {statement}")) for statement in CONSTRAINED)
    assert [rule.__name__ for rule in optimizer.RULES if rule.__name__ not in plans] == []


@pytest.mark.parametrize("statement", CONSTRAINED)
def test_plans_of_one_statement_compare_equal(stored, statement, monkeypatch):
    plans = []

    def record_plan(plan):
        plans.append((plan, optimizer.optimize_plan(plan)[0]))
        return plan, []

    monkeypatch.setattr(query_pipeline, "optimize_plan", record_plan)
    for text in (statement, f"  {statement}", statement.replace("from sales", "from sales where price > 1")):
        stored.execute(f"explain {text}")
    assert plans[0] == plans[1]
    assert plans[0][0] != plans[2][0]


@pytest.mark.slow
def test_preaggregated_and_zero_copy_frames_preserve_the_answer(stored, monkeypatch):
    calls, preaggregate = [], aggregation.preaggregate_query
    monkeypatch.setattr(aggregation, "preaggregate_query", lambda *arguments: calls.append(preaggregate(*arguments)))
    with dmql.connect("demo") as framed, preaggregate_small_frames():
        for name in TABLES:
            framed.register(name, stored.execute(f"from {name}").to_arrow())
        for statement in COUNTING:
            assert_same_rows(framed.execute(statement), stored.execute(statement))
    assert len(calls) >= len(COUNTING)


@pytest.fixture(scope="module")
def shuffled():
    with dmql.connect("demo") as connection:
        for name in TABLES:
            connection.execute(f"create table {name} as from demo.{name} t order by hash(t)")
        yield connection


@pytest.mark.slow
@pytest.mark.parametrize("statement", EXACT)
def test_row_order_does_not_affect_the_answer(stored, shuffled, statement):
    assert_same_rows(shuffled.execute(statement), stored.execute(statement))


def compute_kernel_answers():
    with dmql.connect("demo") as connection, preaggregate_small_frames():
        connection.register("framed", connection.execute("from customers limit 400").to_arrow())
        return json.dumps([to_records(connection.execute(statement)) for statement in KERNELS], default=str)


@pytest.mark.slow
def test_the_kernels_give_the_same_answers_uncompiled():
    """In plain Python, an index out of bounds is an error and not a wrong number."""
    arguments = [sys.executable, "-c", f"from {__name__} import compute_kernel_answers as run; print(run())"]
    settings = {"cwd": Path(__file__).parents[2], "env": os.environ | {"NUMBA_DISABLE_JIT": "1"}}
    uncompiled = subprocess.run(arguments, stdout=subprocess.PIPE, check=True, **settings).stdout
    compiled, interpreted = (
        json.loads(output, parse_float=lambda text: f"{float(text):.9g}")
        for output in (compute_kernel_answers(), uncompiled)
    )
    for statement, expected, actual in zip(KERNELS, compiled, interpreted, strict=True):
        assert expected and actual == expected, statement
