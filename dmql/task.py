"""Defines the interface between a mining task and the planner; no other stage is task-specific."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from dmql.catalog.results import SavedResult
from dmql.common.result_table import ResultTable
from dmql.common.sql import Expression
from dmql.context import Context
from dmql.logical.options import BoundOptions, Option
from dmql.logical.plan import MiningNode, ScoringNode
from dmql.logical.relations import Attribute
from dmql.logical.spec import SAMPLE, SEED, MiningSpec
from dmql.olap.dimensions import NavigationNode, NavigationState
from dmql.olap.hierarchy_resolution import AttributeHierarchy
from dmql.physical.planner import NodePlanner
from dmql.rendering.charts.spec import ChartRegistry
from dmql.rendering.presentation import ViewBuilder

COMMON_CLAUSES = frozenset(
    {"as", "from", "where", "group by", "having", "with", "such that", "top", "order by", "display as"}
)


@dataclass(frozen=True)
class ModelFormat:
    """Defines how `load model` and `export model` handle the JSON in `ResultTable.model`."""

    restore: Callable[[str, Context], ResultTable]
    """Rebuilds the result, with its `model`. Raises `msgspec.DecodeError` if the JSON is corrupt."""
    build_query: Callable[[str, BoundOptions, Context], Expression]
    """Takes the model and the export's options; returns a query equivalent to `predict`."""
    serialize: Callable[[SavedResult, Context], str] = lambda saved, context: saved.model or ""
    """Returns the JSON that the others take. A model that is partly the rows of its result adds them here."""
    build_pmml: Callable[[str], bytes] | None = None


class Navigator[N](Protocol):
    """Implements `roll up` and the other OLAP operations for a result that has `ResultTable.levels`."""

    def resolve_hierarchy(self, node: N, attribute: Attribute, context: Context) -> AttributeHierarchy:
        """Return the hierarchy that the result of `node` used, or would use, for `attribute`."""

    def bind_state(self, node: N, state: NavigationState) -> NavigationNode:
        """Return the node that computes `node` at exactly the levels of `state`. `Task.plan` plans it."""


@dataclass(frozen=True)
class Task:
    kind: str
    summary: str
    example: str
    """A statement that runs on the demo database."""
    bind: Callable[[MiningSpec, Context], MiningNode]
    """Validates the clauses, infers what they leave out, and returns the task's logical node."""
    plan: NodePlanner[Any]
    clauses: frozenset[str] = frozenset()
    """The task-specific clauses. Include `group by` if it is meaningful without `having`."""
    task_options: tuple[Option[Any], ...] = ()
    methods: Mapping[str, tuple[Option[Any], ...]] = field(default_factory=dict)
    """The values of `using`, each with the options that only some methods take. The first is the default."""
    build_notes: Callable[[pa.Table], Iterable[str]] = lambda rows: ()
    """Returns notes on the rows that remain after `such that` and `top`."""
    score: NodePlanner[ScoringNode] | None = None
    """Plans `predict` and `evaluate` for a named result of this task."""
    scoring_options: tuple[Option[Any], ...] = ()
    """The options of `predict` and `evaluate`."""
    is_top_per_basket: bool = False
    """Whether `top N` in `predict` limits the items of each basket, not the rows of the result."""
    model_format: ModelFormat | None = None
    navigator: Navigator[Any] | None = None
    measures: tuple[str, ...] = ()
    """The example's result columns to filter or rank by, for help and completion."""
    list_columns: tuple[str, ...] = ()
    """The result columns for which `'x' in COLUMN` must reach the optimizer unchanged."""
    extra_examples: tuple[str, ...] = ()
    """Help shows these statements, which run in order on the demo database."""
    has_measure_list: bool = False
    """Whether `analyze` lists aggregates to show beside the count, as in the textbook's descriptions."""
    views: Mapping[str, ViewBuilder] = field(default_factory=dict)
    """The text forms of `display as`. A result lists those that apply to it in `ResultTable.view_names`."""
    charts: ChartRegistry | None = None
    """If this is None, charts are inferred from the result's columns."""

    @property
    def options(self) -> tuple[Option[Any], ...]:
        by_method = {option.name: option for options in self.methods.values() for option in options}
        return (*self.task_options, *by_method.values(), SAMPLE, SEED)
