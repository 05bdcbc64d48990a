"""Finds the table at which the join paths of `across tables` start."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlglot import exp

from dmql.backend.foreign_keys import TablePath
from dmql.catalog.preparation import PreparedView
from dmql.common.sql import Expression
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.scan_builder import list_from_tables
from dmql.preprocessing.related.source_queries import SourceQueries


@dataclass(frozen=True)
class RootTable:
    path: TablePath
    alias: str
    """The outermost name of the table in the source."""
    selects: tuple[tuple[Expression, str], ...]
    """Each `select` between the mined rows and the table, with the alias of its first table."""

    def is_selected(self, column_name: str) -> bool:
        """Return whether the source's column `column_name` comes from the table's column of that name."""
        return all(_is_passed_through(column_name.lower(), select, alias.lower()) for select, alias in self.selects)


def find_root_table(
    source: Expression, related_tables: Collection[TablePath], queries: SourceQueries, context: Context
) -> RootTable:
    """Return the first table of `source`, inside subqueries, CTEs and views, that is one of `related_tables`."""
    query: Expression | None = source
    selects, visited = list[tuple[Expression, str]](), list[TablePath]()
    while query and query.args.get("from_") and (tables := list_from_tables(query)):
        table = tables[0]
        # A table that was substituted into a template is nested in the template's own Table node.
        table = table.this if isinstance(table, exp.Table) and isinstance(table.this, exp.Table | exp.Query) else table
        if any(query is select for select, _ in selects):
            break
        selects.append((query, table.alias_or_name))
        query = queries.find_query(table)
        if path := queries.resolve_table(table):
            if path in related_tables:
                return RootTable(path, next(alias for _, alias in selects if alias), tuple(selects))
            visited.append(path)
            # A stored copy and a prepared view may have other key values than the table that they read.
            is_view = query and query.parent and query.parent.args.get("kind") == "VIEW"
            if not is_view or context.catalog.find_definition(PreparedView, path[-1]):
                break
    if not visited:
        hint = "`load` it as a table, then add `define relationship`"
        raise Error("`across tables` needs a source that starts with a table", hint=hint)
    name = ".".join(visited[0])
    hint = f"add one, as in `define relationship OTHER (COLUMN) references {name} (KEY)`"
    raise Error(f"{name} has no relationship with another table", hint=hint)


def _is_passed_through(name: str, select: Expression, alias: str) -> bool:
    for projection in select.expressions:
        if projection.alias_or_name.lower() == name:
            columns = projection.find_all(exp.Column)
            return all(column.name.lower() == name and column.table.lower() in ("", alias) for column in columns)
    stars = [projection for projection in select.expressions if projection.is_star or projection.find(exp.Columns)]
    return any(star.text("table").lower() in ("", alias) for star in stars)
