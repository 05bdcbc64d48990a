"""Builds the result of a clustering: clusters numbered by size, their profiles, side tables and warnings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import isnan

import msgspec
import numpy as np
import pyarrow as pa

from dmql.common.array_types import Floats, Int32s, Int64s
from dmql.common.arrays import to_arrow, to_string_array
from dmql.common.result_table import ResultTable
from dmql.common.text import format_count, format_names
from dmql.context import Context
from dmql.errors import Error
from dmql.kernels.clustering.kmeans import compute_silhouette
from dmql.kernels.moments import compute_group_moments
from dmql.logical.relations import Relation
from dmql.logical.spec import SEED, MiningSpec
from dmql.mining.attribute_selection import resolve_result_names
from dmql.mining.clustering import model
from dmql.mining.clustering.extents import Extent, compute_extent, describe_locations
from dmql.mining.clustering.model import ClusterModel, ClusterSummary, ModelLocation, ScaledCentroid
from dmql.mining.clustering.operators import Clustering
from dmql.mining.drill_through.sources import describe_cluster_rows
from dmql.mining.supervised.metrics import build_metrics_table
from dmql.physical.operators import Operator
from dmql.preprocessing.encoding import format_categories, format_label
from dmql.preprocessing.feature_matrix import CategoricalFeature, Feature, map_columns
from dmql.preprocessing.feature_space import FeatureSpace, format_feature_names
from dmql.preprocessing.input_schema import ModelInput, build_input_schema
from dmql.preprocessing.lineage import trace_lineage
from dmql.preprocessing.locations import to_degrees
from dmql.preprocessing.scaling import FeatureScaler
from dmql.statistics.coordinates import wrap_degrees

_MAX_SKEWNESS = 3
_TINY_FRACTION, _SINGLETON_MIN_ROWS = 0.01, 20
_MAX_LISTED = 10
_MIN_CONTRAST, _HIGH_CONTRAST = 0.5, 1.5
"""In standard deviations from the overall mean."""
_MAX_PHRASES = 4
_MIN_SPREAD_DEGREES = 1e-9


@dataclass(frozen=True)
class ProfileClusters(Operator[ResultTable]):
    input: Operator[Clustering]
    spec: MiningSpec
    requested_count: int | None = field(repr=False)

    def execute(self, context: Context) -> ResultTable:
        clustering = self.input.run(context)
        space, labels = clustering.space, clustering.labels
        sizes, first_rows = clustering.count_rows()
        # Order by descending size, then by first row.
        order = np.lexsort((first_rows, -sizes))[: np.count_nonzero(sizes)]
        # The extra last element maps label -1 to 0.
        numbers = np.zeros(len(sizes) + 1, np.int64)
        numbers[order] = np.arange(1, len(order) + 1)
        extents = [compute_extent(location, space, labels, len(sizes)) for location in space.locations]
        profiles = _profile_clusters(clustering, len(sizes), extents, context)
        clusters = []
        for label, description in zip(order.tolist(), _describe_clusters(profiles, extents, order), strict=True):
            centroid = tuple(profile.get_centroid(label) for profile in profiles)
            radii = tuple(None if isnan(radius := extent.radii.item(label)) else radius for extent in extents)
            clusters.append(ClusterSummary(int(numbers[label]), int(sizes[label]), description, centroid, radii))
        attributes = [ModelInput.from_attribute(feature.attribute) for feature in space.features]
        locations, has_all_rows = _list_model_locations(space), clustering.has_all_rows
        table = model.build_cluster_table(attributes, clusters, locations, clustering.row_count, context)
        side_tables = {
            **({"members": _build_members_table(space, numbers.take(labels), context)} if has_all_rows else {}),
            "metrics": _build_metrics_table(clustering, len(order), profiles, self.spec.options[SEED]),
            "profile": ResultTable(_build_profile_table(profiles, order)),
            **clustering.side_tables,
        }
        self._add_warnings(space, clustering.row_count, sizes[order], context)
        if clustering.dendrogram:
            merges, roots = clustering.dendrogram
            leaves = list(zip(np.take(roots, order).tolist(), model.build_rules_view(table).lines, strict=True))
            start = space.num_rows - len(roots)
            above_cut = list(enumerate(merges[start:].tolist(), space.num_rows + start))
            table = replace(table, view_names=("rules", "tree"), metadata={"leaves": leaves, "merges": above_cut})
        encoded = _encode_model(clustering, tuple(clusters), numbers, self.spec.rows, context)
        row_source = describe_cluster_rows(self.spec.rows) if has_all_rows else None
        return replace(table, side_tables=side_tables, model=encoded, row_source=row_source)

    def _add_warnings(self, space: FeatureSpace, row_count: int, sizes: Int64s, context: Context) -> None:
        if self.requested_count and len(sizes) < self.requested_count:
            actual = format_count(len(sizes), "cluster")
            context.add_note(f"made {actual}, since there are too few distinct rows for {self.requested_count:,}")
        linear = (axis for axis in space.axes if not (axis.moments.is_binary or axis.scaler.logarithmic))
        if skewed := [axis.feature for axis in linear if abs(axis.moments.skewness) > _MAX_SKEWNESS]:
            names = format_feature_names(skewed)
            context.add_note(f"highly skewed, so extreme values dominate: {names}; `with scale 'log'` reduces the skew")
        # Lower the threshold for many clusters, since all of them are then small.
        limit = row_count * min(_TINY_FRACTION, 0.1 / max(len(sizes), 1))
        is_tiny = (sizes < limit) | ((sizes == 1) & (row_count >= _SINGLETON_MIN_ROWS * len(sizes) / 2))
        if names := format_names(list(map(str, np.flatnonzero(is_tiny) + 1)), _MAX_LISTED):
            is_dbscan = self.spec.method in ("dbscan", "hdbscan")
            advice = "raise `min_points`" if is_dbscan else "find them with `mine outliers`, and use `where`"
            context.add_note(f"tiny clusters are often outliers: {names}; to exclude them, {advice}")


def _encode_model(
    clustering: Clustering, clusters: tuple[ClusterSummary, ...], numbers: Int64s, rows: Relation, context: Context
) -> bytes | None:
    space, centroids = clustering.space, clustering.centroids
    if centroids is None:
        return None
    lineage = trace_lineage(rows, context)
    attributes = [feature.attribute for feature in space.features]
    try:
        schema = build_input_schema(attributes, lineage.rows, context, lineage.steps)
    except Error as error:
        context.add_note(f"these clusters cannot predict: {error.message}")
        return None
    coordinates: dict[Feature, list[float] | list[str]] = {}
    coordinates.update(zip((axis.feature for axis in space.axes), centroids.numbers.T.tolist(), strict=False))
    scales: dict[Feature, FeatureScaler] = {axis.feature: axis.scaler for axis in space.axes}
    for location in space.locations:
        degrees = to_degrees(centroids.numbers.T[location.axes])
        for coordinate, values in zip((location.latitude, location.longitude), degrees, strict=True):
            coordinates[coordinate], scales[coordinate] = values.tolist(), FeatureScaler()
    for category, codes in zip(space.categories, centroids.codes.T, strict=True):
        coordinates[category] = [format_label(category.labels[code]) for code in codes]
    scaled = tuple(
        ScaledCentroid(int(numbers[label]), tuple(coordinates[feature][label] for feature in space.features))
        for label in np.flatnonzero(numbers)
    )
    categories = {feature.attribute.name: format_categories(feature) for feature in space.categories}
    by_attribute = tuple(map(scales.get, space.features))
    mismatch_cost, locations = space.points.mismatch_cost, _list_model_locations(space)
    return msgspec.json.encode(
        ClusterModel(schema, clusters, by_attribute, categories, mismatch_cost, scaled, locations)
    )


def _list_model_locations(space: FeatureSpace) -> tuple[ModelLocation, ...]:
    index = space.features.index
    return tuple(
        ModelLocation(index(location.latitude), index(location.longitude), location.radius)
        for location in space.locations
    )


def _build_members_table(space: FeatureSpace, numbers: Int64s, context: Context) -> ResultTable:
    source, numbers = space.source.passthrough, space.expand_to_source(numbers, 0)
    source = source.rename_columns(resolve_result_names(source.column_names, ["cluster"], context))
    return ResultTable(source.append_column("cluster", to_arrow(numbers, numbers > 0)))


def _build_metrics_table(clustering: Clustering, count: int, profiles: Sequence[_Profile], seed: int) -> ResultTable:
    sse, total = sum(profile.sse for profile in profiles), sum(profile.total_sse for profile in profiles)
    explained = 1 - sse / total if total else None
    silhouette = compute_silhouette(clustering.space.points, clustering.labels, seed)
    metrics = {"clusters": count, "sse": sse, "explained": explained, "silhouette": silhouette, **clustering.metrics}
    return build_metrics_table(metrics)


@dataclass(frozen=True, eq=False)
class _NumericProfile:
    """The statistics of a numeric feature, in arrays indexed by cluster label."""

    feature: Feature
    means: Floats
    stddevs: Floats
    overall: float
    contrasts: Floats
    """Each centroid's distance from the overall mean, in standard deviations."""
    sse: float
    """The sum of squared distances from rows to their centroids, in the feature space."""
    total_sse: float
    """The value of `sse` for a single cluster."""

    def get_centroid(self, label: int) -> float | None:
        return None if isnan(mean := self.means.item(label)) else mean

    def describe_cluster(self, label: int) -> str:
        attribute, contrast = self.feature.attribute, self.contrasts.item(label)
        low, high = ("early", "late") if attribute.type.is_date else ("low", "high")
        return f"{'very ' if abs(contrast) >= _HIGH_CONTRAST else ''}{high if contrast > 0 else low} {attribute.name}"


