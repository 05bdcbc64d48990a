"""Chooses the layout in which a search reads all the baskets. Dense data starts as merged rows or as bitmaps."""

import numpy as np

from dmql.common.array_types import Int32s, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets.baskets import Baskets
from dmql.kernels.itemsets.item_ranking import MERGED, RankedRows, SearchSpace, rank_rows, select_ranks
from dmql.kernels.itemsets.merged_rows import MAX_ITEMS
from dmql.kernels.jit import kernel

_MIN_DENSITY = 0.25
_MAX_PREFIXES_PER_WORD = 8
"""Merged rows are faster than bitmaps if their trie has at most this many nodes for each word of the bitmaps."""
_BASKETS_PER_JOB = 16_384


def encode_baskets(
    space: SearchSpace, min_count: int, pool: ThreadPool, *, full_rows: bool = False, may_merge: bool = False
) -> RankedRows:
    """Return the baskets in their fastest layout. Merging loses the counts of less frequent items."""
    baskets, rows = space.baskets, select_ranks(space, min_count, full_rows=full_rows)
    counts, min_dense_count = np.diff(rows.starts), _MIN_DENSITY * baskets.basket_count
    if 0 < len(counts) <= MAX_ITEMS and counts.mean() >= min_dense_count:
        masks, width = _build_masks(baskets, rows.codes, pool), (baskets.basket_count + 63) // 64
        if may_merge:
            distinct, repeats = np.unique(masks, return_counts=True, sorted=True)
            prefix_count = np.frexp(distinct[1:] ^ distinct[:-1])[1].sum()
            if prefix_count <= _MAX_PREFIXES_PER_WORD * len(counts) * width:
                words, weights = np.append(len(distinct), distinct), np.append(0, repeats).astype(np.int32)
                return rows._replace(width=MERGED, words=words, weights=weights)
        # A root's own bitmaps would be much narrower if it were rare.
        if counts.min() >= min_dense_count:
            words = np.empty(len(counts) * width, np.int64)
            _transpose_masks(np.pad(masks, (0, -len(masks) % 64)), len(counts), words)
            return rows._replace(width=width, words=words)
    return rank_rows(space, min_count, pool, full_rows=full_rows)


def _build_masks(baskets: Baskets, codes: Int32s, pool: ThreadPool) -> Int64s:
    masks, bits = np.empty(baskets.basket_count, np.int64), np.zeros(len(baskets.item_counts), np.int64)
    bits[codes[::-1]] = 1 << np.arange(len(codes))
    pool.map_ranges(lambda first, last: _fill_masks(baskets, bits, first, last, masks), len(masks), _BASKETS_PER_JOB)
    return masks


@kernel
def _fill_masks(baskets: Baskets, bits: Int64s, first: int, last: int, masks: Int64s) -> None:
    for basket in range(first, last):
        mask = 0
        for position in range(baskets.starts[basket], baskets.starts[basket + 1]):
            mask |= bits[np.uint32(baskets.items[np.uint64(position)])]
        masks[basket] = mask


@kernel
def _transpose_masks(masks: Int64s, item_count: int, words: Int64s) -> None:
    width = len(masks) // 64
    for index in range(width):
        for rank in range(item_count):
            word = 0
            for row in range(64):
                word |= (masks[np.uint64(64 * index + row)] >> item_count - 1 - rank & 1) << row
            words[rank * width + index] = word
