"""Fits L2-regularized logistic and linear regression with scikit-learn, and tunes the penalty."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from msgspec import structs
from sklearn.callback import FitCallback
from sklearn.linear_model import LogisticRegression, Ridge
from threadpoolctl import threadpool_limits

from dmql.common.array_types import Flags, Floats
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.errors import Error
from dmql.mining.scoring.query_builder import quote_label
from dmql.mining.supervised import encodings
from dmql.mining.supervised.additive_models import AdditiveModel, LogisticModel
from dmql.mining.supervised.additive_scoring import compute_margins
from dmql.mining.supervised.encodings import FeatureEncoding, OneHotEncoding, ScaledEncoding
from dmql.mining.supervised.estimator import TrainingData, TrainingSpec
from dmql.mining.supervised.inner_folds import InnerFold
from dmql.mining.supervised.tuning import Candidate, TuningProblem, build_tuning_problem, take_rows
from dmql.preprocessing.encoding import count_categories
from dmql.preprocessing.feature_matrix import CategoricalFeature

PENALTIES = (100.0, 10.0, 1.0, 0.1, 0.01)

_MAX_TUNING_CELLS = 5_000_000
_MIN_CANCELLABLE_CELLS = 500_000
_MAX_ITERATIONS = 200
_COEFFICIENT_TOLERANCE = 1e-6
"""Coefficients that users read converge later than predictions do."""


class _CancellationCallback(FitCallback):  # type: ignore[misc]
    def __init__(self, pool: ThreadPool) -> None:
        self._stop_flag = pool.stop_flag

    def on_fit_task_end(self, estimator: Any, context: Any) -> bool:
        return bool(self._stop_flag[0])


@contextmanager
def configure_solvers() -> Iterator[None]:
    """One BLAS thread fixes the summation order. The warnings are about convergence and small classes."""
    with threadpool_limits(1, "blas"), warnings.catch_warnings(action="ignore", category=UserWarning):
        yield


def fit_logistic_model(training: TrainingSpec, data: TrainingData, context: Context) -> LogisticModel:
    problem = build_tuning_problem(training, data, context)
    if problem.pool.limit_by_memory(problem.row_count, 8 * max(1, _count_inputs(problem))) < problem.row_count:
        hint = "each category is a one-hot input; try `with sample 10%` or `using boosting`"
        raise Error("logistic regression on these rows needs more memory than `memory_limit` allows", hint=hint)
    with configure_solvers(), problem.pool.track_progress("fitting the logistic regression", 1, "models"):
        stage = select_penalty(problem)[0] if problem.folds else 0
        model = next(_iter_path(problem, problem.data, PENALTIES[stage:], _COEFFICIENT_TOLERANCE))
    report_reference_class(training, context)
    features, counts = {feature.attribute.name: feature for feature in data.features}, [problem.row_count]
    for feature in (features[encoding.attribute] for encoding in model.inputs):
        if isinstance(feature, CategoricalFeature):
            counts += count_categories(feature).tolist()
        else:
            counts.append(problem.row_count - int(feature.compute_missing_mask().sum()))
    return LogisticModel(model.biases, model.inputs, model.weights, counts=tuple(counts))


def report_reference_class(training: TrainingSpec, context: Context) -> None:
    if len(classes := training.schema.classes) > 2:
        context.add_note(f"each coefficient changes the log odds of its class against {quote_label(classes[0])}")


def tune_linear_candidate(problem: TuningProblem) -> Candidate | None:
    """Return None if the one-hot inputs are too many."""
    if _count_inputs(problem) > encodings.MAX_INPUTS:
        return None
    stage, margins = select_penalty(problem)
    sample = _sample_rows(problem, np.ones(problem.row_count, np.bool_))
    name = "logistic" if problem.class_count else "ridge"
    return Candidate(name, margins, lambda counter: next(_iter_path(problem, sample, PENALTIES[stage:])))


def _count_inputs(problem: TuningProblem) -> int:
    return sum(len(column.values) if isinstance(column, CategoricalFeature) else 1 for column in problem.data.features)


def _sample_rows(problem: TuningProblem, is_eligible: Flags) -> TrainingData:
    """Return the eligible rows that fit in a matrix of _MAX_TUNING_CELLS. Any prefix of the rows is a random sample."""
    return take_rows(problem.data, np.flatnonzero(is_eligible)[: _MAX_TUNING_CELLS // _count_inputs(problem)])


def select_penalty(problem: TuningProblem) -> tuple[int, Floats]:
    def iter_margins(fold: InnerFold) -> Iterator[Floats]:
        test = take_rows(problem.data, fold.is_test)
        for model in _iter_path(problem, _sample_rows(problem, fold.is_training), PENALTIES):
            yield compute_margins(model, test.features, len(test.targets), problem.pool)
            counter[0] += 1

    with problem.pool.track_progress("tuning the penalty", unit="fits") as counter:
        return problem.select_stage(list(map(iter_margins, problem.folds)), max_stale_stages=2)


def _iter_path(
    problem: TuningProblem, data: TrainingData, penalties: Sequence[float], tolerance: float = 1e-4
) -> Iterator[AdditiveModel]:
    """Yield a model of `data` for each of `penalties`. Each fit starts from the previous solution."""
    inputs, matrix = encodings.encode_features(data)
    baseline = problem.baseline
    if not inputs or not np.ptp(data.targets):
        yield from [AdditiveModel(tuple(baseline.tolist()), (), ((),) * len(baseline))] * len(penalties)
        return
    # Two standard deviations put a number on the scale of a 0/1 input, so that one penalty suits both.
    is_numeric = [isinstance(item, ScaledEncoding) for item in inputs for _ in range(encodings.count_inputs([item]))]
    matrix -= matrix.mean(axis=0)
    divisors = np.where(is_numeric, 2 * np.sqrt(np.einsum("ij,ij->j", matrix, matrix) / len(matrix)), 1)
    matrix /= divisors
    classifier = LogisticRegression(solver="lbfgs", tol=tolerance, max_iter=_MAX_ITERATIONS, warm_start=True)
    if matrix.size * len(baseline) > _MIN_CANCELLABLE_CELLS:
        classifier.set_callbacks(_CancellationCallback(problem.pool))
    for penalty in penalties:
        fitted = classifier.set_params(alpha=penalty) if problem.class_count else Ridge(penalty)
        fitted.fit(matrix, data.targets)
        problem.pool.check_cancelled()
        parameters = np.column_stack([np.atleast_1d(fitted.intercept_), np.atleast_2d(fitted.coef_) / divisors])
        if problem.class_count > 2:
            # A class without rows here gets the logit of half a row.
            present, parameters = parameters, np.zeros((problem.class_count, parameters.shape[1]))
            parameters[:, 0] = np.log(0.5 / len(matrix))
            parameters[fitted.classes_] = present if len(present) > 1 else np.vstack([-present / 2, present / 2])
        yield build_additive_model(inputs, parameters)


def build_additive_model(inputs: Sequence[FeatureEncoding], parameters: Floats) -> AdditiveModel:
    """Each row of `parameters` has a margin's intercept, then its coefficients for the centered `inputs`."""
    biases, weights, start = parameters[:, 0].copy(), parameters[:, 1:].copy(), 0
    for encoding in inputs:
        block = weights[:, start : (start := start + encodings.count_inputs([encoding]))]
        if isinstance(encoding, OneHotEncoding):
            block -= block[:, [np.argmax(encoding.proportions)]]
            biases -= block @ encoding.proportions
    centered = (structs.replace(e, offset=e.mean) if isinstance(e, ScaledEncoding) else e for e in inputs)
    return AdditiveModel(tuple(biases.tolist()), tuple(centered), tuple(map(tuple, weights.tolist())))
