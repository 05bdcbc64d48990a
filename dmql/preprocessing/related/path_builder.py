"""Builds the JoinPath of a chain of relationships, with the casts of its keys and its limits in time."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import structs

from dmql.backend.engine import to_duckdb_timezone
from dmql.backend.foreign_keys import TablePath
from dmql.catalog.tables import collect_dependencies
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation
from dmql.preprocessing.related.features import JoinPath, JoinStep, KeyCast, KeyType

_TIMESTAMPTZ = "TIMESTAMP WITH TIME ZONE"


class Link(NamedTuple):
    step: JoinStep
    is_to_one: bool
    table: Relation
    """The rows of `step.table`."""


@dataclass(frozen=True)
class PathBuilder:
    rows: Relation
    time: Attribute | None
    """The column of `over`."""
    excluded: Collection[tuple[TablePath, str | None]]
    context: Context

    def build_path(self, links: Sequence[Link]) -> JoinPath | None:
        """Return the path of `links`, limited to rows before `time`; None if it has rows of an unknown time."""
        steps, source, is_dated = list[JoinStep](), self.rows, False
        for link in links:
            step = structs.replace(link.step, casts=tuple(_iter_key_casts(link, source)))
            if self.time and (columns := self._list_time_columns(link, self.time)):
                step = self._limit_step(step, link.is_to_one, columns, self.time)
            elif self.time and not (link.is_to_one or is_dated):
                name = link.table.scan.text
                self.context.add_note(f"did not search {name}, which has no time column to compare with {self.time}")
                return None
            steps.append(step)
            # The parts of an earlier row, such as the lines of an invoice, have its time.
            source, is_dated = link.table, not link.is_to_one
        return JoinPath(tuple(steps), self.time.sql.name if self.time and any(step.time for step in steps) else None)

    def _list_time_columns(self, link: Link, time: Attribute) -> list[Attribute]:
        """Return the column with the name and the kind of `time` or else, for a date, all date columns."""
        # A calendar table is referenced by its date, and its rows are known in advance.
        keys = {name.lower() for name in link.step.columns} if link.is_to_one else set()
        columns = [
            column
            for column in link.table.attributes
            if column.key not in keys and (link.step.table, column.key) not in self.excluded
            if (column.type.is_date if time.type.is_date else column.type.is_number)
        ]
        same_name = [column for column in columns if column.key == time.sql.name.lower()]
        return same_name or (columns if time.type.is_date else [])

    def _limit_step(self, step: JoinStep, is_to_one: bool, columns: Sequence[Attribute], time: Attribute) -> JoinStep:
        column, *others = columns
        # A referenced row with the same time column may be the same event, as an invoice is for its line.
        includes_equal_time = is_to_one and column.key == time.sql.name.lower()
        relation = "up to" if includes_equal_time else "before"
        note = f"only rows of {'.'.join(step.table)} with {column.name} {relation} {time.name} count"
        if others:
            note += f"; `excluding '{step.table[-1]}.{column.name}'` uses {others[0].name} instead"
        self.context.add_note(note)
        needs_timezone = column.type.name == _TIMESTAMPTZ != time.type.name
        return structs.replace(
            step,
            time=column.name,
            compares_dates=column.type.name == "DATE" != time.type.name,
            includes_equal_time=includes_equal_time,
            timezone=self._find_timezone(step.table, column) if needs_timezone else None,
        )

    def _find_timezone(self, table: TablePath, column: Attribute) -> str:
        """Return the timezone of `column`. The session's is not that, since the statement does not name `table`."""
        database, name = self.context.database, table[-1].lower()
        if database.timezones.is_explicit:
            return database.get_session_timezone()
        tables = database.timezones.find_tables(collect_dependencies(self.context.catalog, [name]))
        # A view may rename the column, so the last resort is any column that it reads.
        entries = [entry for key in sorted(tables, key=lambda key: (key != name, key)) for entry in tables[key].items()]
        timezones = [timezone for key, timezone in sorted(entries, key=lambda entry: entry[0] != column.key)]
        return to_duckdb_timezone(next(iter(timezones), None) or database.machine_timezone)


def _iter_key_casts(link: Link, source: Relation) -> Iterator[KeyCast]:
    """Yield a cast for each text key that is matched with a number or a UUID, as SQLite's foreign keys may be."""
    for source_name, name in zip(link.step.source_columns, link.step.columns, strict=True):
        left, right = source.get_attribute(source_name), link.table.get_attribute(name)
        if left and right and left.type.is_text != right.type.is_text:
            text, other = (left, right.type) if left.type.is_text else (right, left.type)
            if other.is_number or other.name == "UUID":
                type_name: KeyType = "bigint" if other.is_integer else "double" if other.is_number else "uuid"
                yield KeyCast(source_name if text is left else name, text is left, type_name)
