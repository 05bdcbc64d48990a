"""Computes HDBSCAN's minimum spanning tree by Prim's algorithm, on columns so that distances are vectorized."""

import numpy as np

from dmql.common.array_types import Floats, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.jit import atomic_load, kernel


def build_spanning_tree(dense: Floats, core_distances: Floats, pool: ThreadPool) -> tuple[Int64s, Int64s, Floats]:
    """Return the two rows and the length of each edge, which is the greatest of their distance and core distances."""
    row_count = len(dense)
    rows, parents, squares = np.arange(row_count), np.zeros(row_count, np.int64), np.full(row_count, np.inf)
    columns = np.array([*dense.T, core_distances**2])
    _grow_tree(columns, rows, parents, squares, np.zeros(row_count), pool.stop_flag)
    pool.check_cancelled()
    return parents[:-1], rows[:-1], np.sqrt(squares[:-1])


@kernel
def _grow_tree(
    columns: Floats, rows: Int64s, parents: Int64s, squares: Floats, sums: Floats, stop_flag: Int64s
) -> None:
    """Keep the rows outside the tree first in each array, with their squared distances from the tree in `squares`."""
    cores = columns[-1]
    for count in range(len(rows) - 1, 0, -1):
        if atomic_load(stop_flag):
            return
        for axis in range(len(columns) - 1):
            values, origin = columns[axis], columns[axis, count]
            for index in range(count):
                difference = values[index] - origin
                sums[index] += difference * difference
        row, core, minimum, nearest, last = rows[count], cores[count], np.inf, 0, count - 1
        for index in range(count):
            square, sums[index] = max(sums[index], cores[index], core), 0
            if square < squares[index]:
                squares[index], parents[index] = square, row
            if squares[index] < minimum:
                minimum, nearest = squares[index], index
        for axis in range(len(columns)):
            columns[axis, nearest], columns[axis, last] = columns[axis, last], columns[axis, nearest]
        rows[nearest], rows[last] = rows[last], rows[nearest]
        parents[nearest], parents[last] = parents[last], parents[nearest]
        squares[nearest], squares[last] = squares[last], squares[nearest]
