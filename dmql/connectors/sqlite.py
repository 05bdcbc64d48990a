"""Connects to SQLite files and infers column types from the values, since SQLite is dynamically typed."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow as pa

from dmql.backend.columns import ColumnType
from dmql.connectors.connector import (
    APPROXIMATE_KEY,
    BATCH_ROWS,
    EXACT_KEY,
    TIMESTAMPTZ,
    Connector,
    IndexKey,
    RemoteColumn,
    RemoteTable,
    SqlDialect,
    TypeFamily,
)
from dmql.errors import Error

# An explicit collation overrides the column's, which may exist only in the application that wrote the file.
_BINARY = "({} collate binary)"
_AS_TEXT = "(cast({} as text) collate binary)"
_NULL_IF_BLANK = "nullif({}, '')"
_SMALL_DIGITS = 9
_VALUE_CLASS_SQL = f"""case typeof({{0}})
    when 'integer' then case when {{0}} in (0, 1) then 'bit' when abs({{0}} + 0.0) < 1e{_SMALL_DIGITS} then 'small'
        when {{0}} + 0.0 = {{0}} then 'integer' else 'long' end
    when 'text' then case
        when length({{0}}) = 0 then 'blank'
        when substr({{0}}, 5, 1) <> '-' or date(substr({{0}}, 1, 10), '+0 days') is not substr({{0}}, 1, 10) then 'text'
        when length({{0}}) = 10 then 'date'
        when datetime({{0}}) = replace({{0}}, 'T', ' ') or datetime({{0}}) || '.000000' = {{0}} then 'time'
        when datetime({{0}}) is null then 'text'
        when substr({{0}}, 11) glob '*[Zz+-]*' then 'instant'
        else 'precise time' end
    else nullif(typeof({{0}}), 'null') end"""
_INTEGER_CLASSES = frozenset({"bit", "small", "integer", "long"})
_REAL_CLASSES = frozenset({"bit", "small", "integer", "real"})
_TIME_CLASSES = frozenset({"date", "time", "precise time", "instant"})
# A key that names no columns references the primary key. SQLite does not check that either exists.
_FOREIGN_KEYS_QUERY = """
select '', child.name, k.id, '', parent.name, k.seq, k."from", referenced.name
from sqlite_master child, pragma_foreign_key_list(child.name) k, sqlite_master parent,
    pragma_table_info(parent.name) referenced
where child.type = 'table' and parent.type = 'table' and parent.name = k."table" collate nocase
    and coalesce(referenced.name = k."to" collate nocase, referenced.pk = k.seq + 1)
"""


class SqliteConnector(Connector):
    product = "SQLite"
    dialect = SqlDialect(
        "sqlite",
        double="cast({} as real)",
        # SQLite's number parser does not always return the nearest float.
        double_literal="exact_real({})",
        date="date({})",
        timestamp="{}",
        null_safe_eq="{} is {}",
        date_part="cast(strftime('{code}', {}) as integer)",
        # A plain sum fails past 64 bits, whereas DuckDB widens it.
        integer_sum="join_halves(sum({0} >> 32), sum({0} & 4294967295))",
        # An integer that overflows becomes a float.
        max_digits={TypeFamily.INTEGER: 18, TypeFamily.DECIMAL: 0},
    )

    def __init__(self, path: Path, threads: int) -> None:
        self._path = path
        self._column_cache: dict[str, tuple[int, list[RemoteColumn]]] = {}
        with self._translate_errors():
            self._connection = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, check_same_thread=False)
            # SQLite groups by sorting, and can sort on worker threads.
            self._connection.execute(f"pragma threads = {threads if threads > 1 else 0:d}")
        self._connection.create_function("exact_real", 1, float, deterministic=True)
        self._connection.create_function("to_utc", 1, _to_utc, deterministic=True)
        self._connection.create_function("join_halves", 2, _join_halves, deterministic=True)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise Error(f"SQLite cannot read `{self._path.name}`: {error}") from None

    def _execute_query(self, query: str, *parameters: object) -> sqlite3.Cursor:
        if not self._connection.in_transaction:
            self._connection.execute("begin")
        return self._connection.execute(query, parameters)

    def list_tables(self) -> list[RemoteTable]:
        with self._translate_errors():
            query = "select name from sqlite_master where type in ('table', 'view') and name not glob 'sqlite_*'"
            names = [name for (name,) in self._execute_query(query).fetchall()]
        tables = []
        for name in names:
            # Skip a broken view, or a virtual table whose module Python's SQLite lacks, so the others stay usable.
            with suppress(sqlite3.OperationalError):
                types = self._fetch_declared_types(name)
                columns = tuple(_infer_column(column, declared, set()) for column, declared in types)
                tables.append(RemoteTable("", name, True, columns))
        return tables

    def fetch_foreign_key_columns(self) -> Sequence[Sequence[Any]]:
        with self._translate_errors():
            return self._execute_query(_FOREIGN_KEYS_QUERY).fetchall()

    def _fetch_declared_types(self, name: str) -> list[tuple[str, str]]:
        query = "select name, upper(type) from pragma_table_xinfo(?) where hidden <> 1"
        return self._execute_query(query, name).fetchall()

    def fetch_columns(self, table: RemoteTable) -> Sequence[RemoteColumn]:
        with self._translate_errors():
            declared = self._fetch_declared_types(table.name)
            (version,) = self._execute_query("pragma data_version").fetchone()
            if declared and self._column_cache.get(table.name, (None,))[0] != version:
                quoted_names = (_BINARY.format(self.dialect.quote_name(name)) for name, _ in declared)
                terms = (f"group_concat(distinct {_VALUE_CLASS_SQL.format(name)})" for name in quoted_names)
                row = self._execute_query(f"select {', '.join(terms)} from {self.format_table(table)}").fetchone()
                classes = (set(text.split(",") if text else ()) for text in row)
                columns = [_infer_column(*column, values) for column, values in zip(declared, classes, strict=True)]
                self._column_cache[table.name] = version, [self._check_collation(column, table) for column in columns]
        return self._column_cache[table.name][1] if declared else ()

    def _check_collation(self, column: RemoteColumn, table: RemoteTable) -> RemoteColumn:
        """Remove the index key of `column` if its collation is unknown, since comparing it would fail."""
        name = self.dialect.quote_name(column.name)
        try:
            self._execute_query(f"select {name} < 'a' from {self.format_table(table)} limit 0").close()
        except sqlite3.OperationalError:
            return replace(column, index_key=None)
        return column

    def fetch_batches(self, query: str, types: Sequence[ColumnType]) -> Iterator[pa.RecordBatch]:
        with self._translate_errors():
            cursor = self._execute_query(query)
            while rows := cursor.fetchmany(BATCH_ROWS):
                columns = list(map(pa.array, zip(*rows, strict=True), map(_get_arrow_type, types), strict=True))
                yield pa.record_batch(columns, [str(index) for index in range(len(types))])

    def cancel_query(self) -> None:
        with suppress(sqlite3.Error):
            self._connection.interrupt()

    def finish_statement(self) -> None:
        with suppress(sqlite3.Error):
            self._connection.rollback()

    def close(self) -> None:
        self._connection.close()


def _to_utc(text: str | None) -> str | None:
    """Normalize a time. SQLite's own functions drop microseconds; as they do, this assumes UTC without an offset."""
    if text is None:
        return None
    value = datetime.fromisoformat(text[:11] + text[11:].replace(" ", "").upper())
    return str(value.replace(tzinfo=value.tzinfo or UTC).astimezone(UTC))


