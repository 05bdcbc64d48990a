"""Takes a mining, scoring or OLAP statement through the pipeline: bind, optimize, plan, then execute or explain."""

from dataclasses import replace

import pyarrow as pa
from msgspec import structs

from dmql.binder.options import bind_options
from dmql.catalog.results import SavedResult, check_result_name, save_result
from dmql.catalog.row_sources import is_repeatable, serialize_row_source
from dmql.commands.session_state import BoundQuery, CubeView, SessionState
from dmql.common.result_table import ResultTable
from dmql.common.tiered_execution import run_tiered
from dmql.context import Context, OperatorProfile
from dmql.errors import Error, attach_span
from dmql.logical.options import BoundOptions, Option, parse_flag, parse_text
from dmql.optimizer.optimizer import optimize_plan
from dmql.parser import nodes
from dmql.physical.explain import format_logical_plan, format_physical_plan, format_transfers
from dmql.physical.planner import build_physical_plan
lazy from dmql.commands.drill_through import bind_drill_through
lazy from dmql.commands.mining import bind_mining, bind_scoring
lazy from dmql.commands.navigation import bind_navigation

QueryStatement = nodes.Mine | nodes.Score | nodes.ComputeCube | nodes.Navigate | nodes.DrillThrough
OVERWRITE = Option("overwrite", parse_flag, False, "replace a result that has been modified")
TITLE = Option("title", parse_text, "", "the title of the chart")
_OUTPUT_OPTIONS = (OVERWRITE, TITLE)


def run_query(statement: QueryStatement, context: Context, session: SessionState) -> ResultTable:
    statement, options = _extract_output_options(statement, context)
    is_overwrite = options[OVERWRITE]
    if statement.name and not (is_overwrite and context.catalog.find_definition(SavedResult, statement.name.text)):
        with attach_span(statement.name.span):
            check_result_name(context.catalog, statement.name.text, statement.span.script, can_overwrite=True)
    query = _bind_query(statement, context, session)
    plan, _ = optimize_plan(query.plan)
    root, _ = build_physical_plan(plan, query.plan_source, query.context)
    output = run_tiered(lambda: root.run(query.context))
    table, state = replace(query.finish_result(output), title=options[TITLE]), query.build_state(output)
    table, parameters = _complete_row_source(table, context), dict(query.context.parameters)
    if statement.name:
        span, source = statement.span, table.row_source
        source_json = serialize_row_source(source, context.database, parameters) if source else None
        save_result(context.catalog, statement.name.text, query.kind, table, span.text, span.script, source_json)
        if isinstance(state, CubeView) and not state.can_depend_on(statement.name.key):
            state = replace(state, revision=context.database.revision)  # The cached cells are still valid.
    if not isinstance(statement, nodes.DrillThrough):
        session.navigation_state, session.last_mined = state, (table, parameters)
    return table


def _complete_row_source(table: ResultTable, context: Context) -> ResultTable:
    """Record the statement's timezone in the source of `table`, or drop a source that cannot be read again."""
    if (source := table.row_source) is None:
        return table
    timezone = context.database.timezones.current.session_timezone
    return replace(table, row_source=structs.replace(source, timezone=timezone) if is_repeatable(source) else None)


def run_explain(statement: nodes.Explain, context: Context, session: SessionState) -> ResultTable:
    """Return the plans. Even with `analyze`, `as NAME` is not saved and the navigation state is unchanged."""
    if not isinstance(statement.statement, QueryStatement):
        hint = "explain a mining statement or a query"
        raise Error("this statement has no plan to explain", statement.statement.span, hint)
    context = replace(context, is_plan_only=not statement.analyze)
    query = _bind_query(_extract_output_options(statement.statement, context)[0], context, session)
    plan, fired_rules = optimize_plan(query.plan)
    root, backend = build_physical_plan(plan, query.plan_source, query.context)
    profile = OperatorProfile(None)
    if statement.analyze:
        root.run(replace(query.context, profile=profile))
    lines = ["Logical plan", *format_logical_plan(query.plan), f"Optimizer rules: {', '.join(fired_rules) or 'none'}"]
    lines.append(f"Physical plan ({backend})")
    lines += format_physical_plan(root, next(iter(profile.children), None), query.context)
    return build_plan_table([*lines, *format_transfers(query.context)])


def build_plan_table(lines: list[str]) -> ResultTable:
    return ResultTable(pa.table({"plan": lines}), kind="plan", view_names=("text",), display="text")


def _extract_output_options(statement: QueryStatement, context: Context) -> tuple[QueryStatement, BoundOptions]:
    """Return `statement` without the options that every result takes, and the values of those options."""
    options, has_task = statement.options, isinstance(statement, nodes.Mine | nodes.Score)
    names = {option.name for option in _OUTPUT_OPTIONS}
    task_options = tuple(option for option in options if has_task and option.name.key not in names)
    bound = bind_options([option for option in options if option not in task_options], _OUTPUT_OPTIONS, context)
    if OVERWRITE in bound and not statement.name:
        raise Error("`overwrite` applies to a named result", bound.spans[OVERWRITE.name], "add `as NAME`")
    return replace(statement, options=task_options), bound


def _bind_query(statement: QueryStatement, context: Context, session: SessionState) -> BoundQuery:
    if isinstance(statement, nodes.Mine):
        return bind_mining(statement, context)
    if isinstance(statement, nodes.Score):
        return bind_scoring(statement, context)
    if isinstance(statement, nodes.DrillThrough):
        return bind_drill_through(statement, context, session)
    return bind_navigation(statement, context, session)
