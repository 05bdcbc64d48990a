"""Connects to PostgreSQL through ADBC."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

import adbc_driver_manager
import adbc_driver_postgresql.dbapi
import pyarrow as pa

from dmql.backend.columns import ColumnType
from dmql.common.sql import to_literal, to_sql
from dmql.connectors.connector import (
    APPROXIMATE_KEY,
    EXACT_KEY,
    MAX_DECIMAL_PRECISION,
    TIMESTAMPTZ,
    VARIANCE_TEMPLATES,
    IndexKey,
    RemoteColumn,
    RemoteTable,
    SqlDialect,
)
from dmql.connectors.server import ServerConnector

_AS_TEXT = '(cast({} as text) collate "C")'
_NULL_IF_INFINITE = "(case when isfinite({0}) then {0} end)"
_UNSIZED_NUMERIC = "cast(nullif({}, 'NaN') as float8)"
_TYPES: dict[str, tuple[str, str, IndexKey | None]] = {
    **{name: (name.upper(), "{}", None) for name in ("smallint", "integer", "bigint", "boolean")},
    "oid": ("BIGINT", "cast({} as bigint)", None),
    # The cast goes through text so that 0.1 stays 0.1.
    "real": ("DOUBLE", "cast(cast({} as text) as float8)", APPROXIMATE_KEY),
    "double precision": ("DOUBLE", "{}", None),
    "numeric": ("DOUBLE", _UNSIZED_NUMERIC, None),
    "date": ("DATE", _NULL_IF_INFINITE, EXACT_KEY),
    "timestamp without time zone": ("TIMESTAMP", _NULL_IF_INFINITE, EXACT_KEY),
    "timestamp with time zone": (TIMESTAMPTZ, _NULL_IF_INFINITE, EXACT_KEY),
    "interval": ("INTERVAL", _NULL_IF_INFINITE, None),
    "time without time zone": ("TIME", "cast({} as text)", None),
    "time with time zone": ("TIME WITH TIME ZONE", "cast({} as text)", None),
    "money": ("DECIMAL(19,2)", "cast({} as numeric)", None),
    "bytea": ("BLOB", "{}", None),
    # A cast to text would append `/32` to a host's address.
    "inet": ("VARCHAR", '(abbrev({}) collate "C")', None),
    "uuid": ("VARCHAR", _AS_TEXT, IndexKey(domain="uuid", literal_pattern="[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")),
}
_COLLATED_TYPES = frozenset({"text", "character varying", "character", "citext"})
# Each step of the recursion replaces a domain with its base type, or an array with its element type.
_COLUMNS_QUERY = """
with recursive columns (table_id, position, name, collation_id, type_id, modifier, array_depth) as (
    select c.oid, a.attnum, a.attname, a.attcollation, a.atttypid, a.atttypmod, 0
    from pg_class c join pg_namespace n on n.oid = c.relnamespace join pg_attribute a on a.attrelid = c.oid
    where c.relkind in ('r', 'p', 'v', 'm', 'f') and a.attnum > 0 and not a.attisdropped
        and n.nspname <> 'information_schema' and n.nspname !~ '^pg_'
        and has_schema_privilege(n.oid, 'usage') and has_column_privilege(c.oid, a.attnum, 'select') {}
    union all
    select table_id, position, name, collation_id, case t.typtype when 'd' then t.typbasetype else t.typelem end,
        greatest(modifier, t.typtypmod), array_depth + cast(t.typtype <> 'd' as integer)
    from columns join pg_type t on t.oid = type_id where t.typtype = 'd' or t.typinput = 'array_in'::regproc
)
select n.nspname::text, c.relname::text, pg_table_is_visible(c.oid), position, name::text,
    format_type(type_id, modifier), array_depth, collation_id::bigint,
    case when t.typtype = 'e' then
        array(select enumlabel::text from pg_enum where enumtypid = type_id order by enumsortorder)
    end,
    current_setting('TimeZone')
from columns join pg_type t on t.oid = type_id
    join pg_class c on c.oid = table_id join pg_namespace n on n.oid = c.relnamespace
where t.typtype <> 'd' and t.typinput <> 'array_in'::regproc
"""
# Partitions inherit copies of a key, which `conparentid` excludes.
_FOREIGN_KEYS_QUERY = """
select n.nspname::text, c.relname::text, k.conname::text, rn.nspname::text, rc.relname::text, position,
    a.attname::text, ra.attname::text
