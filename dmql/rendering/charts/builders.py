"""Builds each chart type from named result columns, limited to a readable number of elements."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Floats, Int64s
from dmql.common.result_table import ResultTable
from dmql.common.text import format_count
from dmql.rendering.charts import columns, spec
from dmql.rendering.charts.columns import format_column, group_rows, join_caption, read_numbers, take_rows
from dmql.rendering.charts.spec import BarChart, Chart, ChartNotApplicableError, LineChart, Scale, Series
from dmql.rendering.string_arrays import is_numeric_type
from dmql.statistics.quantiles import Quartiles

MAX_BARS, MAX_SERIES, MAX_FACETS = 20, 8, 6
MAX_POINTS, MAX_LINE_POINTS = 5_000, 20_000
MAX_MATRIX_SIZE, MAX_EDGES = 25, 25
_MAX_GROUPED_BARS = 60
_MAX_ANNOTATIONS = 5


class _SeriesGrid(NamedTuple):
    """A measure by category and series. `rows` and `series` index the table rows that label them."""

    values: Floats
    rows: Int64s
    series: Int64s
    row_count: int
    series_count: int
    cell_rows: Int64s
    """The table row of each of `values`, or -1."""


def _build_grid(
    table: ResultTable,
    keys: Sequence[str],
    by: Sequence[str],
    measure: str,
    limits: tuple[int, int],
    *,
    is_ranked: bool,
    rank_by: str | None = None,
) -> _SeriesGrid:
    """Keep the first rows if `is_ranked`, else the largest, and keep the largest series.

    Magnitude is that of `measure`, or of `rank_by` so that charts of several measures select the same.
    """
    values, major, minor = read_numbers(table, measure), group_rows(table, keys), group_rows(table, by)
    if len(np.unique(major.codes * minor.group_count + minor.codes)) < len(values):
        raise ChartNotApplicableError(f"several rows have the same {columns.join_names([*keys, *by]) or 'label'}")
    weights = np.abs(np.nan_to_num(read_numbers(table, rank_by) if rank_by else values))
    rows = np.arange(min(limits[0], major.group_count))
    if not is_ranked:
        rows = columns.select_largest(np.bincount(major.codes, weights), limits[0])
    series = columns.select_largest(np.bincount(minor.codes, weights), limits[1])
    mask = np.isin(major.codes, rows) & np.isin(minor.codes, series)
    cell_rows = np.full((len(series), len(rows)), -1)
    cell_rows[np.searchsorted(series, minor.codes[mask]), np.searchsorted(rows, major.codes[mask])] = np.flatnonzero(
        mask
    )
    cells = np.where(cell_rows >= 0, values[cell_rows], np.nan)
    if np.isnan(cells).all():
        raise ChartNotApplicableError(f"`{measure}` has no values")
    counts = major.group_count, minor.group_count
    return _SeriesGrid(cells, major.first_rows[rows], minor.first_rows[series], *counts, cell_rows)


def _build_series(
    table: ResultTable, keys: Sequence[str], by: Sequence[str], measure: str, grid: _SeriesGrid
) -> tuple[Series, ...]:
    names = columns.format_labels(take_rows(table, grid.series), by) if by else [measure]
    cells = columns.take_row_keys(table, [*keys, *by], np.maximum(grid.cell_rows, 0).ravel())
    marks = (cells.slice(index * len(grid.rows), len(grid.rows)) for index in range(len(names)))
    return tuple(map(Series, names, map(tuple, grid.values.tolist()), marks, strict=True))


def _format_series_caption(grid: _SeriesGrid) -> str:
    return columns.format_truncation(len(grid.series), grid.series_count, "series", "largest", "series")


def _format_title(measure: str, keys: Sequence[str]) -> str:
    return f"{measure} by {columns.join_names(keys)}" if keys else measure


def build_bar_chart(
    table: ResultTable,
    keys: Sequence[str],
    measure: str,
    *,
    by: Sequence[str] = (),
    rank_by: str | None = None,
    title: str | None = None,
    noun: str = "row",
    annotate: Callable[[ResultTable], Sequence[str]] | None = None,
) -> BarChart:
    """Build one bar per value of `keys`, grouped by `by`. A table in task order keeps its first rows."""
    width = min(group_rows(table, by).group_count, MAX_SERIES)
    limit = min(MAX_BARS, _MAX_GROUPED_BARS // width)
    if title and not by:
        # Convert only the displayed rows; the table may have millions.
        head = take_rows(table, np.arange(min(limit, table.data.num_rows)))
        values = read_numbers(head, measure)
        rows = np.arange(len(values))
        grid = _SeriesGrid(values[None], rows, rows[:1], table.data.num_rows, 1, rows[None])
    else:
        if keys and (times := columns.to_time_axis(table, keys[0])) is not None and not title:
            table = take_rows(table, np.argsort(times, kind="stable"))
        grid = _build_grid(table, keys, by, measure, (limit, MAX_SERIES), is_ranked=False, rank_by=rank_by)
    visible = take_rows(table, grid.rows)
    criterion = "first" if title and not by else "largest"
    truncation = columns.format_truncation(len(grid.rows), grid.row_count, noun, criterion)
    return BarChart(
        title=title or _format_title(measure, [*keys, *by]),
        caption=join_caption(truncation, _format_series_caption(grid)),
        labels=tuple(columns.format_labels(visible, keys)),
        series=_build_series(table, keys, by, measure, grid),
        scale=columns.build_scale(table, measure),
        annotations=tuple(annotate(visible)) if annotate and not by else (),
    )


def make_bar_annotator(*names: str) -> Callable[[ResultTable], list[str]]:
    """Return a function that formats the measures `names` as an annotation for each bar."""

    def format_annotations(table: ResultTable) -> list[str]:
        scales = [columns.build_scale(table, name) for name in names]
        cells = ([f"{scale.name} {scale.format_value(x)}" for x in read_numbers(table, scale.name)] for scale in scales)
        return [", ".join(row) for row in zip(*cells, strict=True)]

    return format_annotations


def count_values(table: ResultTable, key: str) -> ResultTable:
    """Return the count (`rows`) of each `value` of `key`, most frequent first."""
    grouping = group_rows(table, [key])
    counts = np.bincount(grouping.codes)
    order = np.argsort(-counts, kind="stable")
    values = columns.get_column(take_rows(table, grouping.first_rows[order]), key)
    return ResultTable(columns.build_table(rows=counts[order]).data.add_column(0, "value", values))


def build_count_chart(table: ResultTable, key: str) -> BarChart:
    return build_bar_chart(count_values(table, key), ["value"], "rows", title=f"rows by {key}", noun="value")


def build_pie_chart(
    table: ResultTable, keys: Sequence[str], measure: str, *, total: float | None = None
) -> spec.PieChart:
    """Show the largest slices and merge the remainder. Pass `total` if `table` omits some slices."""
    values, grouping = np.nan_to_num(read_numbers(table, measure)), group_rows(table, keys)
    if values.min() < 0 or not values.any():
        raise ChartNotApplicableError(f"`{measure}` has {'negative' if values.any() else 'no nonzero'} values")
    sums = np.bincount(grouping.codes, values)
    total = max(total or 0, float(sums.sum()))
    order = np.argsort(-sums, kind="stable")[: MAX_SERIES + 1]
    if len(order) > MAX_SERIES and sums[order].sum() < total * (1 - 1e-9):
        order = order[:-1]
    names = columns.format_labels(take_rows(table, grouping.first_rows[order]), keys)
    fractions = (sums[order] / total).tolist()
    if sum(fractions) < 1 - 1e-9:
        names, fractions = [*names, "(other)"], [*fractions, 1 - sum(fractions)]
    title, is_partial = _format_title(measure, keys), len(names) > min(len(order), MAX_SERIES)
    take_marks = columns.take_row_keys if grouping.group_count == len(values) else columns.take_keys
    marks = take_marks(table, keys, grouping.first_rows[order])
    return spec.PieChart(
        title=title, labels=tuple(names), fractions=tuple(fractions), has_remainder=is_partial, keys=marks
    )


def build_line_chart(
    table: ResultTable, key: str, measure: str, *, by: Sequence[str] = (), rank_by: str | None = None
) -> LineChart:
    """Position times and numbers on a continuous axis. Other keys keep the table's order."""
    xs = columns.to_time_axis(table, key)
    if xs is None:
        is_numeric = is_numeric_type(columns.get_column(table, key).type)
        xs = read_numbers(table, key) if is_numeric else group_rows(table, [key]).codes.astype(np.float64)
    valid = np.flatnonzero(~np.isnan(xs))
    missing = len(xs) - len(valid)
    order = valid[np.argsort(xs[valid], kind="stable")]
    if not 2 <= len(np.unique(xs[order])) <= MAX_LINE_POINTS:
        raise ChartNotApplicableError(f"a line chart requires 2 to {MAX_LINE_POINTS:,} values of `{key}`")
    table = take_rows(table, order)
    grid = _build_grid(table, [key], by, measure, (MAX_LINE_POINTS, MAX_SERIES), is_ranked=True, rank_by=rank_by)
    exclusion = f"excludes {format_count(missing, 'row')} with no {key}" if missing else ""
    return LineChart(
        title=_format_title(measure, [key, *by]),
        caption=join_caption(_format_series_caption(grid), exclusion),
        x_title=key,
        labels=tuple(format_column(take_rows(table, grid.rows), key)),
        x_values=tuple(xs[order][grid.rows].tolist()),
        series=_build_series(table, [key], by, measure, grid),
        scale=columns.build_scale(table, measure),
    )


