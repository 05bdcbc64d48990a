"""Derives every statistic of an attribute, for all groups at once, from the count of each value in each group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dmql.backend.columns import ColumnType
from dmql.common.array_types import Flags, Floats, Int64s
from dmql.common.arrays import to_arrow, to_floats, to_numpy
from dmql.logical.options import BoundOptions
from dmql.mining.summary.spec import INTERPOLATE, UNBIASED
from dmql.statistics.quantiles import Quartiles, compute_nearest_rank

NUMERIC_STATISTICS = ("mean", "median", "midrange", "min", "q1", "q3", "max", "iqr", "variance", "stddev", "outliers")
GROUP_COLUMN = "group_index"

_DATE_STATISTICS = ("iqr", "stddev", "outliers")
_CHUNK_ROWS = 65_536


@dataclass(frozen=True)
class ValueFrequencies:
    """Value counts by group. The distinct values of group g are `values[offsets[g] : offsets[g + 1]]`."""

    offsets: Int64s
    values: pa.Array
    counts: Int64s
    numbers: Floats | None
    """The values as floats, ascending within a group. Dates are in days; it is None for text."""

    @classmethod
    def from_counts(cls, rows: pa.Table, group_count: int) -> ValueFrequencies:
        """Convert sorted `rows` of `value`, `count` and, where they apply, `GROUP_COLUMN` and `amount`."""
        offsets = np.array([0, rows.num_rows])
        if GROUP_COLUMN in rows.column_names:
            offsets = _compute_offsets(to_numpy(rows[GROUP_COLUMN]), group_count)
        numbers = to_floats(rows["amount"]) if "amount" in rows.column_names else None
        return cls(offsets, rows["value"].combine_chunks(), to_numpy(rows["count"]), numbers)

    def get_group(self, index: int) -> ValueFrequencies:
        start, end = self.offsets[index : index + 2].tolist()
        numbers = None if self.numbers is None else self.numbers[start:end]
        return ValueFrequencies(np.array([0, end - start]), self.values[start:end], self.counts[start:end], numbers)

    @cached_property
    def non_empty(self) -> Flags:
        """Whether each group has at least one value."""
        return np.diff(self.offsets) > 0

    @cached_property
    def starts(self) -> Int64s:
        """The start offset of each non-empty group."""
        return self.offsets[:-1][self.non_empty]

    @cached_property
    def ends(self) -> Int64s:
        return self.offsets[1:][self.non_empty]

    def repeat_by_group(self, by_group: NDArray[Any]) -> NDArray[Any]:
        """Repeat each non-empty group's element of `by_group`, so that the result broadcasts against the values."""
        return by_group if len(by_group) == 1 else np.repeat(by_group, self.ends - self.starts)

    def pad_with_zeros(self, by_group: NDArray[Any]) -> NDArray[Any]:
        """Expand `by_group` from the non-empty groups to all groups."""
        padded = np.zeros(len(self.non_empty), by_group.dtype)
        padded[self.non_empty] = by_group
        return padded

    def pad_with_nulls(self, by_group: NDArray[Any], is_valid: Flags | None = None) -> pa.Array:
        mask = self.non_empty if is_valid is None else self.pad_with_zeros(is_valid)
        return to_arrow(self.pad_with_zeros(by_group), mask)


@dataclass(frozen=True)
class RowPartition:
    """Raw rows, partitioned by group."""

    order: Int64s | None
    offsets: Int64s

    @classmethod
    def from_rows(cls, rows: pa.Table, group_count: int) -> RowPartition:
        if GROUP_COLUMN not in rows.column_names:
            return cls(None, np.array([0, rows.num_rows]))
        # NumPy uses radix sort for 8-bit and 16-bit integers.
        group_ids = to_numpy(rows[GROUP_COLUMN]).astype(np.min_scalar_type(group_count))
        return cls(np.argsort(group_ids, kind="stable"), _compute_offsets(group_ids, group_count))

    def split_into_chunks(self) -> list[RowPartition]:
        """Split into runs of complete groups that fit the CPU cache, unless a single group is too large."""
        if self.order is None:
            return [self]
        cuts = np.searchsorted(self.offsets, np.arange(0, self.offsets[-1], _CHUNK_ROWS))
        bounds = np.union1d(cuts, [0, len(self.offsets) - 1])
        runs = (self.offsets[first : last + 1] for first, last in pairwise(bounds))
        return [RowPartition(self.order[run[0] : run[-1]], run - run[0]) for run in runs] or [self]


