"""Maps rows to points in a feature space, with scaled numbers and a fixed distance between categories."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isfinite, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmql.common.array_types import Floats
from dmql.common.text import format_count
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.errors import Error
from dmql.kernels.clustering.centroid_distances import Centroids, Points
from dmql.kernels.clustering.kmeans import assign_labels, take_points
from dmql.kernels.moments import Moments, compute_moments
from dmql.logical.options import Option, make_choice_parser
from dmql.preprocessing.encoding import count_categories, write_one_hot
from dmql.preprocessing.feature_matrix import CategoricalFeature, Feature, FeatureMatrix, NumericFeature, map_columns
from dmql.preprocessing.locations import CoordinateNames, Location, embed_location
from dmql.preprocessing.normal_scores import fit_normal_scaler
from dmql.preprocessing.scaling import FeatureScaler, to_signed_log

SCALE = Option(
    "scale", make_choice_parser("zscore", "none", "log"), "zscore", "the feature scaling of numeric attributes"
)

NORMAL_SCORES = "normal scores"
"""A scale that is robust to skew and outliers. It is not a value of `SCALE`, since it has no SQL form."""

MISMATCH_DISTANCE = 0.5
"""The squared distance between two categories, in variances. A split on a boolean column then gains at most a quarter
of a variance, whereas a split on a normally distributed number gains nearly two thirds.
"""

_MAX_CELLS = 200_000_000
_MAX_DONORS = 2_000
_MAX_INCOMPLETE_FRACTION = 0.9
"""If a larger fraction of rows has missing values, the complete rows are too few to be representative."""
_MAX_UNSCALED_MAGNITUDE = 1e140


@dataclass(frozen=True, eq=False)
class FeatureAxis:
    feature: NumericFeature
    scaler: FeatureScaler
    moments: Moments
    """Computed after the nonlinear transform, if any, and before centering and scaling."""

    @property
    def mean(self) -> float:
        return (self.moments.mean - self.scaler.offset) / self.scaler.divisor

    @property
    def stddev(self) -> float:
        return self.moments.stddev / self.scaler.divisor


@dataclass(frozen=True, eq=False)
class FeatureSpace:
    features: tuple[Feature, ...]
    """The numeric and categorical features, in the statement's order."""
    axes: tuple[FeatureAxis, ...]
    categories: tuple[CategoricalFeature, ...]
    points: Points
    source: FeatureMatrix
    source_rows: NDArray[np.int64] | None
    """The source row index of each point; None unless rows with only missing values were dropped."""
    locations: tuple[Location, ...] = ()
    """Their coordinates are in `features` but not in `axes`. In `points`, their vectors follow the axes."""

    @property
    def sole_location(self) -> Location | None:
        """The location, if there is no other attribute."""
        return self.locations[0] if self.locations and len(self.features) == 2 else None

    @property
    def num_rows(self) -> int:
        return int(self.points.numbers.shape[1])

    @property
    def dimensions(self) -> int:
        """The column count of the matrix that `to_dense` returns."""
        return len(self.points.numbers) + sum(len(feature.values) for feature in self.categories)

    @cached_property
    def category_counts(self) -> list[NDArray[np.int64]]:
        """The row count of each value of each categorical feature."""
        return list(map(count_categories, self.categories))

    @cached_property
    def centroid(self) -> Centroids:
        modes = [counts.argmax() for counts in self.category_counts]
        means = np.concatenate([[axis.mean for axis in self.axes], *(location.mean for location in self.locations)])
        return Centroids(means[None], np.array([modes], np.int32))

    def impute_missing(self, pool: ThreadPool) -> Points:
        """Return the points with each missing value copied from the nearest of a sample of complete rows.

        Mean imputation is unsuitable: the mean often lies between clusters, which makes the row an outlier.
        """
        points, centroid = self.points, self.centroid
        has_missing = np.isnan(points.numbers).any(axis=0) | (points.codes < 0).any(axis=0)
        if not has_missing.any():
            return points
        eligible = np.flatnonzero(~has_missing | (has_missing.mean() > _MAX_INCOMPLETE_FRACTION))
        sample = take_points(points, eligible[:: 1 + len(eligible) // _MAX_DONORS])
        donors = Centroids(
            np.where(np.isnan(sample.numbers.T), centroid.numbers, sample.numbers.T).copy(),
            np.where(sample.codes.T < 0, centroid.codes, sample.codes.T).copy(),
        )
        nearest = np.zeros(self.num_rows, np.int32)
        nearest[has_missing] = assign_labels(take_points(points, np.flatnonzero(has_missing)), donors, pool)
        return points._replace(
            numbers=np.where(np.isnan(points.numbers), donors.numbers[nearest].T, points.numbers),
            codes=np.where(points.codes < 0, donors.codes[nearest].T, points.codes),
        )

    def to_dense(self, pool: ThreadPool) -> Floats:
        """Return a matrix with one-hot encoded categories, whose Euclidean distances equal those of the space."""
        if self.num_rows * self.dimensions > pool.limit_by_memory(_MAX_CELLS, 16):
            message = f"{format_count(self.num_rows, 'row')} in {self.dimensions:,} dimensions do not fit in memory"
            raise Error(message, hint="list fewer attributes after `in relevance to`, or add `with sample 10%`")
        points, dense = self.impute_missing(pool), np.zeros((self.num_rows, self.dimensions))
        start = len(points.numbers)
        dense[:, :start] = points.numbers.T
        for category, codes in zip(self.categories, points.codes, strict=True):
            write_one_hot(codes, dense[:, start:], sqrt(points.mismatch_cost / 2))
            start += len(category.values)
        return dense

    def expand_to_source(self, values: NDArray[Any], fill_value: float) -> NDArray[Any]:
        """Expand `values` from one per point to one per source row."""
        if self.source_rows is None:
            return values
        expanded = np.full(self.source.num_rows, fill_value, values.dtype)
        expanded[self.source_rows] = values
        return expanded


def build_feature_space(
    matrix: FeatureMatrix, scale: str, context: Context, coordinates: CoordinateNames = (), unit_km: float | None = None
) -> FeatureSpace:
    """Build the feature space of `matrix`, in which every feature must have a non-null value.

    Locations are in kilometers if they are unscaled or the only attributes, else in `unit_km` or standardized.
    """
    features, source_rows = matrix.features, _find_non_empty_rows(matrix.features)
    if source_rows is not None:
        features = tuple(feature.take_rows(source_rows) for feature in features)
    row_count = matrix.num_rows if source_rows is None else len(source_rows)
    numeric = [feature for feature in features if isinstance(feature, NumericFeature)]
    categories = tuple(feature for feature in features if isinstance(feature, CategoricalFeature))
    by_name = {feature.attribute.name: feature for feature in numeric}
    pairs = [(by_name[latitude], by_name[longitude]) for latitude, longitude in coordinates if latitude in by_name]
    numeric = [feature for feature in numeric if not any(feature in pair for pair in pairs)]
    scaled = np.empty((len(numeric) + 3 * len(pairs), row_count))
    unit_km = 1 if scale == "none" or not (numeric or categories) else unit_km
    locations = tuple(
        embed_location(*pair, len(numeric) + 3 * index, unit_km, scaled) for index, pair in enumerate(pairs)
    )

    def scale_feature(index: int) -> FeatureAxis:
        if scale == NORMAL_SCORES:
            scaler = fit_normal_scaler(numeric[index].values)
            return FeatureAxis(
                numeric[index], scaler, compute_moments(scaler.transform(numeric[index].values, scaled[index]))
            )
        axis = _fit_axis(numeric[index], scale)
        axis.scaler.transform(axis.feature.values, scaled[index])
        return axis

    axes = map_columns(scale_feature, range(len(numeric)), row_count, context)
    variance = sum(axis.stddev**2 for axis in axes) / len(axes) if axes and scale == "none" else 1
    codes = np.array([feature.codes for feature in categories], np.int32).reshape(len(categories), row_count)
    has_missing = any(axis.moments.non_null_count < row_count for axis in axes)
    has_missing = has_missing or any(latitude.compute_missing_mask().any() for latitude, _ in pairs)
    points = Points(scaled, codes, MISMATCH_DISTANCE * (variance or 1.0), np.empty(0), has_missing)
    return FeatureSpace(features, axes, categories, points, matrix, source_rows, locations)


def format_feature_names(features: Sequence[Feature]) -> str:
    return ", ".join(feature.attribute.name for feature in features)


def report_missing_values(
    matrix: FeatureMatrix, context: Context, handling: str = "imputed from the nearest row"
) -> None:
    """Count the missing values of each feature, except in rows with no value, which are not in the feature space."""
    counts = {feature.attribute.name: np.count_nonzero(feature.compute_missing_mask()) for feature in matrix.features}
    rows = _find_non_empty_rows(matrix.features) if any(counts.values()) else None
    empty_count = 0 if rows is None else matrix.num_rows - len(rows)
    if entries := [f"{name} ({count - empty_count:,})" for name, count in counts.items() if count > empty_count]:
        context.add_note(f"missing values {handling}: {', '.join(entries)}")


def _find_non_empty_rows(features: Sequence[Feature]) -> NDArray[np.int64] | None:
    """Return the indices of rows with at least one non-null value, or None if every row has one."""
    is_all_null: Any = True
    for feature in features:
        is_all_null = is_all_null & feature.compute_missing_mask()
        if not is_all_null.any():
            return None
    return np.flatnonzero(~is_all_null)


def _fit_axis(feature: NumericFeature, scale: str) -> FeatureAxis:
    logarithmic = scale == "log" and not feature.attribute.type.is_date
    with np.errstate(all="ignore"):
        moments = compute_moments(to_signed_log(feature.values) if logarithmic else feature.values)
    is_too_large = scale == "none" and max(-moments.minimum, moments.maximum) > _MAX_UNSCALED_MAGNITUDE
    if is_too_large or not isfinite(moments.stddev):
        message = f"`{feature.attribute.name}` has values too large for squared distances"
        raise Error(message, hint="add `with scale 'log'`")
    if scale == "none":
        return FeatureAxis(feature, FeatureScaler(), moments)
    # Scale a two-valued column like a category; as z-scores it would dominate the other columns.
    divisor = (moments.maximum - moments.minimum) / sqrt(MISMATCH_DISTANCE) if moments.is_binary else moments.stddev
    return FeatureAxis(feature, FeatureScaler(logarithmic, moments.mean, divisor or 1.0), moments)
