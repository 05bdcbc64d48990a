"""Attribute-oriented induction, weights and relevance, row by row in pandas."""

import numpy as np
import pandas as pd

NULL = "(null)"


def to_text(values):
    return values.map(lambda value: NULL if pd.isna(value) else str(value)).astype(object)


def generalize_attributes(hierarchies, max_values):
    """Return each attribute at its lowest level with at most `max_values` values, else at its highest.

    Without a hierarchy, the rarer values become `other`.
    """

    def select_level(levels):
        level = next((level for level in levels if level.nunique() <= max_values), levels[-1])
        if len(levels) > 1 or level.nunique() <= max_values:
            return level
        counts = level.value_counts()
        frequent = sorted(counts.index, key=lambda value: (-counts[value], value))[: max_values - 1]
        return level.where(level.isin(frequent) | level.isna(), "other")

    return pd.DataFrame({name: to_text(select_level(levels)) for name, levels in hierarchies.items()})


def compute_weights(rows, classes, amounts):
    """Map (class, *members) to count, t_weight, d_weight, lift, and the sum and mean of `amounts`."""
    members = [tuple(row) for row in rows.to_numpy()] if len(rows.columns) else [()] * len(classes)
    keys = list(zip(classes, members, strict=True))
    weights = {}
    for label, member in set(keys):
        count = keys.count((label, member))
        values = amounts[[key == (label, member) for key in keys]]
        class_size, d_weight = list(classes).count(label), count / members.count(member)
        weights[label, *member] = (
            count,
            count / class_size,
            d_weight,
            d_weight * len(keys) / class_size,
            values.sum(),
            values.mean(),
        )
    return weights


def compute_relevance(values, classes):
    """Return the gain, the gain ratio and the decrease in Gini impurity."""

    def compute_entropy(column):
        probabilities = column.value_counts(normalize=True)
        return -(probabilities * np.log2(probabilities)).sum()

    def compute_gini(column):
        return 1 - (column.value_counts(normalize=True) ** 2).sum()

    def compute_decrease(impurity):
        return impurity(classes) - sum(len(part) / len(classes) * impurity(part) for _, part in classes.groupby(values))

    gain = compute_decrease(compute_entropy)
    return gain, gain / compute_entropy(values) if values.nunique() > 1 else 0, compute_decrease(compute_gini)
