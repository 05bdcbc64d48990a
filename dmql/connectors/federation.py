"""Intercepts every query once a source is connected, and fetches the remote data that the query reads."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from time import perf_counter

import pyarrow as pa
from sqlglot import exp

from dmql.backend.columns import Column, ColumnType
from dmql.backend.database import Database, Parameters
from dmql.backend.engine import to_duckdb_timezone
from dmql.backend.error_translation import SqlError
from dmql.backend.foreign_keys import ForeignKey
from dmql.backend.remote_pushdown import RemoteFetch
from dmql.backend.timezones import normalize_timezone
from dmql.common.sql import Expression, sql, to_sql, to_table_ref, with_alias
from dmql.connectors.connector import Connector, RemoteColumn
from dmql.connectors.distributed_backend import DistributedBackend, DistributedQuery
from dmql.connectors.expression_translator import NotPushableError, RemoteTerm
from dmql.connectors.pushdown import add_column_aliases, push_down
from dmql.connectors.remote_relation import RemoteField, RemoteRelation, cast_to_type, translate_item
from dmql.connectors.schema_stubs import RemoteNameResolver, SchemaStub, deduplicate_columns
from dmql.connectors.server_order import apply_server_order

_BIND_ONLY_PREFIX = re.compile(r"\s*(describe|explain(\s*\(format json\))?(?!\s+analyze))\s+", re.IGNORECASE)


class Federation:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.fetches: list[RemoteFetch] = []
        self.notes: dict[str, None] = {}
        self.fetch_cache: dict[tuple[Connector, str], Expression] = {}
        self.stubs: dict[str, SchemaStub] = {}
        self.resolver = RemoteNameResolver(database, self.stubs)
        self._is_bypassed = False

    @classmethod
    def from_database(cls, database: Database) -> Federation:
        """Return the federation of `database`, installing one as its remote pushdown if it has none."""
        if not isinstance(database.federation, cls):
            database.federation = cls(database)
        return database.federation

    def attach_source(self, name: str, source: Connector) -> None:
        stub = SchemaStub(name, source, self.database)
        with self._skip_federation():
            self.database.attach_memory(name)
            try:
                stub.refresh_tables()
            except BaseException:
                self.database.detach_database(name)
                source.close()
                raise
        self.stubs[name.lower()] = stub

    def remove_source(self, name: str) -> None:
        if stub := self.stubs.pop(name.lower(), None):
            stub.source.close()

    def refresh_tables(self) -> list[str]:
        with self._skip_federation():
            for stub in self.stubs.values():
                stub.refresh_tables()
        return list(self.stubs)

    def list_foreign_keys(self) -> list[ForeignKey]:
        return [key for stub in self.stubs.values() for key in stub.list_foreign_keys()]

    def cancel_queries(self) -> None:
        for stub in list(self.stubs.values()):
            stub.source.cancel_query()

    def finish_statement(self) -> None:
        for stub in self.stubs.values():
            stub.finish_statement()
        self.fetches, self.notes, self.fetch_cache = [], {}, {}

    def close(self) -> None:
        for name in list(self.stubs):
            self.remove_source(name)

    @contextmanager
    def _skip_federation(self) -> Iterator[None]:
        """Send the enclosed internal queries directly to DuckDB."""
        was_bypassed, self._is_bypassed = self._is_bypassed, True
        try:
            yield
        finally:
            self._is_bypassed = was_bypassed

    # Queries

    def rewrite_statement(self, text: str, parameters: Parameters) -> str:
        if self._is_bypassed:
            return text
        with self._skip_federation():
            prefix = binding[0] if (binding := _BIND_ONLY_PREFIX.match(text)) else ""
            tree = self.resolver.parse_remote_statement(text.removeprefix(prefix))
            if tree is not None and (renamed := self.resolver.rename_tables(text.removeprefix(prefix))):
                text = prefix + renamed
            if tree is None or binding or (isinstance(tree, exp.Create) and tree.kind != "TABLE"):
                return text
            if isinstance(tree, exp.Query):
                add_column_aliases(tree, self._bind_query(text, parameters))
            self._apply_server_order(tree, parameters)
            push_down(tree, _FederationContext(self, parameters))
            return to_sql(tree)

    def _apply_server_order(self, tree: Expression, parameters: Parameters) -> None:
        tables = (self.resolver.resolve_table(reference) for reference in tree.find_all(exp.Table) if reference.db)
        apply_server_order(tree, [column for table in tables if table for column in table[2]], parameters)

    def _bind_query(self, text: str, parameters: Parameters) -> list[str]:
        """Return the column names. Binder errors are raised here, on the user's text, before any fetch."""
        try:
            return [name for name, *_ in self.database.fetch_rows(f"describe {text}", parameters)]
        except SqlError as error:
            raise error.clear_location() from None

    def plan_pushdown(self, query: Expression, parameters: Parameters) -> tuple[list[RemoteFetch], Expression] | None:
        with self._skip_federation():
            if (tree := self.resolver.parse_remote_statement(to_sql(query))) is None:
                return None
            context = _FederationContext(self, parameters, planned=[])
            self._apply_server_order(tree, parameters)
            push_down(tree, context)
            return context.planned or [], tree

    def refresh_stubs(self, text: str) -> None:
        with self._skip_federation():
            self.resolver.parse_remote_statement(text)

    def has_remote_table(self, query: Expression) -> bool:
        with self._skip_federation():
            return self.resolver.parse_remote_statement(to_sql(query)) is not None

    def to_distributed_query(self, query: Expression, parameters: Parameters) -> DistributedQuery | None:
        if not any(isinstance(stub.source, DistributedBackend) for stub in self.stubs.values()):
            return None
        with self._skip_federation():
            tree = self.resolver.parse_remote_statement(to_sql(query))
            rows = translate_item(exp.Subquery(this=tree), _FederationContext(self, parameters)) if tree else None
        if rows is None or rows.filters or not isinstance(rows.source, DistributedBackend):
            return None
        text = rows.build_query([column.term.sql for column in rows.fields])
        types = tuple(column.type for column in rows.fields)
        return DistributedQuery(rows.source, self.get_stub(rows.source).label, text, types)

    def has_cluster_table(self, query: Expression, parameters: Parameters) -> bool:
        labels = {stub.label for stub in self.stubs.values() if isinstance(stub.source, DistributedBackend)}
        plan = self.plan_pushdown(query, parameters) if labels else None
        return plan is not None and any(fetch.source_label in labels for fetch in plan[0])

    def create_derived_table(self, source: Connector, query: str, columns: Sequence[Column]) -> Expression:
        with self._skip_federation():
            remote_columns = [RemoteColumn(column.name, column.type) for column in columns]
            return self.get_stub(source).create_derived_table(query, remote_columns)

    def get_stub(self, source: Connector) -> SchemaStub:
        return next(stub for stub in self.stubs.values() if stub.source is source)

    @cached_property
    def scalar_functions(self) -> frozenset[str]:
        query = "select distinct function_name from duckdb_functions() where function_type = 'scalar'"
        return frozenset(name for (name,) in self.database.fetch_rows(query))


