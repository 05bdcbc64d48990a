"""Checks `such that`, `order by` and `top` in `predict` against the same operations in pandas."""

import pytest

import dmql


@pytest.fixture(scope="module")
def connection():
    with dmql.connect() as connection:
        connection.execute("use database demo; classify loans as risk by outcome using c45")
        yield connection


def predict_rows(connection, clauses=""):
    return connection.execute(f"predict risk from loans for 'default' {clauses}").to_pandas()


def test_such_that_applies_before_top(connection):
    scored = predict_rows(connection)
    expected = scored[scored.probability < 0.5].head(3)
    assert len(expected) == 3 and scored.probability.iloc[0] >= 0.5
    assert predict_rows(connection, "such that probability < 0.5 top 3").equals(expected.reset_index(drop=True))


def test_top_by_selects_rows_and_order_by_sorts_them(connection):
    expected = sorted(predict_rows(connection).income.nlargest(4))
    assert predict_rows(connection, "top 4 by income order by income").income.tolist() == expected


def test_regression_is_another_name_for_prediction(connection):
    results = [connection.execute(f"mine {kind} from loans analyze income") for kind in ("regression", "prediction")]
    assert results[0].to_pandas().equals(results[1].to_pandas())
