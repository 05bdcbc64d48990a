"""Random statements, each against brute force. `DMQL_CASES=2000` tries more."""

import os
from dataclasses import dataclass
from fractions import Fraction
from random import Random

import pytest

import dmql
from dmql.kernels.itemsets import search_scheduler, top_k_rules
from dmql.mining.associations import strong_rules as rule_search
from tests.mining.associations.support import build_long_table, to_itemset_counts, to_rule_measures
from tests.oracles import itemsets as oracle
from tests.support import to_rows

CASES = int(os.environ.get("DMQL_CASES", 100))
ITEMS = "abcdef"
SHELVES = dict(zip(ITEMS, "pppqqr", strict=True))
AISLES = {"p": "x", "q": "x", "r": "y"}
ANCESTORS = {f"shelf={shelf}": {f"aisle={aisle}"} for shelf, aisle in AISLES.items()}
ANCESTORS |= {item: {f"shelf={shelf}", f"aisle={AISLES[shelf]}"} for item, shelf in SHELVES.items()}
LEVELS = {
    "item": set(ITEMS),
    "shelf": {f"shelf={shelf}" for shelf in AISLES},
    "aisle": {f"aisle={aisle}" for aisle in AISLES.values()},
}

ITEMSET_CONDITIONS = {
    "len(items) >= 2": lambda items, count: len(items) >= 2,
    "3 > len(items) and count > 2": lambda items, count: len(items) < 3 and count > 2,
    "count between 2 and 4": lambda items, count: 2 <= count <= 4,
    "list_contains(items, 'c')": lambda items, count: "c" in items,
    "count % 2 = 0 or 'a' in items": lambda items, count: count % 2 == 0 or "a" in items,
}
RULE_CONDITIONS = {
    "confidence > 0.5 and lift >= 1.25": lambda left, right, rule: rule["confidence"] > 0.5 and rule["lift"] >= 1.25,
    "len(antecedent) = 2": lambda left, right, rule: len(left) == 2,
    "count >= 3 and 'b' in antecedent": lambda left, right, rule: rule["count"] >= 3 and "b" in left,
    "leverage >= 0.0625": lambda left, right, rule: rule["leverage"] >= 0.0625,
    "support >= 0.25": lambda left, right, rule: rule["support"] >= 0.25,
    "confidence < 1": lambda left, right, rule: rule["confidence"] < 1,
}


@pytest.fixture(scope="module")
def connection():
    with dmql.connect() as db:
        shelves = ", ".join(f"('{item}', '{shelf}', '{AISLES[shelf]}')" for item, shelf in SHELVES.items())
        db.execute(f"create table locations as from (values {shelves}) t(item, shelf, aisle)")
        db.execute("define hierarchy location for item on locations as item < shelf < aisle")
        yield db


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """Small buffers and batches make a dozen baskets exercise the code paths of millions."""
    monkeypatch.setattr(search_scheduler, "INITIAL_BUFFER_SIZE", 32)
    monkeypatch.setattr(rule_search, "PATTERNS_PER_BATCH", 64)
    monkeypatch.setattr(rule_search, "_INITIAL_BATCH_SIZE", 3)
    monkeypatch.setattr(top_k_rules, "_TRIAL_VISITS", 0)


@dataclass
class RandomStatement:
    """A random statement under construction, and the baskets after its clauses apply."""

    rng: Random
    baskets: list
    clauses: str = ""
    ancestors: dict | None = None
    min_count: object = 1
    max_length: int | None = None

    def try_add_clause(self, probability, clause):
        if is_added := self.rng.random() < probability:
            self.clauses += f" {clause}"
        return is_added

    def draw_metarule_side(self, max_terms):
        """Return the text of one side of a metarule, and a predicate on a list of items."""
        choices = {f"'{item}'": {item} for item in ITEMS} | {"item": LEVELS["item"]}
        if self.ancestors:
            choices |= LEVELS | {"shelf = 'p'": {"shelf=p"}, "'aisle=x'": {"aisle=x"}}
        terms = self.rng.choices(sorted(choices), k=min(max_terms, self.rng.choice([0, 1, 1, 2])))
        is_open = not terms or self.rng.random() < 0.6
        return " ^ ".join(terms + ["*"] * is_open), lambda items: oracle.matches_terms(
            items, [choices[t] for t in terms], is_open
        )


