"""Fits `forest`, `boosting` and `auto`: tunes their candidates, and blends them by their out-of-fold margins."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import structs
from scipy.optimize import minimize

from dmql.common.array_types import Floats
from dmql.context import Context
from dmql.mining.supervised.additive_models import MAX_TREES, AdditiveModel, CandidateScore, Ensemble, EnsembleTree
from dmql.mining.supervised.additive_scoring import compute_log_probabilities
from dmql.mining.supervised.estimator import TrainingData, TrainingSpec
from dmql.mining.supervised.lightgbm_training import EnsembleTrainer
from dmql.mining.supervised.regularized_training import configure_solvers, tune_linear_candidate
from dmql.mining.supervised.tuning import Candidate, TuningProblem, build_tuning_problem

_DEFAULT_ROUNDS, DEFAULT_FOREST_TREES = 300, 100
_MAX_SMALL_TABLE_ROWS = 50_000
"""With more rows, boosting has larger trees, and the held-out rows are too few to justify a second fit."""
_MAX_FULL_SEARCH_ROWS = 200_000
"""With more rows, the low-variance candidates and the second fit add much time and little accuracy."""
_BLEND_PENALTY = 30.0
"""Shrinks the weights toward their mean, which matters on a small table."""
_CALIBRATION_PENALTY = 0.1
_MIN_WEIGHT = 0.05

_SHALLOW_BOOSTING = {"num_leaves": 4, "learning_rate": 0.15, "min_data_in_leaf": 10, "feature_fraction": 0.5}
_RANDOMIZED_BOOSTING = {
    "num_leaves": 48,
    "max_depth": 14,
    "learning_rate": 0.08,
    "min_data_in_leaf": 3,
    "feature_fraction": 0.7,
    "extra_trees": True,
}
_FOREST = {"num_leaves": 256, "bagging_fraction": 0.632, "bagging_freq": 1, "lambda_l2": 0, "max_cat_to_onehot": 32}


def choose_boosting_parameters(row_count: int) -> Mapping[str, Any]:
    capacity = {"num_leaves": 31, "learning_rate": 0.08}
    capacity = capacity if row_count <= _MAX_SMALL_TABLE_ROWS else {"num_leaves": 63, "learning_rate": 0.1}
    categories = {"cat_smooth": 20, "min_data_per_group": 30 if row_count > 200 else 5}
    return {**capacity, **categories, "min_data_in_leaf": 15, "feature_fraction_bynode": 0.7}


def fit_boosting(training: TrainingSpec, data: TrainingData, context: Context) -> Ensemble:
    if not (problem := build_tuning_problem(training, data, context)).folds:
        return _combine_models(problem, [], [])
    trainer = EnsembleTrainer(problem, should_refit=problem.row_count <= _MAX_SMALL_TABLE_ROWS)
    parameters = choose_boosting_parameters(problem.row_count)
    candidate = trainer.tune_boosting("boosting", parameters, training.options[MAX_TREES] or _DEFAULT_ROUNDS)
    return _combine_models(problem, _fit_candidates([candidate], problem, trainer), [1.0])


def fit_forest(training: TrainingSpec, data: TrainingData, context: Context) -> Ensemble:
    """A classifier's mean class frequencies become logits by a linear map, so that contributions add up to them."""
    if not (problem := build_tuning_problem(training, data, context)).folds:
        return _combine_models(problem, [], [])
    trainer = EnsembleTrainer(problem, should_refit=True)
    fraction = len(problem.data.features) ** -0.5 if problem.class_count else 0.5
    parameters = {**_FOREST, "feature_fraction_bynode": max(fraction, 0.3), "min_data_in_leaf": 3}
    candidate = trainer.tune_forest(parameters, training.options[MAX_TREES] or DEFAULT_FOREST_TREES)
    models = _fit_candidates([candidate], problem, trainer)
    if not problem.class_count:
        return _combine_models(problem, models, [1.0])
    return calibrate_model(problem, models[0], candidate.margins, 4)


def calibrate_model(problem: TuningProblem, model: AdditiveModel, margins: Floats, prior_slope: float) -> Ensemble:
    """Return `model` under the linear map that best fits its `margins` to the test classes of `problem`."""
    # One indicator per margin fits its intercept.
    intercepts = np.broadcast_to(np.eye(len(problem.baseline))[..., None], (len(problem.baseline), *margins.shape))
    terms = np.concatenate([[margins - problem.baseline[:, None]], intercepts])
    with configure_solvers():
        slope, *offsets = _fit_weights(problem, terms, np.eye(len(terms))[0] * prior_slope, _CALIBRATION_PENALTY, 1)
    return _combine_models(problem, [model], [slope], offsets)


