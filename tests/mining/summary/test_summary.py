import math
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dmql
from dmql.mining.summary import measures, operators
from tests.oracles.statistics import describe_values
from tests.support import capture_error, join_notes, to_records

SALARIES = [30, 36, 47, 50, 52, 52, 56, 60, 63, 70, 70, 110]
COLUMNS = "attribute count missing distinct mean median modes midrange min q1 q3 max iqr variance stddev outliers"


def summarize_values(values, clauses="", dtype=None):
    return to_records(
        dmql.query(f"summarize t in relevance to x {clauses}", t=pa.table({"x": pa.array(values, dtype)}))
    )[0]


def test_the_textbook_salaries():
    actual = summarize_values(SALARIES)
    assert list(actual)[:16] == COLUMNS.split()
    assert actual.pop("modes") == [52, 70]
    expected = {"mean": 58, "median": 54, "midrange": 70, "q1": 47, "q3": 63, "iqr": 16, "outliers": 1}
    assert {name: actual[name] for name in expected} == expected
    assert (round(actual["variance"], 4), round(actual["stddev"], 4)) == (379.1667, 19.4722)


def test_unbiased_and_interpolate_agree_with_pandas():
    actual, expected = summarize_values(SALARIES, "with unbiased interpolate"), pd.Series(SALARIES).describe()
    assert [actual["stddev"], actual["q1"], actual["q3"]] == pytest.approx(expected[["std", "25%", "75%"]].tolist())


_INTEGER = st.none() | st.integers(-4, 4) | st.integers(-1000, 1000)
_REAL = st.sampled_from([None, math.nan, math.inf, -0.0]) | st.integers(-12, 12).map(lambda tenths: tenths / 10)
_TEXT = st.sampled_from([None, "", "a", "A", "b, c", "é"])


@pytest.fixture(scope="module")
def connection():
    with dmql.connect() as db:
        yield db


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(
            st.sampled_from([None, "p", "q"]), st.sampled_from([None, 1]), _INTEGER, _REAL, _TEXT, _INTEGER, _TEXT
        ),
        max_size=40,
    ),
    st.sampled_from([[], ["g"], ["g", "h"]]),
    st.sampled_from([["integer"], ["real", "integer"], ["text"], ["integer", "real", "other"], ["text", "word"]]),
    st.fixed_dictionaries({"unbiased": st.booleans(), "interpolate": st.booleans()}),
    st.booleans(),
)
def test_every_measure_matches_the_oracle(connection, data, keys, attributes, options, use_sort):
    types = {"g": pa.string(), "h": pa.int8(), "integer": pa.int64(), "real": pa.float64(), "text": pa.string()}
    types |= {"other": pa.int64(), "word": pa.string()}
    table = [dict(zip(types, row, strict=True)) for row in data]
    connection.register("t", pa.Table.from_pylist(table, pa.schema(types)))
    statement = f"summarize t in relevance to {', '.join(attributes)} with unbiased :unbiased interpolate :interpolate"
    with (
        patch.multiple(operators, _MIN_SORTED_VALUES=-1 if use_sort else 100, _MIN_SORTED_FRACTION=-1),
        patch.object(measures, "_CHUNK_ROWS", 8),
    ):
        actual = to_records(connection.execute(statement + (f" group by {', '.join(keys)}" if keys else ""), options))

    groups = {tuple(row[key] for key in keys) for row in table} if keys else {()}
    sorted_groups = sorted(groups, key=lambda group: [(key is None, key) for key in group])
    expected = [(group, name) for group in sorted_groups for name in attributes]
    assert [(tuple(row.pop(key) for key in keys), row.pop("attribute")) for row in actual] == expected
    for row, (group, name) in zip(actual, expected, strict=True):
        oracle = describe_values(
            [source[name] for source in table if tuple(source[key] for key in keys) == group], **options
        )
        assert row.pop("modes") == oracle.pop("modes")
        assert row == pytest.approx(oracle, abs=1e-9)


def test_many_distinct_numbers_are_sorted_and_agree_with_pandas(db):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": rng.integers(0, 300, 50_000), "x": rng.lognormal(size=50_000).round(5) + 1e9})
    db.register("t", frame)
    statement = "summarize t group by g with interpolate unbiased"
    assert "SortAndMeasure" in repr(db.execute(f"explain analyze {statement}"))
    actual, groups = db.execute(statement).to_pandas(), frame.groupby("g")["x"]
    expected = groups.describe()[["count", "mean", "std", "min", "25%", "50%", "75%", "max"]]
    assert np.allclose(actual[["count", "mean", "stddev", "min", "q1", "median", "q3", "max"]], expected, 1e-12, 1e-6)
    assert actual["distinct"].tolist() == groups.nunique().tolist()


def test_a_constant_has_no_variance():
    actual = summarize_values([0.1] * 3)
    assert (actual["mean"], actual["variance"], actual["outliers"]) == (0.1, 0, 0)


