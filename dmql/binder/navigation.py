"""Binds an OLAP operation, which turns one navigation state into the next."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from sqlglot import exp

from dmql.backend.columns import ColumnType
from dmql.backend.error_translation import locate_sql_errors
from dmql.binder.cubes import CubeSchema
from dmql.binder.expressions import is_aggregate, resolve_columns
from dmql.binder.sql_parser import format_fragment, parse_expression
from dmql.catalog.hierarchies import OTHER
from dmql.common.literals import Name
from dmql.common.sql import Expression, quote_identifier, to_column, to_literal
from dmql.context import Context
from dmql.errors import Error, make_name_error
from dmql.logical.relations import Attribute
from dmql.olap.cuboid_cache import Cuboid, find_level_members
from dmql.olap.dimensions import CubeAxis, Dimension, NavigationState, Slice
from dmql.parser.nodes import Move, Navigate, Sql

_EQUALITY_NODES = (exp.EQ, exp.NEQ, exp.In)
_COMPARISON_NODES = (*_EQUALITY_NODES, exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Between)
_CALENDAR_LEVELS = {"9999": "year", "9999-Q9": "quarter", "9999-99": "month", "9999-99-99": "day"}


def bind_operation(
    statement: Navigate, state: NavigationState, schema: CubeSchema, context: Context, cuboid: Cuboid | None = None
) -> NavigationState:
    """Return the state after `statement`. Members are looked up in the cached `cuboid` where possible."""
    if (fragment := statement.condition) is None:
        for move in statement.moves:
            state = _apply_move(state, statement.operation, move, schema, context)
        return state
    condition, parameters = parse_expression(fragment, context), {}
    # Rename the parameters, because earlier and later statements may bind the same name to another value.
    for placeholder in condition.find_all(exp.Placeholder):
        name = f"dmql_slice_{len(state.slices)}_{placeholder.name.lower()}"
        parameters[name] = context.get_parameter(placeholder.name, fragment.span)
        placeholder.set("this", name)
    context = add_parameters(context, {**schema.parameters, **state.parameters, **parameters})
    condition = _SliceBinder(state, schema, context, cuboid).bind_condition(condition, fragment)
    return replace(state, slices=(*state.slices, Slice(format_fragment(fragment), condition, parameters)))


def add_parameters(context: Context, parameters: Mapping[str, object]) -> Context:
    return replace(context, parameters={**context.parameters, **parameters})


def rebind_state(state: NavigationState, schema: CubeSchema, context: Context) -> NavigationState:
    """Return `state` at the same levels, with the dimensions of `schema`."""
    axes = []
    for axis in state.axes:
        if (dimension := schema.find_dimension(axis.dimension.name, context)) is None:
            hint = "run the first statement again"
            raise Error(f"`{axis.dimension.name}` is no longer a column or a hierarchy", hint=hint)
        index = dimension.find_level_index(axis.level.name)
        axes.append(CubeAxis(dimension, min(axis.level_index, dimension.top_index) if index is None else index))
    return replace(state, axes=tuple(axes))


def _list_dimensions(state: NavigationState, schema: CubeSchema, context: Context) -> list[Dimension]:
    """Return the displayed dimensions, then the declared ones that are not displayed."""
    hidden = [dimension for dimension in schema.list_dimensions(context) if not state.find_axis(dimension)]
    return [*(axis.dimension for axis in state.axes), *hidden]


def _apply_move(
    state: NavigationState, operation: str, move: Move, schema: CubeSchema, context: Context
) -> NavigationState:
    name = move.dimension
    dimension, named_index = _resolve_dimension(name, state, schema, context, may_be_column=operation == "add")
    axis = state.find_axis(dimension)
    if operation == "drill down":
        return state.with_level(dimension, _resolve_drill_down(dimension, axis, move))
    if operation == "add" and axis:
        hint = f"`drill down on {quote_identifier(dimension.name)}` shows a lower level" if axis.level_index else None
        raise Error(f"the result is already grouped by {axis}", name.span, hint)
    if operation in ("add", "pivot") and not axis:
        added = state.with_level(dimension, dimension.top_index if named_index is None else named_index)
        return replace(added, pivot_key=dimension.key) if operation == "pivot" else added
    if axis is None:
        hint = f"`add {quote_identifier(name.text)}` first"
        raise Error(f"the result is not grouped by {dimension.name}", name.span, hint)
    if operation == "pivot":
        return replace(state, pivot_key=None if state.pivot_key == dimension.key else dimension.key)
    if operation == "drop":
        return state.with_level(dimension, dimension.top_index + 1)
    return state.with_level(dimension, _resolve_roll_up(axis, move, context))


def _resolve_roll_up(axis: CubeAxis, move: Move, context: Context) -> int:
    dimension = axis.dimension
    if move.level is None:
        if axis.level_index == dimension.top_index:
            context.add_note(f"{dimension.name} was at its top level, and is now rolled up to all")
        return axis.level_index + 1
    index = _resolve_level_index(dimension, move.level)
    if index < axis.level_index:
        hint = f"write `drill down on {quote_identifier(dimension.name)} to {move.level.span.text}`"
        raise Error(f"{move.level.text} is below {axis.level.name}", move.level.span, hint)
    return index


def _resolve_drill_down(dimension: Dimension, axis: CubeAxis | None, move: Move) -> int:
    current = axis.level_index if axis else dimension.top_index + 1
    if move.level is None:
        if current == 0:
            raise Error(f"{axis} is at its lowest level", move.dimension.span, "`add COLUMN` splits the rows further")
        return current - 1
    index = _resolve_level_index(dimension, move.level)
    if axis and index > current:
        hint = f"write `roll up on {quote_identifier(dimension.name)} to {move.level.span.text}`"
        raise Error(f"{move.level.text} is above {axis.level.name}", move.level.span, hint)
    return index


def _resolve_level_index(dimension: Dimension, level: Name) -> int:
    is_all = level.key == "all" and dimension.find_level_index("all") is None
    return dimension.top_index + 1 if is_all else dimension.hierarchy.get_level_index(level)


def _resolve_dimension(
    name: Name, state: NavigationState, schema: CubeSchema, context: Context, *, may_be_column: bool
) -> tuple[Dimension, int | None]:
    """Return the dimension called `name` or that has a level `name`, and the index of that level."""
    dimensions = _list_dimensions(state, schema, context)
    named = [dimension for dimension in dimensions if dimension.key == name.key]
    named += [owner for owner in dimensions if (entry := owner.hierarchy.definition) and entry.name.lower() == name.key]
    if named:
        return named[0], None
    # The columns of a dimension table need not be nested, so each can be added separately.
    owners = [owner for owner in dimensions if owner.find_level_index(name.text) is not None]
    if owners := [owner for owner in owners if not (may_be_column and owner.is_table)]:
        dimension = _require_unique_dimension(owners, name)
        return dimension, dimension.find_level_index(name.text)
    if match := schema.find_dimension(name.text, context):
        return match, match.find_level_index(name.text) if match.has_paths else None
    raise make_name_error("dimension", name.text, _list_names(state, schema, context), name.span)


def _list_names(state: NavigationState, schema: CubeSchema, context: Context) -> list[str]:
    dimensions = _list_dimensions(state, schema, context)
    names = [name for owner in dimensions for name in (owner.name, *(level.name for level in owner.levels))]
    return list(dict.fromkeys([*names, *(column.name for column in schema.rows.columns)]))


def _require_unique_dimension(dimensions: list[Dimension], level: Name) -> Dimension:
    if len(dimensions) > 1:
        names = " and ".join(dimension.name for dimension in dimensions)
        raise Error(f"{names} each have a level `{level.text}`", level.span, "name the dimension too")
    return dimensions[0]


@dataclass(frozen=True)
class _SliceBinder:
    """Binds the condition of `slice` or `dice`, which may reference dimensions and levels like columns."""

    state: NavigationState
    schema: CubeSchema
    context: Context
    cuboid: Cuboid | None

    def bind_condition(self, condition: Expression, fragment: Sql) -> Expression:
        rows, context, root = self.schema.rows, self.context, exp.Paren(this=condition)
        levels: list[Attribute] = []
        for reference in list(root.find_all(exp.Column)):
            if not reference.find_ancestor(exp.Select) and (level := self._resolve_level(reference, fragment)):
                levels.append(Attribute(f"dmql_level_{len(levels)}", level, ColumnType("UNKNOWN")))
                reference.replace(to_column(levels[-1].name))
        condition = resolve_columns(root.this.pop(), rows, context, levels)
        with locate_sql_errors(fragment.span, _list_names(self.state, self.schema, context)):
            if is_aggregate(condition, rows, context):
                raise _build_measure_error(fragment)
            output, *others = context.describe_query(rows.build_select(condition))
        if others or not output.type.is_boolean:
            raise Error("this is not a condition", fragment.span, "compare it with a value, as in `category = 'Toys'`")
        return condition

    def _resolve_level(self, reference: exp.Column, fragment: Sql) -> Expression | None:
        """Return the level that `reference` names, or None if it is a source column."""
        dimensions = _list_dimensions(self.state, self.schema, self.context)
        by_key = {dimension.key: dimension for dimension in dimensions}
        name = Name(reference.name, fragment.span)
        if reference.table:
            owner = by_key.get(reference.table.lower())
            return owner.levels[owner.hierarchy.get_level_index(name)].sql if owner else None
        if self._is_string_literal(reference):
            reference.replace(to_literal(reference.name))
            return None
        if name.key in by_key:
            return self._resolve_compared_level(by_key[name.key], reference)
        if self.schema.rows.get_attribute(name.text):
            return None
        if owners := [owner for owner in dimensions if owner.find_level_index(name.text) is not None]:
            owner = _require_unique_dimension(owners, name)
            return owner.levels[owner.hierarchy.get_level_index(name)].sql
        if name.key in (measure.lower() for measure in self.schema.measure_names):
            raise _build_measure_error(fragment)
        if dimension := self.schema.find_dimension(name.text, self.context):
            return self._resolve_compared_level(dimension, reference)
        if isinstance(reference.parent, _COMPARISON_NODES):
            names = _list_names(self.state, self.schema, self.context)
            raise make_name_error("column or level", name.text, names, fragment.span)
        return None

    def _resolve_compared_level(self, dimension: Dimension, reference: exp.Column) -> Expression | None:
        """Resolve `dimension` to the level that contains the members that it is compared with."""
        axis = self.state.find_axis(dimension)
        current = axis.level_index if axis else dimension.top_index
        column = self.schema.rows.get_attribute(reference.name)
        is_column = column is not None and column.sql == dimension.hierarchy.attribute.sql and not dimension.is_table
        indices = self._find_member_levels(dimension, reference, current)
        if len(set(indices.values())) > 1:
            by_level = {dimension.levels[index].name: member for member, index in indices.items()}
            details = ", ".join(f"{member} at {level}" for level, member in by_level.items())
            hint = f"compare with one level at a time, as in `{reference.name} = … or {reference.name} = …`"
            raise Error(f"these members of {dimension.name} are at different levels: {details}", hint=hint)
        index = next(iter(indices.values()), 0 if is_column else current)
        return None if is_column and index == 0 else dimension.levels[index].sql

    def _find_member_levels(self, dimension: Dimension, reference: exp.Column, current: int) -> dict[str, int]:
        """Map each member to its level index: `current` if that contains it, else the highest that does."""
        comparison = reference.parent
        kinds = _COMPARISON_NODES if dimension.is_calendar else _EQUALITY_NODES
        if not dimension.top_index or not isinstance(comparison, kinds):
            return {}
        members = [member for member in map(self._extract_member, comparison.iter_expressions()) if member is not None]
        if dimension.is_calendar:
            levels = {member: dimension.find_level_index(_infer_calendar_level(member)) for member in members}
            return {member: index for member, index in levels.items() if index is not None}
        indices: dict[str, int] = {}
        for index in dict.fromkeys([current, *range(dimension.top_index, -1, -1)]):
            level, pending = dimension.levels[index], [member for member in members if member not in indices]
            if pending:
                matches = {*level.labels, OTHER}
                if not level.labels:
                    matches = find_level_members(level.sql, pending, self.schema.rows, self.cuboid, self.context)
                indices |= {member: index for member in pending if member in matches}
        return indices

    def _extract_member(self, operand: Expression) -> str | None:
        if isinstance(operand, exp.Placeholder):
            return str(self.context.parameters[operand.name])
        return operand.name if isinstance(operand, exp.Literal) or self._is_string_literal(operand) else None

    def _is_string_literal(self, operand: Expression) -> bool:
        """Return whether `operand` is a double-quoted member, as in the textbook's `time = "Q1"`."""
        comparison = operand.parent
        is_compared = isinstance(comparison, (*_COMPARISON_NODES, exp.Like)) and comparison.this is not operand
        is_quoted = isinstance(operand, exp.Column) and bool(operand.this.args.get("quoted"))
        return is_compared and is_quoted and not self.schema.rows.get_attribute(operand.name)


def _infer_calendar_level(member: str) -> str:
    """Infer the level from the format alone: 2017 year, 2017-Q1 quarter, 2017-01 month, 2017-01-31 day."""
    pattern = "".join("9" if character.isdigit() else character for character in member)
    return _CALENDAR_LEVELS.get(pattern, "")


def _build_measure_error(fragment: Sql) -> Error:
    hint = "save the result with `as NAME`, then `select * from NAME where …`"
    return Error("a slice filters on dimensions, not on measures", fragment.span, hint)
