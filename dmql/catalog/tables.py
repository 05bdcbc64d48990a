"""Tracks how each user table or view was created or loaded, whether it has changed, and what views depend on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import ClassVar

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from dmql.backend.database import StoredTable
from dmql.backend.engine import USER_OBJECTS
from dmql.backend.statement_analysis import extract_table_names, find_write_targets
from dmql.catalog.catalog import Catalog, Definition
from dmql.catalog.modifications import TrackedTable, compute_checksum, describe_modification, hash_script
from dmql.catalog.preparation import PreparedView
from dmql.catalog.results import SavedResult, drop_result, prune_dropped_results, rename_result
from dmql.common.sql import Expression
from dmql.errors import Script
from dmql.io.read_options import FileOptions, InferredSchema, ListedColumn


class SavedTable(Definition, frozen=True):
    """DuckDB stores the table or plain view; the catalog stores the statement that created it."""

    KIND: ClassVar[str] = "table"


def store_table(catalog: Catalog, name: str, rows: Expression | pa.Table, statement: str) -> StoredTable | None:
    """Store `rows`, replacing any table, view, frame or result `name`. Return the replaced table."""
    database = catalog.database
    with database.begin_transaction():
        drop_result(catalog, name)
        _remove_table_definitions(catalog, name)
        replaced = None
        # A frame and a table can share a name.
        while stored := database.find_local_table(name):
            database.drop_table(replaced := stored)
        database.store_table((database.name, "main", name), rows)
        catalog.save_definition(SavedTable(name), statement)
    return replaced


@contextmanager
def track_schema_changes(catalog: Catalog, statement: str) -> Iterator[None]:
    """Synchronize the catalog with the DDL that runs inside the block, in the same transaction."""
    with catalog.database.begin_transaction():
        before = _fetch_table_oids(catalog)
        results = catalog.list_definitions(SavedResult)
        targets = find_write_targets(statement) if results else set()
        modified_names = {
            saved.name
            for saved in results
            if saved.name.lower() in targets and describe_modification(catalog.database, saved, None, "created")
        }
        yield
        after = _fetch_table_oids(catalog)
        names_by_oid = {oid: name for name, oid in after.items()}
        for saved in results:
            if (new_name := names_by_oid.get(before.get(saved.name.lower(), -1))) not in (None, saved.name.lower()):
                rename_result(catalog, saved, str(new_name), statement)
        prune_dropped_results(catalog, modified_names)
        prepared = {before.get(view.name.lower()): view for view in catalog.list_definitions(PreparedView)}
        for name in before.keys() | after.keys():
            if before.get(name) != after.get(name):
                _remove_table_definitions(catalog, name)
                if catalog.find_definition(SavedResult, name):
                    continue
                if name in after:
                    renamed = prepared.get(after[name])
                    catalog.save_definition(replace(renamed, name=name) if renamed else SavedTable(name), statement)
                else:
                    catalog.remove_definition(LoadOrigin, name)


def _fetch_table_oids(catalog: Catalog) -> dict[str, int]:
    """Return the OID of each table and view, which changes on replacement but not on `alter`."""
    where = "where database_name = $database and schema_name = 'main' and not internal"
    selects = (f"select lower({kind}_name), {kind}_oid from duckdb_{kind}s() {where}" for kind in ("table", "view"))
    return dict(catalog.database.fetch_rows(" union all ".join(selects), {"database": catalog.database.name}))


def _remove_table_definitions(catalog: Catalog, name: str) -> None:
    for kind in (SavedTable, PreparedView, LoadedTable):
        catalog.remove_definition(kind, name)


def invalidate_prepared_views(catalog: Catalog, changed: set[str]) -> None:
    """Mark as stale the prepared views that may read the tables in `changed` (lowercase names)."""
    for view in catalog.list_definitions(PreparedView):
        if changed and not view.is_stale and changed & collect_dependencies(catalog, extract_table_names(view.source)):
            catalog.update_definition(replace(view, is_stale=True))


def fetch_view_definitions(catalog: Catalog) -> list[tuple[str, str | None]]:
    """Return the lowercase name and the SQL of each view."""
    return catalog.database.fetch_rows(f"select lower(view_name), sql from duckdb_views() where {USER_OBJECTS}")


def collect_dependencies(catalog: Catalog, names: Iterable[str]) -> set[str]:
    """Return `names` and every table that the views among them may read, transitively."""
    views = fetch_view_definitions(catalog)
    visited, frontier = set(), set(names)
    while frontier:
        visited |= frontier
        texts = [text for view, text in views if text and view in frontier]
        frontier = {name for text in texts for name in extract_table_names(text)} - visited
    return visited


class LoadedTable(Definition, frozen=True):
    """Records how a table was loaded, for `load … like`."""

    KIND: ClassVar[str] = "load"
    layout: str | None
    options: FileOptions
    columns: tuple[ListedColumn, ...]
    inferred_schema: InferredSchema = msgspec.field(name="found")


class LoadOrigin(TrackedTable, frozen=True):
    """Records whether reloading a table would lose modifications."""

    KIND: ClassVar[str] = "origin"


@contextmanager
def track_table_writes(catalog: Catalog, text: str, script: Script) -> Iterator[None]:
    """Mark the loaded tables and results that the SQL `text` writes to as modified, in the same transaction."""

    def list_written_tables() -> list[TrackedTable]:
        tables = [*catalog.list_definitions(LoadOrigin), *catalog.list_definitions(SavedResult)] if targets else []
        return [table for table in tables if table.name.lower() in targets]

    # A side table is qualified by the name of its result.
    targets = find_write_targets(text, include_qualifiers=True)
    with catalog.database.begin_transaction() if list_written_tables() else nullcontext():
        yield
        # Listed again, because dropping a table removes its definition.
        for table in list_written_tables():
            catalog.last_writers[table.name.lower()] = script
            marked = replace(table, is_modified=True, script_key=None)
            if table.script_key == hash_script(script) and catalog.database.find_local_table(table.name):
                marked = replace(table, is_modified=True, checksum=compute_checksum(catalog.database, table))
            if marked != table:
                catalog.update_definition(marked)
