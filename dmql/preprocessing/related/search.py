"""Selects the related features that best explain a target, separately for each set of training rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappush, heappushpop
from typing import NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from dmql.common.array_types import Floats
from dmql.common.arrays import encode_column, to_floats, to_numpy
from dmql.common.sql import Expression, make_and, sql, to_column
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Attribute, Relation
from dmql.physical.operators import Operator
from dmql.preprocessing.feature_matrix import build_feature_sql
from dmql.preprocessing.related.candidates import CandidateBlock, PathCandidates
from dmql.preprocessing.related.features import FeatureFormatter, RelatedFeature
from dmql.preprocessing.related.paths import RelatedTables

MAX_FEATURES, MAX_ANCHORS = 20, 10_000
_MAX_SHORTLIST, _MAX_CLASSES = 1_000, 100
_MAX_STATISTICS = 50_000_000
_MAX_CORRELATION = 0.7
_SCORE_DIGITS = 6
"""Scores are rounded, so that the order of a floating-point sum does not break ties."""


class _Candidate(NamedTuple):
    score: float
    priority: int
    """Simpler candidates come first, and have a higher one."""
    penalty: float
    feature: RelatedFeature
    packed_split: NDArray[np.uint8]


@dataclass(frozen=True)
class SearchRelatedFeatures(Operator[list[list[RelatedFeature]]]):
    """Emits the features for `rows`, then those for each of `subsets`, which depend on no other row's target."""

    space: RelatedTables
    rows: Relation = field(repr=False)
    target: Attribute = field(repr=False)
    has_classes: bool = field(repr=False)
    subsets: Sequence[Relation] = field(default=(), repr=False)

    def execute(self, context: Context) -> list[list[RelatedFeature]]:
        row_sets = [self.rows, *self.subsets]
        if not self.space.paths:
            return [[] for _ in row_sets]
        keys = list(map(to_column, self.space.anchor_columns))
        template = (
            "select *, row_number() over (order by $keys) - 1 as dmql_index "
            "from (select * from (select distinct $keys from $rows) order by hash($keys), $keys limit $limit)"
        )
        query = self.rows.build_query(template, keys=keys, limit=MAX_ANCHORS)
        anchors = context.database.create_temp_table(query, context.parameters)
        (anchor_count,) = context.fetch_row(sql("select count(*) from $anchors", anchors=anchors))
        statistics = []
        for rows in row_sets:
            statistics.append(self._fetch_statistics(rows, anchors, anchor_count, context))
            if statistics[0].size * len(row_sets) > _MAX_STATISTICS:
                raise Error(f"`across tables` cannot search {len(self.subsets)} folds of this size", hint="use fewer")
        shortlists, split_count = _build_shortlists(self._iter_blocks(anchors, anchor_count, context), statistics)
        formatter = FeatureFormatter(self.space.alias)
        names: dict[str, RelatedFeature] = {}
        selections = []
        for shortlist, table in zip(shortlists, statistics, strict=True):
            context.thread_pool.check_cancelled()
            named = (structs.replace(f, name=formatter.format_feature(f)) for f in _select_features(shortlist, table))
            # Column names ignore case, so of two features that differ only in a literal's case, the first remains.
            selections.append([f for f in named if names.setdefault(f.name.lower(), f) == f])
        tables = ", ".join(dict.fromkeys(entry.path.steps[-1].table[-1] for entry in self.space.paths))
        searched, kept = format_count(split_count, "condition"), format_count(len(selections[0]), "attribute")
        sample = f", for a sample of {MAX_ANCHORS:,} keys" if anchor_count == MAX_ANCHORS else ""
        context.add_note(f"searched {searched} on {tables}{sample}, and kept {kept}")
        context.add_details(feature.name for feature in selections[0])
        return selections

    def _iter_blocks(self, anchors: Expression, anchor_count: int, context: Context) -> Iterator[CandidateBlock]:
        paths = sorted(self.space.paths, key=lambda entry: len(entry.path.steps)) if anchor_count else []
        sources = [PathCandidates(entry, anchors, anchor_count, context) for entry in paths]
        # A total of the target's column is often also stored in parts, as an invoice's is in its lines.
        totals = [
            to_floats(source.fetch_values([RelatedFeature(source.searched.path, "sum", column.name)])[0])
            for source in sources
            for column in source.searched.target_columns
            if column.type.is_number and not source.searched.is_to_one
        ]
        for source in sources:
            for block in source.iter_blocks(totals):
                context.thread_pool.check_cancelled()
                yield block

    def _fetch_statistics(self, rows: Relation, anchors: Expression, anchor_count: int, context: Context) -> Floats:
        """Return each anchor's row count, then its sums of the centered and scaled target or class indicators."""
        names = self.space.anchor_columns
        condition = make_and(
            sql("$left is not distinct from $right", left=to_column(name, "anchors"), right=to_column(name, "labelled"))
            for name in names
        )
        value = sql("cast($x as text)", x=self.target.value) if self.has_classes else build_feature_sql(self.target)
        template = (
            "select dmql_index, dmql_target, count(*) from (select $keys, $y as dmql_target from $rows) as labelled "
            "join (from $anchors) as anchors on $condition where dmql_target is not null group by 1, 2 order by 1, 2"
        )
        keys = list(map(to_column, names))
        query = rows.build_query(template, keys=keys, y=value, anchors=anchors, condition=condition)
        groups = context.fetch_table(query)
        indices, counts = to_numpy(groups.column(0)), to_floats(groups.column(2))
        weights = np.bincount(indices, counts, anchor_count).astype(np.float64)
        if not len(indices):
            return np.stack([weights, weights], axis=1)
        if self.has_classes:
            codes = encode_column(groups.column(1)).codes
            proportions = np.bincount(codes, counts) / counts.sum()
            sums = [
                (np.bincount(indices, counts * (codes == code), anchor_count) - weights * proportions[code])
                / math.sqrt(proportions[code])
                for code in np.argsort(-proportions, kind="stable")[:_MAX_CLASSES]
            ]
        else:
            values = to_floats(groups.column(1))
            values = values / (np.abs(values).max() or 1)
            values -= np.average(values, weights=counts)
            deviation = math.sqrt(np.average(values**2, weights=counts)) or 1
            sums = [np.bincount(indices, counts * values / deviation, anchor_count)]
        return np.stack([weights, *sums], axis=1)


