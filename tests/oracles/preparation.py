"""Reference implementations of the steps of `prepare` on a list of numbers, where None is missing."""

import statistics
from fractions import Fraction


def drop_nulls(values):
    return [x for x in values if x is not None]


def fill_nulls(values, method):
    measure = {"mean": statistics.fmean, "median": statistics.median, "mode": lambda x: min(statistics.multimode(x))}
    return [measure[method](drop_nulls(values)) if x is None else x for x in values]


def normalize_values(values, method):
    non_null = drop_nulls(values)
    if method == "minmax":
        offset, scale = min(non_null), max(non_null) - min(non_null)
    else:
        offset, scale = statistics.mean(non_null), statistics.pstdev(non_null)
    return [None if x is None else (x - offset) / (scale or 1) for x in values]


def assign_width_bins(values, count):
    """Return the zero-based bin of every value, treating its decimal representation as exact."""
    exact = [None if x is None else Fraction(str(x)) for x in values]
    low, high = min(drop_nulls(exact)), max(drop_nulls(exact))
    return [None if x is None else min(int((x - low) * count / (high - low or 1)), count - 1) for x in exact]


def smooth_by_means(values, bins):
    pairs = list(zip(values, bins, strict=True))
    return [None if index is None else statistics.fmean(x for x, other in pairs if other == index) for index in bins]
