"""Scores exported PMML with pypmml, and compares it with `predict`."""

import json
import shutil
from random import Random

import pytest
from pytest import approx

from tests.connectors.conftest import build_edge_case_table
from tests.connectors.test_exported_formulas import PRODUCTIONS, SOURCE, expand_template
from tests.mining.supervised.support import make_noisy_table
from tests.mining.supervised.test_model_files import ATTRIBUTES, STATEMENTS, prepare_tables
from tests.support import capture_error, to_records

pytestmark = pytest.mark.slow


@pytest.fixture
def assert_pmml_equals_predict(db, tmp_path):
    if not shutil.which("java"):
        pytest.skip("pypmml needs Java")
    from pypmml import Model

    def assert_equal_scores(table):
        db.execute("export model m to :path with overwrite", {"path": tmp_path / "m.pmml"})
        model, expected = Model.load(str(tmp_path / "m.pmml")), to_records(db.execute(f"predict m from {table}"))
        rows = [{name: row[name] for name in model.inputNames if row[name] is not None} for row in expected]
        scored = json.loads(model.predict(json.dumps(rows, default=lambda x: getattr(x, "isoformat", x.__str__)())))
        for actual, row in zip(scored, expected, strict=True):
            if "probability" in row:
                label = row["prediction"] if isinstance(row["prediction"], str) else json.dumps(row["prediction"])
                probabilities = sorted(value for name, value in actual.items() if name.startswith("probability("))
                assert actual[f"probability({label})"] == approx(row["probability"], abs=1e-9)
                assert actual["prediction"] == row["prediction"] or probabilities[-1] == approx(probabilities[-2])
            else:
                assert actual["prediction"] == approx(row["prediction"], abs=1e-6)

    return assert_equal_scores


@pytest.mark.parametrize("statement", STATEMENTS)
def test_every_method(db, assert_pmml_equals_predict, statement):
    prepare_tables(db)
    db.execute(f"{statement} from clean {ATTRIBUTES} with holdout 0")
    assert_pmml_equals_predict("later")


@pytest.mark.parametrize(
    ("target", "method"),
    [("amount > 0", "boosting"), ("sign(amount)", "logistic"), ("amount > 0", "neural"), ("amount > 99", "bayes")],
)
def test_class_types_bins_and_special_characters_in_categories(db, assert_pmml_equals_predict, target, method):
    db.register("t", make_noisy_table(150, 1, kinds=[" a", "a", "", '<&"\n']))
    db.execute("prepare t as clean bin x into 4 smooth n into 3 fill side with mode")
    attributes = "x, n, kind, side, kind = '<&\"\n' and side = 'left' as is_quoted"
    db.execute(f"classify clean as m by {target} using {method} in relevance to {attributes} with holdout 0")
    assert_pmml_equals_predict("t")


@pytest.mark.parametrize("kind", PRODUCTIONS)
def test_generated_expressions(db, assert_pmml_equals_predict, kind):
    db.register("traps", build_edge_case_table())
    db.execute(f"create table t as from ({SOURCE.format('traps')}) where n is null or n < 100 limit 80")
    db.execute("update t set x = 7 where x > 100")
    random = Random(15)
    expressions = dict.fromkeys(expand_template(template, random) for template in PRODUCTIONS[kind])
    attributes = ", ".join(f"{expression} as a{index}" for index, expression in enumerate(expressions))
    source = "(select *, sin(row_number() over ()) as y from t)"
    db.execute(f"mine prediction as m from {source} analyze y using linear with holdout 0 in relevance to {attributes}")
    assert_pmml_equals_predict("t")


def test_derived_features(db, assert_pmml_equals_predict):
    db.execute(
        "create table t as select timestamp '1899-12-30' + to_seconds(range * 77_777_777) as created, "
        "created::time as opened, timezone('UTC', created + interval 9 hour) as closed, 10_001 + range % 3 as zip, "
        "sin(range) as y from range(90)"
    )
    assert len(db.execute("mine prediction as m from t analyze y using linear with holdout 0")["importance"]) == 10
    assert_pmml_equals_predict("t")


@pytest.mark.parametrize("timezone", ["America/New_York", "GMT+05:30"])
def test_calendar_parts_in_a_timezone(db, assert_pmml_equals_predict, timezone):
    db.execute(
        f"set timezone = '{timezone}'; "
        "create table t as select to_timestamp(range * 17_777_777) as created, sin(range) as y from range(90); "
        "mine prediction as m from t analyze y using linear with holdout 0; set timezone = 'UTC'"
    )
    assert_pmml_equals_predict("t")


def test_the_prefix_of_a_postal_code(db, assert_pmml_equals_predict):
    db.execute(
        "create table t as select 10_000 + range * 7 as zip, 'A' || range % 1_100 as postcode, sin(range) as y "
        "from range(1_200); mine prediction as m from t analyze y using linear with holdout 0"
    )
    assert {row["attribute"] for row in to_records(db.execute("from m.importance"))} == {
        "floor(zip / 10)",
        "left(postcode, 4)",
    }
    assert_pmml_equals_predict("(from t where zip % 100 < 3)")


def test_generalized_attributes(db, assert_pmml_equals_predict):
    db.execute("use database demo")
    levels = "major, birth_date, birth_place"
    db.execute(
        f"mine prediction as m from students analyze gpa using linear in relevance to {levels} generalize {levels}"
    )
    assert_pmml_equals_predict("(from students limit 30)")


@pytest.mark.parametrize("expression", ["upper(kind)", "kind < 'b'", "x / (n + 1) > 0", "n % 3"])
def test_an_expression_with_no_exact_translation_is_rejected(db, tmp_path, expression):
    db.register("t", make_noisy_table(50, 1))
    db.execute(f"mine prediction as m from t analyze amount using linear in relevance to {expression} as a")
    error = capture_error(db, "export model m to :path", {"path": tmp_path / "m.pmml"})
    assert "in the attribute a has no exact translation to PMML" in error.message
    assert not (tmp_path / "m.pmml").exists()
