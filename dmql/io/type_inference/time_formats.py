"""Detects times of day and durations in text."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, time, timedelta

from dmql.io.type_inference.value_formats import ValueFormat

_SECONDS = r":[0-5]\d(?:\.\d{1,9})?"
_TIME = ValueFormat(
    "TIME", "try_cast($cell as time)", pattern=rf"(?:(?:[01]?\d|2[0-3]):[0-5]\d(?:{_SECONDS})?|24:00(?::00)?)"
)
_TWELVE_HOUR_PATTERNS = ["%I:%M%p", "%I:%M:%S%p"]
_TWELVE_HOUR_TIME = ValueFormat(
    "TIME",
    f"cast(try_strptime(replace($cell, ' ', ''), {_TWELVE_HOUR_PATTERNS}) as time)",
    pattern=r"(?:0?[1-9]|1[0-2]):[0-5]\d(?::[0-5]\d)? ?[AaPp][Mm]",
)
# As spreadsheets, pandas, Python and `export` write durations.
_INTERVAL = ValueFormat(
    "INTERVAL",
    r"try_cast(regexp_replace(regexp_replace($cell, '[,+]', ''), 'P(.+)M(.+)DT(.+)S', "
    r"'\1 months \2 days \3 seconds') as interval)",
    pattern=rf"(?:(?:-?\d+ days?,? \+?|-)?\d{{1,6}}:[0-5]\d{_SECONDS}|-?\d+ days?|P-?\d+M-?\d+DT-?\d+(?:\.\d+)?S)",
)
# Ratios, scores and track lengths, such as `1:50`, have this form too.
_SHORT_TIME = re.compile(r"\d:\d\d")


def detect_time_formats(samples: Sequence[str], type_name: str | None = None) -> list[ValueFormat]:
    """Return the TIME or INTERVAL format that parses all `samples`, restricted to `type_name` if it is given."""
    if type_name is None and all(map(_SHORT_TIME.fullmatch, samples)):
        return []
    formats = (fmt for fmt in (_TIME, _TWELVE_HOUR_TIME, _INTERVAL) if type_name in (None, fmt.type))
    return [fmt for fmt in formats if all(map(re.compile(fmt.pattern, re.ASCII).fullmatch, samples))][:1]


def parse_time(text: str) -> time | None:
    """Return the time of day that `text` would be loaded as, or None."""
    for pattern in ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", *_TWELVE_HOUR_PATTERNS):
        with suppress(ValueError):
            return datetime.strptime(text.replace(" ", ""), pattern).time()
    return None


def format_duration(duration: timedelta) -> str:
    """Return `duration` as text that is detected as an INTERVAL, even if it is under a day."""
    return f"{duration.days} days {(datetime.min + duration % timedelta(days=1)).time()}"
