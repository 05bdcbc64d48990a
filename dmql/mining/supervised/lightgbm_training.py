"""Grows forests and boosted trees with LightGBM, and converts them to plain data."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import lightgbm
import numpy as np

from dmql.common.array_types import Flags, Floats, Int64s
from dmql.mining.supervised.additive_models import AdditiveModel, EnsembleTree, TreeInput
from dmql.mining.supervised.tuning import Candidate, TuningProblem
from dmql.preprocessing.encoding import format_categories
from dmql.preprocessing.feature_matrix import CategoricalFeature, Feature

_STAGE_ROUNDS, _MAX_STALE_STAGES = 10, 3
_REFIT_FACTOR = 1.1
"""The final fit has more rows than a fold, so it overfits later."""
_FOREST_CALIBRATION_ROUNDS = 40
_MIN_BAGGING_ROWS = 50
_DEFAULT_LEFT_BIT, _NAN_BIT = 2, 8
"""Flags of LightGBM's `decision_type`."""

SHARED_PARAMETERS: Mapping[str, Any] = {
    # These three make the result independent of the number of threads.
    "deterministic": True,
    "force_col_wise": True,
    "is_enable_sparse": False,
    "feature_pre_filter": False,
    "min_data_in_bin": 1,
    "min_data_per_group": 10,
    "lambda_l2": 1,
    "metric": "none",
    "verbose": -1,
}


@dataclass(frozen=True)
class _Booster:
    booster: lightgbm.Booster
    gradients: Floats | None
    """For a forest, the constant gradients that every tree fits."""


