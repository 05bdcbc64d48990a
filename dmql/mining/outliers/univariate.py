"""Detects univariate outliers in SQL, for `using iqr` and `using zscore`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import ClassVar

import numpy as np
from sqlglot import exp

from dmql.common.array_types import Floats
from dmql.common.arrays import to_arrow, to_floats, to_numpy
from dmql.common.sql import Expression, make_and, make_or, sql, to_column, with_alias
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import detect_identifiers, has_explicit_attributes, report_excluded
from dmql.mining.outliers import result
from dmql.mining.outliers.result import DetectedOutliers, format_group_scope, format_range_reasons, join_reasons
from dmql.physical.explain import format_query_placement
from dmql.physical.operators import Operator, Query
from dmql.preprocessing.feature_matrix import build_feature_sql
from dmql.statistics.column_profiles import ColumnProfile, complete_profiles, profile_prefix
from dmql.statistics.quantiles import IQR_MULTIPLIER, QUARTILES_SQL, Quartiles

_NORMAL_IQR = 1.349
_BOUNDED_VALUE = "case when abs($value) < 1e150 then $value end"
_AGGREGATES = {"min": "min($value)", "max": "max($value)", "stddev": f"stddev_pop({_BOUNDED_VALUE})"}
_STATISTIC_NAMES = ("low", "high", "spread", "min", "max")
_NO_NUMERIC_HINT = "list one after `in relevance to`; `using lof` accepts categorical attributes"


@dataclass(frozen=True)
class MaterializeStatistics(Operator[Expression]):
    """Stores each group's statistics in a temporary table, and emits a reference to it."""

    query: Query

    def execute(self, context: Context) -> Expression:
        if context.profile:
            context.add_details(format_query_placement(self.query.sql, context))
        return context.database.create_temp_table(self.query.sql, context.parameters)


@dataclass(frozen=True)
class UnivariateScorer(Operator[DetectedOutliers]):
    """Scores a value by its distance below `low` or above `high`, divided by `spread`."""

    input: MaterializeStatistics
    spec: MiningSpec
    attributes: tuple[Attribute, ...]
    threshold: float

    LOCATION: ClassVar[str]
    """The aggregate that `$location` stands for."""
    BOUNDS: ClassVar[tuple[str, str, str]]
    """The templates of `low`, `high` and `spread`."""
    DEFAULT_THRESHOLD: ClassVar[float]

    def execute(self, context: Context) -> DetectedOutliers:
        """Drop the candidates that SQL selected only because of rounding at a fence."""
        attributes, threshold, table = self.attributes, self.threshold, self.input.run(context)
        groups = Query(sql("select * from $table", table=table)).run(context)
        rows = Query(self._build_candidate_query(table)).run(context)
        names = [column.name for column in self.spec.rows.attributes]
        values = np.array([to_floats(array) for array in rows.columns[len(names) : -1]])
        shape = (len(attributes), len(_STATISTIC_NAMES), groups.num_rows)
        statistics = np.reshape([to_floats(array) for array in groups.columns[2 : 2 + shape[0] * shape[1]]], shape)
        group_indices = np.argsort(to_numpy(groups["dmql_group"]))[to_numpy(rows["dmql_group"])]
        low, high, spread, minima, maxima = statistics[..., group_indices].transpose(1, 0, 2)
        lower, upper = Quartiles(low, low, high).compute_fences(0)
        lower, upper = lower - threshold * spread, upper + threshold * spread
        is_outlier = ((values < lower) | (values > upper)) & (minima < maxima)
        indices = np.flatnonzero(is_outlier.any(axis=0))
        with np.errstate(all="ignore"):
            scores = np.where(is_outlier, np.maximum(low - values, values - high) / spread, 0).max(axis=0)
        range_name = f"its usual range{format_group_scope(self.spec)}"
        range_low, range_high = np.maximum(lower, minima), np.minimum(upper, maxima)
        arrays = (array[:, indices] for array in (is_outlier, values, range_low, range_high))
        reasons = list(map(partial(format_range_reasons, range_name=range_name), attributes, *arrays, strict=True))
        if isinstance(self, ScoreByIqr) and (has_zero_iqr := (is_outlier & (low == high)).any(axis=1)).any():
            affected = ", ".join(attribute.name for attribute in compress(attributes, has_zero_iqr))
            context.add_note(f"used {_NORMAL_IQR} standard deviations where the IQR is 0: {affected}")
        outliers = rows.select(range(len(names))).rename_columns(names).take(to_arrow(indices))
        max_score = None if len(indices) else _compute_max_score(statistics)
        scored_count = int(to_numpy(groups["dmql_size"]).sum())
        return DetectedOutliers(outliers, scores[indices], join_reasons(reasons), scored_count, threshold, max_score)

    def _build_candidate_query(self, statistics: Expression) -> Expression:
        """Select the rows that are beyond a fence, with their values and their group's number."""
        rows, indices, key_indices = self.spec.rows, range(len(self.attributes)), range(len(self.spec.group_by))
        threshold = exp.Literal.number(f"{self.threshold:.17e}")
        is_beyond = "$value < $low - $threshold * $spread or $value > $high + $threshold * $spread"
        is_same_key = "$row_key is not distinct from $key"
        columns = [with_alias(column.sql, f"c{index}") for index, column in enumerate(rows.attributes)]
        bindings = (_bind_columns(index, "value", *_STATISTIC_NAMES) for index in indices)
        query = rows.build_query(
            "select $columns, $values, dmql_group from (select *, $projections from $rows) "
            "join $statistics on $keys_match where $is_outlier",
            columns=columns,
            values=[to_column(f"dmql_value_{index}") for index in indices],
            projections=_build_projections(self.spec, self.attributes),
            statistics=statistics,
            keys_match=make_and(sql(is_same_key, **_bind_columns(index, "row_key", "key")) for index in key_indices),
            is_outlier=make_or(sql(is_beyond, threshold=threshold, **binding) for binding in bindings),
        )
        query.set("order", exp.Order(expressions=[exp.Ordered(this=to_column(column.alias)) for column in columns]))
        return query


