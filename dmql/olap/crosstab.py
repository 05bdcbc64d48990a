"""Lays out cells as a pivot table or a crosstab with totals, for cubes and for generalized relations."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sqlglot import exp

from dmql.catalog.hierarchies import Member, format_member
from dmql.common.aggregates import split_filter
from dmql.common.arrays import to_arrow, to_numpy, to_string_array
from dmql.common.result_table import ResultTable
from dmql.common.text import deduplicate_names, format_count
from dmql.errors import Error
from dmql.logical.relations import Attribute
from dmql.olap.dimensions import CubeAxis
from dmql.olap.levels import disambiguate_labels
from dmql.rendering.arrow_to_python import to_display_values

MAX_PIVOT_MEMBERS = 500
TOTAL = "total"
TOTAL_KEYS = ("row_totals", "column_totals", "grand_total")
"""The keys in `ResultTable.metadata` of the measures of each margin, in crosstab order."""


class CrosstabLayout:
    """The row and column index of each cell, from their sort codes, and the first cell of each row and column."""

    def __init__(self, row_codes: NDArray[np.int64], column_codes: NDArray[np.int64]) -> None:
        _, self.row_starts, self.rows = np.unique(row_codes, return_index=True, return_inverse=True)
        _, self.column_starts, self.columns = np.unique(column_codes, return_index=True, return_inverse=True)

    def pivot_values(self, values: pa.ChunkedArray, *, is_count: bool = False) -> list[pa.ChunkedArray]:
        """Return the crosstab columns for one value per cell. An empty cell is NULL, or 0 if `is_count`."""
        empty = to_arrow(np.zeros(1, np.int64)) if is_count else pa.nulls(1, values.type)
        padded = pa.chunked_array([*values.chunks, empty], values.type)
        cells = np.full((len(self.column_starts), len(self.row_starts)), len(values))
        cells[self.columns, self.rows] = np.arange(len(values))
        return [padded.take(to_arrow(indices)) for indices in cells]


def append_totals(
    columns: Sequence[pa.ChunkedArray], measure: str, totals: Sequence[pa.Table]
) -> list[pa.ChunkedArray]:
    """Return the `columns` of `measure` with a last column and a last row of `totals`, ordered as `TOTAL_KEYS`."""
    by_row, by_column, grand = (table[measure] for table in totals)
    footers = [*(by_column.slice(index, 1) for index in range(len(columns))), grand]
    pairs = zip([*columns, by_row], footers, strict=True)
    return [pa.chunked_array([*body.chunks, *footer.cast(body.type).chunks], body.type) for body, footer in pairs]


def build_label_columns(members: Sequence[pa.ChunkedArray], footers: Sequence[str]) -> list[pa.Array]:
    """Return `members` as text, with a further row for each of `footers`, which the first column shows."""
    blanks = [""] * len(footers)
    labels = (map(format_label, to_display_values(column)) for column in members)
    return [to_string_array([*texts, *(blanks if index else footers)]) for index, texts in enumerate(labels)]


def format_label(member: Member | None) -> str:
    return "NULL" if member is None else format_member(member)


def pivot_cells(cells: pa.Table, labels: Sequence[str], axis: CubeAxis, measures: Sequence[Attribute]) -> pa.Table:
    """`cells` has each cell's row and column index, row `labels`, member path on `axis`, and `measures`."""
    layout = CrosstabLayout(to_numpy(cells.column(0)), to_numpy(cells.column(1)))
    if (member_count := len(layout.column_starts)) > MAX_PIVOT_MEMBERS:
        message = f"{axis} has {format_count(member_count, 'member')}, and at most {MAX_PIVOT_MEMBERS} can be columns"
        raise Error(message, hint="roll it up or dice it first")
    columns = [cells.column(2 + index).take(to_arrow(layout.row_starts)) for index in range(len(labels))]
    path = cells.select(range(2 + len(labels), cells.num_columns - len(measures))).take(to_arrow(layout.column_starts))
    leaves, *ancestors = (list(map(format_label, to_display_values(level))) for level in reversed(path.columns))
    members = list(map(format_label, disambiguate_labels(leaves, ancestors)))
    by_measure = [layout.pivot_values(cells[measure.name], is_count=_is_count(measure)) for measure in measures]
    columns += chain(*zip(*by_measure, strict=True))
    return pa.table(columns, _name_columns(labels, members, [measure.name for measure in measures]))


def build_pivot_table(rows: pa.Table, label_count: int) -> ResultTable:
    integers = (column.name for column in list(rows.schema)[label_count:] if column.type == pa.int64())
    return ResultTable(rows, formats=dict.fromkeys(integers, ","))


def build_cube_crosstab(table: ResultTable) -> ResultTable:
    """Return the pivoted cells with their totals, or the plain rows of a cuboid that has no axis to pivot."""
    if "pivoted" not in table.metadata:
        return replace(table, display="table")
    rows, label_count = table.metadata["pivoted"], table.metadata["label_count"]
    if not rows.num_rows:
        return build_pivot_table(rows, label_count)
    totals = [table.metadata[key] for key in TOTAL_KEYS]
    measures, columns = totals[0].column_names, [*rows.columns, *totals[0].columns]
    if label_count:
        cells, step = rows.columns[label_count:], len(measures)
        by_measure = [append_totals(cells[index::step], name, totals) for index, name in enumerate(measures)]
        columns = [*build_label_columns(columns[:label_count], [TOTAL]), *chain(*zip(*by_measure, strict=True))]
    return build_pivot_table(pa.table(columns, _name_columns(rows.column_names, [TOTAL], measures)), label_count)


def _is_count(measure: Attribute) -> bool:
    return isinstance(split_filter(measure.sql)[0], exp.Count)


def _name_columns(leading: Sequence[str], members: Sequence[str], measures: Sequence[str]) -> list[str]:
    """Return `leading` and a header for each member and measure. All are unique and non-empty, as SQL requires."""
    headers = [member if len(measures) == 1 else f"{member}_{measure}" for member in members for measure in measures]
    return deduplicate_names(name or "''" for name in (*leading, *headers))


CUBE_VIEWS = {"crosstab": build_cube_crosstab}
