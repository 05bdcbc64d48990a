"""Translates DuckDB expressions into a source's SQL, for the operators that behave identically there."""

import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

from sqlglot import exp

from dmql.backend.columns import ColumnType
from dmql.common.sql import Expression, to_literal
from dmql.connectors.connector import IndexKey, SqlDialect, TypeFamily, get_digits, get_type_family

type ConstantEvaluator = Callable[[Expression], tuple[object, ColumnType]]
_OperatorTable = dict[type[Expression], str]

_NUMBERS = (TypeFamily.INTEGER, TypeFamily.DECIMAL, TypeFamily.FLOAT)
_DATES = (TypeFamily.DATE, TypeFamily.TIMESTAMP, TypeFamily.TIMESTAMPTZ)
COMPARISONS: _OperatorTable = {exp.EQ: "=", exp.NEQ: "<>", exp.LT: "<", exp.LTE: "<=", exp.GT: ">", exp.GTE: ">="}
_ARITHMETIC: _OperatorTable = {exp.Add: "+", exp.Sub: "-", exp.Mul: "*"}
_DATE_PARTS: _OperatorTable = {exp.Year: "%Y", exp.Month: "%m", exp.Day: "%d"}
_CONSTANT_NODES = (
    *(exp.Literal, exp.Boolean, exp.Null, exp.Placeholder, exp.Paren, exp.Neg, exp.Cast, exp.DataType),
    *(exp.DataTypeParam, exp.Interval, exp.Var, exp.CurrentDate, exp.CurrentTimestamp),
    *(exp.Div, exp.Add, exp.Sub, exp.Mul),
)
_MAX_IN_LIST_LENGTH = 10_000
_REGION_NAME = re.compile(r"UTC|[A-Z][a-z]+(/[A-Z][a-z][\w-]*)+")


class NotPushableError(Exception):
    """The expression must be evaluated in DuckDB."""


@dataclass(frozen=True)
class RemoteTerm:
    """SQL in the source's dialect that is safe to use as an operand."""

    sql: str
    family: TypeFamily
    value: object = None
    """The value, if the term is a constant."""
    digits: tuple[int, int] = (20, 0)
    """The maximum digit counts of an exact number, before and after the decimal point."""
    index_key: IndexKey | None = None
    is_enum: bool = False
    """If true, `sql` is a label, which has the equality but not the order of the value."""


