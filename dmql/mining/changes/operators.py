"""Plans and runs `mine changes`."""

from dataclasses import dataclass, field

import numpy as np

from dmql.common.array_types import Floats
from dmql.common.arrays import to_numpy
from dmql.common.result_table import ResultTable
from dmql.context import Context
from dmql.mining.changes import effects
from dmql.mining.changes.attribute_binning import build_search_space, sum_by_bin
from dmql.mining.changes.cuboids import BinnedAttribute, join_conditions
from dmql.mining.changes.descriptors import bind_segment_index, build_descriptors, format_operand
from dmql.mining.changes.measures import ROWS, MeasureForm
from dmql.mining.changes.result import Segments, build_result, report_change, report_no_cause
from dmql.mining.changes.search import CauseSearch
from dmql.mining.changes.sides import SelectPeriods, Sides, VersusSides, fetch_measure, fetch_moments
from dmql.mining.changes.spec import MAX_LENGTH, MineChanges
from dmql.mining.subgroups.conditions import iter_conditions
from dmql.mining.time_series.series import plan_series
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator

MAX_UNSPLIT_LOCAL_ROWS, _MAX_UNSPLIT_REMOTE_ROWS = 200_000, 10_000
_DEFAULT_TOP = 10


def plan_changes(node: MineChanges, backend: Backend, context: Context) -> Operator[ResultTable]:
    sides: Operator[Sides]
    if node.periods:
        sides = SelectPeriods(plan_series(node.periods), node.periods)
    else:
        after, before = node.spec.classes
        sides = VersusSides(after.rows, before.rows, (before.name, after.name))
    if node.lists_values:
        return ListValueChanges(sides, node)
    limit = max(node.spec.result_clauses.top or 0, _DEFAULT_TOP)
    max_unsplit_rows = MAX_UNSPLIT_LOCAL_ROWS if backend is Backend.LOCAL else _MAX_UNSPLIT_REMOTE_ROWS
    return SearchCauses(sides, node, node.spec.options[MAX_LENGTH], limit, max_unsplit_rows)


@dataclass(frozen=True)
class ListValueChanges(Operator[ResultTable]):
    """Emits the change of each value, or each range, of one attribute."""

    input: Operator[Sides]
    node: MineChanges

    def execute(self, context: Context) -> ResultTable:
        node, sides = self.node, self.input.run(context)
        ((descriptor, _),) = build_descriptors(node, node.attributes, sides.pooled_rows, context)
        groups = fetch_moments(sides, node.measure, [descriptor.key], context)
        keys, moments = sum_by_bin(descriptor, groups)
        operand = format_operand(descriptor)
        conditions = list(iter_conditions(descriptor, 0, operand, keys))
        # A bin is described by its equality, else by the bounds that end at it.
        equalities = {test.low: [test] for test in conditions if not test.end}
        bins = np.flatnonzero(moments[ROWS].any(axis=0)).tolist()
        tests = [
            equalities.get(index)
            or [test for test in conditions if test.end and index == (test.low if test.end < 0 else test.high - 1)]
            for index in bins
        ]
        values = effects.compute_values(moments).copy()
        if node.measure.proxy:
            attribute = BinnedAttribute(descriptor, operand, keys, moments, conditions, len(keys))
            for side, rows in enumerate(sides.rows):
                (side_keys,), side_values = fetch_measure(rows, node.measure, [descriptor.key], context)
                values[side, attribute.locate_bins(side_keys)] = side_values
        descriptions = [join_conditions(entry) or "true" for entry in tests]
        total = _compute_total(node, sides, moments.sum(axis=-1, keepdims=True), context)
        return build_result(node.measure, sides, Segments(descriptions, moments[..., bins], values[:, bins]), total)


@dataclass(frozen=True)
class SearchCauses(Operator[ResultTable]):
    """Emits up to `limit` disjoint segments whose change differs from that of the other rows by more than noise."""

    input: Operator[Sides]
    node: MineChanges
    max_length: int
    limit: int
    max_unsplit_rows: int = field(repr=False)
    """Up to this many rows are grouped by all attributes at once, which may give as many groups."""

    def execute(self, context: Context) -> ResultTable:
        node, sides = self.node, self.input.run(context)
        totals = fetch_moments(sides, node.measure, [], context).moments.sum(axis=-1, keepdims=True)
        total = _compute_total(node, sides, totals, context)
        space = None
        if totals[ROWS].all():
            space = build_search_space(node, sides, totals, self.max_length, self.max_unsplit_rows, context)
        search = space and CauseSearch(space.cuboids, space.combinations, self.max_length)
        if not (causes := search.find_causes(self.limit, context) if search else []):
            report_no_cause(node.measure, sides, totals, space.cuboids.attributes if space else [], context)
        descriptions = [cause.description for cause in causes]
        moments = np.stack([cause.moments for cause in causes], axis=-1) if causes else totals[..., :0]
        values = effects.compute_values(moments).copy()
        if node.measure.proxy and causes:
            context.add_note(f"the causes are those of {node.measure.proxy}")
            for side, rows in enumerate(sides.rows):
                segment_index = bind_segment_index(descriptions, rows, context)
                (keys,), side_values = fetch_measure(rows, node.measure, [segment_index], context)
                indices = to_numpy(keys)
                values[side, indices[indices >= 0]] = side_values[indices >= 0]
        return build_result(node.measure, sides, Segments(descriptions, moments, values), total)


def _compute_total(node: MineChanges, sides: Sides, totals: Floats, context: Context) -> Segments:
    """Return the segment of all rows, whose moments are `totals`, and report its change."""
    values = effects.compute_values(totals)
    if node.measure.proxy:
        values = np.stack([fetch_measure(rows, node.measure, [], context)[1] for rows in sides.rows])
        values = np.nan_to_num(values) if node.measure.form is MeasureForm.SUM else values
    total = Segments(["true"], totals, values)
    report_change(node.measure, sides, total, context)
    return total
