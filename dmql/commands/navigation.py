"""Binds `compute cube` and the OLAP operations on the last result: roll up, drill down, slice and the others."""

from dataclasses import replace

from dmql.backend.plan_inspection import compute_fingerprint
from dmql.binder.cubes import CubeSchema, bind_cube
from dmql.binder.mining import bind_mining_spec
from dmql.binder.navigation import add_parameters, bind_operation, rebind_state
from dmql.catalog.cubes import Cube
from dmql.catalog.hierarchies import Hierarchy
from dmql.commands.session_state import BoundQuery, CubeView, DescriptionView, SessionState
from dmql.common.result_table import ResultTable
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.plan import MiningNode
from dmql.mining.registry import build_presentation, find_task
from dmql.olap.cuboid_cache import Cuboid
from dmql.olap.dimensions import CubeAxis, Dimension, NavigationState
from dmql.olap.operators import CELLS_KEY, ComputeCuboid, plan_cuboid
from dmql.olap.star_schema import BoundCube
from dmql.parser import nodes
from dmql.task import Navigator


def bind_navigation(
    statement: nodes.ComputeCube | nodes.Navigate, context: Context, session: SessionState
) -> BoundQuery:
    if isinstance(statement, nodes.ComputeCube):
        definition = context.catalog.get_definition(Cube, statement.cube.text, statement.cube.span)
        cube, schema = bind_cube(definition, context)
        axes = tuple(CubeAxis(dimension, dimension.top_index) for dimension in schema.list_dimensions(context))
        return _bind_cuboid(statement.display, cube, schema, NavigationState(axes), None, context)
    if (last := session.navigation_state) is None:
        message = f"`{statement.operation}` needs a cube, a characterization or a comparison as the last result"
        raise Error(message, hint="run `compute cube NAME`, `characterize` or `compare` first")
    if isinstance(last, DescriptionView):
        return _bind_description(statement, last, context)
    cube, schema, state = last.cells.spec.cube, last.schema, last.state
    if not (current := last if _is_current(last, context) else None):
        cube, schema = bind_cube(context.catalog.get_definition(Cube, cube.name), context)
        state = rebind_state(state, schema, context)
    state = bind_operation(statement, state, schema, context, current.cells if current else None)
    return _bind_cuboid(statement.display, cube, schema, state, current, add_parameters(context, state.parameters))


def _is_current(view: CubeView, context: Context) -> bool:
    """Return whether rereading the source is guaranteed to produce the same cells."""
    if view.fingerprint is None or view.revision != context.database.revision:
        return False
    return view.fingerprint == compute_fingerprint(context.database, view.cells.spec.query, view.state.parameters)


def _bind_cuboid(
    display: nodes.Name | None,
    cube: BoundCube,
    schema: CubeSchema,
    state: NavigationState,
    last: CubeView | None,
    context: Context,
) -> BoundQuery:
    pivot, cached = state.pivot_axis, last.cells if last else None
    has_totals = display.text == "crosstab" if display else pivot is not None
    node = ComputeCuboid(cube.rows, state.axes, state.slices, pivot, cube, has_totals, cached)
    context.notes.insert(0, f"{cube.name} {state}")
    for axis in state.axes:
        if axis.level_index or axis.dimension.has_paths:
            axis.dimension.hierarchy.report_ungrouped_rows(context)

    def finish_result(table: ResultTable) -> ResultTable:
        metadata = {key: value for key, value in table.metadata.items() if key != CELLS_KEY}
        return build_presentation(replace(table, kind="cube", metadata=metadata)).apply_display(display)

    def build_state(table: ResultTable) -> CubeView:
        database, spec = context.database, node.cuboid_spec
        if last and spec is last.cells.spec:
            return replace(last, state=state, revision=database.revision)
        fingerprint = compute_fingerprint(database, spec.query, context.parameters)
        return CubeView(schema, state, Cuboid(spec, table.metadata[CELLS_KEY]), database.revision, fingerprint)

    return BoundQuery("cube", node, plan_cuboid, context, finish_result, build_state)


def _bind_description(statement: nodes.Navigate, last: DescriptionView, context: Context) -> BoundQuery:
    original = replace(last.statement, display=statement.display or last.statement.display)
    task, mining_context = find_task(original.kind.text), add_parameters(context, last.parameters)
    assert task.navigator
    node = task.bind(bind_mining_spec(original, task, mining_context), mining_context)
    schema = _build_description_schema(node, task.navigator, last, mining_context)
    if last.state:
        state = rebind_state(last.state, schema, context)
    else:
        pairs = zip(schema.list_dimensions(context), last.levels, strict=True)
        state = NavigationState(tuple(CubeAxis(owner, min(index, owner.top_index)) for owner, (_, index) in pairs))
    state = bind_operation(statement, state, schema, context)
    if ignored := [clause for clause in ("such that", "top", "order by") if clause in original.clauses]:
        context.add_note(f"every row is shown, without the first statement's `{'`, `'.join(ignored)}`")
    context.add_note(f"{task.kind} {state}")
    display = statement.display or (None if state.pivot_axis else original.display)

    def finish_result(table: ResultTable) -> ResultTable:
        return build_presentation(replace(table, kind=task.kind)).apply_display(display)

    plan, context = task.navigator.bind_state(node, state), add_parameters(mining_context, state.parameters)
    return BoundQuery(task.kind, plan, task.plan, context, finish_result, lambda _: replace(last, state=state))


def _build_description_schema(
    node: MiningNode, navigator: Navigator[MiningNode], view: DescriptionView, context: Context
) -> CubeSchema:
    by_key = {attribute.key: attribute for attribute in (*node.input.attributes, *node.spec.named_attributes)}

    def bind_dimension(name: str, _: Context) -> Dimension | None:
        hierarchy = context.catalog.find_definition(Hierarchy, name)
        attribute = by_key.get(name.lower()) or (by_key.get(hierarchy.attribute.lower()) if hierarchy else None)
        return Dimension(attribute.name, navigator.resolve_hierarchy(node, attribute, context)) if attribute else None

    names = [name for name, _ in view.levels]
    return CubeSchema(node.input, names, bind_dimension, ("count", "t_weight", "d_weight"), view.parameters)
