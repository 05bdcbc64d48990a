import numpy as np
import pytest
from pytest import approx
from sklearn import metrics as oracle

from tests.mining.supervised.support import make_noisy_table, read_metrics, register_columns
from tests.support import capture_error, join_notes, to_rows

ATTRIBUTES = "in relevance to x, n, kind, side"


@pytest.mark.parametrize("classes", [2, 3])
def test_evaluate_agrees_with_scikit_learns_metrics(db, classes):
    db.register("t", make_noisy_table(300, 1, classes=classes, missing=0))
    db.register("later", make_noisy_table(200, 2, classes=classes, missing=0))
    db.execute(f"classify t as m by label {ATTRIBUTES} with holdout 0")
    checked, scored = db.execute("evaluate m from later as checked"), db.execute("predict m from later").to_pandas()
    metrics, actual, predicted = read_metrics(checked), scored.label, scored.prediction
    assert metrics["accuracy"] == approx(oracle.accuracy_score(actual, predicted))
    assert metrics["f1"] == approx(oracle.f1_score(actual, predicted, average="macro"))
    assert metrics["precision(c1)"] == approx(oracle.precision_score(actual, predicted, average=None)[1])
    assert metrics["recall(c0)"] == approx(oracle.recall_score(actual, predicted, average=None)[0])
    ranked = {name: db.execute("predict m from later for :c", {"c": name}).to_pandas() for name in set(actual)}
    areas = [oracle.roc_auc_score(frame.label == name, frame.probability) for name, frame in ranked.items()]
    assert metrics["auc"] == approx(np.mean(areas))
    counts = [row[2] for row in to_rows(db.execute("select * from checked.confusion"))]
    assert counts == oracle.confusion_matrix(actual, predicted).ravel().tolist()


def test_top_decile_lift_takes_tied_rows_in_proportion(db):
    register_columns(db, "t", x=list("a" * 20 + "b" * 80), label=list("y" * 15 + "n" * 80 + "y" * 5))
    metrics = read_metrics(db.execute("classify t as m by label with holdout 0; evaluate m from t"))
    assert (metrics["top_decile_lift"], metrics["baseline"]) == approx((0.75 / 0.2, 0.8))


def test_regression_metrics_match_scikit_learn(db):
    db.register("t", make_noisy_table(200, 3))
    db.execute(f"mine prediction as m from t analyze amount {ATTRIBUTES} with holdout 0")
    metrics, scored = read_metrics(db.execute("evaluate m from t")), db.execute("predict m from t").to_pandas()
    measures = (oracle.root_mean_squared_error, oracle.mean_absolute_error, oracle.r2_score)
    expected = [measure(scored.amount, scored.prediction) for measure in measures]
    assert [metrics[name] for name in ("rmse", "mae", "r2")] == approx(expected)


def test_the_holdout_is_stratified_and_the_model_has_every_row(db):
    register_columns(db, "t", x=np.arange(1000) % 7 * 0.5, label=["rare"] * 20 + ["common"] * 980)
    result = db.execute("classify t as m by label")
    assert to_rows(db.execute("select actual, sum(count) from m.confusion group by 1 order by 1")) == [
        ("common", 294),
        ("rare", 6),
    ]
    assert sum(row[2] for row in to_rows(result)) == 1000


@pytest.mark.parametrize("values", [300, 10**9])
def test_duplicate_rows_do_not_inflate_holdout_accuracy(db, values):
    random = np.random.default_rng(0)
    register_columns(db, "t", x=random.integers(values, size=3000) + 0.5, label=random.integers(2, size=3000))
    metrics = read_metrics(db.execute("classify t by label using cart with unpruned holdout 50%"))
    assert metrics["accuracy"] == approx(0.5, abs=0.035)


def test_the_estimate_does_not_depend_on_the_order_of_rows(db):
    db.register("t", make_noisy_table(200, 4))
    statement = f"mine classification from {{}} analyze label {ATTRIBUTES} using bayes"
    shuffled = db.execute(statement.format("(select * from t order by amount)"))
    assert read_metrics(db.execute(statement.format("t"))) == approx(read_metrics(shuffled))


def test_small_tables_are_cross_validated(db):
    db.register("t", make_noisy_table(99, 5))
    result = db.execute("mine prediction from t analyze amount in relevance to x using linear")
    assert read_metrics(result)["rows"] == 99
    assert "10-fold" in join_notes(result)
    assert "keep one" in capture_error(db, "classify t by label with folds 5 holdout 10%").hint
    assert "none of the" in capture_error(db, "classify t by label with holdout 100%").message


def test_a_fill_is_fitted_on_training_rows_only(db):
    x, y = np.array([1, 2, 30, np.nan, 5, np.nan]), np.array([2.0, 1, 9, 4, 3, 8])
    register_columns(db, "t", x=x, y=y)
    db.execute("prepare t as clean fill x with mean")
    errors = []
    for test_index in range(6):
        is_training = np.arange(6) != test_index
        filled = np.nan_to_num(x, nan=np.nanmean(x[is_training]))
        errors.append(
            np.polyval(np.polyfit(filled[is_training], y[is_training], 1), filled[test_index]) - y[test_index]
        )
    metrics = read_metrics(db.execute("mine prediction from clean analyze y using linear"))
    assert metrics["mae"] == approx(np.abs(errors).mean())


@pytest.mark.parametrize("method", ["c45", "bayes"])
def test_classification_leakage_is_reported(demo, method):
    late = "select *, case when outcome = 'default' then amount else 0 end as written_off from loans, range(3)"
    text = join_notes(demo.execute(f"mine classification from ({late}) analyze outcome using {method} with holdout 0"))
    assert text.count("possible leakage") == 1
    assert "written_off alone predicts outcome almost perfectly" in text


def test_regression_leakage_is_reported(demo):
    source = "(select *, interest_rate / 12 as monthly from loans)"
    assert "monthly alone" in join_notes(
        demo.execute(f"mine prediction from {source} analyze interest_rate with holdout 0")
    )
