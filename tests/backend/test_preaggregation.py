"""Compares each preaggregated query with the same SQL text, which DuckDB runs on the frame itself."""

from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sqlglot

import dmql
from dmql.backend.buckets import round_to_bucket
from dmql.backend.database import Database
from dmql.backend.preaggregation import aggregation, column_blocks, rewriter, table_cache
from dmql.common.sql import to_column, to_sql
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.kernels.dictionary_encoding import MAX_DICTIONARY_SIZE
from dmql.physical.explain import format_physical_plan
from dmql.physical.operators import Query

ROWS = 3000
TEXTS = [
    "",
    "a",
    "a\0",
    "A",
    "eight by",
    "eight byt",
    "sixteen bytes ok",
    "sixteen bytes ok!",
    "é" * 20,
    "é" * 19 + "è",
]
FLOATS = [0.0, -0.0, 0.1, 3.3, np.nextafter(3.3, 0), np.nextafter(3.3, 4), -2.5, 7, 1e300, np.nan, np.inf, -np.inf]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(rewriter, "MIN_ROWS", 100)
    monkeypatch.setattr(column_blocks, "BLOCK_ROWS", 500)
    monkeypatch.setattr(aggregation, "MAX_CELLS", 2048)


def build_frame():
    random = np.random.default_rng(0)

    def draw_values(values, arrow_type, missing=0.1):
        indices = pa.array(random.integers(len(values), size=ROWS), mask=random.random(ROWS) < missing)
        return pa.array(values, arrow_type).take(indices)

    new_years = [day * 86_400 + second for day in (-365, 0, 365, 18_262) for second in (-1, 0, 1, 4_000_000)]
    rows = pa.table(
        {
            "s": draw_values(TEXTS, pa.string()),
            "large": draw_values(TEXTS, pa.large_string(), 0),
            "viewed": draw_values(TEXTS, pa.string()).cast(pa.string_view()),
            "coded": draw_values(TEXTS, pa.string()).dictionary_encode(),
            "nothing": pa.nulls(ROWS, pa.string()),
            "long": draw_values(["x" * 200, "y"], pa.string()),
            "x": draw_values(FLOATS, pa.float64()),
            "single": draw_values([0.1, 3.3, 3.2999, 5, np.nan], pa.float32()),
            "money": draw_values(np.arange(100) / 4, pa.float64(), 0),
            "n": draw_values(range(-20, 60), pa.int16()),
            "byte": draw_values([0, 200, 255], pa.uint8()),
            "wide": draw_values([-(10**12), -3, 2, 3, 4, 10**12], pa.int64()),
            "huge": draw_values([2**62, 2**63 - 1], pa.int64()),
            "b": draw_values([True, False], pa.bool_()),
            "d": draw_values([date(1969, 12, 31), date(2020, 2, 29), date(2021, 1, 1)], pa.date32()),
            "seconds": draw_values(new_years, pa.timestamp("s")),
            "micros": draw_values([second * 10**6 + 999_999 for second in new_years], pa.timestamp("us")),
            "nanos": draw_values([second * 10**9 + 999_999_999 for second in new_years], pa.timestamp("ns")),
            "zoned": draw_values(new_years, pa.timestamp("s", "Asia/Tokyo")),
        }
    )
    return pa.concat_tables([rows.slice(3, 1234), rows.slice(0, 0), rows.slice(1301)])


@pytest.fixture(scope="module", params=[1, 3])
def database(request):
    database = Database(threads=request.param)
    yield database
    database.close()


def check_preaggregation(database, text, rows=None):
    """Assert that the result of `text` is correct, and return whether the query was preaggregated."""
    database.register_frame("t", build_frame() if rows is None else rows)
    query = sqlglot.parse_one(text, read="duckdb")
    with database.enter_statement():
        actual, expected = database.fetch_table(query, {"p": "a"}), database.fetch_table(to_sql(query), {"p": "a"})
        assert actual.schema == expected.schema
        assert to_sorted_rows(actual) == to_sorted_rows(expected)
        return database.preaggregator.rewrite_query(query, {"p": "a"}, database) is not query


def to_sorted_rows(rows):
    columns = [array.cast(pa.int64()) if pa.types.is_timestamp(array.type) else array for array in rows.columns]
    return sorted(
        repr(row).replace("-0.0", "0.0") for row in zip(*(array.to_pylist() for array in columns), strict=True)
    )


@pytest.mark.parametrize(
    "keys",
    [
        "s",
        "large, viewed",
        "coded, nothing, b",
        "lower(s), s like 'e%'",
        "s = large",
        "n, byte",
        "n // 2, d",
        "n % 3, n > 5",
        "case when x is null or not isfinite(x) then null when x < 0.1 then 0 when x <= 3.3 then 1 else 2 end",
        "x = 3.3, x > -2.5, x in (0, 7), 0.1 >= x, x between 0 and 3.3",
        "single < 3.3, single = 0.1, single > 4",
        "wide < 3, wide >= 2.5, wide = -3, wide > 99999999999999",
        "year(seconds), month(micros)",
        "cast(micros as date), last_day(cast(seconds as date))",
        "quarter(d), strftime(d, '%Y-%m')",
        "s, large, lower(s), n > 0, year(d)",
    ],
)
def test_keys(database, keys):
    assert check_preaggregation(database, f"select {keys}, count(*) as size from t group by all")


