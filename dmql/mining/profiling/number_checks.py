"""Finds placeholders, unexpected negative values and long tails in the value counts of a number or a date."""

import re
from collections.abc import Iterator
from datetime import date
from decimal import Decimal

import numpy as np

from dmql.common.array_types import Floats, Int64s
from dmql.common.sql import Expression, make_and, sql
from dmql.logical.relations import Attribute
from dmql.mining.profiling.findings import Finding, FindingKind
from dmql.mining.summary.measures import ValueFrequencies
from dmql.mining.value_text import format_rounded
from dmql.statistics.column_profiles import is_identifier_name, split_name

_MIN_DISTINCT = 10
"""With fewer values, a number is a code, in which a gap or a tail means nothing."""
_NINES = re.compile(r"-9|-?99+(\.9+)?")
_ISOLATION_RANGES = 3
_ZERO_GAP_STEPS, _LOWEST_VALUES = 5, 20
_MAX_NEGATIVE_FRACTION, _MAX_UNSTANDARDIZED_FRACTION = 0.05, 0.25
_TAIL_MEDIANS, _MIN_TAIL_SUM, _MIN_TAIL_ROWS = 10, 0.3, 100
_PLACEHOLDER_DATES = {
    (day - date(1970, 1, 1)).days: day
    for day in map(date.fromisoformat, "0001-01-01 1753-01-01 1899-12-30 1900-01-01 1970-01-01 9999-12-31".split())
}
_MIN_DATE_GAP_DAYS = 365
_NON_NEGATIVE_WORDS = frozenset("age quantity qty price weight height length width duration distance salary".split())
_SIGNED_WORDS = frozenset(
    "balance change delta diff difference error growth lat latitude lng lon longitude margin net offset profit "
    "residual return score temp temperature z".split()
)
_ADDITIVE_WORDS = frozenset(
    "amount area balance bonus charge charges cost count debt discount fee fees frequency gain income loss num paid "
    "payment porch quantity rain revenue sales sf spend spent sqft tax tip total".split()
)
"""For these, 0 means none."""


def check_numbers(attribute: Attribute, frequencies: ValueFrequencies, has_non_finite: bool) -> Iterator[Finding]:
    """Yield findings without counts: SQL counts their conditions, since it compares each type in its own way."""
    numbers, counts, words = frequencies.numbers, frequencies.counts, set(split_name(attribute.name))
    assert numbers is not None
    # A negative value or a tail excludes infinities and placeholders.
    exclusions = [sql("isfinite($value)", value=attribute.sql)] if has_non_finite else []
    lower_exclusions, upper_exclusions = list(exclusions), list(exclusions)
    if attribute.type.name == "FLOAT" and len(numbers):
        # In single precision, 999.9 is 999.90002.
        numbers = numbers.copy()
        numbers[[0, -1]] = [float(str(np.float32(number))) for number in numbers[[0, -1]]]
    for index, rest, excluded in ((0, slice(1, None), lower_exclusions), (-1, slice(-1), upper_exclusions)):
        if len(numbers) > 3 and _is_placeholder(numbers[index], counts[index], numbers[rest], counts[rest], words):
            value, numbers, counts = float(numbers[index]), numbers[rest], counts[rest]
            excluded.append(_compare_number(attribute, "<>", value))
            text = f"with {attribute} = {value:.15g}, which may stand for missing"
            evidence = f"the others are from {format_rounded(numbers[0])} to {format_rounded(numbers[-1])}"
            condition = _compare_number(attribute, "=", value)
            yield Finding(FindingKind.PLACEHOLDER, (attribute,), text, condition, evidence=evidence)
    if not len(numbers) or is_identifier_name(attribute.name):
        return
    if _has_unexpected_negatives(numbers, counts, words):
        condition = make_and([_compare_number(attribute, "<", 0), *lower_exclusions])
        text, evidence = f"with a negative {attribute}", f"the lowest is {format_rounded(numbers[0])}"
        yield Finding(FindingKind.NEGATIVE_VALUES, (attribute,), text, condition, evidence=evidence)
    if threshold := _find_tail_threshold(numbers, counts):
        condition = make_and([_compare_number(attribute, ">", threshold), *upper_exclusions])
        text = f"with {attribute} over {format_rounded(threshold)}, in a long tail"
        median, maximum = map(format_rounded, (_find_quantile(numbers, counts, 0.5), numbers[-1]))
        yield Finding(FindingKind.SKEW, (attribute,), text, condition, evidence=f"median {median}, maximum {maximum}")


