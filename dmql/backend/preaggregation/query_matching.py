"""Finds a GROUP BY that reads one frame, and collects the expressions that it applies to each column."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from sqlglot import exp

from dmql.backend.dataframes import get_from_source
from dmql.common.sql import Expression, get_clauses

INDEX_COLUMN = "dmql_probe_index"

_AGGREGATES = (exp.Count, exp.Sum, exp.Min, exp.Max)
_GROUPING_CLAUSES = {"expressions", "from_", "where", "group", "having", "order", "limit"}
# These nodes always return the same result for the same input.
_DETERMINISTIC_NODES = (
    *(exp.Column, exp.Identifier, exp.Literal, exp.Null, exp.Boolean, exp.Placeholder, exp.DataType, exp.Paren),
    *(exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.NullSafeEQ, exp.NullSafeNEQ, exp.Is, exp.In, exp.Between),
    *(exp.Like, exp.ILike, exp.And, exp.Or, exp.Not, exp.Case, exp.If, exp.Coalesce, exp.Cast, exp.DPipe),
    *(exp.Add, exp.Sub, exp.Mul, exp.Div, exp.IntDiv, exp.Mod, exp.Neg, exp.Lower, exp.Upper),
    *(exp.Year, exp.Quarter, exp.Month, exp.Day, exp.LastDay, exp.TimeToStr),
)


class NotPreaggregableError(Exception):
    """The query or the data does not support preaggregation."""


@dataclass(frozen=True, eq=False)
class FrameGrouping:
    source: exp.Table
    terms: dict[str, list[Expression]]
    """The query's single-column expressions outside aggregates, by frame column."""
    aggregates: list[tuple[Expression, str | None]]
    """Each aggregate with the frame column that it reads, if any."""
    factors: dict[Expression, str]
    """The second column of each aggregate that is a sum of products."""

    @property
    def column_names(self) -> set[str]:
        return {*self.terms, *(name for _, name in self.aggregates if name), *self.factors.values()}


def find_grouping(query: Expression, frames: Mapping[str, Sequence[str]]) -> FrameGrouping:
    """Analyze the first grouping in `query` that reads one of `frames`: column names by lowercase name."""
    if not query.find(exp.With):
        for select in (group.parent for group in query.find_all(exp.Group)):
            if isinstance(select, exp.Select) and get_clauses(select) <= _GROUPING_CLAUSES:
                source, conditions = _unwrap_source(select)
                if isinstance(source, exp.Table) and source.name.lower() in frames:
                    return _analyze_grouping(select, source, conditions, frames[source.name.lower()])
    raise NotPreaggregableError


def _unwrap_source(select: Expression) -> tuple[Expression | None, list[Expression]]:
    """Return the source under any nested `select * … where …`, and the conditions of all the levels."""
    source, conditions = get_from_source(select), [where.this] if (where := select.args.get("where")) else []
    inner = source.this if isinstance(source, exp.Subquery) else None
    is_plain = isinstance(inner, exp.Select) and get_clauses(inner) <= {"expressions", "from_", "where"}
    if inner and is_plain and inner.expressions == [exp.Star()]:
        source, inner_conditions = _unwrap_source(inner)
        return source, conditions + inner_conditions
    return source, conditions


def _analyze_grouping(
    select: exp.Select, source: exp.Table, conditions: list[Expression], column_names: Sequence[str]
) -> FrameGrouping:
    names = {name.lower(): name for name in column_names}
    if len(names) < len(column_names) or any(name.startswith("dmql_") for name in names):
        raise NotPreaggregableError

    def resolve_column(reference: Expression) -> str:
        if not isinstance(reference, exp.Column) or reference.table or reference.name not in names.values():
            raise NotPreaggregableError
        return reference.name

    # An aggregate with no alias is named by its text, which will change.
    if any(output.find(exp.AggFunc) and not isinstance(output, exp.Alias) for output in select.expressions):
        raise NotPreaggregableError
    clauses = (select.args.get(name) for name in ("group", "having", "order"))
    trees = [*select.expressions, *conditions, *filter(None, clauses)]
    terms: dict[str, list[Expression]] = defaultdict(list)
    aggregates: list[tuple[Expression, str | None]] = []
    factors: dict[Expression, str] = {}
    for node in (node for tree in trees for node in _iter_terms(tree)):
        if not isinstance(node, _AGGREGATES):
            terms[resolve_column(next(node.find_all(exp.Column)))].append(node)
        elif node.expressions:
            raise NotPreaggregableError
        elif operands := _match_sum_of_products(node):
            aggregates.append((node, resolve_column(operands[0])))
            factors[node] = resolve_column(operands[1])
        else:
            aggregates.append((node, None if node.this == exp.Star() else resolve_column(node.this)))
    for reference in (ref for group in terms.values() for term in group for ref in term.find_all(exp.Column)):
        resolve_column(reference)
    unique_terms = {name: list(dict.fromkeys(group)) for name, group in terms.items()}
    return FrameGrouping(source, unique_terms, aggregates, factors)


def _match_sum_of_products(aggregate: Expression) -> list[Expression]:
    """Return `a` and `b` of `sum(cast(a as double) * cast(b as double))`, or an empty list for another aggregate."""
    if not isinstance(aggregate, exp.Sum) or not isinstance(aggregate.this, exp.Mul):
        return []
    casts = list(aggregate.this.iter_expressions())
    is_double = all(type(cast) is exp.Cast and cast.is_type("double") for cast in casts)
    return [cast.this for cast in casts] if is_double else []


def _iter_terms(tree: Expression) -> Iterator[Expression]:
    """Yield the aggregates in `tree`, and the maximal single-column expressions outside them."""
    if type(tree) in _AGGREGATES:
        yield tree
        return
    is_clause = isinstance(tree, exp.Alias | exp.Group | exp.Having | exp.Order | exp.Ordered)
    if not is_clause and not _is_deterministic(tree):
        raise NotPreaggregableError
    is_branch = isinstance(tree, exp.If) and isinstance(tree.parent, exp.Case)
    nodes = [] if is_clause or is_branch else list(tree.walk())
    if len({node.name for node in nodes if isinstance(node, exp.Column)}) == 1 and all(map(_is_deterministic, nodes)):
        yield tree
    else:
        for child in tree.iter_expressions():
            yield from _iter_terms(child)


def _is_deterministic(node: Expression) -> bool:
    return type(node) in _DETERMINISTIC_NODES or is_finite_test(node)


def is_finite_test(node: Expression | None) -> bool:
    return isinstance(node, exp.Anonymous) and node.name.lower() == "isfinite"
