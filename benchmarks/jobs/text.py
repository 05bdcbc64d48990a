"""Benchmarks a default classifier on text against scikit-learn's count vectorizer with naive Bayes."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import starmap
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics import accuracy_score, f1_score
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline

import dmql
from benchmarks.harness import Case, Job, get_data_path

type _Corpus = tuple[pd.DataFrame, pd.DataFrame]

_VOCABULARY_SIZE, _CLASS_COUNT = 30_000, 8


class _FittedModels(NamedTuple):
    test: pd.DataFrame
    predict_with_dmql: Callable[[], pd.Series]
    predict_with_scikit_learn: Callable[[], pd.Series]


def _split_corpus(frame: pd.DataFrame) -> _Corpus:
    frame, size = frame.sample(frac=1, random_state=0, ignore_index=True), len(frame) * 7 // 10
    return frame[:size], frame[size:]


def _read_superstore() -> _Corpus:
    frame = pd.read_csv(get_data_path("superstore.csv"), sep=";", encoding="cp1252")
    return _split_corpus(pd.DataFrame({"body": frame["Product Name"], "label": frame["Sub-Category"]}))


def _read_whole_superstore() -> _Corpus:
    """Train on every row. F1 is then measured on training texts, so only `_read_superstore` tests accuracy."""
    training, test = _read_superstore()
    return pd.concat([training, test]), test


def _read_track_names() -> _Corpus:
    query = "select t.Name as body, g.Name as label from Track t join Genre g using (GenreId) order by TrackId"
    with closing(
        sqlite3.connect(f"{get_data_path('chinook.sqlite').resolve().as_uri()}?mode=ro", uri=True)
    ) as database:
        return _split_corpus(pd.read_sql(query, database))


def _generate_corpus(row_count: int, length: int) -> _Corpus:
    """Draw words from a Zipf distribution, in which each class has its own weights for a fifth of the words."""
    random = np.random.default_rng(length)
    words = np.array(
        ["".join(random.choice(list("abcdefghilmnoprstu"), random.integers(3, 9))) for _ in range(_VOCABULARY_SIZE)]
    )
    factors = random.lognormal(0, 1, (_CLASS_COUNT, _VOCABULARY_SIZE)) ** (random.random(_VOCABULARY_SIZE) < 0.2)
    weights, frames = factors / np.arange(5, _VOCABULARY_SIZE + 5), []
    for label, count in enumerate(random.multinomial(row_count, random.dirichlet([4] * _CLASS_COUNT))):
        draws = random.choice(_VOCABULARY_SIZE, (count, length), p=weights[label] / weights[label].sum())
        texts = [" ".join(row).capitalize() + "." for row in words[draws].tolist()]
        frames.append(pd.DataFrame({"body": texts, "label": f"class {label}"}))
    return _split_corpus(pd.concat(frames))


def _fit_with_dmql(corpus: _Corpus, *, is_validated: bool = False) -> Callable[[], pd.Series]:
    """Fit a model in a new connection. Like the peer, return a function that classifies the test texts."""
    (training, test), connection = corpus, dmql.connect()
    connection.register("t", training)
    options = "" if is_validated else "with holdout 0"
    connection.execute(f"mine classification as m from t in relevance to body analyze label {options}")

    def predict_labels() -> pd.Series:
        connection.register("test", test[["body"]])
        return connection.execute("predict m from test").to_pandas()["prediction"]

    return predict_labels


def _fit_with_scikit_learn(corpus: _Corpus, *, is_validated: bool = False) -> Callable[[], pd.Series]:
    """With `is_validated`, first measure a model on a holdout, as a statement with no options does."""
    training, test = corpus
    if is_validated:
        fitted, held_out = train_test_split(training, test_size=0.3, random_state=0)
        accuracy_score(held_out["label"], _fit_with_scikit_learn((fitted, held_out))())
    pipeline = make_pipeline(CountVectorizer(), MultinomialNB()).fit(training["body"], training["label"])
    return lambda: pd.Series(pipeline.predict(test["body"]))


def _check_f1(test: pd.DataFrame, *predictions: pd.Series) -> None:
    actual, expected = (f1_score(test["label"], labels, average="macro") for labels in predictions)
    assert actual >= expected, f"macro F1 {actual:.4f} is below the peer's {expected:.4f}"


def _make_training_case(name: str, make_corpus: Callable[[], _Corpus], held_out: bool, *, is_validated: bool) -> Case:
    return Case(
        name,
        make_corpus,
        lambda corpus: (corpus[1], _fit_with_dmql(corpus, is_validated=is_validated)),
        {"scikit-learn": partial(_fit_with_scikit_learn, is_validated=is_validated)},
        lambda actual, predict_expected: _check_f1(actual[0], actual[1](), predict_expected()),
        held_out,
    )


def _make_prediction_case(name: str, make_corpus: Callable[[], _Corpus], held_out: bool) -> Case:
    """Both sides start with a fitted model, which a connection holds for dmql. Only dmql also gives reasons."""

    def fit_models() -> _FittedModels:
        corpus = make_corpus()
        return _FittedModels(corpus[1], _fit_with_dmql(corpus), _fit_with_scikit_learn(corpus))

    return Case(
        name,
        fit_models,
        lambda models: (models.test, models.predict_with_dmql()),
        {"scikit-learn": lambda models: models.predict_with_scikit_learn()},
        lambda actual, expected: _check_f1(*actual, expected),
        held_out,
    )


_CORPORA = (
    ("superstore product names, 70%", _read_superstore, False),
    ("superstore product names, all", _read_whole_superstore, False),
    ("chinook track names", _read_track_names, True),
    ("300,000 × 12 words", partial(_generate_corpus, 300_000, 12), True),
    ("20,000 × 150 words", partial(_generate_corpus, 20_000, 150), False),
)

JOBS = (
    Job("Text classification", 1, tuple(_make_training_case(*corpus, is_validated=True) for corpus in _CORPORA)),
    Job("Text training alone", 1, tuple(_make_training_case(*corpus, is_validated=False) for corpus in _CORPORA)),
    Job("Text prediction", 1, tuple(starmap(_make_prediction_case, _CORPORA))),
)