def sample_indices(count: int, head: int = 0) -> Int64s:
    """Return a deterministic sample of at most `MAX_POINTS` indices that includes the first `head`."""
    if count <= MAX_POINTS:
        return np.arange(count)
    sampled = head + np.random.default_rng(0).choice(count - head, MAX_POINTS - head, replace=False)
    return np.concatenate([np.arange(head), np.sort(sampled)])


def build_scatter_plot(
    table: ResultTable,
    x: str,
    y: str,
    *,
    by: str | None = None,
    color: str | None = None,
    keys: Sequence[str] = (),
    mark_keys: Sequence[str] = (),
    noun: str = "row",
) -> spec.ScatterPlot:
    """Color groups by `by`, or by the numeric column `color`.

    `keys` identify the points and label the first of them; `mark_keys` only identify them.
    """
    xs, ys = read_numbers(table, x), read_numbers(table, y)
    complete = np.flatnonzero(~np.isnan(xs + ys))
    if not len(complete):
        raise ChartNotApplicableError(f"no row has both `{x}` and `{y}`")
    indices, missing = complete[sample_indices(len(complete), _MAX_ANNOTATIONS)], len(xs) - len(complete)
    visible, xs, ys = take_rows(table, indices), xs[indices], ys[indices]

    def build_points(name: str, members: Int64s, is_other: bool = False) -> spec.PointSeries:
        marks = columns.take_keys(visible, keys or mark_keys or ([by] if by else [x, y]), members)
        return spec.PointSeries(name, tuple(xs[members].tolist()), tuple(ys[members].tolist()), is_other, marks)

    series = [build_points("", np.arange(len(xs)))]
    if by:
        grouping = group_rows(visible, [by])
        first_rows = take_rows(visible, grouping.first_rows)
        names = format_column(first_rows, by)
        is_named = np.array(columns.get_column(first_rows, by).is_valid().to_pylist())
        largest = columns.select_largest(np.bincount(grouping.codes) * is_named, MAX_SERIES)
        codes = [code for code in largest if is_named[code]]
        series = [build_points(names[code], np.flatnonzero(grouping.codes == code)) for code in codes]
        series.sort(key=lambda points: (len(points.name) if points.name.isdecimal() else 0, points.name))
        if len(others := np.flatnonzero(~np.isin(grouping.codes, codes))):
            series.append(build_points("(other)" if is_named.sum() > len(codes) else f"no {by}", others, True))
    return spec.ScatterPlot(
        title=f"{y} vs. {x}" + (f", by {by}" if by else ""),
        caption=join_caption(
            f"a sample of {len(indices):,} of {format_count(len(complete), noun)}" * (len(indices) < len(complete)),
            f"excludes {format_count(missing, noun)} with missing values" * (missing > 0),
        ),
        x=columns.build_scale(table, x),
        y=columns.build_scale(table, y),
        series=tuple(series),
        color=(columns.build_scale(table, color), tuple(read_numbers(visible, color).tolist())) if color else None,
        point_labels=tuple(columns.format_labels(take_rows(table, indices[:_MAX_ANNOTATIONS]), keys)) if keys else (),
    )


