"""Binds `mine sequences`: its options, and its key, time and item columns, which may be inferred by name."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from fractions import Fraction
from itertools import islice, product

from sqlglot import exp

from dmql.common.sql import quote_identifier
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.options import Option, make_integer_parser, parse_number
from dmql.logical.patterns import NO_LIMIT, BasketLayout, MineSequences
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.associations import input_layout
from dmql.mining.associations.input_layout import KEY_SUFFIXES, PERSON_WORDS, filter_by_name
from dmql.mining.associations.spec import bind_top_k, report_top_k, resolve_family
from dmql.mining.associations.thresholds import has_support
from dmql.statistics.column_profiles import split_name

SECONDS_PER_DAY = 86_400
_SECONDS = {"second": 1, "minute": 60, "hour": 3_600, "day": SECONDS_PER_DAY, "week": 7 * SECONDS_PER_DAY}
_DURATION = re.compile(rf"\s*(\d+(?:\.\d+)?)\s*({'|'.join(_SECONDS)})s?\s*", re.IGNORECASE)
_SEQUENCE_WORDS = frozenset({"sequence", "seq", "sid", "session", "case", "trace", "journey"})
_ITEM_WORDS = frozenset({"item", "product", "article", "sku", "stock", "event", "action", "activity", "page", "url"})
_TIME_WORDS = frozenset({"time", "timestamp", "ts", "date", "day", "position", "pos", "step", "eid", "t", "at"})
_ITEM_SUFFIXES = KEY_SUFFIXES | {"name", "type", "description", "title"}
_SYNTAX_HINT = "write `of ITEM per SEQUENCE over TIME`"


@dataclass(frozen=True)
class Duration:
    amount: Fraction
    is_in_seconds: bool = False
    """If false, `amount` is in the units of the time column."""

    def __str__(self) -> str:
        return f"{float(self.amount):.15g}{' seconds' if self.is_in_seconds else ''}"


def _parse_duration(name: str, value: object) -> Duration:
    if isinstance(value, timedelta) and value >= timedelta(0):
        return Duration(Fraction(value // timedelta(microseconds=1), 10**6), is_in_seconds=True)
    if not isinstance(value, str):
        return Duration(parse_number(name, value))
    if not (match := _DURATION.fullmatch(value)):
        message = f"`{name}` needs a number, or a number of seconds, minutes, hours, days or weeks"
        raise Error(message, hint=f"write it as in `{name} '30 days'`")
    return Duration(Fraction(match[1]) * _SECONDS[match[2].lower()], is_in_seconds=True)


def _parse_gap(name: str, value: object) -> Duration | int:
    """Parse a duration with a unit, or a number of events."""
    if isinstance(value, str) and not _DURATION.fullmatch(value):
        message = f"`{name}` needs a number of events, or a number of seconds, minutes, hours, days or weeks"
        raise Error(message, hint=f"write it as in `{name} 2` or `{name} '7 days'`")
    if isinstance(value, str | timedelta):
        return _parse_duration(name, value)
    return make_integer_parser(1, NO_LIMIT)(name, value)


MAX_SPAN: Option[Duration | None] = Option("max_span", _parse_duration, None, "the maximum duration of a pattern")
MAX_GAP: Option[Duration | int | None] = Option(
    "max_gap", _parse_gap, None, "the maximum duration between events, or their distance; 1 is adjacent"
)
MIN_GAP: Option[Duration | int | None] = Option(
    "min_gap", _parse_gap, None, "the minimum duration between events, or their distance; 1 is adjacent"
)


@dataclass(frozen=True)
class SequenceLayout:
    baskets: BasketLayout
    """The layout in which each basket is one sequence."""
    time: Attribute | None
    """If None, each row is a sequence, ordered as its list is."""

    def __str__(self) -> str:
        if not self.time:
            return str(self.baskets)
        is_column = isinstance(self.time.sql, exp.Column)
        return f"{self.baskets} over {quote_identifier(self.time.name) if is_column else self.time.name}"


def bind_sequences(spec: MiningSpec, context: Context) -> MineSequences:
    spec = input_layout.resolve_groups(spec)
    _check_gap_order(spec)
    family, rows, layout = resolve_family(spec), spec.rows, _resolve_layout(spec, context)
    baskets, item = layout.baskets, layout.baskets.item
    if layout.time:
        not_items = {column.key for column in (layout.time, *baskets.keys)} - {item.key if item else None}
        attributes = tuple(attribute for attribute in spec.attributes if attribute.key not in not_items)
        spec, baskets = input_layout.unnest_generalized_items(replace(spec, attributes=attributes), baskets, context)
    elif spec.has_attribute_list and len(spec.attributes) > 1:
        raise Error("a list is a sequence by itself, and takes no other attributes", spec.span)
    search = MineSequences(
        rows, spec, layout=baskets, groups=spec.group_by, family=family, excluding=spec.excluding, time=layout.time
    )
    if has_support(spec):
        return search
    search, count = bind_top_k(search, ("count", "support"))
    if search.groups:
        report_top_k(search, format_count(count, "most frequent pattern"), context)
    return search


def _check_gap_order(spec: MiningSpec) -> None:
    match spec.options[MIN_GAP], spec.options[MAX_GAP]:
        case (int(minimum), int(maximum)) | (Duration(minimum), Duration(maximum)) if minimum > maximum:
            raise Error("`min_gap` is greater than `max_gap`", spec.options.spans[MIN_GAP.name])


def _resolve_layout(spec: MiningSpec, context: Context) -> SequenceLayout:
    is_per_row, item, time = "per row" in spec.clauses, spec.item, spec.over
    if is_per_row and (spec.per or time):
        raise Error("`per row` makes a sequence of each row's list", spec.clauses["per row"], _SYNTAX_HINT)
    keys = spec.per
    layouts = [] if is_per_row else list(islice(_iter_event_layouts(spec, keys), 100))
    if not layouts and not keys and not time:
        lists = [column for column in ([item] if item else spec.attributes) if column.type.is_list]
        layouts = [SequenceLayout(BasketLayout((), column), None) for column in lists]
    if len(layouts) != 1:
        raise _build_ambiguity_error(spec, layouts)
    if not (item and (is_per_row or (keys and time))):
        context.notes.insert(0, f"sequences inferred as `{layouts[0]}`")
    return layouts[0]


def _iter_event_layouts(spec: MiningSpec, keys: tuple[Attribute, ...]) -> Iterable[SequenceLayout]:
    item, time, label = spec.item, spec.over, spec.label
    unused = _drop_columns(spec.scan.attributes, *keys, *spec.group_by, item, time, label)
    scalars = [column for column in unused if not column.type.is_nested]
    named_keys = filter_by_name(scalars, _SEQUENCE_WORDS, KEY_SUFFIXES)
    named_keys = named_keys or filter_by_name(scalars, PERSON_WORDS, KEY_SUFFIXES)
    times = [time] if time else _find_time_columns(_drop_columns(scalars, *named_keys))
    if not named_keys:
        rest = _drop_columns(scalars, *times, *([] if item else filter_by_name(scalars, _ITEM_WORDS, _ITEM_SUFFIXES)))
        has_lists = any(column.type.is_list for column in ([item] if item else spec.attributes))
        named_keys = [] if has_lists else rest
    for key_choice, time_choice in product([keys] if keys else [(key,) for key in named_keys], times):
        others = _drop_columns(spec.attributes, *key_choice, time_choice, label)
        for item_choice in [item] if item else _find_item_candidates(others, spec):
            yield SequenceLayout(BasketLayout(key_choice, item_choice), time_choice)


def _find_time_columns(attributes: list[Attribute]) -> list[Attribute]:
    dates = [column for column in attributes if column.type.is_date]
    return dates or [column for column in attributes if _TIME_WORDS.intersection(split_name(column.name)[-1:])]


def _find_item_candidates(others: list[Attribute], spec: MiningSpec) -> Sequence[Attribute | None]:
    """Return the candidate item columns. None means `attribute=value` items from all listed attributes."""
    if len(others) < 2:
        return others
    if spec.has_attribute_list:
        return [None]
    lists = [other for other in others if other.type.is_list]
    texts = [other for other in others if other.type.is_text]
    return lists or filter_by_name(others, _ITEM_WORDS, _ITEM_SUFFIXES) or texts or others


def _drop_columns(attributes: Iterable[Attribute], *excluded: Attribute | None) -> list[Attribute]:
    keys = {column.key for column in excluded if column}
    return [column for column in attributes if column.key not in keys]


def _build_ambiguity_error(spec: MiningSpec, layouts: list[SequenceLayout]) -> Error:
    span = spec.clauses.get("from", spec.span)
    if not layouts:
        columns = ", ".join(quote_identifier(column.name) for column in spec.scan.attributes)
        return Error("cannot infer the sequence columns", span, f"{_SYNTAX_HINT}; the columns are: {columns}")
    return Error("the sequence columns are ambiguous", span, input_layout.format_layout_hint(spec, layouts))
