"""Defines the calendar of a time series: its periods, their labels and their seasons, also after the last row.

An instant is a number of seconds since 1970 or, for `INTEGER_UNIT`, the integer itself.
"""

from dataclasses import dataclass
from datetime import datetime, tzinfo
from functools import cached_property
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Flags, Floats, Int64s
from dmql.common.arrays import to_arrow, to_string_array
from dmql.errors import Error

HOUR, DAY, WEEK, YEAR = 3600, 86_400, 604_800, 31_556_952
MONDAY = 4 * DAY
"""1970-01-05, from which weeks are counted."""
_OFFSET_RESOLUTION = 900
"""UTC offsets change only at multiples of this many seconds."""
_DATETIME_RANGE = (-1960 * YEAR, 8020 * YEAR)


@dataclass(frozen=True)
class PeriodUnit:
    name: str
    seconds: int
    """The mean duration."""
    months: int = 0
    """0 for a unit of fixed duration."""

    def __str__(self) -> str:
        return self.name


_FIXED_UNITS = {"second": 1, "minute": 60, "hour": HOUR, "day": DAY, "week": WEEK}
UNITS = {name: PeriodUnit(name, seconds) for name, seconds in _FIXED_UNITS.items()} | {
    name: PeriodUnit(name, YEAR * months // 12, months) for name, months in (("month", 1), ("quarter", 3), ("year", 12))
}
INTEGER_UNIT = PeriodUnit("period", 1)


@dataclass(frozen=True, eq=False)
class Season:
    name: str
    length: float
    """The cycle length, in periods."""
    positions: Floats
    """Each period's phase is its position modulo `length`."""
    is_monthly: bool = False
    """Whether `positions` restart each month, so that cycles vary in length."""
    scope: Flags | None = None
    """If set, the season is a further daily cycle of only these periods."""

    @property
    def min_periods(self) -> int:
        """Two cycles; three months, as a month has many phases; two weeks for a `scope`."""
        if self.is_monthly:
            return int(self.length - 1) * 3 - 1
        return int(self.length) * (2 if self.scope is None else 14)


@dataclass(frozen=True)
class Calendar:
    """Divides time into slots of `step` units. The periods are the open slots, indexed from 0."""

    unit: PeriodUnit
    step: int
    origin: int
    """The start of period 0: in months since 1970 if `unit` has months, else in seconds."""
    timezone: str | None = None
    is_absolute: bool = False
    """Whether slots divide elapsed time, so that a day can have 23 or 25 hours. If not, they divide local time."""
    tolerance: int = 0
    """An instant at most this many seconds before the start of a slot belongs to that slot."""
    weekdays: tuple[int, ...] = ()
    """The open days, with 0 for Monday; empty for all."""
    times_of_day: tuple[int, ...] = ()
    """The open slots of a day, in seconds since midnight; empty for all."""

    @property
    def name(self) -> str:
        """The noun for one period."""
        if self.step > 1 and self.unit != INTEGER_UNIT:
            return f"{self.step}-{self.unit.name} period"
        return "business day" if self.weekdays and self.seconds == DAY else self.unit.name

    @property
    def seconds(self) -> int:
        """The mean duration of a period."""
        return self.unit.seconds * self.step

    def locate_slots(self, instants: Int64s) -> Int64s:
        """Return the slot index of each instant."""
        times = instants if self.is_absolute else to_local_times(instants, self.timezone)
        if self.unit.months:
            return (to_months(times) - self.origin) // (self.unit.months * self.step)
        return (times - self.origin + self.tolerance) // self.seconds

    def list_slots(self, period_count: int) -> Int64s:
        """Return the slot indices of the first `period_count` periods, which may extend past the data."""
        if not self.weekdays and not self.times_of_day:
            return np.arange(period_count)
        slots = np.arange((period_count // self._periods_per_week + 2) * (WEEK // self.seconds))
        return slots[self.mark_open_slots(slots)][:period_count]

    def mark_open_slots(self, slots: Int64s) -> Flags:
        weekdays, times = split_week(self.compute_local_starts(slots))
        is_open_day = np.isin(weekdays, self.weekdays) | (not self.weekdays)
        return is_open_day & (np.isin(times, self.times_of_day) | (not self.times_of_day))

    def compute_starts(self, slots: Int64s) -> Int64s:
        """Return the start of each slot: an instant if `is_absolute`, else a local time."""
        if self.unit.months:
            months = self.origin + slots * self.unit.months * self.step
            return months.astype("datetime64[M]").astype("datetime64[s]").astype(np.int64)
        return self.origin + slots * self.seconds

    def compute_local_starts(self, slots: Int64s) -> Int64s:
        return to_local_times(self.compute_starts(slots), self.timezone if self.is_absolute else None)

    def build_labels(self, slots: Int64s) -> pa.Array:
        """Label months, quarters and years as the date hierarchy does, and other periods by their start."""
        starts = self.compute_starts(slots)
        if self.unit == INTEGER_UNIT:
            return to_arrow(starts)
        if self.seconds < DAY or (self.seconds % DAY and not self.unit.months):
            return to_arrow(starts * 1_000_000).view(pa.timestamp("us", self.timezone if self.is_absolute else None))
        if not self.unit.months:
            return to_arrow((starts // DAY).astype(np.int32)).view(pa.date32())
        years, months = np.divmod(to_months(starts) + 1970 * 12, 12)
        if self.unit.name == "year":
            return to_arrow(years)
        pairs = zip(years.tolist(), months.tolist(), strict=True)
        if self.unit.name == "quarter":
            return to_string_array([f"{year}-Q{month // 3 + 1}" for year, month in pairs])
        return to_string_array([f"{year:04}-{month + 1:02}" for year, month in pairs])

    def list_seasons(self, slots: Int64s, length: int | None = None) -> list[Season]:
        """Return the seasons to test for at `slots`, shortest first. `length` replaces them with one of its own."""
        positions = self._compute_positions(slots)
        if length is not None:
            return [Season(f"{length}-{self.name.split()[-1]}", length, positions)] if length > 1 else []
        if self.unit == INTEGER_UNIT:
            return []
        per_day, day_count = len(self.times_of_day) or DAY / self.seconds, len(self.weekdays) or 7
        lengths = {"daily": per_day, "weekly": per_day * day_count}
        if self.seconds >= DAY:
            lengths["yearly"] = YEAR * day_count / (7 * self.seconds)
        seasons = [Season(name, round(size, 9), positions) for name, size in lengths.items() if size >= 2]
        if self.seconds == DAY:
            seasons.insert(-1, self._build_monthly_season(slots))
        elif per_day > 2 and 0 < (is_weekend := split_week(self.compute_local_starts(slots))[0] >= 5).sum() < len(
            slots
        ):
            # Weekly harmonics are too smooth to give weekends their own hours.
            seasons.insert(1, Season("weekly", per_day, positions, scope=is_weekend))
        return seasons

    @cached_property
    def _periods_per_week(self) -> int:
        return (len(self.weekdays) or 7) * (len(self.times_of_day) or DAY // self.seconds)

    def _compute_positions(self, slots: Int64s) -> Floats:
        """Count the periods before each slot by the local clock, so that a clock change shifts no phase."""
        if not self.weekdays and not self.times_of_day and not self.is_absolute:
            return slots.astype(np.float64)
        starts = self.compute_local_starts(slots)
        weekdays, times = split_week(starts)
        days = (starts - MONDAY) // WEEK * (len(self.weekdays) or 7)
        days += np.searchsorted(self.weekdays or range(7), weekdays)
        if self.times_of_day:
            return np.asarray(days * len(self.times_of_day) + np.searchsorted(self.times_of_day, times), np.float64)
        positions = (days * DAY + times) / self.seconds
        return np.asarray(positions - positions[:1] % 1, np.float64)

    def _build_monthly_season(self, slots: Int64s) -> Season:
        """Number the open days of each month from 0. The last has one phase in months of every length."""
        weekmask = [day in self.weekdays or not self.weekdays for day in range(7)]
        days = (self.compute_starts(slots) // DAY).astype("datetime64[D]")
        months = days.astype("datetime64[M]")
        length = 4 * sum(weekmask) + min(sum(weekmask), 3)
        is_last = np.busday_count(days, (months + np.timedelta64(1, "M")).astype(days.dtype), weekmask) == 1
        positions = np.where(is_last, length - 1, np.busday_count(months.astype(days.dtype), days, weekmask))
        return Season("monthly", length, positions.astype(np.float64), is_monthly=True)


def to_months(local_times: Int64s) -> Int64s:
    return local_times.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)


def split_week(local_times: Int64s) -> tuple[Int64s, Int64s]:
    """Return each time's weekday, with 0 for Monday, and its seconds since midnight."""
    return np.divmod((local_times - MONDAY) % WEEK, DAY)


def to_local_times(instants: Int64s, timezone: str | None) -> Int64s:
    """Add the UTC offset of `timezone`, in Arrow's notation. Arrow's own kernel omits clock changes after 2037."""
    if timezone in (None, "UTC", "Etc/UTC"):
        return instants
    assert timezone
    zone = _parse_timezone(timezone)
    keys, inverse = np.unique(instants.clip(*_DATETIME_RANGE) // _OFFSET_RESOLUTION, return_inverse=True)
    offsets = [datetime.fromtimestamp(key * _OFFSET_RESOLUTION, zone).utcoffset() for key in keys.tolist()]
    return instants + np.array(offsets, "timedelta64[s]").astype(np.int64)[inverse]


def compute_utc_offsets(local_times: Int64s, timezone: str) -> Int64s:
    """Return the offsets in seconds. A time that a clock change skips or repeats has the offset before the change."""
    zone, times = _parse_timezone(timezone), local_times.clip(*_DATETIME_RANGE).astype("datetime64[s]").tolist()
    return np.array([time.replace(tzinfo=zone).utcoffset() for time in times], "timedelta64[s]").astype(np.int64)


def _parse_timezone(timezone: str) -> tzinfo | None:
    try:
        return datetime.strptime(timezone, "%z").tzinfo if timezone[0] in "+-" else ZoneInfo(timezone)
    except ZoneInfoNotFoundError:
        raise Error(f"the timezone `{timezone}` is not an IANA name", hint="use one such as 'Europe/Berlin'") from None
