"""Rewrites a cell's text for each direct manipulation of a result."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from dmql.common.sql import to_literal, to_sql
from dmql.errors import Error, Script, Span
from dmql.mining.registry import find_task
from dmql.parser import nodes
from dmql.parser.lexer import scan_tokens
from dmql.ui.cell_text import terminate_statement
from dmql.ui.statement_kinds import QueryStatement


class SetOption(Struct, frozen=True, tag="set_option"):
    name: str
    value: str
    """As it is written in a statement, such as `5%`."""


class FilterItem(Struct, frozen=True, tag="filter_item"):
    item: str
    column: str | None = None
    """The list column that must contain `item`, or None for any of them."""


class ClearFilter(Struct, frozen=True, tag="clear_filter"):
    pass


class SetDisplay(Struct, frozen=True, tag="set_display"):
    form: str


class AppendStatement(Struct, frozen=True, tag="append_statement"):
    text: str


type StatementEdit = SetOption | FilterItem | ClearFilter | SetDisplay | AppendStatement


class _Replacement(NamedTuple):
    start: int
    end: int
    text: str


def edit_statement(text: str, statement: nodes.Statement, edit: StatementEdit) -> str:
    """Return `text`, which contains `statement`, with `edit` applied. Other text and comments are preserved."""
    if isinstance(edit, AppendStatement):
        return f"{terminate_statement(text).rstrip()}\n{edit.text};"
    for start, end, replacement in sorted(_list_replacements(statement, edit), reverse=True):
        text = (text[:start] if replacement else text[:start].rstrip(" ")) + replacement + text[end:]
    return text


def _list_replacements(statement: nodes.Statement, edit: StatementEdit) -> Iterator[_Replacement]:
    def append_clause(clause: str) -> _Replacement:
        return _Replacement(statement.span.end, statement.span.end, f" {clause}")

    match statement, edit:
        case _, SetDisplay(form) if isinstance(statement, QueryStatement):
            display = statement.display
            yield _replace_span(display.span, form) if display else append_clause(f"display as {form}")
        case nodes.Mine(), SetOption(name, value):
            yield _set_option(statement, name, value) or append_clause(f"with {name} {value}")
        case nodes.Mine(such_that=such_that), FilterItem(item, column):
            columns = [column] if column else find_task(statement.kind.text).list_columns
            condition = " or ".join(f"{to_sql(to_literal(item))} in {name}" for name in columns)
            if such_that is None:
                yield append_clause(f"such that {condition}")
            else:
                previous = f"({such_that.span.text})" if _has_outer_or(such_that.span) else such_that.span.text
                yield _replace_span(
                    such_that.span, f"{previous} and {f'({condition})' if len(columns) > 1 else condition}"
                )
        case nodes.Mine(), ClearFilter() if statement.such_that:
            yield _replace_span(statement.clauses["such that"], "")
        case _:
            raise Error("this statement cannot be changed in that way")


def _set_option(statement: nodes.Mine, name: str, value: str) -> _Replacement | None:
    """Replace the option `name`, or add it to an existing `with`. `count` is another form of `support`."""
    names = (name, "count") if name == "support" else (name,)
    for option in statement.options:
        if option.name.key in names and option.value and not option.level:
            return _Replacement(option.name.span.start, option.value.span.end, f"{name} {value}")
    if statement.options and (last := statement.options[-1]).value and not last.level:
        return _Replacement(last.value.span.end, last.value.span.end, f" {name} {value}")
    return None


def _replace_span(span: Span, text: str) -> _Replacement:
    return _Replacement(span.start, span.end, text)


def _has_outer_or(condition: Span) -> bool:
    depth = 0
    for token in scan_tokens(Script(condition.text)):
        depth += (token.key == "(") - (token.key == ")")
        if token.key == "or" and not depth:
            return True
    return False
