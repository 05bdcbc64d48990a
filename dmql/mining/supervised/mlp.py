"""Trains multilayer perceptrons with logistic activations, using scikit-learn."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.neural_network import MLPClassifier, MLPRegressor
lazy from threadpoolctl import threadpool_limits

from dmql.common.array_types import Floats
from dmql.common.result_table import ResultTable
from dmql.common.sql import sql
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.options import Option, make_integer_parser
from dmql.logical.spec import SEED
from dmql.mining.scoring.query_builder import ScoringQueryBuilder, build_product, build_sum, quote_label, to_double
from dmql.mining.supervised import encodings, estimator
from dmql.mining.supervised.contributions import Contributions
from dmql.mining.supervised.estimator import FittedModel, ModelSchema, ScoreExpressions, TrainingData, TrainingSpec
from dmql.preprocessing.feature_matrix import FeatureMatrix

MAX_LAYERS, MAX_UNITS, MAX_WEIGHTS = 4, 200, 50_000

_MAX_LBFGS_ROWS = 2_000
_ABSENT_CLASS_BIAS = -1e3
_LOGISTIC_SQL = "case when $sum < -600 then 0e0 when $sum > 600 then 1e0 else 1e0 / (1e0 + exp(-$sum)) end"


def _parse_layer_sizes(name: str, value: object) -> tuple[int, ...]:
    sizes = value if isinstance(value, list | tuple) else [value]
    if not 1 <= len(sizes) <= MAX_LAYERS:
        raise Error(f"`{name}` takes 1 to {MAX_LAYERS} hidden layers", hint=f"write `{name} 10` or `{name} [20, 5]`")
    return tuple(make_integer_parser(1, MAX_UNITS)(name, size) for size in sizes)


HIDDEN = Option[tuple[int, ...]]("hidden", _parse_layer_sizes, (10,), "the hidden units, or a list for several layers")
ITERATIONS = Option("iterations", make_integer_parser(1, 100_000), 200, "the maximum number of epochs")


class Neuron(Struct, frozen=True):
    bias: float
    weights: tuple[float, ...]


class NeuralNetwork(FittedModel, frozen=True):
    inputs: tuple[encodings.FeatureEncoding, ...]
    layers: tuple[tuple[Neuron, ...], ...]
    """The last layer has one neuron per class, before softmax, or one neuron for regression."""


@estimator.list_attributes.register
def _list_attributes(model: NeuralNetwork) -> Collection[str]:
    return [encoding.attribute for encoding in model.inputs]


@estimator.is_valid_model.register
def _is_valid_model(model: NeuralNetwork, schema: ModelSchema) -> bool:
    sizes = [encodings.count_inputs(model.inputs), *map(len, model.layers)]
    is_connected = all(len(unit.weights) == sizes[i] for i, layer in enumerate(model.layers) for unit in layer)
    has_outputs = bool(model.layers) and sizes[-1] == max(1, len(schema.classes))
    return is_connected and has_outputs and encodings.has_valid_encodings(model.inputs, schema)


@estimator.compute_model_metrics.register
def _compute_metrics(model: NeuralNetwork) -> Mapping[str, float]:
    return {"weights": sum(len(unit.weights) + 1 for layer in model.layers for unit in layer)}


@estimator.build_score_sql.register
def _build_score_sql(model: NeuralNetwork, builder: ScoringQueryBuilder, schema: ModelSchema) -> ScoreExpressions:
    inputs, sums = encodings.add_input_stage(model.inputs, builder), []
    for unit in model.layers[0]:
        weighted = encodings.build_weighted_terms(model.inputs, inputs, unit.weights, builder)
        sums.append(build_sum([to_double(unit.bias), *weighted]))
    for layer in model.layers[1:]:
        outputs = builder.add_stage([sql(_LOGISTIC_SQL, sum=value) for value in builder.add_stage(sums)])
        sums = []
        for unit in layer:
            terms = (build_product([x.copy(), to_double(w)]) for x, w in zip(outputs, unit.weights, strict=True))
            sums.append(build_sum([to_double(unit.bias), *terms]))
    return ScoreExpressions(builder.build_softmax(sums) if schema.classes else sums)


@estimator.compute_contributions.register
def _compute_contributions(
    model: NeuralNetwork, matrix: FeatureMatrix, schema: ModelSchema, pool: ThreadPool
) -> Contributions:
    """Propagate each attribute's difference from its mean, scaled at each unit by the activation's secant slope."""
    biases = [np.array([unit.bias for unit in layer]) for layer in model.layers]
    weights = [np.array([unit.weights for unit in layer]) for layer in model.layers]
    base, values = biases[0], np.zeros((len(biases[0]), len(matrix.features), matrix.num_rows))
    for index, means, terms in encodings.compute_centered_terms(model.inputs, weights[0].tolist(), matrix.features):
        base, values[:, index] = base + means, terms
    for layer_biases, layer_weights in zip(biases[1:], weights[1:], strict=True):
        changes, start = values.sum(axis=1), _apply_logistic(base)[:, None]
        is_flat = np.abs(changes) < 1e-7
        slopes = (_apply_logistic(base[:, None] + changes) - start) / np.where(is_flat, 1, changes)
        values *= np.where(is_flat, start * (1 - start), slopes)[:, None]
        base, values = layer_biases + layer_weights @ start[:, 0], np.einsum("ou,ufr->ofr", layer_weights, values)
    return Contributions(base, values)


def _apply_logistic(sums: Floats) -> Floats:
    return np.asarray(0.5 + np.tanh(sums / 2) / 2)


@estimator.build_model_table.register
def _build_table(model: NeuralNetwork, schema: ModelSchema) -> ResultTable:
    rows: list[tuple[int, str, str, float]] = []
    sources = list(encodings.iter_input_names(model.inputs, schema))
    for depth, layer in enumerate(model.layers, 1):
        names = [f"hidden {depth}.{index}" for index in range(1, len(layer) + 1)]
        if depth == len(model.layers):
            names = [f"{schema.target} = {quote_label(label)}" for label in schema.classes] or [schema.target]
        for name, unit in zip(names, layer, strict=True):
            weights = zip(["bias", *sources], [unit.bias, *unit.weights], strict=True)
            rows += [(depth, name, source, weight) for source, weight in weights]
        sources = names
    columns = [pa.array(values) for values in zip(*rows, strict=True)]
    return ResultTable(pa.table(columns, ["layer", "unit", "input", "weight"]), formats={"weight": ".4f"})


def _fit_network(training: TrainingSpec, data: TrainingData, context: Context) -> NeuralNetwork:
    classes, targets, hidden = training.schema.classes, data.targets, training.options[HIDDEN]
    inputs, matrix = encodings.encode_features(data)
    if not inputs or not np.ptp(targets):
        counts = np.bincount(targets, minlength=len(classes)).tolist() if classes else []
        biases = [np.log(count) if count else _ABSENT_CLASS_BIAS for count in counts] or [targets.mean()]
        return NeuralNetwork((), (tuple(Neuron(float(bias), ()) for bias in biases),))
    sizes = np.array([matrix.shape[1], *hidden, max(1, len(classes))])
    if (weight_count := int(sizes[:-1] @ sizes[1:])) > MAX_WEIGHTS:
        message = f"the neural network would have {weight_count:,} weights, and the limit is {MAX_WEIGHTS:,}"
        raise Error(message, hint="use fewer `hidden` units, or exclude high-cardinality attributes")
    with np.errstate(over="ignore"):
        mean, stddev = (0.0, 1.0) if classes else (targets.mean(), targets.std())
    if not 0 < stddev < np.inf:
        magnitude = "large" if stddev else "small"
        raise Error(f"`{training.target.name}` has numbers too {magnitude} to square", hint="rescale them")
    fitted = _train_mlp(training, matrix, targets if classes else (targets - mean) / stddev, context.thread_pool)
    # Each column holds one neuron's bias, followed by its weights.
    *layers, last = (np.vstack(pair) for pair in zip(fitted.intercepts_, fitted.coefs_, strict=True))
    if classes:
        outputs = np.zeros((len(last), len(classes)))
        outputs[0] = _ABSENT_CLASS_BIAS
        outputs[:, fitted.classes_] = last if last.shape[1] > 1 else np.hstack([-last / 2, last / 2])
    else:
        outputs = last * stddev
        outputs[0] += mean
    layers.append(outputs)
    neurons = (tuple(Neuron(bias, tuple(weights)) for bias, *weights in layer.T.tolist()) for layer in layers)
    return NeuralNetwork(inputs, tuple(neurons))


def _train_mlp(training: TrainingSpec, matrix: Floats, targets: NDArray[Any], pool: ThreadPool) -> Any:
    """Train with full-batch L-BFGS on small data, and with minibatches on large data."""
    options = training.options
    settings = {"hidden_layer_sizes": options[HIDDEN], "max_iter": options[ITERATIONS], "random_state": options[SEED]}
    network_type = MLPClassifier if training.schema.classes else MLPRegressor
    network = network_type(**settings, **choose_solver_settings(len(matrix)))
    # scikit-learn has no public way to cancel a fit, so each forward pass checks for cancellation.
    forward = getattr(network, "_forward_pass", None)

    def run_forward_pass(*arguments: Any) -> Any:
        pool.check_cancelled()
        return forward and forward(*arguments)

    network._forward_pass = run_forward_pass
    # One BLAS thread fixes the summation order; rounding differences would grow over the epochs.
    with pool.track_progress("training the network"), threadpool_limits(1, "blas"), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return network.fit(matrix, targets)


def choose_solver_settings(row_count: int) -> dict[str, Any]:
    if row_count <= _MAX_LBFGS_ROWS:
        return {"activation": "logistic", "solver": "lbfgs", "alpha": 0.03}
    return {"activation": "logistic", "learning_rate_init": 0.02, "batch_size": 256, "n_iter_no_change": 5}


NEURAL = estimator.Estimator("neural", NeuralNetwork, _fit_network, (HIDDEN, ITERATIONS))
