"""Enumerates the candidate features of one join path, with their values on a sample. It never reads the target."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Flags, Floats, Int64s
from dmql.common.arrays import encode_column, to_floats, to_numpy
from dmql.common.sql import Expression, make_case, sql, to_column
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Attribute
from dmql.preprocessing.related import joins
from dmql.preprocessing.related.features import ColumnTest, ComparedValue, Comparison, Function, RelatedFeature
from dmql.preprocessing.related.paths import SIZE_HINT, SearchedPath
from dmql.statistics.column_profiles import ColumnProfile, profile_attributes
from dmql.statistics.quantiles import fetch_exact_quantiles

MAX_CELL_TESTS = 500_000_000
"""The limit of a path's distinct related rows in the sample, times its tests."""
_MAX_VALUES, _MAX_CATEGORIES = 30, 100
_TEST_QUANTILES, _SPLIT_QUANTILES = 8, 16
_MAX_PAIRED_TESTS = 256
_MIN_NEGATED_FREQUENCY = 0.1
"""`<>` with a rarer value is true of nearly all rows, so pairs of such tests would only memorize a few anchors."""
_SIGNIFICANT_DIGITS, _FRACTION_DIGITS = 9, 6


class CandidateBlock(NamedTuple):
    """Boolean splits of the sample, with a row for each split and a column for each anchor."""

    splits: Flags
    get_feature: Callable[[int], RelatedFeature]
    """Returns the feature on which the split at an index is a condition."""
    family_size: Floats | float
    """About how many splits of the same complexity the path has, for each split or for all."""
    max_kept: int = 1


@dataclass(frozen=True)
class _ColumnCoding:
    """Maps a column to the index of its value or interval in `values`; `len(values)` is any other, and -1 is NULL."""

    column: Attribute
    values: Sequence[ComparedValue]
    comparisons: tuple[Comparison, ...]
    negated_values: Sequence[ComparedValue] = ()
    """Those of `values` that are also tested with `<>`."""

    def build_code(self) -> Expression:
        comparison: Comparison = "<=" if self.column.type.is_number else "="
        tests = [joins.build_test_sql(ColumnTest(self.column.name, comparison, value)) for value in self.values]
        is_null = sql("$value is null", value=self.column.sql)
        return make_case([(is_null, -1), *((test, index) for index, test in enumerate(tests))], len(tests))

    def iter_tests(self) -> Iterator[tuple[ColumnTest, Flags]]:
        """Yield each test with its outcome for each code. That of NULL is last, so that -1 indexes it."""
        codes = np.arange(len(self.values) + 1)
        for comparison in self.comparisons:
            for index, value in enumerate(self.values):
                outcomes = {"=": codes == index, "<=": codes <= index, ">": codes > index}
                yield ColumnTest(self.column.name, comparison, value), np.append(outcomes[comparison], False)
        for value in self.negated_values:
            yield ColumnTest(self.column.name, "<>", value), np.append(codes != self.values.index(value), False)


