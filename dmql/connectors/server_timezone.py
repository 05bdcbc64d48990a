"""Identifies a server's timezone, by its name or else by its UTC offsets."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

_SAMPLE_STEP_SECONDS = 25 * 3600
"""Longer than a day, so that the samples cover every hour of the day."""
_COARSE_STRIDE = 97


def identify_timezone(name: str, fetch_offsets: Callable[[range], Iterable[Sequence[Any]]]) -> str | None:
    """Return the timezone that a server calls `name`, in Arrow's notation, or None if no known timezone matches."""
    if name in ("UTC", "Etc/UTC", "+00:00"):
        return "UTC"
    if re.fullmatch(r"[A-Z]\w+/[\w/+-]+", name):
        return name
    # Other names are ambiguous: `CST` has three meanings, and `UTC+3` is east in Spark but west in PostgreSQL.
    rows = fetch_offsets(range(_SAMPLE_STEP_SECONDS, int(time.time()), _SAMPLE_STEP_SECONDS))
    return _match_offsets(name, [(int(seconds), timedelta(seconds=int(offset))) for seconds, offset in rows])


def _match_offsets(name: str, samples: list[tuple[int, timedelta]]) -> str | None:
    offsets = {offset for _, offset in samples}
    if len(offsets) == 1:
        minutes = offsets.pop() // timedelta(minutes=1)
        return f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}" if minutes else "UTC"
    # The coarse pass rejects most candidates early.
    samples = samples[::_COARSE_STRIDE] + samples
    for candidate in sorted(available_timezones(), key=lambda key: (key != name, "/" not in key, key)):
        timezone = ZoneInfo(candidate)
        if all(datetime.fromtimestamp(seconds, timezone).utcoffset() == offset for seconds, offset in samples):
            return candidate
    return None
