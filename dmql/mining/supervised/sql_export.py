"""Builds the SQL for `export model`, which scores rows as `predict` does."""

from sqlglot import exp

from dmql.common.literals import Constant
from dmql.common.sql import Expression, to_literal
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.options import BoundOptions
from dmql.mining.scoring.export_options import CLASS
from dmql.mining.scoring.export_query import ExportQueryBuilder
from dmql.mining.scoring.query_builder import build_switch
from dmql.mining.supervised import estimator
from dmql.mining.supervised.decisions import bind_decision_policy
from dmql.mining.supervised.model import AnyModel, decode_model

MAX_SQL_LEAF_VALUES = 100_000


def count_leaf_values(model: AnyModel) -> int:
    """Return the size of a tree model's SQL. A single tree has a value for every class but one in each leaf."""
    leaf_count = int(estimator.compute_model_metrics(model.fitted).get("leaves", 0))
    return leaf_count * (max(1, len(model.classes) - 1) if estimator.has_rule_reasons(model.fitted) else 1)


def build_export_query(text: str, options: BoundOptions, context: Context) -> Expression:
    model = decode_model(text)
    requested = Constant(options[CLASS], options.spans[CLASS.name]) if CLASS in options else None
    policy = bind_decision_policy(model, requested, options, CLASS.name)
    if (size := count_leaf_values(model)) > MAX_SQL_LEAF_VALUES:
        message = f"the model has {size:,} leaf values, and exported SQL can have at most {MAX_SQL_LEAF_VALUES:,}"
        raise Error(message, hint="export it as .pmml, or mine a smaller model with `max_trees` or `max_leaves`")
    builder = ExportQueryBuilder(model.input_schema, options)
    prediction, probability, reasons = policy.build_sql(model, builder, has_reasons=True)
    outputs = {"prediction": prediction}
    if probability:
        labels = list(map(to_literal, model.classes))
        outputs = {"prediction": build_switch(prediction, labels), "probability": probability}
    outputs["reason"] = exp.cast(exp.null(), "text")
    if reasons:
        (index,) = builder.add_stage([reasons.index])
        outputs["reason"] = build_switch(index, list(map(to_literal, reasons.texts)))
    return builder.build_export_query(outputs, model.source, context)
