"""Checks importance, effects, thresholds, reasons and contributions, for every estimator."""

import re

import numpy as np
import pyarrow as pa
import pytest
from pytest import approx
from scipy.special import logit
from sklearn import metrics

import dmql
from dmql.logical.relations import Attribute
from dmql.mining.supervised.model import CLASSIFIERS, REGRESSORS
from dmql.mining.supervised.row_sample import sample_rows
from dmql.preprocessing.feature_matrix import NumericFeature
from tests.mining.supervised.support import format_method, make_noisy_table, read_metrics, register_columns
from tests.support import capture_error, to_rows

ATTRIBUTES = "in relevance to x, n, kind, side with holdout 0"
TASKS = [
    *(
        (f"classification as m analyze label {format_method(method)}", count)
        for method in CLASSIFIERS
        for count in (2, 3)
    ),
    *((f"prediction as m analyze amount {format_method(method)}", 3) for method in REGRESSORS),
]


@pytest.fixture(scope="module")
def bayes():
    with dmql.connect() as connection:
        table = make_noisy_table(400, 3, classes=2)
        connection.register("t", table.append_column("row_index", pa.array(range(400))))
        connection.execute("classify t as m by label using bayes in relevance to x, n, kind, side")
        yield connection


@pytest.mark.slow
@pytest.mark.parametrize(("task", "class_count"), TASKS)
def test_every_method_is_explained(db, task, class_count):
    db.register("t", make_noisy_table(200, 1, classes=class_count))
    db.register("later", make_noisy_table(60, 2, missing=0.25, kinds="abcde"))
    mined = db.execute(f"mine {task} from t {ATTRIBUTES}")
    importance = dict(to_rows(mined["importance"]))
    assert sum(importance.values()) == approx(1)
    assert importance["x"] > importance["side"] >= 0
    if task.startswith("prediction") or class_count == 2:
        effects = mined["effects"].to_pandas().query("attribute == 'x'").dropna()
        sign = -1 if "class" in effects and effects["class"].iloc[0] == "c0" else 1
        assert sign * np.corrcoef(effects.value.astype(float), effects.effect)[0, 1] > 0.7
    for clause in ("", "for 'c1'") if task.startswith("classification") else ("top 20",):
        scored = db.execute(f"predict m from later {clause} with contributions").to_pandas()
        totals = scored.base + scored.filter(like="contribution(").sum(axis=1)
        if "probability" in scored:
            is_finite = scored.probability.between(1e-6, 1 - 1e-6)
            assert totals[is_finite].tolist() == approx(logit(scored.probability[is_finite]).tolist(), abs=1e-6)
            assert ((totals > 0) == (scored.probability > 0.5))[~is_finite].all()
        else:
            assert totals.tolist() == approx(scored.prediction.tolist())


def test_linear_importance_effects_and_reasons_follow_from_the_coefficients(db):
    a, b = np.tile([0, 1, 2, 3], 6), np.repeat([0, 1], 12)
    register_columns(db, "t", a=a, b=np.array(["no", "it's"])[b], y=3 * a - 2 * b + 10)
    mined = db.execute("mine prediction as m from t analyze y using linear")
    assert to_rows(mined["importance"]) == [("a", approx(0.75)), ("b", approx(0.25))]
    effects = [("a", "0", -4.5), ("a", "1", -1.5), ("a", "2", 1.5), ("a", "3", 4.5), ("b", "no", 1), ("b", "it's", -1)]
    assert to_rows(mined["effects"]) == [(*row[:2], approx(row[2])) for row in effects]
    rows = "(values (1.25, 'it''s'), (1234567, null), (null, 'new')) as rows(a, b)"
    reasons = db.execute(f"predict m from (from {rows})").to_pandas().reason
    assert set(reasons.dropna()) == {"b = 'it''s' (-1), a = 1.25 (-0.75)", "a = 1234567 (+3,700,000)"}


def test_a_reason_has_the_three_largest_contributions(bayes):
    for row in bayes.execute("predict m from t for 'c1' top 30 with contributions").to_arrow().to_pylist():
        terms = {name: row[f"contribution({name})"] for name in ("x", "n", "kind", "side")}
        largest = sorted(filter(terms.get, terms), key=lambda name: -abs(terms[name]))[:3]
        shown = re.findall(r"(\w+) = '?([^ ']+)'? \((\S+)\)", row["reason"])
        assert [entry[:2] for entry in shown] == [(name, str(row[name]).removesuffix(".0")) for name in largest]
        assert [float(entry[2]) for entry in shown] == approx([terms[name] for name in largest], rel=0.005)


