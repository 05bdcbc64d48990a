"""Implements `using kmeans`, which runs k-prototypes if there are categorical attributes."""

from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from functools import cache
from math import isfinite
from numbers import Real

import numpy as np

from dmql.common.result_table import ResultTable
from dmql.common.text import format_count
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.errors import Error, attach_span
from dmql.kernels.clustering.centroid_distances import Centroids
from dmql.kernels.clustering.kmeans import KMeans, KMeansResult, count_blocks
from dmql.kernels.clustering.lloyd import Lloyd, LloydResult
from dmql.logical.options import Option, make_integer_parser
from dmql.logical.spec import SEED
from dmql.mining.clustering.operators import Clustering, ClusteringOperator, choose_cluster_count
from dmql.preprocessing.encoding import format_label
from dmql.preprocessing.feature_matrix import CategoricalFeature, NumericFeature, to_epoch_days
from dmql.preprocessing.feature_space import FeatureSpace, format_feature_names, report_missing_values
from dmql.preprocessing.locations import to_unit_vectors, validate_coordinates

_MAX_ACCUMULATORS = 100_000_000


def _parse_centroids(name: str, value: object) -> list[list[object]]:
    centroids = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(centroids, list | tuple) or not centroids:
        raise Error(f"`{name}` needs a list of centroids", hint=f"write `{name} [[2, 10], [5, 8]]`")
    return [list(centroid) if isinstance(centroid, list | tuple) else [centroid] for centroid in centroids]


RESTARTS = Option("restarts", make_integer_parser(1, 1_000), 10, "the number of k-means runs; the lowest SSE is kept")
ITERATIONS = Option("iterations", make_integer_parser(1), 300, "the maximum number of k-means iterations")
START: Option[list[list[object]] | None] = Option("start", _parse_centroids, None, "the initial centroids of k-means")


@dataclass(frozen=True)
class FitKMeans(ClusteringOperator):
    cluster_count: int | None
    restarts: int
    max_iterations: int

    def execute(self, context: Context) -> Clustering:
        space, options, pool = self.input.run(context), self.spec.options, context.thread_pool
        report_missing_values(space.source, context, "ignored in distances and centroids")
        cardinalities = tuple(len(feature.values) for feature in space.categories)
        kmeans = KMeans(space.points, cardinalities, self.build_lloyd(space, space.num_rows, pool), options[SEED], pool)

        def check_limits(count: int) -> None:
            self.check_cluster_count(count, space)
            if count * space.dimensions * count_blocks(space.num_rows) > pool.limit_by_memory(_MAX_ACCUMULATORS, 8):
                message = f"{count:,} clusters in {space.dimensions:,} dimensions do not fit in memory"
                raise Error(message, hint="exclude the attributes with the most categories")

        @cache
        def fit_restarts(count: int) -> KMeansResult:
            check_limits(count)
            return kmeans.fit_restarts(count, self.restarts)

        side_tables: dict[str, ResultTable] = {}
        if initial := options[START]:
            check_limits(len(initial))
            with attach_span(options.spans[START.name]):
                result = kmeans.fit_from(_encode_initial_centroids(initial, space))
        else:
            if (cluster_count := self.cluster_count) is None:
                cluster_count, side_tables = choose_cluster_count(
                    lambda count: kmeans.score_centroids(fit_restarts(count).centroids), space, context
                )
            result = kmeans.refine_result(fit_restarts(cluster_count))
        report_convergence(result, context)
        return Clustering(space, result.labels, {"iterations": result.iterations}, side_tables, result.centroids)

    def build_lloyd(self, space: FeatureSpace, row_count: int, pool: ThreadPool) -> Lloyd:
        variances = [axis.stddev**2 for axis in space.axes] + [location.variance for location in space.locations]
        variance = sum(variances) / max(len(space.points.numbers), 1)
        spheres = tuple((location.axes, location.radius) for location in space.locations)
        return Lloyd(
            row_count, space.centroid, variance, space.points.mismatch_cost, self.max_iterations, pool, spheres
        )


def report_convergence(result: KMeansResult | LloydResult, context: Context) -> None:
    if not result.converged:
        context.add_note(f"stopped after {format_count(result.iterations, 'iteration')}, before convergence")


def _encode_initial_centroids(initial: list[list[object]], space: FeatureSpace) -> Centroids:
    if any(len(centroid) != len(space.features) for centroid in initial):
        expected = f"{format_count(len(space.features), 'value')}: {format_feature_names(space.features)}"
        hint = "write a list for each centroid, as in `start [[2, 10], [5, 8]]`"
        raise Error(f"each centroid needs {expected}", hint=hint)
    by_feature = dict(zip(space.features, zip(*initial, strict=True), strict=True))

    def parse_values(feature: NumericFeature) -> NumericFeature:
        return NumericFeature(
            feature.attribute, np.array([_parse_coordinate(feature, value) for value in by_feature[feature]])
        )

    numbers = [axis.scaler.transform(parse_values(axis.feature).values) for axis in space.axes]
    for location in space.locations:
        latitudes, longitudes = parse_values(location.latitude), parse_values(location.longitude)
        validate_coordinates(latitudes, longitudes, "centroid")
        numbers += list(location.radius * to_unit_vectors(latitudes.values, longitudes.values))
    codes = [[_encode_category(feature, value) for value in by_feature[feature]] for feature in space.categories]
    shape = (-1, len(initial))
    return Centroids(np.reshape(numbers, shape).T.copy(), np.array(codes, np.int32).reshape(shape).T.copy())


def _parse_coordinate(feature: NumericFeature, value: object) -> float:
    name = feature.attribute.name
    if not feature.attribute.type.is_date:
        if not isinstance(value, Real | Decimal) or not isfinite(value):
            raise Error(f"a centroid's `{name}` needs a number, but is `{value}`")
        return float(value)
    try:
        return to_epoch_days(datetime.fromisoformat(value.isoformat() if isinstance(value, date) else str(value)))
    except ValueError:
        raise Error(f"a centroid's `{name}` needs a date, such as '2024-03-31'") from None


def _encode_category(feature: CategoricalFeature, value: object) -> int:
    labels = [format_label(label) for label in feature.labels]
    text = format_label(value) if isinstance(value, bool) else str(value)
    if text not in labels:
        raise Error(f"`{feature.attribute.name}` has no value `{text}`", hint=f"one of its values is {labels[0]!r}")
    return labels.index(text)
