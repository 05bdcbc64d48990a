"""Selects the attributes and hierarchy levels that `mine changes` tests, and writes their conditions as SQL."""

from collections.abc import Sequence
from dataclasses import replace
from decimal import ROUND_HALF_EVEN, Decimal

import sqlglot
from sqlglot import exp

from dmql.backend.columns import ColumnType
from dmql.binder.expressions import resolve_columns
from dmql.common.sql import Expression, make_case, quote_identifier, sql, to_sql
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation
from dmql.logical.spec import SEED, Generalization
from dmql.mining.attribute_selection import drop_identifier_profiles
from dmql.mining.changes.spec import MineChanges
from dmql.mining.subgroups import conditions
from dmql.mining.subgroups.conditions import MAX_UNBINNED_VALUES, MAX_VALUES, Descriptor
from dmql.olap.hierarchy_levels import find_candidate_hierarchies
from dmql.olap.hierarchy_resolution import AttributeHierarchy, resolve_hierarchy, select_covering_hierarchy
from dmql.preprocessing.bounded_sample import sample_beyond_limit
from dmql.preprocessing.discretization.bins import build_bin_case, round_to_unit
from dmql.preprocessing.discretization.cut_points import compute_nested_bins
from dmql.statistics.column_profiles import ColumnProfile, complete_profiles, is_identifier_name, profile_prefix
from dmql.statistics.quantiles import QUANTILE_INTERVALS, compute_quantiles, fetch_exact_quantiles


def build_descriptors(
    node: MineChanges, attributes: Sequence[Attribute], rows: Relation, context: Context
) -> list[tuple[Descriptor, int]]:
    """Return a descriptor for each of `attributes` that is not an identifier, and for each level above it.

    Each comes with an estimate of its number of keys, which the first rows may understate.
    """
    spec, profiles = node.spec, _profile_attributes(attributes, rows, context)
    profiles = drop_identifier_profiles(spec, context, profiles)
    percentiles = _fetch_percentiles(
        [entry for entry in profiles if entry.attribute.key not in spec.generalize], rows, spec.options[SEED], context
    )
    descriptors: dict[Expression, tuple[Descriptor, int]] = {}
    for profile in profiles:
        attribute = profile.attribute
        if clause := spec.generalize.get(attribute.key):
            levels = [_build_generalized_descriptor(replace(clause, attribute=attribute), rows, context)]
        else:
            levels = [_build_value_descriptor(attribute, percentiles.get(attribute))]
            definitions = [] if node.lists_values else find_candidate_hierarchies(attribute, rows, context)
            hierarchy = select_covering_hierarchy(attribute, definitions, rows, context)
            # Levels that are columns are attributes of their own.
            if hierarchy and not hierarchy.ancestor_columns:
                levels[:0] = (_build_level_descriptor(hierarchy, index) for index in range(1, len(hierarchy.levels)))
        for level in levels:
            key_count = len(level.cuts) + 1 if level.cuts else profile.distinct_count
            descriptors.setdefault(level.key, (level, key_count + (profile.non_null_count < profile.row_count)))
    return list(descriptors.values())


def _profile_attributes(attributes: Sequence[Attribute], rows: Relation, context: Context) -> list[ColumnProfile]:
    """Scan all rows only for dates and possible identifiers, since counting distinct values is slow."""
    profiles = profile_prefix(attributes, rows, context)
    undecided = [
        profile
        for profile in profiles
        if profile.may_be_identifier
        or profile.attribute.type.is_date
        or (not profile.attribute.type.is_number and profile.distinct_count > 4 * MAX_VALUES)
    ]
    completed = {profile.attribute: profile for profile in complete_profiles(undecided, rows, context)}
    return [completed.get(profile.attribute, profile) for profile in profiles]


