from datetime import date
from decimal import Decimal
from random import Random

import pyarrow as pa
import pytest

import dmql
from dmql.kernels.itemsets import baskets
from dmql.mining.associations import item_encoding
from tests.mining.associations.support import mine_baskets, to_itemset_counts, to_rule_measures
from tests.oracles import itemsets as oracle
from tests.support import capture_error, join_notes

EXPECTED_COUNTS = {("a",): 2, ("b",): 1, ("a", "b"): 1}


def mine_columns(columns, clauses=""):
    return dmql.query(f"mine itemsets from t {clauses} with count 1", t=pa.table(columns))


@pytest.mark.parametrize(
    ("columns", "layout"),
    [
        ({"n": [1, 2], "things": [["a", "b", None], ["a"]]}, "of things per row"),
        (
            {"OrderID": [1, 1, 2], "order_date": [5, 5, 6], "Product": [*"aba"], "item_price": [1, 2, 1]},
            "of Product per OrderID",
        ),
        ({"InvoiceNo": [*"xxy"], "thing": [*"aba"]}, "of thing per InvoiceNo"),
        ({"transaction": [7, 7, 10**12], "item": [*"aba"], "shop": [*"ppp"]}, "of item per transaction"),
    ],
)
def test_the_first_note_reports_the_inferred_layout(columns, layout):
    result = mine_columns(columns)
    assert to_itemset_counts(result) == EXPECTED_COUNTS
    assert layout in result.notes[0]


def test_ambiguous_item_columns_suggest_valid_statements(db):
    db.register("t", pa.table({"order_id": [1, 1], "Product ID": [*"ab"], "product_name": [*"xy"]}))
    suggestions = capture_error(db, "mine itemsets from t with count 1").hint.splitlines()[1:]
    assert [max(to_itemset_counts(db.execute(suggestion)), key=len) for suggestion in suggestions[:2]] == [
        ("a", "b"),
        ("x", "y"),
    ]


def test_a_unique_column_is_not_a_basket_key():
    assert to_itemset_counts(mine_columns({"order_id": [1, 2], "item": [*"ab"]})) == {("item=a",): 1, ("item=b",): 1}


@pytest.mark.parametrize("value_type", [int, bool, float])
def test_zero_one_columns(value_type):
    columns = {
        name: [value_type(bit) for bit in bits]
        for name, bits in {"a": (1, 1, 1, 1), "b": (0, 0, 0, 1), "c": (0, 0, 0, 1)}.items()
    }
    assert to_itemset_counts(mine_columns(columns, "with max_length 1")) == {("a",): 4, ("b",): 1, ("c",): 1}


def test_null_is_not_an_item():
    result = mine_columns({"x": ["p", "p", None, "p"], "y": [None, None, "q", "q"]}, "per row")
    assert to_itemset_counts(result) == {("x=p",): 3, ("y=q",): 2, ("x=p", "y=q"): 1}
    assert "4 baskets" in join_notes(result)


def test_a_column_of_presence_markers_is_an_item():
    assert to_itemset_counts(mine_columns({"a": ["t", "t", None], "b": ["yes", None, None]})) == EXPECTED_COUNTS


def test_numbers_are_binned():
    actual = to_itemset_counts(mine_columns({"age": [20 + n % 40 for n in range(80)]}))
    assert actual == {(f"age={low}..{low + 10}",): 20 for low in (20, 30, 40, 50)}


def test_a_row_with_no_key_is_dropped_with_a_note():
    result = mine_columns({"basket": [1, 1, 2, None], "item": [*"abab"]})
    assert to_itemset_counts(result) == EXPECTED_COUNTS
    assert "dropped 1 row with no basket" in join_notes(result)


def test_a_key_of_several_columns():
    columns = {"who": [*"pppq"], "day": [1, 1, 2, None], "what": [*"abab"]}
    assert to_itemset_counts(mine_columns(columns, "of what per who, day")) == EXPECTED_COUNTS
    assert to_itemset_counts(mine_columns(columns, "group by who, day")) == EXPECTED_COUNTS


@pytest.mark.parametrize(
    "items",
    [[2, 10], [0.5, 2.5], [date(2020, 1, 2), date(2021, 1, 1)], [Decimal("1.5"), Decimal("10.5")], [False, True]],
)
def test_items_keep_their_type_and_sort_by_it(items):
    assert tuple(items) in to_itemset_counts(mine_columns({"basket": [1, 1], "item": items[::-1]}))


def test_a_baskets_attributes_join_its_items():
    columns = {"basket": [1, 1, 2], "item": [*"aba"], "shop": [*"ppq"]}
    actual = to_itemset_counts(mine_columns(columns, "of item per basket in relevance to shop"))
    assert (actual["a",], actual["shop=p",], actual["a", "b", "shop=p"]) == (2, 1, 1)


def test_support_is_relative_to_the_filtered_baskets():
    result = mine_columns({"basket": [1, 1, 2, 3], "item": [*"abac"]}, "where item <> 'c'")
    assert result.to_pandas()["support"].tolist() == [1, 0.5, 0.5]


