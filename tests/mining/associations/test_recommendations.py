"""`predict RULES from new_baskets`."""

from random import Random

import pyarrow as pa
import pytest

import dmql
from tests.mining.associations.support import TEXTBOOK_BASKETS, build_long_table
from tests.support import capture_error, join_notes, to_records, to_rows


@pytest.fixture
def textbook_rules(db):
    db.register("t", build_long_table(TEXTBOOK_BASKETS))
    db.execute("mine associations as rules from t with count 2 confidence 60%")
    return db


@pytest.mark.parametrize("seed", range(4))
def test_each_item_is_recommended_by_its_most_confident_rule(db, seed):
    rng = Random(seed)
    baskets, new_baskets = ([set(rng.choices(range(1, 13), k=rng.randrange(7))) for _ in range(30)] for _ in range(2))
    db.register("t", build_long_table(baskets))
    db.register("new_baskets", build_long_table(new_baskets))
    rules = to_records(db.execute("mine associations as rules from t with count 2 confidence 30%"))
    expected = {}
    for number, items in enumerate(new_baskets):
        for rule in (candidate for candidate in rules if items >= set(candidate["antecedent"])):
            for item in set(rule["consequent"]) - items:
                expected[number, item] = max(expected.get((number, item), 0), rule["confidence"])
    recommendations = to_rows(db.execute("predict rules from new_baskets"))
    assert {(basket, item): confidence for basket, item, confidence, *_ in recommendations} == expected
    assert recommendations == sorted(recommendations, key=lambda row: (row[0], -row[2]))
    first_two = [
        row
        for number in range(30)
        for row in [candidate for candidate in recommendations if candidate[0] == number][:2]
    ]
    assert to_rows(db.execute("predict rules from new_baskets top 2")) == first_two


@pytest.mark.parametrize(
    ("new_baskets", "basket"),
    [
        ({"basket": [7], "item": ["4"]}, 7),
        ({"cart_id": ["x"], "price": [1.5], "product": [4]}, "x"),
        ({"item": ["4"]}, 1),
        ({"things": [["4"]]}, 1),
        ({"who": ["ann"], "things": [["4", None]]}, "ann"),
    ],
)
def test_input_layouts(textbook_rules, new_baskets, basket):
    textbook_rules.register("new_baskets", pa.table(new_baskets))
    result = textbook_rules.execute("predict rules from new_baskets")
    assert result.columns[:4] == ["basket", "item", "confidence", "reason"]
    assert [row[:4] for row in to_rows(result)] == [(basket, "2", 1, "4 => 2")]


def test_an_ambiguous_basket_key_is_rejected(textbook_rules):
    textbook_rules.register("new_baskets", pa.table({"who": ["ann"], "day": [1], "item": ["4"]}))
    assert "basket key column is ambiguous" in capture_error(textbook_rules, "predict rules from new_baskets").message


def test_no_rules_and_no_new_baskets(textbook_rules):
    assert len(textbook_rules.execute("predict rules from t where basket < 0")) == 0
    textbook_rules.execute("mine associations as rules from t with count 9")
    assert "to 9 of 9 baskets" in join_notes(textbook_rules.execute("predict rules from t"))


def test_labels_and_a_key_of_two_columns(db):
    columns = {"who": [*"ppq"], "day": [1, 1, 1], "code": [1, 2, 1], "name": ["tea", "cup", "tea"]}
    db.register("t", pa.table(columns))
    db.execute("mine associations as rules from t of code label name per who, day with count 1")
    for for_clause in ("", "for 2", "for 'cup'"):
        recommendations = db.execute(f"predict rules from (select who, day, code from t) {for_clause}")
        assert [row[:4] for row in to_rows(recommendations)] == [({"who": "q", "day": 1}, "cup", 0.5, "tea => cup")]


