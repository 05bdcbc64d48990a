"""Builds the charts of generalized relations and of attribute relevance."""

from dataclasses import replace

import numpy as np

from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.rendering.charts import builders, columns
from dmql.rendering.charts.columns import join_names, list_columns_before, read_numbers
from dmql.rendering.charts.inference import CUBE_CHARTS
from dmql.rendering.charts.spec import Chart, ChartNotApplicableError, ChartRegistry, Scale


def _split_key_columns(table: ResultTable) -> tuple[list[str], list[str]]:
    """Return the class column, if `table` compares classes, and the attribute columns."""
    names = list_columns_before(table, "count")
    return (names[:1], names[1:]) if _is_comparison(table) and len(names) > 1 else ([], names)


def _list_measure_columns(table: ResultTable) -> list[str]:
    """Return the names of the columns that `analyze` added."""
    names: list[str] = table.data.column_names
    return names[len(list_columns_before(table, "lift" if _is_comparison(table) else "t_weight")) + 1 :]


def _is_comparison(table: ResultTable) -> bool:
    after = table.data.column_names[len(list_columns_before(table, "count")) :]
    return bool(after[:4] == ["count", "t_weight", "d_weight", "lift"])


def _build_measure_chart(table: ResultTable, chart_type: str) -> Chart:
    """Chart `table` as a cube of its `analyze` measures."""
    keys = list_columns_before(table, "count")
    # The class is the last key, so that it determines the colours.
    keys = [*keys[1:], keys[0]] if _is_comparison(table) else keys
    rows = table.data.select([*keys, *_list_measure_columns(table)])
    return CUBE_CHARTS.charts[chart_type](ResultTable(rows, formats=table.formats, key_count=len(keys)))


def _format_class_title(table: ResultTable) -> str:
    return f"Classes of {table.subject}" if table.subject else "Classes"


def _build_bar_chart(table: ResultTable) -> Chart:
    if _list_measure_columns(table):
        return _build_measure_chart(table, "bar chart")
    classes, attributes = _split_key_columns(table)
    if _is_comparison(table) and not classes:
        return builders.build_bar_chart(table, attributes, "count")
    annotate = builders.make_bar_annotator("count")
    chart = builders.build_bar_chart(table, attributes, "t_weight", by=classes, annotate=annotate)
    title = _format_class_title(table) if classes else "Rows"
    scale = Scale(f"fraction of {'its class' if classes else 'all rows'}", PERCENT_FORMAT)
    return replace(chart, title=f"{title} by {join_names(attributes)}" if attributes else title, scale=scale)


def _build_pie_charts(table: ResultTable) -> Chart:
    """Build one pie per class. Rows that `top` or `noise` hide still count towards its total."""
    classes, attributes = _split_key_columns(table)
    grouping = columns.group_rows(table, classes)
    pies = []
    for code in range(min(grouping.group_count, builders.MAX_FACETS)):
        rows = columns.take_rows(table, np.flatnonzero(grouping.codes == code))
        total = round(read_numbers(rows, "count")[0] / read_numbers(rows, "t_weight")[0])
        pie = builders.build_pie_chart(rows, attributes, "count", total=total)
        title = columns.format_column(rows, classes[0])[0] if classes else f"Rows by {join_names(attributes)}"
        pies.append(replace(pie, title=title))
    title = f"{_format_class_title(table)} by {join_names(attributes)}"
    return builders.build_facets(title, pies, grouping.group_count, "class", "classes")


def _build_line_chart(table: ResultTable) -> Chart:
    classes, attributes = _split_key_columns(table)
    times = [name for name in attributes if columns.to_time_axis(table, name) is not None]
    if not times:
        raise ChartNotApplicableError("no attribute is a date or a period")
    if _list_measure_columns(table):
        return _build_measure_chart(table, "line chart")
    others = [name for name in attributes if name != times[0]]
    return builders.build_line_chart(table, times[0], "count", by=[*classes, *others])


def _build_relevance_chart(table: ResultTable) -> Chart:
    def format_annotations(rows: ResultTable) -> list[str]:
        return ["" if relevant else "not relevant" for relevant in columns.get_column(rows, "relevant").to_pylist()]

    title = f"Attribute relevance to {table.subject or 'the class'}"
    chart = builders.build_bar_chart(
        table, ["attribute"], "gain", title=title, noun="attribute", annotate=format_annotations
    )
    return replace(chart, scale=Scale("information gain, in bits", ".3f"))


DESCRIPTION_CHARTS = ChartRegistry(
    {"bar chart": _build_bar_chart, "pie chart": _build_pie_charts, "line chart": _build_line_chart}, _build_bar_chart
)
RELEVANCE_CHARTS = ChartRegistry({"bar chart": _build_relevance_chart}, _build_relevance_chart)
