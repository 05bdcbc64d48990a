from collections import Counter
from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pytest import approx
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import dmql
from dmql.kernels.trees import builder
from tests.mining.supervised.support import export_model_json, make_noisy_table, read_metrics, register_columns
from tests.oracles.trees import build_id3_leaves, compute_gain_factor, compute_probabilities
from tests.support import join_notes, to_records, to_rows

ATTRIBUTES = "in relevance to x, n, kind, side"


@pytest.mark.parametrize("seed", range(8))
def test_id3_leaves_match_the_oracle(db, seed):
    table = make_noisy_table(25, seed, missing=0.08 * (seed % 2)).drop_columns("amount")
    db.register("t", table)
    actual = to_rows(db.execute("classify t by label using id3 with holdout 0"))
    expected = build_id3_leaves([(row, 1.0) for row in table.to_pylist()], "label")
    assert [row[2] for row in actual] == approx([sum(leaf.values()) for leaf in expected])
    assert [row[2] * row[3] for row in actual] == approx([max(leaf.values()) for leaf in expected])


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("method", ["c45 with", "id3 with", "cart with unpruned"])
def test_predictions_match_the_oracle_traversal(db, tmp_path, method, classes):
    db.register("t", make_noisy_table(300, 1, classes=classes))
    db.register("later", make_noisy_table(120, 2, missing=0.3, kinds="abcde"))
    db.execute(f"classify t as m by label {ATTRIBUTES} using {method} holdout 0")
    tree = export_model_json(db, "m", tmp_path)["parameters"]
    scored = to_records(db.execute("predict m from later for 'c1'"))
    assert [row["probability"] for row in scored] == approx([compute_probabilities(tree, row)[1] for row in scored])


@pytest.mark.slow
@pytest.mark.parametrize(("method", "missing"), [("id3", 0), ("cart", 0), ("cart", 0.2)])
def test_a_large_tree_matches_its_exported_sql(db, tmp_path, monkeypatch, method, missing):
    monkeypatch.setattr("dmql.mining.supervised.tree_predictor._MAX_FRACTIONAL_ROWS", 200)
    db.register("t", make_noisy_table(4000, 1, missing=missing, classes=5, kinds="abcdefgh"))
    db.register("later", make_noisy_table(500, 2, missing=0.1, kinds="abcdefghi"))
    db.execute(f"classify t as m by label {ATTRIBUTES} using {method} with unpruned max_depth 9 holdout 0")
    db.execute("export model m to :path with source 'later'", {"path": tmp_path / "m.sql"})
    actual, exported = (
        to_records(db.execute("predict m from later")),
        to_records(db.execute((tmp_path / "m.sql").read_text())),
    )
    assert [row.pop("probability") for row in actual] == approx([row.pop("probability") for row in exported], 1e-12)
    assert actual == exported


@pytest.mark.parametrize("statement", ["from later for 'c1' top 40", "from (from later order by x) top 7"])
def test_top_rows_match_between_sql_and_array_scoring(db, monkeypatch, statement):
    db.register("t", make_noisy_table(300, 1))
    db.register("later", make_noisy_table(200, 2, missing=0.1, kinds="abcde"))
    db.execute(f"classify t as m by label {ATTRIBUTES} using cart with unpruned max_depth 4 holdout 0")
    by_sql = db.execute(f"predict m {statement}")
    monkeypatch.setattr("dmql.mining.supervised.trees._MAX_SQL_NODES", 0)
    by_arrays = db.execute(f"predict m {statement}")
    assert (to_rows(by_arrays), by_arrays.notes) == (to_rows(by_sql), by_sql.notes)


@pytest.mark.parametrize("row_count", [400, 70_000])
@pytest.mark.parametrize(("method", "missing"), [("c45", 0), ("cart", 0.1)])
def test_a_rule_is_sql_that_selects_exactly_its_rows(db, method, missing, row_count):
    """After subtree raising too, and after a large table's pruning rows have joined the tree."""
    db.register("t", make_noisy_table(row_count, 3, missing=missing, kinds="abcdefghijkl"))
    actual = to_records(db.execute(f"classify t by label {ATTRIBUTES} using {method} with max_leaves 60 holdout 0"))
    counts = ", ".join(f"count(*) filter ({row['rule']})" for row in actual)
    assert list(to_rows(db.execute(f"select {counts} from t"))[0]) == [row["count"] for row in actual]
    assert sum(row["count"] for row in actual) == row_count


def test_fractional_counts_sum_to_the_row_count_at_any_thread_count():
    table, results = make_noisy_table(80_000, 4, missing=0.2), []
    for threads in (1, 3):
        with dmql.connect(threads=threads) as db:
            db.register("t", table)
            results.append(to_rows(db.execute(f"classify t by label {ATTRIBUTES} with max_depth 6 holdout 0")))
    assert results[0] == results[1]
    assert sum(row[2] for row in results[0]) == approx(80_000)


