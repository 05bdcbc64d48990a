"""Connects to MySQL and MariaDB through PyMySQL."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import pyarrow as pa
import pymysql

from dmql.backend.columns import ColumnType
from dmql.connectors.connector import (
    APPROXIMATE_KEY,
    BATCH_ROWS,
    EXACT_KEY,
    MAX_DECIMAL_PRECISION,
    TIMESTAMPTZ,
    IndexKey,
    RemoteColumn,
    RemoteTable,
    SqlDialect,
    TypeFamily,
)
from dmql.connectors.mysql_options import build_connection_arguments
from dmql.connectors.server import ConnectionUrl, ServerConnector

# Text is compared as bytes, because the default collations treat `milk`, `Milk` and `milk ` as equal.
_AS_TEXT = "cast(convert({} using utf8mb4) as binary)"
_NULL_IF_ZERO_DATE = "(case when month({0}) > 0 and day({0}) > 0 then {0} end)"
# Local time is ambiguous when clocks change. Setting the session's timezone to UTC would change what views compute.
_AS_UTC = "(timestamp '1970-01-01 00:00:00' + interval nullif(unix_timestamp({}), 0) * 1000000 microsecond)"
_AS_DOUBLE = "cast({0} as double)"
_AS_UNSIGNED = "cast({} + 0 as decimal(20, 0))"
_BINARY_TYPES = (
    *("binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob", "vector", "geometry", "point", "polygon"),
    *("linestring", "multipoint", "multilinestring", "multipolygon", "geometrycollection", "geomcollection"),
)


def _build_float_template() -> str:
    """Return SQL for the shortest decimal that identifies a FLOAT, which the server prints with only 6 digits."""
    rounded = [f"round({_AS_DOUBLE}, {digits - 1} - floor(log10(abs({_AS_DOUBLE}))))" for digits in (7, 8)]
    candidates = ["cast(cast({0} as char) as double)", *rounded]
    arms = (f"when cast(cast({value} as float) as double) = {_AS_DOUBLE} then {value}" for value in candidates)
    return f"(case {' '.join(arms)} else {_AS_DOUBLE} end)"


_TYPES: dict[str, tuple[str, str, IndexKey | None]] = {
    **dict.fromkeys(["tinyint", "smallint", "mediumint", "int", "bigint"], ("BIGINT", "{}", None)),
    "year": ("BIGINT", "cast({} as signed)", None),
    "bit": ("UBIGINT", _AS_UNSIGNED, None),
    "float": ("DOUBLE", _build_float_template(), APPROXIMATE_KEY),
    **dict.fromkeys(["double", "decimal"], ("DOUBLE", _AS_DOUBLE, APPROXIMATE_KEY)),
    "date": ("DATE", _NULL_IF_ZERO_DATE, EXACT_KEY),
    "datetime": ("TIMESTAMP", _NULL_IF_ZERO_DATE, EXACT_KEY),
    "timestamp": (TIMESTAMPTZ, _AS_UTC, APPROXIMATE_KEY),
    # A TIME can be negative, or longer than a day.
    "time": ("INTERVAL", "{}", None),
    **dict.fromkeys(_BINARY_TYPES, ("BLOB", "{}", None)),
    "uuid": ("VARCHAR", _AS_TEXT, IndexKey(domain="uuid")),
}
_AS_BOOLEAN = "({} <> 0)"
_COLUMNS_QUERY = """
select table_schema, table_name, binary table_schema = database(), column_name, data_type, column_type,
    numeric_precision, numeric_scale, collation_name,
    if(@@time_zone = 'SYSTEM' and @@system_time_zone = 'UTC', 'UTC', @@time_zone)
from information_schema.columns where table_schema = {} order by binary table_name, ordinal_position
"""
_FOREIGN_KEYS_QUERY = """
select table_schema, table_name, constraint_name, referenced_table_schema, referenced_table_name,
    lpad(ordinal_position, 3, '0'), column_name, referenced_column_name