def _fetch_percentiles(
    profiles: Sequence[ColumnProfile], rows: Relation, seed: int, context: Context
) -> dict[Attribute, list[str]]:
    """Return 101 percentiles of each number and date that has too many values for a bin each."""
    dates = [entry for entry in profiles if entry.attribute.type.is_date and entry.distinct_count > MAX_UNBINNED_VALUES]
    numbers = [
        profile
        for profile in profiles
        if profile.attribute.type.is_number and not is_identifier_name(profile.attribute.name)
        if profile.is_partial or profile.distinct_count > MAX_UNBINNED_VALUES
    ]
    numbers = _drop_narrow_integers(numbers, rows, context)
    rows = sample_beyond_limit(rows, seed, context) if dates or numbers else rows
    date_percentiles = fetch_exact_quantiles(list(map(conditions.build_quantile_input, dates)), 100, rows, context)
    percentiles = {profile.attribute: values for profile, values in zip(dates, date_percentiles, strict=True)}
    for profile, values in zip(
        numbers, compute_quantiles([entry.attribute for entry in numbers], rows, context), strict=True
    ):
        if values and max(profile.distinct_count, len(set(values))) > MAX_UNBINNED_VALUES:
            ranked = [values[rank * QUANTILE_INTERVALS // 100] for rank in range(101)]
            # The outermost percentiles become cut points as they are, so they need rounding.
            for rank in (1, 99) if profile.attribute.type.is_float and (spread := ranked[75] - ranked[25]) else ():
                rounded = round_to_unit(ranked[rank], Decimal(1).scaleb(spread.adjusted() - 1), ROUND_HALF_EVEN)
                ranked[rank] = min(max(rounded, ranked[rank - 1]), ranked[rank + 1])
            percentiles[profile.attribute] = list(map(str, ranked))
    return percentiles


def _drop_narrow_integers(profiles: list[ColumnProfile], rows: Relation, context: Context) -> list[ColumnProfile]:
    """Drop the integers whose range shows that they need no bins: one query, where quantiles take one each."""
    integers = [
        entry for entry in profiles if entry.attribute.type.is_integer and entry.distinct_count <= MAX_UNBINNED_VALUES
    ]
    widths = [sql("max($x)::double - min($x)::double", x=entry.attribute.sql) for entry in integers]
    fetched = context.fetch_row(rows.build_select(*widths)) if widths else ()
    narrow = {
        entry.attribute for entry, width in zip(integers, fetched, strict=True) if (width or 0) < MAX_UNBINNED_VALUES
    }
    return [entry for entry in profiles if entry.attribute not in narrow]


def _keep_non_finite_values(attribute: Attribute) -> Attribute:
    """Bin NaN and the infinities as SQL compares them, not as NULL, so that a description selects its rows."""
    return replace(attribute, type=ColumnType("DECIMAL")) if attribute.type.is_float else attribute


def _build_value_descriptor(attribute: Attribute, percentiles: Sequence[str] | None) -> Descriptor:
    descriptor = conditions.build_descriptor(_keep_non_finite_values(attribute), percentiles)
    return replace(descriptor, has_bounds=False) if is_identifier_name(attribute.name) else descriptor


def _build_generalized_descriptor(clause: Generalization, rows: Relation, context: Context) -> Descriptor:
    attribute, hierarchy = clause.attribute, resolve_hierarchy(clause.attribute, rows, context)
    if not (index := hierarchy.resolve_target_level(clause.level, clause.span)):
        return _build_value_descriptor(attribute, None)
    hierarchy.report_ungrouped_rows(context)
    if hierarchy.definition or not attribute.type.is_number:
        return _build_level_descriptor(hierarchy, index)
    cuts = compute_nested_bins(compute_quantiles([attribute], rows, context)[0])[index - 1].cuts
    return Descriptor(attribute, build_bin_case(_keep_non_finite_values(attribute), cuts), cuts)


def _build_level_descriptor(hierarchy: AttributeHierarchy, index: int) -> Descriptor:
    attribute, member = hierarchy.attribute, hierarchy.levels[index].sql
    if hierarchy.ancestor_columns:
        return _build_value_descriptor(hierarchy.ancestor_columns[index - 1], None)
    if hierarchy.definition and isinstance(attribute.sql, exp.Column):
        return conditions.build_concept_descriptor(attribute, member)
    return conditions.build_descriptor(Attribute(attribute.name, member, ColumnType("VARCHAR")))


def format_operand(descriptor: Descriptor) -> str:
    """Return the SQL text of the attribute of `descriptor`: a column name, or the expression that computes it."""
    expression = descriptor.attribute.sql
    if isinstance(expression, exp.Column):
        return quote_identifier(expression.name)
    is_call = isinstance(expression, exp.Func | exp.Paren) and not isinstance(expression, exp.Binary | exp.Predicate)
    return to_sql(expression if is_call else exp.paren(expression))


def bind_description(text: str, rows: Relation, context: Context) -> Expression:
    """Bind `text` as `where` would."""
    return resolve_columns(sqlglot.parse_one(text, read="duckdb"), rows, context)


def bind_segment_index(descriptions: Sequence[str], rows: Relation, context: Context) -> Expression:
    """Return the index of the first of `descriptions` that a row satisfies, or -1."""
    return make_case(((bind_description(text, rows, context), index) for index, text in enumerate(descriptions)), -1)
