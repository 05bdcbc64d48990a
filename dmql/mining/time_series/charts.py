"""Builds charts for trends."""

from dataclasses import replace

import numpy as np

from dmql.common.result_table import ResultTable
from dmql.rendering.charts import builders, columns, spec


def _plot_series(rows: ResultTable, title: str) -> spec.Chart:
    def get_values(measure: str) -> tuple[float, ...]:
        if np.isnan(columns.read_numbers(rows, measure)).all():
            return ()
        return builders.build_line_chart(rows, "period", measure).series[0].values

    chart = builders.build_line_chart(rows, "period", "value")
    trend, seasonal = get_values("trend"), get_values("seasonal")
    expected = tuple(np.add(trend, seasonal).tolist()) if trend and seasonal else trend
    fitted = [spec.Series("trend", trend)] if trend else []
    fitted += [spec.Series("trend and season", expected)] if any(seasonal) else []
    flags = zip(columns.format_column(rows, "period"), columns.get_column(rows, "unusual").to_pylist(), strict=True)
    unusual = {period for period, is_unusual in flags if is_unusual and expected}
    deviations = tuple(spec.Deviation(i, expected[i]) for i, period in enumerate(chart.labels) if period in unusual)
    scale = replace(chart.scale, name="")
    return replace(chart, title=title, x_title="", scale=scale, fitted_series=tuple(fitted), deviations=deviations)


def _plot_lines(table: ResultTable) -> spec.Chart:
    keys, title = columns.list_columns_before(table, "period"), f"The trend of {table.subject or 'the measure'}"
    grouping = columns.group_rows(table, keys)
    names = columns.format_labels(columns.take_rows(table, grouping.first_rows[: builders.MAX_FACETS]), keys)
    facets = (columns.take_rows(table, np.flatnonzero(grouping.codes == code)) for code in range(len(names)))
    charts = [_plot_series(rows, name if keys else title) for rows, name in zip(facets, names, strict=True)]
    facets_title = f"{title}, by {columns.join_names(keys)}"
    return builders.build_facets(facets_title, charts, grouping.group_count, "series", "series")


def _plot_values(table: ResultTable) -> spec.Chart:
    keys = [*columns.list_columns_before(table, "period"), "period"]
    return builders.build_bar_chart(table, keys, "value", noun="period")


def _plot_deviations(table: ResultTable) -> spec.Chart:
    """Plot bars after `such that unusual`: the periods are not adjacent, so a line would mislead."""
    if not all(columns.get_column(table, "unusual").to_pylist()):
        raise spec.ChartNotApplicableError("some periods are not unusual")
    keys, annotate = [*columns.list_columns_before(table, "period"), "period"], builders.make_bar_annotator("value")
    chart = builders.build_bar_chart(table, keys, "deviation", noun="period", annotate=annotate)
    title = f"Unusual periods of {table.subject or 'the measure'}"
    return replace(chart, title=title, scale=spec.Scale("difference from the expected value"))


def _plot_boxes(table: ResultTable) -> spec.Chart:
    return builders.build_box_plot(table, "value", by=columns.list_columns_before(table, "period"))


_plot_bars = spec.chain_builders(_plot_deviations, _plot_values)
TREND_CHARTS = spec.ChartRegistry(
    {"line chart": _plot_lines, "bar chart": _plot_bars, "box plot": _plot_boxes},
    spec.chain_builders(_plot_deviations, _plot_lines, _plot_values),
)
