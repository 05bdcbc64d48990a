"""Groups rows into baskets on a cluster's executors, which import this module, so it must not import the planner."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.array_types import Int32s, Int64s
from dmql.common.arrays import combine_codes, encode_column, to_numpy
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets.baskets import Baskets, group_baskets


class ItemLookup(NamedTuple):
    """Maps each distinct value or list element of a column to its item code at each level, or to -1."""

    values: pa.Array
    codes: Sequence[Int32s]
    is_list: bool


def pack_baskets(lookups: Sequence[ItemLookup], item_count: int, rows: pa.Table) -> tuple[Baskets, Int64s]:
    """Group `rows`, which has the key columns and then one column per lookup, into baskets.

    The returned array has each item's count, then the basket count, then the count of rows with a NULL key.
    """
    keys, columns = rows.columns[: -len(lookups)], rows.columns[-len(lookups) :]
    basket_ids, basket_count = np.arange(rows.num_rows, dtype=np.int32), rows.num_rows
    if keys:
        basket_ids, distinct = combine_codes([encode_column(key, ordered=False) for key in keys])
        basket_count = len(distinct)
    pairs = []
    for lookup, column in zip(lookups, columns, strict=True):
        values = pc.list_flatten(column) if lookup.is_list else column
        indices = pc.index_in(values.cast(lookup.values.type), lookup.values)
        if indices.null_count:
            raise RuntimeError("the rows changed while they were being read")
        value_baskets = np.repeat(basket_ids, to_numpy(pc.list_value_length(column))) if lookup.is_list else basket_ids
        pairs += [(value_baskets, codes.take(to_numpy(indices))) for codes in lookup.codes]
    basket_codes, item_codes = map(np.concatenate, zip(*pairs, strict=True))
    baskets = group_baskets(basket_codes, item_codes, basket_count, item_count, ThreadPool(1))
    return baskets, np.append(baskets.item_counts, [basket_count, np.count_nonzero(basket_ids < 0)])
