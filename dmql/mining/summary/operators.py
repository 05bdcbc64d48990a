"""Plans and runs the queries of `mine statistics`, which count or sort the values of each attribute by group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from sqlglot import exp

from dmql.backend.columns import ColumnType
from dmql.common.result_table import ResultTable
from dmql.common.sql import Expression, add_group_by, make_and, sql, to_column, with_alias
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.options import BoundOptions
from dmql.logical.relations import Attribute, Relation
from dmql.mining.attribute_selection import detect_identifiers
from dmql.mining.drill_through.sources import describe_group_rows
from dmql.mining.summary import measures
from dmql.mining.summary.histograms import compute_group_histograms
from dmql.mining.summary.measures import GROUP_COLUMN, GroupStatistics, ValueFrequencies, compute_statistics
from dmql.mining.summary.result import build_result
from dmql.mining.summary.spec import MineStatistics
from dmql.olap.hierarchy_resolution import resolve_generalization
from dmql.olap.levels import Level
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator, Query, plan_frame_scan
from dmql.statistics.column_profiles import complete_profiles

_PREFIX_ROWS = 65_536
_MIN_SORTED_VALUES, _MIN_SORTED_FRACTION = 500, 0.25
_MAX_SMALL_SORTS = 8
"""On a small table, sorting this many attributes is faster than planning a query for each of their types."""

type StatisticsByAttribute = dict[Attribute, GroupStatistics]


@dataclass(frozen=True)
class _SummaryGroups:
    """The groups of `rows`, numbered in the order of their keys. With no keys there is one, even for no rows."""

    rows: Relation
    keys: dict[str, Expression]
    output_columns: list[Expression]
    """The columns of `table` that represent the grouping attributes in the result."""
    table: Expression
    """One row per group, with its keys, its `GROUP_COLUMN` and its `row_count`."""
    count: int

    def build_select(self, *values: Expression) -> Expression:
        return self.rows.build_select(*(with_alias(key, name) for name, key in self.keys.items()), *values)

    def add_group_index(self, query: Expression, columns: Sequence[str]) -> Expression:
        """Select the group index and `columns` from `query`, which must select the keys and then `columns`."""
        if not self.keys:
            return query
        selected = [to_column(name, "source") for name in columns]
        pairs = ((to_column(name, "source"), to_column(name, "numbered")) for name in self.keys)
        condition = make_and(sql("$left is not distinct from $right", left=left, right=right) for left, right in pairs)
        template = "select $selected from ($query) as source join (select * from $table) as numbered on $condition"
        selected.insert(0, to_column(GROUP_COLUMN, "numbered"))
        return sql(template, selected=selected, query=query, table=self.table, condition=condition)


def plan_statistics(node: MineStatistics, backend: Backend, context: Context) -> Operator[ResultTable]:
    if node.group_by or any(profile.is_partial for profile in node.identifier_candidates):
        return ResolveGroupsAndIdentifiers(node, backend)
    return _plan_measures(node, backend, context)


@dataclass(frozen=True)
class ResolveGroupsAndIdentifiers(Operator[ResultTable]):
    """Scans the rows for the groups and the identifiers, on which the remaining operators depend."""

    node: MineStatistics
    backend: Backend

    def execute(self, context: Context) -> ResultTable:
        return _plan_measures(self.node, self.backend, context).run(context)


@dataclass(frozen=True)
class CollectStatistics(Operator[ResultTable]):
    node: MineStatistics
    groups: Query
    inputs: tuple[Operator[StatisticsByAttribute], ...]
    keys: tuple[Expression, ...] = field(repr=False)

    def execute(self, context: Context) -> ResultTable:
        groups = self.groups.run(context)
        statistics = {name: value for child in self.inputs for name, value in child.run(context).items()}
        table = build_result(self.node, groups, statistics, context)
        names, is_generalized = table.metadata["keys"], bool(self.node.spec.generalize)
        source = describe_group_rows(self.node.input, names, self.keys, groups, is_generalized=is_generalized)
        return replace(table, row_source=source)


@dataclass(frozen=True)
class _MeasureAttributes(Operator[StatisticsByAttribute]):
    input: Query
    attributes: list[Attribute]
    group_count: int = field(repr=False)
    options: BoundOptions
    has_histograms: bool = field(repr=False)

    def measure_frequencies(self, frequencies: ValueFrequencies, dtype: ColumnType) -> GroupStatistics:
        statistics = compute_statistics(frequencies, dtype, self.options)
        if not self.has_histograms or not dtype.is_number:
            return statistics
        return replace(statistics, histograms=compute_group_histograms(frequencies))


class MeasureCounts(_MeasureAttributes):
    """Computes the statistics of attributes of one type from their value counts."""

    def execute(self, context: Context) -> StatisticsByAttribute:
        count, attributes = self.group_count, self.attributes
        frequencies = ValueFrequencies.from_counts(self.input.run(context), count * len(attributes))
        statistics = self.measure_frequencies(frequencies, attributes[0].type)
        return {attribute: statistics.slice_groups(index * count, count) for index, attribute in enumerate(attributes)}


class SortAndMeasure(_MeasureAttributes):
    """Computes the statistics of numeric attributes by sorting their raw values."""

    def execute(self, context: Context) -> StatisticsByAttribute:
        rows, attributes = self.input.run(context), self.attributes
        chunks = measures.RowPartition.from_rows(rows, self.group_count).split_into_chunks()
        # Parallelize over chunks or over attributes, whichever are more numerous.
        serial, parallel = ThreadPool(1), context.thread_pool
        outer, inner = (serial, parallel) if len(chunks) > len(attributes) else (parallel, serial)

        def measure_column(index: int) -> GroupStatistics:
            dtype, count_chunk = attributes[index].type, measures.make_sort_counter(rows[f"value_{index}"])
            results = inner.map(lambda chunk: self.measure_frequencies(count_chunk(chunk), dtype), chunks)
            return measures.concatenate_statistics(results)

        return dict(zip(attributes, outer.map(measure_column, range(len(attributes))), strict=True))


def _plan_measures(node: MineStatistics, backend: Backend, context: Context) -> CollectStatistics:
    """This scans the rows only if `node` has groups or partial profiles."""
    spec, rows = node.spec, node.input
    identifiers = detect_identifiers(spec, context, complete_profiles(node.identifier_candidates, rows, context))
    attributes = [attribute for attribute in node.attributes if attribute.name not in identifiers]
    if not attributes:
        raise Error("no attribute remains to summarize", spec.span, "list some with `in relevance to`")
    groups = _find_groups(node, context)
    to_sort, is_small = _select_sort_attributes(attributes, groups, backend is Backend.LOCAL, context)
    inputs: list[_MeasureAttributes] = []
    settings = groups.count, spec.options, spec.display is not None and spec.display.text == "histogram"
    if to_sort:
        values = [with_alias(attribute.sql, f"value_{index}") for index, attribute in enumerate(to_sort)]
        query = groups.add_group_index(groups.build_select(*values), [value.alias for value in values])
        inputs.append(SortAndMeasure(Query(query), to_sort, *settings))
    to_count = [attribute for attribute in attributes if attribute not in to_sort]
    for batch in _split_into_batches(to_count, is_small, rows, context):
        inputs.append(MeasureCounts(Query(_build_count_query(batch, groups)), batch, *settings))
    template = f"select $keys, row_count from $groups order by {GROUP_COLUMN}"
    query = sql(template, keys=groups.output_columns, groups=groups.table)
    keys = tuple(groups.keys[column.name] for column in groups.output_columns)
    return CollectStatistics(replace(node, attributes=tuple(attributes)), Query(query), tuple(inputs), keys)


def map_value_frequencies[T](
    function: Callable[[Attribute, ValueFrequencies], T], attributes: list[Attribute], rows: Relation, context: Context
) -> dict[Attribute, T]:
    """Scan `rows` to apply `function`, perhaps in parallel, to the ungrouped value counts of each of `attributes`."""
    groups, results = _SummaryGroups(rows, {}, [], exp.null(), 1), dict[Attribute, T]()
    is_local = not context.database.is_remote(rows.to_query())
    to_sort, is_small = _select_sort_attributes(attributes, groups, True, context) if is_local else ([], False)
    if to_sort:
        query = rows.build_select(*(with_alias(value.sql, f"value_{index}") for index, value in enumerate(to_sort)))
        values = (plan_frame_scan(query, context) or Query(query)).run(context)
        chunk = measures.RowPartition.from_rows(values, 1)

        def apply_to_sorted(index: int) -> T:
            return function(to_sort[index], measures.make_sort_counter(values.column(index))(chunk))

        results |= zip(to_sort, context.thread_pool.map(apply_to_sorted, range(len(to_sort))), strict=True)
    to_count = [attribute for attribute in attributes if attribute not in results]
    for batch in _split_into_batches(to_count, is_small, rows, context):
        frequencies = ValueFrequencies.from_counts(Query(_build_count_query(batch, groups)).run(context), len(batch))
        results |= {value: function(value, frequencies.get_group(index)) for index, value in enumerate(batch)}
    return results


def _find_groups(node: MineStatistics, context: Context) -> _SummaryGroups:
    values: list[Expression] = []
    outputs = []
    for attribute in node.group_by:
        level = Level((), attribute.value)
        if clause := node.spec.generalize.get(attribute.key):
            level = resolve_generalization(replace(clause, attribute=attribute), node.input, context)
        values += [level.sort_key] if level.sort_key else []
        outputs.append(to_column(f"key_{len(values)}"))
        values += [level.sql, *level.ancestors]  # The ancestors distinguish members that have the same name.
    keys = {f"key_{index}": value for index, value in enumerate(values)}
    selected = [*(with_alias(value, name) for name, value in keys.items()), sql("count(*) as row_count")]
    counts = add_group_by(node.input.build_select(*selected), len(keys))
    number = "cast(row_number() over (order by $keys) - 1 as integer)" if keys else "0"
    query = sql(f"select *, {number} as {GROUP_COLUMN} from ($counts)", keys=[*map(to_column, keys)], counts=counts)
    if not keys:
        return _SummaryGroups(node.input, keys, outputs, exp.Subquery(this=query), 1)
    table = context.database.create_temp_table(query, context.parameters)
    (count,) = context.fetch_row(sql("select count(*) from $groups", groups=table))
    return _SummaryGroups(node.input, keys, outputs, table, count)


def _select_sort_attributes(
    attributes: list[Attribute], groups: _SummaryGroups, is_local: bool, context: Context
) -> tuple[list[Attribute], bool]:
    """Return the numeric attributes with high cardinality in the first rows, and whether those are all rows.

    Aggregating such attributes saves little, and sorting them is several times as fast.
    """
    numeric = [attribute for attribute in attributes if attribute.type.is_float or attribute.type.is_integer]
    numeric = [attribute for attribute in numeric if "HUGE" not in attribute.type.name]
    if not numeric and not is_local:
        return [], False
    values = [attribute.sql for attribute in numeric]
    if is_local and groups.keys:
        values = [sql("hash($keys, $value)", keys=[*groups.keys.values()], value=value) for value in values]
    template = "select count(*), approx_count_distinct(columns(*)) from (select $values from $rows limit $limit)"
    aliases = [with_alias(value, f"value_{index}") for index, value in enumerate(values or [sql("1")])]
    row_count, *distinct = context.fetch_row(groups.rows.build_query(template, values=aliases, limit=_PREFIX_ROWS))
    min_count = max(_MIN_SORTED_FRACTION * row_count, _MIN_SORTED_VALUES)
    selected = [attribute for attribute, count in zip(numeric, distinct, strict=False) if count > min_count]
    is_small = is_local and row_count < _PREFIX_ROWS
    return numeric if is_small and not groups.keys and len(numeric) <= _MAX_SMALL_SORTS else selected, is_small


def _split_into_batches(
    attributes: list[Attribute], is_small: bool, rows: Relation, context: Context
) -> list[list[Attribute]]:
    """Batch attributes of one type into one query on a small table, where query planning dominates the time."""
    texts = [attribute.sql for attribute in attributes if attribute.type.is_text]
    if not is_small or (len(texts) > 1 and context.database.can_use_collation(rows.build_select(*texts))):
        return [[attribute] for attribute in attributes]
    dtypes = dict.fromkeys(attribute.type for attribute in attributes)
    return [[attribute for attribute in attributes if attribute.type == dtype] for dtype in dtypes]


def _build_count_query(attributes: list[Attribute], groups: _SummaryGroups) -> Expression:
    """Count the finite values of `attributes`, which have one type. Each gets the next range of group indices."""
    dtype, values = attributes[0].type, [attribute.value for attribute in attributes]
    if dtype.is_date:
        values = [sql("case when isfinite($date) then $date end", date=value) for value in values]
    if len(values) == 1:
        query = groups.build_select(with_alias(values[0], "value"), sql('count(*) as "count"'))
        counts = groups.add_group_index(add_group_by(query, len(groups.keys) + 1), ["value", "count"])
    else:
        indices = sql("unnest(range($count)) as attribute_index", count=len(values))
        stacked = groups.build_select(indices, sql("unnest([$values]) as value", values=values))
        query = sql('select *, count(*) as "count" from ($stacked) group by all', stacked=stacked)
        query = groups.add_group_index(query, ["attribute_index", "value", "count"])
        index = f"attribute_index * $stride + {GROUP_COLUMN if groups.keys else 0} as {GROUP_COLUMN}"
        counts = sql(f"select {index}, value, count from ($query)", stride=groups.count, query=query)
    selected, order = "cast(value as text) as value", [GROUP_COLUMN] if groups.keys or len(values) > 1 else []
    if dtype.is_number or dtype.is_date or dtype.is_boolean:
        selected = f"value, {'epoch(value) / 86400' if dtype.is_date else 'cast(value as double)'} as amount"
        order.append("counts.value")
    template = f"select * exclude (value), {selected} from ($counts) as counts where counts.value is not null"
    return sql(f"{template} order by {', '.join(order)}" if order else template, counts=counts)
