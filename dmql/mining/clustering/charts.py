"""Builds charts for clusters."""

from dataclasses import replace
from itertools import combinations

import numpy as np

from dmql.common.array_types import Floats
from dmql.common.result_table import ResultTable
from dmql.common.text import format_count
from dmql.rendering.charts import builders, columns, spec
from dmql.rendering.charts.columns import format_column, format_truncation, get_side_table, read_numbers
from dmql.rendering.charts.maps import build_map
from dmql.rendering.charts.spec import Chart, ChartNode, ChartNotApplicableError, ChartRegistry, Scale, chain_builders
from dmql.rendering.string_arrays import is_numeric_type

_MAX_LEAVES = 30
_MAX_CANDIDATES, _MAX_CENTROIDS, _LOW_CARDINALITY = 8, 20, 4
_MAX_MARGIN = 0.1
"""A fraction of the axis length."""


def _format_label(number: str, table: ResultTable) -> str:
    descriptions = dict(zip(format_column(table, "cluster"), format_column(table, "description"), strict=True))
    return f"{number}: {descriptions[number]}" if descriptions.get(number) else number


def _plot_sizes(table: ResultTable) -> Chart:
    title, annotate = "Cluster sizes", builders.make_bar_annotator("share")
    chart = builders.build_bar_chart(table, ["cluster"], "size", title=title, noun="cluster", annotate=annotate)
    return replace(chart, labels=tuple(_format_label(label, table) for label in chart.labels), scale=Scale("rows"))


def _plot_pie(table: ResultTable) -> Chart:
    total = round(read_numbers(table, "size")[0] / read_numbers(table, "share")[0])
    chart = builders.build_pie_chart(table, ["cluster"], "size", total=total)
    return replace(chart, title="Rows by cluster", labels=tuple(_format_label(label, table) for label in chart.labels))


def _rank_numeric_attributes(table: ResultTable) -> list[str]:
    """Return the numeric attributes in `.members`, in descending order of between-cluster variance."""
    profile, members = get_side_table(table, "profile"), get_side_table(table, "members")
    sizes = dict(zip(read_numbers(table, "cluster"), read_numbers(table, "size"), strict=True))
    scores: dict[str, float] = {}
    contrasts = np.nan_to_num(read_numbers(profile, "contrast"))
    names = columns.get_column(profile, "attribute").to_pylist()
    for name, number, contrast in zip(names, read_numbers(profile, "cluster"), contrasts, strict=True):
        scores[name] = scores.get(name, 0) + sizes.get(number, 0) * contrast**2
    numeric = [name for name in members.data.column_names[:-1] if is_numeric_type(members.data[name].type)]
    return sorted((name for name in numeric if name in scores), key=lambda name: -round(scores[name], 6))


def _select_scatter_axes(names: list[str], members: ResultTable) -> tuple[str, str]:
    """Return the two attributes in which rows have the largest margin between their centroid and the others."""
    rows = columns.take_rows(members, builders.sample_indices(members.data.num_rows))
    clusters = np.nan_to_num(read_numbers(rows, "cluster"))
    selected = np.unique(clusters[clusters > 0])[:_MAX_CENTROIDS]
    if len(selected) < 2:
        return names[0], names[1]
    is_selected = np.isin(clusters, selected)
    codes = np.searchsorted(selected, clusters[is_selected])
    is_member = codes[:, None] == np.arange(len(selected))

    def compute_squared_distances(name: str) -> Floats:
        values = read_numbers(rows, name)[is_selected]
        non_null = values[~np.isnan(values)]
        # A low-cardinality attribute may separate the clusters well, but its points are overplotted.
        if len(np.unique(non_null)) <= _LOW_CARDINALITY:
            return np.zeros(is_member.shape)
        values = np.nan_to_num(values, nan=float(np.median(non_null)))
        values = np.log(values) if spec.is_skewed(values.tolist()) else values
        scaled = (values - values.min()) / np.ptp(values)
        squares: Floats = (scaled[:, None] - np.bincount(codes, scaled) / np.bincount(codes)) ** 2
        return squares

    def score_pair(pair: tuple[str, str]) -> tuple[int, float]:
        distances = np.sqrt(squares[pair[0]] + squares[pair[1]])
        margins = np.where(is_member, np.inf, distances).min(axis=1) - distances[is_member]
        margin = float(np.clip(margins, -_MAX_MARGIN, _MAX_MARGIN).mean())
        return sum(bool(squares[name].any()) for name in pair), margin

    squares = {name: compute_squared_distances(name) for name in names[:_MAX_CANDIDATES]}
    return max(combinations(squares, 2), key=score_pair)


def _plot_scatter(table: ResultTable) -> Chart:
    names, members = _rank_numeric_attributes(table), get_side_table(table, "members")
    if len(names) < 2:
        raise ChartNotApplicableError("it needs two numeric attributes that are columns of the source")
    x, y = sorted(_select_scatter_axes(names, members), key=members.data.column_names.index)
    chart = builders.build_scatter_plot(members, x, y, by="cluster")
    series = tuple(replace(points, name=_format_label(points.name, table)) for points in chart.series)
    choice = f"of {len(names)} numeric attributes, the two that best separate the clusters" * (len(names) > 2)
    caption = columns.join_caption(choice, chart.caption)
    return replace(chart, title=f"Clusters by {x} and {y}", caption=caption, series=series)


