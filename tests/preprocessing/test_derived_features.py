import sqlite3
from contextlib import closing

import pandas as pd
import pytest

from tests.connectors.servers import STARTERS
from tests.mining.supervised.support import read_metrics
from tests.support import to_records, to_rows

EVENTS = """
    create table events as
    select timestamp '2021-01-01' + interval (i * 31) hour as "Created At", i
    from range(600) as numbers(i);
    create table t as select "Created At", {value} as x, {label} as y from events
"""
BUSY = """hour("Created At") between 9 and 17 and isodow("Created At") < 6"""
CASES = {
    "timestamp": ("1", BUSY, 'dayname("Created At")'),
    "timezone": ("""timezone('UTC', "Created At")""", BUSY, "hour(timezone('UTC', x))"),
    "time": ("time '00:00' + interval (i * 37 % 1440) minute", "i * 37 % 1440 > 510", "epoch(x) / 3600"),
}


def assert_rules_count_their_rows(db, rules):
    for rule, _, count, _ in to_rows(rules):
        assert to_rows(db.execute(f"select count(*) from t where {rule}")) == [(count,)]


@pytest.mark.parametrize("case", CASES)
def test_derived_features_are_sql_in_rules_and_saved_models_and_exports(db, tmp_path, case):
    value, label, expected_text = CASES[case]
    db.execute(EVENTS.format(value=value, label=label))
    attribute = '"Created At"' if case == "timestamp" else "x"
    rules = db.execute(f"classify t as m by y in relevance to {attribute} using cart")
    assert read_metrics(rules)["accuracy"] > 0.98
    assert any(expected_text in row[0] for row in to_rows(rules))
    assert_rules_count_their_rows(db, rules)
    paths = {"json": tmp_path / "m.json", "sql": tmp_path / "m.sql"}
    db.execute(
        "export model m to :json; export model m to :sql with dialect 'sqlite' source 't'; load model :json as copy",
        paths,
    )
    db.execute("set timezone = 'Asia/Tokyo'; predict copy from t as scored")
    assert to_rows(db.execute("select count(*) from scored where prediction <> y")) == [(0,)]
    db.execute("set timezone = 'UTC'")
    rows = to_rows(db.execute("""select "Created At"::text, replace(x::text, '+00', ''), y from t"""))
    with sqlite3.connect(":memory:") as other:
        other.execute('create table t ("Created At", x, y)')
        other.executemany("insert into t values (?, ?, ?)", rows)
        scored = other.execute(
            f"select y = prediction from ({paths['sql'].read_text().rstrip().rstrip(';')})"
        ).fetchall()
    other.close()
    assert scored == [(1,)] * 600


@pytest.mark.parametrize("timezone", ["America/New_York", "Australia/Lord_Howe", "+05:30", "-03:00"])
def test_calendar_parts_are_in_the_timezone_of_their_column(db, tmp_path, timezone):
    instants = pd.date_range("2021-01-01", periods=900, freq="1861min", tz="UTC")
    local_times = instants.tz_convert(timezone)
    labels = list((local_times.hour >= 9) & (local_times.day_of_week < 5))
    # The first column gives the statement another timezone.
    db.register("t", pd.DataFrame({"other": instants.tz_convert("Asia/Tokyo"), "x": local_times, "y": labels}))
    rules = db.execute("classify t as m by y in relevance to x using cart with holdout 0")
    assert len(rules) == 3
    assert_rules_count_their_rows(db, rules)
    db.register("naive", pd.DataFrame({"x": instants.tz_localize(None)}))
    db.execute("set timezone = 'Europe/Berlin'")
    for table in ("t", "naive"):
        assert [row["prediction"] for row in to_records(db.execute(f"predict m from {table}"))] == labels
    db.execute("export model m to :path with dialect 'sqlite' source 't'", {"path": tmp_path / "m.sql"})
    with closing(sqlite3.connect(":memory:")) as other:
        other.execute("create table t (x)")
        other.executemany("insert into t values (?)", [(time.isoformat(),) for time in local_times])
        scored = other.execute(f"select prediction from ({(tmp_path / 'm.sql').read_text()})").fetchall()
    assert [prediction for (prediction,) in scored] == labels


