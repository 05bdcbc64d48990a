"""Tabulates the UTC offsets of a timezone, for exports to engines that have no timezone database."""

import re
from functools import cache
from typing import NamedTuple

import numpy as np
from sqlglot import exp

from dmql.common.sql import Expression
from dmql.errors import Error
lazy from dmql.mining.time_series.calendar import to_local_times

_DAY_COUNT = 36_525
"""From 1970 through 2069."""
_DAY_SECONDS, _STEP_SECONDS = 86_400, 900
_FIXED_OFFSET = re.compile(r"(?:UTC|GMT)([-+]\d\d)(:\d\d)?")


class UtcOffsets(NamedTuple):
    """Both fields are in seconds. The first and the last offset extend beyond the tabulated years."""

    transitions: list[int]
    """The instants, since 1970, at which each offset after the first starts."""
    offsets: list[int]


def match_local_time(node: Expression) -> tuple[exp.Column, UtcOffsets] | None:
    """Return the column and the offsets of `timezone('NAME', column)`, or None for any other `node`."""
    match node:
        case exp.Anonymous(expressions=[exp.Literal(is_string=True) as timezone, exp.Column(table="") as column]):
            offsets = _compute_offsets(timezone.name) if node.name.lower() == "timezone" else None
            return (column, offsets) if offsets else None
    return None


@cache
def _compute_offsets(timezone: str) -> UtcOffsets | None:
    """`timezone` is in DuckDB's notation. Return None if it is unknown."""
    if fixed := _FIXED_OFFSET.fullmatch(timezone):
        timezone = fixed[1] + (fixed[2] or ":00")
    days = np.arange(_DAY_COUNT, dtype=np.int64) * _DAY_SECONDS
    try:
        has_change = np.diff(to_local_times(days, timezone or "?") - days) != 0
    except Error, ValueError, OSError:
        return None
    steps = days[:-1][has_change, None] + np.arange(0, _DAY_SECONDS + 1, _STEP_SECONDS)
    instants = np.append(days[0], steps)
    offsets = to_local_times(instants, timezone) - instants
    changes = np.flatnonzero(np.diff(offsets)) + 1
    return UtcOffsets(instants[changes].tolist(), offsets[np.append(0, changes)].tolist())
