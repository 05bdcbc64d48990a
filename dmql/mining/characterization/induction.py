"""Chooses each attribute's level by attribute-oriented induction (Han, Cai and Cercone, 1992)."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from math import prod

from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.spec import MiningSpec
from dmql.mining.characterization import attribute_ranking
from dmql.mining.characterization.attribute_ranking import GeneralizationState, InformationModel
from dmql.mining.characterization.classes import add_contrast_class, generalize_classes
from dmql.mining.characterization.count_cache import MAX_FAST_GROUPS, CountCache
from dmql.mining.characterization.group_counts import AttributeLevel
from dmql.mining.characterization.level_selection import CandidateDimension, LevelSelector
from dmql.mining.characterization.spec import RELEVANCE, MineDescription
from dmql.olap.partial_aggregates import NO_MEASURES
from dmql.statistics.column_profiles import has_at_most_rows

MAX_PAIRWISE_ATTRIBUTES = 1_000
"""With no classes to separate, every pair of attributes is scored, so their number is limited."""
_MIN_DUPLICATE_SIMILARITY = 0.9
_MIN_COLUMN_BITS = 0.005
"""The minimum information, in bits, for which a removed attribute is restored."""


class Induction:
    """Selects the levels. The contrasting class of a characterization is counted only if it is needed."""

    def __init__(self, node: MineDescription, context: Context) -> None:
        self._node, self._spec, self._context, self._max_rows = node, node.spec, context, node.relation_threshold
        classes = generalize_classes(node.classes, node.spec, context)
        has_contrast = node.spec.condition and not node.is_comparison
        self._contrast = add_contrast_class(classes, node.spec) if has_contrast else None
        # Reject a wide table before binning it, unless its rows fit the relation threshold as they are.
        is_unsupervised = not (has_contrast or node.is_comparison) and node.min_gain is None
        is_wide = is_unsupervised and len(classes.attributes) > MAX_PAIRWISE_ATTRIBUTES
        if is_wide and not has_at_most_rows(self._max_rows, classes.rows, context):
            raise _build_width_error(len(classes.attributes))
        self._selector = LevelSelector(classes, node.spec, context)
        self._decisions = self._selector.decisions
        may_exceed = prod(self._selector.estimated_counts.values()) > self._max_rows
        if self._contrast and (may_exceed or node.min_gain is not None):
            classes = self._contrast
        self.cache = CountCache(classes, node.measures, context)
        self._dimensions: dict[str, CandidateDimension] = {}
        self._gains: dict[str, str] = {}

    def select_levels(self) -> list[AttributeLevel]:
        """Return a level for each retained attribute, and report the decision for every attribute."""
        dimensions = list(filter(self._check_variation, self._selector.select_dimensions(self.cache)))
        if self._node.min_gain is not None:
            dimensions = self._select_relevant(dimensions, float(self._node.min_gain))
        self._dimensions = {old.levels[0].name: self._drop_redundant_levels(old) for old in dimensions}
        levels = self._apply_relation_threshold()
        self._report_decisions(levels)
        return levels

    @property
    def _lowest_levels(self) -> list[AttributeLevel]:
        return [dimension.levels[0] for dimension in self._dimensions.values()]

    @property
    def _all_levels(self) -> list[AttributeLevel]:
        return [level for dimension in self._dimensions.values() for level in dimension.levels]

    def _check_variation(self, dimension: CandidateDimension) -> bool:
        level = dimension.levels[0]
        if self.cache.count_with_null(level) != 1 or self._spec.is_explicit(level.hierarchy.attribute):
            return True
        if level.index:
            self._decisions.add_decision(level.name, "removed as constant after generalization", level.definition.name)
        else:
            self._decisions.add_decision(level.name, "removed as constant")
        return False

    def _select_relevant(self, dimensions: list[CandidateDimension], min_gain: float) -> list[CandidateDimension]:
        """Remove the attributes that do not separate the classes, as in analytical characterization."""
        cache, relevant = self.cache, []
        if cache.count_classes() < 2 and (self._contrast or len(cache.classes.names) < 2):
            span = self._spec.options.spans[RELEVANCE.name]
            hint = "choose a class with `where`, or use `compare T by ATTRIBUTE`"
            raise Error("`relevance` needs a contrasting class, and no other rows exist", span, hint)
        for dimension in dimensions:
            level = dimension.levels[0]
            gain = cache.build_contingency_table(level, cache.classes.level).gain
            self._gains[level.name] = detail = f"gain {gain:.4f}"
            if gain >= min_gain or dimension.is_required:
                relevant.append(dimension)
            else:
                decision = f"removed as irrelevant, with a gain under {min_gain:g}"
                self._decisions.add_decision(level.name, decision, detail)
        return relevant

    def _drop_redundant_levels(self, dimension: CandidateDimension) -> CandidateDimension:
        """Keep only the levels that merge some members and leave at least two."""
        levels = [dimension.levels[0]]
        for level in dimension.levels[1:]:
            if 1 < self.cache.count_with_null(level) < self.cache.count_with_null(levels[-1]):
                levels.append(level)
        return replace(dimension, levels=tuple(levels))

    def _apply_relation_threshold(self) -> list[AttributeLevel]:
        lowest = self._lowest_levels
        if (self.cache.is_cached(lowest) or self._is_fast(lowest)) and self._is_within_limit(lowest):
            return lowest
        if (duplicates := self._find_duplicate_dates(lowest)) and not self._is_within_limit(lowest):
            for duplicate, original in duplicates.items():
                decision = f"removed as a near-duplicate of {original.name}"
                self._decisions.add_decision(duplicate.name, decision, duplicate.definition.name)
                del self._dimensions[duplicate.name]
            return self._apply_relation_threshold()
        states = self._generate_states(lowest)
        # The first state that is fast to count usually has too many rows, and its counts serve all later states.
        fast = bisect_left(states, True, hi=len(states) - 1, key=lambda state: self._is_fast(state.levels))
        start, end = (0, fast) if self._is_within_limit(states[fast].levels) else (fast + 1, len(states))
        index = bisect_left(states, True, start, end, key=lambda state: self._is_within_limit(state.levels))
        if index == len(states):
            limit = format_count(self._max_rows, "row")
            self._context.add_note(f"over {limit} remain, since no attribute can be generalized further")
            return states[-1].levels
        return self._restore_attributes(states[: index + 1])

    def _find_duplicate_dates(self, levels: list[AttributeLevel]) -> dict[AttributeLevel, AttributeLevel]:
        """Map each date to an earlier one that it nearly duplicates, such as shipping year to order year.

        The two have high mutual information, so both would otherwise be kept ahead of independent attributes.
        """
        duplicates: dict[AttributeLevel, AttributeLevel] = {}
        for earlier, later in combinations((level for level in levels if level.hierarchy.attribute.type.is_date), 2):
            if earlier in duplicates or later in duplicates or self._spec.is_explicit(later.hierarchy.attribute):
                continue
            if self.cache.compute_similarity(earlier, later) >= _MIN_DUPLICATE_SIMILARITY:
                duplicates[later] = earlier
        return duplicates

    def _restore_attributes(self, states: list[GeneralizationState]) -> list[AttributeLevel]:
        """Restore informative attributes, last removed first, while the result stays within the row limit."""
        retained = states[-1].levels
        row_count = self.cache.count_max_rows(self._expand_levels(retained))
        for level in (state.removed for state in reversed(states) if state.removed):
            new_count = row_count * self.cache.estimate_max_rows(self._expand_levels([level]))
            state = [*retained, level]
            if new_count <= self._max_rows and self._information.compute_removal_loss(state, level) >= _MIN_COLUMN_BITS:
                retained, row_count = state, new_count
        order = list(self._dimensions)
        return sorted(retained, key=lambda level: order.index(level.name))

    def _expand_levels(self, levels: list[AttributeLevel]) -> list[AttributeLevel]:
        return list(select_level_columns(levels, self.cache, self._spec).values())

    def _is_fast(self, levels: list[AttributeLevel]) -> bool:
        return self.cache.estimate_max_rows(levels) <= MAX_FAST_GROUPS

    def _is_within_limit(self, levels: list[AttributeLevel]) -> bool:
        expanded, limit = self._expand_levels(levels), self._max_rows
        return self.cache.estimate_max_rows(expanded) <= limit or self.cache.count_max_rows(expanded) <= limit

    def _generate_states(self, lowest: list[AttributeLevel]) -> list[GeneralizationState]:
        counts = {level: self.cache.count_with_null(level) for level in self._all_levels}
        steps: dict[AttributeLevel, AttributeLevel | None] = {}
        for dimension in self._dimensions.values():
            levels, is_named = dimension.levels, self._spec.is_explicit(dimension.hierarchy.attribute)
            steps |= zip(levels, levels[1:] if is_named else [*levels[1:], None], strict=False)
        # An attribute of no rows has no members to merge.
        steps = {before: after for before, after in steps.items() if counts[before] > 1}
        if not steps:
            return [GeneralizationState(lowest)]
        return attribute_ranking.generalize_greedily(lowest, steps, counts, self._information)

    @cached_property
    def _information(self) -> InformationModel:
        if self._class_cache:
            return attribute_ranking.build_supervised_model(self._all_levels, self._class_cache)
        if len(self._dimensions) > MAX_PAIRWISE_ATTRIBUTES:
            raise _build_width_error(len(self._dimensions))
        return attribute_ranking.build_unsupervised_model(self._lowest_levels, self._all_levels, self.cache)

    @cached_property
    def _class_cache(self) -> CountCache | None:
        """The cache that counts the classes to separate, or None if there is only one class."""
        cache = self.cache
        if self._contrast and not cache.classes.has_contrast:
            cache = CountCache(self._contrast, NO_MEASURES, self._context)
            counts = {level: self.cache.count_with_null(level) for level in self._lowest_levels}
            cache.prefetch_levels(counts, together=False)
        return cache if cache.count_classes() > 1 else None

    def _report_decisions(self, levels: list[AttributeLevel]) -> None:
        retained, rows = {level.name: level for level in levels}, format_count(self._max_rows, "row")
        decisions, max_values = self._decisions, self._node.attribute_threshold
        for name, dimension in self._dimensions.items():
            level, gain = retained.get(name), self._gains.get(name, "")
            if level is None:
                subject = "the class" if self._class_cache else "the other attributes"
                decisions.add_decision(name, f"removed to fit {rows}, as least informative about {subject}", gain)
            elif level != dimension.levels[0]:
                decisions.add_decision(name, f"generalized to fit {rows}", level.definition.name, gain)
            elif level.index or dimension.is_required or self.cache.count_members(level) > max_values:
                decisions.add_generalization(dimension, self.cache, max_values, gain)
            elif len(retained) < len(self._dimensions):
                decisions.add_decision(name, "kept as most informative", gain)
            else:
                decisions.add_decision(name, f"kept, with at most {format_count(max_values, 'value')}", gain)
            if level and level.index:
                level.hierarchy.report_ungrouped_rows(self._context)
        decisions.add_notes(self._context)


def _build_width_error(attribute_count: int) -> Error:
    message = f"there are {attribute_count:,} candidate attributes, and the maximum is {MAX_PAIRWISE_ATTRIBUTES:,}"
    return Error(message, hint="name fewer with `in relevance to`, or choose a class with `where`")


def select_level_columns(
    levels: Sequence[AttributeLevel], cache: CountCache, spec: MiningSpec
) -> dict[str, AttributeLevel]:
    """Return by column name each level, then its ancestors that the user listed or that disambiguate its members."""
    listed = cache.attribute_keys
    columns: dict[str, tuple[str, AttributeLevel]] = {}
    for level in levels:
        is_column = bool(level.hierarchy.ancestor_columns)
        # If city is generalized to state, and state is an attribute too, the column takes the name state.
        is_renamed = is_column and level.definition.name.lower() in listed and level.name.lower() not in spec.generalize
        name = level.definition.name if is_renamed else level.name
        columns.setdefault(name.lower(), (name, level))
        required = cache.find_qualifying_levels(level)
        for ancestor in level.ancestors:
            name = ancestor.definition.name
            is_listed = is_column and name.lower() in listed and name.lower() not in spec.generalize
            if is_listed and (spec.has_attribute_list or ancestor in required):
                columns.setdefault(name.lower(), (name, ancestor))
            elif ancestor in required:
                name = f"{level.name}_{name}" if name.lower() in listed or name.lower() in columns else name
                columns[name.lower()] = (name, ancestor)
    return dict(columns.values())
