"""Implements `load`, which reads a file into a table and replaces only what can be reproduced."""

import codecs
import io
import re
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from typing import Any

from msgspec import structs
from sqlglot import exp

from dmql.backend.error_translation import locate_sql_errors
from dmql.binder.options import bind_options, parse_clause_value
from dmql.binder.sql_parser import parse_with_prefix
from dmql.catalog.modifications import compute_checksum, describe_modification, hash_script
from dmql.catalog.results import SavedResult
from dmql.catalog.tables import LoadedTable, LoadOrigin, store_table
from dmql.commands.session_state import SessionState
from dmql.common.result_table import ResultTable
from dmql.common.sql import quote_identifier, sql, to_table_ref
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error, attach_span
from dmql.io.read_options import FileOptions, FileRequest, InferredSchema, ListedColumn, ReadResult
from dmql.io.readers.registry import read_file, translate_file_errors
from dmql.logical import options as option_parsers
from dmql.logical.options import BoundOptions, Option, make_integer_parser, parse_flag, parse_path, parse_text
from dmql.parser import nodes

_DELIMITER_ALIASES = {"\\t": "\t", "tab": "\t", "space": " "}
_DATE_FIELDS = re.compile(r"(?:[^%]|%-?[dmHIMSj]|%[YybBaApfz%])*")
_MAX_SKIP_ROWS = 10_000


def _parse_encoding(name: str, value: object) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=parse_text(name, value))
    except LookupError, ValueError:
        raise Error(f"there is no encoding `{value}`", hint="Windows often saves 'cp1252' or 'utf-16'") from None
    return codecs.lookup(str(value)).name.removesuffix("-sig")


def _make_char_parser(example: str, *, allow_empty: bool = False) -> Callable[[str, object], str]:
    def parse_char(name: str, value: object) -> str:
        character = parse_text(name, value)
        character = _DELIMITER_ALIASES.get(character.lower(), character)
        is_valid = len(character) == 1 and character not in "\r\n\0" and not character.isalnum()
        if not is_valid and (character or not allow_empty):
            raise Error(f"`{name}` must be one punctuation character", hint=f"write it as in `{name} '{example}'`")
        return character

    return parse_char


def _parse_null_markers(name: str, value: object) -> tuple[str, ...]:
    markers = []
    for marker in value if isinstance(value, list | tuple) else [value]:
        if isinstance(marker, int | float | Decimal) and not isinstance(marker, bool):
            markers += [str(marker), f"{marker}.0"]
        else:
            markers.append(parse_text(name, marker).strip())
    return tuple(markers)


def _parse_date_format(name: str, value: object) -> str:
    date_format = parse_text(name, value)
    try:
        is_valid = _DATE_FIELDS.fullmatch(date_format) and "%y" in date_format.lower()
        datetime.strptime("", date_format.replace("%-", "%"))
    except re.error:
        is_valid = False
    except ValueError:
        pass
    if not is_valid:
        hint = f"write it as in `{name} '%d/%m/%Y %H:%M'`"
        raise Error(f"`{name}` must include a year, and no field twice", hint=hint)
    return date_format


def _parse_sheet(name: str, value: object) -> str | int:
    return value if isinstance(value, str) else make_integer_parser(1)(name, value)


_FILE_OPTIONS: tuple[Option[Any], ...] = (
    Option("encoding", _parse_encoding, "utf-8", "the file's text encoding"),
    Option("delimiter", _make_char_parser(";"), None, "the field delimiter"),
    Option("quote", _make_char_parser('"', allow_empty=True), '"', "the quote character, or '' for none"),
    Option("escape", _make_char_parser("\\"), None, "the character that escapes a quote in a quoted field"),
    Option("decimal", option_parsers.make_choice_parser(".", ","), None, "the decimal separator"),
    Option("missing", _parse_null_markers, (), "the strings that denote a missing value"),
    Option("date_format", _parse_date_format, None, "the strptime format of dates"),
    Option("header", parse_flag, None, "the first row has the column names"),
    Option("no_header", parse_flag, None, "the first row is data"),
    Option("skip", make_integer_parser(0, _MAX_SKIP_ROWS), None, "the number of rows to skip above the table"),
    Option("short_rows", parse_flag, False, "read a row's absent trailing fields as missing values"),
    Option("skip_bad_rows", parse_flag, False, "skip and report the lines with a wrong field count or bad quotes"),
    Option("keep_all_rows", parse_flag, False, "read totals, comments and footnotes below the header as data"),
    Option("sheet", _parse_sheet, None, "the name or number of a sheet"),
)
_OVERWRITE = Option("overwrite", parse_flag, False, "replace any table, view or result with that name")
OPTIONS = (*_FILE_OPTIONS, _OVERWRITE)


def run_load(statement: nodes.Load, context: Context, session: SessionState) -> ResultTable:
    options = bind_options(statement.options, OPTIONS, context)
    request = _build_file_request(statement, options, context)
    if not options[_OVERWRITE]:
        _check_replaceable(statement.name, context)
    with attach_span(statement.path.span), translate_file_errors(request.path):
        result = read_file(context.database, request)
        summary = _store_loaded_table(statement, request, result, context)
    return ResultTable(notes=(summary, *result.notes))


