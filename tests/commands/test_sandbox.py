import runpy
import sqlite3
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import dmql
from tests.support import capture_error, to_rows

REJECTED_STATEMENTS = [
    "load 'secret.csv' as s",
    "load model 'secret.csv' as m",
    "select * from 'secret.csv'",
    'select * from "secret.csv"',
    "select * from 'secret.*'",
    "select * from read_text('secret.csv')",
    "select * from \"read_text\" /* hidden */ ('secret.csv')",
    "select * from query('select * from read_' || 'text(''secret.csv'')')",
    "select * from glob('*')",
    "characterize 'secret.csv'",
    "describe 'secret.csv'",
    "mine itemsets from sales where item in (select word from 'secret.csv') with count 1",
    "define hierarchy h on sales as 'a' if item in (from read_csv('secret.csv'))",
    "export sales to 'out.csv'",
    "copy sales to 'out.csv'",
    "explain analyze copy sales to 'out.csv'",
    "export database 'out'",
    "connect 'other.sqlite' as other",
    "attach 'out.duckdb'",
    "attach ':memory:' as more",
    "detach demo",
    "set enable_external_access = true",
    "reset memory_limit",
    "pragma enable_profiling",
    "call checkpoint()",
    "select * from enable_logging(storage = 'file', storage_path = 'out')",
    "install httpfs",
    "load json",
    "begin",
    "create secret (type http, bearer_token 'x')",
    "select current_setting('temp_directory')",
    "select path from duckdb_databases",
    "select * from pg_settings",
    "select * from dmql_catalog.definitions",
    "delete from sales",
    "update demo.sales set price = 0",
    "drop view frame",
    "create or replace view frame as select 1",
    "create macro sum(x) as 0",
    "with gone as (delete from sales returning *) select count(*) from gone",
    "explain analyze with gone as (delete from sales returning *) select 1",
    "explain (analyze) delete from sales",
    "mine itemsets from (with gone as (delete from sales returning *) from gone) with count 1",
    "select $$a$$; delete from sales",
    "select e'\\''; delete from sales; --'",
    "prepare sales as frame deduplicate",
    "summarize sales as frame",
]


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("secret.csv").write_text("word\nswordfish\n")
    with dmql.connect("demo", sandbox=True) as connection:
        connection.register("frame", pa.table({"update": [1, 2], "pg_score": [3, 4]}))
        yield connection


def test_nothing_is_read_written_or_changed(sandbox, tmp_path, subtests):
    state = "select count(*), sum(price), (select sum(pg_score) from frame) from sales"
    before = to_rows(sandbox.execute(state))
    for statement in REJECTED_STATEMENTS:
        with subtests.test(statement):
            assert "swordfish" not in str(capture_error(sandbox, statement))
    assert to_rows(sandbox.execute(state)) == before
    assert [path.name for path in tmp_path.iterdir()] == ["secret.csv"]


def test_locked_configuration_protects_without_statement_validation(sandbox, monkeypatch):
    monkeypatch.setattr("dmql.commands.sandbox.check_statement", lambda *arguments: None)
    for statement in ("from read_text('secret.csv')", "load 'secret.csv' as s", "copy frame to 'x'", "set threads = 1"):
        assert "swordfish" not in str(capture_error(sandbox, statement))


def test_queries_and_mining_work(sandbox):
    for statement in (
        "select sum(update), sum(pg_score), 'deleted' from frame, range(2)",
        "pivot students on gender using count(*) group by status",
        "use database demo; explain select 1",
        "mine associations as r from sales with support 5%; from r",
        "prepare customers as clean fill income with median; characterize clean",
        "define cube c [item]: sum(price) from sales; compute cube c; drill down on item",
        "show tables; describe sales",
    ):
        assert len(sandbox.execute(statement)), statement


def test_source_is_readable_and_demo_is_unavailable(tmp_path):
    with sqlite3.connect(tmp_path / "s.sqlite") as plain:
        plain.execute("create table t as select 1 as x")
    with dmql.connect(tmp_path / "s.sqlite", sandbox=True) as connection:
        assert to_rows(connection.execute("select sum(x) from t")) == [(1,)]
        assert "sandbox" in capture_error(connection, "use database demo").message


@pytest.mark.parametrize(
    "statement",
    [
        "select * from range(100000000)",
        "select list(range::text) from range(100000000)",
        "mine itemsets from wide with count 2",
        "mine associations from wide with count 2",
        "mine sequences from wide of item per basket over item with count 2",
        "cluster (select random() as x, random() as y from range(3000000)) into 2",
        "mine clusters from points using dbscan with radius 5",
    ],
)
def test_the_memory_limit_holds_and_the_connection_works_afterwards(statement):
    with dmql.connect(memory_limit="60MB") as connection:
        connection.register("wide", pa.table({"basket": [1, 2] * 21, "item": [n // 2 for n in range(42)]}))
        # In fewer dimensions, DBSCAN lists no neighbors, and fits in the limit.
        connection.register("points", pa.table(list(np.random.default_rng(0).normal(size=(4, 6000))), list("wxyz")))
        assert "memory" in str(capture_error(connection, statement)).lower()
        assert len(connection.execute("mine itemsets from wide with count 2 max_length 1")) == 21


@pytest.mark.parametrize("settings", [{"memory_limit": "lots"}, {"memory_limit": 5}, {"timeout": 0}, {"threads": 0}])
def test_invalid_limits_are_rejected(settings):
    with pytest.raises(dmql.Error):
        dmql.connect(**settings)


def test_the_example_application(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "recommender.py"))["main"](["pasta"])
    assert "bought by" in capsys.readouterr().out