@pytest.mark.parametrize(("row_count", "digits"), [(500, 3), (60_000, 1)])
def test_gini_and_variance_agree_with_scikit_learn(db, row_count, digits):
    """The large table has few enough values for its bins to be exact, and its count tables are subtracted."""
    random = np.random.default_rng(0)
    matrix = random.uniform(-3, 3, size=(row_count, 3)).round(digits)
    amount = matrix[:, 0] * matrix[:, 1] + matrix[:, 2] + random.normal(size=row_count)
    register_columns(db, "t", a=matrix[:, 0], b=matrix[:, 1], c=matrix[:, 2], amount=amount, label=amount > 0)
    options = "in relevance to a, b, c with unpruned max_depth 4 min_leaf 20 holdout 0"
    actual = db.execute(f"mine prediction as m from t analyze amount {options}; predict m from t").to_pandas()
    reference = DecisionTreeRegressor(max_depth=4, min_samples_leaf=20).fit(matrix, amount)
    np.testing.assert_allclose(actual["prediction"], reference.predict(matrix), atol=1e-9)
    actual = db.execute(f"classify t as m by label using cart {options}; predict m from t").to_pandas()
    reference = DecisionTreeClassifier(max_depth=4, min_samples_leaf=20).fit(matrix, amount > 0)
    assert (actual["prediction"] == reference.predict(matrix)).all()


def test_max_leaves_keeps_the_best_splits_first(db):
    table = make_noisy_table(400, 5, missing=0)
    db.register("t", table)
    options = "in relevance to x, n with unpruned max_leaves 7 min_leaf 1 holdout 0"
    actual = db.execute(f"mine prediction from t analyze amount {options}").to_pandas()
    matrix = np.column_stack([table["x"], table["n"]])
    reference = DecisionTreeRegressor(max_leaf_nodes=7).fit(matrix, table["amount"])
    assert sorted(actual["value"]) == approx(sorted(set(reference.predict(matrix))))


@pytest.mark.parametrize(("classes", "kinds"), [(2, 12), (4, 7)])
def test_cart_finds_the_best_subset_of_categories(db, tmp_path, classes, kinds):
    random = np.random.default_rng(classes)
    kind = random.integers(kinds, size=400)
    label = np.where(random.random(400) < 0.5, kind * 5 % classes, random.integers(classes, size=400))
    register_columns(db, "t", kind=[f"k{code}" for code in kind], label=label)

    def compute_gini(counts):
        return sum(counts) - sum(count * count for count in counts) / sum(counts)

    subsets = (np.isin(kind, codes) for size in range(1, kinds) for codes in combinations(range(kinds), size))
    best = min(compute_gini(np.bincount(label[mask])) + compute_gini(np.bincount(label[~mask])) for mask in subsets)
    db.execute("classify t as m by label using cart with unpruned max_depth 1 holdout 0")
    assert sum(
        compute_gini(node["outcome"]) for node in export_model_json(db, "m", tmp_path)["parameters"]["nodes"][1:]
    ) == approx(best)


def test_cart_splits_on_missingness(db):
    register_columns(db, "t", x=[1, 2, 3, None, None, None], label=list("aaabbb"))
    actual = to_rows(db.execute("classify t by label using cart with holdout 0"))
    assert [row[:2] for row in actual] == [("x is null", "b"), ("x is not null", "a")]


@pytest.mark.parametrize("row_count", [600, 60_000])
def test_cost_complexity_pruning_removes_noise_splits(db, row_count):
    random = np.random.default_rng(1)
    x, other = random.random(row_count), random.random(row_count)
    register_columns(db, "t", x=x, other=other, label=(x > 0.5) ^ (random.random(row_count) < 0.15))
    assert len(db.execute("classify t by label using cart with max_depth 12 holdout 0")) == 2


def test_a_high_cardinality_attribute_does_not_mask_a_predictive_one(db):
    random = np.random.default_rng(0)
    is_large, cut = np.arange(3000) < 90, random.integers(2, size=3000)
    amount = is_large * (1000 + 300 * cut + random.normal(0, 100, 3000))
    register_columns(
        db, "t", large=is_large, cut=cut, who=[f"n{code}" for code in random.integers(600, size=3000)], amount=amount
    )
    actual = to_records(db.execute("mine prediction from t analyze amount with holdout 0"))
    assert [row["rule"] for row in actual] == [
        "large = false",
        "large = true and cut <= 0.5",
        "large = true and cut > 0.5",
    ]


TREE_STATEMENTS = [
    *(f"classify t by y using {method}" for method in ("id3", "c45", "cart")),
    "mine prediction from t analyze y::int",
]


