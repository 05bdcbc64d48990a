"""Plans and runs `mine classification` and `mine prediction`, with any estimator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import filterfalse
from typing import ClassVar

from msgspec import structs

from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.sql import quote_identifier
from dmql.context import Context
from dmql.errors import Error, attach_span
from dmql.logical.relations import Attribute
from dmql.logical.spec import SEED, MiningSpec
from dmql.mining.attribute_selection import detect_high_cardinality, drop_identifier_features, drop_identifier_profiles
from dmql.mining.drill_through.sources import describe_leaf_rows
from dmql.mining.related_tables import restore_row_source
from dmql.mining.scoring.input_validation import is_random, materialize_random_rows
from dmql.mining.supervised import estimator
from dmql.mining.supervised.effects import compute_effects
from dmql.mining.supervised.estimator import Estimator, FittedModel, ModelSchema, TrainingData, TrainingSpec
from dmql.mining.supervised.evaluation import FitModel, ValidateModel
from dmql.mining.supervised.feature_expansion import expand_features
from dmql.mining.supervised.inner_folds import load_training_data
from dmql.mining.supervised.leakage import DetectLeakage
from dmql.mining.supervised.metrics import ValidationMetrics
from dmql.mining.supervised.model import ESTIMATORS, AnyModel, Model, build_model_result
from dmql.mining.supervised.provenance import TrainingProvenance, digest_queries
from dmql.mining.supervised.related_inputs import JoinRelatedInputs
from dmql.mining.supervised.scoring import plan_single_prediction
from dmql.mining.supervised.spec import HOLDOUT, MineModel, select_features
from dmql.mining.supervised.splitting import SplitRows, find_entity_rows
from dmql.mining.supervised.targets import ProfileTarget, TargetProfile, plan_target_profile
from dmql.mining.supervised.text_default import (
    MIN_TEXT_IMPORTANCE,
    choose_fold_estimator,
    find_text_method,
    is_tree_more_accurate,
    measure_text_importance,
)
from dmql.mining.supervised.text_inputs import expand_term_lists, report_text_inputs
from dmql.olap.hierarchy_resolution import bind_hierarchy, resolve_hierarchy
from dmql.physical.operators import Operator
from dmql.physical.row_limit import count_rows, exceeds_row_limit
from dmql.preprocessing.bounded_sample import fetch_sample
from dmql.preprocessing.derived_features import MAX_CATEGORIES
from dmql.preprocessing.encoding import format_categories
from dmql.preprocessing.feature_matrix import CategoricalFeature, FeatureMatrix, is_numeric, plan_feature_matrix
from dmql.preprocessing.input_schema import build_input_schema, resolve_input_schema, to_input_kind
from dmql.preprocessing.lineage import PreparationLineage, trace_lineage
from dmql.preprocessing.related.joins import get_feature_attributes
from dmql.preprocessing.text_features import is_term_indicator, is_term_list, is_term_test
from dmql.statistics.column_profiles import profile_attributes


def plan_local_training(node: MineModel, context: Context) -> TrainModel:
    method = ESTIMATORS[node.spec.method or ""]
    if node.spec.generalize or is_random(node.input):
        return TrainModel(node, method)
    profile = plan_target_profile(node.target, node.input, has_classes=node.has_classes)
    if method.plan_aggregates or node.related:
        return TrainModel(node, method, profile)
    return TrainModel(node, method, profile, plan_feature_matrix([*node.features, profile.target], node.input, context))


@dataclass(frozen=True)
class TrainModel(Operator[ResultTable]):
    """Fits a model on all rows, and validates it by refitting. An input that depends on the data is None."""

    node: MineModel
    estimator: Estimator
    profile: ProfileTarget | None = None
    matrix: Operator[FeatureMatrix] | None = None
    """It is replanned if `profile` excludes rows or casts the target."""
    best_method: ClassVar[str] = "auto"

    def execute(self, context: Context) -> ResultTable:
        spec = self.node.spec
        profile, features = (self.profile, self.node.features) if self.profile else self._resolve_inputs(context)
        target = profile.run(context)
        features = expand_features(spec, features, target.attribute, target.rows, context)
        lineage, source_rows, related = trace_lineage(target.rows, context), target.rows, None
        if self.node.related:
            related = JoinRelatedInputs(self.node.related, spec, features, target, lineage).run(context)
            features = [*features, *get_feature_attributes(related.rows, related.features)]
            target, lineage = replace(target, rows=related.rows), related.lineage
        training, data = self._choose_training(features, target, context)
        checked, checked_count = training, target.num_rows
        if not data and exceeds_row_limit(target.rows, target.num_rows, context):
            checked = replace(training, rows=fetch_sample(target.rows, target.num_rows, spec.options[SEED], context))
            checked_count = count_rows(checked.rows, context)
        DetectLeakage(checked, data, checked_count, related.features if related else ()).run(context)
        model = self._build_unfitted_model(training, lineage, context)
        fold_model = model
        if any(map(is_term_list, features)):
            # Each fold decides for itself which texts are related to the target.
            scalars = [column for column in training.attributes if not is_term_indicator(column)]
            candidates = [*filterfalse(is_term_list, scalars), *filter(is_term_list, features)]
            fold_schema = build_input_schema(candidates, lineage.rows, context, lineage.steps)
            fold_model = structs.replace(model, input_schema=fold_schema)
        split = related.split if related else None
        if spec.options[HOLDOUT] and not related:
            split = SplitRows(spec, fold_model, lineage, data if fold_model is model else None).run(context)
        if split and split.arrays and split.arrays.groups is not None:
            data = split.arrays.take_rows(slice(None), context)
        rows = split.dependent_rows if split else None
        if data and not related and not spec.options[HOLDOUT]:
            rows = find_entity_rows(spec, model, lineage, context)
        if data and rows:
            parts = model.input_schema, model.target
            attributes, (label,) = (resolve_input_schema(part, rows, {}) for part in parts)
            data = load_training_data(replace(training, rows=rows, attributes=tuple(attributes), target=label), context)
        model = structs.replace(model, fitted=FitModel(training, data).run(context))
        used = estimator.list_attributes(model.fitted)
        report_text_inputs(features, training, used, context)
        if split:
            fold_schemas = related.list_fold_schemas(fold_model.input_schema) if related else ()
            validate = ValidateModel(split, fold_model, training, fold_schemas, self._plan_fold_choice(features))
            model = structs.replace(model, validation=validate.run(context))
            self._report_validation(model, split.method, context)
        if related:
            model = structs.replace(model, related=tuple(item for item in related.features if item.name in used))
        result = self._build_result(model, training, data, target, split.checksum if split else None, context)
        if related:
            leaves = restore_row_source(result.row_source, target.rows, source_rows, related.features)
            return replace(result, row_source=leaves)
        return result

    def _build_unfitted_model(self, training: TrainingSpec, lineage: PreparationLineage, context: Context) -> AnyModel:
        tables = self.node.spec.scan.tables
        target_schema = build_input_schema([training.target], lineage.rows, context, lineage.steps)
        schema = build_input_schema(training.attributes, lineage.rows, context, lineage.steps)
        source = tables[0] if len(set(tables)) == 1 and not lineage.steps else None
        return Model(training.estimator.name, target_schema, training.schema.classes, schema, FittedModel(), {}, source)

    def _report_validation(self, model: AnyModel, method: str, context: Context) -> None:
        context.notes.insert(0, _format_validation_note(model.validation, method))
        if model.classes and "using" not in self.node.spec.clauses and model.method == self.estimator.name:
            context.add_note(f"the default tree is kept small; `using {self.best_method}` is usually more accurate")

    def _build_result(
        self,
        model: AnyModel,
        training: TrainingSpec,
        data: TrainingData | None,
        target: TargetProfile,
        checksum: str | None,
        context: Context,
    ) -> ResultTable:
        """Complete the fitted and validated `model`. Return its table or, with `set`, its prediction."""
        spec, fitted, validation = self.node.spec, model.fitted, model.validation
        used, categories = estimator.list_attributes(fitted), {} if data else estimator.get_categories(fitted)
        for feature in data.features if data else ():
            is_stored = feature.attribute.name in used and not is_term_indicator(feature.attribute)
            if isinstance(feature, CategoricalFeature) and is_stored:
                categories[feature.attribute.name] = format_categories(feature)
        metrics = {**validation.metrics, **estimator.compute_model_metrics(fitted), "training_rows": target.num_rows}
        class_index = validation.thresholds.class_index if validation.thresholds else None
        effects = compute_effects(fitted, training, data, class_index, context.thread_pool)
        model = structs.replace(
            model,
            input_schema=model.input_schema.select_attributes(used),
            categories=categories,
            validation=structs.replace(validation, metrics=metrics),
            provenance=TrainingProvenance(digest_queries(self.node.input, context), checksum),
            effects=tuple(row for row in effects if row.importance or not is_term_test(row.attribute)),
        )
        result = build_model_result(model)
        if not spec.settings:
            return replace(result, row_source=describe_leaf_rows(result.data, target.rows, training.attributes, fitted))
        with attach_span(spec.clauses["set"]):
            prediction = plan_single_prediction(model, self.node.settings, context).run(context)
        return replace(prediction, side_tables=result.side_tables, model=result.model)

    def _resolve_inputs(self, context: Context) -> tuple[ProfileTarget, Sequence[Attribute]]:
        """Materialize random rows and resolve hierarchies, both of which scan the source."""
        spec, rows = self.node.spec, self.node.input
        if not trace_lineage(rows, context).steps:
            rows = materialize_random_rows(rows, context)
        target = _generalize_attribute(spec, self.node.target, context)
        # A hierarchy can compute the target from further columns, so select the features again.
        features = [_generalize_attribute(spec, feature, context) for feature in select_features(spec, target, context)]
        return plan_target_profile(target, rows, has_classes=self.node.has_classes), features

    def _choose_training(
        self, features: Sequence[Attribute], target: TargetProfile, context: Context
    ) -> tuple[TrainingSpec, TrainingData | None]:
        """Load the features for the statement's method or, if text is the main attribute, for the one that suits it."""
        method = find_text_method(self.node.spec, features, has_classes=self.node.has_classes)
        if not method:
            return self.load_features(self.estimator, features, target, context)
        tree, tree_context, text_context = None, replace(context, notes=[]), replace(context, notes=[])
        if not all(map(is_term_list, features)):
            tree = self.load_features(self.estimator, features, target, tree_context)
            if measure_text_importance(*tree, tree_context) < MIN_TEXT_IMPORTANCE:
                context.notes.extend(tree_context.notes)
                return tree
        chosen = self.load_features(method, features, target, text_context)
        if tree and target.classes and is_tree_more_accurate(features, tree[0], chosen[0], context):
            context.notes.extend(tree_context.notes)
            return tree
        context.add_note(f"text is a main attribute, so the method is {method.name}; `using tree` gives rules")
        context.notes.extend(text_context.notes)
        return chosen

    def _plan_fold_choice(self, features: Sequence[Attribute]) -> partial[Estimator] | None:
        """Return the counterpart of `_choose_training` for a fold, unless the method does not depend on the rows."""
        method = find_text_method(self.node.spec, features, has_classes=self.node.has_classes)
        has_choice = not all(map(is_term_list, features))
        return partial(choose_fold_estimator, self.estimator, method) if method and has_choice else None

    def load_features(
        self, method: Estimator, features: Sequence[Attribute], target: TargetProfile, context: Context
    ) -> tuple[TrainingSpec, TrainingData | None]:
        """Exclude identifiers and high-cardinality features. Fetch the rows unless the estimator uses aggregates."""
        spec, data = self.node.spec, None
        features = expand_term_lists(features, method, target.attribute, bool(target.classes), target.rows, context)
        if method.plan_aggregates:
            term_lists = list(filter(is_term_list, features))
            profiles = profile_attributes([item for item in features if item not in term_lists], target.rows, context)
            profiles = profiles if spec.settings else drop_identifier_profiles(spec, context, profiles)
            categorical = (column for column in profiles if not is_numeric(column.attribute))
            counts = {column.attribute: column.distinct_count for column in categorical}
            excluded = check_cardinalities(spec, counts, context)
            features = [column.attribute for column in profiles if column.attribute.name not in excluded]
            features += term_lists
        else:
            is_unchanged = self.profile and self.profile.rows is target.rows and self.profile.target is target.attribute
            planned = self.matrix if is_unchanged and tuple(features) == self.node.features else None
            matrix = (planned or plan_feature_matrix([*features, target.attribute], target.rows, context)).run(context)
            matrix = matrix if spec.settings else drop_identifier_features(matrix, spec, context, [target.attribute])
            matrix = matrix.drop_features(check_cardinalities(spec, matrix.cardinalities, context))
            data = TrainingData.from_matrix(matrix, target.classes)
            features = [feature.attribute for feature in data.features]
        if not features:
            context.add_note(f"there is no attribute to predict {target.attribute.name} from")
        kinds = {feature.name: to_input_kind(feature.type) for feature in features}
        schema = ModelSchema(target.attribute.name, target.classes, kinds)
        return TrainingSpec(method, spec.options, schema, target.rows, tuple(features), target.attribute), data


