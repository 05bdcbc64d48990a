"""Describes a cell's results for the page. Rows and charts are requested separately."""

from dataclasses import replace
from functools import cached_property

from msgspec import Struct

from dmql.common.result_table import ResultTable
from dmql.errors import Error, Script, redact_passwords
from dmql.mining.registry import build_presentation
from dmql.parser.lexer import IncompleteStatementError
from dmql.parser.parser import parse_script
from dmql.rendering.charts.spec import TreeChart
from dmql.rendering.presentation import Presentation, TreeView
from dmql.rendering.string_arrays import is_numeric_type
from dmql.rendering.terminal.result_renderer import render_text
from dmql.report import select_chart
from dmql.ui.cell_runner import CellRun, StatementOutput
from dmql.ui.chart_json import ChartEncoder, Json
from dmql.ui.controls import ResultControls, build_controls
from dmql.ui.statement_kinds import QueryStatement, get_result_name, is_query

RESULT_TABLE, PIVOT_TABLE = "", "pivot"
_MAX_TEXT_ROWS = 500


class ErrorJson(Struct):
    message: str
    hint: str | None
    start: int | None
    end: int | None
    """Offsets in code points."""


class ColumnJson(Struct):
    name: str
    is_numeric: bool


class TableJson(Struct):
    name: str
    """Empty for the result itself, `pivot` for its crosstab, or a side table's name after a dot."""
    columns: list[ColumnJson]
    row_count: int


class OutputJson(Struct):
    id: int
    statement: str
    seconds: float
    notes: list[str]
    tables: list[TableJson]
    text: str | None
    """The text view that `display as` requested, or a plan."""
    has_plan: bool
    has_display_clause: bool
    """Whether the statement accepts `display as`."""
    can_drill: bool
    controls: ResultControls


class CellRunJson(Struct):
    text: str
    outputs: list[OutputJson]
    error: ErrorJson | None
    is_partial: bool


def encode_error(error: Error) -> ErrorJson:
    span = error.span
    return ErrorJson(error.message, error.hint, span.start if span else None, span.end if span else None)


def check_syntax(text: str) -> ErrorJson | None:
    """Return the first syntax error of `text`, unless more input could fix it. Nothing runs."""
    try:
        for _ in parse_script(Script(text)):
            pass
    except IncompleteStatementError:
        return None
    except Error as error:
        return encode_error(error)
    return None


def encode_run(run: CellRun) -> CellRunJson:
    outputs = [_encode_output(output, run) for output in run.outputs]
    return CellRunJson(run.text, outputs, encode_error(run.error) if run.error else None, run.is_partial)


def list_tables(table: ResultTable) -> dict[str, ResultTable]:
    if not table.data.num_columns:
        return {}
    tables = {RESULT_TABLE: table}
    if table.display == "crosstab" and "crosstab" in table.view_names:
        view = build_presentation(table).build_view()
        tables = {PIVOT_TABLE: view} | tables if isinstance(view, ResultTable) else tables
    return tables | {f".{name}": side_table for name, side_table in table.side_tables.items()}


def _encode_output(output: StatementOutput, run: CellRun) -> OutputJson:
    table, statement = output.table, output.statement
    tables = [
        TableJson(
            name,
            [ColumnJson(column.name, is_numeric_type(column.type)) for column in rows.data.schema],
            rows.data.num_rows,
        )
        for name, rows in list_tables(table).items()
    ]
    display = getattr(statement, "display", None)
    text = None
    if table.kind == "plan" or (display and display.text == "rules"):
        row_count = table.data.num_rows if table.kind == "plan" else min(table.data.num_rows, _MAX_TEXT_ROWS)
        text = render_text(build_presentation(replace(table, notes=())).slice_rows(0, row_count))
        if row_count < table.data.num_rows:
            text += f"\nthe first {row_count:,} of {table.data.num_rows:,} rows"
    return OutputJson(
        output.id,
        redact_passwords(statement.span.text),
        output.seconds,
        list(map(redact_passwords, table.notes)),
        tables,
        text,
        has_plan=is_query(statement),
        has_display_clause=isinstance(statement, QueryStatement),
        can_drill=table.row_source is not None and (run.is_last_mined(output) or bool(get_result_name(statement))),
        controls=build_controls(output),
    )


class OutputChart:
    """The chart of one table of a result."""

    def __init__(self, output: StatementOutput, table_name: str) -> None:
        self._output, self._table_name, self._encoder = output, table_name, ChartEncoder()
        result = build_presentation(output.table)
        is_side_table = table_name.startswith(".") and table_name[1:] in output.table.side_tables
        self._presentation: Presentation = result.get_side_table(table_name[1:]) if is_side_table else result

    @cached_property
    def encoded(self) -> Json | None:
        result = self._presentation
        if self._table_name.startswith("."):
            chart = result.try_build_chart() if result.kind_charts else None
        else:
            chart = select_chart(self._output.statement, result)
        if isinstance(chart, TreeChart) and "tree" in result.views:
            view = result.views["tree"](result.table)
            if isinstance(view, TreeView):
                return self._encoder.encode_tree(chart.title, view)
        return self._encoder.encode_chart(chart) if chart else None

    def find_row_number(self, mark_group: int, mark: int) -> int | None:
        """A side table's marks are not rows of the result, even if its key columns have the same names."""
        if self._table_name.startswith(".") or not self.encoded:
            return None
        return self._encoder.find_row_number(self._output.table.data, mark_group, mark)
