"""Binds `matching`, the item bounds and the minimum supports to the item columns of a pattern search."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Flags
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error, make_name_error
from dmql.kernels.itemsets.item_constraints import ItemTemplate
from dmql.kernels.itemsets.lattice import Lattice
from dmql.logical.options import BoundOptions
from dmql.logical.patterns import NO_LIMIT, ItemBounds, MineRules
from dmql.logical.spec import MetaruleTerm, MiningSpec
from dmql.mining.associations.item_columns import ItemColumn, ItemDictionary, to_sql_text
from dmql.mining.associations.thresholds import COUNT, MAX_LENGTH, SUPPORT, to_min_count

_PREDICATE_VARIABLE = re.compile(r"[^\W\d_]\d*")
type ColumnMask = tuple[bool, ...]
"""A flag for each item column."""


@dataclass(frozen=True)
class ItemMatcher:
    """Matches one item: the item `value`, any item of `columns`, or the item that gives `columns` that value."""

    columns: ColumnMask | None = None
    value: object = None
    is_variable: bool = False

    def match_items(self, dictionary: ItemDictionary, context: Context) -> Flags:
        candidates = None if self.columns is None else dictionary.match_columns(self.columns)
        if candidates is not None and self.value is None:
            return candidates
        mask = dictionary.match_value(self.columns, self.value) if self.columns else dictionary.match_name(self.value)
        if not mask.any():
            context.add_note(f"matching: {dictionary.describe_missing_item(to_sql_text(self.value), candidates)}")
        return mask


@dataclass(frozen=True)
class ItemsetConstraint:
    """Requires a distinct item for each term and, unless `is_open`, allows no other items."""

    terms: tuple[ItemMatcher, ...] = ()
    is_open: bool = True
    bounds: ItemBounds = field(default_factory=ItemBounds)

    def intersect_bounds(self, bounds: ItemBounds) -> ItemsetConstraint:
        return replace(self, bounds=self.bounds & bounds)

    def build_template(self, dictionary: ItemDictionary, context: Context) -> ItemTemplate:
        """Resolve the terms to item codes. They are nested or disjoint, so each needs an item per term it includes."""
        rows = [term.match_items(dictionary, context) for term in self.terms]
        min_matches = [sum(not (other & ~row).any() for other in rows) for row in rows]
        # SQL casts a constant to the item type, and only these types have a unique representation for each value.
        if pa.types.is_string(dictionary.items.type) or pa.types.is_integer(dictionary.items.type):
            item_type = str if pa.types.is_string(dictionary.items.type) else int
            rows += [dictionary.match_name(value) for value in self.bounds.contains if type(value) is item_type]
        members = np.array(rows, np.bool_).reshape(len(rows), len(dictionary))
        min_matches += [1] * (len(rows) - len(min_matches))
        return ItemTemplate(members, np.array(min_matches, np.int64), self.bounds.min_length, self.bounds.max_length)

    def mark_allowed_items(self, template: ItemTemplate) -> Flags:
        """Return the mask of items that the itemset may contain, given this constraint's `template`."""
        return np.asarray(template.members[: len(self.terms)].any(axis=0) | self.is_open)


@dataclass(frozen=True)
class PatternTemplates:
    """The constraints on a pattern, resolved to item codes."""

    itemset: ItemTemplate
    """The constraint on all items of a pattern, antecedent and consequent together."""
    allowed: Flags
    sides: tuple[ItemTemplate, ...]
    """For rules, the templates of the antecedent and of the consequent."""
    allowed_antecedent: Flags
    has_required_items: bool


@dataclass(frozen=True)
class MinSupports:
    """The minimum support, which is uniform or given per hierarchy level."""

    options: BoundOptions
    columns: Sequence[ItemColumn]

    def compute_min_counts(self, total: int) -> list[int]:
        """Return a count per column. With no default, a level takes the lowest given, and an attribute the highest."""
        supports, counts = self.options.get_level_values(SUPPORT), self.options.get_level_values(COUNT)
        by_level = {level: to_min_count(supports.get(level), counts.get(level), total) for level in supports | counts}
        defaults, min_counts = (self.options[SUPPORT], self.options[COUNT]), []
        for column in self.columns:
            explicit = [by_level[name.lower()] for name in column.level_names if name.lower() in by_level]
            if explicit or (by_level and defaults == (None, None)):
                is_multilevel = sum(other.attribute == column.attribute for other in self.columns) > 1
                min_counts.append((min if is_multilevel else max)(explicit or by_level.values()))
            else:
                min_counts.append(to_min_count(*defaults, total))
        return min_counts

    def format_min_counts(self, total: int) -> str:
        counts = [format_count(count, "basket") for count in self.compute_min_counts(total)]
        if len(set(counts)) == 1:
            return counts[0]
        names = ((column.level_names or [column.attribute])[0] for column in self.columns)
        return ", ".join(f"{count} for {name}" for name, count in zip(names, counts, strict=True))

    def mark_frequent_nodes(self, lattice: Lattice, dictionary: ItemDictionary, total: int) -> Flags:
        """Return the mask of nodes whose count reaches the lowest minimum count among their items."""
        by_rank = np.array(self.compute_min_counts(total))[dictionary.column_indices[lattice.codes]]
        min_counts = np.full(len(lattice.counts), total + 1)
        for nodes in lattice.iter_levels():
            min_counts[nodes] = np.minimum(min_counts[lattice.parents[nodes]], by_rank[lattice.ranks[nodes]])
        return lattice.counts >= min_counts


