"""Reads the attributes of a relation into a feature matrix, for tasks that work on individual rows."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sqlglot import exp

from dmql.backend import plan_inspection
from dmql.backend.columns import TERM_LIST
from dmql.common.arrays import EncodedColumn, encode_column, to_numpy_view
from dmql.common.sql import Expression, sql, with_alias
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation
from dmql.physical.operators import Operator, Query, plan_frame_scan
lazy from dmql.backend.preaggregation.column_blocks import BlockedFrame
lazy from dmql.backend.preaggregation.query_matching import NotPreaggregableError

_MIN_PARALLEL_ROWS = 50_000
"""With fewer rows, starting a thread costs more than a pass over a column."""
_MIN_KERNEL_ROWS = 200_000
_MAX_STRING_BYTES = 2**31
_EPOCH = datetime(1970, 1, 1)


@dataclass(frozen=True, eq=False)
class NumericFeature:
    """Numbers, or dates as days since 1970. Missing and non-finite values are NaN."""

    attribute: Attribute
    values: NDArray[np.float64]
    is_complete: bool = False
    """Whether the feature is known to have no missing values."""

    def __post_init__(self) -> None:
        # Some arrays share memory with a frame. All are read-only, so that a kernel compiles once.
        self.values.flags.writeable = False

    def take_rows(self, rows: NDArray[np.int64] | NDArray[np.bool_]) -> NumericFeature:
        return replace(self, values=self.values[rows])

    def compute_missing_mask(self, limit: int | None = None) -> NDArray[np.bool_]:
        return np.zeros(len(self.values[:limit]), np.bool_) if self.is_complete else np.isnan(self.values[:limit])


@dataclass(frozen=True, eq=False)
class CategoricalFeature:
    """Any other type, as codes into its sorted distinct values. A missing value has code -1."""

    attribute: Attribute
    codes: NDArray[np.int32]
    values: pa.Array
    """Booleans or strings. For a term list, the terms are joined by spaces."""

    @cached_property
    def labels(self) -> list[str | bool]:
        return list(self.values.to_pylist())

    def take_rows(self, rows: NDArray[np.int64] | NDArray[np.bool_]) -> CategoricalFeature:
        return replace(self, codes=self.codes[rows])

    def compute_missing_mask(self, limit: int | None = None) -> NDArray[np.bool_]:
        return self.codes[:limit] < 0


type Feature = NumericFeature | CategoricalFeature


@dataclass(frozen=True, eq=False)
class FeatureMatrix:
    features: tuple[Feature, ...]
    num_rows: int
    passthrough: pa.Table
    """Additional columns of the same rows, unconverted."""

    @property
    def cardinalities(self) -> dict[Attribute, int]:
        """The number of categories of each categorical feature."""
        categorical = (feature for feature in self.features if isinstance(feature, CategoricalFeature))
        return {feature.attribute: len(feature.values) for feature in categorical}

    def drop_features(self, names: Collection[str]) -> FeatureMatrix:
        return replace(self, features=tuple(kept for kept in self.features if kept.attribute.name not in names))


@dataclass(frozen=True)
class BuildFeatureMatrix(Operator[FeatureMatrix]):
    """Converts `attributes`, at `column_indices` of `input`, to arrays. The first columns are `passthrough`."""

    input: Operator[pa.Table]
    attributes: tuple[Attribute, ...]
    column_indices: tuple[int, ...] = field(repr=False)
    passthrough: tuple[Attribute, ...] = field(repr=False)

    def execute(self, context: Context) -> FeatureMatrix:
        rows = self.input.run(context)
        pairs = zip(self.attributes, map(rows.column, self.column_indices), strict=True)
        features = map_columns(lambda pair: _to_feature(*pair, context), pairs, rows.num_rows, context)
        extra = rows.select(range(len(self.passthrough))).rename_columns([column.name for column in self.passthrough])
        for index, attribute in enumerate(self.passthrough):
            if attribute.type.name == "VARCHAR" and extra.column(index).get_total_buffer_size() < _MAX_STRING_BYTES:
                extra = extra.set_column(index, attribute.name, extra.column(index).cast(pa.string()))
        return FeatureMatrix(features, rows.num_rows, extra)


def map_columns[T, R](
    function: Callable[[T], R], columns: Iterable[T], row_count: int, context: Context
) -> tuple[R, ...]:
    """Apply `function` to each of `columns`, in parallel if `row_count` justifies it."""
    return tuple((context.thread_pool.map if row_count >= _MIN_PARALLEL_ROWS else map)(function, columns))


def get_array(feature: Feature) -> NDArray[np.float64] | NDArray[np.int32]:
    return feature.values if isinstance(feature, NumericFeature) else feature.codes


def has_values(feature: Feature) -> bool:
    return bool((~feature.compute_missing_mask(1)).any() or not feature.compute_missing_mask().all())


def is_numeric(attribute: Attribute) -> bool:
    return attribute.type.is_number or attribute.type.is_date


def build_feature_sql(attribute: Attribute) -> Expression:
    """Return the SQL for a feature's value in each row, for queries that must agree with the arrays."""
    if attribute.type.is_number:
        return sql("cast($value as double)", value=attribute.value)
    return _build_fetch_expression(attribute)


