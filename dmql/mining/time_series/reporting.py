"""Provides the notes and column formats that the results of all time series tasks share."""

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Floats
from dmql.common.arrays import to_arrow
from dmql.common.text import format_count, format_names
from dmql.context import Context
from dmql.mining.time_series.calendar import Season
from dmql.mining.time_series.series import TimeSeries
from dmql.mining.value_text import format_rounded

_MAX_LISTED = 5
_WEEKDAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def to_nullable(values: Floats) -> pa.Array:
    return to_arrow(values, ~np.isnan(values))


def choose_number_format(values: Floats) -> str:
    magnitude = np.abs(values[~np.isnan(values)]).max(initial=0)
    return ",.0f" if magnitude >= 1000 else ".2f" if magnitude >= 1 else ".3g"


def report_periods(series: TimeSeries, time_name: str, partial_handling: str, context: Context) -> None:
    """Describe the calendar and its empty periods. `partial_handling` says what the task does with partial ones."""
    calendar, unit, periods = series.calendar, series.calendar.name, series.periods
    if not len(periods):
        context.add_note(f"no row has a {time_name}")
        return
    in_groups = f"{len(series.values):,} series of " if series.groups else ""
    context.notes.insert(0, f"{in_groups}{format_count(len(periods), unit)}, from {periods[0]} to {periods[-1]}")
    if calendar.weekdays:
        closed_days = [f"{name}s" for index, name in enumerate(_WEEKDAY_NAMES) if index not in calendar.weekdays]
        context.add_note(f"the calendar omits {', '.join(closed_days)}, which never have rows")
    if calendar.times_of_day:
        first, *_, last = (f"{time // 3600:02}:{time // 60 % 60:02}" for time in calendar.times_of_day)
        context.add_note(f"the calendar omits the times of day that never have rows; a day is {first} to {last}")
    for fill_value, count in zip(*np.unique(series.values[series.is_empty], return_counts=True), strict=True):
        fill_text = "missing" if np.isnan(fill_value) else format_rounded(fill_value)
        context.add_note(f"{format_count(int(count), unit)} without rows counted as {fill_text}")
    if series.is_partial.any():
        labels = [str(periods[int(index)]) for index in np.flatnonzero(series.is_partial)]
        names = " and ".join(labels) if len(labels) < 3 else format_names(labels, _MAX_LISTED)
        context.add_note(f"partial periods, {partial_handling}: {names}")


def report_short_seasons(seasons: list[Season], complete_count: int, context: Context) -> None:
    for season in seasons:
        if season.scope is None and int(season.length) <= complete_count < season.min_periods:
            required = f"{season.min_periods:,} periods"
            context.add_note(f"detecting a {season.name} season needs {required}, and there are {complete_count:,}")
