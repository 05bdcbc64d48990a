"""Wraps the embedded DuckDB database, which runs the final stage of every query."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any
from weakref import proxy

import duckdb
import pyarrow as pa
from sqlglot import exp

from dmql.backend import statement_analysis
from dmql.backend.columns import Column
from dmql.backend.dataframes import try_project_frame
from dmql.backend.engine import MEMORY, USER_OBJECTS, Engine, to_duckdb_timezone
from dmql.backend.engine import Parameters as Parameters
from dmql.backend.error_translation import translate_errors
from dmql.backend.preaggregation.rewriter import Preaggregator
from dmql.backend.remote_pushdown import RemotePushdown
from dmql.backend.timezones import TimezoneRegistry, get_column_timezones, normalize_timezone
from dmql.common.arrow_types import cast_wide_integers_to_text
from dmql.common.sql import Expression, sql, to_identifier, to_literal, to_sql, to_table_ref

INTERNAL_PREFIX = "dmql_"
"""Prefixes the name of every table and schema that is hidden from users."""
SCRATCH_PREFIX = f"{INTERNAL_PREFIX}scratch_"

_SANDBOX_SPILL_LIMIT = "4GB"
_MAX_SMALL_LIMIT = 20_000
_TIMEZONE_QUERY = "select current_setting('timezone')"
_COLUMN_WRITE = re.compile(r"\s*(create|alter|comment|insert|merge|copy)\s", re.IGNORECASE)


@dataclass(frozen=True)
class StoredTable:
    database: str
    schema: str
    name: str
    is_view: bool
    column_count: int
    comment: str | None


class Database:
    """A DuckDB connection. A query is a sqlglot tree, or SQL text from dmql or from the user.

    Two rewrites apply before DuckDB runs a query: preaggregation, then remote pushdown. `explain` names both.
    """

    def __init__(self, *, threads: int, memory_limit: int | None = None) -> None:
        self.memory_limit = memory_limit
        self.is_locked = False
        self._engine = Engine(threads, memory_limit)
        self._connection = self._engine.session
        self._temp_ids = count(1)
        self._temp_tables: list[str] = []
        self._temp_views: list[str] = []
        self._frames: dict[str, pa.Table] = {}
        """The registered frames that no statement can have dropped or replaced since registration."""
        self._may_be_in_transaction = False
        self.preaggregator = Preaggregator(self._frames, threads, self._engine.check_interrupt)
        self.federation: RemotePushdown | None = None
        self.search_database: str | None = None
        """The attached database whose tables resolve by unqualified name."""
        self.revision = 0
        """Incremented whenever a table, a definition or a setting may have changed."""
        self.name = MEMORY
        # A reference cycle would keep an unreferenced connection's workspace locked.
        self.timezones = TimezoneRegistry(proxy(self))
        self.timezone: str | None = None
        """The session timezone that dmql selected, in Arrow's notation; None for the machine's or the user's."""

    def close(self) -> None:
        if self.federation:
            self.federation.close()
        self._engine.close()
        self._invalidate_frames(list(self._frames))

    def enable_sandbox(self) -> None:
        """Permanently disable file access, other databases and configuration changes."""
        self.execute(f"set max_temp_directory_size = '{_SANDBOX_SPILL_LIMIT}'")
        self.execute("set allowed_configs = ['TimeZone']")
        self.execute("set enable_external_access = false; set lock_configuration = true")
        self.is_locked = True

    # Timezones

    def set_timezone(self, timezone: str | None) -> None:
        """Set the session timezone; `timezone` is in Arrow's notation, or None for the machine's."""
        if timezone != self.timezone:
            name = to_sql(to_literal(to_duckdb_timezone(timezone or self.machine_timezone)))
            with translate_errors():
                self._connection.execute(f"set session timezone = {name}")
            self.timezone = timezone
            self.revision += 1

    def get_session_timezone(self) -> str:
        return str(self.fetch_row(_TIMEZONE_QUERY)[0])

    @cached_property
    def machine_timezone(self) -> str:
        with translate_errors(), self._connection.cursor() as cursor:
            return normalize_timezone(cursor.execute(_TIMEZONE_QUERY).fetchall()[0][0])

    def declare_timezones(self, table: str | None, timezones: Mapping[str, str]) -> None:
        """Declare `timezones`, by column, for the remote `table`, or if it is None for a file of this statement."""
        registry = self.timezones
        timezones = {name.lower(): normalize_timezone(timezone) for name, timezone in timezones.items()}
        if table is not None:
            if registry.remote_tables.get(table.lower(), {}) == timezones:
                return
            registry.remote_tables[table.lower()] = timezones
        elif timezones:
            registry.files.append(timezones)
        if timezones:
            registry.is_used = True
            if registry.on_declaration:
                registry.on_declaration()

    @contextmanager
    def track_timezones(self, text: str) -> Iterator[None]:
        """Record the timezones of the columns that the statement `text` writes in the block, atomically with them."""
        if not self.timezones.current.session_timezone or not _COLUMN_WRITE.match(text):
            yield
            return
        if self.federation and not self.is_in_transaction():
            self.federation.refresh_stubs(text)
        with self.begin_transaction(), self.timezones.track_columns(statement_analysis.find_write_targets(text)):
            yield

    # Queries

    def fetch_table(self, query: Expression | str, parameters: Parameters | None = None) -> pa.Table:
        """Return the result of `query`, or a table with no columns if the statement has no result."""
        is_small = isinstance(query, exp.Query) and _expects_few_rows(query)
        with self._prepare_query(query, parameters) as text:
            rows = self._engine.fetch_table(text, parameters or {}, is_small=is_small)
        return self.timezones.label_columns(rows)

    def execute(self, statement: Expression | str, parameters: Parameters | None = None) -> None:
        """Execute `statement` for its side effects and discard the result."""
        with self._prepare_query(statement, parameters) as text:
            self._engine.execute(text, parameters or {})

    def has_frame(self, name: str) -> bool:
        return name.lower() in self._frames

    def project_frame(self, query: Expression) -> pa.Table | None:
        """Return the result without a copy if `query` only projects a registered frame; otherwise None."""
        rows = try_project_frame(query, self._frames)
        self._engine.check_memory_limit(0 if rows is None else rows.nbytes)
        return rows

    def fetch_rows(self, query: Expression | str, parameters: Parameters | None = None) -> list[tuple[Any, ...]]:
        """Return a small result as Python tuples."""
        with self._prepare_query(query, parameters) as text:
            return self._engine.fetch_rows(text, parameters or {})

    def fetch_row(self, query: Expression | str, parameters: Parameters | None = None) -> tuple[Any, ...]:
        return self.fetch_rows(query, parameters)[0]

    def describe_columns(self, query: Expression, parameters: Parameters | None = None) -> tuple[Column, ...]:
        """Return the result columns of `query` without executing it."""
        text = to_sql(query)
        if self.federation:
            text = self.federation.rewrite_statement(f"describe {text}", parameters or {}).removeprefix("describe ")
        with translate_errors(text):
            return self._engine.describe_columns(text, parameters or {})

    def is_remote(self, query: Expression) -> bool:
        """Return whether `query` reads a connected database other than a DuckDB file."""
        return self.federation is not None and self.federation.has_remote_table(query)

    def can_use_collation(self, query: Expression) -> bool:
        """Return whether different strings may compare equal in `query`; a list would lose or spread that."""
        template = f"select sql from duckdb_{{}}() where {USER_OBJECTS}"
        definitions = " union all ".join(map(template.format, ("tables", "views")))
        has_collation = "bool_or(sql ilike '%collate%') or current_setting('default_collation') <> ''"
        return bool(query.find(exp.Collate) or self.fetch_row(f"select {has_collation} from ({definitions})")[0])

    def parse_statement_type(self, text: str) -> str:
        """Return `SELECT`, `INSERT` and so on. Raise `SqlError` if DuckDB cannot parse `text`."""
        return self.parse_statement_types(text)[0]

    def parse_statement_types(self, text: str) -> list[str]:
        with translate_errors(text):
            return [statement.type.name for statement in self._connection.extract_statements(text)]

    @cached_property
    def table_functions(self) -> frozenset[str]:
        query = "select function_name from duckdb_functions() where function_type in ('table', 'table_macro')"
        return frozenset(name for (name,) in self.fetch_rows(query))

    @cached_property
    def system_views(self) -> frozenset[str]:
        query = "select view_name from duckdb_views() where internal and schema_name <> 'information_schema'"
        names = (name for (name,) in self.fetch_rows(query))
        return frozenset({"information_schema", f"{INTERNAL_PREFIX}catalog", *names})

    @contextmanager
    def _prepare_query(self, query: Expression | str, parameters: Parameters | None) -> Iterator[str]:
        """Yield the SQL text for DuckDB to execute, after applying the rewrites to `query`."""
        self.check_interrupt()
        if isinstance(query, exp.Query):
            query = self.preaggregator.rewrite_query(query, parameters, self)
        text = original = query if isinstance(query, str) else to_sql(query, inlines_scans=not self.federation)
        if not isinstance(query, exp.Query) and not statement_analysis.is_read_only(text):
            self._record_change(text)
        if self.federation:
            text = self.federation.rewrite_statement(text, parameters or {})
        with translate_errors(text if text is original else ""):
            yield text

    def _record_change(self, text: str) -> None:
        self.revision += 1
        self.timezones.invalidate_cache()
        is_simple = statement_analysis.is_simple_write(text)
        self._may_be_in_transaction |= not is_simple
        if not is_simple and text not in ("begin", "commit"):
            if command := statement_analysis.parse_timezone_command(text):
                self.timezone, self.timezones.is_explicit, self.timezones.is_used = None, command == "set", True
            elif text.lstrip().lower().startswith("attach"):
                self.timezones.is_used = self.timezones.is_used or None
            self._invalidate_frames(list(self._frames))
        elif self._frames:
            targets = statement_analysis.find_write_targets(text)
            # DuckDB and the lexer may disagree on where an unusual name ends.
            self._invalidate_frames([name for name in self._frames if name in targets or not name.isidentifier()])

    def _invalidate_frames(self, names: list[str]) -> None:
        for name in names:
            self._frames.pop(name, None)
            self.preaggregator.invalidate_frame(name)

    # Tables

    def list_tables(self) -> list[StoredTable]:
        """Return every table and view that is visible to users."""
        template = "select database_name, schema_name, {0}_name, {1}, column_count, comment from duckdb_{0}s()"
        tables_query, views_query = template.format("table", "false"), template.format("view", "true")
        query = f"{tables_query} where {USER_OBJECTS} union all {views_query} where {USER_OBJECTS}"
        tables = [StoredTable(*row) for row in sorted(self.fetch_rows(query))]
        return [stored for stored in tables if not _is_internal(stored.schema) and not _is_internal(stored.name)]

    def find_local_table(self, name: str) -> StoredTable | None:
        """Return the table, view or frame called `name`, ignoring attached databases."""
        local = (table for table in self.list_tables() if table.database in (self.name, "temp"))
        return next((table for table in local if table.schema == "main" and table.name.lower() == name.lower()), None)

    def store_table(self, path: tuple[str, ...], rows: Expression | pa.Table, comment: str | None = None) -> None:
        """Create or replace the table at `path`."""
        query = sql("select * from $rows", rows=self.register_temp_view(rows)) if isinstance(rows, pa.Table) else rows
        text = f"create or replace table {to_sql(to_table_ref(*path))} as {to_sql(query)}"
        with self.track_timezones(text):
            self.execute(text)
        if comment:
            self.execute(f"comment on table {to_sql(to_table_ref(*path))} is {to_sql(to_literal(comment))}")

    def drop_table(self, stored: StoredTable) -> None:
        path = to_sql(to_table_ref(stored.database, stored.schema, stored.name))
        self.execute(f"drop {'view' if stored.is_view else 'table'} {path}")

    def create_schema(self, name: str) -> None:
        self.execute(f"create schema if not exists {to_sql(to_table_ref(self.name, name))}")

    def drop_schema(self, name: str) -> None:
        self.execute(f"drop schema if exists {to_sql(to_table_ref(self.name, name))} cascade")

    def register_frame(self, name: str, rows: pa.Table) -> None:
        """Expose `rows` to SQL as `name` without copying them."""
        self.revision += not _is_internal(name)
        rows = cast_wide_integers_to_text(rows)
        with translate_errors():
            self._connection.register(name, rows)
        if not _is_internal(name):
            self._invalidate_frames([name.lower()])
            self.timezones.invalidate_cache()
            self.timezones.frames[name.lower()] = timezones = get_column_timezones(rows.schema)
            self.timezones.is_used = bool(timezones) or self.timezones.is_used
            # A rollback would also drop the frame.
            if not self.is_in_transaction():
                self._frames[name.lower()] = rows

    def register_temp_view(self, rows: pa.Table) -> Expression:
        """Register `rows` until the statement ends and return a table reference to them."""
        self._temp_views.append(name := self._generate_temp_name())
        self.register_frame(name, rows)
        return to_table_ref(name)

    def create_temp_table(self, query: Expression, parameters: Parameters | None = None) -> Expression:
        """Materialize `query` until the statement ends, in a table that can spill to disk."""
        self._temp_tables.append(name := self._generate_temp_name())
        self.execute(f"create temp table {name} as {to_sql(query)}", parameters)
        return to_table_ref(name)

    def append_rows(self, temp_table: Expression, rows: pa.Table) -> None:
        """Append `rows` to `temp_table`, cast to its column types."""
        self.register_frame(name := self._generate_temp_name(), rows)
        try:
            self.execute(f"insert into {to_sql(temp_table)} select * from {name}")
        finally:
            with suppress(duckdb.Error):
                self._connection.unregister(name)

    def delete_rows(self, temp_table: Expression, condition: Expression) -> int:
        """Delete the rows of `temp_table` that match `condition` and return their count."""
        count_query = sql("select count(*) from $rows where $condition", rows=temp_table, condition=condition)
        (row_count,) = self.fetch_row(count_query)
        if row_count:
            self.execute(f"delete from {to_sql(temp_table)} where {to_sql(condition)}")
        return int(row_count)

    def _generate_temp_name(self) -> str:
        return f"{SCRATCH_PREFIX}{next(self._temp_ids)}"

    # Databases

    def list_databases(self) -> list[str]:
        return [name for (name,) in self.fetch_rows("select database_name from duckdb_databases() where not internal")]

    def attach_memory(self, name: str) -> None:
        self.execute(f"attach ':memory:' as {to_sql(to_identifier(name))}")

    def attach_file(self, name: str, path: Path) -> None:
        location = to_sql(to_literal(str(path)))
        self.execute(f"attach {location} as {to_sql(to_identifier(name))} (type duckdb, read_only)")

    def detach_database(self, name: str) -> None:
        """Detach `name`, even after an interrupt, so that a partially attached database can be cleaned up."""
        self.timezones.invalidate_cache()
        with translate_errors():
            self._connection.execute(f"detach database if exists {to_sql(to_identifier(name))}")

    def switch_database(self, name: str) -> None:
        """Store tables in the attached database `name` instead of the empty in-memory one."""
        self.execute(f"use {to_sql(to_identifier(name))}")
        self.detach_database(self.name)
        self.name = name

    def set_search_path(self, name: str) -> None:
        """Resolve unqualified names in database `name` too. Local tables take precedence; new ones are local."""
        path = ",".join(to_sql(to_table_ref(database, "main")) for database in dict.fromkeys([self.name, name]))
        self.execute(sql("set search_path = $path", path=path))
        self.search_database = name

    # Statements

    @contextmanager
    def enter_statement(self) -> Iterator[None]:
        """Scope one statement: its temporary tables and views are dropped on exit."""
        self._engine.is_interrupted = False
        self.preaggregator.pop_rewritten_frames()
        try:
            yield
        finally:
            if self.federation:
                self.federation.finish_statement()
            # Nothing can be dropped inside the user's aborted transaction; its rollback cleans up instead.
            with suppress(duckdb.Error):
                while self._temp_views:
                    self._connection.unregister(self._temp_views.pop())
                while self._temp_tables:
                    self._connection.execute(f"drop table if exists {self._temp_tables.pop()}")

    @contextmanager
    def begin_transaction(self) -> Iterator[None]:
        """Apply the enclosed changes atomically, or join the user's transaction if one is open."""
        if self.is_in_transaction():
            yield
            return
        self.execute("begin")
        try:
            yield
            self.execute("commit")
            self._may_be_in_transaction = False
        except BaseException:
            self.timezones.invalidate_cache()
            with suppress(duckdb.Error):
                self._connection.rollback()
            raise

    def is_in_transaction(self) -> bool:
        if self._may_be_in_transaction:
            # In autocommit mode, each query gets a new transaction ID.
            query = "select txid_current()"
            self._may_be_in_transaction = self.fetch_row(query) == self.fetch_row(query)
        return self._may_be_in_transaction

    def check_interrupt(self) -> None:
        """Raise if the statement was interrupted. Long-running work calls this between queries."""
        self._engine.check_interrupt()

    def interrupt(self) -> None:
        """Cancel the running query and reject others until the next statement. This is thread-safe."""
        self._engine.is_interrupted = True
        self._connection.interrupt()
        if self.federation:
            self.federation.cancel_queries()


def _expects_few_rows(query: exp.Query) -> bool:
    limit = query.args.get("limit")
    if isinstance(limit, exp.Limit) and limit.expression.is_int and limit.expression.to_py() <= _MAX_SMALL_LIMIT:
        return True
    is_total = isinstance(query, exp.Select) and any(isinstance(item.unalias(), exp.AggFunc) for item in query.selects)
    return is_total or query.find(exp.Group) is not None


def _is_internal(name: str) -> bool:
    return name.startswith((SCRATCH_PREFIX, f"{INTERNAL_PREFIX}catalog"))
