"""Stores all frequent itemsets as a trie in flat arrays, which is all that rule generation needs."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Int32s, Int64s
from dmql.common.memory_pool import allocate_array
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets import eclat
from dmql.kernels.itemsets.eclat import COUNT, LENGTH, NODE_SIZE, RANK
from dmql.kernels.itemsets.item_ranking import SearchSpace, build_rank_map
from dmql.kernels.itemsets.layout_selection import encode_baskets
from dmql.kernels.itemsets.search_scheduler import ItemsetLimits, SearchOutput, search_in_parallel
from dmql.kernels.jit import Integer, inlined, kernel


class Lattice(NamedTuple):
    """Node 0 is the empty itemset. Every other node is its parent plus one item of a lower rank.

    Nodes are ordered by length, then parent, then rank, which depends on the data alone.
    """

    codes: Int32s
    """The item code of each rank."""
    ranks: Int32s
    counts: Int32s
    parents: Int32s
    first_children: Int32s
    """Node n's children run from `first_children[n]` up to `first_children[n + 1]`."""
    level_starts: Int64s
    """The itemsets of k items run from `level_starts[k]` up to `level_starts[k + 1]`."""

    @property
    def max_length(self) -> int:
        return len(self.level_starts) - 2

    def iter_levels(self) -> Iterator[slice]:
        """Yield the node range of each itemset length, starting at 1."""
        return (slice(first, last) for first, last in pairwise(self.level_starts[1:].tolist()))


def find_itemsets(space: SearchSpace, limits: ItemsetLimits, pool: ThreadPool) -> Lattice:
    """Return every itemset of at most `max_length` items that is in at least `min_count` (≥ 1) baskets."""
    rows = encode_baskets(space, limits.min_count, pool, may_merge=True)
    output = search_in_parallel(partial(eclat.search_roots, rows, limits), rows, limits.max_patterns, pool)
    return merge_subtrees(rows.codes, space.baskets.basket_count, output, pool)


def build_lattice(levels: Sequence[tuple[Int32s, Int32s]], order: Int32s, basket_count: int) -> Lattice:
    """Build a lattice from a downward-closed collection of itemsets.

    Each of `levels`, shortest first, is a matrix with a row of codes per itemset, and their counts.
    """
    codes = order[np.isin(order, levels[0][0])] if levels else order[:0]
    lattice = make_empty_lattice(codes, basket_count)
    rank_of = build_rank_map(codes, int(codes.max(initial=0)) + 1)
    for itemsets, counts in levels:
        *path, last = np.sort(rank_of[itemsets], axis=1).T[::-1]
        parents = np.zeros(len(counts), np.int32)
        for length, ranks in enumerate(path, 1):
            parents = find_children(lattice, length, parents, ranks)
        indices = np.lexsort((last, parents))
        lattice = append_level(lattice, parents[indices], last[indices], counts[indices])
    return lattice


def make_empty_lattice(codes: Int32s, basket_count: int) -> Lattice:
    ranks, counts, parents = np.array([[-1], [basket_count], [-1]], np.int32)
    return Lattice(codes, ranks, counts, parents, np.ones(2, np.int32), np.array([0, 1], np.int64))


def append_level(lattice: Lattice, parents: Int32s, ranks: Int32s, counts: Int32s) -> Lattice:
    """Return `lattice` with one more level, whose itemsets must be ordered by parent, then rank."""
    pairs = (lattice.ranks, ranks), (lattice.counts, counts), (lattice.parents, parents)
    ranks, counts, parents = (np.concatenate(pair, dtype=np.int32) for pair in pairs)
    first_children = np.ones(len(ranks) + 1, np.int32)
    first_children[1:] += np.cumsum(np.bincount(parents[1:], minlength=len(ranks)), dtype=np.int32)
    return Lattice(lattice.codes, ranks, counts, parents, first_children, np.append(lattice.level_starts, len(ranks)))


def find_children(lattice: Lattice, length: int, parents: Int32s, ranks: Int32s) -> Int32s:
    """Return each parent's child with the matching rank in level `length`, or -1 where there is none."""
    first, last = lattice.level_starts[length : length + 2]
    keys = lattice.parents[first:last].astype(np.int64) << 32 | lattice.ranks[first:last]
    targets = parents.astype(np.int64) << 32 | ranks
    indices = np.searchsorted(keys, targets).clip(max=len(keys) - 1)
    return np.where(keys[indices] == targets, first + indices, -1).astype(np.int32)


@inlined
def find_child(ranks: Int32s, first_children: Int32s, node: Integer, rank: Integer) -> int:
    """Return the child of `node` with `rank`. If there is none, return another node or one past the last."""
    if node == 0:
        return int(rank + 1)
    child = np.int64(first_children[node])
    size = first_children[node + 1] - child
    while size > 1:
        half = size >> 1
        child += half * (ranks[child + half] <= rank)
        size -= half
    return int(child)


def merge_subtrees(codes: Int32s, basket_count: int, result: SearchOutput, pool: ThreadPool) -> Lattice:
    """Merge the threads' subtrees into a lattice, whose order is preorder stably sorted by length."""
    outputs = [(output, np.flatnonzero(result.extents[:, 0] == key)) for key, output in result.outputs.items()]
    # All subsets of an itemset are nodes too, so log2 of the node count bounds the length.
    sizes = np.zeros((len(codes), result.pattern_count.bit_length() + 2), np.int64)
    pool.map(lambda job: _count_levels(*job, result.extents, sizes), outputs)
    level_sizes = sizes.sum(axis=0)
    level_sizes[0] = 1
    starts = np.cumsum(level_sizes) - level_sizes
    cursors = starts + np.cumsum(sizes, axis=0) - sizes
    cursors[:, 0] = 1
    size = result.pattern_count + 1
    ranks, counts, parents = (allocate_array(size, np.int32) for _ in range(3))
    level_starts = starts[: np.count_nonzero(level_sizes) + 1].copy()
    lattice = Lattice(codes, ranks, counts, parents, allocate_array(size + 1, np.int32), level_starts)
    ranks[0], counts[0], parents[0] = -1, basket_count, -1
    lattice.first_children[[0, size]] = 1, size
    pool.map(lambda job: _scatter_nodes(*job, result.extents, cursors, lattice), outputs)
    return lattice


@kernel
def _count_levels(output: Int32s, roots: Int64s, extents: Int64s, sizes: Int64s) -> None:
    for root in roots:
        for row in range(extents[root, 1], extents[root, 2], NODE_SIZE):
            sizes[root, output[row + LENGTH]] += 1


@kernel
def _scatter_nodes(output: Int32s, roots: Int64s, extents: Int64s, cursors: Int64s, lattice: Lattice) -> None:
    for root in roots:
        levels = cursors[root]
        for row in range(extents[root, 1], extents[root, 2], NODE_SIZE):
            length, rank, count = np.uint64(output[row + LENGTH]), output[row + RANK], output[row + COUNT]
            node = np.uint64(levels[length])
            levels[length] += 1
            lattice.ranks[node], lattice.counts[node] = rank, count
            lattice.parents[node] = levels[length - np.uint64(1)] - 1
            lattice.first_children[node] = levels[length + np.uint64(1)]
