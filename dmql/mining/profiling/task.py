"""Declares `mine profile`, which `profile` abbreviates."""

from dmql.common.sql import sql
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import select_scalar_attributes
from dmql.mining.correlations.task import MAX_ATTRIBUTES
from dmql.mining.profiling.operators import MineProfile, RunChecks
from dmql.mining.profiling.result import PROFILE_CHARTS, PROFILE_VIEWS
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Query
from dmql.task import Task


def bind_profile(spec: MiningSpec, context: Context) -> MineProfile:
    attributes, hint = tuple(select_scalar_attributes(spec, context)), "list some with `in relevance to`"
    if not attributes:
        raise Error("no attribute remains to profile", spec.span, hint)
    if len(attributes) > MAX_ATTRIBUTES:
        raise Error(f"{len(attributes):,} attributes exceed the limit of {MAX_ATTRIBUTES:,}", spec.span, hint)
    return MineProfile(spec.rows, spec, attributes)


def plan_profile(node: MineProfile, backend: Backend, context: Context) -> RunChecks:
    return RunChecks(node, Query(node.input.build_select(sql("count(*)"))), backend)


PROFILE_TASK = Task(
    "profile",
    summary="data quality findings: duplicates, missing values, placeholders, keys and more",
    example="mine profile from sales",
    extra_examples=("mine profile from loans display as histogram",),
    measures=("count",),
    bind=bind_profile,
    plan=plan_profile,
    clauses=frozenset({"in relevance to"}),
    views=PROFILE_VIEWS,
    charts=PROFILE_CHARTS,
)
