"""Implements the REPL's meta-commands, named as in psql and the DuckDB shell."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from prompt_toolkit.history import History

from dmql.cli.console import FORMATS, Console
from dmql.cli.history import redact_secrets
from dmql.cli.pager_editor import run_editor
from dmql.errors import Error, Script, find_closest
from dmql.parser.scripts import read_script
lazy from dmql.help_pages import render_help
lazy from dmql.rendering.value_formatting import escape_controls

_ON_OFF = ("on", "off")
_MAX_HISTORY_ENTRIES = 20
_MAX_DIGITS = 6


@dataclass
class ReplState:
    """The state that persists between prompts."""

    console: Console
    history: History
    last_statement: str = ""
    initial_text: str = ""
    """The text that the next prompt starts with."""
    is_timing: bool = False


@dataclass(frozen=True)
class ReplCommand:
    aliases: tuple[str, ...]
    argument: str
    """The argument as shown in help, in brackets if it is optional."""
    summary: str
    action: Callable[[ReplState, str], None] | None = None
    statement: str = ""
    """The statement to run if `action` is None; the argument is appended to it."""
    choices: tuple[str, ...] = ()
    needs_engine: bool = True


def is_command(text: str) -> bool:
    """Return whether the first line of `text` is a meta-command, or looks like one."""
    word = _split_command(text)[0]
    return word.startswith("\\") or (word.startswith(".") and word[1:2].isalpha()) or find_command(word) is not None


def find_command(word: str) -> ReplCommand | None:
    return next((command for command in COMMANDS if word.lower() in command.aliases), None)


def parse_command(line: str) -> tuple[ReplCommand, str]:
    """Return the command on `line` and its validated argument."""
    word, argument = _split_command(line)
    if (command := find_command(word)) is None:
        match = find_closest(word, (alias for entry in COMMANDS for alias in entry.aliases), 0.7)
        raise Error(f"there is no command `{word}`", hint=f"did you mean `{match}`?" if match else "`\\?` lists them")
    is_missing = not argument and command.argument[:1] not in ("", "[")
    is_invalid = argument and (not command.argument or (command.choices and argument.lower() not in command.choices))
    if is_missing or is_invalid:
        expected = " or ".join(command.choices) or command.argument or "no argument"
        raise Error(f"`{word}` takes {expected}")
    return command, argument.lower() if command.choices else argument


def _split_command(text: str) -> tuple[str, str]:
    word, argument = [*text.strip().partition("\n")[0].strip().rstrip(";").split(None, 1), "", ""][:2]
    return word, argument.strip()


def _parse_path(argument: str) -> Path:
    is_quoted = len(argument) > 1 and argument[0] == argument[-1] and argument[0] in "'\""
    return Path(os.path.expanduser(argument[1:-1] if is_quoted else argument))


def _show_help(state: ReplState, topic: str) -> None:
    usages = [(f"{', '.join(command.aliases[:2])} {command.argument}".strip(), command.summary) for command in COMMANDS]
    state.console.print_lines(render_help(topic, state.console.get_screen(), usages))


def _describe_table(state: ReplState, name: str) -> None:
    state.console.run_script(Script(f"describe {name}" if name else "show tables"))


def _run_file(state: ReplState, file: str) -> None:
    state.console.run_script(read_script(_parse_path(file)))


def _edit_statement(state: ReplState, file: str) -> None:
    """Edit `file` or the last statement, and put the text at the prompt without running it."""
    with TemporaryDirectory() as directory:
        path = _parse_path(file) if file else Path(directory, "statement.sql")
        if not file:
            path.write_text(f"{state.last_statement}\n", encoding="utf-8", errors="replace")
        run_editor(path)
        state.initial_text = read_script(path).text.strip()


def _show_history(state: ReplState, text: str) -> None:
    entries = filter(None, map(redact_secrets, state.history.get_strings()[:-1]))
    latest_first = dict.fromkeys(entry for entry in reversed(list(entries)) if text.lower() in entry.lower())
    matches = list(latest_first)[:_MAX_HISTORY_ENTRIES][::-1]
    state.console.print_lines(escape_controls(line) for entry in matches for line in entry.split("\n"))


def _change_directory(state: ReplState, directory: str) -> None:
    try:
        os.chdir(_parse_path(directory or "."))
        state.console.print_message(f"the working directory is {os.getcwd()}")
    except OSError as error:
        raise Error(f"cannot change directory to {directory}: {error.strerror}") from None


def _toggle_setting(state: ReplState, label: str, was_on: bool, argument: str) -> bool:
    is_on = argument == "on" if argument else not was_on
    state.console.print_message(f"{label} is {'on' if is_on else 'off'}")
    return is_on


def _set_timing(state: ReplState, argument: str) -> None:
    state.is_timing = _toggle_setting(state, "timing", state.is_timing, argument)


def _set_expanded(state: ReplState, argument: str) -> None:
    state.console.as_records = _toggle_setting(state, "expanded display", state.console.as_records, argument)


def _set_paging(state: ReplState, argument: str) -> None:
    state.console.is_paging = _toggle_setting(state, "paging of long results", state.console.is_paging, argument)


def _set_max_rows(state: ReplState, argument: str) -> None:
    if argument and (not argument.isdecimal() or len(argument) > _MAX_DIGITS or int(argument) < 1):
        raise Error("the row count must be an integer from 1 to 999,999")
    state.console.max_rows = int(argument) if argument else None
    state.console.print_message(f"results show up to {int(argument):,} rows" if argument else "results fit the screen")


def _set_format(state: ReplState, name: str) -> None:
    state.console.format = name or state.console.format
    state.console.print_message(f"the format is {state.console.format}")


def _quit_repl(state: ReplState, argument: str) -> None:
    raise EOFError


COMMANDS = (
    ReplCommand(("help", "\\h", ".help"), "[TOPIC]", "show help on a mining task or a statement", _show_help),
    ReplCommand(("\\?", ".commands"), "", "list these commands", lambda state, _: _show_help(state, "commands")),
    ReplCommand(("\\dt", ".tables"), "", "list tables", statement="show tables"),
    ReplCommand(("\\d", ".schema"), "[NAME]", "describe a table, cube or hierarchy", _describe_table, "describe"),
    ReplCommand(("\\dh", ".hierarchies"), "", "list hierarchies", statement="show hierarchies"),
    ReplCommand(("\\dc", ".cubes"), "", "list cubes", statement="show cubes"),
    ReplCommand(("\\dr", ".results"), "", "list named results and models", statement="show results"),
    ReplCommand(("\\l", ".databases"), "", "list databases", statement="show databases"),
    ReplCommand(("\\c", ".use"), "NAME", "use a database", statement="use database"),
    ReplCommand(("\\all", ".all"), "", "page through the last result", lambda state, _: state.console.show_all()),
    ReplCommand(("\\rows", ".maxrows"), "[N]", "show up to N rows; without N, fit the screen", _set_max_rows),
    ReplCommand(("\\pager", ".pager"), "[on|off]", "send every long result to the pager", _set_paging, choices=_ON_OFF),
    ReplCommand(("\\x", ".expanded"), "[on|off]", "show each value on its own line", _set_expanded, choices=_ON_OFF),
    ReplCommand(("\\format", ".mode"), "[FORMAT]", ", ".join(FORMATS), _set_format, choices=FORMATS),
    ReplCommand(("\\timing", ".timer"), "[on|off]", "show the run time of statements", _set_timing, choices=_ON_OFF),
    ReplCommand(("\\i", ".read"), "FILE", "run a script", _run_file),
    ReplCommand(("\\e", ".edit"), "[FILE]", "edit the last statement, or a file", _edit_statement),
    ReplCommand(("\\s", ".history"), "[TEXT]", "list recent statements that contain TEXT", _show_history),
    ReplCommand(("\\cd", ".cd"), "[DIRECTORY]", "change the working directory", _change_directory),
    ReplCommand(("\\q", ".quit", ".exit", "quit", "exit"), "", "exit", _quit_repl, needs_engine=False),
)
