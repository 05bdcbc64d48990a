"""Attribute selection, level selection and class binding."""

import pickle
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from dmql.backend.database import Database
from tests.support import capture_error, join_notes, to_records, to_rows


@pytest.fixture
def table(db):
    """`a` determines the class and `b` correlates with it; `noise` and `wide` are independent of it."""
    db.execute(
        "create table t as select i % 2 as a, case when i % 20 = 0 then 1 else i % 2 end as b, i // 2 % 2 as noise, "
        "'w' || i // 4 % 5 as wide, 'same' as constant, case when i % 2 = 0 then 'yes' else 'no' end as label, "
        "i % 7 * 1.5 as price from range(400) r(i)"
    )
    return db


def list_attributes(result):
    return [name for name in result.columns[: result.columns.index("count")] if name != "class"]


def test_discriminating_attributes_are_retained(table):
    assert list_attributes(table.execute("compare t by label with relation 2")) == ["a", "b"]
    assert list_attributes(table.execute("characterize t where label = 'yes' with relation 2")) == ["b"]


def test_without_a_contrast_mutual_information_selects_attributes(table):
    assert list_attributes(table.execute("characterize t with relation 3")) == ["a", "b", "label"]


def test_constant_attributes_are_removed_unless_listed(table):
    assert "removed as constant: constant" in join_notes(table.execute("characterize t"))
    assert (
        list_attributes(table.execute("characterize t in relevance to constant, a, wide with relation 2"))[0]
        == "constant"
    )


def test_empty_input_retains_every_column(table):
    assert list_attributes(table.execute("characterize t where false")) == table.execute("from t").columns


def test_a_renamed_column_keeps_its_hierarchy(demo):
    assert len(demo.execute("characterize students in relevance to major as subject")) == 3


def test_an_attribute_in_generalize_is_never_removed(table):
    result = table.execute("characterize t generalize wide with attribute 2 relation 2")
    assert list_attributes(result) == ["wide"]
    assert "no hierarchy to generalize by: wide" in join_notes(result)
    assert "no attribute can be generalized further" in join_notes(result)


def test_generalize_to_fixes_the_level(demo):
    fixed = demo.execute("characterize students generalize birth_place to country with attribute 2 relation 2")
    assert len(fixed) == 5
    assert len(demo.execute("characterize students generalize birth_place with relation 2")) == 2
    assert (
        capture_error(demo, "characterize students generalize birth_place to contry").hint == "did you mean `country`?"
    )


def test_explain_analyze_gives_a_reason_per_attribute(demo):
    plan = repr(demo.execute("explain analyze characterize graduates with attribute 3"))
    assert "major (field): generalized to at most 3 values" in plan
    assert "gender: removed to fit 30 rows" in plan


def test_reserved_column_names_get_a_suffix(db):
    result = db.execute("compare (select i % 2 as class, i % 3 as count, i < 5 as k from range(12) r(i)) by k")
    assert result.columns[:4] == ["class", "class_1", "count_1", "count"]


def test_a_row_may_be_in_two_classes(table):
    result = table.execute("compare t for everyone where true versus odd where a = 1 in relevance to label")
    assert [row[:3] for row in to_rows(result)] == [
        ("everyone", "no", 200),
        ("everyone", "yes", 200),
        ("odd", "no", 200),
    ]


def test_rows_with_a_null_class_are_excluded(table):
    result = table.execute("compare t by nullif(wide, 'w0') in relevance to a")
    assert sum(row["count"] for row in to_records(result)) == 320
    assert "80 rows with no" in join_notes(result)


def test_a_high_cardinality_numeric_class_is_binned(demo):
    assert {row["class"] for row in to_records(demo.execute("compare students by gpa"))} == {
        "fair",
        "good",
        "excellent",
    }


