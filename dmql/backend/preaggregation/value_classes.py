"""Encodes a column's values so that values that are equivalent for a query share a code.

DuckDB determines equivalence by evaluating the query's terms on a few probes. Each probe represents one string or
integer, one day, or the numbers up to the next probe.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import floor, isfinite
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sqlglot import exp

from dmql.backend.buckets import DROPPED_BITS, round_to_bucket
from dmql.backend.preaggregation import column_blocks
from dmql.backend.preaggregation.column_blocks import BlockedFrame, get_validity, is_float_type, to_numbers
from dmql.backend.preaggregation.query_matching import INDEX_COLUMN, NotPreaggregableError, is_finite_test
from dmql.common.arrays import encode_column, to_arrow
from dmql.common.sql import Expression, to_column
from dmql.kernels.group_aggregation import NumericArray, add_bin_offsets, add_code_offsets, add_rounded_bits

type Int64Array = NDArray[np.int64]
type _ValueAdder = Callable[[Int64Array, NumericArray], None]
type ProbeEvaluator = Callable[[list[Expression], pa.Table], pa.Table]
"""Evaluates the expressions on each row of a table, ordered by its `INDEX_COLUMN`."""

_MAX_PROBES = 65_536
_MAX_COMPARED_EDGES = 10
_COMPARISONS = (exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.Between, exp.In)
_TICKS_PER_DAY = {"s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6}
"""Nanoseconds are excluded: DuckDB rounds them, so their days do not start exactly at midnight."""
_MAX_SAFE_INTEGER = 2**53


@dataclass(frozen=True, eq=False)
class EquivalenceEncoding(ABC):
    name: str

    @property
    @abstractmethod
    def code_count(self) -> int: ...

    @property
    def is_exact(self) -> bool:
        """Whether each code represents a single value."""
        return False

    @abstractmethod
    def get_examples(self, codes: Int64Array) -> pa.Array:
        """Return one representative value for each of `codes`."""

    @abstractmethod
    def build_adder(self, blocks: BlockedFrame, stride: int) -> Callable[[Int64Array, int], None]:
        """Return a function that adds each row's code times `stride` to the cell IDs of a block."""


@dataclass(frozen=True, eq=False)
class _ProbeEncoding(EquivalenceEncoding):
    examples: pa.Array
    codes: Int64Array
    """The code of NULL, followed by the code of each probe."""

    @property
    def code_count(self) -> int:
        return len(self.examples)

    def get_examples(self, codes: Int64Array) -> pa.Array:
        return self.examples.take(to_arrow(codes))


@dataclass(frozen=True, eq=False)
class _BucketEncoding(EquivalenceEncoding):
    """A float's code is the leading bits of `round_to_bucket`. The last code, a NaN pattern, means NULL."""

    @property
    def code_count(self) -> int:
        return 1 << 64 - DROPPED_BITS

    def get_examples(self, codes: Int64Array) -> pa.Array:
        return to_arrow((codes << DROPPED_BITS).view(np.float64), codes < self.code_count - 1)

    def build_adder(self, blocks: BlockedFrame, stride: int) -> Callable[[Int64Array, int], None]:
        def add_non_null(cells: Int64Array, values: NumericArray) -> None:
            if not add_rounded_bits(cells, values, DROPPED_BITS, stride):
                raise NotPreaggregableError

        return _build_nullable_adder(blocks, self.name, add_non_null, 0.0, (self.code_count - 1) * stride)


@dataclass(frozen=True, eq=False)
class _StringEncoding(_ProbeEncoding):
    def build_adder(self, blocks: BlockedFrame, stride: int) -> Callable[[Int64Array, int], None]:
        strings, offsets = blocks.get_strings(self.name), self.codes * stride
        return lambda cells, i: add_code_offsets(cells, strings.codes[i], 0, offsets[strings.code_maps[i]])


