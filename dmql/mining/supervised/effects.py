"""Summarizes a model's contributions on a sample of its training rows, as each attribute's importance and effects."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from msgspec import Struct

from dmql.common.array_types import Floats, Int64s
from dmql.common.arrays import to_arrow, to_string_array
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.thread_pool import ThreadPool
from dmql.mining.scoring.query_builder import quote_label
from dmql.mining.supervised import estimator
from dmql.mining.supervised.contributions import Contributions, compute_log_odds_terms, to_probability_scale
from dmql.mining.supervised.estimator import FittedModel, ModelSchema, TrainingData, TrainingSpec
from dmql.mining.supervised.reasons import count_block_rows, format_numbers
from dmql.mining.supervised.row_sample import sample_rows
from dmql.preprocessing.encoding import format_categories
from dmql.preprocessing.feature_matrix import Feature, FeatureMatrix, NumericFeature

SAMPLE_ROWS = 2_000
_MAX_VALUES, _BIN_COUNT = 24, 12
_MAX_CLASSES = 5
"""Effects are computed only for this many classes: those whose probabilities vary most."""
_MIN_TREND_CORRELATION = 0.7
_TERM_LIST_SUMMARY = "varies by term"


class AttributeEffects(Struct, frozen=True, omit_defaults=True):
    attribute: str
    importance: float
    summary: str = "none"
    class_index: int = 0
    """The class whose log odds the effects change; 0 for regression."""
    points: tuple[tuple[str | None, float], ...] = ()
    """Values of the attribute, with None for a missing one, and the mean contribution at each."""


def compute_effects(
    model: FittedModel, training: TrainingSpec, data: TrainingData | None, class_index: int | None, pool: ThreadPool
) -> tuple[AttributeEffects, ...]:
    """Return every attribute by descending importance. In a constant model, all have 0.

    With two classes, `class_index` is the one to describe; None selects the rarer.
    """
    schema, used = training.schema, estimator.list_attributes(model)
    effects = {attribute.name: AttributeEffects(attribute.name, 0.0) for attribute in training.attributes}
    if not used:
        return tuple(effects.values())
    if len(used) == 1 and schema.kinds[name := next(iter(used))] == "terms":
        del effects[name]
        return AttributeEffects(name, 1.0, _TERM_LIST_SUMMARY), *effects.values()
    size = min(SAMPLE_ROWS, count_block_rows(len(used), schema))
    if data:
        features = [feature for feature in data.features if feature.attribute.name in used]
        sample = sample_rows(features, len(data.targets), size)
    else:
        features = estimator.generate_features(model, training.attributes, size)
        sample = FeatureMatrix(tuple(features), size, pa.table({}))
    contributions = estimator.compute_contributions(model, sample, schema, pool)
    # Softmax ignores a change that all logits share.
    is_softmax = len(contributions.base) > 1 and not contributions.is_probability
    values = contributions.values - contributions.values.mean(axis=0) if is_softmax else contributions.values
    magnitudes = np.abs(values).mean(axis=2).sum(axis=0)
    if not 0 < magnitudes.sum() < np.inf:
        return tuple(effects.values())
    terms = _compute_class_terms(contributions, schema, class_index)
    for index in np.flatnonzero(magnitudes):
        feature, importance = sample.features[index], float(magnitudes[index] / magnitudes.sum())
        if schema.kinds[feature.attribute.name] == "terms":
            effects[feature.attribute.name] = AttributeEffects(feature.attribute.name, importance, _TERM_LIST_SUMMARY)
            continue
        by_class = {label: class_terms[index] for label, class_terms in terms.items()}
        effects[feature.attribute.name] = _summarize_feature(feature, importance, by_class, schema)
    return tuple(sorted(effects.values(), key=lambda effect: -effect.importance))


def _compute_class_terms(
    contributions: Contributions, schema: ModelSchema, class_index: int | None
) -> dict[int, Floats]:
    """Return the contributions to the number or to the log odds, by class to describe, feature and row."""
    if not schema.classes:
        return {0: contributions.values[0]}
    probabilities = to_probability_scale(contributions)
    if len(schema.classes) == 2:
        classes = [int(probabilities.base[1] <= probabilities.base[0]) if class_index is None else class_index]
    else:
        variation = np.abs(probabilities.values).sum(axis=(1, 2)).round(9)
        classes = sorted(np.argsort(-variation, kind="stable")[:_MAX_CLASSES].tolist())
    # Otherwise a few rows in pure leaves, with their infinite log odds, would dominate the means.
    minimum, row_count = probabilities.base[probabilities.base > 0].min() / 20, contributions.values.shape[2]
    return {label: compute_log_odds_terms(contributions, np.full(row_count, label), minimum)[1] for label in classes}


def _summarize_feature(
    feature: Feature, importance: float, terms: dict[int, Floats], schema: ModelSchema
) -> AttributeEffects:
    """Average the `terms` of each class by value, and keep the class whose means vary most."""
    name, (groups, labels) = feature.attribute.name, _group_values(feature, schema)
    counts = np.bincount(groups, minlength=len(labels))[: len(labels)]
    observed = np.flatnonzero(counts)
    means = {label: np.bincount(groups, values)[observed] / counts[observed] for label, values in terms.items()}
    class_index = max(means, key=lambda label: float(f"{np.abs(means[label]) @ counts[observed]:.9g}"))
    points = list(zip((labels[index] for index in observed), means[class_index].tolist(), strict=True))
    if isinstance(feature, NumericFeature):
        summary = _format_trend(name, [effect for value, effect in points if value is not None])
    else:
        summary, points = None, sorted(points, key=lambda point: -point[1])
    return AttributeEffects(
        name, importance, summary or _format_extremes(name, points, schema), class_index, (*points,)
    )


def _group_values(feature: Feature, schema: ModelSchema) -> tuple[Int64s, list[str | None]]:
    """Return each row's group, and a value for each group. A rare category's group is past the last value."""
    if isinstance(feature, NumericFeature):
        ordered = np.sort(feature.values[~(is_missing := feature.compute_missing_mask())])
        values, starts, counts = np.unique(ordered, return_index=True, return_counts=True)
        lower_bounds = values
        if len(values) > _MAX_VALUES:
            # Binning a value by its middle rank leaves no tiny bin beside a frequent value.
            bins = (2 * starts + counts) * _BIN_COUNT // (2 * len(ordered))
            starts = starts[np.diff(bins, prepend=-1) > 0]
            lower_bounds, values = ordered[starts], ordered[(starts + np.append(starts[1:], len(ordered)) - 1) // 2]
        groups = np.where(is_missing, len(values), np.searchsorted(lower_bounds, feature.values, "right") - 1)
        return groups, [*format_numbers(values, schema.kinds[feature.attribute.name]).to_pylist(), None]
    texts = [*format_categories(feature), None]
    codes = feature.codes % len(texts)
    frequent = np.argsort(-np.bincount(codes, minlength=len(texts)), kind="stable")
    return np.argsort(frequent)[codes], [texts[code] for code in frequent[:_MAX_VALUES]]


def _format_trend(name: str, effects: Sequence[float]) -> str | None:
    """Return None unless `effects`, in order of value, are at least three and nearly monotonic."""
    if len(effects) < 3 or min(effects) == max(effects):
        return None
    ranks = np.unique(effects, return_inverse=True)[1]
    correlation = max(np.corrcoef(np.arange(len(effects)), [ranks, effects / np.abs(effects).max()])[0, 1:], key=abs)
    if abs(correlation) < _MIN_TREND_CORRELATION:
        return None
    return f"{'rises' if correlation > 0 else 'falls'} as {name} rises"


def _format_extremes(name: str, points: Sequence[tuple[str | None, float]], schema: ModelSchema) -> str:
    def format_value(value: str | None) -> str:
        if value is None:
            return "for NULL"
        if schema.is_categorical(name):
            return f"for {quote_label(value) if schema.kinds[name] == 'text' else value}"
        return f"{'near' if len(points) > 3 else 'for'} {value}"

    (highest, _), (lowest, _) = (select(points, key=lambda point: point[1]) for select in (max, min))
    return f"highest {format_value(highest)}, lowest {format_value(lowest)}" if highest != lowest else "varies"


def build_effect_tables(effects: Sequence[AttributeEffects], schema: ModelSchema) -> dict[str, ResultTable]:
    """Return the side tables `importance` and `effects`."""
    owners, points = [row for row in effects for _ in row.points], [point for row in effects for point in row.points]
    columns = {
        "attribute": to_string_array([row.attribute for row in owners]),
        "value": to_string_array([value for value, _ in points]),
        "effect": to_arrow(np.array([effect for _, effect in points], float)),
    }
    effects_table = ResultTable(pa.table(columns | _build_class_column(owners, schema)), formats={"effect": "+.3g"})
    importance = pa.table(_build_importance_columns(effects))
    return {"importance": ResultTable(importance, formats={"importance": PERCENT_FORMAT}), "effects": effects_table}


def build_summary_table(effects: Sequence[AttributeEffects], schema: ModelSchema) -> ResultTable:
    """Return the result of `mine` for a model whose parameters are too many to read."""
    effects = effects or [AttributeEffects("", 0.0, "the prediction is constant")]
    columns = _build_importance_columns(effects) | {"effect": to_string_array([row.summary for row in effects])}
    return ResultTable(pa.table(columns | _build_class_column(effects, schema)), formats={"importance": PERCENT_FORMAT})


def _build_importance_columns(effects: Sequence[AttributeEffects]) -> dict[str, pa.Array]:
    importance = to_arrow(np.array([row.importance for row in effects], float))
    return {"attribute": to_string_array([row.attribute for row in effects]), "importance": importance}


def _build_class_column(effects: Sequence[AttributeEffects], schema: ModelSchema) -> dict[str, pa.Array]:
    indices = [(row if row.points else effects[0]).class_index for row in effects]
    return {"class": schema.decode_classes(indices)} if schema.classes else {}
