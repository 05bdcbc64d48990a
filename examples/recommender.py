"""Recommends items for a cart. Try `python examples/recommender.py pasta`."""

import sys

import pandas as pd

import dmql

MINE = "mine associations as rules from sales with support :support confidence :confidence max_consequent 1"
RECOMMEND = "predict rules from cart top :count"


def main(items: list[str]) -> None:
    with dmql.connect("demo", sandbox=True, timeout=60, memory_limit="500MB") as connection:
        connection.execute(MINE, {"support": 0.01, "confidence": 0.2})
        connection.register("cart", pd.DataFrame({"order_id": 1, "item": items}))
        recommendations = connection.execute(RECOMMEND, {"count": 3}).to_pandas()
    for row in recommendations.itertuples():
        print(f"{row.item}: bought by {row.confidence:.0%} ({row.reason})")
    if recommendations.empty:
        print("no recommendations")


if __name__ == "__main__":
    main(sys.argv[1:] or ["pasta"])
