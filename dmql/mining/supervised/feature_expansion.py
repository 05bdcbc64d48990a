"""Decides which attributes of a model are expanded into derived features."""

from collections.abc import Sequence

from dmql.context import Context
from dmql.logical.relations import Attribute, Relation
from dmql.logical.spec import MiningSpec
from dmql.preprocessing.derived_features import DerivedAttribute, expand_attribute
from dmql.preprocessing.input_schema import extract_column_names
from dmql.preprocessing.text_features import detect_text_attributes, to_term_list


def expand_features(
    spec: MiningSpec, features: Sequence[Attribute], target: Attribute, rows: Relation, context: Context
) -> Sequence[Attribute]:
    """Return `features` with those derived from them. `generalize` prevents that, and `set` allows only terms."""
    texts = detect_text_attributes(features, spec, rows, context)
    features = list(dict.fromkeys(to_term_list(feature) if feature in texts else feature for feature in features))
    if spec.settings:
        return features
    sources, time = list(features), spec.over
    # The time of `over` is not a feature, because the test rows have new values. Its calendar parts recur.
    if time and time.type.is_date and time in spec.attributes and time not in features:
        sources += [] if time.key in extract_column_names([target.sql]) else [time]
    names, values = {column.key for column in (*features, target)}, {column.sql for column in (*features, target)}
    expanded = []
    for source in sources:
        for feature in [source] if source.key in spec.generalize else expand_attribute(source, rows, context):
            is_added = isinstance(feature, DerivedAttribute) and feature.name != source.name
            is_duplicate = feature.key in names or feature.sql in values - {source.sql}
            if not is_duplicate if is_added else source in features:
                expanded.append(feature)
    return expanded
