"""Splits the frequent itemset search into independent shards (Li et al., 2008: parallel FP-growth).

Of n shards, shard s owns the ranks equal to s modulo n, and finds the itemsets whose rarest item it owns. From each
basket it needs only the rarest item that it owns and the more frequent items.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Int32s, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets import eclat
from dmql.kernels.itemsets.baskets import Baskets
from dmql.kernels.itemsets.item_ranking import SearchSpace, rank_rows
from dmql.kernels.itemsets.lattice import Lattice, merge_subtrees
from dmql.kernels.itemsets.search_scheduler import ItemsetLimits, PatternLimitError, SearchOutput, search_in_parallel
from dmql.kernels.jit import kernel


class ShardBatch(NamedTuple):
    """A batch of baskets projected for one shard: the length of each, and their concatenated ranks."""

    sizes: Int32s
    ranks: Int32s


class ShardResult(NamedTuple):
    """The concatenated subtrees of a shard's roots, in the search's output format."""

    roots: Int64s
    sizes: Int64s
    nodes: Int32s


def split_baskets(ranks: Int32s, shard_count: int, baskets: Baskets) -> Iterator[ShardBatch]:
    """Yield one batch per shard. `ranks` maps each item to its rank, or to -1 if it is infrequent."""
    ranked, shard_ids = ranks.take(baskets.items), np.append(np.arange(len(ranks)) % shard_count, -1).astype(np.int32)
    for shard in range(shard_count):
        batch = ShardBatch(np.empty(baskets.basket_count, np.int32), np.empty(len(ranked) + 1, np.int32))
        size, cells = _project_baskets(baskets.starts, ranked, shard_ids, shard, batch)
        yield ShardBatch(batch.sizes[:size], batch.ranks[:cells])


def search_shard(
    ancestors: Int32s, limits: ItemsetLimits, shard_count: int, shard: int, batches: Sequence[ShardBatch]
) -> ShardResult | None:
    """Mine one shard, or return None if it alone exceeds `max_patterns`. `ancestors` maps ranks to ranks."""
    sizes, ranks = map(np.concatenate, zip(*batches, strict=True))
    codes, pool = np.arange(len(ancestors), dtype=np.int32), ThreadPool(1)
    starts = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
    baskets = Baskets(starts, ranks, np.bincount(ranks, minlength=len(codes)))
    rows = rank_rows(SearchSpace(baskets, codes, ancestors), 0, pool)
    # With no occurrences, another shard's root has no subtree.
    is_local = codes % shard_count == shard
    local_starts = np.concatenate([[0], np.cumsum(baskets.item_counts * is_local)])
    rows = rows._replace(starts=local_starts, occurrences=rows.occurrences[np.repeat(is_local, baskets.item_counts)])
    try:
        result = search_in_parallel(partial(eclat.search_roots, rows, limits), rows, limits.max_patterns, pool)
    except PatternLimitError:
        return None
    roots = np.flatnonzero(is_local)
    subtrees = [result.outputs[key][first:last] for key, first, last in result.extents[roots].tolist()]
    return ShardResult(roots, np.array(list(map(len, subtrees)), np.int64), np.concatenate(subtrees))


def merge_shards(
    results: Iterable[ShardResult | None], codes: Int32s, basket_count: int, limits: ItemsetLimits, pool: ThreadPool
) -> Lattice:
    """Merge `results` into the same lattice that a single search of all baskets would return."""
    outputs, extents, size = {}, np.zeros((len(codes), 3), np.int64), 0
    for index, result in enumerate(results):
        if result is None or (size := size + len(result.nodes) // eclat.NODE_SIZE) > limits.max_patterns:
            raise PatternLimitError
        ends = np.cumsum(result.sizes)
        extents[result.roots] = np.stack([np.full_like(ends, index), ends - result.sizes, ends], axis=1)
        outputs[index] = result.nodes
    return merge_subtrees(codes, basket_count, SearchOutput(outputs, extents, size), pool)


@kernel
def _project_baskets(starts: Int64s, ranked: Int32s, shard_ids: Int32s, shard: int, out: ShardBatch) -> tuple[int, int]:
    size = cells = 0
    for basket in range(len(starts) - 1):
        last = -1
        for position in range(starts[basket], starts[basket + 1]):
            rank = ranked[position]
            last = max(last, rank if shard_ids[rank] == shard else -1)
        if last >= 0:
            first = cells
            for position in range(starts[basket], starts[basket + 1]):
                rank = out.ranks[cells] = ranked[position]
                cells += (rank >= 0) & (rank <= last)
            out.sizes[size] = cells - first
            size += 1
    return size, cells
