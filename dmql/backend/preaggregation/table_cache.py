"""Caches the columns of a large stored table that are grouped repeatedly, so that preaggregation applies to it."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

import pyarrow as pa

from dmql.backend.columns import Column
from dmql.backend.engine import Parameters
from dmql.backend.error_translation import SqlError
from dmql.backend.preaggregation.query_matching import NotPreaggregableError
from dmql.common.sql import Expression, sql, to_column, to_table_ref
lazy from dmql.backend.preaggregation.column_blocks import BlockedFrame

MAX_BYTES = 2**30
"""The limit on the cached columns, and on the strings of one column before they are encoded."""

_MAX_VALUE_BYTES = 8
_CACHED_TYPES = frozenset(
    "BOOLEAN TINYINT SMALLINT INTEGER BIGINT UTINYINT USMALLINT UINTEGER FLOAT DOUBLE DATE TIMESTAMP VARCHAR".split()
)
"""These types are unchanged by a round trip through Arrow."""
# Each column is fetched by its own query, so the rows must keep their order.
_IS_STABLE_QUERY = """
select current_setting('preserve_insertion_order')
and not exists (select 1 from duckdb_views() where lower(view_name) = lower($name))
and not exists (
    select 1 from duckdb_tables() join duckdb_databases() using (database_name)
    where lower(table_name) = lower($name) and (type <> 'duckdb' or sql ilike '%generated%')
)"""


class TableDatabase(Protocol):
    revision: int
    memory_limit: int | None

    def fetch_table(self, query: Expression | str, parameters: Parameters | None = None) -> pa.Table: ...

    def fetch_rows(self, query: Expression | str) -> list[tuple[Any, ...]]: ...

    def describe_columns(self, query: Expression) -> tuple[Column, ...]: ...

    def can_use_collation(self, query: Expression) -> bool: ...


class TableCache:
    """The columns of one table, valid within one `revision` of its database.

    Fetching a column costs as much as grouping by it in DuckDB, so that is deferred until a second query reads it.
    """

    def __init__(self, name: str, database: TableDatabase, threads: int, check_interrupt: Callable[[], None]) -> None:
        self.name, self._threads, self._check_interrupt = name, threads, check_interrupt
        self._query = sql("select * from $table", table=to_table_ref(name))
        self.types = {column.name: column.type.name for column in database.describe_columns(self._query)}
        self._requested: set[str] = set()
        self._unsupported = {name for name, type_name in self.types.items() if type_name not in _CACHED_TYPES}
        self._blocks: BlockedFrame | None = None

    def get_blocks(self, names: Collection[str], database: TableDatabase) -> BlockedFrame:
        """Return blocks that contain the columns `names`, or raise `NotPreaggregableError`."""
        is_repeated = self._requested.issuperset(names)
        self._requested.update(names)
        if not names or not is_repeated or not self._unsupported.isdisjoint(names):
            raise NotPreaggregableError
        rows = self._blocks.rows if self._blocks else pa.table({})
        columns = dict(zip(rows.column_names, rows.columns, strict=True))
        if missing := [name for name in names if name not in columns]:
            row_count = rows.num_rows or self._count_stable_rows(database)
            if not row_count or rows.nbytes + len(missing) * row_count * _MAX_VALUE_BYTES > MAX_BYTES:
                self._unsupported.update(missing)
                raise NotPreaggregableError
            # Strings come first, since only they can turn out to be unsupported.
            for name in sorted(missing, key=lambda name: self.types[name] != "VARCHAR"):
                columns[name] = self._fetch_column(name, row_count, database)
                self._blocks = BlockedFrame(pa.table(columns), self._threads, self._check_interrupt)
        assert self._blocks
        return self._blocks

    def _count_stable_rows(self, database: TableDatabase) -> int:
        """Return 0 if the values can change within a revision, or if a copy of them would compare differently."""
        is_stable = database.fetch_rows(sql(_IS_STABLE_QUERY, name=self.name))[0][0]
        if not is_stable or database.can_use_collation(self._query):
            return 0
        return int(database.fetch_rows(sql("select count(*) from $table", table=to_table_ref(self.name)))[0][0])

    def _fetch_column(self, name: str, row_count: int, database: TableDatabase) -> pa.Array:
        value, is_text = to_column(name), self.types[name] == "VARCHAR"
        if is_text:
            template = "case when strlen($text) > $limit then error('a string is too long to cache') else $text end"
            value = sql(template, text=value, limit=MAX_BYTES // row_count)
        try:
            rows = database.fetch_table(
                sql("select $value as v from $table", value=value, table=to_table_ref(self.name))
            )
            if is_text:
                return BlockedFrame(rows, self._threads, self._check_interrupt).get_strings("v").to_dictionary_array()
            return rows.column(0).combine_chunks()
        except SqlError, NotPreaggregableError:
            self._check_interrupt()
            self._unsupported.add(name)
            raise NotPreaggregableError from None
