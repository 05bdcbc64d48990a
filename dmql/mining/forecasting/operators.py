"""Plans and runs `mine forecast`: selects the history of each series, and forecasts batches of them in parallel."""

from dataclasses import dataclass
from math import ceil

import numpy as np
lazy from scipy.special import gammaln

from dmql.common.array_types import Flags, Floats, Int64s
from dmql.common.result_table import ResultTable
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error
from dmql.mining.forecasting.backtest import BacktestScores, run_backtest
from dmql.mining.forecasting.methods import Forecaster, IntervalForecast
from dmql.mining.forecasting.result import SeriesForecasts, build_result
from dmql.mining.forecasting.seasonality import SeasonalLayout
from dmql.mining.forecasting.series_batch import SeriesBatch
from dmql.mining.forecasting.spec import DEFAULT_HORIZON, HORIZON, INTERVAL, METHODS, MineForecast
from dmql.mining.time_series.calendar import Calendar, Season
from dmql.mining.time_series.series import TimeSeries, check_size, plan_series
from dmql.mining.time_series.spec import SEASON
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator

_BATCH_CELLS = 16_384
_LATE_START_SIGNIFICANCE = 0.01


def plan_forecast(node: MineForecast, backend: Backend, context: Context) -> Operator[ResultTable]:
    options, method = node.spec.options, node.spec.method or METHODS[0]
    return ForecastSeries(plan_series(node), node, method, options[HORIZON], float(options[INTERVAL]), options[SEASON])


@dataclass(frozen=True)
class ForecastSeries(Operator[ResultTable]):
    input: Operator[TimeSeries]
    node: MineForecast
    method: str
    horizon: int | None
    interval: float
    season: int | None

    def execute(self, context: Context) -> ResultTable:
        series = self.input.run(context)
        calendar, history = series.calendar, _select_history(series)
        period_count = history.shape[1]
        seasons = _list_seasons(calendar, series.slots, period_count, self.season)
        horizon = self.horizon or (int(seasons[0].length) if seasons else DEFAULT_HORIZON)
        check_size(len(history), horizon, calendar)
        if calendar.origin + (period_count + horizon) * calendar.step >= 2**63:
            raise Error(
                f"a `horizon` of {format_count(horizon, 'period')} exceeds the range of `{self.node.over.name}`"
            )
        slots = calendar.list_slots(period_count + horizon)
        seasons = _list_seasons(calendar, slots, period_count, self.season)
        seasons = seasons or [Season("", 1, np.zeros(len(slots)))]
        forecaster = Forecaster(self.method, self.interval, list(map(SeasonalLayout, seasons)))
        forecast, scores = _forecast_in_batches(forecaster, history, horizon, context)
        forecasts = SeriesForecasts(
            history, slots[period_count:], [season.name for season in seasons], forecast, scores
        )
        return build_result(self.node, series, forecasts, context)


def _list_seasons(calendar: Calendar, slots: Int64s, period_count: int, length: int | None) -> list[Season]:
    """Return the seasons of which the first `period_count` of `slots` hold a whole cycle."""
    seasons = calendar.list_seasons(slots, length) if period_count else []
    return [season for season in seasons if season.scope is None and int(season.length) <= period_count]


def _select_history(series: TimeSeries) -> Floats:
    """Return the values to fit, up to the last period that has one. NaN marks the periods to skip."""
    history = np.where(series.is_partial | _mark_periods_before_start(series.is_empty), np.nan, series.values)
    return history[:, : np.flatnonzero(~np.isnan(history).all(axis=0)).max(initial=-1) + 1]


def _mark_periods_before_start(is_empty: Flags) -> Flags:
    """Mark the leading empty periods of each series if they are too many for chance, as before a product's launch."""
    is_leading, total = np.logical_and.accumulate(is_empty, axis=1), is_empty.shape[1]
    active, non_empty = total - is_leading.sum(axis=1), total - is_empty.sum(axis=1)
    # The probability that all non-empty periods, placed at random, are among the last `active`.
    log_probabilities = gammaln(active + 1) - gammaln(active - non_empty + 1)
    log_probabilities -= gammaln(total + 1) - gammaln(total - non_empty + 1)
    sparse_count = max(int(np.count_nonzero(2 * non_empty < active)), 1)
    is_late = (non_empty > 1) & (log_probabilities < np.log(_LATE_START_SIGNIFICANCE / sparse_count))
    return np.asarray(is_leading & is_late[:, None])


def _forecast_in_batches(
    forecaster: Forecaster, history: Floats, horizon: int, context: Context
) -> tuple[IntervalForecast, BacktestScores]:
    """Return the forecasts of the `horizon` periods after `history`. They are NaN for a series with no values."""
    rows = np.flatnonzero(~np.isnan(history).all(axis=1))
    outputs = np.full((3, len(history), horizon), np.nan)
    has_season = np.zeros((len(history), len(forecaster.layouts)), np.bool_)
    is_anomaly = np.zeros(history.shape, np.bool_)
    scores = np.full((len(BacktestScores._fields), len(history)), np.nan)

    @np.errstate(all="ignore")
    def forecast_range(first: int, last: int) -> None:
        selected = rows[first:last]
        scales = np.nanmax(np.abs(history[selected]), axis=1, keepdims=True)
        values = history[selected] / np.where(scales > 0, scales, 1)
        batch = SeriesBatch(np.pad(values, ((0, 0), (0, horizon)), constant_values=np.nan))
        *arrays, has_season[selected], anomalies = forecaster.predict(batch)
        is_anomaly[selected] = anomalies[:, :-horizon]
        outputs[:, selected] = np.array(arrays)[:, :, -horizon:] * scales
        scores[:, selected] = run_backtest(forecaster, batch, horizon)
        progress[0] += len(selected)

    # No result depends on the other series of its batch.
    batch_size = min(_BATCH_CELLS // (history.shape[1] + horizon), ceil(len(rows) / context.thread_pool.threads))
    with context.thread_pool.track_progress("forecasting", len(rows), "series") as progress:
        context.thread_pool.map_ranges(forecast_range, len(rows), max(batch_size, 1))
    means, lower, upper = outputs
    return IntervalForecast(means, lower, upper, has_season, is_anomaly), BacktestScores(*scores)
