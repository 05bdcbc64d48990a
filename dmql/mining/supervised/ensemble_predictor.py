"""Packs an ensemble's trees and input rows into arrays, and runs the scoring kernel on blocks of rows."""

from collections.abc import Sequence
from itertools import chain
from weakref import finalize

import numpy as np

from dmql.common.array_types import Floats
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.ensembles import PackedTrees, add_path_contributions
from dmql.mining.supervised.additive_models import AdditiveModel, TreeInput
from dmql.mining.supervised.encodings import encode_categories
from dmql.preprocessing.feature_matrix import Feature, NumericFeature

_BLOCK_ROWS = 512
"""A block's inputs stay in the CPU cache while every tree reads them."""

_packed_trees: dict[int, PackedTrees] = {}
"""By the id of a live model, since callers score one model in many blocks."""


def add_tree_margins(model: AdditiveModel, features: Sequence[Feature], margins: Floats, pool: ThreadPool) -> None:
    """Add the leaf values of the trees of `model` to `margins`, which is indexed by margin and row."""
    margins += sum_root_values(model)[:, None]
    _add_path_sums(model, _encode_inputs(model.tree_inputs, features)[1], margins[:, None], [0], pool)


def add_tree_contributions(model: AdditiveModel, features: Sequence[Feature], values: Floats, pool: ThreadPool) -> None:
    """Add the path contributions to `values`, which is indexed by margin, feature and row."""
    indices, columns = _encode_inputs(model.tree_inputs, features)
    _add_path_sums(model, columns, values, indices, pool)


def sum_root_values(model: AdditiveModel) -> Floats:
    """Return the trees' mean contribution to each margin."""
    trees = _get_packed_trees(model)
    return np.bincount(trees.margin_indices, trees.values[trees.roots], len(model.biases)).astype(np.float64)


def _add_path_sums(
    model: AdditiveModel, columns: Sequence[Floats], output: Floats, indices: Sequence[int], pool: ThreadPool
) -> None:
    """Add to `output[:, indices]`. `indices` has an entry for each of `columns`, or one for their total."""
    trees = _get_packed_trees(model)

    def add_block(start: int, end: int) -> None:
        inputs = np.stack([column[start:end] for column in columns], axis=1)
        sums = np.zeros((len(output), end - start, len(indices)))
        add_path_contributions(trees, inputs, sums, *np.empty((2, end - start), np.uint32))
        output[:, indices, start:end] += sums.transpose(0, 2, 1)

    pool.map_ranges(add_block, output.shape[2], _BLOCK_ROWS)


def _encode_inputs(sources: Sequence[TreeInput], features: Sequence[Feature]) -> tuple[list[int], list[Floats]]:
    """Return, for each of `sources`, its index in `features` and its numbers or category indices."""
    indices_by_name = {feature.attribute.name: index for index, feature in enumerate(features)}
    indices, columns = [indices_by_name[source.attribute] for source in sources], []
    for source, index in zip(sources, indices, strict=True):
        if isinstance(feature := features[index], NumericFeature):
            columns.append(feature.values)
        else:
            columns.append(encode_categories(feature, source.categories or ()).astype(np.float64))
    return indices, columns


def _get_packed_trees(model: AdditiveModel) -> PackedTrees:
    if id(model) not in _packed_trees:
        _packed_trees[id(model)] = _pack_trees(model)
        finalize(model, _packed_trees.pop, id(model), None)
    return _packed_trees[id(model)]


def _pack_trees(model: AdditiveModel) -> PackedTrees:
    def concatenate_field(name: str, dtype: type) -> np.ndarray:
        return np.fromiter(chain.from_iterable(getattr(tree, name) for tree in model.trees), dtype)

    split_counts, values = np.array([len(tree.tests) for tree in model.trees]), concatenate_field("values", np.float64)
    roots = np.cumsum(2 * split_counts + 1) - (2 * split_counts + 1)
    split_roots = np.repeat(roots, split_counts)
    splits = split_roots + np.arange(len(split_roots)) - np.repeat(np.cumsum(split_counts) - split_counts, split_counts)
    input_indices, route_offsets = np.full(len(values), -1, np.int32), np.zeros(len(values), np.int32)
    input_indices[splits] = concatenate_field("input_indices", np.int32)
    missing_goes_right, children = np.zeros(len(values), np.bool_), np.zeros((len(values), 2), np.int32)
    missing_goes_right[splits] = ~concatenate_field("missing_goes_left", np.bool_)
    for side, name in enumerate(("left_children", "right_children")):
        children[splits, side] = split_roots + concatenate_field(name, np.int32)
    thresholds, routes = np.full(len(values), np.inf), bytearray(1)
    for node, test in zip(splits.tolist(), chain.from_iterable(tree.tests for tree in model.trees), strict=True):
        if isinstance(test, tuple):
            route_offsets[node] = offset = len(routes)
            routes += b"\1" * len(model.tree_inputs[input_indices[node]].categories or ())
            routes.append(int(missing_goes_right[node]))
            for category in test:
                routes[offset + category] = 0
        else:
            thresholds[node] = test
    margin_indices = np.array([tree.margin_index for tree in model.trees], np.int32)
    tests = (input_indices, thresholds, route_offsets, np.frombuffer(routes, np.bool_), missing_goes_right)
    return PackedTrees(roots.astype(np.int32), margin_indices, *tests, children, values)
