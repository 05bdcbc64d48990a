import sqlite3
from collections import Counter
from contextlib import closing
from datetime import date, datetime

import msgspec
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dmql
from dmql.catalog.preparation import Bin, Fill
from tests.oracles import preparation as oracle
from tests.support import capture_error, join_notes, to_records, to_rows

numbers = st.one_of(
    st.lists(st.none() | element, min_size=1, max_size=14).filter(oracle.drop_nulls)
    for element in (st.integers(-9, 9), st.integers(-(10**6), 10**6).map(lambda n: n / 1000))
)


def prepare_values(values, steps, dtype=None):
    result = dmql.query(f"prepare t as v {steps}; from v", t=pa.table({"x": pa.array(values, dtype)}))
    return result.to_arrow()["x"].to_pylist()


@pytest.mark.slow
@settings(max_examples=20)
@given(numbers, st.integers(2, 6))
def test_every_step_matches_the_oracle(values, count):
    bins = oracle.assign_width_bins(values, count)
    expected = {f"fill $ with {method}": oracle.fill_nulls(values, method) for method in ("mean", "median", "mode")}
    expected |= {
        f"normalize $ using {method}": oracle.normalize_values(values, method) for method in ("minmax", "zscore")
    }
    expected[f"smooth $ into {count} using width"] = oracle.smooth_by_means(values, bins)
    steps = " ".join(step.replace("$", f"c{index}") for index, step in enumerate([*expected, f"bin $ into {count}"]))
    frame = pa.table({f"c{index}": values for index in range(len(expected) + 1)})
    *columns, labels = dmql.query(f"prepare t as v {steps}; from v", t=frame).to_arrow().to_pydict().values()
    for column, expected_column in zip(columns, expected.values(), strict=True):
        assert column == pytest.approx(expected_column, abs=1e-9)
    assert len(set(labels)) == len(set(bins)) == len(set(zip(labels, bins, strict=True)))
    for value, label in zip(oracle.drop_nulls(values), oracle.drop_nulls(labels), strict=True):
        edges = list(map(float, label.split("..")))
        assert edges[0] <= value <= edges[-1]


def test_the_textbook_prices():
    prices = [4, 8, 15, 21, 21, 24, 25, 28, 34]
    assert prepare_values(prices, "smooth x into 3") == [9] * 3 + [22] * 3 + [29] * 3
    assert prepare_values(prices, "bin x into 3") == ["4..14"] * 2 + ["14..24"] * 3 + ["24..34"] * 4


@pytest.mark.parametrize(
    ("values", "count", "bin_sizes"),
    [
        ([n / 7 for n in range(100)], 4, [25] * 4),
        ([0] * 80 + list(range(1, 21)), 4, [80, 20]),
        (list(range(20)) + [99] * 80, 4, [20, 80]),
        ([5] * 9, 3, [9]),
        ([1, 2], 10, [1, 1]),
        ([2**60 + n for n in range(6)], 3, [2] * 3),
        ([1e-300, 2e-300, 1e300, 1.5e300], 4, [1] * 4),
        ([0.1, 0.1 + 2e-17, 1.0], 3, [1] * 3),
    ],
)
def test_equal_frequency_keeps_equal_values_together(values, count, bin_sizes):
    assert list(Counter(prepare_values(values, f"bin x into {count} using frequency")).values()) == bin_sizes


def test_bins_sort_by_their_numbers(db):
    db.execute("prepare (from range(-10, 21)) as v bin range into 6")
    labels = ["-10..-5", "-5..0", "0..5", "5..10", "10..15", "15..20"]
    assert to_rows(db.execute("select distinct range from v order by 1")) == [(label,) for label in labels]
    assert len(db.execute("from v where range = '15..20'")) == 6


def test_steps_apply_in_the_order_written():
    values = [1, 1, 1, None, 7]
    assert prepare_values(values, "deduplicate fill x with mean") == [1, 4, 7]
    assert prepare_values(values, "fill x with mean deduplicate") == [1, 2.5, 7]
    assert prepare_values(values, "discard missing fill x with 0") == [1, 1, 1, 7]
    assert prepare_values(values, "normalize x smooth x into 50 " * 12) == [0, 0, 0, None, 1]
    assert prepare_values(values, "normalize x fill x with 9") == [0, 0, 0, 9, 1]
    assert prepare_values(values, "bin x into 2 fill x with 'none' deduplicate") == ["1..4", "none", "4..7"]


