"""Derives a model's attributes from new rows: match columns by name, apply steps, evaluate formulas."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from typing import Literal

import msgspec
import sqlglot
from msgspec import Struct
from sqlglot import exp

from dmql.backend.columns import TERM_LIST, ColumnType
from dmql.catalog.preparation import Bin, ColumnStep, Fill, Normalize
from dmql.common.sql import Expression, copy_tree, make_case, sql, to_column, to_literal, to_sql
from dmql.context import Context
from dmql.errors import Error, find_closest
from dmql.io.type_inference.time_formats import parse_time
from dmql.logical.relations import Attribute, Relation
from dmql.preprocessing.derived_features import DerivedAttribute
from dmql.preprocessing.double_scaling import reject_normalized_values
from dmql.preprocessing.feature_matrix import is_timestamptz
from dmql.preprocessing.transform import transform_attributes

type InputKind = Literal["number", "date", "timestamp", "boolean", "text", "terms", "other"]

_TYPES: dict[InputKind, ColumnType] = {
    "number": ColumnType("DOUBLE"),
    "date": ColumnType("TIMESTAMP"),
    "timestamp": ColumnType("TIMESTAMP"),
    "boolean": ColumnType("BOOLEAN"),
    "text": ColumnType("VARCHAR"),
    "terms": TERM_LIST,
    "other": ColumnType("VARIANT"),
}
_KIND_DESCRIPTIONS = {"number": "numbers", "date": "dates", "timestamp": "dates", "boolean": "booleans"}
_NUMBER_PATTERN = re.compile(r"[-+]?[0-9]{1,18}(?:\.[0-9]{1,18})?")
_MAX_INTEGER_BITS = 128
_MAX_CACHED_FORMULAS = 1_024
_NON_SCALAR_NODES = (exp.Query, exp.Table, exp.Window, exp.AggFunc, exp.Star, exp.Columns, exp.Placeholder, exp.Explode)


class ModelInput(Struct, frozen=True, omit_defaults=True):
    name: str
    kind: InputKind
    formula: str | None = None
    """A DuckDB expression over one row's prepared columns; None means the column `name`."""
    has_timezone: bool = msgspec.field(default=False, name="is_zoned")
    """Whether the input is a timestamp with a timezone. Its numeric values are in UTC."""
    source: str | None = None
    """For a derived feature, the attribute that it is derived from."""

    @property
    def is_expression(self) -> bool:
        """Whether `name` is SQL text, such as `hour(created)`, and not an identifier."""
        return self.source not in (None, self.name)

    @staticmethod
    def from_attribute(attribute: Attribute, formula: str | None = None) -> ModelInput:
        source = attribute.source if isinstance(attribute, DerivedAttribute) else None
        return ModelInput(attribute.name, to_input_kind(attribute.type), formula, is_timestamptz(attribute), source)

    def to_expression(self) -> Expression:
        return to_column(self.name) if self.formula is None else copy_tree(_parse_row_formula(self.name, self.formula))


class InputSchema(Struct, frozen=True):
    """The derivation of a model's attributes from raw columns. It is part of the model file format."""

    columns: tuple[ModelInput, ...]
    """The raw rows must have these columns."""
    steps: tuple[ColumnStep, ...]
    attributes: tuple[ModelInput, ...]

    def __post_init__(self) -> None:
        if not _collect_required_columns(self.attributes) <= {column.name.lower() for column in self.columns}:
            raise ValueError("an attribute reads a column that is not listed")

    def is_consistent(self) -> bool:
        """Return whether the names, kinds and steps agree, which they may not in a corrupt file."""
        for inputs in (self.columns, self.attributes):
            if len({column.name.lower() for column in inputs if column.name and "\0" not in column.name}) < len(inputs):
                return False
        if any(column.kind == "terms" for column in self.columns):
            return False
        columns = {column.name.lower(): _to_attribute(column) for column in self.columns}
        for step in self.steps:
            if not (source := columns.get(step.column.lower())) or not _is_valid_step(step, source.type):
                return False
            # Keep only the type, because nested step expressions grow exponentially.
            columns[source.key] = replace(transform_attributes([step], [source])[0], sql=source.sql)
        plain = (column for column in self.attributes if column.formula is None)
        return all(columns[column.name.lower()].type == _TYPES[column.kind] for column in plain)

    def select_attributes(self, names: Collection[str]) -> InputSchema:
        """Return the schema restricted to the attributes in `names`."""
        attributes = tuple(column for column in self.attributes if column.name in names)
        required = _collect_required_columns(attributes)
        columns = tuple(column for column in self.columns if column.name.lower() in required)
        return InputSchema(columns, tuple(step for step in self.steps if step.column.lower() in required), attributes)


