"""Counts the rows for each combination of members in the database, and merges those groups with NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sqlglot import exp

from dmql.catalog.hierarchies import RuleHierarchy
from dmql.common.arrays import encode_column, to_numpy
from dmql.common.sql import Expression, copy_tree, sql, to_column, to_subquery, with_alias
from dmql.logical.relations import ROWS_ALIAS, Relation
from dmql.mining.characterization.information import Codes, MarginalDistribution, combine_codes
from dmql.olap.hierarchy_resolution import AttributeHierarchy
from dmql.olap.levels import Level
from dmql.olap.partial_aggregates import MeasurePlan

COUNT_COLUMN = "dmql_count"


@dataclass(frozen=True)
class AttributeLevel:
    """An attribute at one level of its hierarchy."""

    hierarchy: AttributeHierarchy
    index: int

    @property
    def name(self) -> str:
        """The name of the attribute, not of the level."""
        return self.hierarchy.attribute.name

    @property
    def definition(self) -> Level:
        return self.hierarchy.levels[self.index]

    @property
    def ancestors(self) -> list[AttributeLevel]:
        """The higher levels, lowest first."""
        return [AttributeLevel(self.hierarchy, index) for index in range(self.index + 1, len(self.hierarchy.levels))]

    @property
    def path(self) -> list[AttributeLevel]:
        """The levels that identify a member: this one, and its ancestors if member names may repeat."""
        return [self, *self.ancestors] if self.definition.ancestors else [self]


@dataclass(frozen=True, eq=False)
class GroupCountQuery:
    sql: Expression
    levels: tuple[Level, ...]
    """The levels of the leading columns. The count and the measures, or their partial aggregates, follow."""


def build_mergeable_query(
    lowest: Sequence[AttributeLevel], rows: Relation, measures: MeasurePlan, *, is_small: bool
) -> GroupCountQuery:
    """Return a query that groups by `lowest` and all their ancestors.

    Rows are first grouped by the cheapest keys, so that lookups and labels are computed once per group. If `rows`
    `is_small`, planning that would take longer than it saves.
    """
    aggregates = {COUNT_COLUMN: sql("count(*)")} | measures.partials
    if is_small:
        definitions = tuple(dict.fromkeys(level.definition for base in lowest for level in (base, *base.ancestors)))
        selected = {f"dmql_member_{index}": level.sql for index, level in enumerate(definitions)}
        return GroupCountQuery(_build_group_by(selected | aggregates, copy_tree(rows.table)), definitions)
    keys: dict[str, Expression] = {}
    representatives: dict[str, Expression] = {}
    members: dict[Level, Expression] = {}
    for base in lowest:
        attribute, hierarchy = base.hierarchy.attribute, base.hierarchy.definition
        levels = [level.definition for level in (base, *base.ancestors) if level.definition not in members]
        if not isinstance(attribute.sql, exp.Column) or (hierarchy and isinstance(hierarchy.spec, RuleHierarchy)):
            for level in levels:
                keys[name := f"dmql_key_{len(keys)}"] = level.sql
                members[level] = to_column(name)
            continue
        members |= {level: level.sql for level in levels}
        if base.definition.group_key:
            keys[f"dmql_key_{len(keys)}"] = base.definition.group_key
            representatives[attribute.sql.name] = exp.Min(this=attribute.sql.copy())
        else:
            keys |= {column.sql.name: column.sql for column in (attribute, *base.hierarchy.ancestor_columns)}
    # Any value can represent its group, since all values with one group key have the same members.
    groups = _build_group_by(representatives | keys | aggregates, copy_tree(rows.table))
    selected = {f"dmql_member_{index}": member for index, member in enumerate(members.values())}
    selected |= {COUNT_COLUMN: sql(f"cast(sum({COUNT_COLUMN}) as bigint)")} | measures.merged_partials
    return GroupCountQuery(_build_group_by(selected, to_subquery(groups, ROWS_ALIAS)), tuple(members))


def build_final_query(levels: Sequence[AttributeLevel], rows: Relation, measures: MeasurePlan) -> GroupCountQuery:
    """Return a query that groups by exactly `levels` and computes each measure from the source rows."""
    definitions = tuple(dict.fromkeys(level.definition for level in levels))
    selected = {f"dmql_member_{index}": level.sql for index, level in enumerate(definitions)}
    selected[COUNT_COLUMN] = sql("count(*)")
    selected |= {f"dmql_measure_{index}": measure.sql for index, measure in enumerate(measures.outputs)}
    return GroupCountQuery(_build_group_by(selected, copy_tree(rows.table)), definitions)


def _build_group_by(selected: dict[str, Expression], source: Expression) -> Expression:
    """Build the query directly, because a SQL template would copy these large expression trees again."""
    expressions = [with_alias(value, name) for name, value in selected.items()]
    having = exp.Having(this=sql("count(*) > 0"))
    return exp.Select(expressions=expressions, from_=exp.From(this=source), group=exp.Group(all=True), having=having)


class GroupCounts:
    def __init__(self, query: GroupCountQuery, rows: pa.Table) -> None:
        self.query = query
        self.rows = rows
        self.counts: NDArray[np.int64] = to_numpy(rows[COUNT_COLUMN])
        self._column_indices = {level: index for index, level in enumerate(query.levels)}
        self._codes: dict[Level, Codes] = {}
        self._marginals: dict[Level, MarginalDistribution] = {}

    def has_levels(self, levels: Sequence[AttributeLevel]) -> bool:
        return all(level.definition in self._column_indices for level in levels)

    def get_values(self, level: AttributeLevel) -> pa.ChunkedArray:
        return self.rows.column(self._column_indices[level.definition])

    def mark_non_null(self, level: AttributeLevel) -> NDArray[np.bool_]:
        if not (values := self.get_values(level)).null_count:
            return np.ones(len(values), np.bool_)
        return to_numpy(values.is_valid().cast(pa.int8())).astype(np.bool_)

    def encode_groups(self, levels: Sequence[AttributeLevel]) -> Codes:
        """Return a code per group, in display order, shared by groups with equal member names at `levels`."""
        return combine_codes([self._encode_names(level) for level in levels], len(self.counts))

    def encode_members(self, level: AttributeLevel) -> Codes:
        """Return codes like `encode_groups`, except that distinct members with the same name get distinct codes."""
        if len(level.path) == 1:
            return self._encode_names(level)
        return np.where(self.mark_non_null(level), self.encode_groups(level.path) + 1, 0)

    def get_marginal(self, level: AttributeLevel) -> MarginalDistribution:
        if level.definition not in self._marginals:
            self._marginals[level.definition] = MarginalDistribution(self.encode_members(level), self.counts)
        return self._marginals[level.definition]

    def _encode_names(self, attribute_level: AttributeLevel) -> Codes:
        level = attribute_level.definition
        if level not in self._codes:
            values = self.get_values(attribute_level)
            codes, names = encode_column(values.cast(pa.string()) if pa.types.is_boolean(values.type) else values)
            sort_keys = np.arange(len(names) + 1)
            if level.labels:
                ranks = {label: rank for rank, label in enumerate(level.labels)}
                sort_keys[:-1] = [ranks.get(name, len(ranks) + code) for code, name in enumerate(names.to_pylist())]
                sort_keys[-1] += len(ranks)
            # NULL has code -1, which selects the last sort key.
            self._codes[level] = sort_keys[codes]
        return self._codes[level]
