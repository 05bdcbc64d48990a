"""Copies, compares and sorts short int32 arrays in fixed-size blocks, with one vector operation for each."""

from typing import Any

import numpy as np
from numba.core import cgutils

from dmql.common.array_types import Int32s
from dmql.kernels.jit import Integer, define_intrinsic, inlined

BLOCK_SIZE = 16
"""The number of elements in a block, and so the padding that an array needs."""
_BLOCK_TYPE = cgutils.ir.VectorType(cgutils.int32_t, BLOCK_SIZE)


def _emit_block_address(builder: Any, array: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(array, [index]), _BLOCK_TYPE.as_pointer())


def _emit_copy(builder: Any, source: Any, start: Any, target: Any, offset: Any) -> Any:
    block = builder.load(_emit_block_address(builder, source, start), align=4)
    builder.store(block, _emit_block_address(builder, target, offset), align=4)
    return offset


@define_intrinsic(_emit_copy)
def copy_block(source: Int32s, start: Integer, target: Int32s, offset: Integer) -> int:
    target[offset : offset + BLOCK_SIZE] = source[start : start + BLOCK_SIZE]
    return int(offset)


def _emit_count_greater(builder: Any, array: Any, start: Any, value: Any) -> Any:
    first = builder.insert_element(_BLOCK_TYPE(None), builder.trunc(value, cgutils.int32_t), cgutils.int32_t(0))
    values = builder.shuffle_vector(first, first, _BLOCK_TYPE(None))
    flags = builder.icmp_signed(">", builder.load(_emit_block_address(builder, array, start), align=4), values)
    return builder.zext(builder.ctpop(builder.bitcast(flags, cgutils.ir.IntType(BLOCK_SIZE))), start.type)


@define_intrinsic(_emit_count_greater)
def count_greater(array: Int32s, start: Integer, value: Integer) -> int:
    """Return the number of elements above `value` in the block at `start`."""
    return int(np.count_nonzero(array[start : start + BLOCK_SIZE] > value))


@inlined
def write_sorted(values: Int32s, size: Integer, target: Int32s, start: Integer, is_descending: bool) -> None:
    """Sort the distinct, non-negative `values[:size]` into `target` at `start`, by counting the greater values.

    This is quadratic, but branch-free. It overwrites the next `size + BLOCK_SIZE` elements of `values`.
    """
    for index in range(BLOCK_SIZE):
        values[np.uint64(size + index)] = -1
    for index in range(size):
        greater = block = 0
        while block < size:
            greater += count_greater(values, block, values[index])
            block += BLOCK_SIZE
        values[np.uint64(size + BLOCK_SIZE + index)] = greater if is_descending else size - 1 - greater
    # In one loop with the comparisons, these stores would stall the vector loads.
    for index in range(size):
        target[np.uint64(start + values[np.uint64(size + BLOCK_SIZE + index)])] = values[index]
