"""Defines the nodes above the relations of a logical plan: mining, scoring, and the clauses on their result."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dmql.catalog.results import SavedResult
from dmql.common.literals import Constant
from dmql.errors import Span
from dmql.logical.options import BoundOptions
from dmql.logical.relations import LogicalPlan, Relation
from dmql.logical.spec import MiningSpec, Ordering, Predicate


@dataclass(frozen=True)
class SourceNode(LogicalPlan):
    """Computes a result table from the relation `input`. Each plan has exactly one such node."""

    input: Relation


@dataclass(frozen=True)
class MiningNode(SourceNode):
    """Emits a task's result. Each task's subclass adds what its `bind` function resolved."""

    spec: MiningSpec


@dataclass(frozen=True)
class ScoringNode(SourceNode):
    """Applies a saved model to the rows of `input`."""

    model_name: str
    model: SavedResult = field(repr=False)
    for_class: Constant | None
    top: int | None
    """What this limits depends on the model: rules return this many items for each basket."""
    spans: Mapping[str, Span] = field(compare=False, repr=False)
    """The location of `model`, of `source` and of each clause by keyword."""
    options: BoundOptions = field(repr=False)
    is_ranked: bool = field(default=False, repr=False)
    """Whether a Limit above this node relies on the best rows coming first."""


class Predict(ScoringNode):
    """Emits the model's prediction for each input row or basket."""


class Evaluate(ScoringNode):
    """Emits the metrics of the model's predictions against the true targets."""


@dataclass(frozen=True)
class Filter(LogicalPlan):
    """Emits the result rows that satisfy `such that`."""

    input: LogicalPlan
    predicate: Predicate


@dataclass(frozen=True)
class Sort(LogicalPlan):
    """Emits the result rows sorted by `order by` or `top N by`. Ties keep their input order."""

    input: LogicalPlan
    ordering: Ordering


@dataclass(frozen=True)
class Limit(LogicalPlan):
    """Emits the first `count` result rows."""

    input: LogicalPlan
    count: int
