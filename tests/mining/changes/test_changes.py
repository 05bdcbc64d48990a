"""Checks `mine changes` against SQL that evaluates each description, and on data with planted causes."""

import re
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from dmql.backend.preaggregation import rewriter
from dmql.mining.changes import cuboids, operators
from tests.rendering.support import can_be_drawn
from tests.support import capture_error, join_notes, to_records, to_rows

SIDES = "for new where version = 2 versus old where version = 1"
COLUMNS = "description before after difference contribution unexpected_difference".split()


def generate_rows(seed=0, row_count=6_000):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "region": random.choice(["East", "West", "North", "it's"], row_count),
            "product": random.choice(["milk", "beer", "tea", "wine", "rice"], row_count),
            "group": random.choice(["a", "b", None], row_count),
            "age": random.integers(20, 80, row_count),
            "version": random.integers(1, 3, row_count),
            "amount": random.gamma(4, 10, row_count),
            "units": random.integers(1, 5, row_count),
        }
    )


def inject_causes(db, *factors, rows=None):
    """Create the table `t`, in which each (condition, factor) multiplies the amounts of version 2."""
    db.register("base", generate_rows() if rows is None else rows)
    amount = " * ".join(["amount", *(f"if(version = 2 and ({test}), {factor}, 1)" for test, factor in factors)])
    db.execute(f"create table t as select * replace ({amount} as amount) from base")


def mine_changes(db, measure="sum(amount)", clauses="", source="t"):
    return db.execute(f"mine changes from {source} analyze {measure} {SIDES} {clauses}")


def list_descriptions(result):
    return [row["description"] for row in to_records(result)]


def evaluate_sides(db, measure, condition, source="t"):
    queries = (f"select {measure} from {source} where version = {version} and ({condition})" for version in (1, 2))
    return [to_rows(db.execute(query))[0][0] for query in queries]


def assert_descriptions_select_rows(db, result, measure="sum(amount)", empty_value=0):
    assert len(result)
    for row in to_records(result):
        values = evaluate_sides(db, measure, row["description"])
        expected = [empty_value if value is None else float(value) for value in values]
        assert [row["before"], row["after"]] == pytest.approx(expected), row


@pytest.mark.parametrize(
    "condition",
    [
        "region = 'it''s'",
        "region = 'West' and product = 'tea'",
        '"group" is null',
        "age >= 50",
        "age >= 35 and age < 50",
    ],
)
@pytest.mark.parametrize("measure", ["sum(amount)", "avg(amount)"])
def test_a_planted_cause_is_first(db, condition, measure):
    inject_causes(db, (condition, 2.5))
    result = mine_changes(db, measure)
    assert result.columns == COLUMNS + ["mix_effect", "rate_effect"] * measure.startswith("avg")
    assert list_descriptions(result) == [condition]
    assert_descriptions_select_rows(db, result, measure)


@pytest.mark.parametrize(("seed", "measure"), [(0, "sum(amount)"), (1, "avg(amount)"), (2, "sum(amount) / sum(units)")])
@pytest.mark.parametrize("tail_index", [1.1, 5])
def test_noise_and_uniform_growth_give_no_cause(db, seed, measure, tail_index):
    rows = generate_rows(seed).assign(amount=np.random.default_rng(seed).pareto(tail_index, 6_000))
    inject_causes(db, ("true", 1.5), rows=rows)
    result = mine_changes(db, measure)
    assert (len(result), "nothing stands out" in join_notes(result)) == (0, True)
    assert can_be_drawn(result)


@pytest.mark.parametrize("measure", ["sum(amount)", "sum(amount) / sum(units)"])
def test_the_largest_contributions_within_noise_are_reported(db, measure):
    inject_causes(db)
    notes = join_notes(mine_changes(db, measure, "in relevance to region, age"))
    rows = to_records(mine_changes(db, measure, "in relevance to region"))
    largest = max(rows, key=lambda row: abs(row["contribution"]))
    before, after = evaluate_sides(db, measure, "true")
    description, number = re.search(r"within noise: (.*?) \((.*?)\)", notes).groups()
    assert description == largest["description"]
    assert float(number.replace(",", "")) == pytest.approx(largest["contribution"] * (after - before), rel=0.01)


