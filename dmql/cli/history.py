"""Persists the input history in a file that only its owner can read."""

import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from prompt_toolkit.history import FileHistory

from dmql.common.state_directory import get_state_directory
from dmql.errors import redact_passwords

_MAX_ENTRIES = 10_000
_FILE_MODE, _DIRECTORY_MODE = 0o600, 0o700
# Matches the SQL forms that pass a secret outside a URL.
_SECRET = re.compile(
    r"\bcreate\s+(\w+\s+){0,3}secret\b|\bset\s+(\w+\s+)?\w*(secret|password|token)|\bencryption_key\b"
    r"|\b(password|passwd|pwd)=[^*]|(?<![?&;])\b(password|passwd|pwd)=",
    re.IGNORECASE,
)


def get_history_path() -> Path:
    path = os.environ.get("DMQL_HISTORY") or get_state_directory() / "history"
    return Path(os.path.abspath(os.path.expanduser(path)))


def redact_secrets(text: str) -> str | None:
    """Return `text` with passwords masked, or None if it has a secret that cannot be masked."""
    masked = redact_passwords(text)
    return None if _SECRET.search(masked) else masked


class PrivateHistory(FileHistory):
    """File history that falls back to memory when the file cannot be read or written."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path

    def load_history_strings(self) -> Iterable[str]:
        with suppress(OSError):
            return list(islice(super().load_history_strings(), _MAX_ENTRIES))
        return []

    def store_string(self, string: str) -> None:
        if (masked := redact_secrets(string)) is not None:
            with suppress(OSError, UnicodeError):
                self._make_private()
                super().store_string(masked)

    def _make_private(self) -> None:
        self._path.parent.mkdir(_DIRECTORY_MODE, parents=True, exist_ok=True)
        self._path.touch(_FILE_MODE)
        if stat.S_ISREG(self._path.stat().st_mode):
            self._path.chmod(_FILE_MODE)
