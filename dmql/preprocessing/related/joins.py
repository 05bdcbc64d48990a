"""Computes related features: each table is grouped at its source, and DuckDB rolls the groups up along the path."""

from collections.abc import Mapping, Sequence

from sqlglot import exp

from dmql.backend.foreign_keys import TablePath
from dmql.catalog.relationships import TableResolver
from dmql.common.sql import Expression, add_group_by, make_and, sql, to_column, to_literal, to_table_ref, with_alias
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Attribute, Relation, Scan
from dmql.logical.scan_builder import build_scan
from dmql.preprocessing.derived_features import DerivedAttribute
from dmql.preprocessing.related.features import ColumnTest, ComparedValue, JoinPath, JoinStep, RelatedFeature
from dmql.preprocessing.transform import derive_scan

_ROLLUPS = {
    "exists": "sum($first) > 0",
    "count": "cast(sum($first) as bigint)",
    "fraction": "cast(sum($first) as double) / sum($second)",
    "sum": "cast(sum($first) as double)",
    "avg": "cast(sum($first) as double) / nullif(sum($second), 0)",
    "min": "min($first)",
    "max": "max($first)",
    "value": "min($first)",
}
_EMPTY_VALUES = {"exists": False, "count": 0, "sum": 0}


def scan_table(table: TablePath, context: Context) -> Scan:
    return build_scan(sql("select * from $table", table=to_table_ref(*table)), ".".join(table), context)


def to_compared_literal(value: ComparedValue) -> Expression:
    """Return the literal that `format_value` writes, so that a pasted rule compares in the same type."""
    return exp.Literal.number(repr(value)) if isinstance(value, float) else to_literal(value)


def build_test_sql(test: ColumnTest) -> Expression:
    template = f"$column {test.comparison} $value"
    return sql(template, column=to_column(test.column), value=to_compared_literal(test.value))


def _name_columns(prefix: str, values: Sequence[Expression]) -> list[Expression]:
    return [with_alias(value, f"{prefix}_{index}") for index, value in enumerate(values)]


def _list_columns(prefix: str, count: int, table: str | None = None) -> list[Expression]:
    return [to_column(f"{prefix}_{index}", table) for index in range(count)]


def _match_columns(left: Sequence[Expression], right: Sequence[Expression]) -> Expression:
    return make_and(sql("$left = $right", left=a, right=b) for a, b in zip(left, right, strict=True))


def _list_keys(step: JoinStep, *, is_source: bool) -> list[Expression]:
    return [
        sql(f"try_cast($key as {type_name})", key=to_column(name)) if type_name else to_column(name)
        for name, type_name in step.list_keys(is_source=is_source)
    ]


def _build_time_test(step: JoinStep, bound: Expression) -> Expression:
    time = sql("timezone($timezone, dmql_time)", timezone=step.timezone) if step.timezone else to_column("dmql_time")
    bound = exp.cast(bound, "date") if step.compares_dates else bound
    return sql(f"$time {step.time_comparison} $bound", time=time, bound=bound)


def _group_table(
    step: JoinStep, values: Sequence[Expression], partials: Sequence[Expression], context: Context
) -> Expression:
    """Group the table of `step` by its key, its time and `values`. A remote table's server runs this query."""
    keys = _name_columns("dmql_key", _list_keys(step, is_source=False))
    keys += [with_alias(to_column(step.time), "dmql_time")] if step.time else []
    keys += _name_columns("dmql_value", values)
    selected = [*keys, *_name_columns("dmql_partial", partials)]
    query = sql("select $selected from $table", selected=selected, table=to_table_ref(*step.table))
    return context.database.create_temp_table(add_group_by(query, len(keys)))


def build_rollup_query(
    path: JoinPath,
    rows: Expression,
    values: Sequence[Expression],
    partials: Sequence[Expression],
    rollups: Sequence[Expression],
    context: Context,
) -> Expression:
    """Return a query with a row for each anchor of the table `rows` and each combination of the related `values`.

    `values` and `partials` are over the last table of `path`, and `rollups` aggregate the columns `dmql_partial_N`.
    The result's columns are `dmql_anchor_N`, `dmql_value_N` and `dmql_rollup_N`.
    """
    sources = list(map(to_column, path.anchor_columns))
    anchors = _list_columns("dmql_anchor", len(sources), "links")
    first_keys = _list_keys(path.steps[0], is_source=True)
    selected = [*_name_columns("dmql_anchor", sources), *_name_columns("dmql_value", first_keys)]
    query = sql("select distinct $selected from $rows", selected=selected, rows=rows)
    for step, following in zip(path.steps, [*path.steps[1:], None], strict=True):
        # Grouping by the next key leaves each link once, so no row of the next table is counted twice.
        grouped = _list_keys(following, is_source=True) if following else values
        groups = _group_table(step, grouped, [sql("count(*)")] if following else partials, context)
        count = len(step.columns)
        condition = _match_columns(_list_columns("dmql_value", count, "links"), _list_columns("dmql_key", count))
        if step.time:
            condition = make_and([condition, _build_time_test(step, anchors[-1])])
        keys = [*anchors, *_list_columns("dmql_value", len(grouped), "related")]
        template = "select $selected from ($links) as links join (from $groups) as related on $condition"
        selected = keys if following else [*keys, *_name_columns("dmql_rollup", rollups)]
        query = sql(template, selected=selected, links=query, groups=groups, condition=condition)
        add_group_by(query, len(keys))
    return query


