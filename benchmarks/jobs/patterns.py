"""Benchmarks association rules and itemsets on a long-format DataFrame against pyfim and rusket."""

from collections.abc import Callable
from functools import partial
from typing import Any

import fim
import numpy as np
import pandas as pd
import pyarrow as pa
import rusket
from scipy.sparse import csr_matrix

from benchmarks import baskets
from benchmarks.harness import Case, Job, make_query_runner

Selection = Callable[[pd.DataFrame], pd.DataFrame]

_PYFIM = {"pyfim fpgrowth": fim.fpgrowth, "pyfim eclat": fim.eclat}


def _mine_pyfim_itemsets(
    mine: Callable[..., Any], min_count: int, frame: pd.DataFrame, target: str = "s"
) -> pd.DataFrame:
    lists = baskets.to_item_lists(frame)
    patterns = pd.DataFrame(mine(lists, target=target, supp=-min_count, report="a"), columns=["items", "count"])
    return patterns.assign(support=patterns["count"] / len(lists))


def _mine_rusket_itemsets(min_count: int, frame: pd.DataFrame) -> pd.DataFrame:
    """Use rusket's fastest entry point. `FPMiner`, `Eclat`, `FIN` and `NegFIN` are slower."""
    (numbers, keys), (codes, items) = pd.factorize(frame["basket"]), pd.factorize(frame["item"])
    matrix = csr_matrix((np.ones(len(codes), np.bool_), (numbers, codes)), shape=(len(keys), len(items)))
    patterns = rusket.FPGrowth(matrix, items.tolist(), min_support=(min_count - 0.5) / len(keys)).mine()
    counts = (patterns["support"] * len(keys)).round().astype(int)
    return patterns.rename(columns={"itemsets": "items"}).assign(count=counts)


def mine_pyfim_rules(
    mine: Callable[..., Any], min_count: int, confidence_percent: int, frame: pd.DataFrame
) -> pd.DataFrame:
    lists = baskets.to_item_lists(frame)
    # The confidence is slightly below the threshold, since pyfim compares floats.
    patterns = mine(lists, target="r", supp=-min_count, conf=confidence_percent - 1e-9, zmin=2, report="abh", mode="o")
    rules = pd.DataFrame(patterns, columns=["consequent", "antecedent", "count", "left", "right"])
    left, right = rules.pop("left") / len(lists), rules.pop("right") / len(lists)
    rules["support"] = rules["count"] / len(lists)
    rules["confidence"] = rules["support"] / left
    rules["lift"] = rules["confidence"] / right
    rules["leverage"] = rules["support"] - left * right
    rules["conviction"] = (1 - right) / (1 - rules["confidence"])
    return rules


def _hash_rows(frame: pd.DataFrame, columns: tuple[str, ...]) -> np.ndarray:
    """Return the sorted row hashes, which are independent of row and item order."""
    digest = frame["count"].to_numpy(np.uint64)
    for name in columns:
        cells = pa.table({name: frame[name]})[name].combine_chunks()
        is_list = pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type)
        items = (cells.flatten() if is_list else cells).dictionary_encode()
        hashes = pd.util.hash_array(np.array([str(item) for item in items.dictionary.to_pylist()], object))
        hashes = hashes[items.indices.to_numpy()]
        sums = np.add.reduceat(hashes, cells.offsets.to_numpy()[:-1]) if is_list else hashes
        digest = pd.util.hash_array(digest + sums)
    return np.sort(digest)


def check_itemsets(actual: pd.DataFrame, expected: pd.DataFrame) -> None:
    """Ignore itemsets with 100% support, which pyfim omits."""
    actual, expected = (frame[frame["support"] < 1] for frame in (actual, expected))
    assert np.array_equal(_hash_rows(actual, ("items",)), _hash_rows(expected, ("items",))), (
        len(actual),
        len(expected),
    )


def check_rules(actual: pd.DataFrame, expected: pd.DataFrame) -> None:
    sides = ("antecedent", "consequent")
    assert np.array_equal(_hash_rows(actual, sides), _hash_rows(expected, sides)), (len(actual), len(expected))


def _make_itemset_case(
    name: str, make_input: Callable[[], pd.DataFrame], min_count: int, held_out: bool = False
) -> Case:
    peers = {peer: partial(_mine_pyfim_itemsets, mine, min_count) for peer, mine in _PYFIM.items()}
    peers["rusket FPGrowth on CSR"] = partial(_mine_rusket_itemsets, min_count)
    run_dmql = make_query_runner(f"mine itemsets from t with count {min_count}")
    return Case(f"{name} at {min_count:,}", make_input, run_dmql, peers, check_itemsets, held_out)


