from collections import defaultdict

import numpy as np
import pytest
from pytest import approx
from sklearn.tree import DecisionTreeClassifier

from dmql.mining.supervised.estimator import TrainingData
from dmql.mining.supervised.inner_folds import make_inner_folds
from tests.mining.supervised.support import WEATHER, make_noisy_table, read_metrics, register_columns
from tests.support import to_records, to_rows


def assert_counts_match_sql(db, rules):
    for row in rules:
        assert to_rows(db.execute(f"select count(*) from t where {row['rule']}")) == [(row["count"],)]


@pytest.mark.parametrize("row_count", [5_000, 150_000])
def test_finds_a_risk_factor_in_a_rare_class(db, row_count):
    random = np.random.default_rng(0)
    smoker = random.random(row_count) < 0.2
    ill = random.random(row_count) < np.where(smoker, 0.2, 0.01)
    register_columns(db, "t", age=random.integers(18, 90, row_count), smoker=smoker, ill=ill)
    result = db.execute("classify t by ill" if row_count == 5_000 else "classify t by ill with holdout 0")
    assert to_rows(result) == [
        (
            f"smoker = {str(value).lower()}",
            False,
            np.sum(smoker == value),
            approx(1 - ill[smoker == value].mean(), abs=0.02),
        )
        for value in (False, True)
    ]
    if row_count == 5_000:
        assert read_metrics(result)["auc"] > 0.78
        assert any("`using auto`" in note for note in result.notes)


def test_unpruned_leaves_are_those_of_best_first_entropy_splits(db):
    random = np.random.default_rng(1)
    x = random.normal(size=(2_000, 3)).round(3)
    y = np.digitize(x[:, 0] + x[:, 1] * x[:, 2] + random.normal(size=2_000), [-1, 1])
    register_columns(db, "t", a=x[:, 0], b=x[:, 1], c=x[:, 2], y=y)
    rules = to_records(db.execute("classify t by y with unpruned max_leaves 12 min_leaf 20 holdout 0"))
    oracle = DecisionTreeClassifier(criterion="entropy", max_leaf_nodes=12, min_samples_leaf=20).fit(x, y)
    assert [row["count"] for row in rules] == sorted(np.unique_counts(oracle.apply(x)).counts, reverse=True)
    assert_counts_match_sql(db, rules)


def test_small_tables_are_split_and_estimates_are_shrunk(db):
    db.execute(WEATHER)
    rows = to_rows(db.execute("classify nominal by play with holdout 0"))
    assert rows[0] == ("outlook = 'overcast'", "yes", 4, approx((4 + 9 / 14) / 5))
    assert len(rows) == 5


def test_noise_is_seldom_split(db):
    """On 60 rows, some pruned tree often has a lower held-out loss than the root by chance."""
    leaf_counts = []
    for seed in range(20):
        random = np.random.default_rng(seed)
        features = {f"x{index}": values for index, values in enumerate(random.normal(size=(60, 8)).T)}
        register_columns(db, "t", **features, y=random.random(60) < 0.4)
        leaf_counts.append(len(to_rows(db.execute("classify t by y with holdout 0"))))
    assert leaf_counts.count(1) >= 17


def test_has_at_most_32_leaves_and_ignores_row_order(db):
    table = make_noisy_table(4_000, 2).drop_columns("amount")
    db.register("t", table)
    db.register("shuffled", table.take(np.random.default_rng(0).permutation(4_000)))
    rules = to_records(db.execute("classify t by label with holdout 0"))
    assert 16 < len(rules) <= 32
    assert rules == to_records(db.execute("classify shuffled by label with holdout 0"))
    assert_counts_match_sql(db, rules)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "row_count", "distinct_count"),
    [
        ("classify {} by y > 1", 110_000, 10**6),
        ("classify {} by y > 1", 110_000, 6),
        ("classify {} by y > 1 using cart", 51_000, 10**6),
        ("mine regression from {} analyze y", 600, 10**6),
    ],
)
def test_samples_and_inner_folds_ignore_row_order(db, statement, row_count, distinct_count):
    random = np.random.default_rng(0)
    a, b = random.integers(distinct_count, size=(2, row_count)) / distinct_count
    columns = {"a": a, "b": b, "y": (3 * a * b + random.normal(size=row_count)).round()}
    register_columns(db, "t", **columns)
    register_columns(db, "reordered", **{name: values[::-1] for name, values in columns.items()})
    actual, expected = (
        to_rows(db.execute(f"{statement.format(table)} with max_leaves 12 holdout 0")) for table in ("reordered", "t")
    )
    assert len(expected) > 1
    assert actual == expected


