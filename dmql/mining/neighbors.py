"""Prepares scikit-learn's neighbor search, which cannot be cancelled: row limit, thread count and duplicates."""

from math import isqrt
from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Floats, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.errors import Error
from dmql.mining.value_text import format_rounded

_MAX_ROWS_BY_DIMENSIONS = ((3, 2_000_000), (5, 500_000), (7, 200_000), (10, 100_000), (15, 50_000))
"""The k-d tree prunes less as the number of dimensions grows."""
_MAX_COMPARISONS = 400_000_000_000
"""Above 15 dimensions the search is brute force."""
_MIN_PARALLEL_ROWS = 2_000


def choose_thread_count(row_count: int, pool: ThreadPool) -> int:
    return pool.threads if row_count > _MIN_PARALLEL_ROWS else 1


def check_row_limit(method: str, row_count: int, max_rows: int, alternative: str) -> None:
    if row_count > max_rows:
        percent = format_rounded(90 * max_rows / row_count)
        message = f"{method} takes at most {max_rows:,} rows with these attributes, but the source has {row_count:,}"
        raise Error(message, hint=f"`using {alternative}` has no row limit; or add `with sample {percent}%`")


def check_neighbor_search(method: str, dense: Floats, alternative: str) -> None:
    row_count, dimensions = dense.shape
    brute_force_limit = min(100_000, isqrt(_MAX_COMPARISONS // dimensions))
    max_rows = next((limit for bound, limit in _MAX_ROWS_BY_DIMENSIONS if dimensions <= bound), brute_force_limit)
    check_row_limit(method, row_count, max_rows, alternative)


class DistinctRows(NamedTuple):
    first_rows: Int64s
    """The index of the first occurrence of each distinct row, ascending."""
    inverse: Int64s
    """Each row's index into `first_rows`."""
    counts: Int64s


def find_distinct_rows(dense: Floats, max_copies: int) -> DistinctRows | None:
    """Return the distinct rows, or None if a cheap test shows that no row has over `max_copies` copies."""
    for values in dense.T:
        ordered = np.sort(values)
        if not (ordered[max_copies:] == ordered[:-max_copies]).any():
            return None
    # Adding 0.0 normalizes -0.0, so that equal values have equal bytes.
    row_bytes = np.ascontiguousarray(dense + 0.0).view(f"V{dense.shape[1] * dense.itemsize}").ravel()
    _, first_rows, inverse, counts = np.unique(row_bytes, return_index=True, return_inverse=True, return_counts=True)
    order = np.argsort(first_rows)
    return DistinctRows(first_rows[order], np.argsort(order)[inverse], counts[order])