def _make_condensed_case(
    flag: str, name: str, make_input: Callable[[], pd.DataFrame], min_count: int, held_out: bool = False
) -> Case:
    peers = {peer: partial(_mine_pyfim_itemsets, mine, min_count, target=flag[0]) for peer, mine in _PYFIM.items()}
    run_dmql = make_query_runner(f"mine itemsets from t with count {min_count} {flag}")
    return Case(f"{name} at {min_count:,}", make_input, run_dmql, peers, check_itemsets, held_out)


def _make_constrained_case(
    name: str, make_input: Callable[[], pd.DataFrame], base_query: str, clauses: str, select: Selection
) -> Case:
    """Return a case whose peer is dmql's unconstrained result, from which `select` takes the expected rows."""

    def check_results(actual: pd.DataFrame, complete: pd.DataFrame) -> None:
        assert (
            len(actual)
            and pa.table(actual).to_pylist() == pa.table(select(complete).reset_index(drop=True)).to_pylist()
        )

    run_dmql = make_query_runner(f"mine {base_query} {clauses}")
    return Case(
        f"{name}, {base_query.split()[0]} {clauses}",
        make_input,
        run_dmql,
        {"the full result": make_query_runner(f"mine {base_query}")},
        check_results,
    )


def _contains_item(lists: pd.Series, item: int) -> np.ndarray:
    cells = pa.table({"lists": lists})["lists"].combine_chunks()
    return np.logical_or.reduceat(cells.flatten().to_numpy() == item, cells.offsets.to_numpy()[:-1])


def _make_constrained_itemset_cases(
    name: str, make_input: Callable[[], pd.DataFrame], min_count: int, item: int
) -> list[Case]:
    make_case = partial(_make_constrained_case, name, make_input, f"itemsets from t with count {min_count}")
    return [
        make_case("top 100", lambda rows: rows[:100]),
        make_case(f"matching {item} ^ *", lambda rows: rows[_contains_item(rows["items"], item)]),
    ]


def _make_constrained_rule_cases(
    name: str, make_input: Callable[[], pd.DataFrame], options: str, item: int
) -> list[Case]:
    rules, make_case = f"associations from t with {options}", partial(_make_constrained_case, name, make_input)
    return [
        make_case(
            rules,
            f"matching * => {item}",
            lambda rows: rows[
                _contains_item(rows["consequent"], item) & (rows["consequent"].list.len() == 1).to_numpy(bool)
            ],
        ),
        make_case(rules, "top 100 by lift", lambda rows: rows[:100]),
        make_case(
            rules,
            "top 100 by leverage",
            lambda rows: rows.sort_values("leverage", ascending=False, kind="stable")[:100],
        ),
        make_case(rules, "such that len(antecedent) = 1", lambda rows: rows[rows["antecedent"].list.len() == 1]),
    ]


def _make_rule_case(
    name: str, make_input: Callable[[], pd.DataFrame], min_count: int, confidence_percent: int, held_out: bool = False
) -> Case:
    peers = {peer: partial(mine_pyfim_rules, mine, min_count, confidence_percent) for peer, mine in _PYFIM.items()}
    run_dmql = make_query_runner(
        f"mine associations from t with count {min_count} confidence {confidence_percent}% max_consequent 1"
    )
    return Case(f"{name} at {min_count:,}, {confidence_percent}%", make_input, run_dmql, peers, check_rules, held_out)


_CHESS, _MUSHROOM, _RETAIL, _QUEST = (
    partial(baskets.load_fimi, name) for name in ("chess", "mushroom", "retail", "T10I4D100K")
)
_GENERATED = partial(baskets.generate_baskets, 500_000)
_GAMES, _SURVEY = baskets.generate_game_positions, baskets.generate_survey
_OTHER_SURVEY = partial(baskets.generate_survey, attribute_count=60, seed=2)
_SHORT_CLICKS = partial(baskets.generate_click_streams, 60_000, 500, 2.5)
_LONG_CLICKS = partial(baskets.generate_click_streams, 1_000_000, 40_000, 8)
_OTHER_CLICKS = partial(baskets.generate_click_streams, 300_000, 3_000, 4.5, seed=2)


def _load_retail_text() -> pd.DataFrame:
    return baskets.convert_items_to_text(_RETAIL())


