"""Benchmarks all the measures of `summarize` against pandas."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import Case, Job, make_query_runner

_ROWS = 10_000_000


def _compute_statistics(column: pd.Series) -> dict[str, Any]:
    """One count of the values gives `distinct` and `modes`, and one selection all three quartiles."""
    counts = column.value_counts(sort=False)
    max_count = counts.max()
    measures = {
        "count": int(counts.sum()),
        "distinct": len(counts),
        "modes": sorted(counts.index[counts == max_count]) if max_count > 1 else [],
    }
    if not pd.api.types.is_numeric_dtype(column):
        return measures
    q1, median, q3 = column.quantile([0.25, 0.5, 0.75])
    minimum, maximum, variance, fence_distance = column.min(), column.max(), column.var(), 1.5 * (q3 - q1)
    # Without rounding, a price of 82.64 would lie beyond a fence of 82.63999999999999.
    outliers = ((column < round(q1 - fence_distance, 10)) | (column > round(q3 + fence_distance, 10))).sum()
    measures |= {"mean": column.mean(), "median": median, "midrange": (minimum + maximum) / 2, "min": minimum, "q1": q1}
    return measures | {"q3": q3, "max": maximum, "iqr": q3 - q1, "variance": variance, "outliers": outliers}


def _summarize_with_pandas(frame: pd.DataFrame) -> pd.DataFrame:
    parts = [part.drop(columns="g") for _, part in frame.groupby("g")] if "g" in frame else [frame]
    return pd.DataFrame([_compute_statistics(part[name]) for part in parts for name in part])


def _check_statistics(actual: pd.DataFrame, expected: pd.DataFrame) -> None:
    assert [len(modes) for modes in actual["modes"]] == [len(modes) for modes in expected["modes"]]
    names = expected.columns.drop("modes")
    assert np.allclose(actual[names].astype(float), expected[names].astype(float), rtol=1e-9, equal_nan=True)


def _generate_floats(row_count: int) -> pd.DataFrame:
    return pd.DataFrame(np.random.default_rng(1).normal(size=(row_count, 5)), columns=list("abcde"))


def _generate_mixed(row_count: int) -> pd.DataFrame:
    random = np.random.default_rng(2)
    cities = pd.array([f"city {number}" for number in range(500)], "str")
    return pd.DataFrame(
        {
            "age": random.integers(18, 90, row_count),
            "price": random.lognormal(3, 1, row_count).round(2),
            "bytes": random.integers(0, 10**9, row_count),
            "score": np.where(random.random(row_count) < 0.1, np.nan, random.random(row_count)),
            "city": cities.take(random.integers(0, 500, row_count)),
        }
    )


def _generate_grouped(row_count: int) -> pd.DataFrame:
    return _generate_mixed(row_count).drop(columns="city").assign(g=np.random.default_rng(3).integers(0, 20, row_count))


def _make_case(name: str, generate: Callable[[int], pd.DataFrame], row_count: int, held_out: bool = False) -> Case:
    run_dmql = make_query_runner(
        "summarize t with unbiased interpolate" + (" group by g" if generate is _generate_grouped else "")
    )
    return Case(
        f"{row_count:,} × 5, {name}",
        partial(generate, row_count),
        run_dmql,
        {"pandas": _summarize_with_pandas},
        _check_statistics,
        held_out,
    )


JOBS = (
    Job(
        "Statistics",
        2,
        (
            _make_case("mixed", _generate_mixed, _ROWS),
            _make_case("20 groups", _generate_grouped, _ROWS // 5, held_out=True),
            _make_case("floats", _generate_floats, _ROWS // 10, held_out=True),
        ),
    ),
)
