"""No statement silently loses modifications, uncommitted changes or unrelated files."""

import subprocess
import sys
import time
from pathlib import Path

import duckdb
import pytest

import dmql
from dmql.cli.main import main
from tests.support import capture_error, to_rows

WORKSPACE = "w.duckdb"
LOAD = "load 'f.csv' as t"
MINE = "classify (select i % 2 as x, i % 2 as y from range(40) r(i)) by y as m"
PREPARE = "create table t as select range as x from range(3); prepare t as pv normalize x"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("f.csv").write_text("a,b\n1,x\n2,y\n")


def execute_in_workspace(statements):
    with dmql.connect(workspace=WORKSPACE) as db:
        return to_rows(db.execute(statements))


def execute_externally(statement):
    with duckdb.connect(WORKSPACE) as client:
        return client.execute(statement).fetchall()


@pytest.mark.parametrize(
    "change",
    [
        "update t set a = 3 - a",
        "insert into t values (null, null)",
        "delete from t",
        "alter table t rename b to c",
        "alter table t add column c integer",
    ],
)
def test_a_table_modified_by_another_client_needs_overwrite(change):
    execute_in_workspace(LOAD)
    expected = execute_externally(f"{change}; from t")
    with pytest.raises(dmql.Error, match="modified by another client"):
        execute_in_workspace(LOAD)
    assert execute_externally("from t") == expected
    assert execute_in_workspace(f"{LOAD} with overwrite; from t") == [(1, "x"), (2, "y")]


@pytest.mark.parametrize(
    "script", [f"{LOAD}; delete from t where a = 1; from t", f"{MINE}; delete from m.metrics; from m"]
)
def test_a_script_that_modifies_its_own_tables_can_be_run_again(script):
    expected = execute_in_workspace(script)
    execute_externally("create table unrelated as select 1")
    assert execute_in_workspace(script) == expected


@pytest.mark.parametrize("execute_change", [execute_in_workspace, execute_externally])
@pytest.mark.parametrize("change", ["delete from m", "delete from m.metrics", "create table m.notes as select 1"])
def test_a_modified_result_needs_overwrite(change, execute_change):
    expected = execute_in_workspace(MINE)
    execute_change(change)
    with dmql.connect(workspace=WORKSPACE) as db:
        assert "with overwrite" in capture_error(db, MINE).hint
        assert to_rows(db.execute(f"{MINE} with seed 0 overwrite")) == expected
        assert to_rows(db.execute(MINE)) == expected


def test_only_modified_results_are_protected_in_memory(db):
    db.execute(f"{MINE}; export model m to 'm.json'; summarize m as s")
    db.execute("create table copied as from m; create table metrics as from m.metrics; begin; delete from m; rollback")
    db.execute(MINE)
    db.execute("alter table m add column remark text")
    for statement in (MINE, "summarize copied as m", "load model 'm.json' as m"):
        assert "has been modified" in capture_error(db, statement).message
    assert "has been modified" in capture_error(db, "summarize s as r; delete from r; summarize s as r").message
    assert "data table" in capture_error(db, "summarize s as copied with overwrite").message
    assert "named result" in capture_error(db, "summarize s with overwrite").message


def test_a_table_without_a_checksum_needs_overwrite():
    execute_in_workspace(LOAD)
    execute_externally("""update dmql_catalog.definitions set definition = '{"name":"t"}' where kind = 'origin'""")
    with pytest.raises(dmql.Error, match="no checksum"):
        execute_in_workspace(LOAD)


@pytest.mark.parametrize("query", ["from pv", "prepare pv as outer_view deduplicate; from outer_view"])
def test_a_view_is_refitted_after_another_client_writes(query):
    execute_in_workspace(PREPARE)
    execute_externally("insert into t values (16)")
    assert execute_in_workspace(query) == [(0,), (1 / 16,), (2 / 16,), (1,)]


@pytest.mark.parametrize("ending", ["", "; select error('stop')"])
def test_the_command_line_reports_an_open_transaction(ending, capsys):
    assert main(["--workspace", WORKSPACE, "-c", f"begin; create table q as select 1{ending}"]) == 1
    stderr = capsys.readouterr().err
    assert "rolled back" in stderr
    assert ("stop" in stderr) == bool(ending)
    assert execute_externally("show tables") == []


def test_a_transaction_can_span_scripts():
    assert main(["--workspace", WORKSPACE, "-c", "begin; create table q as select 1", "-c", "commit"]) == 0
    assert execute_externally("from q") == [(1,)]


def test_close_reports_an_open_transaction_on_a_file(db):
    with pytest.raises(dmql.Error, match="rolled back"):
        execute_in_workspace("begin; create table q as select 1")
    with pytest.raises(dmql.Error, match="no table `missing`"):
        execute_in_workspace("begin; from missing")
    db.execute("attach 'other.duckdb'; begin; create table other.q as select 1")
    with pytest.raises(dmql.Error, match="rolled back"):
        db.close()
    assert to_rows(dmql.query("begin; select 1")) == [(1,)]


def test_a_discarded_connection_warns_of_its_open_transaction():
    connection = dmql.connect(workspace=WORKSPACE)
    connection.execute("begin; create table q as select 1")
    with pytest.warns(RuntimeWarning, match="rolled back"):
        del connection


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "commit"])
def test_exiting_warns_of_an_open_transaction(ending):
    statements = f"begin; create table q as select 1; {ending}"
    program = f"import dmql; db = dmql.connect(workspace={WORKSPACE!r}); db.execute({statements!r})"
    stderr = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr
    assert ("rolled back" in stderr) == (not ending)


