"""Traces each column of a scan, through views and subqueries, to the joined tables that it is computed from."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from sqlglot import exp

from dmql.backend.error_translation import SqlError
from dmql.binder.view_expansion import IS_MATERIALIZED, can_repeat_rows, expand_views, replace_table
from dmql.common.sql import (
    Expression,
    copy_tree,
    find_aggregate,
    get_clauses,
    sql,
    to_column,
    to_identifier,
    to_table_alias,
    with_alias,
)
from dmql.context import Context
from dmql.logical.relations import Scan
from dmql.logical.scan_builder import list_from_tables
from dmql.olap.star_schema import ROW_ID_PREFIX

type Origin = frozenset[frozenset[str]]
"""For each column that a value reads, the keys of the tables that have it: one, or several for a `using` column."""

JOINED_ROW: Origin = frozenset({frozenset({""})})
"""The origin of a value that belongs to no single table, such as a window function's. No join repeats it."""

_TABLE_KEY = "table_key"
_ROW_CLAUSES = {"expressions", "from_", "joins", "where", "order", "limit", "offset", "qualify", "sample", "windows"}
"""With only these clauses, each row of a `select` comes from one joined row."""


class JoinLineage:
    """A joined table is any `from` item other than a plain `select` over a join, which is traced in turn."""

    def __init__(self, scan: Scan, context: Context) -> None:
        self._scan, self._context = scan, context
        self._query = expand_views(scan.to_query(), context)
        self.table_names: dict[str, str] = {}
        """The name of each joined table, by its key. It is empty if the scan has no join."""
        self._has_join = False
        """False if every join is inside one of the tables, such as a grouped subquery."""
        origins = self._trace_select(self._query) if _is_plain_join(self._query) else []
        self.origins = {column.key: origin for column, origin in zip(scan.attributes, origins, strict=False)}

    def find_repeated_tables(self, keys: Collection[str]) -> set[str]:
        """Return those of `keys` that have a row in several joined rows. This reads the join."""
        query = copy_tree(self._query)
        if not (keys and self._has_join) or not (numbered := self._add_row_ids(query, keys)):
            return set()
        if self._context.is_plan_only:
            self._context.add_note("this plan assumes that the join repeats no row; `explain analyze` checks")
            return set()
        tests = [sql("count($id) > count(distinct $id)", id=to_column(ROW_ID_PREFIX + key)) for key in numbered]
        results = self._context.fetch_row(replace(self._scan, source=query).build_select(*tests))
        return {key for key, is_repeated in zip(numbered, results, strict=True) if is_repeated}

    def build_numbered_scan(self, keys: Collection[str]) -> Scan:
        """Return the scan with a row number for each table in `keys`, in columns that its schema does not list."""
        query = copy_tree(self._query)
        return replace(self._scan, source=query) if self.table_names and self._add_row_ids(query, keys) else self._scan

    def _trace_select(self, select: Expression) -> list[Origin]:
        """Return the origin of each result column of `select`, and mark its joined tables with their keys."""
        tables = list_from_tables(select, include_filters=False)
        for index, table in enumerate(tables):
            if not table.alias_or_name:
                table.set("alias", to_table_alias(f"subquery_{index + 1}"))
        self._has_join |= len(tables) > 1 or any(item.find(exp.Explode, exp.Unnest) for item in select.expressions)
        scope = _Scope()
        for table in tables:
            star = exp.Column(this=exp.Star(), table=to_identifier(table.alias_or_name))
            names = self._list_column_names([star], select)
            origins = self._trace_table(table, len(names), is_nested=select is not self._query)
            scope.tables[table.alias_or_name.lower()] = dict(zip(names, origins, strict=True))
        outputs: list[Origin] = []
        for index, projection in enumerate(select.expressions):
            is_star = projection.is_star or projection.find(exp.Columns)
            if is_star or projection.find(exp.Explode, exp.Unnest):
                # A projection may reference the aliases before it.
                names = self._list_column_names(select.expressions[: index + 1], select)[len(outputs) :]
                outputs += scope.trace_star(projection, names) if is_star else [JOINED_ROW] * len(names)
            else:
                outputs.append(scope.trace_expression(projection))
                scope.aliases[projection.alias.lower()] = outputs[-1]
        return outputs

    def _trace_table(self, table: Expression, column_count: int, *, is_nested: bool) -> list[Origin]:
        if isinstance(table, exp.Subquery) and not table.args.get("pivots"):
            if isinstance(table.this, exp.Table | exp.Subquery):
                table.set("this", exp.select("*").from_(exp.Subquery(this=table.this), copy=False))
            if _is_plain_join(table.this) and self._is_valid_query(table.this):
                return self._trace_select(table.this)
        key = table.meta[_TABLE_KEY] = f"#{len(self.table_names)}"
        # An alias inside a view means nothing to the view's users.
        self.table_names[key] = ((is_nested and table.name) or table.alias_or_name).lower()
        return [frozenset({frozenset({key})})] * column_count

    def _list_column_names(self, projections: Sequence[Expression], select: Expression) -> list[str]:
        source, expressions = copy_tree(select).args, list(map(copy_tree, projections))
        query = exp.Select(expressions=expressions, from_=source["from_"], joins=source.get("joins"))
        return [column.name.lower() for column in self._context.describe_query(query)]

    def _is_valid_query(self, query: Expression) -> bool:
        """Return false for a lateral table, such as `unnest(items)`, which has rows of its own for each joined row."""
        try:
            self._context.describe_query(query)
        except SqlError:
            return False
        return True

    def _add_row_ids(self, select: Expression, keys: Collection[str]) -> list[str]:
        """Append to `select` the row number of each table in `keys`, and return the keys of those that it has."""
        added: dict[str, list[str]] = {}
        for table in list_from_tables(select, include_filters=False):
            alias, key = table.alias_or_name.lower(), table.meta.get(_TABLE_KEY)
            if key is None:
                added[alias] = self._add_row_ids(table.this, keys)
            elif key in keys and self._number_rows(table, key, select):
                added[alias] = [key]
        numbered = [key for table_keys in added.values() for key in table_keys]
        # The other columns keep their positions, which `order by 2` and a list of column aliases rely on.
        for projection in select.expressions:
            if projection.is_star and (star := projection.find(exp.Star)):
                qualifier = projection.text("table").lower()
                for key in added.get(qualifier, []) if qualifier else numbered:
                    star.append("except_", to_column(ROW_ID_PREFIX + key))
        for key in numbered:
            select.append("expressions", to_column(ROW_ID_PREFIX + key))
        return numbered

    def _number_rows(self, table: Expression, key: str, select: Expression) -> bool:
        added = [with_alias(sql("row_number() over ()"), ROW_ID_PREFIX + key)]
        # `*` omits the pseudocolumn `rowid`.
        pseudocolumn = table.alias_or_name.lower(), "rowid"
        if any((column.table.lower(), column.name.lower()) == pseudocolumn for column in select.find_all(exp.Column)):
            added.append(to_column("rowid"))
        unjoined = table.copy()
        unjoined.set("joins", None)
        if not self._is_valid_query(numbered := sql("select *, $added from $table", added=added, table=unjoined)):
            return False
        table.set("pivots", None)
        table.set("sample", None)
        replace_table(table, numbered, [])
        return True


