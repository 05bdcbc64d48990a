"""Known answers for top N, closed and maximal sets, `matching`, labels and levels."""

import pyarrow as pa
import pytest

import dmql
from tests.mining.associations.support import (
    TEXTBOOK_BASKETS,
    build_long_table,
    mine_baskets,
    to_itemset_counts,
    to_rule_measures,
)
from tests.support import capture_error, join_notes, to_records, to_rows

IDENTICAL_BASKETS = [range(40)] * 2


def test_textbook_closed_and_maximal_itemsets():
    assert len(mine_baskets("itemsets", TEXTBOOK_BASKETS, "with count 2 closed")) == 9
    maximal = to_itemset_counts(mine_baskets("itemsets", TEXTBOOK_BASKETS, "with count 2 maximal"))
    assert maximal == {("2", "4"): 2, ("1", "2", "3"): 2, ("1", "2", "5"): 2}


@pytest.mark.parametrize("kind", ["itemsets", "associations"])
def test_textbook_apriori_levels(kind):
    levels = mine_baskets(kind, TEXTBOOK_BASKETS, "with count 2 using apriori")["levels"]
    assert levels.columns == ["level", "candidates", "pruned", "frequent"]
    assert to_rows(levels) == [(1, 5, 0, 5), (2, 10, 0, 6), (3, 6, 4, 2), (4, 1, 1, 0)]


def test_constraints_avoid_enumerating_all_itemsets():
    for flag in ("closed", "maximal"):
        assert to_itemset_counts(mine_baskets("itemsets", IDENTICAL_BASKETS, f"with count 2 {flag}")) == {
            tuple(range(40)): 2
        }
    assert [len(items) for items, _, _ in to_rows(mine_baskets("itemsets", IDENTICAL_BASKETS, ""))] == [1] * 40 + [
        2
    ] * 60
    assert len(mine_baskets("itemsets", IDENTICAL_BASKETS, "with count 2 top 5")) == 5
    assert len(mine_baskets("itemsets", IDENTICAL_BASKETS, "with count 2 such that len(items) <= 2")) == 40 + 780
    assert len(mine_baskets("associations", IDENTICAL_BASKETS, "with count 2 matching item => 7")) == 39
    assert len(mine_baskets("associations", [*IDENTICAL_BASKETS, [99]], "top 2000")) == 40 * 39


def test_maximal_search_does_not_enumerate_closed_itemsets():
    all_but_one = [set(range(40)) - {missing} for missing in range(40)]
    assert len(mine_baskets("itemsets", all_but_one, "with count 1 maximal")) == 40
    with pytest.raises(dmql.Error, match="more than 1,000 closed itemsets"):
        mine_baskets("itemsets", all_but_one, "with count 1 closed max_patterns 1000")


def test_max_patterns_counts_only_retained_rules():
    baskets = [range(7)] * 2 + [[9]]
    with pytest.raises(dmql.Error, match="more than 200 rules"):
        mine_baskets("associations", baskets, "with count 2 max_patterns 200")
    assert len(mine_baskets("associations", baskets, "with count 2 max_patterns 200 top 5 by conviction")) == 5
    assert (
        len(mine_baskets("associations", baskets, "with count 2 max_patterns 200 nonredundant max_consequent 1")) == 42
    )


def test_nonredundant():
    actual = to_rule_measures(
        mine_baskets("associations", ["abc", "abc", "ac", "ac", "b", "d"], "with count 1 nonredundant")
    )
    assert (("a",), ("c",)) in actual
    assert (("a", "b"), ("c",)) not in actual


def test_significance_is_corrected_for_the_rules_that_other_filters_drop():
    """Three baskets of six have both: p is 1/20. With c and d there are four frequent rules."""
    baskets = ["ab"] * 3 + ["cd"] * 3
    retained = mine_baskets("associations", baskets, "with count 3 significance 20% matching 'a' => *")
    assert [record["p_value"] for record in to_records(retained)] == [pytest.approx(0.05)]
    dropped = mine_baskets("associations", baskets, "with count 3 significance 19% matching 'a' => *")
    assert len(dropped) == 0
    assert "none passes `significance`" in join_notes(dropped)


