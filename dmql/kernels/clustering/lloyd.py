"""Runs Lloyd's iterations on rows that are in memory or on a cluster, so that both follow the same rules."""

from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple, Protocol

import numpy as np

from dmql.common.array_types import Floats
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.clustering import lloyd_steps
from dmql.kernels.clustering.centroid_distances import Centroids, Points
from dmql.kernels.clustering.lloyd_steps import ClusterTotals

MAX_EXACT_ROWS = 40_000
"""Up to this many rows, the iterations end only when no label changes."""

_TOLERANCE = 1e-4
"""A larger table converges when the squared centroid shift is at most this fraction of the variance: the total
variance for restarts, and the mean per attribute for given initial centroids, as in scikit-learn.
"""


@dataclass(frozen=True, order=True)
class FarthestRow:
    cost: float
    """The squared distance to the nearest centroid."""
    numbers: tuple[float, ...]
    codes: tuple[int, ...]

    @classmethod
    def from_costs(cls, points: Points, costs: Floats) -> FarthestRow:
        row = costs.argmax()
        return cls(float(costs[row]), tuple(points.numbers[:, row].tolist()), tuple(points.codes[:, row].tolist()))

    def __add__(self, other: FarthestRow) -> FarthestRow:
        """Merge the results of two partitions."""
        return max(self, other)


class Assignment(Protocol):
    """The cluster of each row during one run."""

    def assign_rows(self, centroids: Centroids, drift: float) -> tuple[ClusterTotals, bool]:
        """Return the totals of the rows nearest to each of `centroids`, and whether any label changed.

        `drift` is the most that a row's margin has shrunk since the first call.
        """

    def find_farthest_row(self, centroids: Centroids) -> FarthestRow:
        """Return the row farthest from any of `centroids`. One may then move there, which `drift` does not cover."""


class LloydResult(NamedTuple):
    centroids: Centroids
    """The centroids of the last assignment."""
    iterations: int
    converged: bool


@dataclass(frozen=True, eq=False)
class Lloyd:
    row_count: int
    grand_mean: Centroids
    """The single centroid of all rows."""
    variance: float
    """The mean variance per attribute."""
    mismatch_cost: float
    max_iterations: int
    pool: ThreadPool
    spheres: tuple[tuple[slice, float], ...]
    """The attributes and the radius of each vector that must stay on a sphere."""

    def run_iterations(self, assignment: Assignment, initial: Centroids, *, is_given: bool) -> LloydResult:
        """`is_given` is true if the user chose `initial`."""
        centroids, shift, drift = Centroids(initial.numbers.copy(), initial.codes.copy()), np.inf, 0.0
        variance = self.variance * (1 if is_given else initial.numbers.shape[1])
        tolerance = _TOLERANCE * variance if self.row_count > MAX_EXACT_ROWS else 0.0
        for iteration in range(1, self.max_iterations + 1):
            self.pool.check_cancelled()
            totals, has_changed = assignment.assign_rows(centroids, drift)
            if iteration < self.max_iterations and self._reseed_empty(assignment, totals, centroids):
                continue
            if not has_changed or shift <= tolerance:
                return LloydResult(centroids, iteration, True)
            if iteration < self.max_iterations:
                shift, step = self._update_centroids(totals, centroids)
                drift += step
        return LloydResult(centroids, self.max_iterations, False)

    def _update_centroids(self, totals: ClusterTotals, centroids: Centroids) -> tuple[float, float]:
        """Move `centroids` to the means, projected onto `spheres`. Return the sum of squared shifts, and the drift."""
        if not self.spheres:
            return lloyd_steps.update_centroids(totals, centroids, self.mismatch_cost)
        numbers, codes = centroids.numbers.copy(), centroids.codes.copy()
        lloyd_steps.update_centroids(totals, centroids, self.mismatch_cost)
        for attributes, radius in self.spheres:
            vectors = centroids.numbers[:, attributes]
            vectors[~vectors.any(axis=1), 0] = 1
            vectors *= radius / np.linalg.norm(vectors, axis=1, keepdims=True)
        squares = ((centroids.numbers - numbers) ** 2).sum(axis=1)
        squares += self.mismatch_cost * (centroids.codes != codes).sum(axis=1)
        return float(squares.sum()), 2 * sqrt(squares.max())

    def _reseed_empty(self, assignment: Assignment, totals: ClusterTotals, centroids: Centroids) -> bool:
        """Move each empty cluster's centroid to the row farthest from any centroid. Return whether any moved."""
        if 0 not in totals.sizes[0].tolist():
            return False
        reseeded = False
        for cluster in np.flatnonzero(totals.sizes.sum(axis=0) == 0):
            row = assignment.find_farthest_row(centroids)
            if row.cost <= _TOLERANCE**4 * self.variance:
                break
            centroids.numbers[cluster] = np.where(np.isnan(row.numbers), self.grand_mean.numbers[0], row.numbers)
            centroids.codes[cluster] = np.where(np.less(row.codes, 0), self.grand_mean.codes[0], row.codes)
            reseeded = True
        return reseeded
