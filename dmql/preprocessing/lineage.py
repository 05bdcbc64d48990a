"""Traces a prepared view to its raw rows, so that a model can fit the steps and apply them only once."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import sqlglot
from sqlglot import exp

from dmql.backend.statement_analysis import extract_identifiers
from dmql.catalog.preparation import ColumnStep, PreparedView, RowStep
from dmql.catalog.results import SavedResult
from dmql.catalog.tables import SavedTable
from dmql.common.sql import Expression, sql, to_column, to_table_ref
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Attribute, Relation, Sample, Scan, Where
from dmql.logical.scan_builder import build_scan
from dmql.preprocessing.transform import RAW_PREFIX, apply_steps, project_attributes, select_column_steps


@dataclass(frozen=True)
class PreparationLineage:
    rows: Relation
    """The same rows and column names, with the values from before the steps."""
    steps: tuple[ColumnStep, ...]
    """The view's steps, fitted on all of its rows."""


def trace_lineage(rows: Relation, context: Context, columns: Collection[str] | None = None) -> PreparationLineage:
    """Undo the column steps of a prepared view, on `columns` or, if it is None, on every column.

    The view's row steps and any `where` over it still apply. Other sources are returned unchanged.
    """
    source, steps = _expand_prepared_views(rows.scan.source, context)
    requested = None if columns is None else {name.lower() for name in columns}
    undone = tuple(step for step in select_column_steps(steps) if requested is None or step.column.lower() in requested)
    if not steps and requested != set():
        _report_nested_views(rows.scan, context)
        _reject_materialized_copy(rows.scan, requested or set(), context)
    if not undone:
        return PreparationLineage(rows, ())
    raw = replace(build_subquery_scan(source, rows.scan.text, context), qualified_names=rows.scan.qualified_names)
    keys = {step.column.lower() for step in undone}
    copies = {col.key: replace(col, name=RAW_PREFIX + col.name) for col in raw.attributes if col.key in keys}
    selected = _replace_scan(rows, apply_steps(steps, project_attributes(raw, [*raw.attributes, *copies.values()])))
    restored = [
        Attribute(column.name, to_column(copy.name), copy.type) if (copy := copies.get(column.key)) else column
        for column in selected.attributes[: len(raw.attributes)]
    ]
    return PreparationLineage(project_attributes(selected, restored), undone)


def parse_view_source(view: PreparedView) -> Expression:
    return sqlglot.parse_one(view.source, read="duckdb")


def build_subquery_scan(source: Expression, text: str, context: Context) -> Scan:
    """Scan `source` as a subquery, because its join columns already have unique names."""
    return build_scan(sql("select * from $source", source=exp.Subquery(this=source)), text, context)


def _expand_prepared_views(query: Expression, context: Context) -> tuple[Expression, tuple[RowStep | ColumnStep, ...]]:
    """Return the query that underlies any prepared views, and their steps in order."""
    view = _match_prepared_view(query, context)
    if view is None:
        return query, ()
    source, inner_steps = _expand_prepared_views(parse_view_source(view), context)
    return source, (*inner_steps, *view.steps)


def _match_prepared_view(query: Expression, context: Context) -> PreparedView | None:
    """Return the prepared view if `query` is exactly `select * from` that view."""
    reference = query.args["from_"].this if query.args.get("from_") else None
    if not isinstance(reference, exp.Table) or reference.alias_column_names or not reference.name:
        return None
    if {part.name.lower() for part in reference.parts[:-1]} - {"main", context.database.name.lower()}:
        return None
    expected = exp.select("*").from_(to_table_ref(reference.name))
    normalized = query.copy()
    normalized.args["from_"].set("this", to_table_ref(reference.name))
    if normalized != expected or reference.args.get("sample") or reference.args.get("pivots"):
        return None
    return context.catalog.find_definition(PreparedView, reference.name)


def _replace_scan(rows: Relation, base: Relation) -> Relation:
    """Return the filters and samples of `rows` applied to `base`."""
    return replace(rows, input=_replace_scan(rows.input, base)) if isinstance(rows, Where | Sample) else base


def _reject_materialized_copy(scan: Scan, columns: set[str], context: Context) -> None:
    """Reject a table or result copied from a prepared view, because the steps would apply twice."""
    reference = scan.source.args["from_"].this if scan.source.args.get("from_") else None
    if not columns or not isinstance(reference, exp.Table):
        return
    provenance = context.catalog.read_provenance(SavedTable) | context.catalog.read_provenance(SavedResult)
    record = provenance.get(reference.db.lower()) or provenance.get(reference.name.lower())
    referenced = extract_identifiers(record.statement) if record else set()
    for view in context.catalog.list_definitions(PreparedView):
        prepared = {step.column.lower() for step in select_column_steps(view.steps)}
        if view.name.lower() in referenced and columns & prepared:
            hint = f"score `{view.name}` or its raw rows; if these rows are raw, write `(from {scan.text})`"
            raise Error(f"these rows derive from {view.name}, so the model would prepare them a second time", hint=hint)


def _report_nested_views(scan: Scan, context: Context) -> None:
    for view in context.catalog.list_definitions(PreparedView):
        if view.name.lower() in scan.tables and select_column_steps(view.steps):
            context.add_note(
                f"{view.name} is only part of the source, so its prepared values are treated as raw; "
                "for a model to keep the steps, join first and prepare last"
            )
