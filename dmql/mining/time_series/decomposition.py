"""Decomposes a time series into trend, seasonal and residual components by robust regression.

The trend is piecewise linear with evenly spaced knots, and a season is a sum of harmonics. Huber regression first
excludes suspected outliers, and the inliers select the simplest model that fits. Each period is then tested against a
fit that excludes it (Hadi and Simonoff, 1993), so that a spike can neither mask itself nor bias the seasonal component.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import log, sqrt
from typing import NamedTuple

import numpy as np
lazy from scipy.special import pdtr, pdtrc, stdtrit

from dmql.common.array_types import Flags, Floats
from dmql.mining.time_series.calendar import Season

MIN_TEST_PERIODS = 6
_MIN_SEGMENT_LENGTH, _MAX_SEGMENTS = 6, 32
_MAX_HARMONICS, _MAX_DAILY_HARMONICS = 26, 48
_SCREENING_THRESHOLD = 2.5
_NORMAL_MAD = 0.6745
_MAX_OUTLIER_FRACTION = 0.25
_MAX_ITERATIONS = 12
_HUBER_DELTA, _HUBER_ITERATIONS, _HUBER_TOLERANCE = 1.345, 9, 1e-4
_NOISE_FLOOR = 1e-11
"""A residual below this fraction of the values' magnitude is rounding error, however exact the fit."""
_MIN_DISPERSION = 0.5
"""Integers are treated as counts if their residual variance is at least this fraction of their mean."""
_EXTRA_PENALTY = 4
"""The BIC improvement that a season or a power transform must give, beyond the cost of its parameters."""


class Decomposition(NamedTuple):
    trend: Floats
    seasonal: Floats
    scores: Floats
    """Each residual in standard errors; NaN for a period that was not tested."""
    is_outlier: Flags
    seasons: tuple[str, ...]
    """The names of the detected seasons."""


@dataclass(frozen=True)
class _ModelSpec:
    segments: int
    """The number of linear trend segments; 0 for a constant trend."""
    harmonics: tuple[int, ...]
    """The number of harmonic columns for each season."""
    power: float = 1.0
    """The power transform of the values: 1 for none, 0.5 for square root, 0 for logarithm."""


