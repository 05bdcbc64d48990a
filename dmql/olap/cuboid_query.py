"""Builds the query that aggregates a cube's facts into cells.

Facts are grouped by the cheapest keys first, so labels, lookups and joins run per group, not per fact.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

from sqlglot import exp

from dmql.catalog.hierarchies import RuleHierarchy
from dmql.common.sql import Expression, add_group_by, make_and, sql, to_column, to_subquery, with_alias
from dmql.logical.relations import ROWS_ALIAS, Relation, Where
from dmql.olap.dimensions import CubeAxis, Dimension
from dmql.olap.partial_aggregates import MeasurePlan
from dmql.olap.star_schema import BoundCube

KEY_PREFIX = "dmql_key_"

_PERIODS = {"month": "year($date) * 12 + month($date)", "quarter": "year($date) * 4 + quarter($date)"}
_MAX_LATE_JOIN_ROWS = 100_000
"""With larger dimension tables, grouping by their keys costs more than joining them to every fact."""


@dataclass
class _GroupKeys:
    keys: dict[str, Expression] = field(default_factory=dict)
    representatives: dict[str, Expression] = field(default_factory=dict)
    """For these columns, any value in a group determines the same members."""

    def add_key(self, key: Expression) -> Expression:
        self.keys[name := f"dmql_group_{len(self.keys)}"] = key
        return to_column(name)


def build_cuboid_query(
    cube: BoundCube, axes: Sequence[CubeAxis], conditions: Sequence[Expression]
) -> tuple[dict[Expression, str], Expression]:
    """Return each level's column and the query. Additive cells include higher levels and may repeat."""
    measures, star = cube.measures, cube.star
    conditions = [*filter(None, [cube.where]), *conditions]
    late_joins = _select_late_joins(cube, axes, conditions)
    groups = _GroupKeys()
    values: dict[Expression, Expression] = {}
    for axis in axes:
        ancestors = axis.dimension.levels[axis.level_index + 1 :] if measures.is_additive else ()
        required = [*axis.keys, *(key for level in ancestors for key in (level.sort_key, level.sql) if key is not None)]
        if axis.dimension.key in late_joins:
            reference = star.get_foreign_key(axis.dimension.key)
            groups.keys[reference.name] = reference.sql
        is_deferred = axis.dimension.key in late_joins or _add_surrogate_key(axis, groups, measures.is_additive)
        for key in required:
            if key not in values:
                values[key] = key if is_deferred else groups.add_key(key)
    rows: Relation = star.facts if late_joins or _is_fact_only(cube, axes, conditions) else star.rows
    grouped = _build_aggregation(groups, measures, Where(rows, make_and(conditions)) if conditions else rows)
    names = {key: f"{KEY_PREFIX}{index}" for index, key in enumerate(values)}
    selected = [*(with_alias(values[key], name) for key, name in names.items()), *map(to_column, measures.partials)]
    return names, _select_from_subquery(selected, star.join_dimensions(grouped, late_joins) if late_joins else grouped)


def build_base_cuboid_query(cube: BoundCube, dimensions: Sequence[Dimension]) -> Expression:
    """Return a query with one row for each combination of the lowest-level members of `dimensions`."""
    axes = [CubeAxis(dimension, 0) for dimension in dimensions]
    axes += [CubeAxis(owner, index) for owner in dimensions if (index := owner.find_level_index(owner.name))]
    keys = name_axis_columns(axes, cube)
    measures = {measure.name: measure.sql for measure in cube.measures.outputs}
    query = add_group_by(cube.rows.build_select(*_to_aliases(keys | measures)), len(keys))
    # Sort the rows, so that mining results do not depend on thread scheduling.
    query.set("order", exp.Order(expressions=[exp.convert(index + 1) for index in range(len(keys))]))
    return query