def choose_histogram_edges(minimum: float, maximum: float, row_count: int, *, is_integer: bool) -> Floats:
    """Return equally spaced round edges, such that each value is below the last one."""
    bin_count = min(max(round(2 * row_count ** (1 / 3)), 4), MAX_BARS)
    min_width = max((maximum - minimum) / bin_count, is_integer, max(abs(minimum), abs(maximum)) * 1e-9) or 1.0
    magnitude = 10.0 ** math.floor(math.log10(max(min_width, 1e-300)))
    width = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= min_width * (1 - 1e-12))
    first, last = math.floor(minimum / width), math.floor(maximum / width) + 1
    # Rounding makes an edge such as 0.3 equal the value that is written the same way.
    edges = np.array([float(f"{index * width:.12g}") for index in range(first - 1, last + 2)])
    return edges[np.searchsorted(edges, minimum, "right") - 1 : np.searchsorted(edges, maximum, "right") + 1]


def build_histogram(table: ResultTable, measure: str) -> spec.Histogram:
    values = read_numbers(table, measure)
    if not len(values := values[~np.isnan(values)]):
        raise ChartNotApplicableError(f"`{measure}` has no values")
    is_integer = bool((values == values.round()).all())
    edges = choose_histogram_edges(float(values.min()), float(values.max()), len(values), is_integer=is_integer)
    counts = tuple(np.histogram(values, edges)[0].tolist())
    scale = columns.build_scale(table, measure)
    return spec.Histogram(
        title=measure, caption=HISTOGRAM_CAPTION, edges=tuple(edges.tolist()), counts=counts, scale=scale
    )


