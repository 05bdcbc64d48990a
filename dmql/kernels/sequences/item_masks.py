"""Indexes the rows by bit masks of the items that can extend each cell, so that counting scans no suffix.

The masks of 64 sequences form a bit matrix. Transposed, it has one word per item, whose set bits are the sequences that
support the step. Items are ranked by frequency, so a long pattern's candidates are in the first few mask words.
"""

from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Bitmaps, Int32s, Int64s
from dmql.kernels.jit import END_OF_ROW, count_bits, inlined, kernel, subroutine
from dmql.kernels.sequences.sequence_database import SequenceRows

_ZERO, _ONE, _LOW_HALF = np.uint64(0), np.uint64(1), np.uint64(2**32 - 1)


class ItemMasks(NamedTuple):
    items: Int64s
    """The item of each rank. Empty if the search uses no masks."""
    ranks: Int64s
    """The rank of each item, or -1 if it is infrequent."""
    following: Bitmaps
    """Has shape (mask words, cells): the ranks in the later events of the cell's row."""
    joining: Bitmaps
    """Like `following`, for the later cells of the same event. It has no words if the rows are simple."""
    item_cells: Bitmaps
    """Has shape (ranks, cell words): the cells that hold each item."""


class MaskBuffers(NamedTuple):
    """A thread's buffers for the current pattern."""

    sequence_starts: Int32s
    """The index of each sequence's first end, then the number of ends. Unused if the rows are simple."""
    supporters: Bitmaps
    """Word `64 * block + bit` holds the sequences of `block` whose mask has `bit`. One more block is scratch space."""


