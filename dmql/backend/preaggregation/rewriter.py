"""The preaggregation rewrite: decides which queries it applies to, and caches the blocks of each frame and table."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Protocol
from weakref import WeakKeyDictionary

import pyarrow as pa
from sqlglot import exp

from dmql.backend.engine import USER_OBJECTS, Parameters
from dmql.backend.error_translation import SqlError
from dmql.backend.preaggregation.query_matching import INDEX_COLUMN, FrameGrouping, NotPreaggregableError, find_grouping
from dmql.backend.preaggregation.table_cache import TableCache, TableDatabase
from dmql.common.sql import Expression, copy_tree, sql, with_alias
lazy from dmql.backend.preaggregation import aggregation
lazy from dmql.backend.preaggregation.column_blocks import BlockedFrame

MIN_ROWS = 2_000_000
"""With fewer rows, DuckDB finishes long before Numba would have loaded."""


class ProbeDatabase(TableDatabase, Protocol):
    """The database that evaluates probes and will run the rewritten query."""

    def register_temp_view(self, rows: pa.Table) -> Expression: ...

    def is_in_transaction(self) -> bool: ...


class Preaggregator:
    def __init__(self, frames: Mapping[str, pa.Table], threads: int, check_interrupt: Callable[[], None]) -> None:
        """Keep `frames`, which is the database's live mapping, not a copy."""
        self._frames, self._threads, self._check_interrupt = frames, threads, check_interrupt
        self._blocks: dict[str, BlockedFrame] = {}
        self._rewritten_frames: list[str] = []
        self._revision = -1
        self._large_tables: set[str] | None = None
        self._table: TableCache | None = None
        """Only the table that was grouped last is cached."""
        self._encodings: WeakKeyDictionary[BlockedFrame, aggregation.EncodingCache] = WeakKeyDictionary()

    def invalidate_frame(self, name: str) -> None:
        self._blocks.pop(name, None)

    def pop_rewritten_frames(self) -> list[str]:
        """Return the frame or table name of each query that was rewritten since the last call."""
        names, self._rewritten_frames = self._rewritten_frames, []
        return names

    def match_query(self, query: Expression, database: ProbeDatabase) -> FrameGrouping | None:
        """Return the grouping to preaggregate, in a copy of `query`. No row is read, so the values may yet not fit."""
        if self._revision != database.revision:
            self._revision, self._large_tables, self._table = database.revision, None, None
            self._encodings.clear()
        if not query.find(exp.Group):
            return None
        names = {table.name.lower() for table in query.find_all(exp.Table)}
        sources = {name: columns for name in names if (columns := self._list_large_source_columns(name, database))}
        # A probe can fail where no row does, and that would abort the user's transaction.
        if sources and not database.is_in_transaction():
            with suppress(NotPreaggregableError):
                return find_grouping(copy_tree(query), sources)
        return None

    def _list_large_source_columns(self, name: str, database: ProbeDatabase) -> Sequence[str]:
        """Return the column names of the frame or table `name`, or none if it is too small to preaggregate."""
        if name in self._frames:
            return self._frames[name].column_names if self._frames[name].num_rows >= MIN_ROWS else ()
        # DuckDB's memory limit would not cover the cached columns.
        if not name or name.startswith("dmql_") or database.memory_limit is not None:
            return ()
        if self._large_tables is None:
            query = f"select table_name from duckdb_tables() where {USER_OBJECTS} and estimated_size >= {MIN_ROWS}"
            self._large_tables = {table.lower() for (table,) in database.fetch_rows(query)}
        if name not in self._large_tables:
            return ()
        if not self._table or self._table.name != name:
            try:
                self._table = TableCache(name, database, self._threads, self._check_interrupt)
            except SqlError:  # The table is in a schema that is not searched.
                return ()
        return list(self._table.types)

    def rewrite_query(self, query: Expression, parameters: Parameters | None, database: ProbeDatabase) -> Expression:
        """Return an equivalent query, valid until the statement ends. Often it is `query` itself."""
        if (grouping := self.match_query(query, database)) is None:
            return query

        def evaluate_probes(terms: list[Expression], probes: pa.Table) -> pa.Table:
            template = f"select $terms from $probes order by {INDEX_COLUMN}"
            selected = [with_alias(term, f"dmql_term_{index}") for index, term in enumerate(terms)]
            probe_query = sql(template, terms=selected, probes=database.register_temp_view(probes))
            return database.fetch_table(probe_query, parameters)

        name = grouping.source.name.lower()
        try:
            blocks = self._get_blocks(name, grouping, database)
            encodings = self._encodings.setdefault(blocks, {})
            aggregation.preaggregate_query(grouping, blocks, encodings, evaluate_probes, database.register_temp_view)
        except NotPreaggregableError, SqlError:
            return query
        self._rewritten_frames.append(name)
        return grouping.source.root()

    def _get_blocks(self, name: str, grouping: FrameGrouping, database: ProbeDatabase) -> BlockedFrame:
        if name in self._frames:
            if name not in self._blocks:
                self._blocks[name] = BlockedFrame(self._frames[name], self._threads, self._check_interrupt)
            return self._blocks[name]
        if not self._table or self._table.name != name:
            raise NotPreaggregableError
        return self._table.get_blocks(grouping.column_names, database)
