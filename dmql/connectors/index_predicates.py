"""Derives predicates on stored columns, which a source can answer from its indexes.

A column's template hides it from the source's planner. The exact predicate implies the derived one, so adding the
latter to a filter changes the plan but not the rows.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta

from sqlglot import exp

from dmql.common.sql import Expression
from dmql.connectors.connector import TypeFamily
from dmql.connectors.expression_translator import COMPARISONS, ExpressionTranslator, NotPushableError, RemoteTerm

_MIRRORED_OPERATORS = {"=": "=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
# These exceed the rounding error of a single-precision float, and any UTC offset.
_RELATIVE_MARGIN, _ABSOLUTE_MARGIN, _TIME_MARGIN = 1e-6, 1e-44, timedelta(days=1)


@dataclass(frozen=True)
class FilterTranslator:
    translator: ExpressionTranslator

    def translate_filter(self, node: Expression) -> str:
        """Translate a `where` or `on` condition. It may be false where `node` is NULL, so it must not be negated."""
        exact = self.translator.translate_condition(node)
        implied = self._derive_filter(node)
        return f"({exact} and {implied})" if implied else exact

    def _derive_filter(self, node: Expression) -> str | None:
        node = node.unnest() if isinstance(node, exp.Paren) else node
        if isinstance(node, exp.And | exp.Or):
            operands = [(operand, self._derive_filter(operand)) for operand in node.flatten()]
            if not any(implied for _, implied in operands):
                return None
            terms = (implied or self.translator.translate_condition(operand) for operand, implied in operands)
            return f"({f' {node.key} '.join(terms)})"
        try:
            predicates = self._derive_predicates(node)
        except NotPushableError, OverflowError:
            return None
        return f"({' and '.join(predicates)})" if predicates else None

    def _derive_predicates(self, node: Expression) -> list[str]:
        coerce = self.translator.coerce_comparands
        if isinstance(node, exp.Between):
            column, low, high = coerce([node.this, node.args["low"], node.args["high"]])
            return self._derive_bound(column, ">=", low) + self._derive_bound(column, "<=", high)
        if isinstance(node, exp.In):
            column, *members = coerce([node.this, *node.expressions])
            return self._derive_membership(column, members)
        if (operator := COMPARISONS.get(type(node))) not in _MIRRORED_OPERATORS:
            return []
        left, right = coerce([node.this, node.expression])
        if left.value is not None:
            left, operator, right = right, _MIRRORED_OPERATORS[operator], left
        if operator != "=":
            return self._derive_bound(left, operator, right)
        return self._derive_membership(left, [right]) if right.value is not None else _derive_join(left, right)

    def _derive_bound(self, column: RemoteTerm, operator: str, constant: RemoteTerm) -> list[str]:
        key, value = column.index_key, constant.value
        # An index on text is in the order of its collation.
        if key is None or value is None or column.family is TypeFamily.TEXT:
            return []
        if key.is_approximate:
            sign = 1 if operator.startswith("<") else -1
            if isinstance(value, date):
                value += sign * _TIME_MARGIN
            elif isinstance(value, float):
                value += sign * (abs(value) * _RELATIVE_MARGIN + _ABSOLUTE_MARGIN)
            constant = self.translator.build_literal(value, constant.family)
        return [f"{key.sql} {operator} {constant.sql}"]

    def _derive_membership(self, column: RemoteTerm, members: Sequence[RemoteTerm]) -> list[str]:
        key = column.index_key
        if key is None or any(member.value is None for member in members):
            return []
        if key.is_approximate:
            is_single = len(members) == 1
            return [bound for side in ("<=", ">=") if is_single for bound in self._derive_bound(column, side, *members)]
        literals = [member.sql for member in members]
        if column.family is TypeFamily.TEXT:
            values = (str(member.value) for member in members)
            valid = (value for value in values if re.fullmatch(key.literal_pattern, value, re.DOTALL))
            literals = [key.literal_template.format(self.translator.dialect.quote_string(value)) for value in valid]
        return [f"{key.sql} in ({', '.join(literals)})" if literals else "1 = 0"]


def _derive_join(left: RemoteTerm, right: RemoteTerm) -> list[str]:
    keys = [term.index_key for term in (left, right) if term.index_key]
    if not keys or any(key.is_approximate for key in keys):
        return []
    if left.family is TypeFamily.TEXT and (len(keys) < 2 or keys[0].domain != keys[1].domain):
        return []
    return [" = ".join((term.index_key or term).sql for term in (left, right))]
