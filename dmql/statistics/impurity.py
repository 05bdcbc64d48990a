"""Computes entropy and Gini impurity from class counts. The compiled kernels have scalar versions of their own."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def compute_entropy(counts: NDArray[np.number]) -> float:
    """Return the entropy in bits of the distribution with these `counts`; 0 if there are none."""
    probabilities = counts[counts > 0] / counts.sum()
    return float(-(probabilities @ np.log2(probabilities)))


def compute_weighted_purity(counts: NDArray[np.float64]) -> Any:
    """Return the row count times (1 - Gini impurity), for class `counts` along the last axis.

    It is additive over the parts of a split, so the best split has the largest sum.
    """
    return (counts * counts).sum(axis=-1) / counts.sum(axis=-1)
