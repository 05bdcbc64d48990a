"""Computes DBSCAN clusters (Ester et al., 1996) from pairs of neighboring rows."""

import numpy as np

from dmql.common.array_types import Int32s, Int64s
from dmql.kernels.jit import inlined, kernel


def run_dbscan(pairs: Int64s, weights: Int64s, min_samples: int) -> Int32s:
    """Return each row's cluster, or -1 for noise. `pairs` has shape (n, 2), and `weights` are row weights.

    Clusters are numbered by their first core rows. A border row of several clusters joins the first.
    """
    roots = np.arange(len(weights))
    _merge_core_rows(pairs, weights, min_samples, weights.copy(), roots)
    return number_clusters(roots)


def number_clusters(roots: Int64s) -> Int32s:
    """Convert `roots`, the first core row of each row's cluster or the row count for noise, to labels."""
    is_root = roots == np.arange(len(roots))
    return np.append(np.cumsum(is_root) - 1, -1).astype(np.int32)[roots]


@kernel
def _merge_core_rows(pairs: Int64s, weights: Int64s, min_samples: int, densities: Int64s, roots: Int64s) -> None:
    """Set `roots` to the first core row of each row's cluster, or to the row count for noise."""
    for left, right in pairs:
        densities[left] += weights[right]
        densities[right] += weights[left]
    for left, right in pairs:
        if min(densities[left], densities[right]) >= min_samples:
            first, second = find_root(roots, left), find_root(roots, right)
            roots[max(first, second)] = min(first, second)
    for row in range(len(roots)):
        roots[row] = find_root(roots, row) if densities[row] >= min_samples else len(roots)
    for left, right in pairs:
        core, border = (left, right) if densities[left] >= min_samples else (right, left)
        if densities[core] >= min_samples > densities[border]:
            roots[border] = min(roots[border], roots[core])


@inlined
def find_root(roots: Int64s, row: int) -> int:
    while roots[row] != row:
        roots[row] = roots[roots[row]]
        row = roots[row]
    return row
