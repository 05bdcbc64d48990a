"""Records the timezone of each TIMESTAMPTZ column, which DuckDB does not store.

A table's column has it in its comment, which follows the column through renames, rollbacks and reopened workspaces.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from dmql.backend.engine import USER_OBJECTS, to_duckdb_timezone
from dmql.backend.statement_analysis import extract_identifiers
from dmql.common.sql import to_identifier, to_literal, to_sql, to_table_ref

type TableTimezones = dict[str, dict[str, str]]
"""Timezones in Arrow's notation, by lowercase table name and then by lowercase column name."""

_COMMENT_TAG = re.compile(r"\[timezone: (\S+)\]$")
_DUPLICATE_SUFFIX = re.compile(r"(.+)[_:](\d+)")
_COLUMNS_QUERY = (
    "select database_name, schema_name, table_name, column_name, table_oid, comment from duckdb_columns() "
    f"where {USER_OBJECTS} and starts_with(data_type, 'TIMESTAMP WITH TIME ZONE') "
    f"and table_oid in (select table_oid from duckdb_tables() where {USER_OBJECTS}) order by table_oid, column_index"
)
_TABLES_QUERY = (
    "select lower(table_name), 'table' from duckdb_tables() "
    f"where {USER_OBJECTS} and contains(sql, 'TIMESTAMP WITH TIME ZONE')"
)
_RELATIONS_QUERY = (
    f"{_TABLES_QUERY} union all select lower(view_name), if(contains(sql, 'python_arrow_scan'), 'frame', 'view') "
    f"from duckdb_views() where {USER_OBJECTS}"
)


class _Connection(Protocol):
    def fetch_rows(self, query: str) -> list[tuple[Any, ...]]: ...

    def execute(self, statement: str) -> None: ...


class _StoredColumn(NamedTuple):
    database: str
    schema: str
    table: str
    name: str
    table_oid: int
    comment: str | None

    @property
    def timezone(self) -> str | None:
        return match[1] if (match := _COMMENT_TAG.search(self.comment or "")) else None

    @property
    def table_sql(self) -> str:
        return to_sql(to_table_ref(self.database, self.schema, self.table))


@dataclass(frozen=True)
class StatementTimezones:
    """The timezones of one statement."""

    session_timezone: str | None = None
    """The timezone of its calendar operations; None for the machine's."""
    by_column: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """If it reads several timezones, those of the columns that have each lowercase name, in column order."""

    def resolve_columns(self, names: Iterable[str]) -> Iterator[str | None]:
        """Yield the timezone of each output column in `names`, such as `at`, a duplicate `at_1`, or `min(at)`."""
        occurrences = Counter[str]()
        for name in map(str.lower, names):
            timezones, index = self.by_column.get(name), occurrences[name]
            occurrences[name] += 1
            if not timezones and (match := _DUPLICATE_SUFFIX.fullmatch(name)):
                timezones, index = self.by_column.get(match[1]), int(match[2])
            if not timezones and "(" in name:
                timezones = [tz for word in sorted(extract_identifiers(name)) for tz in self.by_column.get(word, ())]
            yield timezones[min(index, len(timezones) - 1)] if timezones else self.session_timezone


