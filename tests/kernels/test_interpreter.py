"""A first statement on small data interprets its kernels, with the same answer, while another process compiles them."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import dmql
from dmql.mining.registry import find_task

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
KERNELS = """
import numpy as np
from dmql.kernels.jit import kernel, subroutine

@subroutine
def square_value(value: int):
    return value * value

@kernel
def sum_squares(values, repeat_count):
    total = np.int64(0)
    for _ in range(repeat_count):
        for value in values:
            total += square_value(value)
    return total
"""
PROGRAM = """
import json, sys
import numpy as np
from dmql.common.tiered_execution import run_tiered
from dmql.kernels import interpreter
from kernels import sum_squares

interpreter._TIMEOUT_SECONDS = float(sys.argv[3])
total = run_tiered(lambda: sum_squares(np.array([int(sys.argv[1])], np.int32), int(sys.argv[2])))
statistics = sum_squares.stats
source = "cached" if statistics.cache_hits else "compiled" if statistics.cache_misses else "interpreted"
print(json.dumps([int(total), source]))
"""
STATEMENTS_PROGRAM = """
import json, sys
import dmql
from dmql.kernels import interpreter

interpreter._TIMEOUT_SECONDS, interpreter._start_compiler = 600, lambda jobs: None
connection = dmql.connect("demo")
print(json.dumps([connection.execute(statement).to_arrow().to_pylist() for statement in sys.argv[1:]], default=str))
"""


def run_python(directory, program, *arguments):
    environment = os.environ | {
        "NUMBA_CACHE_DIR": str(directory / "cache"),
        "PYTHONPATH": str(ROOT),
        "DMQL_WAIT_FOR_COMPILER": "",
    }
    return json.loads(
        subprocess.check_output(
            [sys.executable, "-c", program, *map(str, arguments)], cwd=directory, env=environment, timeout=300
        )
    )


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    return tmp_path


def test_the_first_call_is_interpreted_and_a_later_one_finds_the_cache(directory):
    assert run_python(directory, PROGRAM, 3, 2, 600) == [18, "interpreted"]
    deadline = time.monotonic() + 120
    while any(directory.rglob("*.pending")) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert run_python(directory, PROGRAM, 3, 2, 600) == [18, "cached"]


def test_an_overflow_of_a_narrow_integer_runs_the_compiled_code(directory):
    assert run_python(directory, PROGRAM, 100_000, 1, 600) == [10**10, "compiled"]


def test_a_long_call_is_restarted_with_compiled_code(directory):
    assert run_python(directory, PROGRAM, 1, 10**9, 0.1) == [10**9, "compiled"]


def test_first_statements_compile_nothing_and_give_the_compiled_answers(tmp_path):
    statements = [
        find_task(kind).example for kind in ("associations", "sequences", "clusters", "forecast", "correlations")
    ]
    statements.append("classify (from loans limit 100) by outcome")
    interpreted = run_python(tmp_path, STATEMENTS_PROGRAM, *statements)
    assert list(tmp_path.rglob("*.nbi")) == []
    with dmql.connect("demo") as connection:
        compiled = [connection.execute(statement).to_arrow().to_pylist() for statement in statements]
    assert interpreted == json.loads(json.dumps(compiled, default=str))
