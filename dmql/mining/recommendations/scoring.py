"""Implements `predict` and `evaluate` for recommendations: always N items for each basket, each with a reason."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.array_types import Int32s
from dmql.common.arrays import to_arrow, to_numpy, to_string_array
from dmql.common.result_table import ResultTable
from dmql.common.sql import sql, to_table_ref
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error
from dmql.kernels.itemsets.baskets import group_baskets
from dmql.kernels.itemsets.item_neighbors import SCORE_SCALE, Neighbors, recommend_items
from dmql.logical.plan import ScoringNode
from dmql.mining.associations.basket_scoring import DEFAULT_CUTOFF, ScoreBaskets, check_evaluation
from dmql.mining.associations.item_schema import deserialize_item_schema
from dmql.mining.associations.scoring_input import plan_basket_items
from dmql.mining.recommendations.training import SCORE_FORMATS
from dmql.physical.backend_selection import Backend

_BYTES_PER_ROW = 150
_PAIRS_SQL = (
    "select cast(item as text), cast(recommendation as text), cast(round(score * $scale) as bigint) as units "
    "from $model where units > 0"
)
_RESULT_SQL = """
select basket, cast_to_type(item, (select any_value(recommendation) from $model)) as item, score,
  coalesce(source || ' => ' || item, 'best seller') as reason
from $rows order by row_index
"""


class RecommendNeighbors(ScoreBaskets):
    """Emits the items with the highest sum of scores from each basket's items, and then the best sellers."""

    def recommend_items(self, pairs: pa.Table, top: int | None, context: Context) -> ResultTable:
        items, pool = to_string_array(self.schema.best_sellers), context.thread_pool
        model = to_table_ref(context.database.name, "main", self.scoring.model_name)
        neighbors = _build_neighbors(context.fetch_table(sql(_PAIRS_SQL, model=model, scale=SCORE_SCALE)), items)
        owners = to_numpy(pairs["basket_index"]).astype(np.int32)
        first_rows, top = np.flatnonzero(np.diff(owners, prepend=-1)), min(top or DEFAULT_CUTOFF, len(items))
        if pool.limit_by_memory(len(first_rows) * top, _BYTES_PER_ROW) < len(first_rows) * top:
            raise MemoryError
        baskets = group_baskets(owners, _encode_items(pairs["item"], items), len(first_rows), len(items), pool)
        codes, scores, sources = recommend_items(neighbors, baskets, top, pool)
        is_valid = codes >= 0
        columns = {
            "basket": pairs["basket"].take(to_arrow(first_rows[np.nonzero(is_valid)[0]])),
            "item": items.take(to_arrow(codes[is_valid])),
            "score": to_arrow(scores[is_valid] / SCORE_SCALE),
            "source": items.take(to_arrow(sources[is_valid], valid=sources[is_valid] >= 0)),
            "row_index": to_arrow(np.arange(np.count_nonzero(is_valid))),
        }
        rows = context.database.register_temp_view(pa.table(columns))
        return ResultTable(context.fetch_table(sql(_RESULT_SQL, rows=rows, model=model)), formats=SCORE_FORMATS)

    def report_coverage(self, pairs: pa.Table, recommended: pa.Table, context: Context) -> None:
        items = pairs["item"].drop_null().unique()
        if len(unknown := np.flatnonzero(_encode_items(items, to_string_array(self.schema.best_sellers)) < 0)):
            example = items[int(unknown[0])].as_py()
            context.add_note(f"ignored {format_count(len(unknown), 'item')} that the model lacks, such as `{example}`")


def plan_scoring(scoring: ScoringNode, backend: Backend, context: Context) -> RecommendNeighbors:
    schema = deserialize_item_schema(scoring.model_name, scoring.model.model)
    check_evaluation(scoring, schema)
    if scoring.for_class:
        hint = "to keep the baskets that are recommended one item, write `such that item = …`"
        raise Error("recommendations do not take `for`", scoring.for_class.span, hint)
    return RecommendNeighbors(plan_basket_items(schema, scoring, context), scoring, schema)


def _encode_items(texts: pa.Array | pa.ChunkedArray, items: pa.Array) -> Int32s:
    return to_numpy(pc.index_in(texts.cast(pa.string()), items), -1)


def _build_neighbors(rows: pa.Table, items: pa.Array) -> Neighbors:
    """`items` are the best sellers, so that an item's code is its rank."""
    sources, targets = (_encode_items(column, items).astype(np.int64) for column in rows.columns[:2])
    order = np.argsort(sources)
    order = order[(sources[order] >= 0) & (targets[order] >= 0)]
    starts = np.searchsorted(sources[order], np.arange(len(items) + 1))
    return Neighbors(starts, targets[order], to_numpy(rows.column(2))[order], np.arange(len(items)))
