"""Fits rough set classifiers: certain rules from lower approximations, possible rules from the boundary."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from sqlglot import exp

from dmql.common.array_types import Flags, Int64s
from dmql.common.arrays import to_string_array
from dmql.common.result_table import ResultTable
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.errors import Error
from dmql.mining.rough_sets.decision_tables import BOUNDARY, build_granules
from dmql.mining.rough_sets.lem2 import CoveringTarget, induce_rules, to_bitmap
from dmql.mining.scoring.query_builder import ScoringQueryBuilder, build_case, to_integer
from dmql.mining.supervised import estimator, rule_conditions
from dmql.mining.supervised.contributions import Contributions
from dmql.mining.supervised.estimator import FittedModel, ModelSchema, ReasonLookup, ScoreExpressions, TrainingData
from dmql.mining.supervised.rule_conditions import Condition, format_condition, intersect_conditions, is_valid_condition
from dmql.mining.supervised.trees import LEAF_LIMIT, MAX_LEAVES
from dmql.olap.hierarchy_resolution import MAX_UNBINNED_VALUES
from dmql.preprocessing.discretization.cut_points import find_gini_cuts
from dmql.preprocessing.encoding import format_categories
from dmql.preprocessing.feature_matrix import CategoricalFeature, Feature, FeatureMatrix

MAX_GRANULES = 100_000

_NO_RULE = "no rule matches"

type CodeRangeTest = tuple[Condition, int, int]
"""A condition, with the first and last code that satisfy it."""


class DecisionRule(Struct, frozen=True):
    conditions: tuple[Condition, ...]
    counts: tuple[int, ...]
    """The number of matching training rows in each class."""


class RoughRules(FittedModel, frozen=True):
    rules: tuple[DecisionRule, ...]
    """A decision list: the first matching rule applies."""
    class_counts: tuple[int, ...]
    """The default for a row that matches no rule."""
    dependency: float


@estimator.list_attributes.register
def _list_attributes(model: RoughRules) -> Collection[str]:
    return {condition.attribute for rule in model.rules for condition in rule.conditions}


@estimator.is_valid_model.register
def _is_valid_model(model: RoughRules, schema: ModelSchema) -> bool:
    has_counts = all(
        len(row) == len(schema.classes) and min(row) >= 0 and 0 < max(row) < 2**63 for row in _list_class_counts(model)
    )
    return has_counts and all(is_valid_condition(test, schema) for rule in model.rules for test in rule.conditions)


@estimator.build_score_sql.register
def _build_score_sql(model: RoughRules, builder: ScoringQueryBuilder, schema: ModelSchema) -> ScoreExpressions:
    cases = []
    for index, rule in enumerate(model.rules):
        tests = [rule_conditions.build_condition_sql(test, builder) for test in rule.conditions]
        cases.append((exp.and_(*tests or [exp.true()], copy=False), to_integer(index)))
    (match,) = builder.add_stage([build_case(cases, to_integer(len(cases)))])
    probabilities = [[count / sum(counts) for count in counts] for counts in _list_class_counts(model)]
    outputs = [builder.build_lookup(match, by_rule) for by_rule in zip(*probabilities, strict=True)]
    return ScoreExpressions(outputs, lambda _: ReasonLookup(match, [*_format_antecedents(model, schema), _NO_RULE]))


@estimator.has_rule_reasons.register
def _has_rule_reasons(model: RoughRules) -> bool:
    return True


@estimator.compute_contributions.register
def _compute_contributions(
    model: RoughRules, matrix: FeatureMatrix, schema: ModelSchema, pool: ThreadPool
) -> Contributions:
    """Divide the difference between a rule's probabilities and the priors equally among the rule's attributes."""
    counts = np.array(_list_class_counts(model), float)
    *probabilities, priors = counts / counts.sum(axis=1, keepdims=True)
    indices = {feature.attribute.name: index for index, feature in enumerate(matrix.features)}
    values, pending = np.zeros((len(priors), len(indices), matrix.num_rows)), np.arange(matrix.num_rows)
    test_rows = cache(lambda condition: _test_condition(condition, matrix.features[indices[condition.attribute]]))
    for rule, outputs in zip(model.rules, probabilities, strict=True):
        pool.check_cancelled()
        if not rule.conditions:
            # It matches every row, so its probabilities are the priors.
            break
        is_match = np.logical_and.reduce([test_rows(condition)[pending] for condition in rule.conditions])
        matched, pending = pending[is_match], pending[~is_match]
        for condition in rule.conditions:
            values[:, indices[condition.attribute], matched] += (outputs - priors)[:, None] / len(rule.conditions)
    return Contributions(priors, values, is_probability=True)


def _test_condition(condition: Condition, feature: Feature) -> Flags:
    is_missing = feature.compute_missing_mask()
    if condition.values == ():
        return is_missing
    if isinstance(feature, CategoricalFeature):
        passing = [condition.values is None or text in condition.values for text in format_categories(feature)]
        return np.array([*passing, condition.includes_missing]).take(feature.codes)
    above = -np.inf if condition.above is None else condition.above
    at_most = np.inf if condition.at_most is None else condition.at_most
    return (feature.values > above) & (feature.values <= at_most) | (is_missing & condition.includes_missing)


@estimator.build_model_table.register
def _build_table(model: RoughRules, schema: ModelSchema) -> ResultTable:
    texts, counts = _format_antecedents(model, schema), [rule.counts for rule in model.rules]
    table = rule_conditions.build_rules_table(schema, texts, list(map(sum, counts)), counts)
    kinds = to_string_array(["certain" if _is_certain(rule) else "possible" for rule in model.rules])
    return replace(table, data=table.data.append_column("kind", kinds))


@estimator.compute_model_metrics.register
def _compute_metrics(model: RoughRules) -> Mapping[str, float]:
    certain = sum(_is_certain(rule) for rule in model.rules)
    return {"certain_rules": certain, "possible_rules": len(model.rules) - certain, "dependency": model.dependency}


def _is_certain(rule: DecisionRule) -> bool:
    return max(rule.counts) == sum(rule.counts)


def _format_antecedents(model: RoughRules, schema: ModelSchema) -> list[str]:
    texts = (" and ".join(format_condition(test, schema) for test in rule.conditions) for rule in model.rules)
    return [text or rule_conditions.EMPTY_ANTECEDENT for text in texts]


def _list_class_counts(model: RoughRules) -> list[tuple[int, ...]]:
    return [*(rule.counts for rule in model.rules), model.class_counts]


def _fit_rough_rules(training: estimator.TrainingSpec, data: TrainingData, context: Context) -> RoughRules:
    max_rules = training.options[MAX_LEAVES] or LEAF_LIMIT
    encoded = [_encode_feature(feature, data.targets) for feature in data.features]
    granules = build_granules([codes for codes, _ in encoded], data.targets, None)
    if len(granules) > MAX_GRANULES:
        message = f"there are {len(granules):,} distinct rows, and `using rough` takes at most {MAX_GRANULES:,}"
        raise Error(message, hint="select fewer attributes, or add `with sample 10%`")
    counts = np.zeros((len(granules), len(training.schema.classes)), np.int64)
    np.add.at(counts, (granules.row_granules, data.targets), 1)
    conditions, passing = [], []
    for codes, (_, tests) in zip(granules.codes, encoded, strict=True):
        conditions += [condition for condition, _, _ in tests]
        passing += [to_bitmap((first <= codes) & (codes <= last)) for _, first, last in tests]
    bitmaps = np.array(passing, np.uint64).reshape(len(passing), (len(granules) + 63) // 64)
    targets = list(_iter_covering_targets(granules.decisions, counts))
    covers, is_complete = induce_rules(bitmaps, targets, granules.sizes, max_rules, context.thread_pool.check_cancelled)
    if not is_complete:
        context.add_note(f"stopped at `max_leaves` ({max_rules:,} rules), so some training rows match no rule")
    rules = []
    for cover in covers:
        merged = _merge_conditions(conditions[test] for test in cover.tests)
        rules.append(DecisionRule(merged, tuple(counts[cover.matched].sum(axis=0).tolist())))
    # The Laplace estimate ranks a nearly certain rule on many rows above a certain rule on few.
    rules.sort(key=lambda rule: -(max(rule.counts) + 1) / (sum(rule.counts) + len(rule.counts)))
    return RoughRules(tuple(rules), tuple(counts.sum(axis=0).tolist()), granules.dependency)


def _iter_covering_targets(decisions: Int64s, counts: Int64s) -> Iterable[CoveringTarget]:
    """Restrict possible rules to granules where their class is the majority, so that no two rules conflict."""
    majority = counts.argmax(axis=1)
    for label in range(counts.shape[1]):
        yield CoveringTarget(decisions == label, decisions == label)
        yield CoveringTarget((majority == label) & (decisions == BOUNDARY), majority == label)


def _encode_feature(feature: Feature, classes: NDArray[Any]) -> tuple[NDArray[Any], list[CodeRangeTest]]:
    """Return the codes of `feature`, with 0 for a missing value, and the candidate tests on them."""
    name = feature.attribute.name
    tests: list[CodeRangeTest] = [(Condition(name, values=()), 0, 0)]
    if isinstance(feature, CategoricalFeature):
        for code, text in enumerate(format_categories(feature), 1):
            tests.append((Condition(name, values=(text,)), code, code))
        return feature.codes + 1, tests
    is_missing = np.isnan(feature.values)
    cuts = find_gini_cuts(feature.values[~is_missing], classes[~is_missing], MAX_UNBINNED_VALUES)
    last = len(cuts) + 1
    tests.append((Condition(name), 1, last))
    for code, cut in enumerate(cuts.tolist(), 1):
        tests += [(Condition(name, at_most=cut), 1, code), (Condition(name, above=cut), code + 1, last)]
    return np.where(is_missing, 0, np.searchsorted(cuts, feature.values) + 1), tests


def _merge_conditions(conditions: Iterable[Condition]) -> tuple[Condition, ...]:
    by_attribute: dict[str, Condition] = {}
    for test in conditions:
        by_attribute[test.attribute] = intersect_conditions(by_attribute.get(test.attribute, test), test)
    return tuple(by_attribute.values())


ROUGH = estimator.Estimator("rough", RoughRules, _fit_rough_rules, (MAX_LEAVES,))
