"""Induces rules by sequential covering of granules, in the style of LEM2 (Grzymala-Busse, 1992).

A rule grows from one uncovered seed granule, so only the tests that the seed passes are evaluated. Sets of granules are
bitmaps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dmql.common.array_types import Bitmaps, Flags, Int64s


@dataclass(frozen=True, eq=False)
class CoveringTarget:
    positive: Flags
    """The granules to cover."""
    allowed: Flags
    """The granules that a rule may match: a superset of `positive`."""


@dataclass(frozen=True, eq=False)
class CoveringRule:
    target: int
    tests: tuple[int, ...]
    matched: Int64s


def to_bitmap(flags: Flags) -> Bitmaps:
    packed = np.packbits(flags, bitorder="little")
    return np.pad(packed, (0, -len(packed) % 8)).view(np.uint64)


def induce_rules(
    tests: Bitmaps,
    targets: Sequence[CoveringTarget],
    sizes: Int64s,
    max_rules: int,
    check_cancelled: Callable[[], None],
) -> tuple[list[CoveringRule], bool]:
    """Return rules with no redundant test or rule, and whether `max_rules` rules covered every target.

    `tests` holds a bitmap per test of the granules that pass it. The largest granules are covered first.
    """
    uncovered = [to_bitmap(target.positive) for target in targets]
    forbidden = [to_bitmap(~target.allowed) for target in targets]
    universe = to_bitmap(np.ones(len(sizes), np.bool_))
    target_indices = np.argmax([target.positive for target in targets], axis=0).tolist()
    rules: list[CoveringRule] = []
    for seed in np.argsort(-sizes, kind="stable").tolist():
        target_index, word, bit = target_indices[seed], seed // 64, np.uint64(1 << seed % 64)
        if not uncovered[target_index][word] & bit:
            continue
        if len(rules) == max_rules:
            return _remove_redundant_rules(rules, targets), False
        check_cancelled()
        passed = np.flatnonzero(tests[:, word] & bit)
        selected = passed[_grow_rule(tests[passed], uncovered[target_index], forbidden[target_index])].tolist()
        for test in list(selected):
            others = [other for other in selected if other != test]
            if not (_intersect_tests(tests, others, universe) & forbidden[target_index]).any():
                selected = others
        matched = _intersect_tests(tests, selected, universe)
        uncovered[target_index] &= ~matched
        members = np.flatnonzero(np.unpackbits(matched.view(np.uint8), bitorder="little").view(np.bool_))
        rules.append(CoveringRule(target_index, tuple(sorted(selected)), members))
    return _remove_redundant_rules(rules, targets), True


def _grow_rule(tests: Bitmaps, positive: Bitmaps, forbidden: Bitmaps) -> list[int]:
    """Add the test with the highest FOIL gain that excludes a forbidden granule, until none of those matches."""
    selected: list[int] = []
    while negatives := _count_bits(forbidden):
        words = np.flatnonzero(positive | forbidden)
        tests, positive, forbidden = tests[:, words], positive[words], forbidden[words]
        true_hits, false_hits, positives = map(_count_bits, (tests & positive, tests & forbidden, positive))
        gains = true_hits * (np.log(true_hits / (true_hits + false_hits)) - np.log(positives / (positives + negatives)))
        selected.append(int(np.argmax(np.where(false_hits < negatives, gains.round(9), -np.inf))))
        positive, forbidden = positive & tests[selected[-1]], forbidden & tests[selected[-1]]
    return selected


def _count_bits(bitmaps: Bitmaps) -> Any:
    return np.bitwise_count(bitmaps).sum(axis=-1, dtype=np.int64)


def _intersect_tests(tests: Bitmaps, selected: list[int], universe: Bitmaps) -> Bitmaps:
    return np.bitwise_and.reduce(tests[selected]) if selected else universe


def _remove_redundant_rules(rules: list[CoveringRule], targets: Sequence[CoveringTarget]) -> list[CoveringRule]:
    covered = {rule: rule.matched[targets[rule.target].positive[rule.matched]] for rule in rules}
    cover_counts = np.bincount(np.concatenate(list(covered.values())))
    for rule in sorted(rules, key=lambda candidate: len(candidate.matched)):
        if cover_counts[covered[rule]].min() > 1:
            cover_counts[covered.pop(rule)] -= 1
    return list(covered)
