"""Defines the option tree, whose top two levels average several nearly equal splits (Kohavi and Kunz, 1997)."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from math import isclose

import numpy as np
from msgspec import Struct

from dmql.common.arrays import to_string_array
from dmql.common.result_table import ResultTable
from dmql.common.thread_pool import ThreadPool
from dmql.mining.scoring.query_builder import ScoringQueryBuilder, build_product, build_sum, to_double
from dmql.mining.supervised import estimator
from dmql.mining.supervised.contributions import Contributions
from dmql.mining.supervised.estimator import FittedModel, ModelSchema, Predictions, ScoreExpressions
from dmql.mining.supervised.rule_conditions import build_rules_table
from dmql.mining.supervised.trees import DecisionNode, DecisionTree, build_structure, format_leaf_rules
from dmql.preprocessing.feature_matrix import FeatureMatrix


class WeightedTree(Struct, frozen=True):
    """One root split, with one option for each of its branches."""

    tree: DecisionTree
    weight: float
    options: tuple[str, ...]
    """For each branch, the rank of the root split and that of the branch's split, as in `1.2`."""


class OptionTree(FittedModel, frozen=True):
    """Its probabilities are the weighted mean of those of `members`, whose weights sum to 1."""

    members: tuple[WeightedTree, ...]


@estimator.list_attributes.register
def _list_attributes(model: OptionTree) -> Collection[str]:
    return {name for member in model.members for name in estimator.list_attributes(member.tree)}


@estimator.is_valid_model.register
def _is_valid_model(model: OptionTree, schema: ModelSchema) -> bool:
    return isclose(sum(member.weight for member in model.members), 1) and all(
        member.weight > 0
        and estimator.is_valid_model(member.tree, schema)
        and len(member.options) == max(1, sum(node.parent == 0 for node in member.tree.nodes))
        for member in model.members
    )


@estimator.compute_model_metrics.register
def _compute_metrics(model: OptionTree) -> Mapping[str, float]:
    depth = max(estimator.compute_model_metrics(member.tree)["depth"] for member in model.members)
    return {"options": len({option for member in model.members for option in member.options}), "depth": depth}


@estimator.build_model_table.register
def _build_table(model: OptionTree, schema: ModelSchema) -> ResultTable:
    """List the rules by option, and those of an option by descending count."""
    leaves: dict[tuple[str, str], DecisionNode] = {}
    for member in model.members:
        nodes, structure = member.tree.nodes, build_structure(member.tree)
        options = dict(zip(structure.children[0] or [0], member.options, strict=True))
        for index, node in enumerate(nodes):
            options[index] = options[index] if index in options else options.get(node.parent, "")
        leaves |= {(options[index], rule): nodes[index] for index, rule in format_leaf_rules(structure, schema).items()}
    keys = sorted(leaves, key=lambda key: (key[0], -leaves[key].count))
    counts, values = [leaves[key].count for key in keys], [leaves[key].value for key in keys]
    table = build_rules_table(schema, [rule for _, rule in keys], counts, values)
    return replace(table, data=table.data.append_column("option", to_string_array([option for option, _ in keys])))


@estimator.build_score_sql.register
def _build_score_sql(model: OptionTree, builder: ScoringQueryBuilder, schema: ModelSchema) -> ScoreExpressions:
    terms = [
        [build_product([to_double(member.weight), output]) for output in scores.outputs]
        for member in model.members
        for scores in [estimator.build_score_sql(member.tree, builder, schema)]
    ]
    return ScoreExpressions(list(map(build_sum, zip(*terms, strict=True))))


@estimator.should_score_in_memory.register
def _should_score_in_memory(model: OptionTree, *, has_limit: bool) -> bool:
    return True


@estimator.predict_arrays.register
def _predict_arrays(model: OptionTree, matrix: FeatureMatrix, schema: ModelSchema, pool: ThreadPool) -> Predictions:
    outputs = np.zeros((len(schema.classes), matrix.num_rows))
    for member in model.members:
        predictions = estimator.predict_arrays(member.tree, matrix, schema, pool)
        outputs += (member.weight * predictions.outputs).take(predictions.row_codes, axis=1)
    return Predictions(outputs, np.arange(matrix.num_rows))


@estimator.compute_contributions.register
def _compute_contributions(
    model: OptionTree, matrix: FeatureMatrix, schema: ModelSchema, pool: ThreadPool
) -> Contributions:
    base, values = np.zeros(len(schema.classes)), np.zeros((len(schema.classes), len(matrix.features), matrix.num_rows))
    for member in model.members:
        contributions = estimator.compute_contributions(member.tree, matrix, schema, pool)
        base += member.weight * contributions.base
        values += member.weight * contributions.values
    return Contributions(base, values, is_probability=True)
