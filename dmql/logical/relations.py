"""Defines the relations of the logical plan, each with its columns and its SQL query."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property

from dmql.backend.columns import Column, ColumnType
from dmql.common.sql import Expression, SqlArgument, copy_tree, sql, to_column, to_subquery
from dmql.errors import Span, make_name_error

ROWS_ALIAS = "rows"
"""A query over a relation refers to it by this alias."""

_HASH_RANGE = 2**64


@dataclass(frozen=True)
class Attribute:
    """A column of a relation, or a named expression over its columns."""

    name: str
    sql: Expression = field(hash=False)
    type: ColumnType = field(hash=False)
    span: Span | None = field(default=None, compare=False)
    """The location of the clause that names it, for error messages."""

    def __str__(self) -> str:
        return self.name

    @property
    def key(self) -> str:
        return self.name.lower()

    @property
    def value(self) -> Expression:
        """The value to mine; NaN and the infinities become NULL."""
        if self.type.is_float:
            return sql("case when isfinite($number) then $number + 0 end", number=self.sql)
        return self.sql


def find_attribute(attributes: Iterable[Attribute], name: str, span: Span | None) -> Attribute:
    by_key = {attribute.key: attribute for attribute in attributes}
    if name.lower() not in by_key:
        raise make_name_error("column", name, (attribute.name for attribute in by_key.values()), span)
    return by_key[name.lower()]


class LogicalPlan:
    """Subclasses are frozen dataclasses, which `explain` prints from their fields. A node's child is its `input`."""


class Relation(LogicalPlan, ABC):
    """A relation has uniquely named columns, regardless of any underlying joins."""

    @property
    @abstractmethod
    def scan(self) -> Scan: ...

    @abstractmethod
    def to_query(self) -> Expression: ...

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.scan.schema

    @cached_property
    def attributes(self) -> tuple[Attribute, ...]:
        return tuple(Attribute(column.name, to_column(column.name), column.type) for column in self.columns)

    def get_attribute(self, name: str) -> Attribute | None:
        return self._by_key.get(name.lower())

    @cached_property
    def _by_key(self) -> dict[str, Attribute]:
        return {attribute.key: attribute for attribute in reversed(self.attributes)}

    @cached_property
    def table(self) -> Expression:
        """The relation as a subquery for a `from` clause."""
        return to_subquery(self.to_query(), ROWS_ALIAS)

    def build_query(self, template: str, /, **parts: SqlArgument) -> Expression:
        """Build a query from `template`, in which `$rows` is this relation."""
        return sql(template, rows=self.table, **parts)

    def build_select(self, *expressions: Expression) -> Expression:
        return self.build_query("select $expressions from $rows", expressions=list(expressions))


@dataclass(frozen=True)
class Scan(Relation):
    """Reads the source of a statement."""

    text: str
    source: Expression = field(repr=False)
    schema: tuple[Column, ...] = field(repr=False)
    qualified_names: Mapping[tuple[str, str], str] = field(repr=False, hash=False)
    """Maps the lowercase (alias, name) of a qualified reference to its column name."""
    tables: tuple[str, ...] = field(default=(), repr=False)
    """The lowercase names of the referenced tables."""

    @property
    def scan(self) -> Scan:
        return self

    def to_query(self) -> Expression:
        return copy_tree(self.source)


@dataclass(frozen=True)
class Where(Relation):
    input: Relation
    condition: Expression

    @property
    def scan(self) -> Scan:
        return self.input.scan

    def to_query(self) -> Expression:
        return self.input.build_query("select * from $rows where $condition", condition=self.condition)


@dataclass(frozen=True)
class Sample(Relation):
    """Samples about `fraction` of the rows, or of the groups with equal `keys`.

    It hashes values instead of drawing random numbers, so it is independent of threads and row order.
    """

    input: Relation
    fraction: Fraction
    seed: int
    keys: tuple[Expression, ...] = ()
    spark_query: Expression | None = field(default=None, compare=False, repr=False)
    """The equivalent query on Spark, which `push_down_sample` sets."""

    @property
    def scan(self) -> Scan:
        return self.input.scan

    def to_query(self) -> Expression:
        if self.spark_query:
            return self.spark_query.copy()
        limit = min(int(self.fraction * _HASH_RANGE), _HASH_RANGE - 1)
        if self.keys:
            template = "select * from $rows where hash(hash($keys, $seed)) <= $limit"
            return self.input.build_query(template, keys=list(self.keys), seed=self.seed, limit=limit)
        # Number duplicate rows, so that they are sampled independently.
        template = (
            "select * from $rows qualify "
            "hash(hash(hash($columns), row_number() over (partition by $columns)), $seed) <= $limit"
        )
        columns = [column.sql for column in self.attributes]
        return self.input.build_query(template, columns=columns, seed=self.seed, limit=limit)
