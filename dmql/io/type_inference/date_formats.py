"""Detects date and timestamp formats in text."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from dmql.io.type_inference.time_formats import detect_time_formats
from dmql.io.type_inference.value_formats import ValueFormat

DAY_FIRST, MONTH_FIRST, YEAR_FIRST = "day first", "month first", "year first"
DATE_ORDERS = (DAY_FIRST, MONTH_FIRST, YEAR_FIRST)
_ORDER_TEMPLATES = {DAY_FIRST: "%d{0}%m{0}{1}", MONTH_FIRST: "%m{0}%d{0}{1}", YEAR_FIRST: "{1}{0}%m{0}%d"}

_ISO_DAY = r"\d{4}-\d\d-\d\d"
_ISO_TIME = r"(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?"
_TIMEZONE = r" ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)"
_TIME = re.compile(
    r"(?:(?P<gap> |T|, | at )\d\d?:\d\d(?P<seconds>:\d\d(?P<part>\.\d{1,6})?)?"
    r"(?P<half> ?[AaPp][Mm])?(?P<utc>Z| UTC)?)?$"
)
_NUMERIC = re.compile(r"(\d{4}|\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d?)")
_MONTH = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:tember)?|oct(?:ober)?"
    "|nov(?:ember)?|dec(?:ember)?"
)
_NAMED = re.compile(
    rf"(?P<weekday>(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*(?P<after_weekday>,? ))?(?:"
    rf"\d\d?(?P<after_day>[-/ ]|\. |)(?P<month>{_MONTH})(?P<after_month>[-/ ]|[.,] |)"
    rf"|(?P<first_month>{_MONTH})(?P<before_day>[- ]|\. )\d\d?(?P<before_year>[- ]|, )"
    rf")(?P<year>\d{{4}}|\d\d)",
    re.IGNORECASE,
)
_MAX_DATE_LENGTH = 60

_DATE_TEST = "cast($value as text) = $cell and strlen($cell) = 10"
_DATE = ValueFormat("DATE", "try_cast($cell as date)", _DATE_TEST, _ISO_DAY, is_reversible=True)
_TIMESTAMP_TEST = "$cell like '____-__-_____:__:__' and $value is not null"
_TIMESTAMP = ValueFormat("TIMESTAMP", "try_cast($cell as timestamp)", _TIMESTAMP_TEST, _ISO_DAY + _ISO_TIME)
# A cast to TIMESTAMP ignores the offset, and one to TIMESTAMPTZ assumes the local time zone if there is none.
_TO_UTC = (
    r"case when regexp_matches($cell, ':\d\d(?:\.\d+)? ?[-+]') "
    r"then make_timestamp(epoch_us(try_cast(regexp_replace($cell, ' ([-+])', '\1') as timestamptz))) "
    "else try_cast(regexp_replace($cell, ' ?(Z|UTC)', '') as timestamp) end"
)
_OFFSET_TIMESTAMP = ValueFormat(
    "TIMESTAMP", _TO_UTC, pattern=f"{_ISO_DAY}{_ISO_TIME}(?:{_TIMEZONE})?", note="read in UTC"
)
UTC_TIMESTAMP = replace(_OFFSET_TIMESTAMP, pattern=rf"{_ISO_DAY}{_ISO_TIME}(?: ?(?:Z|UTC|[-+]00(?::?00)?))?")
_FROM_SERIAL = "cast(date '1899-12-30' + try_cast($cell as usmallint) as date)"
_SERIAL = ValueFormat("DATE", _FROM_SERIAL, pattern=r"[1-6]\d{4}", note="read as spreadsheet serial dates")


def detect_serial_dates(samples: Sequence[str]) -> list[ValueFormat]:
    """Detect spreadsheet serial dates (days since 1900), which appear where a cell has lost its format."""
    return [_SERIAL] if all(re.fullmatch(_SERIAL.pattern, sample) for sample in samples) else []


def detect_date_formats(samples: Sequence[str], date_format: str | None = None) -> list[ValueFormat]:
    """Return a format for each day/month order that parses all `samples`, or else a TIME or INTERVAL format."""
    orders = (get_date_order(date_format),) if date_format else DATE_ORDERS
    if not (date_format and any(can_parse_date(sample, date_format) for sample in samples)):
        for iso_format in (_DATE, _TIMESTAMP, UTC_TIMESTAMP, _OFFSET_TIMESTAMP):
            if all(map(re.compile(iso_format.pattern, re.ASCII).fullmatch, samples)):
                return [iso_format]
    order_by_formats: dict[tuple[str, ...], str | None] = {}
    for order in orders:
        if formats := _infer_patterns(samples, order, date_format):
            order_by_formats[formats] = None if formats in order_by_formats or date_format else order
    return [_build_format(formats, order) for formats, order in order_by_formats.items()] or detect_time_formats(
        samples
    )


def has_utc_offsets(value_format: ValueFormat) -> bool:
    return value_format is _OFFSET_TIMESTAMP or any("%z" in pattern for pattern in value_format.date_formats)


def needs_source_text(value_format: ValueFormat) -> bool:
    """Return whether `refine_dates` reads the text of a column in `value_format`, as well as its values."""
    has_short_year = {"%y" in pattern for pattern in value_format.date_formats}
    return has_utc_offsets(value_format) or len(has_short_year) > 1


def is_date(text: str) -> bool:
    return bool(detect_date_formats([text]))


def get_date_order(date_format: str) -> str:
    fields = [field for field in re.findall("%-?(.)", date_format) if field in "dmy"]
    return {"m": MONTH_FIRST, "y": YEAR_FIRST}.get(fields[0] if fields else "", DAY_FIRST)


def can_parse_date(text: str, date_format: str) -> bool:
    python_format = date_format.replace("%-", "%")
    try:
        timestamp = datetime.strptime(text, python_format)
    except ValueError, re.error:
        return False
    # '%Y%m%d' would read the amount 123411 as the first day of 1234.
    return not text.isdigit() or len(timestamp.strftime(python_format)) == len(text)


def _infer_patterns(samples: Sequence[str], order: str, date_format: str | None) -> tuple[str, ...]:
    """Return the patterns of all `samples`, or (). %y sorts first, since %Y would read 24 as the year 24."""
    formats = set()
    for sample in samples:
        pattern = date_format if date_format and can_parse_date(sample, date_format) else _infer_pattern(sample, order)
        if pattern is None:
            return ()
        formats.add(pattern)
    return tuple(sorted(formats, key=lambda fmt: (fmt != date_format, "%y" not in fmt, fmt.startswith("%Y"), fmt)))


def _infer_pattern(text: str, order: str) -> str | None:
    time = _TIME.search(text) if len(text) < _MAX_DATE_LENGTH else None
    if time is None:
        return None
    day = text[: time.start()]
    day_format = _infer_numeric_pattern(day, order) or _infer_month_name_pattern(day)
    if day_format is None or not time["gap"]:
        return day_format
    seconds = (":%S" if time["seconds"] else "") + (".%f" if time["part"] else "")
    meridiem = time["half"][:-2] + "%p" if time["half"] else ""
    return f"{day_format}{time['gap']}{'%I' if meridiem else '%H'}:%M{seconds}{meridiem}{time['utc'] or ''}"


def _infer_numeric_pattern(text: str, order: str) -> str | None:
    if not (match := _NUMERIC.fullmatch(text)):
        return None
    first, separator, second, third = match.groups()
    if len(first) == 4:
        order, year = YEAR_FIRST, first
    else:
        year = first if order == YEAR_FIRST else third
        # 1.2.10 is a version number, and a two-digit year comes first only with dashes.
        if (separator == "." and len(year) == 2 and len(text) < 8) or (order == YEAR_FIRST and separator != "-"):
            return None
    day, month = {DAY_FIRST: (first, second), MONTH_FIRST: (second, first), YEAR_FIRST: (third, second)}[order]
    if len(year) == 1 or not (1 <= int(day) <= 31 and 1 <= int(month) <= 12):
        return None
    return _ORDER_TEMPLATES[order].format(separator, "%Y" if len(year) == 4 else "%y")


def _infer_month_name_pattern(text: str) -> str | None:
    if not (match := _NAMED.fullmatch(text)):
        return None
    month = "%b" if len(match["month"] or match["first_month"]) == 3 else "%B"
    year = "%Y" if len(match["year"]) == 4 else "%y"
    weekday = ""
    if match["weekday"]:
        weekday = ("%a" if len(match["weekday"].rstrip(", ")) == 3 else "%A") + match["after_weekday"]
    if match["month"]:
        return f"{weekday}%d{match['after_day']}{month}{match['after_month']}{year}"
    return f"{weekday}{month}{match['before_day']}%d{match['before_year']}{year}"


def _build_format(formats: tuple[str, ...], order: str | None) -> ValueFormat:
    type_name = "TIMESTAMP" if any(re.search("%-?[HIM]", fmt) for fmt in formats) else "DATE"
    timestamp = "try_strptime($cell, [$formats])"
    if any("%z" in fmt for fmt in formats):
        timestamp = f"make_timestamp(epoch_us({timestamp}))"
    # This rejects the word `epoch`, and a two-digit year parsed by %Y.
    test = "{} between timestamp '1000-01-01' and timestamp '9999-12-31 23:59:59' and not suffix(lower($cell), 'epoch')"
    value, note = f"cast({timestamp} as {type_name})", f"dates read {order}" if order else None
    fast_test, full_test = test.format("$value"), test.format(timestamp)
    return ValueFormat(type_name, value, fast_test, test=full_test, date_formats=formats, convention=order, note=note)
