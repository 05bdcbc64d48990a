"""Defines the saved k-means model, its result table, and its SQL for `predict` and `export model`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Struct
from sqlglot import exp

from dmql.backend import plan_inspection
from dmql.common.arrays import to_arrow, to_string_array
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.sql import Expression, sql, to_literal, with_alias
from dmql.common.text import format_count, format_percentage
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.options import BoundOptions
from dmql.logical.plan import Evaluate, ScoringNode
from dmql.logical.relations import Relation
from dmql.mining.attribute_selection import resolve_result_names
from dmql.mining.clustering.operators import report_unassigned_rows
from dmql.mining.scoring import query_builder
from dmql.mining.scoring.export_options import reject_class_options
from dmql.mining.scoring.export_query import ExportQueryBuilder
from dmql.mining.scoring.input_validation import materialize_random_rows, validate_inputs
from dmql.mining.scoring.model_json import decode_model_json, translate_model_errors
from dmql.mining.scoring.placement import INDEX_TYPE, choose_scoring_site
from dmql.mining.scoring.query_builder import ScoringQueryBuilder, build_case, build_sum, to_double, to_integer
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator, Query
from dmql.preprocessing.feature_matrix import NumericFeature, plan_feature_matrix
from dmql.preprocessing.input_schema import InputSchema, ModelInput, bind_input_schema
from dmql.preprocessing.lineage import trace_lineage
from dmql.preprocessing.locations import build_vector_sql, to_unit_vectors, validate_coordinates
from dmql.preprocessing.scaling import FeatureScaler, build_scaling_sql, build_signed_log_sql
from dmql.preprocessing.transform import transform_attributes
from dmql.rendering.presentation import TextView
from dmql.task import ModelFormat

_RESULT_COLUMNS = ("cluster", "size", "share", "description")
_COUNT_FORMATS = {"size": ",", "share": PERCENT_FORMAT}
_CATEGORICAL_KINDS = ("text", "boolean")
_SECONDS_PER_DAY = 86_400


class ClusterSummary(Struct, frozen=True):
    number: int
    size: int
    description: str
    centroid: tuple[float | str | None, ...] = msgspec.field(name="centre")
    """One unscaled value per attribute: a date is days since 1970, and a category is text."""
    radii: tuple[float | None, ...] = ()
    """One per location, in kilometers."""


class ModelLocation(Struct, frozen=True):
    """Two attributes, by index, that form a point on a sphere of `radius`. Centroids hold them in degrees."""

    latitude: int
    longitude: int
    radius: float


class ScaledCentroid(Struct, frozen=True):
    number: int
    coordinates: tuple[float | str, ...] = msgspec.field(name="position")
    """One value per attribute, with numbers scaled."""


class ClusterModel(Struct, frozen=True):
    input_schema: InputSchema = msgspec.field(name="intake")
    clusters: tuple[ClusterSummary, ...]
    scales: tuple[FeatureScaler | None, ...]
    """One per attribute; None for a categorical attribute."""
    categories: dict[str, tuple[str, ...]]
    """The values seen in training, by attribute."""
    mismatch: float
    centroids: tuple[ScaledCentroid, ...] = msgspec.field(name="prototypes")
    """A row belongs to the nearest centroid; to the first one on a tie."""
    locations: tuple[ModelLocation, ...] = ()

    def __post_init__(self) -> None:
        attributes = self.input_schema.attributes
        if not attributes or not self.centroids or any(cluster.size < 1 for cluster in self.clusters):
            raise ValueError("it has no attributes, or no clusters with rows")
        if not {centroid.number for centroid in self.centroids} <= {cluster.number for cluster in self.clusters}:
            raise ValueError("a centroid has the number of no cluster")
        if not self.categories.keys() <= {column.name for column in attributes if column.kind in _CATEGORICAL_KINDS}:
            raise ValueError("its categories do not match its attributes")
        types = [str if attribute.kind in _CATEGORICAL_KINDS else float for attribute in attributes]
        rows = [cluster.centroid for cluster in self.clusters] + [centroid.coordinates for centroid in self.centroids]
        if [str if scaler is None else float for scaler in self.scales] != types or not all(
            len(row) == len(types)
            and all(isinstance(value, dtype | None) for value, dtype in zip(row, types, strict=True))
            for row in rows
        ):
            raise ValueError("its centroids do not match its attributes")
        indices = [index for location in self.locations for index in (location.latitude, location.longitude)]
        numeric_indices = {index for index, dtype in enumerate(types) if dtype is float}
        has_radii = all(len(cluster.radii) == len(self.locations) for cluster in self.clusters)
        if len(numeric_indices.intersection(indices)) < len(indices) or not has_radii:
            raise ValueError("its locations do not match its attributes")


def build_cluster_table(
    attributes: Sequence[ModelInput],
    clusters: Sequence[ClusterSummary],
    locations: Sequence[ModelLocation],
    row_count: int,
    context: Context,
) -> ResultTable:
    sizes = np.array([cluster.size for cluster in clusters], np.int64)
    radii = {}
    for index, location in enumerate(locations):
        values = np.array([cluster.radii[index] for cluster in clusters], float)
        prefix = f"{attributes[location.latitude].name}_" * (len(locations) > 1)
        radii[f"{prefix}radius_km"] = to_arrow(values, ~np.isnan(values))
    names = resolve_result_names([attribute.name for attribute in attributes], (*_RESULT_COLUMNS, *radii), context)
    arrays = (_build_centroid_column(column, [c.centroid[i] for c in clusters]) for i, column in enumerate(attributes))
    centroids = dict(zip(names, arrays, strict=True))
    columns = {
        "cluster": to_arrow(np.array([cluster.number for cluster in clusters], np.int64)),
        "size": to_arrow(sizes),
        **centroids,
        "share": to_arrow(sizes / row_count),
        "description": to_string_array([cluster.description for cluster in clusters]),
        **radii,
    }
    formats = {name: _choose_format(array) for name, array in centroids.items() if pa.types.is_floating(array.type)}
    formats |= {names[index]: ".3f" for location in locations for index in (location.latitude, location.longitude)}
    formats |= {name: _choose_format(array) for name, array in radii.items()}
    return ResultTable(pa.table(columns), formats=formats | _COUNT_FORMATS, view_names=("rules",))


def build_rules_view(table: ResultTable) -> TextView:
    columns = (table.data[name].to_pylist() for name in _RESULT_COLUMNS)
    lines = (
        f"cluster {number} ({format_count(size, 'row')}, {format_percentage(fraction)}): {description}"
        for number, size, fraction, description in zip(*columns, strict=True)
    )
    return TextView(tuple(lines))


def _build_centroid_column(attribute: ModelInput, values: list[float | str | None]) -> pa.Array:
    if attribute.kind in _CATEGORICAL_KINDS:
        texts = to_string_array([None if value is None else str(value) for value in values])
        return texts.cast(pa.bool_()) if attribute.kind == "boolean" else texts
    numbers = np.array(values, float)
    is_valid = ~np.isnan(numbers)
    if attribute.kind == "number":
        return to_arrow(numbers, is_valid)
    days = np.nan_to_num(numbers)
    if attribute.kind == "date":
        return to_arrow(days.round().astype(np.int32), is_valid).cast(pa.date32())
    seconds = to_arrow((days * _SECONDS_PER_DAY).round().astype(np.int64), is_valid)
    return seconds.cast(pa.timestamp("s", "UTC" if attribute.has_timezone else None))


def _choose_format(centroids: pa.Array) -> str:
    """Return a format with few digits, so that more columns fit, but enough to distinguish the centroids."""
    values = [value for value in centroids.to_pylist() if value is not None] or [0]
    value_range = (max(values) - min(values)) or abs(values[0]) or 1
    if not 1e-4 < value_range <= max(map(abs, values)) * 2 < 1e15:
        return ".6g"
    return f".{max(0, 2 - int(np.floor(np.log10(value_range))))}f"


@dataclass(frozen=True)
class AssignClusters(Operator[ResultTable]):
    """Validates `rows`, which scans them, and emits each with the number of its nearest centroid."""

    rows: Relation
    model: ClusterModel = field(repr=False)
    limit: int | None

    def execute(self, context: Context) -> ResultTable:
        model = self.model
        lineage = trace_lineage(self.rows, context, columns=[step.column for step in model.input_schema.steps])
        rows = materialize_random_rows(lineage.rows, context)
        attributes = bind_input_schema(model.input_schema, rows, context, model.categories)
        passthrough = transform_attributes(lineage.steps, rows.attributes)
        validate_inputs(attributes, model.categories, rows, context)
        for location in model.locations:
            pair = attributes[location.latitude], attributes[location.longitude]
            features = plan_feature_matrix(pair, rows, context).run(context).features
            validate_coordinates(*cast(tuple[NumericFeature, NumericFeature], features))
        site = choose_scoring_site(attributes, [column.sql for column in passthrough], rows, context)
        names = resolve_result_names([column.name for column in passthrough], ["cluster"], context)
        builder, selected = site.builder, map(with_alias, site.passthrough, names, strict=True)
        query = builder.build_query(site.source, [*selected, with_alias(_build_assignment(model, builder), "cluster")])
        if not plan_inspection.has_defined_order(context.database, rows.to_query(), context.parameters):
            query = query.order_by("all", dialect="duckdb", copy=False)
        if self.limit:
            query = query.limit(self.limit, copy=False)
        assigned = Query(site.to_local_query(query, [INDEX_TYPE])).run(context)
        report_unassigned_rows(assigned["cluster"].null_count, context)
        return ResultTable(assigned)


def plan_assignment(node: ScoringNode, backend: Backend, context: Context) -> AssignClusters:
    if isinstance(node, Evaluate):
        hint = f"`select * from {node.model_name}.metrics` shows their SSE and silhouette"
        raise Error("clusters have no true labels to evaluate against", hint=hint)
    if node.for_class:
        raise Error("`for` selects a class, but this model has clusters", node.for_class.span)
    if node.model.model is None:
        hint = "mine it `using kmeans`, on attributes that are computed from a single row"
        raise Error(f"`{node.model_name}` has no centroids to assign new rows to", node.spans["model"], hint)
    with translate_model_errors(f"`{node.model_name}`"):
        return AssignClusters(node.input, decode_model_json(node.model.model, ClusterModel), node.top)


def _build_assignment(model: ClusterModel, builder: ScoringQueryBuilder) -> Expression:
    """Repeat the kernel's arithmetic in its order, numbers first, so that a training row gets its own cluster."""
    values = [builder.get_column(attribute.name) for attribute in model.input_schema.attributes]
    scaled = {index: _build_scaled_value(values[index], scale) for index, scale in enumerate(model.scales) if scale}
    vectors, inputs, out_of_range = [], list(values), []
    for location in model.locations:
        latitude, longitude = values[location.latitude], values[location.longitude]
        vectors.append(builder.add_stage(build_vector_sql(latitude, longitude, to_double(location.radius))))
        inputs[location.latitude] = inputs[location.longitude] = vectors[-1][0]
        template = "abs($latitude) > 90 or $longitude < -180 or $longitude > 360"
        out_of_range.append((sql(template, latitude=latitude, longitude=longitude), exp.Null()))
        del scaled[location.latitude], scaled[location.longitude]
    numbers = dict(zip(scaled, builder.add_stage(list(scaled.values())), strict=True))

    def build_similarity(centroid: Sequence[float | str]) -> Expression:
        terms = [_build_squared_difference(value, float(centroid[index])) for index, value in numbers.items()]
        for location, vector in zip(model.locations, vectors, strict=True):
            degrees = (np.array(centroid[index], float) for index in (location.latitude, location.longitude))
            center = location.radius * to_unit_vectors(*degrees)
            terms += map(_build_squared_difference, vector, center.tolist(), strict=True)
        for value, coordinate in zip(values, centroid, strict=True):
            if isinstance(coordinate, str):
                differs = exp.NEQ(this=value.copy(), expression=to_literal(coordinate))
                terms.append(build_case([(differs, to_double(model.mismatch))], to_double(0)))
        return exp.Neg(this=build_sum(terms))

    similarities = [build_similarity(centroid.coordinates) for centroid in model.centroids]
    nearest = builder.build_argmax(builder.add_stage(similarities))
    cluster = query_builder.build_switch(nearest, [to_integer(centroid.number) for centroid in model.centroids])
    flags = [build_case([(query_builder.build_is_null(value), to_integer(0))], to_integer(1)) for value in inputs]
    is_all_null = sql("$non_null_count = 0", non_null_count=build_sum(flags))
    return exp.cast(build_case([(is_all_null, exp.Null()), *out_of_range], cluster), "bigint", copy=False)


