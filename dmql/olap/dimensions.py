"""Defines dimensions, and the navigation state: the axes, slices and pivot that OLAP operations change."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from sqlglot import exp

from dmql.catalog.hierarchies import SchemaHierarchy
from dmql.common.sql import Expression
from dmql.logical.plan import SourceNode
from dmql.olap.hierarchy_resolution import AttributeHierarchy
from dmql.olap.levels import Level


@dataclass(frozen=True, eq=False)
class Dimension:
    name: str
    hierarchy: AttributeHierarchy
    is_table: bool = False
    """Whether its levels are the columns of a dimension table."""

    @property
    def key(self) -> str:
        return self.name.lower()

    @property
    def levels(self) -> tuple[Level, ...]:
        return self.hierarchy.levels

    @property
    def top_index(self) -> int:
        return len(self.levels) - 1

    @property
    def has_paths(self) -> bool:
        """Whether a member is displayed and identified together with all of its ancestors."""
        definition = self.hierarchy.definition
        return self.is_table or (definition is not None and isinstance(definition.spec, SchemaHierarchy))

    @property
    def is_calendar(self) -> bool:
        return not self.is_table and self.hierarchy.definition is None and self.hierarchy.attribute.type.is_date

    def find_level_index(self, name: str) -> int | None:
        return next((i for i, level in enumerate(self.levels) if name.lower() in map(str.lower, level.names)), None)


@dataclass(frozen=True, eq=False)
class CubeAxis:
    """A dimension at one of its levels."""

    dimension: Dimension
    level_index: int

    @property
    def level(self) -> Level:
        return self.dimension.levels[self.level_index]

    @property
    def columns(self) -> list[tuple[str, Level]]:
        """The (header, level) pairs of the axis in the result, highest level first."""
        dimension = self.dimension
        if not dimension.has_paths:
            return [(dimension.name if self.level_index else dimension.hierarchy.attribute.name, self.level)]
        path = reversed(dimension.levels[self.level_index :])
        return [(level.sql.name if isinstance(level.sql, exp.Column) else level.name, level) for level in path]

    @property
    def keys(self) -> list[Expression]:
        """The expressions that identify the members, in sort order."""
        return [key for _, level in self.columns for key in (level.sort_key, level.sql) if key is not None]

    def __str__(self) -> str:
        name = self.dimension.name
        return name if self.level.name.lower() == name.lower() else f"{name} ({self.level.name})"


@dataclass(frozen=True, eq=False)
class Slice:
    text: str
    condition: Expression
    """The condition references the source's columns."""
    parameters: Mapping[str, object]

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, eq=False)
class NavigationState:
    axes: tuple[CubeAxis, ...]
    slices: tuple[Slice, ...] = ()
    pivot_key: str | None = None
    """The key of the dimension whose members are columns."""

    @property
    def pivot_axis(self) -> CubeAxis | None:
        return next((axis for axis in self.axes if axis.dimension.key == self.pivot_key), None)

    @property
    def parameters(self) -> dict[str, object]:
        return {name: value for sliced in self.slices for name, value in sliced.parameters.items()}

    def find_axis(self, dimension: Dimension) -> CubeAxis | None:
        return next((axis for axis in self.axes if axis.dimension.key == dimension.key), None)

    def with_level(self, dimension: Dimension, index: int) -> NavigationState:
        """Return the state with `dimension` at level `index`; above its top level, it is removed."""
        if index > dimension.top_index:
            axes = tuple(axis for axis in self.axes if axis.dimension.key != dimension.key)
            return replace(self, axes=axes, pivot_key=None if self.pivot_key == dimension.key else self.pivot_key)
        new_axis, current = CubeAxis(dimension, index), self.find_axis(dimension)
        axes = tuple(new_axis if axis is current else axis for axis in self.axes) if current else (*self.axes, new_axis)
        return replace(self, axes=axes)

    def __str__(self) -> str:
        grouping = f"by {', '.join(map(str, self.axes))}" if self.axes else "in total"
        has_and = len(self.slices) > 1
        terms = [f"({term})" if has_and and isinstance(term.condition, exp.Or) else term.text for term in self.slices]
        return f"{grouping}, where {' and '.join(terms)}" if terms else grouping


@dataclass(frozen=True)
class NavigationNode(SourceNode):
    """Emits one row for each combination of members of `axes`, from the input rows within `slices`."""

    axes: tuple[CubeAxis, ...]
    slices: tuple[Slice, ...]
    pivot: CubeAxis | None
