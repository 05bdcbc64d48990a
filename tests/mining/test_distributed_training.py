"""Training and k-means beyond the row limit, on partitions in this process. tests/connectors runs them on Spark."""

import pickle
from dataclasses import dataclass
from functools import reduce
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from dmql.common.sql import sql
from dmql.connectors.distributed_backend import Partitions, add_results
from dmql.errors import Error
from dmql.mining.supervised import regularized_training
from dmql.mining.supervised.distributed import forest, training, tree_growth, validation
from dmql.physical import planner, row_limit
from dmql.physical.backend_selection import Backend
from dmql.preprocessing import bounded_sample, distributed_matrix
from dmql.preprocessing.input_schema import build_input_schema
from tests.support import capture_error, join_notes, to_records, to_rows

ROW_COUNT, MAX_ROWS = 6_000, 1_200


@dataclass(frozen=True)
class LocalPartitions(Partitions):
    contents: list

    def sum_counts(self, length):
        raise NotImplementedError

    def sum_results(self, function):
        return reduce(add_results, map(function, self.contents))

    def map_contents(self, function):
        return LocalPartitions(list(map(function, self.contents)))

    def cache_contents(self):
        return LocalPartitions(pickle.loads(pickle.dumps(self.contents)))

    def map_reduce(self, shard_count, split, reduce):
        chunks = zip(*map(split, self.contents), strict=True)
        return map(reduce, range(shard_count), map(list, chunks), strict=True)


def distribute_locally(attributes, rows, context, hashing=None):
    """Return three partitions, of which the first has one row."""
    hashed = [column.sql for column in (hashing.keys or hashing.columns)] if hashing else []
    row_hash = sql("(hash(hash($x))::hugeint - (1::hugeint << 63))::bigint", x=hashed or [sql("row_number() over ()")])
    table = context.fetch_table(rows.build_select(*(column.sql for column in rows.attributes), row_hash))
    schema, columns = build_input_schema(attributes, rows, context), [*rows.attributes, distributed_matrix.ROW_HASH]
    table = table.rename_columns([f"c{index}" for index in range(len(columns))])
    parts = table.slice(0, 1), table.slice(1, 2_000), table.slice(2_001)
    return LocalPartitions([distributed_matrix._encode_partition(schema, columns, "UTC", part)[0] for part in parts])


def build_table():
    random = np.random.default_rng(5)
    x, y = random.normal(size=(2, ROW_COUNT))
    kind = random.choice(list("abcd"), ROW_COUNT).astype(object)
    kind[-3:] = "rare1", "rare2", "rare3"
    signal = 2 * x - y * (kind == "a") + 2 * (kind == "b")
    noisy = signal + random.logistic(size=ROW_COUNT)
    x_with_nulls = pa.array(x, mask=random.random(ROW_COUNT) < 0.05)
    columns = {"position": random.permutation(ROW_COUNT), "x": x_with_nulls, "y": y, "is_high": y > 1}
    columns |= {"kind": pa.array(kind, mask=np.arange(ROW_COUNT) % 50 == 0), "amount": signal}
    return pa.table(columns | {"label": np.where(noisy > 0, "yes", "no"), "grade": np.digitize(noisy, [-1, 2])})


@pytest.fixture
def cluster(db, monkeypatch):
    """A connection on which every table counts as one on a cluster."""
    backend = SimpleNamespace(max_rows=MAX_ROWS, build_limit_error=lambda count: Error(f"{count} rows", hint="sample"))
    for module in (row_limit, training):
        monkeypatch.setattr(module, "translate_for_spark", lambda *_: SimpleNamespace(cluster=backend))
    for module in (distributed_matrix, validation):
        monkeypatch.setattr(module, "distribute_rows", distribute_locally)
    monkeypatch.setattr(bounded_sample, "push_down_sample", lambda sample, context: sample)
    monkeypatch.setattr(planner, "select_backend", lambda *_: Backend.SPARK)
    db.register("t", build_table())
    return db


