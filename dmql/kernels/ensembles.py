"""Scores rows with the trees of an ensemble, by summing the changes of the node value along each row's paths."""

from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Flags, Floats, Int32s, UInt32s
from dmql.kernels.jit import kernel


class PackedTrees(NamedTuple):
    """The nodes of all trees. Arrays are indexed by node unless stated otherwise."""

    roots: Int32s
    margin_indices: Int32s
    """These two are indexed by tree."""
    input_indices: Int32s
    """-1 for a leaf."""
    thresholds: Floats
    """Infinite for a categorical split."""
    route_offsets: Int32s
    """The start of a categorical split's entries in `routes`. It is 0 for a numeric split, and `routes[0]` is false."""
    routes: Flags
    """Whether each category goes right. The category after the last is the missing value."""
    missing_goes_right: Flags
    children: Int32s
    """Indexed by node, then 0 for left or 1 for right."""
    values: Floats


@kernel
def add_path_contributions(trees: PackedTrees, inputs: Floats, sums: Floats, rows: UInt32s, nodes: UInt32s) -> None:
    """Add each split's change of the node value to `sums[margin, row, input]`, or to a single column if it has one.

    `inputs` is indexed by row and input. `rows` and `nodes` are scratch buffers with an entry per row. All rows descend
    one level at a time, so the loop has no unpredictable branch.
    """
    column_mask = np.uint32(0 if sums.shape[2] == 1 else 0xFFFFFFFF)
    for tree in range(len(trees.roots)):
        totals, active_count = sums[trees.margin_indices[tree]], np.uint32(len(inputs))
        for position in range(active_count):
            rows[position], nodes[position] = position, trees.roots[tree]
        while active_count:
            next_count = np.uint32(0)
            for position in range(active_count):
                # Unsigned indices skip Numba's handling of negative ones.
                row, node = rows[position], nodes[position]
                index, offset = np.uint32(trees.input_indices[node]), trees.route_offsets[node]
                value = inputs[row, index]
                category = value if offset else 0.0
                goes_right = (value > trees.thresholds[node]) | ((value != value) & trees.missing_goes_right[node])
                goes_right |= trees.routes[np.uint32(offset + int(category))]
                child = np.uint32(trees.children[node, np.uint32(goes_right)])
                totals[row, index & column_mask] += trees.values[child] - trees.values[node]
                rows[next_count], nodes[next_count] = row, child
                next_count = np.uint32(next_count + (trees.input_indices[child] >= 0))
            active_count = next_count
