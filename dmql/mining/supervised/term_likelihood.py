"""Defines the factor of naive Bayes for a term list: a multinomial over each document's terms.

Training counts a term once per row, since one text's repetitions are no evidence that the term marks its class.
Most terms are unrelated to the class, so the prior is a mixture (spike and slab): a term either has the same
probability in all classes, or its own distribution over them. Its weight shrinks by the posterior of the first case.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from sqlglot import exp
lazy from scipy import sparse, special

from dmql.common.array_types import Floats, Int64s
from dmql.common.arrays import encode_column, to_arrow, to_string_array
from dmql.common.sql import Expression, sql, to_literal
from dmql.logical.relations import Attribute
from dmql.preprocessing.feature_matrix import CategoricalFeature
from dmql.preprocessing.term_matrix import build_term_matrix, join_terms
from dmql.statistics.term_counts import TermCounts

MAX_VOCABULARY = 100_000

_EM_ITERATIONS = 30
_MAX_EXPONENT = 500
_CONCENTRATIONS = (0.5, 2.0, 8.0, 32.0)
_MIN_FRACTION, _MIN_SMOOTHING = 1e-3, 1e-12
_KEY_TERMS, _LISTED_TERMS, _MAX_GENERATED_TERMS = 3, 10, 20
_WEIGHT_SCALE = 1e9
"""Weights are compared as integers on this scale, so that rounding errors do not break ties."""
_MIN_KEY = np.iinfo(np.int64).min


class _ScoredDocuments(NamedTuple):
    documents: pa.Array
    matrix: sparse.csr_array
    """Has an entry for each occurrence of a known term."""
    scores: Floats
    """Indexed by class and document."""


class TermLikelihood(Struct, frozen=True, dict=True, tag="terms"):
    attribute: str
    terms: tuple[str, ...]
    """The vocabulary. Other terms are ignored."""
    term_indices: tuple[tuple[int, ...], ...]
    counts: tuple[tuple[int, ...], ...]
    """For each class, the terms that occur in it, and the number of its rows that contain each."""
    related_fraction: float
    """The prior probability that a term is related to the class."""
    smoothing: float | None = None
    """If set, Laplace's pseudocount replaces the mixture."""
    concentration: float = 1.0
    """The total pseudocount of the Dirichlet prior on the classes of a related term."""

    def is_valid(self) -> bool:
        pairs = zip(self.term_indices, self.counts, strict=False)
        return (
            len(self.term_indices) == len(self.counts)
            and all(len(indices) == len(counts) and min(counts, default=1) > 0 for indices, counts in pairs)
            and set().union(*self.term_indices) == set(range(len(self.terms))) != set()
            and 0 < self.related_fraction < 1
            and (self.smoothing or 0) >= 0
            and self.concentration > 0
        )

    @cached_property
    def cells(self) -> tuple[Int64s, Int64s, Floats]:
        """The term index, the class index and the value of each of `counts`."""
        labels = np.repeat(np.arange(len(self.counts)), list(map(len, self.counts)))
        indices = np.fromiter(chain.from_iterable(self.term_indices), np.int64, len(labels))
        return indices, labels, np.fromiter(chain.from_iterable(self.counts), np.float64, len(labels))

    @cached_property
    def count_matrix(self) -> Floats:
        """The counts by class and term."""
        (indices, labels, counts), matrix = self.cells, np.zeros((len(self.counts), len(self.terms)))
        matrix[labels, indices] = counts
        return matrix

    @cached_property
    def weights(self) -> Floats:
        """By class and term, the log ratio of the term's probability to its probability in all classes."""
        counts, concentration = self.count_matrix, self.concentration
        term_totals, class_totals = counts.sum(axis=0), counts.sum(axis=1)[:, None]
        if self.smoothing is not None:
            smoothing = max(self.smoothing, _MIN_SMOOTHING)
            probabilities = (counts + smoothing) / (class_totals + smoothing * len(self.terms))
            return np.asarray(np.log(probabilities * counts.sum() / term_totals))
        factors = _compute_log_bayes_factors(*self.cells, concentration)
        related = special.expit(factors + special.logit(self.related_fraction))
        ratios = (counts * (counts.sum() / class_totals.clip(1)) + concentration) / (term_totals + concentration)
        return np.asarray(np.log(related * ratios + (1 - related)))

    @cached_property
    def vocabulary(self) -> pa.Array:
        # One split is faster than encoding each term.
        return pc.split_pattern(to_string_array([" ".join(self.terms)]), " ").flatten()

    def score_documents(self, documents: pa.Array) -> _ScoredDocuments:
        """Score `documents`. The last result is cached: predictions, contributions and reasons all need it."""
        scored: _ScoredDocuments | None = vars(self).get("scored")
        if scored is None or scored.documents is not documents:
            matrix = build_term_matrix(documents.cast(pa.string()), self.vocabulary)
            scored = _ScoredDocuments(documents, matrix, np.ascontiguousarray((matrix @ self.weights.T).T))
            vars(self)["scored"] = scored
        return scored


