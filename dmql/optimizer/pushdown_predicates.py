"""Pushes the conditions that no bound captures into a rule search."""

from dataclasses import replace

from dmql.logical.patterns import MineRules
from dmql.logical.plan import Filter
from dmql.logical.relations import LogicalPlan
from dmql.optimizer.predicate_bounds import iter_bounds


def push_predicate_into_batches(plan: LogicalPlan) -> LogicalPlan:
    """Filter each batch of rules, so that rejected rules use no memory and do not count towards `max_patterns`."""
    match plan:
        case Filter(MineRules(predicate=None, groups=()) as search, predicate):
            bounded_columns = {*search.min_measures, *search.item_bounds}
            bounds = iter_bounds(predicate, search.parameters)
            if not all(bound and bound.is_complete and bound.column in bounded_columns for bound in bounds):
                return replace(plan, input=replace(search, predicate=predicate))
    return plan
