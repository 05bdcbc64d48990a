"""Lists the estimators, and converts a supervised model between its stored JSON, its result table and its views."""

from dataclasses import replace

import msgspec

from dmql.common.result_table import ResultTable
from dmql.mining.rough_sets.classifier import ROUGH
from dmql.mining.scoring.model_json import decode_model_json, translate_model_errors
from dmql.mining.scoring.query_builder import Label
from dmql.mining.supervised import estimator
from dmql.mining.supervised.effects import AttributeEffects, build_effect_tables, build_summary_table
from dmql.mining.supervised.ensembles import ENSEMBLES, build_candidate_tables
from dmql.mining.supervised.estimator import Estimator, FittedModel, ModelSchema
from dmql.mining.supervised.linear import LINEAR
from dmql.mining.supervised.logistic import LOGISTIC
from dmql.mining.supervised.metrics import ValidationMetrics, build_class_tables, build_metrics_table
from dmql.mining.supervised.mlp import NEURAL
from dmql.mining.supervised.naive_bayes import BAYES
from dmql.mining.supervised.option_tree import OptionTree
from dmql.mining.supervised.provenance import TrainingProvenance
from dmql.mining.supervised.rule_conditions import format_rule
from dmql.mining.supervised.trees import TREE_OPTIONS, DecisionTree
from dmql.preprocessing.input_schema import InputSchema
from dmql.preprocessing.related.features import RelatedFeature
from dmql.rendering.charts.spec import ChartNotApplicableError
from dmql.rendering.presentation import TextView, TreeView
lazy from dmql.mining.supervised.option_tree_training import fit_option_tree
lazy from dmql.mining.supervised.tree_training import fit_tree


def _make_tree_estimator(name: str) -> Estimator:
    # The lambda defers the import of `fit_tree`: Numba loads slowly, and scoring does not need it.
    return Estimator(name, DecisionTree, lambda *arguments: fit_tree(*arguments), TREE_OPTIONS)


TREE = _make_tree_estimator("tree")
OPTION_TREE = Estimator("option_tree", OptionTree, lambda *arguments: fit_option_tree(*arguments), TREE_OPTIONS)
CLASSIFIERS = (
    TREE,
    *map(_make_tree_estimator, ("c45", "id3", "cart")),
    OPTION_TREE,
    BAYES,
    NEURAL,
    ROUGH,
    LOGISTIC,
    *ENSEMBLES,
)
REGRESSORS = (TREE, LINEAR, NEURAL, *ENSEMBLES)
ESTIMATORS = {method.name: method for method in (*CLASSIFIERS, *REGRESSORS)}


class _ModelHeader(msgspec.Struct, frozen=True):
    method: str


class Model[P: FittedModel](_ModelHeader, frozen=True):
    """A classifier or regressor. Its fields are part of the workspace and model file formats."""

    target: InputSchema
    classes: tuple[Label, ...]
    """Empty for regression."""
    input_schema: InputSchema = msgspec.field(name="intake")
    fitted: P = msgspec.field(name="parameters")
    categories: dict[str, tuple[str, ...]] = {}
    """The values of each categorical attribute in the training rows."""
    source: str | None = None
    """The table that the model was trained on, if there was exactly one."""
    validation: ValidationMetrics = msgspec.field(default=ValidationMetrics(), name="estimate")
    provenance: TrainingProvenance = TrainingProvenance()
    effects: tuple[AttributeEffects, ...] = ()
    related: tuple[RelatedFeature, ...] = ()
    """The columns of `input_schema` that are computed from related tables, and joined to the rows to score."""

    @property
    def schema(self) -> ModelSchema:
        kinds = {
            column.name: "zoned" if column.has_timezone and column.kind == "timestamp" else str(column.kind)
            for column in self.input_schema.attributes
        }
        expressions = {column.name for column in self.input_schema.attributes if column.is_expression}
        return ModelSchema(self.target.attributes[0].name, self.classes, kinds, expressions)


type AnyModel = Model[FittedModel]


def decode_model(text: str) -> AnyModel:
    name = decode_model_json(text, _ModelHeader).method
    if name not in ESTIMATORS:
        raise msgspec.ValidationError(f"unknown method `{name}`")
    model_type: type[AnyModel] = Model[ESTIMATORS[name].model_type]  # type: ignore[misc, assignment]
    return decode_model_json(text, model_type, _is_consistent)


def _is_consistent(model: AnyModel) -> bool:
    classes, confusion = model.classes, model.validation.confusion
    if len(model.target.attributes) != 1 or len(set(map(type, classes))) > 1 or len(set(classes)) < len(classes):
        return False
    schema = model.schema
    return (
        ESTIMATORS[model.method] in (CLASSIFIERS if classes else REGRESSORS)
        and {*estimator.list_attributes(model.fitted), *model.categories} <= set(schema.kinds)
        and all(map(schema.is_categorical, model.categories))
        and (not confusion or {len(confusion), *map(len, confusion)} == {len(classes)})
        and (not model.validation.thresholds or model.validation.thresholds.is_valid(len(classes)))
        and all(0 <= effects.class_index < max(len(classes), 1) for effects in model.effects)
        and estimator.is_valid_model(model.fitted, schema)
        and len(names := [feature.name for feature in model.related]) == len(set(names) & set(schema.kinds))
        and model.input_schema.is_consistent()
        and model.target.is_consistent()
    )


def build_model_result(model: AnyModel) -> ResultTable:
    side_tables = {"metrics": build_metrics_table(model.validation.metrics)}
    side_tables |= build_class_tables(model.validation, model.schema) | build_effect_tables(model.effects, model.schema)
    if estimator.has_readable_parameters(model.fitted):
        table = estimator.build_model_table(model.fitted, model.schema)
    else:
        table = build_summary_table(model.effects, model.schema)
    side_tables |= build_candidate_tables(model.fitted, model.schema)
    return replace(table, side_tables=side_tables, model=msgspec.json.encode(model))


def render_rules(table: ResultTable) -> TextView:
    target = _decode_result_model(table).schema.target
    return TextView(tuple(format_rule(row, target) for row in table.data.to_pylist()))


def render_tree(table: ResultTable) -> TreeView:
    """Return the branches that lead to the rules that remain in `table`."""
    if table.model and "rule" in table.data.column_names:
        model = _decode_result_model(table)
        try:
            if tree := estimator.build_tree_view(model.fitted, model.schema, table.data):
                return tree
        except KeyError:
            raise ChartNotApplicableError("its rules were changed after they were mined") from None
    raise ChartNotApplicableError("the model is not a tree")


def count_model_leaves(table: ResultTable) -> int:
    """Return the size of the tree, of which `table` may have only some rules."""
    return int(estimator.compute_model_metrics(_decode_result_model(table).fitted)["leaves"])


def _decode_result_model(table: ResultTable) -> AnyModel:
    with translate_model_errors("the model"):
        return decode_model((table.model or b"").decode())
