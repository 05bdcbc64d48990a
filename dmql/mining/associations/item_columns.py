"""Derives items from an item column, from attributes and from their hierarchy levels, and looks them up by value."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.array_types import Flags, Int32s
from dmql.common.arrays import encode_column
from dmql.common.sql import Expression, sql, to_literal
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error, find_closest
from dmql.logical.patterns import BasketLayout
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.associations.input_layout import find_basket_columns
from dmql.mining.associations.layout_evidence import find_quantity_columns
from dmql.mining.attribute_selection import profile_usable_attributes, report_excluded
from dmql.olap import hierarchy_resolution
from dmql.olap.hierarchy_resolution import (
    MAX_UNBINNED_VALUES,
    AttributeHierarchy,
    find_small_levels,
    resolve_hierarchies,
)
from dmql.olap.levels import Level
from dmql.statistics.column_profiles import ColumnProfile

_MAX_SUGGESTIONS, _MAX_VARIANT_EXAMPLES = 8, 3
_STRAY_CHARACTERS = " \t\r\n\N{NO-BREAK SPACE}.,;:!?'\""
_DUPLICATE_NAMES_SQL = (
    "select name from (select $name as name, $member as member from $rows) "
    "group by name having count(distinct member) > 1 order by name"
)
_PRESENCE_MARKERS = frozenset({"t", "true", "y", "yes", "x", "1", "1.0", "✓", "✔"})
"""If one of these is a column's only value, the item is the column's name. Any other value stays in the item."""


@dataclass(frozen=True)
class ItemColumn:
    """One level of one attribute. Each item is `prefix` followed by a value."""

    value: Expression
    attribute: str
    level_names: tuple[str, ...] = ()
    prefix: str = ""
    is_list: bool = False
    is_primary: bool = False
    """Whether it derives from the layout's item column rather than from another attribute."""
    ancestor_count: int = 0
    """The number of following columns that hold its ancestors."""

    @property
    def sql(self) -> Expression:
        template = "$prefix || cast($value as text)"
        return sql(template, prefix=self.prefix, value=self.value) if self.prefix else self.value


@dataclass(frozen=True)
class ItemDictionary:
    items: pa.Array
    """The item of each code, in ascending order."""
    text_array: pa.Array
    """`items` as SQL casts them to text."""
    columns: Sequence[ItemColumn]
    column_indices: Int32s
    """The index in `columns` of each item's source column."""
    ancestors: Int32s
    """A row for each item, with the code of its ancestor at each level above it, or -1."""
    raw_items: pa.Array | None = None
    """With `label`, each item's original value in the data."""
    raw_texts: list[str] | None = None
    """`raw_items` as SQL casts them to text."""

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def texts(self) -> list[str]:
        return list(self.text_array.to_pylist())

    def match_columns(self, selected: Sequence[bool]) -> Flags:
        return np.array(selected, np.bool_).take(self.column_indices)

    def match_name(self, value: object) -> Flags:
        """Return the mask of the item displayed as `value` or, if there is none, of the item with that raw value."""
        mask = _match_item(self.items.type, self.texts, value)
        if self.raw_items is None or self.raw_texts is None or mask.any():
            return mask
        return _match_item(self.raw_items.type, self.raw_texts, value)

    def match_value(self, selected: Sequence[bool], value: object) -> Flags:
        """Return the mask of items that assign `value` to one of the `selected` columns."""
        expected, candidates = to_sql_text(value), self.match_columns(selected)
        has_prefix = [bool(column.prefix) for column in self.columns]
        mask = candidates & self.match_name(value) & ~self.match_columns(has_prefix)
        for code in np.flatnonzero(candidates):
            column = self.columns[self.column_indices[code]]
            if column.prefix:
                text = self.texts[code][len(column.prefix) :]
                mask[code] = text == expected or (not isinstance(value, str) and _is_same_number(text, expected))
            elif not column.is_primary:
                mask[code] = expected.lower() in _PRESENCE_MARKERS
        return mask

    def add_ancestors(self, mask: Flags) -> Flags:
        extended = np.append(mask, False)
        extended[self.ancestors[mask]] = True
        return extended[:-1]

    def describe_spelling_variants(self) -> str | None:
        """Return a note on the items that differ only in case, Unicode form, or spaces and punctuation at the ends."""
        if not pa.types.is_string(self.items.type):
            return None
        normalized = pc.utf8_trim(pc.utf8_lower(pc.utf8_normalize(self.items, "NFD")), _STRAY_CHARACTERS)
        codes = encode_column(pa.chunked_array([normalized]), ordered=False).codes
        if not len(shared := np.flatnonzero(np.bincount(codes) > 1)):
            return None
        variants = (np.flatnonzero(codes == code)[:_MAX_SUGGESTIONS] for code in shared[:_MAX_VARIANT_EXAMPLES])
        examples = "; ".join(", ".join(f"`{self.texts[index]}`" for index in indices) for indices in variants)
        remainder = f"; and {len(shared) - _MAX_VARIANT_EXAMPLES:,} more" * (len(shared) > _MAX_VARIANT_EXAMPLES)
        return f"items that differ only in case, spacing or punctuation are counted separately: {examples}{remainder}"

    def describe_missing_item(self, name: str, mask: Flags | None = None) -> str:
        """Return a note that no item is called `name`, with suggestions from the items in `mask`."""
        choices = self.texts if mask is None else [self.texts[code] for code in np.flatnonzero(mask)]
        if mask is not None and 0 < len(choices) <= _MAX_SUGGESTIONS:
            return f"no basket has `{name}`; the items are: {', '.join(choices)}"
        suffix_match = next((item for item in choices if item.lower().endswith(f"={name.lower()}")), None)
        match = suffix_match or find_closest(name, choices)
        return f"no basket has `{name}`" + (f"; did you mean `{match}`?" if match else "")


