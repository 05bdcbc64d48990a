"""Benchmarks `mine dependencies` against Desbordante, and `profile` against `summarize`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import desbordante
import numpy as np
import pandas as pd

from benchmarks.harness import Case, Job, get_data_path, make_query_runner

type _Dependency = tuple[frozenset[str], str]

_DUPLICATE_COUNT = 500
_ALGORITHMS = {
    "HyFD": desbordante.fd.algorithms.HyFD,
    "Pyro": desbordante.fd.algorithms.Pyro,
    "Tane": desbordante.afd.algorithms.Tane,
}


def _generate_orders(row_count: int, group_count: int) -> pd.DataFrame:
    """Return five columns for each of `group_count`, with a dependency and a correlation among them."""
    random, columns = np.random.default_rng(group_count), dict[str, Any]()
    for group in range(group_count):
        city, price = random.integers(0, 500, row_count), random.lognormal(3, 1, row_count).round(2)
        columns |= {
            f"city_{group}": pd.array([f"city {number}" for number in range(500)], "str").take(city),
            f"region_{group}": city // 25,
            f"age_{group}": random.integers(18, 90, row_count),
            f"price_{group}": price,
            f"cost_{group}": price * random.uniform(0.7, 0.8, row_count),
        }
    frame = pd.DataFrame(columns)
    return pd.concat([frame[:-_DUPLICATE_COUNT], frame[:_DUPLICATE_COUNT]], ignore_index=True)


def _read_file(name: str, **options: Any) -> pd.DataFrame:
    """Fill missing values, which the two sides would read differently from a frame."""
    frame = pd.read_csv(get_data_path(name), **options).rename(columns=str)
    return frame.fillna({name: -1 if pd.api.types.is_numeric_dtype(frame[name]) else "?" for name in frame})


def _run_desbordante(algorithm_name: str, frame: pd.DataFrame) -> set[_Dependency]:
    algorithm = _ALGORITHMS[algorithm_name]()
    algorithm.load_data(table=frame)
    algorithm.execute(max_lhs=2, **({"threads": 2} if "threads" in algorithm.get_possible_options() else {}))
    names = list(frame.columns)
    return {(frozenset(names[index] for index in fd.lhs_indices), names[fd.rhs_index]) for fd in algorithm.get_fds()}


def _check_dependencies(actual: pd.DataFrame, expected: set[_Dependency]) -> None:
    assert set(zip(map(frozenset, actual["determinant"]), actual["dependent"], strict=True)) == expected


def _make_dependency_case(name: str, make_input: Callable[[], pd.DataFrame], *algorithms: str, held_out: bool) -> Case:
    peers = {f"Desbordante {algorithm}": partial(_run_desbordante, algorithm) for algorithm in algorithms}
    return Case(name, make_input, make_query_runner("mine dependencies from t"), peers, _check_dependencies, held_out)


def _check_findings(findings: pd.DataFrame, statistics: pd.DataFrame) -> None:
    assert findings["count"][0] == _DUPLICATE_COUNT
    assert findings["finding"].value_counts()[["correlation", "dependency"]].tolist() == [len(statistics) // 5] * 2


def _make_profile_case(row_count: int, group_count: int, held_out: bool) -> Case:
    make_input, peers = (
        partial(_generate_orders, row_count, group_count),
        {"summarize": make_query_runner("summarize t")},
    )
    name = f"{row_count:,} × {5 * group_count}"
    return Case(name, make_input, make_query_runner("profile t"), peers, _check_findings, held_out)


_read_superstore = partial(_read_file, "superstore.csv", sep=";", decimal=",", encoding="cp1252")
JOBS = (
    Job(
        "Dependencies",
        2,
        (
            _make_dependency_case("superstore", _read_superstore, "HyFD", "Pyro", "Tane", held_out=False),
            _make_dependency_case(
                "adult", partial(_read_file, "adult.data", header=None), "Pyro", "Tane", held_out=False
            ),
            _make_dependency_case("telco", partial(_read_file, "telco_churn.csv"), "Pyro", "Tane", held_out=True),
            _make_dependency_case(
                "100,000 × 10", partial(_generate_orders, 100_000, 2), "HyFD", "Pyro", "Tane", held_out=True
            ),
        ),
    ),
    # The target allows `profile` three times as long as `summarize`.
    Job("Profile", 1 / 3, (_make_profile_case(10_000_000, 4, False), _make_profile_case(100_000, 20, True))),
)
