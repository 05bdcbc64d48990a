"""Implements `define cube` and `define dimension`, and describes cubes and dimensions."""

from collections.abc import Sequence

import msgspec

from dmql.backend.error_translation import SqlError, locate_sql_errors
from dmql.binder.cubes import bind_cube, bind_cube_schema, bind_star_schema, build_unknown_dimension_error
from dmql.binder.expressions import bind_measure
from dmql.binder.sql_parser import format_fragment
from dmql.binder.tables import is_table
from dmql.catalog.cubes import Cube, DimensionTable, Measure
from dmql.commands.session_state import SessionState
from dmql.common.result_table import ResultTable
from dmql.common.sql import to_identifier, to_sql
from dmql.context import Context
from dmql.errors import Error, Script, attach_span, make_name_error
from dmql.logical.relations import find_attribute
from dmql.olap.star_schema import find_foreign_key, scan_table
from dmql.parser import nodes
from dmql.parser.lexer import scan_tokens


def define_cube(statement: nodes.DefineCube, context: Context, session: SessionState) -> ResultTable:
    name, measures = statement.name, statement.measures
    source = statement.source or nodes.Sql(to_sql(to_identifier(name.text)), name.span)
    for fragment in filter(None, [source, statement.where, *(measure.sql for measure in measures)]):
        if any(token.kind == "PARAMETER" for token in scan_tokens(Script(fragment.span.text))):
            raise Error("a cube definition is stored, so it cannot have parameters", fragment.span)
    if statement.source is None and not is_table(name.text, context):
        hint = "add `from TABLE`, or name the cube after its fact table"
        raise Error(f"there is no fact table `{name.text}`", name.span, hint)
    aliases = [measure.name or nodes.Name(format_fragment(measure.sql), measure.sql.span) for measure in measures]
    dimensions = [dimension.alias or dimension.name for dimension in statement.dimensions]
    _check_unique_names(dimensions)
    _check_unique_names(aliases)
    names = tuple(dimension.text for dimension in dimensions)
    aliased_columns = {entry.alias.key: entry.name.text for entry in statement.dimensions if entry.alias}
    star = bind_star_schema(source, names, context)
    schema = bind_cube_schema(star, names, aliased_columns, statement.where, context)
    # The textbook defines a cube before its dimensions, so a dimension table may be defined later.
    pending = []
    for entry, name_in_cube in zip(statement.dimensions, names, strict=True):
        dimension = entry.name
        with attach_span(dimension.span):
            if schema.find_dimension(name_in_cube, context):
                continue
        has_foreign_key = any(schema.rows.get_attribute(f"{dimension.key}_{suffix}") for suffix in ("key", "id"))
        if entry.alias or not (is_table(dimension.text, context) or has_foreign_key):
            raise build_unknown_dimension_error(dimension.text, schema.rows, context, dimension.span)
        pending.append(dimension.text)
    if any(dimension.is_table for dimension in schema.list_dimensions(context)):
        context.add_note(f"facts: {schema.rows.scan.text}")
    if pending:
        context.add_note(f"to be defined with `define dimension`: {', '.join(pending)}")
    for measure in measures:
        try:
            bind_measure("measure", measure.sql, schema.rows, context)
        except SqlError as error:
            # The measure may reference a column of a dimension that is not defined yet.
            if error.is_syntax_error or not pending:
                raise
    stored = tuple(Measure(alias.text, measure.sql.text) for alias, measure in zip(aliases, measures, strict=True))
    where = statement.where.text if statement.where else None
    cube = Cube(name.text, source.text, where, names, stored, aliased_columns)
    context.catalog.save_definition(cube, statement.span.text)
    return ResultTable()


def define_dimension(statement: nodes.DefineDimension, context: Context, session: SessionState) -> ResultTable:
    context.catalog.save_definition(_bind_dimension_table(statement.table, context), statement.span.text)
    return ResultTable()


def describe_cube(statement: nodes.Describe, context: Context) -> list[tuple[str, str, str]] | None:
    """Return a cube's dimensions with their levels, then its measures; None if the target is not a cube."""
    name, span = ".".join(statement.table.path), statement.table.span
    if statement.kind == "dimension":
        table = context.catalog.get_definition(DimensionTable, name, span)
        return [(table.name, "dimension", str(table))]
    is_implied = not statement.kind and context.catalog.find_definition(Cube, name) and not is_table(name, context)
    if statement.kind != "cube" and not is_implied:
        return None
    cube = context.catalog.get_definition(Cube, name, span)
    _, schema = bind_cube(cube, context)
    context.add_note(f"facts: {schema.rows.scan.text}" + (f" where {cube.where}" if cube.where else ""))
    dimensions = schema.list_dimensions(context)
    rows = [(owner.name, "dimension", " < ".join(level.name for level in owner.levels)) for owner in dimensions]
    return rows + [(measure.name, "measure", " ".join(measure.sql.split())) for measure in cube.measures]


def _bind_dimension_table(node: nodes.DimensionDefinition, context: Context) -> DimensionTable:
    name, body = node.name, node.form
    if isinstance(body, nodes.SharedDimension):
        return msgspec.structs.replace(_resolve_shared_dimension(body, context), name=name.text)
    with locate_sql_errors(name.span):
        rows = scan_table(name.text, context)
    key, *others = body
    if not isinstance(key, nodes.Name):
        raise Error("the first column of a dimension must be its key", key.name.span, f"write `{name.text} (KEY, …)`")
    names = [entry if isinstance(entry, nodes.Name) else entry.name for entry in others if entry != key]
    _check_unique_names([key, *names])
    columns: list[str | DimensionTable] = []
    for entry in others:
        if isinstance(entry, nodes.DimensionDefinition):
            columns.append(nested := _bind_dimension_table(entry, context))
            with attach_span(entry.name.span):
                find_foreign_key(nested, rows)
        elif entry != key:
            columns.append(find_attribute(rows.attributes, entry.text, entry.span).name)
    key_name = find_attribute(rows.attributes, key.text, key.span).name
    return DimensionTable(name.text, name.text, key_name, tuple(columns))


def _resolve_shared_dimension(node: nodes.SharedDimension, context: Context) -> DimensionTable:
    cube, name = context.catalog.get_definition(Cube, node.cube.text, node.cube.span), node.dimension
    if name.key not in (dimension.lower() for dimension in cube.dimensions):
        raise make_name_error(f"dimension in the cube `{cube.name}` called", name.text, cube.dimensions, name.span)
    if (shared := context.catalog.find_definition(DimensionTable, name.text)) is None:
        hint = "to share a column or a hierarchy, list it in the other cube"
        raise Error(f"`{name.text}` was not defined with `define dimension`", name.span, hint)
    return shared


def _check_unique_names(names: Sequence[nodes.Name]) -> None:
    seen = set()
    for name in names:
        if name.key in seen:
            raise Error(f"`{name.text}` is listed twice", name.span)
        seen.add(name.key)
