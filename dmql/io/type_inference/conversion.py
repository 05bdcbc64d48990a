"""Converts every reader's text fields to typed columns and reports the decisions as notes."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sqlglot import exp

from dmql.backend.columns import ColumnType
from dmql.backend.database import Database
from dmql.common.sql import Expression, make_and, quote_identifier, sql, with_alias
from dmql.errors import Error
from dmql.io.read_options import FileRequest, ReadResult, format_excerpt, join_names
from dmql.io.type_inference.candidates import FormatMatch, TypeCandidates
from dmql.io.type_inference.date_formats import DATE_ORDERS, detect_date_formats, detect_serial_dates, is_date
from dmql.io.type_inference.date_refinement import refine_dates
from dmql.io.type_inference.fields import CellKind, RawField, TypeInferenceError, name_fields
from dmql.io.type_inference.number_formats import COMMA, POINT, detect_number_formats, is_number, is_number_like
from dmql.io.type_inference.string_cleaning import can_need_normalizing, has_formula_guard
from dmql.io.type_inference.value_formats import NULL_FORMAT

_SAMPLE_CELLS, _MAX_SAMPLE_ROWS, _MIN_SAMPLE_ROWS = 10_000, 300, 20
# DuckDB's planning time is quadratic in the number of expressions.
_AGGREGATES_PER_QUERY = 64
_DATE_COLUMN_NAME = re.compile(r"(?:\b|_)(?i:date|day)(?:\b|_)|Date\b")


def convert_fields(
    database: Database, rows: Expression, fields: Sequence[RawField], request: FileRequest, delimiter: str = ","
) -> ReadResult:
    """Infer and apply column types. Each field's `cell` is an expression over the table `rows`."""
    notes: list[str] = []
    fields = name_fields(fields, request, notes)
    converter = _ColumnConverter(database, rows, request, delimiter)
    values = converter.convert_columns([raw for raw in fields if raw.kind is not CellKind.TYPED])
    values |= {raw.name: converter.cast_to_declared(raw) for raw in fields if raw.kind is CellKind.TYPED}
    columns = [with_alias(values[raw.name], raw.name) for raw in fields]
    query = sql("select $columns from $rows", columns=columns, rows=rows)
    return ReadResult(query, (*notes, *converter.format_notes()), tuple(sorted(converter.conventions)))


class _InferenceResult(NamedTuple):
    column: TypeCandidates
    matches: list[FormatMatch]
    """Empty for a text column; several if the format is ambiguous."""
    needs_normalizing: bool = False
    """Whether the column may need normalization if it stays text."""