@dataclass(frozen=True, eq=False)
class _CategoricalProfile:
    """Like _NumericProfile, for the proportion of rows that have the cluster's mode."""

    feature: CategoricalFeature
    modes: Int64s
    means: Floats
    overall: Floats
    contrasts: Floats
    sse: float
    total_sse: float

    def get_centroid(self, label: int) -> str | None:
        return None if np.isnan(self.means[label]) else format_label(self.feature.labels[self.modes[label]])

    def describe_cluster(self, label: int) -> str:
        return f"{self.feature.attribute.name} = {self.get_centroid(label)} ({self.means[label]:.0%})"


type _Profile = _NumericProfile | _CategoricalProfile


def _profile_clusters(
    clustering: Clustering, label_count: int, extents: Sequence[Extent], context: Context
) -> Sequence[_Profile]:
    """Return one profile per feature."""
    space, labels = clustering.space, clustering.labels
    axis_indices = {axis.feature: index for index, axis in enumerate(space.axes)}
    coordinates = {profile.feature: profile for extent in extents for profile in _profile_coordinates(extent, labels)}

    def profile_feature(feature: Feature) -> _Profile:
        if feature in coordinates:
            return coordinates[feature]
        if isinstance(feature, CategoricalFeature):
            return _profile_categorical(clustering, feature, label_count)
        return _profile_numeric(clustering, axis_indices[feature], label_count)

    return map_columns(profile_feature, space.features, space.num_rows, context)