def draw_statement(connection, seed, has_support):
    rng = Random(seed)
    probabilities = [rng.choice([0.2, 0.5, 0.5, 0.8, 1]) for _ in ITEMS]
    baskets = [
        [item for item, probability in zip(ITEMS, probabilities, strict=True) if rng.random() < probability]
        for _ in range(8)
    ]
    baskets = rng.choices(baskets, k=rng.choice([8, 16, 16, 23]))
    baskets[0] = baskets[0] or ["a"]
    connection.register("t", build_long_table(baskets))
    case = RandomStatement(rng, baskets)
    if case.try_add_clause(0.2, "excluding 'b'"):
        case.baskets = [[item for item in basket if item != "b"] for basket in baskets]
    if case.try_add_clause(0.3, "across levels"):
        case.ancestors = ANCESTORS
    if case.try_add_clause(0.25, f"with max_length {(length := rng.randint(2, 4))}"):
        case.max_length = length
    if has_support:
        case.min_count = count = rng.randint(1, 4)
        case.clauses += f" with count {count}"
        if case.ancestors and case.try_add_clause(0.5, "with count 9 for aisle count 5 for shelf"):
            case.min_count = lambda item: {"aisle": 9, "shelf": 5}.get(item[:5], count)
        case.try_add_clause(0.15, "using apriori")
    return case


def mine_table(connection, kind, clauses):
    return connection.execute(f"mine {kind} from t of item per basket {clauses}")


def compute_expected_itemsets(case, has_support):
    itemsets = oracle.find_frequent_itemsets(case.baskets, case.min_count, None, case.ancestors)
    if (has_support or not case.ancestors) and case.try_add_clause(0.35, "with closed"):
        itemsets = oracle.select_closed(itemsets)
    elif has_support and case.try_add_clause(0.4, "with maximal"):
        itemsets = oracle.select_maximal(itemsets)
    itemsets = {items: count for items, count in itemsets.items() if len(items) <= (case.max_length or 99)}
    text, matches = case.draw_metarule_side(2)
    if case.try_add_clause(0.4, f"matching {text}"):
        itemsets = {items: count for items, count in itemsets.items() if matches(items)}
    text, predicate = case.rng.choice(list(ITEMSET_CONDITIONS.items()))
    if case.try_add_clause(0.35, f"such that {text}"):
        itemsets = {items: count for items, count in itemsets.items() if predicate(items, count)}
    return itemsets


@pytest.mark.parametrize("seed", range(CASES))
def test_itemsets(connection, seed):
    case = draw_statement(connection, seed, has_support=True)
    expected = compute_expected_itemsets(case, has_support=True)
    result = mine_table(connection, "itemsets", case.clauses)
    assert to_itemset_counts(result) == expected, case.clauses
    top, key = case.rng.choice(
        [("", lambda row: 0), ("by len(items)", lambda row: -len(row[0])), ("order by count", lambda row: row[1])]
    )
    assert (
        to_rows(mine_table(connection, "itemsets", f"{case.clauses} top 3 {top}"))
        == sorted(to_rows(result), key=key)[:3]
    )
    if "apriori" in case.clauses:
        assert to_rows(mine_table(connection, "itemsets", case.clauses.replace("using apriori", ""))) == to_rows(result)


