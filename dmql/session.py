"""Implements `Session`, the one interface through which the Python API and every front end use the engine."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from threading import Event, Lock, Thread
from time import monotonic
from traceback import clear_frames, walk_stack
from typing import Any

from dmql.backend.database import Database, StoredTable
from dmql.backend.dataframes import to_arrow_table, to_python_value
from dmql.backend.engine import Engine
from dmql.catalog.catalog import Catalog
from dmql.catalog.tables import invalidate_prepared_views
from dmql.catalog.workspace import DatabaseInUse, is_workspace, open_workspace
from dmql.commands.dispatch import run_statement
from dmql.commands.session_state import SessionState as SessionState
from dmql.common.result_table import ResultTable
from dmql.common.sql import quote_identifier, to_identifier, to_sql
from dmql.common.thread_pool import Progress, QueryCancelledError, ThreadPool, delay_callback
from dmql.context import Context
from dmql.errors import Error, Script, Span
from dmql.parser import nodes
from dmql.parser.parser import parse_script
from dmql.version import VERSION
lazy from dmql.binder.tables import get_file_stem as get_file_stem
lazy from dmql.catalog.snapshot import CatalogSnapshot as CatalogSnapshot
lazy from dmql.catalog.snapshot import read_snapshot
lazy from dmql.catalog.workspace_copy import open_workspace_copy
lazy from dmql.commands.connect import is_reserved
lazy from dmql.completion import TextCompletion, complete_text
lazy from dmql.connectors.connection_url import SparkSession, derive_database_name, is_spark_session

_CANCEL_ATTEMPTS, _POLL_INTERVAL_SECONDS = 16, 0.05
_SNAPSHOT_TIMEOUT_SECONDS = 0.5
_MIN_MEMORY_LIMIT = 20_000_000


class Session:
    """A database with its catalog. Any thread may call any method; statements run one at a time."""

    def __init__(
        self,
        workspace: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        timeout: float | None = None,
        memory_limit: str | int | None = None,
        *,
        is_persistent: bool = True,
    ) -> None:
        if threads is not None and not (isinstance(threads, Integral) and threads >= 1):
            raise Error(f"`threads` must be a positive integer, not {threads!r}")
        if timeout is not None and not timeout > 0:
            raise Error(f"`timeout` must be a positive number of seconds, not {timeout!r}")
        self.thread_count = threads or os.process_cpu_count() or 1
        self.timeout = timeout
        self._database = Database(threads=self.thread_count, memory_limit=_parse_memory_limit(memory_limit))
        if workspace is not None:
            open_file = open_workspace if is_persistent else open_workspace_copy
            open_file(self._database, Path(os.path.expanduser(workspace)), VERSION)
        self._catalog = Catalog(self._database)
        self._state = SessionState()
        self._lock = Lock()
        self._running: tuple[ThreadPool, Event] | None = None
        """The running statement's thread pool, and the event that requests its cancellation."""
        self._abandoned_worker: Thread | None = None
        """The thread of the last statement that was still running after its cancellation."""
        self._snapshot: CatalogSnapshot | None = None
        self._is_closed = False
        if workspace is not None and self._catalog.find_definition(DatabaseInUse, "demo"):
            self.use_source("demo")

    def run_script(
        self,
        script: Script,
        parameters: Mapping[str, object] | None = None,
        on_delay: Callable[[str], None] = lambda reason: None,
        state: SessionState | None = None,
    ) -> Iterator[ResultTable]:
        """Run one statement per iteration and yield its result. `on_delay` is told of waits, such as compilation.

        The statements read and update `state` instead of the session's own, as a notebook's cells need.
        """
        if not isinstance(script.text, str):
            raise Error("`statements` must be a string", hint="`run(path)` runs a script file")
        if not script.text.isascii() and (surrogate := re.search(r"[\ud800-\udfff]", script.text)):
            raise Error("this is not UTF-8 text", Span(script, *surrogate.span()), "check the terminal's encoding")
        if not isinstance(parameters, Mapping | None) or not all(isinstance(name, str) for name in parameters or ()):
            raise Error("`parameters` must map names to values", hint='pass a dictionary, such as {"s": 0.05}')
        values = {name: to_python_value(value) for name, value in (parameters or {}).items()}
        for statement in parse_script(script):
            yield self._execute_statement(statement, values, on_delay, state or self._state)

    @property
    def is_running(self) -> bool:
        return self._running is not None

    @property
    def progress(self) -> Progress | None:
        """The progress of the running search, or None."""
        return running[0].progress if (running := self._running) else None

    def cancel_statement(self) -> None:
        """Request that the running statement, if any, stop. Its `run_script` then raises `Error`."""
        if running := self._running:
            running[1].set()

    def get_catalog_snapshot(self) -> CatalogSnapshot:
        """Return the catalog, or its previous snapshot while a statement is running or a transaction has failed."""
        if self._lock.acquire(timeout=_SNAPSHOT_TIMEOUT_SECONDS):
            try:
                if not self._is_closed:
                    columns = self._state.last_result.data.column_names if self._state.last_result else []
                    with suppress(Error):
                        self._snapshot = read_snapshot(self._catalog, columns, self._snapshot)
            finally:
                self._lock.release()
        return self._snapshot or CatalogSnapshot()

    def complete_text(self, text: str, position: int, state: SessionState | None = None) -> list[TextCompletion]:
        """Return the completions, best first, of the word that ends at offset `position` of `text`."""
        snapshot = self.get_catalog_snapshot()
        if state and state.last_result:
            snapshot = replace(snapshot, last_columns=state.last_result.data.column_names)
        return complete_text(text[:position], text[position:], snapshot)

    def register_frame(self, name: str, frame: Any) -> None:
        if not isinstance(name, str) or not name:
            raise Error("`name` must be a non-empty string", hint='write `register("sales", frame)`')
        rows = to_arrow_table(frame)
        with self._lock_database():
            invalidate_prepared_views(self._catalog, {name.lower()})
            self._database.register_frame(name, rows)

    def find_local_table(self, name: str) -> StoredTable | None:
        with self._lock_database():
            return self._database.find_local_table(name)

    def use_source(self, source: str | os.PathLike[str] | SparkSession) -> None:
        """Connect to `source` and make it the default database for unqualified table names."""
        if isinstance(source, str) and source == "demo":
            self._run_generated("use database demo", {})
            return
        if not isinstance(source, str | os.PathLike) and not is_spark_session(source):
            hint = "use `register` for a data frame"
            raise Error("`source` must be a database file, a URL or a SparkSession", hint=hint)
        name = "spark" if is_spark_session(source) else derive_database_name(os.fspath(source))
        name = to_sql(to_identifier(f"{name}_db" if is_reserved(name) else name))
        self._run_generated(f"connect :address as {name}; use database {name}", {"address": source})

    def load_file(self, path: Path, encoding: str | None = None) -> ResultTable:
        """Load `path` as a table named after its stem."""
        statement = f"load :path as {quote_identifier(get_file_stem(str(path)))}"
        options = " with encoding :encoding" if encoding else ""
        return self._run_generated(statement + options, {"path": path, "encoding": encoding})

    def enable_sandbox(self) -> None:
        self._database.enable_sandbox()

    def has_uncommitted_changes(self) -> bool:
        """Return whether a transaction is open, and closing would roll back its changes to a database file."""
        with self._lock_database():
            return self._has_uncommitted_changes()

    def close(self) -> None:
        """Close the database. Raise `Error` afterwards if that rolled back changes to a database file."""
        if self._is_closed:
            return
        while not self._lock.acquire(timeout=_POLL_INTERVAL_SECONDS):
            if self._abandoned_worker and self._abandoned_worker.is_alive():
                self._is_closed = True
                Thread(target=self._close_when_idle, name="dmql close", daemon=True).start()
                return
        try:
            with self._database.enter_statement():
                is_rolled_back = not self._is_closed and self._has_uncommitted_changes()
        finally:
            self._is_closed = True
            self._lock.release()
            self._close_when_idle()
        if is_rolled_back:
            raise Error("a transaction was still open, and has been rolled back", hint="end it with `commit`")

    def _close_when_idle(self) -> None:
        with self._lock:
            self._database.close()

    def _has_uncommitted_changes(self) -> bool:
        query = "select 1 from duckdb_databases() where path is not null and path <> ':memory:' and not readonly"
        try:
            return self._database.is_in_transaction() and bool(self._database.fetch_rows(query))
        except Error:  # An aborted transaction rejects every query.
            return is_workspace(self._catalog)

    @contextmanager
    def _lock_database(self) -> Iterator[None]:
        while not self._lock.acquire(timeout=_POLL_INTERVAL_SECONDS):
            self._check_available()
        try:
            self._check_open()
            with self._database.enter_statement():
                yield
        finally:
            self._lock.release()

    def _check_available(self) -> None:
        """Raise if a cancelled statement is inside a DuckDB call, which, unlike compilation, can take hours."""
        self._check_open()
        if (worker := self._abandoned_worker) and worker.is_alive():
            frame = sys._current_frames().get(worker.ident or 0)  # noqa: SLF001
            if frame and any(caller.f_globals.get("__name__") == Engine.__module__ for caller, _ in walk_stack(frame)):
                message = "an earlier statement was stopped, but is still in a SQL function that cannot be interrupted"
                raise Error(message, hint="try again when that function has returned, or open another connection")

    def _run_generated(self, statements: str, parameters: Mapping[str, object]) -> ResultTable:
        try:
            return list(self.run_script(Script(statements), parameters))[-1]
        except Error as error:
            error.span = None  # It would not refer to user input.
            raise

    def _execute_statement(
        self,
        statement: nodes.Statement,
        parameters: Mapping[str, object],
        on_delay: Callable[[str], None],
        state: SessionState,
    ) -> ResultTable:
        """Execute `statement` on a worker thread, so that this thread can handle Ctrl-C and the timeout."""
        pool, cancel_requested = ThreadPool(self.thread_count, self._database.memory_limit), Event()
        future: Future[ResultTable] = Future()

        def run_worker() -> None:
            delay_callback.set(on_delay)
            try:
                with self._lock:
                    self._running = pool, cancel_requested
                    try:
                        self._check_open()
                        pool.check_cancelled()
                        context = Context(self._database, self._catalog, parameters, pool)
                        table = run_statement(statement, context, state)
                    finally:
                        self._running = None
            except BaseException as exception:
                _release_frames(exception)
                future.set_exception(exception)
            else:
                future.set_result(table)

        worker = Thread(target=run_worker, name="dmql statement", daemon=True)
        try:
            worker.start()
            deadline = monotonic() + (self.timeout or math.inf)
            # Poll, since one long wait misses Ctrl-C on Windows and whenever Polars has been imported.
            while not wait([future], _POLL_INTERVAL_SECONDS).done:
                if (running := self._running) and running[0] is not pool:
                    self._check_available()
                if cancel_requested.is_set() or monotonic() >= deadline:
                    self._interrupt_worker(worker, pool, future)
                    if future.done() and not future.exception():
                        break  # It finished first, so its changes stand.
                    if cancel_requested.is_set():
                        raise Error("the statement was cancelled", statement.span)
                    raise Error(f"the statement exceeded `timeout` ({self.timeout:g} s)", statement.span)
            return future.result()
        except MemoryError:
            raise Error("the statement ran out of memory", statement.span, "try it `with sample 10%`") from None
        except RecursionError:
            raise Error("the statement is nested too deeply", statement.span) from None
        except OSError as error:
            raise Error(f"operating system error: {error}", statement.span) from error
        finally:
            if not pool.stop_flag[0]:
                self._interrupt_worker(worker, pool, future)

    def _interrupt_worker(self, worker: Thread, pool: ThreadPool, future: Future[ResultTable]) -> None:
        """Stop the statement. In a compilation or in one call of a SQL function, it ends later and changes nothing."""
        pool.cancel_jobs()
        for _ in range(_CANCEL_ATTEMPTS):
            if future.done():
                return
            if (running := self._running) and running[0] is pool:
                self._database.interrupt()
            elif running:
                return  # It is waiting for the lock, and will not start.
            wait([future], _POLL_INTERVAL_SECONDS)
        self._abandoned_worker = worker

    def _check_open(self) -> None:
        if self._is_closed:
            raise Error("the connection is closed")


def _release_frames(exception: BaseException) -> None:
    """Clear the traceback of `exception`, which would keep a failed search's arrays in memory."""
    if isinstance(exception, Error | MemoryError | QueryCancelledError):
        clear_frames(exception.__traceback__)
        cause = exception.__context__ if isinstance(exception, Error) else exception
        while cause is not None:
            cause = cause.with_traceback(None).__context__


def _parse_memory_limit(limit: str | int | None) -> int | None:
    if limit is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", str(limit).strip().lower())
    if not match:
        raise Error(f"invalid `memory_limit`: {limit!r}", hint='give bytes, or a size such as "500MB" or "2GiB"')
    byte_count = int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if byte_count < _MIN_MEMORY_LIMIT:
        raise Error(f"`memory_limit` must be at least {_MIN_MEMORY_LIMIT // 10**6}MB")
    return byte_count
