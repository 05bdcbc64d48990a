"""Formats values for display."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from dmql.common.arrays import to_floats
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.rendering.arrow_to_python import to_display_values
from dmql.rendering.string_arrays import is_numeric_type
lazy from dmql.statistics.column_profiles import is_identifier_name, split_name

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_MAX_DECIMALS = 4
_AMOUNT_FORMAT = ",.2f"
_FORMAT_SAMPLE_SIZE = 10_000
_LABEL_WORDS = frozenset(
    {"year", "yr", "zip", "postal", "postcode", "phone", "latitude", "longitude", "lat", "lon", "lng"}
)


def escape_controls(text: str) -> str:
    """Return `text` with control characters escaped, so that data cannot inject terminal sequences."""
    if text.isprintable():
        return text
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def format_columns(table: ResultTable, limit: int | None = None) -> list[tuple[str, list[str], bool]]:
    """Return (heading, formatted cells of the first `limit` rows, is_numeric) for each column."""
    rows = table.data.slice(0, limit)
    columns = []
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        cells = _format_cells(to_display_values(column), table.formats.get(name))
        columns.append((escape_controls(name), cells, is_numeric_type(column.type)))
    if table.implication:
        left, right = (rows.column_names.index(name) for name in table.implication)
        rules = [f"{lhs} => {rhs}" for lhs, rhs in zip(columns[left][1], columns[right][1], strict=True)]
        columns[left] = ("rule", rules, False)
        del columns[right]
    return columns


def add_report_formats(table: ResultTable) -> ResultTable:
    """Give large measures thousands separators and at most two decimals, as charts have. Codes and years keep none."""
    formats, name_counts = {}, Counter(table.data.column_names)
    for column in table.data.schema:
        is_label = is_identifier_name(column.name) or not _LABEL_WORDS.isdisjoint(split_name(column.name))
        if is_label or not is_numeric_type(column.type) or name_counts[column.name] > 1:
            continue
        values = np.abs(to_floats(table.data[column.name].slice(0, _FORMAT_SAMPLE_SIZE)))
        values = values[np.isfinite(values) & (values > 0)]
        if not len(values) or not 100 <= values.max() < 1e15:
            continue
        if not pa.types.is_integer(column.type):
            formats[column.name] = _AMOUNT_FORMAT
        elif not 1800 <= values.min() <= values.max() < 2200:
            formats[column.name] = ","
    return replace(table, formats=formats | dict(table.formats))


def _format_cells(values: Sequence[Any], format_spec: str | None) -> list[str]:
    magnitudes = [abs(value) for value in values if isinstance(value, float) and math.isfinite(value) and value]
    if format_spec == PERCENT_FORMAT and magnitudes:
        # Small percentages get enough decimals to show two significant digits.
        format_spec = f".{min(max(1, -math.floor(math.log10(max(magnitudes))) - 1), 8)}%"
    elif format_spec is None and magnitudes:
        format_spec = _choose_float_format(magnitudes)
    return [_format_cell(value, format_spec) for value in values]


def _choose_float_format(magnitudes: Sequence[float]) -> str:
    """Return one format for the column, with the fewest decimals needed, so that decimal points align."""
    if max(magnitudes) >= 1e15 or min(magnitudes) < 10**-_MAX_DECIMALS:
        return ".6g"
    max_decimals = _MAX_DECIMALS + max(0, -math.floor(math.log10(max(magnitudes))) - 1)
    for decimals in range(max_decimals):
        if all(math.isclose(round(magnitude, decimals), magnitude, rel_tol=1e-12) for magnitude in magnitudes):
            return f".{decimals}f"
    return f".{max_decimals}f"


def _format_cell(value: Any, format_spec: str | None = None, *, nested: bool = False) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, bytes):
        return repr(value)[2:-1]
    if isinstance(value, tuple):
        members = ", ".join(f"{_format_cell(name)}: {_format_cell(member, nested=True)}" for name, member in value)
        return f"{{{members}}}"
    if isinstance(value, list):
        if value and all(isinstance(element, list) for element in value):
            return " ".join(_format_cell(element, nested=True) for element in value)
        # An item that contains a comma is quoted, so that it is not read as two items.
        items = ", ".join(f'"{cell}"' if ", " in cell else cell for cell in map(_format_cell, value))
        return f"({items})" if nested else items
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if format_spec and isinstance(value, int | float | Decimal):
        if format_spec == _AMOUNT_FORMAT and 0 < abs(float(value)) < 0.005:
            return f"{float(value):.2g}"
        return format(value, format_spec)
    if isinstance(value, Decimal):
        return f"{value:f}"
    return f"{value:g}" if isinstance(value, float) and float(f"{value:g}") == value else escape_controls(str(value))
