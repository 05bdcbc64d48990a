"""Connected databases: rows transferred, writes rejected, and passwords redacted."""

import re
import sqlite3
import sys
import time
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from importlib import reload

import pytest

import dmql
from dmql.connectors import connection_url
from tests.connectors.servers import PASSWORD, find_free_port
from tests.support import capture_error, join_notes, run_cli, to_rows

servers = pytest.mark.parametrize("server", ["postgres", "mysql"], indirect=True)
pushdown_sources = pytest.mark.parametrize("server", ["sqlite", "postgres", "mysql", "spark"], indirect=True)
SESSIONS = {
    "postgres": "select pid from pg_stat_activity where application_name = 'dmql' and query like '%{}%'",
    "mysql": "select id from information_schema.processlist where user = 'miner' and coalesce(info, '') like '%{}%'",
}


def explain_analyze(connection, statement):
    return "\n".join(line for (line,) in to_rows(connection.execute(f"explain analyze {statement}")))


def count_fetched_rows(connection, statement):
    return int(re.search(r"Fetched so far: ([\d,]+)", explain_analyze(connection, statement))[1].replace(",", ""))


@pytest.mark.slow
@pushdown_sources
@pytest.mark.parametrize(
    "statement",
    [
        "characterize large analyze sum(size)",
        "compare large by colour",
        "mine relevance from large analyze colour",
        "define cube c [colour, moment]: sum(size), avg(size) from large; explain analyze compute cube c",
    ],
    ids=lambda text: text[:12],
)
def test_counting_transfers_only_aggregates(server, db, statement):
    if "wide" not in server.stored:
        wide = "select i, 'c' || i % 5 as colour, timestamp '2020-01-01' + to_hours(i * 41) as moment"
        server.store("wide", db.execute(f"{wide} from range(400) t(i)").to_arrow())
        selected = "a.i * 400 + b.i as id, a.colour, (a.i + 40) * 1.37e0 + b.i / 400e0 as size, b.moment"
        server.execute(
            f"create {'temporary ' * (server.kind == 'spark')}view large as select {selected} from wide a, wide b"
        )
    db.execute("connect :address as shop; use database shop", {"address": server.address})
    before, _, statement = statement.rpartition("explain analyze ")
    db.execute(before)
    # Of 160,000 rows: two samples of the first 10,000, which suggest the levels, and then only counts.
    assert count_fetched_rows(db, statement) < 30_000


@pushdown_sources
def test_a_kernel_gets_only_its_columns_and_rows(remote, tables):
    plan = explain_analyze(
        remote, "mine itemsets from sales of item per order_id where price > 3 with support 5% using apriori"
    )
    expected = sum(price > 3 for price in tables["sales"]["price"].to_pylist())
    assert re.search(rf"From shop \(\w+\)  \[{expected:,} rows", plan) and "SQL on DuckDB" in plan
    assert "quantity" not in plan.partition("Fetched so far")[2]


@pushdown_sources
def test_a_limit_runs_at_the_source(remote):
    assert "rewrite: remote pushdown" in explain_analyze(remote, "select * from sales limit 3")
    assert "limit 3" in explain_analyze(remote, "select * from sales limit 3").partition("SQL on DuckDB")[0]


@pytest.mark.parametrize(
    "statement",
    [
        "delete from kinds",
        "insert into shop.kinds values ('a', 'b')",
        "update kinds set kind = 'x'",
        "drop table shop.kinds",
        "create table shop.more as select 1",
        "alter table kinds rename to other",
    ],
)
def test_sources_are_read_only(remote, statement):
    assert "read-only" in capture_error(remote, statement).message
    assert len(remote.execute("from kinds")) == 4