def _join_halves(high: int | None, low: int) -> str | None:
    return None if high is None else str((high << 32) + low)


def _get_arrow_type(column_type: ColumnType) -> Any:
    if column_type.name == "HUGEINT":
        return None
    if column_type.is_integer or column_type.is_boolean:
        return pa.int64()
    return pa.float64() if column_type.is_number else pa.binary() if column_type.name == "BLOB" else pa.string()


def _infer_column(name: str, declared: str, value_classes: set[str]) -> RemoteColumn:
    """Infer the type. Blanks among numbers or dates are NULL, as in a CSV file; any other mixture is text."""
    is_text = any(word in declared for word in ("CHAR", "TEXT", "CLOB"))
    is_real = any(word in declared for word in ("REAL", "FLOA", "DOUB", "NUM", "DEC"))
    is_temporal = "DATE" in declared or "TIMESTAMP" in declared
    classes = value_classes - {"blank"}
    value = _NULL_IF_BLANK.format(_BINARY) if "blank" in value_classes else _BINARY
    note = f"{name}: blank values are missing" if "blank" in value_classes else None

    def build_column(type_name: str, template: str = "{}", index_key: IndexKey = EXACT_KEY) -> RemoteColumn:
        is_opaque = bool(classes & {"precise time", "instant"})
        max_digits = _SMALL_DIGITS if classes <= {"bit", "small"} else None
        return RemoteColumn(name, ColumnType(type_name), template.format(value), index_key, is_opaque, note, max_digits)

    if is_temporal and classes <= _TIME_CLASSES:
        if "TIME" not in declared and classes <= {"date"}:
            return build_column("DATE", "date({})")
        if "instant" in classes:
            return build_column(TIMESTAMPTZ, "to_utc({})")
        return build_column("TIMESTAMP", "{}" if "precise time" in classes else "datetime({})", APPROXIMATE_KEY)
    if not is_text and (classes or is_real or "INT" in declared or "BOOL" in declared):
        if "BOOL" in declared and classes <= {"bit"}:
            return build_column("BOOLEAN")
        if classes <= _INTEGER_CLASSES and (classes or not is_real):
            return build_column("BIGINT")
        if classes <= _REAL_CLASSES:
            return build_column("DOUBLE", "cast({} as real)")
    if "blob" in classes:
        return RemoteColumn(name, ColumnType("BLOB"), "(cast({} as blob) collate binary)")
    is_mixed = classes & (_INTEGER_CLASSES | _REAL_CLASSES)
    note = f"{name} has values of mixed types, so it is read as text" if is_mixed else None
    return RemoteColumn(name, ColumnType("VARCHAR"), _AS_TEXT, None if is_mixed else EXACT_KEY, note=note)
