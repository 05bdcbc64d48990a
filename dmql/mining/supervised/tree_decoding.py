"""Converts the arrays of the tree kernels to the nodes that a model stores."""

import numpy as np

from dmql.kernels.trees.binning import MAX_EXACT_ROWS, BinnedColumns
from dmql.kernels.trees.nodes import LEAF, TreeNodes
from dmql.kernels.trees.splits import GAIN_RATIO, LOG_LOSS, VARIANCE, SplitParams, sum_weights
from dmql.mining.supervised.estimator import TrainingData
from dmql.mining.supervised.rule_conditions import Condition
from dmql.mining.supervised.trees import DecisionNode
from dmql.preprocessing.encoding import format_categories
from dmql.preprocessing.feature_matrix import NumericFeature

type _Branches = list[tuple[int, Condition]]


class TreeDecoder:
    """Decodes kernel nodes into conditions on the data's values, dropping branches that have no rows."""

    def __init__(self, config: SplitParams, nodes: TreeNodes, columns: BinnedColumns, data: TrainingData) -> None:
        self._config, self._nodes, self._columns, features = config, nodes, columns, data.features
        self._attributes = [feature.attribute for feature in features]
        self._texts = [() if isinstance(column, NumericFeature) else format_categories(column) for column in features]

    def decode_nodes(self, offset: float = 0, scale: float = 1) -> list[DecisionNode]:
        order, parents, conditions = self._walk_tree()
        values = self._nodes.totals[order]
        counts = sum_weights(self._config, values)
        if self._config.criterion == VARIANCE:
            values = (values[:, 1] / counts * scale + offset)[:, None]
        else:
            # Sums of fractional rows have rounding errors, which must not break a tie.
            counts, values = (np.where(array > 1e-6, array.round(9), array) for array in (counts, values))
        node_values = zip(*values.T.tolist(), strict=True)
        return list(map(DecisionNode, counts.tolist(), node_values, parents, conditions, strict=True))

    def _walk_tree(self) -> tuple[list[int], list[int], list[Condition | None]]:
        """Return the nodes in depth-first order, each one's parent index in that order, and its condition."""
        nodes, inner = self._nodes, np.flatnonzero(self._nodes.attribute != LEAF)
        fields = (nodes.first_child, nodes.attribute, nodes.route, nodes.cut, nodes.midpoint, nodes.missing)
        splits = dict(zip(inner.tolist(), zip(*(field[inner].tolist() for field in fields), strict=True), strict=True))
        order, parents, conditions = [0], [-1], list[Condition | None]([None])

        def visit_split(first_child: int, index: int, route: int, cut: int, midpoint: float, missing: int) -> None:
            if route >= 0:
                branches = self._decode_categorical_split(index, route)
            else:
                branches = self._decode_numeric_split(index, cut, midpoint, missing)
            parent = len(order) - 1
            for branch, condition in branches:
                order.append(child := first_child + branch)
                parents.append(parent)
                conditions.append(condition)
                if child in splits:
                    visit_split(*splits[child])

        if 0 in splits:
            visit_split(*splits[0])
        return order, parents, conditions

    def _decode_categorical_split(self, index: int, route: int) -> _Branches:
        missing, *routes = self._nodes.routes[route : route + len(self._texts[index]) + 1].tolist()
        values: dict[int, tuple[str, ...]] = {}
        for text, branch in zip(self._texts[index], routes, strict=True):
            if branch >= 0:
                values[branch] = (*values[branch], text) if branch in values else (text,)
        if missing >= 0:
            values.setdefault(missing, ())
        name = self._attributes[index].name
        branches = sorted(values) if self._config.criterion == LOG_LOSS else values
        return [(branch, Condition(name, None, None, values[branch], branch == missing)) for branch in branches]

    def _decode_numeric_split(self, index: int, cut: int, midpoint: float, missing: int) -> _Branches:
        name = self._attributes[index].name
        if not cut:
            return [(0, Condition(name, values=(), includes_missing=True)), (1, Condition(name))]
        threshold = self._decode_threshold(index, cut, midpoint)
        low = Condition(name, at_most=threshold, includes_missing=missing == 0)
        return [(0, low), (1, Condition(name, above=threshold, includes_missing=missing == 1))]

    def _decode_threshold(self, index: int, cut: int, midpoint: float) -> float:
        """Return the midpoint, as in CART, or a data value for C4.5, for dates and for binned numbers."""
        offset = self._columns.starts.item(index) + cut
        low = self._columns.values.item(offset)
        is_exact = len(self._columns.by_row) <= MAX_EXACT_ROWS
        if self._config.criterion == GAIN_RATIO or not is_exact or self._attributes[index].type.is_date:
            return float(low)
        high = self._columns.values.item(offset + 1)
        if self._config.criterion == LOG_LOSS:
            return _round_threshold(low, high, midpoint)
        return next(value for value in (float(f"{midpoint:.12g}"), midpoint, low) if low <= value < high)


def _round_threshold(low: float, high: float, midpoint: float) -> float:
    """Return a number with few digits, from `low` and below `high`, that is near `midpoint`."""
    if low.is_integer() and high == low + 1:
        return low
    candidates = (float(f"{midpoint:.{digits}g}") for digits in range(1, 18))
    tolerance = high / 4 - low / 4
    return next((value for value in candidates if low <= value < high and abs(value - midpoint) <= tolerance), low)