def name_axis_columns(axes: Sequence[CubeAxis], cube: BoundCube) -> dict[str, Expression]:
    """Return the unique columns of `axes`. A duplicate name is qualified with its dimension's name."""
    used = {measure.key for measure in cube.measures.outputs}
    names: dict[Expression, str] = {}
    for axis in axes:
        for name, level in axis.columns:
            if level.sql not in names:
                choices = [name, f"{axis.dimension.name}.{name}", *(f"{name}_{n + 1}" for n in range(len(used)))]
                names[level.sql] = next(choice for choice in choices if choice.lower() not in used)
                used.add(names[level.sql].lower())
    return {name: value for value, name in names.items()}


def _add_surrogate_key(axis: CubeAxis, groups: _GroupKeys, is_additive: bool) -> bool:
    """Group by a key that determines the levels of `axis`, if one exists. Only additive cells may be finer."""
    dimension, attribute, level = axis.dimension, axis.dimension.hierarchy.attribute, axis.level
    definition = dimension.hierarchy.definition
    if not isinstance(attribute.sql, exp.Column) or (definition and isinstance(definition.spec, RuleHierarchy)):
        return False
    if dimension.is_calendar and level.name in _PERIODS:
        key = sql(_PERIODS[level.name], date=attribute.sql)
    elif level.labels and not attribute.type.is_text:
        key = level.group_key if is_additive and level.group_key else level.sql
    elif is_additive and definition and dimension.top_index and not dimension.hierarchy.ancestor_columns:
        groups.keys[attribute.sql.name] = attribute.sql
        return True
    else:
        return False
    groups.add_key(key)
    representative = sql("case when $key is not null then min($value) end", key=key, value=attribute.sql)
    groups.representatives[attribute.sql.name] = representative
    return True


def _build_aggregation(groups: _GroupKeys, measures: MeasurePlan, rows: Relation) -> Expression:
    keys = groups.keys
    extras = {name: value for name, value in groups.representatives.items() if name not in keys}
    if (buckets := measures.buckets) is None:
        return add_group_by(rows.build_select(*_to_aliases(keys | extras | measures.partials)), len(keys))
    by_bucket = rows.build_select(*_to_aliases(keys), buckets.key, *_to_aliases(extras | buckets.partials))
    merged = {name: sql("min($value)", value=to_column(name)) for name in extras}
    merged |= dict(zip(measures.partials, buckets.merges, strict=True))
    selected = [*map(to_column, keys), *_to_aliases(merged)]
    return add_group_by(_select_from_subquery(selected, add_group_by(by_bucket, len(keys) + 1)), len(keys))


def _select_late_joins(cube: BoundCube, axes: Sequence[CubeAxis], conditions: Sequence[Expression]) -> list[str]:
    """Return the keys of the dimension tables that can be joined after aggregation."""
    tables = [axis.dimension.key for axis in axes if axis.dimension.is_table]
    cardinality = prod(map(cube.star.get_key_count, tables))
    others = [axis for axis in axes if not axis.dimension.is_table]
    can_defer = cube.measures.is_additive and _is_fact_only(cube, others, conditions)
    return tables if can_defer and cardinality <= _MAX_LATE_JOIN_ROWS else []


def _is_fact_only(cube: BoundCube, axes: Sequence[CubeAxis], conditions: Sequence[Expression]) -> bool:
    joined = {column.key for column in cube.star.rows.attributes} - {fact.key for fact in cube.star.facts.attributes}
    levels = [level.sql for axis in axes for level in axis.dimension.levels]
    trees = (*levels, *conditions, *cube.measures.partials.values()) if joined else ()
    return not any(column.name.lower() in joined for tree in trees for column in tree.find_all(exp.Column))


def _select_from_subquery(expressions: list[Expression], query: Expression) -> Expression:
    return exp.Select(expressions=expressions, from_=exp.From(this=to_subquery(query, ROWS_ALIAS)))


def _to_aliases(expressions: Mapping[str, Expression]) -> list[Expression]:
    return [with_alias(expression, name) for name, expression in expressions.items()]
