"""Opens a private copy of a workspace, so that nothing done on it persists."""

import os
from contextlib import suppress
from pathlib import Path
from shutil import copyfile

from dmql.backend.database import Database
from dmql.catalog.workspace import WORKSPACE_NAME, open_workspace
from dmql.errors import Error


def open_workspace_copy(database: Database, path: Path, release: str) -> None:
    """Open a copy of `path` in the temporary directory of `database`, which is deleted when that closes."""
    source = Path(os.path.realpath(path))
    copy = Path(database.fetch_row("select current_setting('temp_directory')")[0], "workspace.duckdb")
    try:
        # The shared lock keeps writers out. Closing any handle releases it, so the main file is copied last.
        database.attach_file(WORKSPACE_NAME, source)
        with suppress(FileNotFoundError):
            copyfile(f"{source}.wal", f"{copy}.wal")
        copyfile(source, copy)
        database.detach_database(WORKSPACE_NAME)
    except (Error, OSError) as error:
        database.close()
        reason = error.message if isinstance(error, Error) else error.strerror
        hint = "the workspace must exist, and be open only in sandboxes"
        raise Error(f"cannot copy the workspace {path} for a sandbox: {reason}", hint=hint) from None
    try:
        open_workspace(database, copy, release)
    except Error as error:
        message = error.message.replace(str(copy), str(path))
        raise Error(message, hint=error.hint and error.hint.replace(str(copy), str(path))) from None