def register_zip_table(db, seed, compute_rates, zip_count=400):
    random = np.random.default_rng(seed)
    x, codes = random.integers(100, size=2000), random.integers(zip_count, size=2000)
    register_columns(db, "t", x=x, zip=[f"z{code}" for code in codes], y=random.random(2000) < compute_rates(x, codes))


@pytest.mark.parametrize(("seed", "zip_count"), [(0, 400), (1, 400), (2, 150), (3, 700)])
@pytest.mark.parametrize("statement", TREE_STATEMENTS)
def test_a_high_cardinality_noise_attribute_is_not_used(db, statement, seed, zip_count):
    register_zip_table(db, seed, lambda x, _: np.where(x >= 50, 0.65, 0.35), zip_count)
    rules = [row[0] for row in to_rows(db.execute(statement))]
    assert len(rules) > 1
    assert all(rule.startswith("x ") and "zip" not in rule for rule in rules)


@pytest.mark.parametrize("statement", TREE_STATEMENTS)
def test_a_high_cardinality_predictive_attribute_is_used(db, statement):
    register_zip_table(db, 0, lambda _, codes: np.where(codes % 2, 0.8, 0.2))
    assert all(row[0].startswith("zip ") for row in to_rows(db.execute(statement)))


def test_a_rejected_high_cardinality_attribute_is_reported(db):
    register_zip_table(db, 0, lambda _, __: 0.5)
    result = db.execute("classify t by y using id3 in relevance to zip")
    assert len(result) == 1
    assert "held-out rows: zip" in join_notes(result)


@pytest.mark.parametrize("statement", ["classify t by y using id3", "mine prediction from t analyze y"])
def test_the_validated_gain_matches_the_oracle(db, monkeypatch, statement):
    random = np.random.default_rng(0)
    codes = random.integers(60, size=300)
    y = np.where(random.random(300) < 0.7, codes % 3, random.integers(3, size=300))
    register_columns(db, "t", kind=[f"k{code}" for code in codes], y=y)
    gains, select_attributes = [], builder.select_best_attributes

    def record_gain(params, columns, splits, totals):
        gains.append(splits.gain[0])
        return select_attributes(params, columns, splits, totals)

    monkeypatch.setattr(builder, "select_best_attributes", record_gain)
    statement += " in relevance to kind with unpruned max_depth 1 holdout 0"
    db.execute(statement)
    monkeypatch.setattr("dmql.common.cardinality.MAX_UNVALIDATED_CATEGORIES", 60)
    db.execute(statement)
    targets = np.eye(3)[y] if statement.startswith("classify") else y[:, None]
    assert gains[0] / gains[1] == approx(compute_gain_factor(codes, targets))


def test_date_thresholds_are_dates(db):
    db.execute("create table t as select date '1969-12-25' + range::int as day, range > 9 as late from range(20)")
    actual = to_rows(db.execute("classify t by late using cart with holdout 0"))
    assert [row[:2] for row in actual] == [("day <= '1970-01-03'", False), ("day > '1970-01-03'", True)]


def test_a_timestamptz_rule_selects_its_rows(db):
    timestamps = pd.date_range("2020-12-30", periods=96, freq="h", tz="America/New_York")
    db.register("t", pd.DataFrame({"moment": timestamps, "late": timestamps.year > 2020}))
    rule = to_rows(db.execute("classify t by late with holdout 0"))[0][0]
    assert rule == "moment <= '2021-01-01 04:00:00+00'"
    assert to_rows(db.execute(f"select count(*), bool_or(late) from t where {rule}")) == [(48, False)]
    centroids = db.execute("cluster t into 2 in relevance to moment").to_pandas()["moment"]
    assert sorted(centroids) == [timestamps[:48].mean(), timestamps[48:].mean()]


def test_extreme_numbers(db):
    x = [-1.7e308, -1.0, -0.0, 0.0, 5e-324, 1.0, np.nextafter(1, 2), 1.7e308, np.inf, np.nan]
    register_columns(db, "t", x=x, label=list("abccababcc"))
    scored = db.execute("classify t as m by label using cart with unpruned holdout 0; predict m from t")
    assert "".join(row["prediction"] for row in to_records(scored)) == "abccababcc"


def test_a_tree_at_the_depth_limit_still_scores(db):
    db.register("t", pa.table({"x": np.arange(300) * 0.5, "label": np.arange(300) % 2}))
    result = db.execute("classify t as m by label using id3 with holdout 0 display as tree")
    assert 98 < read_metrics(result)["depth"] <= 100
    assert "depth 100" in join_notes(result)
    assert repr(result)
    scored = to_records(db.execute("predict m from (select x from t union all select null)"))
    assert Counter(row["probability"] == 1 for row in scored)[True] == len(result) - 1


def test_the_tree_view_omits_filtered_rules(demo):
    text = repr(demo.execute("classify loans by outcome with holdout 0 such that class = 'default' display as tree"))
    assert ": 'default'" in text
    assert ": 'repaid'" not in text