def check_dates(attribute: Attribute, frequencies: ValueFrequencies) -> Iterator[Finding]:
    days = frequencies.numbers
    assert days is not None
    for index, neighbor in ((0, 1), (-1, -2)) if len(days) > 2 else ():
        day = _PLACEHOLDER_DATES.get(days[index])
        min_gap = max(_MIN_DATE_GAP_DAYS, 10 * (days[-2] - days[1]) / len(days))
        if day and abs(days[index] - days[neighbor]) > min_gap:
            value = f"{day} 00:00:00+00" if "ZONE" in attribute.type.name else str(day)
            text, count = f"with {attribute} = {day}, which may stand for missing", int(frequencies.counts[index])
            yield Finding(
                FindingKind.PLACEHOLDER, (attribute,), text, sql("$x = $day", x=attribute.sql, day=value), count
            )


def _is_placeholder(value: float, count: int, others: Floats, other_counts: Int64s, words: set[str]) -> bool:
    """Return whether `value`, which is below or above all `others`, probably stands for a missing value."""
    gap, extent = max(others[0] - value, value - others[-1]), others[-1] - others[0]
    is_varied, is_only_negative = len(others) >= _MIN_DISTINCT, value < 0 <= others[0]
    if _NINES.fullmatch(f"{value:.15g}"):
        return bool(gap > _ISOLATION_RANGES * extent or (count > 1 and (is_only_negative or gap > extent / 2)))
    if not is_varied or count < 2:
        return False
    if value == 0 < others[0]:
        # Most rows at zero, or a quantity that adds up, suggest that zero is a real value.
        is_plausible = count > other_counts.sum() or not words.isdisjoint(_ADDITIVE_WORDS)
        return not is_plausible and gap >= _ZERO_GAP_STEPS * np.median(np.diff(others[:_LOWEST_VALUES]))
    if value == -1:
        return bool(
            is_only_negative and words.isdisjoint(_SIGNED_WORDS) and (others[0] > 0 or count > 3 * other_counts[0])
        )
    is_isolated = gap > _ISOLATION_RANGES * extent or (is_only_negative and gap > 2 * (others[1] - others[0]))
    return bool(value % 100 == 0 and abs(value) < 1e15 and is_isolated)


def _has_unexpected_negatives(numbers: Floats, counts: Int64s, words: set[str]) -> bool:
    """Return whether the name rules out negative values, or they are rare and too large to be a lower tail."""
    zero, positive = np.searchsorted(numbers, 0), np.searchsorted(numbers, 0, side="right")
    if not zero or positive == len(numbers) or not words.isdisjoint(_SIGNED_WORDS):
        return False
    fraction = counts[:zero].sum() / counts.sum()
    if not words.isdisjoint(_NON_NEGATIVE_WORDS):
        return bool(fraction <= _MAX_UNSTANDARDIZED_FRACTION)
    if fraction > _MAX_NEGATIVE_FRACTION or len(numbers) < _MIN_DISTINCT:
        return False
    magnitude = -_find_quantile(numbers[:zero], counts[:zero], 0.5)
    return magnitude > _find_quantile(numbers[positive:], counts[positive:], 0.25)


def _find_tail_threshold(numbers: Floats, counts: Int64s) -> float | None:
    """Return a round multiple of the positive values' median, if the values above it hold much of their sum."""
    if counts[: np.searchsorted(numbers, 0)].sum() > _MAX_NEGATIVE_FRACTION * counts.sum():
        return None
    positive = np.searchsorted(numbers, 0, side="right")
    numbers, counts = numbers[positive:], counts[positive:]
    if len(numbers) < _MIN_DISTINCT or counts.sum() < _MIN_TAIL_ROWS:
        return None
    threshold = float(f"{_TAIL_MEDIANS * _find_quantile(numbers, counts, 0.5):.0e}")
    if (start := np.searchsorted(numbers, threshold, side="right")) == len(numbers):
        return None
    terms = numbers / numbers[-1] * counts
    return threshold if terms[start:].sum() >= _MIN_TAIL_SUM * terms.sum() else None


def _find_quantile(numbers: Floats, counts: Int64s, fraction: float) -> float:
    cumulative = np.cumsum(counts)
    return float(numbers[np.searchsorted(cumulative, fraction * cumulative[-1])])


def _compare_number(attribute: Attribute, operator: str, number: float) -> Expression:
    """Compare `attribute` with the shortest literal for `number`, which SQL converts to the attribute's type."""
    text = f"{number + 0.0:.15g}"
    return sql(f"$value {operator} $number", value=attribute.sql, number=Decimal(text) if "e" not in text else number)
