"""Runs plain SQL in DuckDB unchanged, except for `in 'text'` and for files, which dmql's readers load."""

from contextlib import nullcontext

from sqlglot import exp

from dmql.backend.error_translation import SqlError
from dmql.backend.statement_analysis import try_parse_statement
from dmql.binder.sql_concepts import rewrite_sql_concepts
from dmql.binder.sql_parser import check_parameters
from dmql.binder.tables import get_file_stem, iter_file_references, read_into_temp_table
from dmql.catalog.cubes import Cube
from dmql.catalog.tables import track_schema_changes, track_table_writes
from dmql.commands.query_pipeline import build_plan_table
from dmql.commands.sandbox import EXPLAIN_PREFIX
from dmql.commands.session_state import SessionState
from dmql.common.result_table import ResultTable
from dmql.common.sql import quote_identifier, to_identifier, to_sql
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error, Script
from dmql.io.readers.registry import is_data_file
from dmql.parser import nodes
from dmql.parser.lexer import scan_tokens
from dmql.parser.parser import diagnose_typo
from dmql.physical.explain import format_query_placement, format_transfers

_VERBS = {"INSERT": "inserted", "UPDATE": "updated", "DELETE": "deleted", "MERGE_INTO": "merged", "COPY": "copied"}


def run_sql(statement: nodes.PlainSql, context: Context, session: SessionState) -> ResultTable:
    fragment, database = statement.sql, context.database
    check_parameters(fragment, context)
    try:
        kind = database.parse_statement_type(fragment.text)
    except SqlError as error:
        span = error.with_exact_span(fragment.span).span or fragment.span
        raise statement.dmql_error or diagnose_typo(fragment.span, span.end) or error from None
    text = rewrite_sql_concepts(_replace_file_references(fragment.text, context), context)
    if kind == "EXPLAIN" and (lines := _explain_remote(text, context)):
        return build_plan_table(lines)
    is_ddl = kind in ("DROP", "ALTER", "CREATE")
    if is_ddl and database.federation:
        database.federation.refresh_stubs(text)
    try:
        with (
            track_table_writes(context.catalog, text, statement.span.script),
            track_schema_changes(context.catalog, statement.span.text) if is_ddl else nullcontext(),
            database.track_timezones(text),
        ):
            rows = database.fetch_table(text, context.parameters)
    except SqlError as error:
        if error.object_type == "table" and error.name and (cube := context.catalog.find_definition(Cube, error.name)):
            error.hint = f"plain SQL cannot read a cube; `compute cube {quote_identifier(cube.name)}` shows its cells"
        locate_error = error.with_exact_span if text == fragment.text else error.with_approximate_span
        raise locate_error(fragment.span) from None
    if kind == "EXPLAIN":
        return build_plan_table([line for plan in rows.columns[-1].to_pylist() for line in plan.splitlines()])
    if kind == "SELECT" or rows.column_names not in (["Count"], ["Success"]):
        return ResultTable(rows)
    if kind in _VERBS and rows.num_rows:
        context.add_note(f"{format_count(rows[0][0].as_py(), 'row')} {_VERBS[kind]}")
    return ResultTable()


def _explain_remote(text: str, context: Context) -> list[str]:
    """Return where each part of a remote query runs, which DuckDB's plan omits; [] for a local query."""
    prefix = EXPLAIN_PREFIX.match(text)
    if not prefix or not context.database.federation:
        return []
    query = try_parse_statement(text[prefix.end() :])
    if not isinstance(query, exp.Query) or not context.database.is_remote(query):
        return []
    (context.fetch_table if prefix["analyze"] else context.describe_query)(query)
    return [*format_query_placement(query, context), *format_transfers(context)]


def _replace_file_references(text: str, context: Context) -> str:
    """Return `text` with each `from 'file.csv'` replaced by a scratch table that holds the file's rows."""
    strings = (token.text[1:-1] for token in scan_tokens(Script(text)) if token.kind in ("STRING", "QUOTED"))
    if not any(map(is_data_file, strings)) or (tree := try_parse_statement(text)) is None:
        return text
    if isinstance(tree, exp.Create) and tree.kind != "TABLE" and any(iter_file_references(tree)):
        raise Error(f"a {str(tree.kind).lower()} cannot read a file", hint="`load` the file, and name its table")
    for reference in sorted(iter_file_references(tree), key=lambda node: -node.this.meta["start"]):
        replacement = to_sql(read_into_temp_table(reference.name, context))
        if not reference.alias:
            replacement += f" as {to_sql(to_identifier(get_file_stem(reference.name)))}"
        text = text[: reference.this.meta["start"]] + replacement + text[reference.this.meta["end"] + 1 :]
    return text
