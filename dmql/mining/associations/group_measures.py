"""Measures given itemsets and rules in each group of `group by`."""

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Floats, Int32s, Int64s
from dmql.context import Context
from dmql.kernels.itemsets.basket_amounts import measure_itemsets
from dmql.kernels.itemsets.baskets import Baskets
from dmql.kernels.itemsets.item_lists import ItemLists
from dmql.kernels.itemsets.rule_measures import RULE_MEASURES
from dmql.logical.patterns import MineItemsets, MineRules
from dmql.logical.spec import MiningSpec
from dmql.mining.associations.constraints import build_templates, validate_support_levels
from dmql.mining.associations.group_search import SearchGroups, to_nullable_array
from dmql.mining.associations.item_encoding import BasketItemPairs, Transactions
from dmql.mining.associations.result import RuleCounts, build_support_columns

_WORDS_PER_BATCH = 1 << 17


class _SearchBasketsByGroup(SearchGroups[Transactions]):
    def measure_utilities(self, group: Transactions, patterns: list[Int32s], context: Context) -> pa.Array:
        assert group.utility
        codes = np.hstack(patterns)
        itemsets = ItemLists(np.append(0, np.cumsum(np.count_nonzero(codes >= 0, axis=1))), codes[codes >= 0])
        return group.utility.build_column(measure_itemsets(group.utility.postings, itemsets, context.thread_pool)[1])


class SearchItemsetsByGroup(_SearchBasketsByGroup):
    """Compares each itemset's support between the groups."""

    PATTERN_COLUMNS = MineItemsets.ITEM_COLUMNS

    def report_input(self, pairs: BasketItemPairs, context: Context) -> None:
        _check_constraints(self.spec, pairs, context, is_rule=False)

    def count_patterns(self, group: Transactions, patterns: list[Int32s], context: Context) -> Int64s:
        (counts,) = _count_itemsets(group.local_baskets, patterns, context)
        return np.column_stack([np.full_like(counts, group.num_rows), counts])

    def build_measures(self, counts: Int64s, total: int) -> dict[str, pa.Array]:
        return build_support_columns(counts[:, -1].astype(np.int32), total)


class SearchRulesByGroup(_SearchBasketsByGroup):
    """Compares each rule's confidence between the groups."""

    PATTERN_COLUMNS = MineRules.ITEM_COLUMNS

    def report_input(self, pairs: BasketItemPairs, context: Context) -> None:
        _check_constraints(self.spec, pairs, context, is_rule=True)

    def count_patterns(self, group: Transactions, patterns: list[Int32s], context: Context) -> Int64s:
        return np.column_stack(_count_itemsets(group.local_baskets, [*patterns, np.hstack(patterns)], context))

    def build_measures(self, counts: Int64s, total: int) -> dict[str, pa.Array]:
        rules = RuleCounts(counts.astype(np.int32), total)
        return rules.to_columns() | {name: to_nullable_array(rules[name]) for name in RULE_MEASURES}

    def rank_patterns(self, counts: Int64s, total: int) -> Floats:
        return RuleCounts(counts.astype(np.int32), total)["lift"]


def _check_constraints(spec: MiningSpec, pairs: BasketItemPairs, context: Context, *, is_rule: bool) -> None:
    """Report the unknown levels, attributes and items once, rather than for each group."""
    validate_support_levels(spec, pairs.dictionary.columns)
    build_templates(spec, {}, pairs.dictionary, context, is_rule=is_rule)


def _count_itemsets(baskets: Baskets, matrices: list[Int32s], context: Context) -> list[Int64s]:
    """Return the support count of each row of each of `matrices`, whose rows are item codes padded with -1."""
    codes = np.unique(np.hstack(matrices))
    codes = codes[codes >= 0]
    # The bitmap after those of `codes` is all ones, and stands for padding.
    slots = np.full(len(baskets.item_counts) + 1, len(codes))
    slots[codes] = np.arange(len(codes))
    bitmaps = np.zeros((len(codes) + 1, baskets.basket_count // 64 + 1), np.uint64)
    owners = np.repeat(np.arange(baskets.basket_count, dtype=np.uint64), np.diff(baskets.starts))
    np.bitwise_or.at(bitmaps, (slots[baskets.items], owners >> 6), np.uint64(1) << (owners & 63))
    bitmaps[-1] = ~np.uint64(0)

    def count_rows(matrix: Int32s) -> Int64s:
        counts = np.empty(len(matrix), np.int64)

        def count_range(start: int, stop: int) -> None:
            counts[start:stop] = np.bitwise_count(np.bitwise_and.reduce(bitmaps[slots[matrix[start:stop].T]])).sum(1)

        context.thread_pool.map_ranges(count_range, len(matrix), _WORDS_PER_BATCH // bitmaps.shape[1] + 1)
        return counts

    return list(map(count_rows, matrices))
