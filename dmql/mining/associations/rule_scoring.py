"""Implements `predict` and `evaluate` for rules, which recommend items and report the rule behind each."""

import numpy as np
import pyarrow as pa

from dmql.common.arrays import to_arrow, to_string_array
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.sql import Expression, sql, to_literal, to_table_ref
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.plan import ScoringNode
from dmql.mining.associations.basket_scoring import ScoreBaskets, check_evaluation
from dmql.mining.associations.item_columns import to_sql_text
from dmql.mining.associations.item_schema import ItemSchema, deserialize_item_schema
from dmql.mining.associations.scoring_input import plan_basket_items
from dmql.physical.backend_selection import Backend

# Items are compared as text. A rule is tested only on baskets that contain the rarest item of its antecedent.
_RECOMMENDATION_SQL = """
with pairs as (select basket, item from $pairs where item is not null),
rules as (
  select row_number() over (order by confidence desc, lift desc, "count" desc, len(antecedent), antecedent, consequent)
    as rule_rank, cast(antecedent as text[]) as antecedent_items, consequent, confidence, lift
  from $rules
),
rule_items as (select rule_rank, unnest(antecedent_items) as item from rules),
triggers as (
  select rule_rank, arg_min(item, coalesce(frequency, 0)) as item
  from rule_items left join (select item, count(*) as frequency from pairs group by item) using (item)
  group by rule_rank
),
candidates as (select basket, rule_rank from triggers join pairs using (item)),
unmatched as (
  select basket, rule_rank from (from candidates join rule_items using (rule_rank)) anti join pairs using (basket, item)
),
fired as (
  select basket, rule_rank, unnest(consequent) as recommended
  from (from candidates anti join unmatched using (basket, rule_rank)) join rules using (rule_rank)
),
best as (
  select basket, recommended, cast(recommended as text) as item, min(rule_rank) as rule_rank
  from fired group by basket, recommended
),
assigned as (
  select basket, prefix from pairs, (select unnest(cast([$prefixes] as text[])) as prefix)
  where starts_with(item, prefix)
),
recommendations as (
  select basket, recommended, rule_rank from (from best anti join pairs using (basket, item)) as missing
    anti join assigned on assigned.basket = missing.basket and starts_with(missing.item, prefix)
)
select basket, recommended as item, confidence,
  array_to_string(antecedent_items, ', ') || ' => ' || array_to_string(cast(consequent as text[]), ', ')
    as reason, lift
from recommendations join rules using (rule_rank)
"""
# A best seller is a rule with an empty antecedent: its confidence is its support, and its lift is 1.
_BEST_SELLERS_SQL = """
with by_rules as ($query),
candidates as (
  select basket, item, support
  from (select basket, count(item) as item_count from $pairs group by basket)
    join $best_sellers on item_rank < item_count + $top
)
from by_rules
union all
select basket, cast_to_type(item, (select any_value(consequent[1]) from $rules)), support, 'best seller', 1
from (from candidates anti join $pairs using (basket, item))
  anti join (select basket, cast(item as text) as item from by_rules) using (basket, item)
"""


class RecommendItems(ScoreBaskets):
    """Emits each item that a basket lacks, with the most confident rule that predicts it."""

    def recommend_items(self, pairs: pa.Table, top: int | None, context: Context) -> ResultTable:
        schema, register = self.schema, context.database.register_temp_view
        tables = {
            "pairs": register(pairs),
            "rules": to_table_ref(context.database.name, "main", self.scoring.model_name),
        }
        # A basket that has a value for an attribute is not recommended another value for it.
        prefixes = [to_literal(source.prefix) for source in schema.items if source.prefix and not source.is_primary]
        query = sql(_RECOMMENDATION_SQL, prefixes=prefixes, **tables)
        if top and schema.default_supports and not self.scoring.for_class:
            items, supports = to_string_array(schema.best_sellers), to_arrow(np.array(schema.default_supports))
            best_sellers = pa.table({"item": items, "support": supports, "item_rank": to_arrow(np.arange(len(items)))})
            query = sql(_BEST_SELLERS_SQL, query=query, best_sellers=register(best_sellers), top=top, **tables)
        rows = context.fetch_table(_rank_recommendations(query, schema, self.scoring, top))
        return ResultTable(rows, formats={"confidence": PERCENT_FORMAT, "lift": ".2f"})

    def report_coverage(self, pairs: pa.Table, recommended: pa.Table, context: Context) -> None:
        if self.scoring.for_class or not pairs.num_rows:
            return
        total, view = pairs["basket_index"][-1].as_py() + 1, context.database.register_temp_view(recommended)
        if uncovered := total - context.fetch_row(sql("select count(distinct basket) from $view", view=view))[0]:
            note = f"no rule recommends an item to {uncovered:,} of {format_count(total, 'basket')}"
            can_fill = self.schema.default_supports and not self.scoring.top
            context.add_note(f"{note}; `top N` adds the best sellers" if can_fill else note)


def plan_rule_scoring(scoring: ScoringNode, backend: Backend, context: Context) -> RecommendItems:
    name = scoring.model_name
    if scoring.model.model is None:
        hint = "mine the rules of one group, with `where` in place of `group by`"
        raise Error(f"`{name}` compares rules between groups, so it cannot predict", scoring.spans["model"], hint)
    schema = deserialize_item_schema(name, scoring.model.model)
    check_evaluation(scoring, schema)
    return RecommendItems(plan_basket_items(schema, scoring, context), scoring, schema)


def _rank_recommendations(query: Expression, schema: ItemSchema, scoring: ScoringNode, top: int | None) -> Expression:
    if scoring.for_class:
        item = to_sql_text(scoring.for_class.value)
        names = (schema.labels.get(item, item), *(source.prefix + item for source in schema.items))
        order = "order by confidence desc, lift desc, basket, item"
        template = f"select * from ($query) where cast(item as text) in ($names) {order} limit $top"
        return sql(template, query=query, names=list(map(to_literal, names)), top=top)
    template = (
        "select * from ($query) qualify $top is null "
        "or row_number() over (partition by basket order by confidence desc, lift desc, item) <= $top "
        "order by basket, confidence desc, lift desc, item"
    )
    return sql(template, query=query, top=top)
