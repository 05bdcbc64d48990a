"""Finds duplicate rows, functional dependencies and strong correlations, which involve several attributes.

Where the candidates come from a prefix of the rows, aggregates over all rows confirm them.
"""

from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Floats, Int64s
from dmql.common.arrays import to_arrow, to_numpy
from dmql.common.sql import Expression, sql, with_alias
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation
from dmql.mining.correlations.measures import compute_pearson, compute_spearman
from dmql.mining.correlations.result import PairValues
from dmql.mining.dependencies.search import build_code_columns, encode_rows, find_dependencies
from dmql.mining.profiling.column_checks import ColumnSummary, build_present_value
from dmql.mining.profiling.findings import Finding, FindingKind, join_words
from dmql.physical.operators import Query
from dmql.preprocessing.feature_matrix import NumericFeature, plan_feature_matrix
from dmql.statistics.column_profiles import is_identifier_name

_MIN_ROWS_TO_HASH = 200_000
_MIN_EXPECTED_VIOLATIONS, _MAX_DISTINCT_FRACTION = 20, 0.8
_MIN_CORRELATION, _MIN_PREFIX_CORRELATION, _MIN_RANK_CORRELATION = 0.9, 0.5, 0.5
_MIN_CORRELATION_ROWS, _MIN_MINORITY_ROWS = 20, 10
_MAX_RANKED_ROWS = 20_000
_PAIRS_PER_QUERY = 100


def count_combinations(values: Sequence[Expression], rows: Relation, context: Context) -> int:
    """Scan `rows` for the number of distinct combinations of `values`. NULL equals NULL."""
    selected = [with_alias(value, f"c{index}") for index, value in enumerate(values)]
    query = rows.build_query(
        "select count(*) from (select distinct $values from $rows) as combinations", values=selected
    )
    return int(Query(query).run(context).column(0)[0].as_py())


def find_duplicate_rows(
    columns: Sequence[ColumnSummary], nested: Sequence[Attribute], rows: Relation, is_local: bool, context: Context
) -> Iterator[Finding]:
    """Report the rows that repeat an earlier row, unless chance explains them, as with a few categories."""
    row_count = columns[0].profile.row_count
    if any(column.profile.distinct_count == row_count for column in columns):
        return
    attributes = (*(column.attribute for column in columns), *nested)
    values = [attribute.sql for attribute in attributes]
    if is_local and row_count >= _MIN_ROWS_TO_HASH and not context.database.can_use_collation(rows.to_query()):
        count = _count_duplicates_by_hash(values, rows, context)
    else:
        count = row_count - count_combinations(values, rows, context)
    # With independent attributes, this many pairs of rows would be equal.
    expected = row_count * (row_count - 1) / 2 * np.prod([column.collision_rate for column in columns])
    if count > 2 * expected + 4 * np.sqrt(expected):
        condition = sql("row_number() over (partition by $values) > 1", values=values)
        yield Finding(FindingKind.DUPLICATE_ROWS, attributes, "duplicating another row", condition, count)


def _count_duplicates_by_hash(values: list[Expression], rows: Relation, context: Context) -> int:
    """Group only the rows whose hash repeats, which is much faster than grouping all."""
    row_hash = sql("hash($values)", values=values)
    hashes = to_numpy(Query(rows.build_select(row_hash)).run(context).column(0))
    hashes.sort()
    if not len(repeated := hashes[1:][hashes[1:] == hashes[:-1]]):
        return 0
    view = context.database.register_temp_view(pa.Table.from_arrays([to_arrow(repeated)], ["dmql_hash"]))
    query = rows.build_query(
        "select sum(dmql_count - 1) from (select count(*) as dmql_count from $rows "
        "where $hash in (select dmql_hash from $view) group by $values)",
        hash=row_hash,
        view=view,
        values=values,
    )
    return int(context.fetch_row(query)[0])


