import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import zscore
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor

import dmql
from tests.mining.synthetic_data import compute_z_scores, make_blobs, mine_frame
from tests.support import capture_error, join_notes, to_records, to_rows

SALARIES = pd.DataFrame({"salary": [30, 36, 47, 50, 52, 52, 56, 60, 63, 70, 70, 110]})
METHODS = ["iqr", "zscore", "lof", "isolation", "auto"]


def add_row_ids(frame):
    return frame.assign(row_id=range(len(frame)))


def test_textbook_salary_example(db):
    assert to_rows(mine_frame(db, SALARIES, "mine outliers from t")) == [
        (110, (110 - 63) / 16, "salary is above its usual range, 30 to 87")
    ]


def test_empty_result_reports_the_maximum_score(db):
    result = mine_frame(db, SALARIES, "mine outliers from t analyze salary using zscore")
    assert (len(result), result.columns) == (0, ["salary", "score", "reason"])
    assert "the highest score is 2.67" in join_notes(result)


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.sampled_from(["a", "b", None]), st.none() | st.integers(-12, 30)), min_size=1, max_size=30)
)
def test_grouped_fences_match_the_textbook_definition(input_rows):
    """Values are tenths, so that rounding error could misclassify a value on a fence."""
    expected, ambiguous = set(), set()
    for group in {group for group, _ in input_rows}:
        values = sorted(value for row_group, value in input_rows if row_group == group and value is not None)
        for index, (row_group, value) in enumerate(input_rows):
            if row_group == group and value is not None:
                q1, q3 = (values[-(-len(values) * quarter // 4) - 1] for quarter in (1, 3))
                if 2 * max(q1 - value, value - q3) > 3 * (q3 - q1):
                    (expected if q3 > q1 else ambiguous).add(index)
    frame = add_row_ids(pd.DataFrame(input_rows, columns=["g", "x"]).astype({"x": float}))
    result = dmql.query("mine outliers from t analyze x group by g", t=frame.assign(x=frame["x"] / 10))
    assert set(result.to_pandas()["row_id"]) - ambiguous == expected


def test_zero_iqr_gives_finite_scores_and_flags_are_excluded(db):
    frame = pd.DataFrame({"gain": [0] * 17 + [1, 2, 900], "flag": [1, 1] + [0] * 18, "same": [0.1] * 20})
    for method in ("iqr", "zscore"):
        (outlier,) = to_records(mine_frame(db, frame, f"mine outliers from t using {method}"))
        assert outlier["gain"] == 900
        assert 3 < outlier["score"] < 5


def test_z_scores_agree_with_scipy(db):
    frame = make_blobs(500, dimensions=3)[0].assign(g=np.arange(500) % 3)
    actual = mine_frame(
        db, add_row_ids(frame), "mine outliers from t group by g using zscore with threshold 1.6"
    ).to_pandas()
    expected = frame.groupby("g").transform(zscore).abs().max(axis=1).sort_values(ascending=False)
    assert list(actual["row_id"]) == list(expected[expected > 1.6].index)
    np.testing.assert_allclose(actual["score"], expected[expected > 1.6])


def test_lof_and_isolation_agree_with_scikit_learn(db):
    frame = make_blobs()[0]
    scaled = compute_z_scores(frame)
    expected = {
        "lof with neighbors 15": -LocalOutlierFactor(15).fit(scaled).negative_outlier_factor_,
        "isolation with seed 4": -IsolationForest(random_state=4).fit(scaled).score_samples(scaled),
    }
    for method, scores in expected.items():
        actual = mine_frame(db, add_row_ids(frame), f"mine outliers from t using {method} threshold 0").to_pandas()
        np.testing.assert_allclose(actual.sort_values("row_id")["score"], scores)
        assert actual["reason"].str.len().min() > 0


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dimensions", [2, 6])
def test_injected_outliers_are_detected_with_few_false_positives(db, method, dimensions):
    frame = make_blobs(1500, dimensions, cluster_count=1)[0]
    assert len(mine_frame(db, frame, f"mine outliers from t using {method}")) < (0.01 * dimensions + 0.005) * len(frame)
    frame.iloc[10, :2] += [9, 7]
    frame.iloc[20, :2] -= [7, 10]
    actual = mine_frame(db, add_row_ids(frame), f"mine outliers from t using {method}").to_pandas().set_index("row_id")
    assert "x0 is above" in actual["reason"][10]
    assert "x1 is below" in actual["reason"][20]


@pytest.mark.parametrize("method", METHODS)
def test_outlier_within_its_group_only(db, method):
    pay = np.random.default_rng(0).uniform(size=200) + np.repeat([10, 20], 100)
    frame = add_row_ids(pd.DataFrame({"team": np.repeat(["a", None], 100), "pay": pay}))
    frame.loc[150, "pay"] = 10.5
    assert to_records(mine_frame(db, frame, f"mine outliers from t group by team using {method}"))[0]["row_id"] == 150


def test_lof_detects_demo_outliers_and_not_rows_with_nulls(demo):
    assert set(demo.execute("mine outliers from customers using lof").to_pandas()["customer_id"]) == {58, 171, 266, 333}


def test_lof_scores_stay_bounded_with_many_duplicates(db):
    frame = pd.DataFrame({"x": np.append(np.random.default_rng(0).integers(8, size=600), 40)})
    (outlier,) = to_records(mine_frame(db, frame, "mine outliers from t using lof"))
    assert outlier["x"] == 40
    assert outlier["score"] < 100


@pytest.mark.parametrize("copies", [18, 150])
@pytest.mark.parametrize("seed", range(3))
def test_duplicated_rows_do_not_make_their_neighbors_outliers(db, seed, copies):
    points = np.random.default_rng(seed).normal(size=(200, 2)) + np.repeat([0, 10], 100)[:, None]
    rows = np.vstack([points, np.repeat(points[::20], copies, axis=0), [[0, 10]]])
    outliers = mine_frame(db, pd.DataFrame(rows, columns=["x", "y"]), "mine outliers from t using lof").to_pandas()
    assert (outliers["x"][0], outliers["y"][0]) == (0, 10)
    assert len(outliers[["x", "y"]].drop_duplicates()) <= 10


def test_a_remote_row_with_many_duplicates_is_not_an_outlier(db):
    frame = pd.DataFrame({"x": [*np.linspace(0, 1, 100), *[5] * 50, -5]})
    assert [row["x"] for row in to_records(mine_frame(db, frame, "mine outliers from t using lof"))] == [-5]


def test_near_duplicates_do_not_outrank_a_true_outlier(db):
    input_rows = [(quantity, price) for quantity in range(1, 9) for price in (0.42, 0.43) for _ in range(30)]
    frame = pd.DataFrame([*input_rows, (10, 0.43), (3, 900)], columns=["quantity", "price"])
    assert to_records(mine_frame(db, frame, "mine outliers from t using lof"))[0]["price"] == 900


def test_mutually_neighboring_outliers_get_a_reason(db):
    frame = pd.DataFrame({"x": [*np.linspace(0, 1, 100), 50, 50, 50]})
    assert [row[2][:10] for row in to_rows(mine_frame(db, frame, "mine outliers from t using lof"))] == [
        "x is above"
    ] * 3


def test_listed_categorical_attribute_affects_the_score(db):
    frame = pd.DataFrame({"size": np.linspace(0, 1, 200), "kind": ["small"] * 100 + ["large"] * 100})
    frame.loc[10, "kind"] = "large"
    actual = to_records(mine_frame(db, frame, "mine outliers from t in relevance to kind, size using lof"))[0]
    assert (actual["size"], actual["kind"]) == tuple(frame.loc[10])


def test_dates_extreme_values_and_conflicting_names(db):
    db.execute(
        "create table t as select date '2024-01-01' + i::int as day, i::double as score from range(12) r(i) "
        "union all values (date '1900-01-01', 5), (date '2024-01-05', 1e308), (date 'infinity', 'nan'::double)"
    )
    result = db.execute("mine outliers from t using iqr")
    assert result.columns == ["day", "score_1", "score", "reason"]
    assert [row[3] for row in to_rows(result)] == [
        "score is above its usual range, 0 to 18",
        "day is below its usual range, 2023-12-25 to 2024-01-12",
    ]


@pytest.mark.parametrize(
    ("clauses", "expected_text"),
    [
        ("in relevance to channel", "group by channel"),
        ("analyze sum(spend)", "subquery"),
        ("with neighbors 5", "using lof"),
        ("analyze age in relevance to spend", "keep one"),
    ],
)
def test_invalid_statement_errors(demo, clauses, expected_text):
    assert expected_text in str(capture_error(demo, f"mine outliers from customers {clauses}"))


def test_neighbor_search_over_row_limit_is_rejected(db):
    db.register("t", make_blobs(50_001, dimensions=12)[0])
    assert "using isolation" in capture_error(db, "mine outliers from t using lof").hint


@pytest.mark.parametrize(
    ("clauses", "operator"),
    [
        ("", "ScoreByEnsemble"),
        ("using iqr", "ConfirmAttributes"),
        ("analyze x", "ScoreByIqr"),
        ("analyze x group by g using zscore", "ScoreByZscore"),
        ("using lof", "ScoreByLof"),
        ("using isolation", "ScoreByIsolation"),
    ],
)
def test_explain_does_not_scan_the_source(db, clauses, operator):
    source = "(select range as x, range % 3 as g from range(10000000000))"
    assert operator in repr(db.execute(f"explain mine outliers from {source} {clauses}"))


def test_attributes_are_selected_from_all_rows_not_the_prefix(db):
    """In the first rows, `serial` is not yet known to be an identifier, and `late` resembles a flag."""
    source = "(select range as serial, if(range = 19999, 50, range % 2) as late from range(20000))"
    result = db.execute(f"mine outliers from {source} using iqr")
    assert [row[:2] for row in to_rows(result)] == [(19999, 50)]
    assert "excluded as identifiers: serial" in join_notes(result)
    assert "examined late" in join_notes(result)
