"""Fits least-squares linear regression with scikit-learn."""

from collections.abc import Collection, Sequence
from itertools import compress

import numpy as np
import pyarrow as pa
from sqlglot import exp
lazy from sklearn.linear_model import LinearRegression

from dmql.common.array_types import Floats
from dmql.common.result_table import ResultTable
from dmql.common.sql import Expression
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.mining.scoring.query_builder import ScoringQueryBuilder, build_sum, to_double
from dmql.mining.supervised import encodings, estimator
from dmql.mining.supervised.additive_models import AdditiveModel
from dmql.mining.supervised.additive_scoring import compute_additive_contributions
from dmql.mining.supervised.contributions import Contributions
from dmql.mining.supervised.encodings import FeatureContribution, FeatureEncoding, OneHotEncoding, ScaledEncoding
from dmql.mining.supervised.estimator import FittedModel, ModelSchema, ScoreExpressions, TrainingData, TrainingSpec
from dmql.preprocessing.feature_matrix import FeatureMatrix

_MAX_VARIANCE_INFLATION = 100


class LinearModel(FittedModel, frozen=True):
    inputs: tuple[FeatureEncoding, ...]
    """Numeric inputs are centered on their means and are not scaled."""
    bias: float
    weights: tuple[float, ...]
    """The most frequent value of a categorical attribute is the reference level, with weight 0."""


@estimator.list_attributes.register
def _list_attributes(model: LinearModel) -> Collection[str]:
    return [encoding.attribute for encoding in model.inputs]


@estimator.is_valid_model.register
def _is_valid_model(model: LinearModel, schema: ModelSchema) -> bool:
    has_all_weights = len(model.weights) == encodings.count_inputs(model.inputs)
    return has_all_weights and encodings.has_valid_encodings(model.inputs, schema)


@estimator.build_score_sql.register
def _build_score_sql(model: LinearModel, builder: ScoringQueryBuilder, schema: ModelSchema) -> ScoreExpressions:
    """The reason is the attribute that moves the prediction furthest from the mean."""
    values = encodings.add_input_stage(model.inputs, builder)

    def explain_input(encoding: FeatureEncoding, value: Expression, weights: Sequence[float]) -> FeatureContribution:
        if isinstance(encoding, ScaledEncoding):
            effect = exp.Abs(this=encodings.build_weighted_terms([encoding], [value], weights, builder)[0])
            return encodings.build_numeric_contribution(encoding.attribute, effect, value, 0, schema)
        mean, texts = encodings.compute_mean_weight(encoding, weights), encodings.iter_input_names([encoding], schema)
        effects = [abs(weight - mean) for weight in weights]
        return FeatureContribution(builder.build_lookup(value, [*effects, 0]), value, list(texts))

    weights = encodings.split_weights(model.inputs, model.weights)
    contributions = map(explain_input, model.inputs, values, weights, strict=True)
    terms = [to_double(model.bias), *encodings.build_weighted_terms(model.inputs, values, model.weights, builder)]
    return ScoreExpressions([build_sum(terms)], lambda _: encodings.select_top_contribution([*contributions], builder))


@estimator.compute_contributions.register
def _compute_contributions(
    model: LinearModel, matrix: FeatureMatrix, schema: ModelSchema, pool: ThreadPool
) -> Contributions:
    additive = AdditiveModel((model.bias,), model.inputs, (model.weights,))
    return compute_additive_contributions(additive, matrix, schema, pool)


@estimator.build_model_table.register
def _build_table(model: LinearModel, schema: ModelSchema) -> ResultTable:
    terms = ["intercept", *encodings.iter_input_names(model.inputs, schema)]
    table = pa.table({"term": terms, "coefficient": unscale_coefficients(model)})
    return ResultTable(table, formats={"coefficient": ".6g"})


def unscale_coefficients(model: LinearModel) -> list[float]:
    """Return the intercept and the coefficients, in the attributes' own units."""
    intercept, coefficients = model.bias, []
    for encoding, weights in zip(model.inputs, encodings.split_weights(model.inputs, model.weights), strict=True):
        scale, offset = (encoding.scale, encoding.offset) if isinstance(encoding, ScaledEncoding) else (1, 0)
        intercept -= weights[0] * offset / scale
        coefficients += [weight / scale for weight in weights]
    return [intercept, *coefficients]


def _fit_linear_model(training: TrainingSpec, data: TrainingData, context: Context) -> LinearModel:
    scaled_inputs, matrix = encodings.encode_features(data)
    if not scaled_inputs:
        return LinearModel((), float(data.targets.mean()), ())
    is_free = np.concatenate(list(map(_mark_free_inputs, scaled_inputs)))
    matrix = matrix if is_free.all() else matrix[:, is_free]
    # Standardize, so that a column with one huge value is not treated as constant.
    means, stddevs = matrix.mean(axis=0), matrix.std(axis=0)
    matrix -= means
    matrix /= stddevs
    fitted = LinearRegression(copy_X=False, tol=1e-10).fit(matrix, data.targets)
    # The smallest eigenvalue bounds every variance inflation factor.
    if fitted.rank_ < matrix.shape[1] or fitted.singular_[-1] ** 2 * _MAX_VARIANCE_INFLATION < len(matrix):
        names = [encoding.attribute for encoding in scaled_inputs for is_used in _mark_free_inputs(encoding) if is_used]
        _report_collinearity(matrix, names, context)
    scaled = np.zeros(len(is_free))
    scaled[is_free] = fitted.coef_ / stddevs
    inputs, bias, weights = list[FeatureEncoding](), float(fitted.intercept_), list[float]()
    for encoding, values in zip(scaled_inputs, encodings.split_weights(scaled_inputs, scaled.tolist()), strict=True):
        if isinstance(encoding, OneHotEncoding):
            inputs.append(encoding)
            weights += values
            bias -= encodings.compute_mean_weight(encoding, values)
        else:
            inputs.append(ScaledEncoding(encoding.attribute, encoding.mean, encoding.mean, 1.0))
            weights.append(values[0] / encoding.scale)
    return LinearModel(tuple(inputs), bias, tuple(weights))


def _report_collinearity(matrix: Floats, names: Sequence[str], context: Context) -> None:
    """Name the attributes whose standardized inputs in `matrix` are nearly linear functions of the other inputs."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix.T @ matrix / len(matrix))
    inflation_factors = np.square(eigenvectors) @ (1 / eigenvalues.clip(1e-12))
    if collinear := dict.fromkeys(compress(names, inflation_factors > _MAX_VARIANCE_INFLATION)):
        context.add_note(f"collinear attributes, whose separate coefficients are unreliable: {', '.join(collinear)}")


def _mark_free_inputs(encoding: FeatureEncoding) -> list[bool]:
    """Return whether each input has a fitted weight, which the reference level does not."""
    if isinstance(encoding, ScaledEncoding):
        return [True]
    return list(np.arange(len(encoding.values)) != np.argmax(encoding.proportions))


LINEAR = estimator.Estimator("linear", LinearModel, _fit_linear_model)