@dataclass(frozen=True)
class PathCandidates:
    searched: SearchedPath
    anchors: Expression
    """A table of the sampled anchors, with the 0-based `dmql_index`."""
    anchor_count: int
    context: Context

    def iter_blocks(self, excluded_totals: Sequence[Floats]) -> Iterator[CandidateBlock]:
        """Yield the candidates, except those that read a column whose sum is one of `excluded_totals`."""
        searched = self.searched
        profiles = profile_attributes(searched.columns, searched.table, self.context) if searched.columns else []
        profiles = [profile for profile in profiles if profile.non_null_count]
        count = RelatedFeature(searched.path, "count")
        (counts,) = self.fetch_values([count])
        # A source may not enforce its keys.
        if searched.is_to_one and to_numpy(counts).max(initial=0) <= 1:
            yield from self._iter_value_blocks(profiles)
            return
        features = [] if searched.is_counted_by_target else [count]
        features += [feature for profile in profiles for feature in self._list_aggregates(profile)]
        values = dict(zip(features, map(to_floats, self.fetch_values(features)), strict=True))
        sums = {feature.column: values[feature] for feature in features if feature.function == "sum"}
        copies = {name for name in sums if any(np.allclose(sums[name], total, 1e-6, 0) for total in excluded_totals)}
        for name in sorted(filter(None, copies)):
            self.context.add_note(f"excluded {searched.table.scan.text}.{name}, whose sum gives the target")
        for feature in (feature for feature in features if feature.column not in copies):
            yield _build_number_block(feature, values[feature], len(features) * _SPLIT_QUANTILES)
        tested = [profile for profile in profiles if profile.attribute.name not in copies]
        if codings := list(filter(None, map(self._choose_coding, tested))):
            yield from self._iter_test_blocks(codings)

    def fetch_values(self, features: Sequence[RelatedFeature]) -> list[pa.ChunkedArray]:
        """Return the value of each of `features` for each anchor."""
        query = sql("select dmql_index from (from $anchors) as rows order by dmql_index", anchors=self.anchors)
        by_name = {f"dmql_feature_{index}": feature for index, feature in enumerate(features)}
        joins.add_feature_columns(query, self.anchors, by_name, self.context)
        return list(self.context.fetch_table(query).columns[1:])

    def _has_nonfinite_values(self, profile: ColumnProfile) -> bool:
        if not profile.attribute.type.is_float:
            return False
        query = self.searched.table.build_select(sql("count($value)", value=profile.attribute.sql))
        return bool(self.context.fetch_row(query)[0] > profile.non_null_count)

    def _iter_value_blocks(self, profiles: Sequence[ColumnProfile]) -> Iterator[CandidateBlock]:
        path, family_size = self.searched.path, len(profiles) * _SPLIT_QUANTILES
        features = [
            RelatedFeature(
                path, "value", profile.attribute.name, has_nonfinite_values=self._has_nonfinite_values(profile)
            )
            for profile in profiles
        ]
        for profile, feature, values in zip(profiles, features, self.fetch_values(features), strict=True):
            if profile.attribute.type.is_number:
                yield _build_number_block(feature, to_floats(values), family_size)
                continue
            codes, categories = encode_column(values)
            if len(categories) <= _MAX_CATEGORIES:
                yield _build_feature_block(feature, codes == np.arange(-1, len(categories))[:, None], family_size)

    def _list_aggregates(self, profile: ColumnProfile) -> list[RelatedFeature]:
        column = profile.attribute
        if not column.type.is_number or profile.distinct_count < 2:
            return []
        magnitude = float(max(abs(profile.minimum), abs(profile.maximum)))
        digits = _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(magnitude))
        roundings: dict[Function, int | None] = {"max": None, "min": None, "avg": digits}
        roundings["sum"] = digits if column.type.is_float else None
        has_nonfinite_values = self._has_nonfinite_values(profile)
        return [
            RelatedFeature(self.searched.path, function, column.name, (), precision, has_nonfinite_values)
            for function, precision in roundings.items()
        ]

    def _choose_coding(self, profile: ColumnProfile) -> _ColumnCoding | None:
        column, table, count = profile.attribute, self.searched.table, profile.distinct_count
        if column.type.is_number and (count > _MAX_VALUES or self._has_nonfinite_values(profile)):
            (quantiles,) = fetch_exact_quantiles([column.value], _TEST_QUANTILES, table, self.context)
            return _ColumnCoding(column, _round_cut_points(list(map(float, quantiles))), (">", "<="))
        is_unique_text = count > _MAX_VALUES and 2 * count > profile.non_null_count
        if is_unique_text or (count < 2 and profile.non_null_count == profile.row_count):
            return None
        template = "select $x, count(*) from $rows where $x is not null group by 1 order by 2 desc, 1 limit $limit"
        rows = self.context.fetch_rows(table.build_query(template, x=column.sql, limit=_MAX_VALUES))
        values = sorted(value if isinstance(value, str | int) else float(value) for value, _ in rows)
        if count <= 2 and not column.type.is_float:
            return _ColumnCoding(column, values, ("=",))
        if column.type.is_number:
            return _ColumnCoding(column, values, ("=", ">", "<=") if column.type.is_integer else (">", "<="))
        min_count = _MIN_NEGATED_FREQUENCY * profile.non_null_count
        return _ColumnCoding(column, values, ("=",), [value for value, row_count in rows if row_count >= min_count])

    def _fetch_cells(self, codings: Sequence[_ColumnCoding], test_count: int) -> list[Int64s]:
        """Return the anchor index, the codes and the row count of each group of related rows, in anchor order."""
        path, context, codes = self.searched.path, self.context, [coding.build_code() for coding in codings]
        total = sql("cast(sum(dmql_partial_0) as bigint)")
        rollup = joins.build_rollup_query(path, self.anchors, codes, [sql("count(*)")], [total], context)
        selected = [to_column(f"dmql_value_{index}") for index in range(len(codes))]
        template = "select dmql_index, $selected, dmql_rollup_0 from (from $anchors) as rows limit $limit"
        limit = MAX_CELL_TESTS // test_count
        query = sql(template, selected=selected, anchors=self.anchors, limit=limit + 1)
        joins.join_rollup(query, path, rollup, "cells")
        cells = context.database.create_temp_table(query)
        if context.fetch_row(sql("select count(*) from $cells", cells=cells))[0] > limit:
            message = f"{path} has over {limit:,} different related rows to search with {test_count} tests"
            raise Error(message, hint=f"add `with sample 10%`, {SIZE_HINT}")
        return list(map(to_numpy, context.fetch_table(sql("select * from $cells order by 1", cells=cells)).columns))

    def _iter_test_blocks(self, codings: Sequence[_ColumnCoding]) -> Iterator[CandidateBlock]:
        entries = [(index, *entry) for index, coding in enumerate(codings) for entry in coding.iter_tests()]
        if not entries:
            return
        path, tests, test_count = self.searched.path, [test for _, test, _ in entries], len(entries)
        anchors, *codes, weights = self._fetch_cells(codings, test_count)
        frequencies, row_counts = np.empty(test_count), np.bincount(anchors, weights, self.anchor_count)
        row_counts = np.where(row_counts > 0, row_counts, np.nan)
        # The prior is uniform over columns, then over their tests, so a column with fewer tests has a lower penalty.
        column_indices = [column_index for column_index, _, _ in entries]
        family_sizes = len(codings) * np.bincount(column_indices)[column_indices].astype(np.float64)
        for index, (column_index, test, outcomes) in enumerate(entries):
            passes = outcomes[codes[column_index]]
            counts, frequencies[index] = np.bincount(anchors, weights * passes, self.anchor_count), passes.sum()
            family_size = family_sizes[index]
            yield _build_feature_block(RelatedFeature(path, "exists", tests=(test,)), counts[None] > 0, family_size)
            if not self.searched.is_counted_by_target:
                yield _build_number_block(RelatedFeature(path, "count", tests=(test,)), counts, 4 * family_size)
                fraction = RelatedFeature(path, "fraction", tests=(test,), digits=_FRACTION_DIGITS)
                yield _build_number_block(fraction, counts / row_counts, 8 * family_size)
        paired = np.sort(np.argsort(np.abs(frequencies - len(anchors) / 2), kind="stable")[:_MAX_PAIRED_TESTS])
        # Each cell has one bit for each paired test, so that one pass finds all the pairs of a test.
        bits = np.zeros((len(anchors), -(-len(paired) // 64)), np.uint64)
        for position, (column_index, _, outcomes) in enumerate(entries[index] for index in paired):
            bits[:, position // 64] |= outcomes[codes[column_index]].astype(np.uint64) << np.uint64(position % 64)
        for position, (column_index, test, outcomes) in enumerate(entries[index] for index in paired[:-1]):
            cells = np.flatnonzero(outcomes[codes[column_index]])
            starts = np.flatnonzero(np.diff(anchors[cells], prepend=-1))
            found = np.zeros((self.anchor_count, bits.shape[1]), np.uint64)
            found[anchors[cells[starts]]] = np.bitwise_or.reduceat(bits[cells], starts)
            splits = np.unpackbits(found.view(np.uint8), 1, len(paired), "little")[:, position + 1 :].T.view(np.bool_)

            def get_feature(index: int, first: ColumnTest = test, start: int = position + 1) -> RelatedFeature:
                return RelatedFeature(path, "exists", tests=(first, tests[paired[start + index]]))

            pair_counts = family_sizes[paired[position]] * family_sizes[paired[position + 1 :]] / 2
            yield CandidateBlock(splits, get_feature, pair_counts, max_kept=3)


def _round_cut_points(quantiles: Sequence[float]) -> list[ComparedValue]:
    """Round the inner `quantiles` to about a tenth of the smallest distance between two."""
    gaps = [gap for gap in np.diff(quantiles).tolist() if 0 < gap < math.inf]
    digits = 1 - math.floor(math.log10(min(gaps, default=1)))
    return [*sorted({round(quantile, digits) + 0.0 for quantile in quantiles[1:-1]})]


def _build_feature_block(feature: RelatedFeature, splits: Flags, family_size: float) -> CandidateBlock:
    return CandidateBlock(splits, lambda index: feature, family_size)


def _build_number_block(feature: RelatedFeature, values: Floats, family_size: float) -> CandidateBlock:
    ordered = np.sort(values[~np.isnan(values)])
    cuts = np.unique(ordered)
    if len(cuts) > _SPLIT_QUANTILES:
        cuts = np.unique(ordered[np.arange(_SPLIT_QUANTILES) * len(ordered) // _SPLIT_QUANTILES])
    return _build_feature_block(feature, values > cuts[:, None], family_size)
