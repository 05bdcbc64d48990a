"""Converts pandas, Polars and Arrow frames to Arrow tables, and projects their columns without copying."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from sqlglot import exp

from dmql.common.sql import Expression, get_clauses
from dmql.errors import Error

_MIN_FAST_PATH_ROWS = 100_000
_PASS_THROUGH_TYPES = (pa.bool_(), pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.float32(), pa.float64())
"""DuckDB would return columns of these types unchanged."""
_STRING_TYPES = (pa.string(), pa.large_string())
_INTERVAL_LAYOUT = np.dtype([("months", np.int32), ("days", np.int32), ("nanoseconds", np.int64)])
_MAX_DURATION_DAYS = 100_000_000


def to_arrow_table(frame: Any) -> pa.Table:
    """Convert `frame`, usually without a copy. A named pandas index becomes columns."""
    pandas = sys.modules.get("pandas")
    try:
        if pandas and isinstance(frame, pandas.DataFrame):
            rows = _from_pandas(frame, pandas)
        elif hasattr(frame, "__arrow_c_stream__") or isinstance(frame, pa.RecordBatch):
            rows = pa.table(frame)
        else:
            hint = "pass a pandas, Polars or Arrow frame"
            raise Error(f"`{type(frame).__name__}` is not a supported data frame type", hint=hint)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        hint = "give each column a unique name and values of one type, as `astype(str)` does"
        raise Error(f"the frame cannot be read: {'; '.join(map(str, error.args))}", hint=hint) from None
    if not rows.num_columns:
        raise Error("the frame has no columns")
    for index, field in enumerate(rows.schema):
        if (column := _to_supported_type(rows.column(index))).type != field.type:
            rows = rows.set_column(index, field.name, column)
    return rows


def _to_supported_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert float16, which DuckDB lacks, and dictionaries of nested values, which invalidate its database."""
    dtype = column.type
    value_type = dtype.value_type if pa.types.is_dictionary(dtype) else pa.null()
    if pa.types.is_nested(getattr(value_type, "storage_type", value_type)):
        return pa.chunked_array([chunk.dictionary_decode() for chunk in column.chunks], dtype.value_type)
    return column.cast(pa.float32()) if pa.types.is_float16(dtype) else column


def _from_pandas(frame: Any, pandas: Any) -> pa.Table:
    if named_levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(level=named_levels)
    frame = frame.rename(columns=str)
    if frame.columns.nlevels > 1:
        frame.columns = ["_".join(filter(None, levels)) for levels in frame.columns]
    extension_types = pandas.CategoricalDtype | pandas.IntervalDtype | pandas.PeriodDtype | pandas.SparseDtype
    for index, dtype in enumerate(frame.dtypes):
        may_convert = isinstance(dtype, extension_types) or dtype == "object"
        if may_convert and (converted := _to_sql_values(frame.iloc[:, index], pandas)) is not None:
            frame.isetitem(index, converted)
    converted_columns = {}
    if len(frame) >= _MIN_FAST_PATH_ROWS and frame.columns.is_unique:
        converted_columns = {name: array for name in frame if (array := _convert_numpy(frame[name])) is not None}
    remaining = frame.drop(columns=list(converted_columns)) if converted_columns else frame
    others = pa.Table.from_pandas(remaining, preserve_index=False)
    columns = converted_columns | dict(zip(others.column_names, others.columns, strict=True))
    return pa.table([_attach_frame(columns[name], frame) for name in frame.columns], list(frame.columns))


def _convert_numpy(series: Any) -> pa.ChunkedArray | None:
    """Convert a NumPy column of floats, times or booleans, else return None. Arrow finds NaN and packs bits slowly."""
    if not isinstance(series.dtype, np.dtype) or series.dtype.kind not in "bfM" or not series.dtype.isnative:
        return None
    values, validity = np.ascontiguousarray(series.to_numpy()), None
    if values.dtype.kind == "b":
        buffer = np.packbits(values, bitorder="little")
    else:
        buffer = values.view(np.int64) if values.dtype.kind == "M" else values
        # If there is a NaN or a NaT, it is the minimum.
        if np.isnan(buffer.min().view(values.dtype)):
            validity = pa.py_buffer(np.packbits(~np.isnan(values), bitorder="little"))
    arrow_type = pa.from_numpy_dtype(values.dtype)
    return pa.chunked_array([pa.Array.from_buffers(arrow_type, len(values), [validity, pa.py_buffer(buffer)])])


def _to_sql_values(series: Any, pandas: Any) -> Any:
    """Convert pandas-only and Python-only values to SQL types. Return None if `series` needs no change."""
    dtype = series.dtype
    if isinstance(dtype, pandas.SparseDtype):
        return series.sparse.to_dense()
    value_dtype = dtype.categories.dtype if isinstance(dtype, pandas.CategoricalDtype) else dtype
    if isinstance(value_dtype, pandas.IntervalDtype):
        return series.astype("category").cat.rename_categories(str)
    if isinstance(value_dtype, pandas.PeriodDtype):
        return series.astype(value_dtype).dt.start_time
    first = next((value for value in series if pandas.isna(value) is not True), None) if dtype == "object" else None
    if isinstance(first, set | frozenset):
        return series.map(lambda items: sorted(items) if isinstance(items, set | frozenset) else items)
    return None


