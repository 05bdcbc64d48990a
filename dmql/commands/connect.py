"""Implements `connect`, which attaches another database read-only under a name, and `use database`."""

from dmql.catalog.results import RESERVED_NAMES, SavedResult
from dmql.catalog.tables import invalidate_prepared_views
from dmql.catalog.workspace import record_current_database
from dmql.commands.session_state import SessionState
from dmql.common.result_table import ResultTable
from dmql.common.text import format_count
from dmql.context import Context
from dmql.demo import database as demo
from dmql.errors import Error, attach_span, make_name_error
from dmql.parser import nodes
lazy from dmql.binder.options import parse_clause_value
lazy from dmql.connectors import connection_url
lazy from dmql.connectors.connector import Connector
lazy from dmql.connectors.federation import Federation
lazy from dmql.connectors.sqlite import SqliteConnector
lazy from dmql.logical.options import parse_text


def run_connect(statement: nodes.Connect, context: Context, session: SessionState) -> ResultTable:
    database, name = context.database, statement.name.text
    if is_reserved(name) or name.lower() == database.name.lower() or context.catalog.find_definition(SavedResult, name):
        raise Error(f"the name `{name}` is reserved or in use", statement.name.span, "choose another name")
    if database.is_in_transaction():
        raise Error("a transaction is open", hint="`commit` or `rollback` first")
    with attach_span(statement.address.span):
        address, span = statement.address.content, statement.address.span
        value = context.get_parameter(address.name, span) if isinstance(address, nodes.Parameter) else None
        if connection_url.is_spark_session(value):
            _attach_remote(connection_url.open_spark(value), name, context)
        else:
            _open_database(parse_clause_value(parse_text, "connect", statement.address, context), name, context)
    if context.catalog.current_database.lower() == name.lower():
        context.catalog.use_database(name)
    tables = [table.name.lower() for table in database.list_tables() if table.database == name]
    invalidate_prepared_views(context.catalog, set(tables))
    return ResultTable(notes=(f"connected {name}, read-only, with {format_count(len(tables), 'table')}",))


def is_reserved(name: str) -> bool:
    return name.lower() in {*RESERVED_NAMES, demo.NAME, "memory", "workspace"}


def _open_database(address: str, name: str, context: Context) -> None:
    path, is_duckdb = connection_url.resolve_database_file(address) or (None, False)
    if path is None:
        _attach_remote(connection_url.open_server(address), name, context)
    elif is_duckdb:
        _detach_database(name, context)
        context.database.attach_file(name, path)
    else:
        _attach_remote(SqliteConnector(path, context.thread_pool.threads), name, context)


def _attach_remote(source: Connector, name: str, context: Context) -> None:
    """Attach `source`, replacing an existing connection called `name` only after `source` has responded."""
    try:
        source.list_tables()
    except BaseException:
        source.close()
        raise
    _detach_database(name, context)
    Federation.from_database(context.database).attach_source(name, source)


def _detach_database(name: str, context: Context) -> None:
    if context.database.federation:
        Federation.from_database(context.database).remove_source(name)
    context.database.detach_database(name)


def use_database(statement: nodes.UseDatabase, context: Context, session: SessionState) -> ResultTable:
    database, name = context.database, statement.name
    attached = {database_name.lower(): database_name for database_name in database.list_databases()}
    if name.key == demo.NAME:
        if demo.NAME not in attached:
            try:
                demo.create_demo(database)
            except BaseException:
                database.detach_database(demo.NAME)
                raise
        context.catalog.use_database(demo.NAME, demo.build_demo_definitions())
    elif name.key in attached:
        context.catalog.use_database(attached[name.key])
    else:
        raise make_name_error("database", name.text, [*attached.values(), demo.NAME], name.span)
    record_current_database(context.catalog, demo.NAME if name.key == demo.NAME else None, statement.span.text)
    return ResultTable()
