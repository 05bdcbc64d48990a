"""Defines the colors, font sizes, text wrapping and axis style of figures; lengths are in inches."""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.colors import LinearSegmentedColormap, to_rgb
from matplotlib.font_manager import FontProperties, fontManager
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from dmql.rendering.charts.spec import Scale
from dmql.rendering.value_formatting import escape_controls

TEXT_COLOR, MUTED_COLOR, GRID_COLOR, NEUTRAL_COLOR, ALERT_COLOR = "#1f2933", "#5f6b7a", "#e3e7ec", "#b8c0ca", "#c92a2a"
# Based on the Okabe-Ito palette, which stays distinguishable with common color vision deficiencies.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a5cc0", "#8c6d31")
SEQUENTIAL_CMAP = LinearSegmentedColormap.from_list("shades", ["#f4f8fb", "#7db7dc", "#08467a"])
MARKER_CMAP = LinearSegmentedColormap.from_list("marks", ["#a9d1ea", "#2a86c0", "#062f57"])
DIVERGING_CMAP = LinearSegmentedColormap.from_list("signed", ["#b35806", "#f7f7f7", "#08589e"])

FONT_SIZE, SMALL_FONT_SIZE, TITLE_FONT_SIZE = 9, 8, 12
LINE_HEIGHT = 0.155

TEXT_BBOX = {"facecolor": "white", "edgecolor": "none", "pad": 1, "alpha": 0.85}
"""The background of text that may overlap a line."""

_FALLBACK_FONTS = "Noto Sans,Noto Sans CJK JP,Noto Sans CJK SC,Microsoft YaHei,Hiragino Sans,Nirmala UI".split(",")
_INVALID_XML_CHARACTER = re.compile("[\ud800-\udfff\ufffe\uffff]")
_MAX_TEXT_LENGTH = 400


class LegendEntry(NamedTuple):
    name: str
    handle: Any


class ChartPanel(NamedTuple):
    """A chart's drawing function, and the size that its axes need, including labels."""

    width: float
    height: float
    draw: Callable[[Any], Sequence[LegendEntry]]


@cache
def get_rc_params() -> dict[str, Any]:
    installed = {font.name for font in fontManager.ttflist}
    return {
        "font.family": ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed), "sans-serif"],
        "font.size": FONT_SIZE,
        "text.color": TEXT_COLOR,
        "text.parse_math": True,
        "text.usetex": False,
        "figure.facecolor": "white",
        "savefig.facecolor": "white",
        "savefig.bbox": None,
        "axes.facecolor": "white",
        "axes.grid": False,
        "axes.axisbelow": True,
        "axes.edgecolor": NEUTRAL_COLOR,
        "axes.labelcolor": MUTED_COLOR,
        "axes.labelsize": FONT_SIZE,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "grid.color": GRID_COLOR,
        **{f"{axis}tick.color": NEUTRAL_COLOR for axis in "xy"},
        **{f"{axis}tick.labelcolor": TEXT_COLOR for axis in "xy"},
        **{f"{axis}tick.labelsize": FONT_SIZE for axis in "xy"},
        "svg.fonttype": "none",
        "svg.hashsalt": "dmql",
    }


def get_color(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def lighten_color(color: str, strength: float) -> tuple[float, float, float]:
    red, green, blue = (1 - strength * (1 - channel) for channel in to_rgb(color))
    return red, green, blue


def wrap_label(text: str, width: int = _MAX_TEXT_LENGTH, max_lines: int = 1) -> str:
    """Wrap `text` to `width` characters and `max_lines` lines, escaping `$` so that it is not mathtext."""
    text = _INVALID_XML_CHARACTER.sub("?", escape_controls(text[:_MAX_TEXT_LENGTH]))
    wrapped = textwrap.wrap(text, width, break_on_hyphens=False) if len(text) > width else [text]
    if 1 < len(wrapped) <= max_lines:
        # Balance the line lengths, so that no word is orphaned.
        for narrower in range(max(len(text) // len(wrapped), *map(len, text.split())), width):
            if len(balanced := textwrap.wrap(text, narrower, break_on_hyphens=False)) == len(wrapped):
                wrapped = balanced
                break
    elif len(wrapped) > max_lines:
        wrapped[max_lines - 1 :] = [" ".join(wrapped[max_lines - 1 :])[: width - 1] + "…"]
    return "\n".join(wrapped).replace("$", r"\$")


@cache
def _get_renderer() -> Any:
    return RendererAgg(1, 1, 144)  # type: ignore[no-untyped-call]


def measure_width(texts: Iterable[str], font_size: float = FONT_SIZE, *, bold: bool = False) -> float:
    """Return the width of the widest line in `texts`."""
    font = FontProperties(size=font_size, weight="bold" if bold else "normal")
    lines = {line.replace(r"\$", "$") for text in texts for line in text.split("\n")}
    widths = (float(_get_renderer().get_text_width_height_descent(line, font, False)[0]) for line in lines)
    return max(widths, default=0) / 144


def measure_height(texts: Iterable[str]) -> float:
    return LINE_HEIGHT * max((text.count("\n") + 1 for text in texts), default=1)


def format_axis(axis: Axis, scale: Scale, *, ticks: int = 6, is_integer: bool = False, is_log: bool = False) -> None:
    if not is_log:
        axis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 5, 10], integer=is_integer))
    axis.set_major_formatter(FuncFormatter(lambda value, _: scale.format_tick(value)))
    axis.set_minor_formatter(NullFormatter())
    axis.set_label_text(wrap_label(scale.name, 60) + (" (logarithmic)" if is_log else ""))
    axis.grid(True)


def annotate_point(axes: Any, text: str, point: Sequence[float], offset: Sequence[float], **options: Any) -> None:
    """Draw `text` at `offset`, in points, from the data coordinates `point`."""
    axes.annotate(text, point, offset, textcoords="offset points", **options)


def draw_colorbar(axes: Any, mappable: Any, scale: Scale, orientation: str) -> None:
    bar = axes.figure.colorbar(mappable, cax=axes, orientation=orientation)
    bar.outline.set_visible(False)
    bar.solids.set_alpha(1)
    format_axis(bar.long_axis, scale, ticks=4)
    bar.long_axis.grid(False)


def is_integral(values: Iterable[float]) -> bool:
    return all(value != value or float(value).is_integer() for value in values)
