"""Assigns a cell ID to each row, and aggregates the count, sum, minimum and maximum of each cell."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmql.common.array_types import Int32s, Int64s
from dmql.kernels.jit import kernel

SUM, MIN, MAX = range(3)
type NumericArray = NDArray[Any]

_BLOCK_ROWS = 1024
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@kernel
def add_code_offsets(cells: Int64s, codes: NumericArray, first_code: int, offsets: Int64s) -> None:
    for row in range(len(cells)):
        cells[row] += offsets[np.uint64(np.int64(codes[row]) - first_code)]


@kernel
def add_bin_offsets(cells: Int64s, values: NumericArray, edges: NumericArray, offsets: Int64s) -> None:
    """Add each edge's offset to the cells of the rows that are not below the edge. NaN is below none."""
    for start in range(0, len(cells), _BLOCK_ROWS):
        cell_block, value_block = cells[start : start + _BLOCK_ROWS], values[start : start + _BLOCK_ROWS]
        for index in range(len(edges)):
            edge, offset = edges[index], offsets[index]
            for row in range(len(cell_block)):
                cell_block[row] += 0 if value_block[row] < edge else offset


@kernel
def add_rounded_bits(cells: Int64s, values: NumericArray, dropped_bits: int, stride: int) -> bool:
    """Add `stride` times the leading bits of each float (Veltkamp's split); non-finite values count as infinity.
    Return False if a value is too large or too small for an exact split.
    """
    factor, inexact = float((1 << dropped_bits) + 1), 0
    for row in range(len(cells)):
        value = values[row]
        magnitude, scaled = abs(value), value * factor
        rounded = np.float64(scaled - (scaled - value) if magnitude < np.inf else np.inf)
        inexact += ((magnitude > 0) & (magnitude < 1e-290)) | ((magnitude > 1e290) & (magnitude < np.inf))
        cells[row] += np.int64(rounded.view(np.uint64) >> np.uint64(dropped_bits)) * stride
    return inexact == 0


@kernel
def encode_cells(cells: Int64s, slots: Int32s, keys: Int64s, key_count: int) -> int:
    """Replace each cell ID with its index in `keys`, appending new IDs. Return the key count, or -1 if full.

    `slots` is a hash table of those indices, -1 where empty. Its length is a power of two above `len(keys)`.
    """
    mask = np.uint64(len(slots) - 1)
    for row in range(len(cells)):
        cell = cells[row]
        hashed = np.uint64(cell) * _HASH_MULTIPLIER
        slot = ((hashed ^ (hashed >> np.uint64(32))) * _HASH_MULTIPLIER >> np.uint64(40)) & mask
        while slots[slot] >= 0 and keys[np.uint64(slots[slot])] != cell:
            slot = (slot + np.uint64(1)) & mask
        if slots[slot] < 0:
            if key_count == len(keys):
                return -1
            slots[slot], keys[key_count] = key_count, cell
            key_count += 1
        cells[row] = slots[slot]
    return key_count


@kernel
def count_rows(cells: Int64s, counts: Int64s) -> None:
    for row in range(len(cells)):
        counts[np.uint64(cells[row])] += 1


@kernel
def sum_products(cells: Int64s, left: NumericArray, right: NumericArray, totals: NumericArray) -> None:
    for row in range(len(cells)):
        totals[np.uint64(cells[row])] += np.float64(left[row]) * np.float64(right[row])


@kernel
def aggregate_values(cells: Int64s, values: NumericArray, totals: NumericArray, operation: int) -> None:
    """Aggregate `values` into `totals` by cell. As in SQL, NaN is greater than every number."""
    for row in range(len(cells)):
        cell, value = np.uint64(cells[row]), values[row]
        if operation == SUM:
            totals[cell] += value
        elif operation == MIN:
            if not totals[cell] <= value and value == value:
                totals[cell] = value
        elif value > totals[cell] or value != value:
            totals[cell] = value
