"""Generates the conditions of `mine subgroups` on the terms of free text."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from dmql.backend.columns import ColumnType
from dmql.common.sql import sql
from dmql.context import Context
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import report_unrelated_text
from dmql.mining.subgroups.conditions import BinCondition, Descriptor, build_descriptor
from dmql.mining.subgroups.spec import SubgroupTarget
from dmql.preprocessing import text_features
from dmql.preprocessing.transform import project_attributes
from dmql.statistics.term_counts import build_quartile_label

_MAX_TERMS = 40
_DOUBLE = ColumnType("DOUBLE")


def build_term_descriptors(
    texts: Sequence[Attribute], target: SubgroupTarget, spec: MiningSpec, context: Context, *, needs_significance: bool
) -> list[Descriptor]:
    """Return a boolean descriptor for each of the terms that `target` depends on most."""
    term_lists = list(map(text_features.to_term_list, texts))
    # The target is a column, since a window cannot order by a subquery over a remote table.
    rows = project_attributes(spec.rows, [*spec.rows.attributes, Attribute("dmql_target", target.value, _DOUBLE)])
    label = sql("dmql_target") if target.is_proportion else build_quartile_label(sql("dmql_target"))
    selected = text_features.select_terms(
        term_lists, label, rows, context, max_count=_MAX_TERMS, needs_significance=needs_significance
    )
    sources = {text_features.get_source_name(term_list) for _, term_list in selected}
    report_unrelated_text([text.name for text in texts if text.name not in sources], target.name, context)
    return [build_descriptor(text_features.to_term_indicator(*pair)) for pair in selected]


def iter_term_conditions(test: str, index: int, values: pa.Array) -> Iterator[BinCondition]:
    """Yield `test` for the descriptor at `index`, whose bins are the booleans `values`.

    The absence of a term holds for nearly all rows, so it would defeat pruning and describe little.
    """
    for bin_index, has_term in enumerate(values.to_pylist()):
        if has_term:
            yield BinCondition(test, index, bin_index, bin_index + 1, 0)