@pytest.mark.parametrize(
    ("kind", "clauses"),
    [
        ("associations", "top 5 by lift"),
        ("associations", "with significance 0.01"),
        ("associations", "matching * => '1' ^ '2'"),
        ("associations", "with max_consequent 2"),
        ("associations", "such that len(consequent) = 2"),
        ("associations", "using apriori"),
        ("itemsets", "with maximal"),
        ("itemsets", "top 5 by len(items)"),
    ],
)
def test_features_that_require_a_minimum_support(db, kind, clauses):
    db.register("t", build_long_table(TEXTBOOK_BASKETS))
    assert "needs a minimum support" in capture_error(db, f"mine {kind} from t {clauses}").message


def test_an_item_that_no_basket_has_gets_a_note():
    result = mine_baskets("associations", [["milk", "tea"]], "with count 1 matching * => 'mlik' excluding 'bag'")
    assert len(result) == 0
    assert "did you mean `milk`?" in join_notes(result)
    assert "excluding: no basket has `bag`" in join_notes(result)


def test_a_parameter_can_hold_a_list_of_items():
    actual = mine_baskets(
        "itemsets",
        TEXTBOOK_BASKETS,
        "with count 2 matching :some ^ * excluding :out",
        {"some": [*"12"], "out": [*"34"]},
    )
    assert to_rows(actual) == [(["1", "2"], 4, 4 / 9), (["1", "2", "5"], 2, 2 / 9)]


@pytest.fixture
def orders(db):
    columns = {
        "basket": [1, 1, 2, 2, 3, 4],
        "item": ["pc", "ink", "pc", "ink", "pc", "tea"],
        "age": [30, 30, 30, 30, 60, 60],
        "member": [True, True, True, True, False, True],
    }
    db.register("t", pa.table(columns))
    return db


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("P(X: customer, W) ^ Q(X, Y) => buys(X, Z)", {"age=30 member=true > ink", "age=30 member=true > pc"}),
        ('age(X, "30") ∧ P(X, Y) ⇒ buys(X, "ink")', {"age=30 member=true > ink"}),
        ('buys(X, "ink") => P(X, W)', {"ink > age=30", "ink > member=true"}),
        ("age = 30.0 and item => member = true", {"age=30 ink > member=true", "age=30 pc > member=true"}),
        ('"ink" => pc', {"ink > pc"}),
        ("'age=30' => item", {"age=30 > ink", "age=30 > pc"}),
    ],
)
def test_attributes_and_metarules(orders, pattern, expected):
    statement = f"mine associations from t in relevance to item, age, member group by basket matching {pattern}"
    actual = to_rule_measures(orders.execute(f"{statement} with count 2 confidence 100%"))
    assert {f"{' '.join(left)} > {' '.join(right)}" for left, right in actual} == expected


@pytest.mark.parametrize(
    ("clauses", "message"),
    [
        ("of item per basket matching age => *", "`age` is not an item attribute"),
        ("per row matching agee => *", "there is no attribute `agee`"),
        ("of item per basket across levels", "only one level"),
        ("of item per basket with support 5% for item", "needs `across levels`"),
    ],
)
def test_invalid_clauses(orders, clauses, message):
    assert message in capture_error(orders, f"mine associations from t {clauses}").message


def test_label_uses_the_most_frequent_name_and_disambiguates_collisions(db):
    columns = {
        "order_id": [1, 2, 3, 1, 1, 1],
        "code": [7, 7, 7, 8, 9, 10],
        "name": ["cup", "mug", "mug ", "pan", "pan", None],
    }
    db.register("t", pa.table(columns))
    statement = "mine itemsets from t of code label name per order_id with count 1 max_length 1"
    assert to_itemset_counts(db.execute(statement)) == {("mug",): 3, ("pan (8)",): 1, ("pan (9)",): 1, ("10",): 1}
    assert to_itemset_counts(db.execute(f"{statement} excluding 8, 'mug'")) == {("pan (9)",): 1, ("10",): 1}
    assert to_itemset_counts(db.execute(f"{statement} matching 7")) == {("mug",): 3}


