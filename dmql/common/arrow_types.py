"""Converts the values inside Arrow columns of any nesting from one type to another."""

from collections.abc import Callable

import pyarrow as pa

WIDE_INTEGER = pa.decimal256(39)
"""The type of a column of 128-bit integers in which one exceeds the 38 digits of DuckDB's decimals."""


def map_leaf_types(dtype: pa.DataType, convert: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Return `dtype` with `convert` applied to it or, if it is nested, to each scalar type within it."""

    def convert_field(field: pa.Field) -> pa.Field:
        return field.with_type(map_leaf_types(field.type, convert))

    if pa.types.is_list(dtype) or pa.types.is_fixed_size_list(dtype):
        return pa.list_(convert_field(dtype.value_field), getattr(dtype, "list_size", -1))
    if pa.types.is_large_list(dtype):
        return pa.large_list(convert_field(dtype.value_field))
    if pa.types.is_map(dtype):
        return pa.map_(convert_field(dtype.key_field), convert_field(dtype.item_field))
    if pa.types.is_struct(dtype):
        return pa.struct(list(map(convert_field, dtype)))
    if pa.types.is_dictionary(dtype):
        return pa.dictionary(dtype.index_type, convert(dtype.value_type), dtype.ordered)
    return convert(dtype)


def cast_leaves(column: pa.ChunkedArray, source: pa.DataType, target: pa.DataType) -> pa.ChunkedArray:
    """Cast the values of type `source` within `column` to `target`."""
    return column.cast(map_leaf_types(column.type, lambda leaf: target if leaf == source else leaf))


def cast_wide_integers_to_text(rows: pa.Table) -> pa.Table:
    """Keep the digits of `WIDE_INTEGER` values, which DuckDB rejects in Arrow and rounds in Parquet."""
    name = str(WIDE_INTEGER)
    for index, field in enumerate(rows.schema):
        if name in str(field.type):
            rows = rows.set_column(index, field.name, cast_leaves(rows[index], WIDE_INTEGER, pa.string()))
    return rows
