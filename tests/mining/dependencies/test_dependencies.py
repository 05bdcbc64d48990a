from collections import Counter, defaultdict
from itertools import combinations

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dmql
from tests.support import capture_error, join_notes, to_rows


def count_violations(rows, determinant, dependent):
    groups = defaultdict(Counter)
    for row in rows:
        groups[tuple(row[index] for index in determinant)][row[dependent]] += 1
    return len(rows) - sum(max(counts.values()) for counts in groups.values())


def find_by_brute_force(rows, max_length, percent):
    indices, valid = range(len(rows[0])), {}
    for length in range(max_length + 1):
        for determinant in combinations(indices, length):
            for dependent in set(indices) - set(determinant):
                violations = count_violations(rows, determinant, dependent)
                is_minimal = not any(set(left) < set(determinant) and right == dependent for left, right in valid)
                if 100 * violations <= percent * len(rows) and is_minimal:
                    valid[determinant, dependent] = violations / len(rows)
    return sorted(([f"c{index}" for index in left], f"c{right}", error) for (left, right), error in valid.items())


@given(
    seed=st.integers(0, 10**6),
    row_count=st.integers(1, 40),
    width=st.integers(1, 6),
    max_length=st.integers(1, 5),
    percent=st.sampled_from([0, 0, 5, 20]),
)
def test_minimal_dependencies_equal_brute_force(seed, row_count, width, max_length, percent):
    random = np.random.default_rng(seed)
    codes = random.integers(0, random.integers(2, 7, width), (row_count, width))
    codes[:, -1] = codes[:, :3].sum(axis=1) % 3
    rows = [[code or None for code in row] for row in codes.tolist()]
    table = pa.table(
        {f"c{index}": pa.array(column, pa.int64()) for index, column in enumerate(zip(*rows, strict=True))}
    )
    result = dmql.query(f"mine dependencies from t with max_length {max_length} error {percent}%", t=table)
    assert sorted(to_rows(result)) == find_by_brute_force(rows, max_length, percent)


def test_missing_values_equal_each_other_and_large_integers_stay_distinct(db):
    rows = "(0.0::double, 1), (-0.0::double, 1), ('nan', 2), (null, 2), ('inf', 2), (5, 2)"
    db.execute(f"create table t as select x, y + 9007199254740991 + 1 as y from (values {rows}) v(x, y)")
    db.execute("insert into t values (7, 9007199254740992)")
    assert to_rows(db.execute("mine dependencies from t")) == [(["x"], "y", 0)]
    db.execute("insert into t values (null, 9007199254740993)")
    result = db.execute("mine dependencies from t")
    assert not len(result)
    assert "with error" in join_notes(result)


def test_constants_are_first_and_keys_are_last(db):
    db.execute("create table t as select range as id, range % 6 as a, range % 3 as b, 'x' as c from range(30)")
    result = db.execute("mine dependencies from t")
    assert [row[:2] for row in to_rows(result)] == [([], "c"), (["a"], "b"), (["id"], "a"), (["id"], "b")]
    assert "constant" in join_notes(result)


def test_threads_give_the_same_rows():
    query = "select range % 1000 as a, range % 10 as b, range % 7 as c, range % 70 as d from range(60000)"
    results = []
    for threads in (1, 3):
        with dmql.connect(threads=threads) as connection:
            results.append(to_rows(connection.execute(f"mine dependencies from ({query})")))
    assert results[0] == results[1]
    assert (["b", "c"], "d", 0) in results[0]


def test_too_many_determinants_are_rejected(db):
    db.register("t", pa.table({f"c{index}": [1, 2] for index in range(400)}))
    assert "max_length" in capture_error(db, "mine dependencies from t with max_length 2").hint
    assert "determinants up to length 1" in db.execute("mine dependencies from t top 1").notes[0]


@pytest.mark.parametrize(
    ("source", "determinant", "dependent"),
    [
        ("adult.data' as t", "column4", "column5"),
        ("superstore.csv' as t with encoding 'cp1252'", "Product ID", "Category"),
    ],
)
def test_real_files(db, real_data, source, determinant, dependent):
    db.execute(f"load '{real_data}/{source}")
    assert ([determinant], dependent, 0) in to_rows(db.execute("mine dependencies from t"))
