"""The DuckDB types that Arrow lacks keep their values through results, drill through and exports."""

import pytest

from tests.support import to_rows

KEYS = {
    "bit": ["101", "0101", "111100001"],
    "bignum": [str(10**50), "-7", "5"],
    "hugeint": [str(2**127 - 1), str(-(2**127)), str(10**38)],
    "uhugeint": [str(2**128 - 1), str(2**127), "5"],
}


@pytest.fixture(params=KEYS)
def keys(db, request):
    """The keys of the table `t`, as text. The key at index n is in n + 1 rows."""
    texts = KEYS[request.param]
    db.execute(
        f"create table t as select {texts}[n + 1]::{request.param} as k, i, 'item ' || n as name "
        "from range(3) a(n), range(3) b(i) where i <= n"
    )
    return texts


def read_keys(result):
    return [str(key) for key in result.to_arrow()["k"].to_pylist()]


def test_results_have_the_values(db, keys):
    for clause in ("", "limit 9"):
        query = f"select k, [k], {{'bit': k}} from t where i = 0 order by name {clause}"
        rows = to_rows(db.execute(query))
        assert [(str(key), str(items[0]), str(fields["bit"])) for key, items, fields in rows] == [
            (key,) * 3 for key in keys
        ]


@pytest.mark.parametrize("name", ["", "r"])
def test_drill_through_finds_the_rows_of_each_key(db, keys, name):
    groups = read_keys(db.execute(f"summarize t {name and 'as r'} in relevance to i group by k"))
    assert sorted(groups) == sorted(keys)
    for number, key in enumerate(groups, 1):
        assert read_keys(db.execute(f"drill through {name} row {number}")) == [key] * (keys.index(key) + 1)
    itemsets = db.execute(f"mine itemsets {name and 'as r'} from t of k per row with count 1")
    for number, ([key], count, *_) in enumerate(to_rows(itemsets), 1):
        assert count == keys.index(str(key)) + 1
        assert read_keys(db.execute(f"drill through {name} row {number}")) == [str(key)] * count


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_exports_keep_the_values(db, keys, suffix, tmp_path):
    db.execute(f"export t to '{tmp_path}/t.{suffix}'")
    assert set(read_keys(db.execute(f"from '{tmp_path}/t.{suffix}'"))) == set(keys)


def test_labels_that_resemble_type_names_are_unchanged(db):
    assert to_rows(db.execute("select 'BIT, b'::enum('BIT, b', 'c'), '1'::bit")) == [("BIT, b", "1")]
