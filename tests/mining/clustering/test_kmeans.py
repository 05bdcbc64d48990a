import json
import sqlite3
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.metrics import silhouette_score

import dmql
from tests.mining.synthetic_data import (
    compute_z_scores,
    get_labels,
    get_metrics,
    is_same_partition,
    make_blobs,
    mine_frame,
)
from tests.support import capture_error, join_notes, to_records, to_rows

NINE = pd.DataFrame({"x": [2, 4, 10, 12, 3, 20, 30, 11, 25]})


def test_textbook_example_with_nine_numbers(db):
    assert [row[:3] for row in to_rows(mine_frame(db, NINE, "cluster t into 2"))] == [(1, 6, 7.0), (2, 3, 25.0)]


def test_one_iteration_from_initial_centroids(db):
    """Han and Kamber's eight points."""
    points = pd.DataFrame([(2, 10), (2, 5), (8, 4), (5, 8), (7, 5), (6, 4), (1, 2), (4, 9)], columns=["x", "y"])
    statement = "cluster t with start [[2, 10], [5, 8], [1, 2]] scale 'none'"
    first = mine_frame(db, points, f"{statement} iterations 1")
    assert [row[1:4] for row in to_rows(first)] == [(5, 6, 6), (2, 1.5, 3.5), (1, 2, 10)]
    assert "stopped after 1 iteration" in join_notes(first)
    assert list(get_labels(db.execute(statement))) == [1, 3, 2, 1, 2, 2, 3, 1]


def test_iris(db, real_data):
    result = db.execute(
        f"mine clusters from '{real_data}/iris.csv' in relevance to * except (species) into 3 with scale 'none'"
    )
    assert list(result.to_pandas()["size"]) == [62, 50, 38]
    assert get_metrics(result)["sse"] == pytest.approx(78.851441)


@pytest.mark.parametrize("method", ["into 4", "into 4 using hierarchical", "using dbscan"])
def test_labels_are_scale_invariant(db, method):
    frame = make_blobs(spread=2)[0].assign(flag=lambda rows: (rows.index % 3 == 0) * 5)
    before = get_labels(mine_frame(db, frame, f"cluster t {method}"))
    rescaled = frame.assign(x0=frame["x0"] / 1000, flag=frame["flag"] / 1000)
    assert list(get_labels(mine_frame(db, rescaled, f"cluster t {method}"))) == list(before)


@pytest.mark.parametrize("method", ["kmeans", "hierarchical"])
def test_row_with_null_category_is_assigned(db, method):
    frame = pd.DataFrame({"x": [1, 2, 1, 50, 51], "c": ["a", "a", None, "b", "b"]})
    result = mine_frame(db, frame, f"cluster t into 2 using {method}")
    assert list(get_labels(result)) == [1, 1, 1, 2, 2]
    assert list(result.to_pandas()["c"]) == ["a", "b"]


def test_centroids_ignore_nulls_and_all_null_row_has_no_cluster(db):
    frame = pd.DataFrame({"x": [1, 3, None, 101, 103, np.inf, None], "y": [0, 1, 2, 50, 51, 52, None]})
    result = mine_frame(db, frame, "cluster t as c into 2")
    assert [row[1:4] for row in to_rows(result)] == [(3, 2, 1), (3, 102, 51)]
    assert list(get_labels(result)) == [1, 1, 1, 2, 2, 2, 0]
    assert to_rows(db.execute("predict c from t"))[-1] == (None, None, None)


@pytest.mark.parametrize("binary_values", [["yes", "no"], [1, 0], [True, False]])
def test_binary_column_does_not_dominate_distances(db, binary_values):
    random = np.random.default_rng(0)
    x = random.normal(size=400) + np.repeat([-1.5, 1.5], 200)
    labels = get_labels(mine_frame(db, pd.DataFrame({"x": x, "flag": binary_values * 200}), "cluster t into 2"))
    assert max(np.mean((labels == number) == (x > 0)) for number in (1, 2)) > 0.85


