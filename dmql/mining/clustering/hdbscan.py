"""Implements `using hdbscan` (Campello, Moulavi and Sander, 2013), which finds clusters of varying density."""

from dataclasses import dataclass
from math import isqrt

import numpy as np
lazy from scipy import sparse
lazy from scipy.spatial import KDTree
lazy from sklearn.cluster import HDBSCAN

from dmql.common.array_types import Floats, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.kernels.clustering.spanning_tree import build_spanning_tree
from dmql.mining.clustering.dbscan import MIN_POINTS
from dmql.mining.clustering.operators import Clustering, ClusteringOperator, report_noise
from dmql.mining.neighbors import check_row_limit
from dmql.preprocessing.feature_space import report_missing_values

# The spanning tree takes quadratic time.
_MAX_ROWS, _DIMENSIONS_AT_MAX_ROWS = 100_000, 5
_ROWS_PER_MIN_POINT, _MAX_DEFAULT_MIN_POINTS = 100, 100
_QUERY_ROWS = 1_000
_MIN_LENGTH = 1e-150
"""A sparse matrix would drop an edge of length 0, between duplicate rows."""


@dataclass(frozen=True)
class FitHdbscan(ClusteringOperator):
    min_points: int | None
    """None if it depends on the row count."""

    def execute(self, context: Context) -> Clustering:
        space, pool = self.input.run(context), context.thread_pool
        max_rows = isqrt(_MAX_ROWS**2 * _DIMENSIONS_AT_MAX_ROWS // max(space.dimensions, _DIMENSIONS_AT_MAX_ROWS))
        check_row_limit("hdbscan", space.num_rows, max_rows, "kmeans")
        report_missing_values(space.source, context)
        if (min_points := self.min_points) is None:
            min_points = max(MIN_POINTS.default, min(space.num_rows // _ROWS_PER_MIN_POINT, _MAX_DEFAULT_MIN_POINTS))
            context.add_note(f"a cluster has at least {min_points} rows; `with min_points N` sets the minimum")
        labels = np.full(space.num_rows, -1, np.int32)
        if space.num_rows >= max(min_points, 2):
            dense = space.to_dense(pool)
            # Tied edges of the spanning tree are taken in row order, so fix that order.
            order = np.lexsort(dense.T)
            labels[order] = _compute_labels(dense[order], min_points, pool)
            pool.check_cancelled()
        advice = f"found no two dense regions of {min_points:,} rows; lower `min_points`"
        return Clustering(space, labels, {"noise": report_noise(labels, advice, context), "min_points": min_points})


def _compute_labels(dense: Floats, min_points: int, pool: ThreadPool) -> Int64s:
    """Let scikit-learn select the clusters of the spanning tree. Its own tree is several times slower to build."""
    tree, row_count = KDTree(dense), len(dense)
    blocks = pool.map_ranges(lambda start, stop: tree.query(dense[start:stop], [min_points])[0], row_count, _QUERY_ROWS)
    parents, rows, lengths = build_spanning_tree(dense, np.concatenate(blocks).ravel(), pool)
    edges = sparse.csr_array((np.maximum(lengths, _MIN_LENGTH), (parents, rows)), (row_count, row_count))
    # With `min_samples` 1, the mutual reachability of an edge is its length.
    model = HDBSCAN(max(min_points, 2), min_samples=1, metric="precomputed", copy=False)
    return np.asarray(model.fit_predict(edges + edges.T))
