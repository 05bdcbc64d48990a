"""Checks that relationships are read from sources, defined, dropped and kept in a workspace."""

import sqlite3
from contextlib import closing

import pytest

import dmql
from dmql.catalog.snapshot import CatalogSnapshot
from dmql.completion import complete_text
from tests.support import capture_error, to_rows

TABLES = (
    "create table trains as from range(3) t(id); create table cars as select range % 3 as tid, 'x' as s from range(6)"
)
DEFINITION = "define relationship cars (tid) references trains (id)"


def list_relationships(connection):
    return [row[:2] for row in to_rows(connection.execute("show relationships"))]


def test_workspace_keeps_a_relationship_until_it_is_dropped(tmp_path):
    with dmql.connect(workspace=tmp_path / "w.duckdb") as connection:
        connection.execute(f"{TABLES}; {DEFINITION}; define relationship CARS (TID) references main.Trains (ID)")
    with dmql.connect(workspace=tmp_path / "w.duckdb") as connection:
        assert list_relationships(connection) == [("cars (tid) references trains (id)", "defined")]
        assert to_rows(connection.execute("select version from dmql_catalog.format")) == [(1,)]
        connection.execute("drop table cars; drop relationship cars (tid)")
        assert list_relationships(connection) == []


def test_sqlite_keys_may_omit_columns_differ_in_case_or_dangle(db, tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.sqlite")) as source:
        source.executescript(
            "create table P (a, b, primary key (b, a));"
            "create table c (x, y, z references missing (id), foreign key (x, y) references p)"
        )
    db.execute("connect :path as a", {"path": str(tmp_path / "a.sqlite")})
    assert list_relationships(db) == [("a.c (x, y) references a.P (b, a)", "source")]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("define relationship trains (id) references cars (tid)", "cars (tid) is not unique"),
        ("define relationship cars (tid, s) references trains (id)", "different numbers of columns"),
        ("define relationship cars (s) references trains (id)", "cannot reference"),
        ("define relationship cars (tdi) references trains (id)", "tdi"),
        ('define relationship "cars.csv" (tid) references trains (id)', "cars.csv"),
        ("drop relationship cars (tid)", "no relationship is defined"),
    ],
)
def test_invalid_statement_defines_nothing(db, statement, message):
    db.execute(TABLES)
    assert message in capture_error(db, statement).message
    assert list_relationships(db) == []


def test_sandbox_relates_only_listed_tables():
    with dmql.connect("demo", sandbox=True) as connection:
        connection.execute("define relationship sales (item) references items (item)")
        assert len(connection.execute("show relationships")) == 1
        assert "sales" in str(to_rows(connection.execute("mine relevance from items analyze department across tables")))
        for table in ("duckdb_databases", "dmql_catalog.definitions", '"rows.csv"'):
            capture_error(connection, f"define relationship {table} (key) references items (item)")
        assert len(connection.execute("show relationships")) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("define rel", "relationship"),
        ("show rel", "relationships"),
        ("define relationship ca", "cars"),
        ("define relationship cars (tid) references tr", "trains"),
        ("classify trains by id acr", "across tables"),
    ],
)
def test_completion(text, expected):
    snapshot = CatalogSnapshot({("cars",): (), ("trains",): ()})
    assert expected in [completion.text for completion in complete_text(text, "", snapshot)]
