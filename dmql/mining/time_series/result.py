"""Builds the result of `mine trends`, its notes, and a side table with one row per series."""

import numpy as np
import pyarrow as pa

from dmql.common.arrays import to_arrow, to_string_array
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.text import format_percentage
from dmql.context import Context
from dmql.mining.attribute_selection import resolve_result_names
from dmql.mining.time_series.calendar import Season
from dmql.mining.time_series.decomposition import MIN_TEST_PERIODS, Decomposition
from dmql.mining.time_series.reporting import choose_number_format, report_periods, report_short_seasons, to_nullable
from dmql.mining.time_series.row_source import describe_period_rows
from dmql.mining.time_series.series import TimeSeries
from dmql.mining.time_series.spec import MineTrends
from dmql.mining.value_text import format_rounded

_COLUMNS = ("period", "value", "trend", "seasonal", "deviation", "unusual", "score")
_SUMMARY_COLUMNS = ("first_trend", "last_trend", "change", "season", "unusual")
_MAX_LISTED = 5


def build_result(
    node: MineTrends, series: TimeSeries, fits: list[Decomposition], seasons: list[Season], context: Context
) -> ResultTable:
    key_names, is_integer = [key.name for key in node.group_by], node.measure.type.is_integer
    names = [*resolve_result_names(key_names, _COLUMNS, context), *_COLUMNS]
    groups, periods = np.divmod(np.arange(series.num_rows), max(len(series.slots), 1))
    values = series.values.ravel()
    trend, seasonal, scores, unusual = (np.array([fit[index] for fit in fits], float).ravel() for index in range(4))
    columns = [
        *(key.take(to_arrow(groups)) for key in series.groups),
        series.periods.take(to_arrow(periods)),
        to_nullable(values).cast(pa.int64() if is_integer and not (abs(values) > 2**53).any() else pa.float64()),
        *map(to_nullable, (trend, seasonal, values - trend - seasonal)),
        to_arrow(unusual).cast(pa.bool_()),
        to_nullable(scores),
    ]
    report_periods(series, node.over.name, "excluded from the fit and never unusual", context)
    _report_components(series, fits, seasons, context)
    summary = _build_summary(series, fits, resolve_result_names(key_names, _SUMMARY_COLUMNS, context))
    decimals = choose_number_format(values)
    formats = {"value": "," if is_integer else decimals, **dict.fromkeys(_COLUMNS[2:5], decimals), "score": ".1f"}
    rows = pa.Table.from_arrays(columns, names)
    source = describe_period_rows(node, series, names[: len(key_names)])
    return ResultTable(
        rows, side_tables={"summary": summary}, formats=formats, subject=node.measure.name, row_source=source
    )


def _build_summary(series: TimeSeries, fits: list[Decomposition], keys: list[str]) -> ResultTable:
    first, last = (np.array([fit.trend[end] for fit in fits], float) for end in (0, -1))
    with np.errstate(all="ignore"):
        change = np.where(first > 0, last / first - 1, np.nan)
    columns = [
        *series.groups,
        *map(to_nullable, (first, last, change)),
        to_string_array([" and ".join(fit.seasons) or None for fit in fits]),
        to_arrow(np.array([fit.is_outlier.sum() for fit in fits], np.int64)),
    ]
    return ResultTable(pa.Table.from_arrays(columns, [*keys, *_SUMMARY_COLUMNS]), formats={"change": PERCENT_FORMAT})


def _report_components(series: TimeSeries, fits: list[Decomposition], seasons: list[Season], context: Context) -> None:
    complete_count = np.count_nonzero(~series.is_partial & ~np.isnan(series.values).all(axis=0))
    if not fits or not complete_count:
        return
    if len(fits) == 1 and not np.isnan(fits[0].trend[0]):
        detected = " and a ".join(fits[0].seasons)
        context.add_note(_describe_trend(fits[0]) + (detected and f", with a {detected} season"))
    report_short_seasons(seasons, int(complete_count), context)
    if complete_count < MIN_TEST_PERIODS:
        context.add_note(f"anomaly detection needs at least {MIN_TEST_PERIODS} periods")
    _report_outliers(series, fits, context)


def _describe_trend(fit: Decomposition) -> str:
    first, last = float(fit.trend[0]), float(fit.trend[-1])
    if not np.ptp(fit.trend):
        return f"the trend is constant at {format_rounded(first)}"
    sign = "+" if last > first else "-"
    change = f" ({sign}{format_percentage(abs(last / first - 1))})" if min(first, last) > 0 else ""
    ends = (format_rounded(end, 10 * abs(last - first)) for end in (first, last))
    return f"the trend {'rises' if last > first else 'falls'} from {' to '.join(ends)}{change}"


def _report_outliers(series: TimeSeries, fits: list[Decomposition], context: Context) -> None:
    groups, periods = np.nonzero(np.array([fit.is_outlier for fit in fits]))
    scores = np.array([fit.scores for fit in fits])[groups, periods]
    phrases = []
    for index in np.argsort(-np.abs(scores).round(6), kind="stable")[:_MAX_LISTED]:
        group, period = int(groups[index]), int(periods[index])
        label = " ".join([*(str(key[group]) for key in series.groups), str(series.periods[period])])
        value, expected = series.values[group, period], fits[group].trend[period] + fits[group].seasonal[period]
        actual_text, expected_text = (format_rounded(x, 10 * abs(value - expected)) for x in (value, expected))
        phrases.append(f"{label} ({actual_text}, expected {expected_text})")
    more = f"; and {len(groups) - _MAX_LISTED:,} more: `such that unusual`" if len(groups) > _MAX_LISTED else ""
    if phrases:
        context.add_note(f"unusual: {'; '.join(phrases)}{more}")
