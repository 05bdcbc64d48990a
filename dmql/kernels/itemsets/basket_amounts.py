"""Attaches an amount to each item of each basket, and sums the amounts of given itemsets."""

from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Int32s, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets.baskets import Baskets
from dmql.kernels.itemsets.item_lists import ItemLists
from dmql.kernels.jit import kernel

_ITEMSETS_PER_JOB = 512


class Postings(NamedTuple):
    """Item i is in the ascending `baskets[starts[i]:starts[i + 1]]`, with the corresponding `amounts`."""

    starts: Int64s
    baskets: Int64s
    amounts: Int64s


def sum_amounts(baskets: Baskets, basket_codes: Int32s, item_codes: Int32s, pair_amounts: Int64s) -> Int64s:
    """Return, for each element of `baskets.items`, the total amount of the pairs that it was grouped from."""
    amounts, slots = np.zeros(len(baskets.items), np.int64), np.empty(len(baskets.item_counts), np.int64)
    heads, links = np.full(baskets.basket_count, -1, np.int64), np.empty(len(item_codes), np.int64)
    _add_pair_amounts(baskets, basket_codes, item_codes, pair_amounts, heads, links, slots, amounts)
    return amounts


def build_postings(baskets: Baskets, amounts: Int64s) -> Postings:
    order = np.argsort(baskets.items, kind="stable")
    owners = np.repeat(np.arange(baskets.basket_count), np.diff(baskets.starts))
    return Postings(np.append(0, np.cumsum(baskets.item_counts)), owners[order], amounts[order])


def measure_itemsets(postings: Postings, itemsets: ItemLists, pool: ThreadPool) -> tuple[Int64s, Int64s]:
    """Return the support count and the utility of each of the nonempty `itemsets`."""
    counts, utilities = np.zeros((2, len(itemsets.starts) - 1), np.int64)

    def measure_range(start: int, stop: int) -> None:
        _intersect_postings(postings, itemsets, start, stop, counts, utilities)

    pool.map_ranges(measure_range, len(counts), _ITEMSETS_PER_JOB)
    return counts, utilities


@kernel
def _add_pair_amounts(
    baskets: Baskets,
    basket_codes: Int32s,
    item_codes: Int32s,
    pair_amounts: Int64s,
    heads: Int64s,
    links: Int64s,
    slots: Int64s,
    amounts: Int64s,
) -> None:
    """`heads` and `links` are a linked list of pairs for each basket."""
    for pair in range(len(item_codes)):
        if basket_codes[pair] | item_codes[pair] >= 0:
            links[pair], heads[basket_codes[pair]] = heads[basket_codes[pair]], pair
    for basket in range(len(heads)):
        for position in range(baskets.starts[basket], baskets.starts[basket + 1]):
            slots[baskets.items[position]] = position
        pair = heads[basket]
        while pair >= 0:
            amounts[slots[item_codes[pair]]] += pair_amounts[pair]
            pair = links[pair]


@kernel
def _intersect_postings(
    postings: Postings, itemsets: ItemLists, start: int, stop: int, counts: Int64s, utilities: Int64s
) -> None:
    starts, baskets, amounts = postings
    for index in range(start, stop):
        items: Int32s = itemsets.codes[itemsets.starts[index] : itemsets.starts[index + 1]]
        rarest = items[0]
        for item in items:
            if starts[item + 1] - starts[item] < starts[rarest + 1] - starts[rarest]:
                rarest = item
        for basket in baskets[starts[rarest] : starts[rarest + 1]]:
            utility, has_all = 0, True
            for item in items:
                position, size = starts[item], starts[item + 1] - starts[item]
                while size > 1:
                    half = size >> 1
                    position += half * (baskets[position + half] <= basket)
                    size -= half
                if baskets[position] != basket:
                    has_all = False
                    break
                utility += amounts[position]
            counts[index] += has_all
            utilities[index] += has_all * utility
