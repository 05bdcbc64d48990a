"""Explains a multivariate outlier by the attributes in which it deviates most from other rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.array_types import Floats, Int64s
from dmql.common.arrays import to_arrow, to_string_array
from dmql.mining.outliers.result import format_range_reasons, join_reasons
from dmql.mining.value_text import format_rounded
from dmql.preprocessing.encoding import format_label
from dmql.preprocessing.feature_matrix import CategoricalFeature, Feature
from dmql.preprocessing.feature_space import FeatureAxis, FeatureSpace
from dmql.preprocessing.locations import Location

_TAIL_FRACTION = 0.05
"""The normal range excludes this fraction of the peers at each end; a rarer category is anomalous."""
_QUARTILE_FRACTION = 0.25
_MINORITY_FRACTION = 0.45
"""Nearest neighbors are selected for similarity, so any minority category among them is anomalous."""
_MIN_RELATIVE_GAP = 0.5
"""A value is detached if it is this far outside the range of all other values, relative to that range."""
MAX_REASONS = 3
_MAX_PEERS, _MAX_LOCATION_PEERS = 32_768, 64


class FeatureDeviation(NamedTuple):
    distances: Floats
    """Each outlier's distance from the normal range of its peers, in the feature space."""
    format_reasons: Callable[..., pa.Array]
    """Takes a mask of the outliers whose reason names this attribute."""


def describe_local_deviations(space: FeatureSpace, rows: Int64s, peers: Int64s) -> pa.Array:
    """Compare each of `rows` with its nearest neighbors, which are the matching row of `peers`."""
    describe = partial(_describe_deviations, space, rows, peers, " among similar rows", _MINORITY_FRACTION)
    reasons = describe(_TAIL_FRACTION)
    # Outliers that are neighbors of each other stretch the wider range, so retry with the quartiles.
    return pc.coalesce(reasons, describe(_QUARTILE_FRACTION)) if reasons.null_count else reasons


