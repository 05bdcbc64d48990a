"""Mines frequent itemsets level by level with Apriori: join, prune, count (Agrawal and Srikant, 1994)."""

from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Bitmaps, Int32s, Int64s
from dmql.common.memory_pool import allocate_array
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets.baskets import Baskets
from dmql.kernels.itemsets.item_lists import to_item_lists
from dmql.kernels.itemsets.item_ranking import RankedRows, SearchSpace, rank_rows
from dmql.kernels.itemsets.lattice import Lattice, append_level, build_lattice, find_children, make_empty_lattice
from dmql.kernels.itemsets.search_scheduler import ItemsetLimits, PatternLimitError
from dmql.kernels.itemsets.sparse_rows import fill_bitmaps, gather_rows
from dmql.kernels.jit import count_bits, kernel

MAX_CANDIDATES = 20_000_000
"""The candidate limit, unless `max_patterns` is higher."""
_JOB_COUNT = 64


class CandidateLimitError(Exception):
    """The candidates of a level plus the frequent itemsets so far exceed the candidate limit."""


class AprioriLevelStats(NamedTuple):
    level: int
    candidates: int
    """The number of candidates that the join generated."""
    pruned: int
    """The number of candidates that were not counted, because a subset is infrequent."""
    frequent: int


def run_apriori(space: SearchSpace, limits: ItemsetLimits, pool: ThreadPool) -> tuple[Lattice, list[AprioriLevelStats]]:
    """Return the lattice of `find_itemsets` and per-level statistics. The join uses the textbook's item order."""
    baskets, item_counts = space.baskets, space.baskets.item_counts[space.order]
    # An itemset is extended by lower ranks, which here are higher codes.
    codes = np.sort(space.order[item_counts >= limits.min_count])[::-1].copy()
    rows, ancestors = rank_by_codes(codes, baskets, pool), space.ancestors[codes]
    lattice, stats = make_empty_lattice(codes, baskets.basket_count), []
    parents, ranks = np.zeros(len(codes), np.int32), np.arange(len(codes), dtype=np.int32)
    counts, subsets = baskets.item_counts[codes].astype(np.int32), parents[:, np.newaxis]
    stats.append(AprioriLevelStats(1, int(np.count_nonzero(item_counts)), 0, len(codes)))
    with pool.track_progress("counting candidates", unit="levels") as levels_done:
        while len(ranks):
            lattice, levels_done[0] = append_level(lattice, parents, ranks, counts), len(stats)
            if len(lattice.counts) - 1 > limits.max_patterns:
                raise PatternLimitError
            parents, ranks = _generate_candidates(lattice, limits)
            if not (candidate_count := len(ranks)):
                break
            if lattice.max_length == 1:
                items, others = lattice.ranks[parents], ranks
                is_related = (ancestors[items] == codes[others, None]) | (ancestors[others] == codes[items, None])
                parents, ranks = parents[~is_related.any(axis=1)], ranks[~is_related.any(axis=1)]
            parents, ranks, subsets = _prune_candidates(lattice, parents, ranks, subsets, pool)
            candidates = append_level(lattice, parents, ranks, ranks)
            counts = count_supports(candidates, rows, baskets.basket_count, pool).counts[len(lattice.counts) :]
            is_frequent, pruned_count = counts >= limits.min_count, candidate_count - len(ranks)
            stats.append(AprioriLevelStats(len(stats) + 1, candidate_count, pruned_count, int(is_frequent.sum())))
            parents, ranks, counts, subsets = (array[is_frequent] for array in (parents, ranks, counts, subsets))
    lists = to_item_lists(lattice, pool)
    levels = [
        (lists.codes[lists.starts[nodes.start] : lists.starts[nodes.stop]].reshape(-1, length), lattice.counts[nodes])
        for length, nodes in enumerate(lattice.iter_levels(), 1)
    ]
    return build_lattice(levels, space.order, baskets.basket_count), stats


