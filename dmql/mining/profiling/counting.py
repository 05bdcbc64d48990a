"""Counts the rows that satisfy the conditions of findings, with aggregates that every source computes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched

from dmql.common.sql import Expression, sql
from dmql.context import Context
from dmql.logical.relations import Relation
from dmql.mining.profiling.findings import Finding

_AGGREGATES_PER_QUERY = 200


def count_finding_rows(findings: Sequence[Finding], rows: Relation, context: Context) -> list[Finding]:
    """Return `findings`, with a count for each that has a condition."""
    pending = {index: item.condition for index, item in enumerate(findings) if item.condition and item.count is None}
    aggregates = [sql("count(case when $condition then 1 end)", condition=condition) for condition in pending.values()]
    counts = dict(zip(pending, fetch_counts(aggregates, rows, context), strict=True))
    return [replace(finding, count=counts.get(index, finding.count)) for index, finding in enumerate(findings)]


def fetch_counts(aggregates: Sequence[Expression], rows: Relation, context: Context) -> list[int]:
    """Evaluate integer `aggregates` in batches, since databases limit the length of a select list."""
    batches = batched(aggregates, _AGGREGATES_PER_QUERY, strict=False)
    return [value for batch in batches for value in context.fetch_row(rows.build_select(*batch))]
