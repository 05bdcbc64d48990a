"""Defines the model file and the portable SQL of recommendations."""

from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from dmql.common.result_table import ResultTable
from dmql.common.sql import Expression
from dmql.context import Context
from dmql.kernels.itemsets.item_neighbors import SCORE_SCALE
from dmql.logical.options import BoundOptions
from dmql.mining.associations.basket_scoring import DEFAULT_CUTOFF
from dmql.mining.associations.model_format import BasketModelFormat, build_basket_query, build_values
from dmql.mining.recommendations.training import SCORE_FORMATS
from dmql.mining.scoring.export_options import DIALECT, SOURCE, reject_class_options

# An item is identified by its rank among the best sellers. A source rank of -1 marks a best seller's own candidacy.
_RECOMMENDATIONS_SQL = """
with best_sellers(item_rank, item) as ($best_sellers),
neighbors(source_rank, item_rank, units) as ($neighbors),
held as (select basket_index, item_rank from basket_items join best_sellers on best_sellers.item = basket_items.item),
sizes as (
  select basket_keys.basket_index, count(item_rank) as item_count
  from basket_keys left join held on held.basket_index = basket_keys.basket_index group by basket_keys.basket_index
),
votes as (
  select basket_index, neighbors.item_rank, units, source_rank from held join neighbors on source_rank = held.item_rank
  union all
  select basket_index, item_rank, 0, -1 from sizes join best_sellers on item_rank < item_count + $top
  union all
  select basket_index, item_rank, -1, -1 from held
),
totals as (
  select basket_index, item_rank, source_rank,
    sum(units) over (partition by basket_index, item_rank) as total_units,
    min(units) over (partition by basket_index, item_rank) as min_units,
    row_number() over (partition by basket_index, item_rank order by units desc, source_rank) as choice
  from votes
),
ranked as (
  select basket_index, item_rank, source_rank, total_units,
    row_number() over (partition by basket_index order by total_units desc, item_rank) as list_index
  from totals where choice = 1 and min_units >= 0
)
select $key_names, targets.item, total_units / $scale as score,
  coalesce(sources.item || ' => ' || targets.item, 'best seller') as reason
from ranked join basket_keys on basket_keys.basket_index = ranked.basket_index
  join best_sellers as targets on targets.item_rank = ranked.item_rank
  left join best_sellers as sources on sources.item_rank = ranked.source_rank
where list_index <= $top order by ranked.basket_index, list_index
"""


class StoredNeighbor(NamedTuple):
    item: str
    recommendation: str
    score: float


NEIGHBOR_FORMAT = BasketModelFormat(StoredNeighbor, is_list=False)


def restore_recommendations(text: str, context: Context) -> ResultTable:
    schema = pa.schema(zip(StoredNeighbor._fields, (pa.string(), pa.string(), pa.float64()), strict=True))
    return replace(NEIGHBOR_FORMAT.restore_table(text, schema, context), formats=SCORE_FORMATS)


def build_recommendation_query(text: str, options: BoundOptions, context: Context) -> Expression:
    reject_class_options(options)
    source, dialect = options[SOURCE], options[DIALECT]
    model = NEIGHBOR_FORMAT.decode(text)
    ranks = {item: rank for rank, item in enumerate(model.schema.best_sellers)}
    neighbors = [
        (ranks[item], ranks[recommendation], units)
        for item, recommendation, score in model.rows
        if (units := round(score * SCORE_SCALE)) > 0 and item in ranks and recommendation in ranks
    ]
    return build_basket_query(
        model.schema,
        source,
        dialect,
        _RECOMMENDATIONS_SQL,
        best_sellers=build_values(list(enumerate(ranks)), (0, ""), dialect),
        neighbors=build_values(neighbors, (0, 0, 0), dialect),
        top=DEFAULT_CUTOFF,
        scale=float(SCORE_SCALE),
    )