def build_item_masks(rows: SequenceRows, items: Int64s, item_count: int) -> ItemMasks:
    """Index `items`, which are in order of descending frequency."""
    ranks, word_count, cell_count = np.full(item_count, -1, np.int64), count_words(len(items)), len(rows.cells)
    ranks[items] = np.arange(len(items))
    following = np.empty((word_count, cell_count), np.uint64)
    joining = np.empty((0 if rows.is_simple else word_count, cell_count), np.uint64)
    masks = ItemMasks(items, ranks, following, joining, np.zeros((len(items), cell_count // 64 + 2), np.uint64))
    for word in range(word_count):
        _fill_masks(rows.cells, rows.events, masks, word)
    return masks


def allocate_mask_buffers(max_count: int) -> MaskBuffers:
    return MaskBuffers(np.empty(max_count + 1, np.int32), np.empty(64 * count_words(max_count) + 64, np.uint64))


def count_words(bit_count: int) -> int:
    return -(-bit_count // 64)


@kernel
def _fill_masks(cells: Int32s, events: Int32s, masks: ItemMasks, word: int) -> None:
    in_row, in_event, following, last_event = _ZERO, _ZERO, _ZERO, END_OF_ROW
    for cell in range(len(cells) - 1, -1, -1):
        is_new_event, last_event = events[cell] != last_event, events[cell]
        following = in_row if is_new_event else following
        in_event = _ZERO if is_new_event else in_event
        masks.following[word, cell] = following
        if len(masks.joining):
            masks.joining[word, cell] = in_event
        if cells[cell] == END_OF_ROW:
            in_row = _ZERO
            continue
        rank = masks.ranks[cells[cell]]
        if rank >> 6 == word:
            bit = _ONE << np.uint64(rank & 63)
            in_row, in_event = in_row | bit, in_event | bit
            masks.item_cells[rank, cell >> 6] |= _ONE << np.uint64(cell & 63)


@subroutine
def group_by_sequence(rows: SequenceRows, ends: Int32s, buffers: MaskBuffers) -> int:
    """Fill `buffers.sequence_starts`, and return the number of sequences in `ends`."""
    if rows.is_simple:
        return len(ends)
    count, previous = 0, -1
    for index in range(len(ends)):
        sequence = rows.sequence_ids[np.uint32(rows.events[np.uint32(ends[index])])]
        buffers.sequence_starts[np.uint64(count)] = index
        count, previous = count + int(sequence != previous), sequence
    buffers.sequence_starts[count] = len(ends)
    return count


@subroutine
def load_supporters(masks: ItemMasks, follows: int, word: int, ends: Int32s, count: int, buffers: MaskBuffers) -> None:
    """Fill `buffers.supporters` from mask `word` of the `count` sequences in `ends`."""
    starts, supporters = buffers
    if not len(masks.joining):
        for index in range(count):
            supporters[index] = masks.following[word, np.uint32(ends[index])]
    elif follows:
        for index in range(count):
            supporters[index] = masks.following[word, np.uint32(ends[np.uint32(starts[index])])]
    else:
        for index in range(count):
            mask = _ZERO
            for end in ends[starts[index] : starts[index + 1]]:
                mask |= masks.joining[word, np.uint32(end)]
            supporters[index] = mask
    block_count = (count + 63) >> 6
    for index in range(count, 64 * block_count):
        supporters[np.uint64(index)] = _ZERO
    for block in range(block_count):
        _transpose_bits(supporters[64 * block :], supporters[64 * block_count :])


@inlined
def _transpose_bits(words: Bitmaps, scratch: Bitmaps) -> None:
    """Transpose the 64 by 64 bit matrix at the start of `words`."""
    width, mask = np.uint64(32), _LOW_HALF
    for _ in range(6):
        # Swap a bit of the row index with one of the column index, and rotate the row index, so every pass is the same.
        for row in range(32):
            low, high = words[row], words[row + 32]
            swapped = (low >> width ^ high) & mask
            scratch[2 * row], scratch[2 * row + 1] = low ^ swapped << width, high ^ swapped
        width >>= _ONE
        mask ^= mask << width
        words, scratch = scratch, words


@inlined
def count_supporters(rank: int, count: int, buffers: MaskBuffers) -> int:
    total = 0
    for block in range((count + 63) >> 6):
        total += count_bits(buffers.supporters[np.uint64(64 * block + (rank & 63))])
    return total


@subroutine
def list_step_ends(
    masks: ItemMasks, follows: int, rank: int, ends: Int32s, count: int, buffers: MaskBuffers, step_ends: Int32s
) -> int:
    """Write the cells at which the step to `rank` ends, only the first per sequence in simple rows. Return how many."""
    item_cells, word, bit = masks.item_cells[rank], rank >> 6, _ONE << np.uint64(rank & 63)
    starts, size = buffers.sequence_starts, 0
    for block in range((count + 63) >> 6):
        sequences = buffers.supporters[64 * block + (rank & 63)]
        while sequences:
            index = np.uint64(64 * block + _count_trailing_zeros(sequences))
            sequences &= sequences - _ONE
            if not len(masks.joining):
                step_ends[np.uint64(size)] = _find_next_cell(item_cells, int(ends[index]))
                size += 1
            elif follows:
                cell = int(ends[starts[index]])
                if masks.joining[word, cell] & bit:
                    cell = _find_next_cell(item_cells, cell)
                while masks.following[word, cell] & bit:
                    step_ends[size] = cell = _find_next_cell(item_cells, cell)
                    size += 1
            else:
                for end in ends[starts[index] : starts[index + _ONE]]:
                    if masks.joining[word, end] & bit:
                        step_ends[size] = _find_next_cell(item_cells, int(end))
                        size += 1
    return size


@inlined
def _find_next_cell(item_cells: Bitmaps, cell: int) -> int:
    """Return the first set bit of `item_cells` after `cell`, which must exist."""
    cell += 1
    while True:
        # A window over two words makes the loop's branch predictable.
        index, shift = np.uint64(cell >> 6), np.uint64(cell & 63)
        window = item_cells[index] >> shift | item_cells[index + _ONE] << _ONE << (shift ^ np.uint64(63))
        if window:
            return cell + _count_trailing_zeros(window)
        cell += 64


@inlined
def _count_trailing_zeros(word: np.uint64) -> int:
    return count_bits(~word & (word - _ONE))
