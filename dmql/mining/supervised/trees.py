"""Defines the fitted decision or regression tree, with its rules, its tree view and its reasons."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache

import msgspec
import numpy as np
import pyarrow as pa

from dmql.common.array_types import Floats
from dmql.common.result_table import ResultTable
from dmql.common.sql import quote_identifier
from dmql.common.thread_pool import ThreadPool
from dmql.logical.options import Option, make_integer_parser, parse_flag
from dmql.mining.scoring.query_builder import ScoringQueryBuilder
from dmql.mining.supervised import estimator, rule_conditions
from dmql.mining.supervised.contributions import Contributions
from dmql.mining.supervised.estimator import FittedModel, ModelSchema, Predictions, ReasonLookup, ScoreExpressions
from dmql.mining.supervised.rule_conditions import EMPTY_ANTECEDENT, Condition, format_condition, is_valid_condition
from dmql.mining.supervised.tree_predictor import TreePredictor, TreeStructure
from dmql.mining.supervised.tree_sql import TreeSqlCompiler
from dmql.preprocessing.feature_matrix import FeatureMatrix
from dmql.rendering.presentation import TreeView

DEPTH_LIMIT, LEAF_LIMIT = 100, 10_000
DEFAULT_PROBABILITY_LEAVES = 32
DEFAULT_MIN_LEAF = 2
_MAX_SQL_NODES = 100

MAX_DEPTH = Option("max_depth", make_integer_parser(1, DEPTH_LIMIT), DEPTH_LIMIT, "the maximum depth of the tree")
MAX_LEAVES = Option[int | None](
    "max_leaves",
    make_integer_parser(2, LEAF_LIMIT),
    None,
    f"the maximum rules ({DEFAULT_PROBABILITY_LEAVES} for `tree` and `option_tree` of classes, else {LEAF_LIMIT:,})",
)
MIN_LEAF = Option[int | None]("min_leaf", make_integer_parser(1), None, "the minimum rows in two branches of a split")
UNPRUNED = Option("unpruned", parse_flag, False, "skip pruning")
TREE_OPTIONS = (MAX_DEPTH, MAX_LEAVES, MIN_LEAF, UNPRUNED)


class DecisionNode(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    count: float
    value: tuple[float, ...] = msgspec.field(name="outcome")
    """The weight of each class or, for regression, the mean."""
    parent: int = -1
    condition: Condition | None = msgspec.field(default=None, name="when")
    """The condition on the edge from the parent."""


class DecisionTree(FittedModel, frozen=True, omit_defaults=True):
    nodes: tuple[DecisionNode, ...]
    """A parent precedes its children."""
    distributes_missing: bool = msgspec.field(name="shares_out")
    """Whether a row with a missing value is distributed over all branches in proportion to their counts."""
    is_ranked: bool = False
    """Whether the rules are listed by descending count, instead of depth first."""


@estimator.list_attributes.register
def _list_attributes(tree: DecisionTree) -> Collection[str]:
    return {node.condition.attribute for node in tree.nodes if node.condition}


@estimator.is_valid_model.register
def _is_valid_tree(tree: DecisionTree, schema: ModelSchema) -> bool:
    split_attributes: dict[int, str] = {}
    for index, node in enumerate(tree.nodes):
        has_valid_weights = not schema.classes or (sum(node.value) > 0 and min(node.value) >= 0)
        if len(node.value) != max(1, len(schema.classes)) or node.count <= 0 or not has_valid_weights:
            return False
        if not (0 <= node.parent < index and node.condition and is_valid_condition(node.condition, schema)):
            if index or node.condition or node.parent != -1:
                return False
        elif split_attributes.setdefault(node.parent, node.condition.attribute) != node.condition.attribute:
            return False
    return bool(tree.nodes) and compute_depth(tree) <= DEPTH_LIMIT


def compute_depth(tree: DecisionTree) -> int:
    depths = [0]
    for node in tree.nodes[1:]:
        depths.append(depths[node.parent] + 1)
    return max(depths)


@estimator.compute_model_metrics.register
def _compute_metrics(tree: DecisionTree) -> Mapping[str, float]:
    return {"leaves": len(tree.nodes) + 1 - len({node.parent for node in tree.nodes}), "depth": compute_depth(tree)}


@estimator.build_score_sql.register
def _build_score_sql(tree: DecisionTree, builder: ScoringQueryBuilder, schema: ModelSchema) -> ScoreExpressions:
    structure = build_structure(tree)
    compiler = TreeSqlCompiler(structure, builder, schema)
    terminal, outputs = compiler.build_outputs(_compute_outputs(tree, schema).tolist(), tree.distributes_missing)
    terminals = [*range(len(tree.nodes)), *(len(tree.nodes) + node for node in compiler.null_terminals)]
    return ScoreExpressions(outputs, lambda _: ReasonLookup(terminal, _format_reasons(terminals, structure, schema)))


@estimator.should_score_in_memory.register
def _should_score_in_memory(tree: DecisionTree, *, has_limit: bool) -> bool:
    return not has_limit or len(tree.nodes) > _MAX_SQL_NODES


@estimator.predict_arrays.register
def _predict_arrays(tree: DecisionTree, matrix: FeatureMatrix, schema: ModelSchema, pool: ThreadPool) -> Predictions:
    structure, outputs = build_structure(tree), np.tile(_compute_outputs(tree, schema), 2)
    features = {feature.attribute.name: feature for feature in matrix.features}
    predictor = TreePredictor(structure, features, matrix.num_rows, pool)
    row_codes, terminals = predictor.find_terminals(), np.arange(outputs.shape[1])
    if tree.distributes_missing and len(pending := np.flatnonzero(row_codes >= len(tree.nodes))):
        outputs = np.hstack([outputs, predictor.blend_outputs(pending, row_codes[pending], outputs)])
        terminals = np.append(terminals, row_codes[pending])
        row_codes[pending] = np.arange(2 * len(tree.nodes), len(terminals))
    return Predictions(outputs, row_codes, lambda codes: _format_reasons(terminals[codes].tolist(), structure, schema))


@estimator.has_rule_reasons.register
def _has_rule_reasons(tree: DecisionTree) -> bool:
    return True


@estimator.compute_contributions.register
def _compute_contributions(
    tree: DecisionTree, matrix: FeatureMatrix, schema: ModelSchema, pool: ThreadPool
) -> Contributions:
    """Attribute the change of the outputs along each edge of a row's path to the split attribute."""
    outputs, node_count = _compute_outputs(tree, schema), len(tree.nodes)
    features = {feature.attribute.name: feature for feature in matrix.features}
    indices = {name: index for index, name in enumerate(features)}
    predictor = TreePredictor(build_structure(tree), features, matrix.num_rows, pool)
    terminals = predictor.find_terminals()
    sums = np.zeros((node_count, len(outputs), len(features)))
    for index, node in enumerate(tree.nodes):
        if node.condition:
            sums[index] = sums[node.parent]
            sums[index, :, indices[node.condition.attribute]] += outputs[:, index] - outputs[:, node.parent]
    values = sums[terminals % node_count].transpose(1, 2, 0)
    if tree.distributes_missing and len(pending := np.flatnonzero(terminals >= node_count)):
        blended = predictor.blend_outputs(pending, terminals[pending], sums.reshape(node_count, -1).T)
        values[..., pending] = blended.reshape(len(outputs), len(features), -1)
    return Contributions(outputs[:, 0], values, is_probability=bool(schema.classes))


