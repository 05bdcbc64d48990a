import numpy as np
import pytest
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import pdist, squareform

from dmql.common.thread_pool import ThreadPool
from dmql.kernels.clustering.spanning_tree import build_spanning_tree


@pytest.mark.parametrize(("row_count", "dimensions"), [(2, 1), (60, 1), (200, 3), (50, 8)])
def test_edges_match_single_linkage_on_mutual_reachability(row_count, dimensions):
    random = np.random.default_rng(row_count)
    dense, cores = random.integers(0, 9, (row_count, dimensions)) / 3, random.choice([0, 0.5, 1], row_count)
    reachability = np.maximum(squareform(pdist(dense)), np.maximum.outer(cores, cores))
    parents, rows, lengths = build_spanning_tree(dense, cores, ThreadPool(1))
    assert len({*rows, *parents}) == len(set(rows)) + 1 == row_count
    np.testing.assert_allclose(lengths, reachability[parents, rows])
    np.testing.assert_allclose(np.sort(lengths), linkage(squareform(reachability, checks=False), "single")[:, 2])
