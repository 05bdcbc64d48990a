"""Infers the formats that parse every value of a column.

Python proposes formats from the first rows, and SQL tests them on all rows. Values that fail join the samples, and
Python proposes again. The result thus holds for the entire column, and a clean column costs one cheap test.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sqlglot import exp

from dmql.backend.columns import ColumnType
from dmql.backend.database import Database
from dmql.common.sql import Expression, sql, to_column, to_literal, with_alias
from dmql.io.read_options import FileOptions
from dmql.io.type_inference import string_cleaning, value_formats
from dmql.io.type_inference.date_formats import (
    can_parse_date,
    detect_date_formats,
    detect_serial_dates,
    needs_source_text,
)
from dmql.io.type_inference.fields import CellKind, RawField, Speculation
from dmql.io.type_inference.number_formats import detect_number_formats
from dmql.io.type_inference.string_cleaning import NULL_MARKERS, is_null_marker, normalize_cell, normalize_text
from dmql.io.type_inference.time_formats import detect_time_formats
from dmql.io.type_inference.value_formats import NULL_FORMAT, TEXT_FORMAT, ValueFormat, detect_list_formats

type Record = Sequence[str]
_MAX_MISMATCHES = 200
"""Exceeds the number of distinct null markers."""
_INFINITIES = frozenset({"Infinity", "-Infinity"})
"""JSON has no infinite numbers, so `export` writes these strings."""


@dataclass(frozen=True)
class FormatMatch:
    """A format that parses an entire column."""

    format: ValueFormat
    value: Expression
    nulled_count: int = 0
    """The number of non-empty cells that convert to NULL."""
    markers: tuple[str, ...] = ()
    """The strings that were treated as missing values."""


@dataclass
class TypeCandidates:
    """The type inference state of one text column."""

    database: Database
    rows: Expression
    source: RawField
    options: FileOptions
    samples: list[str] = field(default_factory=list)
    markers: set[str] = field(default_factory=set)
    empty_count: int = 0
    mismatch: str | None = None
    """The last value that a candidate format could not parse."""

    @property
    def target_type(self) -> ColumnType | None:
        return self.source.declared or self.source.expected

    def add_samples(self, cells: Sequence[str | None]) -> None:
        for text in filter(None, map(self._clean_cell, dict.fromkeys(cells))):
            if text.lower() in NULL_MARKERS:
                self.markers.add(text)
            else:
                self.samples.append(text)

    def _clean_cell(self, cell: str | None) -> str | None:
        """Compute `text` for one `cell` in Python."""
        text = normalize_text(cell) if cell and self.source.is_free_text else cell
        if text and self.source.kind is CellKind.LINE:
            text = string_cleaning.strip_formula_guard(text)
        return None if text in self.options.missing else text

    def propose_formats(self) -> list[ValueFormat]:
        """Return the formats that parse the samples. If there are several, they differ in `convention`."""
        samples, source, target = self.samples, self.source, self.target_type
        if (target and target.is_text) or (not target and source.kind is CellKind.TEXT):
            return []
        if not samples:
            return [NULL_FORMAT]
        marks, date_format = source.get_decimal_marks(self.options), source.date_format or self.options.date_format
        if target and target.is_number:
            return detect_number_formats(samples, marks, is_declared=source.declared is not None)
        if target and target.is_date:
            return detect_date_formats(samples, date_format) or detect_serial_dates(samples)
        if target and target.name in ("TIME", "INTERVAL"):
            return detect_time_formats(samples, target.name) or [TEXT_FORMAT]
        if target:
            return (detect_list_formats(samples) if target.is_list else []) or [TEXT_FORMAT]
        if source.kind is CellKind.STRING and _INFINITIES.issuperset(samples):
            return detect_number_formats(samples, marks)
        if source.kind is CellKind.STRING or (date_format and all(can_parse_date(s, date_format) for s in samples)):
            return detect_date_formats(samples, date_format)
        formats = detect_number_formats(samples, marks) or detect_date_formats(samples, date_format)
        return formats or value_formats.detect_boolean_formats(samples) or detect_list_formats(samples)

    @property
    def text(self) -> Expression:
        """The column as normalized text, with NULL for the values of the `missing` option."""
        return self._build_text(self.source.cell)

    def _build_text(self, cell: Expression) -> Expression:
        if self.source.is_free_text:
            cell = normalize_cell(cell, strip_guard=self.source.kind is CellKind.LINE)
        return self.mask_missing(cell)

    def mask_missing(self, text: Expression) -> Expression:
        if not self.options.missing:
            return text
        markers = [to_literal(marker) for marker in self.options.missing]
        return sql("case when $text in ($markers) then null else $text end", text=text, markers=markers)

    def build_fast_test(
        self, value_format: ValueFormat, cell: Expression, value: Expression | None = None
    ) -> Expression:
        """Return a SQL test for whether `cell` can be converted without normalization."""
        if value_format is TEXT_FORMAT:
            return exp.false()
        test = value_format.build_fast_test(cell, value)
        if not any(character.isdigit() for marker in self.options.missing for character in marker):
            return test
        return sql("$test and $text is not null", test=test, text=self.mask_missing(sql("trim($cell)", cell=cell)))

    def find_matches(self) -> list[FormatMatch]:
        """Return the formats that parse every value; the list is empty for a text column."""
        tried: set[ValueFormat] = set()
        while proposals := [fmt for fmt in self.propose_formats() if fmt not in tried]:
            tried.update(proposals)
            if matches := [match for fmt in proposals if (match := self.try_format(fmt))]:
                return matches
        return []

    def try_format(self, fmt: ValueFormat) -> FormatMatch | None:
        """Test `fmt` on every row. Only distinct cells that fail the fast test are normalized and fully parsed."""
        cell = self.source.cell
        test, fast = self.build_fast_test(fmt, cell), fmt.convert_cell(cell)
        template = (
            "select $cell as cell, count(*) as occurrences from $rows "
            "where case when $cell is null or $test then false else true end group by all"
        )
        rest = self.database.create_temp_table(sql(template, cell=cell, rows=self.rows, test=test))
        # Usually these cells are a few null markers, or show immediately that the format is wrong.
        template = "select * from $rest order by cell limit $limit"
        first = self.database.fetch_rows(sql(template, rest=rest, limit=_MAX_MISMATCHES))
        unparsed = [(self._clean_cell(text), count) for text, count in first]
        sample_count = len(self.samples)
        self.add_samples([text for text, _ in first])
        slow = None
        if len(self.samples) > sample_count and fmt not in self.propose_formats():
            self.mismatch = self.samples[-1]
            return None
        if len(self.samples) > sample_count or len(first) == _MAX_MISMATCHES:
            unparsed, slow = self._fetch_unparsed(fmt, rest), self._parse_text(fmt, self.text)
        if mismatches := [text for text, _ in unparsed if text and text.lower() not in NULL_MARKERS]:
            self.samples += mismatches
            self.mismatch = mismatches[0]
            return None
        value = sql("case when $test then $fast else $slow end", test=test, fast=fast, slow=slow)
        markers = tuple(sorted({text for text, _ in unparsed if text}))
        return FormatMatch(fmt, value if first else fast, sum(count for _, count in unparsed), markers)

    def _fetch_unparsed(self, value_format: ValueFormat, rest: Expression) -> list[tuple[str | None, int]]:
        """Return the normalized strings that parse to NULL, null markers first, each with its count."""
        template = (
            "with texts as materialized (select $clean as text, sum(occurrences) as n from $rest group by all) "
            "select * from texts where case when text is null then true else $value is null end "
            "order by coalesce($is_marker, true) desc, text limit $limit"
        )
        text, clean = to_column("text"), self._build_text(to_column("cell"))
        value, is_marker = self._parse_text(value_format, text), is_null_marker(text)
        query = sql(template, clean=clean, rest=rest, value=value, is_marker=is_marker, limit=_MAX_MISMATCHES)
        return self.database.fetch_rows(query)

    @staticmethod
    def _parse_text(value_format: ValueFormat, text: Expression) -> Expression:
        if value_format is TEXT_FORMAT:
            return sql("case when not $is_marker then $text end", is_marker=is_null_marker(text), text=text)
        return value_format.parse_cell(text)

    def find_row_number(self, value: str) -> int | None:
        """Return the 1-based number of the first row that contains `value`."""
        rows = sql("select row_number() over () as number, $text as text from $rows", text=self.text, rows=self.rows)
        template = "select min(number) from ($rows) where text = $value"
        query = sql(template, rows=rows, value=exp.Placeholder(this="value"))
        number: int | None = self.database.fetch_row(query, {"value": value})[0]
        return number


def stage_cells(
    database: Database, source: Expression, fields: Sequence[RawField], head: Sequence[Record], options: FileOptions
) -> tuple[Expression, list[RawField]]:
    """Store the cells of `source`, converted speculatively to the formats of `head`; with no `head`, as text.

    Return a temporary table and the fields over it. Storing, testing and converting in three passes takes 50% longer.
    """
    converted, stored, staged = [], [], []
    for index, raw in enumerate(fields):
        candidates = TypeCandidates(database, source, raw, options)
        candidates.add_samples([record[index] for record in head if index < len(record)])
        formats = candidates.propose_formats()
        if len(formats) != 1 or formats[0] is NULL_FORMAT or needs_source_text(formats[0]):
            stored.append(raw.cell)
            staged.append(raw)
            continue
        (fmt,), value, rest = formats, to_column(f"value_{index}"), raw.cell
        converted.append(with_alias(fmt.convert_cell(raw.cell), value.name))
        test = candidates.build_fast_test(fmt, raw.cell, value)
        stored += [value, with_alias(sql("case when $test then null else $cell end", test=test, cell=rest), rest.name)]
        text = sql("coalesce($rest, cast($value as text))", rest=rest, value=value)
        staged.append(replace(raw, cell=text, speculation=Speculation(fmt, tuple(candidates.samples), value, rest)))
    template, inner = "select $stored from (select $inner from $source)", [sql("*"), *converted]
    return database.create_temp_table(sql(template, stored=stored, inner=inner, source=source)), staged
