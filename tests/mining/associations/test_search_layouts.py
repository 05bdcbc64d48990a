"""Each layout of the baskets must give the brute-force answer, in the same order."""

from random import Random

import pytest

import dmql
from dmql.kernels.itemsets import layout_selection, search_scheduler
from tests.mining.associations.support import build_long_table, to_itemset_counts
from tests.oracles.itemsets import find_frequent_itemsets, select_closed, select_maximal
from tests.support import to_rows

# The minimum density and the maximum prefixes per word that force each layout.
LAYOUTS = {"sparse": (2, 0), "bitmaps": (0, -1), "merged": (0, 10**9)}
FAMILIES = {"": dict, "closed": select_closed, "maximal": select_maximal}


@pytest.fixture(scope="module")
def connection():
    with dmql.connect() as db:
        yield db


def mine_in_each_layout(monkeypatch, connection, statement):
    """Return the result of `statement`, after checking that all layouts give the same rows."""
    results = []
    for min_density, max_prefixes in LAYOUTS.values():
        monkeypatch.setattr(layout_selection, "_MIN_DENSITY", min_density)
        monkeypatch.setattr(layout_selection, "_MAX_PREFIXES_PER_WORD", max_prefixes)
        results.append(connection.execute(statement))
    assert to_rows(results[0]) == to_rows(results[1]) == to_rows(results[2])
    return results[0]


def generate_correlated_baskets(seed):
    """Return baskets in which items that share a factor imply each other."""
    rng = Random(seed)
    items = [(item, rng.randrange(5), rng.choice([0.2, 0.5, 0.8, 0.9, 1])) for item in range(8)]
    rows = [[rng.random() for _ in range(5)] for _ in range(rng.choice([30, 64, 150]))]
    return [[item for item, factor, share in items if row[factor] < share] for row in rows]


@pytest.mark.parametrize("seed", range(8))
def test_correlated_items(monkeypatch, connection, seed):
    monkeypatch.setattr(search_scheduler, "INITIAL_BUFFER_SIZE", 32)
    baskets, count = generate_correlated_baskets(seed), 1 + 2 * seed
    connection.register("t", build_long_table(baskets))
    frequent = find_frequent_itemsets(baskets, count)
    for flag, select in FAMILIES.items():
        statement = f"mine itemsets from t of item per basket with count {count} {flag}"
        result = mine_in_each_layout(monkeypatch, connection, statement)
        assert to_itemset_counts(result) == select(frequent)
        assert to_rows(mine_in_each_layout(monkeypatch, connection, f"{statement} top 7")) == to_rows(result)[:7]
    assert len(mine_in_each_layout(monkeypatch, connection, "mine associations from t of item per basket top 9"))


@pytest.mark.parametrize("item_count", [15, 16, 17, 62, 63, 64])
def test_item_counts_around_the_block_and_mask_sizes(monkeypatch, connection, item_count):
    rng = Random(item_count)
    baskets = [rng.sample(range(item_count), 3) for _ in range(100)] + [[item] for item in range(item_count)]
    connection.register("t", build_long_table([*baskets, range(item_count)]))
    statement = "mine itemsets from t of item per basket with count 1 closed"
    # Every intersection with the basket of all items is the other operand.
    expected = {items: count + 1 for items, count in select_closed(find_frequent_itemsets(baskets, 1)).items()}
    actual = to_itemset_counts(mine_in_each_layout(monkeypatch, connection, statement))
    assert actual == expected | {tuple(range(item_count)): 1}
