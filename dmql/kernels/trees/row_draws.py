"""Draws a pseudorandom number for each row from its values, so that samples do not depend on the row order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmql.common.thread_pool import ThreadPool
from dmql.kernels.jit import kernel

type RowDraws = NDArray[np.float32]
"""Uniform from 0 to below 1."""

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_JOB_ROWS = 100_000
_BUCKET_COUNT = 4_096
_MAX_MEAN_COPIES = 1.25
"""The variance of the bucket counts over their mean estimates the number of rows that equal an average row."""


def draw_rows(columns: Sequence[NDArray[Any]], seed: int, pool: ThreadPool) -> RowDraws:
    """Return a draw for each row of `columns`. Equal rows have equal draws, unless duplicates are common."""
    row_count = len(columns[0])
    hashes, draws = np.empty(row_count, np.uint64), np.empty(row_count, np.float32)

    def count_buckets(start: int, end: int) -> NDArray[np.int64]:
        counts, hashes[start:end] = np.zeros(_BUCKET_COUNT, np.int64), seed % 2**64
        for column in columns:
            _mix_values(np.ascontiguousarray(column[start:end]), hashes[start:end])
        _convert_hashes(hashes[start:end], draws[start:end], counts)
        return counts

    counts = np.sum(pool.map_ranges(count_buckets, row_count, _JOB_ROWS), axis=0)
    if counts.var() > _MAX_MEAN_COPIES * counts.mean():
        # Copies must be drawn independently. They are interchangeable, so the order of their ranks has no effect.
        ranks = np.empty(row_count)
        ranks[hashes.argsort()] = np.arange(row_count)
        _mix_values(ranks, hashes)
        _convert_hashes(hashes, draws, np.zeros(_BUCKET_COUNT, np.int64))
    return draws


@kernel
def _mix_values(values: NDArray[Any], hashes: NDArray[np.uint64]) -> None:
    for row in range(len(hashes)):
        mixed = hashes[row] + np.float64(values[row]).view(np.uint64)
        mixed = (mixed ^ mixed >> np.uint64(32)) * _MULTIPLIER
        hashes[row] = (mixed ^ mixed >> np.uint64(29)) * _MULTIPLIER


@kernel
def _convert_hashes(hashes: NDArray[np.uint64], draws: RowDraws, counts: NDArray[np.int64]) -> None:
    """Write the top 24 bits of each hash to `draws`, and count the draws by bucket."""
    for row in range(len(hashes)):
        draws[row] = np.int64(hashes[row] >> np.uint64(40)) / 2**24
        counts[np.int64(draws[row] * _BUCKET_COUNT)] += 1
