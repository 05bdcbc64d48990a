"""`analyze sum(…)`, `with utility` and `top N by` it, against brute force."""

import random
from collections import Counter
from fractions import Fraction
from itertools import combinations
from unittest.mock import patch

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dmql
from dmql.kernels.itemsets import utility_search
from tests.rendering.support import can_be_drawn
from tests.support import capture_error, join_notes, to_records, to_rows

LINES = st.lists(st.tuples(st.integers(0, 5), st.sampled_from("abcdefg"), st.integers(-6, 9)), min_size=1, max_size=40)
SCHEMA = pa.schema({"basket": pa.int64(), "item": pa.string(), "amount": pa.int64()})
RETAIL = "from lines of StockCode per InvoiceNo analyze sum(Quantity * UnitPrice) as revenue"


@pytest.fixture(scope="module")
def threaded():
    """Even the smallest search runs on several threads, and outgrows its stack and its output."""
    with (
        patch.multiple(utility_search, _INITIAL_STACK_SIZE=1, _OUTPUT_ROWS=3, _MIN_CELLS_PER_THREAD=1),
        dmql.connect(threads=3) as connection,
    ):
        yield connection


def list_itemsets(lines):
    """Return (items, count, utility) for every itemset that occurs, in the order of a result."""
    baskets, counts, utilities = {}, Counter(), Counter()
    for basket, item, amount in lines:
        baskets.setdefault(basket, Counter())[item] += amount
    for amounts in baskets.values():
        for length in range(1, len(amounts) + 1):
            for items in combinations(sorted(amounts), length):
                counts[items] += 1
                utilities[items] += sum(amounts[item] for item in items)
    ordered = sorted(counts, key=lambda items: (-utilities[items], len(items), items))
    return [(list(items), counts[items], utilities[items]) for items in ordered]


def mine_lines(connection, kind, lines, clauses):
    connection.register(
        "t", pa.Table.from_pylist([dict(zip(SCHEMA.names, line, strict=True)) for line in lines], SCHEMA)
    )
    return connection.execute(f"mine {kind} from t of item per basket analyze sum(amount) {clauses}")


def to_itemsets(result):
    return [(items, count, utility) for items, count, _, utility in to_rows(result)]


@pytest.mark.slow
@settings(max_examples=100)
@given(
    LINES,
    st.fixed_dictionaries(
        {}, optional={"utility": st.integers(1, 30), "count": st.integers(1, 3), "max_length": st.integers(1, 4)}
    ),
    st.integers(1, 40),
    st.sampled_from(
        [
            ("", lambda items, utility: True),
            ("matching 'b' ^ 'e' ^ *", lambda items, utility: {"b", "e"} <= set(items)),
            ("excluding 'a'", lambda items, utility: "a" not in items),
            ("such that len(items) >= 3", lambda items, utility: len(items) >= 3),
            ("such that utility > 9 and utility % 2 = 0", lambda items, utility: utility > 9 and utility % 2 == 0),
        ]
    ),
)
def test_itemsets_match_brute_force(threaded, lines, options, top, constraint):
    clauses, is_match = constraint
    clauses += "".join(f" with {name} {value}" for name, value in options.items())
    expected = [
        (items, count, utility)
        for items, count, utility in list_itemsets(lines)
        if utility >= options.get("utility", 1) and count >= options.get("count", 1)
        if len(items) <= options.get("max_length", 9) and is_match(items, utility)
    ]
    assert to_itemsets(mine_lines(threaded, "itemsets", lines, f"{clauses} top {top} by utility")) == expected[:top]
    if "utility" in options:
        assert to_itemsets(mine_lines(threaded, "itemsets", lines, clauses)) == expected


