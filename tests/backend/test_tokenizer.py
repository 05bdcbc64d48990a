"""Tests the SQL function `terms()`."""

import sqlite3
import unicodedata
from contextlib import closing
from random import Random

import pyarrow as pa
import pytest

import dmql
from tests.mining.text.support import split_terms
from tests.support import to_rows


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The cat, the HAT!", ["the", "cat", "the", "hat"]),
        ("Don’t say 'don't'", ["don't", "say", "don't"]),
        ("STRASSE Straße", ["strasse", "strasse"]),
        ("ΟΔΟΣ οδος", ["οδοσ", "οδοσ"]),
        (unicodedata.normalize("NFD", "Café Việt"), ["café", "việt"]),
        ("नमस्ते दुनिया।", ["नमस्ते", "दुनिया"]),
        ("می\u200cخواهم بروم", ["می\u200cخواهم", "بروم"]),
        ("a❤️b 3.5 x_y", ["a", "b", "3", "5", "x", "y"]),
        ("", []),
        (None, []),
    ],
)
def test_terms_of_a_text(db, text, expected):
    assert to_rows(db.execute("select terms(:text)", {"text": text})) == [(expected,)]


def test_terms_match_a_character_scanner(db):
    random = Random(0)
    texts = ["".join(random.choices("aB1éßЖΣςकि\u0301\u200d'’ -.\n😀", k=12)) for _ in range(500)]
    db.register("t", pa.table({"text": texts}))
    assert [terms for (terms,) in to_rows(db.execute("select terms(text) from t"))] == list(map(split_terms, texts))


def test_terms_in_the_sandbox():
    with dmql.connect(sandbox=True) as connection:
        assert to_rows(connection.execute("select terms('A b')")) == [(["a", "b"],)]


def test_terms_in_a_view_of_a_reopened_workspace(tmp_path):
    with dmql.connect(workspace=tmp_path / "w.duckdb") as connection:
        connection.execute("create view v as select terms('A b')")
    with dmql.connect(workspace=tmp_path / "w.duckdb") as connection:
        assert to_rows(connection.execute("select * from v")) == [(["a", "b"],)]


def test_terms_on_a_connected_database(db, tmp_path):
    with closing(sqlite3.connect(tmp_path / "s.sqlite")) as source, source:
        source.execute("create table t (body text)")
        source.executemany("insert into t values (?)", [("Été chaud",), ("été",), ("été",), (None,)])
    db.execute(f"connect '{tmp_path / 's.sqlite'}' as s")
    assert to_rows(db.execute("select count(*) from s.t where 'été' in terms(body)")) == [(3,)]
    assert to_rows(db.execute("mine terms from s.t")) == [("été", 3, 0.75), ("chaud", 1, 0.25)]
