"""Benchmarks decision trees against one LightGBM tree, and neural networks and scoring against scikit-learn."""

import warnings
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import dmql
from benchmarks.harness import Case, Job
from dmql.mining.supervised.mlp import choose_solver_settings
from dmql.mining.supervised.trees import DEFAULT_PROBABILITY_LEAVES

_DEPTH = 10
_TEST_ROWS = 100_000


def generate_table(
    row_count: int, seed: int, *, shape: str = "steps", missing: float = 0, text: bool = True
) -> pd.DataFrame:
    """Return eight numeric and four categorical features, and a noisy label whose `shape` is `steps` or `smooth`."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({f"x{index}": random.normal(size=row_count) for index in range(5)})
    frame["price"] = np.exp(random.normal(3, 1, row_count)).round(2)
    frame["age"], frame["visits"] = random.integers(18, 90, row_count), random.poisson(4, row_count)
    codes = {size: random.integers(size, size=row_count) for size in (3, 5, 12, 30)}
    for size, group_codes in codes.items():
        values = pd.Categorical.from_codes(group_codes, [f"value {index}" for index in range(size)])
        frame[f"group{size}"] = values.astype("str") if text else values
    if shape == "steps":
        score = 2.0 * (frame.x0 > 0.3) - 1.5 * (frame.age < 35) + (codes[5] == 2) * frame.x1 + frame.x2 * frame.x3 - 0.5
    else:
        score = frame.x0 + np.sin(2 * frame.x1) + np.log(frame.price) - 3 + np.cos(codes[12]) + 0.2 * (frame.visits - 4)
    frame["label"] = pd.Categorical.from_codes(1 * (score + random.logistic(0, 0.5, row_count) > 0), ["no", "yes"])
    frame["label"] = frame["label"].astype("str")
    for name in ("x0", "price", "group5") if missing else ():
        frame.loc[random.random(row_count) < missing, name] = None
    return frame


def _generate_train_and_test(row_count: int, **table_options: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
    return generate_table(row_count, 1, **table_options), generate_table(_TEST_ROWS, 2, **table_options)


def _fit_with_dmql(clauses: str, data: tuple[pd.DataFrame, pd.DataFrame]) -> Any:
    """Fit a model. Like the peers, return a function that computes its test accuracy, outside the timed call."""
    connection = dmql.connect()
    connection.register("t", data[0])
    connection.execute(f"mine classification as m from t analyze label {clauses} holdout 0").to_pandas()

    @cache
    def compute_accuracy() -> float:
        connection.register("test", data[1])
        return float(connection.execute("evaluate m from test").to_pandas().set_index("metric").value["accuracy"])

    return compute_accuracy


def _to_categorical_features(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.drop(columns="label").astype({name: "category" for name in frame if name.startswith("group")})


def _fit_lightgbm(data: tuple[pd.DataFrame, pd.DataFrame], max_depth: int = _DEPTH, max_leaves: int = 2**_DEPTH) -> Any:
    """Squared error on 0 and 1 is Gini's criterion, and the faster objective."""
    train, test = data
    settings = {"objective": "l2", "learning_rate": 1, "max_depth": max_depth, "num_leaves": max_leaves, "verbose": -1}
    rows = lightgbm.Dataset(_to_categorical_features(train), train.label == "yes")
    tree = lightgbm.train(settings | {"force_col_wise": True}, rows, num_boost_round=1)
    return lambda: ((tree.predict(_to_categorical_features(test)) > 0.5) == (test.label == "yes")).mean()


def _fit_pipeline(frame: pd.DataFrame, categories: Any, numbers: Any, model: Any) -> Any:
    groups = [name for name in frame if name.startswith("group")]
    encoder = make_column_transformer((categories, groups), remainder=numbers)
    with warnings.catch_warnings(action="ignore"):
        return make_pipeline(encoder, model).fit(frame.drop(columns="label"), frame.label)


def _fit_sklearn_mlp(iterations: int, data: tuple[pd.DataFrame, pd.DataFrame]) -> Any:
    train, test = data
    network = MLPClassifier((10,), max_iter=iterations, random_state=0, **choose_solver_settings(len(train)))
    fitted = _fit_pipeline(train, OneHotEncoder(sparse_output=False), MinMaxScaler(), network)
    return lambda: fitted.score(test.drop(columns="label"), test.label)


def _check_accuracy(tolerance_points: float, get_dmql_accuracy: Any, get_peer_accuracy: Any) -> None:
    assert get_dmql_accuracy() >= get_peer_accuracy() - tolerance_points / 100, (
        f"accuracy {get_dmql_accuracy():.4f} against {get_peer_accuracy():.4f}"
    )


