"""Chooses cut points: equal width or frequency, percentiles, natural breaks, Gini impurity or the 3-4-5 rule."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Decimal
from itertools import pairwise
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlglot import exp

from dmql.preprocessing.discretization.bins import Bins, CutPoint, find_roundest_number, round_to_unit
from dmql.statistics.impurity import compute_weighted_purity

MAX_CANDIDATES = 1_000
"""Above this many distinct values, natural breaks and Gini cuts are chosen among quantiles."""

_DISPLAY_DIGITS = 4
_PERCENTILE_RANKS = (1, *range(5, 100, 5), 99)
_MAX_SHIFT = 2
"""A cut point may move by this many percentiles to reach a rounder number."""


def compute_equal_bins(values: NDArray[Any], bin_count: int, method: str) -> Bins:
    """Return bins of equal `width` or `frequency` for the sorted `values`. Equal values share a bin.

    Edges are rounded for display, but never so far that one of `values` changes its bin.
    """
    low, high = _to_decimal(values[0]), _to_decimal(values[-1])
    if low == high:
        return Bins((low, high))
    if method == "width":
        cuts = [low + (high - low) * index / bin_count for index in range(1, bin_count)]
    else:
        cuts = [_to_decimal(values[index]) for index in _find_equal_frequency_splits(values, bin_count)]
    exponent = min(0, ((high - low) / bin_count).adjusted() - _DISPLAY_DIGITS + 2)
    inner = sorted({_round_preserving_rank(cut, values, exponent) for cut in cuts} - {low})
    unit = Decimal(1).scaleb(exponent)
    return Bins((round_to_unit(low, unit, ROUND_FLOOR), *inner, round_to_unit(high, unit, ROUND_CEILING)))


def count_below(values: NDArray[Any], edge: Decimal) -> int:
    # With a scalar of another dtype, NumPy would convert the entire array.
    return int(np.searchsorted(values, float(edge) if values.dtype.kind == "f" else ceil(edge)))


def _find_equal_frequency_splits(values: NDArray[Any], bin_count: int) -> list[int]:
    """Return split indices, each moved to the nearer end of the run of equal values that it would split."""
    length, splits = len(values), set()
    for index in range(1, bin_count):
        target = length * index / bin_count
        value = values[int(target)]
        ends = (int(np.searchsorted(values, value, "left")), int(np.searchsorted(values, value, "right")))
        splits.add(min((abs(end - target), end) for end in ends if 0 < end < length)[1])
    return sorted(splits)


def _round_preserving_rank(cut: Decimal, values: NDArray[Any], max_exponent: int) -> Decimal:
    rank, exponents = count_below(values, cut), range(max_exponent, int(cut.as_tuple().exponent), -1)
    return find_roundest_number(cut, exponents, lambda x: count_below(values, x) == rank, roundings=[ROUND_FLOOR])


def _to_decimal(value: Any) -> Decimal:
    return Decimal(repr(value.item()))


def find_date_cuts(percentiles: Sequence[str]) -> list[CutPoint]:
    """Return about 20 equal-frequency cut points from the 101 `percentiles` of a date."""
    dates = dict.fromkeys(percentiles[rank] for rank in _PERCENTILE_RANKS if percentiles[rank] != percentiles[0])
    return [CutPoint(exp.Literal.string(date.removesuffix(" 00:00:00"))) for date in dates]


def find_percentile_cuts(percentiles: Sequence[Decimal]) -> list[CutPoint]:
    """Return about 20 round, equal-frequency cut points from the 101 `percentiles` of a number."""
    bounds = set()
    for rank in _PERCENTILE_RANKS:
        shift = _MAX_SHIFT if _MAX_SHIFT < rank < 100 - _MAX_SHIFT else 0
        value = percentiles[rank]
        if percentiles.count(value) > 2 * _MAX_SHIFT:
            # This value is frequent enough to justify a cut point on each side of it.
            bounds |= {(value.normalize(), False), (value.normalize(), True)}
        else:
            bounds.add((_round_percentile(value, percentiles[rank - shift], percentiles[rank + shift]), False))
    bounds -= {(percentiles[0], False), (percentiles[-1], True)}
    return [CutPoint.from_decimal(value, is_after) for value, is_after in sorted(bounds)]


def _round_percentile(value: Decimal, low: Decimal, high: Decimal) -> Decimal:
    exponents = range(max(abs(low), abs(high)).adjusted() + 1, int(value.as_tuple().exponent) - 1, -1)
    rounded = find_roundest_number(value, exponents, lambda x: low < x <= high or low == x == high, half_units=True)
    return value if rounded is value else (rounded + 0).normalize()


def find_natural_breaks(counts: Mapping[Decimal, int], cluster_count: int) -> list[Decimal]:
    """Return the cut points that minimize the variance within clusters (Fisher, 1958).

    `counts` has the frequency of each value, in ascending order. A cut point belongs to the higher cluster.
    """
    values = list(counts)
    offsets = np.array([float(value - values[0]) for value in values])
    starts = _find_cluster_starts(offsets, np.array([*counts.values()]), cluster_count)
    return [_round_midpoint(values[start - 1], values[start]) for start in starts]


def _find_cluster_starts(values: NDArray[np.float64], weights: NDArray[np.int64], count: int) -> list[int]:
    """Return the start index of each cluster after the first, by dynamic programming."""
    values = values / (values[-1] or 1)
    # Element [i, j] covers values[i:j].
    weight, total, squares = (
        (prefix := np.concatenate([[0], np.cumsum(weights * values**power)])) - prefix[:, None] for power in range(3)
    )
    errors = np.where(weight > 0, squares - total**2 / np.maximum(weight, 1), np.inf)
    best, backpointers = errors[0], []
    for _ in range(count - 1):
        costs = best[:, None] + errors
        backpointers.append(costs.argmin(axis=0))
        best = costs.min(axis=0)
    starts = [len(values)]
    for pointers in reversed(backpointers):
        starts.insert(0, int(pointers[starts[0]]))
    return starts[:-1]


def _round_midpoint(low: Decimal, high: Decimal) -> Decimal:
    exponent, roundings = max(abs(low), abs(high)).adjusted(), (ROUND_HALF_EVEN, ROUND_CEILING)
    midpoint, exponents = (low + high) / 2, range(exponent, exponent - 20, -1)
    return find_roundest_number(midpoint, exponents, lambda x: low < x <= high, roundings=roundings, default=high)


def find_gini_cuts(values: NDArray[np.float64], classes: NDArray[Any], bin_count: int) -> NDArray[np.float64]:
    """Return the upper bound of each bin but the last. With few distinct values, each value gets a bin.

    Otherwise cuts are added greedily by the decrease in Gini impurity; the lowest cut is taken on a tie.
    """
    bounds = np.unique(values)
    if len(bounds) <= bin_count:
        return bounds[:-1]
    if len(bounds) > MAX_CANDIDATES:
        bounds = np.unique(np.sort(values)[np.linspace(0, len(values) - 1, MAX_CANDIDATES).astype(np.int64)])
    counts = np.zeros((len(bounds) + 1, classes.max() + 1))
    np.add.at(counts, (np.searchsorted(bounds, values) + 1, classes), 1)
    cumulative, cut_indices = counts.cumsum(axis=0), [0, len(bounds)]
    for _ in range(min(bin_count, len(bounds)) - 1):
        gains = np.full(len(cumulative), -np.inf)
        for start, end in pairwise(cut_indices):
            left, total = cumulative[start + 1 : end] - cumulative[start], cumulative[end] - cumulative[start]
            split_purity = compute_weighted_purity(left) + compute_weighted_purity(total - left)
            gains[start + 1 : end] = split_purity - compute_weighted_purity(total)
        insort(cut_indices, int(gains.round(6).argmax()))
    return bounds[np.array(cut_indices[1:-1], np.int64) - 1]


def compute_nested_bins(quantiles: Sequence[Decimal]) -> list[Bins]:
    """Return 3-4-5 bins for evenly spaced `quantiles`, finest first. Each level merges bins of the previous."""
    value, frequency = Counter(quantiles).most_common(1)[0]
    mode = value if 2 * frequency >= len(quantiles) - 1 else None
    others = [quantile for quantile in quantiles if quantile != mode] or [value]
    edges = _apply_three_four_five(others)
    if _compute_max_bin_fraction(edges, others) >= 2 / 3:
        edges = _compute_quartile_edges(others, edges[0], edges[-1])
    if mode is not None:
        edges = [min(edges[0], mode), *edges[1:-1], max(edges[-1], mode)]
    fine = [edge for low, high in pairwise(edges) for edge in _split_range(low, high)[:-1]] + edges[-1:]
    is_integer = all(quantile == int(quantile) for quantile in quantiles)
    fine = [edge for edge in fine if not is_integer or edge in edges or edge == int(edge)]
    middle = min(edges[1:-1], key=lambda edge: abs(2 * bisect_left(others, edge) - len(others)), default=None)
    halves = [edges[0], edges[-1]] if mode is not None or middle is None else [edges[0], middle, edges[-1]]
    return [Bins(cuts, mode, is_scientific=True) for cuts in dict.fromkeys(map(tuple, (fine, edges, halves)))]


def _apply_three_four_five(values: Sequence[Decimal]) -> list[Decimal]:
    """Apply Han and Kamber's rule to the 5th to 95th percentile, and add a bin for each outer tail."""
    tail = (len(values) - 1) // 20
    low, high = values[tail], values[-1 - tail]
    if low == high:
        low, high = values[0], values[-1]
    unit = _compute_unit(high - low or abs(high) or Decimal(1))
    start = round_to_unit(low, unit, ROUND_FLOOR)
    edges = _split_range(start, max(round_to_unit(high, unit, ROUND_CEILING), start + unit))
    if values[0] < edges[0]:
        edges.insert(0, round_to_unit(values[0], max(unit, _compute_unit(edges[0] - values[0])), ROUND_FLOOR))
    if values[-1] > edges[-1]:
        edges.append(round_to_unit(values[-1], max(unit, _compute_unit(values[-1] - edges[-1])), ROUND_CEILING))
    return edges


