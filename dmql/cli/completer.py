"""Completes REPL input: meta-commands and file paths here, and statements through the session."""

import re
from collections.abc import Iterator
from contextlib import suppress

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

from dmql.cli.console import Console
from dmql.cli.meta_commands import COMMANDS, find_command
from dmql.cli.preload import Preloader
from dmql.errors import Error, Script
from dmql.parser.lexer import IncompleteStatementError, scan_tokens
lazy from dmql.help_pages import list_topics
lazy from dmql.rendering.value_formatting import escape_controls

_BEFORE_PATH = re.compile(r"\b(load|baskets|sequences|model|connect|from|join|to|summarize|characterize)\s*\Z", re.I)
_MAX_STATEMENT_LENGTH = 20_000


class StatementCompleter(Completer):
    def __init__(self, console: Console, preloader: Preloader) -> None:
        self._console, self._preloader = console, preloader

    def is_table(self, name: str) -> bool:
        self._preloader.wait_until_done()
        return bool(self._console.session.get_catalog_snapshot().get_columns(name))

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        """Unless completion was requested, complete only a partial word and never wait for the engine to load."""
        before, after = document.text_before_cursor, document.text_after_cursor
        is_requested = complete_event.completion_requested
        if len(document.text) > _MAX_STATEMENT_LENGTH or not (is_requested or re.search(r"[\w.\\/]", before[-1:])):
            return
        if re.fullmatch(r"\s*[\\.]\S*", before):
            yield from _complete_command(before.lstrip())
        elif is_requested or self._preloader.is_done:
            self._preloader.wait_until_done()
            with suppress(Error):
                yield from self._complete_line(before, after)

    def _complete_line(self, before: str, after: str) -> Iterator[Completion]:
        word, space, argument = before.lstrip().partition(" ")
        command = find_command(word) if space and "\n" not in argument else None
        if command is None:
            return self._complete_statement(before, after)
        argument = argument.lstrip()
        if command.argument.strip("[]") in ("FILE", "DIRECTORY"):
            return _complete_path(argument)
        if command.statement and command.argument:
            return self._complete_statement(f"{command.statement} {argument}", after)
        choices = list_topics() if "TOPIC" in command.argument else dict.fromkeys(command.choices, "")
        matches = (name for name in choices if name.startswith(argument.lower()))
        return (Completion(name, -len(argument), display_meta=choices[name]) for name in matches)

    def _complete_statement(self, before: str, after: str) -> Iterator[Completion]:
        if (path := _find_path_prefix(before)) is not None:
            yield from _complete_path(path, in_quotes=True)
            return
        for text, length, description in self._console.session.complete_text(before + after, len(before)):
            yield Completion(text, -length, escape_controls(text), escape_controls(description))


def _find_path_prefix(text: str) -> str | None:
    """Return the content of the unclosed string that ends `text`, if a file path may stand there."""
    try:
        list(scan_tokens(Script(text)))
    except IncompleteStatementError as error:
        if error.span and error.span.text == "'" and _BEFORE_PATH.search(text, 0, error.span.start):
            return text[error.span.end :].replace("''", "'")
    return None


def _complete_command(word: str) -> Iterator[Completion]:
    summaries = {alias: command.summary for command in COMMANDS for alias in command.aliases if alias.startswith(word)}
    return (Completion(alias, -len(word), display_meta=summary) for alias, summary in summaries.items())


def _complete_path(prefix: str, *, in_quotes: bool = False) -> Iterator[Completion]:
    for completion in PathCompleter(expanduser=True).get_completions(Document(prefix), CompleteEvent()):
        is_directory = completion.display_text.endswith("/")
        is_hidden = completion.text.startswith(".") and completion.display_text.startswith(completion.text)
        if completion.display_text.isprintable() and not is_hidden:
            text = completion.text.replace("'", "''") if in_quotes else completion.text
            yield Completion(text + ("/" if is_directory else "'" * in_quotes), 0, completion.display)