def describe_global_deviations(space: FeatureSpace, scope: str, rows: Int64s) -> pa.Array:
    """Compare each of `rows` with a sample of all rows."""
    peers = np.arange(0, space.num_rows, 1 + space.num_rows // _MAX_PEERS)[None]
    return _describe_deviations(space, rows, peers, scope, _TAIL_FRACTION, _TAIL_FRACTION)


def describe_detached_values(space: FeatureSpace, values: Floats, scope: str, rows: Int64s) -> pa.Array:
    """Name the attributes in which each of `rows` is far from all others, else NULL. `values` has a row per axis."""

    def compute_deviation(axis: FeatureAxis, column: Floats) -> FeatureDeviation:
        ends = np.partition(column, (0, 1, -2, -1))[[0, 1, -2, -1]]
        actual = column[rows]
        low, high = np.where(actual == ends[0], ends[1], ends[0]), np.where(actual == ends[3], ends[2], ends[3])
        is_detached = np.maximum(low - actual, actual - high) > _MIN_RELATIVE_GAP * (high - low)
        attribute, label = axis.feature.attribute, f"its usual range{scope}"
        return FeatureDeviation(
            is_detached * 1.0, lambda mask: format_range_reasons(attribute, mask, actual, low, high, label)
        )

    return join_largest_deviations(list(map(compute_deviation, space.axes, values, strict=True)))


def format_remote_reasons(location: Location, kilometers: Floats, scope: str) -> pa.Array:
    prefix = f"{location.name} is remote{scope}: few rows are within"
    return to_string_array([f"{prefix} {format_rounded(distance)} km" for distance in kilometers.tolist()])


def _describe_deviations(
    space: FeatureSpace, rows: Int64s, peers: Int64s, scope: str, cutoff: float, tail: float
) -> pa.Array:
    """Return a reason for each of `rows` that names the attributes farthest outside their normal ranges, else NULL.

    `peers` is a matrix with the reference rows of each of `rows`; a single matrix row applies to all of them.
    """
    by_feature: dict[Feature, FeatureDeviation] = {}
    for axis in space.axes:
        by_feature[axis.feature] = _compute_numeric_deviation(axis, rows, peers, scope, tail)
    for feature in space.categories:
        by_feature[feature] = _compute_categorical_deviation(feature, rows, peers, scope, space, cutoff)
    for location in space.locations:
        by_feature[location.latitude] = _compute_location_deviation(space, location, rows, peers, scope)
    return join_largest_deviations([by_feature[feature] for feature in space.features if feature in by_feature])


def join_largest_deviations(deviations: Sequence[FeatureDeviation], max_reasons: int = MAX_REASONS) -> pa.Array:
    """Return the reasons of each row's largest `deviations`, or NULL if all are 0."""
    distances = np.array([deviation.distances for deviation in deviations])
    ranks = np.argsort(np.argsort(-distances, axis=0, kind="stable"), axis=0)
    is_reported = (distances > 0) & (distances >= distances.max(axis=0) / 3) & (ranks < max_reasons)
    has_reason = is_reported.any(axis=0)
    explained, pairs = to_arrow(np.flatnonzero(has_reason)), zip(deviations, is_reported, strict=True)
    reasons = [deviation.format_reasons(mask).take(explained) for deviation, mask in pairs if mask.any()]
    if not reasons:
        return pa.nulls(len(has_reason), to_string_array([]).type)
    return join_reasons(reasons).take(to_arrow(has_reason.cumsum() - 1, has_reason))


def _compute_numeric_deviation(
    axis: FeatureAxis, rows: Int64s, peers: Int64s, scope: str, tail: float
) -> FeatureDeviation:
    values, ordered = axis.feature.values[rows], np.sort(axis.feature.values[peers], axis=1)
    counts = np.count_nonzero(~np.isnan(ordered), axis=1)
    trim, indices = (counts * tail).astype(np.int64), np.arange(len(ordered))
    low, high = ordered[indices, trim], ordered[indices, counts - 1 - trim]
    scaled = axis.scaler.transform(values)
    distances = np.fmax(np.maximum(axis.scaler.transform(low) - scaled, scaled - axis.scaler.transform(high)), 0)
    attribute, label = axis.feature.attribute, f"its usual range{scope}"
    return FeatureDeviation(distances, lambda mask: format_range_reasons(attribute, mask, values, low, high, label))


def _compute_categorical_deviation(
    feature: CategoricalFeature, rows: Int64s, peers: Int64s, scope: str, space: FeatureSpace, cutoff: float
) -> FeatureDeviation:
    codes, peer_codes = feature.codes[rows], feature.codes[peers]
    if len(peers) < len(rows):
        fractions = np.bincount(peer_codes[0] + 1, minlength=len(feature.values) + 1)[codes + 1] / peer_codes.size
    else:
        fractions = (peer_codes == codes[:, None]).mean(axis=1)

    def format_reasons(mask: Int64s) -> pa.Array:
        texts = [f"{feature.attribute.name} = {format_label(label)} is uncommon{scope}" for label in feature.labels]
        return to_string_array(texts).take(to_arrow(codes, mask > 0))

    distances = np.where((codes >= 0) & (fractions <= cutoff), space.points.mismatch_cost**0.5, 0)
    return FeatureDeviation(distances, format_reasons)


def _compute_location_deviation(
    space: FeatureSpace, location: Location, rows: Int64s, peers: Int64s, scope: str
) -> FeatureDeviation:
    """Measure how much farther a row is from its peers than the first peer is from the others."""
    vectors, peers = space.points.numbers[location.axes], peers[:, :: 1 + peers.shape[1] // _MAX_LOCATION_PEERS]

    def compute_quartiles(origins: Int64s) -> Floats:
        chords = np.sqrt(sum((values[peers] - values[origins, None]) ** 2 for values in vectors))
        return np.asarray(np.sort(chords, axis=1)[:, int(_QUARTILE_FRACTION * peers.shape[1])])

    chords = np.where(location.latitude.compute_missing_mask()[rows], 0, np.nan_to_num(compute_quartiles(rows)))

    def format_reasons(mask: Int64s) -> pa.Array:
        texts = format_remote_reasons(location, location.to_kilometers(chords[mask > 0]), scope)
        return texts.take(to_arrow(mask.cumsum() - 1, mask > 0))

    usual_chords = 0 if space.sole_location else np.nan_to_num(compute_quartiles(peers[:, 0]))
    return FeatureDeviation(np.fmax(chords - usual_chords, 0), format_reasons)
