"""Replaces the default tree when text is the main attribute, since a few dozen leaves can test only so many terms."""

from collections.abc import Sequence
from dataclasses import replace

from dmql.common.sql import sql
from dmql.context import Context
from dmql.logical.relations import Attribute, Where
from dmql.logical.spec import MiningSpec
from dmql.mining.supervised.effects import compute_effects
from dmql.mining.supervised.estimator import Estimator, FittedModel, TrainingData, TrainingSpec
from dmql.mining.supervised.evaluation import ValidateModel
from dmql.mining.supervised.inner_folds import load_training_data
from dmql.mining.supervised.model import ESTIMATORS, Model
from dmql.mining.supervised.splitting import Split
from dmql.mining.supervised.text_inputs import expand_fold_terms, list_candidate_attributes
from dmql.mining.supervised.trees import TREE_OPTIONS
from dmql.preprocessing.input_schema import InputSchema, build_input_schema
from dmql.preprocessing.text_features import get_text_sql, is_term_indicator, is_term_list

MIN_TEXT_IMPORTANCE = 0.2
"""Below this importance of terms, the tree stays."""


def find_text_method(spec: MiningSpec, features: Sequence[Attribute], *, has_classes: bool) -> Estimator | None:
    """Return the method for text, unless there is no text or the statement names a method or relies on a tree."""
    clauses = spec.result_clauses
    shows_tree = spec.display and spec.display.key in ("tree", "rules")
    relies_on_tree = shows_tree or clauses.such_that or clauses.top_by or clauses.order_by
    if "using" in spec.clauses or relies_on_tree or any(option in spec.options for option in TREE_OPTIONS):
        return None
    return ESTIMATORS["bayes" if has_classes else "boosting"] if any(map(is_term_list, features)) else None


def choose_fold_estimator(
    tree_method: Estimator, text_method: Estimator, training: TrainingSpec, schema: InputSchema, context: Context
) -> Estimator:
    """Repeat the choice of method on the training rows of a fold. `training` has term lists, not indicators."""
    tree, _ = expand_fold_terms(replace(training, estimator=tree_method), schema, context)
    if not any(map(is_term_indicator, tree.attributes)):
        return tree_method
    if measure_text_importance(tree, load_training_data(tree, context), context) < MIN_TEXT_IMPORTANCE:
        return tree_method
    other = replace(training, estimator=text_method)
    if training.schema.classes and is_tree_more_accurate(training.attributes, tree, other, context):
        return tree_method
    return text_method


def measure_text_importance(training: TrainingSpec, data: TrainingData | None, context: Context) -> float:
    """Return the importance of terms in the tree of `training`. It is 1 if there is no other attribute."""
    indicators = {column.name for column in training.attributes if is_term_indicator(column)}
    if not indicators or len(indicators) == len(training.attributes):
        return float(len(indicators) == len(training.attributes))
    fitted = training.estimator.fit(training, data, context)
    effects = compute_effects(fitted, training, data, None, context.thread_pool)
    return sum(effect.importance for effect in effects if effect.attribute in indicators)


def is_tree_more_accurate(
    features: Sequence[Attribute], tree: TrainingSpec, other: TrainingSpec, context: Context
) -> bool:
    """Compare two classifiers on the rows of a third of the texts. Return False if either part has no rows."""
    attributes, rows = list_candidate_attributes(features, tree), tree.rows
    texts = [get_text_sql(column) for column in attributes if is_term_list(column)]
    if len(texts) == len(attributes):
        return False
    template = "case when cast($first as text) <> '' then hash($texts) else hash($values) end % 3 = 0"
    values = [column.sql for column in attributes if not is_term_list(column)]
    is_test = sql(template, first=texts[0], texts=texts, values=values)
    if context.fetch_row(rows.build_select(sql("count(distinct $is_test)", is_test=is_test)))[0] < 2:
        return False
    split = Split([(Where(rows, sql("not $is_test", is_test=is_test)), Where(rows, is_test))], "", "", None)

    def measure_accuracy(training: TrainingSpec, inputs: Sequence[Attribute]) -> float:
        target, schema = (build_input_schema(part, rows, context) for part in ([training.target], inputs))
        model = Model(training.estimator.name, target, training.schema.classes, schema, FittedModel())
        return ValidateModel(split, model, training).run(context).metrics["accuracy"] or 0

    return measure_accuracy(tree, attributes) >= measure_accuracy(other, other.attributes)
