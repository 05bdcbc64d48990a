"""Renders charts as lines of text for a terminal."""

import math
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import cycle, pairwise
from typing import Any

import numpy as np
from rich.cells import cell_len, chop_cells, set_cell_size

from dmql.common.result_table import PERCENT_FORMAT
from dmql.common.text import format_count
from dmql.rendering.charts import spec
from dmql.rendering.charts.spec import BarChart, Chart, LineChart, Scale, Series, is_skewed
from dmql.rendering.value_formatting import escape_controls

_MAX_WIDTH, _MIN_WIDTH = 110, 30
_MAX_BAR_LENGTH, _MIN_BAR_LENGTH = 40, 8
_EIGHTH_BLOCKS = " ▏▎▍▌▋▊▉"
_MARKERS = "●○▲□◆△■◇"
_DENSITY_MARKERS = "·•●"
_BAND_MARKER = "░"
_PLOT_WIDTH = 72


def render_chart(chart: Chart, width: int) -> list[str]:
    """Return `chart` as printable lines no wider than `width`."""
    chart_width = min(max(width, _MIN_WIDTH), _MAX_WIDTH)
    lines = [*_wrap_text(chart.title, chart_width), *_RENDERERS[type(chart)](chart, chart_width)]
    lines += _wrap_text(f"({chart.caption})", chart_width) if chart.caption else []
    return [part.rstrip() for line in lines for part in chop_cells(line.rstrip(), max(width, 2)) or [""]]


def _wrap_text(text: str, width: int) -> list[str]:
    return textwrap.wrap(escape_controls(text), width, break_on_hyphens=False)


def _wrap_label(label: str, width: int) -> list[str]:
    """Wrap a long label instead of truncating it, since only its end may distinguish it."""
    return [part for line in _wrap_text(label, max(width, 2)) for part in chop_cells(line, max(width, 2))][:4] or [""]


def _pad_texts(texts: Iterable[str], max_width: int, *, right: bool = False) -> list[str]:
    """Pad or truncate `texts` to a common width of at most `max_width`."""
    cells = list(map(escape_controls, texts))
    width = min(max(map(cell_len, cells), default=0), max(max_width, 2))
    cells = [set_cell_size(cell, width - 1) + "…" if cell_len(cell) > width else cell for cell in cells]
    return [" " * (width - cell_len(cell)) + cell if right else set_cell_size(cell, width) for cell in cells]


def _render_facets(chart: spec.FacetGrid, width: int) -> Iterator[str]:
    for facet in chart.charts:
        yield ""
        yield from _wrap_text(facet.title, width)
        render = _RENDERERS[type(facet)]
        yield from _render_line_chart(facet, width, height=7) if isinstance(facet, LineChart) else render(facet, width)