@dataclass(frozen=True)
class ExpressionTranslator:
    dialect: SqlDialect
    resolve_column: Callable[[exp.Column], RemoteTerm | None]
    evaluate: ConstantEvaluator
    """DuckDB evaluates constants, so that parameters and date arithmetic keep its semantics."""
    is_same_timezone: Callable[[], bool]
    """Whether DuckDB and the source assign an instant to the same date."""

    def try_translate(self, node: Expression) -> RemoteTerm | None:
        try:
            return self.translate_term(node)
        except NotPushableError:
            return None

    def translate_term(self, node: Expression) -> RemoteTerm:
        node = node.unnest() if isinstance(node, exp.Paren) else node
        if isinstance(node, exp.Column):
            return self.resolve_column(node) or _reject_term()
        if all(map(_is_constant_node, node.walk())):
            return self._translate_constant(node)
        rule = _RULES.get(type(node))
        return rule(self, node) if rule else _reject_term()

    def translate_condition(self, node: Expression) -> str:
        term = self.translate_term(node)
        return term.sql if term.family is TypeFamily.BOOLEAN else _reject_term().sql

    def to_double(self, term: RemoteTerm) -> RemoteTerm:
        if term.family is TypeFamily.FLOAT:
            return term
        if isinstance(term.value, int | Decimal):
            return self.build_literal(float(term.value), TypeFamily.FLOAT)
        if term.family not in _NUMBERS:
            raise NotPushableError
        return RemoteTerm(self.dialect.double.format(term.sql), TypeFamily.FLOAT)

    def coerce_comparands(self, nodes: Sequence[Expression]) -> list[RemoteTerm]:
        """Translate the operands of a comparison. Constants take the type of the others where that is lossless."""
        terms = [self.translate_term(node) for node in nodes]
        families = {term.family for term in terms if term.value is None} - {TypeFamily.NULL}
        if len(families) == 1:
            terms = [self._narrow_constant(term, *families) for term in terms]
        terms, family = self._coerce_terms(terms)
        if self.dialect.max_digits.get(family) and family is TypeFamily.DECIMAL:
            self._build_term("", family, _get_common_digits(terms))
        return terms

    def _narrow_constant(self, term: RemoteTerm, family: TypeFamily) -> RemoteTerm:
        value = term.value
        if family is TypeFamily.INTEGER and isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,18}", value):
            return self.build_literal(int(value), family)
        if not isinstance(value, datetime) or family not in (TypeFamily.DATE, TypeFamily.TIMESTAMP):
            return term
        if value.tzinfo and _is_near_clock_change(value):
            return term
        value = value.replace(tzinfo=None)
        if family is TypeFamily.TIMESTAMP:
            return self.build_literal(value, family)
        return self.build_literal(value.date(), family) if value.time() == time.min else term

    def _translate_constant(self, node: Expression) -> RemoteTerm:
        if isinstance(node, exp.Null):
            return RemoteTerm("null", TypeFamily.NULL)
        if node.is_string:
            return self.build_literal(node.name, TypeFamily.TEXT)
        if isinstance(node, exp.Literal) and node.name.isdecimal() and len(node.name) < 19:
            return self.build_literal(int(node.name), TypeFamily.INTEGER)
        value, column_type = self.evaluate(node)
        return self.build_literal(value, get_type_family(column_type))

    def build_literal(self, value: object, family: TypeFamily) -> RemoteTerm:
        dialect = self.dialect
        match value:
            case bool():
                text = "(1 = 1)" if value else "(1 = 0)"
            case int() if abs(value) < 2**63:
                text = f"({value})" if value < 0 else str(value)
            case Decimal():
                text = f"({value:f})"
            case float() if math.isfinite(value) and family is TypeFamily.FLOAT:
                text = dialect.double_literal.format(f"'{value!r}'")
            case str() if family is TypeFamily.TEXT and "\0" not in value:
                text = dialect.text.format(dialect.quote_string(value))
            case datetime() if family is TypeFamily.TIMESTAMP:
                text = dialect.timestamp.format(f"'{value}'")
            case datetime() if family is TypeFamily.TIMESTAMPTZ and 1 < value.year < 9999:
                text = dialect.timestamptz.format(f"'{value.astimezone(UTC).replace(tzinfo=None)}{dialect.utc_suffix}'")
            case date() if family is TypeFamily.DATE:
                text = dialect.date.format(f"'{value}'")
            case _:
                raise NotPushableError
        if not isinstance(value, int | Decimal):
            return RemoteTerm(text, family, value)
        whole, _, fraction = text.strip("(-)").partition(".")
        return RemoteTerm(text, family, value, (len(whole), len(fraction)))

    def _coerce_operands(self, nodes: Sequence[Expression]) -> tuple[list[RemoteTerm], TypeFamily]:
        return self._coerce_terms([self.translate_term(node) for node in nodes])

    def _coerce_terms(self, terms: list[RemoteTerm]) -> tuple[list[RemoteTerm], TypeFamily]:
        """Coerce `terms` to the common type family that DuckDB would use."""
        families = {term.family for term in terms} - {TypeFamily.NULL}
        temporal = {term.family for term in terms if term.value is None}.intersection(_DATES)
        if len(families) > 1 and len(temporal) == 1:
            terms = [self._coerce_to_date(term, *temporal) for term in terms]
        elif len(families) > 1 and TypeFamily.FLOAT in families:
            terms = [term if term.family is TypeFamily.NULL else self.to_double(term) for term in terms]
        elif families == {TypeFamily.INTEGER, TypeFamily.DECIMAL}:
            return terms, TypeFamily.DECIMAL
        families = {term.family for term in terms} - {TypeFamily.NULL}
        if len(families) != 1 or TypeFamily.OPAQUE in families:
            raise NotPushableError
        return terms, families.pop()

    def _coerce_to_date(self, term: RemoteTerm, family: TypeFamily) -> RemoteTerm:
        is_widened = term.value and term.family in _DATES[: _DATES.index(family)]
        if isinstance(term.value, str) or is_widened:
            target = exp.DataType.build(family.name)
            return self._translate_constant(exp.TryCast(this=to_literal(str(term.value)), to=target))
        return term

    def _build_term(self, sql: str, family: TypeFamily, digits: tuple[int, int]) -> RemoteTerm:
        is_exact = sum(digits) <= self.dialect.max_digits.get(family, math.inf)
        return RemoteTerm(sql, family, digits=digits) if is_exact else _reject_term()

    def _translate_local_time(self, node: Expression) -> str:
        """Translate a date or a timestamp as a value that has no timezone."""
        term = self.translate_term(node)
        if term.family is TypeFamily.TIMESTAMPTZ:
            return self.dialect.local_time.format(term.sql) if self.is_same_timezone() else _reject_term().sql
        return term.sql if term.family in _DATES else _reject_term().sql

    # Translation rules by node type

    def _translate_comparison(self, node: Expression) -> RemoteTerm:
        left, right = self.coerce_comparands([node.this, node.expression])
        if not isinstance(node, exp.EQ | exp.NEQ):
            _reject_enums([left, right])
        return RemoteTerm(f"({left.sql} {COMPARISONS[type(node)]} {right.sql})", TypeFamily.BOOLEAN)

    def _translate_null_safe_eq(self, node: Expression) -> RemoteTerm:
        operands = (term.sql for term in self.coerce_comparands([node.this, node.expression]))
        equality = f"({self.dialect.null_safe_eq.format(*operands)})"
        return RemoteTerm(equality if isinstance(node, exp.NullSafeEQ) else f"(not {equality})", TypeFamily.BOOLEAN)

    def _translate_between(self, node: Expression) -> RemoteTerm:
        value, low, high = self.coerce_comparands([node.this, node.args["low"], node.args["high"]])
        _reject_enums([value, low, high])
        term = RemoteTerm(f"({value.sql} between {low.sql} and {high.sql})", TypeFamily.BOOLEAN)
        return _reject_term() if node.args.get("symmetric") else term

    def _translate_in(self, node: Expression) -> RemoteTerm:
        if not 0 < len(node.expressions) <= _MAX_IN_LIST_LENGTH:
            raise NotPushableError
        value, *members = (term.sql for term in self.coerce_comparands([node.this, *node.expressions]))
        return RemoteTerm(f"({value} in ({', '.join(members)}))", TypeFamily.BOOLEAN)

    def _translate_is(self, node: Expression) -> RemoteTerm:
        value = self.translate_term(node.this).sql
        if isinstance(node.expression, exp.Boolean):
            value, truth = self.translate_condition(node.this), "true" if node.expression.this else "false"
        else:
            truth = "null" if isinstance(node.expression, exp.Null) else _reject_term().sql
        return RemoteTerm(f"({value} is {'not ' if node.args.get('negate') else ''}{truth})", TypeFamily.BOOLEAN)

    def _translate_and_or(self, node: Expression) -> RemoteTerm:
        operands = map(self.translate_condition, node.flatten())
        return RemoteTerm(f"({f' {node.key} '.join(operands)})", TypeFamily.BOOLEAN)

    def _translate_not(self, node: Expression) -> RemoteTerm:
        return RemoteTerm(f"(not {self.translate_condition(node.this)})", TypeFamily.BOOLEAN)

    def _translate_case(self, node: Expression) -> RemoteTerm:
        branches, operand = node.args["ifs"], node.this
        tests = [exp.EQ(this=operand.copy(), expression=arm.this.copy()) if operand else arm.this for arm in branches]
        conditions = list(map(self.translate_condition, tests))
        results = [*(arm.args["true"] for arm in branches), node.args.get("default") or exp.null()]
        terms, family = self._coerce_operands(results)
        _reject_enums(terms)
        *values, default = (term.sql for term in terms)
        arms = " ".join(f"when {test} then {value}" for test, value in zip(conditions, values, strict=True))
        return self._build_term(f"(case {arms} else {default} end)", family, _get_common_digits(terms))

    def _translate_coalesce(self, node: Expression) -> RemoteTerm:
        operands, family = self._coerce_operands([node.this, *node.expressions])
        _reject_enums(operands)
        text = f"coalesce({', '.join(term.sql for term in operands)}, null)"
        return self._build_term(text, family, _get_common_digits(operands))

    def _translate_arithmetic(self, node: Expression) -> RemoteTerm:
        (left, right), family = self._coerce_operands([node.this, node.expression])
        if family not in _NUMBERS:
            raise NotPushableError
        whole, scale = _get_common_digits([left, right])
        if isinstance(node, exp.Mul):
            whole, scale = left.digits[0] + right.digits[0], left.digits[1] + right.digits[1]
        # Spark reserves one more digit for a product too.
        whole += family is TypeFamily.DECIMAL or not isinstance(node, exp.Mul)
        return self._build_term(f"({left.sql} {_ARITHMETIC[type(node)]} {right.sql})", family, (whole, scale))

    def _translate_division(self, node: Expression) -> RemoteTerm:
        """Push down only division by a nonzero constant, because databases differ on division by zero."""
        left, right = (self.to_double(self.translate_term(side)) for side in (node.this, node.expression))
        return RemoteTerm(f"({left.sql} / {right.sql})", TypeFamily.FLOAT) if right.value else _reject_term()

    def _translate_neg_abs(self, node: Expression) -> RemoteTerm:
        operand = self.translate_term(node.this)
        text = f"(- {operand.sql})" if isinstance(node, exp.Neg) else f"abs({operand.sql})"
        return self._build_term(text, operand.family, operand.digits) if operand.family in _NUMBERS else _reject_term()

    def _translate_cast(self, node: Expression) -> RemoteTerm:
        operand, target = self.translate_term(node.this), node.args["to"]
        if target.is_type("double"):
            return self.to_double(operand)
        if target.is_type("date"):
            return RemoteTerm(self.dialect.date.format(self._translate_local_time(node.this)), TypeFamily.DATE)
        if target.is_type("text", "varchar") and operand.family is TypeFamily.INTEGER:
            return self._build_feature_term("integer_text", TypeFamily.TEXT, operand)
        is_noop = target.is_type("text", "varchar") and operand.family is TypeFamily.TEXT
        is_noop |= target.is_type("bigint") and operand.family is TypeFamily.INTEGER
        return replace(operand, is_enum=False) if is_noop else _reject_term()

    def _translate_try_cast(self, node: Expression) -> RemoteTerm:
        """Translate a postal code or its prefix: an integer, or the floor of one divided by a constant, as BIGINT."""
        value, has_floor = node.this, isinstance(node.this, exp.Floor) and isinstance(node.this.this, exp.Div)
        operand = self.translate_term(value.this.this if has_floor else value)
        is_divided = not has_floor or (value.this.expression.is_int and int(value.this.expression.to_py()) > 1)
        if not (node.args["to"].is_type("bigint") and operand.family is TypeFamily.INTEGER and is_divided):
            raise NotPushableError
        quotient = self.translate_term(value.this) if has_floor else operand
        return self._build_feature_term("floor", TypeFamily.INTEGER, quotient)

    def _translate_left(self, node: Expression) -> RemoteTerm:
        text, length = self.translate_term(node.this), self.translate_term(node.expression)
        if text.family is not TypeFamily.TEXT or not (isinstance(length.value, int) and 0 < length.value < 2**31):
            raise NotPushableError
        return self._build_feature_term("left", TypeFamily.TEXT, text, length)

    def _translate_timezone(self, name: Expression, instant: Expression) -> RemoteTerm:
        """Databases agree on the names of regions, but not on abbreviations or the sign of an offset."""
        operand = self.translate_term(instant)
        if operand.family is not TypeFamily.TIMESTAMPTZ or not (name.is_string and _REGION_NAME.fullmatch(name.name)):
            raise NotPushableError
        return self._build_feature_term("timezone", TypeFamily.TIMESTAMP, self.translate_term(name), operand)

    def _build_feature_term(self, function: str, family: TypeFamily, *operands: RemoteTerm) -> RemoteTerm:
        template = self.dialect.feature_functions.get(function)
        return RemoteTerm(template.format(*(term.sql for term in operands)), family) if template else _reject_term()

    def _translate_calendar_function(self, node: Expression) -> RemoteTerm:
        if not (template := self.dialect.calendar_functions.get(type(node))):
            raise NotPushableError
        family = TypeFamily.TEXT if isinstance(node, exp.Dayname) else TypeFamily.INTEGER
        return RemoteTerm(template.format(self._translate_local_time(node.this)), family)

    def _translate_date_part(self, node: Expression) -> RemoteTerm:
        operand = self._translate_local_time(node.this)
        text = self.dialect.date_part.format(operand, part=node.key, code=_DATE_PARTS[type(node)])
        return RemoteTerm(text, TypeFamily.INTEGER, digits=get_digits(ColumnType("INTEGER")))

    def _translate_function(self, node: Expression) -> RemoteTerm:
        if node.name.lower() == "timezone" and len(node.expressions) == 2:
            return self._translate_timezone(*node.expressions)
        if node.name.lower() != "isfinite" or len(node.expressions) != 1:
            raise NotPushableError
        if (operand := self.translate_term(node.expressions[0])).family in _DATES and operand.value is None:
            # A source's infinite dates are read as missing.
            return RemoteTerm(f"({operand.sql} = {operand.sql})", TypeFamily.BOOLEAN)
        # In every database that has NaN, it is greater than every number.
        number, largest = self.to_double(operand), self.build_literal(sys.float_info.max, TypeFamily.FLOAT)
        return RemoteTerm(f"(abs({number.sql}) <= {largest.sql})", TypeFamily.BOOLEAN)


