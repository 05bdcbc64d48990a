"""Matches item lists against length and membership constraints."""

from functools import partial
from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Flags, Int32s, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets.item_lists import NODES_PER_JOB, ItemLists
from dmql.kernels.jit import Integer, inlined, kernel


class ItemTemplate(NamedTuple):
    """A list matches if its length is in range and, for each r, it has `min_counts[r]` items of `members[r]`."""

    members: Flags
    min_counts: Int64s
    min_length: int
    max_length: int


def match_lists(lists: ItemLists, template: ItemTemplate, pool: ThreadPool) -> Flags:
    """Return whether each of `lists` matches `template`."""
    if not len(template.min_counts):
        lengths = np.diff(lists.starts)
        return (template.min_length <= lengths) & (lengths <= template.max_length)
    flags = np.empty(len(lists.starts) - 1, np.bool_)
    pool.map_ranges(partial(_match_range, lists, template, flags), len(flags), 4 * NODES_PER_JOB)
    return flags


@inlined
def is_match(template: ItemTemplate, codes: Int32s, first: Integer, last: Integer) -> bool:
    if not template.min_length <= last - first <= template.max_length:
        return False
    for row in range(len(template.min_counts)):
        hits = 0
        for position in range(first, last):
            hits += template.members[row, np.uint32(codes[np.uint64(position)])]
        if hits < template.min_counts[row]:
            return False
    return True


@kernel
def _match_range(lists: ItemLists, template: ItemTemplate, flags: Flags, first: int, last: int) -> None:
    for index in range(first, last):
        flags[index] = is_match(template, lists.codes, lists.starts[index], lists.starts[index + 1])