def _store_loaded_table(statement: nodes.Load, request: FileRequest, result: ReadResult, context: Context) -> str:
    """Store the rows and their load metadata, and return a summary note."""
    database, name = context.database, statement.name.text
    stored = to_table_ref(database.name, "main", name)
    with database.begin_transaction():
        is_result = context.catalog.find_definition(SavedResult, name) is not None
        replaced = store_table(context.catalog, name, result.query, statement.span.text)
        columns = database.describe_columns(sql("select * from $stored", stored=stored))
        schema = InferredSchema(columns, result.conventions or request.like.conventions)
        loaded = LoadedTable(name, request.layout, request.options, request.columns, schema)
        context.catalog.save_definition(loaded, statement.span.text)
        origin = LoadOrigin(name, script_key=hash_script(statement.span.script))
        origin = structs.replace(origin, checksum=compute_checksum(database, origin))
        context.catalog.save_definition(origin, statement.span.text)
        (row_count,) = database.fetch_row(sql("select count(*) from $stored", stored=stored))
    summary = f"loaded {format_count(row_count, 'row')} and {format_count(len(columns), 'column')} into {name}"
    replaced_kind = "result" if is_result else replaced and ("view" if replaced.is_view else "table")
    return f"{summary}, replacing the existing {replaced_kind}" if replaced_kind else summary


def _build_file_request(statement: nodes.Load, bound: BoundOptions, context: Context) -> FileRequest:
    path = parse_clause_value(parse_path, "load", statement.path, context)
    template = _find_like_table(statement.like, context) if statement.like else None
    options = _merge_file_options(bound, template.options if template else FileOptions())
    columns = _bind_column_list(statement, context)
    if template is None:
        return FileRequest(path, statement.layout, options, columns)
    like = replace(template.inferred_schema, columns=()) if columns else template.inferred_schema
    return FileRequest(path, statement.layout or template.layout, options, columns or template.columns, like)


def _find_like_table(name: nodes.Name, context: Context) -> LoadedTable:
    """Return the load metadata of table `name`. A table not loaded from a file provides only its columns."""
    if loaded := context.catalog.find_definition(LoadedTable, name.text):
        return loaded
    with locate_sql_errors(name.span):
        columns = context.describe_query(sql("select * from $table", table=to_table_ref(name.text)))
    return LoadedTable(name.text, None, FileOptions(), (), InferredSchema(columns))


def _merge_file_options(bound: BoundOptions, inherited: FileOptions) -> FileOptions:
    overrides = {option.name: bound[option] for option in _FILE_OPTIONS if option in bound}
    if "no_header" in overrides:
        if "header" in overrides:
            raise Error("give `header` or `no_header`, not both", bound.spans["no_header"])
        overrides["header"] = not overrides.pop("no_header")
    options = replace(inherited, **overrides)
    if options.escape == options.quote:
        options = replace(options, escape=None)
    if options.quote == " " or (options.delimiter and options.delimiter in (options.quote, options.escape)):
        raise Error("`quote` and `escape` must differ from the delimiter, and from a space")
    return options


def _bind_column_list(statement: nodes.Load, context: Context) -> tuple[ListedColumn, ...]:
    columns: dict[str, ListedColumn] = {}
    for node in statement.columns:
        if node.name.key in columns:
            raise Error(f"`{node.name.text}` is listed twice", node.name.span)
        column_type = None
        if node.type:
            query = parse_with_prefix("select null::", node.type, context)
            if len(query.args["expressions"]) > 1 or not isinstance(query.expressions[0], exp.Cast):
                raise Error("this is not a type", node.type.span, 'put a name with spaces in "double quotes"')
            with locate_sql_errors(node.type.span):
                column_type = context.describe_query(sql("select $cast", cast=query.expressions[0]))[0].type
        columns[node.name.key] = ListedColumn(node.name.text, column_type)
    return tuple(columns.values())


def _check_replaceable(name: nodes.Name, context: Context) -> None:
    """Raise unless `name` is unused or reproducible: a dataframe, or a table changed only by this script."""
    catalog, database = context.catalog, context.database
    if saved := catalog.find_definition(SavedResult, name.text):
        raise _build_overwrite_error(name, "is a model" if saved.model else "is a result")
    origin = catalog.find_definition(LoadOrigin, name.text)
    for stored in database.list_tables():
        if (stored.schema, stored.name.lower()) != ("main", name.key) or stored.database not in (database.name, "temp"):
            continue
        if stored.database == "temp":
            if not stored.is_view:
                raise _build_overwrite_error(name, "is a temporary table")
        elif not origin:
            raise _build_overwrite_error(name, "is a view" if stored.is_view else "is a table with no load record")
        elif reason := describe_modification(database, origin, name.span.script, "loaded"):
            raise _build_overwrite_error(name, reason)


def _build_overwrite_error(name: nodes.Name, reason: str) -> Error:
    hint = f"choose another name, or replace it: `load … as {quote_identifier(name.text)} with overwrite`"
    return Error(f"`{name.text}` {reason}, so `load` does not replace it", name.span, hint)
