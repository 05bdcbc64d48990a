"""Merges the notes that say the same of many columns, so that a wide table does not get one for each."""

from collections import defaultdict
from collections.abc import Sequence

from dmql.common.text import format_names

_MAX_SEPARATE_NOTES = 3
_MAX_LISTED_COLUMNS = 12


class ColumnNote(str):
    """The text of a note about one column."""

    column: str
    summary: str
    """The same statement without the column's name and figures. Notes with equal summaries may be merged."""


def merge_column_notes(notes: Sequence[str]) -> list[str]:
    """Return `notes` as plain strings, with `SUMMARY: COLUMNS` for each summary that too many of them share."""
    columns = defaultdict(list)
    for note in notes:
        if isinstance(note, ColumnNote):
            columns[note.summary].append(note.column)
    merged = []
    for note in notes:
        if not isinstance(note, ColumnNote) or len(names := columns[note.summary]) <= _MAX_SEPARATE_NOTES:
            merged.append(str(note))
        elif (text := f"{note.summary}: {format_names([*dict.fromkeys(names)], _MAX_LISTED_COLUMNS)}") not in merged:
            merged.append(text)
    return merged
