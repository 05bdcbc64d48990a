"""Checks the write targets found in SQL text against the tables that DuckDB really changes."""

import duckdb
import pytest

from dmql.backend.statement_analysis import extract_identifiers, find_write_targets
from tests.support import to_rows

TABLES = ("t", "u", "my table", "temp")


def fetch_contents(connection):
    names = [name for (name,) in connection.execute("select table_name from duckdb_tables()").fetchall()]
    return {name.lower(): connection.execute(f'from "{name}"').fetchall() for name in names}


@pytest.mark.parametrize(
    "statement",
    [
        "select a as update from t",
        "insert into u from t",
        "insert into memory.main.T (a) select a from u",
        'update "My Table" set a = u.a + 1 from u',
        "delete from /* u */ temp where a in (from t)",
        "with a as (select 1 as copy) delete from t",
        "with removed as (delete from t returning *) select count(*) from removed, u",
        "merge into t using u using (a) when matched then update set a = 9",
        "explain analyze truncate table t",
        "create or replace table t as select a + 1 as a, 'delete from u' as b from u",
        "create table if not exists v as from t",
        "alter table t add column u integer",
        "alter table t rename to v",
        "drop table if exists t",
        "comment on table t is 'update u'",
    ],
)
def test_write_targets_are_the_changed_tables(statement):
    with duckdb.connect() as connection:
        for name in TABLES:
            connection.execute(f'create table "{name}" as select 1 as a')
        before = fetch_contents(connection)
        connection.execute(statement).fetchall()
        after = fetch_contents(connection)
    names = before.keys() | after.keys()
    assert find_write_targets(statement) & names == {name for name in names if before.get(name) != after.get(name)}


@pytest.mark.parametrize("text", ["delete from e't'", "delete from 't", "delete from /* t"])
def test_unclear_text_reports_every_word(text):
    assert "t" in find_write_targets(text)


def test_identifiers_of_text_that_cannot_be_tokenized():
    assert extract_identifiers("from Sales where note = 'unclosed") >= {"sales", "note"}


def test_delete_inside_a_query_invalidates_prepared_views(db):
    db.execute("create table t as from range(5); prepare t as scaled normalize range")
    db.execute("with removed as (delete from t where range > 2 returning *) select count(*) from removed")
    assert to_rows(db.execute("select max(range) from scaled")) == [(1,)]
