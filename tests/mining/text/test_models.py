"""Tests models and subgroups on free text."""

from random import Random

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.naive_bayes import MultinomialNB

import dmql
from dmql.mining.supervised import text_default
from tests.mining.text.support import generate_documents, generate_noise, split_terms
from tests.support import capture_error, join_notes, to_records, to_rows

TRAINING, TEST = generate_documents(400), generate_documents(100, seed=1)
CLASSIFY = "mine classification as m from t in relevance to body analyze label"


@pytest.fixture
def documents(db):
    db.register("t", TRAINING)
    db.register("test", TEST)
    return db


def count_rows(connection, condition, table="t"):
    return to_rows(connection.execute(f"select count(*) from {table} where {condition}"))[0][0]


def get_metric(connection, name):
    return dict(to_rows(connection.execute("select * from m.metrics")))[name]


def test_laplace_smoothing_matches_scikit_learn(documents):
    documents.execute(f"{CLASSIFY} using bayes with smoothing 0.5 holdout 0")
    vectorizer = CountVectorizer(analyzer=split_terms, binary=True)
    oracle = MultinomialNB(alpha=0.5).fit(vectorizer.fit_transform(TRAINING["body"].to_pylist()), TRAINING["label"])
    expected = oracle.predict_proba(vectorizer.set_params(binary=False).transform(TEST["body"].to_pylist())).max(axis=1)
    assert documents.execute("predict m from test").to_pandas()["probability"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("attributes", ["in relevance to body", "", "in relevance to body, len(comment) as size"])
def test_bayes_is_the_default_for_text(documents, attributes):
    notes = join_notes(documents.execute(f"mine classification as m from t {attributes} analyze label"))
    assert "text is a main attribute, so the method is bayes" in notes
    assert get_metric(documents, "accuracy") > 0.8


def test_the_tree_stays_if_it_is_more_accurate(documents):
    """Naive Bayes cannot represent the exclusive or of a term and another attribute."""
    query = "select body, len(comment) % 4 = 0 as flag, ('apple' in terms(body)) <> flag as label from t"
    assert "rule" in documents.execute(f"mine classification as m from ({query}) analyze label").columns
    assert get_metric(documents, "accuracy") > 0.95


def test_an_option_of_the_tree_keeps_the_tree(documents):
    assert "rule" in documents.execute(f"{CLASSIFY} with max_depth 2").columns


@pytest.mark.parametrize("method", ["bayes", "tree"])
def test_reasons_are_conditions_that_the_row_satisfies(documents, method):
    documents.execute(f"{CLASSIFY} using {method} with holdout 0")
    for record in to_records(documents.execute("predict m from (select * from test limit 7)")):
        condition = record["reason"].partition(" (")[0]
        assert " in terms(body)" in condition
        assert to_rows(documents.execute(f"select {condition} from (select :x as body)", {"x": record["body"]})) == [
            (True,)
        ]


def test_rules_select_the_rows_that_they_count(documents):
    rules = to_records(documents.execute(f"{CLASSIFY} using tree"))
    assert [count_rows(documents, rule["rule"]) for rule in rules] == [rule["count"] for rule in rules]
    assert len(rules) > 3


@pytest.mark.parametrize("target", ["label = 'c'", "ascii(label)"])
def test_subgroups_select_the_rows_that_they_count(documents, target):
    subgroups = to_records(documents.execute(f"mine subgroups from t analyze {target}"))
    assert [count_rows(documents, row["description"]) for row in subgroups] == [row["count"] for row in subgroups]
    assert "in terms(body)" in subgroups[0]["description"]
    assert not any("comment" in row["description"] for row in subgroups)


@pytest.mark.parametrize("method", ["", "using bayes"])
def test_unrelated_text_does_not_change_a_model(db, method):
    random = np.random.default_rng(0)
    values = random.normal(size=400)
    db.register("t", pa.table({"x": values, "comment": TRAINING["comment"], "y": values > random.normal(size=400)}))
    expected = db.execute(f"mine classification from t in relevance to x analyze y {method}")
    actual = db.execute(f"mine classification from t analyze y {method}")
    assert to_rows(actual) == to_rows(expected)
    assert "excluded as free text with no term that predicts y: comment" in join_notes(actual)


@pytest.mark.slow
def test_test_rows_do_not_select_terms(db):
    """If they did, 300 terms of noise would predict random labels with an AUC near 0.9."""
    random = Random(0)
    texts = [" ".join(generate_noise(random, 30, 3_000)) for _ in range(300)]
    db.register("t", pa.table({"body": texts, "label": random.choices("ab", k=300)}))
    db.execute(f"{CLASSIFY} using logistic")
    assert get_metric(db, "auc") < 0.65


@pytest.mark.slow
def test_regression_on_text(documents):
    notes = join_notes(documents.execute("mine prediction as m from t analyze ascii(label)"))
    assert "the method is boosting" in notes
    assert get_metric(documents, "rmse") < 0.7 * get_metric(documents, "baseline")


@pytest.mark.parametrize("task", ["subgroups", "classification"])
def test_drill_through_conditions_on_a_computed_text(documents, task):
    clauses = "in relevance to upper(body) as words analyze label = 'c'" + " using tree" * (task != "subgroups")
    counts = documents.execute(f"mine {task} as m from t {clauses} top 3").to_pandas()["count"].tolist()
    assert [len(documents.execute(f"drill through m row {row}")) for row in (1, 2, 3)] == counts


def test_repeated_phrases_stay_categories(db):
    phrases = ["very high risk level", "rather low risk level", "no risk at all", "some risk of loss"] * 30
    db.register("t", pa.table({"body": phrases, "label": ["a", "b", "b", "b"] * 30}))
    assert "terms(" not in repr(db.execute(CLASSIFY))
    for task in ("classification", "subgroups", "terms"):
        assert "'high'" in repr(to_rows(db.execute(f"mine {task} from t in relevance to terms(body) analyze label")))


@pytest.mark.parametrize("method", ["bayes", "tree"])
def test_set_takes_a_text(documents, method):
    (record,) = to_records(
        documents.execute(f"mine classification from t analyze label using {method} set body = 'NUT, bolt'")
    )
    assert record["prediction"] == "b"
    assert "in terms(body)" in record["reason"]


def test_a_constant_target_has_no_subgroups(documents):
    assert not len(documents.execute("mine subgroups from t in relevance to body analyze label = 'z'"))


@pytest.mark.parametrize("method", ["bayes", "tree"])
def test_exports(documents, tmp_path, method):
    documents.execute(f"{CLASSIFY} using {method} with holdout 0")
    expected = documents.execute("predict m from test").to_pandas()
    documents.execute(f"export model m to '{tmp_path}/m.json'")
    documents.execute(f"export model m to '{tmp_path}/m.sql'")
    with dmql.connect() as connection:
        connection.register("test", TEST)
        connection.execute(f"load model '{tmp_path}/m.json' as m")
        assert connection.execute("predict m from test").to_pandas().equals(expected)
    with duckdb.connect() as connection:
        connection.register("t", TEST)
        exported = connection.sql((tmp_path / "m.sql").read_text()).df()
    assert exported["probability"].tolist() == pytest.approx(expected["probability"].tolist())
    for target in ("'{}/p.sql' with dialect 'postgres'", "'{}/m.pmml'"):
        assert (
            "splits body into terms" in capture_error(documents, f"export model m to {target.format(tmp_path)}").message
        )


@pytest.mark.parametrize("method", ["bayes", "tree"])
def test_a_prepared_view_whose_name_needs_quotes(documents, method):
    documents.execute("""create table u as select label, body as "it's a ""b" from t""")
    documents.execute("""prepare u as v fill "it's a ""b" with 'apple pear'""")
    documents.execute(f"mine classification as m from v analyze label using {method}")
    assert get_metric(documents, "accuracy") > 0.7
    assert len(documents.execute("predict m from u")) == 400


@pytest.mark.slow
def test_superstore_product_names(db, real_data):
    db.execute(f"load '{real_data / 'superstore.csv'}' as t with encoding 'cp1252'")
    db.execute(
        'mine classification as m from t in relevance to "Product Name" analyze "Sub-Category" per "Product Name"'
    )
    assert get_metric(db, "accuracy") > 0.88
    assert "the method is bayes" in join_notes(db.execute('classify t by "Sub-Category"'))


def test_test_rows_do_not_choose_the_method(documents, monkeypatch):
    row_counts, measure = [], text_default.measure_text_importance

    def record_row_count(training, data, context):
        row_counts.append(len(data.targets))
        return measure(training, data, context)

    monkeypatch.setattr(text_default, "measure_text_importance", record_row_count)
    documents.execute(
        "mine classification as m from (select *, len(comment) as size from t) analyze label with folds 2"
    )
    assert row_counts == [200, 200]
    assert get_metric(documents, "accuracy") > 0.75


def test_other_tasks_exclude_free_text_by_that_name(documents):
    notes = documents.execute("cluster (select comment, md5(comment) as token, len(body) as size from t) into 2").notes
    assert {"excluded as free text: comment", "excluded as identifiers: token"} <= set(notes)


@pytest.mark.parametrize("attributes", ["in relevance to body", ""])
@pytest.mark.parametrize("space", ["\r\n", "\t", "\N{NO-BREAK SPACE}", "\N{IDEOGRAPHIC SPACE}"])
def test_other_spaces_separate_words(documents, attributes, space):
    statement = f"mine classification from (select replace(body, ' ', :space) as body, label from t) {attributes}"
    actual, expected = (documents.execute(f"{statement} analyze label", {"space": text}) for text in (space, " "))
    assert "the method is bayes" in join_notes(expected)
    assert to_rows(actual) == to_rows(expected)


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_sentences_among_single_words_are_text_in_any_row_order(documents, order):
    rows = "select body, label from t union all select 'w' || range, 'a' from range(5000)"
    documents.execute(f"create table mixed as from ({rows}) order by body like '% %' {order}, body")
    assert "the method is bayes" in join_notes(documents.execute("classify mixed by label in relevance to body"))
