"""Converts between a script's text and a notebook's cells."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from dmql.errors import Error, Script
from dmql.parser.lexer import Token, scan_tokens

# Comments match too, so that a blank line inside one is skipped.
_BLANK_LINE = re.compile(r"--[^\n]*|/\*.*?\*/|(\n(?:[ \t]*\n)+)", re.DOTALL)


def split_cells(text: str) -> list[str]:
    """Split `text` at each blank line that is outside a statement."""
    cells, start = [], 0
    for gap_start, gap_end in _iter_gaps(text):
        for match in _BLANK_LINE.finditer(text, gap_start, gap_end):
            if match[1]:
                cells.append(text[start : match.start()])
                start = match.end()
    return [cell.strip("\n") for cell in (*cells, text[start:]) if cell.strip()]


def join_cells(cells: Iterable[str]) -> str:
    return "\n\n".join(terminate_statement(cell).rstrip() for cell in cells if cell.strip()) + "\n"


def terminate_statement(text: str) -> str:
    """Add `;` after the last token of `text`, if it has none, so that another statement can follow."""
    tokens, is_complete = _scan_prefix(text)
    if not is_complete or not tokens or tokens[-1].key == ";":
        return text
    return f"{text[: tokens[-1].end]};{text[tokens[-1].end :]}"


def _scan_prefix(text: str) -> tuple[list[Token], bool]:
    """Return the tokens before any unclosed quote or comment, and whether there is none."""
    tokens: list[Token] = []
    with suppress(Error):
        for token in scan_tokens(Script(text)):
            tokens.append(token)
        return tokens, True
    return tokens, False


def _iter_gaps(text: str) -> Iterator[tuple[int, int]]:
    """Yield the ranges of `text` that are before, between or after its statements."""
    tokens, is_complete = _scan_prefix(text)
    start: int | None = 0
    for token in tokens:
        if start is not None:
            yield start, token.start
        start = token.end if token.key == ";" else None
    if start is not None and is_complete:
        yield start, len(text)
