"""Translates the tables, joins and subqueries that a single source can evaluate into remote relations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

from sqlglot import exp

from dmql.backend.columns import Column, ColumnType
from dmql.common.sql import Expression, iter_conjuncts, sql, to_column, with_alias
from dmql.connectors.connector import Connector, TypeFamily
from dmql.connectors.expression_translator import ExpressionTranslator, NotPushableError, RemoteTerm
from dmql.connectors.index_predicates import FilterTranslator
from dmql.connectors.select_analysis import get_where_condition, has_only_clauses, is_plain_join, list_sources


class PushdownContext(Protocol):
    """The services of the embedded database that pushdown needs."""

    def resolve_table(self, reference: exp.Table) -> RemoteRelation | None: ...

    def evaluate_constant(self, constant: Expression) -> tuple[object, ColumnType]: ...

    def describe_query(self, query: Expression) -> tuple[Column, ...]: ...

    def can_be_aggregate(self, function: str) -> bool: ...

    def generate_alias(self) -> str: ...

    def is_same_timezone(self, source: Connector) -> bool: ...

    def fetch_table(
        self, source: Connector, query: str, types: Sequence[ColumnType], *, is_scan: bool = False
    ) -> Expression:
        """Return a local table with the rows of `query`, in columns `c1`, `c2` and so on.

        `is_scan` means that no grouping or limit reduces the source's rows.
        """


@dataclass(frozen=True)
class RemoteField:
    qualifier: str
    name: str
    term: RemoteTerm
    type: ColumnType
    is_hidden: bool = False
    """True for the right side's copy of a `using` column, which resolves only by its qualified name."""


@dataclass(frozen=True)
class RemoteRelation:
    """The rows of `select … from tables where conditions` at one source, followed by the local `filters`."""

    context: PushdownContext
    source: Connector
    tables: str
    fields: tuple[RemoteField, ...]
    conditions: tuple[str, ...] = ()
    filters: tuple[tuple[str, Expression], ...] = ()
    """Each filter's table alias and condition, innermost first."""
    grouping_table: str | None = None
    """Replaces `tables` when that is a single table grouped by expressions."""

    def find_field(self, reference: exp.Column) -> RemoteField | None:
        name, qualifier = reference.name.lower(), reference.table.lower()
        named = (field for field in self.fields if field.name.lower() == name)
        matches = [field for field in named if (field.qualifier == qualifier if qualifier else not field.is_hidden)]
        return matches[0] if len(matches) == 1 and not reference.db and not reference.is_star else None

    def _translate_column(self, reference: exp.Column) -> RemoteTerm | None:
        return field.term if (field := self.find_field(reference)) else None

    @cached_property
    def translator(self) -> ExpressionTranslator:
        evaluate, is_same_timezone = self.context.evaluate_constant, partial(self.context.is_same_timezone, self.source)
        return ExpressionTranslator(self.source.dialect, self._translate_column, evaluate, is_same_timezone)

    def translate_filter(self, condition: Expression) -> str:
        return FilterTranslator(self.translator).translate_filter(condition)

    def infer_types(self, expressions: Sequence[Expression]) -> list[ColumnType]:
        """Return the DuckDB types of `expressions`."""
        aliases = {id(field): f"f{index}" for index, field in enumerate(self.fields)}
        nulls = [with_alias(cast_to_type(exp.null(), field.type), aliases[id(field)]) for field in self.fields]

        def rename_column(node: Expression) -> Expression:
            return to_column(aliases[id(self.find_field(node))]) if isinstance(node, exp.Column) else node

        selected = [expression.transform(rename_column) for expression in expressions]
        query = sql("select $selected from (select $nulls)", selected=selected, nulls=nulls)
        return [column.type for column in self.context.describe_query(query)]

    def push_filter(self, condition: Expression | None) -> tuple[RemoteRelation, list[Expression]]:
        """Return the relation with the pushable conjuncts of `condition` added, and the remaining conjuncts."""
        pushed, residual = [], []
        for conjunct in iter_conjuncts(condition):
            try:
                pushed.append(self.translate_filter(conjunct))
            except NotPushableError:
                residual.append(conjunct)
        return replace(self, conditions=(*self.conditions, *pushed)), residual

    def build_query(self, selected: Sequence[str], key_count: int = 0, limit: int | None = None) -> str:
        """Return remote SQL for `selected`, grouped by the first `key_count` of them."""
        columns = ", ".join(f"{text} as c{number}" for number, text in enumerate(selected, 1))
        where = f"\nwhere {' and '.join(self.conditions)}" if self.conditions else ""
        group_by = f"\ngroup by {', '.join(map(str, range(1, key_count + 1)))}" if key_count else ""
        return f"select {columns}\nfrom {self.tables}{where}{group_by}" + ("" if limit is None else f"\nlimit {limit}")

    def to_subquery(self, *, is_distinct: bool = False) -> RemoteRelation:
        """Return the relation as one table with no conditions, as the right side of an outer join requires."""
        alias = self.context.generate_alias()
        selected: list[str] = []

        def select_column(text: str) -> str:
            selected.append(text)
            return f"{alias}.c{len(selected)}"

        fields = []
        for field in self.fields:
            key = field.term.index_key and replace(field.term.index_key, sql=select_column(field.term.index_key.sql))
            term = replace(field.term, sql=select_column(field.term.sql), value=None, index_key=key)
            fields.append(replace(field, term=term))
        tables = f"({self.build_query(selected, len(selected) if is_distinct else 0)}) as {alias}"
        return replace(self, tables=tables, fields=tuple(fields), conditions=(), grouping_table=None)


