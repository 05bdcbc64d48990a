"""Resolves the levels of an attribute: its raw values, then a defined or an automatic hierarchy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from itertools import batched, compress

from sqlglot import exp

from dmql.catalog.hierarchies import OTHER, Hierarchy, RuleHierarchy, SchemaHierarchy
from dmql.common.literals import Name
from dmql.common.sql import quote_identifier, sql
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error, Span, make_name_error
from dmql.logical.relations import Attribute, Relation
from dmql.logical.spec import Generalization
from dmql.olap import hierarchy_levels
from dmql.olap.hierarchy_levels import build_hierarchy_levels, find_candidate_hierarchies, has_selected_hierarchy
from dmql.olap.levels import Level
from dmql.preprocessing.discretization.bins import Bins, build_bin_case
from dmql.preprocessing.discretization.cut_points import compute_nested_bins
from dmql.statistics.quantiles import compute_quantiles

MAX_UNBINNED_VALUES = 8
"""A numeric attribute with at most this many distinct values is not binned."""

# Maps each level to its member and group key. The keys are dates, which group faster than text.
DATE_LEVELS = {
    "day": ("cast($date as date)", "cast($date as date)"),
    "month": ("strftime($date, '%Y-%m')", "last_day(cast($date as date))"),
    "quarter": ("year($date) || '-Q' || quarter($date)", "last_day(cast($date as date))"),
    "year": ("year($date)", "year($date)"),
}
_MAX_DISTINCT_COUNTS = 32
"""The number of distinct counts in one query, each of which has its own hash tables."""
_RANGE_NAMES = ("narrow ranges", "ranges", "wide ranges")


@dataclass(frozen=True)
class AttributeHierarchy:
    attribute: Attribute
    levels: tuple[Level, ...]
    """The levels, lowest first. The first holds the attribute's raw values."""
    definition: Hierarchy | None = None
    ungrouped_count: int = 0
    ancestor_columns: tuple[Attribute, ...] = ()
    """The levels above the first, if they are columns of the same rows."""

    def __hash__(self) -> int:
        return hash(self.attribute.name)  # Induction uses hierarchies as keys, and hashing their SQL is slow.

    def get_level_index(self, name: Name) -> int:
        """Return the index of the level that `generalize … to` names."""
        for index, level in enumerate(self.levels):
            if name.key in (alias.lower() for alias in level.names):
                return index
        choices = [quote_identifier(level.name) for level in self.levels]
        raise make_name_error(f"level of {self.attribute.name} called", name.text, choices, name.span)

    def resolve_target_level(self, level: Name | None, span: Span) -> int:
        """Return the index of `level` for `generalize`, or 1 if no level is named."""
        if len(self.levels) == 1 and not (level and level.key == self.attribute.key):
            name = self.attribute.name
            hint = f"define one: `define hierarchy … for {quote_identifier(name)} as …`"
            raise Error(f"`{name}` has no hierarchy to generalize by", span, hint)
        return self.get_level_index(level) if level else 1

    def report_ungrouped_rows(self, context: Context) -> None:
        """Add a note about ungrouped rows. Call this when a level above the first is used."""
        if self.definition and self.ungrouped_count:
            name, rows = self.attribute.name, format_count(self.ungrouped_count, "row")
            note = f"{name}: {rows} in no group of `{self.definition.name}` became `{OTHER}`"
            context.add_column_note(f"{name} ({rows})", note, f"values in no group of a hierarchy became `{OTHER}`")


def resolve_hierarchy(
    attribute: Attribute, rows: Relation, context: Context, definition: Hierarchy | None = None
) -> AttributeHierarchy:
    """Use `definition`, else the only defined hierarchy that covers `rows`, else an automatic one."""
    if definition:
        return _measure_coverage(attribute, definition, rows, context)[0]
    return resolve_hierarchies([attribute], rows, context)[0]


def resolve_hierarchies(attributes: Sequence[Attribute], rows: Relation, context: Context) -> list[AttributeHierarchy]:
    """Apply `resolve_hierarchy` to each attribute, with one query for all numeric ranges."""
    defined = [
        select_covering_hierarchy(attribute, find_candidate_hierarchies(attribute, rows, context), rows, context)
        for attribute in attributes
    ]
    undefined = [attribute for attribute, hierarchy in zip(attributes, defined, strict=True) if not hierarchy]
    automatic = iter(build_automatic_hierarchies(undefined, rows, context))
    return [hierarchy or next(automatic) for hierarchy in defined]


