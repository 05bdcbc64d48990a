"""Builds a model's scoring SQL in stages, each of which defines columns that later stages read.

A large model has tens of thousands of terms, so these functions take ownership of their arguments without copying.
"""

import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce
from itertools import count
from math import isqrt

from sqlglot import exp

from dmql.common.sql import Expression, sql, to_identifier, to_literal, to_table_ref
from dmql.preprocessing.encoding import format_label

Label = str | int | float | bool

_PREFIX = "dmql_"
_MAX_OPERANDS = 50
"""Databases limit expression depth and the number of function arguments."""
_MIN_LOGIT = -600
"""PostgreSQL raises an error if `exp` underflows."""
_DOUBLE_ARRAY = exp.DataType.build("double[]", "duckdb")


def quote_label(label: Label) -> str:
    return "'" + label.replace("'", "''") + "'" if isinstance(label, str) else format_label(label)


def to_double(value: float) -> Expression:
    """Return an exact double literal. The exponent keeps databases from parsing a decimal or an integer.

    Not every database has infinity or NaN, so they become the largest double and NULL.
    """
    if math.isnan(value):
        return exp.cast(exp.Null(), "double")
    digits = repr(min(abs(float(value)), sys.float_info.max))
    literal = exp.Literal(this=digits if "e" in digits else f"{digits.removesuffix('.0')}e0", is_string=False)
    return exp.Neg(this=literal) if value < 0 else literal


def to_integer(value: int) -> Expression:
    return exp.Literal(this=str(value), is_string=False)


def build_sum(terms: Sequence[Expression]) -> Expression:
    """Return the parenthesized sum of `terms`."""
    return _reduce_in_chunks(terms or [to_double(0)], lambda chunk: exp.Paren(this=reduce(_build_addition, chunk)))


def build_product(factors: Sequence[Expression]) -> Expression:
    return reduce(lambda left, right: exp.Mul(this=left, expression=right), factors)


def build_case(cases: Sequence[tuple[Expression, Expression]], default: Expression) -> Expression:
    """Return `case when … then … else … end`, or `default` if `cases` is empty."""
    if not cases:
        return default
    return exp.Case(ifs=[exp.If(this=test, true=value) for test, value in cases], default=default)


def build_is_null(value: Expression) -> Expression:
    return exp.Is(this=value, expression=exp.Null())


