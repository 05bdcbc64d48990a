"""Implements a stable parallel radix sort, which is several times as fast as NumPy's on millions of keys."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmql.common.array_types import Int32s, Int64s
from dmql.common.memory_pool import allocate_array
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.jit import kernel, prefetch

_MIN_RADIX_KEYS = 20_000
_DIGIT_BITS = 11
_PREFETCH_DISTANCE = 32
_POSITION_BITS = 31
_KEY_BITS = 63 - _POSITION_BITS


def argsort_descending(keys: NDArray[Any], pool: ThreadPool | None = None) -> Int32s:
    """Return the indices that stably sort `keys`, non-negative integers or float64s, in descending order.

    The sorted words hold a key's high bits above its index.
    """
    if keys.dtype != np.float64 and len(keys) >= _MIN_RADIX_KEYS and (top := int(keys.max())) < len(keys):
        order = allocate_array(len(keys), np.int32)
        _sort_by_counting(keys.astype(np.int32, copy=False), np.zeros(top + 1, np.int32), order)
        return order
    # The bits of non-negative floats are in the same order as their values.
    ints = np.ascontiguousarray(keys.view(np.int64) if keys.dtype == np.float64 else keys, np.int64)
    if len(keys) < _MIN_RADIX_KEYS:
        return np.argsort(-ints, kind="stable").astype(np.int32)
    pool, top = pool or ThreadPool(1), int(ints.max())
    bits, size = (top - int(ints.min())).bit_length(), -(-len(keys) // pool.threads)
    lost_bits = max(0, bits - _KEY_BITS)
    words, buffer = allocate_array(len(keys), np.int64), allocate_array(len(keys), np.int64)
    pool.map_ranges(lambda first, last: _pack_keys(ints, top, lost_bits, first, last, words), len(keys), size)
    for shift in range(_POSITION_BITS, _POSITION_BITS + bits - lost_bits, _DIGIT_BITS):
        _sort_by_digit(words, shift, size, buffer, pool)
        words, buffer = buffer, words
    order = allocate_array(len(keys), np.int32)

    def unpack_range(first: int, last: int) -> Int64s:
        return buffer[first : _unpack_order(words, ints, lost_bits > 0, first, last, order, buffer)]

    collisions = np.unique(np.concatenate(pool.map_ranges(unpack_range, len(keys), size)))
    if len(collisions):
        # Keys that differ only in their lost bits are rare and adjacent.
        starts = np.searchsorted(words, collisions << _POSITION_BITS)
        sizes = np.searchsorted(words, (collisions << _POSITION_BITS) + (2**_POSITION_BITS - 1), side="right") - starts
        indices = np.arange(sizes.sum()) + np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
        order[indices] = order[indices][np.argsort(-ints[order[indices]], kind="stable")]
    return order


def gather_values(values: Int32s, indices: Int32s) -> Int32s:
    """Return `values[indices]`. NumPy would first widen every index to 64 bits."""
    result = np.empty(len(indices), np.int32)
    _gather_values(values, indices, result)
    return result


def _sort_by_digit(words: Int64s, shift: int, size: int, target: Int64s, pool: ThreadPool) -> None:
    parts = [words[first : first + size] for first in range(0, len(words), size)]
    counts = np.zeros((len(parts), 1 << _DIGIT_BITS), np.int64)
    pool.map(lambda part: _count_digits(parts[part], shift, counts[part]), range(len(parts)))
    totals = counts.sum(axis=0)
    cursors = np.cumsum(totals) - totals + np.cumsum(counts, axis=0) - counts
    pool.map(lambda part: _scatter_words(parts[part], shift, cursors[part], target), range(len(parts)))


@kernel
def _sort_by_counting(keys: Int32s, cursors: Int32s, order: Int32s) -> None:
    for index in range(len(keys)):
        cursors[np.uint32(keys[index])] += 1
    total = 0
    for bucket in range(len(cursors) - 1, -1, -1):
        cursors[bucket], total = total, total + cursors[bucket]
    for index in range(len(keys)):
        key = np.uint32(keys[index])
        cursor = cursors[key]
        order[np.uint32(cursor)], cursors[key] = index, cursor + 1


@kernel
def _gather_values(values: Int32s, indices: Int32s, result: Int32s) -> None:
    for index in range(len(indices)):
        result[index] = values[np.uint32(indices[index])]


@kernel
def _pack_keys(keys: Int64s, max_key: int, lost_bits: int, first: int, last: int, words: Int64s) -> None:
    for position in range(first, last):
        words[np.uint64(position)] = (max_key - keys[np.uint64(position)]) >> lost_bits << _POSITION_BITS | position


@kernel
def _count_digits(words: Int64s, shift: int, counts: Int64s) -> None:
    for index in range(len(words)):
        counts[words[index] >> shift & (1 << _DIGIT_BITS) - 1] += 1


@kernel
def _scatter_words(words: Int64s, shift: int, cursors: Int64s, target: Int64s) -> None:
    for index in range(len(words)):
        digit = words[index] >> shift & (1 << _DIGIT_BITS) - 1
        target[np.uint64(cursors[digit])] = words[index]
        cursors[digit] += 1


@kernel
def _unpack_order(words: Int64s, keys: Int64s, lossy: bool, first: int, last: int, order: Int32s, ties: Int64s) -> int:
    """Fill `order`, and write the high bits of each misordered key to `ties` from `first`. Return their end."""
    end, mask = first, (1 << _POSITION_BITS) - 1
    for index in range(first, last):
        order[np.uint64(index)] = words[np.uint64(index)] & mask
    for index in range(max(first, 1), last if lossy else 0):
        prefetch(keys, words[np.uint64(min(index + _PREFETCH_DISTANCE, last - 1))] & mask)
        word, previous = words[np.uint64(index)], words[np.uint64(index - 1)]
        if keys[np.uint64(word & mask)] > keys[np.uint64(previous & mask)]:
            ties[end] = word >> _POSITION_BITS
            end += 1
    return end