def test_an_aggregate_in_a_class_keeps_the_rows_of_groups(db):
    db.execute(
        "create table buys as from (values (1, 'tv', 300), (1, 'pen', 2), (2, 'pen', 2), (2, 'ink', 9), (3, 'tv', 90))"
        "v(who, item, price)"
    )
    result = db.execute(
        "mine comparison from buys in relevance to item for big where avg(price) >= 100 "
        "versus small where avg(price) < 100 and item <> 'ink' group by who"
    )
    assert [row[:3] for row in to_rows(result)] == [
        ("big", "pen", 1),
        ("big", "tv", 1),
        ("small", "pen", 1),
        ("small", "tv", 1),
    ]
    result = db.execute(
        "mine characteristics from buys in relevance to item for big where avg(price) >= 100 group by who"
    )
    assert [row[:2] for row in to_rows(result)] == [("pen", 1), ("tv", 1)]


def test_tables_are_matched_by_column_name(db):
    db.execute("create table x as select 1 as a, 'p' as b, 5 as c; create table y as select 'q' as b, 2.5 as a")
    result = db.execute("compare x versus y")
    assert [(row[0], float(row[1]), row[2]) for row in to_rows(result)] == [("x", 1, "p"), ("y", 2.5, "q")]
    assert "not every table has them: c" in join_notes(result)
    assert "not in every table" in capture_error(db, "compare x versus y in relevance to c").message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("compare t", "which classes"),
        ("compare t by a group by b", "needs `having`"),
        ("compare t for x where avg(price) > 1 versus y", "needs `group by`"),
        ("compare t for x where a = 1 versus x where a = 0", "listed twice"),
        ("compare (select 'c' || i as k, i % 2 as v from range(2000) r(i)) by k", "2,000 classes"),
        ("characterize t analyze price", "not an aggregate"),
        ("characterize t analyze sum(price) as t_weight", "already has a column"),
        ("mine relevance from t", "one attribute"),
    ],
)
def test_invalid_statements(table, text, message):
    assert message in capture_error(table, text).message


def test_measures_match_sql(table):
    measures = (
        "sum(price), avg(price), min(wide), max(price) - min(price), count(nullif(b, 1)), sum(b) / count(*), "
        "sum(price) filter (where b = 1), round(avg(b * 2), 2)"
    )
    for measure_list in (measures, f"{measures}, median(price), count(distinct wide), mad(b)"):
        actual = table.execute(f"characterize t where noise = 0 in relevance to a analyze {measure_list} order by a")
        expected = table.execute(f"select {measure_list} from t where noise = 0 group by a order by a")
        assert [row[3:] for row in to_rows(actual)] == [pytest.approx(row) for row in to_rows(expected)]


@pytest.mark.parametrize(
    "value",
    [
        "i = 0",
        "cast(i as decimal(9, 2))",
        "to_days(cast(i as int))",
        "time '10:00' + to_hours(i)",
        "cast('1' || i || ':00:00+01' as timetz)",
        "cast('00000000-0000-0000-0000-00000000000' || i as uuid)",
        "cast(['z', 'a'][i + 1] as enum('z', 'a'))",
        "timestamptz '2020-01-01' + to_hours(i)",
        "cast(i as hugeint) * 10000000000000000000000",
        "['0.5', 'nan'][i + 1]::double",
        "[0.0, -0.0, 1][k % 3 + 1]::double",
    ],
)
def test_every_column_type(db, value):
    db.execute(f"create table t as select {value} as x, k < 3 as c from (select k, k % 2 as i from range(6) r(k))")
    assert len(db.execute("characterize t in relevance to x")) == 2
    for view in ("rules", "crosstab"):
        assert repr(db.execute(f"compare t by c display as {view}"))
        assert repr(db.execute(f"compare t by x display as {view}"))


@pytest.mark.parametrize("view", ["table", "rules", "crosstab"])
@pytest.mark.parametrize(
    "text", ["characterize t where false", "compare t by a where false", "characterize t with attribute 1"]
)
def test_views_of_an_empty_result(table, text, view):
    assert repr(table.execute(f"{text} analyze sum(price) display as {view}"))


