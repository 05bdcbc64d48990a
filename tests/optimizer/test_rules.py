"""Each optimizer rule as a function from plan to plan, with no database."""

from dataclasses import replace
from fractions import Fraction

import pytest
import sqlglot

from dmql.logical.patterns import BasketLayout, ItemBounds, MineItemsets, MineRules, MineSequences, TopK
from dmql.logical.plan import Filter, Limit, MiningNode, Sort
from dmql.logical.spec import Ordering, Predicate
from dmql.optimizer.optimizer import optimize_plan
from dmql.optimizer.pushdown_items import prune_search_input, push_item_constraints
from dmql.optimizer.pushdown_measures import push_measure_bounds
from dmql.optimizer.pushdown_predicates import push_predicate_into_batches
from dmql.optimizer.pushdown_top_k import push_top_k_into_batches, push_top_k_into_min_support

ASSOCIATIONS, ITEMSETS, SEQUENCES = (
    node_type(None, None, layout=BasketLayout()) for node_type in (MineRules, MineItemsets, MineSequences)
)
OTHER_TASK = MiningNode(None, None)


def build_filter(plan, condition):
    return Filter(plan, Predicate(sqlglot.parse_one(condition, read="duckdb"), None))


def parse_ordering(keys):
    select = sqlglot.parse_one(f"select 1 order by {keys}", read="duckdb")
    return Ordering(tuple(select.args["order"].expressions), None)


def build_top(plan, keys=None):
    return Limit(Sort(plan, parse_ordering(keys)) if keys else plan, 5)


@pytest.mark.parametrize(
    ("search", "condition", "expected"),
    [
        (ASSOCIATIONS, "count > 40", {"count": 41}),
        (ASSOCIATIONS, "40 <= count and count >= 7", {"count": 40}),
        (ASSOCIATIONS, "count between 3.5 and 9 and conviction > 2", {"count": 4}),
        (replace(ASSOCIATIONS, parameters={"n": 8}), "count >= :n", {"count": 8}),
        (replace(ITEMSETS, family="closed"), "count = 6", {"count": 6}),
    ],
)
def test_measure_bounds_are_pushed(search, condition, expected):
    actual = push_measure_bounds(build_filter(search, condition))
    assert actual == build_filter(replace(search, min_measures=expected), condition)
    assert push_measure_bounds(actual) is actual


def test_an_exhaustive_rule_search_takes_only_ratio_bounds_with_a_tolerance():
    plan = push_measure_bounds(build_filter(replace(ASSOCIATIONS, is_exhaustive=True), "lift >= 2 and count > 40"))
    assert plan.input.min_measures.keys() == {"lift"}
    assert 2 - Fraction(1, 10**9) < plan.input.min_measures["lift"] < 2


@pytest.mark.parametrize(
    ("search", "condition"),
    [
        (ASSOCIATIONS, "count < 40"),
        (ASSOCIATIONS, "count > 40 or lift > 2"),
        (ASSOCIATIONS, "count > lift"),
        (ITEMSETS, "lift > 2"),
        (replace(ITEMSETS, family="maximal"), "count > 40"),
        (replace(ITEMSETS, is_exhaustive=True), "count > 40"),
        (SEQUENCES, "count > 40"),
        (OTHER_TASK, "count > 40"),
    ],
)
def test_measure_bounds_are_not_pushed(search, condition):
    plan = build_filter(search, condition)
    assert push_measure_bounds(plan) is plan


@pytest.mark.parametrize(
    ("search", "condition", "expected"),
    [
        (ITEMSETS, "len(items) between 2 and 3", {"items": ItemBounds(2, 3)}),
        (ITEMSETS, "'a' in items and list_contains(items, 'b')", {"items": ItemBounds(contains=("a", "b"))}),
        (ASSOCIATIONS, "3 > len(antecedent)", {"antecedent": ItemBounds(max_length=2)}),
        (
            replace(ASSOCIATIONS, item_bounds={"consequent": ItemBounds(max_length=2)}),
            "len(consequent) > 1",
            {"consequent": ItemBounds(2, 2)},
        ),
    ],
)
def test_item_constraints_are_pushed(search, condition, expected):
    actual = push_item_constraints(build_filter(search, condition))
    assert actual == build_filter(replace(search, item_bounds=expected), condition)


@pytest.mark.parametrize(
    ("search", "condition"),
    [
        (ITEMSETS, "not 'a' in items"),
        (ITEMSETS, "count in (1, 2)"),
        (ITEMSETS, "len(items) >= 1"),
        (ASSOCIATIONS, "len(items) = 2"),
        (SEQUENCES, "len(sequence) = 2"),
    ],
)
def test_item_constraints_are_not_pushed(search, condition):
    plan = build_filter(search, condition)
    assert push_item_constraints(plan) is plan


