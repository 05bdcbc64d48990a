"""Benchmarks forecasts against statsforecast, which runs in the interpreter that DMQL_STATSFORECAST_PYTHON names."""

import atexit
import json
import os
import subprocess
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import pandas as pd

from benchmarks.harness import Case, Job, MissingDataError, get_data_path, make_query_runner

_HORIZON = 18
_STATEMENT = f"forecast t analyze sum(y) over ds per unique_id with season 12 horizon {_HORIZON}"
# One process serves every request, so that its start-up is not timed.
_WORKER = f"""
import json, multiprocessing, sys
import pandas as pd
from statsforecast import StatsForecast
from statsforecast.models import AutoETS, AutoTheta

multiprocessing.set_start_method("fork")  # Otherwise each request imports the libraries again.
for line in sys.stdin:
    forecaster = StatsForecast([AutoETS(season_length=12), AutoTheta(season_length=12)], freq=1, n_jobs=-1)
    result = forecaster.forecast(df=pd.DataFrame(json.loads(line)), h={_HORIZON}, level=[95])
    print(json.dumps(result[["AutoETS", "AutoTheta"]].mean(axis=1).tolist()), flush=True)
"""


@cache
def _start_worker() -> subprocess.Popen[str]:
    if not (interpreter := os.environ.get("DMQL_STATSFORECAST_PYTHON")):
        raise MissingDataError("needs an interpreter with statsforecast in DMQL_STATSFORECAST_PYTHON")
    worker = subprocess.Popen([interpreter, "-c", _WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(worker.communicate)
    return worker


def _run_statsforecast(frame: pd.DataFrame) -> list[float]:
    worker = _start_worker()
    assert worker.stdin and worker.stdout
    print(json.dumps(frame.to_dict("list")), file=worker.stdin, flush=True)
    return list(json.loads(worker.stdout.readline()))


def _read_series(name: str, step: int) -> pd.DataFrame:
    """Return the training periods of one in `step` series, aligned at their ends. The peer needs minutes for all."""
    data = pd.read_csv(get_data_path(f"{name}_monthly.csv.gz")).query("split == 'train'")
    data = data[data["series"].isin(data["series"].unique()[::step])]
    times = data["t"] - data.groupby("series")["t"].transform("max")
    return pd.DataFrame({"unique_id": data["series"], "ds": times, "y": data["value"]})


def _generate_series(series_count: int, period_count: int = 60) -> pd.DataFrame:
    rng, (series, times) = np.random.default_rng(0), np.indices((series_count, period_count))
    levels = 100 + rng.normal(0.3, 1, times.shape).cumsum(axis=1)
    values = levels * (1 + 0.2 * np.sin(2 * np.pi * (times + series) / 12) + rng.normal(0, 0.03, times.shape))
    return pd.DataFrame({"unique_id": series.ravel(), "ds": times.ravel(), "y": values.ravel()})


def _check_forecasts(actual: pd.DataFrame, expected: list[float]) -> None:
    """The models are estimated differently, so the forecasts agree only approximately."""
    assert np.median(np.abs(actual["forecast"] / expected - 1)) < 0.05


def _make_case(name: str, make_frame: Callable[[], pd.DataFrame], held_out: bool = False) -> Case:
    def make_input() -> pd.DataFrame:
        _start_worker()
        return make_frame()

    peers = {"statsforecast AutoETS and AutoTheta": _run_statsforecast}
    return Case(name, make_input, make_query_runner(_STATEMENT), peers, _check_forecasts, held_out)


JOBS = (
    Job(
        "forecasts",
        20,
        (
            _make_case("72 series of M3 monthly", partial(_read_series, "m3", 20)),
            _make_case("60 generated series of 60 months", partial(_generate_series, 60), held_out=True),
        ),
    ),
)
