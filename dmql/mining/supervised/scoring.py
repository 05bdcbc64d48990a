"""Plans and runs `predict`: scores all rows, ranks them, and explains only those that remain."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from msgspec import structs
from sqlglot import exp

from dmql.backend import plan_inspection
from dmql.common.array_types import Int64s
from dmql.common.arrays import to_arrow, to_numpy, to_string_array
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.sql import Expression, sql, to_column, with_alias
from dmql.context import Context
from dmql.errors import Error, Span, attach_span
from dmql.logical.options import Option, parse_flag
from dmql.logical.plan import Evaluate, ScoringNode
from dmql.logical.relations import Attribute, Relation
from dmql.logical.scan_builder import build_scan
from dmql.mining.attribute_selection import resolve_result_names
from dmql.mining.scoring import input_validation, placement
from dmql.mining.scoring.export_options import THRESHOLD
from dmql.mining.scoring.model_json import translate_model_errors
from dmql.mining.scoring.placement import INDEX_TYPE, SCORE_TYPE, TEXT_TYPE
from dmql.mining.scoring.query_builder import to_integer
from dmql.mining.supervised import estimator
from dmql.mining.supervised.decisions import DecisionPolicy, bind_decision_policy
from dmql.mining.supervised.estimator import to_label_array
from dmql.mining.supervised.evaluation import plan_evaluation
from dmql.mining.supervised.model import AnyModel, decode_model
from dmql.mining.supervised.provenance import digest_queries
from dmql.mining.supervised.reasons import explain_rows
from dmql.mining.supervised.sql_export import MAX_SQL_LEAF_VALUES, count_leaf_values
from dmql.physical.backend_selection import Backend, select_backend
from dmql.physical.operators import FrameScan, Operator, Query
from dmql.preprocessing.feature_matrix import BuildFeatureMatrix, Feature, FeatureMatrix, plan_feature_matrix
from dmql.preprocessing.input_schema import InputSchema, ModelInput, check_input_values, resolve_input_schema
from dmql.preprocessing.lineage import trace_lineage
from dmql.preprocessing.related.joins import join_stored_features
from dmql.preprocessing.transform import transform_attributes

CONTRIBUTIONS = Option("contributions", parse_flag, False, "add each attribute's contribution to the prediction")
SCORING_OPTIONS = (CONTRIBUTIONS, THRESHOLD)


@dataclass(frozen=True)
class ScoringSpec:
    model: AnyModel
    rows: Relation
    """The raw rows, before the steps of any prepared view."""
    backend: Backend
    passthrough: Sequence[Attribute]
    """The input columns that the result repeats."""
    span: Span | None = None
    policy: DecisionPolicy = field(default_factory=DecisionPolicy)
    top: int | None = None
    is_ranked: bool = False
    has_contributions: bool = False
    is_evaluation: bool = False
    query_digests: tuple[str, ...] = ()
    """For an evaluation, the result of `digest_queries` for the source."""

    @property
    def needs_features(self) -> bool:
        return self.has_contributions or not estimator.has_rule_reasons(self.model.fitted)

    @property
    def attributes(self) -> list[Attribute]:
        return resolve_input_schema(self.model.input_schema, self.rows, self.model.categories)


def plan_scoring(node: ScoringNode, backend: Backend, context: Context) -> Operator[ResultTable]:
    with translate_model_errors(f"`{node.model_name}`"):
        model, is_evaluation = decode_model(node.model.model or ""), isinstance(node, Evaluate)
    spans = {**node.spans, **node.options.spans}
    for keyword in ("for", "top", *(option.name for option in SCORING_OPTIONS)):
        if is_evaluation and keyword in spans:
            raise Error(f"`evaluate` does not take `{keyword}`", spans[keyword], "`predict` does")
    policy = bind_decision_policy(model, node.for_class, node.options, "for")
    is_ranked = node.is_ranked or bool(node.top or node.for_class)
    steps = (*model.input_schema.steps, *(model.target.steps if is_evaluation else ()))
    lineage = trace_lineage(node.input, context, columns=[step.column for step in steps])
    rows, passthrough = lineage.rows, transform_attributes(lineage.steps, lineage.rows.attributes)
    backend = select_backend(rows, context) if lineage.steps else backend
    spec = ScoringSpec(model, rows, backend, passthrough, node.spans["source"], policy, node.top, is_ranked)
    spec = replace(spec, has_contributions=node.options[CONTRIBUTIONS], is_evaluation=is_evaluation)
    spec = replace(spec, query_digests=digest_queries(node.input, context)) if is_evaluation else spec
    is_materialized = model.related or input_validation.is_random(rows)
    return MaterializeAndScore(spec) if is_materialized else _plan_scoring_spec(spec, context)


def plan_single_prediction(
    model: AnyModel, values: Mapping[str, Expression], context: Context
) -> Operator[ResultTable]:
    """Score the `set` row. A plain column's value is prepared as usual; a computed attribute's is used as is."""
    schema = model.input_schema
    plain = {attribute.name.lower() for attribute in schema.attributes if attribute.formula is None}
    raw = {column.name.lower(): column for column in schema.columns if column.name.lower() in plain}
    # The name of a feature of text is its formula over the assigned attribute.
    attributes = tuple(
        structs.replace(item, formula=item.name if item.is_expression else None) for item in schema.attributes
    )
    inputs = (ModelInput(item.source or "", "text") if item.is_expression else item for item in attributes)
    columns = tuple({item.name: raw.get(item.name.lower(), item) for item in inputs}.values())
    steps = tuple(step for step in schema.steps if step.column.lower() in plain)
    model = structs.replace(model, input_schema=InputSchema(columns, steps, attributes))
    query = sql("select * from (select $values)", values=[with_alias(value, name) for name, value in values.items()])
    rows = build_scan(query, "the `set` values", context)
    return _plan_scoring_spec(ScoringSpec(model, rows, Backend.LOCAL, rows.attributes), context)


def _plan_scoring_spec(spec: ScoringSpec, context: Context) -> Operator[ResultTable]:
    model, rows, passthrough = spec.model, spec.rows, spec.passthrough
    if spec.is_evaluation:
        return plan_evaluation(model, rows, spec.backend, spec.span, spec.query_digests)
    with attach_span(spec.span):
        attributes = spec.attributes
    added = ["prediction", *(["probability"] if model.classes else []), "reason"]
    added += ["base", *(f"contribution({column.name})" for column in attributes)] * spec.has_contributions
    names = (*resolve_result_names([column.name for column in passthrough], added, context), *added)
    is_ordered = spec.is_ranked or spec.backend is not Backend.LOCAL
    is_ordered = is_ordered or plan_inspection.has_defined_order(context.database, rows.to_query(), context.parameters)
    is_in_memory = estimator.should_score_in_memory(model.fitted, has_limit=bool(spec.top))
    values = [column.sql for column in passthrough]
    is_large = is_in_memory and spec.backend is not Backend.LOCAL and count_leaf_values(model) > MAX_SQL_LEAF_VALUES
    if is_large or (is_in_memory and not placement.find_cluster_rows(attributes, values, rows, context)):
        matrix = plan_feature_matrix(attributes, rows, context, passthrough, is_ordered=is_ordered)
        return PredictInMemory(matrix, spec, names)
    return _plan_sql_prediction(spec, names, [attribute.name for attribute in attributes], is_ordered, context)


def _plan_sql_prediction(
    spec: ScoringSpec, names: tuple[str, ...], non_null: Collection[str], is_ordered: bool, context: Context
) -> PredictInSql:
    """Labels and reasons stay indices in the query, since reasons are long and repeat."""
    values, attributes = [column.sql for column in spec.passthrough], spec.attributes
    site = placement.choose_scoring_site(attributes, values, spec.rows, context, non_null)
    has_rules = estimator.has_rule_reasons(spec.model.fitted)
    prediction, probability, reasons = spec.policy.build_sql(spec.model, site.builder, has_reasons=has_rules)
    outputs = [*site.passthrough, prediction, *filter(None, [probability]), reasons.index if reasons else exp.null()]
    types = [INDEX_TYPE, SCORE_TYPE, INDEX_TYPE] if spec.model.classes else [SCORE_TYPE, INDEX_TYPE]
    score_index = len(outputs) - 2
    for attribute in attributes if spec.needs_features else ():
        outputs.append(site.builder.get_column(attribute.name))
        types.append(TEXT_TYPE if spec.model.schema.is_categorical(attribute.name) else SCORE_TYPE)
    aliases = _make_aliases(len(outputs))
    query = site.builder.build_query(site.source, list(map(with_alias, outputs, aliases, strict=True)))
    if spec.is_ranked:
        _order_by_score(query, aliases[score_index], aliases[: len(values)], spec.top)
    elif values and not is_ordered:
        keys = [exp.Ordered(this=to_column(alias)) for alias in aliases[: len(values)]]
        query.set("order", exp.Order(expressions=keys))
    texts, assumed = reasons.texts if reasons else (), tuple(sorted(site.builder.assumed_non_null))
    return PredictInSql(Query(site.to_local_query(query, types)), assumed, spec, names, texts, is_ordered)


@dataclass(frozen=True)
class MaterializeAndScore(Operator[ResultTable]):
    """Materializes rows that are random or need related features, then plans and runs their scoring."""

    scoring: ScoringSpec = field(repr=False)

    def execute(self, context: Context) -> ResultTable:
        rows = input_validation.materialize_random_rows(self.scoring.rows, context)
        with attach_span(self.scoring.span):
            rows = join_stored_features(rows, self.scoring.model.related, context)
        return _plan_scoring_spec(replace(self.scoring, rows=rows, backend=Backend.LOCAL), context).run(context)


@dataclass(frozen=True)
class PredictInSql(Operator[ResultTable]):
    """Decodes the predictions of `input`, which it replans if an attribute in `assumed_non_null` has a NULL."""

    input: Query
    assumed_non_null: tuple[str, ...]
    scoring: ScoringSpec = field(repr=False)
    names: tuple[str, ...] = field(repr=False)
    reasons: Sequence[str] = field(repr=False)
    is_ordered: bool = field(repr=False)

    def execute(self, context: Context) -> ResultTable:
        spec, model, plan = self.scoring, self.scoring.model, self
        with attach_span(spec.span):
            check_input_values(model.input_schema, spec.rows, context)
            non_null = input_validation.validate_inputs(spec.attributes, model.categories, spec.rows, context)
        if not non_null.issuperset(self.assumed_non_null):
            plan = _plan_sql_prediction(spec, self.names, non_null, self.is_ordered, context)
        fetched, attributes = plan.input.run(context), tuple(spec.attributes) if spec.needs_features else ()
        start = fetched.num_columns - len(attributes)
        indices, scan = tuple(range(start, fetched.num_columns)), FrameScan(fetched.num_columns, fetched)
        features = BuildFeatureMatrix(scan, attributes, indices, ()).execute(replace(context, profile=None)).features
        scored, rows = fetched.select(range(start)), np.arange(fetched.num_rows)
        return _build_result(spec, self.names, scored, plan.reasons, features, rows, context)


@dataclass(frozen=True)
class PredictInMemory(Operator[ResultTable]):
    """Computes from arrays the same columns as the scoring query."""

    input: Operator[FeatureMatrix]
    scoring: ScoringSpec = field(repr=False)
    names: tuple[str, ...] = field(repr=False)

    def execute(self, context: Context) -> ResultTable:
        spec, model = self.scoring, self.scoring.model
        with attach_span(spec.span):
            check_input_values(model.input_schema, spec.rows, context)
        matrix = self.input.run(context)
        input_validation.validate_features(matrix.features, model.categories, context)
        predictions = estimator.predict_arrays(model.fitted, matrix, model.schema, context.thread_pool)
        outputs, is_used = predictions.outputs, np.zeros(predictions.outputs.shape[1], np.bool_)
        is_used[predictions.row_codes] = True
        scores = outputs.max(axis=0) if spec.policy.class_index is None else outputs[spec.policy.class_index]
        class_indices = [spec.policy.select_classes(outputs).astype(np.int8)] if model.classes else []
        added = [*class_indices, scores, np.cumsum(is_used, dtype=np.int32) - 1]
        columns = [*matrix.passthrough.columns, *(to_arrow(values.take(predictions.row_codes)) for values in added)]
        scored, rows = pa.table(columns, _make_aliases(len(columns))), np.arange(matrix.num_rows)
        if spec.is_ranked:
            scored = scored.take(to_arrow(rows := _rank_rows(scored, spec.top, context)))
        rules = predictions.format_reasons(np.flatnonzero(is_used)) if predictions.format_reasons else ()
        return _build_result(spec, self.names, scored, rules, matrix.features, rows, context)


def _make_aliases(count: int) -> list[str]:
    return [f"dmql_output_{index}" for index in range(count)]


def _order_by_score(query: Expression, score: str, keys: Sequence[str], top: int | None) -> None:
    """Order `query` by the descending column `score`, then by the columns `keys`, and limit it to `top`."""
    tie_breakers = [exp.Ordered(this=to_column(alias)) for alias in keys]
    query.set("order", exp.Order(expressions=[exp.Ordered(this=to_column(score), desc=True), *tie_breakers]))
    query.set("limit", exp.Limit(expression=to_integer(top)) if top else None)


def _rank_rows(scored: pa.Table, top: int | None, context: Context) -> Int64s:
    """Return row indices. Sort in the database, as the SQL path does, but only the rows that can be among the `top`."""
    aliases, scores, rows = scored.column_names, to_numpy(scored.columns[-2]), np.arange(scored.num_rows)
    if top and top < len(scores):
        scored = scored.take(to_arrow(rows := np.flatnonzero(scores >= np.partition(scores, -top)[-top])))
    view = context.database.register_temp_view(scored.append_column("row_index", to_arrow(rows)))
    _order_by_score(query := sql("select row_index from $view", view=view), aliases[-2], aliases[:-2], top)
    return to_numpy(context.fetch_table(query).column(0))


def _build_result(
    spec: ScoringSpec,
    names: Sequence[str],
    scored: pa.Table,
    rules: Sequence[str],
    features: Sequence[Feature],
    rows: Int64s,
    context: Context,
) -> ResultTable:
    """Decode `scored`, whose last column indexes `rules`, and explain it by the `features` at `rows`."""
    (*columns, rule_indices), model, class_indices = scored.columns, spec.model, None
    reasons, contributions = None, list[pa.ChunkedArray]()
    if spec.needs_features:
        if model.classes:
            index = spec.policy.class_index
            class_indices = to_numpy(columns[-2]).astype(np.int64) if index is None else np.full(len(rows), index)
        reasons, contributions = explain_rows(
            model.fitted,
            model.schema,
            features,
            rows,
            class_indices,
            context.thread_pool,
            has_columns=spec.has_contributions,
        )
    if estimator.has_rule_reasons(model.fitted):
        reasons = to_string_array(rules).dictionary_encode().take(rule_indices.cast(pa.int32()))
    if model.classes:
        columns[-2] = to_label_array(model.classes).take(columns[-2])
    formats = {"probability": PERCENT_FORMAT} if model.classes else {}
    return ResultTable(pa.table([*columns, reasons, *contributions], list(names)), formats=formats)
