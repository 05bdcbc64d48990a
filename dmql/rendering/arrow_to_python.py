"""Converts Arrow values to Python for display; times become strings, as Python lacks infinity, BC and 24:00."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

import pyarrow as pa

from dmql.rendering.string_arrays import is_list_type, to_strings, unpack_lists

# DuckDB's infinite timestamps at nanosecond precision.
_INFINITIES = {"2262-04-11 23:47:16.854775807": "infinity", "1677-09-21 00:12:43.145224193": "-infinity"}
# Excludes years 1 and 9999, where a timezone offset could overflow Python's datetime range.
_SUPPORTED_YEAR = re.compile(r"(?!000[01]|9999)[0-9]{4}-")
_MICROSECONDS_PER_UNIT = {"D": 86_400_000_000, "s": 1_000_000, "ms": 1000, "us": 1}
_DAYS_IN_400_YEARS = 146_097


def to_display_values(values: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Convert `values`. Lists become lists; structs and maps become tuples of (name, value) pairs."""
    if isinstance(values, pa.ChunkedArray):
        return [value for chunk in values.chunks for value in to_display_values(chunk)]
    dtype = values.type
    if pa.types.is_dictionary(dtype):
        return to_display_values(values.dictionary_decode())
    if pa.types.is_interval(dtype):
        return [interval and _format_interval(*interval) for interval in values.to_pylist()]
    if pa.types.is_date(dtype) or pa.types.is_time(dtype) or pa.types.is_timestamp(dtype):
        return list(_format_temporals(values))
    if pa.types.is_union(dtype):
        members = [to_display_values(values.field(index)) for index in range(dtype.num_fields)]
        return [members[dtype.type_codes.index(value.type_code)][row] for row, value in enumerate(values)]
    if not pa.types.is_nested(dtype):
        return list(values.to_pylist())
    validity = values.is_valid().to_pylist()
    return [value if is_valid else None for value, is_valid in zip(_convert_nested(values), validity, strict=True)]


def to_python_rows(rows: pa.Table) -> list[dict[str, Any]]:
    """Return each row as a dict keyed by column name. Lists, structs and maps become JSON."""
    columns = [to_strings(c.combine_chunks()) if pa.types.is_nested(c.type) else c for c in rows.columns]
    return [
        dict(zip(rows.column_names, row, strict=True)) for row in zip(*map(to_display_values, columns), strict=True)
    ]


def _convert_nested(values: pa.Array) -> list[Any]:
    dtype = values.type
    if pa.types.is_struct(dtype):
        fields = [to_display_values(child) for child in values.flatten()]
        return [tuple(zip(dtype.names, (field[row] for field in fields), strict=True)) for row in range(len(values))]
    if pa.types.is_map(dtype):
        entries = _convert_nested(values.cast(pa.list_(pa.struct([dtype.key_field, dtype.item_field]))))
        return [tuple((key, item) for (_, key), (_, item) in pairs) for pairs in entries]
    if not is_list_type(dtype):
        return list(values.to_pylist())
    offsets, elements = unpack_lists(values)
    flat = to_display_values(elements)
    return [flat[start:end] for start, end in pairwise(offsets.to_pylist())]


def _format_temporals(values: pa.Array) -> Iterator[str | None]:
    dtype = values.type
    for value, text in zip(values, to_strings(values).to_pylist(), strict=True):
        if text is None or text.endswith("infinity") or text in _INFINITIES:
            yield _INFINITIES.get(text, text)
        elif pa.types.is_time(dtype):
            yield "24:00:00" if text.startswith("<") else text
        elif not _SUPPORTED_YEAR.match(text):
            yield _format_out_of_range_date(value.value, dtype)
        else:
            yield str(value.as_py()) if getattr(dtype, "tz", None) else text


def _format_out_of_range_date(ticks: int, dtype: pa.DataType) -> str:
    """Format a date outside Python's range, using the fact that the calendar repeats every 400 years."""
    unit = getattr(dtype, "unit", "D" if pa.types.is_date32(dtype) else "ms")
    cycle_length = _DAYS_IN_400_YEARS * _MICROSECONDS_PER_UNIT["D"]
    cycles, microseconds = divmod(ticks * _MICROSECONDS_PER_UNIT[unit], cycle_length)
    shifted = datetime(1970, 1, 1) + timedelta(microseconds=microseconds)
    year = shifted.year + 400 * cycles
    day = f"{year:04}-{shifted:%m-%d}" if year > 0 else f"{1 - year:04}-{shifted:%m-%d} (BC)"
    return day if pa.types.is_date(dtype) else f"{day} {shifted.time()}{'+00:00' if dtype.tz else ''}"


def _format_interval(months: int, days: int, nanoseconds: int) -> str:
    """Format an interval as SQL does: `1 year 2 days 03:00:00`."""
    years = int(months / 12)
    counts = {"year": years, "month": months - 12 * years, "day": days}
    parts = [f"{count} {unit}{'' if abs(count) == 1 else 's'}" for unit, count in counts.items() if count]
    if nanoseconds or not parts:
        seconds, fraction = divmod(abs(nanoseconds), 10**9)
        clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}" + f".{fraction:09}".rstrip(".0")
        parts.append("-" * (nanoseconds < 0) + clock)
    return " ".join(parts)
