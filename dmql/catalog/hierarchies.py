"""Defines the catalog entries for concept hierarchies, and builds set-grouping ones from their edges."""

from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import ClassVar

import msgspec
from msgspec import Struct

from dmql.catalog.catalog import Definition
from dmql.errors import Error, Span

OTHER = "other"
"""The parent concept of a value that belongs to no group."""

Member = str | int | float | bool


def format_member(member: Member) -> str:
    """Return `member` as text, as a SQL cast would."""
    return str(member).lower() if isinstance(member, bool) else str(member)


class SchemaHierarchy(Struct, frozen=True, tag="Columns"):
    """A schema hierarchy has one table column for each level, lowest first."""

    table: tuple[str, ...]
    columns: tuple[str, ...]


class Range(Struct, frozen=True):
    """Both bounds are inclusive, and None is unbounded. A shared bound belongs to the higher range."""

    low: Member | None
    high: Member | None
    parent: str

    def __str__(self) -> str:
        return "..".join("" if bound is None else format_member(bound) for bound in (self.low, self.high))


class GroupHierarchy(Struct, frozen=True, tag="Groups"):
    """A set-grouping hierarchy assigns values to ranges or listed groups, and groups to larger groups."""

    ranges: tuple[Range, ...]
    """The ranges are in ascending order."""
    levels: tuple[tuple[tuple[Member, str], ...], ...]
    """The (member, parent) pairs of each level, lowest first. The ranges belong to the first level.

    A concept with no parent at a level maps to itself, so that generalization loses no row.
    """
    level_names: tuple[str, ...] = ()
    """The declared level names, if any."""

    def resolve_concepts(self, depth: int) -> tuple[list[str], dict[Member, str]]:
        """Return the concept at level `depth` of each range and of each listed value."""
        by_range, by_value = [bounds.parent for bounds in self.ranges], dict(self.levels[0])
        if not self.ranges and all(isinstance(value, str) for value in by_value):
            # The data may contain a concept as a value, such as a major recorded only as 'Science'.
            by_value |= {parent: parent for pairs in self.levels for _, parent in pairs if parent not in by_value}
        for pairs in self.levels[1 : depth + 1]:
            parents = dict(pairs)
            by_range = [parents.get(concept, concept) for concept in by_range]
            by_value = {value: parents.get(concept, concept) for value, concept in by_value.items()}
        return by_range, by_value


class RuleHierarchy(Struct, frozen=True, tag="Conditions"):
    """A rule-based hierarchy assigns each row the label of the first condition that it satisfies."""

    cases: tuple[tuple[str, str], ...]
    """Each case is a (label, SQL condition) pair."""
    columns: tuple[str, ...]
    """The columns that the conditions reference."""
    level: str | None = None
    """The declared level name, if any."""


class Hierarchy(Definition, frozen=True):
    KIND: ClassVar[str] = "hierarchy"
    attribute: str
    spec: SchemaHierarchy | GroupHierarchy | RuleHierarchy = msgspec.field(name="form")

    @property
    def level_names(self) -> tuple[str, ...]:
        """The names start at the attribute. Unnamed levels count down to level1, as in Han and Kamber."""
        if isinstance(self.spec, SchemaHierarchy):
            return self.spec.columns
        if isinstance(self.spec, RuleHierarchy):
            return (self.name,) if self.attribute == self.name else (self.attribute, self.name)
        upper_levels = range(len(self.spec.levels) - 1, 0, -1)
        lowest = self.name if self.name.lower() != self.attribute.lower() else f"level{len(self.spec.levels)}"
        return (self.attribute, lowest, *(self.spec.level_names[1:] or (f"level{number}" for number in upper_levels)))


@dataclass(frozen=True)
class HierarchyEdge:
    """An edge assigns a value, a concept or a range to its parent concept."""

    member: Member | Range
    parent: str
    level: str | None
    """The declared name of the parent's level."""
    span: Span


