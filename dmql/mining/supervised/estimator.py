"""Defines the estimator protocol: `fit` returns a model that is only data, and functions dispatch on its type.

A method is one module, which defines a `FittedModel` subclass, registers the functions below for it and declares an
`Estimator`, plus that estimator's entry in model.py.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

from dmql.common.array_types import Floats, Int64s
from dmql.common.arrays import to_arrow, to_string_array
from dmql.common.result_table import ResultTable
from dmql.common.sql import Expression, quote_identifier, sql
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.logical.options import BoundOptions, Option
from dmql.logical.relations import Attribute, Relation
from dmql.mining.scoring.query_builder import Label, ScoringQueryBuilder
from dmql.mining.supervised.contributions import Contributions
from dmql.physical.operators import Query
from dmql.preprocessing.feature_matrix import CategoricalFeature, Feature, FeatureMatrix, build_feature_sql
from dmql.rendering.presentation import TreeView


@dataclass(frozen=True)
class ModelSchema:
    target: str
    classes: tuple[Label, ...]
    """In ascending order; empty for regression."""
    kinds: Mapping[str, str]
    """Maps each attribute to `number`, `date`, `timestamp`, `zoned` (a UTC timestamp), `boolean`, `text` or `terms`."""
    expressions: Collection[str] = ()
    """The derived features whose names are SQL text, such as `hour(created)`."""

    def format_attribute(self, attribute: str) -> str:
        """Return `attribute` as it is written in SQL."""
        return attribute if attribute in self.expressions else quote_identifier(attribute)

    def decode_classes(self, indices: Sequence[int] | Int64s) -> pa.Array:
        """Return the classes at `indices`, in the target's type."""
        return to_label_array(self.classes).take(to_arrow(np.array(indices, np.int64)))

    def is_categorical(self, attribute: str) -> bool:
        return self.kinds[attribute] in ("boolean", "text", "terms")


@dataclass(frozen=True, eq=False)
class TrainingSpec:
    """The rows and options of one fit. No row is held out or has a NULL target, and a class may have no rows."""

    estimator: Estimator
    options: BoundOptions
    schema: ModelSchema
    rows: Relation
    attributes: tuple[Attribute, ...]
    target: Attribute


@dataclass(frozen=True)
class TrainingData:
    features: tuple[Feature, ...]
    targets: NDArray[Any]
    """Each row's class index or, for regression, its target value."""
    groups: Int64s | None = None
    times: Int64s | None = None
    """Each row's group and time rank in the validation split, if it has any. `make_inner_folds` reads them."""

    @staticmethod
    def from_matrix(matrix: FeatureMatrix, classes: Sequence[Label]) -> TrainingData:
        """Split `matrix`, whose last feature is the target."""
        *features, target = matrix.features
        if isinstance(target, CategoricalFeature):
            indices = np.array([classes.index(label) for label in target.labels], np.int32)
            is_identity = np.array_equal(indices, np.arange(len(indices)))
            return TrainingData(tuple(features), target.codes if is_identity else indices.take(target.codes))
        targets = np.searchsorted(np.array(classes, float), target.values) if classes else target.values
        return TrainingData(tuple(features), targets)


class FittedModel(Struct, frozen=True):
    """The parameters that an estimator fitted. A subclass's fields are part of the stored model format."""


@dataclass(frozen=True)
class Estimator:
    name: str
    model_type: type[FittedModel]
    fit: Callable[[TrainingSpec, Any, Context], FittedModel]
    """Takes the `TrainingData` or, with `plan_aggregates`, the list of its queries' results."""
    options: tuple[Option[Any], ...] = ()
    plan_aggregates: Callable[[TrainingSpec], Sequence[Query]] | None = None
    """Set for an estimator that needs only aggregates, so that no rows leave the database."""
    reads_term_lists: bool = False
    """Whether text reaches `fit` as one attribute of kind `terms`, instead of a boolean for each selected term."""

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class ReasonLookup:
    index: Expression
    """Each row's 0-based index into `texts`; NULL for a row with no reason."""
    texts: Sequence[str]


@dataclass(frozen=True)
class ScoreExpressions:
    outputs: Sequence[Expression]
    """The probability of each class, or the predicted value. They are never NULL."""
    build_reasons: Callable[[Expression], ReasonLookup | None] = lambda predicted: None
    """Takes the column of predicted class indices. It may add stages to the query builder.

    `predict` calls it only with `has_rule_reasons`; exported SQL always does.
    """


