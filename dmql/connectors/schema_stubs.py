"""Mirrors remote tables as empty views so that DuckDB can bind any query, and resolves references to them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from sqlglot import exp

from dmql.backend.database import INTERNAL_PREFIX, Database
from dmql.backend.foreign_keys import ForeignKey
from dmql.backend.statement_analysis import try_parse_statement
from dmql.common.sql import Expression, sql, to_identifier, to_sql, to_table_ref, with_alias
from dmql.common.text import deduplicate_names
from dmql.connectors.connector import TIMESTAMPTZ, Connector, RemoteColumn, RemoteTable
from dmql.connectors.remote_relation import cast_to_type
from dmql.connectors.select_analysis import ALL_COLUMNS, collect_used_names, has_only_clauses, list_sources
from dmql.errors import Error

_STUB_READ_ERROR = "this SQL cannot read {0}; copy the table first: `create table copied as select * from {0}`"
_WRITE_STATEMENTS = (exp.Create, exp.Insert, exp.Update, exp.Delete, exp.Merge, exp.Drop, exp.Alter, exp.TruncateTable)
_MAX_VIEW_DEPTH = 40


class SchemaStub:
    def __init__(self, name: str, source: Connector, database: Database) -> None:
        self.name, self.source = name, source
        self._database = database
        self._tables: dict[tuple[str, str], RemoteTable] = {}
        """The tables by the lowercase schema and name of their stub views."""
        self._view_paths: dict[tuple[str, str], tuple[str, str]] = {}
        """Maps each exact path at the source, with an empty schema if unqualified, to the path of its stub view."""
        self.has_renamed_views = False
        self._view_schemas: dict[tuple[str, str], list[tuple[str, str]]] = {}
        self._column_cache: dict[RemoteTable, list[RemoteColumn]] = {}
        self._inferred: set[tuple[tuple[str, str], int]] = set()
        self._derived: dict[str, RemoteTable] = {}
        self._is_listed = False

    @property
    def label(self) -> str:
        return f"{self.name} ({self.source.product})"

    def refresh_tables(self) -> None:
        """Synchronize the stub views with the source's tables, at most once per statement."""
        if self._is_listed:
            return
        tables = self.source.list_tables()
        self._is_listed = True
        paths = {("", remote.name): remote for remote in tables if remote.is_visible}
        paths |= {(remote.schema, remote.name): remote for remote in tables if remote.schema}
        self._view_paths = _assign_view_paths(paths)
        self.has_renamed_views = any(view != (path[0] or "main", path[1]) for path, view in self._view_paths.items())
        self._tables = {}
        for path, (schema, name) in self._view_paths.items():
            remote = self._tables[schema.lower(), name.lower()] = paths[path]
            if not (path[0] and remote.is_visible) and (schema.lower(), name.lower()) not in self._view_schemas:
                self._create_view(schema, name, remote.columns)
        for schema, name in self._view_schemas.keys() - self._tables.keys():
            if name not in self._derived:
                self._drop_view(schema, name)

    def find_view_path(self, schema: exp.Identifier | None, name: exp.Identifier) -> tuple[str, str] | None:
        """Return the path of the stub view of the table that the source itself resolves these identifiers to."""
        fold_name = self.source.dialect.fold_name

        def read_name(part: exp.Identifier) -> str:
            return part.name if part.quoted or not fold_name else fold_name(part.name)

        path = read_name(schema) if schema else "", read_name(name)
        if fold_name and path not in self._view_paths:
            if schema and self.source.include_schema(schema.name):
                self._is_listed = False
            self.refresh_tables()
        return self._view_paths.get(path)

    def list_foreign_keys(self) -> Iterator[ForeignKey]:
        """Yield the keys between the listed tables. A table that needs no schema at the source is in `main`."""
        paths = {}
        for (schema, _), view in sorted(self._view_paths.items(), reverse=True):
            remote = self._tables[view[0].lower(), view[1].lower()]
            if not (schema and remote.is_visible):
                paths[remote.schema, remote.name] = (self.name, *view)
        for (schema, name, _, *referenced), rows in groupby(
            sorted(map(tuple, self.source.fetch_foreign_key_columns())), lambda row: row[:5]
        ):
            table, referenced_table = paths.get((schema, name)), paths.get((referenced[0], referenced[1]))
            if table and referenced_table:
                columns, referenced_columns = zip(*(row[-2:] for row in rows), strict=True)
                yield ForeignKey(table, columns, referenced_table, referenced_columns)

    def create_derived_table(self, query: str, columns: Sequence[RemoteColumn]) -> Expression:
        """Return a table reference for `query`, in the source's dialect, valid until the statement ends."""
        name = next((name for name, derived in self._derived.items() if derived.query == query), None)
        name = name or f"{INTERNAL_PREFIX}scratch_{len(self._derived) + 1}"
        self._derived[name] = RemoteTable("", name, True, tuple(columns), query)
        self._create_view("main", name, columns)
        return to_table_ref(self.name, name)

    def find_table(
        self, schema: str, name: str, used_names: frozenset[str] | None
    ) -> tuple[RemoteTable, Sequence[RemoteColumn]] | None:
        """Return the table and its columns as of this statement, and update its stub view.

        Type inference may scan the table, so it is limited to the columns in `used_names`, unless that is None.
        """
        key = schema.lower(), name.lower()
        if derived := self._derived.get(name):
            return derived, derived.columns
        if key not in self._tables:
            self.refresh_tables()
        if (remote := self._tables.get(key)) is None:
            return None
        if remote not in self._column_cache:
            self._column_cache[remote] = list(self.source.fetch_columns(remote))
        if not (columns := self._column_cache[remote]):
            self._drop_view(*key)
            return None
        for index, renamed in enumerate(deduplicate_names(column.name for column in columns)):
            if (used_names is None or renamed.lower() in used_names) and (key, index) not in self._inferred:
                columns[index] = self.source.infer_column(columns[index], remote)
                self._inferred.add((key, index))
        self._create_view(schema, remote.name if remote.name.lower() == key[1] else name, columns)
        self._declare_timezones(name, columns, used_names)
        return remote, columns

    def _declare_timezones(
        self, table: str, columns: Sequence[RemoteColumn], used_names: frozenset[str] | None
    ) -> None:
        instants = [column.name for column in deduplicate_columns(columns) if column.type.name.startswith(TIMESTAMPTZ)]
        is_used = any(used_names is None or name.lower() in used_names for name in instants)
        if timezone := self.source.timezone:
            self._database.declare_timezones(table, dict.fromkeys(instants, timezone))
        elif self.source.timezone_name and is_used and not self._database.timezones.is_explicit:
            message = f"the timezone `{self.source.timezone_name}` of `{self.name}` matches no IANA timezone"
            raise Error(message, hint="choose one for its timestamps, as in `set timezone = 'Europe/Berlin'`")

    def finish_statement(self) -> None:
        if self._is_listed or self._column_cache:
            self.source.finish_statement()
        self._column_cache, self._derived, self._inferred, self._is_listed = {}, {}, set(), False

    def _create_view(self, schema: str, name: str, columns: Sequence[RemoteColumn]) -> None:
        signature = [(column.name, column.type.name) for column in columns]
        if self._view_schemas.get((schema.lower(), name.lower())) == signature:
            return
        unique = deduplicate_columns(columns)
        nulls = [with_alias(cast_to_type(exp.null(), column.type), column.name) for column in unique]
        # If a construct that pushdown does not handle reads the view, it must fail rather than appear empty.
        message = _STUB_READ_ERROR.format(f"{self.name}.{name}")
        query = sql("select * from (select $nulls where error($message)) limit 1", nulls=nulls, message=message)
        self._database.fetch_table(f"create schema if not exists {to_sql(to_table_ref(self.name, schema))}")
        view = to_sql(to_table_ref(self.name, schema, name))
        self._database.fetch_table(f"create or replace view {view} as {to_sql(query)}")
        self._view_schemas[schema.lower(), name.lower()] = signature

    def _drop_view(self, schema: str, name: str) -> None:
        if self._view_schemas.pop((schema, name), None):
            self._database.fetch_table(f"drop view if exists {to_sql(to_table_ref(self.name, schema, name))}")


