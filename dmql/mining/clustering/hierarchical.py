"""Implements `using hierarchical`: agglomerative clustering with fastcluster, cut into flat clusters."""

from dataclasses import dataclass
from math import isqrt

import numpy as np
import pyarrow as pa
lazy import fastcluster
lazy from scipy.spatial.distance import pdist

from dmql.common.array_types import Floats, Int32s
from dmql.common.arrays import to_arrow
from dmql.common.result_table import ResultTable
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error
from dmql.kernels.clustering.kmeans import compute_silhouette
from dmql.logical.options import Option, make_choice_parser
from dmql.logical.spec import SEED
from dmql.mining.clustering.operators import Clustering, ClusteringOperator, choose_cluster_count
from dmql.mining.neighbors import check_row_limit
from dmql.mining.value_text import format_rounded
from dmql.preprocessing.feature_space import FeatureSpace, report_missing_values
from dmql.preprocessing.locations import Location
from dmql.rendering.presentation import TreeView

_LINKAGES = ("ward", "single", "complete", "average")
LINKAGE = Option("linkage", make_choice_parser(*_LINKAGES), "ward", "the measure of distance between clusters")

# Linkage cannot be cancelled, so these limits bound it to about 30 seconds and 1.6 GB.
_MAX_ROWS = {"ward": 50_000, "single": 100_000, "complete": 20_000, "average": 20_000}
_DIMENSIONS_AT_MAX_ROWS = {"ward": 10, "single": 10, "complete": 200, "average": 200}
_VECTOR_LINKAGES = ("ward", "single")
"""These linkages need no pairwise distance matrix."""
_MAX_TREE_CLUSTERS = 100


@dataclass(frozen=True)
class FitAgglomerative(ClusteringOperator):
    cluster_count: int | None
    linkage: str

    def execute(self, context: Context) -> Clustering:
        space, seed, pool = self.input.run(context), self.spec.options[SEED], context.thread_pool
        dimensions = _DIMENSIONS_AT_MAX_ROWS[self.linkage]
        max_rows = isqrt(_MAX_ROWS[self.linkage] ** 2 * dimensions // max(space.dimensions, dimensions))
        if self.linkage not in _VECTOR_LINKAGES:
            max_rows = isqrt(pool.limit_by_memory(max_rows**2, 8))
        check_row_limit(f"{self.linkage} linkage", space.num_rows, max_rows, "kmeans")
        self.check_cluster_count(self.cluster_count or 1, space)
        report_missing_values(space.source, context)
        merges = _compute_linkage(space.to_dense(pool), self.linkage, space.sole_location)
        pool.check_cancelled()
        side_tables: dict[str, ResultTable] = {}
        if (cluster_count := self.cluster_count) is None:
            cluster_count, side_tables = choose_cluster_count(
                lambda count: compute_silhouette(space.points, _cut_dendrogram(merges, count)[1], seed), space, context
            )
        roots, labels = _cut_dendrogram(merges, cluster_count)
        side_tables["tree"] = _build_linkage_table(merges, space)
        return Clustering(space, labels, side_tables=side_tables, dendrogram=(merges, roots))


def _compute_linkage(dense: Floats, linkage: str, location: Location | None) -> Floats:
    """Return SciPy's linkage matrix: one row per merge, with two nodes, their distance and their size."""
    if len(dense) < 2:
        return np.empty((0, 4))
    if location and linkage == "average":
        distances = pdist(dense)
        return np.asarray(
            fastcluster.linkage(location.to_kilometers(distances, out=distances), linkage, preserve_input=False)
        )
    merge = fastcluster.linkage_vector if linkage in _VECTOR_LINKAGES else fastcluster.linkage
    merges = np.asarray(merge(dense, method=linkage))
    if location and linkage != "ward":
        merges[:, 2] = location.to_kilometers(merges[:, 2])
    return merges


def _cut_dendrogram(merges: Floats, cluster_count: int) -> tuple[list[int], Int32s]:
    """Undo the last merges, and return the root node of each label and the label of each row."""
    row_count = len(merges) + 1
    merge_count = row_count - cluster_count
    parents = np.arange(row_count + merge_count)
    parents[merges[:merge_count, :2].astype(np.int64)] = row_count + np.arange(merge_count)[:, None]
    while not np.array_equal(grandparents := parents[parents], parents):
        parents = grandparents
    roots, labels = np.unique(parents[:row_count], return_inverse=True)
    return roots.tolist(), labels.astype(np.int32)


def _build_linkage_table(merges: Floats, space: FeatureSpace) -> ResultTable:
    """Return the `.tree` side table. Node ids start at 1: first the rows of `.members`, then the merges."""
    merged = space.source.num_rows + np.arange(len(merges))
    nodes = 1 + np.concatenate([np.arange(space.num_rows) if space.source_rows is None else space.source_rows, merged])
    left, right = nodes[np.sort(merges[:, :2].astype(np.int64))].T
    distances, sizes = merges[:, 2], merges[:, 3].astype(np.int64)
    columns = {"node": merged + 1, "left_node": left, "right_node": right, "distance": distances, "size": sizes}
    return ResultTable(pa.table({name: to_arrow(values) for name, values in columns.items()}))


def build_tree_view(table: ResultTable) -> TreeView:
    """Return the merges above the cut, from `leaves` (node, caption) and `merges` (node, linkage row) in `metadata`."""
    trees = {node: TreeView(caption) for node, caption in table.metadata["leaves"]}
    if len(trees) > _MAX_TREE_CLUSTERS:
        raise Error(f"a tree shows at most {_MAX_TREE_CLUSTERS} clusters", hint="query the side table `.tree`")
    for node, (left, right, distance, size) in table.metadata["merges"]:
        caption = f"{format_count(int(size), 'row')}, merged at distance {format_rounded(distance)}"
        trees[node] = TreeView(caption, (trees.pop(int(left)), trees.pop(int(right))))
    return trees.popitem()[1]
