"""Translates a model's preparation steps and computed attributes to PMML fields, or rejects them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from sqlglot import exp

from dmql.catalog.preparation import Bin, ColumnStep, Fill, Normalize
from dmql.common.sql import Expression, to_sql
from dmql.errors import Error
from dmql.mining.scoring.formula_export import rewrite_hierarchy_lookup
from dmql.mining.scoring.pmml_calendar import DAY_SECONDS, PmmlCalendar
from dmql.mining.scoring.pmml_document import (
    Field,
    Operand,
    PmmlDocument,
    apply_function,
    apply_if_present,
    build_bins,
    build_coalesce,
    get_data_type,
)
from dmql.mining.scoring.utc_offsets import UtcOffsets, match_local_time
from dmql.preprocessing.feature_matrix import to_epoch_days
from dmql.preprocessing.input_schema import InputSchema, ModelInput

type _Kind = Literal["number", "partial", "date", "timestamp", "text", "boolean"]
"""A `partial` number is missing where it is undefined. DuckDB has infinity or NaN, which compare differently."""

_NUMERIC, _TEMPORAL = {"number", "partial"}, {"date", "timestamp"}
_KINDS: dict[str, _Kind] = {"double": "number", "string": "text", "boolean": "boolean"}
_DATA_TYPES = {"text": "string", "boolean": "boolean"}
_ARITHMETIC: dict[type, str] = {exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/", exp.Pow: "pow"}
_UNARY: dict[type, str] = {exp.Abs: "abs", exp.Floor: "floor", exp.Ceil: "ceil"}
_UNARY |= {exp.Ln: "ln", exp.Log: "log10", exp.Sqrt: "sqrt"}
_COMPARISONS: dict[type, str] = {exp.EQ: "equal", exp.NEQ: "notEqual", exp.LT: "lessThan", exp.LTE: "lessOrEqual"}
_COMPARISONS |= {exp.GT: "greaterThan", exp.GTE: "greaterOrEqual"}
_DATE_PARTS = ("year", "quarter", "month", "day", "hour", "minute", "dayofweek", "dayname")


@dataclass(frozen=True)
class _Term:
    field: Field
    kind: _Kind
    """A date or a timestamp is in seconds since 1970."""
    has_timezone: bool = False


def derive_attributes(schema: InputSchema, document: PmmlDocument) -> dict[str, Field]:
    """Declare the raw columns, and return each attribute by name: a number, days since 1970, or text."""
    columns = {column.name.lower(): _declare_column(column, document) for column in schema.columns}
    for step in schema.steps:
        columns[step.column.lower()] = _apply_step(step, columns[step.column.lower()], document)
    fields = {}
    for attribute in schema.attributes:
        name, translator = attribute.name, _FormulaTranslator(attribute.name, columns, document)
        term = translator.translate_node(attribute.to_expression()) if attribute.formula else columns[name.lower()]
        fields[name] = term.field
        if term.kind in _TEMPORAL:
            fields[name] = document.derive_field(f"days({name})", apply_function("/", term.field, DAY_SECONDS))
        elif term.kind == "boolean":
            text = apply_if_present("if", term.field, "true", "false")
            fields[name] = document.derive_field(f"text({name})", text, "string")
    return fields


def _declare_column(column: ModelInput, document: PmmlDocument) -> _Term:
    if column.kind in ("terms", "other"):
        raise Error(f"the column {column.name} has a nested type, which PMML lacks")
    if column.kind not in ("date", "timestamp"):
        return _Term(document.add_input(column.name, _DATA_TYPES.get(column.kind, "double")), column.kind)
    seconds = PmmlCalendar(document, column.name).parse_timestamp(document.add_input(column.name, "string"))
    return _Term(seconds, column.kind, column.has_timezone)


def _apply_step(step: ColumnStep, term: _Term, document: PmmlDocument) -> _Term:
    name = f"{type(step).__name__.lower()}({step.column})"
    if isinstance(step, Fill):
        if step.value is None:
            return term
        value = _parse_seconds(str(step.value)) if term.kind in _TEMPORAL else step.value
        if value is None or get_data_type(value) != term.field.data_type:
            raise Error(f"`fill` changes the type of {step.column}, which has no exact translation to PMML")
        filled = build_coalesce(term.field, document.derive_constant(f"default({step.column})", value))
        return replace(term, field=document.derive_field(name, filled, term.field.data_type))
    if isinstance(step, Normalize):
        scaled = apply_function("/", apply_function("-", term.field, step.origin), step.unit)
        return _Term(document.derive_field(name, scaled), "number")
    outputs, data_type = (step.labels, "string") if isinstance(step, Bin) else (step.means, "double")
    bins = build_bins(term.field, step.cut_points, outputs)
    return _Term(document.derive_field(name, bins, data_type), _KINDS[data_type])


def _parse_seconds(text: str) -> float | None:
    try:
        return round(to_epoch_days(datetime.fromisoformat(text)) * DAY_SECONDS)
    except ValueError:
        return None


@dataclass(frozen=True)
class _FormulaTranslator:
    """Gives each subexpression a field, since SQL's treatment of NULL needs most operands twice."""

    name: str
    columns: Mapping[str, _Term]
    document: PmmlDocument

    def translate_node(self, node: Expression) -> _Term:
        term = self._translate_leaf(node) or self._translate_arithmetic(node) or self._translate_predicate(node)
        if term := term or self._translate_conditional(node) or self._translate_conversion(node):
            return term
        message = f"`{to_sql(node)}` in the attribute {self.name} has no exact translation to PMML"
        raise Error(message, hint="compute the attribute in the source, as a column, and mine the model again")

    def _derive_term(self, expression: Operand, kind: _Kind) -> _Term:
        return _Term(self.document.derive_field(self.name, expression, _DATA_TYPES.get(kind, "double")), kind)

    def _call_function(self, function: str, *operands: Operand) -> Field:
        return self._derive_term(apply_function(function, *operands), "number").field

    def _floor_to_days(self, seconds: Field) -> Field:
        return self._call_function("floor", apply_function("/", seconds, DAY_SECONDS))

    def _translate_leaf(self, node: Expression) -> _Term | None:
        match node:
            case exp.Paren():
                return self.translate_node(node.this)
            case exp.Boolean():
                return self._derive_term(bool(node.this), "boolean")
            case exp.Literal():
                field = self.document.derive_constant(self.name, node.name if node.is_string else float(node.name))
                return _Term(field, _KINDS[field.data_type])
            # A literal or a date part of a column with a timezone depends on the session's timezone.
            case exp.Column() if not node.table and not self.columns[node.name.lower()].has_timezone:
                return self.columns[node.name.lower()]
            case exp.Anonymous() if local_time := match_local_time(node):
                column, table = local_time
                term = self.columns[column.name.lower()]
                return _Term(self._add_offset(term.field, table), term.kind) if term.has_timezone else None
        return None

    def _add_offset(self, seconds: Field, table: UtcOffsets) -> Field:
        if not any(table.offsets):
            return seconds
        offset: Operand = table.offsets[0]
        if table.transitions:
            bins = build_bins(seconds, table.transitions, list(map(float, table.offsets)))
            offset = self.document.derive_field(self.name, bins)
        return self._call_function("+", seconds, offset)

    def _translate_arithmetic(self, node: Expression) -> _Term | None:
        is_day_count = isinstance(node, exp.DateDiff) and node.text("unit").lower() == "day"
        if not (is_day_count or type(node) in (*_ARITHMETIC, *_UNARY, exp.Neg, exp.Round)):
            return None
        operands = [node.this, node.expression] if is_day_count else node.iter_expressions()
        terms = list(map(self.translate_node, operands))
        kinds, fields = {term.kind for term in terms}, [term.field for term in terms]
        if (is_day_count and kinds <= _TEMPORAL) or (isinstance(node, exp.Sub) and kinds == {"date"}):
            days = map(self._floor_to_days, fields)
            return _Term(self._call_function("-", *days), "number")
        if is_day_count or not kinds <= _NUMERIC or len(terms) != 1 + (type(node) in _ARITHMETIC):
            return None
        kind: _Kind = "partial" if "partial" in kinds else "number"
        match node:
            case exp.Neg():
                return _Term(self._call_function("-", 0, *fields), kind)
            case exp.Round():
                size = self._call_function("floor", apply_function("+", apply_function("abs", *fields), 0.5))
                is_negative = apply_function("lessThan", *fields, 0)
                return _Term(self._call_function("if", is_negative, apply_function("-", 0, size), size), kind)
            case exp.Ln() | exp.Log() | exp.Sqrt():
                is_defined = apply_function(
                    "greaterOrEqual" if isinstance(node, exp.Sqrt) else "greaterThan", *fields, 0
                )
                return self._derive_term(
                    apply_function("if", is_defined, apply_function(_UNARY[type(node)], *fields)), "partial"
                )
            case exp.Pow() if node.expression.name not in ("2", "3") or not isinstance(node.expression, exp.Literal):
                return None
            case exp.Div() if not (node.expression.is_number and float(node.expression.name)):
                quotient = apply_function("if", apply_function("notEqual", fields[1], 0), apply_function("/", *fields))
                return self._derive_term(quotient, "partial") if terms[1].kind == "number" else None
        return _Term(self._call_function((_ARITHMETIC | _UNARY)[type(node)], *fields), kind)

    def _translate_predicate(self, node: Expression) -> _Term | None:
        match node:
            case exp.And() | exp.Or() | exp.Not():
                terms = list(map(self.translate_node, node.iter_expressions()))
                return self._combine_tests(node.key, terms) if {term.kind for term in terms} == {"boolean"} else None
            case exp.Is(expression=exp.Null()) if (term := self.translate_node(node.this)).kind != "partial":
                return self._derive_term(apply_function("isMissing", term.field), "boolean")
            case exp.Anonymous(expressions=[operand]) if node.name.lower() == "isfinite":
                term = self.translate_node(operand)
                is_finite = apply_if_present("equal", term.field, term.field)
                return self._derive_term(is_finite, "boolean") if term.kind == "number" else None
            case exp.Between() if not node.args.get("symmetric"):
                low = self._compare_operands(exp.GTE, node.this, node.args["low"])
                high = self._compare_operands(exp.LTE, node.this, node.args["high"])
                return low and high and self._combine_tests("and", [low, high])
            case exp.In(expressions=[_, *_]):
                tests = [self._compare_operands(exp.EQ, node.this, member) for member in node.expressions]
                return self._combine_tests("or", list(filter(None, tests))) if all(tests) else None
        return self._compare_operands(type(node), node.this, node.expression) if type(node) in _COMPARISONS else None

    def _combine_tests(self, function: str, tests: Sequence[_Term]) -> _Term:
        """In SQL, one false operand decides `and`, and one true operand decides `or`, even if another is NULL."""
        fields = [test.field for test in tests]
        if function == "not" or len(tests) == 1:
            return self._derive_term(apply_if_present("not", *fields), "boolean") if function == "not" else tests[0]
        is_conjunction = function == "and"
        known = apply_function(function, *(build_coalesce(field, is_conjunction) for field in fields))
        is_decided = apply_function("not", known) if is_conjunction else known
        is_complete = apply_function("and", *(apply_function("isNotMissing", field) for field in fields))
        undecided = apply_function("if", is_complete, is_conjunction)
        return self._derive_term(apply_function("if", is_decided, not is_conjunction, undecided), "boolean")

    def _compare_operands(self, operator: type, *operands: Expression) -> _Term | None:
        """Text is only tested for equality, since its order depends on the collation."""
        terms = list(map(self.translate_node, operands))
        if temporal := next((term.kind for term in terms if term.kind in _TEMPORAL), None):
            terms = [self._translate_date(node, temporal) or term for node, term in zip(operands, terms, strict=True)]
        kind = _find_common_kind(terms)
        if kind in (None, "partial") or (kind in _DATA_TYPES and operator not in (exp.EQ, exp.NEQ)):
            return None
        return self._derive_term(apply_if_present(_COMPARISONS[operator], *(term.field for term in terms)), "boolean")

    def _translate_date(self, node: Expression, kind: _Kind) -> _Term | None:
        if (seconds := _parse_seconds(node.name) if node.is_string else None) is None:
            return None
        return self._derive_term(seconds - seconds % DAY_SECONDS if kind == "date" else seconds, kind)

    def _translate_conditional(self, node: Expression) -> _Term | None:
        match node:
            case exp.Coalesce():
                *terms, result = map(self.translate_node, node.iter_expressions())
                if (kind := _find_common_kind([*terms, result])) is None or kind == "partial":
                    return None
                for term in reversed(terms):
                    result = self._derive_term(build_coalesce(term.field, result.field), kind)
                return result
            case exp.Anonymous() if lookup := rewrite_hierarchy_lookup(node):
                return self._translate_conditional(lookup)
            case exp.If():
                return self._translate_conditional(exp.Case(ifs=[node.copy()], default=node.args.get("false")))
            case exp.Case(this=operand, args={"ifs": branches}):
                tests = [
                    self._compare_operands(exp.EQ, operand, when.this) if operand else self.translate_node(when.this)
                    for when in branches
                ]
                results = [*(when.args["true"] for when in branches), node.args.get("default") or exp.Null()]
                return self._select_result(tests, results)
        return None

    def _select_result(self, tests: Sequence[_Term | None], results: Sequence[Expression]) -> _Term | None:
        """Return the result of the first true test, or else the last result."""
        terms = [None if isinstance(node, exp.Null) else self.translate_node(node) for node in results]
        kind = _find_common_kind(list(filter(None, terms)))
        if not kind or not all(test and test.kind == "boolean" for test in tests):
            return None
        selected = terms.pop()
        for test, term in reversed(list(zip(filter(None, tests), terms, strict=True))):
            is_true = build_coalesce(test.field, False)
            # An `if` with no third operand is missing where its test fails.
            condition = is_true if term else apply_function("not", is_true)
            if fields := [branch.field for branch in (term, selected) if branch]:
                selected = self._derive_term(apply_function("if", condition, *fields), kind)
        return selected

    def _translate_conversion(self, node: Expression) -> _Term | None:
        match node:
            case exp.Cast() if node.is_type("date", "timestamp", "timestampntz"):
                kind: _Kind = "date" if node.is_type("date") else "timestamp"
                term = self._translate_date(node.this, kind) or self.translate_node(node.this)
                midnight = self._call_function("*", self._floor_to_days(term.field), DAY_SECONDS)
                return _Term(midnight if kind == "date" else term.field, kind) if term.kind in _TEMPORAL else None
            case exp.Cast() if node.is_type("double"):
                return term if (term := self.translate_node(node.this)).kind in _NUMERIC else None
            case exp.Cast() if node.is_type("text", "varchar"):
                return self._convert_to_text(node.this)
            case exp.Left(expression=exp.Literal(is_int=True) as length):
                # `substring` fails on a shorter text.
                term, pattern = self.translate_node(node.this), f"(?s)^(.{{0,{length.name}}}).*$"
                prefix = apply_if_present("replace", term.field, pattern, "$1")
                return self._derive_term(prefix, "text") if term.kind == "text" else None
            case exp.DPipe():
                left, right = map(self._convert_to_text, (node.this, node.expression))
                return left and right and self._derive_term(apply_if_present("concat", left.field, right.field), "text")
            case exp.TimeToStr() if node.text("format") == "%Y-%m":
                year, month = (self._extract_date_part(part, node.this) for part in ("year", "month"))
                if not (year and month):
                    return None
                separator = apply_function("if", apply_function("lessThan", month.field, 10), "-0", "-")
                texts = self._format_integer(year), separator, self._format_integer(month)
                return self._derive_term(apply_if_present("concat", *texts), "text")
            case exp.TimeToUnix(this=exp.Cast(this=exp.Column() as column) as cast) if cast.is_type("time"):
                if (term := self.translate_node(column)).kind == "text":
                    return _Term(PmmlCalendar(self.document, self.name).parse_time(term.field), "number")
        if part := _find_date_part(node):
            return self._extract_date_part(*part)
        return None

    def _convert_to_text(self, node: Expression) -> _Term | None:
        """Of all numbers, only an integer has the same text everywhere."""
        is_cast = isinstance(node, exp.Cast) and node.is_type("bigint")
        term = self.translate_node(node.this if is_cast else node)
        if term.kind == "number" and (is_cast or _find_date_part(node)):
            return _Term(self._format_integer(term), "text")
        return term if term.kind == "text" and not is_cast else None

    def _extract_date_part(self, part: str, operand: Expression) -> _Term | None:
        if (term := self.translate_node(operand)).kind not in _TEMPORAL:
            return None
        field = PmmlCalendar(self.document, self.name).extract_part(part, term.field)
        return _Term(field, _KINDS[field.data_type])

    def _format_integer(self, term: _Term) -> Field:
        integer = self.document.derive_field(self.name, apply_if_present("round", term.field), "integer")
        return self.document.derive_field(self.name, integer, "string")


def _find_date_part(node: Expression) -> tuple[str, Expression] | None:
    """Return the name of the date part that `node` extracts, and its operand."""
    part, operand = node.key, node.this
    if isinstance(node, exp.Extract):
        part, operand = node.name.lower().replace("dow", "dayofweek"), node.expression
    return (part, operand) if part in _DATE_PARTS else None


def _find_common_kind(terms: Sequence[_Term]) -> _Kind | None:
    kinds = {term.kind for term in terms}
    if len(kinds) <= 1:
        return next(iter(kinds), None)
    return "partial" if kinds == _NUMERIC else "timestamp" if kinds == _TEMPORAL else None
