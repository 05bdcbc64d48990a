"""Translates a model's computed attributes for exported SQL, and rejects any expression that could score differently.

Databases disagree on integer division, dates, casts, case folding and `like`, so a general transpiler is not enough.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from sqlglot import exp

from dmql.backend.columns import ColumnType
from dmql.backend.tokenizer import find_tokenizer_calls, inline_tokenizer
from dmql.common.sql import Expression, to_sql
from dmql.errors import Error
from dmql.logical.relations import Attribute
from dmql.mining.scoring.sql_dialects import build_portable_value, to_dialect
from dmql.mining.scoring.utc_offsets import UtcOffsets, match_local_time
from dmql.preprocessing.feature_matrix import to_epoch_days
from dmql.preprocessing.input_schema import InputSchema, ModelInput, build_input_attributes, to_input_kind

type TermKind = Literal["integer", "number", "partial", "date", "timestamp", "text", "boolean", "null", "other"]
"""A `partial` number may be undefined, as in `1 / 0`. DuckDB then gives infinity or NaN, and the export gives NULL.
Both are missing as an attribute's value, but they compare differently. Dates and timestamps are days since 1970."""

_FINITE, _TEMPORAL = {"integer", "number", "null"}, {"date", "timestamp"}
_NUMERIC = {*_FINITE, "partial"}
_ARITHMETIC: dict[type, str] = {exp.Add: "+", exp.Sub: "-", exp.Mul: "*"}
_COMPARISONS: dict[type, str] = {exp.EQ: "=", exp.NEQ: "<>", exp.LT: "<", exp.LTE: "<=", exp.GT: ">", exp.GTE: ">="}
_NUMBER_FUNCTIONS: dict[type, str] = {
    exp.Neg: "(- {0})",
    exp.Abs: "abs({0})",
    exp.Floor: "floor({0})",
    exp.Ceil: "ceil({0})",
    exp.Round: "(sign({0}) * floor(abs({0}) + 5e-1))",
    exp.Ln: "case when {0} > 0 then ln({0}) end",
    exp.Log: "case when {0} > 0 then log10({0}) end",
    exp.Sqrt: "case when {0} >= 0 then sqrt({0}) end",
}
_DATE_PARTS: dict[type, str] = {exp.Year: "year", exp.Quarter: "quarter", exp.Month: "month", exp.Day: "day"}
_DATE_PARTS |= {exp.Hour: "hour", exp.Minute: "minute", exp.DayOfWeek: "dow"}
_SQLITE_PARTS = {"year": "%Y", "month": "%m", "day": "%d", "hour": "%H", "minute": "%M", "dow": "%w"}
_WEEKDAYS = ("Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
_SECONDS_SQL = {
    "postgres": "extract(epoch from cast({0} as time))",
    "mysql": "time_to_sec({0})",
    "sqlite": "strftime('%H', {0}) * 3600 + strftime('%M', {0}) * 60 + strftime('%f', {0})",
    "spark": "hour({0}) * 3600 + minute({0}) * 60 + extract(second from {0})",
}
_UTC_TIME_SQL = {"postgres": "({} at time zone 'UTC')", "sqlite": "datetime({})"}
_ADD_SECONDS_SQL = {"postgres": "({0} + {1} * interval '1 second')", "sqlite": "datetime({0}, {1} || ' seconds')"}
_TYPES = {"text": "VARCHAR", "boolean": "BOOLEAN"}


@dataclass(frozen=True)
class _Term:
    sql: str
    kind: TermKind


def reject_tokenizer(schema: InputSchema, format_name: str) -> None:
    for attribute in schema.attributes:
        if find_tokenizer_calls(attribute.to_expression()):
            name = attribute.source or attribute.name
            message = f"the model splits {name} into terms, which {format_name} cannot do in the same way"
            raise Error(message, hint="export it as .json or as SQL for duckdb, or mine it without that attribute")


def build_export_values(schema: InputSchema, dialect: str) -> dict[str, Expression]:
    """Return the value of each of the model's attributes in `dialect`, by name."""
    if dialect != "duckdb":
        reject_tokenizer(schema, dialect)
    values = {attribute.name: attribute for attribute in build_input_attributes(schema)}
    prepared = build_input_attributes(InputSchema(schema.columns, schema.steps, schema.columns))
    columns = {pair[0].key: pair for pair in zip(prepared, schema.columns, strict=True)}
    for attribute in schema.attributes:
        if attribute.formula is not None and dialect != "duckdb":
            term = _FormulaTranslator(attribute.name, columns, dialect).translate_node(attribute.to_expression())
            dtype = ColumnType(_TYPES.get(attribute.kind, "DOUBLE"))
            values[attribute.name] = Attribute(attribute.name, exp.Var(this=f"({term.sql})"), dtype)
    return {name: inline_tokenizer(build_portable_value(attribute, dialect)) for name, attribute in values.items()}


@dataclass(frozen=True)
class _FormulaTranslator:
    name: str
    columns: Mapping[str, tuple[Attribute, ModelInput]]
    """Each column after the model's preparation steps, with its declaration."""
    dialect: str

    def translate_node(self, node: Expression) -> _Term:
        term = self._translate_leaf(node) or self._translate_arithmetic(node) or self._translate_predicate(node)
        if term := term or self._translate_conditional(node) or self._translate_conversion(node):
            return term
        message = f"`{to_sql(node)}` in the attribute {self.name} has no exact translation to {self.dialect}"
        raise Error(message, hint="compute the attribute in the source, as a column, and mine the model again")

    def _translate_leaf(self, node: Expression) -> _Term | None:
        match node:
            case exp.Paren():
                return self.translate_node(node.this)
            case exp.Null():
                return _Term("null", "null")
            case exp.Boolean():
                return _Term("true" if node.this else "false", "boolean")
            case exp.Literal() if node.is_string:
                return _Term(self._format_sql(node), "text")
            case exp.Literal():
                return _Term(f"{float(node.name):.17e}", "number")
            case exp.Column() if not node.table:
                column, declared = self.columns[node.name.lower()]
                kind = declared.kind if column.type.is_date else to_input_kind(column.type)
                if kind == "number":  # As a double, it neither overflows nor divides as an integer.
                    return _Term(self._format_sql(exp.cast(column.sql, "double")), kind)
                value = column.sql if kind == "boolean" else build_portable_value(column, self.dialect)
                # A literal or a date part of a column with a timezone depends on the session's timezone.
                if declared.has_timezone or kind in ("terms", "other"):
                    return None
                return _Term(f"({self._format_sql(value)})", kind)
        return None

    def _translate_arithmetic(self, node: Expression) -> _Term | None:
        if template := _NUMBER_FUNCTIONS.get(type(node)):
            term, *others = map(self.translate_node, node.iter_expressions())
            is_partial = term.kind == "partial" or template.startswith("case")
            is_valid = term.kind in _NUMERIC and not others
            return self._cast_to_double(template.format(term.sql), is_partial) if is_valid else None
        is_day_count = isinstance(node, exp.DateDiff) and node.text("unit").lower() == "day"
        if not (is_day_count or isinstance(node, (*_ARITHMETIC, exp.Div, exp.Pow))):
            return None
        left, right = self.translate_node(node.this), self.translate_node(node.expression)
        kinds, constant = {left.kind, right.kind}, float(node.expression.name) if node.expression.is_number else None
        if (is_day_count and kinds <= _TEMPORAL) or (isinstance(node, exp.Sub) and kinds == {"date"}):
            return self._cast_to_double(f"floor({left.sql}) - floor({right.sql})")
        if is_day_count or not kinds <= _NUMERIC:
            return None
        if isinstance(node, exp.Pow):
            is_valid = constant in (2, 3) and isinstance(node.expression, exp.Literal)
            return self._cast_to_double(f"power({left.sql}, {right.sql})", "partial" in kinds) if is_valid else None
        if isinstance(node, exp.Div):
            quotient = f"{left.sql} / nullif({right.sql}, 0)"
            return (
                None if right.kind == "partial" else self._cast_to_double(quotient, "partial" in kinds or not constant)
            )
        return self._cast_to_double(f"{left.sql} {_ARITHMETIC[type(node)]} {right.sql}", "partial" in kinds)

    def _translate_predicate(self, node: Expression) -> _Term | None:
        match node:
            case exp.And() | exp.Or() | exp.Not():
                terms = list(map(self.translate_node, node.iter_expressions()))
                text = f"not {terms[0].sql}" if len(terms) == 1 else f" {node.key} ".join(term.sql for term in terms)
                return _Term(f"({text})", "boolean") if all(term.kind == "boolean" for term in terms) else None
            case exp.Is(expression=exp.Null()) if (term := self.translate_node(node.this)).kind != "partial":
                return _Term(f"({term.sql} is null)", "boolean")
            case exp.Anonymous(expressions=[operand]) if node.name.lower() == "isfinite":
                term = self.translate_node(operand)
                test = self._format_sql(exp.Anonymous(this="isfinite", expressions=[exp.Var(this=term.sql)]))
                return _Term(f"({test})", "boolean") if term.kind in _FINITE else None
            case exp.Between() if not node.args.get("symmetric"):
                return self._compare_operands("{0} between {1} and {2}", node.this, node.args["low"], node.args["high"])
            case exp.In(expressions=[_, *_]):
                members = ", ".join(f"{{{index + 1}}}" for index in range(len(node.expressions)))
                return self._compare_operands(f"{{0}} in ({members})", node.this, *node.expressions, is_ordered=False)
        if operator := _COMPARISONS.get(type(node)):
            is_ordered = operator not in ("=", "<>")
            return self._compare_operands(f"{{0}} {operator} {{1}}", node.this, node.expression, is_ordered=is_ordered)
        return None

    def _compare_operands(self, template: str, *operands: Expression, is_ordered: bool = True) -> _Term | None:
        """Text is only tested for equality, since its order depends on the database's collation."""
        terms = list(map(self.translate_node, operands))
        if temporal := next((term.kind for term in terms if term.kind in _TEMPORAL), None):
            terms = [_parse_date_literal(node, temporal) or term for node, term in zip(operands, terms, strict=True)]
        kind = _find_common_kind(terms)
        is_valid = kind in (*_FINITE, *_TEMPORAL) or (kind in ("text", "boolean") and not is_ordered)
        return _Term(f"({template.format(*(term.sql for term in terms))})", "boolean") if is_valid else None

    def _translate_conditional(self, node: Expression) -> _Term | None:
        match node:
            case exp.Coalesce():
                terms = list(map(self.translate_node, node.iter_expressions()))
                kind = _find_common_kind(terms)
                text = f"coalesce({', '.join(term.sql for term in terms)}, null)"
                return _Term(text, kind) if kind and kind != "partial" else None
            case exp.If():
                return self._translate_conditional(exp.Case(ifs=[node.copy()], default=node.args.get("false")))
            case exp.Anonymous() if lookup := rewrite_hierarchy_lookup(node):
                return self._translate_conditional(lookup)
            case exp.Case(this=operand, args={"ifs": branches}):
                tests = [
                    exp.EQ(this=operand.copy(), expression=when.this.copy()) if operand else when.this
                    for when in branches
                ]
                conditions = list(map(self.translate_node, tests))
                *results, default = terms = [
                    self.translate_node(result or exp.null())
                    for result in (*(when.args["true"] for when in branches), node.args.get("default"))
                ]
                cases = " ".join(
                    f"when {test.sql} then {then.sql}" for test, then in zip(conditions, results, strict=True)
                )
                kind = _find_common_kind(terms) if _find_common_kind(conditions) == "boolean" else None
                return _Term(f"case {cases} else {default.sql} end", kind) if kind else None
        return None

    def _translate_conversion(self, node: Expression) -> _Term | None:
        match node:
            case exp.Cast() if node.is_type("date", "timestamp", "timestampntz"):
                kind: TermKind = "date" if node.is_type("date") else "timestamp"
                term = _parse_date_literal(node.this, kind) or self.translate_node(node.this)
                text = f"floor({term.sql})" if kind == "date" else term.sql
                return _Term(text, kind) if term.kind in _TEMPORAL else None
            case exp.Cast() if node.is_type("double"):
                return term if (term := self.translate_node(node.this)).kind in ("number", "partial") else None
            case exp.TryCast() if node.is_type("bigint") and (term := self.translate_node(node.this)).kind == "number":
                rounded = exp.Var(this=_NUMBER_FUNCTIONS[exp.Round].format(term.sql))
                return _Term(self._format_sql(exp.cast(rounded, "bigint")), "integer")
            case exp.TimeToUnix(this=exp.TryCast(this=exp.Column() as column) as cast) if cast.is_type("time"):
                return self._cast_to_double(_SECONDS_SQL[self.dialect].format(self._format_column(column)))
            case exp.Dayname() if weekday := self._extract_date_part("dow", node.this):
                cases = " ".join(f"when {index} then '{name}'" for index, name in enumerate(_WEEKDAYS))
                return _Term(f"case {weekday.sql} {cases} end", "text")
            case exp.Cast() if node.is_type("text", "varchar"):
                return self._concatenate_terms(self.translate_node(node.this))
            case exp.Left(this=exp.Column() as column, expression=exp.Literal(is_int=True) as length):
                text = f"substr({self._format_column(column)}, 1, {length.name})"
                text = f"cast({text} as binary)" if self.dialect == "mysql" else text
                return _Term(text, "text") if self.translate_node(column).kind == "text" else None
            case exp.DPipe():
                return self._concatenate_terms(self.translate_node(node.this), self.translate_node(node.expression))
            case exp.TimeToStr() if node.text("format") == "%Y-%m":
                year, month = (self._extract_date_part(part, node.this) for part in ("year", "month"))
                separator = month and _Term(f"case when {month.sql} < 10 then '-0' else '-' end", "text")
                return self._concatenate_terms(year, separator, month) if year and separator and month else None
            case exp.Extract() if node.name.lower() in _DATE_PARTS.values():
                return self._extract_date_part(node.name.lower(), node.expression)
        return self._extract_date_part(_DATE_PARTS[type(node)], node.this) if type(node) in _DATE_PARTS else None

    def _concatenate_terms(self, *terms: _Term) -> _Term | None:
        """Only an integer has the same text in every database."""
        if not all(term.kind in ("text", "integer") for term in terms):
            return None
        texts = [
            self._format_sql(exp.cast(exp.Var(this=term.sql), "text")) if term.kind == "integer" else term.sql
            for term in terms
        ]
        return _Term(f"concat({', '.join(texts)})" if self.dialect == "mysql" else f"({' || '.join(texts)})", "text")

    def _extract_date_part(self, part: str, operand: Expression) -> _Term | None:
        if (local_time := match_local_time(operand)) and self.columns[local_time[0].name.lower()][1].has_timezone:
            value = self._format_local_time(*local_time)
        elif isinstance(operand, exp.Column) and self.translate_node(operand).kind in _TEMPORAL:
            value = self._format_column(operand)
        else:
            return None
        match self.dialect, part:
            case "sqlite", "quarter":
                text = f"((strftime('%m', {value}) + 2) / 3)"
            case "sqlite", _:
                text = f"cast(strftime('{_SQLITE_PARTS[part]}', {value}) as integer)"
            case "postgres", _:
                text = f"cast(extract({part} from cast({value} as timestamp)) as integer)"
            case _:
                text = f"(dayofweek({value}) - 1)" if part == "dow" else f"{part}({value})"
        return _Term(text, "integer")

    def _format_local_time(self, column: exp.Column, table: UtcOffsets) -> str:
        """Add the offset from a table, since SQLite has no timezone database and that of MySQL is optional."""
        utc_time = _UTC_TIME_SQL.get(self.dialect, "{}").format(self._format_column(column))
        if not any(table.offsets):
            return utc_time
        cases = "".join(
            f"when {utc_time} < '{datetime.fromtimestamp(end, UTC):%Y-%m-%d %H:%M:%S}' then {offset} "
            for end, offset in zip(table.transitions, table.offsets, strict=False)
        )
        seconds = f"case {cases}else {table.offsets[-1]} end" if cases else table.offsets[0]
        return _ADD_SECONDS_SQL.get(self.dialect, "timestampadd(second, {1}, {0})").format(utc_time, seconds)

    def _cast_to_double(self, text: str, is_partial: bool = False) -> _Term:
        return _Term(self._format_sql(exp.cast(exp.Var(this=text), "double")), "partial" if is_partial else "number")

    def _format_column(self, column: exp.Column) -> str:
        return self._format_sql(self.columns[column.name.lower()][0].sql)

    def _format_sql(self, node: Expression) -> str:
        return to_dialect(node, self.dialect, pretty=False)


def rewrite_hierarchy_lookup(node: Expression) -> exp.Case | None:
    """Return an inlined hierarchy table, `list_extract(parents, list_position(keys, key))`, as a CASE."""
    match node:
        case exp.Anonymous(name="list_extract" | "LIST_EXTRACT", expressions=[exp.Array() as parents, position]):
            keys, key = position.expressions if position.name.lower() == "list_position" else (None, None)
            if isinstance(keys, exp.Array) and key is not None:
                pairs = zip(keys.expressions, parents.expressions, strict=False)
                return exp.Case(
                    this=key.copy(), ifs=[exp.If(this=member.copy(), true=parent.copy()) for member, parent in pairs]
                )
    return None


def _parse_date_literal(node: Expression, kind: TermKind) -> _Term | None:
    """Return the ISO string `node` as a value of `kind`, or None if it is anything else."""
    try:
        value = datetime.fromisoformat(node.name if node.is_string else "")
    except ValueError:
        return None
    days = to_epoch_days(value)
    return None if value.tzinfo else _Term(f"{days // 1 if kind == 'date' else days:.17e}", kind)


def _find_common_kind(terms: list[_Term]) -> TermKind | None:
    kinds = {term.kind for term in terms} - {"null"}
    if len(kinds) <= 1:
        return next(iter(kinds), "null")
    if kinds <= _NUMERIC:
        return "partial" if "partial" in kinds else "number"
    return "timestamp" if kinds == _TEMPORAL else None
