"""Defines the state that a connection keeps between statements, and the bound queries that produce it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dmql.backend.timezones import StatementTimezones
from dmql.common.result_table import ResultTable
from dmql.context import Context
from dmql.parser import nodes
lazy from dmql.binder.cubes import CubeSchema
lazy from dmql.logical.relations import LogicalPlan
lazy from dmql.olap.cuboid_cache import Cuboid
lazy from dmql.olap.dimensions import CubeAxis, NavigationState
lazy from dmql.physical.planner import NodePlanner


@dataclass(frozen=True)
class BoundQuery:
    """A logical plan, with what the pipeline needs to plan it and to record its result."""

    kind: str
    plan: LogicalPlan
    plan_source: NodePlanner[Any]
    context: Context
    """The context, including the parameters of earlier statements that still apply."""
    finish_result: Callable[[ResultTable], ResultTable]
    """Adds notes on the final rows, and applies `display as`."""
    build_state: Callable[[ResultTable], CubeView | DescriptionView | None] = lambda table: None
    """Takes the root operator's output, and builds the state that the next OLAP operation starts from."""


@dataclass(frozen=True)
class AxisSummary:
    """What a front end needs to offer the OLAP operations on one dimension."""

    name: str
    level_index: int | None = None
    """0 is the lowest level. It is None for a dimension that is not in the result."""
    level_name: str = ""
    """The name by which `slice` refers to the members."""
    column: str = ""
    """The result column that has the members."""


@dataclass(frozen=True, eq=False)
class DescriptionView:
    """A characterization or comparison, which each OLAP operation binds again."""

    statement: nodes.Mine
    parameters: Mapping[str, object]
    levels: tuple[tuple[str, int], ...]
    state: NavigationState | None = None
    """None until the first operation, which starts from `levels`."""

    def list_axes(self) -> list[AxisSummary]:
        if self.state:
            return list(map(_summarize_axis, self.state.axes))
        return [AxisSummary(name, index, name, name) for name, index in self.levels]


@dataclass(frozen=True, eq=False)
class CubeView:
    """A cube's navigation state, with the cached cells of its last result."""

    schema: CubeSchema
    state: NavigationState
    cells: Cuboid
    revision: int
    fingerprint: str | None

    def list_axes(self) -> list[AxisSummary]:
        keys = {axis.dimension.key for axis in self.state.axes}
        absent = [AxisSummary(name) for name in self.schema.declared_names if name.lower() not in keys]
        return [*map(_summarize_axis, self.state.axes), *absent]

    def can_depend_on(self, table: str) -> bool:
        """Return whether the cells may depend on `table`. The fingerprint names source tables, quoting odd names."""
        is_plain = table.isascii() and table.isidentifier()
        return not is_plain or bool(re.search(rf"main\W+{table}\W|EMPTY_RESULT", self.fingerprint or "", re.IGNORECASE))


def _summarize_axis(axis: CubeAxis) -> AxisSummary:
    column = axis.columns[-1][0]
    return AxisSummary(
        axis.dimension.name, axis.level_index, axis.level.name if axis.dimension.is_calendar else column, column
    )


@dataclass
class SessionState:
    last_result: ResultTable | None = None
    """The last result that has columns."""
    last_statement: nodes.Statement | None = None
    """The statement that produced `last_result`."""
    last_mined: tuple[ResultTable, Mapping[str, object]] | None = None
    """The default input of `drill through`, and its parameters. Plain SQL and `drill through` do not change it."""
    navigation_state: CubeView | DescriptionView | None = None
    """The input of the next OLAP operation. Plain SQL does not change it."""
    navigation_timezones: StatementTimezones = field(default_factory=StatementTimezones)
    """The timezones in which `navigation_state` was computed."""
