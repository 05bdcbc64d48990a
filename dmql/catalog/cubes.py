"""Defines the catalog entries for cubes and their dimension tables."""

from typing import ClassVar

from msgspec import Struct, field

from dmql.catalog.catalog import Definition


class Measure(Struct, frozen=True):
    name: str
    sql: str


class Cube(Definition, frozen=True):
    """A cube stores no data and binds names when computed, so it reflects current tables and hierarchies."""

    KIND: ClassVar[str] = "cube"
    source: str
    """The SQL text of the `from` clause."""
    where: str | None
    dimensions: tuple[str, ...]
    measures: tuple[Measure, ...]
    aliased_columns: dict[str, str] = field(default_factory=dict)
    """For each dimension that is named with `as`, its column, by lowercase dimension name."""


class DimensionTable(Definition, frozen=True):
    """Facts reference a dimension table by its key."""

    KIND: ClassVar[str] = "dimension"
    table: str
    """This differs from `name` for a role-playing dimension, as `from_location` uses `location`."""
    key: str
    columns: tuple[str | DimensionTable, ...]
    """The lowest level comes first. In a snowflake schema, some entries are referenced tables."""

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, (self.key, *self.columns)))})"