def make_sort_counter(column: pa.ChunkedArray) -> Callable[[RowPartition], ValueFrequencies]:
    """Return a function that counts the values of `column` in a chunk. Call it once per chunk."""
    values = to_numpy(column)
    is_valid = np.isfinite(values)
    if column.null_count:
        is_valid &= to_numpy(column.is_valid().cast(pa.uint8())).view(np.bool_)
    is_complete = is_valid.all()

    def count_chunk(chunk: RowPartition) -> ValueFrequencies:
        selected, offsets = values if chunk.order is None else values.take(chunk.order), chunk.offsets
        if not is_complete:
            mask = is_valid if chunk.order is None else is_valid.take(chunk.order)
            selected, offsets = selected[mask], offsets - np.searchsorted(np.flatnonzero(~mask), offsets)
        return _count_by_sorting(selected, offsets)

    return count_chunk


def _count_by_sorting(values: NDArray[Any], offsets: Int64s) -> ValueFrequencies:
    for first, last in pairwise(offsets.tolist()):
        values[first:last].sort()
    is_new = np.ones(len(values) + 1, np.bool_)
    np.not_equal(values[1:], values[:-1], out=is_new[1:-1])
    is_new[offsets] = True
    starts = np.flatnonzero(is_new)
    distinct = values if len(starts) > len(values) else values.take(starts[:-1])
    distinct += distinct.dtype.type(0)  # Normalizes -0.0 to 0.0.
    numbers = distinct.astype(np.float64, copy=False)
    return ValueFrequencies(np.searchsorted(starts, offsets), to_arrow(distinct), np.diff(starts), numbers)


def _compute_offsets(group_ids: NDArray[Any], group_count: int) -> Int64s:
    return np.concatenate([[0], np.cumsum(np.bincount(group_ids, minlength=group_count))])


@dataclass(frozen=True)
class GroupStatistics:
    """The statistics of one attribute. Each array has one element per group."""

    counts: Int64s
    distinct: Int64s
    modes: pa.LargeListArray
    mode_counts: pa.Array
    numeric: dict[str, pa.Array]
    """The NUMERIC_STATISTICS that apply to the attribute's type."""
    dates: dict[str, pa.Array]
    """The `min`, `median` and `max` of a date attribute."""
    histograms: dict[str, pa.Array] = field(default_factory=dict)
    """The lists of `compute_group_histograms`, if they are requested."""

    def slice_groups(self, start: int, length: int) -> GroupStatistics:
        return _combine_fields([self], lambda arrays: arrays[0][start : start + length])


def concatenate_statistics(chunks: Sequence[GroupStatistics]) -> GroupStatistics:
    def concatenate_arrays(arrays: list[Any]) -> Any:
        return pa.concat_arrays(arrays) if isinstance(arrays[0], pa.Array) else np.concatenate(arrays)

    return _combine_fields(chunks, concatenate_arrays)


def _combine_fields(chunks: Sequence[GroupStatistics], combine: Callable[[list[Any]], Any]) -> GroupStatistics:
    def combine_field(name: str) -> Any:
        values = [getattr(chunk, name) for chunk in chunks]
        if isinstance(values[0], dict):
            return {key: combine([mapping[key] for mapping in values]) for key in values[0]}
        return combine(values)

    return GroupStatistics(*(combine_field(member.name) for member in fields(GroupStatistics)))


