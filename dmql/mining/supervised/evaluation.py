"""Compares a model's predictions with the actual targets: for `evaluate`, a holdout, or cross-validation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from msgspec import structs
from sqlglot import exp

from dmql.backend.columns import ColumnType
from dmql.common.arrays import to_numpy
from dmql.common.result_table import ResultTable
from dmql.common.sql import Expression, sql, to_column, to_identifier, to_literal
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error, Span, attach_span
from dmql.logical.relations import Attribute, Relation, Where
from dmql.mining.scoring.input_validation import format_label_list, validate_features, validate_inputs
from dmql.mining.scoring.placement import INDEX_TYPE, SCORE_TYPE, ScoringSite, choose_scoring_site, find_cluster_rows
from dmql.mining.supervised import estimator, metrics
from dmql.mining.supervised.additive_models import AdditiveModel
from dmql.mining.supervised.array_folds import ArrayFolds
from dmql.mining.supervised.estimator import Estimator, FittedModel, TrainingData, TrainingSpec, build_label_sql
from dmql.mining.supervised.inner_folds import load_training_data
from dmql.mining.supervised.metrics import ScoredRows, ValidationMetrics, build_metrics_table
from dmql.mining.supervised.model import AnyModel, Model
from dmql.mining.supervised.provenance import has_common_rows
from dmql.mining.supervised.splitting import Split, compute_checksum
from dmql.mining.supervised.text_inputs import expand_fold_terms
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator, Query
from dmql.physical.row_limit import exceeds_row_limit
from dmql.preprocessing.feature_matrix import FeatureMatrix, plan_feature_matrix
from dmql.preprocessing.fit import fit_steps
from dmql.preprocessing.input_schema import InputSchema, bind_input_schema, check_input_values, resolve_input_schema
lazy from dmql.mining.supervised.distributed.validation import evaluate_on_executors

_ERROR_AGGREGATES_SQL = """
select count(*) as row_count, avg(abs(error)) as mae, avg(error * error) as mse, var_pop(actual) as variance,
    min(actual) = max(actual) as is_constant
