"""Reads Excel and OpenDocument workbooks."""

from collections.abc import Sequence
from datetime import date, datetime, timedelta
from typing import Any

import python_calamine as calamine

from dmql.backend.database import Database
from dmql.common.sql import sql, to_column
from dmql.common.text import format_count
from dmql.errors import Error, make_name_error
from dmql.io.read_options import FileRequest, ReadResult, join_names
from dmql.io.readers.header_detection import detect_header, take_first_records
from dmql.io.readers.records import TAIL_RECORDS, find_footnotes, format_footnote_note
from dmql.io.readers.table_cleanup import read_grid
from dmql.io.type_inference.fields import CellKind, RawField, build_text_table, format_cell_name
from dmql.io.type_inference.number_formats import POINT, format_round_trip
from dmql.io.type_inference.string_cleaning import normalize_text
from dmql.io.type_inference.time_formats import format_duration

type CellGrid = list[list[Any]]
type CellRange = tuple[tuple[int, int], tuple[int, int]]
_MAX_CELLS = 200_000_000


def read_sheet(database: Database, request: FileRequest) -> ReadResult:
    notes: list[str] = []
    cells = _read_cells(request, notes)
    mark = request.options.decimal or POINT
    head = take_first_records(cells, request, any)
    header = detect_header(_format_records(head, mark), request)
    body = cells[header.first_row :]
    if not request.options.keep_all_rows:
        _remove_footnotes(body, mark, notes)
    fields, columns = [], []
    for index, name in enumerate(header.names):
        database.check_interrupt()
        values = [row[index] for row in body]
        has_fractions = any(type(value) is float and not value.is_integer() for value in values)
        cell = to_column(format_cell_name(index))
        fields.append(RawField(name, cell, CellKind.CELL, mark if has_fractions else None))
        columns.append([_format_cell(value, mark) for value in values])
    view = database.register_temp_view(build_text_table(columns))
    rows = database.create_temp_table(sql("select * from $view", view=view))
    return read_grid(database, rows, fields, request).prepend_notes(*notes, *header.notes)


def _read_cells(request: FileRequest, notes: list[str]) -> CellGrid:
    try:
        with request.path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
            sheet = _select_sheet(book, request, notes)
            if (sheet.total_height + 1) * (sheet.total_width + 1) > _MAX_CELLS:
                raise Error(f"the sheet spans over {_MAX_CELLS:,} cells", hint="clear the cells far from the table")
            cells: CellGrid = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
            _fill_merged_cells(cells, sheet.merged_cell_ranges if _can_read_merges(request) else [], notes)
    except calamine.PasswordError:
        raise Error(f"{request.path} is password-protected", hint="save a copy with no password") from None
    except BaseException as error:
        # A corrupt workbook can make calamine panic, and `PanicException` is not an `Exception`.
        if not isinstance(error, calamine.CalamineError | ValueError) and type(error).__name__ != "PanicException":
            raise
        raise Error(f"{request.path} is not a workbook, or is corrupt: {error}") from None
    return cells


def _can_read_merges(request: FileRequest) -> bool:
    return request.path.suffix.lower() != ".ods"


def _select_sheet(book: Any, request: FileRequest, notes: list[str]) -> Any:
    """Return the requested sheet, or else the first visible sheet that contains a table."""
    names, requested = book.sheet_names, request.options.sheet

    def open_sheet(name: str) -> Any:
        return book.get_sheet_by_name(name, load_merged_cells=_can_read_merges(request))

    if requested is not None:
        by_name = {name.strip().lower(): name for name in names}
        if isinstance(requested, int) and requested <= len(names):
            return open_sheet(names[requested - 1])
        if str(requested).strip().lower() not in by_name:
            raise make_name_error("sheet", str(requested), names)
        return open_sheet(by_name[str(requested).strip().lower()])
    selected = None
    for info in book.sheets_metadata:
        if info.visible == calamine.SheetVisibleEnum.Visible and info.typ == calamine.SheetTypeEnum.WorkSheet:
            sheet = open_sheet(info.name)
            is_table = sheet.height > 1 and sheet.width > 1
            selected = sheet if is_table or (selected is None and sheet.height) else selected
            if is_table:
                break
    if selected is None:
        raise Error(f"{request.path} is empty")
    if others := [repr(name) for name in names if name != selected.name]:
        notes.append(f"read the sheet {selected.name!r}; `sheet` selects another: {join_names(others)}")
    return selected


def _fill_merged_cells(cells: CellGrid, ranges: Sequence[CellRange], notes: list[str]) -> None:
    """Copy a vertically merged label to each of its rows. Numbers are skipped to avoid double counting."""
    count = 0
    for (top, left), (bottom, right) in ranges:
        is_inside = top < len(cells) and left < len(cells[top])
        if is_inside and left == right and isinstance(cells[top][left], str | date):
            count += 1
            for row in cells[top + 1 : bottom + 1]:
                row[left] = cells[top][left]
    if count:
        notes.append(f"repeated {format_count(count, 'merged label')} on each of the rows that they span")


def _remove_footnotes(rows: CellGrid, mark: str, notes: list[str]) -> None:
    tail = _format_records(rows[-TAIL_RECORDS:], mark)
    if footnotes := tail[find_footnotes(tail, sum(map(any, zip(*tail, strict=True)))) :]:
        notes.append(format_footnote_note(footnotes))
        del rows[-len(footnotes) :]


def _format_records(rows: CellGrid, mark: str) -> list[list[str]]:
    return [[normalize_text(_format_cell(cell, mark) or "") for cell in row] for row in rows]


def _format_cell(value: Any, mark: str) -> str | None:
    if value is None or isinstance(value, str):
        return value or None
    if isinstance(value, float):
        return format_round_trip(value).replace(POINT, mark)
    if isinstance(value, timedelta):
        return format_duration(value)
    if isinstance(value, calamine.CellError):
        return str(value.value)
    return value.isoformat(" ") if isinstance(value, datetime) else str(value)
