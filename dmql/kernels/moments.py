"""Computes the moments of a numeric column in which NaN marks a missing value."""

from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Floats, Int32s, Int64s
from dmql.kernels.jit import kernel

_PREFIX_ROWS = 100
"""Most columns have a third distinct value within this many rows."""
_MIN_EXTENT, _UPSCALING_FACTOR = 2.0**-900, 2.0**600
"""Values with a smaller range are multiplied by this factor, since the reciprocal of the range could overflow."""


class Moments(NamedTuple):
    non_null_count: int
    mean: float
    stddev: float
    """The population standard deviation."""
    skewness: float
    minimum: float
    maximum: float
    is_binary: bool


class GroupMoments(NamedTuple):
    """Per-group moments. Each array has shape (groups,)."""

    counts: Floats
    means: Floats
    sums_of_squares: Floats
    """The sum of the squared deviations from the group mean."""


def compute_moments(values: Floats) -> Moments:
    """Return the moments of `values`, which must have at least one value that is not NaN.

    If their range or sum overflows, `stddev` is not finite.
    """
    minimum = values.min()
    if np.isnan(minimum):
        return compute_moments(values[~np.isnan(values)])
    maximum, count = values.max(), len(values)
    if minimum == maximum:
        return Moments(count, float(minimum), 0.0, 0.0, float(minimum), float(maximum), False)
    mean = values.mean()
    # Scaling by the range prevents overflow and underflow in the powers.
    extent = maximum - minimum
    if extent < _MIN_EXTENT:
        scaled = compute_moments(values * _UPSCALING_FACTOR)
        stddev = scaled.stddev / _UPSCALING_FACTOR
        return scaled._replace(mean=float(mean), stddev=stddev, minimum=float(minimum), maximum=float(maximum))
    if np.isinf(extent):
        return Moments(count, float(mean), np.inf, 0.0, float(minimum), float(maximum), False)
    square, cube = _sum_powers(values, mean, 1 / extent)
    is_binary = all(((part == minimum) | (part == maximum)).all() for part in (values[:_PREFIX_ROWS], values))
    stddev, skewness = extent * np.sqrt(square / count), cube / count / (square / count) ** 1.5
    return Moments(count, float(mean), float(stddev), float(skewness), float(minimum), float(maximum), is_binary)


def compute_group_moments(values: Floats, labels: Int32s, group_count: int) -> GroupMoments:
    """Return the moments of `values` by label. A row whose label is -1 is in no group."""
    totals = np.zeros((group_count, 4))
    _add_to_groups(values, labels, totals)
    counts, origins, sums, squares = totals.T
    with np.errstate(all="ignore"):
        means = np.where(sums == 0, origins, (origins * counts + sums) / counts)
        squares = np.maximum(squares - sums * sums / np.maximum(counts, 1), 0)
    return GroupMoments(counts, np.where(counts > 0, means, np.nan), squares)


def count_group_rows(labels: Int32s) -> tuple[Int64s, Int64s]:
    """Return each label's row count and first row."""
    sizes, first_rows = np.zeros((2, max(int(labels.max()) + 1, 1)), np.int64)
    _count_groups(labels, sizes, first_rows)
    return sizes, first_rows


@kernel
def _count_groups(labels: Int32s, sizes: Int64s, first_rows: Int64s) -> None:
    for row in range(len(labels) - 1, -1, -1):
        if labels[row] >= 0:
            sizes[labels[row]] += 1
            first_rows[labels[row]] = row


@kernel
def _sum_powers(values: Floats, mean: float, factor: float) -> tuple[float, float]:
    square = cube = 0.0
    for value in values:
        deviation = (value - mean) * factor
        square += deviation * deviation
        cube += deviation * deviation * deviation
    return square, cube


@kernel
def _add_to_groups(values: Floats, labels: Int32s, totals: Floats) -> None:
    """Accumulate each value minus its group's first value, which avoids catastrophic cancellation."""
    for row in range(len(values)):
        value = values[row]
        if labels[row] >= 0 and value == value:
            group = np.uint32(labels[row])
            if totals[group, 0] == 0:
                totals[group, 1] = value
            value -= totals[group, 1]
            totals[group, 0] += 1
            totals[group, 2] += value
            totals[group, 3] += value * value
