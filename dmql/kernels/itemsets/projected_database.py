"""Projects the database from an itemset to its extensions, for every depth-first itemset search.

An itemset is extended only by more frequent items. Each step projects the data onto the baskets that contain the
itemset, in the cheaper of two layouts: rows with occurrence lists while they are sparse (LCM: Uno, Kiyomi and Arimura,
2004), then bitmaps as wide as the projection (Eclat: Zaki, 2000). Dense data starts as bitmaps, or stays in merged rows
throughout. With `has_full_rows`, a step on sparse rows counts the less frequent items too.

A search calls `count_extensions`, drops the extensions that it does not need, and calls `open_frame`.
"""

from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Bitmaps, Int32s, Int64s
from dmql.kernels.itemsets.item_ranking import MERGED, SPARSE, RankedRows
from dmql.kernels.itemsets.merged_rows import count_support, split_rows, to_bit
from dmql.kernels.itemsets.sparse_rows import compact_rows, fill_bitmaps, gather_rows, write_occurrences
from dmql.kernels.itemsets.vector_blocks import BLOCK_SIZE, count_greater
from dmql.kernels.jit import count_bits, inlined, subroutine

# The status codes of a search.
DONE, STOPPED, NEEDS_OUTPUT, NEEDS_SCRATCH = range(4)
# The columns of a frame: one itemset on the path, with its extensions from FIRST up to END by ascending rank. The
# search branches on those from NEXT up to LAST. WORDS is the width of their bitmaps, or SPARSE or MERGED. The TOPs are
# the first free scratch offsets. CLOSURE and STATE are reserved for the caller.
FIRST, END, NEXT, LAST, BASKETS, WORDS, CELL_TOP, WORD_TOP, CLOSURE, STATE = range(10)
# The columns of an extension. DATA is the offset of its bitmap, its occurrences or its merged rows. MARK is reserved
# for the caller, and is copied to the same item's extension in the next frame.
ITEM, SUPPORT, DATA, MARK = range(4)
UNMARKED = 2**62


class Scratch(NamedTuple):
    """One thread's working memory. `extensions`, `cells` and `words` are stacks."""

    frames: Int64s
    extensions: Int64s
    cells: Int32s
    """Sparse rows, or the weights of merged rows."""
    words: Bitmaps
    occurrences: Int64s
    """A signed view of `words`, for occurrences or the masks of merged rows."""
    counts: Int32s
    slots: Int32s
    """For each cell, 1 + its index among the frequent items, or 0."""
    frequent: Int32s
    cursors: Int64s
    path: Int32s
    """The codes of the current itemset."""