from (select dmql_output_0 as actual, dmql_output_1 - dmql_output_0 as error from $scored)
"""


@dataclass(frozen=True)
class EvaluateModel(Operator[ResultTable]):
    """Emits the metrics of `model` on the labelled `rows`. `label_counts` counts all, labelled and known-class rows."""

    label_counts: Query
    target: Attribute
    rows: Relation
    model: AnyModel = field(repr=False)
    backend: Backend = field(repr=False)
    span: Span | None = field(repr=False)
    query_digests: tuple[str, ...] = field(repr=False)

    def execute(self, context: Context) -> ResultTable:
        model, label = self.model, build_label_sql(self.target, self.model.classes)
        with attach_span(self.span):
            rows, row_count = self._select_labelled_rows(label, context)
            attributes = bind_input_schema(model.input_schema, rows, context, model.categories)
        # An additive model can have a different score for each row.
        is_additive = isinstance(model.fitted, AdditiveModel)
        if self.backend is Backend.SPARK and is_additive and exceeds_row_limit(rows, row_count, context):
            validate_inputs(attributes, model.categories, rows, context)
            target = _cast_to_label(self.target, model)
            return _build_evaluation_table(evaluate_on_executors(model, [*attributes, target], rows, context), model)
        if self.backend is Backend.LOCAL or not find_cluster_rows(attributes, [label], rows, context):
            scored = _score_rows(model, attributes, self.target, rows, context, is_fold=False)
        else:
            # Transfer only error aggregates, or each distinct score with its count.
            non_null = validate_inputs(attributes, model.categories, rows, context)
            site = choose_scoring_site(attributes, [label], rows, context, non_null)
            source = exp.Subquery(this=_build_outputs_query(model, site))
            if not model.classes:
                (aggregates,) = Query(sql(_ERROR_AGGREGATES_SQL, scored=source)).run(context).to_pylist()
                return build_metrics_table(metrics.compute_error_metrics(**aggregates))
            outputs = [to_column(f"dmql_output_{index}") for index in range(len(model.classes) + 1)]
            query = sql("select $outputs, count(*) from $scored group by all", outputs=outputs, scored=source)
            actual, *scores, weights = map(to_numpy, Query(query).run(context).columns)
            scored = ScoredRows(actual, np.array(scores, np.float64), weights)
        return _build_evaluation_table(metrics.evaluate_predictions(scored, model.classes), model)

    def _select_labelled_rows(self, label: Expression, context: Context) -> tuple[Relation, int]:
        """Return and count the rows whose `label` is not NULL. Raise if there are none, or if one is not a class."""
        rows, name, classes = self.rows, self.target.name, self.model.classes
        check_input_values(self.model.target, rows, context)
        row_count, labelled_count, known_count = (count[0].as_py() for count in self.label_counts.run(context))
        if not labelled_count:
            raise Error(f"no row has a value of {name} to evaluate the model against")
        if labelled_count < row_count:
            context.add_note(f"excluded {format_count(row_count - labelled_count, 'row')} with no {name}")
            rows = Where(rows, sql("$label is not null", label=label))
        if known_count < labelled_count:
            template = "select distinct $label from $rows where $label not in ($classes) order by 1 limit 21"
            query = rows.build_query(template, label=label, classes=list(map(to_literal, classes)))
            if unknown := format_label_list([value for (value,) in context.fetch_rows(query)]):
                message = f"{name} has unknown labels: {unknown}; the model's classes are {format_label_list(classes)}"
                raise Error(message, hint="correct them in a subquery, or exclude those rows with `where`")
        self._report_training_rows(rows, labelled_count, context)
        return rows, labelled_count

    def _report_training_rows(self, rows: Relation, row_count: int, context: Context) -> None:
        """Add a note if the `row_count` labelled `rows` are the training rows, or have the same source."""
        model, trained = self.model, self.model.provenance
        is_same = row_count == model.validation.metrics.get("training_rows")
        if is_same and trained.checksum and self.backend is Backend.LOCAL:
            is_same = trained.checksum == compute_checksum(model, rows, context)
        else:
            is_same = is_same and trained.queries[:1] == self.query_digests[:1]
        if is_same:
            context.add_note("these are the model's training rows, so the metrics are optimistic")
        elif has_common_rows(trained.queries, self.query_digests):
            context.add_note("the model was trained on this source; any training rows make the metrics optimistic")


def plan_evaluation(
    model: AnyModel, rows: Relation, backend: Backend, span: Span | None, query_digests: tuple[str, ...]
) -> EvaluateModel:
    name, classes = model.schema.target, list(map(to_literal, model.classes))
    if not all(rows.get_attribute(column.name) for column in model.target.columns):
        raise Error(f"the rows have no {name} to evaluate the model against", span, "`predict` needs none")
    (target,) = resolve_input_schema(model.target, rows, {name: list(map(str, model.classes))})
    label = build_label_sql(target, model.classes)
    is_known = sql("$label in ($classes)", label=label, classes=classes) if classes else True
    template = "select count(*), count($label), count(case when $is_known then 1 end) from $rows"
    label_counts = Query(rows.build_query(template, label=label, is_known=is_known))
    return EvaluateModel(label_counts, target, rows, model, backend, span, query_digests)


def _build_evaluation_table(validation: ValidationMetrics, model: AnyModel) -> ResultTable:
    side_tables = metrics.build_class_tables(validation, model.schema)
    return replace(build_metrics_table(validation.metrics), side_tables=side_tables)


def _cast_to_label(target: Attribute, model: AnyModel) -> Attribute:
    if model.classes and isinstance(model.classes[0], str):
        return Attribute(target.name, build_label_sql(target, model.classes), ColumnType("VARCHAR"))
    return target


def _score_rows(
    model: AnyModel, attributes: Sequence[Attribute], target: Attribute, rows: Relation, context: Context, is_fold: bool
) -> ScoredRows:
    """Return each row's target and scores, in any order. `is_fold` skips the input validation query."""
    label = build_label_sql(target, model.classes)
    if estimator.should_score_in_memory(model.fitted, has_limit=False):
        target = _cast_to_label(target, model)
        matrix = plan_feature_matrix([*attributes, target], rows, context, is_ordered=True).run(context)
        data = TrainingData.from_matrix(matrix, model.classes)
        validate_features(data.features, model.categories, context)
        return _score_data(model, data, context)
    non_null = () if is_fold else validate_inputs(attributes, model.categories, rows, context)
    query = _build_outputs_query(model, choose_scoring_site(attributes, [label], rows, context, non_null))
    actual, *scores = map(to_numpy, Query(query).run(context).columns)
    return ScoredRows(actual, np.array(scores, np.float64))


