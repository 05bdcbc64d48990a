"""Computes nearest-neighbor distances to a sample of rows, and isolation forests (Liu, Ting and Zhou, 2008).

Matrices of rows have shape (attributes, rows). A row's result depends only on its values, not on its index.
"""

from functools import partial
from math import log
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dmql.common.array_types import Floats, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.jit import allocating_kernel, inlined

type Float32s = NDArray[np.float32]

NEIGHBOR_COUNT = 5

_TILE_ROWS = 128
_UNROLL = 4
"""The number of attributes per pass over a tile."""
_ROWS_PER_JOB = 2_048
_TREE_COUNT, _TREE_ROWS, _TREE_DEPTH = 200, 256, 8
_LEAF_COUNT = 2**_TREE_DEPTH


class _IsolationTrees(NamedTuple):
    """Complete binary trees, in arrays of shape (trees, nodes). Node 1 is the root, with children 2 and 3."""

    attributes: Int64s
    thresholds: Floats
    """Infinite in and below a leaf, so that every row descends to the last level."""
    path_lengths: Floats


def compute_neighbor_distances(columns: Float32s, references: Int64s, pool: ThreadPool) -> Floats:
    """Return each row's mean distance to its nearest `references`, other than one at distance 0, such as itself."""
    distances = np.empty(columns.shape[1])
    compute_range = partial(_average_nearest, columns, _take_padded(columns, references), distances)
    pool.map_ranges(compute_range, len(distances), _ROWS_PER_JOB)
    return distances


def find_neighbors(columns: Float32s, rows: Int64s, references: Int64s, count: int, pool: ThreadPool) -> Int64s:
    """Return the `count` nearest `references` of each of `rows`, other than one at distance 0."""
    padded = _take_padded(columns, references)

    def find_range(first: int, last: int) -> Int64s:
        squares = np.empty((last - first, len(references)), np.float32)
        _fill_squares(columns.take(rows[first:last], axis=1), padded, squares)
        nearest = np.arange(last - first), squares.argmin(axis=1)
        squares[nearest] = np.where(squares[nearest] > 0, squares[nearest], np.inf)
        return references[np.argpartition(squares, count - 1, axis=1)[:, :count]]

    return np.concatenate(pool.map_ranges(find_range, len(rows), _TILE_ROWS))


def compute_isolation_scores(columns: Floats, seed: int, pool: ThreadPool) -> Floats:
    """Return each row's anomaly score, from 0 to 1."""
    random, row_count = np.random.default_rng(seed), columns.shape[1]
    size, shape = min(row_count, _TREE_ROWS), (_TREE_COUNT, 2 * _LEAF_COUNT)
    samples = np.array([random.choice(row_count, size, replace=False) for _ in range(_TREE_COUNT)])
    trees = _IsolationTrees(np.zeros(shape, np.int64), np.full(shape, np.inf), np.zeros(shape))
    expected = np.array([0, 0, 1, *(2 * (log(n - 1) + np.euler_gamma - 1 + 1 / n) for n in range(3, size + 1))])
    _grow_trees(columns, samples, random.random((_TREE_COUNT, _LEAF_COUNT, 2)), expected, trees)
    totals = np.zeros(row_count)
    pool.map_ranges(partial(_add_path_lengths, columns, trees, totals), row_count, _ROWS_PER_JOB)
    return np.asarray(np.exp2(-totals / (_TREE_COUNT * expected[size])))


