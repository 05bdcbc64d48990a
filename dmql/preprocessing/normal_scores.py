"""Maps a skewed or long-tailed distribution to the standard normal, from quantiles that outliers do not move."""

from math import expm1, log

import msgspec
import numpy as np

from dmql.common.array_types import Floats
from dmql.preprocessing.scaling import FeatureScaler

MAX_MAGNITUDE = 1e150
"""Values are clipped to this magnitude, so that their squares are finite."""

_STEP = 0.8
_STEP_QUANTILES = (0.576, 0.890)
"""The quantiles of a half-normal distribution at 1 and 2 times `_STEP`."""
_MEDIAN_DEVIATION = 0.6745
"""The median of a half-normal distribution."""
_MIN_GROWTH, _MAX_GROWTH = 1e-9, 1.5
_MIN_TAIL_VALUES = 15
_SMALL_SAMPLE_ROWS = 5
"""A spread is widened by this over the row count, since its estimate from few rows is often too small."""
_MAX_COORDINATE = 10


class Tail(msgspec.Struct, frozen=True):
    """One side of Tukey's g-distribution: score z has the deviation spread * (exp(growth * z) - 1) / growth."""

    spread: float
    growth: float = _MIN_GROWTH
    rarity: float = 0.0
    """The addition to a squared score if under half of the values are on this side, because of ties at the median."""

    def to_scores(self, deviations: Floats) -> Floats:
        return np.asarray(np.log1p(np.minimum(deviations * (self.growth / self.spread), MAX_MAGNITUDE)) / self.growth)

    def to_deviations(self, scores: Floats) -> Floats:
        return np.asarray(np.expm1(scores * self.growth) * (self.spread / self.growth))


class NormalScaler(FeatureScaler, frozen=True, kw_only=True):
    median: float
    lower: Tail
    upper: Tail

    def transform(self, values: Floats, out: Floats | None = None) -> Floats:
        """Return normal scores, clipped so that one extreme value does not dominate every distance."""
        below, above = self._compute_tail_scores(values)
        return np.clip(above - below, -_MAX_COORDINATE, _MAX_COORDINATE, out=out)

    def invert(self, scores: Floats) -> Floats:
        below, above = np.maximum(-scores, 0), np.maximum(scores, 0)
        return self.median + self.upper.to_deviations(above) - self.lower.to_deviations(below)

    def compute_scores(self, values: Floats) -> Floats:
        """Return signed normal scores that allow for ties at the median."""
        below, above = self._compute_tail_scores(values)
        for scores, tail in ((below, self.lower), (above, self.upper)):
            if tail.rarity:
                np.hypot(scores, tail.rarity**0.5, out=scores, where=scores > 0)
        return above - below

    def compute_range(self, score: float) -> tuple[float, float]:
        """Return the values at which `compute_scores` reaches `score` in magnitude."""
        below, above = (max(score**2 - tail.rarity, 0) ** 0.5 for tail in (self.lower, self.upper))
        low, high = self.invert(np.array([-below, above])).tolist()
        return low, high

    def _compute_tail_scores(self, values: Floats) -> tuple[Floats, Floats]:
        with np.errstate(over="ignore"):
            deviations = values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE) - self.median
            return self.lower.to_scores(np.maximum(-deviations, 0)), self.upper.to_scores(np.maximum(deviations, 0))


def fit_normal_scaler(values: Floats, min_spread: float = 0.0) -> NormalScaler:
    """Fit each side of the median separately. `values` must have a value that is not NaN."""
    ordered = np.sort(values)
    ordered = ordered[: np.searchsorted(ordered, np.nan)].clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
    count, median = len(ordered), ordered.item(len(ordered) // 2)
    deviations = ordered - median
    widening = 1 + _SMALL_SAMPLE_ROWS / count
    # Values that differ from the median only by rounding error are ties.
    tolerance = 1e-12 * abs(median)
    min_spread = max(min_spread, tolerance, 1 / MAX_MAGNITUDE)

    def fit_tail(side: Floats) -> Tail:
        if len(side) >= _MIN_TAIL_VALUES:
            near, far = (side.item(int(quantile * len(side) - 0.5)) for quantile in _STEP_QUANTILES)
            growth = min(max(log(max(far / near - 1, 1)) / _STEP, _MIN_GROWTH), _MAX_GROWTH)
            spread = widening * far * growth / expm1(2 * _STEP * growth)
            return Tail(max(spread, min_spread), growth, max(2 * log(count / 2 / len(side)), 0))
        if (spread := float(np.median(abs(deviations)))) <= tolerance:
            return Tail(max(float(deviations.std()), min_spread))
        spread = max(spread, side.item((len(side) - 1) // 2) if len(side) > 2 else 0)
        return Tail(max(widening * spread / _MEDIAN_DEVIATION, min_spread))

    below, above = deviations[: np.searchsorted(deviations, -tolerance)], deviations[deviations > tolerance]
    return NormalScaler(median=median, lower=fit_tail(-below[::-1]), upper=fit_tail(above))