@dataclass(frozen=True, eq=False)
class _NumberEncoding(_ProbeEncoding):
    probes: NumericArray
    """The probes are ascending, and no value is below the first."""
    step: int | None
    """The distance between probes, if they are evenly spaced."""

    @property
    def is_exact(self) -> bool:
        return self.step == 1 and self.code_count == len(self.codes)

    def build_adder(self, blocks: BlockedFrame, stride: int) -> Callable[[Int64Array, int], None]:
        offsets = self.codes * stride
        deltas = np.diff(offsets[1:], prepend=0)
        edges, deltas = self.probes[deltas != 0], deltas[deltas != 0]

        def add_non_null(cells: Int64Array, values: NumericArray) -> None:
            if self.step == 1:
                add_code_offsets(cells, values, int(self.probes[0]), offsets[1:])
            elif self.step is None or len(edges) <= _MAX_COMPARED_EDGES:
                add_bin_offsets(cells, values, edges, deltas)
            else:
                add_code_offsets(cells, (values - self.probes[0]) // self.step, 0, offsets[1:])

        return _build_nullable_adder(blocks, self.name, add_non_null, self.probes[0], offsets[0])


def _build_nullable_adder(
    blocks: BlockedFrame, name: str, add_non_null: _ValueAdder, fill_value: float, null_offset: int
) -> Callable[[Int64Array, int], None]:
    def add_block(cells: Int64Array, index: int) -> None:
        block = blocks.batches[index][name]
        if not block.null_count:
            add_non_null(cells, to_numbers(block))
            return
        non_null, added = get_validity(block), np.zeros_like(cells)
        values = np.where(non_null, to_numbers(block), fill_value)
        values.flags.writeable = False
        add_non_null(added, values)
        cells += np.where(non_null, added, null_offset)

    return add_block


def build_encoding(
    name: str, terms: list[Expression], blocks: BlockedFrame, evaluate: ProbeEvaluator
) -> EquivalenceEncoding:
    dtype = blocks.get_column_type(name)
    if column_blocks.is_string_type(dtype):
        return _StringEncoding(name, *_assign_codes(name, blocks.get_strings(name).values, terms, evaluate))
    bucket = round_to_bucket(to_column(name))
    if dtype == pa.float64() and bucket in terms:
        others = [node for term in terms if term != bucket for node in term.find_all(exp.Column)]
        if all(map(_is_validity_test, others)):
            return _BucketEncoding(name)
    probes, step = _generate_probes(name, [node for term in terms for node in term.find_all(exp.Column)], blocks)
    return _NumberEncoding(name, *_assign_codes(name, from_numbers(probes, dtype), terms, evaluate), probes, step)


def from_numbers(values: NumericArray, dtype: pa.DataType, non_null: NDArray[np.bool_] | None = None) -> pa.Array:
    """Invert `to_numbers`."""
    return to_arrow(values.astype(np.int32) if dtype == pa.date32() else values, non_null).cast(dtype, safe=False)


def _assign_codes(
    name: str, probes: pa.Array, terms: list[Expression], evaluate: ProbeEvaluator
) -> tuple[pa.Array, Int64Array]:
    values = pa.concat_arrays([pa.nulls(1, probes.type), probes])
    if any(isinstance(term, exp.Column) for term in terms):
        return values, np.arange(len(values))
    numbered = pa.table([values, to_arrow(np.arange(len(values)))], [name, INDEX_COLUMN])
    results = [encode_column(result, ordered=False).codes for result in evaluate(terms, numbered).columns]
    _, first_rows, codes = np.unique(np.column_stack(results), axis=0, return_index=True, return_inverse=True)
    return values.take(to_arrow(first_rows)), codes.ravel().astype(np.int64)


def _generate_probes(name: str, references: list[exp.Column], blocks: BlockedFrame) -> tuple[NumericArray, int | None]:
    dtype = blocks.get_column_type(name)
    if is_float_type(dtype):
        precision = np.float32 if dtype == pa.float32() else np.float64
        return _generate_float_probes(list(_iter_bounds(references)), precision), None
    if not column_blocks.is_integer_backed(dtype):
        raise NotPreaggregableError
    lowest, highest = blocks.get_bounds(name)
    step = _TICKS_PER_DAY.get(dtype.unit) if pa.types.is_timestamp(dtype) else 1
    if not step or (step > 1 and not all(map(_is_day_level_use, references))) or max(-lowest, highest) >= 2**62:
        raise NotPreaggregableError
    if (count := highest // step - lowest // step + 1) <= _MAX_PROBES:
        return (lowest // step + np.arange(count)) * step, step
    if not pa.types.is_integer(dtype) or max(-lowest, highest) >= _MAX_SAFE_INTEGER:
        raise NotPreaggregableError
    near = {floor(bound) + offset for bound in _iter_bounds(references) for offset in (-1, 0, 1, 2)}
    return np.array(sorted({lowest, *(value for value in near if lowest < value <= highest)})), None


def _generate_float_probes(bounds: list[float], precision: Any) -> NumericArray:
    """Probe the neighbors of each bound too, because DuckDB may round a constant differently from Python."""
    with np.errstate(over="ignore"):
        probes = np.array([-np.inf, *bounds, np.inf]).astype(precision)
        for _ in range(4):
            probes = np.concatenate([probes, *(np.nextafter(probes, precision(limit)) for limit in (-np.inf, np.inf))])
            probes = np.unique(probes)
    return probes.astype(np.float64)


def _iter_bounds(references: Sequence[Expression]) -> Iterator[float]:
    """Yield the constants that the column is compared with; reject other uses. NaN then acts as infinity."""
    for reference in references:
        test = reference.parent
        if isinstance(test, _COMPARISONS):
            operands: Iterator[Expression] = test.iter_expressions()
            yield from (_parse_constant(operand) for operand in operands if operand is not reference)
        elif not _is_validity_test(reference):
            raise NotPreaggregableError


def _parse_constant(node: Expression) -> float:
    if isinstance(node, exp.Neg | exp.Paren):
        return (-1 if isinstance(node, exp.Neg) else 1) * _parse_constant(node.this)
    is_plain = isinstance(node, exp.Literal) and node.is_number and node.name.replace(".", "").isdigit()
    if is_plain and isfinite(value := float(node.name)):
        return value
    raise NotPreaggregableError


def _is_validity_test(reference: Expression) -> bool:
    test = reference.parent
    return is_finite_test(test) or (isinstance(test, exp.Is) and isinstance(test.expression, exp.Null))


def _is_day_level_use(reference: Expression) -> bool:
    use = reference.parent
    is_date = isinstance(use, exp.Cast) and use.is_type("date")
    return is_date or isinstance(use, exp.Year | exp.Quarter | exp.Month | exp.Day) or _is_validity_test(reference)
