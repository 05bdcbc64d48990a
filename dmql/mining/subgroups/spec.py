"""Defines the options and the logical node of `mine subgroups`, and resolves its target."""

from dataclasses import dataclass
from fractions import Fraction

from sqlglot import exp

from dmql.common.sql import Expression, quote_identifier, sql, to_literal, to_sql
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.options import Option, make_integer_parser, parse_flag, parse_proportion
from dmql.logical.plan import MiningNode
from dmql.logical.relations import Attribute, Relation
from dmql.logical.spec import MiningSpec

MAX_LENGTH = Option("max_length", make_integer_parser(1, 6), 3, "the maximum number of conditions in a description")
OVERLAP = Option("overlap", parse_proportion, Fraction(1, 2), "the maximum Jaccard similarity of two subgroups' rows")
LOWER = Option("lower", parse_flag, False, "search for a low proportion or mean instead of a high one")

_MAX_SUGGESTIONS = 5


@dataclass(frozen=True)
class MineSubgroups(MiningNode):
    """Emits the conjunctions of conditions under which the mean of `target` differs most from its baseline."""

    target: Attribute
    excluded: tuple[Attribute, ...]
    """The attributes that `target` reads, which would leak it if they were used in descriptions."""


@dataclass(frozen=True)
class SubgroupTarget:
    name: str
    value: Expression
    """The numeric value, which is 1 or 0 for a condition and NULL where it is unknown."""
    is_proportion: bool


def bind_subgroups(spec: MiningSpec, context: Context) -> MineSubgroups:
    span = spec.clauses.get("analyze", spec.span)
    if len(spec.analyze) != 1:
        raise Error("subgroups need one target", span, "write it as in `analyze churn = 'Yes'` or `analyze price`")
    (target,) = spec.analyze
    if target.sql.find(exp.AggFunc, exp.Window) and not target.sql.find(exp.Select):
        raise Error("the target must be a value of each row", span, "remove the aggregate")
    names = _collect_column_names(target)
    excluded = tuple(attribute for attribute in spec.attributes if names & _collect_column_names(attribute))
    return MineSubgroups(spec.rows, spec, target, excluded)


def resolve_target(node: MineSubgroups, context: Context) -> SubgroupTarget:
    """Return the target as a number. A categorical one is scanned: it needs two values, and the rarer is 1."""
    target, name = node.target, quote_identifier(node.target.name)
    if target.type.is_number or target.type.is_boolean:
        return SubgroupTarget(target.name, sql("cast($x as double)", x=target.value), target.type.is_boolean)
    values = fetch_frequent_values(target, node.input, context)
    conditions = [f"{name} = {to_sql(to_literal(value))}" for value in values or ["…"]]
    if len(values) != 2:
        hint = "try " + ", ".join(f"`analyze {condition}`" for condition in conditions)
        raise Error(f"specify which value of `{target.name}` is the target", node.spec.clauses["analyze"], hint)
    context.add_note(f"the target is {conditions[1]}, the rarer value")
    indicator = sql("cast(cast($x as text) = $value as double)", x=target.sql, value=values[1])
    return SubgroupTarget(conditions[1], indicator, True)


def fetch_frequent_values(attribute: Attribute, rows: Relation, context: Context) -> list[str]:
    query = "select cast($x as text) from $rows where $x is not null group by 1 order by count(*) desc, 1 limit $limit"
    return [value for (value,) in context.fetch_rows(rows.build_query(query, x=attribute.sql, limit=_MAX_SUGGESTIONS))]


def _collect_column_names(attribute: Attribute) -> set[str]:
    return {column.name.lower() for column in attribute.sql.find_all(exp.Column)}
