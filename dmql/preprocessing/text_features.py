"""Detects attributes of free text, and derives features from their terms.

A term list, `terms(body)`, is one sparse feature. A term indicator, `'late' in terms(body)`, is a boolean one.
"""

from collections.abc import Sequence
from itertools import compress

import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from dmql.backend.columns import TERM_LIST, ColumnType
from dmql.backend.tokenizer import build_terms_sql, find_tokenizer_calls
from dmql.common.arrays import to_numpy, to_string_array
from dmql.common.sql import Expression, quote_identifier, sql, to_literal
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation
from dmql.logical.spec import MiningSpec
from dmql.preprocessing.derived_features import DerivedAttribute
from dmql.statistics.column_profiles import fetch_prefix, is_identifier_name, to_native_value
from dmql.statistics.term_counts import TermCounts, build_term_count_query, find_usable_counts

_PREFIX_ROWS = 2_000
_MIN_DISTINCT_VALUES = 4
_MIN_WORDS, _MIN_LISTED_WORDS, _MIN_SENTENCE_WORDS = 2.5, 1.5, 4
_MIN_ROWS = 20
_MAX_CATEGORIES, _MAX_SENTENCE_CATEGORIES = 1_000, 100
_OTHER_SPACES = "\n\t\N{NO-BREAK SPACE}\N{IDEOGRAPHIC SPACE}"
_MIN_INDICATOR_Z_SCORE = 2.5
_INDICATOR_OPERATOR = "' in terms("


def detect_text_attributes(
    attributes: Sequence[Attribute], spec: MiningSpec, rows: Relation, context: Context
) -> list[Attribute]:
    """Return the attributes whose values have several words, and are too varied to be categories."""
    candidates = [
        attribute
        for attribute in attributes
        if attribute.type.is_text and attribute.key not in spec.generalize
        if spec.is_explicit(attribute) or not is_identifier_name(attribute.name)
    ]
    if not candidates:
        return []

    def is_text(attribute: Attribute, column: pa.ChunkedArray) -> bool:
        is_listed = spec.is_explicit(attribute)
        decision = _classify_prefix(column, is_listed)
        return _is_free_text(attribute, is_listed, rows, context) if decision is None else decision

    prefix = fetch_prefix(list(map(to_native_value, candidates)), _PREFIX_ROWS, rows, context)
    return list(compress(candidates, map(is_text, candidates, prefix.columns, strict=True)))


def _classify_prefix(column: pa.ChunkedArray, is_listed: bool) -> bool | None:
    """Return whether a column whose first rows are `column` is free text, or None if that needs all rows."""
    if len(distinct := column.unique().drop_null()) < 2:
        return None if len(column) == _PREFIX_ROWS else False
    for space in _OTHER_SPACES:
        distinct = pc.replace_substring(distinct, space, " ")
    word_counts = to_numpy(pc.count_substring(pc.utf8_trim(distinct, " "), " ")) + 1
    if is_listed and len(distinct) > _MAX_SENTENCE_CATEGORIES:
        return True if (word_counts >= _MIN_SENTENCE_WORDS).sum() > _MAX_SENTENCE_CATEGORIES else None
    min_words = _MIN_LISTED_WORDS if is_listed else _MIN_WORDS
    return None if len(distinct) >= _MIN_DISTINCT_VALUES and word_counts.max() >= min_words else False


def _is_free_text(attribute: Attribute, is_listed: bool, rows: Relation, context: Context) -> bool:
    spaced = sql("document")
    for space in _OTHER_SPACES:
        spaced = sql("replace($text, $space, ' ')", text=spaced, space=space)
    template = (
        "select count(*), sum(row_count), avg(word_count), count(case when word_count >= $min_words then 1 end) from "
        "(select len(string_split(trim($spaced, ' '), ' ')) as word_count, row_count from "
        "(select cast($x as text) as document, count(*) as row_count from $rows group by 1) where document <> '')"
    )
    query = rows.build_query(template, x=attribute.sql, spaced=spaced, min_words=_MIN_SENTENCE_WORDS)
    distinct_count, row_count, mean_words, sentence_count = context.fetch_row(query)
    if is_listed and sentence_count > _MAX_SENTENCE_CATEGORIES:
        return True
    if distinct_count < _MIN_DISTINCT_VALUES or mean_words < (_MIN_LISTED_WORDS if is_listed else _MIN_WORDS):
        return False
    has_sentences = mean_words >= _MIN_SENTENCE_WORDS
    if distinct_count > (_MAX_SENTENCE_CATEGORIES if has_sentences else _MAX_CATEGORIES):
        return True
    return bool(2 * distinct_count > row_count and (has_sentences or row_count >= _MIN_ROWS))


