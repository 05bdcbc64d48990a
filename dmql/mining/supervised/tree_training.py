"""Fits ID3, C4.5, CART and regression trees with one learner, varying the criterion and the pruning."""

from dataclasses import dataclass

import numpy as np

from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.kernels.trees.binning import MAX_EXACT_ROWS, BinnedColumns
from dmql.kernels.trees.builder import GrownTree, TreeLimits, grow_trees, split_forest
from dmql.kernels.trees.nodes import TreeNodes, count_node_rows
from dmql.kernels.trees.pruning import limit_leaves, prune_by_cost, prune_by_error, select_alpha
from dmql.kernels.trees.row_draws import RowDraws
from dmql.kernels.trees.splits import GAIN, GAIN_RATIO, GINI, VARIANCE, SplitParams, TreeRows
from dmql.logical.spec import SEED
from dmql.mining.supervised import trees
from dmql.mining.supervised.estimator import TrainingData, TrainingSpec
from dmql.mining.supervised.inner_folds import InnerFold, make_inner_folds
from dmql.mining.supervised.probability_tree import bin_features, fit_probability_tree, report_single_leaf
from dmql.mining.supervised.tree_decoding import TreeDecoder
from dmql.mining.supervised.trees import DEPTH_LIMIT, LEAF_LIMIT, MAX_DEPTH, MAX_LEAVES, DecisionTree

_CRITERIA = {"id3": GAIN, "c45": GAIN_RATIO, "cart": GINI, "tree": VARIANCE}
_PRUNING_FOLDS = 5
_MAX_PRUNING_ROWS = 50_000


def fit_tree(training: TrainingSpec, data: TrainingData, context: Context) -> DecisionTree:
    options, criterion = training.options, _CRITERIA[training.estimator.name]
    if criterion == VARIANCE and training.schema.classes:
        return fit_probability_tree(training, data, context)
    is_pruned = criterion != GAIN and not options[trees.UNPRUNED]
    min_leaf = options[trees.MIN_LEAF] or (1 if criterion in (GAIN, GINI) else trees.DEFAULT_MIN_LEAF)
    config = SplitParams(criterion, max(1, len(training.schema.classes)), float(min_leaf))
    max_leaves = options[MAX_LEAVES] or LEAF_LIMIT
    depth = min(options[MAX_DEPTH], max_leaves - 1)
    limits = TreeLimits(depth, max_leaves, keeps_side_rows=is_pruned and criterion == GAIN_RATIO)
    rows, offset, scale = _prepare_rows(data, criterion)
    with context.thread_pool.track_progress("growing the tree"):
        columns, draws = bin_features(data, options[SEED], context.thread_pool)
        trainer = _TreeTrainer(config, limits, columns, draws, data, options[SEED], context.thread_pool)
        grown = None if is_pruned else trainer.grow_trees(rows)
        nodes = grown.nodes if grown else trainer.fit_pruned_tree(rows)
    prune_by_cost(config, nodes)
    if limit_leaves(config, nodes, max_leaves):
        prune_by_cost(config, nodes)
        if MAX_LEAVES not in options:
            context.add_note(f"kept the best {LEAF_LIMIT:,} leaves, the limit of `max_leaves`")
    decoded = TreeDecoder(config, nodes, columns, data).decode_nodes(offset, scale)
    tree = DecisionTree(tuple(decoded), distributes_missing=criterion <= GAIN_RATIO)
    depth = len(grown.level_starts) - 2 if grown else trees.compute_depth(tree)
    if MAX_DEPTH not in options and depth == DEPTH_LIMIT:
        context.add_note(f"stopped at depth {DEPTH_LIMIT}, the limit of `max_depth`")
    report_single_leaf(tree, data, columns, context, is_pruned=is_pruned)
    return tree


def _prepare_rows(data: TrainingData, criterion: int) -> tuple[TreeRows, float, float]:
    """Return the rows, offset and scale. Scaling a regression target avoids overflow and cancellation."""
    targets = data.targets
    row_ids = np.arange(len(targets), dtype=np.uint32)
    if criterion != VARIANCE:
        return TreeRows(row_ids, targets.astype(np.uint8), np.empty(0)), 0.0, 1.0
    # The offset is a data value and the scale is a power of two, so sums of integers stay exact.
    sample = np.sort(targets[:: 1 + len(targets) // 1000])
    offset = float(sample[len(sample) // 2])
    scale = float(np.ldexp(0.5, np.frexp(np.abs(targets - offset).max())[1]))
    return TreeRows(row_ids, np.zeros(len(targets), np.uint8), (targets - offset) / scale), offset, scale


@dataclass(frozen=True)
class _TreeTrainer:
    config: SplitParams
    limits: TreeLimits
    columns: BinnedColumns
    draws: RowDraws | None
    data: TrainingData
    seed: int
    pool: ThreadPool

    def grow_trees(self, *roots: TreeRows) -> GrownTree:
        return grow_trees(self.config, self.limits, self.columns, roots, self.pool)

    def fit_pruned_tree(self, rows: TreeRows) -> TreeNodes:
        if self.config.criterion != GAIN_RATIO:
            return self._fit_cost_complexity_tree(rows)
        grown = self.grow_trees(rows)
        prune_by_cost(self.config, grown.nodes)
        prune_by_error(self.config, grown, self.pool)
        return grown.nodes

    def _fit_cost_complexity_tree(self, rows: TreeRows) -> TreeNodes:
        """Choose the leaf penalty by cross-validation or, on a large table, by a holdout and a single tree."""
        row_count, is_regression = len(rows.ids), self.config.criterion == VARIANCE
        if row_count < 2 or not (folds := self._make_folds()):
            return self.grow_trees(rows).nodes
        is_large = row_count > MAX_EXACT_ROWS
        roots = [*(rows.take_rows(fold.is_training) for fold in folds), *([] if is_large else [rows])]
        forest, trials, sum_squares = split_forest(self.grow_trees(*roots)), [], 0.0
        for trial, fold in zip(forest, folds, strict=False):
            held_out = rows.take_rows(fold.is_test)
            trials.append((trial, count_node_rows(self.config, trial, self.columns.codes, held_out)))
            sum_squares += float(np.square(held_out.amounts).sum()) if is_regression else 0.0
        nodes = forest[-1]
        root_loss = rows.amounts.var() * row_count if is_regression else row_count - nodes.totals[0].max()
        prune_by_cost(self.config, nodes, select_alpha(self.config, nodes, trials, float(root_loss), sum_squares))
        if is_large and self.data.times is None:
            nodes.totals[:] += trials[0][1]
        elif is_large:
            unused = rows.take_rows(~folds[0].is_training)
            nodes.totals[:] += count_node_rows(self.config, nodes, self.columns.codes, unused)
        return nodes

    def _make_folds(self) -> list[InnerFold]:
        data, draws = self.data, self.draws
        if draws is not None and data.groups is None and data.times is None:
            is_held_out = draws < min(1 / _PRUNING_FOLDS, _MAX_PRUNING_ROWS / len(draws))
            return [InnerFold(~is_held_out, is_held_out)]
        folds = make_inner_folds(data, _PRUNING_FOLDS, self.seed, has_classes=self.config.criterion != VARIANCE)
        return folds if draws is None else folds[:1]
