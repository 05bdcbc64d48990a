"""With `label`, a result keeps the items' codes."""

import pyarrow as pa
import pytest

from tests.support import to_records, to_rows

LINES = {"basket": [1, 1, 2, 2, 2], "code": [7, 9, 7, 9, 8], "name": ["tea", "cup", "tea", "cup", None]}
CODES = {"tea": 7, "cup": 9, "8": 8}


def to_codes(items):
    return [to_codes(item) if isinstance(item, list) else CODES[item] for item in items]


@pytest.mark.parametrize(
    "clauses", ["", "with count 1", "with count 1 top 2", "with count 9", "group by basket % 2 with count 1"]
)
@pytest.mark.parametrize(
    ("kind", "columns"),
    [
        ("itemsets", {"items": "item_codes"}),
        ("associations", {"antecedent": "antecedent_codes", "consequent": "consequent_codes"}),
        ("sequences over code % 2", {"sequence": "item_codes"}),
    ],
)
def test_codes_are_in_the_order_of_their_labels(db, kind, columns, clauses):
    db.register("t", pa.table(LINES))
    result = db.execute(f"mine {kind} from t of code label name per basket {clauses}")
    assert result.columns[-len(columns) :] == list(columns.values())
    for record in to_records(result):
        assert [record[codes] for codes in columns.values()] == [to_codes(record[items]) for items in columns]


def test_codes_filter_a_result_and_join_back(db):
    db.register("t", pa.table(LINES))
    clauses = "analyze sum(code) with count 2 such that list_contains(item_codes, 9) top 1 by utility"
    db.execute(f"mine itemsets as sets from t of code label name per basket {clauses}")
    assert to_rows(db.execute("select count(*) from sets join t on list_contains(item_codes, code)")) == [(4,)]
