"""Encodes a relation in any layout as pairs of a basket code and an item code, and groups them into baskets."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.array_types import Int32s, Int64s
from dmql.common.arrays import EncodedColumn, combine_codes, encode_column, to_arrow, to_numpy
from dmql.common.sql import Expression, quote_identifier, sql, with_alias
from dmql.common.text import format_count
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.kernels.itemsets.basket_amounts import sum_amounts
from dmql.kernels.itemsets.baskets import Baskets, group_baskets
from dmql.kernels.itemsets.lattice import Lattice
from dmql.kernels.itemsets.search_scheduler import ItemsetLimits
from dmql.logical.patterns import BasketLayout
from dmql.logical.relations import Attribute, Relation
from dmql.logical.spec import MiningSpec
from dmql.mining.associations.basket_utility import BasketUtility, to_fixed_point
from dmql.mining.associations.item_columns import (
    ItemColumn,
    ItemDictionary,
    build_item_columns,
    needs_data_scan,
    to_sql_text,
)
from dmql.mining.associations.result import ItemDecoder
from dmql.olap.hierarchy_resolution import resolve_generalization
from dmql.physical.backend_selection import sample_rows_by
from dmql.physical.operators import Operator, Query, plan_frame_scan

_MIN_PARALLEL_STRINGS = 200_000
_PREFIX_ROWS = 20_000

# Each code's most frequent name, with the code appended where names collide. A code with no name is its own label.
_LABELS_SQL = """
with names as (
  select cast(code as text) as code, first(name order by name is null, frequency desc, name) as name
  from (
    select $code as code, nullif(trim(cast($name as text)), '') as name, count(*) as frequency
    from $rows group by 1, 2
  )
  where code is not null group by code
)
select code, case
  when name is null then code
  when count(*) over (partition by coalesce(name, code)) > 1 then name || ' (' || code || ')'
  else name end as label
