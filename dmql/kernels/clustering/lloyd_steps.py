"""Implements the assignment and update steps of Lloyd's algorithm.

Assignment reads a float32 copy of the rows, in groups of one SIMD vector. A group is recomputed in float64 if a row's
margin, its distance to the second nearest centroid minus that to the nearest, is within the rounding error. The labels
are therefore those of float64.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dmql.common.array_types import Floats, Int32s, Int64s
from dmql.kernels.clustering.centroid_distances import Centroids, Points, compute_distances, to_square, update_nearest
from dmql.kernels.clustering.simd import (
    LANES,
    Vector,
    broadcast_value,
    compute_square_roots,
    find_minimum,
    load_vector,
    select_if_less,
    store_vector,
)
from dmql.kernels.jit import allocating_kernel, count_bits, inlined, kernel, prefetch, subroutine

_TILE_ROWS = 256
"""The number of rows whose totals are updated together, so that their cache misses overlap."""
_EPSILON = 2.0**-23
_MAX_SQUARE = 1e30
"""Squared float32 distances are clamped to this, so that an overflow cannot widen a margin."""
_TOLERANCE = 1e-9
"""The relative allowance for rounding in the accumulated drift."""


class PackedPoints(NamedTuple):
    values: NDArray[np.float32]
    """Flattened from (groups, attributes, LANES): `(numbers - origin) * factor`, then the codes. NaN is missing."""
    origin: Floats
    factor: float


class _PackedCentroids(NamedTuple):
    """The cluster count is padded to a multiple of 3."""

    values: NDArray[np.float32]
    """Has shape (clusters, attributes)."""
    initial_squares: NDArray[np.float32]
    """0 for each cluster, and infinity for padding."""


class HamerlyBounds(NamedTuple):
    """A group keeps its labels until the centroids drift by the smallest margin of its rows (Hamerly, 2010)."""

    labels: Int32s
    """Each row's cluster, or -1 before the first iteration. The length is padded to a multiple of LANES."""
    expiry: Floats
    """For each group, the accumulated drift at which its distances must be recomputed."""


class ClusterTotals(NamedTuple):
    """Partial sums by row block and cluster. Blocks are added in order, so the thread count has no effect."""

    sizes: Floats
    """Has shape (blocks, clusters)."""
    sums: Floats
    """Has shape (blocks, clusters, numeric attributes)."""
    missing: Floats
    """Has shape (blocks, clusters, numeric attributes)."""
    counts: Floats
    """Has shape (blocks, clusters, values of all categorical attributes)."""
    starts: Int64s
    """The offset of each categorical attribute's values in `counts`, followed by the end offset."""


@kernel
def pack_rows(points: Points, packed: PackedPoints, first: int, end: int) -> None:
    """Copy the rows from `first`, a multiple of LANES, to `packed`. The last row fills the rest of its group."""
    numeric_count, width = len(points.numbers), len(points.numbers) + len(points.codes)
    for start in range(first, end, LANES):
        for attribute in range(width):
            lanes, count = packed.values[start * width + attribute * LANES :], min(LANES, end - start)
            if attribute >= numeric_count:
                for lane in range(LANES):
                    code = points.codes[attribute - numeric_count, start + min(lane, count - 1)]
                    lanes[lane] = code if code >= 0 else np.nan
                continue
            numbers, origin = points.numbers[attribute, start:], packed.origin[attribute]
            if count == LANES:  # A constant trip count is vectorized.
                for lane in range(LANES):
                    lanes[lane] = (numbers[lane] - origin) * packed.factor
            else:
                for lane in range(LANES):
                    lanes[lane] = (numbers[min(lane, count - 1)] - origin) * packed.factor


@subroutine
def _pack_centroids(centroids: Centroids, packed: PackedPoints, means: _PackedCentroids) -> float:
    """Fill `means`, and return the largest norm of a centroid's packed numbers."""
    (cluster_count, numeric_count), max_square = centroids.numbers.shape, 0.0
    for padded in range(len(means.values)):
        cluster, square = min(padded, cluster_count - 1), 0.0
        means.initial_squares[padded] = 0.0 if padded == cluster else np.inf
        for attribute in range(numeric_count):
            value = (centroids.numbers[cluster, attribute] - packed.origin[attribute]) * packed.factor
            means.values[padded, attribute] = value
            square += to_square(value, True)
        for attribute in range(centroids.codes.shape[1]):
            code = centroids.codes[cluster, attribute]
            means.values[padded, numeric_count + attribute] = code if code >= 0 else np.nan
        max_square = max(max_square, square)
    return float(np.sqrt(max_square))


