"""Fits the default classifier: a small binary tree of class probabilities, pruned by cross-validated log loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dmql.common.array_types import Floats, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.kernels.trees.binning import MAX_EXACT_ROWS, BinnedColumns, bin_columns
from dmql.kernels.trees.builder import GrownTree, TreeLimits, compute_totals, grow_trees, split_forest
from dmql.kernels.trees.nodes import LEAF, TreeNodes, count_node_rows
from dmql.kernels.trees.pruning import count_leaves, find_min_alpha, limit_leaves, prune_by_cost, sum_over_leaves
from dmql.kernels.trees.row_draws import RowDraws, draw_rows
from dmql.kernels.trees.shrinkage import shrink_probabilities
from dmql.kernels.trees.splits import LOG_LOSS, SplitParams, TreeRows
from dmql.logical.spec import SEED
from dmql.mining.supervised import trees
from dmql.mining.supervised.estimator import TrainingData, TrainingSpec
from dmql.mining.supervised.inner_folds import make_inner_folds
from dmql.mining.supervised.tree_decoding import TreeDecoder
from dmql.mining.supervised.trees import MAX_DEPTH, MAX_LEAVES, DecisionNode, DecisionTree
from dmql.preprocessing.feature_matrix import get_array

_FOLD_COUNT = 5
_MIN_VALIDATION_ROWS = 30
"""With fewer rows, cross-validation is mostly noise, and usually prunes every split."""
_MIN_HOLDOUT_MINORITY_ROWS = 5_000
"""With this many rows outside the majority class, one fold is a sufficient test."""
_MAX_REFIT_ROWS = 100_000
_SAMPLE_ROWS_PER_LEAF = 2_000
_JOB_ROWS = 125_000
_MIN_ALPHA, _MAX_ROW_LOSS = 0.5, 5.0
"""In nats. No row's expected loss is higher with 100 classes, so the last candidate alpha prunes every split."""
_STRENGTHS = (1.0, 3.0, 10.0, 30.0, 100.0)
_LEAF_PENALTY = 0.1
"""In nats. It favors the smaller of two trees that predict held-out rows equally well."""


@dataclass(frozen=True)
class Regularization:
    alpha: float = 1.0
    """The log loss in nats that a split must save. The default is Akaike's criterion."""
    strength: float = 1.0
    """The weight of a parent's estimate in its child's, in rows."""


def fit_probability_tree(training: TrainingSpec, data: TrainingData, context: Context) -> DecisionTree:
    with context.thread_pool.track_progress("growing the tree"):
        learner = ProbabilityTreeLearner.from_training(training, data, context.thread_pool)
        nodes, regularization = learner.fit_nodes()
    tree = build_shrunk_tree(learner.decode_nodes(nodes), regularization.strength)
    report_single_leaf(tree, data, learner.columns, context, is_pruned=learner.is_pruned)
    return tree


def bin_features(data: TrainingData, seed: int, pool: ThreadPool) -> tuple[BinnedColumns, RowDraws | None]:
    """Return the binned features and, beyond MAX_EXACT_ROWS, the draws that select every sample of the rows."""
    arrays, row_count = list(map(get_array, data.features)), len(data.targets)
    draws = draw_rows([data.targets, *arrays], seed, pool) if row_count > MAX_EXACT_ROWS else None
    return bin_columns(arrays, row_count, pool, draws), draws


def report_single_leaf(
    tree: DecisionTree, data: TrainingData, columns: BinnedColumns, context: Context, *, is_pruned: bool
) -> None:
    """Add notes that explain why `tree` has no split, if it has none."""
    if len(tree.nodes) == 1 and is_pruned and data.features and np.ptp(data.targets):
        context.add_note("no split survived pruning, so there is one rule; `with unpruned` skips pruning")
    if len(tree.nodes) == 1 and columns.needs_validation.any():
        names = ", ".join(data.features[index].attribute.name for index in np.flatnonzero(columns.needs_validation))
        context.add_note(f"with so many values, a split must also predict held-out rows: {names}")


