"""Draws categorical charts: bar charts, waterfalls, pie charts, box plots and heatmaps."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.patches import Patch

from dmql.common.result_table import PERCENT_FORMAT
from dmql.common.text import format_count
from dmql.rendering.charts.spec import BarChart, BoxPlot, Chart, Heatmap, PieChart, Scale, WaterfallChart
from dmql.rendering.figures import style
from dmql.rendering.figures.style import ChartPanel, LegendEntry, get_color, measure_height, measure_width, wrap_label

_LABEL_LIMITS = 52, 3
"""A label's maximum characters per line and maximum line count."""
_BAR_LABEL_STYLE = {"fontsize": style.SMALL_FONT_SIZE, "va": "center", "in_layout": False}


def build_empty_panel(chart: Chart, is_small: bool) -> ChartPanel:
    def draw_panel(axes: Axes) -> list[LegendEntry]:
        axes.set_axis_off()
        return []

    return ChartPanel(4, 0.3, draw_panel)


def _set_row_labels(axes: Axes, labels: Sequence[str]) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)


def build_bar_panel(chart: BarChart, is_small: bool) -> ChartPanel:
    series_count = len(chart.series)
    labels = [wrap_label(label, *((34, 2) if is_small else _LABEL_LIMITS)) for label in chart.labels]
    values = np.array([series.values for series in chart.series])
    format_value = chart.scale.format_value
    texts = [["" if series_count > 1 and math.isnan(value) else format_value(value) for value in row] for row in values]
    if any(chart.annotations):
        annotated = zip(texts[0], chart.annotations, strict=True)
        texts = [[f"{text} · {wrap_label(annotation, 44)}" if annotation else text for text, annotation in annotated]]
    lengths, plot_width = np.nan_to_num(values), 2.2 if is_small else 3.8
    axis_values = [0, *lengths.ravel(), *([chart.reference[1]] if chart.reference else [])]
    low, high = min(axis_values), max(axis_values)
    unit = (high - low or 1) / plot_width
    # A value label follows its bar, so the axis is extended until every label fits.
    label_ends = [
        max(length, 0) / unit + 0.1 + measure_width([text], style.SMALL_FONT_SIZE)
        for row, row_texts in zip(lengths, texts, strict=True)
        for length, text in zip(row, row_texts, strict=True)
    ]
    right = max(*label_ends, high / unit) * 1.04

    def draw_panel(axes: Axes) -> list[LegendEntry]:
        thickness, entries = (0.7 if series_count == 1 else 0.8 / series_count), []
        for index, series in enumerate(chart.series):
            positions = np.arange(len(labels)) + (index - (series_count - 1) / 2) * thickness
            axes.barh(positions, lengths[index], thickness, color=get_color(index))
            entries.append(LegendEntry(series.name, Patch(color=get_color(index))))
            for position, length, text in zip(positions, lengths[index], texts[index], strict=True):
                bbox = style.TEXT_BBOX if chart.reference else None
                style.annotate_point(axes, text, (max(length, 0), position), (4, 0), bbox=bbox, **_BAR_LABEL_STYLE)
        entries = entries if series_count > 1 else []
        axes.axvline(0, color=style.NEUTRAL_COLOR, linewidth=0.8)
        if chart.reference:
            name, value = chart.reference
            line = axes.axvline(value, color=get_color(1), linestyle="--", linewidth=1.3)
            entries.append(LegendEntry(f"{name}: {chart.scale.format_value(value)}", line))
        _set_row_labels(axes, labels)
        is_integer = style.is_integral(axis_values) and not chart.scale.is_percentage
        style.format_axis(axes.xaxis, chart.scale, ticks=3 if is_small else 5, is_integer=is_integer)
        ticks = axes.xaxis.get_major_locator().tick_values(low, high if high > low else 1)
        axes.set_xticks([tick for tick in ticks if low * 1.04 <= tick <= max(high * 1.04, 0)])
        axes.set_xlim(low * 1.04, right * unit)
        axes.grid(False)
        if is_small and chart.scale.name == chart.title:
            axes.set_xlabel("")
        return entries

    pitch = max(measure_height(labels) + 0.11, 0.15 * series_count + 0.1)
    width = measure_width(labels) + right - low * 1.04 / unit + 0.3
    return ChartPanel(width, pitch * (len(labels) + 0.2) + 0.55, draw_panel)


