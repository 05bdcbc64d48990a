"""Defines `mine reducts`, which finds the minimal attribute sets that preserve the positive region."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from dmql.common.arrays import to_arrow, to_numpy, to_string_array
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.sql import with_alias
from dmql.common.text import format_count
from dmql.context import Context
from dmql.mining.rough_sets import decision_tables, reduct_search
from dmql.mining.rough_sets.decision_tables import BuildDecisionTable, DecisionTable, Granules, MineDecisionTable
from dmql.mining.rough_sets.reduct_search import MAX_ATTRIBUTES, Reduct
from dmql.physical.operators import Operator, Query
from dmql.rendering.charts import builders
from dmql.rendering.charts.columns import format_truncation, get_column, get_side_table, join_caption
from dmql.rendering.charts.spec import Chart, ChartNotApplicableError, ChartRegistry, Heatmap, Series, chain_builders
from dmql.task import Task


class MineReducts(MineDecisionTable):
    """Emits the reducts, shortest first."""


@dataclass(frozen=True)
class FindReducts(Operator[ResultTable]):
    input: Operator[DecisionTable]

    def execute(self, context: Context) -> ResultTable:
        table = self.input.run(context)
        granules = _fetch_granules(table, context)
        return _build_result(table, granules, _search_reducts(granules, context), context)


def _fetch_granules(table: DecisionTable, context: Context) -> Granules:
    values = [*table.conditions, *([table.decision.sql] if table.decision else [])]
    selected = [with_alias(value, f"c{index}") for index, value in enumerate(values)]
    query = table.rows.build_query("select $values, count(*) from $rows group by all", values=selected)
    *keys, counts = Query(query).run(context).columns
    columns = decision_tables.encode_columns(keys)
    if table.decision:
        classes = columns.pop()
    else:
        context.add_note("with no `analyze`, a reduct discerns the same rows as all the attributes")
        classes = decision_tables.assign_granules(columns, len(counts))
    return decision_tables.build_granules(columns, classes, to_numpy(counts))


def _build_result(table: DecisionTable, granules: Granules, reducts: list[Reduct], context: Context) -> ResultTable:
    significance = reduct_search.compute_core_significance(granules, reducts[0])
    if reducts[0]:
        core_names = ", ".join(table.names[index] for index in significance)
        context.add_note(f"core: {core_names or 'no attribute is in every reduct'}")
    else:
        reason = "every row has the same class" if granules.dependency else "the attributes determine no row's class"
        context.add_note(f"the reduct is empty, since {reason}")
    names, sizes = to_string_array(table.names), np.array([len(reduct) for reduct in reducts], np.int64)
    members = names.take(to_arrow(np.array([index for reduct in reducts for index in reduct], np.int64)))
    attributes = pa.ListArray.from_arrays(to_arrow(np.cumsum([0, *sizes], dtype=np.int32)), members)
    dependency = to_arrow(np.full(len(reducts), granules.dependency))
    core = names.take(to_arrow(np.array(list(significance), np.int64)))
    core_table = pa.table({"attribute": core, "significance": to_arrow(np.array(list(significance.values()), float))})
    side_tables = {"core": ResultTable(core_table, formats={"significance": PERCENT_FORMAT})}
    data = pa.table({"attributes": attributes, "dependency": dependency, "size": to_arrow(sizes)})
    return ResultTable(data, side_tables=side_tables, formats={"dependency": PERCENT_FORMAT})


def _search_reducts(granules: Granules, context: Context) -> list[Reduct]:
    if reducts := reduct_search.find_all_reducts(granules, context.thread_pool.check_cancelled):
        return reducts
    reason = f"there are too many attribute sets to validate on {format_count(len(granules), 'distinct row')}"
    if len(granules.codes) > MAX_ATTRIBUTES:
        reason = f"all are listed for up to {MAX_ATTRIBUTES} attributes, and there are {len(granules.codes):,}"
    context.add_note(f"this is one reduct, found greedily, and perhaps not the shortest: {reason}")
    return [reduct_search.find_greedy_reduct(granules, context.thread_pool.check_cancelled)]


def _plot_reducts(table: ResultTable) -> Chart:
    reducts = get_column(table, "attributes").slice(0, builders.MAX_MATRIX_SIZE).to_pylist()
    counts = Counter(name for reduct in reducts for name in reduct)
    names = [name for name, _ in counts.most_common(builders.MAX_MATRIX_SIZE)]
    if not names:
        raise ChartNotApplicableError("the reduct is empty")
    reduct_caption = format_truncation(len(reducts), table.data.num_rows, "reduct")
    return Heatmap(
        title="The attributes of each reduct",
        caption=join_caption(reduct_caption, format_truncation(len(names), len(counts), "attribute", "most frequent")),
        y_title="attribute",
        x_title="reduct",
        labels=tuple(str(number + 1) for number in range(len(reducts))),
        rows=tuple(Series(name, tuple(float(name in reduct) for reduct in reducts)) for name in names),
        cell_labels=tuple(tuple("●" if name in reduct else "" for reduct in reducts) for name in names),
    )


def _plot_core(table: ResultTable) -> Chart:
    core, title = get_side_table(table, "core"), "Significance of each core attribute"
    return builders.build_bar_chart(core, ["attribute"], "significance", title=title, noun="attribute")


def _plot_default(table: ResultTable) -> Chart:
    """Plot the core if there is only one reduct, since the two are then equal."""
    return _plot_core(table) if table.data.num_rows == 1 else _plot_reducts(table)


_CHARTS = {"crosstab": _plot_reducts, "bar chart": _plot_core}

REDUCTS_TASK = Task(
    "reducts",
    summary="minimal sets of attributes that determine a class",
    example="mine reducts from loans analyze outcome",
    measures=("dependency",),
    bind=partial(decision_tables.bind_decision_table, MineReducts),
    plan=lambda node, backend, context: FindReducts(BuildDecisionTable(node, node.input.to_query())),
    clauses=decision_tables.CLAUSES,
    charts=ChartRegistry(_CHARTS, chain_builders(_plot_default, _plot_reducts), {"core": _plot_core}),
)
