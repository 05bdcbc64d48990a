"""Resolves the table names in a source to tables, and to the queries of CTEs, views and `create table … as`."""

from collections.abc import Iterator, Sequence

from sqlglot import exp

from dmql.backend.engine import USER_OBJECTS
from dmql.backend.foreign_keys import TablePath
from dmql.backend.statement_analysis import try_parse_statement
from dmql.catalog.catalog import Catalog
from dmql.catalog.relationships import TableResolver
from dmql.catalog.tables import SavedTable
from dmql.common.sql import Expression

_VIEWS_QUERY = f"select database_name, schema_name, view_name, sql from duckdb_views() where {USER_OBJECTS}"


class SourceQueries:
    def __init__(self, catalog: Catalog, resolver: TableResolver) -> None:
        self._resolver = resolver
        tables = catalog.read_provenance(SavedTable).items()
        statements = [(catalog.database.name, "main", name, record.statement) for name, record in tables]
        statements += catalog.database.fetch_rows(_VIEWS_QUERY)
        self._texts = {resolver.resolve_path(tuple(path)): text for *path, text in statements}
        self._queries: dict[TablePath, Expression | None] = {}

    def resolve_table(self, node: Expression) -> TablePath | None:
        """Return the path of the table or view that `node` names."""
        if not (isinstance(node, exp.Table) and isinstance(node.this, exp.Identifier)) or _find_cte(node):
            return None
        return self._resolver.resolve_path(tuple(part.name for part in node.parts))

    def find_query(self, node: Expression) -> Expression | None:
        """Return the query that defines the rows of `node`. Its parent is the subquery, CTE or `create` statement."""
        if owner := node if isinstance(node, exp.Subquery) else _find_cte(node):
            return owner.this  # type: ignore[no-any-return]
        if (path := self.resolve_table(node)) and path not in self._queries:
            # sqlglot would log a warning for a statement of dmql, such as `load`.
            text = self._texts.get(path) or ""
            statement = try_parse_statement(text) if text.lower().startswith("create") else None
            self._queries[path] = statement.expression if isinstance(statement, exp.Create) else None
        return self._queries[path] if path else None

    def iter_queries(self, roots: Sequence[Expression]) -> Iterator[Expression]:
        """Yield `roots`, then each query that they read by name, transitively and once."""
        queries = list(roots)
        for query in queries:
            yield query
            for definition in filter(None, map(self.find_query, query.find_all(exp.Table))):
                if not any(definition is other for other in queries):
                    queries.append(definition)

    def list_tables(self, roots: Sequence[Expression]) -> frozenset[TablePath]:
        """Return the tables and views that `roots` read, transitively."""
        nodes = (node for query in self.iter_queries(roots) for node in query.find_all(exp.Table))
        return frozenset(filter(None, map(self.resolve_table, nodes)))


def _find_cte(node: Expression) -> Expression | None:
    """Return the innermost CTE with the name of the table `node`, except the ones that contain `node`."""
    scope: Expression | None = node if isinstance(node, exp.Table) and not node.db else None
    ancestors = []
    while scope := scope and scope.parent:
        ancestors.append(scope)
        for cte in scope.ctes if isinstance(scope, exp.Query) else ():
            if cte.alias.lower() == node.name.lower() and not any(cte is ancestor for ancestor in ancestors):
                return cte
    return None
