"""Maps an optimized logical plan to a tree of physical operators."""

from collections.abc import Callable
from typing import Any

from dmql.common.result_table import ResultTable
from dmql.context import Context
from dmql.logical.plan import Filter, Limit, Sort, SourceNode
from dmql.logical.relations import LogicalPlan
from dmql.physical.backend_selection import Backend, select_backend
from dmql.physical.operators import Operator
from dmql.physical.result_operators import FilterRows, LimitRows, SortRows

type NodePlanner[N] = Callable[[N, Backend, Context], Operator[ResultTable]]
"""Builds the operators of one source node. It may read bounded statistics; all other work is for the operators."""


def build_physical_plan(
    plan: LogicalPlan, plan_source: NodePlanner[Any], context: Context
) -> tuple[Operator[ResultTable], Backend]:
    """Return the root operator and the backend. `plan_source` plans the source node, which is specific to a task."""
    source = plan
    while not isinstance(source, SourceNode):
        assert isinstance(source, Filter | Sort | Limit)
        source = source.input
    backend = select_backend(source.input, context)

    def build_operator(node: LogicalPlan) -> Operator[ResultTable]:
        match node:
            case Limit(Sort(child, ordering), count):
                return SortRows(build_operator(child), ordering, count)
            case Limit(child, count):
                return LimitRows(build_operator(child), count)
            case Sort(child, ordering):
                return SortRows(build_operator(child), ordering)
            case Filter(child, predicate):
                return FilterRows(build_operator(child), predicate)
        return plan_source(node, backend, context)

    return build_operator(plan), backend
