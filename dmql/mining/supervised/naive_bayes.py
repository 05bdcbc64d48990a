"""Fits naive Bayes from GROUP BY queries: counts for categorical attributes, Gaussians for numeric ones.

term_likelihood.py has the factor for text.
"""

import math
from collections.abc import Collection, Sequence
from fractions import Fraction
from itertools import chain, filterfalse
from statistics import NormalDist
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct
from sqlglot import exp

from dmql.common.array_types import Floats, Int64s
from dmql.common.arrays import to_string_array
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.sql import Expression, copy_tree, sql, to_column, with_alias
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.logical.options import Option, parse_number
from dmql.logical.relations import Attribute
from dmql.mining.scoring import query_builder
from dmql.mining.scoring.query_builder import ScoringQueryBuilder, build_sum, to_double, to_integer
from dmql.mining.scoring.sql_dialects import build_value_sql
from dmql.mining.supervised import encodings, estimator, term_likelihood
from dmql.mining.supervised.contributions import Contributions
from dmql.mining.supervised.encodings import FeatureContribution
from dmql.mining.supervised.estimator import (
    FittedModel,
    ModelSchema,
    Predictions,
    ReasonLookup,
    ScoreExpressions,
    TrainingSpec,
)
from dmql.mining.supervised.term_likelihood import TermLikelihood
from dmql.physical.operators import Query
from dmql.preprocessing.encoding import format_categories
from dmql.preprocessing.feature_matrix import CategoricalFeature, Feature, FeatureMatrix, NumericFeature
from dmql.preprocessing.text_features import get_text_sql, is_term_list
from dmql.statistics.term_counts import TermCounts, build_term_count_query, find_usable_counts

SMOOTHING = Option("smoothing", parse_number, Fraction(1), "the Laplace pseudocount for each value in each class")

_LOG_OF_ZERO = -1e6
"""Finite, so that if every class has probability 0, the class with the fewest zero factors is predicted."""
_MAX_DEVIATION = 1e100
"""Keeps a sum of squares finite."""
_CONSTANT_STDDEV_RATIO = 0.1
"""The standard deviation of a class whose values are all equal, relative to that of all rows."""


class CategoricalLikelihood(Struct, frozen=True, tag="category"):
    attribute: str
    values: tuple[str, ...]
    counts: tuple[tuple[int, ...], ...]
    """Indexed by class and value."""


class GaussianLikelihood(Struct, frozen=True, tag="number"):
    """The parameters of a normal distribution for each class."""

    attribute: str
    counts: tuple[int, ...]
    means: tuple[float, ...]
    stddevs: tuple[float, ...]
    bounds: tuple[float, float] | None = None
    """The minimum and maximum in training."""


type Likelihood = CategoricalLikelihood | GaussianLikelihood | TermLikelihood


class NaiveBayes(FittedModel, frozen=True):
    smoothing: float
    class_counts: tuple[int, ...]
    likelihoods: tuple[CategoricalLikelihood | GaussianLikelihood | TermLikelihood, ...]


@estimator.list_attributes.register
def _list_attributes(model: NaiveBayes) -> Collection[str]:
    return [factor.attribute for factor in model.likelihoods]


@estimator.get_categories.register
def _get_categories(model: NaiveBayes) -> dict[str, tuple[str, ...]]:
    categorical = (factor for factor in model.likelihoods if isinstance(factor, CategoricalLikelihood))
    return {factor.attribute: factor.values for factor in categorical}


@estimator.is_valid_model.register
def _is_valid_model(model: NaiveBayes, schema: ModelSchema) -> bool:
    class_count, priors = len(schema.classes), model.class_counts

    def is_valid_likelihood(factor: Likelihood) -> bool:
        if isinstance(factor, TermLikelihood) or schema.kinds[factor.attribute] == "terms":
            is_term_factor = isinstance(factor, TermLikelihood) and factor.is_valid()
            return is_term_factor and schema.kinds[factor.attribute] == "terms" and len(factor.counts) == class_count
        is_categorical = isinstance(factor, CategoricalLikelihood)
        if len(factor.counts) != class_count or schema.is_categorical(factor.attribute) != is_categorical:
            return False
        if isinstance(factor, GaussianLikelihood):
            has_all_classes = len(factor.means) == len(factor.stddevs) == class_count
            return has_all_classes and min(factor.stddevs) > 0 and sum(factor.counts) > 0
        return all(len(counts) == len(factor.values) > 0 and min(counts) >= 0 for counts in factor.counts)

    has_valid_priors = len(priors) == class_count and sum(priors) > 0 and min(priors) >= 0
    return has_valid_priors and model.smoothing >= 0 and all(map(is_valid_likelihood, model.likelihoods))


