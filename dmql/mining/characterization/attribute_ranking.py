"""Orders the generalization and removal of attributes by the information that each step loses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import log
from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Floats, Int64s
from dmql.mining.characterization.count_cache import CountCache
from dmql.mining.characterization.group_counts import AttributeLevel
from dmql.mining.characterization.information import compute_corrected_gains, is_dense_marginal

_REDUNDANCY_WEIGHT = 0.05
"""The weight of information that another attribute in the result also provides."""
_REMOVED = -1


class GeneralizationState(NamedTuple):
    levels: list[AttributeLevel]
    removed: AttributeLevel | None = None
    """The level of the attribute that the step to this state removed."""


@dataclass(frozen=True)
class InformationModel:
    """The information in each level. The arrays have a last row of zeros, which represents a removed attribute."""

    rows: Mapping[AttributeLevel, int]
    own: Floats
    """The information that is lost with a level, whatever else is retained."""
    shared: Floats
    """Has a column per subject. Only the retained level that is most informative about a subject counts."""

    def compute_removal_loss(self, state: Sequence[AttributeLevel], level: AttributeLevel) -> float:
        """Return the information that `state` loses without `level`."""
        before, retained = np.array([self.rows[level]]), [self.rows[other] for other in state]
        losses = _sum_shared_losses(self.shared, _find_top_two(self.shared, retained), before, np.array([_REMOVED]))
        return float(losses[0] + self.own[before[0]])


def _find_top_two(shared: Floats, retained: list[int]) -> Floats:
    """Return the second highest and the highest value of each column of `shared`, among the rows `retained`."""
    return np.partition(shared[[*retained, _REMOVED, _REMOVED]], -2, axis=0)[-2:]


def _sum_shared_losses(shared: Floats, top_two: Floats, before: Int64s, after: Int64s) -> Floats:
    """Return the loss of each step from a row in `before` to the matching row in `after`."""
    second, best = top_two
    remaining = np.maximum(np.where(shared[before] == best, second, best), shared[after])
    return np.asarray((best - remaining).sum(axis=1))


def build_supervised_model(levels: Sequence[AttributeLevel], cache: CountCache) -> InformationModel:
    """Measure information about the class."""
    gains = [cache.build_contingency_table(level, cache.classes.level).corrected_gain for level in levels]
    rows = {level: index for index, level in enumerate(levels)}
    return InformationModel(rows, np.array([*gains, 0]), np.zeros((len(levels) + 1, 0)))


def build_unsupervised_model(
    lowest: Sequence[AttributeLevel], levels: Sequence[AttributeLevel], cache: CountCache
) -> InformationModel:
    """Measure information about every other attribute, displayed or not.

    Information that two attributes share about a third counts once, or near-duplicates would fill the result.
    """
    cache.prefetch_pairs(lowest)
    rows = {level: index for index, level in enumerate(levels)}
    columns = {level.name: index for index, level in enumerate(lowest)}
    gains, lowest_rows = np.full((len(levels), len(lowest)), np.nan), [rows[level] for level in lowest]
    if cache.is_cached(lowest):
        marginals = list(map(cache.get_counts(lowest).get_marginal, levels))
        dense_rows = [row for row, marginal in enumerate(marginals) if is_dense_marginal(marginal)]
        dense = {column: marginals[row] for column, row in enumerate(lowest_rows) if is_dense_marginal(marginals[row])}
        if dense:
            batch = compute_corrected_gains([marginals[row] for row in dense_rows], [*dense.values()])
            gains[np.ix_(dense_rows, [*dense])] = batch
    gains[np.arange(len(levels)), [columns[level.name] for level in levels]] = 0
    for row, column in np.argwhere(np.isnan(gains)).tolist():
        level = levels[row]
        if row == lowest_rows[own_column := columns[level.name]] and column < own_column:
            gains[row, column] = gains[lowest_rows[column], own_column]
        else:
            gains[row, column] = cache.build_contingency_table(level, lowest[column]).corrected_gain
    gains = np.vstack([gains.clip(0), np.zeros(len(lowest))])
    return InformationModel(rows, _REDUNDANCY_WEIGHT * gains.sum(axis=1), gains)


def generalize_greedily(
    lowest: list[AttributeLevel],
    steps: Mapping[AttributeLevel, AttributeLevel | None],
    counts: Mapping[AttributeLevel, int],
    model: InformationModel,
) -> list[GeneralizationState]:
    """Return the states reached by repeatedly taking the step with the least information loss per row reduction.

    `steps` maps a level to the next one, or to None if the attribute is then removed. It is in attribute order.
    """
    # In reverse, so that of equal costs the last attribute's is chosen.
    moves = list(steps.items())[::-1]
    step_indices = {level: index for index, (level, _) in enumerate(moves)}
    before, after = np.array([(model.rows[old], model.rows[new] if new else _REMOVED) for old, new in moves]).T
    reductions = np.array([log(counts[old] / (counts[new] if new else 1)) for old, new in moves])
    is_available = np.isin(before, retained := [model.rows[level] for level in lowest])
    top_two = _find_top_two(model.shared, retained)
    losses = _sum_shared_losses(model.shared, top_two, before, after) + model.own[before] - model.own[after]
    states = [GeneralizationState(lowest)]
    while is_available.any():
        # Rounding makes equal costs tie.
        step = int(np.where(is_available, (losses / reductions).round(10), np.inf).argmin())
        (old, new), levels, position = moves[step], states[-1].levels.copy(), retained.index(int(before[step]))
        levels[position : position + 1] = [new] if new else []
        retained[position : position + 1] = [int(after[step])] if new else []
        states.append(GeneralizationState(levels, None if new else old))
        is_available[step] = False
        if new in step_indices:
            is_available[step_indices[new]] = True
        # A step changes the losses only through the subjects for which it moves one of the top two levels.
        gains = np.maximum(model.shared[before[step]], model.shared[after[step]])
        if len(changed := np.flatnonzero((gains >= top_two[0]) & (gains > 0))):
            shared = model.shared[:, changed]
            losses -= _sum_shared_losses(shared, top_two[:, changed], before, after)
            top_two[:, changed] = _find_top_two(shared, retained)
            losses += _sum_shared_losses(shared, top_two[:, changed], before, after)
    return states
