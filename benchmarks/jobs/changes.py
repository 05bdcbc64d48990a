"""Benchmarks `mine changes` against Polars, which groups by every pair of attributes and ranks the segments."""

from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from benchmarks.harness import Case, Job, make_query_runner

_STATEMENT = "mine changes from t analyze sum(amount) for new where version = 2 versus old where version = 1"


def _generate_rows(row_count: int, cardinalities: tuple[int, ...], has_text: bool) -> pd.DataFrame:
    """The amounts of one value each of `a1` and `a4` grow by half."""
    random = np.random.default_rng(0)
    codes = [random.integers(count, size=row_count) for count in cardinalities]
    version = random.integers(1, 3, row_count)
    amount = random.gamma(2, 30, row_count) * np.where((version == 2) & (codes[1] == 1) & (codes[4] == 2), 1.5, 1)
    labels = pa.array([f"value {code}" for code in range(max(cardinalities))], pa.large_string())
    columns = [pd.Series(labels.take(column), dtype="str") if has_text else column for column in codes]
    return pd.DataFrame(
        {f"a{index}": column for index, column in enumerate(columns)} | {"version": version, "amount": amount}
    )


def _search_with_polars(frame: pd.DataFrame) -> pd.DataFrame:
    """Group the rows once by each pair, and roll single attributes up from the pairs. Text is encoded first."""
    names = [name for name in frame.columns if name not in ("version", "amount")]
    rows = (
        pl.from_pandas(frame).with_columns(pl.col(pl.String).cast(pl.Categorical), squares=pl.col("amount") ** 2).lazy()
    )
    sums = (pl.col("amount").sum(), pl.col("squares").sum(), pl.len())
    pairs = list(combinations(names, 2))
    tables = pl.collect_all([rows.group_by(*pair, "version").agg(*sums) for pair in pairs], engine="streaming")
    groupings = {keys: table for pair, table in zip(pairs, tables, strict=True) for keys in (pair[:1], pair[1:], pair)}
    before, after = (pl.col("amount").filter(pl.col("version") == version).sum() for version in (1, 2))
    excess = pl.col("after") - pl.col("before") * pl.col("after").sum() / pl.col("before").sum()
    segments = [
        table.group_by(keys)
        .agg(pl.col("squares").sum(), before=before, after=after)
        .select("before", "after", score=excess**2 / pl.col("squares"))
        for keys, table in groupings.items()
    ]
    return pl.concat(segments).top_k(1, by="score").to_pandas()


def _check_first_cause(actual: pd.DataFrame, expected: pd.DataFrame) -> None:
    assert np.allclose(actual[["before", "after"]][:1], expected[["before", "after"]], rtol=1e-9)


def _make_case(name: str, row_count: int, cardinalities: tuple[int, ...], has_text: bool, held_out: bool) -> Case:
    return Case(
        f"{row_count:,} × {len(cardinalities)}, {name}",
        partial(_generate_rows, row_count, cardinalities, has_text),
        make_query_runner(_STATEMENT),
        {"Polars": _search_with_polars},
        _check_first_cause,
        held_out,
    )


JOBS = (
    Job(
        "Changes",
        2,
        (
            _make_case("text", 10_000_000, (2, 4, 5, 6, 8, 10, 12, 20, 30, 50), has_text=True, held_out=False),
            _make_case("integers", 3_000_000, (3, 3, 4, 5, 7, 7, 10, 12, 15, 18), has_text=False, held_out=True),
        ),
    ),
)
