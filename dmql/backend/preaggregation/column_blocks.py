"""Splits a frame's columns into cache-sized blocks, and caches their bounds and dictionary codes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dmql.backend.preaggregation.query_matching import NotPreaggregableError
from dmql.common.arrays import to_arrow, to_string_array
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.dictionary_encoding import MAX_DICTIONARY_SIZE, StringEncoder

BLOCK_ROWS = 131_072
_MIN_BLOCK_FRACTION = 1 / 16
"""With chunks shorter than this fraction of a block, Python overhead would dominate."""


@dataclass(frozen=True)
class EncodedStrings:
    values: pa.Array
    """The distinct strings."""
    codes: list[NDArray[np.uint16]]
    """The codes of each block, which are local to the thread that encoded it."""
    code_maps: list[NDArray[np.uint16]]
    """Maps each block's codes to 0 for NULL, or else to 1 plus the string's index in `values`."""

    def to_dictionary_array(self) -> pa.Array:
        blocks = zip(self.codes, self.code_maps, strict=True)
        indices = np.concatenate([(code_map.astype(np.int16) - 1).take(codes) for codes, code_map in blocks])
        return pa.DictionaryArray.from_arrays(to_arrow(indices, indices >= 0), self.values, safe=False)


class BlockedFrame:
    """A frame is immutable, so its codes (two bytes per row) and bounds are cached for later queries."""

    def __init__(self, rows: pa.Table, threads: int, check_interrupt: Callable[[], None]) -> None:
        if rows.num_rows < max(column.num_chunks for column in rows.columns) * BLOCK_ROWS * _MIN_BLOCK_FRACTION:
            raise NotPreaggregableError
        self.rows = rows
        self.batches = [batch for batch in rows.to_batches(BLOCK_ROWS) if batch.num_rows]
        self._threads, self._check_interrupt = threads, check_interrupt
        self._strings: dict[str, EncodedStrings | None] = {}
        self._bounds: dict[str, tuple[int, int]] = {}

    def reduce_blocks[R](self, create_state: Callable[[], R], update: Callable[[R, int], None]) -> list[R]:
        """Return one state per thread, from `create_state`, after `update` has seen that thread's block indexes."""

        def run_thread(first: int) -> R:
            state = create_state()
            for index in range(first, len(self.batches), self._threads):
                self._check_interrupt()
                update(state, index)
            return state

        return ThreadPool(self._threads).map(run_thread, range(min(self._threads, len(self.batches))))

    def get_column_type(self, name: str) -> pa.DataType:
        field = self.rows.schema.field(name)
        # DuckDB would read it as another type.
        if b"ARROW:extension:name" in (field.metadata or ()):
            raise NotPreaggregableError
        return field.type

    def get_bounds(self, name: str) -> tuple[int, int]:
        """Return the minimum and the maximum of a column that is stored as integers."""

        def add_bounds(extremes: list[int], index: int) -> None:
            block = self.batches[index][name]
            values = to_numbers(block)[get_validity(block)] if block.null_count else to_numbers(block)
            extremes += (int(values.min()), int(values.max())) if len(values) else ()

        if name not in self._bounds:
            values: list[int] = [value for state in self.reduce_blocks(list[int], add_bounds) for value in state]
            self._bounds[name] = min(values, default=0), max(values, default=0)
        return self._bounds[name]

    def get_strings(self, name: str) -> EncodedStrings:
        if name not in self._strings:
            try:
                self._strings[name] = self._encode_strings(name)
            except NotPreaggregableError:
                self._strings[name] = None
        if strings := self._strings[name]:
            return strings
        raise NotPreaggregableError

    def _encode_strings(self, name: str) -> EncodedStrings:
        def encode_block(state: tuple[StringEncoder, list[int]], index: int) -> None:
            codes[index][:] = _encode_block(self.batches[index][name], state[0])
            state[1].append(index)

        # One large array gets huge pages, which are faster to fault in.
        boundaries = np.cumsum([len(batch) for batch in self.batches[:-1]], dtype=int)
        codes = np.split(np.empty(self.rows.num_rows, np.uint16), boundaries)
        global_codes: dict[str, int] = {}
        code_maps: dict[int, NDArray[np.uint16]] = {}
        for encoder, indexes in self.reduce_blocks(lambda: (StringEncoder(), list[int]()), encode_block):
            merged_codes = [global_codes.setdefault(text, len(global_codes) + 1) for text in encoder.dictionary]
            if len(global_codes) > MAX_DICTIONARY_SIZE:
                raise NotPreaggregableError
            code_maps |= dict.fromkeys(indexes, np.array([0, *merged_codes], np.uint16))
        return EncodedStrings(to_string_array(list(global_codes)), codes, [code_maps[i] for i in range(len(codes))])


def is_string_type(dtype: pa.DataType) -> bool:
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def is_integer_backed(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is stored as integers that fit in int64."""
    is_time = dtype == pa.date32() or (pa.types.is_timestamp(dtype) and dtype.tz is None)
    return bool(is_time or pa.types.is_boolean(dtype) or (pa.types.is_integer(dtype) and dtype != pa.uint64()))


def is_float_type(dtype: pa.DataType) -> bool:
    return dtype in (pa.float32(), pa.float64())


def to_numbers(block: pa.Array) -> NDArray[Any]:
    """Return read-only float64 or int64, the only types that kernels are compiled for. NULLs are arbitrary."""
    dtype, data = block.type, block.buffers()[1]
    if pa.types.is_boolean(dtype):
        stored = _unpack_bits(data, block)
    else:
        type_code = "f" if is_float_type(dtype) else "u" if pa.types.is_unsigned_integer(dtype) else "i"
        stored = np.frombuffer(data, f"{type_code}{dtype.byte_width}", len(block), block.offset * dtype.byte_width)
    values = stored.astype(np.float64 if is_float_type(dtype) else np.int64, copy=False)
    values.flags.writeable = False
    return values


def get_validity(block: pa.Array) -> NDArray[np.bool_]:
    """Return the non-null mask of `block`, which must contain NULLs."""
    return _unpack_bits(block.buffers()[0], block)


def _unpack_bits(buffer: pa.Buffer, block: pa.Array) -> NDArray[np.bool_]:
    first, skipped = divmod(block.offset, 8)
    bits = np.unpackbits(np.frombuffer(buffer, np.uint8)[first:], count=skipped + len(block), bitorder="little")
    return bits[skipped:].view(np.bool_)


def _encode_block(block: pa.Array, encoder: StringEncoder) -> NDArray[np.uint16]:
    if block.null_count == len(block):
        return np.zeros(len(block), np.uint16)
    if pa.types.is_dictionary(block.type):
        codes = _encode_block(block.dictionary, encoder).take(to_numbers(block.indices), mode="clip")
    else:
        block = pc.cast(block, pa.large_string()) if block.type == pa.string_view() else block
        _, offset_buffer, data = block.buffers()
        width = 4 if block.type == pa.string() else 8
        offsets = np.frombuffer(offset_buffer, f"i{width}", len(block) + 1, block.offset * width)
        offsets = offsets.astype(np.int64, copy=False)
        if (encoded := encoder.encode_strings(offsets, np.frombuffer(data or b"", np.uint8))) is None:
            raise NotPreaggregableError
        codes = encoded
    if block.null_count:
        codes *= get_validity(block)
    return codes
