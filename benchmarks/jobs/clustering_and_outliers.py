"""Benchmarks clustering and outlier detection on a DataFrame against scikit-learn and fastcluster.

dmql's time includes profiles, descriptions and metrics, which no peer computes.
"""

from functools import partial

import fastcluster
import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import fcluster
from sklearn.cluster import DBSCAN, KMeans
from sklearn.ensemble import IsolationForest
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import LocalOutlierFactor

import dmql
from benchmarks.harness import Case, Job, get_data_path, make_query_runner


def _generate_blobs(
    row_count: int, column_count: int, centroid_count: int, spread: float, seed: int = 0
) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    values = (
        random.normal(size=(centroid_count, column_count))[random.integers(centroid_count, size=row_count)] * spread
    )
    return pd.DataFrame(values + random.normal(size=(row_count, column_count))).add_prefix("x")


def _generate_skewed(row_count: int, column_count: int) -> pd.DataFrame:
    return np.exp(_generate_blobs(row_count, column_count, 6, 1.0, seed=1) / 2)


def _load_wine() -> pd.DataFrame:
    return pd.read_csv(get_data_path("winequality-white.csv")).drop(columns="quality")


def _compute_z_scores(frame: pd.DataFrame) -> np.ndarray:
    values = np.ascontiguousarray(frame.to_numpy(float))
    values = values - values.mean(axis=0)
    values /= np.sqrt(np.einsum("ij,ij->j", values, values) / len(values))
    return values


def _cluster_with_dmql(clauses: str, frame: pd.DataFrame, **parameters: object) -> pd.DataFrame:
    members = dmql.query(f"cluster t {clauses}", parameters, t=frame)["members"].to_arrow()
    return members.select(["cluster"]).to_pandas().fillna(0)


def _compute_inertia(frame: pd.DataFrame, labels: pd.DataFrame, is_scaled: bool) -> float:
    values = pd.DataFrame(_compute_z_scores(frame)) if is_scaled else frame
    return float(((values - values.groupby(labels["cluster"]).transform("mean")) ** 2).to_numpy().sum())


def _make_kmeans_case(
    name: str, make_input, cluster_count: int, restarts: int = 1, fixed_init: bool = False, held_out: bool = False
):
    """With `fixed_init`, both run 20 iterations on unscaled data. Otherwise they scale, initialize and converge."""

    def run_dmql(frame: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        if not fixed_init:
            return frame, _cluster_with_dmql(f"into {cluster_count} with restarts {restarts}", frame)
        # scikit-learn assigns the rows once more after its last iteration.
        start = frame.iloc[:cluster_count].to_numpy()
        return frame, _cluster_with_dmql("with start :start iterations 21 scale 'none'", frame, start=start)

    def run_peer(algorithm: str, frame: pd.DataFrame) -> pd.DataFrame:
        settings = {"init": frame.iloc[:cluster_count].to_numpy(), "max_iter": 20} if fixed_init else {}
        method = KMeans(cluster_count, n_init=restarts, algorithm=algorithm, random_state=0, **settings)
        return pd.DataFrame({"cluster": method.fit_predict(frame if fixed_init else _compute_z_scores(frame))})

    def check_results(result: tuple[pd.DataFrame, pd.DataFrame], peer: pd.DataFrame) -> None:
        frame, labels = result
        if fixed_init:
            _check_same_clusters(labels, peer)
        excess = _compute_inertia(frame, labels, not fixed_init) / _compute_inertia(frame, peer, not fixed_init) - 1
        assert excess <= 0.01, f"dmql's inertia is {excess:.1%} above the peer's"

    peers = {f"scikit-learn {algorithm}": partial(run_peer, algorithm) for algorithm in ("lloyd", "elkan")}
    return Case(name, make_input, run_dmql, peers, check_results, held_out)


def _check_same_clusters(actual: pd.DataFrame, expected: pd.DataFrame) -> None:
    assert adjusted_rand_score(actual["cluster"], expected["cluster"]) == 1


def _cluster_with_fastcluster(linkage: str, frame: pd.DataFrame) -> pd.DataFrame:
    merge = fastcluster.linkage if linkage == "average" else fastcluster.linkage_vector
    return pd.DataFrame({"cluster": fcluster(merge(_compute_z_scores(frame), linkage), 8, "maxclust")})


def _make_hierarchical_case(name: str, make_input, linkage: str, held_out: bool = False) -> Case:
    run_dmql = partial(_cluster_with_dmql, f"into 8 using hierarchical with linkage '{linkage}'")
    return Case(
        name,
        make_input,
        run_dmql,
        {"fastcluster": partial(_cluster_with_fastcluster, linkage)},
        _check_same_clusters,
        held_out,
    )


def _make_dbscan_case(name: str, make_input, radius: float, held_out: bool = False) -> Case:
    def run_peer(frame: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"cluster": DBSCAN(radius, n_jobs=-1).fit_predict(_compute_z_scores(frame))})

    run_dmql = partial(_cluster_with_dmql, f"using dbscan with radius {radius}")
    return Case(name, make_input, run_dmql, {"scikit-learn": run_peer}, _check_same_clusters, held_out)


