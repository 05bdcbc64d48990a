"""Implements `define relationship` and `drop relationship`."""

from collections.abc import Sequence

from dmql.backend.error_translation import locate_sql_errors
from dmql.backend.foreign_keys import ForeignKey, TablePath
from dmql.catalog.relationships import (
    Relationship,
    TableResolver,
    fold_path,
    format_columns,
    format_foreign_key,
)
from dmql.commands.session_state import SessionState
from dmql.common.result_table import ResultTable
from dmql.common.sql import add_group_by, make_and, sql, to_table_ref
from dmql.context import Context
from dmql.errors import Error, make_name_error
from dmql.logical.relations import Attribute, find_attribute
from dmql.logical.scan_builder import build_scan
from dmql.parser import nodes


def define_relationship(statement: nodes.DefineRelationship, context: Context, session: SessionState) -> ResultTable:
    resolver = TableResolver(context.catalog)
    table, columns = _bind_key(statement.key, resolver, context)
    referenced_table, referenced = _bind_key(statement.referenced, resolver, context)
    if len(columns) != len(referenced):
        message = f"the keys have different numbers of columns: {len(columns)} and {len(referenced)}"
        raise Error(message, statement.referenced.table.span)
    for column, other in zip(columns, referenced, strict=True):
        if (column.type.is_number, column.type.is_date) != (other.type.is_number, other.type.is_date):
            message = f"{column.name} is {column.type.name}, so it cannot reference {other.name}, a {other.type.name}"
            raise Error(message, statement.key.table.span, "convert one of them with `cast` in a view")
    _check_unique_key(referenced_table, referenced, statement.referenced.table, context)
    key = ForeignKey(table, tuple(map(str, columns)), referenced_table, tuple(map(str, referenced)))
    context.catalog.save_definition(Relationship(format_foreign_key(key), *key), statement.span.text)
    if table == referenced_table:
        context.add_note("`across tables` does not follow a relationship of a table with itself")
    return ResultTable()


def _bind_key(key: nodes.TableKey, resolver: TableResolver, context: Context) -> tuple[TablePath, list[Attribute]]:
    if (path := resolver.resolve_path(key.table.path)) is None:
        raise make_name_error("table", ".".join(key.table.path), resolver.list_names(), key.table.span)
    with locate_sql_errors(key.table.span):
        rows = build_scan(sql("select * from $table", table=to_table_ref(*path)), "", context)
    return path, [find_attribute(rows.attributes, name.text, name.span) for name in key.columns]


def _check_unique_key(path: TablePath, columns: Sequence[Attribute], name: nodes.TableName, context: Context) -> None:
    values = [column.sql for column in columns]
    is_complete = make_and(sql("$value is not null", value=value) for value in values)
    template = "select $values, count(*) as dmql_count from $table where $is_complete"
    groups = add_group_by(sql(template, values=values, table=to_table_ref(*path), is_complete=is_complete), len(values))
    (max_count,) = context.fetch_row(sql("select max(dmql_count) from ($groups)", groups=groups))
    if (max_count or 0) > 1:
        message = f"{format_columns(path, list(map(str, columns)))} is not unique: a value has {max_count:,} rows"
        raise Error(message, name.span, "the table with one row for each key goes after `references`")


def drop_relationship(statement: nodes.DropRelationship, context: Context, session: SessionState) -> ResultTable:
    """Drop every defined relationship from the given columns, even if its tables no longer exist."""
    catalog, path = context.catalog, statement.key.table.path
    columns = [name.text for name in statement.key.columns]
    tables = {fold_path(path), fold_path(TableResolver(catalog).resolve_path(path) or path)}
    names = [
        entry.name
        for entry in catalog.list_definitions(Relationship)
        if fold_path(entry.table) in tables and fold_path(entry.columns) == fold_path(columns)
    ]
    if not names:
        hint = "`show relationships` lists them; a foreign key of the source cannot be dropped here"
        raise Error(f"no relationship is defined from {format_columns(path, columns)}", statement.key.table.span, hint)
    with context.database.begin_transaction():
        for name in names:
            catalog.remove_definition(Relationship, name)
    return ResultTable()