def _render_bars(chart: BarChart, width: int) -> Iterator[str]:
    series_count = len(chart.series)
    rows = [
        (label if index == 0 else "", series.name if series_count > 1 else "", series.values[position])
        for position, label in enumerate(chart.labels)
        for index, series in enumerate(chart.series)
    ]
    annotations = list(chart.annotations) or [""] * len(rows)
    if chart.reference:
        rows, annotations = [*rows, (f"({chart.reference[0]})", "", chart.reference[1])], [*annotations, ""]
    names = [f"{text}  " if series_count > 1 else "" for text in _pad_texts((name for _, name, _ in rows), width // 4)]
    format_value = chart.scale.format_value
    texts = ("" if series_count > 1 and math.isnan(value) else format_value(value) for *_, value in rows)
    value_texts = _pad_texts(texts, 24, right=True)
    available = width - cell_len(names[0]) - len(value_texts[0]) - 4
    labels = [escape_controls(label) for label, _, _ in rows]
    label_width = min(max(map(cell_len, labels)), max(available - 2 * _MIN_BAR_LENGTH, available // 2))
    annotation_width = max(cell_len(escape_controls(text)) for text in annotations) + 2
    if annotation_width == 2 or available - label_width - annotation_width < _MIN_BAR_LENGTH:
        annotations, annotation_width = [""] * len(rows), 0
    length = max(min(available - label_width - annotation_width, _MAX_BAR_LENGTH), 1)
    bars = _draw_bars([0 if math.isnan(value) else value for *_, value in rows], length)
    for label, name, value_text, bar, annotation in zip(labels, names, value_texts, bars, annotations, strict=True):
        first, *rest = _wrap_label(label, label_width)
        yield f"{set_cell_size(first, label_width)}  {name}{value_text}  {bar}  {escape_controls(annotation)}"
        yield from (f"  {line}" for line in rest)
    if chart.scale.name.lower() not in chart.title.lower():
        yield from _wrap_text(f"(bars: {chart.scale.name})", width)


def _draw_bars(values: Sequence[float], length: int) -> list[str]:
    """Return a bar for each value. Negative values extend to the left of a zero line."""
    low, high = min(0, *values), max(0, *values)
    unit = (high - low) / max(length - 2 * (low < 0), 1) or 1
    left, bars = max(round(-low / unit), 1), []
    for value in values:
        full_blocks, eighths = divmod(max(round(value / unit * 8), value > 0), 8)
        bar = ("█" * full_blocks + _EIGHTH_BLOCKS[eighths]).rstrip()
        if low < 0:
            bar = ("█" * round(-value / unit) or "▕" * (value < 0)).rjust(left) + "│" + bar
        bars.append(bar.ljust(length))
    return bars


def _render_pie(chart: spec.PieChart, width: int) -> Iterator[str]:
    series, scale = (Series("", chart.fractions),), Scale("", PERCENT_FORMAT)
    return _render_bars(BarChart(title=chart.title, labels=chart.labels, series=series, scale=scale), width)


def _render_histogram(chart: spec.Histogram, width: int) -> Iterator[str]:
    labels = tuple(f"{low} to {high}" for low, high in pairwise(map(chart.scale.format_tick, chart.edges)))
    series = (Series("", chart.counts),)
    return _render_bars(BarChart(title=chart.title, labels=labels, series=series, scale=Scale("")), width)


def _render_waterfall(chart: spec.WaterfallChart, width: int) -> Iterator[str]:
    bars = chart.list_bars()
    texts = _pad_texts((bar.text for bar in bars), 24, right=True)
    available = width - len(texts[0]) - 4
    label_width = min(max(cell_len(escape_controls(bar.label)) for bar in bars), available * 3 // 5)
    length = max(min(available - label_width, _MAX_BAR_LENGTH), 2)
    ends = [end for bar in bars for end in (bar.start, bar.end)]
    for bar, text in zip(bars, texts, strict=True):
        left, right = sorted(_scale_to_cells([bar.start, bar.end], min(ends), max(ends), length))
        block = "▒" if bar.is_total else "█" if bar.end >= bar.start else "░"
        first, *rest = _wrap_label(bar.label, label_width)
        yield f"{set_cell_size(first, label_width)}  {text}  {' ' * left}{block * max(right - left, 1)}"
        yield from (f"  {line}" for line in rest)


def _render_boxes(chart: spec.BoxPlot, width: int) -> Iterator[str]:
    format_value = chart.scale.format_value
    labels = [f"{text}  " if text else "" for text in _pad_texts((box.label for box in chart.boxes), width // 4)]
    annotations = [
        f"{format_value(box.q1)} | {format_value(box.median)} | {format_value(box.q3)}"
        + (f", {format_count(box.outlier_count, 'outlier')}" if box.outlier_count else "")
        for box in chart.boxes
    ]
    available = width - cell_len(labels[0])
    length = min(available - max(16, *map(len, annotations)) - 2, _MAX_BAR_LENGTH + 10)
    if length < 2 * _MIN_BAR_LENGTH:
        length, annotations = available, [""] * len(annotations)
    low, high = min(box.minimum for box in chart.boxes), max(box.maximum for box in chart.boxes)
    for label, box, annotation in zip(labels, chart.boxes, annotations, strict=True):
        stats = [box.minimum, box.whiskers[0], box.q1, box.median, box.q3, box.whiskers[1], box.maximum]
        minimum, start, q1, median, q3, end, maximum = _scale_to_cells(stats, low, high, length)
        cells = [" "] * length
        cells[minimum] = cells[maximum] = "•"
        cells[start : end + 1] = "─" * (end + 1 - start)
        cells[start], cells[end] = "├", "┤"
        cells[q1 : q3 + 1] = "▒" * (q3 + 1 - q1)
        cells[median] = "█"
        yield f"{label}{''.join(cells)}  {annotation}"
    axis = _format_axis_labels(format_value(low), format_value(high), length)
    yield " " * cell_len(labels[0]) + axis + "  q1 | median | q3" * any(annotations)


def _scale_to_cells(values: Sequence[float], low: float, high: float, cell_count: int) -> list[int]:
    span = high - low
    return [round((value - low) / span * (cell_count - 1)) if span > 0 else cell_count // 2 for value in values]


def _format_axis_labels(first: str, last: str, length: int, middle: str = "") -> str:
    first, last, middle = map(escape_controls, (first, last, middle))
    gap = max(length - cell_len(first) - cell_len(last), 1)
    return first + (middle if cell_len(middle) + 2 <= gap else "").center(gap) + last


class _TextCanvas:
    """A character grid, with the range of the y axis in its left margin."""

    def __init__(self, values: Sequence[float], scale: Scale, width: int, height: int) -> None:
        self.low, self.high = min(values), max(values)
        ticks = [scale.format_value(self.high), *[""] * (height - 2), scale.format_value(self.low)]
        self._margins = _pad_texts(ticks, 24, right=True)
        self.width, self.height = max(min(width - len(self._margins[0]) - 2, _PLOT_WIDTH), 2), height
        self.cells = [[" "] * self.width for _ in range(height)]

    def plot_points(self, columns: Sequence[int], values: Sequence[float], marker: str) -> None:
        for column, value in zip(columns, values, strict=True):
            if not math.isnan(value):
                self.cells[_scale_to_cells([value], self.low, self.high, self.height)[0]][column] = marker

    def fill_band(self, lower: Sequence[float], upper: Sequence[float]) -> None:
        for column, bounds in enumerate(zip(lower, upper, strict=True)):
            if not math.isnan(sum(bounds)):
                bottom, top = _scale_to_cells(bounds, self.low, self.high, self.height)
                for row in self.cells[bottom : top + 1]:
                    row[column] = _BAND_MARKER

    def render_lines(self, first: str, last: str, name: str) -> Iterator[str]:
        for margin, row in zip(self._margins, reversed(self.cells), strict=True):
            yield f"{margin} {'┤' if margin.strip() else '│'}{''.join(row)}"
        indent = " " * (len(self._margins[0]) + 1)
        yield f"{indent}└{'─' * self.width}"
        yield f"{indent} {_format_axis_labels(first, last, self.width, name)}"


def _render_line_chart(chart: LineChart, width: int, height: int = 12) -> Iterator[str]:
    trend = chart.fitted_series[:1]
    bounds = (chart.band.lower, chart.band.upper) if chart.band else ()
    lines = (*(series.values for series in (*chart.series, *trend)), *bounds)
    values = [value for line in lines for value in line if not math.isnan(value)]
    canvas = _TextCanvas(values, chart.scale, width, height)
    columns = _scale_to_cells(chart.x_values, chart.x_values[0], chart.x_values[-1], canvas.width)
    all_columns = list(range(canvas.width))
    if bounds:
        canvas.fill_band(*(np.interp(all_columns, columns, bound).tolist() for bound in bounds))
    for series in trend or chart.series:
        interpolated = np.clip(np.interp(all_columns, columns, series.values), canvas.low, canvas.high)
        canvas.plot_points(all_columns, interpolated.tolist(), "·")
    for series, marker in zip(chart.series, _MARKERS, strict=False):
        canvas.plot_points(columns, series.values, marker)
    values, outliers = list(chart.series[0].values), [deviation.position for deviation in chart.deviations]
    canvas.plot_points([columns[index] for index in outliers], [values[index] for index in outliers], "!")
    yield from canvas.render_lines(chart.labels[0], chart.labels[-1], chart.x_title)
    entries = [f"{marker} {series.name}" for series, marker in zip(chart.series, _MARKERS, strict=False)]
    entries += [f"{_BAND_MARKER} {chart.band.name}"] if chart.band else []
    if len(entries) > 1 or trend:
        anomalies = [f"! {', '.join(chart.labels[index] for index in outliers[:12])}"] if outliers else []
        overflow = [f"and {len(chart.deviations) - 12} more"] * (len(chart.deviations) > 12)
        yield from _render_legend([*entries, *(f"· {line.name}" for line in trend), *anomalies, *overflow], width)


def _render_curves(chart: spec.CurveChart, width: int) -> Iterator[str]:
    curves = [(chart.baseline, "·")] if chart.baseline else []
    curves += zip(chart.series, _MARKERS, strict=False)
    xs = [x for curve, _ in curves for x in curve.xs]
    canvas = _TextCanvas([y for curve, _ in curves for y in curve.ys], chart.y, min(width, 56), 12)
    grid = np.linspace(min(xs), max(xs), canvas.width)
    for curve, marker in curves:
        canvas.plot_points(range(canvas.width), np.interp(grid, curve.xs, curve.ys).tolist(), marker)
    yield escape_controls(chart.y.name)
    yield from canvas.render_lines(chart.x.format_value(min(xs)), chart.x.format_value(max(xs)), chart.x.name)
    yield from _render_legend([f"{marker} {curve.name}" for curve, marker in curves], width)


def _render_legend(entries: Sequence[str], width: int) -> Iterator[str]:
    if sum(cell_len(entry) + 3 for entry in entries) <= width:
        entries = ["   ".join(entries)]
    return (line for entry in entries for line in _wrap_text(entry, width))


def _choose_markers(chart: spec.ScatterPlot) -> list[str]:
    """Return a marker per series. Series that are named by a digit, such as clusters, use that digit."""
    is_numbered = all(series.is_remainder or re.match(r"[0-9](:|$)", series.name) for series in chart.series)
    return [
        "·" if series.is_remainder else series.name[0] if is_numbered else marker
        for series, marker in zip(chart.series, cycle(_MARKERS))
    ]


def _render_scatter(chart: spec.ScatterPlot, width: int) -> Iterator[str]:
    xs, ys = chart.list_coordinates()
    canvas = _TextCanvas(ys, chart.y, width, 14)
    plot_xs, plot_ys = (
        list(map(math.log, values)) if not chart.is_map and is_skewed(values) else values for values in (xs, ys)
    )
    columns = _scale_to_cells(plot_xs, min(plot_xs), max(plot_xs), canvas.width)
    rows = _scale_to_cells(plot_ys, min(plot_ys), max(plot_ys), canvas.height)
    counts = np.zeros((canvas.height, canvas.width, len(chart.series)), np.int64)
    series_indices = (index for index, series in enumerate(chart.series) for _ in series.xs)
    for point in zip(rows, columns, series_indices, strict=True):
        counts[point] += 1
    markers = _choose_markers(chart)
    for row, column in np.argwhere(counts.any(axis=2)):
        cell = counts[row, column]
        density_marker = _DENSITY_MARKERS[int(cell[0] > 1) + int(cell[0] > 5)]
        canvas.cells[row][column] = markers[cell.argmax()] if len(markers) > 1 else density_marker
    for index in reversed(range(len(chart.point_labels))):
        canvas.cells[rows[index]][columns[index]] = str(index + 1)
    yield escape_controls(chart.y.name) + " (logarithmic)" * (plot_ys is not ys)
    x_title = chart.x.name + " (logarithmic)" * (plot_xs is not xs)
    yield from canvas.render_lines(chart.x.format_value(min(xs)), chart.x.format_value(max(xs)), x_title)
    pairs = zip(markers, chart.series, strict=True)
    entries = [series.name if marker.isdecimal() else f"{marker} {series.name}" for marker, series in pairs]
    yield from _render_legend(entries, width) if len(entries) > 1 else ()
    for index, name in enumerate(chart.point_labels):
        color = chart.color
        suffix = f"  ({color[0].name} {color[0].format_value(color[1][index])})" if color else ""
        yield from _wrap_text(f"{index + 1} {name}{suffix}", width)


def _render_heatmap(chart: spec.Heatmap, width: int) -> Iterator[str]:
    rows = _pad_texts([f"{chart.y_title} \\ {chart.x_title}", *(row.name for row in chart.rows)], width // 3)
    shown_count = 0
    for index, label in enumerate(chart.labels):
        cells = _pad_texts([label, *(line[index] for line in chart.cell_labels)], width // 4, right=True)
        if cell_len(rows[0]) + 2 + cell_len(cells[0]) > width:
            break
        rows, shown_count = [f"{row}  {cell}" for row, cell in zip(rows, cells, strict=True)], shown_count + 1
    yield from (rows[0], "─" * cell_len(rows[0]), *rows[1:])
    if shown_count < len(chart.labels):
        yield from _wrap_text(f"({format_count(len(chart.labels) - shown_count, 'more column')} omitted)", width)


def _render_graph(chart: spec.GraphChart, width: int) -> Iterator[str]:
    """Render each source node above its targets."""
    for source in dict.fromkeys(edge.source for edge in chart.edges):
        yield from _wrap_text(source, width)
        edges = [edge for edge in chart.edges if edge.source == source]
        for edge in edges:
            scaled = (chart.weight, edge.weight), (chart.color, edge.color)
            measures = dict.fromkeys(f"{scale.name} {scale.format_value(value)}" for scale, value in scaled)
            first, *rest = _wrap_text(f"{edge.target}  ({', '.join(measures)})", width - 4)
            yield f"{'└' if edge is edges[-1] else '├'}─▶ {first}"
            yield from (f"{' ' if edge is edges[-1] else '│'}   {line}" for line in rest)


# Trees have no entry, since their own text view shows them in full.
_RENDERERS: Mapping[type[Chart], Callable[[Any, int], Iterable[str]]] = {
    Chart: lambda chart, width: (),
    BarChart: _render_bars,
    spec.BoxPlot: _render_boxes,
    spec.CurveChart: _render_curves,
    spec.Histogram: _render_histogram,
    spec.WaterfallChart: _render_waterfall,
    spec.FacetGrid: _render_facets,
    spec.GraphChart: _render_graph,
    LineChart: _render_line_chart,
    spec.Heatmap: _render_heatmap,
    spec.PieChart: _render_pie,
    spec.ScatterPlot: _render_scatter,
}
