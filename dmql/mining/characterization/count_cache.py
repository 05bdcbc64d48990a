"""Caches group counts so that level selection needs as few scans of the rows as possible."""

from bisect import insort
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from math import isqrt, prod

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sqlglot import exp

from dmql.common.arrays import to_arrow, to_numpy
from dmql.common.sql import sql, to_column, with_alias
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error
from dmql.mining.characterization import group_counts
from dmql.mining.characterization.classes import BoundClasses
from dmql.mining.characterization.group_counts import COUNT_COLUMN, AttributeLevel, GroupCounts
from dmql.mining.characterization.information import Codes, ContingencyTable, MarginalDistribution
from dmql.olap.levels import Level
from dmql.olap.partial_aggregates import NO_MEASURES, MeasurePlan
from dmql.physical.operators import Query
from dmql.statistics.column_profiles import PREFIX_ROW_COUNT, has_at_most_rows

MAX_CLASSES = 1_000
MAX_GROUPS = 100_000
"""The maximum number of groups fetched for level selection, unless one attribute to score has more values."""
MAX_FAST_GROUPS = 20_000
"""Up to about this many groups, the database's hash table fits in the CPU cache."""
_MAX_PAIRED_BLOCKS = 8
_MAX_NESTED_LEVELS = 16
"""For more levels, it is worth a query to learn whether the rows are few enough to group in one step."""


@dataclass(frozen=True)
class GeneralizedRows:
    """Generalized rows, sorted by their members."""

    members: list[pa.ChunkedArray]
    codes: list[Codes]
    """The sort codes of `members`."""
    counts: NDArray[np.int64]
    measures: list[pa.ChunkedArray]

    @property
    def num_rows(self) -> int:
        return len(self.counts)


