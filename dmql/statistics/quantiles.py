"""Computes quantiles and Tukey fences, from arrays or in SQL. Every function that takes `rows` scans them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmql.backend.buckets import round_to_bucket
from dmql.common.array_types import Floats, Int64s
from dmql.common.arrays import to_numpy
from dmql.common.sql import Expression, sql, with_alias
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation
from dmql.statistics.column_profiles import fetch_prefix, has_at_most_rows

QUANTILE_INTERVALS = 120
"""The number of equal-frequency intervals, which is divisible by 2, 3, 4 and 20."""
IQR_MULTIPLIER = 1.5
QUARTILES_SQL = "quantile_disc($value, [0.25, 0.75])"
"""The template of an aggregate for the same q1 and q3 as `Quartiles` has by nearest rank."""

_TOLERANCE = 8 * np.finfo(np.float64).eps
_MAX_EXACT_ROWS = 100_000
_INTEGER_BUCKET_SQL = "case when $x between -99999 and 99999 then $x else $bucket end"


@dataclass(frozen=True)
class Quartiles:
    """The quartiles of several samples; each array has one element per sample."""

    q1: Floats
    median: Floats
    q3: Floats

    @classmethod
    def from_ranks(cls, counts: Int64s, value_at: Callable[[Int64s], Floats], interpolate: bool = False) -> Quartiles:
        """`value_at` returns each sample's value at a zero-based rank. No sample may be empty."""

        def interpolate_quartile(quarter: int) -> Floats:
            rank, remainder = np.divmod((counts - 1) * quarter, 4)
            low, high = value_at(rank), value_at(rank + (remainder > 0))
            return np.where(low == high, low, low * (1 - remainder / 4) + high * (remainder / 4))

        if interpolate:
            return cls(interpolate_quartile(1), interpolate_quartile(2), interpolate_quartile(3))
        q1, q3 = (value_at(compute_nearest_rank(counts, quarter)) for quarter in (1, 3))
        return cls(q1, interpolate_quartile(2), q3)

    @classmethod
    def from_values(cls, values: NDArray[Any], interpolate: bool = False) -> Quartiles:
        """Compute the quartiles of one unsorted sample. NaN is ignored; an empty sample gives NaN."""
        ordered = np.sort(values).astype(np.float64, copy=False)
        count = np.searchsorted(ordered, [np.nan])
        return cls.from_ranks(count, ordered.take, interpolate) if count[0] else cls(*np.full((3, 1), np.nan))

    @property
    def iqr(self) -> Floats:
        return self.q3 - self.q1

    def compute_fences(self, multiplier: float = IQR_MULTIPLIER) -> tuple[Floats, Floats]:
        """Return the lower and upper fences; a value outside them is an outlier.

        They tolerate rounding error, so that 0.6 is on the fence for the quartiles 0.1 and 0.3.
        """
        margin = multiplier * self.iqr + _TOLERANCE * np.maximum(abs(self.q1), abs(self.q3))
        return self.q1 - margin, self.q3 + margin


def compute_nearest_rank(counts: Int64s, quarter: int) -> Int64s:
    """Return the zero-based rank of the first value with `quarter` / 4 of its sample at or below it."""
    return (counts * quarter + 3) // 4 - 1


def compute_quantiles(attributes: Sequence[Attribute], rows: Relation, context: Context) -> list[list[Decimal]]:
    """Return `QUANTILE_INTERVALS + 1` ascending values per attribute, or none if all are missing.

    They are exact for a small table. A large one is not sorted, so each may be up to 0.2% too low.
    """
    if not attributes:
        return []
    is_small = has_at_most_rows(_MAX_EXACT_ROWS, rows, context)
    if is_small and _can_sort_in_arrays(attributes, rows, context):
        table = fetch_prefix([attribute.sql for attribute in attributes], _MAX_EXACT_ROWS, rows, context)
        arrays = (to_numpy(column.drop_null()) for column in table.columns)
        # Adding 0 normalizes -0.0, as `Attribute.value` does.
        return [compute_array_quantiles(array[np.isfinite(array)] + 0, QUANTILE_INTERVALS) for array in arrays]
    if is_small:
        values = [attribute.value for attribute in attributes]
        results = fetch_exact_quantiles(values, QUANTILE_INTERVALS, rows, context, _MAX_EXACT_ROWS)
    else:
        results = [
            _estimate_quantiles(attribute, rows, context)
            or fetch_exact_quantiles([attribute.value], QUANTILE_INTERVALS, rows, context)[0]
            for attribute in attributes
        ]
    return [list(map(Decimal, quantiles or ())) for quantiles in results]


