import pyarrow as pa

import dmql
from tests.support import to_records

TEXTBOOK_BASKETS = ["125", "24", "23", "124", "13", "23", "13", "1235", "123"]


def build_long_table(baskets):
    """Return a row for each item. An empty basket has one row, with no item."""
    pairs = [(number, item) for number, basket in enumerate(baskets) for item in list(basket) or [None]]
    return pa.table({"basket": [number for number, _ in pairs], "item": [item for _, item in pairs]})


def mine_baskets(kind, baskets, clauses, parameters=None):
    return dmql.query(f"mine {kind} from t of item per basket {clauses}", parameters, t=build_long_table(baskets))


def to_itemset_counts(result):
    patterns = {tuple(record["items"]): record["count"] for record in to_records(result)}
    assert len(patterns) == len(result)
    return patterns


def to_rule_measures(result):
    patterns = {
        (tuple(record.pop("antecedent")), tuple(record.pop("consequent"))): record for record in to_records(result)
    }
    assert len(patterns) == len(result)
    return patterns
