"""Features in combination: results as sources, models on rows from elsewhere, and SQL habits in mining statements."""

from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pytest import approx

import dmql
from tests.support import capture_error, join_notes, to_records, to_rows


def test_a_result_may_be_named_by_a_word_that_sql_reserves(demo):
    demo.execute("classify loans as risk by outcome with holdout 0; evaluate risk from loans as check")
    assert to_rows(demo.execute("select sum(count) from check.confusion")) == [(2000,)]
    assert to_rows(demo.execute("select check.value from check, check.confusion limit 1")) == to_rows(
        demo.execute('select value from "check" limit 1')
    )
    assert to_rows(demo.execute("summarize check.confusion in relevance to count"))[0][:2] == ("count", 4)
    demo.execute("create table t (n integer check (n > 0))")
    assert capture_error(demo, "select * from check where").line == 1


def test_the_sandbox_sees_such_a_statement_as_it_will_run():
    with dmql.connect("demo", sandbox=True) as db:
        db.execute("summarize loans as check")
        assert "sandbox" in capture_error(db, "delete from check").message
        assert len(db.execute("from check")) == 10


@pytest.mark.parametrize(
    ("trained", "scored_value"), [("'TRUE'", "true"), ("'False'", "false"), ("'1.50'", "1.5"), ("'2'", "2.0::double")]
)
def test_a_category_is_known_whatever_type_the_new_rows_give_it(db, trained, scored_value):
    db.execute(f"create table t as select if(range < 4, {trained}, 'unknown') as x, x as y from range(10)")
    db.execute("classify t as m by y with holdout 0; cluster t as c into 2 in relevance to x")
    new = f"(select {scored_value} as x, {scored_value} as y)"
    scored = db.execute(f"predict m from {new}")
    assert to_records(scored)[0]["prediction"] == trained.strip("'")
    assert "unseen" not in join_notes(scored)
    assert dict(to_rows(db.execute(f"evaluate m from {new}")))["accuracy"] == 1
    assert to_records(db.execute(f"predict c from {new}"))[0]["cluster"] == 2


def test_the_weather_file_scores_a_typed_day(db, real_data):
    db.execute("load :file as weather", {"file": str(real_data / "weather.nominal.arff")})
    db.execute("classify weather as m by play using bayes with smoothing 0")
    day = "select 'sunny' as outlook, 'cool' as temperature, 'high' as humidity, true as windy"
    assert to_records(db.execute(f"predict m from ({day})"))[0]["probability"] == approx(0.795417)


@pytest.mark.parametrize("model", ["classify loans as m by outcome with holdout 0", "cluster applicants as m into 2"])
def test_scored_rows_keep_their_order_or_get_a_fixed_one(demo, model):
    def predict_identifiers(source):
        return [row[0] for row in to_rows(demo.execute(f"predict m from {source}"))]

    demo.execute(f"{model}; create view backwards as from applicants order by applicant_id desc")
    frame = demo.execute("from backwards").to_pandas()
    demo.register("frame", frame.assign(purpose=pd.Categorical(frame.purpose)))
    assert predict_identifiers("backwards") == predict_identifiers("frame") == list(range(200, 0, -1))
    assert predict_identifiers("(from applicants order by applicant_id desc limit 3)") == [200, 199, 198]
    assert predict_identifiers("(select distinct * from frame)") == list(range(1, 201))


def test_scores_never_replace_their_own_model(demo):
    demo.execute("classify loans as risk by outcome with holdout 0")
    for verb in ("predict", "evaluate"):
        assert "replace the model" in capture_error(demo, f"{verb} risk from loans as RISK").message
    assert len(demo.execute("predict risk from applicants")) == 200
    assert "such that" in capture_error(demo, "predict risk from applicants where probability > 0.9").hint


def test_limit_does_not_silently_truncate_the_input(demo):
    assert "`top N`" in capture_error(demo, "summarize loans limit 5").hint
    assert to_records(demo.execute("summarize (from loans limit 5) in relevance to age"))[0]["count"] == 5


