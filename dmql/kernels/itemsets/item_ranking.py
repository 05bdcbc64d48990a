"""Converts baskets to the layout that the itemset searches read: frequent items only, encoded by rank."""

from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Int32s, Int64s
from dmql.common.memory_pool import allocate_array
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets.baskets import Baskets
from dmql.kernels.itemsets.sparse_rows import write_occurrences
from dmql.kernels.itemsets.vector_blocks import BLOCK_SIZE, write_sorted
from dmql.kernels.jit import END_OF_ROW, kernel

SPARSE, MERGED = 0, -1
"""The layouts other than bitmaps, whose width is positive."""
_BASKETS_PER_JOB = 16_384


class SearchSpace(NamedTuple):
    baskets: Baskets
    order: Int32s
    """The items allowed in patterns, in `sort_by_frequency` order, which breaks every tie in a result."""
    ancestors: Int32s
    """Each item's ancestor codes, padded with -1. No pattern contains both an item and its ancestor."""


class RankedRows(NamedTuple):
    """An item's rank is its index among the frequent items of the search space.

    In the SPARSE layout, `cells` holds each basket's ranks, then END_OF_ROW. The occurrences of rank r,
    `occurrences[starts[r]:starts[r + 1]]`, are the rows that contain it: whole if `has_full_rows`, else only their
    more frequent items.
    """

    codes: Int32s
    """The item code of each rank."""
    starts: Int64s
    ancestors: Int32s
    """The ancestor ranks of each rank."""
    has_full_rows: bool
    width: int = SPARSE
    cells: Int32s = np.empty(0, np.int32)
    occurrences: Int64s = np.empty(0, np.int64)
    words: Int64s = np.empty(0, np.int64)
    """The bitmap of each rank, or the masks of one list of merged rows."""
    weights: Int32s = np.empty(0, np.int32)


def sort_by_frequency(item_counts: Int64s, ancestors: Int32s) -> Int32s:
    """Return the item codes by descending count. On a tie, ancestors come first, then lower codes."""
    return np.lexsort((np.count_nonzero(ancestors >= 0, axis=1), -item_counts)).astype(np.int32)


def build_rank_map(codes: Int32s, item_count: int) -> Int32s:
    """Return each item's index in `codes`, or -1. The extra last element maps -1 to -1."""
    ranks = np.full(item_count + 1, END_OF_ROW, np.int32)
    ranks[codes] = np.arange(len(codes))
    return ranks


def select_ranks(space: SearchSpace, min_count: int, *, full_rows: bool) -> RankedRows:
    """Return the frequent items of `space`, without any baskets."""
    item_counts = space.baskets.item_counts
    codes = space.order[item_counts[space.order] >= min_count]
    ancestors = build_rank_map(codes, len(item_counts))[space.ancestors[codes]]
    return RankedRows(codes, np.concatenate([[0], np.cumsum(item_counts[codes])]), ancestors, full_rows)


def rank_rows(space: SearchSpace, min_count: int, pool: ThreadPool, *, full_rows: bool = False) -> RankedRows:
    """Return the baskets in the SPARSE layout."""
    baskets, rows = space.baskets, select_ranks(space, min_count, full_rows=full_rows)
    ranks, occurrence_count = build_rank_map(rows.codes, len(baskets.item_counts)), int(rows.starts[-1])
    cells = allocate_array(len(baskets.items) + baskets.basket_count + BLOCK_SIZE, np.int32)
    size = max(_BASKETS_PER_JOB, -(-baskets.basket_count // (2 * pool.threads)))
    cursors = np.zeros((-(-baskets.basket_count // size), len(rows.codes) + 1), np.int64)

    def write_range(first: int, last: int) -> Int64s:
        buffer, row_starts = np.empty(2 * len(rows.codes) + BLOCK_SIZE, np.int32), np.empty(last - first + 1, np.int64)
        _write_rows(baskets, ranks, first, not full_rows, buffer, cells, row_starts, cursors[first // size])
        return row_starts

    row_starts = pool.map_ranges(write_range, baskets.basket_count, size)
    # Each job writes the occurrences of its baskets after those of the preceding jobs. Its sink has a cache line.
    cursors[:, 1:] = rows.starts[:-1] + np.cumsum(cursors[:, 1:], axis=0) - cursors[:, 1:]
    cursors[:, 0] = occurrence_count + 8 * np.arange(len(cursors))
    occurrences = allocate_array(occurrence_count + 8 * len(cursors), np.int64)
    pool.map(lambda job: _index_rows(cells, *job, full_rows, occurrences), zip(row_starts, cursors, strict=True))
    return rows._replace(cells=cells, occurrences=occurrences[:occurrence_count])


@kernel
def _write_rows(
    baskets: Baskets,
    ranks: Int32s,
    first: int,
    is_sorted: bool,
    buffer: Int32s,
    cells: Int32s,
    row_starts: Int64s,
    counts: Int64s,
) -> None:
    """Write the rows from basket `first`, by descending rank if `is_sorted`, and count each cell."""
    starts, items = baskets.starts, baskets.items
    cell = row_starts[0] = starts[first] + first
    for row in range(len(row_starts) - 1):
        size = 0
        for position in range(starts[first + row], starts[first + row + 1]):
            rank = buffer[np.uint64(size)] = ranks[np.uint32(items[np.uint64(position)])]
            size += rank >= 0
            counts[np.uint64(rank + 1)] += 1
        if is_sorted:
            write_sorted(buffer, size, cells, cell, True)
        else:
            for index in range(size):
                cells[np.uint64(cell + index)] = buffer[index]
        cells[cell + size] = END_OF_ROW
        cell = row_starts[row + 1] = cell + size + 1


@kernel
def _index_rows(cells: Int32s, row_starts: Int64s, cursors: Int64s, full_rows: bool, occurrences: Int64s) -> None:
    write_occurrences(cells, row_starts[-1], row_starts, 0, full_rows, len(cursors), cursors, occurrences)
