"""Aggregates the target of `mine subgroups` into one cell for each combination of bins."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dmql.common.arrays import to_floats, to_numpy
from dmql.common.sql import add_group_by, with_alias
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error
from dmql.kernels.subgroups import BinnedCells, BinRanges
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import profile_usable_attributes
from dmql.mining.subgroups.array_binning import bin_columns, can_bin_in_arrays
from dmql.mining.subgroups.conditions import (
    MAX_UNBINNED_VALUES,
    BinCondition,
    Descriptor,
    assign_bins,
    build_concept_descriptor,
    build_descriptor,
    build_quantile_input,
    is_ordered,
    iter_conditions,
    limit_values,
)
from dmql.mining.subgroups.spec import MineSubgroups, SubgroupTarget, resolve_target
from dmql.mining.subgroups.term_conditions import build_term_descriptors, iter_term_conditions
from dmql.olap.hierarchy_resolution import resolve_generalization
from dmql.physical.operators import Operator, Query
from dmql.preprocessing.derived_features import format_operand
from dmql.preprocessing.text_features import detect_text_attributes, find_tokenized_columns, is_term_indicator
from dmql.statistics.column_profiles import ColumnProfile
from dmql.statistics.quantiles import fetch_exact_quantiles

_MAX_SUM_OF_SQUARES = 1e295
_GROUP_CELLS_SQL = (
    "select $keys, count(*) as row_count, count($y) as target_count, fsum($y) as total, var_pop($y) as variance "
    "from $rows"
)
# Rows seldom share their raw numbers, so each is a cell.
_ROW_CELLS_SQL = (
    "select $keys, 1 as row_count, cast($y is not null as bigint) as target_count, $y as total, 0 as variance "
    "from $rows"
)


@dataclass(frozen=True)
class Population:
    target: SubgroupTarget
    sign: int
    """-1 if the target is negated in `cells` and `baseline`, so that the search always looks for high values."""
    cells: BinnedCells
    conditions: list[BinCondition]
    """Ordered by attribute, with lower bounds first."""
    row_count: int
    baseline: float
    descriptors: list[Descriptor]

    @property
    def num_rows(self) -> int:
        return len(self.cells.measures)

    @cached_property
    def ranges(self) -> BinRanges:
        parts = [condition[1:] for condition in self.conditions]
        return BinRanges(*np.ascontiguousarray(np.array(parts, np.int64).reshape(-1, 4).T))

    def select_attributes(self, indices: list[int]) -> Population:
        """Return the population with only the descriptors at the ascending `indices`."""
        new_indices = {old: new for new, old in enumerate(indices)}
        retained = (condition for condition in self.conditions if condition.attribute in new_indices)
        conditions = [condition._replace(attribute=new_indices[condition.attribute]) for condition in retained]
        cells = self.cells.select_attributes(np.array(indices))
        return replace(self, cells=cells, conditions=conditions, descriptors=[self.descriptors[i] for i in indices])


@dataclass(frozen=True)
class BuildPopulation(Operator[Population]):
    """Profiles and bins the attributes, then aggregates the target for each combination of bins."""

    node: MineSubgroups
    negate_target: bool = False

    def execute(self, context: Context) -> Population:
        spec, target = self.node.spec, resolve_target(self.node, context)
        candidates = [attribute for attribute in spec.attributes if attribute not in self.node.excluded]
        texts = detect_text_attributes(candidates, spec, spec.rows, context)
        calls = find_tokenized_columns(candidates, spec.rows)
        profiles = profile_usable_attributes(spec, context, [*self.node.excluded, *texts, *calls])
        texts += [column for column in calls.values() if column not in texts]
        unbinned = {
            i for i, profile in enumerate(profiles) if _needs_cuts(profile, spec) and can_bin_in_arrays(profile)
        }
        descriptors = _build_descriptors(profiles, unbinned, spec, context)
        descriptors += build_term_descriptors(texts, target, spec, context, needs_significance=bool(profiles))
        if not descriptors:
            raise Error("no attribute remains to describe subgroups", spec.span, "add `in relevance to …`")
        keys = [with_alias(descriptor.key, f"key_{number}") for number, descriptor in enumerate(descriptors, 1)]
        query = spec.rows.build_query(_ROW_CELLS_SQL if unbinned else _GROUP_CELLS_SQL, keys=keys, y=target.value)
        cells, sign = (
            Query(add_group_by(query, 0 if unbinned else len(keys))).run(context),
            -1 if self.negate_target else 1,
        )
        counts = to_floats(cells["target_count"])
        if null_count := int(to_numpy(cells["row_count"]).sum() - counts.sum()):
            context.add_note(f"dropped {format_count(null_count, 'row')} with no target")
        totals = sign * to_numpy(cells["total"])
        with np.errstate(over="ignore", invalid="ignore"):
            baseline = float(totals.sum() / max(counts.sum(), 1))
            excess = totals - counts * baseline
            squares = counts * to_numpy(cells["variance"]) + excess**2 / np.maximum(counts, 1)
            if not squares.sum() < _MAX_SUM_OF_SQUARES or (excess.any() and not squares.any()):
                message = f"the target's values are too {'large' if squares.any() else 'small'} to square"
                raise Error(message, spec.clauses["analyze"], "rescale them")
        bins = np.empty((len(descriptors), len(counts)), np.uint8)
        conditions, bin_counts = list[BinCondition](), [0]
        columns = cells.columns
        for index, (cuts, indices) in bin_columns({index: columns[index] for index in unbinned}, context).items():
            descriptors[index], columns[index] = replace(descriptors[index], cuts=cuts), indices
        for index, descriptor in enumerate(descriptors):
            codes, all_values = assign_bins(descriptor, columns[index])
            mapping, values = limit_values(all_values, np.bincount(codes, counts, len(all_values)))
            name, bins[index] = descriptor.attribute.name, mapping.take(codes)
            if descriptor.cuts is not None:
                context.add_details([f"{name}: {format_count(len(descriptor.cuts), 'cut point')}"])
            if len(values) < len(all_values):
                searched = f"searched only the {len(values)} most frequent"
                context.add_column_note(name, f"{name}: {searched} of {len(all_values):,} values", f"{searched} values")
            if is_term_indicator(descriptor.attribute):
                conditions += iter_term_conditions(name, index, values)
            else:
                conditions += iter_conditions(descriptor, index, format_operand(descriptor.attribute), values)
            bin_counts.append(len(values) + 2)
        binned = BinnedCells(bins, np.stack([counts, totals, squares, excess.clip(0)], axis=1), np.cumsum(bin_counts))
        return Population(target, sign, binned, conditions, int(counts.sum()), baseline, descriptors)


def _needs_cuts(profile: ColumnProfile, spec: MiningSpec) -> bool:
    has_many_values = is_ordered(profile.attribute) and profile.distinct_count > MAX_UNBINNED_VALUES
    return has_many_values and profile.attribute.key not in spec.generalize


def _build_descriptors(
    profiles: list[ColumnProfile], unbinned: Collection[int], spec: MiningSpec, context: Context
) -> list[Descriptor]:
    """The key of a descriptor at one of the indices `unbinned` is the raw value, which the caller must bin."""
    inputs = {
        index: build_quantile_input(profile)
        for index, profile in enumerate(profiles)
        if index not in unbinned and _needs_cuts(profile, spec)
    }
    percentiles = dict(zip(inputs, fetch_exact_quantiles([*inputs.values()], 100, spec.rows, context), strict=True))

    descriptors = []
    for index, attribute in enumerate(profile.attribute for profile in profiles):
        if clause := spec.generalize.get(attribute.key):
            member = resolve_generalization(replace(clause, attribute=attribute), spec.rows, context).sql
            descriptors.append(build_concept_descriptor(attribute, member))
        elif index in unbinned:
            descriptors.append(Descriptor(attribute, attribute.sql))
        else:
            descriptors.append(build_descriptor(attribute, percentiles.get(index)))
    return descriptors