def cast_to_type(value: Expression, column_type: ColumnType) -> Expression:
    return exp.Cast(this=value, to=exp.DataType.build(column_type.name, dialect="duckdb"))


def translate_item(item: Expression, context: PushdownContext) -> RemoteRelation | None:
    """Translate a table or a subquery if it is entirely at one source."""
    if item.alias_column_names or not has_only_clauses(item, "this", "db", "catalog", "alias"):
        return None
    rows = None
    if isinstance(item, exp.Table):
        rows = context.resolve_table(item)
    elif isinstance(item, exp.Subquery) and isinstance(item.this, exp.Select):
        rows = _translate_select(item.this, context)
    qualifier = item.alias_or_name.lower() or f"unnamed {context.generate_alias()}"
    return rows and replace(rows, fields=tuple(replace(field, qualifier=qualifier) for field in rows.fields))


def translate_from(select: exp.Select, context: PushdownContext) -> RemoteRelation | None:
    """Translate the entire `from` clause if one source can evaluate it."""
    items = [translate_item(item, context) for item in list_sources(select)]
    rows = items[0] if items else None
    for join, right in zip(select.args.get("joins") or (), items[1:], strict=True):
        if not (rows and right and right.source is rows.source and is_plain_join(join)):
            return None
        try:
            rows = _translate_join(rows, right, join)
        except NotPushableError:
            return None
    return rows


def _translate_join(left: RemoteRelation, right: RemoteRelation, join: exp.Join) -> RemoteRelation:
    if left.filters or right.filters:
        raise NotPushableError
    if (join.side and not isinstance(join.this, exp.Table)) or " join " in right.tables:
        right = right.to_subquery()
    shared = {name.name.lower() for name in join.args.get("using") or ()}
    fields = (*left.fields, *(replace(field, is_hidden=field.name.lower() in shared) for field in right.fields))
    rows = replace(left, fields=fields, conditions=(*left.conditions, *right.conditions), grouping_table=None)
    tests = [to_column(name).eq(to_column(name, right.fields[0].qualifier)) for name in sorted(shared)]
    if on := join.args.get("on"):
        tests.append(on)
    condition = " and ".join(map(rows.translate_filter, tests)) or "1 = 1"
    return replace(rows, tables=f"{left.tables}\n{'left' if join.side else 'inner'} join {right.tables} on {condition}")


def _translate_select(select: exp.Select, context: PushdownContext) -> RemoteRelation | None:
    """Translate `select` if it only filters and projects, so that it merges into the enclosing query."""
    if (distinct := select.args.get("distinct")) and not distinct.args.get("on"):
        return _translate_distinct(select, context)
    is_simple = has_only_clauses(select, "expressions", "from_", "joins", "where")
    if not is_simple or (rows := translate_from(select, context)) is None:
        return None
    rows, residual = rows.push_filter(get_where_condition(select))
    if select.expressions == [exp.Star()] and not select.args.get("joins"):
        alias = list_sources(select)[0].alias_or_name
        return replace(rows, filters=(*rows.filters, *((alias, part) for part in residual)))
    try:
        fields = tuple(field for selected in select.expressions for field in _translate_projection(selected, rows))
    except NotPushableError:
        return None
    has_distinct_names = len({field.name.lower() for field in fields}) == len(fields)
    return replace(rows, fields=fields) if has_distinct_names and not residual and not rows.filters else None


def _translate_distinct(select: exp.Select, context: PushdownContext) -> RemoteRelation | None:
    """Translate `select distinct` as a grouped subquery, so that counting its rows transfers only the count."""
    projection = select.copy()
    projection.set("distinct", None)
    rows = _translate_select(projection, context)
    if rows is None or rows.filters or any(field.term.family is TypeFamily.OPAQUE for field in rows.fields):
        return None
    fields = tuple(replace(field, term=replace(field.term, index_key=None)) for field in rows.fields)
    return replace(rows, fields=fields).to_subquery(is_distinct=True)


def _translate_projection(selected: Expression, rows: RemoteRelation) -> list[RemoteField]:
    if selected == exp.Star():
        return [field for field in rows.fields if not field.is_hidden]
    value = selected.unalias()
    if isinstance(value, exp.Column) and (field := rows.find_field(value)):
        return [replace(field, name=selected.alias or field.name, is_hidden=False)]
    term = rows.translator.translate_term(value)
    if not selected.alias or term.family is TypeFamily.NULL:
        raise NotPushableError
    return [RemoteField("", selected.alias, term, rows.infer_types([value])[0])]
