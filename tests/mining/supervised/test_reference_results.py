import pytest
from pytest import approx

from tests.mining.supervised.support import WEATHER, read_metrics, register_columns
from tests.support import capture_error, join_notes, to_records, to_rows


@pytest.fixture
def weather(db):
    db.execute(WEATHER)
    return db


def test_id3_gives_quinlans_tree(weather):
    assert to_rows(weather.execute("classify nominal by play using id3 with holdout 0")) == [
        ("outlook = 'overcast'", "yes", 4, 1),
        ("outlook = 'rainy' and windy = false", "yes", 3, 1),
        ("outlook = 'rainy' and windy = true", "no", 2, 1),
        ("outlook = 'sunny' and humidity = 'high'", "no", 3, 1),
        ("outlook = 'sunny' and humidity = 'normal'", "yes", 2, 1),
    ]


def test_c45_needs_average_gain_and_uses_data_values_as_thresholds(weather):
    rules = [row[0] for row in to_rows(weather.execute("classify measured by play using c45 with holdout 0"))]
    assert len(rules) == 5
    assert all(rule.startswith("outlook") for rule in rules)
    assert "outlook = 'sunny' and humidity <= 75" in rules


def test_c45_distributes_a_row_with_a_missing_value(weather):
    weather.execute("classify measured as m by play using c45 with holdout 0")
    (row,) = to_records(weather.execute("predict m from (select 'sunny' as outlook, null as humidity, true as windy)"))
    assert (row["prediction"], row["probability"]) == ("no", approx(0.6))
    assert row["reason"] == "outlook = 'sunny' and humidity is null"
    (row,) = to_records(weather.execute("predict m from (select null as outlook, 90 as humidity, false as windy)"))
    assert (row["prediction"], row["probability"]) == ("yes", approx(9 / 14))


def test_cart_splits_overcast_from_the_rest(weather):
    actual = to_rows(weather.execute("classify nominal by play using cart with unpruned holdout 0"))
    assert ("outlook = 'overcast'", "yes", 4, 1) in actual
    assert all(rule.startswith("outlook") and confidence == 1 for rule, _, _, confidence in actual)


def test_bayes_gives_the_textbooks_probability(weather):
    weather.execute("classify nominal as m by play using bayes with smoothing 0 holdout 0")
    day = "select 'sunny' as outlook, 'cool' as temperature, 'high' as humidity, true as windy"
    (row,) = to_records(weather.execute(f"predict m from ({day})"))
    assert (row["prediction"], row["probability"]) == ("no", approx(0.795417, abs=1e-6))


@pytest.mark.parametrize("method", ["c45 with", "id3 with", "cart with", "bayes with smoothing 0"])
def test_an_unseen_value_gets_the_overall_majority_and_a_note(db, method):
    register_columns(db, "t", colour=["red"] * 3 + ["blue"] * 2, label=list("yyynn"))
    scored = db.execute(f"classify t as m by label using {method} holdout 0; predict m from (select 'green' as colour)")
    assert to_rows(scored)[0][1:3] == ("y", approx(0.6))
    assert "'green'" in join_notes(scored)


@pytest.mark.parametrize("method", ["c45", "id3", "cart"])
def test_thresholds_keep_every_digit(db, method):
    register_columns(db, "t", x=list(range(20240101, 20240106)), label=list("aaabb"))
    scored = db.execute(f"classify t as m by label using {method} with holdout 0; predict m from t")
    assert [row["prediction"] for row in to_records(scored)] == list("aaabb")


@pytest.mark.parametrize("method", ["c45", "bayes"])
def test_an_identifier_is_excluded(db, method):
    register_columns(db, "t", id=list(range(1, 9)), x=list("pppqpqqq"), label=list("yyyynnnn"))
    result = db.execute(f"classify t by label using {method} with holdout 0")
    assert "excluded as identifiers: id" in join_notes(result)
    assert not any(row[0].startswith("id") for row in to_rows(result))


@pytest.mark.parametrize("method", ["c45 with", "id3 with", "cart with unpruned"])
def test_leaves_with_the_same_class_are_merged(db, method):
    register_columns(db, "t", x=[0] * 4 + [1] * 4, label=list("yyyyyyyn"))
    assert to_rows(db.execute(f"classify t by label using {method} holdout 0")) == [("true", "y", 8, 7 / 8)]


@pytest.mark.parametrize("method", ["id3 with", "cart with unpruned"])
def test_exclusive_or_is_learned(db, method):
    register_columns(db, "t", a=list("ppqq"), b=list("pqpq"), label=list("nyyn"))
    assert [row[3] for row in to_rows(db.execute(f"classify t by label using {method} holdout 0"))] == [1] * 4


@pytest.mark.slow
def test_c45_is_as_accurate_as_j48_with_trees_of_its_size(db, real_data):
    """J48 counts 11 empty leaves in soybean's 61."""
    j48 = {"contact-lenses": (4, 83.3), "vote": (6, 96.3), "breast-cancer": (4, 75.5)}
    j48 |= {"labor": (3, 73.7), "diabetes": (20, 73.8), "soybean": (50, 91.5)}
    differences = []
    for name, (leaves, accuracy) in j48.items():
        target = db.execute("load :path as t; select * from t", {"path": real_data / f"{name}.arff"}).columns[-1]
        metrics = read_metrics(db.execute(f'classify t by "{target}" using c45 with folds 10'))
        assert metrics["leaves"] == leaves
        differences.append(100 * metrics["accuracy"] - accuracy)
    assert sum(differences) / len(differences) >= -1


def test_adult(db, real_data):
    columns = "age, work, weight, school, years, marital, job, kin, race, sex, gain, loss, hours, country, class"
    db.execute(
        f"load :train as adult ({columns}) with missing '?'; load :test as later like adult",
        {"train": real_data / "adult.data", "test": real_data / "adult.test"},
    )
    db.execute("classify adult as m by class with holdout 0")
    message = capture_error(db, "evaluate m from later").message
    assert "'>50K.'" in message
    assert "'>50K'" in message
    evaluate = "evaluate m from (select * replace (rtrim(class, '.') as class) from later)"
    assert read_metrics(db.execute(evaluate))["accuracy"] >= 0.855
    assert len(db.execute("classify adult as m by class using cart with max_leaves 8 holdout 0")) <= 8
    assert read_metrics(db.execute(evaluate))["accuracy"] >= 0.84
