"""Materializes itemsets as sorted lists of item codes."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dmql.common.array_types import Bitmaps, Bytes, Int32s, Int64s
from dmql.common.memory_pool import allocate_array
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets.lattice import Lattice
from dmql.kernels.jit import kernel, prefetch

NODES_PER_JOB = 32_768
TEXT_PADDING = 32
_PREFETCH_DISTANCE = 16


class ItemLists(NamedTuple):
    """List n is `codes[starts[n]:starts[n + 1]]`."""

    starts: Int64s
    codes: NDArray[Any]
    """Integers of any width."""


def compute_list_starts(lattice: Lattice) -> Int64s:
    """Return each node's offset in an array that has one element per item of every node."""
    starts = allocate_array(len(lattice.counts) + 1, np.int64)
    _fill_starts(lattice.level_starts, starts)
    return starts


def to_item_lists(lattice: Lattice, pool: ThreadPool) -> ItemLists:
    """Return the item codes of every node, in ascending order."""
    starts = compute_list_starts(lattice)
    # Narrow codes keep more lists in the cache, since a result reads them in random order.
    lists = ItemLists(starts, allocate_array(starts[-1], np.min_scalar_type(lattice.codes.max(initial=0))))
    for length in range(1, lattice.max_length + 1):
        first, last = lattice.level_starts[length : length + 2]
        pool.map_ranges(partial(_extend_parents, lattice, lists, length), last, NODES_PER_JOB, first)
    return lists


@kernel
def _fill_starts(level_starts: Int64s, starts: Int64s) -> None:
    total = starts[0] = 0
    for length in range(len(level_starts) - 1):
        for node in range(level_starts[length], level_starts[length + 1]):
            total = starts[np.uint64(node + 1)] = total + length


@kernel
def _extend_parents(lattice: Lattice, lists: ItemLists, length: int, first: int, last: int) -> None:
    """Insert each node's item into its parent's list, by carrying the larger code forward."""
    (starts, codes), target = lists, lists.starts[first]
    for node in range(first, last):
        carried = np.int64(lattice.codes[np.uint32(lattice.ranks[np.uint64(node)])])
        source, end = starts[np.uint32(lattice.parents[np.uint64(node)])], target + length - 1
        while target < end:
            code = np.int64(codes[np.uint64(source)])
            codes[np.uint64(target)], carried = min(code, carried), max(code, carried)
            source, target = source + 1, target + 1
        codes[np.uint64(target)] = carried
        target += 1


@kernel
def measure_lists(starts: Int64s, indices: Int32s, sources: Int64s, offsets: Int32s) -> int:
    """Fill in the source and output offset of each list in `indices`, and return their total length."""
    total = offsets[0] = 0
    for index in range(len(indices)):
        prefetch(starts, indices[min(index + 2 * _PREFETCH_DISTANCE, len(indices) - 1)])
        node = np.uint64(indices[index])
        sources[index] = starts[node]
        total += starts[node + np.uint64(1)] - starts[node]
        offsets[index + 1] = total
    return total


@kernel
def copy_lists(codes: NDArray[Any], sources: Int64s, offsets: Int32s, code_map: Int64s, values: Int64s) -> None:
    """Copy the lists that `measure_lists` located to `values`, mapping each code through `code_map`."""
    for index in range(len(sources)):
        ahead = sources[min(index + _PREFETCH_DISTANCE, len(sources) - 1)]
        # A list often spans two cache lines.
        prefetch(codes, ahead)
        prefetch(codes, ahead + 8)
        source, target = np.uint64(sources[index]), np.uint64(offsets[index])
        for offset in range(offsets[index + 1] - offsets[index]):
            values[target + np.uint64(offset)] = code_map[np.uint32(codes[source + np.uint64(offset)])]


def copy_strings(source: Bytes, spans: Int64s, offsets: Int32s, target: Bytes) -> None:
    """Concatenate strings into `target`. A span is `offset << 32 | length`. Both arrays end in TEXT_PADDING."""
    # These overlapping views hold the eight bytes that start at each byte offset.
    source_words, target_words = (np.ndarray(len(data) - 7, np.uint64, data, strides=(1,)) for data in (source, target))
    _copy_words(source_words, spans, offsets, target_words)


@kernel
def _copy_words(source: Bitmaps, spans: Int64s, offsets: Int32s, target: Bitmaps) -> None:
    """Copy each string in 32-byte blocks. The next string overwrites the excess bytes."""
    end = offsets[0] = 0
    for index in range(len(spans)):
        start, length = spans[index] >> 32, spans[index] & 0xFFFFFFFF
        for block in range(0, length, TEXT_PADDING):
            for word in range(0, TEXT_PADDING, 8):
                target[np.uint64(end + block + word)] = source[np.uint64(start + block + word)]
        end += length
        offsets[index + 1] = end