class ScoreByIqr(UnivariateScorer):
    LOCATION = QUARTILES_SQL
    _SPREAD = f"coalesce(nullif($location[2] - $location[1], 0), {_NORMAL_IQR} * $stddev)"
    BOUNDS = "$location[1]", "$location[2]", _SPREAD
    DEFAULT_THRESHOLD = IQR_MULTIPLIER


class ScoreByZscore(UnivariateScorer):
    LOCATION = f"avg({_BOUNDED_VALUE})"
    BOUNDS = "($location)", "($location)", "($stddev)"
    DEFAULT_THRESHOLD = 3.0


@dataclass(frozen=True)
class ConfirmAttributes(Operator[DetectedOutliers]):
    """Profiles all rows to exclude identifiers and 0/1 flags. It replans `input` if the first rows were misleading."""

    input: UnivariateScorer
    candidates: tuple[Attribute, ...]
    prefix_profiles: Sequence[ColumnProfile] = field(repr=False)

    def execute(self, context: Context) -> DetectedOutliers:
        scorer, spec = self.input, self.input.spec
        profiles = complete_profiles(self.prefix_profiles, spec.rows, context)
        identifiers = detect_identifiers(spec, context, profiles)
        flags = [profile.attribute.name for profile in profiles if _is_flag(profile)]
        report_excluded(flags, "as 0/1 flags", context)
        retained = tuple(attribute for attribute in self.candidates if attribute.name not in (*identifiers, *flags))
        if retained != scorer.attributes:
            scorer = _plan_scoring(type(scorer), spec, retained)
        context.add_note(f"examined {', '.join(attribute.name for attribute in retained)}")
        return scorer.run(context)


def plan_univariate(
    scorer: type[UnivariateScorer], spec: MiningSpec, attributes: tuple[Attribute, ...], context: Context
) -> Operator[DetectedOutliers]:
    if has_explicit_attributes(spec):
        return _plan_scoring(scorer, spec, attributes)
    profiles = profile_prefix([attribute for attribute in attributes if attribute.type.is_number], spec.rows, context)
    excluded = {profile.attribute for profile in profiles if profile.is_identifier or _is_flag(profile)}
    expected = tuple(attribute for attribute in attributes if attribute not in excluded)
    return ConfirmAttributes(_plan_scoring(scorer, spec, expected or attributes), attributes, profiles)


def _is_flag(profile: ColumnProfile) -> bool:
    return (profile.distinct_count, profile.minimum, profile.maximum) == (2, 0, 1)


def _plan_scoring(
    scorer: type[UnivariateScorer], spec: MiningSpec, attributes: tuple[Attribute, ...]
) -> UnivariateScorer:
    """Plan `scorer` over a query for each group's number, its size, the statistics of each attribute, and its keys.

    Each value and aggregate appears once, since DuckDB's planning time grows with the query size.
    """
    if not attributes:
        raise Error(f"{spec.method} needs a numeric or date attribute", hint=_NO_NUMERIC_HINT)
    templates = {"location": scorer.LOCATION, **_AGGREGATES}
    aggregates, statistics = [], []
    for index in range(len(attributes)):
        for name, template in templates.items():
            aggregates.append(with_alias(sql(template, **_bind_columns(index, "value")), f"dmql_{name}_{index}"))
        for name, template in zip(_STATISTIC_NAMES, (*scorer.BOUNDS, "($min)", "($max)"), strict=True):
            statistics.append(with_alias(sql(template, **_bind_columns(index, *templates)), f"dmql_{name}_{index}"))
    for index in range(len(spec.group_by)):
        aggregates.append(with_alias(to_column(f"dmql_row_key_{index}"), f"dmql_key_{index}"))
        statistics.append(to_column(f"dmql_key_{index}"))
    template = "select count(*) as dmql_size, $aggregates from (select $projections from $rows)"
    grouped = spec.rows.build_query(template, aggregates=aggregates, projections=_build_projections(spec, attributes))
    grouped.set("group", exp.Group(all=True) if spec.group_by else None)
    template = "select row_number() over () - 1 as dmql_group, dmql_size, $statistics from ($grouped)"
    query = Query(sql(template, statistics=statistics, grouped=grouped))
    threshold = result.resolve_threshold(spec, scorer.DEFAULT_THRESHOLD)
    return scorer(MaterializeStatistics(query), spec, attributes, threshold)


def _build_projections(spec: MiningSpec, attributes: Sequence[Attribute]) -> list[Expression]:
    keys = [with_alias(key.value, f"dmql_row_key_{index}") for index, key in enumerate(spec.group_by)]
    values = map(build_feature_sql, attributes)
    return keys + [with_alias(value, f"dmql_value_{index}") for index, value in enumerate(values)]


def _bind_columns(index: int, *names: str) -> dict[str, Expression]:
    return {name: to_column(f"dmql_{name}_{index}") for name in names}


def _compute_max_score(statistics: Floats) -> float | None:
    low, high, spread, minima, maxima = statistics.transpose(1, 0, 2)
    with np.errstate(all="ignore"):
        scores = (np.maximum(low - minima, maxima - high) / spread)[spread > 0]
    return float(scores.max()) if len(scores) else None