@pytest.mark.parametrize(
    ("values", "fill_value", "expected"),
    [
        ([1.0, float("inf"), 3.0, float("nan")], "mean", 2.0),
        ([2**60 + 1, None], "median", 2**60 + 1),
        ([1, None], "2.5", 2.5),
        (pa.array([2**64 - 1, None], pa.uint64()), "median", 2.0**64),
        (["b", "a", None], "mode", "a"),
        (["b", None], "'it''s; --'", "it's; --"),
        ([True, False, True, None], "mode", True),
        ([True, None], "false", False),
        ([date(2020, 1, 1), date(2020, 1, 5), None], "median", date(2020, 1, 3)),
        ([date(2020, 1, 1), None], "'2021-02-03'", date(2021, 2, 3)),
        ([datetime(2020, 1, 1), datetime(2020, 1, 2), None], "mean", datetime(2020, 1, 1, 12)),
    ],
)
def test_fill_for_every_type(values, fill_value, expected):
    last = prepare_values(values, f"fill x with {fill_value}")[-1]
    assert (last, type(last)) == (expected, type(expected))


@pytest.mark.parametrize("step", ["fill x with mode", "bin x into 3", "smooth x into 3", "normalize x using zscore"])
@pytest.mark.parametrize("row_count", [0, 2])
def test_steps_on_an_all_null_column(step, row_count):
    assert prepare_values([None] * row_count, step, pa.float64()) == [None] * row_count


def test_a_sample_depends_only_on_its_seed():
    def sample_rows(steps, threads=1, order="asc"):
        with dmql.connect(threads=threads) as db:
            db.execute(f"create table t as select range // 2 as x from range(4000) order by range {order}")
            return [x for (x,) in to_rows(db.execute(f"prepare t as v {steps}; from v"))]

    sampled = sample_rows("sample 10%")
    assert 340 < len(sampled) < 460
    assert sampled == sorted(sampled) == sample_rows("sample 10% seed 0", 4, "desc")[::-1]
    assert sampled != sample_rows("sample 10% seed 1") == sample_rows("sample 0.1 with seed 1")
    assert len(set(sampled)) > 0.9 * len(sampled)


def test_any_source_any_name_and_parameters(demo):
    quoted = '"a ""b""; $c :d"'
    demo.execute(
        f"prepare (select gpa as {quoted}, field from students join majors using (major) where gpa > :min_gpa) "
        f'as "my view" bin {quoted} into :bins',
        {"min_gpa": 3, "bins": 2},
    )
    assert len(demo.execute(f'select distinct {quoted} from "my view"')) == 2
    assert len(demo.execute('from "my view"')) == len(demo.execute("from students where gpa > 3"))


@pytest.mark.parametrize(
    "change",
    [
        "insert into t values (8)",
        "update t set x = 8 where x = 2",
        "drop table t; create table t as from (values (0), (8)) v(x)",
        "load :path as t with overwrite",
        "alter view v rename to u; alter view u rename to v; insert into t values (8)",
    ],
)
def test_a_view_is_refitted_when_its_source_changes(db, change, tmp_path):
    (tmp_path / "t.csv").write_text("x\n0\n8\n")
    db.execute("create table t as select range as x from range(3); create view middle as from t")
    db.execute("prepare middle as v normalize x; prepare v as w bin x into 2; create view last as from w")
    result = db.execute(f"{change}; select max(x) from last", {"path": tmp_path / "t.csv"})
    assert to_rows(result) == [("0.5..1",)]
    assert "refitted the steps of v" in join_notes(result)
    assert not db.execute("from v").notes