def _build_scaled_value(value: Expression, scaler: FeatureScaler) -> Expression:
    value = build_signed_log_sql(value) if scaler.logarithmic else value
    return build_scaling_sql(value, to_double(scaler.offset), to_double(scaler.divisor))


def _build_squared_difference(value: Expression, coordinate: float) -> Expression:
    difference = exp.Paren(this=exp.Sub(this=value.copy(), expression=exp.Paren(this=to_double(coordinate))))
    return exp.Coalesce(this=exp.Mul(this=difference, expression=difference.copy()), expressions=[to_double(0)])


def _restore_result(saved: str, context: Context) -> ResultTable:
    model = decode_model_json(saved, ClusterModel, lambda model: model.input_schema.is_consistent())
    row_count = sum(cluster.size for cluster in model.clusters)
    table = build_cluster_table(model.input_schema.attributes, model.clusters, model.locations, row_count, context)
    return replace(table, model=msgspec.json.encode(model))


def _build_export_query(saved: str, options: BoundOptions, context: Context) -> Expression:
    reject_class_options(options)
    with translate_model_errors("the model"):
        model = decode_model_json(saved, ClusterModel)
    builder = ExportQueryBuilder(model.input_schema, options)
    return builder.build_export_query({"cluster": _build_assignment(model, builder)}, None, context)


MODEL_FORMAT = ModelFormat(_restore_result, _build_export_query)