@pytest.mark.slow
@settings(max_examples=50)
@given(LINES, st.integers(1, 25), st.sampled_from([0, 50, 100]), st.sampled_from(["", "c"]), st.integers(1, 9))
def test_rules_match_brute_force(threaded, lines, min_utility, percent, target, top):
    counts = {tuple(items): count for items, count, _ in list_itemsets(lines)}
    expected = [
        (antecedent, [item], count, count / counts[tuple(antecedent)], utility)
        for items, count, utility in list_itemsets(lines)
        for item in items
        if (antecedent := [other for other in items if other != item]) and utility >= min_utility
        if Fraction(count, counts[tuple(antecedent)]) >= Fraction(percent, 100) and target in ("", item)
    ]
    clauses = f"with utility {min_utility} confidence {percent}% " + f"matching * => '{target}'" * bool(target)
    rows = to_rows(mine_lines(threaded, "associations", lines, clauses))
    assert sorted((*row[:3], row[4], row[-1]) for row in rows) == sorted(expected)
    assert [row[-1] for row in rows] == [rule[-1] for rule in expected]
    assert to_rows(mine_lines(threaded, "associations", lines, f"{clauses} top {top}")) == rows[:top]


@settings(max_examples=15)
@given(LINES)
def test_a_search_by_support_adds_the_column(threaded, lines):
    expected = [itemset for itemset in list_itemsets(lines) if itemset[1] >= 2]
    assert sorted(to_itemsets(mine_lines(threaded, "itemsets", lines, "with count 2"))) == sorted(expected)
    utilities = {frozenset(items): utility for items, _, utility in expected}
    for rule in to_records(mine_lines(threaded, "associations", lines, "with count 2 such that utility % 2 = 0")):
        assert rule["utility"] == utilities[frozenset(rule["antecedent"] + rule["consequent"])]


@pytest.mark.slow
@settings(max_examples=25)
@given(LINES, st.sampled_from(["with utility 8", "with count 2", "top 900 by utility"]))
def test_groups_match_brute_force(threaded, lines, clauses):
    groups = {line[0] % 2: [other for other in lines if other[0] % 2 == line[0] % 2] for line in lines}
    measures = {key: {tuple(row[0]): row[1:] for row in list_itemsets(group)} for key, group in groups.items()}
    min_count, min_utility = {"with utility 8": (1, 8), "with count 2": (2, -999)}.get(clauses, (1, 1))
    passing = {
        (key, items)
        for key, itemsets in measures.items()
        for items, (count, utility) in itemsets.items()
        if count >= min_count and utility >= min_utility
    }
    expected = [
        (key, list(items), *measures[key].get(items, (0, 0)), (key, items) in passing)
        for items in {items for _, items in passing}
        for key in groups
    ]
    rows = to_rows(mine_lines(threaded, "itemsets", lines, f"group by basket % 2 {clauses}"))
    assert sorted((*row[:3], *row[4:6]) for row in rows) == sorted(expected)


def test_rules_of_groups_are_sorted_by_total_utility(db):
    lines = [(1, "a", 5), (1, "b", 1), (2, "a", 2), (2, "b", 2), (3, "c", 9), (3, "d", 9)]
    result = mine_lines(db, "associations", lines, "group by basket % 2 with utility 6")
    rows = [(row["basket % 2"], row["utility"], row["passes"]) for row in to_records(result)]
    assert rows == [(0, 0, False), (1, 18, True)] * 2 + [(0, 4, False), (1, 6, True)] * 2
    assert can_be_drawn(result)


def test_only_a_statement_with_no_top_or_minimum_has_a_default_length(db):
    lines = [(1, item, 1) for item in "abcde"]
    for clauses, length in (("", 3), ("with max_length 4", 4), ("top 1", 5), ("with utility 1", 5)):
        assert len(to_rows(mine_lines(db, "itemsets", lines, clauses))[0][0]) == length


def test_shared_items_are_abbreviated_only_on_screen(db):
    lines = [(1, f"item{amount:02}", amount) for amount in range(1, 13)]
    result = mine_lines(db, "itemsets", lines, "top 3")
    assert [len(row[0]) for row in to_rows(result)] == [12, 11, 11]
    assert "(10 shared items), item01, item02" in repr(result)
    assert "(10 shared items)" in repr(mine_lines(db, "itemsets", lines, "top 3 display as bar chart"))
    assert "item03" in repr(mine_lines(db, "itemsets", lines, "top 3 display as table"))


