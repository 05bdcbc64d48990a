"""Defines the two sets of rows that `mine changes` compares, and aggregates them by group."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from sqlglot import exp

from dmql.common.array_types import Floats
from dmql.common.arrays import to_floats, to_numpy
from dmql.common.sql import Expression, add_group_by, make_or, sql, to_literal, with_alias
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Relation, Where
from dmql.mining.changes.measures import DENOMINATOR, NUMERATOR, NUMERATOR_SQUARES, PRODUCTS, SplitMeasure
from dmql.mining.time_series.calendar import INTEGER_UNIT, Calendar
from dmql.mining.time_series.period_labels import parse_period_labels
from dmql.mining.time_series.series import TimeSeries
from dmql.mining.time_series.spec import TimeSeriesNode
from dmql.physical.operators import Operator, Query

BEFORE, AFTER = range(2)
_MAX_MOMENT = 1e140
"""Test statistics multiply two moments."""


@dataclass(frozen=True)
class Sides:
    """Each field has the side before the change, then the side after it."""

    names: tuple[str, str]
    rows: tuple[Relation, Relation]

    @cached_property
    def conditions(self) -> list[Expression]:
        """The condition of each side if both filter the same rows, so that one scan reads them; otherwise empty."""
        before, after = self.rows
        is_shared = isinstance(before, Where) and isinstance(after, Where) and before.input == after.input
        return [rows.condition for rows in self.rows if isinstance(rows, Where) and is_shared]

    @cached_property
    def pooled_rows(self) -> Relation:
        """The rows from which bins are derived: both sides, or the side after if their sources differ."""
        after = self.rows[AFTER]
        return Where(after.input, make_or(self.conditions)) if self.conditions and isinstance(after, Where) else after


@dataclass(frozen=True)
class SideMoments:
    keys: list[pa.ChunkedArray]
    moments: Floats
    """Has shape (moments, sides, groups). Several groups may have the same keys."""

    def split_keys(self) -> list[SideMoments]:
        return [SideMoments([key], self.moments) for key in self.keys]


@dataclass(frozen=True)
class VersusSides(Operator[Sides]):
    after: Relation
    before: Relation
    names: tuple[str, str]

    def execute(self, context: Context) -> Sides:
        return Sides(self.names, (self.before, self.after))


@dataclass(frozen=True)
class SelectPeriods(Operator[Sides]):
    """Selects the last complete period, and the one before it."""

    input: Operator[TimeSeries]
    node: TimeSeriesNode

    def execute(self, context: Context) -> Sides:
        series, node = self.input.run(context), self.node
        calendar, labels = series.calendar, [str(label) for label in series.periods.to_pylist()]
        is_complete = ~series.is_partial & ~series.is_empty.all(axis=0)
        if not (last := int(np.flatnonzero(is_complete).max(initial=0))):
            extent = format_count(len(labels), calendar.name)
            message = f"`{node.over.name}` spans {extent}, with no complete one that follows another"
            raise Error(message, node.spec.span, "`generalize` it to shorter periods, or use `for … versus …`")
        if last + 1 < len(labels):
            context.add_note(f"excluded {labels[-1]}, which is incomplete")
        if series.is_partial[last - 1]:
            context.add_note(f"{labels[last - 1]} is incomplete, so part of the change is due to its missing rows")
        slots = series.slots[last - 1 : last + 1].tolist()
        before, after = (Where(node.input, condition) for condition in self._build_conditions(calendar, slots, context))
        return Sides((labels[last - 1], labels[last]), (before, after))

    def _build_conditions(self, calendar: Calendar, slots: list[int], context: Context) -> list[Expression]:
        time, rows = self.node.over, self.node.input
        if calendar.unit == INTEGER_UNIT:
            starts = calendar.compute_starts(np.array(slots)).tolist()
            return [sql("$time = $start", time=time.sql, start=start) for start in starts]
        if time.type.is_date:
            template = "$time >= $start and $time < $end"
            bounds = [self._build_bounds(calendar, slot) for slot in slots]
            # Whole days have fewer distinct values to group by.
            is_daily = all(bound.is_type("date") for pair in bounds for bound in pair)
            value = sql("cast($time as date)", time=time.sql) if is_daily and time.type.name != "DATE" else time.sql
            return [sql(template, time=value, start=start, end=end) for start, end in bounds]
        label = sql("cast(cast($x as bigint) as text)" if time.type.is_number else "cast($x as text)", x=time.value)
        query = rows.build_query("select distinct $label from $rows order by 1", label=label)
        labels = [text for (text,) in context.fetch_rows(query) if text and text.strip()]
        parsed = parse_period_labels(labels, time)
        assert parsed
        label_slots = calendar.locate_slots(np.array(parsed.starts, "datetime64[s]").astype(np.int64))
        members = [[to_literal(labels[index]) for index in np.flatnonzero(label_slots == slot)] for slot in slots]
        return [sql("$label in ($texts)", label=label, texts=texts) if texts else exp.false() for texts in members]

    @staticmethod
    def _build_bounds(calendar: Calendar, slot: int) -> list[Expression]:
        seconds = calendar.compute_starts(np.array([slot, slot + 1])) - calendar.tolerance
        texts = [str(time).replace("T", " ") for time in seconds.astype("datetime64[s]")]
        if calendar.is_absolute:
            return [sql("cast($text as timestamptz)", text=f"{text}+00") for text in texts]
        if all(text.endswith(" 00:00:00") for text in texts):
            return [sql("cast($text as date)", text=text.split()[0]) for text in texts]
        return [sql("cast($text as timestamp)", text=text) for text in texts]


def fetch_moments(
    sides: Sides,
    measure: SplitMeasure,
    keys: Sequence[Expression],
    context: Context,
    where: Expression | None = None,
    limit: int | None = None,
) -> SideMoments:
    """Group the rows of `sides` that satisfy `where` by `keys`, in the database.

    A result of `limit` or more groups may be incomplete.
    """
    aggregates = list(dict.fromkeys(measure.moments))

    def fetch_groups(rows: Relation, side_keys: Sequence[Expression]) -> pa.Table:
        columns = [*keys, *side_keys, *(sql("cast($moment as double)", moment=moment) for moment in aggregates)]
        selected = (with_alias(column, f"dmql_column_{index}") for index, column in enumerate(columns))
        query = (Where(rows, where) if where else rows).build_select(*selected)
        query = add_group_by(query, len(keys) + len(side_keys))
        if limit:
            query.set("limit", exp.Limit(expression=to_literal(limit)))
        return Query(query).run(context)

    if sides.conditions:
        flags = [sql("case when $condition then 1 else 0 end", condition=condition) for condition in sides.conditions]
        groups = fetch_groups(sides.pooled_rows, flags)
        membership = np.stack([to_numpy(column) for column in groups.columns[len(keys) : len(keys) + 2]])
    else:
        before, after = (fetch_groups(rows, []) for rows in sides.rows)
        groups = pa.concat_tables([before, after], promote_options="permissive")
        membership = np.repeat(np.eye(2), [before.num_rows, after.num_rows], axis=1)
    columns = groups.columns[-len(aggregates) :]
    values = np.stack([to_numpy(columns[aggregates.index(moment)]) for moment in measure.moments])
    if not (abs(values) < _MAX_MOMENT).all():
        message = f"`{measure.attribute.name}` reads values that are infinite, NaN or too large to square"
        raise Error(message, measure.attribute.span, "exclude those rows, as in `where isfinite(x)`")
    values[NUMERATOR] *= measure.factor
    values[NUMERATOR_SQUARES] *= measure.factor**2
    if len(values) > DENOMINATOR:
        values[PRODUCTS] *= measure.factor
    return SideMoments(groups.columns[: len(keys)], values[:, None] * membership)


def fetch_measure(
    rows: Relation, measure: SplitMeasure, keys: Sequence[Expression], context: Context
) -> tuple[list[pa.ChunkedArray], Floats]:
    """Return the groups of `rows` by `keys`, and the measure of each as SQL computes it, with NaN for NULL."""
    columns = [*keys, sql("cast($measure as double)", measure=measure.attribute.sql)]
    query = rows.build_select(*(with_alias(column, f"dmql_column_{index}") for index, column in enumerate(columns)))
    groups = Query(add_group_by(query, len(keys))).run(context)
    return groups.columns[:-1], to_floats(groups.columns[-1])
