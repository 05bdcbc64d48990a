"""Brute-force itemsets and rules, from every subset and in exact fractions."""

from collections import Counter
from fractions import Fraction
from itertools import combinations, permutations
from math import comb


def iter_subsets(items, max_length=None):
    items = sorted(items)
    return (subset for length in range(1, (max_length or len(items)) + 1) for subset in combinations(items, length))


def find_frequent_itemsets(baskets, min_count, max_length=None, ancestors=None):
    """`min_count` is a number or a function of an item. `ancestors` maps each item to a set of its ancestors."""
    ancestors = ancestors or {}
    get_min_count = min_count if callable(min_count) else lambda _: min_count
    baskets = [
        {member for item in basket for member in (item, *ancestors.get(item, ()))} - {None} for basket in baskets
    ]
    counts = Counter(subset for basket in baskets for subset in iter_subsets(basket, max_length))
    return {
        items: count
        for items, count in counts.items()
        if count >= min(map(get_min_count, items))
        and not any(ancestors.get(item, set()) & set(items) for item in items)
    }


def select_closed(itemsets):
    return {
        items: count
        for items, count in itemsets.items()
        if not any(set(items) < set(other) for other, other_count in itemsets.items() if other_count == count)
    }


def select_maximal(itemsets):
    return {items: count for items, count in itemsets.items() if not any(set(items) < set(other) for other in itemsets)}


def find_strong_rules(baskets, min_count, confidence, lift=0, max_length=None, max_consequent=None, ancestors=None):
    """Return each rule's measures, keyed by (antecedent, consequent)."""
    counts, total, rules = find_frequent_itemsets(baskets, 1, max_length, ancestors), len(baskets), {}
    for items, count in find_frequent_itemsets(baskets, min_count, max_length, ancestors).items():
        for right in iter_subsets(items, max_consequent):
            if left := tuple(item for item in items if item not in right):
                measures = _compute_measures(count, counts[left], counts[right], total)
                if measures["confidence"] >= confidence and measures["lift"] >= lift:
                    rules[left, right] = measures
    return rules


def select_nonredundant(rules, ancestors=None):
    def is_redundant(left, right):
        covered = {member for item in left for member in (item, *(ancestors or {}).get(item, ()))}
        general = (rules.get((other, right)) for other in iter_subsets(covered) if other != left)
        return any(rule and rule["confidence"] >= rules[left, right]["confidence"] for rule in general)

    return {sides: measures for sides, measures in rules.items() if not is_redundant(*sides)}


def compute_fisher_p_value(measures, total):
    """Return the probability of at least this joint count, given the count of each side."""
    both = measures["count"]
    left, right = int(both / measures["confidence"]), int(total * measures["confidence"] / measures["lift"])
    outcome_count = sum(
        comb(right, joint) * comb(total - right, left - joint) for joint in range(both, min(left, right) + 1)
    )
    return Fraction(outcome_count, comb(total, left))


def matches_terms(items, terms, is_open):
    """Return whether each term, a set of items, can be assigned a distinct item."""
    can_assign = any(
        all(map(set.__contains__, terms, subset, strict=True)) for subset in permutations(items, len(terms))
    )
    return can_assign and (is_open or len(items) == len(terms))


def _compute_measures(count, left_count, right_count, total):
    support, left, right = Fraction(count, total), Fraction(left_count, total), Fraction(right_count, total)
    confidence = support / left
    return {
        "count": count,
        "support": support,
        "confidence": confidence,
        "lift": confidence / right,
        "leverage": support - left * right,
        "conviction": None if right == 1 else float("inf") if confidence == 1 else (1 - right) / (1 - confidence),
    }
