"""Defines the execution context of one statement."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from dmql.backend.columns import Column
from dmql.backend.database import Database, Parameters
from dmql.catalog.catalog import Catalog
from dmql.common.column_notes import ColumnNote
from dmql.common.sql import Expression
from dmql.common.thread_pool import ThreadPool
from dmql.errors import Error, Span, find_closest


@dataclass
class OperatorProfile:
    """What `explain analyze` measured for one execution of a physical operator."""

    operator: Any
    row_count: int | None = None
    seconds: float = 0
    """Includes the time of `children`."""
    details: list[str] = field(default_factory=list)
    children: list[OperatorProfile] = field(default_factory=list)


@dataclass(frozen=True)
class Context:
    database: Database
    catalog: Catalog
    parameters: Parameters
    thread_pool: ThreadPool
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    profile: OperatorProfile | None = None
    """The profile of the running operator, under `explain analyze`."""
    is_plan_only: bool = False
    """True under a plain `explain`, which must not read the source."""

    def add_details(self, lines: Iterable[str]) -> None:
        """Report decisions that the running operator made from the data, for `explain analyze`."""
        if self.profile:
            self.profile.details += lines

    def add_note(self, text: str) -> None:
        """Tell the user what was inferred, excluded, dropped or defaulted."""
        if text not in self.notes:
            self.notes.append(text)

    def add_column_note(self, column: str, text: str, summary: str) -> None:
        """Add the note `text` about `column`. If many columns share `summary`, one note lists them after it."""
        note = ColumnNote(text)
        note.column, note.summary = column, summary
        self.add_note(note)

    def add_warning(self, text: str) -> None:
        """Report a likely user error as a note or, if the statement later fails, as the error's hint."""
        self.add_note(text)
        self.warnings.append(text)

    @contextmanager
    def attach_warning_hint(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            error.hint = error.hint or next(iter(self.warnings), None)
            raise

    def fetch_table(self, query: Expression) -> pa.Table:
        return self.database.fetch_table(query, self.parameters)

    def fetch_rows(self, query: Expression) -> list[tuple[Any, ...]]:
        return self.database.fetch_rows(query, self.parameters)

    def fetch_row(self, query: Expression) -> tuple[Any, ...]:
        return self.database.fetch_row(query, self.parameters)

    def describe_query(self, query: Expression) -> tuple[Column, ...]:
        return self.database.describe_columns(query, self.parameters)

    def get_parameter(self, name: str, span: Span) -> object:
        for key, value in self.parameters.items():
            if key.lower() == name.lower():
                return value
        match = find_closest(name, self.parameters)
        hint = f"did you mean `:{match}`?" if match else f'give it with `-p {name}=…`, or {{"{name}": …}} in Python'
        raise Error(f"the parameter `:{name}` has no value", span, hint)
