"""Declares `mine classification` and `mine prediction`."""

from functools import partial

import msgspec

from dmql.common.result_table import ResultTable
from dmql.context import Context
from dmql.errors import Error
from dmql.mining.supervised import model
from dmql.mining.supervised.charts import CLASSIFIER_CHARTS, REGRESSOR_CHARTS
from dmql.mining.supervised.model import CLASSIFIERS, REGRESSORS, build_model_result, decode_model
from dmql.mining.supervised.scoring import SCORING_OPTIONS, plan_scoring
from dmql.mining.supervised.spec import FOLDS, HOLDOUT, MineModel, bind_model
from dmql.mining.supervised.sql_export import build_export_query
from dmql.mining.supervised.training import plan_local_training
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator
from dmql.preprocessing.related import paths
from dmql.task import ModelFormat, Task
lazy from dmql.mining.supervised.distributed.training import plan_distributed_training
lazy from dmql.mining.supervised.pmml_export import build_pmml


def _plan_training(node: MineModel, backend: Backend, context: Context) -> Operator[ResultTable]:
    local = plan_local_training(node, context)
    return plan_distributed_training(local, context) if backend is Backend.SPARK else local


def _restore_result(text: str, context: Context, *, has_classes: bool) -> ResultTable:
    decoded = decode_model(text)
    if bool(decoded.classes) != has_classes:
        raise msgspec.ValidationError("its `classes` do not match its `task`")
    return build_model_result(decoded)


def _check_exportable(text: str) -> str:
    """Return the model `text`. Raise if it needs more than the row to score, which is all that an export reads."""
    if decode_model(text).related:
        raise Error("the model reads related tables, so it is exported only as .json", hint="`predict` scores rows")
    return text


def _build_task(kind: str, summary: str, example_target: str) -> Task:
    has_classes, example = kind == "classification", f"mine {kind} from loans analyze {example_target}"
    return Task(
        kind,
        summary,
        example,
        bind=partial(bind_model, has_classes=has_classes),
        plan=_plan_training,
        clauses=paths.CLAUSES | {"analyze", "generalize", "in relevance to", "set", "per", "per row", "over"},
        task_options=(HOLDOUT, FOLDS, paths.MAX_JOINS),
        methods={estimator.name: estimator.options for estimator in (CLASSIFIERS if has_classes else REGRESSORS)},
        score=plan_scoring,
        scoring_options=SCORING_OPTIONS,
        model_format=ModelFormat(
            partial(_restore_result, has_classes=has_classes),
            lambda text, options, context: build_export_query(_check_exportable(text), options, context),
            build_pmml=lambda text: build_pmml(_check_exportable(text)),
        ),
        measures=("count", "confidence") if has_classes else ("value", "count"),
        extra_examples=(f"{example} with max_depth 2 display as tree",),
        views={"rules": model.render_rules, "tree": model.render_tree},
        charts=CLASSIFIER_CHARTS if has_classes else REGRESSOR_CHARTS,
    )


CLASSIFICATION_TASK = _build_task("classification", "a classifier that predicts a row's class", "outcome")
PREDICTION_TASK = _build_task("prediction", "a regression model that predicts a number", "interest_rate")