@estimator.build_model_table.register
def _build_table(tree: DecisionTree, schema: ModelSchema) -> ResultTable:
    rules = format_leaf_rules(build_structure(tree), schema)
    if tree.is_ranked:
        rules = dict(sorted(rules.items(), key=lambda item: -tree.nodes[item[0]].count))
    leaves = [tree.nodes[index] for index in rules]
    counts, values = [leaf.count for leaf in leaves], [leaf.value for leaf in leaves]
    table = rule_conditions.build_rules_table(schema, list(rules.values()), counts, values)
    return replace(table, view_names=(*table.view_names, "tree"))


@estimator.build_tree_view.register
def _build_tree_view(tree: DecisionTree, schema: ModelSchema, rules: pa.Table) -> TreeView:
    structure = build_structure(tree)
    leaves = {rule: index for index, rule in format_leaf_rules(structure, schema).items()}
    rows, root_label = {leaves[row["rule"]]: row for row in rules.to_pylist()}, quote_identifier(schema.target)

    def render_node(index: int) -> TreeView | None:
        label = format_condition(structure.conditions[index], schema) if index else root_label
        branches = tuple(filter(None, map(render_node, structure.children[index])))
        if row := rows.get(index):
            consequent, group = rule_conditions.format_consequent(row), str(row["class"]) if "class" in row else None
            return TreeView(f"{label}: {consequent}", (), consequent, group, row["count"], row["rule"])
        return TreeView(label, branches) if branches else None

    return render_node(0) or TreeView(root_label)


