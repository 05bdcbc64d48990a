"""Encodes the numeric inputs of additive models, and explains a prediction by its largest contribution.

Missing and unseen values are mean-imputed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from msgspec import Struct
from sqlglot import exp

from dmql.common.array_types import Floats, Int64s
from dmql.common.sql import Expression, quote_identifier, sql
from dmql.errors import Error
from dmql.mining.scoring.query_builder import ScoringQueryBuilder, build_product, build_switch, to_double
from dmql.mining.supervised.estimator import ModelSchema, ReasonLookup, TrainingData
from dmql.mining.supervised.rule_conditions import Condition, format_condition
from dmql.mining.supervised.targets import check_magnitude
from dmql.preprocessing.encoding import count_categories, format_categories, write_one_hot
from dmql.preprocessing.feature_matrix import CategoricalFeature, Feature, NumericFeature
from dmql.preprocessing.scaling import build_scaling_sql, scale_values

MAX_INPUTS = 2_000
MAX_CELLS = 500_000_000

_MAX_TERM = 1e304
"""Keeps a sum of terms finite."""


class ScaledEncoding(Struct, frozen=True, tag="number"):
    """A numeric attribute, encoded as one input: (value - offset) / scale."""

    attribute: str
    mean: float
    offset: float = msgspec.field(name="origin")
    scale: float = msgspec.field(name="unit")


class OneHotEncoding(Struct, frozen=True, tag="category"):
    """A categorical attribute, encoded as one 0/1 input per value."""

    attribute: str
    values: tuple[str, ...]
    proportions: tuple[float, ...] = msgspec.field(name="shares")


type FeatureEncoding = ScaledEncoding | OneHotEncoding


def encode_features(data: TrainingData) -> tuple[tuple[FeatureEncoding, ...], Floats]:
    """Return the encodings and the input matrix. Numbers are min-max scaled; constant attributes are dropped."""
    pairs = [(feature, encoding) for feature in data.features if (encoding := _fit_encoding(feature))]
    encodings = tuple(encoding for _, encoding in pairs)
    row_count, input_count = len(data.targets), count_inputs(encodings)
    if input_count > MAX_INPUTS or row_count * input_count > MAX_CELLS:
        widest = quote_identifier(max(encodings, key=lambda encoding: count_inputs([encoding])).attribute)
        message = f"{row_count:,} rows of {input_count:,} inputs exceed {MAX_INPUTS:,} inputs or {MAX_CELLS:,} cells"
        hint = f"each category is a one-hot input; try `in relevance to * except ({widest})`"
        raise Error(message, hint=hint if input_count > MAX_INPUTS else f"{hint} or `with sample 10%`")
    return encodings, build_input_matrix(pairs, row_count)


def build_input_matrix(pairs: Sequence[tuple[Feature, FeatureEncoding]], row_count: int) -> Floats:
    """Return the encoded inputs, indexed by row and input."""
    matrix, start = np.zeros((row_count, count_inputs([encoding for _, encoding in pairs]))), 0
    for feature, encoding in pairs:
        inputs = matrix[:, start : (start := start + count_inputs([encoding]))]
        if isinstance(feature, NumericFeature) and isinstance(encoding, ScaledEncoding):
            imputed = np.nan_to_num(feature.values, nan=encoding.mean)
            inputs[:, 0] = scale_values(imputed, encoding.offset, encoding.scale)
        elif isinstance(feature, CategoricalFeature) and isinstance(encoding, OneHotEncoding):
            write_one_hot(feature.codes, inputs)
            inputs[feature.codes < 0] = encoding.proportions
    return matrix


def _fit_encoding(feature: Feature) -> FeatureEncoding | None:
    name = feature.attribute.name
    if isinstance(feature, CategoricalFeature):
        if len(counts := count_categories(feature)) < 2:
            return None
        return OneHotEncoding(name, format_categories(feature), tuple((counts / counts.sum()).tolist()))
    non_null = feature.values[~np.isnan(feature.values)]
    if not len(non_null) or non_null.min() == non_null.max():
        return None
    check_magnitude(name, max(-non_null.min(), non_null.max()))
    return ScaledEncoding(name, float(non_null.mean()), float(non_null.min()), float(np.ptp(non_null)))


def count_inputs(encodings: Sequence[FeatureEncoding]) -> int:
    return sum(len(encoding.values) if isinstance(encoding, OneHotEncoding) else 1 for encoding in encodings)


def has_valid_encodings(encodings: Sequence[FeatureEncoding], schema: ModelSchema) -> bool:
    return all(
        schema.is_categorical(encoding.attribute)
        and len(encoding.values) == len(encoding.proportions) > 0
        and all(0 <= proportion <= 1 for proportion in encoding.proportions)
        if isinstance(encoding, OneHotEncoding)
        else not schema.is_categorical(encoding.attribute) and encoding.scale > 0
        for encoding in encodings
    )


def iter_input_names(encodings: Sequence[FeatureEncoding], schema: ModelSchema) -> Iterator[str]:
    for encoding in encodings:
        if isinstance(encoding, OneHotEncoding):
            yield from format_category_tests(encoding.attribute, encoding.values, schema)
        else:
            yield encoding.attribute


def split_weights(encodings: Sequence[FeatureEncoding], weights: Sequence[float]) -> Iterator[Sequence[float]]:
    offset = 0
    for encoding in encodings:
        yield weights[offset : (offset := offset + count_inputs([encoding]))]


def compute_mean_weight(encoding: OneHotEncoding, weights: Sequence[float]) -> float:
    return sum(proportion * weight for proportion, weight in zip(encoding.proportions, weights, strict=True))


def compute_centered_terms(
    encodings: Sequence[FeatureEncoding], weights: Sequence[Sequence[float]], features: Sequence[Feature]
) -> Iterator[tuple[int, Floats, Floats]]:
    """Yield, for each encoding, its index in `features`, its mean term, and each row's term minus that mean.

    `weights` and the terms are indexed first by output.
    """
    indices, start = {feature.attribute.name: index for index, feature in enumerate(features)}, 0
    matrix = np.array(weights, np.float64)
    for encoding in encodings:
        block = matrix[:, start : (start := start + count_inputs([encoding]))]
        feature = features[index := indices[encoding.attribute]]
        if isinstance(feature, CategoricalFeature) and isinstance(encoding, OneHotEncoding):
            means = np.array([compute_mean_weight(encoding, row) for row in block.tolist()])
            lookup = np.pad(block - means[:, None], ((0, 0), (0, 1)))
            yield index, means, lookup.take(encode_categories(feature, encoding.values), axis=1)
        elif isinstance(feature, NumericFeature) and isinstance(encoding, ScaledEncoding):
            with np.errstate(over="ignore"):
                deviations = np.nan_to_num(scale_values(feature.values, encoding.mean, encoding.scale))
                terms = (block * deviations).clip(-_MAX_TERM, _MAX_TERM)
            yield index, block[:, 0] * ((encoding.mean - encoding.offset) / encoding.scale), terms


def encode_categories(feature: CategoricalFeature, categories: Sequence[str]) -> Int64s:
    """Return each row's index in `categories`, or `len(categories)` for a missing or unlisted value."""
    indices, other = {category: index for index, category in enumerate(categories)}, len(categories)
    return np.array([*(indices.get(text, other) for text in format_categories(feature)), other])[feature.codes]


