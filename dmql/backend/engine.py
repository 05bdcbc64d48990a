"""Owns a DuckDB instance: executes SQL text in it, and fetches each result by the cheapest correct method."""

import os
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from shutil import rmtree
from tempfile import mkdtemp
from typing import Any
from weakref import WeakSet, finalize
lazy import ctypes

import duckdb
import pyarrow as pa

from dmql.backend.columns import Column, ColumnType
from dmql.backend.error_translation import SqlError, translate_errors
from dmql.backend.tokenizer import CREATE_TOKENIZER_SQL
from dmql.common.arrow_types import WIDE_INTEGER, cast_leaves, map_leaf_types
from dmql.common.sql import to_identifier, to_sql
from dmql.errors import Error
lazy from dmql.common.arrays import to_python_values

type Parameters = Mapping[str, object]

MEMORY = "memory"
"""DuckDB's name for an instance's initial database."""
USER_OBJECTS = "database_name <> 'system' and not internal"
"""A filter for `duckdb_tables()` and the like. Without its first term, DuckDB would create all its built-in views."""

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
    # It plans a join for each `limit`, which costs more than it saves on the few rows that profiling reads.
    "disabled_optimizers": "late_materialization",
}
# Kernel arrays and a result's pandas frame need up to three times the memory of their input rows.
_MEMORY_FACTOR = 4
_BATCH_ROWS = 16_384
_NAMED_PARAMETER = re.compile(r"\$[^\W\d]")
_NATIVE_TYPE = re.compile(r"(VARCHAR|BOOLEAN|DOUBLE|INTEGER|U?BIGINT|HUGEINT)(\[\])?")
"""For these types, DuckDB's `fetchall` returns the same Python values as Arrow does."""
_TEXT_ONLY_TYPE = re.compile(r"""('[^']*'|"[^"]*")|\b(?:(?:BIT|BIGNUM)(?=$|[\[,)])|UHUGEINT(?=[\[,)]))""")
"""The types whose Arrow export is DuckDB's internal bytes or a wrong sign. The first group skips names and labels."""
_COPY_WARNING = "Arrow output on a DB-API result"
_UTC_OFFSET = re.compile(r"([-+])(\d\d):?(\d\d)")
_CUSTOM_TIMEZONE_PREFIX = "GMT"
_open_engines: WeakSet[Engine] = WeakSet()


class Engine:
    """A private DuckDB instance. Its query methods raise DuckDB's exceptions untranslated."""

    def __init__(self, threads: int, memory_limit: int | None) -> None:
        # By default DuckDB spills users' rows into the working directory, where anyone can read them.
        try:
            temp_directory = mkdtemp(prefix="dmql-")
        except OSError as error:
            hint = "free disk space, or set TMPDIR to a writable directory"
            raise Error(f"cannot create a temporary directory: {error.strerror}", hint=hint) from None
        self._remove_temp_directory = finalize(self, rmtree, temp_directory, ignore_errors=True)
        self._memory_limit, self.is_interrupted = memory_limit, False
        # Passing the thread counts at startup avoids starting threads only to stop them.
        config = _SETTINGS | {"threads": threads, "async_threads": threads if threads > 1 else 0}
        config |= {"temp_directory": temp_directory} | ({"memory_limit": f"{memory_limit}B"} if memory_limit else {})
        with translate_errors():
            self.session = duckdb.connect(config=config)
            self.session.execute(f"set errors_as_json = true; set enable_progress_bar = false; {CREATE_TOKENIZER_SQL}")
        _open_engines.add(self)

    def close(self) -> None:
        if self in _open_engines:
            _open_engines.remove(self)
            self.session.close()
            self._remove_temp_directory()

    def check_interrupt(self) -> None:
        if self.is_interrupted:
            raise Error("interrupted")

    def execute(self, text: str, parameters: Parameters) -> None:
        self.session.execute(text, self._filter_parameters(text, parameters))

    def describe_columns(self, text: str, parameters: Parameters) -> tuple[Column, ...]:
        relation = self._create_relation(text, parameters)
        types = (ColumnType(str(duckdb_type)) for duckdb_type in relation.types)
        return tuple(map(Column, relation.columns, types, strict=True))

    def fetch_table(self, text: str, parameters: Parameters, *, is_small: bool = False) -> pa.Table:
        """Use `execute` if `is_small`: it copies the rows twice, but a relation binds the query twice."""
        if is_small and self._memory_limit is None:
            return self._fetch_pending_table(text, parameters, self._execute_query(text, parameters))
        if (relation := self._create_relation(text, parameters)) is None:
            return pa.Table.from_arrays([])
        types = [str(duckdb_type) for duckdb_type in relation.types]
        if (exported := _get_exported_types(types)) != types:
            relation, types = _cast_columns(relation, exported), exported
        rows = relation.to_arrow_table() if self._memory_limit is None else self._fetch_within_limit(relation)
        return _normalize_types(rows, types)

    def fetch_rows(self, text: str, parameters: Parameters) -> list[tuple[Any, ...]]:
        if self._memory_limit is not None:
            return _to_tuples(self.fetch_table(text, parameters))
        types = self._execute_query(text, parameters)
        if all(map(_NATIVE_TYPE.fullmatch, types)):
            return self.session.fetchall()
        return _to_tuples(self._fetch_pending_table(text, parameters, types))

    def check_memory_limit(self, byte_count: int) -> None:
        """Reject a result of `byte_count` bytes if needed, because DuckDB's limit excludes fetched rows."""
        if self._memory_limit and byte_count * _MEMORY_FACTOR > self._memory_limit:
            hint = "select fewer rows or columns, or mine `with sample 10%`"
            raise Error("these rows need more memory than `memory_limit` allows", hint=hint)

    def _execute_query(self, text: str, parameters: Parameters) -> list[str]:
        """Execute `text` and return the column types of the pending result."""
        self.execute(text, parameters)
        return [str(duckdb_type) for _, duckdb_type, *_ in self.session.description or ()]

    def _fetch_pending_table(self, text: str, parameters: Parameters, types: list[str]) -> pa.Table:
        if _get_exported_types(types) != types:
            # Only a relation can be cast, so this runs the query again.
            self.session.abort()
            return self.fetch_table(text, parameters)
        # `catch_warnings` is not thread-safe, and a caller's use of it may have removed or overridden this filter.
        if not any(getattr(message, "pattern", "") == _COPY_WARNING for _, message, *_ in warnings.filters[:1]):
            warnings.filterwarnings("ignore", _COPY_WARNING, module=__name__)
        return _normalize_types(self.session.to_arrow_table(), types)

    def _create_relation(self, text: str, parameters: Parameters) -> Any:
        """Return a lazy relation for a query. Any other statement executes immediately."""
        try:
            return self.session.sql(text, params=self._filter_parameters(text, parameters))
        except (duckdb.BinderException, duckdb.CatalogException) as exception:
            # Only `execute` reports the location and the candidate names of a binder error.
            if '{"' not in str(exception):
                self.execute(text, parameters)
            raise

    def _fetch_within_limit(self, relation: Any) -> pa.Table:
        batches, byte_count = [], 0
        with relation.to_arrow_reader(_BATCH_ROWS) as reader:
            try:
                for batch in reader:
                    batches.append(batch)
                    self.check_memory_limit(byte_count := byte_count + batch.nbytes)
            except (OSError, pa.ArrowException) as error:
                raise SqlError(error, "") from None
            return pa.Table.from_batches(batches, reader.schema)

    def _filter_parameters(self, text: str, parameters: Parameters) -> Parameters | None:
        """Return the `parameters` that `text` references, because DuckDB rejects unused ones."""
        if not parameters or not _NAMED_PARAMETER.search(text):
            return None
        referenced = {name.lower() for name in self.session.extract_statements(text)[0].named_parameters}
        return {name: value for name, value in parameters.items() if name.lower() in referenced} or None


