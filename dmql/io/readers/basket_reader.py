"""Reads files with one basket or sequence per line, using DuckDB to split the lines."""

import re
from collections.abc import Sequence

from dmql.backend.database import Database
from dmql.backend.error_translation import SqlError
from dmql.common.sql import Expression, sql, to_column, to_literal
from dmql.common.text import format_count
from dmql.errors import Error
from dmql.io.read_options import FileRequest, ReadResult, format_excerpt
from dmql.io.readers import csv_dialect
from dmql.io.readers.csv_dialect import DELIMITERS, SPACES, CsvDialect, parse_sep_directive, read_first_lines
from dmql.io.readers.decoding import MAX_RECORD_BYTES, escape_glob, get_file_suffix, iter_blocks, write_temp_file
from dmql.io.type_inference.conversion import convert_fields
from dmql.io.type_inference.fields import CellKind, RawField
from dmql.io.type_inference.string_cleaning import is_blank, normalize_cell

_NUMBERED_HEADER = re.compile(
    r'"?(?:item|product)\W*(?:\(s\)|s|\W?1)"?(?:\W+(?:item|product)\W*\d+"?)*\W*', re.IGNORECASE
)
_SPACED_NUMBERS = re.compile(r"[-\d\s]*")
_SEQUENCE = r"(?:(?:<\d+>\s+)?(?:[^-<\s]\S*\s+)+-1\s+)*(?:(?:<\d+>\s+)?(?:[^-<\s]\S*\s+)+)?-2"
_COMMENT_PREFIXES = "#%@"
"""The characters that start a comment line in SPMF's formats."""


def read_baskets(database: Database, request: FileRequest) -> ReadResult:
    head, options = read_first_lines(request), request.options
    skip = (options.skip or 0) + bool(parse_sep_directive(head))
    first = next((index for index, line in enumerate(head) if index >= skip and line.strip()), skip)
    notes = []
    if options.header or (options.header is None and _has_header([line for line in head[first:] if line.strip()])):
        skip = first + 1
        notes += [] if options.header else [f"skipped the header {format_excerpt(head[first].strip())}"]
    delimiter = options.delimiter or parse_sep_directive(head) or _detect_delimiter(head[skip:], request)
    dialect = CsvDialect(delimiter, csv_dialect.detect_quote(head[skip:], request), options.escape)
    lines = _load_lines(database, request, skip)
    if skip == first + 1 and "".join(head[first:skip]).startswith(f"{delimiter}0{delimiter}"):
        notes.append("skipped the row index in the first column")
        template = "select number, substr(line, strpos(line, $delimiter)) as line from $lines"
        lines = database.create_temp_table(sql(template, delimiter=delimiter, lines=lines))
    if delimiter == SPACES:
        _remove_comments(database, lines, notes)
        if database.fetch_rows(sql("select 1 from $lines where suffix(rtrim(line), ' -2') limit 1", lines=lines)):
            raise Error(f"{request.path} contains sequences, not baskets", hint="use `load sequences`")
    items = _split_items(database, lines, dialect, request)
    is_empty = is_blank(sql("replace(line, $delimiter, '')", delimiter=delimiter))
    template = "select row_number() over () as basket, line from $lines where not $is_empty"
    baskets = sql(template, lines=lines, is_empty=is_empty)
    pairs = sql("select basket, unnest($items) as item from ($baskets)", items=items, baskets=baskets)
    if delimiter not in (",", options.delimiter):
        notes.append(f"item delimiter is {csv_dialect.format_delimiter(delimiter)}")
    return _infer_item_type(database, pairs, ("basket",), request, notes)


def read_sequences(database: Database, request: FileRequest) -> ReadResult:
    """Read SPMF's format: -1 ends an event, -2 ends a sequence, and `<7>` before an event is its position."""
    lines, notes = _load_lines(database, request, request.options.skip or 0), list[str]()
    _remove_comments(database, lines, notes)
    template = "select number, line from $lines where not regexp_full_match(trim(line, $space), $pattern) limit 1"
    for number, line in database.fetch_rows(sql(template, lines=lines, space=" \t", pattern=_SEQUENCE)):
        hint = "separate items with spaces, end each event with -1 and the sequence with -2: `1 2 -1 3 -1 -2`"
        raise Error(f"line {number} of {request.path} is not a sequence: {format_excerpt(line)}", hint=hint)
    template = (
        "select sequence, coalesce(try_cast(regexp_extract(event, $time, 1) as bigint), position) as position, "
        "unnest(string_split(regexp_replace(event, $time, ''), ' ')) as item from ("
        "select sequence, unnest(events) as event, unnest(range(1, len(events) + 1)) as position from ("
        "select row_number() over () as sequence, "
        "string_split(left(rtrim(replace(line, chr(9), ' ')), -3), ' -1') as events from $lines))"
    )
    triples = sql(template, time=r"^ *<(\d+)>", lines=lines)
    return _infer_item_type(database, triples, ("sequence", "position"), request, notes)


def _has_header(lines: Sequence[str]) -> bool:
    """Test for names such as `Item 1`, or for column numbers above items that are text or padded to equal length."""
    if not lines or _NUMBERED_HEADER.fullmatch(lines[0]):
        return bool(lines)
    first, *body = (re.split(r"[,;|\t]", line.replace('"', "").strip("\n")) for line in lines)
    numbers = [cell.strip() for cell in first if cell]
    if len(numbers) < 2 or numbers not in ([str(n + base) for n in range(len(numbers))] for base in (0, 1)):
        return False
    items = [cell.strip() for cells in body for cell in cells]
    is_padded = numbers[0] == "0" and "" in items and all(len(cells) == len(first) for cells in body)
    return is_padded or 2 * sum(any(map(str.isalpha, item)) for item in items) > sum(map(bool, items))


