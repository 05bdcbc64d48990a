"""Lists the relationships between tables: the foreign keys of the sources, and those of `define relationship`."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from dmql.backend.foreign_keys import ForeignKey, TablePath
from dmql.catalog.catalog import Catalog, Definition
from dmql.common.sql import quote_identifier

_DUCKDB_FOREIGN_KEYS = """
select database_name, schema_name, table_name, constraint_column_names, referenced_table, referenced_column_names
from duckdb_constraints() where constraint_type = 'FOREIGN KEY'
"""


class Relationship(Definition, frozen=True):
    """A foreign key that the user defined. Its `name` is the result of `format_foreign_key`."""

    KIND: ClassVar[str] = "relationship"
    table: TablePath
    columns: tuple[str, ...]
    referenced_table: TablePath
    referenced_columns: tuple[str, ...]


class TableResolver:
    """Resolves names to the tables and views that `show tables` lists, so never to a file or a system table."""

    def __init__(self, catalog: Catalog) -> None:
        database = catalog.database
        if database.federation:
            database.federation.refresh_tables()
        paths = ((table.database, table.schema, table.name) for table in database.list_tables())
        self._paths = {fold_path(path): path for path in paths}
        self._search_path = ("temp", database.name, catalog.current_database)

    def resolve_path(self, path: TablePath) -> TablePath | None:
        """Return the shortest path of the table at `path`, which is thus unique, or None if there is no such table."""
        if (table := self._find_table(path)) is None:
            return None
        database, schema, name = table
        spellings = (name,), (database if schema == "main" else schema, name), table
        return next(spelling for spelling in spellings if self._find_table(spelling) == table)

    def list_names(self) -> list[str]:
        return [name for *_, name in self._paths.values()]

    def _find_table(self, path: TablePath) -> TablePath | None:
        candidates = [path]
        if len(path) < 3:
            candidates = [(database, *("main", *path)[-2:]) for database in self._search_path]
            candidates.append((path[0], "main", *path[1:]))
        return next(filter(None, (self._paths.get(fold_path(candidate)) for candidate in candidates)), None)


def fold_path(path: Sequence[str]) -> tuple[str, ...]:
    return tuple(part.lower() for part in path)


def format_columns(table: TablePath, columns: Sequence[str]) -> str:
    return f"{'.'.join(map(quote_identifier, table))} ({', '.join(map(quote_identifier, columns))})"


def format_foreign_key(key: ForeignKey) -> str:
    referenced = format_columns(key.referenced_table, key.referenced_columns)
    return f"{format_columns(key.table, key.columns)} references {referenced}"


def list_defined_keys(catalog: Catalog) -> list[ForeignKey]:
    """Return the keys of `define relationship` as they were stored. Their tables may no longer exist."""
    entries = catalog.list_definitions(Relationship)
    return [ForeignKey(key.table, key.columns, key.referenced_table, key.referenced_columns) for key in entries]


def list_declared_keys(catalog: Catalog, resolver: TableResolver) -> list[ForeignKey]:
    """Return the foreign keys that DuckDB and the connected databases declare."""
    database = catalog.database
    keys = [
        ForeignKey((*namespace, table), tuple(columns), (*namespace, referenced), tuple(referenced_columns))
        for *namespace, table, columns, referenced, referenced_columns in database.fetch_rows(_DUCKDB_FOREIGN_KEYS)
    ]
    keys += database.federation.list_foreign_keys() if database.federation else []
    return sorted(set(_resolve_keys(keys, resolver)))


def list_foreign_keys(catalog: Catalog, resolver: TableResolver) -> list[ForeignKey]:
    """Return the declared and the defined keys between existing tables, each once."""
    keys = (*list_declared_keys(catalog, resolver), *_resolve_keys(list_defined_keys(catalog), resolver))
    return sorted({format_foreign_key(key).lower(): key for key in keys}.values())


def _resolve_keys(keys: Sequence[ForeignKey], resolver: TableResolver) -> Iterator[ForeignKey]:
    for key in keys:
        table, referenced = resolver.resolve_path(key.table), resolver.resolve_path(key.referenced_table)
        if table and referenced:
            yield key._replace(table=table, referenced_table=referenced)
