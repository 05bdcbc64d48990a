"""Scores the items that accompany each item, and sums those scores over a basket to recommend items."""

from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Floats, Int32s, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets.basket_amounts import Postings, build_postings
from dmql.kernels.itemsets.baskets import Baskets
from dmql.kernels.itemsets.output_buffer import SCORE, TIE, is_better, replace_min
from dmql.kernels.jit import atomic_load, kernel

SCORE_SCALE = 1_000_000
"""Scores are integers in units of 1 / SCORE_SCALE, so that their sums do not depend on the order."""
_WEIGHT_SCALE = 1 << 30
_PRIOR_BASKETS = 3
_ITEMS_PER_JOB, _BASKETS_PER_JOB = 512, 4_096


class ScoreExponents(NamedTuple):
    """The score of `a => b` is the product of these powers of its measures."""

    confidence: float
    reverse_confidence: float
    """Of `b => a`."""
    support: float
    """Of `b`."""


class _ScoreFactors(NamedTuple):
    """The scaled score of `a => b` is `sources[a] * targets[b]`, times the pair's weight to the power `exponent`."""

    sources: Floats
    targets: Floats
    exponent: float


class Neighbors(NamedTuple):
    """Item i recommends `items[starts[i]:starts[i + 1]]`, with the corresponding positive `scores`."""

    starts: Int64s
    items: Int64s
    scores: Int64s
    ranking: Int64s
    """The items that may be recommended, by descending support. It breaks ties and fills short lists."""


class Recommendations(NamedTuple):
    """Each array has a row for each basket, with its best item first."""

    items: Int64s
    """-1 where the basket holds every other item."""
    scores: Int64s
    sources: Int64s
    """The basket's item that contributes most to the score, or -1 if the score is 0."""


def find_neighbors(baskets: Baskets, neighbor_count: int, exponents: ScoreExponents, pool: ThreadPool) -> Neighbors:
    """Score each pair, with each basket weighted by 1 / (its length - 1) and the confidences shrunk towards 0."""
    lengths, item_count = np.diff(baskets.starts), len(baskets.item_counts)
    weights = _WEIGHT_SCALE // np.maximum(lengths - 1, 1)
    postings = build_postings(baskets, np.repeat(weights, lengths))
    total_weight = max(1, int(weights[lengths > 0].sum()))
    item_weights = np.diff(np.append(0, np.cumsum(postings.amounts))[postings.starts])
    denominators = item_weights + _PRIOR_BASKETS * total_weight / max(1, int(np.count_nonzero(lengths)))
    factors = _ScoreFactors(
        SCORE_SCALE / denominators**exponents.confidence,
        (item_weights / total_weight) ** exponents.support / denominators**exponents.reverse_confidence,
        float(exponents.confidence + exponents.reverse_confidence),
    )
    ranking = np.argsort(-baskets.item_counts, kind="stable")
    ranks = np.argsort(ranking)

    def score_range(start: int, stop: int) -> tuple[Int64s, Int64s]:
        heaps = np.zeros((stop - start, neighbor_count, 2), np.int64)
        buffers = np.zeros((2, item_count + 1), np.int64)
        _score_neighbors(baskets, postings, ranks, factors, start, heaps, buffers, pool.stop_flag)
        is_used = heaps[..., SCORE] > 0
        return is_used.sum(axis=1), heaps[is_used]

    sizes, entries = zip(*pool.map_ranges(score_range, item_count, _ITEMS_PER_JOB) or [score_range(0, 0)], strict=True)
    scores, ties = np.ascontiguousarray(np.concatenate(entries).T)
    starts = np.append(0, np.cumsum(np.concatenate(sizes)))
    return Neighbors(starts, ranking[-ties], scores, ranking[: np.count_nonzero(baskets.item_counts)])


