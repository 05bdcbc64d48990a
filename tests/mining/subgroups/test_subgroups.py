import random
from fractions import Fraction
from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dmql
from tests.oracles.subgroups import mine_subgroups
from tests.support import capture_error, join_notes, to_records, to_rows


def check_descriptions(db, table, target, clauses=""):
    """Check that every description is a SQL predicate that selects exactly the subgroup's rows."""
    actual = to_records(db.execute(f"mine subgroups from {table} analyze {target} {clauses}"))
    assert actual
    for row in actual:
        query = f"select count(*), avg(({target})::double) from {table} where {row['description']}"
        assert to_rows(db.execute(query)) == [(row["count"], pytest.approx(row.get("share", row.get("mean"))))]
        if "mean" in row:
            assert row["total"] == pytest.approx(row["count"] * row["mean"])
    return actual


@pytest.fixture(scope="module")
def connection():
    with dmql.connect() as db:
        yield db


@settings(max_examples=40)
@given(
    st.integers(0, 10**6),
    st.sampled_from([5, 60, 200]),
    st.booleans(),
    st.booleans(),
    st.fixed_dictionaries(
        {"max_length": st.integers(1, 3), "count": st.sampled_from([1, 12]), "top": st.sampled_from([1, 4, 50])}
    ),
    st.sampled_from([0, 30, 50, 100]),
)
def test_subgroups_match_the_oracle(connection, seed, row_count, is_proportion, lower, limits, overlap):
    rng = random.Random(seed)
    choices = {"a": ["p", "q", "r", None], "n": [1, 2, 3, 5, 8], "b": ["u", "v"]}
    table = [{name: rng.choice(values) for name, values in choices.items()} for _ in range(row_count)]
    planted = [(row["b"] == "u" and 2 <= row["n"] <= 3) or (row["a"] is None and row["n"] > 2) for row in table]
    targets = [int(hit != (rng.random() < 0.05)) if is_proportion else 9 * hit + rng.randint(0, 4) for hit in planted]
    frame = pa.Table.from_pylist([row | {"y": y} for row, y in zip(table, targets, strict=True)])
    statement = (
        f"mine subgroups from t analyze y {'= 1' if is_proportion else ''} top :top "
        f"with max_length :max_length count :count overlap {overlap}% lower {lower}"
    )
    connection.register("t", frame)
    actual = to_records(connection.execute(statement, limits))

    sign = -1 if lower else 1
    expected = mine_subgroups(table, [sign * y for y in targets], overlap=Fraction(overlap, 100), **limits)
    assert [(row["description"], row["count"]) for row in actual] == [row[:2] for row in expected]
    assert [sign * row["share" if is_proportion else "mean"] for row in actual] == pytest.approx(
        [row[2] for row in expected]
    )
    assert [row["quality"] for row in actual] == pytest.approx([row[3] for row in expected])


def test_telco_churn(db, real_data):
    db.execute(f"load '{real_data / 'telco_churn.csv'}' as telco")
    actual = check_descriptions(db, "telco", "Churn = 'Yes'")
    assert [round(row["baseline"], 6) for row in actual] == [0.265370] * 10
    assert all(row["lift"] > 1.5 and "Churn" not in row["description"] for row in actual)
    assert sum("Contract" in row["description"] for row in actual) <= 5
    groups = [set(to_rows(db.execute(f"select customerID from telco where {row['description']}"))) for row in actual]
    assert max(len(a & b) / len(a | b) for a, b in combinations(groups, 2)) <= 0.5


def test_a_planted_range_is_found_at_round_numbers(db):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(0, 100, (5_000, 3)), columns=["x", "y", "noise"])
    frame["hit"] = frame["x"].between(30, 60) & (frame["y"] < 45)
    frame.loc[::50, "noise"] = np.nan
    db.register("t", frame)
    top_row = check_descriptions(db, "t", "hit")[0]
    assert (top_row["description"], top_row["share"]) == ("x >= 30 and x < 60 and y < 45", 1)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("case when n < 800 then 0 else n end", "x > 0"),
        ("date '2020-01-01' + n::integer", "x >= '2022-03-01'"),
        ("timestamp '2020-01-01' + to_seconds(n)", "x >= '2020-01-01 00:13:19'"),
        ("n * 1e-20", "x >= 8e-18"),
        ("n * 1e30", "x >= 8e+32"),
        ("(n - 1000) / 100", "x >= -2"),
        ("(n / 100)::decimal(9, 2)", "x >= 8"),
        ("(n // 100 / 10)::float", "x >= 0.8"),
        ("n >= 800", "x = true"),
        ("case when n >= 800 then 'it''s' else 'no' end", "x = 'it''s'"),
        ("case when n < 800 then n end", "x is null"),
    ],
)
def test_conditions_on_every_type(db, value, expected):
    db.execute(f"create table t as select {value} as x, n >= 800 as hit from range(1000) as t(n)")
    assert check_descriptions(db, "t", "hit", "in relevance to x")[0]["description"] == expected