@dataclass
class _ColumnConverter:
    database: Database
    rows: Expression
    request: FileRequest
    delimiter: str
    conventions: set[str] = field(default_factory=set)
    """The decimal marks and date orders that some column's values determine unambiguously."""
    columns_by_note: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    mispredicted: dict[str, TypeCandidates] = field(default_factory=dict)
    """The inference state of the columns whose speculative format was wrong, by name."""

    def format_notes(self) -> list[str]:
        return [f"{note}: {join_names(names)}" for note, names in self.columns_by_note.items()]

    def convert_columns(self, fields: Sequence[RawField]) -> dict[str, Expression]:
        results = self._verify_speculations(fields)
        results |= self._infer_formats([raw for raw in fields if raw.name not in results])
        all_matches = [result.matches for result in results.values()]
        self.conventions = {matches[0].format.convention or "" for matches in all_matches if len(matches) == 1} - {""}
        values = {}
        for raw in fields:
            column, matches, needs_normalizing = results[raw.name]
            match = self._resolve_ambiguity(column, matches) if matches else None
            if match and (match.format is not NULL_FORMAT or column.target_type):
                values[raw.name] = self._convert_typed(column, match)
            else:
                values[raw.name] = self._convert_text(column, needs_normalizing)
        self._check_date_format(all_matches)
        return values

    def _create_candidates(self, source: RawField) -> TypeCandidates:
        return TypeCandidates(self.database, self.rows, source, self.request.options)

    def _verify_speculations(self, fields: Sequence[RawField]) -> dict[str, _InferenceResult]:
        """Return the results for the columns whose speculative format parses every value."""
        speculations = [(raw, raw.speculation) for raw in fields if raw.speculation]
        if not speculations:
            return {}
        cells = [cell for _, guess in speculations for cell in (guess.unparsed, guess.value)]
        row_count, *counts = self._compute_counts([sql("count($cell)", cell=cell) for cell in cells])
        results = {}
        for (source, guess), unparsed_count, value_count in zip(speculations, counts[::2], counts[1::2], strict=True):
            column = self._create_candidates(replace(source, cell=guess.unparsed))
            column.samples, column.empty_count = list(guess.samples), row_count - value_count
            match = None
            if column.propose_formats() == [guess.format]:
                match = column.try_format(guess.format) if unparsed_count else FormatMatch(guess.format, guess.value)
            if match and unparsed_count:
                template = "case when $rest is null then $fast else $slow end"
                match = replace(match, value=sql(template, rest=guess.unparsed, fast=guess.value, slow=match.value))
                template = "count(case when $rest is null and $value is null then 1 end)"
                column.empty_count = self._compute_counts([sql(template, rest=guess.unparsed, value=guess.value)])[1]
            if match:
                results[source.name] = _InferenceResult(replace(column, source=source), [match])
            elif not guess.format.is_reversible:
                raise TypeInferenceError
            else:
                self.mispredicted[source.name] = replace(column, source=source)
        return results

    def _infer_formats(self, fields: Sequence[RawField]) -> dict[str, _InferenceResult]:
        """Infer the formats of `fields`. A single query verifies all the clean columns."""
        if not fields:
            return {}
        columns = self._sample_columns(fields)
        proposals = [column.propose_formats() for column in columns]
        aggregates = []
        for column, formats in zip(columns, proposals, strict=True):
            cell = column.source.cell
            tests = [column.build_fast_test(fmt, cell) for fmt in formats] or [can_need_normalizing(cell)]
            aggregates += [sql("count($cell)", cell=cell), sql("count(case when $all then 1 end)", all=make_and(tests))]
        row_count, *counts = self._compute_counts(aggregates)
        results = {}
        for column, formats, non_null, passed in zip(columns, proposals, counts[::2], counts[1::2], strict=True):
            column.empty_count = row_count - non_null
            if passed == non_null:
                matches = [FormatMatch(fmt, fmt.convert_cell(column.source.cell)) for fmt in formats]
            else:
                matches = column.find_matches() if formats else []
            results[column.source.name] = _InferenceResult(column, matches, bool(non_null if formats else passed))
        return results

    def _sample_columns(self, fields: Sequence[RawField]) -> list[TypeCandidates]:
        row_limit = min(_MAX_SAMPLE_ROWS, max(_MIN_SAMPLE_ROWS, _SAMPLE_CELLS // len(fields)))
        cells = [with_alias(raw.cell, str(index)) for index, raw in enumerate(fields)]
        query = sql("select $cells from $rows limit $limit", cells=cells, rows=self.rows, limit=row_limit)
        columns = [self.mispredicted.get(raw.name) or self._create_candidates(raw) for raw in fields]
        for column, first_cells in zip(columns, self.database.fetch_table(query).columns, strict=True):
            if column.source.name not in self.mispredicted:
                column.add_samples(first_cells.to_pylist())
        return columns

    def _compute_counts(self, aggregates: list[Expression]) -> list[int]:
        """Return the row count, followed by the values of `aggregates`."""
        projections, counts = [sql("count(*)"), *aggregates], list[int]()
        for start in range(0, len(projections), _AGGREGATES_PER_QUERY):
            batch = projections[start : start + _AGGREGATES_PER_QUERY]
            counts += self.database.fetch_row(sql("select $measures from $rows", measures=batch, rows=self.rows))
        return counts

    # Ambiguous formats

    def _resolve_ambiguity(self, column: TypeCandidates, matches: Sequence[FormatMatch]) -> FormatMatch:
        """Select a match by the column's values, or else by the other columns and the earlier load if they agree."""
        if len(matches) == 1:
            return matches[0]
        differs = [sql("$a is distinct from $b", a=matches[0].value, b=other.value) for other in matches[1:]]
        if (ambiguous := self._find_first_text(column, exp.or_(*differs))) is None:
            return matches[0]
        conventions = self.conventions | set(self.request.like.conventions)
        defaults = self._get_default_marks(ambiguous, conventions) - conventions
        consistent = [match for match in matches if match.format.convention in conventions | defaults]
        name, example = column.source.name, format_excerpt(ambiguous)
        if len(consistent) == 1:
            if consistent[0].format.convention in defaults and self.delimiter != ",":
                note = "read `.` as the decimal mark; `with decimal ','` reads it as a thousands separator"
                self.columns_by_note[note].append(f"{name} ({example})")
            return consistent[0]
        if matches[0].format.convention in DATE_ORDERS:
            orders = " or ".join(str(match.format.convention) for match in matches)
            choices = " or ".join(f"`with date_format '{match.format.date_formats[0]}'`" for match in matches)
            hint = f"load it {choices}; `({quote_identifier(name)} text) with header` keeps them as written"
            raise Error(f"the dates in {name}, such as {example}, could be {orders}", hint=hint)
        message = f"the numbers in {name}, such as {example}, could have a decimal or a thousands separator"
        raise Error(message, hint="load it `with decimal '.'` or `with decimal ','`")

    def _get_default_marks(self, ambiguous: str, conventions: set[str]) -> set[str]:
        """Return the decimal marks that the delimiter implies: decimal-comma locales delimit with `;`."""
        if self.delimiter == ",":
            return {POINT} if COMMA not in ambiguous or COMMA not in conventions else set()
        return {POINT} if self.delimiter != ";" and COMMA not in ambiguous and COMMA not in conventions else set()

    def _find_first_text(self, column: TypeCandidates, condition: Expression) -> str | None:
        template = "select $text from $rows where $condition limit 1"
        rows = self.database.fetch_rows(sql(template, text=column.text, rows=self.rows, condition=condition))
        return rows[0][0] if rows else None

    def _check_date_format(self, all_matches: Sequence[Sequence[FormatMatch]]) -> None:
        date_format = self.request.options.date_format
        has_dates = any(ColumnType(match.format.type).is_date for matches in all_matches for match in matches)
        if date_format and not has_dates and not self.request.like.columns:
            hints = self.format_notes() or ["check `date_format`: %d is the day, %m the month and %Y the year"]
            message = f"no column of {self.request.path} has only dates in the format '{date_format}'"
            raise Error(message, hint=hints[-1])

    # Columns

    def _report_missing_values(self, name: str, count: int, markers: Sequence[str] = ()) -> None:
        if count:
            examples = f" with {' '.join(map(format_excerpt, markers[:3]))}" if markers else ""
            self.columns_by_note["missing values"].append(f"{name} ({count:,}{examples})")

    def _convert_typed(self, column: TypeCandidates, match: FormatMatch) -> Expression:
        match = refine_dates(column, match)
        name, value_format = column.source.name, match.format
        if value_format.note:
            self.columns_by_note[value_format.note].append(name)
        self._report_missing_values(name, column.empty_count + match.nulled_count, match.markers)
        target = column.target_type
        if target is None and _DATE_COLUMN_NAME.search(name) and detect_serial_dates(column.samples):
            self.columns_by_note["read as numbers; for spreadsheet serial dates, declare the type `date`"].append(name)
        if target is None or target.name == value_format.type:
            return match.value
        cast, changes = _build_checked_cast(match.value, ColumnType(value_format.type), target)
        if (changed := self._find_first_text(column, changes)) is None:
            return cast
        if column.source.declared is None and (target.is_number or target.is_date):
            self.columns_by_note[f"widened to {value_format.type}, since values exceed the `like` type"].append(name)
            return match.value
        raise self._build_type_error(column, changed)

    def cast_to_declared(self, source: RawField) -> Expression:
        """Cast an already typed column to the type that the column list declares."""
        if source.declared is None:
            return source.cell
        (actual,) = self.database.describe_columns(sql("select $cell from $rows", cell=source.cell, rows=self.rows))
        cast, changes = _build_checked_cast(source.cell, actual.type, source.declared)
        text = sql("cast($cell as text)", cell=source.cell)
        column = self._create_candidates(RawField(source.name, text, CellKind.TEXT, declared=source.declared))
        if (changed := self._find_first_text(column, changes)) is not None:
            raise self._build_type_error(column, changed)
        return cast

    def _build_type_error(self, column: TypeCandidates, value: str) -> Error:
        target = column.target_type or ColumnType("VARCHAR")
        options = "`date_format`" if target.is_date else "`decimal`" if target.is_number else "another type"
        reason = f"row {column.find_row_number(value)} has {format_excerpt(value)}"
        hint = f"correct the file, or set {options} or `missing`"
        return Error(f"{column.source.name} is {target.name}, but {reason}", hint=hint)

    def _convert_text(self, column: TypeCandidates, needs_normalizing: bool) -> Expression:
        source = column.source
        if column.target_type and not column.target_type.is_text:
            raise self._build_type_error(column, _find_invalid_value(column) or column.mismatch or column.samples[0])
        if not column.target_type and source.kind is not CellKind.TEXT:
            self._explain_text_type(column)
        needs_normalizing &= source.is_free_text
        text = column.text if needs_normalizing else column.mask_missing(source.cell)
        has_blanks = needs_normalizing and self._report_normalization(column)
        if has_blanks or column.options.missing:
            row_count, value_count = self._compute_counts([sql("count($text)", text=text)])
            column.empty_count = row_count - value_count
        self._report_missing_values(source.name, column.empty_count)
        return text

    def _report_normalization(self, column: TypeCandidates) -> bool:
        """Note how normalization changes the column, and return whether it makes any cell NULL."""
        source = column.source
        template = (
            "select bool_or(guarded), bool_or(not guarded and clean <> raw), bool_or(clean is null) "
            "from (select $guarded as guarded, $text as clean, $cell as raw from $rows where $may_change)"
        )
        cell, may_change = source.cell, can_need_normalizing(source.cell)
        has_guard = has_formula_guard(cell) if source.kind is CellKind.LINE else False
        query = sql(template, guarded=has_guard, text=column.text, cell=cell, rows=self.rows, may_change=may_change)
        guarded, changed, has_blanks = self.database.fetch_row(query)
        if guarded:
            self.columns_by_note["removed the apostrophe that escapes spreadsheet formulas"].append(source.name)
        if changed:
            self.columns_by_note["normalized whitespace and Unicode"].append(source.name)
        return bool(has_blanks)

    def _explain_text_type(self, column: TypeCandidates) -> None:
        name, invalid = column.source.name, _find_invalid_value(column)
        if column.source.kind is CellKind.STRING and column.samples and all(map(is_number, column.samples)):
            self.columns_by_note["read as text, since the file quotes their numbers"].append(name)
        elif invalid:
            note = "read as text, because of a value that is not a plain number or date"
            self.columns_by_note[note].append(f"{name} ({format_excerpt(invalid)})")
        elif column.markers and column.source.is_free_text:
            note = "read as text, unless listed in `missing`"
            self.columns_by_note[note].append(f"{name} ({format_excerpt(min(column.markers))})")


def _find_invalid_value(column: TypeCandidates) -> str | None:
    """Return the value that prevents a mostly numeric or date column from being parsed as such."""
    target, options, samples = column.target_type, column.options, column.samples
    if not target and column.mismatch is None:
        subset = samples[:: len(samples) // 12 + 1]
        if 2 * sum(is_number_like(sample) or is_date(sample) for sample in subset) <= len(subset):
            return None
    marks, is_declared = column.source.get_decimal_marks(options), column.source.declared is not None

    def can_parse(texts: Sequence[str]) -> bool:
        numbers = (not target or target.is_number) and detect_number_formats(texts, marks, is_declared=is_declared)
        return bool(numbers or ((not target or target.is_date) and detect_date_formats(texts, options.date_format)))

    # The shortest prefix of samples that no format parses ends with the invalid value.
    count = bisect_left(range(1, len(samples) + 1), True, key=lambda length: not can_parse(samples[:length]))
    return samples[count] if count < len(samples) else column.mismatch


def _build_checked_cast(value: Expression, actual: ColumnType, target: ColumnType) -> tuple[Expression, Expression]:
    """Return `value` cast to `target`, and a test for whether the cast is lossy. SQL's cast rounds silently."""
    cast = exp.TryCast(this=value.copy(), to=exp.DataType.build(target.name, dialect="duckdb", udt=True))
    template = "$value is not null and $cast is null"
    if target.is_number and not target.is_float:
        template = "$value is not null and ($cast is null or try_cast($cast as double) <> try_cast($value as double))"
    elif target.name == "DATE" and actual.is_date:
        template = "$value <> $cast"
    return cast, sql(template, value=value, cast=cast)