@estimator.build_score_sql.register
def _build_score_sql(model: NaiveBayes, builder: ScoringQueryBuilder, schema: ModelSchema) -> ScoreExpressions:
    """Build the class probabilities. A missing or unseen value favors no class."""
    categories, logits = _get_categories(model), []
    lookups = [builder.build_index(builder.get_column(name), values) for name, values in categories.items()]
    indices = dict(zip(categories, builder.add_stage(lookups), strict=True))
    term_scores = {
        factor.attribute: _add_term_stages(factor, builder)
        for factor in model.likelihoods
        if isinstance(factor, TermLikelihood)
    }
    for class_index, (count, prior) in enumerate(zip(model.class_counts, compute_log_priors(model), strict=True)):
        terms = [to_double(prior)]
        for factor in model.likelihoods if count else ():
            if isinstance(factor, CategoricalLikelihood):
                logs = compute_log_probabilities(factor.counts[class_index], model.smoothing)
                terms.append(builder.build_lookup(indices[factor.attribute], [*logs, 0]))
            elif isinstance(factor, TermLikelihood):
                terms.append(term_scores[factor.attribute][class_index].copy())
            else:
                value = builder.get_column(factor.attribute)
                terms.append(_build_log_density(value, factor.means[class_index], factor.stddevs[class_index]))
        logits.append(build_sum(terms))

    def explain_term(factor: Likelihood, predicted: Expression) -> FeatureContribution:
        """Return the log ratio of the value's likelihood in the predicted class to its mean over classes."""
        if isinstance(factor, TermLikelihood):
            effect = query_builder.build_switch(predicted, [score.copy() for score in term_scores[factor.attribute]])
            return FeatureContribution(effect, to_integer(0), [factor.attribute])
        if isinstance(factor, GaussianLikelihood):
            return _build_gaussian_contribution(factor, predicted, builder, schema)
        by_class = [_compute_probabilities(counts, model.smoothing) for counts in factor.counts]
        log_means = [_compute_log(sum(values) / len(values)) for values in zip(*by_class, strict=True)]
        ratios, index = list[float](), indices[factor.attribute]
        for row in by_class:
            ratios += [*(_compute_log(value) - mean for value, mean in zip(row, log_means, strict=True)), 0]
        cell = sql("$predicted * $stride + $index", predicted=predicted, stride=len(log_means) + 1, index=index)
        texts = encodings.format_category_tests(factor.attribute, factor.values, schema)
        return FeatureContribution(builder.build_lookup(cell, ratios), index, texts)

    def build_reasons(predicted: Expression) -> ReasonLookup | None:
        contributions = [explain_term(factor, predicted) for factor in model.likelihoods]
        return encodings.select_top_contribution(contributions, builder)

    return ScoreExpressions(builder.build_softmax(logits), build_reasons)


def _add_term_stages(factor: TermLikelihood, builder: ScoringQueryBuilder) -> list[Expression]:
    """Return a column with the score of the terms for each class."""
    (indices,) = builder.add_stage([term_likelihood.build_term_indices(factor, builder.get_column(factor.attribute))])
    return builder.add_stage([term_likelihood.build_term_score(row, indices) for row in factor.weights])


@estimator.should_score_in_memory.register
def _should_score_in_memory(model: NaiveBayes, *, has_limit: bool) -> bool:
    """SQL searches the vocabulary linearly for each term."""
    return any(isinstance(factor, TermLikelihood) for factor in model.likelihoods)


@estimator.predict_arrays.register
def _predict_arrays(model: NaiveBayes, matrix: FeatureMatrix, schema: ModelSchema, pool: ThreadPool) -> Predictions:
    factors = {factor.attribute: factor for factor in model.likelihoods}
    logits = np.repeat(np.array(compute_log_priors(model))[:, None], matrix.num_rows, axis=1)
    for feature in matrix.features:
        pool.check_cancelled()
        values = _compute_log_likelihoods(factors[feature.attribute.name], feature, model.smoothing)
        logits += values * (np.array(model.class_counts) > 0)[:, None]
    weights = np.exp(logits - logits.max(axis=0))
    return Predictions(weights / weights.sum(axis=0), np.arange(matrix.num_rows))


