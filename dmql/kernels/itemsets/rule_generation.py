"""Generates strong association rules from the lattice (Agrawal and Srikant, 1994)."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Flags, Int32s, Int64s
from dmql.common.memory_pool import allocate_array
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets.item_lists import NODES_PER_JOB, compute_list_starts
from dmql.kernels.itemsets.lattice import Lattice, find_child
from dmql.kernels.itemsets.rule_measures import BOTH, LEFT, RIGHT
from dmql.kernels.itemsets.search_scheduler import PatternLimitError
from dmql.kernels.jit import Integer, atomic_add, atomic_load, kernel, prefetch, subroutine

_ITEMSETS_PER_JOB = 4_096
_INITIAL_CAPACITY = 1 << 18
_PREFETCH_DISTANCE = 32


class SubsetIndex(NamedTuple):
    """Node n without the k-th item on its path from the root is `nodes[starts[n] + k]`."""

    starts: Int64s
    nodes: Int32s


class RuleThresholds(NamedTuple):
    confidence: Fraction
    lift: Fraction
    max_consequent: int
    max_patterns: int
    may_be_left: Flags = np.empty(0, np.bool_)
    """Indexed by node. Empty if every node is allowed."""
    may_be_right: Flags = np.empty(0, np.bool_)


@dataclass(frozen=True)
class LatticeRules:
    nodes: Int32s
    """One row of lattice nodes per rule: its antecedent (LEFT), its consequent (RIGHT) and their union (BOTH)."""

    @classmethod
    def from_parts(cls, parts: Sequence[LatticeRules]) -> LatticeRules:
        nodes = allocate_array(3 * sum(map(len, parts)), np.int32).reshape(-1, 3)
        return cls(np.concatenate([nodes[:0], *(part.nodes for part in parts)], out=nodes))

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def sides(self) -> tuple[Int32s, Int32s]:
        return self.nodes[:, LEFT].copy(), self.nodes[:, RIGHT].copy()

    def take_rows(self, selection: Flags | Int32s | Int64s | slice) -> LatticeRules:
        if isinstance(selection, slice):
            return LatticeRules(self.nodes[selection])
        indices = (np.flatnonzero(selection) if selection.dtype == np.bool_ else selection).astype(np.int32, copy=False)
        result = np.empty((len(indices), 3), np.int32)
        _gather_rules(self.nodes.ravel(), indices, result.ravel())
        return LatticeRules(result)


def find_subsets(lattice: Lattice, pool: ThreadPool) -> SubsetIndex:
    starts = compute_list_starts(lattice)
    subsets = SubsetIndex(starts, allocate_array(starts[-1], np.int32))
    for length in range(1, lattice.max_length + 1):
        first, last = lattice.level_starts[length : length + 2]
        pool.map_ranges(partial(_fill_subsets, lattice, subsets), last, NODES_PER_JOB, first)
    return subsets


def find_rules(
    lattice: Lattice, subsets: SubsetIndex, itemsets: Int32s, thresholds: RuleThresholds, pool: ThreadPool
) -> LatticeRules:
    """Return the strong rules of `itemsets`, in their order, with more frequent consequents first."""
    ratios = np.array([*thresholds.confidence.as_integer_ratio(), *thresholds.lift.as_integer_ratio()], np.int64)
    limits = thresholds.max_consequent, thresholds.max_patterns, thresholds.may_be_left, thresholds.may_be_right
    total = np.zeros(1, np.int64)

    def write_rules(first: int, last: int, rules: Int32s, counter: Int64s) -> int:
        stack, batch = np.empty((lattice.max_length + 1, 4), np.int64), itemsets[first:last]
        return _generate_rules(lattice, subsets, batch, ratios, *limits, counter, pool.stop_flag, stack, rules)

    def generate_range(first: int, last: int) -> LatticeRules:
        rules = allocate_array(3 * _INITIAL_CAPACITY, np.int32).reshape(-1, 3)
        size = write_rules(first, last, rules, total)
        if total[0] > thresholds.max_patterns:
            raise PatternLimitError
        if size > _INITIAL_CAPACITY:
            rules = np.empty((size, 3), np.int32)
            write_rules(first, last, rules, np.zeros(1, np.int64))
        return LatticeRules(rules[:size].copy())

    return LatticeRules.from_parts(pool.map_ranges(generate_range, len(itemsets), _ITEMSETS_PER_JOB))


@kernel
def _gather_rules(nodes: Int32s, indices: Int32s, result: Int32s) -> None:
    for index in range(len(indices)):
        prefetch(nodes, 3 * np.int64(indices[min(index + _PREFETCH_DISTANCE, len(indices) - 1)]))
        for column in range(3):
            result[3 * index + column] = nodes[np.uint64(3 * np.int64(indices[index]) + column)]


@kernel
def _fill_subsets(lattice: Lattice, subsets: SubsetIndex, first: int, last: int) -> None:
    starts, nodes = subsets
    for node in range(first, last):
        parent, rank = lattice.parents[node], np.int64(lattice.ranks[node])
        for offset in range(starts[node + 1] - starts[node] - 1):
            subset = np.int64(nodes[starts[parent] + offset])
            nodes[starts[node] + offset] = find_child(lattice.ranks, lattice.first_children, subset, rank)
        nodes[starts[node + 1] - 1] = parent


@subroutine
def is_ratio_at_least(top: Integer, bottom: Integer, numerator: int, denominator: int) -> bool:
    """Return whether top / bottom ≥ numerator / denominator, exactly.

    Where the floats are too close to decide, the true difference is small, so integer overflow cancels out.
    """
    gap = float(top) * denominator - float(bottom) * numerator
    if abs(gap) > 2.0**61:
        return gap > 0
    return bool(top * denominator - bottom * numerator >= 0)


@kernel
def _generate_rules(
    lattice: Lattice,
    subsets: SubsetIndex,
    itemsets: Int32s,
    ratios: Int64s,
    max_consequent: int,
    max_patterns: int,
    may_be_left: Flags,
    may_be_right: Flags,
    counter: Int64s,
    stop_flag: Int64s,
    stack: Int64s,
    rules: Int32s,
) -> int:
    """Write as many rules as fit in `rules`, add their full count to `counter`, and return it.

    Items move from left to right, depth first. A rule below the minimum confidence ends its branch, since more moves
    only lower it; so does an antecedent too frequent for the lift. Row d of `stack` holds the two sides after d moves,
    the next index on the itemset's path to move, and the rank at index d.
    """
    counts, rule_count, remaining = lattice.counts, 0, max_patterns - atomic_load(counter)
    max_left_count = counts[0] * (1 + 1e-9) * ratios[3] / ratios[2] if ratios[2] else np.inf
    for position, itemset in enumerate(itemsets):
        prefetch(subsets.starts, itemsets[min(position + 8, len(itemsets) - 1)])
        prefetch(subsets.nodes, subsets.starts[itemsets[min(position + 4, len(itemsets) - 1)]])
        length = subsets.starts[itemset + 1] - subsets.starts[itemset]
        count, node = np.int64(counts[itemset]), itemset
        for index in range(length - 1, -1, -1):
            stack[index, 3], node = lattice.ranks[node], lattice.parents[node]
        stack[0, 0], stack[0, 1], stack[0, 2] = itemset, 0, length - 1
        moves = 0 if length > 1 else -1
        while moves >= 0:
            index = stack[moves, 2]
            # The last moved item is at one past the index that the previous stack row tries next.
            if index < (stack[moves - 1, 2] + 2 if moves else 0):
                moves -= 1
                continue
            stack[moves, 2] -= 1
            left = subsets.nodes[subsets.starts[stack[moves, 0]] + index - moves]
            left_count = np.int64(counts[left])
            if left_count > max_left_count or not is_ratio_at_least(count, left_count, ratios[0], ratios[1]):
                continue
            right = find_child(lattice.ranks, lattice.first_children, stack[moves, 1], stack[index, 3])
            is_allowed = (not len(may_be_left) or may_be_left[left]) and (not len(may_be_right) or may_be_right[right])
            if is_allowed and (
                ratios[2] == 0 or is_ratio_at_least(count * counts[0], left_count * counts[right], ratios[2], ratios[3])
            ):
                if rule_count < len(rules):
                    rules[rule_count, LEFT], rules[rule_count, RIGHT], rules[rule_count, BOTH] = left, right, itemset
                rule_count += 1
            if moves + 1 < min(max_consequent, length - 1):
                if rule_count > remaining or atomic_load(stop_flag):
                    atomic_add(counter, rule_count)
                    return rule_count
                moves += 1
                stack[moves, 0], stack[moves, 1], stack[moves, 2] = left, right, length - 1
    atomic_add(counter, rule_count)
    return rule_count
