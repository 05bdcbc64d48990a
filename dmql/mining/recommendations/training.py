"""Binds and runs `mine recommendations`: scores each item's neighbours, and validates them on held-out baskets."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Flags, Int64s
from dmql.common.arrays import to_arrow
from dmql.common.result_table import ResultTable
from dmql.common.text import format_count
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.errors import Error
from dmql.kernels.itemsets.baskets import Baskets, group_baskets, select_baskets
from dmql.kernels.itemsets.item_neighbors import SCORE_SCALE, ScoreExponents, find_neighbors, recommend_items
from dmql.logical.patterns import BasketLayout, MineRecommendations
from dmql.logical.spec import SEED, MiningSpec
from dmql.mining.associations.basket_scoring import (
    DEFAULT_CUTOFF,
    build_hit_metrics,
    count_best_seller_hits,
    hide_items,
)
from dmql.mining.associations.input_layout import resolve_basket_layout, resolve_groups, unnest_generalized_items
from dmql.mining.associations.item_encoding import GroupBaskets, Transactions, plan_item_pairs
from dmql.mining.associations.item_schema import serialize_item_schema
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator

SCORE_FORMATS = {"score": ".3f"}
SCORERS = {
    "balanced": ScoreExponents(confidence=0.5, reverse_confidence=0.25, support=0),
    "similarity": ScoreExponents(confidence=0.375, reverse_confidence=0.375, support=0),
    "popularity": ScoreExponents(confidence=0.125, reverse_confidence=0, support=0.75),
}
_DEFAULT_SCORER = "balanced"
_NEIGHBOR_COUNT = 50
_HOLDOUT_PERIOD = 5
_BYTES_PER_ROW = 100


def bind_recommendations(spec: MiningSpec, context: Context) -> MineRecommendations:
    spec, rows = resolve_groups(spec), spec.rows
    if spec.group_by:
        hint = "mine one group at a time, with `where` in place of `group by`"
        raise Error("`mine recommendations` cannot compare groups", spec.clauses["group by"], hint)
    spec, layout = unnest_generalized_items(spec, resolve_basket_layout(spec, context), context)
    return MineRecommendations(rows, spec, layout, spec.excluding)


@dataclass(frozen=True)
class ScoreNeighbors(Operator[ResultTable]):
    """Emits each item's best neighbours, by descending score."""

    input: Operator[Transactions]
    layout: BasketLayout
    spec: MiningSpec

    def execute(self, context: Context) -> ResultTable:
        transactions, pool = self.input.run(context), context.thread_pool
        baskets, dictionary = transactions.local_baskets, transactions.dictionary
        if any(column.prefix for column in dictionary.columns):
            hint = "name the items with `of ITEM per BASKET`; `mine associations` relates the values of attributes"
            raise Error("recommendations need baskets of items, not attributes", self.spec.clauses["from"], hint)
        max_rows = int(np.minimum(baskets.item_counts * np.diff(baskets.starts).max(initial=0), _NEIGHBOR_COUNT).sum())
        if pool.limit_by_memory(max_rows, _BYTES_PER_ROW) < max_rows:
            raise MemoryError
        validation = _validate_on_holdout(baskets, self.spec.options[SEED], pool)
        neighbors = find_neighbors(baskets, _NEIGHBOR_COUNT, SCORERS[validation.scorer], pool)
        sizes = format_count(baskets.basket_count, "basket"), format_count(len(neighbors.ranking), "item")
        note = f"{', '.join(sizes)}; scorer: {validation.scorer}"
        context.add_note(note if len(neighbors.items) else f"{sizes[0]}, of which none has two items")
        sources = np.repeat(np.arange(len(dictionary)), np.diff(neighbors.starts))
        order = np.lexsort((sources * len(dictionary) + neighbors.items, -neighbors.scores))
        sides = {"item": to_arrow(sources[order]), "recommendation": to_arrow(neighbors.items[order])}
        columns = {name: dictionary.items.take(codes) for name, codes in sides.items()}
        columns["score"] = to_arrow(neighbors.scores[order] / SCORE_SCALE)
        if dictionary.raw_items is not None:
            columns |= {f"{name}_code": dictionary.raw_items.take(codes) for name, codes in sides.items()}
        counts = validation.hit_count, validation.baseline_count, validation.basket_count
        metrics = build_hit_metrics(*counts, DEFAULT_CUTOFF, context, "held-out basket")
        clauses = self.spec.result_clauses
        if self.spec.result_name and (clauses.top or clauses.such_that):
            context.add_note("`predict` uses only the rows listed, whereas the hit rate is that of all rows")
        model = serialize_item_schema(self.layout, transactions, self.spec, context) if self.spec.result_name else None
        return ResultTable(pa.table(columns), side_tables={"metrics": metrics}, formats=SCORE_FORMATS, model=model)


def plan_training(node: MineRecommendations, backend: Backend, context: Context) -> ScoreNeighbors:
    return ScoreNeighbors(GroupBaskets(plan_item_pairs(node.spec, node.layout, context)), node.layout, node.spec)


@dataclass(frozen=True)
class _Validation:
    scorer: str
    hit_count: int
    baseline_count: int
    basket_count: int


def _validate_on_holdout(baskets: Baskets, seed: int, pool: ThreadPool) -> _Validation:
    """Train each scorer on four fifths of the baskets, hide one item in each of the others, and select a scorer."""
    item_count = len(baskets.item_counts)
    positions = _shuffle_baskets(baskets, seed)
    is_held_out = positions % _HOLDOUT_PERIOD == _HOLDOUT_PERIOD - 1
    training, held_out = select_baskets(baskets, ~is_held_out), select_baskets(baskets, is_held_out)
    keys = np.sort(np.repeat(positions[is_held_out], np.diff(held_out.starts)) << 32 | held_out.items)
    rows, owners, is_hidden = hide_items(keys >> 32, seed)
    items, basket_count = keys[rows].astype(np.int32), int(np.count_nonzero(is_hidden))
    visible = group_baskets(owners[~is_hidden].astype(np.int32), items[~is_hidden], basket_count, item_count, pool)
    hits = {}
    for name, exponents in SCORERS.items():
        neighbors = find_neighbors(training, _NEIGHBOR_COUNT, exponents, pool)
        hits[name] = (items[is_hidden] == recommend_items(neighbors, visible, DEFAULT_CUTOFF, pool).items.T).any(axis=0)
    ranks = np.full(item_count, -1)
    ranks[neighbors.ranking] = np.arange(len(neighbors.ranking))
    baseline_count = count_best_seller_hits(ranks[items], owners, is_hidden, DEFAULT_CUTOFF)
    scorer = _select_scorer(hits)
    return _Validation(scorer, int(np.count_nonzero(hits[scorer])), baseline_count, basket_count)


def _select_scorer(hits: dict[str, Flags]) -> str:
    """Return the scorer with the most hits, less one standard error of its paired difference from the default."""
    default = hits[_DEFAULT_SCORER]
    return max(hits, key=lambda name: hits[name].sum() - np.sqrt(np.count_nonzero(hits[name] != default)))


def _shuffle_baskets(baskets: Baskets, seed: int) -> Int64s:
    """Return each basket's index in an order that depends on its items and `seed`, and not on the order of rows."""
    item_hashes = np.random.default_rng(seed).integers(2**64, size=len(baskets.item_counts), dtype=np.uint64)
    sums = np.append(np.uint64(0), np.cumsum(item_hashes[baskets.items]))
    return np.argsort(np.argsort(np.diff(sums[baskets.starts])))
