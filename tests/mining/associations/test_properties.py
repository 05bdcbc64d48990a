import random
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmql.kernels.itemsets import search_scheduler
from tests.mining.associations.support import mine_baskets, to_itemset_counts, to_rule_measures
from tests.oracles.itemsets import find_frequent_itemsets, find_strong_rules
from tests.support import to_rows

BASKETS = st.lists(st.lists(st.sampled_from([*"abcdefg", None]), max_size=9), min_size=1, max_size=25)
RATIOS = st.fractions(0, 1, max_denominator=6)


@given(BASKETS, st.integers(1, 25), st.integers(1, 8))
def test_itemsets_match_brute_force_at_an_exact_support(baskets, count, max_length):
    count = min(count // 3 + 1, len(baskets))
    result = mine_baskets("itemsets", baskets, f"with support :s max_length {max_length}", {"s": count / len(baskets)})
    assert to_itemset_counts(result) == find_frequent_itemsets(baskets, count, max_length)
    order = [(-count, len(items)) for items, count, _ in to_rows(result)]
    assert order == sorted(order)


@given(BASKETS, st.integers(1, 4), RATIOS, RATIOS, st.integers(1, 7))
def test_rules_match_brute_force(baskets, count, confidence, half_lift, max_consequent):
    clauses = f"with count {count} confidence :c lift :l max_consequent {max_consequent}"
    actual = to_rule_measures(mine_baskets("associations", baskets, clauses, {"c": confidence, "l": 2 * half_lift}))
    expected = find_strong_rules(baskets, count, confidence, 2 * half_lift, max_consequent=max_consequent)
    assert actual == {
        sides: {name: float(value) if isinstance(value, Fraction) else value for name, value in measures.items()}
        for sides, measures in expected.items()
    }
    order = [(-expected[sides]["lift"], -expected[sides]["count"]) for sides in actual]
    assert order == sorted(order)


@pytest.mark.parametrize(("item_count", "max_length", "count"), [(12, 9, 20), (150, 7, 2), (600, 6, 1)])
@pytest.mark.parametrize("buffer_size", [32, 1 << 20])
def test_sparse_and_dense_data_with_buffers_that_must_grow(monkeypatch, item_count, max_length, count, buffer_size):
    monkeypatch.setattr(search_scheduler, "INITIAL_BUFFER_SIZE", buffer_size)
    rng = random.Random(item_count)
    baskets = [
        [0, *(int(item_count * rng.random() ** 2) for _ in range(rng.randrange(max_length)))] for _ in range(3000)
    ]
    assert to_itemset_counts(mine_baskets("itemsets", baskets, f"with count {count}")) == find_frequent_itemsets(
        baskets, count
    )


@pytest.mark.slow
@given(BASKETS, st.randoms(use_true_random=False))
def test_rules_are_independent_of_row_order(baskets, rng):
    shuffled = [rng.sample(basket, len(basket)) for basket in rng.sample(baskets, len(baskets))]
    assert to_rows(mine_baskets("associations", baskets, "with count 1")) == to_rows(
        mine_baskets("associations", shuffled, "with count 1")
    )
