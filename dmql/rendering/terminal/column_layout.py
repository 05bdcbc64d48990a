"""Fits a table's columns to a width.

These strategies are tried in order: wrap long text; move a last column of long text below its rows; if there are few
rows, split the columns into blocks or transpose the table; omit columns. A number is never truncated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rich.cells import cell_len

COLUMN_GAP = 2
_MAX_UNWRAPPED_WIDTH = 28
_MIN_WRAPPED_WIDTH = 16
_HANGING_INDENT = 2
_MAX_HEADING_COST = 6
_MAX_LINES = 50
_BLOCK_OVERHEAD = 3
_MAX_BLOCKS = 2


@dataclass(frozen=True, eq=False)
class TextColumn:
    heading: str
    cells: Sequence[str]
    is_numeric: bool
    is_mixed: bool = False
    """Whether the column mixes numbers and text, so that any cell may wrap, but only between words."""

    @cached_property
    def cell_width(self) -> int:
        return max(map(cell_len, self.cells), default=0)

    @property
    def full_width(self) -> int:
        return max(self.cell_width, cell_len(self.heading))

    @cached_property
    def typical_width(self) -> int:
        return sorted(map(cell_len, self.cells))[len(self.cells) * 3 // 4] if self.cells else 0

    @property
    def is_long_text(self) -> bool:
        return not self.is_numeric and self.typical_width > _MAX_UNWRAPPED_WIDTH

    def compute_min_width(self, limit: int) -> int:
        """Return the minimum width that cells may wrap to. A few long cells among short ones shrink the most."""
        if self.is_mixed:
            words = (word for cell in self.cells for word in cell.split())
            return min(self.cell_width, max(map(cell_len, words), default=0) + _HANGING_INDENT)
        if self.is_numeric or self.cell_width <= _MAX_UNWRAPPED_WIDTH:
            return self.cell_width
        return min(max(self.typical_width, _MIN_WRAPPED_WIDTH), limit)


@dataclass(frozen=True)
class ColumnBlock:
    columns: Sequence[TextColumn]
    widths: Sequence[int]
    detail: TextColumn | None = None


@dataclass(frozen=True)
class TableLayout:
    blocks: Sequence[ColumnBlock]
    omitted: Sequence[TextColumn] = ()


def compute_layout(columns: Sequence[TextColumn], width: int | None, *, by_priority: bool = False) -> TableLayout:
    """Fit `columns` to `width`. If `by_priority`, omit the last columns; otherwise omit the middle ones."""
    if width is None:
        return TableLayout([ColumnBlock(columns, [column.full_width for column in columns])])
    if _can_fit(columns, width):
        return TableLayout([_build_block(columns, width)])
    if by_priority:
        visible = _take_fitting_prefix(columns, width)
        return TableLayout([_build_block(visible, width)], columns[len(visible) :])
    detail = columns[-1] if columns[-1].is_long_text and len(columns) > 1 else None
    inline = columns[:-1] if detail else columns
    groups = _split_columns(inline, width)
    if len(groups) > _MAX_BLOCKS and len(columns[0].cells) > 1 and len(inline) <= _MAX_LINES:
        transposed = _transpose_columns(inline)
        if _can_fit(transposed, width):
            below = _split_columns([columns[0], detail], width) if detail else []
            return TableLayout([_build_block(group, width) for group in (transposed, *below)])
    if len(groups) == 1 or len(groups) * (len(columns[0].cells) + _BLOCK_OVERHEAD) <= _MAX_LINES:
        blocks = [_build_block(group, width) for group in groups[:-1]]
        return TableLayout([*blocks, _build_block(groups[-1], width, detail)])
    visible = _elide_middle_columns(inline, width)
    return TableLayout([_build_block(visible, width, detail)], [column for column in inline if column not in visible])


def _compute_min_widths(columns: Sequence[TextColumn], width: int) -> list[int]:
    """Wrap headings between words. Long text in the first column identifies the row, so it gets more width."""
    widths = []
    for index, column in enumerate(columns):
        heading_width = min(max(map(cell_len, column.heading.split()), default=0), _MAX_UNWRAPPED_WIDTH)
        cell_width = column.compute_min_width(min(width, max(_MAX_UNWRAPPED_WIDTH, 0 if index else width * 2 // 5)))
        widths.append(max(heading_width, cell_width, 1))
    return widths


def _can_fit(columns: Sequence[TextColumn], width: int) -> bool:
    return sum(_compute_min_widths(columns, width)) + COLUMN_GAP * (len(columns) - 1) <= width


def _build_block(columns: Sequence[TextColumn], width: int, detail: TextColumn | None = None) -> ColumnBlock:
    """Distribute spare width evenly to wrapped cells, then to headings; headings go first if they need little."""
    widths = _compute_min_widths(columns, width)
    spare = width - sum(widths) - COLUMN_GAP * (len(columns) - 1)
    with_headings = [max(minimum, cell_len(column.heading)) for minimum, column in zip(widths, columns, strict=True)]
    if (cost := sum(with_headings) - sum(widths)) <= min(spare, _MAX_HEADING_COST):
        widths, spare = with_headings, spare - cost
    wrapping = sorted((column.cell_width - widths[index], index) for index, column in enumerate(columns))
    wrapping = [(deficit, index) for deficit, index in wrapping if deficit > 0]
    for rank, (deficit, index) in enumerate(wrapping):
        extra = min(deficit, max(spare, 0) // (len(wrapping) - rank))
        widths[index] += extra
        spare -= extra
    if sum(max(column.full_width - widths[index], 0) for index, column in enumerate(columns)) <= spare:
        widths = [column.full_width for column in columns]
    return ColumnBlock(columns, widths, detail)


def _take_fitting_prefix(columns: Sequence[TextColumn], width: int, min_count: int = 1) -> Sequence[TextColumn]:
    count = min_count
    while count < len(columns) and _can_fit(columns[: count + 1], width):
        count += 1
    return columns[:count]


def _split_columns(columns: Sequence[TextColumn], width: int) -> list[Sequence[TextColumn]]:
    """Split `columns` into groups that fit `width`, each starting with the key columns."""
    if len(columns) == 1 or _can_fit(columns, width):
        return [columns]
    key = _select_key_columns(columns, width)
    rest = [column for column in columns if column not in key]
    groups = []
    while rest:
        groups.append(_take_fitting_prefix([*key, *rest], width, len(key) + 1))
        rest = rest[len(groups[-1]) - len(key) :]
    return groups


def _transpose_columns(columns: Sequence[TextColumn]) -> list[TextColumn]:
    """Return one column per row, with the row's first value as its heading."""
    first, *rest = columns
    cells_by_row = [[column.cells[row] for column in rest] for row in range(len(first.cells))]
    rows = [TextColumn(key, cells, True, is_mixed=True) for key, cells in zip(first.cells, cells_by_row, strict=True)]
    return [TextColumn(first.heading, [column.heading for column in rest], False), *rows]


def _select_key_columns(columns: Sequence[TextColumn], width: int) -> Sequence[TextColumn]:
    row_count = len(columns[0].cells)
    for length in range(1, len(columns)):
        if sum(column.full_width + COLUMN_GAP for column in columns[:length]) > width * 2 // 5:
            break
        if len(set(zip(*(column.cells for column in columns[:length]), strict=True))) == row_count:
            return columns[:length]
    return [TextColumn("#", [str(number + 1) for number in range(row_count)], True)]


def _elide_middle_columns(columns: Sequence[TextColumn], width: int) -> list[TextColumn]:
    """Keep the first columns (row identifiers) and last ones (mining output), with an ellipsis between."""
    ellipsis = TextColumn("…", ["…"] * len(columns[0].cells), False)

    def select_columns(first: int, last: int) -> list[TextColumn]:
        return [*columns[:first], ellipsis, *columns[len(columns) - last :]]

    first, last = 1, 0
    while first + last < len(columns):
        steps = [(first, last + 1), (first + 1, last)]
        fitting = [step for step in (steps if last <= first else steps[::-1]) if _can_fit(select_columns(*step), width)]
        if not fitting:
            break
        first, last = fitting[0]
    return select_columns(first, last)