@pytest.fixture
def execute_externally(db, tmp_path):
    """A function that runs SQL on the source database of the view `v`, through another connection."""
    with closing(sqlite3.connect(tmp_path / "shop.sqlite", isolation_level=None)) as other:
        other.executescript("create table t (k text, x real); insert into t values ('a', 0), ('a', 2), ('b', null)")
        db.execute("connect :path as shop", {"path": tmp_path / "shop.sqlite"})
        db.execute("prepare shop.t as v fill x with mean normalize x")
        yield other.execute


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "statement", "column"),
    [
        ("from v", "select max(x) as x from v", "x"),
        ("create view w as from v", "select max(x) as x from w", "x"),
        ("prepare v as w normalize x", "select max(x) as x from w", "x"),
        ("from v", "summarize v in relevance to x", "max"),
        ("define cube c [k]: highest = max(x) from v", "compute cube c", "highest"),
        ("define cube c [k]: highest = max(x) from v; compute cube c", "roll up on k", "highest"),
    ],
)
def test_a_view_is_refitted_after_an_external_change(db, execute_externally, before, statement, column):
    db.execute(before)
    execute_externally("insert into t values ('a', 10)")
    result = db.execute(statement)
    assert max(result.to_arrow()[column].to_pylist()) == 1
    assert "refitted the steps of v" in join_notes(result)
    assert to_rows(db.execute("select x from v where k = 'b'")) == [(0.4,)]
    assert not db.execute("from v").notes


def test_a_remote_view_is_refitted_only_when_read(db, execute_externally, monkeypatch):
    db.execute("create table u as from range(3); define cube c [k]: count(*) from v")
    monkeypatch.setattr("dmql.preprocessing.prepared_views.refit_view", None)
    assert len(db.execute("from shop.t; summarize u")) == 1


def test_a_view_is_refitted_when_its_source_file_changes(db, tmp_path):
    (path := tmp_path / "t.csv").write_text("x\n0\n2\n")
    db.execute(f"create view t as from read_csv('{path}'); prepare t as v normalize x")
    path.write_text("x\n0\n2\n8\n")
    assert to_rows(db.execute("from v")) == [(0,), (0.25,), (1,)]


def test_reading_a_source_does_not_fit_its_view_again(db, monkeypatch):
    db.execute("create table t as from range(3); prepare t as v normalize range")
    monkeypatch.delattr("dmql.preprocessing.prepared_views.refit_view")
    assert len(db.execute("create table u as select * from t; insert into u from t; drop table u; from v")) == 3


def test_an_invalidated_view_is_rejected_and_can_be_replaced(db):
    db.execute("create table t as select 1 as x; prepare t as v normalize x; alter table t alter x type text")
    assert "no longer matches its source" in capture_error(db, "from v").message
    assert len(db.execute("characterize t")) == 1
    assert to_rows(db.execute("prepare t as v deduplicate; from v")) == [("1",)]


def test_a_failed_transaction_can_be_rolled_back(db):
    db.execute(
        "create table t as from range(3); prepare t as v normalize range; begin; insert into t values (8); from v"
    )
    capture_error(db, "select 'x'::int")
    assert to_rows(db.execute("rollback; from v")) == [(0,), (0.5,), (1,)]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("prepare students as v fill gap with 0", "no column `gap`"),
        ("prepare students as v fill gpa with 'none'", "not valid for gpa"),
        ("prepare students as v fill birth_date with 'soon'", "not valid for birth_date"),
        ("prepare students as v fill major with mean", "has no mean"),
        ("prepare students as v fill major with unknown", "no method"),
        ("prepare students as v bin major into 3", "needs numbers"),
        ("prepare students as v bin gpa into 3 normalize gpa", "needs numbers"),
        ("prepare students as v bin gpa into 1", "2 or more"),
        ("prepare students as v bin gpa into 5000", "at most 1,000"),
        ("prepare students as v sample 10", "share"),
        ("prepare students as students deduplicate", "read itself"),
        ("prepare students as sales deduplicate", "already exists"),
        ("prepare 'x.csv' as v deduplicate", "cannot read a file"),
    ],
)
def test_invalid_steps_are_rejected(demo, statement, message):
    assert message in capture_error(demo, statement).message
    assert "no table" in capture_error(demo, "from v").message


def test_a_model_applies_the_steps_once_to_raw_rows(db):
    db.execute("create table t as select if(range % 10 = 9, null, range) as x, range >= 70 as d from range(100)")
    db.execute("prepare t as v fill x with 0 normalize x; classify v by d as m in relevance to x")
    predictions = [
        [row["prediction"] for row in to_records(db.execute(f"predict m from {table}"))] for table in ("t", "v")
    ]
    assert predictions[0] == predictions[1] == [x >= 70 and x % 10 != 9 for x in range(100)]


