"""Finds the itemsets and rules whose utility reaches a minimum, or the top N by utility."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Flags, Int32s, Int64s
from dmql.common.text import format_count
from dmql.errors import Error
from dmql.kernels.itemsets.basket_amounts import measure_itemsets
from dmql.kernels.itemsets.item_constraints import match_lists
from dmql.kernels.itemsets.item_lists import ItemLists
from dmql.kernels.itemsets.search_scheduler import PatternLimitError
from dmql.kernels.itemsets.utility_search import (
    CODES_PER_PATTERN,
    CodeLimitError,
    UtilityItemsets,
    UtilityQuery,
    find_high_utility_itemsets,
)
from dmql.logical.patterns import NO_LIMIT
from dmql.mining.associations import result
from dmql.mining.associations.basket_utility import BasketUtility
from dmql.mining.associations.frequent_itemsets import BasketSearch
from dmql.mining.associations.thresholds import compute_search_limit, translate_limit_error
from dmql.mining.associations.utility_spec import DEFAULT_MAX_LENGTH, UTILITY

_GROWTH_FACTOR = 8
_MAX_READABLE_LENGTH = 10
_LIMIT_HINT = "use a higher `utility`, `top N` with no `utility`, a `max_length` or a `count`"


def find_utility_patterns(search: BasketSearch) -> pa.Table:
    """Return the patterns by descending utility. Rules have a one-item consequent."""
    assert search.transactions.utility
    return _UtilitySearch(search, search.transactions.utility).find_rows()


@dataclass(frozen=True)
class _UtilitySearch:
    search: BasketSearch
    utility: BasketUtility

    def find_rows(self) -> pa.Table:
        search, top_k = self.search, self.search.pushdown.top_k
        find_top_rows = self._find_rules if search.is_rule else self._find_itemset_rows
        try:
            with translate_limit_error("high-utility itemsets", search.spec, search.context, _LIMIT_HINT):
                rows = search.find_top_matching(top_k.count, find_top_rows) if top_k else find_top_rows(0)
        except CodeLimitError as error:
            message = f"the high-utility patterns have more than {error.args[0]:,} items in all"
            raise Error(message, search.spec.span, f"{_LIMIT_HINT}; or raise `max_patterns`") from None
        for note in self._iter_notes(rows):
            search.context.add_note(note)
        return rows

    @property
    def _min_utility(self) -> int:
        """The scaled minimum that the option sets, or else 1."""
        spec, utility = self.search.spec, self.utility
        if not (minimum := spec.options[UTILITY]):
            return 1
        if minimum.is_share and utility.total <= 0 and utility.amounts.any():
            total = f"the total {utility.name} is {utility.format_amount(utility.total)}"
            message = f"{total}, so `utility {minimum}` is not a positive amount"
            raise Error(message, spec.options.spans[UTILITY.name], "give an amount, or `top N`")
        return min(max(1, math.ceil(minimum.value * (utility.total if minimum.is_share else utility.scale))), 2**62)

    def _find_itemsets(self, top: int) -> UtilityItemsets:
        search, template, baskets = self.search, self.search.templates.itemset, self.utility.baskets
        if search.is_rule:
            max_length = min(template.max_length, search.templates.sides[0].max_length + 1)
            template = template._replace(min_length=max(template.min_length, 2), max_length=max_length)
        is_used = search.templates.allowed[baskets.items]
        if len(template.min_counts):
            lists = ItemLists(baskets.starts, baskets.items)
            may_match = match_lists(lists, template._replace(max_length=NO_LIMIT), search.thread_pool)
            is_used &= np.repeat(may_match, np.diff(baskets.starts))
        pushed = math.floor(search.pushdown.min_measures.get(self.utility.name.lower(), 0) * self.utility.scale)
        limit = compute_search_limit(search.spec, search.context) if top else search.result_limit
        query = UtilityQuery(min(max(self._min_utility, pushed), 2**62), search.min_count, template, limit, top)
        return find_high_utility_itemsets(baskets, self.utility.amounts, is_used, query, search.thread_pool)

    def _find_itemset_rows(self, top: int) -> pa.Table:
        search, itemsets = self.search, self._find_itemsets(top)

        def build_columns(rows: slice) -> dict[str, pa.Array]:
            selected = itemsets.order[rows]
            return {
                "items": search.transactions.decoder.decode_lists(itemsets.lists, selected),
                **result.build_support_columns(itemsets.counts[selected].astype(np.int32), search.basket_count),
                self.utility.name: self.utility.build_column(itemsets.utilities[selected]),
            }

        return search.add_columns(result.build_batched_table(len(itemsets.order), build_columns, search.thread_pool))

    def _find_rules(self, top: int) -> pa.Table:
        itemset_count = top
        while True:
            itemsets = self._find_itemsets(itemset_count)
            rows = self._derive_rules(itemsets)
            if not top or rows.num_rows >= top or len(itemsets.order) < itemset_count:
                if not top and rows.num_rows > self.search.result_limit:
                    raise PatternLimitError
                return self.search.add_columns(rows.slice(0, top or None))
            itemset_count *= _GROWTH_FACTOR

    def _derive_rules(self, itemsets: UtilityItemsets) -> pa.Table:
        """Return the rules that pass the thresholds, in the order of their itemsets and then by confidence."""
        search, pool, total = self.search, self.search.thread_pool, self.search.basket_count
        (left, right), item_count = search.templates.sides, len(search.transactions.dictionary)
        singletons = ItemLists(np.arange(item_count + 1), np.arange(item_count, dtype=np.int32))
        max_codes = CODES_PER_PATTERN * compute_search_limit(search.spec, search.context) // 4
        ranks, antecedents, consequents = _split_itemsets(itemsets, match_lists(singletons, right, pool), max_codes)
        left_counts, _ = measure_itemsets(self.utility.postings, antecedents, pool)
        right_counts, indices = self.utility.baskets.item_counts[consequents], itemsets.order[ranks]
        counts, confidence, lift = itemsets.counts[indices], search.min_confidence, search.min_lift
        is_strong = match_lists(antecedents, left, pool)
        # Python integers compare the ratios exactly.
        if confidence:
            is_strong &= counts.astype(object) >= left_counts.astype(object) * confidence
        if lift:
            is_strong &= (counts * total).astype(object) >= (left_counts * right_counts).astype(object) * lift
        order = np.lexsort((right_counts, left_counts, ranks)).astype(np.int32)
        order, decoder = order[is_strong[order]], search.transactions.decoder
        measures = np.column_stack([left_counts, right_counts, counts])[order].astype(np.int32)
        columns = {
            "antecedent": decoder.decode_lists(antecedents, order),
            "consequent": decoder.decode_lists(singletons, consequents[order]),
            **result.RuleCounts(measures, total).to_columns(),
            self.utility.name: self.utility.build_column(itemsets.utilities[indices[order]]),
        }
        return pa.table(columns)

    def _iter_notes(self, rows: pa.Table) -> Iterator[str]:
        search, utility, minimum = self.search, self.utility, self.search.spec.options[UTILITY]
        note = f"total {utility.name}: {utility.format_amount(utility.total)}"
        yield f"{note}; minimum: {utility.format_amount(self._min_utility)}" if minimum else note
        noun = "rule" if search.is_rule else "itemset"
        if not rows.num_rows:
            goal = f"reaches the minimum {utility.name}" if minimum else f"has a positive {utility.name}"
            yield f"no {noun} {goal} and meets every condition"
            return
        if search.is_rule:
            yield f"each rule has a one-item consequent, and the {utility.name} of both sides"
        if not (minimum or search.spec.result_clauses.top):
            yield f"no minimum given, so the {format_count(rows.num_rows, noun)} with the highest {utility.name}"
        if (length := len(rows[0][0]) + search.is_rule) > _MAX_READABLE_LENGTH:
            baskets = format_count(rows["count"][0].as_py(), "basket")
            yield (
                f"the first {noun} has {length:,} items and is in {baskets}, since every item that they share adds "
                f"{utility.name}; to find bundles, add `with max_length {DEFAULT_MAX_LENGTH}`"
            )


def _split_itemsets(
    itemsets: UtilityItemsets, is_consequent: Flags, max_codes: int
) -> tuple[Int64s, ItemLists, Int32s]:
    """Return, for each way to split one consequent item off an itemset, its rank, antecedent and consequent."""
    (starts, codes), order = itemsets.lists, itemsets.order
    lengths = np.diff(starts)[order]
    ranks, offsets = _enumerate_ranges(lengths)
    consequents = codes[starts[order[ranks]] + offsets]
    ranks, offsets, consequents = (values[is_consequent[consequents]] for values in (ranks, offsets, consequents))
    if (left_lengths := lengths[ranks] - 1).sum() > max_codes:
        raise CodeLimitError(max_codes)
    rules, left_offsets = _enumerate_ranges(left_lengths)
    left_offsets += left_offsets >= offsets[rules]
    left_offsets += starts[order[ranks]][rules]
    return ranks, ItemLists(np.append(0, np.cumsum(left_lengths)), codes[left_offsets]), consequents


def _enumerate_ranges(lengths: Int64s) -> tuple[Int64s, Int64s]:
    """Return the index of the range and the offset in it, for each element of consecutive ranges."""
    indices = np.repeat(np.arange(len(lengths)), lengths)
    return indices, np.arange(len(indices)) - (np.cumsum(lengths) - lengths)[indices]