def build_shrunk_tree(nodes: Sequence[DecisionNode], strength: float) -> DecisionTree:
    """Return the tree of `nodes`, which have class counts, with each estimate shrunk toward its parent's."""
    parents, counts = np.array([node.parent for node in nodes]), np.array([node.value for node in nodes])
    weights = (shrink_probabilities(counts, parents, strength) * counts.sum(axis=1, keepdims=True)).tolist()
    shrunk = (
        DecisionNode(n.count, tuple(value), n.parent, n.condition) for n, value in zip(nodes, weights, strict=True)
    )
    return DecisionTree(tuple(shrunk), distributes_missing=False, is_ranked=True)


@dataclass(frozen=True)
class ProbabilityTreeLearner:
    params: SplitParams
    columns: BinnedColumns
    draws: RowDraws | None
    data: TrainingData
    rows: TreeRows
    max_depth: int
    max_leaves: int
    is_pruned: bool
    seed: int
    pool: ThreadPool

    @staticmethod
    def from_training(training: TrainingSpec, data: TrainingData, pool: ThreadPool) -> ProbabilityTreeLearner:
        options, row_count = training.options, len(data.targets)
        max_leaves = options[MAX_LEAVES] or trees.DEFAULT_PROBABILITY_LEAVES
        min_leaf = options[trees.MIN_LEAF] or trees.DEFAULT_MIN_LEAF
        params = SplitParams(LOG_LOSS, len(training.schema.classes), float(min_leaf))
        columns, draws = bin_features(data, options[SEED], pool)
        rows = TreeRows(np.arange(row_count, dtype=np.uint32), data.targets.astype(np.uint8), np.empty(0))
        limits = options[MAX_DEPTH], max_leaves, not options[trees.UNPRUNED]
        return ProbabilityTreeLearner(params, columns, draws, data, rows, *limits, options[SEED], pool)

    def grow_forest(self, roots: Sequence[TreeRows], root_attributes: Sequence[int] | None = None) -> GrownTree:
        limits = TreeLimits(min(self.max_depth, self.max_leaves - 1), 2, False, self.max_leaves - 1)
        return grow_trees(self.params, limits, self.columns, roots, self.pool, root_attributes)

    def grow_trees(self, roots: Sequence[TreeRows], root_attributes: Sequence[int] | None = None) -> list[TreeNodes]:
        """Return the best `max_leaves` leaves for each of `roots`."""
        forest = split_forest(self.grow_forest(roots, root_attributes))
        for nodes in forest:
            limit_leaves(self.params, nodes, self.max_leaves)
        return forest

    def decode_nodes(self, nodes: TreeNodes) -> list[DecisionNode]:
        return TreeDecoder(self.params, nodes, self.columns, self.data).decode_nodes()

    def fit_nodes(self) -> tuple[TreeNodes, Regularization]:
        """Return the pruned tree with the class counts of all rows. Validate less as the rows increase."""
        rows, row_count, folds = self.rows, len(self.rows.ids), []
        is_independent = self.data.groups is None and self.data.times is None
        if self.is_pruned and self.draws is not None and row_count > _MAX_REFIT_ROWS and is_independent:
            return self._fit_on_sample(self.draws)
        if self.is_pruned and row_count >= _MIN_VALIDATION_ROWS:
            folds = make_inner_folds(self.data, _FOLD_COUNT, self.seed, has_classes=True)
            if row_count - np.bincount(rows.labels).max() >= _MIN_HOLDOUT_MINORITY_ROWS:
                folds = folds[:1]
        *fold_trees, nodes = self.grow_trees([*(rows.take_rows(fold.is_training) for fold in folds), rows])
        trials = [
            (tree, count_node_rows(self.params, tree, self.columns.codes, rows.take_rows(fold.is_test)))
            for tree, fold in zip(fold_trees, folds, strict=True)
        ]
        regularization = Regularization(float(self.is_pruned))
        if trials:
            regularization = select_regularization(self.params, nodes, trials, self.max_leaves)
        prune_by_cost(self.params, nodes, regularization.alpha)
        return nodes, regularization

    def _fit_on_sample(self, draws: RowDraws) -> tuple[TreeNodes, Regularization]:
        """Grow one tree on a sample that favors rare classes, prune it on the other rows, and count all rows."""
        rows, class_counts = self.rows, compute_totals(self.params, self.rows)[0]
        sample_size = _SAMPLE_ROWS_PER_LEAF * max(self.max_leaves, trees.DEFAULT_PROBABILITY_LEAVES)
        rates = np.minimum(1 - 1 / _FOLD_COUNT, sample_size / len(class_counts) / class_counts.clip(1))
        sample = rows.take_rows(np.flatnonzero(draws < np.float32(rates.max())))
        sample = sample.take_rows(draws.take(sample.ids) < rates.astype(np.float32).take(sample.labels))
        columns = self.columns._replace(codes=self.columns.codes.take(sample.ids, axis=1))
        sample = sample._replace(ids=np.arange(len(sample.ids), dtype=np.uint32))
        # Pruning a larger tree to `max_leaves` keeps the weak splits that enable strong ones.
        (nodes,) = replace(self, columns=columns, max_leaves=2 * self.max_leaves).grow_trees([sample])
        sampled = nodes._replace(totals=nodes.totals.copy())

        def insert_rows(start: int, end: int) -> Floats:
            # The threads share the routes. They all write the same fallback branch for a value that the sample lacks.
            return count_node_rows(self.params, nodes, self.columns.codes, rows.take_rows(slice(start, end)))

        nodes.totals[:] = sum(self.pool.map_ranges(insert_rows, len(rows.ids), _JOB_ROWS))
        held_out = nodes.totals - sampled.totals
        # Give the held-out rows the class proportions of the sample.
        scales = sampled.totals[0] / held_out[0].clip(1)
        regularization = select_regularization(self.params, sampled, [(sampled, held_out * scales)], self.max_leaves)
        prune_by_cost(self.params, sampled, regularization.alpha)  # The two share their splits.
        return nodes, regularization


