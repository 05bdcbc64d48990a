import pickle

import pytest

import dmql
from tests.support import to_rows

HUGE = "(select range % 7 as x, range::text as text, range % 2 as y from range(10000000000))"


def explain_statement(db, statement):
    return "\n".join(line for (line,) in to_rows(db.execute(f"explain {statement}")))


@pytest.mark.parametrize(
    ("statement", "operator"),
    [
        (f"mine classification from {HUGE} analyze y", "TrainModel"),
        (f"mine classification from {HUGE} analyze y using bayes", "TrainModel"),
        (f"mine classification from {HUGE} analyze y generalize x", "TrainModel"),
        (f"mine prediction from (from {HUGE} where random() < 0.5) analyze y", "TrainModel"),
        (f"mine reducts from {HUGE} analyze y", "FindReducts"),
        (f"mine approximations from {HUGE} analyze y", "ApproximateClasses"),
        (f"predict m from (select text as x from {HUGE})", "PredictInMemory"),
        (f"predict m from (select text as x from {HUGE}) top 3", "PredictInSql"),
        (f"predict m from (from {HUGE} where random() < 0.5)", "MaterializeAndScore"),
        (f"evaluate m from (select x, text as y from {HUGE})", "EvaluateModel"),
    ],
)
def test_explain_does_not_scan_the_source(statement, operator):
    with dmql.connect(timeout=120) as db:
        db.execute("classify (select range % 7 as x, (x > 3)::int as y from range(50)) as m by y with holdout 0")
        assert operator in explain_statement(db, statement)


def test_explain_analyze_lists_the_training_operators(demo):
    plan = explain_statement(demo, "analyze classify loans by outcome using bayes")
    assert all(name in plan for name in ("ProfileTarget", "DetectLeakage", "FitModel", "ValidateModel"))


def test_explain_shows_the_split_clauses(demo):
    plan = explain_statement(demo, "classify loans by outcome per purpose over loan_id")
    assert "key: purpose" in plan
    assert "time: loan_id" in plan


def test_sql_scoring_is_replanned_for_null_inputs(db):
    db.execute("classify (select range % 4 as x, x > 0 as y from range(40)) as m by y with holdout 0")
    statement = "predict m from (select null::int as x) top 1"
    assert "assumed_non_null: x" in explain_statement(db, statement)
    assert to_rows(db.execute(statement)) == [(None, True, 0.75, "x is null")]


def test_a_tree_result_is_picklable(demo):
    table = demo.execute("classify loans by outcome with holdout 0 display as tree")._presentation.table
    assert pickle.loads(pickle.dumps(table)) == table