def _describe_clusters(profiles: Sequence[_Profile], extents: Sequence[Extent], order: Int64s) -> list[str]:
    """Describe each label in `order` by its locations, then its distinguishing attributes, highest contrast first."""
    coordinates = [feature for extent in extents for feature in (extent.location.latitude, extent.location.longitude)]
    scores = np.array([profile.contrasts for profile in profiles]).T[order].round(9)
    scores = np.where([isinstance(profile, _NumericProfile) for profile in profiles], abs(scores), scores)
    scores[:, [profile.feature in coordinates for profile in profiles]] = 0
    ranked = np.argsort(-scores, axis=1, kind="stable")[:, :_MAX_PHRASES]
    counts = np.count_nonzero(scores >= _MIN_CONTRAST, axis=1)
    return [
        ", ".join(
            [
                *describe_locations(extents, label),
                *(profiles[index].describe_cluster(label) for index in indices[:count]),
            ]
        )
        or "near the average"
        for label, indices, count in zip(order.tolist(), ranked.tolist(), counts.tolist(), strict=True)
    ]


def _build_profile_table(profiles: Sequence[_Profile], order: Int64s) -> pa.Table:
    """Return one row per cluster and attribute. `order` holds the labels of clusters 1, 2 and so on."""

    def to_column(by_profile: Sequence[Floats | float]) -> pa.Array:
        values = np.array([np.broadcast_to(row, len(profiles[0].means))[order] for row in by_profile]).T.ravel()
        return to_arrow(values, ~np.isnan(values))

    pairs = product(order, profiles)
    modes = [None if isinstance(profile, _NumericProfile) else profile.get_centroid(label) for label, profile in pairs]
    stddevs = [profile.stddevs if isinstance(profile, _NumericProfile) else np.nan for profile in profiles]
    columns = {
        "cluster": to_arrow(np.repeat(np.arange(1, len(order) + 1), len(profiles))),
        "attribute": to_string_array([profile.feature.attribute.name for profile in profiles] * len(order)),
        "value": to_string_array(modes),
        "mean": to_column([profile.means for profile in profiles]),
        "stddev": to_column(stddevs),
        "overall": to_column([profile.overall for profile in profiles]),
        "contrast": to_column([profile.contrasts for profile in profiles]),
    }
    return pa.table(columns)


