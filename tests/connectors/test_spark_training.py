"""Spark: models of ten times more rows than may be collected. tests/mining checks the learners in more detail."""

import time
from threading import Timer

import numpy as np
import pyarrow as pa
import pytest

from dmql.connectors.spark import partitions
from dmql.connectors.spark.connector import SparkConnector
from dmql.mining.supervised import regularized_training
from dmql.mining.supervised.distributed import forest
from dmql.mining.supervised.distributed.folds import DistributedData
from tests.connectors.servers import SERVER_TIMEZONES
from tests.connectors.test_connections import explain_analyze
from tests.connectors.test_spark import limit_collected_rows
from tests.mining.test_distributed_training import ROW_COUNT, build_table, get_metrics
from tests.support import capture_error, join_notes, to_records, to_rows

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("spark")]

MAX_ROWS = ROW_COUNT // 10


@pytest.fixture
def server(start):
    return start("spark")


@pytest.fixture
def cluster(server, db):
    """Has the same rows in `t` and `spark.large`."""
    instants = pa.array(np.arange(ROW_COUNT) * 3_600_000_000).cast(pa.timestamp("us", SERVER_TIMEZONES["spark"]))
    db.register("t", table := build_table().append_column("created", instants))
    if "large" not in server.stored:
        server.store("large", table)
    db.execute("connect :session as spark", {"session": server.address})
    with limit_collected_rows(server, MAX_ROWS):
        yield db
    assert is_cache_empty(server)


def is_cache_empty(server):
    return server.address._jsparkSession.sharedState().cacheManager().isEmpty()


@pytest.fixture
def collected(monkeypatch):
    """The row count of everything that is collected, a task's sums counting as one row."""
    row_counts, collect_frame = [], SparkConnector._collect_frame

    def record_rows(connector, build_frame):
        row_counts.append((table := collect_frame(connector, build_frame)).num_rows)
        return table

    monkeypatch.setattr(SparkConnector, "_collect_frame", record_rows)
    return row_counts


def test_tree_counts_all_rows_and_is_tested_on_the_cluster(cluster, collected, tmp_path):
    result = cluster.execute("classify spark.large as m by label in relevance to x, kind with max_depth 2")
    assert sum(collected) < MAX_ROWS + 50 and len(collected) <= 10
    leaves = to_records(result)
    assert len(leaves) == 4
    for leaf in leaves:
        assert to_rows(cluster.execute(f"select count(*) from t where {leaf['rule']}")) == [(leaf["count"],)]
    assert 0.27 < get_metrics(cluster)["rows"] / ROW_COUNT < 0.33 and get_metrics(cluster)["accuracy"] > 0.72
    cluster.execute(f"export model m to '{tmp_path / 'm.json'}'; load model '{tmp_path / 'm.json'}' as restored")
    assert to_rows(cluster.execute("from restored")) == to_rows(result)


def test_logistic_regression_matches_a_local_run(cluster, collected, monkeypatch):
    monkeypatch.setattr(regularized_training, "PENALTIES", (10.0,))
    monkeypatch.setattr(partitions, "_MAX_COLLECTED_SUMS", 1)
    statement = "classify {} as m by label in relevance to x, kind, created using logistic with holdout 0"
    expected, actual = (to_rows(cluster.execute(statement.format(name))) for name in ("t", "spark.large"))
    assert [row[1] for row in actual] == pytest.approx([row[1] for row in expected], abs=2e-3)
    assert [(row[0], row[3]) for row in actual] == [(row[0], row[3]) for row in expected]
    expected, actual = (dict(to_rows(cluster.execute(f"evaluate m from {name}"))) for name in ("t", "spark.large"))
    assert actual == pytest.approx(expected, abs=5e-3)
    assert sum(collected) < MAX_ROWS + 50


def test_forest_keeps_keys_together(cluster, collected, monkeypatch):
    monkeypatch.setattr(forest, "_SHARD_ROWS", ROW_COUNT // 2)
    result = cluster.execute(
        "mine prediction as m from spark.large analyze amount in relevance to x, y, kind per position "
        "using forest with max_trees 6"
    )
    assert "split per position" in join_notes(result) and sum(collected) < MAX_ROWS + 50
    assert get_metrics(cluster)["trees"] == 6 and get_metrics(cluster)["r2"] > 0.8


def test_kmeans_over_spark_connect_matches_a_local_run(server, cluster, collected):
    server.execute("create table if not exists points using parquet as select y, amount, kind from large")
    cluster.execute(f"connect '{server.url};max_rows={MAX_ROWS}' as far; cluster far.points as m into 3")
    assert sum(collected) < MAX_ROWS + 50
    cluster.execute("cluster t as expected into 3 in relevance to y, amount, kind; predict m from t as assigned")
    assert get_metrics(cluster)["sse"] == pytest.approx(get_metrics(cluster, "expected")["sse"], rel=0.02)
    sizes = to_rows(cluster.execute("select cluster, count(*) from assigned group by 1 order by 1"))
    assert to_rows(cluster.execute("select cluster, size from m")) == sizes


def test_derived_features_are_computed_by_spark(server, cluster):
    columns = (
        "hour(timezone('America/New_York', created)) as a, try_cast(position as bigint)::text as b, "
        "try_cast(floor((position - 3000) / 100) as bigint)::text as c, left(kind, 2) as d"
    )
    query = f"select {columns}, count(*) from {{}} where position < 400 group by all order by all"
    assert to_rows(cluster.execute(query.format("spark.large"))) == to_rows(cluster.execute(query.format("t")))
    plan = explain_analyze(cluster, query.format("spark.large"))
    assert all(function in plan for function in ("convert_timezone", "floor(", "left(t1."))


def test_summaries_move_only_aggregates(server, cluster, collected):
    server.execute(
        "create or replace temporary view events as select id as position, date '2020-01-01' + int(id % 731) as day, "
        "id % 5 as store, sin(id) + 2 as amount from range(110000)"
    )
    with limit_collected_rows(server, 11_000):
        for statement in (
            "profile spark.events",
            "mine changes from spark.events analyze sum(amount) in relevance to store, amount over day generalize day to year",
            "mine forecast from spark.events analyze sum(amount) over day generalize day to month",
            "classify spark.events by store in relevance to amount using bayes with holdout 0",
        ):
            collected.clear()
            result = cluster.execute(statement)
            assert max(collected) <= 11_000
    assert [row["count"] for row in to_records(result)[:5]] == [22_000] * 5


def test_explain_shows_both_plans_and_runs_no_training(cluster, collected):
    plan = str(cluster.execute("explain classify spark.large by label"))
    assert f"max_rows: {MAX_ROWS}" in plan and "TrainModel" in plan and "TrainOnExecutors" in plan
    assert not collected


def test_cancellation_stops_a_job_on_the_executors(server, cluster, monkeypatch):
    def start_endless_job(learners, *_):
        Timer(1, cluster.interrupt).start()
        learners.partitions.sum_results(lambda partition: time.sleep(600))

    monkeypatch.setattr(DistributedData, "run_learners", start_endless_job)
    assert "cancelled" in capture_error(cluster, "classify spark.large by label in relevance to x").message
    jobs, deadline = server.address.sparkContext.statusTracker(), time.monotonic() + 20
    # The statement's thread releases the cache once Spark has stopped the job.
    while (jobs.getActiveJobsIds() or not is_cache_empty(server)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not jobs.getActiveJobsIds()
