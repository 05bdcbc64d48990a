"""Splits a measure into sums over rows, whose moments the database computes for each group."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto

from sqlglot import exp

from dmql.common.aggregates import is_decomposable, split_filter
from dmql.common.sql import Expression, copy_tree, sql
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation
from dmql.olap.star_schema import ROW_ID_PREFIX

ROWS, NUMERATOR, NUMERATOR_SQUARES, DENOMINATOR, DENOMINATOR_SQUARES, PRODUCTS = range(6)
"""The indices of the moments. A measure that is not a ratio has only the first three."""


class MeasureForm(StrEnum):
    SUM = auto()
    RATIO = auto()


@dataclass(frozen=True)
class SplitMeasure:
    attribute: Attribute
    form: MeasureForm
    moments: tuple[Expression, ...]
    factor: float = 1
    """The constant by which the numerator is multiplied."""
    proxy: str | None = None
    """If the measure cannot be split, this names what `moments` measure instead, to guide the search."""
    has_contributions: bool = True

    def __str__(self) -> str:
        return f"{self.attribute.name} ({f'searched by {self.proxy}' if self.proxy else self.form})"


def split_measure(measure: Attribute, rows: Relation, context: Context) -> SplitMeasure:
    if split := _split_expression(measure, measure.sql):
        return split
    has_fan_out = any(column.name.startswith(ROW_ID_PREFIX) for column in measure.sql.find_all(exp.Column))
    if has_fan_out and (split := _split_expression(measure, measure.sql.transform(_restore_joined_aggregate))):
        return replace(split, proxy="its value over the joined rows", has_contributions=split.form is MeasureForm.SUM)
    proxy, name = sql("count(*)"), "the row count"
    aggregate = measure.sql.find(exp.AggFunc)
    if aggregate and isinstance(argument := aggregate.this, Expression) and not aggregate.find(exp.Distinct, exp.Order):
        is_value = not has_fan_out and argument.find(exp.Column) and not argument.find(exp.AggFunc)
        if is_value and context.describe_query(rows.build_select(argument))[0].type.is_number:
            proxy, name = sql("avg($value)", value=argument), "the average of its argument"
    split = _split_expression(measure, proxy)
    assert split
    return replace(split, proxy=name, has_contributions=False)


def _restore_joined_aggregate(node: Expression) -> Expression:
    """Invert the rewrite of `binder.fan_out`, which aggregates a list of the distinct rows of one table."""
    if isinstance(node, exp.Case) and node.args["ifs"][0].this == sql("count(*) = 0"):
        return copy_tree(node.args["ifs"][0].args["true"])
    if isinstance(node, exp.Anonymous) and node.name.lower() == "list_aggregate" and (rows := node.find(exp.Filter)):
        function, struct = node.expressions[1].name, rows.find(exp.Struct)
        if struct and function in ("count", "avg"):
            value, condition = struct.expressions[-1].expression, split_filter(rows)[1]
            return sql(f"{function}($value) filter (where $condition)", value=value, condition=condition)
    return node


def _split_expression(measure: Attribute, expression: Expression) -> SplitMeasure | None:
    factor, node = _extract_factor(expression)
    if isinstance(node, exp.Div):
        divisor = node.expression.unnest()
        if isinstance(divisor, exp.Nullif) and _parse_constant(divisor.expression) == 0:
            divisor = divisor.this
        dividend_factor, dividend = _extract_factor(node.this)
        numerator, denominator = _build_row_value(dividend), _build_row_value(divisor)
        if numerator is None or denominator is None:
            return None
        moments = (*_build_moments(numerator), *_build_moments(denominator)[1:], _sum_product(numerator, denominator))
        return SplitMeasure(measure, MeasureForm.RATIO, moments, factor * dividend_factor)
    if isinstance(split_filter(node)[0], exp.Avg) and is_decomposable(node):
        value = _apply_filter(node, split_filter(node)[0].this)
        sums, count = _build_moments(value), sql("count($value)", value=value)
        return SplitMeasure(measure, MeasureForm.RATIO, (*sums, count, count, sums[NUMERATOR]), factor)
    total = _build_row_value(node)
    return None if total is None else SplitMeasure(measure, MeasureForm.SUM, _build_moments(total), factor)


def _extract_factor(node: Expression) -> tuple[float, Expression]:
    """Return a constant and an expression whose product is `node`, without casts to floats and defaults of 0."""
    node = node.unnest()
    is_cast = isinstance(node, exp.Cast) and node.is_type(*exp.DataType.FLOAT_TYPES)
    if is_cast or (isinstance(node, exp.Coalesce) and list(map(_parse_constant, node.expressions)) == [0]):
        return _extract_factor(node.this)
    multiplier, operand = None, node.this
    if isinstance(node, exp.Neg):
        multiplier = -1.0
    elif isinstance(node, exp.Mul | exp.Div) and (constant := _parse_constant(node.expression)):
        multiplier = constant if isinstance(node, exp.Mul) else 1 / constant
    elif isinstance(node, exp.Mul):
        multiplier, operand = _parse_constant(node.this), node.expression
    if multiplier is None:
        return 1, node
    factor, operand = _extract_factor(operand)
    return multiplier * factor, operand


def _parse_constant(node: Expression) -> float | None:
    return float(literal.to_py()) if (literal := node.unnest()).is_number else None


def _build_row_value(expression: Expression) -> Expression | None:
    """Return the value of one row whose sum is `expression`, or None if there is none. NULL stands for 0."""
    factor, node = _extract_factor(expression)
    function = split_filter(node)[0]
    if isinstance(node, exp.Add | exp.Sub):
        left, right = _build_row_value(node.this), _build_row_value(node.expression)
        if left is None or right is None:
            return None
        operator = "+" if isinstance(node, exp.Add) else "-"
        value = sql(f"coalesce(cast($a as double), 0) {operator} coalesce(cast($b as double), 0)", a=left, b=right)
    elif not isinstance(function, exp.Sum | exp.Count | exp.CountIf) or not is_decomposable(node):
        return None
    elif isinstance(function, exp.Sum):
        value = _apply_filter(node, function.this)
    elif function.this is None or isinstance(function.this, exp.Star):
        value = _apply_filter(node, sql("1"))
    else:
        test = "$argument" if isinstance(function, exp.CountIf) else "$argument is not null"
        value = _apply_filter(node, sql(f"case when {test} then 1 end", argument=function.this))
    return value if factor == 1 else sql("$factor * cast($value as double)", factor=factor, value=value)


def _apply_filter(aggregate: Expression, value: Expression) -> Expression:
    condition = split_filter(aggregate)[1]
    return sql("case when $condition then $value end", condition=condition, value=value) if condition else value


def _build_moments(value: Expression) -> tuple[Expression, ...]:
    return sql("count(*)"), _sum_product(value), _sum_product(value, value)


def _sum_product(*values: Expression) -> Expression:
    match [value for value in values if value != sql("1")]:
        case [left, right]:
            return sql("sum(cast($left as double) * cast($right as double))", left=left, right=right)
        case [value]:
            return sql("sum($value)", value=value)
    return sql("count(*)")
