"""Defines the output records and the top-k heap of the closed, maximal and top-k searches.

A record is a header, which starts with the pattern's length, and then its codes in ascending order.
"""

from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Int32s, Int64s
from dmql.common.memory_pool import allocate_array
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets.item_lists import ItemLists
from dmql.kernels.itemsets.search_scheduler import SearchOutput
from dmql.kernels.jit import Integer, inlined, kernel, subroutine

LENGTH = 0
# The columns of a heap.
SCORE, TIE = range(2)


class PatternRecords(NamedTuple):
    headers: Int32s
    """Has one row per header field."""
    lists: ItemLists


def allocate_heap(size: int) -> Int64s:
    """Return a min-heap for the keys of the top `size` patterns. Scores are positive, so 0 marks a free slot."""
    return np.zeros((size, 2), np.int64)


@inlined
def is_better(heap: Int64s, index: Integer, score: Integer, tie: Integer) -> bool:
    return bool(score > heap[index, SCORE] or (score == heap[index, SCORE] and tie > heap[index, TIE]))


@subroutine
def replace_min(heap: Int64s, score: Integer, tie: Integer) -> None:
    index = 0
    while 2 * index + 1 < len(heap):
        child = 2 * index + 1
        child += child + 1 < len(heap) and is_better(heap, child + 1, heap[child, SCORE], heap[child, TIE])
        if not is_better(heap, child, score, tie):
            break
        heap[index, SCORE], heap[index, TIE] = heap[child, SCORE], heap[child, TIE]
        index = child
    heap[index, SCORE], heap[index, TIE] = score, tie


def read_records(result: SearchOutput, header_size: int, pool: ThreadPool) -> PatternRecords:
    """Return the records of `result` in root order."""
    extents = result.extents
    outputs = [(output, np.flatnonzero(extents[:, 0] == key)) for key, output in result.outputs.items()]
    sizes = np.zeros(len(extents), np.int64)
    pool.map(lambda job: _count_records(*job, extents, header_size, sizes), outputs)
    code_counts = extents[:, 2] - extents[:, 1] - header_size * sizes
    lists = ItemLists(np.zeros(sizes.sum() + 1, np.int64), allocate_array(code_counts.sum(), np.int32))
    records = PatternRecords(np.empty((header_size, sizes.sum()), np.int32), lists)
    offsets = np.cumsum(sizes) - sizes, np.cumsum(code_counts) - code_counts
    pool.map(lambda job: _gather_records(*job, extents, *offsets, records), outputs)
    return records


@kernel
def _count_records(output: Int32s, roots: Int64s, extents: Int64s, header_size: int, sizes: Int64s) -> None:
    for root in roots:
        position = extents[root, 1]
        while position < extents[root, 2]:
            sizes[root] += 1
            position += header_size + output[position + LENGTH]


@kernel
def _gather_records(
    output: Int32s, roots: Int64s, extents: Int64s, first_records: Int64s, first_codes: Int64s, records: PatternRecords
) -> None:
    headers, (starts, codes) = records
    for root in roots:
        position, record, target = extents[root, 1], first_records[root], first_codes[root]
        while position < extents[root, 2]:
            for field in range(len(headers)):
                headers[field, record] = output[position + field]
            length, position = output[position + LENGTH], position + len(headers)
            for offset in range(length):
                codes[np.uint64(target + offset)] = output[np.uint64(position + offset)]
            position, record, target = position + length, record + 1, target + length
            starts[record] = target