def _detect_delimiter(head: Sequence[str], request: FileRequest) -> str:
    """Return the delimiter that occurs on the most lines of `head`, outside quotes."""
    quoted = re.compile(CsvDialect(",", request.options.quote, request.options.escape).quoted_pattern)
    lines = [quoted.sub("", line).strip() for line in head]
    body = [line for line in lines if line and line[0] not in _COMMENT_PREFIXES]
    delimiter = max(DELIMITERS, key=lambda char: (sum(char in line for line in lines), char in "\t,"))
    if any(" " in line for line in body) and all(map(_SPACED_NUMBERS.fullmatch, body)):
        return SPACES
    if any(delimiter in line for line in body):
        return delimiter
    return SPACES if get_file_suffix(request.path) == ".dat" else ","


def _load_lines(database: Database, request: FileRequest, skip: int) -> Expression:
    """Return a temporary table with the `number` and the text (`line`) of each non-blank line."""
    template = (
        "select * from (select row_number() over () as number, line from "
        "read_csv($path, auto_detect = false, header = false, hive_partitioning = false, compression = 'none', "
        "columns = {'line': 'text'}, delim = chr(1), quote = '', escape = '', max_line_size = $max_bytes)"
        ") where number > $skip and not $is_blank"
    )
    try:
        with write_temp_file(database, iter_blocks(request)) as copy:
            blank, path = is_blank(to_column("line")), escape_glob(copy)
            query = sql(template, path=path, max_bytes=MAX_RECORD_BYTES, skip=skip, is_blank=blank)
            return database.create_temp_table(query)
    except SqlError as error:
        if not error.is_input_error:
            raise
        raise Error(f"{request.path} has control characters, or a line of over {MAX_RECORD_BYTES:,} bytes") from None


def _remove_comments(database: Database, lines: Expression, notes: list[str]) -> None:
    prefixes = [to_literal(prefix) for prefix in _COMMENT_PREFIXES]
    if count := database.delete_rows(lines, sql("left(line, 1) in ($prefixes)", prefixes=prefixes)):
        notes.append(f"skipped {format_count(count, 'comment line')}")


def _split_items(database: Database, lines: Expression, dialect: CsvDialect, request: FileRequest) -> Expression:
    """Return an expression for the list of items in a line."""
    delimiter, quote = dialect.delimiter, dialect.quote
    line = sql("replace(line, chr(9), ' ')") if delimiter == SPACES else to_column("line")
    split = sql("string_split($line, $delimiter)", line=line, delimiter=delimiter)
    has_quote = sql("contains(line, $quote)", quote=quote or "\n")
    if not database.fetch_rows(sql("select 1 from $lines where $has_quote limit 1", lines=lines, has_quote=has_quote)):
        return split
    separator, quote_regex = f"\\x{{{ord(delimiter):x}}}", re.escape(quote)
    item = f" *{dialect.quoted_pattern} *| *[^{separator}{quote_regex} ][^{separator}]*"
    pattern = f"(?:{item}| *)(?:{separator}(?:{item}| *))*"
    template = "select number, line from $lines where $has_quote and not regexp_full_match($line, $pattern) limit 1"
    invalid_lines = sql(template, lines=lines, has_quote=has_quote, line=line, pattern=pattern)
    for number, text in database.fetch_rows(invalid_lines):
        reason = f"has an unclosed quote, or text after a closing quote: {format_excerpt(text)}"
        hint = "double each quote inside a quoted item, or set `quote ''` if nothing is quoted"
        raise Error(f"line {number} of {request.path} {reason}", hint=hint)
    template = (
        "case when $has_quote then list_transform(regexp_extract_all($line, $item), lambda part: "
        "case when prefix(ltrim(part), $quote) then replace(trim(part)[2:-2], $escaped, $quote) else part end) "
        "else $split end"
    )
    escaped = (dialect.escape or quote) + quote
    return sql(template, has_quote=has_quote, line=line, item=item, quote=quote, escaped=escaped, split=split)


def _infer_item_type(
    database: Database, query: Expression, keys: Sequence[str], request: FileRequest, notes: list[str]
) -> ReadResult:
    """Type the items as integers if all are canonical integers, otherwise as text, so NA and 007 are items."""
    rows = database.create_temp_table(sql("select * from ($query) where item <> ''", query=query))
    item = normalize_cell(to_column("item"), strip_guard=True)
    is_kept = sql("$item not in ($missing)", item=item, missing=list(map(to_literal, ("", *request.options.missing))))
    template = (
        "select count(*) filter (is_kept), bool_or(not is_kept or clean <> item), bool_or(clean <> item), "
        "bool_and(not is_kept or coalesce(cast(try_cast(clean as bigint) as text) = clean, false)) from "
        "(select item, $item as clean, coalesce($is_kept, false) as is_kept from (select distinct item from $rows))"
    )
    summary = sql(template, item=item, is_kept=is_kept, rows=rows)
    count, needs_cleanup, is_normalized, is_integer = database.fetch_row(summary)
    if not count:
        raise Error(f"{request.path} has no items")
    if needs_cleanup:
        template = "(select * replace ($item as item) from $rows where $is_kept)"
        rows = sql(template, item=item, rows=rows, is_kept=is_kept)
    notes += ["normalized whitespace and Unicode in items"] if is_normalized else []
    expects_text = any(like_column.type.is_text for like_column in request.like.columns[-1:])
    typed = sql("cast(item as bigint)") if is_integer and not expects_text else to_column("item")
    fields = [*(RawField(key, to_column(key), CellKind.TYPED) for key in keys), RawField("item", typed, CellKind.TYPED)]
    return convert_fields(database, rows, fields, request).prepend_notes(*notes)
