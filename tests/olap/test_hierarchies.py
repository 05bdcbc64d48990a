"""Defining, describing and applying hierarchies."""

import pytest

from tests.support import capture_error, join_notes, to_rows

FIELD = (
    "define hierarchy field for major as {'Physics', 'Chemistry'} < 'Science', {'CSE'} < 'Engineering', "
    "{'Science', 'Engineering', 'Maths'} < 'STEM'"
)


def create_column(db, name, *values):
    db.execute(f"create or replace table t as select unnest(:values) as {name}", {"values": list(values)})


def count_by_member(db, clauses):
    return {row[0]: row[-2] for row in to_rows(db.execute(f"characterize t {clauses}"))}


@pytest.fixture
def stores(db):
    db.execute(
        "create table t as from (values ('Springfield', 'IL', 'US'), ('Springfield', 'MO', 'US'), "
        "('Springfield', 'MO', 'US'), ('Chicago', 'IL', 'US'), ('Toronto', 'ON', 'CA')) v(city, state, country);"
        "define hierarchy place on t as city < state < country"
    )
    return db


def test_groups(db):
    create_column(db, "major", "Physics", "Chemistry", "CSE", "Maths", "Science", "Art", None)
    db.execute(FIELD)
    assert count_by_member(db, "generalize major to field") == {
        "Science": 3,
        "Engineering": 1,
        "Maths": 1,
        "other": 1,
        None: 1,
    }
    assert count_by_member(db, "generalize major to level1") == {"STEM": 5, "other": 1, None: 1}
    assert "1 row in no group of `field` became `other`" in join_notes(db.execute("characterize t generalize major"))


@pytest.mark.parametrize(
    ("predicate", "row_count"),
    [("in 'STEM'", 3), ("in 'Science'", 1), ("in 'CSE'", 1), ("in 'other'", 1), ("not in 'STEM'", 1), ("in 'Sci'", 0)],
)
def test_concepts(db, predicate, row_count):
    create_column(db, "major", "Physics", "CSE", "Maths", "Art", None)
    db.execute(FIELD)
    assert sum(count_by_member(db, f"where major {predicate} in relevance to major").values()) == row_count


def test_other_is_a_plain_value_when_no_hierarchy_applies(db):
    create_column(db, "major", "Physics", "Art", "Law", "other")
    db.execute(FIELD)
    assert count_by_member(db, "where major in 'other' in relevance to major") == {"other": 1}


def test_a_defined_group_named_other_counts_as_covered(db):
    create_column(db, "x", "a", "b", "b", "c")
    result = db.execute(
        "define hierarchy h for x as {'a'} < 'first', {'b', 'c'} < 'other'; characterize t generalize x"
    )
    assert [row[:2] for row in to_rows(result)] == [("other", 3), ("first", 1)]
    assert "no group" not in join_notes(result)


@pytest.mark.parametrize("dtype", ["double", "float", "decimal(4, 2)"])
def test_a_shared_bound_belongs_to_the_higher_range(db, dtype):
    db.execute(f"create table t as select cast(unnest([1, 2.99, 3.3, 3.5, 3.7, 3.71, 3.9, null]) as {dtype}) as gpa")
    db.execute("define hierarchy grade for gpa as ..3.3 < 'fair', 3.5..3.7 < 'high', 3.3..3.5 < 'good', 3.9.. < 'top'")
    assert count_by_member(db, "generalize gpa") == {"fair": 2, "good": 1, "high": 2, "other": 1, "top": 1, None: 1}


def test_ranges_within_groups(db):
    create_column(db, "age", 25, 39, 40, 65)
    db.execute(
        "define hierarchy h for age on t as level1: {young, middle, senior} < level0: all "
        "level2: {20, ..., 39} < level1: young level2: {40, ..., 59} < level1: middle "
        "level2: {60, ..., 89} < level1: senior"
    )
    assert count_by_member(db, "generalize age to level1") == {"young": 2, "middle": 1, "senior": 1}
    db.execute(
        "define hierarchy h for age as ..39 < 'young', 40..59 < 'middle', 60.. < 'old', {'young', 'middle'} < 'working'"
    )
    assert count_by_member(db, "generalize age to level1") == {"working": 3, "old": 1}