def test_a_file_joins_a_remote_table(remote, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sizes.csv").write_text("kind,size\ncapital,10\nsmall,1\n")
    assert to_rows(remote.execute("select sum(size) from kinds join 'sizes.csv' using (kind)")) == [(21,)]


def test_local_tables_take_precedence_and_typos_get_hints(server, remote):
    remote.execute("create table kinds as select 1 as x")
    assert (len(remote.execute("from kinds")), len(remote.execute("from shop.kinds"))) == (1, 4)
    assert capture_error(remote, "select kynd from shop.kinds").hint == "did you mean `kind`?"
    assert capture_error(remote, "characterize studnts").hint == "did you mean `students`?"
    # Spark keeps the names of tables in lower case.
    assert ("traps" if server.kind == "spark" else "Traps", "table", 8) in to_rows(remote.execute("show tables"))


@pushdown_sources
def test_reading_a_stub_view_directly_is_an_error(remote):
    assert "copy the table first" in capture_error(remote, "select count(*) from query_table('kinds')").message


@pushdown_sources
def test_changes_at_the_source_are_seen(server, remote):
    server.execute("drop table if exists late", "create table late (a integer)", "insert into late values (1)")
    assert to_rows(remote.execute("from late")) == [(1,)]
    server.execute("alter table late add column b integer", "insert into late values (2, 3)")
    assert to_rows(remote.execute("from late order by a")) == [(1, None), (2, 3)]
    server.execute("drop table late")
    assert "no table" in capture_error(remote, "from late").message


@pytest.mark.parametrize(
    ("server", "declared", "values", "expected"),
    [
        ("sqlite", "", "1), ('a'), (2.5), (null", ["1", "2.5", "a", None]),
        ("sqlite", "integer", "1), (''), (2.5", [1.0, 2.5, None]),
        ("sqlite", "text collate nocase", "'a'), ('A'", ["A", "a"]),
        ("sqlite", "date", "'2020-02-31'), ('2020-01-01'", ["2020-01-01", "2020-02-31"]),
        ("sqlite", "datetime", "'2020-01-01'), ('2020-01-01T00:00:00'", [datetime(2020, 1, 1)]),
        ("sqlite", "datetime", "'2020-01-01 00:00:00.000007'", [datetime(2020, 1, 1, microsecond=7)]),
        ("postgres", "numeric", "12345678901234567891), (12345678901234567892.5), ('NaN'", [Decimal(12345678901234567891), Decimal("12345678901234567892.5"), None]),
        ("postgres", "real", "0.1", [0.1]),
        ("postgres", "char(5)", "'a'), ('a '", ["a"]),
        ("postgres", "text[]", "array['a', 'b,c']", [["a", "b,c"]]),
        ("postgres", "date", "'infinity'), ('2020-01-01'", [date(2020, 1, 1), None]),
        ("postgres", "jsonb", "'[1]'", ["[1]"]),
        ("mysql", "bigint unsigned", "18446744073709551615", [2**64 - 1]),
        ("mysql", "varchar(5) character set latin1", "'é'), ('e'", ["e", "é"]),
        ("mysql", "float", "0.1", [0.1]),
        ("mysql", "boolean", "1), (5", [1, 5]),
        ("mysql", "date", "'0000-00-00'), ('2020-01-01'", [date(2020, 1, 1), None]),
        ("mysql", "text", "concat(repeat('a', 2000), 'b')), (concat(repeat('a', 2000), 'c')", ["a" * 2000 + "b", "a" * 2000 + "c"]),
    ],
    indirect=["server"],
    ids=lambda value: str(value)[:12],
)  # fmt: skip
def test_types(server, remote, declared, values, expected):
    server.execute("drop table if exists odd", f"create table odd (v {declared})", f"insert into odd values ({values})")
    assert [
        value for value, _ in to_rows(remote.execute("select v, count(*) from odd group by v order by v"))
    ] == expected


@pytest.mark.parametrize("server", ["postgres"], indirect=True)
def test_schemas_and_names_that_differ_in_case(server, remote):
    server.execute("create schema extra", 'create table extra."T" as select 1 as a, 2 as "A"')
    assert remote.execute("from shop.extra.t").to_arrow().to_pylist() == [{"a": 1, "A_1": 2}]
    assert len(remote.execute("from shop.public.kinds")) == 4


@servers
def test_a_lost_connection_is_an_error_and_the_next_statement_reconnects(server, remote):
    remote.execute("from kinds")
    for (session,) in server.execute(SESSIONS[server.kind].format("")):
        with suppress(Exception):
            server.execute(f"kill {session}" if server.kind == "mysql" else f"select pg_terminate_backend({session})")
    assert "reconnects" in capture_error(remote, "from kinds").hint
    assert len(remote.execute("from kinds")) == 4


@servers
def test_timeout_cancels_the_query_on_the_server(server):
    sleep = "sleep(100)" if server.kind == "mysql" else "cast(pg_sleep(100) as text)"
    server.execute(f"create view slow as select {sleep} as x")
    with dmql.connect(server.address) as connection:
        connection.session.timeout = 2
        assert "`timeout` (2 s)" in capture_error(connection, "from slow").message
        deadline = time.monotonic() + 20
        while server.execute(SESSIONS[server.kind].format("slow")) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not server.execute(SESSIONS[server.kind].format("slow"))
        connection.session.timeout = None
        assert len(connection.execute("from kinds")) == 4


@servers
def test_the_drivers_own_password_settings_work(server, monkeypatch, tmp_path):
    address = re.sub(r"miner:.*@", "miner@", server.address)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(dmql.Error, match="cannot connect"):
        dmql.connect(address)
    name, text = {
        "postgres": (".pgpass", f"*:*:*:*:{PASSWORD}"),
        "mysql": (".my.cnf", f'[client]\npassword="{PASSWORD}"'),
    }[server.kind]
    (tmp_path / name).write_text(text)
    (tmp_path / name).chmod(0o600)
    dmql.connect(address).close()
    (tmp_path / name).unlink()
    monkeypatch.setenv("PGPASSWORD" if server.kind == "postgres" else "MYSQL_PWD", PASSWORD)
    dmql.connect(address).close()


@servers
def test_passwords_are_not_displayed_or_stored(server, tmp_path):
    wrong = server.address.replace("miner:", "miner:x")
    closed = re.sub(r":\d+/", f":{find_free_port()}/", server.address)
    with dmql.connect(workspace=tmp_path / "w.duckdb") as connection:
        shown = join_notes(connection.execute(f"connect '{server.address}' as shop; create view v as from shop.kinds"))
        shown += explain_analyze(connection, "characterize v")
        for statement in (
            f"connect '{wrong}' as a",
            f"connect '{closed}' as a",
            f"connect '{server.address}' shop",
            f"connect '{server.address} as shop",
            f"conect '{server.address}' as shop",
            f"connect '{server.address}' as main",
            f"load '{server.address}' as x",
            f"connect '{closed.replace('@127', '@@127')}?password={PASSWORD}' as a",
        ):
            error = capture_error(connection, statement)
            shown += f"{error} {error!r}"
    assert "s3cr" not in shown and "#word" not in shown and "cannot connect" in shown
    assert b"s3cr" not in (tmp_path / "w.duckdb").read_bytes()


def test_a_missing_driver_names_the_install_command(db, monkeypatch):
    monkeypatch.setitem(sys.modules, "pymysql", None)
    monkeypatch.delitem(sys.modules, "dmql.connectors.mysql", raising=False)
    reload(connection_url)  # Resets its lazy imports.
    assert 'pip install ".[mysql]"' in capture_error(db, f"connect 'mysql://127.0.0.1:{find_free_port()}/x' as x").hint


@pytest.mark.parametrize("name", ["none.sqlite", "text.sqlite", "text.duckdb", "text.csv"])
def test_invalid_database_file_is_rejected_unmodified(db, tmp_path, name):
    for file_name in ("text.sqlite", "text.duckdb", "text.csv"):
        (tmp_path / file_name).write_text("a,b\n" * 5000)
    capture_error(db, "connect :path as x", {"path": tmp_path / name})
    assert sorted(len(path.read_text()) for path in tmp_path.iterdir()) == [20000] * 3


@pytest.mark.slow
def test_rules_on_artists_through_a_join(real_data):
    joined = "InvoiceLine join Track using (TrackId) join Album using (AlbumId) join Artist a using (ArtistId)"
    statement = f"mine associations from {joined} of a.Name per InvoiceId with count 4 confidence 50%"
    finished = run_cli(real_data / "chinook.sqlite", "--format", "csv", "-c", statement)
    with dmql.connect(real_data / "chinook.sqlite") as connection:
        actual = to_rows(connection.execute(statement))
        assert explain_analyze(connection, statement).count("inner join") >= 3
    baskets = {}
    with sqlite3.connect(f"file:{real_data / 'chinook.sqlite'}?mode=ro", uri=True) as plain:
        for invoice, artist in plain.execute(f"select InvoiceId, a.Name from {joined}"):
            baskets.setdefault(invoice, set()).add(artist)
    assert len(finished.stdout.splitlines()) - 1 == len(actual) > 0
    for left, right, count, *_ in actual:
        assert count == sum(basket >= {*left, *right} for basket in baskets.values())
