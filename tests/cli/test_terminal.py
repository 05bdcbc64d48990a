"""End-to-end REPL tests. Each step waits for the expected screen contents."""

import re
import sqlite3
import stat
import sys
from contextlib import closing

import pytest

import dmql
from tests.cli.terminal import ALT_ENTER, CTRL_C, CTRL_D, CTRL_R, UP, Terminal
from tests.support import to_rows

TEXTBOOK = """use database demo
use hierarchy grade for gpa
mine comparison as "grads vs undergrads"
in relevance to gpa
for "graduate students" where status in "graduate"
versus "undergraduate students" where status in "undergraduate"
analyze count%
from students
with noise threshold = 0.05
display as rules"""


@pytest.fixture(scope="module")
def shared_terminal(tmp_path_factory):
    directory = tmp_path_factory.mktemp("repl")
    (directory / "editor.py").write_text(
        "import pathlib, sys\npath = pathlib.Path(sys.argv[1])\npath.write_text(path.read_text().replace('41', '42'))"
    )
    (directory / "script.dmql").write_text("select 'from the ' || 'script' as origin")
    with Terminal(directory, "--demo", EDITOR=f"'{sys.executable}' editor.py", PAGER="tail -n 2") as terminal:
        yield terminal


@pytest.fixture
def repl(shared_terminal):
    shared_terminal.submit_keys(CTRL_C)
    shared_terminal.clear_screen()
    return shared_terminal


def test_the_headline_statements_run_without_a_semicolon(repl):
    rules = repl.run_line("mine associations from sales with support 5% confidence 60%")
    assert re.search(r"^\w.* <?=> .*\d\.\d%", rules, re.MULTILINE) and "error" not in rules
    description = repl.run_line("characterize graduates generalize gpa")
    assert "t_weight" in description and "excellent" in description and "note: 300 rows read" in description


def test_keywords_and_strings_are_highlighted_and_names_are_not(repl):
    repl.type_text("summarize top where top = 'x' ")
    repl.wait_until(lambda: repl.screen.buffer[0][33].fg == "green")
    assert [repl.screen.buffer[0][column].fg for column in (6, 16, 20)] == ["cyan", "default", "cyan"]


@pytest.mark.slow
def test_tab_completes_kinds_tables_and_options(repl):
    for keys, line in [
        ("mine assoc", "mine associations"),
        (" from sal", "from sales"),
        (" with conf", "with confidence"),
    ]:
        repl.type_text(keys)
        repl.send("\t")
        repl.wait_until(lambda line=line: repl.current_input.endswith(line))


def test_the_completion_menu_includes_a_new_table(repl):
    repl.run_line("create table zebras as select 1 as stripe_count;")
    repl.type_text("characterize zebras in relevance to str")
    repl.wait_for_text(r"stripe_count +integer, in zebras")


def test_a_queued_tab_is_not_dropped(repl):
    assert "t_weight" in repl.run_line("characterize stud\t in relevance to gend\t")


def test_a_partial_delete_never_runs(repl):
    repl.run_line("create table notes as from range(3);")
    repl.send("delete from notes\r")
    repl.wait_for_text("runs only after a ;")
    repl.send("\r\x0f")
    assert "1 row deleted" in repl.submit_keys("where range = 0;\r")


def test_alt_enter_adds_a_line_and_an_empty_line_runs(repl):
    repl.send(f"select 20{ALT_ENTER}+ 22 as answer\r")
    repl.wait_for_text("press Enter to run it")
    assert re.search(r"^ +42$", repl.submit_keys(), re.MULTILINE)


@pytest.mark.parametrize(
    "keys", [f"\x1b[200~{TEXTBOOK}\x1b[201~\r", f"{TEXTBOOK}\r"], ids=["bracketed paste", "plain keys"]
)
def test_a_pasted_multiline_statement_runs_as_one(repl, keys):
    repl.send(keys.replace("\n", "\r"))
    repl.wait_for_text(r"300 in graduate students[\s\S]*^dmql>$")
    assert "error" not in repl.text and "=>" in repl.text


def test_a_pasted_delete_waits_for_its_semicolon(repl):
    repl.send("\x1b[200~delete from sales\rwhere price > 0\r\x1b[201~\r")
    repl.wait_for_text("runs only after a ;")
    repl.submit_keys(CTRL_C)
    assert "true" in repl.run_line("select count(*) > 0 from sales")


def test_statements_typed_ahead_run_one_by_one(repl):
    repl.send("select 6 * 7\rshow cubes\r\\dh\r")
    repl.wait_for_text(r" 42$[\s\S]*\(0 rows\)[\s\S]*item < category[\s\S]*^dmql>$")


