"""A naive reference implementation of rough sets. A row is a tuple of attributes, and then its class."""

from itertools import combinations


def find_granule(rows, row, attributes):
    return [other for other in rows if all(other[index] == row[index] for index in attributes)]


def list_possible_classes(rows, row, attributes):
    return sorted({other[-1] for other in find_granule(rows, row, attributes)})


def find_positive_region(rows, attributes):
    return [row for row in rows if len(list_possible_classes(rows, row, attributes)) == 1]


def compute_approximations(rows, attributes):
    """Return (class, lower, upper) for each class."""
    possible = [list_possible_classes(rows, row, attributes) for row in rows]
    labels = sorted({row[-1] for row in rows})
    return [(label, possible.count([label]), sum(label in classes for classes in possible)) for label in labels]


def find_reducts(rows, attributes):
    region, reducts = find_positive_region(rows, attributes), []
    for size in range(len(attributes) + 1):
        for subset in combinations(attributes, size):
            if (
                not any(set(reduct) <= set(subset) for reduct in reducts)
                and find_positive_region(rows, subset) == region
            ):
                reducts.append(subset)
    return reducts
