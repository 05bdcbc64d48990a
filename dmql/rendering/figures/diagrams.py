"""Draws trees and graphs from left to right, with one row per label so that labels do not overlap."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, Patch, PathPatch
from matplotlib.path import Path

from dmql.rendering.charts.spec import ChartNode, Dendrogram, GraphChart, TreeChart
from dmql.rendering.figures import style
from dmql.rendering.figures.style import ChartPanel, LegendEntry, get_color, measure_height, measure_width, wrap_label

_GAP, _PADDING = 0.26, 0.08


def _assign_group_colors(root: ChartNode) -> dict[str | None, str]:
    names = sorted({leaf.group for leaf in root.list_leaves() if leaf.group is not None}, key=_get_natural_sort_key)
    return {None: style.NEUTRAL_COLOR, **{name: get_color(index) for index, name in enumerate(names)}}


def _get_natural_sort_key(name: str) -> tuple[int, str]:
    number = name.partition(":")[0]
    return len(number) if number.isdecimal() else 0, name


def build_tree_panel(chart: TreeChart, is_small: bool) -> ChartPanel:
    colors = _assign_group_colors(chart.root)
    levels = [[chart.root]]
    while children := [child for node in levels[-1] for child in node.children]:
        levels.append(children)
    max_chars = 30 if len(levels) <= 4 else 22 if len(levels) <= 5 else 17

    def format_label(node: ChartNode) -> str:
        return wrap_label(node.label, max([max_chars, *(min(len(word), 30) for word in node.label.split())]), 3)

    def format_leaf_value(node: ChartNode) -> str:
        return wrap_label(" ".join(node.leaf_value.split()), 56)

    widths = [_measure_box(map(format_label, level)) for level in levels]
    lefts = [0.0, *accumulate(width + _GAP for width in widths)]
    leaf_widths = [max(_measure_box([format_leaf_value(node)]) for node in level) for level in levels]
    right = max(left + width for left, width in zip(lefts[1:], leaf_widths, strict=True))

    def measure_subtree(node: ChartNode) -> float:
        return max(measure_height([format_label(node)]) + 0.2, sum(map(measure_subtree, node.children)))

    def draw_subtree(axes: Axes, node: ChartNode, depth: int, top: float) -> float:
        """Draw `node` and its descendants, and return the y coordinate of its center."""
        heights = list(map(measure_subtree, node.children))
        tops = accumulate(heights, initial=top + (measure_subtree(node) - sum(heights)) / 2)
        child_ys = [draw_subtree(axes, child, depth + 1, y) for child, y in zip(node.children, tops, strict=False)]
        node_y, end = top + measure_subtree(node) / 2, lefts[depth] + widths[depth]
        if child_ys:
            half = measure_height([format_label(node)]) / 2 + 0.1
            node_y = min(max((child_ys[0] + child_ys[-1]) / 2, top + half), top + measure_subtree(node) - half)
        for y in child_ys or [node_y]:
            bend = end + _GAP / 2
            xs, ys = [end, bend, bend, end + _GAP], [node_y, node_y, y, y]
            axes.plot(xs, ys, color=style.NEUTRAL_COLOR, linewidth=1.1, zorder=0)
        _draw_box(axes, format_label(node), lefts[depth], node_y, widths[depth], "#f3f5f8", style.NEUTRAL_COLOR)
        if not child_ys:
            color, text = colors[node.group], format_leaf_value(node)
            fill = style.lighten_color(color, 0.22)
            _draw_box(axes, text, lefts[depth + 1], node_y, _measure_box([text]), fill, color)
        return node_y

    def draw_panel(axes: Axes) -> list[LegendEntry]:
        draw_subtree(axes, chart.root, 0, 0)
        axes.set(xlim=(-0.03, right + 0.03), ylim=(measure_subtree(chart.root), 0))
        axes.set_axis_off()
        return []

    return ChartPanel(right + 0.3, measure_subtree(chart.root) + 0.1, draw_panel)


def _measure_box(texts: Iterable[str]) -> float:
    return measure_width(texts) * 1.03 + 2 * _PADDING


def _draw_box(axes: Axes, text: str, left: float, center_y: float, width: float, fill: Any, edge: str) -> None:
    height = measure_height([text]) + 0.1
    shape = "round,pad=0,rounding_size=0.04"
    axes.add_patch(FancyBboxPatch((left, center_y - height / 2), width, height, shape, fc=fill, ec=edge, linewidth=0.8))
    axes.text(left + _PADDING, center_y, text, va="center", in_layout=False)


def build_dendrogram_panel(chart: Dendrogram, is_small: bool) -> ChartPanel:
    colors, leaves = _assign_group_colors(chart.root), chart.root.list_leaves()
    leaf_indices = {id(leaf): index for index, leaf in enumerate(leaves)}

    def draw_subtree(axes: Axes, node: ChartNode) -> float:
        child_ys = [draw_subtree(axes, child) for child in node.children]
        if not child_ys:
            return leaf_indices[id(node)]
        for child, y in zip(node.children, child_ys, strict=True):
            axes.plot([child.height, node.height], [y] * 2, color=colors[child.group], linewidth=1.5)
        axes.plot([node.height] * 2, [child_ys[0], child_ys[-1]], color=colors[node.group], linewidth=1.5)
        return (child_ys[0] + child_ys[-1]) / 2

    def draw_panel(axes: Axes) -> list[LegendEntry]:
        draw_subtree(axes, chart.root)
        axes.set_yticks(range(len(leaves)), [wrap_label(leaf.label, 30) for leaf in leaves])
        axes.set(xlim=(0, chart.root.height * 1.04 or 1), ylim=(len(leaves) - 0.4, -0.6))
        axes.tick_params(axis="y", length=0)
        style.format_axis(axes.xaxis, chart.scale)
        entries = [LegendEntry(name, Patch(color=color)) for name, color in colors.items() if name is not None]
        return entries if len(set(colors.values())) == len(colors) else []

    return ChartPanel(7.2, 0.18 * len(leaves) + 0.8, draw_panel)


def build_graph_panel(chart: GraphChart, is_small: bool) -> ChartPanel:
    sources, targets = _minimize_crossings(chart)
    texts = [[wrap_label(name, 42, 2) for name in side] for side in (sources, targets)]
    pitch, row_count = max(map(measure_height, texts)) + 0.13, max(len(sources), len(targets))
    weights, values = [edge.weight for edge in chart.edges], [edge.color for edge in chart.edges]
    max_weight = max(map(abs, weights)) or 1
    norm = Normalize(*((min(values), max(values)) if max(values) > min(values) else (values[0] - 1, values[0] + 1)))

    def get_line_width(weight: float) -> float:
        return 0.4 + 4.6 * abs(weight) / max_weight

    def get_node_y(name: str, side: Sequence[str]) -> float:
        return (side.index(name) + 0.5) * row_count / len(side)

    def draw_panel(axes: Axes) -> list[LegendEntry]:
        for edge in sorted(chart.edges, key=lambda edge: edge.color):
            start, end = get_node_y(edge.source, sources), get_node_y(edge.target, targets)
            curve = Path([(0, start), (0.5, start), (0.5, end), (0.98, end)], [Path.MOVETO, *[Path.CURVE4] * 3])
            color, width = style.MARKER_CMAP(norm(edge.color)), get_line_width(edge.weight)
            axes.add_patch(PathPatch(curve, facecolor="none", alpha=0.85, edgecolor=color, linewidth=width))
        for x, (side, names, heading) in enumerate(zip((sources, targets), texts, chart.headers, strict=True)):
            ys = [get_node_y(name, side) for name in side]
            axes.plot([x] * len(side), ys, "o>"[x], color=style.MUTED_COLOR, markersize=6 + 2 * x, clip_on=False)
            annotate = partial(style.annotate_point, axes, offset=((-8, 8)[x], 0), ha=("right", "left")[x], va="center")
            for text, y in zip(names, ys, strict=True):
                annotate(text, (x, y))
            annotate(wrap_label(heading, 30), (x, -0.4), weight="bold", color=style.MUTED_COLOR)
        axes.set(xlim=(-0.01, 1.01), ylim=(row_count + 0.3 / pitch, -0.8))
        axes.set_axis_off()
        if max(values) > min(values):
            colorbar_axes = axes.inset_axes((0.1, row_count + 0.2 / pitch, 0.8, 0.1 / pitch), transform=axes.transData)
            style.draw_colorbar(colorbar_axes, ScalarMappable(norm, style.MARKER_CMAP), chart.color, "horizontal")
        entries = []
        for weight in dict.fromkeys((min(weights), max(weights))):
            line = Line2D([], [], color=style.MUTED_COLOR, linewidth=get_line_width(weight))
            entries.append(LegendEntry(f"{chart.weight.name} {chart.weight.format_value(weight)}", line))
        return entries

    return ChartPanel(sum(map(measure_width, texts)) + 3.6, pitch * (row_count + 0.8) + 0.9, draw_panel)


def _minimize_crossings(chart: GraphChart) -> tuple[list[str], list[str]]:
    """Return the sources and targets, ordered by the barycenter heuristic so that few edges cross."""
    pairs = [(edge.source, edge.target) for edge in chart.edges]
    # Connected components are grouped first, since sorting does not separate two interleaved components.
    groups: list[list[tuple[str, str]]] = []
    for pair in pairs:
        adjacent = [group for group in groups if any(pair[0] == other[0] or pair[1] == other[1] for other in group)]
        index = groups.index(adjacent[0]) if adjacent else len(groups)
        groups = [group for group in groups if group not in adjacent]
        groups.insert(index, [*(other for group in adjacent for other in group), pair])
    sides = [list(dict.fromkeys(pair[side] for group in groups for pair in group)) for side in (0, 1)]
    for side in (0, 1) * 4:
        others = sides[1 - side]
        neighbors = {name: [pair[1 - side] for pair in pairs if pair[side] == name] for name in sides[side]}
        sides[side].sort(key=lambda name: fmean(map(others.index, neighbors[name])))
    return sides[0], sides[1]
