"""Stores a decision tree as flat arrays, and routes rows through it."""

from typing import Any, NamedTuple

import numpy as np

from dmql.common.array_types import Floats, Int16s, Int32s, Int64s, UInt16s, UInt32s
from dmql.kernels.jit import Integer, inlined, kernel, subroutine
from dmql.kernels.trees.binning import prefetch_row
from dmql.kernels.trees.splits import NO_BRANCH, SplitParams, TreeRows, add_row, get_amount, get_weight

LEAF = -1

_BLOCK_ROWS = 4_096


class TreeNodes(NamedTuple):
    """Arrays indexed by node, in level order. Pruning marks a node as a leaf, and orphans its descendants."""

    attribute: Int32s
    """The split attribute, or LEAF."""
    first_child: Int64s
    branches: Int32s
    fallback: Int32s
    """The branch for a value that the node did not see in training."""
    gain: Floats
    cut: Int32s
    midpoint: Floats
    missing: Int32s
    route: Int64s
    """For a categorical split, the offset of its codes in `routes`, else -1."""
    totals: Floats
    routes: Int16s
    """Each code's branch, or NO_BRANCH. This array is not indexed by node."""


class NodeStack(NamedTuple):
    """A stack of one row's pending fractions, and a list of the nodes that rows visit."""

    nodes: Int64s
    amounts: Floats
    visited: Int64s


def allocate_nodes(totals: Floats) -> TreeNodes:
    """Return a leaf for each row of `totals`."""
    (attribute, branches, fallback, cut, missing), size = np.zeros((5, len(totals)), np.int32), len(totals)
    first_child, gain, midpoint, route = np.zeros(size, np.int64), np.zeros(size), np.zeros(size), np.full(size, -1)
    attribute.fill(LEAF)
    routes = np.empty(0, np.int16)
    return TreeNodes(attribute, first_child, branches, fallback, gain, cut, midpoint, missing, route, totals, routes)


def allocate_stack(nodes: TreeNodes) -> NodeStack:
    size = len(nodes.attribute) + 1
    return NodeStack(np.empty(size, np.int64), np.empty(size), np.empty(size, np.int64))


@inlined
def _get_branch(nodes: TreeNodes, node: Any, code: int) -> Integer:
    if nodes.route[node] >= 0:
        return np.int64(nodes.routes[nodes.route[node] + code])
    return np.int64(nodes.missing[node] if code == 0 else code > nodes.cut[node])


@inlined
def _set_branch(nodes: TreeNodes, node: int, code: int, branch: Integer) -> None:
    if nodes.route[node] >= 0:
        nodes.routes[nodes.route[node] + code] = branch
    else:
        nodes.missing[node] = branch


@inlined
def propagate_rows(
    params: SplitParams, nodes: TreeNodes, codes: UInt16s, rows: TreeRows, root: Integer, sums: Floats, stack: NodeStack
) -> int:
    """Add `rows` to `sums` along their C4.5 paths from `root`. List and count the nodes whose sums were zero.

    If `sums` is `nodes.totals`, the rows are being inserted, so fallback branches record their new values.
    """
    visited, is_insert = 0, sums.ctypes.data == nodes.totals.ctypes.data
    for entry in range(len(rows.ids)):
        prefetch_row(codes, rows.ids, entry, 0, codes.shape[1])
        stack.nodes[0], stack.amounts[0], pending = root, rows.amounts[entry], 1
        while pending:
            pending -= 1
            node, amount = stack.nodes[pending], stack.amounts[pending]
            while True:
                if get_weight(sums, node, params.class_count) == 0:
                    stack.visited[visited] = node
                    visited += 1
                add_row(params, sums, node, rows.labels[entry], amount)
                if nodes.attribute[node] == LEAF:
                    break
                code = codes[rows.ids[entry], nodes.attribute[node]]
                branch = _get_branch(nodes, node, code)
                if branch == NO_BRANCH:
                    if code == 0:
                        pending = _push_fractions(params, nodes, node, amount, stack, pending)
                        break
                    branch = nodes.fallback[node]
                    if is_insert:
                        _set_branch(nodes, node, code, branch)
                node = nodes.first_child[node] + branch
    return visited


@subroutine
def _push_fractions(
    params: SplitParams, nodes: TreeNodes, node: int, amount: float, stack: NodeStack, pending: int
) -> int:
    first, weight = nodes.first_child[node], 0.0
    for child in range(first, first + nodes.branches[node]):
        weight += get_weight(nodes.totals, child, params.class_count)
    for child in range(first, first + nodes.branches[node]):
        fraction = amount * get_weight(nodes.totals, child, params.class_count) / weight
        if fraction > 0:
            stack.nodes[pending], stack.amounts[pending] = child, fraction
            pending += 1
    return pending


def count_node_rows(params: SplitParams, nodes: TreeNodes, codes: UInt16s, rows: TreeRows) -> Floats:
    """Return the totals of `rows` in each node of a binary tree. Fallback branches record their new values."""
    totals, ranges = np.zeros_like(nodes.totals), np.zeros((len(nodes.totals), 2), np.int64)
    _count_blocks(params, nodes, codes, rows, np.empty(_BLOCK_ROWS, np.uint32), ranges, totals)
    return totals


@kernel
def _count_blocks(
    params: SplitParams, nodes: TreeNodes, codes: UInt16s, rows: TreeRows, order: UInt32s, ranges: Int64s, sums: Floats
) -> None:
    """Partition each block's entries in `order`, node by node. A walk per row would mispredict at each node."""
    for start in range(0, len(rows.ids), len(order)):
        ranges[0, 1] = min(len(order), len(rows.ids) - start)
        for index in range(ranges[0, 1]):
            order[index] = start + index
        for node in range(len(ranges)):
            first, end = ranges[node, 0], ranges[node, 1]
            if nodes.attribute[node] == LEAF:
                for entry in order[first:end]:
                    add_row(params, sums, node, rows.labels[entry], get_amount(rows, entry))
                continue
            middle = first + _partition_entries(nodes, node, codes[nodes.attribute[node]], rows.ids, order[first:end])
            child = nodes.first_child[node]
            ranges[child, 0], ranges[child, 1], ranges[child + 1, 0], ranges[child + 1, 1] = first, middle, middle, end
    for node in range(len(ranges) - 1, -1, -1):
        for column in range(0 if nodes.attribute[node] == LEAF else sums.shape[1]):
            sums[node, column] = sums[nodes.first_child[node], column] + sums[nodes.first_child[node] + 1, column]


@inlined
def _partition_entries(nodes: TreeNodes, node: int, codes: UInt16s, ids: UInt32s, entries: UInt32s) -> Integer:
    """Move the `entries` of the first branch to the front, and return their count."""
    count = np.int64(0)
    for index in range(len(entries)):
        entry = entries[index]
        code = codes[ids[entry]]
        branch = _get_branch(nodes, np.uint64(node), code)
        if branch == NO_BRANCH:
            branch = np.int64(nodes.fallback[node])
            _set_branch(nodes, node, code, branch)
        entries[index], entries[np.uint64(count)] = entries[np.uint64(count)], entry
        count += 1 - branch
    return count