def validate_support_levels(spec: MiningSpec, columns: Sequence[ItemColumn]) -> None:
    level_names = {name.lower(): name for column in columns for name in column.level_names}
    for level in spec.options.levels:
        if not spec.across_levels and level.key not in level_names:
            raise Error("a minimum support for one level needs `across levels`", level.span)
        if level.key not in level_names:
            raise make_name_error("level", level.text, level_names.values(), level.span)


def build_templates(
    spec: MiningSpec, bounds: Mapping[str, ItemBounds], dictionary: ItemDictionary, context: Context, *, is_rule: bool
) -> PatternTemplates:
    """Combine `matching`, `max_length` and the `bounds` on each result column that lists items."""
    matched, unbounded = bind_metarule(spec, dictionary.columns, context), ItemBounds()
    itemset = matched[0] if len(matched) == 1 else ItemsetConstraint()
    itemset = itemset.intersect_bounds(ItemBounds(max_length=spec.options[MAX_LENGTH]) & bounds.get("items", unbounded))
    sides = []
    if is_rule:
        pairs = zip(matched if len(matched) == 2 else [ItemsetConstraint()] * 2, MineRules.ITEM_COLUMNS, strict=True)
        sides = [side.intersect_bounds(bounds.get(column, unbounded)) for side, column in pairs]
        left, right = (side.bounds for side in sides)
        lengths = ItemBounds(left.min_length + right.min_length, left.max_length + right.max_length)
        itemset = itemset.intersect_bounds(lengths)
    parts = (itemset, *sides)
    templates = [part.build_template(dictionary, context) for part in parts]
    allowed, *by_side = (part.mark_allowed_items(template) for part, template in zip(parts, templates, strict=True))
    has_required_items = any(part.terms or part.bounds.contains for part in parts)
    if not is_rule:
        return PatternTemplates(templates[0], allowed, (), allowed, has_required_items)
    members, min_matches = zip(*(template[:2] for template in templates), strict=True)
    union = templates[0]._replace(members=np.concatenate(members), min_counts=np.concatenate(min_matches))
    allowed &= by_side[0] | by_side[1]
    return PatternTemplates(union, allowed, tuple(templates[1:]), by_side[0], has_required_items)


def bind_metarule(spec: MiningSpec, columns: Sequence[ItemColumn], context: Context) -> list[ItemsetConstraint]:
    """Return a constraint for each side of `matching`."""
    sides = [[bound for term in side for bound in _bind_term(term, columns, spec, context)] for side in spec.matching]
    # A predicate variable matches any attribute that the metarule does not name or, if there is none, any item.
    named = [matcher.columns for side in sides for matcher in side if matcher.columns]
    free = tuple(not column.is_primary and not any(row[index] for row in named) for index, column in enumerate(columns))
    free = free if any(free) else (True,) * len(columns)
    constraints = []
    for terms, side in zip(spec.matching, sides, strict=True):
        is_open = MetaruleTerm() in terms  # The side has a `*`.
        matchers = tuple(replace(matcher, columns=free) if matcher.is_variable else matcher for matcher in side)
        lengths = ItemBounds(max(1, len(side)), NO_LIMIT if is_open else len(side))
        constraints.append(ItemsetConstraint(matchers, is_open, lengths))
    return constraints


def list_term_values(term: MetaruleTerm) -> list[object]:
    """Return a value for each item that `term` requires: none for `*`, and several for a list parameter."""
    value = term.value.value if term.value else None
    if isinstance(value, list) and not term.name:
        return value
    return [value] if term.name or term.value else []


def _bind_term(
    term: MetaruleTerm, columns: Sequence[ItemColumn], spec: MiningSpec, context: Context
) -> list[ItemMatcher]:
    name, values = term.name, list_term_values(term)
    if not name:
        return [ItemMatcher(value=value) for value in values]
    (value,) = values
    if term.value and (value is None or isinstance(value, list)):
        raise Error("`matching` needs one value here", term.value.span)
    if any(mask := _match_columns(name.key, columns)):
        return [ItemMatcher(mask, value)]
    if spec.scan.get_attribute(name.text):
        raise Error(f"`{name.text}` is not an item attribute", name.span, "list it after `in relevance to`")
    unprefixed = tuple(column.is_primary or not (columns[0].is_primary or column.prefix) for column in columns)
    if term.is_predicate:
        if _PREDICATE_VARIABLE.fullmatch(name.text):
            return [ItemMatcher(None, value, is_variable=True)]
        if any(unprefixed):
            context.add_note(f"the predicate `{name.text}` is read as: the basket contains the item")
            return [ItemMatcher(unprefixed, value)]
    elif not term.value and (columns[0].is_primary or name.span.text != name.text):
        return [ItemMatcher(value=name.text)]
    names = (alias for column in columns for alias in (column.attribute, *column.level_names[:1]))
    raise make_name_error("attribute", name.text, names, name.span)


def _match_columns(key: str, columns: Sequence[ItemColumn]) -> ColumnMask:
    """Return the mask of columns whose level is named `key` or, if there are none, whose attribute is."""
    levels = tuple(key in (name.lower() for name in column.level_names) for column in columns)
    if any(levels):
        return levels
    return tuple(key in (column.attribute.lower(), column.attribute.lower().rpartition(".")[2]) for column in columns)
