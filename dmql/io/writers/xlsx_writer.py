"""Writes a result as a single-sheet Excel workbook.

The XML is built column by column with Arrow kernels, because libraries, which work cell by cell, are slower.
"""

from datetime import date
from functools import partial
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.arrays import to_arrow, to_floats
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.thread_pool import ThreadPool
from dmql.errors import Error
from dmql.io.writers.text_writers import FORMULA_PATTERN
from dmql.rendering import string_arrays
from dmql.rendering.string_arrays import fill_nulls, get_bytes, join_strings, replace_substrings, to_strings

MAX_ROWS, MAX_COLUMNS, MAX_TEXT_LENGTH = 1_048_575, 16_384, 32_767

_LIMIT_HINT = "export to .csv or .parquet, which have no limit"
_EXACT_DIGITS = 15
_EXCEL_EPOCH = date(1899, 12, 30)
# Excel counts the nonexistent 29 February 1900, so earlier dates would be off by one.
_MIN_DAY, _MAX_DAY = ((day - _EXCEL_EPOCH).days for day in (date(1900, 3, 1), date.max))
_UNIX_EPOCH_DAY = (date(1970, 1, 1) - _EXCEL_EPOCH).days
_ESCAPED_CODES = [*range(0x9), *range(0xB, 0x20), 0xFFFE, 0xFFFF]
_XML_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"} | {chr(code): f"_x{code:04X}_" for code in _ESCAPED_CODES}

_PLAIN, _HEADING, _QUOTE_PREFIX, _PERCENTAGE, _DATE, _DATETIME = range(6)
_STYLES = (
    'numFmtId="0" fontId="0"',
    'numFmtId="0" fontId="1" applyFont="1" quotePrefix="1"',
    'numFmtId="0" fontId="0" quotePrefix="1"',
    *(f'numFmtId="{number}" fontId="0" applyNumberFormat="1"' for number in (10, 164, 165)),
)
_SCHEMAS = "http://schemas.openxmlformats.org"
_MAIN_NS, _RELS_NS = f"{_SCHEMAS}/spreadsheetml/2006/main", f"{_SCHEMAS}/officeDocument/2006/relationships"
_MIME_PREFIX = "application/vnd.openxmlformats-officedocument.spreadsheetml"
_DECLARATION = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
_SHEET_PATH = "xl/worksheets/sheet1.xml"
_FONT = '<sz val="11"/><name val="Calibri"/>'
_STATIC_PARTS = {
    "[Content_Types].xml": (
        f'<Types xmlns="{_SCHEMAS}/package/2006/content-types">'
        '<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
        '<Default Extension="xml" ContentType="application/xml"/>'
        f'<Override PartName="/xl/workbook.xml" ContentType="{_MIME_PREFIX}.sheet.main+xml"/>'
        f'<Override PartName="/{_SHEET_PATH}" ContentType="{_MIME_PREFIX}.worksheet+xml"/>'
        f'<Override PartName="/xl/styles.xml" ContentType="{_MIME_PREFIX}.styles+xml"/></Types>'
    ),
    "_rels/.rels": (
        f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">'
        f'<Relationship Id="rId1" Type="{_RELS_NS}/officeDocument" Target="xl/workbook.xml"/></Relationships>'
    ),
    "xl/workbook.xml": (
        f'<workbook xmlns="{_MAIN_NS}" xmlns:r="{_RELS_NS}"><bookViews><workbookView/></bookViews>'
        '<sheets><sheet name="Sheet1" sheetId="1" r:id="rId1"/></sheets></workbook>'
    ),
    "xl/_rels/workbook.xml.rels": (
        f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">'
        f'<Relationship Id="rId1" Type="{_RELS_NS}/worksheet" Target="worksheets/sheet1.xml"/>'
        f'<Relationship Id="rId2" Type="{_RELS_NS}/styles" Target="styles.xml"/></Relationships>'
    ),
    "xl/styles.xml": (
        f'<styleSheet xmlns="{_MAIN_NS}"><numFmts count="2"><numFmt numFmtId="164" formatCode="yyyy\\-mm\\-dd"/>'
        '<numFmt numFmtId="165" formatCode="yyyy\\-mm\\-dd\\ hh:mm:ss"/></numFmts>'
        f'<fonts count="2"><font>{_FONT}</font><font><b/>{_FONT}</font></fonts>'
        '<fills count="2"><fill><patternFill patternType="none"/></fill>'
        '<fill><patternFill patternType="gray125"/></fill></fills>'
        '<borders count="1"><border><left/><right/><top/><bottom/><diagonal/></border></borders>'
        '<cellStyleXfs count="1"><xf numFmtId="0" fontId="0" fillId="0" borderId="0"/></cellStyleXfs>'
        f'<cellXfs count="{len(_STYLES)}">'
        + "".join(f'<xf {style} fillId="0" borderId="0" xfId="0"/>' for style in _STYLES)
        + '</cellXfs><cellStyles count="1"><cellStyle name="Normal" xfId="0" builtinId="0"/></cellStyles></styleSheet>'
    ),
}


def write_workbook(table: ResultTable, path: Path, pool: ThreadPool) -> None:
    rows = table.data
    if rows.num_rows > MAX_ROWS:
        raise Error(f"Excel allows {MAX_ROWS:,} rows below the header, not {rows.num_rows:,}", hint=_LIMIT_HINT)
    if rows.num_columns > MAX_COLUMNS:
        raise Error(f"Excel allows {MAX_COLUMNS:,} columns, not {rows.num_columns:,}", hint=_LIMIT_HINT)
    with ZipFile(path, "w", ZIP_DEFLATED, compresslevel=1) as package:
        for name, content in _STATIC_PARTS.items():
            package.writestr(name, _DECLARATION + content)
        # Some spreadsheets reject ZIP64, so it is used only when the sheet may exceed 2 GB.
        needs_zip64 = 6 * rows.nbytes + 100 * rows.num_rows * rows.num_columns > 2**31
        with package.open(_SHEET_PATH, "w", force_zip64=needs_zip64) as sheet:
            sheet.write(_render_sheet_header(rows).encode())
            for batch in string_arrays.map_batches(rows, partial(_render_rows, table=table), pool):
                sheet.write(get_bytes(batch))
            sheet.write(b"</sheetData></worksheet>")


