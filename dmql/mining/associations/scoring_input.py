"""Reads the baskets of `predict` and `evaluate`, deriving their items as those of the model were derived."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import pyarrow as pa
import sqlglot
from sqlglot import exp

from dmql.backend.error_translation import locate_sql_errors
from dmql.common.arrays import to_string_array
from dmql.common.sql import Expression, quote_identifier, sql, to_column, to_identifier, to_literal, to_table_ref
from dmql.context import Context
from dmql.errors import Error, attach_span
from dmql.logical.patterns import ROW_NUMBER
from dmql.logical.plan import ScoringNode
from dmql.logical.relations import Attribute, Relation
from dmql.mining.associations import item_schema
from dmql.mining.associations.input_layout import find_basket_columns, find_item_columns, pad_empty_list, unnest_items
from dmql.mining.associations.item_schema import ItemSchema, ItemSource, SourceExpression
from dmql.physical.operators import Operator, Query
from dmql.preprocessing.input_schema import bind_input_schema
from dmql.preprocessing.lineage import trace_lineage
from dmql.preprocessing.transform import project_attributes

_ITEMS_SQL = """
select basket, item, dense_rank() over (order by basket) - 1 as basket_index
from (
  select distinct basket, coalesce(label, code) as item
  from (select basket, unnest($padded) as code from (select $basket as basket, $codes as codes from $rows))
    left join $labels using (code)
  where basket is not null
)
order by basket_index, item
"""


@dataclass(frozen=True)
class PrepareBaskets(Operator[pa.Table]):
    """Applies the mined view's preparation steps, which may scan the input to validate it, and then reads items."""

    scoring: ScoringNode
    schema: ItemSchema = field(repr=False)

    def execute(self, context: Context) -> pa.Table:
        scoring = replace(self.scoring, input=_apply_preparation(self.schema, self.scoring, context))
        return _plan_query(self.schema, scoring, context).run(context)


def plan_basket_items(schema: ItemSchema, scoring: ScoringNode, context: Context) -> Operator[pa.Table]:
    """Emit the distinct `basket`, `item` as text, and `basket_index`, sorted. An empty basket has a NULL item."""
    return PrepareBaskets(scoring, schema) if schema.preparation else _plan_query(schema, scoring, context)


def _plan_query(schema: ItemSchema, scoring: ScoringNode, context: Context) -> Query:
    rows, basket, item_lists = _bind_input(schema, scoring, context)
    labels = {"code": to_string_array(list(schema.labels)), "label": to_string_array(list(schema.labels.values()))}
    query = rows.build_query(
        _ITEMS_SQL,
        basket=basket,
        codes=sql("flatten([$lists])", lists=item_lists),
        padded=pad_empty_list(to_column("codes")),
        labels=context.database.register_temp_view(pa.table(labels)),
    )
    with locate_sql_errors(scoring.spans["source"]):
        context.describe_query(query)
    return Query(query)


def _bind_input(
    schema: ItemSchema, scoring: ScoringNode, context: Context
) -> tuple[Relation, Expression, list[Expression]]:
    """Return the rows, their basket key and each source's list of items, by their mined names or else inferred."""
    item = _find_item_column(schema, scoring, context)
    basket = _bind_basket_key(schema, item, scoring, context)
    if item and item.type.is_list and not schema.items[0].is_list:
        # The rules were mined from a scalar item column.
        basket = to_column(ROW_NUMBER) if basket.find(exp.Window) else basket
        scoring = replace(scoring, input=unnest_items(scoring.input, item))
        item = scoring.input.get_attribute(item.name)
    renamed, items = {schema.items[0].inputs[0].lower(): item} if item else {}, []
    for source in _select_available_sources(schema, renamed, scoring, context):
        expression = _bind_expression(source, renamed, scoring, context)
        is_item_column = source.is_primary and isinstance(expression.unnest(), exp.Column)
        is_list = item.type.is_list if item and is_item_column else source.is_list
        template = "cast($items as text[])" if is_list else "[cast($items as text)]"
        items.append(sql(template, items=expression))
    return scoring.input, basket, items


def _apply_preparation(schema: ItemSchema, scoring: ScoringNode, context: Context) -> Relation:
    """Apply the mined view's preparation steps exactly once, first undoing those of the input's own view."""
    assert schema.preparation
    names = {attribute.name for attribute in schema.preparation.attributes}
    input_schema = schema.preparation.select_attributes(set(filter(scoring.input.get_attribute, names)))
    raw = trace_lineage(scoring.input, context, columns=[step.column for step in input_schema.steps]).rows
    with attach_span(scoring.spans["source"]):
        prepared = {attribute.key: attribute for attribute in bind_input_schema(input_schema, raw, context)}
    return project_attributes(raw, [prepared.get(attribute.key, attribute) for attribute in raw.attributes])