def to_sql_text(value: object) -> str:
    """Convert `value` to text as a SQL cast does."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _match_item(item_type: pa.DataType, texts: list[str], value: object) -> Flags:
    expected, is_fractional = to_sql_text(value), pa.types.is_floating(item_type) or pa.types.is_decimal(item_type)
    if is_fractional or (pa.types.is_integer(item_type) and not isinstance(value, int)):
        return np.array([_is_same_number(text, expected) for text in texts], np.bool_)
    mask = np.zeros(len(texts), np.bool_)
    if expected in texts:
        mask[texts.index(expected)] = True
    return mask


def _is_same_number(text: str, other: str) -> bool:
    try:
        return Decimal(text) == Decimal(other)
    except InvalidOperation:
        return False


def needs_data_scan(layout: BasketLayout, spec: MiningSpec) -> bool:
    """Return whether `build_item_columns` may profile attributes or resolve hierarchies, which reads all rows."""
    return not layout.item or bool(spec.generalize) or spec.across_levels or bool(_list_extra_attributes(layout, spec))


def build_item_columns(layout: BasketLayout, spec: MiningSpec, context: Context) -> list[ItemColumn]:
    """Return the columns whose values are a basket's items. If there are several, all have a text type."""
    item, attributes = layout.item, _list_extra_attributes(layout, spec)
    columns = _build_primary_columns(item, spec, context) if item else []
    profiles = profile_usable_attributes(replace(spec, attributes=attributes), context)
    if not (item or spec.clauses.keys() & {"per row", "generalize", "across levels"} or layout.keys):
        columns, profiles = _build_quantity_columns(profiles, spec, context)
    columns += _build_attribute_columns(profiles, spec, context)
    if not columns:
        raise Error("no attribute is left to derive items from", spec.span, "list some with `in relevance to`")
    if spec.across_levels and not any(column.ancestor_count for column in columns):
        hint = f"give the items a hierarchy: `define hierarchy … for {columns[0].attribute} …`"
        raise Error("there is only one level to mine", spec.clauses["across levels"], hint)
    if item and len(columns) > 1 and not columns[0].prefix:
        template = "cast($value as text[])" if item.type.is_list else "cast($value as text)"
        columns[0] = replace(columns[0], value=sql(template, value=columns[0].value))
    # Two hierarchies may have a level of the same name, such as level1.
    prefix_counts = Counter(column.prefix.lower() for column in columns if column.prefix)
    for index, column in enumerate(columns):
        if prefix_counts[column.prefix.lower()] > 1 and column.prefix != f"{column.attribute}=":
            columns[index] = replace(column, prefix=f"{column.attribute}.{column.prefix}")
    return columns


