"""Filters, sorts and limits the rows of a result."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sqlglot import exp

from dmql.backend.error_translation import locate_sql_errors
from dmql.common.arrays import to_arrow, to_numpy
from dmql.common.result_table import ResultTable
from dmql.common.sql import Expression, sql, to_column
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error, Span
from dmql.logical.spec import Ordering, Predicate
from dmql.physical.operators import Operator

_ROW_INDEX = "dmql_position"


@dataclass(frozen=True)
class FilterRows(Operator[ResultTable]):
    input: Operator[ResultTable]
    predicate: Predicate

    def execute(self, context: Context) -> ResultTable:
        table = self.input.run(context)
        rows = table.data.take(to_arrow(select_row_indices(table.data, context, self.predicate)))
        if table.data.num_rows and not rows.num_rows:
            context.add_note(f"`such that` kept none of the {format_count(table.data.num_rows, 'row')} found")
        return replace(table, data=rows)


@dataclass(frozen=True)
class SortRows(Operator[ResultTable]):
    input: Operator[ResultTable]
    ordering: Ordering
    limit: int | None = None

    def execute(self, context: Context) -> ResultTable:
        table = self.input.run(context)
        indices = select_row_indices(table.data, context, ordering=self.ordering, limit=self.limit)
        return replace(table, data=table.data.take(to_arrow(indices)))


@dataclass(frozen=True)
class LimitRows(Operator[ResultTable]):
    input: Operator[ResultTable]
    count: int

    def execute(self, context: Context) -> ResultTable:
        table = self.input.run(context)
        return replace(table, data=table.data.slice(0, self.count))


def select_row_indices(
    rows: pa.Table,
    context: Context,
    predicate: Predicate | None = None,
    ordering: Ordering | None = None,
    limit: int | None = None,
) -> NDArray[np.int64]:
    """Return the indices of the first `limit` of `rows` that satisfy `predicate`, sorted stably by `ordering`."""
    indices = _query_indices(rows, predicate.sql, [], None, predicate.span, context) if predicate else None
    if ordering is None:
        return (np.arange(rows.num_rows) if indices is None else indices)[:limit]
    keys = [_resolve_ordinal(key, rows.column_names, ordering.span) for key in ordering.keys]
    if indices is None:
        return _query_indices(rows, exp.true(), keys, limit, ordering.span, context)
    return indices.take(_query_indices(rows.take(to_arrow(indices)), exp.true(), keys, limit, ordering.span, context))


def _query_indices(
    rows: pa.Table, condition: Expression, keys: list[Expression], limit: int | None, span: Span, context: Context
) -> NDArray[np.int64]:
    """Select only row indices in SQL, so that ties keep the task's order and columns keep their types."""
    view = context.database.register_temp_view(rows.append_column(_ROW_INDEX, to_arrow(np.arange(rows.num_rows))))
    template = "select $index from $view where $condition order by 1 limit $limit"
    query = sql(template, index=to_column(_ROW_INDEX), view=view, condition=condition, limit=limit)
    query.args["order"].set("expressions", [*keys, exp.Ordered(this=to_column(_ROW_INDEX))])
    with locate_sql_errors(span, rows.column_names):
        return to_numpy(context.fetch_table(query).column(0))


def _resolve_ordinal(key: Expression, names: list[str], span: Span) -> Expression:
    """Return a copy of `key` in which an ordinal, as in `order by 2`, is the name of that result column."""
    key = key.copy()
    if key.this.is_int:
        if not 1 <= (ordinal := int(key.this.name)) <= len(names):
            raise Error(f"the result has no column {ordinal}", span)
        key.set("this", to_column(names[ordinal - 1]))
    return key
