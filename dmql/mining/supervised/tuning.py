"""Holds the training rows and inner folds on which additive models are tuned, and stops a search early."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmql.common.array_types import Flags, Floats, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.logical.spec import SEED
from dmql.mining.supervised.additive_models import AdditiveModel
from dmql.mining.supervised.additive_scoring import compute_log_probabilities
from dmql.mining.supervised.estimator import TrainingData, TrainingSpec
from dmql.mining.supervised.inner_folds import InnerFold, make_inner_folds, rank_rows
from dmql.preprocessing.feature_matrix import CategoricalFeature, Feature, map_columns

_FOLD_COUNT, _MAX_CROSS_VALIDATION_ROWS = 4, 10_000
_MIN_HOLDOUT_FOLDS, _MAX_HOLDOUT_FOLDS = 5, 20
_MIN_IMPROVEMENT = 1e-3
"""A smaller relative decrease of the loss does not justify a larger model."""


@dataclass(frozen=True)
class Candidate:
    name: str
    margins: Floats
    """Its out-of-fold margins, indexed by margin and by row of `TuningProblem.test_targets`."""
    fit: Callable[[Int64s], AdditiveModel]
    """Returns the final model, with the tuned settings. It adds its rounds to the given progress counter."""


@dataclass(frozen=True)
class TuningProblem:
    data: TrainingData
    """In a pseudorandom order that depends only on the values. Regression targets are standardized."""
    class_count: int
    target_mean: float
    target_scale: float
    folds: Sequence[InnerFold]
    """Empty if there is nothing to learn or to test on."""
    seed: int
    pool: ThreadPool

    @property
    def row_count(self) -> int:
        return len(self.data.targets)

    @cached_property
    def test_targets(self) -> NDArray[Any]:
        return np.concatenate([self.data.targets[fold.is_test] for fold in self.folds])

    @cached_property
    def baseline(self) -> Floats:
        """The margins of a model without inputs. A class without rows counts as half a row."""
        if not self.class_count:
            return np.zeros(1)
        logits = np.log(np.bincount(self.data.targets, minlength=max(2, self.class_count)).clip(0.5) / self.row_count)
        return np.asarray(logits if self.class_count > 2 else np.diff(logits))

    def compute_loss(self, margins: Floats) -> float:
        """Return the log loss or mean squared error of the out-of-fold `margins`."""
        targets = self.test_targets
        if not self.class_count:
            return float(np.square(margins[0] - targets).mean())
        return float(-compute_log_probabilities(margins)[targets, np.arange(len(targets))].mean())

    def select_stage(self, paths: Sequence[Iterator[Floats]], max_stale_stages: int) -> tuple[int, Floats]:
        """Return the index and margins of the best stage of `paths`, which yield each fold's test margins by stage.

        The folds advance together, until `max_stale_stages` successive stages have not improved the loss.
        """
        best_stage, best_loss, best_margins = 0, np.inf, np.empty(0)
        for stage in count():
            outputs = [
                margins for margins in self.pool.map(lambda path: next(path, None), paths) if margins is not None
            ]
            if not outputs:
                break
            loss = self.compute_loss(margins := np.hstack(outputs))
            if not stage or loss < best_loss * (1 - _MIN_IMPROVEMENT):
                best_stage, best_loss, best_margins = stage, loss, margins
            elif stage - best_stage >= max_stale_stages:
                break
        return best_stage, best_margins


def build_tuning_problem(training: TrainingSpec, data: TrainingData, context: Context) -> TuningProblem:
    """Cross-validate a small table, and hold out 5% to 20% of the rows of a larger one."""
    class_count, seed, row_count = len(training.schema.classes), training.options[SEED], len(data.targets)
    order = np.empty(row_count, np.int64)
    order[rank_rows(data)] = np.arange(row_count)
    features = map_columns(lambda feature: feature.take_rows(order), data.features, row_count, context)
    targets, mean, scale = data.targets[order], 0.0, 1.0
    has_variance = targets.min() < targets.max()
    if not class_count:
        # Dividing by the magnitude first keeps the squares finite.
        magnitude = float(np.abs(targets).max()) or 1.0
        targets = targets / magnitude
        mean, scale = float(targets.mean()), float(targets.std()) or 1.0
        targets, mean, scale = (targets - mean) / scale, mean * magnitude, scale * magnitude
    groups = np.arange(row_count) if data.groups is None else data.groups[order]
    times = None if data.times is None else data.times[order]
    data = TrainingData(tuple(filter(_is_informative, features)), targets, groups, times)
    is_small = row_count <= _MAX_CROSS_VALIDATION_ROWS
    holdout_folds = min(max(row_count // _MAX_CROSS_VALIDATION_ROWS, _MIN_HOLDOUT_FOLDS), _MAX_HOLDOUT_FOLDS)
    folds = make_inner_folds(data, _FOLD_COUNT if is_small else holdout_folds, seed, has_classes=bool(class_count))
    folds = folds[: None if is_small else 1] if data.features and has_variance else []
    return TuningProblem(data, class_count, mean, scale, folds, seed, context.thread_pool)


def _is_informative(feature: Feature) -> bool:
    """Return whether `feature` has several values. A missing value counts as one."""
    if isinstance(feature, CategoricalFeature):
        return bool(feature.codes.min() < feature.codes.max())
    return bool(feature.values.min() != feature.values.max() and not feature.compute_missing_mask().all())


def take_rows(data: TrainingData, rows: Int64s | Flags) -> TrainingData:
    return TrainingData(tuple(feature.take_rows(rows) for feature in data.features), data.targets[rows])