def get_metrics(connection, name="m"):
    return dict(to_rows(connection.execute(f"from {name}.metrics")))


def read_columns(connection, query):
    return connection.execute(query).to_pandas().to_numpy().T


@pytest.mark.parametrize("options", ["holdout 30%", "folds 3", "unpruned max_leaves 9 holdout 0"])
def test_leaf_counts_and_classes_are_those_of_all_rows(cluster, options):
    result = cluster.execute(f"classify t as m by grade in relevance to * except (label, amount) with {options}")
    assert "excluded as identifiers: position" in join_notes(result) and "all 6,000 rows" in join_notes(result)
    leaves = to_records(result)
    assert 4 < len(leaves) <= (9 if "max_leaves" in options else 32)
    assert sum(leaf["count"] for leaf in leaves) == ROW_COUNT
    for leaf in leaves:
        query = f"select count(*), avg((grade = {leaf['class']})::int) from t where {leaf['rule']}"
        ((count, confidence),) = to_rows(cluster.execute(query))
        assert count == leaf["count"]
        assert count < 300 or confidence == pytest.approx(leaf["confidence"], abs=0.08)


def test_the_tree_is_as_accurate_as_a_local_one(cluster, monkeypatch):
    statement = "classify t as {} by label in relevance to x, y, kind with folds 3"
    cluster.execute(statement.format("m"))
    monkeypatch.undo()
    cluster.execute(statement.format("expected"))
    actual, expected = get_metrics(cluster), get_metrics(cluster, "expected")
    assert actual.keys() == expected.keys() and actual["rows"] == ROW_COUNT
    for name in ("accuracy", "auc", "log_loss"):
        assert actual[name] == pytest.approx(expected[name], abs=0.015)


def test_regression_leaves_are_means_of_all_rows_in_any_number_of_jobs(cluster, monkeypatch):
    statement = "mine prediction as m from t analyze amount in relevance to x, y, kind with max_leaves 40"
    leaves = to_rows(cluster.execute(statement))
    assert 25 < len(leaves) <= 40 and get_metrics(cluster)["r2"] > 0.85
    for rule, value, count in leaves:
        expected = to_rows(cluster.execute(f"select avg(amount), count(*) from t where {rule}"))[0]
        assert (value, count) == pytest.approx(expected)
    monkeypatch.setattr(tree_growth, "_MAX_JOB_CELLS", 3_000)
    assert to_rows(cluster.execute(statement)) == leaves


@pytest.mark.parametrize("target", ["label", "grade"])
def test_logistic_coefficients_match_scikit_learn(cluster, monkeypatch, target):
    monkeypatch.setattr(regularized_training, "PENALTIES", (10.0,))
    result = cluster.execute(f"classify t by {target} in relevance to x, y, is_high using logistic")
    *values, labels = read_columns(
        cluster, f"select ifnull(x, avg(x) over ()), y, not is_high, is_high, {target} from t"
    )
    inputs = np.array(values, float).T
    divisors = np.append(2 * inputs[:, :2].std(axis=0), [1, 1])
    oracle = LogisticRegression(alpha=10, tol=1e-10, max_iter=1_000).fit(inputs / divisors, labels.tolist())
    weights = oracle.coef_ / divisors
    intercepts, differences = oracle.intercept_ + weights[:, 2], weights[:, 3] - weights[:, 2]
    expected = np.column_stack([intercepts, weights[:, :2], 0 * differences, differences])
    expected = expected if target == "label" else expected[1:] - expected[0]
    assert result.to_arrow()["coefficient"].to_pylist() == pytest.approx(expected.ravel(), abs=1e-4)


def test_categories_that_the_sample_lacks_are_counted(cluster):
    result = cluster.execute("classify t by label in relevance to kind using logistic")
    expected = to_rows(
        cluster.execute("select 'kind = ''' || kind || '''', count(*) from t where kind notnull group by 1")
    )
    assert {row["term"]: row["count"] for row in to_records(result)} == {"intercept": ROW_COUNT, **dict(expected)}


