"""Starts low-priority Python processes that import from the same paths as this one."""

import subprocess
import sys

_NICE_INCREMENT = 10


def start_background_process(module: str, function: str, *arguments: str) -> subprocess.Popen[bytes]:
    """Call `function` of `module` in a silent process that reads a pipe, and gets no signal from the terminal."""
    code = (
        f"import os, sys; sys.path[:] = {[*map(str, sys.path)]!a}; hasattr(os, 'nice') and os.nice({_NICE_INCREMENT});"
        f" from {module} import {function}; {function}(*sys.argv[1:])"
    )
    return subprocess.Popen(
        [sys.executable, "-P", "-c", code, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
