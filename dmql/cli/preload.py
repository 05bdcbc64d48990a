"""Preloads the engine in the background while the user types."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from threading import Event, Thread

from dmql.cli.console import Console
lazy from dmql.mining.registry import KINDS, find_task

_POLL_SECONDS = 0.05
_MODULES = ("rendering.terminal.result_renderer", "commands.plain_sql", "completion", "help_pages")


class Preloader:
    """Loads the engine on a background thread. Code that needs the engine waits for it first.

    Thus no two threads import a library concurrently, and Ctrl-C never leaves one partially imported.
    """

    def __init__(self, console: Console, setup: Callable[[], None] | None) -> None:
        self._console, self._setup = console, setup
        self._thread = Thread(target=self._load_engine, name="dmql preload", daemon=True)
        self._done, self._cancelled = Event(), Event()
        self._error: Exception | None = None

    @property
    def is_done(self) -> bool:
        return self._done.is_set()

    def start_loading(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def wait_until_done(self) -> None:
        self.start_loading()
        while not self._done.wait(_POLL_SECONDS):
            pass

    def ensure_loaded(self) -> None:
        """Wait for loading to finish, and raise its error, if any, on the first call only."""
        self.wait_until_done()
        error, self._error = self._error, None
        if error:
            raise error

    def cancel_loading(self) -> None:
        """Cancel and wait for the current step, since Python can crash if it exits during a library call."""
        self._cancelled.set()
        with suppress(KeyboardInterrupt):
            self.wait_until_done()

    def _load_engine(self) -> None:
        try:
            for step in (lambda: self._console.session, self._setup, _import_modules):
                if step and not self._cancelled.is_set():
                    step()
        except Exception as error:
            self._error = error
        finally:
            self._done.set()


def _import_modules() -> None:
    for name in _MODULES:
        import_module(f"dmql.{name}")
    for kind in KINDS:
        find_task(kind)