@dataclass(frozen=True, eq=False)
class _NormalizedSeries:
    values: Floats
    """Divided by their maximum magnitude. Only the usable values are read."""
    usable: Flags
    seasons: list[Season]
    harmonics: list[Floats]
    """The regression columns of each season."""

    @cached_property
    def shift(self) -> float:
        """Anscombe's offset of 3/8 of a unit, which stabilizes the variance of the root of counts with zeros."""
        used = self.values[self.usable]
        return 0.375 * float(used[used > 0].min()) if used.min() == 0 < used.max() else 0.0

    @cached_property
    def powers(self) -> list[float]:
        used = self.values[self.usable]
        return [1.0, 0.5, 0.0] if used.min() > 0 else [1.0, 0.5] if self.shift else [1.0]

    @cached_property
    def segment_counts(self) -> list[int]:
        limit = min(_MAX_SEGMENTS, int(self.usable.sum()) // _MIN_SEGMENT_LENGTH)
        return [count for count in (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32) if count <= max(limit, 1)]

    def list_harmonic_counts(self, season: int) -> list[int]:
        total = self.harmonics[season].shape[1]
        return [*(count for count in (0, 2, 4, 8, 16, 32) if count < total), total]

    def build_design(self, spec: _ModelSpec) -> Floats:
        """Return the design matrix: the trend columns, then the seasonal columns."""
        seasonal = (block[:, :count] for block, count in zip(self.harmonics, spec.harmonics, strict=True))
        return np.concatenate([self._trend_bases[spec.segments], *seasonal], axis=1)

    @cached_property
    def _trend_bases(self) -> dict[int, Floats]:
        """The trend columns by segment count. The trend is constant outside the usable periods."""
        first, last = np.flatnonzero(self.usable)[[0, -1]]
        times = ((np.arange(len(self.values))[:, None] - first) / max(last - first, 1)).clip(0, 1)
        return {n: np.maximum(1 - np.abs(times * n - np.arange(n + 1)), 0) for n in self.segment_counts}

    def transform_values(self, power: float) -> Floats:
        values = np.where(self.usable, self.values, 1)
        return values if power == 1 else np.sqrt(values + self.shift) if power else np.log(values)

    def invert_transform(self, fitted: Floats, power: float, residuals: Floats) -> Floats:
        """Return the mean of `fitted` in the original units, by the smearing estimate (Duan, 1983)."""
        if power == 1:
            return fitted
        if power == 0:
            return np.asarray(np.exp(fitted) * np.mean(np.exp(residuals)))
        return np.asarray(np.maximum(fitted, 0) ** 2 + np.mean(residuals**2) - self.shift)


def build_seasonal_bases(seasons: list[Season]) -> dict[Season, Floats]:
    """Return the regression columns of each season: the cosine and sine of each harmonic that no shorter one has."""
    bases: dict[Season, Floats] = {}
    for season in seasons:
        if len(season.positions) < season.min_periods:
            continue
        is_daily = season.name == "daily" or season.scope is not None
        orders = np.arange(1, min(int(season.length) // 2, _MAX_DAILY_HARMONICS if is_daily else _MAX_HARMONICS) + 1)
        for shorter in bases:
            if not (is_daily or season.is_monthly or shorter.is_monthly):
                orders = orders[orders * shorter.length % season.length != 0]
        positions = season.positions[:, None]
        angles = 2 * np.pi * positions * orders / season.length
        columns = np.stack([np.cos(angles), np.sin(angles)], axis=2).reshape(len(positions), -1)
        columns = columns[:, np.abs(columns).max(axis=0) > 1e-6]
        if season.is_monthly:
            # Peaks on the first and last days are common, and would otherwise need every harmonic.
            is_edge = positions == [0, season.length - 1]
            columns = np.concatenate([is_edge - is_edge.mean(axis=0), columns[:, :-2]], axis=1)
        if season.scope is not None:
            scope = season.scope[:, None]
            columns = np.concatenate([scope - scope.mean(), scope * columns], axis=1)
        bases[season] = columns
    return bases


def decompose_series(
    values: Floats, usable: Flags, bases: dict[Season, Floats], significance: float | None
) -> Decomposition:
    """Decompose `values`. `significance` is the family-wise false positive rate; None tests no period."""
    nans = np.full(len(values), np.nan)
    if not usable.any():
        return Decomposition(nans, nans, nans, usable, ())
    scale = float(np.abs(values[usable]).max()) or 1.0
    seasons = [season for season in bases if season.min_periods <= usable.sum()]
    series = _NormalizedSeries(values / scale, usable, seasons, [bases[season] for season in seasons])
    if significance is None or usable.sum() < MIN_TEST_PERIODS:
        spec, inliers, scores = _select_model(series, usable, [1.0]), usable, nans
    else:
        spec, inliers, scores = _detect_outliers(series, significance)
        if not inliers[usable].all():
            inliers = inliers | _mark_poisson_noise(values, series, spec, inliers, significance)
    design, transformed = series.build_design(spec), series.transform_values(spec.power)[inliers]
    coefficients = _fit_least_squares(design[inliers], transformed)[0]
    line, fitted = design[:, : spec.segments + 1] @ coefficients[: spec.segments + 1], design @ coefficients
    trend = series.invert_transform(line, spec.power, transformed - line[inliers])
    expected = series.invert_transform(fitted, spec.power, transformed - fitted[inliers])
    seasonal = expected - trend if any(spec.harmonics) else np.zeros(len(values))
    detected = tuple(dict.fromkeys(season.name for season, count in zip(seasons, spec.harmonics, strict=True) if count))
    return Decomposition(trend * scale, seasonal * scale, scores, usable & ~inliers, detected)


def _detect_outliers(series: _NormalizedSeries, significance: float) -> tuple[_ModelSpec, Flags, Floats]:
    """Return the selected model, the inlier mask, and each period's score."""
    usable, count = series.usable, int(series.usable.sum())
    inliers = _screen_outliers(series)
    for _ in range(2):
        spec, previous = _select_model(series, inliers, series.powers), inliers
        design, values = series.build_design(spec), series.transform_values(spec.power)
        for _ in range(_MAX_ITERATIONS):
            scores, degrees = _compute_studentized_residuals(design, values, inliers)
            ratios = np.abs(scores) / -stdtrit(max(degrees, 1), significance / 2 / count)
            if (readmitted := usable & ~inliers & (ratios <= 1)).any():
                inliers = inliers | readmitted
            elif (ratios[inliers] > 1).any():
                inliers = inliers & (ratios < ratios[inliers].max())
            else:
                break
        if count - inliers.sum() > _MAX_OUTLIER_FRACTION * count:
            # Deviations this frequent are not outliers.
            return _select_model(series, usable, [1.0]), usable, np.full(len(usable), np.nan)
        if np.array_equal(inliers, previous):
            break
    return spec, inliers, np.where(usable, scores, np.nan)


def _mark_poisson_noise(
    values: Floats, series: _NormalizedSeries, spec: _ModelSpec, inliers: Flags, significance: float
) -> Flags:
    """Mark the counts within the Poisson tails, which for small means are skewed under every power transform."""
    counts, design = values[series.usable], series.build_design(spec)
    is_noise = np.zeros(len(values), np.bool_)
    if counts.min() >= 0 and not (counts % 1).any() and counts.max() < 2**31:
        means = np.maximum(design @ _fit_least_squares(design[inliers], values[inliers])[0], 0)
        if np.mean(np.square(values - means)[inliers]) >= _MIN_DISPERSION * means[inliers].mean() > 0:
            means = means[series.usable]
            tails = np.minimum(pdtr(counts, means), np.where(counts > 0, pdtrc(counts - 1, means), 1))
            is_noise[series.usable] = tails > significance / 2 / len(counts)
    return is_noise


def _screen_outliers(series: _NormalizedSeries) -> Flags:
    """Return the mask of periods near a Huber fit with every season and a flexible trend."""
    usable, count = series.usable, int(series.usable.sum())
    segments = max(n for n in series.segment_counts if n <= max(1, count // (2 * _MIN_SEGMENT_LENGTH)))
    design = series.build_design(_ModelSpec(segments, tuple(block.shape[1] for block in series.harmonics)))[usable]
    values = series.transform_values(series.powers[len(series.powers) // 2])[usable]
    residuals = np.abs(_compute_huber_residuals(design, values))
    # A fit can interpolate as many periods as it has columns, so those residuals do not measure the noise.
    noise = np.median(np.sort(residuals)[min(design.shape[1], count - 1) // 2 :]) / _NORMAL_MAD
    inliers = usable.copy()
    inliers[usable] = ~(residuals > _SCREENING_THRESHOLD * noise + _NOISE_FLOOR)
    trend = design[:, : segments + 1] @ _fit_least_squares(design, values)[0][: segments + 1]
    return _restore_missing_phases(series, inliers, values - trend)


def _compute_huber_residuals(design: Floats, values: Floats) -> Floats:
    """Fit Huber regression (1964) by reweighted least squares, scaled by the median absolute residual."""
    coefficients = _fit_least_squares(design, values)[0]
    for _ in range(_HUBER_ITERATIONS):
        errors = np.abs(values - design @ coefficients)
        if not (bound := _HUBER_DELTA * np.median(errors) / _NORMAL_MAD):
            break
        roots, previous = np.sqrt(bound / np.maximum(errors, bound)), coefficients
        coefficients = _fit_least_squares(design * roots[:, None], values * roots)[0]
        if np.abs(coefficients - previous).max() <= _HUBER_TOLERANCE:
            break
    return np.asarray(values - design @ coefficients)


def _restore_missing_phases(series: _NormalizedSeries, inliers: Flags, detrended: Floats) -> Flags:
    """Readmit the period nearest to the trend for each seasonal phase, such as May, that has no inlier."""
    times = np.flatnonzero(series.usable)
    for season in series.seasons:
        if season.length <= 2 * _MAX_HARMONICS + 1:
            phases = season.positions[times].round() % round(season.length)
            for phase in np.setdiff1d(phases, phases[inliers[times]]):
                inliers[times[np.where(phases == phase, np.abs(detrended), np.inf).argmin()]] = True
    return inliers


def _select_model(series: _NormalizedSeries, inliers: Flags, powers: list[float]) -> _ModelSpec:
    """Minimize the Bayesian information criterion (BIC) by coordinate descent."""
    count = int(inliers.sum())
    values = np.stack([series.transform_values(power)[inliers] for power in powers], axis=1)
    with np.errstate(all="ignore"):
        logarithms = np.log(series.values[inliers] + series.shift).sum()
    # The Box-Cox Jacobian makes the errors of different transforms comparable.
    corrections = [
        0 if power == 1 else 2 * (1 - power) * logarithms - 2 * count * np.log(power or 1) + _EXTRA_PENALTY
        for power in powers
    ]
    cache: dict[_ModelSpec, tuple[float, float]] = {}

    def compute_bic(spec: _ModelSpec) -> float:
        if spec not in cache:
            design = series.build_design(spec)[inliers]
            errors = np.square(values - design @ _fit_least_squares(design, values)[0]).sum(axis=0) / count
            deviances = count * np.log(errors + _NOISE_FLOOR**2) + corrections
            # The BIC penalty, increased as the parameter count approaches the period count.
            degrees = count - design.shape[1] - 1
            penalty = design.shape[1] * log(count) * sqrt(count / degrees) if degrees > 0 else np.inf
            penalty += _EXTRA_PENALTY * sum(map(bool, spec.harmonics))
            cache[spec] = (round(deviances.item(best := deviances.argmin()) + penalty, 6), powers[best])
        return cache[spec][0]

    spec = _ModelSpec(series.segment_counts[len(series.segment_counts) // 2], (0,) * len(series.seasons))
    for _ in range(2):
        for season in range(len(series.seasons)):
            before, after = spec.harmonics[:season], spec.harmonics[season + 1 :]
            candidates = (replace(spec, harmonics=(*before, n, *after)) for n in series.list_harmonic_counts(season))
            spec = min(candidates, key=compute_bic)
        spec = min((replace(spec, segments=n) for n in series.segment_counts), key=compute_bic)
    return replace(spec, power=cache[spec][1])


def _fit_least_squares(design: Floats, values: Floats) -> tuple[Floats, Floats]:
    """Return the coefficients and the inverse Gram matrix. A tiny ridge handles rank deficiency from gaps."""
    gram = design.T @ design
    gram.flat[:: len(gram) + 1] += 1e-8
    inverse = np.linalg.inv(gram).astype(np.float64, copy=False)
    coefficients = inverse @ (design.T @ values)
    # One step of iterative refinement removes the ridge's bias.
    return coefficients + inverse @ (design.T @ (values - design @ coefficients)), inverse


def _compute_studentized_residuals(design: Floats, values: Floats, inliers: Flags) -> tuple[Floats, int]:
    """Return each period's externally studentized residual, and the degrees of freedom."""
    coefficients, inverse = _fit_least_squares(design[inliers], values[inliers])
    residuals, leverages = values - design @ coefficients, ((design @ inverse) * design).sum(axis=1)
    degrees = int(inliers.sum()) - design.shape[1]
    if degrees < 2:
        return np.zeros(len(values)), degrees
    factors = np.where(inliers, np.maximum(1 - leverages, 1e-6), 1 + leverages)
    sse = (residuals[inliers] ** 2).sum()
    variances = np.where(inliers, (sse - residuals**2 / factors) / (degrees - 1), sse / degrees)
    return residuals / np.sqrt(np.maximum(variances, _NOISE_FLOOR**2) * factors), degrees
