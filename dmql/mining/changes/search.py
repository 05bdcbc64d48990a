"""Finds the causes of a change one at a time, each among the rows that no earlier cause selects.

The next cause is the conjunction with the largest margin over the noise threshold of its length. It is tested against
the dispersion of the rows that remain without it, as in the generalized extreme Studentized deviate test.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, compress, groupby
from math import e, factorial, prod, sqrt
from statistics import NormalDist

import numpy as np

from dmql.common.array_types import Floats
from dmql.context import Context
from dmql.mining.changes import effects
from dmql.mining.changes.cuboids import Combination, CuboidSet, join_conditions
from dmql.mining.changes.measures import ROWS
from dmql.mining.changes.transactions import mark_supported_segments
from dmql.mining.subgroups.conditions import BinCondition

type _Axes = list[list[tuple[BinCondition, ...]]]
"""For each attribute of a combination, its tests: a condition, or the two bounds of an interval."""

_FALSE_POSITIVE_RATE = 0.005
_LENGTH_PENALTY = 2
"""The chi-square that another condition must add, besides what the larger number of candidates requires."""
_MIN_CONCENTRATION_GAIN = 1.05
_MIN_SCORE_RATIO = 0.85
_MIN_RELATIVE_EFFECT = 0.03
"""A cause is negligible below this fraction of the largest unexpected difference."""
_MAX_FAILURES = 2
_MAX_PAIRED_DISPERSION = 0.25
_MAX_DISPERSION_TABLES = 15
_MIN_DISPERSION = 1e-9
_DISPERSION_QUANTILE = 0.01
_BACKFITTING_ROUNDS = 4
_BATCH_CANDIDATES = 8192


@dataclass(frozen=True)
class Cause:
    conditions: tuple[BinCondition, ...]
    description: str
    """`conditions`, and the negation of each earlier cause with which they share rows."""
    moments: Floats


@dataclass(frozen=True)
class _Candidate:
    conditions: tuple[BinCondition, ...]
    score: float
    threshold: float
    effect: float
    moments: Floats
    inner_score: float = 0
    """The score within the rows of the shorter candidate that this one refines, if any."""

    def compute_margin(self, dispersion: float) -> float:
        return self.score / dispersion - self.threshold

    def is_better_than(self, shorter: _Candidate, dispersion: float, inner_threshold: float) -> bool:
        """`inner_threshold` is the score that the added conditions need within the rows of `shorter`."""
        if set(shorter.conditions) < set(self.conditions) and shorter.compute_margin(dispersion) > 0:
            # A condition that only omits an extreme row lowers the variance, but does not concentrate the effect.
            gain = (self.effect / shorter.effect) ** 2 * shorter.moments[ROWS].sum() / self.moments[ROWS].sum()
            if gain < _MIN_CONCENTRATION_GAIN:
                return False
            # A large effect adds to the variance of both, so their scores differ less than a direct test shows.
            inner_score = effects.score_segments(self.moments, shorter.moments, dispersion)[0]
            if self.score > _MIN_SCORE_RATIO * shorter.score and inner_score > inner_threshold * dispersion:
                return True
        return self.compute_margin(dispersion) > shorter.compute_margin(dispersion) + _LENGTH_PENALTY


@dataclass(frozen=True)
class _Remainder:
    """The rows that no cause selects, and the level of their noise."""

    cuboids: CuboidSet
    combinations: Sequence[Combination]

    @cached_property
    def _residuals(self) -> tuple[Floats, int, int]:
        """The mean squared residual of each test, and the largest and the total degrees of freedom of the tables."""
        pairs = [combination for combination in self.combinations if len(combination) == 2]
        step = len(pairs) // _MAX_DISPERSION_TABLES + 1
        for tested in (pairs[::step], [combination for combination in self.combinations if len(combination) == 1]):
            fits = [_fit_main_effects(self.cuboids.get_table(entry), self.cuboids.totals) for entry in tested]
            if fits := [(squares / degrees, degrees) for squares, degrees in fits if degrees > 0]:
                means, degrees = zip(*fits, strict=True)
                # Without pairs, the residuals include real effects, so they are no evidence of overdispersion.
                return (
                    np.median(means, axis=0).clip(0, np.inf if len(tested[0]) == 2 else 1),
                    max(degrees),
                    sum(degrees),
                )
        return np.ones(1), 1, 1

    @property
    def is_paired(self) -> bool:
        """Whether row counts vary less than chance allows, as when each side has one row per store and product."""
        return bool(self._residuals[0][ROWS] < _MAX_PAIRED_DISPERSION)

    @property
    def dispersion(self) -> float:
        """The factor by which variances differ from those of independent rows; it exceeds 1 if rows are clustered."""
        means, max_degrees, total_degrees = self._residuals
        estimate = float(means.max())
        if self.is_paired:
            # This is an upper confidence bound, by Chernoff's inequality.
            return max(min(estimate * e * _DISPERSION_QUANTILE ** (-2 / max_degrees), 1), _MIN_DISPERSION)
        return estimate if estimate > 1 + 3 * sqrt(2 / total_degrees) else 1


def _fit_main_effects(table: Floats, totals: Floats) -> tuple[Floats, int]:
    """Return each test's sum of squared z-scores after removing row and column effects, and its degrees of freedom."""
    counts = table[ROWS].sum(axis=0).reshape(table.shape[2], -1)
    rows, columns = np.nonzero(counts)
    roots, cells = np.sqrt(counts[rows, columns]), table.reshape(*table.shape[:2], *counts.shape)[:, :, rows, columns]
    residuals = np.stack(effects.compute_z_scores(cells, totals))
    factors = (rows, columns) if table.ndim > 3 else (columns,)
    for levels in factors * _BACKFITTING_ROUNDS:
        sizes = np.bincount(levels, roots**2)[levels]
        for values in residuals:
            values -= roots * np.bincount(levels, values * roots)[levels] / sizes
    return (residuals**2).sum(axis=1), len(rows) - 1 - sum(len(np.unique(levels)) - 1 for levels in factors)