def test_a_wider_range_that_adds_only_baseline_rows_is_skipped(db):
    db.execute("create table t as select n % 100 as x, n % 100 < 10 as hit from range(1000) as t(n)")
    assert [row["description"] for row in check_descriptions(db, "t", "hit")] == ["x < 10"]


def test_a_text_target_with_two_values_means_the_rarer(demo):
    implied = demo.execute("mine subgroups from loans analyze outcome")
    assert to_rows(implied) == to_rows(demo.execute("mine subgroups from loans analyze outcome = 'default'"))
    assert "outcome = 'default', the rarer" in join_notes(implied)
    assert "analyze item = 'bread'" in capture_error(demo, "mine subgroups from sales analyze item").hint
    assert "one target" in capture_error(demo, "mine subgroups from sales").message


def test_a_target_with_no_positive_row_lists_the_values(demo):
    result = demo.execute("mine subgroups from loans analyze outcome = 'Default'")
    assert (len(result), result.columns[:6]) == (0, "description count share baseline lift quality".split())
    assert "'default'" in join_notes(result)


def test_such_that_and_top_by_apply_before_the_redundancy_filter(demo):
    statement = "mine subgroups from loans analyze outcome = 'default'"
    all_subgroups = to_records(demo.execute(f"{statement} with overlap 100% top 1000000"))
    assert to_records(demo.execute(f"{statement} such that count < 100"))[0] == next(
        row for row in all_subgroups if row["count"] < 100
    )
    assert to_records(demo.execute(f"{statement} top 3 by lift"))[0] == max(all_subgroups, key=lambda row: row["lift"])


def test_a_generalized_attribute_is_described_by_its_concepts(demo):
    top_row = to_records(demo.execute("mine subgroups from sales analyze price in relevance to item generalize item"))[
        0
    ]
    assert top_row["description"].startswith("item in '")
    summary = to_records(demo.execute(f"summarize sales analyze price where {top_row['description']}"))[0]
    assert (summary["count"], summary["mean"]) == (top_row["count"], pytest.approx(top_row["mean"]))


def test_null_targets_and_high_cardinality(db):
    db.execute("create table t as select 'v' || least(n % 400, 300) as x, n % 400 >= 300 as hit from range(4000) t(n)")
    db.execute("insert into t values ('v1', null)")
    result = db.execute("mine subgroups from t analyze hit")
    assert [row[:3] for row in to_rows(result)] == [("x = 'v300'", 1000, 1)]
    assert "dropped 1 row with no target" in join_notes(result)
    assert "250 most frequent of 301" in join_notes(result)


@pytest.mark.parametrize("clauses", ["analyze x > 3", "analyze label", "analyze x generalize n"])
def test_explain_does_not_scan_the_source(db, clauses):
    source = "(select n, n % 7 as x, 'v' || n % 2 as label from range(10000000000) t(n))"
    assert "SearchSubgroups" in repr(db.execute(f"explain mine subgroups from {source} {clauses}"))


@pytest.mark.parametrize("row_count", [37, 200, 1001])
def test_arrays_and_sql_give_the_same_bins(db, monkeypatch, row_count):
    rng = np.random.default_rng(row_count)
    columns = {
        "long_digits": rng.normal(size=row_count),
        "extreme": rng.normal(size=row_count) * 1e200,
        "sparse": np.where(
            rng.random(row_count) < 0.3, rng.choice([np.nan, np.inf, -0.0], row_count), rng.random(row_count)
        ),
        "whole": pa.array(rng.integers(-500, 500, row_count), mask=rng.random(row_count) < 0.1),
    }
    db.register("t", pa.table({**columns, "y": rng.normal(size=row_count)}))

    def mine_conditions(direction):
        rows = to_rows(
            db.execute(f"mine subgroups from t analyze y top 999 with max_length 1 overlap 100% {direction}")
        )
        return sorted(row[:2] for row in rows)

    actual = mine_conditions("") + mine_conditions("lower")
    monkeypatch.setattr("dmql.mining.subgroups.population.can_bin_in_arrays", lambda profile: False)
    assert len(actual) > 100
    assert actual == mine_conditions("") + mine_conditions("lower")
