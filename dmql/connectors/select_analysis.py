"""Analyzes the clauses of a `select` and the columns that it reads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from sqlglot import exp

from dmql.common.sql import Expression, get_clauses


@dataclass(frozen=True)
class SubqueryUsage:
    """Describes how the enclosing query uses a subquery."""

    names: frozenset[str] | None = None
    """The lowercase names of the columns that it may read, or None for all."""
    is_aggregated: bool = False
    """If true, duplicate rows are likely and are worth transferring once with their count."""


ALL_COLUMNS = SubqueryUsage()


def has_only_clauses(node: Expression, *clauses: str) -> bool:
    return get_clauses(node).issubset(clauses)


def list_sources(select: exp.Select) -> list[Expression]:
    """Return the table expressions of the `from` clause and of each `join`."""
    from_clause = select.args.get("from_")
    return [from_clause.this, *(join.this for join in select.args.get("joins") or ())] if from_clause else []


def get_where_condition(select: exp.Select) -> Expression | None:
    return where.this if (where := select.args.get("where")) else None


def is_plain_join(join: exp.Join) -> bool:
    """Return whether `join` is an inner, cross or left join."""
    is_supported = has_only_clauses(join, "this", "on", "using", "kind", "side")
    is_supported &= not isinstance(join.this, exp.Lateral)
    return is_supported and join.side in ("", "LEFT") and join.kind in ("", "INNER", "CROSS", "OUTER")


def iter_scope_nodes(select: exp.Select) -> Iterator[Expression]:
    """Yield the nodes of `select`, outermost first, excluding its sources and subqueries."""
    skipped = {id(source) for source in list_sources(select)}

    def is_out_of_scope(node: Expression) -> bool:
        return id(node) in skipped or (node is not select and isinstance(node, exp.Query | exp.With))

    return (node for node in select.walk(prune=is_out_of_scope) if node is not select and not is_out_of_scope(node))


def collect_used_names(select: exp.Select, usage: SubqueryUsage) -> frozenset[str] | None:
    """Return every name by which `select` might read a source column, or None if it might read them all."""
    sources = list_sources(select)
    aliases = {item.alias.lower() for item in select.expressions if isinstance(item, exp.Alias)}
    # Names inside a subquery are local to it, unless it can reference the preceding sources (lateral).
    skipped = {id(item) for item in sources if isinstance(item, exp.Table) and isinstance(item.this, exp.Identifier)}
    skipped.update(map(id, sources[:1]))
    names: set[str] = set()
    for node in select.walk(prune=lambda node: id(node) in skipped):
        if isinstance(node, exp.Columns | exp.PositionalColumn) or (isinstance(node, exp.Join) and node.method):
            return None
        if isinstance(node, exp.Column) and node.is_star and node.find_ancestor(exp.Select) is not select:
            return None
        if isinstance(node, exp.Identifier) and node.arg_key != "alias":
            parent = node.parent
            is_sort_key = parent is not None and isinstance(parent.parent, exp.Ordered) and len(parent.args) == 1
            is_own_order = is_sort_key and node.find_ancestor(exp.Order) is select.args.get("order")
            if not (is_own_order and node.name.lower() in aliases):
                names.add(node.name.lower())
        if isinstance(node, exp.Column) and any(has_row_reference(node, item.alias_or_name) for item in sources):
            return None
    stars = [node for node in iter_scope_nodes(select) if isinstance(node, exp.Star)]
    if all(isinstance(star.parent, exp.Count) for star in stars):
        return frozenset(names)
    is_pass_through = has_only_clauses(select, "expressions", "from_", "joins", "where", "qualify", "limit")
    is_plain_star = all(has_only_clauses(star, "except_", "replace") for star in stars)
    is_top_level = all(star.parent is select for star in stars)
    if usage.names is None or not (is_pass_through and is_plain_star and is_top_level) or len(sources) > 1:
        return None
    return usage.names | names


def collect_identifiers(nodes: Iterable[Expression]) -> set[str]:
    return {ref.name.lower() for node in nodes for ref in node.find_all(exp.Identifier) if ref.arg_key != "alias"}


def has_row_reference(node: Expression, alias: str) -> bool:
    """Return whether `node` uses `alias` as a struct of all columns, as in `select t from t`."""
    return any(not ref.table and ref.name.lower() == alias.lower() for ref in node.find_all(exp.Column))
