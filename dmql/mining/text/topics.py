"""Defines `mine topics`, which assigns each row to the topic that best explains its terms."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from dmql.common.arrays import to_arrow
from dmql.common.result_table import ResultTable
from dmql.common.row_source import KeySelector, RowSource
from dmql.common.sql import to_column
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import attach_span
from dmql.logical.options import make_integer_parser
from dmql.logical.plan import MiningNode
from dmql.logical.relations import Attribute
from dmql.logical.spec import SEED, MiningSpec
from dmql.mining.attribute_selection import resolve_result_names
from dmql.mining.text.documents import bind_document
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator
from dmql.preprocessing.feature_matrix import CategoricalFeature, FeatureMatrix, plan_feature_matrix
from dmql.preprocessing.text_features import to_term_list
from dmql.rendering.charts import builders
from dmql.rendering.charts.spec import Chart, ChartRegistry
from dmql.task import Task
lazy from dmql.mining.text.topic_model import fit_topics

_DEFAULT_TOPICS, _MAX_TOPICS = 8, 100


@dataclass(frozen=True)
class MineTopics(MiningNode):
    document: Attribute
    topic_count: int


@dataclass(frozen=True)
class FitTopics(Operator[ResultTable]):
    """Factorizes the distinct documents of `input`, and numbers the topics by descending size."""

    input: Operator[FeatureMatrix]
    topic_count: int
    seed: int
    node: MineTopics = field(repr=False)

    def execute(self, context: Context) -> ResultTable:
        matrix = self.input.run(context)
        (feature,), source = matrix.features, matrix.passthrough
        assert isinstance(feature, CategoricalFeature)
        labels, terms = fit_topics(feature.values.cast(pa.string()), self.topic_count, self.seed, context.thread_pool)
        labels = labels[feature.codes]
        sizes = np.bincount(labels[labels >= 0], minlength=len(terms))
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        numbers = np.zeros(len(terms) + 1, np.int64)
        numbers[order] = np.arange(1, len(order) + 1)
        self._add_notes(matrix.num_rows, int(sizes.sum()), len(order), context)
        source = source.rename_columns(resolve_result_names(source.column_names, ["topic"], context))
        members = source.append_column("topic", to_arrow(numbers[labels], labels >= 0))
        columns = {
            "topic": to_arrow(numbers[order]),
            "size": to_arrow(sizes[order]),
            "terms": pa.array([terms[index] for index in order], pa.list_(pa.string())),
        }
        selectors = (KeySelector("topic", to_column("topic")),)
        return ResultTable(
            pa.table(columns),
            side_tables={"members": ResultTable(members)},
            formats={"size": ","},
            subject=self.node.document.name,
            row_source=RowSource(self.node.input.to_query(), selectors, (), member_table="members"),
        )

    def _add_notes(self, row_count: int, assigned_count: int, topic_count: int, context: Context) -> None:
        note = f"{format_count(topic_count, 'topic')} in {self.node.document}, over {format_count(row_count, 'row')}"
        context.add_note(note if self.node.spec.into else f"{note}; `into K` sets the count")
        if 0 < topic_count < self.topic_count and self.node.spec.into:
            context.add_note(f"the text has too few distinct rows or shared terms for {self.topic_count} topics")
        if unassigned_count := row_count - assigned_count:
            context.add_note(f"in no topic, for lack of a topic's terms: {format_count(unassigned_count, 'row')}")


def bind_topics(spec: MiningSpec, context: Context) -> MineTopics:
    topic_count = _DEFAULT_TOPICS
    if spec.into:
        with attach_span(spec.into.span):
            topic_count = make_integer_parser(1, _MAX_TOPICS)("into", spec.into.value)
    return MineTopics(spec.rows, spec, bind_document(spec, context), topic_count)


def plan_topics(node: MineTopics, backend: Backend, context: Context) -> FitTopics:
    matrix = plan_feature_matrix([to_term_list(node.document)], node.input, context, node.input.attributes)
    return FitTopics(matrix, node.topic_count, node.spec.options[SEED], node)


def _build_bar_chart(table: ResultTable) -> Chart:
    labels = [f"{row['topic']}: {', '.join((row['terms'] or ())[:3])}" for row in table.data.to_pylist()]
    rows = ResultTable(
        pa.table({"topic": pa.array(labels, pa.string()), "size": table.data["size"]}), formats=table.formats
    )
    return builders.build_bar_chart(rows, ["topic"], "size", title="Rows in each topic", noun="topic")


TOPICS_TASK = Task(
    "topics",
    summary="the topics of a text, each with its terms and its rows",
    example="mine topics from reviews in relevance to body into 4",
    measures=("topic", "size"),
    bind=bind_topics,
    plan=plan_topics,
    clauses=frozenset({"in relevance to", "into"}),
    charts=ChartRegistry({"bar chart": _build_bar_chart}, _build_bar_chart),
)
