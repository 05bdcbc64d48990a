"""Times dmql and its peers alternately on the same input, and checks that their results agree."""

import gc
import os
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import pandas as pd

import dmql

MIN_PEER_SECONDS = 0.1
"""A case is included in its job's mean if the peer takes longer than this."""


class MissingDataError(Exception):
    """The case needs a data file or a server that is not available."""


@dataclass(frozen=True)
class Case:
    name: str
    make_input: Callable[[], Any]
    run_dmql: Callable[[Any], Any]
    peers: Mapping[str, Callable[[Any], Any]]
    check: Callable[[Any, Any], None]
    """Takes dmql's result and a peer's, and raises an error unless they agree."""
    held_out: bool = False
    """Whether the input was excluded from all tuning."""


@dataclass(frozen=True)
class Job:
    name: str
    target: float
    """The minimum ratio of the fastest peer's time to dmql's."""
    cases: tuple[Case, ...]


@dataclass(frozen=True)
class Timing:
    dmql_seconds: float
    peer: str
    peer_seconds: float

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.dmql_seconds


def get_data_path(name: str) -> Path:
    directory = os.environ.get("DMQL_REAL_DATA")
    if not directory or not Path(directory, name).exists():
        raise MissingDataError(f"needs {name} in the directory DMQL_REAL_DATA")
    return Path(directory, name)


def make_query_runner(text: str, table: str = "t") -> Callable[[Any], pd.DataFrame]:
    """Return a function that runs `text` on a DataFrame named `table`, in a new connection, and returns a DataFrame."""
    return lambda frame: dmql.query(text, **{table: frame}).to_pandas()


def measure_case(case: Case, repeats: int) -> Timing:
    """Return median timings. A warm-up round checks the results, and drops peers over twice as slow as the fastest."""
    data = case.make_input()
    dmql_result = case.run_dmql(data)
    warmup_seconds = {}
    for name, peer in case.peers.items():
        warmup_seconds[name], peer_result = _time_call(peer, data)
        case.check(dmql_result, peer_result)
        del peer_result
    del dmql_result
    peers = {
        name: peer for name, peer in case.peers.items() if warmup_seconds[name] <= 2 * min(warmup_seconds.values())
    }
    times: dict[str, list[float]] = {name: [] for name in ("", *peers)}
    for _ in range(repeats):
        for name, run in {"": case.run_dmql, **peers}.items():
            times[name].append(_time_call(run, data)[0])
    medians = {name: statistics.median(values) for name, values in times.items()}
    fastest = min(peers, key=medians.__getitem__)
    return Timing(medians[""], fastest, medians[fastest])


def _time_call(run: Callable[[Any], Any], data: Any) -> tuple[float, Any]:
    """Return the seconds and result of `run(data)`. GC is disabled, which favours peers that create many objects."""
    gc.collect()
    gc.disable()
    try:
        started = perf_counter()
        result = run(data)
        return perf_counter() - started, result
    finally:
        gc.enable()