def build_waterfall_panel(chart: WaterfallChart, is_small: bool) -> ChartPanel:
    bars = chart.list_bars()
    labels = [wrap_label(bar.label, *_LABEL_LIMITS) for bar in bars]
    ends = [end for bar in bars for end in (bar.start, bar.end)]
    plot_width, text_width = 4.2, measure_width((bar.text for bar in bars), style.SMALL_FONT_SIZE) + 0.15

    def draw_panel(axes: Axes) -> list[LegendEntry]:
        for row, bar in enumerate(bars):
            color = style.NEUTRAL_COLOR if bar.is_total else get_color(0 if bar.end >= bar.start else 5)
            axes.barh(row, bar.end - bar.start, 0.7, bar.start, color=color)
            style.annotate_point(axes, bar.text, (max(bar.start, bar.end), row), (4, 0), **_BAR_LABEL_STYLE)
            if bar is not bars[-1]:
                axes.plot([bar.end] * 2, [row + 0.35, row + 0.65], color=style.MUTED_COLOR, linewidth=0.8)
        _set_row_labels(axes, labels)
        style.format_axis(axes.xaxis, chart.scale, ticks=4)
        axes.set_xlim(min(ends), max(ends) + (max(ends) - min(ends) or 1) * text_width / plot_width)
        axes.grid(False)
        return []

    height = (measure_height(labels) + 0.14) * (len(labels) + 0.2) + 0.55
    return ChartPanel(measure_width(labels) + plot_width + text_width + 0.3, height, draw_panel)