@pytest.mark.parametrize("measure", ["sum(amount)", "count(*)"])
@pytest.mark.parametrize(("order_count", "is_cause"), [(1, False), (3, False), (30, True)])
def test_a_few_large_orders_are_not_a_cause(db, measure, order_count, is_cause):
    rows = generate_rows().query("not (product == 'tea' and version == 2 and units > 1)")
    rows = rows.assign(order_no=rows.index // 8 * 2 + rows.version)
    lines = generate_rows(1, 600).assign(region="Cyprus", version=2, order_no=-1 - np.arange(600) % order_count)
    inject_causes(db, rows=pd.concat([rows, lines]))
    result = mine_changes(db, measure, "in relevance to region, product")
    assert ("region = 'Cyprus'" in list_descriptions(result)) == is_cause
    assert is_cause or list_descriptions(result) == ["product = 'tea'"]
    assert ("a few values of order_no" in join_notes(result)) != is_cause
    assert_descriptions_select_rows(db, result, measure)


@pytest.mark.parametrize("key", ["region || (age % 6) as store_id", "100 * version + age % 15 as batch_id"])
def test_other_identifiers_do_not_suppress_a_cause(db, key):
    inject_causes(db, ("region = 'West'", 2))
    db.execute(f"create table keyed as select *, {key} from t")
    result = mine_changes(db, clauses="in relevance to region, product", source="keyed")
    assert list_descriptions(result) == ["region = 'West'"]


def test_a_large_effect_on_few_rows_keeps_all_its_conditions(db):
    condition = "region = 'West' and product = 'tea' and units >= 3"
    inject_causes(db, (condition, 6))
    assert list_descriptions(mine_changes(db, clauses="with max_length 3")) == [condition]


def test_crossing_causes_share_no_row(db):
    inject_causes(db, ("region = 'West'", 4), ("\"group\" = 'a'", 2), ("product = 'tea'", 0.3))
    result = mine_changes(db)
    assert_descriptions_select_rows(db, result)
    for first, second in combinations(list_descriptions(result), 2):
        assert evaluate_sides(db, "count(*)", f"{first} and {second}") == [0, 0]
    assert all(word in " ".join(list_descriptions(result)) for word in ("West", "'a'", "tea"))
    sizes = [abs(row["unexpected_difference"]) for row in to_records(result)]
    assert sizes == sorted(sizes, reverse=True)


@pytest.mark.slow
def test_a_large_input_gives_the_same_causes(db, monkeypatch):
    rows = generate_rows(row_count=20_000).assign(shop=lambda frame: [f"s{n % 300}" for n in frame.index])
    rows.loc[(rows.version == 2) & (rows.region == "West") & (rows["product"] == "tea"), "amount"] *= 3
    rows.loc[(rows.version == 2) & (rows.age >= 65), "amount"] *= 0.5
    db.register("t", rows)
    expected = mine_changes(db).to_pandas()
    monkeypatch.setattr(operators, "MAX_UNSPLIT_LOCAL_ROWS", 0)
    monkeypatch.setattr(cuboids, "_MAX_CUBOID_CELLS", 200)
    monkeypatch.setattr(rewriter, "MIN_ROWS", 100)
    pd.testing.assert_frame_equal(mine_changes(db).to_pandas(), expected)
    assert len(expected) == 2
    result = mine_changes(db, clauses="where age < 65")
    assert list_descriptions(result) == ["region = 'West' and product = 'tea'"]


def test_keys_whose_counts_are_understated_are_regrouped(db, monkeypatch):
    rows = generate_rows(row_count=4000)
    rows.loc[(rows.version == 2) & (rows.region == "West"), "amount"] *= 3
    db.register("t", rows)
    expected = mine_changes(db).to_pandas()
    monkeypatch.setattr(operators, "MAX_UNSPLIT_LOCAL_ROWS", 0)
    monkeypatch.setattr(cuboids, "_MAX_BATCH_GROUPS", 3)
    pd.testing.assert_frame_equal(mine_changes(db).to_pandas(), expected)
    assert len(expected) == 1


def test_values_that_appear_or_vanish(db):
    rows = generate_rows().query("not (product == 'tea' and version == 1 or product == 'beer' and version == 2)")
    inject_causes(db, rows=rows)
    result = mine_changes(db)
    assert sorted(list_descriptions(result)) == ["product = 'beer'", "product = 'tea'"]
    assert_descriptions_select_rows(db, result)


def test_one_row_for_each_segment_and_side(db):
    regions, products, versions = np.indices((4, 5, 2)).reshape(3, -1)
    amounts = (100 + 40 * regions + 15 * products) * np.random.default_rng(0).normal(1, 0.003, 40)
    rows = pd.DataFrame({"region": regions, "product": products, "version": versions + 1, "amount": amounts})
    inject_causes(db, ("region = 1 and product = 2", 1.4), rows=rows)
    assert list_descriptions(mine_changes(db)) == ["region = 1 and product = 2"]
    assert not len(mine_changes(db, source="base"))


def test_a_change_of_mix_alone_moves_an_average(db):
    rows = generate_rows().assign(amount=lambda frame: np.where(frame.region == "West", 10.0, 20.0))
    inject_causes(db, rows=rows.query("region != 'West' or version == 2 or units == 1"))
    (row,) = to_records(mine_changes(db, "avg(amount)", "in relevance to region, product"))
    assert (row["description"], row["difference"], row["rate_effect"]) == ("region = 'West'", 0, 0)
    assert row["mix_effect"] < 0


@pytest.mark.parametrize(
    "measure",
    [
        "count(*)",
        'sum(amount) - 2 * count("group") + count_if(age > 30) / 2',
        "avg(amount) filter (where age > 30)",
        "100.0 * sum(amount) / nullif(sum(units), 0)",
        "sum(units) / count(*)",
    ],
)
def test_the_contributions_of_one_attribute_add_up(db, measure):
    inject_causes(db, ("region = 'West'", 2))
    result = mine_changes(db, measure, "in relevance to region")
    assert_descriptions_select_rows(db, result, measure)
    assert sum(row["contribution"] for row in to_records(result)) == pytest.approx(1)
    row, totals = to_records(result)[0], evaluate_sides(db, measure, "true")
    others = evaluate_sides(db, measure, f"not ({row['description']})")
    if "mix_effect" in row:
        assert row["unexpected_difference"] == pytest.approx(totals[1] - totals[0] - (others[1] - others[0]))
    else:
        assert row["unexpected_difference"] == pytest.approx(row["after"] - row["before"] * others[1] / others[0])


def test_mix_and_rate_effects_of_a_worked_example(db):
    values = "(1, 'a', 10, 50), (1, 'b', 20, 50), (2, 'a', 24, 80), (2, 'b', 8, 20)"
    db.execute(f"create table t as from (values {values}) v(version, k, n, d)")
    rows = {row["description"]: row for row in to_records(mine_changes(db, "sum(n) / sum(d)", "in relevance to k"))}
    # The total goes from 0.30 to 0.32; `a` from 0.2 to 0.3, with a weight from 0.5 to 0.8.
    assert [rows["k = 'a'"][name] for name in ("mix_effect", "rate_effect")] == pytest.approx([0.3 * -0.06, 0.65 * 0.1])
    assert [rows["k = 'b'"][name] for name in ("mix_effect", "rate_effect")] == pytest.approx([-0.3 * 0.09, 0])


@pytest.mark.parametrize(
    "attribute", ["age", '"group"', "score", "age // 30 as band", "age generalize age", "day", "fraction"]
)
def test_a_listing_partitions_the_rows(db, attribute):
    db.register("base", generate_rows(row_count=300))
    db.execute(
        "create table t as select *, case age % 9 when 0 then 'nan' when 1 then '-inf' when 2 then null "
        "else amount end as score, date '2020-01-01' + age::int as day, units / 7 as fraction from base"
    )
    result = mine_changes(db, clauses=f"in relevance to {attribute}")
    assert_descriptions_select_rows(db, result)
    assert sum(row["contribution"] for row in to_records(result)) == pytest.approx(1)


@pytest.mark.parametrize("clauses", ["", "in relevance to region"])
def test_a_median_has_differences_without_contributions(db, clauses):
    inject_causes(db, ("region = 'West'", 2))
    result = mine_changes(db, "median(amount)", clauses)
    assert_descriptions_select_rows(db, result, "median(amount)")
    assert (list_descriptions(result)[0], to_records(result)[0]["contribution"]) == ("region = 'West'", None)
    assert can_be_drawn(result)


def test_a_hierarchy_level_is_a_cause(db):
    inject_causes(db, ("product in ('beer', 'wine')", 2))
    db.execute("define hierarchy kind for product as {beer, wine} < alcohol, {milk, tea} < soft, {rice} < food")
    result = mine_changes(db)
    assert list_descriptions(result) == ["product in 'alcohol'"]
    assert_descriptions_select_rows(db, result)


def test_attributes_that_restate_the_sides_are_excluded(db):
    inject_causes(db, rows=generate_rows().assign(build=lambda frame: frame.version * 100 + frame.age))
    result = mine_changes(db)
    assert (len(result), "restating the two sides: version, build" in join_notes(result)) == (0, True)


def test_sides_from_two_tables(db):
    inject_causes(db, ("region = 'West'", 2))
    db.execute(
        "create table a as from t where version = 1; create table b as select *, 1 as extra from t where version = 2"
    )
    result = db.execute("mine changes from b versus a analyze sum(amount)")
    assert list_descriptions(result) == ["region = 'West'"]
    assert_descriptions_select_rows(db, result)


@pytest.mark.parametrize(
    ("time", "clause", "labels", "counts"),
    [
        ("day", "generalize time to month", ["2023-02", "2023-03"], [28, 31]),
        ("day + interval 23 hour", "generalize time to month", ["2023-02", "2023-03"], [28, 31]),
        ("strftime(day, '%Y-%m')", "", ["2023-03", "2023-04"], [31, 10]),
        ("month(day)", "", ["3", "4"], [31, 10]),
    ],
)
def test_the_last_complete_period_is_compared(db, time, clause, labels, counts):
    days = "select date '2023-01-01' + range::int as day, range % 2 as parity from range(100)"
    db.execute(f"create table t as select {time} as time, parity from ({days})")
    totals = db.execute(f"mine changes as c from t over time {clause}; select side, count from c.totals")
    assert to_rows(totals) == list(zip(labels, counts, strict=True))


@pytest.mark.parametrize(
    ("name", "measure"), [("total", "sum(amount)"), ("mean", "avg(amount)"), ("sum(total)", "sum(amount)")]
)
def test_a_cube(db, name, measure):
    inject_causes(db, ("region = 'West'", 2))
    db.execute("define cube c [version, region, product, units]: total = sum(amount), mean = avg(amount) from t")
    result = mine_changes(db, name, source="c")
    assert list_descriptions(result) == ["region = 'West'"]
    assert_descriptions_select_rows(db, result, measure)


def test_a_join_counts_each_row_of_the_measure_once(db):
    inject_causes(db, ("region = 'West'", 2), rows=generate_rows().reset_index(names="id"))
    db.execute("create table lines as select id, unnest(range(units)) as line from t")
    for clauses in ("in relevance to region", "in relevance to region, product"):
        result = mine_changes(db, clauses=clauses, source="t join lines using (id)")
        assert_descriptions_select_rows(db, result)
        assert list_descriptions(result)[0] == "region = 'West'"
        expected = to_records(mine_changes(db, clauses=clauses))[0]
        assert to_records(result)[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("clauses", "message"),
    [
        ("analyze sum(amount)", "what to compare"),
        (f"analyze amount {SIDES}", "not an aggregate"),
        (f"over age {SIDES}", "given twice"),
        (f"{SIDES} versus other where version = 3", "two sides"),
        (f"analyze sum(amount / 0) {SIDES}", "infinite"),
        ("over version where version = 1", "spans 1 period"),
    ],
)
def test_errors(db, clauses, message):
    inject_causes(db, rows=generate_rows(row_count=20))
    assert message in capture_error(db, f"mine changes from t {clauses}").message


@pytest.mark.parametrize("clauses", ["", "in relevance to region"])
@pytest.mark.parametrize("condition", ["false", "version = 1"])
def test_an_empty_side(db, condition, clauses):
    inject_causes(db, rows=generate_rows(row_count=20))
    result = mine_changes(db, "avg(amount)", f"where {condition} {clauses}")
    assert all(row["after"] is None for row in to_records(result))
    assert "to NULL (new)" in join_notes(result)


@pytest.mark.slow
def test_superstore(db, real_data):
    db.execute(f"load '{real_data / 'superstore.csv'}' as s with encoding 'cp1252'")
    statement = 'mine changes from s analyze sum(Profit) over "Order Date" generalize "Order Date" to year'
    rows = to_records(db.execute(f'{statement} in relevance to "Sub-Category" top 4'))
    actual = {row["description"].split("'")[1]: round(row["difference"]) for row in rows}
    assert actual == {"Copiers": 7_289, "Accessories": 6_008, "Machines": -5_777, "Tables": -5_190}
    notes = join_notes(db.execute(statement))
    assert "restating the two sides: Ship Date" in notes
    assert "all within noise: Region = 'West' (+19,757)" in notes
