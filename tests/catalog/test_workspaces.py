import os
import random
import subprocess
import sys
import time
from datetime import datetime, timedelta

import duckdb
import pyarrow as pa
import pytest

import dmql
from dmql.catalog.workspace import FORMAT_VERSION
from tests.support import capture_error, join_notes, run_cli, to_records, to_rows

SCRIPT = """
load 'people.csv' as people;
create view adults as select * from people where age >= 18;
prepare people as clean fill age with median bin age into 2;
define hierarchy region for city as {'Oslo', 'Bergen'} < 'Norway', {'Rome'} < 'Italy';
define cube census [city]: heads = count(*) from people;
mine characteristics as profile from people in relevance to city generalize city
"""
QUERIES = ["from people", "from adults", "from clean", "from profile", "compute cube census", "show tables"]


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "people.csv").write_text("age,city\n10,Oslo\n30,Bergen\n,Rome\n50,Rome\n")
    return tmp_path / "work.duckdb"


def get_open_error(path):
    with pytest.raises(dmql.Error) as raised:
        dmql.connect(workspace=path)
    return str(raised.value)


def test_renamed_workspace_reopens_with_all_objects(path):
    with dmql.connect(workspace=path) as db:
        db.execute(SCRIPT)
        before = [to_records(db.execute(query)) for query in QUERIES]
    os.remove("people.csv")
    assert os.listdir() == [path.name]
    with dmql.connect(workspace=path.rename("it's 100% new?.db")) as db:
        assert [to_records(db.execute(query)) for query in QUERIES] == before


def test_show_gives_each_statement_and_its_time(path):
    with dmql.connect(workspace=path) as db:
        db.execute(SCRIPT)
        shown = [
            row for subject in ("tables", "hierarchies", "cubes") for row in to_records(db.execute(f"show {subject}"))
        ]
        assert {row["statement"] for row in shown} == set(SCRIPT.strip().split(";\n"))
        assert all(abs(row["created"] - datetime.now()) < timedelta(minutes=5) for row in shown)
        assert [row["kind"] for row in shown[:4]] == ["view", "prepared view", "table", "result"]
        db.execute("alter table people add column x int; create or replace view clean as select 1; drop view adults")
        assert [(row["kind"], row["statement"]) for row in to_records(db.execute("show tables"))][:2] == [
            ("view", "create or replace view clean as select 1"),
            ("table", "load 'people.csv' as people"),
        ]


def test_rollback_discards_definitions(path):
    with dmql.connect(workspace=path) as db:
        db.execute(f"begin; {SCRIPT}; show hierarchies; rollback")
        assert not any(len(db.execute(f"show {subject}")) for subject in ("tables", "hierarchies", "cubes", "results"))


def test_passwords_and_parameters_are_not_stored(path):
    with dmql.connect(workspace=path) as db:
        db.execute(
            "create table t as select length('postgresql://me:s3cr@t@host/db') + length('host=h password=s3cr') "
            "+ length(:secret) as n",
            {"secret": "s3cr"},
        )
        assert "me:***@host" in to_records(db.execute("show tables"))[0]["statement"]
    assert b"s3cr" not in path.read_bytes()


def test_views_over_the_demo_work_on_reopening(path):
    with dmql.connect("demo", workspace=path) as db:
        db.execute("create view tall as from students where gpa > 3; prepare students as clean bin gpa into 3")
        before = to_rows(db.execute("from tall")), to_rows(db.execute("from clean"))
    with dmql.connect(workspace=path) as db:
        assert (to_rows(db.execute("from tall")), to_rows(db.execute("from clean"))) == before
        db.execute("use database workspace")
    with dmql.connect(workspace=path) as db:
        assert [row["name"] for row in to_records(db.execute("show tables"))] == ["clean", "tall"]


def test_view_over_a_frame_works_once_it_is_registered(path):
    with dmql.connect(workspace=path) as db:
        db.register("frame", pa.table({"x": [0, 5, 10]}))
        db.execute("prepare frame as scaled normalize x; create table kept as from frame")
    with dmql.connect(workspace=path) as db:
        assert "no table `frame`" in capture_error(db, "from scaled").message
        assert len(db.execute("from kept")) == 3
        db.register("frame", pa.table({"x": [0, 50, 200]}))
        assert to_rows(db.execute("from scaled")) == [(0,), (0.25,), (1,)]


def test_stale_view_is_refitted_in_the_next_session(path):
    with dmql.connect(workspace=path) as db:
        db.execute("create table t as from range(3); prepare t as scaled normalize range; insert into t values (8)")
    with dmql.connect(workspace=path) as db:
        assert to_rows(db.execute("select max(range) from scaled")) == [(1,)]


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", b"SQLite format 3\0" + bytes(20_000)], ids=len)
def test_other_file_format_is_rejected_unmodified(path, content):
    path.write_bytes(content)
    assert "is not a workspace" in get_open_error(path)
    assert path.read_bytes() == content


