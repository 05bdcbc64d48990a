"""Plans and runs the training of a model on more rows than may be collected from their cluster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from msgspec import structs

from dmql.common.result_table import ResultTable
from dmql.common.sql import quote_identifier, sql
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Where
from dmql.logical.spec import SEED
from dmql.mining.attribute_selection import detect_identifiers
from dmql.mining.supervised.distributed.folds import DistributedData, Fold, choose_hashing, list_test_folds
from dmql.mining.supervised.distributed.validation import to_training_data, validate_models
from dmql.mining.supervised.estimator import FittedModel, TrainingData, TrainingSpec
from dmql.mining.supervised.feature_expansion import expand_features
from dmql.mining.supervised.leakage import DetectLeakage
from dmql.mining.supervised.spec import FOLDS, HOLDOUT, MineModel
from dmql.mining.supervised.targets import TargetProfile, check_magnitude
from dmql.mining.supervised.training import TrainModel, check_cardinalities
from dmql.physical.backend_selection import translate_for_spark
from dmql.physical.operators import Operator
from dmql.physical.row_limit import RefuseDistribution, find_row_limit, plan_by_row_count
from dmql.preprocessing import distributed_matrix
from dmql.preprocessing.bounded_sample import fetch_sample
from dmql.preprocessing.distributed_matrix import DistributedMatrix, NumericSummary, RowHashing
from dmql.preprocessing.feature_matrix import FeatureMatrix, plan_feature_matrix
from dmql.preprocessing.lineage import PreparationLineage, trace_lineage
from dmql.preprocessing.text_features import is_term_list
lazy from dmql.mining.supervised.distributed.forest import fit_forests
lazy from dmql.mining.supervised.distributed.logistic import fit_logistic_models
lazy from dmql.mining.supervised.distributed.tree import fit_trees

_MAX_FOLDS = 10

# The lambdas defer the imports of Numba, scikit-learn and LightGBM.
_METHODS: dict[str, Callable[[TrainingSpec, DistributedData, Context], Sequence[FittedModel]]] = {
    "tree": lambda *arguments: fit_trees(*arguments),
    "logistic": lambda *arguments: fit_logistic_models(*arguments),
    "forest": lambda *arguments: fit_forests(*arguments),
}


def plan_distributed_training(local: TrainModel, context: Context) -> Operator[ResultTable]:
    """Return a plan that runs `local` on few enough rows, and else leaves the rows on their cluster."""
    node = local.node
    if local.estimator.plan_aggregates and not node.spec.options[HOLDOUT]:
        return local
    labelled = Where(node.input, sql("$value is not null", value=node.target.value))
    rows = labelled if find_row_limit(labelled, context) else node.input
    distributed: Operator[ResultTable] = TrainOnExecutors(node, local.estimator, local.profile)
    if obstacle := _find_obstacle(node, local, context):
        distributed = RefuseDistribution(*obstacle, rows)
    return plan_by_row_count(rows, local, distributed, context)


def _find_obstacle(node: MineModel, local: TrainModel, context: Context) -> tuple[str, str] | None:
    """Return what needs the rows on one machine, if anything does, and what to use instead."""
    spec, method = node.spec, local.estimator
    if method.name not in _METHODS:
        names = "`tree`, `logistic` or `forest`" if node.has_classes else "`tree` or `forest`"
        if method.plan_aggregates:
            return f"the validation of `{method}`", f"add `with holdout 0`, or use {names}, which train there"
        return f"`using {method}`", f"use {names}, which train there"
    if node.related:
        return "`across tables`", "join and aggregate the related tables in a Spark view"
    if spec.over:
        return "`over`", "train on the earlier rows with `where`, and `evaluate` on the later ones"
    if spec.options[FOLDS] > _MAX_FOLDS:
        return f"`folds {spec.options[FOLDS]}`", f"use `holdout`, or up to {_MAX_FOLDS} folds"
    if spec.per and not translate_for_spark(node.input, [key.sql for key in spec.per], context):
        return "the key of `per`", "compute it in a Spark view"
    if trace_lineage(node.input, replace(context, notes=[])).steps:
        return "fitting a prepared view's steps for each test", "mine the view's source, which needs no preparation"
    return None


@dataclass(frozen=True)
class TrainOnExecutors(TrainModel):
    """Selects the features on a sample. The executors fit and test the model on all rows."""

    best_method: ClassVar[str] = "forest"

    def execute(self, context: Context) -> ResultTable:
        spec, folds = self.node.spec, list_test_folds(self.node.spec)
        profile, features = (self.profile, self.node.features) if self.profile else self._resolve_inputs(context)
        target = profile.run(context)
        if not find_row_limit(target.rows, context):
            cause = f"excluding the rows with no {target.attribute}"
            return RefuseDistribution[ResultTable](cause, "compute it in a Spark view", self.node.input).run(context)
        sample = fetch_sample(target.rows, target.num_rows, spec.options[SEED], context)
        sampled = TrainModel(replace(self.node, spec=replace(spec, rows=sample)), self.estimator)
        features = expand_features(sampled.node.spec, features, target.attribute, sample, context)
        if texts := [quote_identifier(feature.name) for feature in features if is_term_list(feature)]:
            alternative = f"exclude it with `in relevance to * except ({', '.join(texts)})`"
            return RefuseDistribution[ResultTable]("training on free text", alternative, self.node.input).run(context)
        training, _ = sampled.load_features(self.estimator, features, replace(target, rows=sample), context)
        training, data, method = self._distribute_rows(training, target, context)
        DetectLeakage(training, data.sample, target.num_rows).run(context)
        fitted, *fold_models = _METHODS[self.estimator.name](training, data, context)
        model = self._build_unfitted_model(training, PreparationLineage(target.rows, ()), context)
        model = structs.replace(model, fitted=fitted)
        if folds:
            validation = validate_models(list(zip(folds, fold_models, strict=True)), model.schema, data.partitions)
            model = structs.replace(model, validation=validation)
            self._report_validation(model, method, context)
        context.add_note(f"trained on Spark, on all {format_count(target.num_rows, 'row')}")
        return self._build_result(model, training, data.sample, target, None, context)

    def _distribute_rows(
        self, training: TrainingSpec, target: TargetProfile, context: Context
    ) -> tuple[TrainingSpec, DistributedData, str]:
        """Encode and summarize all rows. Return `training` without the features that this excludes, and the test."""
        spec, attributes = self.node.spec, [*training.attributes, training.target]
        hashing, folds = choose_hashing(spec, training, context), list_test_folds(spec)
        partitions = distributed_matrix.distribute_rows(attributes, target.rows, context, hashing)
        with context.thread_pool.track_progress("encoding the rows on the executors"):
            summaries, test_counts = partitions.sum_results(partial(_summarize_partition, folds))
        if isinstance(summaries[-1], NumericSummary) and not np.isfinite(summaries[-1].total.moments).all():
            check_magnitude(training.target.name, np.inf)
        sample = plan_feature_matrix(attributes, training.rows, context, is_ordered=True).run(context)
        matrix = DistributedMatrix.from_summaries(partitions, sample, summaries, target.num_rows)
        profiles = [profile for profile in matrix.profile_dense_integers() if profile.attribute is not training.target]
        excluded = [] if spec.settings else detect_identifiers(spec, context, profiles)
        matrix = matrix.select_features(excluded + check_cardinalities(spec, matrix.cardinalities, context))
        partitions = matrix.partitions.map_contents(partial(to_training_data, target.classes))
        sample_data = TrainingData.from_matrix(matrix.sample, target.classes)
        data = DistributedData(partitions, sample_data, list(matrix.summaries.values()), [Fold(), *folds])
        kept = tuple(feature.attribute for feature in sample_data.features)
        schema = replace(training.schema, kinds={item.name: training.schema.kinds[item.name] for item in kept})
        method = self._describe_test(test_counts, target.num_rows, hashing)
        return replace(training, schema=schema, attributes=kept), data, method

    def _describe_test(self, test_counts: Sequence[int], row_count: int, hashing: RowHashing) -> str:
        """Return how the model is tested, as in `on 600 held-out rows`. Raise if a fold lacks either set of rows."""
        key = ", ".join(map(str, hashing.keys))
        if row_count in test_counts or (test_counts and not any(test_counts)):
            purpose = "training" if any(test_counts) else "testing"
            hint = f"{key} has too few values; try `per row` or another `seed`" if key else "change `holdout`"
            raise Error(f"the split leaves none of the {format_count(row_count, 'row')} for {purpose}", hint=hint)
        method = f"on {format_count(sum(test_counts), 'held-out row')}"
        method = f"by {len(test_counts)}-fold cross-validation" if len(test_counts) > 1 else method
        return f"{method}, split per {key}" if key else method


def _summarize_partition(folds: Sequence[Fold], matrix: FeatureMatrix) -> tuple[Any, ...]:
    hashes = distributed_matrix.get_row_hashes(matrix)
    return distributed_matrix.summarize_features(matrix), [int(fold.select_test_rows(hashes).sum()) for fold in folds]
