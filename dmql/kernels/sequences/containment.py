"""Selects closed or maximal sequences: those without a supersequence of the same count, or without any."""

from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Flags, Int32s, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.jit import atomic_load, kernel, subroutine
from dmql.kernels.sequences.prefix_tree import SequenceTree

_NODES_PER_THREAD = 2_000
# The path columns: a node that the pattern contains, its event there, and the range of indices to try.
_NODE, _EVENT, _NEXT, _END = range(4)


class _ContainmentBuffers(NamedTuple):
    """One thread's buffers. `items`, `events` and `event_ends` are indexed by position in the current pattern."""

    items: Int32s
    events: Int32s
    event_ends: Int32s
    path: Int32s
    last_visitor: Int32s
    """For each node, the last pattern that visited it."""


def select_uncontained(tree: SequenceTree, same_count: bool, pool: ThreadPool) -> Int32s:
    """Return the nodes that no other pattern contains, in ascending order.

    Each pattern, longest first, marks its subsequences. A marked pattern is skipped, since its supersequence marks them
    too. Threads may miss each other's marks, which only costs time.
    """
    size, max_length = len(tree.counts), int(tree.lengths[-1])
    child_starts = np.cumsum(np.bincount(tree.parents[1:] + 1, minlength=size + 1)) + 1
    is_contained = np.zeros(size, np.bool_)
    is_contained[0] = True
    threads = min(pool.threads, 1 + size // _NODES_PER_THREAD)

    def run_worker(thread: int) -> None:
        path, last = np.empty((max_length + 1, 4), np.int32), size - 1 - thread
        items, events, event_ends = np.empty((3, max_length), np.int32)
        buffers = _ContainmentBuffers(items, events, event_ends, path, np.zeros(size, np.int32))
        _mark_subsequences(tree, child_starts, same_count, last, threads, buffers, is_contained, pool.stop_flag)

    pool.map(run_worker, range(threads))
    return np.flatnonzero(~is_contained).astype(np.int32)


@kernel
def _mark_subsequences(
    tree: SequenceTree,
    child_starts: Int64s,
    same_count: bool,
    last: int,
    stride: int,
    buffers: _ContainmentBuffers,
    is_contained: Flags,
    stop_flag: Int64s,
) -> None:
    path = buffers.path
    for pattern in range(last, 0, -stride):
        if is_contained[pattern]:
            continue
        length, count = _decode_pattern(tree, pattern, buffers), tree.counts[pattern]
        path[0, _NODE], path[0, _EVENT], path[0, _NEXT], path[0, _END] = 0, 0, 0, length
        depth = 0
        while depth >= 0:
            if atomic_load(stop_flag):
                return
            index = path[depth, _NEXT]
            if index == path[depth, _END]:
                depth -= 1
                continue
            path[depth, _NEXT] += 1
            code = 2 * buffers.items[index] + (buffers.events[index] != path[depth, _EVENT])
            node = _find_child(tree.codes, child_starts, path[depth, _NODE], code)
            if node == 0 or node == pattern or (same_count and tree.counts[node] < count):
                continue
            if not same_count or tree.counts[node] == count:
                is_contained[node] = True
            # The first visit to a node is its earliest match, so a later one can extend only its last event.
            end = length if buffers.last_visitor[node] != pattern else buffers.event_ends[index]
            buffers.last_visitor[node] = pattern
            depth += 1
            path[depth, _NODE], path[depth, _EVENT] = node, buffers.events[index]
            path[depth, _NEXT], path[depth, _END] = index + 1, end


@subroutine
def _decode_pattern(tree: SequenceTree, node: int, buffers: _ContainmentBuffers) -> int:
    length = end = int(tree.lengths[node])
    for index in range(length - 1, -1, -1):
        buffers.items[index], buffers.events[index] = tree.codes[node] >> 1, tree.event_counts[node]
        buffers.event_ends[index] = end
        if tree.codes[node] & 1:
            end = index
        node = tree.parents[node]
    return length


@subroutine
def _find_child(codes: Int32s, child_starts: Int64s, node: int, code: int) -> int:
    """Return the child of `node` whose step is `code`, or 0 if there is none."""
    low, high = child_starts[node], child_starts[node + 1]
    if low == high:
        return 0
    size = high - low
    while size > 1:
        half = size >> 1
        low += half * (codes[low + half] <= code)
        size -= half
    return low if codes[low] == code else 0
