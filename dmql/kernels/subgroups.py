"""Refines subgroup descriptions by one condition at a time, and filters redundant subgroups by their row bitmaps.

Descriptions that differ only in the bounds of their last range share one pass over the cells. It fills a histogram by
the bins of that attribute and of the later ones; each description's totals are a difference of prefix sums.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dmql.common.array_types import Bitmaps, Bytes, Flags, Floats, Int32s, Int64s, UInt32s
from dmql.kernels.jit import atomic_load, count_bits, inlined, kernel, subroutine

ROWS, TOTAL, SQUARES, EXCESS = range(4)
"""A cell's measures: row count, target sum, squared deviations from the baseline, and excess over it."""
MIN_Z_SCORE = 3
MIN_CONTRIBUTION = 0.1

type _MeasurePairs = NDArray[np.complex128]
"""Each element holds two measures, so that one addition sums both: ROWS and TOTAL, or SQUARES and EXCESS."""

_MEASURE_COUNT, _MAX_BINS = 4, 256
_TOLERANCE = 1e-9


class BinnedCells(NamedTuple):
    """Cell c has the bin `bins[a, c]` of attribute a, and the statistics `measures[c]`."""

    bins: Bytes
    measures: Floats
    offsets: Int64s
    """The bins of attribute a start at index `offsets[a]` of a histogram."""

    def select_attributes(self, indices: Int64s) -> BinnedCells:
        return BinnedCells(self.bins[indices], self.measures, np.cumsum([0, *np.diff(self.offsets)[indices]]))


class BinRanges(NamedTuple):
    """Condition r holds for the bins from `lows[r]` up to `highs[r]` of the attribute `attributes[r]`."""

    attributes: Int64s
    lows: Int64s
    highs: Int64s
    sides: Int64s
    """-1 for a lower bound and 1 for an upper bound, the only two conditions that may share an attribute."""


class SubgroupLevel(NamedTuple):
    conditions: Int32s
    """Has shape (descriptions, length), ascending within a row and from row to row."""
    measures: Floats
    """In the last level, SQUARES and EXCESS are 0, since only a parent needs them."""


class SubgroupCriteria(NamedTuple):
    row_count: float
    baseline: float
    min_count: float
    min_quality: float
    tolerance: float
    is_last_level: bool


class _RefineBuffers(NamedTuple):
    members: UInt32s
    """Two lists of cell indices."""
    segments: Int64s
    """For each bin of the group's attribute, the number of the group's range bounds at or below it."""
    measures: _MeasurePairs
    """Indexed by cell and pair."""
    table: _MeasurePairs
    """The histograms, indexed by pair, segment and bin. Each element is a sum over all preceding bins."""
    prefix_sums: _MeasurePairs
    """One description's sums over the preceding bins, indexed by pair and bin."""
    bounds: UInt32s
    """For each condition, the indices of its first bin and of the bin after its last in a histogram."""
    subsets: Int64s
    """For each condition of a parent, the row of the latest child without that condition, or -1."""


def refine_subgroups(
    cells: BinnedCells,
    ranges: BinRanges,
    criteria: SubgroupCriteria,
    parents: SubgroupLevel,
    first: int,
    end: int,
    stop_flag: Int64s,
) -> tuple[SubgroupLevel, Flags]:
    """Return the children of `parents[first:end]`, and whether each has `min_quality` and no redundant condition."""
    bin_count, capacity = int(cells.offsets[-1]), (end - first) * len(ranges.lows) + 1
    members, segments = np.empty((2, len(cells.measures)), np.uint32), np.empty(_MAX_BINS + 1, np.int64)
    shape = 1 if criteria.is_last_level else 2, min(2 * (end - first), _MAX_BINS + 1), bin_count + 1
    table, sums = np.empty(shape, np.complex128), np.zeros((2, bin_count + 1), np.complex128)
    bounds = (cells.offsets[ranges.attributes] + np.stack([ranges.lows, ranges.highs])).astype(np.uint32)
    subsets = np.empty(parents.conditions.shape[1], np.int64)
    buffers = _RefineBuffers(members, segments, cells.measures.view(np.complex128), table, sums, bounds, subsets)
    conditions = np.empty((capacity, parents.conditions.shape[1] + 1), np.int32)
    children = SubgroupLevel(conditions, np.empty((capacity, _MEASURE_COUNT)))
    is_valid = np.empty(capacity, np.bool_)
    count = _refine_range(cells, ranges, criteria, parents, first, end, buffers, children, is_valid, stop_flag)
    return SubgroupLevel(children.conditions[:count].copy(), children.measures[:count].copy()), is_valid[:count].copy()


