"""Fits the parameters of preparation steps to rows."""

from collections.abc import Collection, Iterable
from itertools import pairwise
from math import isfinite
from typing import Any

import numpy as np
from msgspec.structs import astuple, replace
from numpy.typing import NDArray
from sqlglot import exp

from dmql.catalog.preparation import Bin, ColumnStep, Fill, Normalize, Smooth
from dmql.common.arrays import to_numpy_view
from dmql.common.memory_pool import allocate_array
from dmql.common.sql import sql
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Attribute, Relation
from dmql.preprocessing.discretization.cut_points import compute_equal_bins, count_below
from dmql.preprocessing.transform import cast_to_number, transform_column

_MIN_VALUES_PER_THREAD = 100_000
_BLOCK_ROWS = 262_144


def fit_steps(
    steps: Iterable[ColumnStep], rows: Relation, context: Context, frozen: Collection[str] = ()
) -> tuple[ColumnStep, ...]:
    """Fit `steps` on the raw `rows` only. Steps on the `frozen` columns keep their parameters."""
    frozen_keys = {name.lower() for name in frozen}
    fitted: list[ColumnStep] = []
    for step in steps:
        if step.column.lower() not in frozen_keys:
            step = fit_step(step, *transform_column(step.column, fitted, rows), context)
        fitted.append(step)
    return tuple(fitted)


def fit_step(step: ColumnStep, attribute: Attribute, rows: Relation, context: Context) -> ColumnStep:
    """Fit `step` to `attribute`, which is its column after the preceding steps."""
    with np.errstate(over="ignore", invalid="ignore"):
        step = _fit_parameters(step, attribute, rows, context)
    constants = [value for field in astuple(step) for value in (field if isinstance(field, tuple) else [field])]
    if not all(isfinite(value) for value in constants if isinstance(value, float)) or getattr(step, "unit", 1) == 0:
        message = f"{attribute.name} has values too large or too small for `{step.__struct_config__.tag}`"
        raise Error(message, hint="rescale them in the source, or exclude those rows")
    return step


def _fit_parameters(step: ColumnStep, attribute: Attribute, rows: Relation, context: Context) -> ColumnStep:
    if isinstance(step, Fill):
        if step.method == "value":
            return step
        return replace(step, value=_compute_fill_value(step.method, attribute, rows, context))
    if not attribute.type.is_number:
        step_name = step.__struct_config__.tag
        raise Error(f"`{step_name}` needs numbers, and {attribute.name} holds {_describe_type(attribute)}")
    if isinstance(step, Normalize):
        return _fit_scale(step, attribute, rows, context)
    return _fit_bins(step, _sort_parallel(_fetch_numbers(attribute, rows, context), context.thread_pool))


def _compute_fill_value(method: str, attribute: Attribute, rows: Relation, context: Context) -> Any:
    dtype = attribute.type
    if dtype.is_nested or (method != "mode" and not dtype.is_number and not dtype.is_date):
        hint = None if dtype.is_nested else "fill it with `mode`, or with a value in quotes"
        raise Error(f"{attribute.name} holds {_describe_type(attribute)}, and so has no {method}", hint=hint)
    if method == "mode":
        is_native = dtype.is_number or dtype.is_boolean
        output = attribute.value if is_native else sql("cast($value as text)", value=attribute.value)
        template = "select $output from $rows where $value is not null group by $value order by count(*) desc, $value"
        modes = context.fetch_rows(rows.build_query(f"{template} limit 1", output=output, value=attribute.value))
        if not modes:
            return None
        return float(modes[0][0]) if dtype.is_number and not dtype.is_integer else modes[0][0]
    if dtype.is_date:
        center = sql("avg($value)" if method == "mean" else "median($value)", value=attribute.value)
        template = "cast(cast($center as date) as text)" if dtype.name == "DATE" else "cast($center as text)"
        return context.fetch_row(rows.build_select(sql(template, center=center)))[0]
    if method == "mean":
        return context.fetch_row(rows.build_select(sql("avg($value)", value=cast_to_number(attribute))))[0]
    values = _fetch_numbers(attribute, rows, context)
    if not len(values):
        return None
    values.partition(len(values) // 2)
    lower, upper = values[: (len(values) + 1) // 2].max().item(), values[len(values) // 2].item()
    # An integer column keeps an integer median where that is exact.
    return (lower + upper) // 2 if dtype.is_integer and (lower + upper) % 2 == 0 else lower / 2 + upper / 2


def _fit_scale(step: Normalize, attribute: Attribute, rows: Relation, context: Context) -> Normalize:
    value = sql("cast($value as double)", value=attribute.value)
    templates = ["min($value)", "max($value)", *(["avg($value)", "stddev_pop($value)"] * (step.method == "zscore"))]
    low, high, *moments = context.fetch_row(rows.build_select(*(sql(template, value=value) for template in templates)))
    if low == high:
        return replace(step, origin=low or 0.0, unit=1.0)
    offset, scale = moments or (low, high - low)
    return replace(step, origin=offset, unit=scale)


def _sort_parallel(values: NDArray[Any], pool: ThreadPool) -> NDArray[Any]:
    """Sort `values` in place: partition them by rank, then sort each partition on its own thread."""
    chunk_size = max(-(-len(values) // pool.threads), _MIN_VALUES_PER_THREAD)
    if chunk_size < len(values):
        values.partition(range(chunk_size, len(values), chunk_size))
    pool.map_ranges(lambda start, end: values[start:end].sort(), len(values), chunk_size)
    return values


def _fit_bins(step: Bin | Smooth, values: NDArray[Any]) -> Bin | Smooth:
    if not len(values):
        return type(step)(step.column, step.count, step.method)
    bins = compute_equal_bins(values, step.count, step.method)
    edges = bins.edges
    cuts = tuple(int(edge) if edge == int(edge) and abs(edge) < 2**63 else float(edge) for edge in edges[1:-1])
    if isinstance(step, Bin):
        return replace(step, cut_points=cuts, labels=bins.labels)
    offsets = [0, *(count_below(values, edge) for edge in edges[1:-1]), len(values)]
    # An empty bin gets its midpoint, for rows that a model scores later.
    means = (
        float(values[start:end].mean() if start < end else (low + high) / 2)
        for (start, end), (low, high) in zip(pairwise(offsets), pairwise(edges), strict=True)
    )
    return replace(step, cut_points=cuts, means=tuple(means))


def _fetch_numbers(attribute: Attribute, rows: Relation, context: Context) -> NDArray[Any]:
    """Fetch the finite values for exact quantiles, for which DuckDB would also hold them all in memory."""
    dtype = attribute.type
    wide_type = "BIGINT" if dtype.is_integer and not dtype.name.endswith(("UBIGINT", "HUGEINT")) else "DOUBLE"
    query = rows.build_select(attribute.sql if dtype.name == wide_type else exp.cast(attribute.sql, wide_type))
    if (fetched := context.database.project_frame(query)) is None:
        fetched = context.fetch_table(query)

    def select_finite(start: int, end: int) -> NDArray[Any]:
        block = to_numpy_view(fetched.column(0)[start:end].drop_null())
        return block if (is_finite := np.isfinite(block)).all() else block[is_finite]

    blocks = context.thread_pool.map_ranges(select_finite, max(fetched.num_rows, 1), _BLOCK_ROWS)
    values = np.concatenate(blocks, out=allocate_array(sum(map(len, blocks)), blocks[0].dtype))
    # Adding 0 turns -0.0 into 0.0.
    values += 0
    return values


def _describe_type(attribute: Attribute) -> str:
    return "text" if attribute.type.is_text else f"values of type {attribute.type.name}"
