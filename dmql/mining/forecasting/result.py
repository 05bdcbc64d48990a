"""Builds the result of `mine forecast`, its notes, and its side tables."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Flags, Floats, Int64s
from dmql.common.arrays import to_arrow, to_string_array
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.text import format_count, format_percentage
from dmql.context import Context
from dmql.mining.attribute_selection import resolve_result_names
from dmql.mining.forecasting.backtest import BacktestScores
from dmql.mining.forecasting.methods import IntervalForecast
from dmql.mining.forecasting.spec import INTERVAL, MineForecast
from dmql.mining.supervised.metrics import build_metrics_table
from dmql.mining.time_series.reporting import choose_number_format, report_periods, report_short_seasons, to_nullable
from dmql.mining.time_series.series import TimeSeries
from dmql.mining.time_series.spec import SEASON

_COLUMNS = ("forecast", "lower", "upper")
_MAX_LISTED_ANOMALIES = 5
_METRIC_FORMATS = {"mase": ".2f", "smape": PERCENT_FORMAT, "coverage": PERCENT_FORMAT, "baseline": ".2f"}


class SeriesForecasts(NamedTuple):
    history: Floats
    """The observed values, with shape (series, periods)."""
    slots: Int64s
    """The calendar slots of the forecast periods."""
    season_names: list[str]
    forecast: IntervalForecast
    scores: BacktestScores


def build_result(node: MineForecast, series: TimeSeries, forecasts: SeriesForecasts, context: Context) -> ResultTable:
    history, slots, season_names, forecast, scores = forecasts
    reserved = ("period", "value", "season", *_COLUMNS, *scores._fields)
    keys = resolve_result_names([key.name for key in node.group_by], reserved, context)
    groups = dict(zip(keys, series.groups, strict=True))
    periods = series.calendar.build_labels(slots)
    seasons = [" and ".join(np.array(season_names)[flags]) or None for flags in forecast.has_season]
    metrics = {name: _average_metric(getattr(scores, name)) for name in _METRIC_FORMATS}
    summary = groups | {
        "season": to_string_array(seasons),
        "test_periods": to_arrow(np.nan_to_num(scores.test_periods).astype(np.int64)),
        **{name: to_nullable(getattr(scores, name)) for name in _METRIC_FORMATS},
    }
    formats = dict.fromkeys((*_COLUMNS, "value"), choose_number_format(forecast.means))
    history_rows = _build_rows(groups, series.periods[: history.shape[1]], {"value": history})
    side_tables = {
        "metrics": build_metrics_table(metrics),
        "summary": ResultTable(pa.table(summary), formats=_METRIC_FORMATS),
        "history": ResultTable(history_rows, formats={"value": formats["value"]}),
    }
    report_periods(series, node.over.name, "excluded from the fit", context)
    interval = format_percentage(float(node.spec.options[INTERVAL]))
    if history.size:
        extent = f"{format_count(len(periods), series.calendar.name)} from {periods[0]}"
        context.add_note(f"forecast {extent}, with {interval} intervals{_describe_seasons(seasons)}")
        if node.spec.method != "naive":
            all_seasons = series.calendar.list_seasons(series.slots, node.spec.options[SEASON])
            report_short_seasons(all_seasons, int((~np.isnan(history)).sum(axis=1).max()), context)
        _report_anomalies(series, forecast.is_anomaly, context)
        _report_incomplete_series(history, series.calendar.name, context)
        _report_backtest(scores, metrics, series.calendar.name, context)
    elif len(series.periods):
        context.add_note(f"no complete {series.calendar.name} has a value, so there is no forecast")
    period_count = len(periods) if history.size else 0
    columns = {name: values[:, :period_count] for name, values in zip(_COLUMNS, forecast[:3], strict=True)}
    return ResultTable(
        _build_rows(groups, periods[:period_count], columns),
        side_tables=side_tables,
        formats={name: formats[name] for name in _COLUMNS},
        subject=node.measure.name,
    )


def _build_rows(groups: dict[str, pa.ChunkedArray], periods: pa.Array, columns: dict[str, Floats]) -> pa.Table:
    """Return a row for each series and period. The arrays of `columns` have shape (series, periods)."""
    rows, indices = (to_arrow(array.ravel()) for array in np.indices(next(iter(columns.values())).shape))
    keys = {name: key.take(rows) for name, key in groups.items()} | {"period": periods.take(indices)}
    return pa.table(keys | {name: to_nullable(values.ravel()) for name, values in columns.items()})


def _average_metric(values: Floats) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))


def _describe_seasons(seasons: list[str | None]) -> str:
    if len(seasons) == 1:
        return f" and a {seasons[0]} season" if seasons[0] else " and no season"
    return f"; {sum(map(bool, seasons)):,} of {len(seasons):,} series have a season"


def _report_anomalies(series: TimeSeries, is_anomaly: Flags, context: Context) -> None:
    rows, indices = np.nonzero(is_anomaly)
    if len(is_anomaly) == 1 and 0 < len(indices) <= _MAX_LISTED_ANOMALIES:
        labels = ", ".join(str(series.periods[int(index)]) for index in indices)
        context.add_note(f"anomalies, excluded from the fit: {labels}")
    elif len(indices):
        extent = f"{format_count(len(indices), 'value')} in {len(set(rows)):,} series"
        context.add_note(f"anomalies, excluded from the fit: {extent}")


def _report_incomplete_series(history: Floats, unit: str, context: Context) -> None:
    counts = np.count_nonzero(~np.isnan(history), axis=1)
    conditions = {
        "no value, so the forecast is NULL": counts == 0,
        "only one value, so the bounds are NULL": counts == 1,
        f"no value in the last {unit}, so the forecast starts from older values": (counts > 0)
        & np.isnan(history[:, -1]),
    }
    for description, is_affected in conditions.items():
        if count := np.count_nonzero(is_affected):
            context.add_note(f"{count:,} series {'has' if count == 1 else 'have'} {description}")


def _report_backtest(scores: BacktestScores, metrics: dict[str, float | None], unit: str, context: Context) -> None:
    if metrics["smape"] is None:
        context.add_note("there are too few periods for a backtest")
        return
    extent = format_count(int(np.nanmax(scores.test_periods)), unit)
    scope = f"the last {extent}" if len(scores.mase) == 1 else f"up to {extent} of each series"
    parts = [f"sMAPE {metrics['smape']:.1%}", f"{metrics['coverage']:.0%} of values within their interval"]
    if metrics["mase"] is not None:
        parts.insert(0, f"MASE {metrics['mase']:.2f} (naive baseline {metrics['baseline']:.2f}; lower is better)")
    context.add_note(f"backtest on {scope}: {', '.join(parts)}")