def select_regularization(
    params: SplitParams, nodes: TreeNodes, trials: Sequence[tuple[TreeNodes, Floats]], max_leaves: int
) -> Regularization:
    """Return the mean alpha, weighted by held-out likelihood. A trial is a tree with its held-out class counts.

    On few rows the loss is jagged in alpha, so its minimum would move with the choice of folds.
    """
    candidates = np.geomspace(_MIN_ALPHA, _MAX_ROW_LOSS * nodes.totals[0].sum(), 120)
    alphas = np.unique(candidates.clip(find_min_alpha(params, nodes, max_leaves)))
    losses = np.zeros((len(alphas), len(_STRENGTHS)))
    for tree, held_out in trials:
        parents, fraction = _find_parents(tree), tree.totals[0].sum() / nodes.totals[0].sum()
        probabilities = np.array([shrink_probabilities(tree.totals, parents, strength) for strength in _STRENGTHS])
        # A class that the fold never saw has the same loss in every tree.
        node_losses = -(held_out * np.log(np.where(probabilities > 0, probabilities, 1))).sum(axis=2)
        losses += sum_over_leaves(params, tree, node_losses.T, alphas * fraction)
    costs = losses.min(axis=1) + _LEAF_PENALTY * count_leaves(params, nodes, alphas)
    index = round(np.average(np.arange(len(alphas)), weights=np.exp(costs.min() - costs)))
    return Regularization(float(alphas[index]), _STRENGTHS[losses[index].argmin()])


def _find_parents(nodes: TreeNodes) -> Int64s:
    """Return each node's parent; -1 for the root and for the children of a pruned node."""
    parents, inner = np.full(len(nodes.attribute), -1), np.flatnonzero(nodes.attribute != LEAF)
    parents[nodes.first_child[inner]] = parents[nodes.first_child[inner] + 1] = inner
    return parents
