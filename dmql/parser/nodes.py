"""Defines the immutable AST nodes; equality compares their content and ignores source spans."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from typing import Any, dataclass_transform

from dmql.common.literals import Name as Name
from dmql.common.literals import Percentage as Percentage
from dmql.errors import Error, Span


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Node:
    """The base class of AST nodes, which are frozen dataclasses. Methods are shared, as generating them is slow."""

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__
        dataclass(frozen=True, eq=False, repr=False)(cls)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and Node._get_compared_fields(other) == self._get_compared_fields()

    def __hash__(self) -> int:
        return hash(tuple(self._get_compared_fields().values()))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._get_compared_fields().items())
        return f"{type(self).__name__}({arguments})"

    def _get_compared_fields(self: Any) -> dict[str, object]:
        return {spec.name: getattr(self, spec.name) for spec in fields(self) if spec.compare}


class Sql(Node):
    """A SQL fragment in DuckDB's dialect, with parameters written as `$name`."""

    text: str
    span: Span = field(compare=False)


class NamedSql(Node):
    sql: Sql
    name: Name | None = None


class TableName(Node):
    path: tuple[str, ...]
    span: Span = field(compare=False)


class Parameter(Node):
    name: str


class Value(Node):
    content: str | int | Decimal | bool | Percentage | Parameter | tuple[Value, ...]
    span: Span = field(compare=False)


class OptionAssignment(Node):
    name: Name
    value: Value | None = None
    level: Name | None = None


class Statement(Node):
    span: Span = field(compare=False, kw_only=True)


class PlainSql(Statement):
    sql: Sql
    dmql_error: Error | None = field(default=None, compare=False)
    """For a verb common to dmql and SQL: the dmql syntax error, raised if the text is not valid SQL either."""


class Explain(Statement):
    statement: Statement
    analyze: bool


# Data


class UseDatabase(Statement):
    name: Name


class UseHierarchy(Statement):
    choices: tuple[tuple[Name, Name | None], ...]
    """Pairs of a hierarchy and the attribute that it applies to."""


class Connect(Statement):
    address: Value
    """A URL, or the path of a database file."""
    name: Name


class ColumnDefinition(Node):
    name: Name
    type: Sql | None


class Load(Statement):
    layout: str | None
    """`baskets`, `sequences`, or None for a table."""
    path: Value
    name: Name
    columns: tuple[ColumnDefinition, ...]
    like: Name | None
    options: tuple[OptionAssignment, ...]


class LoadModel(Statement):
    path: Value
    name: Name


class Show(Statement):
    subject: str


class Describe(Statement):
    table: TableName
    kind: str | None = None
    """The object type, as in `describe cube sales`, for when a table has the same name."""


class Export(Statement):
    table: TableName | None
    """The table to export, or None for the last result."""
    path: Value
    options: tuple[OptionAssignment, ...]


class ExportModel(Statement):
    name: Name
    path: Value
    options: tuple[OptionAssignment, ...]


class Drop(Statement):
    kind: str
    name: Name


class TableKey(Node):
    table: TableName
    columns: tuple[Name, ...]


class DefineRelationship(Statement):
    key: TableKey
    referenced: TableKey


class DropRelationship(Statement):
    key: TableKey


class PreparationClause(Node):
    """One step of `prepare`."""

    verb: str
    span: Span = field(compare=False)
    columns: tuple[Name, ...] = ()
    value: Value | None = None
    """The fill value, the bin count or the sample size."""
    method: Name | None = None
    seed: Value | None = None


class Prepare(Statement):
    source: Sql
    name: Name
    steps: tuple[PreparationClause, ...]
    options: tuple[OptionAssignment, ...]


# Hierarchies


class ColumnChain(Node):
    columns: tuple[Name, ...]


class Group(Node):
    members: tuple[Value, ...]
    parent: Value
    level: Name | None = field(default=None, compare=False)
    """The name of the parent's level, as in `< level1: young`."""


class RangeMembership(Node):
    low: Value | None
    high: Value | None
    parent: Value
    level: Name | None = field(default=None, compare=False)


class Memberships(Node):
    members: tuple[Group | RangeMembership, ...]


class LabelledConditions(Node):
    cases: tuple[tuple[Value, Sql], ...]
    level: Name | None = field(default=None, compare=False)


