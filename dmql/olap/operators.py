"""Defines the logical node of a cuboid, and the operators that aggregate, reuse and merge its cells."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyarrow as pa
from sqlglot import exp

from dmql.common.result_table import ResultTable
from dmql.common.sql import Expression, sql, with_alias
from dmql.context import Context
from dmql.olap.crosstab import TOTAL_KEYS, build_pivot_table, pivot_cells
from dmql.olap.cuboid_cache import Cuboid, CuboidSpec, build_cuboid_spec
from dmql.olap.cuboid_query import name_axis_columns
from dmql.olap.dimensions import CubeAxis, NavigationNode
from dmql.olap.row_sources import describe_cell_rows
from dmql.olap.star_schema import BoundCube
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator, Query

CELLS_KEY = "cells"
"""The key in `ResultTable.metadata` of the cells to cache for the next OLAP operation."""


@dataclass(frozen=True)
class ComputeCuboid(NavigationNode):
    cube: BoundCube
    has_totals: bool
    cached: Cuboid | None = field(repr=False, compare=False)
    """The cells of the last result, if the source has not changed since."""

    @cached_property
    def cuboid_spec(self) -> CuboidSpec:
        """The cells from which the result is merged: the cached ones, if they suffice."""
        if self.cached and self.cached.spec.can_answer(self.axes, self.slices):
            return self.cached.spec
        return build_cuboid_spec(self.cube, self.axes, self.slices)

    @property
    def column_axis(self) -> CubeAxis | None:
        """The axis whose members are the columns of the pivot table or crosstab."""
        return self.pivot or (self.axes[-1] if self.axes and self.has_totals else None)

    @property
    def row_axes(self) -> list[CubeAxis]:
        return [axis for axis in self.axes if axis is not self.column_axis]

    @property
    def margins(self) -> list[list[CubeAxis]]:
        """The axes of the row totals, the column totals and the grand total."""
        return [self.row_axes, [self.column_axis], []] if self.column_axis and self.has_totals else []


def plan_cuboid(node: ComputeCuboid, backend: Backend, context: Context) -> MergeCells:
    spec, cached = node.cuboid_spec, node.cached
    cells = ReuseCells(cached.num_rows, cached) if cached and cached.spec is spec else _plan_aggregation(spec)
    margins = () if node.cube.measures.is_additive else node.margins
    totals = tuple(_plan_aggregation(build_cuboid_spec(node.cube, axes, node.slices)) for axes in margins)
    return MergeCells(cells, totals, node)


def _plan_aggregation(spec: CuboidSpec) -> Operator[Cuboid]:
    return AggregateFacts(Query(spec.query), spec)


@dataclass(frozen=True)
class AggregateFacts(Operator[Cuboid]):
    input: Query
    spec: CuboidSpec = field(repr=False)

    def execute(self, context: Context) -> Cuboid:
        return Cuboid(self.spec, self.input.run(context))


@dataclass(frozen=True)
class ReuseCells(Operator[Cuboid]):
    """Emits the cached cells, without reading the source."""

    cell_count: int
    cuboid: Cuboid = field(repr=False)

    def execute(self, context: Context) -> Cuboid:
        return self.cuboid


@dataclass(frozen=True)
class MergeCells(Operator[ResultTable]):
    """Merges cells up to the levels of `node`, and pivots them."""

    input: Operator[Cuboid]
    totals: tuple[Operator[Cuboid], ...]
    """The cells of each margin, if the measures are not additive."""
    node: ComputeCuboid

    def execute(self, context: Context) -> ResultTable:
        node, cuboid, measures = self.node, self.input.run(context), self.node.cube.measures.outputs
        rows = self._merge_members(cuboid, node.axes, context)
        if not rows.num_rows:
            note = "no rows match the slices; `compute cube` clears them" if node.slices else "the cube has no rows"
            context.add_note(note)
        formats = {measure.name: "," for measure in measures if measure.type.is_integer}
        table = ResultTable(rows, formats=formats, key_count=rows.num_columns - len(measures))
        key_axes = node.row_axes if node.pivot else node.axes
        table = replace(
            table, row_source=describe_cell_rows(node.cube, key_axes, node.slices, has_measures=not node.pivot)
        )
        metadata = {CELLS_KEY: cuboid.rows}
        if (axis := node.column_axis) is None:
            return replace(table, view_names=("crosstab",), metadata=metadata)
        labels = name_axis_columns(node.row_axes, node.cube)
        ranks = [_build_dense_rank(_list_sort_keys(cuboid, axes)) for axes in (node.row_axes, [axis])]
        members = map(cuboid.rewrite_expression, [*labels.values(), *(level.sql for _, level in axis.columns)])
        keys = {f"dmql_{index}": key for index, key in enumerate([*ranks, *members])}
        pivoted = pivot_cells(self._merge_cells(cuboid, node.axes, keys, context), list(labels), axis, measures)
        if node.pivot:
            table = replace(build_pivot_table(pivoted, len(labels)), key_count=len(labels), row_source=table.row_source)
        if not node.margins:
            return replace(table, metadata=metadata)
        sources = [total.run(context) for total in self.totals] or [cuboid] * len(node.margins)
        for key, source, axes in zip(TOTAL_KEYS, sources, node.margins, strict=True):
            metadata[key] = self._merge_members(source, axes, context).select(node.cube.measures.names)
        metadata |= {"pivoted": pivoted, "label_count": len(labels)}
        return replace(table, view_names=("crosstab",), metadata=metadata, display="crosstab")

    def _merge_members(self, cuboid: Cuboid, axes: Sequence[CubeAxis], context: Context) -> pa.Table:
        columns = name_axis_columns(axes, self.node.cube)
        keys = {name: cuboid.rewrite_expression(member) for name, member in columns.items()}
        return self._merge_cells(cuboid, axes, keys, context)

    def _merge_cells(
        self, cuboid: Cuboid, axes: Sequence[CubeAxis], keys: dict[str, Expression], context: Context
    ) -> pa.Table:
        """Return `keys` and the measures, grouped and sorted by `axes`."""
        measures = self.node.cube.measures
        columns = [*keys.items(), *zip(measures.names, measures.merges, strict=True)]
        query = cuboid.build_select([with_alias(value, name) for name, value in columns], self.node.slices, context)
        if axes:
            query.set("group", exp.Group(expressions=_list_sort_keys(cuboid, axes)))
            query.set("order", exp.Order(expressions=_list_sort_keys(cuboid, axes)))
        return context.fetch_table(query)


def _list_sort_keys(cuboid: Cuboid, axes: Iterable[CubeAxis]) -> list[Expression]:
    return [cuboid.rewrite_expression(key) for key in dict.fromkeys(key for axis in axes for key in axis.keys)]


def _build_dense_rank(keys: list[Expression]) -> Expression:
    rank = sql("dense_rank() over ()")
    rank.set("order", exp.Order(expressions=keys) if keys else None)
    return sql("$rank - 1", rank=rank)
