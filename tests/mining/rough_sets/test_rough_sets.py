import random
from collections import Counter

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dmql
from dmql.mining.rough_sets import classifier, reduct_search
from tests.oracles import rough_sets as oracle
from tests.support import capture_error, join_notes, to_records, to_rows

FLU = """
create table flu as from (values ('n', 'y', 'high', 'y'), ('y', 'n', 'high', 'y'), ('y', 'y', 'very', 'y'),
  ('n', 'y', 'normal', 'n'), ('y', 'n', 'high', 'n'), ('n', 'y', 'very', 'y'))
  patients(headache, muscle_pain, temperature, flu)
"""
TABLES = st.integers(1, 6).flatmap(
    lambda width: st.lists(
        st.tuples(*[st.sampled_from([0, 1, 2, None])] * width, st.sampled_from("abc")), min_size=1, max_size=16
    )
)


def to_arrow_table(table):
    *columns, labels = zip(*table, strict=True)
    return pa.table({f"a{index}": pa.array(column, pa.int64()) for index, column in enumerate(columns)} | {"d": labels})


def parse_reduct_indices(result):
    return [tuple(int(name[1:]) for name in row["attributes"]) for row in to_records(result)]


def test_flu(db):
    db.execute(FLU)
    result = db.execute("mine approximations from flu analyze flu")
    assert to_rows(result) == [("n", 1, 3, 2, 1 / 3, 2), ("y", 3, 5, 2, 3 / 5, 4)]
    assert [
        row["region"] for row in to_records(result["members"])
    ] == "lower boundary lower lower boundary lower".split()
    result = db.execute("mine reducts from flu analyze flu")
    assert to_rows(result) == [(["headache", "temperature"], 2 / 3, 2), (["muscle_pain", "temperature"], 2 / 3, 2)]
    assert to_rows(result["core"]) == [("temperature", 0.5)]


@settings(max_examples=30)
@given(TABLES)
def test_reducts_and_approximations_match_their_definitions(table):
    attributes = range(len(table[0]) - 1)
    with dmql.connect() as db:
        db.register("t", to_arrow_table(table))
        result, classes = (db.execute(f"mine {kind} from t analyze d") for kind in ("reducts", "approximations"))
    expected, positive_count = (
        oracle.find_reducts(table, attributes),
        len(oracle.find_positive_region(table, attributes)),
    )
    assert parse_reduct_indices(result) == expected
    assert to_records(result)[0]["dependency"] == pytest.approx(positive_count / len(table))
    without = {a: len(oracle.find_positive_region(table, set(attributes) - {a})) for a in attributes}
    core = sorted(set(attributes).intersection(*expected))
    assert to_rows(result["core"]) == [
        (f"a{a}", pytest.approx((positive_count - without[a]) / len(table))) for a in core
    ]
    assert [row[:3] for row in to_rows(classes)] == oracle.compute_approximations(table, attributes)
    assert [row[-1] for row in to_rows(classes["members"])] == [
        oracle.list_possible_classes(table, row, attributes) for row in table
    ]


@pytest.mark.parametrize("seed", range(3))
def test_many_reducts_and_the_greedy_one(db, monkeypatch, seed):
    generator = random.Random(seed)
    table = [(*(generator.randrange(3) for _ in range(9)), generator.choice("ab")) for _ in range(24)]
    db.register("t", to_arrow_table(table))
    expected = oracle.find_reducts(table, range(9))
    assert parse_reduct_indices(db.execute("mine reducts from t analyze d")) == expected
    monkeypatch.setattr(reduct_search, "MAX_SEARCH_COST", 0)
    greedy = db.execute("mine reducts from t analyze d")
    assert (len(greedy), parse_reduct_indices(greedy)[0] in expected, "found greedily" in join_notes(greedy)) == (
        1,
        True,
        True,
    )