def add_input_stage(encodings: Sequence[FeatureEncoding], builder: ScoringQueryBuilder) -> list[Expression]:
    """Add a stage with one column per attribute: its scaled value or its category index."""

    def build_input(encoding: FeatureEncoding) -> Expression:
        value = builder.get_column(encoding.attribute)
        if isinstance(encoding, OneHotEncoding):
            return builder.build_index(value, encoding.values)
        imputed = exp.Coalesce(this=value, expressions=[to_double(encoding.mean)])
        return build_scaling_sql(imputed, to_double(encoding.offset), to_double(encoding.scale))

    return builder.add_stage(list(map(build_input, encodings)))


def build_weighted_terms(
    encodings: Sequence[FeatureEncoding],
    inputs: Sequence[Expression],
    weights: Sequence[float],
    builder: ScoringQueryBuilder,
) -> list[Expression]:
    """Return each attribute's term of the weighted sum."""
    return [
        builder.build_lookup(staged, [*coefficients, compute_mean_weight(encoding, coefficients)])
        if isinstance(encoding, OneHotEncoding)
        else build_product([staged.copy(), to_double(coefficients[0])])
        for encoding, staged, coefficients in zip(encodings, inputs, split_weights(encodings, weights), strict=True)
    ]


@dataclass(frozen=True)
class FeatureContribution:
    """One attribute's contribution to a prediction, with the texts that can describe it."""

    effect: Expression
    """The size of the contribution; 0 for a missing or unseen value."""
    text_index: Expression
    texts: Sequence[str]


def build_numeric_contribution(
    name: str, effect: Expression, value: Expression, mean: float, schema: ModelSchema
) -> FeatureContribution:
    """Describe attribute `name` as high if `value` is above `mean`, else as low; a date is late or early."""
    directions = ("low", "high") if schema.kinds[name] == "number" else ("early", "late")
    is_above = sql("case when $value > $mean then 1 else 0 end", value=value, mean=to_double(mean))
    return FeatureContribution(effect, is_above, [f"{schema.format_attribute(name)} is {word}" for word in directions])


def format_category_tests(name: str, values: Sequence[str], schema: ModelSchema) -> list[str]:
    return [format_condition(Condition(name, values=(value,)), schema) for value in values]


def select_top_contribution(
    contributions: Sequence[FeatureContribution], builder: ScoringQueryBuilder
) -> ReasonLookup | None:
    """Return the reason with the largest effect. It is NULL for a row with no positive effect."""
    if not contributions:
        return None
    effects = builder.add_stage([to_double(0), *(contribution.effect for contribution in contributions)])
    texts: list[str] = []
    indices = [sql("null")]
    for contribution in contributions:
        indices.append(sql("$offset + $index", offset=len(texts), index=contribution.text_index))
        texts += contribution.texts
    return ReasonLookup(build_switch(builder.build_argmax(effects), indices), texts)
