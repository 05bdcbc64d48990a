"""Searches depth-first for the itemsets whose utility reaches a minimum, or for the top k of them."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.array_types import Flags, Int32s, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets.baskets import Baskets
from dmql.kernels.itemsets.item_constraints import ItemTemplate, is_match
from dmql.kernels.itemsets.item_lists import ItemLists
from dmql.kernels.itemsets.output_buffer import SCORE, TIE, allocate_heap, is_better, replace_min
from dmql.kernels.itemsets.search_scheduler import PatternLimitError
from dmql.kernels.itemsets.utility_projection import (
    BOUND,
    CODE,
    END,
    FIRST,
    LAST,
    START,
    UTILITY,
    Projection,
    ProjectionBuffers,
    ProjectionLimits,
    allocate_buffers,
    allocate_projection,
    project_baskets,
    project_occurrences,
)
from dmql.kernels.jit import Integer, atomic_add, atomic_load, kernel, subroutine

_INITIAL_STACK_SIZE, _OUTPUT_ROWS, _MIN_CELLS_PER_THREAD = 1 << 16, 1 << 16, 1_000
CODES_PER_PATTERN = 16
"""The mean length up to which `max_patterns` itemsets may be held."""
_DONE, _NEEDS_STACK, _NEEDS_OUTPUT = range(3)
# The columns of a frame: its range of candidates, the item that led to it, and the three tops of the stack after it.
_NEXT, _STOP, _ITEM, _TOPS = range(4)
# The indices into `_Worker.state`.
_DEPTH, _USED_ROWS, _USED_CODES = range(3)
# The columns of an output row.
_LENGTH, _COUNT, _UTILITY = range(3)


type _Output = tuple[Int64s, Int32s]
"""Output rows, and their concatenated item codes."""


class CodeLimitError(Exception):
    """The itemsets are too long to hold. The argument is the limit on their total length."""


class UtilityQuery(NamedTuple):
    min_utility: int
    """At least 1."""
    min_count: int
    template: ItemTemplate
    max_patterns: int
    k: int = 0
    """If positive, only the first k itemsets are returned."""


class UtilityItemsets(NamedTuple):
    lists: ItemLists
    counts: Int64s
    utilities: Int64s
    order: Int32s
    """The indices of the result: by descending utility, then by length, then by items."""


class _SharedState(NamedTuple):
    roots: Projection
    root_counter: Int64s
    min_utility: Int64s
    """Every value that a thread stores is a valid threshold, so a lost update only costs time."""
    stop_flag: Int64s


class _Worker(NamedTuple):
    state: Int64s
    frames: Int64s
    path: Int32s
    """The items of the current itemset, in ascending order."""
    heap: Int64s
    rows: Int64s
    codes: Int32s


def find_high_utility_itemsets(
    baskets: Baskets, amounts: Int64s, is_used: Flags, query: UtilityQuery, pool: ThreadPool
) -> UtilityItemsets:
    """`amounts` and `is_used` correspond to `baskets.items`. The absolute amounts must sum to at most 2**53."""
    roots, depth = _project_roots(baskets, amounts, is_used, query), int(np.diff(baskets.starts).max(initial=0)) + 1
    sizes = np.zeros((min(pool.threads, 1 + len(amounts) // _MIN_CELLS_PER_THREAD), 2), np.int64)

    def run_worker(index: int) -> _Output:
        rows, codes = (
            np.empty((_OUTPUT_ROWS, 3), np.int64),
            np.empty(CODES_PER_PATTERN * _OUTPUT_ROWS + depth, np.int32),
        )
        state, frames, path = np.zeros(3, np.int64), np.zeros((depth + 1, 6), np.int64), np.empty(depth, np.int32)
        worker = _Worker(state, frames, path, allocate_heap(query.k), rows, codes)
        buffers = allocate_buffers(len(baskets.item_counts), int(baskets.item_counts.max(initial=0)))
        stack, batches = allocate_projection(_INITIAL_STACK_SIZE), list[_Output]()
        while True:
            status = _run_search(shared, query, worker, stack, buffers)
            if status == _NEEDS_STACK:
                stack = _grow_stack(stack, frames[state[_DEPTH], _TOPS:], pool)
                continue
            batches.append((rows[: state[_USED_ROWS]].copy(), codes[: state[_USED_CODES]].copy()))
            if query.k:
                batches, sizes[index] = [_merge_outputs(batches, shared.min_utility[0])], 0
            sizes[index] += len(batches[-1][0]), len(batches[-1][1])
            _check_size(sizes.sum(axis=0), query.max_patterns)
            state[_USED_ROWS:] = 0
            if status == _DONE:
                return _merge_outputs(batches, shared.min_utility[0])

    def run_or_stop_others(index: int) -> _Output:
        try:
            return run_worker(index)
        except BaseException:
            shared.min_utility[0] = 2**62
            raise

    with pool.track_progress("searching", len(roots.candidates), "items") as counter:
        shared = _SharedState(roots, counter, np.array([query.min_utility], np.int64), pool.stop_flag)
        outputs = pool.map(run_or_stop_others, range(len(sizes)))
    return _sort_itemsets(*_merge_outputs(outputs, shared.min_utility[0]), query.k)


def _project_roots(baskets: Baskets, amounts: Int64s, is_used: Flags, query: UtilityQuery) -> Projection:
    cells = np.column_stack([baskets.items, amounts])[is_used]
    starts = np.append(0, np.cumsum(is_used))[baskets.starts]
    occurrences = np.column_stack([starts[:-1], starts[1:], np.zeros_like(starts[1:])])
    limits = ProjectionLimits(query.min_utility, query.min_count, query.template.max_length - 1)
    roots, tops = allocate_projection(len(cells)), np.zeros(3, np.int64)
    project_baskets(
        cells, occurrences, limits, allocate_buffers(len(baskets.item_counts), len(occurrences)), roots, tops
    )
    return roots._replace(candidates=roots.candidates[: tops[2]])


def _grow_stack(stack: Projection, tops: Int64s, pool: ThreadPool) -> Projection:
    size = 2 * len(stack.cells)
    if pool.limit_by_memory(size, sum(array.strides[0] for array in stack)) < size:
        raise MemoryError
    grown = allocate_projection(size)
    for source, target, top in zip(stack, grown, tops, strict=True):
        target[:top] = source[:top]
    return grown


def _check_size(sizes: Int64s, max_patterns: int) -> None:
    pattern_count, code_count = sizes
    if pattern_count > max_patterns:
        raise PatternLimitError
    if code_count > (max_codes := CODES_PER_PATTERN * max(max_patterns, _OUTPUT_ROWS)):
        raise CodeLimitError(max_codes)


def _merge_outputs(outputs: list[_Output], min_utility: Integer) -> _Output:
    rows, codes = (parts[0] if len(parts) == 1 else np.concatenate(parts) for parts in zip(*outputs, strict=True))
    if (is_kept := rows[:, _UTILITY] >= min_utility).all():
        return rows, codes
    return rows[is_kept], codes[np.repeat(is_kept, rows[:, _LENGTH])]


def _sort_itemsets(rows: Int64s, codes: Int32s, k: int) -> UtilityItemsets:
    lengths, counts, utilities = np.ascontiguousarray(rows.T)
    starts = np.append(0, np.cumsum(lengths))
    # Big-endian bytes sort as the lists do.
    buffers = [None, pa.py_buffer(4 * starts), pa.py_buffer(codes.astype(">i4").view(np.uint8))]
    keys = [pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(key)]) for key in (-utilities, lengths)]
    keys.append(pa.Array.from_buffers(pa.large_binary(), len(rows), buffers))
    names = ["utility", "length", "items"]
    order = np.from_dlpack(pc.sort_indices(pa.table(keys, names), [(name, "ascending") for name in names]))
    return UtilityItemsets(ItemLists(starts, codes), counts, utilities, order[: k or None].astype(np.int32))


@kernel
def _run_search(
    shared: _SharedState, query: UtilityQuery, worker: _Worker, stack: Projection, buffers: ProjectionBuffers
) -> int:
    """Search until no root is left. After growing the stack or emptying the output, call it again to resume."""
    state, frames, path, heap = worker.state, worker.frames, worker.path, worker.heap
    while not atomic_load(shared.stop_flag):
        depth = state[_DEPTH]
        frame, child = frames[depth], frames[depth + 1]
        if frame[_NEXT] >= frame[_STOP]:
            if depth:
                _remove_item(path, depth, frame[_ITEM])
                state[_DEPTH] -= 1
                continue
            # The last roots have the smallest subtrees and high utilities, so they raise the threshold cheaply.
            frame[_STOP] = len(shared.roots.candidates) - atomic_add(shared.root_counter, 1)
            frame[_NEXT] = frame[_STOP] - 1
            if frame[_NEXT] < 0:
                break
        source = stack if depth else shared.roots
        candidate, min_utility = source.candidates[frame[_NEXT]], atomic_load(shared.min_utility)
        if candidate[BOUND] < min_utility or not _may_enter_heap(heap, candidate[BOUND], depth + 1):
            frame[_NEXT] += 1
            continue
        occurrences, cell_count = source.occurrences[candidate[FIRST] : candidate[LAST]], 0
        if depth + 1 < query.template.max_length:
            for row in range(len(occurrences)):
                cell_count += occurrences[row, END] - occurrences[row, START]
        if frame[_TOPS] + cell_count > len(stack.cells):
            return _NEEDS_STACK
        if state[_USED_ROWS] == len(worker.rows) or state[_USED_CODES] + depth >= len(worker.codes):
            return _NEEDS_OUTPUT
        _insert_item(path, depth, candidate[CODE])
        if candidate[UTILITY] >= min_utility and is_match(query.template, path, 0, depth + 1):
            _emit_itemset(shared, worker, depth + 1, len(occurrences), candidate[UTILITY])
        for column in range(_TOPS, _TOPS + 3):
            child[column] = frame[column]
        if cell_count:
            limits = ProjectionLimits(min_utility, query.min_count, query.template.max_length - depth - 2)
            project_occurrences(source.cells, occurrences, limits, buffers, stack, child[_TOPS:])
        child[_NEXT], child[_ITEM] = frame[_TOPS + 2], candidate[CODE]
        child[_STOP] = _find_stop(query.template, path[: depth + 1], stack.candidates, child[_NEXT], child[_TOPS + 2])
        frame[_NEXT] += 1
        state[_DEPTH] += 1
    return _DONE


@subroutine
def _may_enter_heap(heap: Int64s, utility: Integer, length: Integer) -> bool:
    """An itemset that ties with the worst in `heap` is kept, since the order of items breaks that tie."""
    return len(heap) == 0 or bool(utility > heap[0, SCORE] or (utility == heap[0, SCORE] and -length >= heap[0, TIE]))


@subroutine
def _emit_itemset(shared: _SharedState, worker: _Worker, length: Integer, count: Integer, utility: Integer) -> None:
    state, heap = worker.state, worker.heap
    if not _may_enter_heap(heap, utility, length):
        return
    row = worker.rows[state[_USED_ROWS]]
    row[_LENGTH], row[_COUNT], row[_UTILITY] = length, count, utility
    for index in range(length):
        worker.codes[state[_USED_CODES] + index] = worker.path[index]
    state[_USED_ROWS] += 1
    state[_USED_CODES] += length
    if len(heap) and is_better(heap, 0, utility, -length):
        replace_min(heap, utility, -length)
        if heap[0, SCORE] > atomic_load(shared.min_utility):
            shared.min_utility[0] = heap[0, SCORE]


@subroutine
def _find_stop(template: ItemTemplate, path: Int32s, candidates: Int64s, first: Integer, last: Integer) -> Integer:
    """Return the end of the candidates that, with the later ones, can complete `path` to match `template`."""
    stop = min(last, last + 1 + len(path) - template.min_length)
    for row in range(len(template.min_counts)):
        missing_count, index = template.min_counts[row], last
        for item in path:
            missing_count -= template.members[row, item]
        while missing_count > 0 and index > first:
            index -= 1
            missing_count -= template.members[row, candidates[index, CODE]]
        stop = first if missing_count > 0 else min(stop, index + 1)
    return stop


@subroutine
def _insert_item(path: Int32s, length: Integer, item: Integer) -> None:
    index = length
    while index and path[index - 1] > item:
        path[index] = path[index - 1]
        index -= 1
    path[index] = item


@subroutine
def _remove_item(path: Int32s, length: Integer, item: Integer) -> None:
    for index in range(length - 1):
        if path[index] >= item:
            path[index] = path[index + 1]
