"""Prints the hit rate at 5 of the default recommendations and rules, of the best sellers and of item cosine.

Each model is trained on the same four fifths of the baskets, and must find the same hidden item of each other basket.
"""

import gzip
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse

import dmql
from benchmarks.baskets import load_census, load_fimi, load_groceries, load_online_retail
from benchmarks.harness import get_data_path

_CUTOFF, _MAX_TEST_BASKETS, _BASKETS_PER_BATCH = 5, 4_000, 500


def _load_word_sets(name: str) -> pd.DataFrame:
    """Return the items of each SPMF sequence as a basket."""
    with gzip.open(get_data_path(f"{name}.txt.gz"), "rt") as file:
        rows = [(index, item) for index, line in enumerate(file) for item in line.split() if item[0] != "-"]
    return pd.DataFrame(rows, columns=["basket", "item"])


# The scorers were chosen on this many first baskets of each data set, so only the later ones are tested.
_DATA_SETS: dict[str, tuple[Callable[[], pd.DataFrame], int]] = {
    "groceries": (load_groceries, 7_000),
    "online retail": (load_online_retail, 1_400),
    "retail": (partial(load_fimi, "retail"), 15_000),
    "T10I4D100K": (partial(load_fimi, "T10I4D100K"), 15_000),
    "mushroom": (partial(load_fimi, "mushroom"), 4_000),
    "chess": (partial(load_fimi, "chess"), 0),
    "census": (load_census, 0),
    "LEVIATHAN": (partial(_load_word_sets, "LEVIATHAN"), 0),
    "SIGN": (partial(_load_word_sets, "SIGN"), 0),
}


def _split_baskets(frame: pd.DataFrame, tuning_count: int) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Return the training rows, and the visible and the hidden rows of the test baskets."""
    frame = pd.DataFrame({name: pd.factorize(frame[name])[0] for name in ("basket", "item")}).drop_duplicates()
    basket_count = frame["basket"].max() + 1
    test_count = min(basket_count // 5, _MAX_TEST_BASKETS)
    test_baskets = np.random.default_rng(1).choice(np.arange(tuning_count, basket_count), test_count, replace=False)
    is_test = frame["basket"].isin(test_baskets)
    test = frame[is_test & (frame.groupby("basket")["item"].transform("size") > 1)]
    hidden = test.groupby("basket").sample(1, random_state=1)
    return frame[~is_test], test.drop(hidden.index), hidden


def _measure_dmql(kind: str, train: pd.DataFrame, visible: pd.DataFrame, hidden: pd.DataFrame) -> float:
    statements = f"mine {kind} as model from train of item per basket; predict model from visible top {_CUTOFF}"
    return len(dmql.query(statements, train=train, visible=visible).to_pandas().merge(hidden)) / len(hidden)


def _measure_baselines(train: pd.DataFrame, visible: pd.DataFrame, hidden: pd.DataFrame) -> list[float]:
    """Return the hit rates of the best sellers, and of the sum of cosines with ties broken by support."""
    shape = tuple(pd.concat([train, visible, hidden]).max() + 1)
    known, given = (
        sparse.csr_array((np.ones(len(rows)), (rows["basket"], rows["item"])), shape) for rows in (train, visible)
    )
    counts = known.sum(axis=0)
    normalized = known @ sparse.diags_array(np.maximum(counts, 1) ** -0.5)
    cosines, hits = (normalized.T @ normalized).tocsr(), np.zeros(2)
    for start in range(0, len(hidden), _BASKETS_PER_BATCH):
        baskets, items = hidden[start : start + _BASKETS_PER_BATCH].to_numpy().T
        rows = given[baskets]
        for index, similarities in enumerate((0, (rows @ cosines).toarray())):
            scores = np.where(rows.toarray() > 0, -1, similarities + counts * 1e-12)
            hits[index] += (np.argpartition(-scores, _CUTOFF)[:, :_CUTOFF] == items[:, None]).sum()
    return list(hits / len(hidden))


def main() -> None:
    print("| Data | Test baskets | Recommendations | Rules | Best sellers | Item cosine |\n" + "|---" * 6 + "|")
    for name, (load_baskets, tuning_count) in _DATA_SETS.items():
        split = _split_baskets(load_baskets(), tuning_count)
        rates = [_measure_dmql(kind, *split) for kind in ("recommendations", "associations")]
        cells = " | ".join(f"{rate:.1%}" for rate in (*rates, *_measure_baselines(*split)))
        print(f"| {name} | {len(split[2]):,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