from names
"""


@dataclass(frozen=True)
class BasketItemPairs:
    basket_codes: Int32s
    """The basket code of each pair, or -1 for a row with a NULL key."""
    item_codes: Int32s
    """The item code of each pair, or -1 for no item."""
    basket_count: int
    dictionary: ItemDictionary
    source_rows: Int32s | None
    """The source row of each pair. None if `extra` is empty or each row produced exactly one pair."""
    extra: list[pa.ChunkedArray]
    """Further columns of the source rows. The keys of `group by` come last."""
    row_baskets: Int32s
    """The basket code of each source row."""

    @property
    def num_rows(self) -> int:
        return len(self.item_codes)


class RemoteBaskets(Protocol):
    """Baskets that stay on a cluster, where the only supported search is for a complete lattice."""

    basket_count: int
    item_counts: Int64s

    def find_itemsets(self, order: Int32s, ancestors: Int32s, limits: ItemsetLimits, pool: ThreadPool) -> Lattice: ...


@dataclass(frozen=True)
class Transactions:
    baskets: Baskets | RemoteBaskets
    dictionary: ItemDictionary
    utility: BasketUtility | None = None

    @property
    def is_local(self) -> bool:
        return isinstance(self.baskets, Baskets)

    @property
    def local_baskets(self) -> Baskets:
        """The baskets, for searches that cannot run on a cluster."""
        assert isinstance(self.baskets, Baskets)
        return self.baskets

    @cached_property
    def decoder(self) -> ItemDecoder:
        return ItemDecoder(self.dictionary.items)

    @property
    def num_rows(self) -> int:
        return self.baskets.basket_count


@dataclass(frozen=True)
class EncodeItems(Operator[BasketItemPairs]):
    input: Operator[pa.Table]
    """Emits the keys of `layout`, then `columns`, then any extra columns."""
    labels: Query | None
    layout: BasketLayout
    columns: list[ItemColumn] = field(repr=False)
    spec: MiningSpec

    def execute(self, context: Context) -> BasketItemPairs:
        rows, thread_pool = self.input.run(context), context.thread_pool
        labels = self.labels.run(context) if self.labels else None
        key_count, extra = len(self.layout.keys), rows.columns[len(self.layout.keys) + len(self.columns) :]
        items = list(zip(self.columns, rows.columns[key_count:], strict=False))
        flat = [pc.list_flatten(values) if column.is_list else values for column, values in items]
        hashed = [_hash_in_parallel(values, thread_pool) for values in (*rows.columns[:key_count], *flat)]
        encoded = thread_pool.map(lambda job: encode_column(job[1], ordered=job[0] >= key_count), enumerate(hashed))

        def expand_to_pairs(by_row: Int32s) -> Int32s:
            parts = [
                np.repeat(by_row, to_numpy(pc.list_value_length(values))) if column.is_list else by_row
                for column, values in items
            ]
            return parts[0] if len(parts) == 1 else np.concatenate(parts)

        # The notes on items precede the one on dropped rows, which a cluster can count only after encoding.
        codes, dictionary = encode_items(encoded[key_count:], self.columns, labels, self.spec, context)
        if key_count:
            keys = combine_codes(encoded[:key_count])
            basket_codes, basket_count = keys.codes, len(keys.values)
            report_dropped_rows(int(np.count_nonzero(basket_codes < 0)), self.layout, context)
        else:
            basket_codes, basket_count = np.arange(rows.num_rows, dtype=np.int32), rows.num_rows
        is_one_per_row = len(items) == 1 and not self.columns[0].is_list
        sources = None if is_one_per_row or not extra else expand_to_pairs(np.arange(rows.num_rows, dtype=np.int32))
        pair_baskets = expand_to_pairs(basket_codes)
        return BasketItemPairs(pair_baskets, codes, basket_count, dictionary, sources, extra, basket_codes)


@dataclass(frozen=True)
class GroupBaskets(Operator[Transactions]):
    input: Operator[BasketItemPairs]
    not_on_executors: str = ""
    """Why baskets from Spark are searched locally."""
    utility: Attribute | None = None
    """The measure of `analyze`, whose amounts are the first extra column."""

    def execute(self, context: Context) -> Transactions:
        pairs = self.input.run(context)
        counts = pairs.basket_count, len(pairs.dictionary)
        baskets = group_baskets(pairs.basket_codes, pairs.item_codes, *counts, context.thread_pool)
        if not self.utility:
            return Transactions(baskets, pairs.dictionary)
        row_amounts, scale = to_fixed_point(pairs.extra[0], self.utility, context)
        amounts = sum_amounts(baskets, pairs.basket_codes, pairs.item_codes, row_amounts)
        total = int(row_amounts[pairs.basket_codes >= 0].sum())
        is_integer = pa.types.is_integer(pairs.extra[0].type) and scale >= 1
        utility = BasketUtility(self.utility.name, baskets, amounts, total, scale, is_integer)
        return Transactions(baskets, pairs.dictionary, utility)


@dataclass(frozen=True)
class DeriveItems(Operator[BasketItemPairs]):
    """Profiles the attributes and resolves their hierarchies, which determine the items, and then encodes them."""

    spec: MiningSpec
    layout: BasketLayout
    extra: tuple[Expression, ...] = field(repr=False)

    def execute(self, context: Context) -> BasketItemPairs:
        columns = build_item_columns(self.layout, self.spec, context)
        return plan_item_encoding(self.spec, self.layout, columns, context, *self.extra).run(context)


def plan_item_pairs(
    spec: MiningSpec, layout: BasketLayout, context: Context, *extra: Expression
) -> Operator[BasketItemPairs]:
    if needs_data_scan(layout, spec):
        return DeriveItems(spec, layout, extra)
    return plan_item_encoding(spec, layout, build_item_columns(layout, spec, context), context, *extra)


def plan_item_encoding(
    spec: MiningSpec, layout: BasketLayout, columns: list[ItemColumn], context: Context, *extra: Expression
) -> EncodeItems:
    """Apply `label` and `excluding` to the items of `columns`, and also read `extra` from each row."""
    rows = sample_rows_by(spec, layout.keys, context)
    for key in spec.group_by:
        generalization = spec.generalize.get(key.key)
        extra += (resolve_generalization(generalization, spec.rows, context).sql if generalization else key.value,)
    selected = [with_alias(key.value, f"basket_{number}") for number, key in enumerate(layout.keys, 1)]
    selected += [with_alias(column.sql, f"item_{number}") for number, column in enumerate(columns, 1)]
    selected += [with_alias(expression, f"extra_{number}") for number, expression in enumerate(extra, 1)]
    query, labels = rows.build_select(*selected), plan_label_query(spec, rows, columns[0])
    return EncodeItems(plan_frame_scan(query, context) or Query(query), labels, layout, columns, spec)


def plan_label_query(spec: MiningSpec, rows: Relation, codes: ItemColumn) -> Query | None:
    return Query(rows.build_query(_LABELS_SQL, code=codes.value, name=spec.label.value)) if spec.label else None


def _hash_in_parallel(column: pa.ChunkedArray, thread_pool: ThreadPool) -> pa.ChunkedArray:
    """Dictionary-encode a long, low-cardinality string column per thread, since hashing dominates encoding time."""
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    if not is_text or len(column) < _MIN_PARALLEL_STRINGS or len(column[:_PREFIX_ROWS].unique()) > _PREFIX_ROWS // 2:
        return column

    def encode_range(start: int, stop: int) -> pa.Array:
        chunks = column[start:stop].dictionary_encode().chunks
        indices = pa.concat_arrays([chunk.indices for chunk in chunks])
        return pa.DictionaryArray.from_arrays(indices, chunks[-1].dictionary, safe=False)

    return pa.chunked_array(thread_pool.map_ranges(encode_range, len(column), -(-len(column) // thread_pool.threads)))


def report_dropped_rows(row_count: int, layout: BasketLayout, context: Context) -> None:
    if row_count:
        keys = " or ".join(quote_identifier(key.name) for key in layout.keys)
        context.add_note(f"dropped {format_count(row_count, 'row')} with no {keys}")


def encode_items(
    encoded: list[EncodedColumn], columns: list[ItemColumn], labels: pa.Table | None, spec: MiningSpec, context: Context
) -> tuple[Int32s, ItemDictionary]:
    """Return each value's item code, column by column, with -1 for a NULL or excluded item, and the dictionary."""
    codes, dictionary = _merge_dictionaries(encoded, columns, labels, context)
    if note := dictionary.describe_spelling_variants():
        context.add_note(note)
    return _exclude_items(codes, dictionary, spec, context) if spec.excluding else codes, dictionary


