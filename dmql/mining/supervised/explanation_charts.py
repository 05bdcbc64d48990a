"""Builds charts from a model's side tables: importance, effects, and the ROC and gain curves."""

from dataclasses import replace

import numpy as np

from dmql.common.array_types import Floats
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.text import format_count
from dmql.rendering.charts import builders, columns, spec
from dmql.rendering.charts.columns import format_column, get_side_table, read_numbers
from dmql.rendering.charts.spec import Chart, ChartNotApplicableError, PointSeries, Scale

_RANDOM_ORDER = PointSeries("random order", (0.0, 1.0), (0.0, 1.0))


def plot_importance(table: ResultTable) -> Chart:
    importance = get_side_table(table, "importance")
    return builders.build_bar_chart(importance, ["attribute"], "importance", title="Importance", noun="attribute")


def plot_summary(table: ResultTable) -> Chart:
    """Plot the result of an ensemble, of which `table` may have only some rows."""
    return builders.build_bar_chart(
        table,
        ["attribute"],
        "importance",
        title="Importance",
        noun="attribute",
        annotate=lambda shown: format_column(shown, "effect"),
    )


def plot_effects(table: ResultTable) -> Chart:
    """Plot each of the most important attributes. The values of a number are already in ascending order."""
    effects, charts = get_side_table(table, "effects"), []
    grouping, has_classes = columns.group_rows(effects, ["attribute"]), "class" in effects.data.column_names
    for code in range(min(grouping.group_count, builders.MAX_FACETS)):
        rows = columns.take_rows(effects, np.flatnonzero(grouping.codes == code))
        scale = Scale(f"log odds of {format_column(rows, 'class')[0]}" if has_classes else "change in the prediction")
        series = (spec.Series("effect", tuple(read_numbers(rows, "effect").tolist())),)
        title, labels = format_column(rows, "attribute")[0], tuple(format_column(rows, "value"))
        charts.append(spec.BarChart(title=title, labels=labels, series=series, scale=scale))
    chart = builders.build_facets("Effects of the most important attributes", charts, grouping.group_count, "attribute")
    return replace(chart, caption=columns.join_caption(chart.caption, "the mean contribution at each value"))


def plot_roc_curve(table: ResultTable) -> Chart:
    thresholds, metrics = _get_thresholds(table), table.side_tables.get("metrics", table)
    values = dict(zip(format_column(metrics, "metric"), read_numbers(metrics, "value"), strict=True))
    suffix, rates = (
        f": AUC {values['auc']:.3f}" if "auc" in values else "",
        read_numbers(thresholds, "false_positive_rate"),
    )
    return _build_curve(thresholds, f"ROC curve{suffix}", "false positive rate", rates)


def plot_gain_chart(table: ResultTable) -> Chart:
    counts = read_numbers(thresholds := _get_thresholds(table), "count")
    return _build_curve(thresholds, "Gain chart", "rows, most probable first", counts / counts[-1])


def _get_thresholds(table: ResultTable) -> ResultTable:
    if "thresholds" not in table.side_tables or not table.side_tables["thresholds"].data.num_rows:
        raise ChartNotApplicableError("it requires two classes, and test rows of both")
    return table.side_tables["thresholds"]


def _build_curve(thresholds: ResultTable, title: str, x_name: str, xs: Floats) -> Chart:
    label, row_count = format_column(thresholds, "class")[0], int(read_numbers(thresholds, "count")[-1])
    return spec.CurveChart(
        title=title,
        caption=f"class {label}, on {format_count(row_count, 'test row')}",
        x=Scale(x_name, PERCENT_FORMAT),
        y=Scale("recall", PERCENT_FORMAT),
        series=(PointSeries("model", (0.0, *xs.tolist()), (0.0, *read_numbers(thresholds, "recall").tolist())),),
        baseline=_RANDOM_ORDER,
    )