def is_timestamptz(attribute: Attribute) -> bool:
    return attribute.type.name == "TIMESTAMP WITH TIME ZONE"


def format_epoch_days(days: float, *, with_time: bool, has_timezone: bool) -> str:
    """Format `days` since 1970 as SQL date or timestamp text, rounded to the day or second."""
    if with_time:
        return f"{_EPOCH + timedelta(seconds=round(days * 86_400))}{'+00' * has_timezone}"
    return str(_EPOCH.date() + timedelta(round(days)))


def to_epoch_days(timestamp: datetime) -> float:
    """Return `timestamp` as days since 1970, the representation that features use."""
    return (timestamp.replace(tzinfo=None) - (timestamp.utcoffset() or timedelta()) - _EPOCH) / timedelta(1)


def plan_feature_matrix(
    attributes: Sequence[Attribute],
    rows: Relation,
    context: Context,
    passthrough: Sequence[Attribute] = (),
    *,
    is_ordered: bool = False,
) -> Operator[FeatureMatrix]:
    """Read rows in stored order. Sort them if the order depends on threads, unless `is_ordered` is set."""
    selected = [attribute.sql for attribute in passthrough]
    indices, index_by_value = [], {value: index for index, value in enumerate(selected)}
    for value in map(_build_fetch_expression, attributes):
        indices.append(index_by_value.setdefault(value, len(selected)))
        if indices[-1] == len(selected):
            selected.append(value)
    columns = [with_alias(value, f"c{index}") for index, value in enumerate(selected)]
    query = rows.build_select(*columns or [sql("true")])
    scan: Operator[pa.Table] | None = plan_frame_scan(query, context)
    if scan is None:
        if not is_ordered and not plan_inspection.is_order_preserving(context.database, query, context.parameters):
            query.set("order", exp.Order(expressions=[exp.Ordered(this=exp.Var(this="ALL"))]))
        scan = Query(query)
    return BuildFeatureMatrix(scan, tuple(attributes), tuple(indices), tuple(passthrough))


def _build_fetch_expression(attribute: Attribute) -> Expression:
    """Convert in SQL only where necessary, because reading a column unchanged is faster."""
    dtype = attribute.type
    if dtype == TERM_LIST:
        return exp.Anonymous(this="array_to_string", expressions=[attribute.sql.copy(), exp.Literal.string(" ")])
    if dtype.is_date:
        return sql("case when isfinite($value) then epoch($value) / 86400 end", value=attribute.sql)
    if dtype.is_number and (dtype.name.startswith("DECIMAL") or dtype.name.endswith("HUGEINT")):
        return sql("cast($value as double)", value=attribute.sql)
    if dtype.is_number or dtype.is_boolean or dtype.name == "VARCHAR":
        return attribute.sql
    return sql("cast($value as varchar)", value=attribute.sql)


def _to_feature(attribute: Attribute, column: pa.ChunkedArray, context: Context) -> Feature:
    if not is_numeric(attribute):
        codes, labels = _encode_large_text_column(column, context) or encode_column(column)
        labels = labels.cast(pa.string()) if labels.type == pa.large_string() else labels
        return CategoricalFeature(attribute, codes, labels)
    values = to_numpy_view(column.cast(pa.float64(), safe=False), np.nan)
    if (is_finite := np.isfinite(values)).all():
        return NumericFeature(attribute, values, is_complete=True)
    return NumericFeature(attribute, np.where(is_finite, values, np.nan))


def _encode_large_text_column(column: pa.ChunkedArray, context: Context) -> EncodedColumn | None:
    """Dictionary-encode low-cardinality text with a kernel, several times faster than Arrow; else None."""
    if len(column) < _MIN_KERNEL_ROWS or column.null_count or column.type not in (pa.string(), pa.large_string()):
        return None
    try:
        texts = BlockedFrame(pa.table({"text": column}), 1, context.database.check_interrupt).get_strings("text")
    except NotPreaggregableError:
        return None
    codes, start, (ranks, values) = np.empty(len(column), np.int32), 0, encode_column(pa.chunked_array([texts.values]))
    for block, remap in zip(texts.codes, texts.code_maps, strict=True):
        np.insert(ranks, 0, -1)[remap].take(block, out=codes[start : start + len(block)], mode="wrap")
        start += len(block)
    return EncodedColumn(codes, values)