@estimator.select_reason_values.register
def _select_reason_values(model: NaiveBayes, features: Sequence[Feature], class_indices: Int64s) -> Sequence[Feature]:
    factors = {factor.attribute: factor for factor in model.likelihoods if isinstance(factor, TermLikelihood)}
    return [
        term_likelihood.select_key_terms(factor, feature, class_indices)
        if (factor := factors.get(feature.attribute.name)) and isinstance(feature, CategoricalFeature)
        else feature
        for feature in features
    ]


@estimator.compute_contributions.register
def _compute_contributions(
    model: NaiveBayes, matrix: FeatureMatrix, schema: ModelSchema, pool: ThreadPool
) -> Contributions:
    """The base is the prior, and a contribution is the log likelihood: its weight of evidence, for two classes."""
    factors = {factor.attribute: factor for factor in model.likelihoods}
    values = np.zeros((len(schema.classes), len(matrix.features), matrix.num_rows))
    for index, feature in enumerate(matrix.features):
        if factor := factors.get(feature.attribute.name):
            values[:, index] = _compute_log_likelihoods(factor, feature, model.smoothing)
    values[np.array(model.class_counts) == 0] = 0
    return Contributions(np.array(compute_log_priors(model)), values)


def compute_log_priors(model: NaiveBayes) -> list[float]:
    return [math.log(count) if count else _LOG_OF_ZERO * (len(model.likelihoods) + 1) for count in model.class_counts]


def _compute_log_likelihoods(factor: Likelihood, feature: Feature, smoothing: float) -> Floats:
    """Return values by class and row, which are 0 for a missing or unseen value."""
    if isinstance(factor, GaussianLikelihood):
        assert isinstance(feature, NumericFeature)
        means, stddevs = np.array([factor.means, factor.stddevs])[:, :, None]
        with np.errstate(over="ignore"):
            deviations = ((feature.values - means) / stddevs).clip(-_MAX_DEVIATION, _MAX_DEVIATION)
        return np.asarray(np.nan_to_num(-np.log(stddevs) - np.square(deviations) / 2))
    assert isinstance(feature, CategoricalFeature)
    if isinstance(factor, TermLikelihood):
        return term_likelihood.compute_term_scores(factor, feature)
    logs = np.array([[*compute_log_probabilities(counts, smoothing), 0] for counts in factor.counts])
    indices = {value: index for index, value in enumerate(factor.values)}
    return logs[:, [*(indices.get(text, -1) for text in format_categories(feature)), -1]].take(feature.codes, axis=1)


@estimator.generate_features.register
def _generate_features(model: NaiveBayes, attributes: Sequence[Attribute], row_count: int) -> list[Feature]:
    """Take each class's rows at equally spaced quantiles of its distributions, shuffled for each attribute."""
    by_name, features, random = {a.name: a for a in attributes}, list[Feature](), np.random.default_rng(0)
    totals = np.cumsum([0, *model.class_counts])
    ranks = (np.arange(row_count) + 0.5) * totals[-1] / row_count
    classes = np.searchsorted(totals, ranks) - 1
    quantiles = ((ranks - totals[classes]) / np.diff(totals)[classes]).clip(1e-6, 1 - 1e-6)
    deviations = np.array(list(map(NormalDist().inv_cdf, quantiles.tolist())))
    for factor in model.likelihoods:
        attribute, rows = by_name[factor.attribute], np.argsort(classes + random.random(row_count))
        if isinstance(factor, GaussianLikelihood):
            values = np.take(factor.means, classes) + np.take(factor.stddevs, classes) * deviations[rows]
            values = values.clip(*factor.bounds or (None, None))
            features.append(NumericFeature(attribute, values.round() if attribute.type.is_integer else values))
        elif isinstance(factor, TermLikelihood):
            features.append(term_likelihood.generate_documents(factor, attribute, classes, totals[-1]))
        else:
            # Class k's cumulative distribution spans the interval from k to k + 1.
            cumulative = np.cumsum([_compute_probabilities(counts, 0) for counts in factor.counts])
            codes = np.searchsorted(cumulative, classes + quantiles[rows]) % len(factor.values)
            features.append(CategoricalFeature(attribute, codes.astype(np.int32), to_string_array(factor.values)))
    return features


