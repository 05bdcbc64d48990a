"""Aggregates a measure by group and period, on one calendar."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
from sqlglot import exp

from dmql.backend.columns import ColumnType
from dmql.common.array_types import Flags, Floats, Int64s
from dmql.common.arrays import to_arrow, to_floats, to_numpy
from dmql.common.sql import Expression, add_group_by, quote_identifier, sql, to_column, to_literal, with_alias
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Attribute
from dmql.mining.time_series import calendar_inference as inference
from dmql.mining.time_series import coverage
from dmql.mining.time_series.calendar import DAY, INTEGER_UNIT, UNITS, Calendar, PeriodUnit, to_local_times
from dmql.mining.time_series.calendar_inference import MAX_PERIODS
from dmql.mining.time_series.period_labels import ParsedLabels, parse_period_labels
from dmql.mining.time_series.spec import TimeSeriesNode, list_period_units, make_time_type_error
from dmql.physical.operators import Operator, Query

_MAX_GROUPS, _MAX_CELLS = 10_000, 2_000_000
_MAX_INTEGER = 2**62


@dataclass(frozen=True, eq=False)
class TimeSeries:
    """One time series per group. The arrays have shape (groups, periods) unless stated."""

    calendar: Calendar
    groups: list[pa.ChunkedArray]
    """One column per group key."""
    slots: Int64s
    """The calendar slot of each period."""
    values: Floats
    """NaN marks a missing value."""
    is_empty: Flags
    is_partial: Flags
    """Has shape (periods,)."""
    duration_changes: Floats
    """The fraction of each period that a clock change or a leap day adds or removes. Has shape (periods,)."""
    time: Expression
    """The date or the integer of a source row, from which its period follows."""

    @cached_property
    def periods(self) -> pa.Array:
        """The label of each period."""
        return self.calendar.build_labels(self.slots)

    @property
    def num_rows(self) -> int:
        return int(self.values.size)


def plan_series(node: TimeSeriesNode) -> Operator[TimeSeries]:
    if node.unit and node.over.type.is_date:
        return _plan_aggregation(node, node.over, node.unit)
    return ChooseCalendar(node)


@dataclass(frozen=True)
class ChooseCalendar(Operator[TimeSeries]):
    """Scans the distinct times, to parse period labels and to find the step."""

    node: TimeSeriesNode

    def execute(self, context: Context) -> TimeSeries:
        node = self.node
        operator = self._plan_dates(context) if node.over.type.is_date else self._plan_labels(context)
        return operator.run(context)

    def _plan_dates(self, context: Context) -> FillPeriods:
        node, time = self.node, self.node.over
        query = node.input.build_query("select $time, count(*) from $rows group by 1", time=_build_finite_time(time))
        counts = context.fetch_table(query).drop_null()
        times, timezone = _to_instants(counts.column(0)), _get_timezone(counts.column(0))
        # Sorting is faster than np.unique's hashing. Fractions of a second leave duplicates.
        instants = np.sort(times)
        instants = instants[np.diff(instants, prepend=instants[:1] - 1) > 0]
        row_counts = to_numpy(counts.column(1))
        # `generalize` without a level requests at least one level above the day.
        min_unit = UNITS["month" if node.spec.generalize else "day" if time.type.name == "DATE" else "second"]
        calendar = inference.choose_calendar(instants, row_counts, timezone, min_unit)
        name, choices = quote_identifier(time.name), ", ".join(list_period_units(time))
        context.add_note(f"by {calendar.name}; `generalize {name} to …` sets {choices}")
        return _plan_aggregation(node, time, calendar.unit, calendar)

    def _plan_labels(self, context: Context) -> FillPeriods:
        node, time = self.node, self.node.over
        template = "select distinct $time from $rows where $time is not null limit $limit"
        query = node.input.build_query(template, time=time.value, limit=MAX_PERIODS + 1)
        values = sorted(context.fetch_table(query).column(0).to_pylist())
        if len(values) > MAX_PERIODS:
            raise _make_period_limit_error(time, f"over {MAX_PERIODS:,} values")
        if time.type.is_number:
            if fraction := next((value for value in values if value != int(value)), None):
                raise make_time_type_error(time, str(fraction))
            if any(abs(value) >= _MAX_INTEGER for value in values):
                hint = "divide it, as in `over n // 1000`"
                raise Error(f"`{time.name}` has values too large for a period index", time.span, hint)
            values = list(map(int, values))
            time = replace(time, sql=sql("cast($time as bigint)", time=time.value), type=ColumnType("BIGINT"))
        labels = [label for label in map(str, values) if label.strip()]
        if parsed := parse_period_labels(labels, time):
            return self._plan_parsed_labels(time, labels, parsed, context)
        if labels and time.type.is_text:
            raise make_time_type_error(time, labels[0])
        if labels and node.spec.generalize:
            raise Error(f"`generalize` needs dates or period codes, and `{time.name}` has '{labels[0]}'", time.span)
        integers = np.array(values if labels else [0], np.int64)
        # Integer periods can have a step, such as 5 for census years.
        calendar = Calendar(INTEGER_UNIT, int(np.gcd.reduce(integers - integers[0])) or 1, int(integers[0]))
        time = time if labels else replace(time, sql=sql("cast(null as bigint)"), type=ColumnType("BIGINT"))
        return _plan_aggregation(node, time, INTEGER_UNIT, calendar)

    def _plan_parsed_labels(
        self, time: Attribute, labels: list[str], parsed: ParsedLabels, context: Context
    ) -> FillPeriods:
        node, unit = self.node, self.node.unit
        if unit and unit.seconds < parsed.unit.seconds:
            raise Error(f"`{time.name}` holds {parsed.unit}s, which cannot be divided into {unit}s", time.span)
        if not unit and node.spec.generalize:
            unit = UNITS["month" if parsed.unit.seconds < 28 * DAY else parsed.unit.name]
        # The cast to an enum is a hash lookup of the label's index.
        enum = exp.DataType(this=exp.DType.ENUM, expressions=list(map(to_literal, labels)))
        code = exp.TryCast(this=sql("cast($time as varchar)", time=time.sql), to=enum)
        starts = f"[{', '.join(map(str, parsed.starts))}]"
        lookup = sql("list_extract(cast($starts as date[]), enum_code($code) + 1::bigint)", starts=starts, code=code)
        instants = np.unique(np.array(parsed.starts, "datetime64[s]").astype(np.int64))
        calendar = inference.build_unit_calendar(unit or parsed.unit, instants, None)
        if not unit and len(instants) > 2:
            calendar = inference.infer_native_calendar(instants, None) or calendar
        context.add_note(f"read {time.name} as {parsed.unit}s: '{labels[0]}' starts on {parsed.starts[0]}")
        dates = replace(time, sql=lookup, type=ColumnType("DATE"))
        return _plan_aggregation(node, dates, calendar.unit, None if unit else calendar)


def _build_finite_time(time: Attribute) -> Expression:
    """Return `time` with NULL for the infinities."""
    if not time.type.is_date:
        return time.sql
    value = time.sql if time.type.name == "DATE" or _has_timezone(time) else sql("cast($t as timestamp)", t=time.sql)
    return sql("case when isfinite($time) then $value end", time=time.sql, value=value)


def _has_timezone(time: Attribute) -> bool:
    return "TIME ZONE" in time.type.name


def _get_timezone(times: pa.ChunkedArray) -> str | None:
    return getattr(times.type, "tz", None)


def _to_instants(times: pa.ChunkedArray) -> Int64s:
    if pa.types.is_date(times.type):
        return to_numpy(times.cast(pa.int32())).astype(np.int64) * DAY
    integers: Int64s = to_numpy(times.cast(pa.int64()))
    return integers // (1_000_000 if pa.types.is_timestamp(times.type) else 1)


def _build_period_key(time: Attribute, unit: PeriodUnit) -> Expression:
    """Return an expression that is equal for the rows of one `unit`."""
    if unit == INTEGER_UNIT:
        return time.sql
    if unit.seconds < DAY and _has_timezone(time):
        # Local time repeats an hour when clocks go back, and UTC hours split those of +05:30.
        template = "floor(epoch($time)) - (minute($time) * 60 + second($time)) % $seconds"
        return sql(template, time=_build_finite_time(time), seconds=unit.seconds)
    local_time = sql("cast($t as timestamp)" if unit.seconds < DAY else "cast($t as date)", t=_build_finite_time(time))
    return local_time if unit.name == "day" else sql(f"date_trunc('{unit.name}', $time)", time=local_time)


def _plan_aggregation(
    node: TimeSeriesNode, time: Attribute, unit: PeriodUnit, calendar: Calendar | None = None
) -> FillPeriods:
    keys = {f"key_{index}": key.value for index, key in enumerate(node.group_by)}
    # A calendar with a tolerance has at most one instant in each period.
    key_unit = UNITS["day" if time.type.name == "DATE" else "second"] if calendar and calendar.tolerance else unit
    columns = keys | {
        "period": _build_period_key(time, key_unit),
        "value": sql("cast($measure as double)", measure=node.measure.sql),
        "row_count": sql("count(*)"),
        "earliest": sql("min($time)", time=_build_finite_time(time)),
        "latest": sql("max($time)", time=_build_finite_time(time)),
    }
    query = node.input.build_select(*(with_alias(value, name) for name, value in columns.items()))
    query = add_group_by(query, len(keys) + 1)
    if keys:
        template = "select *, dense_rank() over (order by $keys) as series from ($cells) order by series"
        query = sql(template, keys=list(map(to_column, keys)), cells=query)
    return FillPeriods(Query(query), node, unit, calendar, time.sql)


@dataclass(frozen=True)
class FillPeriods(Operator[TimeSeries]):
    """Gives every group the same consecutive periods, including those that have no rows."""

    input: Query
    node: TimeSeriesNode
    unit: PeriodUnit
    calendar: Calendar | None = field(repr=False)
    """None if the statement names `unit`, so that no scan has preceded `input`."""
    time: Expression = field(repr=False)

    def execute(self, context: Context) -> TimeSeries:
        node, cells = self.node, self.input.run(context)
        if cells["period"].null_count:
            undated = to_numpy(cells.filter(cells["period"].is_null())["row_count"]).sum()
            context.add_note(f"excluded {format_count(int(undated), 'row')} with no {node.over.name}")
            cells = cells.filter(cells["period"].is_valid())
        series = to_numpy(cells["series"]) if node.group_by else np.zeros(cells.num_rows)
        _, first_rows, groups = np.unique(series, return_index=True, return_inverse=True)
        bounds = np.stack([_to_instants(cells["earliest"]), _to_instants(cells["latest"])])
        calendar = self.calendar or self._anchor_calendar(bounds, _get_timezone(cells["earliest"]), context)
        cell_slots = calendar.locate_slots(bounds[0])
        slot_count = int(cell_slots.max(initial=-1)) + 1
        if slot_count > MAX_PERIODS:
            raise _make_period_limit_error(node.over, format_count(slot_count, calendar.name))
        slots = np.arange(slot_count)
        if self.unit != INTEGER_UNIT:
            calendar = inference.infer_open_slots(calendar, np.unique(cell_slots))
            slots = slots[calendar.mark_open_slots(slots)]
        check_size(len(first_rows), len(slots), calendar)

        periods, shape = np.searchsorted(slots, cell_slots), (len(first_rows), len(slots))
        has_gaps = cells.num_rows < shape[0] * shape[1]
        values = np.full(shape, _evaluate_empty_period(node, context) if has_gaps else np.nan)
        row_counts = np.zeros(shape, np.int64)
        values[groups, periods], row_counts[groups, periods] = to_floats(cells["value"]), to_numpy(cells["row_count"])
        is_missing = coverage.mark_missing_periods(calendar, row_counts, values)
        is_partial, duration_changes = np.zeros(len(slots), np.bool_), np.zeros(len(slots))
        if self.unit != INTEGER_UNIT and len(slots):
            times = bounds if calendar.is_absolute else to_local_times(bounds.ravel(), calendar.timezone).reshape(2, -1)
            earliest, latest = np.full((2, len(slots)), np.nan)
            np.fmin.at(earliest, periods, times[0])
            np.fmax.at(latest, periods, times[1])
            is_outage = is_missing.any(axis=0) & np.isnan(earliest)
            is_partial = coverage.mark_partial_periods(calendar, slots, earliest, latest, is_outage)
            is_incomplete = coverage.mark_incomplete_periods(calendar, slots, latest - earliest, row_counts.max(axis=0))
            is_partial |= is_incomplete & ~np.isnan(earliest)
            is_missing |= is_incomplete & np.isnan(earliest)
            duration_changes = coverage.measure_clock_changes(calendar, slots, row_counts.sum(axis=0))
            if calendar.seconds == UNITS["month"].seconds and (latest > earliest).any():
                duration_changes += coverage.measure_short_months(calendar, slots)
        values[np.isinf(values) | is_missing | ((row_counts == 0) & (duration_changes == 1))] = np.nan
        keys = [column.take(to_arrow(first_rows)) for column in cells.columns[: len(node.group_by)]]
        return TimeSeries(calendar, keys, slots, values, row_counts == 0, is_partial, duration_changes, self.time)

    def _anchor_calendar(self, bounds: Int64s, timezone: str | None, context: Context) -> Calendar:
        """Return the calendar of `unit`, anchored on the data's own dates if it has one instant in each period."""
        calendar, instants = inference.build_unit_calendar(self.unit, bounds, timezone), np.unique(bounds)
        if (bounds[0] == bounds[1]).all() and (native := inference.infer_native_calendar(instants, timezone)):
            if native.seconds == calendar.seconds and self.unit.name == "week":
                return native
            if native.seconds > calendar.seconds and len(instants) > 2:
                context.add_note(f"the data has one time in each {native.name}; omit `generalize` to follow it")
        return calendar


