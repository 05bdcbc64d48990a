"""Stores how a named result derived its items, so that `predict` can derive them from other rows."""

from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import Struct
from sqlglot import exp

from dmql.common.arrays import to_arrow
from dmql.common.sql import Expression, to_literal, to_sql
from dmql.context import Context
from dmql.logical.patterns import BasketLayout
from dmql.logical.relations import ROWS_ALIAS
from dmql.logical.spec import MiningSpec
from dmql.mining.associations.item_encoding import Transactions
from dmql.mining.scoring.model_json import decode_model_json, translate_model_errors
from dmql.preprocessing.input_schema import InputSchema, build_input_schema
from dmql.preprocessing.lineage import trace_lineage

_VERSION = 1


class SourceExpression(Struct, frozen=True):
    """An expression in DuckDB's dialect and the names of the input columns that it reads."""

    name: str
    sql: str
    inputs: tuple[str, ...] = msgspec.field(name="reads")


class ItemSource(SourceExpression, frozen=True):
    prefix: str
    is_list: bool
    is_primary: bool = msgspec.field(name="is_bought")


class ItemSchema(Struct, frozen=True):
    version: int
    keys: tuple[SourceExpression, ...]
    items: tuple[ItemSource, ...]
    labels: dict[str, str]
    """The text that `label` displays for each code."""
    preparation: InputSchema | None = None
    """For rules mined from a prepared view, the steps that derive its changed columns from raw rows."""
    best_sellers: tuple[str, ...] = ()
    """The items as text, by descending support."""
    default_supports: tuple[float, ...] = ()
    """The support of each of `best_sellers`, if they act as rules with an empty antecedent."""

    @property
    def has_one_item_column(self) -> bool:
        """Whether the items are the values of one column, or the names of one-hot encoded columns."""
        return len(self.items) == 1 if self.items[0].is_primary else not any(item.prefix for item in self.items)

    def is_consistent(self) -> bool:
        """Return whether the fields agree, which they may not in a corrupt file."""
        has_supports = len(self.default_supports) in (0, len(self.best_sellers))
        is_preparation_valid = not self.preparation or self.preparation.is_consistent()
        has_distinct_keys = len({key.name.lower() for key in self.keys}) == len(self.keys)
        is_valid = self.items and has_supports and has_distinct_keys and is_preparation_valid
        return bool(self.version == _VERSION and is_valid)


def serialize_item_schema(
    layout: BasketLayout,
    transactions: Transactions,
    spec: MiningSpec,
    context: Context,
    max_best_sellers: int | None = None,
    *,
    has_default_rules: bool = False,
) -> bytes:
    dictionary, baskets = transactions.dictionary, transactions.baskets

    def serialize_source(name: str, expression: Expression) -> tuple[str, str, tuple[str, ...]]:
        expression = exp.paren(expression)
        for placeholder in list(expression.find_all(exp.Placeholder)):
            if isinstance(value := context.get_parameter(placeholder.name, spec.span), str | int | float):
                placeholder.replace(to_literal(value))
        inputs = {column.name for column in find_input_columns(expression) if spec.scan.get_attribute(column.name)}
        return name, to_sql(expression.this), tuple(sorted(inputs))

    labels = {}
    if dictionary.raw_texts is not None:
        pairs = zip(dictionary.raw_texts, dictionary.texts, strict=True)
        labels = {code: label for code, label in pairs if code != label}
    keys = tuple(SourceExpression(*serialize_source(key.name, key.value)) for key in layout.keys)
    items = tuple(
        ItemSource(*serialize_source(column.attribute, column.sql), column.prefix, column.is_list, column.is_primary)
        for column in dictionary.columns
    )
    preparation = _build_preparation((*keys, *items), spec, context)
    schema = ItemSchema(_VERSION, keys, items, labels, preparation)
    codes = np.argsort(-baskets.item_counts, kind="stable")[: np.count_nonzero(baskets.item_counts)][:max_best_sellers]
    if schema.has_one_item_column and len(codes):
        texts = dictionary.text_array.take(to_arrow(codes)).to_pylist()
        supports = (baskets.item_counts[codes] / baskets.basket_count).tolist() if has_default_rules else []
        schema = msgspec.structs.replace(schema, best_sellers=tuple(texts), default_supports=tuple(supports))
    return msgspec.json.encode(schema)


def _build_preparation(sources: Sequence[SourceExpression], spec: MiningSpec, context: Context) -> InputSchema | None:
    lineage = trace_lineage(spec.rows, context)
    inputs = {name.lower() for source in sources for name in source.inputs}
    changed = inputs & {step.column.lower() for step in lineage.steps}
    attributes = [attribute for attribute in spec.scan.attributes if attribute.key in changed]
    return build_input_schema(attributes, lineage.rows, context, lineage.steps) if attributes else None


def deserialize_item_schema(name: str, model: str | None) -> ItemSchema:
    with translate_model_errors(f"`{name}`"):
        return decode_model_json(model or "", ItemSchema, version=_VERSION)


def find_input_columns(expression: Expression) -> list[exp.Column]:
    """Return the references in `expression` to columns of the input rows, excluding those to lookup tables."""
    columns = expression.find_all(exp.Column)
    return [column for column in columns if column.table == ROWS_ALIAS or not column.find_ancestor(exp.Select)]
