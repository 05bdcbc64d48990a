"""Fits exponential smoothing and Theta models to a batch of series, and derives their error variances."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dmql.common.array_types import Flags, Floats
from dmql.kernels import exponential_smoothing as kernel
from dmql.mining.forecasting.seasonality import SeasonalLayout, estimate_profiles
from dmql.mining.forecasting.series_batch import SeriesBatch, compute_means

_MIN_TREND_PERIODS = 4
_MIN_TRANSIENT_PERIODS = 30
_MIN_GAMMA = 0.2
_ALPHA_BIAS, _RHO_BIAS = 1.5, 25
"""The downward bias of each estimate, as a multiple of 1 / the number of periods."""
_MIN_HALF_LIFE = 18
_ADDITIVE_PENALTY = 4
"""The AICc improvement that an additive model of a positive series must give."""


class ModelFit(NamedTuple):
    means: Floats
    """The prediction of each period from the earlier ones. Has shape (series, periods), as `variances` has."""
    variances: Floats
    """The error variance of each prediction after the last observed period."""
    criteria: Floats
    """The corrected Akaike information criterion (AICc) of each series."""


@dataclass(frozen=True)
class TrendSpec:
    slope_fraction: float
    """The initial trend, as a fraction of the least squares slope."""
    max_beta: float = 0
    """0 for a fixed trend."""
    phi_range: tuple[float, float] = (1, 1)
    parameter_count: int = 0


NO_TREND = TrendSpec(0)
DAMPED_TREND = TrendSpec(1, max_beta=0.3, phi_range=(0.8, 0.98), parameter_count=3)
LINEAR_TREND = TrendSpec(1, max_beta=0.1, parameter_count=2)
THETA_TREND = TrendSpec(0.5, parameter_count=1)
"""Theta is simple exponential smoothing with a drift of half the slope (Hyndman and Billah, 2003)."""


@dataclass(frozen=True, eq=False)
class SmoothingInput:
    """Series with their seasons. Smoothing updates the shortest season, and the longer ones stay fixed."""

    batch: SeriesBatch
    layout: SeasonalLayout
    is_multiplicative: Flags
    is_intermittent: Flags
    initial_seasons: Floats
    """The term or factor of each phase of `layout`."""
    fixed_seasons: Floats
    """The term or factor of each period."""
    parameter_counts: Floats
    """The effective number of parameters of each season, with shape (series, seasons)."""

    def remove_season(self, values: Floats, seasonal: Floats) -> Floats:
        return np.where(self.is_multiplicative, values / seasonal, values - seasonal)

    def restore_season(self, values: Floats, seasonal: Floats) -> Floats:
        return np.where(self.is_multiplicative, values * seasonal, values + seasonal)


def prepare_smoothing(batch: SeriesBatch, layouts: list[SeasonalLayout]) -> SmoothingInput:
    """Estimate the seasons, as factors if the series is positive, unless terms fit it clearly better."""
    is_positive = batch.is_positive
    additive = estimate_seasons(batch, layouts, np.zeros_like(is_positive))
    if not is_positive.any():
        return additive
    relative = estimate_seasons(batch, layouts, is_positive)
    improvements = fit_model(relative, NO_TREND).criteria - fit_model(additive, NO_TREND).criteria
    is_selected = is_positive & (improvements < _ADDITIVE_PENALTY)
    return replace(
        additive,
        is_multiplicative=is_selected,
        initial_seasons=np.where(is_selected, relative.initial_seasons, additive.initial_seasons),
        fixed_seasons=np.where(is_selected, relative.fixed_seasons, additive.fixed_seasons),
        parameter_counts=np.where(is_selected, relative.parameter_counts, additive.parameter_counts),
    )


def estimate_seasons(batch: SeriesBatch, layouts: list[SeasonalLayout], is_multiplicative: Flags) -> SmoothingInput:
    profiles = estimate_profiles(batch, np.where(is_multiplicative, np.log(batch.values), batch.values), layouts)
    fixed = np.zeros_like(batch.values)
    for layout, profile in zip(layouts[1:], profiles[1:], strict=True):
        fixed += profile.effects[:, layout.phases]
    initial, fixed = (np.where(is_multiplicative, np.exp(effects), effects) for effects in (profiles[0].effects, fixed))
    counts = np.hstack([profile.parameter_counts for profile in profiles])
    return SmoothingInput(batch, layouts[0], is_multiplicative, batch.is_intermittent, initial, fixed, counts)


def fit_model(series: SmoothingInput, trend: TrendSpec) -> ModelFit:
    batch, phases = series.batch, series.layout.phases
    values = series.remove_season(batch.values, series.fixed_seasons)
    has_trend = (batch.counts >= _MIN_TREND_PERIODS) & ~series.is_intermittent
    minimums, maximums, steps, parameters = _build_search_space(series, values, trend, has_trend)
    predictions, deviances = np.full_like(values, np.nan), np.empty((len(values), 1))
    kernel.fit_smoothing(
        values,
        phases,
        batch.first.ravel(),
        series.is_multiplicative.ravel(),
        series.initial_seasons,
        minimums,
        maximums,
        steps,
        parameters,
        np.empty(series.layout.phase_count),
        predictions,
        deviances.ravel(),
    )
    means = series.restore_season(predictions, series.fixed_seasons)
    parameter_counts = 2 + has_trend * trend.parameter_count + series.parameter_counts.sum(axis=1, keepdims=True)
    penalties = 2 * parameter_counts * batch.counts / np.maximum(batch.counts - parameter_counts - 1, 1)
    jacobians = 2 * np.where(series.is_multiplicative & batch.is_observed, np.log(series.fixed_seasons), 0)
    variances = _compute_variances(series, means, parameters, parameter_counts)
    return ModelFit(means, variances, deviances + jacobians.sum(axis=1, keepdims=True) + penalties)


def _build_search_space(series: SmoothingInput, values: Floats, trend: TrendSpec, has_trend: Flags) -> list[Floats]:
    """Return the minimums, maximums, initial steps and initial values of the parameters."""
    batch = series.batch
    adjusted = series.remove_season(values, series.initial_seasons[:, series.layout.phases])
    slope = has_trend * trend.slope_fraction * batch.fit_slopes(adjusted)
    level = compute_means(adjusted, np.where(series.is_intermittent, 1, 0.7) ** np.maximum(batch.times, 0))
    noise = np.nan_to_num(compute_means(np.abs(np.diff(adjusted))))
    slope_range = np.where(has_trend & (trend.max_beta > 0), np.inf, 0)
    has_season = series.parameter_counts[:, :1] > 0
    # The initial season is fitted to all cycles, which hides its drift from the likelihood. A weak one has little.
    min_gamma = _MIN_GAMMA * series.parameter_counts[:, :1] / series.layout.phase_count
    has_transient = (batch.counts >= _MIN_TRANSIENT_PERIODS) & ~series.is_intermittent
    ranges: dict[int, tuple[ArrayLike, ...]] = {
        kernel.ALPHA: (0.01, np.where(series.is_intermittent, 0.3, 1), 0.15, np.where(has_transient, 0.1, 0.3)),
        kernel.BETA: (0, has_trend * trend.max_beta, 0.05, 0.05),
        kernel.GAMMA: (min_gamma, has_season, 0.1, 0.1),
        kernel.PHI: (*trend.phi_range, 0.02, 0.95),
        kernel.RHO: (0, has_transient * 0.95, 0.3, 0.3),
        kernel.LEVEL: (-np.inf, np.inf, noise / 2, level),
        kernel.TREND: (slope - slope_range, slope + slope_range, noise / 10, slope),
    }
    space = np.empty((4, len(values), len(ranges)))
    for index, entries in ranges.items():
        for array, entry in zip(space, entries, strict=True):
            array[:, index, None] = entry
    minimums, maximums, steps, initial = space
    return [minimums, maximums, steps, initial.clip(minimums, maximums)]


def _compute_variances(series: SmoothingInput, means: Floats, parameters: Floats, parameter_counts: Floats) -> Floats:
    """Return the variances of Hyndman et al. (2008, chapter 6), plus that of an estimated drift."""
    batch, layout = series.batch, series.layout
    alpha, beta, gamma, phi, rho = parameters.T[: kernel.LEVEL, :, None]
    lags = np.arange(batch.leads.max())
    permanent = alpha + (1 - alpha) * _ALPHA_BIAS / np.maximum(batch.counts, 2)
    persistence = permanent + (1 - permanent) * np.minimum(rho * (1 + _RHO_BIAS / batch.counts), 1) ** lags
    impulses = persistence + alpha * beta * (np.cumsum(phi**lags, axis=1) - 1)
    impulses += (1 - alpha) * gamma * (lags % layout.phase_count == 0)
    impulses[:, 0] = 1
    factors = np.cumsum(impulses**2, axis=1) + (np.cumsum(persistence, axis=1) - 1) ** 2 / batch.counts
    errors = np.where(series.is_multiplicative, batch.values / means - 1, batch.values - means)
    # Recent errors weigh more, as the noise changes over time.
    ages = np.maximum(batch.last - batch.first - batch.times, 0)
    weights = 0.5 ** (ages / np.maximum(_MIN_HALF_LIFE, batch.counts / 16))
    # Parameters make the fitted errors smaller and the future ones larger. The impulses cover the latter for a season.
    inflation = batch.counts + parameter_counts - series.parameter_counts[:, :1]
    inflation /= np.maximum(batch.counts - parameter_counts, 1)
    # A relative error keeps the size that it has at the last level, even if the forecast falls to 0.
    seasonal = series.initial_seasons[:, layout.phases] * series.fixed_seasons
    floor = seasonal * np.take_along_axis(means / seasonal, batch.last, axis=1)
    scales = np.where(series.is_multiplicative, np.maximum(means, floor), 1)
    factors = np.take_along_axis(factors, batch.leads - 1, axis=1)
    return np.asarray(compute_means(errors**2, weights) * inflation * scales**2 * factors)
