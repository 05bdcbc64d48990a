"""Computes the interestingness measures of association rules, and their one-sided Fisher's exact test."""

import math

import numpy as np

from dmql.common.array_types import Floats, Int32s
from dmql.kernels.jit import inlined, kernel

# The columns of a rule matrix: the antecedent, the consequent, and their union.
LEFT, RIGHT, BOTH = range(3)
RULE_MEASURES = ("support", "confidence", "lift", "leverage", "conviction")
_TAIL_TOLERANCE = 1e-13


@inlined
def _compute_lift(left: float, right: float, both: float, total: float) -> float:
    return both * total / (left * right)


@kernel
def compute_measures(counts: Int32s, basket_count: int, measures: Floats) -> None:
    """Fill `measures`, which has a row for each of RULE_MEASURES, from `counts`, which has a row per rule.

    Each measure is one division of exact products, so equal ratios give equal floats. Conviction is infinite if
    confidence is 1, and NaN if the consequent is in every basket.
    """
    total = float(basket_count)
    for rule in range(len(counts)):
        left, right, both = np.float64(counts[rule, LEFT]), float(counts[rule, RIGHT]), float(counts[rule, BOTH])
        measures[0, rule] = both / total
        measures[1, rule] = both / left
        measures[2, rule] = _compute_lift(left, right, both, total)
        measures[3, rule] = (both * total - left * right) / (total * total)
        measures[4, rule] = left * (total - right) / (total * (left - both))


@kernel
def compute_lifts(nodes: Int32s, counts: Int32s, lifts: Floats) -> None:
    """Fill `lifts` from each rule's `nodes` in a lattice with `counts`. A sort needs none of the other measures."""
    for rule in range(len(nodes)):
        left, right = float(counts[np.uint32(nodes[rule, LEFT])]), float(counts[np.uint32(nodes[rule, RIGHT])])
        lifts[rule] = _compute_lift(left, right, float(counts[np.uint32(nodes[rule, BOTH])]), float(counts[0]))


def compute_log_factorials(total: int) -> Floats:
    table = np.empty(total + 1)
    _fill_log_factorials(table)
    return table


def compute_p_values(counts: Int32s, log_factorials: Floats, alpha: float | None = None) -> Floats:
    """Return a p-value per row of `counts`. A rule with lift at most 1, whose p exceeds 0.5, gets 1.

    If `alpha` is given, a value is only guaranteed to be on the correct side of it.
    """
    values = np.empty(len(counts))
    _sum_tails(counts, log_factorials, -1.0 if alpha is None else alpha, values)
    return values


@kernel
def _fill_log_factorials(table: Floats) -> None:
    for number in range(len(table)):
        table[number] = math.lgamma(number + 1.0)


@kernel
def _sum_tails(counts: Int32s, logs: Floats, alpha: float, values: Floats) -> None:
    """Sum the hypergeometric tails. The ratio of consecutive terms decreases, which bounds the remainder."""
    total = len(logs) - 1
    for rule in range(len(counts)):
        left_count, right_count = np.int64(counts[rule, LEFT]), np.int64(counts[rule, RIGHT])
        joint = np.int64(counts[rule, BOTH])
        if joint * total <= left_count * right_count:
            values[rule] = 1.0
            continue
        only_left, only_right = left_count - joint, right_count - joint
        neither = total - left_count - only_right
        margins = logs[left_count] + logs[total - left_count] + logs[right_count] + logs[total - right_count]
        term = tail = math.exp(margins - logs[total] - logs[joint] - logs[only_left] - logs[only_right] - logs[neither])
        for step in range(min(only_left, only_right)):
            ratio = (only_left - step) * (only_right - step) / ((joint + step + 1) * (neither + step + 1))
            if term <= _TAIL_TOLERANCE * tail or 0 <= alpha < tail or tail + term * ratio / (1 - ratio) <= alpha:
                break
            term *= ratio
            tail += term
        values[rule] = tail
