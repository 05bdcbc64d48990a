"""Abbreviates long patterns that have most of their items in common, so that their differences fit on a screen."""

from dataclasses import replace

import pyarrow as pa

from dmql.common.result_table import ResultTable
from dmql.common.text import format_count
from dmql.mining.associations.result import CODE_COLUMNS, get_group_columns

SHARED_ITEMS_VIEW = "shared items"
_MIN_SHARED_ITEMS, _MAX_ROWS = 8, 1_000


def has_many_shared_items(table: ResultTable) -> bool:
    is_comparable = 1 < table.data.num_rows <= _MAX_ROWS and not get_group_columns(table)
    return is_comparable and len(_find_shared_items(table.data)) >= _MIN_SHARED_ITEMS


def abbreviate_shared_items(table: ResultTable) -> ResultTable:
    """Replace the items that all lists of the first column share with their count, and omit the item codes."""
    if not has_many_shared_items(table):
        return replace(table, display="table")
    rows = table.data.select([name for name in table.data.column_names if name not in CODE_COLUMNS.values()])
    shared = _find_shared_items(rows)
    summary = f"({format_count(len(shared), 'shared item')})"
    lists = [[summary, *(str(item) for item in items if item not in shared)] for items in rows.column(0).to_pylist()]
    rows = rows.set_column(0, rows.column_names[0], pa.array(lists, pa.list_(pa.string())))
    return replace(table, data=rows, display="table")


def _find_shared_items(rows: pa.Table) -> set[object]:
    return set.intersection(*map(set, rows.column(0).to_pylist()))