@pytest.mark.parametrize("seed", range(CASES // 2))
def test_top_k_itemsets(connection, seed):
    case = draw_statement(connection, seed, has_support=False)
    expected, top = compute_expected_itemsets(case, has_support=False), case.rng.choice([1, 4, 12])
    actual = to_itemset_counts(mine_table(connection, "itemsets", f"{case.clauses} top {top}"))
    assert actual.items() <= expected.items(), case.clauses
    best = sorted((-count, len(items)) for items, count in expected.items())[:top]
    assert [(-count, len(items)) for items, count in actual.items()] == best, case.clauses


def apply_random_constraints(case, rules, max_consequent):
    (left_text, matches_left), (right_text, matches_right) = (
        case.draw_metarule_side(2),
        case.draw_metarule_side(max_consequent),
    )
    if case.try_add_clause(0.4, f"matching {left_text} => {right_text}"):
        rules = {sides: rule for sides, rule in rules.items() if matches_left(sides[0]) and matches_right(sides[1])}
    elif case.try_add_clause(0.15, f"matching {left_text}"):
        rules = {sides: rule for sides, rule in rules.items() if matches_left(sides[0] + sides[1])}
    text, predicate = case.rng.choice(list(RULE_CONDITIONS.items()))
    if case.try_add_clause(0.35, f"such that {text}"):
        rules = {sides: rule for sides, rule in rules.items() if predicate(*sides, rule)}
    return rules


def assert_same_measures(actual, expected):
    for sides, rule in actual.items():
        measures = {name: value and float(value) for name, value in expected[sides].items()}
        assert rule == measures | (
            {"p_value": pytest.approx(measures["p_value"], rel=1e-9)} if "p_value" in measures else {}
        )


@pytest.mark.parametrize("seed", range(CASES))
def test_rules(connection, seed):
    case = draw_statement(connection, seed, has_support=True)
    rules = oracle.find_strong_rules(
        case.baskets, case.min_count, 0, max_length=case.max_length, ancestors=case.ancestors
    )
    test_count, percent = len(rules), case.rng.choice([0, 25, 50, 75, 100])
    if case.try_add_clause(0.4, "with nonredundant"):
        rules = oracle.select_nonredundant(rules, case.ancestors)
    if case.try_add_clause(0.2, "with significance 90%"):
        rules = {
            sides: rule | {"p_value": oracle.compute_fisher_p_value(rule, len(case.baskets))}
            for sides, rule in rules.items()
        }
        rules = {sides: rule for sides, rule in rules.items() if rule["p_value"] * test_count <= Fraction(9, 10)}
    if case.try_add_clause(0.2, "with max_consequent 1"):
        rules = {sides: rule for sides, rule in rules.items() if len(sides[1]) == 1}
    case.clauses += f" with confidence {percent}%"
    rules = {
        sides: rule
        for sides, rule in apply_random_constraints(case, rules, 2).items()
        if rule["confidence"] * 100 >= percent
    }
    result = mine_table(connection, "associations", case.clauses)
    actual = to_rule_measures(result)
    assert actual.keys() == rules.keys(), case.clauses
    assert_same_measures(actual, rules)
    measure = case.rng.choice([*result.columns[2:8], "confidence * count", "lift asc"])
    best = mine_table(connection, "associations", f"{case.clauses} top 4 by {measure}")
    connection.register(
        "complete", result.to_arrow().append_column("row_index", [range(len(result))] if rules else [[]])
    )
    order = measure if measure.endswith("asc") else f"{measure} desc nulls last"
    assert to_rows(best) == to_rows(
        connection.execute(f"select * exclude (row_index) from complete order by {order}, row_index limit 4")
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(CASES))
def test_top_k_rules_by_leverage(connection, seed):
    case = draw_statement(connection, seed, has_support=False)
    rules = oracle.find_strong_rules(case.baskets, 1, 0, 0, case.max_length, 1, case.ancestors)
    rules = {
        sides: rule for sides, rule in oracle.select_nonredundant(rules, case.ancestors).items() if rule["leverage"] > 0
    }
    if case.try_add_clause(0.25, "with confidence 75%"):
        rules = {sides: rule for sides, rule in rules.items() if rule["confidence"] >= 0.75}
    rules, top = apply_random_constraints(case, rules, 1), case.rng.choice([1, 3, 8, 100])
    actual = to_rule_measures(mine_table(connection, "associations", f"{case.clauses} top {top}"))
    assert actual.keys() <= rules.keys(), case.clauses
    assert_same_measures(actual, rules)
    best = sorted((-rule["leverage"], len(left)) for (left, _), rule in rules.items())[:top]
    assert [(-rules[sides]["leverage"], len(sides[0])) for sides in actual] == best, case.clauses


@pytest.mark.slow
@pytest.mark.parametrize(("item_count", "max_length", "count"), [(10, 12, 40), (150, 7, 3), (400, 6, 2)])
def test_large_sparse_and_dense_inputs(connection, item_count, max_length, count):
    """Wide bitmaps, projected rows and several threads. One more item tells whether an itemset is closed."""
    rng = Random(item_count)
    baskets = [{int(item_count * rng.random() ** 3) for _ in range(rng.randrange(max_length))} for _ in range(1500)]
    connection.register("t", build_long_table(baskets))
    frequent, superset_counts = oracle.find_frequent_itemsets(baskets, count), {}
    for items, itemset_count in frequent.items():
        for index in range(len(items)):
            superset_counts.setdefault(items[:index] + items[index + 1 :], set()).add(itemset_count)
    closed = mine_table(connection, "itemsets", f"with count {count} closed")
    assert to_itemset_counts(closed) == {
        items: itemset_count
        for items, itemset_count in frequent.items()
        if itemset_count not in superset_counts.get(items, ())
    }
    assert (
        to_itemset_counts(mine_table(connection, "itemsets", f"with count {count} maximal")).keys()
        == frequent.keys() - superset_counts.keys()
    )
    assert to_rows(mine_table(connection, "itemsets", "with closed top 150")) == to_rows(closed)[:150]
    assert to_itemset_counts(mine_table(connection, "itemsets", f"with count {count} using apriori")) == frequent
    rules = oracle.find_strong_rules(baskets, 1, 0, max_consequent=1)
    leverages = sorted((float(rule["leverage"]) for rule in oracle.select_nonredundant(rules).values()), reverse=True)
    assert mine_table(connection, "associations", "top 200").to_arrow()["leverage"].to_pylist() == leverages[:200]
    actual = to_rule_measures(
        mine_table(connection, "associations", f"with count {count} confidence 0 matching * => 3")
    )
    assert actual.keys() == {sides for sides, rule in rules.items() if sides[1] == (3,) and rule["count"] >= count}
    assert_same_measures(actual, rules)