def test_evaluation_from_sums_matches_scikit_learn(cluster, monkeypatch):
    cluster.execute("classify t as m by label in relevance to x, y, kind using logistic with holdout 0")
    actual = dict(to_rows(cluster.execute("evaluate m from t")))
    monkeypatch.undo()
    cluster.execute("predict m from t for 'yes' as scored")
    is_yes, scores = read_columns(cluster, "select label = 'yes', probability from scored").astype(float)
    assert actual["accuracy"] == np.mean((scores > 0.5) == is_yes)
    assert actual["log_loss"] == pytest.approx(log_loss(is_yes, scores))
    assert actual["auc"] == pytest.approx(roc_auc_score(is_yes, scores), abs=1e-4)


@pytest.mark.parametrize(
    ("task", "metric"), [("classification as m analyze label", "auc"), ("prediction as m analyze amount", "r2")]
)
def test_a_forest_of_shards_is_as_accurate_as_a_local_one(cluster, monkeypatch, task, metric):
    monkeypatch.setattr(forest, "_SHARD_ROWS", 2_500)
    statement = f"mine {task} from t in relevance to x, y, kind using forest with max_trees 10"
    cluster.execute(statement)
    actual = get_metrics(cluster)
    monkeypatch.undo()
    cluster.execute(statement)
    assert actual["trees"] == 10
    assert actual[metric] == pytest.approx(get_metrics(cluster)[metric], abs=0.03)


def test_a_forest_with_one_tree_in_each_shard_is_calibrated(cluster, monkeypatch):
    monkeypatch.setattr(forest, "_SHARD_ROWS", 1_000)
    cluster.execute("classify t as m by label in relevance to x, y, kind using forest with max_trees 6 holdout 0")
    monkeypatch.undo()
    cluster.execute("predict m from t as scored")
    ((error,),) = to_rows(cluster.execute("select avg((prediction = label)::int - probability) from scored"))
    assert abs(error) < 0.03


def test_kmeans_matches_scikit_learn_and_sql(cluster, monkeypatch):
    clusters = to_records(cluster.execute("cluster t as m into 4 in relevance to y, amount"))
    points = read_columns(cluster, "select y, amount from t").T
    oracle = KMeans(4, n_init=5, random_state=0).fit((points - points.mean(axis=0)) / points.std(axis=0))
    assert get_metrics(cluster)["sse"] == pytest.approx(oracle.inertia_, rel=0.01)
    monkeypatch.undo()
    cluster.execute("predict m from t as assigned")
    expected = to_rows(cluster.execute("select count(*), avg(y) from assigned group by cluster order by cluster"))
    assert np.array([(row["size"], row["y"]) for row in clusters]) == pytest.approx(np.array(expected))


@pytest.mark.parametrize(
    ("attributes", "options"),
    [
        *(
            (
                "x, y, kind, is_high",
                f"start [[0, 2, 'a', true], [1, 0, 'b', false], [-1, 0, 'c', false]] iterations 3 scale '{scale}'",
            )
            for scale in ("zscore", "log")
        ),
        # No row is nearest to the last two centroids.
        ("x, y, kind", "start [[0, 2, 'a'], [1, 0, 'b'], [90, 90, 'c'], [0, 2, 'a']]"),
        ("kind, is_high", "start [['a', true], ['b', false]]"),
    ],
)
def test_kmeans_from_given_centroids_equals_a_local_run(cluster, monkeypatch, attributes, options):
    statement = f"cluster t as m in relevance to {attributes} with {options}"

    def run_statement():
        result = cluster.execute(statement)
        notes = [note for note in result.notes if "Spark" not in note]
        notes.append(f"{get_metrics(cluster)['iterations']} iterations")
        return to_rows(result) + to_rows(cluster.execute("from m.profile")), notes, get_metrics(cluster)["sse"]

    actual_rows, actual_notes, actual_sse = run_statement()
    monkeypatch.undo()
    expected_rows, expected_notes, expected_sse = run_statement()
    assert actual_rows == list(map(pytest.approx, expected_rows))
    assert (actual_notes, actual_sse) == (expected_notes, pytest.approx(expected_sse))