@estimator.build_model_table.register
def _build_table(model: NaiveBayes, schema: ModelSchema) -> ResultTable:
    """Return the likelihood table. The class priors come first, under the target's name."""
    row_count, rows = sum(model.class_counts), list[tuple[Any, ...]]()
    for label, count in enumerate(model.class_counts):
        rows.append((schema.target, None, label, count, count / row_count, None, None))
    for factor in model.likelihoods:
        if isinstance(factor, GaussianLikelihood):
            for label, count in enumerate(factor.counts):
                rows.append((factor.attribute, None, label, count, None, factor.means[label], factor.stddevs[label]))
            continue
        if isinstance(factor, TermLikelihood):
            rows += [(factor.attribute, *row, None, None) for row in term_likelihood.iter_typical_terms(factor)]
            continue
        probabilities = [_compute_probabilities(counts, model.smoothing) for counts in factor.counts]
        for index, value in enumerate(factor.values):
            for label, counts in enumerate(factor.counts):
                rows.append((factor.attribute, value, label, counts[index], probabilities[label][index], None, None))
    attributes, values, labels, totals, *statistics = zip(*rows, strict=True)
    columns = [pa.array(attributes), pa.array(values, pa.string()), schema.decode_classes(labels), pa.array(totals)]
    columns += [pa.array(numbers, pa.float64()) for numbers in statistics]
    names = ["attribute", "value", "class", "count", "probability", "mean", "stddev"]
    return ResultTable(pa.table(columns, names), formats={"count": ",", "probability": PERCENT_FORMAT})


def _compute_probabilities(counts: Sequence[int], smoothing: float) -> list[float]:
    total = sum(counts) + smoothing * len(counts)
    return [(count + smoothing) / total if total else 1 / len(counts) for count in counts]


def compute_log_probabilities(counts: Sequence[int], smoothing: float) -> list[float]:
    return list(map(_compute_log, _compute_probabilities(counts, smoothing)))


def _compute_log(probability: float) -> float:
    return math.log(probability) if probability else _LOG_OF_ZERO


def _build_log_density(value: Expression, mean: float, stddev: float) -> Expression:
    template = "coalesce($log_scale - power(($value - $mean) * $inverse_stddev, 2) * 5e-1, 0e0)"
    log_scale, inverse_stddev = to_double(-math.log(stddev)), to_double(1 / stddev)
    return sql(template, value=value, log_scale=log_scale, mean=to_double(mean), inverse_stddev=inverse_stddev)


def _build_gaussian_contribution(
    factor: GaussianLikelihood, predicted: Expression, builder: ScoringQueryBuilder, schema: ModelSchema
) -> FeatureContribution:
    """Return the log ratio of the value's density in the predicted class to that in a pooled Gaussian."""
    value, parameters = builder.get_column(factor.attribute), list(zip(factor.means, factor.stddevs, strict=True))
    pooled_mean = sum(factor.means) / len(parameters)
    sum_squares = sum(stddev * stddev + (mean - pooled_mean) * (mean - pooled_mean) for mean, stddev in parameters)
    densities = [_build_log_density(value, mean, stddev) for mean, stddev in parameters]
    pooled = _build_log_density(value, pooled_mean, math.sqrt(sum_squares / len(parameters)))
    effect = exp.Sub(this=query_builder.build_switch(predicted, densities), expression=pooled)
    return encodings.build_numeric_contribution(factor.attribute, effect, value, pooled_mean, schema)


def _plan_aggregates(training: TrainingSpec) -> list[Query]:
    """Plan a query for each term list, then those of the other attributes."""
    label = estimator.build_label_sql(training.target, training.schema.classes)
    texts = map(get_text_sql, filter(is_term_list, training.attributes))
    queries = [Query(build_term_count_query(text, label, training.rows)) for text in texts]
    # A term list's query also counts the rows of each class.
    has_only_texts = 0 < len(queries) == len(training.attributes)
    return queries if has_only_texts else queries + _plan_scalar_aggregates(training)


def _plan_scalar_aggregates(training: TrainingSpec) -> list[Query]:
    """Plan separate numeric and categorical queries: databases compute every aggregate per grouping set."""
    numeric, categorical = list[Expression](), list[Expression]()
    for index, attribute in enumerate(filterfalse(is_term_list, training.attributes)):
        value = with_alias(build_value_sql(attribute), f"v{index}")
        (categorical if training.schema.is_categorical(attribute.name) else numeric).append(value)

    def build_subquery(values: list[Expression]) -> Expression:
        label = estimator.build_label_sql(training.target, training.schema.classes)
        return exp.Subquery(this=training.rows.build_select(with_alias(label, "label"), *values))

    templates = ("count($x)", "avg($x)", "var_pop($x)", "min($x)", "max($x)")
    aggregates = [sql(template, x=to_column(value.alias)) for value in numeric for template in templates]
    template = "select label, count(*), $aggregates from $rows group by label"
    by_class = Query(sql(template, aggregates=aggregates, rows=build_subquery(numeric)))
    if not (keys := [to_column(value.alias) for value in categorical]):
        return [by_class]
    cases = [(sql("grouping($key) = 0", key=key), to_integer(index)) for index, key in enumerate(keys)]
    key_index = query_builder.build_case(cases, exp.null())
    category = exp.Anonymous(this="coalesce", expressions=[*keys, exp.null()])
    template = "select label, $key_index, $category, count(*) from $rows group by label"
    by_value = sql(template, key_index=key_index, category=category, rows=build_subquery(categorical))
    groups = [exp.Tuple(expressions=[to_column("label"), copy_tree(key)]) for key in keys]
    by_value.set("group", exp.Group(grouping_sets=[exp.GroupingSets(expressions=groups)]))
    return [by_class, Query(by_value)]


