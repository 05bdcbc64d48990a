"""Splits the rows of a cluster by their hashes, and runs a learner for each training set in the same jobs."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dmql.common.array_types import Flags, Int64s
from dmql.common.arrays import to_numpy
from dmql.common.sql import sql
from dmql.connectors.distributed_backend import Partitions
from dmql.context import Context
from dmql.logical.relations import Attribute
from dmql.logical.spec import SEED, MiningSpec
from dmql.mining.supervised import fold_assignment
from dmql.mining.supervised.estimator import TrainingData, TrainingSpec
from dmql.mining.supervised.fold_assignment import encode_groups
from dmql.mining.supervised.spec import FOLDS, HOLDOUT
from dmql.preprocessing.distributed_matrix import FeatureSummary, RowHashing
from dmql.preprocessing.input_schema import extract_column_names
from dmql.statistics.column_profiles import is_identifier_name

_MAX_COPIES_FRACTION, _MIN_FREQUENT_ROWS = 0.001, 10

type Step = Callable[[Any, Flags], Any]
"""Takes a partition and the mask of its training rows, and returns sums over those rows."""
type Learner[M] = Generator[Step, Any, M]
"""Yields a step, receives its sum over all partitions, and finally returns a model."""


class Fold(NamedTuple):
    """Holds out the rows whose hash, as a fraction of its range, is from `start` and below `end`."""

    start: float = 0
    end: float = 0

    def select_test_rows(self, hashes: Any) -> Flags:
        # A double holds 53 bits exactly, so no fraction is rounded to 1.
        fractions = (hashes >> 11) / 2**53 + 0.5
        return np.asarray((self.start <= fractions) & (fractions < self.end))


@dataclass(frozen=True)
class DistributedData:
    partitions: Partitions
    """Each is a `TrainingData` whose `groups` are the row hashes."""
    sample: TrainingData
    summaries: Sequence[FeatureSummary]
    """Of all rows: one for each feature, then the target's."""
    folds: Sequence[Fold]
    """A model is fitted for each. The first holds out no row."""

    def run_learners[M](
        self, start_learner: Callable[[], Learner[M]], context: Context, partitions: Partitions | None = None
    ) -> list[M]:
        """Return a model for each fold. One job runs the next step of every learner that has not finished."""
        learners, models, job_count = [start_learner() for _ in self.folds], dict[int, M](), 0
        sums: dict[int, Any] = dict.fromkeys(range(len(learners)))
        with context.thread_pool.track_progress("training on the executors", unit="passes") as counter:
            while True:
                steps = {}
                for index, total in sums.items():
                    try:
                        steps[index] = self.folds[index], learners[index].send(total)
                    except StopIteration as stop:
                        models[index] = stop.value
                context.thread_pool.check_cancelled()
                if not steps:
                    break
                totals = (partitions or self.partitions).sum_results(partial(_run_steps, list(steps.values())))
                sums = dict(zip(steps, totals, strict=True))
                counter[0] = job_count = job_count + 1
        context.add_details([f"passes over the rows: {job_count}"])
        return [models[index] for index in range(len(learners))]


def _run_steps(steps: Sequence[tuple[Fold, Step]], partition: Any) -> list[Any]:
    return [step(partition, ~fold.select_test_rows(partition.groups)) for fold, step in steps]


def list_test_folds(spec: MiningSpec) -> list[Fold]:
    if FOLDS in spec.options:
        fold_count = spec.options[FOLDS]
        return [Fold(index / fold_count, (index + 1) / fold_count) for index in range(fold_count)]
    return [Fold(0, float(spec.options[HOLDOUT]))] if spec.options[HOLDOUT] else []


def choose_hashing(spec: MiningSpec, training: TrainingSpec, context: Context) -> RowHashing:
    """Decide which rows stay on one side of a split. `training.rows` is a sample of them."""
    seed, target_columns = spec.options[SEED], extract_column_names([training.target.sql])
    columns = [column for column in training.rows.attributes if column.key not in target_columns]
    if "per row" in spec.clauses:
        return RowHashing(seed)
    if spec.per:
        return RowHashing(seed, columns, spec.per)
    keys = [column for column in columns if is_identifier_name(column.name)]
    targets, groups, *key_groups = _fetch_groups(training, columns, keys, context)
    for key, ids in zip(keys, key_groups, strict=True):
        # A sample has few of a key's rows, so test only the values that it repeats.
        is_repeated = np.bincount(ids)[ids] > 1
        repeated = {key.name: encode_groups(ids[is_repeated])} if is_repeated.any() else {}
        if fold_assignment.infer_key(repeated, targets[is_repeated], has_classes=bool(training.schema.classes)):
            context.add_note(
                f"{key} repeats and nearly determines {training.target}, so validation keeps its rows together; "
                "`per` names another key, and `per row` none"
            )
            return RowHashing(seed, columns, [key])
    # Rows that are equal by chance are independent observations.
    is_frequent = np.bincount(groups).max() > max(_MIN_FREQUENT_ROWS, _MAX_COPIES_FRACTION * len(groups))
    return RowHashing(seed, () if is_frequent or fold_assignment.has_conflicting_targets(groups, targets) else columns)


def _fetch_groups(
    training: TrainingSpec, columns: Sequence[Attribute], keys: Sequence[Attribute], context: Context
) -> list[Int64s]:
    """Return the targets, each row's group of equal `columns`, and its group by each of `keys`."""
    row_hash = sql("hash($values)", values=[column.sql for column in columns] or [sql("0")])
    template = "case when $key is null then $row_hash else hash($key) end"
    hashes = [row_hash, *(sql(template, key=key.value, row_hash=row_hash) for key in keys)]
    has_classes = bool(training.schema.classes)
    label = sql("hash($value)" if has_classes else "cast($value as double)", value=training.target.value)
    targets, *groups = map(to_numpy, context.fetch_table(training.rows.build_select(label, *hashes)).columns)
    return [encode_groups(targets) if has_classes else targets, *map(encode_groups, groups)]
