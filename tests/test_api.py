import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import dmql
from dmql.errors import Script
from dmql.mining.registry import KINDS, find_task
from tests.support import capture_error, to_rows

BASKETS = {"basket": [1, 1, 2, 2, 3], "item": ["a", "b", "a", "b", "a"]}
ITEMSETS = [(["a"], 3), (["a", "b"], 2), (["b"], 2)]
ENDLESS_SQL = "select sum(hash(range)) from range(10000000000000)"


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(BASKETS),
        pd.DataFrame(BASKETS).astype({"item": "category", "basket": "Int64"}),
        pd.DataFrame(BASKETS).astype({"item": object}).set_index("basket"),
        pl.DataFrame(BASKETS),
        pl.DataFrame(BASKETS).cast({"item": pl.Categorical}),
        pa.table(BASKETS),
        pa.record_batch(BASKETS),
    ],
    ids=["pandas", "category", "index", "polars", "polars category", "arrow", "batch"],
)
def test_every_data_frame_type_gives_the_same_result(frame):
    result = dmql.query("mine itemsets from sales with count 2", sales=frame)
    assert sorted(row[:2] for row in to_rows(result)) == ITEMSETS


def test_register_takes_a_snapshot(db):
    frame = pd.DataFrame({"x": [1, 2]})
    db.register("t", frame)
    frame.loc[0, "x"] = 100
    assert to_rows(db.execute("select sum(x) from t")) == [(3,)]


@pytest.mark.parametrize("frame", [[1, 2], pd.DataFrame({"x": [1, "a"]}), pd.DataFrame()])
def test_register_rejects_non_tabular_values(db, frame):
    with pytest.raises(dmql.Error):
        db.register("t", frame)


def test_to_pandas_preserves_types_of_nullable_columns(db):
    frame = db.execute(
        "select * from (values (9007199254740993, true, 0.1, date '2020-01-02', ['a']), (null, null, null, null, null))"
    ).to_pandas()
    assert frame.iloc[0].tolist() == [9007199254740993, True, 0.1, pd.Timestamp(2020, 1, 2), ["a"]]
    assert frame.iloc[1].isna().all()


def test_mutating_a_data_frame_does_not_change_the_result(db):
    result = db.execute("select 1 as x")
    frame = result.to_pandas()
    frame.loc[0, "x"] = 5
    assert to_rows(result) == [(1,)]


@pytest.mark.parametrize("value", ["it's; drop table sales --", 7, 0.5, Decimal("1.10"), date(2020, 1, 2), None, [1]])
def test_a_parameter_is_a_value(db, value):
    assert to_rows(db.execute("select :v, ':v'", {"v": value})) == [(value, ":v")]


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        (np.int64(3), 3),
        (np.bool_(True), True),
        (np.datetime64("2024-01-31T08:30", "ns"), datetime(2024, 1, 31, 8, 30)),
        ([np.int32(1), np.int32(2)], [1, 2]),
        (pd.Series(["a", "b", "a"]).unique(), ["a", "b"]),
    ],
)
def test_a_parameter_may_come_from_a_frame(db, parameter, value):
    assert to_rows(db.execute("select :x", {"x": parameter})) == [(value,)]


def test_common_api_misuse_gets_a_hint(db):
    with pytest.raises(dmql.Error, match="register"):
        dmql.connect(pd.DataFrame({"a": [1, 2]}))
    with pytest.raises(dmql.Error, match="to_pandas"):
        list(db.execute("select 1"))


def test_parameters_bind_in_options_and_conditions(db):
    db.register("sales", pa.table(BASKETS))
    statement = "mine itemsets from sales where item <> :excluded with support :s such that count >= :n top :n"
    assert to_rows(db.execute(statement, {"excluded": "b", "s": 0.5, "n": 1})) == [(["a"], 3, 1.0)]


def test_a_missing_parameter_is_named(db):
    error = capture_error(db, "select 1,\n  :suport", {"support": 1})
    assert (error.line, error.column, error.hint) == (2, 3, "did you mean `:support`?")


def test_a_named_result_is_a_table_for_sql_and_for_mining(demo):
    mined = demo.execute("mine associations as r from sales with support 3% confidence 40%")
    assert to_rows(demo.execute("select * from r")) == to_rows(mined)
    itemsets = demo.execute("mine itemsets from (select antecedent as items from r) with count 1")
    assert {tuple(row[0]) for row in to_rows(mined)} <= {tuple(row[0]) for row in to_rows(itemsets)}


