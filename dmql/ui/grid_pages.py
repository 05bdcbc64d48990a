"""Sorts, filters and pages a result's rows for the grid, and finds the row that a chart's mark shows."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from dmql.common.array_types import Int64s
from dmql.common.arrays import to_arrow, to_floats, to_numpy
from dmql.common.result_table import ResultTable
from dmql.errors import Error
from dmql.rendering.string_arrays import is_numeric_type, to_strings
from dmql.rendering.value_formatting import add_report_formats, format_columns

MAX_PAGE_ROWS = 1_000
_MAX_CELL_LENGTH = 2_000
_COMPARISONS = {
    ">=": np.greater_equal,
    "<=": np.less_equal,
    "<>": np.not_equal,
    "!=": np.not_equal,
    ">": np.greater,
    "<": np.less,
    "=": np.equal,
    "": np.equal,
}


class GridQuery(Struct, frozen=True):
    """Columns are identified by index, since names may repeat."""

    sort: tuple[tuple[int, Literal["asc", "desc"]], ...] = ()
    filters: tuple[tuple[int, str], ...] = ()
    """A substring for a text column, or a comparison such as `> 5` for a numeric one."""


class GridPage(Struct):
    row_count: int
    row_numbers: list[int]
    """The 1-based positions in the unsorted result."""
    cells: list[list[str]]
    """The formatted values, by column."""


@dataclass
class GridPager:
    """Caches the row order of the last query, so that each later page costs only its own rows."""

    _cached: tuple[pa.Table, GridQuery, Int64s] | None = None

    def read_page(self, table: ResultTable, query: GridQuery, start: int, stop: int) -> GridPage:
        rows, start = table.data, max(start, 0)
        stop = min(stop, start + MAX_PAGE_ROWS)
        if query.sort or query.filters:
            cached = self._cached
            if not (cached and cached[0] is rows and cached[1] == query):
                cached = self._cached = rows, query, _select_indices(rows, query)
            row_count, indices = len(cached[2]), cached[2][start:stop]
            # `take` would concatenate every chunk of a large table.
            page = pa.concat_tables([rows.slice(0, 0), *(rows.slice(index, 1) for index in indices.tolist())])
        else:
            row_count, indices = rows.num_rows, np.arange(start, min(stop, rows.num_rows))
            page = rows.slice(start, len(indices))
        formatted = format_columns(replace(add_report_formats(table), data=page.combine_chunks(), implication=None))
        cells = [
            [cell if len(cell) <= _MAX_CELL_LENGTH else cell[:_MAX_CELL_LENGTH] + "…" for cell in cells]
            for _, cells, _ in formatted
        ]
        return GridPage(row_count, (indices + 1).tolist(), cells)


def find_row_number(rows: pa.Table, key: pa.Table) -> int | None:
    """Return the 1-based position of the only one of `rows` that has the values of the one-row table `key`.

    `rows` must have the first column of `key`. It may lack others, which a chart has computed.
    """
    name_counts, matches = Counter(rows.column_names), np.arange(rows.num_rows)
    if name_counts[key.column_names[0]] != 1:
        return None
    for name in (name for name in key.column_names if name_counts[name] == 1):
        texts, expected = _to_texts(rows[name].take(to_arrow(matches))), _to_texts(key[name])[0]
        is_equal = pc.equal(texts, expected) if expected.is_valid else texts.is_null()
        matches = matches[to_numpy(pc.indices_nonzero(is_equal)).astype(np.int64)]
    return int(matches[0]) + 1 if len(matches) == 1 else None


def _select_indices(rows: pa.Table, query: GridQuery) -> Int64s:
    if any(not 0 <= index < rows.num_columns for index, _ in (*query.sort, *query.filters)):
        raise Error("the grid refers to a column that the result does not have")
    indices = np.arange(rows.num_rows)
    if query.filters:
        masks = (_match_filter(rows.column(index), text.strip()) for index, text in query.filters)
        indices = to_numpy(pc.indices_nonzero(reduce(pc.and_, masks))).astype(np.int64)
    if query.sort:
        columns = [_to_sortable(rows.column(index)).take(to_arrow(indices)) for index, _ in query.sort]
        orders = [(str(i), "ascending" if order == "asc" else "descending") for i, (_, order) in enumerate(query.sort)]
        keys = pa.table(columns, [name for name, _ in orders])
        indices = indices[to_numpy(pc.sort_indices(keys, orders)).astype(np.int64)]
    return indices


def _match_filter(column: pa.ChunkedArray, text: str) -> pa.Array:
    if text == "NULL":
        return column.is_null().combine_chunks()
    if not is_numeric_type(column.type):
        return pc.match_substring(_to_texts(column), text, ignore_case=True)
    operator = next(operator for operator in _COMPARISONS if text.startswith(operator))
    operand, values = text.removeprefix(operator).replace(",", ""), to_floats(column)
    mask = np.zeros(len(values), bool)
    with suppress(ValueError):
        bound = float(operand[:-1]) / 100 if operand.endswith("%") else float(operand)
        mask = _COMPARISONS[operator](values, bound) & ~np.isnan(values)
    return pc.cast(to_arrow(mask.view(np.uint8)), pa.bool_())


def _to_sortable(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    dtype = column.type
    is_ordered = is_numeric_type(dtype) or (pa.types.is_temporal(dtype) and not pa.types.is_interval(dtype))
    return column if is_ordered else _to_texts(column)


def _to_texts(column: pa.ChunkedArray) -> pa.Array:
    return to_strings(column.combine_chunks())
