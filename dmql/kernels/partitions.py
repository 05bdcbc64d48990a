"""Tests functional dependencies on stripped partitions: groups of rows with equal codes, without the single rows."""

from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Flags, Int32s, Int64s
from dmql.kernels.jit import atomic_load, kernel, subroutine


class StrippedPartition(NamedTuple):
    """Group g is `rows[offsets[g] : offsets[g + 1]]`."""

    rows: Int32s
    offsets: Int32s

    @classmethod
    def from_row_count(cls, row_count: int) -> StrippedPartition:
        """Return the partition by no columns."""
        return cls(np.arange(row_count, dtype=np.int32), np.array([0, row_count], np.int32))

    def allocate_output(self) -> StrippedPartition:
        """Return buffers that can hold any refinement of this partition."""
        return StrippedPartition(np.empty_like(self.rows), np.zeros(len(self.rows) // 2 + 1, np.int32))


def refine_partition(partition: StrippedPartition, codes: Int32s, cardinality: int) -> StrippedPartition:
    """Split each group of `partition` by `codes`, which are in `range(cardinality)`."""
    output = partition.allocate_output()
    counts, cursors = np.zeros((2, cardinality), np.int32)
    group_count = _refine_groups(codes, *partition, counts, cursors, *output)
    return StrippedPartition(output.rows[: output.offsets[group_count]], output.offsets[: group_count + 1])


def count_violations(
    codes: Int32s,
    cardinality: int,
    partition: StrippedPartition,
    columns: Int64s,
    candidates: Flags,
    max_violations: int,
    stop_flag: Int64s,
) -> tuple[Int64s, Int64s]:
    """Test the determinants that add one of `columns` to those of `partition`. `codes` has shape (columns, rows).

    `candidates[i, j]` is whether to test column j as a dependent of determinant i. Return the number of rows to
    remove for each dependency to hold, or -1 if it is untested or exceeds `max_violations`; and, for each determinant
    with a dependent, the number of rows that repeat an earlier row's value.
    """
    violations, repeats = np.where(candidates, 0, -1), np.zeros(len(columns), np.int64)
    counts, cursors = np.zeros((2, cardinality), np.int32)
    output, active = partition.allocate_output(), np.empty(len(codes), np.int64)
    buffers = counts, cursors, output.rows, output.offsets, active
    _test_determinants(
        codes, partition.rows, partition.offsets, columns, max_violations, violations, repeats, *buffers, stop_flag
    )
    return violations, repeats


@subroutine
def _split_group(
    codes: Int32s, rows: Int32s, counts: Int32s, cursors: Int32s, output: Int32s, offsets: Int32s, group_count: int
) -> int:
    """Append the subgroups of `rows` by a counting sort, and return the new `group_count`. `counts` stays zero."""
    for row in rows:
        counts[np.uint32(codes[np.uint32(row)])] += 1
    for row in rows:
        code = np.uint32(codes[np.uint32(row)])
        size = counts[code]
        if size:
            counts[code] = 0
            if size == 1:
                continue
            cursors[code] = offsets[group_count]
            offsets[group_count + 1] = offsets[group_count] + size
            group_count += 1
        output[np.uint32(cursors[code])] = row
        cursors[code] += 1
    return group_count


@kernel
def _refine_groups(
    codes: Int32s, rows: Int32s, offsets: Int32s, counts: Int32s, cursors: Int32s, output: Int32s, bounds: Int32s
) -> int:
    group_count = 0
    for group in range(len(offsets) - 1):
        members = rows[offsets[group] : offsets[group + 1]]
        group_count = _split_group(codes, members, counts, cursors, output, bounds, group_count)
    return group_count


@subroutine
def _count_minority(codes: Int32s, rows: Int32s, counts: Int32s, limit: int) -> int:
    """Return the number of `rows` without their most frequent code, or any number over `limit` if it exceeds that."""
    seen = largest = 0
    while seen < len(rows) and seen - largest <= limit:
        code = np.uint32(codes[np.uint32(rows[seen])])
        counts[code] += 1
        largest = max(largest, int(counts[code]))
        seen += 1
    for row in rows[: 1 if seen == largest else seen]:
        counts[np.uint32(codes[np.uint32(row)])] = 0
    return seen - largest


@kernel
def _test_determinants(
    codes: Int32s,
    rows: Int32s,
    offsets: Int32s,
    columns: Int64s,
    max_violations: int,
    violations: Int64s,
    repeats: Int64s,
    counts: Int32s,
    cursors: Int32s,
    output: Int32s,
    bounds: Int32s,
    active: Int64s,
    stop_flag: Int64s,
) -> None:
    """Split one group at a time, since the first few groups refute most candidates."""
    for index in range(len(columns)):
        totals, active_count = violations[index], 0
        for dependent in range(len(totals)):
            active[active_count] = dependent
            active_count += totals[dependent] == 0
        for group in range(len(offsets) - 1):
            if not active_count or atomic_load(stop_flag):
                break
            members = rows[offsets[group] : offsets[group + 1]]
            subgroup_count = _split_group(codes[columns[index]], members, counts, cursors, output, bounds, 0)
            repeats[index] += bounds[subgroup_count] - subgroup_count
            for slot in range(active_count - 1, -1, -1):
                dependent = active[slot]
                for subgroup in range(subgroup_count):
                    members = output[bounds[subgroup] : bounds[subgroup + 1]]
                    limit = max_violations - totals[dependent]
                    totals[dependent] += _count_minority(codes[dependent], members, counts, limit)
                    if totals[dependent] > max_violations:
                        totals[dependent] = -1
                        active_count -= 1
                        active[slot] = active[active_count]
                        break
