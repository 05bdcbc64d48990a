"""Adds `across tables` to a descriptive task, which then runs on rows that have the related features as columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import sqlglot
from msgspec import structs
from sqlglot import exp

from dmql.common.result_table import ResultTable
from dmql.common.row_source import ConditionSelector, RowSource
from dmql.common.sql import copy_tree
from dmql.context import Context
from dmql.errors import Error, attach_span
from dmql.logical.plan import MiningNode
from dmql.logical.relations import ROWS_ALIAS, Attribute, Relation
from dmql.logical.spec import MiningSpec
from dmql.mining.scoring.input_validation import materialize_random_rows
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator
from dmql.preprocessing.feature_matrix import is_numeric
from dmql.preprocessing.related import paths
from dmql.preprocessing.related.features import FeatureFormatter, RelatedFeature
from dmql.preprocessing.related.joins import get_feature_attributes, join_features
from dmql.preprocessing.related.search import SearchRelatedFeatures
from dmql.task import Task


@dataclass(frozen=True)
class MineAcrossTables(MiningNode):
    target: Attribute
    space: paths.RelatedTables


@dataclass(frozen=True)
class JoinRelatedAndMine(Operator[ResultTable]):
    """Selects the related features, joins them to the rows, then plans and runs the task."""

    node: MineAcrossTables = field(repr=False)
    space: paths.RelatedTables
    plan_task: Callable[[MiningSpec, Context], Operator[ResultTable]] = field(repr=False)

    def execute(self, context: Context) -> ResultTable:
        spec, target = self.node.spec, self.node.target
        source = materialize_random_rows(spec.rows, context)
        with attach_span(spec.clauses[paths.CLAUSE]):
            (features,) = SearchRelatedFeatures(self.space, source, target, not is_numeric(target)).run(context)
        if any(feature.tests for feature in features):
            context.add_note("the related conditions were chosen on these rows, so their measures are optimistic")
        rows = join_features(source, features, context)
        attributes = (*spec.attributes, *get_feature_attributes(rows, features))
        result = self.plan_task(replace(spec, rows=rows, attributes=attributes), context).run(context)
        return replace(result, row_source=restore_row_source(result.row_source, rows, source, features))


def restore_row_source(
    source: RowSource | None, joined: Relation, rows: Relation, features: Sequence[RelatedFeature]
) -> RowSource | None:
    """Make `source`, which reads the result of `join_features`, read `rows` and correlated subqueries."""
    if source is None or not features:
        return source
    query, root = joined.to_query(), exp.Paren(this=copy_tree(source.rows))
    for node in [node for node in root.find_all(exp.Select) if node == query]:
        node.replace(rows.to_query())
    formatter = FeatureFormatter(ROWS_ALIAS)
    values = {feature.name: sqlglot.parse_one(formatter.format_feature(feature), "duckdb") for feature in features}
    selectors = tuple(
        structs.replace(entry, operands={**entry.operands, **values}) if isinstance(entry, ConditionSelector) else entry
        for entry in source.selectors
    )
    return structs.replace(source, rows=root.this, selectors=selectors)


def add_related_tables(task: Task) -> Task:
    """Return `task` with `across tables` and its clauses. Its target is that of `analyze` or `by`."""

    def bind_node(spec: MiningSpec, context: Context) -> MiningNode:
        node, (target, *_) = task.bind(spec, context), [*spec.analyze, *filter(None, [spec.by])]
        if spec.over and paths.CLAUSE not in spec.clauses:
            raise Error("`over` needs `across tables`", spec.clauses["over"])
        space = paths.bind_related_tables(spec, target, context)
        return MineAcrossTables(spec.rows, spec, target, space) if space else node

    def plan_local_task(spec: MiningSpec, context: Context) -> Operator[ResultTable]:
        return task.plan(task.bind(spec, context), Backend.LOCAL, context)

    def plan_node(node: MiningNode, backend: Backend, context: Context) -> Operator[ResultTable]:
        if isinstance(node, MineAcrossTables):
            return JoinRelatedAndMine(node, node.space, plan_local_task)
        return task.plan(node, backend, context)

    clauses, options = task.clauses | paths.CLAUSES | {"over"}, (*task.task_options, paths.MAX_JOINS)
    return replace(task, bind=bind_node, plan=plan_node, clauses=clauses, task_options=options)