class _Scope:
    """The origins of the names that the projections of one `select` can reference."""

    def __init__(self) -> None:
        self.tables: dict[str, dict[str, Origin]] = {}
        self.aliases: dict[str, Origin] = {}

    def trace_expression(self, expression: Expression) -> Origin:
        if expression.find(exp.Window):
            return JOINED_ROW
        origins = []
        for column in expression.find_all(exp.Column):
            names = [part.name.lower() for part in column.parts]
            if qualifier := next((name for name in reversed(names[:-1]) if name in self.tables), None):
                origins.append(self.tables[qualifier].get(names[names.index(qualifier) + 1], JOINED_ROW))
            elif column.parent_select is expression.parent_select:  # In a subquery, its own tables come first.
                origins.append(self._trace_name(names[0], "") or self.aliases.get(names[0], frozenset()))
        return frozenset().union(*origins) or JOINED_ROW

    def trace_star(self, projection: Expression, names: Sequence[str]) -> Iterator[Origin]:
        """Yield the origin of each of `names`, the columns that `projection` expands to."""
        star, qualifier = projection.find(exp.Star) or exp.Star(), projection.text("table").lower()
        modifiers = {item.alias.lower(): item for key in ("replace", "rename") for item in star.args.get(key) or ()}
        counts, seen = Counter(names), Counter[str]()
        for name in names:
            candidates = self._list_candidates(name, qualifier)
            if name in modifiers:
                yield self.trace_expression(modifiers[name])
            elif len(candidates) == counts[name]:
                yield candidates[seen[name]]
            else:  # The qualifier may be a struct.
                yield self._trace_name(name, qualifier) or self._trace_name(qualifier, "") or JOINED_ROW
            seen[name] += 1

    def _list_candidates(self, name: str, qualifier: str) -> list[Origin]:
        tables = (columns for alias, columns in self.tables.items() if qualifier in ("", alias))
        return [columns[name] for columns in tables if name in columns]

    def _trace_name(self, name: str, qualifier: str) -> Origin | None:
        if len(candidates := self._list_candidates(name, qualifier)) < 2:
            return next(iter(candidates), None)
        return frozenset({frozenset(key for origin in candidates for keys in origin for key in keys)})


def _is_plain_join(query: Expression) -> bool:
    """Return whether `query` has a join, at any depth, and only selects and projects its rows."""
    if not isinstance(query, exp.Select) or query.meta.get(IS_MATERIALIZED) or not can_repeat_rows(query):
        return False
    is_aggregation = any(find_aggregate(copy_tree(projection)) for projection in query.expressions)
    return "from_" in get_clauses(query) and get_clauses(query) <= _ROW_CLAUSES and not is_aggregation
