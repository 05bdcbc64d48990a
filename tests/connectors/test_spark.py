"""Spark: work that stays on the cluster, the collection limit, and no change to the user's session."""

import re
import sys
import time
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib import reload
from itertools import combinations
from pathlib import Path
from random import Random

import pyarrow as pa
import pytest

import dmql
from dmql.connectors import connection_url
from tests.connectors.servers import TOKEN, find_free_port, import_driver
from tests.connectors.test_connections import count_fetched_rows, explain_analyze
from tests.connectors.test_differential import normalize_value
from tests.mining.supervised.test_model_files import ATTRIBUTES, STATEMENTS, assert_same_scores, prepare_tables
from tests.support import capture_error, join_notes, to_records, to_rows

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("spark")]

FIELDS = "define hierarchy field for major on majors as major < field"


@pytest.fixture
def server(start):
    return start("spark")


@contextmanager
def limit_collected_rows(server, size):
    server.address.conf.set("spark.dmql.maxRows", size)
    try:
        yield
    finally:
        server.address.conf.unset("spark.dmql.maxRows")


def assert_identical(actual, expected):
    assert actual.to_arrow().equals(expected.to_arrow())
    assert actual.notes == expected.notes


@pytest.mark.parametrize(
    "statement",
    [
        "mine associations from sales of item per order_id excluding 'bread' matching * => 'pasta' with support 1% confidence 10%",
        'mine itemsets from traps of "Item Name" per "order", "is%new" with count 2 closed top 30',
        'mine itemsets from traps of "order" label "Item Name" per moment with count 3 maximal',
        f"{FIELDS}; mine associations from students in relevance to major, gender, gpa per row across levels with support 3%",
    ],
    ids=["rules", "closed", "labels", "levels"],
)
def test_distributed_mining_matches_local_mining(server, remote, local, statement):
    expected = local.execute(statement)
    assert len(expected) > 1
    with limit_collected_rows(server, 12_000 if "students" in statement else 260):
        assert_identical(remote.execute(statement), expected)
    statement = statement.rpartition("; ")[2]
    assert "GroupBasketsOnExecutors" in explain_analyze(remote, statement)


def test_lists_are_mined_without_collecting_them(server, remote):
    random = Random(3)
    baskets = [random.choices([*"abcdefgh", None], k=random.randrange(7)) for _ in range(400)] + [None]
    server.store("carts", pa.table({"things": baskets}))
    sets = [sorted({*(basket or ())} - {None}) for basket in baskets]
    counts = Counter(items for basket in sets for size in range(1, 7) for items in combinations(basket, size))
    with limit_collected_rows(server, 9):
        actual = to_rows(remote.execute("mine itemsets from carts with count 3"))
        assert (
            "more than 20 frequent"
            in capture_error(remote, "mine itemsets from carts with count 3 max_patterns 20").message
        )
        assert "most frequent item is in" in join_notes(remote.execute("mine itemsets from carts with count 400"))
    assert {tuple(items): count for items, count, _ in actual} == {k: n for k, n in counts.items() if n >= 3}
    assert server.address._jsparkSession.sharedState().cacheManager().isEmpty()


