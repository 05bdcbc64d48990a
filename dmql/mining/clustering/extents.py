"""Computes where clusters lie on the globe: their centroids in degrees and their radii in kilometers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isnan

import numpy as np

from dmql.common.array_types import Floats, Int32s
from dmql.kernels.moments import compute_group_moments
from dmql.preprocessing.feature_space import FeatureSpace
from dmql.preprocessing.locations import Location, to_degrees, to_unit_vectors

_LOCAL_RADIUS_KM = 50
"""A smaller cluster is described with more decimals."""


@dataclass(frozen=True, eq=False)
class Extent:
    """The arrays are indexed by cluster label, and are NaN for a cluster without coordinates."""

    location: Location
    latitudes: Floats
    longitudes: Floats
    radii: Floats
    """The great-circle distance from the centroid to the farthest member."""
    sse: float
    total_sse: float


def compute_extent(location: Location, space: FeatureSpace, labels: Int32s, label_count: int) -> Extent:
    vectors = space.points.numbers[location.axes]
    means = np.array([compute_group_moments(values, labels, label_count).means for values in vectors])
    latitudes, longitudes = to_degrees(means)
    rows = np.flatnonzero((labels >= 0) & ~np.isnan(vectors[0]))
    members, codes = vectors[:, rows], labels[rows]
    squares = ((members - location.radius * to_unit_vectors(latitudes, longitudes)[:, codes]) ** 2).sum(axis=0)
    max_squares = np.full(label_count, np.nan)
    np.fmax.at(max_squares, codes, squares)
    center = location.radius * to_unit_vectors(*to_degrees(members.sum(axis=1, keepdims=True)))
    radii, total_sse = location.to_kilometers(np.sqrt(max_squares)).round(6), ((members - center) ** 2).sum()
    return Extent(location, latitudes, longitudes, radii, float(squares.sum()), float(total_sse))


def describe_locations(extents: Sequence[Extent], label: int) -> Iterator[str]:
    """Yield text such as `around 52.1°N 178.3°E`, with the attribute names if there are several locations."""
    for extent in extents:
        north, east = extent.latitudes.item(label), extent.longitudes.item(label)
        if not isnan(north):
            decimals = 3 if extent.radii[label] < _LOCAL_RADIUS_KM else 1
            position = f"{abs(north):.{decimals}f}°{'NS'[north < 0]} {abs(east):.{decimals}f}°{'EW'[east < 0]}"
            yield f"{extent.location.name + ' ' if len(extents) > 1 else ''}around {position}"
