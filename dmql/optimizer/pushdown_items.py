"""Pushes constraints on the items and the length of a pattern into its search."""

from dataclasses import replace

from dmql.logical.patterns import NO_LIMIT, ItemBounds, MineItemsets, MineRules, PatternSearch
from dmql.logical.plan import Filter
from dmql.logical.relations import LogicalPlan
from dmql.logical.spec import Predicate
from dmql.optimizer.predicate_bounds import iter_bounds


def push_item_constraints(plan: LogicalPlan) -> LogicalPlan:
    """Let the search test conjuncts such as `'milk' in antecedent` and `len(items) <= 3`, before it builds rows."""
    match plan:
        case Filter(PatternSearch(groups=()) as search, predicate):
            if (item_bounds := derive_item_bounds(search, predicate)) != search.item_bounds:
                return replace(plan, input=replace(search, item_bounds=item_bounds))
    return plan


def prune_search_input(plan: LogicalPlan) -> LogicalPlan:
    """Skip the baskets, items and lengths that cannot yield a pattern that satisfies the item constraints."""
    match plan:
        case MineItemsets() | MineRules() if not (plan.is_exhaustive or plan.prunes_input):
            bounds = [plan.item_bounds.get(column, ItemBounds()) for column in plan.ITEM_COLUMNS]
            # Testing for closed and maximal itemsets needs their longer supersets.
            has_max_length = plan.family == "frequent" and all(side.max_length < NO_LIMIT for side in bounds)
            if plan.matching or has_max_length or any(side.contains for side in bounds):
                return replace(plan, prunes_input=True)
    return plan


def derive_item_bounds(search: PatternSearch, predicate: Predicate) -> dict[str, ItemBounds]:
    """Return the item bounds of `search`, tightened by those that `predicate` implies."""
    item_bounds = dict(search.item_bounds)
    for bound in iter_bounds(predicate, search.parameters):
        if bound and isinstance(bound.value, ItemBounds) and bound.column in search.ITEM_COLUMNS:
            item_bounds[bound.column] = item_bounds.get(bound.column, ItemBounds()) & bound.value
    return {column: bounds for column, bounds in item_bounds.items() if bounds != ItemBounds()}
