"""Logistic regression, forests, boosting and `auto`."""

import json
import sqlite3

import duckdb
import lightgbm
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

import dmql
from dmql.mining.supervised import lightgbm_training
from dmql.mining.supervised.regularized_training import PENALTIES
from tests.mining.supervised.support import export_model_json, make_noisy_table, read_metrics, register_columns
from tests.support import capture_error, to_records, to_rows

ENSEMBLES = ("forest", "boosting", "auto")
FEATURES = ["x", "n", "kind", "side"]


def mine_model(db, method, target="label", options="max_trees 20", source="t"):
    kind, options = "prediction" if target == "amount" else "classification", options * (method != "logistic")
    attributes = ", ".join(FEATURES)
    return db.execute(
        f"mine {kind} as m from {source} analyze {target} in relevance to {attributes} using {method} "
        f"with holdout 0 {options}"
    )


def predict_probabilities(db, rows, label):
    db.register("indexed", rows.assign(row_index=np.arange(len(rows))))
    scored = db.execute("predict m from indexed for :label", {"label": label}).to_pandas()
    return scored.sort_values("row_index").probability.to_numpy()


@pytest.mark.parametrize(("target", "class_count"), [("label", 2), ("label", 3), ("amount", 0)])
def test_boosting_predicts_what_its_lightgbm_booster_does(db, monkeypatch, target, class_count):
    kinds, boosters, convert_trees = [f"k{index:02}" for index in range(40)], [], lightgbm_training.convert_trees
    monkeypatch.setattr(
        lightgbm_training,
        "convert_trees",
        lambda booster, *rest: boosters.append(booster) or convert_trees(booster, *rest),
    )
    train = make_noisy_table(2_000, 1, classes=class_count or 2, kinds=kinds).to_pandas()
    train["amount"] += 3 * (train.kind > "k33")
    db.register("t", train)
    mine_model(db, "boosting", target)
    later = make_noisy_table(200, 2, missing=0.3, kinds=[*kinds, "unseen"]).to_pandas()
    codes = {
        name: pd.Index(values).get_indexer(later[name]) % (len(values) + 1)
        for name, values in {"kind": kinds, "side": ["left", "right"]}.items()
    }
    margins = boosters[0].predict(later[FEATURES].assign(**codes).to_numpy(float), raw_score=True)
    if not class_count:
        db.register("later", later)
        expected = train.amount.mean() + train.amount.std(ddof=0) * margins
        np.testing.assert_allclose(db.execute("predict m from later").to_pandas().prediction, expected)
        return
    logits = margins if class_count > 2 else np.column_stack([0 * margins, margins])
    weights = np.exp(logits) * train.label.value_counts().sort_index().to_numpy()
    np.testing.assert_allclose(predict_probabilities(db, later, "c1"), weights[:, 1] / weights.sum(axis=1))


@pytest.mark.parametrize("class_count", [2, 3])
def test_logistic_is_scikit_learns_model_in_the_attributes_own_units(db, class_count):
    frame = make_noisy_table(300, 3, missing=0, classes=class_count).to_pandas()
    frame["x"] = frame.x * 1e3 + 1e5
    db.register("t", frame)
    result = mine_model(db, "logistic")
    assert any(note.endswith("against 'c0'") for note in result.notes) == (class_count > 2)
    table = result.to_pandas()
    numbers = frame[["x", "n"]]
    matrix = np.hstack([(numbers - numbers.mean()) / numbers.std(ddof=0) / 2, pd.get_dummies(frame[["kind", "side"]])])
    actual = predict_probabilities(db, frame, "c1")
    candidates = (
        LogisticRegression(alpha=alpha, tol=1e-9, max_iter=1_000).fit(matrix, frame.label) for alpha in PENALTIES
    )
    assert min(np.abs(model.predict_proba(matrix)[:, 1] - actual).max() for model in candidates) < 0.01
    assert list(table.columns) == ["term", "coefficient", "odds_ratio", "count", "class"]
    terms = table[table["class"] == "c1"].set_index("term")
    log_odds = terms.coefficient["intercept"] + numbers @ terms.coefficient[["x", "n"]]
    for name in ("kind", "side"):
        log_odds += terms.coefficient[f"{name} = '" + frame[name] + "'"].to_numpy()
    np.testing.assert_allclose(log_odds, np.log(actual / predict_probabilities(db, frame, "c0")), atol=1e-8)
    assert terms.odds_ratio.to_numpy() == approx(np.exp(terms.coefficient.to_numpy()))
    assert terms["count"][["intercept", "kind = 'a'"]].tolist() == [300, (frame.kind == "a").sum()]


