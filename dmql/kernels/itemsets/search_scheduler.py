"""Distributes the roots of a depth-first search among threads, and allocates their buffers.

Kernels do not allocate: one whose buffer is full returns its root, and restarts it with a larger buffer.
"""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Int32s, Int64s
from dmql.common.memory_pool import allocate_array
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets.item_ranking import RankedRows
from dmql.kernels.itemsets.projected_database import NEEDS_OUTPUT, NEEDS_SCRATCH, Scratch, allocate_scratch
from dmql.kernels.jit import atomic_add, subroutine

INITIAL_BUFFER_SIZE = 1 << 20
_OUTPUT_PER_SCRATCH = 12
_GROWTH_FACTOR = 4
_MIN_CELLS_PER_THREAD = 1_000


class PatternLimitError(Exception):
    """The result would have more than `max_patterns` rows."""


class ItemsetLimits(NamedTuple):
    min_count: int
    max_length: int
    max_patterns: int


class SearchState(NamedTuple):
    """The state that the threads of one search share."""

    root_counter: Int64s
    pattern_count: Int64s
    stop_flag: Int64s
    extents: Int64s
    """For each root, the ID of the output array that holds its subtree, and the start and end offsets."""


class SearchOutput(NamedTuple):
    """Root r's subtree is `outputs[extents[r, 0]][extents[r, 1]:extents[r, 2]]`."""

    outputs: dict[int, Int32s]
    extents: Int64s
    pattern_count: int


type SearchKernel = Callable[[SearchState, Scratch, Int32s, int, int], tuple[int, int]]
"""Its last arguments are the output ID and a root to resume, or -1. Returns a status and the unfinished root."""


def search_in_parallel(search: SearchKernel, rows: RankedRows, max_patterns: int, pool: ThreadPool) -> SearchOutput:
    outputs: dict[int, Int32s] = {}
    output_ids = count()

    def run_worker(_: int) -> None:
        output_size, scratch_size, root = _OUTPUT_PER_SCRATCH * INITIAL_BUFFER_SIZE, INITIAL_BUFFER_SIZE, -1
        while True:
            key = next(output_ids)
            outputs[key] = allocate_array(output_size, np.int32)
            status, root = search(shared, allocate_scratch(len(rows.codes), scratch_size), outputs[key], key, root)
            if status == NEEDS_SCRATCH:
                scratch_size *= _GROWTH_FACTOR
            elif status == NEEDS_OUTPUT:
                output_size *= _GROWTH_FACTOR
            else:
                return

    with pool.track_progress("searching", len(rows.codes), "items") as counter:
        shared = _make_state(rows, counter, pool)
        pool.map(run_worker, range(min(pool.threads, 1 + int(rows.starts[-1]) // _MIN_CELLS_PER_THREAD)))
    if shared.pattern_count[0] > max_patterns:
        raise PatternLimitError
    return SearchOutput(outputs, shared.extents, int(shared.pattern_count[0]))


def search_in_order(search: SearchKernel, rows: RankedRows, pool: ThreadPool) -> SearchOutput:
    """Search sequentially, for roots that depend on earlier ones. A full buffer restarts from the first root."""
    size = INITIAL_BUFFER_SIZE
    while True:
        with pool.track_progress("searching for the best", len(rows.codes), "items") as counter:
            shared, output = _make_state(rows, counter, pool), np.empty(size, np.int32)
            status, _ = search(shared, allocate_scratch(len(rows.codes), size), output, 0, -1)
        pool.check_cancelled()
        if status not in (NEEDS_SCRATCH, NEEDS_OUTPUT):
            return SearchOutput({0: output}, shared.extents, int(shared.pattern_count[0]))
        size *= _GROWTH_FACTOR


def _make_state(rows: RankedRows, counter: Int64s, pool: ThreadPool) -> SearchState:
    return SearchState(counter, np.zeros(1, np.int64), pool.stop_flag, np.zeros((len(rows.codes), 3), np.int64))


@subroutine
def claim_root(shared: SearchState, in_order: bool) -> int:
    """Return the next root, or -1. In parallel, rare items go first: in dense data their subtrees are largest."""
    index = atomic_add(shared.root_counter, 1)
    if index >= len(shared.extents):
        return -1
    return index if in_order else len(shared.extents) - 1 - index


@subroutine
def finish_root(shared: SearchState, root: int, output_id: int, first: int, last: int, pattern_count: int) -> None:
    shared.extents[root, 0], shared.extents[root, 1], shared.extents[root, 2] = output_id, first, last
    atomic_add(shared.pattern_count, pattern_count)
