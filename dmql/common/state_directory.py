"""Locates the directory for the REPL's history and for unsaved notebooks."""

import os
from pathlib import Path


def get_state_directory() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_STATE_HOME") or "~/.local/state"), "dmql")
