"""No state of one connection is visible to another."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

import dmql

SALES = pa.table({"basket": [1, 1, 2, 2, 3], "item": list("ababa")})
STATE_QUERIES = [
    "select name, value from duckdb_settings() where name <> 'temp_directory' order by 1",
    "select database_name, schema_name from duckdb_schemas() order by all",
    "select table_name from duckdb_tables() union all select view_name from duckdb_views() where not internal",
    "select name from duckdb_variables()",
    "select name from duckdb_secrets()",
    "show results",
    "show cubes",
]


def fetch_state():
    with dmql.connect() as db:
        return [db.execute(query).to_arrow().to_pylist() for query in STATE_QUERIES]


@pytest.fixture(scope="module")
def initial_state():
    return fetch_state()


@pytest.mark.parametrize(
    ("statement", "options"),
    [
        ("mine itemsets from sales with support 50%", {}),
        ("mine itemsets as kept from sales with support 50%; select count(*) from kept", {"threads": 3}),
        ("define cube shop [item]: count(*) from sales; compute cube shop", {}),
        ("select 1", {"memory_limit": "100MB"}),
        ("select 1", {"sandbox": True}),
        ("set global default_order = 'desc'", {}),
        ("create secret mine (type http, bearer_token 'x')", {}),
        ("attach ':memory:' as other", {}),
        ("use database demo", {}),
        ("begin; create table t (a int)", {}),
        ("select * from enable_logging()", {}),
    ],
)
def test_closed_connection_leaks_no_state(initial_state, statement, options):
    with dmql.connect(**options) as db:
        db.register("sales", SALES)
        db.execute(statement)
    db.close()
    assert fetch_state() == initial_state


def test_open_connections_share_nothing():
    def mine_own_rows(number):
        text = "mine itemsets as kept from t per row with count 1; select items[1] from kept"
        return dmql.query(text, t=pa.table({"a": [f"v{number}"] * 2 + ["v"]})).to_arrow()[0].to_pylist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(mine_own_rows, range(12))) == [[f"a=v{number}", "a=v"] for number in range(12)]


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads as Linux shows them")
def test_closed_connection_leaves_no_threads_or_temp_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = set(os.listdir("/proc/self/task"))
    dmql.connect(threads=4).close()
    assert set(os.listdir("/proc/self/task")) <= before
    assert not list(tmp_path.iterdir())


def test_rollback_of_the_first_definition_keeps_the_catalog_usable():
    with dmql.connect() as db:
        db.register("sales", SALES)
        db.execute("begin; define cube lost [item]: count(*) from sales; rollback")
        assert len(db.execute("show cubes")) == 0
        assert len(db.execute("define cube shop [item]: count(*) from sales; show cubes")) == 1


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_can_connect_and_preserves_the_parent_connection():
    script = """
import os, sys, dmql
compute_total = lambda: dmql.query("select sum(i) from t", t=rows).to_arrow()[0][0].as_py()
rows = dmql.query("select unnest(range(500000)) as i").to_arrow()
with dmql.connect(threads=3) as parent:
    (temp_directory,) = parent.execute("select current_setting('temp_directory')").to_arrow()[0].to_pylist()
    expected = compute_total()
    if (child := os.fork()) == 0:
        sys.exit(compute_total() != expected)
    sys.exit(os.waitpid(child, 0)[1] != 0 or compute_total() != expected or not os.path.isdir(temp_directory))
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
