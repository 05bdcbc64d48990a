"""Treats a latitude and a longitude as one point on a sphere, embedded as a vector in three dimensions.

The chord between two vectors grows with their great-circle distance, so Euclidean methods find the same neighbors,
across the date line and the poles too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import pi, sin, sqrt

import numpy as np
from sqlglot import exp

from dmql.catalog.preparation import Normalize, PreparedView
from dmql.catalog.tables import collect_dependencies
from dmql.common.array_types import Floats
from dmql.common.sql import Expression, quote_identifier, sql
from dmql.context import Context
from dmql.errors import Error
from dmql.preprocessing.feature_matrix import FeatureMatrix, NumericFeature
from dmql.statistics.coordinates import find_coordinate_pairs

EARTH_RADIUS_KM = 6371.0088
"""The mean radius."""

type CoordinateNames = Sequence[tuple[str, str]]
"""The names of the latitude and the longitude of each location."""

_MIN_SPREAD_KM = 1e-6


@dataclass(frozen=True, eq=False)
class Location:
    latitude: NumericFeature
    longitude: NumericFeature
    first_axis: int
    """The index of the first of its three rows in `Points.numbers`."""
    radius: float
    """The radius of the sphere in the feature space."""
    mean: Floats
    """The mean vector in the feature space, which lies inside the sphere."""

    @property
    def axes(self) -> slice:
        return slice(self.first_axis, self.first_axis + 3)

    @property
    def name(self) -> str:
        return f"({self.latitude.attribute.name}, {self.longitude.attribute.name})"

    @property
    def variance(self) -> float:
        return max(self.radius**2 - float(self.mean @ self.mean), 0)

    def to_kilometers(self, chords: Floats, out: Floats | None = None) -> Floats:
        """Convert distances in the feature space to great-circle distances."""
        sines = np.asarray(np.divide(chords, 2 * self.radius, out=out))
        angles = np.arcsin(np.minimum(sines, 1, out=sines), out=sines)
        return np.asarray(np.multiply(angles, 2 * EARTH_RADIUS_KM, out=angles))

    def to_chord(self, kilometers: float) -> float:
        return 2 * self.radius * sin(min(kilometers / EARTH_RADIUS_KM, pi) / 2)


def embed_location(
    latitude: NumericFeature, longitude: NumericFeature, first_axis: int, unit_km: float | None, numbers: Floats
) -> Location:
    """Write vectors in units of `unit_km` to `numbers`. If it is None, they get the variance of two z-scores."""
    vectors = to_unit_vectors(latitude.values, longitude.values)
    spread = EARTH_RADIUS_KM * sqrt(np.nanvar(vectors, axis=1).sum() / 2)
    radius = EARTH_RADIUS_KM / (unit_km or (spread if spread > _MIN_SPREAD_KM else 1))
    scaled = np.multiply(vectors, radius, out=numbers[first_axis : first_axis + 3])
    return Location(latitude, longitude, first_axis, radius, np.nanmean(scaled, axis=1))


def to_unit_vectors(latitudes: Floats, longitudes: Floats) -> Floats:
    """Return an array of shape (3, rows)."""
    north, east = np.radians(latitudes), np.radians(longitudes)
    return np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)])


def build_vector_sql(latitude: Expression, longitude: Expression, radius: Expression) -> list[Expression]:
    """Return the SQL equivalent of `to_unit_vectors`, times `radius`."""
    north, east = (
        sql("$degrees * $factor", degrees=value, factor=exp.Literal.number(f"{pi / 180:.17e}"))
        for value in (latitude, longitude)
    )
    templates = ("cos($north) * cos($east)", "cos($north) * sin($east)", "sin($north) + 0 * ($east)")
    # The last term makes all three components NULL if the longitude is NULL.
    return [sql(f"({template}) * $radius", north=north, east=east, radius=radius) for template in templates]


def to_degrees(vectors: Floats) -> tuple[Floats, Floats]:
    """Return the latitudes and longitudes of `vectors`, which have shape (3, rows) and any length."""
    x, y, z = vectors
    return np.degrees(np.arctan2(z, np.hypot(x, y))), np.degrees(np.arctan2(y, x))


def detect_locations(
    matrix: FeatureMatrix, context: Context, tables: Sequence[str] = ()
) -> tuple[FeatureMatrix, CoordinateNames]:
    """Find the locations of `matrix`, which is read from `tables`, by name and range.

    Where one coordinate is missing, make both missing.
    """
    features = {feature.attribute.name: feature for feature in matrix.features}
    numeric = {
        name: feature
        for name, feature in features.items()
        if isinstance(feature, NumericFeature) and feature.attribute.type.is_number
    }
    pairs = []
    for names in find_coordinate_pairs(numeric):
        if not _list_normalized_columns(tables, context).isdisjoint(map(str.lower, names)):
            context.add_note(f"treated as plain numbers, since `normalize` changed their unit: {', '.join(names)}")
            continue
        latitude, longitude = (numeric[name] for name in names)
        is_missing = latitude.compute_missing_mask() | longitude.compute_missing_mask()
        if is_missing.all():
            continue
        if 2 * _count_invalid_rows(latitude, longitude) > np.count_nonzero(~is_missing):
            note = f"treated as plain numbers, since most are out of range for degrees: {', '.join(names)}"
            context.add_note(note if _count_invalid_rows(longitude, latitude) else f"{note}; they may be swapped")
            continue
        validate_coordinates(latitude, longitude)
        pairs.append(names)
        if is_missing.any():
            for name in names:
                features[name] = NumericFeature(
                    numeric[name].attribute, np.where(is_missing, np.nan, numeric[name].values)
                )
    if not pairs:
        return matrix, ()
    return replace(matrix, features=tuple(features.values())), pairs


def _list_normalized_columns(tables: Sequence[str], context: Context) -> set[str]:
    views = context.catalog.list_definitions(PreparedView)
    names = collect_dependencies(context.catalog, tables) if views else set()
    steps = (step for view in views if view.name.lower() in names for step in view.steps)
    return {step.column.lower() for step in steps if isinstance(step, Normalize)}


def validate_coordinates(latitude: NumericFeature, longitude: NumericFeature, noun: str = "row") -> None:
    """Raise an error that names the first row with a coordinate out of range."""
    for feature, (lower, upper) in ((latitude, (-90, 90)), (longitude, _choose_longitude_range(longitude))):
        if (is_invalid := (feature.values < lower) | (feature.values > upper)).any():
            row, name = int(is_invalid.argmax()), feature.attribute.name
            message = f"`{name}` is {feature.values[row]:.10g} in {noun} {row + 1}, outside {lower} to {upper} degrees"
            hint = f"correct it, or add `where {quote_identifier(name)} between {lower} and {upper}`"
            raise Error(message, hint=hint if noun == "row" else None)


def _choose_longitude_range(longitude: NumericFeature) -> tuple[int, int]:
    """Return the convention under which more values are valid, so that an error names one of the others."""
    values = longitude.values
    is_positive = np.count_nonzero((values > 180) & (values <= 360)) > np.count_nonzero((values >= -180) & (values < 0))
    return (0, 360) if is_positive else (-180, 180)


def _count_invalid_rows(latitude: NumericFeature, longitude: NumericFeature) -> int:
    west, east = _choose_longitude_range(longitude)
    return int(np.count_nonzero((abs(latitude.values) > 90) | (longitude.values < west) | (longitude.values > east)))
