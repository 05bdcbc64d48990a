import json
import math

import pytest

import dmql
from tests.mining.associations.support import (
    TEXTBOOK_BASKETS,
    build_long_table,
    mine_baskets,
    to_itemset_counts,
    to_rule_measures,
)
from tests.support import capture_error, join_notes, run_cli, to_records, to_rows


def test_textbook_baskets():
    assert len(mine_baskets("itemsets", TEXTBOOK_BASKETS, "with count 2")) == 13
    assert len(mine_baskets("associations", TEXTBOOK_BASKETS, "with count 2 confidence 70%")) == 6
    assert len(mine_baskets("associations", TEXTBOOK_BASKETS, "with count 2")) == 16


@pytest.mark.parametrize("support", ["7%", "0.07", ":s"])
def test_thresholds_are_exact(support):
    assert ("a", "b") in to_itemset_counts(
        mine_baskets("itemsets", ["ab"] * 7 + ["c"] * 93, f"with support {support}", {"s": 0.07})
    )


def test_confidence_is_inclusive():
    actual = to_rule_measures(mine_baskets("associations", ["ab"] * 3 + ["a", "c"], "with support 10% confidence 75%"))
    assert actual.keys() == {(("a",), ("b",)), (("b",), ("a",))}


def test_an_item_counts_once_per_basket():
    assert to_itemset_counts(mine_baskets("itemsets", ["aab", "a", "b"], "with count 1")) == {
        ("a",): 2,
        ("b",): 2,
        ("a", "b"): 1,
    }


@pytest.mark.parametrize("kind", ["itemsets", "associations"])
def test_too_many_patterns_are_rejected(kind):
    with pytest.raises(dmql.Error, match="more than 20,000,000") as raised:
        mine_baskets(kind, [range(40)] * 2, "with count 2")
    assert all(remedy in raised.value.hint for remedy in ("support", "top", "max_length", "closed"))


def test_the_pattern_limit_is_exact():
    assert len(mine_baskets("itemsets", TEXTBOOK_BASKETS, "with count 2 max_patterns 13")) == 13
    assert len(mine_baskets("associations", TEXTBOOK_BASKETS, "with count 2 max_patterns 16")) == 16
    for kind, limit in (("itemsets", 12), ("associations", 15)):
        with pytest.raises(dmql.Error, match=f"more than {limit}"):
            mine_baskets(kind, TEXTBOOK_BASKETS, f"with count 2 max_patterns {limit}")


def test_conviction_is_infinite_or_null_and_json_stays_valid():
    rule = (("a",), ("b",))
    assert (
        to_rule_measures(mine_baskets("associations", ["ab", "ab", "b", "c"], "with count 1"))[rule]["conviction"]
        == math.inf
    )
    assert to_rule_measures(mine_baskets("associations", ["ab", "b"], "with count 1"))[rule]["conviction"] is None
    source = "(values (['a', 'b']), (['a', 'b']), (['b']), (['c'])) t(items)"
    text = run_cli("--format", "json", "-c", f"mine associations from {source} with count 1").stdout
    assert len(json.loads(text, parse_constant=pytest.fail)) == 2


@pytest.mark.parametrize("text", ["5", "1"])
def test_ambiguous_support_lists_each_interpretation(db, text):
    db.register("t", build_long_table(TEXTBOOK_BASKETS))
    hint = capture_error(db, f"mine itemsets from t with support {text}").hint
    assert all(form in hint for form in (f"support {text}%", f"support 0.0{text}", f"count {text}"))


@pytest.mark.parametrize(
    ("baskets", "clauses", "expected_note"),
    [
        (["ab", "a", "b", "a", "b"], "count 1 confidence 90%", "highest confidence is 33.3%"),
        (["ab", "ab", "a", "b", "c"], "count 3", "a and b, is in 2 baskets (40%)"),
        (["ab", "ab", "a", "c"], "count 1 lift 3", "highest lift is 1.33"),
        (["a", "b"], "count 1", "no basket has two items"),
    ],
)
def test_an_empty_result_keeps_its_columns_and_reports_the_best_values(baskets, clauses, expected_note):
    result = mine_baskets("associations", baskets, f"with {clauses}")
    assert len(result) == 0
    assert result.columns[:8] == "antecedent consequent count support confidence lift leverage conviction".split()
    assert expected_note in join_notes(result)