def _generalize_attribute(spec: MiningSpec, attribute: Attribute, context: Context) -> Attribute:
    """Return `attribute` at the level that `generalize` requests, as an expression that a model can store."""
    requested = spec.generalize.get(attribute.key)
    if requested is None:
        return attribute
    hierarchy = resolve_hierarchy(attribute, spec.rows, context)
    if hierarchy.definition:
        hierarchy.report_ungrouped_rows(context)
        hierarchy = bind_hierarchy(attribute, hierarchy.definition, spec.rows, context, is_grouped=True)
    elif attribute.type.is_number:
        message = f"{attribute.name} has no hierarchy, and bins fitted on all rows would leak into validation"
        hint = f"define one, or mine a view from `prepare … bin {quote_identifier(attribute.name)} into 5`"
        raise Error(message, requested.span, hint)
    level = hierarchy.levels[hierarchy.resolve_target_level(requested.level, requested.span)].sql
    return replace(attribute, sql=level, type=context.describe_query(spec.rows.build_select(level))[0].type)


def check_cardinalities(spec: MiningSpec, cardinalities: Mapping[Attribute, int], context: Context) -> list[str]:
    """Return the names of attributes with over MAX_CATEGORIES values; raise if `spec` names one."""
    for attribute, count in cardinalities.items():
        if count > MAX_CATEGORIES and (spec.is_explicit(attribute) or spec.settings):
            message = f"{attribute.name} has {count:,} categories, and a feature can have at most {MAX_CATEGORIES:,}"
            raise Error(message, hint=f"group the values of {quote_identifier(attribute.name)}, or exclude it")
    return detect_high_cardinality(cardinalities, MAX_CATEGORIES, context)


def _format_validation_note(validation: ValidationMetrics, method: str) -> str:
    metrics = {name: value or 0 for name, value in validation.metrics.items()}
    if validation.confusion:
        accuracy, baseline = (format(metrics[name], PERCENT_FORMAT) for name in ("accuracy", "baseline"))
        qualifier = "" if metrics["accuracy"] > metrics["baseline"] else "no better than the "
        auc = "" if validation.metrics["auc"] is None else f"; AUC {metrics['auc']:.3f}"
        return f"accuracy {accuracy} {method}; {qualifier}majority-class baseline {baseline}{auc}"
    rmse, baseline = (f"{float(format(metrics[name], '.4g')):,.15g}" for name in ("rmse", "baseline"))
    qualifier = "" if metrics["rmse"] < metrics["baseline"] else "no better than the "
    return f"rmse {rmse} {method}; {qualifier}mean baseline {baseline}"