def _is_valid_step(step: ColumnStep, dtype: ColumnType) -> bool:
    if isinstance(step, Fill):
        is_number = type(step.value) in (int, float)
        is_in_range = not isinstance(step.value, int) or step.value.bit_length() <= _MAX_INTEGER_BITS
        return is_in_range and (step.method == "value" or step.value is None or is_number == dtype.is_number)
    if isinstance(step, Normalize):
        return dtype.is_number
    outputs = step.labels if isinstance(step, Bin) else step.means
    return dtype.is_number and len(outputs) in (0, len(step.cut_points) + 1) and "\0" not in "".join(map(str, outputs))


def to_input_kind(column_type: ColumnType) -> InputKind:
    if column_type == TERM_LIST:
        return "terms"
    if column_type.is_number:
        return "number"
    if column_type.is_date:
        return "date" if column_type.name == "DATE" else "timestamp"
    return "boolean" if column_type.is_boolean else "other" if column_type.is_nested else "text"


def extract_column_names(expressions: Iterable[Expression]) -> set[str]:
    """Return the lowercase names of the columns that `expressions` reference."""
    return {node.parts[0].name.lower() for expression in expressions for node in expression.find_all(exp.Column)}


def _collect_required_columns(attributes: Sequence[ModelInput]) -> set[str]:
    plain = {column.name.lower() for column in attributes if column.formula is None}
    return plain | extract_column_names(column.to_expression() for column in attributes if column.formula is not None)


def build_input_schema(
    attributes: Sequence[Attribute], rows: Relation, context: Context, steps: Sequence[ColumnStep] = ()
) -> InputSchema:
    """Describe `attributes`, which are over `rows` after `steps`. Omit unused columns and steps."""
    inputs = tuple(ModelInput.from_attribute(column, _serialize_formula(column, context)) for column in attributes)
    columns = tuple(ModelInput.from_attribute(attribute) for attribute in rows.attributes)
    return InputSchema(columns, tuple(steps), inputs).select_attributes({column.name for column in inputs})


def bind_input_schema(
    schema: InputSchema, rows: Relation, context: Context, categories: Mapping[str, Sequence[str]] | None = None
) -> list[Attribute]:
    """Resolve the attributes and check their values. A saved model has `categories`; its rows are new input."""
    attributes = resolve_input_schema(schema, rows, categories or {})
    if categories is None:
        _check_conversions(schema, rows, context)
    else:
        check_input_values(schema, rows, context)
    return attributes


def resolve_input_schema(
    schema: InputSchema, rows: Relation, categories: Mapping[str, Sequence[str]]
) -> list[Attribute]:
    """Return the model's attributes over raw `rows`, without reading them. `categories` are those seen in training."""
    if missing := [column.name for column in schema.columns if not rows.get_attribute(column.name)]:
        match = find_closest(missing[0], (attribute.name for attribute in rows.attributes), cutoff=0.8)
        advice = f"`{match}` is the same column, rename it" if match else f"{missing[0]} is unknown, add it"
        hint = f"if {advice}: `from (select *, {match or 'null'} as {to_sql(to_column(missing[0]))} from …)`"
        noun = "a column" if len(missing) == 1 else "columns"
        raise Error(f"the model needs {noun} that the rows lack: {', '.join(missing)}", hint=hint)
    columns, expanded = [], {attribute.source for attribute in schema.attributes}
    for column, source in _match_columns(schema, rows):
        labels = categories.get(column.name, ())
        value = _cast_to_text(source, labels) if column.kind == "text" else _cast_to_kind(source, column.kind)
        if column.has_timezone and column.name in expanded and value.type.is_date and not is_timestamptz(value):
            # Otherwise its calendar parts would depend on the session's timezone.
            instant = sql("timezone('UTC', cast($time as timestamp))", time=value.sql)
            value = Attribute(value.name, instant, ColumnType("TIMESTAMP WITH TIME ZONE"))
        columns.append(value)
    return _derive_attributes(schema, columns)


def check_input_values(schema: InputSchema, rows: Relation, context: Context) -> None:
    """Raise if the values of new `rows` cannot be the model's raw input."""
    _check_conversions(schema, rows, context)
    reject_normalized_values(schema.steps, rows.scan, context)


def _check_conversions(schema: InputSchema, rows: Relation, context: Context) -> None:
    """Scan each column whose type differs from that in training, and raise if a value does not convert."""
    template = "select min(cast($value as varchar)) from $rows where $converted is null"
    for column, source in _match_columns(schema, rows):
        if column.kind != "text" and (converted := _cast_to_kind(source, column.kind)) is not source:
            (invalid,) = context.fetch_row(rows.build_query(template, value=source.value, converted=converted.sql))
            if invalid is not None:
                message = f"{source.name} held {_KIND_DESCRIPTIONS[column.kind]} in training, but here has {invalid!r}"
                if any(isinstance(step, Bin) and invalid in step.labels for step in schema.steps):
                    raise Error(f"the values look prepared already: {message}", hint="score the raw rows")
                raise Error(message, hint="correct such values, or make them NULL")


