"""Defines the bound clauses of a mining statement, from which a task builds its logical node."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from dmql.common.literals import Constant, Name
from dmql.common.sql import Expression, to_sql
from dmql.errors import Span
from dmql.logical.options import BoundOptions, Option, make_integer_parser, parse_proportion
from dmql.logical.relations import Attribute, Relation, Scan

SAMPLE: Option[Fraction | None] = Option("sample", parse_proportion, None, "the fraction of rows or baskets to mine")
SEED = Option("seed", make_integer_parser(0, 2**32 - 1), 0, "the random seed")


@dataclass(frozen=True)
class Predicate:
    """A condition on the columns of a result."""

    sql: Expression
    span: Span = field(compare=False)

    def __str__(self) -> str:
        return to_sql(self.sql)


@dataclass(frozen=True)
class Ordering:
    """Sort keys over the columns of a result, as `exp.Ordered` terms."""

    keys: tuple[Expression, ...]
    span: Span = field(compare=False)

    def __str__(self) -> str:
        return ", ".join(map(to_sql, self.keys))


@dataclass(frozen=True)
class ResultClauses:
    """`such that`, `top` and `order by`, which the binder turns into Filter, Limit and Sort nodes.

    A task reads them only where they define its answer, as when `top N` replaces a minimum support.
    Using them to save work is the optimizer's job.
    """

    such_that: Predicate | None = None
    top: int | None = None
    top_by: Ordering | None = None
    order_by: Ordering | None = None


@dataclass(frozen=True)
class Generalization:
    attribute: Attribute
    level: Name | None
    span: Span = field(compare=False)


@dataclass(frozen=True)
class MetaruleTerm:
    """A term of `matching`: `'milk'`, `age`, `age = 30` or `buys(X, 'milk')`; `*` has no name and no value."""

    name: Name | None = None
    value: Constant | None = None
    is_predicate: bool = False


@dataclass(frozen=True)
class VersusClass:
    name: str
    rows: Relation
    definition: Expression | None
    """The class's own `where` condition, as parsed."""


@dataclass(frozen=True, kw_only=True)
class MiningSpec:
    """Names are resolved, expressions are typed and parameters have values. An absent clause is empty or None."""

    kind: str
    method: str | None
    options: BoundOptions
    scan: Scan
    source: Relation
    """The scan, sampled if `sample` is given."""
    condition: Expression | None
    """The conjunction of `where` and `having`."""
    rows: Relation
    """The rows to mine: those of `source` that satisfy `condition`."""
    rows_label: str
    """The text of `where`, else that of the source."""
    classes: tuple[VersusClass, ...]
    attributes: tuple[Attribute, ...]
    """Those of `in relevance to`, else every column, plus any others that `generalize` names."""
    has_attribute_list: bool
    """Whether `in relevance to` lists every attribute by name, without `*`."""
    listed_keys: frozenset[str]
    """The keys of the attributes that `in relevance to` lists by name, after `*` too."""
    named_attributes: tuple[Attribute, ...]
    """What a clause may reference besides columns: the attributes and rule-based hierarchies."""
    generalize: Mapping[str, Generalization]
    """By lowercase attribute name."""
    across_levels: bool
    group_by: tuple[Attribute, ...]
    analyze: tuple[Attribute, ...]
    per: tuple[Attribute, ...]
    by: Attribute | None
    item: Attribute | None
    label: Attribute | None
    over: Attribute | None
    into: Constant | None
    excluding: tuple[Constant, ...]
    settings: tuple[tuple[Name, Constant], ...]
    matching: tuple[tuple[MetaruleTerm, ...], ...]
    """One side, or the antecedent and the consequent."""
    result_clauses: ResultClauses
    result_name: str | None
    display: Name | None
    span: Span = field(compare=False)
    clauses: Mapping[str, Span] = field(compare=False)
    """The location of each clause that the statement has, by keyword, such as `per row`."""

    def is_explicit(self, attribute: Attribute) -> bool:
        """Return whether the statement lists `attribute` by name."""
        return self.has_attribute_list or attribute.key in self.listed_keys or attribute.key in self.generalize