def _render_sheet_header(rows: pa.Table) -> str:
    """Return the XML before the data rows: column widths from the first values, and a frozen bold header."""
    widths = []
    for number, (name, values) in enumerate(zip(rows.column_names, rows.columns, strict=True), 1):
        max_length = pc.max(pc.utf8_length(to_strings(values[:100].combine_chunks()))).as_py() or 0
        width = max(len(name), min(max_length, 12 if pa.types.is_floating(values.type) else 60), 8) + 2
        widths.append(f'<col min="{number}" max="{number}" width="{min(width, 80)}" customWidth="1"/>')
    header = _render_text_cells(string_arrays.build_string_array(rows.column_names), "the header", _HEADING)
    return (
        f'{_DECLARATION}<worksheet xmlns="{_MAIN_NS}">'
        f'<dimension ref="A1:{_to_column_name(rows.num_columns)}{rows.num_rows + 1}"/>'
        '<sheetViews><sheetView workbookViewId="0">'
        '<pane ySplit="1" topLeftCell="A2" activePane="bottomLeft" state="frozen"/></sheetView></sheetViews>'
        f"<cols>{''.join(widths)}</cols><sheetData><row>{str(get_bytes(header), 'utf-8')}</row>"
    )


def _to_column_name(number: int) -> str:
    return _to_column_name((number - 1) // 26) + chr(ord("A") + (number - 1) % 26) if number else ""


def _render_rows(columns: list[pa.Array], table: ResultTable) -> pa.Array:
    names = table.data.column_names
    is_percentage = (table.formats.get(name) == PERCENT_FORMAT for name in names)
    cells = [fill_nulls(texts, "<c/>") for texts in map(_render_cells, columns, names, is_percentage, strict=True)]
    return join_strings("<row>", *cells, "</row>")


def _render_cells(values: pa.Array, name: str, is_percentage: bool) -> pa.Array:
    """Render `values` as cells. A number or date that Excel cannot represent exactly is written as text."""
    dtype = values.type
    if pa.types.is_boolean(dtype):
        return join_strings('<c t="b"><v>', to_strings(values.cast(pa.int8())), "</v></c>")
    if string_arrays.is_numeric_type(dtype):
        numbers, style = to_strings(values), _PERCENTAGE if is_percentage else _PLAIN
        is_exact = pc.is_finite(values) if pa.types.is_floating(dtype) else _has_exact_digits(numbers)
    elif pa.types.is_date32(dtype) or (pa.types.is_timestamp(dtype) and not dtype.tz):
        style = _DATE if pa.types.is_date32(dtype) else _DATETIME
        ticks = to_floats(values.view(pa.int32() if style == _DATE else pa.int64()))
        days = ticks / (1 if style == _DATE else 86_400 * string_arrays.TICKS_PER_SECOND[dtype.unit]) + _UNIX_EPOCH_DAY
        numbers = to_strings(to_arrow(days, ~np.isnan(days)))
        is_in_range = (days >= _MIN_DAY) & (days < _MAX_DAY + 1) | np.isnan(days)
        is_exact = to_arrow(is_in_range.view(np.int8)).cast(pa.bool_())
    else:
        return _render_text_cells(to_strings(values), name)
    cells = join_strings(f'<c s="{style}"><v>' if style else "<c><v>", numbers, "</v></c>")
    return pc.if_else(is_exact, cells, _render_text_cells(to_strings(values), name)) if is_exact.false_count else cells


def _has_exact_digits(numbers: pa.Array) -> pa.Array:
    significant = pc.ascii_trim(replace_substrings(numbers, {".": ""}), "-0")
    too_many_digits = f"^-?[0-9]{{{_EXACT_DIGITS + 1}}}"
    return pc.invert(pc.or_(*(pc.match_substring_regex(texts, too_many_digits) for texts in (numbers, significant))))


def _render_text_cells(texts: pa.Array, name: str, style: int = _PLAIN) -> pa.Array:
    """Render inline strings, which are never evaluated. A quote prefix keeps formula-like text inert on edit."""
    if (length := pc.max(pc.utf8_length(texts)).as_py() or 0) > MAX_TEXT_LENGTH:
        message = f"an Excel cell is limited to {MAX_TEXT_LENGTH:,} characters, but a value of {name} has {length:,}"
        raise Error(message, hint=_LIMIT_HINT)
    escaped = texts
    if b"_x" in bytes(get_bytes(texts)):
        # `_x000A_` is the XLSX escape for a control character, so literal occurrences are escaped.
        escaped = pc.replace_substring_regex(texts, "_(x[0-9A-Fa-f]{4})", r"_x005F_\1")
    escaped = replace_substrings(escaped, _XML_ESCAPES)

    def render_with_style(style_id: int) -> pa.Array:
        return join_strings(f'<c s="{style_id}" t="inlineStr"><is><t xml:space="preserve">', escaped, "</t></is></c>")

    is_formula = pc.match_substring_regex(texts, FORMULA_PATTERN)
    if style == _PLAIN and is_formula.true_count:
        return pc.if_else(is_formula, render_with_style(_QUOTE_PREFIX), render_with_style(style))
    return render_with_style(style)
