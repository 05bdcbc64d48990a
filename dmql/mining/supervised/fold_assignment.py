"""Groups rows, and assigns the groups to folds. It sees only hashes, ranks and targets, in a canonical order."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmql.common.array_types import Flags, Int64s

_MIN_KEY_VALUES = 21
_MIN_REPEATED_FRACTION = 0.05
_MAX_WITHIN_KEY_VARIANCE = 0.3
_MAX_CONFLICTING_FRACTION = 0.5
_MAX_COPIES_FRACTION, _MIN_FREQUENT_ROWS = 0.1, 10


def encode_groups(values: NDArray[Any]) -> Int64s:
    """Return each value's index among the sorted distinct `values`."""
    return np.unique(values, return_inverse=True)[1]


def count_groups(groups: Int64s) -> int:
    return int(groups.max()) + 1


def infer_key(identifiers: Mapping[str, Int64s], targets: NDArray[Any], *, has_classes: bool) -> str | None:
    """Return the name of the coarsest of `identifiers` that repeats and nearly determines `targets`."""
    row_count = len(targets)
    for name, groups in sorted(identifiers.items(), key=lambda item: count_groups(item[1])):
        if _MIN_KEY_VALUES <= count_groups(groups) <= (1 - _MIN_REPEATED_FRACTION) * row_count:
            total = _compute_pooled_variance(np.zeros_like(groups), targets, has_classes)
            if _compute_pooled_variance(groups, targets, has_classes) < _MAX_WITHIN_KEY_VARIANCE * total:
                return name
    return None


def _compute_pooled_variance(groups: Int64s, targets: NDArray[Any], has_classes: bool) -> float:
    """Return the unbiased variance of `targets` within `groups`; for classes, that is the Gini impurity."""
    sizes = np.bincount(groups)
    if has_classes:
        cells, counts = np.unique(targets * len(sizes) + groups, return_counts=True)
        sum_squares = len(targets) - (counts * counts / sizes[cells % len(sizes)]).sum()
    else:
        scaled = targets / (np.abs(targets).max() or 1)
        scaled -= scaled[0]
        sum_squares = np.square(scaled - (np.bincount(groups, scaled) / sizes)[groups]).sum()
    return float(sum_squares / (len(targets) - len(sizes)))


def has_conflicting_targets(groups: Int64s, targets: NDArray[Any]) -> bool:
    """Return whether most rows are in a group with several targets, which copies of one row cannot have."""
    representative, is_conflicting = np.empty_like(targets), np.zeros(len(targets), np.bool_)
    representative[groups] = targets
    is_conflicting[groups[targets != representative[groups]]] = True
    return bool(is_conflicting[groups].mean() > _MAX_CONFLICTING_FRACTION)


def split_frequent_groups(groups: Int64s) -> Int64s:
    """Make a group of each row of a frequent value combination, since neither side is representative without it."""
    is_frequent = np.bincount(groups)[groups] > max(_MIN_FREQUENT_ROWS, _MAX_COPIES_FRACTION * len(groups))
    return encode_groups(np.where(is_frequent, -1 - np.arange(len(groups)), groups)) if is_frequent.any() else groups


def shuffle_groups(groups: Int64s, strata: Int64s, seed: int) -> Int64s:
    """Return each row's group rank, in a random order within strata. A group has the stratum of its first row."""
    first_rows = np.full(count_groups(groups), len(groups))
    np.minimum.at(first_rows, groups, np.arange(len(groups)))
    order = np.random.RandomState(seed).permutation(len(first_rows))
    # NumPy has a radix sort for narrow integers.
    order = order[np.argsort(strata[first_rows].astype(np.min_scalar_type(strata.max()))[order], stable=True)]
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return np.asarray(ranks[groups])


def assign_stratified_folds(ranks: Int64s, fold_count: int, holdout: Fraction | None) -> Int64s:
    """Assign `ranks` to folds round-robin. A `holdout` is fold 0."""
    if holdout is None:
        return ranks % fold_count
    numerator, denominator = holdout.as_integer_ratio()
    return np.where((ranks + 1) * numerator // denominator > ranks * numerator // denominator, 0, 1)


def assign_periods(times: Int64s, fold_count: int, holdout: Fraction | None) -> Int64s:
    """Divide rows into periods 0 to `fold_count` by their dense time ranks. Equal `times` share a period."""
    counts = np.bincount(times)
    midpoints = (np.cumsum(counts) - counts / 2) / len(times)
    periods = (midpoints > 1 - float(holdout) if holdout else midpoints * (fold_count + 1)).astype(np.int64)
    periods[-1], periods[0] = fold_count, 0
    return periods[times]


def assign_cohorts(
    times: Int64s, groups: Int64s | None, fold_count: int, holdout: Fraction | None, seed: int
) -> tuple[Int64s, Int64s]:
    """Return each row's period, and the period of its group by earliest time. A time of -1 gives -1 for both."""
    has_time = times >= 0
    periods, cohorts = np.full((2, len(times)), -1)
    periods[has_time] = cohorts[has_time] = assign_periods(times[has_time], fold_count, holdout)
    if groups is not None:
        ranks = rank_groups_by_start(encode_groups(groups[has_time]), times[has_time], seed)
        cohorts[has_time] = assign_periods(ranks, fold_count, holdout)
    return periods, cohorts


def select_forward_fold(periods: Int64s, cohorts: Int64s, period: int) -> tuple[Flags, Flags]:
    """Return the masks of the training rows and of the test rows for the fold that tests `period`."""
    return (periods >= 0) & (periods < period) & (cohorts < period), (periods == period) & (cohorts >= period)


def rank_groups_by_start(groups: Int64s, times: Int64s, seed: int) -> Int64s:
    """Return each row's group rank, by the group's earliest time. Ties are in random order."""
    starts = np.full(count_groups(groups), len(times))
    np.minimum.at(starts, groups, times)
    return shuffle_groups(groups, starts[groups], seed)