def _assign_view_paths(paths: Iterable[tuple[str, str]]) -> dict[tuple[str, str], tuple[str, str]]:
    """Name the stub views. DuckDB ignores case and resolves unqualified names in `main`, so some need a suffix."""
    names_by_schema: dict[str, list[str]] = {"": []}
    # Of names that differ only in case, the lowercase one sorts first and gets no suffix.
    for schema, name in sorted(paths, key=lambda path: (path[0].swapcase(), path[1].swapcase())):
        names_by_schema.setdefault(schema, []).append(name)
    view_schemas = deduplicate_names(schema or "main" for schema in names_by_schema)
    return {
        (schema, name): (view_schema, view_name)
        for (schema, names), view_schema in zip(names_by_schema.items(), view_schemas, strict=True)
        for name, view_name in zip(names, deduplicate_names(names), strict=True)
    }


def deduplicate_columns(columns: Sequence[RemoteColumn]) -> list[RemoteColumn]:
    names = deduplicate_names(column.name for column in columns)
    return [replace(column, name=name) for column, name in zip(columns, names, strict=True)]


class RemoteNameResolver:
    def __init__(self, database: Database, stubs: Mapping[str, SchemaStub]) -> None:
        self.database, self.stubs = database, stubs
        self._local_cache: tuple[int, dict[str, str | None]] = (-1, {})

    def parse_remote_statement(self, text: str) -> Expression | None:
        """Parse `text` and inline its views over remote tables. Return None if it references no remote table."""
        if (tree := try_parse_statement(text)) is None:
            return None
        if isinstance(tree, _WRITE_STATEMENTS):
            self._reject_remote_write(tree)
        return tree if not isinstance(tree, exp.Drop | exp.Alter) and self._inline_views(tree, 0) else None

    def rename_tables(self, text: str) -> str | None:
        """Return `text` with each remote table under the name of its stub view, or None if no name differs."""
        tree = try_parse_statement(text) if any(stub.has_renamed_views for stub in self.stubs.values()) else None
        return to_sql(tree) if tree and sum(map(self._rename_reference, _list_references(tree))) else None

    def _rename_reference(self, reference: exp.Table) -> bool:
        """Make `reference` name its stub view, and return whether that changed it."""
        stub, schema = self._find_stub(reference), reference.args["db"] if reference.catalog else None
        if not stub or not (path := stub.find_view_path(schema, reference.this)) or not stub.has_renamed_views:
            return False
        # Differences of case count too, since DuckDB stores a view's definition without its quotes.
        if path == (schema.name if schema else "main", reference.name):
            return False
        reference.set("alias", reference.args.get("alias") or exp.TableAlias(this=reference.this.copy()))
        for part, value in to_table_ref(stub.name, *(path if schema else path[1:])).args.items():
            reference.set(part, value)
        return True

    def _reject_remote_write(self, statement: Expression) -> None:
        if (target := statement.find(exp.Table, bfs=False)) is None:
            return
        is_new = isinstance(statement, exp.Create) and not target.db
        database_name = (target.catalog or target.db).lower()
        if database_name in self.stubs or (not is_new and self.resolve_table(target)):
            hint = f"work on a copy: `create table copied as select * from {target.name}`"
            raise Error("a connected database is read-only", hint=hint)

    def _inline_views(self, tree: Expression, depth: int) -> bool:
        is_remote = False
        for reference in _list_references(tree):
            self._rename_reference(reference)
            if self.resolve_table(reference):
                is_remote = True
                # Qualify the name, so that no CTE of a query that encloses the view can capture it.
                if not reference.db:
                    reference.set("db", to_identifier(self.database.search_database or ""))
                continue
            view = self._parse_view(reference) if depth < _MAX_VIEW_DEPTH else None
            if view and self._inline_views(view, depth + 1):
                is_remote = True
                alias = reference.args.get("alias") or exp.TableAlias(this=to_identifier(reference.name))
                extras = {name: reference.args.get(name) for name in ("pivots", "sample", "joins")}
                reference.replace(exp.Subquery(this=view, alias=alias, **extras))
        return is_remote

    def resolve_table(self, reference: exp.Table) -> tuple[SchemaStub, RemoteTable, Sequence[RemoteColumn]] | None:
        stub = self._find_stub(reference)
        schema = reference.db if reference.catalog else "main"
        resolved = stub and stub.find_table(schema, reference.name, _collect_used_columns(reference))
        return (stub, *resolved) if stub and resolved else None

    def _find_stub(self, reference: exp.Table) -> SchemaStub | None:
        name = reference.name
        if not isinstance(reference.this, exp.Identifier) or (name.startswith(INTERNAL_PREFIX) and not reference.db):
            return None
        if reference.db:
            return self.stubs.get((reference.catalog or reference.db).lower())
        stub = self.stubs.get((self.database.search_database or "").lower())
        return stub if stub and name.lower() not in self._list_local_tables() else None

    def _parse_view(self, reference: exp.Table) -> Expression | None:
        """Return the query of the local view that `reference` names, if any."""
        local = {"", "main", "temp", self.database.name.lower()}
        if not isinstance(reference.this, exp.Identifier) or {reference.db.lower(), reference.catalog.lower()} - local:
            return None
        is_internal = reference.name.startswith(INTERNAL_PREFIX)
        text = None if is_internal else self._list_local_tables().get(reference.name.lower())
        if not text or (definition := try_parse_statement(text)) is None:
            return None
        query: Expression | None = definition.expression
        if query is not None and isinstance(definition.this, exp.Schema):
            alias = exp.TableAlias(this=to_identifier("view"), columns=definition.this.expressions)
            return sql("select * from $view", view=exp.Subquery(this=query, alias=alias))
        return query

    def _list_local_tables(self) -> dict[str, str | None]:
        """Map each local table name to None and each local view name to its definition."""
        if self._local_cache[0] != self.database.revision:
            where = "where database_name in ($database, 'temp') and schema_name = 'main' and not internal"
            query = (
                f"select lower(table_name), null, temporary from duckdb_tables() {where} union all "
                f"select lower(view_name), sql, temporary from duckdb_views() {where} order by 3"
            )
            rows = self.database.fetch_rows(query, {"database": self.database.name})
            self._local_cache = self.database.revision, {name: text for name, text, _ in rows}
        return self._local_cache[1]


def _collect_used_columns(reference: exp.Table) -> frozenset[str] | None:
    select = reference.parent_select
    is_source = select is not None and any(reference is source for source in list_sources(select))
    is_plain = has_only_clauses(reference, "this", "db", "catalog", "alias") and not reference.alias_column_names
    return collect_used_names(select, ALL_COLUMNS) if select and is_source and is_plain else None


def _list_references(tree: Expression) -> list[exp.Table]:
    """Return the references to existing tables and views, which excludes CTEs and the target of a `create`."""
    ctes = {cte.alias.lower() for cte in tree.find_all(exp.CTE)}
    created = tree.this.find(exp.Table) if isinstance(tree, exp.Create) else None
    references = (node for node in tree.find_all(exp.Table) if node is not created)
    return [node for node in references if node.db or node.name.lower() not in ctes or _is_in_own_definition(node)]


def _is_in_own_definition(reference: exp.Table) -> bool:
    """In `with orders as (select … from orders)`, the inner name is the table unless the CTE is recursive."""
    definition = reference.find_ancestor(exp.CTE)
    is_own = definition and definition.alias.lower() == reference.name.lower()
    return bool(is_own and definition and definition.parent and not definition.parent.args.get("recursive"))
