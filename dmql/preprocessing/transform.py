"""Compiles fitted preparation steps to SQL."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import groupby

from sqlglot import exp

from dmql.backend.columns import Column, ColumnType
from dmql.catalog import preparation
from dmql.catalog.preparation import Bin, ColumnStep, Fill, Normalize, RowStep, Smooth
from dmql.common.sql import Expression, SqlValue, make_and, sql, to_column, to_literal, with_alias
from dmql.logical.relations import Attribute, Relation, Sample, Scan, Where, find_attribute
from dmql.preprocessing.discretization.bins import CutPoint, build_bin_case
from dmql.preprocessing.scaling import build_scaling_sql

RAW_PREFIX = "dmql_raw_"
"""The prefix of a passthrough column, which every step ignores."""

_TEXT, _DOUBLE, _BOOLEAN = ColumnType("VARCHAR"), ColumnType("DOUBLE"), ColumnType("BOOLEAN")
_POSITION, _HASH = "dmql_position", "dmql_hash"


def apply_steps(steps: Iterable[RowStep | ColumnStep], rows: Relation) -> Relation:
    """Return `rows` after `steps`, with the same column names. Skip a step whose column is missing."""
    for _, run in groupby(steps, lambda step: isinstance(step, RowStep)):
        batch = list(run)
        for layer in _group_steps_by_depth(select_column_steps(batch)):
            rows = project_attributes(rows, transform_attributes(layer, rows.attributes))
        for step in batch:
            if isinstance(step, RowStep):
                rows = _apply_row_step(step, rows)
    return rows


def transform_attributes(steps: Iterable[ColumnStep], attributes: Iterable[Attribute]) -> list[Attribute]:
    """Return each attribute after `steps`, as a portable SQL expression over the raw rows."""
    by_key = {attribute.key: attribute for attribute in attributes}
    for step in steps:
        if attribute := by_key.get(step.column.lower()):
            by_key[attribute.key] = _apply_column_step(step, attribute)
    return list(by_key.values())


def select_column_steps(steps: Iterable[RowStep | ColumnStep]) -> tuple[ColumnStep, ...]:
    return tuple(step for step in steps if isinstance(step, ColumnStep))


def project_attributes(rows: Relation, attributes: Sequence[Attribute]) -> Scan:
    """Return a relation whose columns are `attributes`."""
    selected = (col.sql if col.sql == to_column(col.name) else with_alias(col.sql, col.name) for col in attributes)
    return derive_scan(rows, rows.build_select(*selected), attributes)


def derive_scan(rows: Relation, query: Expression, attributes: Sequence[Attribute]) -> Scan:
    schema = tuple(Column(attribute.name, attribute.type) for attribute in attributes)
    return Scan(rows.scan.text, query, schema, rows.scan.qualified_names, rows.scan.tables)


def transform_column(name: str, steps: Iterable[ColumnStep], rows: Relation) -> tuple[Attribute, Relation]:
    """Return the column `name` after its steps, and a relation that contains it."""
    attribute = find_attribute(rows.attributes, name, None)
    if matching := [step for step in steps if step.column.lower() == attribute.key]:
        rows = apply_steps(matching, project_attributes(rows, [attribute]))
    return find_attribute(rows.attributes, name, None), rows


def _group_steps_by_depth(steps: Iterable[ColumnStep]) -> list[list[ColumnStep]]:
    """Group each column's nth step into layer n. A step repeats its input, so nesting grows exponentially."""
    layers: defaultdict[int, list[ColumnStep]] = defaultdict(list)
    depths: Counter[str] = Counter()
    for step in steps:
        layers[depths[step.column.lower()]].append(step)
        depths[step.column.lower()] += 1
    return list(layers.values())


def cast_to_number(attribute: Attribute) -> Expression:
    """Keep integers exact and cast other types to double, because an all-NULL column may have any type."""
    if attribute.type.is_integer or attribute.type == _DOUBLE:
        return attribute.value
    return sql("cast($value as double)", value=attribute.value)


def _apply_column_step(step: ColumnStep, attribute: Attribute) -> Attribute:
    match step:
        case Fill():
            return _apply_fill(attribute, step.value)
        case Bin() | Smooth():
            return _apply_bins(attribute, step)
        case Normalize():
            scaled = build_scaling_sql(cast_to_number(attribute), step.origin, step.unit)
            return Attribute(attribute.name, scaled, _DOUBLE)


