import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform
from sklearn.cluster import DBSCAN, HDBSCAN
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import haversine_distances

from dmql.common.result_table import ResultTable
from dmql.rendering.charts.maps import build_map
from dmql.statistics.coordinates import find_coordinate_pairs
from tests.mining.synthetic_data import compute_z_scores, get_labels, is_same_partition, make_blobs, mine_frame
from tests.support import capture_error, join_notes, to_records

EARTH_RADIUS_KM = 6371.0088
GROUPS = np.repeat([0, 1, 2], 60)


def compute_kilometers(left, right):
    return EARTH_RADIUS_KM * haversine_distances(*(np.radians(frame[["lat", "lon"]]) for frame in (left, right)))


@pytest.fixture
def points():
    """Three groups: on the date line, around the North Pole, and in Europe."""
    random = np.random.default_rng(0)
    latitudes = np.r_[random.normal(-17, 0.5, 60), random.uniform(89, 90, 60), random.normal(48, 0.5, 60)]
    longitudes = np.r_[random.normal(180, 0.5, 60), random.uniform(0, 360, 60), random.normal(2, 0.5, 60)]
    return pd.DataFrame({"lat": latitudes, "lon": (longitudes + 180) % 360 - 180})


@pytest.fixture
def globe():
    random = np.random.default_rng(1)
    return pd.DataFrame({"lat": random.uniform(-90, 90, 400), "lon": random.uniform(-180, 180, 400)})


def test_coordinates_are_paired_by_name():
    names = ["pickup_lat", "DropoffLongitude", "DropoffLatitude", "pickup_lng", "long_name", "abs(lat)", "abs(lon)"]
    assert find_coordinate_pairs(names) == [("pickup_lat", "pickup_lng"), ("DropoffLatitude", "DropoffLongitude")]


@pytest.mark.parametrize(
    "names", [("Latitude (°N)", "Longitude (°E)"), ("lat(deg)", "lon(deg)"), ("lat_degrees_north", "lon_degrees_east")]
)
def test_units_do_not_prevent_pairing(names):
    assert find_coordinate_pairs(names) == [names]


@pytest.mark.parametrize(
    "clauses",
    [
        "into 3",
        "with start [[0, 170], [80, 0], [40, 0]]",
        "into 3 using hierarchical",
        "using dbscan with radius '150 km'",
        "using dbscan with radius '100 mi'",
        "using dbscan with radius '150000m'",
        "using dbscan with radius 150",
        "using hdbscan with min_points 20",
    ],
)
def test_clusters_span_the_date_line_and_the_pole(db, points, clauses):
    result = mine_frame(db, points, f"cluster t {clauses}")
    assert is_same_partition(get_labels(result), GROUPS)
    clusters = result.to_pandas()
    assert abs(clusters["lon"][0]) > 179.5
    assert clusters["lat"][1] > 89.8
    distances = compute_kilometers(points, clusters)[np.arange(180), GROUPS]
    np.testing.assert_allclose(clusters["radius_km"], distances.reshape(3, 60).max(axis=1), rtol=1e-6)


def test_kmeans_assigns_the_nearest_centroid_in_every_form_of_the_model(db, globe, tmp_path):
    result = mine_frame(db, globe, "cluster t as m into 7")
    expected = list(1 + compute_kilometers(globe, result.to_pandas()).argmin(axis=1))
    assert list(get_labels(result)) == expected
    db.execute(f"export model m to '{tmp_path / 'm.json'}'")
    db.execute(f"load model '{tmp_path / 'm.json'}' as saved")
    assert to_records(db.execute("select * from saved")) == to_records(result)
    assert list(db.execute("predict saved from t").to_pandas()["cluster"]) == expected
    db.execute(f"export model m to '{tmp_path / 'm.sql'}' with dialect 'sqlite' source 't'")
    with closing(sqlite3.connect(":memory:")) as connection:
        pd.concat([globe, pd.DataFrame({"lat": [95, 5], "lon": [0, None]})]).to_sql("t", connection, index=False)
        assert [row[-1] for row in connection.execute((tmp_path / "m.sql").read_text())] == [*expected, None, None]
    assert "in row 1," in str(capture_error(db, "predict m from (select 95 as lat, 0 as lon)"))


def test_a_location_beside_other_attributes(db, points):
    frame = points.assign(depth=np.tile([10.0, 11, 500, 501], 45), kind="quake")
    frame.loc[3, "lon"] = None
    result = mine_frame(db, frame, "cluster t as m into 6")
    assert is_same_partition(np.delete(get_labels(result), 3), np.delete(2 * GROUPS + (frame["depth"] > 100), 3))
    assert list(db.execute("predict m from t").to_pandas()["cluster"]) == list(get_labels(result))
    assert len(db.execute("cluster t using dbscan with radius '200 km'")) == 6


