"""Fits the default tree on a cluster: bins from a sample, then growth and pruning from sums over all rows."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from dmql.common.array_types import Floats
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.errors import Error
from dmql.kernels.trees.binning import MAX_EXACT_ROWS, BinnedColumns, bin_columns
from dmql.kernels.trees.builder import TreeLimits
from dmql.kernels.trees.pruning import limit_leaves, prune_by_cost, select_alpha
from dmql.kernels.trees.splits import LOG_LOSS, VARIANCE, SplitParams
from dmql.mining.supervised.distributed.folds import DistributedData, Learner
from dmql.mining.supervised.distributed.tree_growth import BinnedRows, count_pruning_rows, grow_tree
from dmql.mining.supervised.estimator import TrainingData, TrainingSpec
from dmql.mining.supervised.probability_tree import (
    Regularization,
    build_shrunk_tree,
    report_single_leaf,
    select_regularization,
)
from dmql.mining.supervised.tree_decoding import TreeDecoder
from dmql.mining.supervised.trees import (
    DEFAULT_MIN_LEAF,
    DEFAULT_PROBABILITY_LEAVES,
    MAX_DEPTH,
    MAX_LEAVES,
    MIN_LEAF,
    UNPRUNED,
    DecisionTree,
)
from dmql.preprocessing.distributed_matrix import NumericSummary
from dmql.preprocessing.feature_matrix import NumericFeature, get_array

_DEFAULT_REGRESSION_LEAVES = 1_000
"""Each leaf costs a histogram from every task."""
_MAX_LEVEL_CELLS = 250_000_000


def fit_trees(training: TrainingSpec, data: DistributedData, context: Context) -> list[DecisionTree]:
    options, pool, is_pruned = training.options, context.thread_pool, not training.options[UNPRUNED]
    target, has_classes, offset, scale = data.summaries[-1], bool(training.schema.classes), 0.0, 1.0
    min_leaf = float(options[MIN_LEAF] or DEFAULT_MIN_LEAF)
    if has_classes:
        params = SplitParams(LOG_LOSS, len(training.schema.classes), min_leaf)
        max_leaves = options[MAX_LEAVES] or DEFAULT_PROBABILITY_LEAVES
    else:
        assert isinstance(target, NumericSummary)
        params = SplitParams(VARIANCE, 1, min_leaf)
        max_leaves, offset = options[MAX_LEAVES] or _DEFAULT_REGRESSION_LEAVES, target.total.moments.means.item()
        scale = float(np.ldexp(1.0, np.frexp(target.maximum - target.minimum)[1]))
    columns = _bin_sample(data, pool, has_classes=has_classes)
    # Pruning a larger tree to `max_leaves` keeps the weak splits that enable strong ones.
    grown_leaves = 2 * max_leaves if has_classes and is_pruned else max_leaves
    limits = TreeLimits(min(options[MAX_DEPTH], max_leaves - 1), 2, False, grown_leaves - 1)
    cell_count = grown_leaves * int(columns.starts[-1]) * max(params.class_count, 2) * len(data.folds)
    if cell_count > pool.limit_by_memory(_MAX_LEVEL_CELLS, 8):
        message = f"the histograms of {max_leaves:,} leaves and {len(columns.codes):,} attributes do not fit in memory"
        raise Error(message, hint="lower `max_leaves`, or list fewer attributes after `in relevance to`")

    def learn_tree(is_pruned: bool) -> Learner[DecisionTree]:
        nodes = yield from grow_tree(params, limits, columns, pool, is_pruned=is_pruned)
        if nodes is None:  # With few keys, every row may be one for pruning.
            return (yield from learn_tree(False))
        limit_leaves(params, nodes, grown_leaves)
        held_out, sum_squares = np.zeros_like(nodes.totals), 0.0
        if is_pruned:
            held_out, sum_squares = yield from count_pruning_rows(params, nodes, columns)
        regularization, trials = Regularization(0), [(nodes, held_out)]
        if has_classes and held_out.any():
            regularization = select_regularization(params, nodes, trials, max_leaves)
        elif isinstance(target, NumericSummary) and held_out.any():
            root_loss = target.total.moments.sums_of_squares.item() / scale / scale
            regularization = Regularization(select_alpha(params, nodes, trials, root_loss, sum_squares))
        prune_by_cost(params, nodes, regularization.alpha)
        limit_leaves(params, nodes, max_leaves)
        nodes.totals[:] += held_out
        decoded = TreeDecoder(params, nodes, columns, data.sample).decode_nodes(offset, scale)
        if has_classes:
            return build_shrunk_tree(decoded, regularization.strength)
        return DecisionTree(tuple(decoded), distributes_missing=False)

    bounds = [values[1:-1] for values in np.split(columns.values, columns.starts[1:])[:-1]]
    binned = data.partitions.map_contents(partial(_bin_rows, bounds, None if has_classes else (offset, scale)))
    trees = data.run_learners(partial(learn_tree, is_pruned), context, binned.cache_contents())
    report_single_leaf(trees[0], data.sample, columns, context, is_pruned=is_pruned)
    return trees


def _bin_sample(data: DistributedData, pool: ThreadPool, *, has_classes: bool) -> BinnedColumns:
    """Return the bins of the sample and of the extreme values of all rows, without any row."""
    arrays = []
    for feature, summary in zip(data.sample.features, data.summaries, strict=False):
        extremes = (
            (summary.minimum, summary.maximum) if isinstance(summary, NumericSummary) else (-1, len(feature.values) - 1)
        )
        arrays.append(np.append(array := get_array(feature), np.array(extremes, array.dtype)))
    row_count = len(data.sample.targets) + 2
    columns = bin_columns(arrays, row_count, pool, np.zeros(row_count, np.float32))
    # The decoder takes bin bounds as thresholds only beyond MAX_EXACT_ROWS.
    codes, by_row = np.empty((len(arrays), 0), np.uint16), np.empty((MAX_EXACT_ROWS + 1, 0), np.uint16)
    # For regression, the test of a category with many values needs rows, so pruning alone guards against it.
    return columns._replace(codes=codes, by_row=by_row, needs_validation=columns.needs_validation & has_classes)


def _bin_rows(bounds: Sequence[Floats], scaling: tuple[float, float] | None, data: TrainingData) -> BinnedRows:
    """`bounds` has the upper bound of each bin but the last. `scaling` is the offset and scale of a numeric target."""
    assert data.groups is not None
    codes = np.empty((len(bounds), len(data.targets)), np.uint16)
    for feature, upper_bounds, row in zip(data.features, bounds, codes, strict=True):
        if isinstance(feature, NumericFeature):
            row[:] = np.where(np.isnan(feature.values), 0, np.searchsorted(upper_bounds, feature.values) + 1)
        else:
            row[:] = feature.codes + 1
    targets = (data.targets - scaling[0]) / scaling[1] if scaling else data.targets.astype(np.uint8)
    return BinnedRows(codes, targets, data.groups)
