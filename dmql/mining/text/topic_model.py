"""Finds topics by non-negative matrix factorization (NMF) of tf-idf weights, with scikit-learn."""

import warnings
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfTransformer
from threadpoolctl import ThreadpoolController

from dmql.common.array_types import Floats, Int64s
from dmql.common.arrays import to_arrow, to_numpy
from dmql.common.thread_pool import ThreadPool
from dmql.mining.text.stop_words import find_stop_words
from dmql.preprocessing.term_matrix import build_term_matrix, list_vocabulary

_MAX_FIT_DOCUMENTS = 20_000
_MAX_VOCABULARY = 5_000
_MAX_DOCUMENT_FRACTION, _MIN_FILTERED_DOCUMENTS = 0.6, 20
_ROUND_ITERATIONS = 15
"""scikit-learn cannot be interrupted, so the squared error is minimized in two rounds."""
_DIVERGENCE_ITERATIONS = 5
_OFFSET_FRACTION = 0.1
_LISTED_TERMS = 8
_MIN_RELATIVE_WEIGHT = 0.05


def fit_topics(documents: pa.Array, topic_count: int, seed: int, pool: ThreadPool) -> tuple[Int64s, list[list[str]]]:
    """Return the topic index of each of the sorted, distinct `documents` (-1 for none), and each topic's terms."""
    step = -(-len(documents) // _MAX_FIT_DOCUMENTS) or 1
    sample, labels = documents.take(to_arrow(np.arange(0, len(documents), step))), np.full(len(documents), -1)
    vocabulary = _select_vocabulary(sample)
    if not (topic_count := min(topic_count, len(sample), len(vocabulary))):
        return labels, []
    tfidf = TfidfTransformer(norm=None, sublinear_tf=True)
    matrix = sparse.csr_array(tfidf.fit_transform(_count_terms(sample, vocabulary)))
    # At unit length, texts of one word would each take a topic. Without scaling, the longest texts would.
    matrix.data /= np.repeat((matrix**2).sum(axis=1) ** 0.25, np.diff(matrix.indptr))
    components = _factorize_matrix(matrix, topic_count, seed, pool)
    components /= np.linalg.norm(components, axis=1, keepdims=True).clip(1e-300)
    for start in range(0, len(documents), _MAX_FIT_DOCUMENTS):
        pool.check_cancelled()
        block = tfidf.transform(_count_terms(documents[start : start + _MAX_FIT_DOCUMENTS], vocabulary))
        similarities = block @ components.T
        labels[start : start + len(similarities)] = np.where(similarities.any(axis=1), similarities.argmax(axis=1), -1)
    terms = []
    for component in components.round(9):
        indices = np.argsort(-component, kind="stable")[:_LISTED_TERMS]
        indices = indices[component[indices] > _MIN_RELATIVE_WEIGHT * component.max()]
        terms.append(vocabulary.take(to_arrow(indices)).to_pylist())
    return labels, terms


def _factorize_matrix(matrix: sparse.csr_array, topic_count: int, seed: int, pool: ThreadPool) -> Floats:
    """Return the weights by topic and term.

    The squared error converges quickly, but leaves all rare terms to one large topic. A few iterations on the
    Kullback-Leibler divergence then distribute them.
    """
    model = NMF(topic_count, init="nndsvd", max_iter=_ROUND_ITERATIONS, tol=0, random_state=seed)
    # One BLAS thread fixes the summation order.
    with (
        _get_thread_controller().limit(limits=1, user_api="blas"),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        np.errstate(invalid="ignore"),  # The error of an exact fit may round to a negative number.
    ):
        pool.check_cancelled()
        weights = model.fit_transform(matrix)
        pool.check_cancelled()
        weights = model.set_params(init="custom").fit_transform(matrix, W=weights, H=model.components_)
        pool.check_cancelled()
        # A multiplicative update cannot change a weight of 0.
        weights, components = (factor + _OFFSET_FRACTION * factor.mean() for factor in (weights, model.components_))
        model.set_params(solver="mu", beta_loss="kullback-leibler", max_iter=_DIVERGENCE_ITERATIONS)
        return np.asarray(model.fit(matrix, W=weights, H=components).components_)


@cache
def _get_thread_controller() -> ThreadpoolController:
    """Creating one scans all loaded libraries, which takes milliseconds."""
    return ThreadpoolController()


def _select_vocabulary(documents: pa.Array) -> pa.Array:
    """Return the most frequent terms that documents share, except stop words, numbers and nearly universal terms."""
    terms = list_vocabulary(documents)
    if not len(terms):
        return terms
    counts = _count_terms(documents, terms).count_nonzero(axis=0)
    is_word = to_numpy(pc.match_substring_regex(terms, r"\D.|.\D|[^\x00-\x7f]").cast(pa.int8())) > 0
    is_universal = (counts > _MAX_DOCUMENT_FRACTION * len(documents)) & (len(documents) >= _MIN_FILTERED_DOCUMENTS)
    candidates = np.flatnonzero((counts > 1) & is_word & ~is_universal & ~find_stop_words(terms))
    return terms.take(to_arrow(candidates[np.argsort(-counts[candidates], kind="stable")[:_MAX_VOCABULARY]]))


def _count_terms(documents: pa.Array, vocabulary: pa.Array) -> sparse.csr_array:
    matrix = build_term_matrix(documents, vocabulary)
    matrix.sum_duplicates()
    return matrix
