"""Drops the attributes that a task cannot use, with a note, and names the rest in its result."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np

from dmql.common.sql import quote_identifier
from dmql.context import Context
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.olap.hierarchy_levels import find_candidate_hierarchies
from dmql.preprocessing.derived_features import DerivedAttribute
from dmql.preprocessing.feature_matrix import CategoricalFeature, Feature, FeatureMatrix, has_values, map_columns
from dmql.preprocessing.text_features import detect_text_attributes
from dmql.statistics.column_profiles import ColumnProfile, is_identifier_name, profile_attributes

_PREFIX_ROWS = 1_000
MAX_DISTANCE_CATEGORIES = 100


def report_excluded(names: Sequence[str], reason: str, context: Context) -> None:
    """Add the note `excluded REASON: NAMES`, unless `names` is empty."""
    if names:
        context.add_note(f"excluded {reason}: {', '.join(names)}")


def report_unrelated_text(names: Sequence[str], target: str, context: Context) -> None:
    report_excluded(names, f"as free text with no term that predicts {target}", context)


def select_scalar_attributes(
    spec: MiningSpec, context: Context, exclude: Collection[Attribute] = ()
) -> list[Attribute]:
    """Return the attributes of `spec` other than lists, structs and those in `exclude`."""
    excluded = {attribute.key for attribute in exclude}
    candidates = [attribute for attribute in spec.attributes if attribute.key not in excluded]
    report_excluded([column.name for column in candidates if column.type.is_nested], "as nested types", context)
    return [attribute for attribute in candidates if not attribute.type.is_nested]


def profile_usable_attributes(
    spec: MiningSpec, context: Context, exclude: Collection[Attribute] = ()
) -> list[ColumnProfile]:
    """Profile the scalar attributes that are not identifiers. This scans the rows."""
    profiles = profile_attributes(select_scalar_attributes(spec, context, exclude), spec.rows, context)
    return drop_identifier_profiles(spec, context, profiles)


def drop_identifier_profiles(
    spec: MiningSpec, context: Context, profiles: Sequence[ColumnProfile]
) -> list[ColumnProfile]:
    identifiers = detect_identifiers(spec, context, profiles)
    return [profile for profile in profiles if profile.attribute.name not in identifiers]


def detect_identifiers(spec: MiningSpec, context: Context, profiles: Sequence[ColumnProfile]) -> list[str]:
    """Report and return the identifiers among `profiles` that `spec` does not list and no hierarchy generalizes."""
    profiles = [profile for profile in profiles if not isinstance(profile.attribute, DerivedAttribute)]
    unlisted = [profile for profile in profiles if profile.is_identifier and not spec.is_explicit(profile.attribute)]
    identifiers = [
        profile for profile in unlisted if not find_candidate_hierarchies(profile.attribute, spec.scan, context)
    ]
    names = [profile.attribute.name for profile in identifiers]
    candidates = [profile.attribute for profile in identifiers if profile.attribute in spec.attributes]
    texts = [attribute.name for attribute in detect_text_attributes(candidates, spec, spec.rows, context)]
    report_excluded([name for name in names if name not in texts], "as identifiers", context)
    report_excluded(texts, "as free text", context)
    for profile in identifiers:
        # One blank makes a frame's numeric column text, whose mostly unique values resemble identifiers.
        if any(isinstance(end, str) and re.fullmatch(r"-?\d+\.\d+", end) for end in (profile.minimum, profile.maximum)):
            name = quote_identifier(profile.attribute.name)
            note = f"{name} is text that contains numbers; `try_cast({name} as double)` converts them"
            context.add_column_note(name, note, "text that contains numbers, which `try_cast(… as double)` converts")
    return names


def detect_high_cardinality(cardinalities: Mapping[Attribute, int], limit: int, context: Context) -> list[str]:
    """Report and return the attributes in `cardinalities` that have over `limit` categories."""
    names = [attribute.name for attribute, count in cardinalities.items() if count > limit]
    report_excluded(names, f"for high cardinality (over {limit:,} categories)", context)
    return names


def drop_identifier_features(
    matrix: FeatureMatrix, spec: MiningSpec, context: Context, keep: Collection[Attribute] = ()
) -> FeatureMatrix:
    """Drop the identifiers that `profile_usable_attributes` would, without counting distinct values in SQL."""
    retained = {attribute.key for attribute in keep}
    candidates = [feature for feature in matrix.features if feature.attribute.key not in retained]
    profiles = map_columns(partial(_profile_candidate, matrix.num_rows), candidates, matrix.num_rows, context)
    return matrix.drop_features(detect_identifiers(spec, context, [profile for profile in profiles if profile]))


def has_explicit_attributes(spec: MiningSpec) -> bool:
    return spec.has_attribute_list or bool(spec.analyze)


def drop_unusable_features(matrix: FeatureMatrix, spec: MiningSpec, context: Context) -> FeatureMatrix:
    """Drop empty features and, unless `spec` lists its attributes, identifiers and high-cardinality categories."""
    is_explicit = has_explicit_attributes(spec)
    matrix = matrix if is_explicit else drop_identifier_features(matrix, spec, context)
    excluded = [feature.attribute.name for feature in matrix.features if not has_values(feature)]
    if matrix.num_rows:
        report_excluded(excluded, "as all null", context)
    if not is_explicit:
        excluded += detect_high_cardinality(matrix.cardinalities, MAX_DISTANCE_CATEGORIES, context)
    return matrix.drop_features(excluded)


def resolve_result_names(names: Sequence[str], reserved: Collection[str], context: Context) -> list[str]:
    """Return result column names for attributes, with a suffix on any name that is in `reserved`."""
    used = {name.lower() for name in (*names, *reserved)}
    resolved = []
    for name in names:
        alias = name
        if name.lower() in (reserved_name.lower() for reserved_name in reserved):
            alias = next(f"{name}_{n}" for n in range(1, len(used) + 2) if f"{name}_{n}".lower() not in used)
            context.add_note(f"renamed attribute {name} to {alias}, since the result has a column of that name")
        resolved.append(alias)
    return resolved


def _profile_candidate(row_count: int, feature: Feature) -> ColumnProfile | None:
    """Return None for a feature that cannot be an identifier, because counting distinct numbers is slow."""
    attribute = feature.attribute
    if isinstance(feature, CategoricalFeature):
        non_null_count = int(np.count_nonzero(feature.codes >= 0))
        return ColumnProfile(attribute, row_count, non_null_count, len(feature.values), None, None)
    has_id_name = is_identifier_name(attribute.name)
    if not has_id_name and not attribute.type.is_integer:
        return None
    prefix = feature.values[:_PREFIX_ROWS]
    if not has_id_name and len(np.unique(prefix, equal_nan=False)) < len(prefix):
        return None
    is_valid = ~np.isnan(feature.values)
    if not (count := np.count_nonzero(is_valid)):
        return None
    minimum, maximum = np.fmin.reduce(feature.values), np.fmax.reduce(feature.values)
    if not has_id_name and not count <= maximum - minimum + 1 <= 2 * count:
        return None
    non_null = feature.values[is_valid]
    return ColumnProfile(attribute, row_count, len(non_null), len(np.unique(non_null)), minimum, maximum)