class EnsembleTrainer:
    """Bins the rows of each fold once, for all candidates."""

    def __init__(self, problem: TuningProblem, *, should_refit: bool) -> None:
        """Without `should_refit`, the final model is that of the only fold, unless that lacks the latest rows."""
        self._problem, features = problem, problem.data.features
        self._inputs = tuple(map(_describe_feature, features))
        self._matrix = np.stack(list(map(_encode_feature, features)), axis=1, dtype=np.float64)
        # LightGBM's thread count is global, and concurrent folds use the threads better than one small fit does.
        self.is_concurrent = len(problem.folds) > 1
        self._parameters = {
            **SHARED_PARAMETERS,
            "objective": "multiclass" if problem.class_count > 2 else "binary" if problem.class_count else "l2",
            "num_class": len(problem.baseline),
            "num_threads": 1 if self.is_concurrent else problem.pool.threads,
            # Splits into two sets of categories are too regularized to isolate one of many small classes.
            "max_cat_to_onehot": 32 if problem.class_count > 2 else 4,
            "seed": problem.seed % 2**31,
        }
        self._has_refit = should_refit or problem.data.times is not None
        masks = [fold.is_training for fold in problem.folds] + [np.ones(problem.row_count, np.bool_)] * self._has_refit
        self._datasets = list((problem.pool.map if self.is_concurrent else map)(self._build_dataset, masks))

    def tune_boosting(self, name: str, parameters: Mapping[str, Any], max_rounds: int) -> Candidate:
        """Choose the number of rounds by early stopping."""
        stages = [*range(0, max_rounds, _STAGE_ROUNDS), max_rounds]
        boosters, stage, margins = self._run_folds(f"tuning {name}", parameters, stages, is_forest=False)
        if not self._has_refit:
            model = self._convert_booster(boosters[0], stages[stage])
            return Candidate(name, margins, lambda counter: model)
        round_count = min(round(stages[stage] * _REFIT_FACTOR), max_rounds)
        return Candidate(name, margins, partial(self._fit_final, parameters, round_count, is_forest=False))

    def tune_forest(self, parameters: Mapping[str, Any], tree_count: int) -> Candidate:
        """The margins are the baseline plus a mean residual, which the caller must calibrate for classes."""
        fold_trees = min(tree_count, _FOREST_CALIBRATION_ROUNDS)
        fold_parameters = {**parameters, "learning_rate": 1 / fold_trees}
        margins = self._run_folds("calibrating the forest", fold_parameters, [fold_trees], is_forest=True)[2]
        parameters = {**parameters, "learning_rate": 1 / tree_count}
        return Candidate("forest", margins, partial(self._fit_final, parameters, tree_count, is_forest=True))

    def _build_dataset(self, is_selected: Flags) -> lightgbm.Dataset:
        problem, targets = self._problem, self._problem.data.targets[is_selected]
        categorical = [index for index, source in enumerate(self._inputs) if source.categories is not None]
        return lightgbm.Dataset(
            self._matrix.compress(is_selected, axis=0),
            targets,
            init_score=np.repeat(problem.baseline, len(targets)),
            categorical_feature=categorical,
            params=self._parameters,
        ).construct()

    def _start_booster(self, dataset: lightgbm.Dataset, parameters: Mapping[str, Any], is_forest: bool) -> _Booster:
        problem, row_count = self._problem, dataset.num_data()
        # LightGBM's default leaf size allows no split of a small table.
        overrides = {"min_data_in_leaf": min(parameters["min_data_in_leaf"], max(2, row_count // 40))}
        overrides |= {"bagging_freq": 0} if row_count < _MIN_BAGGING_ROWS else {}
        gradients = None
        if is_forest:
            targets = np.asarray(dataset.get_label(), np.float64)
            if problem.class_count > 2:
                targets = 1.0 * (targets[:, None] == np.arange(problem.class_count))
            gradients, overrides = targets.mean(axis=0) - targets, overrides | {"objective": "none"}
        return _Booster(lightgbm.Booster({**self._parameters, **parameters, **overrides}, dataset), gradients)

    def _grow_trees(self, model: _Booster, round_count: int, counter: Int64s) -> None:
        # LightGBM's log level is thread-local, and only a call with parameters sets it.
        model.booster.predict(self._matrix[:1], 0, 1, verbose=-1, num_threads=self._parameters["num_threads"])
        objective = None
        if (gradients := model.gradients) is not None:
            hessians = np.ones_like(gradients)
            objective = lambda *_: (gradients, hessians)  # noqa: E731
        for _ in range(round_count):
            self._problem.pool.check_cancelled()
            model.booster.update(fobj=objective)
            counter[0] += 1

    def _run_folds(
        self, activity: str, parameters: Mapping[str, Any], stages: list[int], *, is_forest: bool
    ) -> tuple[list[_Booster], int, Floats]:
        """Return each fold's booster, and the index and margins of the best of `stages`, which are round counts."""
        problem, threads = self._problem, self._parameters["num_threads"]
        boosters = [self._start_booster(self._datasets[i], parameters, is_forest) for i in range(len(problem.folds))]

        def iter_margins(model: _Booster, is_test: Flags) -> Iterator[Floats]:
            rows, booster = self._matrix.compress(is_test, axis=0), model.booster
            margins = np.repeat(problem.baseline[:, None], len(rows), axis=1)
            for round_count in np.diff([0, *stages]):
                start = booster.current_iteration()
                self._grow_trees(model, round_count, counter)
                # A round that finds no split adds no tree.
                if booster.current_iteration() > start:
                    scores = booster.predict(rows, start, raw_score=True, num_threads=threads)
                    margins = margins + np.reshape(scores, (len(rows), -1)).T
                yield margins

        paths = [iter_margins(model, fold.is_test) for model, fold in zip(boosters, problem.folds, strict=True)]
        with problem.pool.track_progress(activity, unit="rounds") as counter:
            return boosters, *problem.select_stage(paths, _MAX_STALE_STAGES)

    def _fit_final(
        self, parameters: Mapping[str, Any], round_count: int, counter: Int64s, *, is_forest: bool
    ) -> AdditiveModel:
        model = self._start_booster(self._datasets[-1], parameters, is_forest)
        self._grow_trees(model, round_count, counter)
        return self._convert_booster(model, round_count)

    def _convert_booster(self, model: _Booster, round_count: int) -> AdditiveModel:
        baseline = self._problem.baseline
        trees = convert_trees(model.booster, self._inputs, round_count) if round_count else ()
        return AdditiveModel(tuple(baseline.tolist()), (), ((),) * len(baseline), self._inputs, trees)


def _describe_feature(feature: Feature) -> TreeInput:
    categories = format_categories(feature) if isinstance(feature, CategoricalFeature) else None
    return TreeInput(feature.attribute.name, categories)


def _encode_feature(feature: Feature) -> Floats:
    """A missing category gets the code after the last, so that a split can send it either way."""
    if isinstance(feature, CategoricalFeature):
        return np.where(feature.codes < 0, len(feature.values), feature.codes)
    return feature.values


def convert_trees(
    booster: lightgbm.Booster, inputs: tuple[TreeInput, ...], round_count: int
) -> tuple[EnsembleTree, ...]:
    """Return the trees of the first `round_count` rounds. The text format is several times faster than JSON."""
    text, trees = booster.model_to_string(round_count).partition("\nend of trees")[0], []
    margin_count, has_missing = booster.num_model_per_iteration(), _find_missing_categories(booster, inputs)
    for index, section in enumerate(text.split("\nTree=")[1:]):
        fields = {name: values.split() for name, _, values in (line.partition("=") for line in section.split("\n"))}
        if fields["split_feature"]:
            trees.append(_convert_tree(fields, index % margin_count, inputs, has_missing))
    return tuple(trees)


def _find_missing_categories(booster: lightgbm.Booster, inputs: tuple[TreeInput, ...]) -> list[bool]:
    """Return whether each input is categorical and had missing values in training."""
    header = booster.model_to_string(1).partition("\nfeature_infos=")[2].partition("\n")[0]
    pairs = zip(inputs, header.split(), strict=True)
    return [str(len(source.categories or ())) in codes.split(":") for source, codes in pairs]


def _convert_tree(
    fields: Mapping[str, list[str]], margin_index: int, inputs: tuple[TreeInput, ...], has_missing: list[bool]
) -> EnsembleTree:
    """Where training had no missing value, one goes to the larger child. LightGBM would treat it as 0."""
    input_indices = tuple(map(int, fields["split_feature"]))
    split_count = len(input_indices)
    left, right = (
        tuple(child if child >= 0 else split_count + ~child for child in map(int, fields[name]))
        for name in ("left_child", "right_child")
    )
    values = [0.0] * split_count + list(map(float, fields["leaf_value"]))
    counts = [0] * split_count + [int(count) or 1 for count in fields["leaf_count"]]
    for node in reversed(range(split_count)):
        first, second = left[node], right[node]
        counts[node] = counts[first] + counts[second]
        values[node] = (counts[first] * values[first] + counts[second] * values[second]) / counts[node]
    tests: list[float | tuple[int, ...]] = []
    missing_goes_left = [counts[first] > counts[second] for first, second in zip(left, right, strict=True)]
    for node, (index, threshold) in enumerate(zip(input_indices, fields["threshold"], strict=True)):
        if (categories := inputs[index].categories) is None:
            tests.append(min(max(float(threshold), -sys.float_info.max), sys.float_info.max))
            if (flags := int(fields["decision_type"][node])) & _NAN_BIT:
                missing_goes_left[node] = bool(flags & _DEFAULT_LEFT_BIT)
            continue
        start, end = map(int, fields["cat_boundaries"][int(threshold) : int(threshold) + 2])
        bits = sum(int(word) << 32 * offset for offset, word in enumerate(fields["cat_threshold"][start:end]))
        tests.append(tuple(code for code in range(min(len(categories), bits.bit_length())) if bits >> code & 1))
        if has_missing[index]:
            missing_goes_left[node] = bool(bits >> len(categories) & 1)
    return EnsembleTree(margin_index, input_indices, tuple(tests), tuple(missing_goes_left), left, right, tuple(values))