def resolve_generalization(clause: Generalization, rows: Relation, context: Context) -> Level:
    """Return the level that a `generalize` clause selects, and report the rows that are in no group."""
    hierarchy = resolve_hierarchy(clause.attribute, rows, context)
    level = hierarchy.levels[hierarchy.resolve_target_level(clause.level, clause.span)]
    hierarchy.report_ungrouped_rows(context)
    return level


def count_members(levels: Sequence[Level], rows: Relation, context: Context) -> tuple[int, ...]:
    """Return the number of distinct non-null members at each level."""
    counts = [sql("count(distinct $member)", member=level.member_key) for level in levels]
    return context.fetch_row(rows.build_select(*counts))


def find_small_levels(hierarchies: Sequence[AttributeHierarchy], rows: Relation, context: Context) -> list[int]:
    """Return each one's lowest level above the raw values with at most `MAX_UNBINNED_VALUES` members, else its highest.

    Only the levels whose bounds do not decide that are counted.
    """
    middle = [level for hierarchy in hierarchies for level in hierarchy.levels[1:-1]]
    candidates = [level for level in middle if level.min_member_count <= MAX_UNBINNED_VALUES]
    small = {level for level in candidates if level.build_group_key and 0 < len(level.labels) <= MAX_UNBINNED_VALUES}
    for batch in batched([level for level in candidates if level not in small], _MAX_DISTINCT_COUNTS, strict=False):
        small.update(compress(batch, (count <= MAX_UNBINNED_VALUES for count in count_members(batch, rows, context))))

    def find_index(levels: Sequence[Level]) -> int:
        return next((index for index in range(1, len(levels)) if levels[index] in small), len(levels) - 1)

    return [find_index(hierarchy.levels) for hierarchy in hierarchies]


def build_flat_hierarchy(attribute: Attribute) -> AttributeHierarchy:
    """Return a hierarchy whose only level is the raw values."""
    return AttributeHierarchy(attribute, (Level((attribute.name,), attribute.value),))


def bind_hierarchy(
    attribute: Attribute, definition: Hierarchy, rows: Relation, context: Context, *, is_grouped: bool = False
) -> AttributeHierarchy:
    """Bind `definition` whatever its coverage. Set `is_grouped` if rows are grouped before generalization."""
    inlined = hierarchy_levels.inline_hierarchy_levels(definition, attribute, rows, context) if is_grouped else None
    levels = tuple(inlined or build_hierarchy_levels(definition, attribute, rows, context))
    is_computed = isinstance(definition.spec, RuleHierarchy) and not rows.get_attribute(attribute.name)
    if is_computed and attribute.sql == levels[0].sql:
        return AttributeHierarchy(attribute, levels, definition)
    ancestors = hierarchy_levels.find_ancestor_columns(definition, attribute, rows)
    base = Level((attribute.name,), attribute.value, ancestors=tuple(ancestor.value for ancestor in ancestors))
    return AttributeHierarchy(attribute, (base, *levels), definition, ancestor_columns=ancestors)


def select_covering_hierarchy(
    attribute: Attribute, definitions: Sequence[Hierarchy], rows: Relation, context: Context
) -> AttributeHierarchy | None:
    """Bind the one of `definitions` that covers half the rows, or that `use hierarchy` selected."""
    matches, name = [], quote_identifier(attribute.name)
    for definition in definitions:
        hierarchy, non_null_count = _measure_coverage(attribute, definition, rows, context)
        if 2 * hierarchy.ungrouped_count <= non_null_count or has_selected_hierarchy(attribute, rows, context):
            matches.append(hierarchy)
        elif not context.catalog.is_built_in(definition):
            override = f"`use hierarchy {quote_identifier(definition.name)} for {name}` forces it"
            summary = f"hierarchy `{definition.name}` covers under half the rows and was not used"
            context.add_column_note(name, f"{summary}; {override}", f"{summary} for")
    if len(matches) > 1:
        names = [hierarchy.definition.name for hierarchy in matches if hierarchy.definition]
        hint = f"select one with `use hierarchy {quote_identifier(names[0])} for {name}`"
        raise Error(f"several hierarchies apply to `{attribute.name}`: {', '.join(names)}", hint=hint)
    return matches[0] if matches else None


