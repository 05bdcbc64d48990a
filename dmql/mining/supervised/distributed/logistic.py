"""Fits logistic regression by Newton's method, from gradients and Hessians that the executors sum."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from dmql.common.array_types import Flags, Floats
from dmql.context import Context
from dmql.errors import Error
from dmql.mining.supervised import encodings, regularized_training, tuning
from dmql.mining.supervised.additive_models import LogisticModel, count_margins
from dmql.mining.supervised.additive_scoring import compute_log_probabilities
from dmql.mining.supervised.distributed.folds import DistributedData, Learner
from dmql.mining.supervised.encodings import FeatureEncoding, OneHotEncoding, ScaledEncoding
from dmql.mining.supervised.estimator import TrainingData, TrainingSpec
from dmql.mining.supervised.targets import check_magnitude
from dmql.preprocessing.distributed_matrix import CategoricalSummary, FeatureSummary
from dmql.preprocessing.encoding import format_label

_MAX_COEFFICIENTS = 2_000
"""The Hessian has the square of this many cells."""
_BLOCK_CELLS = 1_000_000
_MAX_PASSES = 100
_MIN_DECREMENT = 0.01
"""In nats. A step that saves less moves the coefficients by under a seventh of a standard error, and is the last."""
_INTERCEPT_PENALTY = 1e-6
"""Keeps the Hessian invertible, and the intercept of a class without rows finite."""


def fit_logistic_models(training: TrainingSpec, data: DistributedData, context: Context) -> list[LogisticModel]:
    """Choose the penalty and the starting point on the sample, then minimize the local objective on all rows."""
    sample, row_count = data.sample, data.summaries[-1].non_null_count
    names = [feature.attribute.name for feature in sample.features]
    fitted = map(partial(_fit_encoding, row_count), names, data.summaries, strict=False)
    inputs = {index: encoding for index, encoding in enumerate(fitted) if encoding}
    if len(training.schema.classes) == 1:
        inputs.clear()
    shape = count_margins(len(training.schema.classes)), 1 + encodings.count_inputs(list(inputs.values()))
    if shape[0] * shape[1] > _MAX_COEFFICIENTS:
        message = f"the model has {shape[0] * shape[1]:,} coefficients, and a cluster fits up to {_MAX_COEFFICIENTS:,}"
        raise Error(message, hint="each category has one for each class; exclude some attributes, or use `forest`")
    problem = tuning.build_tuning_problem(training, sample, context)
    with regularized_training.configure_solvers():
        stage = regularized_training.select_penalty(problem)[0] if problem.folds else 0
        penalty = regularized_training.PENALTIES[stage]
        learner, sums = _minimize_loss(inputs, np.zeros(shape), penalty), None
        try:
            while True:
                context.thread_pool.check_cancelled()
                sums = learner.send(sums)(sample, np.ones(len(sample.targets), np.bool_))
        except StopIteration as stop:
            start = stop.value
        solutions = data.run_learners(partial(_minimize_loss, inputs, start, penalty), context)
    regularized_training.report_reference_class(training, context)
    counts = (row_count, *(count for index in inputs for count in _list_counts(data.summaries[index])))
    models = (regularized_training.build_additive_model(list(inputs.values()), solution) for solution in solutions)
    return [LogisticModel(model.biases, model.inputs, model.weights, counts=counts) for model in models]


def _list_counts(summary: FeatureSummary) -> Sequence[int]:
    if isinstance(summary, CategoricalSummary):
        return [count for _, count in sorted(summary.counts.items())]
    return [summary.non_null_count]


def _fit_encoding(row_count: int, name: str, summary: FeatureSummary) -> FeatureEncoding | None:
    """A number is centered and divided by two standard deviations, as the local penalty requires."""
    if isinstance(summary, CategoricalSummary):
        proportions = tuple(count / summary.non_null_count for count in _list_counts(summary))
        labels = tuple(map(format_label, sorted(summary.counts)))
        return OneHotEncoding(name, labels, proportions) if len(labels) > 1 else None
    _, mean, variation = (values.item() for values in summary.total.moments)
    check_magnitude(name, np.nan_to_num(variation, nan=np.inf))
    is_varying = summary.minimum < summary.maximum and variation > 0
    return ScaledEncoding(name, mean, mean, 2 * (variation / row_count) ** 0.5) if is_varying else None


def _minimize_loss(inputs: Mapping[int, FeatureEncoding], start: Floats, penalty: float) -> Learner[Floats]:
    """Return each margin's intercept and coefficients. A step that raises the objective is halved."""
    penalties = np.full(start.shape, penalty)
    penalties[:, 0] = _INTERCEPT_PENALTY
    best, best_objective, step = start, np.inf, np.zeros(start.shape)
    for _ in range(_MAX_PASSES):
        current = best - step
        loss, gradient, hessian = yield partial(_sum_derivatives, inputs, current)
        if (objective := loss + (penalties * current * current).sum() / 2) > best_objective:
            step = step / 2
            continue
        best, best_objective, gradient = current, objective, gradient + penalties * current
        step = np.linalg.solve(hessian + np.diag(penalties.ravel()), gradient.ravel()).reshape(start.shape)
        if (gradient * step).sum() / 2 < _MIN_DECREMENT:
            return best - step
    raise Error(f"logistic regression did not converge in {_MAX_PASSES} passes", hint="use `tree` or `forest`")


def _sum_derivatives(
    inputs: Mapping[int, FeatureEncoding], parameters: Floats, data: TrainingData, is_training: Flags
) -> tuple[float, Floats, Floats]:
    """Return the log loss of the training rows, and its gradient and Hessian."""
    margin_count, width = parameters.shape
    loss, gradient, hessian = 0.0, np.zeros(parameters.shape), np.zeros((margin_count, width) * 2)
    centers = [x for item in inputs.values() for x in (item.proportions if isinstance(item, OneHotEncoding) else [0])]
    selected, block_rows = np.flatnonzero(is_training), 1 + _BLOCK_CELLS // parameters.size
    for rows in np.split(selected, range(block_rows, len(selected), block_rows)):
        pairs = [(data.features[index].take_rows(rows), encoding) for index, encoding in inputs.items()]
        matrix = np.column_stack([np.ones(len(rows)), encodings.build_input_matrix(pairs, len(rows)) - centers])
        log_probabilities, actual = compute_log_probabilities(parameters @ matrix.T), data.targets[rows]
        loss -= float(log_probabilities[actual, np.arange(len(rows))].sum())
        # With two classes, the only margin is that of the second.
        labels = np.arange(len(log_probabilities))[-margin_count:]
        probabilities = np.exp(log_probabilities[labels])
        gradient += (probabilities - (actual == labels[:, None])) @ matrix
        weighted = (probabilities.T[:, :, None] * matrix[:, None]).reshape(len(rows), parameters.size)
        hessian -= (weighted.T @ weighted).reshape(hessian.shape)
        for margin in range(margin_count):
            hessian[margin, :, margin] += weighted[:, margin * width : (margin + 1) * width].T @ matrix
    return loss, gradient, hessian.reshape(parameters.size, parameters.size)
