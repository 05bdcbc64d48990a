"""Quantiles from arrays equal those of DuckDB's `quantile_disc`."""

from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from dmql.statistics.quantiles import compute_array_quantiles


@pytest.mark.parametrize("interval_count", [100, 120])
@pytest.mark.parametrize("row_count", [0, 1, 7, 120, 600, 2_000])
def test_array_quantiles_match_quantile_disc(row_count, interval_count):
    random = np.random.default_rng(row_count)
    columns = [random.lognormal(0, 20, row_count), random.integers(-(2**62), 2**62, row_count)]
    fractions = [step / interval_count for step in range(interval_count + 1)]
    with duckdb.connect() as connection:
        connection.register("t", pa.table(columns, ["a", "b"]))
        query = "select cast(quantile_disc(columns(*), $1) as text[]) from t"
        expected = [list(map(Decimal, texts or ())) for texts in connection.execute(query, [fractions]).fetchone()]
    assert [compute_array_quantiles(column, interval_count) for column in columns] == expected
