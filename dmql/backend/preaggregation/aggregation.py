"""Merges the frame rows that are equivalent for a query into cells, and rewrites the query to read the cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
import pyarrow as pa
from sqlglot import exp

from dmql.backend.preaggregation import column_blocks, value_classes
from dmql.backend.preaggregation.column_blocks import BlockedFrame, get_validity, is_float_type, to_numbers
from dmql.backend.preaggregation.query_matching import FrameGrouping, NotPreaggregableError
from dmql.backend.preaggregation.value_classes import EquivalenceEncoding, Int64Array, ProbeEvaluator, from_numbers
from dmql.common.aggregates import merge_partial
from dmql.common.arrays import to_arrow
from dmql.common.sql import Expression, copy_tree, to_column
from dmql.kernels.group_aggregation import (
    MAX,
    MIN,
    SUM,
    NumericArray,
    aggregate_values,
    count_rows,
    encode_cells,
    sum_products,
)

type EncodingCache = dict[str, tuple[list[Expression], EquivalenceEncoding]]
"""The last terms and encoding of each column, since the queries of one statement repeat their conditions."""

MAX_CELLS = 131_072
"""The limit per thread. With more cells, DuckDB is as fast on the original rows."""

_COUNT_COLUMN = "dmql_cell_rows"
_ADDITIVE = (exp.Count, exp.Sum)
_REDUCTIONS: dict[type[Expression], int] = {exp.Sum: SUM, exp.Min: MIN, exp.Max: MAX}


@dataclass(frozen=True)
class _CellAggregate:
    """An aggregate of a column within each cell."""

    function: type[Expression]
    name: str
    factor: str | None = None
    """The column by which each value is multiplied, as a float."""


class _CellAccumulator:
    """Accumulates one thread's cells. Each array has an extra last slot for rows where its column is NULL."""

    def __init__(self, blocks: BlockedFrame, parts: Sequence[_CellAggregate], cell_count: int) -> None:
        self._blocks, length = blocks, min(cell_count, MAX_CELLS) + 1
        self._slots = np.full(4 * MAX_CELLS, -1, np.int32) if cell_count > MAX_CELLS else None
        self._cell_ids, self._used_count = np.arange(length - 1), 0
        self._row_counts = np.zeros(length, np.int64)
        self._counts = {part.name: np.zeros(length, np.int64) for part in parts if blocks.rows[part.name].null_count}
        self._parts = parts
        self.buffer = np.empty(max(batch.num_rows for batch in blocks.batches), np.int64)
        """The cell IDs of the current block; it is reused for every block."""
        reduced = (part for part in parts if part.function in _REDUCTIONS)
        self._totals = {part: _initialize_totals(part, blocks, length) for part in reduced}

    def add_block(self, cells: Int64Array, index: int) -> None:
        if self._slots is not None:
            with np.errstate(over="ignore"):
                self._used_count = encode_cells(cells, self._slots, self._cell_ids, self._used_count)
            if self._used_count < 0:
                raise NotPreaggregableError
        count_rows(cells, self._row_counts)
        batch, masked = self._blocks.batches[index], {}
        for name, counts in self._counts.items():
            block = batch[name]
            masked[name] = np.where(get_validity(block), cells, len(self._cell_ids)) if block.null_count else cells
            count_rows(masked[name], counts)
        for part, totals in self._totals.items():
            part_cells, values = masked.get(part.name, cells), to_numbers(batch[part.name])
            if part.factor:
                with np.errstate(all="ignore"):
                    sum_products(part_cells, values, to_numbers(batch[part.factor]), totals)
            else:
                aggregate_values(part_cells, values, totals, _REDUCTIONS[part.function])

    def to_table(self, encodings: Sequence[EquivalenceEncoding]) -> pa.Table:
        nonempty = np.flatnonzero(self._row_counts)
        cells, columns = self._cell_ids[nonempty], {_COUNT_COLUMN: to_arrow(self._row_counts[nonempty])}
        for encoding in encodings:
            cells, codes = np.divmod(cells, encoding.code_count)
            columns[encoding.name] = encoding.get_examples(codes)
        for index, part in enumerate(self._parts):
            counts = self._counts.get(part.name, self._row_counts)[nonempty]
            if part.function is exp.Count:
                values = to_arrow(counts)
            elif part.function is exp.Sum:
                values = to_arrow(self._totals[part][nonempty], counts > 0)
            else:
                values = from_numbers(self._totals[part][nonempty], self._blocks.get_column_type(part.name), counts > 0)
            columns[_format_part_name(index)] = values
        return pa.table(columns)