def _merge_dictionaries(
    encoded: list[EncodedColumn], columns: list[ItemColumn], labels: pa.Table | None, context: Context
) -> tuple[Int32s, ItemDictionary]:
    """Assign one set of item codes across all `columns`."""
    if len(encoded) == 1 and labels is None:
        codes, items = encoded[0]
        items = items.cast(pa.string()) if pa.types.is_large_string(items.type) else items
        origins, ancestors = np.zeros(len(items), np.int32), np.empty((len(items), 0), np.int32)
        return codes, ItemDictionary(items, _cast_to_text(items, context), columns, origins, ancestors)
    raw_texts = [_cast_to_text(column.values, context) for column in encoded]
    texts = list(raw_texts)
    if labels is not None:
        indices = pc.index_in(raw_texts[0], labels["code"])
        texts[0] = pc.coalesce(labels["label"].take(indices).combine_chunks().cast(pa.string()), raw_texts[0])
    merged = encode_column(pa.chunked_array(texts))
    lengths = [len(array) for array in texts]
    # The appended element maps code -1 to -1.
    mappings = [np.append(part, np.int32(-1)) for part in np.split(merged.codes, np.cumsum(lengths)[:-1])]
    by_column = [mapping.take(column.codes) for mapping, column in zip(mappings, encoded, strict=True)]
    first_indices = np.unique(merged.codes, return_index=True)[1]
    origins = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths).take(first_indices)
    ancestors = _compute_ancestors(by_column, columns, len(first_indices))
    dictionary = ItemDictionary(merged.values, merged.values, columns, origins, ancestors)
    if labels is not None:
        item_texts = pa.concat_arrays(raw_texts).take(to_arrow(first_indices))
        raw_items = encoded[0].values.take(to_arrow(first_indices)) if len(encoded) == 1 else item_texts
        dictionary = replace(dictionary, raw_items=raw_items, raw_texts=item_texts.to_pylist())
    return np.concatenate(by_column), dictionary


def _cast_to_text(items: pa.Array, context: Context) -> pa.Array:
    """Cast `items` in SQL, as `predict` does. Arrow formats some types differently, and an interval not at all."""
    if items.type in (pa.string(), pa.large_string()) or pa.types.is_integer(items.type):
        return items.cast(pa.string())
    view = context.database.register_temp_view(pa.table({"item": items}))
    return context.fetch_table(sql("select cast(item as text) from $view", view=view))[0].combine_chunks()


def _compute_ancestors(by_column: list[Int32s], columns: list[ItemColumn], item_count: int) -> Int32s:
    """Return, per level, the ancestor that all rows of an item agree on. An extra last row absorbs the -1 codes."""
    ancestors = np.full((item_count + 1, max(column.ancestor_count for column in columns)), -1, np.int32)
    for index, column in enumerate(columns):
        for depth in range(column.ancestor_count):
            codes, ancestor_codes = by_column[index], by_column[index + 1 + depth]
            ancestors[codes, depth] = ancestor_codes
            ancestors[codes[ancestors[codes, depth] != ancestor_codes], depth] = -1
    return ancestors[:-1]


def _exclude_items(codes: Int32s, dictionary: ItemDictionary, spec: MiningSpec, context: Context) -> Int32s:
    mapping = np.append(np.arange(len(dictionary), dtype=np.int32), np.int32(-1))
    is_generalized = dictionary.columns[0].is_primary and dictionary.columns[0].attribute.lower() in spec.generalize
    for constant in spec.excluding:
        for value in constant.value if isinstance(constant.value, list) else [constant.value]:
            mask = dictionary.match_name(value)
            mapping[:-1][mask] = -1
            if not mask.any() and not is_generalized:
                context.add_note(f"excluding: {dictionary.describe_missing_item(to_sql_text(value))}")
    return mapping.take(codes)
