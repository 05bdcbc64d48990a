"""The queries that a source receives use its indexes, according to its own query plan."""

import json
import re

import pytest

from dmql.connectors.federation import _FederationContext
from dmql.connectors.server import ServerConnector
from tests.support import to_rows

ROW_COUNT = 10_000
GENERATED_COLUMNS = {
    "id": "n",
    "code": "'k' || n",
    "amount": "n / 4",
    "weight": "n / 4",
    "day": "date '2000-01-01' + cast(n as integer)",
    "moment": "timestamp '2000-01-01' + to_days(cast(n as integer))",
    "instant": "timestamp '2000-01-01' + to_days(cast(n as integer))",
    "token": "printf('%08d-0000-4000-8000-000000000000', n)",
}
DECLARED_TYPES = {
    "postgres": "integer; varchar(20); numeric(10,2); real; date; timestamp; timestamptz; uuid",
    "mysql": "int unsigned; varchar(20) charset latin1; decimal(10,2); float; date; datetime; timestamp null; uuid",
    "sqlite": "integer; text; numeric; real; date; datetime; datetime; text",
}
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("server", list(DECLARED_TYPES), indirect=True)]


@pytest.fixture
def remote_queries(server, remote, monkeypatch):
    """The list of the queries sent to a source that has the table `indexed`."""
    if "indexed" not in server.stored:
        server.stored.add("indexed")
        types = zip(GENERATED_COLUMNS, DECLARED_TYPES[server.kind].split(";"), strict=True)
        selected = ", ".join(f'cast({value} as varchar) as "{name}"' for name, value in GENERATED_COLUMNS.items())
        rows = to_rows(remote.execute(f"select {selected} from range({ROW_COUNT}) t(n)"))
        server.execute(
            f"create table indexed ({', '.join(map(' '.join, types))})",
            f"insert into indexed values {', '.join(map(repr, rows))}",
            *(f"create index indexed_{name} on indexed ({name})" for name in GENERATED_COLUMNS),
            f"analyze {'table ' * (server.kind == 'mysql')}indexed",
        )
    queries, fetch_table = [], _FederationContext.fetch_table

    def record_query(context, source, query, *arguments, **options):
        queries.append(query)
        return fetch_table(context, source, query, *arguments, **options)

    monkeypatch.setattr(_FederationContext, "fetch_table", record_query)
    return queries


def count_full_scans(server, query):
    connection = server.open()
    try:
        if server.kind == "sqlite":
            connection.create_function("exact_real", 1, float, deterministic=True)
        cursor = connection.cursor()
        if server.kind == "postgres":
            cursor.adbc_statement.set_options(**{"adbc.postgresql.use_copy": "false"})
            cursor.execute("set enable_sort = off")
        cursor.execute(f"explain {'query plan ' * (server.kind == 'sqlite')}{query}")
        plan = cursor.fetchall()
        cursor.close()
    finally:
        connection.close()
    if server.kind == "mysql":
        return sum(row[3] in ("ALL", "index") for row in plan)
    text = json.dumps(plan)
    if server.kind == "sqlite":
        return len(re.findall(r"SCAN t\d|AUTOMATIC", text))
    return len(re.findall(r"Seq Scan|Index (?:Only )?Scan", text)) - text.count("Index Cond")


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("id = 7", 1),
        ("id = '7'", 1),
        ("code = 'k7'", 1),
        ("code in ('k7', 'K8', 'k9 ', '🥛')", 1),
        ("'k7' = code or code = 'k8'", 2),
        ("amount between 1 and 1.5", 3),
        ("weight = 1.25", 1),
        ("1 > weight", 4),
        ("day = '2000-01-05'", 1),
        ("day < date '2000-01-01' + interval 3 day", 3),
        ("moment >= '2000-01-03' and moment < '2000-01-05'", 2),
        ("moment > now() + interval 100 year", 0),
        ("instant between '2000-01-02 12:00:00+00' and '2000-01-04 12:00:00+00'", 2),
        ("token in ('00000007-0000-4000-8000-000000000000', 'not a uuid')", 1),
    ],
)
def test_a_filter_uses_an_index(server, remote, remote_queries, condition, expected):
    assert to_rows(remote.execute(f"select count(*) from indexed where {condition}")) == [(expected,)]
    assert count_full_scans(server, *remote_queries) == 0


@pytest.mark.parametrize("join", ["join", "left join"])
@pytest.mark.parametrize("key", ["id", "code", "day", "token"])
def test_a_join_uses_an_index(server, remote, remote_queries, join, key):
    query = f"select max(b.id), count(*) from indexed a {join} indexed b on a.{key} = b.{key} where a.id < 3"
    assert to_rows(remote.execute(query)) == [(2, 3)]
    assert count_full_scans(server, *remote_queries) == 0


def test_a_column_that_is_not_read_is_not_scanned_for_its_type(server, remote, monkeypatch):
    server.execute(
        "create table accounts (id integer primary key, balance numeric, is_open boolean)",
        "insert into accounts values (1, 2, true)",
    )
    queries, fetch_rows = [], ServerConnector._fetch_rows
    monkeypatch.setattr(ServerConnector, "_fetch_rows", lambda self, q: queries.append(q) or fetch_rows(self, q))
    assert to_rows(remote.execute("select id from accounts where id = 1")) == [(1,)]
    assert not [query for query in queries if "balance" in query or "is_open" in query]
    assert to_rows(remote.execute("select balance, is_open from accounts")) == [(2, True)]


def test_text_of_different_collations_is_joined_by_its_bytes(server, remote):
    first, second = {
        "postgres": ('collate "C"', 'collate "en-x-icu"'),
        "mysql": ("collate utf8mb4_general_ci", "collate utf8mb4_unicode_ci"),
        "sqlite": ("collate nocase", "collate rtrim"),
    }[server.kind]
    server.execute(
        f"create table collated (a varchar(5) {first}, b varchar(5) {second})",
        "insert into collated values ('a', 'A'), ('b', 'a'), ('c', 'b ')",
    )
    assert to_rows(remote.execute("select x.a from collated x join collated y on x.a = y.b")) == [("a",)]
