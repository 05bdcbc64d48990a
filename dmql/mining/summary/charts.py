"""Builds charts for statistics, one per attribute because attributes differ in scale."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dmql.common.result_table import ResultTable
from dmql.mining.summary.histograms import HISTOGRAMS, plot_histograms
from dmql.rendering.charts import builders, columns
from dmql.rendering.charts.spec import BoxPlot, Chart, ChartNotApplicableError, ChartRegistry, Scale, chain_builders
from dmql.statistics.quantiles import Quartiles

_MAX_ATTRIBUTES = 12
_BOX_MEASURES = ("q1", "median", "q3", "min", "max", "outliers")


def _select_numeric_rows(table: ResultTable, measure: str) -> ResultTable:
    table = columns.take_rows(table, np.flatnonzero(~np.isnan(columns.read_numbers(table, measure))))
    if not table.data.num_rows:
        raise ChartNotApplicableError("no attribute is numeric")
    return table


def _plot_attribute_facets(
    table: ResultTable, title: str, measure: str, plot: Callable[[ResultTable, list[str], str], Chart]
) -> Chart:
    keys = columns.list_columns_before(table, "attribute")
    table = _select_numeric_rows(table, measure)
    grouping, by = columns.group_rows(table, ["attribute"]), f" by {columns.join_names(keys)}" if keys else ""
    first_rows = grouping.first_rows[: builders.MAX_FACETS if keys else _MAX_ATTRIBUTES]
    names = columns.format_column(columns.take_rows(table, first_rows), "attribute")
    facets = (columns.take_rows(table, np.flatnonzero(grouping.codes == code)) for code in range(len(names)))
    charts = [plot(rows, keys, name) for rows, name in zip(facets, names, strict=True)]
    chart = builders.build_facets(title, charts, grouping.group_count, "numeric attribute")
    return replace(chart, title=f"{title} {columns.join_names(names) if len(names) <= 3 else 'each attribute'}{by}")


def _plot_attribute_boxes(table: ResultTable, keys: list[str], name: str) -> Chart:
    rows = columns.take_rows(table, np.arange(min(builders.MAX_BARS, table.data.num_rows)))
    statistics = np.array([columns.read_numbers(rows, measure) for measure in _BOX_MEASURES]).T
    boxes = [
        builders.build_box(label if keys else "", Quartiles(*row[:3, None]), float(row[3]), float(row[4]), int(row[5]))
        for label, row in zip(columns.format_labels(rows, keys), statistics, strict=True)
        if not np.isnan(row).any()
    ]
    if not boxes:
        raise ChartNotApplicableError(f"`{name}` has infinite values")
    truncation = columns.format_truncation(rows.data.num_rows, table.data.num_rows, "group")
    caption = columns.join_caption(truncation, builders.BOX_PLOT_CAPTION)
    return BoxPlot(title=name, caption=caption, boxes=tuple(boxes), scale=Scale(name))


def _plot_boxes(table: ResultTable) -> Chart:
    return _plot_attribute_facets(table, "The spread of", "median", _plot_attribute_boxes)


def _plot_means(table: ResultTable) -> Chart:
    def plot_facet(rows: ResultTable, keys: list[str], name: str) -> Chart:
        annotate = builders.make_bar_annotator("count")
        chart = builders.build_bar_chart(rows, keys, "mean", title=name, noun="group", annotate=annotate)
        return replace(chart, scale=Scale(f"mean {name}"))

    if columns.list_columns_before(table, "attribute"):
        return _plot_attribute_facets(table, "The mean of", "mean", plot_facet)
    rows = _select_numeric_rows(table, "mean")
    return builders.build_bar_chart(rows, ["attribute"], "mean", title="The mean of each attribute", noun="attribute")


def _plot_distinct_counts(table: ResultTable) -> Chart:
    keys, title = [*columns.list_columns_before(table, "attribute"), "attribute"], "Distinct values of each attribute"
    annotate = builders.make_bar_annotator("missing")
    return builders.build_bar_chart(table, keys, "distinct", title=title, annotate=annotate)


def _plot_mean_lines(table: ResultTable) -> Chart:
    def plot_facet(rows: ResultTable, keys: list[str], name: str) -> Chart:
        chart = builders.build_line_chart(rows, keys[0], "mean", by=keys[1:])
        return replace(chart, title=name, scale=Scale(f"mean {name}"))

    if not columns.list_columns_before(table, "attribute"):
        raise ChartNotApplicableError("it requires `group by`")
    return _plot_attribute_facets(table, "The mean of", "mean", plot_facet)


def _plot_histograms(table: ResultTable) -> Chart:
    table, side_tables = _select_numeric_rows(table, "median"), table.side_tables
    if HISTOGRAMS not in side_tables:
        raise ChartNotApplicableError("the bins are counted only with `display as histogram`")
    keys = [*columns.list_columns_before(table, "attribute"), "attribute"]
    return plot_histograms(side_tables[HISTOGRAMS], columns.format_labels(table, keys))


_plot_bars = chain_builders(_plot_means, _plot_distinct_counts)
STATISTICS_CHARTS = ChartRegistry(
    {"box plot": _plot_boxes, "bar chart": _plot_bars, "line chart": _plot_mean_lines, "histogram": _plot_histograms},
    chain_builders(_plot_boxes, _plot_distinct_counts),
)
