"""Infers what only a whole column of dates determines: its timezone, and the century of its two-digit years."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
lazy import zoneinfo

from dmql.backend.engine import to_duckdb_timezone
from dmql.common.sql import sql, to_literal
from dmql.io.type_inference.candidates import FormatMatch, TypeCandidates
from dmql.io.type_inference.date_formats import UTC_TIMESTAMP, has_utc_offsets

_TIMESTAMPTZ = "TIMESTAMP WITH TIME ZONE"
_OFFSET_PATTERN = r":\d\d(?:\.\d+)?(?: ?[AP]M)? ?(Z|UTC|[-+]\d\d(?::?\d\d)?)"
# Many timezones have the same offsets, and any of them gives the same local times. These have familiar names.
_PREFERRED_TIMEZONES = (
    *(f"America/{city}" for city in ("New_York", "Chicago", "Denver", "Los_Angeles", "Halifax", "Sao_Paulo")),
    *("Europe/London", "Europe/Berlin", "Europe/Athens", "Australia/Sydney", "Australia/Adelaide", "Pacific/Auckland"),
)
_MAX_YEAR_GAP, _MAX_YEARS_AHEAD = 5, 30
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def refine_dates(column: TypeCandidates, match: FormatMatch) -> FormatMatch:
    """Return `match` with the centuries and the timezone that the values of `column` imply."""
    if any("%y" in pattern for pattern in match.format.date_formats):
        match = _assign_centuries(column, match)
    target = column.target_type.name if column.target_type else None
    if (has_utc_offsets(match.format) and target != "TIMESTAMP") or (match.format, target) == (
        UTC_TIMESTAMP,
        _TIMESTAMPTZ,
    ):
        return _localize_timestamps(column, match)
    return match


def _assign_centuries(column: TypeCandidates, match: FormatMatch) -> FormatMatch:
    patterns = match.format.date_formats
    year = sql("year($value)", value=match.value)
    if len(short := [to_literal(pattern) for pattern in patterns if "%y" in pattern]) < len(patterns):
        year = sql("year(try_strptime($text, [$patterns]))", text=column.text, patterns=short)
    query = sql("select distinct $year from $rows", year=year, rows=column.rows)
    if not (parsed := [value for (value,) in column.database.fetch_rows(query) if value]):
        return match
    last_year = select_last_year(parsed, date.today().year)
    years = [last_year - (last_year - value) % 100 for value in parsed]
    value = match.value
    if years != parsed:
        shift = sql("coalesce(100 * floor(($last - $year) / 100)::integer, 0)", last=last_year, year=year)
        value = sql(f"cast($value + to_years($shift) as {match.format.type})", value=value, shift=shift)
    span = " to ".join(map(str, sorted({min(years), max(years)})))
    note = ", and ".join(filter(None, [match.format.note, f"two-digit years read as {span}"]))
    return replace(match, value=value, format=replace(match.format, note=note))


def select_last_year(years: Sequence[int], current_year: int) -> int:
    """Return the last year of the 100 to which `years`, known modulo 100, belong.

    Future years, such as due dates, continue from `current_year` and soon end. Birth years have a gap, or do not end.
    """
    years_ahead = 0
    for distance in sorted((year - current_year) % 100 for year in years):
        if distance - years_ahead <= _MAX_YEAR_GAP:
            years_ahead = distance
    return current_year + (years_ahead if years_ahead <= _MAX_YEARS_AHEAD else 0)


def _localize_timestamps(column: TypeCandidates, match: FormatMatch) -> FormatMatch:
    """Convert `match`, whose values are in UTC, to a timezone in which they keep their local times."""
    database, offset = (
        column.database,
        sql("regexp_extract($text, $pattern, 1)", text=column.text, pattern=_OFFSET_PATTERN),
    )
    timezone: str | None = "UTC"
    if has_utc_offsets(match.format):
        template = (
            "select utc_offset, min(second), max(second) from (select $offset as utc_offset, "
            "floor(epoch($value))::bigint as second from $rows) where utc_offset <> '' and second is not null "
            "group by utc_offset, second // 86400"
        )
        ranges = database.fetch_rows(sql(template, offset=offset, value=match.value, rows=column.rows))
        observations = [(second, _parse_offset(text)) for text, *seconds in ranges for second in seconds]
        timezone = _find_timezone(observations, database.timezone)
    if timezone is None and column.target_type is None:
        return replace(
            match, format=replace(match.format, note="converted to UTC, since no timezone has all the offsets")
        )
    timezone = timezone or "UTC"
    database.declare_timezones(None, {column.source.name: timezone})
    # A value without an offset is a local time.
    template = "timezone(case when $offset = '' then $timezone else 'UTC' end, $value)"
    value = sql(template, offset=offset, timezone=to_duckdb_timezone(timezone), value=match.value)
    note = f"read in the timezone {timezone}"
    return replace(match, value=value, format=replace(match.format, type=_TIMESTAMPTZ, note=note))


def _parse_offset(text: str) -> timedelta:
    digits = text[1:].replace(":", "") if text[0] in "-+" else "00"
    return timedelta(hours=int(digits[:2]), minutes=int(digits[2:] or 0)) * (-1 if text[0] == "-" else 1)


def _find_timezone(observations: Sequence[tuple[int, timedelta]], preferred: str | None) -> str | None:
    """Return a timezone that has each observed offset at its epoch second, or None."""

    def has_offsets(name: str) -> bool:
        try:
            zone = zoneinfo.ZoneInfo(name)
            return all((_EPOCH + timedelta(seconds=s)).astimezone(zone).utcoffset() == o for s, o in observations)
        except zoneinfo.ZoneInfoNotFoundError, OverflowError:
            return False

    if preferred and has_offsets(preferred):
        return preferred
    if len(offsets := {offset for _, offset in observations} or {timedelta()}) == 1:
        minutes = offsets.pop() // timedelta(minutes=1)
        return f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}" if minutes else "UTC"
    if timezone := next(filter(has_offsets, _PREFERRED_TIMEZONES), None):
        return timezone
    return next(filter(has_offsets, sorted(name for name in zoneinfo.available_timezones() if "/" in name)), None)