def _generate_candidates(lattice: Lattice, limits: ItemsetLimits) -> tuple[Int32s, Int32s]:
    """Extend each itemset of the last level with the last item of each earlier sibling."""
    nodes = np.arange(lattice.level_starts[-2], lattice.level_starts[-1], dtype=np.int32)
    first_siblings = lattice.first_children[lattice.parents[nodes]]
    sizes = (nodes - first_siblings) * (lattice.max_length < limits.max_length)
    if len(lattice.counts) + sizes.sum() > max(limits.max_patterns, MAX_CANDIDATES):
        raise CandidateLimitError
    siblings = np.arange(sizes.sum()) + np.repeat(first_siblings - (np.cumsum(sizes) - sizes), sizes)
    return np.repeat(nodes, sizes), lattice.ranks[siblings]


def _prune_candidates(
    lattice: Lattice, parents: Int32s, ranks: Int32s, subsets: Int32s, pool: ThreadPool
) -> tuple[Int32s, Int32s, Int32s]:
    """Return the candidates whose subsets are all frequent, and those subsets. `subsets` holds the parents'."""
    columns: list[Int32s] = []
    for column in subsets.T:
        pool.check_cancelled()
        subset = find_children(lattice, lattice.max_length, column[parents - lattice.level_starts[-2]], ranks)
        parents, ranks, *columns = (array[subset >= 0] for array in (parents, ranks, *columns, subset))
    return parents, ranks, np.column_stack([*columns, parents])


def rank_by_codes(codes: Int32s, baskets: Baskets, pool: ThreadPool) -> RankedRows:
    """Return `baskets` as ranked rows in which rank r is the item `codes[r]`."""
    return rank_rows(SearchSpace(baskets, codes, np.empty((len(baskets.item_counts), 0), np.int32)), 0, pool)


def count_supports(lattice: Lattice, rows: RankedRows, basket_count: int, pool: ThreadPool) -> Lattice:
    """Return a copy of `lattice` with the support counts of its itemsets in `rows`."""
    result = lattice._replace(counts=np.empty_like(lattice.counts))
    result.counts[0] = basket_count
    root_count = len(lattice.codes)
    widths = (np.diff(rows.starts) + 63) // 64
    word_counts = widths * (np.diff(lattice.first_children[1 : root_count + 2]) + lattice.max_length + 1)

    def count_range(first: int, last: int) -> None:
        words, slots = np.empty(word_counts[first:last].max(), np.uint64), np.zeros(root_count + 1, np.int32)
        cells, stack = allocate_array(len(rows.cells), np.int32), np.empty((lattice.max_length + 1, 3), np.int64)
        _count_subtrees(rows, result, first, last, cells, words, slots, stack)

    pool.map_ranges(count_range, root_count, 1 + root_count // _JOB_COUNT)
    return result


@kernel
def _count_subtrees(
    rows: RankedRows,
    lattice: Lattice,
    first: int,
    last: int,
    cells: Int32s,
    words: Bitmaps,
    slots: Int32s,
    stack: Int64s,
) -> None:
    """Count each root's subtree by intersecting the bitmaps of its children, which include all its items.

    Row d of `stack` holds the next and the end node at depth d, and the offset of their parent's bitmap.
    """
    ranks, first_children = lattice.ranks, lattice.first_children
    for root in range(first, last):
        row_count = lattice.counts[root + 1] = rows.starts[root + 1] - rows.starts[root]
        start, end, width = first_children[root + 1], first_children[root + 2], (row_count + 63) // 64
        if start == end:
            continue
        for child in range(start, end):
            slots[ranks[child] + 1] = child - start + 1
        cell_count = gather_rows(rows.cells, rows.occurrences, rows.starts[root], rows.starts[root + 1], cells, 0)
        fill_bitmaps(cells, 0, cell_count, slots, words, 0, end - start, width)
        stack[0, 0], stack[0, 1], depth = start, end, 0
        while depth >= 0:
            node = stack[depth, 0]
            if node == stack[depth, 1]:
                depth -= 1
                continue
            stack[depth, 0] += 1
            source, target = np.uint64(slots[ranks[node] + 1] * width), np.uint64((end - start + 1 + depth) * width)
            parent, count = np.uint64(stack[depth, 2]) if depth else source, 0
            for offset in range(width):
                common = words[source + np.uint64(offset)] & words[parent + np.uint64(offset)]
                words[target + np.uint64(offset)] = common
                count += count_bits(common)
            lattice.counts[node] = count
            depth += 1
            stack[depth, 0], stack[depth, 1], stack[depth, 2] = first_children[node], first_children[node + 1], target
        for child in range(start, end):
            slots[ranks[child] + 1] = 0
