"""Plans and runs the subgroup search, and builds its result."""

from dataclasses import dataclass, replace
from fractions import Fraction
from math import comb

import numpy as np
import pyarrow as pa

from dmql.common.arrays import to_arrow, to_string_array
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.text import format_count, format_percentage
from dmql.context import Context
from dmql.errors import attach_span
from dmql.kernels.subgroups import MIN_Z_SCORE, ROWS, TOTAL
from dmql.mining.associations.thresholds import has_support, resolve_min_count
from dmql.mining.drill_through.sources import describe_subgroup_rows
from dmql.mining.subgroups.population import BuildPopulation, Population
from dmql.mining.subgroups.search import (
    MAX_REFINEMENTS,
    CandidateSearch,
    Subgroups,
    build_limit_error,
    select_nonredundant,
)
from dmql.mining.subgroups.spec import LOWER, MAX_LENGTH, OVERLAP, MineSubgroups, fetch_frequent_values
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator
from dmql.physical.result_operators import select_row_indices

_DEFAULT_TOP = 10
# The search tries these fractions of the optimistic estimate, then 0, until it finds enough subgroups.
_QUALITY_STEPS = (1 / 4, 1 / 20)
_MAX_UNSCREENED_ATTRIBUTES, _SCREENED_ATTRIBUTE_COUNT = 50, 30
_MAX_TRIPLE_ATTRIBUTES = 1_200
"""At two conditions for each, this many attributes have over MAX_REFINEMENTS descriptions of three."""


def plan_subgroups(node: MineSubgroups, backend: Backend, context: Context) -> Operator[ResultTable]:
    options, top = node.spec.options, node.spec.result_clauses.top or _DEFAULT_TOP
    is_long = MAX_LENGTH in options and options[MAX_LENGTH] > 2 and not has_support(node.spec)
    if is_long and len(node.spec.attributes) > _MAX_TRIPLE_ATTRIBUTES:
        with attach_span(node.spec.span):
            raise build_limit_error(MAX_REFINEMENTS)
    return SearchSubgroups(BuildPopulation(node, options[LOWER]), node, options[MAX_LENGTH], options[OVERLAP], top)


@dataclass(frozen=True)
class SearchSubgroups(Operator[ResultTable]):
    """Emits the `top` non-redundant subgroups. `such that` and `top N by` apply before the redundancy filter."""

    input: Operator[Population]
    node: MineSubgroups
    max_length: int
    max_overlap: Fraction
    top: int

    def execute(self, context: Context) -> ResultTable:
        population = self.input.run(context)
        with attach_span(self.node.spec.span):
            population = self._screen_attributes(population, context)
            subgroups = self._select_subgroups(population, context)
        _add_notes(self.node, population, subgroups, context)
        target = population.target
        mean_formats = dict.fromkeys(("share", "baseline"), PERCENT_FORMAT) if target.is_proportion else {}
        return ResultTable(
            _build_rows(population, subgroups),
            formats={"count": ",", **mean_formats, "lift": ".2f", "z_score": ".1f"},
            view_names=("rules",),
            metadata={"consequent": target.name if target.is_proportion else f"mean {target.name}"},
            subject=target.name,
            row_source=describe_subgroup_rows(self.node.input, target.value, population.descriptors),
        )

    def _start_search(self, population: Population, context: Context) -> CandidateSearch:
        min_count = resolve_min_count(self.node.spec, population.row_count)
        return CandidateSearch(population, min_count, self.max_length, context.thread_pool)

    def _screen_attributes(self, population: Population, context: Context) -> Population:
        """Keep the attributes with the best single conditions, if there are too many for the default `max_length`."""
        count = len(population.descriptors)
        is_feasible = comb(len(population.conditions), self.max_length) <= MAX_REFINEMENTS
        if MAX_LENGTH in self.node.spec.options or count <= _MAX_UNSCREENED_ATTRIBUTES or is_feasible:
            return population
        (singles,) = replace(self._start_search(population, context), max_length=1).iter_subgroups(0)
        ranked = dict.fromkeys([*population.ranges.attributes[singles.conditions[:, 0]].tolist(), *range(count)])
        selected = population.select_attributes(sorted([*ranked][:_SCREENED_ATTRIBUTE_COUNT]))
        names = ", ".join(descriptor.attribute.name for descriptor in selected.descriptors)
        context.add_note(
            f"searched the {_SCREENED_ATTRIBUTE_COUNT} of {count:,} attributes whose single conditions have the "
            f"highest quality (`max_length 2` searches all): {names}"
        )
        return selected

    def _select_subgroups(self, population: Population, context: Context) -> Subgroups:
        clauses, search = self.node.spec.result_clauses, self._start_search(population, context)

        def select_top(candidates: Subgroups) -> Subgroups:
            if clauses.such_that or clauses.top_by:
                rows = _build_rows(population, candidates)
                indices = select_row_indices(rows, context, clauses.such_that, clauses.top_by)
                candidates = candidates.select_rows(indices)
            return select_nonredundant(candidates, population, self.max_overlap, self.top, context.thread_pool)

        for step in () if clauses.top_by else _QUALITY_STEPS:
            # The last length costs the most, and seldom yields enough subgroups if the shorter ones yield few.
            for length, candidates in enumerate(search.iter_subgroups(step * search.optimistic_estimate), 1):
                is_checked = step == _QUALITY_STEPS[0] and 1 < length == self.max_length - 1
                if not len(candidates) or (is_checked and 2 * len(select_top(candidates)) < self.top):
                    break
            else:
                if len(selected := select_top(candidates)) == self.top:
                    return selected
        *_, candidates = search.iter_subgroups(0)
        return select_top(candidates)


