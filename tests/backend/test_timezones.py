"""Timezone-aware timestamps group by the days of their timezone. pandas is the oracle."""

from datetime import timedelta, timezone

import pandas as pd
import pytest

import dmql

ZONES = ["America/New_York", "Asia/Tokyo", "UTC", *(timezone(timedelta(minutes=offset)) for offset in (-180, 330))]


def build_sales(zone):
    """Return hourly rows around the end of a year and across a daylight saving transition."""
    spans = [pd.date_range(start, periods=60, freq="h", tz=zone) for start in ("2020-12-30", "2021-03-13")]
    return pd.DataFrame({"at": spans[0].append(spans[1]), "amount": 1})


def count_by_day(frame, name="at"):
    return frame.groupby(frame[name].dt.date).size().tolist()


def fetch_column(db, statement, name):
    return db.execute(statement).to_pandas()[name].tolist()


@pytest.mark.parametrize("zone", ZONES, ids=str)
def test_every_statement_type_uses_the_frame_timezone(db, zone):
    db.register("t", frame := build_sales(zone))
    days = count_by_day(frame)
    assert fetch_column(db, 'select count(*) n from t group by "at"::date order by "at"::date', "n") == days
    assert fetch_column(db, "summarize t analyze amount group by at generalize at to day", "count") == days
    trend = fetch_column(db, "mine trends from t analyze sum(amount) over at generalize at to day", "value")
    assert pd.Series(trend).dropna().tolist() == days
    assert fetch_column(db, "define cube c [at]: n = count(*) from t; compute cube c; drill down to day", "n") == days
    assert fetch_column(db, "characterize t in relevance to at generalize at to year", "count") == [72, 48]
    assert fetch_column(db, """select count(*) n from t where "at" < '2021-01-01'""", "n") == [48]
    fetched = db.execute('select "at", ["at"] as listed from t').to_pandas()
    assert [value.isoformat() for value in fetched["at"]] == [value.isoformat() for value in frame["at"]]
    assert fetched["listed"][0][0].isoformat() == frame["at"][0].isoformat()


def test_timezone_is_per_frame_and_column(db):
    west, east = build_sales("America/New_York"), build_sales("Asia/Tokyo")
    both = west.assign(landed=west["at"].dt.tz_convert("Asia/Tokyo"))
    for name, frame in {"west": west, "east": east, "flights": both}.items():
        db.register(name, frame)
    db.execute("create view seen as select * from west; define cube c [at]: n = count(*) from west")
    daily = "summarize {0} analyze amount group by {1} generalize {1} to day".format
    assert fetch_column(db, daily("east", "at"), "count") == count_by_day(east)
    assert fetch_column(db, daily("seen", "at"), "count") == count_by_day(west)
    assert fetch_column(db, daily("flights", "landed"), "count") == count_by_day(both, "landed") != count_by_day(west)
    assert fetch_column(db, "compute cube c; select * from east; drill down to day", "n") == count_by_day(west)
    assert str(db.execute("select * from flights").to_arrow()["landed"].type.tz) == "Asia/Tokyo"


def test_explicit_timezone_takes_precedence(db):
    db.register("t", frame := build_sales("Asia/Tokyo"))
    daily = "summarize t analyze amount group by at generalize at to day"
    assert fetch_column(db, f"set timezone = 'UTC'; {daily}", "count") == count_by_day(
        frame.assign(at=frame["at"].dt.tz_convert(None))
    )
    assert fetch_column(db, f"reset timezone; {daily}", "count") == count_by_day(frame)


def test_timezone_applies_in_a_sandbox_and_is_per_connection():
    setting = "select current_setting('timezone') as zone"
    default_timezone = dmql.query(setting).to_arrow()
    for sandbox in (True, False):
        with dmql.connect(sandbox=sandbox) as db:
            db.register("t", build_sales("Asia/Tokyo"))
            assert fetch_column(db, 'select hour(min("at")) as first from t', "first") == [0]
        assert dmql.query(setting).to_arrow() == default_timezone


def test_aborted_transaction_can_roll_back(db):
    db.register("west", build_sales("America/New_York"))
    db.register("east", build_sales("Asia/Tokyo"))
    with pytest.raises(dmql.Error):
        db.execute("begin; select error('stop') from west")
    assert fetch_column(db, 'rollback; select hour(min("at")) as first from east', "first") == [0]


NEW_YORK = "America/New_York"
DAILY_TOTALS = 'select "at"::date as day, sum(amount) as total from {} group by 1 order by 1'.format


def build_payments(zone=NEW_YORK):
    """Return two rows that are on different days in `zone` and, for New York, on one day in UTC and Tokyo."""
    return pd.DataFrame(
        {"at": pd.to_datetime(["2024-01-31 20:00", "2024-02-01 10:00"]).tz_localize(zone), "amount": [1, 10]}
    )


def assert_new_york_days(db, table):
    db.register("tokyo", build_payments("Asia/Tokyo"))
    db.execute("select * from tokyo")
    assert fetch_column(db, DAILY_TOTALS(table), "total") == [1, 10]
    assert fetch_column(db, f"summarize {table} analyze amount group by at generalize at to day", "count") == [1, 1]
    assert [value.hour for value in fetch_column(db, f'select "at" from {table} order by 1', "at")] == [20, 10]


