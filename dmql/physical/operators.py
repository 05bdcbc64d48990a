"""Defines the base class of physical operators, and the leaves that read rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from time import perf_counter

import pyarrow as pa

from dmql.common.result_table import ResultTable
from dmql.common.sql import Expression
from dmql.context import Context, OperatorProfile


class Operator[T](ABC):
    """Subclasses are frozen dataclasses. `explain` prints their fields, and operators among them as children."""

    @abstractmethod
    def execute(self, context: Context) -> T:
        """Compute the output, calling `run` on each input."""

    def run(self, context: Context) -> T:
        """Execute, unless the statement is cancelled. Under `explain analyze`, record the time and `num_rows`."""
        context.thread_pool.check_cancelled()
        if context.profile is None:
            return self.execute(context)
        profile, start_time = OperatorProfile(self), perf_counter()
        context.profile.children.append(profile)
        _record_rewrites(context)  # Earlier queries belong to the calling operator.
        output = self.execute(context := replace(context, profile=profile))
        _record_rewrites(context)
        profile.seconds = perf_counter() - start_time
        profile.row_count = getattr(output.data if isinstance(output, ResultTable) else output, "num_rows", None)
        return output


def _record_rewrites(context: Context) -> None:
    names = dict.fromkeys(context.database.preaggregator.pop_rewritten_frames())
    context.add_details(f"rewrite: preaggregation of {name}" for name in names)


@dataclass(frozen=True)
class Query(Operator[pa.Table]):
    """Emits the rows of a SQL query."""

    sql: Expression

    def execute(self, context: Context) -> pa.Table:
        return context.fetch_table(self.sql)


@dataclass(frozen=True)
class FrameScan(Operator[pa.Table]):
    """Emits columns of a registered data frame, without copying them through DuckDB."""

    column_count: int
    data: pa.Table = field(repr=False)

    def execute(self, context: Context) -> pa.Table:
        return self.data


def plan_frame_scan(query: Expression, context: Context) -> FrameScan | None:
    """Return a FrameScan if `query` only projects columns of a registered data frame, else None."""
    data = context.database.project_frame(query)
    return None if data is None else FrameScan(data.num_columns, data)