from pg_constraint k cross join unnest(k.conkey, k.confkey) with ordinality as pair (number, referenced, position)
    join pg_class c on c.oid = k.conrelid join pg_namespace n on n.oid = c.relnamespace
    join pg_class rc on rc.oid = k.confrelid join pg_namespace rn on rn.oid = rc.relnamespace
    join pg_attribute a on a.attrelid = c.oid and a.attnum = pair.number
    join pg_attribute ra on ra.attrelid = rc.oid and ra.attnum = pair.referenced
where k.contype = 'f' and k.conparentid = 0
"""
# Settings must be local to the transaction: behind a connection pool, other clients share the session.
_BEGIN = (
    "begin isolation level repeatable read, read only;"
    "set local standard_conforming_strings = on; set local extra_float_digits = 3;"
    # Our queries need no order, and the planner overestimates the group count, so it would sort to aggregate.
    "set local enable_sort = off"
)


class PostgresConnector(ServerConnector):
    product = "PostgreSQL"
    driver_errors = (adbc_driver_manager.Error, pa.ArrowException, OSError)
    dialect = SqlDialect(
        "postgres",
        text=_AS_TEXT,
        double="cast({} as float8)",
        double_literal="cast({} as float8)",
        date_part="cast(date_part('{part}', {}) as integer)",
        aggregates=VARIANCE_TEMPLATES,
        fold_name=str.lower,
    )

    def _create_connection(self) -> Any:
        url = self.url
        hosts, ports = map(",".join, zip(*url.addresses, strict=True))
        settings = {"host": hosts, "port": ports if ports.strip(",") else "", "dbname": url.database, "user": url.user}
        settings |= {"password": url.password, "fallback_application_name": "dmql", "connect_timeout": "15"}
        settings |= url.options | {"client_encoding": "UTF8"}
        escaped = {name: re.sub(r"([\\'])", r"\\\1", value) for name, value in settings.items() if value}
        dsn = " ".join(f"{name}='{value}'" for name, value in escaped.items())
        # Otherwise the driver keeps a transaction open between statements, which pins a pooled connection.
        return adbc_driver_postgresql.dbapi.connect(dsn, autocommit=True)

    def _begin_transaction(self, connection: Any) -> None:
        _execute_script(connection, _BEGIN)

    def _rollback_transaction(self, connection: Any) -> None:
        _execute_script(connection, "rollback")

    def _format_error(self, error: Exception) -> str:
        message = str(error).partition("Query was:")[0].partition("SQLSTATE:")[0]
        return re.split(r"ERROR: |\[libpq\] (?:Failed to \w+(?: \w+)?: )?", message)[-1]

    def list_tables(self, condition: str = "") -> list[RemoteTable]:
        # Sort in Python: with `enable_sort` off, `order by` has such a high cost that it triggers JIT compilation.
        catalog = sorted(self._fetch_rows(_COLUMNS_QUERY.format(condition)))
        if catalog:
            self.update_timezone(catalog[0][-1])
        return [
            RemoteTable(schema, name, is_visible, tuple(_map_column(*row[4:-1]) for row in rows))
            for (schema, name, is_visible), rows in groupby(catalog, lambda row: row[:3])
        ]

    def fetch_foreign_key_columns(self) -> Sequence[Sequence[Any]]:
        return self._fetch_rows(_FOREIGN_KEYS_QUERY)

    def fetch_utc_offsets(self, unix_times: range) -> Sequence[Sequence[Any]]:
        series = f"generate_series({unix_times.start}, {unix_times[-1]}, {unix_times.step}) as seconds"
        return self._fetch_rows(f"select seconds, date_part('timezone', to_timestamp(seconds)) from {series}")

    def fetch_columns(self, table: RemoteTable) -> Sequence[RemoteColumn]:
        quote = self.dialect.quote_string
        tables = self.list_tables(f"and n.nspname = {quote(table.schema)} and c.relname = {quote(table.name)}")
        return tables[0].columns if tables else ()

    def infer_column(self, column: RemoteColumn, table: RemoteTable) -> RemoteColumn:
        if column.type.is_list:
            return self._infer_array(column, table)
        return self._infer_numeric(column, table) if column.template == _UNSIZED_NUMERIC else column

    def _infer_array(self, column: RemoteColumn, table: RemoteTable) -> RemoteColumn:
        """Retype `column` as JSON if a value has several dimensions, which any array type allows."""
        condition = f"array_ndims({self.dialect.quote_name(column.name)}) > 1"
        is_nested = self._fetch_rows(f"select 1 from {self.format_table(table)} where {condition} limit 1")
        return _map_nested_array(column.name) if is_nested else column

    def _infer_numeric(self, column: RemoteColumn, table: RemoteTable) -> RemoteColumn:
        """Type an unconstrained NUMERIC as DECIMAL if its values fit, since long codes would collide as floats."""
        number = f"nullif({self.dialect.quote_name(column.name)}, 'NaN')"
        query = f"select max(scale({number})), cast(trunc(max(abs({number}))) as text) from {self.format_table(table)}"
        ((scale, largest),) = self._fetch_rows(query)
        precision = len(largest or "0") + (scale or 0)
        if precision > MAX_DECIMAL_PRECISION or largest == "Infinity":
            return column
        # DuckDB does not widen a product of narrower decimals, which would then overflow.
        return _map_scalar(column.name, f"numeric({MAX_DECIMAL_PRECISION},{scale or 0})")

    def format_grouping_table(self, table: RemoteTable, columns: Sequence[RemoteColumn]) -> str:
        """Hide the table's statistics behind an empty `union all` branch, so that PostgreSQL groups in parallel.

        Otherwise it expects as many groups as the columns have distinct values, and groups in one process.
        """
        names = ", ".join(self.dialect.quote_name(column.name) for column in columns)
        rows = f"select {names} from {self.format_table(table)}"
        return f"({rows} union all {rows} where false)"

    def fetch_batches(self, query: str, types: Sequence[ColumnType]) -> Iterator[pa.RecordBatch]:
        with self._use_connection() as connection, connection.cursor() as cursor:
            cursor.execute(query)
            for batch in cursor.fetch_record_batch():
                # A NUMERIC is text inside an extension type.
                columns = [getattr(column, "storage", column) for column in batch.columns]
                yield pa.record_batch(columns, batch.schema.names)

    def cancel_query(self) -> None:
        if (connection := self._connection) is not None:
            with suppress(*self.driver_errors):
                connection.adbc_cancel()


def _execute_script(connection: Any, script: str) -> None:
    with connection.cursor() as cursor:
        cursor.executescript(script)


def _map_nested_array(name: str) -> RemoteColumn:
    """Map a multidimensional array to JSON text, since the driver would flatten it."""
    note = f"`{name}` has multidimensional arrays, so it is read as JSON text"
    return RemoteColumn(name, ColumnType("VARCHAR"), _AS_TEXT.format("to_json({})"), note=note)


def _map_column(
    name: str, declared: str, array_depth: int, collation_id: int, labels: list[str] | None
) -> RemoteColumn:
    if array_depth > 1:
        return _map_nested_array(name)
    column = _map_scalar(name, declared)
    if labels:
        column = replace(column, type=ColumnType(f"ENUM({', '.join(to_sql(to_literal(label)) for label in labels)})"))
    if array_depth:
        # The driver cannot read an array of a domain, and reads NUMERIC elements as an extension type.
        if column.template in ("{}", _AS_TEXT):
            template = f"cast({{}} as {declared if column.template == '{}' else 'text'}[])"
        else:
            element = column.template.format(f"cast(element as {declared})")
            element = f"cast({element} as text)" if column.type.name.startswith("DECIMAL") else element
            template = f"(case when {{0}} is not null then array(select {element} from unnest({{0}}) as element) end)"
        return RemoteColumn(name, ColumnType(f"{column.type.name}[]"), template)
    if labels:
        index_key = IndexKey(domain=declared, literal_pattern="|".join(map(re.escape, labels)))
        return replace(column, index_key=index_key, labels=tuple(labels))
    if declared in ("inet", "cidr"):
        return replace(column, is_address=True)
    if (base_type := declared.partition("(")[0]) in _COLLATED_TYPES:
        return replace(column, index_key=IndexKey(domain=f"{base_type == 'citext'} {collation_id}"))
    return column


def _map_scalar(name: str, declared: str) -> RemoteColumn:
    if match := re.fullmatch(r"numeric\((\d+),(\d+)\)", declared):
        precision, scale = map(int, match.groups())
        if scale <= precision <= MAX_DECIMAL_PRECISION:
            return RemoteColumn(name, ColumnType(f"DECIMAL({precision},{scale})"), "nullif({}, 'NaN')", EXACT_KEY)
    base_type = re.sub(r"\(.*\)|(?<=^interval) .*", "", declared)
    type_name, template, index_key = _TYPES.get(base_type, ("VARCHAR", _AS_TEXT, None))
    return RemoteColumn(name, ColumnType(type_name), template, index_key)
