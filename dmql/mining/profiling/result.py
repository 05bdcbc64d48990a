"""Ranks the findings of `profile` as its rows, and builds their view and charts."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from dmql.common.arrays import to_arrow, to_string_array
from dmql.common.result_table import ResultTable
from dmql.common.sql import to_sql
from dmql.common.text import format_count, format_percentage
from dmql.mining.correlations.result import plot_correlation_matrix
from dmql.mining.profiling.findings import Finding, FindingKind
from dmql.mining.summary.histograms import HISTOGRAMS, plot_histograms
from dmql.rendering.charts import builders, columns
from dmql.rendering.charts.spec import Chart, ChartNotApplicableError, ChartRegistry, chain_builders
from dmql.rendering.presentation import TextView, ViewBuilder

CORRELATIONS = "correlations"
FINDINGS_VIEW = "findings"

_LEADING_PER_KIND = 3
"""Further findings of a kind follow those of all other kinds."""
_MAX_LINES = 20
_MAX_CONDITION_LENGTH = 64
_COLUMNS = ("finding", "attributes", "count", "description", "condition")


def build_finding_table(findings: Sequence[Finding], row_count: int) -> ResultTable:
    ranked = _rank_findings(findings)
    offsets = np.cumsum([0, *(len(finding.attributes) for finding in ranked)], dtype=np.int32)
    names = to_string_array([attribute.name for finding in ranked for attribute in finding.attributes])
    counts = np.array([finding.count or 0 for finding in ranked], np.int64)
    arrays = [
        to_string_array([finding.kind for finding in ranked]),
        pa.ListArray.from_arrays(to_arrow(offsets), names),
        to_arrow(counts, counts > 0),
        to_string_array([_format_description(finding, row_count) for finding in ranked]),
        to_string_array([to_sql(finding.condition) if finding.condition else None for finding in ranked]),
    ]
    rows = pa.Table.from_arrays(arrays, _COLUMNS)
    return ResultTable(rows, formats={"count": ","}, view_names=(FINDINGS_VIEW,), display=FINDINGS_VIEW)


def _rank_findings(findings: Sequence[Finding]) -> list[Finding]:
    leading, trailing, seen = list[Finding](), list[Finding](), Counter[FindingKind]()
    for finding in sorted(
        findings, key=lambda item: (list(FindingKind).index(item.kind), -(item.count or item.weight))
    ):
        seen[finding.kind] += 1
        is_trailing = seen[finding.kind] > _LEADING_PER_KIND and finding.kind is not FindingKind.PLACEHOLDER
        (trailing if is_trailing else leading).append(finding)
    return leading + trailing


def _format_description(finding: Finding, row_count: int) -> str:
    text = "; ".join(filter(None, [finding.text, finding.evidence]))
    if not finding.count:
        return text
    # Rounding must not turn almost all rows into all.
    fraction = 1 if finding.count == row_count else min(finding.count / row_count, 0.999)
    percentage = format_percentage(float(f"{fraction:.{2 if fraction < 0.1 else 3}g}"))
    return f"{format_count(finding.count, 'row')} ({percentage}) {text}"


def _build_findings_view(table: ResultTable) -> TextView:
    """Return about one screen of findings, each with its condition."""
    lines, kinds = list[str](), table.data["finding"].to_pylist()
    for index, record in enumerate(table.data.slice(0, _MAX_LINES + 1).to_pylist()):
        if len(lines) >= _MAX_LINES:
            counts = ", ".join(f"{count:,} {kind}" for kind, count in Counter(kinds[index:]).items())
            lines.append(f"and {len(kinds) - index:,} more ({counts}); `display as table` shows all")
            break
        lines.append(f"{index + 1:>2}. {record['description']}")
        if condition := record["condition"]:
            clause = "qualify" if record["finding"] == FindingKind.DUPLICATE_ROWS else "where"
            is_long = len(condition) > _MAX_CONDITION_LENGTH
            lines.append(f"      {clause} {condition[:_MAX_CONDITION_LENGTH]}{'…' * is_long}")
    return TextView(tuple(lines) or ("No findings",))


def _plot_counts(table: ResultTable) -> Chart:
    counts = columns.read_numbers(table, "count")
    if not len(indices := np.flatnonzero(~np.isnan(counts))):
        raise ChartNotApplicableError("no finding counts rows")
    records = columns.take_rows(table, indices).data.select(["finding", "attributes"]).to_pylist()
    labels = [
        kind if kind == FindingKind.DUPLICATE_ROWS else f"{kind}: {columns.join_names(names)}"
        for kind, names in (record.values() for record in records)
    ]
    rows = columns.build_table(finding=labels, rows=counts[indices])
    return builders.build_bar_chart(rows, ["finding"], "rows", title="The rows of each finding", noun="finding")


def _plot_kinds(table: ResultTable) -> Chart:
    counts = builders.count_values(table, "finding")
    rows = columns.build_table(
        finding=columns.format_column(counts, "value"), findings=columns.read_numbers(counts, "rows")
    )
    return builders.build_bar_chart(rows, ["finding"], "findings", title="Findings by kind", noun="kind")


def _plot_histograms(table: ResultTable) -> Chart:
    """Plot the attributes of the findings first."""
    histograms = columns.get_side_table(table, HISTOGRAMS)
    records = table.data.select(["finding", "attributes"]).to_pylist()
    names = [
        name for record in records if record["finding"] != FindingKind.DUPLICATE_ROWS for name in record["attributes"]
    ]
    return plot_histograms(histograms, list(dict.fromkeys([*names, *columns.format_column(histograms, "attribute")])))


def _plot_heatmap(table: ResultTable) -> Chart:
    return plot_correlation_matrix(columns.get_side_table(table, CORRELATIONS))


# A chart of a result without rows is blank, so the charts of the side tables are views too.
PROFILE_VIEWS: dict[str, ViewBuilder] = {
    FINDINGS_VIEW: _build_findings_view,
    "histogram": _plot_histograms,
    "heatmap": _plot_heatmap,
}
_plot_bars = chain_builders(_plot_counts, _plot_kinds)
PROFILE_CHARTS = ChartRegistry(
    {"bar chart": _plot_bars, "histogram": _plot_histograms, "heatmap": _plot_heatmap},
    _plot_bars,
    {HISTOGRAMS: _plot_histograms, CORRELATIONS: _plot_heatmap},
)
