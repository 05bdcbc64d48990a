"""Measures the AUC of `mine outliers` beside scikit-learn's isolation forest, on labeled and generated tables."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

import dmql
from benchmarks.harness import get_data_path

_TUNING_FILES = ("ionosphere", "mnist", "pendigits", "vertebral", "vowels")
_HELD_OUT_FILES = ("lympho", "satimage-2")
_SEEDS = range(3)
_OUTLIER_FRACTION = 0.01


class Table(NamedTuple):
    name: str
    make_frame: Callable[[], pd.DataFrame]
    is_held_out: bool


def generate_table(kind: str, row_count: int = 5_000, column_count: int = 8) -> pd.DataFrame:
    """Return a mixture of correlated Gaussians, whose first rows are outliers of `kind`."""
    random, count = np.random.default_rng(0), int(_OUTLIER_FRACTION * row_count)
    noise = random.normal(size=(row_count, column_count)) @ random.normal(size=(column_count, column_count))
    values = noise / np.sqrt(column_count) + 2 * random.normal(size=(4, column_count))[np.arange(row_count) % 4]
    if kind == "uniform":
        values[:count] = random.uniform(values.min(axis=0), values.max(axis=0), (count, column_count))
    elif kind == "shuffled":
        values[:count] = random.permuted(values, axis=0)[:count]
    elif kind == "inflated":
        values[:count] += noise[:count] / np.sqrt(column_count)
    elif kind == "skewed":
        values = np.exp(values / 2)
        values[np.arange(count), random.integers(column_count, size=count)] *= 30
    return pd.DataFrame(values).add_prefix("x").assign(is_outlier=np.arange(row_count) < count)


def _list_collections() -> Iterator[tuple[str, list[Table]]]:
    paths = {name: get_data_path(f"outliers/{name}.csv.gz") for name in (*_TUNING_FILES, *_HELD_OUT_FILES)}
    yield "ODDS", [Table(name, partial(pd.read_csv, path), name in _HELD_OUT_FILES) for name, path in paths.items()]
    kinds = ("uniform", "shuffled", "inflated", "skewed")
    yield "generated", [Table(f"generated, {kind}", partial(generate_table, kind), True) for kind in kinds]


def _compute_aucs(frame: pd.DataFrame, seed: int) -> tuple[float, float]:
    statement = f"mine outliers from t in relevance to * except (is_outlier) with threshold 0 seed {seed}"
    scored, values = dmql.query(statement, t=frame).to_pandas(), frame.drop(columns="is_outlier").to_numpy()
    peer_scores = -IsolationForest(random_state=seed).fit(values).score_samples(values)
    return roc_auc_score(scored["is_outlier"], scored["score"]), roc_auc_score(frame["is_outlier"], peer_scores)


def main() -> None:
    print(f"| Table | AUC, mean of {len(_SEEDS)} seeds | Isolation forest |\n|---|---:|---:|")
    for collection, tables in _list_collections():
        means = []
        for table in tables:
            frame = table.make_frame()
            means.append(np.mean([_compute_aucs(frame, seed) for seed in _SEEDS], axis=0))
            print(f"| {table.name}{' (held out)' * table.is_held_out} | {means[-1][0]:.3f} | {means[-1][1]:.3f} |")
        print(f"| **{collection}, mean** | {' | '.join(f'{mean:.3f}' for mean in np.mean(means, axis=0))} |")


if __name__ == "__main__":
    main()