def fit_auto(training: TrainingSpec, data: TrainingData, context: Context) -> Ensemble:
    if not (problem := build_tuning_problem(training, data, context)).folds:
        return _combine_models(problem, [], [])
    is_full_search = problem.row_count <= _MAX_FULL_SEARCH_ROWS
    trainer = EnsembleTrainer(problem, should_refit=is_full_search)
    settings = {"boosting": choose_boosting_parameters(problem.row_count)}
    if is_full_search:
        settings |= {"randomized boosting": _RANDOMIZED_BOOSTING, "shallow boosting": _SHALLOW_BOOSTING}
    max_rounds = training.options[MAX_TREES] or _DEFAULT_ROUNDS
    with configure_solvers():
        candidates = [trainer.tune_boosting(name, parameters, max_rounds) for name, parameters in settings.items()]
        candidates += filter(None, [tune_linear_candidate(problem)])
        terms = np.array([candidate.margins for candidate in candidates]) - problem.baseline[:, None]
        weights = _fit_blend(problem, terms)
        selected = [candidate for candidate, weight in zip(candidates, weights, strict=True) if weight]
        model = _combine_models(problem, _fit_candidates(selected, problem, trainer), weights[weights > 0].tolist())
        blended = np.tensordot(weights, terms, 1) + problem.baseline[:, None]
    scores = [
        CandidateScore(candidate.name, _compute_score(problem, candidate.margins), weight)
        for candidate, weight in zip(candidates, weights.tolist(), strict=True)
    ]
    scores.append(CandidateScore("blend", _compute_score(problem, blended)))
    return structs.replace(model, candidates=tuple(sorted(scores, key=lambda candidate: candidate.score)))


def _compute_score(problem: TuningProblem, margins: Floats) -> float:
    loss = problem.compute_loss(margins)
    return loss if problem.class_count else float(np.sqrt(loss)) * problem.target_scale


def _fit_candidates(
    candidates: Sequence[Candidate], problem: TuningProblem, trainer: EnsembleTrainer
) -> list[AdditiveModel]:
    with problem.pool.track_progress("fitting the final model", unit="rounds") as counter:
        return list((problem.pool.map if trainer.is_concurrent else map)(lambda item: item.fit(counter), candidates))


def _fit_blend(problem: TuningProblem, terms: Floats) -> Floats:
    """Return a non-negative weight for each of `terms`. It is 0 where it would be below _MIN_WEIGHT."""
    weights, is_used = np.zeros(len(terms)), terms.any(axis=(1, 2))
    while used_count := int(is_used.sum()):
        weights[is_used] = _fit_weights(problem, terms[is_used], np.full(used_count, 1 / used_count), _BLEND_PENALTY)
        if weights[is_used].min() >= _MIN_WEIGHT:
            break
        is_used &= weights >= _MIN_WEIGHT
    return np.where(is_used, weights, 0)


def _fit_weights(
    problem: TuningProblem, terms: Floats, prior: Floats, penalty: float, non_negative_count: int | None = None
) -> list[float]:
    """Minimize the loss of the baseline plus the weighted `terms`, with an L2 `penalty` on the distance to `prior`.

    The first `non_negative_count` weights are non-negative; by default, all are.
    """
    baseline, targets, rows = problem.baseline[:, None], problem.test_targets, np.arange(terms.shape[2])
    starts = np.diag(prior > 0)[prior > 0] * prior.sum()
    reference = max(min(problem.compute_loss(np.tensordot(start, terms, 1) + baseline) for start in starts), 1e-12)

    def compute_objective(weights: Floats) -> tuple[float, Floats]:
        problem.pool.check_cancelled()
        margins, distances = np.tensordot(weights, terms, 1) + baseline, weights - prior
        if problem.class_count:
            residuals = np.exp(compute_log_probabilities(margins))
            residuals[targets, rows] -= 1
        else:
            residuals = 2 * (margins - targets)
        gradient = np.tensordot(terms, residuals[-len(margins) :], 2) / reference + 2 * penalty * distances
        regularizer = penalty * float(distances @ distances) / len(rows)
        return problem.compute_loss(margins) / reference + regularizer, gradient / len(rows)

    bounds = np.full((len(terms), 2), [-np.inf, np.inf])
    bounds[:non_negative_count, 0] = 0
    return list(map(float, minimize(compute_objective, prior, jac=True, bounds=bounds, options={"ftol": 1e-12}).x))


def _combine_models(
    problem: TuningProblem, models: Sequence[AdditiveModel], weights: Sequence[float], offsets: Sequence[float] = (0,)
) -> Ensemble:
    """Return the baseline plus `offsets` plus each model's weighted difference from it, in the target's unit."""
    baseline, scale, trees = problem.baseline, problem.target_scale, list[EnsembleTree]()
    biases, blend = baseline + offsets, Ensemble((), (), ((),) * len(baseline))
    for model, weight in zip(models, weights, strict=True):
        biases, factor = biases + weight * (model.biases - baseline), weight * scale
        trees += (structs.replace(tree, values=tuple([factor * x for x in tree.values])) for tree in model.trees)
        if model.inputs:
            coefficients = tuple(map(tuple, (factor * np.array(model.weights)).tolist()))
            blend = structs.replace(blend, inputs=model.inputs, weights=coefficients)
    # Scoring needs only the attributes that some tree tests. All models list the same ones.
    sources = next((model.tree_inputs for model in models if model.trees), ())
    indices = {old: new for new, old in enumerate(sorted({index for tree in trees for index in tree.input_indices}))}
    trees = [structs.replace(tree, input_indices=tuple(map(indices.__getitem__, tree.input_indices))) for tree in trees]
    return structs.replace(
        blend,
        biases=tuple((biases * scale + problem.target_mean).tolist()),
        tree_inputs=tuple(sources[index] for index in indices),
        trees=tuple(trees),
    )
