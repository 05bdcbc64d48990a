"""Selects the folds of a split from the arrays of the final fit, so that the database copies no rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dmql.backend.plan_inspection import is_order_preserving
from dmql.common.array_types import Int64s
from dmql.common.arrays import to_arrow
from dmql.context import Context
from dmql.logical.spec import MiningSpec
from dmql.mining.supervised.additive_models import AdditiveModel
from dmql.mining.supervised.estimator import TrainingData
from dmql.mining.supervised.model import ESTIMATORS, AnyModel
from dmql.mining.supervised.option_tree import OptionTree
from dmql.mining.supervised.trees import DecisionTree
from dmql.preprocessing.encoding import count_categories
from dmql.preprocessing.feature_matrix import CategoricalFeature, Feature, map_columns
from dmql.preprocessing.lineage import PreparationLineage

_ARRAY_SCORED_MODELS = (DecisionTree, OptionTree, AdditiveModel)


@dataclass(frozen=True)
class ArrayFolds:
    data: TrainingData
    """All rows, in stored order."""
    rows: Int64s
    """Indices into `data`, in the split's reproducible order."""
    groups: Int64s | None
    folds: Int64s
    """For each of `rows`, its group, if any group has several rows, and the fold that tests it."""
    fold_count: int

    def iter_folds(self, context: Context) -> Iterator[tuple[TrainingData, TrainingData]]:
        """Yield the training rows and the test rows of each fold."""
        for fold in range(self.fold_count):
            yield self.take_rows(self.folds != fold, context), self.take_rows(self.folds == fold, context)

    def take_rows(self, selection: slice | NDArray[np.bool_], context: Context) -> TrainingData:
        rows, groups = self.rows[selection], None if self.groups is None else self.groups[selection]
        features = map_columns(lambda feature: _take_feature(feature, rows), self.data.features, len(rows), context)
        return TrainingData(features, self.data.targets[rows], groups)


def can_index_rows(spec: MiningSpec, model: AnyModel, lineage: PreparationLineage, context: Context) -> bool:
    """Return whether folds need no SQL to be fitted and scored, and whether every scan has the same row order."""
    if spec.over or lineage.steps or not issubclass(ESTIMATORS[model.method].model_type, _ARRAY_SCORED_MODELS):
        return False
    return is_order_preserving(context.database, lineage.rows.to_query(), context.parameters)


def _take_feature(feature: Feature, rows: Int64s) -> Feature:
    """Drop the categories that only other rows have, which a fold's model must not know."""
    feature = feature.take_rows(rows)
    if not isinstance(feature, CategoricalFeature) or (is_used := count_categories(feature) > 0).all():
        return feature
    # The extra last element maps -1 to -1.
    codes = np.append(is_used.cumsum() - 1, -1).astype(np.int32).take(feature.codes)
    return CategoricalFeature(feature.attribute, codes, feature.values.take(to_arrow(np.flatnonzero(is_used))))
