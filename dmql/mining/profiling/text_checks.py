"""Finds placeholders, inconsistent spellings and mixed types in the value counts of a text attribute."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.array_types import Flags, Int64s
from dmql.common.arrays import encode_column, to_arrow, to_numpy, to_string_array
from dmql.common.sql import Expression, sql, to_literal
from dmql.logical.relations import Attribute
from dmql.mining.profiling.findings import MAX_LISTED, Finding, FindingKind, join_words
from dmql.mining.summary.measures import ValueFrequencies

_PLACEHOLDERS = ("", "?", "-", "--", ".", "n/a", "#n/a", "na", "nan", "null", "missing", "unknown", "undefined")
_AMBIGUOUS_PLACEHOLDERS = ("-", "na")
"""Among short codes, these may be a sign or North America."""
_MAX_CODE_LENGTH = 4
_TYPE_PATTERNS = {
    "numbers": r" *[-+]?(\d[\d,]*\.?\d*|\.\d+)([eE][-+]?\d+)? *",
    "dates": r" *(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([ T]\d[\d:.+Z-]*)? *",
}
_MIN_TYPE_FRACTION = 0.9
_MAX_LISTED_VALUES = 20
_MAX_VARIANT_FRACTION = 0.25
_MAX_EXAMPLE_LENGTH = 40


def check_text(attribute: Attribute, frequencies: ValueFrequencies, is_partial: bool) -> Iterator[Finding]:
    """If `is_partial`, conditions use only lists of values, which every source can evaluate."""
    values, counts = frequencies.values, frequencies.counts
    normalized = pc.utf8_lower(pc.utf8_trim_whitespace(values))
    is_placeholder = _find_placeholders(normalized)
    if is_placeholder.any():
        indices = np.flatnonzero(is_placeholder)
        text = f"with {attribute} = {_format_examples(values, counts, indices, 'or')}, which may stand for missing"
        condition = _build_membership(attribute, values, indices)
        yield Finding(FindingKind.PLACEHOLDER, (attribute,), text, condition, int(counts[indices].sum()))
    yield from _check_spelling(attribute, frequencies, normalized, is_placeholder)
    for type_name, pattern in _TYPE_PATTERNS.items():
        is_match = _to_flags(pc.match_substring_regex(values, f"^(?:{pattern})$"))
        indices = np.flatnonzero(~is_match & ~is_placeholder)
        if len(indices) and counts[is_match].sum() >= _MIN_TYPE_FRACTION * counts[~is_placeholder].sum():
            if len(indices) <= _MAX_LISTED_VALUES or is_partial:
                condition = _build_membership(attribute, values, indices)
            else:
                condition = sql("not regexp_full_match($value, $pattern)", value=attribute.sql, pattern=pattern)
                if is_placeholder.any():
                    excluded = _build_membership(attribute, values, np.flatnonzero(is_placeholder))
                    condition = sql("$condition and not $excluded", condition=condition, excluded=excluded)
            text = f"with text among the {type_name} of {attribute}: {_format_examples(values, counts, indices)}"
            yield Finding(FindingKind.MIXED_TYPES, (attribute,), text, condition, int(counts[indices].sum()))


def _find_placeholders(normalized: pa.Array) -> Flags:
    is_placeholder = _to_flags(pc.is_in(normalized, to_string_array(_PLACEHOLDERS)))
    if is_placeholder.any():
        others = normalized.take(to_arrow(np.flatnonzero(~is_placeholder)))
        is_coded = len(others) and pc.max(pc.utf8_length(others)).as_py() <= _MAX_CODE_LENGTH
        if is_coded and not pc.any(pc.utf8_is_digit(others)).as_py():
            is_placeholder &= ~_to_flags(pc.is_in(normalized, to_string_array(_AMBIGUOUS_PLACEHOLDERS)))
    return is_placeholder


def _check_spelling(
    attribute: Attribute, frequencies: ValueFrequencies, normalized: pa.Array, is_placeholder: Flags
) -> Iterator[Finding]:
    """Report the values that differ from a more frequent one only in case or whitespace."""
    values, counts = frequencies.values, frequencies.counts
    if 2 * len(values) > counts.sum() > 2 * _MAX_LISTED_VALUES:
        return  # Mostly unique values are identifiers or prose.
    codes = encode_column(pa.chunked_array([pc.replace_substring_regex(normalized, r"\s+", " ")]), ordered=False).codes
    indices = np.flatnonzero((np.bincount(codes)[codes] > 1) & ~is_placeholder)
    # Among equally frequent spellings, the shortest is the standard.
    groups: dict[int, list[tuple[int, int, str, int]]] = {}
    for index, value in zip(indices.tolist(), values.take(to_arrow(indices)).to_pylist(), strict=True):
        groups.setdefault(codes[index], []).append((-counts[index], len(value), value, index))
    spellings = [sorted(group) for group in groups.values()]
    variants = np.array([index for group in spellings for *_, index in group[1:]], np.int64)
    count = int(counts[variants].sum())
    is_case_sensitive = len(groups) > _MAX_LISTED_VALUES / 2 and count > _MAX_VARIANT_FRACTION * counts.sum()
    if count and not is_case_sensitive:
        standard, variant, *_ = min(spellings, key=lambda group: group[1])
        example = f"{_quote_value(variant[2])} for {_quote_value(standard[2])}"
        text = f"with a variant spelling of {attribute}{', such as' if len(variants) > 1 else ':'} {example}"
        condition = _build_membership(attribute, values, variants)
        yield Finding(FindingKind.INCONSISTENT_SPELLING, (attribute,), text, condition, count)


def _to_flags(values: pa.Array) -> Flags:
    return to_numpy(values.cast(pa.uint8())).view(np.bool_)


def _build_membership(attribute: Attribute, values: pa.Array, indices: Int64s) -> Expression:
    members = list(map(to_literal, sorted(values.take(to_arrow(indices)).to_pylist())))
    return sql(
        "$value = $members" if len(members) == 1 else "$value in ($members)",
        value=attribute.sql,
        members=members if len(members) > 1 else members[0],
    )


def _format_examples(values: pa.Array, counts: Int64s, indices: Int64s, conjunction: str = "and") -> str:
    """Format the most frequent of the values at `indices`."""
    ranked = sorted(zip(-counts[indices], values.take(to_arrow(indices)).to_pylist(), strict=True))
    return join_words(
        [_quote_value(value) if rank <= MAX_LISTED else "" for rank, (_, value) in enumerate(ranked)], conjunction
    )


def _quote_value(value: str) -> str:
    return f"'{value}'" if len(value) <= _MAX_EXAMPLE_LENGTH else f"'{value[: _MAX_EXAMPLE_LENGTH - 1]}…'"
