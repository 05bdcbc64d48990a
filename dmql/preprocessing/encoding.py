"""Encodes categorical features as frequencies, one-hot columns and the text that models store."""

import numpy as np
from numpy.typing import NDArray

from dmql.common.array_types import Floats
from dmql.preprocessing.feature_matrix import CategoricalFeature


def count_categories(feature: CategoricalFeature) -> NDArray[np.int64]:
    """Return the row count of each of `feature.values`."""
    return np.bincount(feature.codes + 1, minlength=len(feature.values) + 1)[1:]


def write_one_hot(codes: NDArray[np.int32], out: Floats, weight: float = 1.0) -> None:
    """Write `weight` to column `codes[i]` of row i of the zeroed matrix `out`. A missing value's row stays zero."""
    out[np.arange(len(codes)), codes] = np.where(codes < 0, 0, weight)


def format_label(label: object) -> str:
    """Format `label` as SQL casts it to text."""
    return str(label).lower() if isinstance(label, bool) else str(label)


def format_categories(feature: CategoricalFeature) -> tuple[str, ...]:
    return tuple(map(format_label, feature.labels))
