"""Implements Lloyd's k-means with restarts, for numeric and categorical attributes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import log, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dmql.common.array_types import Floats, Int32s, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.clustering import centroid_distances as distances
from dmql.kernels.clustering import lloyd_steps
from dmql.kernels.clustering.centroid_distances import Centroids, Points
from dmql.kernels.clustering.lloyd import MAX_EXACT_ROWS, FarthestRow, Lloyd
from dmql.kernels.clustering.lloyd_steps import ClusterTotals, HamerlyBounds, PackedPoints
from dmql.kernels.clustering.simd import LANES

CORESET_ROWS = MAX_EXACT_ROWS // 2
"""Restarts on a table of more than MAX_EXACT_ROWS rows run on a weighted sample of about this many."""
SILHOUETTE_ROWS = 1_000

_MIN_BLOCK_ROWS, _MAX_BLOCKS = 25_000, 64
_MIN_PARALLEL_ROWS = 2_000
_MIN_DRAWS = 64
_MIN_VARIANCE = 1e-200


class KMeansResult(NamedTuple):
    labels: Int32s
    centroids: Centroids
    """The centroids from which `labels` were assigned."""
    iterations: int
    converged: bool


@dataclass(frozen=True, eq=False)
class KMeans:
    points: Points
    category_sizes: tuple[int, ...]
    lloyd: Lloyd
    seed: int
    pool: ThreadPool
    _streams: dict[int, Floats] = field(default_factory=dict, init=False, repr=False)

    def fit_from(self, initial: Centroids) -> KMeansResult:
        return self._run_lloyd(self.points, self._packed_points, initial, is_given=True)

    def refine_result(self, result: KMeansResult) -> KMeansResult:
        """Return `result`, refitted on all rows if it was fitted on the coreset."""
        if self._coreset is self.points:
            return result
        return self._run_lloyd(self.points, self._packed_points, result.centroids)

    def fit_restarts(self, k: int, restarts: int) -> KMeansResult:
        """Return the restart with the lowest inertia, the first on a tie. A large table's labels are the coreset's."""
        restart = partial(self._run_restart, self._packed_coreset, k)
        is_large = count_points(self._coreset) >= _MIN_PARALLEL_ROWS
        runs = self.pool.map(restart, range(restarts)) if is_large else map(restart, range(restarts))
        # Round the inertia, since equal partitions differ in its last bits.
        return min(runs, key=lambda run: float(f"{run[0]:.10g}"))[1]

    def score_centroids(self, centroids: Centroids) -> float | None:
        """Return the mean silhouette of the clusters that `centroids` define, on a sample of the rows."""
        sample = self._silhouette_sample
        return compute_silhouette(sample, assign_labels(sample, centroids, self.pool), self.seed)

    def _run_restart(self, packed: PackedPoints, k: int, index: int) -> tuple[float, KMeansResult]:
        points = self._coreset
        draws = self._draw_uniform(index, k)
        initial = Centroids(np.zeros((k, len(points.numbers))), np.zeros((k, len(points.codes)), np.int32))
        distances.seed_centroids(points, self.lloyd.grand_mean, draws, initial, self.pool.stop_flag)
        result = self._run_lloyd(points, packed, initial)
        costs = compute_costs(points, result.centroids, self.pool)
        return float((costs * points.weights if len(points.weights) else costs).sum()), result

    def _draw_uniform(self, restart: int, k: int) -> Floats:
        """Return the k-means++ draws of `restart`. All `k` share one stream, since seeding it outlasts a small run."""
        size = k * (2 + int(log(k)))
        if len(self._streams.get(restart, ())) < size:
            self._streams[restart] = np.random.default_rng([self.seed, restart]).random(max(size, _MIN_DRAWS))
        return self._streams[restart][:size].reshape(k, -1)

    @cached_property
    def _silhouette_sample(self) -> Points:
        return take_points(self.points, _sample_indices(count_points(self.points), self.seed))

    @cached_property
    def _category_starts(self) -> Int64s:
        return np.array([0, *self.category_sizes], np.int64).cumsum()

    @cached_property
    def _coreset(self) -> Points:
        """A lightweight coreset (Bachem, Lucic and Krause, 2018). A row far from the mean has a higher sampling
        probability and a lower weight, so a small distant cluster is not missed.
        """
        count = count_points(self.points)
        if count <= MAX_EXACT_ROWS:
            return self.points
        probability = compute_costs(self.points, self.lloyd.grand_mean, self.pool)
        probability *= CORESET_ROWS / 2 / (probability.sum() or 1)
        probability += CORESET_ROWS / 2 / count
        rows = np.flatnonzero(np.random.default_rng(self.seed).random(count, np.float32) < probability)
        return take_points(self.points, rows)._replace(weights=np.maximum(1, np.round(1 / probability[rows])))

    @cached_property
    def _packed_points(self) -> PackedPoints:
        return self._pack_points(self.points)

    @cached_property
    def _packed_coreset(self) -> PackedPoints:
        return self._pack_points(self._coreset)

    def _pack_points(self, points: Points) -> PackedPoints:
        count, width = count_points(points), len(points.numbers) + len(points.codes)
        # This factor keeps values in the range of float32, and the packed mismatch cost at most 1.
        factor = 1 / sqrt(max(self.lloyd.variance, points.mismatch_cost, _MIN_VARIANCE))
        values = np.empty(_pad_to_lanes(count) * width, np.float32)
        packed = PackedPoints(values, self.lloyd.grand_mean.numbers[0], factor)
        _map_blocks(partial(lloyd_steps.pack_rows, points, packed), count, self.pool)
        return packed

    def _run_lloyd(
        self, points: Points, packed: PackedPoints, initial: Centroids, *, is_given: bool = False
    ) -> KMeansResult:
        count = count_points(points)
        bounds = HamerlyBounds(np.full(_pad_to_lanes(count), -1, np.int32), np.zeros(-(-count // LANES)))
        totals = self._allocate_totals(count_blocks(count), len(initial.numbers))
        assignment = _LocalAssignment(points, packed, bounds, totals, self.pool)
        return KMeansResult(bounds.labels[:count], *self.lloyd.run_iterations(assignment, initial, is_given=is_given))

    def _allocate_totals(self, block_count: int, k: int) -> ClusterTotals:
        starts, (sums, missing) = self._category_starts, np.zeros((2, block_count, k, len(self.points.numbers)))
        return ClusterTotals(np.zeros((block_count, k)), sums, missing, np.zeros((block_count, k, starts[-1])), starts)


class _LocalAssignment(NamedTuple):
    points: Points
    packed: PackedPoints
    bounds: HamerlyBounds
    totals: ClusterTotals
    pool: ThreadPool

    def assign_rows(self, centroids: Centroids, drift: float) -> tuple[ClusterTotals, bool]:
        points, packed, bounds, totals, pool = self
        size = _get_block_size(count := count_points(points))

        def assign_block(first: int, last: int) -> int:
            return lloyd_steps.assign_rows(points, packed, first, last, centroids, bounds, drift, totals, first // size)

        return totals, any(_map_blocks(assign_block, count, pool))

    def find_farthest_row(self, centroids: Centroids) -> FarthestRow:
        self.bounds.expiry[:] = 0
        return FarthestRow.from_costs(self.points, compute_costs(self.points, centroids, self.pool))


def compute_costs(points: Points, centroids: Centroids, pool: ThreadPool) -> Floats:
    """Return each row's squared distance to its nearest centroid."""
    return _query_nearest(points, centroids, pool)[1]


