"""Builds a decision table (condition attributes and a decision, each at one level) and partitions it into granules."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dmql.binder.sql_parser import reject_aggregates
from dmql.common.array_types import Int32s, Int64s
from dmql.common.arrays import encode_column
from dmql.common.sql import Expression, quote_identifier, sql
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error, attach_span
from dmql.logical.plan import MiningNode
from dmql.logical.relations import Attribute, Relation, Where
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import drop_identifier_profiles, select_scalar_attributes
from dmql.olap import hierarchy_resolution
from dmql.olap.hierarchy_levels import find_candidate_hierarchies
from dmql.olap.hierarchy_resolution import MAX_UNBINNED_VALUES, AttributeHierarchy, select_covering_hierarchy
from dmql.olap.levels import Level
from dmql.physical.operators import Operator
from dmql.preprocessing.feature_matrix import is_numeric
from dmql.statistics.column_profiles import ColumnProfile, profile_attributes

CLAUSES = frozenset({"analyze", "in relevance to", "generalize"})
BOUNDARY = -1
"""The decision of a granule that contains several classes."""


@dataclass(frozen=True)
class MineDecisionTable(MiningNode):
    """The base of the rough set nodes."""

    conditions: tuple[Attribute, ...]
    """The candidate condition attributes. Identifiers are excluded when the rows are profiled."""
    decision: Attribute | None


def bind_decision_table[N: MineDecisionTable](node_type: type[N], spec: MiningSpec, context: Context) -> N:
    decision = next(iter(spec.analyze), None)
    if len(spec.analyze) > 1:
        raise Error("there can be one decision attribute", spec.analyze[1].span)
    if decision and decision.type.is_nested:
        raise Error(f"{decision.name} has a nested type, so it cannot be the decision", decision.span)
    if decision:
        reject_aggregates(decision.sql, decision.span or spec.span, "name the decision attribute after `analyze`")
    aliases = [column for column in spec.attributes if decision and column.sql == decision.sql]
    conditions = select_scalar_attributes(spec, context, [*spec.analyze, *aliases])
    return node_type(spec.rows, spec, tuple(conditions), decision)


@dataclass(frozen=True)
class DecisionTable:
    rows: Relation
    """The rows whose decision is not NULL."""
    names: tuple[str, ...]
    conditions: tuple[Expression, ...]
    decision: Level | None


@dataclass(frozen=True)
class BuildDecisionTable(Operator[DecisionTable]):
    """Profiles the attributes, excludes identifiers, and chooses each attribute's hierarchy level."""

    node: MineDecisionTable
    source: Expression
    """The rows as SQL, for `explain`. The queries over them depend on the profiles and the chosen levels."""

    def execute(self, context: Context) -> DecisionTable:
        spec, rows, decision = self.node.spec, self.node.input, self.node.decision
        profiles = profile_attributes([*self.node.conditions, *filter(None, [decision])], rows, context)
        decisions = [profiles.pop()] if decision else []
        if not (profiles := drop_identifier_profiles(spec, context, profiles)):
            raise Error("there is no condition attribute", spec.span, "name some with `in relevance to`")
        if not profiles[0].row_count:
            raise Error("there are no rows to mine", spec.span)
        if decision and not decisions[0].non_null_count:
            raise Error(f"no row has a value of {decision.name}", decision.span)
        levels = _choose_levels([*profiles, *decisions], spec, context)
        decision_level = levels.pop() if decision else None
        values = [sql("cast($x as text)", x=level.member_key) if level.ancestors else level.sql for level in levels]
        if decision and (null_count := decisions[0].row_count - decisions[0].non_null_count):
            context.add_note(f"excluded {format_count(null_count, 'row')} with no {decision.name}")
            rows = Where(rows, sql("$value is not null", value=decision.value))
        return DecisionTable(rows, tuple(profile.attribute.name for profile in profiles), tuple(values), decision_level)


def _choose_levels(profiles: Sequence[ColumnProfile], spec: MiningSpec, context: Context) -> list[Level]:
    """Generalize numbers and dates with many distinct values, which would make every row discernible."""
    hierarchies, levels, generalized = _resolve_hierarchies(profiles, spec, context), [], {}
    automatic = {key: value for key, value in hierarchies.items() if value and key.key not in spec.generalize}
    small_levels = hierarchy_resolution.find_small_levels([*automatic.values()], spec.rows, context)
    indices = dict(zip(automatic, small_levels, strict=True))
    for attribute in (profile.attribute for profile in profiles):
        hierarchy = hierarchies.get(attribute) or hierarchy_resolution.build_flat_hierarchy(attribute)
        if requested := spec.generalize.get(attribute.key):
            index = hierarchy.resolve_target_level(requested.level, requested.span)
        elif index := indices.get(attribute, 0):
            generalized[attribute.name] = hierarchy.levels[index].name
        if index:
            hierarchy.report_ungrouped_rows(context)
        levels.append(hierarchy.levels[index])
    if generalized:
        name = quote_identifier(next(iter(generalized)))
        summary = ", ".join(f"{attribute} to {level}" for attribute, level in generalized.items())
        context.add_note(f"generalized {summary}; `generalize {name} to {name}` keeps its exact values")
    return levels


