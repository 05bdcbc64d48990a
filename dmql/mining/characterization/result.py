"""Builds the generalized relation, which has the merged rows of each class and their weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dmql.catalog.hierarchies import format_member
from dmql.common.arrays import to_arrow, to_numpy
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.row_source import KeySelector, RowSource
from dmql.common.sql import make_case, quote_identifier, sql
from dmql.common.text import format_count, format_percentage
from dmql.context import Context
from dmql.errors import Error
from dmql.mining.attribute_selection import resolve_result_names
from dmql.mining.characterization.count_cache import CountCache
from dmql.mining.characterization.group_counts import AttributeLevel
from dmql.mining.characterization.induction import select_level_columns
from dmql.mining.characterization.information import Codes, combine_codes
from dmql.mining.characterization.spec import NOISE, WEIGHTS, MineDescription
from dmql.olap.crosstab import TOTAL_KEYS

MAX_CROSSTAB_CELLS = 1_000_000
_MAX_CLASSES_IN_NOTE = 8


class GeneralizedRelation:
    def __init__(
        self, node: MineDescription, levels: Sequence[AttributeLevel], cache: CountCache, context: Context
    ) -> None:
        self._node, self._levels, self._cache, self._context = node, levels, cache, context
        columns = select_level_columns(levels, cache, node.spec)
        reserved = ["count", *(["class", *WEIGHTS] if node.is_comparison else WEIGHTS[:1]), *node.measures.names]
        names = resolve_result_names(list(columns), reserved, context)
        self._attributes = dict(zip(names, columns.values(), strict=True))
        self._columns = ({"class": cache.classes.level} if node.is_comparison else {}) | self._attributes

    def build_table(self, pivot: str | None) -> ResultTable:
        """`pivot` is the lowercase name of the attribute to pivot on."""
        classes, is_comparison = self._cache.classes, self._node.is_comparison
        merged = self._cache.merge_rows(list(self._columns.values()))
        counts, columns = merged.counts, dict(zip(self._columns, merged.members, strict=True))
        class_codes = merged.codes[0] if is_comparison else np.zeros(len(counts), np.int64)
        class_sizes = np.bincount(class_codes, counts).astype(np.int64)[class_codes]
        columns |= {"count": to_arrow(counts), "t_weight": to_arrow(counts / class_sizes)}
        formats = {"count": ",", "t_weight": PERCENT_FORMAT}
        if is_comparison:
            if classes.names:
                columns["class"] = pa.chunked_array([classes.names], pa.string()).take(columns["class"])
            row_codes = combine_codes(merged.codes[1:], len(counts))
            d_weights = counts / np.bincount(row_codes, counts)[row_codes]
            columns |= {"d_weight": to_arrow(d_weights), "lift": to_arrow(d_weights / (class_sizes / counts.sum()))}
            formats |= {"d_weight": PERCENT_FORMAT, "lift": ".2f"}
        columns |= zip(self._node.measures.names, merged.measures, strict=True)
        order = np.lexsort((-counts, class_codes))
        rows = pa.table(columns).take(to_arrow(order))
        self._report_class_sizes(rows, class_codes[order], class_sizes[order])
        codes = {name: column[order] for name, column in zip(self._columns, merged.codes, strict=True)}
        return ResultTable(
            self._drop_noise(rows, class_sizes[order]),
            formats=formats,
            view_names=("rules", "crosstab"),
            metadata=self._build_rule_metadata() | self._build_crosstab_metadata(rows, codes, pivot),
            display="crosstab" if pivot else "table",
            subject=classes.level.name if is_comparison and not classes.names else "",
            levels=tuple((level.name, level.index) for level in self._levels),
            row_source=self._describe_source_rows(),
        )

    def _describe_source_rows(self) -> RowSource:
        classes, members = self._cache.classes, {name: level.definition.sql for name, level in self._columns.items()}
        if self._node.is_comparison and classes.names:
            template, column = "$column = $index", members["class"]
            members["class"] = make_case(
                (sql(template, column=column, index=index), name) for index, name in enumerate(classes.names)
            )
        return RowSource(classes.rows.table.this, tuple(KeySelector(*entry) for entry in members.items()))

    def _report_class_sizes(self, rows: pa.Table, classes: Codes, class_sizes: NDArray[np.int64]) -> None:
        starts = np.unique(classes, return_index=True)[1]
        note, context = f"{format_count(int(class_sizes[starts].sum()), 'row')} read", self._context
        if self._node.is_comparison:
            sizes = dict.fromkeys(self._cache.classes.names, 0)
            sizes |= zip(rows["class"].take(to_arrow(starts)).to_pylist(), class_sizes[starts].tolist(), strict=True)
            if len(sizes) > _MAX_CLASSES_IN_NOTE:
                note += f", in {len(sizes):,} classes"
            elif sizes:
                note += f": {', '.join(f'{size:,} in {format_member(name)}' for name, size in sizes.items())}"
            if len(starts) == 1:
                context.add_note("only one class has rows, so there is nothing to compare it with")
        context.notes.insert(0, note)

    def _drop_noise(self, rows: pa.Table, class_sizes: NDArray[np.int64]) -> pa.Table:
        if not (noise := self._node.spec.options[NOISE]):
            return rows
        sizes, inverse = np.unique(class_sizes, return_inverse=True)
        min_counts = np.array([-(-noise.numerator * size // noise.denominator) for size in sizes.tolist()], np.int64)
        visible = np.flatnonzero(to_numpy(rows["count"]) >= min_counts[inverse])
        if hidden := rows.num_rows - len(visible):
            threshold = format_percentage(float(noise))
            self._context.add_note(f"{format_count(hidden, 'row')} under {threshold} hidden as noise")
        return rows.take(to_arrow(visible))

    def _build_rule_metadata(self) -> dict[str, Any]:
        # A concept above the attribute's raw values is matched with `in`, as in a statement.
        concepts = {name for name, level in self._attributes.items() if level.index and name != level.definition.name}
        operators = {name: "in" if name in concepts else "=" for name in self._attributes}
        names, level = self._cache.classes.names, self._cache.classes.level
        if not self._node.is_comparison:
            return {"operators": operators, "class_name": names[0]}
        is_expression = not level.name.isidentifier() and not self._node.spec.scan.get_attribute(level.name)
        subject = "class" if names else f"({level.name})" if is_expression else quote_identifier(level.name)
        return {"operators": operators, "class_prefix": f"{subject} {'in' if level.index else '='}"}

    def _build_crosstab_metadata(self, rows: pa.Table, codes: dict[str, Codes], key: str | None) -> dict[str, Any]:
        """`rows` is the complete relation, so that totals and weights include the rows that are not displayed."""
        node, columns, names = self._node, self._columns, list(self._columns)
        default = names[0] if node.is_comparison else names[-1] if len(names) > 1 else None
        pivot = next((name for name in names if key in (name.lower(), columns[name].name.lower())), default)
        labels = [name for name in names if name != pivot]
        row_codes = combine_codes([codes[name] for name in labels], rows.num_rows)
        column_codes = codes[pivot] if pivot else np.zeros(rows.num_rows, np.int64)
        metadata = {"relation": rows, "labels": labels, "pivot": pivot, "measures": node.measures.names}
        metadata["codes"] = pa.table({"row": to_arrow(row_codes), "column": to_arrow(column_codes)})
        metadata["has_weights"] = node.is_comparison and pivot == names[0]
        if not (key or (node.spec.display and node.spec.display.key == "crosstab")):
            return metadata
        height, width = len(np.unique(row_codes)), len(np.unique(column_codes))
        if pivot and height * width > MAX_CROSSTAB_CELLS:
            size = f"{height:,} rows of {width:,} cells"
            message = f"the crosstab would have {size}, and the maximum is {MAX_CROSSTAB_CELLS:,} cells"
            raise Error(message, hint="display it as a table, or generalize further")
        if node.measures.outputs:
            for total, margin in zip(TOTAL_KEYS, (labels, [pivot] if pivot else [], []), strict=True):
                merged = self._cache.merge_rows([columns[name] for name in margin])
                metadata[total] = pa.table(merged.measures, node.measures.names)
        return metadata
