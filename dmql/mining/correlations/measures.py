"""Computes the association of pairs of features, each over the rows in which both have a value.

Each function returns a matrix with a row for each of the first `target_count` columns and a column for every column,
unless it states another shape. An undefined value is NaN.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Floats, Int32s, Int64s
from dmql.common.arrays import encode_column, to_arrow
from dmql.common.cardinality import MAX_UNVALIDATED_ROWS
from dmql.common.thread_pool import ThreadPool
from dmql.errors import Error
from dmql.preprocessing.feature_matrix import CategoricalFeature
lazy from dmql.kernels.association_measures import measure_contingency, measure_rank_correlation, measure_variance_ratio

MIN_PAIR_ROWS = 3
"""Two rows always have a correlation of 1 or -1."""

_CHUNK_CELLS, _MIN_CHUNK_ROWS = 500_000, 4_096
_PAIR_BYTES = 100
_MIN_VARIANCE_FRACTION = 1e-6
"""A smaller variance, relative to the sum of squares, has lost too many digits to cancellation."""
_MAX_UNADJUSTED_CHANCE = 0.02
_MIN_Z_SCORE = 4.0
_MIN_CROSS_FRACTION, _MAX_SELF_TERMS = 0.25, 0.05


def compute_pearson(columns: Sequence[Floats], target_count: int, pool: ThreadPool) -> tuple[Floats, Floats]:
    """Return Pearson's coefficients and their row counts, by matrix products over chunks of rows."""
    if not target_count or not len(columns[0]):
        return np.full((target_count, len(columns)), np.nan), np.zeros((target_count, len(columns)))
    if pool.limit_by_memory(pair_count := target_count * len(columns), _PAIR_BYTES) < pair_count:
        message = f"the correlations of {len(columns):,} attributes need more memory than `memory_limit` allows"
        raise Error(message, hint="list fewer attributes with `in relevance to`")
    centers, factors, missing = np.array(pool.map(_compute_scaling, columns)).T
    incomplete, shape = np.flatnonzero(missing), (target_count, len(columns))
    targets = incomplete[incomplete < target_count]
    products, counts, sums, squares = np.zeros(shape), np.zeros(shape), np.zeros((2, *shape)), np.zeros((2, *shape))
    min_variances, chunk_rows = np.zeros(len(columns)), max(_MIN_CHUNK_ROWS, _CHUNK_CELLS // len(columns))
    for start in range(0, len(columns[0]), chunk_rows):
        pool.check_cancelled()
        block = np.stack([column[start : start + chunk_rows] for column in columns])
        block *= factors[:, None]
        block -= centers[:, None]
        is_missing = np.isnan(block[incomplete])
        block[incomplete] = np.where(is_missing, 0, block[incomplete])
        head, absent = block[:target_count], is_missing.astype(np.float64)
        products += head @ block.T
        # Sum each column over all rows, then subtract the rows in which the other column is missing.
        for totals, terms in ((sums, block), (squares, block * block)):
            total = terms.sum(axis=1)
            totals[0] += total[:target_count, None]
            totals[1] += total
            totals[0][:, incomplete] -= terms[:target_count] @ absent.T
            totals[1][targets] -= absent[: len(targets)] @ terms.T
        min_variances += _MIN_VARIANCE_FRACTION * np.einsum("ij,ij->i", block, block)
        counts[np.ix_(targets, incomplete)] += absent[: len(targets)] @ absent.T
    counts += len(columns[0]) - missing[:target_count, None] - missing
    with np.errstate(all="ignore"):
        variances = squares - sums * sums / counts
        values = (products - sums[0] * sums[1] / counts) / np.sqrt(variances[0] * variances[1])
    is_inexact = (variances[0] < min_variances[:target_count, None]) | (variances[1] < min_variances)
    for first, second in np.argwhere(is_inexact & (counts >= MIN_PAIR_ROWS) & (counts < len(columns[0]))):
        is_shared = ~np.isnan(columns[first]) & ~np.isnan(columns[second])
        values[first, second] = compute_pearson([columns[first][is_shared], columns[second][is_shared]], 1, pool)[0][
            0, 1
        ]
    return np.where(counts >= MIN_PAIR_ROWS, np.clip(values, -1, 1), np.nan), counts


def _compute_scaling(values: Floats) -> tuple[float, float, int]:
    """Return the scaled mean, a power of two that scales `values` below 1, and the number of missing values."""
    present = values[~np.isnan(values)] if np.isnan(values.min()) else values
    if not len(present):
        return 0, 1, len(values)
    low, high = present.min(), present.max()
    factor = np.ldexp(1.0, min(-int(np.frexp(max(-low, high))[1]), 1000))
    with np.errstate(all="ignore"):
        # Clipping gives a constant column no variance, despite rounding.
        return np.clip(np.nan_to_num(present.mean()), low, high) * factor, factor, len(values) - len(present)


def compute_spearman(columns: Sequence[Floats], target_count: int, pool: ThreadPool) -> tuple[Floats, Floats]:
    """Return Spearman's coefficients and their row counts. A pair with missing values is ranked on its own."""
    if not target_count or not len(columns[0]):
        return compute_pearson(columns, target_count, pool)
    codes = np.stack(pool.map(_encode_in_order, columns))
    values, counts = compute_pearson(pool.map(_compute_average_ranks, codes), target_count, pool)
    is_incomplete, cardinality = codes.min(axis=1) < 0, int(codes.max()) + 1

    def rank_pairs(first: int) -> None:
        others = first + 1 + np.flatnonzero(is_incomplete[first] | is_incomplete[first + 1 :])
        output = np.empty((len(others), 2))
        measure_rank_correlation(codes[first], codes, others, np.empty((2, cardinality)), output, pool.stop_flag)
        values[first, others] = np.where(output[:, 1] >= MIN_PAIR_ROWS, np.clip(output[:, 0], -1, 1), np.nan)

    pool.map(rank_pairs, range(target_count if is_incomplete.any() else 0))
    return values, counts


def _encode_in_order(values: Floats) -> Int32s:
    return encode_column(pa.chunked_array([to_arrow(values + 0.0, ~np.isnan(values))])).codes


def _compute_average_ranks(codes: Int32s) -> Floats:
    counts = np.bincount(codes + 1)[1:]
    return np.append(np.cumsum(counts) - counts / 2, np.nan)[codes]


def compute_cramers_v(features: Sequence[CategoricalFeature], target_count: int, pool: ThreadPool) -> Floats:
    """Return Cramér's V, above the diagonal only."""
    if not target_count:
        return np.empty((0, len(features)))
    codes = np.stack([feature.codes for feature in features])
    cardinality = max(len(feature.values) for feature in features) + 1

    def measure_pairs(first: int, others: Int64s, output: Floats) -> None:
        # NumPy uses radix sort for 8-bit and 16-bit integers.
        shifted = (codes[first] + 1).astype(np.min_scalar_type(len(features[first].values)))
        order, offsets = np.argsort(shifted, kind="stable"), np.cumsum(np.bincount(shifted, minlength=1))
        measure_contingency(order, offsets, codes, others, np.zeros((2, cardinality)), output, pool.stop_flag)

    others = [np.arange(first + 1, len(features)) for first in range(target_count)]
    return _measure_rows(measure_pairs, others, (len(features), codes.shape[1]), pool)


def compute_correlation_ratios(
    features: Sequence[CategoricalFeature], columns: Sequence[Floats], pool: ThreadPool
) -> Floats:
    """Return the correlation ratio of each of `features` (rows) with each of `columns`."""
    if not features or not columns or not len(columns[0]):
        return np.full((len(features), len(columns)), np.nan)
    values = np.stack(columns)
    values *= np.array(pool.map(_compute_scaling, columns))[:, 1:2]

    def measure_pairs(first: int, others: Int64s, output: Floats) -> None:
        totals = np.empty((len(features[first].values), 3))
        measure_variance_ratio(features[first].codes, values, others, totals, output, pool.stop_flag)

    return _measure_rows(measure_pairs, [np.arange(len(columns))] * len(features), values.shape, pool)


def _measure_rows(
    measure_pairs: Callable[[int, Int64s, Floats], None], others: list[Int64s], shape: tuple[int, ...], pool: ThreadPool
) -> Floats:
    """Run a kernel for each row of the result. `shape` is the number of other columns and of rows."""

    def measure_row(first: int) -> Floats:
        output, values = np.zeros((len(others[first]), 5)), np.full(shape[0], np.nan)
        measure_pairs(first, others[first], output)
        squares = _adjust_for_chance(*output.T) if shape[1] > MAX_UNVALIDATED_ROWS else output[:, 0]
        values[others[first]] = np.where(output[:, 1] >= MIN_PAIR_ROWS, np.sqrt(np.clip(squares, 0, 1)), np.nan)
        return values

    return np.stack(pool.map(measure_row, range(len(others))))


def _adjust_for_chance(
    squares: Floats, row_counts: Floats, larger: Floats, smaller: Floats, cross_terms: Floats
) -> Floats:
    """Remove the part of `squares` that independent attributes with these numbers of categories would have.

    For the correlation ratio this gives Kelley's epsilon squared. An insignificant remainder becomes 0. A value that
    comes mostly from single rows, as when an outlier has a category of its own, is replaced by its cross term.
    """
    with np.errstate(all="ignore"):
        chance = (larger - 1) / (row_counts - 1)
        standard_error = np.sqrt(2 * chance * (1 - chance) / (row_counts * (smaller - 1)))
        is_significant = (squares - chance > _MIN_Z_SCORE * standard_error) & (chance < 1)
        adjusted = np.where(is_significant, (squares - chance) / (1 - chance), 0 * squares)
    squares = np.where(chance > _MAX_UNADJUSTED_CHANCE, adjusted, squares)
    is_coincidence = (cross_terms < _MIN_CROSS_FRACTION * squares) & (squares - cross_terms > _MAX_SELF_TERMS)
    return np.where(is_coincidence & (squares > 0), cross_terms, squares)
