"""The terms that a reason of naive Bayes names, against a sort of each document's weights."""

from random import Random

import numpy as np
import pytest

from dmql.common.arrays import to_string_array
from dmql.mining.supervised.term_likelihood import TermLikelihood, select_key_terms
from dmql.preprocessing.feature_matrix import CategoricalFeature
from tests.support import to_records

TERMS = tuple("abcdefgh")


def list_key_terms(document, label, by_class):
    known = [term for term in document.split() if term in TERMS]
    rival = max(by_class[:label] + by_class[label + 1 :], key=lambda other: sum(map(other.get, known)))
    weights = {term: by_class[label][term] - rival[term] for term in known}
    sign = -1 if sum(map(weights.get, known)) < 0 else 1
    ordered = sorted(set(known), key=lambda term: (-round(sign * weights[term], 9), term))
    return ordered[:1] + [term for term in ordered[1:3] if sign * weights[term] > 0]


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("max_length", [0, 7])
def test_key_terms_have_the_largest_weights_in_the_direction_of_the_total(class_count, max_length):
    random = Random(class_count)
    # The last two terms have equal counts, so their weights tie.
    counts = tuple((*(random.randint(1, 40) for _ in TERMS[2:]), 9, 9) for _ in range(class_count))
    factor = TermLikelihood("body", TERMS, (tuple(range(len(TERMS))),) * class_count, counts, 0.5)
    documents = [" ".join(random.choices([*TERMS, "unknown"], k=random.randint(0, max_length))) for _ in range(100)]
    codes, labels = (random.choices(range(count), k=300) for count in (len(documents), class_count))

    feature = CategoricalFeature(None, np.array(codes, np.int32), to_string_array(documents))
    selected = select_key_terms(factor, feature, np.array(labels))

    by_class = [dict(zip(TERMS, row, strict=True)) for row in factor.weights.tolist()]
    expected = [list_key_terms(documents[code], label, by_class) for code, label in zip(codes, labels, strict=True)]
    assert [selected.labels[code].split() for code in selected.codes] == expected


def test_reason_names_the_term_that_favors_the_predicted_class(db):
    """`usb` never occurs in furniture, so its negative weight exceeds the positive weight of `chair`."""
    db.execute(
        "create table t as select ['usb', 'chair', 'paper'][1 + least((range % 9 + 1) // 2, 2)] as body, "
        "replace(body, 'chair', 'furniture') as y from range(900);"
        "mine classification as m from t in relevance to terms(body) analyze y using bayes"
    )
    (row,) = to_records(db.execute("predict m from (select 'usb chair' as body)"))
    assert row["prediction"] == "furniture"
    assert row["reason"].startswith("'chair' in terms(body) (+")
