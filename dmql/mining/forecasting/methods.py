"""Forecasts a batch of series with one method, with prediction intervals."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy.special import stdtrit

from dmql.common.array_types import Flags, Floats, Int64s
from dmql.mining.forecasting import smoothing
from dmql.mining.forecasting.anomalies import mark_anomalies
from dmql.mining.forecasting.seasonality import SeasonalLayout
from dmql.mining.forecasting.series_batch import SeriesBatch, compute_means, fill_forward
from dmql.mining.forecasting.smoothing import ModelFit

_MIN_RELATIVE_VALUE = 0.1
_MAX_DEGREES = 20
"""Forecast errors have heavier tails than the normal distribution, however long the series is."""


class IntervalForecast(NamedTuple):
    means: Floats
    """Has shape (series, periods), as the bounds have. Only periods after the last observed one are forecasts."""
    lower: Floats
    upper: Floats
    has_season: Flags
    """Has shape (series, seasons)."""
    is_anomaly: Flags
    """Marks the observed periods that were not fitted."""


@dataclass(frozen=True)
class Forecaster:
    method: str
    interval: float
    layouts: list[SeasonalLayout]
    """The seasons to test for, shortest first. There is at least one, which has one phase if there is no season."""

    def predict(self, batch: SeriesBatch) -> IntervalForecast:
        has_season = np.zeros((len(batch.values), len(self.layouts)), np.bool_)
        is_anomaly = np.zeros_like(batch.is_observed)
        if self.method == "naive":
            means, variances = predict_naive(batch, self.layouts[0])
            has_season[:, :1] = (batch.counts >= self.layouts[0].phase_count) & (self.layouts[0].phase_count > 1)
        else:
            is_anomaly = mark_anomalies(SeriesBatch(batch.values + _compute_offsets(batch)), self.layouts)
            batch = SeriesBatch(np.where(is_anomaly, np.nan, batch.values))
            offsets = _compute_offsets(batch)
            series, fits = smoothing.prepare_smoothing(SeriesBatch(batch.values + offsets), self.layouts), []
            if self.method != "theta":
                fits.append(_fit_ets(series))
            if self.method != "ets":
                fits.append(smoothing.fit_model(series, smoothing.THETA_TREND))
            # Dividing the AICc by the count weights by inverse error variance (Bates and Granger, 1969).
            means, variances, _ = _mix_fits(fits, batch.counts)
            means, has_season = means - offsets, series.parameter_counts > 0
        return IntervalForecast(*self._compute_bounds(batch, means, variances), has_season, is_anomaly)

    def _compute_bounds(self, batch: SeriesBatch, means: Floats, variances: Floats) -> tuple[Floats, Floats, Floats]:
        probability = (1 + self.interval) / 2
        margins = np.sqrt(variances) * stdtrit(np.minimum(batch.counts - 1, _MAX_DEGREES), probability)
        floor = np.where(batch.is_non_negative, 0, -np.inf)
        means = np.maximum(means, floor)
        # The errors of a series with a floor are skewed: this shift makes the interval symmetric in the square root.
        shifts = margins / 4 * np.fmin(margins / np.abs(means), 1) * (batch.is_non_negative & ~batch.is_intermittent)
        upper = means + shifts + margins
        for row in np.flatnonzero(batch.is_intermittent):
            # Intermittent demand has a longer upper tail than any symmetric distribution.
            history = batch.values[row, batch.is_observed[row]]
            upper[row] = np.maximum(upper[row], means[row] + np.quantile(history, probability) - history.mean())
        return means, np.maximum(means + shifts - margins, floor), upper


def predict_naive(batch: SeriesBatch, layout: SeasonalLayout) -> tuple[Floats, Floats]:
    """Predict each period by the last value at its phase, else by the last value. Return the means and variances."""
    seasonal = fill_forward(layout.build_grid(batch.values))[:, layout.cycles, layout.phases]
    is_seasonal = batch.counts >= layout.phase_count
    latest = fill_forward(batch.values)
    means = np.where(np.isnan(seasonal) | ~is_seasonal, latest, seasonal)
    step_counts = np.ceil(batch.leads / np.where(is_seasonal, layout.phase_count, 1))
    return means, compute_means(compute_naive_errors(batch, layout) ** 2) * step_counts


def compute_naive_errors(batch: SeriesBatch, layout: SeasonalLayout) -> Floats:
    """Return the differences from the previous cycle or, for a series that has none, from the previous value."""
    seasonal = batch.values - fill_forward(layout.build_grid(batch.values))[:, layout.cycles, layout.phases]
    has_cycle = ~np.isnan(seasonal).all(axis=1, keepdims=True)
    return np.where(has_cycle, seasonal, batch.values - fill_forward(batch.values))


def _compute_offsets(batch: SeriesBatch) -> Floats:
    """Return what to add to each series so that a few values at or near 0 do not exclude a multiplicative model."""
    offsets = _MIN_RELATIVE_VALUE * compute_means(batch.values) - np.nanmin(batch.values, axis=1, keepdims=True)
    return np.where(batch.is_non_negative & ~batch.is_intermittent, np.maximum(offsets, 0), 0)


def _fit_ets(series: smoothing.SmoothingInput) -> ModelFit:
    """Average the trend types by their Akaike weights."""
    trends = (smoothing.NO_TREND, smoothing.DAMPED_TREND, smoothing.LINEAR_TREND)
    return _mix_fits([smoothing.fit_model(series, trend) for trend in trends], 2)


def _mix_fits(fits: list[ModelFit], temperature: Int64s | int) -> ModelFit:
    """Return the moments of the mixture of `fits`, with weights exp(-AICc / `temperature`).

    Its variance includes the disagreement between them.
    """
    means, variances, criteria = (np.array(arrays) for arrays in zip(*fits, strict=True))
    weights = np.exp((criteria.min(axis=0) - criteria) / temperature)
    weights /= weights.sum(axis=0)
    mean = (weights * means).sum(axis=0)
    return ModelFit(mean, (weights * (variances + (means - mean) ** 2)).sum(axis=0), criteria.min(axis=0))
