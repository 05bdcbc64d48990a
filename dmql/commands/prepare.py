"""Implements `prepare`, which validates the steps against the source and creates the view."""

from decimal import Decimal
from math import isfinite
from numbers import Integral, Real
from typing import Any

from sqlglot import exp

from dmql.backend.error_translation import locate_sql_errors
from dmql.binder.options import bind_constant, bind_options, parse_clause_value
from dmql.binder.source import bind_source
from dmql.binder.sql_parser import parse_with_prefix
from dmql.binder.tables import iter_file_references
from dmql.catalog import preparation
from dmql.catalog.tables import collect_dependencies
from dmql.commands.session_state import SessionState
from dmql.common.result_table import ResultTable
from dmql.common.sql import sql, to_literal, to_sql
from dmql.common.text import format_count, format_names, format_percentage
from dmql.context import Context
from dmql.errors import Error, attach_span, make_name_error
from dmql.logical.options import make_integer_parser, parse_proportion
from dmql.logical.relations import Attribute, Scan, find_attribute
from dmql.logical.spec import SEED
from dmql.parser import nodes
from dmql.preprocessing.prepared_views import PreparedViewBuilder, save_view

_MAX_BINS = 1000
_MAX_LISTED_BINS = 10
OPTIONS = (SEED,)
METHODS = {
    "fill": ("mean", "median", "mode"),
    "bin": ("width", "frequency"),
    "smooth": ("frequency", "width"),
    "normalize": ("minmax", "zscore"),
}


def run_prepare(statement: nodes.Prepare, context: Context, session: SessionState) -> ResultTable:
    seed = bind_options(statement.options, OPTIONS, context)[SEED]
    source = _bind_view_source(statement.source, context)
    with attach_span(statement.name.span):
        _check_view_name(statement.name, source, context)
    builder = PreparedViewBuilder(source, context)
    row_count = builder.count_rows()
    for node in statement.steps:
        with attach_span(node.span), locate_sql_errors(node.span):
            step = _bind_step(node, source, builder, seed, context)
            if isinstance(step, preparation.RowStep):
                builder.add_step(step)
                before, row_count = row_count, builder.count_rows()
                context.add_note(_format_row_note(step, before, row_count))
            else:
                null_count = row_count - builder.count_rows(step.column) if isinstance(step, preparation.Fill) else 0
                builder.add_step(step)
                context.add_note(_format_step_note(builder.steps[-1], null_count))
    view = preparation.PreparedView(statement.name.text, to_sql(source.to_query()), tuple(builder.steps))
    save_view(view, source, context, statement.span.text)
    return ResultTable(notes=(f"{view.name} is a view of {format_count(row_count, 'row')}",))


def _bind_view_source(fragment: nodes.Sql, context: Context) -> Scan:
    """Bind the source. A view outlives its statement, so files are rejected and parameters are inlined."""
    is_table_name = fragment.text.isidentifier()
    if not is_table_name and any(iter_file_references(parse_with_prefix("select * from ", fragment, context))):
        raise Error("a view cannot read a file", fragment.span, "`load` the file, and prepare that table")
    source = bind_source(fragment, context)
    for placeholder in list(source.source.find_all(exp.Placeholder)):
        value: Any = context.get_parameter(placeholder.name, fragment.span)
        try:
            placeholder.replace(to_literal(value))
        except ValueError:
            raise Error(f"a view cannot store the value of `:{placeholder.name}`", fragment.span) from None
    return source


def _check_view_name(name: nodes.Name, source: Scan, context: Context) -> None:
    is_view = bool(context.catalog.find_definition(preparation.PreparedView, name.text))
    databases = {context.database.name, "temp", context.catalog.current_database}
    exists = is_view or any(
        table.name.lower() == name.key and table.database in databases and table.schema == "main"
        for table in context.database.list_tables()
    )
    if name.key in (collect_dependencies(context.catalog, source.tables) if exists else source.tables):
        raise Error(f"the view `{name.text}` would read itself", hint="choose another name")
    if exists and not is_view:
        raise Error(f"`{name.text}` already exists, and is not a prepared view", hint="choose another name")


def _find_column(name: nodes.Name, source: Scan) -> Attribute:
    """Find a column by its own name, or else as `alias.name`."""
    alias, _, column = name.key.rpartition(".")
    resolved = source.qualified_names.get((alias, column), name.text)
    return source.get_attribute(name.text) or find_attribute(source.attributes, resolved, name.span)


