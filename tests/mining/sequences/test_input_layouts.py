"""Input layouts and time types of `mine sequences`."""

from datetime import timedelta

import pandas as pd
import pyarrow as pa
import pytest

import dmql
from tests.mining.sequences.support import to_pattern_counts
from tests.support import capture_error, join_notes, to_rows


def create_events(db, times, columns="who, moment, what"):
    """Create one sequence of a, b and c at `times`."""
    values = ", ".join(f"(1, {time}, '{item}')" for time, item in zip(times, "abc", strict=False))
    db.execute(f"create or replace table t as select * from (values {values}) as t({columns})")


def mine_pairs_within(db, span, parameters=None):
    statement = f"mine sequences from t of what per who over moment with count 1 max_span {span}"
    return {text for text in to_pattern_counts(db.execute(statement, parameters)) if len(text) == 2}


@pytest.mark.parametrize(
    ("times", "span"),
    [
        (["10", "12", "15"], "2"),
        (["10", "12", "15"], "2.9"),
        (["0.7::double", "0.8::double", "0.95::double"], "0.1"),
        (["0.7", "0.8", "0.95"], "0.1"),
        (["-9223372036854775807", "-9223372036854775806", "9223372036854775807"], "100"),
        (["date '2024-02-28'", "date '2024-03-01'", "date '2024-03-04'"], "2"),
        (["date '2024-02-28'", "date '2024-03-06'", "date '2024-03-14'"], "'1 week'"),
        (["timestamp '2024-02-28'", "timestamp '2024-03-01'", "timestamp '2024-03-04'"], "2"),
        (["timestamp '2024-01-01 10:00'", "timestamp '2024-01-01 10:30'", "timestamp '2024-01-02'"], "'30 minutes'"),
        (["timestamptz '2024-01-01 10:00+02'", "timestamptz '2024-01-01 09:00+00'", "now()"], "'1 hour'"),
        (["timestamp '2024-01-01 10:00'", "timestamp '2024-01-01 10:30'", "null"], "'1 hour'"),
        (["timestamp '2024-01-02 10:00'", "timestamp '2024-01-02 10:30'", "timestamp '2024-01-01'"], "'1 hour'"),
        (["time '10:00'", "time '10:00:05'", "time '10:00:11'"], "'5 seconds'"),
    ],
)
def test_max_span_is_inclusive_and_in_the_units_of_the_times(db, times, span):
    create_events(db, times)
    assert mine_pairs_within(db, span) == {"ab"}


def test_a_time_of_day_needs_a_unit(db):
    frame = pd.DataFrame(
        {"who": 1, "moment": pd.to_datetime(["2024-01-01 10:00", "2024-01-01 10:20"]), "what": [*"ab"]}
    )
    db.register("t", frame)
    error = capture_error(db, "mine sequences from t per who with max_span 30")
    assert "max_span '30 seconds'" in error.hint
    assert error.span.text == "max_span"
    assert mine_pairs_within(db, ":span", {"span": timedelta(minutes=20)}) == {"ab"}
    assert "weeks" in capture_error(db, "mine sequences from t per who with max_span '1 month'").message


def test_text_orders_a_sequence_only_if_it_starts_with_the_year(db):
    create_events(db, ["'2024-09-30'", "'2024-10-01 08:00'"])
    assert "ab" in to_pattern_counts(db.execute("mine sequences from t of what per who over moment"))
    create_events(db, ["'9'", "'10'"])
    assert "alphabetically" in capture_error(db, "mine sequences from t of what per who over moment").message
    assert "ab" in to_pattern_counts(db.execute("mine sequences from t of what per who over moment::integer"))


@pytest.mark.parametrize(
    "columns", ["CustomerID, visit_time, Product", "session, step, page", "who, t, event_type", "sid, eid, item"]
)
def test_the_layout_is_inferred_from_names(db, columns):
    create_events(db, [1, 2], columns)
    key, time, item = columns.split(", ")
    assert db.execute("mine sequences from t").notes[0] == f"sequences inferred as `of {item} per {key} over {time}`"


def test_the_demo_sales_are_sequences_of_customers(demo):
    result = demo.execute("mine sequences from sales")
    assert result.notes[0] == "sequences inferred as `of item per customer_id over date`"
    assert len(result) == 100


