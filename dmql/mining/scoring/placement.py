"""Chooses where a scoring query runs: in DuckDB, or as exported SQL on the cluster that holds the rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlglot import exp

from dmql.backend.columns import Column, ColumnType
from dmql.common.sql import Expression, sql, to_column
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation
from dmql.mining.scoring.query_builder import ScoringQueryBuilder
from dmql.mining.scoring.sql_dialects import build_portable_value, build_value_sql, to_dialect
from dmql.physical.backend_selection import create_spark_view, translate_for_spark
from dmql.preprocessing.feature_matrix import is_numeric
lazy from dmql.connectors.distributed_backend import DistributedQuery

INDEX_TYPE, SCORE_TYPE, TEXT_TYPE = ColumnType("BIGINT"), ColumnType("DOUBLE"), ColumnType("VARCHAR")


@dataclass(frozen=True)
class ScoringSite:
    builder: ScoringQueryBuilder
    source: Expression
    """The `source` argument of `ScoringQueryBuilder.build_query`."""
    passthrough: list[Expression]
    """Additional values of each row, as expressions over `source`."""
    context: Context
    remote: DistributedQuery | None = None

    def to_local_query(self, query: exp.Select, output_types: Sequence[ColumnType]) -> Expression:
        """Return `query` as DuckDB can run it. Its columns are `passthrough`, then those of `output_types`."""
        if self.remote is None:
            return query
        order, limit, dialect = query.args.get("order"), query.args.get("limit"), self.remote.cluster.dialect
        remote_query = query.copy()
        remote_query.set("order", order.copy() if order and limit else None)
        types = [*self.remote.types[: len(query.selects) - len(output_types)], *output_types]
        columns = [Column(column.alias, dtype) for column, dtype in zip(query.selects, types, strict=True)]
        text = to_dialect(remote_query, dialect.name, pretty=False)
        scored = create_spark_view(self.remote, text, columns, self.context)
        if limit:
            # Repeat the limit, so that the planner knows how few rows are transferred.
            scored = exp.select("*").from_(scored).limit(limit).subquery()
        ordered = sql("select * from $scored", scored=scored)
        ordered.set("order", order)
        return ordered


def find_cluster_rows(
    attributes: Sequence[Attribute], passthrough: Sequence[Expression], rows: Relation, context: Context
) -> DistributedQuery | None:
    """Return the rows on their cluster, if it can compute them, `attributes` and `passthrough` by itself."""
    # Databases differ in how they cast other types to text.
    if not all(is_numeric(column) or column.type.is_boolean or column.type.is_text for column in attributes):
        return None
    return translate_for_spark(rows, [*passthrough, *(column.sql for column in attributes)], context)


def choose_scoring_site(
    attributes: Sequence[Attribute],
    passthrough: Sequence[Expression],
    rows: Relation,
    context: Context,
    non_null: Collection[str] = (),
) -> ScoringSite:
    remote = find_cluster_rows(attributes, passthrough, rows, context)
    if remote is None:
        builder = ScoringQueryBuilder({column.name: build_value_sql(column) for column in attributes}, None, non_null)
        return ScoringSite(builder, rows.table.copy(), [value.copy() for value in passthrough], context)
    dialect, columns = remote.cluster.dialect.name, list(map(to_column, remote.names))
    pairs = zip(attributes, columns[len(passthrough) :], strict=True)
    values = {col.name: build_portable_value(Attribute(col.name, value, col.type), dialect) for col, value in pairs}
    builder, source = ScoringQueryBuilder(values, dialect, non_null), exp.Var(this=f"({remote.query}) as unscored")
    return ScoringSite(builder, source, columns[: len(passthrough)], context, remote)
