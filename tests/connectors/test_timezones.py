"""Server timezones that have no `Area/Location` name."""

from datetime import UTC, datetime
from urllib.parse import quote
from zoneinfo import ZoneInfo

import pytest

import dmql
from tests.connectors.servers import SERVER_TIMEZONES, STARTERS
from tests.support import capture_error, to_rows

UNIX_TIMES = [int(datetime(year, month, 20, 23, tzinfo=UTC).timestamp()) for year in (1979, 2020) for month in (3, 7)]


def create_instants(server):
    function = {"postgres": "to_timestamp", "mysql": "from_unixtime", "spark": "timestamp_seconds"}[server.kind]
    declared = {"postgres": "timestamptz)", "mysql": "timestamp)", "spark": "timestamp) using parquet"}[server.kind]
    rows = ", ".join(f"({function}({seconds}))" for seconds in UNIX_TIMES)
    server.execute(
        "drop table if exists instants",
        f"create table instants (moment {declared}",
        f"insert into instants values {rows}",
    )


def assert_local_times(db, timezone):
    expected = [(datetime.fromtimestamp(seconds, ZoneInfo(timezone)).replace(tzinfo=None),) for seconds in UNIX_TIMES]
    assert to_rows(db.execute("select cast(moment as timestamp) from instants order by 1")) == expected
    days = to_rows(db.execute("select day(moment), count(*) from instants group by 1"))
    assert sorted(day for day, count in days for _ in range(count)) == sorted(value.day for (value,) in expected)
    instants = to_rows(db.execute("from instants order by 1"))
    assert [(value.replace(tzinfo=None),) for (value,) in instants] == expected


def connect_in_timezone(server, name):
    return dmql.connect(f"{server.address}?options={quote(f'-c timezone={name}', safe='')}")


@pytest.mark.parametrize("server", ["postgres"], indirect=True)
@pytest.mark.parametrize(
    ("name", "expected"),
    [("CET", "CET"), ("EST5EDT", "America/New_York"), ("UTC+3", "Etc/GMT+3"), ("+05:00", "Etc/GMT+5"), ("9", "Japan")],
)
def test_postgres_timezone_names(server, name, expected):
    create_instants(server)
    with connect_in_timezone(server, name) as db:
        assert_local_times(db, expected)


@pytest.mark.parametrize("server", ["postgres"], indirect=True)
def test_an_unknown_timezone_requires_set_timezone(server):
    create_instants(server)
    with connect_in_timezone(server, "AAA3BBB,M2.1.0,M8.1.0") as db:
        assert to_rows(db.execute("select count(*) from instants")) == [(4,)]
        assert "matches no IANA timezone" in capture_error(db, "select day(moment) from instants").message
        db.execute("set timezone = 'Asia/Tokyo'")
        assert_local_times(db, "Asia/Tokyo")


def test_the_mysql_system_timezone(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Europe/London")
        patch.setitem(SERVER_TIMEZONES, "mysql", "SYSTEM")
        with STARTERS["mysql"](tmp_path) as server:
            patch.undo()
            create_instants(server)
            with dmql.connect(server.address) as db:
                assert_local_times(db, "Europe/London")


@pytest.mark.parametrize("server", ["spark"], indirect=True)
@pytest.mark.parametrize(("name", "expected"), [("PST", "America/Los_Angeles"), ("UTC+3", "Etc/GMT-3")])
def test_spark_timezone_names(server, remote, name, expected):
    create_instants(server)
    server.address.conf.set("spark.sql.session.timeZone", name)
    try:
        assert_local_times(remote, expected)
    finally:
        server.address.conf.set("spark.sql.session.timeZone", SERVER_TIMEZONES["spark"])
