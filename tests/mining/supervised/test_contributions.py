import numpy as np
import pytest
from scipy.special import expit, logit, softmax

from dmql.mining.supervised.contributions import Contributions, compute_log_odds_terms, to_probability_scale


@pytest.mark.parametrize("output_count", [1, 2, 5])
def test_conversions_preserve_the_sum(output_count):
    rng = np.random.default_rng(0)
    logits = Contributions(rng.normal(size=output_count), rng.normal(size=(output_count, 4, 50)))
    logits.values[:, :, 0] = 0
    scores = logits.base[:, None] + logits.values.sum(axis=1)
    expected = softmax(scores, axis=0) if output_count > 1 else expit(np.vstack([-scores, scores]))
    probabilities = to_probability_scale(logits)
    assert probabilities.base[:, None] + probabilities.values.sum(axis=1) == pytest.approx(expected)
    classes = rng.integers(len(expected), size=50)
    for contributions in (logits, probabilities):
        base, terms = compute_log_odds_terms(contributions, classes)
        assert base + terms.sum(axis=0) == pytest.approx(logit(expected[classes, np.arange(50)]))
