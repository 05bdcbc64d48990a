"""Finds isolated extreme values, which would bias the level, the trend and the season of a forecast."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dmql.common.array_types import Flags, Floats
from dmql.mining.forecasting.seasonality import SeasonalLayout
from dmql.mining.forecasting.series_batch import SeriesBatch
from dmql.mining.forecasting.smoothing import estimate_seasons

_RADIUS = 3
"""The half width of the running median. Nearer to an end of the series, an anomaly looks like a level shift."""
_MIN_PERIODS = 12
_SCALE_QUANTILE = 0.8
_THRESHOLD = 4
"""A multiple of that quantile of the absolute residuals, which is about 5 standard deviations."""
_MIN_SCALE = 1e-6
_BASE_COUNT, _MAX_FRACTION = 2, 0.04
"""More extreme values than this count plus this fraction are part of the distribution, so intervals must cover them."""


def mark_anomalies(batch: SeriesBatch, layouts: list[SeasonalLayout]) -> Flags:
    """Mark the values that are far from the running median of the seasonally adjusted series."""
    series = estimate_seasons(batch, layouts, batch.is_positive)
    adjusted = series.remove_season(batch.values, series.fixed_seasons)
    adjusted = series.remove_season(adjusted, series.initial_seasons[:, series.layout.phases])
    adjusted = np.where(batch.is_positive, np.log(adjusted), adjusted)
    padded = np.pad(adjusted, ((0, 0), (_RADIUS, _RADIUS)), constant_values=np.nan)
    residuals = adjusted - _select_quantile(sliding_window_view(padded, 2 * _RADIUS + 1, axis=1), 0.5)[..., 0]
    scales = _select_quantile(np.abs(residuals), _SCALE_QUANTILE)
    is_inner = (batch.times >= _RADIUS) & (batch.times <= batch.last - batch.first - _RADIUS)
    # The median of a phase holds a recurring peak that the season missed, and the bias that an anomaly gave the season.
    deviations = np.abs(residuals - _compute_phase_medians(residuals, layouts[-1]))
    is_extreme = np.minimum(deviations, 2 * np.abs(residuals)) > _THRESHOLD * scales
    is_anomaly = is_extreme & is_inner
    is_eligible = (batch.counts >= _MIN_PERIODS) & (scales > _MIN_SCALE) & ~batch.is_intermittent
    is_eligible &= is_extreme.sum(axis=1, keepdims=True) <= _BASE_COUNT + _MAX_FRACTION * batch.counts
    remaining_counts = batch.counts - is_anomaly.sum(axis=1, keepdims=True)
    for layout in layouts:
        # The remaining values must suffice for the same seasons.
        is_eligible &= (remaining_counts >= layout.season.min_periods) | (batch.counts < layout.season.min_periods)
    return np.asarray(is_anomaly & is_eligible)


def _compute_phase_medians(residuals: Floats, layout: SeasonalLayout) -> Floats:
    """Return the median over all cycles of each period's phase, or 0 if the phase has only one value."""
    grid = layout.build_grid(residuals).swapaxes(1, 2)
    medians = (_select_quantile(grid, 0.5) - _select_quantile(-grid, 0.5))[..., 0] / 2
    return np.where(np.isfinite(grid).sum(axis=-1) > 1, medians, 0)[:, layout.phases]


def _select_quantile(values: Floats, probability: float) -> Floats:
    """Return the nearest-rank quantile along the last axis, without NaN. `np.nanquantile` loops in Python."""
    counts = np.count_nonzero(~np.isnan(values), axis=-1, keepdims=True)
    return np.take_along_axis(np.sort(values), (counts * probability).astype(np.int64), axis=-1)
