"""Caches the cells of one cuboid, so that coarser groupings can be merged from them without a rescan."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
from sqlglot import exp

from dmql.backend.columns import Column
from dmql.common.sql import Expression, make_and, sql, to_column, to_literal, with_alias
from dmql.context import Context
from dmql.logical.relations import Relation
from dmql.olap.cuboid_query import KEY_PREFIX, build_cuboid_query
from dmql.olap.dimensions import CubeAxis, Slice
from dmql.olap.star_schema import BoundCube


@dataclass(frozen=True, eq=False)
class CuboidSpec:
    """The query that computes a cuboid from the fact rows."""

    cube: BoundCube
    keys: dict[Expression, str]
    """Maps each expression over the fact rows to its column in the cuboid."""
    slices: tuple[Slice, ...]
    query: Expression

    def can_answer(self, axes: Sequence[CubeAxis], slices: tuple[Slice, ...]) -> bool:
        """Return whether this cuboid can answer `axes` and `slices`. Slices are only ever appended."""
        keys = [key for axis in axes for key in axis.keys]
        filters = [sliced.condition for sliced in slices[len(self.slices) :]]
        if not self.cube.measures.is_additive:
            return not filters and set(keys) == set(self.keys)
        return all(self.rewrite_expression(expression) is not None for expression in (*keys, *filters))

    def rewrite_expression(self, expression: Expression) -> Expression | None:
        """Rewrite `expression` over the cuboid's columns, or return None if it needs other data."""
        if expression in self.keys:
            return to_column(self.keys[expression])
        rewritten = expression.transform(lambda node: to_column(self.keys[node]) if node in self.keys else node)
        is_covered = all(column.name.startswith(KEY_PREFIX) for column in rewritten.find_all(exp.Column))
        return rewritten if is_covered and not rewritten.find(exp.Select) else None


@dataclass(frozen=True, eq=False)
class Cuboid:
    spec: CuboidSpec
    rows: pa.Table

    @property
    def num_rows(self) -> int:
        return int(self.rows.num_rows)

    def build_select(self, expressions: list[Expression], slices: tuple[Slice, ...], context: Context) -> Expression:
        """Return a query over the cells within `slices`, valid until the statement ends."""
        filters = [self.rewrite_expression(sliced.condition) for sliced in slices[len(self.spec.slices) :]]
        cells = context.database.register_temp_view(self.rows)
        # Arrow keeps the labels of an ENUM but loses their order.
        if any(pa.types.is_dictionary(column.type) for column in self.rows.schema):
            columns = context.describe_query(self.spec.query)
            typed = [with_alias(_restore_enum_type(column), column.name) for column in columns]
            cells = exp.Subquery(this=sql("select $typed from $cells", typed=typed, cells=cells))
        template = "select $expressions from $cells where $filter"
        return sql(template, expressions=expressions, cells=cells, filter=make_and(filters))

    def rewrite_expression(self, expression: Expression) -> Expression:
        rewritten = self.spec.rewrite_expression(expression)
        assert rewritten is not None
        return rewritten


def build_cuboid_spec(cube: BoundCube, axes: Sequence[CubeAxis], slices: tuple[Slice, ...]) -> CuboidSpec:
    keys, query = build_cuboid_query(cube, axes, [sliced.condition for sliced in slices])
    return CuboidSpec(cube, keys, slices, query)


def find_level_members(
    level: Expression, texts: Sequence[str], rows: Relation, cuboid: Cuboid | None, context: Context
) -> set[str]:
    """Return those of `texts` that are members of `level`. Use `cuboid` to avoid a scan if possible."""

    def build_member_list(member: Expression) -> Expression:
        template = "list(distinct cast($member as text)) filter (where cast($member as text) in ($texts))"
        return sql(template, member=member, texts=list(map(to_literal, texts)))

    if cuboid and (rewritten := cuboid.spec.rewrite_expression(level)) is not None:
        members = set(context.fetch_row(cuboid.build_select([build_member_list(rewritten)], (), context))[0] or ())
        if not cuboid.spec.slices or members.issuperset(texts):
            return members
    return set(context.fetch_row(rows.build_select(build_member_list(level)))[0] or ())


def _restore_enum_type(stored: Column) -> Expression:
    if not stored.type.name.startswith("ENUM"):
        return to_column(stored.name)
    return exp.Cast(this=to_column(stored.name), to=exp.DataType.build(stored.type.name, dialect="duckdb"))
