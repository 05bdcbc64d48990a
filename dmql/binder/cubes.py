"""Binds a cube definition and its dimensions to the current tables."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from dmql.backend.columns import ColumnType
from dmql.binder.expressions import bind_condition, bind_measure
from dmql.binder.fan_out import name_joined_tables, remove_fan_out
from dmql.binder.tables import is_table, parse_source, scan_source
from dmql.catalog.cubes import Cube, DimensionTable
from dmql.catalog.hierarchies import Hierarchy, RuleHierarchy
from dmql.context import Context
from dmql.errors import Error, Script, Span, make_name_error
from dmql.logical.relations import Attribute, Relation, Where, find_attribute
from dmql.olap.dimensions import Dimension
from dmql.olap.hierarchy_levels import build_condition_level
from dmql.olap.hierarchy_resolution import AttributeHierarchy, resolve_hierarchy
from dmql.olap.partial_aggregates import decompose_measures
from dmql.olap.star_schema import BoundCube, StarSchema
from dmql.parser.nodes import Sql
from dmql.statistics.column_profiles import is_identifier_name


@dataclass(frozen=True, eq=False)
class CubeSchema:
    """The names that an OLAP operation may reference. Each dimension is bound once, since that may scan `rows`."""

    rows: Relation
    declared_names: Sequence[str]
    bind_dimension: Callable[[str, Context], Dimension | None]
    measure_names: Sequence[str] = ()
    parameters: Mapping[str, object] = field(default_factory=dict)
    """The values of the parameters that `rows` references."""
    _dimensions: dict[str, Dimension | None] = field(default_factory=dict)

    def find_dimension(self, name: str, context: Context) -> Dimension | None:
        if name.lower() not in self._dimensions:
            self._dimensions[name.lower()] = self.bind_dimension(name, context)
        return self._dimensions[name.lower()]

    def list_dimensions(self, context: Context) -> list[Dimension]:
        return [dimension for name in self.declared_names if (dimension := self.find_dimension(name, context))]


def bind_cube(cube: Cube, context: Context) -> tuple[BoundCube, CubeSchema]:
    where = _to_fragment(cube.where) if cube.where else None
    try:
        star = bind_star_schema(_to_fragment(cube.source), cube.dimensions, context)
        schema = bind_cube_schema(star, cube.dimensions, cube.aliased_columns, where, context)
        for name in cube.dimensions:
            if not schema.find_dimension(name, context):
                raise build_unknown_dimension_error(name, schema.rows, context)
        declared = [bind_measure(entry.name, _to_fragment(entry.sql), star.rows, context) for entry in cube.measures]
        measures, star = remove_fan_out(declared, star, context)
    except Error as error:
        # Drop the span, which points into the saved definition and not into the user's statement.
        raise Error(f"in the cube `{cube.name}`, {error.message}", hint=error.hint) from None
    condition = schema.rows.condition if isinstance(schema.rows, Where) else None
    rows = Where(star.rows, condition) if condition else star.rows
    bound = BoundCube(cube.name, star, condition, rows, decompose_measures(measures, rows, context))
    return bound, replace(schema, measure_names=bound.measures.names)


def bind_star_schema(source: Sql, dimension_names: Sequence[str], context: Context) -> StarSchema:
    facts = scan_source(name_joined_tables(parse_source(source, context)), source, context)
    tables = (context.catalog.find_definition(DimensionTable, name) for name in dimension_names)
    return StarSchema(facts, list(filter(None, tables)), context)


def bind_cube_schema(
    star: StarSchema, names: Sequence[str], aliased_columns: Mapping[str, str], where: Sql | None, context: Context
) -> CubeSchema:
    rows = Where(star.rows, bind_condition(where, star.rows, context)) if where else star.rows

    def bind_dimension(name: str, context: Context) -> Dimension | None:
        if column := aliased_columns.get(name.lower()):
            dimension = _bind_column_dimension(column, rows, context)
            return _rename_dimension(dimension, name) if dimension else None
        if levels := star.get_levels(name):
            key = find_attribute(rows.attributes, levels[0].sql.name, None)
            return Dimension(name, AttributeHierarchy(key, levels), is_table=True)
        return _bind_column_dimension(name, rows, context)

    return CubeSchema(rows, names, bind_dimension)


def _bind_column_dimension(name: str, rows: Relation, context: Context) -> Dimension | None:
    """Bind the column `name` with its hierarchy, else the hierarchy called `name`."""
    table, _, column_name = name.lower().rpartition(".")
    if attribute := rows.get_attribute(rows.scan.qualified_names.get((table, column_name), name)):
        hierarchy = resolve_hierarchy(attribute, rows, context)
        # The automatic ranges of a numeric identifier such as `store_id` are meaningless.
        is_id = not hierarchy.definition and attribute.type.is_number and is_identifier_name(attribute.name)
        hierarchy = replace(hierarchy, levels=hierarchy.levels[:1]) if is_id else hierarchy
        return Dimension(attribute.name if attribute.key == name.lower() else name, hierarchy)
    if (definition := context.catalog.find_definition(Hierarchy, name)) is None:
        return None
    name, spec, missing = definition.name, definition.spec, definition.attribute
    if attribute := rows.get_attribute(definition.attribute):
        return Dimension(name, resolve_hierarchy(attribute, rows, context, definition))
    if isinstance(spec, RuleHierarchy):
        if all(map(rows.get_attribute, spec.columns)):
            level = build_condition_level(name, spec)
            return Dimension(name, AttributeHierarchy(Attribute(name, level.sql, ColumnType("VARCHAR")), (level,)))
        missing = next(column for column in spec.columns if not rows.get_attribute(column))
    raise Error(f"the hierarchy `{name}` needs a column `{missing}`, and {rows.scan.text} has none")


def _rename_dimension(dimension: Dimension, name: str) -> Dimension:
    hierarchy, (lowest, *higher) = dimension.hierarchy, dimension.levels
    levels = (replace(lowest, names=(name, *lowest.names)), *higher)
    return Dimension(name, replace(hierarchy, attribute=replace(hierarchy.attribute, name=name), levels=levels))


def build_unknown_dimension_error(name: str, rows: Relation, context: Context, span: Span | None = None) -> Error:
    names = [column.name for column in rows.columns]
    names += [entry.name for kind in (Hierarchy, DimensionTable) for entry in context.catalog.list_definitions(kind)]
    error = make_name_error("column, hierarchy or dimension", name, names, span)
    if is_table(name, context):
        error.hint = f"describe its table with `define dimension {name} as (KEY, COLUMN, …)`"
    return error


def _to_fragment(text: str) -> Sql:
    return Sql(text, Span(Script(text), 0, len(text)))