@pytest.mark.parametrize(
    ("method", "target"), [("logistic", "label"), ("forest", "label"), ("auto", "label"), ("auto", "amount")]
)
def test_contributions_add_up_and_exported_sql_agrees(db, tmp_path, method, target):
    db.register("t", make_noisy_table(150, 4, classes=2))
    later = make_noisy_table(60, 5, missing=0.3, kinds="abcde").to_pandas()
    db.register("later", later)
    mine_model(db, method, target, "max_trees 8")
    scored = db.execute("predict m from later with contributions").to_pandas()
    column = "prediction" if target == "amount" else "probability"
    totals = scored.base + scored.filter(like="contribution(").sum(axis=1)
    np.testing.assert_allclose(
        totals, scored.prediction if target == "amount" else logit(scored.probability), atol=1e-9
    )
    later.to_sql("later", sqlite := sqlite3.connect(":memory:"))
    for dialect in ("duckdb", "sqlite"):
        path = tmp_path / f"{dialect}.sql"
        db.execute("export model m to :path with dialect :dialect source 'later'", {"path": path, "dialect": dialect})
        engine = sqlite if dialect == "sqlite" else duckdb.connect().register("later", later)
        rows = engine.execute(f"select {column} from ({path.read_text()})").fetchall()
        np.testing.assert_allclose(np.ravel(rows), scored[column], atol=1e-12)


@pytest.mark.parametrize(
    ("method", "row_count"),
    [("logistic", 400), ("forest", 400), pytest.param("auto", 12_000, marks=pytest.mark.slow), ("auto", 400)],
)
def test_the_model_does_not_depend_on_threads_or_row_order(tmp_path, method, row_count):
    frame, models = make_noisy_table(row_count, 6, classes=2).to_pandas(), []
    for threads, rows in ((1, frame), (3, frame.sample(frac=1, random_state=0))):
        with dmql.connect(threads=threads) as db:
            db.register("t", rows)
            mine_model(db, method)
            models.append(export_model_json(db, "m", tmp_path)["parameters"])
    assert models[0] == models[1]


@pytest.mark.parametrize("method", ["logistic", *ENSEMBLES])
def test_thirty_rows_with_odd_names_are_enough(db, capfd, method):
    register_columns(
        db, "t", **{'a:"b", [c]': np.arange(30) / 3, "{é}": ["p", "q", None] * 10, "y": np.arange(30) > 14}
    )
    db.execute(f"classify t as m by y using {method} with holdout 0")
    metrics = read_metrics(db.execute("evaluate m from t"))
    assert metrics["accuracy"] > 0.9
    assert metrics["log_loss"] < 0.3
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("method", ["logistic", *ENSEMBLES])
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"x": [1.5], "y": ["a"]}, 1),
        ({"x": [1.5, 2.5], "y": ["a", "b"]}, 0.5),
        ({"x": [1.5, 2.5, 3.5], "y": ["a", "a", "a"]}, 1),
        ({"x": [0.5] * 4, "blank": [np.nan, np.inf, np.nan, np.nan], "y": list("aaab")}, 0.75),
    ],
    ids=["one row", "two rows", "one class", "no information"],
)
def test_degenerate_tables_predict_about_the_class_frequency(db, method, columns, expected):
    register_columns(db, "t", **columns)
    scored = db.execute(f"classify t as m by y using {method} with holdout 0; predict m from t for 'a'")
    assert [row["probability"] for row in to_records(scored)] == approx([expected] * len(scored), abs=0.01)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_regression_does_not_depend_on_the_targets_unit(db, scale):
    frame = make_noisy_table(100, 7).to_pandas()
    db.register("t", frame.assign(amount=(frame.amount + 1e6) * scale))
    mine_model(db, "auto", "amount")
    predictions = db.execute("predict m from t").to_pandas().prediction / scale - 1e6
    assert np.square(predictions - frame.amount).mean() < 0.5 * frame.amount.var()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["logistic", "forest", "auto"])
def test_many_classes_of_which_one_has_a_single_row(db, method):
    codes = np.append(np.arange(240) % 30, 30)
    register_columns(db, "t", kind=[f"k{code}" for code in codes], x=codes + np.sin(np.arange(241)) / 9, y=codes)
    options = "" if method == "logistic" else "max_trees 20"
    db.execute(f"classify t as m by y using {method} with holdout 0 {options}")
    assert read_metrics(db.execute("evaluate m from t"))["accuracy"] > 0.95


def test_a_value_that_was_never_missing_follows_most_rows(db):
    years = np.repeat([1990, 2020], [20, 80])
    register_columns(db, "t", year=years, kind=np.where(years < 2000, "new", "old"), y=years > 2000)
    db.execute("classify t as m by y using boosting with holdout 0")
    assert to_records(db.execute("predict m from (select null as year, 'unseen' as kind)"))[0]["prediction"] is True


def test_candidates_have_their_scores_and_weights(db):
    random = np.random.default_rng(8)
    x, z = random.normal(size=(2, 300))
    register_columns(db, "t", x=x, z=z, y=3 * x - 2 * z + random.normal(0, 0.1, 300))
    candidates = db.execute("mine prediction from t analyze y using auto with holdout 0 max_trees 30")["candidates"]
    table = candidates.to_pandas().set_index("candidate")
    assert set(table.index) == {"ridge", "boosting", "shallow boosting", "randomized boosting", "blend"}
    assert table.rmse.is_monotonic_increasing
    assert table.rmse[["ridge", "blend"]].tolist() == approx([0.1, 0.1], rel=0.15)
    assert table.weight["ridge"] > 0.9