@pytest.mark.parametrize("size", [500, 70_000])
def test_iterations_agree_with_scikit_learn(db, size):
    frame = make_blobs(size, dimensions=5, cluster_count=4, spread=1.5)[0]
    start = frame.to_numpy()[:6]
    expected = KMeans(6, init=start, max_iter=5, tol=0).fit(frame)
    actual = mine_frame(db, frame, "cluster t with start :start scale 'none' iterations 5", {"start": start.tolist()})
    centroids = actual.to_pandas().sort_values("x0")[frame.columns]
    np.testing.assert_allclose(centroids, sorted(expected.cluster_centers_.tolist()), atol=1e-9)


def _run_lloyd(values, centroids, iteration_count):
    for _ in range(iteration_count):
        labels = np.nansum((values[:, None] - centroids) ** 2, axis=2).argmin(axis=1)
        centroids = np.array([np.nanmean(values[labels == label], axis=0) for label in range(len(centroids))])
    return labels


@pytest.mark.parametrize(
    "transform",
    [
        lambda values: values,
        lambda values: values * 1e-60,
        lambda values: values * 1e60 + 1e64,
        lambda values: values * 1e-8 + np.sign(values[:, :1]),
        lambda values: np.where([False, True, False] & (values[:, :1] > 1), np.nan, values),
        lambda values: np.round(3 * values),
    ],
    ids=["plain", "tiny", "huge", "below float32 resolution", "missing", "ties"],
)
@pytest.mark.parametrize("iteration_count", [1, 40])
def test_labels_equal_those_of_float64_lloyd(db, transform, iteration_count):
    values = transform(np.random.default_rng(3).normal(size=(3_001, 3)))
    start = values[~np.isnan(values).any(axis=1)][:7]
    statement = f"cluster t with start :start scale 'none' iterations {iteration_count}"
    result = mine_frame(db, pd.DataFrame(values).add_prefix("x"), statement, {"start": start.tolist()})
    assert is_same_partition(get_labels(result), _run_lloyd(values, start, iteration_count))


def test_metrics_agree_with_scikit_learn(db):
    frame = make_blobs(spread=2)[0]
    result, expected = mine_frame(db, frame, "cluster t into 3"), KMeans(3, n_init=10, tol=0, random_state=0)
    assert is_same_partition(get_labels(result), expected.fit_predict(compute_z_scores(frame)))
    metrics = get_metrics(result)
    assert metrics["sse"] == pytest.approx(expected.inertia_)
    assert metrics["explained"] == pytest.approx(1 - expected.inertia_ / frame.size)
    assert metrics["silhouette"] == pytest.approx(silhouette_score(compute_z_scores(frame), expected.labels_))


def test_a_large_table_keeps_a_tiny_distant_cluster_at_any_thread_count():
    frame = make_blobs(150_000, dimensions=2, cluster_count=2, spread=10)[0]
    frame.iloc[[5, 70_000, 140_000]] = 5_000.0
    results = []
    for threads in (1, 3):
        with dmql.connect(threads=threads) as db:
            results.append(mine_frame(db, frame, "cluster t into 3 with scale 'none' restarts 2"))
    assert to_records(results[0]) == to_records(results[1])
    assert to_rows(results[0])[2][1:4] == (3, 5000, 5000)
    assert "tiny clusters" in join_notes(results[0])


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.none() | st.integers(0, 6), st.integers(-3, 3), st.sampled_from(["a", "b", "c", None])),
        min_size=4,
        max_size=25,
    ).filter(
        lambda input_rows: all(any(cell is not None for cell in column) for column in zip(*input_rows, strict=True))
    ),
    st.integers(1, 4),
)
def test_rows_belong_to_nearest_centroid_and_predict_agrees(input_rows, count):
    frame = pd.DataFrame(input_rows, columns=["x", "y", "c"])
    with dmql.connect() as db:
        result = mine_frame(
            db, frame, f"cluster t as m in relevance to x, y, c into {count} with scale 'none' restarts 2"
        )
        assert to_records(db.execute("predict m from t")) == to_records(result["members"])
    centroids, labels = result.to_pandas(), get_labels(result)
    mismatch = 0.5 * (frame[["x", "y"]].astype(float).var(ddof=0).mean() or 1)
    assert list(centroids["size"]) == sorted(np.bincount(labels)[1:], reverse=True)
    np.testing.assert_allclose(centroids[["x", "y"]], frame[["x", "y"]].astype(float).groupby(labels).mean())
    if not centroids[["x", "c"]].isna().to_numpy().any():
        for (x, y, c), label in zip(input_rows, labels, strict=True):
            squares = (centroids["y"] - y) ** 2 + (0 if x is None else (centroids["x"] - x) ** 2)
            squares += mismatch * (c is not None) * (centroids["c"] != c)
            assert squares[label - 1] <= squares.min() + 1e-9


