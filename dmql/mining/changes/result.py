"""Builds the result of `mine changes` and its notes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import floor, log10

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Floats
from dmql.common.arrays import to_arrow, to_string_array
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.context import Context
from dmql.mining.changes import effects
from dmql.mining.changes.cuboids import BinnedAttribute
from dmql.mining.changes.measures import ROWS, MeasureForm, SplitMeasure
from dmql.mining.changes.search import round_significant
from dmql.mining.changes.sides import AFTER, BEFORE, Sides
from dmql.mining.drill_through.sources import describe_change_rows
from dmql.mining.subgroups.conditions import MAX_UNBINNED_VALUES
from dmql.mining.value_text import format_rounded

_MAX_LISTED_CONTRIBUTIONS = 3


@dataclass(frozen=True)
class Segments:
    descriptions: list[str]
    moments: Floats
    """Has shape (moments, sides, segments)."""
    values: Floats
    """The measure, with shape (sides, segments) and NaN for NULL."""


def build_result(measure: SplitMeasure, sides: Sides, segments: Segments, total: Segments) -> ResultTable:
    """Return `segments` by descending size of their unexpected difference. `total` is the segment of all rows."""
    differences, is_sum = effects.compute_differences(segments.values), measure.form is MeasureForm.SUM
    total_difference = float(effects.compute_differences(total.values)[0])
    parts, ratio_columns = differences if measure.has_contributions else differences * np.nan, {}
    if measure.proxy:
        # Unless the measure adds up, each complement would take a query of its own, so all rows replace it.
        others = total.values - segments.values if measure.has_contributions else total.values
        unexpected = effects.subtract_growth(segments.values, others) if is_sum else differences - total_difference
    else:
        unexpected = effects.compute_unexpected_differences(segments.moments, total.moments)
        if not is_sum:
            mix_effects, rate_effects = effects.compute_mix_and_rate_effects(segments.moments, total.moments)
            parts, ratio_columns = mix_effects + rate_effects, {"mix_effect": mix_effects, "rate_effect": rate_effects}
    columns = {
        "before": segments.values[BEFORE],
        "after": segments.values[AFTER],
        "difference": differences,
        "contribution": parts / (total_difference or np.nan),
        "unexpected_difference": unexpected,
        **ratio_columns,
    }
    order = np.argsort(-round_significant(abs(unexpected)), kind="stable")
    descriptions = to_string_array([segments.descriptions[index] for index in order])
    rows = pa.table(
        {"description": descriptions, **{name: _to_column(values[order]) for name, values in columns.items()}}
    )
    totals = {
        "side": to_string_array(sides.names),
        "value": _to_column(total.values[:, 0]),
        "count": to_arrow(total.moments[ROWS, :, 0].astype(np.int64)),
    }
    total_formats = _choose_formats({"value": total.values}, np.array([total_difference]))
    return ResultTable(
        rows,
        side_tables={"totals": ResultTable(pa.table(totals), formats=total_formats | {"count": ","})},
        formats=_choose_formats(columns, differences) | {"contribution": PERCENT_FORMAT},
        subject=measure.attribute.name,
        row_source=describe_change_rows(sides.rows, measure.attribute.sql),
    )


def _choose_formats(columns: Mapping[str, Floats], differences: Floats) -> dict[str, str]:
    """Show three significant digits of the largest of `differences`, as the note does, and integers as such."""
    magnitude = np.abs(differences[np.isfinite(differences)]).max(initial=0)
    if not 1e-6 < magnitude < 1e15:
        return {}
    decimals = max(0, 2 - floor(log10(magnitude)))
    return {name: f",.{decimals if (values > np.floor(values)).any() else 0}f" for name, values in columns.items()}


def _to_column(values: Floats) -> pa.Array:
    return to_arrow(values + 0.0, ~np.isnan(values))


def report_change(measure: SplitMeasure, sides: Sides, total: Segments, context: Context) -> None:
    # The last digits depend on the order in which rows were summed, and could round either way.
    before, after = (float(f"{value:.12g}") for value in total.values[:, 0])
    difference = after - before
    texts = ["NULL" if np.isnan(value) else format_rounded(value, abs(difference)) for value in (before, after)]
    start, end = (f"{text} ({name})" for text, name in zip(texts, sides.names, strict=True))
    note = f"{measure.attribute.name} went from {start} to {end}"
    if not np.isnan(difference):
        note += f": {_format_difference(difference)}" + (
            f", or {difference / before:+.1%}" if before > 0 <= after else ""
        )
    context.add_note(note)
    if not measure.has_contributions:
        context.add_note(f"{measure.attribute.name} does not add up over rows, so it has no contributions")
    elif measure.proxy:
        context.add_note("a row that joins to several segments counts in each, so contributions may not add up")


def report_no_cause(
    measure: SplitMeasure, sides: Sides, totals: Floats, attributes: Sequence[BinnedAttribute], context: Context
) -> None:
    if not totals[ROWS].all():
        context.add_note(f"nothing stands out: {sides.names[int(totals[ROWS].argmin())]} has no rows")
    elif not attributes:
        context.add_note("nothing stands out: no attribute varies within the two sides")
    else:
        context.add_note("nothing stands out: no segment changed differently from the other rows by more than noise")
        best = _select_listed_attribute(attributes, totals)
        if not measure.proxy and (contributions := _format_largest_contributions(best, totals)):
            context.add_note(f"the largest contributions, all within noise: {contributions}")
        context.add_note(
            f"name one attribute, as in `in relevance to {best.operand}`, to list the change of each value"
        )


def _select_listed_attribute(attributes: Sequence[BinnedAttribute], totals: Floats) -> BinnedAttribute:
    """Return the attribute whose values grew most unevenly, preferably a nominal one with few values."""

    def compute_rank(entry: BinnedAttribute) -> tuple[bool, int, float]:
        is_nominal = entry.descriptor.cuts is None and not entry.descriptor.has_bounds
        size = abs(effects.compute_unexpected_differences(entry.moments, totals)).sum(keepdims=True)
        return is_nominal, -max(entry.value_count, MAX_UNBINNED_VALUES), float(round_significant(size)[0])

    return max(attributes, key=compute_rank)


def _format_largest_contributions(attribute: BinnedAttribute, totals: Floats) -> str:
    """Return the values of `attribute` that moved the total most, each with its part of the total difference."""
    equalities = [condition for condition in attribute.conditions if not condition.end]
    moments = attribute.moments[..., [condition.low for condition in equalities]]
    if effects.is_ratio(totals):
        parts = np.add(*effects.compute_mix_and_rate_effects(moments, totals))
    else:
        parts = effects.compute_differences(effects.compute_values(moments))
    parts = np.nan_to_num(parts)
    order = np.argsort(-round_significant(abs(parts)), kind="stable")[:_MAX_LISTED_CONTRIBUTIONS]
    return ", ".join(
        f"{equalities[index].text} ({_format_difference(parts[index])})" for index in order if parts[index]
    )


def _format_difference(difference: float) -> str:
    return ("+" if difference >= 0 else "") + format_rounded(float(f"{difference:.10g}"))
