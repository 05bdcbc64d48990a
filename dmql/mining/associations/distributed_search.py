"""Mines baskets on a cluster, fetching only the distinct items, their counts and the frequent itemsets."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

import numpy as np
from sqlglot import exp

from dmql.backend.columns import Column, ColumnType
from dmql.common.array_types import Int32s, Int64s
from dmql.common.arrays import encode_column, to_numpy
from dmql.common.sql import Expression, sql, to_column, to_identifier, to_literal
from dmql.common.thread_pool import ThreadPool
from dmql.connectors.distributed_backend import DistributedQuery, Partitions
from dmql.context import Context
from dmql.errors import Error
from dmql.kernels.itemsets.item_ranking import build_rank_map
from dmql.kernels.itemsets.lattice import Lattice
from dmql.kernels.itemsets.partitioned_search import merge_shards, search_shard, split_baskets
from dmql.kernels.itemsets.search_scheduler import ItemsetLimits
from dmql.logical.patterns import BasketLayout
from dmql.logical.relations import ROWS_ALIAS, Relation
from dmql.logical.spec import MiningSpec
from dmql.mining.associations.item_columns import ItemColumn
from dmql.mining.associations.item_encoding import Transactions, encode_items, plan_label_query, report_dropped_rows
from dmql.mining.associations.item_schema import find_input_columns
from dmql.mining.associations.partition_encoding import ItemLookup, pack_baskets
from dmql.mining.associations.thresholds import has_support
from dmql.physical.backend_selection import create_spark_view, sample_rows_by, translate_for_spark
from dmql.physical.operators import Operator, Query

_OCCURRENCES_PER_SHARD = 10_000_000
"""Counts frequent items in baskets. A shard holds its own, each with the more frequent items of its basket."""
_DISTINCT_VALUES_SQL = f"""
select $name, dmql_size, $items from (select $value as $name, count(*) as dmql_size from $rows group by 1) {ROWS_ALIAS}
"""


class ShardingUnsupportedError(Exception):
    """The search must run locally. The message is the reason that `explain` shows."""


@dataclass
class ShardedBaskets:
    partitions: Partitions
    core_count: int
    basket_count: int
    item_counts: Int64s

    def find_itemsets(self, order: Int32s, ancestors: Int32s, limits: ItemsetLimits, pool: ThreadPool) -> Lattice:
        codes = order[self.item_counts[order] >= limits.min_count]
        ranks = build_rank_map(codes, len(self.item_counts))
        rounds = 1 + int(self.item_counts[codes].sum()) // (self.core_count * _OCCURRENCES_PER_SHARD)
        shard_count = min(len(codes), self.core_count * rounds)
        split = partial(split_baskets, ranks, shard_count)
        search = partial(search_shard, ranks[ancestors[codes]], limits, shard_count)
        with pool.track_progress("searching on the executors", unit="shards done"):
            results = self.partitions.map_reduce(shard_count, split, search) if shard_count else ()
        return merge_shards(results, codes, self.basket_count, limits, pool)


@dataclass(frozen=True)
class GroupBasketsOnExecutors(Operator[Transactions]):
    """Groups rows into baskets that stay on the cluster. DuckDB derives the items from each distinct value."""

    layout: BasketLayout
    spark_sql: str
    rows: DistributedQuery = field(repr=False)
    """The key columns, followed by a column for each of `distinct_values`."""
    distinct_values: tuple[Query, ...]
    """For each attribute, its distinct values, their row counts, and their items at each level."""
    labels: Query | None
    columns: list[ItemColumn] = field(repr=False)
    spec: MiningSpec

    def execute(self, context: Context) -> Transactions:
        tables = [query.run(context) for query in self.distinct_values]
        labels = self.labels.run(context) if self.labels else None
        encoded = [encode_column(items) for table in tables for items in table.columns[2:]]
        codes, dictionary = encode_items(encoded, self.columns, labels, self.spec, context)
        by_level = iter(np.split(codes, np.cumsum([len(column.codes) for column in encoded])))
        lookups = [
            ItemLookup(table.column(0).combine_chunks(), [next(by_level) for _ in levels], levels[0].is_list)
            for levels, table in zip(_group_by_attribute(self.columns), tables, strict=True)
        ]
        cluster, keys = self.rows.cluster, self.rows.names[: len(self.layout.keys)]
        value_count = sum(int(to_numpy(table.column(1)).sum()) for table in tables)
        pack = partial(pack_baskets, lookups, len(dictionary))
        partitions = cluster.encode_partitions(self.rows.query, keys, value_count, pack)
        totals = partitions.sum_counts(len(dictionary) + 2)
        report_dropped_rows(int(totals[-1]), self.layout, context)
        return Transactions(ShardedBaskets(partitions, cluster.core_count, int(totals[-2]), totals[:-2]), dictionary)


def plan_sharding(
    spec: MiningSpec, layout: BasketLayout, columns: list[ItemColumn], context: Context
) -> GroupBasketsOnExecutors:
    """Plan the distributed grouping into baskets, or raise `ShardingUnsupportedError`."""
    rows, keys = sample_rows_by(spec, layout.keys, context), [key.value for key in layout.keys]
    if not has_support(spec):
        raise ShardingUnsupportedError("with no `support` or `count`, a single search raises its own minimum support")
    if spec.method == "apriori":
        raise ShardingUnsupportedError("`using apriori` reads all baskets for each level")
    if any(key.type.is_nested for key in layout.keys) or not translate_for_spark(rows, [*keys, to_literal(1)], context):
        raise ShardingUnsupportedError("the cluster cannot evaluate the source, its `where` or the basket keys")
    planned = [_plan_remote_column(levels, rows, context) for levels in _group_by_attribute(columns)]
    values, queries = zip(*planned, strict=True)
    remote, labels = translate_for_spark(rows, [*keys, *values], context), plan_label_query(spec, rows, columns[0])
    assert remote
    spark_sql = " ".join(line.strip() for line in remote.query.splitlines())
    return GroupBasketsOnExecutors(layout, spark_sql, remote, queries, labels, columns, spec)


def _group_by_attribute(columns: list[ItemColumn]) -> list[list[ItemColumn]]:
    return [list(levels) for _, levels in groupby(columns, lambda column: column.attribute)]


def _plan_remote_column(levels: Sequence[ItemColumn], rows: Relation, context: Context) -> tuple[Expression, Query]:
    """Return what the cluster computes for one attribute, and the query of its distinct values.

    That is the item's value if the cluster can compute it, or else the single column that all `levels` read.
    """
    first, source = levels[0], rows.table
    error = ShardingUnsupportedError(f"the cluster cannot compute the items of `{first.attribute}`")
    if len(levels) == 1 and (remote := translate_for_spark(rows, [first.value], context)):
        name, value, grouped = "value", first.value, first.value
        items = [replace(first, value=to_column(name)).sql]
        if first.is_list:
            element = Column(name, ColumnType(remote.types[0].name.removesuffix("[]")))
            unnested = remote.cluster.build_unnest_query(remote.query, name)
            source, grouped = create_spark_view(remote, unnested, [element], context), to_column(name)
    else:
        inputs = {rows.get_attribute(column.name) for level in levels for column in find_input_columns(level.value)}
        attribute = inputs.pop() if len(inputs) == 1 else None
        if attribute is None or attribute.type.is_nested or attribute.type.is_float:
            raise error
        if first.is_list or any(level.value.find(exp.Window, exp.Rand) for level in levels):
            raise error
        name, value, grouped, items = attribute.name, attribute.sql, attribute.sql, [level.sql for level in levels]
    query = sql(_DISTINCT_VALUES_SQL, name=to_identifier(name), value=grouped, items=items, rows=source)
    try:
        context.describe_query(query)
    except Error:  # A subquery in the item reads a second column.
        raise error from None
    return value, Query(query)
