"""Tests `mine terms` against counts in Python and SciPy's G-test."""

from collections import Counter
from random import Random

import pyarrow as pa
import pytest
from scipy.stats import chi2_contingency

from tests.mining.text.support import generate_documents, split_terms
from tests.support import capture_error, join_notes, to_records, to_rows

DOCUMENTS = generate_documents(300)


@pytest.fixture
def documents(db):
    db.register("t", DOCUMENTS)
    return db


def test_counts_are_rows_that_contain_the_term(documents):
    counts = Counter(term for text in DOCUMENTS["body"].to_pylist() for term in set(split_terms(text)))
    expected = [(term, count, count / 300) for term, count in sorted(counts.items(), key=lambda p: (-p[1], p[0]))]
    assert to_rows(documents.execute("mine terms from t in relevance to body with stop_words")) == expected
    frequent = documents.execute("mine terms from t in relevance to body with support 10%")
    assert to_rows(frequent) == [row for row in expected if row[1] >= 30 and row[0] != "don't"]
    assert "omitted 1 English stop word" in join_notes(frequent)


def test_lift_and_z_score_of_the_indicated_class(documents):
    records = to_records(documents.execute("mine terms from t in relevance to body analyze label top 9"))
    assert {record["term"] for record in records if record["class"] == "b"} == {"bolt", "nut", "screw"}
    for record in records:
        cells = Counter(
            (record["term"] in split_terms(row["body"]), row["label"] == record["class"])
            for row in DOCUMENTS.to_pylist()
        )
        table = [[cells[has_term, in_class] for in_class in (True, False)] for has_term in (True, False)]
        statistic = chi2_contingency(table, correction=False, lambda_="log-likelihood").statistic
        assert record["z_score"] == pytest.approx(statistic**0.5)
        assert record["lift"] == pytest.approx(table[0][0] / sum(table[0]) * 300 / (table[0][0] + table[1][0]))


def test_unrelated_text_is_noted(documents):
    assert "due to chance" in join_notes(documents.execute("mine terms from t in relevance to comment analyze label"))


def test_columns_of_free_text_are_the_default(documents):
    assert "terms in body, comment" in join_notes(documents.execute("mine terms from t"))
    assert "no attribute of free text" in capture_error(documents, "mine terms from (select 1 as x)").message


def test_too_many_classes_are_refused(documents):
    assert "over 100 values" in capture_error(documents, "mine terms from t analyze hash(body)").message


def test_drill_through_a_term(documents):
    documents.execute("""mine terms as m from t in relevance to body with stop_words such that term = 'don''t'""")
    expected = [text for text in DOCUMENTS["body"].to_pylist() if "don't" in split_terms(text)]
    assert [record["body"] for record in to_records(documents.execute("drill through m row 1"))] == expected


def test_associations_of_terms(documents):
    baskets = [set(split_terms(text)) for text in DOCUMENTS["body"].to_pylist()]
    records = to_records(documents.execute("mine associations from t of terms(body) per row top 5"))
    counts = [sum({*rule["antecedent"], *rule["consequent"]} <= basket for basket in baskets) for rule in records]
    assert [rule["count"] for rule in records] == counts != []


def test_ascii_text_has_the_terms_of_the_reference_tokenizer(db):
    random = Random(0)
    texts = ["".join(random.choices("aZ9'''  _-.\n\0~", k=random.randrange(9))) for _ in range(5_000)]
    db.register("t", pa.table({"body": texts}))
    assert to_rows(db.execute("select terms(body) from t")) == [(split_terms(text),) for text in texts]
