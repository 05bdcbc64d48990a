"""Tests the split that validation uses. A model of a random label must score about 50% on rows that it never saw."""

import sqlite3
from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest
from pytest import approx

import dmql
from dmql.mining.supervised.evaluation import ValidateModel
from tests.mining.supervised.support import make_noisy_table, read_metrics, register_columns
from tests.support import capture_error, join_notes, to_records

MEMORIZE = "using cart with unpruned"


def make_visits(key="patient_id"):
    """Return 10 visits for each of 300 patients, whose height, weight and random labels are constant."""
    random, patients = np.random.default_rng(0), np.arange(3000) // 10
    height, weight, cost = (random.normal(mean, 10, 300).round(1)[patients] for mean in (170, 70, 100))
    constant = {key: patients, "height": height, "weight": weight, "label": random.integers(2, size=300)[patients]}
    return pa.table(constant | {"cost": cost, "day": np.arange(3000) % 10, "pulse": random.normal(size=3000)})


@pytest.fixture
def capture_folds(db, monkeypatch):
    """Return a function that runs a statement, and returns the training and test records of each fold."""
    folds, execute = [], ValidateModel.execute

    def record_folds(operator, context):
        for pair in operator.split.folds:
            folds.append([context.fetch_table(rows.to_query()).to_pylist() for rows in pair])
        return execute(operator, context)

    def run_statement(statement, connection=db):
        folds.clear()
        connection.execute(statement)
        return list(folds)

    monkeypatch.setattr(ValidateModel, "execute", record_folds)
    # Arrays lack the columns that identify a record. test_array_folds.py checks that they have the same folds.
    monkeypatch.setattr("dmql.mining.supervised.splitting.can_index_rows", lambda *arguments: False)
    return run_statement


def collect_values(records, name):
    return {record[name] for record in records}


@pytest.mark.parametrize("options", ["", "folds 3"])
def test_a_repeating_identifier_that_determines_the_target_is_the_key(db, options):
    db.register("t", make_visits())
    result = db.execute(f"classify t by label {MEMORIZE} {options}")
    assert read_metrics(result)["accuracy"] == approx(0.5, abs=0.12)
    assert "patient_id repeats and nearly determines label" in join_notes(result)
    assert read_metrics(db.execute(f"classify t by label per row {MEMORIZE} {options}"))["accuracy"] > 0.9


def test_a_key_is_inferred_for_regression(db):
    db.register("t", make_visits())
    assert read_metrics(db.execute("mine prediction from t analyze cost + pulse with unpruned"))["r2"] < 0.1


def test_an_identifier_that_is_independent_of_the_target_is_not_a_key(db):
    db.register("t", make_visits())
    assert "split per" not in join_notes(db.execute("classify t by pulse > 0 using bayes"))


@pytest.mark.parametrize("key", ["patient", "patient // 20, patient % 20"])
def test_per_keeps_each_entity_on_one_side(db, capture_folds, key):
    db.register("t", make_visits("patient"))
    folds = capture_folds(f"classify t by label in relevance to patient per {key} using bayes with folds 3")
    for training, test in folds:
        assert (len(training), len(test)) == (2000, 1000)
        assert collect_values(training, "patient").isdisjoint(collect_values(test, "patient"))
    assert len(set.union(*(collect_values(test, "patient") for _, test in folds))) == 300


def test_rows_with_a_null_key_are_not_one_entity(db, capture_folds):
    db.register("t", make_visits("patient"))
    source = "(select * replace (case when patient < 100 then patient end as patient) from t)"
    ((_, test),) = capture_folds(f"classify {source} by label in relevance to patient per patient using bayes")
    assert sum(record["patient"] is None for record in test) == approx(600, abs=50)


def test_key_and_time_columns_are_not_features(db):
    db.register("t", make_visits("patient"))
    result = db.execute("classify t by label per patient over day using bayes")
    assert collect_values(to_records(result), "attribute") == {"label", "height", "weight", "cost", "pulse"}


@pytest.mark.parametrize("columns", ["height, weight", "height::int, weight::int"])
def test_duplicate_rows_stay_on_one_side(db, columns):
    db.register("t", make_visits())
    result = db.execute(f"classify (select {columns}, label from t) by label {MEMORIZE}")
    assert read_metrics(result)["accuracy"] == approx(0.5, abs=0.12)
    assert "keeps equal rows together" in join_notes(result)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ("range % 2 as x, (x = 1) <> (range % 10 < 2) as y", 0.8),
        ("range % 50 as x, hash(x) % 2 as y", 1),
        ("range % 5 as x, x * 2 as z, x % 2 as y", 1),
        ("range % 200 as x, x * 2 as z, (hash(x) % 2 = 1) <> (range // 200 % 10 = 0) as y", 0.9),
    ],
)
def test_rows_that_repeat_in_a_small_domain_are_split_independently(db, columns, expected):
    result = db.execute(f"classify (select {columns} from range(4000)) by y {MEMORIZE}")
    assert read_metrics(result)["accuracy"] == approx(expected, abs=0.03)
    assert read_metrics(result)["rows"] == 1200


