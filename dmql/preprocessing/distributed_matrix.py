"""Builds a feature matrix whose rows stay on a cluster, with a local sample and a summary of each feature."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from dmql.backend.columns import ColumnType
from dmql.backend.database import Database
from dmql.backend.timezones import normalize_timezone
from dmql.catalog.catalog import Catalog
from dmql.common.array_types import Floats, Int32s
from dmql.common.arrays import to_numpy
from dmql.common.sql import sql, to_column, with_alias
from dmql.common.thread_pool import ThreadPool
from dmql.connectors.distributed_backend import CountVector, Partitions
from dmql.connectors.remote_relation import cast_to_type
from dmql.context import Context
from dmql.kernels.moments import GroupMoments, compute_group_moments
from dmql.logical.relations import Attribute, Relation
from dmql.logical.scan_builder import build_scan
from dmql.physical.backend_selection import translate_for_spark
from dmql.preprocessing.encoding import count_categories
from dmql.preprocessing.feature_matrix import (
    CategoricalFeature,
    Feature,
    FeatureMatrix,
    NumericFeature,
    plan_feature_matrix,
)
from dmql.preprocessing.input_schema import InputSchema, build_input_schema, resolve_input_schema
from dmql.statistics.column_profiles import ColumnProfile

ROW_HASH = Attribute("dmql_row_hash", to_column("dmql_row_hash"), ColumnType("BIGINT"))
"""The only passthrough column of a partition."""

_MAX_COUNTED_CATEGORIES = 100_000


@dataclass(frozen=True)
class RowHashing:
    """Rows get the same `ROW_HASH` if they agree in `keys` or, where all of those are NULL, in `columns`."""

    seed: int
    columns: Sequence[Attribute] = ()
    """If it and `keys` are empty, even duplicate rows get different hashes."""
    keys: Sequence[Attribute] = ()


@dataclass(frozen=True)
class PartialMoments:
    """The moments of a number by group, in some of the rows."""

    moments: GroupMoments

    @staticmethod
    def from_values(values: Floats, labels: Int32s, group_count: int) -> PartialMoments:
        return PartialMoments(compute_group_moments(values, labels, group_count))

    def __add__(self, other: PartialMoments) -> PartialMoments:
        """Merge by the formula of Chan, Golub and LeVeque, which avoids cancellation."""
        first, second = self.moments, other.moments
        counts = first.counts + second.counts
        with np.errstate(all="ignore"):
            shifts, fractions = np.nan_to_num(second.means - first.means), second.counts / counts.clip(1)
            means = np.where(first.counts > 0, first.means + shifts * fractions, second.means)
            squares = first.sums_of_squares + second.sums_of_squares + shifts * shifts * first.counts * fractions
        return PartialMoments(GroupMoments(counts, means, squares))


@dataclass(frozen=True)
class NumericSummary:
    total: PartialMoments
    """Has a single group."""
    minimum: float
    maximum: float

    def __add__(self, other: NumericSummary) -> NumericSummary:
        extremes = np.fmin(self.minimum, other.minimum), np.fmax(self.maximum, other.maximum)
        return NumericSummary(self.total + other.total, *extremes)

    @property
    def non_null_count(self) -> int:
        return int(self.total.moments.counts[0])


@dataclass(frozen=True)
class CategoricalSummary:
    counts: Counter[str | bool]
    """It stops growing beyond _MAX_COUNTED_CATEGORIES, which is more than any task accepts."""

    def __add__(self, other: CategoricalSummary) -> CategoricalSummary:
        return self if len(self.counts) > _MAX_COUNTED_CATEGORIES else CategoricalSummary(self.counts + other.counts)

    @property
    def non_null_count(self) -> int:
        return self.counts.total()


type FeatureSummary = NumericSummary | CategoricalSummary


@dataclass(frozen=True)
class DistributedMatrix:
    partitions: Partitions
    """Each is a `FeatureMatrix`. After `select_features`, it has the features and category codes of `sample`."""
    sample: FeatureMatrix
    summaries: Mapping[str, FeatureSummary]
    """Of all rows, by attribute name."""
    num_rows: int

    @staticmethod
    def from_summaries(
        partitions: Partitions, sample: FeatureMatrix, summaries: Sequence[FeatureSummary], row_count: int
    ) -> DistributedMatrix:
        names = (feature.attribute.name for feature in sample.features)
        return DistributedMatrix(partitions, sample, dict(zip(names, summaries, strict=True)), row_count)

    @property
    def cardinalities(self) -> dict[Attribute, int]:
        pairs = ((feature.attribute, self.summaries[feature.attribute.name]) for feature in self.sample.features)
        return {attribute: len(item.counts) for attribute, item in pairs if isinstance(item, CategoricalSummary)}

    def profile_dense_integers(self) -> list[ColumnProfile]:
        """Profile the integers that may number the rows: unique in the sample, with a range that fits all rows."""
        profiles = []
        for feature in self.sample.features:
            summary = self.summaries[feature.attribute.name]
            if isinstance(feature, NumericFeature) and isinstance(summary, NumericSummary):
                count, values, extremes = summary.non_null_count, feature.values, (summary.minimum, summary.maximum)
                profile = ColumnProfile(feature.attribute, self.num_rows, count, count, *extremes)
                if 0 < count <= profile.range_width and len(np.unique(values, equal_nan=False)) == len(values):
                    profiles.append(profile)
        return profiles

    def select_features(self, excluded: Sequence[str]) -> DistributedMatrix:
        """Drop the features named in `excluded`, and give every partition and the sample the same category codes."""
        summaries = {name: summary for name, summary in self.summaries.items() if name not in excluded}
        labels = {name: sorted(item.counts) for name, item in summaries.items() if isinstance(item, CategoricalSummary)}
        recode = partial(_recode_matrix, excluded, labels)
        return DistributedMatrix(self.partitions.map_contents(recode), recode(self.sample), summaries, self.num_rows)


def distribute_rows(
    attributes: Sequence[Attribute], rows: Relation, context: Context, hashing: RowHashing | None = None
) -> Partitions:
    """Return a `FeatureMatrix` for each partition of `rows`. DuckDB computes `attributes` on the executors."""
    schema = build_input_schema(attributes, rows, context)
    values = [column.sql for column in (*rows.attributes, *(hashing.keys if hashing else ()))]
    remote = translate_for_spark(rows, values, context)
    assert remote
    names = dict(zip((column.name for column in rows.columns), remote.names, strict=False))
    query, row_hash = remote.query, "0"
    if hashing:
        keys, hashed = remote.names[len(names) :], [names[column.name] for column in hashing.columns]
        has_no_key = " and ".join(f"{key} is null" for key in keys)
        hashed = [*keys, *(f"case when {has_no_key} then {name} end" for name in hashed)] if keys else hashed
        query, row_hash = remote.cluster.build_hash_query(query, remote.names, hashed, hashing.seed + 2), "row_hash"
    required = {column.name for column in schema.columns}
    columns = [column for column in rows.attributes if column.name in required]
    selected = ", ".join([*(names[column.name] for column in columns), f"{row_hash} as row_hash"])
    timezone = normalize_timezone(context.database.get_session_timezone())
    encode = partial(_encode_partition, schema, [*columns, ROW_HASH], timezone)
    return remote.cluster.encode_partitions(f"select {selected} from ({query}) as hashed", (), 0, encode)


def summarize_features(matrix: FeatureMatrix) -> list[FeatureSummary]:
    labels, summaries = np.zeros(matrix.num_rows, np.int32), list[FeatureSummary]()
    for feature in matrix.features:
        if isinstance(feature, NumericFeature):
            extremes = np.fmin.reduce(feature.values), np.fmax.reduce(feature.values)
            summaries.append(NumericSummary(PartialMoments.from_values(feature.values, labels, 1), *extremes))
        else:
            counts = dict(zip(feature.labels, count_categories(feature).tolist(), strict=True))
            summaries.append(CategoricalSummary(Counter(counts)))
    return summaries


def get_row_hashes(matrix: FeatureMatrix) -> CountVector:
    return to_numpy(matrix.passthrough[ROW_HASH.name])


@contextmanager
def open_executor_context(timezone: str | None = None) -> Iterator[Context]:
    """Yield a context for a task on an executor, with one thread and no access to files."""
    with closing(Database(threads=1)) as database:
        database.set_timezone(timezone)
        database.enable_sandbox()
        yield Context(database, Catalog(database), {}, ThreadPool(1))


def _encode_partition(
    schema: InputSchema, columns: Sequence[Attribute], timezone: str, table: pa.Table
) -> tuple[FeatureMatrix, CountVector]:
    with open_executor_context(timezone) as context:
        pairs = zip(table.column_names, columns, strict=True)
        selected = [with_alias(cast_to_type(to_column(name), column.type), column.name) for name, column in pairs]
        query = sql("select $selected from $view", selected=selected, view=context.database.register_temp_view(table))
        rows = build_scan(query, "partition", context)
        attributes = resolve_input_schema(schema, rows, {})
        matrix = plan_feature_matrix(attributes, rows, context, [ROW_HASH], is_ordered=True).run(context)
    return matrix, np.zeros(0, np.int64)


def _recode_matrix(
    excluded: Sequence[str], labels: Mapping[str, Sequence[str | bool]], matrix: FeatureMatrix
) -> FeatureMatrix:
    def recode_feature(feature: Feature) -> Feature:
        if isinstance(feature, NumericFeature):
            return feature
        codes = {label: code for code, label in enumerate(labels[feature.attribute.name])}
        # The last element maps a missing value's code, -1.
        lookup = np.array([*(codes.get(label, -1) for label in feature.labels), -1], np.int32)
        return CategoricalFeature(feature.attribute, lookup[feature.codes], pa.array(list(codes), feature.values.type))

    return replace(matrix, features=tuple(map(recode_feature, matrix.drop_features(excluded).features)))
