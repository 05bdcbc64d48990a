"""Pushes filters, projections, joins and aggregates down, so that DuckDB fetches as little as possible."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from sqlglot import exp

from dmql.backend.columns import ColumnType
from dmql.backend.error_translation import SqlError
from dmql.common.sql import Expression, get_clauses, make_and, sql, to_column, to_identifier, with_alias
from dmql.connectors import aggregate_pushdown
from dmql.connectors import select_analysis as analysis
from dmql.connectors.aggregate_pushdown import PushedColumns, find_aggregates, is_pushable, merge_partials
from dmql.connectors.connector import TypeFamily
from dmql.connectors.expression_translator import NotPushableError
from dmql.connectors.remote_relation import PushdownContext, RemoteField, RemoteRelation, translate_from, translate_item
from dmql.connectors.select_analysis import ALL_COLUMNS, SubqueryUsage, collect_used_names, iter_scope_nodes


def push_down(node: Expression, context: PushdownContext, usage: SubqueryUsage = ALL_COLUMNS) -> None:
    """Replace the remote tables throughout the tree `node`, in place."""
    inner = ALL_COLUMNS
    if isinstance(node, exp.Select):
        inner = _push_select(node, context, usage)
    elif isinstance(node, exp.Table) and (rows := context.resolve_table(node)):
        # The reference is where only a table is allowed, or it has a sample or a pivot.
        alias = node.args.get("alias") or exp.TableAlias(this=to_identifier(node.name))
        if not alias.args.get("columns"):
            alias.set("columns", [to_identifier(field.name) for field in rows.fields])
        query = rows.build_query([field.term.sql for field in rows.fields])
        fetched = context.fetch_table(rows.source, query, [field.type for field in rows.fields], is_scan=True)
        for part, value in {"this": fetched.this, "db": None, "catalog": None, "alias": alias}.items():
            node.set(part, value)
    elif isinstance(node, exp.From | exp.Join | exp.Subquery) and not node.alias_column_names:
        # A pivot, or the condition of a join in parentheses, reads columns that `usage` does not list.
        inner = replace(usage, names=None) if node.args.get("pivots") or node.args.get("joins") else usage
    source_keys = ("from_", "joins") if isinstance(node, exp.Select) else ("from_", "joins", "this")
    for child in list(node.iter_expressions()):
        push_down(child, context, inner if child.arg_key in source_keys else ALL_COLUMNS)


def _push_select(select: exp.Select, context: PushdownContext, usage: SubqueryUsage) -> SubqueryUsage:
    """Push down the sources of `select` and return how it uses its subqueries."""
    joins = select.args.get("joins") or []
    if select.args.get("limit"):
        usage = replace(usage, is_aggregated=False)
    if joins and _can_merge_sources(select) and (rows := translate_from(select, context)):
        _freeze_column_names(select, context)
        _push_source(select, *_collapse_joins(select, rows), usage, is_preserved=True)
    else:
        is_plain = all(map(analysis.is_plain_join, joins)) and not select.args.get("sample")
        for item in analysis.list_sources(select):
            if rows := translate_item(item, context):
                _freeze_column_names(select, context)
                if is_plain and not joins and _split_global_aggregates(select, rows):
                    break
                is_nullable = isinstance(item.parent, exp.Join) and bool(item.parent.side)
                _push_source(select, item, rows, usage, is_preserved=is_plain and not is_nullable)
    is_aggregate = bool(select.args.get("group") or select.args.get("distinct") or find_aggregates(select, context))
    return SubqueryUsage(collect_used_names(select, usage), is_aggregate or usage.is_aggregated)


def _can_merge_sources(select: exp.Select) -> bool:
    sources = set(map(id, analysis.list_sources(select)))
    inner = (node for node in select.walk(prune=lambda node: id(node) in sources) if id(node) not in sources)
    has_subquery = any(isinstance(node, exp.Query) and node is not select for node in inner)
    return not has_subquery and not select.args.get("sample") and collect_used_names(select, ALL_COLUMNS) is not None


def _collapse_joins(select: exp.Select, rows: RemoteRelation) -> tuple[Expression, RemoteRelation]:
    """Remove the joins, which `rows` now performs, and requalify the columns for the one remaining table."""
    alias = rows.context.generate_alias()
    name_counts = Counter(field.name.lower() for field in rows.fields if not field.is_hidden)
    fields = {}
    for source in rows.fields:
        is_ambiguous = source.is_hidden or name_counts[source.name.lower()] > 1
        name = f"{source.qualifier}.{source.name}" if is_ambiguous else source.name
        fields[id(source)] = RemoteField(alias, name, source.term, source.type)
    select.set("joins", None)
    for node in list(iter_scope_nodes(select)):
        if isinstance(node, exp.Column) and node.table and (field := rows.find_field(node)):
            renamed = to_column(fields[id(field)].name, alias)
            node.replace(with_alias(renamed, field.name) if node.parent is select else renamed)
    item = exp.Table(this=to_identifier(alias))
    select.set("from_", exp.From(this=item))
    return item, replace(rows, fields=tuple(fields.values()))


def add_column_aliases(query: exp.Query, names: Sequence[str]) -> None:
    """Alias unnamed expressions with `names`, because their default name is their text, which will change."""
    if len(names) == len(query.selects) and not any(item.is_star or item.find(exp.Columns) for item in query.selects):
        for item, name in zip(list(query.selects), names, strict=True):
            if not isinstance(item, exp.Alias | exp.Column):
                item.replace(with_alias(item, name))


def _freeze_column_names(select: exp.Select, context: PushdownContext) -> None:
    if not all(isinstance(item, exp.Alias | exp.Column | exp.Star) for item in select.selects):
        with suppress(SqlError):  # A correlated subquery cannot be bound on its own.
            add_column_aliases(select, [column.name for column in context.describe_query(select)])


def _split_global_aggregates(select: exp.Select, rows: RemoteRelation) -> bool:
    """Compute ungrouped aggregates of different columns separately, since fewer columns deduplicate better."""
    if not analysis.has_only_clauses(select, "expressions", "from_", "where"):
        return False
    pushed, residual = rows.push_filter(analysis.get_where_condition(select))
    aggregates = find_aggregates(select, rows.context)
    batches: dict[frozenset[str], list[Expression]] = {}
    for aggregate in aggregates:
        is_pushed = is_pushable(aggregate, pushed, is_final=not residual and not rows.filters)
        names = frozenset(() if is_pushed else analysis.collect_identifiers([aggregate]))
        batches.setdefault(names, []).append(aggregate)
    if len(batches) < 2 or not all(isinstance(node.unnest(), exp.AggFunc | exp.Filter) for node in aggregates):
        return False
    parts = []
    for batch in batches.values():
        alias = rows.context.generate_alias()
        part = exp.Select(**{name: select.args[name].copy() for name in ("from_", "where") if select.args.get(name)})
        for number, aggregate in enumerate(batch, 1):
            part.append("expressions", with_alias(aggregate, f"c{number}"))
            aggregate.replace(to_column(f"c{number}", alias))
        parts.append(part.subquery(alias))
    select.set("from_", exp.From(this=parts[0]))
    select.set("joins", [exp.Join(this=part) for part in parts[1:]])
    select.set("where", None)
    return True


def _push_source(
    select: exp.Select, item: Expression, rows: RemoteRelation, usage: SubqueryUsage, *, is_preserved: bool
) -> None:
    """Replace `item` with a fetch. `is_preserved` means no outer join or sample precedes the filter."""
    aggregates = find_aggregates(select, rows.context)
    is_grouped = bool(aggregates or select.args.get("group"))
    is_aggregate = is_grouped or usage.is_aggregated or bool(select.args.get("distinct"))
    columns, is_merged = PushedColumns(rows), False
    if is_preserved:
        rows, residual = rows.push_filter(analysis.get_where_condition(select))
        select.set("where", exp.Where(this=make_and(residual)) if residual else None)
        columns = PushedColumns(rows)
        # Two sources in one query would give their computed columns the same names.
        if is_aggregate and collect_used_names(select, ALL_COLUMNS) is not None and not _has_pushed_columns(select):
            is_merged = _push_expressions(select, aggregates, columns, is_grouped=is_grouped)
    names = collect_used_names(select, usage)
    if names is not None:
        names |= analysis.collect_identifiers(condition for _, condition in rows.filters)
        if any(test.find(exp.Columns) or analysis.has_row_reference(test, alias) for alias, test in rows.filters):
            names = None
    fields = [field for field in rows.fields if names is None or field.name.lower() in names]
    limit = _get_pushable_limit(select, rows, is_aggregate)
    fetched = _fetch_relation(columns, fields, is_aggregate=is_aggregate, is_merged=is_merged, limit=limit)
    for alias, condition in rows.filters:
        fetched = sql("select * from $rows where $condition", rows=_wrap_subquery(fetched, alias), condition=condition)
    item.replace(_wrap_subquery(fetched, item.alias_or_name))


def _has_pushed_columns(select: exp.Select) -> bool:
    columns = (node for node in iter_scope_nodes(select) if isinstance(node, exp.Column))
    return any(column.name.startswith(aggregate_pushdown.PUSHED_PREFIX) for column in columns)


def _push_expressions(
    select: exp.Select, aggregates: list[Expression], columns: PushedColumns, *, is_grouped: bool
) -> bool:
    """Return whether `aggregates` now merge partial results. If not, they still need every row."""
    rows = columns.rows
    keys = [key.copy() for key in aggregate_pushdown.resolve_group_keys(select, aggregates, rows)]
    if where := select.args.get("where"):
        where.set("this", columns.push_keys(where.this))
    if not is_grouped:
        for projection in select.expressions:
            if isinstance(projection, exp.Alias):
                projection.set("this", columns.push_keys(projection.this))
        return False
    is_final = _has_one_row_per_group(select, keys, rows)
    is_final = is_final and all(is_pushable(node, rows, is_final=True) for node in aggregates)
    try:
        for aggregate in aggregates:
            merge_partials(aggregate, PushedColumns(rows), is_final=is_final)
        # An aggregate unknown to sqlglot may be a scalar function, in which case the query is not grouped.
        is_merged = all(node.find(exp.AggFunc) for node in aggregates)
    except NotPushableError:
        is_merged = False
    rewritten: set[int] = set()
    for aggregate in aggregates:
        result = merge_partials(aggregate, columns, is_final=is_final) if is_merged else columns.push_keys(aggregate)
        rewritten.update(map(id, aggregate.replace(result).walk()))
    for node in list(iter_scope_nodes(select)):
        if id(node) not in rewritten and not isinstance(node, exp.Column) and node in keys:
            rewritten.update(map(id, node.walk()))
            node.replace(columns.push_keys(node))
    return is_merged


def _has_one_row_per_group(select: exp.Select, keys: list[Expression], rows: RemoteRelation) -> bool:
    """Return whether the source's groups are exactly the groups of `select`."""
    group = select.args.get("group")
    has_sets = group is not None and group.find(exp.GroupingSets, exp.Rollup, exp.Cube) is not None
    if has_sets or rows.filters or select.args.get("where") or select.args.get("joins"):
        return False
    terms = [rows.translator.try_translate(key) for key in keys]
    if not all(term and term.family is not TypeFamily.OPAQUE for term in terms):
        return False
    # A column referenced outside the keys and the aggregates, even as an alias, would split the source's groups.
    bare = select.copy()
    key_nodes = [node for node in iter_scope_nodes(bare) if node in keys]
    for expression in [*find_aggregates(bare, rows.context), *key_nodes]:
        expression.replace(exp.null())
    key_names = {key.name.lower() for key in keys if isinstance(key, exp.Column)}
    names = (collect_used_names(bare, ALL_COLUMNS) or frozenset()) - key_names
    return names.isdisjoint(field.name.lower() for field in rows.fields)


