"""Tests the notes and captions that qualify a model: collinearity, leakage, training rows and truncated trees."""

import numpy as np
import pytest

from dmql.mining.supervised.charts import CLASSIFIER_CHARTS
from tests.mining.supervised.support import make_noisy_table, register_columns
from tests.support import join_notes, to_rows

TRAINING_ROWS, SAME_SOURCE = "these are the model's training rows", "was trained on this source"


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ("round(a * 1.8 + 32) as fahrenheit", ["a, fahrenheit"]),
        ("a + b as total", ["a, b, total"]),
        ("a > 20 as is_hot, (a > 20)::text as hot", ["is_hot, hot"]),
        ("a + c as correlated", []),
    ],
)
def test_collinear_attributes_are_named(db, columns, expected):
    a, b, c, y = np.random.default_rng(0).normal(20, 8, (4, 300))
    register_columns(db, "t", a=a, b=b, c=c, y=y)
    result = db.execute(f"mine prediction from (select a, b, y, {columns} from t) analyze y using linear")
    assert [note.partition(": ")[2] for note in result.notes if "collinear" in note] == expected


@pytest.mark.parametrize(
    ("target", "expected"),
    [("a + b", ["a, b"]), ("round(a + b - c + d)", ["a, b, c, d"]), ("a * b / d", ["a, b, d"]), ("a + b + e", [])],
)
def test_a_target_computed_from_several_attributes_is_leakage(db, target, expected):
    register_columns(db, "t", **dict(zip("abcde", np.random.default_rng(0).uniform(1, 500, (5, 300)), strict=True)))
    source = f"(select case when e > 10 then a end as a, b, c, d, {target} as y from t)"
    notes = db.execute(f"mine prediction from {source} analyze y using linear with holdout 0").notes
    assert [note.split(": ")[1].split(" together")[0] for note in notes if "leakage" in note] == expected


@pytest.mark.slow
def test_bikeshare_count_leaks_from_its_parts(db, real_data):
    db.execute("load :path as t", {"path": real_data / "bikeshare.csv"})
    assert "casual, registered together" in join_notes(db.execute("mine prediction from t analyze count using linear"))


@pytest.mark.parametrize(
    ("training", "evaluated", "expected"),
    [
        ("t", "t", [TRAINING_ROWS]),
        ("t with holdout 0", "T", [TRAINING_ROWS]),
        ("t", "(from t order by amount)", [TRAINING_ROWS]),
        ("t where n < 3", "t where n < 3", [TRAINING_ROWS]),
        ("t", "t where n < 3", [SAME_SOURCE]),
        ("t where n < 3", "t", [SAME_SOURCE]),
        ("t where n < 3", "t where n >= 3", []),
        ("t", "later", []),
        ("t with holdout 0", "later", []),
    ],
)
def test_evaluate_reports_training_rows(db, training, evaluated, expected):
    db.register("t", make_noisy_table(200, 1))
    db.register("later", make_noisy_table(200, 2))
    notes = join_notes(db.execute(f"classify {training} as m by label using bayes; evaluate m from {evaluated}"))
    assert [text for text in (TRAINING_ROWS, SAME_SOURCE) if text in notes] == expected


@pytest.mark.parametrize("clause", ["top 8", "such that count > 20"])
def test_a_tree_chart_gives_the_models_rule_count(demo, clause):
    statement = "classify loans by outcome using cart with unpruned max_leaves 40 holdout 0"
    rule_count = len(to_rows(demo.execute(statement)))
    chart = CLASSIFIER_CHARTS.default(demo.execute(f"{statement} {clause}")._presentation.table)
    assert f"the full tree has {rule_count} rules" in chart.caption