def test_conditions_make_an_attribute(db):
    db.execute(
        "create table t as from (values (100, 80), (100, 50), (100, 10), (null, 1)) v(price, cost);"
        "define hierarchy margin on t as 'low' if price - cost < 50, 'high' if price - cost >= 50"
    )
    assert count_by_member(db, "in relevance to margin") == {"low": 1, "high": 2, None: 1}
    assert count_by_member(db, "where margin in 'high' in relevance to cost") == {50: 1, 10: 1}
    assert [row[0] for row in to_rows(db.execute("compare t by margin in relevance to price"))] == ["high", "low"]
    db.execute("define hierarchy margin for price on t as 'low' if price - cost < 50, 'high' if price - cost >= 50")
    assert count_by_member(db, "in relevance to price generalize price") == {"low": 1, "high": 2, None: 1}


def test_ranges_by_clustering(db):
    create_column(db, "age", 18, 19, 21, 22, 44, 45, 47, 71, 74, None)
    db.execute("define hierarchy h for age on t as {stage(1), ..., stage(3)} := cluster(default, age, 3) < all(age)")
    assert to_rows(db.execute("describe h")) == [
        ("age", "..30", "stage(1)"),
        ("age", "30..60", "stage(2)"),
        ("age", "60..", "stage(3)"),
    ]
    assert count_by_member(db, "generalize age") == {"stage(1)": 4, "stage(2)": 3, "stage(3)": 2, None: 1}
    assert (
        "too few"
        in capture_error(db, "define hierarchy h on t as {s(1), ..., s(20)} := cluster(default, age, 20)").message
    )


def test_members_with_equal_names_stay_distinct(stores):
    assert [row[:3] for row in to_rows(stores.execute("characterize t"))][:3] == [
        ("Springfield", "MO", 2),
        ("Chicago", "IL", 1),
        ("Springfield", "IL", 1),
    ]


def test_columns_of_one_hierarchy_are_one_dimension(stores):
    assert stores.execute("characterize t with attribute 3").columns == ["state", "count", "t_weight"]
    assert stores.execute("characterize t with relation 2").columns == ["country", "count", "t_weight"]
    assert stores.execute("characterize t in relevance to city, country with attribute 3").columns[:2] == [
        "city",
        "country",
    ]
    assert count_by_member(stores, "generalize state to country") == {"US": 4, "CA": 1}
    assert count_by_member(stores, "in relevance to state with attribute 2") == {"US": 4, "CA": 1}
    assert "city" not in stores.execute("compare t by state with attribute 3").columns


@pytest.mark.parametrize(("key", "value"), [("'7'", "7"), ("7.0::double", "7"), ("7", "7.0::double"), ("7", "'7'")])
def test_lookup_keys_match_across_types(db, key, value):
    db.execute(f"create table codes as select {key} as k, 'seven' as word; create table t as select {value} as x")
    db.execute("define hierarchy h for x on codes as k < word")
    assert count_by_member(db, "generalize x") == {"seven": 1}


def test_two_parents_in_a_lookup_table(db):
    create_column(db, "item", "ham", "tea")
    define = "define hierarchy aisle for item on aisles as item < aisle"
    db.execute(
        "create table aisles as from (values ('ham', 'meat'), ('ham', 'meat'), ('tea', 'drinks')) v(item, aisle);"
        + define
    )
    assert count_by_member(db, "generalize item") == {"meat": 1, "drinks": 1}
    db.execute("insert into aisles values ('ham', 'deli')")
    for text in (define, "characterize t generalize item", "characterize t where item in 'meat'"):
        message = capture_error(db, text).message
        assert all(word in message for word in ("ham", "two parents", "deli", "meat"))


def test_choosing_among_hierarchies(db):
    create_column(db, "x", "a", "b", "c")
    db.execute("define hierarchy few for x as {'a'} < 'A'")
    assert "covers under half the rows" in join_notes(db.execute("characterize t generalize x"))
    db.execute("define hierarchy one for x as {'a', 'b'} < 'AB'; define hierarchy two for x as {'b', 'c'} < 'BC'")
    assert "use hierarchy one for x" in capture_error(db, "characterize t generalize x").hint
    db.execute("use hierarchy few for x")
    assert count_by_member(db, "generalize x") == {"A": 1, "other": 2}
    db.execute("drop hierarchy few; drop hierarchy one")
    assert count_by_member(db, "generalize x") == {"BC": 2, "other": 1}
    db.execute("define hierarchy size for y as 1..5 < 'small'; use hierarchy size for x")
    assert "its ranges are of numbers" in capture_error(db, "characterize t").message


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("{'a'} < 'b', {'b'} < 'c', {'c'} < 'a'", "cycle"),
        ("{'v'} < 'a', {'a'} < 'b', {'b'} < 'a'", "cycle"),
        ("{'a', 'b'} < 'p', {'b'} < 'q'", "'b' has two parents, 'p' and 'q'"),
        ("{'a'} < 'p', {'p'} < 'q', {'p'} < 'r'", "'p' has two parents"),
        ("0..10 < 'p', {5} < 'q'", "5 has two parents"),
        ("0..10 < 'p', 5..20 < 'q'", "overlap"),
        ("..10 < 'p', ..20 < 'q'", "overlap"),
        ("0.. < 'p', 5..6 < 'q'", "overlap"),
        ("9..1 < 'p'", "ends before it starts"),
        ("0..1 < 'p', 'a'..'b' < 'q'", "mix"),
    ],
)
def test_invalid_groups_are_rejected(db, definition, message):
    error = capture_error(db, f"define hierarchy h for x as {definition}")
    assert message in error.message
    assert error.line
    assert not len(db.execute("show hierarchies"))


