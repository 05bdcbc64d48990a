"""Defines a foreign key, as a source declares it or a user defines it."""

from typing import NamedTuple

type TablePath = tuple[str, ...]
"""An optional database, an optional schema, and the name of a table."""


class ForeignKey(NamedTuple):
    table: TablePath
    columns: tuple[str, ...]
    referenced_table: TablePath
    referenced_columns: tuple[str, ...]