def test_a_result_replaces_a_result_and_never_data(demo):
    demo.execute("mine itemsets as r from sales with support 5%; mine itemsets as r from sales with support 5% top 1")
    assert len(demo.execute("from r")) == 1
    demo.execute("create table mine_too as select 1 as x")
    for name in ("sales", "mine_too"):
        assert "data table" in capture_error(demo, f"mine itemsets as {name} from sales with support 5%").message


def test_run_gives_a_result_for_each_statement(db, tmp_path):
    script = tmp_path / "two.dmql"
    script.write_bytes(b"\xef\xbb\xbfselect 1;\r\n-- a comment\r\nselect :x\r\n")
    assert [to_rows(result) for result in db.run(script, {"x": 2})] == [[(1,)], [(2,)]]


def test_connections_are_isolated(db):
    db.execute("create table secret as select 1")
    with dmql.connect() as other:
        assert "no table" in capture_error(other, "from secret").message


def test_threads_may_share_a_connection(db):
    db.register("sales", pa.table(BASKETS))

    def count_itemsets(min_count):
        return len(db.execute("mine itemsets from sales with count :n", {"n": min_count}))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_itemsets, [1, 3, 4] * 8)) == [3, 1, 0] * 8


def test_the_library_prints_nothing(demo, capfd):
    demo.execute("mine associations from sales with support 5%; characterize graduates")
    assert capfd.readouterr() == ("", "")


def test_a_closed_connection_raises():
    with dmql.connect() as connection:
        pass
    assert capture_error(connection, "select 1").message == "the connection is closed"


@pytest.mark.slow
def test_a_timeout_leaves_the_connection_working():
    with dmql.connect(timeout=1) as connection:
        assert "`timeout` (1 s)" in capture_error(connection, ENDLESS_SQL).message
        assert to_rows(connection.execute("select 1")) == [(1,)]


def test_ctrl_c_preserves_tables(db):
    db.execute("create table kept as select 1")
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        db.execute(f"create or replace table kept as {ENDLESS_SQL}")
        time.sleep(5)
    assert to_rows(db.execute("from kept")) == [(1,)]


def test_another_thread_can_cancel_a_statement(db):
    db.interrupt()  # With no running statement, this must not affect the next one.
    db.execute("create table t as select 1")
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(db.execute, f"create or replace table t as {ENDLESS_SQL}; drop table t")
        while not db.session.is_running and not future.done():
            time.sleep(0.01)
        db.interrupt()
        with pytest.raises(dmql.Error, match="was cancelled"):
            future.result(timeout=60)
    assert to_rows(db.execute("from t")) == [(1,)]


def test_a_session_runs_a_script_one_statement_at_a_time(db):
    results = db.session.run_script(Script("create table a (x int); create table b (y int)"))
    next(results)
    assert list(db.session.get_catalog_snapshot().tables) == [("a",)]
    next(results)
    assert [column.name for column in db.session.get_catalog_snapshot().get_columns("B")] == ["y"]


def test_a_session_completes_the_word_at_a_position(demo):
    assert demo.session.complete_text("select s.ite from sales s", 12) == [("item", 3, "varchar, in sales")]


def render_all_forms(result):
    """Return the text, the HTML and every chart of `result` and of its side tables."""
    presentation = result._presentation
    chart_types = (None, *presentation.charts.charts) if result.columns else ()
    # Charts are compared by `repr`, since they may contain NaN.
    charts = [repr(presentation.try_build_chart(chart_type)) for chart_type in chart_types]
    views = [repr(build(presentation.table)) for build in presentation.views.values()]
    side_tables = [render_all_forms(pickle.loads(pickle.dumps(result[name]))) for name in result._table.side_tables]
    return repr(result), result._repr_html_(), charts, views, side_tables


CUBE = "define cube shop [date, item]: revenue = sum(price) from sales"


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS, "cube", "plan"])
def test_a_result_survives_pickling(demo, kind):
    other_examples = {
        "cube": [CUBE, "compute cube shop", "compute cube shop display as crosstab", "pivot date"],
        "plan": ["explain characterize graduates"],
    }
    for statement in other_examples.get(kind) or [find_task(kind).example, *find_task(kind).extra_examples]:
        result = demo.execute(statement)
        restored = pickle.loads(pickle.dumps(result))
        assert render_all_forms(restored) == render_all_forms(result)
