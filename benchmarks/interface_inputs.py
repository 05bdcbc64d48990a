"""The seeded inputs of `benchmarks.interfaces`, and the statements that run on each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

type Tables = dict[str, pd.DataFrame]

# A statement may depend on named results and files of earlier ones.
_TABLE_STATEMENTS = (
    "classify t as tree by outcome",
    "drill through tree row 1",
    "classify t by outcome using option_tree",
    "classify t by outcome using logistic display as roc curve",
    "classify t by outcome using forest",
    "classify t as model by outcome using boosting",
    "mine regression from t analyze x0 using auto",
    "predict model from t for 'yes' top 100 with contributions",
    "export model model to 'm.pmml' with overwrite",
    "forecast t analyze sum(x0) over day per c0 generalize day to month",
    "mine changes from t analyze sum(x0) over day generalize day to year in relevance to c0",
    "profile t",
    "mine correlations from t display as heatmap",
    "mine dependencies from t",
    "mine outliers from t",
)
_ORDER_STATEMENTS = (
    "mine itemsets from t of item per basket analyze sum(price) as revenue top 10 by revenue",
    "mine associations as rules from t of item per basket group by country with support 0.5%",
    "drill through rules row 1",
    "mine recommendations as model from t of item per basket",
    "predict model from t where basket < 1000 top 5",
    "mine sequences from t of item per basket over day with support 1% max_gap '7 days'",
)
_REVIEW_STATEMENTS = (
    "mine terms from t in relevance to body analyze is_positive",
    "mine topics from t in relevance to body into 4",
    "classify t by is_positive in relevance to body",
    "cluster t in relevance to latitude, longitude using dbscan with radius '20 km' min_points 10 display as map",
    "cluster t in relevance to latitude, longitude using hdbscan",
    "define relationship t (shop_id) references shops (shop_id); classify shops by is_liked across tables",
)
_CORE_TABLE_STATEMENTS = (
    "describe t",
    "summarize t",
    "characterize t",
    "compare t by outcome",
    "mine relevance from t analyze outcome",
    "mine subgroups from t analyze outcome = 'yes'",
    "mine associations from t per row",
    "classify t as tree by outcome",
    "predict tree from t top 100",
    "evaluate tree from t",
    "classify t by outcome using cart with max_leaves 50",
    "classify t by outcome using bayes",
    "mine prediction from t analyze x0 using linear",
    "cluster t as segments into 4",
    "predict segments from t top 100",
    "mine outliers from t top 100",
    "mine approximations from t analyze outcome",
    "mine reducts from t analyze outcome",
    "mine trends from t analyze sum(x0) over day per c0",
    "define cube c [day, c0, c1]: total = sum(x0) from t; compute cube c; drill down on day; roll up on c1; pivot day",
)
_DATA_STATEMENTS = (
    "select c0, avg(x0) from t group by c0",
    "explain characterize t",
    "define hierarchy sign for x1 as ..0 < 'low', 0.. < 'high'; use hierarchy sign for x1; drop hierarchy sign",
    "prepare t as clean fill x2 with median bin x1 into 5 normalize x0; summarize clean",
    "export t to 't.csv' with overwrite; load 't.csv' as again",
    "export model tree to 'm.json' with overwrite; load model 'm.json' as saved",
    "connect 'shop.sqlite' as shop; characterize shop.t; detach shop",
)
_BASKET_STATEMENTS = (
    "mine associations as rules from t with support 0.5% confidence 50%",
    "predict rules from t where basket < 100 top 3",
    "mine associations from t",
    "mine itemsets from t with support 0.5% closed",
    "mine sequences from t of item per basket over position with support 2% max_length 3",
)


def _generate_table(row_count: int, cardinality: int = 6) -> Tables:
    """Return three numeric and three categorical columns, a date, and a class that depends on three of them."""
    random = np.random.default_rng(10)
    names = np.array([f"value {code}" for code in range(cardinality)], dtype=object)
    codes = (cardinality * random.random((3, row_count)) ** 2).astype(np.int64)
    numbers = (random.normal(size=(3, row_count)) + codes % 3).round(3)
    is_yes = numbers[0] - numbers[1] + codes[1] % 2 + random.normal(size=row_count) > 1.5
    numbers[2, random.random(row_count) < 0.02] = np.nan
    frame = pd.DataFrame(
        {f"x{index}": array for index, array in enumerate(numbers)}
        | {f"c{index}": names[array] for index, array in enumerate(codes)}
        | {"day": np.datetime64("2021-01-01") + random.integers(1095, size=row_count)}
        | {"outcome": np.where(is_yes, "yes", "no")}
    )
    return {"t": frame}


def _generate_baskets(basket_count: int, length: int = 8, item_count: int = 2_000, as_text: bool = True) -> Tables:
    """Return baskets with skewed item frequencies, in which half of the items are followed by a correlated item."""
    random = np.random.default_rng(10)
    item_matrix = (item_count * random.random((basket_count, length), dtype=np.float32) ** 2).astype(np.int32)
    np.copyto(
        item_matrix[:, 1::2],
        item_matrix[:, ::2] + item_count,
        where=random.random((basket_count, length // 2), dtype=np.float32) < 0.5,
    )
    codes = item_matrix.ravel()
    names = np.array([f"product number {code}" for code in range(2 * item_count + 1)], dtype=object)
    frame = pd.DataFrame(
        {
            "basket": np.repeat(np.arange(basket_count, dtype=np.int32), length),
            "position": np.tile(np.arange(length, dtype=np.int16), basket_count),
            "item": names[codes] if as_text else codes,
        }
    )
    return {"t": frame}


def _generate_orders(basket_count: int) -> Tables:
    lines = _generate_baskets(basket_count)["t"]
    day = np.datetime64("2021-01-01") + (lines["basket"] % 700 + 3 * lines["position"]).to_numpy()
    price = pd.factorize(lines["item"])[0] % 40 + 1
    return {"t": lines.assign(day=day, price=price, country=np.array(["DE", "FR", "UK"])[lines["basket"] % 3])}


def _generate_reviews(row_count: int) -> Tables:
    """Return reviews on four topics from 20 cities, and their shops."""
    random, shop_count = np.random.default_rng(10), row_count // 10
    words = np.array(["".join(letters) for letters in random.choice(list("abcdefghiklmnoprstu"), (2_000, 6))])
    shop_ids, is_liked = random.integers(shop_count, size=row_count), random.random(shop_count) < 0.5
    codes = (500 * random.random((row_count, 12)) ** 3).astype(int) + 500 * random.integers(4, size=(row_count, 1))
    is_positive = random.random(row_count) < np.where(is_liked[shop_ids], 0.8, 0.3)
    sentiments = np.where(is_positive ^ (random.random(row_count) < 0.1), "good", "poor")
    points = random.uniform(-60, 60, (20, 2))[shop_ids % 20] + random.normal(0, 0.3, (row_count, 2))
    reviews = {
        "shop_id": shop_ids,
        "body": [
            f"the {' '.join(row)} was {sentiment}" for row, sentiment in zip(words[codes], sentiments, strict=True)
        ],
        "is_positive": is_positive,
        "latitude": points[:, 0],
        "longitude": points[:, 1],
    }
    return {"t": pd.DataFrame(reviews), "shops": pd.DataFrame({"shop_id": range(shop_count), "is_liked": is_liked})}


@dataclass(frozen=True)
class BenchmarkInput:
    name: str
    """A format string with a placeholder for the size."""
    sizes: tuple[int, ...]
    generate: Callable[[int], Tables]
    statements: tuple[str, ...]


INPUTS = (
    BenchmarkInput("{:,} rows", (2_000, 50_000), _generate_table, _TABLE_STATEMENTS),
    BenchmarkInput("{:,} orders", (2_000, 200_000), _generate_orders, _ORDER_STATEMENTS),
    BenchmarkInput("{:,} reviews", (2_000, 20_000), _generate_reviews, _REVIEW_STATEMENTS),
)
EXTENDED_INPUTS = (
    BenchmarkInput("{:,} rows", (2_000, 250_000), _generate_table, _CORE_TABLE_STATEMENTS + _DATA_STATEMENTS),
    BenchmarkInput(
        "{:,} rows, 900 values in each category",
        (50_000,),
        partial(_generate_table, cardinality=900),
        _CORE_TABLE_STATEMENTS,
    ),
    BenchmarkInput("{:,} baskets of text items", (2_000, 500_000), _generate_baskets, _BASKET_STATEMENTS),
    BenchmarkInput(
        "{:,} baskets of 400 text items",
        (5_000,),
        partial(_generate_baskets, length=400, item_count=50_000),
        _BASKET_STATEMENTS,
    ),
    BenchmarkInput(
        "{:,} baskets of numbers",
        (10_000_000,),
        partial(_generate_baskets, length=4, as_text=False),
        _BASKET_STATEMENTS[:2],
    ),
)
