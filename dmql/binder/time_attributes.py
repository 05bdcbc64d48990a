"""Converts times of day and durations to numbers, which every task can order, bin and average."""

from dataclasses import replace

from dmql.backend.columns import ColumnType
from dmql.catalog.hierarchies import Hierarchy
from dmql.common.sql import sql
from dmql.context import Context
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.task import Task

_TIME_TYPES = ("TIME", "TIME_NS", "TIME WITH TIME ZONE", "INTERVAL")


def convert_times_to_hours(spec: MiningSpec, task: Task, context: Context) -> MiningSpec:
    """Return `spec` with its TIME and INTERVAL attributes in hours, except keys and those that have a hierarchy."""
    # A description's measure is only displayed, so it keeps its type.
    analyzed = () if task.has_measure_list and task.navigator else spec.analyze
    listed = spec.attributes if "in relevance to" in task.clauses else ()
    if "of" in task.clauses and not spec.clauses.keys() & {"per row", "in relevance to", "generalize"}:
        listed = ()  # The layout is not inferred yet, and any column may be its item or its time.
    if not (times := [attribute for attribute in (*listed, *analyzed) if attribute.type.name in _TIME_TYPES]):
        return spec
    keys = (*spec.group_by, *spec.per, spec.by, spec.item, spec.label, spec.over)
    unchanged = {attribute.key for attribute in keys if attribute}
    unchanged |= {hierarchy.attribute.lower() for hierarchy in context.catalog.list_definitions(Hierarchy)}
    if names := {attribute.key: attribute.name for attribute in times if attribute.key not in unchanged}:
        context.add_note(f"times of day and durations are in hours: {', '.join(names.values())}")

    def convert_attribute(attribute: Attribute) -> Attribute:
        if attribute.key not in names or attribute.type.name not in _TIME_TYPES:
            return attribute
        return replace(attribute, sql=sql("epoch($time) / 3600", time=attribute.sql), type=ColumnType("DOUBLE"))

    generalize = {
        key: replace(item, attribute=convert_attribute(item.attribute)) for key, item in spec.generalize.items()
    }
    return replace(
        spec,
        attributes=tuple(map(convert_attribute, spec.attributes)),
        analyze=tuple(map(convert_attribute, analyzed)) or spec.analyze,
        generalize=generalize,
    )
