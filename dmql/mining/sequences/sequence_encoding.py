"""Encodes a relation as sequences of events: ranks their times, and computes the span and gap windows of each."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.backend.columns import ColumnType
from dmql.common.array_types import Int64s
from dmql.common.arrays import EncodedColumn, encode_column, to_arrow, to_floats, to_numpy
from dmql.common.row_source import RowSource
from dmql.common.sql import Expression, quote_identifier, sql
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error, Span, attach_span
from dmql.kernels.sequences.sequence_database import NO_GAPS, EventGaps, SequenceEvents, group_events
from dmql.logical.options import BoundOptions
from dmql.logical.patterns import NO_LIMIT, BasketLayout, MineSequences
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.associations.input_layout import pad_empty_list
from dmql.mining.associations.item_encoding import BasketItemPairs, plan_item_pairs
from dmql.mining.drill_through.pattern_sources import describe_sequence_rows
from dmql.mining.sequences.spec import MAX_GAP, MAX_SPAN, MIN_GAP, SECONDS_PER_DAY, Duration
from dmql.physical.operators import Operator

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_ISO_DATE_PATTERN = r"^\d{4}-\d\d(-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?Z?)?)?$"
_RELATIVE_TOLERANCE = 4 * np.finfo(np.float64).eps


@dataclass(frozen=True)
class EncodedSequences:
    events: SequenceEvents
    items: pa.Array
    """The item of each code, in ascending order."""
    num_rows: int
    """The number of sequences, empty ones included."""
    window_ends: Int64s | None
    """For each time code, the last time code within `max_span`."""
    gaps: EventGaps
    raw_items: pa.Array | None
    """With `label`, each item's original value."""
    row_source: RowSource


@dataclass(frozen=True)
class OrderEvents(Operator[EncodedSequences]):
    input: Operator[BasketItemPairs]
    time: Attribute | None
    spec: MiningSpec
    layout: BasketLayout = field(repr=False)

    def execute(self, context: Context) -> EncodedSequences:
        pairs, options = self.input.run(context), self.spec.options
        if self.time:
            times = _rank_times(pairs.extra[0], self.time, self.spec.clauses.get("over", self.spec.span))
            codes = times.codes if pairs.source_rows is None else times.codes.take(pairs.source_rows)
        else:
            codes, _ = times = _encode_list_indices(pairs, is_nested=len(pairs.extra) > len(self.spec.group_by))
        sequence_count, window_ends = pairs.basket_count, None
        events = group_events(pairs.basket_codes, codes, pairs.item_codes, sequence_count, len(pairs.dictionary))
        # A row with neither item nor time, as an outer join produces, represents a sequence with no events.
        if self.time and len(untimed := np.flatnonzero(codes < 0)):
            dropped = untimed[(pairs.item_codes[untimed] >= 0) & (pairs.basket_codes[untimed] >= 0)]
            sequence_count -= len(np.setdiff1d(pairs.basket_codes[dropped], events.sequence_ids))
            if row_count := len(dropped if pairs.source_rows is None else np.unique(pairs.source_rows[dropped])):
                context.add_note(f"dropped {format_count(row_count, 'row')} with no {quote_identifier(self.time.name)}")
        if (duration := options[MAX_SPAN]) is not None:
            with attach_span(options.spans[MAX_SPAN.name]):
                window_ends = _compute_window_ends(times.values, duration, context)
        gaps = _compute_gaps(events, times.values, options, context, is_list=not self.time)
        dictionary = pairs.dictionary
        source = describe_sequence_rows(self.spec, self.layout, dictionary.columns, self.time, context)
        return EncodedSequences(
            events, dictionary.items, sequence_count, window_ends, gaps, dictionary.raw_items, source
        )


def plan_sequence_encoding(node: MineSequences, context: Context) -> OrderEvents:
    spec, layout, item, extra = node.spec, node.layout, node.layout.item, []
    if node.time:
        extra = [_build_time_expression(node.time, spec.clauses.get("over", spec.span))]
        if item and item.type.is_list:  # An empty list is still an event, which counts towards a gap.
            layout = replace(layout, item=replace(item, sql=pad_empty_list(item.sql)))
    elif item and item.type.name.endswith("][]"):
        flattened = Attribute(item.name, sql("flatten($lists)", lists=item.sql), ColumnType(item.type.name[:-2]))
        extra, layout = [item.sql], BasketLayout((), flattened)
    return OrderEvents(plan_item_pairs(spec, layout, context, *extra), node.time, spec, node.layout)


def _encode_list_indices(pairs: BasketItemPairs, *, is_nested: bool) -> EncodedColumn:
    """Use each element's index as its time. Only differences matter, so indices continue across lists."""
    if not is_nested:
        indices = np.arange(len(pairs.item_codes), dtype=np.int32)
        return EncodedColumn(indices, to_arrow(indices))
    lengths = to_numpy(pc.list_value_length(pc.list_flatten(pairs.extra[0])))
    indices = np.arange(len(lengths), dtype=np.int32)
    return EncodedColumn(np.repeat(indices, lengths), to_arrow(indices))


def _build_time_expression(time: Attribute, span: Span) -> Expression:
    time_type = time.type
    if time_type.is_date:
        return sql("case when isfinite($date) then $date end", date=time.sql)
    if time_type.name == "INTERVAL":
        return sql("epoch($interval)", interval=time.sql)
    if not (time_type.is_number or time_type.is_text or time_type.name in ("TIME", "NULL", '"NULL"')):
        raise Error(f"`{time.name}` cannot order a sequence", span, "`over` takes numbers, dates or times")
    return time.value


