"""Declares `mine correlations`, with its logical node and its operator."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dmql.common.result_table import ResultTable
from dmql.common.text import format_count, format_names
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.plan import MiningNode
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import drop_identifier_features, report_excluded, select_scalar_attributes
from dmql.mining.correlations import measures
from dmql.mining.correlations.result import CORRELATION_CHARTS, PairValues, build_correlation_table
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator
from dmql.preprocessing.feature_matrix import (
    CategoricalFeature,
    Feature,
    FeatureMatrix,
    NumericFeature,
    is_numeric,
    plan_feature_matrix,
)
from dmql.statistics.column_profiles import has_at_most_rows
from dmql.task import Task

MAX_ATTRIBUTES = 3_000
_MAX_ROW_VISITS = 10_000_000_000
"""The limit on rows times pairs, for the pairs that matrix products cannot measure."""
_HINT = "choose a target with `analyze`, list fewer attributes with `in relevance to`, or add `with sample 10%`"
_MIN_LIMITED_PAIRS = 100
_MAX_LISTED_NAMES = 8


@dataclass(frozen=True)
class MineCorrelations(MiningNode):
    """Emits the association of each pair of `attributes` that includes one of `spec.analyze`, which come first."""

    attributes: tuple[Attribute, ...]


@dataclass(frozen=True)
class MeasureCorrelations(Operator[ResultTable]):
    node: MineCorrelations
    input: Operator[FeatureMatrix]

    def execute(self, context: Context) -> ResultTable:
        spec, attributes = self.node.spec, self.node.attributes
        self._check_pair_count([not is_numeric(attribute) for attribute in attributes], context)
        matrix = drop_identifier_features(self.input.run(context), spec, context, keep=spec.analyze)
        constants = [feature.attribute.name for feature in matrix.features if _is_constant(feature)]
        features = matrix.drop_features(set(constants)).features
        if matrix.num_rows >= measures.MIN_PAIR_ROWS:
            report_excluded(constants, "as constant", context)
        if spec.method == "spearman":
            is_incomplete = [isinstance(item, CategoricalFeature) or not item.is_complete for item in features]
            self._check_pair_count(is_incomplete, context)
        names = [feature.attribute.name for feature in features]
        table = build_correlation_table(self._measure_pairs(features, context), names)
        context.notes.insert(0, f"{format_count(matrix.num_rows, 'row')} read")
        if incomplete := [feature.attribute.name for feature in features if feature.compute_missing_mask().any()]:
            context.add_note(f"each pair skips its missing values: {format_names(incomplete, _MAX_LISTED_NAMES)}")
        return table

    def _check_pair_count(self, needs_kernel: Sequence[bool], context: Context) -> None:
        """Reject too much work. `needs_kernel` marks the attributes whose pairs each take a pass over the rows."""
        count, others = len(needs_kernel), needs_kernel.count(False)
        pair_count = len(self.node.spec.analyze) * count or (count * (count - 1) - others * (others - 1)) // 2
        max_rows = _MAX_ROW_VISITS // max(pair_count, 1)
        if pair_count > _MIN_LIMITED_PAIRS and not has_at_most_rows(max_rows, self.node.input, context):
            message = f"{pair_count:,} pairs of these attributes can be measured on at most {max_rows:,} rows"
            raise Error(message, self.node.spec.span, _HINT)

    def _measure_pairs(self, features: Sequence[Feature], context: Context) -> list[PairValues]:
        spec, pool = self.node.spec, context.thread_pool
        numbers = [feature.values for feature in features if isinstance(feature, NumericFeature)]
        categories = [feature for feature in features if isinstance(feature, CategoricalFeature)]
        is_number = np.array([isinstance(feature, NumericFeature) for feature in features], np.bool_)
        is_target = np.array([not spec.analyze or feature.attribute in spec.analyze for feature in features], np.bool_)
        numeric, categorical = np.flatnonzero(is_number), np.flatnonzero(~is_number)
        number_targets, category_targets = int(is_target[numeric].sum()), int(is_target[categorical].sum())
        method = spec.method or "pearson"
        correlate = measures.compute_spearman if method == "spearman" else measures.compute_pearson
        cramers_v = measures.compute_cramers_v(categories, category_targets, pool)
        target_ratios = measures.compute_correlation_ratios(categories[:category_targets], numbers, pool)
        other_ratios = measures.compute_correlation_ratios(
            categories[category_targets:], numbers[:number_targets], pool
        )
        return [
            PairValues.from_matrix(method, correlate(numbers, number_targets, pool)[0], numeric, numeric, True),
            PairValues.from_matrix("cramers_v", cramers_v, categorical, categorical, True),
            PairValues.from_matrix("correlation_ratio", target_ratios, categorical, numeric, False),
            PairValues.from_matrix("correlation_ratio", other_ratios, categorical[category_targets:], numeric, False),
        ]


def _is_constant(feature: Feature) -> bool:
    if isinstance(feature, CategoricalFeature):
        return len(feature.values) < 2
    return not np.fmin.reduce(feature.values, initial=np.inf) < np.fmax.reduce(feature.values, initial=-np.inf)


def bind_correlations(spec: MiningSpec, context: Context) -> MineCorrelations:
    targets = {target.key: target for target in spec.analyze}.values()
    for target in targets:
        if target.type.is_nested:
            raise Error(f"`{target.name}` has a nested type, so it has no correlation", target.span)
    attributes = (*targets, *select_scalar_attributes(spec, context, exclude=targets))
    if len(attributes) < 2:
        raise Error("a correlation needs two attributes", spec.span, "list some with `in relevance to`")
    if len(attributes) > MAX_ATTRIBUTES and not targets:
        raise Error(f"{len(attributes):,} attributes exceed the limit of {MAX_ATTRIBUTES:,}", spec.span, _HINT)
    return MineCorrelations(spec.rows, spec, attributes)


def plan_correlations(node: MineCorrelations, backend: Backend, context: Context) -> MeasureCorrelations:
    return MeasureCorrelations(node, plan_feature_matrix(node.attributes, node.input, context, is_ordered=True))


CORRELATIONS_TASK = Task(
    "correlations",
    summary="the strength of association of each pair of attributes",
    example="mine correlations from loans",
    extra_examples=("mine correlations from loans analyze interest_rate using spearman top 5",),
    measures=("value",),
    bind=bind_correlations,
    plan=plan_correlations,
    clauses=frozenset({"in relevance to", "analyze"}),
    methods={"pearson": (), "spearman": ()},
    charts=CORRELATION_CHARTS,
)
