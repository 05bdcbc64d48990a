"""Exports and loads the models over baskets, whose rows are in their result table rather than in their JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa
import sqlglot
from sqlglot import exp

from dmql.backend.error_translation import SqlError
from dmql.catalog.results import SavedResult
from dmql.common.result_table import ResultTable
from dmql.common.sql import Expression, SqlArgument, sql, to_column, to_literal, to_table_ref, with_alias
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.patterns import ROW_NUMBER
from dmql.mining.associations.item_schema import ItemSchema, SourceExpression, deserialize_item_schema
from dmql.mining.scoring.model_json import decode_model_json
from dmql.preprocessing.input_schema import ModelInput

_VERSION = 1
_MAX_SQL_ROWS = 200_000
_BASKETS_SQL = """
with labels(code, label) as ($labels),
basket_lines as (
  select $keys, dense_rank() over (order by 1) as basket_index, $item as code from $source where $has_keys
),
basket_keys as (select distinct basket_index, $key_names from basket_lines),
basket_items as (
  select distinct basket_index, coalesce(label, basket_lines.code) as item
  from basket_lines left join labels on labels.code = basket_lines.code where basket_lines.code is not null
)
select 1
"""


class BasketModel[R](msgspec.Struct, frozen=True):
    version: int
    schema: ItemSchema
    item_type: str
    """The DuckDB type of the items, which `rows` holds as text."""
    rows: list[R]


@dataclass(frozen=True)
class BasketModelFormat[R: tuple[Any, ...]]:
    row_type: type[R]
    """A named tuple of result columns, of which the first two hold items."""
    is_list: bool
    """Whether those two columns are lists."""

    def serialize(self, saved: SavedResult, context: Context) -> str:
        schema = deserialize_item_schema(saved.name, saved.model)
        _check_sources(schema)
        rows = to_table_ref(context.database.name, "main", saved.name)
        item_type = context.describe_query(self._select_columns(rows, None))[0].type.name.removesuffix("[]")
        query = self._select_columns(rows, parse_item_type("text"))
        model = BasketModel(_VERSION, schema, item_type, context.fetch_rows(query))
        return msgspec.json.encode(model).decode()

    def decode(self, text: str) -> BasketModel[R]:
        model_type: Any = BasketModel.__class_getitem__(self.row_type)  # type: ignore[attr-defined]
        model: BasketModel[R] = decode_model_json(
            text, model_type, lambda m: m.schema.is_consistent(), version=_VERSION
        )
        _check_sources(model.schema)
        return model

    def restore_table(self, text: str, schema: pa.Schema, context: Context) -> ResultTable:
        """`schema` has the Arrow types of `row_type`."""
        model = self.decode(text)
        columns = list(zip(*model.rows, strict=True)) or [()] * len(schema)
        try:
            view = context.database.register_temp_view(pa.table(list(map(list, columns)), schema=schema))
            rows = context.fetch_table(self._select_columns(view, parse_item_type(model.item_type)))
        except (SqlError, OverflowError, sqlglot.errors.SqlglotError) as error:
            raise msgspec.ValidationError(f"its rows do not fit the item type {model.item_type}") from error
        return ResultTable(rows, model=msgspec.json.encode(model.schema))

    def _select_columns(self, rows: Expression, item_type: Expression | None) -> Expression:
        names = self.row_type._fields  # type: ignore[attr-defined]
        columns = list(map(to_column, names))
        if item_type:
            target = (
                exp.DataType(this=exp.DType.ARRAY, expressions=[item_type], nested=True) if self.is_list else item_type
            )
            columns[:2] = [with_alias(exp.Cast(this=to_column(name), to=target), name) for name in names[:2]]
        return sql("select $columns from $rows", columns=columns, rows=rows)


def parse_item_type(name: str) -> Expression:
    return exp.DataType.build(name, dialect="duckdb")


def _parse_source(source: SourceExpression) -> Expression:
    """Raises if the expression reads anything but its own row, which a model file must not."""
    return ModelInput(source.name, "other", source.sql).to_expression()


def _check_sources(schema: ItemSchema) -> None:
    for source in (*schema.keys, *schema.items):
        _parse_source(source)


def build_values(rows: Sequence[Sequence[str | float]], empty_row: Sequence[str | float], dialect: str) -> Expression:
    """Return a query for the constant `rows`. `empty_row` gives the columns their types if there are no rows."""
    if len(rows) > _MAX_SQL_ROWS:
        hint = "export it as .json, or mine fewer rows with `top N` or `such that`"
        raise Error(f"the SQL would list {len(rows):,} rows, and the limit is {_MAX_SQL_ROWS:,}", hint=hint)
    tuples = [exp.Tuple(expressions=list(map(to_literal, row))) for row in rows or [empty_row]]
    names = [exp.to_identifier(f"column{index + 1}") for index in range(len(empty_row))]
    values: Expression = exp.Values(expressions=tuples, alias=exp.TableAlias(this="constants", columns=names))
    if dialect in ("mysql", "sqlite"):  # sqlglot would write a UNION of all rows, which these limit.
        prefix = "ROW" * (dialect == "mysql")
        values = exp.Var(this=f"(VALUES {', '.join(prefix + row.sql(dialect) for row in tuples)}) AS constants")
    columns = [_to_exact_column(index, value, dialect) for index, value in enumerate(empty_row)]
    query = exp.Select(expressions=columns, from_=exp.From(this=values))
    return query if rows else query.where("1 = 0", copy=False)


def _to_exact_column(index: int, value: str | float, dialect: str) -> Expression:
    column = exp.column(f"column_{index}" if dialect == "mysql" else f"column{index + 1}")
    return _to_exact_text(column, dialect) if isinstance(value, str) and dialect == "mysql" else column


def _to_exact_text(value: Expression, dialect: str) -> Expression:
    """The default MySQL collation ignores case, accents and trailing spaces."""
    text = exp.cast(value, "text")
    return exp.Collate(this=text, expression=exp.Var(this="utf8mb4_0900_bin")) if dialect == "mysql" else text


def build_basket_query(
    schema: ItemSchema, source: str | None, dialect: str, template: str, **arguments: SqlArgument
) -> Expression:
    """Return `template`, which may read the tables `basket_keys` and `basket_items` and the columns `$key_names`."""
    if schema.preparation or len(schema.items) > 1 or not schema.items[0].is_primary:
        hint = "export it as .json"
        raise Error("only a model of one item column, with no preparation steps, can be exported as SQL", hint=hint)
    item = schema.items[0]
    is_long = schema.keys and not item.is_list and schema.keys[0].name != ROW_NUMBER
    keys = [_parse_source(key) for key in schema.keys] if is_long else [to_column("basket")]
    names = [key.name for key in schema.keys] if len(keys) > 1 else ["basket"]
    key_names = list(map(to_column, names))
    baskets = sql(
        _BASKETS_SQL,
        labels=build_values(list(schema.labels.items()), ("", ""), dialect),
        keys=list(map(with_alias, keys, names, strict=True)),
        key_names=key_names,
        item=_to_exact_text(_parse_source(item) if is_long else to_column("item"), dialect),
        source=to_table_ref(*(source or "baskets").split(".")[-3:]),
        has_keys=exp.and_(*(sql("($key) is not null", key=key) for key in keys)),
    )
    ordering = next(window for window in baskets.find_all(exp.Window)).args["order"]
    ordering.set("expressions", [exp.Ordered(this=key.copy(), nulls_first=dialect != "postgres") for key in keys])
    query = sql(template, key_names=key_names, **arguments)
    query.args["with_"].set("expressions", [cte for part in (baskets, query) for cte in part.args["with_"].expressions])
    return query