def _rank_times(column: pa.ChunkedArray, time: Attribute, span: Span) -> EncodedColumn:
    times = _rank_timestamps(column) if pa.types.is_timestamp(column.type) else encode_column(column)
    if time.type.is_text and len(times.values):
        unordered = times.values.filter(pc.invert(pc.match_substring_regex(times.values, _ISO_DATE_PATTERN)))
        if len(unordered):
            name, example = quote_identifier(time.name), unordered[0].as_py()
            message = f"`{time.name}` is text, in which a time such as {example!r} would sort alphabetically"
            raise Error(message, span, f"cast it, as in `over {name}::integer` or `over strptime({name}, '%d/%m/%Y')`")
    return times


def _rank_timestamps(column: pa.ChunkedArray) -> EncodedColumn:
    """Rank by sorting, which is several times as fast as hashing for near-unique values. Logs are often presorted."""
    ticks = to_numpy(column.drop_null().cast(pa.int64()))
    order = np.argsort(ticks) if (ticks[1:] < ticks[:-1]).any() else slice(None)
    ticks = ticks[order]
    is_new = np.ones(len(ticks), np.bool_)
    np.not_equal(ticks[1:], ticks[:-1], out=is_new[1:])
    codes = ranks = np.empty(len(ticks), np.int32)
    ranks[order] = np.cumsum(is_new, dtype=np.int32) - 1
    if column.null_count:
        codes = np.full(len(column), -1, np.int32)
        codes[to_numpy(column.is_valid().cast(pa.uint8())).view(np.bool_)] = ranks
    return EncodedColumn(codes, to_arrow(ticks[is_new]).view(column.type))


def _compute_gaps(
    events: SequenceEvents, times: pa.Array, options: BoundOptions, context: Context, *, is_list: bool
) -> EventGaps:
    if MIN_GAP not in options and MAX_GAP not in options:
        return NO_GAPS
    indices, sequence_keys = np.arange(len(events.times)), events.sequence_ids.astype(np.int64) << 32

    def find_last_events(name: str, gap: Duration | int, *, is_exclusive: bool) -> Int64s:
        """Return the last event within `gap` of each event."""
        if isinstance(gap, int):
            # An empty inner list has no entry in `events`, but its index still counts towards a gap.
            keys = sequence_keys | (events.times if is_list else indices)
            return np.searchsorted(keys, keys + (gap - is_exclusive), side="right") - 1
        if not len(indices):
            return indices
        if not pa.types.is_temporal(times.type):
            hint = f"`{name} 2` counts events; a duration needs dates or times, as in `over day::date`"
            raise Error(
                f"the times are not dates or times, so `{name}` cannot be a duration", options.spans[name], hint
            )
        last_times = _compute_window_ends(times, gap, context, is_exclusive=is_exclusive)[events.times]
        return np.searchsorted(sequence_keys | events.times, sequence_keys | last_times, side="right") - 1

    starts = find_last_events(MIN_GAP.name, options[MIN_GAP] or 1, is_exclusive=True) + 1
    ends = find_last_events(MAX_GAP.name, options[MAX_GAP] or NO_LIMIT, is_exclusive=False)
    return EventGaps(starts.astype(np.int32), ends.astype(np.int32))


def _compute_window_ends(
    times: pa.Array, duration: Duration, context: Context, *, is_exclusive: bool = False
) -> Int64s:
    """Return, for each of the ascending `times`, the index of the last time within `duration` of it."""
    time_type = times.type
    if not len(times):
        return np.empty(0, np.int64)
    if pa.types.is_temporal(time_type):
        ticks = to_numpy(times.view(pa.int32() if time_type.bit_width == 32 else pa.int64()))
        width = _to_ticks(duration, ticks, time_type, context)
        width = Fraction(max(math.ceil(width) - 1, 0)) if is_exclusive else width
        return _find_integer_window_ends(ticks.astype(np.int64), width)
    if pa.types.is_string(time_type) or pa.types.is_large_string(time_type):
        raise Error("`max_span` cannot measure times that are text", hint="cast them, as in `over day::date`")
    if duration.is_in_seconds:
        raise Error("the times are numbers, so `max_span` must be a number in their units")
    if pa.types.is_integer(time_type):
        return _find_integer_window_ends(to_numpy(times), duration.amount)
    values, amount = to_floats(times), float(duration.amount)
    # The tolerance keeps 0.8 within 0.1 of 0.7 despite floating-point error.
    return np.searchsorted(values, values + amount + _RELATIVE_TOLERANCE * (abs(values) + amount), side="right") - 1


def _to_ticks(duration: Duration, ticks: Int64s, time_type: pa.DataType, context: Context) -> Fraction:
    is_date = pa.types.is_date32(time_type)
    per_second = Fraction(1, SECONDS_PER_DAY) if is_date else Fraction(_TICKS_PER_SECOND[time_type.unit])
    if duration.is_in_seconds:
        return duration.amount * per_second
    # pandas keeps dates as timestamps at midnight.
    if duration.amount and (pa.types.is_time(time_type) or (ticks % int(per_second * SECONDS_PER_DAY)).any()):
        hint = f"write `max_span '{duration} seconds'`, or minutes, hours, days or weeks"
        raise Error(f"the times have a time of day, so `max_span {duration}` needs a unit", hint=hint)
    context.add_note("`max_span` is in days")
    return duration.amount * per_second * SECONDS_PER_DAY


def _find_integer_window_ends(ticks: Int64s, amount: Fraction) -> Int64s:
    """Find the window ends with unsigned, clipped arithmetic, which cannot overflow."""
    offsets = ticks.astype(np.uint64) - ticks[:1].astype(np.uint64)
    widths = np.minimum(offsets[-1] - offsets, np.uint64(min(math.floor(amount), 2**64 - 1)))
    return np.asarray(np.searchsorted(offsets, offsets + widths, side="right") - 1)
