"""Binds a cube's own measure to the cube's facts, since averages and distinct counts do not add up over cells."""

from dataclasses import replace

from sqlglot import exp

from dmql.binder.tables import is_table
from dmql.catalog.cubes import Cube
from dmql.common.sql import Expression, to_column, with_alias
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Relation, Sample, Scan, Where
from dmql.logical.spec import MiningSpec
from dmql.olap.star_schema import ROW_ID_PREFIX
lazy from dmql.binder.cubes import bind_cube
lazy from dmql.olap.cuboid_query import build_base_cuboid_query

_FACT_PREFIX = "dmql_fact_"


def bind_cube_measure(spec: MiningSpec, context: Context) -> MiningSpec:
    """If the source is a cube, omit its measures from the attributes, and let `analyze` name one of them.

    The rows are then the facts, with the dimensions named as in the cube's cells.
    """
    definition = context.catalog.find_definition(Cube, spec.scan.text.strip('"'))
    if definition is None or is_table(definition.name, context):
        return spec
    cube, schema = bind_cube(definition, context)
    measures = {measure.key: measure for measure in cube.measures.outputs}
    retained = (attribute for attribute in spec.attributes if attribute.key not in measures)
    spec = replace(spec, attributes=tuple(retained))
    names = [entry.sql.name.lower() if isinstance(entry.sql, exp.Column) else "" for entry in spec.analyze]
    if len(names) > 1 or (measure := measures.get(next(iter(names or measures), ""))) is None:
        return spec
    if not names:
        context.add_note(f"the measure is {measure.name}, the cube's first; `analyze` sets another")

    fact_columns: dict[str, Expression] = {}

    def rename_column(node: Expression) -> Expression:
        if not isinstance(node, exp.Column) or not cube.rows.get_attribute(node.name):
            return node
        name = node.name if node.name.startswith(ROW_ID_PREFIX) else _FACT_PREFIX + node.name.lower()
        fact_columns[name] = with_alias(node, name)
        return to_column(name)

    measure = replace(measure, sql=measure.sql.transform(rename_column))
    cell_columns = build_base_cuboid_query(cube, schema.list_dimensions(context)).expressions
    dimensions = [column for column in cell_columns if column.alias.lower() not in measures]
    query = cube.rows.build_select(*dimensions, *fact_columns.values())
    facts = replace(spec.scan, source=query, schema=context.describe_query(query))

    def replace_scan(rows: Relation) -> Relation:
        if isinstance(rows, Scan) and rows == spec.scan:
            return facts
        tested = rows.condition.find_all(exp.Column) if isinstance(rows, Where) else ()
        if not isinstance(rows, Where | Sample) or any(column.name.lower() in measures for column in tested):
            message = f"with the measure `{measure.name}`, conditions can test only the dimensions of `{cube.name}`"
            raise Error(message, spec.span, f"to compare cells, aggregate it, as in `analyze sum({measure.name})`")
        if isinstance(rows, Sample):
            return Sample(replace_scan(rows.input), rows.fraction, rows.seed)
        return Where(replace_scan(rows.input), rows.condition)

    classes = tuple(replace(side, rows=replace_scan(side.rows)) for side in spec.classes)
    rows, source = replace_scan(spec.rows), replace_scan(spec.source)
    return replace(spec, scan=facts, source=source, rows=rows, classes=classes, analyze=(measure,))
