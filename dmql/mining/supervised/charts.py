"""Builds charts for models, their validation metrics and their predictions."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.text import format_count
from dmql.mining.supervised import explanation_charts
from dmql.rendering.charts import builders, columns, spec
from dmql.rendering.charts.columns import format_column, get_column, get_side_table, read_numbers
from dmql.rendering.charts.spec import Chart, ChartNode, ChartNotApplicableError, ChartRegistry, Scale, chain_builders
from dmql.rendering.presentation import TreeView
from dmql.rendering.string_arrays import is_numeric_type
lazy from dmql.mining.supervised.model import count_model_leaves, render_tree

_MAX_LEAVES, _MAX_BRANCHES, _MAX_DEPTH = 24, 12, 6
_CLASSIFICATION_METRICS = ("accuracy", "baseline", "auc", "precision", "recall", "f1")
_REGRESSION_METRICS = ("rmse", "mae", "baseline")


def _plot_tree(table: ResultTable) -> Chart:
    root, rule_count = _truncate_tree(render_tree(table)), count_model_leaves(table)
    leaf_count = len(root.list_leaves())
    shown = "the branches with the most rows" if leaf_count < table.data.num_rows else "the selected rules"
    caption = f"{shown}; the full tree has {format_count(rule_count, 'rule')}" if leaf_count < rule_count else ""
    return spec.TreeChart(title=f"Decision tree for {root.label}", caption=caption, root=root)


def _list_leaves(node: TreeView) -> list[TreeView]:
    return [leaf for branch in node.children for leaf in _list_leaves(branch)] or [node]


def _count_rows(node: TreeView) -> float:
    return sum(leaf.weight for leaf in _list_leaves(node))


def _select_largest_branches(node: TreeView) -> list[TreeView]:
    row_counts = np.array(list(map(_count_rows, node.children)))
    return [node.children[index] for index in columns.select_largest(row_counts, _MAX_BRANCHES)]


def _select_expanded_nodes(tree: TreeView) -> set[int]:
    """Return the ids of the nodes to expand, in order of row count, up to _MAX_LEAVES leaves."""
    expanded: set[int] = set()
    leaf_count, queue = 1, [(0.0, 0, tree)]
    while queue:
        queue.sort(key=lambda entry: entry[0])
        _, depth, node = queue.pop()
        added = min(len(node.children), _MAX_BRANCHES + 1) - 1
        if node.children and leaf_count + added <= _MAX_LEAVES and depth < _MAX_DEPTH:
            expanded.add(id(node))
            leaf_count += added
            queue += [(_count_rows(branch), depth + 1, branch) for branch in _select_largest_branches(node)]
    return expanded


def _collapse_leaves(label: str, leaves: list[TreeView]) -> ChartNode:
    """Return one node that summarizes `leaves` by their majority class."""
    rows: defaultdict[str | None, float] = defaultdict(float)
    for leaf in leaves:
        rows[leaf.group] += leaf.weight
    majority = max(rows, key=rows.__getitem__)
    suffix = "" if majority is None else f", {'mostly' if len(rows) > 1 else 'all'} {majority}"
    row_count = format_count(round(sum(rows.values())), "row")
    return ChartNode(label, leaf_value=f"{format_count(len(leaves), 'rule')}{suffix} ({row_count})")


def _truncate_tree(tree: TreeView) -> ChartNode:
    expanded = _select_expanded_nodes(tree)

    def convert_node(node: TreeView) -> ChartNode:
        if not node.children:
            label = node.label.removesuffix(f": {node.leaf_value}")
            return ChartNode(label, leaf_value=node.leaf_value, group=node.group)
        if id(node) not in expanded:
            return _collapse_leaves(node.label, _list_leaves(node))
        shown = _select_largest_branches(node)
        children = list(map(convert_node, shown))
        if hidden := tuple(branch for branch in node.children if not any(branch is other for other in shown)):
            leaves = _list_leaves(TreeView("", hidden))
            children.append(_collapse_leaves(format_count(len(hidden), "other value"), leaves))
        return ChartNode(node.label, tuple(children))

    return convert_node(tree)


def _plot_rule_bars(table: ResultTable) -> Chart:
    def format_consequents(shown: ResultTable) -> list[str]:
        if "class" not in shown.data.column_names:
            return [f"predicts {Scale('').format_value(value)}" for value in read_numbers(shown, "value")]
        pairs = zip(format_column(shown, "class"), read_numbers(shown, "confidence"), strict=True)
        return [f"{name} ({confidence:.0%})" for name, confidence in pairs]

    chart = builders.build_bar_chart(table, ["rule"], "count", noun="rule", annotate=format_consequents)
    return replace(chart, title="Rules by coverage", scale=replace(chart.scale, name="rows"))


def _plot_rule_scatter(table: ResultTable) -> Chart:
    chart = builders.build_scatter_plot(table, "count", "confidence", by="class", noun="rule")
    return replace(chart, title="Rules by class")


def _plot_coefficients(table: ResultTable) -> Chart:
    terms = np.flatnonzero(np.array(format_column(table, "term")) != "intercept")
    if not len(terms):
        raise ChartNotApplicableError("the model has only an intercept")
    chart = builders.build_bar_chart(columns.take_rows(table, terms), ["term"], "coefficient", noun="term")
    caveat = "unstandardized (per unit of each term), so magnitudes do not rank the terms"
    return replace(chart, title="Coefficients", caption=columns.join_caption(chart.caption, caveat))


def _plot_likelihoods(table: ResultTable) -> Chart:
    """Plot each naive Bayes attribute by class: the probabilities of its values, or its mean."""
    grouping, charts = columns.group_rows(table, ["attribute"]), []
    for code in range(min(grouping.group_count, builders.MAX_FACETS)):
        rows = columns.take_rows(table, np.flatnonzero(grouping.codes == code))
        if get_column(rows, "value").null_count < rows.data.num_rows:
            chart = builders.build_bar_chart(rows, ["value"], "probability", by=["class"], noun="value")
        else:
            measure = "probability" if np.isnan(read_numbers(rows, "mean")).all() else "mean"
            chart = replace(builders.build_bar_chart(rows, [], measure, by=["class"]), labels=("",))
        charts.append(replace(chart, title=format_column(rows, "attribute")[0]))
    return builders.build_facets("Each attribute by class", charts, grouping.group_count, "attribute")


def _plot_confusion_matrix(table: ResultTable) -> Chart:
    chart = builders.build_confusion_matrix(get_side_table(table, "confusion"), "actual", "predicted", "count")
    return replace(chart, title=f"Confusion matrix: {chart.title.rpartition(': ')[2]}")


def _plot_metric_bars(metrics: ResultTable) -> Chart:
    values = dict(zip(format_column(metrics, "metric"), read_numbers(metrics, "value").tolist(), strict=True))
    if "hit_rate" in values:
        rows = columns.take_rows(metrics, np.flatnonzero([name != "baskets" for name in values]))
        chart = builders.build_bar_chart(rows, ["metric"], "value", title="Hit rate")
        return replace(chart, caption="the baseline recommends the best sellers", scale=Scale("", PERCENT_FORMAT))
    has_classes = "accuracy" in values
    candidates = _CLASSIFICATION_METRICS if has_classes else _REGRESSION_METRICS
    if not (names := [name for name in candidates if not np.isnan(values.get(name, np.nan))]):
        raise ChartNotApplicableError("the model was not validated")
    rows = columns.build_table(metric=names, value=np.array([values[name] for name in names]))
    title = "Classification metrics" if has_classes else "Regression errors"
    caption = f"the baseline always predicts the {'majority class' if has_classes else 'mean'}"
    chart = builders.build_bar_chart(rows, ["metric"], "value", title=title)
    return replace(chart, caption=caption, scale=Scale("", PERCENT_FORMAT if has_classes else None))


def _plot_metrics(table: ResultTable) -> Chart:
    return _plot_metric_bars(get_side_table(table, "metrics"))


def _find_prediction_column(table: ResultTable) -> str:
    """Return the column that `predict` added: the last match, since an input column can have such a name."""
    names = [name for name in table.data.column_names if name in ("prediction", "cluster", "item")]
    if not names:
        raise ChartNotApplicableError("there is no column of predictions")
    return str(names[-1])


def _plot_prediction_bars(table: ResultTable) -> Chart:
    if _find_prediction_column(table) == "prediction" and "probability" not in table.data.column_names:
        raise ChartNotApplicableError("the predictions are numbers")
    return builders.build_count_chart(table, _find_prediction_column(table))


def _plot_prediction_boxes(table: ResultTable) -> Chart:
    if "probability" in table.data.column_names:
        return builders.build_box_plot(table, "probability", by=["prediction"])
    if not is_numeric_type(get_column(table, "prediction").type):
        raise ChartNotApplicableError("the predictions are not numbers")
    return builders.build_box_plot(table, "prediction")


_SIDE_TABLE_CHARTS = {
    "confusion": _plot_confusion_matrix,
    "metrics": _plot_metrics,
    "importance": explanation_charts.plot_importance,
    "effects": explanation_charts.plot_effects,
    "thresholds": explanation_charts.plot_roc_curve,
}
_CURVES = {"roc curve": explanation_charts.plot_roc_curve, "gain chart": explanation_charts.plot_gain_chart}
_BAR_CHART = chain_builders(
    _plot_rule_bars, _plot_coefficients, _plot_likelihoods, explanation_charts.plot_summary, _plot_metrics
)
_MODEL_CHARTS = {"tree": _plot_tree, "bar chart": _BAR_CHART}

CLASSIFIER_CHARTS = ChartRegistry(
    {**_MODEL_CHARTS, **_CURVES, "scatter plot": _plot_rule_scatter, "crosstab": _plot_confusion_matrix},
    chain_builders(_plot_tree, _plot_rule_bars, explanation_charts.plot_summary, _plot_confusion_matrix, _BAR_CHART),
    _SIDE_TABLE_CHARTS,
)
REGRESSOR_CHARTS = ChartRegistry(_MODEL_CHARTS, chain_builders(_plot_tree, _BAR_CHART), _SIDE_TABLE_CHARTS)
SCORING_CHARTS = {
    "evaluate": ChartRegistry(
        {"bar chart": _plot_metric_bars, **_CURVES, "crosstab": _plot_confusion_matrix},
        chain_builders(_plot_confusion_matrix, _plot_metric_bars),
        _SIDE_TABLE_CHARTS,
    ),
    "predict": ChartRegistry(
        {"bar chart": _plot_prediction_bars, "box plot": _plot_prediction_boxes},
        chain_builders(_plot_prediction_bars, _plot_prediction_boxes),
    ),
}