@pytest.mark.parametrize("method", ["single", "complete", "average"])
def test_linkage_distances_are_great_circle(db, globe, method):
    result = mine_frame(db, globe, f"cluster t into 3 using hierarchical with linkage '{method}'")
    expected = linkage(squareform(compute_kilometers(globe, globe), checks=False), method)[:, 2]
    np.testing.assert_allclose(result["tree"].to_pandas()["distance"], expected, rtol=1e-6)


def test_hdbscan_matches_scikit_learn_on_plain_numbers(db):
    frame = make_blobs()[0]
    expected = HDBSCAN(10, copy=True).fit_predict(compute_z_scores(frame))
    labels = get_labels(mine_frame(db, frame, "cluster t using hdbscan with min_points 10"))
    assert adjusted_rand_score(labels, expected) > 0.99
    assert "no two dense regions" in join_notes(mine_frame(db, frame[:3], "cluster t using hdbscan"))


@pytest.mark.parametrize("min_points", [5, 60])
def test_hdbscan_keeps_duplicate_rows_together(db, points, min_points):
    result = mine_frame(db, points.loc[GROUPS * 60], f"cluster t using hdbscan with min_points {min_points}")
    assert is_same_partition(get_labels(result), GROUPS)


@pytest.mark.parametrize("method", ["auto", "lof"])
def test_a_remote_location_is_the_top_outlier(db, points, method):
    points.loc[len(points)] = -17, 2
    first = to_records(mine_frame(db, points, f"mine outliers from t using {method}"))[0]
    assert (first["lat"], first["lon"]) == (-17, 2)
    assert first["reason"].startswith("(lat, lon) is remote")


@pytest.mark.parametrize("statement", ["cluster t into 2", "mine outliers from t"])
@pytest.mark.parametrize(("column", "value"), [("lat", 91), ("lon", 181)])
def test_a_coordinate_out_of_range_names_its_row(db, points, statement, column, value):
    points.loc[41, column] = value
    db.register("t", points)
    assert f"`{column}` is {value} in row 42" in str(capture_error(db, statement))


def test_longitudes_may_run_to_360(db, points):
    assert is_same_partition(get_labels(mine_frame(db, points.assign(lon=points["lon"] % 360), "cluster t")), GROUPS)


@pytest.mark.parametrize("value", [-999, -1])
def test_an_invalid_longitude_among_those_to_360_names_its_own_row(db, points, value):
    points["lon"] = np.linspace(170, 350, len(points))
    points.loc[100, "lon"] = value
    db.register("t", points)
    error = capture_error(db, "cluster t into 2")
    assert f"is {value} in row 101" in error.message
    assert "between 0 and 360" in error.hint


def test_notes_on_swapped_and_missing_coordinates(db, points):
    swapped = pd.DataFrame({"lat": np.linspace(100, 140, 9), "lon": np.linspace(30, 40, 9)})
    assert "may be swapped" in join_notes(mine_frame(db, swapped, "cluster t into 2"))
    points.loc[3, "lon"] = None
    notes = join_notes(mine_frame(db, points, "cluster t using dbscan"))
    assert "every attribute is null: 1 row" in notes
    assert "imputed" not in notes


@pytest.mark.parametrize("statement", ["cluster ready into 2", "mine outliers from (from ready where lat > 0)"])
def test_normalized_coordinates_are_not_degrees(db, points, statement):
    db.register("t", points)
    result = db.execute(f"prepare t as ready normalize lat normalize lon; {statement}")
    assert "plain numbers, since `normalize`" in join_notes(result)
    assert "radius_km" not in result.columns


def test_projected_coordinates_are_plain_numbers(db, points):
    assert "plain numbers" in join_notes(mine_frame(db, points * 1e5, "cluster t into 2"))
    assert "needs coordinates" in str(capture_error(db, "cluster t using dbscan with radius '1 km'"))
    assert "unknown unit" in str(capture_error(db, "cluster t using dbscan with radius '1 ft'"))
    assert "not a number or a length" in str(capture_error(db, "cluster t using dbscan with radius '1,5 km'"))


def test_a_map_keeps_a_cluster_on_the_date_line_together(db, points):
    members = mine_frame(db, points[GROUPS != 1], "cluster t into 2")["members"]
    chart = build_map(ResultTable(members.to_arrow()), by="cluster")
    assert chart.is_map
    assert max(np.ptp(series.xs) for series in chart.series) < 5
    assert chart.series[1].xs == tuple(points["lon"][120:])


@pytest.mark.slow
def test_earthquakes_match_haversine_dbscan(db, real_data):
    frame = pd.read_csv(real_data / "earthquakes.csv")[["Latitude", "Longitude"]]
    labels = get_labels(mine_frame(db, frame, "cluster t using dbscan with radius '100 km' min_points 10"))
    expected = DBSCAN(100 / EARTH_RADIUS_KM, min_samples=10, metric="haversine").fit_predict(np.radians(frame))
    assert is_same_partition(labels, expected)
    is_aleutian = frame["Latitude"].between(50.5, 52.5) & (frame["Longitude"].abs() > 175)
    assert len(set(labels[is_aleutian]) - {0}) == 1
