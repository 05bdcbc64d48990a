"""Infers a calendar from the distinct instants of the data: its step, its anchor, and its open days and hours."""

from dataclasses import replace
from math import log

import numpy as np

from dmql.common.array_types import Int64s
from dmql.mining.time_series.calendar import (
    DAY,
    HOUR,
    MONDAY,
    UNITS,
    WEEK,
    Calendar,
    PeriodUnit,
    split_week,
    to_local_times,
    to_months,
)

MAX_PERIODS = 50_000
_MAX_HOURLY_SPAN, _MAX_DAILY_SPAN, _MAX_WEEKLY_SPAN = 3 * DAY, 183 * DAY, 700 * DAY
_MAX_NATIVE_PERIODS = 5_000
_STEP_TOLERANCE = 0.05
"""The relative difference allowed between the median interval and the step."""
_MAX_JITTER = 0.3
"""The distance allowed between an instant and the start of its slot, in steps."""
_MIN_INTERVALS, _MIN_JITTERED_TIMES = 3, 8
"""The evidence needed for a step of several units, and for one that fits only approximately."""
_CLOSURE_SIGNIFICANCE = 1e-3
_MIN_MODE_FRACTION = 0.8


def choose_calendar(instants: Int64s, row_counts: Int64s, timezone: str | None, min_unit: PeriodUnit) -> Calendar:
    """Return the data's own calendar if it is regular, else that of a unit with a readable number of periods.

    `instants` are distinct and ascending, and `row_counts` has the number of rows at each distinct time, in any order.
    """
    span = int(instants[-1] - instants[0]) if len(instants) else 0
    name = "hour" if span <= _MAX_HOURLY_SPAN else "day" if span <= _MAX_DAILY_SPAN else "week"
    seconds = max(UNITS["month" if span > _MAX_WEEKLY_SPAN else name].seconds, min_unit.seconds)
    if (native := infer_native_calendar(instants, timezone)) and native.seconds >= min(min_unit.seconds, WEEK):
        is_small = span < _MAX_NATIVE_PERIODS * native.seconds and row_counts.sum() <= MAX_PERIODS
        # A longer unit would hold a varying number of steps, as a month holds 4 or 5 weeks.
        if native.seconds > DAY or (is_small and find_usual_count(row_counts)):
            return native
    if len(instants) > 2:
        seconds = max(seconds, int(0.9 * np.median(np.diff(instants))))
    unit = next((unit for unit in UNITS.values() if unit.seconds >= seconds), UNITS["year"])
    return build_unit_calendar(unit, instants, timezone)


def find_usual_count(row_counts: Int64s) -> int:
    """Return the count that nearly all of `row_counts` equal, as for regular measurements; 0 if they vary."""
    median = _find_median(row_counts) if len(row_counts) else 0
    return median if np.count_nonzero(row_counts == median) >= _MIN_MODE_FRACTION * len(row_counts) else 0


def build_unit_calendar(unit: PeriodUnit, instants: Int64s, timezone: str | None) -> Calendar:
    """Return the calendar of whole units whose first period holds the earliest of `instants`."""
    first = int(instants.min()) if instants.size else 0
    local = to_local_times(np.array([first]), timezone)
    if unit.months:
        return Calendar(unit, 1, int(to_months(local)[0]) // unit.months * unit.months, timezone)
    is_absolute = bool(timezone) and unit.seconds < DAY
    origin = (first if is_absolute else int(local[0])) - int(local[0] - MONDAY) % unit.seconds
    return Calendar(unit, 1, origin, timezone, is_absolute)


def infer_native_calendar(instants: Int64s, timezone: str | None) -> Calendar | None:
    """Return a calendar with a slot for each of the distinct ascending `instants`; None if they are irregular."""
    if not 1 < len(instants) <= MAX_PERIODS:
        return None
    local = to_local_times(instants, timezone)
    intervals = np.diff(local)
    interval = _find_median(intervals)
    is_whole_weeks = len(intervals) >= _MIN_INTERVALS and not (intervals % WEEK).any()
    if interval >= 28 * DAY and not is_whole_weeks and (month_intervals := np.diff(to_months(local))).all():
        months = int(np.gcd.reduce(month_intervals))
        unit = UNITS["year" if months % 12 == 0 else "quarter" if months % 3 == 0 else "month"]
        step = months // unit.months
        is_regular = _find_median(month_intervals) == months and (step == 1 or len(intervals) >= _MIN_INTERVALS)
        return replace(build_unit_calendar(unit, instants, timezone), step=step) if is_regular else None
    for unit in reversed([unit for unit in UNITS.values() if not unit.months]):
        step = round(interval / unit.seconds)
        has_evidence = step == 1 or (step > 1 and len(intervals) >= _MIN_INTERVALS)
        if has_evidence and abs(interval - step * unit.seconds) <= _STEP_TOLERANCE * unit.seconds:
            calendars = [(instants, True)] if timezone and unit.seconds < DAY else []
            fits = [
                _fit_origin(Calendar(unit, step, 0, timezone, is_absolute), times)
                for times, is_absolute in (*calendars, (local, False))
            ]
            if valid := [fit for fit in fits if fit]:
                return min(valid, key=lambda fit: fit[0])[1]
    return None


def _fit_origin(calendar: Calendar, times: Int64s) -> tuple[int, Calendar] | None:
    """Return the total distance from `times` to their slots, and `calendar` anchored on them; None if they misfit."""
    length = calendar.seconds
    slots, offsets = np.divmod(times - times[0] + length // 2, length)
    anchor = _find_median(offsets)
    distances = np.abs(offsets - anchor)
    max_distance = _MAX_JITTER * length if len(times) >= _MIN_JITTERED_TIMES else 0
    if distances.max() > max_distance or not np.diff(slots).all():
        return None
    origin = int(times[0]) + anchor - length // 2
    if _find_median(distances) and length >= 300:
        origin = round(origin / 60) * 60
    return int(distances.sum()), replace(calendar, origin=origin, tolerance=length // 2)


def infer_open_slots(calendar: Calendar, slots: Int64s) -> Calendar:
    """Close the weekdays and times of day absent from the distinct ascending `slots`, unless chance explains it."""
    divisor = HOUR if calendar.is_absolute else DAY
    if divisor % calendar.seconds or not len(slots) or len(slots) == (slot_count := int(slots[-1]) + 1):
        return calendar
    weekdays, times = (tuple(np.unique(part).tolist()) for part in split_week(calendar.compute_local_starts(slots)))
    day_count = slot_count * calendar.seconds / DAY
    candidate = replace(
        calendar,
        weekdays=weekdays if 1 < len(weekdays) < 7 and day_count >= 14 else (),
        times_of_day=times if 1 < len(times) < DAY // calendar.seconds and day_count >= 2 else (),
    )
    open_count = np.count_nonzero(candidate.mark_open_slots(np.arange(slot_count)))
    # The probability that every closed slot is empty, if each were empty as often as an open one.
    log_probability = (slot_count - open_count) * log(1 - len(slots) / (open_count + 1))
    return candidate if 2 * len(slots) > open_count and log_probability < log(_CLOSURE_SIGNIFICANCE) else calendar


def _find_median(values: Int64s) -> int:
    """Return the lower median, which is one of `values`."""
    return int(np.partition(values, middle := (len(values) - 1) // 2)[middle])