@dataclass(frozen=True)
class CauseSearch:
    cuboids: CuboidSet
    combinations: Sequence[Combination]
    max_length: int

    def find_causes(self, limit: int, context: Context) -> list[Cause]:
        """Return at most `limit` causes, in the order in which they were found."""
        states, causes = [_Remainder(self.cuboids, self.combinations)], list[Cause]()
        accepted_count, max_effect = 0, 0.0
        while len(causes) < limit and len(causes) - accepted_count < _MAX_FAILURES:
            candidates = self._find_best_candidates(states[-1], _MIN_RELATIVE_EFFECT * max_effect, context)
            if not (selection := self._select_candidate(candidates, states[-1], context)):
                break
            best, remainder = selection
            causes.append(self._build_cause(best.conditions, causes, [state.cuboids for state in states]))
            states.append(remainder)
            max_effect = max(max_effect, best.effect)
            if best.compute_margin(remainder.dispersion) > 0:
                accepted_count = len(causes)
            elif best.compute_margin(1) <= 0 and not remainder.is_paired:
                break
        if not accepted_count or states[accepted_count].is_paired:
            return causes[:accepted_count]
        return self._drop_unsupported_causes(causes[:accepted_count], context)

    def _drop_unsupported_causes(self, causes: list[Cause], context: Context) -> list[Cause]:
        """Return `causes` without those that a few transactions explain, whose rows the others no longer exclude."""
        descriptions = [cause.description for cause in causes]
        is_supported = mark_supported_segments(self.cuboids.sides, self.cuboids.measure, descriptions, context)
        if is_supported.all():
            return causes
        states, retained = [self.cuboids], list[Cause]()
        for cause in compress(causes, is_supported):
            if retained:
                states.append(states[-1].exclude_rows(retained[-1].conditions, context))
            retained.append(self._build_cause(cause.conditions, retained, states))
        return retained

    def _select_candidate(
        self, candidates: list[_Candidate], state: _Remainder, context: Context
    ) -> tuple[_Candidate, _Remainder] | None:
        """Return the longest of `candidates` that is better than all shorter ones, and the rows without it."""
        # Only the remainder shows whether the rows are paired, but regrouping a large input for that is slow.
        min_dispersion = _MIN_DISPERSION if state.is_paired or len(self.cuboids.cuboids) == 1 else 1
        candidates = [candidate for candidate in candidates if candidate.compute_margin(min_dispersion) > 0]

        def is_improvement(index: int, dispersion: float) -> bool:
            longer, threshold = candidates[index], self._compute_threshold(1)
            return all(longer.is_better_than(shorter, dispersion, threshold) for shorter in candidates[:index])

        for index, candidate in reversed(list(enumerate(candidates))):
            if is_improvement(index, min_dispersion):
                remainder = self._remove_rows(state, candidate, context)
                if is_improvement(index, remainder.dispersion):
                    return candidate, remainder
        return None

    def _remove_rows(self, state: _Remainder, candidate: _Candidate, context: Context) -> _Remainder:
        """Regroup a large input only if an estimate of the remainder shows more than noise, so the search goes on."""
        if len(state.cuboids.cuboids) > 1:
            estimate = _Remainder(state.cuboids.estimate_remainder(candidate.conditions), self.combinations)
            candidates = self._find_best_candidates(estimate, 0, context)
            is_noise = all(other.compute_margin(1) <= 0 for other in candidates)
            if is_noise and estimate.dispersion == 1 and not estimate.is_paired:
                return estimate
        return _Remainder(state.cuboids.exclude_rows(candidate.conditions, context), self.combinations)

    def _find_best_candidates(self, state: _Remainder, min_effect: float, context: Context) -> list[_Candidate]:
        """Return the best conjunction of each length, shortest first."""
        best: dict[int, _Candidate] = {}
        for length, tables in self._tables_by_length.items() if state.cuboids.totals[ROWS].all() else ():
            if candidate := self._search_tables(state, tables, min_effect, context):
                best[length] = candidate
        # The scores of a large effect barely tell its rows from a superset, so the superset is searched by itself too.
        for length in range(2, self.max_length + 1):
            if (parent := best.get(length - 1)) and length in best:
                child = self._search_tables(state, self._iter_refinement_axes(parent), min_effect, context, parent)
                is_comparable = child and child.score > _MIN_SCORE_RATIO * best[length].score
                if (
                    child
                    and is_comparable
                    and child.inner_score > self._compute_threshold(1) * min(state.dispersion, 1)
                ):
                    best[length] = child
        return [best[length] for length in sorted(best)]

    def _search_tables(
        self,
        state: _Remainder,
        tables: Iterable[_Axes],
        min_effect: float,
        context: Context,
        parent: _Candidate | None = None,
    ) -> _Candidate | None:
        """Return the first combination of tests with the highest score, within the rows of `parent` if it is given."""
        best, best_rank, dispersion = None, 0.0, min(state.dispersion, 1)
        totals = state.cuboids.totals
        for batch in _batch_tables(tables):
            context.thread_pool.check_cancelled()
            parts = [
                _sum_ranges(state.cuboids.get_table(tuple(axis[0][0].attribute for axis in axes)), axes)
                for axes in batch
            ]
            moments = np.concatenate(parts, axis=-1)
            counts = moments[ROWS].sum(axis=0)
            indices = np.flatnonzero((counts > 0) & (counts < (parent.moments if parent else totals)[ROWS].sum()))
            segments = moments.take(indices, axis=-1)
            sizes = abs(effects.compute_unexpected_differences(segments, totals))
            ranks = scores = round_significant(
                effects.score_segments(segments, totals, dispersion) * (sizes > min_effect)
            )
            if parent:
                inner_scores = round_significant(effects.score_segments(segments, parent.moments, dispersion))
                ranks = inner_scores * (scores > _MIN_SCORE_RATIO * parent.score)
            if (rank := np.nanmax(ranks, initial=0)) > best_rank:
                top = int((ranks == rank).argmax())
                conditions = _locate_tests(batch, int(indices[top]))
                threshold, inner_score = self._compute_threshold(len(conditions)), rank if parent else 0
                best = _Candidate(conditions, scores[top], threshold, sizes[top], segments[..., [top]], inner_score)
                best_rank = rank
        return best

    def _iter_refinement_axes(self, parent: _Candidate) -> Iterator[_Axes]:
        """Yield the tests of `parent` with the conditions of each attribute that it can be combined with."""
        fixed = {index: [tuple(tests)] for index, tests in groupby(parent.conditions, lambda test: test.attribute)}
        for combination in self.combinations:
            if len(combination) == len(fixed) + 1 and fixed.keys() < set(combination):
                yield [fixed.get(index) or self._list_tests(index) for index in combination]

    def _list_tests(self, index: int) -> list[tuple[BinCondition, ...]]:
        return [(condition,) for condition in self.cuboids.attributes[index].conditions]

    @cached_property
    def _tables_by_length(self) -> dict[int, list[_Axes]]:
        tables = defaultdict(list)
        for combination in self.combinations:
            for axes in self._iter_axes(combination):
                tables[sum(len(axis[0]) for axis in axes)].append(axes)
        return tables

    def _iter_axes(self, combination: Combination) -> Iterator[_Axes]:
        """Yield the tests of each attribute: one condition each, or an interval of two for one attribute."""
        singles = list(map(self._list_tests, combination))
        yield singles
        for position, index in enumerate(combination) if len(combination) < self.max_length else ():
            if intervals := self._intervals[index]:
                yield [*singles[:position], intervals, *singles[position + 1 :]]

    @cached_property
    def _intervals(self) -> list[list[tuple[BinCondition, ...]]]:
        bounds = [[test for test in attribute.conditions if test.end] for attribute in self.cuboids.attributes]
        return [
            [
                (lower, upper)
                for lower, upper in combinations(tests, 2)
                if lower.end < upper.end and lower.low < upper.high
            ]
            for tests in bounds
        ]

    def _compute_threshold(self, length: int) -> float:
        """Return the chi-square that noise exceeds at the false positive rate, by Bonferroni's correction."""
        count = sum(attribute.value_count + 1 for attribute in self.cuboids.attributes) ** length / factorial(length)
        return NormalDist().inv_cdf(_FALSE_POSITIVE_RATE / (2 * self.max_length * count)) ** 2

    def _build_cause(
        self, conditions: tuple[BinCondition, ...], earlier: list[Cause], states: list[CuboidSet]
    ) -> Cause:
        moments, texts = [state.sum_moments(conditions) for state in states], [join_conditions(conditions)]
        for cause, with_cause, without_cause in zip(earlier, moments, moments[1:], strict=False):
            if with_cause[ROWS].sum() > without_cause[ROWS].sum():
                tests = [test for test in cause.conditions if test not in conditions] or cause.conditions
                has_nulls = any(self.cuboids.attributes[test.attribute].moments[ROWS, :, -2].any() for test in tests)
                text = join_conditions(tests)
                texts.append(f"({text}) is not true" if has_nulls else f"not ({text})")
        return Cause(conditions, " and ".join(texts), moments[-1])


