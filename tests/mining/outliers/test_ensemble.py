import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

import dmql
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.outliers import compute_isolation_scores, compute_neighbor_distances, find_neighbors
from dmql.preprocessing.normal_scores import fit_normal_scaler
from tests.mining.synthetic_data import mine_frame
from tests.support import join_notes, to_records, to_rows


def make_noise(row_count, column_count, seed=0):
    return np.random.default_rng(seed).normal(size=(row_count, column_count))


def mine_values(db, values, clauses=""):
    frame = pd.DataFrame(values).add_prefix("x").assign(row_id=range(len(values)))
    return mine_frame(db, frame, f"mine outliers from t {clauses}").to_pandas().set_index("row_id")


def test_neighbors_match_brute_force():
    values, references, pool = make_noise(300, 7).astype(np.float32), np.arange(0, 300, 2), ThreadPool(2)
    distances = cdist(values, values[references])
    distances[distances == 0] = np.inf
    actual = compute_neighbor_distances(values.T.copy(), references, pool)
    np.testing.assert_allclose(actual, np.sort(distances)[:, :5].mean(axis=1), rtol=1e-5)
    neighbors = find_neighbors(values.T.copy(), np.arange(300), references, 4, pool)
    np.testing.assert_array_equal(np.sort(neighbors), np.sort(references[np.argsort(distances)[:, :4]]))


def test_isolation_scores_approximate_scikit_learn():
    values = np.exp(make_noise(500, 4))
    expected = -IsolationForest(random_state=0).fit(values).score_samples(values)
    actual = compute_isolation_scores(values.T.copy(), 0, ThreadPool(1))
    assert spearmanr(actual, expected).statistic > 0.95
    assert abs(actual - expected).mean() < 0.015


@pytest.mark.parametrize("transform", [np.positive, np.exp])
def test_normal_scores_recover_the_underlying_normal_values(transform):
    normal = make_noise(50_000, 1).ravel()
    scaler = fit_normal_scaler(transform(normal))
    np.testing.assert_allclose(scaler.compute_scores(transform(np.arange(4.0))), np.arange(4), atol=0.15)


