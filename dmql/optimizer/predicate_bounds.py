"""Derives bounds on result columns from `such that`. They may be loose, because the Filter rechecks every row."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from sqlglot import exp

from dmql.common.sql import Expression, iter_conjuncts
from dmql.logical.patterns import NO_LIMIT, ItemBounds
from dmql.logical.spec import Predicate

# SQL compares measures as floats.
_TOLERANCE_FACTOR = 1 - Fraction(1, 10**12)
_MAX_DENOMINATOR = 10**15
_OPERATORS: dict[type, str] = {exp.GT: ">", exp.GTE: ">=", exp.LT: "<", exp.LTE: "<=", exp.EQ: "="}
_MIRRORED_OPERATORS: dict[type, str] = {exp.GT: "<", exp.GTE: "<=", exp.LT: ">", exp.LTE: ">=", exp.EQ: "="}


@dataclass(frozen=True)
class ColumnBound:
    column: str
    value: Fraction | ItemBounds
    """The minimum of a measure, or the bounds on a list of items."""
    is_complete: bool = True
    """Whether it captures its whole conjunct. The minimum that `lift = 2` implies does not."""


def iter_bounds(predicate: Predicate, parameters: Mapping[str, object]) -> Iterator[ColumnBound | None]:
    """Yield the bound that each conjunct of `predicate` implies, or None if it implies none."""
    for conjunct in iter_conjuncts(predicate.sql):
        left, right = conjunct.args.get("this"), conjunct.args.get("expression")
        match conjunct:
            case exp.Between() if not conjunct.args.get("symmetric"):
                yield _derive_comparison_bound(left, ">=", _get_constant(conjunct.args["low"], parameters))
                yield _derive_comparison_bound(left, "<=", _get_constant(conjunct.args["high"], parameters))
            case exp.In():
                yield _derive_membership_bound(conjunct.args.get("field"), _get_constant(left, parameters))
            case exp.ArrayContains() | exp.Contains():
                yield _derive_membership_bound(left, _get_constant(right, parameters))
            case _ if type(conjunct) not in _OPERATORS:
                yield None
            case _ if (constant := _get_constant(left, parameters)) is not None:
                yield _derive_comparison_bound(right, _MIRRORED_OPERATORS[type(conjunct)], constant)
            case _:
                yield _derive_comparison_bound(left, _OPERATORS[type(conjunct)], _get_constant(right, parameters))


def _derive_membership_bound(operand: Expression | None, item: object) -> ColumnBound | None:
    return None if item is None else ColumnBound(_get_column_name(operand), ItemBounds(contains=(item,)))


def _derive_comparison_bound(operand: Expression | None, operator: str, value: object) -> ColumnBound | None:
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal) or not 0 <= value < NO_LIMIT:
        return None
    lower = math.floor(value) + 1 if operator == ">" else math.ceil(value)
    if isinstance(operand, exp.Length | exp.ArraySize) and not operand.expression:
        upper = math.ceil(value) - 1 if operator == "<" else math.floor(value)
        lengths = ItemBounds(1 if "<" in operator else lower, NO_LIMIT if ">" in operator else upper)
        return ColumnBound(_get_column_name(operand.this), lengths)
    if "<" in operator:
        return None
    column, scale = _get_column_name(operand), _MAX_DENOMINATOR // max(1, lower)
    ratio = Fraction(math.floor(Fraction(value) * _TOLERANCE_FACTOR * scale), scale)
    return ColumnBound(column, Fraction(lower) if column == "count" else ratio, is_complete=operator != "=")


def _get_column_name(expression: Expression | None) -> str:
    return expression.name.lower() if isinstance(expression, exp.Column) and not expression.table else ""


def _get_constant(expression: Expression | None, parameters: Mapping[str, object]) -> object:
    if isinstance(expression, exp.Placeholder):
        return parameters[expression.name]
    return expression.to_py() if isinstance(expression, exp.Literal) else None
