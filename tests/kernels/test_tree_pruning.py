import numpy as np
import pytest

from dmql.common.thread_pool import ThreadPool
from dmql.kernels.trees.binning import bin_columns
from dmql.kernels.trees.builder import TreeLimits, grow_trees
from dmql.kernels.trees.nodes import LEAF
from dmql.kernels.trees.pruning import compute_losses, find_min_alpha, prune_by_error, sum_over_leaves
from dmql.kernels.trees.splits import GAIN, GAIN_RATIO, GINI, LOG_LOSS, NO_BRANCH, VARIANCE, SplitParams, TreeRows

ROW_COUNT = 3_000


@pytest.mark.parametrize("seed", range(3))
def test_c45_splits_have_no_missing_branch_after_subtree_raising(seed):
    """Subtree raising does not copy `missing`, which is correct only under this invariant."""
    random, pool = np.random.default_rng(seed), ThreadPool(1)
    features = random.integers(6, size=(5, ROW_COUNT)).astype(float)
    labels = (features[:3].sum(axis=0) + random.normal(0, 3, ROW_COUNT) > 7.5).astype(np.uint8)
    features[random.random(features.shape) < 0.1] = np.nan
    params, columns = SplitParams(GAIN_RATIO, 2, 2.0), bin_columns(list(features), ROW_COUNT, pool)
    rows = TreeRows(np.arange(ROW_COUNT, dtype=np.uint32), labels, np.empty(0))
    tree = grow_trees(params, TreeLimits(50, 1_000, True), columns, [rows], pool)
    nodes, original_children = tree.nodes, tree.nodes.first_child.copy()
    prune_by_error(params, tree, pool)
    assert (nodes.first_child != original_children).any(), "no subtree was raised"
    assert (nodes.missing[nodes.attribute != LEAF] == NO_BRANCH).all()
    assert sum_over_leaves(params, nodes, nodes.totals.sum(axis=1), np.array([-1.0])) == pytest.approx(ROW_COUNT)


@pytest.mark.parametrize("criterion", [GAIN, GINI, VARIANCE, LOG_LOSS])
def test_weakest_links_match_the_recursive_optimum(criterion):
    random, pool, row_count = np.random.default_rng(criterion), ThreadPool(1), 400
    features = [random.normal(size=row_count), random.normal(size=row_count), random.integers(4, size=row_count)]
    targets = features[0] * features[1] + features[2] % 2 + random.normal(0, 0.5, row_count)
    params = SplitParams(criterion, 1 if criterion == VARIANCE else 2, 1.0)
    labels, amounts = (targets > 0.5).astype(np.uint8), targets if criterion == VARIANCE else np.empty(0)
    rows = TreeRows(np.arange(row_count, dtype=np.uint32), labels, amounts)
    nodes = grow_trees(params, TreeLimits(50, 1_000, False), bin_columns(features, row_count, pool), [rows], pool).nodes
    losses, alphas = compute_losses(params, nodes, nodes.totals), np.geomspace(0.0123, 345, 40)

    def find_optimum(node, alpha):
        """Return the cost and the leaf count of the optimal subtree."""
        children = range(nodes.first_child[node], nodes.first_child[node] + nodes.branches[node])
        subtree = tuple(map(sum, zip(*(find_optimum(child, alpha) for child in children), strict=True)))
        return min((losses[node] + alpha, 1), subtree or (np.inf, 0))

    expected = [find_optimum(0, alpha)[1] for alpha in alphas]
    assert len(set(expected)) > 5
    assert sum_over_leaves(params, nodes, np.ones(len(losses)), alphas).tolist() == expected
    if criterion != GAIN:
        alpha = find_min_alpha(params, nodes, 12)
        assert find_optimum(0, alpha * 1.000001)[1] <= 12 < find_optimum(0, alpha * 0.999999)[1]
        assert find_min_alpha(params, nodes, len(losses)) == -np.inf
