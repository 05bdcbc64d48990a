"""A naive reference implementation of decision trees, on (row dictionary, weight) pairs."""

import math
from collections import Counter

import numpy as np


def compute_entropy(weights):
    total = sum(weights)
    return -sum(weight / total * math.log2(weight / total) for weight in weights if weight > 0)


def compute_gain_factor(categories, targets):
    """Return the fraction of a gain that holds leave-one-out, row by row. `targets` has a column per class."""
    deviations = targets - targets.mean(axis=0)
    is_same = categories[:, None] == categories
    weights = is_same / is_same.sum(axis=1)[:, None]
    in_sample = weights @ deviations
    np.fill_diagonal(weights, 0)
    held_out = weights @ deviations
    return np.sum(deviations * held_out) ** 2 / np.sum(held_out**2) / np.sum(in_sample**2)


def _sum_class_weights(weighted, target):
    weights = Counter()
    for row, weight in weighted:
        weights[row[target]] += weight
    return weights


def _sum_weights(weighted):
    return sum(weight for _, weight in weighted)


def _iter_partitions(non_null, name):
    values = sorted({row[name] for row, _ in non_null})
    if len(values) > 1 and isinstance(values[0], str):
        yield [[pair for pair in non_null if pair[0][name] == value] for value in values]
    elif len(values) > 1:
        for cut in values[:-1]:
            yield [
                [pair for pair in non_null if pair[0][name] <= cut],
                [pair for pair in non_null if pair[0][name] > cut],
            ]


def build_id3_leaves(weighted, target):
    """Return each leaf's class weights, left to right. A row with a missing value is distributed over branches."""
    class_weights = _sum_class_weights(weighted, target)
    best, best_gain = None, -1
    for name in [key for key in weighted[0][0] if key != target] if len(class_weights) > 1 else ():
        non_null = [pair for pair in weighted if pair[0][name] is not None]
        for parts in _iter_partitions(non_null, name):
            gain = _sum_weights(non_null) * compute_entropy(_sum_class_weights(non_null, target).values())
            gain -= sum(
                _sum_weights(part) * compute_entropy(_sum_class_weights(part, target).values()) for part in parts
            )
            if sum(_sum_weights(part) > 1 - 1e-6 for part in parts) > 1 and gain > best_gain + 1e-9:
                best, best_gain = (name, parts, _sum_weights(non_null)), gain
    if best is None:
        return [class_weights]
    name, parts, non_null_weight = best
    missing = [pair for pair in weighted if pair[0][name] is None]
    leaves = []
    for part in parts:
        distributed = [(row, weight * _sum_weights(part) / non_null_weight) for row, weight in missing]
        leaves += build_id3_leaves(part + distributed, target)
    return [class_weights] if _count_errors(class_weights) <= sum(map(_count_errors, leaves)) + 1e-6 else leaves


def _count_errors(weights):
    return sum(weights.values()) - max(weights.values())


def compute_probabilities(tree, row, index=0):
    """Return the class probabilities of `row` under `tree`, the parameters in a model file."""
    nodes = tree["nodes"]
    children = [child for child, node in enumerate(nodes) if node.get("parent") == index]
    value = row[nodes[children[0]]["when"]["attribute"]] if children else None
    if children and value is None and tree["shares_out"]:
        total = sum(nodes[child]["count"] for child in children)
        parts = [
            [value * nodes[child]["count"] / total for value in compute_probabilities(tree, row, child)]
            for child in children
        ]
        return [sum(values) for values in zip(*parts, strict=True)]
    for child in children:
        if _matches_condition(nodes[child]["when"], value):
            return compute_probabilities(tree, row, child)
    return [weight / sum(nodes[index]["outcome"]) for weight in nodes[index]["outcome"]]


def _matches_condition(condition, value):
    if value is None:
        return condition.get("missing", False)
    if "values" in condition:
        return value in condition["values"]
    return condition.get("above", -math.inf) < value <= condition.get("at_most", math.inf)
