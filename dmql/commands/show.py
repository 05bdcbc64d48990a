"""Implements `show` and `describe`, which list a connection's tables, definitions and results."""

from collections.abc import Callable, Sequence
from datetime import UTC

import pyarrow as pa

from dmql.backend.error_translation import locate_sql_errors
from dmql.catalog import relationships
from dmql.catalog.catalog import Definition
from dmql.catalog.cubes import Cube
from dmql.catalog.hierarchies import Hierarchy
from dmql.catalog.preparation import PreparedView
from dmql.catalog.results import SavedResult, get_saved_result
from dmql.catalog.tables import SavedTable
from dmql.catalog.workspace import is_workspace
from dmql.commands.session_state import SessionState
from dmql.common.arrays import to_string_array
from dmql.common.result_table import ResultTable
from dmql.common.sql import quote_identifier, sql, to_table_ref
from dmql.common.text import format_count
from dmql.context import Context
from dmql.parser import nodes
lazy from dmql.commands.cubes import describe_cube
lazy from dmql.commands.hierarchies import describe_hierarchy, find_described_hierarchy
lazy from dmql.logical.scan_builder import build_scan
lazy from dmql.statistics.column_profiles import profile_raw_columns


def run_show(statement: nodes.Show, context: Context, session: SessionState) -> ResultTable:
    list_objects, kinds = _SUBJECTS[statement.subject]
    result = list_objects(context)
    return _add_provenance(result, kinds, context) if is_workspace(context.catalog) else result


def _add_provenance(result: ResultTable, kinds: Sequence[type[Definition]], context: Context) -> ResultTable:
    """Add each object's local creation time and statement. Both are NULL for dataframes and built-ins."""
    by_name = {name: entry for kind in kinds for name, entry in context.catalog.read_provenance(kind).items()}
    entries = [by_name.get(name.lower()) for name in result.data["name"].to_pylist()]
    times = [entry and entry.created.replace(tzinfo=UTC).astimezone().replace(tzinfo=None) for entry in entries]
    statements = to_string_array([entry and entry.statement for entry in entries])
    rows = result.data.append_column("created", pa.array(times, pa.timestamp("s")))
    return ResultTable(rows.append_column("statement", statements))


def _list_tables(context: Context) -> ResultTable:
    database, catalog = context.database, context.catalog
    results = {result.name.lower() for result in catalog.list_definitions(SavedResult)}
    connected = database.federation.refresh_tables() if database.federation else []
    rows = []
    for stored in database.list_tables():
        is_local = stored.database in (database.name, "temp")
        if is_local and stored.schema.lower() in results:
            continue
        path = [] if is_local or stored.database == catalog.current_database else [stored.database]
        path += [] if stored.schema == "main" else [stored.schema]
        kind = "view" if stored.is_view and stored.database.lower() not in connected else "table"
        if stored.database == "temp":
            kind = "temporary"
        elif is_local and not path:
            kind = "result" if stored.name.lower() in results else kind
            kind = "prepared view" if catalog.find_definition(PreparedView, stored.name) else kind
        rows.append((".".join([*path, stored.name]), kind, stored.column_count))
    if not rows:
        context.add_note("there are no tables yet: `load 'file.csv' as name` adds one; `use database demo` has samples")
    return build_table(sorted(rows), name=pa.string(), kind=pa.string(), columns=pa.int64())


def _list_hierarchies(context: Context) -> ResultTable:
    hierarchies = context.catalog.list_definitions(Hierarchy)
    rows = [(hierarchy.name, hierarchy.attribute, " < ".join(hierarchy.level_names)) for hierarchy in hierarchies]
    return build_table(rows, name=pa.string(), attribute=pa.string(), levels=pa.string())


def _list_results(context: Context) -> ResultTable:
    results = context.catalog.list_definitions(SavedResult)
    rows = [(result.name, result.task, result.row_count, list(result.side_tables)) for result in results]
    return build_table(rows, name=pa.string(), kind=pa.string(), rows=pa.int64(), side_tables=pa.list_(pa.string()))


def _list_cubes(context: Context) -> ResultTable:
    rows = [
        (cube.name, list(cube.dimensions), [measure.name for measure in cube.measures], " ".join(cube.source.split()))
        for cube in context.catalog.list_definitions(Cube)
    ]
    names = pa.list_(pa.string())
    return build_table(rows, name=pa.string(), dimensions=names, measures=names, source=pa.string())


def _list_relationships(context: Context) -> ResultTable:
    catalog = context.catalog
    origins = dict.fromkeys(relationships.list_declared_keys(catalog, relationships.TableResolver(catalog)), "source")
    origins |= dict.fromkeys(relationships.list_defined_keys(catalog), "defined")
    if not origins:
        context.add_note("no source declares a foreign key; `define relationship A (X) references B (Y)` adds one")
    rows = [(relationships.format_foreign_key(key), origin) for key, origin in sorted(origins.items())]
    return build_table(rows, name=pa.string(), origin=pa.string())


_SUBJECTS: dict[str, tuple[Callable[[Context], ResultTable], Sequence[type[Definition]]]] = {
    "tables": (_list_tables, (SavedTable, PreparedView, SavedResult)),
    "hierarchies": (_list_hierarchies, (Hierarchy,)),
    "cubes": (_list_cubes, (Cube,)),
    "relationships": (_list_relationships, (relationships.Relationship,)),
    "results": (_list_results, (SavedResult,)),
}


def build_table(records: Sequence[Sequence[object]], /, **types: pa.DataType) -> ResultTable:
    columns = [pa.array([record[index] for record in records], dtype) for index, dtype in enumerate(types.values())]
    return ResultTable(pa.table(columns, list(types)))


def run_describe(statement: nodes.Describe, context: Context, session: SessionState) -> ResultTable:
    if hierarchy := find_described_hierarchy(statement, context):
        return describe_hierarchy(hierarchy, context)
    if (parts := describe_cube(statement, context)) is not None:
        return build_table(parts, name=pa.string(), role=pa.string(), definition=pa.string())
    name, span = ".".join(statement.table.path), statement.table.span
    if statement.kind in ("model", "result"):
        get_saved_result(context.catalog, statement.kind, name, span)
    with locate_sql_errors(span):
        rows = build_scan(sql("select * from $table", table=to_table_ref(*statement.table.path[-3:])), "", context)
    profiles = profile_raw_columns(rows, context)
    context.add_note(format_count(profiles[0].row_count, "row"))
    _add_provenance_notes(name, context)
    records = []
    for column, profile in zip(rows.columns, profiles, strict=True):
        counts = profile.row_count - profile.non_null_count, profile.distinct_count
        records.append((column.name, column.type.name, *counts, profile.minimum, profile.maximum))
    text, integer = pa.string(), pa.int64()
    return build_table(records, column=text, type=text, missing=integer, distinct=integer, min=text, max=text)


def _add_provenance_notes(name: str, context: Context) -> None:
    for kind in (PreparedView, SavedResult):
        if context.catalog.find_definition(kind, name):
            statement = context.catalog.read_provenance(kind)[name.lower()].statement
            context.add_note(f"created by: {' '.join(statement.split())}")
    if (saved := context.catalog.find_definition(SavedResult, name)) and saved.side_tables:
        paths = (f"{quote_identifier(saved.name)}.{side_table}" for side_table in saved.side_tables)
        context.add_note(f"side tables: {', '.join(paths)}")