def test_a_cycle_of_columns_is_rejected(stores):
    assert "cycle" in capture_error(stores, "define hierarchy h on t as city < state < City").message


def test_describe(stores):
    assert to_rows(stores.execute("describe place"))[-3:] == [
        ("state", "ON", "CA"),
        ("state", "IL", "US"),
        ("state", "MO", "US"),
    ]
    stores.execute(f"{FIELD}; create table field as select 1 as x")
    assert stores.execute("describe field").columns[0] == "column"
    assert ("field", "Science", "STEM") in to_rows(stores.execute("describe hierarchy field"))


def test_dates(db):
    db.execute(
        "create table t as select timestamp '2016-12-31 23:00' + to_hours(i * 24 * 45) as at_time from range(4) r(i)"
    )
    assert count_by_member(db, "generalize at_time to month") == {
        "2016-12": 1,
        "2017-02": 1,
        "2017-03": 1,
        "2017-05": 1,
    }
    assert count_by_member(db, "with attribute 3") == {"2016-Q4": 1, "2017-Q1": 2, "2017-Q2": 1}
    assert count_by_member(db, "with attribute 2") == {2016: 1, 2017: 3}
    assert sum(count_by_member(db, "where at_time in '2017-Q1'").values()) == 2


@pytest.mark.parametrize(
    ("statement", "hint"),
    [
        ("characterize students where status = 'graduate'", "write `status in 'graduate'`"),
        ("characterize students where status in ('senior', 'graduate')", "write `status in 'graduate'`"),
        ("characterize students where 'graduate' <> status", "write `status not in 'graduate'`"),
        ("characterize students where status not in ('graduate')", "write `status not in 'graduate'`"),
        ('compare students for a where status = "graduate" versus b', "write `status in 'graduate'`"),
        ("mine itemsets from sales where item = 'dairy'", "write `item in 'dairy'`"),
        ("characterize students where status in 'Graduate'", "did you mean 'graduate'?"),
        ("characterize students where major = 'physics'", "did you mean 'Physics'?"),
        ("mine itemsets from sales join customers using (customer_id) where channel in 'App'", "did you mean 'app'?"),
    ],
)
def test_a_likely_predicate_error_gets_a_note(demo, statement, hint):
    assert hint in join_notes(demo.execute(statement))


@pytest.mark.parametrize(
    ("statement", "hint"),
    [
        ("cluster students where status = 'graduate'", "write `status in 'graduate'`"),
        ("characterize students where gpa = 'excellent'", "write `gpa in 'excellent'`"),
        ("characterize sales where date = '2024-Q1'", "write `date in '2024-Q1'`"),
    ],
)
def test_a_concept_that_is_tested_as_a_value_explains_a_failure(demo, statement, hint):
    assert hint in capture_error(demo, statement).hint


def test_a_valid_predicate_gets_no_diagnostic(stores):
    stores.execute("create table u as from (values ('Science'), ('Physics'), ('Physic')) v(major)")
    stores.execute(FIELD)
    for condition in ("major = 'Science'", "major = 'Law'", "major in 'Physic'", "major in 'STEM'"):
        assert "'" not in join_notes(stores.execute(f"characterize u where {condition}"))
    stores.execute("create table towns as select city from t; drop table t")
    assert not len(stores.execute("summarize towns where city = 'IL' such that count > 0"))


def test_a_middle_column_has_concepts_too(stores):
    assert count_by_member(stores, "where state in 'US' in relevance to country") == {"US": 4}
    assert "write `state in 'US'`" in join_notes(stores.execute("characterize t where state = 'US'"))