def _score_data(model: AnyModel, data: TrainingData, context: Context) -> ScoredRows:
    matrix = FeatureMatrix(data.features, len(data.targets), pa.table({}))
    predictions = estimator.predict_arrays(model.fitted, matrix, model.schema, context.thread_pool)
    return ScoredRows(data.targets, predictions.outputs.take(predictions.row_codes, axis=1))


def _build_outputs_query(model: AnyModel, site: ScoringSite) -> Expression:
    builder, (label,) = site.builder, site.passthrough
    outputs = estimator.build_score_sql(model.fitted, builder, model.schema).outputs
    values = [builder.build_index(label, model.classes) if model.classes else label, *outputs]
    selected = [exp.Alias(this=value, alias=to_identifier(f"dmql_output_{i}")) for i, value in enumerate(values)]
    types = [INDEX_TYPE if model.classes else SCORE_TYPE, *[SCORE_TYPE] * len(outputs)]
    return site.to_local_query(builder.build_query(site.source, selected), types)


@dataclass(frozen=True)
class FitModel(Operator[FittedModel]):
    """Fits the estimator of `training` on `data` or, if that is None, on the rows or aggregates that it fetches."""

    training: TrainingSpec = field(repr=False)
    data: TrainingData | None = field(default=None, repr=False)

    def execute(self, context: Context) -> FittedModel:
        training, method, data = self.training, self.training.estimator, self.data
        if method.plan_aggregates:
            return method.fit(training, [query.run(context) for query in method.plan_aggregates(training)], context)
        return method.fit(training, data or load_training_data(training, context), context)


@dataclass(frozen=True)
class ValidateModel(Operator[ValidationMetrics]):
    """Refits and tests `model`, which has every candidate attribute, on each fold. Nothing is fitted on test rows."""

    split: Split = field(repr=False)
    model: AnyModel = field(repr=False)
    training: TrainingSpec = field(repr=False)
    fold_schemas: Sequence[InputSchema] = field(default=(), repr=False)
    """The attributes of each fold, if they were selected by the target."""
    choose_estimator: Callable[[TrainingSpec, InputSchema, Context], Estimator] | None = field(default=None, repr=False)
    """Chooses the method of each fold, if it was selected by the target."""

    def execute(self, context: Context) -> ValidationMetrics:
        # Discard the notes and plans of the fold models, which do not describe the final model.
        context = replace(context, notes=[], profile=None)
        results = self._score_arrays(self.split.arrays, context) if self.split.arrays else self._score_tables(context)
        actual, scores, _ = zip(*results, strict=True)
        return metrics.evaluate_predictions(ScoredRows(np.concatenate(actual), np.hstack(scores)), self.model.classes)

    def _score_arrays(self, folds: ArrayFolds, context: Context) -> Iterator[ScoredRows]:
        for train_data, test_data in folds.iter_folds(context):
            fitted = FitModel(self.training, train_data).run(context)
            used = estimator.list_attributes(fitted)
            features = tuple(feature for feature in test_data.features if feature.attribute.name in used)
            model = structs.replace(self.model, fitted=fitted)
            yield _score_data(model, replace(test_data, features=features), context)

    def _score_tables(self, context: Context) -> Iterator[ScoredRows]:
        model = self.model
        (target,) = bind_input_schema(model.target, self.split.folds[0][0], context)
        target_columns = [column.name for column in model.target.columns]
        for index, (train_rows, test_rows) in enumerate(self.split.folds):
            schema = self.fold_schemas[index] if self.fold_schemas else model.input_schema
            schema = structs.replace(schema, steps=fit_steps(schema.steps, train_rows, context, target_columns))
            features = tuple(bind_input_schema(schema, train_rows, context))
            training = replace(self.training, rows=train_rows, attributes=features, target=target)
            if self.fold_schemas or self.choose_estimator:
                kinds = {column.name: str(column.kind) for column in schema.attributes}
                training = replace(training, schema=replace(training.schema, kinds=kinds))
            if self.choose_estimator:
                training = replace(training, estimator=self.choose_estimator(training, schema, context))
            training, schema = expand_fold_terms(training, schema, context)
            fitted = FitModel(training).run(context)
            schema = schema.select_attributes(estimator.list_attributes(fitted))
            fold_model = Model(training.estimator.name, model.target, model.classes, schema, fitted)
            attributes = bind_input_schema(schema, test_rows, context)
            yield _score_rows(fold_model, attributes, target, test_rows, context, is_fold=True)