def allocate_scratch(item_count: int, size: int) -> Scratch:
    frames, extensions = np.zeros((item_count + 2, STATE + 1), np.int64), np.empty((size // 16, MARK + 1), np.int64)
    cells, words = np.empty(size, np.int32), np.empty(size, np.uint64)
    counts, slots = np.zeros(item_count + 1 + BLOCK_SIZE, np.int32), np.zeros(item_count + 1, np.int32)
    frequent, path = np.empty(item_count + BLOCK_SIZE, np.int32), np.empty(2 * item_count + BLOCK_SIZE, np.int32)
    cursors = np.empty(item_count + 1, np.int64)
    return Scratch(frames, extensions, cells, words, words.view(np.int64), counts, slots, frequent, cursors, path)


@subroutine
def open_root(rows: RankedRows, scratch: Scratch, root: int) -> int:
    """Initialize frame 0 as the empty itemset, with `root` as its only branch."""
    frames, extensions, width = scratch.frames, scratch.extensions, rows.width
    first, end = (root, root + 1) if width == SPARSE else (0, len(rows.codes))
    if end - first > len(extensions) or len(rows.words) > len(scratch.words):
        return NEEDS_SCRATCH
    for column in range(STATE + 1):
        frames[0, column] = 0
    frames[0, END], frames[0, NEXT], frames[0, LAST] = end - first, root - first, root - first + 1
    frames[0, BASKETS], frames[0, WORDS], frames[0, WORD_TOP] = -1, width, len(rows.words)
    for rank in range(first, end):
        extensions[rank - first, ITEM], extensions[rank - first, MARK] = rank, UNMARKED
        extensions[rank - first, DATA] = rows.starts[rank] if width == SPARSE else rank * width
        extensions[rank - first, SUPPORT] = rows.starts[rank + 1] - rows.starts[rank]
    for index in range(len(rows.words)):
        scratch.occurrences[index] = rows.words[index]
    for index in range(len(rows.weights)):
        scratch.cells[index] = rows.weights[index]
    if width == MERGED:
        return _write_merged_rows(frames, extensions, scratch.occurrences, scratch.cells, 0, 0, len(rows.words), end)
    return DONE


@inlined
def count_extensions(
    rows: RankedRows, scratch: Scratch, depth: int, current: int, last: int, min_count: int, skipped: int
) -> int:
    """Fill the next frame with the frequent extensions of `current`, except its ancestors and descendants.

    Unless the rows are sparse, only the siblings before `last` are tried. One whose support equals `skipped` is in all
    the baskets, and gets no bitmap.
    """
    frames, extensions = scratch.frames, scratch.extensions
    if frames[depth, WORDS] == MERGED:
        end = _count_merged_rows(scratch, depth, current, last, min_count, len(rows.codes))
    elif frames[depth, WORDS] != SPARSE:
        end = _intersect_bitmaps(frames, extensions, scratch.words, depth, current, last, min_count, skipped)
    else:
        end = _scan_occurrences(rows, scratch, depth, current, min_count)
    if end < 0:
        return NEEDS_SCRATCH
    first = frames[depth, END]
    if rows.ancestors.shape[1]:
        end = _drop_related(rows.ancestors, extensions, extensions[current, ITEM], first, end)
    frames[depth + 1, FIRST] = frames[depth + 1, NEXT] = first
    frames[depth + 1, END] = frames[depth + 1, LAST] = end
    frames[depth + 1, BASKETS] = extensions[current, SUPPORT]
    return DONE


@inlined
def move_extension(extensions: Int64s, source: int, target: int) -> None:
    for column in range(MARK + 1):
        extensions[target, column] = extensions[source, column]


@subroutine
def _drop_related(ancestors: Int32s, extensions: Int64s, item: int, first: int, end: int) -> int:
    cursor = first
    for extension in range(first, end):
        other, is_related = extensions[extension, ITEM], False
        for level in range(ancestors.shape[1]):
            is_related |= ancestors[item, level] == other or ancestors[other, level] == item
        move_extension(extensions, extension, cursor)
        cursor += not is_related
    return cursor


@inlined
def _intersect_bitmaps(
    frames: Int64s, extensions: Int64s, words: Bitmaps, depth: int, node: int, last: int, min_count: int, skipped: int
) -> int:
    """Intersect `node` with its siblings. Return the end of the new extensions, or -1 if a buffer is full."""
    first, end, top = frames[depth, FIRST], frames[depth, END], frames[depth, WORD_TOP]
    width = frames[depth, WORDS]
    if end + last - first > len(extensions) or top + (last - first + 1) * width > len(words):
        return -1
    # Unsigned offsets avoid the check for negative indices, so the loop can be vectorized.
    source = np.uint64(extensions[node, DATA])
    for sibling in range(first, last):
        count = extensions[node, SUPPORT]
        if extensions[sibling, SUPPORT] != skipped:
            count, other, target = 0, np.uint64(extensions[sibling, DATA]), np.uint64(top)
            for offset in range(width):
                common = words[source + np.uint64(offset)] & words[other + np.uint64(offset)]
                words[target + np.uint64(offset)] = common
                count += count_bits(common)
        extensions[end, ITEM], extensions[end, SUPPORT] = extensions[sibling, ITEM], count
        extensions[end, DATA], extensions[end, MARK] = top, extensions[sibling, MARK]
        end += count >= min_count
        top += width * (count >= min_count)
    frames[depth + 1, WORDS], frames[depth + 1, WORD_TOP] = width, top
    return int(end)


@inlined
def _count_merged_rows(scratch: Scratch, depth: int, node: int, last: int, min_count: int, item_count: int) -> int:
    """Count extensions like `_intersect_bitmaps`, from the merged rows of `node`."""
    extensions, first, end = scratch.extensions, scratch.frames[depth, FIRST], scratch.frames[depth, END]
    if end + last - first > len(extensions):
        return -1
    for sibling in range(first, last):
        item = extensions[end, ITEM] = extensions[sibling, ITEM]
        count = count_support(scratch.occurrences, scratch.cells, extensions[node, DATA], to_bit(item, item_count))
        extensions[end, SUPPORT] = count
        end += count >= min_count
    return int(end)


@subroutine
def _scan_occurrences(rows: RankedRows, scratch: Scratch, depth: int, current: int, min_count: int) -> int:
    """Count extensions like `_intersect_bitmaps`, from a copy of the sparse rows of `current`.

    Until `open_frame`, DATA is the item's cell: a rank at depth 0, else an index into the frame's extensions.
    """
    frames, extensions, counts, frequent = scratch.frames, scratch.extensions, scratch.counts, scratch.frequent
    source, occurrences = (scratch.cells, scratch.occurrences) if depth else (rows.cells, rows.occurrences)
    first, end, start, cells = frames[depth, FIRST], frames[depth, END], extensions[current, DATA], scratch.cells
    first_cell = frames[depth, CELL_TOP]
    last_cell = gather_rows(source, occurrences, start, start + extensions[current, SUPPORT], cells, first_cell)
    if last_cell < 0:
        return -1
    frames[depth + 1, CELL_TOP] = last_cell
    # END_OF_ROW is never frequent.
    counts[0], size = -extensions[current, SUPPORT], 0
    if depth:
        bound = (end if rows.has_full_rows else current) - first
    else:
        bound = len(rows.codes) if rows.has_full_rows else extensions[current, ITEM]
    scans_counts = bound < BLOCK_SIZE * (last_cell - first_cell)
    if scans_counts:
        for position in range(first_cell, last_cell):
            counts[np.uint64(cells[np.uint64(position)] + 1)] += 1
        size = _list_frequent(frequent, counts, bound, min_count)
    else:
        for position in range(first_cell, last_cell):
            cell = frequent[np.uint64(size)] = cells[np.uint64(position)]
            counts[np.uint64(cell + 1)] += 1
            size += counts[np.uint64(cell + 1)] == min_count
        _sort_frequent(frequent, size, counts, bound, min_count)
    if end + size > len(extensions):
        return -1
    for index in range(size):
        cell = frequent[index]
        extensions[end + index, ITEM] = extensions[first + cell, ITEM] if depth else cell
        extensions[end + index, MARK] = extensions[first + cell, MARK] if depth else UNMARKED
        extensions[end + index, SUPPORT], extensions[end + index, DATA] = counts[cell + 1], cell
    if scans_counts:
        for index in range(bound + 1):
            counts[np.uint64(index)] = 0
    else:
        for position in range(first_cell, last_cell):
            counts[np.uint64(cells[np.uint64(position)] + 1)] = 0
    return int(end + size)


@inlined
def _list_frequent(frequent: Int32s, counts: Int32s, bound: int, min_count: int) -> int:
    size = 0
    for block in range(0, bound, BLOCK_SIZE):
        if count_greater(counts, block + 1, min_count - 1):
            for offset in range(BLOCK_SIZE):
                frequent[np.uint64(size)] = block + offset
                size += counts[np.uint64(block + offset + 1)] >= min_count
    return size


@inlined
def _sort_frequent(frequent: Int32s, size: int, counts: Int32s, bound: int, min_count: int) -> None:
    """Sort `frequent` by insertion if it is short, else by scanning `counts` for all cells below `bound`."""
    if size * size < bound:
        for index in range(1, size):
            item, slot = frequent[index], index
            while slot and frequent[slot - 1] > item:
                frequent[slot] = frequent[slot - 1]
                slot -= 1
            frequent[slot] = item
    else:
        _list_frequent(frequent, counts, bound, min_count)


@inlined
def open_frame(rows: RankedRows, scratch: Scratch, depth: int, current: int) -> int:
    """Build the bitmaps or rows of the next frame's extensions, unless they already have bitmaps."""
    frames, extensions = scratch.frames, scratch.extensions
    if frames[depth, WORDS] == MERGED:
        masks, weights, source = scratch.occurrences, scratch.cells, extensions[current, DATA]
        top = frames[depth, WORD_TOP]
        return _write_merged_rows(frames, extensions, masks, weights, depth + 1, source, top, len(rows.codes))
    if frames[depth, WORDS] != SPARSE:
        return DONE
    first, last, end = frames[depth + 1, FIRST], frames[depth + 1, LAST], frames[depth + 1, END]
    row_count, total, branched = extensions[current, SUPPORT], 0, 0
    for extension in range(first, end):
        scratch.frequent[extension - first] = extensions[extension, DATA]
        scratch.slots[extensions[extension, DATA] + 1] = extension - first + 1
        total += extensions[extension, SUPPORT]
        branched += extensions[extension, SUPPORT] * (extension < last)
    bitmap_cost = (last - first) * (end - first) * ((row_count + 63) // 64 + 8)
    row_cost = 4 * branched * (total // row_count + 3)
    if bitmap_cost <= row_cost:
        status = _write_bitmaps(scratch, depth, row_count)
    else:
        status = _write_sparse_rows(scratch, depth, row_count, branched, rows.has_full_rows)
    for index in range(end - first):
        scratch.slots[scratch.frequent[index] + 1] = 0
    return status


@inlined
def _write_bitmaps(scratch: Scratch, depth: int, row_count: int) -> int:
    frames = scratch.frames
    first, top, width = frames[depth + 1, FIRST], frames[depth, WORD_TOP], (row_count + 63) // 64
    size = frames[depth + 1, END] - first
    new_top = top + (size + 1) * width
    if new_top + width > len(scratch.words):
        return NEEDS_SCRATCH
    first_cell, last_cell = frames[depth, CELL_TOP], frames[depth + 1, CELL_TOP]
    fill_bitmaps(scratch.cells, first_cell, last_cell, scratch.slots, scratch.words, top, size, width)
    for index in range(size):
        scratch.extensions[first + index, DATA] = top + (index + 1) * width
    frames[depth + 1, WORDS], frames[depth + 1, WORD_TOP] = width, new_top
    return DONE


@subroutine
def _write_sparse_rows(scratch: Scratch, depth: int, row_count: int, occurrence_count: int, is_full: bool) -> int:
    """Reduce the copied rows to the frame's items, and write the occurrence list of each of its branches."""
    frames, cells, occurrences, cursors = scratch.frames, scratch.cells, scratch.occurrences, scratch.cursors
    top, first, last = frames[depth, WORD_TOP], frames[depth + 1, FIRST], frames[depth + 1, LAST]
    # The sink and the rows' offsets follow the occurrences, and are needed only here.
    if top + occurrence_count + row_count + 2 > len(occurrences):
        return NEEDS_SCRATCH
    for extension in range(first, last):
        cursors[extension - first + 1] = scratch.extensions[extension, DATA] = top
        top += scratch.extensions[extension, SUPPORT]
    cursors[0] = top
    end = compact_rows(cells, frames[depth, CELL_TOP], frames[depth + 1, CELL_TOP], scratch.slots, occurrences, top + 1)
    write_occurrences(cells, end, occurrences, top + 1, is_full, last - first, cursors, occurrences)
    frames[depth + 1, WORDS], frames[depth + 1, CELL_TOP], frames[depth + 1, WORD_TOP] = SPARSE, end, top
    return DONE


@subroutine
def _write_merged_rows(
    frames: Int64s, extensions: Int64s, masks: Int64s, weights: Int32s, depth: int, source: int, top: int, size: int
) -> int:
    """Write from `top` the list of each branch of frame `depth`, whose list is `source`. There are `size` items.

    The rarest branch goes first, since the rows merge further as each branch's item leaves the key.
    """
    last, key, merged = frames[depth, LAST], 0, top
    for extension in range(frames[depth, FIRST], last):
        key |= to_bit(extensions[extension, ITEM], size)
    top += masks[source] + 1
    for extension in range(last, frames[depth, NEXT] - 1, -1):
        if top + masks[source] + 2 > len(masks):
            return NEEDS_SCRATCH
        # The first pass only merges.
        bit = to_bit(extensions[extension, ITEM], size) if extension < last else 0
        key ^= bit
        split_rows(masks, weights, source, merged, key, top, bit)
        source = merged
        if bit:
            extensions[extension, DATA] = top
            top += masks[top] + 1
    frames[depth, WORDS], frames[depth, WORD_TOP] = MERGED, top
    return DONE
