"""Defines the prompt's key bindings for Enter, Tab and paste, and decides whether Enter runs the input."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from prompt_toolkit.buffer import Buffer, CompletionState
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys

from dmql.cli.meta_commands import is_command
from dmql.errors import Error, Script
from dmql.parser import nodes
from dmql.parser.lalr_driver import get_grammar
from dmql.parser.lexer import CLOSE_BRACKETS, OPEN_BRACKETS, IncompleteStatementError, Token, scan_tokens
from dmql.parser.parser import SQL_VERBS, parse_script

SEMICOLON_HINT = "this modifies data, so it runs only after a ;"
INCOMPLETE_HINT = "incomplete statement; a ; runs it as is, Ctrl-C discards it"
CONTINUE_HINT = "continue, or press Enter to run it"

_READ_VERBS = frozenset("( desc describe explain from pivot select show summarize table unpivot values with".split())
_WRITE_KEYWORDS = frozenset("alter attach copy create delete drop insert merge truncate update".split())
# The tokenizer treats these as identifiers, but no statement ends with one.
_NON_FINAL_KEYWORDS = frozenset(
    "cross except full group inner intersect left natural order outer right union with".split()
)
_CLAUSE_KEYWORDS = frozenset("analyze desc end from generalize set table values with".split())
_INDENT = "  "
_KEY_CHARACTERS = {Keys.ControlM: "\n", Keys.ControlJ: "\n", Keys.ControlI: " "}


class KeyHandler:
    def __init__(self, is_table: Callable[[str], bool]) -> None:
        self._is_table = is_table
        self.hint = ""
        """The reason why the last Enter inserted a line instead of running the input."""
        self._is_pasting = False
        self._complete_text = ""

    def reset_state(self, text: str) -> None:
        """Prepare for a new prompt that initially contains `text`."""
        self.hint, self._is_pasting, self._complete_text = "", False, text

    def build_key_bindings(self) -> KeyBindings:
        keys, in_statement = KeyBindings(), has_focus(DEFAULT_BUFFER)
        keys.add("enter", filter=in_statement)(self._handle_enter)
        keys.add("tab", filter=in_statement)(self._handle_tab)
        keys.add(Keys.BracketedPaste, filter=in_statement)(self._handle_paste)
        keys.add("escape", "enter", filter=in_statement)(self._insert_newline)
        # prompt_toolkit's default bindings for these keys would run the input without a completeness check.
        add_editor_key = keys.add("c-x", "c-e", filter=in_statement)
        add_editor_key(lambda event: event.current_buffer.open_in_editor(validate_and_handle=False))
        keys.add("c-o")(lambda event: None)
        keys.add("escape", "#")(lambda event: None)
        return keys

    def _handle_enter(self, event: KeyPressEvent) -> None:
        buffer, pending = event.current_buffer, _peek_pending_input(event).lstrip()
        if buffer.complete_state and buffer.complete_state.current_completion:
            buffer.complete_state = None
            return
        # A terminal without bracketed paste sends pasted text as keys, so the next line is already queued.
        is_continued = bool(pending) and not is_command(pending) and not _is_new_statement(pending, buffer.text)
        is_final = self._is_pasting or self._is_final(buffer)
        self._is_pasting = bool(pending)
        text = buffer.text
        reason = None if is_command(text) else get_wait_reason(text, is_final=is_final, is_table=self._is_table)
        is_terminated = not text.strip() or is_command(text) or text.rstrip().endswith(";")
        if reason is None and (is_terminated or not is_continued):
            buffer.validate_and_handle()
        else:
            self.hint = "" if pending else reason or ""
            buffer.newline(copy_margin=False)

    def _is_final(self, buffer: Buffer) -> bool:
        if buffer.text.strip() == self._complete_text.strip() or buffer.text in buffer.history.get_strings():
            return True
        return buffer.document.on_last_line and not buffer.document.current_line.strip()

    def _handle_paste(self, event: KeyPressEvent) -> None:
        text = event.data.replace("\r\n", "\n").replace("\r", "\n")
        event.current_buffer.insert_text(text, fire_event=False)
        self.hint, self._complete_text = "", event.current_buffer.text if "\n" in text else ""

    def _handle_tab(self, event: KeyPressEvent) -> None:
        buffer, pending = event.current_buffer, _peek_pending_input(event).strip()
        is_pasted = "\n" in pending or (self._is_pasting and pending)
        if is_pasted or (buffer.text and not buffer.document.current_line_before_cursor.strip()):
            buffer.insert_text(_INDENT)
        elif buffer.complete_state and buffer.complete_state.current_completion:
            buffer.complete_next()
        else:
            _complete_synchronously(buffer)

    def _insert_newline(self, event: KeyPressEvent) -> None:
        self.hint = ""
        event.current_buffer.newline(copy_margin=False)


def _peek_pending_input(event: KeyPressEvent) -> str:
    """Return the input that is queued after this key press."""
    event.key_processor.feed_multiple(event.app.input.read_keys())
    keys = (press.key for press in event.key_processor.input_queue)
    return "".join(_KEY_CHARACTERS.get(key, "") if isinstance(key, Keys) else key for key in keys)


def _complete_synchronously(buffer: Buffer) -> None:
    """Complete now, since prompt_toolkit drops a Tab that arrives while it completes the previous key."""
    event = CompleteEvent(completion_requested=True)
    completions = list(buffer.completer.get_completions(buffer.document, event))
    buffer.complete_state = None
    if len(completions) == 1:
        buffer.apply_completion(completions[0])
    elif completions:
        buffer.complete_state = CompletionState(buffer.document, completions)
        buffer.go_to_completion(0)


def get_wait_reason(text: str, *, is_final: bool, is_table: Callable[[str], bool]) -> str | None:
    """Return why `text` should not run yet, or None. Without a `;`, only complete read-only input runs.

    Multiline input runs only if `is_final`: it was pasted or recalled, or ends with an empty line.
    """
    try:
        tokens = list(scan_tokens(Script(text)))
    except IncompleteStatementError as error:
        return f"{error.message}: {error.hint}"
    if not tokens or tokens[-1].key == ";":
        return None
    last = tokens[max((index + 1 for index, token in enumerate(tokens) if token.key == ";"), default=0) :]
    statements: list[nodes.Statement] = []
    try:
        for statement in parse_script(Script(text[last[0].start :])):
            statements.append(statement)
        is_complete = _is_complete(statements[-1], last)
    except IncompleteStatementError:
        is_complete = False
    except Error:
        is_complete = True  # More input cannot fix this error, so the statement runs in order to report it.
    if any(_can_modify_data(statement, is_table) for statement in statements):
        return SEMICOLON_HINT
    if not is_complete:
        return INCOMPLETE_HINT
    return None if is_final or "\n" not in text[last[0].start :] else CONTINUE_HINT


def _is_new_statement(line: str, preceding: str) -> bool:
    """Return whether `line`, pasted together with the `preceding` text, starts a new statement."""
    verb, first = ([*text.lower().split(), ""][0].rstrip(";") for text in (line, preceding))
    if first == "explain" and len(preceding.split()) <= 2:
        return False
    if verb == "select":
        return first not in ("mine", "find", "with", "from", "use", "describe", "summarize")
    return verb in (get_grammar().verbs | SQL_VERBS) - _CLAUSE_KEYWORDS and first != "with"


def _is_complete(statement: nodes.Statement, tokens: Sequence[Token]) -> bool:
    if isinstance(statement, nodes.Explain):
        statement = statement.statement
    if isinstance(statement, nodes.Mine) and statement.source is None:
        return False
    dmql_error = statement.dmql_error if isinstance(statement, nodes.PlainSql) else None
    if isinstance(dmql_error, IncompleteStatementError) and len(tokens) == 1:
        return False
    keys = [token.key for token in tokens]
    if sum(key in OPEN_BRACKETS for key in keys) > sum(key in CLOSE_BRACKETS for key in keys):
        return False
    if keys[0] == "with" and keys[-1] == ")" and not _has_main_query(keys):
        return False
    if keys[-1] == "*":
        return isinstance(statement, nodes.Mine) or (keys[0] == "from" and keys[-2] == "select")
    return (tokens[-1].ends_operand or keys[-1] in ("%", "..", "all")) and keys[-1] not in _NON_FINAL_KEYWORDS


def _has_main_query(keys: Sequence[str]) -> bool:
    depths = accumulate((key in OPEN_BRACKETS) - (key in CLOSE_BRACKETS) for key in keys)
    return any(depth == 0 and key in ("select", "from") for key, depth in zip(keys, depths, strict=True))


def _can_modify_data(statement: nodes.Statement, is_table: Callable[[str], bool]) -> bool:
    if isinstance(statement, nodes.PlainSql):
        keys = [token.key for token in scan_tokens(Script(statement.span.text))]
        is_misspelled = keys[0] not in SQL_VERBS | get_grammar().verbs
        has_harmless_verb = keys[0] in _READ_VERBS or is_misspelled or _is_malformed_dmql(statement)
        return not has_harmless_verb or not _WRITE_KEYWORDS.isdisjoint(keys)
    if isinstance(statement, nodes.Load | nodes.LoadModel | nodes.Prepare):
        return is_table(statement.name.text)
    has_overwrite = any(option.name.key == "overwrite" for option in getattr(statement, "options", ()))
    return has_overwrite or isinstance(statement, nodes.Drop)


def _is_malformed_dmql(statement: nodes.PlainSql) -> bool:
    """Detect a malformed `use`, `load` or `connect`. DuckDB's `export database` and `prepare` are valid SQL."""
    return statement.dmql_error is not None and statement.span.text.split()[0].lower() in ("use", "load", "connect")
