"""Pushes lower bounds on interestingness measures into a pattern search."""

from dataclasses import replace
from fractions import Fraction

from dmql.logical.patterns import MineItemsets, MineRules, PatternSearch
from dmql.logical.plan import Filter
from dmql.logical.relations import LogicalPlan
from dmql.optimizer.predicate_bounds import iter_bounds


def push_measure_bounds(plan: LogicalPlan) -> LogicalPlan:
    """Turn conjuncts such as `count > 40` and `lift >= 2` into thresholds of the search."""
    match plan:
        case Filter(PatternSearch(groups=()) as search, predicate):
            minimums = dict(search.min_measures)
            for bound in iter_bounds(predicate, search.parameters):
                if bound and isinstance(bound.value, Fraction) and bound.column in _list_pushable_measures(search):
                    minimums[bound.column] = max(bound.value, minimums.get(bound.column, bound.value))
            if minimums != search.min_measures:
                return replace(plan, input=replace(search, min_measures=minimums))
    return plan


def _list_pushable_measures(search: PatternSearch) -> tuple[str, ...]:
    match search:
        case PatternSearch(utility=name) if name:
            return (name, "count", "support", *(("confidence", "lift") if isinstance(search, MineRules) else ()))
        case MineRules(is_exhaustive=True):  # These two prune rules, and no itemset.
            return ("confidence", "lift")
        case MineRules():
            return ("confidence", "lift", "count", "support", "leverage")
        # A higher minimum support would change which itemsets are maximal.
        case MineItemsets(family="frequent" | "closed", is_exhaustive=False):
            return ("count", "support")
    return ()