def _fetch_relation(
    columns: PushedColumns, fields: list[RemoteField], *, is_aggregate: bool, is_merged: bool, limit: int | None
) -> Expression:
    """Return a query for the rows, transferred as they are, as partial aggregates, or distinct with counts."""
    rows = columns.rows
    computed = {**columns.keys, **columns.partials}
    names = [field.name for field in fields] + [name for name, _ in computed.values()]
    terms = [field.term.sql for field in fields] + list(computed)
    types = [field.type for field in fields]
    for registry in filter(None, (columns.keys, columns.partials)):
        types += rows.infer_types([node for _, node in registry.values()])
    selected = [with_alias(to_column(f"c{number}"), name) for number, name in enumerate(names, 1)]
    if not is_aggregate and terms:
        query = rows.build_query(terms, limit=limit)
        fetched = rows.context.fetch_table(rows.source, query, types, is_scan=limit is None)
        return sql("select $selected from $fetched", selected=selected, fetched=fetched)
    key_count = len(fields) + len(columns.keys)
    if columns.keys and rows.grouping_table:
        rows = replace(rows, tables=rows.grouping_table)
    if not key_count:
        terms = [_rewrite_count_distinct(term, rows) for term in terms]
    query = rows.build_query([*terms, "count(*)"], key_count)
    fetched = rows.context.fetch_table(rows.source, query, [*types, ColumnType("BIGINT")])
    weight = to_column(f"c{len(terms) + 1}")
    if is_merged:
        selected.append(with_alias(weight, aggregate_pushdown.WEIGHT_COLUMN))
        template = "select $selected from $fetched where $weight > 0"
        return sql(template, selected=selected, fetched=fetched, weight=weight)
    repeated = sql("select *, unnest(range($weight)) from $fetched", weight=weight, fetched=fetched)
    return sql("select $selected from $rows", selected=selected or [exp.null()], rows=exp.Subquery(this=repeated))


def _rewrite_count_distinct(term: str, rows: RemoteRelation) -> str:
    """Rewrite `count(distinct …)`, which databases sort for, as a hashed `group by`, several times as fast."""
    if not term.startswith("count(distinct "):
        return term
    values = rows.build_query([term.removeprefix("count(distinct ").removesuffix(")")], key_count=1)
    return f"(select count(c1) from ({values}) as {rows.context.generate_alias()})"


def _get_pushable_limit(select: exp.Select, rows: RemoteRelation, is_aggregate: bool) -> int | None:
    limit = select.args.get("limit")
    if is_aggregate or rows.filters or not isinstance(limit, exp.Limit) or get_clauses(limit) - {"expression"}:
        return None
    is_row_wise = not any(isinstance(node, exp.Window | exp.Explode | exp.Unnest) for node in iter_scope_nodes(select))
    is_simple = analysis.has_only_clauses(select, "expressions", "from_", "limit") and is_row_wise
    return int(limit.expression.name) if is_simple and limit.expression.is_int else None


def _wrap_subquery(query: Expression, alias: str) -> Expression:
    return exp.Subquery(this=query, alias=exp.TableAlias(this=to_identifier(alias)) if alias else None)