@inlined
def _add_square(total: Vector, difference: Vector, limit: float) -> Vector:
    """Add the squares of `difference`, at most `limit` each, and 0 for NaN."""
    square, zero, maximum = difference * difference, broadcast_value(0.0), broadcast_value(limit)
    square = select_if_less(zero, square, square, zero)
    return total + select_if_less(square, maximum, square, maximum)


@inlined
def _rank_square(square: Vector, cluster: int, ranks: tuple[Vector, Vector, Vector]) -> tuple[Vector, Vector, Vector]:
    """Update the nearest cluster, the smallest square and the second smallest with the `square` of `cluster`."""
    nearest, best, second = ranks
    larger = select_if_less(best, square, square, best)
    nearest = select_if_less(square, best, broadcast_value(float(cluster)), nearest)
    return nearest, select_if_less(square, best, square, best), select_if_less(larger, second, larger, second)


@inlined
def _screen_group(
    points: Points, packed: PackedPoints, start: int, means: _PackedCentroids, nearest: NDArray[np.float32]
) -> float:
    """Write the nearest clusters of the group at row `start`. Return its smallest margin, less the relative error."""
    values, initial = means
    numeric_count, width = len(points.numbers), values.shape[1]
    complete_count, mismatch_cost = 0 if points.has_nan else numeric_count, points.mismatch_cost * packed.factor**2
    ranks = broadcast_value(0.0), broadcast_value(_MAX_SQUARE), broadcast_value(_MAX_SQUARE)
    # Three clusters at a time hide the latency of a multiply-add. Four would spill registers on AVX2.
    for batch in range(len(values) // 3):
        first = 3 * batch
        a, b = broadcast_value(initial[first]), broadcast_value(initial[first + 1])
        c = broadcast_value(initial[first + 2])
        for attribute in range(complete_count):
            x = load_vector(packed.values, start * width + attribute * LANES)
            to_a = x - broadcast_value(values[first, attribute])
            to_b = x - broadcast_value(values[first + 1, attribute])
            to_c = x - broadcast_value(values[first + 2, attribute])
            a, b, c = a + to_a * to_a, b + to_b * to_b, c + to_c * to_c
        for attribute in range(complete_count, width):
            x = load_vector(packed.values, start * width + attribute * LANES)
            limit = _MAX_SQUARE if attribute < numeric_count else mismatch_cost
            a = _add_square(a, x - broadcast_value(values[first, attribute]), limit)
            b = _add_square(b, x - broadcast_value(values[first + 1, attribute]), limit)
            c = _add_square(c, x - broadcast_value(values[first + 2, attribute]), limit)
        ranks = _rank_square(c, first + 2, _rank_square(b, first + 1, _rank_square(a, first, ranks)))
    store_vector(ranks[0], nearest, 0)
    lower_bounds = compute_square_roots(ranks[2]) * broadcast_value(1 - (width + 8) * _EPSILON)
    return find_minimum(lower_bounds - compute_square_roots(ranks[1]))


@subroutine
def _update_totals(points: Points, rows: Int64s, labels: Int32s, sign: float, out: ClusterTotals, block: int) -> None:
    """Add `rows` to the totals of their clusters if `sign` is 1, or subtract them if it is -1."""
    sizes, sums = out.sizes[block], out.sums[block]
    missing, counts = out.missing[block], out.counts[block]
    for index in range(len(rows)):
        row = np.uint64(rows[index])
        if labels[row] < 0:
            continue
        cluster, weight = np.uint32(labels[row]), sign * points.weights[row] if len(points.weights) else sign
        sizes[cluster] += weight
        for attribute in range(len(points.numbers)):
            value = points.numbers[attribute, row]
            if value == value:
                sums[cluster, attribute] += weight * value
            else:
                missing[cluster, attribute] += weight
        for attribute in range(len(points.codes)):
            if points.codes[attribute, row] >= 0:
                counts[cluster, out.starts[attribute] + points.codes[attribute, row]] += weight


@allocating_kernel
def assign_rows(
    points: Points,
    packed: PackedPoints,
    first: int,
    end: int,
    centroids: Centroids,
    bounds: HamerlyBounds,
    drift: float,
    totals: ClusterTotals,
    block: int,
) -> int:
    """Assign each row of `block` to its nearest centroid, the first on a tie. Return how many changed."""
    padded_count, width = (len(centroids.numbers) + 2) // 3 * 3, len(points.numbers) + len(points.codes)
    means = _PackedCentroids(np.empty((padded_count, width), np.float32), np.empty(padded_count, np.float32))
    # Rounding a coordinate to float32 errs in proportion to its magnitude, not to the distance.
    error = 4 * _EPSILON * (_pack_centroids(centroids, packed, means) + 1)
    squares, best, second = np.empty(LANES), np.empty(LANES), np.empty(LANES)
    screened, nearest = np.empty(LANES, np.float32), np.empty(LANES, np.int32)
    rows, new_labels = np.empty(_TILE_ROWS + LANES, np.int64), np.empty(_TILE_ROWS + LANES, np.int32)
    labels, moved, changed = bounds.labels, 0, 0
    for start in range(first, end, LANES):
        if bounds.expiry[start // LANES] <= drift:
            count, margin = min(LANES, end - start), _screen_group(points, packed, start, means, screened) - error
            bounds.expiry[start // LANES] = margin / packed.factor + drift * (1 - _TOLERANCE)
            if not margin > 0:
                bounds.expiry[start // LANES] = 0
                for cluster in range(len(centroids.numbers)):
                    compute_distances(points, start, centroids, cluster, squares[:count])
                    update_nearest(squares[:count], cluster, nearest, best, second)
                for lane in range(LANES):
                    screened[lane] = nearest[lane]
            changed = _list_changed(points, screened, labels, start, rows, new_labels, changed)
        if changed >= _TILE_ROWS or start + LANES >= end:
            _update_totals(points, rows[:changed], labels, -1.0, totals, block)
            for index in range(changed):
                labels[rows[index]] = new_labels[index]
            _update_totals(points, rows[:changed], labels, 1.0, totals, block)
            moved, changed = moved + changed, 0
    return moved


@inlined
def _list_changed(
    points: Points,
    nearest: NDArray[np.float32],
    labels: Int32s,
    start: int,
    rows: Int64s,
    new_labels: Int32s,
    size: int,
) -> int:
    """Append the rows whose `nearest` cluster is not their label to `rows` and `new_labels`. Return the new `size`."""
    differences, row_count = 0, points.numbers.shape[1]
    for lane in range(LANES):
        differences |= int(np.int32(nearest[lane]) != labels[np.uint64(start + lane)]) << lane
    differences &= (1 << min(LANES, row_count - start)) - 1
    while differences:
        lane = count_bits(np.uint64(~differences & (differences - 1)))
        rows[np.uint64(size)], new_labels[np.uint64(size)] = start + lane, nearest[np.uint64(lane)]
        for attribute in range(len(points.numbers) if labels[start] >= 0 else 0):
            prefetch(points.numbers, attribute * row_count + start + lane)
        size, differences = size + 1, differences & (differences - 1)
    return size


@subroutine
def _update_centroid(totals: ClusterTotals, centroids: Centroids, cluster: int, mismatch_cost: float) -> float:
    """Set the centroid to its rows' means and modes, the first on a tie. Return its squared shift."""
    blocks, shift = len(totals.sizes), 0.0
    for attribute in range(centroids.numbers.shape[1]):
        total = weight = 0.0
        for block in range(blocks):
            total += totals.sums[block, cluster, attribute]
            weight += totals.sizes[block, cluster] - totals.missing[block, cluster, attribute]
        if weight:
            shift += to_square(total / weight - centroids.numbers[cluster, attribute], True)
            centroids.numbers[cluster, attribute] = total / weight
    for attribute in range(centroids.codes.shape[1]):
        mode, max_count = centroids.codes[cluster, attribute], 0.0
        for code in range(totals.starts[attribute + 1] - totals.starts[attribute]):
            count = 0.0
            for block in range(blocks):
                count += totals.counts[block, cluster, totals.starts[attribute] + code]
            if count > max_count:
                mode, max_count = code, count
        shift += mismatch_cost * (mode != centroids.codes[cluster, attribute])
        centroids.codes[cluster, attribute] = mode
    return shift


@kernel
def update_centroids(totals: ClusterTotals, centroids: Centroids, mismatch_cost: float) -> tuple[float, float]:
    """Update every centroid. Return the sum of the squared shifts, and the drift: the most that a margin shrinks."""
    total = max_square = second_square = 0.0
    for cluster in range(len(centroids.numbers)):
        square = _update_centroid(totals, centroids, cluster, mismatch_cost)
        total += square
        max_square, second_square = max(max_square, square), max(second_square, min(square, max_square))
    return total, np.sqrt(max_square) + np.sqrt(second_square)
