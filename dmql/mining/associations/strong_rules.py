"""Derives the strong rules from the lattice of frequent itemsets, in batches if only some of them are retained."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Flags, Floats, Int32s, Int64s
from dmql.common.arrays import to_arrow
from dmql.common.memory_pool import allocate_array
from dmql.common.text import format_count
from dmql.context import Context
from dmql.kernels.itemsets.lattice import Lattice
from dmql.kernels.itemsets.redundancy import find_generators, flag_nonredundant
from dmql.kernels.itemsets.rule_generation import LatticeRules, RuleThresholds, SubsetIndex, find_rules, find_subsets
from dmql.kernels.itemsets.rule_measures import compute_lifts, compute_log_factorials, compute_p_values
from dmql.kernels.itemsets.search_scheduler import PatternLimitError
from dmql.kernels.radix_sort import argsort_descending
from dmql.logical.patterns import TopK
from dmql.logical.spec import Ordering
from dmql.mining.associations.frequent_itemsets import BasketSearch, FrequentItemsets, find_frequent_itemsets
from dmql.mining.associations.result import RuleCounts, build_batched_table
from dmql.mining.associations.thresholds import MAX_LENGTH, NONREDUNDANT, SIGNIFICANCE, translate_limit_error
from dmql.physical.result_operators import select_row_indices

type RuleFilter = Callable[[LatticeRules], Flags | Int64s]

PATTERNS_PER_BATCH = 1 << 20
_INITIAL_BATCH_SIZE = 8_192
_RULES_PER_JOB = 65_536
# A p-value equal to the limit passes despite rounding error.
_TOLERANCE_FACTOR = 1 + 1e-9
_INITIAL_ITEM_COUNT, _SPARSE_ITEMSETS_PER_ITEM = 12, 10
_FEWER_RULES_HINT = (
    "use a higher `support` or `confidence`, `top N`, a `max_length`, `nonredundant` rules, or `closed` itemsets"
)


class StrongRules:
    """The rules of `frequent` that pass the thresholds, the filters and the pushed-down `top`."""

    def __init__(self, frequent: FrequentItemsets) -> None:
        search, lattice = frequent.search, frequent.lattice
        self.frequent, self.search, self.lattice = frequent, search, lattice
        self.subsets = find_subsets(lattice, search.thread_pool)
        self.thresholds = self._build_thresholds()
        self.filters = self._build_filters()
        itemsets, top_k = frequent.select_nodes(), search.pushdown.top_k
        with translate_limit_error("rules", search.spec, search.context, _FEWER_RULES_HINT):
            if self.filters or top_k:
                top, ranking = (top_k.count, top_k.key) if top_k else (0, None)
                filters = list(self.filters.values())
                selector = _RuleSelector(lattice, self.subsets, filters, top, ranking, self._build_rows, search.context)
                self.rules = selector.select_rules(itemsets, self._restrict_to_generators())
            else:
                self.rules = find_rules(lattice, self.subsets, itemsets, self.thresholds, search.thread_pool)

    def build_rows_by_lift(self) -> pa.Table:
        lifts = allocate_array(len(self.rules), np.float64)

        def compute_range(start: int, stop: int) -> None:
            compute_lifts(self.rules.nodes[start:stop], self.lattice.counts, lifts[start:stop])

        self.search.thread_pool.map_ranges(compute_range, len(lifts), _RULES_PER_JOB)
        return self._build_rows(self.rules, argsort_descending(lifts, self.search.thread_pool))

    def _build_thresholds(self) -> RuleThresholds:
        search, (left, right) = self.search, self.search.templates.sides
        thresholds = RuleThresholds(search.min_confidence, search.min_lift, right.max_length, search.result_limit)
        if len(left.min_counts) or left.min_length > 1 or left.max_length < self.lattice.max_length:
            thresholds = thresholds._replace(may_be_left=self.frequent.match_template(left))
        if len(right.min_counts) or right.min_length > 1 or right.max_length < 1:
            thresholds = thresholds._replace(may_be_right=self.frequent.match_template(right))
        return thresholds

    def _restrict_to_generators(self) -> RuleThresholds:
        """Return thresholds under which, for `nonredundant`, only a generator may be an antecedent."""
        options, allowed = self.search.spec.options, self.thresholds.may_be_left
        if not options[NONREDUNDANT] or options.levels:
            return self.thresholds
        generators = find_generators(self.lattice, self.subsets)
        return self.thresholds._replace(may_be_left=generators & allowed if len(allowed) else generators)

    def _build_filters(self) -> dict[str, RuleFilter]:
        """Return the filters by the name of their clause or option."""
        search, filters = self.search, dict[str, RuleFilter]()
        if search.spec.options[NONREDUNDANT]:
            ancestors, is_frequent = search.transactions.dictionary.ancestors, self.frequent.is_frequent
            arguments = self.lattice, self.subsets, ancestors, is_frequent, search.thread_pool
            filters["nonredundant"] = partial(flag_nonredundant, *arguments)
        if (alpha := search.spec.options[SIGNIFICANCE]) is not None:
            filters["significance"] = partial(self._test_significance, self._compute_max_p_value(alpha))
        if predicate := search.pushdown.predicate:
            filters["such that"] = lambda rules: select_row_indices(self._build_rows(rules), search.context, predicate)
        return filters

    @cached_property
    def _log_factorials(self) -> Floats:
        return compute_log_factorials(self.search.basket_count)

    def _compute_max_p_value(self, alpha: Fraction) -> float:
        """Apply the Bonferroni correction, counting one test for each split of a frequent itemset into two sides."""
        levels, is_frequent = enumerate(self.lattice.iter_levels(), 1), self.frequent.is_frequent
        test_count = sum((2**length - 2) * int(np.count_nonzero(is_frequent[nodes])) for length, nodes in levels)
        limit, tests = float(alpha / max(1, test_count)), format_count(test_count, "frequent rule")
        self.search.context.add_note(f"significance: the Bonferroni correction for {tests} requires p ≤ {limit:.3g}")
        return limit * _TOLERANCE_FACTOR

    def _test_significance(self, limit: float, rules: LatticeRules) -> Flags:
        factorials = self._log_factorials

        def test_range(start: int, stop: int) -> Flags:
            counts = RuleCounts.from_rules(rules.take_rows(slice(start, stop)), self.lattice)
            return (compute_p_values(counts.counts, factorials, limit) <= limit) & (limit > 0)

        return np.concatenate(self.search.thread_pool.map_ranges(test_range, len(rules), _RULES_PER_JOB))

    def _build_rows(self, rules: LatticeRules, order: Int32s | None = None) -> pa.Table:
        decoder, lists = self.search.transactions.decoder, self.frequent.lists
        factorials = self._log_factorials if "significance" in self.filters else None

        def build_columns(rows: slice) -> dict[str, pa.Array]:
            batch = rules.take_rows(rows if order is None else order[rows])
            counts = RuleCounts.from_rules(batch, self.lattice)
            antecedent, consequent = (decoder.decode_lists(lists, side) for side in batch.sides)
            columns = {"antecedent": antecedent, "consequent": consequent, **counts.to_columns()}
            if factorials is not None:
                columns["p_value"] = to_arrow(compute_p_values(counts.counts, factorials))
            return columns

        return self.search.add_columns(build_batched_table(len(rules), build_columns, self.search.thread_pool))


def find_strong_rules(search: BasketSearch, min_count: int) -> StrongRules:
    max_length, prunes = search.spec.options[MAX_LENGTH], search.pushdown.prunes_input
    return StrongRules(find_frequent_itemsets(search, min_count, max_length, prunes=prunes))


def find_top_k_strong_rules(search: BasketSearch, top_k: TopK) -> StrongRules:
    """Start from a high minimum count and lower it until no rarer rule could be among the top rules."""
    total, min_count = search.basket_count, search.min_count
    top_counts = np.sort(search.transactions.baskets.item_counts)[-_INITIAL_ITEM_COUNT:]
    count = int(max(top_counts.min(initial=total), top_counts.max(initial=0) // _INITIAL_ITEM_COUNT))
    while True:
        strong, cutoff = find_strong_rules(search, max(count, min_count)), min_count
        if count > min_count and len(strong.rules) == top_k.count:
            # No rule's leverage exceeds its support.
            measure = "leverage" if top_k.key == "leverage" else "support"
            worst = RuleCounts.from_rules(strong.rules, strong.lattice)[measure].min()
            cutoff = int(worst * total * _TOLERANCE_FACTOR)
        if cutoff >= count:
            return strong
        # In dense data, the number of itemsets grows quickly as the minimum count falls.
        is_sparse = len(strong.lattice.counts) - 1 <= _SPARSE_ITEMSETS_PER_ITEM * len(strong.lattice.codes)
        count = max(cutoff, count // 3 if is_sparse else count * 4 // 5)


@dataclass(frozen=True)
class _RuleSelector:
    """Generates rules in batches, so that only those that pass `filters` and are among the `top` use memory."""

    lattice: Lattice
    subsets: SubsetIndex
    filters: Sequence[RuleFilter]
    top: int
    ranking: str | Ordering | None
    build_rows: Callable[[LatticeRules], pa.Table]
    context: Context

    def select_rules(self, itemsets: Int32s, thresholds: RuleThresholds) -> LatticeRules:
        """Return the strong rules that pass `filters`, or the top ones by `ranking`, in the order of `find_rules`."""
        if self.ranking in ("lift", "confidence") and len(itemsets) > 4 * _INITIAL_BATCH_SIZE:
            # The rarest itemsets tend to have the best rules, so searching them first prunes most of the others.
            best = self.select_rules(itemsets[-_INITIAL_BATCH_SIZE:], thresholds)
            itemsets, thresholds = self._raise_thresholds(itemsets, thresholds, best)
        retained: list[LatticeRules] = []
        thread_pool, batch_size, total = self.context.thread_pool, _INITIAL_BATCH_SIZE, len(itemsets)
        with thread_pool.track_progress("filtering rules", total) as progress:
            while len(itemsets):
                limits = thresholds._replace(max_patterns=PATTERNS_PER_BATCH if batch_size > 1 else 2**62)
                try:
                    rules = find_rules(self.lattice, self.subsets, itemsets[:batch_size], limits, thread_pool)
                except PatternLimitError:
                    batch_size = max(1, min(batch_size, len(itemsets)) // 4)
                    continue
                itemsets = itemsets[batch_size:]
                batch_size *= 2 if len(rules) < PATTERNS_PER_BATCH // 8 else 1
                retained = self._merge_batch(retained, rules)
                if sum(len(batch) for batch in retained) > thresholds.max_patterns:
                    raise PatternLimitError
                if self.ranking and retained:
                    itemsets, thresholds = self._raise_thresholds(itemsets, thresholds, retained[0])
                progress[0] = total - len(itemsets)
        return LatticeRules.from_parts(retained)

    def _merge_batch(self, retained: list[LatticeRules], rules: LatticeRules) -> list[LatticeRules]:
        if self.ranking and retained and (worst := self._find_cutoff_rule(retained[0])):
            (values, lifts), (cutoff, cutoff_lift) = self._compute_sort_keys(rules), self._compute_sort_keys(worst)
            rules = rules.take_rows((values > cutoff) | ((values == cutoff) & (lifts > cutoff_lift)))
        for rule_filter in self.filters:
            rules = rules.take_rows(rule_filter(rules)) if len(rules) else rules
        if not len(rules):
            return retained
        return [self._select_top(LatticeRules.from_parts([*retained, rules]))] if self.ranking else [*retained, rules]

    def _select_top(self, rules: LatticeRules) -> LatticeRules:
        if len(rules) <= self.top:
            return rules
        if isinstance(self.ranking, Ordering):
            order = argsort_descending(RuleCounts.from_rules(rules, self.lattice)["lift"])
            rows = self.build_rows(rules.take_rows(order))
            return rules.take_rows(np.sort(order[select_row_indices(rows, self.context, None, self.ranking, self.top)]))
        values, lifts = self._compute_sort_keys(rules)
        candidates = np.flatnonzero(values >= np.partition(values, -self.top)[-self.top])
        return rules.take_rows(np.sort(candidates[np.lexsort((-lifts[candidates], -values[candidates]))[: self.top]]))

    def _compute_sort_keys(self, rules: LatticeRules) -> tuple[Floats, Floats]:
        """Return the ranking measure, with NULL as negative infinity, and the lift, which breaks ties."""
        counts = RuleCounts.from_rules(rules, self.lattice)
        values, lifts = counts[str(self.ranking)], counts["lift"]
        return np.where(np.isnan(values), -np.inf, values), lifts

    def _find_cutoff_rule(self, best: LatticeRules) -> LatticeRules | None:
        """Return the rule that a new rule must outrank, or None until `best` has `top` rules."""
        if isinstance(self.ranking, Ordering) or len(best) < self.top:
            return None
        return best.take_rows(np.lexsort(self._compute_sort_keys(best)[::-1])[:1])

    def _raise_thresholds(
        self, itemsets: Int32s, thresholds: RuleThresholds, best: LatticeRules
    ) -> tuple[Int32s, RuleThresholds]:
        """Return the itemsets and thresholds that can still produce one of the top rules."""
        if not (worst := self._find_cutoff_rule(best)):
            return itemsets, thresholds
        left, right, both, total = (int(self.lattice.counts[node]) for node in (*worst.nodes[0], 0))
        counts = self.lattice.counts.take(itemsets).astype(np.int64)
        if self.ranking in ("count", "support"):
            return itemsets[counts >= both], thresholds
        if self.ranking == "leverage":
            return itemsets[counts * (total - counts) >= both * total - left * right], thresholds
        if self.ranking == "confidence":
            thresholds = thresholds._replace(confidence=max(thresholds.confidence, Fraction(both, left)))
        if self.ranking == "lift" or (self.ranking == "confidence" and both == left):
            # A rule's lift is at most the basket count divided by the rule's count.
            lift = max(thresholds.lift, Fraction(both * total, left * right))
            return itemsets[counts <= left * right // both], thresholds._replace(lift=lift)
        return itemsets, thresholds