def preaggregate_query(
    grouping: FrameGrouping,
    blocks: BlockedFrame,
    cache: EncodingCache,
    evaluate: ProbeEvaluator,
    register: Callable[[pa.Table], Expression],
) -> None:
    """Rewrite the query of `grouping`, in place, into an equivalent query over cells."""

    def build_part(aggregate: Expression, name: str) -> _CellAggregate:
        return _CellAggregate(type(aggregate), name, grouping.factors.get(aggregate))

    def get_encoding(name: str) -> EquivalenceEncoding:
        terms = grouping.terms[name]
        if name not in cache or cache[name][0] != terms or any(term.find(exp.Placeholder) for term in terms):
            cache[name] = list(map(copy_tree, terms)), value_classes.build_encoding(name, terms, blocks, evaluate)
        return cache[name][1]

    for aggregate, name in grouping.aggregates:
        if name:
            _validate_aggregate(build_part(aggregate, name), blocks)
    # Numeric columns come first: the query alone can rule them out, before any string is read.
    names = sorted(grouping.terms, key=lambda name: not pa.types.is_primitive(blocks.get_column_type(name)))
    encodings = list(map(get_encoding, names))
    exact = {encoding.name for encoding in encodings if encoding.is_exact}
    # The minimum or maximum of an exact key can be read from the cells' keys.
    merged = [(node, name) for node, name in grouping.aggregates if name not in exact or type(node) in _ADDITIVE]
    parts = list(dict.fromkeys(build_part(node, name) for node, name in merged if name))
    cells = register(_compute_cells(encodings, parts, blocks))
    grouping.source.set("this", cells.this)
    for aggregate, name in merged:
        column = _format_part_name(parts.index(build_part(aggregate, name))) if name else _COUNT_COLUMN
        aggregate.replace(merge_partial(type(aggregate), to_column(column)))


def _compute_cells(
    encodings: Sequence[EquivalenceEncoding], parts: Sequence[_CellAggregate], blocks: BlockedFrame
) -> pa.Table:
    """Return the cells, each at most once per thread. A cell ID is a mixed-radix number of column codes."""
    radices = [encoding.code_count for encoding in encodings]
    if prod(radices) >= 2**62:
        raise NotPreaggregableError
    adders = [encoding.build_adder(blocks, prod(radices[:i])) for i, encoding in enumerate(encodings)]

    def add_block(accumulator: _CellAccumulator, index: int) -> None:
        cells = accumulator.buffer[: blocks.batches[index].num_rows]
        cells.fill(0)
        for adder in adders:
            adder(cells, index)
        accumulator.add_block(cells, index)

    accumulators = blocks.reduce_blocks(partial(_CellAccumulator, blocks, parts, prod(radices)), add_block)
    return pa.concat_tables(accumulator.to_table(encodings) for accumulator in accumulators)


def _validate_aggregate(part: _CellAggregate, blocks: BlockedFrame) -> None:
    if part.factor:
        _validate_aggregate(_CellAggregate(part.function, part.factor), blocks)
        # Only the NULLs of the first column are masked.
        if part.factor != part.name and blocks.rows[part.factor].null_count:
            raise NotPreaggregableError
    dtype = blocks.get_column_type(part.name)
    if part.function is exp.Sum and pa.types.is_integer(dtype) and column_blocks.is_integer_backed(dtype):
        if max(map(abs, blocks.get_bounds(part.name))) * blocks.rows.num_rows >= 2**63:
            raise NotPreaggregableError
    elif not is_float_type(dtype) and (part.function is exp.Sum or not column_blocks.is_integer_backed(dtype)):
        raise NotPreaggregableError


def _initialize_totals(part: _CellAggregate, blocks: BlockedFrame, length: int) -> NumericArray:
    reduction, limits = _REDUCTIONS[part.function], np.iinfo(np.int64)
    if part.factor or is_float_type(blocks.get_column_type(part.name)):
        return np.full(length, {SUM: 0.0, MIN: np.nan, MAX: -np.inf}[reduction])
    return np.full(length, {SUM: 0, MIN: limits.max, MAX: limits.min}[reduction], np.int64)


def _format_part_name(index: int) -> str:
    return f"dmql_cell_part_{index}"
