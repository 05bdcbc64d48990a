"""Partitions the rows of a tree level among the children of their nodes."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from dmql.common.array_types import Flags, Floats, Int16s, Int32s, Int64s, UInt16s, UInt32s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.jit import inlined, kernel, subroutine
from dmql.kernels.trees.binning import BinnedColumns
from dmql.kernels.trees.nodes import LEAF, TreeNodes
from dmql.kernels.trees.splits import NO_BRANCH, VARIANCE, SplitParams, TreeRows, add_row, get_amount, get_weight

MAX_RAISED_ROWS = 10_000
"""Subtree raising is tried where the other branches hold at most this many rows."""

_JOB_ROWS = 250_000
_PADDING = 16


class _ChildSizes(NamedTuple):
    sizes: Int64s
    weights: Floats
    """The weight of each child's rows whose split value is not missing."""


class _Scatter(NamedTuple):
    branches: Int16s
    weights: Floats
    starts: Int64s
    """The offset of each child's rows."""
    cursors: Int64s
    """The write offset of each child of the current node."""
    totals: Floats
    """One row, for the totals of the current child."""
    largest: Int32s


class RowBuffer:
    """A buffer that alternate levels reuse, since page faults on new memory cost as much as moving the rows."""

    def __init__(self) -> None:
        self._rows = allocate_rows(0)

    def reserve_rows(self, size: int, *, has_amounts: bool) -> TreeRows:
        """Once `has_amounts` is true, it must be true in every later call."""
        if size > len(self._rows.amounts if has_amounts else self._rows.ids):
            self._rows = allocate_rows(size, has_amounts=has_amounts)
        return self._rows.take_rows(slice(size))


def allocate_rows(size: int, *, has_amounts: bool = True) -> TreeRows:
    return TreeRows(np.empty(size, np.uint32), np.empty(size, np.uint8), np.empty(size * has_amounts))


