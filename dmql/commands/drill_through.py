"""Binds `drill through`: finds the row of the result, and the source that it came from."""

from dataclasses import replace
from functools import cache

import pyarrow as pa

from dmql.backend.timezones import StatementTimezones
from dmql.binder.options import parse_clause_value
from dmql.binder.tables import iter_file_references, read_into_temp_table
from dmql.catalog.results import SavedResult, get_saved_result
from dmql.catalog.row_sources import deserialize_row_source, serialize_row_source
from dmql.commands.session_state import BoundQuery, SessionState
from dmql.common.result_table import ResultTable
from dmql.common.row_source import ConditionSelector, PatternSelector, RowSource, iter_instances
from dmql.common.sql import Expression, quote_identifier, sql, to_sql, to_table_ref
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error, Span
from dmql.logical.options import make_integer_parser
from dmql.logical.relations import Scan
from dmql.mining.drill_through.operators import SelectSourceRows, plan_drill_through
from dmql.mining.registry import build_presentation
from dmql.parser import nodes
from dmql.rendering.arrow_to_python import to_display_values

_KINDS_HINT = (
    "it takes a rule, itemset, sequence, leaf, subgroup, cluster, outlier, change, finding, period, group or cell, "
    "from a source that is not random"
)
_MAX_DESCRIPTION_LENGTH = 200


def bind_drill_through(statement: nodes.DrillThrough, context: Context, session: SessionState) -> BoundQuery:
    number = parse_clause_value(make_integer_parser(1), "row", statement.row, context)
    if statement.result:
        saved = get_saved_result(context.catalog, "result", statement.result.text, statement.result.span)
        if statement.name and statement.name.key == saved.name.lower():
            raise Error(
                f"`as {saved.name}` would replace the result itself", statement.name.span, "choose another name"
            )
        source, rows, members = _read_saved_result(saved, statement.result.span, context)
    else:
        source, rows, members = _read_last_result(session, context)
    (row_count,) = context.fetch_row(sql("select count(*) from $rows", rows=rows))
    if number > row_count:
        raise Error(f"the result has {format_count(row_count, 'row')}, so it has no row {number}", statement.row.span)
    row = context.fetch_table(sql("select * from $rows limit 1 offset $offset", rows=rows, offset=number - 1))
    _apply_timezone(source.timezone, context)
    label = f"row {number:,}" + (f" of {quote_identifier(statement.result.text)}" if statement.result else "")
    label += _describe_row(source, row)
    member_rows = _scan_query(sql("select * from $members", members=members), context) if members else None
    node = SelectSourceRows(_bind_source_rows(source, context), label, source, row, member_rows)

    def finish_result(table: ResultTable) -> ResultTable:
        return build_presentation(table).apply_display(statement.display)

    return BoundQuery("drill through", node, plan_drill_through, context, finish_result)


def _read_saved_result(
    saved: SavedResult, span: Span, context: Context
) -> tuple[RowSource, Expression, Expression | None]:
    """Return the source of the result, its table and its member table."""
    if saved.row_source is None:
        hint = f"{_KINDS_HINT}; mine a result of an earlier release again"
        raise Error(f"the rows of `{saved.name}` do not record their source rows", span, hint)
    source, database = deserialize_row_source(saved.row_source), context.database.name
    members = to_table_ref(database, saved.name, source.member_table) if source.member_table else None
    return source, to_table_ref(database, "main", saved.name), members


def _read_last_result(session: SessionState, context: Context) -> tuple[RowSource, Expression, Expression | None]:
    if session.last_mined is None:
        hint = "run a mining statement or `compute cube` first, or write `drill through NAME row N`"
        raise Error("there is no result to drill through", hint=hint)
    (table, parameters), database = session.last_mined, context.database
    if table.row_source is None:
        raise Error(f"the rows of the last result ({table.kind}) do not record their source rows", hint=_KINDS_HINT)
    source = deserialize_row_source(serialize_row_source(table.row_source, database, parameters))
    members = database.register_temp_view(table.side_tables[source.member_table].data) if source.member_table else None
    return source, database.register_temp_view(table.data), members


def _apply_timezone(timezone: str | None, context: Context) -> None:
    """Use the timezone of the result's statement, unless the user has set one."""
    registry = context.database.timezones
    registry.on_declaration = None
    if not registry.is_explicit:
        registry.current = StatementTimezones(timezone)
        context.database.set_timezone(timezone)


def _bind_source_rows(source: RowSource, context: Context) -> Scan:
    """Read the files of `source` again, and point its SQL at their scratch tables."""
    read_file = cache(lambda path: read_into_temp_table(path, replace(context, notes=[])).this)
    try:
        for expression in iter_instances(source, Expression):
            for reference in list(iter_file_references(expression)):
                reference.set("this", read_file(reference.name).copy())
        return _scan_query(source.rows, context)
    except Error as error:
        context.database.check_interrupt()
        hint = "restore, `load` or `connect` it under the same name"
        raise Error(f"the source of the result cannot be read: {error.message}", hint=hint) from None


def _scan_query(query: Expression, context: Context) -> Scan:
    return Scan(to_sql(query), query, context.describe_query(query), {})


def _describe_row(source: RowSource, row: pa.Table) -> str:
    """Return the cells of `row` that select its source rows. Raise if SQL has dropped or renamed one."""
    parts = []
    for selector in source.selectors:
        for name in selector.columns if isinstance(selector, PatternSelector) else [selector.column]:
            if name not in row.column_names:
                raise Error(f"the result no longer has the column `{name}`", hint="mine it again")
            (cell,) = to_display_values(row[name])
            value = "NULL" if cell is None else str(cell)
            parts.append(value if isinstance(selector, ConditionSelector) else f"{name} {value}")
    text = ", ".join(parts)
    if not text or source.is_single_row:
        return ""
    return f": {text[:_MAX_DESCRIPTION_LENGTH]}{'…' * (len(text) > _MAX_DESCRIPTION_LENGTH)}"