def _attach_frame(column: pa.ChunkedArray, frame: Any) -> pa.ChunkedArray:
    """Return a view of `column` that keeps `frame` alive, so that pandas copies the column on write."""

    def wrap_chunk(chunk: pa.Array) -> pa.Array:
        validity, values = chunk.buffers()
        values = values and pa.foreign_buffer(values.address, values.size, base=(values, frame))
        return pa.Array.from_buffers(chunk.type, len(chunk), [validity, values], chunk.null_count, chunk.offset)

    if pa.types.is_dictionary(column.type):
        from_arrays = pa.DictionaryArray.from_arrays
        chunks = [from_arrays(wrap_chunk(chunk.indices), chunk.dictionary, safe=False) for chunk in column.chunks]
        return pa.chunked_array(chunks) if chunks else column
    is_primitive = pa.types.is_primitive(column.type) and column.type != pa.null()
    return pa.chunked_array(map(wrap_chunk, column.chunks), column.type) if is_primitive else column


def convert_to_durations(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert an INTERVAL column to durations, with days of 24 hours. Return any other, or one with months, as is."""
    if not pa.types.is_interval(column.type):
        return column
    array = column.combine_chunks()
    parts = np.frombuffer(
        array.buffers()[1] or b"", _INTERVAL_LAYOUT, len(array), array.offset * _INTERVAL_LAYOUT.itemsize
    )
    is_valid = array.is_valid().to_numpy(zero_copy_only=False)
    if parts["months"][is_valid].any() or (abs(parts["days"][is_valid]) > _MAX_DURATION_DAYS).any():
        return column
    microseconds = parts["days"].astype(np.int64) * 86_400_000_000 + parts["nanoseconds"] // 1000
    return pa.chunked_array([pa.array(microseconds, pa.duration("us"), mask=~is_valid)])


def to_python_value(value: Any) -> Any:
    """Convert a NumPy or pandas parameter value, such as `frame["age"].max()`, to built-in Python types."""
    if isinstance(value, list):
        return list(map(to_python_value, value))
    if type(value).__module__.partition(".")[0] not in ("numpy", "pandas") or not hasattr(value, "tolist"):
        return value
    # `tolist` would turn nanosecond values into integers.
    if str(value.dtype) in ("datetime64[ns]", "timedelta64[ns]"):
        value = value.astype(str(value.dtype).replace("ns", "us"))
    return value.tolist()


def try_project_frame(query: Expression, frames: Mapping[str, pa.Table]) -> pa.Table | None:
    """Evaluate `query` if it is `select a, b as c from (select * from frame) [limit n]`.

    `frames` has lowercase keys. String columns keep the frame's layout, which may be dictionary-encoded or have 64-bit
    offsets.
    """
    if (limit := query.args.get("limit")) and get_clauses(limit) == {"expression"} and limit.expression.is_int:
        unlimited = query.copy()
        unlimited.set("limit", None)
        rows = try_project_frame(unlimited, frames)
        return None if rows is None else rows.slice(0, limit.expression.to_py())
    inner = _get_bare_source(query)
    is_star = isinstance(inner, exp.Subquery) and inner.this.selects == [exp.Star()]
    source = _get_bare_source(inner.this) if inner and is_star else None
    if not isinstance(source, exp.Table) or source.name.lower() not in frames:
        return None
    frame, columns = frames[source.name.lower()], []
    for projection in query.expressions:
        reference = projection.unalias()
        if not isinstance(reference, exp.Column) or reference.table or frame.column_names.count(reference.name) != 1:
            return None
        column = frame[reference.name]
        value_type = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        if column.type not in _PASS_THROUGH_TYPES and value_type not in _STRING_TYPES:
            return None
        columns.append(column)
    return pa.Table.from_arrays(columns, [projection.alias_or_name for projection in query.expressions])


def _get_bare_source(query: Expression) -> Expression | None:
    """Return the `from` source of `query` if it has no other clause."""
    is_bare = isinstance(query, exp.Select) and get_clauses(query) == {"expressions", "from_"}
    return get_from_source(query) if is_bare else None


def get_from_source(query: Expression) -> Expression | None:
    """Return the `from` source of `query`, unless it is qualified, sampled or has column aliases."""
    if not query.args.get("from_"):
        return None
    source: Expression = query.args["from_"].this
    # A template slot after `from` leaves a bare Table node around its argument.
    if get_clauses(source) == {"this"} and isinstance(source.this, exp.Table | exp.Subquery):
        source = source.this
    is_plain = get_clauses(source) <= {"this", "alias"} and not source.alias_column_names
    return source if is_plain else None
