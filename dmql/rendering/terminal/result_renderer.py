"""Renders a result as text for a terminal."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import TextIO

from dmql.common.result_table import ResultTable
from dmql.common.text import format_count
from dmql.rendering.charts.spec import Chart
from dmql.rendering.presentation import PanelView, Presentation, TextView, TreeView, View
from dmql.rendering.terminal.screen import Screen, wrap_text
from dmql.rendering.terminal.table_renderer import render_footnote, render_table
from dmql.rendering.value_formatting import escape_controls
lazy from dmql.rendering.terminal.text_charts import render_chart

_BATCH_ROWS = 1000
_MIN_LABEL_WIDTH = 20
_CHART_WIDTH = 110
_ASCII_FALLBACKS = str.maketrans("─│├└…┤▶█▉▊▋▌▍▎▏▕▒·•●○▲□◆△■◇", "-|+`~+>#####    =.*Oo^x%v@&")


def write_lines(lines: Iterable[str], stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        translated = (line.translate(_ASCII_FALLBACKS) for line in lines)
        lines = (line.encode(encoding, "backslashreplace").decode(encoding) for line in translated)
    stream.writelines(f"{line}\n" for line in lines)


def render_text(result: Presentation) -> str:
    """Render `result` for `repr`. A notebook calls that for every result, so long rule lists are truncated."""
    table = result.table
    is_long = table.display == "rules" and table.data.num_rows > _BATCH_ROWS
    screen = Screen(truncation_hint="`to_pandas()` returns all rows")
    lines = (_render_truncated_view if is_long else render_preview)(result, screen) if table.data.num_columns else ()
    return "\n".join([*lines, *(f"note: {escape_controls(note)}" for note in table.notes)])


def render_preview(result: Presentation, screen: Screen) -> Iterator[str]:
    """Render the start of `result`. For a file or pipe, rules and trees are rendered in full."""
    if screen.width is None or result.table.display not in ("rules", "tree"):
        return _render_view(result.build_view(), screen)
    return _render_truncated_view(result, screen)


def _render_truncated_view(result: Presentation, screen: Screen) -> Iterator[str]:
    """Render the first lines of a rule list or tree, at a cost that does not grow with the number of rules."""
    total = result.table.data.num_rows
    is_truncated = result.table.display == "rules" and total > max(_BATCH_ROWS, screen.max_rows)
    head = result.slice_rows(0, max(_BATCH_ROWS, screen.preview_rows)) if is_truncated else result
    max_lines = 2 * screen.max_rows
    lines = list(islice(_render_view(head.build_view(), screen), max_lines + 1))
    if is_truncated or len(lines) > max_lines:
        lines = lines[: screen.preview_rows]
        summary = f"the first {len(lines):,} lines, for {format_count(total, 'row')}"
        lines += render_footnote(f"{summary}; {screen.truncation_hint}", screen)
    yield from lines


def render_all_rows(result: Presentation, screen: Screen) -> Iterator[str]:
    """Render every row and column at full width. Rows are formatted lazily, as a pager reads them."""
    screen = replace(screen, width=None, max_rows=max(result.table.data.num_rows, _BATCH_ROWS))
    if result.table.display == "rules":
        yield from (line for batch in _iter_batches(result) for line in _render_view(batch.build_view(), screen))
    elif isinstance(view := result.build_view(), ResultTable):
        for index, batch in enumerate(_iter_batches(Presentation(view))):
            yield from [""] if index else []
            yield from render_table(batch.table, screen, with_count=False)
        yield from render_footnote(format_count(view.data.num_rows, "row"), screen)
    else:
        yield from _render_view(view, screen)


def _iter_batches(result: Presentation) -> Iterator[Presentation]:
    for start in range(0, max(result.table.data.num_rows, 1), _BATCH_ROWS):
        yield result.slice_rows(start, _BATCH_ROWS)


def _render_view(view: View, screen: Screen) -> Iterator[str]:
    if isinstance(view, ResultTable):
        yield from render_table(view, screen)
    elif isinstance(view, Chart):
        yield from render_chart(view, screen.width or _CHART_WIDTH)
    elif isinstance(view, PanelView):
        for index, panel in enumerate(view.tables):
            yield from [""] if index else []
            yield from render_table(panel, screen, with_count=False)
    elif isinstance(view, TextView) and screen.width is None:
        yield from map(escape_controls, view.lines)
    elif isinstance(view, TextView):
        for line in map(escape_controls, view.lines):
            margin = len(line) - len(line.lstrip(" |"))
            yield from wrap_text(line, screen.width, line[: min(margin, (screen.width or 0) // 2)] + "    ")
    else:
        yield from _render_tree(view, screen.width)


def _render_tree(tree: TreeView, width: int | None, prefix: str = "", indent: str = "") -> Iterator[str]:
    label_width = width and max(width - len(prefix), _MIN_LABEL_WIDTH)
    head, *tail = wrap_text(escape_controls(tree.label), label_width, "│   " if tree.children else "    ")
    yield prefix + head
    yield from (indent + line for line in tail)
    for index, branch in enumerate(tree.children, 1):
        connector, guide = ("└─ ", "   ") if index == len(tree.children) else ("├─ ", "│  ")
        yield from _render_tree(branch, width, indent + connector, indent + guide)
