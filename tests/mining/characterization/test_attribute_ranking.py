from math import log

import numpy as np
import pytest

from dmql.mining.characterization.attribute_ranking import InformationModel, generalize_greedily
from dmql.mining.characterization.information import ContingencyTable, MarginalDistribution, compute_corrected_gains


@pytest.mark.parametrize("max_count", [5, 10**6])
def test_batched_gains_equal_those_of_single_tables(max_count):
    generator = np.random.default_rng(0)
    counts = generator.integers(1, max_count, 2_500)
    marginals = [MarginalDistribution(2 * generator.integers(0, 1 + i % 7, len(counts)), counts) for i in range(140)]
    expected = [[ContingencyTable(row, column).corrected_gain for column in marginals[:4]] for row in marginals]
    assert compute_corrected_gains(marginals, marginals[:4]) == pytest.approx(np.array(expected), abs=1e-11)


@pytest.mark.parametrize("seed", range(10))
def test_each_step_has_the_least_loss_per_row_reduction(seed):
    generator = np.random.default_rng(seed)
    names = [[f"{attribute}.{level}" for level in range(1 + attribute % 3)] for attribute in range(12)]
    rows = {name: row for row, name in enumerate(name for levels in names for name in levels)}
    steps = {old: new for levels in names for old, new in zip(levels, [*levels[1:], None], strict=True)}
    counts = {name: 8 - 3 * level for levels in names for level, name in enumerate(levels)}
    shared = np.vstack([generator.normal(size=(len(rows), 12)).clip(0), np.zeros(12)])
    own = np.append(generator.uniform(0, 0.2, len(rows)), 0)

    def take_step(state, old):
        return [name for name in (steps[old] if name == old else name for name in state) if name]

    def compute_information(state):
        indices = [*(rows[name] for name in state), -1]
        return shared[indices].max(axis=0).sum() + own[indices].sum()

    expected = [[levels[0] for levels in names]]
    while state := expected[-1]:
        costs = [
            (compute_information(state) - compute_information(take_step(state, old)))
            / log(counts[old] / counts.get(steps[old], 1))
            for old in state
        ]
        expected.append(take_step(state, state[np.argmin(costs)]))
    states = generalize_greedily(expected[0], steps, counts, InformationModel(rows, own, shared))
    assert [state.levels for state in states] == expected
