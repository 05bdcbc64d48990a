"""Decides where a plan runs. Tasks receive the decision, and never inspect the connected databases."""

from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum, auto

from dmql.backend.columns import Column
from dmql.common.sql import Expression, sql, to_column, with_alias
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation, Sample, Where
from dmql.logical.spec import SAMPLE, SEED, MiningSpec
lazy from dmql.connectors.distributed_backend import DistributedQuery


class Backend(StrEnum):
    LOCAL = auto()
    """DuckDB holds every table."""
    REMOTE = auto()
    """A database server holds some table, so rows are expensive to fetch."""
    SPARK = auto()
    """A cluster holds some table, and its executors can run kernels."""


def select_backend(rows: Relation, context: Context) -> Backend:
    federation = context.database.federation
    if federation is None or not context.database.is_remote(query := rows.to_query()):
        return Backend.LOCAL
    return Backend.SPARK if federation.has_cluster_table(query, context.parameters) else Backend.REMOTE


def translate_for_spark(rows: Relation, values: Sequence[Expression], context: Context) -> DistributedQuery | None:
    """Return a Spark query that selects `values` from `rows`, or None if Spark cannot compute them alone."""
    if (federation := context.database.federation) is None or not values:
        return None
    query = rows.build_select(*(with_alias(value, f"c{index}") for index, value in enumerate(values)))
    return federation.to_distributed_query(query, context.parameters)


def create_spark_view(rows: DistributedQuery, query: str, columns: Sequence[Column], context: Context) -> Expression:
    """Return a table, valid for this statement, that stands for the Spark SQL `query` on the cluster of `rows`."""
    assert context.database.federation
    return context.database.federation.create_derived_table(rows.cluster, query, columns)


def push_down_sample(sample: Sample, context: Context) -> Sample:
    """Draw `sample` on Spark if its rows are there, since DuckDB's hash function would need them all collected."""
    rows = translate_for_spark(sample.input, [*(column.sql for column in sample.attributes), *sample.keys], context)
    if rows is None:
        return sample
    names, keys = rows.names[: len(sample.columns)], rows.names[len(sample.columns) :]
    query = rows.cluster.build_sample_query(rows.query, names, keys, sample.fraction, sample.seed)
    view = create_spark_view(rows, query, list(map(Column, names, rows.types, strict=False)), context)
    selected = [with_alias(to_column(name), column.name) for name, column in zip(names, sample.columns, strict=True)]
    return replace(sample, spark_query=sql("select $selected from $view", selected=selected, view=view))


def sample_rows_by(spec: MiningSpec, keys: Sequence[Attribute], context: Context) -> Relation:
    """Return the rows to mine, sampled so that rows with equal `keys` stay together."""
    if (fraction := spec.options[SAMPLE]) is None or not keys:
        return spec.rows
    rows = push_down_sample(Sample(spec.scan, fraction, spec.options[SEED], tuple(key.sql for key in keys)), context)
    return rows if spec.condition is None else Where(rows, spec.condition)
