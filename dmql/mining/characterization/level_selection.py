"""Finds each attribute's hierarchy and its lowest level that meets the attribute threshold.

The first rows suggest the hierarchies and prove which levels have too many members. One count of all rows then confirms
them, so a table with few attributes is scanned once. The result never depends on row order.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dmql.catalog.hierarchies import OTHER
from dmql.common.sql import with_alias
from dmql.common.text import format_count
from dmql.context import Context
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import drop_identifier_profiles
from dmql.mining.characterization.classes import BoundClasses
from dmql.mining.characterization.count_cache import CountCache
from dmql.mining.characterization.frequent_values import FREQUENT_LEVEL, add_frequent_level, is_flat_category
from dmql.mining.characterization.group_counts import AttributeLevel
from dmql.mining.characterization.spec import ATTRIBUTE
from dmql.olap import hierarchy_resolution
from dmql.olap.hierarchy_levels import find_hierarchies
from dmql.olap.hierarchy_resolution import AttributeHierarchy, bind_hierarchy, build_automatic_hierarchies
from dmql.statistics.column_profiles import PREFIX_ROW_COUNT, ColumnProfile, complete_profiles, profile_prefix

_MAX_UNSAMPLED_VALUES = 50
"""Up to this many values, an attribute adds too few groups to justify a query that rules out its levels."""


@dataclass(frozen=True)
class CandidateDimension:
    """An attribute together with any other attributes that are levels of its hierarchy."""

    levels: tuple[AttributeLevel, ...]
    """The candidate levels, lowest first."""
    is_required: bool
    """Whether `generalize` names it."""

    @property
    def hierarchy(self) -> AttributeHierarchy:
        return self.levels[0].hierarchy


class DecisionLog:
    """Records why each attribute was kept, generalized or removed."""

    def __init__(self) -> None:
        self._by_name: dict[str, tuple[str, str]] = {}

    def add_decision(self, name: str, decision: str, *details: str) -> None:
        """Record `decision` for the attribute `name`, replacing any earlier one."""
        detail = ", ".join(filter(None, details))
        self._by_name[name] = (f"{name} ({detail})" if detail else name, decision)

    def add_generalization(
        self, dimension: CandidateDimension, cache: CountCache, max_values: int, gain: str = ""
    ) -> None:
        """Record the lowest level of `dimension`, which `generalize` or the attribute threshold determined."""
        level = dimension.levels[0]
        limit = format_count(max_values, "value")
        if level.index and level.definition.name == FREQUENT_LEVEL:
            decision = f"generalized to at most {limit}, with the rarer ones as `{OTHER}`"
        elif not dimension.is_required:
            is_over_limit = cache.count_members(level) > max_values
            decision = f"kept, with over {limit} at every level" if is_over_limit else f"generalized to at most {limit}"
        elif len(level.hierarchy.levels) == 1:
            decision = "kept, with no hierarchy to generalize by"
        else:
            decision = "generalized as requested" if level.index else "kept as requested"
        self.add_decision(level.name, decision, level.definition.name if level.index else "", gain)

    def add_notes(self, context: Context) -> None:
        """Add a note for each distinct decision, and an `explain analyze` line for each attribute."""
        context.add_details(f"{label}: {decision}" for label, decision in self._by_name.values())
        labels = defaultdict(list)
        for label, decision in self._by_name.values():
            labels[decision].append(label)
        for decision in sorted(labels):
            context.add_note(f"{decision}: {', '.join(labels[decision])}")


class LevelSelector:
    def __init__(self, classes: BoundClasses, spec: MiningSpec, context: Context, *, keeps_all: bool = False) -> None:
        """With `keeps_all`, an attribute that cannot meet the threshold is kept at its highest level."""
        self._classes, self._rows, self._spec, self._context = classes, classes.rows, spec, context
        self.decisions, self._keeps_all, self._max_values = DecisionLog(), keeps_all, spec.options[ATTRIBUTE]
        self._profiles = {profile.attribute: profile for profile in self._profile_non_identifiers()}
        self._unconfirmed: set[AttributeHierarchy] = set()
        self._estimates: dict[AttributeLevel, int] = {}
        self._dimensions = self._build_dimensions(self._deduplicate_hierarchies(self._propose_hierarchies()))

    @property
    def estimated_counts(self) -> dict[AttributeLevel, int]:
        """The estimated member count of each attribute at its lowest candidate level."""
        return {dimension.levels[0]: self._estimates[dimension.levels[0]] for dimension in self._dimensions}

    def select_dimensions(self, cache: CountCache) -> list[CandidateDimension]:
        """Count all rows and return dimensions that start at the lowest level that meets the attribute threshold."""
        cache.prefetch_levels(self.estimated_counts, together=not self._keeps_all)
        self._dimensions = [new for old in self._dimensions for new in self._confirm_dimension(old, cache)]
        generalized = {level: count for level, count in self.estimated_counts.items() if level.index}
        cache.prefetch_levels(generalized, together=False)
        selected = [new for old in self._dimensions if (new := self._apply_threshold(old, cache.count_members))]
        for dimension in selected:
            # The level is new if the first rows understated the number of values.
            if dimension.levels[0].definition.name == FREQUENT_LEVEL:
                cache.get_counts(dimension.levels[:1])
        return selected

    def _profile_non_identifiers(self) -> list[ColumnProfile]:
        profiles = profile_prefix(self._classes.attributes, self._rows, self._context)
        uncertain = list(filter(self._needs_full_profile, profiles))
        exact = {profile.attribute: profile for profile in complete_profiles(uncertain, self._rows, self._context)}
        profiles = [exact.get(profile.attribute, profile) for profile in profiles]
        return drop_identifier_profiles(self._spec, self._context, profiles)

    def _needs_full_profile(self, profile: ColumnProfile) -> bool:
        """Return whether identifier detection needs all rows."""
        if self._spec.is_explicit(profile.attribute):
            return False
        # Otherwise high-cardinality text is dropped anyway.
        is_retained = self._keeps_all or self._max_values >= PREFIX_ROW_COUNT // 4
        non_null_count = profile.non_null_count
        is_sparse = 2 * profile.distinct_count > non_null_count or 2 * non_null_count < profile.row_count
        is_undecided = profile.is_partial and not profile.is_identifier and _is_text(profile.attribute)
        return profile.may_be_identifier or (is_retained and is_sparse and is_undecided)

    def _propose_hierarchies(self) -> list[AttributeHierarchy]:
        rows, context = self._rows, self._context
        proposed: dict[Attribute, AttributeHierarchy | None] = {}
        for attribute, profile in self._profiles.items():
            defined = find_hierarchies(attribute, rows, context)
            if len(defined) == 1:
                proposed[attribute] = hierarchy = bind_hierarchy(attribute, defined[0], rows, context, is_grouped=True)
                self._unconfirmed.add(hierarchy)
            else:
                proposed[attribute] = hierarchy_resolution.select_covering_hierarchy(attribute, defined, rows, context)
            has_few_values = profile.distinct_count <= hierarchy_resolution.MAX_UNBINNED_VALUES
            is_discrete = attribute.type.is_number and has_few_values
            if not proposed[attribute] and is_discrete and attribute.key not in self._spec.generalize:
                proposed[attribute] = hierarchy_resolution.build_flat_hierarchy(attribute)
        undefined = [attribute for attribute, hierarchy in proposed.items() if not hierarchy]
        automatic = iter(build_automatic_hierarchies(undefined, rows, context))
        return [hierarchy or next(automatic) for hierarchy in proposed.values()]

    def _deduplicate_hierarchies(self, hierarchies: list[AttributeHierarchy]) -> list[AttributeHierarchy]:
        """Among columns that are levels of one hierarchy, keep the one that `generalize` names, or else the lowest."""
        if self._keeps_all:
            return hierarchies
        requested, merged = self._spec.generalize, {}
        for hierarchy in hierarchies:
            ancestor = next((column for column in hierarchy.ancestor_columns if column.key in requested), None)
            if ancestor and hierarchy.attribute.key not in requested:
                merged[hierarchy.attribute.key] = f"removed as below {ancestor.name}, which is generalized"
        for hierarchy in sorted(hierarchies, key=lambda hierarchy: -len(hierarchy.ancestor_columns)):
            for column in hierarchy.ancestor_columns if hierarchy.attribute.key not in merged else ():
                if column.key not in requested:
                    merged.setdefault(column.key, f"used as levels of {hierarchy.attribute.name}")
        for hierarchy in hierarchies:
            if hierarchy.attribute.key in merged:
                self.decisions.add_decision(hierarchy.attribute.name, merged[hierarchy.attribute.key])
        return [hierarchy for hierarchy in hierarchies if hierarchy.attribute.key not in merged]

    def _build_dimensions(self, hierarchies: Sequence[AttributeHierarchy]) -> list[CandidateDimension]:
        """Return a dimension for each of `hierarchies`, without the levels that the first rows rule out."""
        dimensions = [self._build_requested_dimension(hierarchy) for hierarchy in hierarchies]
        upper = [level for dimension in dimensions for level in dimension.levels if level.index]
        seen = {level: level.definition.min_member_count for level in upper if level.definition.min_member_count}
        counts = {hierarchy: self._profiles[hierarchy.attribute].distinct_count for hierarchy in hierarchies}
        large = (level for level in upper if counts[level.hierarchy] > _MAX_UNSAMPLED_VALUES)
        seen |= self._count_prefix_members([level for level in large if not level.definition.labels])
        seen |= {AttributeLevel(hierarchy, 0): count for hierarchy, count in counts.items()}
        for level in (level for dimension in dimensions for level in dimension.levels):
            estimate = len(level.definition.labels) or min(counts[level.hierarchy], self._max_values)
            profile = self._profiles[level.hierarchy.attribute]
            self._estimates[level] = max(seen.get(level, estimate) + (profile.non_null_count < profile.row_count), 1)
        return [new for old in dimensions if (new := self._apply_threshold(old, lambda level: seen.get(level, 0)))]

    def _build_requested_dimension(self, hierarchy: AttributeHierarchy) -> CandidateDimension:
        """Return the levels that `generalize` allows, stopping below the column that defines the classes."""
        is_class = [column.sql == self._classes.level.hierarchy.attribute.sql for column in hierarchy.ancestor_columns]
        end = is_class.index(True) + 1 if any(is_class) else len(hierarchy.levels)
        start, requested = 0, self._spec.generalize.get(hierarchy.attribute.key)
        if requested and (requested.level or len(hierarchy.levels) > 1):
            start = hierarchy.resolve_target_level(requested.level, requested.span)
            end = start + 1 if requested.level else max(end, start + 1)
        levels = tuple(AttributeLevel(hierarchy, index) for index in range(start, end))
        return CandidateDimension(levels, requested is not None)

    def _count_prefix_members(self, levels: list[AttributeLevel]) -> dict[AttributeLevel, int]:
        """Count the members of `levels` in the first rows. The query is skipped for a small table."""
        if not levels or all(profile.row_count <= PREFIX_ROW_COUNT for profile in self._profiles.values()):
            return {}
        query = self._rows.build_query(
            "select coalesce(list_unique(list(columns(*))), 0) from "
            '(select $members from (select * from $rows limit $limit) as "rows")',
            members=[with_alias(level.definition.sql, f"member_{index}") for index, level in enumerate(levels)],
            limit=PREFIX_ROW_COUNT,
        )
        return dict(zip(levels, self._context.fetch_row(query), strict=True))

    def _apply_threshold(
        self, dimension: CandidateDimension, count: Callable[[AttributeLevel], int]
    ) -> CandidateDimension | None:
        levels = dimension.levels
        start = next((index for index, level in enumerate(levels) if count(level) <= self._max_values), None)
        if start is not None or dimension.is_required or self._keeps_all:
            return replace(dimension, levels=levels[len(levels) - 1 if start is None else start :])
        if dimension.hierarchy in self._unconfirmed:
            # It is not yet confirmed that the hierarchy applies.
            return replace(dimension, levels=levels[-1:])
        if self._spec.has_attribute_list:
            return self._retain_named_dimension(dimension)
        reason = "at every level" if len(dimension.hierarchy.levels) > 1 else "and no hierarchy"
        limit = format_count(self._max_values, "value")
        self.decisions.add_decision(levels[0].name, f"removed for over {limit} {reason}")
        return None

    def _retain_named_dimension(self, dimension: CandidateDimension) -> CandidateDimension | None:
        """Return a listed attribute that exceeds the threshold at its highest level, or None for an identifier."""
        if dimension.levels[-1].index or not is_flat_category(dimension.hierarchy):
            return replace(dimension, levels=dimension.levels[-1:])
        if hierarchy := add_frequent_level(dimension.hierarchy, self._max_values, self._rows, self._context):
            level = AttributeLevel(hierarchy, len(hierarchy.levels) - 1)
            self._estimates[level] = self._max_values + 1
            return replace(dimension, levels=(level,))
        self.decisions.add_decision(
            dimension.hierarchy.attribute.name, "removed as identifiers, with mostly unique values"
        )
        return None

    def _confirm_dimension(self, dimension: CandidateDimension, cache: CountCache) -> list[CandidateDimension]:
        """Return `dimension` unchanged or rebuilt on the correct hierarchy, or nothing if it is an identifier."""
        hierarchy, rows, context = dimension.hierarchy, self._rows, self._context
        attribute, profile = hierarchy.attribute, self._profiles[hierarchy.attribute]
        if hierarchy in self._unconfirmed:
            self._unconfirmed.remove(hierarchy)
            first = AttributeLevel(hierarchy, min(max(dimension.levels[0].index, 1), len(hierarchy.levels) - 1))
            if hierarchy.ancestor_columns or not first.index or not cache.has_member(first, OTHER):
                return [dimension]
            assert hierarchy.definition
            covering = hierarchy_resolution.select_covering_hierarchy(attribute, [hierarchy.definition], rows, context)
            if not covering:
                return self._build_dimensions(build_automatic_hierarchies([attribute], rows, context))
            measured = replace(hierarchy, ungrouped_count=covering.ungrouped_count)
            levels = {replace(level, hierarchy=measured): self._estimates[level] for level in dimension.levels}
            self._estimates |= levels
            return [replace(dimension, levels=tuple(levels))]
        if len(hierarchy.levels) > 1 or profile.row_count <= PREFIX_ROW_COUNT:
            return [dimension]
        count = cache.count_members(dimension.levels[0])
        if attribute.type.is_number and count > hierarchy_resolution.MAX_UNBINNED_VALUES:
            self._profiles[attribute] = replace(profile, distinct_count=count)
            return self._build_dimensions(build_automatic_hierarchies([attribute], rows, context))
        is_retained = self._keeps_all or count <= self._max_values
        if is_retained and profile.is_partial and count > PREFIX_ROW_COUNT // 4 and _is_text(attribute):
            remaining = drop_identifier_profiles(self._spec, context, complete_profiles([profile], rows, context))
            return [dimension] if remaining else []
        return [dimension]


def _is_text(attribute: Attribute) -> bool:
    return attribute.type.is_text or attribute.type.name == "UUID"
