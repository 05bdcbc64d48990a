"""Summarizes each attribute from its value counts, and finds keys, constants and missing values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np

from dmql.common.arrays import to_arrow
from dmql.common.sql import Expression, make_or, sql, to_literal
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation
from dmql.mining.profiling.counting import count_finding_rows
from dmql.mining.profiling.findings import Finding, FindingKind, join_words
from dmql.mining.profiling.number_checks import check_dates, check_numbers
from dmql.mining.profiling.text_checks import check_text
from dmql.mining.summary.histograms import GroupHistograms, compute_group_histograms
from dmql.mining.summary.measures import ValueFrequencies
from dmql.statistics.column_profiles import ColumnProfile, is_identifier_name

_MIN_KEY_ROWS = 20
_NEAR_KEY_FRACTION, _MAX_REPEATED_KEYS = 0.99, 1_000
_RARELY_MISSING_FRACTION = 0.01
_MAX_CONDITION_TERMS = 50


@dataclass(frozen=True)
class ColumnSummary:
    profile: ColumnProfile
    """Its counts cover all rows, even if the other fields come from a prefix."""
    minority_count: int
    """The number of rows without the most frequent value, where missing counts as a value."""
    collision_rate: float
    """The probability that two rows, drawn with replacement, have the same value."""
    has_non_finite: bool
    findings: tuple[Finding, ...]
    histograms: GroupHistograms

    @property
    def attribute(self) -> Attribute:
        return self.profile.attribute

    @property
    def missing_count(self) -> int:
        return self.profile.row_count - self.profile.non_null_count

    @property
    def group_count(self) -> int:
        """The number of distinct values, where missing counts as a value."""
        return self.profile.distinct_count + bool(self.missing_count)


def summarize_column(
    attribute: Attribute,
    frequencies: ValueFrequencies,
    row_count: int,
    stored_count: int | None,
    complete: ColumnProfile | None,
) -> ColumnSummary:
    """`stored_count` is the number of values including NaN and the infinities, for a type that has those.

    `complete` is the profile of all `row_count` rows if `frequencies` cover only a prefix, else None.
    """
    counts, numbers, dtype = frequencies.counts, frequencies.numbers, attribute.type
    extremes = (None, None) if numbers is None or not len(numbers) else (numbers[0], numbers[-1])
    profile = complete or ColumnProfile(attribute, row_count, int(counts.sum()), len(counts), *extremes)
    missing_count, findings = row_count - profile.non_null_count, list[Finding]()
    has_non_finite = (stored_count or 0) > profile.non_null_count
    if dtype.is_number:
        with np.errstate(over="ignore"):
            findings += check_numbers(attribute, frequencies, has_non_finite)
    elif dtype.is_date:
        findings += check_dates(attribute, frequencies)
    elif dtype.is_text:
        findings += check_text(attribute, frequencies, complete is not None)
    if complete:
        findings = [replace(finding, count=None, evidence="") for finding in findings]
    findings += _check_key(profile, None if complete else frequencies)
    histograms = compute_group_histograms(frequencies) if dtype.is_number and len(counts) and not complete else {}
    minority_count = row_count - max(missing_count, int(counts.max(initial=0)))
    # A prefix would overestimate the rate of an attribute with many values.
    squares = profile.non_null_count**2 / profile.distinct_count if complete else np.square(counts, dtype=float).sum()
    collision_rate = (squares + missing_count**2) / row_count**2
    return ColumnSummary(profile, minority_count, collision_rate, has_non_finite, tuple(findings), histograms)


def _check_key(profile: ColumnProfile, frequencies: ValueFrequencies | None) -> Iterator[Finding]:
    """Report an identifier or a time that is unique, or almost. A measurement is unique only by chance."""
    attribute, row_count = profile.attribute, profile.row_count
    is_time = attribute.type.is_date and row_count >= _MIN_KEY_ROWS
    if profile.distinct_count == row_count and (profile.is_identifier or is_time):
        yield Finding(FindingKind.KEY, (attribute,), f"{attribute} is a key: each row has a different value")
    elif is_identifier_name(attribute.name) and _NEAR_KEY_FRACTION * row_count <= profile.distinct_count:
        repeat_count = profile.non_null_count - profile.distinct_count
        if not repeat_count:
            return
        text = f"with a repeated {attribute}, which is otherwise a key"
        if frequencies and repeat_count <= _MAX_REPEATED_KEYS and not attribute.type.is_date:
            indices = np.flatnonzero(frequencies.counts > 1)
            values = list(map(to_literal, sorted(frequencies.values.take(to_arrow(indices)).to_pylist())))
            condition = sql("$value in ($values)", value=attribute.sql, values=values)
            yield Finding(FindingKind.KEY, (attribute,), text, condition, int(frequencies.counts[indices].sum()))
        else:
            text = f"{attribute} is almost a key: {profile.distinct_count:,} values in {row_count:,} rows"
            yield Finding(FindingKind.KEY, (attribute,), text)


def find_constants(columns: Sequence[ColumnSummary]) -> Iterator[Finding]:
    constants = [column for column in columns if column.profile.non_null_count > 1 == column.group_count]
    if attributes := tuple(column.attribute for column in constants):
        text = f"{join_words(attributes)} {'has' if len(attributes) == 1 else 'each have'} the same value in every row"
        yield Finding(FindingKind.CONSTANT, attributes, text)


def find_missing_values(columns: Sequence[ColumnSummary], rows: Relation, context: Context) -> Iterator[Finding]:
    """Report together the attributes that are missing in the same rows, and those that are rarely missing."""
    groups: dict[int, list[ColumnSummary]] = {}
    for column in columns:
        if count := column.missing_count:
            is_rare = count < _RARELY_MISSING_FRACTION * column.profile.row_count
            groups.setdefault(0 if is_rare else count, []).append(column)
    batches = [
        (count, batch)
        for count, group in groups.items()
        for batch in batched(group, _MAX_CONDITION_TERMS, strict=False)
    ]
    findings = count_finding_rows([_build_missing_finding(batch) for _, batch in batches], rows, context)
    for (count, batch), finding in zip(batches, findings, strict=True):
        yield from [finding] if count in (0, finding.count) else (_build_missing_finding([item]) for item in batch)


def _build_missing_finding(columns: Sequence[ColumnSummary]) -> Finding:
    attributes = tuple(column.attribute for column in columns)
    condition, text = make_or(map(_build_missing_test, columns)), f"with no {join_words(attributes, 'or')}"
    return Finding(FindingKind.MISSING, attributes, text, condition, None if columns[1:] else columns[0].missing_count)


def build_present_value(attribute: Attribute) -> Expression:
    """Return the value of `attribute`, or NULL for NaN and the infinities, which count as missing."""
    if attribute.type.is_date:
        return sql("case when isfinite($value) then $value end", value=attribute.sql)
    return attribute.value


def _build_missing_test(column: ColumnSummary) -> Expression:
    template = "$value is null or not isfinite($value)" if column.has_non_finite else "$value is null"
    return sql(template, value=column.attribute.sql)
