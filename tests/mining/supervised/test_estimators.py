"""Naive Bayes, linear regression and neural networks."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.stats import norm
from sklearn.neural_network import MLPClassifier

import dmql
from dmql.mining.supervised.mlp import choose_solver_settings
from tests.mining.supervised.support import make_noisy_table, read_metrics, register_columns
from tests.support import join_notes, to_records, to_rows


def test_bayes_multiplies_frequencies_and_normal_densities(db):
    train, later = make_noisy_table(200, 1).to_pandas(), make_noisy_table(30, 2, missing=0.3, kinds="abcde")
    db.register("t", train)
    db.register("later", later)
    db.execute("classify t as m by label in relevance to x, kind using bayes with holdout 0")

    def compute_joint(row, class_rows):
        joint = len(class_rows) * (
            1 if row["x"] is None else norm.pdf(row["x"], class_rows.x.mean(), class_rows.x.std())
        )
        is_known = row["kind"] in ("a", "b", "c", "d")
        return joint * (((class_rows.kind == row["kind"]).sum() + 1) / (class_rows.kind.count() + 4) if is_known else 1)

    for row in to_records(db.execute("predict m from later")):
        probabilities = {label: compute_joint(row, class_rows) for label, class_rows in train.groupby("label")}
        assert row["prediction"] == max(probabilities, key=probabilities.get)
        assert row["probability"] == approx(max(probabilities.values()) / sum(probabilities.values()))
        assert (row["reason"] is None) >= (row["x"] is None and row["kind"] in (None, "e"))


def test_bayes_handles_zero_variance_and_zero_likelihoods(db):
    register_columns(db, "t", same=[1] * 5, x=[0, 0, 1, 1, None], a=list("ppqqr"), b=list("uuvvw"), label=list("yynnz"))
    db.execute("classify t as m by label using bayes with smoothing 0 holdout 0")
    (row,) = to_records(db.execute("predict m from (select 1 as x, 'p' as a, 'v' as b)"))
    assert row["prediction"] == "n"
    assert 0.5 < row["probability"] <= 1


def test_linear_regression_is_least_squares_in_the_attributes_own_units(db):
    frame = make_noisy_table(200, 3, missing=0).to_pandas()
    frame["x"] = frame["x"] * 1e6 + 1e9
    db.register("t", frame)
    actual = dict(
        to_rows(db.execute("mine prediction as m from t analyze amount in relevance to x, side using linear"))
    )
    minority = frame.side.value_counts().index[-1]
    matrix = np.column_stack([np.ones(200), (frame.x - 1e9) / 1e6, frame.side == minority])
    base, slope, step = np.linalg.lstsq(matrix, frame.amount)[0]
    assert (actual["intercept"], actual["x"], actual[f"side = '{minority}'"]) == approx(
        (base - slope * 1e3, slope / 1e6, step)
    )
    np.testing.assert_allclose(db.execute("predict m from t").to_pandas().prediction, matrix @ [base, slope, step])
    (unknown,) = to_records(db.execute("predict m from (select null as x, 'up' as side)"))
    assert (unknown["prediction"], unknown["reason"]) == (approx(frame.amount.mean()), None)


def test_collinearity_is_reported(db):
    register_columns(db, "t", a=[1.0, 2, 3, 4], b=[2.0, 4, 6, 8], y=[3.0, 5, 7, 9])
    assert "collinear" in join_notes(db.execute("mine prediction as m from t analyze y using linear"))
    assert read_metrics(db.execute("evaluate m from t"))["rmse"] == approx(0, abs=1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("classes", [2, 3])
def test_a_networks_sql_gives_scikit_learns_probabilities(db, classes):
    frame = make_noisy_table(150, 4, missing=0, classes=classes).to_pandas()
    db.register("t", frame)
    db.execute(
        "classify t as m by label in relevance to x, kind using neural with hidden [4, 3] iterations 15 holdout 0"
    )
    matrix = np.column_stack([(frame.x - frame.x.min()) / np.ptp(frame.x), pd.get_dummies(frame.kind)]).astype(float)
    reference = MLPClassifier((4, 3), max_iter=15, random_state=0, **choose_solver_settings(150)).fit(
        matrix, frame.label
    )
    actual = db.execute("predict m from t").to_pandas()
    np.testing.assert_allclose(actual.probability, reference.predict_proba(matrix).max(axis=1), atol=1e-6)


def test_a_network_fits_a_curve_at_any_scale(db):
    x = np.random.default_rng(0).uniform(-2, 2, 300)
    register_columns(db, "t", x=x * 1e6, y=5e7 + 1e5 * x * x)
    assert read_metrics(db.execute("mine prediction from t analyze y using neural"))["r2"] > 0.97


@pytest.mark.slow
def test_network_training_stops_at_the_timeout():
    with dmql.connect(timeout=1) as db:
        db.register("t", make_noisy_table(2000, 5))
        with pytest.raises(dmql.Error, match="exceeded `timeout`"):
            db.execute("classify t by label in relevance to x, n using neural with hidden [150, 150] iterations 100000")
        db.session.timeout = 20
        assert to_rows(db.execute("select 1")) == [(1,)]
