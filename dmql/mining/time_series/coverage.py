"""Finds the periods whose value is not comparable with the others: missing, partial, or of unusual duration."""

import numpy as np

from dmql.common.array_types import Flags, Floats, Int64s
from dmql.mining.time_series.calendar import (
    DAY,
    HOUR,
    INTEGER_UNIT,
    MONDAY,
    WEEK,
    Calendar,
    compute_utc_offsets,
    to_months,
)
from dmql.mining.time_series.calendar_inference import find_usual_count

_RUN_SIGNIFICANCE = 0.01
_MIN_ADJACENT_ROWS = 3
_PARTIAL_TOLERANCE = 0.02
"""A period is partial if its uncovered fraction exceeds that of the other periods by this much."""
_MIN_READINGS, _MIN_COVERAGE = 5, 0.9
_CLOCK_CHANGE_MONTHS = (2, 3, 8, 9, 10)
"""March, April, September, October and November, with 0 for January."""


def mark_missing_periods(calendar: Calendar, row_counts: Int64s, values: Floats) -> Flags:
    """Mark the empty periods that are missing data, not zeros. The arrays have shape (groups, periods).

    A run of empty periods is missing if it is too long for chance, given how often its series has an empty period.
    """
    is_missing, totals = np.zeros(row_counts.shape, np.bool_), row_counts.sum(axis=0)
    # Events pause overnight, so a shorter run of them is no outage.
    min_outage_length = (
        2 if calendar.unit == INTEGER_UNIT else max(2, len(calendar.times_of_day) or DAY // calendar.seconds)
    )
    has_rows = row_counts > 0
    started, unfinished = np.maximum.accumulate(has_rows, 1), np.maximum.accumulate(has_rows[:, ::-1], 1)[:, ::-1]
    is_sparse = 2 * has_rows.sum(axis=1) < (started & unfinished).sum(axis=1)
    # Among sparse events, a few consecutive periods with one row each are chance, not regular readings.
    can_be_measured = 2 * np.count_nonzero(is_sparse) <= len(is_sparse)
    for group in np.flatnonzero(~has_rows.all(axis=1) & ~is_sparse):
        counts = row_counts[group]
        present = np.flatnonzero(counts)
        is_measured = can_be_measured and bool(find_usual_count(counts[present]))
        if is_measured and (values[group, present] == 0).any():
            # A source that records its zeros omits only what it has not measured.
            is_missing[group] = counts == 0
            continue
        starts, ends = np.flatnonzero(np.diff(counts == 0, prepend=False, append=False)).reshape(-1, 2).T
        empty_rate = min(max(len(starts) - 1, 0.5) / len(present), 1)
        is_long = len(present) * empty_rate ** (ends - starts) < _RUN_SIGNIFICANCE
        for start, end in zip(starts[is_long], ends[is_long], strict=True):
            # Events that dwindle before a run, or that other groups still record, have really stopped.
            adjacent = counts[[index for index in (start - 1, end) if 0 <= index < len(counts)]]
            is_outage = adjacent.mean() >= _MIN_ADJACENT_ROWS and end - start >= min_outage_length
            is_missing[group, start:end] = is_measured or (is_outage and totals[start:end] == 0)
    return is_missing


def mark_incomplete_periods(calendar: Calendar, slots: Int64s, spans: Floats, row_counts: Int64s) -> Flags:
    """Mark the periods that lack several readings, if evenly spaced readings fill the others, as hours fill a day.

    `spans` has the seconds from the first row of each period to its last.
    """
    has_readings = row_counts >= _MIN_READINGS
    intervals, frequencies = np.unique_counts(spans[has_readings] / (row_counts[has_readings] - 1))
    if frequencies.max(initial=0) >= max(3, np.count_nonzero(row_counts) / 3) and (
        interval := intervals[frequencies.argmax()]
    ):
        capacities = (calendar.compute_starts(slots + 1) - calendar.compute_starts(slots)) / interval
        is_covered = row_counts >= np.minimum(_MIN_COVERAGE * capacities, capacities - 1)
        if 3 * np.count_nonzero(np.isclose(row_counts, capacities)) >= np.count_nonzero(row_counts):
            return np.asarray(~is_covered)
    return np.zeros(len(slots), np.bool_)


def mark_partial_periods(
    calendar: Calendar, slots: Int64s, earliest: Floats, latest: Floats, is_missing: Flags
) -> Flags:
    """Mark the periods at either end of the data, or of a missing run, whose rows start late or end early.

    `earliest` and `latest` bound the rows of each period on the clock of `calendar`, and are NaN if it is empty.
    """
    is_partial = np.zeros(len(slots), np.bool_)
    # Rows that each represent an entire period, such as monthly totals, cover it completely.
    if (latest > earliest).any():
        leading, trailing = earliest - calendar.compute_starts(slots), calendar.compute_starts(slots + 1) - latest
        is_absent = np.pad(is_missing, 1, constant_values=True)
        for is_edge, uncovered in ((is_absent[:-2], leading), (is_absent[2:], trailing)):
            others = uncovered[~is_edge & ~np.isnan(uncovered)]
            resolution = DAY if uncovered is trailing and not np.nansum(latest % DAY) else 0
            typical = np.quantile(others, 0.95, method="higher") if len(others) else resolution
            is_partial |= is_edge & (uncovered > typical + _PARTIAL_TOLERANCE * calendar.seconds)
    return is_partial


def measure_short_months(calendar: Calendar, slots: Int64s) -> Floats:
    """Return the fraction by which each February's duration differs from what a yearly season predicts."""
    days = (calendar.compute_starts(slots + 1) - calendar.compute_starts(slots)) / DAY
    has_season = len(slots) >= 24
    return np.asarray((days == 29) / 29 if has_season else (days < 30) * (calendar.seconds / DAY / days - 1))


def measure_clock_changes(calendar: Calendar, slots: Int64s, row_counts: Int64s) -> Floats:
    """Return the fraction of each period's duration that a clock change adds or removes."""
    if calendar.is_absolute:
        return np.zeros(len(slots))
    starts, ends = calendar.compute_starts(slots), calendar.compute_starts(slots + 1)
    if calendar.timezone:
        before, after = (compute_utc_offsets(times, calendar.timezone) for times in (starts, ends))
        return np.asarray(np.abs(after - before) / calendar.seconds)
    # Without a timezone, the evidence is one hour's rows too few or too many on a Sunday night.
    fraction, usual_count = min(HOUR / calendar.seconds, 1), find_usual_count(row_counts)
    sundays = starts + (MONDAY - DAY + 4 * HOUR - starts - 1) % WEEK + 1 - 4 * HOUR
    is_candidate = (sundays < ends) & np.isin(to_months(sundays) % 12, _CLOCK_CHANGE_MONTHS)
    has_evidence = np.isclose(np.abs(row_counts - usual_count), usual_count * fraction) & (usual_count > 0)
    return np.where(is_candidate & has_evidence, fraction, 0)
