"""Searches baskets for the lattice of frequent itemsets, for both itemset and rule mining."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.array_types import Flags, Int32s
from dmql.common.arrays import to_arrow, to_numpy
from dmql.common.result_table import ResultTable
from dmql.common.text import format_count
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.errors import Error
from dmql.kernels.itemsets import apriori
from dmql.kernels.itemsets.basket_amounts import measure_itemsets
from dmql.kernels.itemsets.baskets import Baskets, select_baskets
from dmql.kernels.itemsets.item_constraints import ItemTemplate, match_lists
from dmql.kernels.itemsets.item_lists import ItemLists, to_item_lists
from dmql.kernels.itemsets.item_ranking import SearchSpace, sort_by_frequency
from dmql.kernels.itemsets.lattice import Lattice, find_itemsets
from dmql.kernels.itemsets.search_scheduler import ItemsetLimits, PatternLimitError
from dmql.kernels.radix_sort import argsort_descending
from dmql.logical.patterns import NO_LIMIT, Pushdown
from dmql.logical.spec import MiningSpec
from dmql.mining.associations import thresholds
from dmql.mining.associations.constraints import MinSupports, PatternTemplates, build_templates
from dmql.mining.associations.item_encoding import Transactions
from dmql.mining.associations.result import append_code_columns, encode_list_items
from dmql.mining.associations.thresholds import CONFIDENCE, LIFT, has_support, translate_limit_error
from dmql.physical.result_operators import select_row_indices

_GROWTH_FACTOR = 8


@dataclass(frozen=True)
class BasketSearch:
    """The encoded baskets of one execution, and the constraints on the patterns to find in them."""

    spec: MiningSpec
    pushdown: Pushdown
    transactions: Transactions
    context: Context
    is_rule: bool

    @property
    def thread_pool(self) -> ThreadPool:
        return self.context.thread_pool

    @property
    def basket_count(self) -> int:
        return self.transactions.baskets.basket_count

    @property
    def supports(self) -> MinSupports:
        return MinSupports(self.spec.options, self.transactions.dictionary.columns)

    @property
    def result_limit(self) -> int:
        return thresholds.compute_result_limit(self.spec, self.context)

    @cached_property
    def templates(self) -> PatternTemplates:
        dictionary = self.transactions.dictionary
        return build_templates(self.spec, self.pushdown.item_bounds, dictionary, self.context, is_rule=self.is_rule)

    @property
    def min_count(self) -> int:
        """The lowest count that the options and the pushed bounds allow. Leverage never exceeds support."""
        minimums, total = self.pushdown.min_measures, self.basket_count
        support = max(minimums.get("support", 0), minimums.get("leverage", 0))
        pushed_count = max(int(minimums.get("count", 0)), math.ceil(support * total))
        return max(min(self.supports.compute_min_counts(total)), pushed_count)

    @property
    def min_confidence(self) -> Fraction:
        """The default confidence applies only with a minimum support."""
        options = self.spec.options
        confidence = options[CONFIDENCE] if CONFIDENCE in options or has_support(self.spec) else Fraction(0)
        return max(confidence, self.pushdown.min_measures.get("confidence", confidence))

    @property
    def min_lift(self) -> Fraction:
        return max(self.spec.options[LIFT], self.pushdown.min_measures.get("lift", Fraction(0)))

    def report_input_size(self) -> None:
        item_count = int(np.count_nonzero(self.transactions.baskets.item_counts))
        note = f"{format_count(self.basket_count, 'basket')}, {format_count(item_count, 'item')}"
        if has_support(self.spec):
            note += f"; minimum support: {self.supports.format_min_counts(self.basket_count)}"
        self.context.add_note(note)

    def add_columns(self, rows: pa.Table) -> pa.Table:
        """Append the utility, unless `rows` has it, and the codes of labelled items."""
        utility, dictionary = self.transactions.utility, self.transactions.dictionary
        if utility and utility.name not in rows.column_names:
            sides = [column.combine_chunks() for column in rows.columns[: 1 + self.is_rule]]
            owners = np.concatenate([to_numpy(pc.list_parent_indices(side)) for side in sides])
            codes = np.concatenate([encode_list_items(side, dictionary.items) for side in sides])
            itemsets = ItemLists(np.append(0, np.cumsum(np.bincount(owners))), codes[np.argsort(owners)])
            _, utilities = measure_itemsets(utility.postings, itemsets, self.thread_pool)
            rows = rows.append_column(utility.name, utility.build_column(utilities))
        return append_code_columns(rows, dictionary.items, dictionary.raw_items)

    def sort_items(self, *, prunes_items: bool) -> Int32s:
        """Return the item codes in search order, optionally only those that `matching` allows."""
        dictionary = self.transactions.dictionary
        order = sort_by_frequency(self.transactions.baskets.item_counts, dictionary.ancestors)
        return order[dictionary.add_ancestors(self.templates.allowed)[order]] if prunes_items else order

    def build_space(self, *, prunes_baskets: bool, prunes_items: bool) -> SearchSpace:
        """Pruning drops the baskets with no matching pattern. Its count stays exact; its subsets' counts do not."""
        baskets, template = self.transactions.local_baskets, self.templates.itemset
        if prunes_baskets and len(template.min_counts):
            lists = ItemLists(baskets.starts, baskets.items)
            mask = match_lists(lists, template._replace(max_length=NO_LIMIT), self.thread_pool)
            baskets = select_baskets(baskets, mask)
        return SearchSpace(baskets, self.sort_items(prunes_items=prunes_items), self.transactions.dictionary.ancestors)

    def find_top_matching(self, top: int, find_rows: Callable[[int], pa.Table]) -> pa.Table:
        """Return the first `top` rows that satisfy the predicate. `find_rows(n)` returns the first n unfiltered."""
        requested, limit, predicate = top, self.result_limit, self.pushdown.predicate
        while True:
            rows = find_rows(min(requested, limit + 1))
            passing = rows.take(to_arrow(select_row_indices(rows, self.context, predicate))) if predicate else rows
            if passing.num_rows >= top or rows.num_rows < min(requested, limit + 1):
                if min(passing.num_rows, top) > limit:
                    raise PatternLimitError
                # If no row passes, the FilterRows operator reports it.
                return passing.slice(0, top) if passing.num_rows else rows
            if requested > limit:
                raise PatternLimitError
            requested *= _GROWTH_FACTOR


