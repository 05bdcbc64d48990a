"""Finds the tables and columns that a target is computed from, which would leak it as related features."""

from collections.abc import Iterator
from dataclasses import dataclass

from sqlglot import exp

from dmql.backend.foreign_keys import TablePath
from dmql.common.sql import Expression
from dmql.logical.relations import Attribute, Relation
from dmql.preprocessing.related.source_queries import SourceQueries


@dataclass(frozen=True)
class TargetUsage:
    tables: frozenset[TablePath]
    """The tables that the target or the source reads."""
    names: frozenset[str]
    """The lowercase names of the columns in the target's definition, and in the filters of the rows that it reads."""
    own_names: frozenset[str]
    """Those of `names` whose values the statement itself uses. A subquery or a count uses a key only to match rows."""
    counted_tables: frozenset[TablePath]
    """The tables whose rows the definition counts, or tests for existence."""

    def depends_on_rows(self, table: TablePath, rows: Relation) -> bool:
        """Return whether the target counts the `rows` of `table` or reads their dates, as `max(day) > cutoff` does."""
        reads_dates = any(column.type.is_date and column.key in self.names for column in rows.attributes)
        return table in self.counted_tables or (reads_dates and table in self.tables)


def trace_target(target: Attribute, source: Expression, queries: SourceQueries) -> TargetUsage:
    """Follow `target` by name through the named expressions of `source`, and of the queries that it reads."""
    roots = [target.sql.copy(), source]
    remaining = [entry for query in queries.iter_queries(roots) for entry in _iter_named_expressions(query, queries)]
    definitions = roots[:1]
    for definition in definitions:
        names = {column.name.lower() for column in definition.find_all(exp.Column)}
        definitions += [node for name, node in remaining if name in names]
        remaining = [(name, node) for name, node in remaining if name not in names]
    selects = filter(None, (definition.parent_select for definition in definitions))
    filters = [condition for select in selects for condition in _iter_filters(select)]
    own_definitions = [node for node in definitions if not isinstance(node.root(), exp.Create)]
    counts = (node for definition in definitions for node in definition.walk() if _is_row_test(node))
    counted = [(node.parent_select or source) if isinstance(node, exp.Count) else node for node in counts]
    return TargetUsage(
        queries.list_tables(roots),
        frozenset(column.name.lower() for node in (*definitions, *filters) for column in node.find_all(exp.Column)),
        frozenset(name for definition in own_definitions for name in _iter_value_names(definition)),
        queries.list_tables(counted),
    )


def _iter_named_expressions(query: Expression, queries: SourceQueries) -> Iterator[tuple[str, Expression]]:
    """Yield each expression with its lowercase alias, or with its name in a column list such as `totals(id, spend)`."""
    yield from ((node.alias.lower(), node.this) for node in query.find_all(exp.Alias))
    for table in query.find_all(exp.Table, exp.Subquery):
        definition = queries.find_query(table)
        if isinstance(definition, exp.Query) and (owner := definition.parent):
            declared = owner.this.expressions if isinstance(owner, exp.Create) else ()
            for names in (table.alias_column_names, owner.alias_column_names, [node.name for node in declared]):
                yield from zip(map(str.lower, names), definition.selects, strict=False)


def _iter_filters(select: Expression) -> Iterator[Expression]:
    conditions = (join.args.get("on") for join in select.args.get("joins") or ())
    yield from filter(None, (select.args.get("where"), *conditions))


def _is_row_test(node: Expression) -> bool:
    return isinstance(node, exp.Count | exp.Exists) or (isinstance(node, exp.In) and bool(node.args.get("query")))


def _iter_value_names(definition: Expression) -> Iterator[str]:
    nodes = definition.walk(prune=lambda node: isinstance(node, exp.Select) or _is_row_test(node))
    return (node.name.lower() for node in nodes if isinstance(node, exp.Column))