@pytest.mark.slow
def test_early_stopping_keeps_an_entitys_rows_together(db):
    """The features identify the patient and nothing else, so only a leak between folds can lower the loss."""
    random = np.random.default_rng(9)
    patients = np.repeat(np.arange(60), 6)
    x, y = random.normal(size=60)[patients] + random.normal(0, 1e-3, 360), random.integers(2, size=60)[patients]
    register_columns(db, "t", patient=patients, x=x, y=y)
    statement = "classify t by y in relevance to x using auto {} with max_trees 40"
    grouped, leaking = (db.execute(statement.format(clause))["candidates"] for clause in ("per patient", "per row"))
    assert to_rows(leaking)[0][1] < 0.4
    assert to_rows(grouped)[0][1] > 0.6


def test_early_stopping_tests_on_later_rows(db):
    """A random walk can be interpolated from its neighbours, but not extrapolated."""
    steps = np.arange(400)
    register_columns(db, "t", step=steps, x=steps + 0.5, y=np.random.default_rng(10).normal(size=400).cumsum())
    statement = "mine prediction from t analyze y in relevance to x using auto {} with max_trees 40"
    forward, shuffled = (db.execute(statement.format(clause))["candidates"] for clause in ("over step", ""))
    assert to_rows(forward)[0][1] > 2 * to_rows(shuffled)[0][1]


@pytest.mark.slow
def test_timeout_stops_training():
    with dmql.connect(timeout=1) as db:
        db.register("t", make_noisy_table(5_000, 11))
        assert "timeout" in capture_error(db, "classify t by label using forest with max_trees 10000").message


def test_training_reports_progress_and_can_be_interrupted(db, monkeypatch):
    update, reports = lightgbm.Booster.update, []

    def update_and_interrupt(booster, **options):
        reports.append(str(db.progress))
        if len(reports) == 3:
            db.interrupt()
        return update(booster, **options)

    monkeypatch.setattr(lightgbm.Booster, "update", update_and_interrupt)
    db.register("t", make_noisy_table(11_000, 11))
    capture_error(db, "classify t by label using auto with holdout 0")
    assert reports[:3] == [f"tuning boosting: {count} rounds" for count in range(3)]


@pytest.mark.parametrize(
    ("field", "value"),
    [("left_children", 0), ("right_children", 9_999), ("input_indices", 9), ("tests", [99]), ("input_indices", -1)],
)
def test_a_tree_with_an_invalid_index_is_rejected(db, tmp_path, field, value):
    db.register("t", make_noisy_table(100, 12))
    mine_model(db, "forest", options="max_trees 1")
    db.execute("export model m to :path", {"path": (path := tmp_path / "m.json")})
    file = json.loads(path.read_text())
    file["model"]["parameters"]["trees"][0][field][0] = value
    path.write_text(json.dumps(file))
    assert "corrupt" in capture_error(db, "load model :path as again", {"path": path}).message


@pytest.mark.slow
@pytest.mark.parametrize(("method", "min_auc"), [("logistic", 0.84), ("auto", 0.845)])
def test_telco_churn(db, real_data, method, min_auc):
    db.execute("load :path as t", {"path": real_data / "telco_churn.csv"})
    assert read_metrics(db.execute(f"classify t by Churn using {method}"))["auc"] > min_auc


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ames", "bikeshare"])
def test_auto_has_a_lower_rmse_than_lightgbm(db, real_data, name):
    frame = db.execute("load :path as file; from file", {"path": real_data / f"{name}.csv"}).to_pandas()
    if name == "ames":
        frame = frame.iloc[:, 3:].rename(columns={"SalePrice": "y"})
        features = frame.astype(dict.fromkeys(frame.select_dtypes("str"), "category"))
    else:
        frame = frame.drop(columns=["casual", "registered"]).rename(columns={"count": "y"})
        times = frame.datetime
        features = frame.assign(datetime=times.astype("int64"), hour=times.dt.hour, weekday=times.dt.day_of_week)
    is_test, features = np.random.default_rng(0).random(len(frame)) < 0.3, features.drop(columns="y")
    peer = lightgbm.LGBMRegressor(verbose=-1, n_jobs=1).fit(features[~is_test], frame.y[~is_test])
    db.register("train", frame[~is_test])
    db.register("test", frame[is_test])
    db.execute("mine prediction as m from train analyze y using auto with holdout 0")
    expected = np.sqrt(np.square(peer.predict(features[is_test]) - frame.y[is_test]).mean())
    assert read_metrics(db.execute("evaluate m from test"))["rmse"] < expected
