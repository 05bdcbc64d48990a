"""Scores the rows of a cluster on its executors, and derives the metrics from sums."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa

from dmql.common.thread_pool import ThreadPool
from dmql.connectors.distributed_backend import Partitions, add_results
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation
from dmql.mining.scoring.query_builder import Label
from dmql.mining.supervised import estimator, metrics
from dmql.mining.supervised.distributed.folds import Fold
from dmql.mining.supervised.estimator import FittedModel, ModelSchema, TrainingData
from dmql.mining.supervised.metrics import ScoreCounts, ScoredRows, ValidationMetrics
from dmql.mining.supervised.model import AnyModel
from dmql.mining.supervised.tuning import take_rows
from dmql.preprocessing.distributed_matrix import PartialMoments, distribute_rows, get_row_hashes
from dmql.preprocessing.feature_matrix import FeatureMatrix

_MAX_LOGIT, _BINS_PER_LOGIT = 16, 200
"""Probabilities are counted in bins of equal width in log odds, which also tell apart those of a rare class."""
_BIN_COUNT = 2 * _MAX_LOGIT * _BINS_PER_LOGIT + 1


def to_training_data(classes: Sequence[Label], matrix: FeatureMatrix) -> TrainingData:
    data = TrainingData.from_matrix(matrix, classes)
    return TrainingData(data.features, data.targets, get_row_hashes(matrix))


def evaluate_on_executors(
    model: AnyModel, attributes: Sequence[Attribute], rows: Relation, context: Context
) -> ValidationMetrics:
    """Test `model` on all `rows`. The last of `attributes` is the target."""
    partitions = distribute_rows(attributes, rows, context).map_contents(partial(to_training_data, model.classes))
    return validate_models([(Fold(0, 1), model.fitted)], model.schema, partitions)


def validate_models(
    models: Sequence[tuple[Fold, FittedModel]], schema: ModelSchema, partitions: Partitions
) -> ValidationMetrics:
    """Return the metrics of each model on the test rows of its fold, pooled. This is one job."""
    sums = partitions.sum_results(partial(_sum_fold_errors, models, schema))
    if not schema.classes:
        absolute, squared, actual = sums
        row_count, _, variation = (values.item() for values in actual.moments)
        mae, mse, variance = (total / row_count for total in (absolute, squared, variation))
        return ValidationMetrics(metrics.compute_error_metrics(int(row_count), mae, mse, variance, not variance))
    confusion, total_loss, histograms = sums

    def count_by_score(class_index: int) -> ScoreCounts:
        totals, positives, score_sums = histograms[class_index][:, histograms[class_index, 0] > 0]
        return (score_sums / totals).round(12), totals, positives

    return metrics.compute_class_metrics(confusion, total_loss, count_by_score, schema.classes)


def _sum_fold_errors(models: Sequence[tuple[Fold, FittedModel]], schema: ModelSchema, data: TrainingData) -> Any:
    tests = ((fitted, take_rows(data, fold.select_test_rows(data.groups))) for fold, fitted in models)
    return reduce(add_results, (_sum_errors(fitted, schema, test) for fitted, test in tests))


def _sum_errors(fitted: FittedModel, schema: ModelSchema, data: TrainingData) -> tuple[Any, ...]:
    matrix = FeatureMatrix(data.features, len(actual := data.targets), pa.table({}))
    predictions = estimator.predict_arrays(fitted, matrix, schema, ThreadPool(1))
    scores = predictions.outputs.take(predictions.row_codes, axis=1)
    if not schema.classes:
        errors, moments = scores[0] - actual, PartialMoments.from_values(actual, np.zeros(len(actual), np.int32), 1)
        return float(np.abs(errors).sum()), float(errors @ errors), moments
    with np.errstate(divide="ignore"):
        logits = (np.log(scores) - np.log1p(-scores.clip(max=1))).clip(-_MAX_LOGIT, _MAX_LOGIT)
    bins = ((logits + _MAX_LOGIT) * _BINS_PER_LOGIT).astype(np.int64)
    histograms = [
        [np.bincount(bins[index], weights, _BIN_COUNT) for weights in (None, actual == index, scores[index])]
        for index in range(len(scores))
    ]
    return *metrics.sum_class_errors(ScoredRows(actual, scores)), np.array(histograms, np.float64)