def _make_period_limit_error(time: Attribute, extent: str) -> Error:
    hint = "`generalize` it to longer periods, or exclude outlying values with `where`"
    return Error(f"`{time.name}` spans {extent}, and the limit is {MAX_PERIODS:,}", hint=hint)


def check_size(group_count: int, period_count: int, calendar: Calendar) -> None:
    if group_count > _MAX_GROUPS or group_count * period_count > _MAX_CELLS:
        limits = f"the limits are {_MAX_GROUPS:,} series and {_MAX_CELLS:,} rows"
        periods, hint = format_count(period_count, calendar.name), "use fewer groups or longer periods"
        raise Error(f"{group_count:,} series of {periods} are too many; {limits}", hint=hint)


def _evaluate_empty_period(node: TimeSeriesNode, context: Context) -> float:
    """Return the measure over no rows: 0 for sums, counts and their differences; NaN for all others."""
    wrapper = exp.Paren(this=node.measure.sql.copy())
    for total in list(wrapper.find_all(exp.Sum, exp.CountIf)):
        aggregate = total.parent if isinstance(total.parent, exp.Filter) else total
        aggregate.replace(sql("coalesce($total, 0)", total=aggregate))
    query = node.input.build_query("select cast($measure as double) from $rows where false", measure=wrapper)
    (value,) = context.fetch_row(query)
    return np.nan if value is None else float(value)
