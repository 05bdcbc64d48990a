"""Dispatches each statement to its handler."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dmql.binder.sql_parser import quote_result_names
from dmql.commands import sandbox
from dmql.commands.session_state import SessionState
from dmql.commands.session_timezone import apply_timezones
from dmql.commands.view_invalidation import maintain_views
from dmql.common.column_notes import merge_column_notes
from dmql.common.result_table import ResultTable
from dmql.context import Context
from dmql.errors import attach_span
from dmql.parser import nodes
lazy from dmql.commands.connect import run_connect, use_database
lazy from dmql.commands.cubes import define_cube, define_dimension
lazy from dmql.commands.drop import run_drop
lazy from dmql.commands.export import run_export
lazy from dmql.commands.hierarchies import define_hierarchy, use_hierarchy
lazy from dmql.commands.load import run_load
lazy from dmql.commands.models import export_model, load_model
lazy from dmql.commands.plain_sql import run_sql
lazy from dmql.commands.prepare import run_prepare
lazy from dmql.commands.query_pipeline import run_explain, run_query
lazy from dmql.commands.relationships import define_relationship, drop_relationship
lazy from dmql.commands.show import run_describe, run_show

type StatementHandler = Callable[[Any, Context, SessionState], ResultTable]

# The lambdas defer each import to the first use of its statement.
_HANDLER_LOADERS: dict[type[nodes.Statement], Callable[[], StatementHandler]] = {
    nodes.PlainSql: lambda: run_sql,
    nodes.Mine: lambda: run_query,
    nodes.Score: lambda: run_query,
    nodes.ComputeCube: lambda: run_query,
    nodes.Navigate: lambda: run_query,
    nodes.DrillThrough: lambda: run_query,
    nodes.Explain: lambda: run_explain,
    nodes.Connect: lambda: run_connect,
    nodes.UseDatabase: lambda: use_database,
    nodes.UseHierarchy: lambda: use_hierarchy,
    nodes.DefineHierarchy: lambda: define_hierarchy,
    nodes.DefineCube: lambda: define_cube,
    nodes.DefineDimension: lambda: define_dimension,
    nodes.DefineRelationship: lambda: define_relationship,
    nodes.DropRelationship: lambda: drop_relationship,
    nodes.Load: lambda: run_load,
    nodes.Prepare: lambda: run_prepare,
    nodes.Export: lambda: run_export,
    nodes.ExportModel: lambda: export_model,
    nodes.LoadModel: lambda: load_model,
    nodes.Show: lambda: run_show,
    nodes.Describe: lambda: run_describe,
    nodes.Drop: lambda: run_drop,
}


def run_statement(statement: nodes.Statement, context: Context, session: SessionState) -> ResultTable:
    handler = _HANDLER_LOADERS[type(statement)]()
    with context.database.enter_statement(), attach_span(statement.span), context.attach_warning_hint():
        if isinstance(statement, nodes.PlainSql):
            statement = replace(statement, sql=quote_result_names("", statement.sql, context))
        if context.database.is_locked:
            sandbox.check_statement(statement, context)
        with apply_timezones(statement, context, session), maintain_views(statement, context):
            table = handler(statement, context, session)
        if remotes := context.database.federation:
            context.notes.extend(remotes.notes)
    table = replace(table, notes=(*merge_column_notes(context.notes), *table.notes))
    if table.data.num_columns:
        session.last_result, session.last_statement = table, statement
    return table
