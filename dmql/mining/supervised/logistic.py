"""Declares the estimator `logistic`, and lists its coefficients."""

import numpy as np
import pyarrow as pa

from dmql.common.result_table import ResultTable
from dmql.mining.supervised import encodings, estimator
from dmql.mining.supervised.additive_models import LogisticModel
from dmql.mining.supervised.estimator import Estimator, ModelSchema
from dmql.mining.supervised.linear import LinearModel, unscale_coefficients
lazy from dmql.mining.supervised.regularized_training import fit_logistic_model


@estimator.build_model_table.register
def _build_table(model: LogisticModel, schema: ModelSchema) -> ResultTable:
    """The coefficients are those of the log odds of each class against the first."""
    margins = zip(model.biases, model.weights, strict=True)
    coefficients = np.array([unscale_coefficients(LinearModel(model.inputs, *margin)) for margin in margins])
    coefficients = coefficients[1:] - coefficients[0] if len(coefficients) > 1 else coefficients
    terms = ["intercept", *encodings.iter_input_names(model.inputs, schema)]
    class_indices = np.arange(len(schema.classes))[-len(coefficients) :]
    with np.errstate(over="ignore"):
        odds_ratios = np.exp(coefficients)
    columns = {
        "term": terms * len(coefficients),
        "coefficient": coefficients.ravel(),
        "odds_ratio": odds_ratios.ravel(),
        "count": model.counts * len(coefficients),
        "class": schema.decode_classes(np.repeat(class_indices, len(terms))),
    }
    return ResultTable(pa.table(columns), formats={"coefficient": ".4g", "odds_ratio": ".4g", "count": ","})


# The lambda defers the import of scikit-learn, which scoring does not need.
LOGISTIC = Estimator("logistic", LogisticModel, lambda *arguments: fit_logistic_model(*arguments))
