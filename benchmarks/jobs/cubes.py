"""Benchmarks cubes over ten million facts against pandas and Polars."""

from collections.abc import Callable
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from benchmarks.grouping_cases import GroupingCase, PolarsSource, Tables
from benchmarks.harness import Job

_ROWS = 10_000_000
_LOCATION_HIERARCHY = "define hierarchy place on t as city < state < country"
_YEAR, _DOLLARS = pl.col("sold").dt.year(), pl.col("dollars")


def _make_labels(prefix: str, codes: np.ndarray) -> pd.Series:
    labels = pa.array([f"{prefix} {number}" for number in range(codes.max() + 1)], pa.large_string())
    return pd.Series(labels.take(codes), dtype="str")


@cache
def _generate_facts() -> pd.DataFrame:
    random = np.random.default_rng(0)
    city, buyer = random.integers(600, size=_ROWS), random.integers(50_000, size=_ROWS)
    return pd.DataFrame(
        {
            "sold": np.datetime64("2020-01-01", "us") + random.integers(1461, size=_ROWS) * np.timedelta64(1, "D"),
            "city": _make_labels("city", city),
            "state": _make_labels("state", city // 12),
            "country": _make_labels("country", city // 120),
            "category": _make_labels("kind", random.integers(12, size=_ROWS)),
            "store_id": random.integers(200, size=_ROWS),
            "buyer": buyer,
            "dollars": random.gamma(2, 30, _ROWS).round(2),
        }
    )


def _generate_stores() -> pd.DataFrame:
    keys = np.arange(200)
    return pd.DataFrame(
        {"id": keys, "town": _make_labels("town", keys // 4), "region": _make_labels("region", keys // 40)}
    )


def _aggregate_top_level(facts: pd.DataFrame) -> Tables:
    groups = facts.groupby([facts["sold"].dt.year, "country", "category"])
    return [groups["dollars"].agg(["sum", "mean", "size"]).reset_index()]


def _count_distinct_buyers(facts: pd.DataFrame) -> Tables:
    groups = facts.groupby([facts["sold"].dt.year, "category"])
    return [groups.agg(total=("dollars", "sum"), buyers=("buyer", "nunique")).reset_index()]


def _navigate_cube(facts: pd.DataFrame) -> Tables:
    """Like the cube, pandas rolls up from its finer table, and reads the facts only to drill down."""
    year = facts["sold"].dt.year
    top = facts.groupby([year, "country", "category"])["dollars"].sum()
    fine = facts.groupby([year, "country", "state", "city", "category"])["dollars"].sum()
    states = fine.groupby(["sold", "country", "state", "category"]).sum()
    return [cuboid.reset_index() for cuboid in (top, fine, states, states.groupby(["sold", "country", "state"]).sum())]


def _aggregate_star_schema(facts: pd.DataFrame) -> Tables:
    """Aggregate before the join, which is faster."""
    by_store = facts.groupby(["store_id", "category"])["dollars"].agg(["sum", "size"]).reset_index()
    joined = by_store.merge(_generate_stores(), left_on="store_id", right_on="id")
    return [joined.groupby(["region", "category"])[["sum", "size"]].sum().reset_index()]


def _aggregate_by_month(facts: pd.DataFrame) -> Tables:
    month = facts["sold"].dt.to_period("M")
    years = facts.groupby([facts["sold"].dt.year, "state"])["dollars"].agg(["min", "max"]).reset_index()
    months = facts.groupby([month, "state"])["dollars"].agg(["min", "max"]).reset_index()
    return [years, months.assign(sold=months["sold"].astype(str))]


def _group_with_polars(
    source: PolarsSource, rows: pl.LazyFrame, keys: list[pl.Expr | str], **measures: pl.Expr
) -> pl.DataFrame:
    (groups,) = source.collect_tables(rows.group_by(keys).agg(**measures))
    return groups.sort(groups.columns[: len(keys)])


def _aggregate_top_level_with_polars(source: PolarsSource) -> Tables:
    rows = source.scan_columns("sold", "country", "category", "dollars")
    measures = {"sum": _DOLLARS.sum(), "mean": _DOLLARS.mean(), "size": pl.len()}
    return [_group_with_polars(source, rows, [_YEAR, "country", "category"], **measures).to_pandas()]


def _count_distinct_buyers_with_polars(source: PolarsSource) -> Tables:
    rows = source.scan_columns("sold", "category", "dollars", "buyer")
    measures = {"total": _DOLLARS.sum(), "buyers": pl.col("buyer").n_unique()}
    return [_group_with_polars(source, rows, [_YEAR, "category"], **measures).to_pandas()]


def _navigate_cube_with_polars(source: PolarsSource) -> Tables:
    rows, total = source.scan_columns("sold", "country", "state", "city", "category", "dollars"), _DOLLARS.sum()
    top = _group_with_polars(source, rows, [_YEAR, "country", "category"], dollars=total)
    fine = _group_with_polars(source, rows, [_YEAR, "country", "state", "city", "category"], dollars=total)
    states = _group_with_polars(source, fine.lazy(), ["sold", "country", "state", "category"], dollars=total)
    merged = _group_with_polars(source, states.lazy(), ["sold", "country", "state"], dollars=total)
    return [cuboid.to_pandas() for cuboid in (top, fine, states, merged)]


def _aggregate_star_schema_with_polars(source: PolarsSource) -> Tables:
    rows = source.scan_columns("store_id", "category", "dollars")
    by_store = rows.group_by("store_id", "category").agg(_DOLLARS.sum(), pl.len())
    joined = by_store.join(pl.from_pandas(_generate_stores()).lazy(), left_on="store_id", right_on="id")
    measures = {"sum": _DOLLARS.sum(), "size": pl.col("len").sum()}
    return [_group_with_polars(source, joined, ["region", "category"], **measures).to_pandas()]


def _aggregate_by_month_with_polars(source: PolarsSource) -> Tables:
    rows, measures = source.scan_columns("sold", "state", "dollars"), {"min": _DOLLARS.min(), "max": _DOLLARS.max()}
    years = _group_with_polars(source, rows, [_YEAR, "state"], **measures)
    months = _group_with_polars(source, rows, [pl.col("sold").dt.truncate("1mo"), "state"], **measures)
    return [years.to_pandas(), months.with_columns(pl.col("sold").dt.strftime("%Y-%m")).to_pandas()]


def _check_tables(actual: Tables, expected: Tables) -> None:
    for left, right in zip(actual, expected, strict=True):
        pd.testing.assert_frame_equal(left, right.set_axis(left.columns, axis=1), check_dtype=False, rtol=1e-9)


def _make_case(
    name: str,
    peers: tuple[Callable[[pd.DataFrame], Tables], Callable[[PolarsSource], Tables]],
    definitions: str,
    *steps: str,
    held_out: bool = False,
) -> GroupingCase:
    lookups, statements = {"store": _generate_stores()}, ("compute cube c", *steps)
    return GroupingCase(name, _generate_facts, lookups, definitions, statements, *peers, _check_tables, held_out)


_CUBE = f"{_LOCATION_HIERARCHY}; define cube c [sold, place, category]: "
CUBE_CASES = (
    _make_case(
        "sum, mean and count",
        (_aggregate_top_level, _aggregate_top_level_with_polars),
        f"{_CUBE} sum(dollars), avg(dollars), count(*) from t",
    ),
    _make_case(
        "a distinct count",
        (_count_distinct_buyers, _count_distinct_buyers_with_polars),
        "define cube c [sold, category]: sum(dollars), count(distinct buyer) from t",
    ),
    _make_case(
        "a star schema",
        (_aggregate_star_schema, _aggregate_star_schema_with_polars),
        "define dimension store as (id, town, region); define cube c [store, category]: sum(dollars), count(*) from t",
    ),
    _make_case(
        "down, up and drop",
        (_navigate_cube, _navigate_cube_with_polars),
        f"{_CUBE} sum(dollars) from t",
        *("drill down on place to city", "roll up on place", "drop category"),
        held_out=True,
    ),
    _make_case(
        "years, then months",
        (_aggregate_by_month, _aggregate_by_month_with_polars),
        "define cube c [sold, state]: min(dollars), max(dollars) from t",
        "drill down on sold to month",
        held_out=True,
    ),
)
JOBS = (Job("cubes", 3, tuple(case.to_frame_case() for case in CUBE_CASES)),)
