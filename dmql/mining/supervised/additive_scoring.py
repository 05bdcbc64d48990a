"""Scores additive models in memory and as SQL, and splits their margins among the attributes."""

from collections.abc import Sequence

import numpy as np
from sqlglot import exp

from dmql.common.array_types import Floats
from dmql.common.sql import Expression
from dmql.common.thread_pool import ThreadPool
from dmql.mining.scoring.query_builder import (
    ScoringQueryBuilder,
    build_case,
    build_is_null,
    build_sum,
    to_double,
    to_integer,
)
from dmql.mining.supervised import encodings, estimator
from dmql.mining.supervised.additive_models import AdditiveModel, EnsembleTree, TreeInput
from dmql.mining.supervised.contributions import Contributions
from dmql.mining.supervised.estimator import ModelSchema, Predictions, ScoreExpressions
from dmql.preprocessing.feature_matrix import Feature, FeatureMatrix
lazy from dmql.mining.supervised import ensemble_predictor


def compute_margins(model: AdditiveModel, features: Sequence[Feature], row_count: int, pool: ThreadPool) -> Floats:
    """Return the margins, indexed by margin and row."""
    margins = np.repeat(np.array(model.biases)[:, None], row_count, axis=1)
    for _, means, terms in encodings.compute_centered_terms(model.inputs, model.weights, features):
        margins += terms + means[:, None]
    if model.trees:
        ensemble_predictor.add_tree_margins(model, features, margins, pool)
    return margins


def compute_log_probabilities(margins: Floats) -> Floats:
    """Return the log probabilities of a classifier's `margins`, indexed by class and row."""
    logits = margins if len(margins) > 1 else np.vstack([np.zeros_like(margins), margins])
    shifted = logits - logits.max(axis=0)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=0)))


@estimator.should_score_in_memory.register
def _should_score_in_memory(model: AdditiveModel, *, has_limit: bool) -> bool:
    return True


@estimator.predict_arrays.register
def _predict_arrays(model: AdditiveModel, matrix: FeatureMatrix, schema: ModelSchema, pool: ThreadPool) -> Predictions:
    margins = compute_margins(model, matrix.features, matrix.num_rows, pool)
    # With a single class, the one margin has no meaning.
    logits = margins if len(schema.classes) != 1 else np.full_like(margins, -np.inf)
    outputs = np.exp(compute_log_probabilities(logits))[: len(schema.classes)] if schema.classes else margins
    return Predictions(outputs, np.arange(matrix.num_rows))


@estimator.compute_contributions.register
def compute_additive_contributions(
    model: AdditiveModel, matrix: FeatureMatrix, schema: ModelSchema, pool: ThreadPool
) -> Contributions:
    """A linear term contributes its difference from its mean; a split, the change of the node value."""
    base, values = np.array(model.biases), np.zeros((len(model.biases), len(matrix.features), matrix.num_rows))
    for index, means, terms in encodings.compute_centered_terms(model.inputs, model.weights, matrix.features):
        base += means
        values[:, index] = terms
    if model.trees:
        base += ensemble_predictor.sum_root_values(model)
        ensemble_predictor.add_tree_contributions(model, matrix.features, values, pool)
    return Contributions(base, values)


@estimator.build_score_sql.register
def _build_score_sql(model: AdditiveModel, builder: ScoringQueryBuilder, schema: ModelSchema) -> ScoreExpressions:
    if len(schema.classes) == 1:
        return ScoreExpressions([to_double(1)])
    inputs = encodings.add_input_stage(model.inputs, builder)
    terms = [
        [to_double(bias), *encodings.build_weighted_terms(model.inputs, inputs, weights, builder)]
        for bias, weights in zip(model.biases, model.weights, strict=True)
    ]
    tree_inputs = builder.add_stage([_build_tree_input(source, builder) for source in model.tree_inputs])
    for tree in model.trees:
        terms[tree.margin_index].append(_build_tree_sql(tree, model.tree_inputs, tree_inputs))
    margins = list(map(build_sum, terms))
    if not schema.classes:
        return ScoreExpressions(margins)
    return ScoreExpressions(builder.build_softmax(margins if margins[1:] else [to_double(0), *margins]))


def _build_tree_input(source: TreeInput, builder: ScoringQueryBuilder) -> Expression:
    value = builder.get_column(source.attribute)
    return value if source.categories is None else builder.build_index(value, source.categories)


def _build_tree_sql(tree: EnsembleTree, sources: Sequence[TreeInput], columns: Sequence[Expression]) -> Expression:
    """Only the smaller child of a split is a nested CASE, so nesting is logarithmic in the number of leaves."""
    split_count, sizes = len(tree.tests), [1] * len(tree.values)
    for node in reversed(range(split_count)):
        sizes[node] = sizes[tree.left_children[node]] + sizes[tree.right_children[node]]

    def build_test(node: int, is_left: bool) -> Expression:
        """Return a predicate that is true exactly for the rows that go to one side."""
        index, test = tree.input_indices[node], tree.tests[node]
        column = exp.Column(this=exp.Identifier(this=columns[index].name, quoted=False))
        if isinstance(test, tuple):
            missing = [len(sources[index].categories or ())] * tree.missing_goes_left[node]
            is_listed = exp.In(this=column, expressions=list(map(to_integer, [*test, *missing] or [-1])))
            return is_listed if is_left else exp.Not(this=is_listed)
        predicate = (exp.LTE if is_left else exp.GT)(this=column, expression=to_double(test))
        if tree.missing_goes_left[node] == is_left:
            return exp.Or(this=predicate, expression=build_is_null(column.copy()))
        return predicate

    def build_subtree(node: int) -> Expression:
        cases = []
        while node < split_count:
            left, right = tree.left_children[node], tree.right_children[node]
            is_left = sizes[left] <= sizes[right]
            cases.append((build_test(node, is_left), build_subtree(left if is_left else right)))
            node = right if is_left else left
        return build_case(cases, to_double(tree.values[node]))

    return build_subtree(0)
