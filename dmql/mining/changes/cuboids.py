"""Aggregates the two sides by each combination of attributes that the search tests.

A small input is grouped once by all attributes. A large one is grouped by small sets of attributes, first to bin
each attribute and then to cover the combinations, so the number of groups is bounded.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from math import prod

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from dmql.common.array_types import Flags, Floats, Int64s
from dmql.common.arrays import to_numpy
from dmql.common.sql import Expression, make_and, sql
from dmql.context import Context
from dmql.mining.changes.descriptors import bind_description
from dmql.mining.changes.measures import DENOMINATOR_SQUARES, NUMERATOR_SQUARES, ROWS, SplitMeasure
from dmql.mining.changes.sides import SideMoments, Sides, fetch_moments
from dmql.mining.subgroups.conditions import BinCondition, Descriptor

type Combination = tuple[int, ...]
"""Ascending attribute indices."""

_MAX_CUBOID_CELLS = 12_000
_MIN_ESTIMATED_KEYS = 2
_MAX_BATCH_GROUPS = 4 * _MAX_CUBOID_CELLS
"""A cell has a group for each side, and the number of cells is only estimated."""


@dataclass(frozen=True)
class BinnedAttribute:
    descriptor: Descriptor
    operand: str
    """The attribute as SQL text."""
    values: pa.Array
    """The key of each bin. The bin of NULL follows, then one for all other values."""
    moments: Floats
    """Has shape (moments, sides, bins)."""
    conditions: list[BinCondition]
    value_count: int
    """The number of values before any were merged into the last bin."""
    other_value: object = None
    """A value of the last bin, which stands for all of them."""

    @property
    def bin_count(self) -> int:
        return len(self.values) + 2

    @property
    def key(self) -> Expression:
        """A grouping key with a bounded number of values."""
        key = self.descriptor.key
        if len(self.values) == self.value_count:
            return key
        values = list(map(exp.convert, self.values.to_pylist()))
        template = "case when $key is null or $key in ($values) then $key else $other end"
        return sql(template, key=key, values=values, other=exp.convert(self.other_value))

    def locate_bins(self, keys: pa.ChunkedArray) -> Int64s:
        bins = to_numpy(pc.index_in(keys, self.values.cast(keys.type)), len(self.values) + 1).astype(np.int64)
        return np.asarray(bins - to_numpy(keys.is_null().cast(pa.int8())))


@dataclass(frozen=True)
class MomentCuboid:
    bins: dict[int, Int64s]
    """Each cell's bin, by attribute index."""
    moments: Floats
    """Has shape (moments, sides, cells)."""

    @classmethod
    def from_groups(cls, groups: SideMoments, attributes: dict[int, BinnedAttribute]) -> MomentCuboid:
        pairs = zip(attributes.items(), groups.keys, strict=True)
        return cls({index: attribute.locate_bins(keys) for (index, attribute), keys in pairs}, groups.moments)

    def match_cells(self, conditions: Sequence[BinCondition]) -> Flags:
        """Mark the cells that satisfy all `conditions` on the attributes of this cuboid."""
        is_match = np.ones(self.moments.shape[-1], np.bool_)
        for condition in conditions:
            if (bins := self.bins.get(condition.attribute)) is not None:
                is_match &= (condition.low <= bins) & (bins < condition.high)
        return is_match


