"""Each patch of Numba's private attributes applies, and has its effect."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from numba.core.dispatcher import Dispatcher

import dmql.kernels
from dmql.kernels.jit import subroutine

HELPER = """
from dmql.kernels.jit import subroutine

OFFSET = {offset}

@subroutine
def multiply_value(value):
    return {factor} * value
"""
PROGRAM = """
import json, sys
import numpy as np
from dmql.kernels.jit import allocating_kernel
from helper import OFFSET, multiply_value

@allocating_kernel
def compute_value(value):
    values = np.empty(1, np.int64)
    values[0] = multiply_value(value) + OFFSET
    return values

value = int(compute_value(10)[0])
is_cache_hit = hasattr(compute_value, "stats") and bool(compute_value.stats.cache_hits)
print(json.dumps([value, is_cache_hit, "numba.np.linalg" in sys.modules]))
"""


def write_helper(directory, factor, offset):
    (directory / "helper.py").write_text(HELPER.format(factor=factor, offset=offset))


def run_program(directory, **variables):
    """Return the kernel's result, whether it was cached, and whether Numba imported all its implementations."""
    root = Path(dmql.kernels.__file__).parents[2]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(directory / "cache"), "PYTHONPATH": str(root), **variables}
    output = subprocess.check_output([sys.executable, "-B", "program.py"], cwd=directory, env=environment)
    return tuple(json.loads(output))


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    write_helper(tmp_path, factor=2, offset=1)
    return tmp_path


@pytest.mark.parametrize(("decorator", "signature_count"), [(subroutine, 1), (numba.njit, 2)])
def test_literal_arguments_share_one_specialization(decorator, signature_count):
    """The unpatched decorator is the control, which fails once Numba no longer needs the patch."""
    increment = decorator(lambda value: value + 1)
    assert numba.njit(lambda: increment(1) + increment(2))() == 5
    assert len(increment.signatures) == signature_count


@pytest.mark.slow
def test_cached_kernel_allocates_without_importing_all_implementations(directory):
    assert run_program(directory) == (21, False, True)
    assert run_program(directory) == (21, True, False)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "offset"), [(3, 1), (2, 5)], ids=["subroutine", "constant"])
def test_change_to_a_sibling_file_invalidates_the_cache(directory, factor, offset):
    run_program(directory)
    write_helper(directory, factor, offset)
    assert run_program(directory)[:2] == (10 * factor + offset, False)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_truncated_cache_file_is_replaced(directory, pattern):
    run_program(directory)
    (path,) = (directory / "cache").rglob(pattern)
    path.write_bytes(path.read_bytes()[:100])
    assert run_program(directory)[:2] == (21, False)
    assert run_program(directory)[:2] == (21, True)


@pytest.mark.slow
def test_patches_are_skipped_when_the_jit_is_disabled(directory):
    assert run_program(directory, NUMBA_DISABLE_JIT="1")[:2] == (21, False)


def test_subroutines_are_imported_only_from_sibling_files():
    """The cache tracks only a kernel's own directory and jit.py."""
    directory_pairs = [
        (Path(module.__file__).parent, Path(value.py_func.__code__.co_filename).parent)
        for info in pkgutil.walk_packages(dmql.kernels.__path__, "dmql.kernels.")
        for module in [importlib.import_module(info.name)]
        for value in vars(module).values()
        if isinstance(value, Dispatcher)
    ]
    assert directory_pairs
    assert [pair for pair in directory_pairs if pair[0] != pair[1]] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [b"os\nRemovedClass", b"removed_module\nOptions"], ids=["class", "module"])
def test_index_that_names_a_removed_class_is_replaced(directory, name):
    run_program(directory)
    (path,) = (directory / "cache").rglob("*.nbi")
    path.write_bytes(b"c" + name + b"\n.")  # A pickle of that global.
    assert run_program(directory)[:2] == (21, False)
    assert run_program(directory)[:2] == (21, True)
