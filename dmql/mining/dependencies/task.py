"""Declares `mine dependencies`, with its logical node and its operator."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from math import comb

import numpy as np
import pyarrow as pa

from dmql.common.arrays import to_arrow, to_string_array
from dmql.common.result_table import ResultTable
from dmql.common.text import format_count, format_names
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.options import Option, make_integer_parser, parse_proportion
from dmql.logical.plan import MiningNode
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import select_scalar_attributes
from dmql.mining.dependencies.search import Dependencies, build_code_columns, encode_rows, find_dependencies
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator, Query, plan_frame_scan
from dmql.rendering.charts import builders, columns
from dmql.rendering.charts.spec import Chart, ChartRegistry
from dmql.statistics.column_profiles import has_at_most_rows
from dmql.task import Task

MAX_LENGTH = Option("max_length", make_integer_parser(1), 2, "the maximum number of attributes in a determinant")
ERROR = Option("error", parse_proportion, Fraction(0), "the maximum fraction of rows that violate a dependency")

_MAX_CANDIDATES = 20_000_000
_MAX_DETERMINANTS = 1_000_000
_MAX_ROW_VISITS = 20_000_000_000
_DEPENDENCY_BYTES = 200
_HINT = "list fewer attributes with `in relevance to`, or lower `max_length`"
_MAX_LISTED_NAMES = 8


@dataclass(frozen=True)
class MineDependencies(MiningNode):
    """Emits the minimal functional dependencies among `attributes`."""

    attributes: tuple[Attribute, ...]

    @property
    def max_length(self) -> int:
        """The option's value, except that its default is 1 for a table with too many pairs of attributes."""
        length = max(1, min(self.spec.options[MAX_LENGTH], len(self.attributes) - 1))
        return length if MAX_LENGTH in self.spec.options or self.is_within_limits(length) else 1

    def count_determinants(self, max_length: int) -> int:
        return sum(comb(len(self.attributes), length + 1) for length in range(max_length))

    def is_within_limits(self, max_length: int) -> bool:
        return self.count_determinants(max_length) <= min(_MAX_DETERMINANTS, _MAX_CANDIDATES // len(self.attributes))


@dataclass(frozen=True)
class SearchDependencies(Operator[ResultTable]):
    node: MineDependencies
    input: Operator[pa.Table]

    def execute(self, context: Context) -> ResultTable:
        node = self.node
        determinant_count = node.count_determinants(node.max_length)
        max_rows = _MAX_ROW_VISITS // determinant_count
        if len(node.attributes) > _MAX_LISTED_NAMES and not has_at_most_rows(max_rows, node.input, context):
            message = f"{determinant_count:,} determinants can be tested on at most {max_rows:,} rows"
            raise Error(message, node.spec.span, _HINT)
        matrix = encode_rows(self.input.run(context), context)
        row_count = matrix.codes.shape[1]
        max_violations = int(node.spec.options[ERROR] * row_count)
        levels = find_dependencies(matrix, node.max_length, max_violations, context.thread_pool)
        count = sum(len(level.dependents) for level in levels)
        if context.thread_pool.limit_by_memory(count, _DEPENDENCY_BYTES) < count:
            raise Error(f"{count:,} dependencies need more memory than `memory_limit` allows", node.spec.span, _HINT)
        context.notes.insert(0, f"{format_count(row_count, 'row')} read; determinants up to length {node.max_length}")
        names = [attribute.name for attribute in node.attributes]
        if row_count > 1 and len(levels) > 1:
            keys = [names[index] for index in np.unique(levels[1].determinants[levels[1].repeats == 0])]
            if keys:
                context.add_note(
                    f"keys determine every attribute and are last: {format_names(keys, _MAX_LISTED_NAMES)}"
                )
        rows = _build_rows(levels, names, row_count).slice(0, None if row_count else 0)
        if row_count and not rows.num_rows:
            context.add_note("no dependency holds; `with error 1%` allows exceptions")
        return ResultTable(rows, formats={"error": ".2%"}, implication=("determinant", "dependent"))


def _build_rows(levels: list[Dependencies], names: list[str], row_count: int) -> pa.Table:
    """Sort short determinants with few distinct values first, since those are the least likely to hold by chance."""
    labels = to_string_array(names)
    lengths = np.concatenate([np.full(len(level.dependents), length) for length, level in enumerate(levels)])
    members = labels.take(to_arrow(np.concatenate([level.determinants.ravel() for level in levels])))
    determinants = pa.ListArray.from_arrays(to_arrow(np.append(0, np.cumsum(lengths)).astype(np.int32)), members)
    dependents, violations, repeats = map(np.concatenate, zip(*(level[1:] for level in levels), strict=True))
    arrays = [determinants, labels.take(to_arrow(dependents)), to_arrow(violations / max(row_count, 1))]
    order = np.lexsort((-repeats, lengths, repeats == 0))
    return pa.Table.from_arrays(arrays, ["determinant", "dependent", "error"]).take(to_arrow(order))


def bind_dependencies(spec: MiningSpec, context: Context) -> MineDependencies:
    node = MineDependencies(spec.rows, spec, tuple(select_scalar_attributes(spec, context)))
    if not (attribute_count := len(node.attributes)):
        raise Error("no attribute remains to mine", spec.span, "list some with `in relevance to`")
    if not node.is_within_limits(node.max_length):
        message = f"{attribute_count:,} attributes have too many determinants for `max_length` {node.max_length}"
        raise Error(message, spec.span, _HINT)
    return node


def plan_dependencies(node: MineDependencies, backend: Backend, context: Context) -> SearchDependencies:
    query = node.input.build_select(*build_code_columns(node.attributes))
    return SearchDependencies(node, plan_frame_scan(query, context) or Query(query))


def _iter_notes(rows: pa.Table) -> Iterator[str]:
    if 0 in rows["determinant"].combine_chunks().value_lengths().unique().to_pylist():
        yield "an empty determinant means that the dependent is constant"


def _plot_dependent_counts(table: ResultTable) -> Chart:
    counts, title = builders.count_values(table, "determinant"), "The number of attributes that each determines"
    counts = columns.build_table(
        determinant=[label or "(constant)" for label in columns.format_column(counts, "value")],
        dependents=columns.read_numbers(counts, "rows"),
    )
    return builders.build_bar_chart(counts, ["determinant"], "dependents", title=title, noun="determinant")


DEPENDENCIES_TASK = Task(
    "dependencies",
    summary="functional dependencies: the attributes that determine another",
    example="mine dependencies from sales",
    extra_examples=("mine dependencies from students with error 1% max_length 1",),
    measures=("error",),
    bind=bind_dependencies,
    plan=plan_dependencies,
    clauses=frozenset({"in relevance to"}),
    task_options=(MAX_LENGTH, ERROR),
    build_notes=_iter_notes,
    charts=ChartRegistry({"bar chart": _plot_dependent_counts}, _plot_dependent_counts),
)
