"""Binds `mine`, `predict` and `evaluate` statements and delegates their planning to the task."""

from dataclasses import replace

from dmql.backend.error_translation import SqlError
from dmql.binder.expressions import bind_condition
from dmql.binder.mining import apply_result_clauses, bind_mining_spec, bind_result_clauses, build_mining_plan
from dmql.binder.options import bind_constant, bind_options
from dmql.binder.predicate_diagnostics import diagnose_unmatched_values
from dmql.binder.source import bind_source
from dmql.catalog.results import SavedResult
from dmql.commands.session_state import BoundQuery, DescriptionView
from dmql.common.result_table import ResultTable
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.plan import Evaluate, Predict
from dmql.logical.relations import Relation, Where
from dmql.mining.registry import KINDS, build_presentation, find_task
from dmql.parser import nodes

_SCORE_COLUMNS = ("prediction", "probability", "reason", "cluster", "confidence")


def bind_mining(statement: nodes.Mine, context: Context) -> BoundQuery:
    task = find_task(statement.kind.text, statement.kind.span)
    spec = bind_mining_spec(statement, task, context)

    def finish_result(table: ResultTable) -> ResultTable:
        if spec.condition and not table.data.num_rows:
            diagnose_unmatched_values(spec.condition, spec.scan, context)
        for note in task.build_notes(table.data):
            context.add_note(note)
        return build_presentation(replace(table, kind=task.kind)).apply_display(spec.display)

    def build_state(table: ResultTable) -> DescriptionView | None:
        return None if table.levels is None else DescriptionView(statement, dict(context.parameters), table.levels)

    plan = build_mining_plan(spec, task, context)
    return BoundQuery(task.kind, plan, task.plan, context, finish_result, build_state)


def bind_scoring(statement: nodes.Score, context: Context) -> BoundQuery:
    result = context.catalog.get_definition(SavedResult, statement.model.text, statement.model.span)
    task = find_task(result.task) if result.task in KINDS else None
    if task is None or task.score is None:
        raise Error(f"`{result.name}` is not a model, so it cannot {statement.verb}", statement.model.span)
    if statement.name and statement.name.key == result.name.lower():
        raise Error(f"`as {result.name}` would replace the model itself", statement.name.span, "choose another name")
    rows = _bind_scoring_input(statement, context)
    for_class = bind_constant(statement.requested_class, context) if statement.requested_class else None
    spans = {**statement.clauses, "model": statement.model.span, "source": statement.source.span}
    node_type = Predict if statement.verb == "predict" else Evaluate
    clauses = bind_result_clauses(statement, task, context)
    # The model applies a bare `top N` itself, unless other clauses come first.
    is_per_basket = task.is_top_per_basket and not for_class
    is_model_top = not clauses.top_by and (is_per_basket or not (clauses.such_that or clauses.order_by))
    top, clauses = (clauses.top, replace(clauses, top=None)) if is_model_top else (None, clauses)
    is_ranked = bool(clauses.top and not (clauses.top_by or clauses.order_by))
    options = bind_options(statement.options, task.scoring_options, context)
    plan = apply_result_clauses(
        node_type(rows, result.name, result, for_class, top, spans, options, is_ranked), clauses
    )

    def finish_result(table: ResultTable) -> ResultTable:
        return build_presentation(replace(table, kind=statement.verb)).apply_display(statement.display)

    return BoundQuery(statement.verb, plan, task.score, context, finish_result)


def _bind_scoring_input(statement: nodes.Score, context: Context) -> Relation:
    try:
        rows = bind_source(statement.source, context)
        return Where(rows, bind_condition(statement.where, rows, context)) if statement.where else rows
    except SqlError as error:
        if error.object_type == "column" and str(error.name).lower() in _SCORE_COLUMNS:
            error.hint = "`where` selects the input rows; filter the scored rows with `such that`"
        raise
