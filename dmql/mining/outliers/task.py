"""Defines `mine outliers`, which returns anomalous rows with a score and a reason for each."""

from dataclasses import dataclass, replace

from dmql.binder.expressions import is_aggregate
from dmql.common.sql import quote_identifier
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.plan import MiningNode
from dmql.logical.relations import Attribute
from dmql.logical.spec import SEED, MiningSpec
from dmql.mining.attribute_selection import has_explicit_attributes, select_scalar_attributes
from dmql.mining.outliers.ensemble import ScoreByEnsemble
from dmql.mining.outliers.multivariate import NEIGHBORS, ScoreByIsolation, ScoreByLof
from dmql.mining.outliers.result import OUTLIER_CHARTS, THRESHOLD, RankOutliers
from dmql.mining.outliers.univariate import ScoreByIqr, ScoreByZscore, plan_univariate
from dmql.physical.backend_selection import Backend
from dmql.preprocessing.feature_matrix import is_numeric, plan_feature_matrix
from dmql.preprocessing.feature_space import NORMAL_SCORES, SCALE
from dmql.statistics.column_profiles import is_identifier_name
from dmql.task import Task

_UNIVARIATE_SCORERS = {"iqr": ScoreByIqr, "zscore": ScoreByZscore}


@dataclass(frozen=True)
class MineOutliers(MiningNode):
    attributes: tuple[Attribute, ...]
    group_by: tuple[Attribute, ...]


def bind_outliers(spec: MiningSpec, context: Context) -> MineOutliers:
    """Treat `analyze salary` as `in relevance to salary`."""
    if spec.analyze and "in relevance to" in spec.clauses:
        raise Error("`analyze` and `in relevance to` both list the attributes", spec.clauses["analyze"], "keep one")
    for attribute in spec.analyze:
        if attribute.type.is_nested or is_aggregate(attribute.sql, spec.rows, context):
            hint = "for totals, mine a subquery: `from (select key, sum(…) as total from … group by key)`"
            raise Error(f"`{attribute.name}` is not a scalar value of a row", attribute.span, hint)
    attributes = spec.analyze or tuple(select_scalar_attributes(spec, context, exclude=spec.group_by))
    if "using" not in spec.clauses and _is_univariate(attributes, spec):
        spec = replace(spec, method="iqr")
    if spec.method in _UNIVARIATE_SCORERS:
        others = [attribute.name for attribute in attributes if not is_numeric(attribute)]
        if others and has_explicit_attributes(spec):
            hint = f"`group by {quote_identifier(others[0])}` compares rows within groups; `using lof` takes categories"
            raise Error(f"{spec.method} needs numbers or dates, but `{others[0]}` is neither", hint=hint)
        attributes = tuple(filter(is_numeric, attributes))
    return MineOutliers(spec.rows, spec, attributes, spec.group_by)


def _is_univariate(attributes: tuple[Attribute, ...], spec: MiningSpec) -> bool:
    if has_explicit_attributes(spec):
        return len(attributes) == 1
    return sum(is_numeric(attribute) and not is_identifier_name(attribute.name) for attribute in attributes) == 1


def plan_outliers(node: MineOutliers, backend: Backend, context: Context) -> RankOutliers:
    spec, options = node.spec, node.spec.options
    if spec.method in _UNIVARIATE_SCORERS:
        return RankOutliers(plan_univariate(_UNIVARIATE_SCORERS[spec.method], spec, node.attributes, context), spec)
    keys = [replace(key, sql=key.value) for key in node.group_by]
    matrix = plan_feature_matrix(node.attributes, node.input, context, (*node.input.attributes, *keys))
    if spec.method == "auto":
        return RankOutliers(ScoreByEnsemble(matrix, spec, NORMAL_SCORES, options[SEED]), spec)
    if spec.method == "lof":
        return RankOutliers(ScoreByLof(matrix, spec, options[SCALE], options[NEIGHBORS]), spec)
    return RankOutliers(ScoreByIsolation(matrix, spec, options[SCALE], options[SEED]), spec)


OUTLIERS_TASK = Task(
    "outliers",
    summary="anomalous rows, each with a score and a reason",
    example="mine outliers from customers",
    measures=("score",),
    extra_examples=("mine outliers from customers in relevance to age, income using lof top 3",),
    bind=bind_outliers,
    plan=plan_outliers,
    clauses=frozenset({"in relevance to", "analyze", "group by"}),
    task_options=(THRESHOLD,),
    methods={"auto": (), "iqr": (), "zscore": (), "lof": (SCALE, NEIGHBORS), "isolation": (SCALE,)},
    charts=OUTLIER_CHARTS,
)
