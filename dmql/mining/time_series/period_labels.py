"""Parses period codes and labels, such as 201901, `Jan-19` and `2019-Q1`, into the first day of each period."""

import re
from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

from dmql.errors import Error
from dmql.logical.relations import Attribute
from dmql.mining.time_series.calendar import UNITS, PeriodUnit

_MONTH_NAMES = "january february march april may june july august september october november december".split()
_MONTH_NUMBERS = {name[:size]: index + 1 for index, name in enumerate(_MONTH_NAMES) for size in (3, 4, None)}
_YEAR, _ANY_YEAR, _SEPARATOR = r"(?P<year>(?:1[6-9]|2[01])\d\d)", r"(?P<year>\d{4}|\d\d)", r"[-/._, ']*"
_MONTH_NAME = f"(?P<month>{'|'.join(_MONTH_NUMBERS)})"
_FORMATS = (
    ("month", rf"{_YEAR}(?P<month>\d\d)"),
    ("day", rf"{_YEAR}[-/.]?(?P<month>\d\d)[-/.]?(?P<day>\d\d)"),
    ("month", rf"{_YEAR}(?:[-/._ ]|[- ]?m)(?P<month>\d\d?)"),
    ("month", rf"(?P<month>\d\d?)[-/. ]{_YEAR}"),
    ("month", _MONTH_NAME + _SEPARATOR + _ANY_YEAR),
    ("month", _ANY_YEAR + _SEPARATOR + _MONTH_NAME),
    ("quarter", rf"{_ANY_YEAR}{_SEPARATOR}q(?P<quarter>\d)"),
    ("quarter", rf"q(?P<quarter>\d){_SEPARATOR}{_ANY_YEAR}"),
    ("quarter", rf"(?P<quarter>\d)q{_SEPARATOR}{_ANY_YEAR}"),
    ("week", rf"{_YEAR}{_SEPARATOR}w(?P<week>\d\d?)"),
    ("year", _YEAR),
)
_MULTI_YEAR_FORMATS = (("week", rf"{_YEAR}-?(?P<week>\d\d)"), ("quarter", rf"{_YEAR}(?P<quarter>\d)"))
"""Within one year, these cannot be distinguished from consecutive integers."""
_MIN_VALID_FRACTION = 0.8
_CENTURY_PIVOT = 40


class ParsedLabels(NamedTuple):
    unit: PeriodUnit
    starts: list[date]


def parse_period_labels(labels: Sequence[str], time: Attribute) -> ParsedLabels | None:
    """Parse the distinct `labels` of `time` in the one format that fits all. Return None if they are not periods."""
    texts = [label.strip().lower() for label in labels]
    for entry in (*_FORMATS, *_MULTI_YEAR_FORMATS):
        name, pattern = entry
        if name == "year" and time.type.is_number:
            continue
        matches = list(map(re.compile(pattern).fullmatch, texts))
        years = sorted({int(match["year"]) for match in matches if match})
        if not years or (len(years) == 1 and entry in _MULTI_YEAR_FORMATS):
            continue
        starts = [match and _compute_start(match.groupdict(), years) for match in matches]
        valid_starts = [start for start in starts if start]
        if len(valid_starts) == len(labels):
            if years[0] == 1 and 28 <= years[-1] <= 31 and name == "month":
                hint = "add the century or the year, with `strptime`"
                raise Error(f"the number in `{time.name}` value '{labels[0]}' may be a day or a year", time.span, hint)
            return ParsedLabels(UNITS[name], valid_starts)
        is_plausible = len(years) > 1 or name == "day" or time.type.is_text
        if is_plausible and len(valid_starts) >= _MIN_VALID_FRACTION * len(labels):
            message = f"`{time.name}` holds {name}s, and '{labels[starts.index(None)]}' is not one in the same format"
            raise Error(message, time.span, "correct that value, or exclude it with `where`")
    return None


def _compute_start(fields: dict[str, str], years: list[int]) -> date | None:
    year = _expand_year(int(fields["year"]), years)
    month = fields.get("month") or str(3 * int(fields.get("quarter", 1)) - 2)
    try:
        if "week" in fields:
            return date.fromisocalendar(year, int(fields["week"]), 1)
        return date(year, _MONTH_NUMBERS.get(month) or int(month), int(fields.get("day", 1)))
    except ValueError:
        return None


def _expand_year(year: int, years: list[int]) -> int:
    """Choose the century of a two-digit `year` so that the ascending `years` span the shortest range."""
    if year >= 100:
        return year
    short_years = [other for other in years if other < 100]
    _, first = max(((other - short_years[index - 1]) % 100, other) for index, other in enumerate(short_years))
    return first + (1900 if first >= _CENTURY_PIVOT else 2000) + (year - first) % 100
