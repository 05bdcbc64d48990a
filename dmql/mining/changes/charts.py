"""Charts the result of `mine changes`."""

from dataclasses import replace

import numpy as np

from dmql.common.result_table import ResultTable
from dmql.rendering.charts import builders, columns, spec

_MAX_STEPS = 12
_ROUNDING_ERROR = 1e-9


def _plot_waterfall(table: ResultTable) -> spec.Chart:
    totals = columns.get_side_table(table, "totals")
    start, end = zip(columns.format_column(totals, "side"), columns.read_numbers(totals, "value").tolist(), strict=True)
    head = columns.take_rows(table, np.arange(min(table.data.num_rows, _MAX_STEPS)))
    if "mix_effect" in table.data.column_names:
        differences = columns.read_numbers(head, "mix_effect") + columns.read_numbers(head, "rate_effect")
    elif table.data["contribution"].null_count and not np.isclose(start[1], end[1], _ROUNDING_ERROR, 0):
        raise spec.ChartNotApplicableError("the measure has no contributions")
    else:
        differences = columns.read_numbers(head, "difference")
    if np.isnan(remainder := end[1] - start[1] - differences.sum()):
        raise spec.ChartNotApplicableError("the measure is NULL on one side")
    steps = list(zip(columns.format_column(head, "description"), differences.tolist(), strict=True))
    if abs(remainder) > _ROUNDING_ERROR * max(abs(start[1]), abs(end[1])):
        steps.append(("all other rows", float(remainder)))
    name = table.subject or "the measure"
    return spec.WaterfallChart(
        title=f"Change of {name} from {start[0]} to {end[0]}",
        caption=columns.format_truncation(head.data.num_rows, table.data.num_rows, "segment"),
        start=start,
        steps=tuple(steps),
        end=end,
        scale=spec.Scale(name),
        keys=head.data.select(["description"]),
    )


def _plot_differences(table: ResultTable) -> spec.Chart:
    title = f"Change of {table.subject or 'the measure'} in each segment"
    chart = builders.build_bar_chart(table, ["description"], "difference", title=title, noun="segment")
    return replace(chart, scale=spec.Scale("difference"))


CHANGE_CHARTS = spec.ChartRegistry(
    {"waterfall": _plot_waterfall, "bar chart": _plot_differences},
    spec.chain_builders(_plot_waterfall, _plot_differences),
)
