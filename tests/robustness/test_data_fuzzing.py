"""Edge-case data, and corrupt workspaces, give a result or a dmql error.

`DMQL_FUZZ_ROUNDS=5000` runs more iterations.
"""

import os
from pathlib import Path
from random import Random

import pytest

import dmql
from dmql.backend.error_translation import SqlError
from dmql.mining.registry import KINDS, find_task
from tests.robustness import edge_case_tables
from tests.robustness.mutators import mutate_bytes
from tests.support import capture_error, to_rows

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ROUNDS = int(os.environ.get("DMQL_FUZZ_ROUNDS", "100"))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def try_statements(connection, statements):
    """Return whether the first statement succeeds, and if so run the others.

    Their SQL is valid, so the only allowed DuckDB error is overflow, and no model is corrupt.
    """
    for index, statement in enumerate(statements):
        try:
            repr(connection.execute(statement))
        except dmql.Error as error:
            assert not isinstance(error, SqlError) or "Overflow in" in error.message, statements
            assert "corrupt" not in error.message, statements
            if not index:
                return False
        except Exception as exception:
            raise AssertionError(f"unhandled exception in: {statements}") from exception
    return True


@pytest.fixture
def edge_case_db(db):
    db.execute(edge_case_tables.SETUP)
    return db


def test_every_clause_is_generated():
    assert set(edge_case_tables.CLAUSE_TEMPLATES) == set().union(*(find_task(kind).clauses for kind in KINDS))


@pytest.mark.slow
def test_edge_case_data(edge_case_db):
    successes = 0
    for seed in range(ROUNDS):
        successes += try_statements(edge_case_db, edge_case_tables.generate_script(Random(seed)))
        try_statements(edge_case_db, ["drop hierarchy h"])
    assert successes > ROUNDS // 4


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("mine sequences from zoo of distant per tiny over wide with max_length 2 display as graph", "(-infinity)"),
        ("characterize zoo in relevance to word analyze max(distant) display as rules", "max(distant): infinity"),
        ("characterize zoo in relevance to word, flag analyze max(distant) display as crosstab", "infinity"),
        ("define cube c [pair, word]: count(*) from zoo; compute cube c; pivot pair", "infinity"),
        ("mine itemsets from zoo of distant per small with max_length 1; drill through row 1", "infinity"),
        ("summarize zoo analyze wide group by distant; drill through row 1", "10 rows for row 1"),
    ],
)
def test_infinite_dates_are_rendered(edge_case_db, statement, expected):
    assert expected in repr(edge_case_db.execute(statement))


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("mine itemsets from zoo of word per list", "lists, structs and maps cannot be keys"),
        ("mine approximations from zoo in relevance to word analyze avg(real)", "is an aggregate"),
        ("select '\udcff'", "not UTF-8"),
        ("from '~$book.xlsx'", "there is no file"),
        ("load model '~$model.json' as m", "cannot read"),
        ("export zoo to 'a\0.csv'", "NUL"),
    ],
)
def test_invalid_input_raises_a_dmql_error(edge_case_db, statement, expected):
    assert expected in capture_error(edge_case_db, statement).message


@pytest.mark.slow
def test_corrupt_workspace_is_rejected_or_returns_correct_rows():
    with dmql.connect(workspace="intact.duckdb") as db:
        db.execute("create table t as from range(500); characterize t as r")
    content, random = Path("intact.duckdb").read_bytes(), Random(0)
    for _ in range(ROUNDS // 10):
        Path("w.duckdb").write_bytes(mutate_bytes(content, random))
        try:
            with dmql.connect(workspace="w.duckdb") as db:
                assert to_rows(db.execute("show results; select sum(range) from t")) == [(499 * 250,)]
        except dmql.Error as error:
            assert "w.duckdb" in error.message or "Corrupt" in error.message


def test_error_names_a_corrupt_definition():
    with dmql.connect(workspace="w.duckdb") as db:
        db.execute("define hierarchy h for a as ..3 < 'low'; update dmql_catalog.definitions set definition = '{'")
    with dmql.connect(workspace="w.duckdb") as db:
        assert "hierarchy `h` is corrupt" in capture_error(db, "show hierarchies").message
