"""Benchmarks association rules on Spark against MLlib's FPGrowth, from one cached DataFrame to a pandas result."""

import atexit
import os
import tempfile
from contextlib import ExitStack
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

import dmql
from benchmarks import baskets
from benchmarks.harness import Case, Job, MissingDataError
from benchmarks.jobs.patterns import check_rules

_BASKETS = 1_000_000


@cache
def _start_cluster() -> Any:
    """Start a local cluster on the loopback address, with one single-core executor per CPU core."""
    if not find_spec("pyspark"):
        raise MissingDataError("needs the spark extra")
    from tests.connectors.servers import spark

    atexit.register((exit_stack := ExitStack()).close)
    directory, cores = Path(exit_stack.enter_context(tempfile.TemporaryDirectory())), os.cpu_count()
    settings = {
        "spark.executor.memory": "3g",
        "spark.driver.memory": "2g",
        "spark.sql.shuffle.partitions": cores,
        # Use the JVM's defaults instead of the tests' fast start-up options.
        "spark.driver.extraJavaOptions": "",
        "spark.executor.extraJavaOptions": "",
    }
    return exit_stack.enter_context(spark(directory, f"local-cluster[{cores},1,3072]", **settings))


def _cache_baskets(seed: int, *, as_lists: bool) -> Any:
    cluster = _start_cluster()
    session = cluster.address
    session.catalog.clearCache()
    cluster.store("stored", pa.Table.from_pandas(baskets.generate_baskets(_BASKETS, seed=seed)))
    rows = _collect_item_lists(session.table("stored")) if as_lists else session.table("stored")
    rows.cache().createOrReplaceTempView("t")
    rows.count()
    return session


def _collect_item_lists(rows: Any) -> Any:
    from pyspark.sql.functions import collect_set

    return rows.groupBy("basket").agg(collect_set("item").alias("items")).select("items")


def _mine_with_dmql(count: int, session: Any) -> pd.DataFrame:
    layout = "of items per row" if session.table("t").columns == ["items"] else "of item per basket"
    with dmql.connect(session) as connection:
        statement = f"mine associations from t {layout} with count {count} confidence 50% max_consequent 1"
        return connection.execute(statement).to_pandas()


def _mine_with_mllib(count: int, session: Any) -> pd.DataFrame:
    """Cache the lists, since FPGrowth reads its input several times. Its rules have one consequent item."""
    from pyspark.ml.fpm import FPGrowth

    rows = session.table("t")
    lists = rows if rows.columns == ["items"] else _collect_item_lists(rows).cache()
    basket_count = lists.count()
    rules = FPGrowth(minSupport=(count - 0.5) / basket_count, minConfidence=0.5).fit(lists).associationRules
    frame = rules.toArrow().to_pandas()
    if lists is not rows:
        lists.unpersist()
    return frame.assign(count=(frame["support"] * basket_count).round().astype(int))


def _make_case(count: int, seed: int, *, as_lists: bool) -> Case:
    return Case(
        f"1M baskets as {'lists' if as_lists else 'rows'} at {count:,}",
        partial(_cache_baskets, seed, as_lists=as_lists),
        partial(_mine_with_dmql, count),
        {"MLlib FPGrowth": partial(_mine_with_mllib, count)},
        check_rules,
    )


JOBS = (Job("Rules on Spark", 2, (_make_case(5_000, 1, as_lists=True), _make_case(5_000, 1, as_lists=False))),)
