"""Defines a file's columns before type inference, and assigns the names and types that `load` requests."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import pyarrow as pa

from dmql.backend.columns import ColumnType
from dmql.common.sql import Expression
from dmql.common.text import format_count
from dmql.errors import Error
from dmql.io.read_options import FileOptions, FileRequest, ListedColumn, join_names
from dmql.io.type_inference.number_formats import COMMA, POINT
from dmql.io.type_inference.value_formats import ValueFormat


class CellKind(Enum):
    LINE = auto()
    """A field of a text line, which may have a formula guard."""
    CELL = auto()
    """Free text from a spreadsheet or a mixed JSON column."""
    VALUE = auto()
    """The text of values that the file stores as numbers, booleans or dates."""
    STRING = auto()
    """Free text that is quoted as a string, in a file format that has no date type."""
    TEXT = auto()
    """Verbatim text."""
    TYPED = auto()
    """A value that already has a type."""


@dataclass(frozen=True)
class Speculation:
    """A format that was applied speculatively while the file was read."""

    format: ValueFormat
    samples: tuple[str, ...]
    """The values from which the format was inferred."""
    value: Expression
    unparsed: Expression
    """The text of the cells that failed the fast test, and NULL for the others."""


class TypeInferenceError(Exception):
    """A speculative format was wrong and is not reversible, so the file must be read again."""


@dataclass(frozen=True)
class RawField:
    name: str
    """Empty if the file has no name for the column."""
    cell: Expression
    kind: CellKind
    decimal: str | None = None
    """The decimal mark, if the reader itself formatted numbers as text."""
    date_format: str | None = None
    declared: ColumnType | None = None
    """The type declared in the column list."""
    expected: ColumnType | None = None
    """The type of the same column in the `like` table."""
    speculation: Speculation | None = None

    @property
    def is_free_text(self) -> bool:
        return self.kind in (CellKind.LINE, CellKind.CELL, CellKind.STRING)

    def get_decimal_marks(self, options: FileOptions) -> tuple[str, ...]:
        return tuple(self.decimal or options.decimal or POINT + COMMA)


def format_cell_name(index: int) -> str:
    """Return an internal column name. Users' names are applied last, as they may collide or be `rowid`."""
    return f"cell_{index}"


def build_text_table(columns: Sequence[Sequence[str | None]]) -> pa.Table:
    return pa.table({format_cell_name(index): pa.array(cells, pa.string()) for index, cells in enumerate(columns)})


def name_fields(fields: Sequence[RawField], request: FileRequest, notes: list[str]) -> list[RawField]:
    has_names = any(field.name for field in fields)
    if request.columns:
        named = _apply_column_list(_deduplicate_names(fields, []), has_names, request)
    elif not has_names and len(request.like.columns) == len(fields):
        named = [replace(field, name=column.name) for field, column in zip(fields, request.like.columns, strict=True)]
    else:
        named = _deduplicate_names(fields, notes if has_names else [])
    return _apply_like_schema(named, request, notes) if request.like.columns else named


def _deduplicate_names(fields: Sequence[RawField], notes: list[str]) -> list[RawField]:
    """Make the names unique and non-empty. Names are case-insensitive, so `Total` duplicates `total`."""
    original_names = {field.name.lower() for field in fields}
    used_names: set[str] = set()
    named, renamed = [], []
    for position, field in enumerate(fields, 1):
        name = stem = field.name.replace("\0", "") or f"column{position}"
        suffix = 1
        while name.lower() in used_names or (name != field.name and name.lower() in original_names):
            suffix += 1
            name = f"{stem}_{suffix}"
        used_names.add(name.lower())
        named.append(replace(field, name=name))
        renamed += [name] if name != field.name else []
    if renamed:
        notes.append(f"renamed the columns with empty or duplicate names: {join_names(renamed)}")
    return named


def _apply_column_list(fields: Sequence[RawField], has_names: bool, request: FileRequest) -> list[RawField]:
    """Match the column list by name if the file has all its names, and otherwise by position."""
    by_name = {entry.name.lower(): entry for entry in request.columns}
    entries: Sequence[ListedColumn | None] = request.columns
    if has_names and by_name.keys() <= {field.name.lower() for field in fields}:
        entries = [by_name.get(field.name.lower()) for field in fields]
    elif len(entries) != len(fields):
        names = f": {join_names(field.name for field in fields)}" if has_names else ""
        listed, actual = format_count(len(entries), "name"), format_count(len(fields), "column")
        hint = "list every column, or only names from the file's header and add `with header`"
        raise Error(f"the column list has {listed}, and {request.path} has {actual}{names}", hint=hint)
    pairs = zip(fields, entries, strict=True)
    return [replace(field, name=entry.name, declared=entry.type) if entry else field for field, entry in pairs]


def _apply_like_schema(fields: Sequence[RawField], request: FileRequest, notes: list[str]) -> list[RawField]:
    """Return the fields in the column order of the `like` table, followed by any others."""
    remaining = {field.name.lower(): field for field in fields}
    matched, absent = [], []
    for column in request.like.columns:
        if field := remaining.pop(column.name.lower(), None):
            matched.append(replace(field, name=column.name, expected=column.type))
        else:
            absent.append(column.name)
    if not matched:
        hint = f"it has {join_names(field.name for field in fields)}; if it has no header, add `with no_header`"
        raise Error(f"{request.path} has none of the columns {join_names(absent)}", hint=hint)
    if absent:
        notes.append(f"the file lacks {join_names(absent)}")
    if remaining:
        notes.append(f"the file also has {join_names(field.name for field in remaining.values())}")
    return [*matched, *remaining.values()]
