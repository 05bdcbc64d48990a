"""Converts documents, as a feature matrix holds them (terms joined by spaces), to a sparse document-term matrix."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from scipy import sparse

from dmql.common.array_types import Int64s
from dmql.common.arrays import to_arrow, to_numpy, to_string_array


def list_vocabulary(documents: pa.Array) -> pa.Array:
    """Return the distinct terms of `documents`, in ascending order."""
    terms = pc.split_pattern(documents, " ").flatten().unique()
    return terms.filter(pc.binary_length(terms).cast(pa.bool_())).sort()


def build_term_matrix(documents: pa.Array, vocabulary: pa.Array) -> sparse.csr_array:
    """Return an entry of 1 for each occurrence of a term of `vocabulary`; `sum_duplicates` turns them into counts."""
    lists = pc.split_pattern(documents, " ")
    columns = to_numpy(pc.index_in(lists.flatten(), vocabulary), -1)
    offsets = to_numpy(lists.offsets)
    offsets -= np.searchsorted(np.flatnonzero(columns < 0), offsets)
    columns = columns[columns >= 0]
    return sparse.csr_array((np.ones(len(columns)), columns, offsets), (len(documents), len(vocabulary)))


def join_terms(vocabulary: pa.Array, term_indices: Int64s, lengths: Int64s) -> pa.Array:
    """Return a document for each of `lengths`, which partition `term_indices`."""
    offsets = to_arrow(np.append(0, np.cumsum(lengths)).astype(np.int32))
    lists = pa.ListArray.from_arrays(offsets, vocabulary.take(to_arrow(term_indices)))
    return pc.binary_join(lists, to_string_array([" "])[0])