def test_a_column_of_infinities_comes_back_from_json(db, tmp_path):
    file = {"file": str(tmp_path / "rules.json")}
    db.execute("select 'inf'::double as conviction, 'Infinity' as name union all select '-inf'::double, 'Zero'")
    back = db.execute("export to :file; load :file as back; from back", file)
    assert to_rows(back) == [(float("inf"), "Infinity"), (float("-inf"), "Zero")]


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("summarize loans in relevance to sum(age)", "measures go after `analyze`"),
        ("summarize loans order by sum(mean)", "the result's own columns"),
        ("mine trends from sales analyze sum(item) over date", "`sum` does not accept VARCHAR"),
        ("summarize loans in relevance to age / sum(age) over () by purpose", "compute it in the source"),
        ("mine rules from sales", "`associations`"),
        ("select * from risk.metrics", "there is no table `risk.metrics`"),
        ("create view v as select :n", "does not accept parameters"),
        ("define cube shop [item]: count(*) from sales; select * from shop", "`compute cube shop`"),
    ],
)
def test_errors_use_the_terms_of_the_statement(demo, statement, expected):
    assert expected in str(capture_error(demo, statement, {"n": 1}))


def test_a_window_in_a_summary_covers_all_rows(demo):
    (row,) = demo.execute("summarize loans in relevance to age / sum(age) over () as share").to_arrow().to_pylist()
    assert row["mean"] == pytest.approx(1 / row["count"])


def test_windows_and_subqueries_are_attributes(demo):
    attributes = "age / sum(age) over () as share, age - (select min(age) from loans) as above"
    assert len(demo.execute(f"cluster loans into 2 in relevance to {attributes}")) == 2


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pd.cut([1, 5, 99, 5], [0, 2, 9]), ["(0, 2]", "(2, 9]", None, "(2, 9]"]),
        (pd.arrays.IntervalArray.from_breaks([0, 1, 2]), ["(0, 1]", "(1, 2]"]),
        (pd.PeriodIndex(["2020-03", None], freq="M"), [datetime(2020, 3, 1), None]),
        (pd.Categorical(pd.PeriodIndex(["2020Q2"], freq="Q")), [datetime(2020, 4, 1)]),
        (pd.arrays.SparseArray([True, False]), [True, False]),
        (np.array([0.5, 2], "float16"), [0.5, 2]),
        ([None, frozenset("ba"), {"c"}], [None, ["a", "b"], ["c"]]),
    ],
)
def test_columns_that_only_pandas_has(db, values, expected):
    frame = pd.DataFrame({"x": values})
    before = frame.copy()
    db.register("frame", frame)
    assert [value for (value,) in to_rows(db.execute("from frame"))] == expected
    pd.testing.assert_frame_equal(frame, before)


def test_a_dictionary_of_nested_values(db):
    values = pa.DictionaryArray.from_arrays([0, 1, 1, None, 0], pa.array([{"a": 1}, {"a": 2}]))
    db.register("frame", pa.table({"x": values}))
    assert to_rows(db.execute("select x.a from frame")) == [(1,), (2,), (2,), (None,), (1,)]


def test_durations_are_items_in_their_order(db):
    db.register("calls", pd.DataFrame({"basket": [1, 1, 1], "item": pd.to_timedelta([30, 2, 100], unit="h")}))
    db.execute("mine itemsets as found from calls with count 1 maximal")
    assert to_rows(db.execute("select epoch(unnest(items)) / 3600 from found")) == [(2,), (30,), (100,)]


def test_levels_of_column_names_are_joined(db):
    db.register("totals", pd.DataFrame({"city": ["a", "a"], "n": [1, 3]}).groupby("city").agg({"n": ["min", "max"]}))
    assert to_records(db.execute("from totals")) == [{"city": "a", "n_min": 1, "n_max": 3}]


def test_arguments_of_the_wrong_type_are_our_errors(db, tmp_path):
    for call in (
        lambda: db.execute(tmp_path),
        lambda: db.execute("select :a", {1: 2}),
        lambda: db.register(pd.DataFrame({"a": [1]}), "frame"),
        lambda: dmql.connect(threads="2"),
    ):
        with pytest.raises(dmql.Error):
            call()


def test_a_list_named_like_a_basket_holds_the_items(demo):
    demo.execute("mine associations as rules from sales with support 5%")
    assert to_rows(demo.execute("predict rules from (select ['pasta'] as cart)"))[0][:2] == (1, "tomato sauce")


@pytest.mark.parametrize("source", ["c.members", "copied"])
def test_rows_that_are_prepared_already_are_not_prepared_again(demo, source):
    demo.execute("prepare customers as scaled normalize spend; create table copied as from scaled")
    sizes = demo.execute("cluster scaled as c into 3").to_arrow()["size"].to_pylist()
    assert "a second time" in capture_error(demo, f"predict c from {source}").message
    scored = demo.execute("predict c from customers").to_pandas()
    assert scored["cluster"].value_counts().sort_index().tolist() == sizes