def _profile_numeric(clustering: Clustering, axis_index: int, label_count: int) -> _NumericProfile:
    axis = clustering.space.axes[axis_index]
    moments = clustering.compute_moments(axis_index, label_count, is_scaled=False)
    with np.errstate(all="ignore"):
        means = axis.scaler.transform(moments.means)
        squares = moments.sums_of_squares / axis.scaler.divisor / axis.scaler.divisor
        if axis.scaler.logarithmic or not np.isfinite(squares).all():
            _, means, squares = clustering.compute_moments(axis_index, label_count, is_scaled=True)
        non_null_count = moments.counts.sum()
        between = np.nansum(moments.counts * (means - np.nansum(moments.counts * means) / non_null_count) ** 2)
        stddevs = np.sqrt(moments.sums_of_squares / moments.counts)
        overall = clustering.compute_mean(axis_index)
        contrasts = np.where(moments.counts > 0, (means - axis.mean) / (axis.stddev or np.inf), np.nan)
        sse = float(squares.sum())
        return _NumericProfile(axis.feature, moments.means, stddevs, overall, contrasts, sse, sse + float(between))


def _profile_coordinates(extent: Extent, labels: Int32s) -> Iterator[_NumericProfile]:
    """Profile the latitude and the longitude about the spherical centroids. Each gets half of the squared error."""
    location, sse, total_sse = extent.location, extent.sse / 2, extent.total_sse / 2
    features, overall = (location.latitude, location.longitude), to_degrees(location.mean)
    for feature, means, center in zip(features, (extent.latitudes, extent.longitudes), overall, strict=True):
        offsets = wrap_degrees(feature.values - np.append(means, np.nan)[labels])
        spread = np.sqrt(np.nanmean(wrap_degrees(feature.values - center) ** 2))
        stddevs = np.sqrt(compute_group_moments(offsets**2, labels, len(means)).means)
        contrasts = wrap_degrees(means - center) / (spread if spread > _MIN_SPREAD_DEGREES else np.inf)
        yield _NumericProfile(feature, means, stddevs, float(center), contrasts, sse, total_sse)


def _profile_categorical(clustering: Clustering, feature: CategoricalFeature, label_count: int) -> _CategoricalProfile:
    space, all_counts = clustering.space, clustering.count_categories(feature, label_count)
    counts = all_counts[1:]
    modes, mode_counts, totals = counts.argmax(axis=1), counts.max(axis=1), counts.sum(axis=1)
    overall = all_counts.sum(axis=0)[modes] / all_counts.sum()
    with np.errstate(all="ignore"):
        proportions = mode_counts / totals
    # 0.5 is the standard deviation of a balanced boolean; a rare value's would exaggerate any proportion.
    contrasts = (proportions - overall) / 0.5
    sse = space.points.mismatch_cost * (totals - mode_counts).sum()
    total_sse = space.points.mismatch_cost * (totals.sum() - counts.sum(axis=0).max())
    return _CategoricalProfile(feature, modes, proportions, overall, contrasts, sse, total_sse)