def build_automatic_hierarchies(
    attributes: Sequence[Attribute], rows: Relation, context: Context
) -> list[AttributeHierarchy]:
    """Return calendar levels for dates, and round ranges for numbers above `MAX_UNBINNED_VALUES` values."""
    numeric = [attribute for attribute in attributes if attribute.type.is_number]
    quantiles = dict(zip(numeric, compute_quantiles(numeric, rows, context), strict=True))

    def build_hierarchy(attribute: Attribute) -> AttributeHierarchy:
        if attribute.type.is_date:
            return build_date_hierarchy(attribute, context.database.timezones.find_other_timezone(attribute.name))
        hierarchy = build_flat_hierarchy(attribute)
        distinct_count = len(set(values := quantiles.get(attribute, [])))
        if 1 < distinct_count <= MAX_UNBINNED_VALUES:  # The quantiles can miss rare values.
            (distinct_count,) = count_members(hierarchy.levels, rows, context)
        if distinct_count <= MAX_UNBINNED_VALUES:
            return hierarchy
        nested = compute_nested_bins(values)
        names = _RANGE_NAMES if len(nested) == len(_RANGE_NAMES) else _RANGE_NAMES[1:]
        levels = (_build_bin_level(*pair, attribute, values) for pair in zip(names, nested, strict=False))
        return AttributeHierarchy(attribute, (*hierarchy.levels, *levels))

    return list(map(build_hierarchy, attributes))


def _build_bin_level(name: str, bins: Bins, attribute: Attribute, quantiles: Sequence[Decimal]) -> Level:
    cuts, labels = bins.cuts, bins.labels
    member, build_key = build_bin_case(attribute, cuts, labels), partial(build_bin_case, attribute, cuts)
    return Level(
        (name,), member, labels=labels, build_group_key=build_key, min_member_count=bins.count_nonempty(quantiles)
    )


def build_date_hierarchy(attribute: Attribute, timezone: str | None = None) -> AttributeHierarchy:
    """Return calendar levels, in `timezone` if the attribute's is not the session's."""
    date = attribute.sql
    if timezone and attribute.type.name == "TIMESTAMP WITH TIME ZONE":
        date = sql("timezone($timezone, $instant)", timezone=timezone, instant=date)
    levels = [
        Level((name,), sql(member, date=date), build_group_key=partial(sql, key, date=date))
        for name, (member, key) in DATE_LEVELS.items()
    ]
    if attribute.type.name == "DATE":
        return AttributeHierarchy(attribute, (Level((attribute.name, "day"), attribute.sql), *levels[1:]))
    return AttributeHierarchy(attribute, (*build_flat_hierarchy(attribute).levels, *levels))


def _measure_coverage(
    attribute: Attribute, definition: Hierarchy, rows: Relation, context: Context
) -> tuple[AttributeHierarchy, int]:
    """Return the bound hierarchy with `ungrouped_count` set, and the number of non-null rows."""
    hierarchy = bind_hierarchy(attribute, definition, rows, context)
    if len(hierarchy.levels) == 1 or hierarchy.ancestor_columns:
        return hierarchy, 0
    levels, query = None, "select count(*), count($parent) from $rows where $x is not null"
    if isinstance(definition.spec, SchemaHierarchy) and isinstance(attribute.sql, exp.Column):
        # Each distinct value is looked up once.
        query = (
            "select coalesce(sum(dmql_rows), 0), coalesce(sum(case when $parent is not null then dmql_rows end), 0) "
            'from (select $key, count(*) as dmql_rows from $rows group by $key) as "rows" where $x is not null'
        )
        levels = hierarchy_levels.inline_hierarchy_levels(definition, attribute, rows, context, other=None)
    parent = (levels or build_hierarchy_levels(definition, attribute, rows, context, other=None))[0].sql
    non_null, covered = context.fetch_row(rows.build_query(query, key=attribute.sql, x=attribute.value, parent=parent))
    return replace(hierarchy, ungrouped_count=non_null - covered), non_null
