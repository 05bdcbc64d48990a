from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats

import dmql
from tests.rendering.support import can_be_drawn
from tests.support import capture_error, join_notes, to_rows


def mine_pairs(frame, clauses=""):
    rows = to_rows(dmql.query(f"mine correlations from t {clauses}", t=frame))
    strengths = [round(abs(value), 9) for *_, value in rows]
    assert strengths == sorted(strengths, reverse=True)
    return {(first, second): (measure, value) for first, second, measure, value in rows}


def compute_variance_ratio(categories, values):
    groups = [group for _, group in values.groupby(categories)]
    scaled = stats.f_oneway(*groups).statistic * (len(groups) - 1)
    return scaled / (scaled + len(values) - len(groups))


@pytest.fixture(scope="module")
def frame():
    random, size = np.random.default_rng(0), 600
    base = random.normal(size=size)
    frame = pd.DataFrame(
        {
            "a": base,
            "g": pd.cut(base + random.normal(size=size), 4).astype(str),
            "b": np.exp(base + random.normal(size=size)),
            "c": (random.normal(size=size) - 2 * base).round(),
            "h": np.where(base + random.normal(size=size) > 0, "x", "y"),
            "d": 1e6 + base + random.normal(size=size),
            "k": random.choice(list("pqrst"), size),
        }
    )
    for name in "bcgk":
        frame[name] = frame[name].mask(random.random(size) < 0.15)
    return frame


@pytest.mark.parametrize("method", ["pearson", "spearman"])
def test_every_measure_equals_scipy(frame, method):
    pairs = mine_pairs(frame, f"using {method}")
    assert len(pairs) == 21
    for names in combinations(frame, 2):
        first, second = (frame[list(names)].dropna()[name] for name in sorted(names, key=lambda name: name in "abcd"))
        if first.name in "abcd":
            expected = method, first.corr(second, method=method)
        elif second.name in "abcd":
            expected = "correlation_ratio", compute_variance_ratio(first, second - second.mean()) ** 0.5
        else:
            expected = "cramers_v", stats.contingency.association(pd.crosstab(first, second))
        assert pairs[names] == (expected[0], pytest.approx(expected[1], abs=1e-8))


@pytest.mark.parametrize("method", ["pearson", "spearman"])
@pytest.mark.parametrize("targets", [["c"], ["h"], ["d", "k", "b"]])
def test_analyze_keeps_the_pairs_of_its_targets(frame, targets, method):
    pairs = mine_pairs(frame, f"analyze {', '.join(targets)} using {method}")
    assert all(first in targets for first, _ in pairs)
    all_pairs = mine_pairs(frame, f"using {method}")
    expected = {frozenset(pair): value for pair, (_, value) in all_pairs.items() if set(pair) & set(targets)}
    assert {frozenset(pair): value for pair, (_, value) in pairs.items()} == pytest.approx(expected)


def test_extreme_scales_and_pairs_that_are_constant_where_both_are_present():
    x = np.arange(30.0)
    frame = pd.DataFrame(
        {"x": x * 1e300, "y": x**2 * 1e-300, "z": np.where(x < 10, 0.1, x), "w": np.where(x < 10, x, np.nan)}
    )
    frame["v"] = np.where(x < 10, x / 7, 1e12)
    pairs = mine_pairs(frame)
    assert pairs["x", "y"][1] == pytest.approx(np.corrcoef(x, x**2)[0, 1])
    assert pairs["w", "v"][1] == pytest.approx(1)
    assert ("z", "w") not in pairs


def test_identifiers_and_many_categories_do_not_win_by_chance():
    random, size = np.random.default_rng(1), 1000
    x = random.normal(size=size)
    columns = {f"noise_{count}": random.integers(0, count, size).astype(str) for count in (2, 5, 30, 100, 300, 450)}
    frame = pd.DataFrame({"row_id": range(size), "x": x, "y": x / 5 + random.normal(size=size), **columns})
    result = dmql.query("mine correlations from t", t=frame)
    assert to_rows(result)[0][:2] == ("x", "y")
    assert "excluded as identifiers: row_id" in join_notes(result)


def test_one_row_with_rare_values_is_not_an_association():
    frame = pd.DataFrame({"g": ["rare"] + ["a", "b"] * 150, "h": ["rare"] + ["c"] * 300, "x": [500.0] + [0.0] * 300})
    assert all(value < 0.1 for _, value in mine_pairs(frame).values())


def test_many_categories_give_epsilon_squared():
    random = np.random.default_rng(2)
    groups = random.integers(0, 100, 500)
    frame = pd.DataFrame({"g": groups.astype(str), "x": groups + random.normal(0, 20, 500)})
    expected = 1 - (1 - compute_variance_ratio(frame["g"], frame["x"])) * 499 / (500 - frame["g"].nunique())
    assert mine_pairs(frame)["g", "x"][1] == pytest.approx(expected**0.5)


def test_the_heatmap_is_symmetric(frame):
    result = dmql.query("mine correlations from t display as heatmap", t=frame[["a", "c", "d"]])
    assert repr(result).count(f"{frame['a'].corr(frame['c']):.2f}") == 2
    assert can_be_drawn(result)


def test_too_many_categorical_pairs_are_rejected(db):
    column = pa.array(["x", "y"] * 150_000)
    db.register("t", pa.table({f"c{index}": column for index in range(300)}))
    assert "analyze" in capture_error(db, "mine correlations from t").hint
