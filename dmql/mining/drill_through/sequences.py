"""Tests which sequences hold a sequential pattern within its gaps and span, among those that have all its items."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import pyarrow as pa

from dmql.common.arrays import to_arrow, to_numpy
from dmql.common.row_source import PatternSelector, SequenceOrder
from dmql.common.sql import Expression, make_and, sql, to_column, with_alias
from dmql.context import Context
from dmql.logical.relations import Relation, Where
from dmql.mining.drill_through.selection import HIDDEN_PREFIX, SelectedRows
from dmql.physical.operators import Operator, Query

_KEY, _TIME, _ITEM, _LIST, _INDEX = (f"{HIDDEN_PREFIX}_{name}" for name in ("key", "time", "item", "list", "index"))
_MICROSECONDS = 10**6
_RELATIVE_TOLERANCE = 4 * sys.float_info.epsilon

# A match is the last matched event, and the position of the first. The latest admissible predecessor has both the
# smallest gap and the latest start, so an ASOF join to it loses no match.
_FIRST_STEP = "select sequence_id, rank, position, position as start from events where $has_items"
_NEXT_STEP = """
select later.sequence_id, later.rank, later.position, earlier.start
from (select * from events where $has_items) as later asof join ($matches) as earlier
on later.sequence_id = earlier.sequence_id and $is_after
where $is_near
"""


def build_event_columns(
    keys: Sequence[Expression], time: Expression, tests: list[Expression]
) -> tuple[Expression, ...]:
    """Return the columns that `MatchEvents` reads, given a test for each distinct item."""
    sequence_id = sql("dense_rank() over (order by row($keys))", keys=list(keys))
    items = (with_alias(test, f"{_ITEM}_{index}") for index, test in enumerate(tests))
    return with_alias(sequence_id, _KEY), with_alias(time, _TIME), *items


@dataclass(frozen=True)
class MatchEvents(Operator[SelectedRows]):
    """Emits the rows of the matching sequences in time order. Rows with one key and time are an event."""

    input: Operator[SelectedRows]
    order: SequenceOrder
    events: list[list[int]] = field(repr=False)
    """The indices of the item columns that each event of the pattern needs."""

    def execute(self, context: Context) -> SelectedRows:
        rows = self.input.run(context).rows
        view = _register_numbered(
            rows.select([name for name in rows.column_names if name.startswith(HIDDEN_PREFIX)]), context
        )
        key, time, index = map(to_column, (_KEY, _TIME, _INDEX))
        is_temporal = pa.types.is_temporal(rows[_TIME].type)
        has_items = [
            with_alias(
                make_and(sql("bool_or($item)", item=to_column(f"{_ITEM}_{item}")) for item in event), f"has_{step}"
            )
            for step, event in enumerate(self.events)
        ]
        events = sql(
            "select $key as sequence_id, row_number() over (partition by $key order by $time) as rank, "
            "$position as position, $has_items from $view group by $key, $time",
            key=key,
            time=time,
            position=sql("epoch_us($time)", time=time) if is_temporal else time,
            has_items=has_items,
            view=view,
        )
        is_exact = is_temporal or pa.types.is_integer(rows[_TIME].type)
        matches = _build_match_query(
            events, len(self.events), self.order, _MICROSECONDS if is_temporal else 1, is_exact
        )
        template = "select $index, $key from $view where $key in ($matches) order by $key, $time, $index"
        selected = Query(sql(template, index=index, key=key, time=time, view=view, matches=matches)).run(context)
        return SelectedRows(rows.take(selected.column(0)), len(np.unique(to_numpy(selected.column(1)))), "sequence")


@dataclass(frozen=True)
class MatchLists(Operator[SelectedRows]):
    """Emits the rows whose list matches. Each element is an event, and its index is its time."""

    input: Query
    order: SequenceOrder
    tests: list[Expression] = field(repr=False)
    """The condition on `element` of each event of the pattern."""

    def execute(self, context: Context) -> SelectedRows:
        rows = self.input.run(context)
        events = sql(
            "select sequence_id, rank, rank as position, $has_items from (select $index as sequence_id, "
            "generate_subscripts($list, 1) as rank, unnest($list) as element from $view)",
            has_items=[with_alias(test, f"has_{step}") for step, test in enumerate(self.tests)],
            index=to_column(_INDEX),
            list=to_column(_LIST),
            view=_register_numbered(rows.select([_LIST]), context),
        )
        matches = _build_match_query(events, len(self.tests), self.order, 1, is_exact=True)
        indices = Query(sql("select distinct * from ($matches) order by 1", matches=matches)).run(context).column(0)
        return SelectedRows(rows.take(indices), len(indices))


def plan_list_matching(selector: PatternSelector, events: list[list[Expression]], rows: Relation) -> MatchLists:
    assert selector.order
    (source,) = selector.items
    # Here `is_list` means that each element is a list.
    items = sql("flatten($lists)", lists=source.value) if source.is_list else source.value
    has_items = make_and(sql("list_contains($items, $item)", items=items, item=item) for item in chain(*events))
    query = Where(rows, has_items).build_query("select *, $list from $rows", list=with_alias(source.value, _LIST))
    template = "list_contains(element, $item)" if source.is_list else "element = $item"
    return MatchLists(
        Query(query), selector.order, [make_and(sql(template, item=x) for x in event) for event in events]
    )


def _register_numbered(rows: pa.Table, context: Context) -> Expression:
    return context.database.register_temp_view(rows.append_column(_INDEX, to_arrow(np.arange(rows.num_rows))))


def _build_match_query(events: Expression, length: int, order: SequenceOrder, scale: int, is_exact: bool) -> Expression:
    """Return the `sequence_id` of each match. `scale` converts the durations of `order` to units of `position`."""
    is_after = sql("later.rank - $distance >= earlier.rank", distance=order.min_distance)
    if order.min_gap:
        is_after = sql("later.position - $gap >= earlier.position", gap=max(round(order.min_gap * scale), 1))
    limits = []
    if order.max_distance is not None:
        limits.append(sql("later.rank - earlier.rank <= $distance", distance=order.max_distance))
    if order.max_gap is not None:
        limits.append(sql("later.position - earlier.position <= $gap", gap=round(order.max_gap * scale)))
    if order.max_span is not None and is_exact:
        span = round(order.max_span * scale) if scale > 1 else int(order.max_span)
        limits.append(sql("cast(later.position as hugeint) - earlier.start <= $span", span=span))
    elif order.max_span is not None:
        template = "later.position <= earlier.start + $span + $tolerance * (abs(earlier.start) + $span)"
        limits.append(sql(template, span=float(order.max_span), tolerance=_RELATIVE_TOLERANCE))
    matches = sql(_FIRST_STEP, has_items=to_column("has_0"))
    for step in range(1, length):
        has_items = to_column(f"has_{step}")
        matches = sql(_NEXT_STEP, has_items=has_items, matches=matches, is_after=is_after, is_near=make_and(limits))
    return sql(
        "with events as materialized ($events) select sequence_id from ($matches)", events=events, matches=matches
    )