@kernel
def _refine_range(
    cells: BinnedCells,
    ranges: BinRanges,
    criteria: SubgroupCriteria,
    parents: SubgroupLevel,
    first: int,
    end: int,
    buffers: _RefineBuffers,
    children: SubgroupLevel,
    is_valid: Flags,
    stop_flag: Int64s,
) -> int:
    conditions, start, count, size = parents.conditions, first, 0, 0
    while start < end and not atomic_load(stop_flag):
        if start == first or not _has_same_prefix(conditions, start - 1, start):
            size = _list_members(cells, ranges, conditions[start][:-1], buffers.members[0])
        attribute, stop = _get_last_range(cells, ranges, conditions[start])[0], start
        for index in range(len(buffers.segments)):
            buffers.segments[index] = 0
        while stop < end and _has_same_prefix(conditions, start, stop):
            other, low, high = _get_last_range(cells, ranges, conditions[stop])
            if other != attribute:
                break
            buffers.segments[low], buffers.segments[high], stop = 1, 1, stop + 1
        _fill_histograms(cells, attribute, size, buffers)
        for parent in range(start, stop):
            _fill_prefix_sums(cells, ranges, conditions[parent], buffers)
            count = _add_children(cells, ranges, criteria, parents, parent, buffers, children, is_valid, count)
        start = stop
    return count


@inlined
def _has_same_prefix(conditions: Int32s, left: int, right: int) -> bool:
    """Return whether two descriptions differ at most in their last condition."""
    is_equal = True
    for index in range(conditions.shape[1] - 1):
        is_equal &= conditions[left, index] == conditions[right, index]
    return is_equal


@inlined
def _get_last_range(cells: BinnedCells, ranges: BinRanges, description: Int32s) -> tuple[int, int, int]:
    """Return the attribute and bin range of the last condition, or all of attribute 0 if there is none."""
    if not len(description):
        return 0, 0, cells.offsets[1]
    return ranges.attributes[description[-1]], ranges.lows[description[-1]], ranges.highs[description[-1]]


@subroutine
def _list_members(cells: BinnedCells, ranges: BinRanges, description: Int32s, members: UInt32s) -> int:
    size = len(members)
    for cell in range(size):
        members[cell] = cell
    for condition in description:
        bins, low, high = cells.bins[ranges.attributes[condition]], ranges.lows[condition], ranges.highs[condition]
        previous, size = members[:size], 0
        for cell in previous:
            members[np.uint64(size)] = cell
            size += (low <= bins[cell]) & (bins[cell] < high)
    return size


@subroutine
def _fill_histograms(cells: BinnedCells, attribute: int, size: int, buffers: _RefineBuffers) -> None:
    """Fill `table[s]` with the totals of the cells from the first to the s-th bound marked in `segments`."""
    segments, bins, selected, count = buffers.segments, cells.bins[attribute], buffers.members[1], 0
    for index in range(1, len(segments)):
        segments[index] += segments[index - 1]
    last, first = segments[-1], cells.offsets[attribute]
    for cell in buffers.members[0][:size]:
        selected[np.uint64(count)] = cell
        count += (segments[bins[cell]] > 0) & (segments[bins[cell]] < last)
    for pair in range(len(buffers.table)):
        table = buffers.table[pair]
        for segment in range(last):
            for index in range(np.uint64(first), np.uint64(table.shape[1])):
                table[np.uint64(segment), index] = 0
        for cell in selected[:count]:
            histogram, value = table[np.uint64(segments[bins[cell]])], buffers.measures[cell, np.uint64(pair)]
            for later in range(np.uint64(attribute), np.uint64(len(cells.bins))):
                histogram[np.uint64(cells.offsets[later] + cells.bins[later, cell] + 1)] += value
        for segment in range(1, last):
            totals, previous, running = table[segment][first:], table[segment - 1][first:], 0j
            for index in range(len(totals)):
                running += totals[index]
                totals[index] = running + previous[index]


