import numpy as np
import pandas as pd


def make_blobs(row_count=300, dimensions=4, cluster_count=3, spread=4.0, seed=0):
    """Return a frame of Gaussian clusters, and the cluster of each row."""
    random = np.random.default_rng(seed)
    labels = random.integers(cluster_count, size=row_count)
    centroids = random.normal(size=(cluster_count, dimensions)) * spread
    values = centroids[labels] + random.normal(size=(row_count, dimensions))
    return pd.DataFrame(values).add_prefix("x"), labels


def mine_frame(db, frame, statement, parameters=None):
    """Execute `statement` with `frame` registered as `t`."""
    db.register("t", frame)
    return db.execute(statement, parameters)


def get_labels(result):
    """Return each member's cluster, with 0 for none."""
    return result["members"].to_pandas()["cluster"].fillna(0).to_numpy(int)


def get_metrics(result):
    return result["metrics"].to_pandas().set_index("metric")["value"]


def is_same_partition(left, right):
    return len(set(zip(left, right, strict=True))) == len(set(left)) == len(set(right))


def compute_z_scores(frame):
    return ((frame - frame.mean()) / frame.std(ddof=0)).to_numpy()
