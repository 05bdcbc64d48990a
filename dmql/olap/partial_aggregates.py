"""Decomposes measures into partial aggregates that merge from finer cells into coarser ones."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlglot import exp

from dmql.common.aggregates import decompose_aggregate, is_decomposable, merge_partial, split_filter
from dmql.common.sql import Expression, sql, to_column
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation

_PARTIAL_PREFIX = "dmql_part_"


@dataclass(frozen=True)
class BitmapBuckets:
    """Counts distinct integers quickly by grouping them into blocks of 64 with one bit per value."""

    key: Expression
    partials: dict[str, Expression]
    merges: tuple[Expression, ...]
    """Each expression computes one measure of a cell from the partial aggregates of its buckets."""


@dataclass(frozen=True)
class MeasurePlan:
    outputs: tuple[Attribute, ...]
    partials: dict[str, Expression]
    """The aggregates to compute from the rows, keyed by the names that `merges` references."""
    merges: tuple[Expression, ...]
    """Each expression computes one measure from the partial aggregates of its cells."""
    is_additive: bool
    """If false, `merges` is valid only for a single cell, and another grouping must rescan the rows."""
    buckets: BitmapBuckets | None = None

    def __str__(self) -> str:
        return ", ".join(self.names)

    @property
    def names(self) -> list[str]:
        return [measure.name for measure in self.outputs]

    @property
    def merged_partials(self) -> dict[str, Expression]:
        """For additive measures, these expressions merge each partial aggregate of finer cells."""
        functions = {name: type(split_filter(partial)[0]) for name, partial in self.partials.items()}
        return {name: merge_partial(function, to_column(name)) for name, function in functions.items()}


NO_MEASURES = MeasurePlan((), {}, (), is_additive=True)


def decompose_measures(measures: Sequence[Attribute], rows: Relation, context: Context) -> MeasurePlan:
    """Sums, counts, minima, maxima and arithmetic on them are mergeable. An average becomes sum / count."""
    partials: dict[Expression, str] = {}
    bitmap_column = _find_count_distinct_integer(measures, rows)
    distinct = bitmap_column and exp.Distinct(expressions=[bitmap_column.copy()])

    def register_partial(aggregate: Expression) -> Expression:
        return to_column(partials.setdefault(aggregate.copy(), f"{_PARTIAL_PREFIX}{len(partials)}"))

    def build_merge(node: Expression) -> Expression:
        if not isinstance(node, exp.AggFunc | exp.Filter):
            return node
        if distinct and isinstance(node, exp.Count) and node.this == distinct:
            bits = sql("bit_or(cast(1 as ubigint) << cast($number & 63 as ubigint))", number=bitmap_column)
            return merge_partial(exp.Count, sql("bit_count($bits)", bits=register_partial(bits)))
        is_average = isinstance(split_filter(node)[0], exp.Avg)
        if not is_decomposable(node) or (is_average and not _is_numeric_average(node, rows, context)):
            return node.copy()
        return decompose_aggregate(node, register_partial)

    buckets = None
    if not any(measure.sql.find(exp.Window, exp.Select) for measure in measures):
        merges = tuple(measure.sql.transform(build_merge) for measure in measures)
        by_name = {name: partial for partial, name in partials.items()}
        if all(map(_has_only_partials, merges)):
            if bitmap_column is None:
                return MeasurePlan(tuple(measures), by_name, merges, is_additive=True)
            buckets = BitmapBuckets(sql("$number >> 6", number=bitmap_column), by_name, merges)
    holistic = {f"{_PARTIAL_PREFIX}{index}": measure.sql for index, measure in enumerate(measures)}
    identities = tuple(sql("any_value($partial)", partial=to_column(name)) for name in holistic)
    return MeasurePlan(tuple(measures), holistic, identities, is_additive=False, buckets=buckets)


def _find_count_distinct_integer(measures: Sequence[Attribute], rows: Relation) -> Expression | None:
    """Return the first integer column that is the argument of a `count(distinct …)`."""
    for count in (count for measure in measures for count in measure.sql.find_all(exp.Count)):
        value = count.this.expressions[0] if isinstance(count.this, exp.Distinct) else None
        attribute = rows.get_attribute(value.name) if isinstance(value, exp.Column) else None
        if attribute and attribute.type.is_integer:
            return attribute.sql
    return None


def _is_numeric_average(average: Expression, rows: Relation, context: Context) -> bool:
    """Exclude averages of dates and intervals, which have no corresponding sum."""
    attribute = rows.get_attribute(average.this.name) if isinstance(average.this, exp.Column) else None
    if attribute:
        return attribute.type.is_number
    return context.describe_query(rows.build_select(average))[0].type.is_float


def _has_only_partials(merge: Expression) -> bool:
    """A function unknown to sqlglot may be an aggregate, even one that references no column."""
    all_partials = all(column.name.startswith(_PARTIAL_PREFIX) for column in merge.find_all(exp.Column))
    functions = merge.find_all(exp.AggFunc, exp.Anonymous)
    return all_partials and all(function.find(exp.Column) for function in functions)
