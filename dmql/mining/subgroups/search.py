"""Finds every description of a minimum quality in which each condition contributes to that quality.

The search is exhaustive and level-wise. It prunes a description if its optimistic estimate, the quality of its cells
above the baseline, is below the minimum.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dmql.common.array_types import Flags, Floats, Int32s, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.errors import Error
from dmql.kernels import subgroups as kernels
from dmql.kernels.subgroups import (
    MIN_CONTRIBUTION,
    ROWS,
    TOTAL,
    BinnedCells,
    BinRanges,
    SubgroupCriteria,
    SubgroupLevel,
    select_diverse,
)
from dmql.mining.subgroups.population import Population

_MAX_DESCRIPTIONS = 10_000_000
MAX_REFINEMENTS = 2_000_000_000
_REFINEMENTS_PER_JOB, _MIN_JOBS, _MIN_PARENTS = 400_000, 8, 32
_RELATIVE_TOLERANCE = 1e-12


@dataclass(frozen=True)
class Subgroups:
    conditions: Int32s
    """A row of ascending condition indices per subgroup, padded with -1."""
    measures: Floats

    def __len__(self) -> int:
        return len(self.measures)

    def select_rows(self, selection: Flags | Int64s) -> Subgroups:
        return Subgroups(self.conditions[selection], self.measures[selection])

    @property
    def means(self) -> Floats:
        return self.measures[:, TOTAL] / self.measures[:, ROWS]

    def compute_qualities(self, population: Population) -> Floats:
        """Return the weighted relative accuracy: the fraction of rows covered times their excess over the baseline."""
        return (self.measures[:, TOTAL] - self.measures[:, ROWS] * population.baseline) / max(population.row_count, 1)

    def compute_z_scores(self, population: Population) -> Floats:
        """Return how many standard errors each mean lies above the mean of a random sample of equal size."""
        counts, total = self.measures[:, ROWS], max(population.row_count, 1)
        variance = float(population.cells.measures[:, kernels.SQUARES].sum()) / total
        return (self.means - population.baseline) / np.sqrt(variance * (total - counts) / (counts * total))


@dataclass(frozen=True)
class CandidateSearch:
    population: Population
    min_count: int
    max_length: int
    thread_pool: ThreadPool

    @cached_property
    def root_level(self) -> SubgroupLevel:
        return SubgroupLevel(np.empty((1, 0), np.int32), self.population.cells.measures.sum(axis=0, keepdims=True))

    @property
    def optimistic_estimate(self) -> float:
        """The quality of all cells above the baseline, which is an upper bound for any subgroup."""
        return float(self.root_level.measures[0, kernels.EXCESS]) / max(self.population.row_count, 1)

    @cached_property
    def tolerance(self) -> float:
        """Qualities that differ by less than this are equal."""
        magnitude = float(abs(self.population.cells.measures[:, TOTAL]).sum())
        return _RELATIVE_TOLERANCE * magnitude / max(self.population.row_count, 1)

    @cached_property
    def _reordered(self) -> tuple[BinnedCells, BinRanges, Int32s]:
        """The cells and conditions with the attributes of fewest bins first, and each condition's original index.

        Each condition takes a pass over its cells for every pair of later attributes, so most should come last.
        """
        cells, ranges = self.population.cells, self.population.ranges
        order = np.argsort(np.diff(cells.offsets), kind="stable")
        attributes = np.argsort(order)[ranges.attributes]
        indices = np.argsort(attributes, kind="stable").astype(np.int32)
        return (
            cells.select_attributes(order),
            BinRanges(*(part[indices] for part in (attributes, *ranges[1:]))),
            indices,
        )

    def iter_subgroups(self, min_quality: float) -> Iterator[Subgroups]:
        """Yield those of up to 1, 2, … conditions, by descending quality, then by length, then by conditions."""
        population, level, parts = self.population, self.root_level, []
        total, min_quality = float(max(population.row_count, 1)), max(min_quality, self.tolerance)
        min_count = float(self.min_count)
        criteria = SubgroupCriteria(total, population.baseline, min_count, min_quality, self.tolerance, False)
        for length in range(1, self.max_length + 1):
            level, is_accepted = self._refine_level(level, criteria._replace(is_last_level=length == self.max_length))
            conditions = np.sort(self._reordered[2][level.conditions[is_accepted]], axis=1)
            order = np.lexsort(conditions.T[::-1])
            padded = np.pad(conditions[order], ((0, 0), (0, self.max_length - length)), constant_values=-1)
            parts.append((padded, level.measures[is_accepted][order]))
            joined = Subgroups(*map(np.concatenate, zip(*parts, strict=True)))
            yield joined.select_rows(_order_by_quality(joined.compute_qualities(population), self.tolerance))

    def _refine_level(self, parents: SubgroupLevel, criteria: SubgroupCriteria) -> tuple[SubgroupLevel, Flags]:
        """Add one condition to each parent, in ascending order. Keep the children that may reach the quality."""
        stop_flag = self.thread_pool.stop_flag
        (cells, ranges, _), count = self._reordered, len(parents.measures)
        sizes = [0, 0]  # The children so far, and their refinements.
        lock = Lock()

        def refine_range(start: int, end: int) -> tuple[SubgroupLevel, Flags]:
            children, is_accepted = kernels.refine_subgroups(cells, ranges, criteria, parents, start, end, stop_flag)
            refinement_count = (
                0 if criteria.is_last_level else int((len(ranges.lows) - children.conditions[:, -1]).sum())
            )
            with lock:
                sizes[:] = sizes[0] + len(is_accepted), sizes[1] + refinement_count
            for size, limit in zip(sizes, (_MAX_DESCRIPTIONS, MAX_REFINEMENTS), strict=True):
                if size > limit:
                    raise build_limit_error(limit)
            return children, is_accepted

        step = max(min(_REFINEMENTS_PER_JOB // len(ranges.lows), count // _MIN_JOBS), _MIN_PARENTS)
        results = self.thread_pool.map_ranges(refine_range, count, step) or [refine_range(0, 0)]
        levels, flags = zip(*results, strict=True)
        return SubgroupLevel(*map(np.concatenate, zip(*levels, strict=True))), np.concatenate(flags)


def build_limit_error(limit: int) -> Error:
    hint = "use a lower `max_length`, a minimum `support`, or fewer attributes"
    return Error(f"the search exceeds the limit of {limit:,} descriptions", hint=hint)


def _order_by_quality(qualities: Floats, tolerance: float) -> Int64s:
    """Return the descending order, which is stable for qualities that differ by at most `tolerance`."""
    order = np.argsort(-qualities)
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.cumsum(np.diff(qualities[order], prepend=np.inf) < -tolerance)
    return np.argsort(ranks, kind="stable")


def select_nonredundant(
    candidates: Subgroups, population: Population, overlap: Fraction, top: int, pool: ThreadPool
) -> Subgroups:
    """Return the first `top` candidates that are not redundant with an earlier selected one."""
    selected = np.arange(min(top, len(candidates)))
    if overlap < 1 and len(selected):
        used = np.unique(candidates.conditions[candidates.conditions >= 0])
        bitmaps = _build_bitmaps(population, used.tolist())
        conditions = np.where(candidates.conditions < 0, -1, np.searchsorted(used, candidates.conditions))
        counts, excess = candidates.measures[:, ROWS].copy(), candidates.means - population.baseline
        arrays = kernels.SubgroupCandidates(conditions.astype(np.int32), counts, excess)
        covers = np.empty((len(selected), bitmaps.starts[-1]), np.uint64)
        count = select_diverse(bitmaps, arrays, float(overlap), MIN_CONTRIBUTION, covers, selected, pool.stop_flag)
        pool.check_cancelled()
        selected = selected[:count]
    return candidates.select_rows(selected)


def _build_bitmaps(population: Population, conditions: list[int]) -> kernels.ConditionBitmaps:
    """Give each cell one bit per set bit of its row count, so that a weighted popcount counts rows."""
    measures = population.cells.measures
    counts = measures[:, ROWS].astype(np.int64)
    cells = [np.flatnonzero(counts >> digit & 1) for digit in range(int(counts.max()).bit_length())]
    starts = np.cumsum([0, *(len(plane) // 64 + 1 for plane in cells)])

    def expand_to_bits(by_cell: NDArray[Any], padding: int) -> NDArray[Any]:
        expanded = np.full(64 * starts[-1], padding, by_cell.dtype)
        for start, members in zip(64 * starts, cells, strict=False):
            expanded[start : start + len(members)] = by_cell.take(members)
        return expanded

    attributes = {population.conditions[index].attribute for index in conditions}
    bins = {index: expand_to_bits(population.cells.bins[index], np.iinfo(np.uint8).max) for index in attributes}

    def build_bitmap(index: int) -> NDArray[np.uint64]:
        condition = population.conditions[index]
        mask = (condition.low <= bins[condition.attribute]) & (bins[condition.attribute] < condition.high)
        return np.packbits(mask, bitorder="little").view("<u8")

    excess = measures[:, TOTAL] / np.maximum(counts, 1) - population.baseline
    weights = np.repeat(1 << np.arange(len(cells)), 64 * np.diff(starts))
    bitmaps = np.stack(list(map(build_bitmap, conditions)))
    return kernels.ConditionBitmaps(bitmaps, starts, expand_to_bits(excess, 0) * weights)