def test_the_low_count_note_covers_only_returned_rules():
    baskets = ["ab"] * 20 + ["cd"] * 2
    assert "2 rules have a support count under 10" in join_notes(mine_baskets("associations", baskets, "with count 1"))
    assert "under 10" not in join_notes(mine_baskets("associations", baskets, "with count 1 top 2 by count"))


@pytest.fixture
def groceries(db, real_data):
    db.execute("load baskets :file as groceries", {"file": real_data / "groceries.csv"})
    db.execute("load :file as aisles", {"file": real_data / "groceries_hierarchy.csv"})
    db.execute("define hierarchy aisle for item on aisles as item < level2 < level1")
    return db


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "clauses", "row_count"),
    [
        ("itemsets", "with support 0.6%", 747),
        ("associations", "with support 0.6% confidence 25%", 467),
        ("associations", "with support 0.6% confidence 25% max_consequent 1", 463),
        ("itemsets", "with support 0.6% maximal", 532),
        ("associations", "with support 0.6% confidence 25% matching * => 'whole milk'", 163),
        ("associations", "with support 0.6% confidence 25% using apriori", 467),
        ("itemsets", "with support 0.1%", 13_492),
        ("itemsets", "with support 0.1% closed", 13_464),
        ("itemsets", "with support 0.1% maximal", 7_794),
        ("associations", "with support 0.1%", 5_829),
        ("associations", "with support 0.1% max_consequent 1", 5_668),
        ("associations", "with support 5% confidence 60%", 0),
        ("associations", "with support 5% confidence 60% generalize item to level2", 12),
        ("associations", "with support 5% confidence 60% generalize item to level1", 52),
    ],
)
def test_groceries(groceries, kind, clauses, row_count):
    assert len(groceries.execute(f"mine {kind} from groceries {clauses}")) == row_count


def test_the_best_rule_in_groceries(groceries):
    result = groceries.execute("mine associations from groceries with support 1% confidence 50%")
    assert len(result) == 15
    assert to_rows(result)[0][:3] == (["citrus fruit", "root vegetables"], ["other vegetables"], 102)
    assert to_records(result)[0]["lift"] == pytest.approx(3.029608, abs=1e-6)


def test_online_retail(db, real_data):
    db.execute("load :file as retail", {"file": real_data / "online_retail_2010-12.csv"})
    clauses = "from retail where Quantity > 0 and UnitPrice > 0 of StockCode per InvoiceNo with support 2%"
    itemsets = db.execute(f"mine itemsets {clauses}")
    assert (len(itemsets), len(db.execute(f"mine associations {clauses} confidence 60%"))) == (749, 184)
    assert "1,559 baskets" in join_notes(itemsets)
    best = db.execute("mine associations from retail of StockCode label Description per InvoiceNo")
    assert len(best) == 100
    assert to_rows(best)[0][:3] == (["PAPER CHAIN KIT VINTAGE CHRISTMAS"], ["PAPER CHAIN KIT 50'S CHRISTMAS"], 87)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count", "row_count", "closed"),
    [
        ("chess", 1_598, 1_272_932, 369_450),
        ("mushroom", 813, 574_431, 4_885),
        ("retail", 9, 240_852, 189_077),
        ("T10I4D100K", 10, 411_365, 283_397),
    ],
)
def test_fimi(db, real_data, name, count, row_count, closed):
    db.execute("load baskets :file as t", {"file": real_data / f"{name}.dat.gz"})
    assert len(db.execute(f"mine itemsets from t with count {count}")) == row_count
    assert len(db.execute(f"mine itemsets from t with count {count} closed")) == closed
