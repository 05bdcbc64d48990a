"""Runs a notebook's cells on one session, and holds their results."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import count, islice
from threading import Event, Lock
from time import perf_counter

from dmql.common.result_table import ResultTable
from dmql.errors import Error, Script
from dmql.mining.registry import build_presentation
from dmql.parser import nodes
from dmql.parser.parser import parse_script
from dmql.session import Session, SessionState
from dmql.ui.statement_kinds import QueryStatement, get_result_name, is_query


@dataclass(frozen=True)
class StatementOutput:
    statement: nodes.Statement
    table: ResultTable
    seconds: float
    state_before: SessionState
    state_after: SessionState
    id: int = field(default_factory=count(1).__next__)
    """Increases with each execution, so that a page cannot read a newer result than the one that it shows."""


@dataclass(frozen=True)
class CellRun:
    text: str
    outputs: tuple[StatementOutput, ...] = ()
    error: Error | None = None
    is_partial: bool = False
    """Whether a rerun stopped before a statement that has side effects."""

    def is_last_mined(self, output: StatementOutput) -> bool:
        """Return whether `drill through` without a name, in the next cell, refers to `output`."""
        return self.outputs[-1].state_after.last_mined is output.state_after.last_mined


@dataclass
class CellRunner:
    """Each cell starts from the last result of the cell above it, as it would in a script, whatever ran since."""

    session: Session
    parameters: Mapping[str, object]
    runs: dict[str, CellRun] = field(default_factory=dict)
    """By cell ID."""
    saved_output_ids: dict[str, int] = field(default_factory=dict)
    """The output that last saved each named result, by lowercase name."""
    running_cell_id: str | None = None
    delay_reason: str = ""
    """What the running statement waits for, such as compilation."""
    _lock: Lock = field(default_factory=Lock)
    _cancel_requested: Event = field(default_factory=Event)

    def run_cell(self, cell_id: str, text: str, preceding_ids: Sequence[str], edited_index: int | None) -> CellRun:
        """Run `text`. If a control changed the statement at `edited_index`, run it and the queries that follow it."""
        with self._lock:
            self._cancel_requested.clear()
            previous = self.runs.get(cell_id, CellRun(""))
            if edited_index is not None and (run := _change_chart_type(previous, text, edited_index)):
                self.runs[cell_id] = run
                return run
            outputs = list(previous.outputs[: edited_index or 0])
            start = outputs[-1].statement.span.end if outputs else 0
            if text[:start] != previous.text[:start] or len(outputs) != (edited_index or 0):
                raise _make_stale_error()
            state = copy(outputs[-1].state_after) if outputs else self.find_state(preceding_ids)
            # Blanking the statements that are kept preserves the offsets of the others.
            script = Script(re.sub(r"[^\n]", " ", text[:start]) + text[start:])
            self.running_cell_id, is_partial, failure = cell_id, False, None
            try:
                is_partial = not self._run_statements(script, state, outputs, is_rerun=edited_index is not None)
            except Error as error:
                failure = error.with_traceback(None)
            finally:
                run = self.runs[cell_id] = CellRun(text, tuple(outputs), failure, is_partial)
                self.running_cell_id = None
            return run

    def wait_for_run(self, cell_id: str) -> CellRun:
        with self._lock:
            return self.runs.get(cell_id, CellRun(""))

    def find_state(self, preceding_ids: Sequence[str]) -> SessionState:
        runs = (self.runs.get(cell_id) for cell_id in reversed(preceding_ids))
        return next((copy(run.outputs[-1].state_after) for run in runs if run and run.outputs), SessionState())

    def has_current_input(self, run: CellRun, preceding_ids: Sequence[str]) -> bool:
        """Return False if `run` continues from a result of the cell above that has since been replaced."""
        last_mined = self.find_state(preceding_ids).last_mined
        for output in run.outputs:
            statement = output.statement
            is_dependent = isinstance(statement, nodes.Navigate) or (
                isinstance(statement, nodes.DrillThrough) and not statement.result
            )
            if is_dependent and output.state_before.last_mined is run.outputs[0].state_before.last_mined:
                return output.state_before.last_mined is last_mined
        return True

    def get_current_run(self, cell_id: str, text: str, index: int) -> CellRun:
        """Return the cell's last run, if that ran `text` at least to the statement at `index`."""
        run = self.runs.get(cell_id)
        if run is None or run.text != text or not 0 <= index < len(run.outputs):
            raise _make_stale_error()
        return run

    def get_output(self, output_id: int) -> StatementOutput:
        outputs = (output for run in list(self.runs.values()) for output in run.outputs)
        if (output := next((output for output in outputs if output.id == output_id), None)) is None:
            raise _make_stale_error()
        return output

    def run_statement(
        self, statement: str, state: SessionState, parameters: Mapping[str, object] | None = None
    ) -> ResultTable:
        """Run one statement that belongs to no cell, on a copy of `state`."""
        return next(self.session.run_script(Script(statement), parameters or self.parameters, state=copy(state)))

    def cancel_run(self) -> None:
        self._cancel_requested.set()
        self.session.cancel_statement()

    def retain_cells(self, cell_ids: Collection[str]) -> None:
        for cell_id in self.runs.keys() - set(cell_ids):
            self.runs.pop(cell_id, None)

    def _run_statements(
        self, script: Script, state: SessionState, outputs: list[StatementOutput], *, is_rerun: bool
    ) -> bool:
        """Append the results to `outputs`, and return whether every statement ran."""

        def record_delay(reason: str) -> None:
            self.delay_reason = reason

        tables = self.session.run_script(script, self.parameters, record_delay, state)
        for statement in parse_script(script):
            if is_rerun and not is_query(statement):
                return False
            if self._cancel_requested.is_set():
                raise Error("the statement was cancelled", statement.span)
            self.delay_reason, before, start_time = "", copy(state), perf_counter()
            table = next(tables)
            outputs.append(StatementOutput(statement, table, perf_counter() - start_time, before, copy(state)))
            if name := get_result_name(statement):
                self.saved_output_ids[name.key] = outputs[-1].id
        return True


def _change_chart_type(run: CellRun, text: str, index: int) -> CellRun | None:
    """Return `run` for `text` without executing anything, if only the `display as` at `index` differs."""
    if run.error or not 0 <= index < len(run.outputs):
        return None
    old, statements = run.outputs[index], []
    with suppress(Error):
        statements = list(islice(parse_script(Script(text)), len(run.outputs)))
    # A crosstab has totals, and a later OLAP operation inherits the clause.
    is_navigable = old.state_after.navigation_state not in (None, old.state_before.navigation_state)
    if is_navigable or "crosstab" in old.table.view_names or len(statements) != len(run.outputs):
        return None
    new, expected = statements[index], [output.statement for output in run.outputs]
    if not isinstance(new, QueryStatement) or not isinstance(old.statement, QueryStatement):
        return None
    expected[index] = replace(old.statement, display=new.display)
    if new.display is None or new.display == old.statement.display or statements != expected:
        return None
    table = build_presentation(old.table).apply_display(new.display)

    def update_output(output: StatementOutput, statement: nodes.Statement) -> StatementOutput:
        state = output.state_after
        state = replace(state, last_result=table) if state.last_result is old.table else state
        return replace(output, statement=statement, table=table if output is old else output.table, state_after=state)

    return replace(run, text=text, outputs=tuple(map(update_output, run.outputs, statements, strict=True)))


def _make_stale_error() -> Error:
    return Error("this result is out of date", hint="run the cell again")
