"""Collects a sample of the rows of a cluster, within its limit on collected rows."""

from fractions import Fraction

from dmql.common.sql import sql
from dmql.context import Context
from dmql.logical.relations import Relation, Sample
from dmql.physical.backend_selection import push_down_sample
from dmql.physical.row_limit import count_rows, find_row_limit
from dmql.preprocessing.transform import derive_scan

_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS = 100_000, 10_000_000


def fetch_sample(rows: Relation, row_count: int, seed: int, context: Context) -> Relation:
    """Collect a uniform sample of the `row_count` `rows`, within the cluster's limit, into a local table."""
    max_rows = find_row_limit(rows, context)
    assert max_rows
    size = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // len(rows.columns), max_rows * 9 // 10)
    # With the same seed, this would select the lowest hashes of a `with sample` again.
    sample = push_down_sample(Sample(rows, Fraction(size, row_count), seed + 1), context)
    # The limit spares the job that would count the rows.
    template = "select * from (select * from $rows limit $limit) order by hash($columns)"
    query = sample.build_query(template, limit=max_rows, columns=[column.sql for column in rows.attributes])
    table = context.database.create_temp_table(query, context.parameters)
    return derive_scan(rows, sql("select * from $table", table=table), rows.attributes)


def sample_beyond_limit(rows: Relation, seed: int, context: Context) -> Relation:
    """Return `rows`, or a sample if they are on a cluster and too many to collect."""
    max_rows = find_row_limit(rows, context)
    if max_rows and (row_count := count_rows(rows, context)) > max_rows:
        return fetch_sample(rows, row_count, seed, context)
    return rows
