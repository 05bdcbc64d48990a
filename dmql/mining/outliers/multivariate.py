"""Detects multivariate outliers, with the grouping that all such methods share, `using lof` and `using isolation`."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import sqrt
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
lazy from sklearn.ensemble import IsolationForest
lazy from sklearn.neighbors import LocalOutlierFactor

from dmql.common.array_types import Floats, Int64s
from dmql.common.arrays import combine_codes, encode_column, to_arrow, to_string_array
from dmql.common.text import format_count
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.options import Option, make_integer_parser
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import drop_unusable_features, has_explicit_attributes
from dmql.mining.neighbors import check_neighbor_search, choose_thread_count, find_distinct_rows
from dmql.mining.outliers import result
from dmql.mining.outliers.reasons import describe_global_deviations, describe_local_deviations
from dmql.mining.outliers.result import DetectedOutliers, format_group_scope
from dmql.physical.operators import Operator
from dmql.preprocessing import feature_space
from dmql.preprocessing.feature_matrix import FeatureMatrix, has_values, is_numeric
from dmql.preprocessing.feature_space import FeatureSpace, build_feature_space
from dmql.preprocessing.locations import detect_locations

NEIGHBORS = Option("neighbors", make_integer_parser(1, 200), 20, "the number of nearest neighbors that lof compares")

_ROWS_PER_JOB = 32_768
_GRID_STEP = 0.02
"""The quantization step, in standard deviations."""
_MIN_ROWS = 3
_MAX_GROUPS = 1_000
_JOINT_REASON = "each value is usual, but they are rare together"


class RowScores(NamedTuple):
    values: Floats
    explain_rows: Callable[[Int64s], pa.Array]
    """Returns a reason for each given row, or NULL if no single attribute explains its score."""


@dataclass(frozen=True)
class MultivariateScorer(Operator[DetectedOutliers]):
    """Fits a model to each group. The passthrough columns of `input` are the source's, then the group keys."""

    input: Operator[FeatureMatrix]
    spec: MiningSpec
    scale: str

    EXAMINES_DATES: ClassVar[bool] = False
    """Whether dates are among the default attributes."""

    def order_rows(self, matrix: FeatureMatrix) -> Int64s | None:
        """Return the order in which to score the rows of `matrix`, or None for the source's."""
        return None

    @abstractmethod
    def compute_scores(self, space: FeatureSpace, pool: ThreadPool) -> RowScores: ...

    @abstractmethod
    def compute_default_threshold(self, attribute_count: int) -> float:
        """Return a lower threshold for more attributes, since distances and scores then concentrate."""

    def execute(self, context: Context) -> DetectedOutliers:
        matrix = _select_features(self.input.run(context), self.spec, self.EXAMINES_DATES, context)
        (matrix, coordinates), pool = detect_locations(matrix, context, self.spec.scan.tables), context.thread_pool
        feature_space.report_missing_values(matrix, context)
        order = self.order_rows(matrix)
        column_count = len(self.spec.rows.attributes)
        groups = _split_groups(
            matrix.passthrough.columns[column_count:], np.arange(matrix.num_rows) if order is None else order
        )
        threshold = result.resolve_threshold(self.spec, self.compute_default_threshold(max(len(matrix.features), 1)))
        indices, scores, reasons = [np.empty(0, np.int64)], [np.empty(0)], [to_string_array([])]
        max_scores, scored_count, is_source_order = [], 0, len(groups) == 1 and order is None
        with pool.track_progress("scoring", len(groups), "groups") as progress:
            for rows in groups:
                pool.check_cancelled()
                features = (feature if is_source_order else feature.take_rows(rows) for feature in matrix.features)
                group = replace(matrix, features=tuple(filter(has_values, features)), num_rows=len(rows))
                space = build_feature_space(group, self.scale, context, coordinates) if group.features else None
                if space and space.num_rows >= _MIN_ROWS:
                    values, explain_rows = self.compute_scores(space, pool)
                    pool.check_cancelled()
                    if len(points := np.flatnonzero(values > threshold)):
                        indices.append(rows[points if space.source_rows is None else space.source_rows[points]])
                        scores.append(values[points])
                        reasons.append(explain_rows(points).fill_null(to_string_array([_JOINT_REASON])[0]))
                    max_scores.append(values.max())
                    scored_count += space.num_rows
                progress[0] += 1
        if skipped_count := matrix.num_rows - scored_count:
            skipped = format_count(skipped_count, "row")
            context.add_note(f"not scored, being all null or in a group of under {_MIN_ROWS} rows: {skipped}")
        outliers = matrix.passthrough.select(range(column_count)).take(to_arrow(np.concatenate(indices)))
        max_score = None if outliers.num_rows else max(max_scores, default=None)
        all_scores, all_reasons = np.concatenate(scores), pa.concat_arrays(reasons)
        return DetectedOutliers(outliers, all_scores, all_reasons, scored_count, threshold, max_score)


