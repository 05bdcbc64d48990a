"""Fits prepared views step by step, stores them as SQL, and refits them when their rows change."""

import re
from itertools import filterfalse, takewhile
from math import isclose
from typing import Any

import pyarrow.compute as pc
from msgspec import to_builtins
from msgspec.structs import replace
from sqlglot import exp

from dmql.backend import plan_inspection
from dmql.backend.statement_analysis import extract_identifiers, extract_table_names
from dmql.catalog.preparation import Bin, ColumnStep, Deduplicate, DiscardMissing, Normalize, PreparedView, RowStep
from dmql.catalog.tables import collect_dependencies, fetch_view_definitions
from dmql.common.sql import Expression, sql, to_literal, to_sql, to_table_ref
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Attribute, Relation, Scan
from dmql.preprocessing import transform
from dmql.preprocessing.fit import fit_step
from dmql.preprocessing.lineage import build_subquery_scan, parse_view_source

# DuckDB's catalog omits these, or lists them as stable.
_STATEFUL_NAMES = frozenset(
    "current_date current_time current_timestamp localtime localtimestamp current_localtime current_localtimestamp "
    "ago age getvariable current_setting".split()
)
# A user's macro can read anything.
_VOLATILE_FUNCTIONS_QUERY = (
    "select distinct lower(function_name) from duckdb_functions() where stability <> 'CONSISTENT' or not internal"
)
_RANDOM_SQL = re.compile(r"\b(random\(|using sample\b|tablesample\b)", re.IGNORECASE)
_CALL = re.compile(r"""("(?:[^"]|"")+"|\w+)\(""")


class PreparedViewBuilder:
    """Fits each added step to the source as the earlier steps transform it."""

    def __init__(self, source: Scan, context: Context) -> None:
        self.steps: list[RowStep | ColumnStep] = []
        self._rows: Relation = source
        self._pending: list[ColumnStep] = []
        self._context = context

    def add_step(self, step: RowStep | ColumnStep) -> None:
        if isinstance(step, RowStep):
            database, source = self._context.database, transform.apply_steps(self._pending, self._rows)
            rows = transform.apply_steps([step], source)
            if not isinstance(step, DiscardMissing):
                query = rows.to_query()
                # No fit depends on row order, which doubles the cost. Under a collation, it selects the spelling.
                if isinstance(step, Deduplicate) and not database.can_use_collation(query):
                    query = source.build_query("select distinct * from $rows")
                # Materialize the rows, or each later step would recompute the selection.
                materialized = database.create_temp_table(query)
                rows = transform.derive_scan(rows, sql("select * from $table", table=materialized), rows.attributes)
            self._rows, self._pending = rows, []
        else:
            step = fit_step(step, *self.get_column(step.column), self._context)
            self._pending.append(step)
        self.steps.append(step)

    def get_column(self, name: str) -> tuple[Attribute, Relation]:
        return transform.transform_column(name, self._pending, self._rows)

    def count_rows(self, non_null_column: str | None = None) -> int:
        """Count all rows, or only those in which `non_null_column` is not missing."""
        attribute, rows = self.get_column(non_null_column) if non_null_column else (None, self._rows)
        if attribute and (frame := self._context.database.project_frame(rows.build_select(attribute.sql))):
            values = frame.column(0)
            if attribute.type.is_float:
                return int(pc.sum(pc.is_finite(values), min_count=0).as_py())
            return int(pc.count(values).as_py())
        value = attribute.value if attribute else exp.Star()
        return int(self._context.fetch_row(rows.build_select(sql("count($value)", value=value)))[0])


def save_view(view: PreparedView, source: Scan, context: Context, statement: str | None = None) -> None:
    """Create or replace `view`. If `statement` is None, keep its original statement."""
    database = context.database
    path = to_sql(to_table_ref(database.name, "main", view.name))
    view = replace(view, is_volatile=_is_volatile(view, source, context))
    query = _build_view_query(view, source, is_random=bool(_RANDOM_SQL.search(_collect_source_sql(view, context))))
    context.catalog.verified_views.add(view.name.lower())
    with database.begin_transaction():
        database.fetch_table(f"create or replace view {path} as {to_sql(query)}")
        if statement is None:
            context.catalog.update_definition(view)
        else:
            context.catalog.save_definition(view, statement)


def _collect_source_sql(view: PreparedView, context: Context) -> str:
    """Return the SQL of the source of `view` and of every view that it reads."""
    upstream = collect_dependencies(context.catalog, extract_table_names(view.source))
    # The view of a frame only calls its scan function.
    upstream = set(filterfalse(context.database.has_frame, upstream))
    texts = [text for name, text in fetch_view_definitions(context.catalog) if text and name in upstream]
    return "\n".join([view.source, *texts])


