"""Reads a Parquet file or directory, and restores the types that only its Arrow and pandas metadata records."""

import base64
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
lazy import pandas as pd

from dmql.backend.columns import Column
from dmql.backend.database import Database
from dmql.backend.error_translation import SqlError
from dmql.backend.timezones import get_column_timezones
from dmql.common.sql import Expression, sql, to_column, to_literal
from dmql.common.text import format_count
from dmql.errors import Error
from dmql.io.read_options import FileRequest, ReadResult
from dmql.io.readers.decoding import escape_glob
from dmql.io.type_inference.conversion import convert_fields
from dmql.io.type_inference.fields import CellKind, RawField, name_fields

_DURATION_TEMPLATES = {
    "s": "to_microseconds($cell * 1000000)",
    "ms": "to_microseconds($cell * 1000)",
    "us": "to_microseconds($cell)",
    "ns": "to_microseconds($cell // 1000)",
}
_PERIOD_TYPE = re.compile(r"period\[(.+)\]")


def read_parquet(database: Database, request: FileRequest) -> ReadResult:
    path = request.path
    files = _list_files(path) if path.is_dir() else [path]
    keys = _get_partition_keys(files[0].relative_to(path))
    template = "read_parquet([$paths], hive_partitioning = $is_partitioned, union_by_name = $is_union)"
    paths = [to_literal(escape_glob(file)) for file in files]
    rows = sql(template, paths=paths, is_partitioned=bool(keys), is_union=len(files) > 1)
    try:
        columns = database.describe_columns(sql("select * from $rows", rows=rows))
        schemas = _read_arrow_schemas(database, paths)
    except SqlError as error:
        raise Error(f"{path} is not Parquet, or is corrupt", hint=error.message) from None
    # DuckDB also takes partition keys from the directories above `path`.
    outer_keys = _get_partition_keys(path.resolve() / "_") - keys if keys else set()
    outer_keys -= {name for schema in schemas for name in schema.names}
    columns = tuple(column for column in columns if column.name not in outer_keys)
    fields = [RawField(column.name, _restore_type(column, schemas, path), CellKind.TYPED) for column in columns]
    _declare_timezones(database, columns, name_fields(fields, request, []), schemas)
    result = convert_fields(database, rows, fields, request)
    return result.prepend_notes(f"read {format_count(len(files), 'Parquet file')}") if path.is_dir() else result


def _list_files(directory: Path) -> list[Path]:
    """Return the data files under `directory`. Writers begin the names of metadata and temporary files with _ or ."""

    def is_data_file(file: Path) -> bool:
        is_hidden = any(part[0] in "_." and "=" not in part for part in file.relative_to(directory).parts)
        return file.suffix.lower() in (".parquet", ".pq") and not is_hidden and file.is_file()

    def get_sort_key(file: Path) -> list[str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(file))]

    if not (files := sorted(filter(is_data_file, directory.rglob("*")), key=get_sort_key)):
        raise Error(f"{directory} is a directory with no Parquet files", hint="name one file to load it")
    return files


def _get_partition_keys(file: Path) -> set[str]:
    return {part.partition("=")[0] for part in file.parent.parts if "=" in part}


def _read_arrow_schemas(database: Database, paths: list[Expression]) -> list[pa.Schema]:
    template = "select distinct value from parquet_kv_metadata([$paths]) where key = 'ARROW:schema' order by 1"
    schemas = []
    for (encoded,) in database.fetch_rows(sql(template, paths=paths)):
        with suppress(ValueError, OSError):
            schemas.append(pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded))))
    return schemas


def _declare_timezones(
    database: Database, columns: Sequence[Column], named: Sequence[RawField], schemas: Sequence[pa.Schema]
) -> None:
    """Declare the timezones of `columns` under their final names. Parquet's own timestamps are in UTC."""
    recorded = {name: timezone for schema in schemas for name, timezone in get_column_timezones(schema).items()}
    zoned = {column.name for column in columns if column.type.name.startswith("TIMESTAMP WITH TIME ZONE")}
    sources = {field.name: field.cell.name for field in named if field.cell.name in zoned}
    database.declare_timezones(None, {name: recorded.get(source.lower(), "UTC") for name, source in sources.items()})


def _restore_type(column: Column, schemas: Sequence[pa.Schema], path: Path) -> Expression:
    """Return the value of `column`. Parquet stores durations and pandas' periods as bare integers."""
    cell = to_column(column.name)
    if not column.type.is_integer:
        return cell
    units = {_get_unit(schema, column.name) for schema in schemas if schema.names.count(column.name) == 1}
    if len(units) > 1:
        raise Error(f"the files in {path} store {column.name} in different units", hint="load them separately")
    if (unit := next(iter(units), None)) is None:
        return cell
    period = _PERIOD_TYPE.fullmatch(unit)
    return _build_period_start(cell, period[1]) if period else sql(_DURATION_TEMPLATES[unit], cell=cell)


def _get_unit(schema: pa.Schema, name: str) -> str | None:
    """Return the unit of the duration column `name`, the pandas type of a period column, or None."""
    if pa.types.is_duration(dtype := schema.field(name).type):
        return str(dtype.unit)
    entries = (schema.pandas_metadata or {}).get("columns", ())
    types = (entry["numpy_type"] for entry in entries if entry.get("field_name") == name)
    return next(filter(_PERIOD_TYPE.fullmatch, types), None)


def _build_period_start(ordinal: Expression, frequency: str) -> Expression:
    """Return the start of the period `ordinal`, as for a registered frame."""
    unit = frequency.lstrip("0123456789")
    if unit == "B":
        raise Error("periods of business days cannot be read", hint="convert them with `dt.to_timestamp()`")
    first, second = (pd.Period(ordinal=index, freq=frequency).start_time for index in (0, 1))
    if unit[0] in "MQYA":
        step = 12 * (second.year - first.year) + second.month - first.month
        template = "to_months(cast($ordinal * $step as integer))"
    else:
        step = (second - first).value
        template = "to_microseconds(cast(cast($ordinal as hugeint) * $step // 1000 as bigint))"
    return sql(f"cast($origin as timestamp) + {template}", origin=str(first), ordinal=ordinal, step=step)
