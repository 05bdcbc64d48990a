"""Builds the `RowSource` of itemsets, rules and sequences."""

from collections.abc import Sequence

from msgspec import structs

from dmql.common.row_source import ItemValue, KeySelector, PatternSelector, RowSource, SequenceOrder
from dmql.common.sql import sql
from dmql.context import Context
from dmql.logical.patterns import ROW_NUMBER, BasketLayout
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.associations.item_columns import ItemColumn
from dmql.mining.associations.result import CODE_COLUMNS
from dmql.olap.hierarchy_resolution import resolve_generalization
from dmql.physical.backend_selection import sample_rows_by
lazy from dmql.mining.sequences.spec import MAX_GAP, MAX_SPAN, MIN_GAP, SECONDS_PER_DAY, Duration


def describe_basket_rows(
    spec: MiningSpec,
    layout: BasketLayout,
    columns: Sequence[ItemColumn],
    context: Context,
    names: tuple[str, ...],
    order: SequenceOrder | None = None,
) -> RowSource:
    """`names` are the result columns that hold a pattern's items."""
    items = tuple(ItemValue(column.value, column.prefix, column.is_list) for column in columns)
    if order and not order.time and layout.item:
        items = (ItemValue(layout.item.sql, is_list=layout.item.type.name.endswith("][]")),)
    names = tuple(CODE_COLUMNS[name] for name in names) if spec.label else names
    selector = PatternSelector(names, tuple(key.value for key in layout.keys), items, order)
    note = "each item of a generalized list has a row of its own" if spec.rows.get_attribute(ROW_NUMBER) else ""
    return RowSource(sample_rows_by(spec, layout.keys, context).table.this, (selector,), note=note)


def describe_sequence_rows(
    spec: MiningSpec, layout: BasketLayout, columns: Sequence[ItemColumn], time: Attribute | None, context: Context
) -> RowSource:
    minimum, maximum, span = spec.options[MIN_GAP], spec.options[MAX_GAP], spec.options[MAX_SPAN]
    is_in_days = span and not span.is_in_seconds and time and time.type.is_date
    value = time.value if time else None
    if time and (time.type.is_date or time.type.name == "INTERVAL"):
        value = sql("case when isfinite($time) then $time end" if time.type.is_date else "epoch($time)", time=time.sql)
    order = SequenceOrder(
        value,
        min_distance=minimum if isinstance(minimum, int) else 1,
        max_distance=maximum if isinstance(maximum, int) else None,
        min_gap=float(minimum.amount) if isinstance(minimum, Duration) else None,
        max_gap=float(maximum.amount) if isinstance(maximum, Duration) else None,
        max_span=float(span.amount * (SECONDS_PER_DAY if is_in_days else 1)) if span else None,
    )
    return describe_basket_rows(spec, layout, columns, context, ("sequence",), order)


def add_group_keys(
    source: RowSource | None, spec: MiningSpec, names: Sequence[str], context: Context
) -> RowSource | None:
    """Restrict `source` to the group in the result columns `names`."""
    keys = []
    for name, key in zip(names, spec.group_by, strict=True):
        clause = spec.generalize.get(key.key)
        keys.append(KeySelector(name, resolve_generalization(clause, spec.rows, context).sql if clause else key.value))
    return source and structs.replace(source, selectors=(*keys, *source.selectors))
