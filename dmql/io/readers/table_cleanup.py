"""Removes empty rows, empty columns, repeated headers and totals rows from delimited text and spreadsheets."""

from collections.abc import Sequence

from dmql.backend.database import Database
from dmql.common.sql import Expression, make_and, make_or, sql
from dmql.common.text import format_count
from dmql.io.read_options import FileRequest, ReadResult
from dmql.io.readers.totals import remove_totals
from dmql.io.type_inference.conversion import convert_fields
from dmql.io.type_inference.fields import RawField
from dmql.io.type_inference.string_cleaning import is_blank

_MAX_COMPARED_NAMES = 8


def read_grid(
    database: Database, rows: Expression, fields: Sequence[RawField], request: FileRequest, delimiter: str = ","
) -> ReadResult:
    """Clean up the temporary table `rows` and convert it to typed columns."""
    notes = _remove_empty_rows(database, rows, fields) + _remove_repeated_headers(database, rows, fields)
    fields = _drop_empty_columns(database, rows, fields, request, notes)
    notes += [] if request.options.keep_all_rows else remove_totals(database, rows, fields, request)
    return convert_fields(database, rows, fields, request, delimiter).prepend_notes(*notes)


def _remove_empty_rows(database: Database, rows: Expression, fields: Sequence[RawField]) -> list[str]:
    starts_empty = _is_empty(fields[0])
    if not database.fetch_row(sql("select bool_or($test) from $rows", test=starts_empty, rows=rows))[0]:
        return []
    # Programs write a row of missing values with "" in its first field.
    is_unquoted = sql("$cell is distinct from ''", cell=fields[0].cell)
    others = [is_blank(sql("concat($cells)", cells=[field.cell for field in fields[1:]]))] if fields[1:] else []
    rest = make_and([is_unquoted, *others])
    blank = sql("case when $first then $rest else false end", first=starts_empty, rest=rest)
    count = database.delete_rows(rows, blank)
    return [f"skipped {format_count(count, 'empty row')}"] if count else []


def _remove_repeated_headers(database: Database, rows: Expression, fields: Sequence[RawField]) -> list[str]:
    """Delete the header rows left by concatenating files. A few columns suffice to identify them."""
    compared = [field for field in fields if field.name and "\0" not in field.name][:_MAX_COMPARED_NAMES]
    if len(compared) < 2:
        return []
    # The first cell may follow a byte order mark, so the cheap test uses the second.
    cells = [(field.speculation.unparsed if field.speculation else field.cell, field.name) for field in compared]
    tests = [sql("$cell = $name", cell=cell, name=name) for cell, name in cells[1:]]
    first = sql("ltrim($cell, chr(65279)) = $name", cell=cells[0][0], name=cells[0][1])
    if not database.fetch_row(sql("select bool_or($test) from $rows", test=tests[0], rows=rows))[0]:
        return []
    # In an all-text table, a data row can equal the header.
    template = "2 * count(case when regexp_matches($cell, '^ *-?[0-9]') then 1 end) >= count(*)"
    has_numbers = make_or(sql(template, cell=field.cell) for field in fields if not field.name[:1].isdigit())
    if not database.fetch_row(sql("select $test from $rows", test=has_numbers, rows=rows))[0]:
        return []
    count = database.delete_rows(rows, make_and([first, *tests]))
    return [f"skipped {format_count(count, 'repeat')} of the header"] if count else []


def _is_empty(field: RawField) -> Expression:
    if field.speculation is None:
        return is_blank(field.cell)
    template = "case when $value is null then $blank else false end"
    return sql(template, value=field.speculation.value, blank=is_blank(field.speculation.unparsed))


def _drop_empty_columns(
    database: Database, rows: Expression, fields: Sequence[RawField], request: FileRequest, notes: list[str]
) -> Sequence[RawField]:
    """Drop the columns with no name and no values, unless the column list or `like` accounts for them."""
    has_header = any(field.name for field in fields)
    unnamed = [field for field in fields if not field.name]
    if not unnamed or (not has_header and len(fields) in (len(request.columns), len(request.like.columns))):
        return fields
    # Testing the first row avoids a full scan for most columns.
    unnamed = _find_blank_fields(database, sql("(select * from $rows limit 1)", rows=rows), unnamed)
    empty = {field.cell for field in _find_blank_fields(database, rows, unnamed)}
    if not empty or len(fields) in (len(empty), len(request.columns)):
        return fields
    notes.append(f"skipped {format_count(len(empty), 'empty column')}")
    return [field for field in fields if field.cell not in empty]


def _find_blank_fields(database: Database, rows: Expression, fields: Sequence[RawField]) -> list[RawField]:
    tests = [sql("coalesce(bool_and($blank), true)", blank=_is_empty(field)) for field in fields]
    flags = database.fetch_row(sql("select $tests from $rows", tests=tests, rows=rows)) if tests else ()
    return [field for field, is_all_blank in zip(fields, flags, strict=True) if is_all_blank]
