"""Defines `mine approximations`, which computes the lower and upper approximation of each class."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dmql.backend.columns import ColumnType
from dmql.common.arrays import encode_column, to_arrow, to_string_array
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import resolve_result_names
from dmql.mining.rough_sets import decision_tables
from dmql.mining.rough_sets.decision_tables import BOUNDARY, BuildDecisionTable, DecisionTable, MineDecisionTable
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator
from dmql.preprocessing.feature_matrix import plan_feature_matrix
from dmql.rendering.charts import builders
from dmql.rendering.charts.columns import read_numbers
from dmql.rendering.charts.spec import Chart, ChartRegistry, Scale, Series
from dmql.task import Task

MAX_CLASSES = 100
"""Limited because each row of `.members` lists its possible classes."""

_ADDED_COLUMNS = ("region", "classes")


class MineApproximations(MineDecisionTable):
    """Emits the sizes of each class's approximations."""


def bind_approximations(spec: MiningSpec, context: Context) -> MineApproximations:
    if not spec.analyze:
        raise Error("the statement has no decision attribute", spec.span, "add `analyze ATTRIBUTE`")
    return decision_tables.bind_decision_table(MineApproximations, spec, context)


@dataclass(frozen=True)
class ApproximateClasses(Operator[ResultTable]):
    input: Operator[DecisionTable]
    decision: Attribute

    def execute(self, context: Context) -> ResultTable:
        table = self.input.run(context)
        assert table.decision
        values = [*table.conditions, table.decision.sort_key or table.decision.sql, table.decision.sql]
        computed = [Attribute(f"c{index}", value, ColumnType("ANY")) for index, value in enumerate(values)]
        matrix = plan_feature_matrix([], table.rows, context, [*table.rows.attributes, *computed]).run(context)
        return _build_result(matrix.passthrough, len(table.rows.attributes), self.decision, context)


def plan_approximations(node: MineApproximations, backend: Backend, context: Context) -> ApproximateClasses:
    assert node.decision
    return ApproximateClasses(BuildDecisionTable(node, node.input.to_query()), node.decision)


def _build_result(rows: pa.Table, column_count: int, decision: Attribute, context: Context) -> ResultTable:
    """`rows` has `column_count` source columns, then the conditions, the decision's sort key and the decision."""
    *conditions, ranks, decisions = rows.columns[column_count:]
    classes, distinct = encode_column(ranks)
    if len(distinct) > MAX_CLASSES:
        message = f"{decision.name} has {len(distinct):,} values, and the limit is {MAX_CLASSES} classes"
        raise Error(message, decision.span, "`generalize` it")
    representatives = np.zeros(len(distinct), np.int64)
    representatives[classes] = np.arange(len(classes))
    labels = decisions.take(to_arrow(representatives)).combine_chunks()
    if pa.types.is_dictionary(labels.type):
        labels = labels.dictionary_decode()

    granules = decision_tables.build_granules(decision_tables.encode_columns(conditions), classes, None)
    has_class = np.zeros((len(granules), len(labels)), np.bool_)
    has_class[granules.row_granules, classes] = True
    granule_ids, class_ids = np.nonzero(has_class)
    is_boundary = granules.decisions == BOUNDARY
    lower = np.bincount(class_ids, (granules.sizes * ~is_boundary)[granule_ids]).astype(np.int64)
    upper = np.bincount(class_ids, granules.sizes[granule_ids]).astype(np.int64)
    measures = {"lower": lower, "upper": upper, "boundary": upper - lower, "accuracy": lower / upper}
    measures["count"] = np.bincount(classes)
    context.add_note(
        f"the attributes determine {decision.name} for {lower.sum():,} of {format_count(len(classes), 'row')}: "
        f"a dependency of {granules.dependency:{PERCENT_FORMAT}}"
    )

    row_granules = to_arrow(granules.row_granules)
    regions = to_string_array(["lower", "boundary"]).take(to_arrow(is_boundary.view(np.int8)))
    offsets = to_arrow(np.searchsorted(granule_ids, np.arange(len(granules) + 1)))
    possible = pa.LargeListArray.from_arrays(offsets, labels.take(to_arrow(class_ids)))
    names = resolve_result_names(rows.column_names[:column_count], _ADDED_COLUMNS, context)
    members = [*rows.columns[:column_count], regions.take(row_granules), possible.take(row_granules)]
    side_tables = {"members": ResultTable(pa.table(members, [*names, *_ADDED_COLUMNS]))}
    data = pa.table({"class": labels, **{name: to_arrow(values) for name, values in measures.items()}})
    return ResultTable(data, side_tables=side_tables, formats={"accuracy": PERCENT_FORMAT})


def _plot_approximations(table: ResultTable) -> Chart:
    chart = builders.build_bar_chart(table, ["class"], "count", title="Approximations of each class", noun="row")
    names = {"lower": "lower approximation", "count": "class size", "upper": "upper approximation"}
    bar_count = len(chart.labels)
    series = (Series(label, tuple(read_numbers(table, name)[:bar_count].tolist())) for name, label in names.items())
    return replace(chart, series=tuple(series), scale=Scale("rows"))


APPROXIMATIONS_TASK = Task(
    "approximations",
    summary="the lower and upper approximation of each class",
    example="mine approximations from loans analyze outcome",
    measures=("lower", "upper", "boundary", "accuracy"),
    bind=bind_approximations,
    plan=plan_approximations,
    clauses=decision_tables.CLAUSES,
    charts=ChartRegistry({"bar chart": _plot_approximations}, _plot_approximations),
)
