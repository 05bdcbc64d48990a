"""Builds the prefix tree of frequent sequences, which is independent of the thread count."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Int32s, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets.search_scheduler import PatternLimitError
from dmql.kernels.jit import kernel
from dmql.kernels.radix_sort import argsort_descending
from dmql.kernels.sequences import item_masks, prefixspan
from dmql.kernels.sequences.prefixspan import CODE, COUNT, LENGTH, PARENT, USED, PrefixSpanState, SequenceLimits
from dmql.kernels.sequences.sequence_database import SequenceRows

_INITIAL_STACK_SIZE = 4_096
_OCCURRENCES_PER_THREAD = 2_000
_MIN_MASKED_COUNT = 16
"""A pattern in fewer sequences leaves most of a 64 by 64 bit matrix empty."""
_MAX_EXTRA_MASK_WORDS, _MASK_WORD_BYTES = 8_000_000, 24


class SequenceTree(NamedTuple):
    """Node 0 is the empty pattern. The others are ordered by length, then parent, then last step's code."""

    parents: Int32s
    codes: Int32s
    counts: Int32s
    lengths: Int32s
    event_counts: Int32s
    prefix_counts: Int32s
    """The count of the pattern without its last event, or 0 if it has only one event."""


class DecodedSequences(NamedTuple):
    """The events of pattern p start at `event_starts[p]`, and the items of event e at `item_starts[e]`."""

    event_starts: Int32s
    item_starts: Int32s
    items: Int32s


def find_sequences(rows: SequenceRows, item_counts: Int64s, limits: SequenceLimits, pool: ThreadPool) -> SequenceTree:
    """Return every pattern within `limits`, or raise PatternLimitError."""
    items = np.flatnonzero(item_counts >= limits.min_count)
    items = items[argsort_descending(item_counts[items])]
    threads = min(pool.threads, 1 + int(item_counts[items].sum()) // _OCCURRENCES_PER_THREAD)
    jobs = _plan_jobs(items, item_counts[items], threads)
    masked_items = items if _should_use_masks(rows, len(items), limits, pool) else items[:0]
    masks = item_masks.build_item_masks(rows, masked_items, len(item_counts))

    def run_worker(shared: PrefixSpanState) -> Int32s:
        stacks = prefixspan.allocate_stacks(_INITIAL_STACK_SIZE)
        counters = prefixspan.allocate_counters(len(item_counts))
        buffers = item_masks.allocate_mask_buffers(int(item_counts[masked_items].max(initial=0)))
        while (status := prefixspan.run_prefixspan(rows, masks, limits, shared, stacks, counters, buffers)) >= 0:
            stacks = prefixspan.grow_stack(stacks, status, limits)
        return stacks.output[: counters.state[USED]]

    with pool.track_progress("searching", unit="sequences") as counter:
        shared = PrefixSpanState(jobs, np.zeros(1, np.int64), counter, pool.stop_flag)
        outputs = pool.map(run_worker, [shared] * threads)
    if sum(map(len, outputs)) > limits.max_patterns:
        raise PatternLimitError
    return _build_tree(outputs, len(item_counts), pool)


def decode_sequences(tree: SequenceTree, nodes: Int32s) -> DecodedSequences:
    event_starts = np.zeros(len(nodes) + 1, np.int32)
    np.cumsum(tree.event_counts.take(nodes), out=event_starts[1:])
    items = np.empty(tree.lengths.take(nodes).sum(), np.int32)
    decoded = DecodedSequences(event_starts, np.empty(event_starts[-1] + 1, np.int32), items)
    _decode_nodes(tree, nodes, decoded)
    return decoded


def _should_use_masks(rows: SequenceRows, item_count: int, limits: SequenceLimits, pool: ThreadPool) -> bool:
    """Return whether masks apply, and have fewer words than the mean row has cells. Pruning needs projected rows."""
    if limits.has_gap or limits.has_span or limits.closed_pruning or limits.min_count < _MIN_MASKED_COUNT:
        return False
    word_count, cell_count = item_masks.count_words(item_count), len(rows.cells)
    row_count = cell_count - len(rows.occurrences)
    fits_memory = (word_count - 1) * cell_count <= pool.limit_by_memory(_MAX_EXTRA_MASK_WORDS, _MASK_WORD_BYTES)
    return fits_memory and word_count * row_count <= cell_count


def _plan_jobs(items: Int64s, counts: Int64s, threads: int) -> Int64s:
    """Return the jobs, in the order of `items`. An item with much of the estimated work gets several jobs."""
    costs = counts.astype(np.float64) ** 2
    parts = 1 + (2 * (threads - 1) * costs / max(costs.sum(), 1)).astype(np.int64)
    jobs = np.repeat(np.stack([items, counts, np.cumsum(parts) - parts, parts], axis=1), parts, axis=0)
    jobs[:, 2] = np.arange(len(jobs)) - jobs[:, 2]
    return jobs


def _build_tree(outputs: list[Int32s], item_count: int, pool: ThreadPool) -> SequenceTree:
    offset = 0
    for output in outputs:
        output[:, PARENT] += (output[:, LENGTH] > 2) * np.int32(offset)
        offset += len(output)
    patterns = np.concatenate(outputs)
    by_length = argsort_descending(patterns[:, LENGTH])[::-1]
    tree = SequenceTree(*np.zeros((len(SequenceTree._fields), len(patterns) + 1), np.int32))
    node_of_row, node_of_item = np.empty(len(patterns), np.int32), np.zeros(item_count, np.int32)
    level_starts = np.cumsum(np.bincount(patterns[:, LENGTH])).tolist()
    for length, (first, last) in enumerate(pairwise(level_starts), 1):
        pool.check_cancelled()
        members = by_length[first:last]
        level = patterns.take(members, axis=0)
        parents = (node_of_row if length > 2 else node_of_item).take(level[:, PARENT])
        order = np.argsort(parents.astype(np.int64) * (2 * item_count) + level[:, CODE])
        _insert_level(level, members, parents, order, first + 1, tree, node_of_row)
        if length == 1:
            node_of_item[level[:, CODE] >> 1] = node_of_row[members]
    return tree


@kernel
def _insert_level(
    level: Int32s, members: Int32s, parents: Int32s, order: Int64s, first: int, tree: SequenceTree, nodes: Int32s
) -> None:
    for index in range(len(order)):
        node, row = first + index, order[index]
        parent, follows = parents[row], level[row, CODE] & 1
        nodes[members[row]] = node
        tree.parents[node], tree.codes[node], tree.counts[node] = parent, level[row, CODE], level[row, COUNT]
        tree.lengths[node], tree.event_counts[node] = level[row, LENGTH], tree.event_counts[parent] + follows
        tree.prefix_counts[node] = tree.counts[parent] if follows else tree.prefix_counts[parent]


@kernel
def _decode_nodes(tree: SequenceTree, nodes: Int32s, decoded: DecodedSequences) -> None:
    """Fill `decoded` backwards, since each node links to its parent."""
    event, offset = len(decoded.item_starts) - 1, len(decoded.items)
    decoded.item_starts[event] = offset
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        while node:
            offset -= 1
            decoded.items[offset] = tree.codes[node] >> 1
            if tree.codes[node] & 1:
                event -= 1
                decoded.item_starts[event] = offset
            node = tree.parents[node]
