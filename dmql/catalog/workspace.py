"""Opens and creates the workspace, the DuckDB file that holds a connection's tables and catalog."""

import os
from pathlib import Path
from typing import ClassVar

from dmql.backend.database import Database
from dmql.backend.error_translation import SqlError
from dmql.catalog.catalog import SCHEMA, Catalog, Definition
from dmql.common.atomic_write import write_atomically
from dmql.common.sql import to_literal, to_sql
from dmql.errors import Error

WORKSPACE_NAME = "workspace"
"""The SQL name of the database. Saved views and hierarchies store it, so it is constant."""

FORMAT_VERSION = 1
"""Increment this, and migrate in `_open_file`, when an earlier release would misread a `Definition`."""

# The oldest supported DuckDB, so that files written by a newer one stay readable by it.
_STORAGE_VERSION = "v2.0.0"
_FORMAT_TABLE = f"{WORKSPACE_NAME}.{SCHEMA}.format"


class DatabaseInUse(Definition, frozen=True):
    """Names the built-in database to restore on opening, because saved views and cubes may read it."""

    KIND: ClassVar[str] = "use"


def is_workspace(catalog: Catalog) -> bool:
    return catalog.database.name == WORKSPACE_NAME


def record_current_database(catalog: Catalog, name: str | None, statement: str) -> None:
    """Record `name` as the current built-in database, or clear the record if it is None."""
    if is_workspace(catalog) and not (name and catalog.find_definition(DatabaseInUse, name)):
        for previous in catalog.list_definitions(DatabaseInUse):
            catalog.remove_definition(DatabaseInUse, previous.name)
        if name:
            catalog.save_definition(DatabaseInUse(name), statement)


def open_workspace(database: Database, path: Path, release: str) -> None:
    """Make `path`, created if missing, the storage of the new `database`. `release` is the dmql version."""
    try:
        if not path.exists():
            _create_file(database, path, release)
        _open_file(database, path, release)
    except (Error, OSError, ValueError) as error:
        # Release the lock on the rejected file.
        database.close()
        raise _translate_open_error(error, path) from None
    database.switch_database(WORKSPACE_NAME)


def _create_file(database: Database, path: Path, release: str) -> None:
    """Create the file under a temporary name, so that a crash leaves no workspace without a format table."""
    try:
        with write_atomically(path, overwrite=False) as temp_path:
            temp_path.unlink()
            _attach_file(database, temp_path, f"storage_version '{_STORAGE_VERSION}'")
            database.fetch_table(f"create schema {WORKSPACE_NAME}.{SCHEMA}")
            columns = f"{FORMAT_VERSION} as version, {to_sql(to_literal(release))} as written_by"
            database.fetch_table(f"create table {_FORMAT_TABLE} as select {columns}")
            database.detach_database(WORKSPACE_NAME)
            if not path.exists():
                # The WAL of a deleted workspace of this name would be replayed into the new one.
                Path(f"{os.path.realpath(path)}.wal").unlink(missing_ok=True)
    except Error:
        # Another process may have created the file concurrently.
        if not path.exists():
            raise


def _open_file(database: Database, path: Path, release: str) -> None:
    """Attach `path` read-only until it is validated, because a read-write attach can modify the file."""
    if not path.is_file():
        raise Error(f"{path} is not a file, so it cannot be a workspace")
    _attach_file(database, path, "read_only")
    where = "where database_name = $name and schema_name = $schema and table_name = 'format'"
    if not database.fetch_rows(f"select 1 from duckdb_tables() {where}", {"name": WORKSPACE_NAME, "schema": SCHEMA}):
        hint = f"`connect {to_sql(to_literal(str(path)))} as db` reads it; give the workspace a new name"
        raise Error(f"{path} is a DuckDB database, but not a workspace", hint=hint)
    version, writer = database.fetch_row(f"select version, written_by from {_FORMAT_TABLE}")
    if version > FORMAT_VERSION:
        versions = f"format {version}, from dmql {writer}; dmql {release} reads up to {FORMAT_VERSION}"
        raise Error(f"the workspace {path} has {versions}", hint="upgrade dmql; the file has not been changed")
    database.detach_database(WORKSPACE_NAME)
    _attach_file(database, path, "read_write")


def _attach_file(database: Database, path: Path, option: str) -> None:
    # An absolute path is never interpreted as `:memory:` or as a server address.
    location = to_sql(to_literal(os.path.realpath(path)))
    database.fetch_table(f"attach {location} as {WORKSPACE_NAME} (type duckdb, {option})")


def _translate_open_error(error: Exception, path: Path) -> Error:
    if not isinstance(error, Error):
        return Error(f"cannot open the workspace {path}: {getattr(error, 'strerror', error)}")
    if not isinstance(error, SqlError):
        return error
    if "lock on file" in error.message or "used by another process" in error.message:
        pid = error.message.partition("(PID ")[2].partition(")")[0]
        process = f"process {pid}" if pid else "another process"
        return Error(f"the workspace {path} is open in {process}", hint="close it there, or work on a copy")
    if "already attached" in error.message:
        return Error(f"the workspace {path} is open already", hint="use that connection, or close it first")
    if "not a valid DuckDB database" in error.message:
        return Error(f"{path} is not a workspace", hint="give a new path to create a workspace")
    return Error(f"cannot open the workspace {path}: {error.message}")