def find_determinants(
    columns: Sequence[ColumnSummary], row_count: int, rows: Relation, prefix: Relation, context: Context
) -> Iterator[Finding]:
    """Report each attribute that determines others, unless its values repeat too seldom to rule out chance.

    `row_count` excludes duplicate rows, which agree with every dependency.
    """
    columns = [column for column in columns if 1 < column.group_count <= _MAX_DISTINCT_FRACTION * row_count]
    if len(columns) < 2:
        return
    query = prefix.build_select(*build_code_columns([column.attribute for column in columns]))
    levels = find_dependencies(encode_rows(Query(query).run(context), context), 1, 0, context.thread_pool)
    # An attribute that is constant in the prefix may depend on any other.
    holds = np.eye(len(columns), dtype=np.bool_)
    holds[:, levels[0].dependents] = True
    for level in levels[1:]:
        holds[level.determinants[:, 0], level.dependents] = True
    group_counts, minority_counts = np.array([(column.group_count, column.minority_count) for column in columns]).T
    holds &= group_counts[:, None] >= group_counts
    holds &= np.outer(1 - group_counts / row_count, minority_counts) >= _MIN_EXPECTED_VIOLATIONS
    np.fill_diagonal(holds, False)
    is_reported = np.zeros(len(columns), np.bool_)
    for index, column in enumerate(columns):
        dependents = [] if is_reported[index] else np.flatnonzero(holds[index]).tolist()
        if dependents and prefix is not rows:
            dependents = _confirm_dependents(column, dependents, columns, rows, context)
        if dependents:
            equivalents = [other for other in dependents if group_counts[other] == column.group_count]
            is_reported[equivalents] = True
            names = [column.attribute, *(columns[other].attribute for other in equivalents)]
            others = [columns[other].attribute for other in dependents if other not in equivalents]
            text = f"{join_words(names)} determine each other" if equivalents else f"{column.attribute} determines"
            text += f"{', and also' * bool(equivalents)} {join_words(others)}" if others else ""
            yield Finding(FindingKind.DEPENDENCY, (*names, *others), text, weight=len(dependents) + len(equivalents))


