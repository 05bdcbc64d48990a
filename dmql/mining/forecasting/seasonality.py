"""Estimates seasonal components by classical decomposition, and shrinks each harmonic by its signal-to-noise ratio.

The noise of a harmonic is its variance between cycles, so a random walk is not mistaken for a long season.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.special import fdtrc

from dmql.common.array_types import Floats, Int64s
from dmql.mining.forecasting.series_batch import SeriesBatch, compute_means, compute_window_means
from dmql.mining.time_series.calendar import Season

_SIGNIFICANCE, _LONG_SEASON_SIGNIFICANCE, _INTERMITTENT_SIGNIFICANCE = 0.05, 0.01, 0.0001
_MIN_POWER = 1e-22
"""A weaker harmonic, in values of magnitude 1, is rounding error."""


@dataclass(frozen=True, eq=False)
class SeasonalLayout:
    """Arranges the periods of `season` in a grid of cycles and phases."""

    season: Season

    @property
    def phase_count(self) -> int:
        return int(self.season.length)

    @cached_property
    def phases(self) -> Int64s:
        length = self.season.length
        return (self.season.positions % length * (self.phase_count / length)).astype(np.int64) % self.phase_count

    @cached_property
    def cycles(self) -> Int64s:
        return np.cumsum(np.diff(self.phases, prepend=self.phases[0]) <= -(self.phase_count // 2))

    def build_grid(self, values: Floats) -> Floats:
        """Return `values` with shape (series, cycles, phases)."""
        grid = np.full((len(values), self.cycles[-1] + 1, self.phase_count), np.nan)
        grid[:, self.cycles, self.phases] = values
        return grid


class SeasonalProfile(NamedTuple):
    effects: Floats
    """The additive effect of each phase, with shape (series, phases); 0 if the season was not detected."""
    parameter_counts: Floats
    """The effective number of parameters, with shape (series, 1)."""


def estimate_profiles(batch: SeriesBatch, values: Floats, layouts: list[SeasonalLayout]) -> list[SeasonalProfile]:
    """Return a profile for each of `layouts`, shortest first. `values` are those of `batch`, or their logarithms."""
    profiles = []
    for index, layout in enumerate(layouts):
        if layout.phase_count == 1:
            profiles.append(SeasonalProfile(*np.zeros((2, len(values), 1))))
            continue
        seasonal = np.zeros_like(values)
        # The season biases a first estimate of the trend, at gaps and through the slope.
        for _ in range(2):
            detrended = values - _estimate_trend(batch, values - seasonal, layout.phase_count)
            grid = layout.build_grid(detrended)
            means = compute_means(grid)
            seasonal = np.nan_to_num(means[:, 0, layout.phases])
        significance = _LONG_SEASON_SIGNIFICANCE if index else _SIGNIFICANCE
        thresholds = np.where(batch.is_intermittent, _INTERMITTENT_SIGNIFICANCE, significance)
        profile = _shrink_harmonics(grid, means, thresholds * (batch.counts >= layout.season.min_periods))
        values = values - profile.effects[:, layout.phases]
        profiles.append(profile)
    return profiles


def _estimate_trend(batch: SeriesBatch, values: Floats, length: int) -> Floats:
    """Return the centered moving average of `length` periods, extended to both ends along the overall slope."""
    line = batch.fit_slopes(values) * batch.times
    averages = []
    for offset in {length // 2, (length - 1) // 2}:
        starts = np.maximum(np.minimum(np.arange(values.shape[1]) - offset, batch.last + 1 - length), batch.first)
        averages.append(compute_window_means(values - line, starts, np.minimum(starts + length, values.shape[1])))
    return np.asarray(line + sum(averages) / len(averages))


def _shrink_harmonics(grid: Floats, means: Floats, significances: Floats) -> SeasonalProfile:
    """Apply a Wiener filter to the `means` of the phases of `grid`, or return zeros unless an F test finds a season."""
    phase_count = grid.shape[2]
    observed_phases = np.count_nonzero(~np.isnan(means), axis=2)
    cycle_counts = np.count_nonzero(~np.isnan(grid), axis=(1, 2))[:, None] / observed_phases
    spectrum = np.fft.rfft(np.nan_to_num(means[:, 0]))
    signal = np.abs(spectrum[:, 1:]) ** 2
    noise = (np.abs(np.fft.rfft(np.nan_to_num(grid - means))[:, :, 1:]) ** 2).sum(axis=1)
    noise = noise / (cycle_counts * (cycle_counts - 1)) + _MIN_POWER
    orders = np.arange(signal.shape[1])[None]

    def smooth_powers(powers: Floats, widths: Int64s) -> Floats:
        return compute_window_means(powers, *np.clip([orders - widths, orders + widths + 1], 0, orders.size))

    smoothed_noise = smooth_powers(noise, orders // 3 + (orders > 0))
    # Satterthwaite's degrees of freedom: few if the noise is concentrated in the low harmonics.
    degrees = (phase_count - 1) * smoothed_noise.mean(axis=1) ** 2 / (smoothed_noise**2).mean(axis=1)
    p_values = fdtrc(degrees, degrees * (cycle_counts[:, 0] - 1), signal.sum(axis=1) / noise.sum(axis=1))
    gains = np.fmax(1 - smoothed_noise / smooth_powers(signal, orders // 4), 0)
    gains *= p_values[:, None] < significances
    effects = np.fft.irfft(spectrum * np.pad(gains, ((0, 0), (1, 0))), phase_count)
    return SeasonalProfile(effects, gains.mean(axis=1, keepdims=True) * (phase_count - 1))
