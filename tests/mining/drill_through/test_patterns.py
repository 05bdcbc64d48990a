"""Compares the rows behind itemsets, rules and sequences with those of a brute-force search."""

import random
from collections import defaultdict
from datetime import datetime, timedelta
from itertools import combinations, pairwise

import pyarrow as pa
import pytest

from tests.mining.drill_through.support import iter_drills, to_ids

CATEGORIES = {"a": "vowel", "e": "vowel", "b": "consonant", "c": "consonant", "it's": "word"}
START = datetime(2024, 1, 1)


@pytest.fixture
def lines(db):
    generator = random.Random(5)
    rows = [
        {
            "id": index,
            "basket": generator.choice([*range(25), None]),
            "shop": generator.choice(["north", "south", None]),
            "item": (item := generator.choice([*CATEGORIES, None])),
            "code": item and list(CATEGORIES).index(item),
            "amount": generator.randint(1, 9),
            "step": (step := generator.choice([*range(12), None])),
            "seen": None if step is None else START + timedelta(hours=12 * step),
            "tenths": None if step is None else step / 10,
        }
        for index in range(170)
    ]
    db.register("lines", pa.Table.from_pylist(rows))
    return rows


def group_rows(rows, *keys):
    groups = defaultdict(list)
    for row in rows:
        if all(row[key] is not None for key in keys):
            groups[tuple(row[key] for key in keys)].append(row)
    return list(groups.values())


def get_pattern_items(record):
    return set(record.get("items") or record["antecedent"] + record["consequent"])


def list_items(row):
    return {row["item"]}


def list_levels(row):
    return {row["item"], f"kind={CATEGORIES.get(row['item'])}"}


@pytest.mark.parametrize(
    ("statement", "keys", "get_items"),
    [
        ("mine itemsets from lines of item per basket with support 20%", ["basket"], list_items),
        ("mine itemsets from lines of item per basket, shop with closed top 9", ["basket", "shop"], list_items),
        ("mine associations from lines of item per basket top 5", ["basket"], list_items),
        ("mine associations from lines of item per basket with count 3 order by count, lift", ["basket"], list_items),
        ("mine itemsets from lines of code label item per basket with count 3", ["basket"], list_items),
        ("mine itemsets from lines of item per basket analyze sum(amount) top 6 by utility", ["basket"], list_items),
        ("mine itemsets from lines of item per basket across levels with count 8", ["basket"], list_levels),
        (
            "mine itemsets from lines in relevance to item, shop per row with count 5",
            ["id"],
            lambda row: {f"item={row['item']}", f"shop={row['shop']}"},
        ),
    ],
)
def test_pattern_gives_all_rows_of_its_baskets(db, lines, statement, keys, get_items):
    db.execute("define hierarchy kind for item as {a, e} < vowel, {b, c} < consonant, {'it''s'} < word")
    for record, rows in iter_drills(db, statement):
        items = get_pattern_items(record)
        baskets = [basket for basket in group_rows(lines, *keys) if items <= set().union(*map(get_items, basket))]
        assert len(baskets) == record["count"]
        assert to_ids(rows) == to_ids(row for basket in baskets for row in basket)
        assert list(rows[0]) == list(lines[0])


def test_grouped_pattern_gives_the_baskets_of_its_group(db, lines):
    statement = "mine associations from lines of item per basket group by shop with count 3 confidence 10%"
    for record, rows in iter_drills(db, statement, limit=7):
        baskets = group_rows([row for row in lines if row["shop"] == record["shop"]], "basket")
        baskets = [basket for basket in baskets if get_pattern_items(record) <= {row["item"] for row in basket}]
        assert len(baskets) == record["count"]
        assert to_ids(rows) == to_ids(row for basket in baskets for row in basket)


@pytest.mark.parametrize("clause", ["", "generalize item"])
def test_list_pattern_gives_its_rows(db, lines, clause):
    db.execute("define hierarchy kind for item as {a, e} < vowel, {b, c} < consonant, {'it''s'} < word")
    db.execute("create table carts as select min(id) as id, list(item) as item from lines group by basket")
    baskets = db.execute("from carts").to_arrow().to_pylist()
    for record, rows in iter_drills(db, f"mine itemsets from carts of item per row {clause} with count 3", limit=3):
        expected = [
            basket
            for basket in baskets
            if set(record["items"]) <= set(map(CATEGORIES.get if clause else str, basket["item"]))
        ]
        assert sorted({row["id"] for row in rows}) == to_ids(expected)


