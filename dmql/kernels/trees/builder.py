"""Grows a decision tree level by level. Among equal splits, the first attribute is selected."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import cycle, pairwise
from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Flags, Floats, Int16s, Int64s, UInt16s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.jit import kernel
from dmql.kernels.trees import splits as split_search
from dmql.kernels.trees.binning import BinnedColumns, add_transpose
from dmql.kernels.trees.nodes import TreeNodes, allocate_nodes
from dmql.kernels.trees.partitioning import (
    RowBuffer,
    allocate_rows,
    collect_side_rows,
    partition_rows,
    run_balanced,
    sum_rows,
)
from dmql.kernels.trees.splits import GAIN_RATIO, NO_BRANCH, NO_SPLIT, VARIANCE, HistogramCache, SplitParams, TreeRows

_COST_PER_CODE = 4
"""The cost of evaluating one code, relative to counting one row."""
_BLOCK_ATTRIBUTES, _BLOCK_CELLS = 16, 8_192
"""Attributes are counted in blocks whose histogram fits in the CPU cache."""


class TreeLimits(NamedTuple):
    max_depth: int
    max_branches: int
    keeps_side_rows: bool
    max_splits: int | None = None
    """If set, a node is not split unless it can be among this many splits of its tree in best-first order."""


class GrownTree(NamedTuple):
    nodes: TreeNodes
    level_starts: Int64s
    """The first node of each level, followed by the end of the last level."""
    largest_child: Int64s
    side_rows: TreeRows
    side_starts: Int64s
    """For each node, the offset in `side_rows` of its other children's rows, if they are retained."""
    root_gains: Floats
    """The gain of each attribute's best split, by root and attribute, or NO_SPLIT."""
    by_row: UInt16s
    """The codes, indexed by row and attribute."""


class SplitBudget:
    """Rejects the splits that best-first growth would not reach. It takes them by the lowest gain on their paths."""

    def __init__(self, root_count: int, max_splits: int) -> None:
        self._max_splits, self._roots, self._bounds = max_splits, np.arange(root_count), np.full(root_count, np.inf)
        self._priorities = np.full((root_count, 0), NO_SPLIT)
        """The highest priorities in each tree so far."""

    def select_splits(self, nodes: Int64s, gains: Floats) -> Flags:
        """Return which of the current level's `nodes` to split in two, and advance to their children."""
        roots, priorities = self._roots[nodes], np.minimum(gains, self._bounds[nodes])
        by_root = np.where(np.arange(len(self._priorities))[:, None] == roots, priorities, NO_SPLIT)
        self._priorities = np.sort(np.hstack([self._priorities, by_root]))[:, -self._max_splits :]
        is_selected = priorities >= self._priorities[roots, :1].ravel()
        self._roots, self._bounds = roots[is_selected].repeat(2), priorities[is_selected].repeat(2)
        return np.asarray(is_selected)


