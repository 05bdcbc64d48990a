"""Defines the options and the logical node of `mine changes`."""

from dataclasses import dataclass, replace

from sqlglot import exp

from dmql.common.sql import Expression
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.options import Option, make_integer_parser
from dmql.logical.plan import MiningNode
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import select_scalar_attributes
from dmql.mining.changes.cubes import bind_cube_measure
from dmql.mining.changes.measures import SplitMeasure, split_measure
from dmql.mining.time_series.spec import ROW_COUNT, TimeSeriesNode, bind_measure, bind_time_series

MAX_LENGTH = Option("max_length", make_integer_parser(1, 3), 2, "the maximum number of conditions in a cause")


@dataclass(frozen=True)
class MineChanges(MiningNode):
    """Emits the conditions on `attributes` that explain the change of `measure` between two sides."""

    measure: SplitMeasure
    attributes: tuple[Attribute, ...]
    periods: TimeSeriesNode | None
    """The row count of each period, or None if `for` and `versus` define the sides."""
    lists_values: bool
    """Whether the statement names one attribute, so that the result has all its values and nothing is searched."""


def bind_changes(spec: MiningSpec, context: Context) -> MineChanges:
    spec = bind_cube_measure(spec, context)
    measure, periods = bind_measure(spec, context), _bind_periods(spec, context)
    time = periods.over.sql if periods else None
    attributes = [attribute for attribute in select_scalar_attributes(spec, context) if attribute.sql != time]
    measure_columns = _collect_column_names(measure.sql)
    attributes = [
        attribute
        for attribute in attributes
        if spec.is_explicit(attribute) or measure_columns.isdisjoint(_collect_column_names(attribute.sql))
        # Two tables may not have the same columns.
        if not spec.rows.get_attribute(attribute.name)
        or all(side.rows.get_attribute(attribute.name) for side in spec.classes)
    ]
    if not attributes:
        raise Error("no attribute remains to explain the change", spec.span, "add `in relevance to …`")
    lists_values = spec.has_attribute_list and len(attributes) == 1
    if lists_values and MAX_LENGTH in spec.options:
        raise Error("`max_length` needs several attributes to combine", spec.options.spans[MAX_LENGTH.name])
    split = split_measure(measure, spec.rows, context)
    return MineChanges(spec.rows, spec, split, tuple(attributes), periods, lists_values)


def _bind_periods(spec: MiningSpec, context: Context) -> TimeSeriesNode | None:
    if len(spec.classes) > 2:
        raise Error("`mine changes` compares two sides", spec.clauses["versus"], "write `for AFTER versus BEFORE`")
    if spec.classes and spec.over:
        raise Error("the sides are given twice", spec.clauses["over"], "keep either `over` or `versus`")
    if spec.classes:
        return None
    dates = [attribute for attribute in spec.rows.attributes if attribute.type.is_date]
    generalized = [clause.attribute for clause in spec.generalize.values() if clause.attribute.type.is_date]
    time = spec.over or next((choices[0] for choices in (generalized, dates) if len(choices) == 1), None)
    if time is None:
        hint = "add `over DATE`, or `for after where … versus before where …`"
        raise Error("the statement does not specify what to compare", spec.span, hint)
    if not spec.over:
        context.add_note(f"over {time.name}")
    generalize = {key: clause for key, clause in spec.generalize.items() if clause.attribute.sql == time.sql}
    row_counts = replace(spec, analyze=(ROW_COUNT,), over=time, generalize=generalize, group_by=())
    return bind_time_series(TimeSeriesNode, row_counts, context)


def _collect_column_names(expression: Expression) -> set[str]:
    return {column.name.lower() for column in expression.find_all(exp.Column)}