def test_sampling_keeps_baskets_complete():
    actual = to_itemset_counts(
        mine_columns({"basket": [n // 2 for n in range(2000)], "item": [*"ab"] * 1000}, "with sample 20%")
    )
    assert 150 < actual["a", "b"] == actual["a",] == actual["b",] < 250


@pytest.mark.parametrize(
    ("names", "layout"),
    [
        (("orders", "region"), "per row"),
        (("total_orders", "top_product"), "per row"),
        (("orders", "products"), "of products per orders"),
    ],
)
def test_a_count_of_orders_is_no_basket_key(names, layout):
    table = pa.table([[1, 1, 2], ["a", "b", "a"]], names=list(names))
    assert dmql.query("mine itemsets from t", t=table).notes[0] == f"baskets inferred as `{layout}`"


def test_the_only_column_besides_the_item_is_the_basket_key():
    result = mine_columns({"visit": [1, 1, 2], "thing": [*"aba"]}, "of thing")
    assert result.notes[0] == "baskets inferred as `of thing per visit`"
    assert to_itemset_counts(result) == EXPECTED_COUNTS


def test_a_column_that_never_varies_in_a_basket_is_not_its_item():
    table = pa.table({"invoice": [1, 1, 2], "country": ["uk", "uk", "fr"], "goods": ["a", "b", "a"]})
    assert dmql.query("mine itemsets from t", t=table).notes[0] == "baskets inferred as `of goods per invoice`"


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("value_type", [pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())], ids=str)
def test_parallel_encoding_builds_the_same_baskets(monkeypatch, threads, value_type):
    """With repeated and missing items, and texts on both sides of the length that is copied at once."""
    monkeypatch.setattr(item_encoding, "_MIN_PARALLEL_STRINGS", 10)
    monkeypatch.setattr(baskets, "_MIN_PAIRS_PER_THREAD", 10)
    rng, names = Random(0), ["", "é", "a" * 31, "b" * 32, "c" * 33, "d" * 100, None]
    keys, items = rng.choices(range(40), k=300), rng.choices(names, k=300)
    column = pa.chunked_array([pa.array(part).cast(value_type) for part in (items[:100], items[100:])])
    with dmql.connect(threads=threads) as db:
        db.register("t", pa.table({"basket": keys, "item": column}))
        actual = to_itemset_counts(db.execute("mine itemsets from t with count 2"))
    expected_baskets = [
        {item for row_key, item in zip(keys, items, strict=True) if row_key == key} - {None} for key in set(keys)
    ]
    assert actual == oracle.find_frequent_itemsets(expected_baskets, 2)


BASKETS = [["tea", "milk"], ["milk", "tea", "jam"], ["bread"], ["bread", "jam"], ["milk", "tea"], ["milk"]]
PRODUCTS = ("tea", "milk", "bread", "jam")


def build_quantity_table(absent, **others):
    quantities = {
        name: [1 + (index + len(name)) % 3 if name in basket else absent for index, basket in enumerate(BASKETS)]
        for name in PRODUCTS
    }
    return others | quantities


def build_visit_table(*names):
    rows = [(index % 2, date(2024, 1, 1 + index // 2), item) for index, basket in enumerate(BASKETS) for item in basket]
    return dict(zip(names, zip(*rows, strict=True), strict=True))


@pytest.mark.parametrize(
    "columns",
    [
        build_quantity_table(0, order_id=range(6)),
        build_quantity_table(None, order=range(6)),
        build_quantity_table(0.0, Invoice=[*"abcdef"]),
        {"order": range(6)} | {name: [int(name in basket) for basket in BASKETS] for name in PRODUCTS},
        {"order_id": range(6), "items": ["|".join(basket) for basket in BASKETS]},
        {"receipt": [*"abcdef"], "bought": ["; ".join(basket) + ";" for basket in BASKETS]},
        {"basket": [", ".join(basket) for basket in BASKETS]},
        build_visit_table("member", "date", "item"),
        build_visit_table("Member_number", "Date", "itemDescription"),
        build_visit_table("customer_id", "visited", "goods"),
    ],
)
def test_common_table_layouts_give_the_rules_of_their_baskets(columns):
    table = pa.table({name: list(values) for name, values in columns.items()})
    expected = to_rule_measures(mine_baskets("associations", BASKETS, ""))
    assert (("tea",), ("milk",)) in expected
    assert to_rule_measures(dmql.query("mine associations from t", t=table)) == expected


def test_per_row_mines_the_values_of_quantity_columns():
    assert to_itemset_counts(mine_columns(build_quantity_table(0), "per row"))["tea=0",] == 3


def test_commas_within_names_do_not_separate_items():
    cities = ["Paris, France", "Lyon, France", "Paris, Texas", "Paris, France"]
    assert to_itemset_counts(mine_columns({"city": cities}))["city=Paris, France",] == 2
    assert ("a|b", "c") in to_itemset_counts(mine_columns({"basket": [1, 1], "item": ["a|b", "c"]}))


def test_rules_from_delimited_cells_predict_from_such_cells(db):
    db.register("t", pa.table({"items": ["|".join(basket) for basket in BASKETS]}))
    db.execute("mine associations as r from t with count 3")
    assert db.execute("predict r from (select 'jam|tea' as items)").to_arrow()["item"].to_pylist() == ["milk"]


@pytest.mark.parametrize("variants", [("Milk", "milk", "milk."), ("cafe\u0301", "caf\xe9", "caf\xe9 ")])
def test_a_note_names_items_that_differ_only_in_spelling(variants):
    result = mine_columns({"basket": [1] * 5, "item": [*variants, "C", "C++"]})
    assert join_notes(result).count(f"separately: {', '.join(f'`{item}`' for item in variants)}\n") == 1


def test_attributes_can_follow_a_star():
    columns = {"a": [1, 2], "b": ["x", "x"], "t": ["09:00", "09:30"]}
    result = mine_columns(columns, "in relevance to * except (a, t), hour(t::time) as h")
    assert to_itemset_counts(result) == {("b=x",): 2, ("h=9",): 2, ("b=x", "h=9"): 2}


def test_an_identifier_that_is_listed_after_a_star_is_kept():
    result = mine_columns({"id": [1, 2], "row_id": [1, 2], "b": ["x", "x"]}, "per row in relevance to *, id")
    assert {items for items in to_itemset_counts(result) if len(items) == 1} == {("b=x",), ("id=1",), ("id=2",)}