def grow_trees(
    params: SplitParams,
    limits: TreeLimits,
    columns: BinnedColumns,
    roots: Sequence[TreeRows],
    pool: ThreadPool,
    root_attributes: Sequence[int] | None = None,
) -> GrownTree:
    """Grow one tree per root, simultaneously. Regression targets should be roughly standardized.

    With `root_attributes`, each root can be split only on its entry.
    """
    columns = add_transpose(columns, pool)
    rows = TreeRows(*map(np.concatenate, zip(*roots, strict=True))) if roots[1:] else roots[0]
    starts = np.cumsum([0, *(len(root.ids) for root in roots)])
    totals = np.concatenate([compute_totals(params, root) for root in roots])
    # In a large table, fractional rows could otherwise outnumber the original rows many times.
    min_weight = min(0.25, len(rows.ids) / 1e6)
    levels: list[TreeNodes] = []
    largest_branches, sides, side_sizes = [], [allocate_rows(0)], [np.zeros(1, np.int64)]
    previous, buffers = None, cycle([RowBuffer(), RowBuffer()])
    budget = SplitBudget(len(roots), limits.max_splits) if limits.max_splits else None
    root_gains = np.full((len(roots), len(columns.codes)), NO_SPLIT)

    def select_attributes(splits: split_search.SplitCandidates) -> Int64s:
        splits.gain[splits.branches > limits.max_branches] = NO_SPLIT
        gains = splits.gain.reshape(len(candidates), -1)
        if not levels:
            root_gains[candidates] = gains
            if root_attributes is not None:
                gains[np.arange(gains.shape[1]) != np.array(root_attributes)[candidates, None]] = NO_SPLIT
        best = select_best_attributes(params, columns, splits, totals[candidates])
        if budget and len(valid := np.flatnonzero(best >= 0)):
            best[valid[~budget.select_splits(candidates[valid], gains[valid, best[valid]])]] = -1
        return best

    while len(totals):
        can_split = find_splittable(params, totals) & (len(levels) < limits.max_depth) & (len(columns.codes) > 0)
        histograms = _plan_histograms(columns, previous, starts[1:] - starts[:-1], can_split, totals.shape[1])
        candidates = can_split.nonzero()[0]
        level = choose_splits(
            params, limits, columns, rows, starts, totals, candidates, histograms, select_attributes, pool
        )
        previous = level, histograms
        rows, starts, totals, largest = partition_rows(
            params, level, columns, rows, starts, min_weight, next(buffers), pool
        )
        if params.criterion > GAIN_RATIO:
            level.fallback[:] = largest
        levels.append(level)
        largest_branches.append(largest)
        side_sizes.append(np.zeros(len(largest), np.int64))
        if limits.keeps_side_rows and len(totals):
            sides.append(collect_side_rows(level, level.first_child + largest, rows, starts, side_sizes[-1]))
    ends = np.cumsum([len(level.attribute) for level in levels])
    side_rows = TreeRows(*map(np.concatenate, zip(*sides, strict=True)))
    nodes, side_starts = concatenate_levels(levels, ends), np.cumsum(np.concatenate(side_sizes))
    largest_children = nodes.first_child + np.concatenate(largest_branches)
    return GrownTree(nodes, np.append(0, ends), largest_children, side_rows, side_starts, root_gains, columns.by_row)


def split_forest(forest: GrownTree) -> list[TreeNodes]:
    """Return one tree per root. The trees share one `routes` array."""
    nodes, levels = forest.nodes, forest.level_starts.tolist()
    roots = np.arange(len(nodes.attribute))
    for first, end, next_end in zip(levels, levels[1:], levels[2:], strict=False):
        roots[end:next_end] = roots[first:end].repeat(nodes.branches[first:end])
    trees = []
    for root in range(levels[1]):
        members = np.flatnonzero(roots == root)
        tree = TreeNodes._make([*(array[members] for array in nodes[:-1]), nodes.routes])
        trees.append(tree._replace(first_child=np.searchsorted(members, tree.first_child)))
    return trees


def compute_totals(params: SplitParams, rows: TreeRows) -> Floats:
    """Return the totals of `rows`, as an array of one row."""
    totals = np.empty((1, 2 if params.criterion == VARIANCE else params.class_count))
    _sum_root_rows(params, rows, totals)
    return totals


@kernel
def _sum_root_rows(params: SplitParams, rows: TreeRows, totals: Floats) -> None:
    sum_rows(params, rows, totals)


def find_splittable(params: SplitParams, totals: Floats) -> Flags:
    weights = split_search.sum_weights(params, totals)
    is_impure = True if params.criterion == VARIANCE else weights - reduce(np.maximum, totals.T) > 1e-6
    return np.asarray((weights >= 2 * params.min_leaf - 1e-6) & is_impure)