@pytest.mark.slow
def test_ctrl_c_cancels_a_statement_and_preserves_tables(repl):
    repl.run_line("create table kept as select 'still ' || 'here' as state;")
    repl.send("select sum(hash(range)) from range(1000000000000)\r")
    repl.wait_for_text(r"working, \d+ s")
    screen_text = repl.submit_keys(CTRL_C)
    assert "interrupted" in screen_text and "working" not in screen_text
    assert "still here" in repl.run_line("from kept")


def test_backslash_and_dot_commands_are_equivalent(repl):
    assert "students" in repl.run_line("\\dt") and "students" in repl.run_line(".tables")
    assert "from the script" in repl.run_line("\\i script.dmql") and "from the script" in repl.run_line(
        ".read 'script.dmql'"
    )
    assert "did you mean `.tables`?" in repl.run_line(".tabels")
    assert "max_consequent" in repl.run_line("help associations")
    repl.run_line("\\timing")
    assert re.search(r"time: [\d.]+ m?s", repl.run_line("select 1"))
    repl.run_line(".timer off")
    assert "time:" not in repl.run_line("select 1")


def test_edited_text_returns_to_the_prompt(repl):
    repl.run_line("select 41 + 100 as edited")
    repl.send("\\e\r")
    repl.wait_until(lambda: repl.current_input == "dmql> select 42 + 100 as edited")
    assert "142" in repl.submit_keys()


def test_the_rest_of_a_long_result_goes_to_the_pager(repl):
    assert r"(the first 50 of 5,000 rows; \all shows everything)" in repl.run_line("from range(5000)")
    assert repl.run_line("\\all").split()[2:5] == ["4999", "(5,000", "rows)"]


@pytest.mark.slow
def test_history_is_private_masked_and_searchable_in_the_next_session(tmp_path):
    with Terminal(tmp_path) as first:
        assert "use database demo" in first.text
        first.run_line("select 'postgresql://me:hunter2@host/shop' as address")
        first.run_line("select 'older' as age")
        first.run_line("select 'newer' as age")
        assert first.exit_repl() == 0
    history_path = tmp_path / "history"
    assert stat.S_IMODE(history_path.stat().st_mode) == 0o600
    assert "me:***@host" in history_path.read_text() and "hunter2" not in history_path.read_text()
    with Terminal(tmp_path) as second:
        second.type_text("select 'n")
        second.wait_for_text("'newer' as age")
        second.submit_keys(CTRL_C)
        second.send(UP)
        second.wait_until(lambda: second.current_input == "dmql> select 'newer' as age")
        second.send(f"{CTRL_R}older")
        second.wait_for_text("dmql> select 'older' as age")


@pytest.mark.slow
def test_workspace_and_database_paths_survive_a_directory_change(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    with closing(sqlite3.connect(tmp_path / "shop.sqlite")) as shop:
        shop.executescript("create table orders (id integer); insert into orders values (7)")
    with Terminal(tmp_path, "shop.sqlite", "--workspace", "work.duckdb") as repl:
        repl.run_line("\\cd elsewhere")
        repl.run_line("create table kept as from orders;")
        assert repl.exit_repl() == 0
    assert list((tmp_path / "elsewhere").iterdir()) == []
    with dmql.connect(workspace=tmp_path / "work.duckdb") as db:
        assert to_rows(db.execute("from kept")) == [(7,)]


@pytest.mark.slow
def test_repl_without_color_or_writable_home_and_with_redirected_stdout(tmp_path):
    (tmp_path / "file").touch()
    settings = {"NO_COLOR": "1", "HOME": str(tmp_path / "file" / "home"), "DMQL_HISTORY": "", "XDG_STATE_HOME": ""}
    with Terminal(tmp_path, shell_suffix="> out.txt", **settings) as repl:
        repl.run_line("select 'a' as letter")
        assert "error" in repl.run_line("selct 1")
        assert repl.exit_repl("exit\r") == 0
    assert (tmp_path / "out.txt").read_text() == "letter\n──────\na\n(1 row)\n"
    codes = {code for codes in re.findall(r"\x1b\[([\d;]*)m", repl.raw) for code in codes.split(";")}
    assert codes <= {"", "0", "1", "7"}


@pytest.mark.slow
def test_exit_warns_once_about_an_open_transaction(tmp_path):
    with Terminal(tmp_path, "--workspace", "w.duckdb") as terminal:
        terminal.run_line("begin; create table q as select 1;")
        assert "a transaction is open" in terminal.submit_keys(CTRL_D)
        assert terminal.exit_repl() == 1
        assert "rolled back" in terminal.child.before
