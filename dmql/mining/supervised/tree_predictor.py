"""Computes a tree's predictions for in-memory rows with NumPy.

DuckDB takes seconds to plan the SQL for thousands of leaves, and a CASE evaluates every branch that any row takes.
Array lookups cost only the tree's depth. Numba is not used: loading it takes longer than the lookups.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Flags, Floats, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.mining.supervised.rule_conditions import Condition
from dmql.preprocessing.encoding import format_categories
from dmql.preprocessing.feature_matrix import CategoricalFeature, Feature, NumericFeature

_BLOCK_CELLS, _MIN_BLOCK_ROWS = 400_000, 4_096
"""Sized so that a block of rows fits in the CPU cache."""
_MAX_FRACTIONAL_ROWS = 1_000_000
"""The limit on fractional rows that are processed at one time."""


@dataclass(frozen=True)
class TreeStructure:
    """A tree as sequences indexed by node. A parent precedes its children."""

    children: Sequence[Sequence[int]]
    conditions: Mapping[int, Condition]
    counts: Sequence[float]

    def get_split_attribute(self, node: int) -> str:
        return self.conditions[self.children[node][0]].attribute


class _FractionalRows(NamedTuple):
    rows: Int64s
    terminals: Int64s
    weights: Floats

    def select_rows(self, selection: slice | Flags) -> _FractionalRows:
        return _FractionalRows(self.rows[selection], self.terminals[selection], self.weights[selection])


class TreePredictor:
    """Routes each row to its terminal: the index of a leaf, or of a node with no branch for the row's value.

    If that value is missing, the terminal is the node's index plus the node count.
    """

    def __init__(self, tree: TreeStructure, features: Mapping[str, Feature], row_count: int, pool: ThreadPool) -> None:
        self._tree, self._row_count, self._pool, node_count = tree, row_count, pool, len(tree.children)
        inner = [node for node in range(node_count) if tree.children[node]]
        split_names = {node: tree.get_split_attribute(node) for node in inner}
        self._features = features = {name: features[name] for name in split_names.values()}
        categorical = {name: column for name, column in features.items() if isinstance(column, CategoricalFeature)}
        slots: dict[str, dict[str, int]] = {name: {} for name in categorical}
        for condition in tree.conditions.values():
            for value in condition.values or ():
                slots[condition.attribute].setdefault(value, len(slots[condition.attribute]) + 1)
        # Maps a category code to its slot in a node's routes. The last entry, for code -1, is the missing slot.
        self._slots = {
            name: np.array([*(slots[name].get(text, len(slots[name]) + 1) for text in format_categories(column)), 0.0])
            for name, column in categorical.items()
        }
        feature_indices = {name: index for index, name in enumerate(self._features)}
        node_routes = [_build_routes(tree, node, slots.get(name)) for node, name in split_names.items()]
        self._feature_indices, self._offsets = np.zeros((2, node_count), np.int64)
        self._feature_indices[inner] = [feature_indices[name] for name in split_names.values()]
        self._offsets[inner] = np.cumsum([0, *map(len, node_routes)])[:-1]
        self._thresholds = np.zeros(node_count)
        self._thresholds[inner] = [np.nan if split_names[i] in slots else _get_threshold(tree, i) for i in inner]
        self._is_inner = np.zeros(node_count, np.bool_)
        self._is_inner[inner] = True
        routes = np.array([route for entries in node_routes for route in entries], np.int64)
        self._routes = np.where((routes < 0) | self._is_inner.take(routes, mode="clip"), routes, ~routes)
        """The next inner node, or the bitwise complement of the terminal."""

    def find_terminals(self) -> Int64s:
        terminals = np.zeros(self._row_count, np.int64)

        def traverse_block(start: int, end: int) -> None:
            values, roots = self._load_values(slice(start, end)), np.zeros(end - start, np.int64)
            terminals[start:end] = self._traverse_tree(values, np.arange(end - start), roots)

        block_rows = max(_MIN_BLOCK_ROWS, _BLOCK_CELLS // max(len(self._features), 12))
        self._pool.map_ranges(traverse_block, self._row_count if self._features else 0, block_rows)
        return terminals

    def blend_outputs(self, rows: Int64s, terminals: Int64s, outputs: Floats) -> Floats:
        """Return, by output, the weighted sum over all branches for `rows` that stopped at a missing value."""
        tree, node_count = self._tree, len(self._is_inner)
        degrees = np.array(list(map(len, tree.children)))
        offsets, children = np.cumsum(degrees) - degrees, np.array([i for ids in tree.children for i in ids])
        parents, counts = np.repeat(np.arange(node_count), degrees), np.array(tree.counts)[children]
        fractions = counts / np.bincount(parents, counts)[parents]
        limit = 1 + _MAX_FRACTIONAL_ROWS // int(degrees.max())

        def distribute_rows(values: Floats, batch: _FractionalRows) -> _FractionalRows:
            nodes = batch.terminals - node_count
            counts = degrees[nodes]
            edges = np.repeat(offsets[nodes] - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
            rows, weights = np.repeat(batch.rows, counts), np.repeat(batch.weights, counts) * fractions[edges]
            return _FractionalRows(rows, self._traverse_tree(values, rows, children[edges]), weights)

        def blend_block(start: int, end: int) -> Floats:
            values, sums = self._load_values(rows[start:end]), np.zeros((len(outputs), end - start))
            stack = [_FractionalRows(np.arange(end - start), terminals[start:end], np.ones(end - start))]
            while stack:
                self._pool.check_cancelled()
                if len((batch := stack.pop()).rows) > limit:
                    stack += [batch.select_rows(slice(limit, None)), batch.select_rows(slice(limit))]
                    continue
                split = distribute_rows(values, batch)
                is_finished = split.terminals < node_count
                finished, pending = split.select_rows(is_finished), split.select_rows(~is_finished)
                for total, output in zip(sums, outputs, strict=True):
                    total += np.bincount(finished.rows, finished.weights * output[finished.terminals], len(total))
                stack += [pending] if len(pending.rows) else []
            # Round, so that the summation order cannot break a tie.
            return sums.round(14)

        return np.hstack(self._pool.map_ranges(blend_block, len(rows), _MIN_BLOCK_ROWS))

    def _load_values(self, rows: slice | Int64s) -> Floats:
        """Return the values by attribute and row. A category is encoded as its slot in a node's routes."""
        columns = [
            column.values[rows] if isinstance(column, NumericFeature) else self._slots[name].take(column.codes[rows])
            for name, column in self._features.items()
        ]
        return np.array(columns)

    def _traverse_tree(self, values: Floats, rows: Int64s, nodes: Int64s) -> Int64s:
        """Return the terminal that each of `rows` reaches from its entry in `nodes`."""
        terminals, indices = nodes.copy(), np.flatnonzero(self._is_inner[nodes])
        rows, nodes, offsets = rows[indices], nodes[indices], self._feature_indices * values.shape[1]
        while len(nodes):
            current, thresholds = values.take(offsets.take(nodes) + rows), self._thresholds.take(nodes)
            # A categorical node's threshold is NaN, and a missing number fails both comparisons.
            slots = (current > thresholds).view(np.int8) * np.int8(2) + (current <= thresholds)
            slots = np.where(np.isnan(thresholds), current, slots).astype(np.int64) if self._slots else slots
            nodes = self._routes.take(self._offsets.take(nodes) + slots)
            if nodes.min() < 0:
                terminals[indices] = ~nodes
                active = np.flatnonzero(nodes >= 0)
                indices, rows, nodes = indices.take(active), rows.take(active), nodes.take(active)
        return terminals


def _build_routes(tree: TreeStructure, node: int, slots: Mapping[str, int] | None) -> list[int]:
    """Return the routes for a missing value, then for a low and a high value, or each category and any other."""
    routes = [~(node + len(tree.children)), *[~node] * (2 if slots is None else len(slots) + 1)]
    for child in tree.children[node]:
        condition = tree.conditions[child]
        if condition.includes_missing:
            routes[0] = child
        if condition.values is not None:
            for value in condition.values:
                routes[(slots or {})[value]] = child
        else:
            routes[1] = child if condition.above is None else routes[1]
            routes[2] = child if condition.at_most is None else routes[2]
    return routes


def _get_threshold(tree: TreeStructure, node: int) -> float:
    bounds = (tree.conditions[child].at_most for child in tree.children[node])
    return next((bound for bound in bounds if bound is not None), np.inf)