def _plan_histograms(
    columns: BinnedColumns, parent: tuple[TreeNodes, HistogramCache] | None, sizes: Int64s, can_split: Flags, width: int
) -> HistogramCache:
    """Allocate the cached histograms, for nodes with several times as many rows as a histogram has cells."""
    codes, slots = int(columns.starts[-1]), np.full((len(sizes), 3), -1, np.int64)
    is_cached = can_split & (sizes * len(columns.codes) > 2 * codes * width)
    parents, derived, siblings = np.empty((0, codes, width)), slots[:0, 0], slots[:0, 0]
    if parent and len(parent[1].current):
        level, histograms = parent
        splits = np.flatnonzero((level.branches == 2) & (histograms.slots[:, 0] >= 0))
        splits = splits[can_split[level.first_child[splits]] & can_split[level.first_child[splits] + 1]]
        first = level.first_child[splits]
        is_second_larger = sizes[first + 1] > sizes[first]
        parents, derived, siblings = histograms.current, first + is_second_larger, first + ~is_second_larger
        is_cached[siblings], slots[derived, 1] = True, histograms.slots[splits, 0]
    slots[is_cached, 0] = np.arange(count := np.count_nonzero(is_cached))
    slots[derived, 2] = slots[siblings, 0]
    return HistogramCache(parents, np.empty((count, codes, width)), slots)