@pytest.mark.parametrize("name", ["x", "single", "money", "n", "byte", "wide", "b", "d", "micros", "nanos"])
def test_aggregates(database, name):
    total = f", sum({name}) as total" if name in ("money", "n", "byte", "wide") else ""
    measures = f"count({name}) as known, min({name}) as low, max({name}) as high{total}"
    assert check_preaggregation(database, f"select s, large, b, {measures} from t group by 1, 2, 3")


@pytest.mark.parametrize(
    "text",
    [
        "select s, count(*) as size from (select * from (select * from t) where x > 0 or b) where n < 9 group by s",
        "select b, count(*) as size from t where s = $p group by b having min(n) < 0 order by max(n), b limit 2",
        "select s, sum(n::double * n::double) as a, sum(n::double * money::double) as b, sum(n) as c from t group by s",
        "select s, sum(money) as total from t where n > 1000 group by s",
        "select max(size) as most from (select s, count(*) as size from t group by s)",
        "select min(n) as low, max(byte) as high, sum(n) as total from t group by n * 2, byte > 210",
        "select min(x) as x, x > 1 as above, count(*) as size from t group by all",
    ],
)
def test_clauses(database, text):
    assert check_preaggregation(database, text)


@pytest.mark.parametrize(
    "text",
    [
        "select x, count(*) as size from t group by 1",
        "select x * 2 > 1, count(*) as size from t group by 1",
        "select x > n, count(*) as size from t group by 1",
        "select long, count(*) as size from t group by 1",
        "select micros, count(*) as size from t group by 1",
        "select cast(nanos as date), year(nanos), count(*) as size from t group by all",
        "select year(zoned), count(*) as size from t group by 1",
        "select s, count(*) from t group by 1",
        "select s, sum(huge) as total from t group by 1",
        "select s, avg(money) as mean from t group by 1",
        "select s, count(distinct n) as size from t group by 1",
        "select s, count(*) filter (where b) as size from t group by 1",
        "select s, count(*) as size from t where random() < 2 group by 1",
        "select s, count(*) as size from (select * from t limit 700) group by 1",
        "select s, count(*) as size from t, range(2) group by 1",
        "with t as (select 'z' as s) select s, count(*) as size from t group by 1",
        "select case when s = '1' then cast(large as int) end, count(*) as size from t group by 1",
    ],
)
def test_unsupported_queries_are_not_rewritten(database, text):
    assert not check_preaggregation(database, text)


@pytest.mark.parametrize(("extreme", "is_preaggregated"), [(1.0, True), (1e300, False), (5e-324, False)])
def test_buckets(database, extreme, is_preaggregated):
    # Steps of half a bucket, so that many values lie exactly between two.
    halves = 1 + np.arange(600) / 1024
    values = [*halves, *np.nextafter(halves, 0), *-halves, 0.0, -0.0, np.nan, np.inf, -np.inf, None, extreme]
    bucket = to_sql(round_to_bucket(to_column("x")))
    text = f"select min(x) as low, max(x) as high, count(*) as size from t group by isfinite(x), {bucket}"
    assert check_preaggregation(database, text, pa.table({"x": values})) == is_preaggregated


def test_high_cardinality_keys_are_not_rewritten(database):
    numbers = np.arange(3 * MAX_DICTIONARY_SIZE + 3)
    rows = pa.table({"s": numbers.astype(str), "n": numbers})
    for key in "sn":
        assert not check_preaggregation(database, f"select {key}, count(*) as size from t group by 1", rows)


def test_a_frame_that_was_replaced_is_not_read():
    first, second = (pd.DataFrame({"kind": [name] * 200}) for name in "ab")
    with dmql.connect() as connection:

        def fetch_kinds():
            return connection.execute("characterize t in relevance to kind").to_pandas()["kind"].tolist()

        connection.register("t", first)
        assert fetch_kinds() == ["a"]
        connection.register("t", second)
        assert fetch_kinds() == ["b"]
        connection.execute("begin")
        connection.register("t", first)
        assert fetch_kinds() == ["a"]
        connection.execute("rollback")
        assert fetch_kinds() == ["b"]
        connection.register("t", first)
        connection.execute("""create or replace temp view "T" as select 'c' as kind""")
        assert fetch_kinds() == ["c"]


def count_stored_groups(database, text):
    """Run `text` three times, assert that each result is correct, and return which runs were preaggregated."""
    expected, outcomes = database.fetch_table(text), []
    for _ in range(3):
        with database.enter_statement():
            actual = database.fetch_table(sqlglot.parse_one(text, read="duckdb"))
            assert actual.schema == expected.schema
            assert to_sorted_rows(actual) == to_sorted_rows(expected)
            outcomes.append(bool(database.preaggregator.pop_rewritten_frames()))
    return outcomes


