"""Builds charts for forecasts."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from dmql.common.result_table import ResultTable
from dmql.rendering.charts import builders, columns, spec

_MIN_HISTORY_PERIODS, _HISTORY_HORIZONS = 60, 6
"""A longer history would compress the forecast into the last few pixels."""


def _plot_series(rows: ResultTable, title: str) -> spec.Chart:
    """Plot the `rows` of one series, which have either a `value` or a `forecast`."""
    values, means = (columns.read_numbers(rows, name) for name in ("value", "forecast"))
    if np.isnan(means).all():
        return spec.Chart(title=title)
    horizon = int(np.count_nonzero(~np.isnan(means)))
    start = int((~np.isnan(values)).argmax())
    start = max(start, len(values) - horizon - max(_MIN_HISTORY_PERIODS, _HISTORY_HORIZONS * horizon))
    rows = columns.take_rows(rows, np.arange(start, len(values)))
    chart = builders.build_line_chart(rows, "period", "forecast")
    # `order by` may have changed the order of the rows.
    indices = {label: index for index, label in enumerate(columns.format_column(rows, "period"))}
    order = [indices[label] for label in chart.labels]
    history, lower, upper = (
        tuple(columns.read_numbers(rows, name)[order].tolist()) for name in ("value", "lower", "upper")
    )
    return replace(
        chart,
        title=title,
        caption="earlier periods are omitted" if start and not np.isnan(values[:start]).all() else "",
        x_title="",
        scale=replace(chart.scale, name=""),
        series=(spec.Series("history", history), *chart.series),
        band=spec.Band("prediction interval", lower, upper),
    )


def _plot_lines(table: ResultTable) -> spec.Chart:
    keys, title = columns.list_columns_before(table, "period"), f"The forecast of {table.subject or 'the measure'}"
    history = columns.get_side_table(table, "history").data
    combined = replace(table, data=pa.concat_tables([history, table.data], promote_options="permissive"))
    codes = columns.group_rows(combined, keys).codes
    # Only the series that remain after `such that` and `top` are plotted.
    selected = list(dict.fromkeys(codes[history.num_rows :].tolist()))
    charts = []
    for code in selected[: builders.MAX_FACETS]:
        rows = columns.take_rows(combined, np.flatnonzero(codes == code))
        name = columns.format_labels(columns.take_rows(rows, np.arange(1)), keys)[0]
        charts.append(_plot_series(rows, name if keys else title))
    return builders.build_facets(f"{title}, by {columns.join_names(keys)}", charts, len(selected), "series", "series")


def _plot_bars(table: ResultTable) -> spec.Chart:
    keys, annotate = (
        [*columns.list_columns_before(table, "period"), "period"],
        builders.make_bar_annotator("lower", "upper"),
    )
    return builders.build_bar_chart(table, keys, "forecast", noun="period", annotate=annotate)


FORECAST_CHARTS = spec.ChartRegistry(
    {"line chart": _plot_lines, "bar chart": _plot_bars}, spec.chain_builders(_plot_lines, _plot_bars)
)
