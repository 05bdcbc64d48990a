"""Detects the size and color support of an output stream, and fits text to its width in terminal cells."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

lazy from rich.cells import cell_len, chop_cells

_ANSI_CODES = {"bold": "1", "faint": "2", "error": "1;31", "code": "36"}
_MIN_WIDTH = 20
_MIN_ROWS, _MAX_ROWS = 10, 50
_RESERVED_LINES = 9
# Preferred break points in a rule or condition list, each with the number of characters before the break.
_BREAK_POINTS = (("  [", 0), (" => ", 0), (" <=> ", 0), ("; ", 1), (" and ", 0), (" ∧ ", 0), (", ", 1))


@dataclass(frozen=True)
class Screen:
    """Display settings. The defaults describe a file or pipe: unlimited width and no color."""

    width: int | None = None
    has_color: bool = False
    max_rows: int = _MAX_ROWS
    """A result with up to this many rows is shown in full."""
    preview_rows: int = _MAX_ROWS
    """The number of rows shown of a longer result."""
    truncation_hint: str = "`--format csv` shows all rows"
    as_records: bool = False
    """Whether each value is shown on its own line."""

    def apply_style(self, text: str, style: str) -> str:
        return f"\x1b[{_ANSI_CODES[style]}m{text}\x1b[0m" if self.has_color and text else text

    def count_visible_rows(self, row_count: int) -> int:
        return row_count if row_count <= self.max_rows else self.preview_rows


def detect_screen(stream: TextIO) -> Screen:
    """Return the current settings of `stream`. Call it for each result, since a terminal can be resized."""
    if not stream.isatty():
        return Screen()
    try:
        width, height = os.get_terminal_size(stream.fileno())
    except OSError:
        width = height = 0
    has_color = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    preview_rows = min(max((height or 24) - _RESERVED_LINES, _MIN_ROWS), _MAX_ROWS)
    return Screen(max(width or 80, _MIN_WIDTH), has_color, preview_rows=preview_rows)


def wrap_text(text: str, width: int | None, indent: str = "  ", *, is_prose: bool = False) -> Iterator[str]:
    """Wrap `text`, indenting continuation lines. Unless `is_prose`, prefer to break at `_BREAK_POINTS`."""
    prefix = ""
    while width is not None:
        available = max(width - cell_len(prefix), 2)
        head = (chop_cells(text[: 4 * available], available) or [""])[0] or text[:1]
        if len(head) == len(text):
            break
        end = _find_line_break(text, len(head), is_prose)
        yield prefix + text[:end].rstrip(" ")
        text, prefix = text[end:].lstrip(" "), indent
        if not text:
            return
    yield prefix + text


def _find_line_break(text: str, length: int, is_prose: bool) -> int:
    for separator, offset in () if is_prose else _BREAK_POINTS:
        index = text.rfind(separator, 0, length + len(separator) - offset)
        if index > 0 and (index >= length // 3 or separator.endswith("=> ")):
            return index + offset
    space = text.rfind(" ", 0, length + 1)
    return space if space > 0 and text[:space].strip() else length


def pad_text(text: str, width: int, *, align_right: bool = False) -> str:
    spaces = " " * (width - cell_len(text))
    return spaces + text if align_right else text + spaces
