"""Profiles the values of attributes and detects identifier columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.arrays import to_numpy_view, to_python_values
from dmql.common.sql import Expression, sql, with_alias
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation

PREFIX_ROW_COUNT = 10_000
"""`profile_prefix` reads this many rows."""

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")
_IDENTIFIER_WORDS = frozenset({"id", "key", "code"})
_IDENTIFIER_THRESHOLD = 20
_DISTINCT_COUNT_CAP = 1_000


@dataclass(frozen=True)
class ColumnProfile:
    attribute: Attribute
    row_count: int
    non_null_count: int
    distinct_count: int
    """Above `PREFIX_ROW_COUNT` rows, this is capped at 1,000 for non-identifier numbers and dates."""
    minimum: Any
    maximum: Any
    is_partial: bool = False
    """Whether the statistics cover only a prefix of the rows."""

    @property
    def range_width(self) -> int:
        """The number of integers from `minimum` to `maximum`, or 0 for other types."""
        has_range = self.attribute.type.is_integer and self.non_null_count
        return int(self.maximum) - int(self.minimum) + 1 if has_range else 0

    @property
    def may_be_identifier(self) -> bool:
        """Whether the remaining rows could show it to be an identifier, although the prefix does not."""
        if not self.is_partial or self.is_identifier:
            return False
        is_unique = self.attribute.type.is_integer and self.distinct_count == self.non_null_count
        return is_unique or is_identifier_name(self.attribute.name)

    @property
    def is_identifier(self) -> bool:
        is_named, all_distinct = is_identifier_name(self.attribute.name), 1 < self.distinct_count == self.non_null_count
        if is_named and self.distinct_count > _IDENTIFIER_THRESHOLD:
            return True
        return not self.is_partial and ((is_named and all_distinct) or self._has_identifier_values)

    @property
    def _has_identifier_values(self) -> bool:
        if self.row_count < _IDENTIFIER_THRESHOLD or self.distinct_count < 2:
            return False
        if self.attribute.type.is_integer:
            return self.distinct_count == self.non_null_count and 2 * self.distinct_count >= self.range_width
        is_text = self.attribute.type.is_text or self.attribute.type.name == "UUID"
        return is_text and 2 * self.distinct_count > self.non_null_count


def is_identifier_name(name: str) -> bool:
    return not _IDENTIFIER_WORDS.isdisjoint(split_name(name)[-1:])


def split_name(name: str) -> list[str]:
    """Split `CustomerID`, `customer_id` or `Customer ID` into `customer` and `id`."""
    return [word.lower() for word in _WORD.findall(name)]


def has_at_most_rows(limit: int, rows: Relation, context: Context) -> bool:
    """Bounded: read at most `limit + 1` rows. A remote database counts instead, which is cheaper than a transfer."""
    query = rows.build_query("select count(*) from (select 1 from $rows limit $limit)", limit=limit + 1)
    if context.database.is_remote(rows.to_query()):
        query = rows.build_select(sql("count(*)"))
    return bool(context.fetch_row(query)[0] <= limit)


def fetch_prefix(values: Sequence[Expression], limit: int, rows: Relation, context: Context) -> pa.Table:
    """Bounded: return `values` for the first `limit` rows. Arrow aggregates them faster than SQL plans to."""
    columns = [with_alias(value, f"value_{index}") for index, value in enumerate(values)]
    return context.fetch_table(
        rows.build_query("select $columns from $rows limit $limit", columns=columns, limit=limit)
    )


def to_native_value(attribute: Attribute) -> Expression:
    """Return the raw value of `attribute`, as text unless Arrow hashes and compares its type."""
    dtype = attribute.type
    is_native = dtype.is_number or dtype.is_date or dtype.is_boolean or dtype.name == "VARCHAR"
    return attribute.sql if is_native else sql("cast($value as varchar)", value=attribute.sql)


def profile_prefix(attributes: Sequence[Attribute], rows: Relation, context: Context) -> list[ColumnProfile]:
    """Bounded: profile the first rows in one query. For a larger table, the counts are lower bounds."""
    if not attributes:
        return []
    prefix = fetch_prefix(list(map(to_native_value, attributes)), PREFIX_ROW_COUNT + 1, rows, context)
    return [
        ColumnProfile(attribute, len(column), *_summarize_column(column), is_partial=len(column) > PREFIX_ROW_COUNT)
        for attribute, column in zip(attributes, prefix.columns, strict=True)
    ]


def _summarize_column(column: pa.ChunkedArray) -> tuple[int, int, Any, Any]:
    """Return the non-null count, distinct count, minimum and maximum. NaN and the infinities count as NULL."""
    if pa.types.is_floating(column.type):
        numbers = to_numpy_view(column, np.nan)
        ordered = np.sort(numbers[np.isfinite(numbers)] + 0)
        if not len(ordered):
            return 0, 0, None, None
        return len(ordered), 1 + int(np.count_nonzero(ordered[1:] != ordered[:-1])), ordered.item(0), ordered.item(-1)
    if column.null_count == len(column):
        return 0, 0, None, None
    distinct = column.unique()
    minimum, maximum = to_python_values(pc.min_max(distinct).values())
    return len(column) - column.null_count, len(distinct) - distinct.null_count, minimum, maximum


def profile_attributes(attributes: Sequence[Attribute], rows: Relation, context: Context) -> list[ColumnProfile]:
    """Scan all rows to profile `attributes`."""
    return complete_profiles(profile_prefix(attributes, rows, context), rows, context)


def complete_profiles(partials: Sequence[ColumnProfile], rows: Relation, context: Context) -> list[ColumnProfile]:
    """Scan all rows to complete `partials`. Count distinct numbers and dates, which is slow, only if needed."""
    if not any(partial.is_partial for partial in partials):
        return list(partials)
    values = [partial.attribute.value for partial in partials]
    row_count, stats = _fetch_aggregates(("count($value)", "min($value)", "max($value)"), values, rows, context)
    profiles = [
        ColumnProfile(partial.attribute, row_count, non_null_count, _DISTINCT_COUNT_CAP, minimum, maximum)
        for partial, (non_null_count, minimum, maximum) in zip(partials, stats, strict=True)
    ]
    is_local = not context.database.is_remote(rows.to_query())
    pairs = enumerate(zip(partials, profiles, strict=True))
    counts = {index: count for index, pair in pairs if (count := _build_distinct_count(*pair, is_local))}
    distinct_counts = context.fetch_row(rows.build_select(*counts.values())) if counts else ()
    for index, distinct in zip(counts, distinct_counts, strict=True):
        exact = replace(profiles[index], distinct_count=distinct or 0)
        if exact.distinct_count < _DISTINCT_COUNT_CAP or not _is_continuous(exact) or exact._has_identifier_values:
            profiles[index] = exact
    return profiles


def profile_raw_columns(rows: Relation, context: Context) -> list[ColumnProfile]:
    """Scan all rows for the exact profile of every column. NaN counts as a value, and the extremes are text."""
    database, query, distinct = context.database, rows.to_query(), "count(distinct $value)"
    is_small = not database.is_remote(query) and has_at_most_rows(PREFIX_ROW_COUNT, rows, context)
    if is_small and not any(column.type.is_nested for column in rows.columns) and not database.can_use_collation(query):
        distinct = "coalesce(list_unique(list($value)), 0)"  # This is faster than a grouping for each column.
    templates = ("count($value)", distinct, "cast(min($value) as text)", "cast(max($value) as text)")
    row_count, stats = _fetch_aggregates(templates, [column.sql for column in rows.attributes], rows, context)
    return [ColumnProfile(column, row_count, *values) for column, values in zip(rows.attributes, stats, strict=True)]


def _fetch_aggregates(
    templates: Sequence[str], values: Sequence[Expression], rows: Relation, context: Context
) -> tuple[int, list[list[Any]]]:
    """Return the row count and, for each of `values`, the result of each aggregate in `templates`."""
    aggregates = [sql(template, value=value) for template in templates for value in values]
    row_count, *results = context.fetch_row(rows.build_select(sql("count(*)"), *aggregates))
    return row_count, [results[index :: len(values)] for index in range(len(values))]


def _build_distinct_count(prefix: ColumnProfile, full: ColumnProfile, is_local: bool) -> Expression | None:
    """Return an expression that counts distinct values, or None if `prefix` is sufficient."""
    value, width = prefix.attribute.value, full.range_width
    needs_count = prefix.distinct_count < _DISTINCT_COUNT_CAP or prefix.distinct_count == prefix.non_null_count
    if needs_count and 0 < width <= 2 * full.non_null_count:
        query = "bit_count(bitstring_agg(cast($value - $minimum as bigint), cast(0 as bigint), cast($span as bigint)))"
        if is_local and full.attribute.type.name in ("INTEGER", "BIGINT") and width < 10**9:
            return sql(query, value=value, minimum=int(full.minimum), span=width)
    elif prefix.distinct_count >= _DISTINCT_COUNT_CAP and _is_continuous(prefix):
        return None
    return sql("count(distinct $value)", value=value)


def _is_continuous(profile: ColumnProfile) -> bool:
    return profile.attribute.type.is_number or profile.attribute.type.is_date
