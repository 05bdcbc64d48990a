"""Plans and executes induction, the generalized relation and relevance scores."""

from dataclasses import dataclass, replace
from fractions import Fraction

import pyarrow as pa

from dmql.common.result_table import ResultTable
from dmql.common.sql import Expression, make_and
from dmql.common.text import format_count
from dmql.context import Context
from dmql.logical.relations import Where
from dmql.mining.characterization.classes import generalize_classes
from dmql.mining.characterization.count_cache import CountCache
from dmql.mining.characterization.group_counts import AttributeLevel
from dmql.mining.characterization.induction import Induction
from dmql.mining.characterization.level_selection import LevelSelector
from dmql.mining.characterization.result import GeneralizedRelation
from dmql.mining.characterization.spec import DescribeAtLevels, MineDescription, MineRelevance
from dmql.olap.partial_aggregates import NO_MEASURES
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator

type SelectedLevels = tuple[list[AttributeLevel], CountCache]
"""A level for each attribute, and the counts that were fetched to select them."""

_RELEVANCE_SCHEMA = pa.schema(
    {"attribute": pa.string()}
    | dict.fromkeys(["gain", "gain_ratio", "gini"], pa.float64())
    | {"relevant": pa.bool_(), "level": pa.string(), "members": pa.int64()}
)


def plan_description(node: MineDescription | DescribeAtLevels, backend: Backend, context: Context) -> MergeRows:
    if isinstance(node, MineDescription):
        return MergeRows(InduceLevels(node, node.input.to_query()), node)
    return MergeRows(ApplyLevels(node), node.description, node.pivot.dimension.key if node.pivot else None)


def plan_relevance(node: MineRelevance, backend: Backend, context: Context) -> ScoreAttributes:
    return ScoreAttributes(SelectLowestLevels(node, node.input.to_query()), node.min_gain)


@dataclass(frozen=True)
class InduceLevels(Operator[SelectedLevels]):
    """Generalizes or removes attributes to meet both thresholds."""

    node: MineDescription
    rows: Expression
    """The query of the rows to count, for `explain`. The queries that group them depend on the data."""

    def execute(self, context: Context) -> SelectedLevels:
        induction = Induction(self.node, context)
        return induction.select_levels(), induction.cache


@dataclass(frozen=True)
class ApplyLevels(Operator[SelectedLevels]):
    """Takes the levels and slices that an OLAP operation requested."""

    node: DescribeAtLevels

    def execute(self, context: Context) -> SelectedLevels:
        description = self.node.description
        classes = generalize_classes(description.classes, description.spec, context)
        if self.node.slices:
            condition = make_and(sliced.condition for sliced in self.node.slices)
            classes = replace(classes, source=Where(classes.source, condition), rows=Where(classes.rows, condition))
        levels = [AttributeLevel(axis.dimension.hierarchy, axis.level_index) for axis in self.node.axes]
        for level in levels:
            if level.index:
                level.hierarchy.report_ungrouped_rows(context)
        return levels, CountCache(classes, description.measures, context)


@dataclass(frozen=True)
class MergeRows(Operator[ResultTable]):
    """Merges the rows that are equal at the selected levels, and computes their weights."""

    input: Operator[SelectedLevels]
    node: MineDescription
    pivot: str | None = None

    def execute(self, context: Context) -> ResultTable:
        levels, cache = self.input.run(context)
        cache.context = context
        return GeneralizedRelation(self.node, levels, cache, context).build_table(self.pivot)


@dataclass(frozen=True)
class SelectLowestLevels(Operator[SelectedLevels]):
    """Takes each attribute at its lowest level that meets the attribute threshold, else at its highest."""

    node: MineRelevance
    rows: Expression
    """The query of the rows to count, for `explain`. The queries that group them depend on the data."""

    def execute(self, context: Context) -> SelectedLevels:
        classes = generalize_classes(self.node.classes, self.node.spec, context)
        selector = LevelSelector(classes, self.node.spec, context, keeps_all=True)
        dimensions = selector.select_dimensions(cache := CountCache(classes, NO_MEASURES, context))
        for dimension in dimensions:
            if dimension.levels[0].index or dimension.is_required:
                selector.decisions.add_generalization(dimension, cache, self.node.attribute_threshold)
            if dimension.levels[0].index:
                dimension.hierarchy.report_ungrouped_rows(context)
        selector.decisions.add_notes(context)
        return [dimension.levels[0] for dimension in dimensions], cache


@dataclass(frozen=True)
class ScoreAttributes(Operator[ResultTable]):
    input: Operator[SelectedLevels]
    min_gain: Fraction

    def execute(self, context: Context) -> ResultTable:
        levels, cache = self.input.run(context)
        cache.context = context
        row_count, min_gain, target = int(cache.get_counts([]).counts.sum()), float(self.min_gain), cache.classes.level
        rows, discounted = [], []
        for level in levels:
            joint, member_count = cache.build_contingency_table(level, target), cache.count_members(level)
            label, is_relevant = level.definition.name if level.index else "values", joint.gain >= min_gain
            rows.append((level.name, joint.gain, joint.gain_ratio, joint.gini, is_relevant, label, member_count))
            if joint.gain < joint.in_sample_gain:
                discounted.append(f"{level.name} (from {joint.in_sample_gain:.4f})")
        rows.sort(key=lambda row: -row[1])
        classes = format_count(cache.count_classes(), "class", "classes")
        context.notes.insert(0, f"{format_count(row_count, 'row')} read, in {classes} of {target.name}")
        context.add_note(f"relevant means a gain of at least {min_gain:g} bits")
        if discounted:
            context.add_note(f"gain reduced to what holds on held-out rows, for many values: {', '.join(discounted)}")
        records = [dict(zip(_RELEVANCE_SCHEMA.names, row, strict=True)) for row in rows]
        formats = {"gain": ".4f", "gain_ratio": ".4f", "gini": ".4f", "members": ","}
        return ResultTable(pa.Table.from_pylist(records, _RELEVANCE_SCHEMA), formats=formats, subject=target.name)