def test_a_join_with_shared_names_is_fitted_again_and_mined(db):
    db.execute("create table a as select range k, range x from range(40); create table b as select k, k > 19 d from a")
    db.execute("prepare a join b on a.k = b.k as v normalize x; delete from a where k > 30")
    assert to_rows(db.execute("select max(x) from v")) == [(1,)]
    assert len(db.execute("classify v by d in relevance to x with holdout 0")) == 2


def test_saved_steps_keep_their_json_keys():
    steps = [Fill("a", "mean", 1.5), Bin("a", 2, "width", (1,), ("0..1", "1..2"))]
    assert msgspec.to_builtins(steps) == [
        {"type": "fill", "column": "a", "method": "mean", "value": 1.5},
        {"type": "bin", "column": "a", "count": 2, "method": "width", "cuts": (1,), "labels": ("0..1", "1..2")},
    ]


def test_telco(db, real_data):
    db.execute("load :path as telco", {"path": real_data / "telco_churn.csv"})
    result = db.execute("prepare telco as clean fill TotalCharges with median")
    assert "filled 11 missing values of TotalCharges with its median, 1397.475" in join_notes(result)
    assert to_records(db.execute("select count(TotalCharges) as n from clean")) == [{"n": 7043}]


@pytest.mark.parametrize(
    "definition",
    [
        "create view clock as select epoch_ms(now()) + range as x from range(3)",
        "create view clock as select epoch_ms(ago(interval 1 day)) + range as x from range(3)",
        "create macro f() as epoch_ms(current_timestamp); create view clock as select f() + range as x from range(3)",
    ],
)
def test_a_view_over_the_clock_stays_normalized(db, definition):
    db.execute(f"{definition}; create view middle as from clock; prepare middle as v normalize x")
    assert to_rows(db.execute("from v")) == [(0,), (0.5,), (1,)]


def test_a_view_over_a_table_macro_is_refitted(db):
    db.execute(
        "create table t as from range(2); create macro m() as table from t; prepare (from m()) as v normalize range"
    )
    assert to_rows(db.execute("insert into t values (4); from v")) == [(0,), (0.25,), (1,)]


@pytest.mark.parametrize("step", ["normalize x", "normalize x using zscore", "bin x into 4"])
@pytest.mark.parametrize("value", ["range", "range + 5000", "range / 100000"])
def test_exported_prepared_rows_are_not_prepared_again(db, tmp_path, step, value):
    paths = {"prepared": tmp_path / "prepared.csv", "raw": tmp_path / "raw.csv"}
    db.execute(f"create table t as select {value} as x, range >= 50 as y from range(100)")
    db.execute(f"prepare t as v {step}; classify v by y as m; export v to :prepared; export t to :raw", paths)
    for verb in ("evaluate", "predict"):
        assert "look prepared already" in capture_error(db, f"{verb} m from '{paths['prepared']}'").message
    rows = to_records(db.execute(f"predict m from '{paths['raw']}'"))
    assert sum(row["prediction"] == row["y"] for row in rows) >= 97


def test_raw_values_in_the_normalized_range_can_be_scored(db):
    db.execute("create table t as select range / 50 as x, range >= 250 as y from range(500)")
    db.execute("prepare t as v normalize x; classify v by y as m; create table small as from t where x <= 1")
    assert len(db.execute("predict m from t where x <= 1")) == len(db.execute("predict m from (from small)")) == 51
    assert len(db.execute("predict m from (select 0.5 as x)")) == 1
    assert "look prepared already" in capture_error(db, "predict m from (from v where x > 0.1)").message


@pytest.mark.parametrize(
    "rows", ["select random() as x from range(3)", "select range as x from range(1000) using sample 3 rows"]
)
def test_a_view_over_random_rows_stays_normalized(db, rows):
    db.execute(f"create view r as ({rows}) union all select null; prepare r as v normalize x")
    for _ in range(10):
        assert to_rows(db.execute("select count(*), count(x), count_if(x between 0 and 1) from v")) == [(4, 3, 3)]


def test_a_step_takes_a_qualified_column(db):
    result = db.execute("""
        create table o as from (values (1, 10), (2, 30), (3, null)) t(id, f);
        create table l as from (values (1, 1), (2, null), (3, 5)) t(id, q);
        prepare o join l on o.id = l.id as p discard missing o.f, l.id fill l.q with 0 normalize o.f normalize l.id;
        select f, q, "l.id" from p order by f
    """)
    assert to_rows(result) == [(0, 1, 0), (1, 0, 1)]
