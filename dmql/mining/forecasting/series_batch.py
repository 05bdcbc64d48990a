"""Holds the observations of several series on one calendar, and computes statistics that skip missing values."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dmql.common.array_types import Flags, Floats, Int64s

_MIN_POSITIVE = 1e-9
_MAX_ZERO_FRACTION = 0.25
"""Demand with more zeros is intermittent (Syntetos, Boylan and Croston, 2005)."""


@dataclass(frozen=True, eq=False)
class SeriesBatch:
    """A statistic of each series has shape (series, 1), so that it broadcasts against `values`."""

    values: Floats
    """Has shape (series, periods). NaN marks a missing or future period. Each series has at least one value."""

    @cached_property
    def is_observed(self) -> Flags:
        return ~np.isnan(self.values)

    @cached_property
    def counts(self) -> Int64s:
        return np.asarray(self.is_observed.sum(axis=1, keepdims=True))

    @cached_property
    def first(self) -> Int64s:
        """The index of the first observed period."""
        return np.asarray(self.is_observed.argmax(axis=1, keepdims=True))

    @cached_property
    def last(self) -> Int64s:
        return np.asarray(self.values.shape[1] - 1 - self.is_observed[:, ::-1].argmax(axis=1, keepdims=True))

    @cached_property
    def times(self) -> Int64s:
        """The number of periods since the first observed one."""
        return np.asarray(np.arange(self.values.shape[1]) - self.first)

    @cached_property
    def leads(self) -> Int64s:
        """The number of periods since the last observed one; 1 for earlier periods."""
        return np.asarray(np.maximum(np.arange(self.values.shape[1]) - self.last, 1))

    @cached_property
    def is_non_negative(self) -> Flags:
        return np.asarray(~(self.values < 0).any(axis=1, keepdims=True))

    @cached_property
    def is_positive(self) -> Flags:
        return np.asarray(~(self.values < _MIN_POSITIVE).any(axis=1, keepdims=True))

    @cached_property
    def is_intermittent(self) -> Flags:
        zero_counts = (self.values == 0).sum(axis=1, keepdims=True)
        return np.asarray(self.is_non_negative & (zero_counts > _MAX_ZERO_FRACTION * self.counts))

    def fit_slopes(self, values: Floats) -> Floats:
        """Return the least squares slope of each row of `values`, which are observed in the same periods."""
        times = self.times - compute_means(self.times.astype(np.float64), self.is_observed)
        covariances = compute_means(times * (values - compute_means(values)))
        return np.nan_to_num(covariances / compute_means(times**2, self.is_observed))


def compute_means(values: Floats, weights: Floats | Flags | float = 1.0) -> Floats:
    """Return the weighted mean along axis 1, which stays with length 1. It skips NaN, and is NaN if all are."""
    is_valid = ~np.isnan(values)
    totals = (np.where(is_valid, values, 0) * weights).sum(axis=1, keepdims=True)
    return np.asarray(totals / (is_valid * weights).sum(axis=1, keepdims=True))


def compute_window_means(values: Floats, starts: Int64s, stops: Int64s) -> Floats:
    """Return the means of the slices `starts:stops` of each row, which skip NaN. The bounds have two dimensions."""
    is_valid = ~np.isnan(values)
    cumulative = np.zeros((2, len(values), values.shape[1] + 1))
    np.cumsum([np.where(is_valid, values, 0), is_valid], axis=2, out=cumulative[:, :, 1:])
    rows = np.arange(len(values))[:, None]
    totals, counts = (sums[rows, stops] - sums[rows, starts] for sums in cumulative)
    return np.asarray(totals / counts)


def fill_forward(values: Floats) -> Floats:
    """Return, for each index along axis 1, the last value at a smaller index that is not NaN; NaN if there is none."""
    shifted = np.concatenate([np.full_like(values[:, :1], np.nan), values[:, :-1]], axis=1)
    indices = np.where(np.isnan(shifted), 0, np.arange(values.shape[1]).reshape(-1, *[1] * (values.ndim - 2)))
    return np.take_along_axis(shifted, np.maximum.accumulate(indices, axis=1), axis=1)