@dataclass(frozen=True)
class Predictions:
    """Predictions computed in memory, dictionary-encoded because many rows share one."""

    outputs: Floats
    """Indexed by output and prediction. The outputs are those of `ScoreExpressions`."""
    row_codes: Int64s
    format_reasons: Callable[[Int64s], Sequence[str]] | None = None
    """Returns the reason for each of the given prediction codes. Required only with `has_rule_reasons`."""


@singledispatch
def list_attributes(model: FittedModel) -> Collection[str]:
    """Return the names of the attributes that scoring reads."""
    raise NotImplementedError


@singledispatch
def is_valid_model(model: FittedModel, schema: ModelSchema) -> bool:
    """Return whether the dimensions and kinds of `model` match `schema`, which a corrupt file may violate."""
    raise NotImplementedError


@singledispatch
def build_score_sql(model: FittedModel, builder: ScoringQueryBuilder, schema: ModelSchema) -> ScoreExpressions:
    raise NotImplementedError


@singledispatch
def build_model_table(model: FittedModel, schema: ModelSchema) -> ResultTable:
    """Return the result of `mine`, with its formats and view names."""
    raise NotImplementedError


@singledispatch
def compute_contributions(
    model: FittedModel, matrix: FeatureMatrix, schema: ModelSchema, pool: ThreadPool
) -> Contributions:
    """Split each row's score among the features of `matrix`, which are those of `list_attributes` in any order.

    Importance, effects and reasons all derive from this. Callers pass blocks of a bounded size.
    """
    raise NotImplementedError


@singledispatch
def select_reason_values(model: FittedModel, features: Sequence[Feature], class_indices: Int64s) -> Sequence[Feature]:
    """Return `features` as reasons show them. A term list keeps only the terms that weigh most for a row's class."""
    return features


@singledispatch
def has_rule_reasons(model: FittedModel) -> bool:
    """Return whether a row's reason is the rule that it matches, instead of its largest contributions."""
    return False


@singledispatch
def has_readable_parameters(model: FittedModel) -> bool:
    """Return whether `build_model_table` applies. If not, `mine` lists each attribute's importance and effect."""
    return True


@singledispatch
def build_tree_view(model: FittedModel, schema: ModelSchema, rules: pa.Table) -> TreeView | None:
    """Return the branches that lead to the result rows `rules`, or None if `model` is not a tree."""
    return None


@singledispatch
def compute_model_metrics(model: FittedModel) -> Mapping[str, float]:
    """Return additional rows for `.metrics`, such as the model's size."""
    return {}


@singledispatch
def get_categories(model: FittedModel) -> dict[str, tuple[str, ...]]:
    """Return the categories seen in training, by attribute. Required only with `Estimator.plan_aggregates`."""
    raise NotImplementedError


@singledispatch
def generate_features(model: FittedModel, attributes: Sequence[Attribute], row_count: int) -> list[Feature]:
    """Return values that are distributed as in training. Required only with `Estimator.plan_aggregates`."""
    raise NotImplementedError


@singledispatch
def should_score_in_memory(model: FittedModel, *, has_limit: bool) -> bool:
    """Return whether local rows use `predict_arrays`. With `has_limit`, SQL avoids fetching the other rows."""
    return False


@singledispatch
def predict_arrays(model: FittedModel, matrix: FeatureMatrix, schema: ModelSchema, pool: ThreadPool) -> Predictions:
    """Required only if `should_score_in_memory` can be true."""
    raise NotImplementedError


def build_label_sql(target: Attribute, classes: Sequence[Label]) -> Expression:
    """Return `target` in the type of `classes`, or as a double for regression."""
    if classes and isinstance(classes[0], str):
        return sql("cast($value as varchar)", value=target.value)
    return build_feature_sql(target)


def to_label_array(labels: Sequence[Label]) -> pa.Array:
    if isinstance(labels[0], str):
        return to_string_array(list(map(str, labels)))
    if isinstance(labels[0], bool):
        return to_arrow(np.array(labels, np.int8)).cast(pa.bool_())
    return to_arrow(np.array(labels))
