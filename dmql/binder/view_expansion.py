"""Inlines the views and CTEs of a query, so that the joins inside them are part of its tree."""

from weakref import WeakKeyDictionary

from sqlglot import exp

from dmql.backend.database import Database
from dmql.backend.engine import USER_OBJECTS
from dmql.backend.error_translation import SqlError
from dmql.backend.statement_analysis import try_parse_statement
from dmql.common.sql import Expression, get_clauses, sql, to_identifier, to_subquery, to_table_alias
from dmql.context import Context

IS_MATERIALIZED = "is_materialized"
"""The `meta` key that marks the query of a CTE declared `as materialized`."""

_DEFINITIONS_QUERY = (
    "select lower(database_name), lower(schema_name), lower(table_name), null from duckdb_tables() "
    f"where {USER_OBJECTS} union all "
    f"select lower(database_name), lower(schema_name), lower(view_name), sql from duckdb_views() where {USER_OBJECTS}"
)
type _Definitions = dict[tuple[str, ...], str | None]
_definition_cache: WeakKeyDictionary[Database, tuple[int, _Definitions]] = WeakKeyDictionary()


def can_repeat_rows(query: Expression) -> bool:
    return query.find(exp.Join, exp.Explode, exp.Unnest) is not None


def expand_views(query: Expression, context: Context, view_schema: tuple[str, ...] = ()) -> Expression:
    """Inline, in place, the CTEs of `query` and those of its views that have a join.

    If `query` defines a view, `view_schema` is that view's database and schema, where its names resolve first.
    """
    for table in list(query.find_all(exp.Table)):
        # A template such as `from $rows` wraps its argument in a second node.
        if isinstance(table.this, exp.Table | exp.Subquery) and get_clauses(table) == {"this"}:
            table.replace(table.this)
    _inline_ctes(query)
    recursive_names = {cte.alias.lower() for cte in query.find_all(exp.CTE)}
    for table in list(query.find_all(exp.Table)):
        if not isinstance(table.this, exp.Identifier) or (not table.db and table.name.lower() in recursive_names):
            continue
        if not (table.db or view_schema) and context.database.has_frame(table.name):
            continue  # A frame has no join, and the first query of the definitions takes milliseconds.
        definitions = _fetch_definitions(context.database)
        path = next((path for path in _list_paths(table, view_schema, context) if path in definitions), None)
        if path and path[:2] == view_schema and view_schema != (context.database.name.lower(), "main"):
            table.set("catalog", to_identifier(path[0]))
            table.set("db", to_identifier(path[1]))
        if path and (text := definitions[path]) and (view := _expand_definition(table, text, path[:2], context)):
            replace_table(table, view, table.alias_column_names)
    return query


def replace_table(table: Expression, query: Expression, column_names: list[str]) -> None:
    """Replace `table` with the subquery `query`, under the same alias."""
    alias = table.alias_or_name
    for column in table.parent_select.find_all(exp.Column) if table.parent_select else ():
        if column.table.lower() == alias.lower():  # A subquery has no schema or database to qualify it.
            column.set("db", None)
            column.set("catalog", None)
    subquery = to_subquery(query, alias)
    subquery.args["alias"].set("columns", list(map(to_identifier, column_names)))
    for clause in ("joins", "pivots", "sample"):
        subquery.set(clause, table.args.get(clause))
    table.replace(subquery)


def _inline_ctes(query: Expression) -> None:
    """Inline inner scopes first, and each CTE before those that it may reference, so that no name is captured."""
    for clause in reversed(list(query.find_all(exp.With))):
        if (scope := clause.parent) is None or clause.args.get("recursive"):
            continue
        for cte in reversed(clause.pop().expressions):
            body = _rename_columns(cte.this, cte.alias_column_names)
            body.meta[IS_MATERIALIZED] = bool(cte.args.get("materialized"))
            for table in list(scope.find_all(exp.Table)):
                if not table.db and table.name.lower() == cte.alias.lower():
                    replace_table(table, body.copy(), table.alias_column_names)


def _rename_columns(query: Expression, names: list[str]) -> Expression:
    if not names:
        return query
    alias = to_table_alias("renamed")
    alias.set("columns", list(map(to_identifier, names)))
    return exp.select("*").from_(exp.Subquery(this=query, alias=alias), copy=False)


def _fetch_definitions(database: Database) -> _Definitions:
    """Map the lowercase path of each view to its SQL, and that of each table to None."""
    revision, definitions = _definition_cache.get(database, (None, {}))
    if revision != database.revision:
        definitions = {row[:3]: row[3] for row in database.fetch_rows(_DEFINITIONS_QUERY)}
        _definition_cache[database] = database.revision, definitions
    return definitions


def _list_paths(table: exp.Table, view_schema: tuple[str, ...], context: Context) -> list[tuple[str, ...]]:
    """Return the paths that `table` may resolve to, in order of precedence."""
    catalog, schema, name = table.catalog.lower(), table.db.lower(), table.name.lower()
    if catalog:
        return [(catalog, schema, name)]
    databases = [*view_schema[:1], "temp", context.database.name, context.database.search_database]
    paths = [(database.lower(), schema or "main", name) for database in databases if database]
    return [*paths, (schema, "main", name)] if schema else [(*view_schema, name), *paths]


def _expand_definition(table: exp.Table, text: str, schema: tuple[str, ...], context: Context) -> Expression | None:
    """Return the query of the view `table`, or None if it has no join or sqlglot does not reproduce its columns."""
    definition = try_parse_statement(text)
    if not isinstance(definition, exp.Create) or definition.expression is None:
        return None
    names = [name.name for name in definition.this.expressions] if isinstance(definition.this, exp.Schema) else []
    reference = exp.Table(**{part: table.args[part].copy() for part in get_clauses(table) & {"this", "db", "catalog"}})
    try:
        expected = context.describe_query(sql("select * from $view", view=reference))
        query = expand_views(_rename_columns(definition.expression.pop(), names), context, schema)
        if not can_repeat_rows(query):
            return None
        actual = context.describe_query(sql("select * from ($query)", query=query))
    except SqlError:
        return None
    if [column.type for column in actual] != [column.type for column in expected]:
        return None
    return query if actual == expected else _rename_columns(query, [column.name for column in expected])
