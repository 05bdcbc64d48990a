"""Defines the first rows of a relation, and finds the attributes for which they are not representative."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

from dmql.common.sql import Expression, sql
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation, Scan
from dmql.mining.profiling.counting import fetch_counts

_MAX_OUTSIDE_FRACTION = 0.1


@dataclass(frozen=True)
class Prefix(Relation):
    """The first rows of `input`."""

    input: Relation
    row_count: int

    @property
    def scan(self) -> Scan:
        return self.input.scan

    def to_query(self) -> Expression:
        return self.input.build_query("select * from $rows limit $limit", limit=self.row_count)


def find_shifted_attributes(attributes: Sequence[Attribute], prefix: Prefix, context: Context) -> set[Attribute]:
    """Return the numeric `attributes` with many values outside their range in `prefix`, as in a sorted table."""
    if not (numbers := [attribute for attribute in attributes if attribute.type.is_number]):
        return set()
    values = [sql("cast($value as double)", value=attribute.value) for attribute in numbers]
    extremes = [sql(template, value=value) for value in values for template in ("min($value)", "max($value)")]
    aggregates = []
    for value, (low, high) in zip(
        values, batched(context.fetch_row(prefix.build_select(*extremes)), 2, strict=True), strict=True
    ):
        total = sql("count($value)", value=value)
        template = "count(case when $value < $low or $value > $high then 1 end)"
        aggregates += [total, total.copy() if low is None else sql(template, value=value, low=low, high=high)]
    counts = batched(fetch_counts(aggregates, prefix.input, context), 2, strict=True)
    return {
        attribute
        for attribute, (total_count, outside_count) in zip(numbers, counts, strict=True)
        if outside_count > _MAX_OUTSIDE_FRACTION * total_count
    }