JOBS = (
    Job(
        "Rules",
        10,
        (
            _make_rule_case("groceries", baskets.load_groceries, 10, 50),
            _make_rule_case("chess", _CHESS, 1_918, 90),
            _make_rule_case("mushroom", _MUSHROOM, 813, 90),
            _make_rule_case("retail", _RETAIL, 9, 50),
            _make_rule_case("retail, text items", _load_retail_text, 9, 50),
            _make_rule_case("T10I4D100K", _QUEST, 10, 50),
            _make_rule_case("game positions", _GAMES, 64_500, 95),
            _make_rule_case("survey", _SURVEY, 49_000, 95),
            _make_rule_case("60,000 click streams", _SHORT_CLICKS, 5, 50),
            _make_rule_case("1M click streams", _LONG_CLICKS, 500, 50),
            _make_rule_case("another survey", _OTHER_SURVEY, 55_000, 95, held_out=True),
            _make_rule_case("300,000 click streams", _OTHER_CLICKS, 40, 50, held_out=True),
            _make_rule_case("adult, text items", baskets.load_census, 60, 80, held_out=True),
            _make_rule_case("online retail, text items", baskets.load_online_retail, 22, 60, held_out=True),
            _make_rule_case("500,000 shuffled baskets", _GENERATED, 50, 50, held_out=True),
        ),
    ),
    Job(
        "Itemsets",
        4,
        (
            _make_itemset_case("groceries", baskets.load_groceries, 10),
            _make_itemset_case("chess", _CHESS, 1_598),
            _make_itemset_case("mushroom", _MUSHROOM, 813),
            _make_itemset_case("retail", _RETAIL, 9),
            _make_itemset_case("retail, text items", _load_retail_text, 9),
            _make_itemset_case("T10I4D100K", _QUEST, 10),
            _make_itemset_case("game positions", _GAMES, 61_000),
            _make_itemset_case("survey", _SURVEY, 45_000),
            _make_itemset_case("60,000 click streams", _SHORT_CLICKS, 4),
            _make_itemset_case("1M click streams", _LONG_CLICKS, 500),
            _make_itemset_case("another survey", _OTHER_SURVEY, 52_000, held_out=True),
            _make_itemset_case("300,000 click streams", _OTHER_CLICKS, 40, held_out=True),
            _make_itemset_case("adult, text items", baskets.load_census, 30, held_out=True),
            _make_itemset_case("online retail, text items", baskets.load_online_retail, 22, held_out=True),
            _make_itemset_case("500,000 shuffled baskets", _GENERATED, 50, held_out=True),
        ),
    ),
    *(
        Job(
            f"{flag.capitalize()} itemsets",
            4,
            (
                _make_condensed_case(flag, "chess", _CHESS, 1_598),
                _make_condensed_case(flag, "mushroom", _MUSHROOM, 81),
                _make_condensed_case(flag, "retail", _RETAIL, 9),
                _make_condensed_case(flag, "T10I4D100K", _QUEST, 10),
                _make_condensed_case(flag, "game positions", _GAMES, 45_000),
                _make_condensed_case(flag, "survey", _SURVEY, 45_000),
                _make_condensed_case(flag, "60,000 click streams", _SHORT_CLICKS, 4),
                _make_condensed_case(flag, "1M click streams", _LONG_CLICKS, 500),
                _make_condensed_case(flag, "another survey", _OTHER_SURVEY, 52_000, held_out=True),
                _make_condensed_case(flag, "300,000 click streams", _OTHER_CLICKS, 40, held_out=True),
                _make_condensed_case(flag, "adult, text items", baskets.load_census, 30, held_out=True),
                _make_condensed_case(flag, "online retail, text items", baskets.load_online_retail, 16, held_out=True),
                _make_condensed_case(flag, "500,000 shuffled baskets", _GENERATED, 50, held_out=True),
            ),
        )
        for flag in ("closed", "maximal")
    ),
    Job(
        "Constraints and top N",
        3,
        (
            *_make_constrained_itemset_cases("mushroom", _MUSHROOM, 813, 2),
            *_make_constrained_rule_cases("mushroom", _MUSHROOM, "count 813 confidence 90% max_consequent 1", 2),
            *_make_constrained_itemset_cases("retail", _RETAIL, 9, 170),
            *_make_constrained_rule_cases("retail", _RETAIL, "count 9 confidence 50% max_consequent 1", 170),
        ),
    ),
    # By default a rule has any number of consequent items. Mushroom has too many such rules to list.
    Job(
        "Constraints and top N, any right side",
        3,
        tuple(_make_constrained_rule_cases("retail", _RETAIL, "count 9 confidence 50%", 170)),
    ),
)