def choose_splits(
    params: SplitParams,
    limits: TreeLimits,
    columns: BinnedColumns,
    rows: TreeRows,
    starts: Int64s,
    totals: Floats,
    candidates: Int64s,
    histograms: HistogramCache,
    select_attributes: Callable[[split_search.SplitCandidates], Int64s],
    pool: ThreadPool,
) -> TreeNodes:
    """Return the level's nodes. Their children are numbered from the start of the next level."""
    attributes, sizes, is_derived = len(columns.codes), starts[1:] - starts[:-1], histograms.slots[:, 1] >= 0
    splits, level = split_search.allocate_splits(len(candidates) * attributes), allocate_nodes(totals)
    if not len(candidates):
        return level
    # Near the root there are too few nodes for the threads.
    width = _BLOCK_ATTRIBUTES if len(candidates) > pool.threads else -(-attributes // pool.threads)
    blocks = _plan_blocks(columns.starts * totals.shape[1], min(width, _BLOCK_ATTRIBUTES))

    def run_searches(searches: Int64s, routes: Int16s) -> None:
        nodes, begins, ends = searches[:, 0], searches[:, 1], searches[:, 2]
        codes, cells = columns.starts[ends] - columns.starts[begins], sizes[nodes] * (ends - begins)

        def search_range(first: int, end: int) -> None:
            scratch = split_search.make_scratch(int(codes[first:end].max()), totals.shape[1])
            batch = searches[first:end]
            split_search.search_splits(params, columns, rows, starts, batch, histograms, routes, scratch, splits)

        costs = cells * ~is_derived[nodes] // 4 + np.minimum(cells, codes) * _COST_PER_CODE
        run_balanced(search_range, costs, pool)

    # Siblings are counted before the nodes that use histogram subtraction.
    for mask in (~is_derived, is_derived):
        if len(indices := mask[candidates].nonzero()[0]):
            searches = blocks[None].repeat(len(indices), axis=0)
            searches[..., 0] = candidates[indices, None]
            searches[..., 3] += indices[:, None] * attributes
            run_searches(searches.reshape(-1, 5), level.routes)
    searches, best = np.empty((len(candidates), 5), np.int64), select_attributes(splits)
    count, route_count = _fill_level(columns, splits, candidates, best, limits.keeps_side_rows, level, searches)
    if count:
        level = level._replace(routes=np.full(route_count, NO_BRANCH, np.int16))
        run_searches(searches[:count], level.routes)
    return level


@kernel
def _fill_level(
    columns: BinnedColumns,
    splits: split_search.SplitCandidates,
    candidates: Int64s,
    best: Int64s,
    has_empty_branch: bool,
    level: TreeNodes,
    searches: Int64s,
) -> tuple[int, int]:
    """Split each of `candidates` on its `best` attribute. Return the counts of route `searches` and of routes.

    With `has_empty_branch`, a multiway split ends in a branch for the values that subtree raising introduces.
    """
    child_count = search_count = route_count = 0
    for index in range(len(candidates)):
        node, attribute, pair = candidates[index], best[index], index * len(columns.is_category) + best[index]
        if attribute < 0:
            continue
        values = columns.values[columns.starts[attribute] : columns.starts[attribute + 1]]
        level.attribute[node], level.first_child[node] = attribute, child_count
        level.branches[node], level.gain[node] = splits.branches[pair], splits.gain[pair]
        level.missing[node] = splits.missing[pair]
        if columns.is_category[attribute]:
            level.branches[node] += has_empty_branch
            search, level.route[node] = searches[search_count], route_count
            search[0], search[1], search[2], search[3], search[4] = node, attribute, attribute + 1, pair, route_count
            search_count, route_count = search_count + 1, route_count + len(values)
        else:
            low, high = np.int64(splits.low[pair]), np.int64(splits.high[pair])
            midpoint = values[low] / 2 + values[high] / 2
            while low > 0 and high - low > 1:
                pivot = (low + high) >> 1
                low, high = (pivot, high) if values[pivot] <= midpoint else (low, pivot)
            level.cut[node], level.midpoint[node] = low, midpoint
        level.fallback[node] = level.branches[node] - 1
        child_count += level.branches[node]
    return search_count, route_count


def _plan_blocks(cell_starts: Int64s, width: int) -> Int64s:
    """Return the searches of node 0, one for each block of up to `width` attributes."""
    firsts, offsets = [0], cell_starts.tolist()
    for attribute in range(1, len(offsets) - 1):
        if offsets[attribute + 1] - offsets[firsts[-1]] > _BLOCK_CELLS or attribute - firsts[-1] == width:
            firsts.append(attribute)
    return np.array([(0, first, end, first, -1) for first, end in pairwise([*firsts, len(offsets) - 1])])


def select_best_attributes(
    params: SplitParams, columns: BinnedColumns, splits: split_search.SplitCandidates, totals: Floats
) -> Int64s:
    """Return the best split attribute of each node, or -1."""
    score = gain = splits.gain.reshape(len(totals), -1)
    if params.criterion == GAIN_RATIO:
        # A high-cardinality attribute would raise the average gain above that of all other attributes.
        is_ordinary = ~columns.is_category | (np.diff(columns.starts) - 1 < 0.3 * columns.codes.shape[1])
        mask = (gain >= 0) & (is_ordinary | ~is_ordinary.any())
        average = (gain * mask).sum(axis=1) / np.maximum(mask.sum(axis=1), 1)
        is_eligible = (gain > 1e-9) & (gain >= (average - 1e-3 * totals.sum(axis=1))[:, None])
        split_info = splits.split_info.reshape(gain.shape)
        score = np.divide(gain, split_info, out=np.full(gain.shape, NO_SPLIT), where=is_eligible)
    best = score.max(axis=1)
    # A zero-gain split may enable a useful one, as with XOR. In regression, a tiny gain is rounding error.
    min_score = 1e-13 * (totals[:, 1] ** 2 / totals[:, 0] + 1e-9) if params.criterion == VARIANCE else 0
    return np.where(best >= min_score, (score >= (best - 1e-10 * np.abs(best))[:, None]).argmax(axis=1), -1)


def concatenate_levels(levels: list[TreeNodes], ends: Int64s) -> TreeNodes:
    nodes, sizes = TreeNodes(*map(np.concatenate, zip(*levels, strict=True))), np.diff(ends, prepend=0)
    route_starts = np.cumsum([0, *(len(level.routes) for level in levels[:-1])])
    nodes.first_child[:] += ends.repeat(sizes)
    nodes.route[:] += route_starts.repeat(sizes) * (nodes.route >= 0)
    return nodes
