"""Implements `using auto`: several tests, each calibrated to normal scores, of which a row gets the highest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import log
from statistics import NormalDist
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.array_types import Flags, Floats, Int64s
from dmql.common.arrays import to_arrow, to_string_array
from dmql.common.thread_pool import ThreadPool
from dmql.errors import Error
from dmql.kernels.outliers import (
    NEIGHBOR_COUNT,
    Float32s,
    compute_isolation_scores,
    compute_neighbor_distances,
    find_neighbors,
)
from dmql.mining.outliers import reasons
from dmql.mining.outliers.multivariate import MultivariateScorer, RowScores
from dmql.mining.outliers.result import format_group_scope, format_range_reasons
from dmql.preprocessing.feature_matrix import FeatureMatrix, get_array
from dmql.preprocessing.feature_space import FeatureSpace
from dmql.preprocessing.locations import Location
from dmql.preprocessing.normal_scores import MAX_MAGNITUDE, NormalScaler, fit_normal_scaler

_DEFAULT_THRESHOLD = 3.5
_USUAL_SCORE = 2.0
"""A usual range ends at this score, and a row at or below it needs no explanation."""
_USUAL_REASON = "no value or combination is unusual"
_MIN_RANGE_SCORE = 3.0
"""Below this score, range tests only add noise to the ranking of the joint tests."""
_LINEAR_SCORE = 10
"""Scores grow logarithmically above this value."""
_MIN_JOINT_ROWS = 20
_MIN_WIDE_TESTS, _MAX_WIDE_ROWS_PER_TEST = 10, 10
"""With this many tests and this few rows, some tails are underestimated, so the scores are recalibrated."""
_RECALIBRATION_QUANTILES = (0.5, 0.85)
_MIN_TAIL_SLOPE = 0.25
"""Bounds the recalibration, so that gross errors pass even if many rows have one."""
_REFERENCE_ROWS, _PEER_COUNT = 2_048, 20
_REGRESSION_ROWS, _MIN_ROWS_PER_PREDICTOR = 20_000, 4
_MAX_UNEXPLAINED_VARIANCE = 0.5
_MIN_STDDEV = 1e-6
_MIN_DISTANCE_VARIATION, _MIN_ISOLATION_VARIATION = 0.4, 0.12
"""Over the square root of the dimensions, these bound the relative spread of scores, which is 0 on a regular grid."""
_IMPLAUSIBLE_WEIGHT = 1e-6
_RIDGE = 1e-8
_MIN_RESIDUAL_SPREAD = 1e-3
"""In standard deviations of the attribute. Without it, rounding error in an exact relation would be scored."""
_MIN_WEIGHT = 0.05
_MAX_NAMED_PREDICTORS = 2
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MIN_PARALLEL_ROWS = 20_000
_BYTES_PER_CELL = 64
"""The peak size of all copies of one value."""


class _RangeTest(NamedTuple):
    """Tests one attribute, or its residual, against its own distribution."""

    scores: Floats
    """Non-negative, and not yet corrected for the number of tests."""
    format_reasons: Callable[[Int64s, float], pa.Array]
    """Takes rows and the score at which the usual range ends."""
    compute_weights: Callable[[Int64s], Floats | float] = lambda rows: 1.0
    """Returns the preference for this test as the reason of the given rows."""


@dataclass(frozen=True)
class ScoreByEnsemble(MultivariateScorer):
    seed: int

    EXAMINES_DATES: ClassVar[bool] = True

    def compute_default_threshold(self, attribute_count: int) -> float:
        return _DEFAULT_THRESHOLD

    def order_rows(self, matrix: FeatureMatrix) -> Int64s:
        """Order rows by a hash of their values, so that samples and sums do not depend on the source's order."""
        hashes = np.full(matrix.num_rows, self.seed, np.uint64)
        for values in map(get_array, matrix.features):
            hashes += values.view(f"u{values.itemsize}")
            for _ in range(2):
                hashes ^= hashes >> np.uint64(32)
                hashes *= _HASH_MULTIPLIER
        return np.argsort(hashes)

    def compute_scores(self, space: FeatureSpace, pool: ThreadPool) -> RowScores:
        scope, row_count = format_group_scope(self.spec), space.num_rows
        if pool.limit_by_memory(cell_count := row_count * len(space.features), _BYTES_PER_CELL) < cell_count:
            message = f"{row_count:,} rows of {len(space.features):,} attributes do not fit in `memory_limit`"
            raise Error(message, hint="add `with sample 10%`, or choose `using iqr`, which runs in SQL")
        map_jobs = pool.map if row_count >= _MIN_PARALLEL_ROWS else lambda function, jobs: list(map(function, jobs))
        tests = map_jobs(partial(_test_attribute, space, scope), range(len(space.axes)))
        tests += [_test_location(space, location, scope, pool) for location in space.locations]
        stages = [_combine_tests(tests, row_count, reasons.MAX_REASONS)]
        if row_count >= _MIN_JOINT_ROWS and (space.categories or len(space.axes) + len(space.locations) > 1):
            imputed = replace(space, points=space.impute_missing(pool))
            values = _restore_units(imputed)
            regressions = _plan_regressions(space, values, stages[0].values <= _DEFAULT_THRESHOLD, scope)
            # One wrong value inflates the residuals of all related attributes, so report only one.
            residuals = _combine_tests(map_jobs(lambda run_test: run_test(), regressions), row_count, 1)

            def explain_residuals(rows: Int64s) -> pa.Array:
                """A value far from all others is the likelier cause, even if its long tail lets it pass alone."""
                detached = reasons.describe_detached_values(space, values, scope, rows)
                return pc.coalesce(detached, residuals.explain_rows(rows))

            stages.append(RowScores(residuals.values, explain_residuals))
            stages.append(self._test_jointly(imputed, values, pool))
        by_stage = np.array([stage.values for stage in stages])
        if len(stages) > 1:
            by_stage[:-1][by_stage[:-1] < _MIN_RANGE_SCORE] = -np.inf
        scores = by_stage.max(axis=0)

        def explain_rows(rows: Int64s) -> pa.Array:
            # Prefer the simplest explanation among the tests that a row fails.
            selected = (by_stage[:, rows] >= np.minimum(scores[rows], _DEFAULT_THRESHOLD)).argmax(axis=0)
            selected[scores[rows] <= _USUAL_SCORE] = len(stages)
            explainers = [stage.explain_rows for stage in stages]
            explainers.append(lambda usual: to_string_array([_USUAL_REASON]).take(to_arrow(np.zeros_like(usual))))
            parts = [explainers[index](rows[selected == index]) for index in np.unique(selected)]
            return pa.concat_arrays(parts).take(to_arrow(np.argsort(np.argsort(selected, kind="stable"))))

        # Softplus keeps the order and makes every score positive, so that `threshold 0` selects all rows.
        positive = np.logaddexp(0, 4 * np.maximum(scores, -3)) / 4
        compressed = np.minimum(positive, _LINEAR_SCORE) * (1 + np.log(np.maximum(positive / _LINEAR_SCORE, 1)))
        return RowScores(compressed.round(7), explain_rows)

    def _test_jointly(self, space: FeatureSpace, values: Floats, pool: ThreadPool) -> RowScores:
        """Score rows by the distance to their neighbors, and by isolation, which also finds a group of outliers."""
        dense = space.to_dense(pool).T if space.categories else space.points.numbers
        columns, references = _to_centered(dense), _sample_rows(space.num_rows, _REFERENCE_ROWS)
        for column, axis in zip(columns, space.axes, strict=False):
            column /= 1 if axis.moments.is_binary else max(axis.stddev, _MIN_STDDEV)
        distances = compute_neighbor_distances(columns, references, pool)
        scores = _calibrate_scores(distances, _MIN_DISTANCE_VARIATION / len(columns) ** 0.5)
        if space.categories:
            counts = zip(space.category_counts, space.points.codes, strict=True)
            values = np.vstack([values, *(by_code[codes] for by_code, codes in counts)], dtype=float)
        isolation = scores
        if len(values):
            min_variation = _MIN_ISOLATION_VARIATION / len(values) ** 0.5
            isolation = _calibrate_scores(compute_isolation_scores(values, self.seed, pool), min_variation)
        scores, is_isolated = np.maximum(scores, isolation), isolation > scores

        def explain_rows(rows: Int64s) -> pa.Array:
            peers = find_neighbors(columns, rows, references, min(_PEER_COUNT, len(references) // 4), pool)
            local = reasons.describe_local_deviations(space, rows, peers)
            overall = reasons.describe_global_deviations(space, format_group_scope(self.spec), rows)
            # The neighbors of an isolated row may be outliers too.
            return pc.coalesce(local.take(to_arrow(np.arange(len(rows)), ~is_isolated[rows])), overall, local)

        return RowScores(scores, explain_rows)


def _sample_rows(row_count: int, max_count: int) -> Int64s:
    """Return evenly spaced rows. In hash order they are a random sample, with duplicates in proportion."""
    count = min(row_count, max_count)
    return np.arange(count) * row_count // count


def _to_centered(columns: Floats) -> Float32s:
    return np.subtract(columns, columns.mean(axis=1, keepdims=True), out=np.empty(columns.shape, np.float32))


def _calibrate_scores(values: Floats, min_relative_spread: float) -> Floats:
    return fit_normal_scaler(values, min_relative_spread * float(np.median(values))).compute_scores(values)


def _get_scaler(space: FeatureSpace, index: int) -> NormalScaler:
    scaler = space.axes[index].scaler
    assert isinstance(scaler, NormalScaler)
    return scaler


def _restore_units(space: FeatureSpace) -> Floats:
    """Return the numeric attributes of the imputed `space` in their own units, with shape (attributes, rows)."""
    values = np.empty((len(space.axes), space.num_rows))
    for index, axis in enumerate(space.axes):
        np.clip(axis.feature.values, -MAX_MAGNITUDE, MAX_MAGNITUDE, out=values[index])
        is_missing = axis.feature.compute_missing_mask()
        values[index, is_missing] = _get_scaler(space, index).invert(space.points.numbers[index, is_missing])
    return values


def _combine_tests(tests: Sequence[_RangeTest], row_count: int, max_reasons: int) -> RowScores:
    """Return each row's highest score, with an approximate Bonferroni correction for the number of `tests`."""
    correction, highest = 2 * log(max(len(tests), 1)), np.zeros(row_count)
    for test in tests:
        np.fmax(highest, test.scores, out=highest)
    if len(tests) >= _MIN_WIDE_TESTS and _MIN_JOINT_ROWS <= row_count <= _MAX_WIDE_ROWS_PER_TEST * len(tests):
        highest = _recalibrate_maxima(highest, len(tests))
    limit = (_USUAL_SCORE**2 + correction) ** 0.5

    def explain_rows(rows: Int64s) -> pa.Array:
        def format_reasons(test: _RangeTest, mask: Int64s) -> pa.Array:
            return test.format_reasons(rows[mask > 0], limit).take(to_arrow(mask.cumsum() - 1, mask > 0))

        excesses = (np.fmax(test.scores[rows] - limit, 0) * test.compute_weights(rows) for test in tests)
        deviations = [
            reasons.FeatureDeviation(excess, partial(format_reasons, test))
            for excess, test in zip(excesses, tests, strict=True)
        ]
        return reasons.join_largest_deviations(deviations, max_reasons)

    corrected = np.sqrt(np.maximum(np.minimum(highest, MAX_MAGNITUDE) ** 2 - correction, 0))
    # The correction would make most usual rows tie at 0, so scale their scores instead.
    return RowScores(np.where(corrected > _USUAL_SCORE, corrected, _USUAL_SCORE * highest / limit), explain_rows)


def _recalibrate_maxima(maxima: Floats, test_count: int) -> Floats:
    """Shrink `maxima` until two of their quantiles are at most those of the maximum of `test_count` normal scores."""
    expected_median, expected_upper = (
        NormalDist().inv_cdf((1 + quantile ** (1 / test_count)) / 2) for quantile in _RECALIBRATION_QUANTILES
    )
    maxima = np.minimum(maxima, MAX_MAGNITUDE)
    median, upper = np.quantile(maxima, _RECALIBRATION_QUANTILES)
    factor = expected_median / max(median, expected_median)
    slope = (expected_upper - expected_median) / (max(upper * factor, expected_upper) - expected_median)
    scaled = maxima * factor
    return np.asarray(np.minimum(scaled, expected_median + (scaled - expected_median) * max(slope, _MIN_TAIL_SLOPE)))


def _test_attribute(space: FeatureSpace, scope: str, index: int) -> _RangeTest:
    axis, scaler = space.axes[index], _get_scaler(space, index)
    values = axis.feature.values

    def format_reasons(rows: Int64s, limit: float) -> pa.Array:
        low, high = scaler.compute_range(limit)
        usual = values[(values >= low) & (values <= high)]
        ends = np.array([usual.min(initial=scaler.median)]), np.array([usual.max(initial=scaler.median)])
        mask = np.ones(len(rows), np.bool_)
        return format_range_reasons(axis.feature.attribute, mask, values[rows], *ends, f"its usual range{scope}")

    return _RangeTest(abs(scaler.compute_scores(values)), format_reasons)


def _test_location(space: FeatureSpace, location: Location, scope: str, pool: ThreadPool) -> _RangeTest:
    known = np.flatnonzero(~location.latitude.compute_missing_mask())
    kilometers = np.full(space.num_rows, np.nan)
    scores = np.zeros(space.num_rows)
    if len(known) > NEIGHBOR_COUNT + 1:
        columns = _to_centered(space.points.numbers[location.axes][:, known])
        chords = compute_neighbor_distances(columns, _sample_rows(len(known), _REFERENCE_ROWS), pool)
        kilometers[known] = location.to_kilometers(chords)
        scores[known] = np.maximum(_calibrate_scores(kilometers[known], _MIN_DISTANCE_VARIATION), 0)
    return _RangeTest(scores, lambda rows, limit: reasons.format_remote_reasons(location, kilometers[rows], scope))


def _plan_regressions(
    space: FeatureSpace, values: Floats, is_usual: Flags, scope: str
) -> list[Callable[[], _RangeTest]]:
    """Return a test of the residuals of each attribute that a linear function of the others predicts well."""
    usual = np.flatnonzero(is_usual)
    if len(values) < 2 or min(len(usual), _REGRESSION_ROWS) < _MIN_ROWS_PER_PREDICTOR * len(values):
        return []
    sample = values[:, usual[_sample_rows(len(usual), _REGRESSION_ROWS)]]
    means, stddevs = sample.mean(axis=1, keepdims=True), sample.std(axis=1, keepdims=True)
    stddevs[np.ptp(sample, axis=1) == 0] = np.inf
    stddevs[stddevs == 0] = np.inf
    sample = (sample - means) / stddevs
    correlations = sample @ sample.T / sample.shape[1]
    np.fill_diagonal(correlations, 1 + _RIDGE)
    precision = np.linalg.inv(correlations)
    degrees_of_freedom = sample.shape[1] - len(values)
    targets = np.flatnonzero(sample.shape[1] / degrees_of_freedom / precision.diagonal() < _MAX_UNEXPLAINED_VARIANCE)
    if not len(targets):
        return []
    weights = precision[targets] / precision.diagonal()[targets, None]
    with np.errstate(over="ignore"):
        residuals = weights @ ((values - means) / stddevs).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
    incomplete = {
        index: mask for index, axis in enumerate(space.axes) if (mask := axis.feature.compute_missing_mask()).any()
    }

    def test_residuals(target: int, magnitudes: Floats, residuals: Floats) -> _RangeTest:
        for index, is_missing in incomplete.items():
            if magnitudes[index] > _MIN_WEIGHT:
                residuals[is_missing] = np.nan
        scaler = fit_normal_scaler(np.zeros(1) if np.isnan(residuals).all() else residuals, _MIN_RESIDUAL_SPREAD)
        ranked = [index for index in np.argsort(-magnitudes.round(6), kind="stable") if index != target]
        strongest = [index for index in ranked if magnitudes[index] >= magnitudes[ranked[0]] / 3]
        names = [space.axes[index].feature.attribute.name for index in strongest[:_MAX_NAMED_PREDICTORS]]
        given = ", ".join(names) + " and others" if len(strongest) > len(names) else " and ".join(names)

        minimum, maximum = values[target].min(), values[target].max()

        def compute_weights(rows: Int64s) -> Floats:
            """Prefer an extreme value. A prediction outside the observed values suggests that a predictor is wrong."""
            predicted = values[target, rows] - residuals[rows] * stddevs[target]
            extremeness = 1 + np.nan_to_num(space.points.numbers[target, rows]) ** 2
            return np.where((predicted < minimum) | (predicted > maximum), _IMPLAUSIBLE_WEIGHT, extremeness)

        def format_reasons(rows: Int64s, limit: float) -> pa.Array:
            actual, mask = values[target, rows], np.ones(len(rows), np.bool_)
            low, high = (actual + (end - residuals[rows]) * stddevs[target] for end in scaler.compute_range(limit))
            low = np.where(high >= minimum, np.maximum(low, minimum), low)
            high = np.where(low <= maximum, np.minimum(high, maximum), high)
            attribute = space.axes[target].feature.attribute
            return format_range_reasons(attribute, mask, actual, low, high, f"its usual range{scope} given {given}")

        return _RangeTest(abs(scaler.compute_scores(residuals)), format_reasons, compute_weights)

    return [
        partial(test_residuals, *arguments) for arguments in zip(targets.tolist(), abs(weights), residuals, strict=True)
    ]