def fit_term_likelihood(
    name: str, counts: TermCounts, class_indices: Int64s, class_count: int, smoothing: float | None
) -> TermLikelihood | None:
    """`class_indices` maps the classes of `counts` to the model's. With `smoothing`, use Laplace's pseudocounts."""
    if not len(counts.terms):
        return None
    is_retained = np.zeros(len(counts.terms), np.bool_)
    is_retained[np.argsort(-counts.term_totals, kind="stable")[:MAX_VOCABULARY]] = True
    cells, terms = is_retained[counts.term_indices], counts.terms.take(to_arrow(np.flatnonzero(is_retained)))
    indices = (np.cumsum(is_retained) - 1)[counts.term_indices[cells]]
    labels, values = class_indices[counts.class_indices[cells]], counts.counts[cells]
    order = np.argsort(labels, kind="stable")
    bounds = list(pairwise(np.searchsorted(labels[order], np.arange(class_count + 1)).tolist()))
    by_class = (tuple(tuple(array[order[a:b]].tolist()) for a, b in bounds) for array in (indices, values))
    fraction, concentration = _estimate_prior(indices, labels, values)
    return TermLikelihood(
        name, tuple(terms.to_pylist()), next(by_class), next(by_class), fraction, smoothing, concentration
    )


def _compute_log_bayes_factors(
    term_indices: Int64s, labels: Int64s, counts: Floats | Int64s, concentration: float
) -> Floats:
    """Compare, for each term, a Dirichlet-multinomial over the classes with their fixed proportions."""
    proportions = np.bincount(labels, counts) / counts.sum()
    pseudocounts, totals = concentration * proportions, np.bincount(term_indices, counts)
    cells = special.gammaln(counts + pseudocounts[labels]) - special.gammaln(pseudocounts)[labels]
    cells -= counts * np.log(proportions[labels])
    normalizers = special.gammaln(totals + concentration) - special.gammaln(concentration)
    return np.asarray(np.bincount(term_indices, cells) - normalizers)


def _estimate_prior(term_indices: Int64s, labels: Int64s, counts: Int64s) -> tuple[float, float]:
    """Return the related fraction and the concentration that have the highest marginal likelihood."""
    # A term that occurs once is no evidence either way.
    is_repeated = np.bincount(term_indices, counts) > 1
    factors = np.array(
        [_compute_log_bayes_factors(term_indices, labels, counts, value)[is_repeated] for value in _CONCENTRATIONS]
    )
    fractions = _estimate_related_fractions(factors)
    log_likelihoods = np.logaddexp(factors + np.log(fractions), np.log1p(-fractions)).sum(axis=1)
    best = int(log_likelihoods.round(6).argmax())
    return float(fractions[best, 0]), _CONCENTRATIONS[best]


def _estimate_related_fractions(log_bayes_factors: Floats) -> Floats:
    """Run expectation maximization on each row of `log_bayes_factors`, and return a column of fractions."""
    row_count, term_count = log_bayes_factors.shape
    fractions = np.full((row_count, 1), 0.5)
    inverse_factors = np.exp(-log_bayes_factors.clip(-_MAX_EXPONENT, _MAX_EXPONENT))
    for _ in range(_EM_ITERATIONS) if term_count else ():
        posteriors = fractions / (fractions + (1 - fractions) * inverse_factors)
        fractions = (posteriors.sum(axis=1, keepdims=True) / term_count).clip(_MIN_FRACTION, 1 - _MIN_FRACTION)
    return fractions


def compute_term_scores(factor: TermLikelihood, feature: CategoricalFeature) -> Floats:
    """Return the sum of the weights of each row's terms, by class and row."""
    return factor.score_documents(feature.values).scores.take(feature.codes, axis=1)