@dataclass(frozen=True)
class ScoreByLof(MultivariateScorer):
    """Computes local outlier factors (Breunig and others, 2000)."""

    neighbors: int

    def compute_default_threshold(self, attribute_count: int) -> float:
        return min(2.0, 1 + 2 / sqrt(attribute_count))

    def compute_scores(self, space: FeatureSpace, pool: ThreadPool) -> RowScores:
        dense = space.to_dense(pool)
        # If most rows were neighbors, all scores would be nearly equal.
        k = self.neighbors if NEIGHBORS in self.spec.options else min(self.neighbors, len(dense) // 2)
        max_copies = max(k // 4, min(k, 2))
        retained, representatives = _limit_duplicates(dense, max_copies)
        if len(retained) < len(dense):
            # Data with duplicates also has near-duplicates, such as prices 0.42 and 0.43, of nearly infinite density.
            step = _GRID_STEP * (dense.std(axis=0) + np.finfo(float).tiny)
            dense = np.round((dense - dense[0]) / step) * step
            retained, representatives = _limit_duplicates(dense, max_copies)
        check_neighbor_search("lof", dense[retained], "isolation")
        if len(retained) < 2:
            return RowScores(np.ones(len(dense)), lambda rows: describe_local_deviations(space, rows, retained[None]))
        # A row with k duplicates is as dense as its neighbors, whichever copies were retained.
        max_scores = np.where(np.bincount(representatives)[representatives] > k, 1.0, np.inf)
        k = k if NEIGHBORS in self.spec.options else min(k, max(len(retained) // 2, max_copies))
        k = min(k, len(retained) - 1)
        estimator = LocalOutlierFactor(k, n_jobs=choose_thread_count(len(retained), pool))
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # It reports a huge factor as duplicates.
            estimator.fit(dense[retained])

        def explain_rows(rows: Int64s) -> pa.Array:
            # Skip the nearest neighbor, which is the row itself or a duplicate.
            nearest = estimator.kneighbors(dense[rows], k + 1, return_distance=False)[:, 1:]
            return describe_local_deviations(space, rows, retained[nearest])

        return RowScores(np.minimum(-estimator.negative_outlier_factor_[representatives], max_scores), explain_rows)


@dataclass(frozen=True)
class ScoreByIsolation(MultivariateScorer):
    """Fits an isolation forest (Liu, Ting and Zhou, 2008). Frequency encoding isolates rare categories."""

    seed: int

    def compute_default_threshold(self, attribute_count: int) -> float:
        return 0.5 + 0.22 / sqrt(attribute_count)

    def compute_scores(self, space: FeatureSpace, pool: ThreadPool) -> RowScores:
        points, row_count = space.impute_missing(pool), space.num_rows
        counts = zip(space.category_counts, points.codes, strict=True)
        frequencies = [by_code[codes] / row_count for by_code, codes in counts]
        columns = np.stack([*points.numbers, *frequencies], axis=1, dtype=np.float32)
        forest = IsolationForest(random_state=self.seed).fit(columns)
        parts = pool.map_ranges(lambda start, end: forest.score_samples(columns[start:end]), row_count, _ROWS_PER_JOB)
        return RowScores(
            -np.concatenate(parts), partial(describe_global_deviations, space, format_group_scope(self.spec))
        )


def _limit_duplicates(dense: Floats, max_copies: int) -> tuple[Int64s, Int64s]:
    """Retain `max_copies` copies of a row: more would fill nearby rows' neighborhoods and inflate their LOF.

    Return the retained rows and, for each row, the index of one of its copies among them.
    """
    all_rows, distinct = np.arange(len(dense)), find_distinct_rows(dense, max_copies)
    if distinct is None:
        return all_rows, all_rows
    order = np.argsort(distinct.inverse, kind="stable")
    copy_numbers = all_rows - np.repeat(distinct.counts.cumsum() - distinct.counts, distinct.counts)
    retained = np.sort(order[copy_numbers < max_copies])
    return retained, np.searchsorted(retained, distinct.first_rows)[distinct.inverse]


def _select_features(matrix: FeatureMatrix, spec: MiningSpec, with_dates: bool, context: Context) -> FeatureMatrix:
    """Prefer numeric features: dates and categories form dense clusters, near which normal rows score high."""
    candidates = () if has_explicit_attributes(spec) else matrix.features
    numeric = tuple(feature for feature in candidates if is_numeric(feature.attribute))
    numeric = tuple(feature for feature in numeric if with_dates or feature.attribute.type.is_number)
    selected = drop_unusable_features(replace(matrix, features=numeric), spec, context)
    if not selected.features:
        selected = drop_unusable_features(matrix, spec, context)
    elif len(numeric) < len(matrix.features):
        names = feature_space.format_feature_names(selected.features)
        context.add_note(f"examined {names}; `in relevance to` can add {'' if with_dates else 'dates and '}categories")
    is_all_null = bool(matrix.features) and not any(map(has_values, matrix.features))
    if matrix.num_rows and not selected.features and not is_all_null:
        raise Error("no attribute is left to examine", hint="list attributes after `in relevance to`")
    return selected


def _split_groups(keys: list[pa.ChunkedArray], order: Int64s) -> list[Int64s]:
    """Return the rows of each group of `keys`, in `order`."""
    if not keys or not len(order):
        return [order]
    if any(pa.types.is_nested(key.type) for key in keys):
        raise Error("`group by` needs scalar values here, not lists or structs")
    # NULL forms its own group, as in SQL.
    codes = combine_codes([encode_column(pa.chunked_array([to_arrow(encode_column(key).codes)])) for key in keys]).codes
    sizes = np.bincount(codes)
    if len(sizes) > _MAX_GROUPS:
        message = f"a model is fitted for each of at most {_MAX_GROUPS:,} groups, but there are {len(sizes):,}"
        raise Error(message, hint="`using iqr` and `using zscore` have no group limit")
    return np.split(order[np.argsort(codes[order], kind="stable")], sizes.cumsum()[:-1])