def assign_labels(points: Points, centroids: Centroids, pool: ThreadPool) -> Int32s:
    """Return the index of each row's nearest centroid, the first on a tie."""
    return _query_nearest(points, centroids, pool)[0]


def _query_nearest(points: Points, centroids: Centroids, pool: ThreadPool) -> tuple[Int32s, Floats]:
    count = count_points(points)
    labels, costs = np.empty(count, np.int32), np.empty(count)
    _map_blocks(partial(distances.find_nearest, points, centroids, labels, costs), count, pool)
    return labels, costs


def compute_silhouette(points: Points, labels: Int32s, seed: int) -> float | None:
    """Return the mean silhouette of a sample of the labeled rows, or None for fewer than two clusters."""
    rows = np.flatnonzero(labels >= 0) if labels.min() < 0 else None
    indices = _sample_indices(len(labels if rows is None else rows), seed)
    rows = indices if rows is None else rows[indices]
    sizes = np.unique(labels[rows], return_counts=True)[1]
    if len(sizes) < 2:
        return None
    sample = take_points(points, rows[np.lexsort((rows, labels[rows]))])
    transposed = Centroids(sample.numbers.T.copy(), sample.codes.T.copy())
    return distances.compute_mean_silhouette(sample, transposed, sizes.cumsum())


def _sample_indices(row_count: int, seed: int) -> Int64s:
    if row_count <= SILHOUETTE_ROWS:
        return np.arange(row_count)
    return np.random.default_rng(seed).choice(row_count, SILHOUETTE_ROWS, replace=False)


def count_points(points: Points) -> int:
    return int(points.numbers.shape[1])


def take_points(points: Points, rows: NDArray[Any]) -> Points:
    return points._replace(numbers=points.numbers.take(rows, axis=1), codes=points.codes.take(rows, axis=1))


def count_blocks(row_count: int) -> int:
    return -(-row_count // _get_block_size(row_count))


def _map_blocks[R](function: Callable[[int, int], R], row_count: int, pool: ThreadPool) -> list[R]:
    """Call `function(first, end)` on each block. One block skips the pool, whose overhead dominates a small run."""
    if row_count <= _MIN_BLOCK_ROWS:
        return [function(0, row_count)]
    return pool.map_ranges(function, row_count, _get_block_size(row_count))


def _get_block_size(row_count: int) -> int:
    return _pad_to_lanes(max(_MIN_BLOCK_ROWS, -(-row_count // _MAX_BLOCKS)))


def _pad_to_lanes(row_count: int) -> int:
    return -(-row_count // LANES) * LANES
