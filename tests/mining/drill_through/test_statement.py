"""Tests which result and row `drill through` refers to, stored results, and changed sources."""

import pickle
from datetime import date

import pytest

import dmql
from tests.mining.drill_through.support import CHANGED, iter_drills, to_ids
from tests.support import capture_error, join_notes, to_records, to_rows

CREATE = "create table t as select id, id % 3 as k, id // 4 as b, date '2024-01-01' + id::int as d from range(40) _(id)"
DESCRIBE = "characterize t in relevance to k"


@pytest.fixture(autouse=True)
def _create_table(db):
    db.execute(CREATE)


def test_row_is_counted_after_the_result_clauses(db):
    db.execute(f"{DESCRIBE} such that k > 0 order by k desc")
    result = db.execute("drill through row :n", {"n": 1})
    assert to_ids(to_records(result)) == list(range(2, 40, 3))
    assert result.notes == ["13 rows for row 1: k 2"]


def test_sql_and_drills_keep_the_last_result_and_its_navigation(db):
    db.execute("define cube c [k]: n = count(*) from t; compute cube c; drill through row 1 as first; select 1")
    assert len(db.execute("drill through row 2")) == 13
    assert to_rows(db.execute("roll up on k")) == [(40,)]
    assert len(db.execute("drill through row 1")) == 40
    assert to_rows(db.execute("select count(*) from first")) == [(14,)]


def test_parameters_of_the_first_statement_still_apply(db):
    parameters = {"since": date(2024, 1, 11), "ids": [12, 15, 3, 16], "text": "it's", "least": -1, "n": 0.5}
    condition = "d >= :since and id in :ids and :text = 'it''s' and id - :least > :n"
    db.execute(f"{DESCRIBE} where {condition}", parameters)
    assert to_ids(to_records(db.execute("drill through row 1", {"since": 0}))) == [12, 15]


@pytest.mark.parametrize("source", ["t with sample 50% seed 4", "v", "t join range(9) on t.b = range", "prepared"])
def test_other_sources_give_the_counted_rows(db, source):
    db.execute("create view v as from t where id > 5; prepare t as prepared bin id into 3")
    for record, rows in iter_drills(db, f"mine characteristics from {source} in relevance to k"):
        assert len(rows) == record["count"]


def test_reopened_workspace_reads_tables_files_and_members(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ("tuples", "patterns", "paths", "segments")
    with dmql.connect(workspace=tmp_path / "work.duckdb") as connection:
        connection.execute(f"{CREATE}; export t to 'rows.csv'")
        connection.execute("characterize t as tuples in relevance to k where id > :n", {"n": 20})
        connection.execute("mine itemsets as patterns from 'rows.csv' of k per b where id < 9 with count 1")
        connection.execute("mine sequences as paths from t of k per b over d with max_gap '1 day' count 1")
        connection.execute("cluster t as segments in relevance to b into 2")
        expected = [to_rows(connection.execute(f"drill through {name} row 2")) for name in names]
    monkeypatch.chdir(tmp_path.parent)
    with dmql.connect(workspace=tmp_path / "work.duckdb") as connection:
        assert all(expected)
        assert [to_rows(connection.execute(f"drill through {name} row 2")) for name in names] == expected
        (tmp_path / "rows.csv").unlink()
        assert "cannot be read" in capture_error(connection, "drill through patterns row 1").message


@pytest.mark.parametrize(
    ("statement", "change", "difference"),
    [
        (DESCRIBE, "delete from t where id = 0", "the row count was 14 and is now 13"),
        ("mine itemsets from t of k per b", "delete from t where b = 0", "the basket count was 10 and is now 9"),
        (
            "define cube c [k]: s = sum(id) from t; compute cube c",
            "update t set id = id + 1",
            "s was 273 and is now 287",
        ),
        ("cluster t in relevance to b into 2", "delete from t where id = 0", "it had 40 rows and has 39"),
    ],
)
def test_changed_source_is_reported(db, statement, change, difference):
    db.execute(f"{statement}; {change}")
    assert f"{CHANGED} since the result was made: {difference}" in join_notes(db.execute("drill through row 1"))


def test_deleted_outlier_is_reported(db):
    db.execute("insert into t values (999, 0, 0, null); mine outliers from t in relevance to id using iqr")
    db.execute("delete from t where id = 999")
    assert "it no longer has this row" in join_notes(db.execute("drill through row 1"))


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("drill through row 1", "there is no result"),
        ("drill through absent row 1", "absent"),
        (f"{DESCRIBE}; drill through row 4", "has 3 rows, so it has no row 4"),
        (f"{DESCRIBE}; drill through row 0", "row"),
        (f"{DESCRIBE}; drop table t; drill through row 1", "the source of the result cannot be read"),
        (f"{DESCRIBE}; alter table t drop k; drill through row 1", "there is no column `k`"),
        ("characterize t as r; drill through r row 1 as r", "would replace the result itself"),
        (
            "characterize t as r in relevance to k; alter table r drop k; drill through r row 1",
            "no longer has the column `k`",
        ),
        ("mine correlations from t; drill through row 1", "do not record their source rows"),
        ("classify t by k as m using bayes; drill through m row 1", "do not record their source rows"),
        ("characterize (from t where random() < 2); drill through row 1", "do not record their source rows"),
    ],
)
def test_errors_name_their_cause(db, statements, message):
    assert message in capture_error(db, statements).message


def test_explain_shows_the_query(db):
    db.execute("mine sequences from t of k per b over d top 5")
    for prefix in ("explain", "explain analyze"):
        plan = "\n".join(line for (line,) in to_rows(db.execute(f"{prefix} drill through row 5")))
        assert all(name in plan for name in ("SelectSourceRows", "MatchEvents", "SelectBaskets", "HAVING"))


def test_sandbox_allows_it():
    with dmql.connect("demo", sandbox=True) as connection:
        ((count,),) = to_rows(connection.execute("mine itemsets as top1 from sales top 1; select count from top1"))
        assert len({row["order_id"] for row in to_records(connection.execute("drill through row 1"))}) == count


def test_result_stays_picklable(db):
    result = db.execute(DESCRIBE)
    assert to_rows(pickle.loads(pickle.dumps(result))) == to_rows(result)