def _plot_map(table: ResultTable) -> Chart:
    if "members" not in table.side_tables:
        return replace(build_map(table, by="cluster"), title="Cluster centroids")
    chart = build_map(get_side_table(table, "members"), by="cluster")
    series = tuple(replace(points, name=_format_label(points.name, table)) for points in chart.series)
    return replace(chart, title="Clusters", series=series)


def _plot_clustered_locations(table: ResultTable) -> Chart:
    if not table.data.column_names[-1].endswith("radius_km"):
        raise ChartNotApplicableError("no location was clustered")
    return _plot_map(table)


def _plot_boxes(table: ResultTable) -> Chart:
    names, members = _rank_numeric_attributes(table), get_side_table(table, "members")
    if not names:
        raise ChartNotApplicableError("it needs a numeric attribute that is a column of the source")
    clusters = read_numbers(members, "cluster")
    displayed = np.flatnonzero(np.isin(clusters, read_numbers(table, "cluster")))
    rows = columns.take_rows(members, displayed[np.argsort(clusters[displayed], kind="stable")])
    charts = [builders.build_box_plot(rows, name, by=["cluster"]) for name in names[: builders.MAX_FACETS]]
    return builders.build_facets("Each attribute by cluster", charts, len(names), "numeric attribute")


def _plot_profile(table: ResultTable) -> Chart:
    """Plot a heatmap of the unscaled centroids, shaded by their distance from the overall centroid."""
    profile = get_side_table(table, "profile")
    displayed = format_column(table, "cluster")[: builders.MAX_MATRIX_SIZE]
    keys = zip(format_column(profile, "attribute"), format_column(profile, "cluster"), strict=True)
    values = columns.get_column(profile, "value").to_pylist()
    means, contrasts = read_numbers(profile, "mean").tolist(), read_numbers(profile, "contrast").tolist()
    cells = {
        key: (contrast, Scale("").format_value(mean) if value is None else f"{value} ({mean:.0%})")
        for key, value, mean, contrast in zip(keys, values, means, contrasts, strict=True)
    }
    names = list(dict.fromkeys(name for name, _ in cells))
    rows = [[cells.get((name, number), (np.nan, "")) for number in displayed] for name in names]
    total_contrasts = np.array([np.nansum([abs(contrast) for contrast, _ in row]) for row in rows])
    top = columns.select_largest(total_contrasts, builders.MAX_MATRIX_SIZE)
    return spec.Heatmap(
        title="Cluster centroids",
        caption=columns.join_caption(
            format_truncation(len(top), len(names), "attribute", "most discriminative"),
            format_truncation(len(displayed), table.data.num_rows, "cluster"),
            "color shows each centroid's deviation from the overall mean",
        ),
        y_title="attribute",
        x_title="cluster",
        labels=tuple(displayed),
        rows=tuple(spec.Series(names[index], tuple(contrast for contrast, _ in rows[index])) for index in top),
        cell_labels=tuple(tuple(text for _, text in rows[index]) for index in top),
    )


def _plot_dendrogram(table: ResultTable) -> Chart:
    """Plot the last merges. Node ids start at 1: first the rows of `.members`, then the merges."""
    if "tree" not in table.side_tables:
        raise ChartNotApplicableError("only `using hierarchical` gives a tree")
    merges, clusters = get_side_table(table, "tree"), read_numbers(get_side_table(table, "members"), "cluster")
    names = ("node", "left_node", "right_node", "distance", "size")
    nodes, lefts, rights, distances, sizes = (read_numbers(merges, name) for name in names)
    indices = {node: index for index, node in enumerate(nodes.tolist())}
    expanded = set(np.sort(nodes)[-(_MAX_LEAVES - 1) :].tolist())
    # Each cluster is one subtree, so k clusters have k - 1 merges above the cut.
    above_cut = set(np.sort(nodes)[len(nodes) + 1 - int(np.nanmax(clusters)) :].tolist())

    def find_cluster(node: float) -> str | None:
        if node in above_cut:
            return None
        while node in indices:
            node = lefts[indices[node]]
        return _format_label(f"{clusters[int(node) - 1]:.0f}", table)

    def build_node(node: float) -> ChartNode:
        if node not in indices:
            return ChartNode(f"row {node:.0f}", group=find_cluster(node))
        index = indices[node]
        if node not in expanded:
            return ChartNode(format_count(int(sizes[index]), "row"), group=find_cluster(node))
        children = (build_node(lefts[index]), build_node(rights[index]))
        return ChartNode("", children, group=find_cluster(node), height=float(distances[index]))

    caption = format_truncation(len(expanded), len(nodes), "merge", "last")
    return spec.Dendrogram(title="Dendrogram", caption=caption, root=build_node(nodes.max()), scale=Scale("distance"))


CLUSTER_CHARTS = ChartRegistry(
    {
        "scatter plot": _plot_scatter,
        "bar chart": _plot_sizes,
        "pie chart": _plot_pie,
        "box plot": _plot_boxes,
        "crosstab": _plot_profile,
        "tree": _plot_dendrogram,
        "map": _plot_map,
    },
    chain_builders(_plot_dendrogram, _plot_clustered_locations, _plot_scatter, _plot_profile, _plot_sizes),
    {
        "members": chain_builders(_plot_clustered_locations, _plot_scatter, _plot_sizes),
        "profile": _plot_profile,
        "tree": _plot_dendrogram,
    },
)