def _make_tree_case(
    name: str, method: str, *, held_out: bool = False, tolerance_points: float = 0.5, **table_options: Any
) -> Case:
    run_dmql = partial(_fit_with_dmql, f"using {method} max_depth {_DEPTH}")
    make_input = partial(_generate_train_and_test, 1_000_000, **table_options)
    return Case(
        name, make_input, run_dmql, {"LightGBM": _fit_lightgbm}, partial(_check_accuracy, tolerance_points), held_out
    )


def _make_default_tree_case(
    name: str, *, held_out: bool = False, tolerance_points: float = 1, **table_options: Any
) -> Case:
    """The tree minimizes log loss, so it also spends leaves far from the class boundary, unlike a Gini tree."""
    make_input = partial(_generate_train_and_test, 1_000_000, **table_options)
    peers = {"LightGBM": partial(_fit_lightgbm, max_depth=-1, max_leaves=DEFAULT_PROBABILITY_LEAVES)}
    return Case(
        name, make_input, partial(_fit_with_dmql, "with"), peers, partial(_check_accuracy, tolerance_points), held_out
    )


def _make_mlp_case(row_count: int, iterations: int, *, held_out: bool = False, **table_options: Any) -> Case:
    run_dmql = partial(_fit_with_dmql, f"using neural with iterations {iterations}")
    peers = {"scikit-learn": partial(_fit_sklearn_mlp, iterations)}
    make_input = partial(_generate_train_and_test, row_count, **table_options)
    return Case(f"network, {row_count:,} rows", make_input, run_dmql, peers, partial(_check_accuracy, 2), held_out)


def _encode_categories(frame: pd.DataFrame) -> pd.DataFrame:
    """Encode with `factorize`, which is much faster than scikit-learn's encoder. Every table has every category."""
    codes = {name: pd.factorize(frame[name], sort=True)[0] for name in frame if name.startswith("group")}
    return frame.drop(columns="label", errors="ignore").assign(**codes)


def _prepare_scoring_input() -> tuple[TemporaryDirectory[str], Any, pd.DataFrame]:
    """Return dmql's model directory and scikit-learn's tree, unpruned and equally deep, and the rows to score."""
    train, directory = generate_table(100_000, 1), TemporaryDirectory()
    dmql.query(
        f"classify t as m by label using cart with unpruned max_depth {_DEPTH} holdout 0; export model m to :path",
        {"path": Path(directory.name, "m.json")},
        t=train,
    )
    tree = DecisionTreeClassifier(max_depth=_DEPTH).fit(_encode_categories(train), train.label)
    return directory, tree, pd.concat([generate_table(1_000_000, 3).drop(columns="label")] * 10, ignore_index=True)


def _score_with_dmql(data: Any) -> pd.DataFrame:
    path = Path(data[0].name, "m.json")
    return dmql.query("load model :path as m; predict m from t", {"path": path}, t=data[2]).to_pandas()


def _score_with_sklearn(data: Any) -> pd.DataFrame:
    _, tree, rows = data
    probabilities = tree.predict_proba(_encode_categories(rows))
    prediction = pd.Categorical.from_codes(probabilities.argmax(axis=1), tree.classes_)
    return rows.assign(prediction=prediction, probability=probabilities.max(axis=1))


def _check_agreement(actual: pd.DataFrame, expected: pd.DataFrame) -> None:
    """Require only 85% agreement, since the two trees split categories differently."""
    assert len(actual) == len(expected)
    assert (actual.prediction[:_TEST_ROWS] == expected.prediction[:_TEST_ROWS].astype("str")).mean() > 0.85


JOBS = (
    Job(
        "one tree, 1M rows",
        4,
        (
            _make_default_tree_case("default tree, text"),
            _make_default_tree_case(
                "default tree, smooth, missing values",
                held_out=True,
                tolerance_points=1.5,
                shape="smooth",
                missing=0.05,
            ),
            _make_tree_case("cart, text", "cart with"),
            _make_tree_case("cart unpruned, categoricals", "cart with unpruned", text=False),
            _make_tree_case("cart, smooth, missing values", "cart with", held_out=True, shape="smooth", missing=0.05),
        ),
    ),
    # With a branch for each value, this kind of tree has ten times the leaves and is a little less accurate.
    Job("one C4.5 tree, 1M rows", 2, (_make_tree_case("c45, text", "c45 with", tolerance_points=1),)),
    Job("networks", 1 / 1.15, (_make_mlp_case(100_000, 10), _make_mlp_case(20_000, 40, held_out=True, shape="smooth"))),
    Job(
        "scoring",
        1 / 1.15,
        (
            Case(
                "a tree, 10M rows",
                _prepare_scoring_input,
                _score_with_dmql,
                {"scikit-learn": _score_with_sklearn},
                _check_agreement,
            ),
        ),
    ),
)