def test_class_rules_keep_their_ranges_and_need_no_label(db):
    db.register("t", pa.table({"age": range(20, 60), "old": ["no"] * 30 + ["yes"] * 10}))
    db.execute("mine associations as rules from t per row in relevance to age, old matching age => old with count 5")
    for new_baskets in ("(values (55), (21)) v(age)", "(values (55, 'no'), (21, 'no')) v(age, old)"):
        assert [row[:2] for row in to_rows(db.execute(f"predict rules from {new_baskets}"))] == [
            (1, "old=yes"),
            (2, "old=no"),
        ]
    assert "none of the rules' attributes" in capture_error(db, "predict rules from (select 1 as height)").message


def test_ancestors_fire_rules(demo):
    demo.execute(
        "mine associations as rules from sales across levels matching category = 'baby' => 'beer' "
        "with count 9 confidence 9%"
    )
    recommendations = demo.execute("predict rules from (select 'diapers' as product)")
    assert [row[3] for row in to_rows(recommendations)] == ["category=baby => beer"]


def test_rules_in_a_workspace_predict_when_it_is_opened_again(tmp_path):
    with dmql.connect(workspace=tmp_path / "shop.dmqlw") as db:
        db.register("t", build_long_table(TEXTBOOK_BASKETS))
        db.execute("mine associations as rules from t with count 2 confidence 60%")
    with dmql.connect(workspace=tmp_path / "shop.dmqlw") as db:
        assert [row[3] for row in to_rows(db.execute("predict rules from (select '4' as item)"))] == ["4 => 2"]


@pytest.fixture
def prepared(db):
    ages = [*range(20, 59), None]
    db.register("t", pa.table({"age": ages, "old": ["no"] * 20 + ["yes"] * 19 + ["no"]}))
    db.register("later", pa.table({"age": [90, 21, None]}))
    db.execute("prepare t as clean fill age with 25 bin age into 2")
    db.execute("mine associations as rules from clean per row matching age => old with count 5 confidence 90%")
    return db


@pytest.mark.parametrize("source", ["later", "own"])
def test_rules_from_a_prepared_view_apply_its_steps_once(prepared, source):
    prepared.execute("prepare later as own normalize age")
    recommendations = prepared.execute(f"predict rules from {source}")
    assert [row[:2] for row in to_rows(recommendations)] == [(1, "old=yes"), (2, "old=no"), (3, "old=no")]


def test_rules_score_the_view_that_they_came_from(prepared):
    assert (
        to_rows(prepared.execute("predict rules from clean")) == to_rows(prepared.execute("predict rules from t")) != []
    )
    assert "held numbers in training" in capture_error(prepared, "predict rules from (select 'young' as age)").message


@pytest.mark.parametrize("mined", ["sales", "lists"])
@pytest.mark.parametrize(
    "new_baskets", ["(select ['diapers', 'jam'] as item)", "(values ('diapers'), ('jam')) v(item)"]
)
def test_list_items_are_generalized(demo, mined, new_baskets):
    demo.execute("create table lists as select list(item) as item from sales group by order_id")
    clauses = "across levels matching category = 'baby' => 'beer' with count 9 confidence 9%"
    demo.execute(f"mine associations as rules from {mined} {clauses}")
    assert [(row[0], row[3]) for row in to_rows(demo.execute(f"predict rules from {new_baskets}"))] == [
        (1, "category=baby => beer")
    ]


def test_rules_from_an_empty_source_recommend_nothing(db):
    db.execute("create table t as select 'a' as word, date '2020-01-01' as day")
    db.execute("mine associations as rules from (from t limit 0) per row")
    assert len(db.execute("predict rules from t")) == 0


@pytest.mark.parametrize(
    ("clauses", "expected"),
    [
        ("", [("b", 1, "a => b"), ("c", 0.6, "best seller"), ("d", 0.2, "best seller")]),
        ("with confidence 10%", [("b", 1, "a => b")]),
        ("matching * => 'b'", [("b", 1, "a => b")]),
    ],
)
def test_best_sellers_complete_the_top_n_unless_the_rules_have_conditions(db, clauses, expected):
    db.register("t", build_long_table(["ab", "ab", "c", "c", "cd"]))
    db.execute(f"mine associations as rules from t {clauses}")
    assert [row[1:4] for row in to_rows(db.execute("predict rules from (select 'a' as item) top 3"))] == expected