@dataclass(frozen=True)
class CuboidSet:
    """The moments of the rows that satisfy none of the `excluded` conditions."""

    sides: Sides
    measure: SplitMeasure
    attributes: list[BinnedAttribute]
    cuboids: list[MomentCuboid]
    excluded: tuple[Expression, ...] = ()
    _tables: dict[Combination, Floats] = field(default_factory=dict, init=False)

    @cached_property
    def totals(self) -> Floats:
        return self.get_table((0,)).sum(axis=-1, keepdims=True)

    def get_table(self, combination: Combination) -> Floats:
        """Return the moments with shape (moments, sides, bins of the first attribute, …)."""
        if combination not in self._tables:
            cuboid = next(cuboid for cuboid in self.cuboids if cuboid.bins.keys() >= set(combination))
            shape = [self.attributes[index].bin_count for index in combination]
            cells = np.ravel_multi_index([cuboid.bins[index] for index in combination], shape)
            self._tables[combination] = sum_by_index(cuboid.moments, cells, prod(shape)).reshape(-1, 2, *shape)
        return self._tables[combination]

    def sum_moments(self, conditions: Sequence[BinCondition]) -> Floats:
        """Return the moments of the rows that satisfy all `conditions`, with shape (moments, sides)."""
        combination = tuple(sorted({condition.attribute for condition in conditions}))
        ranges = [
            slice(max(c.low for c in tests), min(c.high for c in tests))
            for tests in ([c for c in conditions if c.attribute == index] for index in combination)
        ]
        selected = self.get_table(combination)[:, :, *ranges]
        return np.asarray(selected.sum(axis=tuple(range(2, selected.ndim))))

    def exclude_rows(self, conditions: Sequence[BinCondition], context: Context) -> CuboidSet:
        """Remove the rows that satisfy all `conditions`. A cuboid that lacks one of their attributes is regrouped."""
        excluded = self.excluded
        if len(self.cuboids) > 1:
            excluded += (bind_description(join_conditions(conditions), self.sides.pooled_rows, context),)
        remainder = replace(self, excluded=excluded)

        def filter_cuboid(cuboid: MomentCuboid) -> MomentCuboid:
            if any(condition.attribute not in cuboid.bins for condition in conditions):
                return remainder.fetch_cuboid(tuple(cuboid.bins), context)
            cells = np.flatnonzero(~cuboid.match_cells(conditions))
            return MomentCuboid(
                {index: bins[cells] for index, bins in cuboid.bins.items()}, cuboid.moments.take(cells, -1)
            )

        return replace(remainder, cuboids=list(map(filter_cuboid, self.cuboids)))

    def estimate_remainder(self, conditions: Sequence[BinCondition]) -> CuboidSet:
        """Approximate `exclude_rows` with no query, as if the removed rows were spread like the others."""
        removed, cuboids = self.sum_moments(conditions)[..., None], []
        for cuboid in self.cuboids:
            is_match = cuboid.match_cells(conditions)
            if all(condition.attribute in cuboid.bins for condition in conditions):
                moments = cuboid.moments * ~is_match
            else:
                counts = cuboid.moments[ROWS] * is_match
                moments = cuboid.moments - removed * counts / counts.sum(axis=-1, keepdims=True).clip(1)
                unsigned = [index for index in (ROWS, NUMERATOR_SQUARES, DENOMINATOR_SQUARES) if index < len(moments)]
                moments[unsigned] = moments[unsigned].clip(0)
            cuboids.append(MomentCuboid(cuboid.bins, moments))
        return replace(self, cuboids=cuboids)

    def fetch_cuboid(self, indices: Combination, context: Context) -> MomentCuboid:
        attributes = {index: self.attributes[index] for index in indices}
        tests = [sql("not coalesce($condition, false)", condition=condition) for condition in self.excluded]
        keys = [attribute.key for attribute in attributes.values()]
        groups = fetch_moments(self.sides, self.measure, keys, context, make_and(tests) if tests else None)
        return MomentCuboid.from_groups(groups, attributes)


def iter_key_groups(
    sides: Sides, measure: SplitMeasure, keys: Sequence[tuple[Expression, int]], context: Context
) -> Iterator[SideMoments]:
    """Yield the groups of each of `keys`, which come with estimated counts. Keys with few values share a scan."""
    batches: list[list[Expression]] = []
    cell_count = 1
    for key, count in keys:
        cell_count *= max(count, _MIN_ESTIMATED_KEYS)
        if not batches or cell_count > _MAX_CUBOID_CELLS:
            batches.append([])
            cell_count = max(count, _MIN_ESTIMATED_KEYS)
        batches[-1].append(key)
    for batch in batches:
        groups = fetch_moments(sides, measure, batch, context, limit=_MAX_BATCH_GROUPS) if len(batch) > 1 else None
        if groups and groups.moments.shape[-1] < _MAX_BATCH_GROUPS:
            yield from groups.split_keys()
        else:
            yield from (fetch_moments(sides, measure, [key], context) for key in batch)


def join_conditions(conditions: Sequence[BinCondition]) -> str:
    return " and ".join(condition.text for condition in conditions)


def sum_by_index(moments: Floats, indices: Int64s, length: int) -> Floats:
    """Return the sums of the last axis of `moments` for each index below `length`."""
    sums = [np.bincount(indices, values, length) for moment in moments for values in moment]
    return np.stack(sums, dtype=np.float64).reshape(len(moments), 2, length)


def cover_combinations(required: Sequence[Combination], attributes: Sequence[BinnedAttribute]) -> list[Combination]:
    """Return few sets of attributes, each with a bounded number of cells, such that one contains each of `required`."""
    sizes = [np.count_nonzero(attribute.moments.any(axis=(0, 1))) for attribute in attributes]
    uncovered, covers = set(required), []
    lengths = set(map(len, required))

    def list_covered(indices: set[int]) -> set[Combination]:
        return uncovered.intersection(subset for size in lengths for subset in combinations(sorted(indices), size))

    while uncovered:
        cover = set(max(uncovered, key=lambda entry: (len(entry), prod(sizes[index] for index in entry), entry)))
        while True:
            capacity, count = _MAX_CUBOID_CELLS // prod(sizes[index] for index in cover), len(list_covered(cover))
            fitting = [index for index, size in enumerate(sizes) if size <= capacity and index not in cover]
            gains = {index: len(list_covered(cover | {index})) - count for index in fitting}
            if not any(gains.values()):
                break
            cover.add(max(gains, key=lambda index: gains[index] / np.log(sizes[index] + 1)))
        uncovered -= list_covered(cover)
        covers.append(tuple(sorted(cover)))
    return covers