def test_each_suggested_statement_runs(db):
    db.execute("create table t as select 1 as user_id, current_date as ordered, current_date as shipped, 'a' as item")
    suggestions = capture_error(db, "mine sequences from t per user_id top 3").hint.splitlines()[1:]
    assert [len(db.execute(text)) for text in suggestions] == [1, 1]
    db.execute("create table u as select 1 as a, 2 as b, 3 as c")
    assert "of ITEM per SEQUENCE over TIME" in capture_error(db, "mine sequences from u").hint


def test_missing_keys_times_and_items(db):
    db.execute("""
        create table t as select * from (values
          (1, 1, 'a'), (1, 2, null), (1, 3, 'b'), (1, null, 'c'), (null, 1, 'a'), (2, null, 'a'), (3, null, null)
        ) as t(session, step, page)
    """)
    result = db.execute("mine sequences from t with count 1")
    assert [row[:3] for row in to_rows(result)] == [([["a"]], 1, 0.5), ([["b"]], 1, 0.5), ([["a"], ["b"]], 1, 0.5)]
    assert "dropped 1 row with no session" in join_notes(result)
    assert "dropped 2 rows with no step" in join_notes(result)
    assert "ab" not in to_pattern_counts(db.execute("mine sequences from t with max_gap 1"))


def test_a_list_is_a_sequence_and_a_list_of_lists_has_events(db):
    db.register("flat", pa.table({"path": [["b", "a", "b"], ["b", None, "a"], [], None]}))
    assert to_rows(db.execute("mine sequences from flat with count 2"))[-1] == ([["b"], ["a"]], 2, 0.5, 1)
    assert to_pattern_counts(db.execute("mine sequences from flat per row with max_span 1"))["ba"] == 1
    db.register("nested", pa.table({"visits": [[["b", "a"], None, ["c"]], None, [["a", "b", "d"], ["c"]]]}))
    assert to_pattern_counts(db.execute("mine sequences from nested with count 2 maximal")) == {"(ab)c": 2}


def test_a_list_at_each_time(db):
    db.register("t", pa.table({"user": [1, 1, 2, 2], "day": [2, 1, 5, 9], "cart": [["c"], [*"ab"], [*"ba"], [*"cd"]]}))
    assert to_pattern_counts(db.execute("mine sequences from t with count 2 maximal")) == {"(ab)c": 2}


def test_attributes_as_the_items_of_an_event(db):
    db.register("t", pa.table({"patient": [1, 1], "day": [1, 2], "sign": ["fever", None], "drug": ["x", "y"]}))
    for clauses in ("in relevance to sign, drug", "in relevance to * except (patient) of sign per patient over day"):
        ((pattern, *_),) = to_rows(db.execute(f"mine sequences from t {clauses} with count 1 maximal"))
        assert [len(event) for event in pattern] == [2, 1]
        assert pattern[1] == ["drug=y"]


def test_label_and_generalize(db):
    db.register("t", pa.table({"user": [1, 1, 2, 2], "day": [1, 2, 1, 2], "sku": [7, 9, 8, 9], "name": [*"acbc"]}))
    assert to_pattern_counts(db.execute("mine sequences from t of sku label name with count 1"))["ac"] == 1
    db.execute("define hierarchy kind for name as {'a', 'b'} < 'X', {'c'} < 'Y'")
    assert to_pattern_counts(db.execute("mine sequences from t of name generalize name with count 2")) == {
        "X": 2,
        "Y": 2,
        "XY": 2,
    }


def test_sampling_keeps_sequences_complete(db):
    db.execute("create table t as select n // 2 as user_id, n % 2 as step, n % 2 as item from range(2000) as t(n)")
    result = db.execute("mine sequences from t with sample 30% support 100%")
    assert len(result) == 3
    assert 200 < to_rows(result)[0][1] < 400


def test_an_empty_list_is_an_event_that_counts_towards_a_gap():
    table = pa.table({"id": [1, 1, 1], "step": [1, 2, 3], "event": [["a"], [], ["b"]]})
    statement = "mine sequences from t of event per id over step with count 1 max_gap :gap"
    assert [len(dmql.query(statement, {"gap": gap}, t=table)) for gap in (1, 2)] == [2, 3]