def _is_volatile(view: PreparedView, source: Scan, context: Context) -> bool:
    if all(isinstance(step, RowStep) or getattr(step, "method", None) == "value" for step in view.steps):
        return False
    text = _collect_source_sql(view, context)
    calls = {name.strip('"').lower() for name in _CALL.findall(text)}
    # `age` is also a common column name.
    if (calls | (extract_identifiers(text) - {"age"})) & _STATEFUL_NAMES:
        return True
    if calls and any(name in calls for (name,) in context.database.fetch_rows(_VOLATILE_FUNCTIONS_QUERY)):
        return True
    return plan_inspection.compute_fingerprint(context.database, source.to_query(), {}) is None


def _build_view_query(view: PreparedView, source: Scan, *, is_random: bool) -> Expression:
    """Cast bin labels to an ENUM, so that they sort numerically and not as text.

    If `is_random`, each read has other rows than the fit had, so min-max values are clipped to their range.
    """
    last_steps = {step.column.lower(): step for step in transform.select_column_steps(view.steps)}
    # If no later step reads a label, the bin's index selects it from the ENUM, which is faster than a cast of text.
    trailing = takewhile(lambda step: not isinstance(step, RowStep), reversed(view.steps))
    final_steps = {id(step) for step in last_steps.values() if isinstance(step, Bin) and step.labels}
    deferred = final_steps.intersection(map(id, trailing))
    rows = transform.apply_steps((step for step in view.steps if id(step) not in deferred), source)
    outputs = []
    for attribute in rows.attributes:
        step = last_steps.get(attribute.key)
        if isinstance(step, Bin) and step.labels:
            attribute = _build_enum_attribute(attribute, step, is_binned=id(step) not in deferred)
        elif is_random and isinstance(step, Normalize) and step.method == "minmax":
            clipped = sql("case when $value < 0 then 0 when $value > 1 then 1 else $value end", value=attribute.sql)
            attribute = Attribute(attribute.name, clipped, attribute.type)
        outputs.append(attribute)
    return (rows if outputs == list(rows.attributes) else transform.project_attributes(rows, outputs)).to_query()


def _build_enum_attribute(attribute: Attribute, step: Bin, *, is_binned: bool) -> Attribute:
    """Return the label of `step` as an ENUM. `attribute` holds the label's text if `is_binned`, else the number."""
    enum = exp.DataType(this=exp.DataType.Type.ENUM, expressions=list(map(to_literal, step.labels)))
    if is_binned:
        return Attribute(attribute.name, exp.Cast(this=attribute.sql.copy(), to=enum), attribute.type)
    index = transform.build_bin_lookup(attribute, step, range(1, len(step.labels) + 1))
    list_type = exp.DataType(this=exp.DataType.Type.ARRAY, expressions=[enum], nested=True)
    labels = exp.Cast(this=exp.Array(expressions=list(map(to_literal, step.labels))), to=list_type)
    return Attribute(attribute.name, exp.Anonymous(this="list_extract", expressions=[labels, index]), attribute.type)


def refit_view(view: PreparedView, context: Context) -> None:
    try:
        source = build_subquery_scan(parse_view_source(view), view.name, context)
        builder = PreparedViewBuilder(source, context)
        for step in view.steps:
            builder.add_step(step)
    except Error as error:
        message = f"the prepared view `{view.name}` no longer matches its source: {error.message}"
        raise Error(message, hint="restore the source, or `prepare` the view again") from None
    has_changed = not _is_close(to_builtins(builder.steps), to_builtins(list(view.steps)))
    is_verified = view.name.lower() in context.catalog.verified_views
    if has_changed or view.is_stale or (not is_verified and view.is_volatile != _is_volatile(view, source, context)):
        save_view(replace(view, steps=tuple(builder.steps), is_stale=False), source, context)
    context.catalog.verified_views.add(view.name.lower())
    if has_changed:
        context.add_note(f"refitted the steps of {view.name}, since its source has changed")


def _is_close(left: Any, right: Any) -> bool:
    """Compare with a tolerance, because the last bits of a mean depend on the summation order."""
    if isinstance(left, dict):
        return all(_is_close(left[key], right[key]) for key in left)
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(_is_close, left, right, strict=True))
    return isclose(left, right, rel_tol=1e-13) if type(left) is type(right) is float else bool(left == right)
