"""Finds reducts: the minimal attribute sets that discern every two granules with different decisions.

Comparing all pairs of granules takes quadratic time. Instead, as in HyFD (Papenbrock and Naumann, 2016), the minimal
sets that no known pair refutes are validated on the data, and each failure yields more pairs.
"""

from collections.abc import Callable, Sequence

import numpy as np

from dmql.common.array_types import Flags, Int64s
from dmql.mining.rough_sets.decision_tables import Granules, compact_keys

MAX_ATTRIBUTES = 24
"""The search stores one bit for every attribute set."""
MAX_SEARCH_COST = 500_000_000
"""In validated sets times granules."""

_VALIDATION_OVERHEAD = 2_000
"""The fixed cost of validating one set, in granules."""

type Reduct = tuple[int, ...]


def find_all_reducts(granules: Granules, check_cancelled: Callable[[], None]) -> list[Reduct] | None:
    """Return all reducts, shortest first, or None if the search exceeds one of its limits."""
    attribute_count = len(granules.codes)
    if attribute_count > MAX_ATTRIBUTES:
        return None
    lattice, reducts, cost = _AttributeLattice(attribute_count), dict[int, Reduct](), 0
    for omitted in range(attribute_count):
        lattice.prune_sets(_compute_agree_sets(granules, [i for i in range(attribute_count) if i != omitted]))
    while candidates := [mask for mask in lattice.find_minimal_sets() if mask not in reducts]:
        for candidate in candidates:
            if lattice.is_newly_pruned(candidate):
                continue
            check_cancelled()
            if (cost := cost + len(granules) + _VALIDATION_OVERHEAD) > MAX_SEARCH_COST:
                return None
            attributes = tuple(i for i in range(attribute_count) if candidate >> i & 1)
            if len(agree_sets := _compute_agree_sets(granules, attributes)):
                lattice.prune_sets(agree_sets)
            else:
                reducts[candidate] = attributes
    return sorted(reducts.values(), key=lambda reduct: (len(reduct), reduct))


def find_greedy_reduct(granules: Granules, check_cancelled: Callable[[], None]) -> Reduct:
    """Repeatedly add the attribute that discerns the most remaining pairs, then drop redundant attributes."""
    selected: list[int] = []
    blocks, active = np.zeros(len(granules), np.int64), np.arange(len(granules))
    decisions = compact_keys(granules.decisions + 1)
    while _count_conflicts(blocks, decisions[active]):
        conflicts = []
        for codes in granules.codes:
            check_cancelled()
            conflicts.append(_count_conflicts(blocks * (int(codes.max()) + 1) + codes[active], decisions[active]))
        selected.append(int(np.argmin(conflicts)))
        blocks = compact_keys(granules.compute_keys(selected)[active])
        is_mixed = _mark_inconsistent(blocks, decisions[active])
        blocks, active = blocks[is_mixed], active[is_mixed]
    for attribute in list(selected):
        others = [other for other in selected if other != attribute]
        if not len(_find_conflicts(granules, others)[0]):
            selected = others
    return tuple(sorted(selected))


def compute_core_significance(granules: Granules, reduct: Reduct) -> dict[int, float]:
    """Return, for each attribute of the core (in every reduct), the decrease in dependency without it."""
    significance = {}
    for attribute in reduct:
        blocks = compact_keys(granules.compute_keys(i for i in range(len(granules.codes)) if i != attribute))
        lost = _mark_inconsistent(blocks, granules.decisions) & (granules.decisions >= 0)
        if lost.any():
            significance[attribute] = float(granules.sizes[lost].sum() / granules.sizes.sum())
    return significance


def _mark_inconsistent(blocks: Int64s, decisions: Int64s) -> Flags:
    """Return, for each granule, whether its block contains more than one decision."""
    representative = np.zeros(blocks.max() + 1, np.int64)
    representative[blocks] = decisions
    mixed = np.zeros(len(representative), np.bool_)
    mixed[blocks[decisions != representative[blocks]]] = True
    return mixed[blocks]


def _count_conflicts(blocks: Int64s, decisions: Int64s) -> int:
    if not len(blocks):
        return 0
    blocks = compact_keys(blocks)
    sizes, class_sizes = np.bincount(blocks), np.bincount(compact_keys(blocks * (decisions.max() + 1) + decisions))
    return int(sizes @ sizes - class_sizes @ class_sizes)


def _find_conflicts(granules: Granules, attributes: Sequence[int]) -> tuple[Int64s, Int64s]:
    """Return pairs of granules that agree on `attributes` but not on the decision; at least one if any exist."""
    bits = (len(granules) - 1).bit_length()
    packed = granules.compute_keys(attributes) << bits | np.arange(len(granules))
    packed.sort()
    indices = np.flatnonzero((packed[1:] ^ packed[:-1]) < 1 << bits)
    first, second = packed[indices] & (1 << bits) - 1, packed[indices + 1] & (1 << bits) - 1
    differ = granules.decisions[first] != granules.decisions[second]
    return first[differ], second[differ]


def _compute_agree_sets(granules: Granules, attributes: Sequence[int]) -> Int64s:
    """Return the attributes on which each conflicting pair agrees, as bitmasks. No subset of one is a reduct."""
    first, second = _find_conflicts(granules, attributes)
    if not len(first):
        return first
    agree = granules.codes[:, first] == granules.codes[:, second]
    return np.unique((1 << np.arange(len(agree))) @ agree)


class _AttributeLattice:
    """Stores each attribute set as one bit of a big integer, at the index given by the set's bitmask."""

    def __init__(self, attribute_count: int) -> None:
        self._size = 1 << attribute_count
        self._pruned = 0
        self._pending = np.empty(0, np.int64)
        self._sets_without = []
        for attribute in range(attribute_count):
            sets, period = (1 << (1 << attribute)) - 1, 2 << attribute
            while period < self._size:
                sets, period = sets | sets << period, 2 * period
            self._sets_without.append(sets)

    def prune_sets(self, sets: Int64s) -> None:
        self._pending = np.union1d(self._pending, sets)

    def is_newly_pruned(self, candidate: int) -> bool:
        return bool((self._pending & candidate == candidate).any())

    def find_minimal_sets(self) -> list[int]:
        """Return the unpruned sets whose proper subsets are all pruned."""
        flags = np.zeros(self._size, np.bool_)
        flags[self._pending], self._pending = True, self._pending[:0]
        self._pruned |= int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
        for attribute, sets_without in enumerate(self._sets_without):
            self._pruned |= self._pruned >> (1 << attribute) & sets_without
        minimal = unpruned = (1 << self._size) - 1 ^ self._pruned
        for attribute, sets_without in enumerate(self._sets_without):
            minimal ^= minimal & (unpruned & sets_without) << (1 << attribute)
        packed = np.frombuffer(minimal.to_bytes(self._size // 8 + 1, "little"), np.uint8)
        return list(np.flatnonzero(np.unpackbits(packed, bitorder="little").view(np.bool_)).tolist())
