"""Bins attributes and generates the candidate conditions on them, for `mine subgroups` and `mine changes`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from math import isfinite
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Floats, Int64s
from dmql.common.arrays import encode_column, to_arrow, to_numpy
from dmql.common.sql import Expression, sql
from dmql.logical.relations import Attribute
from dmql.mining.scoring.query_builder import quote_label
from dmql.preprocessing.derived_features import DerivedAttribute
from dmql.preprocessing.discretization.bins import CutPoint, build_bin_case
from dmql.preprocessing.discretization.cut_points import find_date_cuts, find_percentile_cuts
from dmql.statistics.column_profiles import ColumnProfile

MAX_UNBINNED_VALUES = 20
MAX_VALUES = 250
"""The number of values of one attribute that have conditions."""

_DATE_UNITS = ((20 * 365, "year"), (2 * 365, "month"), (20, "day"), (1, "hour"), (0, "second"))
_MAX_EXACT_DECIMAL_LENGTH = 16


class BinCondition(NamedTuple):
    text: str
    attribute: int
    low: int
    high: int
    """The condition holds for the bins from `low` up to, but excluding, `high`."""
    end: int
    """The type of bound: -1 for a lower one, 1 for an upper one, and 0 for an equality."""


@dataclass(frozen=True)
class Descriptor:
    """An attribute that conditions can test."""

    attribute: Attribute
    key: Expression
    """The grouping key, which is the bin index if there are `cuts`, and otherwise the value."""
    cuts: list[CutPoint] | None = None
    is_concept: bool = False
    has_bounds: bool = False
    """Whether the values have conditions with `>=` and `<=`, besides `=`."""


def is_ordered(attribute: Attribute) -> bool:
    return attribute.type.is_number or attribute.type.is_date


def build_quantile_input(profile: ColumnProfile) -> Expression:
    """Return the value whose percentiles `build_descriptor` needs. A date is truncated, for round cut points."""
    attribute = profile.attribute
    if not attribute.type.is_date:
        return attribute.value
    days = (profile.maximum - profile.minimum).days
    unit = next(unit for min_days, unit in _DATE_UNITS if days >= min_days)
    return sql("date_trunc($unit, $date)", unit=unit, date=attribute.sql)


def build_descriptor(attribute: Attribute, percentiles: Sequence[str] | None = None) -> Descriptor:
    """Bin `attribute` by its 101 `percentiles`. Without them, each value is a bin."""
    if percentiles:
        is_date = attribute.type.is_date
        cuts = find_date_cuts(percentiles) if is_date else find_percentile_cuts([*map(Decimal, percentiles)])
        return Descriptor(attribute, build_bin_case(attribute, cuts), cuts)
    if is_ordered(attribute) or attribute.type.is_boolean:
        return Descriptor(attribute, attribute.value, has_bounds=is_ordered(attribute))
    return Descriptor(attribute, sql("cast($value as text)", value=attribute.value))


def build_concept_descriptor(attribute: Attribute, member: Expression) -> Descriptor:
    """Return the descriptor of the hierarchy level whose value for a row is `member`."""
    return Descriptor(attribute, sql("cast($member as text)", member=member), is_concept=True)


def assign_bins(descriptor: Descriptor, keys: pa.ChunkedArray) -> tuple[Int64s, pa.Array]:
    """Return the bin of each of `keys`, and the key of each bin in ascending order. The bin of NULL follows them."""
    if descriptor.cuts is not None:
        return to_numpy(keys, len(descriptor.cuts) + 1), to_arrow(np.arange(len(descriptor.cuts) + 1))
    codes, values = encode_column(keys)
    return np.where(codes < 0, len(values), codes).astype(np.int64), values


def limit_values(values: pa.Array, weights: Floats) -> tuple[Int64s, pa.Array]:
    """Return each bin's new index, and the `MAX_VALUES` of `values` that have the largest `weights`.

    Two more bins follow those of the retained values: one for NULL, then one for all other values.
    """
    retained = np.sort(np.argsort(-weights[: len(values)], kind="stable")[:MAX_VALUES])
    mapping = np.full(len(values) + 1, len(retained) + 1)
    mapping[retained], mapping[-1] = np.arange(len(retained)), len(retained)
    return mapping, values.take(to_arrow(retained))


def iter_conditions(descriptor: Descriptor, index: int, operand: str, values: pa.Array) -> Iterator[BinCondition]:
    """Yield the conditions on the descriptor at `index`, lower bounds first. `operand` is its SQL text."""
    count = len(values)
    if descriptor.cuts is not None:
        for low, cut in enumerate(descriptor.cuts, 1):
            yield BinCondition(f"{operand} {'>' if cut.is_after else '>='} {_format_cut(cut)}", index, low, count, -1)
        for high, cut in enumerate(descriptor.cuts, 1):
            yield BinCondition(f"{operand} {'<=' if cut.is_after else '<'} {_format_cut(cut)}", index, 0, high, 1)
    elif isinstance(descriptor.attribute, DerivedAttribute) and pa.types.is_boolean(values.type):
        texts = (operand if value else f"not {operand}" for value in values.to_pylist())
        yield from (BinCondition(text, index, i, i + 1, 0) for i, text in enumerate(texts))
    else:
        if values.type == pa.float32():
            # A direct cast to float64 would display 0.8 as 0.800000011920929.
            values = values.cast(pa.string()).cast(pa.float64())
        literals = list(map(_format_literal, values.to_pylist()))
        inner = range(1, count - 1) if descriptor.has_bounds else ()
        yield from (BinCondition(f"{operand} >= {literals[i]}", index, i, count, -1) for i in inner)
        yield from (BinCondition(f"{operand} <= {literals[i]}", index, 0, i + 1, 1) for i in inner)
        operator = "in" if descriptor.is_concept else "="
        yield from (BinCondition(f"{operand} {operator} {text}", index, i, i + 1, 0) for i, text in enumerate(literals))
    yield BinCondition(f"{operand} is null", index, count, count + 1, 0)


def _format_cut(cut: CutPoint) -> str:
    return quote_label(cut.literal.name) if cut.literal.is_string else cut.literal.name


def _format_literal(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) or hasattr(value, "year") or (isinstance(value, float) and not isfinite(value)):
        return quote_label(str(value))
    text = str(value).removesuffix(".0")
    # SQL reads a literal with no exponent as a DECIMAL, and a long one may convert to a neighbouring float.
    is_inexact = isinstance(value, float) and len(text) > _MAX_EXACT_DECIMAL_LENGTH and "e" not in text
    return f"{text}e0" if is_inexact else text