def join_rollup(query: Expression, path: JoinPath, rollup: Expression, alias: str, side: str = "") -> None:
    """Join a result of `build_rollup_query` to `query`, whose mined rows have the alias `rows`."""
    sources = [to_column(name, "rows") for name in path.anchor_columns]
    condition = _match_columns(sources, _list_columns("dmql_anchor", len(sources), alias))
    query.append("joins", exp.Join(this=exp.Subquery(this=rollup, alias=alias), on=condition, side=side or None))


def _build_partials(feature: RelatedFeature, table: Relation) -> list[Expression]:
    if feature.column is None:
        condition = make_and(map(build_test_sql, feature.tests))
        count = sql("count(case when $condition then 1 end)" if feature.tests else "count(*)", condition=condition)
        return [count, sql("count(*)")] if feature.function == "fraction" else [count]
    column = table.get_attribute(feature.column)
    assert column
    functions = {"avg": ("sum", "count"), "value": ("min",)}.get(feature.function, (feature.function,))
    # The minimum of booleans is not portable.
    value = sql("cast($value as integer)", value=column.sql) if column.type.is_boolean else column.value
    return [sql(f"{function}($value)", value=value) for function in functions]


def _check_columns(path: JoinPath, features: Sequence[RelatedFeature], context: Context) -> Relation:
    """Return the last table of `path`. Raise if a table lacks a column, as it may after a model was saved."""
    used = [name for feature in features for name in (feature.column, *(test.column for test in feature.tests))]
    for step, following in zip(path.steps, [*path.steps[1:], None], strict=True):
        table = scan_table(step.table, context)
        for name in filter(None, (*step.columns, step.time, *(following.source_columns if following else used))):
            if not table.get_attribute(name):
                hint = "restore it or, if a relationship names it, use `drop relationship`"
                raise Error(f"the related table {table.text} has no column {name}", hint=hint)
    return table


def add_feature_columns(
    query: Expression, rows: Expression, features: Mapping[str, RelatedFeature], context: Context
) -> None:
    """Select each of `features` in `query`, under its key. `query` reads the table `rows` with the alias `rows`."""
    for number, path in enumerate(dict.fromkeys(feature.path for feature in features.values())):
        members = {name: feature for name, feature in features.items() if feature.path == path}
        table, alias = _check_columns(path, list(members.values()), context), f"dmql_path_{number}"
        partials, rollups = list[Expression](), list[Expression]()
        for name, feature in members.items():
            first, second = (to_column(f"dmql_partial_{len(partials) + offset}") for offset in (0, 1))
            partials += _build_partials(feature, table)
            value = to_column(f"dmql_rollup_{len(rollups)}", alias)
            rollups.append(sql(_ROLLUPS[feature.function], first=first, second=second))
            if (column := table.get_attribute(feature.column or "")) and column.type.is_boolean:
                value = sql("$value = 1", value=value)
            if feature.digits is not None:
                value = sql("round($value, $digits) + 0", value=value, digits=feature.digits)
            if feature.function in _EMPTY_VALUES:
                value = sql("coalesce($value, $default)", value=value, default=_EMPTY_VALUES[feature.function])
            query.append("expressions", with_alias(value, name))
        join_rollup(query, path, build_rollup_query(path, rows, [], partials, rollups, context), alias, "left")


def join_features(rows: Relation, features: Sequence[RelatedFeature], context: Context) -> Relation:
    """Materialize `rows`, in their order, with a column for each of `features`. This scans the related tables."""
    if not features:
        return rows
    numbered = rows.build_query("select *, row_number() over () as dmql_position from $rows")
    table = context.database.create_temp_table(numbered, context.parameters)
    query = sql("select rows.* exclude (dmql_position) from (from $table) as rows order by dmql_position", table=table)
    add_feature_columns(query, table, {feature.name: feature for feature in features}, context)
    query = sql("select * from $table", table=context.database.create_temp_table(query))
    added = context.describe_query(query)[-len(features) :]
    columns = [Attribute(column.name, to_column(column.name), column.type) for column in added]
    return derive_scan(rows, query, [*rows.attributes, *columns])


def get_feature_attributes(rows: Relation, features: Sequence[RelatedFeature]) -> list[DerivedAttribute]:
    """Return the columns that `join_features` added to `rows` for `features`."""
    return [
        DerivedAttribute(column.name, column.sql, column.type, source=feature.path.steps[-1].table[-1])
        for feature in features
        if (column := rows.get_attribute(feature.name))
    ]


def join_stored_features(rows: Relation, features: Sequence[RelatedFeature], context: Context) -> Relation:
    """Apply `join_features` for a saved model, whose tables may be missing, and which must not name a file."""
    if not features:
        return rows
    resolver, paths = TableResolver(context.catalog), [feature.path for feature in features]
    tables = {".".join(step.table): step.table for path in paths for step in path.steps}
    if missing := [name for name, table in tables.items() if not resolver.resolve_path(table)]:
        hint = "load or connect it under that name, with the related rows of the rows to score"
        raise Error(f"the model reads the related table {missing[0]}, which does not exist", hint=hint)
    if missing := [name for path in paths for name in path.anchor_columns if not rows.get_attribute(name)]:
        raise Error(f"the model finds related rows by the column {missing[0]}, which the rows lack")
    context.add_note(f"read the related rows in {', '.join(tables)}")
    return join_features(rows, features, context)
