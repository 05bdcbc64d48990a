"""Finds the minimal functional dependencies of dictionary-encoded columns, by ascending determinant length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Flags, Int32s, Int64s
from dmql.common.arrays import encode_column, to_arrow, to_numpy_view
from dmql.common.sql import Expression, with_alias
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.logical.relations import Attribute
from dmql.preprocessing.feature_matrix import map_columns
from dmql.statistics.column_profiles import to_native_value
lazy from dmql.kernels.partitions import StrippedPartition, count_violations, refine_partition

type _Prefix = tuple[int, ...]

_MIN_PARALLEL_CELLS = 200_000


@dataclass(frozen=True, eq=False)
class CodeMatrix:
    codes: Int32s
    """The shape is (columns, rows). A missing value has code 0."""
    cardinality: int
    """One more than the largest code."""


class Dependencies(NamedTuple):
    """Dependencies whose determinants have one length. Each array has one element per dependency."""

    determinants: Int64s
    """The ascending column indices of each determinant, with shape (dependencies, length)."""
    dependents: Int64s
    violations: Int64s
    """The number of rows to remove for the dependency to be exact."""
    repeats: Int64s
    """The number of rows minus the number of distinct values of the determinant."""


def build_code_columns(attributes: Sequence[Attribute]) -> list[Expression]:
    """Return the select list whose rows `encode_rows` takes."""
    return [with_alias(to_native_value(attribute), f"c{index}") for index, attribute in enumerate(attributes)]


def encode_rows(rows: pa.Table, context: Context) -> CodeMatrix:
    """Dictionary-encode each column of `rows`. NaN and the infinities are missing, and -0.0 equals 0.0."""
    codes = np.empty((rows.num_columns, rows.num_rows), np.int32)

    def encode_values(index: int) -> int:
        column = rows.column(index)
        if pa.types.is_floating(column.type):
            numbers = to_numpy_view(column, np.nan)
            column = pa.chunked_array([to_arrow(numbers + 0.0, np.isfinite(numbers))])
        encoded = encode_column(column, ordered=False)
        np.add(encoded.codes, 1, out=codes[index])
        return len(encoded.values) + 1

    return CodeMatrix(codes, max(map_columns(encode_values, range(rows.num_columns), rows.num_rows, context)))


def find_dependencies(matrix: CodeMatrix, max_length: int, max_violations: int, pool: ThreadPool) -> list[Dependencies]:
    """Return the minimal dependencies with at most `max_violations`, for each length from 0 to `max_length`."""
    column_count, row_count = matrix.codes.shape
    violations = np.array([row_count - np.bincount(column, minlength=1).max() for column in matrix.codes])
    constants = np.flatnonzero(violations <= max_violations)
    repeats = np.full(len(constants), row_count - 1)
    levels = [Dependencies(np.empty((len(constants), 0), np.int64), constants, violations[constants], repeats)]
    # `candidates[prefix][last, j]` is whether `prefix + (last,)` may be a minimal determinant of column j.
    candidates: dict[_Prefix, Flags] = {(): (violations > max_violations) & ~np.eye(column_count, dtype=np.bool_)}
    for length in range(1, max_length + 1):
        test_prefix = partial(_test_prefix, matrix, max_violations, pool)
        jobs = [job for prefix, mask in candidates.items() for job in _split_jobs(prefix, mask, pool.threads)]
        if not jobs:
            break
        is_parallel = matrix.codes.size >= _MIN_PARALLEL_CELLS
        results = pool.map(test_prefix, jobs) if is_parallel else list(map(test_prefix, jobs))
        levels.append(Dependencies(*map(np.concatenate, zip(*results, strict=True))))
        if length < max_length:
            candidates = dict(_extend_candidates(candidates, pool))
    return levels


def _split_jobs(prefix: _Prefix, mask: Flags, thread_count: int) -> list[tuple[_Prefix, Flags, Int64s]]:
    """Return one job for `prefix`, or several for the empty prefix, which is the only one of its length."""
    columns = np.flatnonzero(mask.any(axis=1))
    parts = [columns] if prefix else np.array_split(columns, 4 * thread_count)
    return [(prefix, mask, part) for part in parts if len(part)]


def _test_prefix(
    matrix: CodeMatrix, max_violations: int, pool: ThreadPool, job: tuple[_Prefix, Flags, Int64s]
) -> Dependencies:
    """Test the determinants of `job`, and clear the dependencies that hold from its mask of candidates."""
    pool.check_cancelled()
    (prefix, mask, columns), codes = job, matrix.codes
    partition = StrippedPartition.from_row_count(codes.shape[1])
    for column in prefix:
        partition = refine_partition(partition, codes[column], matrix.cardinality)
    arguments = partition, columns, mask[columns], max_violations, pool.stop_flag
    violations, repeats = count_violations(codes, matrix.cardinality, *arguments)
    indices, dependents = np.nonzero(violations >= 0)
    mask[columns[indices], dependents] = False
    determinants = np.empty((len(indices), len(prefix) + 1), np.int64)
    determinants[:, :-1], determinants[:, -1] = prefix, columns[indices]
    return Dependencies(determinants, dependents, violations[indices, dependents], repeats[indices])


def _extend_candidates(candidates: dict[_Prefix, Flags], pool: ThreadPool) -> Iterator[tuple[_Prefix, Flags]]:
    """Yield the masks for the next length: a candidate must have failed for each subset of its determinant."""
    for prefix, mask in candidates.items():
        for last in np.flatnonzero(mask.any(axis=1)).tolist():
            pool.check_cancelled()
            extended = (*prefix, last)
            subsets = [extended[:index] + extended[index + 1 :] for index in range(len(prefix))]
            if all(subset in candidates for subset in subsets):
                result = mask & mask[last]
                result[: last + 1] = False
                for subset in subsets:
                    result &= candidates[subset]
                if result.any():
                    yield extended, result
