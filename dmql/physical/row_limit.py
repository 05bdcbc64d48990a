"""Chooses between collecting the rows of a cluster and leaving them there, by the limit on collected rows."""

from dataclasses import dataclass, field

from dmql.common.sql import sql
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Relation
from dmql.physical.backend_selection import translate_for_spark
from dmql.physical.operators import Operator


@dataclass(frozen=True)
class ChooseByRowCount[T](Operator[T]):
    """Runs `collected` if there are at most `max_rows` rows, and else `distributed`."""

    max_rows: int
    collected: Operator[T]
    distributed: Operator[T]
    rows: Relation = field(repr=False)

    def execute(self, context: Context) -> T:
        is_small = count_rows(self.rows, context) <= self.max_rows
        return (self.collected if is_small else self.distributed).run(context)


@dataclass(frozen=True)
class RefuseDistribution[T](Operator[T]):
    """Stands for a statement that needs all `rows` on one machine, because of `cause`."""

    cause: str
    alternative: str = field(repr=False)
    rows: Relation = field(repr=False)

    def execute(self, context: Context) -> T:
        remote = translate_for_spark(self.rows, [sql("1")], context)
        assert remote
        error = remote.cluster.build_limit_error(count_rows(self.rows, context))
        message = f"{self.cause} cannot run on the cluster: {error.message}"
        raise Error(message, hint=f"{self.alternative}; or {error.hint}")


def count_rows(rows: Relation, context: Context) -> int:
    """The count is fetched from a connected database only once in a statement."""
    return int(context.fetch_row(rows.build_select(sql("count(*)")))[0])


def find_row_limit(rows: Relation, context: Context) -> int | None:
    """Return the most rows that may be collected, or None if no cluster can compute `rows` alone."""
    remote = translate_for_spark(rows, [column.sql for column in rows.attributes], context)
    return remote.cluster.max_rows if remote else None


def exceeds_row_limit(rows: Relation, row_count: int, context: Context) -> bool:
    return row_count > (find_row_limit(rows, context) or row_count)


def plan_by_row_count[T](
    rows: Relation, collected: Operator[T], distributed: Operator[T], context: Context
) -> Operator[T]:
    """Return a choice between the operators, or just `collected` if the rows cannot stay on a cluster."""
    max_rows = find_row_limit(rows, context)
    return ChooseByRowCount(max_rows, collected, distributed, rows) if max_rows else collected
