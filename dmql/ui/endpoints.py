"""Implements the page's requests. Each public method is a route, and its parameters are the JSON body's fields."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from secrets import token_hex
from typing import Any

from dmql.common.result_table import ResultTable
from dmql.common.sql import quote_identifier
from dmql.errors import Error, Script
from dmql.help_pages import list_topics, render_help
from dmql.mining.registry import build_presentation
from dmql.parser.lexer import scan_tokens
from dmql.rendering.terminal.screen import Screen
from dmql.rendering.value_formatting import format_columns
from dmql.report import HtmlReport
from dmql.session import SessionState
from dmql.ui import declarations
from dmql.ui.cell_runner import CellRunner
from dmql.ui.cell_text import join_cells
from dmql.ui.drafts import DraftStore, Notebook, NotebookCell
from dmql.ui.grid_pages import GridPage, GridPager, GridQuery
from dmql.ui.output_json import CellRunJson, ErrorJson, OutputChart, check_syntax, encode_run, list_tables
from dmql.ui.statement_edits import AppendStatement, StatementEdit, edit_statement
from dmql.ui.statement_kinds import get_result_name, is_query

_HELP_WIDTH = 72
_MAX_PROFILED_ROWS = 200_000
_CHART_SAMPLE_ROWS = 100_000


@dataclass
class Endpoints:
    runner: CellRunner
    drafts: DraftStore
    download_directory: Path
    _pager: GridPager = field(default_factory=GridPager)

    # The notebook

    def get_notebook(self) -> dict[str, Any]:
        """Return the open notebook with the results of its cells, as a reloaded page needs."""
        running_id = self.runner.running_cell_id
        notebook, runs = self.drafts.refresh_notebook(), dict(self.runner.runs)
        encoded = {cell.id: encode_run(runs[cell.id]) for cell in notebook.cells if cell.id in runs}
        return {
            "notebook": notebook,
            "runs": encoded,
            "running_cell": running_id,
            "keywords": declarations.list_keywords(),
        }

    def list_notebooks(self) -> dict[str, Any]:
        return {"files": self.drafts.directory.list_scripts(), "drafts": self.drafts.list_draft_paths()}

    def open_notebook(self, path: str | None, should_discard_draft: bool = False) -> Notebook:
        if should_discard_draft:
            self.drafts.discard_draft(path)
        notebook = self.drafts.open_notebook(path)
        self.runner.retain_cells([cell.id for cell in notebook.cells])
        return notebook

    def update_cells(self, cells: tuple[NotebookCell, ...], revision: int) -> Notebook:
        notebook = self.drafts.update_cells(cells, revision)
        self.runner.retain_cells([cell.id for cell in cells])
        return notebook

    def save_notebook(self, path: str, revision: int, overwrite: bool = False) -> Notebook:
        return self.drafts.save_notebook(path, revision, overwrite=overwrite)

    # The editor

    def complete_text(self, text: str, position: int, preceding: list[str]) -> object:
        return self.runner.session.complete_text(text, position, self.runner.find_state(preceding))

    def check_syntax(self, text: str) -> ErrorJson | None:
        return check_syntax(text)

    def get_help(self, subject: str) -> dict[str, Any]:
        topics = [topic for topic in list_topics() if topic not in ("commands", "keys")]
        return {"lines": render_help(subject, Screen(_HELP_WIDTH), ()), "topics": topics}

    def get_catalog(self) -> object:
        snapshot = self.runner.session.get_catalog_snapshot()
        return {"sections": declarations.describe_catalog(snapshot), "is_demo": declarations.is_demo_in_use(snapshot)}

    def get_task_forms(self) -> object:
        return declarations.list_task_forms()

    def describe_table(self, name: str, is_unlimited: bool = False) -> dict[str, list[str]] | None:
        """Return the formatted columns of `describe`, or None if the table `name` is too large to scan unasked."""
        probe = f"select 1 from {name} limit {_MAX_PROFILED_ROWS + 1}"
        if not is_unlimited and self.runner.run_statement(probe, SessionState()).data.num_rows > _MAX_PROFILED_ROWS:
            return None
        profiles = self.runner.run_statement(f"describe {name}", SessionState())
        return {heading: cells for heading, cells, _ in format_columns(profiles)}

    # Running

    def run_cell(self, cell: str, text: str, preceding: list[str], edited_index: int | None = None) -> CellRunJson:
        return encode_run(self.runner.run_cell(cell, text, preceding, edited_index))

    def wait_for_run(self, cell: str) -> CellRunJson:
        """Return the result of a run that started before the page was reloaded."""
        return encode_run(self.runner.wait_for_run(cell))

    def get_progress(self) -> dict[str, Any]:
        progress = self.runner.session.progress
        fraction = progress.done / progress.total if progress and progress.total else None
        return {"text": str(progress or self.runner.delay_reason), "fraction": fraction}

    def cancel_run(self) -> None:
        self.runner.cancel_run()

    def edit_statement(self, cell: str, text: str, index: int, edit: StatementEdit) -> tuple[str, int]:
        """Return the cell's new text, and the index of its changed statement."""
        run = self.runner.get_current_run(cell, text, index)
        edited_index = len(run.outputs) if isinstance(edit, AppendStatement) else index
        return edit_statement(text, run.outputs[index].statement, edit), edited_index

    def build_drill_statement(self, cell: str, text: str, index: int, output: int, row_number: int) -> str:
        """Return the statement, for the next cell, that gives the rows behind a row of `output`."""
        run, result = self.runner.get_current_run(cell, text, index), self.runner.get_output(output)
        name = get_result_name(result.statement)
        if name and self.runner.saved_output_ids.get(name.key) == output:
            return f"drill through {quote_identifier(name.text)} row {row_number};"
        if run.is_last_mined(result):
            return f"drill through row {row_number};"
        raise Error("a later statement has replaced this result", hint="give it a name of its own with `as NAME`")

    # Results

    def get_rows(self, output: int, table: str, query: GridQuery, start: int, stop: int) -> GridPage:
        return self._pager.read_page(self._get_table(output, table), query, start, stop)

    def get_chart(self, output: int, table: str) -> object:
        return OutputChart(self.runner.get_output(output), table).encoded

    def list_chart_types(self, output: int) -> list[str]:
        """Return the values of `display as` that give a chart of the first rows, and `table`."""
        sample = build_presentation(self.runner.get_output(output).table).slice_rows(0, _CHART_SAMPLE_ROWS)
        return [*filter(sample.try_build_chart, sample.charts.charts), "table"]

    def find_mark_row(self, output: int, table: str, mark_group: int, mark: int) -> int | None:
        return OutputChart(self.runner.get_output(output), table).find_row_number(mark_group, mark)

    def get_plan(self, output: int) -> list[str]:
        result = self.runner.get_output(output)
        if not is_query(result.statement):
            raise Error("this statement has no plan")
        plan = self.runner.run_statement(f"explain {result.statement.span.text}", result.state_before).data
        return [line for text in plan.column(plan.num_columns - 1).to_pylist() for line in text.splitlines() or [""]]

    # Downloads, which return a temporary file

    def export_table(self, output: int, table: str, suffix: str) -> Path:
        state = replace(self.runner.get_output(output).state_after, last_result=self._get_table(output, table))
        path = self._make_download_path(suffix)
        self.runner.run_statement("export to :path", state, {"path": path})
        return path

    def export_report(self, is_code_hidden: bool) -> Path:
        """Render the results that the page shows. No statement runs again."""
        notebook, runs = self.drafts.notebook, dict(self.runner.runs)
        tables = []
        for number, cell in enumerate(notebook.cells, 1):
            run = runs.get(cell.id)
            preceding_ids = [other.id for other in notebook.cells[: number - 1]]
            is_complete = run and run.text == cell.text and not run.error and not run.is_partial
            if run and is_complete and self.runner.has_current_input(run, preceding_ids):
                tables += [output.table for output in run.outputs]
            elif any(scan_tokens(Script(cell.text))):
                raise Error(f"cell {number} has no current result", hint="run all cells first")
        name = notebook.path or "notebook.dmql"
        report = HtmlReport(Path(name), self.runner.parameters, is_code_hidden)
        list(report.record_results(Script(join_cells(cell.text for cell in notebook.cells), name), iter(tables)))
        path = self._make_download_path(".html")
        path.write_text(report.render_page(), encoding="utf-8", errors="backslashreplace")
        return path

    def _get_table(self, output_id: int, name: str) -> ResultTable:
        if (table := list_tables(self.runner.get_output(output_id).table).get(name)) is None:
            raise Error(f"the result has no table `{name}`")
        return table

    def _make_download_path(self, suffix: str) -> Path:
        if not suffix[1:].isalnum():
            raise Error(f"{suffix!r} is not a file extension")
        return self.download_directory / f"{token_hex(8)}.{suffix[1:]}"
