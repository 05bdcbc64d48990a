"""Defines the options, the request and the result of a file reader."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dmql.backend.columns import Column, ColumnType
from dmql.common.sql import Expression
from dmql.common.text import format_names

_MAX_LISTED_NAMES = 8
_MAX_EXCERPT_LENGTH = 50


@dataclass(frozen=True)
class FileOptions:
    """The options of `load`; None means auto-detect. The fields are part of the workspace format."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    quote: str = '"'
    escape: str | None = None
    decimal: str | None = None
    missing: tuple[str, ...] = ()
    date_format: str | None = None
    header: bool | None = None
    skip: int | None = None
    short_rows: bool = False
    sheet: str | int | None = None
    skip_bad_rows: bool = False
    keep_all_rows: bool = False


@dataclass(frozen=True)
class ListedColumn:
    """An entry in the column list of `load`."""

    name: str
    type: ColumnType | None = None


@dataclass(frozen=True)
class InferredSchema:
    """The schema that an earlier load inferred, which `like` reuses."""

    columns: tuple[Column, ...] = ()
    conventions: tuple[str, ...] = ()
    """The decimal marks and date orders that its values determined."""


@dataclass(frozen=True)
class FileRequest:
    path: Path
    layout: str | None = None
    """`baskets`, `sequences`, or None for a table."""
    options: FileOptions = field(default_factory=FileOptions)
    columns: tuple[ListedColumn, ...] = ()
    like: InferredSchema = field(default_factory=InferredSchema)


@dataclass(frozen=True)
class ReadResult:
    """A query for the file's rows, valid until the statement ends, with notes on the reader's decisions."""

    query: Expression
    notes: tuple[str, ...] = ()
    conventions: tuple[str, ...] = ()

    def prepend_notes(self, *notes: str) -> ReadResult:
        return ReadResult(self.query, (*notes, *self.notes), self.conventions)


def join_names(names: Iterable[str]) -> str:
    """Join the first few `names` for a message."""
    return format_names(list(names), _MAX_LISTED_NAMES)


def format_excerpt(text: str) -> str:
    """Quote `text` for a message, truncated and on one line."""
    printable = "".join(character if character.isprintable() else " " for character in text[:_MAX_EXCERPT_LENGTH])
    return f"`{printable}{'…' if len(text) > _MAX_EXCERPT_LENGTH else ''}`"
