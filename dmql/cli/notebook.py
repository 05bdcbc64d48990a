"""Implements the `%dmql` and `%%dmql` magics for IPython and Jupyter."""

import re
import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand
from IPython.display import display

from dmql.common.result_table import ResultTable
from dmql.connection import Connection, connect
from dmql.errors import Error, Script
from dmql.parser.lexer import Token, scan_tokens
from dmql.result import Result

_ARGUMENTS = re.compile(r"\s*(?:--on\s+(?P<connection>\w+)(?:\s+|$))?(?:(?P<variable>[^\W\d]\w*)\s*<<)?")
_DEFINING_KEYWORDS = frozenset({"as", "table", "view"})


class MagicError(Error):
    """A statement error that IPython shows without a traceback. It stops the notebook like any exception."""

    def _render_traceback_(self) -> list[str]:
        return f"error: {self}".splitlines()


@magics_class
class DmqlMagics(Magics):  # type: ignore[misc]
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._variables: dict[str, Any] = shell.user_ns
        self._connection: Connection | None = None
        self._registered: dict[Connection, set[str]] = {}

    @no_var_expand  # type: ignore[untyped-decorator]
    @line_cell_magic  # type: ignore[untyped-decorator]
    def dmql(self, line: str, cell: str | None = None) -> Result | Connection | None:
        """Run dmql statements: `%dmql STATEMENTS`, or a cell that starts with `%%dmql`.

        The notebook's data frames are tables, and its variables are `:name` parameters.

            %%dmql rules <<       stores the last result in the variable `rules`
            %%dmql --on db        runs on the connection `db`, from `dmql.connect`
            db = %dmql            returns the notebook's own connection
        """
        arguments = _ARGUMENTS.match(line)
        assert arguments
        connection = self._resolve_connection(arguments["connection"])
        statements = "\n".join(part for part in (line[arguments.end() :].strip(), cell) if part)
        if not statements.strip():
            return connection
        try:
            result = self._run_script(Script(statements), connection)
        except Error as error:
            raise MagicError(error.message, error.span, error.hint) from None
        if arguments["variable"]:
            self._variables[arguments["variable"]] = result
            return None
        return result if result.columns or result.notes else None

    def _resolve_connection(self, name: str | None) -> Connection:
        if name is None:
            self._connection = self._connection or connect()
            return self._connection
        if not isinstance(connection := self._variables.get(name), Connection):
            raise UsageError(f"`{name}` is not a connection; create one with `{name} = dmql.connect(…)`")
        return connection

    def _run_script(self, script: Script, connection: Connection) -> Result:
        """Run `script`, displaying all results but the last, which IPython displays unless it is assigned."""
        tokens = list(scan_tokens(script))
        self._register_frames(tokens, connection)
        referenced = {token.text[1:] for token in tokens if token.kind == "PARAMETER"}
        parameters = {name: self._variables[name] for name in referenced if name in self._variables}
        last = ResultTable()
        try:
            for table in connection.session.run_script(script, parameters, _print_message):
                _display_result(last)
                last = table
        except Error:
            _display_result(last)
            raise
        return Result(last)

    def _register_frames(self, tokens: Sequence[Token], connection: Connection) -> None:
        """Register referenced dataframes on every run, as they may change. They never shadow a stored table."""
        registered = self._registered.setdefault(connection, set())
        words = [token.text.strip('"').lower() for token in tokens]
        referenced = set(words) - {word for before, word in pairwise(words) if before in _DEFINING_KEYWORDS}
        for name, value in list(self._variables.items()):
            if name.lower() not in referenced or (frame := _to_dataframe(value)) is None:
                continue
            stored = connection.session.find_local_table(name)
            if stored and not (name.lower() in registered and stored.database == "temp" and stored.is_view):
                if frame is value:
                    _print_message(f"note: the variable `{name}` is not used, since a table has that name")
                continue
            try:
                connection.register(name, frame)
            except Error as error:
                # The word may be just a column name, so fail only if a stale version of the dataframe would be read.
                if stored:
                    raise
                _print_message(f"note: the variable `{name}` is not used, since {error.message}")
            else:
                registered.add(name.lower())


def _to_dataframe(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_arrow() if value.columns else None
    return value if hasattr(type(value), "__arrow_c_stream__") and hasattr(value, "columns") else None


def _display_result(table: ResultTable) -> None:
    if table.data.num_columns or table.notes:
        display(Result(table))


def _print_message(message: str) -> None:
    print(message, file=sys.stderr)
