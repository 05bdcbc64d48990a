"""Fits an option tree: the nearly equal splits of the top two levels, each with a probability tree below it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

import numpy as np
from msgspec import structs

from dmql.context import Context
from dmql.kernels.trees.nodes import LEAF, TreeNodes
from dmql.kernels.trees.pruning import prune_by_cost
from dmql.kernels.trees.splits import TreeRows
from dmql.mining.supervised.estimator import TrainingData, TrainingSpec
from dmql.mining.supervised.option_tree import OptionTree, WeightedTree
from dmql.mining.supervised.probability_tree import ProbabilityTreeLearner, build_shrunk_tree, report_single_leaf
from dmql.mining.supervised.trees import DecisionNode

MAX_OPTIONS = 5
_MIN_GAIN_FRACTION = 0.6
"""A split is an option if it has this fraction of the best split's gain."""

type _Subtree = Sequence[DecisionNode]


def fit_option_tree(training: TrainingSpec, data: TrainingData, context: Context) -> OptionTree:
    """Use the pruning and shrinkage that cross-validation selects for a single tree."""
    with context.thread_pool.track_progress("growing the trees"):
        learner = ProbabilityTreeLearner.from_training(training, data, context.thread_pool)
        single, regularization = learner.fit_nodes()
        if single.attribute[0] == LEAF:
            tree = build_shrunk_tree(learner.decode_nodes(single), regularization.strength)
            report_single_leaf(tree, data, learner.columns, context, is_pruned=learner.is_pruned)
            return OptionTree((WeightedTree(tree, 1.0, ("1",)),))
        stumps, members = _grow_options(replace(learner, max_depth=1), learner.rows), []
        lower = replace(learner, max_depth=learner.max_depth - 1, max_leaves=learner.max_leaves // 2)
        for rank, stump in enumerate(stumps, 1):
            root, *children = learner.decode_nodes(stump)
            branches = [_fit_subtrees(lower, rows, regularization.alpha) for rows in _split_rows(learner, stump)]
            for weight, indices in _pair_options(list(map(len, branches))):
                subtrees = [options[index] for options, index in zip(branches, indices, strict=True)]
                tree = build_shrunk_tree(_attach_subtrees(root, children, subtrees), regularization.strength)
                names = tuple(f"{rank}.{index + 1}" for index in indices)
                members.append(WeightedTree(tree, float(weight / len(stumps)), names))
    return OptionTree(tuple(members))


def _grow_options(learner: ProbabilityTreeLearner, rows: TreeRows) -> list[TreeNodes]:
    """Return a tree of `rows` for each attribute whose split is nearly as good as the best, best first."""
    (gains,) = replace(learner, max_depth=min(learner.max_depth, 1)).grow_forest([rows]).root_gains
    ranked = np.argsort(-gains, stable=True)[:MAX_OPTIONS].tolist()
    attributes = [ranked[0], *(index for index in ranked[1:] if gains[index] > _MIN_GAIN_FRACTION * gains.max() > 0)]
    return learner.grow_trees([rows] * len(attributes), attributes)


def _fit_subtrees(learner: ProbabilityTreeLearner, rows: TreeRows, alpha: float) -> list[_Subtree]:
    """Return the options for `rows` that survive pruning, or else one leaf."""
    options = _grow_options(learner, rows)
    for nodes in options:
        prune_by_cost(learner.params, nodes, alpha)
    return list(map(learner.decode_nodes, [nodes for nodes in options if nodes.attribute[0] != LEAF] or options[:1]))


def _split_rows(learner: ProbabilityTreeLearner, stump: TreeNodes) -> list[TreeRows]:
    """Return the rows of both branches of `stump`."""
    codes = learner.columns.codes[stump.attribute[0]]
    if stump.route[0] >= 0:
        branches = stump.routes[stump.route[0] :].take(codes)
    else:
        branches = np.where(codes == 0, stump.missing[0], codes > stump.cut[0])
    return [learner.rows.take_rows(branches == branch) for branch in range(2)]


def _pair_options(option_counts: Sequence[int]) -> Iterator[tuple[Fraction, list[int]]]:
    """Yield weights with an option index for each branch, such that a branch's options have equal total weights."""
    bounds = sorted({Fraction(index, count) for count in option_counts for index in range(count + 1)})
    for start, end in pairwise(bounds):
        yield end - start, [int(start * count) for count in option_counts]


def _attach_subtrees(root: DecisionNode, children: _Subtree, subtrees: Sequence[_Subtree]) -> list[DecisionNode]:
    nodes = [root]
    for child, subtree in zip(children, subtrees, strict=True):
        offset = len(nodes)
        nodes += [child, *(structs.replace(node, parent=node.parent + offset) for node in subtree[1:])]
    return nodes