@pytest.mark.parametrize("method", ["kmeans", "hierarchical"])
@pytest.mark.parametrize("count", [2, 5])
def test_cluster_count_is_chosen_by_silhouette(db, method, count):
    frame, groups = make_blobs(dimensions=8, cluster_count=count, spread=6)
    result = mine_frame(db, frame, f"cluster t using {method}")
    assert is_same_partition(get_labels(result), groups)
    assert f"chose {count} clusters" in join_notes(result)
    assert list(result["choices"].to_pandas()["clusters"]) == list(range(2, 11))


def test_empty_cluster_is_relocated(db):
    assert list(mine_frame(db, NINE, "cluster t with start [3, 1000]").to_pandas()["x"]) == [7, 25]


def test_fewer_distinct_rows_than_clusters(db):
    result = mine_frame(db, pd.DataFrame({"x": [0.1, 0.1, 0.1, 0.7, 0.7]}), "cluster t into 4")
    assert [row[1:3] for row in to_rows(result)] == [(3, 0.1), (2, 0.7)]
    assert "made 2 clusters" in join_notes(result)


def test_skew_note_suggests_log_scaling_which_matches_signed_log1p(db):
    random = np.random.default_rng(1)
    frame = pd.DataFrame({"spend": np.exp(2 * random.normal(size=500)) - 1, "age": random.normal(size=500)})
    assert "spend; `with scale 'log'`" in join_notes(mine_frame(db, frame, "cluster t into 3"))
    log_scaled = db.execute("cluster t into 3 with scale 'log'")
    assert "skew" not in join_notes(log_scaled)
    transformed = mine_frame(db, np.sign(frame) * np.log1p(frame.abs()), "cluster t into 3")
    assert list(get_labels(log_scaled)) == list(get_labels(transformed))
    np.testing.assert_allclose(log_scaled.to_pandas()["spend"], frame["spend"].groupby(get_labels(log_scaled)).mean())


def test_centroids_keep_their_types_and_conflicting_names_get_a_suffix(db):
    db.execute(
        "create table t as select date '2020-01-01' + (i // 3 * 1000 + i % 3)::int as day, i < 3 as size, "
        "timestamp '2020-01-01' + to_hours(i // 3 * 100 + i % 3) as cluster from range(6) r(i)"
    )
    result = db.execute("cluster t into 2")
    first = to_records(result)[0]
    assert (first["day"], first["size_1"], str(first["cluster_1"])) == (date(2020, 1, 2), True, "2020-01-01 01:00:00")
    assert "early day" in first["description"]
    assert result["members"].columns == ["day", "size", "cluster_1", "cluster"]


def test_a_grouped_source_gives_the_same_members_at_any_thread_count():
    source = "(select i % 500 as id, sum(i % 97) as a, max(hash(i) % 1000000) as b from range(400000) r(i) group by 1)"
    members = []
    for threads in (1, 4):
        with dmql.connect(threads=threads) as db:
            members.append(to_rows(db.execute(f"cluster {source} into 5 with restarts 1")["members"]))
    assert members[0] == members[1] == sorted(members[0])