class ScoringQueryBuilder:
    def __init__(
        self, values: Mapping[str, Expression], dialect: str | None = None, non_null: Collection[str] = ()
    ) -> None:
        """`values` maps attribute names to double or text expressions; those in `non_null` are never NULL.

        With a `dialect`, the SQL is for export and uses only portable constructs.
        """
        self.dialect = dialect
        self.assumed_non_null: set[str] = set()
        """The attributes of `non_null` for which the SQL omits NULL handling."""
        self._non_null = non_null
        self._column_ids = count(1)
        self._stages: list[list[Expression]] = []
        self._names = dict(zip(values, (column.name for column in self.add_stage([*values.values()])), strict=True))

    def get_column(self, attribute: str) -> Expression:
        return exp.Column(this=exp.Identifier(this=self._names[attribute], quoted=False))

    def is_nullable(self, attribute: str) -> bool:
        if attribute in self._non_null:
            self.assumed_non_null.add(attribute)
        return attribute not in self._non_null

    def add_stage(self, expressions: Sequence[Expression]) -> list[Expression]:
        """Compute `expressions` once, and return a column reference for each. Copy a reference to reuse it."""
        names = [exp.Identifier(this=f"{_PREFIX}{next(self._column_ids)}", quoted=False) for _ in expressions]
        if names:
            self._stages.append([exp.Alias(this=value, alias=n) for value, n in zip(expressions, names, strict=True)])
        return [exp.Column(this=name.copy()) for name in names]

    def add_double_stage(self, numbers: Sequence[Expression]) -> list[Expression]:
        """Add a stage of doubles. In PostgreSQL, an expression of literals would be a slow numeric."""
        if self.dialect == "postgres":
            numbers = [exp.Cast(this=number, to=exp.DataType.build("double")) for number in numbers]
        return self.add_stage(numbers)

    def build_index(self, value: Expression, choices: Sequence[Label]) -> Expression:
        """Return the 0-based index of `value` in `choices`, or `len(choices)` for NULL and other values."""
        if self.dialect or not choices:
            cases = [exp.If(this=to_literal(choice), true=to_integer(i)) for i, choice in enumerate(choices)]
            return exp.Case(this=value, ifs=cases, default=to_integer(len(choices))) if cases else to_integer(0)
        array = exp.Array(expressions=list(map(to_literal, choices)))
        return sql("coalesce(list_position($array, $value) - 1, $count)", array=array, value=value, count=len(choices))

    def build_lookup(self, index: Expression, numbers: Sequence[float]) -> Expression:
        """Return an expression for `numbers[index]`."""
        if self.dialect:
            return exp.Cast(this=build_switch(index, list(map(to_double, numbers))), to=exp.DataType.build("double"))
        # One string literal parses much faster than a list of numeric literals.
        array = exp.Cast(this=exp.Literal.string(repr(list(map(float, numbers)))), to=_DOUBLE_ARRAY.copy())
        return exp.Anonymous(this="list_extract", expressions=[array, _build_addition(index.copy(), to_integer(1))])

    def build_max(self, columns: Sequence[Expression]) -> Expression:
        """Return the maximum of `columns`, which must not be NULL."""

        def build_greatest(chunk: Sequence[Expression]) -> Expression:
            name = "max" if self.dialect == "sqlite" else "greatest"
            return exp.Anonymous(this=name, expressions=list(chunk)) if len(chunk) > 1 else chunk[0]

        return _reduce_in_chunks([operand.copy() for operand in columns], build_greatest)

    def build_argmax(self, columns: Sequence[Expression]) -> Expression:
        """Return the index of the largest of `columns`; the first one on a tie."""
        (maximum,) = self.add_stage([self.build_max(columns)])
        cases = [exp.If(this=operand.copy(), true=to_integer(i)) for i, operand in enumerate(columns)]
        return self.add_stage([exp.Case(this=maximum, ifs=cases)])[0]

    def build_softmax(self, logits: Sequence[Expression]) -> list[Expression]:
        """Return the probabilities for the unnormalized log probabilities `logits`."""
        logits = self.add_double_stage(logits)
        (maximum,) = self.add_stage([self.build_max(logits)])
        template = "case when $logit - $max < $min_logit then 0e0 else exp($logit - $max) end"
        weights = self.add_stage([sql(template, logit=logit, max=maximum, min_logit=_MIN_LOGIT) for logit in logits])
        (normalizer,) = self.add_stage([build_sum([weight.copy() for weight in weights])])
        return [exp.Div(this=weight, expression=normalizer.copy(), typed=True) for weight in weights]

    def build_query(self, source: Expression | None, selected: Sequence[Expression]) -> exp.Select:
        """Return a query that selects `selected` from `source` and all stages. Call it once, last."""
        stages = []
        for index, computed in enumerate(self._stages, 1):
            stage = exp.Select(expressions=[exp.Star(), *computed] if source else computed)
            if source:
                stage.set("from_", exp.From(this=source))
            self._prevent_inlining(stage)
            name = f"{_PREFIX}stage_{index}"
            stages.append(exp.CTE(this=stage, alias=exp.TableAlias(this=to_identifier(name))))
            source = to_table_ref(name)
        query = exp.Select(expressions=list(selected), from_=exp.From(this=source) if source else None)
        if stages:
            query.set("with_", exp.With(expressions=stages))
        return query

    def _prevent_inlining(self, stage: exp.Select) -> None:
        """Add an optimization fence, or these databases inline the expressions of `stage` at every use."""
        if self.dialect in ("postgres", "sqlite"):
            stage.set("offset", exp.Offset(expression=to_integer(0)))
        elif self.dialect == "mysql":
            stage.set("limit", exp.Limit(expression=to_integer(2**63 - 1)))


def build_switch(index: Expression, choices: Sequence[Expression]) -> Expression:
    """Return `choices[index]` in portable SQL. A long list becomes a two-level CASE."""
    step = max(_MAX_OPERANDS // 2, isqrt(len(choices)))
    groups: list[tuple[Expression, Expression]] = []
    for start in range(0, len(choices), step):
        cases = [exp.If(this=to_integer(i), true=value) for i, value in enumerate(choices[start : start + step], start)]
        is_within = exp.LT(this=index.copy(), expression=to_integer(start + step))
        groups.append((is_within, exp.Case(this=index.copy(), ifs=cases)))
    return build_case(groups[:-1], groups[-1][1])


def _build_addition(left: Expression, right: Expression) -> Expression:
    return exp.Add(this=left, expression=right)


def _reduce_in_chunks(terms: Sequence[Expression], join: Callable[[Sequence[Expression]], Expression]) -> Expression:
    while len(terms) > _MAX_OPERANDS:
        terms = [join(terms[start : start + _MAX_OPERANDS]) for start in range(0, len(terms), _MAX_OPERANDS)]
    return join(terms)