def build_pie_panel(chart: PieChart, colors: dict[str, str]) -> ChartPanel:
    """Label the slices in a legend, since labels around thin slices would overlap."""
    names = [
        f"{Scale('', PERCENT_FORMAT).format_value(fraction)} · {wrap_label(label, *_LABEL_LIMITS)}"
        for label, fraction in zip(chart.labels, chart.fractions, strict=True)
    ]
    fills = [colors[label] for label in chart.labels]

    def draw_panel(axes: Axes) -> list[LegendEntry]:
        axes.pie(chart.fractions, colors=fills, startangle=90, counterclock=False, wedgeprops={"edgecolor": "white"})
        for fraction, end in zip(chart.fractions, np.cumsum(chart.fractions), strict=True):
            if fraction >= 0.06:
                angle, radius = 2 * math.pi * (end - fraction / 2), 0.68 * (fraction < 1)
                position = radius * math.sin(angle), radius * math.cos(angle)
                axes.text(*position, f"{fraction:.0%}", ha="center", va="center", color="white", weight="bold")
        handles = [Patch(color=fill) for fill in fills]
        legend = axes.legend(handles, names, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        legend.set_in_layout(False)
        axes.set(xlim=(-1.05, 1.05), ylim=(-1.05, 1.05), anchor="W")
        return []

    height = max(2.8, sum(measure_height([name]) + 0.07 for name in names) + 0.2)
    return ChartPanel(height + measure_width(names) + 0.9, height, draw_panel)


def build_box_panel(chart: BoxPlot, is_small: bool) -> ChartPanel:
    labels = [wrap_label(box.label, 28, 2) for box in chart.boxes]
    annotations = [
        f"median {chart.scale.format_value(box.median)}"
        + (f", {format_count(box.outlier_count, 'outlier')}" * (box.outlier_count > 0))
        for box in chart.boxes
    ]

    def draw_panel(axes: Axes) -> list[LegendEntry]:
        box_stats = [
            {"q1": box.q1, "med": box.median, "q3": box.q3, "whislo": box.whiskers[0], "whishi": box.whiskers[1]}
            | {"fliers": [end for end in (box.minimum, box.maximum) if end not in box.whiskers]}
            for box in chart.boxes
        ]
        stroke = {"color": get_color(0), "linewidth": 1.1}
        axes.bxp(
            box_stats,
            range(len(box_stats)),
            widths=0.6,
            orientation="horizontal",
            patch_artist=True,
            manage_ticks=False,
            boxprops={"facecolor": style.lighten_color(get_color(0), 0.25), "edgecolor": get_color(0)},
            medianprops={"color": style.TEXT_COLOR, "linewidth": 1.8},
            whiskerprops=stroke,
            capprops=stroke,
            flierprops={
                "marker": "o",
                "markersize": 4,
                "markerfacecolor": style.ALERT_COLOR,
                "markeredgecolor": "none",
            },
        )
        _set_row_labels(axes, labels)
        extremes = [end for box in chart.boxes for end in (box.minimum, box.maximum)]
        scale = Scale("" if is_small else chart.scale.name, chart.scale.format)
        style.format_axis(axes.xaxis, scale, is_integer=style.is_integral(extremes))
        right_axis = axes.secondary_yaxis("right")
        right_axis.set_yticks(range(len(labels)), annotations, fontsize=style.SMALL_FONT_SIZE, color=style.MUTED_COLOR)
        right_axis.tick_params(length=0)
        right_axis.spines["right"].set_visible(False)
        return []

    pitch = max(0.26 if is_small else 0.36, measure_height(labels) + 0.08)
    width = measure_width(labels) + 5.2 + measure_width(annotations, style.SMALL_FONT_SIZE)
    return ChartPanel(width, pitch * (len(labels) + 0.2) + (0.3 if is_small else 0.55), draw_panel)


def build_heatmap_panel(chart: Heatmap, is_small: bool) -> ChartPanel:
    values = np.array([row.values for row in chart.rows], float)
    names, labels = [wrap_label(row.name, 36) for row in chart.rows], [wrap_label(label, 24) for label in chart.labels]
    texts = [[wrap_label(text, 26) for text in row] for row in chart.cell_labels]
    longest_texts = sorted({text for row in texts for text in row}, key=len)[-8:]
    cell_width = max(measure_width(longest_texts) + 0.2, min(1.1, 4.5 / len(labels)), 0.3)
    is_horizontal = measure_width(labels) + 0.1 <= max(cell_width, 7 / len(labels))
    cell_width = max(cell_width, measure_width(labels) + 0.1) if is_horizontal else cell_width
    max_magnitude = float(np.abs(np.nan_to_num(values)).max()) or 1.0
    is_signed = bool((values < 0).any())
    norm = Normalize(-max_magnitude if is_signed else 0, max_magnitude)
    colormap = style.DIVERGING_CMAP if is_signed else style.SEQUENTIAL_CMAP

    def draw_panel(axes: Axes) -> list[LegendEntry]:
        edges = np.arange(len(labels) + 1) - 0.5, np.arange(len(names) + 1) - 0.5
        axes.pcolormesh(*edges, np.ma.masked_invalid(values), cmap=colormap, norm=norm, edgecolors="white", linewidth=1)
        for row, row_texts in enumerate(texts):
            for column, text in enumerate(row_texts):
                text_color = "white" if abs(values[row, column]) > 0.62 * max_magnitude else style.TEXT_COLOR
                if text:
                    axes.text(column, row, text, ha="center", va="center", color=text_color, in_layout=False)
        _set_row_labels(axes, names)
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.set_xticks(range(len(labels)), labels, rotation=0 if is_horizontal else 90)
        axes.xaxis.tick_top()
        axes.xaxis.set_label_position("top")
        axes.tick_params(length=0)
        axes.spines["bottom"].set_visible(False)
        axes.set(xlabel=wrap_label(chart.x_title, 60), ylabel=wrap_label(chart.y_title, 14 + 3 * len(names)))
        return []

    header_height = style.LINE_HEIGHT if is_horizontal else measure_width(labels)
    height = max(0.28, min(0.7, 2.4 / len(names))) * len(names) + header_height + 0.45
    return ChartPanel(measure_width(names) + cell_width * len(labels) + 0.6, height, draw_panel)
