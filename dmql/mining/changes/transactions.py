"""Tests causes again with transactions as the independent units, since the lines of one order vary together."""

from collections.abc import Sequence

import numpy as np

from dmql.common.array_types import Flags, Floats
from dmql.common.arrays import to_numpy
from dmql.common.sql import sql
from dmql.context import Context
from dmql.logical.relations import Attribute
from dmql.mining.changes import effects
from dmql.mining.changes.cuboids import sum_by_index
from dmql.mining.changes.descriptors import bind_segment_index
from dmql.mining.changes.measures import ROWS, SplitMeasure
from dmql.mining.changes.sides import Sides, fetch_moments
from dmql.mining.subgroups.conditions import Descriptor, assign_bins
from dmql.statistics.column_profiles import is_identifier_name, split_name

_MIN_TRANSACTIONS, _MAX_TRANSACTIONS = 20, 500_000
_MIN_MEAN_ROWS = 1.2
_MAX_SHARED_FRACTION = 0.02
_MIN_CHI_SQUARE = 6
"""A segment of n equal transactions that appears or vanishes has a chi-square of about n."""
_NUMBER_WORDS = frozenset({"no", "nr", "num", "number"})


def mark_supported_segments(
    sides: Sides, measure: SplitMeasure, descriptions: Sequence[str], context: Context
) -> Flags:
    """Mark each segment that differs from the rows outside it and all earlier ones by more than a few transactions.

    The transaction key is the finest identifier whose values repeat, each on one side. Without one, all are marked.
    """
    is_supported = np.ones(len(descriptions), np.bool_)
    for key in _list_repeating_identifiers(sides, context):
        segment_index = bind_segment_index(descriptions, sides.pooled_rows, context)
        groups = fetch_moments(sides, measure, [segment_index, key.value], context)
        transactions, values = assign_bins(Descriptor(key, key.value), groups.keys[1])
        remainder = sum_by_index(groups.moments, transactions, len(values) + 1)
        if groups.keys[1].null_count or remainder[ROWS].all(axis=0).mean() > _MAX_SHARED_FRACTION:
            continue
        for index in range(len(descriptions)):
            is_member = to_numpy(groups.keys[0]) == index
            segment = sum_by_index(groups.moments[..., is_member], transactions[is_member], len(values) + 1)
            is_supported[index] = _is_significant(segment, remainder)
            remainder -= segment
        if not is_supported.all():
            context.add_note(f"omitted as noise: segments whose change comes from a few values of {key.name}")
        break
    return is_supported


def _list_repeating_identifiers(sides: Sides, context: Context) -> list[Attribute]:
    """Return the identifiers with several rows for each value, by descending number of values."""
    identifiers = [
        attribute
        for attribute in sides.pooled_rows.attributes
        if is_identifier_name(attribute.name) or not _NUMBER_WORDS.isdisjoint(split_name(attribute.name)[-1:])
        if attribute.type.is_number or attribute.type.is_text or attribute.type.name == "UUID"
        if all(rows.get_attribute(attribute.name) for rows in sides.rows)
    ]
    if not identifiers:
        return []
    counts = [sql("count(distinct $key)", key=attribute.value) for attribute in identifiers]
    table = np.array([context.fetch_rows(rows.build_select(sql("count(*)"), *counts))[0] for rows in sides.rows])
    row_count, value_counts = table[:, 0].sum(), table[:, 1:].sum(axis=0)
    max_count = min(_MAX_TRANSACTIONS, row_count / _MIN_MEAN_ROWS)
    is_repeating = (value_counts >= _MIN_TRANSACTIONS) & (value_counts <= max_count)
    return [identifiers[index] for index in np.argsort(-value_counts, kind="stable") if is_repeating[index]]


def _is_significant(segment: Floats, population: Floats) -> bool:
    """Compare the unexpected difference with its jackknife variance. The last axis has one entry per transaction."""
    segment_total, population_total = (moments.sum(axis=-1, keepdims=True) for moments in (segment, population))
    estimate = effects.compute_unexpected_differences(segment_total, population_total)
    replicates = effects.compute_unexpected_differences(segment_total - segment, population_total - population)
    return bool(estimate[0] ** 2 > _MIN_CHI_SQUARE * np.nansum((replicates - estimate) ** 2))
