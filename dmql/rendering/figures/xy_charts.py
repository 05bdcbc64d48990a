"""Draws charts with two numeric axes: line charts, curves, histograms and scatter plots."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from dmql.rendering.charts.spec import CurveChart, Histogram, LineChart, Scale, ScatterPlot, is_skewed
from dmql.rendering.figures import style
from dmql.rendering.figures.style import ChartPanel, LegendEntry, get_color, measure_width, wrap_label

_MAX_LABELED_DEVIATIONS = 5
_DEVIATION_STYLE = {"color": style.ALERT_COLOR, "size": style.SMALL_FONT_SIZE, "bbox": style.TEXT_BBOX, "zorder": 7}
_FITTED_LINE_STYLES: list[dict[str, Any]] = [
    {"linestyle": "-", "color": style.TEXT_COLOR, "linewidth": 1.3, "zorder": 4},
    {"linestyle": "--", "color": get_color(1), "linewidth": 1.1, "zorder": 2},
]


def _build_marker_entry(name: str, color: str) -> LegendEntry:
    return LegendEntry(name, Line2D([], [], color=color, marker="o", linestyle=""))


def _select_tick_indices(chart: LineChart, max_ticks: int) -> list[int]:
    """Return the indices of the labels to tick, in calendar-friendly steps and with a minimum spacing."""
    count, xs = len(chart.labels), chart.x_values
    step = next((step for step in (1, 2, 3, 4, 6, 12, 24) if count <= step * max_ticks), math.ceil(count / max_ticks))
    indices = [0]
    for index in range(step, count, step):
        if xs[index] - xs[indices[-1]] >= (xs[-1] - xs[0]) / (max_ticks + 1):
            indices.append(index)
    return indices


def build_line_panel(chart: LineChart, is_small: bool) -> ChartPanel:
    width, xs = 7.6, np.array(chart.x_values)

    def draw_panel(axes: Axes) -> list[LegendEntry]:
        entries = []
        for index, series in enumerate(chart.series):
            # A value between two gaps has no line segment, so it needs a marker.
            non_null = ~np.isnan([np.nan, *series.values, np.nan])
            has_marker = non_null[1:-1] & (True if len(xs) <= 60 else ~non_null[:-2] & ~non_null[2:])
            markers: dict[str, Any] = {"marker": "o", "markersize": 3, "markevery": has_marker.tolist(), "zorder": 3}
            (line,) = axes.plot(xs, series.values, color=get_color(index), lw=1.6 if len(xs) < 200 else 0.8, **markers)
            entries.append(LegendEntry(series.name, line))
        entries = entries if len(entries) > 1 or chart.fitted_series else []
        for fitted, options in zip(chart.fitted_series, _FITTED_LINE_STYLES, strict=False):
            entries.append(LegendEntry(fitted.name, axes.plot(xs, fitted.values, **options)[0]))
        if band := chart.band:
            color = get_color(len(chart.series) - 1)
            area = axes.fill_between(xs, band.lower, band.upper, color=color, alpha=0.2, linewidth=0)
            entries.append(LegendEntry(band.name, area))
        entries += _draw_deviations(axes, chart)
        label_width = measure_width(wrap_label(label, 20) for label in sorted(chart.labels, key=len)[-3:])
        ticks = _select_tick_indices(chart, int((width - 1) / (label_width + 0.25)))
        axes.set_xticks(xs[ticks], [wrap_label(chart.labels[tick], 20) for tick in ticks])
        axes.set_xlabel(wrap_label(chart.x_title, 60))
        style.format_axis(axes.yaxis, chart.scale, ticks=4 if is_small else 6)
        axes.margins(x=0.02, y=(0.24 if is_small else 0.12) if chart.deviations else 0.06)
        bottom, top = axes.get_ylim()
        if axes.dataLim.ymin >= 0 and bottom < top / 3 and not chart.deviations:
            axes.set_ylim(bottom=0)
        if is_small and chart.scale.name == chart.title:
            axes.set_ylabel("")
        return entries

    return ChartPanel(width, 1.9 if is_small else 3.6, draw_panel)


def _draw_deviations(axes: Axes, chart: LineChart) -> list[LegendEntry]:
    values, span = chart.series[0].values, chart.x_values[-1] - chart.x_values[0]
    labeled: list[tuple[float, bool]] = []
    for deviation in sorted(chart.deviations, key=lambda point: -abs(values[point.position] - point.expected)):
        x, value = chart.x_values[deviation.position], values[deviation.position]
        axes.plot([x, x], [deviation.expected, value], color=style.ALERT_COLOR, linewidth=1, linestyle=":", zorder=5)
        axes.plot(x, value, "o", color=style.ALERT_COLOR, markersize=5.5, zorder=6)
        fraction, is_above = (x - chart.x_values[0]) / span, value > deviation.expected
        is_clear = all(abs(fraction - other) > 0.24 or is_above != side for other, side in labeled)
        if is_clear and len(labeled) < _MAX_LABELED_DEVIATIONS:
            labeled.append((fraction, is_above))
            text = f"{wrap_label(chart.labels[deviation.position], 20)}: {chart.scale.format_value(value)}"
            horizontal = "left" if fraction < 0.08 else "right" if fraction > 0.92 else "center"
            offset, vertical = ((0, 6), "bottom") if is_above else ((0, -6), "top")
            style.annotate_point(axes, text, (x, value), offset, ha=horizontal, va=vertical, **_DEVIATION_STYLE)
    return [_build_marker_entry("unusual", style.ALERT_COLOR)] if chart.deviations else []


def build_curve_panel(chart: CurveChart, is_small: bool) -> ChartPanel:
    def draw_panel(axes: Axes) -> list[LegendEntry]:
        entries = [
            LegendEntry(curve.name, axes.plot(curve.xs, curve.ys, color=get_color(index), lw=1.8, zorder=3)[0])
            for index, curve in enumerate(chart.series)
        ]
        if baseline := chart.baseline:
            (line,) = axes.plot(baseline.xs, baseline.ys, color=style.MUTED_COLOR, linestyle="--", lw=1)
            entries.append(LegendEntry(baseline.name, line))
        style.format_axis(axes.xaxis, chart.x)
        style.format_axis(axes.yaxis, chart.y)
        axes.margins(0.01)
        return entries

    return ChartPanel(5.2, 4.3, draw_panel)


def build_histogram_panel(chart: Histogram, is_small: bool) -> ChartPanel:
    def draw_panel(axes: Axes) -> list[LegendEntry]:
        widths = np.diff(chart.edges)
        axes.bar(chart.edges[:-1], chart.counts, widths, align="edge", color=get_color(0), edgecolor="white", lw=0.5)
        style.format_axis(axes.xaxis, Scale("" if is_small else chart.scale.name, chart.scale.format), ticks=5)
        style.format_axis(axes.yaxis, Scale("rows"), ticks=4, is_integer=True)
        axes.xaxis.grid(False)
        return []

    return ChartPanel(4.2, 2.0, draw_panel) if is_small else ChartPanel(6.4, 3.4, draw_panel)


def build_scatter_panel(chart: ScatterPlot, is_small: bool) -> ChartPanel:
    xs, ys = chart.list_coordinates()
    marker_size, opacity = (42, 0.9) if len(xs) <= 150 else (18, 0.75) if len(xs) <= 1500 else (7, 0.6)

    def draw_panel(axes: Axes) -> list[LegendEntry]:
        entries = []
        options: dict[str, Any] = {"s": marker_size, "alpha": opacity, "linewidths": 0, "rasterized": len(xs) > 1500}
        if chart.color:
            scale, color_values = chart.color
            # The darkest points are drawn last, so that they stay visible.
            order = np.argsort(color_values, kind="stable")
            sorted_xs, sorted_ys, fills = (np.array(values)[order] for values in (xs, ys, color_values))
            points = axes.scatter(sorted_xs, sorted_ys, c=fills, cmap=style.MARKER_CMAP, **options)
            style.draw_colorbar(axes.inset_axes((1.02, 0, 0.025, 1)), points, scale, "vertical")
        else:
            for index, series in enumerate(chart.series):
                fill = style.NEUTRAL_COLOR if series.is_remainder else get_color(index)
                axes.scatter(series.xs, series.ys, color=fill, zorder=1 if series.is_remainder else 2, **options)
                entries += [_build_marker_entry(series.name, fill)] if len(chart.series) > 1 else []
        for name, axis, scale, values in (("x", axes.xaxis, chart.x, xs), ("y", axes.yaxis, chart.y, ys)):
            if is_log := not chart.is_map and is_skewed(values):
                axes.set(**{f"{name}scale": "log"})
                axis.set_major_locator(LogLocator(subs=(1, 3) if max(values) < 2000 * min(values) else (1,)))
            is_integer = style.is_integral(values) and not scale.is_percentage
            style.format_axis(axis, scale, is_integer=is_integer, is_log=is_log)
        axes.margins(0.06)
        if chart.is_map:
            axes.set_aspect(1 / math.cos(math.radians(min(abs(max(ys) + min(ys)) / 2, 75))), adjustable="datalim")
        return [*entries, *_draw_callouts(axes, chart.point_labels, xs, ys)]

    return ChartPanel(7.2, 4.3, draw_panel)


def _draw_callouts(axes: Axes, names: Sequence[str], xs: Sequence[float], ys: Sequence[float]) -> list[LegendEntry]:
    """Number the first points and return legend entries for `names`. Nearby points share a label."""
    axes.autoscale_view()
    groups: dict[int, list[int]] = {}
    points = list(zip(xs, ys, strict=True))[: len(names)]
    fractions = (axes.transScale + axes.transLimits).transform(np.reshape(points, (-1, 2)))
    for index in range(len(points)):
        near = (other for other in groups if (abs(fractions[other] - fractions[index]) < (0.07, 0.05)).all())
        groups.setdefault(next(near, index), []).append(index)
    for first, members in groups.items():
        text = ", ".join(str(member + 1) for member in members)
        is_right = fractions[first][0] > 0.85
        offset, side = ((-6, 4), "right") if is_right else ((6, 4), "left")
        style.annotate_point(axes, text, points[first], offset, ha=side, weight="bold", bbox=style.TEXT_BBOX)
    if points:
        xs, ys = xs[: len(points)], ys[: len(points)]
        axes.scatter(xs, ys, s=60, facecolors="none", edgecolors=style.TEXT_COLOR, linewidths=0.9, zorder=4)
    return [LegendEntry(f"{number}: {name}", None) for number, name in enumerate(names, 1)]
