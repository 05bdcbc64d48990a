"""Defines chart specifications, which are independent of any renderer. A missing number is NaN."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate

import pyarrow as pa

from dmql.common.result_table import ResultTable
from dmql.errors import Error

_SKEW_RATIO = 25
_MAGNITUDE_SUFFIXES = ((1e12, "T"), (1e9, "B"), (1e6, "M"))


type MarkKeys = pa.Table | None
"""One row for each mark of a chart, with the columns that identify the result row that the mark shows."""


class ChartNotApplicableError(Error):
    """The chart type does not apply to the rows. The message gives the reason."""


@dataclass(frozen=True, kw_only=True)
class Chart:
    """The base chart specification. A plain instance has only text, and represents an empty result."""

    title: str
    caption: str = ""
    """States what was omitted and how to read the chart."""


@dataclass(frozen=True)
class Scale:
    """The name and number format of an axis."""

    name: str
    format: str | None = None

    def format_value(self, value: float) -> str:
        if math.isnan(value):
            return "NULL"
        if self.is_percentage and 0 < abs(value) < 0.001:
            return f"{value * 100:.2g}%"
        if self.format and self.format[-1] in "f%" and abs(value) < 1e15:
            return format(value, self.format)
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"

    def format_tick(self, value: float) -> str:
        value = float(f"{value:.12g}") + 0.0
        if self.is_percentage:
            return f"{value * 100:.6g}%"
        for magnitude, suffix in _MAGNITUDE_SUFFIXES:
            scaled = value / magnitude
            if magnitude <= abs(value) < 1e15 and math.isclose(scaled, round(scaled, 2), rel_tol=1e-12):
                return f"{scaled:g}{suffix}"
        return f"{value:,.12g}"

    @property
    def is_percentage(self) -> bool:
        return bool(self.format and self.format.endswith("%"))


def is_skewed(values: Sequence[float]) -> bool:
    """Return whether a linear axis would compress most `values` into its first few percent."""
    ordered = sorted(values)
    return len(ordered) > 10 and ordered[0] > 0 and ordered[-1] > _SKEW_RATIO * ordered[len(ordered) * 3 // 4]


@dataclass(frozen=True)
class Series:
    name: str
    values: tuple[float, ...]
    keys: MarkKeys = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class BarChart(Chart):
    labels: tuple[str, ...]
    series: tuple[Series, ...]
    scale: Scale
    annotations: tuple[str, ...] = ()
    """One annotation per label, shown after the value when there is a single series."""
    reference: tuple[str, float] | None = None
    """The name and value of a reference line."""


@dataclass(frozen=True, kw_only=True)
class WaterfallChart(Chart):
    """Differences that lead from one total to another. Each field pairs a label with a value."""

    start: tuple[str, float]
    steps: tuple[tuple[str, float], ...]
    end: tuple[str, float]
    scale: Scale
    keys: MarkKeys = field(default=None, compare=False, repr=False)
    """The keys of the first steps."""

    def list_bars(self) -> list[WaterfallBar]:
        totals = list(accumulate((difference for _, difference in self.steps), initial=self.start[1]))
        # An axis from zero would hide differences that are small beside the totals.
        low, high = min(*totals, self.end[1]), max(*totals, self.end[1])
        margin = (high - low) / 2
        origin = low - margin if low > 2 * margin > 0 else high + margin if high < -2 * margin < 0 else 0.0
        bars = [
            WaterfallBar(label, total, total + difference, "+" * (difference > 0) + self.scale.format_value(difference))
            for (label, difference), total in zip(self.steps, totals, strict=False)
        ]
        first, last = (
            WaterfallBar(label, origin, total, self.scale.format_value(total), is_total=True)
            for label, total in (self.start, self.end)
        )
        return [first, *bars, last]


@dataclass(frozen=True)
class WaterfallBar:
    label: str
    start: float
    end: float
    text: str
    is_total: bool = False


@dataclass(frozen=True, kw_only=True)
class Histogram(Chart):
    edges: tuple[float, ...]
    """The bin edges in ascending order, one more than `counts`."""
    counts: tuple[float, ...]
    scale: Scale


@dataclass(frozen=True, kw_only=True)
class PieChart(Chart):
    labels: tuple[str, ...]
    fractions: tuple[float, ...]
    has_remainder: bool
    """Whether the last slice aggregates all remaining values."""
    keys: MarkKeys = field(default=None, compare=False, repr=False)


def assign_slice_colors(pies: Sequence[PieChart], color_count: int) -> list[dict[str, int]]:
    """Return each pie's color index by label. A label has one color in all pies if `color_count` suffices."""
    pie_labels = [pie.labels[: len(pie.labels) - pie.has_remainder] for pie in pies]
    all_labels = list(dict.fromkeys(label for labels in pie_labels for label in labels))
    orders = (all_labels if len(all_labels) <= color_count else labels for labels in pie_labels)
    return [{label: index for index, label in enumerate(order)} for order in orders]


