"""Reads delimited text: Python detects the dialect from the first lines, and DuckDB reads the cells as text."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from io import StringIO
from itertools import batched
from pathlib import Path

from sqlglot import exp

from dmql.backend.database import Database
from dmql.backend.error_translation import SqlError
from dmql.common.sql import Expression, sql, to_column, to_literal, with_alias
from dmql.common.text import format_count
from dmql.errors import Error
from dmql.io.read_options import FileRequest, ReadResult, format_excerpt, join_names
from dmql.io.readers import csv_dialect, decoding, header_detection
from dmql.io.readers.csv_dialect import SPACES, CsvDialect, detect_dialect, parse_sep_directive, read_first_lines
from dmql.io.readers.decoding import MAX_RECORD_BYTES, build_length_error, escape_glob, iter_blocks, write_temp_file
from dmql.io.readers.header_detection import BASKETS_HINT, TableHeader, detect_header, take_first_records
from dmql.io.readers.records import (
    COMMENT_START,
    TAIL_RECORDS,
    Record,
    find_footnotes,
    format_footnote_note,
    is_comment,
)
from dmql.io.readers.table_cleanup import read_grid
from dmql.io.type_inference.candidates import stage_cells
from dmql.io.type_inference.fields import CellKind, RawField, TypeInferenceError, format_cell_name
from dmql.io.type_inference.string_cleaning import normalize_text, strip_formula_guard

_MIN_BLOCK_CHARACTERS, _MAX_BUFFERED_CHARACTERS = 1 << 16, 1 << 24
_RECORDS_PER_BLOCK = 10_000
_NULL_ROW = re.compile(r'""(?:,+|\t+)\n')
"""A row of missing values as `export` writes it, which is no gap above footnotes."""
_SKIP_HINT = "`with skip_bad_rows` skips such lines"
_MAX_SPECULATIVE_COLUMNS = 500
"""With more columns, planning the speculative conversion query costs more than it saves."""


def read_delimited(database: Database, request: FileRequest) -> ReadResult:
    lines = read_first_lines(request)
    dialect = detect_dialect(lines, request)
    reader = dialect.create_reader(line.strip(" \n") + "\n" if dialect.delimiter == SPACES else line for line in lines)
    try:
        raw = take_first_records(((record, reader.line_num) for record in reader), request, lambda pair: any(pair[0]))
    except csv.Error:
        raise build_length_error(request, reader.line_num) from None
    records = [_normalize_record(record) for record, _ in raw]
    if parse_sep_directive(lines):
        records[0] = []
    header = detect_header(records, request)
    header_detection.validate_table_layout(records, header, request)
    skipped_lines = raw[header.first_row - 1][1] if header.first_row else 0
    prefix, samples = "".join(lines[skipped_lines:]), records[header.first_row :]
    body = _CsvBody(database, request, dialect, header, skipped_lines, prefix, samples)
    can_speculate = body.column_count <= _MAX_SPECULATIVE_COLUMNS and not any(entry.type for entry in request.columns)
    head = [record for record, _ in raw[header.first_row :]] if can_speculate else []
    try:
        result = read_grid(database, *body.load_cells(head), request, dialect.delimiter)
    except TypeInferenceError:
        result = read_grid(database, *body.load_cells([]), request, dialect.delimiter)
    is_default = dialect.delimiter in (",", "\t", request.options.delimiter)
    notes = [] if is_default else [f"delimiter is {csv_dialect.format_delimiter(dialect.delimiter)}"]
    notes += ["values are quoted with apostrophes"] if dialect.quote != request.options.quote else []
    return result.prepend_notes(*notes, *header.notes, *body.notes)


def _normalize_record(record: Record) -> Record:
    return [strip_formula_guard(normalize_text(cell)) for cell in record]


@dataclass
class _CsvBody:
    """The lines of a delimited file below its header."""

    database: Database
    request: FileRequest
    dialect: CsvDialect
    header: TableHeader
    skipped_lines: int
    prefix: str
    """The text of the first of these lines."""
    samples: Sequence[Record]
    """The first of these records."""
    comments: list[str] = field(default_factory=list)
    footnotes: list[Record] = field(default_factory=list)
    bad_lines: list[str] = field(default_factory=list)

    @property
    def column_count(self) -> int:
        return len(self.header.names)

    def load_cells(self, head: Sequence[Sequence[str]]) -> tuple[Expression, list[RawField]]:
        """Load the cells, from a normalized copy if DuckDB rejects the file: its lenient mode loses data."""
        is_readable = (
            decoding.is_plain_utf8(self.request) and self._has_regular_prefix() and not self._has_annotations()
        )
        # A failed query would abort the user's transaction.
        if is_readable and not self.database.is_in_transaction():
            try:
                return self._read_csv(self.request.path, self.header.first_row, head)
            except SqlError as error:
                if not error.is_input_error:
                    raise
        blocks = self._iter_valid_blocks() if self.request.options.skip_bad_rows else self._iter_normalized_blocks()
        try:
            with write_temp_file(self.database, blocks) as copy:
                return self._read_csv(copy, 0, head)
        except SqlError as error:
            if not error.is_input_error:
                raise
            line_errors = (line_error for _, _, line_error in self._iter_checked_records() if line_error)
            raise next(line_errors, None) or self._build_generic_error(error) from None

    def _has_annotations(self) -> bool:
        """Test for comments and footnotes, which DuckDB reads as rows if they have the table's field count."""
        tail = decoding.read_tail(self.request.path, self.skipped_lines)
        return any(map(self._is_comment, self.samples)) or bool(self._split_footnotes(tail)[1])

    def _is_comment(self, record: Record) -> bool:
        return not self.request.options.keep_all_rows and is_comment(record, self.samples, self.column_count)

    def _has_regular_prefix(self) -> bool:
        """DuckDB reads a quote after two spaces as text, and skips a title with unbalanced quotes differently."""
        is_aligned = self.dialect.quote and f"  {self.dialect.quote}" in self.prefix
        return self.dialect.delimiter != SPACES and not is_aligned and self.skipped_lines <= 1

    def _read_csv(self, path: Path, skip: int, head: Sequence[Sequence[str]]) -> tuple[Expression, list[RawField]]:
        dialect, names = self.dialect, [format_cell_name(index) for index in range(self.column_count)]
        pad_rows = self.request.options.short_rows
        types = [exp.PropertyEQ(this=to_literal(name), expression=to_literal("text")) for name in names]
        template = (
            "read_csv($path, auto_detect = false, header = false, hive_partitioning = false, compression = 'none', "
            "skip = $skip, columns = $columns, delim = $delimiter, quote = $quote, escape = $escape, "
            "allow_quoted_nulls = false, null_padding = $pad_rows, parallel = $parallel, max_line_size = $limit)"
        )
        syntax = {"delimiter": dialect.delimiter, "quote": dialect.quote, "escape": dialect.escape or dialect.quote}
        settings = {"skip": skip, "pad_rows": pad_rows, "parallel": not pad_rows}
        columns = exp.Struct(expressions=types)
        source = sql(template, path=escape_glob(path), columns=columns, limit=MAX_RECORD_BYTES, **syntax, **settings)
        cells = [to_column(name) for name in names]
        # Trimming is far cheaper here than in `normalize_cell`.
        if self.is_padded:
            trimmed = [with_alias(sql("nullif(trim($cell), '')", cell=cell), cell.name) for cell in cells]
            source = sql("(select $trimmed from $source)", trimmed=trimmed, source=source)
        fields = [RawField(name, cell, CellKind.LINE) for name, cell in zip(self.header.names, cells, strict=True)]
        return stage_cells(self.database, source, fields, head, self.request.options)

    @property
    def is_padded(self) -> bool:
        delimiter = self.dialect.delimiter
        padded = self.prefix.count(f"{delimiter} ") + self.prefix.count(f" {delimiter}")
        return self.column_count > 1 and delimiter != SPACES and 2 * padded > self.prefix.count(delimiter)

    @property
    def notes(self) -> list[str]:
        notes = ["trimmed the spaces around values"] if self.is_padded else []
        if self.comments:
            count = format_count(len(self.comments), "comment line")
            notes.append(f"skipped {count}, from {format_excerpt(self.comments[0])}")
        if self.bad_lines:
            notes.append(f"skipped {format_count(len(self.bad_lines), 'malformed row')}: {join_names(self.bad_lines)}")
        return notes + ([format_footnote_note(self.footnotes)] if self.footnotes else [])

    def _iter_normalized_blocks(self, *, force: bool = False) -> Iterator[str]:
        """Yield the text without spaces around quotes, and with comment and whitespace-only lines emptied."""
        self.comments = []
        quote, delimiter = self.dialect.quote, re.escape(self.dialect.delimiter)
        space, quoted = "[ ]" if self.dialect.delimiter == "\t" else r"[ \t]", self.dialect.quoted_pattern
        if self.dialect.delimiter == SPACES:
            pattern = re.compile(rf"(?<!\S)({quoted})|^[ \t]+|[ \t]+$|(?P<gap>[ \t]{{2,}}|\t)", re.MULTILINE)
            trigger = re.compile("")
        else:
            ignored = rf"^{space}+$|^\x1a$|(?P<comment>^(?:{COMMENT_START}.*|#[^{delimiter}\n]*)$)"
            pattern = re.compile(rf"(?<![^{delimiter}\n]){space}*({quoted}){space}*|{ignored}", re.MULTILINE)
            beside_quote = rf"|{re.escape(quote)}(?<={space}{space}.)" if quote else ""
            trigger = re.compile(rf"\n(?:[#\x1a]|{space}+$){beside_quote}", re.MULTILINE)
        for block in self._iter_record_blocks():
            yield pattern.sub(self._replace_match, block) if force or trigger.search("\n" + block) else block

    def _replace_match(self, match: re.Match[str]) -> str:
        if match.lastgroup == "comment":
            if not self._is_comment(_normalize_record(next(self.dialect.create_reader([match[0]])))):
                return match[0]
            self.comments.append(match[0])
        return SPACES if match.lastgroup == "gap" else match[1] or ""

    def _iter_record_blocks(self) -> Iterator[str]:
        """Yield the text above the footnotes, in blocks that have an even quote count and so end between records."""
        previous, buffer, to_skip = "", "", self.skipped_lines
        for block in iter_blocks(self.request):
            *skipped, block = (block if block.endswith("\n") else block + "\n").split("\n", to_skip)
            to_skip -= len(skipped)
            buffer += block
            is_in_quotes = self.dialect.quote and buffer.count(self.dialect.quote) % 2
            if len(buffer) > (_MAX_BUFFERED_CHARACTERS if is_in_quotes else _MIN_BLOCK_CHARACTERS):
                yield previous
                previous, buffer = buffer, ""
        text, self.footnotes = self._split_footnotes(previous + buffer)
        yield text

    def _split_footnotes(self, text: str) -> tuple[str, list[Record]]:
        """Return `text` without its footnotes, and their records."""
        if self.request.options.keep_all_rows:
            return text, []
        lines = [line + "\n" for line in text.removesuffix("\n").rsplit("\n", TAIL_RECORDS)]
        start = int(len(lines) > TAIL_RECORDS)
        # The tail may start inside a quoted field.
        while start and self.dialect.quote and "".join(lines[start:]).count(self.dialect.quote) % 2:
            start += 1
        reader = self.dialect.create_reader(lines[start:], strict=True)
        try:
            tail = [(_normalize_record(record), start + reader.line_num) for record in reader]
        except csv.Error:
            return text, []
        records = [record for record, _ in tail]
        if (index := find_footnotes(records, self.column_count)) == len(records):
            return text, []
        end = tail[index - 1][1]
        if any(_NULL_ROW.fullmatch(line) for line in lines[end - 1 :]):
            return text, []
        return "".join(lines[:end]), records[index:]

    def _iter_checked_records(self) -> Iterator[tuple[int, str, Error | None]]:
        """Yield each record's line number, which DuckDB does not count, its text, and its error if it is malformed."""
        source = (line for block in self._iter_normalized_blocks(force=True) for line in StringIO(block))
        number, consumed, pending = self.skipped_lines + 1, list[str](), deque[str]()

        def iter_lines() -> Iterator[str]:
            while line := pending.popleft() if pending else next(source, ""):
                consumed.append(line)
                yield line

        reader = self.dialect.create_reader(iter_lines(), strict=True)
        while True:
            self.database.check_interrupt()
            try:
                if (record := next(reader, None)) is None:
                    return
                error = self._check_record(record, number)
            except csv.Error:
                reason = "has an unclosed quote, or text after a closing quote"
                hint = "double each quote inside quotes; or set `escape '\\'`, or `quote ''` if nothing is quoted"
                error = Error(f"line {number} of {self.request.path} {reason}", hint=f"{hint}; {_SKIP_HINT}")
                # An unclosed quote consumes valid lines, so parsing resumes at the next line.
                pending.extendleft(reversed(consumed[1:]))
                del consumed[1:]
                reader = self.dialect.create_reader(iter_lines(), strict=True)
            yield number, "".join(consumed), error
            number += len(consumed)
            consumed.clear()

    def _check_record(self, record: Record, line: int) -> Error | None:
        is_short = 0 < len(record) < self.column_count and not self.request.options.short_rows
        if is_short or any(record[self.column_count :]):
            return self._build_field_count_error(record, line)
        return build_length_error(self.request, line) if sum(map(len, record)) > MAX_RECORD_BYTES else None

    def _iter_valid_blocks(self) -> Iterator[str]:
        """Yield the text without malformed records. If those are the majority, the dialect or header is wrong."""
        self.bad_lines, valid_count, first_error = [], 0, None
        for batch in batched(self._iter_checked_records(), _RECORDS_PER_BLOCK, strict=False):
            for number, text, error in batch:
                if error:
                    first_error = first_error or error
                    self.bad_lines.append(f"line {number} ({format_excerpt(text.strip())})")
                valid_count += not error and text != "\n"
            yield "".join(text for _, text, error in batch if not error)
        if first_error and len(self.bad_lines) > valid_count:
            hint = "most lines are malformed, so `skip_bad_rows` does not apply; check `delimiter`, `quote` and `skip`"
            raise Error(first_error.message, hint=hint)

    def _build_field_count_error(self, record: Sequence[str], line: int) -> Error:
        delimiter = self.dialect.delimiter
        if len(record) > self.column_count:
            hint = f"quote any value that contains {delimiter!r}, or set `delimiter`"
        else:
            hint = "`with short_rows` reads absent trailing fields as missing values"
        reason = f"has {format_count(len(record), 'field')}, not {self.column_count}"
        message = f"line {line} of {self.request.path} {reason}: {format_excerpt(delimiter.join(record))}"
        return Error(message, hint=f"{hint}; {_SKIP_HINT}. {BASKETS_HINT.capitalize()}")

    def _build_generic_error(self, error: SqlError) -> Error:
        hint = "omit `escape` if the file doubles its quotes" if self.dialect.escape else "check its quotes"
        return Error(f"{self.request.path} is not delimited text: {error.message}", hint=hint)
