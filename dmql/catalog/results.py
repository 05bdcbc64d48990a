"""Stores named results as SQL tables, with their side tables in a schema of the same name."""

from collections.abc import Collection
from dataclasses import replace
from typing import ClassVar

import msgspec
import pyarrow as pa

from dmql.backend.database import Database
from dmql.catalog.catalog import Catalog
from dmql.catalog.modifications import TrackedTable, compute_checksum, describe_modification, hash_script
from dmql.common.result_table import ResultTable
from dmql.common.sql import quote_identifier, sql, to_table_ref
from dmql.errors import Error, Script, Span, make_name_error

_RESULT_COMMENT = "a dmql result"
RESERVED_NAMES = frozenset({"main", "temp", "system", "information_schema", "pg_catalog"})


class SavedResult(TrackedTable, frozen=True):
    KIND: ClassVar[str] = "result"
    task: str
    row_count: int
    side_tables: tuple[str, ...] = msgspec.field(name="sides")
    model: str | None = None
    """This JSON is opaque to everything except the task."""
    formats: tuple[tuple[str, str], ...] = ()
    implication: tuple[str, str] | None = None
    display: str = "table"
    subject: str = ""
    key_count: int | None = None
    title: str = ""
    """These six fields are display settings, as in `ResultTable`."""
    row_source: str | None = None
    """The JSON of `ResultTable.row_source`."""

    def list_table_paths(self, database: Database) -> list[tuple[str, str]]:
        schema = self.name.lower() if self.side_tables else None
        return [
            (table.schema, table.name)
            for table in database.list_tables()
            if table.database == database.name
            and (table.schema.lower() == schema or (table.schema, table.name.lower()) == ("main", self.name.lower()))
        ]


def get_saved_result(catalog: Catalog, kind: str, name: str, span: Span) -> SavedResult:
    """Return the saved result `name`. If `kind` is "model", it must be able to score new rows."""
    candidates = [result for result in catalog.list_definitions(SavedResult) if kind != "model" or result.model]
    if (saved := catalog.find_definition(SavedResult, name)) is None:
        raise make_name_error(kind, name, (result.name for result in candidates), span)
    if saved not in candidates:
        raise Error(f"`{saved.name}` is a result, but not a model", span, "write `result` instead of `model`")
    return saved


def check_result_name(
    catalog: Catalog, name: str, script: Script | None = None, *, can_overwrite: bool = False
) -> None:
    """Raise unless `name` is unused, or is a result that only an earlier execution of `script` has modified.

    `can_overwrite` is whether the statement accepts `with overwrite`, for the hint.
    """
    database = catalog.database
    if saved := catalog.find_definition(SavedResult, name):
        # Only a later execution of the script reapplies its modifications.
        rerun = None if catalog.last_writers.get(name.lower()) is script else script
        if reason := describe_modification(database, saved, rerun, "created"):
            remedy = "add `with overwrite`" if can_overwrite else f"first `drop result {quote_identifier(name)}`"
            raise Error(
                f"the result `{name}` {reason}, so it is not replaced", hint=f"choose another name, or {remedy}"
            )
        return
    tables = database.list_tables()
    search_path = {database.name, "temp", catalog.current_database}
    # Tables in other schemas, such as side tables, do not resolve by unqualified name.
    names = {table.name.lower() for table in tables if table.database in search_path and table.schema == "main"}
    if name.lower() in names:
        raise Error(f"`{name}` is a data table, and a result never replaces one", hint="choose another name")
    schemas = {table.schema.lower() for table in tables}
    if name.lower() in RESERVED_NAMES | schemas | set(map(str.lower, database.list_databases())):
        raise Error(f"`{name}` names a database or a schema", hint="choose another name")


def save_result(
    catalog: Catalog,
    name: str,
    task: str,
    result: ResultTable,
    statement: str,
    script: Script | None = None,
    row_source: str | None = None,
) -> None:
    database = catalog.database
    model = result.model.decode() if result.model else None
    with database.begin_transaction():
        drop_result(catalog, name)
        database.store_table((database.name, "main", name), result.data, comment=_RESULT_COMMENT)
        if result.side_tables:
            database.create_schema(name)
        for side_name, side_table in result.side_tables.items():
            database.store_table((database.name, name, side_name), side_table.data)
        settings = tuple(result.formats.items()), result.implication, result.display, result.subject, result.key_count
        saved = SavedResult(name, task, result.data.num_rows, tuple(result.side_tables), model, *settings, result.title)
        script_key, checksum = hash_script(script) if script else None, compute_checksum(database, saved)
        saved = msgspec.structs.replace(saved, script_key=script_key, checksum=checksum, row_source=row_source)
        catalog.save_definition(saved, statement)


def read_result(catalog: Catalog, saved: SavedResult) -> ResultTable:
    """Return the current rows of `saved`, with its side tables."""
    database = catalog.database

    def fetch_stored_table(schema: str, name: str) -> pa.Table:
        return database.fetch_table(sql("select * from $rows", rows=to_table_ref(database.name, schema, name)))

    data = fetch_stored_table("main", saved.name)
    schema = database.name, saved.name
    existing = {table.name for table in database.list_tables() if (table.database, table.schema) == schema}
    names = [name for name in saved.side_tables if name in existing]
    side_tables = {name: ResultTable(fetch_stored_table(saved.name, name)) for name in names}
    implication = saved.implication if set(saved.implication or ()) <= set(data.column_names) else None
    table = ResultTable(data, side_tables=side_tables, formats=dict(saved.formats), implication=implication)
    return replace(table, subject=saved.subject, key_count=saved.key_count, title=saved.title)


def drop_result(catalog: Catalog, name: str) -> None:
    """Drop the result `name` and its tables, if it exists."""
    if (saved := catalog.find_definition(SavedResult, name)) is None:
        return
    if stored := catalog.database.find_local_table(name):
        catalog.database.drop_table(stored)
    if saved.side_tables:
        catalog.database.drop_schema(name)
    catalog.remove_definition(SavedResult, name)


def rename_result(catalog: Catalog, saved: SavedResult, name: str, statement: str) -> None:
    """Move the definition and side tables of `saved` to `name`, to which SQL has renamed its table."""
    database = catalog.database
    catalog.remove_definition(SavedResult, saved.name)
    if saved.side_tables:
        schemas = {table.schema.lower() for table in database.list_tables()}
        if name in RESERVED_NAMES | schemas | set(map(str.lower, database.list_databases())):
            return  # The schema name is unavailable, so the tables become user data where they are.
        database.create_schema(name)
        for schema, table in saved.list_table_paths(database):
            rows = sql("select * from $rows", rows=to_table_ref(database.name, schema, table))
            database.store_table((database.name, name, table), rows)
        database.drop_schema(saved.name)
    catalog.save_definition(msgspec.structs.replace(saved, name=name, is_modified=True, script_key=None), statement)


def prune_dropped_results(catalog: Catalog, modified_names: Collection[str]) -> None:
    """Unregister results whose table SQL dropped or replaced; a table of that name is now user data.

    The side tables remain if the schema has a user's table, or if a result in `modified_names` was replaced.
    """
    for saved in catalog.list_definitions(SavedResult):
        stored = catalog.database.find_local_table(saved.name)
        if stored is None or stored.comment != _RESULT_COMMENT:
            tables = {name for schema, name in saved.list_table_paths(catalog.database) if schema != "main"}
            has_user_data = tables.difference(saved.side_tables) or (stored and saved.name in modified_names)
            if saved.side_tables and not has_user_data:
                catalog.database.drop_schema(saved.name)
            catalog.remove_definition(SavedResult, saved.name)
