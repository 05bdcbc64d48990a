"""Finds the rules that a more general rule makes redundant."""

import numpy as np

from dmql.common.array_types import Flags, Int32s, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets.item_ranking import build_rank_map
from dmql.kernels.itemsets.lattice import Lattice, find_child
from dmql.kernels.itemsets.rule_generation import LatticeRules, SubsetIndex
from dmql.kernels.itemsets.rule_measures import BOTH, LEFT, RIGHT
from dmql.kernels.jit import Integer, kernel, subroutine

_RULES_PER_JOB = 4_096
# The stack columns: the antecedent and union nodes selected so far, and the number of choices tried.
_LEFT, _UNION, _TRIED = range(3)


def flag_nonredundant(
    lattice: Lattice, subsets: SubsetIndex, ancestors: Int32s, is_frequent: Flags, pool: ThreadPool, rules: LatticeRules
) -> Flags:
    """Return whether each rule is more confident than all with its consequent and a more general antecedent.

    Such an antecedent has a subset of the items or their ancestors, and its rule must be in `is_frequent`.
    """
    ranked = build_rank_map(lattice.codes, len(ancestors))[ancestors[lattice.codes]]
    flags, depth = np.empty(len(rules), np.bool_), lattice.max_length * (ancestors.shape[1] + 1) + 1

    def flag_range(first: int, last: int) -> None:
        items, stack = np.empty(depth, np.int64), np.empty((depth, 3), np.int64)
        _flag_rules(lattice, subsets, rules.nodes, ranked, is_frequent, first, last, items, stack, flags)

    pool.map_ranges(flag_range, len(flags), _RULES_PER_JOB)
    return flags


def find_generators(lattice: Lattice, subsets: SubsetIndex) -> Flags:
    """Flag the nodes less frequent than all their non-empty subsets. Other antecedents give redundant rules."""
    flags = np.ones(len(lattice.counts), np.bool_)
    if lattice.max_length > 1:
        _flag_generators(lattice.counts, subsets, lattice.level_starts[2], flags)
    return flags


@kernel
def _flag_generators(counts: Int32s, subsets: SubsetIndex, first: int, flags: Flags) -> None:
    for node in range(first, len(counts)):
        for position in range(subsets.starts[node + 1] - 1, subsets.starts[node] - 1, -1):
            if counts[subsets.nodes[position]] == counts[node] or not flags[subsets.nodes[position]]:
                flags[node] = False
                break


@kernel
def _flag_rules(
    lattice: Lattice,
    subsets: SubsetIndex,
    rules: Int32s,
    ancestors: Int32s,
    is_frequent: Flags,
    first: int,
    last: int,
    items: Int64s,
    stack: Int64s,
    flags: Flags,
) -> None:
    for rule in range(first, last):
        left, union = np.int64(rules[rule, LEFT]), np.int64(rules[rule, BOTH])
        flags[rule] = not _has_redundant_item(lattice, subsets, is_frequent, left, union)
        if flags[rule]:
            size = _list_items(lattice, ancestors, left, np.int64(rules[rule, RIGHT]), items)
            flags[rule] = not _is_dominated(lattice, is_frequent, left, union, items, size, stack)


@subroutine
def _is_as_confident(counts: Int32s, other_left: Integer, other_union: Integer, left: Integer, union: Integer) -> bool:
    return bool(np.int64(counts[other_union]) * counts[left] >= np.int64(counts[union]) * counts[other_left])


@subroutine
def _has_redundant_item(lattice: Lattice, subsets: SubsetIndex, frequent: Flags, left: Integer, union: Integer) -> bool:
    """Return whether one antecedent item can be removed without losing confidence, which decides most rules."""
    left_node, union_node = left, union
    left_index, union_index = subsets.starts[left + 1] - 1, subsets.starts[union + 1] - 1
    while left_node and lattice.parents[left]:
        if lattice.ranks[left_node] == lattice.ranks[union_node]:
            subset = np.int64(subsets.nodes[union_index])
            subset_left = np.int64(subsets.nodes[left_index])
            if frequent[subset] and _is_as_confident(lattice.counts, subset_left, subset, left, union):
                return True
            left_node, left_index = np.int64(lattice.parents[left_node]), left_index - 1
        union_node, union_index = np.int64(lattice.parents[union_node]), union_index - 1
    return False


@subroutine
def _list_items(lattice: Lattice, ancestors: Int32s, left: Integer, right: Integer, items: Int64s) -> int:
    """List `right`, `left` and its ancestors by descending rank, as twice the rank, plus 1 if in `right`."""
    size = 0
    while right:
        size = _insert_sorted(items, size, 2 * np.int64(lattice.ranks[right]) + 1)
        right = np.int64(lattice.parents[right])
    while left:
        size = _insert_sorted(items, size, 2 * np.int64(lattice.ranks[left]))
        for level in range(ancestors.shape[1]):
            size = _insert_sorted(items, size, 2 * np.int64(ancestors[lattice.ranks[left], level]))
        left = np.int64(lattice.parents[left])
    return size


@subroutine
def _insert_sorted(items: Int64s, size: int, item: Integer) -> int:
    position = 0
    while position < size and items[position] > item:
        position += 1
    if item < 0 or (position < size and items[position] == item):
        return size
    for index in range(size, position, -1):
        items[index] = items[index - 1]
    items[position] = item
    return size + 1


@subroutine
def _is_dominated(
    lattice: Lattice, is_frequent: Flags, left: Integer, union: Integer, items: Int64s, size: int, stack: Int64s
) -> bool:
    """Try every subset of the listed left items. One with both an item and its ancestor is not in the lattice."""
    stack[0, _LEFT] = stack[0, _UNION] = stack[0, _TRIED] = depth = 0
    while depth >= 0:
        other_left, other_union, tried = stack[depth, _LEFT], stack[depth, _UNION], stack[depth, _TRIED]
        if depth == size:
            is_other = other_left not in (0, left) and is_frequent[other_union]
            if is_other and _is_as_confident(lattice.counts, other_left, other_union, left, union):
                return True
            depth -= 1
            continue
        rank, is_right = items[depth] >> 1, items[depth] & 1
        if tried == 2 - is_right:
            depth -= 1
            continue
        stack[depth, _TRIED] += 1
        if is_right or tried:
            child = find_child(lattice.ranks, lattice.first_children, other_union, rank)
            if child >= lattice.first_children[other_union + 1] or lattice.ranks[child] != rank:
                continue
            other_union = child
        if tried:
            other_left = find_child(lattice.ranks, lattice.first_children, other_left, rank)
        depth += 1
        stack[depth, _LEFT], stack[depth, _UNION], stack[depth, _TRIED] = other_left, other_union, 0
    return False
