"""Computes classification and regression metrics."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

from dmql.common.array_types import Flags, Floats, Int64s
from dmql.common.arrays import to_arrow, to_string_array
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.mining.scoring.query_builder import Label
from dmql.mining.supervised.estimator import ModelSchema
from dmql.preprocessing.encoding import format_label

_LIFT_FRACTION = 0.1
_THRESHOLD_STEPS = 50
_MIN_PROBABILITY = 1e-15

type ScoreCounts = tuple[Floats, NDArray[Any], NDArray[Any]]
"""The distinct scores of a class, ascending, with their counts of all rows and of the rows of that class."""


class ThresholdCounts(Struct, frozen=True):
    """For descending thresholds, the rows whose probability of a class reaches each. The last includes all rows."""

    class_index: int
    points: tuple[tuple[float, int, int], ...]
    """Each threshold, its row count, and how many of those rows have the class."""

    def is_valid(self, class_count: int) -> bool:
        has_both_classes = bool(self.points) and 0 < self.points[-1][2] < self.points[-1][1]
        return class_count == 2 and self.class_index in (0, 1) and has_both_classes and all(p[1] for p in self.points)


class ValidationMetrics(Struct, frozen=True):
    metrics: dict[str, float | None] = {}
    """A metric is None if its denominator is 0."""
    confusion: tuple[tuple[int, ...], ...] = ()
    """Indexed by actual and predicted class."""
    thresholds: ThresholdCounts | None = None
    """Only for two classes, both of which occur."""


class ScoredRows(NamedTuple):
    actual: NDArray[Any]
    scores: Floats
    """Indexed by output and row."""
    weights: Int64s | None = None
    """For a classifier, the number of rows that each entry represents, if equal rows were aggregated."""


def build_metrics_table(metrics: Mapping[str, float | None]) -> ResultTable:
    names, values = to_string_array(list(metrics)), np.array(list(metrics.values()), float)
    return ResultTable(pa.table({"metric": names, "value": to_arrow(values, ~np.isnan(values))}))


def build_class_tables(validation: ValidationMetrics, schema: ModelSchema) -> dict[str, ResultTable]:
    """Return the side tables `confusion`, for a classifier, and `thresholds`, for two classes."""
    if not schema.classes:
        return {}
    tables = {"confusion": _build_confusion_table(validation.confusion, schema)}
    if len(schema.classes) == 2:
        tables["thresholds"] = _build_thresholds_table(validation.thresholds or ThresholdCounts(0, ()), schema)
    return tables


def _build_thresholds_table(counts: ThresholdCounts, schema: ModelSchema) -> ResultTable:
    thresholds, totals, positives = np.array(counts.points, float).reshape(-1, 3).T
    precision, negatives = positives / totals, totals - positives
    columns = {"threshold": thresholds, "precision": precision, "recall": positives / positives[-1:]}
    columns |= {"lift": precision / precision[-1:], "count": totals.astype(np.int64)}
    columns |= {"false_positive_rate": negatives / negatives[-1:]}
    table = pa.table({name: to_arrow(values) for name, values in columns.items()})
    formats = dict.fromkeys(columns, PERCENT_FORMAT) | {"threshold": ".4f", "lift": ".2f", "count": ","}
    classes = schema.decode_classes([counts.class_index] * len(totals))
    return ResultTable(table.append_column("class", classes), formats=formats)


def _build_confusion_table(confusion: Sequence[Sequence[int]], schema: ModelSchema) -> ResultTable:
    actual, predicted = map(schema.decode_classes, np.indices((len(confusion), len(confusion))).reshape(2, -1))
    counts = to_arrow(np.array(confusion, np.int64).ravel())
    table = pa.table({"actual": actual, "predicted": predicted, "count": counts})
    return ResultTable(table, formats={"count": ","})


def evaluate_predictions(scored: ScoredRows, classes: Sequence[Label]) -> ValidationMetrics:
    actual, scores, weights = scored
    if not classes:
        return ValidationMetrics(_evaluate_regression(actual, scores[0]))
    return compute_class_metrics(
        *sum_class_errors(scored), lambda index: _count_by_score(actual == index, scores[index], weights), classes
    )


def sum_class_errors(scored: ScoredRows) -> tuple[Int64s, float]:
    """Return the confusion matrix and the total log loss."""
    (actual, scores, weights), class_count = scored, len(scored.scores)
    cells = np.bincount(actual * class_count + scores.argmax(axis=0), weights, class_count * class_count)
    losses = -np.log(scores[actual, np.arange(len(actual))].clip(_MIN_PROBABILITY))
    # Sorting makes the sum independent of the row order.
    total_loss = float(np.sort(losses if weights is None else losses * weights).sum())
    return cells.astype(np.int64).reshape(class_count, class_count), total_loss


def compute_class_metrics(
    confusion: Int64s, total_loss: float, count_by_score: Callable[[int], ScoreCounts], classes: Sequence[Label]
) -> ValidationMetrics:
    """`count_by_score` takes the index of a class."""
    class_count, row_count = len(classes), int(confusion.sum())
    correct, support, predicted = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    observed = np.flatnonzero(support).tolist()
    by_class = {
        "precision": list(map(_compute_ratio, correct, predicted, strict=True)),
        "recall": list(map(_compute_ratio, correct, support, strict=True)),
        "f1": list(map(_compute_ratio, 2 * correct, support + predicted, strict=True)),
    }
    accuracy, baseline = _compute_ratio(correct.sum(), row_count), _compute_ratio(support.max(), row_count)
    metrics = {"accuracy": accuracy, "baseline": baseline, "auc": None, "top_decile_lift": None}
    metrics["log_loss"], thresholds = total_loss / row_count, None
    if len(observed) > 1:
        minority = min(reversed(observed), key=support.__getitem__)
        positive_classes = [minority] if class_count == 2 else observed
        counts = {index: count_by_score(index) for index in positive_classes}
        areas = list(map(_compute_auc, counts.values()))
        metrics |= {"auc": sum(areas) / len(areas), "top_decile_lift": _compute_top_decile_lift(counts[minority])}
        thresholds = ThresholdCounts(minority, _select_thresholds(counts[minority])) if class_count == 2 else None
    metrics |= {name: sum(values[i] or 0 for i in observed) / len(observed) for name, values in by_class.items()}
    for index, label in enumerate(classes):
        metrics |= {f"{name}({format_label(label)})": values[index] for name, values in by_class.items()}
    return ValidationMetrics(metrics | {"rows": row_count}, tuple(map(tuple, confusion.tolist())), thresholds)


@np.errstate(over="ignore")  # An infinite prediction gives infinite errors.
def _evaluate_regression(actual: Floats, predicted: Floats) -> dict[str, float | None]:
    # Scaling by a power of two is exact.
    scale = float(np.ldexp(0.5, np.frexp(max(np.abs(actual).max(), np.abs(predicted).max()))[1]))
    errors, variance = predicted / scale - actual / scale, float((actual / scale).var())
    mae, mse = float(np.abs(errors).mean()), float(np.square(errors).mean())
    return compute_error_metrics(len(actual), mae, mse, variance, bool(actual.min() == actual.max()), scale)


def compute_error_metrics(
    row_count: int, mae: float, mse: float, variance: float, is_constant: bool, scale: float = 1
) -> dict[str, float | None]:
    """Derive the metrics from the mean absolute and squared errors and the target variance, in units of `scale`."""
    rmse, r2 = scale * mse**0.5, None if is_constant or not variance else 1 - mse / variance
    return {"rmse": rmse, "mae": scale * mae, "r2": r2, "baseline": scale * variance**0.5, "rows": row_count}


def _compute_ratio(numerator: SupportsFloat, denominator: SupportsFloat) -> float | None:
    return float(numerator) / float(denominator) if denominator else None


def _count_by_score(is_positive: Flags, scores: Floats, weights: Int64s | None) -> ScoreCounts:
    """Scores that differ by a rounding error count as equal."""
    scores = scores.round(12)
    if weights is not None:
        distinct, codes = np.unique(scores, return_inverse=True)
        return distinct, np.bincount(codes, weights), np.bincount(codes, weights * is_positive)
    distinct, totals = np.unique(scores, return_counts=True)
    return distinct, totals, np.diff(np.searchsorted(np.sort(scores[is_positive]), distinct, "right"), prepend=0)


def _compute_auc(counts: ScoreCounts) -> float:
    """Return the probability that a positive row scores above a negative row; a tie counts as half."""
    _, totals, positives = counts
    negatives = totals - positives
    return float((positives * (np.cumsum(negatives) - negatives / 2)).sum() / positives.sum() / negatives.sum())


def _compute_top_decile_lift(counts: ScoreCounts) -> float:
    """Return the lift of the top decile by score. Rows that tie at the cutoff count proportionally."""
    totals, positives = (np.concatenate([[0], np.cumsum(values[::-1])]) for values in counts[1:])
    return float(np.interp(_LIFT_FRACTION * totals[-1], totals, positives) / (_LIFT_FRACTION * positives[-1]))


def _select_thresholds(counts: ScoreCounts) -> tuple[tuple[float, int, int], ...]:
    """Keep every score if there are few, else the highest and those at equal steps of row count and of recall."""
    scores, (totals, positives) = counts[0][::-1], (np.cumsum(values[::-1]).astype(np.int64) for values in counts[1:])
    kept = np.arange(len(scores))
    if len(scores) > 2 * _THRESHOLD_STEPS:
        fractions = np.linspace(0, 1, _THRESHOLD_STEPS + 1)
        kept = np.unique([np.searchsorted(values, fractions * values[-1]) for values in (totals, positives)])
    return tuple(zip(scores[kept].tolist(), totals[kept].tolist(), positives[kept].tolist(), strict=True))
