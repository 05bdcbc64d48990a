"""`per … group by G` mines each group, and lists every pattern that passes in one for all of them."""

from fractions import Fraction

import pyarrow as pa
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.stats import fisher_exact

import dmql
from tests.oracles import itemsets as oracle
from tests.oracles.sequences import find_frequent_sequences
from tests.rendering.support import can_be_drawn
from tests.support import capture_error, join_notes, to_records, to_rows

ITEMS = st.lists(st.sampled_from("abcd"), max_size=4, unique=True)
REGIONS = st.sampled_from(["north", "south", None])
GROUPED_BASKETS = st.dictionaries(REGIONS, st.lists(ITEMS, min_size=1, max_size=8), min_size=1)
SEQUENCE = st.lists(st.lists(st.sampled_from("abc"), max_size=2, unique=True), min_size=1, max_size=5)
SEQUENCE_LIMITS = {"min_gap": st.just(2), "max_gap": st.integers(1, 3), "max_span": st.integers(1, 3)}
GROUPED_SEQUENCES = st.dictionaries(REGIONS, st.lists(SEQUENCE, min_size=1, max_size=4), min_size=1)


def mine_groups(kind, groups, clauses, is_list=False):
    """Basket numbers restart in each group, so a key alone does not identify a basket."""
    rows = [
        {"region": region, "basket": number, "item": item}
        for region, baskets in groups.items()
        for number, basket in enumerate(baskets)
        for item in ([basket] if is_list else basket or [None])
    ]
    item_type = pa.list_(pa.string()) if is_list else pa.string()
    table = pa.Table.from_pylist(rows, pa.schema({"region": pa.string(), "basket": pa.int64(), "item": item_type}))
    layout = "per row" if is_list else "per basket"
    return to_records(dmql.query(f"mine {kind} from t of item {layout} group by region {clauses}", t=table))


def count_baskets(baskets, items):
    return sum(set(items) <= set(basket) for basket in baskets)


def compute_p_value(outcomes, region):
    """`outcomes` has each group's successes and trials."""
    successes, trials = outcomes[region]
    other_successes, other_trials = (sum(pair[i] for key, pair in outcomes.items() if key != region) for i in (0, 1))
    if not trials or not other_trials:
        return None
    table = [[successes, trials - successes], [other_successes, other_trials - other_successes]]
    return pytest.approx(min(1, *(2 * fisher_exact(table, side).pvalue for side in ("less", "greater"))))


def assert_complete(records, get_pattern, passing):
    actual = [(record["region"], get_pattern(record), record["passes"]) for record in records]
    patterns = set().union(*passing.values())
    assert len(actual) == len(set(actual))
    assert set(actual) == {(key, pattern, pattern in passing[key]) for key in passing for pattern in patterns}


@pytest.mark.slow
@settings(max_examples=30)
@given(GROUPED_BASKETS, st.sampled_from(["", "closed", "maximal", "using apriori"]), st.booleans())
def test_itemsets_match_brute_force(groups, variant, is_list):
    select = {"closed": oracle.select_closed, "maximal": oracle.select_maximal}.get(variant, dict)
    passing = {
        region: select(oracle.find_frequent_itemsets(baskets, Fraction(2, 5) * len(baskets)))
        for region, baskets in groups.items()
    }
    records = mine_groups("itemsets", groups, f"with support 40% {variant}", is_list)
    assert_complete(records, lambda record: tuple(record["items"]), passing)
    for record in records:
        outcomes = {key: (count_baskets(baskets, record["items"]), len(baskets)) for key, baskets in groups.items()}
        count, total = outcomes[record["region"]]
        assert (record["count"], record["support"]) == (count, count / total)
        assert record["p_value"] == compute_p_value(outcomes, record["region"])


@pytest.mark.slow
@settings(max_examples=30)
@given(GROUPED_BASKETS)
def test_rules_match_brute_force(groups):
    passing = {region: oracle.find_strong_rules(baskets, 2, Fraction(3, 5)) for region, baskets in groups.items()}
    records = mine_groups("associations", groups, "with count 2 confidence 60%")
    assert_complete(records, lambda record: (tuple(record["antecedent"]), tuple(record["consequent"])), passing)
    for record in records:
        left, right, baskets = record["antecedent"], record["consequent"], groups[record["region"]]
        outcomes = {key: (count_baskets(rows, left + right), count_baskets(rows, left)) for key, rows in groups.items()}
        (count, left_count), right_count = outcomes[record["region"]], count_baskets(baskets, right)
        assert record["count"] == count
        assert record["confidence"] == (count / left_count if left_count else None)
        assert record["lift"] == (
            count * len(baskets) / (left_count * right_count) if left_count * right_count else None
        )
        assert record["p_value"] == compute_p_value(outcomes, record["region"])


