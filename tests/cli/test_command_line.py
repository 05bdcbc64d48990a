import csv
import json
import subprocess
import sys

import pytest

import dmql
from tests.support import run_cli

RULES = "mine associations from sales with support 5% confidence 60%"


@pytest.mark.slow
def test_results_go_to_stdout_and_notes_to_stderr():
    process = run_cli("--demo", "-c", RULES)
    assert process.returncode == 0
    assert "=>" in process.stdout and "note:" not in process.stdout
    assert "note:" in process.stderr and "\x1b" not in process.stdout + process.stderr


@pytest.mark.slow
def test_json_is_complete_and_at_full_precision(demo):
    statement = "mine associations from sales with support 1% confidence 10%"
    process = run_cli("--demo", "--quiet", "--format", "json", "-c", statement, "-c", "select 1 as x")
    first, second = map(json.loads, process.stdout.splitlines())
    assert len(first) > 50 and first == demo.execute(statement).to_arrow().to_pylist()
    assert (second, process.stderr) == ([{"x": 1}], "")


def test_standard_input_parameters_and_csv():
    statement = "select :a + 1 as a, :b as b, 1 / 3 as c"
    process = run_cli("--format", "csv", "-p", "a=2", "-p", "b=007", stdin=statement)
    assert list(csv.reader(process.stdout.splitlines())) == [["a", "b", "c"], ["3", "007", repr(1 / 3)]]


def test_a_data_file_is_a_table_named_by_its_stem(tmp_path):
    (tmp_path / "my orders.csv").write_text("x,y\n1,a\n2,b\n")
    (tmp_path / "total.dmql").write_text('select sum(x) as total from "my orders"')
    process = run_cli("total.dmql", "my orders.csv", "--format", "json", cwd=tmp_path)
    assert json.loads(process.stdout) == [{"total": 3}]


@pytest.mark.slow
def test_a_script_stops_at_its_first_error(tmp_path):
    (tmp_path / "s.dmql").write_text("select 1 as first;\nmine itemsets from sails with count 2;\nselect 2 as last")
    process = run_cli("--demo", "s.dmql", cwd=tmp_path)
    assert process.returncode == 1
    assert "first" in process.stdout and "last" not in process.stdout
    assert process.stderr == (
        "error: there is no table `sails`\n"
        "  at s.dmql, line 2, column 20\n"
        "  mine itemsets from sails with count 2;\n"
        "                     ^^^^^\n"
        "hint: did you mean `sales`?\n"
    )


@pytest.mark.parametrize(
    ("arguments", "code"),
    [(["--format", "xml"], 2), (["-p", "x"], 2), (["--threads", "0"], 2), (["no.dmql"], 1), (["no.csv"], 1)],
)
def test_invalid_arguments_exit_with_a_code_and_no_traceback(arguments, code):
    process = run_cli(*arguments)
    assert process.returncode == code
    assert "error" in process.stderr and "Traceback" not in process.stderr


def test_version_imports_no_heavy_library():
    process = run_cli("--version", PYTHONPROFILEIMPORTTIME="1")
    assert process.stdout == f"dmql {dmql.__version__}\n"
    assert not [name for name in ("pandas", "numba", "duckdb", "pyarrow") if name in process.stderr]


def test_a_broken_pipe_prints_no_error():
    arguments = [sys.executable, "-m", "dmql", "--format", "csv", "-c", "from range(1000000)"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


def test_control_characters_in_data_are_escaped():
    process = run_cli("-c", "select chr(27) || '[2J[bold]x' as \"[red]y\"")
    assert "\x1b" not in process.stdout
    assert r"\x1b[2J[bold]x" in process.stdout and "[red]y" in process.stdout


def test_an_attached_file_is_checkpointed_and_no_temp_file_remains(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    process = run_cli("-c", "attach 'x.duckdb'; create table x.t as select 1 as a", cwd=tmp_path, TMPDIR=str(scratch))
    assert process.returncode == 0
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["scratch", "x.duckdb"]


def test_an_input_error_is_not_reported_as_an_output_error(tmp_path):
    with (tmp_path / "write_only").open("w") as stdin:
        process = subprocess.run([sys.executable, "-m", "dmql"], stdin=stdin, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.startswith("error: operating system error: ") and "output" not in process.stderr


@pytest.mark.parametrize("output_format", ["table", "csv"])
def test_an_unwritable_stdout_is_reported_once(tmp_path, output_format):
    (path := tmp_path / "read_only").touch()
    arguments = [sys.executable, "-m", "dmql", "--format", output_format, "-c", "select 1"]
    with path.open() as stdout:
        process = subprocess.run(arguments, stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, process.stderr) == (1, "error: cannot write the output: Bad file descriptor\n")
