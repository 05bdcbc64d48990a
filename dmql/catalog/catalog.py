"""Stores definitions by name in the database, so that they commit and roll back with its tables."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, ClassVar, NamedTuple

import msgspec

from dmql.backend.database import INTERNAL_PREFIX, Database
from dmql.backend.engine import MEMORY
from dmql.common.sql import to_sql, to_table_ref
from dmql.errors import Error, Script, Span, make_name_error, redact_passwords

SCHEMA = f"{INTERNAL_PREFIX}catalog"
_BY_NAME = "where kind = $kind and key = $key"


class Definition(msgspec.Struct, frozen=True):
    """A catalog entry: JSON-serializable data whose fields are part of the workspace format."""

    KIND: ClassVar[str]
    name: str


class Provenance(NamedTuple):
    created: datetime
    """In UTC."""
    statement: str


class Catalog:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.current_database = database.name
        self.selected_hierarchies: dict[str, str] = {}
        """Maps a lowercase attribute name to the hierarchy that `use hierarchy` selected."""
        self.verified_views: set[str] = set()
        """The lowercase names of the prepared views fitted since opening. Another client may have outdated the rest."""
        self.last_writers: dict[str, Script] = {}
        """Maps the lowercase name of a result or loaded table to the script execution that last modified it."""
        self._built_in: list[Definition] = []
        self._definition_cache: dict[type[Definition], dict[str, Any]] = {}
        self._row_cache: list[tuple[Any, ...]] | None = None
        """The table rows as last read. A kind is decoded from them before its first change."""
        self._table = to_sql(to_table_ref(database.name, SCHEMA, "definitions"))
        self._has_table: bool | None = False
        """An in-memory database creates the table lazily. None means that a rollback may have dropped it."""
        if database.name != MEMORY:
            self._create_table()

    def use_database(self, database_name: str, built_in: Iterable[Definition] = ()) -> None:
        """Switch database. Its `built_in` definitions are not saved, and user definitions override them."""
        self.database.set_search_path(database_name)
        self.current_database = database_name
        self._built_in = list(built_in)

    def is_built_in(self, definition: Definition) -> bool:
        return definition in self._built_in and definition.name.lower() not in self._load_definitions(type(definition))

    def list_definitions[D: Definition](self, kind: type[D]) -> list[D]:
        """Return the definitions of `kind`, sorted by name."""
        built_in = {entry.name.lower(): entry for entry in self._built_in if isinstance(entry, kind)}
        by_name = built_in | self._load_definitions(kind)
        return [by_name[name] for name in sorted(by_name)]

    def find_definition[D: Definition](self, kind: type[D], name: str) -> D | None:
        return next((entry for entry in self.list_definitions(kind) if entry.name.lower() == name.lower()), None)

    def get_definition[D: Definition](self, kind: type[D], name: str, span: Span | None = None) -> D:
        if (definition := self.find_definition(kind, name)) is None:
            raise make_name_error(kind.KIND, name, (entry.name for entry in self.list_definitions(kind)), span)
        return definition

    def read_provenance(self, kind: type[Definition]) -> dict[str, Provenance]:
        """Return the provenance of each definition of `kind`, keyed by lowercase name."""
        query = f"select key, created, statement from {self._table} where kind = $kind"
        return {key: Provenance(*fields) for key, *fields in self._fetch_rows(query, kind=kind.KIND)}

    def save_definition(self, definition: Definition, statement: str) -> None:
        """Insert or replace `definition`, together with the `statement` that created it."""
        query = f"insert into {self._table} values ($kind, $key, $definition, $statement, $created)"
        if definition.name.lower() in self._load_definitions(type(definition)):
            assignments = "definition = $definition, statement = $statement, created = $created"
            query = f"update {self._table} set {assignments} {_BY_NAME}"
        created = datetime.now(UTC).replace(microsecond=0, tzinfo=None)
        self._write_definition(query, definition, statement=redact_passwords(statement), created=created)

    def update_definition(self, definition: Definition) -> None:
        """Update an existing definition without changing its statement or creation time."""
        self._write_definition(f"update {self._table} set definition = $definition {_BY_NAME}", definition)

    def remove_definition(self, kind: type[Definition], name: str) -> None:
        if name.lower() in self._load_definitions(kind):
            self._execute_write(f"delete from {self._table} {_BY_NAME}", kind, name)
            del self._definition_cache[kind][name.lower()]

    def invalidate_cache(self) -> None:
        """Clear the cached rows, which may be stale after a rollback."""
        self._definition_cache.clear()
        self.verified_views.clear()
        self._row_cache = None
        if self._has_table:
            self._has_table = None

    def _fetch_rows(self, query: str, **parameters: object) -> list[tuple[Any, ...]]:
        if self._has_table is None:
            exists_query = "select 1 from duckdb_tables() where database_name = $name and schema_name = $schema"
            location = {"name": self.database.name, "schema": SCHEMA}
            self._has_table = bool(self.database.fetch_rows(exists_query, location))
        return self.database.fetch_rows(query, parameters) if self._has_table else []

    def _create_table(self) -> None:
        self.database.create_schema(SCHEMA)
        columns = "kind varchar, key varchar, definition varchar, statement varchar, created timestamp"
        self.database.execute(f"create table if not exists {self._table} ({columns})")
        self._has_table = True

    def _load_definitions[D: Definition](self, kind: type[D]) -> dict[str, D]:
        if kind not in self._definition_cache:
            if self._row_cache is None:
                self._row_cache = self._fetch_rows(f"select kind, key, definition from {self._table}")
            entries = ((key, text) for stored_kind, key, text in self._row_cache if stored_kind == kind.KIND)
            self._definition_cache[kind] = {key: _decode_definition(kind, key, text) for key, text in entries}
        return self._definition_cache[kind]

    def _write_definition(self, query: str, definition: Definition, **parameters: object) -> None:
        kind, text = type(definition), msgspec.json.encode(definition).decode()
        # Cache the decoded copy, so the cache matches a later session and nothing undecodable is stored.
        decoded = msgspec.json.decode(text, type=kind)
        cache = self._load_definitions(kind)
        self._execute_write(query, kind, definition.name, definition=text, **parameters)
        cache[definition.name.lower()] = decoded

    def _execute_write(self, query: str, kind: type[Definition], name: str, **parameters: object) -> None:
        if not self._has_table:
            self._create_table()
        self.database.execute(query, {"kind": kind.KIND, "key": name.lower(), **parameters})


def _decode_definition[D: Definition](kind: type[D], key: str, text: str | None) -> D:
    try:
        return msgspec.json.decode(text or "", type=kind)
    except msgspec.DecodeError as error:
        hint = f"restore the file from a backup, or delete that row of {SCHEMA}.definitions with a DuckDB client"
        raise Error(f"the workspace's {kind.KIND} `{key}` is corrupt: {error}", hint=hint) from None