HISTOGRAM_CAPTION = "a bin includes its lower edge"
BOX_PLOT_CAPTION = "boxes span the quartiles; whiskers reach at most 1.5 IQR; a dot marks an extreme beyond them"


def build_box(
    label: str, quartiles: Quartiles, minimum: float, maximum: float, outlier_count: int
) -> spec.BoxStatistics:
    low, high = (float(fence[0]) for fence in quartiles.compute_fences())
    q1, median, q3 = (float(quartile[0]) for quartile in (quartiles.q1, quartiles.median, quartiles.q3))
    whiskers = max(minimum, low), min(maximum, high)
    return spec.BoxStatistics(label, minimum, q1, median, q3, maximum, whiskers, outlier_count)


def build_box_plot(table: ResultTable, measure: str, *, by: Sequence[str] = ()) -> spec.BoxPlot:
    values, grouping = read_numbers(table, measure), group_rows(table, by)
    counts = np.bincount(grouping.codes, ~np.isnan(values))
    codes = np.array([code for code in columns.select_largest(counts, MAX_BARS) if counts[code]], np.int64)
    if not len(codes):
        raise ChartNotApplicableError(f"`{measure}` has no values")
    boxes = []
    for code, label in zip(codes, columns.format_labels(take_rows(table, grouping.first_rows[codes]), by), strict=True):
        sample = values[(grouping.codes == code) & ~np.isnan(values)]
        quartiles = Quartiles.from_values(sample)
        low, high = quartiles.compute_fences()
        outliers = int(np.count_nonzero((sample < low) | (sample > high)))
        boxes.append(build_box(label if by else "", quartiles, float(sample.min()), float(sample.max()), outliers))
    truncation = columns.format_truncation(len(codes), int(np.count_nonzero(counts)), "group", "largest")
    title, caption = _format_title(measure, by), join_caption(truncation, BOX_PLOT_CAPTION)
    return spec.BoxPlot(title=title, caption=caption, boxes=tuple(boxes), scale=columns.build_scale(table, measure))


def build_heatmap(table: ResultTable, row_keys: Sequence[str], column_key: str, measure: str) -> spec.Heatmap:
    grid = _build_grid(table, [column_key], row_keys, measure, (MAX_MATRIX_SIZE, MAX_MATRIX_SIZE), is_ranked=False)
    rows, formatter = (
        _build_series(table, [column_key], row_keys, measure, grid),
        columns.build_scale(table, measure).format_value,
    )
    return spec.Heatmap(
        title=_format_title(measure, [*row_keys, column_key]),
        caption=join_caption(
            columns.format_truncation(len(grid.series), grid.series_count, "row", "largest"),
            columns.format_truncation(len(grid.rows), grid.row_count, "column", "largest"),
        ),
        y_title=", ".join(row_keys),
        x_title=column_key,
        labels=tuple(format_column(take_rows(table, grid.rows), column_key)),
        rows=rows,
        cell_labels=tuple(tuple("" if np.isnan(value) else formatter(value) for value in row.values) for row in rows),
    )