def test_a_percentage_is_of_the_net_total(db):
    lines = [(1, "a", 60), (1, "b", 50), (2, "b", -10), (2, "c", None), (None, "a", 99)]
    result = mine_lines(db, "itemsets", lines, "with utility 60%")
    assert to_itemsets(result) == [(["a", "b"], 1, 110), (["a"], 1, 60)]
    assert "total utility: 100; minimum: 60" in join_notes(result)
    with pytest.raises(dmql.Error, match="total utility is -3"):
        mine_lines(db, "itemsets", [(1, "a", 2), (2, "a", -5)], "with utility 1%")


def test_float_amounts_reach_an_equal_minimum(db):
    db.register("t", pa.table({"basket": [1, 2, 3, 3], "item": [*"aabb"], "price": [0.1, 0.7, float("inf"), 0.5]}))
    result = db.execute("mine itemsets from t of item per basket analyze sum(price) as p with utility 0.8")
    assert to_itemsets(result) == [(["a"], 2, 0.8)]
    assert can_be_drawn(result)


def test_free_items_do_not_multiply_the_ties(db):
    lines = [(1, f"{index:03}", index % 2) for index in range(200)]
    assert [len(row[0]) for row in to_rows(mine_lines(db, "itemsets", lines, "top 3"))] == [100, 101, 101]


@pytest.mark.parametrize("kind", ["itemsets", "associations"])
@pytest.mark.parametrize("lines", [[], [(1, None, None)], [(1, "a", 0), (1, "b", -1)]])
@pytest.mark.parametrize("clauses", ["", "with utility 5"])
def test_no_positive_utility(db, kind, lines, clauses):
    result = mine_lines(db, kind, lines, clauses)
    assert (len(result), result.columns[-1]) == (0, "utility")


@pytest.mark.parametrize(
    ("clauses", "message"),
    [
        ("with utility 2%", "needs a measure"),
        ("analyze avg(price)", "only one sum"),
        ("analyze sum(distinct price)", "only one sum"),
        ("analyze sum(price), sum(quantity)", "only one sum"),
        ("analyze sum(price) as support", "another column"),
        ("analyze sum(price) with utility 0", "above 0"),
        ("analyze sum(price) with closed", "cannot take `closed`"),
        ("analyze sum(price) across levels", "cannot attribute"),
        ("analyze sum(price) with utility 0.1% max_patterns 10", "more than 10 high-utility"),
    ],
)
def test_errors(demo, clauses, message):
    assert message in capture_error(demo, f"mine itemsets from sales of item per order_id {clauses}").message


@pytest.fixture
def retail_lines(real_data):
    return pd.read_csv(real_data / "online_retail_2010-12.csv", dtype={"InvoiceNo": str, "StockCode": str})


@pytest.mark.slow
def test_online_retail_equals_brute_force_on_a_sample(retail_lines):
    sizes = retail_lines.groupby("InvoiceNo").size()
    invoices = random.Random(0).sample(list(sizes.index[sizes <= 10]), 500)
    sample = retail_lines[retail_lines["InvoiceNo"].isin(invoices)]
    pence = (sample["Quantity"] * sample["UnitPrice"] * 100).round().astype(int)
    assert pence.min() < 0
    itemsets = list_itemsets(zip(sample["InvoiceNo"], sample["StockCode"], pence, strict=True))
    expected = [(items, count, utility / 100) for items, count, utility in itemsets if utility >= 50_000]
    assert to_itemsets(dmql.query(f"mine itemsets {RETAIL} with utility 500", lines=sample)) == expected != []


@pytest.mark.slow
def test_online_retail_top_n_raises_its_own_threshold(retail_lines):
    with pytest.raises(dmql.Error, match="more than"):
        dmql.query(f"mine itemsets {RETAIL} with utility 1% max_patterns 100000", lines=retail_lines)
    top = to_itemsets(dmql.query(f"mine itemsets {RETAIL} top 10 by revenue", lines=retail_lines))
    assert top == to_itemsets(dmql.query(f"mine itemsets {RETAIL} with utility {top[-1][2]}", lines=retail_lines))[:10]
    lines = retail_lines[retail_lines["StockCode"].isin(top[0][0])]
    lines = lines[lines.groupby("InvoiceNo")["StockCode"].transform("nunique") == len(top[0][0])]
    assert top[0][1:] == (lines["InvoiceNo"].nunique(), pytest.approx((lines["Quantity"] * lines["UnitPrice"]).sum()))