@subroutine
def _fill_prefix_sums(cells: BinnedCells, ranges: BinRanges, description: Int32s, buffers: _RefineBuffers) -> None:
    attribute, low, high = _get_last_range(cells, ranges, description)
    first = cells.offsets[attribute]
    for pair in range(len(buffers.table)):
        table, sums = buffers.table[pair], buffers.prefix_sums[pair][first:]
        lower, upper = table[buffers.segments[low] - 1][first:], table[buffers.segments[high] - 1][first:]
        for index in range(len(sums)):
            sums[index] = upper[index] - lower[index]


@subroutine
def _add_children(
    cells: BinnedCells,
    ranges: BinRanges,
    criteria: SubgroupCriteria,
    parents: SubgroupLevel,
    parent: int,
    buffers: _RefineBuffers,
    children: SubgroupLevel,
    is_valid: Flags,
    count: int,
) -> int:
    description, parent_stats = parents.conditions[parent], _get_stats(criteria, parents.measures[parent])
    length, sums, spreads = len(description), buffers.prefix_sums[0], buffers.prefix_sums[1]
    last = description[-1] if length else -1
    attribute = ranges.attributes[last] if length else -1
    min_bound = (criteria.min_quality - criteria.tolerance) * criteria.row_count
    for index in range(length):
        buffers.subsets[index] = -1
    for added in range(np.uint64(last + 1), np.uint64(len(ranges.lows))):
        low, high = buffers.bounds[0, added], buffers.bounds[1, added]
        rows, total = sums[high].real - sums[low].real, sums[high].imag - sums[low].imag
        valid = total - rows * criteria.baseline > criteria.min_quality * criteria.row_count
        valid &= (length == 0) | _is_significant(criteria, rows, total, parent_stats)
        expandable = not criteria.is_last_level and spreads[high].imag - spreads[low].imag > min_bound
        if not (valid | expandable) or rows < criteria.min_count:
            continue
        if ranges.attributes[added] == attribute and not ranges.sides[last] < 0 < ranges.sides[added]:
            continue
        child = children.conditions[count]
        for index in range(length):
            child[index] = description[index]
        child[length] = added
        # In reverse, since a later condition more often fails to contribute.
        for index in range(length - 1, -1, -1):
            if valid:
                row = buffers.subsets[index] = _find_parent(parents.conditions, child, index, buffers.subsets[index])
                valid = _is_significant(criteria, rows, total, _get_stats(criteria, parents.measures[row]))
        measures, spread = children.measures[count], spreads[high] - spreads[low]
        measures[ROWS], measures[TOTAL], measures[SQUARES], measures[EXCESS] = rows, total, spread.real, spread.imag
        is_valid[count] = valid
        count += valid | expandable
    return count


@inlined
def _get_stats(criteria: SubgroupCriteria, measures: Floats) -> tuple[float, float, float]:
    """Return a description's row count, its mean, and the variance of that mean."""
    mean = measures[TOTAL] / measures[ROWS]
    return measures[ROWS], mean, (measures[SQUARES] / measures[ROWS] - (mean - criteria.baseline) ** 2) / measures[ROWS]


@inlined
def _is_significant(criteria: SubgroupCriteria, rows: float, total: float, parent: tuple[float, float, float]) -> bool:
    """Return whether a condition raises the `parent` mean by MIN_Z_SCORE and by MIN_CONTRIBUTION of the gain.

    Both sides of each test are multiplied by `rows`, since division is slow.
    """
    parent_rows, parent_mean, parent_variance = parent
    critical = MIN_Z_SCORE**2 * parent_variance * (parent_rows - rows) * rows
    gain, min_gain = total - rows * parent_mean, MIN_CONTRIBUTION * (total - rows * criteria.baseline)
    return bool((gain > min_gain - criteria.tolerance * rows) & (gain * gain >= critical * (1 - 1e-9)))


