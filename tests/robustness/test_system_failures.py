"""The CLI under system failures: full disks, signals, read-only directories and closed streams."""

import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

import dmql
from tests.support import run_cli, to_rows

DMQL = [sys.executable, "-m", "dmql"]


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize("output_format", ["table", "csv", "json"])
def test_full_disk_on_stdout(output_format):
    with open("/dev/full", "w") as full:
        arguments = [*DMQL, "--format", output_format, "-c", "from range(5)"]
        process = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (process.returncode, process.stderr) == (1, "error: cannot write the output: No space left on device\n")


@pytest.mark.slow
def test_sigint_exits_with_130_and_preserves_committed_statements(tmp_path):
    statements = "create table t as select 1; select 'started' as x; create table u as from range(100000000000)"
    arguments = [*DMQL, "--workspace", tmp_path / "w.duckdb", "--format", "json", "-c", statements]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert "started" in process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, "interrupted\n")
    with dmql.connect(workspace=tmp_path / "w.duckdb") as connection:
        assert connection.execute("show tables").to_arrow()["name"].to_pylist() == ["t"]


@pytest.mark.slow
def test_home_directory_is_not_required(tmp_path):
    (tmp_path / "file").touch()
    invalid_home = str(tmp_path / "file" / "home")
    process = run_cli(
        "--demo", "-c", "characterize graduates", cwd=tmp_path, HOME=invalid_home, XDG_CACHE_HOME=invalid_home
    )
    assert (process.returncode, os.listdir(tmp_path)) == (0, ["file"])


def test_ascii_terminal_prints_the_result():
    process = run_cli("-c", "select 'é' as x", PYTHONIOENCODING="ascii")
    assert process.returncode == 0 and "1 row" in process.stdout


def run_with_file_size_limit(max_bytes, *arguments, **options):
    """Run Python with RLIMIT_FSIZE, which simulates a full disk. `-B` prevents truncated bytecode files."""
    resource = pytest.importorskip("resource")
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    arguments = [sys.executable, "-B", *map(str, arguments)]
    return subprocess.run(arguments, preexec_fn=limit, capture_output=True, text=True, check=False, **options)


@pytest.mark.slow
def test_full_disk_leaves_the_workspace_intact(tmp_path):
    path = tmp_path / "w.duckdb"
    assert (
        "cannot open the workspace"
        in run_with_file_size_limit(5000, "-m", "dmql", "--workspace", path, "-c", "").stderr
    )
    assert not os.listdir(tmp_path)
    with dmql.connect(workspace=path) as connection:
        connection.execute("create table t as select 7")
    statement = "create or replace table t as select md5(range::text) from range(40000)"
    process = run_with_file_size_limit(path.stat().st_size, "-m", "dmql", "--workspace", path, "-c", statement)
    assert process.returncode == 1 and "Could not write file" in process.stderr
    with dmql.connect(workspace=path) as connection:
        assert to_rows(connection.execute("from t")) == [(7,)]


@pytest.mark.parametrize(("max_bytes", "expected"), [(0, "a temporary directory"), (5000, "a temporary copy")])
def test_error_names_a_full_temporary_directory(tmp_path, max_bytes, expected):
    (tmp_path / "b.csv").write_text("milk,bread\n" * 1000)
    process = run_with_file_size_limit(max_bytes, "-m", "dmql", "-c", "load baskets 'b.csv' as b", cwd=tmp_path)
    assert process.returncode == 1 and expected in process.stderr and "TMPDIR" in process.stderr


@pytest.mark.slow
def test_kernel_runs_when_its_cache_is_full_or_corrupt(tmp_path):
    (tmp_path / "answer.py").write_text(
        "from dmql.kernels.jit import kernel\n\n@kernel\ndef twice(n):\n    return 2 * n\n\nprint(twice(21))"
    )
    cache = tmp_path / "cache"
    run = partial(run_with_file_size_limit, cwd=tmp_path, env=os.environ | {"NUMBA_CACHE_DIR": str(cache)})
    assert run(2000, "answer.py").stdout == "42\n"
    assert not list(cache.rglob("*.nb?"))
    assert run(10**9, "answer.py").stdout == "42\n"
    (code,) = cache.rglob("*.nbc")
    code.write_bytes(code.read_bytes()[:100])
    assert run(10**9, "answer.py").stdout == "42\n"
    assert code.stat().st_size > 100


@pytest.mark.slow
def test_read_only_install_home_and_working_directory(tmp_path):
    """File permissions apply to root only after it drops its capabilities."""
    is_root = hasattr(os, "geteuid") and not os.geteuid()
    drop_capabilities = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if is_root else []
    if os.name == "nt" or (is_root and (not shutil.which("setpriv") or subprocess.call([*drop_capabilities, "true"]))):
        pytest.skip("directories cannot be made read-only here")
    project, uncached = Path(__file__).parents[2], shutil.ignore_patterns("*.nb?", "lalr_tables.json")
    shutil.copytree(project / "dmql", tmp_path / "dmql", ignore=uncached)
    shutil.copytree(project / "grammar", tmp_path / "dmql" / "grammar", ignore=uncached)
    before = sorted(tmp_path.rglob("*"))
    program = (
        "from dmql.kernels import moments; from dmql.cli.main import main; print(moments.__file__); "
        """raise SystemExit(main(['--demo', '-c', "characterize graduates; export to 'a.csv'"]))"""
    )
    environment = {key: value for key, value in os.environ.items() if "CACHE" not in key} | {"HOME": str(tmp_path)}
    subprocess.run(["chmod", "-R", "a-w", tmp_path], check=True)
    try:
        arguments = [*drop_capabilities, sys.executable, "-c", program]
        process = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    finally:
        subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)
    assert process.stdout.startswith(str(tmp_path)) and "t_weight" in process.stdout
    assert process.returncode == 1 and "error: cannot write a.csv: Permission denied" in process.stderr
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.slow
def test_sigint_during_an_uninterruptible_write_leaves_no_temporary_file(tmp_path):
    (tmp_path / "a.csv").write_text("old")
    program = (
        "import time; from dmql.io.writers.registry import TABLE_WRITERS; from dmql.cli.main import main; "
        "TABLE_WRITERS['.csv'] = lambda *_: time.sleep(1000); "
        """raise SystemExit(main(['-c', "select 1; export to 'a.csv' with overwrite"]))"""
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, text=True, **pipes) as process:
        while len(os.listdir(tmp_path)) < 2 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, "interrupted\n")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.csv": "old"}


@pytest.mark.skipif(os.name == "nt", reason="it needs a POSIX shell")
def test_closed_streams(tmp_path):
    arguments = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *DMQL, "-c", "select 7 as n; export to 'a.csv'"]
    assert subprocess.call(arguments, cwd=tmp_path) == 0
    assert (tmp_path / "a.csv").read_text() == "n\n7\n"


def test_piped_csv_is_utf_8_in_any_locale():
    assert run_cli("--format", "csv", "-c", "select '€' as x", PYTHONIOENCODING="ascii").stdout == "x\n€\n"