def test_a_report_replaces_only_a_report(capsys):
    Path("notes.html").write_text("<p>notes</p>")
    assert main(["-c", "select 1; export to 'page.html'"]) == 0
    for name in ("notes.html", "page.html"):
        expected = Path(name).read_bytes()
        assert main(["--report", name, "-c", "select 1"]) == 1
        assert "is not a dmql report" in capsys.readouterr().err
        assert Path(name).read_bytes() == expected
    for text in ("first_run", "second_run"):
        assert main(["--report", "report.html", "-c", f"select '{text}'"]) == 0
        assert text in Path("report.html").read_text()


def test_a_sandbox_never_writes_to_its_workspace():
    execute_in_workspace(f"{PREPARE}; {MINE}")
    expected = Path(WORKSPACE).read_bytes()
    with (
        dmql.connect("demo", workspace=WORKSPACE, sandbox=True) as first,
        dmql.connect(workspace=WORKSPACE, sandbox=True) as second,
    ):
        first.execute("drop model m; prepare t as pv bin x into 2; summarize t as added")
        assert to_rows(second.execute("from pv")) == [(0,), (0.5,), (1,)]
        assert len(second.execute("predict m from t")) == 3
        assert "no table" in capture_error(second, "from added").message
    assert Path(WORKSPACE).read_bytes() == expected


def test_a_sandbox_needs_an_existing_closed_workspace():
    with pytest.raises(dmql.Error, match="cannot copy"):
        dmql.connect(workspace=WORKSPACE, sandbox=True)
    assert not Path(WORKSPACE).exists()
    with dmql.connect(workspace=WORKSPACE), pytest.raises(dmql.Error, match="cannot copy"):
        dmql.connect(workspace=WORKSPACE, sandbox=True)


@pytest.mark.slow
@pytest.mark.parametrize("function", ["jaro_similarity", "jaro_winkler_similarity"])
def test_an_uninterruptible_function_blocks_neither_close_nor_exit(function):
    program = f"""
import dmql, pyarrow as pa
db = dmql.connect()
db.execute("select 1")
db.session.timeout = 1
for action in (
    lambda: db.execute("select {function}(repeat('ab', 1500000), repeat('bc', 1500000))"),
    lambda: db.execute("select 1"),
    lambda: db.register("t", pa.table({{"x": [1]}})),
    lambda: (db.close(), db.execute("select 1")),
):
    try:
        action()
    except dmql.Error as error:
        print(error.message)
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=True)
    expected = ["exceeded `timeout`", "cannot be interrupted", "cannot be interrupted", "is closed"]
    for text, line in zip(expected, process.stdout.splitlines(), strict=True):
        assert text in line


@pytest.mark.slow
def test_a_write_that_outlives_its_timeout_changes_nothing(db):
    db.execute("create table t (x double)")
    db.session.timeout = 0.1
    slow_value = "jaro_similarity(repeat('ab', n), repeat('bc', n)) from (select 250000 + range as n from range(1))"
    assert "exceeded `timeout`" in capture_error(db, f"insert into t select {slow_value}").message
    db.session.timeout, deadline = None, time.monotonic() + 120
    while db.session.is_running and time.monotonic() < deadline:
        time.sleep(0.05)
    assert to_rows(db.execute("from t")) == []


@pytest.mark.parametrize("statement", ["predict m from t as r", "evaluate m from t as r", "compute cube c as r"])
def test_every_named_result_accepts_overwrite(db, statement):
    db.execute("create table t as select range % 2 as x, x as y from range(40); classify t by y as m")
    expected = to_rows(db.execute(f"define cube c [x]: sum(y) from t; {statement}; from r"))
    db.execute("delete from r")
    assert "with overwrite" in capture_error(db, statement).hint
    assert "no option" in capture_error(db, f"{statement} with overwrite seed 1").message
    assert to_rows(db.execute(f"{statement} with overwrite; from r")) == expected


def test_a_renamed_result_keeps_its_side_tables_and_model():
    execute_in_workspace(f"{MINE}; alter table m.metrics add remark text default 'checked'")
    execute_in_workspace("create table m.notes as select 7; alter table m rename to Earlier")
    with dmql.connect(workspace=WORKSPACE) as db:
        db.execute(MINE)
        assert to_rows(db.execute("select distinct remark from earlier.metrics")) == [("checked",)]
        assert to_rows(db.execute("from earlier.notes")) == [(7,)]
        assert len(db.execute("predict earlier from (select 1 as x)")) == 1
        assert "has been modified" in capture_error(db, "summarize m as earlier").message
        db.execute("drop result earlier; alter table m rename to earlier")
        assert "remark" not in db.execute("from earlier.metrics").columns


@pytest.mark.parametrize("execute_change", [execute_in_workspace, execute_externally])
def test_replacing_a_result_keeps_its_modified_side_tables(execute_change):
    execute_in_workspace(MINE)
    execute_change("alter table m.metrics add remark text default 'checked'")
    execute_in_workspace("create or replace table m as from m limit 1")
    assert execute_in_workspace("select distinct remark from m.metrics") == [("checked",)]


def test_dropping_the_table_of_a_result_keeps_the_user_tables_in_its_schema(db):
    db.execute(f"{MINE}; create or replace table m as select 1; drop table m; {MINE}; delete from m; drop table m")
    assert to_rows(db.execute(f"{MINE}; create table m.notes as select 7; drop table m; from m.notes")) == [(7,)]
