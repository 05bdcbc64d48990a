"""Implements `using dbscan`, which finds clusters of any shape and labels the other rows as noise."""

import re
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
lazy from scipy.spatial import KDTree
lazy from scipy.spatial.distance import pdist
lazy from sklearn.cluster import DBSCAN

from dmql.common.array_types import Floats, Int32s, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.errors import Error
from dmql.kernels.clustering.dbscan import run_dbscan
from dmql.kernels.clustering.dbscan_grid import build_grid, run_grid_dbscan
from dmql.logical.options import Option, make_integer_parser, parse_number
from dmql.logical.spec import SEED, MiningSpec
from dmql.mining.clustering.operators import Clustering, ClusteringOperator, report_noise
from dmql.mining.neighbors import check_neighbor_search, choose_thread_count, find_distinct_rows
from dmql.mining.value_text import format_rounded
from dmql.preprocessing.feature_space import SCALE, FeatureSpace, report_missing_values

_KILOMETERS_BY_UNIT = {"m": 0.001, "km": 1.0, "mi": 1.609344}
_UNIT_NAMES = {"m": "m|meters?|metres?", "km": "km|kilometers?|kilometres?", "mi": "mi|miles?"}


@dataclass(frozen=True)
class Length:
    kilometers: float

    def __str__(self) -> str:
        return f"{self.kilometers:g} km"


def _parse_radius(name: str, value: object) -> Fraction | Length:
    if isinstance(value, str) and (match := re.fullmatch(r"\s*(\d*\.?\d+)\s*([a-z]+)\s*", value.lower())):
        unit = next((unit for unit, names in _UNIT_NAMES.items() if re.fullmatch(names, match[2])), None)
        if unit is None:
            raise Error(f"`{name}` has the unknown unit `{match[2]}`", hint="use m, km or mi, as in '100 km'")
        return Length(float(_parse_distance(name, Fraction(match[1]))) * _KILOMETERS_BY_UNIT[unit])
    if isinstance(value, str) and value.rstrip()[-1:].isalpha():
        raise Error(f"`{name}` is not a number or a length: '{value}'", hint="write a length as '1500 m' or '1.5 km'")
    return _parse_distance(name, value)


def _parse_distance(name: str, value: object) -> Fraction:
    if not (distance := parse_number(name, value)):
        raise Error(f"`{name}` must be above 0")
    return distance


RADIUS: Option[Fraction | Length | None] = Option(
    "radius", _parse_radius, None, "the neighborhood radius (epsilon); for coordinates, a length such as '100 km'"
)
MIN_POINTS = Option("min_points", make_integer_parser(1), 5, "a core row's minimum neighbors, itself included")

_MAX_NEIGHBORS = 150_000_000
"""scikit-learn holds all neighborhoods in memory at once, at 8 bytes per neighbor."""
_PAIR_MEMORY_FACTOR, _MAX_KD_TREE_DIMENSIONS = 3, 15
_SAMPLE_ROWS = 1_000
_EPSILON = 1e-12
_MAX_DUPLICATES = 20
_KNEE_FACTOR = 1.5
"""A radius exactly at the knee splits clusters wherever they are locally sparse."""
_MAX_RADIUS_GROWTH = 3


@dataclass(frozen=True)
class FitDbscan(ClusteringOperator):
    radius: Fraction | Length | None
    min_points: int

    def execute(self, context: Context) -> Clustering:
        space, min_points, pool = self.input.run(context), self.min_points, context.thread_pool
        requested = self._resolve_radius(space, context)
        report_missing_values(space.source, context)
        dense = space.to_dense(pool)
        distinct = find_distinct_rows(dense, _MAX_DUPLICATES if self.radius else 1)
        points = dense[distinct.first_rows] if distinct else dense
        check_neighbor_search("dbscan", points, "kmeans")
        random = np.random.default_rng(self.spec.options[SEED])
        weights = distinct.counts if distinct else np.ones(len(points), np.int64)
        # Duplicates have a k-distance of 0 at any scale. Without numbers, they are the only evidence of density.
        reference = (points, weights) if len(space.points.numbers) else (dense, np.ones(len(dense), np.int64))
        radius = requested or _choose_radius(*reference, space, random, self.spec, context)
        # Allow for rounding, so that rows exactly `radius` apart are neighbors.
        labels = _compute_labels(points, weights, radius * (1 + _EPSILON), min_points, random, pool)
        pool.check_cancelled()
        labels = labels[distinct.inverse] if distinct else labels
        advice = f"no row has {min_points:,} rows within {_format_radius(radius, space)}"
        noise_count = report_noise(labels, f"{advice}; raise `radius` or lower `min_points`", context)
        radius = (
            self.radius.kilometers
            if isinstance(self.radius, Length)
            else float(self.radius or _to_reported(radius, space))
        )
        return Clustering(space, labels, {"noise": noise_count, "radius": radius, "min_points": min_points})

    def _resolve_radius(self, space: FeatureSpace, context: Context) -> float | None:
        """Return the requested radius in the units of `space`."""
        if not isinstance(self.radius, Length):
            if self.radius and (location := space.sole_location):
                context.add_note(f"`radius` has no unit, so it is {Length(float(self.radius))}")
                return location.to_chord(float(self.radius))
            return float(self.radius) if self.radius else None
        if not space.locations:
            hint = "name the attributes `latitude` and `longitude`, in degrees, or give a number without a unit"
            raise Error(f"a radius of {self.radius} needs coordinates", self.spec.options.spans[RADIUS.name], hint)
        return space.locations[0].to_chord(self.radius.kilometers)