def _compute_chi_squares(sizes: Floats, squares: Floats, row_count: Floats | float) -> Floats:
    """Return the statistic of splits that select `sizes` rows, whose sums of the target have these `squares`."""
    balance = sizes * (row_count - sizes)
    return np.round(np.where(balance > 0, squares * row_count / np.maximum(balance, 1), 0), _SCORE_DIGITS)


def _build_shortlists(
    blocks: Iterator[CandidateBlock], statistics: Sequence[Floats]
) -> tuple[list[list[_Candidate]], int]:
    """Return the best candidates for each of `statistics`, and the number of splits that were scored."""
    stacked, starts = np.hstack(statistics), np.cumsum([0, *(table.shape[1] for table in statistics[:-1])])
    row_counts, split_count = stacked[:, starts].sum(axis=0), 0
    shortlists: list[list[_Candidate]] = [[] for _ in statistics]
    for block in blocks:
        sums = block.splits.astype(np.float64) @ stacked
        sizes, penalties = sums[:, starts], np.broadcast_to(np.log(block.family_size), len(sums))
        sums[:, starts] = 0
        scores = _compute_chi_squares(sizes, np.add.reduceat(sums**2, starts, axis=1), row_counts)
        best = np.argsort(penalties[:, None] - scores, axis=0, kind="stable")[: block.max_kept]
        kept = set(best.ravel().tolist())
        members = {index: (block.get_feature(index), np.packbits(block.splits[index])) for index in kept}
        for shortlist, indices, column in zip(shortlists, best.T.tolist(), scores.T, strict=True):
            for index in (index for index in indices if column[index] > 0):
                penalty = penalties[index]
                candidate = _Candidate(column[index] - penalty, -split_count - index, penalty, *members[index])
                (heappush if len(shortlist) < _MAX_SHORTLIST else heappushpop)(shortlist, candidate)
        split_count += len(block.splits)
    return shortlists, split_count


def _select_features(shortlist: Sequence[_Candidate], statistics: Floats) -> list[RelatedFeature]:
    """Select by matching pursuit: each feature best explains what the earlier ones left of the target.

    Once none scores above its penalty, the plain aggregates that best explain the target alone fill the remainder,
    unless they correlate with a selected one. The best of the many features with tests would be a noisy proxy for a
    selected feature, which a tree overfits.
    """
    if not (candidates := sorted(shortlist, key=lambda candidate: -candidate.priority)):
        return []
    weights, residuals = statistics[:, 0], statistics[:, 1:].copy()
    packed = np.array([candidate.packed_split for candidate in candidates])
    splits, row_count = np.unpackbits(packed, 1, len(weights)).astype(np.float64), weights.sum()
    sizes, penalties = splits @ weights, np.array([candidate.penalty for candidate in candidates])
    variances = sizes * (row_count - sizes) / row_count
    initial_scores = np.array([-np.inf if candidate.feature.tests else candidate.score for candidate in candidates])
    max_correlations, features = np.zeros(len(candidates)), list[RelatedFeature]()
    while len(features) < MAX_FEATURES:
        sums = splits @ residuals
        scores = _compute_chi_squares(sizes, np.square(sums).sum(axis=1), row_count) - penalties
        scores[max_correlations == 1] = -np.inf
        if scores.max() <= 0:
            scores = np.where(max_correlations < _MAX_CORRELATION, initial_scores, -np.inf)
        if scores[best := int(scores.argmax())] == -np.inf:
            break
        features.append(candidates[best].feature)
        centered = weights * (splits[best] - sizes[best] / row_count)
        residuals -= np.outer(centered, sums[best] / variances[best])
        correlations = np.round(splits @ centered / np.sqrt(variances * variances[best]), _SCORE_DIGITS)
        max_correlations = np.maximum(max_correlations, np.abs(correlations))
    return features
