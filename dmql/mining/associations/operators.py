"""Defines the physical operators that search baskets for itemsets and rules, and plans them."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Flags, Int32s
from dmql.common.result_table import ResultTable
from dmql.context import Context
from dmql.errors import Error
from dmql.kernels.itemsets.closed_maximal_search import ItemsetFamily, RankedItemsets, find_family, find_most_frequent
from dmql.kernels.itemsets.item_constraints import match_lists
from dmql.kernels.itemsets.item_lists import ItemLists
from dmql.kernels.itemsets.rule_generation import find_subsets
from dmql.kernels.itemsets.search_scheduler import ItemsetLimits
from dmql.kernels.itemsets.top_k_rules import RuleQuery, VisitLimitError, find_top_rules
from dmql.kernels.radix_sort import gather_values
from dmql.logical.patterns import BasketLayout, MineItemsets, MineRules, PatternFamily, PatternSearch, Pushdown
from dmql.logical.spec import MiningSpec, Ordering
from dmql.mining.associations import result, strong_rules
from dmql.mining.associations.constraints import bind_metarule, validate_support_levels
from dmql.mining.associations.empty_result_diagnostics import explain_no_itemsets, explain_no_rules, explain_no_top_k
from dmql.mining.associations.frequent_itemsets import BasketSearch, FrequentItemsets, find_frequent_itemsets
from dmql.mining.associations.item_columns import build_item_columns, needs_data_scan
from dmql.mining.associations.item_encoding import GroupBaskets, Transactions, plan_item_encoding, plan_item_pairs
from dmql.mining.associations.item_schema import serialize_item_schema
from dmql.mining.associations.shared_items import SHARED_ITEMS_VIEW, has_many_shared_items
from dmql.mining.associations.thresholds import (
    CONFIDENCE,
    LIFT,
    MAX_LENGTH,
    MAX_PATTERNS,
    SIGNIFICANCE,
    compute_search_limit,
    has_support,
    translate_limit_error,
)
from dmql.mining.associations.utility_spec import build_layout_error
from dmql.mining.drill_through.pattern_sources import describe_basket_rows
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator
from dmql.physical.result_operators import select_row_indices
lazy from dmql.mining.associations import distributed_search
lazy from dmql.mining.associations.group_measures import SearchItemsetsByGroup, SearchRulesByGroup
lazy from dmql.mining.associations.utility_patterns import find_utility_patterns

_MAX_BEST_SELLERS = 1_000
_MAX_NARROW_ITEMS, _MAX_TRIAL_ITEMS = 50, 200
"""Between these numbers of items per row, long rules are tried first, with the visit limit over `_TRIAL_DIVISOR`."""
_TRIAL_DIVISOR = 25
_KERNEL_FAMILIES = {"frequent": ItemsetFamily.ALL, "closed": ItemsetFamily.CLOSED, "maximal": ItemsetFamily.MAXIMAL}


@dataclass(frozen=True)
class DeriveBaskets(Operator[Transactions]):
    """Profiles the attributes and resolves their hierarchies, which determine the items, and then groups baskets."""

    node: PatternSearch
    layout: BasketLayout
    backend: Backend = Backend.LOCAL

    def execute(self, context: Context) -> Transactions:
        return _plan_grouping(self.node, self.backend, context).run(context)


@dataclass(frozen=True)
class _BasketOperator(Pushdown, Operator[ResultTable]):
    input: Operator[Transactions]
    spec: MiningSpec
    layout: BasketLayout = field(repr=False)

    def _start_search(self, context: Context, *, is_rule: bool) -> BasketSearch:
        search = BasketSearch(self.spec, self, self.input.run(context), context, is_rule)
        search.report_input_size()
        return search

    def _finish_result(self, table: ResultTable, search: BasketSearch) -> ResultTable:
        """Add the format of the utility, and the source rows of the patterns."""
        utility, columns = search.transactions.utility, search.transactions.dictionary.columns
        source = describe_basket_rows(self.spec, self.layout, columns, search.context, table.implication or ("items",))
        return replace(table, formats={**table.formats, **(utility.formats if utility else {})}, row_source=source)


@dataclass(frozen=True)
class SearchItemsets(_BasketOperator):
    family: PatternFamily
    builds_lattice: bool
    """Whether to find all frequent itemsets and then select, as a search on a cluster always does."""

    def execute(self, context: Context) -> ResultTable:
        search, side_tables = self._start_search(context, is_rule=False), {}
        if self.builds_lattice or not search.transactions.is_local:
            frequent = self._find_lattice(search)
            nodes = frequent.select_nodes(self.family == "frequent" or self._mark_family_members(frequent))
            rows = self._select_rows(search, RankedItemsets(frequent.lists, frequent.lattice.counts, nodes))
            side_tables = frequent.side_tables
        else:
            with translate_limit_error(f"{self.family} itemsets", self.spec, context):
                rows = self._search_directly(search)
        if not rows.num_rows:
            context.add_note(explain_no_itemsets(search))
        return self._finish_result(ResultTable(rows, side_tables=side_tables, formats=result.SUPPORT_FORMATS), search)

    def _find_lattice(self, search: BasketSearch) -> FrequentItemsets:
        # Testing whether an itemset is closed or maximal needs all its supersets with one more item.
        is_condensed = self.family != "frequent"
        max_length, prunes = self.spec.options[MAX_LENGTH] + is_condensed, self.prunes_input and not is_condensed
        return find_frequent_itemsets(search, search.min_count, max_length, prunes=prunes)

    def _mark_family_members(self, frequent: FrequentItemsets) -> Flags:
        counts, subsets = frequent.lattice.counts, find_subsets(frequent.lattice, frequent.search.thread_pool)
        superset_counts = np.zeros_like(counts)
        np.maximum.at(superset_counts, subsets.nodes, np.repeat(counts * frequent.is_frequent, np.diff(subsets.starts)))
        return superset_counts < (counts if self.family == "closed" else 1)

    def _search_directly(self, search: BasketSearch) -> pa.Table:
        template, family = search.templates.itemset, _KERNEL_FAMILIES[self.family]
        # Any item can prove an itemset not closed.
        prunes_items = self.prunes_input and self.family == "frequent"
        space = search.build_space(prunes_baskets=self.prunes_input, prunes_items=prunes_items)
        limits = ItemsetLimits(search.min_count, template.max_length, search.result_limit)

        def find_top_rows(count: int) -> pa.Table:
            itemsets = find_most_frequent(space, limits, family, template, count, search.thread_pool)
            return _build_itemset_rows(search, itemsets, itemsets.order)

        if self.top_k and self.raises_support:
            return search.find_top_matching(self.top_k.count, find_top_rows)
        return self._select_rows(search, find_family(space, limits, family, template, search.thread_pool))

    def _select_rows(self, search: BasketSearch, itemsets: RankedItemsets) -> pa.Table:
        """Return the rows of `itemsets` in their order. With `top_k`, select them in batches, to bound memory."""
        if not self.top_k:
            return _build_itemset_rows(search, itemsets, itemsets.order)
        retained, batch_size = itemsets.order[:0], strong_rules.PATTERNS_PER_BATCH
        ordering = self.top_k.key if isinstance(self.top_k.key, Ordering) else None  # They are sorted by count.
        for start in range(0, len(itemsets.order), batch_size):
            batch = np.concatenate([retained, itemsets.order[start : start + batch_size]])
            rows = _build_itemset_rows(search, itemsets, batch)
            indices = select_row_indices(rows, search.context, self.predicate, ordering, self.top_k.count)
            retained = batch[np.sort(indices)]
        # If no row passes, the FilterRows operator reports it.
        return _build_itemset_rows(search, itemsets, retained if len(retained) else itemsets.order[:1])


@dataclass(frozen=True)
class _RuleOperator(_BasketOperator):
    def _build_result(self, search: BasketSearch, rows: pa.Table, side_tables: dict[str, ResultTable]) -> ResultTable:
        spec, model = self.spec, None
        if spec.result_name and not spec.group_by:
            # A best seller would violate a condition on the rules' strength or items.
            has_condition = any(option in spec.options for option in (CONFIDENCE, LIFT, SIGNIFICANCE))
            has_default_rules = not (has_condition or spec.matching or spec.result_clauses.such_that)
            arguments = self.layout, search.transactions, spec, search.context, _MAX_BEST_SELLERS
            model = serialize_item_schema(*arguments, has_default_rules=has_default_rules)
        return self._finish_result(result.build_rule_table(rows, side_tables, model), search)


class SearchStrongRules(_RuleOperator):
    """Finds the frequent itemsets, and derives the rules that reach the minimum confidence and lift."""

    def execute(self, context: Context) -> ResultTable:
        search = self._start_search(context, is_rule=True)
        # Repeating a search is cheap only if it is local.
        if self.top_k and self.raises_support and search.transactions.is_local:
            strong = strong_rules.find_top_k_strong_rules(search, self.top_k)
        else:
            strong = strong_rules.find_strong_rules(search, search.min_count)
        if not len(strong.rules):
            context.add_note(explain_no_rules(strong))
        return self._build_result(search, strong.build_rows_by_lift(), strong.frequent.side_tables)


class SearchRulesByLeverage(_RuleOperator):
    """Finds the top nonredundant rules with a one-item consequent, when there is no minimum support."""

    def execute(self, context: Context) -> ResultTable:
        search = self._start_search(context, is_rule=True)
        with translate_limit_error("rules", self.spec, context, "use a smaller `top N`, or a `support`"):
            rows = self._find_feasible_rows(search)
        if not rows.num_rows:
            context.add_note(explain_no_top_k(search))
        return self._build_result(search, rows, {})

    def _find_feasible_rows(self, search: BasketSearch) -> pa.Table:
        """In a wide table, shorten the rules until their search is feasible, unless an option sets a limit."""
        options, template, baskets = self.spec.options, search.templates.itemset, search.transactions.baskets
        visit_limit, lengths = compute_search_limit(self.spec, search.context), [template.max_length]
        width = int(baskets.item_counts.sum()) // max(baskets.basket_count, 1)
        if not self.layout.item and width > _MAX_NARROW_ITEMS and MAX_PATTERNS not in options:
            # Both the cost of a visit and the number of near-ties grow with the width.
            visit_limit = max(visit_limit * _MAX_NARROW_ITEMS**2 // width**2, len(baskets.item_counts))
            if MAX_LENGTH not in options and template.min_length <= 2 < template.max_length:
                lengths = [*dict.fromkeys([template.max_length, 3, 2])] if width <= _MAX_TRIAL_ITEMS else [2]
        for length in lengths:
            with suppress(VisitLimitError):
                rows = self._find_rows(search, length, visit_limit // (1 if length == lengths[-1] else _TRIAL_DIVISOR))
                if length < template.max_length:
                    note = f"with {width:,} items in a row, only rules of up to {length} items were searched"
                    search.context.add_note(f"{note}; `max_length` changes that")
                return rows
        hint = "use a smaller `top N`, a lower `max_length` or a `support`; or raise `max_patterns`"
        raise Error(f"the search would visit more than {visit_limit:,} antecedents", self.spec.span, hint)

    def _find_rows(self, search: BasketSearch, max_length: int, visit_limit: int) -> pa.Table:
        assert self.top_k
        transactions, templates = search.transactions, search.templates
        confidence, lift = search.min_confidence, search.min_lift
        baskets, dictionary, decoder = transactions.local_baskets, transactions.dictionary, transactions.decoder
        space = search.build_space(prunes_baskets=self.prunes_input, prunes_items=self.prunes_input)
        singletons = ItemLists(np.arange(len(dictionary) + 1), np.arange(len(dictionary), dtype=np.int32))
        # A rule's lift is at most the basket count divided by its consequent's count.
        max_consequent_count = baskets.basket_count // lift if lift > 1 else baskets.basket_count
        is_consequent = match_lists(singletons, templates.sides[1], search.thread_pool)
        is_consequent = is_consequent & (baskets.item_counts <= max_consequent_count) & (confidence <= 1)
        allowed_items = dictionary.add_ancestors(templates.allowed_antecedent), is_consequent
        union = templates.itemset._replace(max_length=max_length)
        constraints = search.min_count, confidence, lift, templates.sides[0], union, *allowed_items
        query = RuleQuery(self.top_k.count, *constraints, space.baskets.item_counts, visit_limit)

        def find_top_rows(count: int) -> pa.Table:
            rules = find_top_rules(space._replace(baskets=baskets), query._replace(k=count), search.thread_pool)
            order, right = rules.order, rules.right[rules.order]
            counts = np.column_stack([rules.left_counts[order], baskets.item_counts[right], rules.counts[order]])
            measures = result.RuleCounts(counts.astype(np.int32), baskets.basket_count).to_columns()
            antecedent, consequent = decoder.decode_lists(rules.left, order), decoder.decode_lists(singletons, right)
            return search.add_columns(pa.table({"antecedent": antecedent, "consequent": consequent, **measures}))

        return search.find_top_matching(self.top_k.count, find_top_rows)


class SearchItemsetsByUtility(_BasketOperator):
    """Finds the itemsets that reach the minimum utility, or the top ones by utility."""

    def execute(self, context: Context) -> ResultTable:
        search = self._start_search(context, is_rule=False)
        table = ResultTable(find_utility_patterns(search), formats=result.SUPPORT_FORMATS)
        return _abbreviate_patterns(self._finish_result(table, search), search)


class SearchRulesByUtility(_RuleOperator):
    """Finds the high-utility itemsets, and derives their rules with a one-item consequent."""

    def execute(self, context: Context) -> ResultTable:
        search = self._start_search(context, is_rule=True)
        return _abbreviate_patterns(self._build_result(search, find_utility_patterns(search), {}), search)


def _abbreviate_patterns(table: ResultTable, search: BasketSearch) -> ResultTable:
    if search.spec.group_by or search.spec.display or not has_many_shared_items(table):
        return table
    search.context.add_note("`display as table` lists the shared items")
    return replace(table, display=SHARED_ITEMS_VIEW, view_names=(*table.view_names, SHARED_ITEMS_VIEW))


def plan_itemsets(node: MineItemsets, backend: Backend, context: Context) -> Operator[ResultTable]:
    has_direct_search = node.family != "frequent" or node.raises_support
    builds_lattice = node.is_exhaustive or node.has_level_supports or not has_direct_search
    arguments, pushdown = (_plan_baskets(node, backend, context), node.spec, node.layout), node.get_pushdown_fields()
    search: _BasketOperator
    if node.utility:
        search = SearchItemsetsByUtility(*arguments, **pushdown)
    else:
        search = SearchItemsets(*arguments, node.family, builds_lattice, **pushdown)
    return SearchItemsetsByGroup(search, node.spec, bool(node.utility)) if node.groups else search


def plan_rules(node: MineRules, backend: Backend, context: Context) -> Operator[ResultTable]:
    operator: type[_RuleOperator] = SearchStrongRules if has_support(node.spec) else SearchRulesByLeverage
    operator = SearchRulesByUtility if node.utility else operator
    search = operator(_plan_baskets(node, backend, context), node.spec, node.layout, **node.get_pushdown_fields())
    return SearchRulesByGroup(search, node.spec, bool(node.utility)) if node.groups else search


def _plan_baskets(node: PatternSearch, backend: Backend, context: Context) -> Operator[Transactions]:
    if node.groups and not node.spec.analyze:
        return GroupBaskets(plan_item_pairs(node.spec, node.layout, context))
    if needs_data_scan(node.layout, node.spec):
        return DeriveBaskets(node, node.layout, backend)
    return _plan_grouping(node, backend, context)


def _plan_grouping(node: PatternSearch, backend: Backend, context: Context) -> Operator[Transactions]:
    spec, columns, reason = node.spec, build_item_columns(node.layout, node.spec, context), ""
    bind_metarule(spec, columns, context)  # Reports an unknown name before the baskets are read.
    validate_support_levels(spec, columns)
    if spec.analyze:
        if len(columns) > 1:
            raise build_layout_error(spec)
        pairs = plan_item_encoding(spec, node.layout, columns, context, spec.analyze[0].sql)
        return GroupBaskets(pairs, "the search needs `analyze`" if backend is Backend.SPARK else "", spec.analyze[0])
    if backend is Backend.SPARK:
        try:
            return distributed_search.plan_sharding(spec, node.layout, columns, context)
        except distributed_search.ShardingUnsupportedError as error:
            reason = str(error)
    return GroupBaskets(plan_item_encoding(spec, node.layout, columns, context), reason)


def _build_itemset_rows(search: BasketSearch, itemsets: RankedItemsets, selected: Int32s) -> pa.Table:
    def build_columns(rows: slice) -> dict[str, pa.Array]:
        supports = result.build_support_columns(gather_values(itemsets.counts, selected[rows]), search.basket_count)
        return {"items": search.transactions.decoder.decode_lists(itemsets.lists, selected[rows]), **supports}

    return search.add_columns(result.build_batched_table(len(selected), build_columns, search.thread_pool))
