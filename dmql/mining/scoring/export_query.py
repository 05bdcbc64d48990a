"""Wraps a model's scoring stages in the exported query, which has the source's columns and the outputs only."""

from collections.abc import Sequence

from sqlglot import exp

from dmql.common.sql import Expression, to_column, to_identifier, to_table_ref, with_alias
from dmql.context import Context
from dmql.logical.options import BoundOptions
from dmql.mining.scoring.export_options import DIALECT, SOURCE
from dmql.mining.scoring.formula_export import build_export_values
from dmql.mining.scoring.query_builder import ScoringQueryBuilder
from dmql.mining.scoring.sql_dialects import to_dialect
from dmql.preprocessing.input_schema import InputSchema

_ROWS, _SCORES = "dmql_rows", "dmql_scores"


class ExportQueryBuilder(ScoringQueryBuilder):
    def __init__(self, schema: InputSchema, options: BoundOptions) -> None:
        super().__init__(build_export_values(schema, options[DIALECT]), options[DIALECT])
        self._schema, self._source = schema, options[SOURCE]

    def build_export_query(
        self, outputs: dict[str, Expression], training_table: str | None, context: Context
    ) -> Expression:
        """Return a query for all columns of the source table, followed by `outputs`."""
        if (source := self._source) is None:
            source = training_table or "new_rows"
            context.add_note(f"the SQL reads the table {source}; `with source 'NAME'` names another")
        rows, selected = to_table_ref(*source.split(".")[-3:]), [with_alias(outputs[name], name) for name in outputs]
        if self.dialect == "postgres":
            scores = exp.Lateral(this=self.build_query(None, selected).subquery(copy=False), alias=_SCORES)
            return exp.select("*").from_(rows).join(scores, join_type="cross", copy=False)
        if self.dialect in ("sqlite", "mysql"):
            # These can neither exclude columns nor join laterally, except to their JSON table functions.
            rows.set("alias", exp.TableAlias(this=exp.to_identifier(_ROWS)))
            query = exp.select(f"{_ROWS}.*").from_(rows, copy=False)
            return (
                self._join_json_each(query, outputs)
                if self.dialect == "sqlite"
                else self._join_json_tables(query, selected)
            )
        intermediate = [to_column(column.alias) for stage in self._stages for column in stage]
        return self.build_query(rows, [exp.Star(except_=intermediate or None), *selected])

    def _join_json_each(self, query: exp.Select, outputs: dict[str, Expression]) -> exp.Select:
        """Compute all outputs in one correlated subquery. Qualify its inputs, since `json_each` has columns too."""
        names = [column.name for column in self._schema.columns]
        inputs = [with_alias(exp.column(to_identifier(name), _ROWS), name) for name in names] or [exp.null()]
        array = _call_function("json_array", [_call_function("json_array", list(outputs.values()))])
        scores = self.build_query(exp.Select(expressions=inputs).subquery(copy=False), [array]).subquery(copy=False)
        query.append("joins", exp.Join(this=exp.Table(this=_call_function("json_each", [scores]), alias=_SCORES)))
        for index, name in enumerate(outputs):
            query.append("expressions", with_alias(exp.Var(this=f"json_extract({_SCORES}.value, '$[{index}]')"), name))
        return query

    def _join_json_tables(self, query: exp.Select, selected: Sequence[Expression]) -> exp.Select:
        """Pass each stage's numbers through `json_table`. Text is inlined, to keep its binary comparison."""
        is_text = {self._names[column.name] for column in self._schema.attributes if column.kind in ("text", "boolean")}
        texts = {column.alias: column.this for stage in self._stages[:1] for column in stage if column.alias in is_text}

        def inline_texts(root: Expression) -> Expression:
            for column in [column for column in root.find_all(exp.Column) if column.name in texts]:
                column.replace(texts[column.name].copy())
            return root

        for number, stage in enumerate(self._stages, 1):
            if columns := [inline_texts(column) for column in stage if column.alias not in texts]:
                values = to_dialect(_call_function("json_array", [column.this for column in columns]), "mysql")
                paths = ", ".join(f"{column.alias} double path '$[{index}]'" for index, column in enumerate(columns))
                table = f"json_table({values}, '$' columns ({paths})) as dmql_stage_{number}"
                query.append("joins", exp.Join(this=exp.Var(this=table), kind="CROSS"))
        query.set("expressions", [*query.expressions, *map(inline_texts, selected)])
        return query


def _call_function(name: str, arguments: list[Expression]) -> Expression:
    return exp.Anonymous(this=name, expressions=arguments)
