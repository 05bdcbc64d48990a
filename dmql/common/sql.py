"""Builds SQL as sqlglot trees, so that user-supplied names and values are never interpolated into SQL text."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import cache

import sqlglot
from sqlglot import exp
from sqlglot.generators.duckdb import DuckDBGenerator

Expression = exp.Expr
SqlValue = str | int | float | Decimal | bool | None
type SqlArgument = Expression | SqlValue | list[Expression]

_DUCKDB = sqlglot.Dialect.get_or_raise("duckdb")
_OPERATOR_TYPES = (exp.Binary, exp.Unary, exp.Predicate)
_SCALAR_TYPES = frozenset({str, bool, type(None)})
_LINE_WIDTH = 88
_new_object = object.__new__


def sql(template: str, /, **arguments: SqlArgument) -> Expression:
    """Return `template` with each `$name` replaced by its argument: a tree, a list of trees, or a constant.

    `template` must never contain user input.
    """
    placeholders: list[Expression] = []
    tree = copy_tree(_parse_template(template), placeholders)
    for placeholder in placeholders:
        argument = arguments[placeholder.name]
        if isinstance(argument, list):
            placeholder.replace([copy_tree(element) for element in argument])
            continue
        replacement = copy_tree(argument) if isinstance(argument, Expression) else to_literal(argument)
        if isinstance(replacement, _OPERATOR_TYPES) and isinstance(placeholder.parent, _OPERATOR_TYPES):
            replacement = exp.Paren(this=replacement)
        placeholder.replace(replacement)
    return tree


def copy_tree(tree: Expression, placeholders: list[Expression] | None = None) -> Expression:
    """Copy `tree` without comments, faster than `tree.copy()`. Append its placeholders to `placeholders`."""
    root = _new_object(type(tree))
    root.parent = root.arg_key = root.index = None
    queue = [(tree, root)]
    for node, copy in queue:
        copy.comments = copy._hash = None
        copy._type, copy._meta = node._type, node._meta and dict(node._meta)
        arguments = copy.args = node.args.copy()
        if placeholders is not None and type(node) is exp.Placeholder:
            placeholders.append(copy)
        for key, value in arguments.items():
            if type(value) is list:
                elements = arguments[key] = value.copy()
                for index, element in enumerate(value):
                    if isinstance(element, Expression):
                        child = elements[index] = _new_object(type(element))
                        child.parent, child.arg_key, child.index = copy, key, index
                        queue.append((element, child))
            elif type(value) not in _SCALAR_TYPES and isinstance(value, Expression):
                child = arguments[key] = _new_object(type(value))
                child.parent, child.arg_key, child.index = copy, key, None
                queue.append((value, child))
    return root


@cache
def _parse_template(template: str) -> Expression:
    return sqlglot.parse_one(template, read="duckdb")


def to_literal(value: SqlValue) -> Expression:
    """Return `value` as a literal. A float is cast from its repr, since a bare `0.1` would be a DECIMAL."""
    if isinstance(value, float):
        return exp.Cast(this=exp.Literal.string(repr(float(value))), to=exp.DataType(this=exp.DType.DOUBLE))
    if isinstance(value, Decimal):
        return exp.Literal.number(f"{value:f}")
    return exp.Literal(this=value, is_string=True) if type(value) is str else exp.convert(value)


def quote_spark_string(value: str) -> str:
    """Quote `value` for Spark, which expands `${…}` in strings and treats backslashes by session settings."""
    is_plain = value.isprintable() and not any(token in value for token in ("'", "\\", "${"))
    return f"'{value}'" if is_plain else f"cast(x'{value.encode().hex()}' as string)"


def to_identifier(name: str) -> exp.Identifier:
    return exp.Identifier(this=name, quoted=True)


def to_column(name: str, table: str | None = None) -> Expression:
    return exp.Column(this=to_identifier(name), table=to_identifier(table) if table else None)


def to_table_ref(*path: str) -> Expression:
    """Return a table reference for `path`: an optional catalog, an optional schema, and the name."""
    return exp.Table(**dict(zip(("this", "db", "catalog"), map(to_identifier, reversed(path)), strict=False)))


def with_alias(expression: Expression, name: str) -> Expression:
    return exp.Alias(this=copy_tree(expression), alias=to_identifier(name))


def to_table_alias(name: str) -> exp.TableAlias:
    return exp.TableAlias(this=to_identifier(name))


def to_subquery(query: Expression, alias: str) -> Expression:
    """Wrap `query` as a subquery named `alias`, without copying it."""
    return exp.Subquery(this=query, alias=to_table_alias(alias))


def make_case(branches: Iterable[tuple[Expression, Expression | SqlValue]], default: SqlArgument = None) -> Expression:
    """Return a CASE expression for the (condition, value) pairs in `branches`."""
    ifs = [
        exp.If(this=copy_tree(condition), true=copy_tree(value) if isinstance(value, Expression) else to_literal(value))
        for condition, value in branches
    ]
    fallback = copy_tree(default) if isinstance(default, Expression) else exp.convert(default)
    return exp.Case(ifs=ifs, default=fallback) if ifs else fallback


def add_group_by(query: Expression, key_count: int) -> Expression:
    """Group `query` by its first `key_count` columns, by ordinal, since an alias may equal a column name."""
    if key_count:
        query.set("group", exp.Group(expressions=[exp.convert(index + 1) for index in range(key_count)]))
    return query


def make_and(conditions: Iterable[Expression]) -> Expression:
    return exp.and_(*(list(map(copy_tree, conditions)) or [exp.true()]), copy=False)


def make_or(conditions: Iterable[Expression]) -> Expression:
    return exp.or_(*(list(map(copy_tree, conditions)) or [exp.false()]), copy=False)


def iter_conjuncts(condition: Expression | None) -> Iterator[Expression]:
    if isinstance(condition, exp.And | exp.Paren):
        for operand in condition.iter_expressions():
            yield from iter_conjuncts(operand)
    elif condition is not None:
        yield condition


def get_clauses(node: Expression) -> set[str]:
    return {name for name, value in node.args.items() if value}


class _InliningGenerator(DuckDBGenerator):
    """Writes `(select * from t) as x` as `t as x`. DuckDB binds the star at about 20 µs per column, used or not."""

    def subquery_sql(self, expression: exp.Subquery, sep: str = " AS ") -> str:
        if table := _find_scanned_table(expression):
            return f"{self.sql(table)}{sep}{self.sql(expression, 'alias')}"
        return super().subquery_sql(expression, sep)


def _find_scanned_table(subquery: exp.Subquery) -> exp.Table | None:
    """Return `t` if `subquery` is `(select * from t) as x` in a `from` clause. In a select list, that is a scalar."""
    query, is_source = subquery.this, isinstance(subquery.parent, exp.From | exp.Join | exp.Table)
    if not is_source or get_clauses(subquery) != {"this", "alias"} or get_clauses(query) != {"expressions", "from_"}:
        return None
    table = query.args["from_"].this
    table = table.this if get_clauses(table) == {"this"} and isinstance(table.this, exp.Table) else table
    is_named = isinstance(table, exp.Table) and isinstance(table.this, exp.Identifier)
    is_plain = is_named and get_clauses(table) <= {"this", "db", "catalog"} and query.expressions == [exp.Star()]
    return table if is_plain else None


def to_sql(tree: Expression, *, pretty: bool = False, inlines_scans: bool = False) -> str:
    """Return `tree` as DuckDB SQL. If `pretty` is true, each clause and subquery starts a new line."""
    # The generator may mutate the tree.
    tree = copy_tree(tree)
    for select in list(tree.find_all(exp.Select)) if pretty else ():
        select.set("expressions", _wrap_select_list(select.expressions))
    generator_type, error_level = _InliningGenerator if inlines_scans else DuckDBGenerator, sqlglot.ErrorLevel.IGNORE
    generator = generator_type(dialect=_DUCKDB, pretty=pretty, comments=False, unsupported_level=error_level)
    return generator.generate(tree, copy=False)


def _wrap_select_list(expressions: list[Expression]) -> list[Expression]:
    """Pack `expressions` into lines without splitting any; sqlglot would put each CASE branch on its own."""
    lines: list[str] = []
    for text in map(to_sql, expressions):
        if lines and len(lines[-1]) + len(text) < _LINE_WIDTH:
            lines[-1] += f", {text}"
        else:
            lines.append(text)
    return [exp.Var(this=line) for line in lines]


def quote_identifier(name: str) -> str:
    """Return `name`, quoted only if SQL would not read it as a column."""
    return name if name.isidentifier() and not _is_keyword(name.lower()) else to_sql(to_identifier(name))


def _is_keyword(word: str) -> bool:
    if word in _DUCKDB.generator_class.RESERVED_KEYWORDS:
        return True
    if (token := _DUCKDB.tokenizer_class.KEYWORDS.get(word.upper())) is None:
        return False
    # Parsing a word that starts a statement, such as `comment`, would log a warning.
    if token in _DUCKDB.parser_class.STATEMENT_PARSERS or token in _DUCKDB.tokenizer_class.COMMANDS:
        return True
    try:
        return not isinstance(_parse_template(f"{word} >= 1").this, exp.Column)
    except sqlglot.ParseError:
        return True


def find_aggregate(expression: Expression) -> Expression | None:
    """Return the first aggregate call known to sqlglot that is outside windows and subqueries."""
    calls = expression.find_all(exp.AggFunc)
    return next((call for call in calls if not call.find_ancestor(exp.Window, exp.Select)), None)
