"""Runs the checks of `profile`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import batched

from dmql.common.result_table import ResultTable
from dmql.common.sql import sql
from dmql.common.text import format_count, format_names
from dmql.context import Context
from dmql.logical.plan import MiningNode
from dmql.logical.relations import Attribute, Relation
from dmql.mining.correlations.result import build_correlation_table
from dmql.mining.drill_through.sources import describe_finding_rows
from dmql.mining.profiling import column_checks, table_checks
from dmql.mining.profiling.column_checks import ColumnSummary, build_present_value, summarize_column
from dmql.mining.profiling.counting import count_finding_rows, fetch_counts
from dmql.mining.profiling.prefix import Prefix, find_shifted_attributes
from dmql.mining.profiling.result import CORRELATIONS, build_finding_table
from dmql.mining.summary.histograms import HISTOGRAMS, build_histogram_table
from dmql.mining.summary.measures import ValueFrequencies
from dmql.mining.summary.operators import map_value_frequencies
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator, Query
from dmql.physical.row_limit import find_row_limit
from dmql.statistics.column_profiles import PREFIX_ROW_COUNT, ColumnProfile, is_identifier_name

_LOCAL_PREFIX_ROWS = 100_000
_MAX_TRANSFERRED_VALUES = 1_000_000
_MAX_STORED_PAIRS = 1_000
_MAX_LISTED_NAMES = 8


@dataclass(frozen=True)
class MineProfile(MiningNode):
    """Emits the findings on `attributes`."""

    attributes: tuple[Attribute, ...]


@dataclass(frozen=True)
class RunChecks(Operator[ResultTable]):
    """Counts the rows, then each attribute's values, on which the remaining queries depend."""

    node: MineProfile
    row_count: Query
    backend: Backend = field(repr=False)

    def execute(self, context: Context) -> ResultTable:
        rows, attributes, is_local = self.node.input, self.node.attributes, self.backend is Backend.LOCAL
        row_count = self.row_count.run(context).column(0)[0].as_py()
        context.notes.insert(
            0, f"{format_count(row_count, 'row')} and {format_count(len(attributes), 'attribute')} read"
        )
        if not row_count:
            return build_finding_table([], row_count)
        limit = _LOCAL_PREFIX_ROWS if is_local else PREFIX_ROW_COUNT
        prefix = rows if row_count <= limit else Prefix(rows, limit)
        sample = rows if is_local else prefix
        shifted = find_shifted_attributes(attributes, sample, context) if isinstance(sample, Prefix) else set()
        columns = _summarize_columns(attributes, rows, sample, shifted, row_count, context)
        nested = [attribute for attribute in self.node.spec.attributes if attribute.type.is_nested]
        correlations, pairs = table_checks.find_correlations(columns, rows, sample, shifted, context)
        duplicates = list(table_checks.find_duplicate_rows(columns, nested, rows, is_local, context))
        distinct_count = row_count - sum(finding.count or 0 for finding in duplicates)
        findings = [
            *(finding for column in columns for finding in column.findings),
            *column_checks.find_missing_values(columns, rows, context),
            *column_checks.find_constants(columns),
            *duplicates,
            *table_checks.find_determinants(columns, distinct_count, rows, prefix, context),
            *correlations,
        ]
        findings = [finding for finding in count_finding_rows(findings, rows, context) if finding.count != 0]
        table = build_finding_table(findings, row_count)
        side_tables, view_names = {}, list(table.view_names)
        if histograms := {column.attribute.name: column.histograms for column in columns if column.histograms}:
            side_tables[HISTOGRAMS] = build_histogram_table(histograms)
            view_names.append("histogram")
        if len(pairs.values):
            names = [attribute.name for attribute in attributes]
            side_tables[CORRELATIONS] = build_correlation_table([pairs], names, _MAX_STORED_PAIRS)
            view_names.append("heatmap")
        if not findings:
            context.add_note("`summarize` gives each attribute's statistics")
        return replace(
            table, side_tables=side_tables, view_names=tuple(view_names), row_source=describe_finding_rows(rows)
        )


def _summarize_columns(
    attributes: Sequence[Attribute],
    rows: Relation,
    prefix: Relation,
    shifted: set[Attribute],
    row_count: int,
    context: Context,
) -> list[ColumnSummary]:
    """Count the values in `rows`, or in `prefix` for an attribute that has too many to transfer.

    `prefix` does not represent the `shifted` attributes, so more of their values are transferred.
    """
    unbounded = [attribute for attribute in attributes if attribute.type.is_float or attribute.type.is_date]
    aggregates = [sql("count($value)", value=attribute.sql) for attribute in unbounded]
    stored_counts = dict(zip(unbounded, fetch_counts(aggregates, rows, context), strict=True))
    profiles: dict[Attribute, ColumnProfile] = {}
    if prefix is not rows:
        # NULL takes a row too.
        max_values = min(_MAX_TRANSFERRED_VALUES, (find_row_limit(rows, context) or sys.maxsize) - 1)
        templates = ("count($value)", "count(distinct $value)")
        aggregates = [sql(text, value=build_present_value(value)) for value in attributes for text in templates]
        for attribute, counts in zip(
            attributes, batched(fetch_counts(aggregates, rows, context), 2, strict=True), strict=True
        ):
            needs_all_values = attribute in shifted and not is_identifier_name(attribute.name)
            if counts[1] > (max_values if needs_all_values else PREFIX_ROW_COUNT):
                extremes = [sql(text, value=attribute.sql) for text in ("min($value)", "max($value)")]
                bounds = fetch_counts(extremes, rows, context) if attribute.type.is_integer else (None, None)
                profiles[attribute] = ColumnProfile(attribute, row_count, counts[0], counts[1], bounds[0], bounds[1])

    def summarize_frequencies(attribute: Attribute, frequencies: ValueFrequencies) -> ColumnSummary:
        return summarize_column(
            attribute, frequencies, row_count, stored_counts.get(attribute), profiles.get(attribute)
        )

    complete = [attribute for attribute in attributes if attribute not in profiles]
    columns = map_value_frequencies(summarize_frequencies, complete, rows, context)
    if profiles:
        columns |= map_value_frequencies(summarize_frequencies, list(profiles), prefix, context)
        names = format_names([attribute.name for attribute in profiles], _MAX_LISTED_NAMES)
        context.add_note(
            f"suspect values were sought in the first {PREFIX_ROW_COUNT:,} rows and counted in all: {names}"
        )
    return [columns[attribute] for attribute in attributes]