def _match_columns(schema: InputSchema, rows: Relation) -> list[tuple[ModelInput, Attribute]]:
    by_key = {attribute.key: attribute for attribute in rows.attributes}
    return [(column, by_key[column.name.lower()]) for column in schema.columns]


def build_input_attributes(schema: InputSchema) -> list[Attribute]:
    """Return the model's attributes from the declared types alone, as exported SQL requires."""
    return _derive_attributes(schema, list(map(_to_attribute, schema.columns)))


def _to_attribute(column: ModelInput) -> Attribute:
    return Attribute(column.name, to_column(column.name), _TYPES[column.kind])


def _derive_attributes(schema: InputSchema, columns: Sequence[Attribute]) -> list[Attribute]:
    prepared = {attribute.key: attribute for attribute in transform_attributes(schema.steps, columns)}
    attributes = []
    for column in schema.attributes:
        if column.formula is None:
            source = prepared[column.name.lower()]
            attributes.append(Attribute(column.name, source.sql, source.type))
        else:
            formula = _substitute_columns(column.to_expression(), prepared)
            if column.kind in ("number", "text"):
                formula = exp.cast(formula, _TYPES[column.kind].name)
            attributes.append(Attribute(column.name, formula, _TYPES[column.kind]))
    return attributes


def _substitute_columns(formula: Expression, prepared: Mapping[str, Attribute]) -> Expression:
    root = exp.Paren(this=formula)
    for reference in list(root.find_all(exp.Column)):
        value = None if reference.table else prepared[reference.name.lower()].sql
        if value is not None and not isinstance(value, exp.Column):
            reference.replace(exp.paren(value))
    return root


def _cast_to_text(attribute: Attribute, labels: Sequence[str]) -> Attribute:
    """Cast to text, restoring `labels` such as `TRUE` and `1.50` that a reader parsed as other types."""
    if to_input_kind(attribute.type) == "text" and not (labels and attribute.type.name == "TIME"):
        return attribute
    labels_by_value: dict[bool | Decimal | str, list[str]] = {}
    for text in labels:
        if attribute.type.is_boolean and text.lower() in ("true", "false"):
            labels_by_value.setdefault(text.lower() == "true", []).append(text)
        elif attribute.type.is_number and _NUMBER_PATTERN.fullmatch(text):
            labels_by_value.setdefault(Decimal(text), []).append(text)
        elif attribute.type.name == "TIME" and (time := parse_time(text)):
            labels_by_value.setdefault(time.isoformat(), []).append(text)
    unambiguous = {value: texts[0] for value, texts in labels_by_value.items() if len(texts) == 1}
    branches = [(sql("$x = $value", x=attribute.sql, value=value), text) for value, text in unambiguous.items()]
    return Attribute(attribute.name, make_case(branches, exp.cast(attribute.sql, "varchar")), _TYPES["text"])


def _cast_to_kind(attribute: Attribute, kind: InputKind) -> Attribute:
    """Convert a column of another type, with NULL for an invalid value, because an empty file column is untyped."""
    target_type = _TYPES[kind]
    if kind == "other" or _TYPES[to_input_kind(attribute.type)] == target_type:
        return attribute
    text = attribute.sql if attribute.type.is_boolean else exp.cast(attribute.value, "varchar")
    converted: Expression = exp.TryCast(this=text.copy(), to=exp.DataType.build(target_type.name, "duckdb"))
    if kind == "boolean" and attribute.type.is_number:
        converted = sql("case $value when 0 then false when 1 then true end", value=attribute.sql)
    return Attribute(attribute.name, converted, target_type)


def _serialize_formula(attribute: Attribute, context: Context) -> str | None:
    """Return the SQL of `attribute` with parameters inlined, because the model outlives the statement."""
    if attribute.sql == to_column(attribute.name):
        return None
    values = {name.lower(): value for name, value in context.parameters.items()}
    root = exp.Paren(this=attribute.sql.copy())
    for placeholder in list(root.find_all(exp.Placeholder)):
        value = values[placeholder.name.lower()]
        placeholder.replace(to_literal(value) if isinstance(value, float | Decimal) else exp.convert(value))
    return to_sql(root.this)


@lru_cache(_MAX_CACHED_FORMULAS)
def _parse_row_formula(name: str, text: str) -> Expression:
    """Parse `text`, and reject a model file formula that reads other tables or runs other statements."""
    try:
        formula, *others = sqlglot.parse(text, read="duckdb")
    except sqlglot.errors.SqlglotError:
        formula, others = None, []
    if others or not isinstance(formula, exp.Condition) or formula.find(*_NON_SCALAR_NODES):
        hint = "compute it in the source, as a column: `from (select *, … as name from …)`"
        raise Error(f"a model computes its attributes from one row, and `{name}` needs more", hint=hint)
    return formula
