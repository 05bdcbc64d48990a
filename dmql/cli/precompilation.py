"""Compiles the kernels of every task during the first interactive session, before the user needs them."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from zlib import crc32

from dmql.common.state_directory import get_state_directory
from dmql.common.tiered_execution import WAIT_VARIABLE
lazy from dmql.common.background_process import start_background_process
lazy from dmql.connection import connect
lazy from dmql.mining.registry import KINDS, find_task

_FIRST_KINDS = ("classification", "prediction", "clusters", "subgroups", "outliers")
"""These are the slowest to interpret."""


@contextmanager
def precompile_kernels() -> Iterator[None]:
    """Run the compiling process until the block ends. An unfinished one resumes from the cache in the next session."""
    with ExitStack() as stack:
        with suppress(OSError):
            if not os.environ.get(WAIT_VARIABLE) and not (marker := _get_marker_path()).exists():
                marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                process = stack.enter_context(start_background_process(__name__, "run_examples", str(marker)))
                stack.callback(process.kill)
        yield


def _get_marker_path() -> Path:
    """Return the file that exists once this installation is compiled. Reinstalling changes the modification time."""
    installation = sys.executable, __file__, os.path.getmtime(__file__), os.environ.get("NUMBA_CACHE_DIR")
    return get_state_directory() / f"compiled-{crc32(ascii(installation).encode()):08x}"


def run_examples(marker: str) -> None:
    os.environ[WAIT_VARIABLE] = "1"
    with connect("demo", threads=1) as connection:
        for kind in dict.fromkeys((*_FIRST_KINDS, *KINDS)):
            connection.execute(find_task(kind).example)
    Path(marker).touch()
