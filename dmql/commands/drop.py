"""Implements `drop` for definitions and results."""

from dmql.catalog.cubes import Cube, DimensionTable
from dmql.catalog.hierarchies import Hierarchy
from dmql.catalog.results import drop_result, get_saved_result
from dmql.commands.session_state import SessionState
from dmql.common.result_table import ResultTable
from dmql.context import Context
from dmql.errors import Error
from dmql.parser import nodes


def run_drop(statement: nodes.Drop, context: Context, session: SessionState) -> ResultTable:
    catalog, name = context.catalog, statement.name
    if statement.kind == "hierarchy":
        hierarchy = catalog.get_definition(Hierarchy, name.text, name.span)
        if catalog.is_built_in(hierarchy):
            hint = "define a hierarchy with that name to override it"
            raise Error(f"`{hierarchy.name}` is built into the database", name.span, hint)
        catalog.remove_definition(Hierarchy, name.text)
        selected = catalog.selected_hierarchies
        catalog.selected_hierarchies = {key: value for key, value in selected.items() if value.lower() != name.key}
    elif statement.kind in ("cube", "dimension"):
        kind = Cube if statement.kind == "cube" else DimensionTable
        catalog.remove_definition(kind, catalog.get_definition(kind, name.text, name.span).name)
    else:
        get_saved_result(catalog, statement.kind, name.text, name.span)
        with context.database.begin_transaction():
            drop_result(catalog, name.text)
    if statement.kind in ("hierarchy", "dimension"):
        for cube in catalog.list_definitions(Cube):
            if name.key in map(str.lower, cube.dimensions):
                context.add_note(f"the cube {cube.name} still has the dimension {name.text}")
    return ResultTable()
