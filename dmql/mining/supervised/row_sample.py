"""Samples in-memory rows by their values, so that the sample does not depend on their order."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dmql.common.array_types import Int64s
from dmql.preprocessing.feature_matrix import Feature, FeatureMatrix, NumericFeature, get_array

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_CANDIDATES_PER_ROW, _MAX_PREFILTER_ATTEMPTS = 8, 3


def take_feature_rows(features: Sequence[Feature], rows: Int64s) -> FeatureMatrix:
    return FeatureMatrix(tuple(feature.take_rows(rows) for feature in features), len(rows), pa.table({}))


def hash_rows(columns: Iterable[NDArray[Any]], row_count: int) -> NDArray[np.uint64]:
    hashes = np.zeros(row_count, np.uint64)
    for column in columns:
        hashes += column.astype(np.float64, copy=False).view(np.uint64)
        hashes ^= hashes >> np.uint64(32)
        hashes *= _MULTIPLIER
    return hashes


def sample_rows(features: Sequence[Feature], row_count: int, size: int) -> FeatureMatrix:
    """Return up to `size` rows at equal steps in hash order, which keeps the proportions of duplicate rows."""
    rows = _prefilter_rows(features, row_count, size * _CANDIDATES_PER_ROW)
    hashes = hash_rows((get_array(feature).take(rows) for feature in features), len(rows))
    size = min(size, len(rows))
    return take_feature_rows(features, rows[hashes.argsort()[np.arange(size) * len(rows) // size]])


def _prefilter_rows(features: Sequence[Feature], row_count: int, count: int) -> Int64s:
    """Select about `count` rows by the hash of one continuous feature, which is much faster than hashing all."""
    numeric = [feature for feature in features if isinstance(feature, NumericFeature)]
    for feature in numeric[:_MAX_PREFILTER_ATTEMPTS] if row_count > 4 * count else ():
        rows = np.flatnonzero(feature.values.view(np.uint64) * _MULTIPLIER < 2**64 // row_count * count)
        # A frequent value would be wholly in or out of the sample, and changes its size.
        if abs(len(rows) - count) < 0.05 * count and len(np.unique(feature.values[rows])) > count // 4:
            return rows
    return np.arange(row_count)