@dataclass(frozen=True)
class FrequentItemsets:
    search: BasketSearch
    lattice: Lattice
    is_frequent: Flags
    """A flag per node. With per-level supports, some nodes are present only as subsets of frequent ones."""
    side_tables: dict[str, ResultTable]

    @cached_property
    def lists(self) -> ItemLists:
        return to_item_lists(self.lattice, self.search.thread_pool)

    def match_template(self, template: ItemTemplate) -> Flags:
        if len(template.min_counts):
            return match_lists(self.lists, template, self.search.thread_pool)
        starts, end_level = self.lattice.level_starts, self.lattice.max_length + 1
        flags = np.zeros(len(self.lattice.counts), np.bool_)
        flags[starts[min(template.min_length, end_level)] : starts[min(template.max_length + 1, end_level)]] = True
        return flags

    def select_nodes(self, mask: Flags | bool = True) -> Int32s:
        """Return the frequent nodes in `mask` that satisfy the constraints, by descending count."""
        is_selected = self.match_template(self.search.templates.itemset) & self.is_frequent & mask
        order = argsort_descending(self.lattice.counts * is_selected, self.search.thread_pool)
        return order[: np.count_nonzero(is_selected)]


def find_frequent_itemsets(search: BasketSearch, min_count: int, max_length: int, *, prunes: bool) -> FrequentItemsets:
    """Find all frequent itemsets or, if it `prunes`, at least those that satisfy the constraints and their subsets."""
    baskets, dictionary = search.transactions.baskets, search.transactions.dictionary
    templates, thread_pool, side_tables = search.templates, search.thread_pool, {}
    max_length = max(1, min(max_length, templates.itemset.max_length)) if prunes else max_length
    limits = ItemsetLimits(min_count, max_length, search.result_limit)
    with translate_limit_error("frequent itemsets", search.spec, search.context):
        if not isinstance(baskets, Baskets):
            order = search.sort_items(prunes_items=prunes)
            lattice = baskets.find_itemsets(order, dictionary.ancestors, limits, thread_pool)
        elif search.spec.method == "apriori":
            lattice, side_tables["levels"] = _run_apriori(search, limits)
        else:
            space = search.build_space(prunes_baskets=prunes, prunes_items=prunes)
            lattice = find_itemsets(space, limits, thread_pool)
            if search.is_rule and space.baskets.basket_count < baskets.basket_count:
                ranked = apriori.rank_by_codes(lattice.codes, baskets, thread_pool)
                lattice = apriori.count_supports(lattice, ranked, baskets.basket_count, thread_pool)
    search.context.add_details([f"{format_count(len(lattice.counts) - 1, 'itemset')} at count ≥ {min_count:,}"])
    if search.spec.options.levels:
        is_frequent = search.supports.mark_frequent_nodes(lattice, dictionary, baskets.basket_count)
    else:
        is_frequent = np.ones(len(lattice.counts), np.bool_)
    return FrequentItemsets(search, lattice, is_frequent, side_tables)


def _run_apriori(search: BasketSearch, limits: ItemsetLimits) -> tuple[Lattice, ResultTable]:
    space = search.build_space(prunes_baskets=False, prunes_items=False)
    try:
        lattice, history = apriori.run_apriori(space, limits, search.thread_pool)
    except apriori.CandidateLimitError:
        limit = max(limits.max_patterns, apriori.MAX_CANDIDATES)
        message = f"Apriori would hold more than {limit:,} itemsets and candidates"
        hint = "remove `using apriori`, or use a higher `support` or a `max_length`; or raise `max_patterns`"
        raise Error(message, search.spec.clauses["using"], hint) from None
    columns = dict(zip(apriori.AprioriLevelStats._fields, map(to_arrow, np.array(history, np.int64).T), strict=True))
    return lattice, ResultTable(pa.table(columns), formats=dict.fromkeys(columns, ","))
