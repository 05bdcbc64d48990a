"""Infers charts from the columns of a table that no task describes, such as a cube or a SQL result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

from dmql.common.result_table import ResultTable
from dmql.common.text import deduplicate_names, format_count
from dmql.rendering.charts import builders, columns, spec
from dmql.rendering.charts.builders import MAX_FACETS, MAX_SERIES
from dmql.rendering.charts.columns import format_column, group_rows, join_names, read_numbers
from dmql.rendering.charts.maps import build_map, find_coordinate_columns
from dmql.rendering.charts.spec import Chart, ChartNotApplicableError, ChartRegistry, Scale
from dmql.rendering.string_arrays import is_numeric_type
from dmql.statistics.column_profiles import is_identifier_name

_MAX_BAR_SERIES = 5
_MAX_SCALE_RATIO = 8
"""Measures whose largest values are within this ratio can share an axis."""
_MAX_KEYS = 4
_MAX_SUGGESTED_COLUMNS = 50
_MIN_VISIBLE_FRACTION = 0.02


@dataclass(frozen=True)
class _ColumnRoles:
    table: ResultTable
    keys: list[str]
    """The columns that label or group the rows."""
    measures: list[str]
    is_aggregated: bool
    """Whether there is one row for each value of the keys, as after `group by`."""
    _group_counts: dict[tuple[str, ...], int] = field(default_factory=dict)

    @classmethod
    def from_table(cls, table: ResultTable) -> _ColumnRoles:
        names = deduplicate_names([name.replace("count_star()", "count") for name in table.data.column_names])
        table = replace(table, data=table.data.rename_columns(names))
        numeric = [name for name in names if is_numeric_type(table.data[name].type)]
        if table.key_count is not None:
            measures = [name for name in names[table.key_count :] if name in numeric]
            return cls(table, names[: table.key_count], measures, True)
        measures = [name for name in numeric if not is_identifier_name(name)]
        for count in range(min(_MAX_KEYS, len(names) - 1) + 1):
            keys, remaining = names[:count], [name for name in measures if name not in names[:count]]
            if count and pa.types.is_floating(table.data[names[count - 1]].type):
                break
            # All text columns before the first measure belong to the key.
            is_full_key = bool(remaining) and remaining[0] == names[count]
            if is_full_key and group_rows(table, keys).group_count == table.data.num_rows:
                return cls(table, keys, remaining, True)
        keys = [name for name in names if name not in measures]
        # If the rows are not unique by key, low-cardinality columns come first as categories.
        keys.sort(key=lambda key: not 1 < group_rows(table, [key]).group_count <= 20)
        return cls(table, keys, measures, False)

    def require_columns(self, keys: int = 0, measures: int = 1, aggregated: bool = False) -> None:
        if len(self.measures) < measures:
            raise ChartNotApplicableError(f"it requires {format_count(measures, 'numeric column')}")
        if len(self.keys) < keys:
            raise ChartNotApplicableError(f"it requires {format_count(keys, 'label column')}")
        if aggregated and not self.is_aggregated:
            raise ChartNotApplicableError("it requires one row per label, as after `group by`")

    def is_numeric(self, name: str) -> bool:
        return is_numeric_type(self.table.data[name].type)

    def count_groups(self, keys: Sequence[str]) -> int:
        if tuple(keys) not in self._group_counts:
            self._group_counts[tuple(keys)] = group_rows(self.table, keys).group_count
        return self._group_counts[tuple(keys)]

    def find_time_key(self) -> str | None:
        time_keys = (key for key in self.keys if columns.to_time_axis(self.table, key) is not None)
        return next((key for key in time_keys if self.count_groups([key]) > 1), None)

    def find_category_key(self, max_groups: int) -> list[str]:
        """Return the first key that forms 2 to `max_groups` groups, in a list that is empty if none does."""
        max_groups = min(max_groups, self.table.data.num_rows // 2)
        return [key for key in self.keys if 1 < self.count_groups([key]) <= max_groups][:1]

    def find_series_key(self, max_groups: int) -> str | None:
        """Return the last key with at most `max_groups` values that recur across the other keys."""
        for key in reversed(self.keys if len(self.keys) > 1 else []):
            count, others = self.count_groups([key]), self.count_groups([other for other in self.keys if other != key])
            if 1 < count <= max_groups and 1 < others < self.table.data.num_rows > max(count, count * others / 2):
                return key
        return None


def _plot_measures[C: (spec.BarChart, spec.LineChart)](roles: _ColumnRoles, build: Callable[[str], C]) -> Chart:
    """Plot measures of similar scale as the series of one chart, and others as one facet each."""
    non_null = [name for name in roles.measures if not np.isnan(read_numbers(roles.table, name)).all()]
    measures = non_null or roles.measures
    charts = [build(name) for name in measures[:MAX_SERIES]]
    first, title = charts[0], f"{join_names(measures)} by {join_names(roles.keys)}"
    peaks = [np.nanmax(np.abs([series.values for series in chart.series])) for chart in charts]
    layouts = {(len(chart.series), chart.labels, chart.scale.format) for chart in charts}
    has_one_type = len({roles.table.data[name].type for name in measures}) == 1
    can_share_axes = has_one_type and layouts == {(1, first.labels, first.scale.format)}
    if can_share_axes and 1 < len(measures) <= MAX_SERIES and max(peaks) <= _MAX_SCALE_RATIO * min(peaks):
        series = tuple(replace(chart.series[0], name=name) for name, chart in zip(measures, charts, strict=True))
        return replace(first, title=title, series=series, scale=Scale("", first.scale.format))
    if len(charts) > 1:
        charts = [replace(chart, title=chart.scale.name) for chart in charts]
    return builders.build_facets(title, charts[: MAX_FACETS // 2 + 1], len(measures), "measure")


def _infer_bar_chart(roles: _ColumnRoles) -> Chart:
    if not roles.is_aggregated and roles.keys:
        return builders.build_count_chart(roles.table, roles.keys[0])
    roles.require_columns(aggregated=True)
    if roles.table.data.num_rows == 1:
        values = np.array([read_numbers(roles.table, name)[0] for name in roles.measures])
        title = columns.format_labels(roles.table, roles.keys)[0] if roles.keys else join_names(roles.measures)
        table = columns.build_table(name=roles.measures, value=values)
        chart = builders.build_bar_chart(table, ["name"], "value", title=title, noun="column")
        return replace(chart, scale=Scale(""))
    by = [key] if (key := roles.find_series_key(_MAX_BAR_SERIES)) else []
    keys = [name for name in roles.keys if name not in by]
    return _plot_measures(roles, partial(builders.build_bar_chart, roles.table, keys, by=by, rank_by=roles.measures[0]))


def _infer_pie_chart(roles: _ColumnRoles) -> Chart:
    if not roles.is_aggregated and roles.keys:
        counts = builders.build_pie_chart(builders.count_values(roles.table, roles.keys[0]), ["value"], "rows")
        return replace(counts, title=f"rows by {roles.keys[0]}")
    roles.require_columns(keys=1)
    return builders.build_pie_chart(roles.table, roles.keys, roles.measures[0])


def _infer_line_chart(roles: _ColumnRoles) -> Chart:
    if not roles.keys and len(roles.measures) > 1:
        roles = _ColumnRoles(roles.table, roles.measures[:1], roles.measures[1:], True)
    roles.require_columns(keys=1, aggregated=True)
    key = roles.find_time_key() or roles.keys[0]
    by = [name for name in roles.keys if name != key and roles.count_groups([key, name]) > roles.count_groups([key])]
    return _plot_measures(roles, partial(builders.build_line_chart, roles.table, key, by=by, rank_by=roles.measures[0]))


def _infer_scatter_plot(roles: _ColumnRoles) -> Chart:
    numeric_keys = [key for key in roles.keys if roles.is_numeric(key) and not is_identifier_name(key)]
    if len(roles.measures) < 2 or roles.table.key_count is None:
        roles = replace(roles, measures=[*numeric_keys, *roles.measures])
    roles.require_columns(measures=2)
    x, y = roles.measures[:2]
    others = [name for name in roles.table.data.column_names if name not in roles.measures]
    by = next(iter(replace(roles, keys=others).find_category_key(MAX_SERIES)), None)
    keys = roles.keys if roles.is_aggregated else ()
    return builders.build_scatter_plot(
        roles.table, x, y, by=by, keys=() if by or numeric_keys else keys, mark_keys=keys
    )


def _infer_box_plot(roles: _ColumnRoles) -> Chart:
    roles.require_columns()
    by, measures = roles.find_category_key(builders.MAX_BARS), roles.measures
    charts = [builders.build_box_plot(roles.table, name, by=by) for name in measures[:MAX_FACETS]]
    return builders.build_facets(f"distribution of {join_names(measures)}", charts, len(measures), "column")


def _infer_histogram(roles: _ColumnRoles) -> Chart:
    roles.require_columns()
    charts = [builders.build_histogram(roles.table, name) for name in roles.measures[:MAX_FACETS]]
    return builders.build_facets(f"distribution of {join_names(roles.measures)}", charts, len(roles.measures), "column")


def _infer_heatmap(roles: _ColumnRoles) -> Chart:
    roles.require_columns(keys=2, aggregated=True)
    *row_keys, column_key = roles.keys
    if len(row_keys) == 1 and _is_confusion_matrix(roles, row_keys[0], column_key):
        return builders.build_confusion_matrix(roles.table, row_keys[0], column_key, roles.measures[0])
    chart = builders.build_heatmap(roles.table, row_keys, column_key, roles.measures[0])
    return builders.build_facets(chart.title, [chart], len(roles.measures), "measure")


def _is_confusion_matrix(roles: _ColumnRoles, row_key: str, column_key: str) -> bool:
    table, count = roles.table, roles.count_groups([row_key])
    is_count = pa.types.is_integer(columns.get_column(table, roles.measures[0]).type)
    if table.key_count is not None or not is_count or not 1 < count <= 100 or count * count != table.data.num_rows:
        return False
    return set(format_column(table, row_key)) == set(format_column(table, column_key))


def _infer_graph(table: ResultTable) -> Chart:
    roles = _ColumnRoles.from_table(table)
    roles.require_columns(keys=2, aggregated=True)
    return builders.build_graph(roles.table, roles.keys[0], roles.keys[1], roles.measures[0], roles.measures[:2][-1])


def _infer_map(table: ResultTable) -> Chart:
    roles = _ColumnRoles.from_table(table)
    coordinates = find_coordinate_columns(roles.table)
    others = [name for name in roles.table.data.column_names if name not in coordinates]
    labels = [name for name in others if name not in roles.measures]
    by = next(iter(replace(roles, keys=labels).find_category_key(MAX_SERIES)), None)
    color = next((name for name in others if name in roles.measures and not by), None)
    return build_map(roles.table, by=by, color=color)


def _infer_aggregate_chart(roles: _ColumnRoles) -> Chart:
    roles.require_columns(aggregated=True)
    is_large = roles.table.data.num_rows > builders.MAX_POINTS
    if any(map(is_identifier_name, roles.keys)) and len(roles.measures) > (1 if is_large else 2):
        raise ChartNotApplicableError("the rows are not aggregated")
    if (time := roles.find_time_key()) and roles.count_groups([time]) > 2:
        others = [key for key in roles.keys if key != time]
        has_many_series = MAX_SERIES < roles.count_groups(others) < roles.table.data.num_rows
        if has_many_series and roles.count_groups([time]) <= builders.MAX_MATRIX_SIZE:
            return _infer_heatmap(replace(roles, keys=[*others, time]))
        return _infer_line_chart(roles)
    if roles.keys and all(map(roles.is_numeric, roles.keys)):
        if roles.table.data.num_rows > builders.MAX_BARS and not _has_nominal_keys(roles):
            return _infer_line_chart(roles) if len(roles.keys) == 1 else _infer_scatter_plot(roles)
    elif len(roles.keys) == 2 and _is_confusion_matrix(roles, *roles.keys):
        return _infer_heatmap(roles)
    is_grid = len(roles.keys) == 2 and roles.find_series_key(roles.table.data.num_rows)
    if is_grid and not roles.find_series_key(_MAX_BAR_SERIES):
        return _infer_heatmap(roles)
    return _infer_bar_chart(roles)


def _has_nominal_keys(roles: _ColumnRoles) -> bool:
    """Return whether the numeric keys are only labels, such as codes or the keys of a ranking."""
    is_ranking = _is_monotonic(roles, roles.measures[0]) and not _is_monotonic(roles, roles.keys[0])
    return is_ranking or any(map(is_identifier_name, roles.keys))


def _is_monotonic(roles: _ColumnRoles, name: str) -> bool:
    deltas = np.diff(read_numbers(roles.table, name))
    return not (deltas > 0).any() or not (deltas < 0).any()


def _make_chart_builder(build: Callable[[_ColumnRoles], Chart]) -> spec.ChartBuilder:
    return lambda table: _build_with_constant_keys(_ColumnRoles.from_table(table), build)


def _build_with_constant_keys(roles: _ColumnRoles, build: Callable[[_ColumnRoles], Chart]) -> Chart:
    """Move a key that is constant across all rows, as after a slice, into the title."""
    constant = [key for key in roles.keys if roles.is_aggregated and roles.count_groups([key]) == 1]
    if not constant or constant == roles.keys:
        return build(roles)
    chart = build(replace(roles, keys=[key for key in roles.keys if key not in constant]))
    head = columns.take_rows(roles.table, np.arange(1))
    slices = ", ".join(f"{key} {format_column(head, key)[0]}" for key in constant)
    return replace(chart, title=f"{chart.title}, for {slices}")


def suggest_chart(table: ResultTable) -> Chart:
    """Return an unrequested chart only if it is informative: a few measures compared across several rows."""
    if not 2 <= table.data.num_rows <= builders.MAX_LINE_POINTS:
        raise ChartNotApplicableError("there are too few rows, or too many")
    if table.data.num_columns > _MAX_SUGGESTED_COLUMNS:
        raise ChartNotApplicableError("there are too many columns")
    roles = _ColumnRoles.from_table(table)
    roles.require_columns(keys=1, aggregated=True)
    magnitudes = np.abs(np.nan_to_num(read_numbers(roles.table, roles.measures[0])))
    is_skewed = np.quantile(magnitudes, 0.75) <= _MIN_VISIBLE_FRACTION * magnitudes.max()
    is_record_list = any(map(is_identifier_name, roles.keys)) and table.data.num_columns > 2
    if len(roles.measures) > 3 or len(roles.keys) > 3 or is_skewed or is_record_list:
        raise ChartNotApplicableError("a chart would add nothing to the table")
    return _build_with_constant_keys(roles, _infer_aggregate_chart)


_CHARTS = {
    "bar chart": _make_chart_builder(_infer_bar_chart),
    "pie chart": _make_chart_builder(_infer_pie_chart),
    "line chart": _make_chart_builder(_infer_line_chart),
    "scatter plot": _make_chart_builder(_infer_scatter_plot),
    "box plot": _make_chart_builder(_infer_box_plot),
    "histogram": _make_chart_builder(_infer_histogram),
    "heatmap": _make_chart_builder(_infer_heatmap),
}
_DEFAULT_ORDER = (_infer_aggregate_chart, _infer_scatter_plot, _infer_box_plot, _infer_bar_chart)

CUBE_CHARTS = ChartRegistry(_CHARTS, spec.chain_builders(*map(_make_chart_builder, _DEFAULT_ORDER)))
_MATRIX_CHARTS = {"crosstab": _CHARTS["heatmap"], "graph": _infer_graph}
GENERIC_CHARTS = replace(CUBE_CHARTS, charts=_CHARTS | _MATRIX_CHARTS | {"map": _infer_map})
