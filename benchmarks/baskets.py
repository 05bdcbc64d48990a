"""Loads and generates market basket data, as long-format DataFrames of (basket, item)."""

import gzip
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import get_data_path


def _to_long_frame(baskets: list[list[Any]]) -> pd.DataFrame:
    basket_ids = np.repeat(np.arange(len(baskets)), [len(basket) for basket in baskets])
    return pd.DataFrame({"basket": basket_ids, "item": [item for basket in baskets for item in basket]})


def load_fimi(name: str) -> pd.DataFrame:
    with gzip.open(get_data_path(f"{name}.dat.gz"), "rt") as file:
        return _to_long_frame([[int(item) for item in line.split()] for line in file])


def convert_items_to_text(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.assign(item="product " + frame["item"].astype(str))


def load_groceries() -> pd.DataFrame:
    return _to_long_frame([line.split(",") for line in get_data_path("groceries.csv").read_text().splitlines()])


def load_online_retail() -> pd.DataFrame:
    rows = pd.read_csv(get_data_path("online_retail_2010-12.csv"), dtype={"InvoiceNo": str, "StockCode": str})
    return rows.rename(columns={"InvoiceNo": "basket", "StockCode": "item"})[["basket", "item"]]


def load_census() -> pd.DataFrame:
    """Return the adult data set as `column=value` items, with one basket per row."""
    rows = pd.read_csv(get_data_path("adult.data"), header=None, skipinitialspace=True, dtype=str).drop(columns=[2])
    return _to_long_frame(
        [[f"{column}={value}" for column, value in enumerate(row)] for row in rows.itertuples(index=False)]
    )


def generate_baskets(basket_count: int, item_count: int = 5_000, seed: int = 1) -> pd.DataFrame:
    """Return shuffled rows. Each basket has about 75% of two frequent bundles and of three random items."""
    random = np.random.default_rng(seed)
    bundles = (item_count * random.random((2_000, 5)) ** 2).astype(np.int64)
    bundle_items = bundles[(len(bundles) * random.random((basket_count, 2)) ** 2).astype(np.int64)].reshape(
        basket_count, -1
    )
    items = np.hstack([bundle_items, (item_count * random.random((basket_count, 3)) ** 3).astype(np.int64)])
    retained = random.permutation(np.flatnonzero(random.random(items.size) < 0.75))
    return pd.DataFrame({"basket": retained // items.shape[1], "item": items.ravel()[retained]})


def generate_game_positions(basket_count: int = 67_557, seed: int = 1) -> pd.DataFrame:
    """Return Connect Four boards after eight random moves, like FIMI's connect: 43 items of 129 in each basket."""
    random, boards = np.random.default_rng(seed), np.arange(basket_count)
    cells, heights = np.zeros((basket_count, 43), np.int64), np.zeros((basket_count, 7), np.int64)
    for move in range(8):
        columns = np.argmax(random.random(heights.shape) * (heights < 6), axis=1)
        cells[boards, 6 * columns + heights[boards, columns]] = 1 + move % 2
        heights[boards, columns] += 1
    cells[:, -1] = random.choice(3, basket_count, p=[0.65, 0.25, 0.1])
    return _to_attribute_items(cells)


def generate_survey(basket_count: int = 70_000, attribute_count: int = 74, seed: int = 1) -> pd.DataFrame:
    """Return census-like records, like FIMI's pumsb. Each attribute is a noisy function of one of 12 skewed factors."""
    random, shape = np.random.default_rng(seed), (basket_count, attribute_count)
    factors = random.random((basket_count, 12))[:, random.integers(12, size=attribute_count)]
    quantiles = np.where(
        random.random(shape) < 0.1 * random.random(attribute_count) ** 2, random.random(shape), factors
    )
    modal_shares = 1 - 0.9 * random.random(attribute_count) ** 1.5
    return _to_attribute_items(np.ceil(30 * ((quantiles - modal_shares) / (1 - modal_shares)).clip(0) ** 2))


def _to_attribute_items(values: np.ndarray) -> pd.DataFrame:
    """Return a basket for each row of `values`, with an item for each pair of a column and its value."""
    items = (values + (values.max() + 1) * np.arange(values.shape[1])).astype(np.int64)
    return pd.DataFrame({"basket": np.arange(items.size) // items.shape[1], "item": items.ravel()})


def generate_click_streams(session_count: int, page_count: int, mean_length: float, seed: int = 1) -> pd.DataFrame:
    """Return sessions like BMS-WebView's or kosarak's, with log-normal lengths and Zipf-distributed pages.

    Half of the clicks go to pages that are related to the session's entry page. A page counts once in a session.
    """
    random = np.random.default_rng(seed)
    lengths = np.ceil(random.lognormal(np.log(mean_length) - 0.6, 1.1, session_count)).astype(np.int64)
    sessions = np.repeat(np.arange(session_count), lengths)

    def draw_pages(size: int) -> np.ndarray:
        return (page_count ** random.random(size)).astype(np.int64)

    related = (draw_pages(session_count)[sessions] * 7 + random.geometric(0.2, len(sessions))) % page_count
    pages = np.where(random.random(len(sessions)) < 0.5, related, draw_pages(len(sessions)))
    return pd.DataFrame({"basket": sessions, "item": pages}).drop_duplicates(ignore_index=True)


def to_item_lists(frame: pd.DataFrame) -> list[list[Any]]:
    """Convert `frame` to pyfim's input. `groupby` would take several times as long."""
    codes = pd.factorize(frame["basket"])[0]
    items = frame["item"].to_numpy()[np.argsort(codes, kind="stable")].tolist()
    return [items[start:end] for start, end in pairwise([0, *np.cumsum(np.bincount(codes)).tolist()])]
