"""Benchmarks the default outlier method and great-circle DBSCAN against scikit-learn."""

from functools import partial

import numpy as np
import pandas as pd
from sklearn.cluster import DBSCAN
from sklearn.ensemble import IsolationForest
from sklearn.metrics import adjusted_rand_score

import dmql
from benchmarks.harness import Case, Job, get_data_path, make_query_runner
from benchmarks.outlier_accuracy import generate_table
from dmql.preprocessing.locations import EARTH_RADIUS_KM, to_unit_vectors

_TOP_COUNT = 100
_RADIUS_KM, _MIN_POINTS = 100, 10


def _run_isolation_forest(frame: pd.DataFrame) -> pd.DataFrame:
    values = frame.drop(columns="is_outlier").to_numpy()
    scores = -IsolationForest(random_state=0, n_jobs=-1).fit(values).score_samples(values)
    return frame.assign(score=scores).nlargest(_TOP_COUNT, "score")


def _check_precision(actual: pd.DataFrame, expected: pd.DataFrame) -> None:
    """The methods differ, so compare the number of planted outliers among their top rows."""
    assert actual["is_outlier"].sum() >= 0.95 * expected["is_outlier"].sum()


def _make_outlier_case(kind: str, row_count: int, column_count: int, held_out: bool = False) -> Case:
    run_dmql = make_query_runner(f"mine outliers from t in relevance to * except (is_outlier) top {_TOP_COUNT}")
    name, make_input = (
        f"{kind} {row_count:,} × {column_count}",
        partial(generate_table, kind, row_count, column_count),
    )
    return Case(name, make_input, run_dmql, {"isolation forest": _run_isolation_forest}, _check_precision, held_out)


def _read_earthquakes() -> pd.DataFrame:
    return pd.read_csv(get_data_path("earthquakes.csv"), usecols=["Latitude", "Longitude"])


def _cluster_with_dmql(frame: pd.DataFrame) -> pd.Series:
    result = dmql.query(f"cluster t using dbscan with radius '{_RADIUS_KM} km' min_points {_MIN_POINTS}", t=frame)
    return result["members"].to_pandas()["cluster"].fillna(0)


def _cluster_unit_vectors(frame: pd.DataFrame) -> pd.Series:
    """This gives the labels of the haversine metric, faster."""
    estimator = DBSCAN(2 * np.sin(_RADIUS_KM / EARTH_RADIUS_KM / 2), min_samples=_MIN_POINTS)
    return pd.Series(estimator.fit_predict(to_unit_vectors(*frame.to_numpy().T).T))


def _check_labels(actual: pd.Series, expected: pd.Series) -> None:
    assert adjusted_rand_score(actual, expected) == 1


JOBS = (
    Job(
        "default outliers",
        1,
        (
            _make_outlier_case("uniform", 20_000, 8),
            _make_outlier_case("shuffled", 100_000, 30, held_out=True),
            _make_outlier_case("skewed", 500_000, 10, held_out=True),
        ),
    ),
    Job(
        "great-circle DBSCAN",
        2,
        (
            Case(
                "earthquakes at 100 km",
                _read_earthquakes,
                _cluster_with_dmql,
                {"scikit-learn on unit vectors": _cluster_unit_vectors},
                _check_labels,
            ),
        ),
    ),
)
