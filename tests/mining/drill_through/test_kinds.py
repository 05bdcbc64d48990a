"""Checks that the rows behind each other kind of result reproduce the figures of that result."""

import math
import random
from collections import Counter
from datetime import date, datetime, timedelta
from statistics import fmean

import pyarrow as pa
import pytest

from tests.mining.drill_through.support import iter_drills, to_ids
from tests.support import capture_error, join_notes, to_records


@pytest.fixture
def facts(db):
    generator = random.Random(11)
    rows = []
    for index in range(400):
        group, ratio = generator.choice(["a and b", "it's", "c", None]), generator.random()
        day = date(2022, 11, 1) + timedelta(days=index * 7 // 5)
        signal = (group == "it's") + (ratio > 0.6) + (day.year == 2023)
        rows.append(
            {
                "id": index,
                "group": group,
                "the ratio": generator.choice([ratio] * 20 + [None, math.nan]),
                "size": generator.randrange(60),
                "day": day,
                "is_new": generator.random() < 0.3,
                "amount": signal * 10 + generator.randrange(5) + 200 * (group == "c" and day.year == 2024),
                "label": generator.choice(["yes" if signal > 1 else "no"] * 15 + ["yes", None]),
            }
        )
    db.register("facts", pa.Table.from_pylist(rows))
    return rows


@pytest.mark.parametrize(
    "statement",
    [
        "mine subgroups from facts analyze amount",
        'mine subgroups from facts in relevance to size * 2 as size, "the ratio" + 1, day analyze amount',
        "mine subgroups from facts in relevance to size, day generalize size, day to quarter analyze amount",
    ],
)
def test_subgroup_gives_the_rows_of_its_count_and_mean(db, facts, statement):
    for record, rows in iter_drills(db, statement, limit=4):
        assert len(rows) == record["count"]
        assert fmean(row["amount"] for row in rows) == pytest.approx(record["mean"])


def test_subgroup_omits_rows_with_no_target(db, facts):
    for record, rows in iter_drills(db, "mine subgroups from facts analyze label = 'yes'", limit=3):
        assert Counter(row["label"] for row in rows).keys() <= {"yes", "no"}
        assert fmean(row["label"] == "yes" for row in rows) == pytest.approx(record["share"])


@pytest.mark.parametrize("clauses", ["", "using cart", "using id3", "using rough", "using option_tree", "using c45"])
def test_leaf_gives_the_rows_of_its_count_and_class(db, facts, clauses):
    where = 'where "group" is not null and isfinite("the ratio")' if clauses in ("using c45", "using id3") else ""
    statement = f"classify facts by label in relevance to * except (amount) {where} {clauses} with holdout 0"
    for record, rows in iter_drills(db, statement):
        assert len(rows) == record["count"]
        if clauses not in ("", "using option_tree"):  # These smooth their confidence.
            assert fmean(row["label"] == record["class"] for row in rows) == pytest.approx(record["confidence"])


@pytest.mark.parametrize("method", ["tree", "rough"])
@pytest.mark.parametrize("time_type", ["timestamp", "timestamptz"])
def test_leaf_splits_times_within_a_second(db, method, time_type):
    time = f"{time_type} '2024-01-01' + to_milliseconds(100 * id)"
    db.execute(f"create table events as select id, {time} as seen, id > 42 as is_late from range(99) _(id)")
    statement = f"classify events by is_late in relevance to seen using {method} with holdout 0"
    for record, rows in iter_drills(db, statement):
        assert to_ids(rows) == list(range(43, 99) if record["class"] else range(43))


def test_regression_leaves_partition_the_rows(db, facts):
    statement = "mine prediction from facts analyze amount using tree generalize day to year with max_depth 3"
    drills = list(iter_drills(db, statement, limit=99))
    assert to_ids(row for _, rows in drills for row in rows) == to_ids(facts)
    for record, rows in drills:
        assert fmean(row["amount"] for row in rows) == pytest.approx(record["value"])


def test_leaf_with_fractions_of_rows_says_that_they_are_not_listed(db, facts):
    db.execute('classify facts by label in relevance to "group", "the ratio" using c45 with holdout 0')
    assert "fractions of the rows" in join_notes(db.execute("drill through row 1"))


@pytest.mark.parametrize("method", ["kmeans", "dbscan"])
def test_cluster_gives_its_members(db, facts, method):
    statement = f"cluster facts as found in relevance to size, amount where size > 5 using {method} order by size"
    for record, rows in iter_drills(db, statement, limit=3):
        members = db.execute("select id from found.members where cluster = :n", {"n": record["cluster"]})
        assert to_ids(rows) == to_ids(to_records(members))
        assert list(rows[0]) == list(facts[0])


def test_outlier_gives_one_row_of_any_types(db, facts):
    db.execute(
        "create table typed as select *, [label, 'x, y'] as tags, {'n': size} as pair, (id / 7)::float as single, "
        "md5(id::text)::uuid as token, to_days(size) as wait, (id / 8)::decimal(9, 3) as exact, "
        "day::timestamptz as moment, label::enum('yes', 'no') as flag, encode(label) as bytes from facts, range(2)"
    )
    db.execute("alter table typed drop range")
    for record, rows in iter_drills(db, "mine outliers from typed in relevance to amount using iqr", limit=3):
        assert to_ids(rows) == [record["id"]]


@pytest.mark.parametrize(
    "clauses",
    [
        "from facts for later where year(day) = 2024 versus earlier where year(day) = 2023",
        'from facts over day generalize day to quarter in relevance to "group"',
        "from facts over day generalize day to month in relevance to size generalize size",
    ],
)
def test_change_gives_the_rows_of_both_sides(db, facts, clauses):
    for record, rows in iter_drills(db, f"mine changes {clauses} analyze sum(amount)", limit=3):
        for side in ("before", "after"):
            assert sum(row["amount"] for row in rows if row["side"] == side) == (record[side] or 0)


def test_finding_gives_its_rows(db, facts, tmp_path):
    path = tmp_path / "dirty.csv"
    query = "select * replace (if(id % 40 = 0, 999, size) as size) from facts"
    db.execute(f"{query} union all ({query} limit 7); export to :path", {"path": str(path)})
    kinds = set()
    for record, rows in iter_drills(db, f"profile '{path}' such that condition is not null", limit=99):
        assert len(rows) == record["count"]
        kinds.add(record["finding"])
    assert {"duplicate_rows", "placeholder", "missing"} <= kinds


def test_finding_without_rows_is_an_error(db, facts):
    db.execute("profile facts such that condition is null")
    assert "no particular rows" in capture_error(db, "drill through row 1").message


def test_cube_cell_gives_its_facts_after_each_operation(db, facts):
    db.execute('define cube shop [day, "group", size]: total = sum(amount), n = count(*) from facts where id > 9')
    operations = ["compute cube shop", "drill down on day", "slice amount > :least", "drop size", "roll up on day"]
    for operation in operations:
        for record, rows in iter_drills(db, operation, {"least": 12} if ":" in operation else None, limit=3):
            assert (len(rows), sum(row["amount"] for row in rows)) == (record["n"], record["total"])
    for record, rows in iter_drills(db, "pivot day"):
        expected = [row for row in facts if row["id"] > 9 and row["amount"] > 12 and row["group"] == record["group"]]
        assert to_ids(rows) == to_ids(expected)


def test_cube_cell_over_a_repeating_join_has_no_internal_columns(demo):
    demo.execute(
        "define cube shop [channel]: total = sum(income), n = count(*) "
        "from customers c join sales s on c.customer_id = s.customer_id"
    )
    for record, rows in iter_drills(demo, "compute cube shop"):
        assert len(rows) == record["n"]
        assert not [name for name in rows[0] if name.startswith("dmql")]


@pytest.mark.parametrize(
    "statements",
    [
        [
            "characterize facts in relevance to day, label where size > 9 analyze sum(amount) as total",
            "drop day",
            "slice is_new",
        ],
        ["compare facts by label in relevance to size, day analyze sum(amount) as total", "drill down on day"],
        ["compare facts for old where id < 300 versus new where id > 100 analyze sum(amount) as total"],
        ['compare facts by size in relevance to "group" analyze sum(amount) as total'],
    ],
)
def test_generalized_tuple_gives_its_rows(db, facts, statements):
    for statement in statements:
        for record, rows in iter_drills(db, statement, limit=3):
            assert (len(rows), sum(row["amount"] for row in rows)) == (record["count"], record["total"])
            assert list(rows[0]) == list(facts[0])


@pytest.mark.parametrize("clauses", ['group by "group", is_new', "group by day generalize day to year", ""])
def test_statistics_group_gives_its_rows(db, facts, clauses):
    for record, rows in iter_drills(db, f"summarize facts in relevance to amount {clauses}", limit=4):
        assert len(rows) == record["count"]
        assert fmean(row["amount"] for row in rows) == pytest.approx(record["mean"])


@pytest.mark.parametrize(
    "clauses",
    [
        "over day generalize day to month group by is_new",
        "over day generalize day to week",
        "over day generalize day to quarter",
        "over day generalize day to year",
        "over size",
        "over strftime(day, '%Y-%m')",
        "over make_date(1990 + size % 9, 7, 1)",
        "over timestamp '2024-01-01 06:00:00' + to_days(size)",
        "over timestamp '2024-01-01 00:05:00' + to_minutes(15 * size)",
    ],
)
def test_period_gives_the_rows_of_its_value(db, facts, clauses):
    for record, rows in iter_drills(db, f"mine trends from facts analyze sum(amount + 1) {clauses}", limit=3):
        assert sum(row["amount"] + 1 for row in rows) == record["value"]


@pytest.mark.parametrize("unit", ["hour", "day"])
def test_period_is_in_the_timezone_of_its_column(db, unit):
    times = [datetime(2024, 10, 25) + timedelta(minutes=40 * index) for index in range(140)]
    db.register("events", pa.table({"seen": pa.array(times, pa.timestamp("us", "Europe/Paris"))}))
    for record, rows in iter_drills(db, f"mine trends from events over seen generalize seen to {unit}"):
        assert len(rows) == record["value"]


@pytest.mark.parametrize(
    "statement",
    [
        "mine associations from reviews of terms(body) per row top 3",
        "mine subgroups from reviews analyze rating",
        "classify reviews by rating > 3 using tree with holdout 0",
    ],
)
def test_terms_select_the_counted_rows(demo, statement):
    for record, rows in iter_drills(demo, statement, limit=3):
        assert len(rows) == record["count"]


@pytest.mark.parametrize(
    "statement", ["classify trains by east with holdout 0", "mine subgroups from trains analyze east"]
)
def test_related_rows_select_the_counted_rows(db, statement):
    db.execute(
        "create table trains as select id, id % 3 = 0 as east from range(90) _(id); "
        "create table cars as select id // 2 as train, id % 6 = 1 as is_short from range(180) _(id); "
        "define relationship cars (train) references trains (id)"
    )
    for record, rows in iter_drills(db, f"{statement} across tables"):
        assert to_ids(rows) == [index for index in range(90) if (index % 3 == 0) == record.get("class", True)]
