"""Computes a segment's effect on the measure, and tests it against noise, from the moments of its rows.

`segments` has shape (moments, sides, segments), and `totals` (moments, sides, 1). Each test divides a difference by the
root of the squared values that make it up, so a few extreme rows cannot give a large z-score.
"""

import numpy as np

from dmql.common.array_types import Floats
from dmql.mining.changes.measures import DENOMINATOR, DENOMINATOR_SQUARES, NUMERATOR, NUMERATOR_SQUARES, PRODUCTS, ROWS
from dmql.mining.changes.sides import AFTER, BEFORE

_MIN_CHI_SQUARE = 9
"""The evidence that a total is not zero, or that a segment's ratio is not that of the other rows."""
_MIN_SUPPORTING_CHI_SQUARE = 4
_COMPLEMENT_WEIGHT = 0.9
"""A segment and its complement have the same z-score. This factor prefers the one that changed more."""
_ROUNDING_ERROR = 1e-12


def is_ratio(moments: Floats) -> bool:
    return len(moments) > DENOMINATOR


def compute_values(moments: Floats) -> Floats:
    """Return the measure on each side. A ratio is NaN where its denominator is 0."""
    return (
        _divide_or_default(moments[NUMERATOR], moments[DENOMINATOR], np.nan)
        if is_ratio(moments)
        else moments[NUMERATOR]
    )


def compute_mix_and_rate_effects(segments: Floats, totals: Floats) -> tuple[Floats, Floats]:
    """Return the parts of a ratio's change that are due to each segment's weight, and to its own ratio."""
    midpoint, weights = (
        compute_values(totals).mean(axis=0),
        _divide_or_default(segments[DENOMINATOR], totals[DENOMINATOR]),
    )
    excess = _divide_or_default(segments[NUMERATOR], totals[DENOMINATOR]) - midpoint * weights
    rate_effects = weights.mean(axis=0) * np.nan_to_num(compute_differences(compute_values(segments)))
    return compute_differences(excess) - rate_effects, rate_effects


def compute_unexpected_differences(segments: Floats, totals: Floats) -> Floats:
    """Return how much less the measure would have changed if each segment had followed all other rows."""
    has_others = totals[ROWS] > segments[ROWS]
    others = compute_values(np.where(has_others, totals - segments, 0))
    if is_ratio(totals):
        return np.asarray(compute_differences(compute_values(totals)) - np.nan_to_num(compute_differences(others)))
    return subtract_growth(segments[NUMERATOR], others)


def subtract_growth(values: Floats, references: Floats) -> Floats:
    """Return the differences of `values` beyond the growth of `references`, which have none if their sign changes."""
    growth = _divide_or_default(references[AFTER], references[BEFORE])
    return np.asarray(values[AFTER] - values[BEFORE] * np.where(growth > 0, growth, 1))


def compute_differences(values: Floats) -> Floats:
    """Return the value after minus the value before, or 0 if that is only a rounding error."""
    differences = values[AFTER] - values[BEFORE]
    return np.where(abs(differences) <= _ROUNDING_ERROR * abs(values[BEFORE]), 0, differences)


def compute_z_scores(segments: Floats, totals: Floats) -> list[Floats]:
    """Test each segment against the other rows: its row count, then its sum, or its denominator and its ratio."""
    z_scores = [_test_growth(segments, totals, ROWS, ROWS)]
    if is_ratio(totals):
        z_scores.append(_test_growth(segments, totals, DENOMINATOR, DENOMINATOR_SQUARES))
        return [*z_scores, _test_ratio_change(segments, totals)]
    return [*z_scores, _test_growth(segments, totals, NUMERATOR, NUMERATOR_SQUARES)]


def score_segments(segments: Floats, totals: Floats, dispersion: float = 1) -> Floats:
    """Return the chi-square statistic of each segment's effect. Noise gives `dispersion` on average."""
    count_scores, sum_scores, *ratio_scores = compute_z_scores(segments, totals)
    if ratio_scores:
        # A change of weight moves a ratio only if the segment's ratio differs from that of the other rows.
        has_mix_effect = _test_ratio_level(segments, totals) ** 2 > _MIN_CHI_SQUARE * dispersion
        mix_scores = has_mix_effect * sum_scores**2 * _compute_complement_weights(segments, totals, DENOMINATOR)
        changes = [abs(compute_differences(compute_values(part))) for part in (segments, totals - segments)]
        rate_scores = ratio_scores[0] ** 2 * np.where(changes[0] < changes[1], _COMPLEMENT_WEIGHT, 1)
        return np.maximum(mix_scores, rate_scores)
    # With heavy-tailed values, the row count shows a change of volume more clearly than the sum does.
    is_supported = sum_scores**2 > _MIN_SUPPORTING_CHI_SQUARE * dispersion
    scores = np.maximum(sum_scores**2, is_supported * count_scores**2)
    return np.asarray(scores * _compute_complement_weights(segments, totals, NUMERATOR))


