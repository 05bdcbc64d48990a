"""Implements `predict` and `evaluate` over baskets, given a way to recommend items, and defines the hit rate."""

from abc import abstractmethod
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.array_types import Flags, Int64s
from dmql.common.arrays import to_arrow, to_numpy, to_string_array
from dmql.common.result_table import ResultTable
from dmql.common.sql import sql
from dmql.common.text import format_count, format_percentage
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.plan import Predict, ScoringNode
from dmql.mining.associations.item_schema import ItemSchema
from dmql.physical.operators import Operator

DEFAULT_CUTOFF = 5
_HITS_SQL = (
    "select count(*) from $hidden as hidden semi join $recommended as recommended "
    "on hidden.basket = recommended.basket and hidden.item = cast(recommended.item as text)"
)


@dataclass(frozen=True)
class ScoreBaskets(Operator[ResultTable]):
    input: Operator[pa.Table]
    """Emits the rows of `plan_basket_items`."""
    scoring: ScoringNode = field(repr=False)
    schema: ItemSchema = field(repr=False)

    @abstractmethod
    def recommend_items(self, pairs: pa.Table, top: int | None, context: Context) -> ResultTable:
        """Return the `basket` and `item` of each recommendation for `pairs`, and further columns."""

    def report_coverage(self, pairs: pa.Table, recommended: pa.Table, context: Context) -> None:
        """Add the notes of `predict`."""

    def execute(self, context: Context) -> ResultTable:
        pairs = self.input.run(context)
        if not isinstance(self.scoring, Predict):
            return self._compute_hit_metrics(pairs, self.scoring.top or DEFAULT_CUTOFF, context)
        table = self.recommend_items(pairs, self.scoring.top, context)
        self.report_coverage(pairs, table.data, context)
        return table

    def _compute_hit_metrics(self, pairs: pa.Table, cutoff: int, context: Context) -> ResultTable:
        pairs = pairs.filter(pairs["item"].is_valid())
        rows, owners, is_hidden = hide_items(to_numpy(pairs["basket_index"]), seed=0)
        if not len(rows):
            raise Error("no basket has two items, so none can be hidden", self.scoring.spans["source"])
        indices, items = to_arrow(owners), pairs["item"].take(to_arrow(rows))
        pairs = pa.table({"basket": indices, "item": items, "basket_index": indices})
        visible, hidden = (pairs.take(to_arrow(np.flatnonzero(mask))) for mask in (~is_hidden, is_hidden))
        recommended, register = self.recommend_items(visible, cutoff, context).data, context.database.register_temp_view
        (hit_count,) = context.fetch_row(sql(_HITS_SQL, hidden=register(hidden), recommended=register(recommended)))
        ranks = to_numpy(pc.index_in(items.cast(pa.string()), to_string_array(self.schema.best_sellers)), -1)
        baseline_count = count_best_seller_hits(ranks, owners, is_hidden, cutoff)
        return build_hit_metrics(hit_count, baseline_count, hidden.num_rows, cutoff, context)


def check_evaluation(scoring: ScoringNode, schema: ItemSchema) -> None:
    if isinstance(scoring, Predict):
        return
    if scoring.for_class:
        raise Error("`evaluate` scores all items, so it does not take `for`", scoring.for_class.span)
    if not schema.has_one_item_column:
        message = f"`{scoring.model_name}` has attributes or several levels as items, so no item can be hidden"
        raise Error(message, scoring.spans["model"], "evaluate a model of one item column")
    if not schema.best_sellers:
        message = f"`{scoring.model_name}` has no best sellers to compare with"
        raise Error(message, scoring.spans["model"], "mine it again, from baskets that have items")


def hide_items(basket_indices: Int64s, seed: int) -> tuple[Int64s, Int64s, Flags]:
    """Draw one pair from each basket of several items, given each pair's basket in ascending order.

    Return the indices of those baskets' pairs, their baskets renumbered from 0, and the mask of the drawn pairs.
    """
    lengths = np.bincount(basket_indices)
    rows, lengths = np.flatnonzero(lengths[basket_indices] > 1), lengths[lengths > 1]
    is_hidden = np.zeros(len(rows), np.bool_)
    is_hidden[np.cumsum(lengths) - 1 - np.random.default_rng(seed).integers(lengths)] = True
    return rows, np.repeat(np.arange(len(lengths)), lengths), is_hidden


def count_best_seller_hits(ranks: Int64s, owners: Int64s, is_hidden: Flags, cutoff: int) -> int:
    """Count the hidden items among the first `cutoff` best sellers that their basket lacks. A rank of -1 is none."""
    hidden_ranks = ranks[is_hidden]
    skipped_counts = np.bincount(owners[(ranks >= 0) & (ranks < hidden_ranks[owners])], minlength=len(hidden_ranks))
    return int(np.count_nonzero((hidden_ranks >= 0) & (hidden_ranks - skipped_counts < cutoff)))


def build_hit_metrics(
    hit_count: int, baseline_count: int, basket_count: int, cutoff: int, context: Context, noun: str = "basket"
) -> ResultTable:
    values = np.array([hit_count / max(basket_count, 1), baseline_count / max(basket_count, 1), basket_count])
    if basket_count:
        hit_rate, baseline = map(format_percentage, values[:2].round(3))
        context.add_note(
            f"hit rate at {cutoff}: {hit_rate}, against {baseline} for the best sellers, "
            f"with one item hidden in each of {format_count(basket_count, noun)}"
        )
    is_valid = np.array([basket_count > 0, basket_count > 0, True])
    names = to_string_array(["hit_rate", "baseline", "baskets"])
    return ResultTable(pa.table({"metric": names, "value": to_arrow(values, is_valid)}))
