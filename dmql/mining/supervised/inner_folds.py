"""Makes the folds on which an estimator tunes itself. They keep the groups and the time order of the outer split."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dmql.backend.columns import ColumnType
from dmql.common.array_types import Flags, Int64s
from dmql.common.arrays import to_numpy
from dmql.common.sql import to_column
from dmql.context import Context
from dmql.logical.relations import Attribute
from dmql.mining.supervised import fold_assignment
from dmql.mining.supervised.estimator import TrainingData, TrainingSpec
from dmql.mining.supervised.row_sample import hash_rows
from dmql.preprocessing.feature_matrix import get_array, plan_feature_matrix

GROUP = Attribute("dmql_group", to_column("dmql_group"), ColumnType("BIGINT"))
TIME_RANK = Attribute("dmql_time_rank", to_column("dmql_time_rank"), ColumnType("BIGINT"))
"""The rows of a split have these columns if it has groups of several rows, or a time order."""


class InnerFold(NamedTuple):
    is_training: Flags
    is_test: Flags
    """With a time order, a row can be in neither set."""


def load_training_data(training: TrainingSpec, context: Context) -> TrainingData:
    """Fetch the rows of a split in their stored order, with their groups and times."""
    extra = [column for column in (GROUP, TIME_RANK) if training.rows.get_attribute(column.name)]
    columns = [*training.attributes, training.target]
    matrix = plan_feature_matrix(columns, training.rows, context, extra, is_ordered=True).run(context)
    arrays = {column.name: to_numpy(matrix.passthrough[column.name]) for column in extra}
    data = TrainingData.from_matrix(matrix, training.schema.classes)
    return replace(data, groups=arrays.get(GROUP.name), times=arrays.get(TIME_RANK.name))


def make_inner_folds(data: TrainingData, fold_count: int, seed: int, *, has_classes: bool) -> list[InnerFold]:
    """Return up to `fold_count` folds with rows in both sets; none for a single group.

    Use the first alone as a holdout: with a time order, it tests the latest rows. Row order has no effect.
    """
    groups = None if data.groups is None else fold_assignment.encode_groups(data.groups)
    if data.times is not None and (folds := _make_forward_folds(data.times, groups, fold_count, seed)):
        return folds
    groups = rank_rows(data) if groups is None else groups
    strata = data.targets if has_classes else np.zeros_like(groups)
    indices = fold_assignment.shuffle_groups(groups, strata, seed) % fold_count
    return _drop_empty_folds([InnerFold(indices != index, indices == index) for index in range(fold_count)])


def _make_forward_folds(times: Int64s, groups: Int64s | None, fold_count: int, seed: int) -> list[InnerFold]:
    if len(np.unique(times[times >= 0])) < 2:
        return []
    ranks = fold_assignment.encode_groups(times) - int(times.min() < 0)
    periods, cohorts = fold_assignment.assign_cohorts(ranks, groups, fold_count, None, seed)
    masks = (fold_assignment.select_forward_fold(periods, cohorts, k) for k in range(fold_count, 0, -1))
    return _drop_empty_folds([InnerFold(*pair) for pair in masks])


def _drop_empty_folds(folds: list[InnerFold]) -> list[InnerFold]:
    return [fold for fold in folds if fold.is_training.any() and fold.is_test.any()]


def rank_rows(data: TrainingData) -> Int64s:
    """Return each row's rank by a hash of its values. Equal rows have successive ranks."""
    hashes = hash_rows((data.targets, *map(get_array, data.features)), len(data.targets))
    ranks = np.empty(len(hashes), np.int64)
    ranks[np.argsort(hashes)] = np.arange(len(hashes))
    return ranks