def _list_extra_attributes(layout: BasketLayout, spec: MiningSpec) -> tuple[Attribute, ...]:
    """Return the attributes that yield items besides the item column."""
    item, attributes = layout.item, spec.attributes
    if item:
        is_listed = spec.has_attribute_list or (spec.item and "in relevance to" in spec.clauses)
        excluded = {column.key for column in (item, *layout.keys, spec.label) if column}
        attributes = tuple(
            attribute
            for attribute in attributes
            if attribute.key not in excluded and (is_listed or attribute.key in spec.listed_keys)
        )
    mined = {attribute.key for attribute in (item, *attributes, *spec.group_by) if attribute}
    for key, entry in spec.generalize.items():
        if key not in mined:
            hint = f"the items come from `{item.name}`" if item else "generalize it in a subquery"
            raise Error(f"`{entry.attribute.name}` is not an item attribute", entry.span, hint)
    return attributes


def _build_primary_columns(item: Attribute, spec: MiningSpec, context: Context) -> list[ItemColumn]:
    if item.type.is_nested and (not item.type.is_list or item.type.name.endswith("][]") or "STRUCT" in item.type.name):
        raise Error(f"`{item.name}` holds neither items nor lists of items", spec.span)
    generalization = spec.generalize.get(item.key)
    if spec.label and (generalization or item.type.is_list):
        message = f"`label` cannot name {'generalized items' if generalization else 'the items of a list'}"
        raise Error(message, spec.label.span, "it needs rows that each have a code and its name")
    if not generalization and not spec.across_levels:
        return [ItemColumn(item.value, item.name, is_list=item.type.is_list, is_primary=True)]
    if item.type.is_list:
        raise Error(f"the items of the list `{item.name}` cannot be generalized", spec.span, "`unnest` it first")
    hierarchy = hierarchy_resolution.resolve_hierarchy(item, spec.rows, context)
    level_index = hierarchy.resolve_target_level(generalization.level, generalization.span) if generalization else 0
    columns = _build_level_columns(hierarchy, level_index, spec, context)
    columns = [replace(column, is_primary=True) for column in columns]
    if not level_index or len(columns) == 1:
        columns[0] = replace(columns[0], prefix="")
    if excluded := [to_literal(str(constant.value)) for constant in spec.excluding]:
        # An excluded item does not count towards its ancestors either.
        template = "case when coalesce(cast($item as text) not in ($excluded), true) then $value end"
        for index in range(0 if level_index else 1, len(columns)):
            value = sql(template, item=item.value, excluded=excluded, value=columns[index].value)
            columns[index] = replace(columns[index], value=value)
    return columns


def _build_quantity_columns(
    profiles: list[ColumnProfile], spec: MiningSpec, context: Context
) -> tuple[list[ItemColumn], list[ColumnProfile]]:
    """Return an item for each product of an order-by-product table, and the profiles of the other attributes."""
    named_keys = find_basket_columns([profile.attribute for profile in profiles])
    keys = [
        profile.attribute
        for profile in profiles
        if profile.attribute in named_keys and not spec.is_explicit(profile.attribute)
    ]
    others = [profile for profile in profiles if profile.attribute not in keys]
    quantities = find_quantity_columns(others, spec.rows, context)
    if not quantities and not (len(others) > 1 and all(map(_is_binary, others))):
        return [], profiles
    report_excluded([key.name for key in keys], "as identifiers", context)
    if quantities:
        names = format_count(len(quantities), "column")
        context.add_note(f"read {names} as quantities, where above 0 is an item; `per row` mines their values")
    template = "case when $quantity > 0 then $name end"
    columns = [ItemColumn(sql(template, quantity=column.value, name=column.name), column.name) for column in quantities]
    return columns, [profile for profile in others if profile.attribute not in quantities]


def _build_attribute_columns(profiles: list[ColumnProfile], spec: MiningSpec, context: Context) -> list[ItemColumn]:
    is_one_hot = all(map(_is_binary, profiles))
    if is_one_hot and profiles:
        context.add_note("every column is 0/1 or boolean, so the columns are read as one-hot encoded items")
    columns = []
    hierarchies = {} if is_one_hot else _build_needed_hierarchies(profiles, spec, context)
    level_indices = _choose_levels(profiles, hierarchies, spec, context)
    for profile in profiles:
        attribute = profile.attribute
        is_single_value = profile.distinct_count == 1 and profile.non_null_count < profile.row_count
        is_marker = is_single_value and str(profile.minimum).lower() in {*_PRESENCE_MARKERS, attribute.key}
        if is_one_hot and (attribute.type.is_boolean or attribute.type.is_number):
            template = "case when cast($value as boolean) then $name end"
        elif is_one_hot or is_marker:
            template = "case when $value is not null then $name end"
        elif attribute in hierarchies:
            lowest, *ancestors = _build_level_columns(hierarchies[attribute], level_indices[attribute], spec, context)
            columns += [replace(lowest, prefix=f"{attribute.name}="), *ancestors]
            continue
        else:
            columns.append(ItemColumn(attribute.value, attribute.name, prefix=f"{attribute.name}="))
            continue
        columns.append(ItemColumn(sql(template, value=attribute.value, name=attribute.name), attribute.name))
    return columns