def run_balanced(function: Callable[[int, int], None], sizes: Int64s, pool: ThreadPool) -> None:
    """Call `function(first, end)` on ranges of about equal cost. Its result must not depend on the ranges."""
    costs = (sizes + 1).cumsum()
    if len(sizes) and costs[-1] < _JOB_ROWS:
        pool.check_cancelled()
        function(0, len(sizes))
    elif len(sizes):
        jobs = (costs - sizes // 2) // max(_JOB_ROWS // 2, costs[-1] // (8 * pool.threads))
        starts = np.flatnonzero(np.diff(jobs, prepend=-1)).tolist()
        pool.map(lambda bounds: function(*bounds), pairwise([*starts, len(sizes)]))


def partition_rows(
    params: SplitParams,
    level: TreeNodes,
    columns: BinnedColumns,
    rows: TreeRows,
    starts: Int64s,
    min_weight: float,
    buffer: RowBuffer,
    pool: ThreadPool,
) -> tuple[TreeRows, Int64s, Floats, Int32s]:
    """Return the next level's rows, start offsets and totals, and each split's first branch of greatest weight."""
    size = int(level.branches.sum())
    children, totals = _ChildSizes(np.zeros(size, np.int64), np.zeros(size)), np.empty((size, level.totals.shape[1]))
    branches, sizes = np.empty(len(rows.ids), np.int16), (starts[1:] - starts[:-1]) * (level.attribute != LEAF)
    route_range = partial(_route_rows, level, columns.codes, rows, starts, min_weight, branches, children)
    run_balanced(route_range, sizes // 2, pool)
    next_starts, largest = np.zeros(size + 1, np.int64), np.zeros(len(sizes), np.int32)
    children.sizes.cumsum(out=next_starts[1:])
    output = buffer.reserve_rows(next_starts[-1], has_amounts=bool(len(rows.amounts) or children.weights.any()))

    def scatter_range(first: int, end: int) -> None:
        # Each thread has its own padded counters, to avoid false sharing.
        cursors = np.empty(level.branches[first:end].max() + _PADDING, np.int64)
        child_totals = np.empty((1, totals.shape[1] + _PADDING))
        state = _Scatter(branches, children.weights, next_starts, cursors, child_totals, largest)
        _scatter_level(params, level, rows, starts, first, end, state, output, totals)

    run_balanced(scatter_range, sizes, pool)
    return output, next_starts, totals, largest


@kernel
def _route_rows(
    level: TreeNodes,
    codes: UInt16s,
    rows: TreeRows,
    starts: Int64s,
    min_weight: float,
    branches: Int16s,
    children: _ChildSizes,
    first: int,
    end: int,
) -> None:
    """Find each row's branch, or NO_BRANCH if it is distributed over all, and count each child's rows."""
    for node in range(first, end):
        if level.attribute[node] == LEAF:
            continue
        start, stop, child = starts[node], starts[node + 1], level.first_child[node]
        assigned = branches[start:stop]
        node_rows = TreeRows(rows.ids[start:stop], rows.labels[start:stop], rows.amounts[start:stop])
        sizes = children.sizes[child : child + level.branches[node]]
        if _assign_branches(level, node, codes[level.attribute[node]], node_rows.ids, assigned, sizes):
            _distribute_missing(node_rows, assigned, min_weight, sizes, children.weights[child : child + len(sizes)])


@inlined
def _assign_branches(level: TreeNodes, node: int, codes: UInt16s, ids: UInt32s, branches: Int16s, sizes: Int64s) -> int:
    """Fill `branches` and `sizes`, and return the number of rows without a branch."""
    unassigned = 0
    if level.route[node] >= 0:
        routes = level.routes[level.route[node] :]
        for entry in range(len(ids)):
            branches[entry] = routes[codes[ids[entry]]]
    else:
        cut, missing = level.cut[node], level.missing[node]
        for entry in range(len(ids)):
            code = codes[ids[entry]]
            branches[entry] = missing if code == 0 else code > cut
    if len(sizes) == 2:
        second = 0
        for entry in range(len(branches)):
            second += branches[entry] == 1
            unassigned += branches[entry] == NO_BRANCH
        sizes[0], sizes[1] = len(branches) - second - unassigned, second
        return unassigned
    for branch in branches:
        if branch == NO_BRANCH:
            unassigned += 1
        else:
            sizes[branch] += 1
    return unassigned


@subroutine
def _distribute_missing(rows: TreeRows, branches: Int16s, min_weight: float, sizes: Int64s, weights: Floats) -> None:
    for entry in range(len(branches)):
        if branches[entry] != NO_BRANCH:
            weights[branches[entry]] += get_amount(rows, entry)
    total, distributed = _sum_values(weights), 0
    for entry in range(len(branches)):
        if branches[entry] != NO_BRANCH:
            continue
        if get_amount(rows, entry) >= min_weight * len(weights):
            distributed += 1
        else:
            # The weight is too small to split, so assign the row to one branch, in proportion to `weights`.
            branches[entry] = _select_branch(weights, (entry * 0.6180339887498949 % 1) * total)
            sizes[branches[entry]] += 1
    for branch in range(len(weights)):
        sizes[branch] += distributed if weights[branch] > 0 else 0


@inlined
def _sum_values(values: Floats) -> float:
    total = 0.0
    for value in values:
        total += value
    return total


@subroutine
def _select_branch(weights: Floats, point: float) -> int:
    for branch in range(len(weights)):
        point -= weights[branch]
        if point < 0:
            return branch
    return 0


@kernel
def _scatter_level(
    params: SplitParams,
    level: TreeNodes,
    rows: TreeRows,
    starts: Int64s,
    first: int,
    end: int,
    state: _Scatter,
    output: TreeRows,
    totals: Floats,
) -> None:
    for node in range(first, end):
        if level.attribute[node] == LEAF:
            continue
        child, start, stop = level.first_child[node], starts[node], starts[node + 1]
        weights = state.weights[child : child + level.branches[node]]
        node_rows = TreeRows(rows.ids[start:stop], rows.labels[start:stop], rows.amounts[start:stop])
        branches, offsets = state.branches[start:stop], state.starts[child:]
        if len(weights) == 2 and weights[0] + weights[1] == 0:
            _scatter_binary(node_rows, branches, offsets[0], offsets[1], output)
        else:
            _scatter_multiway(node_rows, branches, weights, offsets, state.cursors, output)
        for branch in range(len(weights)):
            start, stop = offsets[branch], offsets[branch + 1]
            child_rows = TreeRows(output.ids[start:stop], output.labels[start:stop], output.amounts[start:stop])
            sum_rows(params, child_rows, state.totals)
            for column in range(totals.shape[1]):
                totals[child + branch, column] = state.totals[0, column]
            max_weight = get_weight(totals, child + state.largest[node], params.class_count)
            if get_weight(state.totals, 0, params.class_count) > max_weight:
                state.largest[node] = branch


@subroutine
def _scatter_binary(rows: TreeRows, branches: Int16s, left: Any, right: Any, output: TreeRows) -> None:
    """Scatter rows that each have branch 0 or 1 to the offsets `left` and `right`, which stay in registers."""
    for entry in range(len(branches)):
        branch = np.int64(branches[entry])
        _copy_row(rows, entry, output, np.uint64(left + branch * (right - left)), 1.0)
        left, right = left + 1 - branch, right + branch


@subroutine
def _scatter_multiway(
    rows: TreeRows, branches: Int16s, weights: Floats, offsets: Int64s, cursors: Int64s, output: TreeRows
) -> None:
    """Scatter rows to the `offsets` of their branches. A row with NO_BRANCH is divided in proportion to `weights`."""
    total = _sum_values(weights)
    for branch in range(len(weights)):
        cursors[branch] = offsets[branch]
    for entry in range(len(branches)):
        if branches[entry] != NO_BRANCH:
            index = np.uint16(branches[entry])
            _copy_row(rows, entry, output, np.uint64(cursors[index]), 1.0)
            cursors[index] += 1
            continue
        for branch in range(len(weights)):
            if weights[branch] > 0:
                _copy_row(rows, entry, output, np.uint64(cursors[branch]), weights[branch] / total)
                cursors[branch] += 1


@inlined
def _copy_row(rows: TreeRows, entry: Any, output: TreeRows, offset: np.uint64, fraction: float) -> None:
    output.ids[offset], output.labels[offset] = rows.ids[entry], rows.labels[entry]
    if len(output.amounts):
        output.amounts[offset] = get_amount(rows, entry) * fraction


@subroutine
def sum_rows(params: SplitParams, rows: TreeRows, totals: Floats) -> None:
    """Write the totals of `rows` to `totals[0]`."""
    if params.criterion == VARIANCE:
        totals[0, 0], totals[0, 1] = len(rows.ids), _sum_values(rows.amounts)
    elif params.class_count == 2 and not len(rows.amounts):
        count = np.int64(0)
        for entry in range(len(rows.labels)):
            count += np.int64(rows.labels[entry])
        totals[0, 0], totals[0, 1] = len(rows.ids) - count, count
    else:
        for label in range(params.class_count):
            totals[0, label] = 0.0
        for entry in range(len(rows.ids)):
            add_row(params, totals, 0, rows.labels[entry], get_amount(rows, entry))


def collect_side_rows(level: TreeNodes, largest: Int64s, rows: TreeRows, starts: Int64s, counts: Int64s) -> TreeRows:
    """Return the rows of all children but the largest, up to MAX_RAISED_ROWS per parent. Fill `counts`."""
    sizes, is_split = np.diff(starts), level.attribute != LEAF
    counts[is_split] = np.add.reduceat(sizes, level.first_child[is_split]) - sizes[largest[is_split]]
    counts[counts > MAX_RAISED_ROWS] = 0
    mask = np.repeat(counts > 0, level.branches)
    mask[largest[is_split]] = False
    side = allocate_rows(int(counts.sum()))
    _copy_rows(rows, starts, mask, side)
    return side


@kernel
def _copy_rows(rows: TreeRows, starts: Int64s, mask: Flags, output: TreeRows) -> None:
    offset = np.uint64(0)
    for node in range(len(mask)):
        for entry in range(np.uint64(starts[node]), np.uint64(starts[node + mask[node]])):
            _copy_row(rows, entry, output, offset, 1.0)
            offset += np.uint64(1)
