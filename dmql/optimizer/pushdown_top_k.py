"""Pushes `top N` into a pattern search."""

from dataclasses import replace

from sqlglot import exp

from dmql.logical.patterns import MineItemsets, MineRules, MineSequences, PatternSearch, TopK
from dmql.logical.plan import Filter, Limit, Sort
from dmql.logical.relations import LogicalPlan
from dmql.logical.spec import Ordering

# A rule's leverage never exceeds its support.
_SUPPORT_BOUNDED = ("count", "support", "leverage")


def push_top_k_into_min_support(plan: LogicalPlan) -> LogicalPlan:
    """Pass `top k by count|support|leverage` to the search, so that it can raise its minimum support."""
    match _absorb_limit(plan):
        case MineSequences(family="maximal"):  # Which sequences are maximal depends on the minimum support.
            return plan
        case PatternSearch(top_k=TopK(key=key), is_exhaustive=False, has_level_supports=False) as search:
            if key in _SUPPORT_BOUNDED:
                return _replace_search(plan, replace(search, raises_support=True))
    return plan


def push_top_k_into_batches(plan: LogicalPlan) -> LogicalPlan:
    """Pass `top k` by any sort keys to the search, so that it retains only k patterns between batches."""
    match _absorb_limit(plan):
        case MineItemsets() | MineRules() as search:
            return _replace_search(plan, search)
    return plan


def find_ranking_measure(ordering: Ordering, search: PatternSearch) -> str | None:
    """Return the measure of `search` if `ordering` sorts by it alone, descending with NULL last."""
    match ordering.keys:
        case [exp.Ordered(this=exp.Column(name=name), args=args)] if args.get("desc") and not args.get("nulls_first"):
            return name.lower() if name.lower() in (*search.MEASURES, search.utility) else None
    return None


def _absorb_limit(plan: LogicalPlan) -> PatternSearch | None:
    """Return the search under the Limit `plan` with `top_k` and `predicate` set, or None if it cannot take them."""
    match plan:
        case Limit(Sort(_, ordering)) if any(key.find(exp.Window) for key in ordering.keys):
            return None  # A window function ranks over the complete result.
        case Limit(Sort(child, ordering), count):
            return _absorb_filter(child, count, ordering)
        case Limit(child, count):
            return _absorb_filter(child, count, None)
    return None


def _absorb_filter(plan: LogicalPlan, count: int, ordering: Ordering | None) -> PatternSearch | None:
    predicate = None
    if isinstance(plan, Filter):  # The top k are chosen among the rows that pass.
        predicate, plan = plan.predicate, plan.input
    if not isinstance(plan, PatternSearch) or plan.top_k or plan.groups or plan.utility:
        return None
    key = (find_ranking_measure(ordering, plan) or ordering) if ordering else plan.DEFAULT_MEASURE
    return replace(plan, predicate=predicate, top_k=TopK(count, key))


def _replace_search(plan: LogicalPlan, search: PatternSearch) -> LogicalPlan:
    if isinstance(plan, Filter | Sort | Limit):
        return replace(plan, input=_replace_search(plan.input, search))
    return search