@pytest.mark.parametrize(
    ("search", "is_pruned"),
    [
        (replace(ASSOCIATIONS, matching="* => 'a'"), True),
        (replace(ASSOCIATIONS, item_bounds={"antecedent": ItemBounds(contains=("a",))}), True),
        (replace(ITEMSETS, item_bounds={"items": ItemBounds(max_length=2)}), True),
        (ASSOCIATIONS, False),
        (replace(ASSOCIATIONS, matching="* => 'a'", is_exhaustive=True), False),
        (replace(ASSOCIATIONS, item_bounds={"antecedent": ItemBounds(max_length=2)}), False),
        (replace(ITEMSETS, family="closed", item_bounds={"items": ItemBounds(max_length=2)}), False),
    ],
)
def test_search_input_pruning(search, is_pruned):
    actual = prune_search_input(search)
    assert actual == replace(search, prunes_input=is_pruned)
    assert (actual is not search) == is_pruned


@pytest.mark.parametrize(
    ("search", "condition", "is_pushed"),
    [
        (ASSOCIATIONS, "conviction < 9", True),
        (ASSOCIATIONS, "count > 40", True),
        (replace(ASSOCIATIONS, min_measures={"count": 41}), "count = 41", True),
        (replace(ASSOCIATIONS, min_measures={"count": 41}), "count > 40", False),
        (ITEMSETS, "count < 9", False),
    ],
)
def test_only_residual_predicates_on_rules_are_pushed_into_batches(search, condition, is_pushed):
    plan = build_filter(search, condition)
    actual = push_predicate_into_batches(plan)
    assert actual == build_filter(replace(search, predicate=plan.predicate if is_pushed else None), condition)
    assert (actual is not plan) == is_pushed


@pytest.mark.parametrize(
    ("search", "keys", "measure"),
    [(ASSOCIATIONS, "leverage desc", "leverage"), (ITEMSETS, None, "count"), (SEQUENCES, "Support desc", "support")],
)
def test_top_k_raises_the_minimum_support(search, keys, measure):
    expected = replace(search, top_k=TopK(5, measure), raises_support=True)
    assert push_top_k_into_min_support(build_top(search, keys)) == build_top(expected, keys)


@pytest.mark.parametrize(
    ("search", "keys"),
    [
        (ASSOCIATIONS, None),
        (ASSOCIATIONS, "count"),
        (ASSOCIATIONS, "count desc, lift desc"),
        (replace(ASSOCIATIONS, is_exhaustive=True), "count desc"),
        (replace(ITEMSETS, has_level_supports=True), None),
        (replace(SEQUENCES, family="maximal"), None),
        (SEQUENCES, "confidence desc"),
        (OTHER_TASK, "count desc"),
    ],
)
def test_top_k_does_not_raise_the_minimum_support(search, keys):
    plan = build_top(search, keys)
    assert push_top_k_into_min_support(plan) is plan


@pytest.mark.parametrize(
    ("keys", "measure"), [(None, "lift"), ("conviction desc", "conviction"), ("lift", None), ("lift * 2 desc", None)]
)
def test_top_k_is_pushed_into_batches_with_its_filter(keys, measure):
    filtered = build_filter(ASSOCIATIONS, "count > 40")
    expected = replace(ASSOCIATIONS, predicate=filtered.predicate, top_k=TopK(5, measure or parse_ordering(keys)))
    assert push_top_k_into_batches(build_top(filtered, keys)) == build_top(replace(filtered, input=expected), keys)


@pytest.mark.parametrize(
    "plan",
    [
        build_top(ASSOCIATIONS, "rank() over (order by lift)"),
        build_top(replace(ASSOCIATIONS, top_k=TopK(5, "leverage")), "lift desc"),
        build_top(SEQUENCES),
        Sort(ASSOCIATIONS, parse_ordering("lift desc")),
    ],
)
def test_top_k_is_not_pushed_into_batches(plan):
    assert push_top_k_into_batches(plan) is plan


def test_the_optimizer_reports_only_the_rules_that_fired():
    plan = Sort(build_top(build_filter(ASSOCIATIONS, "lift > 2"), "count desc"), parse_ordering("lift"))
    assert optimize_plan(plan)[1] == ["push_measure_bounds", "push_top_k_into_min_support"]
    assert optimize_plan(ASSOCIATIONS) == (ASSOCIATIONS, [])
