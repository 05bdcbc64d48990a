"""Binds the source of a statement: tables, joins, subqueries, files and cubes."""

from sqlglot import exp

from dmql.backend.error_translation import locate_sql_errors
from dmql.binder.tables import is_table, parse_source, scan_source
from dmql.catalog.cubes import Cube
from dmql.common.sql import Expression, to_table_alias
from dmql.context import Context
from dmql.errors import attach_span
from dmql.logical.relations import Scan
from dmql.parser.nodes import Sql
lazy from dmql.binder.cubes import bind_cube
lazy from dmql.olap.cuboid_query import build_base_cuboid_query


def bind_source(fragment: Sql, context: Context) -> Scan:
    query = parse_source(fragment, context)
    if context.catalog.list_definitions(Cube):
        with attach_span(fragment.span), locate_sql_errors(fragment.span):
            _expand_cubes(query, context)
    return scan_source(query, fragment, context)


def _expand_cubes(query: Expression, context: Context) -> None:
    """Replace each cube reference in `query` with its base cuboid, unless a table has the same name."""
    cte_names = {cte.alias.lower() for cte in query.find_all(exp.CTE)}
    for reference in list(query.find_all(exp.Table)):
        if reference.db or reference.name.lower() in cte_names:
            continue
        definition = context.catalog.find_definition(Cube, reference.name)
        if definition and not is_table(definition.name, context):
            cube, schema = bind_cube(definition, context)
            cuboid = build_base_cuboid_query(cube, schema.list_dimensions(context))
            reference.replace(exp.Subquery(this=cuboid, alias=reference.args.get("alias") or to_table_alias(cube.name)))
            context.add_note(f"{cube.name} is a cube: its rows are its cells, with every dimension at its lowest level")