def _to_reported(radius: float, space: FeatureSpace) -> float:
    location = space.sole_location
    return location.to_kilometers(np.array(radius)).item() if location else radius


def _format_radius(radius: float, space: FeatureSpace) -> str:
    return format_rounded(_to_reported(radius, space)) + " km" * bool(space.sole_location)


def _compute_labels(
    dense: Floats, weights: Int64s, radius: float, min_points: int, random: np.random.Generator, pool: ThreadPool
) -> Int32s:
    """Prefer a grid, then SciPy, which lists pairs faster than scikit-learn but needs more memory and few columns."""
    if grid := build_grid(dense, weights, radius):
        return run_grid_dbscan(grid, min_points, pool)
    capacity = pool.limit_by_memory(_MAX_NEIGHBORS, 8)
    can_list_pairs = _estimate_neighbor_count(dense, radius, random, capacity) * _PAIR_MEMORY_FACTOR <= capacity
    if can_list_pairs and dense.shape[1] <= _MAX_KD_TREE_DIMENSIONS:
        pairs = KDTree(dense, balanced_tree=False).query_pairs(radius, output_type="ndarray")
        return run_dbscan(pairs, weights, min_points)
    estimator = DBSCAN(radius, min_samples=min_points, n_jobs=choose_thread_count(len(dense), pool))
    return np.asarray(estimator.fit_predict(dense, sample_weight=weights if weights.max() > 1 else None), np.int32)


def _sample_points(dense: Floats, random: np.random.Generator) -> Floats:
    return dense if len(dense) <= _SAMPLE_ROWS else dense[random.choice(len(dense), _SAMPLE_ROWS, replace=False)]


def _choose_radius(
    dense: Floats, weights: Int64s, space: FeatureSpace, random: np.random.Generator, spec: MiningSpec, context: Context
) -> float:
    """Choose the radius at the knee of the sorted k-distance curve (Ester and others, 1996)."""
    k = spec.options[MIN_POINTS]
    if len(dense) < space.num_rows:
        # With few distinct rows, the kth nearest would be in another cluster.
        k = min(k, max(len(dense) // 2, 1))
    tree, ranks = KDTree(dense), [min(k, len(dense))]
    distances = np.sort(tree.query(_sample_points(dense, random), ranks)[0][:, 0])
    # Drop the largest 1% of distances, or a single outlier would determine the knee.
    distances = distances[: max(1, round(0.99 * len(distances)))]
    knee = _KNEE_FACTOR * distances[(np.linspace(distances[0], distances[-1], len(distances)) - distances).argmax()]
    # A heavily duplicated row is always a core point, so at the edge of a cluster it would form a cluster of its own.
    duplicated = tree.query(_sample_points(dense[weights > k * np.median(weights)], random), ranks)[0]
    knee = duplicated.max(initial=knee, where=duplicated <= _MAX_RADIUS_GROWTH * knee)
    if len(space.points.numbers) and space.categories:
        # A radius below the distance between two categories would split every cluster by category.
        knee = max(knee, 1.1 * space.points.mismatch_cost**0.5)
    radius = float(f"{_to_reported(knee, space):.3g}") or _EPSILON**0.5
    radius = space.sole_location.to_chord(radius) if space.sole_location else radius
    units = "" if spec.options[SCALE] == "none" or space.sole_location else " standard deviations"
    summary = f"chose a radius of {_format_radius(radius, space)}{units}"
    context.add_note(f"{summary} from the k-distance curve (k = {k:,}); `with radius R` sets it")
    return radius


def _estimate_neighbor_count(dense: Floats, radius: float, random: np.random.Generator, limit: int) -> float:
    """Return an estimate or an upper bound of the total neighbor count. Raise an error above `limit`."""
    if len(dense) ** 2 * _PAIR_MEMORY_FACTOR <= limit or len(dense) < 2:
        return len(dense) ** 2
    mean_count = len(dense) * float(np.mean(pdist(_sample_points(dense, random)) <= radius))
    if mean_count * len(dense) > limit:
        neighbors = f"about {mean_count:,.0f} neighbors each within {format_rounded(radius)}"
        message = f"{len(dense):,} rows with {neighbors} do not fit in memory"
        raise Error(message, hint="lower `radius`, add `with sample 10%`, or choose `using kmeans`")
    return mean_count * len(dense)