def test_many_attributes_give_one_reduct_and_the_complete_core(db):
    generator = random.Random(0)
    values = [[generator.randrange(2) for _ in range(80)] for _ in range(60)]
    values += [[*values[0][:7], 1 - values[0][7], *values[0][8:]]]
    table = [(*row, "ab"[row[7] ^ row[70]]) for row in values]
    db.register("t", to_arrow_table(table))
    result = db.execute("mine reducts from t analyze d")
    (reduct,) = parse_reduct_indices(result)
    assert all(oracle.find_positive_region(table, set(reduct) - {index}) != table for index in reduct)
    assert oracle.find_positive_region(table, reduct) == table
    assert "up to 24 attributes, and there are 80" in join_notes(result)
    assert [row[0] for row in to_rows(result["core"])] == ["a7"]


def test_with_no_decision_a_reduct_discerns_rows(db):
    db.execute("create table t as from (values (0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 0), (1, 1, 0)) v(a0, a1, a2)")
    assert parse_reduct_indices(db.execute("mine reducts from t")) == [(0, 1), (0, 2), (1, 2)]


def test_numbers_are_binned_unless_generalize_keeps_them(db):
    db.execute("create table t as select range / 2 as x, range % 2 as d from range(100) union all select 0, null")
    binned = db.execute("mine approximations from t analyze d")
    assert [row[1:3] for row in to_rows(binned)] == [(0, 100), (0, 100)]
    assert "generalized x to" in join_notes(binned)
    assert "excluded 1 row with no d" in join_notes(binned)
    assert [row[1:3] for row in to_rows(db.execute("mine approximations from t analyze d generalize x to x"))] == [
        (50, 50),
        (50, 50),
    ]


def test_flu_rules(db):
    db.execute(FLU)
    result = db.execute("mine classification as m from flu analyze flu using rough with holdout 0")
    assert sorted(to_rows(result)) == [
        ("muscle_pain = 'n'", "n", 2, 0.5, "possible"),
        ("muscle_pain = 'y' and temperature = 'high'", "y", 1, 1, "certain"),
        ("temperature = 'normal'", "n", 1, 1, "certain"),
        ("temperature = 'very'", "y", 2, 1, "certain"),
    ]
    (row,) = to_records(db.execute("predict m from (select 'y' headache, 'y' muscle_pain, 'low' temperature)"))
    assert (row["prediction"], row["probability"], row["reason"]) == ("y", pytest.approx(2 / 3), "no rule matches")


@pytest.mark.slow
@settings(max_examples=12)
@given(TABLES)
def test_rules_match_sql_counts_and_predict_the_majority_class_of_a_granule(table):
    attributes = range(len(table[0]) - 1)
    with dmql.connect() as db:
        db.register("t", to_arrow_table(table))
        result = db.execute("mine classification as m from t analyze d using rough with holdout 0")
        for rule, label, count, confidence, kind in to_rows(result):
            matched = to_rows(db.execute(f"from t where {rule}"))
            assert (len(matched), [row[-1] for row in matched].count(label) / count) == (count, confidence)
            possible = [oracle.list_possible_classes(table, row, attributes) for row in matched]
            assert all(classes == [label] if kind == "certain" else label in classes for classes in possible)
        predicted = [row["prediction"] for row in to_records(db.execute("predict m from t"))]
    for row, label in zip(table, predicted, strict=True):
        counts = Counter(other[-1] for other in oracle.find_granule(table, row, attributes))
        assert counts[label] == max(counts.values())


def test_numbers_are_cut_where_the_class_changes(db):
    db.execute("create table t as select range / 2 as x, range between 3 and 70 as d from range(500)")
    result = db.execute("mine classification from t analyze d using rough with holdout 0")
    assert [row[:3] for row in to_rows(result)] == [
        ("x > 35", False, 429),
        ("x > 1 and x <= 35", True, 68),
        ("x <= 1", False, 3),
    ]


def test_rule_and_granule_limits(demo, monkeypatch):
    statement = "mine classification from loans analyze outcome using rough with holdout 0"
    result = demo.execute(f"{statement} max_leaves 5")
    assert (len(result) <= 5, "match no rule" in join_notes(result)) == (True, True)
    monkeypatch.setattr(classifier, "MAX_GRANULES", 10)
    assert "at most 10" in capture_error(demo, statement).message