def _apply_fill(attribute: Attribute, fill_value: str | int | float | bool | None) -> Attribute:
    dtype, template = attribute.type, "coalesce($value, $fill)"
    if fill_value is None:
        return attribute
    if isinstance(fill_value, bool):
        if not dtype.is_boolean:
            dtype, template = _BOOLEAN, "coalesce(cast($value as boolean), $fill)"
    elif not isinstance(fill_value, str):
        if not dtype.is_number or (isinstance(fill_value, float) and dtype != _DOUBLE):
            dtype, template = _DOUBLE, "coalesce(cast($value as double), $fill)"
        elif dtype == _DOUBLE:
            # One selection is twice as fast as `coalesce` over the selection in `attribute.value`.
            filled = sql("case when isfinite($x) then $x + 0 else $fill end", x=attribute.sql, fill=fill_value)
            return Attribute(attribute.name, filled, dtype)
    elif dtype != _TEXT and (dtype.is_text or dtype.is_number or dtype.is_boolean):
        dtype, template = _TEXT, "coalesce(cast($value as text), $fill)"
    # For dates and times, the database casts the text to the column's type.
    return Attribute(attribute.name, sql(template, value=attribute.value, fill=fill_value), dtype)


def _apply_bins(attribute: Attribute, step: Bin | Smooth) -> Attribute:
    outputs, dtype = (step.labels, _TEXT) if isinstance(step, Bin) else (step.means, _DOUBLE)
    if not outputs:
        return Attribute(attribute.name, exp.cast(exp.null(), dtype.name), dtype)
    return Attribute(attribute.name, build_bin_lookup(attribute, step, outputs), dtype)


def build_bin_lookup(attribute: Attribute, step: Bin | Smooth, outputs: Sequence[SqlValue]) -> Expression:
    """Return SQL for the element of `outputs` for each row's bin."""
    cuts = [CutPoint(to_literal(cut)) for cut in step.cut_points]
    is_exact = attribute.type.is_integer or attribute.type == _DOUBLE
    return build_bin_case(attribute, cuts, outputs, None if is_exact else sql("cast($x as double)", x=attribute.sql))


def _apply_row_step(step: RowStep, rows: Relation) -> Relation:
    """Apply `step` and preserve the order of the remaining rows."""
    visible = [attribute for attribute in rows.attributes if not attribute.name.startswith(RAW_PREFIX)]
    match step:
        case preparation.DiscardMissing():
            required = [find_attribute(visible, name, None) for name in step.columns] or visible
            return Where(rows, make_and(sql("$value is not null", value=attribute.value) for attribute in required))
        case preparation.Deduplicate():
            return _deduplicate_rows(rows, visible)
        case preparation.TakeSample():
            return _sample_rows(rows, visible, step)


def _deduplicate_rows(rows: Relation, visible: Sequence[Attribute]) -> Relation:
    def select_column(column: Attribute) -> Expression:
        first = sql(f"arg_min_null($value, {_POSITION})", value=column.sql)
        return column.sql if column in visible else with_alias(first, column.name)

    template = f"select $selected from $rows group by $keys order by min({_POSITION})"
    selected, keys = list(map(select_column, rows.attributes)), [key.sql for key in visible]
    query = _add_row_numbers(rows).build_query(template, selected=selected, keys=keys)
    return derive_scan(rows, query, rows.attributes)


def _sample_rows(rows: Relation, visible: Sequence[Attribute], step: preparation.TakeSample) -> Relation:
    """Hash each row's values and its rank among duplicates, so that row order does not affect the sample."""
    template = f"hash(hash($values), row_number() over (partition by hash($values) order by {_POSITION}))"
    row_hash = Attribute(_HASH, sql(template, values=[column.sql for column in visible]), ColumnType("UBIGINT"))
    hashed = _append_column(_add_row_numbers(rows), row_hash)
    sample = Sample(hashed, Fraction(step.fraction), step.seed, (to_column(_HASH),))
    selected = [column.sql for column in rows.attributes]
    query = sample.build_query(f"select $selected from $rows order by {_POSITION}", selected=selected)
    return derive_scan(rows, query, rows.attributes)


def _add_row_numbers(rows: Relation) -> Relation:
    return _append_column(rows, Attribute(_POSITION, sql("row_number() over ()"), ColumnType("BIGINT")))


def _append_column(rows: Relation, column: Attribute) -> Relation:
    return project_attributes(rows, [*rows.attributes, column])
