"""Sets each statement's session timezone, so that timezone-aware timestamps fall into their own days and months.

DuckDB stores only instants and interprets them all in the session timezone. It therefore comes from the columns that
the statement reads, and a statement whose SQL needs two is an error.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass

from dmql.backend.engine import USER_OBJECTS
from dmql.backend.statement_analysis import extract_identifiers, extract_table_names, find_write_targets
from dmql.backend.timezones import StatementTimezones, TableTimezones
from dmql.catalog.cubes import Cube, DimensionTable
from dmql.catalog.hierarchies import Hierarchy, RuleHierarchy
from dmql.catalog.results import SavedResult
from dmql.catalog.tables import collect_dependencies
from dmql.commands.session_state import SessionState
from dmql.common.sql import quote_identifier
from dmql.context import Context
from dmql.errors import Error
from dmql.parser import nodes
lazy from dmql.commands.timezone_usage import TimezoneUsage

_TRANSACTION_END = re.compile(r"(rollback|abort|commit|end)\b", re.IGNORECASE)
_QUERY_START = re.compile(r"(select|from|with|create)\b", re.IGNORECASE)
_MODEL_FORMULA = re.compile(r'"formula":"((?:[^"\\]|\\.)*)"')


@contextmanager
def apply_timezones(statement: nodes.Statement, context: Context, session: SessionState) -> Iterator[None]:
    """Run the block in the timezones of the columns that `statement` reads, including those of its files."""
    database, registry = context.database, context.database.timezones
    query = statement
    while isinstance(query, nodes.Explain):
        query = query.statement

    def update_timezones() -> None:
        is_olap = isinstance(query, nodes.Navigate)
        registry.current = session.navigation_timezones if is_olap else _select_timezones(query, context)
        if not registry.is_explicit:
            database.set_timezone(registry.current.session_timezone)

    registry.files, registry.current = [], StatementTimezones()
    # Catalog lookups fail in an aborted transaction, and `rollback` must still run.
    if not _TRANSACTION_END.match(statement.span.text) and registry.check_used():
        update_timezones()
    registry.on_declaration = update_timezones
    try:
        yield
    finally:
        registry.on_declaration = None
    if isinstance(statement, nodes.Mine | nodes.ComputeCube):
        session.navigation_timezones = registry.current


def _select_timezones(statement: nodes.Statement, context: Context) -> StatementTimezones:
    database = context.database
    texts = _collect_sql(statement, context)
    words = extract_identifiers(statement.span.text).union(*map(extract_identifiers, texts))
    names = _find_table_names(statement, texts, words)
    if database.timezones.has_view(names):
        names = collect_dependencies(context.catalog, names)
    tables = _find_timezones(names, statement, context)
    timezones = {timezone for columns in tables.values() for timezone in columns.values()}
    explicit = database.get_session_timezone() if database.timezones.is_explicit else None
    if len(timezones | {explicit} - {None}) <= 1:
        return StatementTimezones(explicit or next(iter(timezones), None))
    views = database.fetch_rows(
        f"select lower(view_name), sql from duckdb_views() where {USER_OBJECTS} order by view_oid"
    )
    usage = TimezoneUsage([*(text for name, text in views if text and name in names), *texts], tables)
    if len(usage.required) > 1 and not explicit:
        columns = " and ".join(f"{name} ({timezone})" for timezone, name in usage.required.items())
        timezone, name = next(reversed(usage.required.items()))
        local_time = f"({quote_identifier(name)} at time zone '{timezone}')"
        hint = f"write `{local_time}` for a column's local time, or `set timezone` to use one timezone for all"
        raise Error(f"SQL computes dates and hours in one timezone, but this statement needs {columns}", hint=hint)
    preferred = sorted(usage.by_column, key=lambda name: name not in words)
    selected = explicit or next(iter(usage.required), usage.by_column[preferred[0]][0])
    return StatementTimezones(selected, dict(usage.by_column))


def _find_table_names(statement: nodes.Statement, texts: list[str], words: set[str]) -> set[str]:
    """Return the names that `statement` may read, from its SQL `texts`. A table that it replaces is not one."""
    if isinstance(statement, nodes.Load):
        return {statement.like.key} if statement.like else set()
    if words & {"query", "query_table"}:  # These table functions take names in strings.
        return words | set(re.findall(r"\w+", statement.span.text.lower()))
    is_query = isinstance(statement, nodes.PlainSql) and _QUERY_START.match(statement.sql.text)
    if is_query or isinstance(statement, nodes.Mine | nodes.Score | nodes.ComputeCube):
        return set().union(*map(extract_table_names, texts))
    return words


def _find_timezones(names: set[str], statement: nodes.Statement, context: Context) -> TableTimezones:
    """Return the timezones of the tables `names`, in the order in which `statement` names them, and of its files."""
    database, text = context.database, statement.span.text.lower()
    found = database.timezones.find_tables(names)
    # A column with no recorded timezone has the machine's, unless the statement is about to give it one.
    targets = find_write_targets(text) if isinstance(statement, nodes.PlainSql) else set()
    tables: TableTimezones = {}
    for name in sorted(found, key=lambda name: len(re.split(rf"\b{re.escape(name)}\b", text, maxsplit=1)[0])):
        has_default = name not in targets and not database.timezones.is_explicit
        columns = found[name].items()
        tables[name] = {column: tz or database.machine_timezone for column, tz in columns if tz or has_default}
    return {f"file {index}": columns for index, columns in enumerate(database.timezones.files)} | tables


def _collect_sql(statement: nodes.Statement, context: Context) -> list[str]:
    """Return the SQL of `statement` and of the cubes, hierarchies and models that it names, as statements."""
    if isinstance(statement, nodes.PlainSql):
        return [statement.sql.text]
    catalog, words, texts = context.catalog, extract_identifiers(statement.span.text), []
    for cube in catalog.list_definitions(Cube):
        if cube.name.lower() in words:
            dimensions = [catalog.find_definition(DimensionTable, name) for name in cube.dimensions]
            texts += [f"from {cube.source}", *(f"select {quote_identifier(name)}" for name in cube.dimensions)]
            texts += [f"from {quote_identifier(table)}" for item in dimensions for table in _iter_tables(item)]
            texts += [f"select {text}" for text in (cube.where, *(item.sql for item in cube.measures)) if text]
    for hierarchy in catalog.list_definitions(Hierarchy):
        if isinstance(hierarchy.spec, RuleHierarchy) and {hierarchy.name.lower(), hierarchy.attribute.lower()} & words:
            texts += [f"select {condition}" for _, condition in hierarchy.spec.cases]
    if isinstance(statement, nodes.Score):
        models = (saved.model or "" for saved in catalog.list_definitions(SavedResult) if saved.name.lower() in words)
        texts += [f"select {text}".replace('\\"', '"') for model in models for text in _MODEL_FORMULA.findall(model)]
    return [*_iter_fragments(statement, ""), *texts]


def _iter_tables(dimension: DimensionTable | str | None) -> Iterator[str]:
    if isinstance(dimension, DimensionTable):
        yield dimension.table
        for column in dimension.columns:
            yield from _iter_tables(column)


def _iter_fragments(node: object, clause: str) -> Iterator[str]:
    if isinstance(node, nodes.NamedSql) and node.name:
        yield f"select {node.sql.text} as {quote_identifier(node.name.text)}"
    elif isinstance(node, nodes.Sql):
        # The periods of `over` are calendar operations.
        yield {"source": "from {}", "over": "select date({})"}.get(clause, "select {}").format(node.text)
    elif isinstance(node, tuple | Mapping):
        for item in node.values() if isinstance(node, Mapping) else node:
            yield from _iter_fragments(item, clause)
    elif isinstance(node, nodes.Node) and is_dataclass(node):
        for field in fields(node):
            yield from _iter_fragments(getattr(node, field.name), field.name)