class CountCache:
    """Caches fetched group counts, and merges them to answer later requests at the same or higher levels."""

    def __init__(self, classes: BoundClasses, measures: MeasurePlan, context: Context) -> None:
        self.classes = classes
        self.measures = measures
        self.context = context
        """The context of the running operator, to which `explain analyze` attributes the queries."""
        self.attribute_keys = {attribute.key for attribute in classes.attributes}
        self._smallest_first = defaultdict[Level, list[GroupCounts]](list)
        """The cached counts that include each level. All include the class level."""
        self._final: dict[tuple[Level, ...], GroupCounts] = {}
        self._cardinalities: dict[Level, int] = {}
        self._has_null: dict[Level, bool] = {}

    # Fetching

    def prefetch_levels(self, cardinalities: Mapping[AttributeLevel, int], together: bool) -> None:
        """Fetch each level in as few queries as the estimated `cardinalities` allow; `together` prefers one query."""
        if not cardinalities or self._find_cached(list(cardinalities)):
            return
        is_single = prod(cardinalities.values()) <= (MAX_GROUPS if together else MAX_FAST_GROUPS) or self._is_small
        pending = [list(cardinalities)] if is_single else _partition_levels(cardinalities, MAX_FAST_GROUPS)
        while pending:
            block = pending.pop()
            if not self._find_cached(block) and not self._fetch_counts(block, MAX_GROUPS) and len(block) > 1:
                pending += [block[::2], block[1::2]]

    def prefetch_pairs(self, levels: Sequence[AttributeLevel]) -> None:
        """Fetch the joint counts of every pair of `levels`."""
        if not self._find_cached(levels):
            blocks = _partition_levels({level: self.count_with_null(level) for level in levels}, isqrt(MAX_GROUPS))
            # Each pair of blocks takes a scan, so with many blocks it is faster to fetch the rows ungrouped.
            if len(blocks) > _MAX_PAIRED_BLOCKS and has_at_most_rows(MAX_GROUPS, self.classes.source, self.context):
                blocks = [list(levels)]
            for first, second in combinations(blocks, 2) if len(blocks) > 1 else [(blocks[0], [])]:
                self.get_counts([*first, *second])

    def get_counts(self, levels: Sequence[AttributeLevel]) -> GroupCounts:
        groups = self._find_cached(levels) or self._fetch_counts(levels, None)
        assert groups
        return groups

    def _find_cached(self, levels: Sequence[AttributeLevel]) -> GroupCounts | None:
        """Return the smallest cached counts that include `levels`."""
        cached = self._smallest_first[(levels[0] if levels else self.classes.level).definition]
        return next((groups for groups in cached if groups.has_levels(levels)), None)

    def _fetch_counts(self, levels: Sequence[AttributeLevel], limit: int | None) -> GroupCounts | None:
        measures, class_level = self.measures if self.measures.is_additive else NO_MEASURES, self.classes.level
        is_small = len(levels) > _MAX_NESTED_LEVELS and self._is_small
        query = group_counts.build_mergeable_query(
            [class_level, *levels], self.classes.source, measures, is_small=is_small
        )
        if limit:
            query.sql.set("limit", exp.Limit(expression=exp.convert(limit + 1)))
        rows = Query(query.sql).run(self.context)
        if limit and rows.num_rows > limit:
            self._check_class_count(self._fetch_member_count(class_level))
            return None
        groups = GroupCounts(query, rows)
        if groups.get_values(class_level).null_count:
            excluded = int(groups.counts[~groups.mark_non_null(class_level)].sum())
            self.context.add_note(f"excluded {format_count(excluded, 'row')} with no {class_level.name}")
            groups = GroupCounts(query, rows.filter(groups.get_values(class_level).is_valid()))
        if not self._find_cached([]):
            self._check_class_count(len(np.unique(groups.encode_members(class_level))))
        for level in query.levels:
            insort(self._smallest_first[level], groups, key=lambda cached: len(cached.counts))
        return groups

    def _check_class_count(self, count: int) -> None:
        if count > MAX_CLASSES:
            message = f"`{self.classes.level.name}` has {count:,} classes, and the maximum is {MAX_CLASSES:,}"
            raise Error(message, hint="choose an attribute with fewer values, or `generalize` it")

    @cached_property
    def _is_small(self) -> bool:
        return has_at_most_rows(PREFIX_ROW_COUNT, self.classes.source, self.context)

    # Statistics of the described rows

    def mark_described(self, groups: GroupCounts) -> NDArray[np.bool_]:
        """Return the mask of `groups` that do not belong to the contrasting class."""
        if self.classes.has_contrast:
            return np.asarray(to_numpy(groups.get_values(self.classes.level)) == 0)
        return np.ones(len(groups.counts), np.bool_)

    def _mark_members(self, groups: GroupCounts, level: AttributeLevel) -> NDArray[np.bool_]:
        return self.mark_described(groups) & groups.mark_non_null(level)

    def count_members(self, level: AttributeLevel) -> int:
        """Return the number of distinct non-NULL members at `level`."""
        if level.definition not in self._cardinalities:
            if groups := self._find_cached([level]):
                count = len(np.unique(groups.encode_members(level)[self._mark_members(groups, level)]))
            else:
                count = self._fetch_member_count(level)
            self._cardinalities[level.definition] = count
        return self._cardinalities[level.definition]

    def count_with_null(self, level: AttributeLevel) -> int:
        if level.definition not in self._has_null and (groups := self._find_cached([level])):
            self._has_null[level.definition] = bool(
                groups.get_values(level).null_count
                and (self.mark_described(groups) & ~groups.mark_non_null(level)).any()
            )
        return self.count_members(level) + self._has_null.get(level.definition, True)

    def has_member(self, level: AttributeLevel, name: str) -> bool:
        """Return whether `level` has the member `name`, or True if it has too many members to fetch."""
        groups = self._find_cached([level])
        return not groups or name in groups.get_values(level).unique().to_pylist()

    def find_qualifying_levels(self, level: AttributeLevel) -> list[AttributeLevel]:
        """Return the fewest ancestor levels that must be displayed with `level` to disambiguate its members."""
        if len(level.path) == 1:
            return []
        groups = self.get_counts([level])
        mask, path = self._mark_members(groups, level), level.path
        for length in range(1, len(path)):
            if len(np.unique(groups.encode_groups(path[:length])[mask])) == self.count_members(level):
                return path[1:length]
        return path[1:]

    def count_max_rows(self, levels: Sequence[AttributeLevel]) -> int:
        """Return the largest number of generalized rows in any class."""
        counts = self._find_cached(levels)
        if not counts and self.estimate_max_rows(levels) > MAX_FAST_GROUPS:
            groups = group_counts.build_final_query([self.classes.level, *levels], self.classes.rows, NO_MEASURES).sql
            query = "select coalesce(max(n), 0) from (select count(*) as n from $groups group by dmql_member_0)"
            return int(self.context.fetch_row(sql(query, groups=exp.Subquery(this=groups)))[0])
        counts = counts or self.get_counts(levels)
        described, classes = self.mark_described(counts), counts.encode_members(self.classes.level)
        first_indices = np.unique(counts.encode_groups([self.classes.level, *levels])[described], return_index=True)[1]
        return int(np.bincount(classes[described][first_indices]).max(initial=0))

    def estimate_max_rows(self, levels: Sequence[AttributeLevel]) -> int:
        """Return an upper bound on the number of generalized rows in any class."""
        return prod(map(self.count_with_null, levels))

    def compute_similarity(self, level: AttributeLevel, other: AttributeLevel) -> float:
        """Return the mutual information of the two levels divided by the larger of their entropies."""
        groups = self.get_counts([level, other])
        counts = groups.counts * self.mark_described(groups)
        first, second = (MarginalDistribution(groups.encode_members(side), counts) for side in (level, other))
        return ContingencyTable(first, second).in_sample_gain / (max(first.entropy, second.entropy) or 1)

    def is_cached(self, levels: Sequence[AttributeLevel]) -> bool:
        """Return whether the joint counts of `levels` are available without a query."""
        return self._find_cached(levels) is not None

    def _fetch_member_count(self, level: AttributeLevel) -> int:
        count = sql("count(distinct $member)", member=level.definition.member_key)
        return int(self.context.fetch_row(self.classes.rows.build_select(count))[0])

    # Statistics of all counted rows

    def count_classes(self) -> int:
        return len(np.unique(self.get_counts([]).encode_members(self.classes.level)))

    def build_contingency_table(self, level: AttributeLevel, other: AttributeLevel) -> ContingencyTable:
        groups = self.get_counts([level, other])
        return ContingencyTable(groups.get_marginal(level), groups.get_marginal(other))

    # The result

    def merge_rows(self, levels: Sequence[AttributeLevel]) -> GeneralizedRows:
        """Merge the described rows that have equal member names at `levels`."""
        is_final = not self.measures.is_additive
        source = self._get_final_counts(levels) if is_final else self.get_counts(levels)
        indices = np.arange(len(source.counts)) if is_final else np.flatnonzero(self.mark_described(source))
        _, starts, groups = np.unique(source.encode_groups(levels)[indices], return_index=True, return_inverse=True)
        selected = to_arrow(indices[starts])
        members = [source.get_values(level).take(selected) for level in levels]
        codes = [source.encode_groups([level])[indices[starts]] for level in levels]
        counts = np.bincount(groups, source.counts[indices]).astype(np.int64)
        partials = source.rows.select(range(source.rows.column_names.index(COUNT_COLUMN) + 1, source.rows.num_columns))
        if is_final:
            return GeneralizedRows(members, codes, counts, partials.take(selected).columns)
        measures = self._merge_measures(partials.take(to_arrow(indices)), groups) if self.measures.outputs else []
        return GeneralizedRows(members, codes, counts, measures)

    def _get_final_counts(self, levels: Sequence[AttributeLevel]) -> GroupCounts:
        if (key := tuple(level.definition for level in levels)) not in self._final:
            query = group_counts.build_final_query(levels, self.classes.rows, self.measures)
            self._final[key] = GroupCounts(query, Query(query.sql).run(self.context))
        return self._final[key]

    def _merge_measures(self, partials: pa.Table, groups: NDArray[np.intp]) -> list[pa.ChunkedArray]:
        """Merge the partial aggregates in SQL, so that sums of decimals stay exact."""
        query = sql(
            "select $merges from $partials group by $group order by $group",
            merges=[with_alias(merge, f"measure_{index}") for index, merge in enumerate(self.measures.merges)],
            partials=self.context.database.register_temp_view(partials.append_column("dmql_group", to_arrow(groups))),
            group=to_column("dmql_group"),
        )
        return list(self.context.fetch_table(query).columns)


def _partition_levels(counts: Mapping[AttributeLevel, int], limit: int) -> list[list[AttributeLevel]]:
    """Pack the levels into few blocks, each with at most `limit` member combinations unless it has one level."""
    blocks: list[list[AttributeLevel]] = []
    sizes: list[int] = []
    for level, count in sorted(counts.items(), key=lambda item: item[1], reverse=True):
        index = next((index for index, size in enumerate(sizes) if size * count <= limit), len(sizes))
        if index == len(sizes):
            blocks.append([])
            sizes.append(1)
        blocks[index].append(level)
        sizes[index] *= count
    return blocks
