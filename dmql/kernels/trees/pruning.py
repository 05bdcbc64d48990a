"""Prunes a tree by C4.5's pessimistic error, by CART's cost-complexity, or to a maximum leaf count."""

import heapq
from functools import reduce
from itertools import pairwise

import numpy as np

from dmql.common.array_types import Floats, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.jit import inlined, kernel, subroutine
from dmql.kernels.trees.builder import GrownTree
from dmql.kernels.trees.nodes import LEAF, NodeStack, TreeNodes, allocate_stack, propagate_rows
from dmql.kernels.trees.splits import LOG_LOSS, VARIANCE, SplitParams, TreeRows, sum_weights

_CONFIDENCE = 0.25
_Z_SCORE = 0.6744897501960817
"""A standard normal variable exceeds this value with probability _CONFIDENCE."""
_ERROR_MARGIN = 0.1
"""The number of errors by which C4.5 prefers the simpler tree."""
_JOB_ROWS = 50_000
_ALPHAS = np.geomspace(1e-9, 4, 100)
"""The candidate costs per leaf, as fractions of the root's loss."""


def prune_by_error(params: SplitParams, tree: GrownTree, pool: ThreadPool) -> None:
    """Replace each subtree, bottom-up, with a leaf or its largest branch if the estimated error is no higher."""
    nodes = tree.nodes
    errors, extra = np.zeros(len(nodes.attribute)), np.zeros_like(nodes.totals)

    def prune_range(first: int, end: int) -> None:
        _prune_level(params, tree, first, end, errors, extra, allocate_stack(nodes))

    for first, end in reversed(list(pairwise(tree.level_starts.tolist()))):
        jobs = 1 + int(tree.side_starts[end] - tree.side_starts[first]) // _JOB_ROWS
        pool.map_ranges(prune_range, end, -(-(end - first) // jobs), first)


@kernel
def _prune_level(
    params: SplitParams,
    tree: GrownTree,
    first: int,
    end: int,
    errors: Floats,
    extra: Floats,
    stack: NodeStack,
) -> None:
    nodes, side, by_row = tree.nodes, tree.side_rows, tree.by_row
    for node in range(first, end):
        errors[node] = leaf_error = _estimate_error(nodes.totals, extra, node)
        if nodes.attribute[node] == LEAF:
            continue
        subtree_error, raised, largest = _sum_child_errors(nodes, errors, node), np.inf, tree.largest_child[node]
        start, stop = tree.side_starts[node], tree.side_starts[node + 1]
        others = TreeRows(side.ids[start:stop], side.labels[start:stop], side.amounts[start:stop])
        if stop > start and nodes.attribute[largest] != LEAF:
            raised = errors[largest]
            for index in range(propagate_rows(params, nodes, by_row, others, largest, extra, stack)):
                visited = stack.visited[index]
                if nodes.attribute[visited] == LEAF:
                    raised += _estimate_error(nodes.totals, extra, visited) - errors[visited]
                for label in range(params.class_count):
                    extra[visited, label] = 0.0
        if leaf_error <= min(subtree_error, raised) + _ERROR_MARGIN:
            nodes.attribute[node] = LEAF
        elif raised <= subtree_error + _ERROR_MARGIN:
            propagate_rows(params, nodes, by_row, others, largest, nodes.totals, stack)
            _copy_split(nodes, node, largest)
            _prune_raised(nodes, node, errors, extra, stack.nodes)
        else:
            errors[node] = subtree_error


@subroutine
def _copy_split(nodes: TreeNodes, node: int, child: int) -> None:
    """Copy the split of `child` to `node`. C4.5 distributes missing values, so `missing` is NO_BRANCH in both."""
    nodes.attribute[node], nodes.first_child[node] = nodes.attribute[child], nodes.first_child[child]
    nodes.branches[node], nodes.fallback[node] = nodes.branches[child], nodes.fallback[child]
    nodes.cut[node], nodes.midpoint[node] = nodes.cut[child], nodes.midpoint[child]
    nodes.route[node], nodes.gain[node] = nodes.route[child], nodes.gain[child]


@subroutine
def _prune_raised(nodes: TreeNodes, root: int, errors: Floats, extra: Floats, queue: Int64s) -> None:
    """Prune the raised subtree at `root` again, since it has gained rows."""
    queue[0], size, index = root, 1, 0
    while index < size:
        node = queue[index]
        for branch in range(0 if nodes.attribute[node] == LEAF else nodes.branches[node]):
            queue[size] = nodes.first_child[node] + branch
            size += 1
        index += 1
    for index in range(size - 1, -1, -1):
        node = queue[index]
        errors[node] = _estimate_error(nodes.totals, extra, node)
        if nodes.attribute[node] != LEAF:
            subtree_error = _sum_child_errors(nodes, errors, node)
            if errors[node] <= subtree_error + _ERROR_MARGIN:
                nodes.attribute[node] = LEAF
            else:
                errors[node] = subtree_error


@inlined
def _sum_child_errors(nodes: TreeNodes, errors: Floats, node: int) -> float:
    total = 0.0
    for branch in range(nodes.branches[node]):
        total += errors[nodes.first_child[node] + branch]
    return total


@inlined
def _estimate_error(totals: Floats, extra: Floats, node: int) -> float:
    """Return the upper confidence limit of the errors that `node` would make as a leaf."""
    weight, majority = 0.0, 0.0
    for label in range(totals.shape[1]):
        weight += totals[node, label] + extra[node, label]
        majority = max(majority, totals[node, label] + extra[node, label])
    errors = weight - majority
    if weight <= 0:
        return 0.0
    if errors >= 1:
        return _compute_upper_limit(weight, errors)
    # The normal approximation fails here. The limit is exact for zero errors, and interpolated up to one.
    zero_limit = weight * (1 - _CONFIDENCE ** (1 / weight))
    return float(zero_limit + errors * (max(_compute_upper_limit(weight, 1.0), 1.0) - zero_limit))


@subroutine
def _compute_upper_limit(weight: float, errors: float) -> float:
    if errors + 0.5 >= weight:
        return weight
    rate, square = (errors + 0.5) / weight, _Z_SCORE**2 / weight
    margin = _Z_SCORE * np.sqrt((rate * (1 - rate) + square / 4) / weight)
    return float(weight * (rate + square / 2 + margin) / (1 + square))


def compute_losses(params: SplitParams, nodes: TreeNodes, totals: Floats) -> Floats:
    """Return the loss of each node's own prediction on the rows that `totals` summarizes.

    For classification it is the error count. For regression it is the squared error minus the sum of squares.
    For LOG_LOSS it is in nats, and `totals` must be the node's own.
    """
    if params.criterion == LOG_LOSS:
        proportions = totals / sum_weights(params, totals)[:, None]
        return np.asarray(-np.einsum("ij,ij->i", totals, np.log(np.where(totals > 0, proportions, 1))))
    if params.criterion == VARIANCE:
        means = nodes.totals[:, 1] / nodes.totals[:, 0]
        return np.asarray(means * (means * totals[:, 0] - 2 * totals[:, 1]))
    if totals is nodes.totals:
        return np.asarray(sum_weights(params, totals) - reduce(np.maximum, totals.T))
    return np.asarray(sum_weights(params, totals) - totals[np.arange(len(totals)), nodes.totals.argmax(axis=1)])


def prune_by_cost(params: SplitParams, nodes: TreeNodes, alpha: float = 0) -> None:
    """Keep the subtree that minimizes loss plus `alpha` per leaf. At 0, only leaves that agree are merged."""
    tolerance = 0.0 if params.criterion == VARIANCE else 1e-6
    nodes.attribute[_compute_leaf_ranges(params, nodes)[0] <= alpha + tolerance] = LEAF


def select_alpha(
    params: SplitParams, nodes: TreeNodes, folds: list[tuple[TreeNodes, Floats]], root_loss: float, sum_squares: float
) -> float:
    """Return the largest alpha whose holdout loss is within one standard error of the minimum.

    Each of `folds` is a tree and its totals of held-out rows. `sum_squares` sums their squared targets.
    """
    weight = float(nodes.totals[0, : params.class_count].sum())
    alphas = _list_alphas(params, nodes, _ALPHAS * root_loss)
    losses, holdout = np.full(len(alphas), sum_squares), 0.0
    for tree, totals in folds:
        fraction = tree.totals[0, : params.class_count].sum() / weight
        losses += sum_over_leaves(params, tree, compute_losses(params, tree, totals), alphas * fraction)
        holdout += totals[0, : params.class_count].sum()
    best = max(float(losses.min()), 0.0)
    error = best * (2 / holdout) ** 0.5 if params.criterion == VARIANCE else (best * (1 - best / holdout)) ** 0.5
    return float(alphas[losses <= best + error].max())


def _list_alphas(params: SplitParams, nodes: TreeNodes, candidates: Floats) -> Floats:
    """Return one alpha per subtree, in ascending order: the median of the `candidates` that produce it."""
    _, starts, counts = np.unique(-count_leaves(params, nodes, candidates), return_index=True, return_counts=True)
    return np.asarray(candidates[starts + counts // 2])


def find_min_alpha(params: SplitParams, nodes: TreeNodes, max_leaves: int) -> float:
    """Return the lowest alpha that prunes a binary tree to at most `max_leaves` leaves, or -inf if it has no more."""
    return float(np.sort(_compute_leaf_ranges(params, nodes)[0])[-max_leaves:][0])


def count_leaves(params: SplitParams, nodes: TreeNodes, alphas: Floats) -> Floats:
    """Return the leaf count of the pruned tree for each of the ascending `alphas`."""
    return sum_over_leaves(params, nodes, np.ones(len(nodes.attribute)), alphas)


def sum_over_leaves(params: SplitParams, nodes: TreeNodes, amounts: Floats, alphas: Floats) -> Floats:
    """Return, for each of the ascending `alphas`, the sum of `amounts` over the leaves of the pruned tree."""
    first, end = alphas.searchsorted(_compute_leaf_ranges(params, nodes))
    is_leaf, changes = first < end, np.zeros((len(alphas) + 1, *amounts.shape[1:]))
    np.add.at(changes, first[is_leaf], amounts[is_leaf])
    np.subtract.at(changes, end[is_leaf], amounts[is_leaf])
    return changes[:-1].cumsum(axis=0)


def _compute_leaf_ranges(params: SplitParams, nodes: TreeNodes) -> Floats:
    """Return two rows: each node is a leaf of the optimal subtree from the first alpha up to the second."""
    size, losses = len(nodes.attribute), compute_losses(params, nodes, nodes.totals)
    ranges = np.full((2, size), -np.inf)
    _pool_splits(nodes, losses, np.empty((size, 2)), np.empty((size + 1, 2), np.int64), ranges[0], ranges[1])
    return ranges


@kernel
def _pool_splits(nodes: TreeNodes, losses: Floats, pools: Floats, links: Int64s, lower: Floats, upper: Floats) -> None:
    """Fill `lower` and `upper` by pooling adjacent violators, which gives CART's weakest links in one pass.

    A split absorbs the pools below it that save more loss per leaf than its own. `pools` holds their saved loss and
    added leaves, and `links` a heap of those that remain in each subtree.
    """
    attribute, first_child, branches = nodes.attribute, nodes.first_child, nodes.branches
    upper[0] = np.inf
    for node in range(len(attribute)):
        # Mark the reachable nodes. After subtree raising, an orphan shares its children with its former parent.
        for branch in range(branches[node] if attribute[node] != LEAF and upper[node] > 0 else 0):
            upper[first_child[node] + branch] = np.inf
    for node in range(len(attribute) - 1, -1, -1):
        if attribute[node] == LEAF or upper[node] < 0:
            continue
        saved, added, top = losses[node], branches[node] - 1.0, -1
        for child in range(first_child[node], first_child[node] + branches[node]):
            saved -= losses[child]
            if attribute[child] != LEAF:
                top = _merge_heaps(links, lower, top, child)
        while top >= 0 and lower[top] * added > saved:
            saved, added = saved + pools[top, 0], added + pools[top, 1]
            top = _merge_heaps(links, lower, links[top, 0], links[top, 1])
        pools[node, 0], pools[node, 1], links[node, 0], links[node, 1] = saved, added, top, -1
        lower[node] = saved / added
    for node in range(len(attribute)):
        lower[node] = min(lower[node], upper[node])
        for branch in range(branches[node] if lower[node] > -np.inf else 0):
            upper[first_child[node] + branch] = lower[node]


@subroutine
def _merge_heaps(links: Int64s, keys: Floats, first: int, second: int) -> int:
    """Merge two skew max-heaps, of which an empty one is -1. The last row of `links` receives the root."""
    tail = len(links) - 1
    while first >= 0 and second >= 0:
        if keys[first] < keys[second]:
            first, second = second, first
        links[tail, 0] = tail = first
        first, links[tail, 1] = links[tail, 1], links[tail, 0]
    links[tail, 0] = max(first, second)
    return int(links[len(links) - 1, 0])


def limit_leaves(params: SplitParams, nodes: TreeNodes, max_leaves: int) -> bool:
    """Keep splits best-first by gain, up to `max_leaves` leaves. Return whether any split was removed."""
    if len(nodes.attribute) <= max_leaves:
        return False
    inner = np.flatnonzero(nodes.attribute != LEAF)
    children = np.stack([nodes.first_child[inner], nodes.first_child[inner] + nodes.branches[inner]])
    non_empty = np.append(0, np.cumsum(sum_weights(params, nodes.totals) > 0))
    added = (non_empty[children[1]] - non_empty[children[0]] - 1).tolist()
    # From here on, a node is identified by its index in `inner`.
    (starts, ends), gains = np.searchsorted(inner, children).tolist(), nodes.gain[inner].tolist()
    is_retained, leaves, is_truncated = np.zeros(len(inner), np.bool_), 1, False
    heap = [(0.0, 0)] if nodes.attribute[0] != LEAF else []
    while heap:
        node = heapq.heappop(heap)[1]
        if leaves + added[node] > max_leaves:
            is_truncated = True
            continue
        is_retained[node], leaves = True, leaves + added[node]
        for child in range(starts[node], ends[node]):
            heapq.heappush(heap, (-gains[child], child))
    nodes.attribute[inner[~is_retained]] = LEAF
    return is_truncated
