"""Defines when a categorical attribute's gain is validated leave-one-out, in trees and in relevance analysis.

Each row's deviation from the mean target (one-hot for classes) is predicted by the summed deviations of the other rows
in its category, divided by the category's size. The gain is multiplied by the sum of squares that these predictions
explain, over the in-sample sum of squares between categories. It is rejected unless their covariance with the target
exceeds MIN_Z_SCORE standard errors.
"""

MAX_UNVALIDATED_CATEGORIES = 10
MAX_UNVALIDATED_ROWS = 20
"""A table this small is a worked example, for which the textbook's gain is expected."""
MIN_Z_SCORE = 3.0
MAX_PAIR_COVARIANCE = 2.0
"""The most that two rows of a rare class add by sharing a category. The z-test alone would accept that coincidence."""


def is_high_cardinality(category_count: int, row_count: int) -> bool:
    return category_count > MAX_UNVALIDATED_CATEGORIES and row_count > MAX_UNVALIDATED_ROWS