def _bind_step(
    node: nodes.PreparationClause, source: Scan, builder: PreparedViewBuilder, seed: int, context: Context
) -> preparation.RowStep | preparation.ColumnStep:
    attributes = [_find_column(name, source) for name in node.columns]
    if node.verb == "deduplicate":
        return preparation.Deduplicate()
    if node.verb == "discard missing":
        return preparation.DiscardMissing(tuple(attribute.name for attribute in attributes))
    if node.verb == "normalize":
        return preparation.Normalize(attributes[0].name, _resolve_method(node))
    if node.value is None:
        return preparation.Fill(attributes[0].name, _resolve_method(node))
    if node.verb == "fill":
        current, value = builder.get_column(attributes[0].name)[0], bind_constant(node.value, context).value
        with attach_span(node.value.span):
            return preparation.Fill(current.name, "value", _coerce_fill_value(value, current, context))
    if node.verb == "sample":
        seed = parse_clause_value(SEED.parser, "seed", node.seed, context) if node.seed else seed
        return preparation.TakeSample(float(parse_clause_value(parse_proportion, "sample", node.value, context)), seed)
    count = parse_clause_value(make_integer_parser(2, _MAX_BINS), "into", node.value, context)
    step_type = preparation.Bin if node.verb == "bin" else preparation.Smooth
    return step_type(attributes[0].name, count, _resolve_method(node))


def _resolve_method(node: nodes.PreparationClause) -> Any:
    methods, name = METHODS[node.verb], node.method
    if name and name.key not in methods:
        error = make_name_error("method", name.text, methods, name.span)
        if node.verb == "fill":
            error.hint = f"{error.hint}; or write '{name.text}' for that text".replace("?;", "")
        raise error
    return name.key if name else methods[0]


def _coerce_fill_value(value: object, attribute: Attribute, context: Context) -> str | int | float | bool:
    """Convert `value` to the type of `attribute`. The column's type never changes to accommodate it."""
    dtype = attribute.type
    if isinstance(value, bool):
        if dtype.is_boolean:
            return value
    elif dtype.is_number:
        if isinstance(value, Real | Decimal) and isfinite(value):
            return int(value) if isinstance(value, Integral) else float(value)
    elif not (dtype.is_nested or dtype.is_boolean or isinstance(value, list | nodes.Percentage | None)):
        probe = sql("select try_cast($text as text) is not null", text=str(value))
        if not dtype.is_text:
            probe.expressions[0].find(exp.DataType).replace(exp.DataType.build(dtype.name, dialect="duckdb"))
        if context.fetch_row(probe)[0]:
            return str(value)
    raise Error(f"the fill value is not valid for {attribute.name}, whose type is {dtype.name}")


def _format_row_note(step: preparation.RowStep, before: int, after: int) -> str:
    match step:
        case preparation.Deduplicate():
            return f"removed {format_count(before - after, 'duplicate row')}"
        case preparation.DiscardMissing():
            return f"discarded {format_count(before - after, 'row')} missing {' or '.join(step.columns) or 'a value'}"
        case preparation.TakeSample():
            return f"sampled {after:,} of {format_count(before, 'row')}, for about {format_percentage(step.fraction)}"


def _format_step_note(step: preparation.RowStep | preparation.ColumnStep, null_count: int) -> str:
    match step:
        case preparation.Fill(value=None) | preparation.Bin(labels=()) | preparation.Smooth(means=()):
            return f"{step.column} has only missing values, which stay missing"
        case preparation.Fill():
            source = "" if step.method == "value" else f"its {step.method}, "
            value = f"{step.value:.10g}" if isinstance(step.value, float) else to_sql(to_literal(step.value))
            return f"filled {format_count(null_count, 'missing value')} of {step.column} with {source}{value}"
        case preparation.Bin():
            return f"binned {step.column} into {_format_bins(step)}: {format_names(step.labels, _MAX_LISTED_BINS)}"
        case preparation.Smooth():
            return f"smoothed {step.column} by the means of {_format_bins(step)}"
        case preparation.Normalize():
            shift = f"{'-' if step.origin >= 0 else '+'} {abs(step.origin):.6g}"
            return f"normalized {step.column} by {step.method}: ({step.column} {shift}) / {step.unit:.6g}"
    raise AssertionError(step)


def _format_bins(step: preparation.Bin | preparation.Smooth) -> str:
    bin_count = len(step.cut_points) + 1
    detail = f" (not {step.count}, since equal values share a bin)" if bin_count < step.count else ""
    return f"{format_count(bin_count, 'bin')} of equal {step.method}{detail}"
