"""Makes each aggregate of a measure count a row of its own table once, however often a join repeats that row."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from sqlglot import exp

from dmql.binder.expressions import is_aggregate
from dmql.binder.join_lineage import JOINED_ROW, JoinLineage, Origin
from dmql.common.aggregates import split_filter
from dmql.common.sql import Expression, sql, to_column, to_sql, to_table_alias
from dmql.context import Context
from dmql.errors import Error, attach_span
from dmql.logical.relations import Attribute, Relation, Sample, Scan, Where
from dmql.logical.scan_builder import list_from_tables
from dmql.logical.spec import MiningSpec
from dmql.olap.star_schema import ROW_ID_PREFIX, StarSchema

_DUPLICATE_INSENSITIVE = (exp.Min, exp.Max, exp.ArgMin, exp.ArgMax, exp.AnyValue, exp.LogicalAnd, exp.LogicalOr)
_SINGLE_ARGUMENT = (
    *(exp.Sum, exp.Count, exp.CountIf, exp.Avg, exp.Median, exp.Mode),
    *(exp.Stddev, exp.StddevPop, exp.StddevSamp, exp.Variance, exp.VariancePop),
)
_QUANTILES = (exp.Quantile, exp.PercentileCont, exp.PercentileDisc)
_HINT = "to aggregate over the joined rows, write `from (with j as materialized (select * from …) from j)`"


def name_joined_tables(query: Expression) -> Expression:
    """Give each table of the `from` clause of `query` an alias if it has no name, so that its columns can be traced."""
    tables = list_from_tables(query, include_filters=False)
    for index, table in enumerate(tables):
        if len(tables) > 1 and isinstance(table, exp.Subquery) and not table.alias:
            table.set("alias", to_table_alias(f"subquery_{index + 1}"))
    return query


def remove_fan_out(
    measures: Sequence[Attribute], star: StarSchema, context: Context
) -> tuple[Sequence[Attribute], StarSchema]:
    """Return `measures` and `star`, with row identifiers if a join repeats a row that the measures aggregate."""
    if not (calls := [call for measure in measures for call in _iter_aggregates(measure, star.rows, context)]):
        return measures, star
    lineage = JoinLineage(star.facts, context)

    def find_origin(column: str) -> Origin:
        table = star.find_table(column)
        return frozenset({frozenset({table})}) if table else lineage.origins.get(column.lower(), JOINED_ROW)

    # `count(*)` counts the rows of any table that is not repeated.
    every_table = frozenset(frozenset({key}) for key in lineage.table_names) or JOINED_ROW
    columns = {call: [column.name for column in split_filter(call)[0].find_all(exp.Column)] for call in calls}
    origins = {call: frozenset().union(*map(find_origin, columns[call])) or every_table for call in calls}
    referenced = {key for origin in origins.values() for keys in origin for key in keys}
    repeated = lineage.find_repeated_tables(referenced & lineage.table_names.keys()) | (referenced & star.aliases)
    replacements, numbered = {}, set[str]()
    for call, origin in origins.items():
        tables = {key for keys in origin if len(keys) == 1 for key in keys}
        # A `using` column belongs to several tables, unless another column selects one of them.
        undecided = {key for keys in origin if keys.isdisjoint(tables) for key in keys} & repeated
        if not tables <= repeated or not (tables or undecided):
            continue
        names = " and ".join(sorted(lineage.table_names.get(key, key) for key in tables | undecided))
        if undecided or not columns[call]:
            message = f"`{_format_call(call)}` is ambiguous, since the join repeats the rows of {names}"
            raise Error(message, hint=f"use `distinct`, or a column that only one table has; or, {_HINT}")
        replacements[call] = _aggregate_distinct_rows(call, tables, names)
        numbered |= tables
        context.add_note(f"{_format_call(call)} counts each row of {names} once")
    if not replacements:
        return measures, star

    def rewrite_node(node: Expression) -> Expression:
        return replacements[node].copy() if node in replacements else node

    rewritten = [replace(measure, sql=measure.sql.transform(rewrite_node)) for measure in measures]
    return rewritten, star.with_row_ids(lineage.build_numbered_scan(numbered), numbered, context)


def remove_spec_fan_out(spec: MiningSpec, context: Context) -> MiningSpec:
    """Apply `remove_fan_out` to the aggregates of `analyze`. A count with no column stays that of the joined rows."""
    if not (measures := [measure for measure in spec.analyze if measure.sql.find(exp.Column)]):
        return spec
    other_scans = [compared.rows.scan for compared in spec.classes if compared.rows.scan is not spec.scan]
    with attach_span(spec.clauses.get("analyze", spec.span)):
        rewritten, star = remove_fan_out(measures, StarSchema(spec.scan, (), context), context)
        for scan in other_scans:
            other = remove_fan_out(measures, StarSchema(scan, (), context), context)[1]
            if other.facts is not scan or star.facts is not spec.scan:
                message = "a join repeats the rows that `analyze` aggregates, and the classes have different sources"
                raise Error(message, hint=f"define the classes with `where` on one source; or, {_HINT}")
    if star.facts is spec.scan:
        return spec
    by_measure = dict(zip(measures, rewritten, strict=True))
    return replace(
        spec,
        scan=star.facts,
        source=_replace_scan(spec.source, star.facts),
        rows=_replace_scan(spec.rows, star.facts),
        classes=tuple(replace(compared, rows=_replace_scan(compared.rows, star.facts)) for compared in spec.classes),
        analyze=tuple(by_measure.get(measure, measure) for measure in spec.analyze),
    )


def _replace_scan(rows: Relation, scan: Scan) -> Relation:
    if isinstance(rows, Sample):  # A sample that Spark draws has no row identifiers.
        return replace(rows, input=_replace_scan(rows.input, scan), spark_query=None)
    return replace(rows, input=_replace_scan(rows.input, scan)) if isinstance(rows, Where) else scan


def _iter_aggregates(measure: Attribute, rows: Relation, context: Context) -> Iterator[Expression]:
    """Yield the aggregate calls of `measure` that duplicate rows would change, with their `filter` clauses."""

    def is_call(node: Expression) -> bool:
        if isinstance(node, exp.Anonymous) and not node.find(exp.AggFunc):
            return is_aggregate(node, rows, context)
        return isinstance(node, exp.AggFunc | exp.Filter | exp.WithinGroup) and not isinstance(node.parent, exp.Window)

    for node in measure.sql.walk(prune=lambda node: isinstance(node, exp.Select) or is_call(node)):
        call = split_filter(node)[0]
        if is_call(node) and not isinstance(call, _DUPLICATE_INSENSITIVE) and not isinstance(call.this, exp.Distinct):
            yield node


def _aggregate_distinct_rows(aggregate: Expression, tables: Collection[str], table_names: str) -> Expression:
    call, condition = split_filter(aggregate)
    arguments = [operand.copy() for operand in call.iter_expressions()]
    is_quantile = isinstance(call, _QUANTILES) and len(arguments) == 2
    if not is_quantile and not (isinstance(call, _SINGLE_ARGUMENT) and len(arguments) == 1):
        message = f"`{_format_call(call)}` is not supported where a join repeats the rows of {table_names}"
        raise Error(message, hint=_HINT)
    row_ids = [to_column(ROW_ID_PREFIX + table) for table in sorted(tables)]
    template = "list(distinct {'row_id': row($row_ids), 'value': $value}) filter (where $condition)"
    rows = sql(template, row_ids=row_ids, value=arguments[0], condition=condition or exp.true())
    function = to_sql(call).partition("(")[0].lower()
    template = "list_aggregate(list_transform(coalesce($rows, []), lambda dmql_row: dmql_row['value']), $arguments)"
    value = sql(template, rows=rows, arguments=[exp.Literal.string(function), *arguments[1:]])
    if not isinstance(call, exp.Sum | exp.CountIf):
        return value
    # A time series finds the sums of a measure, to make them 0 in a period with no rows.
    return sql("case when count(*) = 0 then $aggregate else $value end", aggregate=aggregate, value=value)


def _format_call(call: Expression) -> str:
    return to_sql(call).lower().replace('"', "")
