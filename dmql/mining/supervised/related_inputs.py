"""Selects a model's related features: from all rows for the final fit, and from its training rows for each fold."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from dmql.common.sql import sql
from dmql.context import Context
from dmql.errors import Error, attach_span
from dmql.logical.relations import Attribute, Relation, Where, find_attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.supervised.estimator import FittedModel
from dmql.mining.supervised.model import Model
from dmql.mining.supervised.spec import HOLDOUT
from dmql.mining.supervised.splitting import Split, SplitRows
from dmql.mining.supervised.targets import TargetProfile
from dmql.physical.operators import Operator
from dmql.preprocessing.input_schema import InputSchema, ModelInput, build_input_schema, resolve_input_schema
from dmql.preprocessing.lineage import PreparationLineage
from dmql.preprocessing.related.features import RelatedFeature
from dmql.preprocessing.related.joins import get_feature_attributes, join_features
from dmql.preprocessing.related.paths import CLAUSE, RelatedTables
from dmql.preprocessing.related.search import SearchRelatedFeatures


@dataclass(frozen=True)
class RelatedInputs:
    features: Sequence[RelatedFeature]
    rows: Relation
    lineage: PreparationLineage
    """`rows` and `lineage` have a column for each of `features`."""
    split: Split | None
    """Its rows also have the columns of `fold_inputs`."""
    fold_inputs: Sequence[Sequence[ModelInput]]

    def list_fold_schemas(self, schema: InputSchema) -> list[InputSchema]:
        """Return `schema` for each fold, with the fold's own related features instead of `features`."""
        own = schema.select_attributes({column.name for column in schema.attributes} - {f.name for f in self.features})
        return [InputSchema((*own.columns, *added), own.steps, (*own.attributes, *added)) for added in self.fold_inputs]


@dataclass(frozen=True)
class JoinRelatedInputs(Operator[RelatedInputs]):
    space: RelatedTables
    spec: MiningSpec = field(repr=False)
    attributes: Sequence[Attribute] = field(repr=False)
    target: TargetProfile = field(repr=False)
    lineage: PreparationLineage = field(repr=False)

    def execute(self, context: Context) -> RelatedInputs:
        spec, target, raw, steps = self.spec, self.target, self.lineage.rows, self.lineage.steps
        anchors = [find_attribute(raw.attributes, name, None) for name in self.space.anchor_columns]
        if prepared := [step.column for step in steps if step.column.lower() in {key.key for key in anchors}]:
            raise Error(f"{prepared[0]} finds the related rows, so it cannot be prepared", spec.clauses[CLAUSE])
        target_schema = build_input_schema([target.attribute], raw, context, steps)
        schema = build_input_schema([*self.attributes, *anchors], raw, context, steps)
        model = Model("", target_schema, target.classes, schema, FittedModel())
        # With one cutoff for all rows, `over` limits only the related rows, and the split has no order.
        if spec.over and not context.fetch_row(raw.build_select(sql("min($x) < max($x)", x=spec.over.value)))[0]:
            spec = replace(spec, over=None)
        split = SplitRows(spec, model, self.lineage).run(context) if spec.options[HOLDOUT] else None
        folds, (label,) = split.folds if split else (), resolve_input_schema(target_schema, raw, {})
        with attach_span(spec.clauses[CLAUSE]):
            search = SearchRelatedFeatures(self.space, raw, label, bool(target.classes), [train for train, _ in folds])
            features, *fold_features = search.run(context)
        rows = join_features(target.rows, features, context)
        lineage = replace(self.lineage, rows=join_features(raw, features, context) if steps else rows)
        if not split:
            return RelatedInputs(features, rows, lineage, None, ())
        union = list(dict.fromkeys(feature for selection in (features, *fold_features) for feature in selection))
        joined = join_features(folds[0][0].input, union, context)
        pairs = [(Where(joined, train.condition), Where(joined, test.condition)) for train, test in folds]
        inputs = [list(map(ModelInput.from_attribute, get_feature_attributes(joined, f))) for f in fold_features]
        split = replace(split, folds=pairs, dependent_rows=split.dependent_rows and joined)
        return RelatedInputs(features, rows, lineage, split, inputs)
