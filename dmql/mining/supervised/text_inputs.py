"""Gives a model's term lists to its estimator: whole, or as indicators of the terms that the training rows select."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from msgspec import structs

from dmql.common.sql import to_sql
from dmql.common.text import format_count
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation
from dmql.mining.attribute_selection import report_unrelated_text
from dmql.mining.supervised.additive_models import AdditiveModel
from dmql.mining.supervised.estimator import Estimator, TrainingSpec
from dmql.preprocessing import text_features
from dmql.preprocessing.input_schema import InputSchema, ModelInput
from dmql.preprocessing.text_features import get_source_name, is_term_indicator, is_term_list, to_term_indicator
from dmql.statistics.term_counts import build_quartile_label

_MAX_INDICATORS, _MAX_ADDITIVE_INDICATORS = 64, 300


def _select_terms(
    features: Sequence[Attribute],
    method: Estimator,
    target: Attribute,
    has_classes: bool,
    rows: Relation,
    context: Context,
) -> list[tuple[str, Attribute]]:
    term_lists = list(filter(is_term_list, features))
    label = target.value if has_classes else build_quartile_label(target.value)
    max_count = _MAX_ADDITIVE_INDICATORS if issubclass(method.model_type, AdditiveModel) else _MAX_INDICATORS
    return text_features.select_terms(
        term_lists, label, rows, context, max_count=max_count, needs_significance=len(term_lists) < len(features)
    )


def expand_term_lists(
    features: Sequence[Attribute],
    method: Estimator,
    target: Attribute,
    has_classes: bool,
    rows: Relation,
    context: Context,
) -> Sequence[Attribute]:
    """Replace each term list by indicators, unless `method` reads term lists."""
    if method.reads_term_lists or not any(map(is_term_list, features)):
        return features
    selected = _select_terms(features, method, target, has_classes, rows, context)
    return [
        *(column for column in features if not is_term_list(column)),
        *(to_term_indicator(*pair) for pair in selected),
    ]


def list_candidate_attributes(features: Sequence[Attribute], training: TrainingSpec) -> list[Attribute]:
    """Return the attributes of `training`, with the term lists among `features` in place of their indicators."""
    sources = {get_source_name(column) for column in training.attributes if is_term_indicator(column)}
    term_lists = [column for column in features if is_term_list(column) and get_source_name(column) in sources]
    return [*(column for column in training.attributes if not is_term_indicator(column)), *term_lists]


def expand_fold_terms(
    training: TrainingSpec, schema: InputSchema, context: Context
) -> tuple[TrainingSpec, InputSchema]:
    """Select terms again from the training rows of a fold, so that its test rows do not choose them."""
    features, method, has_classes = training.attributes, training.estimator, bool(training.schema.classes)
    if method.reads_term_lists or not any(map(is_term_list, features)):
        return training, schema
    attributes = [column for column in features if not is_term_list(column)]
    inputs = {column.name: column for column in schema.attributes}
    for term, term_list in _select_terms(features, method, training.target, has_classes, training.rows, context):
        attributes.append(indicator := to_term_indicator(term, term_list))
        source = inputs[term_list.name]
        formula = to_sql(text_features.build_indicator_sql(term, source.to_expression()))
        inputs[indicator.name] = ModelInput(indicator.name, "boolean", formula, source=source.source)
    kinds = {column.name: training.schema.kinds.get(column.name, "boolean") for column in attributes}
    training = replace(training, attributes=tuple(attributes), schema=replace(training.schema, kinds=kinds))
    return training, structs.replace(schema, attributes=tuple(inputs.values()))


def report_text_inputs(
    features: Sequence[Attribute], training: TrainingSpec, used: Collection[str], context: Context
) -> None:
    """Add a note on each term list among `features`. `used` names the attributes that the fitted model reads."""
    counts, unrelated = Counter(map(get_source_name, filter(is_term_indicator, training.attributes))), []
    for term_list in (column for column in features if is_term_list(column)):
        if count := counts[name := get_source_name(term_list)]:
            note = f"{name} is free text; the model chose from {format_count(count, 'predictive term')}"
            context.add_column_note(name, note, "free text, from whose predictive terms the model chose")
        elif term_list.name not in used:
            unrelated.append(name)
    report_unrelated_text(unrelated, training.target.name, context)