def select_key_terms(factor: TermLikelihood, feature: CategoricalFeature, class_indices: Int64s) -> CategoricalFeature:
    """Reduce each row's document to the terms that weigh most in the direction of its total.

    A weight compares the row's class with the other class that the document favors most, as the log odds mostly do.
    """
    class_count, term_count = factor.weights.shape
    pairs, codes = np.unique(feature.codes.astype(np.int64) * class_count + class_indices, return_inverse=True)
    scored, (documents, classes) = factor.score_documents(feature.values), np.divmod(pairs, class_count)
    matrix, scores = scored.matrix[documents], scored.scores[:, documents]
    scores[classes, np.arange(len(pairs))] = -np.inf
    is_nonempty = np.diff(matrix.indptr) > 0
    starts, lengths = matrix.indptr[:-1][is_nonempty], np.diff(matrix.indptr)[is_nonempty]
    own_weights, rival_weights = (
        factor.weights.take(np.repeat(indices[is_nonempty] * term_count, lengths) + matrix.indices)
        for indices in (classes, scores.argmax(axis=0))
    )
    weights = own_weights - rival_weights
    weights *= np.repeat(np.where(np.add.reduceat(weights, starts) < 0, -_WEIGHT_SCALE, _WEIGHT_SCALE), lengths)
    # A key orders by weight, then by descending term index. It is positive if the weight is.
    keys = np.rint(weights).astype(np.int64) * term_count - matrix.indices
    top_keys = np.zeros((len(pairs), _KEY_TERMS), np.int64)
    for rank in range(_KEY_TERMS):
        top_keys[is_nonempty, rank] = maxima = np.maximum.reduceat(keys, starts)
        keys[keys == np.repeat(maxima, lengths)] = _MIN_KEY
    is_selected = top_keys > 0
    is_selected[:, 0] = is_nonempty
    texts = join_terms(factor.vocabulary, -top_keys[is_selected] % term_count, is_selected.sum(axis=1))
    text_codes, values = encode_column(pa.chunked_array([texts]), ordered=False)
    return CategoricalFeature(feature.attribute, text_codes[codes], values)


def generate_documents(
    factor: TermLikelihood, attribute: Attribute, classes: Int64s, training_rows: int
) -> CategoricalFeature:
    """Draw a document of average length for each of `classes`."""
    counts, random = factor.count_matrix, np.random.default_rng(0)
    length = int(np.clip(round(counts.sum() / training_rows), 1, _MAX_GENERATED_TERMS))
    # Class k's cumulative distribution spans the interval from k to k + 1.
    cumulative = np.cumsum((counts + 1e-9) / (counts + 1e-9).sum(axis=1)[:, None])
    draws = np.searchsorted(cumulative, np.repeat(classes, length) + random.random(len(classes) * length))
    documents = join_terms(factor.vocabulary, draws % len(factor.terms), np.full(len(classes), length))
    return CategoricalFeature(attribute, np.arange(len(classes), dtype=np.int32), documents)


def iter_typical_terms(factor: TermLikelihood) -> Iterator[tuple[str, int, int, float]]:
    """Yield the terms that add most evidence for each class, each with the class, its count and its probability."""
    counts = factor.count_matrix
    weights, pooled = factor.weights, counts.sum(axis=0) / counts.sum()
    for label, row in enumerate((counts * weights).round(9)):
        candidates = np.flatnonzero(row > 0)
        indices = candidates[np.argsort(-row[candidates], kind="stable")[:_LISTED_TERMS]]
        probabilities = np.exp(weights[label, indices]) * pooled[indices]
        for index, probability in zip(indices.tolist(), probabilities.tolist(), strict=True):
            yield factor.terms[index], label, int(counts[label, index]), probability


def build_term_indices(factor: TermLikelihood, document: Expression) -> Expression:
    """Return the 1-based indices of the known terms of `document`, as a DuckDB list."""
    template = (
        "list_filter(list_transform(string_split($document, ' '), "
        "lambda dmql_term: list_position(string_split($vocabulary, ' '), dmql_term)), "
        "lambda dmql_index: dmql_index is not null)"
    )
    return sql(template, document=document, vocabulary=" ".join(factor.terms))


def build_term_score(weights: Floats, indices: Expression) -> Expression:
    array = exp.cast(to_literal(repr(weights.tolist())), "double[]", dialect="duckdb")
    return sql("coalesce(list_sum(list_select($array, $indices)), 0e0)", array=array, indices=indices)
