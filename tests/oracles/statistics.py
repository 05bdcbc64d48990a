"""Descriptive statistics by NumPy and the standard library, for one list of values."""

import math
import statistics
from collections import Counter
from fractions import Fraction

import numpy as np


def describe_values(values, unbiased=False, interpolate=False):
    finite = sorted(x for x in values if x is not None and (isinstance(x, str) or math.isfinite(x)))
    counts = Counter(finite)
    max_count = max(counts.values(), default=0)
    result = {
        "count": len(finite),
        "missing": len(values) - len(finite),
        "distinct": len(counts),
        "modes": [value for value, count in counts.items() if count == max_count > 1],
        "mode_count": max_count if max_count > 1 else None,
    }
    if not finite or isinstance(finite[0], str):
        return result | dict.fromkeys("mean median midrange min q1 q3 max iqr variance stddev outliers".split())
    q1, q3 = np.quantile(finite, [0.25, 0.75], method="linear" if interpolate else "inverted_cdf").tolist()
    variance = statistics.pvariance(finite)
    if unbiased:
        variance = statistics.variance(finite) if len(finite) > 1 else None
    low, high = (Fraction(f"{x:.12g}") for x in (q1, q3))
    margin = (high - low) * 3 / 2
    return result | {
        "mean": statistics.fmean(finite),
        "median": statistics.median(finite),
        "midrange": (finite[0] + finite[-1]) / 2,
        "min": finite[0],
        "q1": q1,
        "q3": q3,
        "max": finite[-1],
        "iqr": q3 - q1,
        "variance": variance,
        "stddev": None if variance is None else math.sqrt(variance),
        "outliers": sum(not low - margin <= Fraction(str(x)) <= high + margin for x in finite),
    }