class Clustered(Node):
    """`{label(1), ..., label(count)} := cluster(method, column, count)`."""

    label: Name
    method: Name
    column: Name
    count: Value


class DefineHierarchy(Statement):
    name: Name
    attribute: Name | None
    table: TableName | None
    form: ColumnChain | Memberships | LabelledConditions | Clustered


# Cubes


class CubeDimension(Node):
    name: Name
    alias: Name | None


class DefineCube(Statement):
    name: Name
    dimensions: tuple[CubeDimension, ...]
    measures: tuple[NamedSql, ...]
    source: Sql | None
    where: Sql | None


class SharedDimension(Node):
    """`location in cube sales`."""

    dimension: Name
    cube: Name


class DimensionDefinition(Node):
    """A dimension table's key and other columns, including the tables that it references."""

    name: Name
    form: tuple[Name | DimensionDefinition, ...] | SharedDimension


class DefineDimension(Statement):
    table: DimensionDefinition


class ComputeCube(Statement):
    cube: Name
    name: Name | None = None
    display: Name | None = None
    options: tuple[OptionAssignment, ...] = ()


class Move(Node):
    dimension: Name
    level: Name | None = None


class Navigate(Statement):
    """An OLAP operation on the last result."""

    operation: str
    """`roll up`, `drill down`, `pivot`, `add` or `drop`, with moves; `slice` or `dice`, with a condition."""
    moves: tuple[Move, ...] = ()
    condition: Sql | None = None
    name: Name | None = None
    display: Name | None = None
    options: tuple[OptionAssignment, ...] = ()


class DrillThrough(Statement):
    result: Name | None
    row: Value
    name: Name | None = None
    display: Name | None = None
    options: tuple[OptionAssignment, ...] = ()


# Mining


class GeneralizeTarget(Node):
    attribute: Sql
    level: Name | None


class AnyTerm(Node):
    span: Span = field(compare=False)


class AttributeTerm(Node):
    attribute: Name
    value: Value | None


class PredicateTerm(Node):
    """`buys(X, "milk")`. A quoted argument is a Value, and a bare one a Name."""

    predicate: Name
    arguments: tuple[Name | Value, ...]


type Term = AnyTerm | Value | AttributeTerm | PredicateTerm


class Matching(Node):
    left: tuple[Term, ...]
    right: tuple[Term, ...] | None


class ComparedClass(Node):
    """A named condition on the statement's source, or a separate source. A bare name means all other rows."""

    name: Name | None = None
    source: Sql | None = None
    where: Sql | None = None


class Mine(Statement):
    kind: Name
    clauses: Mapping[str, Span] = field(compare=False)
    """The span of each clause in the statement, by keyword."""
    name: Name | None = None
    source: Sql | None = None
    where: Sql | None = None
    group_by: tuple[Sql, ...] = ()
    having: Sql | None = None
    attributes: tuple[NamedSql, ...] = ()
    has_star: bool = False
    except_names: tuple[Name, ...] = ()
    analyze: tuple[NamedSql, ...] = ()
    by: Sql | None = None
    classes: tuple[ComparedClass, ...] = ()
    """The compared classes, target first. `where` and `having` apply to all of them."""
    item: Sql | None = None
    label: Sql | None = None
    per: tuple[Sql, ...] = ()
    per_row: bool = False
    over: Sql | None = None
    into: Value | None = None
    generalize: tuple[GeneralizeTarget, ...] = ()
    across_levels: bool = False
    matching: Matching | None = None
    excluding: tuple[Value, ...] = ()
    settings: tuple[tuple[Name, Value], ...] = ()
    method: Name | None = None
    options: tuple[OptionAssignment, ...] = ()
    such_that: Sql | None = None
    top: Value | None = None
    top_by: Sql | None = None
    order_by: Sql | None = None
    display: Name | None = None


class Score(Statement):
    """`predict` or `evaluate`."""

    verb: str
    model: Name
    source: Sql
    clauses: Mapping[str, Span] = field(compare=False)
    name: Name | None = None
    where: Sql | None = None
    requested_class: Value | None = None
    such_that: Sql | None = None
    top: Value | None = None
    top_by: Sql | None = None
    order_by: Sql | None = None
    display: Name | None = None
    options: tuple[OptionAssignment, ...] = ()