def test_sampled_baskets_stay_whole(db, lines):
    statement = "mine itemsets from lines of item per basket where amount > :n with sample 50% seed 3 count 2"
    for record, rows in iter_drills(db, statement, {"n": 2}, limit=3):
        baskets = {row["basket"] for row in rows}
        assert len(baskets) == record["count"]
        assert to_ids(rows) == to_ids(row for row in lines if row["basket"] in baskets and row["amount"] > 2)


def contains_pattern(events, pattern, is_gap_allowed, max_span):
    """`events` has the step and the items of each event, in order."""
    return any(
        all(set(items) <= events[index][1] for index, items in zip(indices, pattern, strict=True))
        and all(is_gap_allowed(last - first, events[last][0] - events[first][0]) for first, last in pairwise(indices))
        and events[indices[-1]][0] - events[indices[0]][0] <= max_span
        for indices in combinations(range(len(events)), len(pattern))
    )


@pytest.mark.parametrize(
    ("clauses", "is_gap_allowed", "max_span"),
    [
        ("over step with", lambda distance, steps: True, 99),
        ("over step with max_gap 1", lambda distance, steps: distance == 1, 99),
        ("over step with min_gap 2 max_gap 3 max_span 7", lambda distance, steps: 2 <= distance <= 3, 7),
        ("over seen with min_gap '1 day' max_gap '2 days'", lambda distance, steps: 2 <= steps <= 4, 99),
        ("over seen with min_gap 2 max_gap '60 hours' max_span '4 days'", lambda n, steps: n >= 2 and steps <= 5, 8),
        ("over tenths with max_span 0.3", lambda distance, steps: True, 3),
    ],
)
def test_sequence_gives_the_sequences_that_match_its_gaps(db, lines, clauses, is_gap_allowed, max_span):
    statement = (
        f"mine sequences from lines of item per basket {clauses} count 1 max_length 3 such that len(sequence) > 1"
    )
    for record, rows in iter_drills(db, statement, limit=5):
        matches = []
        for sequence in group_rows([row for row in lines if row["step"] is not None], "basket"):
            events = sorted(
                (event[0]["step"], {row["item"] for row in event}) for event in group_rows(sequence, "step")
            )
            if contains_pattern(events, record["sequence"], is_gap_allowed, max_span):
                matches.append(sequence)
        assert len(matches) == record["count"]
        assert to_ids(rows) == to_ids(row for sequence in matches for row in sequence)
        assert rows == sorted(rows, key=lambda row: (row["basket"], row["step"]))


@pytest.mark.parametrize(
    "clauses",
    [
        "of code label item per basket over step with",
        "of item per basket over seen::date group by shop with max_span 2",
        "of item per basket, shop over seen::time with max_gap '12 hours'",
    ],
)
def test_sequence_layouts_give_the_counted_sequences(db, lines, clauses):
    for record, rows in iter_drills(db, f"mine sequences from lines {clauses} count 2 max_length 2", limit=4):
        keys = ["basket", "shop"] if "basket, shop" in clauses else ["basket"]
        assert len(group_rows(rows, *keys)) == record["count"]


@pytest.mark.parametrize("is_nested", [False, True])
def test_list_sequence_gives_its_rows(db, is_nested):
    generator = random.Random(2)
    sizes = (0, 2) if is_nested else (1, 1)
    lists = [[generator.sample("abc", generator.randint(*sizes)) for _ in range(index % 7)] for index in range(30)]
    paths = lists if is_nested else [[event[0] for event in events] for events in lists]
    db.register("visits", pa.table({"id": range(30), "path": paths}))
    for record, rows in iter_drills(db, "mine sequences from visits of path per row with count 2 max_gap 2"):
        events = [list(enumerate(map(set, path))) for path in lists]
        is_match = [contains_pattern(path, record["sequence"], lambda n, _: n <= 2, 99) for path in events]
        assert to_ids(rows) == [index for index in range(30) if is_match[index]]
        assert len(rows) == record["count"]