from information_schema.key_column_usage where table_schema = {} and referenced_table_name is not null
"""
# Text is grouped by its first `max_sort_length` bytes.
_SETUP = "set sql_mode = '', max_sort_length = 65535, sort_buffer_size = 67108864, net_write_timeout = 3600"


class MySqlConnector(ServerConnector):
    product = "MySQL"
    driver_errors = (pymysql.Error, OSError, RuntimeError)
    dialect = SqlDialect(
        "mysql",
        text="cast({} as binary)",
        timestamp="cast({} as datetime(6))",
        timestamptz="cast({} as datetime(6))",
        utc_suffix="",
        local_time="convert_tz({}, '+00:00', @@time_zone)",
        null_safe_eq="{} <=> {}",
        fold_name=str,
        max_digits={TypeFamily.DECIMAL: 65},
    )

    def __init__(self, url: ConnectionUrl) -> None:
        super().__init__(url)
        self._schemas = {"database()": None}
        """SQL for each listed schema. A server may have thousands, so one is listed only once it is referenced."""
        self._arguments: dict[str, Any] = {}

    def _create_connection(self) -> Any:
        *preferred, last = build_connection_arguments(self.url)
        for arguments in preferred:
            with suppress(pymysql.OperationalError):
                return self._open_connection(arguments)
        return self._open_connection(last)

    def _open_connection(self, arguments: dict[str, Any]) -> Any:
        # Values stay bytes, which Arrow and DuckDB convert far faster than the driver does.
        raw_values = {"use_unicode": False, "conv": pymysql.converters.encoders}
        connection = pymysql.connect(**arguments, **raw_values, charset="utf8mb4", init_command=_SETUP)
        connection.query("set session transaction isolation level repeatable read")
        self._arguments = arguments
        return connection

    def _begin_transaction(self, connection: Any) -> None:
        connection.query("start transaction read only")

    def _rollback_transaction(self, connection: Any) -> None:
        connection.rollback()

    def _format_error(self, error: Exception) -> str:
        return str(error.args[-1] if error.args else error) or "the connection is closed"

    def include_schema(self, schema: str) -> bool:
        is_new = (literal := self.dialect.quote_string(schema)) not in self._schemas
        self._schemas[literal] = None
        return is_new

    def list_tables(self) -> list[RemoteTable]:
        return list(dict.fromkeys(table for schema in self._schemas for table in self._fetch_tables(schema)))

    def _fetch_tables(self, condition: str) -> list[RemoteTable]:
        rows = self._fetch_rows(_COLUMNS_QUERY.format(condition))
        catalog = [[(value or b"").decode() for value in row] for row in rows]
        if catalog:
            self.update_timezone(catalog[0][-1])
        return [
            RemoteTable(schema, name, is_visible == "1", tuple(_map_column(*row[3:-1]) for row in rows))
            for (schema, name, is_visible), rows in groupby(catalog, lambda row: row[:3])
        ]

    def fetch_foreign_key_columns(self) -> Sequence[Sequence[Any]]:
        rows = (row for schema in self._schemas for row in self._fetch_rows(_FOREIGN_KEYS_QUERY.format(schema)))
        return list(dict.fromkeys(tuple(value.decode() for value in row) for row in rows))

    def fetch_utc_offsets(self, unix_times: range) -> Sequence[Sequence[Any]]:
        # MySQL has no series function, and limits the depth of a recursive query.
        base = math.isqrt(len(unix_times)) + 1
        digits = " union all ".join(f"select {digit} as n" for digit in range(base))
        seconds = f"{unix_times.start} + (a.n * {base} + b.n) * {unix_times.step}"
        times = f"(select {seconds} as seconds from ({digits}) a, ({digits}) b) times where seconds < {unix_times.stop}"
        offset = "timestampdiff(second, '1970-01-01', from_unixtime(seconds)) - seconds"
        return self._fetch_rows(f"select seconds, {offset} from {times}")

    def fetch_columns(self, table: RemoteTable) -> Sequence[RemoteColumn]:
        quote = self.dialect.quote_string
        tables = self._fetch_tables(f"{quote(table.schema)} and table_name = {quote(table.name)}")
        return next((entry.columns for entry in tables if entry.name == table.name), ())

    def infer_column(self, column: RemoteColumn, table: RemoteTable) -> RemoteColumn:
        """Retype `column` as an integer unless it holds only 0 and 1: BOOLEAN is an alias of TINYINT(1)."""
        query = f"select 1 from {self.format_table(table)} where {self.dialect.quote_name(column.name)} not in (0, 1)"
        if column.template == _AS_BOOLEAN and self._fetch_rows(f"{query} limit 1"):
            return RemoteColumn(column.name, ColumnType("BIGINT"), "cast({} as signed)", EXACT_KEY)
        return column

    def fetch_batches(self, query: str, types: Sequence[ColumnType]) -> Iterator[pa.RecordBatch]:
        with self._use_connection() as connection:
            # The cursor is never closed: closing reads all remaining rows, and a failure drops the connection anyway.
            cursor = connection.cursor(_StreamingCursor)
            cursor.execute(query)
            while rows := cursor.fetchmany(BATCH_ROWS):
                columns = zip((pa.array(values, pa.binary()) for values in zip(*rows, strict=True)), types, strict=True)
                arrays = [_decode_array(array, dtype) for array, dtype in columns]
                yield pa.record_batch(arrays, [str(index) for index in range(len(types))])

    def cancel_query(self) -> None:
        if (connection := self._connection) is not None:
            with suppress(*self.driver_errors), self._open_connection(self._arguments) as other:
                other.query(f"kill query {connection.thread_id():d}")

    def close(self) -> None:
        # The driver would otherwise try to read the rest of a result from the closed socket.
        if result := getattr(self._connection, "_result", None):
            result.unbuffered_active = False
        super().close()


class _StreamingCursor(pymysql.cursors.SSCursor):  # type: ignore[misc]
    def __del__(self) -> None:
        pass


def _decode_array(array: pa.Array, column_type: ColumnType) -> pa.Array:
    if column_type.name == TIMESTAMPTZ:
        return array.cast(pa.string()).cast(pa.timestamp("us")).cast(pa.timestamp("us", "UTC"))
    return array if column_type.name == "BLOB" else array.cast(pa.string())


def _map_column(name: str, data_type: str, declared: str, precision: str, scale: str, collation: str) -> RemoteColumn:
    type_name, template, index_key = _TYPES.get(data_type, ("VARCHAR", _AS_TEXT, None))
    if declared in ("tinyint(1)", "bit(1)"):
        type_name, template = "BOOLEAN", _AS_BOOLEAN
    elif data_type.endswith("int") and "unsigned" in declared:
        # A negative difference of unsigned integers would be an error.
        type_name, template = ("UBIGINT", _AS_UNSIGNED) if data_type == "bigint" else ("BIGINT", "cast({} as signed)")
        index_key = EXACT_KEY
    elif data_type == "decimal" and int(precision) <= MAX_DECIMAL_PRECISION:
        type_name, template, index_key = f"DECIMAL({precision},{scale})", "{}", None
    elif type_name == "VARCHAR" and collation.isidentifier() and collation != "binary":
        # The server rejects a literal that the column's character set cannot represent, unless it is converted.
        literal_template = f"convert({{}} using {collation.partition('_')[0]}) collate {collation}"
        index_key = IndexKey(domain=collation, literal_template=literal_template)
    return RemoteColumn(name, ColumnType(type_name), template, index_key)
