"""Lays out a figure's title, charts, legend and caption, and sizes the figure from its content."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BytesIO
from threading import RLock
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

from dmql.rendering.charts import spec
from dmql.rendering.charts.spec import Chart, FacetGrid, PieChart
from dmql.rendering.figures import category_charts, diagrams, style, xy_charts
from dmql.rendering.figures.style import ChartPanel, LegendEntry, get_color, measure_height, measure_width, wrap_label

_PANEL_BUILDERS: Mapping[type[Chart], Callable[[Any, bool], ChartPanel]] = {
    Chart: category_charts.build_empty_panel,
    spec.BarChart: category_charts.build_bar_panel,
    spec.BoxPlot: category_charts.build_box_panel,
    spec.WaterfallChart: category_charts.build_waterfall_panel,
    spec.CurveChart: xy_charts.build_curve_panel,
    spec.Histogram: xy_charts.build_histogram_panel,
    spec.LineChart: xy_charts.build_line_panel,
    spec.Heatmap: category_charts.build_heatmap_panel,
    spec.ScatterPlot: xy_charts.build_scatter_panel,
    spec.TreeChart: diagrams.build_tree_panel,
    spec.Dendrogram: diagrams.build_dendrogram_panel,
    spec.GraphChart: diagrams.build_graph_panel,
}
_DPI = 144
_MIN_WIDTH, _MAX_TWO_COLUMN_WIDTH, _MARGIN = 5.0, 11.0, 0.12
_SUBTITLE_HEIGHT = 0.32

# matplotlib's settings and fonts are process-wide, so figures are built one at a time.
_LOCK = RLock()


class NotebookFigure(Figure):
    """A figure that a notebook can display without pyplot."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return _encode_figure(self, "png"), {"width": round(self.get_figwidth() * 96)}


@contextmanager
def _use_figure_style() -> Iterator[list[warnings.WarningMessage]]:
    rc_params: Any = style.get_rc_params()
    with _LOCK, matplotlib.rc_context(rc_params), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def to_figure(chart: Chart) -> Figure:
    with _use_figure_style():
        return _build_figure(chart)


def to_image(chart: Chart, image_format: str) -> tuple[bytes, list[str]]:
    """Return `chart` as image bytes in `image_format` (`png` or `svg`), and notes for the user."""
    with _use_figure_style() as caught:
        image = _encode_figure(_build_figure(chart), image_format)
    # An SVG stores text as text, and its viewer may have other fonts.
    lacks_glyphs = image_format == "png" and any("missing from font" in str(warning.message) for warning in caught)
    return image, ["no installed font covers some characters; a browser may render them from .svg"] * lacks_glyphs


def _encode_figure(figure: Figure, image_format: str) -> bytes:
    image = BytesIO()
    # Omitting the date and version makes the output reproducible.
    metadata = dict.fromkeys(("Date", "Creator", "Format", "Type") if image_format == "svg" else ("Software",))
    with _LOCK:
        figure.savefig(image, format=image_format, dpi=_DPI, metadata=metadata)
    return image.getvalue()


def _build_panels(subcharts: Sequence[Chart]) -> list[ChartPanel]:
    pies = [chart for chart in subcharts if isinstance(chart, PieChart)]
    if not pies:
        return [_PANEL_BUILDERS[type(chart)](chart, len(subcharts) > 1) for chart in subcharts]
    panels = []
    for pie, indices in zip(pies, spec.assign_slice_colors(pies, len(style.PALETTE)), strict=True):
        colors = {label: get_color(index) for label, index in indices.items()}
        panels.append(category_charts.build_pie_panel(pie, {pie.labels[-1]: style.NEUTRAL_COLOR} | colors))
    return panels


def _build_figure(chart: Chart) -> Figure:
    subcharts = chart.charts if isinstance(chart, FacetGrid) else (chart,)
    panels = _build_panels(subcharts)
    max_width = max(panel.width for panel in panels)
    column_count = 2 if len(subcharts) > 1 and 2 * max_width <= _MAX_TWO_COLUMN_WIDTH else 1
    rows = [panels[start : start + column_count] for start in range(0, len(panels), column_count)]
    heights = [max(panel.height for panel in row) + _SUBTITLE_HEIGHT * (len(subcharts) > 1) for row in rows]
    width = max(column_count * max_width + 0.2, _MIN_WIDTH)

    figure = NotebookFigure(figsize=(width, sum(heights)))
    grid = figure.add_gridspec(len(rows), column_count, height_ratios=[max(height - 0.7, 0.25) for height in heights])
    entries: dict[str, LegendEntry] = {}
    for index, (subchart, panel) in enumerate(zip(subcharts, panels, strict=True)):
        axes = figure.add_subplot(grid[divmod(index, column_count)])
        entries |= {entry.name: entry for entry in panel.draw(axes)}
        if len(subcharts) > 1:
            title = wrap_label(subchart.title, 40 if column_count > 1 else 70)
            axes.set_title(title, loc="left", weight="bold", fontsize=9.5)
    _add_title_and_footer(figure, chart, list(entries.values()))
    return figure


def _wrap_to_inches(text: str, width: float, font_size: float, max_lines: int, *, bold: bool = False) -> str:
    max_chars = int(len(text) * width / (measure_width([wrap_label(text)], font_size, bold=bold) or 1) * 0.94)
    return wrap_label(text, max(max_chars, 10), max_lines)


def _add_title_and_footer(figure: Figure, chart: Chart, entries: Sequence[LegendEntry]) -> None:
    """Enlarge `figure` and add the title above the charts, and the legend and caption below them."""
    width, body_height = figure.get_size_inches()
    text_width = width - 2 * _MARGIN
    title = _wrap_to_inches(chart.title, text_width, style.TITLE_FONT_SIZE, 2, bold=True)
    caption = _wrap_to_inches(chart.caption, text_width, style.SMALL_FONT_SIZE, 4)
    names = [_wrap_to_inches(entry.name, text_width - 0.6, 9, 2) for entry in entries]
    column_count = max(1, min(len(entries), int(text_width / (measure_width(names) + 0.65))))
    legend_height = math.ceil(len(entries) / column_count) * 0.2 + sum(name.count("\n") for name in names) * 0.16
    header_height = _MARGIN + 1.45 * measure_height([title])
    caption_height = (measure_height([caption]) if caption else 0) + 0.08
    footer_height = caption_height + legend_height + 0.06 * bool(entries)
    height = header_height + body_height + footer_height
    figure.set_size_inches(width, height)
    body = 0, footer_height / height, 1, body_height / height
    figure.set_layout_engine(ConstrainedLayoutEngine(rect=body, w_pad=0.1, h_pad=0.06))
    left = _MARGIN / width
    figure.text(left, 1 - _MARGIN / height, title, va="top", fontsize=style.TITLE_FONT_SIZE, weight="bold")
    figure.text(left, 0.07 / height, caption, va="bottom", fontsize=style.SMALL_FONT_SIZE, color=style.MUTED_COLOR)
    if entries:
        has_handles = any(entry.handle for entry in entries)
        figure.legend(
            [entry.handle or Line2D([], [], linestyle="") for entry in entries],
            names,
            loc="lower left",
            bbox_to_anchor=(left, (caption_height + 0.03) / height),
            ncols=column_count,
            frameon=False,
            borderpad=0,
            borderaxespad=0,
            handlelength=1.6 * has_handles,
            handletextpad=0.6 * has_handles,
            labelspacing=0.4,
        )
