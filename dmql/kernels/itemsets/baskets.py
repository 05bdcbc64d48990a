"""Groups (basket, item) pairs into baskets of distinct items, in CSR layout."""

from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Flags, Int32s, Int64s
from dmql.common.memory_pool import allocate_array
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.jit import kernel

_MIN_PAIRS_PER_THREAD = 200_000
# Each partition needs a cursor for every basket.
_MAX_PARTITIONS = 4


class Baskets(NamedTuple):
    """Basket b holds the distinct, unordered items `items[starts[b]:starts[b + 1]]`."""

    starts: Int64s
    items: Int32s
    item_counts: Int64s

    @property
    def basket_count(self) -> int:
        return len(self.starts) - 1


def group_baskets(basket_ids: Int32s, codes: Int32s, basket_count: int, item_count: int, pool: ThreadPool) -> Baskets:
    """Group the pairs by basket, dropping duplicates and pairs with a negative code."""
    parts = range(min(pool.threads, _MAX_PARTITIONS, 1 + len(codes) // _MIN_PAIRS_PER_THREAD))
    starts, items = allocate_array(basket_count + 1, np.int64), allocate_array(len(codes), np.int32)
    if not _find_sorted_starts(basket_ids, codes, starts):
        id_chunks, code_chunks = np.array_split(basket_ids, len(parts)), np.array_split(codes, len(parts))
        cursors = np.zeros((len(parts), basket_count), np.int64)
        pool.map(lambda part: _count_pairs(id_chunks[part], code_chunks[part], cursors[part]), parts)
        _compute_offsets(cursors, starts)
        pool.map(lambda part: _scatter_pairs(id_chunks[part], code_chunks[part], cursors[part], items), parts)
        codes = items

    bounds = [basket_count * part // len(parts) for part in range(len(parts) + 1)]
    offsets, counts = starts[bounds].tolist(), np.zeros((len(parts), item_count), np.int64)

    def deduplicate_part(part: int) -> int:
        ends, last_seen = starts[bounds[part] + 1 : bounds[part + 1] + 1], np.full(item_count, -1, np.int32)
        return _deduplicate_items(codes, items, offsets[part], ends, last_seen, counts[part])

    length = 0
    for part, end in enumerate(pool.map(deduplicate_part, parts)):
        if gap := offsets[part] - length:
            items[length : end - gap] = items[offsets[part] : end]
            starts[bounds[part] + 1 : bounds[part + 1] + 1] -= gap
        length = end - gap
    return Baskets(starts, items[:length], counts.sum(axis=0))


def select_baskets(baskets: Baskets, mask: Flags) -> Baskets:
    if mask.all():
        return baskets
    indices = np.flatnonzero(mask)
    starts = np.concatenate([[0], np.cumsum(baskets.starts[indices + 1] - baskets.starts[indices])])
    selected = Baskets(starts, np.empty(starts[-1], np.int32), np.zeros_like(baskets.item_counts))
    _copy_baskets(baskets, indices, selected)
    return selected


@kernel
def _find_sorted_starts(basket_ids: Int32s, codes: Int32s, starts: Int64s) -> bool:
    """Fill `starts` and return true if the pairs are already grouped: none is dropped, and each basket is in order."""
    if not len(codes) or basket_ids[0] != 0 or basket_ids[-1] != len(starts) - 2:
        return False
    flags = np.int64(codes[0] < 0)
    for pair in range(1, len(codes)):
        flags |= (basket_ids[pair] - basket_ids[pair - 1]) >> 1 | codes[pair] >> 31
    if flags:
        return False
    starts[0] = 0
    for pair in range(len(codes)):
        starts[np.uint64(basket_ids[pair] + 1)] = pair + 1
    return True


@kernel
def _count_pairs(basket_ids: Int32s, codes: Int32s, sizes: Int64s) -> None:
    for pair in range(len(codes)):
        if basket_ids[pair] | codes[pair] >= 0:
            sizes[np.uint32(basket_ids[pair])] += 1


@kernel
def _compute_offsets(cursors: Int64s, starts: Int64s) -> None:
    """Convert each partition's basket sizes in `cursors` to write offsets."""
    total = starts[0] = 0
    for basket in range(cursors.shape[1]):
        for part in range(len(cursors)):
            cursors[part, basket], total = total, total + cursors[part, basket]
        starts[basket + 1] = total


@kernel
def _scatter_pairs(basket_ids: Int32s, codes: Int32s, cursors: Int64s, items: Int32s) -> None:
    for pair in range(len(codes)):
        if basket_ids[pair] | codes[pair] >= 0:
            offset = cursors[np.uint32(basket_ids[pair])]
            items[np.uint64(offset)], cursors[np.uint32(basket_ids[pair])] = codes[pair], offset + 1


@kernel
def _deduplicate_items(
    codes: Int32s, items: Int32s, start: int, ends: Int64s, last_seen: Int32s, counts: Int64s
) -> int:
    """Copy the distinct `codes` of each basket from `start` to `items`. Update `ends` and `counts`; return the end."""
    cursor = start
    for basket in range(len(ends)):
        for position in range(start, ends[basket]):
            item = np.uint32(codes[np.uint64(position)])
            if last_seen[item] != basket:
                last_seen[item], items[np.uint64(cursor)] = basket, item
                counts[item] += 1
                cursor += 1
        start, ends[basket] = ends[basket], cursor
    return cursor


@kernel
def _copy_baskets(baskets: Baskets, indices: Int64s, selected: Baskets) -> None:
    for index in range(len(indices)):
        shift = baskets.starts[indices[index]] - selected.starts[index]
        for position in range(selected.starts[index], selected.starts[index + 1]):
            item = selected.items[np.uint64(position)] = baskets.items[np.uint64(position + shift)]
            selected.item_counts[np.uint32(item)] += 1
