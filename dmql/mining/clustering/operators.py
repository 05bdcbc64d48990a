"""Defines what the clustering methods share: their input, their output, and the choice of a cluster count."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Floats, Int32s, Int64s
from dmql.common.arrays import to_arrow
from dmql.common.result_table import ResultTable
from dmql.common.text import format_count, format_percentage
from dmql.context import Context
from dmql.errors import Error
from dmql.kernels.clustering.centroid_distances import Centroids
from dmql.kernels.moments import GroupMoments, compute_group_moments, count_group_rows
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import drop_unusable_features
from dmql.mining.value_text import format_rounded
from dmql.physical.operators import Operator
from dmql.preprocessing.feature_matrix import CategoricalFeature, FeatureMatrix
from dmql.preprocessing.feature_space import FeatureSpace, build_feature_space
from dmql.preprocessing.locations import EARTH_RADIUS_KM, detect_locations

_MAX_AUTO_CLUSTERS = 10
_WEAK_SILHOUETTE = 0.25
_SILHOUETTE_TOLERANCE = 0.015
"""A singleton cluster for an outlier raises the silhouette slightly but explains nothing."""


@dataclass(frozen=True, eq=False)
class Clustering:
    space: FeatureSpace
    labels: Int32s
    """Each point's 0-based cluster label, in arbitrary order; -1 is noise."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    side_tables: Mapping[str, ResultTable] = field(default_factory=dict)
    centroids: Centroids | None = None
    """Indexed by label; set only if each row belongs to its nearest centroid."""
    dendrogram: tuple[Floats, list[int]] | None = None
    """The linkage matrix, and the root node of each label."""
    has_all_rows: ClassVar[bool] = True
    """If not, `space` and `labels` are those of a sample, and only the methods describe all rows."""

    @property
    def row_count(self) -> int:
        return self.space.num_rows

    def compute_mean(self, axis_index: int) -> float:
        """Return the unscaled mean of all rows, noise included."""
        axis = self.space.axes[axis_index]
        return float(np.nanmean(axis.feature.values)) if axis.scaler.logarithmic else axis.moments.mean

    def count_rows(self) -> tuple[Int64s, Int64s]:
        """Return each label's row count, and a key that orders equal counts."""
        return count_group_rows(self.labels)

    def compute_moments(self, axis_index: int, label_count: int, *, is_scaled: bool) -> GroupMoments:
        values = self.space.points.numbers[axis_index] if is_scaled else self.space.axes[axis_index].feature.values
        return compute_group_moments(values, self.labels, label_count)

    def count_categories(self, feature: CategoricalFeature, label_count: int) -> Int64s:
        return count_labeled_categories(feature, self.labels, label_count)


def count_labeled_categories(feature: CategoricalFeature, labels: Int32s, label_count: int) -> Int64s:
    """Return the row counts by label and category. An extra first row counts label -1."""
    width = len(feature.values) + 1
    cells = (labels.astype(np.int64) + 1) * width + feature.codes + 1
    return np.bincount(cells, minlength=(label_count + 1) * width).reshape(label_count + 1, width)[:, 1:]


@dataclass(frozen=True)
class ScaleFeatures(Operator[FeatureSpace]):
    input: Operator[FeatureMatrix]
    spec: MiningSpec
    scale: str
    unit_km: float | None = field(default=None, repr=False)
    """The distance between locations that counts as much as one unit of another attribute."""

    def execute(self, context: Context) -> FeatureSpace:
        matrix = self.input.run(context)
        if not matrix.num_rows:
            raise Error("there are no rows to cluster")
        matrix = check_features(drop_unusable_features(matrix, self.spec, context))
        matrix, coordinates = detect_locations(matrix, context, self.spec.scan.tables)
        space = build_feature_space(matrix, self.scale, context, coordinates, self.unit_km)
        report_feature_space(space, self.scale, space.num_rows, context)
        report_unassigned_rows(matrix.num_rows - space.num_rows, context)
        return space


def check_features(matrix: FeatureMatrix) -> FeatureMatrix:
    if not matrix.features:
        message = "no attribute is left to cluster by: each is all null, nested, or has too many distinct values"
        raise Error(message, hint="list attributes after `in relevance to`")
    return matrix


def report_feature_space(space: FeatureSpace, scale: str, row_count: int, context: Context) -> None:
    scaling = {"zscore": "z-scores", "log": "z-scores of logarithms", "none": "unscaled"}[scale]
    parts = [f"{len(space.axes):,} numeric ({scaling})"] if space.axes else []
    parts += [f"{len(space.categories):,} categorical"] if space.categories else []
    parts += [f"{location.name} by great-circle distance" for location in space.locations]
    for location in space.locations if space.axes or space.categories else ():
        unit = format_rounded(EARTH_RADIUS_KM / location.radius)
        context.add_note(f"{unit} km in {location.name} counts as much as one unit of a scaled attribute")
    context.notes.insert(0, f"{format_count(row_count, 'row')}; attributes: {', '.join(parts)}")


@dataclass(frozen=True)
class ClusteringOperator(Operator[Clustering]):
    input: Operator[FeatureSpace]
    spec: MiningSpec

    def check_cluster_count(self, cluster_count: int, space: FeatureSpace) -> None:
        if cluster_count > space.num_rows:
            message = f"{cluster_count:,} clusters requested, but the source has {format_count(space.num_rows, 'row')}"
            raise Error(message, self.spec.clauses.get("into"), "request fewer clusters")


def report_unassigned_rows(row_count: int, context: Context) -> None:
    if row_count:
        context.add_note(f"in no cluster, since every attribute is null: {format_count(row_count, 'row')}")


def report_noise(labels: Int32s, advice: str, context: Context) -> int:
    """Report and return the number of noise rows. `advice` is the note if there is no cluster."""
    noise_count = int(np.count_nonzero(labels < 0))
    if noise_count == len(labels):
        context.add_note(advice)
    elif noise_count:
        percentage = format_percentage(noise_count / len(labels))
        context.add_note(f"noise, in no cluster: {format_count(noise_count, 'row')} ({percentage})")
    return noise_count


def choose_cluster_count(
    compute_score: Callable[[int], float | None], space: FeatureSpace, context: Context
) -> tuple[int, dict[str, ResultTable]]:
    """Return the smallest count whose silhouette is near the maximum, and a side table of the candidates."""
    candidates = {count: compute_score(count) for count in range(2, min(_MAX_AUTO_CLUSTERS, space.num_rows - 1) + 1)}
    scores = {count: score for count, score in candidates.items() if score is not None}
    columns = {"clusters": np.array(list(scores), np.int64), "silhouette": np.array(list(scores.values()), float)}
    side_tables = {"choices": ResultTable(pa.table({name: to_arrow(values) for name, values in columns.items()}))}
    if not scores:
        context.add_note("made 1 cluster, since there are too few distinct rows to choose a cluster count")
        return 1, side_tables
    best = min(count for count, score in scores.items() if score >= max(scores.values()) - _SILHOUETTE_TOLERANCE)
    context.add_note(
        f"chose {best} clusters: the fewest from 2 to {max(candidates)} whose silhouette ({scores[best]:.2f}) "
        f"is within {_SILHOUETTE_TOLERANCE} of the maximum; `into K` sets the count"
    )
    if scores[best] < _WEAK_SILHOUETTE:
        context.add_note("the clusters overlap heavily; fewer attributes after `in relevance to` may separate them")
    return best, side_tables
