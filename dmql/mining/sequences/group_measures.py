"""Measures given sequential patterns in each group of `group by`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.array_types import Int32s, Int64s
from dmql.common.arrays import to_arrow, to_numpy
from dmql.context import Context
from dmql.kernels.sequences.occurrences import count_occurrences
from dmql.mining.associations.group_search import SearchGroups, to_nullable_array, to_padded_matrix
from dmql.mining.associations.result import encode_list_items
from dmql.mining.sequences.sequence_encoding import EncodedSequences


class SearchSequencesByGroup(SearchGroups[EncodedSequences]):
    """Compares each pattern's support between the groups."""

    NOUN = "sequence"
    PATTERN_COLUMNS = ("sequence",)

    def encode_patterns(self, column: pa.Array, items: pa.Array) -> Int32s:
        """Return the patterns in the layout of `count_occurrences`."""
        events = pc.list_flatten(column)
        cells = 2 * encode_list_items(events, items)
        event_starts = np.append(0, np.cumsum(to_numpy(pc.list_value_length(events))))
        cells[event_starts[:-1]] += 1
        pattern_starts = event_starts[np.append(0, np.cumsum(to_numpy(pc.list_value_length(column))))]
        return to_padded_matrix(cells, np.diff(pattern_starts))

    def count_patterns(self, group: EncodedSequences, patterns: list[Int32s], context: Context) -> Int64s:
        """Return the number of sequences, and the counts of each pattern without and with its last event."""
        (cells,) = patterns
        event_numbers = np.cumsum((cells >= 0) & (cells & 1 == 1), axis=1)
        prefixes = np.where(event_numbers < event_numbers[:, -1:], cells, np.int32(-1))
        constraints = group.gaps, group.window_ends, context.thread_pool
        counts = [count_occurrences(group.events, matrix, *constraints) for matrix in (prefixes, cells)]
        return np.column_stack([np.full(len(cells), group.num_rows), *counts])

    def build_measures(self, counts: Int64s, total: int) -> dict[str, pa.Array]:
        supports, confidences = (counts[:, -1] / np.where(base, base, np.nan) for base in counts.T[:2])
        ratios = {"support": to_nullable_array(supports), "confidence": to_nullable_array(confidences)}
        return {"count": to_arrow(counts[:, -1]), **ratios}