@pytest.mark.parametrize("column_count", [5, 30, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("transform", [np.positive, np.exp])
def test_noise_has_few_outliers_and_a_planted_value_is_found(db, transform, column_count):
    values = make_noise(2_000, column_count)
    values[7, 3] = 9
    outliers = mine_values(db, transform(values))
    assert len(outliers) < 20
    assert outliers["reason"][7].startswith("x3 is above its usual range, ")


def test_a_broken_correlation_is_found_among_unrelated_attributes(db):
    values = make_noise(1_000, 20)
    values[:, 1] = values[:, 0] + 0.2 * values[:, 1]
    values[5, :2] = 1.5, -1.5
    outliers = mine_values(db, values)
    assert outliers.index[0] == 5
    assert outliers["reason"][5].split(",")[0] in (
        "x0 is above its usual range given x1",
        "x1 is below its usual range given x0",
    )


def test_evenly_spaced_rows_have_no_outliers(db):
    assert mine_values(db, np.arange(100)[:, None] * [0.1, 0.3, 0.4]).empty


def test_a_row_inside_a_ring_is_found(db):
    angles = np.linspace(0, 2 * np.pi, 1_000)
    values = np.c_[np.cos(angles), np.sin(angles)] + 0.02 * make_noise(1_000, 2)
    values[0] = 0
    assert mine_values(db, values).index[0] == 0


def test_a_tight_group_of_outliers_does_not_mask_itself(db):
    values = make_noise(3_000, 8)
    values[:30] = 3 + 0.1 * values[:30]
    outliers = mine_values(db, values)
    assert set(range(30)) <= set(outliers.index)
    assert all("is above its usual range, " in reason for reason in outliers["reason"].loc[range(30)])


def test_an_extreme_value_does_not_mask_others(db):
    values = make_noise(500, 3)
    values[0, 0], values[1, 0], values[2, 1], values[3, 2] = 1e308, 12, np.nan, np.inf
    rows = list(mine_values(db, values).index)
    assert rows[:2] == [0, 1]
    assert len(rows) <= 5
    assert not {2, 3} & set(rows)


def test_a_small_table_with_a_date(db):
    db.execute(
        "create table t as select date '2024-01-01' + i::int as day, i * 1.5 as x from range(12) r(i) "
        "union all values (date '1900-01-01', 5)"
    )
    reasons = [row[-1] for row in to_rows(db.execute("mine outliers from t"))]
    assert reasons == ["day is below its usual range, 2024-01-01 to 2024-01-12"]


def test_a_rare_combination_of_categories_is_found(db):
    frame = pd.DataFrame({"city": ["Oslo", "Rome"] * 200, "country": ["NO", "IT"] * 200})
    frame.loc[0, "country"] = "IT"
    assert [row[:2] for row in to_rows(mine_frame(db, frame, "mine outliers from t"))] == [("Oslo", "IT")]


def test_each_group_has_its_own_range(db):
    frame = pd.DataFrame(make_noise(400, 2) + np.repeat([[0], [100]], 200, axis=0), columns=["x", "y"])
    frame["g"], frame.loc[0, "x"] = np.repeat(["a", "b"], 200), 100
    first = to_records(mine_frame(db, frame, "mine outliers from t group by g"))[0]
    assert (first["x"], first["reason"].split(",")[0]) == (100, "x is above its usual range for its g")


def test_threshold_zero_scores_every_row_whatever_the_row_order_and_thread_count(db):
    values = np.exp(make_noise(5_000, 4)).round(1)
    values[:, 1] += values[:, 0]
    values[::50, 2], values[1000:2000] = np.nan, values[:1000]
    frame = pd.DataFrame(values).add_prefix("x").assign(row_id=range(5_000))
    results = []
    for threads, rows in ((1, frame), (2, frame.sample(frac=1, random_state=0))):
        db.execute(f"set threads = {threads}")
        result = mine_frame(db, rows, "mine outliers from t with threshold 0").to_pandas()
        results.append(result.sort_values("row_id", ignore_index=True))
    assert len(results[0]) == 5_000
    assert results[0]["reason"].notna().all()
    pd.testing.assert_frame_equal(*results, check_exact=True)


@pytest.mark.parametrize(("clauses", "is_iqr"), [("", False), ("analyze age", True), ("analyze age using auto", False)])
def test_iqr_is_the_default_for_a_single_attribute(demo, clauses, is_iqr):
    assert ("interquartile" in join_notes(demo.execute(f"mine outliers from customers {clauses}"))) == is_iqr


@pytest.mark.slow
def test_superstore_has_few_outliers(db, real_data):
    db.execute(f"load '{real_data / 'superstore.csv'}' as t with encoding 'cp1252'")
    outliers = db.execute("mine outliers from t").to_pandas()
    assert len(outliers) < 0.05 * 9_994
    assert outliers["Profit"].min() < -6_000


@pytest.mark.slow
@pytest.mark.parametrize(("name", "min_auc"), [("ionosphere", 0.86), ("vowels", 0.95)])
def test_labeled_outliers_rank_high(real_data, name, min_auc):
    frame = pd.read_csv(real_data / "outliers" / f"{name}.csv.gz")
    result = dmql.query("mine outliers from t in relevance to * except (is_outlier) with threshold 0", t=frame)
    assert roc_auc_score(*result.to_pandas()[["is_outlier", "score"]].T.to_numpy()) > min_auc


def test_a_huge_constant_is_not_an_outlier(db):
    assert not len(db.execute("mine outliers from (select 1e308 as x, sin(i) as y from range(50) r(i))"))


@pytest.mark.parametrize("shape", [(100, 300), (30, 100)])
def test_many_long_tailed_attributes_flag_few_rows(db, shape):
    values = np.exp(make_noise(*shape))
    values[7, 0] = 1e6
    flagged = mine_values(db, values).index
    assert 7 in flagged
    assert len(flagged) <= 1 + 0.04 * shape[0]


def test_gross_errors_in_many_rows_of_a_wide_table_are_flagged(db):
    values = make_noise(100, 30)
    np.fill_diagonal(values, 9_999)
    assert set(mine_values(db, values).index) == set(range(30))


@pytest.mark.parametrize("method", ["lof", "isolation"])
def test_subnormal_values_score_like_their_multiples(db, method):
    values = make_noise(60, 2).round(1) * 10
    values[7, 0] = 500
    assert mine_values(db, values * [1e-320, 1], f"using {method} with threshold 0").index[0] == 7


@pytest.mark.parametrize("method", ["lof", "isolation"])
def test_a_range_that_overflows_is_an_error(db, method):
    values = make_noise(60, 2)
    values[:3, 0] = 1e308, -1e308, 1e-320
    with pytest.raises(dmql.Error, match="too large"):
        mine_values(db, values, f"using {method}")


def test_a_residual_is_attributed_to_a_detached_value(demo):
    reasons = {row["customer_id"]: row["reason"] for row in to_records(demo.execute("mine outliers from customers"))}
    ((low, high),) = to_rows(demo.execute("select min(income), max(income) from customers where customer_id <> 171"))
    assert reasons[171].replace(",", "") == f"income is above its usual range {low} to {high}"
