"""Bins the numbers of a small table with NumPy. There, planning a CASE per attribute takes longer than the scan."""

from collections.abc import Mapping, Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Floats
from dmql.common.arrays import to_arrow, to_floats
from dmql.common.sql import sql
from dmql.context import Context
from dmql.preprocessing.discretization.bins import CutPoint
from dmql.preprocessing.discretization.cut_points import find_percentile_cuts
from dmql.statistics.column_profiles import PREFIX_ROW_COUNT, ColumnProfile
from dmql.statistics.quantiles import compute_array_quantiles

_MAX_EXACT_DIGITS = 15


def can_bin_in_arrays(profile: ColumnProfile) -> bool:
    """Return whether the table is small, and float64 compares the values with their cut points as SQL does."""
    dtype = profile.attribute.type
    is_exact_integer = dtype.is_integer and max(-profile.minimum, profile.maximum) < 10 ** (_MAX_EXACT_DIGITS - 1)
    return profile.row_count <= PREFIX_ROW_COUNT and (dtype.name == "DOUBLE" or is_exact_integer)


def bin_columns(
    columns: Mapping[int, pa.ChunkedArray], context: Context
) -> dict[int, tuple[list[CutPoint], pa.ChunkedArray]]:
    """Return each column's cut points, and the bin index of each value."""
    numbers = {key: to_floats(column) + 0.0 for key, column in columns.items()}
    cuts = {
        key: find_percentile_cuts(_compute_percentiles(numbers[key], pa.types.is_floating(column.type)))
        for key, column in columns.items()
    }
    bounds = iter(_compute_bounds([cut for column_cuts in cuts.values() for cut in column_cuts], context))
    binned = {}
    for key, values in numbers.items():
        indices = np.searchsorted([next(bounds) for _ in cuts[key]], values, "right")
        binned[key] = cuts[key], pa.chunked_array([to_arrow(indices, np.isfinite(values))])
    return binned


def _compute_percentiles(values: Floats, is_float: bool) -> list[Decimal]:
    finite = values[np.isfinite(values)]
    return compute_array_quantiles(finite if is_float else finite.astype(np.int64), 100)


def _compute_bounds(cuts: Sequence[CutPoint], context: Context) -> Floats:
    """Return the lowest number above each cut point. SQL converts long literals, which it may round differently."""
    bounds = np.array([float(cut.literal.name) for cut in cuts])
    if indices := [index for index, cut in enumerate(cuts) if len(cut.literal.name) > _MAX_EXACT_DIGITS]:
        casts = [sql("cast($literal as double)", literal=cuts[index].literal) for index in indices]
        bounds[indices] = context.fetch_row(sql("select $casts", casts=casts))
    return np.where([cut.is_after for cut in cuts], np.nextafter(bounds, np.inf), bounds)
