"""Shrinks the class probabilities of each node toward its parent's, by the m-estimate."""

import numpy as np

from dmql.common.array_types import Floats, Int64s
from dmql.kernels.jit import inlined, kernel

_MAX_TIE_FRACTION = 0.9


def shrink_probabilities(counts: Floats, parents: Int64s, strength: float) -> Floats:
    """Return each node's probabilities, with up to `strength` rows of its parent's added to its class `counts`.

    A parent precedes its children. A node whose parent is -1 keeps its own proportions.
    """
    probabilities = np.empty_like(counts)
    _shrink_nodes(counts, counts.sum(axis=1), parents, strength, probabilities)
    return probabilities


@kernel
def _shrink_nodes(counts: Floats, sizes: Floats, parents: Int64s, strength: float, output: Floats) -> None:
    for node in range(len(counts)):
        prior = output[max(parents[node], 0)]
        weight = 0.0 if parents[node] < 0 else min(strength, _MAX_TIE_FRACTION * _find_tie_weight(counts[node], prior))
        for label in range(counts.shape[1]):
            added = weight * prior[label] if weight > 0 else 0.0
            output[node, label] = (counts[node, label] + added) / (sizes[node] + weight)


@inlined
def _find_tie_weight(counts: Floats, prior: Floats) -> float:
    """Return the weight of `prior` at which a class with a count of 0 would reach the majority class."""
    majority, weight = 0, np.inf
    for label in range(len(counts)):
        if counts[label] > counts[majority]:
            majority = label
    for label in range(len(counts)):
        if counts[label] == 0 < counts[majority] and prior[label] > prior[majority]:
            weight = min(weight, counts[majority] / (prior[label] - prior[majority]))
    return weight
