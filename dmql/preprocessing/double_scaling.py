"""Detects rows that a model would normalize a second time, such as an exported prepared view."""

from collections import Counter
from collections.abc import Sequence
from itertools import batched
from math import hypot
from typing import NamedTuple

from sqlglot import exp

from dmql.catalog.preparation import ColumnStep, Normalize
from dmql.common.sql import sql
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Scan

_PREFIX_ROW_COUNT = 2048
_MIN_VALUE_COUNT = 20
"""Fewer raw values can lie in the normalized range by chance."""
_MIN_SCALE_RATIO = 3
_MAX_ZSCORE_RMS = 2
_TOLERANCE = 1e-6
_AGGREGATES = ("count($x)", "min($x)", "max($x)", "avg($x)", "avg($x * $x)", "max($x - floor($x))")


class _Summary(NamedTuple):
    value_count: int
    minimum: float
    maximum: float
    mean: float
    mean_square: float
    max_fraction: float


def reject_normalized_values(steps: Sequence[ColumnStep], scan: Scan, context: Context) -> None:
    """Raise if every column that `steps` normalize is in the normalized range, and one is implausible as raw.

    Filters are ignored, because raw rows can be filtered into any range.
    """
    scalings = [step for step in steps if isinstance(step, Normalize)]
    step_counts = Counter(step.column.lower() for step in scalings)
    values = {
        step: sql("cast($value as double)", value=attribute.value)
        for step in scalings
        if step_counts[step.column.lower()] == 1
        and (attribute := scan.get_attribute(step.column))
        and attribute.type.is_number
    }
    if not values or _is_declared_raw(scan):
        return
    # A prefix clears most raw input without a full scan.
    prefix = scan.build_query(f"select * from $rows limit {_PREFIX_ROW_COUNT}")
    for rows in (prefix, scan.to_query()):
        aggregates = [sql(template, x=value) for value in values.values() for template in _AGGREGATES]
        row = context.fetch_row(sql("select $all from $rows", all=aggregates, rows=exp.Subquery(this=rows)))
        groups = zip(values, batched(row, len(_AGGREGATES), strict=True), strict=True)
        summaries = {step: _Summary(*fields) for step, fields in groups if fields[0]}
        if not all(_is_in_normalized_range(step, summary) for step, summary in summaries.items()):
            return
    for step, summary in summaries.items():
        if _is_implausible_as_raw(step, summary):
            found = f"{step.column} is between {summary.minimum:.3g} and {summary.maximum:.3g}"
            hint = f"the model normalizes raw rows itself; if these rows are raw, write `(from {scan.text})`"
            raise Error(f"the values look prepared already: {found}, as after `normalize`", hint=hint)


def _is_declared_raw(scan: Scan) -> bool:
    """Return whether the source has the form `(from SOURCE)`, with no other clause."""
    source = scan.source.args["from_"].this if scan.source.args.get("from_") else None
    if not isinstance(source, exp.Subquery) or not scan.text.lower().lstrip("( ").startswith("from"):
        return False
    return {key for key, value in source.this.args.items() if value} <= {"expressions", "from_", "joins"}


def _is_in_normalized_range(step: Normalize, summary: _Summary) -> bool:
    if step.method == "zscore":
        return summary.mean_square <= _MAX_ZSCORE_RMS**2
    return summary.minimum >= -_TOLERANCE and summary.maximum <= 1 + _TOLERANCE


def _is_implausible_as_raw(step: Normalize, summary: _Summary) -> bool:
    """Compare the values with the training values, which `step.origin` and `step.unit` describe."""
    if step.method == "zscore":
        center, spread = step.origin, max(summary.mean_square - summary.mean**2, 0) ** 0.5
        is_disjoint = abs(center) > _MIN_SCALE_RATIO * hypot(step.unit, 1)
    else:
        center, spread = step.origin + step.unit / 2, summary.maximum - summary.minimum
        is_disjoint = step.origin >= 1 or step.origin + step.unit <= 0
    if is_disjoint:
        return summary.minimum < summary.maximum
    fills_range = summary.value_count >= _MIN_VALUE_COUNT and spread >= 0.5 and summary.max_fraction > 0
    is_other_scale = step.unit >= _MIN_SCALE_RATIO or abs(summary.mean - center) >= _MIN_SCALE_RATIO * step.unit
    return fills_range and (is_other_scale or (step.method == "zscore" and spread >= _MIN_SCALE_RATIO * step.unit))
