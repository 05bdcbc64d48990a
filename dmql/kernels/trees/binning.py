"""Bins the attributes of a decision tree into small integer codes. Code 0 is a missing value."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dmql.common.array_types import Flags, Floats, Int64s, UInt16s, UInt32s
from dmql.common.cardinality import is_high_cardinality
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.jit import inlined, kernel, prefetch
from dmql.kernels.trees.row_draws import RowDraws

MAX_EXACT_ROWS = 50_000
"""Up to this row count, every distinct number has its own code, so every threshold is tried."""

_BIN_COUNT = 256
_BLOCK_ROWS = 512
_MAX_CELLS = 16_384
_PREFETCH_DISTANCE = 24
_JOB_ROWS = 250_000
_SAMPLE_ROWS = 16_384


class BinnedColumns(NamedTuple):
    codes: UInt16s
    """Has shape (attributes, rows)."""
    by_row: UInt16s
    """The transpose of `codes`, which only histograms need. It has no columns until `add_transpose`."""
    is_category: Flags
    needs_validation: Flags
    """Whether the attribute is a high-cardinality category."""
    starts: Int64s
    """Attribute `a` has `starts[a + 1] - starts[a]` codes."""
    values: Floats
    """`values[starts[a] + code]` is the upper bound of that bin, which is always a value from the data."""


class _BinIndex(NamedTuple):
    """An equal-width grid over the bin bounds, which narrows the binary search for a value's bin."""

    origin: float
    scale: float
    offsets: UInt16s
    """For each cell, the number of bounds in earlier cells."""
    step: int
    """A power of two that exceeds half of the maximum number of bounds in a cell."""
    bounds: Floats
    """The ascending bounds, padded with enough infinities for any step."""


def bin_columns(
    attributes: Sequence[NDArray[Any]], row_count: int, pool: ThreadPool, draws: RowDraws | None = None
) -> BinnedColumns:
    """Bin `attributes`. Each holds floats with NaN for missing, or category codes with -1 for missing.

    Beyond MAX_EXACT_ROWS, `draws` is required, and selects the rows that give the bounds.
    """
    codes = np.empty((len(attributes), row_count), np.uint16)
    is_exact = draws is None
    sample = None if draws is None else np.flatnonzero(draws < _SAMPLE_ROWS / row_count)

    def encode_column(index: int) -> Floats:
        values = attributes[index]
        if values.dtype.kind != "f":
            np.add(values, 1, out=codes[index], casting="unsafe")
            return np.zeros(int(codes[index].max()) + 1)
        bounds = np.unique(values[~np.isnan(values)]) if sample is None else _find_bounds(values, sample)
        _find_bins(np.ascontiguousarray(values), _build_index(bounds[:-1] + 0.0), codes[index])
        return np.concatenate([[-np.inf], bounds])

    values = list(map(encode_column, range(len(codes)))) if is_exact else pool.map(encode_column, range(len(codes)))
    is_category = np.array([column.dtype.kind != "f" for column in attributes], np.bool_)
    starts = np.cumsum([0, *map(len, values)], dtype=np.int64)
    needs_validation = is_category & np.array([is_high_cardinality(len(bins) - 1, row_count) for bins in values], bool)
    by_row = np.empty((row_count, 0), np.uint16)
    return BinnedColumns(codes, by_row, is_category, needs_validation, starts, np.concatenate([np.empty(0), *values]))


def add_transpose(columns: BinnedColumns, pool: ThreadPool) -> BinnedColumns:
    by_row = np.empty(columns.codes.shape[::-1], np.uint16)
    pool.map_ranges(lambda first, end: _transpose_codes(columns.codes, first, end, by_row), len(by_row), _JOB_ROWS)
    return columns._replace(by_row=by_row)


