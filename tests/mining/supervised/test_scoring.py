"""`predict` and `evaluate` on realistic inputs, and the limits of `mine`."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import dmql
from dmql.mining.supervised.model import CLASSIFIERS
from tests.mining.supervised.support import read_metrics, register_columns
from tests.support import capture_error, join_notes, to_records, to_rows


@pytest.fixture
def risk(demo):
    demo.execute("classify loans as risk by outcome with holdout 0")
    return demo


def extract_scores(result):
    return [(row["prediction"], approx(row["probability"])) for row in to_records(result)]


def test_columns_match_by_name_whatever_their_order_case_or_type(risk):
    plain = risk.execute("predict risk from applicants")
    assert plain.columns == [*risk.execute("from applicants").columns, "prediction", "probability", "reason"]
    reordered = (
        "housing as HOUSING, amount::text as amount, employment, credit_score::float as Credit_Score, income, age"
    )
    assert extract_scores(risk.execute(f"predict risk from (select {reordered} from applicants)")) == extract_scores(
        plain
    )


def test_missing_and_invalid_columns_are_errors(risk):
    error = capture_error(risk, "predict risk from (select * rename (credit_score as creditscore) from applicants)")
    assert "credit_score" in error.message
    assert "`creditscore`" in error.hint
    assert (
        "'a lot'"
        in capture_error(risk, "predict risk from (select * replace ('a lot' as amount) from applicants)").message
    )
    assert "no outcome" in capture_error(risk, "evaluate risk from applicants").message


def test_for_ranks_by_the_class_probability(risk):
    scored = to_records(risk.execute("predict risk from applicants"))
    probabilities = [row["probability"] if row["prediction"] == "default" else 1 - row["probability"] for row in scored]
    best = to_records(risk.execute("predict risk from applicants for 'default' top 50"))
    assert [row["probability"] for row in best] == approx(sorted(probabilities, reverse=True)[:50])
    assert capture_error(risk, "predict risk from applicants for 'defualt'").hint == "did you mean 'default'?"


def test_scored_rows_can_be_saved_and_scored_again(risk):
    again = risk.execute("predict risk from applicants as scored where age > 30; predict risk from scored")
    assert again.columns[-6:] == ["prediction_1", "probability_1", "reason_1", "prediction", "probability", "reason"]
    assert all(row["reason"] == row["reason_1"] and row["age"] > 30 for row in to_records(again))
    assert len(risk.execute("predict risk from applicants where false")) == 0


@pytest.mark.parametrize(
    ("label", "classes"),
    [
        ("x > 4", [False, True]),
        ("x // 5", [0, 1]),
        ("(x // 5) * 0.5", [0, 0.5]),
        (f"x // 5 + {2**53}", [str(2**53), str(2**53 + 1)]),
    ],
)
@pytest.mark.parametrize("method", ["c45", "bayes"])
def test_classes_keep_their_type(db, method, label, classes):
    db.execute(f"create table t as select x, {label} as label from range(10) as numbers(x)")
    scored = db.execute(f"classify t as m by label using {method} with holdout 0; predict m from t")
    assert sorted({row["prediction"] for row in to_records(scored)}) == classes
    assert read_metrics(db.execute("evaluate m from t"))["accuracy"] == 1


def test_computed_attributes_and_targets_are_stored_in_the_model(demo):
    statement = "classify loans as m by interest_rate > :high in relevance to credit_score / :unit as s with holdout 0"
    demo.execute(statement, {"high": 10, "unit": 100.0})
    demo.execute("create table t as select interest_rate > 10 as high, credit_score / 100 as s from loans")
    expected = read_metrics(demo.execute("classify t as plain by high with holdout 0; evaluate plain from t"))
    assert read_metrics(demo.execute("evaluate m from loans")) == expected
    assert "computed from them: interest_rate" in join_notes(demo.execute("classify loans by interest_rate > 10"))
    assert (
        "one row" in capture_error(demo, "classify loans by outcome in relevance to rank() over (order by age)").message
    )


def test_a_prepared_views_steps_are_applied_once_to_raw_rows(demo):
    demo.execute("prepare loans as clean fill income with median normalize amount bin credit_score into 8")
    demo.execute("create table frozen as from clean")
    demo.execute("classify frozen as plain by outcome with holdout 0; classify clean as m by outcome")
    expected = extract_scores(demo.execute("predict plain from frozen"))
    assert extract_scores(demo.execute("predict m from loans")) == expected
    assert extract_scores(demo.execute("predict m from clean")) == expected
    assert extract_scores(demo.execute("drop view clean; predict m from loans")) == expected


def test_generalized_attributes_and_targets_are_scored_from_raw_rows(demo):
    mine = "classify students as m by gpa in relevance to status, major generalize gpa, status, major using c45"
    actual = to_records(demo.execute(f"{mine} with holdout 0"))
    assert {row["class"] for row in actual} <= {"fair", "good", "excellent"}
    assert any(row["rule"] == "status = 'graduate' and major = 'Science'" for row in actual)
    accuracy = sum(row["count"] * row["confidence"] for row in actual) / sum(row["count"] for row in actual)
    assert read_metrics(demo.execute("evaluate m from students"))["accuracy"] == approx(accuracy)
    assert "prepare" in capture_error(demo, "classify loans by outcome generalize age").hint


def test_set_gives_the_prediction_for_those_values(demo):
    statement = 'mine prediction from loans analyze interest_rate set purpose = "business" using linear'
    (row,) = to_records(demo.execute(statement))
    ((mean,),) = to_rows(demo.execute("select avg(interest_rate) from loans where purpose = 'business'"))
    assert (row["purpose"], row["prediction"]) == ("business", approx(mean))


def test_random_rows_are_materialized_once(demo):
    result = demo.execute("classify (from loans where random() < 0.5) by outcome using cart")
    assert sum(row["count"] for row in to_records(result)) == read_metrics(result)["training_rows"]


@pytest.mark.parametrize("method", [estimator.name for estimator in CLASSIFIERS])
def test_constant_features_predict_the_majority_class(db, method):
    register_columns(db, "t", empty=np.full(4, np.nan), same=["a"] * 4, label=["y", "y", "n", None])
    result = db.execute(f"classify t as m by label using {method}")
    assert "excluded 1 row with no label" in join_notes(result)
    assert extract_scores(db.execute("predict m from t")) == [("y", 2 / 3)] * 4
    assert len(db.execute(f"classify (select label from t) by label using {method} with holdout 0"))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("mine classification from loans", "what to predict"),
        ("classify loans by amount", "over 100 values"),
        ("mine prediction from loans analyze outcome", "needs numbers"),
        ("classify loans by outcome using bayes with max_depth 2", "bayes does not take `max_depth`"),
        ("classify loans by outcome in relevance to 'n' || loan_id as name", "at most 1,000"),
        ("classify loans by outcome using neural with hidden [200, 200, 200]", "limit is 50,000"),
        ("classify loans by outcome where false", "no rows"),
    ],
)
def test_invalid_statements_are_rejected(demo, statement, message):
    error = capture_error(demo, statement)
    assert message in error.message
    assert error.line


def test_too_many_attributes(db):
    register_columns(db, "t", label=["y"], **{f"x{index}": [0.5] for index in range(1001)})
    assert "at most 1,000" in capture_error(db, "classify t by label").message


def test_a_categorical_column_is_equivalent_to_text(db):
    kinds = pd.Categorical(["b", "a", None, "b", "a", "b"], categories=["unused", "b", "a"])
    frame = pd.DataFrame({"kind": kinds, "label": pd.Categorical(list("ynnyny"), categories=["y", "x", "n"])})
    statement = "classify t by label using cart with holdout 0"
    assert to_rows(dmql.query(statement, t=frame)) == to_rows(dmql.query(statement, t=frame.astype("str")))


@pytest.mark.parametrize("dtype", ["hugeint", "uhugeint", "ubigint", "decimal(38, 0)"])
def test_wide_integer_classes_stay_distinct(db, dtype):
    offset = {"hugeint": 2**127 - 2, "uhugeint": 2**128 - 2, "ubigint": 2**64 - 2}.get(dtype, 0)
    db.execute(f"create table t as select x, '{offset}'::{dtype} + (x // 5)::{dtype} as label from range(10) r(x)")
    scored = to_records(db.execute("classify t as m by label with holdout 0; predict m from (select x from t)"))
    assert [int(row["prediction"]) - offset for row in scored] == [0] * 5 + [1] * 5