def _fit_naive_bayes(training: TrainingSpec, aggregates: Sequence[pa.Table], context: Context) -> NaiveBayes:
    schema, names = training.schema, [attribute.name for attribute in filterfalse(is_term_list, training.attributes)]
    term_lists = list(filter(is_term_list, training.attributes))
    all_counts = list(map(TermCounts.from_table, aggregates[: len(term_lists)]))
    tables = aggregates[len(term_lists) :] or [all_counts[0].to_class_table()]
    by_class, *by_value = (zip(*(array.to_pylist() for array in table.columns), strict=True) for table in tables)
    class_indices = {label: index for index, label in enumerate(schema.classes)}
    categorical = list(filter(schema.is_categorical, names))
    value_counts: dict[str, dict[str, list[int]]] = {name: {} for name in categorical}
    for label, key_index, value, count in chain(*by_value):
        if value is not None:
            counts = value_counts[categorical[key_index]].setdefault(value, [0] * len(class_indices))
            counts[class_indices[label]] = count
    rows = list(map({row[0]: row for row in by_class}.get, schema.classes))
    likelihoods, offset = list[Likelihood | None](), 2
    for name in names:
        if name not in value_counts:
            statistics = [row[offset : offset + 5] if row and row[offset] else None for row in rows]
            likelihoods.append(_fit_gaussian(name, statistics))
            offset += 5
        elif values := tuple(sorted(value_counts[name])):
            class_rows = zip(*map(value_counts[name].get, values), strict=True)
            likelihoods.append(CategoricalLikelihood(name, values, tuple(class_rows)))
    smoothing = float(training.options[SMOOTHING]) if SMOOTHING in training.options else None
    flags = find_usable_counts(all_counts, needs_significance=bool(names))
    for term_list, term_counts, is_usable in zip(term_lists, all_counts, flags, strict=True):
        if is_usable:
            labels = np.array([class_indices[label] for label in term_counts.classes.to_pylist()], np.int64)
            factor = term_likelihood.fit_term_likelihood(term_list.name, term_counts, labels, len(rows), smoothing)
            likelihoods.append(factor)
    class_counts = tuple(row[1] if row else 0 for row in rows)
    return NaiveBayes(float(training.options[SMOOTHING]), class_counts, tuple(filter(None, likelihoods)))


def _fit_gaussian(name: str, statistics: Sequence[Sequence[Any] | None]) -> GaussianLikelihood | None:
    """Return None for a constant attribute. A class with too few values uses the statistics of all rows."""
    non_empty = [row for row in statistics if row]
    bounds = min((row[3] for row in non_empty), default=0), max((row[4] for row in non_empty), default=0)
    if bounds[0] == bounds[1]:
        return None
    row_count = sum(row[0] for row in non_empty)
    mean = sum(row[0] * row[1] for row in non_empty) / row_count
    sum_squares = sum(count * (variance + (class_mean - mean) ** 2) for count, class_mean, variance, *_ in non_empty)
    if not (stddev := math.sqrt(sum_squares / (row_count - 1))):
        return None
    counts, means, stddevs = [], [], []
    for count, class_mean, variance, minimum, maximum in (row or (0, mean, 0, 0, 0) for row in statistics):
        class_stddev = math.sqrt(variance * count / (count - 1)) if minimum < maximum else 0
        counts.append(count)
        means.append(class_mean)
        stddevs.append(class_stddev or (stddev * _CONSTANT_STDDEV_RATIO if count > 1 else stddev))
    return GaussianLikelihood(name, tuple(counts), tuple(means), tuple(stddevs), bounds)


BAYES = estimator.Estimator(
    "bayes", NaiveBayes, _fit_naive_bayes, (SMOOTHING,), _plan_aggregates, reads_term_lists=True
)