def _find_item_column(schema: ItemSchema, scoring: ScoringNode, context: Context) -> Attribute | None:
    """Return the input column that corresponds to the mined item column, if the items came from one column."""
    item_source, rows = schema.items[0], scoring.input
    if not item_source.is_primary or len(item_source.inputs) != 1:
        return None
    if same_name := rows.get_attribute(item_source.inputs[0]):
        return same_name if same_name.key == item_source.name.lower() else None
    reserved = {attribute.key for attribute in find_basket_columns(rows.attributes) if not attribute.type.is_list}
    reserved |= {name.lower() for source in (*schema.keys, *schema.items) for name in source.inputs}
    others = [attribute for attribute in rows.attributes if attribute.key not in reserved]
    candidates = [other for other in others if other.type.is_list] or find_item_columns(others)
    if len(candidates) == 1:
        context.add_note(f"the items are read from {candidates[0].name}")
        return candidates[0]
    if not candidates and not all(source.is_primary for source in schema.items):
        return None
    hint = f"alias the item column: `(select … as {quote_identifier(item_source.inputs[0])} …)`"
    raise Error(f"the baskets have no column `{item_source.inputs[0]}`", scoring.spans["source"], hint)


def _bind_basket_key(schema: ItemSchema, item: Attribute | None, scoring: ScoringNode, context: Context) -> Expression:
    rows = scoring.input
    if schema.keys and all(rows.get_attribute(name) for key in schema.keys for name in key.inputs):
        keys = [(to_identifier(key.name), _bind_expression(key, {}, scoring, context)) for key in schema.keys]
        fields = [exp.PropertyEQ(this=name, expression=value.copy()) for name, value in keys]
        return exp.Struct(expressions=fields) if len(keys) > 1 else keys[0][1]
    item_names = {name.lower() for source in schema.items for name in source.inputs} | ({item.key} if item else set())
    others = [attribute for attribute in rows.attributes if attribute.key not in item_names]
    if schema.items[0].is_primary and len(candidates := find_basket_columns(others) or others) == 1:
        context.add_note(f"the baskets are read from {candidates[0].name}")
        return candidates[0].sql
    if not item or item.type.is_list or not (schema.keys or schema.items[0].is_list):
        context.add_note("each row is a basket, numbered from 1")
        return sql("row_number() over ()")
    if not others:
        context.add_note("all items form one basket")
        return to_literal(1)
    key = next((source.name for source in schema.keys if source.name != ROW_NUMBER), "basket")
    hint = f"alias the key column: `(select … as {quote_identifier(key)} …)`"
    raise Error("the basket key column is ambiguous", scoring.spans["source"], hint)


def _select_available_sources(
    schema: ItemSchema, renamed: Mapping[str, Attribute], scoring: ScoringNode, context: Context
) -> list[ItemSource]:
    """Return the item sources to read, skipping attributes that occur in no antecedent: the rules predict those."""
    rules, antecedents = to_table_ref(context.database.name, "main", scoring.model_name), []
    if any(source.prefix and not source.is_primary for source in schema.items):
        query = sql("select distinct cast(unnest(antecedent) as text) from $rules", rules=rules)
        antecedents = [item for (item,) in context.fetch_rows(query)]

    def is_used(source: ItemSource) -> bool:
        return source.is_primary or not source.prefix or any(item.startswith(source.prefix) for item in antecedents)

    used, get_input = list(filter(is_used, schema.items)), scoring.input.get_attribute
    available = [source for source in used if all(name.lower() in renamed or get_input(name) for name in source.inputs)]
    if missing := ", ".join(dict.fromkeys(source.name for source in used if source not in available)):
        if not available:
            raise Error(f"the rows have none of the rules' attributes: {missing}", scoring.spans["source"])
        context.add_note(f"the input has no column for {missing}, so rules that need it do not fire")
    return available


def _bind_expression(
    source: SourceExpression, renamed: Mapping[str, Attribute], scoring: ScoringNode, context: Context
) -> Expression:
    try:
        expression = exp.paren(sqlglot.parse_one(source.sql, read="duckdb", into=exp.Condition))
    except sqlglot.errors.SqlglotError:
        raise Error(f"`{scoring.model_name}` is corrupt", scoring.spans["model"], "mine it again") from None
    for placeholder in expression.find_all(exp.Placeholder):
        context.get_parameter(placeholder.name, scoring.spans["model"])  # Raises if it has no value.
    for reference in item_schema.find_input_columns(expression):
        if reference.name.lower() in renamed:
            reference.set("this", to_identifier(renamed[reference.name.lower()].name))
    return expression
