"""Counts the rows that contain each term, by class, and measures how strongly a term indicates a class."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Floats, Int64s
from dmql.common.arrays import encode_column, to_arrow, to_numpy
from dmql.common.sql import Expression, sql
from dmql.logical.relations import Relation

_SIGNIFICANCE_LEVEL = 0.01
_MIN_TESTED_ROWS = 3

# Equal texts are tokenized once. The empty term, which the tokenizer never emits, counts each class's rows.
_COUNT_SQL = """
select term, label, cast(sum(row_count) as bigint) as row_count
from (
    select unnest(list_distinct(terms(document)) || ['']) as term, label, row_count
    from (
        select document, label, count(*) as row_count
        from (select $text as document, $label as label from $rows) group by 1, 2
    )
    where label is not null
)
group by 1, 2
"""


def build_term_count_query(text: Expression, label: Expression, rows: Relation) -> Expression:
    """Return the query for `TermCounts.from_table`. It skips the rows in which `label` is NULL."""
    return rows.build_query(_COUNT_SQL, text=text, label=label)


def build_quartile_label(value: Expression) -> Expression:
    """Return a class for the number `value`. Ranks keep a few extreme values from making a term significant."""
    template = (
        "case when $x is not null then least(floor(4 * percent_rank() over (partition by $x is null order by $x)), 3) "
        "end"
    )
    return sql(template, x=value)


@dataclass(frozen=True, eq=False)
class TermCounts:
    """A sparse matrix of row counts. Its nonzero cells are ordered by term, then by class."""

    terms: pa.Array
    classes: pa.Array
    """Both are in ascending order."""
    class_sizes: Int64s
    term_indices: Int64s
    class_indices: Int64s
    counts: Int64s

    @staticmethod
    def from_table(table: pa.Table) -> TermCounts:
        (term_codes, terms), (class_codes, classes) = map(encode_column, table.columns[:2])
        order, start = np.argsort(term_codes.astype(np.int64) * len(classes) + class_codes), len(classes)
        counts, cells = to_numpy(table.column(2))[order], order[start:]
        term_indices, class_indices = term_codes[cells].astype(np.int64) - 1, class_codes[cells].astype(np.int64)
        return TermCounts(terms[1:], classes, counts[:start], term_indices, class_indices, counts[start:])

    def to_class_table(self) -> pa.Table:
        return pa.table({"label": self.classes, "row_count": to_arrow(self.class_sizes)})

    @cached_property
    def term_totals(self) -> Int64s:
        """The number of rows that contain each term."""
        return np.bincount(self.term_indices, self.counts, len(self.terms)).astype(np.int64)

    @cached_property
    def lifts(self) -> Floats:
        """For each cell, its count over the count that independence predicts."""
        proportions = self.class_sizes[self.class_indices] / self.class_sizes.sum()
        return np.asarray(self.counts / self.term_totals[self.term_indices] / proportions)

    @cached_property
    def z_scores(self) -> Floats:
        """For each cell, the signed root of the G statistic, which stays near normal for rare terms and classes."""
        both, total = self.counts, self.class_sizes.sum()
        with_term, in_class = self.term_totals[self.term_indices], self.class_sizes[self.class_indices]
        cells = _sum_x_log_x(both, with_term - both, in_class - both, total - with_term - in_class + both, total)
        margins = _sum_x_log_x(with_term, total - with_term, in_class, total - in_class)
        magnitudes = np.sqrt(2 * (cells - margins).clip(0)).round(6)
        return np.asarray(np.sign(both * total - with_term * in_class) * magnitudes)

    @cached_property
    def has_significant_term(self) -> bool:
        """Whether a term indicates a class, after a Bonferroni correction for all terms and classes."""
        test_count = int(np.count_nonzero(self.term_totals >= _MIN_TESTED_ROWS)) * len(self.classes)
        return bool(test_count and self.z_scores.max() > -NormalDist().inv_cdf(_SIGNIFICANCE_LEVEL / test_count))

    def find_strongest_cells(self) -> Int64s:
        """Return each term's cell with the largest z-score, by descending z-score."""
        order = np.argsort(-self.z_scores, kind="stable")
        return np.asarray(order[np.sort(np.unique(self.term_indices[order], return_index=True)[1])])

    def get_cell_terms(self, cells: Int64s) -> pa.Array:
        return self.terms.take(to_arrow(self.term_indices[cells]))


def find_usable_counts(counts: Sequence[TermCounts], *, needs_significance: bool) -> list[bool]:
    """Flag those of `counts` that have a significant term. If none has, flag all, unless `needs_significance`."""
    is_significant = [item.has_significant_term for item in counts]
    return is_significant if needs_significance or any(is_significant) else [True] * len(counts)


def _sum_x_log_x(*counts: Int64s | np.int64) -> Floats:
    return np.asarray(sum(values * np.log(np.maximum(values, 1)) for values in counts))
