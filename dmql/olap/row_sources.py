"""Describes the facts behind the cells of a cuboid, for `drill through`."""

from collections.abc import Iterable, Sequence

from sqlglot import exp

from dmql.common.row_source import KeySelector, RecordedMeasure, RowSource
from dmql.common.sql import Expression, make_and
from dmql.logical.relations import Attribute, Where
from dmql.olap.cuboid_query import name_axis_columns
from dmql.olap.dimensions import CubeAxis, Slice
from dmql.olap.star_schema import BoundCube

_REPEATABLE_AGGREGATES = (exp.Count, exp.CountIf, exp.Sum, exp.Avg, exp.Min, exp.Max)


def describe_cell_rows(
    cube: BoundCube, axes: Sequence[CubeAxis], slices: Sequence[Slice], *, has_measures: bool
) -> RowSource:
    """`has_measures` is whether each row of the result has the measures of its facts, unlike that of a pivot table."""
    rows = Where(cube.rows, make_and(sliced.condition for sliced in slices)) if slices else cube.rows
    keys = tuple(KeySelector(name, member) for name, member in name_axis_columns(axes, cube).items())
    return RowSource(rows.table.this, keys, record_measures(cube.measures.outputs if has_measures else ()))


def record_measures(measures: Iterable[Attribute]) -> tuple[RecordedMeasure, ...]:
    """Return the numeric `measures` whose values depend only on the set of rows."""
    return tuple(
        RecordedMeasure((measure.name,), measure.sql)
        for measure in measures
        if measure.type.is_number and is_repeatable_aggregate(measure.sql)
    )


def is_repeatable_aggregate(aggregate: Expression) -> bool:
    calls = aggregate.find_all(exp.AggFunc, exp.Anonymous, exp.Window)
    return all(isinstance(call, _REPEATABLE_AGGREGATES) for call in calls)
