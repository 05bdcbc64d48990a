"""Applies the optimizer rules in order. DuckDB optimizes the relational part, so there is no cost model."""

from collections.abc import Callable
from dataclasses import replace

from dmql.logical.plan import Filter, Limit, Sort
from dmql.logical.relations import LogicalPlan
from dmql.optimizer.pushdown_items import prune_search_input, push_item_constraints
from dmql.optimizer.pushdown_measures import push_measure_bounds
from dmql.optimizer.pushdown_predicates import push_predicate_into_batches
from dmql.optimizer.pushdown_top_k import push_top_k_into_batches, push_top_k_into_min_support

type OptimizerRule = Callable[[LogicalPlan], LogicalPlan]
"""Returns an equivalent of a node, or the same object if the rule does not apply to it."""

RULES: tuple[OptimizerRule, ...] = (
    push_measure_bounds,
    push_item_constraints,
    prune_search_input,  # Uses the item constraints.
    push_predicate_into_batches,  # Applies only if the bounds leave a conjunct over.
    push_top_k_into_min_support,
    push_top_k_into_batches,  # Takes each `top` that cannot raise the minimum support.
)


def optimize_plan(plan: LogicalPlan) -> tuple[LogicalPlan, list[str]]:
    """Return the optimized plan and the names of the rules that changed it."""
    fired = []
    for rule in RULES:
        if (rewritten := _apply_bottom_up(rule, plan)) is not plan:
            fired.append(rule.__name__)
        plan = rewritten
    return plan, fired


def _apply_bottom_up(rule: OptimizerRule, plan: LogicalPlan) -> LogicalPlan:
    if isinstance(plan, Filter | Sort | Limit) and (child := _apply_bottom_up(rule, plan.input)) is not plan.input:
        plan = replace(plan, input=child)
    return rule(plan)
