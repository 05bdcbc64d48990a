"""Computes DBSCAN clusters in few dimensions with a grid, without listing neighbors (Gunawan, 2013).

A cell's diagonal is the radius, so its rows are all neighbors of each other, and its core rows are in one cluster.
"""

from itertools import product
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Flags, Floats, Int32s, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.clustering.dbscan import find_root, number_clusters
from dmql.kernels.jit import atomic_load, inlined, kernel

_MAX_DIMENSIONS = 3
_REACH = 2
"""A row's neighbors are at most this many cells away on each axis."""
_MAX_AXIS_CELLS, _MAX_CELLS = 2**30, 2**62
_CELL_SHRINKAGE = 1 - 1e-5
"""This exceeds the rounding error of a coordinate of up to _MAX_AXIS_CELLS."""


class Grid(NamedTuple):
    """The rows, sorted by cell. Cell c has the key `keys[c]`, and the rows from `starts[c]` to `starts[c + 1]`."""

    points: Floats
    """Has shape (rows, _MAX_DIMENSIONS), padded with zeros."""
    source_rows: Int64s
    weights: Int64s
    keys: Int64s
    """Ascending, and followed by a sentinel."""
    starts: Int64s
    offsets: Int64s
    """The keys within _REACH of a cell's key plus one of these are its neighbor cells."""
    squared_radius: float


def build_grid(dense: Floats, weights: Int64s, radius: float) -> Grid | None:
    """Return None if `dense` has too many dimensions, or too many cells for an int64 key."""
    row_count, dimensions = dense.shape
    if dimensions > _MAX_DIMENSIONS or not 0 < radius * radius < np.inf:
        return None
    side = radius / sqrt(dimensions) * _CELL_SHRINKAGE
    columns = [column - column.min() for column in dense.T]
    sizes = [float(column.max()) / side + 2 * _REACH + 1 for column in columns]
    if max(sizes) > _MAX_AXIS_CELLS or prod(sizes) > _MAX_CELLS:
        return None
    strides = [prod(map(int, sizes[axis + 1 :])) for axis in range(dimensions)]
    keys = np.zeros(row_count, np.int64)
    for column, stride in zip(columns, strides, strict=True):
        keys += (column / side).astype(np.int64) * stride
    order = np.argsort(keys)
    keys, points = keys[order], np.zeros((row_count, _MAX_DIMENSIONS))
    points[:, :dimensions] = dense.take(order, axis=0)
    starts = np.append(np.flatnonzero(np.diff(keys, prepend=-1)), row_count)
    # With the nearest cells first, a row reaches `min_samples` sooner.
    shifts = sorted(product(range(-_REACH, _REACH + 1), repeat=dimensions - 1), key=lambda shift: np.dot(shift, shift))
    offsets = np.array([np.dot(shift, strides[:-1]) for shift in shifts], np.int64)
    cell_keys = np.append(keys[starts[:-1]], 2**63 - 1)
    return Grid(points, order, weights[order], cell_keys, starts, offsets, radius * radius)


def run_grid_dbscan(grid: Grid, min_samples: int, pool: ThreadPool) -> Int32s:
    """Return the same labels as `run_dbscan`."""
    row_count, cursors = len(grid.points), np.zeros((3, len(grid.offsets)), np.int64)
    is_core, roots = np.zeros(row_count, np.bool_), np.arange(row_count)
    _mark_core_rows(grid, min_samples, is_core, cursors[0], pool.stop_flag)
    # Each cell's first core row, or the row count if it has none.
    first_cores = np.minimum.reduceat(np.where(is_core, grid.source_rows, row_count), grid.starts[:-1])
    boxes = np.stack([reduce.reduceat(grid.points, grid.starts[:-1]) for reduce in (np.minimum, np.maximum)], axis=1)
    _merge_cells(grid, is_core, boxes, first_cores, roots, cursors[1], pool.stop_flag)
    _assign_rows(grid, is_core, first_cores, roots, cursors[2], pool.stop_flag)
    pool.check_cancelled()
    return number_clusters(roots)


@inlined
def _find_cells(grid: Grid, cell: int, index: int, cursors: Int64s) -> tuple[int, int]:
    """Return the range of cells near `cell` at offset `index`. `cursors` only advance, so `cell` must not decrease."""
    key, first = grid.keys[cell] + grid.offsets[index], cursors[index]
    while grid.keys[np.uint64(first)] < key - _REACH:
        first += 1
    cursors[index] = stop = first
    while grid.keys[np.uint64(stop)] <= key + _REACH:
        stop += 1
    return first, stop


