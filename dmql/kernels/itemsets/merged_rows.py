"""Stores dense baskets as sorted bit masks, and merges those that a projection makes equal, as an FP-tree does.

A more frequent item has a higher bit, so baskets that agree on the items left to branch on are adjacent. A merged row
has the total weight of its baskets, and the intersection of their masks.

A list at offset n has `masks[n]` rows, which follow it in `masks` and in `weights`.
"""

import numpy as np

from dmql.common.array_types import Int32s, Int64s
from dmql.kernels.jit import Integer, inlined

MAX_ITEMS = 63


@inlined
def to_bit(rank: Integer, item_count: int) -> int:
    return int(1 << item_count - 1 - rank)


@inlined
def count_support(masks: Int64s, weights: Int32s, source: int, bit: int) -> int:
    """Return the total weight of the rows of the list `source` that have `bit`."""
    support = np.int64(0)
    for row in range(source + 1, source + 1 + masks[source]):
        support += np.int64(weights[np.uint64(row)]) & -np.int64(masks[np.uint64(row)] & bit != 0)
    return int(support)


@inlined
def intersect_masks(masks: Int64s, source: int) -> int:
    """Return the items that are in all baskets of the list `source`."""
    common = -1
    for row in range(source + 1, source + 1 + masks[source]):
        common &= masks[np.uint64(row)]
    return common


@inlined
def split_rows(masks: Int64s, weights: Int32s, source: int, merged: int, key: int, selected: int, bit: int) -> None:
    """Write two lists from the nonempty list `source`, which `merged` may overwrite.

    In `merged`, adjacent rows that agree on the bits of `key` become one. `selected` has the rows with `bit`.
    """
    common = previous = masks[source + 1]
    merged_row, selected_row, total = np.int64(merged + 1), selected + 1, np.int64(0)
    for row in range(source + 1, source + 1 + masks[source]):
        mask, weight = masks[np.uint64(row)], np.int64(weights[np.uint64(row)])
        masks[np.uint64(selected_row)], weights[np.uint64(selected_row)] = mask, weight
        selected_row += mask & bit != 0
        is_new = np.int64((mask ^ previous) & key != 0)
        merged_row += is_new
        common, total, previous = mask & (common | -is_new), weight + (total & is_new - 1), mask
        masks[np.uint64(merged_row)], weights[np.uint64(merged_row)] = common, total
    masks[merged], masks[selected] = merged_row - merged, selected_row - selected - 1