@pytest.mark.parametrize("method", ["tree", "cart"])
def test_pruning_does_not_reward_memorizing_entities(db, method):
    random = np.random.default_rng(3)
    patients = np.arange(60).repeat(20)
    features = {name: random.normal(size=60)[patients] for name in ("a", "b", "c")}
    register_columns(
        db, "t", patient=patients, visit=np.arange(1_200), **features, y=(random.random(60) < 0.5)[patients]
    )
    statement = f"classify t by y in relevance to a, b, c using {method}"
    assert read_metrics(db.execute(f"{statement} per row"))["leaves"] > 10
    assert read_metrics(db.execute(f"{statement} per patient"))["leaves"] <= 4
    db.execute("create table visits as select * rename (patient as patient_id) from t")
    statement = statement.replace("classify t", "classify visits")
    assert to_rows(db.execute(f"{statement} with holdout 0")) == to_rows(db.execute(f"{statement} per patient_id"))


@pytest.mark.parametrize("has_groups", [False, True])
def test_inner_folds_train_on_earlier_rows_of_other_groups(has_groups):
    times = np.arange(600) // 2 - 1
    groups = (times + np.arange(600) % 7) // 10 if has_groups else None
    folds = make_inner_folds(TrainingData((), np.arange(600) % 2, groups, times), 5, 0, has_classes=True)
    assert len(folds) == 5
    assert folds[0].is_test[-1]
    for is_training, is_test in folds:
        assert 0 <= times[is_training].min() <= times[is_training].max() < times[is_test].min()
        assert groups is None or set(groups[is_training]).isdisjoint(groups[is_test])


def test_option_tree_predicts_the_mean_of_the_matching_rules(db):
    random = np.random.default_rng(4)
    x = random.normal(size=(500, 4)).round(2)
    kind = random.choice(list("pqr"), 500)
    y = x.sum(axis=1) + 1.5 * (kind == "q") + random.normal(size=500) > 0
    register_columns(db, "t", id=np.arange(500), **dict(zip("abcd", x.T, strict=True)), kind=kind, y=y)
    result = db.execute("classify t as m by y using option_tree with max_leaves 8 holdout 0")
    assert result.columns == ["rule", "class", "count", "confidence", "option"]
    by_root = defaultdict(lambda: [[] for _ in range(500)])
    for row in to_records(result):
        matches = to_rows(db.execute(f"select id from t where {row['rule']}"))
        assert len(matches) == row["count"]
        for (index,) in matches:
            by_root[row["option"][0]][index].append(row["confidence"] if row["class"] else 1 - row["confidence"])
    assert 1 < len(by_root) <= 5
    assert 1 < max(len(options) for root in by_root.values() for options in root) <= 5
    expected = np.mean([list(map(np.mean, root)) for root in by_root.values()], axis=0)
    scored = sorted((row["id"], row["probability"]) for row in to_records(db.execute("predict m from t for true")))
    assert [probability for _, probability in scored] == approx(expected)


@pytest.mark.slow
def test_accuracy_on_real_tables(db, real_data):
    db.execute("load :path as telco", {"path": real_data / "telco_churn.csv"})
    assert read_metrics(db.execute("classify telco by Churn"))["auc"] > 0.825
    db.execute("load :path as soybean", {"path": real_data / "soybean.arff"})
    metrics = read_metrics(db.execute("classify soybean by class"))
    assert metrics["accuracy"] > 0.85
    assert metrics["leaves"] <= 32
