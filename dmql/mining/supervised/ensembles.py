"""Declares the estimators `forest`, `boosting` and `auto`, and the side table of the candidates of `auto`."""

import pyarrow as pa

from dmql.common.result_table import ResultTable
from dmql.mining.supervised import additive_scoring, estimator  # noqa: F401 (registers the scoring functions)
from dmql.mining.supervised.additive_models import MAX_TREES, Ensemble
from dmql.mining.supervised.estimator import Estimator, FittedModel, ModelSchema
lazy from dmql.mining.supervised.ensemble_training import fit_auto, fit_boosting, fit_forest


@estimator.has_readable_parameters.register
def _has_readable_parameters(model: Ensemble) -> bool:
    return False


def build_candidate_tables(model: FittedModel, schema: ModelSchema) -> dict[str, ResultTable]:
    if not isinstance(model, Ensemble) or not model.candidates:
        return {}
    metric = "log_loss" if schema.classes else "rmse"
    rows = [{"candidate": item.name, metric: item.score, "weight": item.weight} for item in model.candidates]
    return {"candidates": ResultTable(pa.Table.from_pylist(rows), formats={metric: ",.6g", "weight": ".2f"})}


# The lambdas defer the imports: LightGBM and scikit-learn load slowly, and scoring needs neither.
ENSEMBLES = (
    Estimator("forest", Ensemble, lambda *arguments: fit_forest(*arguments), (MAX_TREES,)),
    Estimator("boosting", Ensemble, lambda *arguments: fit_boosting(*arguments), (MAX_TREES,)),
    Estimator("auto", Ensemble, lambda *arguments: fit_auto(*arguments), (MAX_TREES,)),
)