@pytest.mark.parametrize("text", ["characterize t", "compare t by c0", "mine relevance from t analyze c0"])
def test_rows_stay_in_the_database(db, monkeypatch, text):
    row_count, random = 150_000, np.random.default_rng(0)
    columns = {f"c{index}": random.integers(0, 6, row_count) for index in range(8)}
    db.register("t", pd.DataFrame(columns | {"number": np.arange(row_count), "x": random.normal(size=row_count)}))
    fetch, row_counts = Database.fetch_table, []

    def record_fetch(*arguments, **keywords):
        row_counts.append((fetched := fetch(*arguments, **keywords)).num_rows)
        return fetched

    monkeypatch.setattr(Database, "fetch_table", record_fetch)
    assert "identifiers: number" in join_notes(db.execute(text))
    assert max(row_counts) < row_count / 2


def test_an_unrepresentative_prefix(db):
    """Each column shows its many values only after the profiled prefix."""
    db.execute(
        "create table t as select i % 2 as c, case when i < 12000 then 0 else i % 500 end as x, "
        "case when i < 12000 then null else 'n' || i end as word, i // 1000 as shop_id from range(30000) r(i)"
    )
    result = db.execute("mine relevance from t analyze c")
    assert [(row["attribute"], row["level"]) for row in to_records(result)] == [("x", "ranges")]
    assert list_attributes(db.execute("characterize t")) == ["c", "x"]


def test_an_oversized_crosstab_is_rejected(db):
    rows = "(select 'x' || i % 1100 as a, 'y' || i % 1099 as b from range(4000) r(i))"
    error = capture_error(db, f"characterize {rows} with attribute 2000 relation 5000 display as crosstab")
    assert "1,100 rows of 1,099 cells" in error.message


def test_too_many_candidate_attributes_are_rejected(db, monkeypatch):
    monkeypatch.setattr("dmql.mining.characterization.induction.MAX_PAIRWISE_ATTRIBUTES", 2)
    rows = "(select i % 5 as a, i % 6 as b, i % 7 as c from range(300) r(i))"
    assert "3 candidate attributes" in capture_error(db, f"characterize {rows}").message
    assert len(db.execute(f"characterize {rows} where a + b > 3")) <= 30


def test_a_near_duplicate_date_is_removed_first(db):
    db.execute(
        "create table t as select date '2017-01-01' + cast(i * 7 % 1461 as int) as ordered, ordered + 4 as shipped, "
        "['a', 'b', 'c'][i % 3 + 1] as kind, ['n', 's'][i % 2 + 1] as region from range(3000) r(i)"
    )
    result = db.execute("characterize t")
    assert result.columns[:-2] == ["ordered", "kind", "region"]
    assert "removed as a near-duplicate of ordered: shipped (year)" in result.notes
    assert "shipped" in db.execute("characterize t generalize shipped to year").columns
    assert "shipped" in db.execute("characterize t with relation 100").columns


@pytest.mark.parametrize(
    "text",
    [
        "characterize {} where k > 0 analyze avg(x)",
        "compare {} by k",
        "compare {} by x",
        "compare {} for low where k = 0 versus high",
        "mine relevance from {} analyze k",
    ],
)
def test_explain_does_not_scan_the_source(db, text):
    source = "(select range % 3 as k, range / 7 as x, 'v' || range % 5 as v from range(10000000000))"
    plan = repr(db.execute(f"explain {text.format(source)}"))
    assert "attribute_threshold: 8" in plan
    assert re.search(r"attributes: .*\bv\b", plan)


@pytest.mark.parametrize("view", ["rules", "crosstab"])
def test_views_need_only_the_pickled_table(table, view):
    presentation = table.execute(f"compare t by label analyze sum(price) display as {view}")._presentation
    restored = replace(presentation, table=pickle.loads(pickle.dumps(presentation.table)))
    assert restored.build_view() == presentation.build_view()
