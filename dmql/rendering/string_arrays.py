"""Converts Arrow arrays to full-precision plain or JSON strings, without a Python object per value."""

import json
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.arrays import to_string_array
from dmql.common.thread_pool import ThreadPool

_STRING_TYPE = pa.large_string()
_BATCH_CELLS = 250_000
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# The years 2 to 9998, in minutes since 1970.
_MIN_LOCAL_MINUTE, _MAX_LOCAL_MINUTE = -718_797 * 1440, 2_932_532 * 1440
# Arrow's string forms of DuckDB's infinite dates and timestamps.
_INFINITIES = {
    f"<value out of range: {sign}{2**bits - 1}>": f"{sign}infinity" for sign in ("", "-") for bits in (31, 63)
}
_JSON_ESCAPES = {"\\": "\\\\", '"': '\\"'} | {chr(code): json.dumps(chr(code))[1:-1] for code in range(0x20)}


def map_batches[T](rows: pa.Table, render: Callable[[list[pa.Array]], T], pool: ThreadPool | None) -> Iterator[T]:
    """Yield `render` of each batch of `rows`, in order. A few batches at a time run on the thread pool."""
    pool = pool or ThreadPool(1)
    batch_rows = max(1000, _BATCH_CELLS // max(1, rows.num_columns))
    starts, window = range(0, rows.num_rows, batch_rows), 2 * pool.threads

    def render_batch(start: int) -> T:
        return render([column.combine_chunks() for column in rows.slice(start, batch_rows).columns])

    for first in range(0, len(starts), window):
        yield from pool.map(render_batch, starts[first : first + window])


def to_strings(values: pa.Array) -> pa.Array:
    """Convert `values` to strings. NULL stays NULL; lists and structs become JSON."""
    dtype = values.type
    if pa.types.is_dictionary(dtype):
        return to_strings(values.dictionary).take(values.indices)
    if pa.types.is_floating(dtype):
        return _format_floats(values)
    if pa.types.is_date(dtype):
        return replace_substrings(values.cast(_STRING_TYPE), _INFINITIES)
    if pa.types.is_timestamp(dtype) and dtype.tz:
        return _format_local_times(values)
    if pa.types.is_timestamp(dtype) or pa.types.is_time(dtype):
        return pc.replace_substring_regex(replace_substrings(values.cast(_STRING_TYPE), _INFINITIES), r"\.0+$", "")
    if is_string_type(dtype) or is_numeric_type(dtype) or pa.types.is_boolean(dtype):
        return values.cast(_STRING_TYPE)
    if pa.types.is_nested(dtype):
        return pc.if_else(values.is_valid(), to_json_strings(values), pa.nulls(1, _STRING_TYPE)[0])
    return pa.array([None if value is None else _format_scalar(value) for value in values.to_pylist()], _STRING_TYPE)


def to_json_strings(values: pa.Array) -> pa.Array:
    """Convert `values` to JSON. Infinity and NaN become strings that JavaScript and Python parse as numbers."""
    dtype = values.type
    if pa.types.is_dictionary(dtype):
        texts = to_json_strings(values.dictionary).take(values.indices)
    elif is_list_type(dtype):
        offsets, elements = unpack_lists(values)
        mask = values.is_null() if values.null_count else None
        nested = pa.LargeListArray.from_arrays(offsets, to_json_strings(elements), mask=mask)
        texts = join_strings("[", pc.binary_join(nested, to_scalar(",")), "]")
    elif pa.types.is_nested(dtype):
        texts = _encode_nested_json(values)
    elif is_numeric_type(dtype) or pa.types.is_boolean(dtype):
        texts = to_strings(values)
        if pa.types.is_floating(dtype) and not is_all_true(pc.is_finite(values)):
            texts = pc.if_else(pc.is_finite(values), texts, join_strings('"', texts, '"'))
    else:
        texts = join_strings('"', replace_substrings(to_strings(values), _JSON_ESCAPES), '"')
    return fill_nulls(texts, "null")


def _encode_nested_json(values: pa.Array) -> pa.Array:
    """Encode a struct as an object, a map as an array of pairs, and a union as its active member."""
    dtype = values.type
    if pa.types.is_union(dtype):
        members = [to_json_strings(values.field(index)) for index in range(dtype.num_fields)]
        active = [members[dtype.type_codes.index(value.type_code)][row] for row, value in enumerate(values)]
        return build_string_array([member.as_py() for member in active])
    if pa.types.is_map(dtype):
        offsets, entries = unpack_lists(values.cast(pa.list_(pa.struct([dtype.key_field, dtype.item_field]))))
        keys, items = map(to_json_strings, entries.flatten())
        pairs = pa.LargeListArray.from_arrays(offsets, join_strings("[", keys, ",", items, "]"))
        texts = join_strings("[", pc.binary_join(pairs, to_scalar(",")), "]")
    else:
        texts = join_strings(*build_object_parts(dtype.names, values.flatten()))
    return pc.if_else(values.is_valid(), texts, to_scalar("null"))


def build_object_parts(names: Sequence[str], columns: Sequence[pa.Array]) -> list[pa.Array | str]:
    """Return the parts that concatenate to one JSON object per row."""
    parts: list[pa.Array | str] = ["{"]
    for index, (name, values) in enumerate(zip(names, columns, strict=True)):
        parts.append(f"{',' * bool(index)}{json.dumps(name, ensure_ascii=False)}:")
        parts += build_item_list_parts(values, '"') or [to_json_strings(values)]
    return [*parts, "}"]


def build_item_list_parts(values: pa.Array, quote: str) -> list[pa.Array | str]:
    """Return the parts of JSON arrays quoted with `quote`, or [] unless `values` are non-empty string lists.

    NULLs also give []. Patterns are such lists; this copies their text once and `to_json_strings` three times.
    """
    if not is_list_type(values.type) or not is_string_type(values.type.value_type) or values.null_count:
        return []
    offsets, items = unpack_lists(values)
    if items.null_count or not pc.min(pc.list_value_length(values)).as_py():
        return []
    escaped = replace_substrings(to_strings(items), _JSON_ESCAPES | {'"': f"\\{quote}"})
    lists = pa.LargeListArray.from_arrays(offsets, escaped)
    return [f"[{quote}", pc.binary_join(lists, to_scalar(f"{quote},{quote}")), f"{quote}]"]


def join_list_elements(lists: pa.Array, separator: str) -> pa.Array:
    """Join the elements of each list with `separator`."""
    offsets, elements = unpack_lists(lists)
    texts = fill_nulls(to_strings(elements), "NULL")
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets, texts), to_scalar(separator))


