"""Renders a table as lines of text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, zip_longest

import numpy as np
from rich.cells import cell_len

from dmql.common.arrays import to_arrow
from dmql.common.result_table import ResultTable
from dmql.common.text import format_count, format_names
from dmql.rendering.arrow_to_python import to_display_values
from dmql.rendering.terminal.column_layout import COLUMN_GAP, ColumnBlock, TableLayout, TextColumn, compute_layout
from dmql.rendering.terminal.screen import Screen, pad_text, wrap_text
from dmql.rendering.value_formatting import format_columns

_MAX_CELL_LINES = 8
_MAX_LISTED_COLUMNS = 6
_ROWS_SEARCHED_PER_LINE = 10
_SYMMETRIC_RULE_LEGEND = "a <=> b is two rules; x/y are the measures of a => b and b => a"
_DETAIL_INDENT = "    "


def render_table(table: ResultTable, screen: Screen, *, with_count: bool = True) -> Iterator[str]:
    total = table.data.num_rows
    max_rows = screen.count_visible_rows(total)
    if table.implication and screen.width and total and not screen.as_records:
        columns, rows = _merge_symmetric_rules(table, max_rows)
    else:
        columns = [TextColumn(*column) for column in format_columns(table, max_rows)]
        rows = list(range(min(max_rows, total)))
    layout = compute_layout(columns, screen.width, by_priority=bool(table.implication))
    if screen.as_records or (total == 1 and (len(layout.blocks) > 1 or layout.omitted) and not table.implication):
        yield from _render_records(columns, screen)
        layout = TableLayout(())
    for index, block in enumerate(layout.blocks):
        yield from [""] if index else []
        yield from _render_block(block, screen)
    if with_count or len(rows) < total or layout.omitted:
        yield from render_footnote(_format_row_summary(rows, total, layout.omitted, screen), screen)
    if len(rows) > len(columns[0].cells):
        yield from render_footnote(_SYMMETRIC_RULE_LEGEND, screen)


def render_footnote(text: str, screen: Screen) -> Iterator[str]:
    return (screen.apply_style(line, "faint") for line in wrap_text(f"({text})", screen.width, " ", is_prose=True))


def _format_row_summary(rows: Sequence[int], total: int, omitted: Sequence[TextColumn], screen: Screen) -> str:
    parts = [format_count(total, "row")]
    if len(rows) < total:
        parts = [f"{'the first ' if rows[-1] < len(rows) else ''}{len(rows):,} of {parts[0]}"]
    if omitted:
        parts.append(f"omitted columns: {format_names([column.heading for column in omitted], _MAX_LISTED_COLUMNS)}")
    return "; ".join([*parts, screen.truncation_hint] if omitted or len(rows) < total else parts)


def _render_block(block: ColumnBlock, screen: Screen) -> Iterator[str]:
    column_widths = list(zip(block.columns, block.widths, strict=True))

    def join_cells(cells: Sequence[Sequence[str]]) -> Iterator[str]:
        for parts in zip_longest(*cells, fillvalue=""):
            padded = zip(parts, column_widths, strict=True)
            aligned = (pad_text(part, width, align_right=column.is_numeric) for part, (column, width) in padded)
            yield (" " * COLUMN_GAP).join(aligned).rstrip(" ")

    headings = [_wrap_cell(column.heading, width, "") for column, width in column_widths]
    height = max(map(len, headings))
    for line in join_cells([[""] * (height - len(lines)) + lines for lines in headings]):
        yield screen.apply_style(line, "bold")
    rule_width = sum(block.widths) + COLUMN_GAP * (len(column_widths) - 1)
    if block.detail:
        yield screen.apply_style(_DETAIL_INDENT + block.detail.heading, "bold")
        rule_width = max(rule_width, len(_DETAIL_INDENT) + block.detail.cell_width)
    yield screen.apply_style("─" * min(rule_width, screen.width or rule_width), "faint")
    for row in range(len(block.columns[0].cells)):
        yield from join_cells([_wrap_cell(column.cells[row], width) for column, width in column_widths])
        if block.detail and screen.width and (text := block.detail.cells[row]):
            lines = _wrap_cell(text, screen.width - len(_DETAIL_INDENT))
            yield from (_DETAIL_INDENT + screen.apply_style(line, "faint") for line in lines)


def _wrap_cell(text: str, width: int, indent: str = "  ") -> list[str]:
    if cell_len(text) <= width:
        return [text]
    lines = list(islice(wrap_text(text, width, indent), _MAX_CELL_LINES + 1))
    return lines if len(lines) <= _MAX_CELL_LINES else [*lines[: _MAX_CELL_LINES - 1], f"{indent}…"]


def _render_records(columns: Sequence[TextColumn], screen: Screen) -> Iterator[str]:
    """Render each value on its own line after its heading, without truncation."""
    margin = max(cell_len(column.heading) for column in columns) + COLUMN_GAP
    value_width = screen.width and max(screen.width - margin, screen.width // 4)
    for row in range(len(columns[0].cells)):
        yield from [""] if row else []
        for column in columns:
            first, *rest = wrap_text(column.cells[row], value_width, "")
            yield (screen.apply_style(pad_text(column.heading, margin), "bold") + first).rstrip(" ")
            yield from (" " * margin + line for line in rest)


def _merge_symmetric_rules(table: ResultTable, max_lines: int) -> tuple[list[TextColumn], list[int]]:
    """Show `a => b` and `b => a` as one line. Return the columns of up to `max_lines` lines, and their row indices."""
    assert table.implication
    lines = _pair_symmetric_rows(table, max_lines)
    rows = sorted(row for line in lines for row in line)
    selected = replace(table, data=table.data.slice(0, rows[-1] + 1).take(to_arrow(np.array(rows))), implication=None)
    index_by_row = {row: index for index, row in enumerate(rows)}
    lines = [[index_by_row[row] for row in line] for line in lines]
    columns = [TextColumn(*column) for column in format_columns(selected)]
    left, right = map(table.data.column_names.index, table.implication)
    antecedents, consequents = columns[left].cells, columns[right].cells
    rules = [f"{antecedents[row]} {'<=>' if converse else '=>'} {consequents[row]}" for row, *converse in lines]
    merged = [_merge_cell_pairs(column, lines) for column in columns]
    merged[left] = TextColumn("rule", rules, False)
    del merged[right]
    return merged, rows


def _pair_symmetric_rows(table: ResultTable, max_lines: int) -> list[list[int]]:
    """Return each line's row and, if it is nearby, that of its converse, as it is in the default order."""
    assert table.implication
    head = table.data.slice(0, max_lines * _ROWS_SEARCHED_PER_LINE)
    left, right = (map(repr, to_display_values(head[name])) for name in table.implication)
    # The columns before the rule identify its group.
    keys = [to_display_values(column) for column in head.columns[: head.column_names.index(table.implication[0])]]
    lines: list[list[int]] = []
    unpaired: dict[tuple[str, str, str], list[int]] = {}
    for row, (lhs, rhs, *group) in enumerate(zip(left, right, *keys, strict=True)):
        if line := unpaired.pop((rhs, lhs, repr(group)), None):
            line.append(row)
        elif len(lines) < max_lines:
            lines.append([row])
            unpaired[lhs, rhs, repr(group)] = lines[-1]
    return lines


def _merge_cell_pairs(column: TextColumn, lines: list[list[int]]) -> TextColumn:
    """Join each line's two values as `x/y`, keeping `x` aligned with the values of unpaired rules."""
    pairs = [(column.cells[line[0]], column.cells[line[-1]]) for line in lines]
    suffixes = ["" if first == second else f"/{second}" for first, second in pairs]
    width = max(map(len, suffixes))
    cells = [first + suffix.ljust(width) for (first, _), suffix in zip(pairs, suffixes, strict=True)]
    return replace(column, cells=cells)