def _resolve_hierarchies(
    profiles: Sequence[ColumnProfile], spec: MiningSpec, context: Context
) -> dict[Attribute, AttributeHierarchy | None]:
    """Return the hierarchies of the continuous and generalized attributes. The automatic ones take one query."""
    rows, resolved = spec.rows, {}
    for profile in profiles:
        attribute, requested = profile.attribute, spec.generalize.get(profile.attribute.key)
        if requested or (is_numeric(attribute) and profile.distinct_count > MAX_UNBINNED_VALUES):
            with attach_span(requested.span if requested else None):
                candidates = find_candidate_hierarchies(attribute, rows, context)
                resolved[attribute] = select_covering_hierarchy(attribute, candidates, rows, context)
    undefined = [attribute for attribute, hierarchy in resolved.items() if not hierarchy]
    automatic = hierarchy_resolution.build_automatic_hierarchies(undefined, rows, context)
    return resolved | dict(zip(undefined, automatic, strict=True))


def encode_columns(columns: Sequence[pa.ChunkedArray]) -> list[NDArray[Any]]:
    """Dictionary-encode `columns`, with code 0 for a missing value."""
    return [np.add(encode_column(column).codes, 1) for column in columns]


@dataclass(frozen=True, eq=False)
class Granules:
    """The equivalence classes of the indiscernibility relation, sorted by their attribute values."""

    codes: Int32s
    """The 0-based value codes, indexed by attribute and granule."""
    sizes: Int64s
    """The row count of each granule."""
    decisions: Int64s
    """The class of each granule, or BOUNDARY."""
    row_granules: Int64s

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def dependency(self) -> float:
        """The fraction of rows in the positive region, where the attributes determine the class."""
        return float(self.sizes[self.decisions != BOUNDARY].sum() / self.sizes.sum())

    def compute_keys(self, attributes: Iterable[int]) -> Int64s:
        """Return keys that are equal for the granules that are indiscernible by `attributes`."""
        return combine_codes(((self.codes[i], self._value_counts[i]) for i in attributes), len(self))

    @cached_property
    def _value_counts(self) -> list[int]:
        return [int(codes.max()) + 1 for codes in self.codes]


def build_granules(columns: Sequence[NDArray[Any]], classes: NDArray[Any], counts: Int64s | None) -> Granules:
    """Group one or more rows by the 0-based codes in `columns`. `counts`, if given, weights the rows."""
    row_granules = assign_granules(columns, len(classes))
    granule_count = int(row_granules.max()) + 1
    representatives = np.empty(granule_count, np.int64)
    representatives[row_granules] = np.arange(len(classes))
    decisions = classes[representatives].astype(np.int64)
    decisions[row_granules[classes != decisions[row_granules]]] = BOUNDARY
    codes = np.array([column[representatives] for column in columns], np.int32).reshape(len(columns), granule_count)
    return Granules(codes, np.bincount(row_granules, counts).astype(np.int64), decisions, row_granules)


def assign_granules(columns: Sequence[NDArray[Any]], row_count: int) -> Int64s:
    """Return each row's granule index, given the 0-based codes in `columns`."""
    return compact_keys(combine_codes(((column, int(column.max()) + 1) for column in columns), row_count))


def combine_codes(columns: Iterable[tuple[NDArray[Any], int]], row_count: int) -> Int64s:
    """Return one key per row from (codes, value count) pairs. A key times `row_count` fits in 63 bits."""
    keys, bound = np.zeros(row_count, np.int64), 1
    for codes, value_count in columns:
        if bound * value_count * row_count >= 2**62:
            keys, bound = compact_keys(keys), row_count
        keys *= value_count
        keys += codes
        bound *= value_count
    return compact_keys(keys) if bound * row_count >= 2**62 else keys


def compact_keys(keys: Int64s) -> Int64s:
    """Return the dense, 0-based rank of each key."""
    if keys.max() < 4 * len(keys):
        is_used = np.zeros(keys.max() + 1, np.bool_)
        is_used[keys] = True
        ranks: Int64s = np.cumsum(is_used) - 1
        return ranks.take(keys)
    return np.unique(keys, return_inverse=True)[1]