def recommend_items(neighbors: Neighbors, baskets: Baskets, top: int, pool: ThreadPool) -> Recommendations:
    """Return the `top` items that each basket lacks, by the sum of their scores from its items."""
    ranks = np.full(len(baskets.item_counts), len(neighbors.ranking))
    ranks[neighbors.ranking] = np.arange(len(neighbors.ranking))
    output = Recommendations(*np.full((3, baskets.basket_count, min(top, len(neighbors.ranking))), -1, np.int64))

    def recommend_range(start: int, stop: int) -> None:
        heap, buffers = np.zeros((output.items.shape[1], 2), np.int64), np.zeros((4, len(ranks) + 1), np.int64)
        _sum_scores(neighbors, ranks, baskets, start, stop, heap, buffers, output)

    if output.items.size:
        pool.map_ranges(recommend_range, baskets.basket_count, _BASKETS_PER_JOB)
    return output


@kernel
def _score_neighbors(
    baskets: Baskets,
    postings: Postings,
    ranks: Int64s,
    factors: _ScoreFactors,
    first_item: int,
    heaps: Int64s,
    buffers: Int64s,
    stop_flag: Int64s,
) -> None:
    weights, touched = buffers[0], buffers[1]
    for item in range(first_item, first_item + len(heaps)):
        if atomic_load(stop_flag):
            return
        heap, touched_count = heaps[item - first_item], 0
        for posting in range(postings.starts[item], postings.starts[item + 1]):
            basket = postings.baskets[posting]
            for other in baskets.items[baskets.starts[basket] : baskets.starts[basket + 1]]:
                touched[np.uint64(touched_count)] = other
                touched_count += weights[np.uint32(other)] == 0
                weights[np.uint32(other)] += postings.amounts[posting]
        for other in touched[:touched_count]:
            factor = factors.sources[item] * factors.targets[other]
            score = max(1, int(factor * float(weights[other]) ** factors.exponent + 0.5))
            if other != item and is_better(heap, 0, score, -ranks[other]):
                replace_min(heap, score, -ranks[other])
            weights[other] = 0


@kernel
def _sum_scores(
    neighbors: Neighbors,
    ranks: Int64s,
    baskets: Baskets,
    start: int,
    stop: int,
    heap: Int64s,
    buffers: Int64s,
    output: Recommendations,
) -> None:
    """`totals` is 0 for an item not yet seen, -1 for one that the basket holds, and else 1 plus its score."""
    totals, best_scores, sources, touched = buffers[0], buffers[1], buffers[2], buffers[3]
    for basket in range(start, stop):
        held: Int32s = baskets.items[baskets.starts[basket] : baskets.starts[basket + 1]]
        touched_count = 0
        for item in held:
            totals[item] = -1
        for other in neighbors.ranking[: len(heap) + len(held)]:
            if totals[other] == 0:
                touched[touched_count], totals[other], best_scores[other], sources[other] = other, 1, 0, -1
                touched_count += 1
        for item in held:
            for index in range(neighbors.starts[item], neighbors.starts[item + 1]):
                other, score = neighbors.items[index], neighbors.scores[index]
                if totals[other] == 0:
                    touched[touched_count], totals[other], best_scores[other] = other, 1, 0
                    touched_count += 1
                if totals[other] > 0:
                    totals[other] += score
                    best = best_scores[other]
                    if score > best or (score == best and ranks[item] < ranks[sources[other]]):
                        best_scores[other], sources[other] = score, item
        for other in touched[:touched_count]:
            if is_better(heap, 0, totals[other], -ranks[other]):
                replace_min(heap, totals[other], -ranks[other])
            totals[other] = 0
        for column in range(len(heap) - 1, -1, -1):
            if heap[0, SCORE]:
                other = neighbors.ranking[-heap[0, TIE]]
                output.items[basket, column], output.sources[basket, column] = other, sources[other]
                output.scores[basket, column] = heap[0, SCORE] - 1
            replace_min(heap, 2**62, 0)
        for column in range(len(heap)):
            heap[column, SCORE] = heap[column, TIE] = 0
        for item in held:
            totals[item] = 0
