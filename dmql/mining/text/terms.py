"""Defines `mine terms`: the frequent terms of a text, or those that indicate a class."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from sqlglot import exp

from dmql.backend.tokenizer import build_terms_sql
from dmql.common.array_types import Int64s
from dmql.common.arrays import to_arrow
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.row_source import ItemValue, PatternSelector, RowSource
from dmql.common.sql import find_aggregate, quote_identifier, sql
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.options import Option, parse_flag
from dmql.logical.plan import MiningNode
from dmql.logical.relations import Attribute, Where
from dmql.logical.spec import MiningSpec
from dmql.mining.associations.thresholds import COUNT, SUPPORT, to_min_count
from dmql.mining.text.documents import bind_document
from dmql.mining.text.stop_words import find_stop_words
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator, Query
from dmql.rendering.charts import builders
from dmql.rendering.charts.spec import Chart, ChartRegistry
from dmql.statistics.term_counts import TermCounts, build_term_count_query
from dmql.task import Task

STOP_WORDS = Option("stop_words", parse_flag, False, "also list English stop words, as `analyze` always does")

_MAX_CLASSES = 100


@dataclass(frozen=True)
class MineTerms(MiningNode):
    document: Attribute
    target: Attribute | None


@dataclass(frozen=True)
class RankTerms(Operator[ResultTable]):
    """Emits a row for each term: by descending count or, with a target, by descending z-score."""

    input: Query
    node: MineTerms = field(repr=False)
    has_stop_words: bool

    def execute(self, context: Context) -> ResultTable:
        node, options, counts = self.node, self.node.spec.options, TermCounts.from_table(self.input.run(context))
        row_count, totals = int(counts.class_sizes.sum()), counts.term_totals
        context.add_note(f"{format_count(row_count, 'row')}; {format_count(len(totals), 'term')} in {node.document}")
        is_listed = totals >= to_min_count(options[SUPPORT], options[COUNT], row_count)
        if node.target:
            cells = _rank_class_cells(counts, node.target, context)
        else:
            cells = np.argsort(-totals, kind="stable")
            if not self.has_stop_words and (is_stop_word := find_stop_words(counts.terms) & is_listed).any():
                omitted = format_count(int(is_stop_word.sum()), "English stop word")
                context.add_note(f"omitted {omitted}; `with stop_words` lists them")
                is_listed &= ~is_stop_word
        cells = cells[is_listed[counts.term_indices[cells]]]
        term_totals = totals[counts.term_indices[cells]]
        columns = {
            "term": counts.get_cell_terms(cells).cast(pa.string()),
            "count": to_arrow(term_totals),
            "support": to_arrow(term_totals / max(row_count, 1)),
        }
        rows = node.input
        if node.target:
            rows = Where(rows, sql("$target is not null", target=node.target.value))
            columns["class"] = counts.classes.take(to_arrow(counts.class_indices[cells]))
            columns |= {"lift": to_arrow(counts.lifts[cells]), "z_score": to_arrow(counts.z_scores[cells])}
        selector = PatternSelector(("term",), (), (ItemValue(build_terms_sql(node.document.sql), is_list=True),))
        return ResultTable(
            pa.table(columns),
            formats={"count": ",", "support": PERCENT_FORMAT, "lift": ".2f", "z_score": ".1f"},
            subject=(node.target or node.document).name,
            row_source=RowSource(rows.to_query(), (selector,)),
        )


def _rank_class_cells(counts: TermCounts, target: Attribute, context: Context) -> Int64s:
    if len(counts.classes) > _MAX_CLASSES:
        hint = f"analyze a condition, as in `analyze {quote_identifier(target.name)} > …`, or group its values"
        raise Error(f"{target.name} has over {_MAX_CLASSES} values, the maximum number of classes", target.span, hint)
    context.add_note(f"class is the value of {target.name} that a term indicates most strongly")
    if len(counts.terms) and not counts.has_significant_term:
        context.add_note("no term is significant among so many tests, so the ranking may be due to chance")
    return counts.find_strongest_cells()


def bind_terms(spec: MiningSpec, context: Context) -> MineTerms:
    target, *others = spec.analyze or (None,)
    if others or (target and (target.type.is_nested or find_aggregate(target.sql))):
        message = "`analyze` takes one class attribute or condition of each row"
        raise Error(message, spec.clauses["analyze"], "write it as in `analyze rating > 3`")
    return MineTerms(spec.rows, spec, bind_document(spec, context), target)


def plan_terms(node: MineTerms, backend: Backend, context: Context) -> RankTerms:
    label, options = node.target.value if node.target else exp.true(), node.spec.options
    query = Query(build_term_count_query(node.document.sql, label, node.input))
    return RankTerms(query, node, options[STOP_WORDS])


def _build_bar_chart(table: ResultTable) -> Chart:
    if "class" not in table.data.column_names:
        return builders.build_bar_chart(table, ["term"], "count", title="Rows that contain each term", noun="term")
    title = f"Terms that indicate a value of {table.subject or 'the class'}"
    return builders.build_bar_chart(table, ["term", "class"], "z_score", title=title, noun="term")


TERMS_TASK = Task(
    "terms",
    summary="the frequent terms of a text, or those that indicate a class",
    example="mine terms from reviews in relevance to body analyze rating > 3",
    measures=("count", "support", "lift", "z_score"),
    extra_examples=("mine terms from reviews top 10 display as bar chart",),
    bind=bind_terms,
    plan=plan_terms,
    clauses=frozenset({"in relevance to", "analyze"}),
    task_options=(SUPPORT, COUNT, STOP_WORDS),
    charts=ChartRegistry({"bar chart": _build_bar_chart}, _build_bar_chart),
)
