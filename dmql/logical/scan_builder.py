"""Builds the Scan of a query, with a unique name for each column."""

from collections import Counter

from sqlglot import exp

from dmql.common.sql import Expression, sql, to_column, to_identifier, with_alias
from dmql.context import Context
from dmql.logical.relations import Scan


def build_scan(query: Expression, text: str, context: Context) -> Scan:
    """Build a scan of `select * from …`. Columns that joined tables share are renamed `alias.name`."""
    # A table that was substituted into a template is nested in the template's own Table node.
    tables = tuple(node.name.lower() for node in query.find_all(exp.Table) if not isinstance(node.this, exp.Table))
    schema = context.describe_query(query)
    sources = list_from_tables(query)
    aliases = [source.alias_or_name for source in sources if source.alias_or_name]
    if len(sources) < 2 or len(aliases) < len(sources):
        qualified = {(alias.lower(), field.name.lower()): field.name for alias in aliases[:1] for field in schema}
        if len({field.name.lower() for field in schema}) < len(schema):
            query = sql("select * from $source", source=exp.Subquery(this=query))
            schema = context.describe_query(query)
        return Scan(text, query, schema, qualified, tables)

    name_counts = Counter(field.name.lower() for field in schema)
    selected: dict[str, Expression] = {}
    qualified = {}
    for alias in (source.alias_or_name for source in list_from_tables(query, include_filters=False)):
        projection = query.copy()
        projection.set("expressions", [exp.Column(this=exp.Star(), table=to_identifier(alias))])
        for field in context.describe_query(projection):
            is_shared = name_counts[field.name.lower()] > 1
            name = f"{alias}.{field.name}" if is_shared else field.name
            qualified[alias.lower(), field.name.lower()] = name
            # Every table has the pseudocolumn `rowid`.
            qualifier = alias if is_shared or field.name.lower() == "rowid" else None
            selected.setdefault(name.lower(), with_alias(to_column(field.name, qualifier), name))
    query.set("expressions", list(selected.values()))
    return Scan(text, query, context.describe_query(query), qualified, tables)


def list_from_tables(query: Expression, *, include_filters: bool = True) -> list[Expression]:
    """Return the tables of the `from` clause, even inside parentheses. Filters are those of semi and anti joins."""

    def list_joined(node: Expression) -> list[Expression]:
        joins = (join for join in node.args.get("joins") or () if include_filters or join.kind not in ("SEMI", "ANTI"))
        return [table for join in joins for table in flatten_table(join.this)]

    def flatten_table(node: Expression) -> list[Expression]:
        is_parenthesized = isinstance(node, exp.Subquery) and isinstance(node.this, exp.Table | exp.Subquery)
        is_transparent = is_parenthesized and not node.alias and not node.args.get("pivots")
        return [*(flatten_table(node.this) if is_transparent else [node]), *list_joined(node)]

    return [*flatten_table(query.args["from_"].this), *list_joined(query)] if isinstance(query, exp.Select) else []
