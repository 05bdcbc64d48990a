"""Renders a result as self-contained, script-free HTML for notebooks, files and reports."""

import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from html import escape

from dmql.common.result_table import ResultTable
from dmql.common.text import format_count
from dmql.rendering.charts.spec import Chart
from dmql.rendering.presentation import PanelView, Presentation
from dmql.rendering.terminal.column_layout import TextColumn
from dmql.rendering.terminal.result_renderer import render_text
from dmql.rendering.value_formatting import add_report_formats, escape_controls, format_columns
lazy from dmql.rendering.figures.figure_layout import to_image

MAX_ROWS = 50
_MIN_SCROLL_ROWS = 18
_MAX_UNWRAPPED_WIDTH = 24
_PAGE_WIDTH, _CELL_PADDING = 125, 3

# Colors are inherited from the text or translucent, so that they also suit a notebook's dark theme.
RESULT_STYLE = """
.dmql .rows { overflow: auto; margin: .6em 0 .3em }
.dmql .rows.long { max-height: 30em }
.dmql table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; margin: 0;
  table-layout: auto }
.dmql th, .dmql td { padding: .28em .7em; text-align: left; vertical-align: top; white-space: pre;
  border-bottom: 1px solid #8883 }
.dmql th { border-bottom-color: #888; font-weight: 600 }
.dmql td.text { white-space: pre-wrap; min-width: 16em; overflow-wrap: anywhere }
.dmql .number { text-align: right }
.dmql .null, .dmql .count, .dmql .notes { opacity: .7 }
.dmql .count, .dmql .notes { font-size: 12.5px; margin: .3em 0 }
.dmql .notes { padding-left: 1.2em; overflow-wrap: anywhere }
.dmql pre { font-size: 12.5px; line-height: 1.35; margin: .6em 0; white-space: pre-wrap; overflow-wrap: anywhere }
.dmql img { display: block; max-width: 100%; height: auto; margin: .8em 0; background: white }
"""
_PAGE_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: white; max-width: 62em; margin: 0 auto;
  padding: 2em 1.2em 4em }
