"""Converts arrays between Arrow and NumPy, and dictionary-encodes columns.

pyarrow's own conversions import pandas, which takes longer than most statements.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dmql.common.array_types import Flags, Floats, Int32s
from dmql.common.memory_pool import allocate_array
from dmql.errors import Error


def to_arrow(values: NDArray[Any], valid: Flags | None = None) -> pa.Array:
    """Return numeric `values` as an Arrow array, without a copy, with NULL where `valid` is false."""
    bitmap = None if valid is None or valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    buffers = [bitmap, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def to_string_array(strings: Sequence[str | None]) -> pa.Array:
    encoded = [(text or "").encode() for text in strings]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    bitmap = np.packbits(np.array([text is not None for text in strings], np.bool_), bitorder="little")
    buffers = list(map(pa.py_buffer, (bitmap, offsets, b"".join(encoded))))
    return pa.Array.from_buffers(pa.string(), len(strings), buffers)


def to_numpy(values: pa.Array | pa.ChunkedArray, fill_value: float = 0) -> NDArray[Any]:
    """Return numeric `values` as a new NumPy array, with `fill_value` for NULL."""
    if values.null_count:
        values = values.fill_null(to_arrow(np.array([fill_value])).cast(values.type)[0])
    chunks = values.chunks if isinstance(values, pa.ChunkedArray) else [values]
    parts = [np.from_dlpack(chunk) for chunk in chunks if len(chunk)]
    return np.concatenate(parts) if parts else np.empty(0, values.type.to_pandas_dtype())


def to_numpy_view(values: pa.ChunkedArray, fill_value: float = 0) -> NDArray[Any]:
    """Return `values` like `to_numpy`, but as a read-only view if they are one chunk without NULLs."""
    is_zero_copy = values.num_chunks == 1 and len(values) and not values.null_count
    return np.from_dlpack(values.chunk(0)) if is_zero_copy else to_numpy(values, fill_value)


def to_floats(values: pa.Array | pa.ChunkedArray) -> Floats:
    """Return numeric `values` as float64, with NaN for NULL."""
    return to_numpy(values.cast(pa.float64(), safe=False), np.nan)


def to_python_values(scalars: Iterable[pa.Scalar]) -> list[Any]:
    try:
        return [scalar.as_py() for scalar in scalars]
    except OverflowError:
        hint = "exclude such rows, for example with `where year(COLUMN) between 1 and 9999`"
        raise Error("a date is infinite, or outside the years 1 to 9999", hint=hint) from None


class EncodedColumn(NamedTuple):
    """A dictionary-encoded column: `codes` are indices into the distinct `values`, and -1 is NULL."""

    codes: Int32s
    values: pa.Array


def encode_column(column: pa.ChunkedArray, *, ordered: bool = True) -> EncodedColumn:
    """Dictionary-encode `column`. If `ordered` is true, the distinct values are in ascending order."""
    if pa.types.is_dictionary(column.type):
        if sum(len(chunk.dictionary) for chunk in column.chunks) < len(column):
            return _encode_dictionaries(column.chunks, ordered)
        column = column.cast(column.type.value_type)
    if column.null_count == len(column):
        return EncodedColumn(np.full(len(column), -1, np.int32), pa.nulls(0, column.type))
    if pa.types.is_signed_integer(column.type) and not column.null_count:
        encoded = _encode_dense_integers(to_numpy_view(column))
        if encoded:
            return encoded
    if pa.types.is_nested(column.type):
        raise Error("lists, structs and maps cannot be keys or categorical values", hint="cast the column to text")
    hashed = column.dictionary_encode()
    values = hashed.chunks[-1].dictionary
    codes = to_numpy(pa.chunked_array([chunk.indices for chunk in hashed.chunks]), -1)
    return _sort_values(EncodedColumn(codes, values)) if ordered else EncodedColumn(codes, values)


def _encode_dictionaries(chunks: Sequence[pa.DictionaryArray], ordered: bool) -> EncodedColumn:
    """Encode `chunks` by hashing only their dictionaries, which may hold duplicates, NULLs or unused values."""
    indices = [to_numpy_view(pa.chunked_array([chunk.indices.cast(pa.int64())]), -1) for chunk in chunks]
    used = []
    for chunk, chunk_indices in zip(chunks, indices, strict=True):
        # The extra last element absorbs index -1.
        is_used = np.zeros(len(chunk.dictionary) + 1, np.bool_)
        is_used[chunk_indices] = True
        used.append(np.flatnonzero(is_used[:-1]))
    entries = [chunk.dictionary.take(to_arrow(chunk_used)) for chunk, chunk_used in zip(chunks, used, strict=True)]
    entry_codes, values = encode_column(pa.chunked_array(entries), ordered=ordered)
    codes, row, entry = np.empty(sum(map(len, chunks)), np.int32), 0, 0
    for chunk, chunk_indices, chunk_used in zip(chunks, indices, used, strict=True):
        code_map = np.full(len(chunk.dictionary) + 1, -1, np.int32)
        code_map[chunk_used] = entry_codes[entry : entry + len(chunk_used)]
        code_map.take(chunk_indices, out=codes[row : row + len(chunk_indices)], mode="wrap")
        row, entry = row + len(chunk_indices), entry + len(chunk_used)
    return EncodedColumn(codes, values)


def _sort_values(encoded: EncodedColumn) -> EncodedColumn:
    """Reassign the codes so that the values are in ascending order."""
    order = pc.sort_indices(_to_sort_keys(encoded.values))
    # The extra last element maps -1 to -1.
    code_map = np.full(len(order) + 1, -1, np.int32)
    code_map[to_numpy(order)] = np.arange(len(order), dtype=np.int32)
    return EncodedColumn(code_map.take(encoded.codes), encoded.values.take(order))


def _to_sort_keys(values: pa.Array) -> pa.Array:
    """Return sort keys for `values`. Arrow cannot sort intervals; SQL counts a month as 30 days."""
    if not pa.types.is_interval(values.type):
        return values
    return to_arrow(np.array([(30 * months + days) * 86_400 + nanos / 1e9 for months, days, nanos in values.tolist()]))


def combine_codes(columns: Sequence[EncodedColumn]) -> EncodedColumn:
    """Encode the value combinations of `columns` as one column. A row with any NULL is NULL."""
    combined = columns[0]
    for column in columns[1:]:
        pairs = combined.codes.astype(np.int64) * len(column.values) + column.codes
        combined = encode_column(pa.chunked_array([to_arrow(pairs, (combined.codes >= 0) & (column.codes >= 0))]))
    return combined


def _encode_dense_integers(values: NDArray[Any]) -> EncodedColumn | None:
    """Encode `values` with a lookup table, which is faster than hashing. Return None if their range is wide."""
    minimum, maximum = int(values.min()), int(values.max())
    if maximum - minimum > 4 * len(values):
        return None
    base = 0 if 0 <= minimum < len(values) else minimum
    offsets = np.subtract(values, base, dtype=np.int64) if base else values.astype(np.int64, copy=False)
    is_used = np.zeros(maximum - base + 1, np.bool_)
    is_used[offsets] = True
    used, codes = np.flatnonzero(is_used), allocate_array(len(values), np.int32)
    if len(used) == maximum - minimum + 1:
        np.subtract(offsets, used[0], out=codes, casting="unsafe")
    else:
        (np.cumsum(is_used, dtype=np.int32) - 1).take(offsets, out=codes, mode="clip")
    return EncodedColumn(codes, to_arrow((used + base).astype(values.dtype)))
