"""Explains an empty result by reporting the best values that the data reaches."""

import math
from fractions import Fraction

import numpy as np

from dmql.common.array_types import Int32s
from dmql.kernels.itemsets.closed_maximal_search import ItemsetFamily, find_most_frequent
from dmql.kernels.itemsets.item_lists import ItemLists
from dmql.kernels.itemsets.rule_generation import LatticeRules, RuleThresholds, find_rules
from dmql.kernels.itemsets.search_scheduler import ItemsetLimits
from dmql.mining.associations.frequent_itemsets import BasketSearch
from dmql.mining.associations.result import RuleCounts
from dmql.mining.associations.strong_rules import StrongRules
from dmql.mining.associations.thresholds import MAX_LENGTH, compute_search_limit, format_percent_floor, format_support

_ITEMSETS_PER_BATCH = 65_536
_NO_ITEMS = "there are no items to mine"
# Searching for the most frequent longer itemset could take more time than the statement itself.
_MAX_EXAMPLE_LENGTH = 3


def explain_no_itemsets(search: BasketSearch) -> str:
    item_counts, total = search.transactions.baskets.item_counts, search.basket_count
    if not item_counts.any():
        return _NO_ITEMS
    if search.templates.itemset.min_length > _MAX_EXAMPLE_LENGTH:
        return "no itemset of that length reaches the minimum support; lower `support`"
    if not search.transactions.is_local:
        support = format_support(int(item_counts.max()), total)
        return f"no itemset at this minimum support; the most frequent item is in {support}"
    if not (example := _find_top_itemset(search)):
        return f"no basket has an itemset that satisfies {_format_clauses(search)}"
    items, count = example
    if count >= max(*search.supports.compute_min_counts(total), search.min_count):
        return f"some frequent itemsets satisfy {_format_clauses(search)}, but none of them is closed or maximal"
    kind = "matching itemset" if search.templates.has_required_items or len(items) > 1 else "item"
    support = format_support(count, total)
    return f"no {kind} reaches the minimum support: the most frequent, {', '.join(items)}, is in {support}"


def explain_no_top_k(search: BasketSearch) -> str:
    is_constrained = search.templates.has_required_items or search.spec.result_clauses.such_that
    qualifier = f" that satisfies {_format_clauses(search)}" if is_constrained else ""
    ratios = ", at this minimum confidence and lift" if search.min_confidence or search.min_lift else ""
    return _explain_no_pairs(search) or f"no rules: no rule{qualifier} has a positive leverage{ratios}"


def explain_no_rules(strong: StrongRules) -> str:
    search, lattice, (left, right) = strong.search, strong.lattice, strong.search.templates.sides
    if reason := _explain_no_pairs(search):
        return reason
    itemsets, unlimited = strong.frequent.select_nodes(), strong.thresholds._replace(max_patterns=2**62)
    if strong.filters and _find_best_rule(strong, itemsets, unlimited, None):
        names = " and ".join(f"`{name}`" for name in strong.filters)
        return f"no rules: there are strong rules, but none passes {names}"
    without_lift = unlimited._replace(lift=Fraction(0))
    if unlimited.lift and (best := _find_best_rule(strong, itemsets, without_lift, "lift")):
        lift, rule = math.floor(RuleCounts.from_rules(best, lattice)["lift"][0] * 100) / 100, _format_rule(best, strong)
        return f"no rules: at this support and confidence the highest lift is {lift:.2f}, for {rule}"
    # Moving more items to the consequent never raises confidence.
    max_consequent = min(unlimited.max_consequent, max(right.min_length, lattice.max_length - left.max_length))
    loosest = without_lift._replace(confidence=Fraction(0), max_consequent=max_consequent)
    if best := _find_best_rule(strong, itemsets, loosest, "confidence"):
        antecedent_count, _, count = lattice.counts[best.nodes[0]].tolist()
        highest = f"{format_percent_floor(Fraction(count, antecedent_count))}, for {_format_rule(best, strong)}"
        return f"no rules: at this support the highest confidence is {highest}; lower `confidence` or `support`"
    if len(itemsets) or search.templates.itemset.min_length > _MAX_EXAMPLE_LENGTH:
        return f"no rules: at this support none satisfies {_format_clauses(search)}"
    if not search.transactions.is_local:
        return "no rules at this support; lower `support`"
    if not (example := _find_top_itemset(search)):
        return f"no rules: no basket has items that satisfy {_format_clauses(search)}"
    items, support = example[0], format_support(example[1], search.basket_count)
    kind = "matching " * search.templates.has_required_items + ("pair" if len(items) == 2 else "itemset")
    return f"no rules: the most frequent {kind}, {' and '.join(items)}, is in {support}; lower `support`"


def _explain_no_pairs(search: BasketSearch) -> str | None:
    if not search.transactions.baskets.item_counts.any():
        return _NO_ITEMS
    if search.spec.options[MAX_LENGTH] < 2:
        return "no rules: a rule has at least two items, and `max_length` is 1"
    if search.transactions.is_local and np.diff(search.transactions.local_baskets.starts).max() < 2:
        return "no rules: no basket has two items; is `of ITEM per BASKET` right?"
    return None


def _format_clauses(search: BasketSearch) -> str:
    names = [name for name in ("matching", "such that", "across levels") if name in search.spec.clauses]
    return " and ".join(f"`{name}`" for name in names) or "`max_length`"


def _find_top_itemset(search: BasketSearch) -> tuple[list[str], int] | None:
    """Return the most frequent itemset that satisfies the constraints, and its count."""
    template, space = search.templates.itemset, search.build_space(prunes_baskets=True, prunes_items=True)
    max_length = min(template.max_length, max(template.min_length, len(template.min_counts)))
    limits = ItemsetLimits(1, max_length, compute_search_limit(search.spec, search.context))
    template = template._replace(max_length=max_length)
    itemsets = find_most_frequent(space, limits, ItemsetFamily.ALL, template, 1, search.thread_pool)
    if not len(itemsets.order):
        return None
    return _decode_item_names(search, itemsets.lists, itemsets.order), int(itemsets.counts[itemsets.order[0]])


def _find_best_rule(
    strong: StrongRules, itemsets: Int32s, thresholds: RuleThresholds, measure: str | None
) -> LatticeRules | None:
    """Return the best rule by `measure`, or any rule if it is None. Batches bound the memory that this needs."""
    best, highest, lattice = None, -1.0, strong.lattice
    batch_size = max(1, _ITEMSETS_PER_BATCH >> min(thresholds.max_consequent, lattice.max_length) // 2)
    for start in range(0, len(itemsets), batch_size):
        batch = itemsets[start : start + batch_size]
        rules = find_rules(lattice, strong.subsets, batch, thresholds, strong.search.thread_pool)
        values = RuleCounts.from_rules(rules, lattice)[measure or "count"]
        if len(values) and values.max() > highest:
            best, highest = rules.take_rows(values.argmax(0, keepdims=True)), values.max()
            if measure is None:
                break
    return best


def _decode_item_names(search: BasketSearch, lists: ItemLists, selected: Int32s) -> list[str]:
    return [str(item) for item in search.transactions.decoder.decode_lists(lists, selected)[0].as_py()]


def _format_rule(rule: LatticeRules, strong: StrongRules) -> str:
    return " => ".join(", ".join(_decode_item_names(strong.search, strong.frequent.lists, side)) for side in rule.sides)
