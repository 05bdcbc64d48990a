"""Partial aggregates: which aggregates decompose, into which partials, and how the partials merge."""

from collections.abc import Callable

from sqlglot import exp

from dmql.common.sql import Expression, sql

_MERGE_TEMPLATES: dict[type[Expression], str] = {
    # `sum` widens to HUGEINT and is NULL for no rows, whereas a count is a BIGINT and is 0.
    exp.Count: "cast(coalesce(sum($partial), 0) as bigint)",
    exp.CountIf: "sum($partial)",
    exp.Sum: "sum($partial)",
    exp.Min: "min($partial)",
    exp.Max: "max($partial)",
}


def split_filter(aggregate: Expression) -> tuple[Expression, Expression | None]:
    """Return the function call of `aggregate` and the condition of its `filter` clause, if any."""
    if isinstance(aggregate, exp.Filter):
        return aggregate.this, aggregate.expression.this
    return aggregate, None


def is_decomposable(aggregate: Expression) -> bool:
    """Return whether `decompose_aggregate` supports `aggregate`. For `avg`, the argument must also be numeric."""
    function, _ = split_filter(aggregate)
    has_modifiers = function.expressions or aggregate.find(exp.Distinct, exp.Order)
    return type(function) in (*_MERGE_TEMPLATES, exp.Avg) and not has_modifiers


def merge_partial(function: type[Expression], partial: Expression) -> Expression:
    """Return the aggregate that merges `partial`, a column of results of `function` over disjoint sets of rows."""
    return sql(_MERGE_TEMPLATES[function], partial=partial)


def decompose_aggregate(aggregate: Expression, register_partial: Callable[[Expression], Expression]) -> Expression:
    """Return an expression that computes `aggregate` from partial aggregates. An average becomes sum / count.

    `register_partial` receives each partial aggregate, with any `filter` clause, and returns its column.
    """
    function, condition = split_filter(aggregate)
    if not isinstance(function, exp.Avg):
        return merge_partial(type(function), register_partial(aggregate))
    partials: list[Expression] = [exp.Sum(this=function.this.copy()), exp.Count(this=function.this.copy())]
    if condition:
        partials = [exp.Filter(this=partial, expression=aggregate.expression.copy()) for partial in partials]
    total, count = (decompose_aggregate(partial, register_partial) for partial in partials)
    return exp.paren(sql("cast($total as double) / nullif($count, 0)", total=total, count=count))