def _batch_tables(tables: Iterable[_Axes]) -> Iterator[list[_Axes]]:
    """Group small tables, since NumPy's cost per call exceeds that of scoring their candidates."""
    batch, size = list[_Axes](), 0
    for axes in tables:
        batch.append(axes)
        size += prod(map(len, axes))
        if size >= _BATCH_CANDIDATES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _locate_tests(batch: list[_Axes], index: int) -> tuple[BinCondition, ...]:
    """Return the conditions of the candidate at `index` in the concatenated tables of `batch`."""
    for axes in batch:
        if index < (size := prod(shape := list(map(len, axes)))):
            position = np.unravel_index(index, shape)
            return tuple(test for axis, offset in zip(axes, position, strict=True) for test in axis[offset])
        index -= size
    raise AssertionError(index)


def _sum_ranges(table: Floats, axes: _Axes) -> Floats:
    """Return the moments of each combination of one test from each of `axes`, along a single last axis."""
    for axis, tests in enumerate(axes, 2):
        lows, highs = np.array([test[0].low for test in tests]), np.array([test[-1].high for test in tests])
        if (highs - lows == 1).all():
            table = table.take(lows, axis)
        else:
            # Differences of cumulative sums would lose a small bin that follows a large one.
            bins = np.arange(table.shape[axis]).reshape(-1, 1)
            membership = ((lows <= bins) & (bins < highs)).astype(np.float64)
            table = np.moveaxis(np.tensordot(table, membership, ([axis], [0])), -1, axis)
    return table.reshape(*table.shape[:2], -1)


def round_significant(values: Floats) -> Floats:
    """Round to 24 bits, so that the order in which rows were summed does not break ties."""
    mantissas, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.round(mantissas * 2**24), exponents - 24))
