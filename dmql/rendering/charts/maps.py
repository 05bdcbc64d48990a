"""Builds maps: scatter plots of latitude against longitude."""

from dataclasses import replace

import numpy as np

from dmql.common.array_types import Floats
from dmql.common.result_table import ResultTable
from dmql.rendering.charts import builders
from dmql.rendering.charts.columns import join_caption, read_numbers
from dmql.rendering.charts.spec import ChartNotApplicableError, ScatterPlot
from dmql.rendering.string_arrays import is_numeric_type
from dmql.statistics.coordinates import find_coordinate_pairs, wrap_degrees

_MAX_SPAN_RATIO = 0.9
"""The map is cut elsewhere than at the date line if that narrows its series to under this fraction of their width."""


def find_coordinate_columns(table: ResultTable) -> tuple[str, str]:
    """Return the names of the first latitude and longitude columns of `table`."""
    numeric = (column.name for column in table.data.schema if is_numeric_type(column.type))
    if not (pairs := find_coordinate_pairs(numeric)):
        raise ChartNotApplicableError("it requires numeric columns named latitude and longitude, or lat and lon")
    return pairs[0]


def build_map(table: ResultTable, *, by: str | None = None, color: str | None = None) -> ScatterPlot:
    """Color groups by `by`, or by the numeric column `color`."""
    latitude, longitude = find_coordinate_columns(table)
    for name, limit in ((latitude, 90), (longitude, 360)):
        if (is_invalid := abs(read_numbers(table, name)) > limit).any():
            raise ChartNotApplicableError(f"`{name}` is out of range for degrees in row {is_invalid.argmax() + 1}")
    chart = builders.build_scatter_plot(table, longitude, latitude, by=by, color=color)
    longitudes = [np.array(series.xs) for series in chart.series]
    groups = [xs for xs, series in zip(longitudes, chart.series, strict=True) if not series.is_remainder] or longitudes
    west = _choose_western_edge(groups, np.concatenate(longitudes))
    shifted = [tuple((xs - 360 * np.floor((xs - west) / 360)).tolist()) for xs in longitudes]
    is_extended = max(map(max, shifted)) > 180
    return replace(
        chart,
        title=f"Map by {by or color}" if by or color else "Map",
        caption=join_caption(chart.caption, "longitudes continue east past 180°" * is_extended),
        series=tuple(replace(series, xs=xs) for series, xs in zip(chart.series, shifted, strict=True)),
        is_map=True,
    )


def _choose_western_edge(groups: list[Floats], longitudes: Floats) -> float:
    """Return -180, or a meridian that keeps `groups` narrower, in the widest gap between `longitudes` among those."""
    ordered = np.unique(wrap_degrees(longitudes))
    gaps = np.diff(ordered, append=ordered[0] + 360)
    edges = np.append(ordered + gaps / 2, -180)
    spans = np.zeros(len(edges))
    for group in groups:
        # An edge within a group's gap removes that gap from its span.
        values = np.unique(wrap_degrees(group))
        spans += 360 - np.diff(values, append=values[0] + 360)[np.searchsorted(values, edges) - 1]
    best = np.lexsort((-gaps, spans[:-1].round(6)))[0]
    return float(edges[best]) if spans[best] < _MAX_SPAN_RATIO * spans[-1] else -180.0