def _build_rows(population: Population, subgroups: Subgroups) -> pa.Table:
    texts = [condition.text for condition in population.conditions]
    descriptions = [" and ".join(texts[i] for i in row if i >= 0) for row in subgroups.conditions.tolist()]
    means, baseline = population.sign * subgroups.means + 0.0, population.sign * population.baseline
    columns = {
        "description": to_string_array(descriptions),
        "count": to_arrow(subgroups.measures[:, ROWS].astype(np.int64)),
        "share" if population.target.is_proportion else "mean": to_arrow(means),
        "baseline": to_arrow(np.full(len(subgroups), baseline)),
        "lift": to_arrow(means / baseline) if baseline > 0 else pa.nulls(len(subgroups), pa.float64()),
        "quality": to_arrow(subgroups.compute_qualities(population)),
        "z_score": to_arrow(subgroups.compute_z_scores(population)),
    }
    if not population.target.is_proportion:
        columns["total"] = to_arrow(population.sign * subgroups.measures[:, TOTAL] + 0.0)
    return pa.table(columns)


def _add_notes(node: MineSubgroups, population: Population, subgroups: Subgroups, context: Context) -> None:
    target, row_count, baseline = population.target, population.row_count, population.sign * population.baseline + 0.0
    overall = f"mean {target.name} {baseline:.6g}"
    if target.is_proportion:
        overall = f"{format_percentage(baseline)} have {target.name}"
    context.add_note(format_count(row_count, "row") + (f"; {overall}" if row_count else ""))
    if target.is_proportion and row_count and not baseline and len(node.excluded) == 1:
        values = ", ".join(map(repr, fetch_frequent_values(node.excluded[0], node.input, context)))
        context.add_note(f"no row satisfies the target; {node.excluded[0].name} has values such as {values}")
    elif not len(subgroups):
        context.add_note(f"no subgroup within the limits is {'below' if population.sign < 0 else 'above'} the baseline")
    elif count := int(np.count_nonzero(subgroups.compute_z_scores(population) < MIN_Z_SCORE)):
        context.add_note(f"{format_count(count, 'subgroup')} with a z_score under {MIN_Z_SCORE} may be due to chance")
