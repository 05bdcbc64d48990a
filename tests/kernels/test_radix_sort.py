import numpy as np
import pytest

from dmql.common.thread_pool import ThreadPool
from dmql.kernels.radix_sort import argsort_descending

KEY_COUNT = 30_001
RANDOM = np.random.default_rng(0)
KEYS = {
    "equal": np.full(KEY_COUNT, 7, np.int32),
    "counts": RANDOM.integers(0, 5_000, KEY_COUNT, np.int32),
    "counts above the number of keys": RANDOM.integers(0, 500_000, KEY_COUNT, np.int32),
    "floats": np.append(RANDOM.exponential(size=KEY_COUNT), [0, np.inf]),
    "floats that differ in their last bits": RANDOM.integers(1, 9, KEY_COUNT)
    + RANDOM.integers(0, 3, KEY_COUNT) * 1e-14,
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", KEYS)
def test_order_matches_a_stable_sort(name, threads):
    assert np.array_equal(argsort_descending(KEYS[name], ThreadPool(threads)), np.argsort(-KEYS[name], kind="stable"))
