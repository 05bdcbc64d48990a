"""Computes distances from rows to centroids, and the k-means++ seeds and silhouettes that use them.

The squared distance is the sum of the squared numeric differences, plus a fixed cost per categorical mismatch (Huang,
1998). An attribute that is missing on either side is skipped.

Arrays are attribute-major, so that the inner loops run along rows and are vectorized.
"""

from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Floats, Int32s, Int64s
from dmql.kernels.jit import allocating_kernel, atomic_load, inlined, subroutine

_TILE_ROWS = 256
"""The number of rows per tile, whose values fit in the L1 cache."""


class Points(NamedTuple):
    numbers: Floats
    """Has shape (numeric attributes, rows). NaN is missing."""
    codes: Int32s
    """Has shape (categorical attributes, rows). -1 is missing."""
    mismatch_cost: float
    weights: Floats
    """The integer weight of each row. Empty if all weights are 1."""
    has_nan: bool
    """Whether any numeric value is missing."""


class Centroids(NamedTuple):
    numbers: Floats
    """Has shape (clusters, numeric attributes)."""
    codes: Int32s
    """Has shape (clusters, categorical attributes)."""


@inlined
def to_square(difference: float, may_be_missing: bool) -> float:
    square = difference * difference
    return square if square > 0 or not may_be_missing else 0.0


@inlined
def _add_squares(numbers: Floats, first: int, mean: Floats, squares: Floats, has_nan: bool) -> None:
    """Add squared differences, unrolled by four attributes and then two, to load and store `squares` less."""
    last, end4, end2 = first + len(squares), len(numbers) // 4 * 4, len(numbers) // 2 * 2
    for i in range(0, end4, 4):
        a, b = numbers[i, first:last], numbers[i + 1, first:last]
        c, d = numbers[i + 2, first:last], numbers[i + 3, first:last]
        mean_a, mean_b, mean_c, mean_d = mean[i], mean[i + 1], mean[i + 2], mean[i + 3]
        for row in range(len(squares)):
            square = squares[row] + to_square(a[row] - mean_a, has_nan) + to_square(b[row] - mean_b, has_nan)
            squares[row] = square + to_square(c[row] - mean_c, has_nan) + to_square(d[row] - mean_d, has_nan)
    for i in range(end4, end2, 2):
        a, b, mean_a, mean_b = numbers[i, first:last], numbers[i + 1, first:last], mean[i], mean[i + 1]
        for row in range(len(squares)):
            squares[row] = squares[row] + to_square(a[row] - mean_a, has_nan) + to_square(b[row] - mean_b, has_nan)
    for i in range(end2, len(numbers)):
        a, mean_a = numbers[i, first:last], mean[i]
        for row in range(len(squares)):
            squares[row] += to_square(a[row] - mean_a, has_nan)


@subroutine
def compute_distances(points: Points, first: int, centroids: Centroids, cluster: int, squares: Floats) -> None:
    """Fill `squares` with the squared distances of the rows from `first`, summed in attribute order."""
    count = len(squares)
    for row in range(count):
        squares[row] = 0.0
    if points.has_nan:
        _add_squares(points.numbers, first, centroids.numbers[cluster], squares, True)
    else:
        _add_squares(points.numbers, first, centroids.numbers[cluster], squares, False)
    for attribute in range(len(points.codes)):
        codes, code = points.codes[attribute, first : first + count], centroids.codes[cluster, attribute]
        cost = points.mismatch_cost if code >= 0 else 0.0
        for row in range(count):
            squares[row] += cost if (codes[row] != code) & (codes[row] >= 0) else 0.0


@subroutine
def update_nearest(squares: Floats, cluster: int, nearest: Int32s, best: Floats, second: Floats) -> None:
    """Update each row's nearest and second nearest centroid with its distance to `cluster`."""
    if not cluster:
        for row in range(len(squares)):
            nearest[row], best[row], second[row] = 0, squares[row], np.inf
        return
    for row in range(len(squares)):
        square, minimum, runner_up, label = squares[row], best[row], second[row], nearest[row]
        larger = square if square > minimum else minimum
        second[row] = larger if larger < runner_up else runner_up
        nearest[row], best[row] = cluster if square < minimum else label, square if square < minimum else minimum


