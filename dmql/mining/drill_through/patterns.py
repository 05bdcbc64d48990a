"""Selects the rows of the baskets that hold an itemset or a rule, and of the sequences that hold a sequence."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import pyarrow as pa
from sqlglot import exp

from dmql.common.row_source import PatternSelector, SequenceOrder
from dmql.common.sql import Expression, add_group_by, make_and, make_or, sql, to_column, to_literal, with_alias
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.patterns import ROW_NUMBER
from dmql.logical.relations import Relation, Where
from dmql.mining.drill_through import sequences
from dmql.mining.drill_through.conditions import convert_to_literals
from dmql.mining.drill_through.selection import SelectedRows, SelectRows
from dmql.physical.explain import format_query_placement
from dmql.physical.operators import Operator, Query

MAX_SENT_KEYS = 10_000
"""With more basket keys than this, a server sends all rows that pass the other conditions."""


@dataclass(frozen=True)
class SelectBaskets(Operator[SelectedRows]):
    """Emits the rows of the baskets whose keys `input` finds, in the order of `keys`."""

    input: Query
    rows: Relation = field(repr=False)
    keys: tuple[Expression, ...] = field(repr=False)
    extra: tuple[Expression, ...] = field(default=(), repr=False)
    """Further columns to select."""

    def execute(self, context: Context) -> SelectedRows:
        if context.profile:
            context.add_details(format_query_placement(self.input.sql, context))
        found, rows = context.database.create_temp_table(self.input.sql), self.rows
        (basket_count,) = context.fetch_row(sql("select count(*) from $found", found=found))
        if context.database.is_remote(rows.to_query()) and basket_count <= MAX_SENT_KEYS:
            # A server cannot read `found`, so it gets the values of each key as a list.
            rows = Where(rows, make_and(self._build_key_list(index, found, context) for index in range(len(self.keys))))
        template = "select *, $extra from $rows where $keys in (select * from $found)"
        keys = exp.Tuple(expressions=[key.copy() for key in self.keys])
        query = rows.build_query(template, extra=list(self.extra), keys=keys, found=found)
        query.set("order", exp.Order(expressions=[key.copy() for key in self.keys]))
        return SelectedRows(Query(query).run(context), basket_count, "basket")

    def _build_key_list(self, index: int, found: Expression, context: Context) -> Expression:
        column = to_column(f"key_{index}")
        key_type = context.describe_query(sql("select $key from $found", key=column, found=found))[0].type
        if not (key_type.is_integer or key_type.is_text or key_type.is_date):
            return exp.true()
        query = sql("select distinct cast($key as text) from $found order by 1", key=column, found=found)
        values = [to_literal(int(text) if key_type.is_integer else text) for (text,) in context.fetch_rows(query)]
        return exp.In(this=exp.paren(self.keys[index]), expressions=values) if values else exp.false()


def plan_pattern_rows(
    selector: PatternSelector, row: pa.Table, rows: Relation, predicates: Sequence[Expression], context: Context
) -> Operator[SelectedRows]:
    """`predicates` select the rows of the pattern's group."""
    if rows.get_attribute(ROW_NUMBER) and not context.is_plan_only:
        # The rows are read twice, and must be numbered once.
        table = context.database.create_temp_table(rows.to_query())
        rows = replace(rows.scan, source=sql("select * from $table", table=table))
    rows, events = Where(rows, make_and(predicates)) if predicates else rows, _list_events(selector, row, context)
    if selector.order and not selector.order.time:
        return sequences.plan_list_matching(selector, events, rows)
    tests = [[_build_item_test(selector, item) for item in event] for event in events]
    item_tests = list(dict.fromkeys(chain(*tests)))
    if not selector.keys:
        return SelectRows(Query(Where(rows, make_and(item_tests)).to_query()))
    if not (order := selector.order):
        return SelectBaskets(_plan_key_search(selector.keys, item_tests, rows), rows, selector.keys)
    return _plan_sequence_rows(selector.keys, order, tests, item_tests, rows)


def _plan_sequence_rows(
    keys: tuple[Expression, ...],
    order: SequenceOrder,
    tests: list[list[Expression]],
    item_tests: list[Expression],
    rows: Relation,
) -> Operator[SelectedRows]:
    assert order.time
    rows = Where(rows, sql("$time is not null", time=order.time))
    extra = sequences.build_event_columns(keys, order.time, item_tests)
    candidates = SelectBaskets(_plan_key_search(keys, item_tests, rows), rows, keys, extra)
    return sequences.MatchEvents(candidates, order, [list(map(item_tests.index, event)) for event in tests])


def _plan_key_search(keys: Sequence[Expression], item_tests: list[Expression], rows: Relation) -> Query:
    """Return the keys of the baskets in which each of `item_tests` holds for some row."""
    selected = [with_alias(key, f"key_{index}") for index, key in enumerate(keys)]
    condition = make_and([make_or(item_tests), *(sql("$key is not null", key=key) for key in keys)])
    query = add_group_by(Where(rows, condition).build_select(*selected), len(keys))
    has_items = make_and(sql("max(case when $test then 1 else 0 end) = 1", test=test) for test in item_tests)
    query.set("having", exp.Having(this=has_items))
    return Query(query)


def _list_events(selector: PatternSelector, row: pa.Table, context: Context) -> list[list[Expression]]:
    """Return the items of each event as constants. An itemset or a rule is one event."""
    cells = [row[name][0] for name in selector.columns]
    if not pa.types.is_nested(cells[0].type):  # A pattern of one item, such as a term.
        return [convert_to_literals(row.select(selector.columns), context)]
    lists = list(cells[0].values or ()) if selector.order else cells
    if not lists or not all(entry.is_valid and len(entry) for entry in lists):
        raise Error(f"this row has no items in `{'` or `'.join(selector.columns)}`")
    events = [[entry.values.slice(index, 1) for index in range(len(entry))] for entry in lists]
    events = events if selector.order else [list(chain(*events))]
    return [convert_to_literals(pa.table(event, list(map(str, range(len(event))))), context) for event in events]


def _build_item_test(selector: PatternSelector, item: Expression) -> Expression:
    """Return the condition that a source row has `item`."""
    tests = []
    for source in selector.items:
        if source.prefix and item.name.startswith(source.prefix):
            tests.append(sql("cast($value as text) = $text", value=source.value, text=item.name[len(source.prefix) :]))
        elif not source.prefix:
            template = "list_contains($value, $item)" if source.is_list else "$value = $item"
            tests.append(sql(template, value=source.value, item=item))
    return make_or(tests)
