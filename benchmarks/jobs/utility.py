"""Benchmarks high-utility itemsets against rusket, which needs positive amounts and one row per item of a basket."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import rusket

from benchmarks.baskets import generate_baskets, load_fimi, load_groceries
from benchmarks.harness import Case, Job, get_data_path, make_query_runner


def _add_amounts(load_baskets: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    """Multiply a log-normal price for each item by a quantity from 1 to 5, as the literature's data sets do."""
    frame, random = load_baskets().drop_duplicates(), np.random.default_rng(1)
    codes, items = pd.factorize(frame["item"])
    prices = np.ceil(random.lognormal(1, 0.8, len(items)))
    return frame.assign(item=codes, amount=prices[codes] * random.integers(1, 6, len(codes)))


def _load_online_retail() -> pd.DataFrame:
    """Return the invoices of up to 60 items, in pence. Longer ones give millions of itemsets at any threshold."""
    rows = pd.read_csv(get_data_path("online_retail_2010-12.csv"), dtype={"InvoiceNo": str, "StockCode": str})
    amounts = (100 * rows["Quantity"] * rows["UnitPrice"]).round()
    frame = pd.DataFrame({"basket": rows["InvoiceNo"], "item": pd.factorize(rows["StockCode"])[0], "amount": amounts})
    frame = frame[frame["amount"] > 0].groupby(["basket", "item"], as_index=False).sum()
    return frame[frame.groupby("basket")["item"].transform("size") <= 60]


def _mine_with_rusket(min_utility: int, frame: pd.DataFrame) -> pd.DataFrame:
    """Build the lists with NumPy, which is several times as fast as `HUPM.from_transactions`."""
    codes = pd.factorize(frame["basket"])[0]
    order, ends = np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes)).tolist()
    columns = (frame[name].to_numpy()[order].tolist() for name in ("item", "amount"))
    items, amounts = ([values[start:end] for start, end in zip([0, *ends], ends, strict=False)] for values in columns)
    return rusket.HUPM(items, amounts, min_utility).mine()


def _check_itemsets(actual: pd.DataFrame, expected: pd.DataFrame) -> None:
    assert len(actual) == len(expected), (len(actual), len(expected))
    assert dict(zip(map(frozenset, actual["items"]), actual["utility"], strict=True)) == dict(
        zip(map(frozenset, expected["itemset"]), expected["utility"], strict=True)
    )


def _make_case(name: str, make_input: Callable[[], pd.DataFrame], min_utility: int, held_out: bool = True) -> Case:
    statement = f"mine itemsets from t of item per basket analyze sum(amount) with utility {min_utility}"
    peers = {"rusket": partial(_mine_with_rusket, min_utility)}
    return Case(
        f"{name} at {min_utility:,}", make_input, make_query_runner(statement), peers, _check_itemsets, held_out
    )


JOBS = (
    Job(
        "High-utility itemsets",
        2,
        (
            _make_case("groceries", partial(_add_amounts, load_groceries), 450),
            _make_case("online retail", _load_online_retail, 1_000_000, held_out=False),
            _make_case("retail", partial(_add_amounts, partial(load_fimi, "retail")), 50_000),
            _make_case("mushroom", partial(_add_amounts, partial(load_fimi, "mushroom")), 230_000),
            _make_case("20,000 baskets", partial(_add_amounts, partial(generate_baskets, 20_000)), 1_000),
        ),
    ),
)