@pytest.mark.parametrize(
    ("source", "clause", "note"),
    [
        (
            "select range // 3 as visit_id, sin(range // 3) as x, hash(range // 3) % 2 as label",
            "",
            "split per visit_id",
        ),
        ("select range // 3 as visit, sin(visit) as x, hash(visit) % 2 as label", "per visit", "split per visit"),
        ("select sin(range // 3) as x, hash(range // 3) % 2 as label", "", "held-out rows"),
    ],
    ids=["inferred key", "per", "duplicates"],
)
def test_related_rows_stay_on_one_side(cluster, source, clause, note):
    result = cluster.execute(f"classify ({source} from range(6000)) as m by label {clause} with unpruned max_leaves 4")
    assert note in result.notes[0] and get_metrics(cluster)["rows"] % 3 == 0


def test_rows_of_a_small_domain_are_independent(cluster):
    cluster.execute("classify (select range % 2 as x, range % 2 as label from range(6000)) as m by label")
    assert get_metrics(cluster)["accuracy"] == 1 and 1_600 < get_metrics(cluster)["rows"] < 2_000


@pytest.mark.parametrize("method", ["tree", "logistic", "forest"])
@pytest.mark.parametrize(
    "columns", ["sin(range) as x, 1 as label", "null::double as x, 'a' as kind, range % 2 as label"]
)
def test_nothing_to_learn_gives_the_baseline(cluster, method, columns):
    cluster.execute(f"classify (select {columns} from range(3000)) as m by label using {method}")
    assert get_metrics(cluster)["accuracy"] == pytest.approx(get_metrics(cluster)["baseline"], abs=0.06)


@pytest.mark.parametrize(
    ("statement", "cause", "hint"),
    [
        ("classify t by label using boosting", "`using boosting`", "`tree`, `logistic` or `forest`"),
        ("mine prediction from t analyze amount using linear", "`using linear`", "`tree` or `forest`"),
        ("classify t by label using bayes", "validation of `bayes`", "holdout 0"),
        ("classify t by label over position", "`over`", "`evaluate`"),
        ("classify t by label with folds 11", "`folds 11`", "up to 10"),
        ("prepare t as p normalize x; classify p by label", "prepared view", "source"),
        ("classify t by label in relevance to terms(kind)", "free text", "except"),
        ("cluster t using dbscan", "`using dbscan`", "`kmeans`"),
        ("cluster (select x as latitude, y as longitude from t)", "great-circle", "coordinates"),
    ],
)
def test_what_cannot_be_distributed_is_refused(cluster, statement, cause, hint):
    error = capture_error(cluster, statement)
    assert cause in error.message and "6000 rows" in error.message and hint in error.hint


def test_generalized_attributes_and_set_apply(cluster):
    cluster.execute("define hierarchy kinds for kind as {'a', 'c', 'd'} < 'low', {'b'} < 'high'")
    statement = "classify t by label where kind < 'e' generalize kind in relevance to kind"
    counts = {leaf["rule"]: leaf["count"] for leaf in to_records(cluster.execute(statement))}
    assert counts["kind = 'high'"] == build_table()["kind"].to_pylist().count("b")
    (case,) = to_records(cluster.execute("mine prediction from t analyze amount set x = 1 and kind = 'b'"))
    assert case["prediction"] == pytest.approx(4, abs=0.3)


def test_rows_within_the_limit_give_the_local_model(cluster, monkeypatch):
    statement = f"classify t by if(position < {MAX_ROWS}, label, null) as known in relevance to x, y using cart"
    actual = cluster.execute(statement)
    monkeypatch.undo()
    assert actual.to_arrow().equals(cluster.execute(statement).to_arrow())