def _take_padded(columns: Float32s, rows: Int64s) -> Float32s:
    """Return `rows` in row-major order, padded with zeros to a multiple of `_UNROLL` attributes."""
    padded = np.zeros((len(rows), -(-len(columns) // _UNROLL) * _UNROLL), np.float32)
    padded[:, : len(columns)] = columns[:, rows].T
    return padded


@inlined
def _load_tile(columns: Float32s, start: int, count: int, tile: Float32s) -> None:
    for attribute in range(len(columns)):
        for row in range(count):
            tile[attribute * _TILE_ROWS + row] = columns[attribute, start + row]


@inlined
def _compute_squares(tile: Float32s, reference: Float32s, squares: Float32s) -> None:
    """Write the squared distance from each row of `tile` to `reference` to the start of `squares`."""
    for row in range(_TILE_ROWS):
        squares[row] = 0
    for attribute in range(0, len(reference), _UNROLL):
        values, center = tile[attribute * _TILE_ROWS :], reference[attribute:]
        first, second, third, fourth = center[0], center[1], center[2], center[3]
        for row in range(_TILE_ROWS):
            a, b = values[row] - first, values[_TILE_ROWS + row] - second
            c, d = values[2 * _TILE_ROWS + row] - third, values[3 * _TILE_ROWS + row] - fourth
            squares[row] += (a * a + b * b) + (c * c + d * d)


@allocating_kernel
def _average_nearest(columns: Float32s, references: Float32s, distances: Floats, first: int, last: int) -> None:
    tile = np.empty(references.shape[1] * _TILE_ROWS, np.float32)
    # One tile of candidates, then one for each rank. Constant offsets into one array let the loop vectorize.
    squares = np.empty((NEIGHBOR_COUNT + 2) * _TILE_ROWS, np.float32)
    # Non-negative floats sort as their bits do, and an integer `min` is one instruction.
    keys = squares.view(np.int32)
    tile[:] = 0
    for start in range(first, last, _TILE_ROWS):
        count = min(_TILE_ROWS, last - start)
        _load_tile(columns, start, count, tile)
        squares[:] = np.inf
        for reference in range(len(references)):
            _compute_squares(tile, references[reference], squares)
            for row in range(_TILE_ROWS):
                candidate = keys[row]
                for rank in range(1, NEIGHBOR_COUNT + 2):
                    current = keys[rank * _TILE_ROWS + row]
                    keys[rank * _TILE_ROWS + row], candidate = min(current, candidate), max(current, candidate)
        for row in range(count):
            total, first_rank = 0.0, 1 if squares[_TILE_ROWS + row] > 0 else 2
            for rank in range(first_rank, first_rank + NEIGHBOR_COUNT):
                total += np.sqrt(squares[rank * _TILE_ROWS + row])
            distances[start + row] = total / NEIGHBOR_COUNT


@allocating_kernel
def _fill_squares(columns: Float32s, references: Float32s, out: Float32s) -> None:
    tile, squares = np.empty(references.shape[1] * _TILE_ROWS, np.float32), np.empty(_TILE_ROWS, np.float32)
    tile[:] = 0
    _load_tile(columns, 0, len(out), tile)
    for reference in range(len(references)):
        _compute_squares(tile, references[reference], squares)
        for row in range(len(out)):
            out[row, reference] = squares[row]


@allocating_kernel
def _grow_trees(columns: Floats, samples: Int64s, draws: Floats, expected: Floats, trees: _IsolationTrees) -> None:
    """`expected` is the mean path length by row count."""
    candidates = np.arange(len(columns))
    bounds = np.empty((2 * _LEAF_COUNT, 2), np.int64)  # Each node's range in its tree's sample.
    for tree in range(len(samples)):
        rows, lengths = samples[tree], trees.path_lengths[tree]
        bounds[1, 0], bounds[1, 1] = 0, len(rows)
        for node in range(1, _LEAF_COUNT):
            start, end = bounds[node, 0], bounds[node, 1]
            middle = end
            # A Fisher-Yates shuffle, until an attribute varies within the node.
            for attempt in range(len(columns) if end - start > 1 else 0):
                other = attempt + int(draws[tree, node, 0] * (attempt + 1) ** 2 % 1 * (len(columns) - attempt))
                attribute = candidates[other]
                candidates[other], candidates[attempt] = candidates[attempt], attribute
                values, low, high = columns[attribute], np.inf, -np.inf
                for index in range(start, end):
                    low, high = min(low, values[rows[index]]), max(high, values[rows[index]])
                if low < high:
                    threshold, middle = low + draws[tree, node, 1] * (high - low), start
                    trees.attributes[tree, node], trees.thresholds[tree, node] = attribute, threshold
                    for index in range(start, end):
                        if values[rows[index]] <= threshold:
                            rows[middle], rows[index] = rows[index], rows[middle]
                            middle += 1
                    break
            bounds[2 * node, 0], bounds[2 * node, 1] = start, middle
            bounds[2 * node + 1, 0], bounds[2 * node + 1, 1] = middle, end
            lengths[2 * node] = lengths[2 * node + 1] = lengths[node] + (middle < end)
        for leaf in range(_LEAF_COUNT, 2 * _LEAF_COUNT):
            lengths[leaf] += expected[bounds[leaf, 1] - bounds[leaf, 0]]


@allocating_kernel
def _add_path_lengths(columns: Floats, trees: _IsolationTrees, totals: Floats, first: int, last: int) -> None:
    nodes = np.empty(_TILE_ROWS, np.uint64)
    for start in range(first, last, _TILE_ROWS):
        count = min(_TILE_ROWS, last - start)
        for tree in range(_TREE_COUNT):
            attributes, thresholds = trees.attributes[tree], trees.thresholds[tree]
            nodes[:] = 1
            # Advance all rows one level at a time, so that their loads overlap. Unsigned indices need no wraparound.
            for _ in range(_TREE_DEPTH):
                for row in range(count):
                    node = nodes[row]
                    value = columns[np.uint64(attributes[node]), np.uint64(start + row)]
                    nodes[row] = node + node + np.uint64(value > thresholds[node])
            for row in range(count):
                totals[start + row] += trees.path_lengths[tree, nodes[row]]