@pytest.fixture
def stored():
    database = Database(threads=2)
    database.register_frame("source", build_frame())
    database.execute("create table t as from source")
    yield database
    database.close()


def test_columns_of_a_table_are_cached_from_their_second_query(stored):
    for keys in ("s, b", "coded, nothing, n", "year(micros), d, x > 1, s", "single < 3.3, byte"):
        text = f"select {keys}, count(*) as size, sum(money) as total, min(x) as low from t group by all"
        assert count_stored_groups(stored, text) == [False, True, True]
    assert count_stored_groups(stored, "select s, n, count(*) as size from t group by all") == [True] * 3


@pytest.mark.parametrize(
    "change",
    [
        "insert into t (s) values ('new')",
        "update t set s = upper(s)",
        "delete from t where b",
        "alter table t drop s; alter table t rename large to s",
        "create temp table t as select s || '!' as s from memory.t",
    ],
)
def test_a_write_invalidates_the_cached_columns(stored, change):
    text = "select s, count(*) as size from t group by 1"
    assert count_stored_groups(stored, text)[-1]
    stored.execute(change)
    assert count_stored_groups(stored, text) == [False, True, True]


def test_a_rolled_back_write_is_not_cached(stored):
    text = "select s, count(*) as size from t group by 1"
    stored.execute("begin; update t set s = 'changed'")
    assert not any(count_stored_groups(stored, text))
    stored.execute("rollback")
    assert count_stored_groups(stored, text)[-1]


@pytest.mark.parametrize(
    "setup",
    [
        "create or replace table t as select long as s from t",
        "create or replace table t as select lower(s) collate nocase as s from t",
        "create or replace table t as select b::text::enum('true', 'false') as s from t",
        "create or replace table t as select money::decimal(9, 2) as s from t",
        "create or replace table t (n int, s as (n % 3)); insert into t select n from source",
        "create temp view t as select s from memory.t",
        "set preserve_insertion_order = false",
    ],
)
def test_unsupported_tables_are_not_cached(stored, setup):
    stored.execute(setup)
    assert not any(count_stored_groups(stored, "select s, count(*) as size from t group by 1"))


def test_cached_columns_are_bounded(stored, monkeypatch):
    monkeypatch.setattr(table_cache, "MAX_BYTES", 12 * ROWS)
    for keys, is_cached in (("s", False), ("n, byte", False), ("b", True)):
        assert count_stored_groups(stored, f"select {keys}, count(*) as size from t group by all")[-1] == is_cached
    stored.memory_limit = 2**30
    assert not any(count_stored_groups(stored, "select b, count(*) as size from t group by 1"))


def test_a_cached_encoding_follows_the_parameters(database):
    database.register_frame("t", build_frame())
    query = sqlglot.parse_one("select s = $p as is_equal, count(*) as size from t group by 1", read="duckdb")
    for parameters in ({"p": "a"}, {"p": "A"}):
        with database.enter_statement():
            actual, expected = (database.fetch_table(form, parameters) for form in (query, to_sql(query)))
            assert to_sorted_rows(actual) == to_sorted_rows(expected)


def test_explain_names_the_rewrite_without_scanning(db, monkeypatch):
    db.register("t", pa.table({"kind": ["a", "b"] * 100}))
    db.register("small", pa.table({"kind": ["a", "b"]}))
    context = Context(database := db.session._database, db.session._catalog, {}, ThreadPool(1))
    monkeypatch.setattr(column_blocks.BlockedFrame, "__init__", lambda *_: pytest.fail("the frame was scanned"))

    def format_plan(text):
        return "\n".join(format_physical_plan(Query(sqlglot.parse_one(text)), None, context))

    assert "rewrite: preaggregation of t" in format_plan("select kind, count(*) as n from t group by 1")
    assert "rewrite" not in format_plan("select kind, count(*) as n from small group by 1")
    assert "rewrite" not in format_plan("select kind from t")
    assert database.preaggregator.pop_rewritten_frames() == []


def test_only_rewritten_queries_are_recorded(database):
    database.register_frame("t", build_frame())
    with database.enter_statement():
        for key, expected in (("s", ["t"]), ("x", [])):
            database.fetch_table(sqlglot.parse_one(f"select {key}, count(*) as size from t group by 1"))
            assert database.preaggregator.pop_rewritten_frames() == expected


def test_explain_analyze_names_the_rewrite_only_if_it_was_used(db):
    db.register("t", pa.table({"kind": ["a", "b"] * 100}))
    db.register("long_values", pa.table({"kind": ["a" * 200, "b"] * 100}))
    statement = "explain analyze characterize {} in relevance to kind".format
    assert "rewrite: preaggregation of t" in str(db.execute(statement("t")))
    assert "rewrite" not in str(db.execute(statement("long_values")))