def _split_range(low: Decimal, high: Decimal) -> list[Decimal]:
    """Split into 3, 4 or 5 equal parts by the units at the leading digit; 7 units split as 2, 3, 2."""
    unit = _compute_unit(high - low)
    units = (high - low) / unit
    if units == 7:
        return [low, low + 2 * unit, low + 5 * unit, high]
    if units != int(units):
        step = unit / 2 if units < 2 else unit
        first = round_to_unit(low, step, ROUND_FLOOR)
        return [low, *(first + step * index for index in range(1, 12) if first + step * index < high), high]
    parts = 3 if units % 3 == 0 else 4 if units in (2, 4, 8) else 5
    return [low + (high - low) * index / parts for index in range(parts + 1)]


def _compute_quartile_edges(values: Sequence[Decimal], low: Decimal, high: Decimal) -> list[Decimal]:
    """Return the roundest number within five percentiles of each quartile, with `low` and `high`."""
    exponent = (high - low).adjusted()

    def round_quartile(quarter: int) -> Decimal:
        lower, target, upper = (values[(len(values) - 1) * (25 * quarter + shift) // 100] for shift in (-5, 0, 5))
        exponents = range(exponent, exponent - 18, -1)
        return find_roundest_number(target, exponents, lambda x: lower <= x <= upper, half_units=True)

    return sorted({low, high, *(edge for edge in map(round_quartile, (1, 2, 3)) if edge > values[0])})


def _compute_max_bin_fraction(edges: Sequence[Decimal], values: Sequence[Decimal]) -> float:
    offsets = [0, *(bisect_left(values, edge) for edge in edges[1:-1]), len(values)]
    return max(end - start for start, end in pairwise(offsets)) / len(values)


def _compute_unit(width: Decimal) -> Decimal:
    """Return the power of ten of the leading digit of `width`."""
    return Decimal(1).scaleb(width.adjusted())
