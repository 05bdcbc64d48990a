"""Tests the automatic 3-4-5 bins of numbers that have no hierarchy."""

import re
from decimal import Decimal
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dmql
from dmql.preprocessing.discretization.bins import Bins, find_roundest_number
from dmql.preprocessing.discretization.cut_points import compute_nested_bins
from dmql.statistics import quantiles
from tests.support import join_notes, to_rows

DISTRIBUTIONS = {
    "uniform": lambda rng, size: rng.uniform(0, 100, size),
    "skewed": lambda rng, size: rng.lognormal(3, 2, size),
    "signed": lambda rng, size: rng.normal(0, 1e-4, size),
    "mostly zero": lambda rng, size: rng.exponential(50, size) * (rng.random(size) < 0.3),
    "mostly the highest": lambda rng, size: np.minimum(rng.integers(0, 300, size), 100),
    "close together": lambda rng, size: 1.7e9 + rng.uniform(0, 5000, size),
    "integer": lambda rng, size: rng.integers(-500_000, 900_000, size),
    "huge": lambda rng, size: rng.uniform(1e200, 9e200, size),
}


def compute_bins(db, values, level="ranges"):
    db.register("t", pd.DataFrame({"x": values}))
    result = db.execute(f'characterize t generalize x to "{level}" analyze min(x) as low, max(x) as high order by low')
    return {row[0]: (row[1], *row[3:]) for row in to_rows(result)}


def is_in_bin(label, value):
    low, after, before, high = re.fullmatch(r"(.+?)(?:(<?)\.\.(<?)(.+))?", label).groups()
    low, high = float(low), float(high or low)
    return (low < value if after else low <= value) and (value < high if before else value <= high)


def test_the_textbook_profits(db):
    """From -351 to 4,700, with the 5th and 95th percentiles at -159 and 1,838."""
    profits = np.concatenate([[-351] * 4, np.linspace(-159, 1838, 92), [4700] * 4])
    assert list(compute_bins(db, profits)) == ["-1000..0", "0..1000", "1000..2000", "2000..5000"]


@pytest.mark.parametrize(
    ("maximum", "edges"), [(30, "0 10 20 30"), (70, "0 20 50 70"), (80, "0 20 40 60 80"), (100, "0 20 40 60 80 100")]
)
def test_three_four_five(db, maximum, edges):
    edges = edges.split()
    assert list(compute_bins(db, np.linspace(0, maximum, 500))) == [f"{low}..{high}" for low, high in pairwise(edges)]


def test_skewed_values_are_cut_near_the_quartiles(db):
    counts = [count for count, *_ in compute_bins(db, DISTRIBUTIONS["skewed"](np.random.default_rng(0), 1000)).values()]
    assert len(counts) == 4
    assert all(150 <= count <= 350 for count in counts)


@pytest.mark.parametrize("mode", [0, 37, 200])
def test_a_value_in_half_the_rows_gets_its_own_bin(db, mode):
    assert compute_bins(db, [mode] * 100 + list(np.arange(100) + 0.5))[str(mode)][0] == 100


def test_few_distinct_values_are_not_binned(db):
    db.register("t", pd.DataFrame({"x": [1, 2, 3, 4, 5, 6, 7, 8] * 3}))
    assert "no hierarchy to generalize by" in join_notes(db.execute("characterize t generalize x"))
    assert len(compute_bins(db, [0] * 2000 + list(range(1, 10)))) > 1


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_labels_contain_their_values_with_exact_and_estimated_quantiles(db, monkeypatch, distribution):
    values = DISTRIBUTIONS[distribution](np.random.default_rng(1), 3000)
    actual = compute_bins(db, values)
    assert 1 < len(actual) <= 9
    assert all(is_in_bin(label, low) and is_in_bin(label, high) for label, (_, low, high) in actual.items())
    monkeypatch.setattr(quantiles, "_MAX_EXACT_ROWS", 100)
    assert compute_bins(db, values) == actual


def test_nan_and_infinity_are_missing():
    result = dmql.query("characterize t", t=pd.DataFrame({"x": [*np.arange(30) / 2, np.inf, -np.inf, np.nan]}))
    assert {row[0]: row[1] for row in to_rows(result)}[None] == 3


@settings(max_examples=200)
@given(
    st.lists(
        st.decimals(-(10**6), 10**6, places=3) | st.sampled_from([Decimal(0), Decimal(5)]), min_size=2, max_size=40
    )
)
def test_coarser_bins_are_unions_of_finer_bins(values):
    values = sorted({*values, Decimal(-1), Decimal(1)}) + [values[0]] * (len(values) % 3 * 20)
    values.sort()
    levels = compute_nested_bins([values[step * (len(values) - 1) // 120] for step in range(121)])
    for finer, coarser in pairwise(levels):
        assert set(coarser.edges) < set(finer.edges)
    for bins in levels:
        assert list(bins.edges) == sorted(set(bins.edges))
        assert bins.edges[0] <= values[0] <= values[-1] <= bins.edges[-1]


@pytest.mark.parametrize(
    ("low", "high", "half_units", "expected"),
    [(0, 200, False, 100), (140, 160, False, 150), (143, 148, False, 146), (143, 148, True, 145), (0, 1, True, 146.3)],
)
def test_find_roundest_number(low, high, half_units, expected):
    actual = find_roundest_number(Decimal("146.3"), range(2, -1, -1), lambda x: low < x < high, half_units=half_units)
    assert float(actual) == expected


def test_a_mode_splits_its_bin():
    bins = Bins((Decimal(0), Decimal(10), Decimal(20)), mode=Decimal(5))
    assert bins.labels == ("0..<5", "5", "5<..10", "10..20")
    assert [(cut.literal.name, cut.is_after) for cut in bins.cuts] == [("5", False), ("5", True), ("10", False)]
