"""Represents a prediction as a base plus one contribution per attribute, and converts it exactly between scales."""

from dataclasses import dataclass

import numpy as np

from dmql.common.array_types import Floats, Int64s

MIN_PROBABILITY = 1e-9
"""A pure leaf has infinite log odds, so its probability is clipped."""


@dataclass(frozen=True)
class Contributions:
    """For each output and row, `base` plus the sum of `values` is the score.

    The score is the predicted number, or a class's logit (the input of softmax). With two classes there can be a single
    output, which is the log odds or the probability of the second class.
    """

    base: Floats
    """Indexed by output: the score of an average training row."""
    values: Floats
    """Indexed by output, feature of the matrix, and row."""
    is_probability: bool = False
    """Whether a classifier's scores are probabilities instead of logits."""


def to_probability_scale(contributions: Contributions) -> Contributions:
    """Return a classifier's `contributions` to the probability of every class."""
    expanded = _expand_single_output(contributions)
    if expanded.is_probability:
        return expanded
    base, values = expanded.base[:, None], expanded.values
    weights = _compute_probability_slopes(base, base + values.sum(axis=1))
    centered = values - np.einsum("kr,kfr->fr", weights / weights.sum(axis=0), values)
    return Contributions(np.exp(_compute_log_softmax(expanded.base)), centered * weights[:, None], is_probability=True)


def compute_log_odds_terms(
    contributions: Contributions, class_indices: Int64s, min_probability: float = MIN_PROBABILITY
) -> tuple[Floats, Floats]:
    """Return the base by row, and the terms by feature and row, of the log odds of each row's class."""
    expanded, rows = _expand_single_output(contributions), np.arange(len(class_indices))
    base, values = expanded.base[class_indices], expanded.values[class_indices, :, rows].T
    if expanded.is_probability:
        totals = values.sum(axis=0)
        start, end = (p.clip(min_probability, 1 - min_probability) for p in (base, base + totals))
        base, is_flat = np.log(start / (1 - start)), np.abs(totals) < 1e-9
        slopes = (np.log(end / (1 - end)) - base) / np.where(is_flat, 1, totals)
        return base, values * np.where(is_flat, 1 / (start * (1 - start)), slopes)
    if len(expanded.base) == 2:
        return base - expanded.base[1 - class_indices], values - expanded.values[1 - class_indices, :, rows].T
    # The log odds are the class's logit minus the log-sum-exp of the other classes' logits.
    offsets = np.arange(len(expanded.base) - 1)[:, None]
    others = offsets + (offsets >= class_indices)
    starts = expanded.base[others]
    ends, start_totals = starts + expanded.values.sum(axis=1)[others, rows], _compute_log_sum_exp(starts)
    if len(values) == 1:  # There is no other feature to share the change with.
        return base - start_totals, values - (_compute_log_sum_exp(ends) - start_totals)
    slopes, weights = _compute_probability_slopes(starts, ends), np.zeros((len(expanded.base), len(rows)))
    weights[others, rows] = slopes / slopes.sum(axis=0)
    return base - start_totals, values - np.einsum("kr,kfr->fr", weights, expanded.values)


def _expand_single_output(contributions: Contributions) -> Contributions:
    base, values = contributions.base, contributions.values
    if len(base) > 1:
        return contributions
    if contributions.is_probability:
        return Contributions(np.append(1 - base, base), np.concatenate([-values, values]), is_probability=True)
    return Contributions(np.append(0, base), np.concatenate([np.zeros_like(values), values]))


def _compute_log_sum_exp(logits: Floats) -> Floats:
    """Reduce the first axis, several times as fast as `np.logaddexp.reduce`."""
    maxima = logits.max(axis=0)
    return np.asarray(maxima + np.log(np.exp(logits - maxima).sum(axis=0)))


def _compute_log_softmax(logits: Floats) -> Floats:
    return logits - _compute_log_sum_exp(logits)


def _compute_probability_slopes(start_logits: Floats, end_logits: Floats) -> Floats:
    """Return each probability's change per change of its logarithm: the logarithmic mean of its two values.

    With these weights, the mean change of the logits equals the change of their log-sum-exp.
    """
    start, end = _compute_log_softmax(start_logits), _compute_log_softmax(end_logits)
    distances = np.abs(end - start).clip(1e-300)
    return np.asarray(np.exp(np.maximum(start, end)) * -np.expm1(-distances) / distances)
