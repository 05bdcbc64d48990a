"""Turns a model's outputs into its prediction and probability, in SQL and in memory."""

from dataclasses import dataclass
from typing import NamedTuple

from dmql.common.array_types import Floats, Int64s
from dmql.common.literals import Constant
from dmql.common.sql import Expression, sql
from dmql.errors import Error, find_closest
from dmql.logical.options import BoundOptions
from dmql.mining.scoring.export_options import THRESHOLD
from dmql.mining.scoring.input_validation import format_label_list
from dmql.mining.scoring.query_builder import ScoringQueryBuilder, quote_label, to_double
from dmql.mining.supervised import estimator
from dmql.mining.supervised.estimator import ReasonLookup
from dmql.mining.supervised.model import AnyModel
from dmql.preprocessing.encoding import format_label

_THRESHOLD_TOLERANCE = 1e-12
"""The thresholds of `.thresholds` are probabilities rounded to 12 decimals."""


class PredictionSql(NamedTuple):
    prediction: Expression
    """The class index, or the number."""
    probability: Expression | None
    reasons: ReasonLookup | None


@dataclass(frozen=True)
class DecisionPolicy:
    """By default the most probable class is predicted; on a tie, the first."""

    class_index: int | None = None
    """The class whose probability is reported, instead of the predicted one's."""
    threshold: float | None = None
    """That class is predicted if and only if it has at least this probability."""

    def select_classes(self, outputs: Floats) -> Int64s:
        if self.threshold is not None:
            outputs = outputs.copy()
            outputs[self.class_index] = 3 * (outputs[self.class_index] >= self.threshold - _THRESHOLD_TOLERANCE) - 1
        return outputs.argmax(axis=0)

    def build_sql(self, model: AnyModel, builder: ScoringQueryBuilder, *, has_reasons: bool) -> PredictionSql:
        scores = estimator.build_score_sql(model.fitted, builder, model.schema)
        outputs = builder.add_double_stage(scores.outputs)
        if not model.classes:
            return PredictionSql(outputs[0], None, scores.build_reasons(outputs[0]) if has_reasons else None)
        candidates = outputs.copy()
        if self.class_index is not None and self.threshold is not None:
            template, minimum = "case when $p >= $minimum then 2e0 else -1e0 end", self.threshold - _THRESHOLD_TOLERANCE
            candidates[self.class_index] = sql(template, p=outputs[self.class_index], minimum=to_double(minimum))
        predicted = builder.build_argmax(candidates)
        probability = builder.build_max(outputs) if self.class_index is None else outputs[self.class_index]
        return PredictionSql(predicted, probability, scores.build_reasons(predicted) if has_reasons else None)


def bind_decision_policy(
    model: AnyModel, requested: Constant | None, options: BoundOptions, syntax: str
) -> DecisionPolicy:
    """`syntax` is the keyword with which the statement names the `requested` class."""
    threshold = options[THRESHOLD]
    if not model.classes and (requested or threshold is not None):
        span = requested.span if requested else options.spans[THRESHOLD.name]
        raise Error("a regression model has no classes", span, "`top N` alone gives the highest predictions")
    if requested:
        return DecisionPolicy(_resolve_class_index(model, requested), None if threshold is None else float(threshold))
    if threshold is not None:
        hint = f"add `{syntax} {quote_label(model.classes[-1])}`, or another class"
        raise Error("`threshold` applies to the probability of one class", options.spans[THRESHOLD.name], hint)
    return DecisionPolicy()


def _resolve_class_index(model: AnyModel, requested: Constant) -> int:
    value, texts = requested.value, list(map(format_label, model.classes))
    for index, label in enumerate(model.classes):
        if value == label or str(value) == texts[index]:
            return index
    match = find_closest(str(value), texts)
    hint = f"did you mean {quote_label(match)}?" if match else f"the classes are {format_label_list(model.classes)}"
    raise Error(f"the model has no class {quote_label(str(value))}", requested.span, hint)
