"""Benchmarks characterization, comparison and relevance on ten million rows against pandas and Polars.

A peer is given what dmql must infer: the attributes, their levels and their bin counts.
Like dmql, it computes the bin edges from the data's percentiles.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial, reduce
from itertools import pairwise
from operator import add

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from benchmarks.grouping_cases import GroupingCase, PolarsSource, Tables
from benchmarks.harness import Job

_ROWS = 10_000_000
_FIELDS = {f"major {number}": f"field {number % 3}" for number in range(12)}
_COUNTRIES = {f"city {number}": f"country {number % 4}" for number in range(40)}
_LOOKUPS = {
    "majors": pd.DataFrame(_FIELDS.items(), columns=["major", "field"]),
    "places": pd.DataFrame(_COUNTRIES.items(), columns=["city", "country"]),
}
_HIERARCHIES = """
define hierarchy field for major on majors as major < field;
define hierarchy place for city on places as city < country;
define hierarchy grade for gpa as ..3.0 < 'fair', 3.0..3.5 < 'good', 3.5.. < 'excellent';
"""
_GRADES = {"fair": 0.0, "good": 3.0, "excellent": 3.5}
_ROUND_BINS = {"age": (10, 3), "amount": (100, 4)}
"""The unit of the outer edges, and the bin count."""

type _Filter = tuple[str, str] | None
"""A column and the value that it must have."""


def _make_labels(names: list[str], codes: np.ndarray) -> pd.Series:
    return pd.Series(pa.array(names, pa.large_string()).take(codes), dtype="str")


@cache
def _generate_students() -> pd.DataFrame:
    random = np.random.default_rng(1)
    is_graduate = random.random(_ROWS) < 0.3
    return pd.DataFrame(
        {
            "gender": _make_labels(["F", "M"], random.integers(0, 2, _ROWS)),
            "major": _make_labels(list(_FIELDS), random.integers(0, 12, _ROWS)),
            "city": _make_labels(list(_COUNTRIES), random.integers(0, 40 - 10 * is_graduate, _ROWS)),
            "gpa": np.clip(random.normal(3 + 0.4 * is_graduate, 0.4), 0, 4).round(2),
            "status": _make_labels(["undergraduate", "graduate"], is_graduate.astype(np.int8)),
        }
    )


@cache
def _generate_orders() -> pd.DataFrame:
    """Return orders, which have no defined hierarchies, so numbers are binned and dates generalized automatically."""
    random = np.random.default_rng(2)
    channels = random.integers(0, 3, _ROWS)
    return pd.DataFrame(
        {
            "channel": _make_labels(["shop", "telephone", "web"], channels),
            "region": _make_labels(["north", "south", "east", "west"], random.integers(0, 4, _ROWS)),
            "day": np.datetime64("2021-01-01", "us") + random.integers(0, 1460, _ROWS).astype("timedelta64[D]"),
            "age": random.integers(20, 80, _ROWS),
            "amount": random.uniform(0, 400, _ROWS),
            "returned": random.random(_ROWS) < 0.05 + 0.05 * channels,
        }
    )


def _compute_bins(name: str, fetch_percentiles: Callable[[str], Iterable[float]]) -> dict[str, float]:
    """Return the lower edge of each bin of the column `name`, by label."""
    if name == "gpa":
        return _GRADES
    unit, bin_count = _ROUND_BINS[name]
    low, high = (percentile / unit for percentile in fetch_percentiles(name))
    edges = np.linspace(np.floor(low) * unit, np.ceil(high) * unit, bin_count + 1).astype(int).tolist()
    return {f"{start}..{end}": start for start, end in pairwise(edges)}


def _count_with_pandas(frame: pd.DataFrame, groupings: list[list[str]], where: _Filter) -> Tables:
    names = list(dict.fromkeys(name for grouping in groupings for name in grouping))
    rows = frame.loc[frame[where[0]] == where[1], names] if where else frame[names]
    for name in names:
        if name == "day":
            rows[name] = rows[name].dt.year
        elif name in ("gpa", *_ROUND_BINS):
            bins = _compute_bins(name, lambda column: rows[column].quantile([0.05, 0.95]))
            rows[name] = pd.cut(rows[name], [-np.inf, *list(bins.values())[1:], np.inf], right=False, labels=list(bins))
        elif sum(name in grouping for grouping in groupings) > 1:
            rows[name] = rows[name].astype("category")
    return [rows.groupby(keys, observed=True, sort=False).size().rename("count").reset_index() for keys in groupings]


def _count_with_polars(source: PolarsSource, groupings: list[list[str]], where: _Filter) -> Tables:
    """A bin index is a sum of comparisons, which is faster than `cut`; it is labelled after grouping."""
    keys = {name: pl.col(name) for grouping in groupings for name in grouping}
    rows = source.scan_columns(*keys, *(where or ())[:1])
    rows = rows.filter(pl.col(where[0]) == where[1]) if where else rows

    def fetch_percentiles(name: str) -> list[float]:
        return source.collect_tables(rows.select(pl.col(name).quantile([0.05, 0.95], "lower")))[0].item().to_list()

    bins = {name: _compute_bins(name, fetch_percentiles) for name in keys if name in ("gpa", *_ROUND_BINS)}
    for name, edges in bins.items():
        tests = ((pl.col(name) >= edge).cast(pl.UInt8) for edge in list(edges.values())[1:])
        keys[name] = reduce(add, tests)
    keys["day"] = pl.col("day").dt.year()
    queries = (rows.group_by([keys[name] for name in grouping]).len("count") for grouping in groupings)
    tables = [table.to_pandas() for table in source.collect_tables(*queries)]
    return [
        table.assign(**{name: np.array(list(bins[name]))[table[name]] for name in table if name in bins})
        for table in tables
    ]


def _merge_concepts(cells: pd.DataFrame) -> pd.DataFrame:
    """Map counted cells to parent concepts, which is several times as fast as mapping every row."""
    lookups = (("major", _FIELDS), ("city", _COUNTRIES))
    parents = {name: cells[name].map(lookup) for name, lookup in lookups if name in cells}
    return cells.assign(**parents).groupby(list(cells.columns[:-1]), observed=True, as_index=False)["count"].sum()


def _add_characteristic_weights(counts: Tables) -> pd.DataFrame:
    (rows,) = counts
    return rows.assign(t_weight=rows["count"] / rows["count"].sum())


def _add_discriminant_weights(counts: Tables) -> pd.DataFrame:
    by, *names, _ = counts[0].columns
    rows = counts[0].rename(columns={by: "class"})
    rows["t_weight"] = rows["count"] / rows.groupby("class")["count"].transform("sum")
    rows["d_weight"] = rows["count"] / rows.groupby(names, observed=True)["count"].transform("sum")
    return rows


def _rank_attributes(counts: Tables) -> pd.DataFrame:
    def compute_entropy(frequencies: pd.Series) -> float:
        proportions = frequencies / frequencies.sum()
        return -(proportions * np.log2(proportions)).sum()

    gains = {}
    for cells in counts:
        margins = (compute_entropy(cells.groupby(key, observed=True)["count"].sum()) for key in cells.columns[:2])
        gains[cells.columns[0]] = sum(margins) - compute_entropy(cells["count"])
    return pd.DataFrame(gains.items(), columns=["attribute", "gain"])


def _check_tables(actual_tables: Tables, expected_tables: Tables) -> None:
    (actual,), (expected,) = actual_tables, expected_tables
    keys = [name for name in expected if name not in ("count", "t_weight", "d_weight", "gain")]
    expected = expected.astype({"count": "int64"} if "count" in expected else {})
    frames = [frame[expected.columns].astype(dict.fromkeys(keys, "str")) for frame in (actual, expected)]
    pd.testing.assert_frame_equal(*(frame.sort_values(keys, ignore_index=True) for frame in frames), atol=1e-9)


def _make_case(
    name: str,
    make_input: Callable[[], pd.DataFrame],
    statement: str,
    groupings: list[list[str]],
    where: _Filter = None,
    held_out: bool = False,
) -> GroupingCase:
    summaries = {"characterize": _add_characteristic_weights, "compare": _add_discriminant_weights}
    summarize = summaries.get(statement.split()[0], _rank_attributes)

    def run_peer(count_groups: Callable[..., Tables], rows: pd.DataFrame | PolarsSource) -> Tables:
        return [summarize(list(map(_merge_concepts, count_groups(rows, groupings, where))))]

    definitions = _HIERARCHIES if make_input is _generate_students else ""
    peers = partial(run_peer, _count_with_pandas), partial(run_peer, _count_with_polars)
    return GroupingCase(name, make_input, _LOOKUPS, definitions, (statement,), *peers, _check_tables, held_out)


_STUDENT = ["gender", "major", "city", "gpa"]
_ORDER = ["channel", "region", "day", "amount"]

CHARACTERIZE_CASES = (
    _make_case("students", _generate_students, "characterize t with relation 200", [[*_STUDENT, "status"]]),
    _make_case(
        "web orders",
        _generate_orders,
        "characterize t where channel = 'web' in relevance to region, day, age, amount with relation 200",
        [["region", "day", "age", "amount"]],
        ("channel", "web"),
        held_out=True,
    ),
    _make_case(
        "graduates",
        _generate_students,
        "characterize t where status = 'graduate' with relation 200",
        [_STUDENT],
        ("status", "graduate"),
    ),
    _make_case(
        "orders", _generate_orders, f"characterize t in relevance to {', '.join(_ORDER)} with relation 200", [_ORDER]
    ),
)
COMPARE_CASES = (
    _make_case("students", _generate_students, "compare t by status with relation 200", [["status", *_STUDENT]]),
    _make_case(
        "orders",
        _generate_orders,
        "compare t by returned in relevance to channel, region, age with relation 200",
        [["returned", "channel", "region", "age"]],
    ),
)
_RELEVANCE_CASES = (
    _make_case(
        "students", _generate_students, "mine relevance from t analyze status", [[name, "status"] for name in _STUDENT]
    ),
    _make_case(
        "orders",
        _generate_orders,
        "mine relevance from t analyze returned",
        [[name, "returned"] for name in (*_ORDER, "age")],
        held_out=True,
    ),
)
JOBS = tuple(
    Job(name, 3, tuple(case.to_frame_case() for case in cases))
    for name, cases in (
        ("characterize", CHARACTERIZE_CASES),
        ("compare", COMPARE_CASES),
        ("relevance", _RELEVANCE_CASES),
    )
)