def compute_statistics(frequencies: ValueFrequencies, dtype: ColumnType, options: BoundOptions) -> GroupStatistics:
    counts = np.add.reduceat(frequencies.counts, frequencies.starts)
    numeric, dates = {}, {}
    if (numbers := frequencies.numbers) is not None:
        cumulative = np.cumsum(frequencies.counts)

        def locate_ranks(ranks: Int64s) -> Int64s:
            """Return the index of each non-empty group's value at `ranks`."""
            return np.searchsorted(cumulative, cumulative[frequencies.ends - 1] - counts + ranks, side="right")

        with np.errstate(all="ignore"):
            quartiles = Quartiles.from_ranks(counts, lambda ranks: numbers[locate_ranks(ranks)], options[INTERPOLATE])
            results = _compute_numeric_statistics(frequencies, numbers, counts, quartiles, options[UNBIASED])
        names = _DATE_STATISTICS if dtype.is_date else ("mean",) if dtype.is_boolean else NUMERIC_STATISTICS
        numeric = {name: frequencies.pad_with_nulls(results[name], ~np.isnan(results[name])) for name in names}
        if dtype.is_date:
            median = locate_ranks(compute_nearest_rank(counts, 2))
            for name, indices in (("min", frequencies.starts), ("median", median), ("max", frequencies.ends - 1)):
                dates[name] = frequencies.values.take(frequencies.pad_with_nulls(indices))
    distinct_counts, modes = np.diff(frequencies.offsets), _compute_modes(frequencies)
    return GroupStatistics(frequencies.pad_with_zeros(counts), distinct_counts, *modes, numeric, dates)


def _compute_numeric_statistics(
    frequencies: ValueFrequencies, numbers: Floats, counts: Int64s, quartiles: Quartiles, unbiased: bool
) -> dict[str, NDArray[Any]]:
    minima, maxima = numbers[frequencies.starts], numbers[frequencies.ends - 1]
    terms = numbers * frequencies.counts
    # Clip the mean, so that rounding cannot give a constant attribute a nonzero variance.
    mean = np.clip(np.add.reduceat(terms, frequencies.starts) / counts, minima, maxima)
    np.subtract(numbers, frequencies.repeat_by_group(mean), out=terms)
    terms *= terms
    terms *= frequencies.counts
    variance = np.add.reduceat(terms, frequencies.starts) / (counts - unbiased)
    low, high = map(frequencies.repeat_by_group, quartiles.compute_fences())
    outliers = np.flatnonzero((numbers < low) | (numbers > high))
    group_ids = np.searchsorted(frequencies.ends, outliers, side="right")
    return {
        "mean": mean,
        "median": quartiles.median,
        "midrange": minima / 2 + maxima / 2,
        "min": minima,
        "q1": quartiles.q1,
        "q3": quartiles.q3,
        "max": maxima,
        "iqr": quartiles.iqr,
        "variance": variance,
        "stddev": np.sqrt(variance),
        "outliers": np.bincount(group_ids, frequencies.counts[outliers], len(counts)).astype(np.int64),
    }


def _compute_modes(frequencies: ValueFrequencies) -> tuple[pa.LargeListArray, pa.Array]:
    """Return each group's modes in ascending order, and their count. A mode must occur at least twice."""
    max_counts = np.maximum.reduceat(frequencies.counts, frequencies.starts)
    indices = np.flatnonzero(frequencies.counts == frequencies.repeat_by_group(np.maximum(max_counts, 2)))
    offsets = np.searchsorted(indices, frequencies.offsets)
    values = frequencies.values.take(to_arrow(indices))
    if frequencies.numbers is None:
        group_ids = to_arrow(np.repeat(np.arange(len(offsets) - 1), np.diff(offsets)))
        keys = pa.Table.from_arrays([group_ids, values], ["group", "value"])
        values = values.take(pc.sort_indices(keys, [("group", "ascending"), ("value", "ascending")]))
    mode_counts = frequencies.pad_with_nulls(max_counts, max_counts > 1)
    return pa.LargeListArray.from_arrays(to_arrow(offsets), values), mode_counts