def _confirm_dependents(
    determinant: ColumnSummary, indices: list[int], columns: Sequence[ColumnSummary], rows: Relation, context: Context
) -> list[int]:
    """Return the `indices` of the `columns` that add no combination to the values of `determinant` in all rows."""
    values = [build_present_value(column.attribute) for column in (determinant, *(columns[index] for index in indices))]
    if count_combinations(values, rows, context) == determinant.group_count:
        return indices
    halves = (indices[: len(indices) // 2], indices[len(indices) // 2 :]) if len(indices) > 1 else ()
    return [index for half in halves for index in _confirm_dependents(determinant, half, columns, rows, context)]


def find_correlations(
    columns: Sequence[ColumnSummary], rows: Relation, prefix: Relation, shifted: set[Attribute], context: Context
) -> tuple[list[Finding], PairValues]:
    """Report each connected set of strongly correlated numbers. Also return the pairs measured over all rows.

    `prefix` covers too little of the range of the `shifted` attributes to rule out a correlation between them.
    """
    is_eligible = [
        column.attribute.type.is_number
        and column.minority_count >= _MIN_MINORITY_ROWS
        and not (column.profile.is_identifier or is_identifier_name(column.attribute.name))
        for column in columns
    ]
    indices = np.flatnonzero(is_eligible)
    if len(indices) < 2:
        return [], PairValues("pearson", indices[:0], indices[:0], np.empty(0))
    attributes = [columns[index].attribute for index in indices.tolist()]
    features = plan_feature_matrix(attributes, prefix, context, is_ordered=True).run(context).features
    numbers = [feature.values for feature in features if isinstance(feature, NumericFeature)]
    matrix, counts = compute_pearson(numbers, len(numbers), context.thread_pool)
    matrix[counts < _MIN_CORRELATION_ROWS] = np.nan
    is_shifted = np.array([attribute in shifted for attribute in attributes])
    is_undecided = np.outer(is_shifted, is_shifted) | (np.isnan(matrix) & (is_shifted[:, None] | is_shifted))
    if prefix is not rows:
        candidates = np.argwhere(np.triu(is_undecided | (abs(matrix) >= _MIN_PREFIX_CORRELATION), 1))
        matrix = _measure_in_sql(candidates, attributes, numbers, rows, context)
    pairs = np.argwhere(np.triu(abs(matrix) >= _MIN_CORRELATION, 1))
    components, strengths = np.arange(len(numbers)), np.zeros(len(numbers))
    for first, second in pairs[np.argsort(-abs(matrix[*pairs.T]).round(10), kind="stable")].tolist():
        if components[first] != components[second] and (
            is_undecided[first, second] or _has_rank_correlation(numbers[first], numbers[second], context)
        ):
            components[components == components[second]] = components[first]
            strengths[[first, second]] = np.maximum(strengths[[first, second]], abs(matrix[first, second]))
    findings = []
    for component in dict.fromkeys(components[strengths > 0].tolist()):
        members = np.flatnonzero(components == component)
        names, strength = tuple(attributes[member] for member in members), float(strengths[members].max())
        value = f"r = {matrix[*members]:.2f}" if len(members) == 2 else f"|r| up to {strength:.2f}"
        text = f"{join_words(names)} are strongly correlated ({value})"
        findings.append(Finding(FindingKind.CORRELATION, names, text, weight=round(strength, 10)))
    return findings, PairValues.from_matrix("pearson", matrix, indices, indices, is_square=True)


def _has_rank_correlation(first: Floats, second: Floats, context: Context) -> bool:
    """Return whether the ranks agree too, which they do not if one extreme row causes the correlation."""
    step = 1 + len(first) // _MAX_RANKED_ROWS
    value = compute_spearman([first[::step], second[::step]], 1, context.thread_pool)[0][0, 1]
    return not abs(value) < _MIN_RANK_CORRELATION


def _measure_in_sql(
    pairs: Int64s, attributes: Sequence[Attribute], prefixes: Sequence[Floats], rows: Relation, context: Context
) -> Floats:
    """Return a matrix with Pearson's coefficient of `pairs` over all rows, from sums that every source computes."""

    def build_deviation(index: int) -> Expression:
        # Standardizing by the prefix avoids cancellation and overflow.
        values = prefixes[index][~np.isnan(prefixes[index])]
        center, extent = float(np.median(values)) if len(values) else 0.0, float(abs(values).max(initial=0)) or 1.0
        template = "(cast($value as double) - $center) / $extent"
        return sql(template, value=attributes[index].value, center=center, extent=extent)

    # Adding zero times the other value restricts a sum to the rows that have both.
    terms = (
        "count($x * $y)",
        "sum($x + 0 * $y)",
        "sum($y + 0 * $x)",
        "sum($x * $x + 0 * $y)",
        "sum($y * $y + 0 * $x)",
        "sum($x * $y)",
    )
    matrix = np.full((len(attributes), len(attributes)), np.nan)
    for batch in batched(pairs.tolist(), _PAIRS_PER_QUERY, strict=False):
        deviations = [tuple(map(build_deviation, pair)) for pair in batch]
        totals = context.fetch_row(rows.build_select(*(sql(term, x=x, y=y) for term in terms for x, y in deviations)))
        count, x, y, xx, yy, xy = np.array(totals, np.float64).reshape(len(terms), -1)
        with np.errstate(all="ignore"):
            values = (count * xy - x * y) / np.sqrt((count * xx - x * x) * (count * yy - y * y))
        matrix[*np.transpose(batch)] = np.where(count >= _MIN_CORRELATION_ROWS, np.clip(values, -1, 1), np.nan)
    return matrix