@dataclass(frozen=True)
class Deviation:
    """A point of the first series that is far from its expected value."""

    position: int
    expected: float


@dataclass(frozen=True)
class Band:
    """An interval at each x coordinate of a line chart; NaN where there is none."""

    name: str
    lower: tuple[float, ...]
    upper: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class LineChart(Chart):
    x_title: str
    labels: tuple[str, ...]
    x_values: tuple[float, ...]
    """The x coordinate of each label, in ascending order."""
    series: tuple[Series, ...]
    scale: Scale
    fitted_series: tuple[Series, ...] = ()
    """Fitted lines, drawn behind the data."""
    deviations: tuple[Deviation, ...] = ()
    band: Band | None = None


@dataclass(frozen=True)
class PointSeries:
    """The points of one group."""

    name: str
    xs: tuple[float, ...]
    ys: tuple[float, ...]
    is_remainder: bool = False
    keys: MarkKeys = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class ScatterPlot(Chart):
    x: Scale
    y: Scale
    series: tuple[PointSeries, ...]
    color: tuple[Scale, tuple[float, ...]] | None = None
    """The scale and per-point values that color a single series."""
    point_labels: tuple[str, ...] = ()
    """The labels of the first points of that series."""
    is_map: bool = False
    """Whether x is longitude and y is latitude, in degrees, so that the axes need matching scales."""

    def list_coordinates(self) -> tuple[list[float], list[float]]:
        return [x for series in self.series for x in series.xs], [y for series in self.series for y in series.ys]


@dataclass(frozen=True, kw_only=True)
class CurveChart(Chart):
    """Lines through points in ascending order of x, such as a ROC curve."""

    x: Scale
    y: Scale
    series: tuple[PointSeries, ...]
    baseline: PointSeries | None = None


@dataclass(frozen=True)
class BoxStatistics:
    label: str
    minimum: float
    q1: float
    median: float
    q3: float
    maximum: float
    whiskers: tuple[float, float]
    outlier_count: int


@dataclass(frozen=True, kw_only=True)
class BoxPlot(Chart):
    boxes: tuple[BoxStatistics, ...]
    scale: Scale


@dataclass(frozen=True, kw_only=True)
class Heatmap(Chart):
    y_title: str
    x_title: str
    labels: tuple[str, ...]
    """The column labels."""
    rows: tuple[Series, ...]
    """The values that determine the cell colors."""
    cell_labels: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class GraphEdge:
    source: str
    target: str
    weight: float
    color: float


@dataclass(frozen=True, kw_only=True)
class GraphChart(Chart):
    edges: tuple[GraphEdge, ...]
    headers: tuple[str, str]
    """The headers of the source nodes and of the target nodes."""
    weight: Scale
    color: Scale
    keys: MarkKeys = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class ChartNode:
    """A node of a tree chart. A leaf has a `leaf_value`, and a `group` that determines its color."""

    label: str
    children: tuple[ChartNode, ...] = ()
    leaf_value: str = ""
    group: str | None = None
    height: float = 0.0

    def list_leaves(self) -> list[ChartNode]:
        return [leaf for child in self.children for leaf in child.list_leaves()] or [self]


@dataclass(frozen=True, kw_only=True)
class TreeChart(Chart):
    root: ChartNode


@dataclass(frozen=True, kw_only=True)
class Dendrogram(Chart):
    root: ChartNode
    scale: Scale


@dataclass(frozen=True, kw_only=True)
class FacetGrid(Chart):
    """A grid of small charts of one type, each with its own scale."""

    charts: tuple[Chart, ...]


type ChartBuilder = Callable[[ResultTable], Chart]
"""Receives a table with at least one row, and raises `ChartNotApplicableError` if it cannot chart it."""


@dataclass(frozen=True)
class ChartRegistry:
    """The chart builders of a result type. They read only columns and side tables, so saved results work."""

    charts: Mapping[str, ChartBuilder]
    """The builders by `display as` chart type."""
    default: ChartBuilder
    side_tables: Mapping[str, ChartBuilder] = field(default_factory=dict)
    """The builders for side tables. Each receives the parent result."""


def chain_builders(*builders: ChartBuilder) -> ChartBuilder:
    """Return a builder that uses the first of `builders` that applies to the table."""

    def build_chart(table: ResultTable) -> Chart:
        for builder in builders[:-1]:
            with suppress(ChartNotApplicableError):
                return builder(table)
        return builders[-1](table)

    return build_chart
