"""Fits a forest on a cluster: the rows are dealt into shards, and each shard grows some of the trees."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from msgspec import structs

from dmql.context import Context
from dmql.logical.options import BoundOptions
from dmql.mining.supervised.additive_models import MAX_TREES, Ensemble
from dmql.mining.supervised.additive_scoring import compute_margins
from dmql.mining.supervised.distributed.folds import DistributedData, Fold
from dmql.mining.supervised.ensemble_training import DEFAULT_FOREST_TREES, calibrate_model, fit_forest
from dmql.mining.supervised.estimator import Estimator, TrainingData, TrainingSpec
from dmql.mining.supervised.inner_folds import InnerFold, rank_rows
from dmql.mining.supervised.tuning import TuningProblem
from dmql.preprocessing.distributed_matrix import open_executor_context
from dmql.preprocessing.feature_matrix import Feature, NumericFeature, get_array

_SHARD_ROWS = 500_000
"""A shard has up to about this many rows, until there is one for each tree."""


def fit_forests(training: TrainingSpec, data: DistributedData, context: Context) -> list[Ensemble]:
    tree_count = training.options[MAX_TREES] or DEFAULT_FOREST_TREES
    shard_count = min(tree_count, -(-data.summaries[-1].non_null_count // _SHARD_ROWS))
    tree_counts = [len(range(shard, tree_count, shard_count)) for shard in range(shard_count)]
    # The declared estimator holds a lazy import, which cannot be pickled.
    training = replace(training, estimator=Estimator("forest", Ensemble, fit_forest))
    split, fit = partial(_shard_rows, data.folds, shard_count), partial(_fit_shard, training, tree_counts)
    with context.thread_pool.track_progress("growing trees on the executors"):
        forests = dict(data.partitions.map_reduce(len(data.folds) * shard_count, split, fit))
    context.add_details([f"shards: {shard_count}"])
    shards = np.arange(len(forests)).reshape(len(data.folds), shard_count).tolist()
    models = [_average_forests([forests[shard] for shard in indices], tree_counts) for indices in shards]
    if shard_count > 1 and training.schema.classes:
        return [_calibrate_forest(model, training, data.sample, context) for model in models]
    return models


def _calibrate_forest(model: Ensemble, training: TrainingSpec, sample: TrainingData, context: Context) -> Ensemble:
    """Each shard is calibrated for its few trees, so their mean is too close to the baseline."""
    if not model.trees or not np.ptp(sample.targets):
        return model
    pool, all_rows = context.thread_pool, np.ones(len(sample.targets), np.bool_)
    problem = TuningProblem(sample, len(training.schema.classes), 0, 1, [InnerFold(all_rows, all_rows)], 0, pool)
    return calibrate_model(problem, model, compute_margins(model, sample.features, len(all_rows), pool), 1)


def _shard_rows(folds: Sequence[Fold], shard_count: int, data: TrainingData) -> Iterator[TrainingData]:
    """Yield the training rows of each fold and shard. Equal rows and those of one key are spread over the shards."""
    assert data.groups is not None
    order = rank_rows(data).argsort()
    for fold in folds:
        selected = order[~fold.select_test_rows(data.groups[order])]
        for rows in (selected[shard::shard_count] for shard in range(shard_count)):
            features = tuple(feature.take_rows(rows) for feature in data.features)
            yield TrainingData(features, data.targets[rows], data.groups[rows])


def _fit_shard(
    training: TrainingSpec, tree_counts: Sequence[int], shard: int, chunks: Sequence[TrainingData]
) -> tuple[int, Ensemble]:
    features = tuple(map(_concatenate_features, zip(*(chunk.features for chunk in chunks), strict=True)))
    targets, groups = (np.concatenate([getattr(chunk, name) for chunk in chunks]) for name in ("targets", "groups"))
    options = BoundOptions({**training.options.values, (MAX_TREES.name, None): tree_counts[shard % len(tree_counts)]})
    with open_executor_context() as context:
        data = TrainingData(features, targets, groups)
        return shard, fit_forest(replace(training, options=options), data, context)


def _concatenate_features(parts: Sequence[Feature]) -> Feature:
    first, array = parts[0], np.concatenate(list(map(get_array, parts)))
    return NumericFeature(first.attribute, array) if isinstance(first, NumericFeature) else replace(first, codes=array)


def _average_forests(forests: Sequence[Ensemble], tree_counts: Sequence[int]) -> Ensemble:
    """Return the mean of the margins of `forests`, weighted by `tree_counts`."""
    weights = np.divide(tree_counts, sum(tree_counts))
    inputs, trees = list(dict.fromkeys(source for forest in forests for source in forest.tree_inputs)), []
    for forest, weight in zip(forests, weights.tolist(), strict=True):
        indices = list(map(inputs.index, forest.tree_inputs))
        for tree in forest.trees:
            input_indices = tuple(indices[index] for index in tree.input_indices)
            values = tuple(weight * value for value in tree.values)
            trees.append(structs.replace(tree, input_indices=input_indices, values=values))
    biases = tuple((weights @ np.array([forest.biases for forest in forests])).tolist())
    return structs.replace(forests[0], biases=biases, tree_inputs=tuple(inputs), trees=tuple(trees))