@inlined
def _are_neighbors(grid: Grid, row: int, other: int) -> bool:
    square = 0.0
    for axis in range(_MAX_DIMENSIONS):
        difference = grid.points[np.uint64(row), axis] - grid.points[np.uint64(other), axis]
        square += difference * difference
    return square <= grid.squared_radius


@kernel
def _mark_core_rows(grid: Grid, min_samples: int, is_core: Flags, cursors: Int64s, stop_flag: Int64s) -> None:
    for cell in range(len(grid.keys) - 1):
        cell_weight = 0
        for row in range(grid.starts[cell], grid.starts[cell + 1]):
            cell_weight += grid.weights[row]
        for row in range(grid.starts[cell], grid.starts[cell + 1]):
            if atomic_load(stop_flag):
                return
            weight = 0 if cell_weight < min_samples else cell_weight
            for index in range(len(cursors)):
                if weight >= min_samples:
                    break
                first, stop = _find_cells(grid, cell, index, cursors)
                for other in range(grid.starts[first], grid.starts[stop]):
                    weight += grid.weights[np.uint64(other)] * _are_neighbors(grid, row, other)
            is_core[row] = weight >= min_samples


@kernel
def _merge_cells(
    grid: Grid, is_core: Flags, boxes: Floats, first_cores: Int64s, roots: Int64s, cursors: Int64s, stop_flag: Int64s
) -> None:
    """Merge the cells that have neighboring core rows, and replace `first_cores` with those of their clusters."""
    for cell in range(len(first_cores)):
        if first_cores[cell] == len(roots):
            continue
        for index in range(len(cursors)):
            # Each pair of cells is visited from the later one.
            first, stop = _find_cells(grid, cell, index, cursors) if grid.offsets[index] <= 0 else (0, 0)
            for other in range(first, min(stop, cell)):
                if first_cores[other] == len(roots):
                    continue
                root, other_root = find_root(roots, first_cores[cell]), find_root(roots, first_cores[other])
                if root != other_root and _are_connected(grid, is_core, boxes, cell, other, stop_flag):
                    roots[max(root, other_root)] = min(root, other_root)
    for cell in range(len(first_cores)):
        if first_cores[cell] < len(roots):
            first_cores[cell] = find_root(roots, first_cores[cell])


@inlined
def _are_connected(grid: Grid, is_core: Flags, boxes: Floats, cell: int, other: int, stop_flag: Int64s) -> bool:
    """Return whether a core row of `cell` is a neighbor of one of `other`. `boxes` are the cells' bounding boxes."""
    for row in range(grid.starts[cell], grid.starts[cell + 1]):
        square = 0.0
        for axis in range(_MAX_DIMENSIONS):
            value = grid.points[row, axis]
            gap = max(boxes[other, 0, axis] - value, value - boxes[other, 1, axis], 0.0)
            square += gap * gap
        is_candidate = is_core[row] and square <= grid.squared_radius and not atomic_load(stop_flag)
        if is_candidate and _has_core_neighbor(grid, is_core, row, other):
            return True
    return False


@inlined
def _has_core_neighbor(grid: Grid, is_core: Flags, row: int, cell: int) -> bool:
    for other in range(grid.starts[cell], grid.starts[cell + 1]):
        if is_core[other] and _are_neighbors(grid, row, other):
            return True
    return False


@kernel
def _assign_rows(
    grid: Grid, is_core: Flags, cell_roots: Int64s, roots: Int64s, cursors: Int64s, stop_flag: Int64s
) -> None:
    """Set `roots` to the first core row of each row's cluster. A border row joins the first cluster that reaches it."""
    for cell in range(len(cell_roots)):
        for row in range(grid.starts[cell], grid.starts[cell + 1]):
            root = cell_roots[cell]
            if not is_core[row] and not atomic_load(stop_flag):
                for index in range(len(cursors)):
                    first, stop = _find_cells(grid, cell, index, cursors)
                    for other in range(first, stop):
                        if cell_roots[other] < root and _has_core_neighbor(grid, is_core, row, other):
                            root = cell_roots[other]
            roots[grid.source_rows[row]] = root
