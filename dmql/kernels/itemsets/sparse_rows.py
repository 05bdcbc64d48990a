"""Copies, filters and indexes rows of item ranks, each of which ends in END_OF_ROW.

Rows are short, so a loop per row would spend most of its time on the mispredicted branch at the row's end. Instead,
`gather_rows` concatenates the rows, and each later step is one branch-free loop over all their cells. A table that is
indexed by cell has an extra first element, for END_OF_ROW.

An occurrence is `offset << _LENGTH_BITS | length` of the part of a row that a search reads, with its END_OF_ROW.
"""

import numpy as np

from dmql.common.array_types import Bitmaps, Int32s, Int64s
from dmql.kernels.itemsets.vector_blocks import BLOCK_SIZE, copy_block
from dmql.kernels.jit import inlined, prefetch, subroutine

_LENGTH_BITS = 28
_PREFETCH_DISTANCE = 12


@subroutine
def gather_rows(cells: Int32s, occurrences: Int64s, start: int, stop: int, target: Int32s, top: int) -> int:
    """Concatenate `occurrences[start:stop]` at `target[top]`. Return their end, or -1 if `target` is full."""
    for row in range(start, stop):
        prefetch(cells, occurrences[np.uint64(min(row + _PREFETCH_DISTANCE, stop - 1))] >> _LENGTH_BITS)
        occurrence = occurrences[np.uint64(row)]
        source, length = occurrence >> _LENGTH_BITS, occurrence & (1 << _LENGTH_BITS) - 1
        if top + length + BLOCK_SIZE > len(target):
            return -1
        # The next row overwrites the excess cells.
        copy_block(cells, source, target, top)
        offset = BLOCK_SIZE
        while offset < length:
            copy_block(cells, source + offset, target, top + offset)
            offset += BLOCK_SIZE
        top += length
    return int(top)


@subroutine
def compact_rows(cells: Int32s, first: int, last: int, slots: Int32s, row_starts: Int64s, first_row: int) -> int:
    """Replace each cell by its slot minus 1, or drop it if its slot is 0. Fill `row_starts`, and return the new end."""
    end, row = first, first_row + 1
    row_starts[first_row] = first
    for position in range(first, last):
        cell = cells[np.uint64(position)]
        slot = slots[np.uint64(cell + 1)]
        cells[np.uint64(end)] = slot - 1
        end += (slot > 0) | (cell < 0)
        row_starts[np.uint64(row)] = end
        row += cell < 0
    return int(end)


@inlined
def write_occurrences(
    cells: Int32s, last: int, row_starts: Int64s, row: int, is_full: bool, bound: int, cursors: Int64s, out: Int64s
) -> None:
    """Write an occurrence at the cursor of each cell below `bound`: its whole row if `is_full`, else the rest of it.

    The cells run from `row_starts[row]` up to `last`. All others write to one sink occurrence, at `cursors[0]`.
    """
    for position in range(row_starts[row], last):
        cell = cells[np.uint64(position)]
        index = np.uint64((cell + 1) * (cell < bound))
        start = row_starts[np.uint64(row)] if is_full else position + 1
        cursor = cursors[index]
        out[np.uint64(cursor)] = start << _LENGTH_BITS | row_starts[np.uint64(row + 1)] - start
        cursors[index] = cursor + (index > 0)
        row += cell < 0


@subroutine
def fill_bitmaps(
    cells: Int32s, first: int, last: int, slots: Int32s, words: Bitmaps, top: int, size: int, width: int
) -> None:
    """Write from `top` one sink bitmap for the cells without a slot, then one for each of `size` slots."""
    for index in range(top, top + (size + 1) * width):
        words[np.uint64(index)] = 0
    row = 0
    for position in range(first, last):
        cell = cells[np.uint64(position)]
        word = np.uint64(top + (row >> 6) + slots[np.uint64(cell + 1)] * width)
        words[word] |= np.uint64(1) << np.uint64(row & 63)
        row += cell < 0
