import numpy as np
import pandas as pd
import pytest
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_moons

from tests.mining.synthetic_data import (
    compute_z_scores,
    get_labels,
    get_metrics,
    is_same_partition,
    make_blobs,
    mine_frame,
)
from tests.support import capture_error, join_notes, to_rows


@pytest.mark.parametrize("method", ["ward", "single", "complete", "average"])
def test_linkage_matrix_agrees_with_scipy(db, method):
    frame = make_blobs(120, spread=1.5)[0]
    result = mine_frame(db, frame, f"cluster t into 5 using hierarchical with linkage '{method}'")
    expected, tree = linkage(compute_z_scores(frame), method), result["tree"].to_pandas()
    assert is_same_partition(get_labels(result), fcluster(expected, 5, "maxclust"))
    np.testing.assert_allclose(tree[["left_node", "right_node", "distance", "size"]] - [1, 1, 0, 0], expected)
    assert list(tree["node"]) == list(range(121, 240))


def test_tree_node_ids_index_members_and_tree_view_renders(db):
    frame = pd.DataFrame({"x": [1, None, 2, 10, 30]})
    result = mine_frame(
        db, frame, "cluster t into 2 using hierarchical with linkage 'single' scale 'none' display as tree"
    )
    assert to_rows(result["tree"]) == [(6, 1, 3, 1, 2), (7, 4, 6, 8, 3), (8, 5, 7, 20, 4)]
    assert repr(result).startswith("4 rows, merged at distance 20\n├─ cluster 2 (1 row")


@pytest.mark.parametrize("copies", [0, 60])
def test_dbscan_agrees_with_scikit_learn(db, copies):
    frame = make_blobs(400, dimensions=2, cluster_count=4)[0]
    frame = pd.concat([frame, frame.iloc[[7] * copies] + 30], ignore_index=True)
    result = mine_frame(db, frame, "cluster t using dbscan with radius 0.6 min_points 6 scale 'none'")
    expected = DBSCAN(0.6, min_samples=6).fit_predict(frame)
    assert is_same_partition(get_labels(result), expected)
    assert list(get_labels(result) == 0) == list(expected < 0)
    assert get_metrics(result)["noise"] == (expected < 0).sum() > 0


@pytest.mark.parametrize("dimensions", [1, 2, 3, 4, 20])
def test_dbscan_assigns_shared_border_points_like_scikit_learn(db, dimensions):
    frame = pd.DataFrame(np.random.default_rng(dimensions).random((1500, dimensions))).add_prefix("x")
    radius = {1: 0.0015, 2: 0.028, 3: 0.08, 4: 0.14, 20: 1.05}[dimensions]
    result = mine_frame(db, frame, f"cluster t using dbscan with radius {radius} scale 'none'")
    expected = DBSCAN(radius).fit_predict(frame)
    assert expected.max() > 2
    assert is_same_partition(get_labels(result), expected)


@pytest.mark.parametrize("dimensions", [1, 2, 3])
@pytest.mark.parametrize("min_points", [1, 4, 25])
@pytest.mark.parametrize("outlier", [0, 1e7, 1e13], ids=["compact", "many cells", "too many cells"])
def test_dbscan_on_integers_with_ties_at_the_radius(db, dimensions, min_points, outlier):
    random = np.random.default_rng(min_points)
    centers = random.uniform(0, 40 * 10 ** (3 - dimensions) / dimensions**2 + 60, (12, dimensions))
    values = np.round(centers[random.integers(12, size=900)] + random.laplace(0, 4, (900, dimensions)))
    values[0, 0] += outlier
    frame = pd.DataFrame(values).add_prefix("x")
    result = mine_frame(db, frame, f"cluster t using dbscan with radius 5 min_points {min_points} scale 'none'")
    expected = DBSCAN(5, min_samples=min_points, algorithm="kd_tree").fit_predict(frame)
    assert is_same_partition(get_labels(result), expected)
    assert list(get_labels(result) == 0) == list(expected < 0)


def test_dbscan_in_two_dimensions_has_no_neighbor_limit(db):
    groups = np.arange(60_000) % 2
    frame = pd.DataFrame(np.random.default_rng(0).random((60_000, 2)) + 2.5 * groups[:, None]).add_prefix("x")
    assert is_same_partition(
        get_labels(mine_frame(db, frame, "cluster t using dbscan with radius 2 scale 'none'")), groups
    )


def test_dbscan_chooses_a_radius_that_separates_two_moons(db):
    points, moons = make_moons(600, noise=0.05, random_state=0)
    result = mine_frame(db, pd.DataFrame(points, columns=["x", "y"]), "cluster t using dbscan")
    labels = get_labels(result)
    assert is_same_partition(labels[labels > 0], moons[labels > 0])
    assert np.mean(labels == 0) < 0.05


@pytest.mark.parametrize("seed", range(16))
def test_duplicated_rows_do_not_split_a_cluster(db, seed):
    points = np.random.default_rng(seed).normal(size=(200, 2)) + np.repeat([0, 10], 100)[:, None]
    frame = pd.DataFrame(np.vstack([points, np.repeat(points[::20], 150, axis=0)]), columns=["x", "y"])
    labels = get_labels(mine_frame(db, frame, "cluster t using dbscan"))
    assert is_same_partition(labels[labels > 0], (frame["x"] > 5).to_numpy()[labels > 0])
    assert np.mean(labels == 0) < 0.02


@pytest.mark.parametrize("copies", [3, 30])
def test_duplicating_every_row_keeps_the_radius(db, copies):
    frame = pd.DataFrame(make_moons(300, noise=0.05, random_state=0)[0], columns=["x", "y"])
    statement = "cluster t using dbscan with scale 'none'"
    expected = get_metrics(mine_frame(db, frame, statement))["radius"]
    assert get_metrics(mine_frame(db, pd.concat([frame] * copies), statement))["radius"] == expected


@pytest.mark.parametrize("values", [[1, 5, 9], ["a", "b", "c"]])
def test_few_distinct_rows_are_separate_clusters(db, values):
    assert len(mine_frame(db, pd.DataFrame({"x": values * 40}), "cluster t using dbscan")) == 3


def test_rows_exactly_the_radius_apart_are_neighbors(db):
    frame = pd.DataFrame({"x": [0.1, 0.2, 0.3, 0.4, 0.8]})
    result = mine_frame(db, frame, "cluster t using dbscan with radius 0.1 min_points 3 scale 'none'")
    assert list(get_labels(result)) == [1, 1, 1, 1, 0]


def test_all_noise_note_names_the_options(db):
    result = mine_frame(db, make_blobs()[0], "cluster t using dbscan with radius 0.001")
    assert len(result) == 0
    assert "raise `radius`" in join_notes(result)


@pytest.mark.parametrize(
    ("size", "clauses", "expected_hint"),
    [
        (20_001, "using hierarchical with linkage 'average'", "using kmeans"),
        (50_001, "using hierarchical", "with sample"),
        (50_000, "using dbscan with radius 5", "lower `radius`"),
    ],
)
def test_input_over_memory_limit_is_rejected(db, size, clauses, expected_hint):
    db.register("t", make_blobs(size, dimensions=4)[0])
    assert expected_hint in capture_error(db, f"cluster t {clauses}").hint
