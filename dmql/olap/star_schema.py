"""Defines a bound cube, and joins the fact table of its star or snowflake schema to the dimension tables."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace

from sqlglot import exp

from dmql.catalog.cubes import DimensionTable
from dmql.common.sql import Expression, sql, to_column, to_subquery, to_table_alias, to_table_ref, with_alias
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Attribute, Relation, Scan, find_attribute
from dmql.logical.scan_builder import build_scan
from dmql.olap.levels import Level
from dmql.olap.partial_aggregates import MeasurePlan

ROW_ID_PREFIX = "dmql_row_id_"
"""Followed by the key of a joined table, it names the column that identifies that table's rows."""

_FACTS = "dmql_facts"


@dataclass(frozen=True)
class _DimensionJoin:
    """One table of a dimension and the foreign key that references it."""

    dimension: str
    """The dimension's lowercase name."""
    table: DimensionTable
    alias: str
    rows: Scan
    parent_alias: str
    foreign_key: Attribute
    key_count: int


@dataclass(frozen=True)
class _DimensionColumn:
    dimension: str
    alias: str
    name: str


class StarSchema:
    """Each fact appears once and keeps its column names. A conflicting column becomes `dimension.name`."""

    def __init__(self, facts: Scan, dimensions: Sequence[DimensionTable], context: Context) -> None:
        self.facts = self.rows = facts
        self.dimensions = dimensions
        self._row_id_aliases: Collection[str] = ()
        self._joins = [join for table in dimensions for join in _iter_joins(table, table.name, facts, None, context)]
        columns = [column for table in dimensions for column in _iter_level_columns(table, table.name, table.name)]
        self._columns = _assign_column_names(columns, facts)
        self.aliases = {join.alias.lower() for join in self._joins}
        if dimensions:
            query = self.join_dimensions(facts.to_query(), [dimension.name.lower() for dimension in dimensions])
            qualified = {
                (owner.lower(), level.name.lower()): name
                for name, level in reversed(self._columns.items())
                for owner in (level.alias.rpartition(".")[2], level.dimension)
            }
            joins = ", ".join(f"{join.alias} by {join.foreign_key.name}" for join in self._joins)
            tables = (*facts.tables, *(join.table.table.lower() for join in self._joins))
            qualified |= facts.qualified_names
            self.rows = Scan(f"{facts.text}, with {joins}", query, context.describe_query(query), qualified, tables)

    def with_row_ids(self, facts: Scan, aliases: Collection[str], context: Context) -> StarSchema:
        """Return this schema over `facts`, with a row identifier for each dimension table in `aliases`."""
        star = copy(self)
        star.facts = star.rows = facts
        star._row_id_aliases = aliases  # noqa: SLF001
        if self.dimensions:
            query = star.join_dimensions(facts.to_query(), [dimension.name.lower() for dimension in self.dimensions])
            star.rows = replace(self.rows, source=query, schema=context.describe_query(query))
        return star

    def get_levels(self, dimension: str) -> tuple[Level, ...]:
        """Return the levels of the dimension table `dimension`, or an empty tuple if there is none."""
        paths = {
            name: dict.fromkeys([column.name, f"{column.alias.rpartition('.')[2]}.{column.name}", name])
            for name, column in self._columns.items()
            if column.dimension.lower() == dimension.lower()
        }
        # A name that several levels share identifies none of them, so those levels go by their qualified names.
        counts = Counter(path.lower() for names in paths.values() for path in names)
        unique = {name: [path for path in names if counts[path.lower()] == 1] for name, names in paths.items()}
        return tuple(Level(tuple(names or [name]), to_column(name)) for name, names in unique.items())

    def find_table(self, column: str) -> str | None:
        """Return the lowercase alias of the dimension table that has `column`, or None for a fact column."""
        return self._columns[column].alias.lower() if column in self._columns else None

    def get_foreign_key(self, dimension: str) -> Attribute:
        """Return the fact column that holds the key of `dimension`."""
        return next(join.foreign_key for join in self._joins if join.dimension == dimension)

    def get_key_count(self, dimension: str) -> int:
        return next(join.key_count for join in self._joins if join.dimension == dimension)

    def join_dimensions(self, facts: Expression, dimensions: Collection[str]) -> Expression:
        """Return the query `facts` extended with the columns of `dimensions`."""
        columns = [
            with_alias(to_column(level.name, level.alias), name)
            for name, level in self._columns.items()
            if level.dimension.lower() in dimensions
        ]
        columns += [
            with_alias(to_column(join.table.key, join.alias), ROW_ID_PREFIX + join.alias.lower())
            for join in self._joins
            if join.alias.lower() in self._row_id_aliases and join.dimension in dimensions
        ]
        query = sql("select dmql_facts.*, $columns from $facts", columns=columns, facts=to_subquery(facts, _FACTS))
        query.set("joins", [_build_join(join) for join in self._joins if join.dimension in dimensions])
        return query


