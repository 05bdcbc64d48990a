"""Runs the interactive prompt."""

import os
import sys
import traceback
from collections.abc import Callable
from time import perf_counter

from prompt_toolkit import PromptSession
from prompt_toolkit.auto_suggest import AutoSuggestFromHistory
from prompt_toolkit.completion import ThreadedCompleter
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.layout.processors import AfterInput
from prompt_toolkit.output import create_output

from dmql import __version__
from dmql.cli.completer import StatementCompleter
from dmql.cli.console import Console
from dmql.cli.highlighting import STYLE, StatementLexer
from dmql.cli.history import PrivateHistory, get_history_path
from dmql.cli.key_bindings import KeyHandler
from dmql.cli.meta_commands import ReplState, is_command, parse_command
from dmql.cli.preload import Preloader
from dmql.errors import Error, Script
from dmql.rendering.terminal.screen import detect_screen

WELCOME_EXAMPLES = (
    ("use database demo", "load the sample data"),
    ("mine associations from sales with support 5% confidence 60%", ""),
    ("characterize graduates generalize gpa", ""),
    ("load 'orders.csv' as orders", "load your own data"),
)
_OWN_DATA_EXAMPLES = (("show tables", "list tables"), ("summarize TABLE", "column statistics"), ("help mine", "syntax"))
_MENU_LINES = 7


def run_repl(console: Console, setup: Callable[[], None] | None = None, *, is_demo: bool = False) -> None:
    """Run the REPL until end of input. `setup` runs on a background thread and must not print."""
    console.is_interactive = True
    _print_welcome(console, is_demo)
    preloader = Preloader(console, setup)
    state = ReplState(console, PrivateHistory(get_history_path()))
    completer = StatementCompleter(console, preloader)
    key_handler = KeyHandler(is_table=completer.is_table)
    prompt = _build_prompt_session(state, completer, key_handler)
    prompt.app.after_render += lambda _: preloader.start_loading()
    is_exit_pending = False
    try:
        while True:
            try:
                initial_text, state.initial_text = state.initial_text, ""
                key_handler.reset_state(initial_text)
                _handle_input(prompt.prompt(default=initial_text), state, preloader)
                is_exit_pending = False
            except KeyboardInterrupt:
                continue
            except EOFError:
                if is_exit_pending or not (preloader.is_done and _has_uncommitted_changes(console)):
                    return
                is_exit_pending = True
                console.print_error(Error("a transaction is open", hint="`commit` it, or exit again to roll it back"))
    finally:
        preloader.cancel_loading()


def _has_uncommitted_changes(console: Console) -> bool:
    return console.is_open and not console.session.is_running and console.session.has_uncommitted_changes()


def _print_welcome(console: Console, is_demo: bool) -> None:
    """Print examples for the data or workspace on the command line, or else for the demo database."""
    examples = _OWN_DATA_EXAMPLES if not is_demo and console.is_open else WELCOME_EXAMPLES[is_demo:]
    screen = detect_screen(sys.stderr)
    lines = [f"{screen.apply_style(f'dmql {__version__}', 'bold')}, a data mining query language. Try:", ""]
    for statement, description in examples:
        comment = f"{' ' * (30 - len(statement))}-- {description}" if description else ""
        lines.append(f"  {screen.apply_style(statement, 'code')}{screen.apply_style(comment, 'faint')}")
    lines += ["", "`help` shows more. Tab completes, Ctrl-C cancels a statement, Ctrl-D exits.", ""]
    if not console.quiet:
        print("\n".join(lines), file=sys.stderr)


def _build_prompt_session(
    state: ReplState, completer: StatementCompleter, key_handler: KeyHandler
) -> PromptSession[str]:
    def render_hint() -> StyleAndTextTuples:
        is_visible = key_handler.hint and prompt.default_buffer.text.endswith("\n") and not prompt.app.is_done
        return [("class:hint", f"  -- {key_handler.hint}")] if is_visible else []

    # Without color, a history suggestion would be indistinguishable from typed text.
    has_color = not os.environ.get("NO_COLOR")
    prompt: PromptSession[str] = PromptSession(
        [("class:prompt", "dmql> ")],
        multiline=True,
        prompt_continuation=lambda width, line, wrap_count: " " * width if wrap_count else "  ... ",
        key_bindings=key_handler.build_key_bindings(),
        lexer=StatementLexer() if has_color else None,
        style=STYLE,
        include_default_pygments_style=False,
        completer=ThreadedCompleter(completer),
        reserve_space_for_menu=_MENU_LINES,
        history=state.history,
        search_ignore_case=True,
        auto_suggest=AutoSuggestFromHistory() if has_color else None,
        input_processors=[AfterInput(render_hint)],
        tempfile_suffix=".sql",
        # In `dmql | tee log`, the prompt stays on the terminal.
        output=None if sys.stdout.isatty() else create_output(always_prefer_tty=True),
    )
    return prompt


def _handle_input(text: str, state: ReplState, preloader: Preloader) -> None:
    """Run `text` and report any error, so that the session's tables and results survive it."""
    console = state.console
    try:
        while is_command(text):
            line, _, text = text.strip().partition("\n")
            _run_command(line, state, preloader)
        if text.strip():
            state.last_statement = text.strip()
            _run_statements(text.strip(), state, preloader)
    except Error as error:
        preloader.wait_until_done()
        console.print_error(error)
    except KeyboardInterrupt:
        print("\rinterrupted", file=sys.stderr)
    except EOFError, BrokenPipeError:
        raise
    except Exception:
        traceback.print_exc()
        console.print_error(Error("internal error in dmql; the session is still usable"))


def _run_command(line: str, state: ReplState, preloader: Preloader) -> None:
    command, argument = parse_command(line)
    if command.needs_engine:
        preloader.ensure_loaded()
    if command.action:
        command.action(state, argument)
    else:
        _run_statements(f"{command.statement} {argument}", state, preloader)


def _run_statements(text: str, state: ReplState, preloader: Preloader) -> None:
    preloader.ensure_loaded()
    start_time = perf_counter()
    state.console.run_script(Script(text), confirm=True)
    if state.is_timing:
        seconds = perf_counter() - start_time
        state.console.print_message(f"time: {seconds * 1000:.1f} ms" if seconds < 1 else f"time: {seconds:.2f} s")