@allocating_kernel
def find_nearest(points: Points, means: Centroids, labels: Int32s, nearest: Floats, first: int, last: int) -> None:
    """Write each row's nearest centroid in `means`, the first on a tie, and its squared distance."""
    squares, second = np.empty(_TILE_ROWS), np.empty(_TILE_ROWS)
    for start in range(first, last, _TILE_ROWS):
        count = min(_TILE_ROWS, last - start)
        for cluster in range(len(means.numbers)):
            compute_distances(points, start, means, cluster, squares[:count])
            update_nearest(squares[:count], cluster, labels[start:], nearest[start:], second)


@subroutine
def _copy_row(points: Points, row: int, defaults: Centroids, centroids: Centroids, cluster: int) -> None:
    for attribute in range(len(points.numbers)):
        value = points.numbers[attribute, row]
        centroids.numbers[cluster, attribute] = value if value == value else defaults.numbers[0, attribute]
    for attribute in range(len(points.codes)):
        code = points.codes[attribute, row]
        centroids.codes[cluster, attribute] = code if code >= 0 else defaults.codes[0, attribute]


@subroutine
def _sample_row(weights: Floats, target: float) -> int:
    """Return the first row at which the cumulative sum of `weights` exceeds `target`."""
    for row in range(len(weights)):
        target -= weights[row]
        if target < 0:
            return row
    return len(weights) - 1


@allocating_kernel
def seed_centroids(points: Points, defaults: Centroids, draws: Floats, centroids: Centroids, stop_flag: Int64s) -> None:
    """Initialize `centroids` by greedy k-means++ (Arthur and Vassilvitskii, 2007): each is the best of a few rows,
    sampled in proportion to their squared distance from the earlier centroids.

    `draws` has shape (clusters, trials) and is uniform in [0, 1). `defaults` fills in missing values.
    """
    count = points.numbers.shape[1]
    costs, trial_costs, best_costs, weights = np.empty(count), np.empty(count), np.empty(count), np.empty(count)
    total = 0.0
    for row in range(count):
        costs[row] = weights[row] = points.weights[row] if len(points.weights) else 1.0
        total += costs[row]
    for cluster in range(len(draws)):
        best_row, best_total = 0, np.inf
        for trial in range(draws.shape[1] if cluster else 1):
            candidate = _sample_row(costs, draws[cluster, trial] * total)
            _copy_row(points, candidate, defaults, centroids, cluster)
            compute_distances(points, np.int64(0), centroids, cluster, trial_costs)  # type: ignore[arg-type]
            trial_total = 0.0
            for row in range(count):
                cost = trial_costs[row] * weights[row]
                trial_costs[row] = min(cost, costs[row]) if cluster else cost
                trial_total += trial_costs[row]
            if trial_total < best_total:
                best_row, best_total = candidate, trial_total
                best_costs, trial_costs = trial_costs, best_costs
        _copy_row(points, best_row, defaults, centroids, cluster)
        costs, best_costs, total = best_costs, costs, best_total
        if atomic_load(stop_flag):
            return


@allocating_kernel
def compute_mean_silhouette(points: Points, rows: Centroids, ends: Int64s) -> float:
    """Score `points`, sorted by cluster up to `ends` (Rousseeuw, 1987). `rows` is their transpose."""
    count, start = len(rows.numbers), 0
    squares, sums, intra, inter = np.empty(count), np.empty(count), np.empty(count), np.empty(count)
    for row in range(count):
        sums[row], intra[row], inter[row] = 0.0, -1.0, np.inf
    for end in ends:
        for member in range(start, end):
            compute_distances(points, np.int64(0), rows, member, squares)  # type: ignore[arg-type]
            for row in range(count):
                sums[row] += np.sqrt(squares[row])
        for row in range(count):
            if not start <= row < end:
                inter[row] = min(inter[row], sums[row] / (end - start))
            elif end - start > 1:
                intra[row] = sums[row] / (end - start - 1)
            sums[row] = 0.0
        start = end
    total = 0.0
    for row in range(count):
        if intra[row] >= 0 and intra[row] != inter[row]:
            total += (inter[row] - intra[row]) / max(intra[row], inter[row])
    return total / count