@inlined
def _find_parent(conditions: Int32s, description: Int32s, omitted: int, previous: int) -> int:
    """Return the row of `conditions` that equals `description` without its condition at index `omitted`.

    Unless `previous` is -1, that row differs only by a lower last condition, which bounds the distance from it.
    """
    low, high = 0, len(conditions) - 1
    if previous >= 0:
        low, high = min(previous + 1, high), min(previous + description[-1] - conditions[previous, -1], high)
    while low < high:
        middle, difference = (low + high) >> 1, 0
        for index in range(conditions.shape[1]):
            if not difference:
                difference = conditions[middle, index] - description[index + (index >= omitted)]
        low, high = (middle + 1, high) if difference < 0 else (low, middle)
    return low


class ConditionBitmaps(NamedTuple):
    """A bit in the words from `starts[d]` up to `starts[d + 1]` represents 2**d rows. Bit 0 is the lowest."""

    conditions: Bitmaps
    """Has shape (conditions, words)."""
    starts: Int64s
    excesses: Floats
    """For each bit, the target sum of its rows minus their baseline sum."""


class SubgroupCandidates(NamedTuple):
    conditions: Int32s
    """Has shape (candidates, length), padded with -1."""
    sizes: Floats
    gains: Floats
    """Each candidate's mean minus the baseline."""


@kernel
def select_diverse(
    bits: ConditionBitmaps,
    candidates: SubgroupCandidates,
    overlap: float,
    margin: float,
    covers: Bitmaps,
    output: Int64s,
    stop_flag: Int64s,
) -> int:
    """Fill `output` with the first candidates that no earlier one makes redundant, and return their count.

    A candidate is redundant if its Jaccard index with another exceeds `overlap`, or if its gain is not higher by the
    fraction `margin` and halves without the other's rows. `covers` has one row per output.
    """
    count = last_match = 0
    for candidate in range(len(candidates.sizes)):
        if count == len(output) or atomic_load(stop_flag):
            break
        cover = covers[count]
        for index in range(candidates.conditions.shape[1]):
            if candidates.conditions[candidate, index] >= 0:
                bitmap = bits.conditions[candidates.conditions[candidate, index]]
                for word in range(len(cover)):
                    cover[word] = bitmap[word] & cover[word] if index else bitmap[word]
        is_new = True
        for step in range(count):
            # Start with the subgroup that made the previous candidate redundant.
            other = (last_match + step) % count
            if _is_redundant(bits, candidates, candidate, output[other], cover, covers[other], overlap, margin):
                is_new, last_match = False, other
                break
        if is_new:
            output[count] = candidate
            count += 1
    return count


@subroutine
def _is_redundant(
    bits: ConditionBitmaps,
    candidates: SubgroupCandidates,
    candidate: int,
    selected: int,
    cover: Bitmaps,
    other: Bitmaps,
    overlap: float,
    margin: float,
) -> bool:
    size, gain = candidates.sizes[candidate], candidates.gains[candidate]
    common = 0
    for exponent in range(len(bits.starts) - 1):
        bit_count = 0
        for word in range(np.uint64(bits.starts[exponent]), np.uint64(bits.starts[exponent + 1])):
            bit_count += count_bits(cover[word] & other[word])
        common += bit_count << exponent
    if common > (size + candidates.sizes[selected] - common) * overlap * (1 + 1e-14):
        return True
    if common == 0 or candidates.gains[selected] < gain * (1 - margin - _TOLERANCE):
        return False
    excess = 0.0
    for word in range(len(cover)):
        rest = cover[word] & ~other[word]
        while rest:
            low_mask = rest - np.uint64(1)
            excess += bits.excesses[64 * word + count_bits(low_mask & ~rest)]
            rest &= low_mask
    return bool(common == size or 2 * excess < (size - common) * gain * (1 - _TOLERANCE))
