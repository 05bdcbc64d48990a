"""Searches depth-first for all frequent itemsets. The subtree of a perfect extension is copied, not counted."""

from dmql.common.array_types import Int32s
from dmql.kernels.itemsets import projected_database as db
from dmql.kernels.itemsets.item_ranking import RankedRows
from dmql.kernels.itemsets.projected_database import DONE, NEEDS_OUTPUT, NEEDS_SCRATCH, STOPPED, Scratch
from dmql.kernels.itemsets.search_scheduler import ItemsetLimits, SearchState, claim_root, finish_root
from dmql.kernels.jit import atomic_load, kernel, subroutine

# A node occupies NODE_SIZE elements of the output.
RANK, COUNT, LENGTH, NODE_SIZE = range(4)


@kernel
def search_roots(
    rows: RankedRows, limits: ItemsetLimits, state: SearchState, scratch: Scratch, out: Int32s, out_id: int, root: int
) -> tuple[int, int]:
    """Claim roots until none is left, and write each subtree in preorder, with children by ascending rank."""
    used = 0
    while True:
        root = claim_root(state, False) if root < 0 else root
        if root < 0:
            return DONE, root
        limit = used + NODE_SIZE * (limits.max_patterns + 1 - atomic_load(state.pattern_count))
        status, end = _search_root(rows, limits, state, scratch, out, used, min(limit, len(out)), root)
        if status == NEEDS_OUTPUT and limit <= len(out):
            finish_root(state, root, out_id, used, used, limits.max_patterns + 1)
            return STOPPED, root
        if status != DONE:
            return status, root
        finish_root(state, root, out_id, used, end, (end - used) // NODE_SIZE)
        used, root = end, -1


@subroutine
def _search_root(
    rows: RankedRows,
    limits: ItemsetLimits,
    shared: SearchState,
    scratch: Scratch,
    output: Int32s,
    used: int,
    limit: int,
    root: int,
) -> tuple[int, int]:
    """Write the subtree of `root`. A frame's STATE is the output offset of its first child."""
    frames, extensions = scratch.frames, scratch.extensions
    if db.open_root(rows, scratch, root) != DONE:
        return NEEDS_SCRATCH, used
    # Copying could put an item and its ancestor in one itemset.
    may_copy = rows.ancestors.shape[1] == 0
    depth = 0
    while depth >= 0:
        current = frames[depth, db.NEXT]
        if current == frames[depth, db.LAST]:
            depth -= 1
            continue
        frames[depth, db.NEXT] += 1
        if used + NODE_SIZE > limit:
            return NEEDS_OUTPUT, used
        count, perfect = extensions[current, db.SUPPORT], frames[depth, db.BASKETS] if may_copy else -1
        output[used + RANK], output[used + COUNT] = extensions[current, db.ITEM], count
        output[used + LENGTH] = depth + 1
        used += NODE_SIZE
        if depth + 1 == limits.max_length or (depth > 0 and current == frames[depth, db.FIRST]):
            continue
        if count == perfect:
            used = _copy_siblings(output, frames[depth, db.STATE], used, limit, limits.max_length)
            if used < 0:
                return NEEDS_OUTPUT, used
            continue
        if atomic_load(shared.stop_flag) or atomic_load(shared.pattern_count) > limits.max_patterns:
            return STOPPED, used
        status = db.count_extensions(rows, scratch, depth, current, current, limits.min_count, perfect)
        extension_count = frames[depth + 1, db.END] - frames[depth + 1, db.FIRST]
        if status == DONE and extension_count > 1 and depth + 2 < limits.max_length:
            status = db.open_frame(rows, scratch, depth, current)
        if status != DONE:
            return status, used
        depth += 1
        frames[depth, db.STATE] = used
    return DONE, used


@subroutine
def _copy_siblings(output: Int32s, first: int, used: int, limit: int, max_length: int) -> int:
    """Copy the earlier siblings' subtrees one level deeper, under an item that is in all the baskets."""
    for node in range(first, used - NODE_SIZE, NODE_SIZE):
        if output[node + LENGTH] < max_length:
            if used + NODE_SIZE > limit:
                return -1
            output[used + RANK], output[used + COUNT] = output[node + RANK], output[node + COUNT]
            output[used + LENGTH] = output[node + LENGTH] + 1
            used += NODE_SIZE
    return used
