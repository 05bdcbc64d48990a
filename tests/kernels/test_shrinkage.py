import numpy as np
import pytest

from dmql.kernels.trees.shrinkage import shrink_probabilities


def test_a_node_that_agrees_with_its_parent_gets_the_m_estimate():
    probabilities = shrink_probabilities(np.array([[90.0, 10.0], [6.0, 0.0]]), np.array([-1, 0]), 10.0)
    assert probabilities == pytest.approx(np.array([[0.9, 0.1], [15 / 16, 1 / 16]]))


@pytest.mark.parametrize("class_count", [2, 5])
def test_the_likeliest_class_has_rows_in_the_node(class_count):
    random = np.random.default_rng(0)
    counts = random.poisson(1.5, (300, class_count)).astype(np.float64)
    counts = counts[counts.any(axis=1)]
    parents = np.array([-1, *(random.integers(node) for node in range(1, len(counts)))])
    probabilities = shrink_probabilities(counts, parents, 100.0)
    assert probabilities.sum(axis=1) == pytest.approx(1)
    assert (counts[np.arange(len(counts)), probabilities.argmax(axis=1)] > 0).all()