def build_confusion_matrix(table: ResultTable, row_key: str, column_key: str, measure: str) -> spec.Heatmap:
    """Use the same labels on both axes, and color each cell by its fraction of the row total."""
    names = format_column(table, row_key)
    totals = dict.fromkeys([*names, *format_column(table, column_key)], 0.0)
    counts = np.nan_to_num(read_numbers(table, measure))
    for name, count in zip(names, counts, strict=True):
        totals[name] += count
    all_labels = list(totals)
    selected = [all_labels[index] for index in columns.select_largest(np.array(list(totals.values())), MAX_MATRIX_SIZE)]
    cells = dict(zip(zip(names, format_column(table, column_key), strict=True), counts.tolist(), strict=True))
    counts_by_row = {name: [cells.get((name, other), 0.0) for other in selected] for name in selected}
    truncation = columns.format_truncation(len(selected), len(totals), "value", "most frequent")
    accuracy = sum(cells.get((name, name), 0) for name in totals) / (counts.sum() or 1)
    return spec.Heatmap(
        title=f"{column_key} vs. {row_key}: {accuracy:.1%} agreement",
        caption=join_caption(truncation, "color shows each cell's fraction of its row"),
        y_title=row_key,
        x_title=column_key,
        labels=tuple(selected),
        rows=tuple(Series(name, tuple(x / (totals[name] or 1) for x in row)) for name, row in counts_by_row.items()),
        cell_labels=tuple(tuple(map(Scale(measure).format_value, row)) for row in counts_by_row.values()),
    )


def build_graph(
    table: ResultTable, source: str, target: str, weight: str, color: str, *, noun: str = "row"
) -> spec.GraphChart:
    head = take_rows(table, np.arange(min(MAX_EDGES, table.data.num_rows)))
    measures = (np.nan_to_num(read_numbers(head, name)).tolist() for name in (weight, color))
    sources, targets = format_column(head, source), format_column(head, target)
    return spec.GraphChart(
        title=f"from {source} to {target}",
        caption=columns.format_truncation(head.data.num_rows, table.data.num_rows, noun),
        edges=tuple(map(spec.GraphEdge, sources, targets, *measures, strict=True)),
        headers=(source, target),
        weight=columns.build_scale(table, weight),
        color=columns.build_scale(table, color),
        keys=columns.take_keys(head, [source, target], np.arange(len(sources))),
    )


def build_facets(title: str, charts: Sequence[Chart], total: int, noun: str, plural: str | None = None) -> Chart:
    """Combine `charts` under one title and caption. `total` also counts the omitted charts."""
    truncation = columns.format_truncation(len(charts), total, noun, plural=plural)
    text = join_caption(truncation, *(chart.caption for chart in charts))
    if len(charts) == 1:
        return replace(charts[0], caption=text)
    facets = tuple(replace(chart, caption="") for chart in _align_series(charts))
    return spec.FacetGrid(title=title, caption=text, charts=facets)


def _align_series(charts: Sequence[Chart]) -> Sequence[Chart]:
    """Give charts that share a legend the same series in the same order, so that colors are consistent."""
    series_charts = [chart for chart in charts if isinstance(chart, BarChart | LineChart)]
    if not any(len(chart.series) > 1 for chart in series_charts):
        return charts
    names = list(dict.fromkeys(series.name for chart in series_charts for series in chart.series))
    if len(names) > MAX_SERIES:
        raise ChartNotApplicableError(f"its charts have more than {MAX_SERIES} series in total")

    def pad_series(chart: BarChart | LineChart) -> Chart:
        by_name, empty = {series.name: series for series in chart.series}, (np.nan,) * len(chart.labels)
        return replace(chart, series=tuple(by_name.get(name, Series(name, empty)) for name in names))

    return list(map(pad_series, series_charts))
