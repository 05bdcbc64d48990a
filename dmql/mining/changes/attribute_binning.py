"""Groups the two sides by each attribute, drops those that restate the sides, and selects the combinations to test."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import prod

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Floats
from dmql.context import Context
from dmql.mining.attribute_selection import report_excluded
from dmql.mining.changes import effects
from dmql.mining.changes.cuboids import (
    BinnedAttribute,
    Combination,
    CuboidSet,
    MomentCuboid,
    cover_combinations,
    iter_key_groups,
    sum_by_index,
)
from dmql.mining.changes.descriptors import build_descriptors, format_operand
from dmql.mining.changes.measures import ROWS
from dmql.mining.changes.search import round_significant
from dmql.mining.changes.sides import SideMoments, Sides, fetch_moments
from dmql.mining.changes.spec import MineChanges
from dmql.mining.subgroups.conditions import MAX_UNBINNED_VALUES, Descriptor, assign_bins, iter_conditions, limit_values

_MAX_COMBINED_ATTRIBUTES = {2: 20, 3: 8}
"""By length: only this many attributes, those with the highest scores on their own, are combined."""
_MAX_TABLE_CANDIDATES = 300_000
_MAX_BOUNDED_VALUES = 5 * MAX_UNBINNED_VALUES
_MAX_SEPARATION, _MAX_DATE_SEPARATION = 0.85, 0.3


@dataclass(frozen=True)
class CauseSpace:
    cuboids: CuboidSet
    combinations: list[Combination]


def build_search_space(
    node: MineChanges, sides: Sides, totals: Floats, max_length: int, max_unsplit_rows: int, context: Context
) -> CauseSpace | None:
    """Return None if no attribute can explain the change."""
    dates = [
        entry for entry in node.attributes if node.periods and entry.type.is_date and not node.spec.is_explicit(entry)
    ]
    restating = [attribute.name for attribute in dates]
    estimates = build_descriptors(
        node, [entry for entry in node.attributes if entry not in dates], sides.pooled_rows, context
    )
    keys, measure = [descriptor.key for descriptor, _ in estimates], node.measure
    cells = fetch_moments(sides, measure, keys, context) if totals[ROWS].sum() <= max_unsplit_rows else None
    key_counts = [(descriptor.key, count) for descriptor, count in estimates]
    key_groups = cells.split_keys() if cells else iter_key_groups(sides, measure, key_counts, context)
    attributes: list[BinnedAttribute] = []
    retained = []
    for index, ((descriptor, _), groups) in enumerate(zip(estimates, key_groups, strict=True)):
        values, moments = sum_by_bin(descriptor, groups)
        if _restates_sides(descriptor, moments[ROWS]):
            restating.append(descriptor.attribute.name)
        elif np.count_nonzero(moments[ROWS].sum(axis=0)) > 1:
            attributes.append(
                _limit_bins(descriptor, len(attributes), format_operand(descriptor), values, moments, totals)
            )
            retained.append(index)
    report_excluded(list(dict.fromkeys(restating)), "as restating the two sides", context)
    if not attributes:
        return None
    selected = _select_combinations(attributes, totals, max_length, context)
    cuboids = CuboidSet(sides, measure, attributes, [])
    if cells:
        groups = SideMoments([cells.keys[index] for index in retained], cells.moments)
        return CauseSpace(
            replace(cuboids, cuboids=[MomentCuboid.from_groups(groups, dict(enumerate(attributes)))]), selected
        )
    fetched = [cuboids.fetch_cuboid(cover, context) for cover in cover_combinations(selected, attributes)]
    return CauseSpace(replace(cuboids, cuboids=fetched), selected)


def sum_by_bin(descriptor: Descriptor, groups: SideMoments) -> tuple[pa.Array, Floats]:
    """Return the key of each bin of `descriptor`, and the moments of those bins and of NULL."""
    bins, values = assign_bins(descriptor, groups.keys[0])
    return values, sum_by_index(groups.moments, bins, len(values) + 1)


def _restates_sides(descriptor: Descriptor, counts: Floats) -> bool:
    """Return whether a row's bin nearly determines its side. `counts` has shape (sides, bins)."""
    separation = 1 - (counts / counts.sum(axis=1, keepdims=True)).min(axis=0).sum()
    # Bins of a few rows separate the sides by chance.
    row_counts = counts.sum(axis=0)
    smaller_fraction = counts.sum(axis=1).min() / counts.sum()
    by_chance = row_counts @ (1 - smaller_fraction) ** (row_counts - 1).clip(0) / counts.sum()
    limit = _MAX_DATE_SEPARATION if descriptor.attribute.type.is_date else _MAX_SEPARATION
    return bool(separation > limit + (1 - limit) * by_chance + 1e-9)


def _limit_bins(
    descriptor: Descriptor, index: int, operand: str, values: pa.Array, moments: Floats, totals: Floats
) -> BinnedAttribute:
    """Merge the values beyond the limit, which have the lowest scores, into one bin."""
    mapping, retained = limit_values(values, round_significant(effects.score_segments(moments, totals)))
    if len(values) > _MAX_BOUNDED_VALUES:
        descriptor = replace(descriptor, has_bounds=False)
    merged = sum_by_index(moments, mapping, len(retained) + 2)
    conditions = list(iter_conditions(descriptor, index, operand, retained))
    other_value = values[int(mapping.argmax())].as_py() if len(retained) < len(values) else None
    return BinnedAttribute(descriptor, operand, retained, merged, conditions, len(values), other_value)


def _select_combinations(
    attributes: Sequence[BinnedAttribute], totals: Floats, max_length: int, context: Context
) -> list[Combination]:
    # The best of k values has a score of about 2 ln k by chance.
    scores = [
        effects.score_segments(entry.moments, totals).max() - 2 * np.log(entry.value_count + 1) for entry in attributes
    ]
    ranking = np.argsort(-round_significant(np.array(scores)), kind="stable").tolist()
    selected: list[Combination] = [(index,) for index in range(len(attributes))]
    for length in range(2, max_length + 1):
        if len(attributes) > (limit := _MAX_COMBINED_ATTRIBUTES[length]):
            context.add_note(
                f"combinations of {length} use the {limit} of {len(attributes):,} attributes that changed most"
            )
        for combination in combinations(sorted(ranking[:limit]), length):
            is_distinct = len({attributes[index].descriptor.attribute.key for index in combination}) == length
            if (
                is_distinct
                and prod(len(attributes[index].conditions) for index in combination) <= _MAX_TABLE_CANDIDATES
            ):
                selected.append(combination)
    return selected
