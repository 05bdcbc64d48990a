"""Writes every row of a result as CSV, JSON or Markdown; CSV and JSON keep full precision."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial, reduce
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.arrays import to_arrow
from dmql.common.result_table import ResultTable
from dmql.common.text import deduplicate_names
from dmql.common.thread_pool import ThreadPool
from dmql.rendering import string_arrays
from dmql.rendering.string_arrays import build_string_array, get_bytes, join_strings, map_batches, to_scalar
from dmql.rendering.value_formatting import format_columns

FORMULA_PATTERN = r"^'*[=+\-@\t\r]"
"""Matches a spreadsheet formula after any apostrophes. `load` strips one apostrophe from such CSV text."""

# In some locales, spreadsheets split fields at a semicolon.
_NEEDS_QUOTES = r"""[",;\t\r\n]|^[ #]| $|^$|^'.*'$"""
_NULL_ROW_PREFIXES = {"true": '""', "false": ""}
_MARKDOWN_ESCAPES = str.maketrans({char: f"\\{char}" for char in "\\`*_[]<|&~$"})


def write_csv(table: ResultTable, stream: TextIO, pool: ThreadPool | None = None, delimiter: str = ",") -> int:
    """Write `table` as CSV, with lists as JSON. Return the number of formula-like strings that were escaped."""
    render = partial(_render_csv_batch, delimiter=delimiter)
    header, escaped_count = render([build_string_array([name]) for name in table.data.column_names])
    stream.write(header)
    for lines, batch_count in map_batches(table.data, render, pool):
        stream.write(lines)
        escaped_count += batch_count
    return escaped_count


def _render_csv_batch(columns: list[pa.Array], delimiter: str) -> tuple[str, int]:
    parts: list[pa.Array | str] = []
    escaped_count = 0
    # Readers skip a line with no text in any field, so a row of NULLs starts with an empty quoted field.
    if all(values.null_count for values in columns) and columns:
        is_null_row = reduce(pc.and_, (values.is_null() for values in columns))
        parts.append(string_arrays.replace_substrings(string_arrays.to_strings(is_null_row), _NULL_ROW_PREFIXES))
    for values in columns:
        if items := string_arrays.build_item_list_parts(values, '""'):
            parts += ['"', *items, '"', delimiter]
            continue
        texts = string_arrays.to_strings(values)
        if string_arrays.is_string_type(values.type):
            is_formula = pc.match_substring_regex(texts, FORMULA_PATTERN)
            if count := is_formula.true_count:
                texts, escaped_count = pc.if_else(is_formula, join_strings("'", texts), texts), escaped_count + count
        if not pa.types.is_primitive(values.type):
            texts = _quote_fields(texts)
        parts += [string_arrays.fill_nulls(texts, ""), delimiter]
    return str(get_bytes(join_strings(*parts[:-1], "\n")), "utf-8"), escaped_count


def _quote_fields(texts: pa.Array) -> pa.Array:
    needs_quotes = pc.match_substring_regex(texts, _NEEDS_QUOTES)
    if not needs_quotes.true_count:
        return texts
    quoted = join_strings('"', string_arrays.replace_substrings(texts, {'"': '""'}), '"')
    return pc.if_else(needs_quotes, quoted, texts) if needs_quotes.false_count else quoted


def write_json(table: ResultTable, stream: TextIO, pool: ThreadPool | None = None) -> None:
    """Write `table` as a single-line JSON array of objects."""
    stream.write("[")
    for index, objects in enumerate(_render_json_objects(table, ",", "", pool)):
        stream.write(objects if index else objects[1:])
    stream.write("]\n")


def write_json_lines(table: ResultTable, stream: TextIO, pool: ThreadPool | None = None) -> None:
    stream.writelines(_render_json_objects(table, "", "\n", pool))


def _render_json_objects(table: ResultTable, prefix: str, suffix: str, pool: ThreadPool | None) -> Iterable[str]:
    names = deduplicate_names(table.data.column_names, str)

    def render_batch(columns: list[pa.Array]) -> str:
        return str(get_bytes(join_strings(prefix, *string_arrays.build_object_parts(names, columns), suffix)), "utf-8")

    return map_batches(table.data, render_batch, pool)


def write_markdown(table: ResultTable, stream: TextIO, pool: ThreadPool | None = None) -> None:
    """Write `table` as a Markdown table, with values formatted as in the terminal."""
    headers = format_columns(table, 0)
    stream.write(f"| {' | '.join(heading.translate(_MARKDOWN_ESCAPES) for heading, _, _ in headers)} |\n")
    stream.write(f"|{'|'.join('---:' if is_numeric else '---' for _, _, is_numeric in headers)}|\n")
    names = table.data.column_names
    formats = map(table.formats.get, names)
    cells = list(map(_format_markdown_cells, (column.combine_chunks() for column in table.data), formats, strict=True))
    if table.implication:
        left, right = map(names.index, table.implication)
        cells[left] = join_strings(cells[left], " => ", cells[right])
        del cells[right]

    def render_batch(columns: list[pa.Array]) -> str:
        lines = join_strings("| ", pc.binary_join_element_wise(*columns, to_scalar(" | ")), " |\n")
        return str(get_bytes(lines), "utf-8")

    stream.writelines(map_batches(pa.table(cells, [""] * len(cells)), render_batch, pool))


def _format_markdown_cells(values: pa.Array, format_spec: str | None) -> pa.Array:
    """Format `values`, calling Python once per distinct number, string or list item."""

    def format_array(array: pa.Array) -> pa.Array:
        formats = {"": format_spec} if format_spec else {}
        ((_, cells, _),) = format_columns(ResultTable(pa.table([array], [""]), formats=formats))
        return build_string_array([cell.translate(_MARKDOWN_ESCAPES) for cell in cells])

    is_string_list = string_arrays.is_list_type(values.type) and string_arrays.is_string_type(values.type.value_type)
    if is_string_list and not values.null_count:
        offsets, items = string_arrays.unpack_lists(values)
        items = items.cast(pa.large_string()).dictionary_encode("encode")
        singletons = pa.LargeListArray.from_arrays(to_arrow(np.arange(len(items.dictionary) + 1)), items.dictionary)
        formatted_items = format_array(singletons).take(items.indices)
        return pc.binary_join(pa.LargeListArray.from_arrays(offsets, formatted_items), to_scalar(", "))
    if pa.types.is_integer(values.type) or values.type in (pa.float64(), pa.string(), pa.large_string()):
        encoded = values.dictionary_encode("encode")
        return format_array(encoded.dictionary).take(encoded.indices)
    return format_array(values)


STREAM_WRITERS: Mapping[str, Callable[[ResultTable, TextIO, ThreadPool], object]] = {
    "csv": write_csv,
    "json": write_json,
    "markdown": write_markdown,
}
