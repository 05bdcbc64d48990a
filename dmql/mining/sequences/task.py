"""Declares the `mine sequences` task, with its charts and its text view."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.result_table import ResultTable
from dmql.common.text import format_percentage
from dmql.mining.associations.charts import reject_groups
from dmql.mining.associations.result import get_group_columns, prefix_with_groups, select_passing_rows
from dmql.mining.associations.thresholds import CLOSED, COUNT, MAX_LENGTH, MAX_PATTERNS, MAXIMAL, SUPPORT
from dmql.mining.sequences.operators import plan_sequences
from dmql.mining.sequences.spec import MAX_GAP, MAX_SPAN, MIN_GAP, bind_sequences
from dmql.rendering.charts import builders
from dmql.rendering.charts.columns import format_truncation, get_column, read_numbers, take_rows
from dmql.rendering.charts.spec import Chart, ChartNotApplicableError, ChartRegistry
from dmql.rendering.presentation import TextView
from dmql.rendering.value_formatting import format_columns
from dmql.task import Task


def _build_bar_chart(table: ResultTable) -> Chart:
    title, annotate = "Sequences by support", builders.make_bar_annotator("count")
    keys = [*get_group_columns(table), "sequence"]
    return builders.build_bar_chart(table, keys, "support", title=title, noun="sequence", annotate=annotate)


def _select_multi_event(table: ResultTable) -> ResultTable:
    """Drop the single-event patterns, which have no confidence."""
    indices = np.flatnonzero(~np.isnan(read_numbers(table, "confidence")))
    if not len(indices):
        raise ChartNotApplicableError("no pattern has two events")
    return take_rows(table, indices)


def _build_scatter_plot(table: ResultTable) -> Chart:
    multi_event = _select_multi_event(table)
    keys = [*get_group_columns(table), "sequence"]
    chart = builders.build_scatter_plot(multi_event, "support", "confidence", keys=keys, noun="sequence")
    return replace(chart, title="Sequences of several events, by support and confidence")


def _build_graph(table: ResultTable) -> Chart:
    reject_groups(table)
    multi_event = _select_multi_event(table)
    head = take_rows(multi_event, np.arange(min(builders.MAX_EDGES, multi_event.data.num_rows)))
    patterns = [sequence.values for sequence in get_column(head, "sequence")]
    rows = head.data.append_column("prefix", _to_list_array([events[:-1] for events in patterns]))
    rows = rows.append_column("next event", _to_list_array([events[-1:] for events in patterns]))
    chart = builders.build_graph(replace(head, data=rows), "prefix", "next event", "support", "confidence")
    caption = format_truncation(len(patterns), multi_event.data.num_rows, "sequence")
    return replace(chart, title="Sequence graph", caption=caption and f"{caption} of several events")


def _to_list_array(parts: list[pa.Array]) -> pa.Array:
    return pa.ListArray.from_arrays(np.cumsum([0, *map(len, parts)], dtype=np.int32), pa.concat_arrays(parts))


def _format_rules(table: ResultTable) -> TextView:
    """Format each pattern as `prefix => then last event`, skipping single-event patterns."""
    table = select_passing_rows(table)
    rows = table.data.filter(table.data["confidence"].is_valid())
    events = pa.Table.from_arrays([pc.list_flatten(rows["sequence"])], ["event"])
    texts = iter(format_columns(ResultTable(events))[0][1])
    lengths, lines = pc.list_value_length(rows["sequence"]), []
    for row, length in zip(rows.drop_columns("sequence").to_pylist(), lengths, strict=True):
        *prefix, last = (f"({next(texts)})" for _ in range(length.as_py()))
        measures = f"support {format_percentage(row['support'])}, confidence {format_percentage(row['confidence'])}"
        lines.append(f"{' '.join(prefix)} => then {last}  [{measures}]")
    return TextView(prefix_with_groups(lines, replace(table, data=rows)) or ("no pattern has two events",))


_CLAUSES = {"of", "per", "per row", "over", "group by", "in relevance to", "generalize", "excluding", "label"}
_CHARTS = ChartRegistry(
    {"bar chart": _build_bar_chart, "scatter plot": _build_scatter_plot, "graph": _build_graph}, _build_bar_chart
)
SEQUENCES_TASK = Task(
    "sequences",
    summary="sequential patterns: events that often follow one another",
    example="mine sequences from sales of item per customer_id over date with support 40% max_gap 3",
    measures=("count", "support", "confidence"),
    bind=bind_sequences,
    plan=plan_sequences,
    clauses=frozenset(_CLAUSES),
    task_options=(SUPPORT, COUNT, MAX_LENGTH, MIN_GAP, MAX_GAP, MAX_SPAN, CLOSED, MAXIMAL, MAX_PATTERNS),
    views={"rules": _format_rules},
    charts=_CHARTS,
)