def compute_array_quantiles(values: NDArray[Any], interval_count: int) -> list[Decimal]:
    """Return `interval_count + 1` evenly spaced quantiles of `values`, at the ranks that `quantile_disc` takes."""
    ranks = (len(values) * np.arange(interval_count + 1) - 1).clip(0) // interval_count
    return [Decimal(repr(value)) for value in np.sort(values)[ranks].tolist()] if len(values) else []


def _can_sort_in_arrays(attributes: Sequence[Attribute], rows: Relation, context: Context) -> bool:
    """One sort in NumPy is several times as fast as `quantile_disc`, which selects each quantile separately."""
    types = (attribute.type for attribute in attributes)
    is_native = all(dtype.name == "DOUBLE" or (dtype.is_integer and "HUGE" not in dtype.name) for dtype in types)
    return is_native and not context.database.memory_limit and not context.database.is_remote(rows.to_query())


def fetch_exact_quantiles(
    values: Sequence[Expression], interval_count: int, rows: Relation, context: Context, limit: int | None = None
) -> list[list[str]]:
    """Return `interval_count + 1` evenly spaced quantiles of each of `values` as text, using one query."""
    query = rows.build_query(
        "select cast(quantile_disc(columns(*), cast($fractions as double[])) as text[]) "
        "from (select $values from $rows limit $limit)",
        values=[with_alias(value, f"value_{index}") for index, value in enumerate(values)],
        fractions=str([step / interval_count for step in range(interval_count + 1)]),
        limit=limit,
    )
    return list(context.fetch_row(query)) if values else []


def fetch_value_counts(attribute: Attribute, rows: Relation, context: Context, limit: int) -> dict[Decimal, int]:
    """Return the frequency of each number, in ascending order. Above `limit` distinct values, count the quantiles."""
    template = (
        "select cast(x as text), count(*) from (select $value as x from $rows) where x is not null "
        "group by x order by x limit $limit"
    )
    query = rows.build_query(template, value=attribute.value, limit=limit + 1)
    counts = {Decimal(value): count for value, count in context.fetch_rows(query)}
    return counts if len(counts) <= limit else Counter(compute_quantiles([attribute], rows, context)[0])


def _estimate_quantiles(attribute: Attribute, rows: Relation, context: Context) -> list[str]:
    """Use a histogram. Return [] if its buckets are too coarse, as for close values far from zero."""
    bucket = round_to_bucket(attribute.sql)
    if attribute.type.is_integer:
        bucket = sql(_INTEGER_BUCKET_SQL, x=sql("cast($x as double)", x=attribute.sql), bucket=bucket)
    query = rows.build_query(
        "select cast(min($x) as text) as dmql_low, cast(max($x) as text) as dmql_high, count(*) as dmql_count "
        "from $rows where $is_valid group by $bucket order by min($x)",
        x=attribute.sql,
        is_valid=sql("isfinite($x)" if attribute.type.is_float else "$x is not null", x=attribute.sql),
        bucket=bucket,
    )
    buckets = context.fetch_rows(query)
    totals = list(accumulate(count for _, _, count in buckets))
    if not buckets or any(low != high and count * QUANTILE_INTERVALS > totals[-1] for low, high, count in buckets):
        return []
    ranks = (totals[-1] * step / QUANTILE_INTERVALS for step in range(QUANTILE_INTERVALS))
    return [*(buckets[bisect_left(totals, rank)][0] for rank in ranks), buckets[-1][1]]
