"""Defines the public Python API: `connect`, `query` and `Connection`, a thin wrapper over a `Session`."""

import os
import warnings
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from dmql.common.result_table import ResultTable
from dmql.common.thread_pool import Progress
from dmql.errors import Error, Script
from dmql.parser.scripts import read_script
from dmql.result import Result
from dmql.session import Session
lazy from dmql.connectors.connection_url import SparkSession


class Connection:
    """Holds tables, hierarchies and named results, and executes statements on them.

    Create one with `dmql.connect`. Threads may share it; their statements run one at a time.
    """

    def __init__(
        self,
        *,
        workspace: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        timeout: float | None = None,
        memory_limit: str | int | None = None,
        is_persistent: bool = True,
    ) -> None:
        self.session = Session(workspace, threads, timeout, memory_limit, is_persistent=is_persistent)
        """The interface for dmql's own front ends. It is not part of the documented API."""
        self._finalizer = weakref.finalize(self, _warn_of_rollback, self.session)

    def register(self, name: str, frame: Any) -> None:
        """Register a snapshot of a pandas, Polars or Arrow `frame` as the table `name`."""
        self.session.register_frame(name, frame)

    def execute(self, statements: str, parameters: Mapping[str, object] | None = None) -> Result:
        """Execute `statements` with their `:name` placeholders bound to `parameters`. Return the last result."""
        last = deque(self.session.run_script(Script(statements), parameters), maxlen=1)
        return Result(last[0] if last else ResultTable())

    def run(self, path: str | os.PathLike[str], parameters: Mapping[str, object] | None = None) -> list[Result]:
        """Execute the UTF-8 script at `path`, and return one result per statement."""
        return [Result(table) for table in self.session.run_script(read_script(Path(path)), parameters)]

    @property
    def progress(self) -> Progress | None:
        """The progress of the running search, or None. Another thread may poll it."""
        return self.session.progress

    def interrupt(self) -> None:
        """Cancel the running statement, if any, from another thread. Its `execute` raises `Error`."""
        self.session.cancel_statement()

    def close(self) -> None:
        """Close the connection. Raise `Error` afterwards if that rolled back an open transaction on a file."""
        self._finalizer.detach()
        self.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, exception: BaseException | None, _: object) -> None:
        try:
            self.close()
        except Error as error:
            if exception is None:
                raise
            exception.add_note(error.message)


def _warn_of_rollback(session: Session) -> None:
    """Run when a connection is garbage collected, or the interpreter exits, without `close`."""
    with suppress(Error):
        if not session.is_running and session.has_uncommitted_changes():
            message = "a dmql connection was discarded with an open transaction, which is rolled back; run `commit`"
            # Python hides a ResourceWarning by default.
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def connect(
    source: str | os.PathLike[str] | SparkSession | None = None,
    *,
    workspace: str | os.PathLike[str] | None = None,
    sandbox: bool = False,
    threads: int | None = None,
    timeout: float | None = None,
    memory_limit: str | int | None = None,
) -> Connection:
    """Open a connection: empty, on the `"demo"` database, on a database's file or URL, or on a SparkSession.

    `workspace` is a file that persists tables and definitions; it is created if it does not exist.
    `threads` defaults to the CPU count. `timeout` is in seconds per statement.
    `memory_limit` is a byte count, or a string such as `"2GB"`.
    `sandbox` allows only queries and mining, on the registered tables, `source` and a private copy of `workspace`.
    """
    connection = Connection(
        workspace=workspace, threads=threads, timeout=timeout, memory_limit=memory_limit, is_persistent=not sandbox
    )
    try:
        if source is not None:
            connection.session.use_source(source)
        if sandbox:
            connection.session.enable_sandbox()
    except BaseException:
        connection.close()
        raise
    return connection


def query(statements: str, parameters: Mapping[str, object] | None = None, /, **frames: Any) -> Result:
    """Register each of `frames` under its keyword, execute `statements`, and return the last result."""
    with connect() as connection:
        for name, frame in frames.items():
            connection.register(name, frame)
        return connection.execute(statements, parameters)
