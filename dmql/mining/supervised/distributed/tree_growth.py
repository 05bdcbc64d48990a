"""Grows a binary tree level by level. The executors sum the histograms, and the local kernel finds the splits."""

from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dmql.common.array_types import Flags, Floats, Int32s, Int64s, UInt16s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.trees import builder
from dmql.kernels.trees.binning import BinnedColumns
from dmql.kernels.trees.builder import SplitBudget, TreeLimits
from dmql.kernels.trees.nodes import LEAF, TreeNodes
from dmql.kernels.trees.splits import (
    NO_BRANCH,
    VARIANCE,
    HistogramCache,
    SplitCandidates,
    SplitParams,
    TreeRows,
    sum_weights,
)
from dmql.mining.supervised.distributed.folds import Learner, Step

_PRUNING_FOLDS = 5
_MAX_JOB_CELLS = 2_000_000
"""A level with larger histograms takes several jobs."""


class BinnedRows(NamedTuple):
    """A partition of the rows."""

    codes: UInt16s
    """Has shape (attributes, rows)."""
    targets: NDArray[Any]
    groups: Int64s

    @property
    def is_for_pruning(self) -> Flags:
        return np.asarray(self.groups % _PRUNING_FOLDS == 0)


class _Routing(NamedTuple):
    """A split has a cell for each code of its attribute."""

    attributes: Int32s
    offsets: Int64s
    """The first cell of each node, followed by the end of the last."""
    children: Int64s
    """The node that each cell leads to."""


def grow_tree(
    params: SplitParams, limits: TreeLimits, columns: BinnedColumns, pool: ThreadPool, *, is_pruned: bool
) -> Learner[TreeNodes | None]:
    """Return the tree of the training rows, or None if there are none. With `is_pruned`, skip the rows for pruning."""
    routing = _Routing(np.array([LEAF], np.int32), np.zeros(2, np.int64), np.zeros(0, np.int64))
    count_level = partial(_count_level, params, columns.starts, is_pruned)
    histograms, totals = yield from count_level(routing, np.zeros(1, np.int64))
    if not totals.any():
        return None
    levels, budget = list[TreeNodes](), SplitBudget(1, limits.max_splits or 1)
    candidates = np.flatnonzero(builder.find_splittable(params, totals) & (len(columns.codes) > 0))
    while True:
        level = _split_level(params, limits, columns, histograms, totals, candidates, budget, pool)
        totals = _sum_children(level, columns, histograms, candidates)
        # The larger child gets the values that the node did not see.
        level.fallback[level.attribute != LEAF] = sum_weights(params, totals).reshape(-1, 2).argmax(axis=1)
        levels.append(level)
        ends = np.cumsum([len(item.attribute) for item in levels])
        nodes = builder.concatenate_levels(levels, ends)
        if not len(totals):
            return nodes
        candidates = np.flatnonzero(builder.find_splittable(params, totals) & (len(levels) < limits.max_depth))
        histograms, _ = yield from count_level(_build_routing(nodes, columns, len(totals)), ends[-1] + candidates)


def count_pruning_rows(params: SplitParams, nodes: TreeNodes, columns: BinnedColumns) -> Learner[tuple[Floats, float]]:
    """Return each node's totals of the rows for pruning, and their sum of squared targets.

    A value that only those rows have joins the fallback branch in `nodes`.
    """
    routing = _build_routing(nodes, columns)
    root, cells, sum_squares = yield partial(_sum_cells, params, routing)
    totals = np.zeros_like(nodes.totals)
    totals[0] = root
    np.add.at(totals, routing.children, cells)
    for node in np.flatnonzero(nodes.attribute != LEAF):
        is_used = cells[routing.offsets[node] : routing.offsets[node + 1]].any(axis=1)
        if nodes.route[node] >= 0:
            branches = nodes.routes[nodes.route[node] :][: len(is_used)]
            branches[is_used & (branches == NO_BRANCH)] = nodes.fallback[node]
        elif is_used[0] and nodes.missing[node] == NO_BRANCH:
            nodes.missing[node] = nodes.fallback[node]
    return totals, sum_squares


def _count_level(
    params: SplitParams, starts: Int64s, is_pruned: bool, routing: _Routing, nodes: Int64s
) -> Generator[Step, Any, tuple[Floats, Floats]]:
    """Return the histograms of `nodes`, indexed by node, code and total, and the totals of each."""
    width = _get_width(params)
    histograms, totals = np.empty((len(nodes), starts[-1], width)), np.empty((len(nodes), width))
    size = 1 + _MAX_JOB_CELLS // (1 + int(starts[-1]) * width)
    for part in (slice(first, first + size) for first in range(0, len(nodes), size)):
        histograms[part], totals[part] = yield partial(_sum_histograms, params, starts, is_pruned, routing, nodes[part])
    return histograms, totals


