"""Prints the accuracy of `auto` beside LightGBM's defaults, and of the default tree beside `c45`, on the same splits.

The error is 1 − AUC (the mean over classes of one against the rest) or 1 − R².
"""

from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, r2_score, roc_auc_score

import dmql
from benchmarks.harness import MissingDataError
from benchmarks.labelled_tables import TABLES, LabelledTable, to_lightgbm_features

_ENSEMBLE_SPLITS, _TREE_SPLITS = 3, 20
"""For a small table. A single tree's AUC varies much more between splits, and its fit is fast."""


class Scores(NamedTuple):
    error: float
    log_loss: float = np.nan
    leaf_count: float = np.nan


type Learner = Callable[[pd.DataFrame, pd.DataFrame, bool], Scores]


def _score_predictions(targets: pd.Series, outputs: np.ndarray, classes: Sequence[object]) -> Scores:
    """`outputs` has the predicted numbers, or a column of probabilities for each of `classes`."""
    if not len(classes):
        return Scores(1 - r2_score(targets, outputs))
    aucs = [roc_auc_score(targets == label, column) for label, column in zip(classes, outputs.T, strict=True)]
    return Scores(1 - float(np.mean(aucs)), log_loss(targets, outputs, labels=classes))


def _run_lightgbm(train: pd.DataFrame, test: pd.DataFrame, has_classes: bool) -> Scores:
    features = to_lightgbm_features(pd.concat([train, test]))
    model = (lightgbm.LGBMClassifier if has_classes else lightgbm.LGBMRegressor)(verbose=-1, n_jobs=1)
    model.fit(features[: len(train)], train.target)
    predict = model.predict_proba if has_classes else model.predict
    return _score_predictions(test.target, predict(features[len(train) :]), model.classes_ if has_classes else ())


def _run_dmql(method: str, train: pd.DataFrame, test: pd.DataFrame, has_classes: bool) -> Scores:
    with dmql.connect(threads=1) as connection:
        connection.register("train", train)
        connection.register("test", test.assign(row_index=np.arange(len(test))))
        kind, classes = (
            ("classification", sorted(train.target.unique().tolist())) if has_classes else ("prediction", [])
        )
        model = connection.execute(f"mine {kind} as m from train analyze target using {method} with holdout 0")

        def predict_column(name: str, clause: str = "") -> np.ndarray:
            return connection.execute(f"predict m from test {clause}").to_pandas().sort_values("row_index")[name]

        columns = [predict_column("probability", f"for '{label}'") for label in classes]
        outputs = np.column_stack(columns) if classes else predict_column("prediction")
        leaf_count = model["metrics"].to_pandas().set_index("metric").value.get("leaves", np.nan)
    return _score_predictions(test.target, outputs, classes)._replace(leaf_count=leaf_count)


def _print_comparison(
    tables: Sequence[LabelledTable], method: str, peer: str, run_peer: Learner, split_count: int
) -> None:
    print(f"\n### {method} against {peer}\n")
    print(f"| Table | Error | Error, {peer} | Ratio | Log loss | Log loss, {peer} | Leaves | Leaves, {peer} |")
    print("|---|---:|---:|---:|---:|---:|---:|---:|")
    ratios: dict[bool, list[np.ndarray]] = {False: [], True: []}
    for table in tables:
        name = table.name + (" (held out)" if table.held_out else "")
        try:
            splits = table.split_rows(split_count)
        except MissingDataError as error:
            print(f"| {name} | {error} | | | | | | |")
            continue
        actual, expected = (
            Scores(*np.mean([run(train, test, table.has_classes) for train, test in splits], axis=0))
            for run in (partial(_run_dmql, method), run_peer)
        )
        ratios[table.held_out].append(np.divide(actual, expected))
        cells = [f"{actual.error:.4f}", f"{expected.error:.4f}", f"{actual.error / expected.error:.2f}"]
        cells += [f"{scores.log_loss:.4f}" for scores in (actual, expected)]
        cells += [f"{scores.leaf_count:,.0f}" for scores in (actual, expected)]
        print(f"| {name} | {' | '.join(cells).replace('nan', '')} |", flush=True)
    print()
    for name, rows in {"tuning": ratios[False], "held-out": ratios[True], "all": ratios[False] + ratios[True]}.items():
        if rows:
            errors, losses, _ = np.transpose(rows)
            losses = losses[~np.isnan(losses)]
            summary = f"error {geometric_mean(errors):.3f}" + (
                f", log loss {geometric_mean(losses):.3f}" if len(losses) else ""
            )
            print(f"- Geometric mean of the ratios, {name} tables ({len(rows)}): {summary}.")


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.model_accuracy")
    parser.add_argument("methods", nargs="*", metavar="METHOD", default=["auto", "tree"], help="default: auto tree")
    parser.add_argument("-k", dest="pattern", default="", help="use only tables whose name contains PATTERN")
    parser.add_argument("--skip-held-out", action="store_true", help="skip the held-out tables, for tuning")
    arguments = parser.parse_args()
    tables = [table for table in TABLES if arguments.pattern in table.name]
    tables = [table for table in tables if not (table.held_out and arguments.skip_held_out)]
    classified = [table for table in tables if table.has_classes]
    for method in arguments.methods:
        if method.endswith("tree"):
            _print_comparison(classified, method, "c45", partial(_run_dmql, "c45"), _TREE_SPLITS)
        else:
            _print_comparison(
                classified if method == "logistic" else tables, method, "LightGBM", _run_lightgbm, _ENSEMBLE_SPLITS
            )


if __name__ == "__main__":
    main()
