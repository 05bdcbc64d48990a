"""Builds the projected databases of the high-utility search, with an upper bound for each extension.

The bounds are EFIM's local and subtree utilities (Zida et al., 2015). They count only the positive amounts of the items
that may still be added, and no basket below 0, so they hold for negative amounts too. Unlike EFIM, each projection
reorders its items by their bounds.
"""

from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Int64s
from dmql.kernels.jit import Integer, inlined, kernel, subroutine

# The columns of a cell.
ITEM, AMOUNT = range(2)
# The columns of an occurrence: the range of the cells that may extend it, and its utility in that basket.
START, END, BASE = range(3)
# The columns of a candidate. Its occurrences go from FIRST up to LAST, and BOUND covers it and its extensions.
CODE, FIRST, LAST, BOUND, UTILITY = range(5)
# The columns of `ProjectionBuffers.items`.
_COUNT, _BOUND, _TOTAL, _CURSOR = range(4)
# The columns of `ProjectionBuffers.rows`.
_ROW_CURSOR, _ROW_END, _ROW_SUM, _ROW_MAX = range(4)
_DROPPED = -1
# Amounts are below 2**53, so that their product with a length up to this cannot overflow.
_MAX_BOUNDED_LENGTH = 512
# The bounds are recomputed while a pass drops more than one cell in this many.
_REFINEMENT_RATIO = 6


class Projection(NamedTuple):
    """The itemsets that extend one prefix by one item, or a stack of these for each prefix on the search path."""

    cells: Int64s
    occurrences: Int64s
    candidates: Int64s


class ProjectionBuffers(NamedTuple):
    items: Int64s
    """A row for each item code. It is all zeros between projections."""
    touched: Int64s
    rows: Int64s


class ProjectionLimits(NamedTuple):
    min_utility: Integer
    min_count: Integer
    free_length: Integer
    """How many more items a candidate may be extended by."""


def allocate_projection(size: int) -> Projection:
    return Projection(np.empty((size, 2), np.int64), np.empty((size, 3), np.int64), np.empty((size, 5), np.int64))


def allocate_buffers(item_count: int, basket_count: int) -> ProjectionBuffers:
    items, rows = np.zeros((item_count, 4), np.int64), np.empty((basket_count, 4), np.int64)
    return ProjectionBuffers(items, np.empty(item_count + 1, np.int64), rows)


@kernel
def project_baskets(
    cells: Int64s,
    baskets: Int64s,
    limits: ProjectionLimits,
    buffers: ProjectionBuffers,
    target: Projection,
    tops: Int64s,
) -> None:
    project_occurrences(cells, baskets, limits, buffers, target, tops)


@subroutine
def project_occurrences(
    cells: Int64s,
    occurrences: Int64s,
    limits: ProjectionLimits,
    buffers: ProjectionBuffers,
    target: Projection,
    tops: Int64s,
) -> None:
    """Write the promising extensions of `occurrences` to the arrays of `target` at `tops`, and advance `tops`."""
    items, touched = buffers.items, buffers.touched
    touched_count, kept_count = _select_items(cells, occurrences, limits, buffers)
    if kept_count:
        _sort_items(touched[:kept_count], items)
        for index in range(kept_count):
            item, candidate = touched[index], target.candidates[tops[2] + index]
            candidate[CODE], candidate[UTILITY] = item, items[item, _TOTAL]
            items[item, _CURSOR] = candidate[FIRST] = tops[1]
            tops[1] += items[item, _COUNT]
            candidate[LAST] = tops[1]
        _transpose_cells(cells, occurrences, buffers, target, tops)
        _fill_rows(occurrences, limits, buffers.rows, target, tops[2], tops[2] + kept_count)
        tops[2] += kept_count
    for item in touched[:touched_count]:
        items[item, _COUNT] = items[item, _BOUND] = items[item, _TOTAL] = items[item, _CURSOR] = 0


@inlined
def _bound_extension(total: Integer, largest: Integer, free_length: Integer) -> Integer:
    return min(total, free_length * largest) if free_length <= _MAX_BOUNDED_LENGTH else total