def test_ambiguous_item_column_suggests_label(db):
    db.register("t", pa.table({"InvoiceNo": [1, 1], "StockCode": [*"ab"], "Description": [*"xy"]}))
    assert "of StockCode label Description per InvoiceNo" in capture_error(db, "mine associations from t").hint


def test_members_with_equal_names_are_disambiguated(db):
    columns = {"shop": [*"abc"], "city": ["Springfield", "Springfield", "Salem"], "state": ["IL", "OH", "OH"]}
    db.register("t", pa.table(columns))
    db.execute("define hierarchy place on t as shop < city < state")
    actual = to_itemset_counts(db.execute("mine itemsets from t of shop per row generalize shop to city with count 1"))
    assert actual == {("Springfield (IL)",): 1, ("Springfield (OH)",): 1, ("Salem",): 1}


def test_a_level_with_no_support_takes_the_lowest_given(demo):
    statement = "mine itemsets from sales across levels with support 50% for department support 10% for item"
    assert "300 baskets for category, 1,500 baskets for department" in join_notes(demo.execute(statement))


def test_the_physical_plan_shows_the_pushed_down_fields(demo):
    condition = "count > 40 and len(antecedent) < 3 and conviction < 9"
    statement = f"mine associations from sales with count 9 matching * => 'jam' such that {condition} top 5 by count"
    logical, physical = repr(demo.execute(f"explain {statement}")).split("Physical plan")
    assert "matching: * => 'jam'" in logical
    search = physical.partition("SearchStrongRules")[2]
    fields = ["min_measures: count=41", "item_bounds: antecedent=(max_length=2)", "prunes_input: true"]
    for text in (*fields, "predicate: count > 40", "top_k: 5 by count", "raises_support: true"):
        assert text in search
        assert text not in logical
    for family, is_pushed in (("closed", True), ("maximal", False)):
        plan = repr(demo.execute(f"explain mine itemsets from sales with count 9 {family} such that count > 40"))
        assert ("min_measures: count=41" in plan) == is_pushed


@pytest.mark.parametrize(
    "statement",
    [
        "mine itemsets from {} with count 5",
        "mine associations from {} per row with support 1%",
        "mine associations from {} of item per basket generalize item",
        "mine associations from {} of item per basket in relevance to step top 5",
        "mine sequences from {} of item per basket over step",
        "mine sequences from {} of item per basket over step generalize item",
        "predict rules from {}",
        "predict prepared_rules from (select item::text as age from {})",
    ],
)
def test_explain_does_not_scan_the_input(statement):
    source = "(select n // 3 as basket, n % 50 as item, n % 3 as step from range(10000000000) t(n))"
    with dmql.connect(timeout=60) as db:
        db.register("t", build_long_table(TEXTBOOK_BASKETS))
        db.register("people", pa.table({"age": range(20, 60), "old": ["no"] * 20 + ["yes"] * 20}))
        db.execute("mine associations as rules from t with count 2; prepare people as clean bin age into 2")
        db.execute("mine associations as prepared_rules from clean per row with count 5")
        assert "Physical plan" in repr(db.execute(f"explain {statement.format(source)}"))


@pytest.mark.parametrize("clauses", ["generalize item to category", "across levels excluding 'milk'"])
@pytest.mark.parametrize("kind", ["itemsets", "associations"])
def test_list_items_generalize_like_row_items(demo, kind, clauses):
    demo.execute(
        "create table long as select order_id, case when order_id % 7 > 0 then item end as item from sales;"
        "create table lists as select order_id, coalesce(list(item) filter (item is not null), []) as item "
        "from long group by order_id"
    )
    expected = to_rows(demo.execute(f"mine {kind} from long where order_id > 1100 {clauses} with support 9%"))
    assert (
        to_rows(demo.execute(f"mine {kind} from lists where order_id > 1100 {clauses} with support 9%"))
        == expected
        != []
    )


@pytest.mark.parametrize("measure", ["count", "leverage"])
def test_top_k_rules_raise_the_minimum_support(measure):
    baskets = [[1, 2]] * 50 + [[3]] * 50 + [range(10, 50)]
    actual = to_rule_measures(
        mine_baskets("associations", baskets, f"with count 1 max_patterns 1000 top 2 by {measure}")
    )
    assert actual.keys() == {((1,), (2,)), ((2,), (1,))}
