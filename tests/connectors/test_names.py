"""A table name resolves to the table that the server itself would read."""

import pytest

import dmql
from tests.support import capture_error, to_records, to_rows


@pytest.mark.parametrize("server", ["postgres", "mysql"], indirect=True)
def test_table_names_that_differ_in_case(server, remote):
    server.execute('create table "Orders" as select 1 as a', "create table orders as select 'x' as b")
    upper, lower = [{"a": 1}], [{"b": "x"}]
    unquoted = lower if server.kind == "postgres" else upper
    for name, expected in {'"Orders"': upper, "orders": lower, 'shop."Orders"': upper, "Orders": unquoted}.items():
        assert to_records(remote.execute(f"select * from {name}")) == expected, name
        assert to_records(remote.execute(f"create or replace view v as from {name}; from v")) == expected, name
    assert to_rows(remote.execute('select "Orders".a, o.b from "Orders", orders o')) == [(1, "x")]
    assert to_records(remote.execute('mine statistics from "Orders"'))[0]["attribute"] == "a"


@pytest.mark.parametrize("server", ["postgres"], indirect=True)
def test_schemas_resolve_by_the_search_path(server):
    schemas = ["main", "front", "back", '"Back"']
    server.execute(
        *(f"create schema {schema}" for schema in schemas),
        *(f"create table {schema}.parts as select '{schema}' as origin" for schema in schemas),
        "create table back.spares as select 'back' as origin",
        "create table main.unlisted as select 1",
    )
    expected = {"parts": "front", "spares": "back"} | {f"{schema}.parts": schema for schema in schemas}
    with dmql.connect() as db:
        db.execute("connect :url as s", {"url": f"{server.address}?options=-csearch_path%3Dfront,back"})
        assert {name: to_rows(db.execute(f"from s.{name}"))[0][0] for name in expected} == expected
        assert "unlisted" in capture_error(db, "from s.unlisted").message


@pytest.mark.parametrize("server", ["mysql"], indirect=True)
def test_another_mysql_database_is_a_schema(server, remote):
    server.execute(
        "create database archive",
        "create table archive.kinds as select 7 as old",
        "grant select on archive.* to miner@localhost",
    )
    assert to_rows(remote.execute("select max(old), count(kind) from shop.archive.kinds, shop.kinds")) == [(7, 4)]
    assert len(remote.execute("from shop.shop.kinds")) == 4
    assert "missing" in capture_error(remote, "from shop.missing.kinds").message


@pytest.mark.parametrize("server", ["spark"], indirect=True)
def test_a_temporary_view_hides_only_the_unqualified_name(server, remote):
    server.execute("create table twin using parquet as select 1 as a", "create temporary view twin as select 2 as a")
    assert to_rows(remote.execute("select x.a, y.a as b from shop.twin x, shop.default.twin y")) == [(2, 1)]
