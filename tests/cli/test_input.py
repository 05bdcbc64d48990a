"""Statement completeness, syntax highlighting and history redaction."""

import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmql.cli.highlighting import highlight_text
from dmql.cli.history import PrivateHistory
from dmql.cli.key_bindings import CONTINUE_HINT, INCOMPLETE_HINT, SEMICOLON_HINT, get_wait_reason

TEXTBOOK = (Path(__file__).parents[2] / "examples" / "textbook.dmql").read_text(encoding="utf-8")
WRITE_STATEMENTS = [
    "delete from t where a = 1",
    "update t set a = 1 where b = 2",
    "insert into t select * from u where a",
    "with old as (select 1) delete from t where a in (from old)",
    "select 1; delete from t where a = 1",
    "use demo delete from t where a = 1",
    "explain analyze delete from t where a = 1",
    "drop table t",
    "drop result r",
    "truncate t",
    "create or replace table t as select * from u where a",
    "alter table t drop column a",
    "copy t to 'x.csv'",
    "export database 'folder'",
    "export t to 'x.csv' with overwrite",
    "load 'x.csv' as sales with header",
    "prepare t as sales deduplicate",
    "rollback",
    "commit",
    "call dbgen(sf = 1)",
]


def get_reason(text, is_final=False):
    return get_wait_reason(text, is_final=is_final, is_table="sales".__eq__)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "-- a comment",
        "use database demo",
        "mine associations from sales with support 5% confidence 60%",
        "mine associations from sales matching 'milk' => *",
        "characterize graduates generalize gpa",
        "select 'delete' from t",
        "from t select *",
        "with a as (select 1) from a",
        "load 'x.csv' as fresh",
        "define hierarchy h for a as ..3 < 'low', 3.. < 'high'",
        "drop category",
        "selct 1",
        "mine x from t top 3 top 4",
        "delete from t\nwhere a; -- now",
    ],
)
def test_complete_read_only_input_runs_immediately(text):
    assert get_reason(text) is None


@pytest.mark.parametrize(
    "text",
    ["mine", "mine associations", "select a,", "select *", "select (1", "select 1 union", "with a as (select 1)"],
)
def test_incomplete_input_does_not_run(text):
    assert get_reason(text, is_final=True) == INCOMPLETE_HINT


@pytest.mark.parametrize("text", WRITE_STATEMENTS)
def test_a_write_statement_requires_a_semicolon(text):
    assert get_reason(text) == get_reason(text, is_final=True) == SEMICOLON_HINT
    assert get_reason(f"{text};") is None


@pytest.mark.parametrize("text", WRITE_STATEMENTS[:3])
def test_no_prefix_of_a_write_statement_runs(text):
    assert all(get_reason(text[:end], is_final=True) for end in range(len("delete"), len(text)))


def test_multiline_input_runs_only_when_final():
    assert (get_reason("select 1\nfrom t"), get_reason("select 1\nfrom t", is_final=True)) == (CONTINUE_HINT, None)
    assert "unclosed quote" in get_reason("select 'a;")


def test_a_word_is_highlighted_only_where_it_parses_as_a_keyword():
    styled = list(highlight_text("use demo mine itemsets from top where count > :n with count 2 -- why\n/* open"))
    assert [text for style, text in styled if style == "keyword"] == "use mine itemsets from where with count".split()
    assert [(style, text.strip()) for style, text in styled if style not in ("keyword", "")] == [
        ("parameter", ":n"),
        ("number", "2"),
        ("comment", "-- why"),
        ("comment", "/* open"),
    ]


@given(st.integers(0, len(TEXTBOOK)), st.integers(0, 300), st.text("'\"\\.;(/*-\n a", max_size=4))
def test_highlighting_and_completeness_accept_any_text(start, length, suffix):
    text = TEXTBOOK[start : start + length] + suffix
    assert "".join(part for _, part in highlight_text(text)) == text
    assert get_reason(text) != ""


def test_secrets_that_cannot_be_masked_are_not_stored(tmp_path):
    path = tmp_path / "history"
    path.touch(0o644)
    history = PrivateHistory(path)
    for text in ["create secret (type s3, secret 'k')", "attach 'user=me password=k'", "select password\nfrom users"]:
        history.append_string(text)
    assert list(PrivateHistory(path).load_history_strings()) == ["select password\nfrom users"]
    assert path.stat().st_mode & 0o777 == 0o600


def test_the_prompt_imports_no_heavy_library():
    code = "import sys, dmql.cli.main, dmql.cli.repl; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"duckdb", "numba", "numpy", "pandas", "pyarrow", "sqlglot"}.isdisjoint(loaded)
