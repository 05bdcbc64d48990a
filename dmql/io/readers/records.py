"""Classifies the records of a file or sheet by their cells: values, comments and footnotes."""

import re
from collections.abc import Sequence

from dmql.common.text import format_count
from dmql.io.read_options import format_excerpt
from dmql.io.type_inference.date_formats import is_date
from dmql.io.type_inference.number_formats import is_number
from dmql.io.type_inference.string_cleaning import NULL_MARKERS

type Record = Sequence[str]
"""The normalized cells of one row."""

TAIL_RECORDS = 100
KEEP_ROWS_HINT = "`with keep_all_rows` keeps them"
COMMENT_START = r"(?!# [Oo]f )#(?:[ \t#]|[^\W\d]+ )"
"""Matches the start of a sentence after `#`, but no value such as `#12`, `#fff` or `#N/A`."""
_SAMPLE_RECORDS = 8
_FOOTNOTE_KEYWORD = re.compile(r"(?:(?:foot)?notes?|(?:data )?sources?|legend|quelle) ?(?::|$)|©", re.IGNORECASE)
_FOOTNOTE_SYMBOL = re.compile(r"[*†‡¹²³]+|[(\[]\w{1,2}[)\]]|\d{1,2}[.)/](?!\d)|\d [A-Z]\w* \w|```")
_AMBIGUOUS_SYMBOL = re.compile(r"\d|[(\[][A-Z]")


def is_typed_value(cell: str) -> bool:
    return bool(cell) and (is_number(cell) or is_date(cell))


def is_text_value(cell: str) -> bool:
    return bool(cell) and cell.lower() not in NULL_MARKERS and not is_typed_value(cell)


def find_typed_columns(body: Sequence[Record], width: int) -> dict[int, list[str]]:
    """Return the first cells of each numeric or date column, by column index."""
    columns = {}
    for index in range(width):
        cells = [record[index] for record in body[:_SAMPLE_RECORDS] if index < len(record)]
        cells = [cell for cell in cells if cell and cell.lower() not in NULL_MARKERS]
        if cells and all(map(is_typed_value, cells)):
            columns[index] = cells
    return columns


def is_comment(record: Record, body: Sequence[Record], width: int) -> bool:
    """Test for a record that starts with `#` and does not fit the field count or the types of `body`."""
    if width < 2 or not record or not record[0].startswith("#"):
        return False
    if not re.match(COMMENT_START, record[0]):
        return len(record) == 1
    if len(record) != width or not any(record[1:]):
        return True
    rows = [row for row in body if any(row) and not row[0].startswith("#")]
    return any(is_text_value(record[index]) for index in find_typed_columns(rows, width))


def find_footnotes(records: Sequence[Record], width: int) -> int:
    """Return the index of the first footnote among a table's last `records`, or their count if there is none."""
    start = len(records)
    while start and width > 1 and _can_be_footnote(records[start - 1]):
        start -= 1
    for index in range(start, len(records)):
        above = [record for record in records[:index] if any(record)][-_SAMPLE_RECORDS:]
        if any(records[index]) and above and _starts_footnotes(records[index:], above, records[index - 1], width):
            # Data rows with an identifier resemble numbered footnotes, but do not restart at 1.
            numbers = (record[0] for record in records[index:] if record and record[0].isdigit())
            if next(numbers, "1") == "1":
                return index
    return len(records)


def format_footnote_note(footnotes: Sequence[Record]) -> str:
    count, text = format_count(sum(map(any, footnotes)), "row"), " ".join(filter(None, footnotes[0]))
    return f"skipped {count} below the table, from {format_excerpt(text)}; {KEEP_ROWS_HINT}"


def _can_be_footnote(record: Record) -> bool:
    """Test for an empty record, a single text cell, or text after a keyword, symbol or number."""
    first, *rest = [cell for cell in record if cell] or [""]
    if not rest:
        return not is_typed_value(first)
    if _FOOTNOTE_KEYWORD.match(first) and ":" in first:
        return True
    is_symbol = first.partition(" ")[0].isdigit() or first.endswith(":") or not any(map(str.isalnum, first))
    return (is_symbol or bool(_FOOTNOTE_SYMBOL.match(first))) and len(rest) == 1 and is_text_value(rest[0])


def _starts_footnotes(tail: Sequence[Record], above: Sequence[Record], previous: Record, width: int) -> bool:
    record, *below = tail
    first, *rest = filter(None, record)
    column, has_gap, is_short = list(record).index(first), not any(previous), len(record) < width
    typed = find_typed_columns(above, 2)
    is_adjacent_row = len(record) == width and not has_gap
    # `1 Main St` and `1. FC Köln` are values, unless another footnote follows.
    if is_adjacent_row and _AMBIGUOUS_SYMBOL.match(first) and not any(map(any, below)):
        return False
    fits_table = is_adjacent_row and bool(rest) and 1 not in typed and not first.endswith(":")
    for pattern in () if fits_table else (_FOOTNOTE_KEYWORD, _FOOTNOTE_SYMBOL):
        is_unique = not any(pattern.match(cell) for row in above for cell in row[column : column + 1])
        if is_unique and pattern.match(first) and (column == 0 or has_gap):
            return has_gap or is_short or ":" in first or " " in "".join(record)
    if not rest:
        has_sparse_rows = any(sum(map(bool, row)) == 1 for row in above)
        max_spaces = 0 if width > 2 or is_short else 1
        if previous and not is_short and column not in typed:
            # The gap may be a row of missing values, and the phrase a value, unless it is far longer than those above.
            max_spaces = max(2, *(2 * cell.count(" ") for row in above for cell in row[column : column + 1]))
        return has_gap and not has_sparse_rows and first.count(" ") > max_spaces
    return record[0] == "1" and " " in rest[0] and has_gap + (0 not in typed) + (is_short or 1 in typed) >= 2