def test_a_value_on_the_fence_is_no_outlier():
    assert summarize_values([0.1, 0.1, 0.2, 0.3, 0.6])["outliers"] == 0
    assert summarize_values([0.1, 0.1, 0.2, 0.3, 0.6001])["outliers"] == 1


def test_integers_too_large_for_a_float_stay_distinct():
    actual = summarize_values([2**60, 2**60 + 1, 2**60 + 1])
    assert (actual["distinct"], actual["modes"]) == (2, [2**60 + 1])


def test_every_type(db):
    result = db.execute("""
        summarize (
          select n::decimal(9, 2) / 10 as a, (n / 10)::decimal(9, 2) as b, n::hugeint as c, n::ubigint as d,
            (n / 10)::float as e, n > 1 as f, date '2020-01-01' + n as g, timestamp '2020-01-01' + to_hours(n) as h,
            time '10:00' + to_hours(n) as i, to_days(n) as j, 'x'::enum('x', 'y') as k, [n] as l, null as m,
            'infinity'::date as o
          from (values (1), (1), (2), (3), (90)) as t(n))
    """)
    actual = {row["attribute"]: row for row in to_records(result)}
    assert {name: row["modes"] for name, row in actual.items()} == {
        **{name: [mode] for name, mode in zip("abcde", ["0.1", "0.10", "1", "1", "0.1"], strict=True)},
        "f": ["true"],
        "g": ["2020-01-02"],
        "h": ["2020-01-01 01:00:00"],
        "i": ["11"],
        "j": ["24"],
        "k": ["x"],
        "m": [],
        "o": [],
    }
    assert (actual["f"]["mean"], actual["f"]["median"]) == (0.6, None)
    dates = [actual["g"][name] for name in ("earliest", "middle", "latest", "iqr", "outliers", "mean")]
    assert dates == ["2020-01-02", "2020-01-03", "2020-03-31", 2, 1, None]
    assert actual["o"]["missing"] == 5
    assert "nested types: l" in join_notes(result)
    assert "in hours: i, j" in join_notes(result)
    assert actual["j"]["mean"] == pytest.approx(24 * 97 / 5)
    assert repr(result)


def test_modes_of_mixed_numeric_types_are_floats(db):
    actual = db.execute("summarize (select 0.07::decimal(4, 2) as a, 3 as b, 0.1::float as c from range(2))")
    assert [row["modes"] for row in to_records(actual)] == [[0.07], [3], [0.1]]


def test_identifiers_are_excluded_unless_listed(demo):
    assert "excluded as identifiers: order_id, customer_id" in join_notes(demo.execute("summarize sales"))
    for clause in ("in relevance to order_id", "analyze order_id"):
        assert [row["attribute"] for row in to_records(demo.execute(f"summarize sales {clause}"))] == ["order_id"]


def test_identifiers_of_a_large_table(db):
    db.execute("create table t as select n, 'name ' || n as label, n % 7 as x, 'a' as y from range(30000) as t(n)")
    assert [row["attribute"] for row in to_records(db.execute("summarize t"))] == ["x", "y"]


def test_generalized_groups_keep_the_hierarchy_order(demo):
    actual = to_records(demo.execute("summarize sales analyze price group by date generalize date to year"))
    counts = to_records(demo.execute("select year(date) as date, count(*) as count from sales group by 1 order by 1"))
    assert [{"date": row["date"], "count": row["count"]} for row in actual] == counts
    assert "group by date" in capture_error(demo, "summarize sales generalize date to year").hint


def test_having_and_columns_named_like_internal_aliases(db):
    db.execute("create table t as select * from (values (1, 5, 2), (1, 7, 2), (2, 9, 2)) t(count, value, row_count)")
    result = db.execute("summarize t group by count having count(*) > 1")
    assert [(row["count_1"], row["attribute"], row["mean"]) for row in to_records(result)] == [
        (1, "value", 6),
        (1, "row_count", 2),
    ]


def test_the_terminal_shows_every_measure_in_80_columns(demo):
    text = repr(demo.execute("summarize sales"))
    assert max(len(line) for line in text.splitlines() if not line.startswith("note")) <= 80
    assert set(COLUMNS.split()) <= set(text.split())


def test_a_collation_applies_only_to_its_column(db):
    db.execute("create table t (a text collate nocase, b text); insert into t values ('x', 'x'), ('X', 'X')")
    for statement in ("summarize t", "describe t"):
        assert db.execute(statement).to_arrow()["distinct"].to_pylist() == [1, 2]


@pytest.mark.parametrize(
    ("clauses", "operator"),
    [("analyze x", "MeasureCounts"), ("", "ResolveGroupsAndIdentifiers"), ("group by x generalize x", "ResolveGroups")],
)
def test_explain_does_not_scan_the_source(db, clauses, operator):
    source = "(select n, n % 7 as x from range(10000000000) t(n))"
    assert operator in repr(db.execute(f"explain summarize {source} {clauses}"))