def test_the_split_is_independent_of_attributes_method_row_order_and_threads(db, capture_folds):
    table = make_noisy_table(400, 1)
    db.register("t", table)

    def capture_test_values(statement, connection=db):
        return [collect_values(test, "amount") for _, test in capture_folds(statement, connection)]

    expected = capture_test_values("classify t by label")
    assert capture_test_values("classify t by label in relevance to amount using bayes") == expected
    assert capture_test_values("classify (select amount, * exclude amount from t order by x) by label") == expected
    assert capture_test_values("prepare t as clean fill x with mean; classify clean by label") == expected
    with dmql.connect(threads=1) as other:
        other.register("t", table)
        assert capture_test_values("classify t by label", other) == expected
    assert len(capture_test_values("classify t by label with seed 1")[0] & expected[0]) == approx(0.3 * 120, abs=15)


def test_a_unique_identifier_makes_the_split_independent_of_source_columns(db, capture_folds):
    db.register("t", make_noisy_table(400, 1).append_column("row_id", pa.array(range(400))))
    statements = [f"classify (select * exclude {column} from t) by label using bayes" for column in ("x", "kind")]
    first, second = (collect_values(capture_folds(statement)[0][1], "amount") for statement in statements)
    assert first == second


def test_a_connected_table_has_the_split_of_its_local_copy(db, tmp_path):
    frame = make_visits().to_pandas()
    with closing(sqlite3.connect(tmp_path / "clinic.sqlite")) as connection:
        frame.to_sql("visits", connection, index=False)
    db.register("t", frame)
    db.execute("connect :path as clinic", {"path": tmp_path / "clinic.sqlite"})
    for clauses in ("", "per row", "per patient_id over day"):
        local, remote = (
            db.execute(f"classify {name} by label {clauses} using bayes") for name in ("t", "clinic.visits")
        )
        assert read_metrics(remote) == approx(read_metrics(local))


def test_over_tests_on_the_latest_rows(db):
    times = np.random.default_rng(0).permutation(200)
    x, y = times % 7 * 1.0, times % 7 * 2 + times / 10
    register_columns(db, "t", time=[*times.tolist(), None], x=[*x, 1], y=[*y, 1e6])
    result, is_test = db.execute("mine prediction from t analyze y over time using linear"), times >= 140
    errors = np.polyval(np.polyfit(x[~is_test], y[~is_test], 1), x[is_test]) - y[is_test]
    assert read_metrics(result)["mae"] == approx(np.abs(errors).mean())
    assert "on the latest 60 rows by time" in join_notes(result)
    assert "excludes 1 row with no time" in join_notes(result)


@pytest.mark.parametrize("time", ["day", "patient_id + day * 5"])
@pytest.mark.parametrize(("options", "fold_count"), [("", 1), ("with folds 3", 3)])
def test_per_and_over_both_hold_in_every_fold(db, capture_folds, time, options, fold_count):
    db.register("t", make_visits())
    clauses = f"in relevance to patient_id, time per patient_id over time using bayes {options}"
    folds = capture_folds(f"classify (select *, {time} as time from t) by label {clauses}")
    assert len(folds) == fold_count
    for training, test in folds:
        assert max(collect_values(training, "time")) < min(collect_values(test, "time"))
        assert collect_values(training, "patient_id").isdisjoint(collect_values(test, "patient_id"))


def test_per_and_over_apply_to_a_prepared_view(db):
    db.register("t", make_visits("patient"))
    db.execute("prepare t as clean normalize day normalize height")
    raw, prepared = (
        db.execute(f"classify {name} by label per patient over day using bayes") for name in ("t", "clean")
    )
    assert read_metrics(prepared) == approx(read_metrics(raw))


@pytest.mark.parametrize(
    ("rows", "tested_count"),
    [("(1, 1, 'a')", None), ("(1, 1, 'a'), (1, 1, 'a')", 2), ("(1, 1, 'a'), (1, 1, 'a'), (2, 2, 'b')", 3)],
)
def test_tiny_tables_are_validated_if_possible(db, rows, tested_count):
    assert read_metrics(db.execute(f"classify (values {rows}) t(x, z, y) by y")).get("rows") == tested_count


@pytest.mark.parametrize(
    ("clauses", "expected"),
    [
        ("per day > 100", "at least 2 key values"),
        ("per day with folds 11", "has 10 values of day"),
        ("per day with holdout 5%", "none of the 10 values of day"),
        ("per day with holdout 0", "`holdout 0` has none"),
        ("per label", "is the target"),
        ("over day::text", "needs a date or a number"),
        ("over day * 0", "at least 2 distinct values"),
    ],
)
def test_an_impossible_split_is_an_error(db, clauses, expected):
    db.register("t", make_visits())
    assert expected in capture_error(db, f"classify t by label using bayes {clauses}").message


@pytest.mark.slow
def test_an_irrelevant_attribute_does_not_change_the_telco_estimate(db, real_data):
    db.execute("load :path as t", {"path": real_data / "telco_churn.csv"})
    sources = ("t", "t in relevance to * except (gender)", "(select * exclude gender from t)")
    areas = [read_metrics(db.execute(f"classify {source} by Churn using bayes"))["auc"] for source in sources]
    assert np.ptp(areas) < 0.001


@pytest.mark.slow
@pytest.mark.parametrize(("name", "expected"), [("vote", 0.95), ("breast-cancer", 0.72)])
def test_low_cardinality_data_keeps_its_accuracy(db, real_data, name, expected):
    db.execute("load :path as t", {"path": real_data / f"{name}.arff"})
    assert read_metrics(db.execute("classify t by class with folds 10"))["accuracy"] == approx(expected, abs=0.04)