def build_structure(tree: DecisionTree) -> TreeStructure:
    children: list[list[int]] = [[] for _ in tree.nodes]
    for index, node in enumerate(tree.nodes[1:], 1):
        children[node.parent].append(index)
    conditions = {index: node.condition for index, node in enumerate(tree.nodes) if node.condition}
    return TreeStructure(children, conditions, [node.count for node in tree.nodes])


def _compute_outputs(tree: DecisionTree, schema: ModelSchema) -> Floats:
    """Return the outputs, indexed by output and node."""
    values = np.array([node.value for node in tree.nodes], float).T
    return np.asarray(values / values.sum(axis=0) if schema.classes else values)


def _format_reasons(terminals: Sequence[int], tree: TreeStructure, schema: ModelSchema) -> list[str]:
    """Return the reason for each of `terminals`, which are numbered as in `TreePredictor`."""
    paths = _format_paths(tree, schema)

    @cache
    def format_reason(terminal: int) -> str:
        is_missing, node = divmod(terminal, len(paths))
        if not tree.children[node]:
            return paths[node] or EMPTY_ANTECEDENT
        name = schema.format_attribute(tree.get_split_attribute(node))
        last = f"{name} {'is null' if is_missing else 'has another value'}"
        return f"{paths[node]} and {last}" if paths[node] else last

    return list(map(format_reason, terminals))


def format_leaf_rules(tree: TreeStructure, schema: ModelSchema) -> dict[int, str]:
    paths = enumerate(_format_paths(tree, schema))
    return {node: path or EMPTY_ANTECEDENT for node, path in paths if not tree.children[node]}


def _format_paths(tree: TreeStructure, schema: ModelSchema) -> list[str]:
    """Return the text of the conditions that lead to each node, merged into one per attribute."""

    @cache
    def merge_conditions(ancestor: Condition | None, condition: Condition) -> tuple[Condition, str]:
        condition = rule_conditions.intersect_conditions(ancestor, condition) if ancestor else condition
        return condition, format_condition(condition, schema)

    paths = [""] * len(tree.children)
    stack: list[tuple[int, dict[str, Condition], dict[str, str]]] = [(0, {}, {})]
    while stack:
        parent, conditions, texts = stack.pop()
        for child in tree.children[parent]:
            name = tree.conditions[child].attribute
            # Mutating the parent's texts is safe: only its children read them, and each sets this entry.
            condition, texts[name] = merge_conditions(conditions.get(name), tree.conditions[child])
            paths[child] = " and ".join(texts.values())
            if tree.children[child]:
                stack.append((child, conditions | {name: condition}, texts.copy()))
    return paths
