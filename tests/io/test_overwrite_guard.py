"""`load` replaces what can be reproduced, and nothing else."""

import pytest

import dmql
from tests.support import capture_error, join_notes, to_rows

LOAD = "load 'f.csv' as t"
CLEANING = f"{LOAD}; delete from t where a = 1; create or replace table t as select a * 10 as a from t"
MODEL = "classify (select i % 2 as x, i % {} as y from range(40) r(i)) by y as {} with holdout 0"


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.csv").write_text("a,b\n1,x\n2,y\n")
    return tmp_path


@pytest.mark.parametrize(
    "statement",
    [
        "create table t as select 5",
        "create temp table t as select 5",
        "create view t as select 5",
        "prepare (select 5 as a) as t deduplicate",
        "summarize (select 5 as a) as t",
        MODEL.format(2, "t"),
    ],
)
def test_user_created_object_needs_overwrite(db, statement):
    db.execute(statement)
    before = to_rows(db.execute("from t"))
    assert "with overwrite" in capture_error(db, LOAD).hint
    assert to_rows(db.execute("from t")) == before
    assert "replacing the existing" in join_notes(db.execute(f"{LOAD} with overwrite"))
    assert to_rows(db.execute(f"{LOAD}; from t")) == [(1, "x"), (2, "y")]


@pytest.mark.parametrize(
    "change",
    [
        "update main.T set a = 7",
        "insert into \"t\" values (3, 'z')",
        "with odd as (select 1) delete from t where a in (from odd)",
        "merge into t using (select 1 as a) s using (a) when matched then update set b = 'w'",
        "truncate t",
        "alter table if exists t add column c integer",
        "create or replace table t as select a from t",
        "copy t from 'f.csv'",
    ],
)
def test_modified_table_needs_overwrite(db, change):
    db.execute(LOAD)
    db.execute(change)
    assert "modified since it was loaded" in capture_error(db, LOAD).message


def test_reads_failures_and_rollbacks_are_not_modifications(db):
    db.execute(LOAD)
    db.execute("create table u as from t; insert into u from t; update u set a = 1 from t; copy t to 'g.csv'")
    db.execute("begin; delete from t; rollback")
    capture_error(db, "update t set a = 'no number'")
    assert "replacing the existing table" in join_notes(db.execute("load 'g.csv' as t"))


def test_a_script_that_cleans_its_table_can_be_run_again(directory):
    for ending in ("", "; select 'edited'"):
        (directory / "clean.dmql").write_text(CLEANING + ending)
        with dmql.connect(workspace="w.duckdb") as db:
            db.run("clean.dmql")
            assert to_rows(db.execute("from t")) == [(20,)]
    with dmql.connect(workspace="w.duckdb") as db:
        assert "modified" in capture_error(db, LOAD).message
        db.execute("update t set a = 21")
        with pytest.raises(dmql.Error, match="modified"):
            db.run("clean.dmql")


def test_identical_statement_text_can_be_run_again(db):
    assert [to_rows(db.execute(f"{CLEANING}; from t")) for _ in range(2)] == [[(20,)]] * 2


def test_a_table_with_no_load_record_needs_overwrite():
    with dmql.connect(workspace="w.duckdb") as db:
        db.execute(f"{LOAD}; update t set b = 'w'; delete from dmql_catalog.definitions where kind = 'origin'")
    with dmql.connect(workspace="w.duckdb") as db:
        assert "no load record" in capture_error(db, LOAD).message
        assert to_rows(db.execute("select distinct b from t")) == [("w",)]


def test_a_dropped_table_can_be_loaded_again(db):
    db.execute(f"{LOAD}; drop table t")
    assert len(db.execute(f"{LOAD}; {LOAD}; from t")) == 2


def test_a_model_file_replaces_only_itself_or_another_file(db):
    db.execute(f"{MODEL.format(2, 'm')}; export model m to 'm.json'; {MODEL.format(4, 'other')}")
    assert "drop model other" in capture_error(db, "load model 'm.json' as other").hint
    db.execute("export model other to 'other.json'; load model 'm.json' as m")
    assert "replacing the previous" in join_notes(db.execute("load model 'other.json' as m"))
