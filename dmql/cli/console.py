"""Runs statements for the shell, writing results to stdout and everything else to stderr."""

import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from io import TextIOWrapper
from pathlib import Path
from threading import Event, Lock, Thread
from time import monotonic
from typing import TYPE_CHECKING, TextIO

from dmql.errors import Error, Script
from dmql.rendering.terminal.screen import Screen, detect_screen, wrap_text
lazy from dmql.cli.pager_editor import run_pager
lazy from dmql.common.thread_pool import ThreadPool
lazy from dmql.io.writers.text_writers import STREAM_WRITERS
lazy from dmql.mining.registry import build_presentation
lazy from dmql.rendering.terminal.result_renderer import render_all_rows, render_preview, write_lines
lazy from dmql.rendering.value_formatting import escape_controls
lazy from dmql.session import Session

if TYPE_CHECKING:  # A dataclass evaluates its field annotations, which would resolve a lazy import.
    from dmql.common.result_table import ResultTable
    from dmql.report import HtmlReport

FORMATS = ("table", "csv", "json", "markdown")
_ERROR_CONTEXT_WIDTH = 30
_INITIAL_DELAY_SECONDS, _REFRESH_SECONDS = 1.0, 0.2


class OutputError(OSError):
    """Writing to stdout failed."""


class ProgressLine:
    """A status line that is redrawn in place and cleared before other output. It is shown only on a TTY."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._lock = Lock()
        self._width = 0

    @contextmanager
    def track_progress(self, poll: Callable[[], object | None]) -> Iterator[None]:
        """Show the result of `poll` periodically, once the block has run for _INITIAL_DELAY_SECONDS."""
        if not self._stream.isatty():
            yield
            return
        finished, start_time = Event(), monotonic()

        def refresh_periodically() -> None:
            delay = _INITIAL_DELAY_SECONDS
            while not finished.wait(delay):
                progress = poll()
                self._draw_line("" if progress is None else f"{progress}, {monotonic() - start_time:.0f} s")
                delay = _REFRESH_SECONDS

        thread = Thread(target=refresh_periodically, name="dmql progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
            self.clear_line()

    def clear_line(self) -> None:
        self._draw_line("")

    def _draw_line(self, text: str) -> None:
        text = text[: shutil.get_terminal_size().columns - 1]
        with self._lock:
            if text or self._width:
                self._stream.write(f"\r{text:<{self._width}}\r")
                self._stream.flush()
            self._width = len(text)


@dataclass
class Console:
    format: str = "table"
    quiet: bool = False
    threads: int | None = None
    parameters: Mapping[str, object] = field(default_factory=dict)
    workspace: str | None = None
    html_report: HtmlReport | None = None
    is_interactive: bool = False
    is_paging: bool = False
    as_records: bool = False
    max_rows: int | None = None
    _last_result: ResultTable | None = None
    _printed_messages: set[str] = field(default_factory=set)
    _has_written: bool = False
    _progress: ProgressLine = field(default_factory=lambda: ProgressLine(sys.stderr))

    @cached_property
    def session(self) -> Session:
        """The session, opened lazily so that the first prompt does not wait for the engine to load."""
        return Session(self.workspace, self.threads)

    @property
    def is_open(self) -> bool:
        return "session" in vars(self)

    def close(self) -> None:
        """Close the session, checkpointing its database files, unless a statement is still running."""
        if self.is_open and not self.session.is_running:
            self.session.close()

    def run_script(self, script: Script, *, confirm: bool = False) -> None:
        """Run `script` and print its results. With `confirm`, a statement without output prints `done`."""
        self._has_written &= not self.is_interactive
        tables = self.session.run_script(script, self.parameters, self._print_once)
        tables = self.html_report.record_results(script, tables) if self.html_report else tables
        while self._print_next_result(lambda: next(tables, None), confirm):
            pass

    def load_file(self, path: Path, encoding: str | None) -> None:
        self._print_next_result(lambda: self.session.load_file(path, encoding))

    def get_screen(self) -> Screen:
        screen = replace(detect_screen(sys.stdout), as_records=self.as_records)
        if self.as_records and screen.width:
            screen = replace(screen, max_rows=screen.max_rows // 5, preview_rows=screen.preview_rows // 5)
        if self.max_rows:
            screen = replace(screen, max_rows=self.max_rows, preview_rows=self.max_rows)
        return replace(screen, truncation_hint="\\all shows everything") if self.is_interactive else screen

    def show_all(self) -> None:
        """Show the last result in full, in a pager if there is one."""
        if self._last_result is None:
            raise Error("there is no result yet")
        # Only less is known to support colors, and PAGER may name any program.
        lines = render_all_rows(build_presentation(self._last_result), replace(self.get_screen(), has_color=False))
        if not sys.stdout.isatty() or not run_pager(lines):
            self.print_lines(lines)

    def print_lines(self, lines: Iterable[str]) -> None:
        with _open_stdout() as stream:
            write_lines(lines, stream)

    def print_message(self, message: str) -> None:
        if not self.quiet:
            screen = detect_screen(sys.stderr)
            for line in _wrap_message(message.split("\n"), screen.width):
                print(screen.apply_style(line, "faint"), file=sys.stderr)

    def print_error(self, error: Error) -> None:
        screen = detect_screen(sys.stderr)
        lines = f"error: {error}".split("\n")
        # A source span is formatted as three lines: the location, the source text and the carets.
        start = error.message.count("\n") + 2 if error.span else len(lines)
        first, *rest = _wrap_message(lines[:start], screen.width)
        print(screen.apply_style("error:", "error") + first.removeprefix("error:"), *rest, sep="\n", file=sys.stderr)
        if error.span:
            text, carets = _crop_error_context(lines[start], lines[start + 1], screen.width)
            hint = _wrap_message(lines[start + 2 :], screen.width)
            print(*_wrap_message([text], None), screen.apply_style(carets, "error"), *hint, sep="\n", file=sys.stderr)

    def _print_next_result(self, fetch: Callable[[], ResultTable | None], confirm: bool = False) -> bool:
        """Show progress while `fetch` runs, then print its result. Return whether there was one."""
        with self._progress.track_progress(lambda: None if self.quiet else self.session.progress or "working"):
            table = fetch()
        if table is None:
            return False
        if table.data.num_columns:
            self._write_result(table)
        elif confirm and not table.notes:
            self.print_message("done")
        for note in table.notes:
            self.print_message(f"note: {note}")
        return True

    def _write_result(self, table: ResultTable) -> None:
        if self._has_written and self.format != "json":
            self.print_lines([""])
        self._has_written = True
        self._last_result = table if self.is_interactive else None
        if self.format != "table":
            if isinstance(sys.stdout, TextIOWrapper):
                # Programs read these formats, and on Windows a pipe's default encoding lacks most characters.
                encoding = None if sys.stdout.isatty() else "utf-8"
                sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
            with _open_stdout() as stream:
                STREAM_WRITERS[self.format](table, stream, ThreadPool(self.session.thread_count))
        elif self.is_paging and table.data.num_rows > self.get_screen().preview_rows:
            self.show_all()
        else:
            self.print_lines(render_preview(build_presentation(table), self.get_screen()))

    def _print_once(self, message: str) -> None:
        if message not in self._printed_messages:
            self._printed_messages.add(message)
            self._progress.clear_line()
            self.print_message(message)


@contextmanager
def _open_stdout() -> Iterator[TextIO]:
    """Yield stdout and flush it. Failures raise `OutputError`, except that a closed pipe stays `BrokenPipeError`."""
    try:
        yield sys.stdout
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OutputError(f"cannot write the output: {error.strerror}") from error


def _wrap_message(lines: Iterable[str], width: int | None) -> Iterator[str]:
    for line in lines:
        yield from wrap_text(escape_controls(line), width, "      ", is_prose=True)


def _crop_error_context(text: str, carets: str, width: int | None) -> tuple[str, str]:
    """Crop `text` and `carets` to `width`, since terminal wrapping would misalign the carets."""
    if width is None or len(text) <= width:
        return text, carets
    start = min(carets.index("^") - min(_ERROR_CONTEXT_WIDTH, width // 2), len(text) - width)
    if start > 0:
        text, carets = f"  …{text[start + 3 :]}", carets[start:]
    return text if len(text) <= width else f"{text[: width - 1]}…", carets[:width]