@pytest.mark.parametrize("method", ["linear", "tree"])
def test_the_time_of_over_gives_only_its_calendar_parts(db, method):
    db.execute(EVENTS.format(value="1", label='3 * hour("Created At") + i % 2'))
    result = db.execute(f'mine prediction from t analyze y over "Created At" using {method}')
    assert read_metrics(result)["r2"] > 0.98
    assert not any(row[0].startswith(("Created", '"Created')) for row in to_rows(result))


@pytest.mark.parametrize("method", ["cart", "bayes"])
@pytest.mark.parametrize("code", ["2100 + i % 30", "(2100 + i % 30)::double", "'0' || (2100 + i % 30)"])
def test_a_postal_code_is_a_category(db, tmp_path, method, code):
    db.execute(f'create table t as select {code} as "Postal Code", i % 30 % 2 = 0 as y from range(600) as numbers(i)')
    result = db.execute(f"classify t as m by y per row using {method}")
    assert read_metrics(result)["accuracy"] == 1
    if method == "cart":
        assert len(to_rows(result)) == 2
        assert any("'02100'" in row[0] for row in to_rows(result)) == code.startswith("'0'")
        assert_rules_count_their_rows(db, result)
    for value in ("'02104'", "2104"):
        assert to_rows(db.execute(f'predict m from (select {value} as "Postal Code")'))[0][1] is True
    db.execute("export model m to :path with dialect 'postgres'", {"path": tmp_path / "m.sql"})


@pytest.mark.parametrize(
    ("code", "feature"), [("10_000 + i * 7", "floor(zip / 100)"), ("lpad((i * 7)::text, 5, '0')", "left(zip, 3)")]
)
def test_a_postal_code_with_too_many_values_gives_its_prefix(db, tmp_path, code, feature):
    db.execute(f"create table t as select {code} as zip, i * 7 // 100 % 2 as y from range(3_000) as numbers(i)")
    rules = db.execute("classify t as m by y in relevance to zip")
    assert read_metrics(rules)["accuracy"] == 1
    assert all(row[0].startswith(feature) for row in to_rows(rules))
    assert_rules_count_their_rows(db, rules)
    db.execute("export model m to :path with dialect 'sqlite'", {"path": tmp_path / "m.sql"})
    with closing(sqlite3.connect(":memory:")) as other:
        other.execute("create table t (zip, y)")
        other.executemany("insert into t values (?, ?)", to_rows(db.execute("from t")))
        query = f"select distinct y = prediction from ({(tmp_path / 'm.sql').read_text()})"
        assert other.execute(query).fetchall() == [(1,)]


def test_fractional_numbers_are_not_postal_codes(db):
    db.execute("create table t as select 1000 + i / 4 as zip, i > 50 as y from range(100) as numbers(i)")
    assert to_rows(db.execute("classify t by y using cart"))[0][0].startswith("zip <= ")


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["postgres", "mysql"])
def test_derived_features_are_exported_exactly(db, tmp_path, dialect):
    db.execute("""
        create table t as select i, timestamp '2021-01-01' + interval (i * 31) hour as created,
          (time '00:00' + interval (i * 3701) second) as opened, 2100 + i % 3 as zip, i * i % 17 as y
        from range(200) as numbers(i);
        mine prediction as m from t analyze y using linear with holdout 0
    """)
    db.execute(
        "export model m to :path with dialect :dialect source 't'", {"path": tmp_path / "m.sql", "dialect": dialect}
    )
    with STARTERS[dialect](tmp_path) as server:
        server.store("t", db.execute("select * replace (opened::text as opened) from t").to_arrow())
        actual = server.execute(f"select prediction from ({(tmp_path / 'm.sql').read_text()}) as scored order by i")
    expected = [row["prediction"] for row in to_records(db.execute("predict m from t"))]
    assert [value for (value,) in actual] == pytest.approx(expected)