class TimezoneRegistry:
    """The timezones of a database's columns, and of its current statement."""

    def __init__(self, connection: _Connection) -> None:
        self._connection = connection
        self._relations: set[tuple[str, str]] | None = None
        self._stored: TableTimezones | None = None
        self.is_used: bool | None = False
        """Whether any column may have a timezone. None after `attach`, until `check_used` runs."""
        self.is_explicit = False
        """Whether the user has run `set timezone`."""
        self.frames: TableTimezones = {}
        self.remote_tables: TableTimezones = {}
        self.files: list[dict[str, str]] = []
        """The timezones of each file that the current statement has read."""
        self.current = StatementTimezones()
        self.on_declaration: Callable[[], None] | None = None
        """Selects `current` again, after a file or a remote table has declared its timezones."""

    def check_used(self) -> bool:
        if self.is_used is None:
            self.is_used = bool(self._connection.fetch_rows(_TABLES_QUERY))
        return self.is_used

    def has_view(self, names: set[str]) -> bool:
        return any(kind == "view" and name in names for name, kind in self._list_relations())

    def find_tables(self, names: set[str]) -> TableTimezones:
        """Return the timezones of the tables in `names`, with "" for a column that has none recorded."""
        relations = self._list_relations()
        if self._stored is None and any((name, "table") in relations for name in names):
            stored: TableTimezones = {}
            # A table in `main` takes precedence over a side table of the same name.
            for column in sorted(self._list_columns(), key=lambda column: column.schema == "main"):
                stored.setdefault(column.table.lower(), {})[column.name.lower()] = column.timezone or ""
            self._stored = stored
        frames = {name: columns for name, columns in self.frames.items() if (name, "frame") in relations}
        tables = self.remote_tables | (self._stored or {}) | frames
        return {name: columns for name, columns in tables.items() if name in names}

    def invalidate_cache(self) -> None:
        self._relations = self._stored = None

    def _list_relations(self) -> set[tuple[str, str]]:
        """Return the name and kind of each view, frame, and table that has a TIMESTAMPTZ column."""
        if self._relations is None:
            self._relations = set(self._connection.fetch_rows(_RELATIONS_QUERY))
        return self._relations

    def find_other_timezone(self, name: str) -> str | None:
        """Return the timezone of the column `name`, in DuckDB's notation, if it is not the session's."""
        (timezone,) = self.current.resolve_columns([name])
        is_other = timezone != self.current.session_timezone and not self.is_explicit
        return to_duckdb_timezone(timezone) if timezone and is_other else None

    def label_columns(self, rows: pa.Table) -> pa.Table:
        """Give each timestamp column of `rows` its own timezone, where DuckDB gave all the session's."""
        if self.current.by_column and not self.is_explicit:
            for index, timezone in enumerate(self.current.resolve_columns(rows.column_names)):
                name, dtype = rows.field(index).name, rows.field(index).type
                if pa.types.is_timestamp(dtype) and dtype.tz and timezone:
                    rows = rows.set_column(index, name, rows[index].cast(pa.timestamp(dtype.unit, timezone)))
        return rows

    @contextmanager
    def track_columns(self, targets: set[str]) -> Iterator[None]:
        """Record the timezones of the columns that the block creates or first fills in the tables `targets`."""
        before = self._list_columns()
        previous = {(column.table_oid, column.name): column.timezone for column in before}
        for column in before:
            is_candidate = not column.timezone and column.table.lower() in targets
            if is_candidate and not self._connection.fetch_rows(f"select 1 from {column.table_sql} limit 1"):
                del previous[column.table_oid, column.name]
        yield
        for column in self._list_columns():
            if not column.timezone:
                # `comment on column` replaces the tag, so restore it.
                (inherited,) = self.current.resolve_columns([column.name])
                if timezone := previous.get((column.table_oid, column.name), inherited):
                    comment = to_sql(to_literal(f"{column.comment or ''} [timezone: {timezone}]".lstrip()))
                    path = f"{column.table_sql}.{to_sql(to_identifier(column.name))}"
                    self._connection.execute(f"comment on column {path} is {comment}")

    def _list_columns(self) -> list[_StoredColumn]:
        return [_StoredColumn(*row) for row in self._connection.fetch_rows(_COLUMNS_QUERY)]


def get_column_timezones(schema: pa.Schema) -> dict[str, str]:
    """Return the timezone of each timestamp column, or list of timestamps, that has one."""
    timezones = {column.name: getattr(getattr(column.type, "value_type", column.type), "tz", None) for column in schema}
    return {name.lower(): normalize_timezone(timezone) for name, timezone in timezones.items() if timezone}


def normalize_timezone(timezone: str) -> str:
    return "UTC" if timezone in ("+00:00", "Etc/UTC") else timezone
