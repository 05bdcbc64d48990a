"""Plans and runs `drill through`: selects the source rows, and compares them with what the result recorded."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isclose, isfinite

import pyarrow as pa
from sqlglot import exp

from dmql.backend.database import INTERNAL_PREFIX
from dmql.common.result_table import ResultTable
from dmql.common.row_source import ConditionSelector, KeySelector, PatternSelector, PeriodSelector, RowSource
from dmql.common.sql import Expression, make_and, sql, to_subquery
from dmql.common.text import format_count
from dmql.context import Context
from dmql.logical.plan import SourceNode
from dmql.logical.relations import ROWS_ALIAS, Relation
from dmql.mining.drill_through import conditions
from dmql.mining.drill_through.selection import HIDDEN_PREFIX, SelectedRows, SelectRows
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator, Query
lazy from dmql.mining.drill_through.patterns import plan_pattern_rows

_RELATIVE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class SelectSourceRows(SourceNode):
    """Emits the rows of `input` that `row` stands for."""

    label: str
    source: RowSource = field(repr=False)
    row: pa.Table = field(repr=False)
    members: Relation | None = field(repr=False)
    """The rows of `source.member_table`."""


@dataclass(frozen=True)
class CompareWithResult(Operator[ResultTable]):
    """Emits the selected rows, with a warning if their measures differ from those of the result."""

    input: Operator[SelectedRows]
    aggregates: Query | None
    """Has a column for each measure that has an aggregate, or the row count of the source of a member table."""
    node: SelectSourceRows = field(repr=False)

    def execute(self, context: Context) -> ResultTable:
        selected, node = self.input.run(context), self.node
        size = format_count(selected.num_rows, "row")
        size += "" if selected.noun == "row" else f" of {format_count(selected.count, selected.noun)}"
        context.notes.insert(0, f"{size} for {node.label}")
        if node.source.note:
            context.add_note(node.source.note)
        if difference := self._find_difference(selected, context):
            context.add_note(f"the source has changed since the result was made: {difference}")
        visible = [index for index, name in enumerate(selected.rows.column_names) if not _is_internal(name)]
        return ResultTable(selected.rows.select(visible[:-1] if node.members else visible))

    def _find_difference(self, selected: SelectedRows, context: Context) -> str | None:
        node = self.node
        values = iter([column[0].as_py() for column in self.aggregates.run(context).columns] if self.aggregates else ())
        if node.members:
            (recorded,), current = context.fetch_row(node.members.build_select(sql("count(*)"))), next(values)
            sizes = f"it had {format_count(recorded, 'row')} and has {current:,}"
            return None if recorded == current else f"{sizes}; these are the rows that it had"
        if node.source.is_single_row and not selected.count:
            return "it no longer has this row"
        for measure in node.source.measures:
            current = next(values) if measure.aggregate else selected.count
            if not set(measure.columns) <= set(node.row.column_names):
                continue
            cells = [node.row[name][0].as_py() for name in measure.columns]
            before, after = float(sum(cell or 0 for cell in cells)), float(current or 0)
            if None in cells or not isfinite(before + after):
                continue
            if not (isclose(before, after, rel_tol=_RELATIVE_TOLERANCE, abs_tol=1e-9)):
                name = measure.columns[0] if measure.aggregate else f"the {selected.noun} count"
                return f"{name} was {before:,.12g} and is now {after:,.12g}"
        return None


def plan_drill_through(node: SelectSourceRows, backend: Backend, context: Context) -> CompareWithResult:
    source, row, rows = node.source, node.row, node.members or node.input
    keys = [selector for selector in source.selectors if isinstance(selector, KeySelector)]
    predicates = conditions.build_key_conditions(keys, row, context)
    for selector in source.selectors:
        match selector:
            case ConditionSelector():
                predicates.append(conditions.bind_condition_text(selector, row, rows, context))
            case PeriodSelector():
                predicates.append(conditions.build_period_condition(selector, row, rows, context))
    if pattern := next((selector for selector in source.selectors if isinstance(selector, PatternSelector)), None):
        return CompareWithResult(plan_pattern_rows(pattern, row, rows, predicates, context), None, node)
    query = _filter_query(rows.to_query(), predicates)
    if source.is_single_row:
        query = query.limit(1)
    aggregates = [measure.aggregate for measure in source.measures if measure.aggregate]
    totals = sql("select $aggregates from $rows", aggregates=aggregates, rows=to_subquery(query.copy(), ROWS_ALIAS))
    totals = node.input.build_select(sql("count(*)")) if node.members else totals
    return CompareWithResult(SelectRows(Query(query)), Query(totals) if aggregates or node.members else None, node)


def _filter_query(query: Expression, predicates: Sequence[Expression]) -> exp.Query:
    """Filter each branch of a union separately, so that its server can."""
    if isinstance(query, exp.Union) and not query.args.get("distinct") and not query.args.get("limit"):
        query.set("this", _filter_query(query.this, predicates))
        query.set("expression", _filter_query(query.expression, predicates))
        return query
    condition = make_and(predicates)
    has_window = any(not window.find_ancestor(exp.Select) for window in condition.find_all(exp.Window))
    template = "select * from $rows qualify $condition" if has_window else "select * from $rows where $condition"
    filtered = sql(template, rows=to_subquery(query, ROWS_ALIAS), condition=condition)
    assert isinstance(filtered, exp.Query)
    return filtered


def _is_internal(column_name: str) -> bool:
    return column_name.startswith((HIDDEN_PREFIX, f"{INTERNAL_PREFIX}class"))