def _compute_complement_weights(segments: Floats, totals: Floats, moment: int) -> Floats:
    parts = (segments[moment], totals[moment] - segments[moment])
    own, others = (_divide_or_default(abs(compute_differences(part)), abs(part).sum(axis=0)) for part in parts)
    return np.where(own < others, _COMPLEMENT_WEIGHT, 1)


def _has_growth(totals: Floats, moment: int, squares: int) -> bool:
    """Return whether the totals have one sign and are far from zero, so that their quotient is meaningful."""
    is_nonzero = totals[moment] ** 2 > totals[squares] * np.minimum(_MIN_CHI_SQUARE, totals[ROWS] / 3)
    return bool(is_nonzero.all() and totals[moment].prod() > 0)


def _test_growth(segments: Floats, totals: Floats, moment: int, squares: int) -> Floats:
    """Return the z-score of the difference between the growth of each segment's sum and that of the other rows."""
    reference = moment if _has_growth(totals, moment, squares) else ROWS
    if not totals[reference].all():
        return np.zeros(segments.shape[-1])
    shares, row_shares = totals[reference] / totals[reference].sum(), totals[ROWS] / totals[ROWS].sum()
    coefficients = np.stack([-shares[AFTER], shares[BEFORE]])
    weights = segments[reference].sum(axis=0) / totals[reference].sum()
    excess = (coefficients * (segments[moment] - weights * totals[moment])).sum(axis=0)
    spread = segments[squares] * (1 - weights) ** 2 + (totals[squares] - segments[squares]).clip(0) * weights**2
    spread += _ROUNDING_ERROR * totals[squares]
    # The pooled estimate holds where a segment has few rows on one side, and the other where the sides differ.
    scales = (shares / row_shares) ** 2
    pooled = (spread / scales).sum(axis=0) * (coefficients**2 * row_shares * scales).sum()
    return _divide_or_default(excess, np.sqrt(np.maximum(pooled, (coefficients**2 * spread).sum(axis=0))))


def _test_ratio_change(segments: Floats, totals: Floats) -> Floats:
    """Return the smaller z-score under two hypotheses: that all ratios changed by one amount, or by one factor."""
    z_scores, ratios = _test_ratio_shift(segments, totals), compute_values(totals)
    if not _has_growth(totals, NUMERATOR, NUMERATOR_SQUARES) or not ratios.prod() > 0:
        return z_scores
    # Either hypothesis is fitted to the other rows, so that a large segment does not bias it.
    others = compute_values(totals - segments)
    factors = np.where(others * ratios > 0, abs(others), abs(ratios))
    powers = np.array([0, 1, 2, 0, 0, 1])[:, None, None]
    relative_scores = _test_ratio_shift(segments / factors**powers, totals / factors**powers)
    return np.where(abs(relative_scores) < abs(z_scores), relative_scores, z_scores)


def _test_ratio_shift(segments: Floats, totals: Floats) -> Floats:
    shift, changes, variance = compute_differences(compute_values(totals)), [], np.zeros(segments.shape[-1])
    for part in (segments, np.where(totals[ROWS] > segments[ROWS], totals - segments, 0)):
        sizes = part[DENOMINATOR]
        # Residuals are taken from the ratios that the hypothesis implies, which bounds the z-score of a small part.
        before = _divide_or_default(part[NUMERATOR].sum(axis=0) - shift * sizes[AFTER], sizes.sum(axis=0))
        residuals = _sum_squared_residuals(part, np.stack([before, before + shift]))
        pooled = _divide_or_default(residuals.sum(axis=0), abs(sizes.prod(axis=0)))
        variance += np.maximum(pooled, _divide_or_default(residuals, sizes**2).sum(axis=0))
        changes.append(compute_differences(compute_values(part)))
    return _divide_or_default(np.nan_to_num(changes[0] - changes[1]), np.sqrt(variance))


def _test_ratio_level(segments: Floats, totals: Floats) -> Floats:
    """Return the z-score of the difference between each segment's ratio and the other rows', on both sides together."""
    segments, totals = segments.sum(axis=1), totals.sum(axis=1)
    ratio, weights = compute_values(totals), _divide_or_default(segments[DENOMINATOR], totals[DENOMINATOR])
    own, others = (_sum_squared_residuals(part, ratio) for part in (segments, totals - segments))
    pooled = (own + others) * abs(weights * (1 - weights))
    variance = np.maximum(pooled, own * (1 - weights) ** 2 + others * weights**2)
    return _divide_or_default(segments[NUMERATOR] - ratio * segments[DENOMINATOR], np.sqrt(variance))


def _sum_squared_residuals(moments: Floats, ratios: Floats) -> Floats:
    squares = moments[NUMERATOR_SQUARES] + ratios**2 * moments[DENOMINATOR_SQUARES]
    return np.asarray(np.maximum(squares - 2 * ratios * moments[PRODUCTS], _ROUNDING_ERROR * abs(squares)))


def _divide_or_default(dividends: Floats, divisors: Floats, default: float = 0) -> Floats:
    quotients = np.full(np.broadcast_shapes(dividends.shape, divisors.shape), float(default))
    np.divide(dividends, divisors, out=quotients, where=divisors != 0)
    return quotients
