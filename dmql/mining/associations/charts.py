"""Builds the charts of association rules and itemsets."""

from dataclasses import replace

from dmql.common.result_table import ResultTable
from dmql.mining.associations.result import get_group_columns
from dmql.mining.associations.shared_items import abbreviate_shared_items
from dmql.mining.associations.utility_spec import STANDARD_COLUMNS
from dmql.rendering.charts import builders
from dmql.rendering.charts.spec import Chart, ChartNotApplicableError, ChartRegistry

_SIDES = ("antecedent", "consequent")


def _find_utility_column(table: ResultTable) -> str | None:
    """Return the column of `analyze`, which is the only one with another name besides those of the groups."""
    names = [name for name in table.data.column_names if name not in {*STANDARD_COLUMNS, *get_group_columns(table)}]
    return names[0] if len(names) == 1 else None


def _build_rule_bar_chart(table: ResultTable) -> Chart:
    annotate = builders.make_bar_annotator("confidence", "support")
    table, keys = abbreviate_shared_items(table), [*get_group_columns(table), *_SIDES]
    if name := _find_utility_column(table):
        return builders.build_bar_chart(table, keys, name, title=f"Rules by {name}", noun="rule", annotate=annotate)
    chart = builders.build_bar_chart(table, keys, "lift", title="Rules by lift", noun="rule", annotate=annotate)
    return replace(chart, reference=("independent", 1.0))


def _build_rule_scatter_plot(table: ResultTable) -> Chart:
    keys = [*get_group_columns(table), *_SIDES]
    chart = builders.build_scatter_plot(table, "support", "confidence", color="lift", keys=keys, noun="rule")
    return replace(chart, title="Rules by support, confidence and lift")


def reject_groups(table: ResultTable) -> None:
    if get_group_columns(table):
        raise ChartNotApplicableError("a graph cannot show the groups of `group by`")


def _build_rule_graph(table: ResultTable) -> Chart:
    reject_groups(table)
    chart = builders.build_graph(table, *_SIDES, "confidence", "lift", noun="rule")
    return replace(chart, title="Rule graph", headers=_SIDES)


def _build_default_rule_chart(table: ResultTable) -> Chart:
    return _build_rule_bar_chart(table) if table.data.num_rows <= builders.MAX_BARS else _build_rule_scatter_plot(table)


def _build_itemset_bar_chart(table: ResultTable) -> Chart:
    measure, annotate = _find_utility_column(table) or "support", builders.make_bar_annotator("count")
    table, keys = abbreviate_shared_items(table), [*get_group_columns(table), "items"]
    return builders.build_bar_chart(
        table, keys, measure, title=f"Itemsets by {measure}", noun="itemset", annotate=annotate
    )


RULE_CHARTS = ChartRegistry(
    {"bar chart": _build_rule_bar_chart, "scatter plot": _build_rule_scatter_plot, "graph": _build_rule_graph},
    _build_default_rule_chart,
)
ITEMSET_CHARTS = ChartRegistry({"bar chart": _build_itemset_bar_chart}, _build_itemset_bar_chart)