@pytest.mark.parametrize(
    "script",
    [
        "create table t as from ny",
        "create table t as from query_table('ny')",
        "create view v as from ny; create table u as from v; create table t as from u; drop table u",
        'create table t ("at" timestamptz, amount int); insert into t from ny',
        'create table u as select "at" as x, amount from ny; alter table u rename x to "at"; alter table u rename to t',
        """create table t as from ny; comment on column t."at" is 'when paid'""",
        "create table t as from east; create or replace table t as from ny",
        "create table t as from ny; begin; create or replace table t as from east; rollback",
        'create table t as select e."at" as other, n.* from east e join ny n using (amount)',
        'create table u as from east join ny using (amount); create table t as select at_1 as "at", amount from u',
        f"""set timezone = '{NEW_YORK}';
        create table t as select "at"::text::timestamptz as "at", amount from ny""",
        "set timezone = 'UTC'; create table t as from ny",
    ],
)
def test_table_keeps_its_timezone_in_a_reopened_workspace(tmp_path, script):
    with dmql.connect(workspace=tmp_path / "w.duckdb") as db:
        db.register("ny", build_payments())
        db.register("east", build_payments("Asia/Tokyo"))
        db.execute(f"{script}; reset timezone")
        assert_new_york_days(db, "t")
    with dmql.connect(workspace=tmp_path / "w.duckdb") as db:
        assert fetch_column(db, DAILY_TOTALS("t"), "total") == [1, 10]
        assert_new_york_days(db, "t")


def test_named_result_keeps_its_timezone(tmp_path):
    with dmql.connect(workspace=tmp_path / "w.duckdb") as db:
        db.register("t", frame := build_sales(NEW_YORK).assign(amount=range(120)))
        db.execute("mine clusters as c from t into 2")
        db.execute("predict c from t as p")
    with dmql.connect(workspace=tmp_path / "w.duckdb") as db:
        assert fetch_column(
            db, 'select count(*) n from p group by "at"::date order by "at"::date', "n"
        ) == count_by_day(frame)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl", "xlsx"])
def test_exported_file_keeps_local_times(db, tmp_path, suffix):
    path = tmp_path / f"payments.{suffix}"
    db.register("ny", build_payments())
    db.execute(f"export ny to '{path}'")
    with dmql.connect() as other:
        assert_new_york_days(other, f"'{path}'")
        other.execute(f"load '{path}' as t")
        assert_new_york_days(other, "t")


def test_timezone_does_not_outlast_its_statement(db):
    db.execute("create table t as select timestamptz '2024-01-31 20:00:00+00' as instant")
    query = "select instant::text as text from t"
    expected = db.execute(query).to_arrow()
    db.register("tokyo", build_payments("Asia/Tokyo"))
    assert db.execute(f"select * from tokyo; {query}").to_arrow() == expected


@pytest.fixture
def flights(db):
    frame = build_sales(NEW_YORK).rename(columns={"at": "departed"})
    frame["landed"] = (frame["departed"] + timedelta(hours=3)).dt.tz_convert("Asia/Tokyo")
    db.register("flights", frame)
    return frame


@pytest.mark.parametrize(
    "statement",
    [
        "select departed::date, landed::date from flights",
        "create table u as select departed from flights union all select landed from flights",
        "create table u as select coalesce(departed, landed) as instant from flights",
        "select day(a), day(b) from (select departed as a, max(landed) as b from flights group by 1)",
        "select day(a), day(b) from flights f(a, n, b)",
        "select hour(departed) from flights where landed < '2021-01-01'",
        "create view v as select hour(landed) as h, departed from flights; select h, day(departed) from v",
        "mine trends from flights where hour(landed) > 3 analyze sum(amount) over departed",
    ],
)
def test_calendar_operations_in_two_timezones_are_an_error(db, flights, statement):
    with pytest.raises(dmql.Error, match="one timezone, but this statement needs"):
        db.execute(statement)


def test_each_column_of_a_statement_keeps_its_timezone(db, flights):
    pd.testing.assert_frame_equal(db.execute("select * from flights").to_pandas(), flights, check_dtype=False)
    query = "select day(landed) as a, day(departed at time zone 'America/New_York') as b"
    query += " from flights where landed > departed"
    assert fetch_column(db, query, "a") == flights["landed"].dt.day.tolist()
    assert fetch_column(db, query, "b") == flights["departed"].dt.day.tolist()
    assert set(fetch_column(db, "select landed - departed as d from flights", "d")) == {timedelta(hours=3)}
    statement = "summarize flights analyze amount group by departed, landed generalize departed to day, landed to day"
    expected = flights.groupby([flights["departed"].dt.date, flights["landed"].dt.date]).size()
    assert fetch_column(db, statement, "count") == expected.tolist()


def test_uhugeint_keeps_its_value(db):
    for value in (5, 2**127, 2**128 - 1):
        assert db.execute(f"select '{value}'::uhugeint").to_arrow()[0][0].as_py() == value
        assert int(db.execute(f"select 1, ['{value}'::uhugeint]").to_arrow()[1][0].as_py()[0]) == value
