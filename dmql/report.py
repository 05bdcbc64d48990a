"""Renders a script's comments, statements and results as one HTML page."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from dmql.common.atomic_write import write_atomically
from dmql.common.result_table import ResultTable
from dmql.errors import Error, Script, redact_passwords
from dmql.mining.registry import build_presentation
from dmql.parser import nodes
from dmql.parser.lexer import scan_tokens
from dmql.parser.parser import parse_script
from dmql.rendering import html
from dmql.rendering.charts.inference import suggest_chart
from dmql.rendering.charts.spec import BarChart, Chart, ChartNotApplicableError
from dmql.rendering.comments import parse_comments, render_markdown, render_prose, split_heading
from dmql.rendering.presentation import Presentation
from dmql.version import VERSION

_SECRET = re.compile(r"pass|pwd|secret|token|key|credential", re.IGNORECASE)
_REPORT_HEADER = re.compile(r'\n<body class="dmql">\n<header><h1>[^<]*</h1><p class="about">')
_HEADER_BYTE_COUNT = 65_536


@dataclass
class HtmlReport:
    """A report that renders each result as it arrives, so that it retains no rows."""

    path: Path
    parameters: Mapping[str, object]
    is_code_hidden: bool = False
    """Whether to omit the statements, and the notes of those that return no rows, such as `load`."""
    _sections: list[str] = field(default_factory=list)
    _introduction: list[str] = field(default_factory=list)
    _scripts: list[str] = field(default_factory=list)
    _used_parameters: dict[str, object] = field(default_factory=dict)
    _has_results: bool = False

    @contextmanager
    def write_on_exit(self, print_message: Callable[[str], None]) -> Iterator[None]:
        """Write the page when the block exits. An unwritable path is rejected before any statement runs."""
        failure: BaseException | None = None
        with write_atomically(self.path, overwrite=True) as temp_path:
            _check_replaceable(self.path)
            try:
                yield
            except (Error, OSError) as error:
                # If there are no results, any existing report is kept.
                failure = error
                if isinstance(error, Error) and not self._has_results:
                    raise
            temp_path.write_text(self.render_page(failure), encoding="utf-8", errors="backslashreplace")
        print_message(f"note: wrote {'an incomplete' if failure else 'the'} report to {self.path}")
        if failure:
            raise failure

    def record_results(self, script: Script, tables: Iterator[ResultTable]) -> Iterator[ResultTable]:
        """Yield each of `tables` after adding it to the report."""
        self._scripts += [Path(script.path).name] if script.path else []
        end = 0
        for table, statement in zip(tables, parse_script(script), strict=False):
            before = script.text[end : statement.span.start]
            # A trailing comment belongs to the statement on its line.
            before = before.partition("\n")[2] if end else before
            self._add_section(parse_comments(before), statement, table, is_first=not end and bool(script.path))
            end = statement.span.end
            yield table
        if closing := parse_comments(script.text[end:].partition("\n")[2]):
            self._sections.append(f'<section class="topic">{render_prose(closing)}</section>')

    def _add_section(
        self, comments: list[list[str]], statement: nodes.Statement, table: ResultTable, *, is_first: bool
    ) -> None:
        if is_first and not self._introduction and comments and (len(comments) > 1 or not table.data.num_columns):
            self._introduction, comments = comments[0], comments[1:]
        source = statement.span.text
        for token in scan_tokens(Script(source)):
            if token.kind == "PARAMETER" and (name := token.text[1:]) in self.parameters:
                self._used_parameters[name] = "****" if _SECRET.search(name) else self.parameters[name]
        # DuckDB names a column after its expression, which may contain a password.
        rows = table.data.rename_columns(list(map(redact_passwords, table.data.column_names)))
        table = replace(table, data=rows, notes=tuple(map(redact_passwords, table.notes)))
        self._has_results |= bool(rows.num_columns)
        start_tag = '<section class="topic">' if comments else "<section>"
        presentation = build_presentation(table)
        result = html.render_result(presentation, select_chart(statement, presentation), is_paged=True)
        source_block = f'<pre class="statement">{_escape_text(source)}</pre>'
        if self.is_code_hidden:
            source_block, result = "", result if rows.num_columns else ""
        self._sections.append(f"{start_tag}{render_prose(comments)}{source_block}{result}</section>")

    def render_page(self, failure: BaseException | None = None) -> str:
        title, introduction = split_heading(self._introduction)
        title = redact_passwords(title) or Path(next(iter(self._scripts), self.path.name)).stem
        settings = [f"{name} = {value}" for name, value in self._used_parameters.items()]
        metadata = [*self._scripts, *settings, f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}", f"dmql {VERSION}"]
        about = " · ".join(map(_escape_text, metadata))
        parts = [f'<header><h1>{_escape_text(title)}</h1><p class="about">{about}</p>']
        parts += [render_markdown(introduction)] if introduction else []
        if failure:
            warning = 'This report is incomplete: the script <a href="#failure">stopped at an error</a>.'
            parts.append(f'<p class="failure">{warning}</p>')
        parts += ["</header>", *self._sections]
        if failure:
            notice = "<p><b>The script stopped here. Nothing after this was run.</b></p>"
            details = f"<pre>{_escape_text(str(failure))}</pre>"
            parts.append(f'<section class="failure" id="failure">{notice}{details}</section>')
        return html.render_page(title, "\n".join(parts))


def _check_replaceable(path: Path) -> None:
    """Raise unless `path` is missing, empty or a report."""
    with suppress(FileNotFoundError), path.open(encoding="latin-1") as file:
        if (start := file.read(_HEADER_BYTE_COUNT)) and not _REPORT_HEADER.search(start):
            raise Error(f"{path} exists and is not a dmql report", hint="choose another path, or delete that file")


def select_chart(statement: nodes.Statement, result: Presentation) -> Chart | None:
    """Return the requested chart, or a default chart if it is informative. `display as table` disables it."""
    display = getattr(statement, "display", None)
    if result.is_chart_requested:
        return result.try_build_chart()
    chart = None
    if result.table.kind not in ("", "plan") and not (display and display.text == "table"):
        chart = result.try_build_chart()
    elif isinstance(statement, nodes.PlainSql):
        with suppress(ChartNotApplicableError):
            chart = suggest_chart(result.table)
    values = {value for series in chart.series for value in series.values} if isinstance(chart, BarChart) else ()
    return None if len(values) == 1 else chart


def _escape_text(text: str) -> str:
    return html.escape_text(redact_passwords(text))