@dataclass(frozen=True, eq=False)
class BoundCube:
    name: str
    star: StarSchema
    where: Expression | None
    rows: Relation
    """The joined facts that satisfy `where`."""
    measures: MeasurePlan

    def __str__(self) -> str:
        return f"{self.name} ({self.measures})"


def scan_table(name: str, context: Context) -> Scan:
    return build_scan(sql("select * from $table", table=to_table_ref(name)), name, context)


def find_foreign_key(dimension: DimensionTable, rows: Scan) -> Attribute:
    """Return the column of `rows` that holds the key of `dimension`, preferring one named after it."""
    name, key = dimension.name, dimension.key
    suffixes = dict.fromkeys([f"_{key}", "_key", "_id", "key", "id", " key", " id"])
    choices = [stem + suffix for stem in dict.fromkeys([name, name.removesuffix("s")]) for suffix in suffixes]
    # A bare `id` in the fact table is its own primary key.
    same_name = [] if key.lower() in ("id", "key") else [key]
    choices += [name, *same_name] if name.lower() != dimension.table.lower() else [*same_name, name]
    if attribute := next(filter(None, map(rows.get_attribute, choices)), None):
        return attribute
    expected = " or ".join(f"`{choice}`" for choice in dict.fromkeys([*same_name, f"{name}_key", f"{name}_id"]))
    hint = f"name its foreign key column {expected}"
    raise Error(f"no column of {rows.text} refers to the dimension `{name}`", hint=hint)


def _iter_joins(
    table: DimensionTable, alias: str, parent: Scan, parent_join: _DimensionJoin | None, context: Context
) -> Iterator[_DimensionJoin]:
    rows = scan_table(table.table, context)
    dimension, parent_alias = (parent_join.dimension, parent_join.alias) if parent_join else (alias.lower(), _FACTS)
    key_count = _count_keys(table, rows, context)
    join = _DimensionJoin(dimension, table, alias, rows, parent_alias, find_foreign_key(table, parent), key_count)
    yield join
    for entry in table.columns:
        if isinstance(entry, DimensionTable):
            yield from _iter_joins(entry, f"{alias}.{entry.name}", rows, join, context)


def _assign_column_names(columns: Sequence[_DimensionColumn], facts: Scan) -> dict[str, _DimensionColumn]:
    counts = Counter([fact.key for fact in facts.attributes] + [column.name.lower() for column in columns])
    used, by_name = {attribute.key for attribute in facts.attributes}, {}
    for column in columns:
        name = column.name
        if counts[name.lower()] > 1:
            choices = f"{column.dimension}.{name}", f"{column.alias}.{name}", f"{column.alias}.{name}_1"
            name = next(choice for choice in choices if choice.lower() not in used)
        used.add(name.lower())
        by_name[name] = column
    return by_name


def _iter_level_columns(table: DimensionTable, alias: str, dimension: str) -> Iterator[_DimensionColumn]:
    """Skip the key of a snowflaked table that has a name column, as `city` is for `city_key`."""
    names = {entry.lower() for entry in table.columns if isinstance(entry, str)}
    if alias == dimension or names.isdisjoint({table.table.lower(), f"{table.table.lower()}_name", "name"}):
        yield _DimensionColumn(dimension, alias, table.key)
    for entry in table.columns:
        if isinstance(entry, str):
            yield _DimensionColumn(dimension, alias, entry)
        else:
            yield from _iter_level_columns(entry, f"{alias}.{entry.name}", dimension)


def _count_keys(table: DimensionTable, rows: Scan, context: Context) -> int:
    key = find_attribute(rows.attributes, table.key, None)
    query = (
        "select count(*), max(frequency), min(cast(dmql_key as text)) filter (where frequency > 1) "
        "from (select $key as dmql_key, count(*) as frequency from $rows where $key is not null group by 1)"
    )
    count, max_frequency, duplicate = context.fetch_row(rows.build_query(query, key=key.sql))
    if count and max_frequency > 1:
        hint = "facts would be counted more than once; list the key first, or remove the duplicates"
        raise Error(f"`{key.name}` is not a unique key of {rows.text}: the value {duplicate} is duplicated", hint=hint)
    return int(count)


def _build_join(join: _DimensionJoin) -> exp.Join:
    primary, foreign = to_column(join.table.key, join.alias), to_column(join.foreign_key.name, join.parent_alias)
    key = find_attribute(join.rows.attributes, join.table.key, None)
    # Compared as numbers, the keys 007 and 7 would both match a fact and count it twice.
    is_mixed = key.type.is_text != join.foreign_key.type.is_text
    template = "cast($primary as text) = cast($foreign as text)" if is_mixed else "$primary = $foreign"
    rows = to_table_ref(join.table.table)
    rows.set("alias", to_table_alias(join.alias))
    return exp.Join(this=rows, side="LEFT", on=sql(template, primary=primary, foreign=foreign))
