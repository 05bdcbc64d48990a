"""Launches the user's pager and editor."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dmql.errors import Error

# Keep colors, scroll long lines horizontally, and quit if the output fits on one screen.
_LESS_OPTIONS = "-RSFX"
_LESS_PROMPT = "-Psarrows and space scroll, / searches, q quits$"


def run_pager(lines: Iterable[str]) -> bool:
    """Stream `lines` lazily to the pager. Return False if no pager can be started."""
    environment = os.environ | {"LESS": f"{_LESS_OPTIONS} {_LESS_PROMPT} {os.environ.get('LESS', '')}"}
    try:
        command, encoding = _split_command(os.environ.get("PAGER") or "less"), sys.stdout.encoding
        pager = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, encoding=encoding, errors="replace")
    except OSError, ValueError:
        return False
    assert pager.stdin
    try:
        with suppress(OSError, KeyboardInterrupt):
            pager.stdin.writelines(f"{line}\n" for line in lines)
    finally:
        with _ignore_sigint():
            with suppress(OSError):
                pager.stdin.close()
            pager.wait()
    return True


def run_editor(path: Path) -> None:
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or ("notepad" if os.name == "nt" else "vi")
    try:
        with _ignore_sigint():
            status = subprocess.call([*_split_command(editor), path.absolute()])
    except OSError, ValueError:
        raise Error(f"cannot start the editor `{editor}`", hint="set EDITOR to one that is installed") from None
    if status:
        raise Error(f"the editor `{editor}` failed, so its text is not used")


def _split_command(command: str) -> list[str]:
    return shlex.split(command, posix=os.name != "nt") or [command]


@contextmanager
def _ignore_sigint() -> Iterator[None]:
    """Ignore Ctrl-C, which reaches both processes, so the prompt does not return while the child is running."""
    previous_handler = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