def _find_bounds(values: Floats, sample: Int64s) -> Floats:
    """Return quantiles, half of the rows and half of the distinct values, so a frequent value wastes few bins."""
    observed = np.sort(values.take(sample))
    observed = observed[: np.searchsorted(observed, np.nan)]
    if len(observed) < _SAMPLE_ROWS // 16 or observed[0] == observed[-1]:
        observed = np.sort(values[~np.isnan(values)])
    distinct = np.unique(observed)
    if len(distinct) < _BIN_COUNT - 1:
        # The sample may have missed rare values; the last bin must not hide those above it.
        return np.union1d(distinct, [np.fmin.reduce(values), np.fmax.reduce(values)] if len(observed) else [])
    quantiles = np.linspace(0, 1, _BIN_COUNT)
    by_row, by_value = quantiles[::2] * (len(observed) - 1), quantiles[1::2] * (len(distinct) - 1)
    return np.union1d(observed.take(by_row.astype(int)), distinct.take(by_value.astype(int)))


def _build_index(bounds: Floats) -> _BinIndex:
    origin, last = bounds[[0, -1]].tolist() if len(bounds) else (0.0, 0.0)
    cells = min(64 * len(bounds), _MAX_CELLS)
    grid = _BinIndex(origin, cells / (last - origin or 1.0), np.zeros(cells + 1, np.uint16), 0, bounds)
    step = 1 << max(_fill_grid(grid).bit_length(), 1) >> 1
    return grid._replace(step=step, bounds=np.append(bounds, np.full(2 * step, np.inf)))


@inlined
def _get_cell(grid: _BinIndex, value: float) -> np.int32:
    position = (value - grid.origin) * grid.scale
    return np.int32(min(position if position > 0 else 0.0, len(grid.offsets) - 1.0))


@kernel
def _fill_grid(grid: _BinIndex) -> int:
    """Fill `grid.offsets`, and return the maximum number of bounds in a cell."""
    for bound in grid.bounds:
        grid.offsets[_get_cell(grid, bound)] += 1
    total = max_count = 0
    for cell in range(len(grid.offsets)):
        count = int(grid.offsets[cell])
        grid.offsets[cell], total, max_count = total, total + count, max(max_count, count)
    return max_count


@kernel
def _find_bins(values: Floats, grid: _BinIndex, codes: UInt16s) -> None:
    """Write the bin of each value to `codes`, running each binary search step on a block of rows."""
    for start in range(0, len(values), _BLOCK_ROWS):
        block, bins = values[start : start + _BLOCK_ROWS], codes[start : start + _BLOCK_ROWS]
        for row in range(len(block)):
            bins[row] = _get_cell(grid, block[row])
        pivots = grid.bounds[grid.step - 1 :]
        for row in range(len(block)):
            code = grid.offsets[bins[row]]
            bins[row] = code + _get_step(pivots[code], block[row], grid.step)
        step = grid.step >> 1
        while step:
            pivots = grid.bounds[step - 1 :]
            for row in range(len(block)):
                bins[row] += _get_step(pivots[bins[row]], block[row], step)
            step >>= 1
        for row in range(len(block)):
            bins[row] = bins[row] + 1 if block[row] == block[row] else 0


@inlined
def _get_step(pivot: float, value: float, step: int) -> np.int64:
    """Return `step` if `value` exceeds `pivot`, else 0. A comparison would compile to an unpredictable branch."""
    return step & (np.float64(pivot - value).view(np.int64) >> 63)


@kernel
def _transpose_codes(codes: UInt16s, first: int, end: int, by_row: UInt16s) -> None:
    for start in range(first, end, _BLOCK_ROWS):
        block = by_row[start : min(start + _BLOCK_ROWS, end)]
        for attribute in range(len(codes)):
            column = codes[attribute][start:]
            for row in range(len(block)):
                block[row, attribute] = column[row]


@inlined
def prefetch_row(by_row: UInt16s, row_ids: UInt32s, entry: int, first: int, end: int) -> None:
    """Prefetch the attributes from `first` up to `end` of the row _PREFETCH_DISTANCE after `entry`."""
    start = np.int64(row_ids[np.uint64(min(entry + _PREFETCH_DISTANCE, len(row_ids) - 1))]) * by_row.shape[1]
    prefetch(by_row, start + first)
    prefetch(by_row, start + end - 1)