def test_collection_is_bounded_and_sampling_is_pushed_down(server, remote, tables):
    size, statement = (
        tables["customers"].num_rows,
        "cluster customers into 2 in relevance to age, income using hierarchical",
    )
    with limit_collected_rows(server, size // 2):
        assert f"up to a limit of {size // 2:,}" in str(remote.execute(f"explain {statement}"))
        error = capture_error(remote, statement)
        assert f"{size:,} rows" in error.message and "with sample 40%" in error.hint and "`kmeans`" in error.hint
        assert "not_on_executors: with no `support`" in str(
            remote.execute("explain mine itemsets from sales of item per order_id")
        )
        assert (
            "too many rows or groups"
            in capture_error(remote, "select customer_id, count(*) from customers group by 1").message
        )
    sampled_count = sum(row["size"] for row in to_records(remote.execute(f"{statement} with sample 20%")))
    assert 0.15 * size < sampled_count <= count_fetched_rows(remote, f"{statement} with sample 20%") < 0.25 * size


def test_sampling_keeps_baskets_intact_and_duplicates_independent(server, remote):
    server.execute(
        "create or replace temporary view pairs as select id div 2 as basket, id % 2 as item from range(4000)"
    )
    counts = {
        count
        for _, count, _ in to_rows(
            remote.execute("mine itemsets from pairs of item per basket with count 1 sample 30%")
        )
    }
    assert len(counts) == 1 and 500 < counts.pop() < 700
    (summary,) = to_records(remote.execute("mine statistics from (select item from pairs) with sample 30%"))
    assert 1050 < summary["count"] < 1350


@pytest.fixture
def scoring(server, db):
    prepare_tables(db)
    if "later" not in server.stored:
        server.store("later", db.execute("from later").to_arrow())
    db.execute("connect :session as spark", {"session": server.address})
    return db


@pytest.mark.parametrize("statement", STATEMENTS, ids=lambda text: f"{text.split()[1]} {text.split()[7]}")
def test_models_score_on_the_cluster(server, scoring, statement):
    scoring.execute(f"{statement} from clean {ATTRIBUTES} with holdout 0")
    expected, actual = (scoring.execute(f"predict m from {name}") for name in ("later", "spark.later"))
    assert actual.columns == expected.columns
    assert_same_scores(
        *(
            sorted(to_records(result), key=lambda row: normalize_value(list(row.values())[:7]))
            for result in (actual, expected)
        )
    )
    assert actual.notes == expected.notes
    assert "dmql_stage" not in str(scoring.execute("explain predict m from spark.later")).partition("SQL on DuckDB")[2]


def test_derived_calendar_features_score_on_the_cluster(server, scoring):
    scoring.execute(
        "create table moments as select timestamp '2020-01-01' + to_hours(range * 37) as moment, sin(range) as y "
        "from range(60); mine prediction as m from moments analyze y using linear with holdout 0"
    )
    server.store("moments", scoring.execute("from moments").to_arrow())
    with limit_collected_rows(server, 40):
        actual = scoring.execute("predict m from spark.moments top 5")
    assert normalize_value(to_rows(actual)) == normalize_value(to_rows(scoring.execute("predict m from moments top 5")))


@pytest.mark.parametrize("kind", ["classification as m analyze label", "prediction as m analyze amount"])
def test_top_predictions_and_metrics_collect_few_rows(server, scoring, kind):
    scoring.execute(f"mine {kind} from t in relevance to x, is_left with holdout 0 max_depth 2")
    expected = f"for '{to_rows(scoring.execute('select min(label) from t'))[0][0]}'" if "label" in kind else ""
    for statement in (f"predict m from {{}} {expected} top 5", "evaluate m from {}"):
        with limit_collected_rows(server, 40):
            actual = scoring.execute(statement.format("spark.later"))
        assert normalize_value(to_rows(actual)) == normalize_value(to_rows(scoring.execute(statement.format("later"))))


def test_clusters_and_exported_sql_score_on_the_cluster(server, scoring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scoring.execute(
        f"cluster t as m into 3 {ATTRIBUTES}; export model m to 'm.sql' with dialect 'spark' source 'later'"
    )
    expected = sorted(map(normalize_value, to_rows(scoring.execute("predict m from later"))))
    assert sorted(map(normalize_value, server.execute(Path("m.sql").read_text()))) == expected
    with limit_collected_rows(server, 40):
        actual = scoring.execute("predict m from spark.later top 30")
    assert to_rows(actual) == to_rows(scoring.execute("predict m from (from later order by all) top 30"))


def test_types_and_text(server, remote):
    server.execute(
        "create or replace temporary view odd as select w collate utf8_lcase as w, cast(0.1 as float) as f, array(cast(0.1 as float)) as fs, "
        "timestamp '2020-03-01 10:00' as t, named_struct('a', 1) as s, 9223372036854775807 as big from values ('a'), ('A'), ('$' || '{env:HOME}') v(w)"
    )
    actual = remote.execute("select w, f, fs, t, s, count(*) from odd where w <> '${env:HOME}' group by all order by w")
    assert to_rows(actual) == [(w, 0.1, [0.1], datetime(2020, 3, 1, 1, tzinfo=UTC), '{"a":1}', 1) for w in "Aa"]
    assert to_rows(remote.execute("select sum(big) from odd")) == [(3 * (2**63 - 1),)]


def test_timeout_cancels_jobs_and_preserves_the_session(server):
    session, jobs = server.address, server.address.sparkContext.statusTracker()
    server.execute("create or replace temporary view endless as select max(id % 7) as x from range(100000000000)")
    before = session.conf.getAll
    with dmql.connect(session) as connection:
        connection.session.timeout = 4
        assert "`timeout` (4 s)" in capture_error(connection, "from endless").message
        connection.session.timeout = None
        assert len(connection.execute("from spark.kinds")) == 4
    deadline = time.monotonic() + 20
    while jobs.getActiveJobsIds() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not jobs.getActiveJobsIds()
    assert (session.conf.getAll, session.getTags(), session.range(3).count()) == (before, set(), 3)


def test_over_spark_connect(server, local, tmp_path):
    server.execute(
        "create database if not exists depot",
        "create table if not exists depot.sold using parquet as select * from sales",
    )
    statement = "mine associations from {} of item per order_id with support 3% confidence 40%"
    with dmql.connect(workspace=tmp_path / "w.duckdb") as connection:
        shown = join_notes(
            connection.execute(f"connect '{server.url};max_rows=100' as far; create view v as from far.depot.sold")
        )
        assert_identical(connection.execute(statement.format("v")), local.execute(statement.format("sales")))
        assert "max_rows=N" in capture_error(connection, "from v").hint
        shown += explain_analyze(connection, "select count(*) from v")
        for url in (
            f"{server.url}x",
            re.sub(r":\d+/", f":{find_free_port()}/", server.url),
            server.url.replace("/;", "/x;"),
        ):
            error = capture_error(connection, f"connect '{url}' as other")
            assert "cannot connect to Spark" in error.message
            shown += f"{error} {error!r}"
    assert TOKEN not in shown and TOKEN.encode() not in (tmp_path / "w.duckdb").read_bytes()
    assert import_driver("pyspark.sql").SparkSession.getActiveSession() is server.address


def test_a_missing_driver_names_the_install_command(db, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspark.errors", None)
    monkeypatch.delitem(sys.modules, "dmql.connectors.spark.connector", raising=False)
    reload(connection_url)  # Resets its lazy imports.
    assert 'pip install ".[spark]"' in capture_error(db, f"connect 'sc://127.0.0.1:{find_free_port()}' as x").hint