def build_group_hierarchy(edges: Sequence[HierarchyEdge]) -> GroupHierarchy:
    ranges = _validate_and_sort_ranges([(edge.member, edge.span) for edge in edges if isinstance(edge.member, Range)])
    concepts = dict.fromkeys(edge.parent for edge in edges)
    value_edges: dict[Member, HierarchyEdge] = {}
    concept_edges: dict[Member, HierarchyEdge] = {}
    for edge in edges:
        if not isinstance(member := edge.member, Range):
            # A member is a value unless another group defines it, so 'sausage' can be a member of 'sausage'.
            is_concept = member in concepts and member != edge.parent
            first = (concept_edges if is_concept else value_edges).setdefault(member, edge)
            above_low = (bounds for bounds in ranges if _is_greater(member, bounds.low, True))
            range_parents = [bounds.parent for bounds in above_low if _is_greater(bounds.high, member, True)]
            for parent in [first.parent, *(range_parents if member not in concepts else ())]:
                if parent != edge.parent:
                    raise Error(f"{member!r} has two parents, {parent!r} and {edge.parent!r}", edge.span)
    heights = _compute_heights(list(concepts), concept_edges)
    levels: list[dict[Member, str]] = [{} for _ in range(max(heights.values()))]
    for member, edge in value_edges.items():
        # A value that is listed beside concepts stays itself until their level.
        levels[0][member] = edge.parent if heights[edge.parent] == 1 else format_member(member)
        if heights[edge.parent] > 1 and member != edge.parent:
            levels[heights[edge.parent] - 1][format_member(member)] = edge.parent
    for member, edge in concept_edges.items():
        levels[heights[edge.parent] - 1][member] = edge.parent
    names = {heights[edge.parent]: edge.level for edge in edges if edge.level}
    level_names = tuple(names[height] for height in sorted(names)) if len(names) == len(levels) else ()
    return GroupHierarchy(ranges, tuple(tuple(level.items()) for level in levels), level_names)


def _compute_heights(concepts: list[str], concept_edges: dict[Member, HierarchyEdge]) -> dict[str, int]:
    """Return the height of each concept, which is one more than that of its highest child."""
    children: dict[str, list[str]] = {concept: [] for concept in concepts}
    for member, edge in concept_edges.items():
        children[edge.parent].append(str(member))
    heights: dict[str, int] = {}
    try:
        for concept in TopologicalSorter(children).static_order():
            heights[concept] = 1 + max((heights[child] for child in children[concept]), default=0)
    except CycleError as error:
        cycle = error.args[1]
        raise Error(f"the groups form a cycle: {' < '.join(map(repr, cycle))}", concept_edges[cycle[-2]].span) from None
    return heights


def _validate_and_sort_ranges(ranges: list[tuple[Range, Span]]) -> tuple[Range, ...]:
    kinds = set()
    for bounds, span in ranges:
        kinds |= {isinstance(bound, str) for bound in (bounds.low, bounds.high) if bound is not None}
        if len(kinds) > 1:
            raise Error("the ranges mix numbers and text", span)
        if _is_greater(bounds.low, bounds.high):
            raise Error(f"the range of {bounds.parent!r} ends before it starts", span)
    ranges.sort(key=lambda pair: (pair[0].low is not None, pair[0].low, pair[0].high is None, pair[0].high))
    for (lower, _), (higher, span) in pairwise(ranges):
        if _is_greater(lower.high, higher.low, True) or (lower.low, lower.high) == (higher.low, higher.high):
            message = f"the ranges of {lower.parent!r} ({lower}) and {higher.parent!r} ({higher}) overlap"
            raise Error(message, span, "two ranges may share only an endpoint")
    return tuple(bounds for bounds, _ in ranges)


def _is_greater(left: Member | None, right: Member | None, if_unbounded: bool = False) -> bool:
    if left is None or right is None:
        return if_unbounded
    return isinstance(left, str) == isinstance(right, str) and left > right  # type: ignore[operator]
