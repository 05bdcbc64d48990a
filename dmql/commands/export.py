"""Implements `export`, which writes a table or the last result to a file."""

from dataclasses import replace

from dmql.backend.error_translation import locate_sql_errors
from dmql.binder.options import bind_options, parse_clause_value
from dmql.catalog.results import SavedResult, read_result
from dmql.commands.session_state import SessionState
from dmql.common.atomic_write import write_atomically
from dmql.common.result_table import ResultTable
from dmql.common.sql import sql, to_table_ref
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error, attach_span
from dmql.io.writers.registry import CHART_WRITERS, TABLE_WRITERS, write_image
from dmql.logical.options import Option, parse_flag, parse_path, parse_text
from dmql.mining.registry import KINDS, build_presentation, find_task
from dmql.parser import nodes
from dmql.rendering.presentation import Presentation

OVERWRITE = Option("overwrite", parse_flag, False, "overwrite an existing file")
CHART: Option[str | None] = Option("chart", parse_text, None, "the chart type, such as 'pie'")
OPTIONS = (OVERWRITE, CHART)


def run_export(statement: nodes.Export, context: Context, session: SessionState) -> ResultTable:
    options = bind_options(statement.options, OPTIONS, context)
    path = parse_clause_value(parse_path, "export to", statement.path, context)
    suffix, chart_span = path.suffix.lower(), options.spans.get(CHART.name)
    has_chart = suffix in CHART_WRITERS
    if not has_chart and suffix not in TABLE_WRITERS:
        hint = f"use one of {', '.join([*TABLE_WRITERS, *CHART_WRITERS])}"
        raise Error(f"`{path.name}` has an unsupported file extension", statement.path.span, hint)
    if chart_span and not has_chart:
        raise Error(f"a {path.suffix} file cannot contain a chart", chart_span, "use .png, .svg or .html")
    with attach_span(statement.path.span), write_atomically(path, overwrite=options[OVERWRITE]) as temp_path:
        with attach_span(statement.span):
            result = _read_table(statement.table, context, has_chart) if statement.table else _get_last_result(session)
        if has_chart:
            notes = CHART_WRITERS[suffix](result.select_chart(options[CHART], chart_span), temp_path)
        else:
            notes = TABLE_WRITERS[suffix](result.table, temp_path, context.thread_pool)
        context.thread_pool.check_cancelled()
    detail = ", as a chart" if CHART_WRITERS.get(suffix) is write_image else ""
    summary = f"wrote {format_count(result.table.data.num_rows, 'row')} to {path}{detail}"
    return ResultTable(notes=(summary, *(notes or ())))


def _read_table(name: nodes.TableName, context: Context, has_chart: bool) -> Presentation:
    saved, side = context.catalog.find_definition(SavedResult, name.path[0]), ".".join(name.path[1:]).lower()
    if saved and not side:
        return _read_with_charts(saved, context) if has_chart else Presentation(read_result(context.catalog, saved))
    if saved and has_chart and side in saved.side_tables:
        parent = _read_with_charts(saved, context)
        if side in parent.table.side_tables:
            return parent.get_side_table(side)
    with locate_sql_errors(name.span):
        data = context.fetch_table(sql("select * from $table", table=to_table_ref(*name.path[-3:])))
    return Presentation(ResultTable(data))


def _read_with_charts(saved: SavedResult, context: Context) -> Presentation:
    """Read `saved` with its charts: a tree comes from the model, the rest from the current tables."""
    table = replace(read_result(context.catalog, saved), kind=saved.task)
    if saved.model and saved.task in KINDS and (model_format := find_task(saved.task).model_format):
        restored = model_format.restore(saved.model, context)
        if "tree" in restored.view_names:
            table = replace(table, view_names=("tree",), metadata=restored.metadata, model=restored.model)
    is_chart = saved.display in build_presentation(table).charts.charts
    return build_presentation(replace(table, display=saved.display) if is_chart else table)


def _get_last_result(session: SessionState) -> Presentation:
    if session.last_result is None:
        raise Error("there is no result to export yet", hint="name a table: `export orders to 'orders.csv'`")
    return build_presentation(session.last_result)