def find_tokenized_columns(attributes: Sequence[Attribute], rows: Relation) -> dict[Attribute, Attribute]:
    """Map each of `attributes` that is `terms(COLUMN)`, which makes any column text, to that column."""
    columns = {}
    for attribute in attributes:
        if attribute.type.is_list and find_tokenizer_calls(attribute.sql)[:1] == [attribute.sql]:
            text = get_text_sql(attribute)
            if isinstance(text, exp.Column) and (column := rows.get_attribute(text.name)):
                columns[attribute] = column
    return columns


def to_term_list(text: Attribute) -> DerivedAttribute:
    name = f"terms({quote_identifier(text.name)})"
    return DerivedAttribute(name, build_terms_sql(text.sql), TERM_LIST, text.span, source=text.name)


def is_term_list(attribute: Attribute) -> bool:
    return attribute.type == TERM_LIST


def is_term_indicator(attribute: Attribute) -> bool:
    return (
        isinstance(attribute, DerivedAttribute) and attribute.name != attribute.source and is_term_test(attribute.name)
    )


def get_source_name(feature: Attribute) -> str:
    return feature.source if isinstance(feature, DerivedAttribute) else feature.name


def get_text_sql(term_list: Attribute) -> Expression:
    """Return the text that `term_list` tokenizes."""
    return find_tokenizer_calls(term_list.sql)[0].expressions[0]  # type: ignore[no-any-return]


def format_term_test(term: str, term_list_name: str) -> str:
    return f"'{term.replace("'", "''")}' in {term_list_name}"


def format_document_tests(documents: pa.Array, term_list_name: str) -> pa.Array:
    """Return the conjunction of `format_term_test` over the terms of each of `documents`."""
    quote, suffix, empty = to_string_array(["'", f"' in {term_list_name}", ""])
    escaped = pc.replace_substring(documents.cast(pa.string()), "'", "''")
    return pc.binary_join_element_wise(quote, pc.replace_substring(escaped, " ", f"{suffix} and '"), suffix, empty)


def is_term_test(name: str) -> bool:
    return name.startswith("'") and _INDICATOR_OPERATOR in name


def negate_term_test(name: str) -> str:
    return name.replace(_INDICATOR_OPERATOR, "' not in terms(", 1)


def build_indicator_sql(term: str, term_list: Expression) -> Expression:
    """DuckDB tokenizes a row once for all the indicators of a select list."""
    return exp.Anonymous(this="list_contains", expressions=[term_list.copy(), to_literal(term)])


def to_term_indicator(term: str, term_list: Attribute) -> DerivedAttribute:
    name, value = format_term_test(term, term_list.name), build_indicator_sql(term, term_list.sql)
    return DerivedAttribute(name, value, ColumnType("BOOLEAN"), term_list.span, source=get_source_name(term_list))


def select_terms(
    term_lists: Sequence[Attribute],
    label: Expression,
    rows: Relation,
    context: Context,
    *,
    max_count: int,
    needs_significance: bool,
) -> list[tuple[str, Attribute]]:
    """Return up to `max_count` terms that best indicate a value of `label`, each with its term list.

    `needs_significance` is that of `find_usable_counts`.
    """
    queries = (build_term_count_query(get_text_sql(term_list), label, rows) for term_list in term_lists)
    all_counts = [TermCounts.from_table(context.fetch_table(query)) for query in queries]
    flags, scored = find_usable_counts(all_counts, needs_significance=needs_significance), []
    for term_list, counts, is_usable in zip(term_lists, all_counts, flags, strict=True):
        if is_usable:
            cells = counts.find_strongest_cells()[:max_count]
            cells = cells[counts.z_scores[cells] >= (_MIN_INDICATOR_Z_SCORE if counts.has_significant_term else 0)]
            pairs = zip(counts.z_scores[cells].tolist(), counts.get_cell_terms(cells).to_pylist(), strict=True)
            scored += [(z_score, term, term_list) for z_score, term in pairs]
    return [(term, term_list) for _, term, term_list in sorted(scored, key=lambda item: -item[0])[:max_count]]