def test_plain_duckdb_file_is_rejected_unmodified(path):
    with duckdb.connect(path) as other:
        other.execute("pragma disable_checkpoint_on_shutdown; create table t as select 1")
    before = {file.name: file.read_bytes() for file in path.parent.iterdir()}
    assert "but not a workspace" in get_open_error(path)
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == before


def test_newer_format_is_rejected(path):
    dmql.connect(workspace=path).close()
    with duckdb.connect(path) as other:
        other.execute(f"update dmql_catalog.format set version = {FORMAT_VERSION + 1}, written_by = '9.0'")
    before = path.read_bytes()
    assert f"format {FORMAT_VERSION + 1}, from dmql 9.0" in get_open_error(path)
    assert path.read_bytes() == before


def test_paths_that_cannot_be_workspaces(path):
    assert "no directory" in get_open_error("nowhere/work.duckdb")
    assert "not a file" in get_open_error(path.parent)
    assert "not a file" in get_open_error("")


@pytest.mark.slow
def test_lock_error_names_the_owning_process(path):
    with dmql.connect(workspace=path) as db:
        assert "open already" in get_open_error(path)
        second = run_cli("--workspace", path, "-c", "show tables")
        assert (second.returncode, f"is open in process {os.getpid()}" in second.stderr) == (1, True)
        db.execute("create table t as select 1 as a")
    assert (
        run_cli("--workspace", path, "--format", "csv", "-c", "insert into t values (2); from t").stdout == "a\n1\n2\n"
    )
    assert not path.with_suffix(".duckdb.wal").exists()


WRITER = """
import sys, dmql
db = dmql.connect(workspace=sys.argv[1])
for size in range(int(sys.argv[2]), 10**6):
    db.execute(f"create or replace table t as select range % {size} as k, range % 7 as v from range({size} * 500)")
    db.execute(f"mine characteristics as r from t in relevance to k with attribute {size} relation {size}")
    db.execute(f"prepare t as p normalize k sample 100% seed {size}")
    print(size, flush=True)
"""


@pytest.mark.slow
def test_statements_are_atomic_when_the_writer_is_killed(path):
    """Every statement names its size, so a table that disagrees with its definition is detected."""
    generator = random.Random(0)
    for start in (200, 300, 400):
        with subprocess.Popen([sys.executable, "-c", WRITER, path, str(start)], stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            start_time = time.monotonic()
            done = int(writer.stdout.readline())
            time.sleep(generator.random() * (time.monotonic() - start_time))
            writer.kill()
        with dmql.connect(workspace=path) as db:
            statements = {row["name"]: row["statement"] for row in to_records(db.execute("show tables"))}
            ((size, count),) = to_rows(db.execute("select max(k) + 1, count(*) from t"))
            assert (size >= done, count, f"% {size} " in statements["t"]) == (True, size * 500, True)
            assert statements["r"].endswith(f"relation {len(db.execute('from r'))}")
            assert to_rows(db.execute("select max(k) from p")) == [(1,)]


@pytest.mark.slow
@pytest.mark.parametrize("statement", ["load 'people.csv' as r with overwrite", "characterize t as r", "drop table r"])
def test_crash_between_table_and_definition_writes_changes_nothing(path, statement):
    with dmql.connect(workspace=path) as db:
        db.execute("create table t as select range % 3 as k from range(9); characterize t as r where k > 0")
        before = [to_records(db.execute(query)) for query in ("show tables", "show results", "from r")]
    crash_script = """
import os, sys, dmql
from dmql.catalog.catalog import Catalog
db = dmql.connect(workspace=sys.argv[1])
Catalog._execute_write = lambda *arguments, **named: os._exit(9)
db.execute(sys.argv[2])
"""
    assert subprocess.run([sys.executable, "-c", crash_script, path, statement], check=False).returncode == 9
    with dmql.connect(workspace=path) as db:
        assert [to_records(db.execute(query)) for query in ("show tables", "show results", "from r")] == before


def test_describe_and_drop_distinguish_results_from_models(demo):
    demo.execute("characterize graduates as profile")
    assert "created by: characterize graduates as profile" in join_notes(demo.execute("describe result profile"))
    assert "not a model" in capture_error(demo, "drop model profile").message
    assert capture_error(demo, "drop result profil").hint == "did you mean `profile`?"
    assert len(demo.execute("drop result profile; show results")) == 0


def test_truncated_file_is_rejected_unmodified(path):
    with dmql.connect(workspace=path) as db:
        db.execute("create table t as from range(1000)")
    path.write_bytes(content := path.read_bytes()[:20_000])
    assert "cannot open the workspace" in get_open_error(path)
    assert path.read_bytes() == content


def test_a_side_table_does_not_reserve_its_name(demo):
    demo.execute("cluster customers as c into 2")
    side_table = to_records(demo.execute("from c.profile"))
    result = to_records(demo.execute("characterize graduates as profile"))
    assert to_records(demo.execute("from profile")) == result
    assert to_records(demo.execute("from c.profile")) == side_table
    assert to_records(demo.execute("drop result profile; from c.profile")) == side_table
    assert "is a data table" in capture_error(demo, "characterize graduates as customers").message