def test_a_saved_model_and_its_sql_assign_as_the_clustering_did(demo, tmp_path):
    original = demo.execute(
        "cluster customers as s into 4 in relevance to age, income / 12 as monthly, spend, channel with scale 'log'"
    )
    demo.execute(f"export model s to '{tmp_path}/s.json'; load model '{tmp_path}/s.json' as loaded")
    assert to_records(demo.execute("select * from loaded")) == to_records(original)
    assert to_records(demo.execute("predict loaded from customers")) == to_records(original["members"])
    demo.execute(f"export model s to '{tmp_path}/s.sql' with dialect 'sqlite' source 'customers'")
    with sqlite3.connect(":memory:") as connection:
        demo.execute("select * from customers").to_pandas().to_sql("customers", connection)
        assert list(pd.read_sql((tmp_path / "s.sql").read_text(), connection)["cluster"]) == list(get_labels(original))

    corrupt = json.loads((tmp_path / "s.json").read_text())
    corrupt["model"]["prototypes"][0]["position"].pop()
    (tmp_path / "s.json").write_text(json.dumps(corrupt))
    assert "corrupt" in capture_error(demo, f"load model '{tmp_path}/s.json' as broken").message


def test_clusters_of_a_prepared_view_take_raw_rows(demo):
    demo.execute("prepare customers as clean fill income with median normalize income using zscore")
    expected = list(get_labels(demo.execute("cluster clean as s into 4")))
    for source in ("customers", "clean"):
        assert list(demo.execute(f"predict s from {source}").to_pandas()["cluster"]) == expected


@pytest.mark.parametrize(
    ("statement", "expected_text"),
    [
        ("cluster t into 10", "10 clusters requested, but the source has 9 rows"),
        ("cluster t into 0", "1 or more"),
        ("cluster t into 2 where x < 0", "no rows"),
        ("cluster t into 3 with start [1, 2]", "2 centroids for 3 clusters"),
        ("cluster t with start [[1, 2]]", "needs 1 value: x"),
        ("cluster t with start ['a']", "needs a number"),
        ("cluster t with start [1, 2] restarts 3", "cannot be combined with `restarts`"),
        ("cluster t with linkage 'single'", "using hierarchical"),
        ("cluster t into 2 using dbscan", "finds the number"),
        ("cluster t into 2 in relevance to x * 1e300 with scale 'none'", "too large"),
        ("cluster t as h into 2 using hierarchical; predict h from t", "using kmeans"),
        ("cluster t as k into 2; evaluate k from t", "k.metrics"),
        ("cluster t as k into 2; predict k from (select 1 as y)", "rows lack: x"),
    ],
)
def test_invalid_statement_errors(db, statement, expected_text):
    db.register("t", NINE)
    assert expected_text in str(capture_error(db, statement))


def test_retail_segments_in_two_statements(db, real_data):
    segments = db.execute(f"""
        mine clusters as segments into 4 with scale 'log' from (
          select CustomerID, date '2010-12-24' - max(InvoiceDate)::date as recency,
                 count(distinct InvoiceNo) as frequency, sum(Quantity * UnitPrice) as spend
          from '{real_data}/online_retail_2010-12.csv' where Quantity > 0 and CustomerID is not null group by 1)
    """).to_pandas()
    assert list(segments.columns[2:5]) == ["recency", "frequency", "spend"]
    assert segments["size"].sum() == 885
    assert segments["size"].min() > 20
    assert "high frequency" in segments.sort_values("spend")["description"].iloc[-1]
    assert len(db.execute("compare segments.members by cluster"))


def test_a_model_file_of_version_1_still_opens(demo):
    """The file was exported from `cluster customers into 4 with scale 'log'`, and must never be regenerated."""
    demo.execute("load model :path as old", {"path": str(Path(__file__).with_name("clusters_version_1.json"))})
    new_rows = "(values (70, 30000, 16, 20, 'store', 'no'), (22, null, 12, 15, 'app', 'no'))"
    actual = demo.execute(f"predict old from {new_rows} t(age, income, visits, spend, channel, children)")
    assert [row[-1] for row in to_rows(actual)] == [3, 2]


@pytest.mark.parametrize(
    ("statement", "operator"),
    [
        ("cluster {source} into 3", "FitKMeans"),
        ("cluster {source} using hierarchical", "FitAgglomerative"),
        ("cluster {source} using dbscan", "FitDbscan"),
        ("predict model from {source}", "AssignClusters"),
    ],
)
def test_explain_does_not_scan_the_source(db, statement, operator):
    mine_frame(db, NINE, "cluster t as model into 2")
    source = "(select range % 97 as x from range(10000000000))"
    assert operator in repr(db.execute(f"explain {statement.format(source=source)}"))
