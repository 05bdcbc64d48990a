"""Detects target leakage: attributes that determine the target almost exactly."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmql.common.array_types import Floats
from dmql.common.sql import quote_identifier
from dmql.context import Context
from dmql.mining.scoring.query_builder import quote_label
from dmql.mining.supervised.estimator import TrainingData, TrainingSpec
from dmql.physical.operators import Operator
from dmql.preprocessing.feature_matrix import Feature, NumericFeature, get_array, plan_feature_matrix
from dmql.preprocessing.related.features import RelatedFeature
from dmql.preprocessing.text_features import is_term_list
from dmql.preprocessing.transform import derive_scan

_MIN_LEAKAGE_ROWS, _MAX_LEAKAGE_ROWS = 20, 3_000
_MAX_ERROR_RATIO, _MAX_VARIANCE_RATIO = 0.05, 0.02
_MAX_FORMULA_VARIANCE_RATIO, _MIN_FORMULA_WEIGHT = 1e-4, 0.01
_MAX_MISSING_FRACTION = 0.1


@dataclass(frozen=True)
class DetectLeakage(Operator[None]):
    """Adds a note for each leaking set of attributes. Without `data`, it fetches a sample of the `row_count` rows."""

    training: TrainingSpec = field(repr=False)
    data: TrainingData | None = field(repr=False)
    row_count: int = field(repr=False)
    related: Sequence[RelatedFeature] = field(default=(), repr=False)

    def execute(self, context: Context) -> None:
        training = self.training
        if all(map(is_term_list, training.attributes)):
            return
        for names in detect_target_leakage(self.data or self._fetch_sample(context), len(training.schema.classes)):
            verb, subject, pronoun = (
                ("together predict", "they are", "them") if names[1:] else ("alone predicts", "it is", "it")
            )
            columns, finding = ", ".join(names), f"{verb} {training.target.name} almost perfectly"
            context.add_column_note(
                columns,
                f"possible leakage: {columns} {finding}; if {subject} unknown at prediction time, exclude {pronoun}: "
                f"`{self._format_exclusion(names)}`",
                f"possible leakage: each of these {finding}, so exclude any that is unknown at prediction time",
            )

    def _format_exclusion(self, names: Sequence[str]) -> str:
        """Return the clause that removes the attributes in `names`, or the related columns that they read."""
        sources = [source for feature in self.related if feature.name in names for source in feature.list_sources()]
        if sources:
            return f"excluding {', '.join(map(quote_label, dict.fromkeys(sources)))}"
        return f"in relevance to * except ({', '.join(map(quote_identifier, names))})"

    def _fetch_sample(self, context: Context) -> TrainingData:
        training, rows = self.training, self.training.rows
        if self.row_count > _MAX_LEAKAGE_ROWS:
            template = "select * from $rows qualify hash(row_number() over ()) % $row_count < $sample_size"
            query = rows.build_query(template, row_count=self.row_count, sample_size=_MAX_LEAKAGE_ROWS)
            rows = derive_scan(rows, query, rows.attributes)
        attributes = [attribute for attribute in training.attributes if not is_term_list(attribute)]
        matrix = plan_feature_matrix([*attributes, training.target], rows, context).run(context)
        return TrainingData.from_matrix(matrix, training.schema.classes)


def detect_target_leakage(data: TrainingData, class_count: int) -> list[list[str]]:
    """Return the names of each set of features that removes nearly all baseline errors or target variance."""
    row_count, random = len(data.targets), np.random.RandomState(0)
    is_large = row_count > _MAX_LEAKAGE_ROWS
    sample = random.randint(row_count, size=_MAX_LEAKAGE_ROWS) if is_large else np.arange(row_count)
    targets = data.targets[sample]
    if row_count < _MIN_LEAKAGE_ROWS or _is_constant(targets):
        return []
    zscores = _to_zscores(targets)

    def is_leaking(feature: Feature) -> bool:
        if class_count:
            return _compute_error_ratio(feature, targets, class_count) <= _MAX_ERROR_RATIO
        return _compute_variance_ratio(feature, zscores) <= _MAX_VARIANCE_RATIO

    features = [feature.take_rows(sample) for feature in data.features]
    if (leaks := [[feature.attribute.name] for feature in features if is_leaking(feature)]) or class_count:
        return leaks
    numeric = [feature for feature in features if isinstance(feature, NumericFeature)]
    names, values = [feature.attribute.name for feature in numeric], np.array([*(f.values for f in numeric), targets])
    # A product or a ratio is linear in the logarithms.
    logarithms = np.log(np.where(values > 0, values, np.nan))
    terms = _find_linear_terms(names, values) or _find_linear_terms(names, logarithms)
    return [terms] if terms else []


def _find_linear_terms(names: Sequence[str], values: Floats) -> list[str]:
    """Return the `names` of the variables in `values` of which the last variable is a linear function, if it is one."""
    is_usable = np.isnan(values).mean(axis=1) <= _MAX_MISSING_FRACTION
    values = values[:, ~np.isnan(values[is_usable]).any(axis=0)]
    indices = [index for index in np.flatnonzero(is_usable).tolist() if values.size and not _is_constant(values[index])]
    if len(names) not in indices or len(indices) < 3 or values.shape[1] < 2 * len(indices) + _MIN_LEAKAGE_ROWS:
        return []
    zscores = np.array([_to_zscores(values[index]) for index in indices])
    correlations = zscores @ zscores.T / values.shape[1]
    weights = np.linalg.lstsq(correlations[:-1, :-1], correlations[-1, :-1], rcond=1e-10)[0]
    if 1 - weights @ correlations[-1, :-1] > _MAX_FORMULA_VARIANCE_RATIO:
        return []
    return [names[indices[term]] for term in np.flatnonzero(np.abs(weights) > _MIN_FORMULA_WEIGHT)]


def _compute_error_ratio(feature: Feature, labels: NDArray[Any], class_count: int) -> float:
    """Return a one-feature classifier's errors over the baseline's. An extra rule is an error, or a key would leak."""
    distinct, groups = np.unique(get_array(feature), return_inverse=True)
    counts = np.bincount(groups * class_count + labels, minlength=len(distinct) * class_count).reshape(-1, class_count)
    majority = counts.argmax(axis=1)
    rule_count = 1 + np.count_nonzero(np.diff(majority)) if isinstance(feature, NumericFeature) else len(majority)
    error_count = len(labels) - counts.max(axis=1).sum() + rule_count - len(np.unique(majority))
    return float(error_count / (len(labels) - counts.sum(axis=0).max()))


def _compute_variance_ratio(feature: Feature, targets: Floats) -> float:
    """Return the fraction of variance that a linear fit, or the mean of each category, leaves unexplained."""
    if isinstance(feature, NumericFeature):
        valid = ~np.isnan(feature.values)
        if valid.mean() < 0.5 or _is_constant(feature.values[valid]) or _is_constant(targets[valid]):
            return 1.0
        return float(1 - (_to_zscores(feature.values[valid]) * _to_zscores(targets[valid])).mean() ** 2)
    groups = np.unique(feature.codes, return_inverse=True)[1]
    means = np.bincount(groups, targets) / np.bincount(groups)
    degrees = len(targets) - len(means)
    return float(np.square(targets - means[groups]).sum() / degrees) if degrees >= _MIN_LEAKAGE_ROWS // 2 else 1.0


def _is_constant(values: NDArray[Any]) -> bool:
    return bool(values.min() == values.max())


def _to_zscores(values: Floats) -> Floats:
    values = values / np.abs(values).max()
    return np.asarray((values - values.mean()) / values.std())
