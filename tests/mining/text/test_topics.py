"""Tests `mine topics` on documents with known topics."""

from collections import Counter
from random import Random

import pyarrow as pa
import pytest
from sklearn.metrics import adjusted_mutual_info_score

from tests.support import join_notes, to_records, to_rows

TOPICS = (("rain", "wind", "snow", "cloud"), ("goal", "match", "team", "coach"), ("дом", "окно", "дверь", "стена"))


@pytest.fixture
def documents(db):
    random, subjects = Random(0), [0] * 60 + [1] * 40 + [2] * 20
    texts = [f"The {' and '.join(random.sample(TOPICS[subject], 3))} 2024" for subject in subjects]
    db.register("t", pa.table({"subject": [*subjects, None, None], "body": [*texts, None, "unique"]}))
    return db


def test_known_topics_and_their_members(documents):
    result = documents.execute("mine topics as m from t into 3")
    actual = [(topic, size, set(terms)) for topic, size, terms in to_rows(result)]
    assert actual == [(1, 60, set(TOPICS[0])), (2, 40, set(TOPICS[1])), (3, 20, set(TOPICS[2]))]
    assert "in no topic, for lack of a topic's terms: 2 rows" in join_notes(result)
    members = Counter(to_rows(documents.execute("select subject, topic from m.members")))
    assert members == {(0, 1): 60, (1, 2): 40, (2, 3): 20, (None, None): 2}
    assert [record["subject"] for record in to_records(documents.execute("drill through m row 3"))] == [2] * 20


def test_row_order_has_no_effect(documents):
    expected = to_rows(documents.execute("mine topics from t into 5"))
    assert to_rows(documents.execute("mine topics from (select * from t order by hash(body)) into 5")) == expected


def test_fewer_topics_than_requested(db):
    result = db.execute("mine topics from (values ('red car'), ('red bus')) v(body) into 4")
    assert to_rows(result) == [(1, 2, ["red"])]
    assert "for 4 topics" in join_notes(result)


@pytest.mark.slow
def test_topics_of_product_names_follow_their_categories(db, real_data):
    """Hundreds of names are a brand and a number, which least squares alone would fit before all other names."""
    db.execute(f"load '{real_data / 'superstore.csv'}' as t with encoding 'cp1252'")
    result = db.execute('mine topics from t in relevance to "Product Name"')
    members = result["members"].to_pandas()
    assert max(size for _, size, _ in to_rows(result)) < len(members) / 3
    assert adjusted_mutual_info_score(members["Sub-Category"], members["topic"].fillna(0)) > 0.47