def _make_outlier_case(name: str, make_input, method: str, threshold: float, held_out: bool = False) -> Case:
    def run_peer(frame: pd.DataFrame) -> pd.DataFrame:
        values = _compute_z_scores(frame)
        if method == "lof":
            scores = -LocalOutlierFactor(n_jobs=-1).fit(values).negative_outlier_factor_
        else:
            scores = -IsolationForest(random_state=0).fit(values).score_samples(values)
        return frame.assign(score=scores)[scores > threshold].sort_values("score", ascending=False)

    def check_results(actual: pd.DataFrame, expected: pd.DataFrame) -> None:
        np.testing.assert_allclose(actual["score"], expected["score"], rtol=1e-6)

    run_dmql = make_query_runner(f"mine outliers from t using {method} with threshold {threshold}")
    return Case(name, make_input, run_dmql, {"scikit-learn": run_peer}, check_results, held_out)


JOBS = (
    Job(
        "k-means",
        10,
        (
            _make_kmeans_case(
                "k-means 1M × 10 into 10, one start", partial(_generate_blobs, 1_000_000, 10, 30, 1.0), 10
            ),
            _make_kmeans_case(
                "k-means 100k × 10 into 8, 10 starts", partial(_generate_blobs, 100_000, 10, 8, 1.5), 8, restarts=10
            ),
            _make_kmeans_case(
                "k-means skewed 500k × 4 into 20", partial(_generate_skewed, 500_000, 4), 20, held_out=True
            ),
            _make_kmeans_case("k-means 50k × 60 into 25", partial(_generate_blobs, 50_000, 60, 80, 0.4), 25),
            _make_kmeans_case(
                "k-means 120k × 30 into 12", partial(_generate_blobs, 120_000, 30, 20, 0.7, seed=2), 12, held_out=True
            ),
            _make_kmeans_case("k-means wine into 12, 10 starts", _load_wine, 12, restarts=10, held_out=True),
        ),
    ),
    Job(
        "k-means from a given start",
        3,
        (
            _make_kmeans_case(
                "k-means 1M × 10, 20 given rounds",
                partial(_generate_blobs, 1_000_000, 10, 10, 1.0),
                10,
                fixed_init=True,
            ),
            _make_kmeans_case(
                "k-means skewed 1M × 10, 20 given rounds",
                partial(_generate_skewed, 1_000_000, 10),
                12,
                fixed_init=True,
                held_out=True,
            ),
        ),
    ),
    Job(
        "library methods",
        1 / 1.15,
        (
            _make_hierarchical_case("library: Ward 12,000 × 10", partial(_generate_blobs, 12_000, 10, 8, 1.5), "ward"),
            _make_hierarchical_case(
                "library: average 8,000 × 6", partial(_generate_skewed, 8_000, 6), "average", held_out=True
            ),
            _make_dbscan_case("library: DBSCAN 200k × 2", partial(_generate_blobs, 200_000, 2, 12, 6.0), 0.01),
            _make_dbscan_case("library: DBSCAN 30k × 5", partial(_generate_skewed, 30_000, 5), 0.4, held_out=True),
            _make_outlier_case("library: LOF 50k × 4", partial(_generate_blobs, 50_000, 4, 5, 3.0), "lof", 1.6),
            _make_outlier_case(
                "library: LOF 15k × 20", partial(_generate_skewed, 15_000, 20), "lof", 1.8, held_out=True
            ),
            _make_outlier_case(
                "library: isolation 200k × 8", partial(_generate_blobs, 200_000, 8, 5, 2.0), "isolation", 0.6
            ),
        ),
    ),
)
