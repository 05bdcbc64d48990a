"""Translates DuckDB exceptions into dmql errors."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import duckdb

from dmql.errors import Error, Span, find_closest

_OBJECT_TYPES = {"Table": "table", "Scalar Function": "function", "Table Function": "function", "Type": "type"}
_NO_SCHEMA = re.compile(r'Table with name "(.+)" does not exist because schema "(.+)" does not exist\.')
_NO_OVERLOAD = re.compile(r"No function matches the given name and argument types '(.+?)\((.*)\)'")
_WINDOW_HINT = "compute it in the source, as a column: `from (select *, … as name from …)`"
_OVERLOAD_HINT = "`describe TABLE` shows the columns' types, and `cast(x as TYPE)` changes one"


class SqlError(Error):
    """An error that DuckDB raised for a SQL statement."""

    def __init__(self, exception: Exception, text: str) -> None:
        details = _parse_details(exception)
        message, _, advice = str(details["exception_message"]).strip().partition("\n")
        subtype = details.get("error_subtype")
        self.object_type = "column" if subtype == "COLUMN_NOT_FOUND" else _OBJECT_TYPES.get(details.get("type", ""))
        self.name: str | None = details.get("name") if self.object_type else None
        self.is_syntax_error = details.get("exception_type") == "Parser"
        self.is_input_error = details.get("exception_type", "Invalid Input") in ("Invalid Input", "Conversion")
        self._location = _parse_location(details, text)
        hint = " ".join(advice.split()) or None
        if self.name:
            message = f"there is no {self.object_type} `{self.name}`"
            candidates = {name.rpartition(".")[2]: name for name in details.get("candidates", "").split(",")}
            match = find_closest(self.name, candidates)
            # The same name is in another schema, such as another result's side tables.
            match = candidates[match] if match and match.lower() == self.name.lower() else match
            fallback = "`show tables` lists them, and `load` adds one" if self.object_type == "table" else None
            hint = f"did you mean `{match}`?" if match else fallback
        elif parsed := _NO_SCHEMA.fullmatch(message):
            message, hint = f"there is no table `{parsed[1]}`", f"no database, schema or result is called `{parsed[2]}`"
        elif parsed := _NO_OVERLOAD.match(message):
            message, hint = f"`{parsed[1]}` does not accept {parsed[2] or 'no arguments'}", _OVERLOAD_HINT
        elif "cannot contain window function" in message:
            message, hint = "a window function cannot be used here", _WINDOW_HINT
        elif message.startswith("Unexpected prepared parameter"):
            message, hint = "this statement type does not accept parameters", "write the value as a literal"
        super().__init__(message, hint=hint)

    def with_exact_span(self, span: Span, prefix_length: int = 0) -> SqlError:
        """Locate the error in `span`, which DuckDB received verbatim after `prefix_length` characters."""
        if not self._location:
            return self.with_approximate_span(span)
        self.span = span.slice_range(self._location[0] - prefix_length, self._location[1])
        return self

    def clear_location(self) -> SqlError:
        """Discard the location, for when DuckDB received more than the user's text."""
        self._location = None
        return self

    def with_approximate_span(self, span: Span) -> SqlError:
        """Locate the error in `span`, which was rewritten for DuckDB: at the unknown name, if it occurs there."""
        offset = span.text.lower().find(self.name.lower()) if self.name else -1
        self.span = span.slice_range(offset, len(self.name)) if self.name and offset >= 0 else span
        return self


@contextmanager
def translate_errors(text: str = "") -> Iterator[None]:
    """Raise DuckDB exceptions as `SqlError`. `text` is the SQL that error locations refer to, if any."""
    try:
        yield
    except duckdb.Error as exception:
        raise SqlError(exception, text) from None


def _parse_details(exception: Exception) -> dict[str, Any]:
    text = str(exception)
    with suppress(ValueError):
        details: dict[str, Any] = json.loads(text[text.index('{"') :])
        if "exception_message" in details:
            return details
    return {"exception_message": text}


def _parse_location(details: dict[str, Any], text: str) -> tuple[int, int] | None:
    """Return the error's offset and length in characters; DuckDB reports them in bytes."""
    if "location" not in details or not text:
        return None
    start, length = json.loads(details["location"])
    encoded = text.encode(errors="replace")
    before, inside = encoded[:start], encoded[start : start + length]
    return len(before.decode(errors="ignore")), len(inside.decode(errors="ignore"))


@contextmanager
def locate_sql_errors(span: Span, columns: list[str] | None = None) -> Iterator[None]:
    """Attribute DuckDB errors in generated SQL to `span`, the source text that produced it."""
    try:
        yield
    except SqlError as error:
        if error.span is None:
            error.with_approximate_span(span)
        if error.object_type == "column" and error.name and columns:
            match = find_closest(error.name, columns)
            error.hint = f"did you mean `{match}`?" if match else f"the columns are: {', '.join(columns)}"
        raise