def test_thresholds_and_log_loss_match_scikit_learn(bayes):
    evaluated = bayes.execute("evaluate m from t")
    thresholds = evaluated["thresholds"].to_pandas()
    label = thresholds["class"][0]
    scored = bayes.execute(f"predict m from t for '{label}'").to_pandas()
    is_positive = scored.label == label
    assert read_metrics(evaluated)["log_loss"] == approx(metrics.log_loss(is_positive, scored.probability))
    assert 50 < len(thresholds) <= 102
    for row in thresholds[::17].to_dict("records"):
        query = f"predict m from t for '{label}' with threshold :threshold"
        is_selected = bayes.execute(query, {"threshold": row["threshold"]}).to_pandas().prediction == label
        assert is_selected.tolist() == (scored.probability >= row["threshold"] - 1e-12).tolist()
        precision, recall = (
            score(is_positive, is_selected) for score in (metrics.precision_score, metrics.recall_score)
        )
        expected = [precision, recall, precision / is_positive.mean(), is_selected.sum()]
        assert [row[name] for name in ("precision", "recall", "lift", "count")] == approx(expected)


def test_the_thresholds_of_a_model_count_its_held_out_rows(bayes):
    mined = bayes.execute("classify t by label using cart")
    assert to_rows(mined["thresholds"])[-1][2:5] == (1, 1, 120)
    assert mined.notes[0].endswith(f"AUC {read_metrics(mined)['auc']:.3f}")


def test_below_its_threshold_a_class_yields_to_the_next_most_probable(db):
    register_columns(db, "t", x=[1] * 10, y=list("aaaaabbbcc"))
    db.execute("classify t as m by y using cart with holdout 0")
    for clause, expected in {"'a' with threshold 60%": "b", "'c' with threshold 0.2": "c", "'c'": "a"}.items():
        assert set(db.execute(f"predict m from t for {clause}").to_pandas().prediction) == {expected}


def test_threshold_can_follow_a_flag(bayes):
    actual, expected = (
        to_rows(bayes.execute(f"predict m from t for 'c1' with contributions{separator} threshold 30%"))
        for separator in ("", ",")
    )
    assert actual == expected


def test_a_missing_side_table_suggests_the_result_that_has_it(bayes):
    error = capture_error(bayes, "classify t as other by kind using bayes; from other.thresholds")
    assert error.hint == "did you mean `m.thresholds`?"


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("predict m from t with threshold 0.3", "one class"),
        ("predict m from t for 'c1' with threshold 2", "0 to 100%"),
        ("evaluate m from t with contributions", "does not take `contributions`"),
        ("classify t by kind using bayes display as roc curve", "two classes"),
    ],
)
def test_errors(bayes, statement, message):
    assert message in capture_error(bayes, statement).message


def test_no_rows_and_a_constant_model(bayes):
    assert bayes.execute("predict m from t where x > 99 with contributions").columns[-1] == "contribution(side)"
    mined = bayes.execute("classify (select 1 as x, label from t) as constant by label using bayes")
    assert (to_rows(mined["importance"]), to_rows(mined["effects"])) == ([("x", 0)], [])
    assert bayes.execute("predict constant from t top 1 with contributions").to_pandas().base[0] == approx(0, abs=0.1)


@pytest.mark.filterwarnings("error")
def test_a_huge_value_has_a_finite_contribution(bayes):
    scored = bayes.execute("predict m from (select * replace (1e300 as x) from t) top 1 with contributions")
    assert np.isfinite(scored.to_pandas()["contribution(x)"][0])


def test_the_curves_enclose_the_auc(bayes):
    result = bayes.execute("evaluate m from t display as roc curve")
    (curve,) = result._presentation.build_chart().series
    assert np.trapezoid(curve.ys, curve.xs) == approx(read_metrics(result)["auc"], abs=0.005)
    (gain,) = bayes.execute("evaluate m from t display as gain chart")._presentation.build_chart().series
    assert np.interp(0.1, gain.xs, gain.ys) * 10 == approx(read_metrics(result)["top_decile_lift"], abs=0.05)


@pytest.mark.parametrize("distinct_count", [2, 16, 10**9])
def test_the_sample_is_representative_in_any_row_order(distinct_count):
    random = np.random.default_rng(0)
    values = random.integers(distinct_count, size=100_000).astype(float)
    features = (NumericFeature(Attribute("x", None, None), order) for order in (np.sort(values), values))
    first, second = (sample_rows([feature], len(values), 1_000).features[0].values for feature in features)
    assert first.tolist() == second.tolist()
    assert (first.mean(), first.std()) == approx((values.mean(), values.std()), rel=0.06)