h1 { font-size: 1.8em; line-height: 1.2; margin: 0 0 .2em; overflow-wrap: anywhere }
h2 { font-size: 1.2em; line-height: 1.3; margin: 0 0 .4em }
p { margin: .5em 0; max-width: 50em; overflow-wrap: anywhere }
h3 { font-size: 1.05em; margin: 1em 0 .3em }
code { font-size: .9em }
blockquote { margin: .5em 0; padding-left: 1em; border-left: 3px solid #e3e7ec; color: #46525f }
header .about { color: #5f6b7a; font-size: 13px; margin: 0 0 1em }
section { margin-top: .9em }
section.topic { border-top: 1px solid #e3e7ec; margin-top: 2em; padding-top: 1.4em }
.dmql pre.statement { background: #f3f5f8; color: #46525f; border-radius: 5px; padding: .55em .8em }
.dmql th { position: sticky; top: 0; background: white }
.failure { border-left: 4px solid #c92a2a; background: #fff5f5; padding: .3em 1em; margin: 1em 0 }
@media print {
  body { padding: 0 }
  .hint { display: none }
  .dmql .rows, .dmql .rows.long { max-height: none; overflow: visible }
  .dmql table { font-size: 10px }
  h2, .statement { break-after: avoid }
  img, tr, .statement { break-inside: avoid }
}
"""
_SCROLL_HINT = '<span class="hint">; the table scrolls</span>'
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def escape_text(content: str) -> str:
    """Escape `content` for HTML. Each `$` gets its own element, so that a notebook does not typeset math."""
    lines = "\n".join(map(escape_controls, content.replace("\t", "    ").splitlines()))
    return escape(lines).replace("$", "<span>$</span>")


def render_page(title: str, body: str) -> str:
    return (
        f'<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">\n'
        f"<title>{escape(escape_controls(title))}</title>\n<style>{RESULT_STYLE}{_PAGE_STYLE}</style>\n</head>\n"
        f'<body class="dmql">\n{body}\n</body>\n</html>\n'
    )


def render_notebook_output(result: Presentation) -> str:
    """Render `result` for a notebook, with a chart only if the statement requested one."""
    body = render_result(result, result.try_build_chart() if result.is_chart_requested else None)
    return f'<div class="dmql tex2jax_ignore mathjax_ignore"><style>{RESULT_STYLE}</style>{body}</div>'


def render_result(
    result: Presentation, chart: Chart | None, max_rows: int | None = MAX_ROWS, *, is_paged: bool = False
) -> str:
    """Render the chart, rows and notes. If `is_paged`, columns beyond the page width continue below."""
    table, parts = result.table, [_render_image(chart)] if chart else []
    if table.data.num_columns:
        # A text view would repeat the chart, so the data grid follows it instead.
        use_grid = table.display not in result.views or (chart and result.is_chart_requested)
        parts += _render_grid(table, max_rows, is_paged) if use_grid else _render_view(result, max_rows, is_paged)
    return "\n".join([*parts, _render_notes(table.notes)])


def _render_notes(notes: Sequence[str]) -> str:
    items = (re.sub(r"`([^`]+)`", r"<code>\1</code>", escape_text(note)) for note in notes)
    return f'<ul class="notes">{"".join(f"<li>{item}</li>" for item in items)}</ul>' if notes else ""


def _render_image(chart: Chart) -> str:
    """Embed `chart` in an `<img>`, where an SVG can run no script and its IDs cannot clash with the page's."""
    image, _ = to_image(chart, "svg")
    # The viewer may lack the font that the text was measured in; Verdana has the same width.
    image = re.sub(rb"(style=\"[^\"]*?)sans-serif", rb"\1Verdana, sans-serif", image)
    source = f"data:image/svg+xml;base64,{b64encode(image).decode()}"
    return f'<img alt="{escape(escape_controls(chart.title))}" src="{source}">'


def _render_view(result: Presentation, max_rows: int | None, is_paged: bool) -> Iterator[str]:
    table = result.table
    is_truncated = table.display == "rules" and max_rows is not None and table.data.num_rows > max_rows
    head = replace(result, table=replace(table, notes=())).slice_rows(0, max_rows if is_truncated else None)
    view = head.build_view()
    if isinstance(view, ResultTable):
        yield from _render_grid(view, max_rows, is_paged)
    elif isinstance(view, PanelView):
        for panel in view.tables:
            yield from _render_grid(panel, max_rows, is_paged, with_count=False)
    else:
        yield f"<pre>{escape_text(render_text(head))}</pre>"
        if is_truncated:
            yield f'<p class="count">the first {max_rows:,} of {format_count(table.data.num_rows, "row")}</p>'


def _render_grid(table: ResultTable, max_rows: int | None, is_paged: bool, *, with_count: bool = True) -> Iterator[str]:
    columns, total = (
        [TextColumn(*column) for column in format_columns(add_report_formats(table), max_rows)],
        table.data.num_rows,
    )
    shown_count = len(columns[0].cells)
    is_scrollable = max_rows is not None and shown_count >= _MIN_SCROLL_ROWS
    for group in _split_columns(columns) if is_paged else [columns]:
        classes = ["number" if col.is_numeric else "text" * (col.cell_width > _MAX_UNWRAPPED_WIDTH) for col in group]
        yield f'<div class="rows{" long" * is_scrollable}"><table>'
        yield f"<thead>{_render_row('th', [column.heading for column in group], classes)}</thead><tbody>"
        yield from (_render_row("td", row, classes) for row in zip(*(column.cells for column in group), strict=True))
        yield "</tbody></table></div>"
    if shown_count < total or (with_count and (total == 0 or total > 5)):
        summary = f"the first {shown_count:,} of " * (shown_count < total) + format_count(total, "row")
        yield f'<p class="count">{summary}{_SCROLL_HINT * is_scrollable}</p>'


def _split_columns(columns: Sequence[TextColumn]) -> list[list[TextColumn]]:
    """Split `columns` into groups that fit the page width, each starting with a key column."""

    def can_fit(group: Sequence[TextColumn]) -> bool:
        widths = (max(len(column.heading), min(column.cell_width, _MAX_UNWRAPPED_WIDTH + 6)) for column in group)
        return sum(widths) + _CELL_PADDING * len(group) <= _PAGE_WIDTH

    if can_fit(columns):
        return [list(columns)]
    key, *rest = columns
    if len(set(key.cells)) < len(key.cells):
        key, rest = TextColumn("#", [str(number + 1) for number in range(len(key.cells))], True), list(columns)
    groups = [[key]]
    for column in rest:
        if len(groups[-1]) > 1 and not can_fit([*groups[-1], column]):
            groups.append([key])
        groups[-1].append(column)
    return groups


def _render_row(tag: str, cells: Iterable[str], cell_classes: Sequence[str]) -> str:
    parts = []
    for cell, cell_class in zip(cells, cell_classes, strict=True):
        classes = f"{cell_class} {'null' * (cell == 'NULL')}".strip()
        attributes = f' class="{classes}"' if classes else ""
        parts.append(f"<{tag}{attributes}>{escape_text(cell)}</{tag}>")
    return f"<tr>{''.join(parts)}</tr>"
