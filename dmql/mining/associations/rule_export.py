"""Defines the model file and the portable SQL of association rules."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmql.common.arrays import to_arrow, to_floats
from dmql.common.result_table import ResultTable
from dmql.common.sql import Expression
from dmql.context import Context
from dmql.logical.options import BoundOptions
from dmql.mining.associations.model_format import BasketModelFormat, build_basket_query, build_values
from dmql.mining.associations.result import build_rule_table
from dmql.mining.scoring.export_options import DIALECT, SOURCE, reject_class_options

_RULES_SQL = """
with rule_items(rule_rank, item, item_count) as ($antecedents),
rule_outputs(rule_rank, item, confidence, reason, lift) as ($consequents),
fired as (
  select basket_index, rule_rank from basket_items join rule_items on rule_items.item = basket_items.item
  group by basket_index, rule_rank, item_count having count(*) = item_count
),
ranked as (
  select fired.basket_index, rule_outputs.item, confidence, reason, lift,
    row_number() over (partition by fired.basket_index, rule_outputs.item order by fired.rule_rank) as choice
  from fired join rule_outputs on rule_outputs.rule_rank = fired.rule_rank
    left join basket_items on basket_items.basket_index = fired.basket_index and basket_items.item = rule_outputs.item
  where basket_items.item is null
)
select $key_names, item, confidence, reason, lift
from ranked join basket_keys on basket_keys.basket_index = ranked.basket_index
where choice = 1 order by ranked.basket_index, confidence desc, lift desc, item
"""


class StoredRule(NamedTuple):
    antecedent: list[str]
    consequent: list[str]
    count: int  # type: ignore[assignment]
    support: float
    confidence: float
    lift: float


RULE_FORMAT = BasketModelFormat(StoredRule, is_list=True)


def restore_rules(text: str, context: Context) -> ResultTable:
    types = [pa.list_(pa.string())] * 2 + [pa.int64()] + [pa.float64()] * 3
    table = RULE_FORMAT.restore_table(text, pa.schema(zip(StoredRule._fields, types, strict=True)), context)
    support, confidence, lift = (to_floats(table.data[name]) for name in ("support", "confidence", "lift"))
    with np.errstate(all="ignore"):
        leverage, conviction = support - support / lift, (1 - confidence / lift) / (1 - confidence)
    rows = table.data.append_column("leverage", to_arrow(leverage))
    rows = rows.append_column("conviction", to_arrow(conviction, valid=~np.isnan(conviction)))
    return build_rule_table(rows, {}, table.model)


def build_rule_query(text: str, options: BoundOptions, context: Context) -> Expression:
    reject_class_options(options)
    source, dialect = options[SOURCE], options[DIALECT]
    model = RULE_FORMAT.decode(text)
    rules = sorted(model.rows, key=lambda rule: (-rule.confidence, -rule.lift, -rule.count, len(rule.antecedent), rule))
    antecedents = [(rank, item, len(rule.antecedent)) for rank, rule in enumerate(rules) for item in rule.antecedent]
    consequents = [
        (rank, item, rule.confidence, f"{', '.join(rule.antecedent)} => {', '.join(rule.consequent)}", rule.lift)
        for rank, rule in enumerate(rules)
        for item in rule.consequent
    ]
    return build_basket_query(
        model.schema,
        source,
        dialect,
        _RULES_SQL,
        antecedents=build_values(antecedents, (0, "", 0), dialect),
        consequents=build_values(consequents, (0, "", 0.0, "", 0.0), dialect),
    )
