"""Declares `mine subgroups`, with its text view and charts."""

from dataclasses import replace

from dmql.common.result_table import ResultTable
from dmql.common.text import format_count
from dmql.mining.associations.thresholds import COUNT, SUPPORT
from dmql.mining.related_tables import add_related_tables
from dmql.mining.subgroups.operators import plan_subgroups
from dmql.mining.subgroups.spec import LOWER, MAX_LENGTH, OVERLAP, bind_subgroups
from dmql.rendering.charts import builders
from dmql.rendering.charts.columns import read_numbers
from dmql.rendering.charts.spec import Chart, ChartRegistry
from dmql.rendering.presentation import TextView
from dmql.task import Task


def _get_mean_column(table: ResultTable) -> str:
    return "mean" if "mean" in table.data.column_names else "share"


def _format_rules(table: ResultTable) -> TextView:
    consequent, mean = table.metadata["consequent"], _get_mean_column(table)
    number_format = table.formats.get(mean, ",.6g")
    lines = (
        f"{row['description']} => {consequent}  [{row[mean]:{number_format}} in "
        f"{format_count(row['count'], 'row')}, baseline {row['baseline']:{number_format}}]"
        for row in table.data.to_pylist()
    )
    return TextView(tuple(lines))


def _build_bar_chart(table: ResultTable) -> Chart:
    title, annotate = "Subgroups against all rows", builders.make_bar_annotator("count")
    mean = _get_mean_column(table)
    chart = builders.build_bar_chart(table, ["description"], mean, title=title, noun="subgroup", annotate=annotate)
    name = f"{'proportion with' if chart.scale.is_percentage else 'mean'} {table.subject or 'the target'}"
    baseline = float(read_numbers(table, "baseline")[0])
    return replace(chart, scale=replace(chart.scale, name=name), reference=("all rows", baseline))


def _build_scatter_plot(table: ResultTable) -> Chart:
    mean = _get_mean_column(table)
    chart = builders.build_scatter_plot(table, "count", mean, color="quality", keys=["description"], noun="subgroup")
    return replace(chart, title=f"Subgroups by count and {mean}")


_TASK = Task(
    "subgroups",
    summary="conditions under which a target differs from its baseline",
    example="mine subgroups from loans analyze outcome = 'default'",
    measures=("count", "share", "lift", "quality"),
    extra_examples=("mine subgroups from customers analyze spend with max_length 2 top 5",),
    bind=bind_subgroups,
    plan=plan_subgroups,
    clauses=frozenset({"in relevance to", "analyze", "generalize"}),
    task_options=(MAX_LENGTH, SUPPORT, COUNT, OVERLAP, LOWER),
    views={"rules": _format_rules},
    charts=ChartRegistry({"bar chart": _build_bar_chart, "scatter plot": _build_scatter_plot}, _build_bar_chart),
)
SUBGROUPS_TASK = add_related_tables(_TASK)
