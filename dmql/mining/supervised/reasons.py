"""Explains each predicted row by its attributes' contributions, as text and as columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.array_types import Flags, Floats, Int64s
from dmql.common.arrays import to_arrow, to_numpy, to_string_array
from dmql.common.thread_pool import ThreadPool
from dmql.mining.supervised import estimator
from dmql.mining.supervised.contributions import compute_log_odds_terms
from dmql.mining.supervised.estimator import FittedModel, ModelSchema
from dmql.mining.supervised.row_sample import take_feature_rows
from dmql.mining.supervised.rule_conditions import Condition, format_condition
from dmql.preprocessing.encoding import format_categories
from dmql.preprocessing.feature_matrix import CategoricalFeature, Feature, format_epoch_days
from dmql.preprocessing.text_features import format_document_tests

_REASON_TERMS = 3
_BLOCK_CELLS = 2_000_000
_MIN_RELATIVE_TERM = 1e-9
"""A smaller term, relative to the base and the largest term, is a rounding error."""


class RowExplanations(NamedTuple):
    reasons: pa.ChunkedArray
    """Empty if the model has rule reasons."""
    columns: list[pa.ChunkedArray]
    """The base, then the contribution of each feature, if they were requested."""


def count_block_rows(feature_count: int, schema: ModelSchema) -> int:
    """Return how many rows' contributions to compute at one time."""
    return max(100, _BLOCK_CELLS // max(feature_count, 1) // max(len(schema.classes), 1))


def explain_rows(
    model: FittedModel,
    schema: ModelSchema,
    features: Sequence[Feature],
    rows: Int64s,
    class_indices: Int64s | None,
    pool: ThreadPool,
    *,
    has_columns: bool,
) -> RowExplanations:
    """Explain the predicted number for each of `rows`, or the log odds of its entry in `class_indices`."""
    reasons, blocks, size = [], [], count_block_rows(len(features), schema)
    for start in range(0, len(rows), size):
        pool.check_cancelled()
        matrix = take_feature_rows(features, rows[start : start + size])
        contributions = estimator.compute_contributions(model, matrix, schema, pool)
        shown: Sequence[Feature] = matrix.features
        if class_indices is None:
            base, terms = np.full(matrix.num_rows, contributions.base[0]), contributions.values[0]
        else:
            base, terms = compute_log_odds_terms(contributions, class_indices[start : start + size])
            shown = estimator.select_reason_values(model, shown, class_indices[start : start + size])
        if not estimator.has_rule_reasons(model):
            reasons.append(_format_reasons(shown, base, terms, schema))
        if has_columns:
            blocks.append([to_arrow(values + 0.0) for values in (base, *terms)])
    column_count = (len(features) + 1) * has_columns
    columns = [pa.chunked_array([block[index] for block in blocks], pa.float64()) for index in range(column_count)]
    return RowExplanations(pa.chunked_array(reasons, pa.string()), columns)


def _format_reasons(features: Sequence[Feature], base: Floats, terms: Floats, schema: ModelSchema) -> pa.Array:
    """Return texts such as `tenure = 2 (+0.81), plan = 'basic' (-0.3)`, or NULL for a row with no contribution."""
    if not features:
        return pa.nulls(len(base), pa.string())
    magnitudes, rows = np.nan_to_num(np.abs(terms.T, order="C"), copy=False), np.arange(len(base))
    minimum = _MIN_RELATIVE_TERM * np.maximum(np.abs(base), magnitudes.max(axis=1))
    separator, opening, empty = to_string_array([", ", " (", ""])
    parts = []
    for rank in range(min(_REASON_TERMS, len(features))):
        largest = magnitudes.argmax(axis=1)
        is_shown, magnitudes[rows, largest] = magnitudes[rows, largest] > minimum, 0
        conditions, sizes = _format_values(features, largest, schema), _format_terms(terms[largest, rows], is_shown)
        part = pc.binary_join_element_wise(*[separator][:rank], conditions, opening, sizes, empty)
        parts.append(part.fill_null(empty) if rank else part)
    return pc.binary_join_element_wise(*parts, empty)


def _format_values(features: Sequence[Feature], selected: Int64s, schema: ModelSchema) -> pa.Array:
    """Return, for each row, the value of the feature at its index in `selected`, as a condition."""
    texts, indices, offset = [], np.empty(len(selected), np.int64), 0
    for index in np.flatnonzero(np.bincount(selected)).tolist():
        feature, rows = features[index], np.flatnonzero(selected == index)
        name, kind = feature.attribute.name, schema.kinds[feature.attribute.name]
        missing = to_string_array([format_condition(Condition(name, values=()), schema)])
        if isinstance(feature, CategoricalFeature):
            distinct, codes = np.unique(feature.codes[rows].clip(0), return_inverse=True)
            if kind == "terms" and len(feature.values):
                labels = format_document_tests(feature.values.take(to_arrow(distinct)), schema.format_attribute(name))
            else:
                categories = format_categories(feature) or ("",)
                conditions = (Condition(name, values=(categories[code],)) for code in distinct)
                labels = to_string_array([format_condition(condition, schema) for condition in conditions])
        else:
            distinct, codes = _encode_numbers(np.nan_to_num(feature.values[rows]))
            quote = "'" * (kind != "number")
            prefix, suffix, empty = to_string_array([f"{schema.format_attribute(name)} = {quote}", quote, ""])
            labels = pc.binary_join_element_wise(prefix, format_numbers(distinct, kind), suffix, empty)
        indices[rows] = offset + np.where(feature.compute_missing_mask()[rows], len(labels), codes)
        texts += [labels, missing]
        offset += len(labels) + 1
    return pa.concat_arrays(texts).take(to_arrow(indices))


def _format_terms(terms: Floats, is_shown: Flags) -> pa.Array:
    distinct, codes = _encode_numbers(_round_significant(terms, 3))
    return to_string_array([f"{term:+,.12g})" for term in distinct.tolist()]).take(to_arrow(codes, is_shown))


def format_numbers(values: Floats, kind: str) -> pa.Array:
    """Format the values of an attribute of `kind`. A fraction is rounded to 6 digits."""
    if kind != "number":
        return to_string_array([_format_date(days, kind) for days in values.tolist()])
    is_whole = (np.abs(values) >= 1e5) & (np.abs(values) < 1e15)
    integers = to_arrow(np.where(is_whole, values, 0).round().astype(np.int64), is_whole).cast(pa.string())
    return pc.coalesce(integers, to_arrow(_round_significant(values, 6) + 0.0).cast(pa.string()))


def _format_date(days: float, kind: str) -> str:
    try:
        return format_epoch_days(days, with_time=kind != "date", has_timezone=kind == "zoned")
    except OverflowError:
        return f"day {days:.0f} from 1970"


def _round_significant(values: Floats, digits: int) -> Floats:
    exponents = digits - 1 - np.floor(np.log10(np.abs(values).clip(1e-300, 1e300)))
    # Only a positive power of 10 is exact.
    multipliers, divisors = 10 ** exponents.clip(0), 10 ** (-exponents).clip(0)
    return np.asarray((values * multipliers / divisors).round() * divisors / multipliers)


def _encode_numbers(values: Floats) -> tuple[Floats, Int64s]:
    """Return the distinct `values` and the index of each value among them. Hashing is faster than `np.unique`."""
    encoded = to_arrow(values).dictionary_encode()
    return to_numpy(encoded.dictionary), to_numpy(encoded.indices)