def format_distinct(values: pa.Array, formatter: Callable[[Any], str]) -> pa.Array:
    """Format `values`, calling `formatter` once per distinct value."""
    encoded = values.dictionary_encode()
    return build_string_array([formatter(value) for value in encoded.dictionary.to_pylist()]).take(encoded.indices)


def unpack_lists(values: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return the zero-based offsets and the elements of `values`, which may be a slice of a larger array."""
    lists = values.cast(pa.large_list(values.type.value_type))
    offsets = lists.offsets
    return pc.subtract(offsets, offsets[0]), lists.values[offsets[0].as_py() : offsets[-1].as_py()]


def is_string_type(dtype: pa.DataType) -> bool:
    if pa.types.is_dictionary(dtype):
        return is_string_type(dtype.value_type)
    return bool(pa.types.is_string(dtype) or pa.types.is_large_string(dtype) or pa.types.is_string_view(dtype))


def is_numeric_type(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype))


def is_list_type(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_list(dtype) or pa.types.is_large_list(dtype) or pa.types.is_fixed_size_list(dtype))


@lru_cache(1024)
def to_scalar(text: str) -> pa.Scalar:
    return build_string_array([text])[0]


def build_string_array(texts: Sequence[str]) -> pa.Array:
    return to_string_array(texts).cast(_STRING_TYPE)


def join_strings(*parts: pa.Array | str) -> pa.Array:
    """Concatenate `parts` element-wise. The result is NULL where any part is NULL."""
    merged: list[pa.Array | str] = []
    for part in parts:
        follows_constant = isinstance(part, str) and merged and isinstance(merged[-1], str)
        merged.append(merged.pop() + part if follows_constant else part)
    texts = [to_scalar(part) if isinstance(part, str) else part for part in merged]
    return pc.binary_join_element_wise(*texts, to_scalar(""))


def fill_nulls(texts: pa.Array, default: str) -> pa.Array:
    return pc.coalesce(texts, to_scalar(default)) if texts.null_count else texts


def replace_substrings(texts: pa.Array, replacements: dict[str, str]) -> pa.Array:
    """Apply `replacements` in order, skipping those that a byte search shows to be absent, as most are."""
    content = bytes(get_bytes(texts))
    for old, new in replacements.items():
        if old.encode() in content:
            texts = pc.replace_substring(texts, old, new)
    return texts


def is_all_true(conditions: pa.Array) -> bool:
    """Return whether all non-NULL `conditions` are true."""
    return pc.all(conditions).as_py() is not False


def get_bytes(texts: pa.Array) -> memoryview:
    """Return a zero-copy view of the concatenated bytes of `texts`."""
    _, offsets, content = texts.buffers()
    if not len(texts) or content is None:
        return memoryview(b"")
    positions = memoryview(offsets).cast("B")[: 8 * (texts.offset + len(texts) + 1)].cast("q")
    return memoryview(content)[positions[texts.offset] : positions[-1]]


def _format_floats(values: pa.Array) -> pa.Array:
    """Return the shortest round-trip strings, with a decimal point so that they parse as floats."""
    encoded = values.dictionary_encode()
    texts = encoded.dictionary.cast(_STRING_TYPE)
    is_integer = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))
    if pc.any(is_integer).as_py():
        texts = pc.if_else(is_integer, join_strings(texts, ".0"), texts)
    return replace_substrings(texts, {"inf": "Infinity", "-nan": "NaN", "nan": "NaN"}).take(encoded.indices)


def _format_local_times(values: pa.Array) -> pa.Array:
    """Format timezone-aware timestamps as local times with their UTC offsets. Outside Python's years, use UTC."""
    naive_type, ticks = pa.timestamp(values.type.unit), values.view(pa.int64())
    ticks_per_minute = 60 * TICKS_PER_SECOND[values.type.unit]
    minutes = pc.divide(ticks, ticks_per_minute)
    is_in_range = pc.and_(pc.greater(minutes, _MIN_LOCAL_MINUTE), pc.less(minutes, _MAX_LOCAL_MINUTE))
    bounded = pc.if_else(is_in_range, ticks, 0)
    local = pc.local_timestamp(bounded.view(values.type)).view(pa.int64())
    offsets = pc.if_else(is_in_range, pc.divide(pc.subtract(local, bounded), ticks_per_minute), 0)
    encoded = offsets.dictionary_encode()
    labels = [f"{'-' if m < 0 else '+'}{abs(m) // 60:02}:{abs(m) % 60:02}" for m in encoded.dictionary.to_pylist()]
    texts = to_strings(pc.add(ticks, pc.multiply(offsets, ticks_per_minute)).view(naive_type))
    suffixed = join_strings(texts, build_string_array(labels).take(encoded.indices))
    return pc.if_else(pc.ends_with(texts, "infinity"), texts, suffixed)


def _format_scalar(value: Any) -> str:
    if isinstance(value, pa.MonthDayNano):
        return f"P{value.months}M{value.days}DT{Decimal(value.nanoseconds).scaleb(-9).normalize():f}S"
    return value.hex() if isinstance(value, bytes) else str(value)