@pytest.mark.slow
@settings(max_examples=40)
@given(GROUPED_SEQUENCES, st.fixed_dictionaries({}, optional=SEQUENCE_LIMITS), st.booleans())
def test_sequences_match_brute_force(groups, limits, is_list):
    assume(limits.get("min_gap", 1) <= limits.get("max_gap", 2))
    measures = {
        region: {row[0]: row[1:] for row in find_frequent_sequences([[*enumerate(s)] for s in sequences], **limits)}
        for region, sequences in groups.items()
    }
    rows = [(key, number, events) for key, sequences in groups.items() for number, events in enumerate(sequences)]
    types = [pa.string(), pa.int64(), pa.list_(pa.list_(pa.string()))]
    table = pa.table(list(map(pa.array, zip(*rows, strict=True), types, strict=True)), ["region", "id", "events"])
    source = "(select region, id, unnest(events) as event, unnest(range(len(events))) as step from t)"
    layout = "t of events per row" if is_list else f"{source} of event per id over step"
    options = " ".join(f"{name} {value}" for name, value in limits.items())
    records = to_records(dmql.query(f"mine sequences from {layout} group by region with count 2 {options}", t=table))
    passing = {key: {pattern for pattern, row in rows.items() if row[0] >= 2} for key, rows in measures.items()}
    assert_complete(records, lambda record: tuple(map(tuple, record["sequence"])), passing)
    for record in records:
        pattern, found = tuple(map(tuple, record["sequence"])), measures[record["region"]]
        expected = found.get(pattern, (0, 0, 0 if pattern[:-1] in found else None))
        assert (record["count"], record["support"], record["confidence"]) == expected


GROUPS = {"north": ["ab"] * 9 + ["a"], "south": ["ab"] + ["a"] * 9}


def test_result_clauses_apply_after_the_groups_are_compared():
    clauses = "with support 50% such that not passes and count < 5 and 'a' in antecedent and p_value < 0.01 top 1"
    (record,) = mine_groups("associations", GROUPS, clauses)
    assert (record["region"], record["consequent"], record["confidence"]) == ("south", ["b"], 0.1)
    assert [record["count"] for record in mine_groups("itemsets", GROUPS, "top 3 by count")] == [10, 10, 9]


def test_each_group_equals_a_statement_with_where(demo):
    statement = "mine associations from sales of item per order_id {} with support 3%"
    grouped = to_rows(demo.execute(statement.format("group by date generalize date to year such that passes")))
    years = {row[0] for row in grouped}
    assert len(years) > 1
    for year in years:
        expected = to_rows(demo.execute(statement.format(f"where year(date) = {year}")))
        assert sorted(row[1:-2] for row in grouped if row[0] == year) == sorted(expected)


@pytest.mark.parametrize("kind", ["itemsets", "associations", "sequences"])
def test_grouped_results_are_shown_with_their_groups(demo, kind):
    layout = "per customer_id over date" if kind == "sequences" else "per order_id"
    statement = f"mine {kind} from sales of item {layout} group by year(date) top 6"
    result = demo.execute(statement)
    assert "2024" in repr(result)
    assert "in each group" in join_notes(result)
    assert can_be_drawn(result)
    assert "2024" in repr(demo.execute(f"{statement} display as bar chart"))
    assert "ByGroup" in repr(demo.execute(f"explain analyze {statement}"))
    assert demo.execute(f"{statement} where false").columns == result.columns
    if kind != "itemsets":
        assert "2024: " in repr(demo.execute(f"{statement} such that confidence > 0 display as rules"))


def test_the_basket_key_alone_is_not_a_group(demo):
    expected = to_rows(demo.execute("mine itemsets from sales of item per order_id with support 8%"))
    for clauses in ("group by order_id", "group by order_id having true", "per order_id group by order_id having true"):
        assert to_rows(demo.execute(f"mine itemsets from sales of item {clauses} with support 8%")) == expected


def test_grouped_rules_cannot_predict(demo):
    demo.execute("mine associations as r from sales per order_id group by year(date)")
    assert "between groups" in capture_error(demo, "predict r from sales").message


def test_a_limit_error_names_the_group():
    with pytest.raises(dmql.Error, match="group south, which has 1 basket"):
        mine_groups("itemsets", {"north": ["a"] * 9, "south": ["abcdefgh"]}, "with support 50% max_patterns 99")


def test_small_groups_have_a_default_count():
    groups = {"large": [["a"]] * 297, "small": [["a", "b"], ["a", "c"], ["a", "c"]]}
    for clauses, expected in (("", [["a"]]), ("count 2", [["a"], ["a", "c"], ["c"]])):
        records = mine_groups("itemsets", groups, f"with support 2% {clauses} such that passes and region = 'small'")
        assert sorted(record["items"] for record in records) == expected


@pytest.mark.slow
def test_rules_by_country_on_online_retail(db, real_data):
    db.execute("load :path as lines", {"path": real_data / "online_retail_2010-12.csv"})
    result = db.execute("mine associations from lines of StockCode per InvoiceNo group by Country with support 2%")
    assert min(record["count"] for record in to_records(result) if record["passes"]) >= 10
    assert "23 small groups" in join_notes(result)
