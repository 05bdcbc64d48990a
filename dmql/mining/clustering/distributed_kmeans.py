"""Runs k-means on rows that stay on a cluster: restarts on a sample, then Lloyd's iterations on all rows."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import numpy as np

from dmql.common.array_types import Int64s
from dmql.common.result_table import ResultTable
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.kernels.clustering.centroid_distances import Centroids, Points
from dmql.kernels.clustering.kmeans import assign_labels, compute_costs, take_points
from dmql.kernels.clustering.lloyd import FarthestRow
from dmql.kernels.clustering.lloyd_steps import ClusterTotals
from dmql.kernels.moments import GroupMoments
from dmql.logical.relations import Attribute
from dmql.logical.spec import SEED, MiningSpec
from dmql.mining import attribute_selection
from dmql.mining.clustering.kmeans import ITERATIONS, START, FitKMeans, report_convergence
from dmql.mining.clustering.operators import (
    Clustering,
    check_features,
    count_labeled_categories,
    report_feature_space,
    report_unassigned_rows,
)
from dmql.mining.clustering.result import ProfileClusters
from dmql.physical.operators import Operator
from dmql.physical.row_limit import RefuseDistribution, count_rows, plan_by_row_count
from dmql.preprocessing import distributed_matrix
from dmql.preprocessing.bounded_sample import fetch_sample
from dmql.preprocessing.distributed_matrix import DistributedMatrix, PartialMoments
from dmql.preprocessing.feature_matrix import CategoricalFeature, FeatureMatrix, NumericFeature, plan_feature_matrix
from dmql.preprocessing.feature_space import SCALE, FeatureAxis, FeatureSpace, build_feature_space
from dmql.preprocessing.locations import detect_locations
from dmql.preprocessing.scaling import FeatureScaler


def plan_distributed_clusters(
    local: ProfileClusters, attributes: tuple[Attribute, ...], context: Context
) -> Operator[ResultTable]:
    """Return a plan that runs `local` on few enough rows, and else leaves the rows on their cluster."""
    spec, method = local.spec, local.input
    distributed: Operator[ResultTable]
    if isinstance(method, FitKMeans):
        distributed = replace(local, input=FitKMeansOnExecutors(attributes, spec, method))
    else:
        distributed = RefuseDistribution(f"`using {spec.method}`", "use `kmeans`, which runs there", spec.rows)
    return plan_by_row_count(spec.rows, local, distributed, context)


@dataclass(frozen=True)
class _ClusterSums:
    """Indexed by cluster label. The lists have an entry for each axis or each categorical feature."""

    sizes: Int64s
    unscaled: Sequence[PartialMoments]
    scaled: Sequence[PartialMoments]
    category_counts: Sequence[Int64s]
    label_checksum: int
    """Shows whether any label has changed, since the executors keep no labels."""

    def to_totals(self) -> ClusterTotals:
        sizes, shape = self.sizes.astype(np.float64), (-1, len(self.sizes))
        counts = np.reshape([axis.moments.counts for axis in self.scaled], shape).T
        sums = counts * np.nan_to_num(np.reshape([axis.moments.means for axis in self.scaled], shape).T)
        categories = np.hstack([np.empty((len(sizes), 0)), *self.category_counts])
        starts = np.cumsum([0, *(feature_counts.shape[1] for feature_counts in self.category_counts)])
        arrays = sizes, sums, sizes[:, None] - counts, categories
        return ClusterTotals._make([*(np.ascontiguousarray(array[None]) for array in arrays), starts])


@dataclass
class _DistributedAssignment:
    """Each call is a job on the executors."""

    matrix: DistributedMatrix
    space: FeatureSpace
    iteration_counter: Int64s
    sums: _ClusterSums | None = None

    def assign_rows(self, centroids: Centroids, drift: float) -> tuple[ClusterTotals, bool]:
        previous, self.sums = self.sums, _sum_clusters(self.matrix, self.space, centroids)
        self.iteration_counter[0] += 1
        return self.sums.to_totals(), previous is None or previous.label_checksum != self.sums.label_checksum

    def find_farthest_row(self, centroids: Centroids) -> FarthestRow:
        job = partial(_find_farthest_row, _PointEncoder.from_space(self.space), centroids)
        row: FarthestRow = self.matrix.partitions.sum_results(job)
        return row


@dataclass(frozen=True, eq=False)
class _DistributedClustering(Clustering):
    sums: _ClusterSums = field(kw_only=True)
    has_all_rows: ClassVar[bool] = False

    @property
    def row_count(self) -> int:
        return int(self.sums.sizes.sum())

    def compute_mean(self, axis_index: int) -> float:
        counts, means, _ = self.sums.unscaled[axis_index].moments
        return float(np.nansum(counts * means) / counts.sum())

    def count_rows(self) -> tuple[Int64s, Int64s]:
        return self.sums.sizes, np.arange(len(self.sums.sizes))

    def compute_moments(self, axis_index: int, label_count: int, *, is_scaled: bool) -> GroupMoments:
        return (self.sums.scaled if is_scaled else self.sums.unscaled)[axis_index].moments

    def count_categories(self, feature: CategoricalFeature, label_count: int) -> Int64s:
        return np.pad(self.sums.category_counts[self.space.categories.index(feature)], ((1, 0), (0, 0)))


@dataclass(frozen=True)
class ReadSample(Operator[FeatureSpace]):
    space: FeatureSpace = field(repr=False)

    def execute(self, context: Context) -> FeatureSpace:
        return self.space


@dataclass(frozen=True)
class FitKMeansOnExecutors(Operator[Clustering]):
    attributes: tuple[Attribute, ...]
    spec: MiningSpec
    local: FitKMeans = field(repr=False)
    """It finds the initial centroids, from a sample."""

    def execute(self, context: Context) -> Clustering:
        matrix, scale = self._distribute_rows(context), self.spec.options[SCALE]
        space = build_feature_space(matrix.sample, scale, context)
        # The sums of a single cluster are those of all rows.
        overall = _sum_clusters(matrix, space, space.centroid)
        space = _rescale_axes(space, overall, is_standardized=scale != "none")
        report_feature_space(space, scale, row_count := int(overall.sizes.sum()), context)
        report_unassigned_rows(matrix.num_rows - row_count, context)
        missing = {name: matrix.num_rows - summary.non_null_count for name, summary in matrix.summaries.items()}
        if entries := [f"{name} ({count:,})" for name, count in missing.items() if count]:
            context.add_note(f"missing values ignored in distances and centroids: {', '.join(entries)}")
        initial = self._cluster_sample(space, context)
        assert initial.centroids
        lloyd = self.local.build_lloyd(space, row_count, pool := context.thread_pool)
        with pool.track_progress("clustering on the executors", unit="iterations") as counter:
            assignment = _DistributedAssignment(matrix, space, counter)
            result = lloyd.run_iterations(assignment, initial.centroids, is_given=bool(self.spec.options[START]))
        assert assignment.sums
        report_convergence(result, context)
        context.add_note("clustered on Spark, so there is no `.members`; `predict` gives each row's cluster")
        labels, metrics = assign_labels(space.points, result.centroids, pool), {"iterations": result.iterations}
        return _DistributedClustering(
            space, labels, metrics, initial.side_tables, result.centroids, sums=assignment.sums
        )

    def _distribute_rows(self, context: Context) -> DistributedMatrix:
        """Exclude attributes as a local run does: those that a sample rules out, then those that all rows do."""
        spec, row_count = self.spec, count_rows(self.spec.rows, context)
        rows = fetch_sample(spec.rows, row_count, spec.options[SEED], context)
        sample = plan_feature_matrix(self.attributes, rows, context, is_ordered=True).run(context)
        sample = check_features(attribute_selection.drop_unusable_features(sample, replace(spec, rows=rows), context))
        if detect_locations(sample, context)[1]:
            alternative = "exclude the coordinates, or rename them to treat them as plain numbers"
            RefuseDistribution[None]("clustering by great-circle distance", alternative, spec.rows).run(context)
        attributes = [feature.attribute for feature in sample.features]
        partitions = distributed_matrix.distribute_rows(attributes, spec.rows, context)
        with context.thread_pool.track_progress("encoding the rows on the executors"):
            summaries = partitions.sum_results(distributed_matrix.summarize_features)
        matrix = DistributedMatrix.from_summaries(partitions, sample, summaries, row_count)
        excluded = []
        if not attribute_selection.has_explicit_attributes(spec):
            excluded = attribute_selection.detect_identifiers(spec, context, matrix.profile_dense_integers())
            limit = attribute_selection.MAX_DISTANCE_CATEGORIES
            excluded += attribute_selection.detect_high_cardinality(matrix.cardinalities, limit, context)
        matrix = matrix.select_features(excluded)
        check_features(matrix.sample)
        return matrix

    def _cluster_sample(self, space: FeatureSpace, context: Context) -> Clustering:
        # With no source, no note counts the missing values of the sample.
        fit = replace(self.local, input=ReadSample(replace(space, source=replace(space.source, features=()))))
        if self.spec.options[START]:
            # A single iteration leaves the given centroids where they are.
            return replace(fit, max_iterations=1).run(replace(context, notes=[]))
        return replace(fit, max_iterations=ITERATIONS.default).run(context)


def _rescale_axes(space: FeatureSpace, overall: _ClusterSums, *, is_standardized: bool) -> FeatureSpace:
    """Replace the means and deviations of the sample with those of all rows."""
    axes, numbers = [], space.points.numbers.copy()
    for axis, scaled, values in zip(space.axes, overall.scaled, numbers, strict=True):
        scaler, (count, mean, variation) = axis.scaler, (array.item() for array in scaled.moments)
        mean, stddev = scaler.offset + scaler.divisor * mean, scaler.divisor * (variation / count) ** 0.5
        if is_standardized:
            divisor = scaler.divisor if axis.moments.is_binary else stddev or 1.0
            scaler = FeatureScaler(scaler.logarithmic, mean, divisor)
        axes.append(FeatureAxis(axis.feature, scaler, axis.moments._replace(mean=mean, stddev=stddev)))
        scaler.transform(axis.feature.values, values)
    return replace(space, axes=tuple(axes), points=space.points._replace(numbers=numbers))


@dataclass(frozen=True)
class _PointEncoder:
    """The part of a `FeatureSpace` that the executors need."""

    scalers: Sequence[FeatureScaler]
    template: Points

    @classmethod
    def from_space(cls, space: FeatureSpace) -> _PointEncoder:
        return cls([axis.scaler for axis in space.axes], take_points(space.points, np.empty(0, np.int64)))

    def encode_points(self, matrix: FeatureMatrix) -> Points:
        unscaled = [feature.values for feature in matrix.features if isinstance(feature, NumericFeature)]
        codes = [feature.codes for feature in matrix.features if isinstance(feature, CategoricalFeature)]
        scaled, shape = list(map(FeatureScaler.transform, self.scalers, unscaled, strict=True)), (-1, matrix.num_rows)
        numbers = np.reshape(scaled, shape)
        return self.template._replace(numbers=numbers, codes=np.array(codes, np.int32).reshape(shape), has_nan=True)


def _sum_clusters(matrix: DistributedMatrix, space: FeatureSpace, centroids: Centroids) -> _ClusterSums:
    job = partial(_sum_partition, _PointEncoder.from_space(space), centroids)
    return _ClusterSums(*matrix.partitions.sum_results(job))


def _sum_partition(
    encoder: _PointEncoder, centroids: Centroids, matrix: FeatureMatrix
) -> tuple[Int64s, list[PartialMoments], list[PartialMoments], list[Int64s], int]:
    unscaled = [feature.values for feature in matrix.features if isinstance(feature, NumericFeature)]
    categories = [feature for feature in matrix.features if isinstance(feature, CategoricalFeature)]
    labels = assign_labels(points := encoder.encode_points(matrix), centroids, ThreadPool(1))
    labels[np.isnan(points.numbers).all(axis=0) & (points.codes < 0).all(axis=0)] = -1
    cluster_count = len(centroids.numbers)
    sum_moments = partial(PartialMoments.from_values, labels=labels, group_count=cluster_count)
    counts = [count_labeled_categories(feature, labels, cluster_count)[1:] for feature in categories]
    sizes = np.bincount(labels + 1, minlength=cluster_count + 1)[1:]
    checksum = zlib.crc32(labels.data)
    return sizes, list(map(sum_moments, unscaled)), list(map(sum_moments, points.numbers)), counts, checksum


def _find_farthest_row(encoder: _PointEncoder, centroids: Centroids, matrix: FeatureMatrix) -> FarthestRow:
    points = encoder.encode_points(matrix)
    return FarthestRow.from_costs(points, compute_costs(points, centroids, ThreadPool(1)))