@subroutine
def _select_items(
    cells: Int64s, occurrences: Int64s, limits: ProjectionLimits, buffers: ProjectionBuffers
) -> tuple[int, int]:
    """List the items in `touched`, with those that can reach the limits first. Return both counts."""
    items, touched = buffers.items, buffers.touched
    touched_count, kept_count = 0, -1
    while True:
        for row in range(len(occurrences)):
            start, end = np.uint64(occurrences[row, START]), np.uint64(occurrences[row, END])
            total = largest = 0
            for position in range(start, end):
                amount = max(cells[position, AMOUNT], 0) * (items[np.uint64(cells[position, ITEM]), _CURSOR] + 1)
                total, largest = total + amount, max(largest, amount)
            for position in range(start, end):
                item, amount = np.uint64(cells[position, ITEM]), cells[position, AMOUNT]
                utility = occurrences[row, BASE] + amount
                extension = _bound_extension(total - max(amount, 0), largest, limits.free_length)
                items[item, _BOUND] += max(utility + extension, 0)
                if kept_count < 0:
                    touched[np.uint64(touched_count)] = item
                    touched_count += items[item, _COUNT] == 0
                    items[item, _COUNT] += 1
                    items[item, _TOTAL] += utility
        previous_count, kept_count = touched_count if kept_count < 0 else kept_count, 0
        kept_cells = dropped_cells = 0
        for index in range(previous_count):
            code = touched[index]
            if items[code, _BOUND] >= limits.min_utility and items[code, _COUNT] >= limits.min_count:
                touched[index], touched[kept_count] = touched[kept_count], code
                kept_count, kept_cells = kept_count + 1, kept_cells + items[code, _COUNT]
            else:
                items[code, _CURSOR] = _DROPPED
                dropped_cells += items[code, _COUNT]
        if kept_count < 2 or limits.free_length == 0 or dropped_cells * _REFINEMENT_RATIO <= kept_cells:
            return touched_count, kept_count
        for code in touched[:kept_count]:
            items[code, _BOUND] = 0


@subroutine
def _sort_items(codes: Int64s, items: Int64s) -> None:
    """Shellsort by ascending bound. On ties the highest utility is first, so that skipping it prunes the others."""
    gap = 1
    while 9 * gap < len(codes):
        gap = 3 * gap + 1
    while gap:
        for last in range(gap, len(codes)):
            code, index = codes[last], last
            bound, total = items[code, _BOUND], items[code, _TOTAL]
            while index >= gap:
                other = codes[index - gap]
                if items[other, _BOUND] < bound or (items[other, _BOUND] == bound and items[other, _TOTAL] >= total):
                    break
                codes[index] = other
                index -= gap
            codes[index] = code
        gap //= 3


@subroutine
def _transpose_cells(
    cells: Int64s, occurrences: Int64s, buffers: ProjectionBuffers, target: Projection, tops: Int64s
) -> None:
    """List each kept item's rows in START and its amounts in BASE, and reserve each row's cells."""
    items, rows, top = buffers.items, buffers.rows, tops[0]
    for row in range(len(occurrences)):
        for position in range(np.uint64(occurrences[row, START]), np.uint64(occurrences[row, END])):
            item = np.uint64(cells[position, ITEM])
            if items[item, _CURSOR] != _DROPPED:
                cursor = np.uint64(items[item, _CURSOR])
                target.occurrences[cursor, START], target.occurrences[cursor, BASE] = row, cells[position, AMOUNT]
                items[item, _CURSOR] += 1
                top += 1
        rows[row, _ROW_CURSOR] = rows[row, _ROW_END] = top
        rows[row, _ROW_SUM] = rows[row, _ROW_MAX] = 0
    tops[0] = top


@subroutine
def _fill_rows(
    occurrences: Int64s, limits: ProjectionLimits, rows: Int64s, target: Projection, first: Integer, last: Integer
) -> None:
    """Fill the rows backwards in candidate order, so that each row's running sum covers the later candidates."""
    for index in range(last - 1, first - 1, -1):
        candidate, bound = target.candidates[index], 0
        for position in range(np.uint64(candidate[FIRST]), np.uint64(candidate[LAST])):
            occurrence = target.occurrences[position]
            row, amount = rows[np.uint64(occurrence[START])], occurrence[BASE]
            utility = occurrences[np.uint64(occurrence[START]), BASE] + amount
            occurrence[START], occurrence[END], occurrence[BASE] = row[_ROW_CURSOR], row[_ROW_END], utility
            bound += max(utility + _bound_extension(row[_ROW_SUM], row[_ROW_MAX], limits.free_length), 0)
            row[_ROW_CURSOR] -= 1
            cell = target.cells[np.uint64(row[_ROW_CURSOR])]
            cell[ITEM], cell[AMOUNT] = candidate[CODE], amount
            row[_ROW_SUM] += max(amount, 0)
            row[_ROW_MAX] = max(row[_ROW_MAX], amount)
        candidate[BOUND] = bound
