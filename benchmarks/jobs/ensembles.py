"""Times `boosting` against the same call of LightGBM, and `auto` against LightGBM's defaults."""

from collections.abc import Callable
from functools import partial
from typing import Any

import lightgbm
import numpy as np
import pandas as pd

import dmql
from benchmarks.harness import Case, Job
from benchmarks.jobs.models import generate_table
from benchmarks.labelled_tables import TABLES, to_lightgbm_features
from dmql.mining.supervised.ensemble_training import choose_boosting_parameters
from dmql.mining.supervised.lightgbm_training import SHARED_PARAMETERS

type Rows = tuple[pd.DataFrame, pd.DataFrame]

_TEST_ROWS = 20_000
_BOOSTING_ROUNDS = 300


def _generate_rows(row_count: int, **table_options: Any) -> Rows:
    frames = generate_table(row_count, 1, **table_options), generate_table(_TEST_ROWS, 2, **table_options)
    train, test = (frame.assign(target=frame.label == "yes").drop(columns="label") for frame in frames)
    return train, test


def _load_rows(name: str) -> Rows:
    (table,) = (table for table in TABLES if table.name == name)
    train, test = table.split_rows()[0]
    if not table.has_classes:
        return train, test
    return train.assign(target=train.target == test.target.max()), test.assign(target=test.target == test.target.max())


def _has_classes(frame: pd.DataFrame) -> bool:
    return frame.target.dtype == bool


def _fit_with_dmql(clauses: str, data: Rows) -> Callable[[], float]:
    """Fit a model. Like the peers, return a function that computes its test loss, outside the timed call."""
    connection, kind = dmql.connect(), "classification" if _has_classes(data[0]) else "prediction"
    connection.register("t", data[0])
    connection.execute(f"mine {kind} as m from t analyze target {clauses} holdout 0").to_pandas()

    def compute_loss() -> float:
        connection.register("test", data[1])
        metrics = connection.execute("evaluate m from test").to_pandas().set_index("metric").value
        return float(metrics["log_loss" if _has_classes(data[0]) else "rmse"])

    return compute_loss


def _compute_lightgbm_loss(booster: lightgbm.Booster, test: pd.DataFrame) -> float:
    outputs = booster.predict(to_lightgbm_features(test))
    if _has_classes(test):
        return float(-np.log(np.where(test.target, outputs, 1 - outputs)).mean())
    return float(np.sqrt(np.square(outputs - test.target).mean()))


def _fit_lightgbm_defaults(data: Rows) -> Callable[[], float]:
    train, test = data
    parameters = {"objective": "binary" if _has_classes(train) else "l2", "verbose": -1}
    booster = lightgbm.train(parameters, lightgbm.Dataset(to_lightgbm_features(train), train.target))
    return partial(_compute_lightgbm_loss, booster, test)


def _fit_lightgbm_with_early_stopping(holdout_fraction: float, data: Rows) -> Callable[[], float]:
    """Use the parameters and holdout size of `boosting`, but let LightGBM choose its fastest histogram layout."""
    train, test = data
    parameters = {**SHARED_PARAMETERS, **choose_boosting_parameters(len(train)), "objective": "binary"}
    parameters |= {"metric": "binary_logloss", "deterministic": False, "force_col_wise": False}
    features, start = to_lightgbm_features(train), int(holdout_fraction * len(train))
    rows = lightgbm.Dataset(features[start:], train.target[start:])
    holdout = rows.create_valid(features[:start], train.target[:start])
    callbacks = [lightgbm.early_stopping(30, verbose=False)]
    booster = lightgbm.train(parameters, rows, _BOOSTING_ROUNDS, valid_sets=[holdout], callbacks=callbacks)
    return partial(_compute_lightgbm_loss, booster, test)


def _check_loss(get_dmql_loss: Callable[[], float], get_peer_loss: Callable[[], float]) -> None:
    actual, expected = get_dmql_loss(), get_peer_loss()
    assert actual <= 1.02 * expected, f"loss {actual:.4f} against {expected:.4f}"


def _make_boosting_case(row_count: int, holdout_fraction: float, *, held_out: bool = False, **options: Any) -> Case:
    run_dmql = partial(_fit_with_dmql, "using boosting with")
    peers = {"LightGBM": partial(_fit_lightgbm_with_early_stopping, holdout_fraction)}
    make_input = partial(_generate_rows, row_count, **options)
    return Case(f"{row_count:,} rows", make_input, run_dmql, peers, _check_loss, held_out)


def _make_auto_case(name: str, make_input: Callable[[], Rows], *, held_out: bool = False) -> Case:
    peers = {"LightGBM's defaults": _fit_lightgbm_defaults}
    return Case(name, make_input, partial(_fit_with_dmql, "using auto with"), peers, _check_loss, held_out)


JOBS = (
    Job(
        "boosting",
        1 / 1.15,
        (
            _make_boosting_case(100_000, 0.1),
            _make_boosting_case(300_000, 0.05, held_out=True, shape="smooth", missing=0.05),
        ),
    ),
    Job(
        "auto, small tables",
        1 / 25,
        (
            *(_make_auto_case(name, partial(_load_rows, name)) for name in ("telco churn", "ames", "adult")),
            _make_auto_case("earthquakes", partial(_load_rows, "earthquakes"), held_out=True),
        ),
    ),
    Job("auto, 1M rows", 1 / 5, (_make_auto_case("12 attributes", partial(_generate_rows, 1_000_000)),)),
)