def _is_constant_node(node: Expression) -> bool:
    return isinstance(node, _CONSTANT_NODES) or (isinstance(node, exp.Anonymous) and node.name.lower() == "now")


def _is_near_clock_change(instant: datetime) -> bool:
    """Return whether local times around `instant` may be in a different order from their instants."""
    if not 1 < instant.year < 9999:
        return True
    return (instant - timedelta(days=1)).utcoffset() != (instant + timedelta(days=1)).utcoffset()


def _get_common_digits(terms: Sequence[RemoteTerm]) -> tuple[int, int]:
    digits = [term.digits for term in terms if term.family is not TypeFamily.NULL]
    return max(whole for whole, _ in digits), max(scale for _, scale in digits)


def _reject_enums(terms: Sequence[RemoteTerm]) -> None:
    if any(term.is_enum for term in terms):
        raise NotPushableError


def _reject_term() -> RemoteTerm:
    raise NotPushableError


_RULES: dict[type[Expression], Callable[[ExpressionTranslator, Expression], RemoteTerm]] = {
    **dict.fromkeys(COMPARISONS, ExpressionTranslator._translate_comparison),
    **dict.fromkeys(_ARITHMETIC, ExpressionTranslator._translate_arithmetic),
    **dict.fromkeys((exp.Hour, exp.Dayname), ExpressionTranslator._translate_calendar_function),
    **dict.fromkeys(_DATE_PARTS, ExpressionTranslator._translate_date_part),
    **dict.fromkeys((exp.NullSafeEQ, exp.NullSafeNEQ), ExpressionTranslator._translate_null_safe_eq),
    **dict.fromkeys((exp.And, exp.Or), ExpressionTranslator._translate_and_or),
    **dict.fromkeys((exp.Neg, exp.Abs), ExpressionTranslator._translate_neg_abs),
    exp.Between: ExpressionTranslator._translate_between,
    exp.In: ExpressionTranslator._translate_in,
    exp.Is: ExpressionTranslator._translate_is,
    exp.Not: ExpressionTranslator._translate_not,
    exp.Case: ExpressionTranslator._translate_case,
    exp.Coalesce: ExpressionTranslator._translate_coalesce,
    exp.Div: ExpressionTranslator._translate_division,
    exp.Cast: ExpressionTranslator._translate_cast,
    exp.TryCast: ExpressionTranslator._translate_try_cast,
    exp.Left: ExpressionTranslator._translate_left,
    exp.Anonymous: ExpressionTranslator._translate_function,
}
