"""Binds references to tables and files."""

from collections.abc import Iterator
from os.path import expanduser
from pathlib import Path

from sqlglot import exp

from dmql.backend.error_translation import SqlError, locate_sql_errors
from dmql.binder.concepts import rewrite_concept_predicates
from dmql.binder.sql_parser import format_fragment, parse_with_prefix
from dmql.common.row_source import FILE_PATH_KEY
from dmql.common.sql import Expression, sql, to_table_alias, to_table_ref
from dmql.context import Context
from dmql.errors import attach_span
from dmql.io.read_options import FileRequest
from dmql.io.readers.registry import is_data_file, read_file, translate_file_errors
from dmql.logical.relations import Scan
from dmql.logical.scan_builder import build_scan
from dmql.parser.nodes import Sql
lazy from dmql.olap.star_schema import scan_table


def parse_source(fragment: Sql, context: Context) -> Expression:
    """Return a query of every column of the `from` clause `fragment`, with its files read into tables."""
    if fragment.text.isidentifier() and not _is_case_folded(fragment.text, context):
        query = sql("select * from $table", table=to_table_ref(fragment.text))
    else:
        query = parse_with_prefix("select * from ", fragment, context)
    with attach_span(fragment.span), locate_sql_errors(fragment.span):
        for reference in list(iter_file_references(query)):
            if not reference.alias:
                reference.set("alias", to_table_alias(get_file_stem(reference.name)))
            reference.set("this", read_into_temp_table(reference.name, context).this)
        return rewrite_concept_predicates(query, None, context)


def _is_case_folded(name: str, context: Context) -> bool:
    """Return whether `name` must stay unquoted, so that a server folds its case. A reserved word needs quotes."""
    if name.islower() or not context.database.federation:
        return False
    try:
        context.database.parse_statement_type(f"select * from {name}")
    except SqlError:
        return False
    return True


def scan_source(query: Expression, fragment: Sql, context: Context) -> Scan:
    with attach_span(fragment.span), locate_sql_errors(fragment.span):
        return build_scan(query, format_fragment(fragment), context)


def is_table(name: str, context: Context) -> bool:
    """Return whether the unqualified `name` resolves to a table or a view."""
    try:
        scan_table(name, context)
    except SqlError:
        return False
    return True


def iter_file_references(query: Expression) -> Iterator[exp.Table]:
    """Yield the table references that are file paths, such as `'file.csv'`."""
    for reference in query.find_all(exp.Table):
        is_quoted = isinstance(reference.this, exp.Identifier) and reference.this.quoted
        if is_quoted and not reference.db and is_data_file(reference.name):
            yield reference


def get_file_stem(path: str) -> str:
    """Return `orders` for `data/orders.csv.gz`."""
    return Path(path.removesuffix(".gz")).stem


def read_into_temp_table(path: str, context: Context) -> Expression:
    """Read `path` as `load` would, into a table that lasts until the statement ends."""
    request = FileRequest(Path(expanduser(path)))
    with translate_file_errors(request.path):
        result = read_file(context.database, request)
        for note in result.notes:
            context.add_note(note)
        table = context.database.create_temp_table(result.query)
    table.this.meta[FILE_PATH_KEY] = str(request.path.absolute())
    return table