@dataclass
class _FederationContext:
    """The `PushdownContext` for one query."""

    federation: Federation
    parameters: Parameters
    planned: list[RemoteFetch] | None = None
    """If set, nothing is fetched, and the planned fetches are appended here."""
    _aliases: Iterator[int] = field(default_factory=lambda: count(1))
    _constants: dict[str, tuple[object, ColumnType]] = field(default_factory=dict)

    def resolve_table(self, reference: exp.Table) -> RemoteRelation | None:
        located = self.federation.resolver.resolve_table(reference) if reference.db else None
        if located is None:
            return None
        stub, remote, columns = located
        source, alias = stub.source, self.generate_alias()
        fields = []
        for column, renamed in zip(columns, deduplicate_columns(columns), strict=True):
            stored = f"{alias}.{source.dialect.quote_name(column.name)}"
            key = column.index_key and replace(column.index_key, sql=stored)
            term = RemoteTerm(column.template.format(stored), column.family, digits=column.digits, index_key=key)
            fields.append(RemoteField("", renamed.name, replace(term, is_enum=bool(column.labels)), column.type))
            if renamed.name != column.name:
                self.federation.notes[f"{column.name} is renamed {renamed.name}, since column names ignore case"] = None
        self.federation.notes |= {column.note: None for column in columns if column.note}
        table = source.format_table(remote)
        grouping_table = f"{source.format_grouping_table(remote, columns)} as {alias}"
        return RemoteRelation(self, source, f"{table} as {alias}", tuple(fields), grouping_table=grouping_table)

    def evaluate_constant(self, constant: Expression) -> tuple[object, ColumnType]:
        if (text := to_sql(constant)) not in self._constants:
            try:
                query = sql("select $value, typeof($value)", value=constant)
                value, type_name = self.federation.database.fetch_row(query, self.parameters)
            except SqlError, OverflowError, ValueError:
                raise NotPushableError from None
            self._constants[text] = value, ColumnType(type_name)
        return self._constants[text]

    def describe_query(self, query: Expression) -> tuple[Column, ...]:
        return self.federation.database.describe_columns(query, self.parameters)

    def can_be_aggregate(self, function: str) -> bool:
        return function.isidentifier() and function not in self.federation.scalar_functions

    def generate_alias(self) -> str:
        return f"t{next(self._aliases)}"

    def is_same_timezone(self, source: Connector) -> bool:
        timezone, _ = self.evaluate_constant(sql("current_setting('TimeZone')"))
        names = (source.timezone, to_duckdb_timezone(source.timezone)) if source.timezone else ()
        return normalize_timezone(str(timezone)) in names

    def fetch_table(
        self, source: Connector, query: str, types: Sequence[ColumnType], *, is_scan: bool = False
    ) -> Expression:
        federation, label = self.federation, self.federation.get_stub(source).label
        cluster = source if is_scan and isinstance(source, DistributedBackend) else None
        if self.planned is not None:
            self.planned.append(RemoteFetch(label, query, max_rows=cluster.max_rows if cluster else None))
            return to_table_ref(f"fetched_{len(self.planned)}")
        if (source, query) not in federation.fetch_cache:
            started = perf_counter()
            if cluster:
                cluster.check_row_limit(query)
            stored, row_count = self._store_batches(source.fetch_batches(query, types), types)
            federation.fetch_cache[source, query] = stored
            federation.fetches.append(RemoteFetch(label, query, row_count, perf_counter() - started))
        return federation.fetch_cache[source, query].copy()

    def _store_batches(self, batches: Iterator[pa.RecordBatch], types: Sequence[ColumnType]) -> tuple[Expression, int]:
        """Append `batches` one at a time to a temporary table. Return the table and its row count."""
        database = self.federation.database
        names = [f"c{number}" for number in range(1, len(types) + 1)]
        nulls = [with_alias(cast_to_type(exp.null(), dtype), name) for name, dtype in zip(names, types, strict=True)]
        stored, row_count = database.create_temp_table(sql("select $nulls limit 0", nulls=nulls)), 0
        with closing(batches):  # type: ignore[type-var]
            for batch in batches:
                database.append_rows(stored, pa.Table.from_batches([batch]).rename_columns(names))
                row_count += batch.num_rows
        return stored, row_count