def _detach_inherited_engines() -> None:
    """Leak the engines in a forked child: closing one would crash, and the parent owns its directory."""
    while _open_engines:
        engine = _open_engines.pop()
        engine._remove_temp_directory.detach()
        # An ordinary Python reference would be released at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_detach_inherited_engines)


def _to_tuples(rows: pa.Table) -> list[tuple[Any, ...]]:
    return list(zip(*map(to_python_values, rows.columns), strict=True))


def _normalize_types(rows: pa.Table, types: list[str]) -> pa.Table:
    """Normalize time zone names, and cast HUGEINT (integer sums; decimals in Arrow) to int64 if it fits."""
    for index, type_name in enumerate(types):
        if "HUGEINT" in type_name:
            rows = rows.set_column(index, rows.field(index).name, _convert_huge_integers(rows[index], type_name))
        if "WITH TIME ZONE" in type_name:
            arrow_type = map_leaf_types(rows[index].type, _to_arrow_timezone)
            rows = rows.set_column(index, rows.field(index).name, rows[index].cast(arrow_type))
    return rows


def _get_exported_types(types: list[str]) -> list[str]:
    """Return `types` with VARCHAR for each type that reaches Arrow correctly only as text."""
    return [_TEXT_ONLY_TYPE.sub(lambda match: match[1] or "VARCHAR", type_name) for type_name in types]


def _cast_columns(relation: Any, types: list[str]) -> Any:
    columns = enumerate(zip(map(to_identifier, relation.columns), types, strict=True), 1)
    return relation.project(
        ", ".join(f"cast(#{index} as {target}) as {to_sql(name)}" for index, (name, target) in columns)
    )


def _convert_huge_integers(column: pa.ChunkedArray, type_name: str) -> pa.ChunkedArray:
    """Return `column` in a type that holds its values. DuckDB exports any 128 bits as a decimal of 38 digits."""
    if type_name == "UHUGEINT":
        return _to_unsigned(column)
    if type_name == "HUGEINT":
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.int64())
    # `validate` would miss -2**127, whose absolute value overflows.
    wide = cast_leaves(column, pa.decimal128(38), WIDE_INTEGER)
    try:
        return wide.cast(column.type)
    except pa.ArrowInvalid:
        return wide


def _to_unsigned(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a UHUGEINT column, whose bits DuckDB exports as a signed decimal, as decimals of 39 digits."""
    values = [None if value is None else int(value) % 2**128 for value in column.to_pylist()]
    return (
        pa.chunked_array([pa.array(values, WIDE_INTEGER)])
        if any(value and value >= 10**38 for value in values)
        else column
    )


def to_duckdb_timezone(timezone: str) -> str:
    """Convert `timezone` from Arrow's notation."""
    if not (offset := _UTC_OFFSET.fullmatch(timezone)):
        return timezone
    sign, hours, minutes = offset.groups()
    # DuckDB turns `UTC+02` into a zone that Arrow knows, and would drop any minutes.
    return f"UTC{sign}{hours}" if minutes == "00" else f"{_CUSTOM_TIMEZONE_PREFIX}{sign}{hours}:{minutes}"


def _to_arrow_timezone(dtype: pa.DataType) -> pa.DataType:
    """Return `dtype` with Arrow's name for any time zone that `to_duckdb_timezone` generated."""
    offset = (dtype.tz or "").removeprefix(_CUSTOM_TIMEZONE_PREFIX) if pa.types.is_timestamp(dtype) else ""
    return pa.timestamp(dtype.unit, offset) if _UTC_OFFSET.fullmatch(offset) else dtype