def _split_level(
    params: SplitParams,
    limits: TreeLimits,
    columns: BinnedColumns,
    histograms: Floats,
    totals: Floats,
    candidates: Int64s,
    budget: SplitBudget,
    pool: ThreadPool,
) -> TreeNodes:
    def select_attributes(splits: SplitCandidates) -> Int64s:
        best = builder.select_best_attributes(params, columns, splits, totals[candidates])
        if len(valid := np.flatnonzero(best >= 0)):
            gains = splits.gain.reshape(len(candidates), -1)[valid, best[valid]]
            best[valid[~budget.select_splits(candidates[valid], gains)]] = -1
        return best

    # The kernel needs no rows for a histogram that it derives from a parent's. Here the sibling's, the last, is empty.
    slots, indices = np.full((len(totals), 3), -1, np.int64), np.arange(len(candidates))
    slots[candidates] = np.column_stack([indices, indices, np.full(len(indices), len(indices))])
    cache = HistogramCache(histograms, np.zeros((len(indices) + 1, *histograms.shape[1:])), slots)
    rows = TreeRows(np.empty(0, np.uint32), np.empty(0, np.uint8), np.empty(0))
    starts = np.zeros(len(totals) + 1, np.int64)
    return builder.choose_splits(
        params, limits, columns, rows, starts, totals, candidates, cache, select_attributes, pool
    )


def _sum_children(level: TreeNodes, columns: BinnedColumns, histograms: Floats, candidates: Int64s) -> Floats:
    totals = []
    for node, histogram in zip(candidates, histograms, strict=False):
        if level.attribute[node] != LEAF:
            branches = _list_branches(level, node, columns)
            by_code = histogram[columns.starts[level.attribute[node]] :][: len(branches)]
            totals += [by_code[branches == branch].sum(axis=0) for branch in (0, 1)]
    return np.reshape(totals, (-1, level.totals.shape[1]))


def _list_branches(nodes: TreeNodes, node: int, columns: BinnedColumns) -> NDArray[Any]:
    """Return the branch of each code of the attribute of `node`, or NO_BRANCH."""
    code_count = columns.starts[nodes.attribute[node] + 1] - columns.starts[nodes.attribute[node]]
    if nodes.route[node] >= 0:
        return nodes.routes[nodes.route[node] :][:code_count]
    return np.append(nodes.missing[node], np.arange(1, code_count) > nodes.cut[node])


def _build_routing(nodes: TreeNodes, columns: BinnedColumns, extra_leaves: int = 0) -> _Routing:
    attributes = np.append(nodes.attribute, np.full(extra_leaves, LEAF, np.int32))
    children: list[Sequence[int] | Int64s] = [np.zeros(0, np.int64)] * len(attributes)
    for node in np.flatnonzero(attributes != LEAF).tolist():
        branches = _list_branches(nodes, node, columns)
        children[node] = nodes.first_child[node] + np.where(branches == NO_BRANCH, nodes.fallback[node], branches)
    return _Routing(attributes, np.cumsum([0, *map(len, children)]), np.concatenate(children))


# These run on the executors.


def _iter_cells(routing: _Routing, codes: UInt16s, rows: Int64s) -> Iterator[tuple[Int64s, Int64s]]:
    """Yield, for each depth, those of `rows` that meet a split there, and their cells."""
    nodes = np.zeros(len(rows), np.int64)
    while (is_inner := routing.attributes[nodes] != LEAF).any():
        rows, nodes = rows[is_inner], nodes[is_inner]
        cells = routing.offsets[nodes] + codes[routing.attributes[nodes], rows]
        yield rows, cells
        nodes = routing.children[cells]


def _get_width(params: SplitParams) -> int:
    return 2 if params.criterion == VARIANCE else params.class_count


def _sum_targets(params: SplitParams, indices: Int64s, targets: NDArray[Any], size: int) -> Floats:
    """Return the totals of the rows at each of `size` indices."""
    if params.criterion == VARIANCE:
        return np.column_stack([np.bincount(indices, weights, size) for weights in (None, targets)]).astype(np.float64)
    counts = np.bincount(indices * params.class_count + targets, None, size * params.class_count)
    return counts.reshape(size, params.class_count).astype(np.float64)


def _sum_histograms(
    params: SplitParams,
    starts: Int64s,
    is_pruned: bool,
    routing: _Routing,
    nodes: Int64s,
    partition: BinnedRows,
    is_training: Flags,
) -> tuple[Floats, Floats]:
    is_counted = is_training & ~partition.is_for_pruning if is_pruned else is_training
    leaves, slots = np.zeros(len(is_counted), np.int64), np.full(len(routing.attributes), -1)
    for rows, cells in _iter_cells(routing, partition.codes, np.flatnonzero(is_counted)):
        leaves[rows] = routing.children[cells]
    slots[nodes] = np.arange(len(nodes))
    rows = np.flatnonzero(is_counted & (slots[leaves] >= 0))
    slots, targets = slots[leaves[rows]], partition.targets[rows]
    histograms = np.empty((len(nodes), starts[-1], _get_width(params)))
    for codes, start, end in zip(partition.codes, starts[:-1], starts[1:], strict=True):
        sums = _sum_targets(params, slots * (end - start) + codes[rows], targets, len(nodes) * (end - start))
        histograms[:, start:end] = sums.reshape(len(nodes), end - start, -1)
    return histograms, _sum_targets(params, slots, targets, len(nodes))


def _sum_cells(
    params: SplitParams, routing: _Routing, partition: BinnedRows, is_training: Flags
) -> tuple[Floats, Floats, float]:
    selected = np.flatnonzero(is_training & partition.is_for_pruning)
    targets, totals = partition.targets[selected], np.zeros((len(routing.children), _get_width(params)))
    for rows, cells in _iter_cells(routing, partition.codes, selected):
        totals += _sum_targets(params, cells, partition.targets[rows], len(totals))
    root = _sum_targets(params, np.zeros_like(selected), targets, 1)[0]
    return root, totals, float(np.square(targets, dtype=float).sum())