def _is_binary(profile: ColumnProfile) -> bool:
    dtype, extremes = profile.attribute.type, {profile.minimum, profile.maximum} - {None}
    is_zero_or_one = dtype.is_number and extremes <= {0, 1} and profile.distinct_count == len(extremes)
    return not extremes or dtype.is_boolean or is_zero_or_one


def _is_continuous(profile: ColumnProfile) -> bool:
    column_type = profile.attribute.type
    return (column_type.is_number or column_type.is_date) and profile.distinct_count > MAX_UNBINNED_VALUES


def _build_needed_hierarchies(
    profiles: list[ColumnProfile], spec: MiningSpec, context: Context
) -> dict[Attribute, AttributeHierarchy]:
    """Return the hierarchy of each attribute that may be generalized."""
    attributes = [
        profile.attribute
        for profile in profiles
        if profile.attribute.key in spec.generalize or _is_continuous(profile) or spec.across_levels
    ]
    return dict(zip(attributes, resolve_hierarchies(attributes, spec.rows, context), strict=True))


def _choose_levels(
    profiles: list[ColumnProfile], hierarchies: dict[Attribute, AttributeHierarchy], spec: MiningSpec, context: Context
) -> dict[Attribute, int]:
    """Generalize numbers and dates until they have few values, and other types only if `spec` requests it."""
    indices, automatic = dict[Attribute, int](), []
    for profile in profiles:
        if hierarchy := hierarchies.get(attribute := profile.attribute):
            clause = spec.generalize.get(attribute.key)
            indices[attribute] = hierarchy.resolve_target_level(clause.level, clause.span) if clause else 0
            if _is_continuous(profile) and not (clause and clause.level):
                automatic.append(attribute)
    levels = find_small_levels([hierarchies[attribute] for attribute in automatic], spec.rows, context)
    indices.update(zip(automatic, levels, strict=True))
    for attribute, index in indices.items():
        if index:
            name, level_name = attribute.name, hierarchies[attribute].levels[index].name
            # Ranges of every width share one note.
            summary = f"generalized to {'ranges' if level_name.endswith(' ranges') else level_name}"
            context.add_column_note(name, f"{name} generalized to {level_name}", summary)
    return indices


def _build_level_columns(
    hierarchy: AttributeHierarchy, index: int, spec: MiningSpec, context: Context
) -> list[ItemColumn]:
    """Return columns for level `index` and, with `across levels`, for the levels above it in a defined hierarchy."""
    levels = hierarchy.levels[index : None if spec.across_levels and hierarchy.definition else index + 1]
    if index or len(levels) > 1:
        hierarchy.report_ungrouped_rows(context)
    columns = []
    for number, level in enumerate(levels, 1):
        value, name = _disambiguate_members(level, spec, context), hierarchy.attribute.name
        columns.append(ItemColumn(value, name, level.names, f"{level.name}=", ancestor_count=len(levels) - number))
    return columns


def _disambiguate_members(level: Level, spec: MiningSpec, context: Context) -> Expression:
    """Append the ancestor path to members that share a name, as in `Springfield (Ohio)`."""
    if not level.ancestors:
        return level.sql
    name = sql("cast($member as text)", member=level.sql)
    query = spec.rows.build_query(_DUPLICATE_NAMES_SQL, name=name, member=level.member_key)
    if not (duplicates := [to_literal(value) for (value,) in context.fetch_rows(query)]):
        return level.sql
    path = [sql("coalesce(cast($ancestor as text), '?')", ancestor=ancestor) for ancestor in level.ancestors]
    template = "case when $name in ($names) then $name || ' (' || array_to_string([$path], ', ') || ')' else $name end"
    return sql(template, name=name, names=duplicates, path=path)
